"""Arrays and sparse matrices with random access to rows, files of them, and cftime dates."""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from streamcca import config
from streamcca.exceptions import InputError, import_extra
from streamcca.kernels.buffers import slice_csr_rows
from streamcca.readers.base import (
    Batch,
    Batching,
    ColumnRequest,
    Field,
    Fragment,
    Kind,
    Locality,
    Panel,
    Raw,
    ReadOptions,
    SupportsPanels,
    check_chunks,
    check_shape,
    create_missing_column_error,
    resolve_sample_axes,
    split_rows,
)
from streamcca.readers.convert import classify_numpy_dtype
from streamcca.readers.discovery import File
from streamcca.readers.files import FileDataset, FileFragment
from streamcca.types import Array

if TYPE_CHECKING:
    import pandas as pd
    from scipy.sparse import sparray

_DATE_COMPONENTS = {
    "year": lambda date: date.year,
    "quarter": lambda date: (date.month + 2) // 3,
    "month": lambda date: date.month,
    "day": lambda date: date.day,
    "dayofyear": lambda date: date.dayofyr,
    "dayofweek": lambda date: date.dayofwk,
    "hour": lambda date: date.hour,
    "minute": lambda date: date.minute,
}


def get_calendar(values: Array) -> str | None:
    """Return the calendar of cftime dates, or None for other values. A date may be None."""
    if values.dtype != object:
        return None
    first = next((value for value in values.flat if value is not None), None)
    return getattr(first, "calendar", None)


def list_date_fields(name: str) -> dict[str, Field]:
    components = {
        f"{name}.{component}": Field(Kind.LABEL, is_coordinate=True)
        for component in _DATE_COMPONENTS
    }
    return {name: Field(Kind.NUMBER)} | components


def convert_dates(dates: Array, request: ColumnRequest) -> Array:
    """Return the requested component of `dates`, or else days (numbers) or ISO text (labels)."""
    is_present = np.not_equal(dates, None)  # type: ignore[call-overload]
    present = dates[is_present]
    column, _, component = request.name.rpartition(".")
    if column and component in _DATE_COMPONENTS:
        values = np.array([_DATE_COMPONENTS[component](date) for date in present])
    elif request.form != "numbers":
        values = np.array([date.isoformat() for date in present], object)
    elif len(present):
        cftime = import_extra("cftime", "netcdf")
        days = cftime.date2num(present, "days since 1970-01-01", present[0].calendar)
        values = np.asarray(days, float)
    else:
        values = np.empty(0)
    if is_present.all():
        return values
    result = np.ma.masked_all(len(dates), values.dtype)
    result[is_present] = values
    return result


Stored = Any  # an array of any library, with a shape, a dtype and slices
Decode = Callable[[Array], Array]  # from stored numbers to values


class ChunkedFragment(Fragment):
    """A fragment with random access to its rows, which are stored in chunks of `chunk_rows`."""

    n_rows: int
    chunk_rows = 1

    def find_split_offset(self, row: int) -> int:
        return min(row + -row % self.chunk_rows, self.n_rows)


