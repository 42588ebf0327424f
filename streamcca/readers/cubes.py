"""xarray cubes: their grids and cell weights, datasets of their variables, and gridded results."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from streamcca import config
from streamcca.exceptions import InputError, format_names, import_extra
from streamcca.readers import arrays, cf
from streamcca.readers.arrays import ArrayDataset, ArrayFragment, Decode
from streamcca.readers.base import (
    Batching,
    ColumnRequest,
    Cube,
    Dataset,
    Field,
    Panel,
    ReadOptions,
)
from streamcca.readers.convert import classify_numpy_dtype, to_numbers
from streamcca.readers.dask_collections import move_sample_axes, open_array
from streamcca.schema.features import FeatureGroup
from streamcca.schema.grid import Grid, check_same_units
from streamcca.types import Array

if TYPE_CHECKING:
    import xarray as xr
    from xarray import DataArray

_ROUNDING = 1e-4  # of a pole's latitude in float32, in degrees or radians


def build_grid(cube: DataArray, dims: Sequence[str], weights: object, origin: str) -> Grid:
    indexes = cube.indexes
    stacked = {
        d: tuple(indexes[d].names) for d in dims if getattr(indexes.get(d), "nlevels", 1) > 1
    }
    auxiliary = {
        str(name): (coordinate.dims, _to_savable(coordinate.values))
        for name, coordinate in cube.coords.items()
        if coordinate.dims and set(coordinate.dims) <= set(dims) and name not in dims
    }
    return Grid(
        tuple(dims),
        tuple(_to_savable(cube[dim].values) for dim in dims),
        None if weights is None else _compute_cell_weights(cube, dims, weights, origin),
        tuple(dim for dim in dims if dim not in cube.coords),
        auxiliary,
        stacked,
    )


def _to_savable(values: Array) -> Array:
    """Convert coordinate `values` to a type that can be saved without pickle."""
    if values.dtype.kind not in "OT":
        return values
    return np.array([str(value) for value in values.flat]).reshape(values.shape)


def _compute_cell_weights(
    cube: DataArray, dims: Sequence[str], weights: str | DataArray, origin: str
) -> Array:
    xr = import_extra("xarray", "xarray")
    samples = [dim for dim in cube.dims if dim not in dims]
    cells = xr.DataArray(
        np.broadcast_to(0, [cube.sizes[dim] for dim in dims]),
        cube.coords.to_dataset().drop_dims(samples, errors="ignore").coords,
        dims,
    )
    if isinstance(weights, str):
        weights = np.cos(_get_latitude(cells, weights, origin)).clip(0)
    try:
        if isinstance(weights, xr.DataArray):
            weights = xr.align(weights, cells, join="right")[0].broadcast_like(cells)
            weights = weights.transpose(*dims)
        values = np.broadcast_to(np.asarray(weights, float), cells.shape).ravel()
    except ValueError as error:
        raise InputError(f"feature_weights do not fit {origin}: {error}.") from None
    if not (np.isfinite(values) & (values >= 0)).all():
        raise InputError(
            f"feature_weights must be finite and not negative; got a minimum of {values.min()}."
        )
    return values


def _get_latitude(cells: DataArray, weights: str, origin: str) -> DataArray:
    """Return the latitude of `cells` in radians."""
    candidates = [c for name, c in cells.coords.items() if str(name).lower() in ("lat", "latitude")]
    candidates += [c for c in cells.coords.values() if c.attrs.get("standard_name") == "latitude"]
    if weights != "coslat" or not candidates:
        raise InputError(
            "feature_weights must be an array, or 'coslat' for a cube with a coordinate "
            f"named lat or latitude; {origin} has: {format_names(cells.coords)}."
        )
    latitude, units = candidates[0].astype(float), str(candidates[0].attrs.get("units", "")).lower()
    max_latitude, is_radians = float(abs(latitude).max()), units.startswith("rad")
    if max_latitude > (np.pi / 2 if is_radians else 90) + _ROUNDING:
        raise InputError(
            f"{latitude.name} of {origin} reaches {max_latitude:g}, which is no latitude in "
            f"{'radians' if is_radians else 'degrees'}. Pass feature_weights as an array."
        )
    if not is_radians and not units.startswith("deg") and 0 < max_latitude <= np.pi / 2 + _ROUNDING:
        raise InputError(
            f"{latitude.name} of {origin} stays within ±{max_latitude:.3g}, so it may be in "
            "radians. Set its attribute units to 'radians' or 'degrees_north', or pass "
            "feature_weights as an array."
        )
    return latitude if is_radians else np.deg2rad(latitude)


#: The labels along each dimension: a pandas index or a list, or a range where there are none.
DimensionLabels = Mapping[str, Any]


def get_labels(cube: DataArray | xr.Dataset, dims: Sequence[str]) -> DimensionLabels:
    return {dim: cube.indexes.get(dim, range(cube.sizes[dim])) for dim in dims}


def as_cube(values: Array, labels: DimensionLabels, name: str) -> DataArray:
    """Return `values` as a DataArray with a dimension for each of `labels`."""
    xr = import_extra("xarray", "xarray")
    cube = xr.DataArray(values.reshape(*map(len, labels.values())), dims=list(labels), name=name)
    for dim, index in labels.items():
        if getattr(index, "nlevels", 1) > 1:
            cube = cube.assign_coords(xr.Coordinates.from_pandas_multiindex(index, dim))
        elif not isinstance(index, range):
            cube = cube.assign_coords({dim: (dim, index)})
    return cube


def as_rows(scores: DataArray) -> tuple[Array, DimensionLabels]:
    """Return `scores` with shape (rows, components), and the labels of its rows."""
    last = "component" if "component" in scores.dims else scores.dims[-1]
    scores = scores.transpose(..., last)
    return scores.data.reshape(-1, scores.shape[-1]), get_labels(scores, scores.dims[:-1])


def to_gridded(
    values: Array, rows: DimensionLabels, variables: Sequence[FeatureGroup]
) -> DataArray | xr.Dataset:
    """Convert (rows, features) to a DataArray or, for several `variables`, a Dataset.

    Dropped cells are NaN. A variable without a grid gets a feature dimension.
    """
    if not any(variable.grid for variable in variables):
        raise InputError("This view has no grid. Patterns need a cube, read with sample_dims=.")
    cubes, start = {}, 0
    for variable in variables:
        columns, start = values[:, start : start + variable.size], start + variable.size
        if variable.grid:
            cubes[variable.name] = _to_gridded_variable(columns, rows, variable, variable.grid)
        else:
            features = {f"{variable.name}_feature": variable.features} if variable.size > 1 else {}
            cubes[variable.name] = as_cube(columns, {**rows, **features}, variable.name)
    if len(cubes) == 1:
        return cubes.popitem()[1]
    return import_extra("xarray", "xarray").Dataset(cubes)


def _to_gridded_variable(
    columns: Array, rows: DimensionLabels, variable: FeatureGroup, grid: Grid
) -> DataArray:
    if variable.indices is not None:
        source = np.full(variable.width or 1, variable.size)
        source[np.array(variable.indices)] = np.arange(variable.size)
        padded: Any = np.concatenate([columns, columns[:, :1] * np.nan], axis=1)
        if hasattr(padded, "rechunk"):  # Dask's `take` would create a chunk for each run of cells
            columns = padded.rechunk({1: -1}).map_blocks(
                np.take, source, 1, chunks=(padded.chunks[0], (len(source),)), meta=padded._meta
            )
        else:
            columns = padded.take(source, axis=1)
    cells = {
        dim: range(len(labels)) if dim in (*grid.unlabeled, *grid.stacked) else labels
        for dim, labels in zip(grid.dims, grid.coords, strict=True)
    }
    cube = as_cube(columns, {**rows, **cells}, variable.name)
    cube = cube.assign_coords(grid.auxiliary)
    return cube.set_index({dim: list(levels) for dim, levels in grid.stacked.items()})


class Cubes:
    """The variables and coordinates of an xarray object that run along its sample dimensions.

    `decoders` is given for the data of a file, by `decode_coordinates`.
    """

    def __init__(
        self,
        data: xr.DataArray | xr.Dataset,
        options: ReadOptions,
        origin: str,
        decoders: Mapping[str, Decode | None] | None = None,
    ) -> None:
        self.origin, self.options, self.decoders = origin, options, decoders
        self.dims = dims = list(options.sample_dims)
        if hasattr(data, "data_vars"):
            cubes = {str(name): cube for name, cube in data.data_vars.items()}
        else:
            cubes = {str(data.name or ""): data}
            dims += data.dims[:1] if not dims and data.ndim <= 2 else ()
        bounds = {(c.attrs | c.encoding).get("bounds") for c in data.coords.values()}
        cubes = {n: c for n, c in cubes.items() if set(dims) <= set(c.dims) and n not in bounds}
        if not dims or not cubes:
            absent = f"; no variable has {format_names(dims)}" if dims else ""
            raise InputError(
                f"Say which dimensions of {origin} are the samples, as in "
                f"read(..., sample_dims='time'){absent}. It has: {format_names(data.dims)}."
            )
        self.samples = get_labels(data, dims)
        # For use as groups, covariates or IDs. A stacked dimension is there through its levels.
        self.coordinates = {
            str(name): coordinate
            for name, coordinate in data.coords.items()
            if coordinate.dims and set(coordinate.dims) <= set(dims) and name not in cubes
            if getattr(self.samples.get(name), "nlevels", 1) == 1
        }
        self.arrays = cubes | self.coordinates
        self.cell_coordinates = [
            str(name) for name, c in data.coords.items() if c.dims and set(dims).isdisjoint(c.dims)
        ]
        self.scalars = {str(n): str(c.values) for n, c in data.coords.items() if not c.dims}

    def _get_decoder(self, name: str) -> Decode | None:
        if self.decoders is not None:
            return None if name in self.coordinates else self.decoders[name]
        cube, label = self.arrays[name], f"{self.origin} {name}".strip()
        return cf.build_xarray_decoder(label, cube.dtype, cube.attrs, cube.encoding)

    def _load_example(self, name: str) -> Array:
        """Return decoded values that tell the type of a variable, and its calendar if any."""
        cube = self.arrays[name]
        decode = self.decoders[name] if self.decoders else self._get_decoder(name)
        if isinstance(decode, cf.Decoder):
            return np.empty(0, decode.dtype)
        if isinstance(decode, cf.TimeDecoder):
            return decode.example
        if cube.dtype != object or not set(cube.dims) <= set(self.dims):
            return np.empty(0, cube.dtype)
        if name in self.coordinates:
            return cube.values.ravel()
        return cube.variable[(slice(1),) * cube.ndim].values.ravel()

    def list_fields(self, name: str) -> dict[str, Field]:
        cube, example = self.arrays[name], self._load_example(name)
        n_feature_dims = len(set(cube.dims) - set(self.dims))
        if arrays.get_calendar(example) and not n_feature_dims:
            fields = arrays.list_date_fields(name)
        else:
            fields = {name: classify_numpy_dtype(example.dtype, 1 + n_feature_dims)}
        if name in self.coordinates or cf.is_time(cube.attrs):
            fields[name] = fields[name]._replace(in_globs=False)
        if name in self.coordinates:
            fields[name] = fields[name]._replace(is_coordinate=True)
        return fields

    def get_units(self, name: str) -> str | None:
        """Return the units of the variable `name`. Decoded dates have only a calendar."""
        example = self._load_example(name)
        if example.dtype.kind == "M" or arrays.get_calendar(example):
            return cf.append_calendar("dates", arrays.get_calendar(example) or "standard")
        return cf.get_units(self.arrays[name].attrs) if example.dtype.kind in "iuf" else None

    def describe_grid(self, name: str, weighted: bool = True) -> Grid | None:
        cube = self.arrays[name]
        dims = [dim for dim in cube.dims if dim not in self.dims]
        weights = self.options.feature_weights if weighted else None
        return build_grid(cube, dims, weights, f"{self.origin} {name}".strip()) if dims else None

    def build_fragment(self, name: str) -> ArrayFragment:
        """Return a fragment that reads the variable `name` through xarray."""
        cube, label = self.arrays[name], f"{self.origin} {name}".strip()
        decode = self._get_decoder(name)
        if name in self.coordinates:
            sizes = {dim: len(labels) for dim, labels in self.samples.items()}
            variable = import_extra("xarray", "xarray").Variable(cube.dims, cube.values)
            values = variable.set_dims(sizes).values if len(sizes) > 1 else cube.values
            return ArrayFragment(values, label, tuple(range(len(sizes))), decode=decode)
        stored_chunks = cube.encoding.get("preferred_chunks", {})
        chunks = [max(sizes) for sizes in cube.chunks or ()] or [
            stored_chunks.get(d, 1) for d in cube.dims
        ]
        return ArrayFragment(cube.variable, label, cube.get_axis_num(self.dims), chunks, decode)


def decode_coordinates(
    stored: xr.Dataset, origin: str, sample_dims: Sequence[str], is_netcdf: bool
) -> tuple[xr.Dataset, dict[str, Decode | None]]:
    """Return `stored` with its text and coordinates decoded, and the decoders by name."""
    xr = import_extra("xarray", "xarray")
    is_text = {name: v.dtype.kind not in "iuf" for name, v in stored.variables.items()}
    data = xr.decode_cf(stored, mask_and_scale=is_text, decode_times=False, decode_timedelta=False)
    decoders: dict[str, Decode | None] = {}
    coordinates = {}
    row_dims = set(sample_dims) & set(data.dims)  # a file of one time step may lack the dimension
    for name, variable in data.variables.items():
        if name not in data.coords and not row_dims <= set(variable.dims):
            continue
        label, attrs = f"{origin} {name}", variable.attrs
        # A coordinate along both samples and cells is never used, and may be large.
        is_loaded = name in data.coords and len({dim in sample_dims for dim in variable.dims}) < 2
        numbers = cf.build_decoder(label, variable.dtype, attrs, is_netcdf)
        decode: Decode | None = numbers
        if cf.is_temporal(variable.dtype, attrs):
            sample = variable if is_loaded else variable[(slice(1),) * variable.ndim]
            decode = cf.build_time_decoder(numbers, attrs, sample.values)
        decoders[name] = decode
        if decode and is_loaded:
            applied = cf.TIME if isinstance(decode, cf.TimeDecoder) else ()
            attrs = {k: v for k, v in attrs.items() if k not in (*cf.CODING, *cf.VALID, *applied)}
            coordinates[name] = xr.Variable(variable.dims, decode(variable.values), attrs)
    return data.assign_coords(coordinates), decoders


class GriddedDataset(Cube):
    """A cube whose variables exclude the cells that never have a value."""

    options: ReadOptions

    @abc.abstractmethod
    def load_grid(self, name: str) -> Grid | None:
        """Return the grid of the field `name`, or None for a scalar field."""

    def get_full_feature_group(self, name: str) -> FeatureGroup:
        variable = super().get_feature_group(name)
        return dataclasses.replace(variable, grid=self.load_grid(name) if variable.width else None)

    @functools.cached_property
    def _variables(self) -> dict[str, FeatureGroup]:
        return {}

    def get_feature_group(self, name: str) -> FeatureGroup:
        if name not in self._variables:
            self._variables[name] = self._drop_empty_cells(self.get_full_feature_group(name))
        return self._variables[name]

    def _drop_empty_cells(self, variable: FeatureGroup) -> FeatureGroup:
        if not variable.width or not any(fragment.n_rows for fragment in self.fragments):
            return variable
        is_empty = np.ones(variable.width, bool)
        for columns, values in self.iter_tiles(variable.field, variable.width):
            is_missing = np.isnan(values)
            for sentinel in self.options.na_values:
                is_missing |= not isinstance(sentinel, str) and values == sentinel
            is_empty[columns] &= is_missing.all(axis=0)
            if not is_empty.any():
                return variable
        if is_empty.all():
            raise InputError(
                f"{self.fragments[0].name} holds no values: every cell is missing throughout. "
                "Check its _FillValue and valid_range."
            )
        return variable.take_positions(np.flatnonzero(~is_empty).tolist())

    def iter_tiles(self, name: str, width: int) -> Iterator[tuple[slice | Array, Array]]:
        """Yield all values of the field `name` as tiles, each with its column indices."""
        requests = [ColumnRequest(name, "raw", width)]
        batching = Batching(1 + config.MASK_BATCH_VALUES // width)
        for fragment in self.fragments:
            for batch in fragment.read_batches(requests, 0, None, batching):
                start = 0
                for values in to_numbers(batch.values[0], width, lambda row: self.name):
                    yield slice(start, start + values.shape[1]), values
                    start += values.shape[1]


class CubeDataset(ArrayDataset, GriddedDataset):
    """One xarray variable, with its feature dimensions flattened."""

    def __init__(self, fragment: ArrayFragment, cubes: Cubes, name: str) -> None:
        super().__init__([fragment], name)
        self._cubes, self._fragment, self.options = cubes, fragment, cubes.options
        self.fields = cubes.list_fields(name)
        self.sample_coords = None if name in cubes.coordinates else cubes.samples

    def get_units(self, name: str) -> str | None:
        return self._cubes.get_units(name) if name in self._cubes.arrays else None

    def load_grid(self, name: str) -> Grid | None:
        return self._cubes.describe_grid(name)

    def iter_tiles(self, name: str, width: int) -> Iterator[tuple[slice | Array, Array]]:
        fragment = self._fragment  # `fragments` may be those of a Dask graph
        if fragment.chunk_rows * 8 > fragment.n_rows:  # each band of rows would decode whole chunks
            panels = fragment.split_panels(1 + config.MASK_BATCH_VALUES // fragment.n_rows)
            if panels:
                return ((panel.columns, panel.load()) for panel in panels)
        return GriddedDataset.iter_tiles(self.with_fragments([fragment]), name, width)

    def split_panels(self, column_count: int) -> list[Panel] | None:
        return self._fragment.split_panels(column_count)


def open_xarray(
    origin: str, data: xr.DataArray | xr.Dataset, options: ReadOptions
) -> list[Dataset]:
    cubes = Cubes(data, options, origin)
    datasets: list[Dataset] = []
    for name, cube in cubes.arrays.items():
        fragment = cubes.build_fragment(name)
        dataset = CubeDataset(fragment, cubes, name)
        if cube.chunks and name not in cubes.coordinates:
            rows = open_array(fragment.name, _to_dask_rows(cube, fragment))
            dataset = dataset.with_fragments(rows.fragments)
        datasets.append(dataset)
    return datasets


def _to_dask_rows(cube: xr.DataArray, fragment: ArrayFragment) -> Array:
    """Return `cube` as a Dask array of decoded rows, whose graph joins that of the scan."""
    fragment.check_size()
    rows = move_sample_axes(cube.data, fragment.sample_axes)
    rows = rows.reshape(
        (fragment.n_rows, fragment.width) if fragment.feature_axes else fragment.n_rows
    )
    if not fragment.decode:
        return rows
    return rows.map_blocks(fragment.decode, meta=np.empty((0,) * rows.ndim))


def check_same_samples(first: Any, second: Any) -> None:
    """Raise InputError if the cubes `first` and `second` differ in their sample coordinates."""
    first_labels: DimensionLabels = first.sample_coords
    second_labels: DimensionLabels = second.sample_coords
    if list(first_labels) != list(second_labels) and first_labels.keys() == second_labels.keys():
        raise InputError(
            f"{first.name} and {second.name} have their sample_dims in different orders. Give "
            "both the same."
        )
    for first_dim, second_dim in zip(first_labels, second_labels, strict=False):
        units = first.get_units(first_dim), second.get_units(second_dim)
        if all(" since " in (text or "") for text in units):  # times that stay numbers
            check_same_units(first_dim, *units, first.name, second.name)
        indexes = first_labels[first_dim], second_labels[second_dim]
        if range in map(type, indexes) or indexes[0].equals(indexes[1]):
            continue
        # Unequal lengths get their own error. As text, dates of two calendars can be compared.
        for position, (left, right) in enumerate(zip(*indexes, strict=False)):
            if str(left) != str(right) and (hasattr(left, "timetuple") or left != right):
                raise InputError(
                    f"{first.name} and {second.name} have different {first_dim} coordinates: "
                    f"{left} and {right} at position {position}. Align them first, for example "
                    "with xarray.align."
                )
