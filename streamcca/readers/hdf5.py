"""HDF5 files and datasets, and the check for unwritten chunks that NetCDF and AnnData share."""

from __future__ import annotations

import abc
import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO, Self

from streamcca.exceptions import InputError, import_extra
from streamcca.moments.manifest import ManifestEntry
from streamcca.readers import cf
from streamcca.readers.arrays import (
    ArrayDataset,
    ArrayFileDataset,
    ArrayFileFragment,
    ArrayFragment,
    ColumnFragment,
    Decode,
    build_unwritten_error,
    is_fill_accepted,
)
from streamcca.readers.base import (
    ColumnRequest,
    Dataset,
    Field,
    ReadOptions,
    check_shape,
)
from streamcca.readers.convert import classify_numpy_dtype
from streamcca.readers.discovery import File
from streamcca.readers.files import map_fragments, translate_read_errors
from streamcca.readers.memory import open_in_memory

if TYPE_CHECKING:
    import h5py


class CfFragment(ArrayFileFragment):
    """An HDF5 or NetCDF file, whose arrays have CF attributes."""

    units: Mapping[str, str | None]  # by field

    @abc.abstractmethod
    def check_written(self, names: Sequence[str]) -> None:
        """Apply the rule for absent chunks to these fields."""


class CfDataset(ArrayFileDataset):
    """Files with CF attributes, which must agree in the units of each field that is used."""

    _ingested_fragments: Sequence[Any] = ()  # in an update, the last file of earlier updates

    def get_units(self, name: str) -> str | None:
        fragments = [*self._ingested_fragments, *self.fragments]
        units_by_file = {fragment.name: fragment.units.get(name) for fragment in fragments}
        return cf.get_common_units(name, units_by_file)

    def with_ingested_files(self, ingested: Sequence[tuple[File, ManifestEntry]]) -> Self:
        last_file, _ = ingested[-1]
        return self.replace(
            fragments=self.fragments, _ingested_fragments=[self.open_file(last_file)]
        )

    def select_columns(self, requests: Sequence[ColumnRequest], globs: Sequence[str]) -> Self:
        self.check_columns(requests)
        names = [request.name for request in requests]
        for name in names:
            self.get_units(name)

        def check_written(fragment: CfFragment) -> None:
            with translate_read_errors(fragment.file):
                fragment.check_written(names)

        map_fragments(check_written, self.fragments)
        return self


@contextlib.contextmanager
def open_handle(file: File) -> Iterator[str | BinaryIO]:
    """Yield a local path, since HDF5 follows external links only from one, or a remote file."""
    try:
        location = file.location
        yield location.url if location.is_local else location.open_buffered(file.file_version.size)
    except BlockingIOError:
        raise ValueError("its writer has locked it") from None


@contextlib.contextmanager
def open_hdf5(file: File, extra: str = "netcdf") -> Iterator[Any]:
    with open_handle(file) as handle, import_extra("h5py", extra).File(handle, "r") as root:
        yield root


# The first and the last index along each axis.
_Bounds = tuple[Sequence[int], Sequence[int]]
# A description of absent values, and the fill value that they are read as.
_Absent = tuple[str, object]


def check_written(
    dataset: h5py.Dataset,
    name: str,
    decode: Decode | None,
    options: ReadOptions,
    shape: Sequence[int] | None = None,
) -> None:
    """Raise InputError if `dataset` has absent values that would be read as data.

    `shape` is that of a NetCDF variable, which exceeds the dataset's if records are unwritten.
    """

    def is_accepted(fill_value: object) -> bool:
        return is_fill_accepted(fill_value, dataset.dtype, decode, options)

    bounds = [0] * dataset.ndim, [size - 1 for size in shape or dataset.shape]
    if all(shape or dataset.shape):
        for evidence, fill_value in _find_absent(dataset, bounds, is_accepted):
            if not is_accepted(fill_value):
                raise build_unwritten_error(name, evidence, fill_value)


def _find_absent(
    dataset: h5py.Dataset, bounds: _Bounds, is_accepted: Callable[[object], bool]
) -> Iterator[_Absent]:
    fill_value = dataset.fillvalue
    if any(last >= size for last, size in zip(bounds[1], dataset.shape, strict=False)):
        yield f"only the shape {dataset.shape} was written", fill_value
    if dataset.is_virtual:
        yield from _find_absent_sources(dataset, is_accepted)
    elif is_accepted(fill_value):  # counting the chunks reads their whole index
        return
    elif dataset.chunks:
        stored_count, chunk_count = _count_chunks(dataset, bounds)
        if stored_count < chunk_count:
            yield f"only {stored_count:,} of the {chunk_count:,} chunks are stored", fill_value
    elif not dataset.external and not dataset.id.get_storage_size():
        yield "no storage is allocated", fill_value


