"""NetCDF files, through xarray. Several are concatenated along the first sample dimension."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from streamcca.exceptions import InputError, import_extra
from streamcca.moments.manifest import ManifestEntry
from streamcca.readers.arrays import ArrayFragment, ColumnFragment
from streamcca.readers.base import (
    ColumnRequest,
    Dataset,
    ReadOptions,
    check_coordinates,
)
from streamcca.readers.cubes import Cubes, DimensionLabels, GriddedDataset, decode_coordinates
from streamcca.readers.discovery import File
from streamcca.readers.hdf5 import (
    CfDataset,
    CfFragment,
    Hdf5Dataset,
    check_written,
    open_handle,
    open_hdf5,
)
from streamcca.schema.grid import Grid

_MAX_REMOTE_CLASSIC_BYTES = 512 << 20  # SciPy reads such a file whole
_RENAMED = "_nc4_non_coord_"  # NetCDF-4's prefix for a variable with the name of a dimension


def open_files(name: str, files: Sequence[File], options: ReadOptions) -> Dataset:
    if options.sample_dims:
        return NetcdfDataset(name, files, options)
    options.check_apply("HDF5 read without sample_dims", "absent_chunks")
    return Hdf5Dataset(name, files, options)


def _select_engine(file: File) -> dict[str, str]:
    start = file.location.read_bytes(4)
    if not start.startswith(b"CDF"):
        import_extra("h5py", "netcdf"), import_extra("h5netcdf", "netcdf")
        return {"engine": "h5netcdf", "phony_dims": "sort"}
    is_64_bit = start == b"CDF\x05"
    if not file.location.is_local and (
        is_64_bit or file.file_version.size > _MAX_REMOTE_CLASSIC_BYTES
    ):
        raise InputError(
            f"{file.name} is classic NetCDF, which cannot be read in parts from a URL. Download "
            "it, or convert it to NetCDF-4."
        )
    if is_64_bit:
        import_extra("netCDF4", "netcdf")
    return {"engine": "netcdf4" if is_64_bit else "scipy"}


class NetcdfFragment(CfFragment):
    first: "NetcdfFragment | None" = None  # the dataset's first file, which sets the cell order

    def __init__(self, file: File, options: ReadOptions) -> None:
        super().__init__(file)
        self._options, self._engine = options, _select_engine(file)
        self._grids: dict[str, Grid | None] = {}  # the cache of `load_grid`
        with self._open_stored() as stored:
            cubes = self._build_cubes(stored)
            self._shapes = {name: variable.shape for name, variable in stored.variables.items()}
            self._decoders = cubes.decoders or {}
            self._cell_coordinates = cubes.cell_coordinates
            self.samples: DimensionLabels = cubes.samples
            self.scalars = cubes.scalars
            self.units = {name: cubes.get_units(name) for name in cubes.arrays}
            by_name = {name: cubes.list_fields(name) for name in cubes.arrays}
            self.sources = {field: name for name in by_name for field in by_name[name]}
            self.fields = {field: by_name[name][field] for field, name in self.sources.items()}
            arrays = {name: cubes.build_fragment(name) for name in cubes.arrays}
            self.widths = {name: arrays[name].width for name in arrays if self.fields[name].vector}
            widest = max(arrays.values(), key=lambda array: array.width)
            self.n_rows, self.chunk_rows = widest.n_rows, widest.chunk_rows
        if dates := self.dates:
            self.date_range = f"{min(dates)}/{max(dates)}"

    @contextlib.contextmanager
    def _open_stored(self) -> Iterator[Any]:
        xr = import_extra("xarray", "netcdf")
        lazy_options = {"decode_cf": False, "cache": False, "create_default_indexes": False}
        with (
            open_handle(self.file) as handle,
            xr.open_dataset(handle, **self._engine, **lazy_options) as stored,
        ):
            yield stored

    def _build_cubes(self, stored: Any) -> Cubes:
        declared = " ".join(str(v.attrs.get("coordinates", "")) for v in stored.variables.values())
        coordinates = stored.variables.keys() & {*stored.dims, *declared.split()}
        check_coordinates(self.name, {name: stored.variables[name].shape for name in coordinates})
        sample_dims = self._options.sample_dims
        data, decoders = decode_coordinates(stored, self.name, sample_dims, is_netcdf=True)
        for dim in sample_dims:  # a file of one time step may lack the dimension
            data = data.expand_dims(dim) if dim in data.coords and not data[dim].ndim else data
        return Cubes(data, self._options, self.name, decoders)

    @contextlib.contextmanager
    def open_cubes(self) -> Iterator[Cubes]:
        with self._open_stored() as stored:
            yield self._build_cubes(stored)

    def check_written(self, names: Sequence[str]) -> None:
        if self._engine["engine"] != "h5netcdf":  # the classic formats store every value
            return
        variables = [self.sources[name] for name in names] + self._cell_coordinates
        with open_hdf5(self.file) as root:
            for name in dict.fromkeys(variables):
                shape, decode = self._shapes[name], self._decoders[name]
                stored = root[_RENAMED + name if _RENAMED + name in root else name]
                check_written(stored, f"{self.name} {name}", decode, self._options, shape)

    @contextlib.contextmanager
    def open_arrays(self) -> Iterator[Callable[[str], ColumnFragment]]:
        with self.open_cubes() as cubes:
            yield functools.partial(self._open_field, cubes)

    def load_grid(self, field: str) -> Grid | None:
        """Return the grid of `field`, or None for a scalar field."""
        if field not in self._grids and field in self.widths:
            with self.check_version_on_exit(), self.open_cubes() as cubes:
                cubes.build_fragment(field).check_size()
                self._grids[field] = cubes.describe_grid(field)
        return self._grids.get(field)

    def _open_field(self, cubes: Cubes, field: str) -> ArrayFragment:
        fragment = cubes.build_fragment(self.sources[field])
        fragment.check_size()
        expected = self.first.load_grid(field) if self.first else None
        actual = expected and cubes.describe_grid(field, weighted=False)
        cells = expected.locate_cells(actual, fragment.name) if expected and actual else None
        if cells is None:
            return fragment
        return fragment.replace(
            decode=lambda values: fragment.decode_values(values).take(cells, axis=1)
        )

    @property
    def dates(self) -> list[str]:
        """The dates along the first sample dimension as text, which sorts in any calendar."""
        labels = next(iter(self.samples.values()))
        labels = labels if isinstance(labels, range) else labels.dropna()
        return list(map(str, labels)) if len(labels) and hasattr(labels[0], "timetuple") else []


def _is_one_series(fragments: Sequence[NetcdfFragment]) -> bool:
    """Return whether each row has a unique date, and reject overlapping files.

    Files may share dates only if a scalar coordinate, such as an ensemble member, distinguishes
    them.
    """
    scalar_names = [set(fragment.scalars) for fragment in fragments]
    scalars = set.intersection(*scalar_names) if fragments else ()
    owners: dict[tuple[str, ...], str] = {}
    for fragment in fragments:
        for date in fragment.dates:
            key = date, *(fragment.scalars[name] for name in scalars)
            if (owner := owners.setdefault(key, fragment.name)) != fragment.name:
                raise InputError(
                    f"{owner} and {fragment.name} both hold {date}. Remove the overlap; if they "
                    "hold different variables, read each with a glob of its own."
                )
    are_unique = len({key[0] for key in owners}) == len(owners)
    return are_unique and all(fragment.dates for fragment in fragments)


class NetcdfDataset(CfDataset, GriddedDataset):
    def open_fragment(self, file: File) -> NetcdfFragment:
        return NetcdfFragment(file, self.options)

    @functools.cached_property
    def fragments(self) -> list[NetcdfFragment]:  # type: ignore[override]
        """In date order, which names such as jan.nc and feb.nc do not have."""
        fragments = super().fragments
        if _is_one_series(fragments):
            fragments.sort(key=lambda fragment: fragment.dates[0])
        return fragments[:1] + [fragment.replace(first=fragments[0]) for fragment in fragments[1:]]

    def with_ingested_files(self, ingested: Sequence[tuple[File, ManifestEntry]]) -> Self:
        new = [fragment.date_range.split("/") for fragment in self.fragments if fragment.date_range]

        def can_overlap(entry: ManifestEntry) -> bool:
            first, _, last = entry.dates.partition("/")
            return any(first <= new_last and new_first <= last for new_first, new_last in new)

        suspects = [file for file, entry in ingested if can_overlap(entry)]
        _is_one_series([*map(self.open_fragment, suspects), *self.fragments])
        return super().with_ingested_files(ingested)

    def select_columns(self, requests: Sequence[ColumnRequest], globs: Sequence[str]) -> Self:
        first = self.fragments[0]
        outer_dim, *inner_dims = first.samples
        for dim in first.samples:
            self.get_units(dim)
        for fragment, dim in itertools.product(self.fragments[1:], inner_dims):
            if not np.array_equal(fragment.samples[dim], first.samples[dim]):
                raise InputError(
                    f"{fragment.name} and {first.name} differ in {dim}, but files are concatenated "
                    f"along {outer_dim}. Put first in sample_dims the dimension that they divide."
                )
        return super().select_columns(requests, globs)

    @functools.cached_property
    def sample_coords(self) -> DimensionLabels:  # type: ignore[override]
        samples = self.fragments[0].samples
        dim = next(iter(samples))
        indexes: list[Any] = [fragment.samples[dim] for fragment in self.fragments]
        if any(isinstance(index, range) for index in indexes):
            return {**samples, dim: range(sum(map(len, indexes)))}
        return {**samples, dim: indexes[0].append(indexes[1:])}

    def load_grid(self, name: str) -> Grid | None:
        self.check_columns([ColumnRequest(name, "raw")])
        return self.fragments[0].load_grid(name)
