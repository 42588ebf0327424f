"""Zarr arrays and groups, with the checks for unwritten rows and changed chunks."""

import base64
import dataclasses
import functools
import math
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import zarr

from streamcca import config
from streamcca.exceptions import InputError, import_extra, issue_warning
from streamcca.moments.moments import format_gigabytes
from streamcca.readers import cf
from streamcca.readers.arrays import (
    ArrayDataset,
    ArrayFragment,
    Decode,
    build_unwritten_error,
    convert_cftime,
    is_fill_accepted,
)
from streamcca.readers.base import (
    Batch,
    Batching,
    ColumnChunks,
    ColumnRequest,
    Dataset,
    Locality,
    ReadOptions,
    check_coordinates,
    split_rows,
)
from streamcca.readers.cubes import CubeDataset, Cubes, decode_coordinates
from streamcca.readers.digests import hash_chunks
from streamcca.readers.discovery import File
from streamcca.readers.zarr_storage import LocalChunks, Node, ProbedChunks, is_plain
from streamcca.schema.categorical import sort_labels
from streamcca.types import Array

_CHUNK_KEY = re.compile(r"(?:c[./])?(\d+(?:[./]\d+)*)")


class ZarrFragment(ArrayFragment):
    def __init__(
        self,
        node: Node,
        array: zarr.Array,
        options: ReadOptions,
        sample_axes: tuple[int, ...] = (0,),
        decode: Decode | None = None,
        is_measurement: bool = True,
    ) -> None:
        name = node.location.get_canonical_name() if node.has_path else repr(node)
        super().__init__(array, name, sample_axes, array.chunks, decode)
        self.array = None  # each read opens it again, with `_open_array`
        self._node = node
        self.location = node.location if node.has_path else None
        self._fill = np.zeros((), self.dtype)[()] if array.fill_value is None else array.fill_value
        self._is_fill_accepted = self.dtype.kind not in "biufMmSUT" or is_fill_accepted(
            self._fill, self.dtype, decode, options
        )
        # The only zero of a label column may be in its last row.
        self._is_end_known = not is_measurement or self.dtype.kind not in "biuf"
        self.shards = array.shards
        self._stored_rows = (array.shards or array.chunks)[sample_axes[0]] * self.rows_per_step
        if node.has_path or isinstance(node.store, zarr.storage.FsspecStore):
            self.locality, self.version = Locality.ANYWHERE, ""
        chunk_bytes = math.prod(self.chunks) * self.dtype.itemsize
        self._by_chunk = node.location.is_local and chunk_bytes >= config.MIN_LARGE_CHUNK_BYTES

    def _open_array(self, allow_absent: bool = False) -> Self:
        """Return a copy of this fragment that has its `array`."""
        array = self._node.open_node(is_array=True)
        location = self._node.location
        on_absent = None if allow_absent or self._is_fill_accepted else self._reject_chunk
        if location.is_local and is_plain(array):
            array = LocalChunks(array, location.url, on_absent)
        elif on_absent:
            array = ProbedChunks(array, self._fill, on_absent)
        return self.replace(array=array)

    def _reject_chunk(self, index: tuple[int, ...]) -> None:
        start = index[self.sample_axes[0]] * self.chunk_rows
        rows = range(start, min(start + self.chunk_rows, self.n_rows))
        raise self._build_unwritten_error(rows, f"no chunk is stored at the index {index}")

    def find_split_offset(self, row: int) -> int:
        shard_bytes = self._stored_rows * self.width * self.dtype.itemsize
        if self.shards and 0 < shard_bytes <= config.MAX_CHUNK_ROW_BYTES:
            return min(row + -row % self._stored_rows, self.n_rows)
        return super().find_split_offset(row)

    def choose_band_rows(self, batching: Batching) -> int:
        is_single_chunk = self._by_chunk and self.chunk_rows >= 1024
        return super().choose_band_rows(Batching(1) if is_single_chunk else batching)

    def read_batches(
        self, requests: Sequence[ColumnRequest], start: int, stop: int | None, batching: Batching
    ) -> Iterator[Batch]:
        fragment = self._open_array()
        is_counted = any(request.form != "raw" for request in requests)
        for rows in self.iter_bands(start, self.n_rows if stop is None else stop, batching):
            stored = fragment._load_column_chunks(rows)
            decoded = list(map(self.decode_values, stored))
            if is_counted and rows.stop == self.n_rows:
                self._check_end(stored)
            values = decoded[0] if len(decoded) == 1 else ColumnChunks(decoded)
            yield Batch([convert_cftime(values, request) for request in requests], self.name, rows)

    def load_panel(self, region: dict[int, slice]) -> Array:
        fragment = self._open_array()
        steps = slice(0, self.n_rows // self.rows_per_step)
        stored = self._node.call_with_retry(
            lambda: fragment.load_region(region | {self.sample_axes[0]: steps})
        )
        if not any(bounds.start for bounds in region.values()):  # only the first panel checks
            self._check_end([stored])
        return self.decode_values(stored)

    def _load_column_chunks(self, rows: range) -> list[Array]:
        """Return the stored values of `rows`: one array, or one for each large chunk."""

        def load_chunks() -> list[Array]:
            if not (self._by_chunk and len(self.shape) == 2 and self.sample_axes == (0,)):
                return [self.load_stored_rows(rows)]
            columns = split_rows(0, self.width, self.chunks[1])
            return [self.array[rows.start : rows.stop, c.start : c.stop] for c in columns]

        chunks = self._node.call_with_retry(load_chunks, rows)
        if len(chunks[0]) != len(rows):  # Zarr silently shortens a slice past the end
            raise InputError(f"{self.name} shrank while it was being read. Run again.")
        return chunks

    def _is_fill(self, chunks: Sequence[Array]) -> Array:
        """Return a mask of the rows that hold only the fill value."""
        is_nan = self._fill != self._fill
        masks = [chunk != chunk if is_nan else chunk == self._fill for chunk in chunks]
        return np.asarray(np.column_stack(masks).all(axis=1))

    def check_written(self, stored: Array) -> None:
        """Apply the rule for absent chunks to the whole array, whose values are `stored`."""
        if not self._is_fill_accepted and (stored == self._fill).any():
            self._node.call_with_retry(lambda: self._open_array().load_region({}))

    def _build_unwritten_error(self, rows: range, evidence: str) -> InputError:
        location = f"{self.name}, rows {rows[0]} to {rows[-1]}"
        return build_unwritten_error(location, evidence, self._fill)

    def _check_end(self, stored: Sequence[Array]) -> None:
        """Reject trailing rows of fill values, unless earlier rows have some, as in sparse data.

        `stored` holds the last rows of the array.
        """
        last_row = [chunk[-1:] for chunk in stored]
        if self._is_fill_accepted or self._is_end_known or not self._is_fill(last_row)[0]:
            return
        end = self.count_written_rows(0)
        if end < self.n_rows and self._find_last_row(0, end, is_fill=True) is None:
            evidence = "they hold only the fill value, unlike any row before them"
            raise self._build_unwritten_error(range(end, self.n_rows), evidence)

    def _find_last_row(self, start: int, stop: int, is_fill: bool) -> int | None:
        """Return the last row in `start:stop` for which "only the fill value" equals `is_fill`."""
        fragment = self._open_array(allow_absent=True)
        step = self.choose_band_rows(Batching(1 + config.TAIL_BATCH_VALUES // self.width))
        while stop > start:
            rows = range(max((stop - 1) // step * step, start), stop)
            matches = np.flatnonzero(self._is_fill(fragment._load_column_chunks(rows)) == is_fill)
            if len(matches):
                return rows[matches[-1]]
            # A preallocated array may end in billions of rows that have no chunks.
            can_skip = stop == self.n_rows and not is_fill and rows.start > start
            stop = rows.start
            if can_skip and (stored := self._list_stored_chunks()):
                stop = min(stop, (max(stored.values())[0] + 1) * self._stored_rows)
        return None

    def _list_stored_chunks(self) -> dict[str, tuple[int, str]]:
        """Return, by key, each stored chunk's or shard's index along the rows and its version."""
        return {
            key: (
                int(match[1].replace(".", "/").split("/")[self.sample_axes[0]]),
                file_version.version,
            )
            for key, file_version in self._node.list_versions().items()
            if (match := _CHUNK_KEY.fullmatch(key))
        }

    def count_written_rows(self, at_least: int) -> int:
        """Return the row count without trailing rows of fill values, but `at_least` rows."""
        last = self._find_last_row(at_least, self.n_rows, is_fill=False)
        return min(at_least, self.n_rows) if last is None else last + 1

    def truncate(self, n_rows: int) -> Self:
        """Return a fragment that ends at `n_rows`, and takes all its rows as written."""
        return self.replace(n_rows=n_rows, _is_end_known=True)

    def hash_chunks(self, stop: int, with_checksum: bool) -> str:
        """Return "complete:last:checksum", by which `has_changed` checks the rows before `stop`.

        The first two fields are digests of the versions of the chunks or shards before `stop`, and
        of those that it splits. An append rewrites the latter, so only the checksum of their values
        tells it from a change. That takes a read of those rows.
        """
        complete, last = self._hash_versions(stop)
        # A saved file holds no hash of a single row.
        has_checksum = with_checksum and stop % self._stored_rows > 1
        return f"{complete}:{last}:{self._hash_last_chunks(stop) if has_checksum else ''}"

    def has_changed(self, stop: int, chunk_digest: str) -> bool:
        """Return whether rows before `stop` were written after `hash_chunks`."""
        # Format version 2 has only the first field.
        expected_complete, expected_last, checksum = f"{chunk_digest}::".split(":")[:3]
        complete, last = self._hash_versions(stop)
        if complete != expected_complete:
            return True
        if last and last == expected_last:
            return False
        if checksum:
            return checksum != self._hash_last_chunks(stop)
        has_grown = self.shape[self.sample_axes[0]] * self.rows_per_step > stop
        return bool(expected_last) and not has_grown

    def _hash_versions(self, stop: int) -> tuple[str, str]:
        """Return digests of the chunks before `stop`, and of those it splits ("" if none)."""
        complete_count, remainder = divmod(stop, self._stored_rows)
        complete, last = [], []
        for key, (index, version) in self._list_stored_chunks().items():
            if index < complete_count:
                complete.append(f"{key} {version}\n".encode())
            elif index == complete_count and remainder:
                last.append(f"{key} {version}\n".encode())
        return hash_chunks(complete), hash_chunks(last) if last else ""

    def _hash_last_chunks(self, stop: int) -> str:
        fragment = self._open_array(allow_absent=True)
        checksum = 0
        batching = Batching(1 + config.TAIL_BATCH_VALUES // self.width)
        for rows in self.iter_bands(stop - stop % self._stored_rows, stop, batching):
            values = self._node.call_with_retry(
                functools.partial(fragment.load_stored_rows, rows), rows
            )
            if values.dtype.kind in "OT":
                text = "".join(f"{value}\0" for value in values.flat)
                checksum = zlib.crc32(text.encode(), checksum)
            else:
                checksum = zlib.crc32(np.ascontiguousarray(values).view(np.uint8).data, checksum)
        return f"{checksum:08x}"


def open_files(name: str, files: Sequence[File], options: ReadOptions) -> list[Dataset]:
    return _open_stores([Node(file.location) for file in files], options)


def open_object(
    name: str, data: zarr.Array | zarr.Group | zarr.abc.store.Store, options: ReadOptions
) -> list[Dataset]:
    return _open_stores([Node.from_object(data) if hasattr(data, "attrs") else Node(data)], options)


def _open_stores(nodes: Sequence[Node], options: ReadOptions) -> list[Dataset]:
    stores = [node.list_arrays() for node in nodes]
    for node, arrays in zip(nodes, stores, strict=True):
        if not arrays:
            remedy = "Name an array in the URL" if node.location.is_http else "Check the path"
            raise InputError(f"{node} is a Zarr group in which no arrays are found. {remedy}.")
        if different := arrays.keys() ^ stores[0].keys():
            raise InputError(
                f"{node} and {nodes[0]} differ in the array {min(different)!r}. "
                "Name the array in the path, as in 'part-*.zarr/x'."
            )
    if not options.sample_dims:
        options.check_apply("Zarr read without sample_dims", "absent_chunks")
        coordinates = _find_coordinates(stores[0])
        return [
            ZarrDataset(
                nodes, [arrays[name] for arrays in stores], name, name in coordinates, options
            )
            for name in sort_labels(stores[0])
        ]
    if len(nodes) > 1:
        raise InputError("With sample_dims=, read one store, or join several with xarray first.")
    return _open_cubes(nodes[0], stores[0], options)


class ZarrDataset(ArrayDataset):
    """The arrays of one name in several stores, concatenated by rows."""

    def __init__(
        self,
        nodes: Sequence[Node],
        arrays: Sequence[zarr.Array],
        name: str,
        is_coordinate: bool,
        options: ReadOptions,
    ) -> None:
        self._fragments, self._coded = [], []
        self._units_by_store = {}
        for node, array in zip(nodes, arrays, strict=True):
            fragment = ZarrFragment(node.get_child(name) if name else node, array, options)
            attrs = _read_attributes(array, is_coordinate)
            coding = [*cf.get_coding_attributes(attrs), *(attrs.keys() & cf.VALID)]
            if (
                coding == ["_FillValue"]
                and array.metadata.zarr_format == 2
                and not array.fill_value
            ):
                fragment = fragment.replace(decode=functools.partial(_reject_zeros, fragment.name))
            elif coding and fragment.dtype.kind in "iuf":
                self._coded.append((fragment.name, coding[0]))
            self._fragments.append(fragment)
            self._units_by_store[fragment.name] = cf.get_units(attrs)
        super().__init__(self._fragments, name)
        if is_coordinate or cf.is_time(arrays[0].attrs):
            field = self.fields[name]._replace(in_globs=False, is_coordinate=is_coordinate)
            self.fields = {name: field}

    def get_units(self, name: str) -> str | None:
        return cf.get_common_units(name or self.name, self._units_by_store)

    def check_columns(self, requests: Sequence[ColumnRequest]) -> None:
        super().check_columns(requests)
        self.get_units(*self.fields)
        for name, attribute in self._coded:
            raise InputError(
                f"{name} is packed or masked by the CF attribute {attribute}, so its stored "
                "numbers are not its values. Read its xarray store with sample_dims=, which "
                "decodes them."
            )
        for fragment in self._fragments:
            size = fragment.compute_band_bytes()
            if size > config.MAX_CHUNK_ROW_BYTES and fragment.width <= fragment.n_rows:
                issue_warning(
                    f"One row of chunks of {fragment.name} takes {format_gigabytes(size)}, so each "
                    "chunk is decoded several times. Chunks with fewer rows would be faster."
                )


def _reject_zeros(name: str, values: Array) -> Array:
    """Reject zeros: in format 2, the default fill value may also be a CF _FillValue of 0."""
    if not values.all():
        raise InputError(
            f"{name} holds zeros, and its fill value of 0 is the CF _FillValue to xarray. "
            "If they are missing values, read its store with sample_dims=; if they are real, set "
            "fill_value to null in its .zarray."
        )
    return values


def _get_dimensions(array: zarr.Array) -> list[str]:
    names = getattr(array.metadata, "dimension_names", None)
    return list(names or array.attrs.get("_ARRAY_DIMENSIONS", ()))


def _find_coordinates(arrays: dict[str, zarr.Array]) -> set[str]:
    """Return the names of the `arrays` that are coordinates or bounds of others."""
    names = set()
    for path, array in arrays.items():
        group = path[: path.rfind("/") + 1]
        declared = f"{array.attrs.get('coordinates', '')} {array.attrs.get('bounds', '')}".split()
        names |= {f"{group}{name}" for name in (*_get_dimensions(array), *declared)}
    return names & arrays.keys()


def _read_attributes(array: zarr.Array, is_coordinate: bool) -> dict[str, Any]:
    """Return the attributes, with _FillValue decoded as xarray stores it in each format."""
    attrs = dict(array.attrs)
    if attrs.pop("_ARRAY_DIMENSIONS", None) and array.metadata.zarr_format == 2:
        is_mask = array.fill_value or (array.fill_value is not None and not is_coordinate)
        attrs |= {"_FillValue": array.fill_value} if is_mask and array.dtype.kind in "iuf" else {}
    elif isinstance(fill := attrs.get("_FillValue"), str) and array.dtype.kind == "f":
        if fill.endswith("="):
            (attrs["_FillValue"],) = struct.unpack("<d", base64.b64decode(fill))
        else:
            attrs["_FillValue"] = float(fill)
    return attrs


def _open_cubes(node: Node, arrays: dict[str, zarr.Array], options: ReadOptions) -> list[Dataset]:
    """Open a store as cubes. xarray gets only the coordinates, and placeholders for the data."""
    xr = import_extra("xarray", "xarray")
    if "" in arrays:
        raise InputError(f"{node} is one array. With sample_dims=, read the store around it.")
    arrays = {name: arrays[name] for name in sorted(arrays) if "/" not in name}
    if not arrays or not all(map(_get_dimensions, arrays.values())):
        raise InputError(f"{node} has no dimension names. Read it without sample_dims=.")
    coordinates = _find_coordinates(arrays)
    check_coordinates(repr(node), {name: arrays[name].shape for name in coordinates})
    attrs = {name: _read_attributes(array, name in coordinates) for name, array in arrays.items()}
    variables = {}
    for name, array in arrays.items():
        if name in coordinates or array.dtype.kind == "S":
            ZarrFragment(node.get_child(name), array, options).check_size()
            values = node.get_child(name).call_with_retry(functools.partial(array.__getitem__, ...))
        else:
            values = np.broadcast_to(np.zeros((), array.dtype), array.shape)
        variables[name] = xr.Variable(_get_dimensions(array), values, dict(attrs[name]))
    try:
        data, decoders = decode_coordinates(
            xr.Dataset(variables), repr(node), options.sample_dims, is_netcdf=False
        )
    except ValueError as error:  # such as arrays that are halfway through an append
        raise InputError(
            f"{node} is not a whole xarray store: {error}. Finish its write."
        ) from None
    cubes = Cubes(data, options, repr(node), decoders)

    def build_fragment(name: str, sample_axes: tuple[int, ...]) -> ZarrFragment:
        # Zarr does not store the chunk of a first time of 0, which its order shows to be real.
        is_ordered = name in coordinates and _is_strictly_monotonic(variables[name].values)
        array_options = options
        if is_ordered:
            array_options = dataclasses.replace(options, absent_chunks="fill")
        is_measurement = name not in coordinates and not cf.is_time(attrs[name])
        return ZarrFragment(
            node.get_child(name),
            arrays[name],
            array_options,
            sample_axes,
            decoders[name],
            is_measurement,
        )

    for name in cubes.cell_coordinates:  # those along the samples are checked as they are read
        build_fragment(name, (0,)).check_written(variables[name].values)
    datasets: list[Dataset] = []
    for name, cube in cubes.arrays.items():
        if cube.shape == arrays[name].shape and set(cubes.dims) <= set(cube.dims):
            fragment: ArrayFragment = build_fragment(name, cube.get_axis_num(cubes.dims))
        else:
            fragment = cubes.build_fragment(name)
        datasets.append(CubeDataset(fragment, cubes, name))
    return datasets


def _is_strictly_monotonic(values: Array) -> bool:
    if values.ndim != 1 or values.dtype.kind not in "iufMm":
        return False
    return bool((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all())