def _count_chunks(dataset: h5py.Dataset, bounds: _Bounds) -> tuple[int, int]:
    """Return the number of stored chunks within `bounds`, and of all chunks there."""
    grid = [
        range(first - first % size, last + 1, size)
        for first, last, size in zip(*bounds, dataset.chunks, strict=True)
    ]
    chunk_count = math.prod(map(len, grid))
    sizes = zip(dataset.shape, dataset.chunks, strict=True)
    if chunk_count == math.prod(-(-size // chunk_size) for size, chunk_size in sizes):
        return dataset.id.get_num_chunks(), chunk_count
    offsets: list[tuple[int, ...]] = []
    dataset.id.chunk_iter(lambda chunk: offsets.append(chunk.chunk_offset))
    return sum(all(map(range.__contains__, grid, offset)) for offset in offsets), chunk_count


def _find_absent_sources(
    dataset: h5py.Dataset, is_accepted: Callable[[object], bool]
) -> Iterator[_Absent]:
    h5py = import_extra("h5py", "netcdf")
    fill_value = dataset.fillvalue
    mapped = h5py.h5s.create_simple(dataset.shape)
    mapped.select_none()
    for selection, file_name, dataset_name, source_selection in dataset.virtual_sources():
        label = f"the virtual source {dataset_name!r} in {file_name!r}"
        if file_name != "." and dataset.file.driver == "fileobj":
            raise InputError(f"HDF5 cannot open {label} from a URL. Download both files.")
        for start, stride, count, block in _list_hyperslabs(selection, dataset.shape):
            if h5py.h5s.UNLIMITED in (*count, *block):
                yield f"{label} has an unlimited extent, which cannot be checked", fill_value
            else:
                mapped.select_hyperslab(start, count, stride, block, h5py.h5s.SELECT_OR)
        path = _resolve_source_path(dataset, file_name.replace("%%", "%"))
        if path is None:
            yield f"{label} does not exist", fill_value
            continue
        with contextlib.nullcontext(dataset.file) if path == "." else h5py.File(path, "r") as file:
            source = file.get(dataset_name.replace("%%", "%"))
            if not isinstance(source, h5py.Dataset):
                yield f"{label} does not exist", fill_value
                continue
            bounds = _get_bounds(source_selection, source.shape)
            for evidence, source_fill_value in _find_absent(source, bounds, is_accepted):
                yield f"in {label}, {evidence}", source_fill_value
    if (unmapped_count := dataset.size - mapped.get_select_npoints()) > 0:
        yield f"{unmapped_count:,} values have no virtual source", fill_value


def _list_hyperslabs(selection: Any, shape: Sequence[int]) -> list[Sequence[tuple[int, ...]]]:
    """Return the start, stride, count and block of each regular part of an HDF5 selection."""
    ones = (1,) * len(shape)
    if selection.get_select_type() != import_extra("h5py", "netcdf").h5s.SEL_HYPERSLABS:
        return [((0,) * len(shape), ones, ones, tuple(shape))]
    if selection.is_regular_hyperslab():
        return [selection.get_regular_hyperslab()]
    blocks = selection.get_select_hyper_blocklist()
    return [(tuple(first), ones, ones, tuple(last - first + 1)) for first, last in blocks]


def _get_bounds(selection: Any, shape: Sequence[int]) -> _Bounds:
    h5s = import_extra("h5py", "netcdf").h5s
    _, _, count, block = _list_hyperslabs(selection, shape)[0]
    if selection.get_select_type() == h5s.SEL_ALL or h5s.UNLIMITED in (*count, *block):
        return [0] * len(shape), [size - 1 for size in shape]
    first, last = selection.get_select_bounds()
    return first, last


def _resolve_source_path(dataset: h5py.Dataset, file_name: str) -> str | None:
    """Search for the file of a virtual source in the order of H5Pset_virtual."""
    if file_name == ".":
        return file_name
    candidates = []
    if os.path.isabs(file_name):
        candidates.append(file_name)
        file_name = os.path.basename(file_name)
    directory = os.path.dirname(dataset.file.filename)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep)
    prefixes.append(os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix()))
    prefixes = [prefix.replace("${ORIGIN}", directory) for prefix in prefixes if prefix]
    prefixes += [directory, "", os.path.dirname(os.path.realpath(dataset.file.filename))]
    candidates += [os.path.join(prefix, file_name) for prefix in prefixes]
    return next(filter(os.path.isfile, candidates), None)