class ColumnFragment(ChunkedFragment):
    """One array, sparse matrix or column, which is read in bands of rows."""

    locality = Locality.MEMORY
    width = 1

    @abc.abstractmethod
    def load_rows(self, rows: range) -> Raw: ...

    def choose_band_rows(self, batching: Batching) -> int:
        return max(1, batching.rows // self.chunk_rows) * self.chunk_rows

    def iter_bands(self, start: int, stop: int, batching: Batching) -> Iterator[range]:
        return split_rows(start, stop, self.choose_band_rows(batching))

    def read_batches(
        self, requests: Sequence[ColumnRequest], start: int, stop: int | None, batching: Batching
    ) -> Iterator[Batch]:
        for rows in self.iter_bands(start, self.n_rows if stop is None else stop, batching):
            values = self.load_rows(rows)
            yield Batch([convert_cftime(values, request) for request in requests], self.name, rows)


class ArrayFragment(ColumnFragment):
    """A dense array whose `sample_axes` become rows, and whose other axes become features."""

    shards: Sequence[int] | None = None

    def __init__(
        self,
        array: Stored,
        name: str,
        sample_axes: tuple[int, ...] = (0,),
        chunks: Sequence[int] | None = None,
        decode: Decode | None = None,
    ) -> None:
        if not array.shape:
            raise InputError(f"{name} is a single value. Pass an array with a row per sample.")
        self.name, self.array, self.decode = name, array, decode
        self.shape: tuple[int, ...] = tuple(array.shape)
        self.dtype = np.dtype(array.dtype)
        self.chunks = tuple(chunks or (1,) * len(self.shape))
        self.sample_axes = sample_axes
        self.feature_axes = [axis for axis in range(len(self.shape)) if axis not in sample_axes]
        self.width = math.prod(self.shape[axis] for axis in self.feature_axes)
        self.rows_per_step = math.prod(self.shape[axis] for axis in sample_axes[1:])
        self.n_rows = self.shape[sample_axes[0]] * self.rows_per_step
        self.chunk_rows = max(self.chunks[sample_axes[0]] * self.rows_per_step, 1)

    def check_size(self) -> None:
        check_shape(self.name, self.n_rows, self.width)
        check_chunks(self.name, self.chunks, self.dtype.itemsize, self.shards)

    def compute_band_bytes(self) -> int:
        """Return the size of one row of chunks."""
        return min(self.chunk_rows, self.n_rows) * self.width * self.dtype.itemsize

    def count_decodes(self) -> int:
        return max(1, -(-self.compute_band_bytes() // config.MAX_CHUNK_ROW_BYTES))

    def choose_band_rows(self, batching: Batching) -> int:
        if self.count_decodes() > 1:
            return max(1, min(self.chunk_rows, self.n_rows) // self.count_decodes())
        return super().choose_band_rows(batching)

    def decode_values(self, values: Array) -> Array:
        return self.decode(values) if self.decode else values

    def load_rows(self, rows: range) -> Raw:
        return self.decode_values(self.load_stored_rows(rows))

    def load_stored_rows(self, rows: range) -> Array:
        """Return `rows` as stored, without decoding."""
        first, offset = divmod(rows.start, self.rows_per_step)
        last = -(-rows.stop // self.rows_per_step)
        values = self.load_region({self.sample_axes[0]: slice(first, last)})
        return values[offset : offset + len(rows)]

    def load_region(self, region: dict[int, slice]) -> Array:
        """Return `region`, a slice by axis, with shape (rows,) or (rows, features)."""
        values = self.array[tuple(region.get(axis, slice(None)) for axis in range(len(self.shape)))]
        values = values if isinstance(values, np.ma.MaskedArray) else np.asarray(values)
        values = values.transpose(*self.sample_axes, *self.feature_axes)
        n_rows = math.prod(values.shape[: len(self.sample_axes)])
        return values.reshape((n_rows, -1) if self.feature_axes else n_rows)

    def load_panel(self, region: dict[int, slice]) -> Array:
        return self.decode_values(self.load_region(region))

    def split_panels(self, column_count: int) -> list[Panel] | None:
        """Split into panels of whole chunks; return None if one column of chunks is too large."""
        sizes = {axis: min(self.chunks[axis], self.shape[axis]) for axis in self.feature_axes}
        if 8 * self.n_rows * math.prod(sizes.values()) > config.MAX_PANEL_BYTES or not sizes:
            return None
        for axis in reversed(self.feature_axes):
            factor = max(1, column_count // math.prod(sizes.values()))
            sizes[axis] = min(sizes[axis] * factor, self.shape[axis])
        cells = np.arange(self.width).reshape([self.shape[axis] for axis in sizes])
        splits = [
            [slice(start, start + size) for start in range(0, self.shape[axis], size)]
            for axis, size in sizes.items()
        ]
        return [
            Panel(
                cells[region].ravel(),
                functools.partial(self.load_panel, dict(zip(sizes, region, strict=True))),
            )
            for region in itertools.product(*splits)
        ]


def convert_cftime(values: Raw, request: ColumnRequest) -> Raw:
    """Convert a vector of cftime dates as `request` specifies. Return other `values` unchanged."""
    if not (isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype == object):
        return values
    is_dates = get_calendar(values) or all(value is None for value in values)
    return convert_dates(values, request) if is_dates else values


class CsrFragment(ColumnFragment):
    """A sparse matrix, whose bands hold a bounded number of stored values."""

    @abc.abstractmethod
    def load_indptr(self, rows: range) -> Array:
        """Return the CSR row offsets of `rows`, and the end of the last."""

    def iter_bands(self, start: int, stop: int, batching: Batching) -> Iterator[range]:
        while start < stop:
            indptr = self.load_indptr(range(start, min(start + config.MAX_SPARSE_BATCH_ROWS, stop)))
            limit = int(indptr[0]) + config.MAX_SPARSE_BATCH_VALUES
            end = start + max(int(np.searchsorted(indptr, limit, side="right")) - 1, 1)
            yield range(start, end)
            start = end


class SparseFragment(CsrFragment):
    """A SciPy sparse matrix."""

    def __init__(self, matrix: sparray, name: str) -> None:
        check_shape(name, matrix.shape[0], math.prod(matrix.shape[1:]))
        self._matrix = (matrix.reshape(-1, 1) if matrix.ndim == 1 else matrix).tocsr()
        self.name, self.shape, self.dtype = name, self._matrix.shape, matrix.dtype
        self.n_rows, self.width = self.shape
        self.feature_axes = [1]
        self.density = self._matrix.nnz / max(self.n_rows * self.width, 1)

    def load_indptr(self, rows: range) -> Array:
        return self._matrix.indptr[rows.start : rows.stop + 1]

    def load_rows(self, rows: range) -> Raw:
        band = slice_csr_rows(self._matrix, rows.start, rows.stop)
        band.data.flags.writeable = band.indices.flags.writeable = False  # views of user data
        return band

    def split_panels(self, column_count: int) -> list[Panel]:
        by_column = self._matrix.tocsc()
        splits = np.array_split(np.arange(self.width), -(-self.width // column_count))
        return [
            Panel(columns, functools.partial(_load_dense_columns, by_column, columns))
            for columns in splits
        ]


def _load_dense_columns(matrix: sparray, columns: Array) -> Array:
    return matrix[:, columns[0] : columns[-1] + 1].toarray()


class ArrayDataset(SupportsPanels):
    """Arrays concatenated by rows, as a dataset of one field."""

    def __init__(
        self,
        fragments: Sequence[ArrayFragment | SparseFragment],
        field: str = "",
        units: str | None = None,
        index: pd.Index | None = None,
    ) -> None:
        self._first = first = fragments[0]
        self.name, self._units, self._index = first.name, units, index
        self.fragments = self._stored = fragments
        self.fields = {field: classify_numpy_dtype(first.dtype, 1 + len(first.feature_axes))}
        if not fragments[0].width:
            raise InputError(f"{self.name} has no columns: its shape is {fragments[0].shape}.")

    def get_width(self, name: str) -> int | None:
        # Checked only now, since a store may hold arrays that are not used.
        ArrayDataset.check_columns(self, ())
        return self._first.width if self._first.feature_axes else None

    def get_units(self, name: str) -> str | None:
        return self._units

    def check_columns(self, requests: Sequence[ColumnRequest]) -> None:
        for fragment in self._stored:
            if isinstance(fragment, ArrayFragment):
                fragment.check_size()

    def get_row_labels(self) -> pd.Index | None:
        return self._index

    def split_panels(self, column_count: int) -> list[Panel] | None:
        return self._first.split_panels(column_count) if len(self.fragments) == 1 else None


def is_fill_accepted(
    fill_value: object, dtype: np.dtype[Any], decode: Decode | None, options: ReadOptions
) -> bool:
    """Return whether an absent chunk may be read as `fill_value`."""
    if options.absent_chunks == "fill":
        return True
    if dtype.names:
        return False
    values = np.array([fill_value], dtype)
    if decode:
        values = decode(values)
    if np.ma.is_masked(values) or values[0] is None or values[0] != values[0]:
        return True
    return any(values[0] == sentinel for sentinel in options.na_values)


def build_unwritten_error(location: str, evidence: str, fill_value: object) -> InputError:
    return InputError(
        f"{location}: {evidence}, so some values may never have been written. Finish the write "
        f"or, if they really are all {str(fill_value) or 'empty'}, use "
        "read(..., absent_chunks='fill')."
    )


class ArrayFileFragment(FileFragment, ChunkedFragment):
    """A file of named arrays that have the same rows."""

    fields: Mapping[str, Field]
    widths: Mapping[str, int | None]  # by field; None or absent for a scalar field

    @abc.abstractmethod
    def open_arrays(self) -> contextlib.AbstractContextManager[Callable[[str], ColumnFragment]]:
        """Open the file, and yield a function that opens a field by name."""

    def check_field(self, name: str) -> None:
        if name not in self.fields:
            raise create_missing_column_error(name, self.name)

    def read_batches(
        self, requests: Sequence[ColumnRequest], start: int, stop: int | None, batching: Batching
    ) -> Iterator[Batch]:
        with self.check_version_on_exit(), self.open_arrays() as open_field:
            columns = [open_field(request.name) for request in requests]
            widest = max(columns, key=lambda column: column.width)
            for rows in widest.iter_bands(start, self.n_rows if stop is None else stop, batching):
                values = [column.load_rows(rows) for column in columns]
                yield Batch(list(map(convert_cftime, values, requests)), self.name, rows, self.seed)


class ArrayFileDataset(FileDataset):
    """Files of named arrays. Each field is described by the first file that has it."""

    @functools.cached_property
    def fields(self) -> dict[str, Field]:  # type: ignore[override]
        fields: dict[str, Field] = {}
        for fragment in self.fragments:
            fields |= {name: field for name, field in fragment.fields.items() if name not in fields}
        return fields

    def get_width(self, name: str) -> int | None:
        return next(
            fragment.widths.get(name) for fragment in self.fragments if name in fragment.fields
        )

    def check_columns(self, requests: Sequence[ColumnRequest]) -> None:
        for fragment, request in itertools.product(self.fragments, requests):
            fragment.check_field(request.name)


class _MappedArray:
    """A .npy file that is mapped again for each slice, so that no pages stay resident."""

    def __init__(self, path: str) -> None:
        self._map = functools.partial(np.load, path, "r", allow_pickle=False)
        array = self._map()
        self.shape, self.dtype = array.shape, array.dtype

    def __getitem__(self, region: tuple[slice, ...]) -> Array:
        return self._map()[region]


class NpyFragment(ArrayFileFragment):
    def __init__(self, file: File, sample_dims: Sequence[int]) -> None:
        super().__init__(file)
        if not file.location.is_local:
            raise InputError(f"{file.name}: .npy files must be local. Copy it, or use Zarr.")
        array = _MappedArray(file.location.url)
        axes = resolve_sample_axes(sample_dims, array.shape, self.name)
        self._fragment = fragment = ArrayFragment(array, self.name, axes)
        self.n_rows = fragment.n_rows
        self.fields = {"": classify_numpy_dtype(fragment.dtype, 1 + len(fragment.feature_axes))}
        self.widths = {"": fragment.width} if fragment.feature_axes else {}

    def open_arrays(self) -> contextlib.AbstractContextManager[Callable[[str], ColumnFragment]]:
        return contextlib.nullcontext(lambda name: self._fragment)


class NpyDataset(ArrayFileDataset):
    def open_fragment(self, file: File) -> NpyFragment:
        return NpyFragment(file, self.options.sample_dims)