def open_object(name: str, stored: h5py.Dataset, options: ReadOptions) -> Dataset:
    if not hasattr(stored, "chunks"):
        raise InputError(f"{name} is an HDF5 group. Pass one of its datasets, or the file's path.")
    fragment = _build_fragment(stored, name)
    check_written(stored, name, fragment.decode, options)
    if stored.dtype.names:
        return open_in_memory(stored, name)
    return ArrayDataset([fragment], units=cf.get_units(stored.attrs))


def _build_fragment(stored: h5py.Dataset, name: str) -> ArrayFragment:
    is_netcdf = "_NCProperties" in stored.file.attrs
    decode = cf.build_decoder(name, stored.dtype, dict(stored.attrs), is_netcdf)
    fragment = ArrayFragment(stored, name, chunks=stored.chunks, decode=decode)
    fragment.check_size()
    return fragment


class Hdf5Fragment(CfFragment):
    """An HDF5 file, whose row count is that of its largest array. Other arrays may be shorter."""

    def __init__(self, file: File, options: ReadOptions) -> None:
        super().__init__(file)
        self._options = options
        with open_hdf5(file) as root:
            paths: list[str] = []
            root.visit(paths.append)
            arrays = {path: root[path] for path in paths if getattr(root[path], "shape", None)}
            if not arrays:
                raise InputError(f"{file.name} holds no arrays. Check the path.")
            if any(p.endswith("/indptr") or "pandas_type" in root[p].attrs for p in paths):
                raise InputError(
                    f"{file.name} holds a sparse matrix or a data frame in several arrays. Open it "
                    "with the library that wrote it or, if it is AnnData, name it *.h5ad."
                )
            largest = max(arrays.values(), key=lambda array: math.prod(array.shape))
            if "DIMENSION_LIST" in largest.attrs:
                raise _create_sample_dims_error(file)
            self.n_rows, self.chunk_rows = largest.shape[0], (largest.chunks or (1,))[0]
            self._lengths = {name: len(array) for name, array in arrays.items()}
            self.widths = {n: math.prod(a.shape[1:]) for n, a in arrays.items() if a.ndim > 1}
            self.fields = {name: self._classify_field(array) for name, array in arrays.items()}
            self.units = {name: cf.get_units(array.attrs) for name, array in arrays.items()}

    def _classify_field(self, array: h5py.Dataset) -> Field:
        field = classify_numpy_dtype(array.dtype, array.ndim)
        is_feature = len(array) == self.n_rows and not cf.is_time(array.attrs)
        return field if is_feature else field._replace(in_globs=False)

    def check_field(self, name: str) -> None:
        super().check_field(name)
        row_count = self._lengths[name]
        check_shape(f"{self.name} {name}", row_count, self.widths.get(name) or 1)
        if row_count != self.n_rows:
            raise InputError(
                f"{name!r} of {self.name} has {row_count:,} rows, and the largest array there "
                f"{self.n_rows:,}. Pass h5py.File(path)[{name!r}] instead."
            )

    @contextlib.contextmanager
    def open_arrays(self) -> Iterator[Callable[[str], ColumnFragment]]:
        with open_hdf5(self.file) as root:
            yield lambda name: _build_fragment(root[name], f"{self.name} {name}")

    def check_written(self, names: Sequence[str]) -> None:
        with open_hdf5(self.file) as root:
            for name in names:
                fragment = _build_fragment(root[name], f"{self.name} {name}")
                check_written(root[name], fragment.name, fragment.decode, self._options)


def _create_sample_dims_error(file: File) -> InputError:
    return InputError(
        f"{file.name} is NetCDF. Say which of its dimensions are the samples, as in "
        "read(..., sample_dims='time') (--sample-dims time)."
    )


class Hdf5Dataset(CfDataset):
    def open_fragment(self, file: File) -> Hdf5Fragment:
        if file.location.read_bytes(3) == b"CDF":
            raise _create_sample_dims_error(file)
        return Hdf5Fragment(file, self.options)
