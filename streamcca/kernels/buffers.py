"""Column buffers in host memory: select, search and center them, in per-thread scratch arrays.

A block's columns are a sequence of *buffers* with equal row counts: arrays of shape (n,) or (n, k)
of any numeric dtype, ArrowColumns, or SciPy CSR matrices.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from streamcca import config
from streamcca.types import Array

ColumnBuffer: TypeAlias = Any  # since SciPy's matrices are untyped
ColumnBuffers: TypeAlias = Sequence[ColumnBuffer]

NO_ROWS = np.empty(0, np.intp)
_MAX_EXACT_INTEGER = 2.0**52
_CACHE_LINE_BYTES = 64
_scratch = threading.local()
_DTYPES: dict[str, np.dtype[Any]] = {"double": np.dtype("f8"), "float": np.dtype("f4")}


class ArrowColumns:
    """A RecordBatch of only float64 or only float32 columns, as an (n, k) array with NaN for null.

    The batch is never written to: Arrow may use one buffer for several columns, or as a bitmap.
    """

    ndim = 2

    def __init__(self, batch: Any) -> None:
        self.batch = batch
        self.shape: tuple[int, int] = batch.shape
        runs = find_column_runs(batch.schema)
        if len(runs) != 1 or runs[0].dtype is None:
            raise TypeError(
                f"The columns must be all float64 or all float32; got {batch.schema.types}."
            )
        self.dtype = runs[0].dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """Copy the columns to a column-major array."""
        if not len(self):
            return np.empty(self.shape, dtype or self.dtype)
        values = self.batch.to_tensor(null_to_nan=True, row_major=False).to_numpy()
        return values if dtype is None else values.astype(dtype, copy=False)

    def __getitem__(self, key: Any) -> Any:
        """Select rows, or (rows, columns), each by a slice or an array of indices."""
        rows, columns = key if isinstance(key, tuple) else (key, None)
        batch = self.batch
        if columns is not None:
            batch = batch.select(np.arange(self.shape[1])[columns].tolist())
            if not batch.num_columns:
                return np.empty((len(self), 0), self.dtype)[rows]
        if isinstance(rows, slice) and rows.step in (None, 1):
            start, stop, _ = rows.indices(len(self))
            return type(self)(batch.slice(start, max(stop - start, 0)))
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(len(self)))
        elif rows.dtype == bool:
            rows = np.flatnonzero(rows)
        selection = self if columns is None else type(self)(batch)
        return selection.gather_rows(np.ascontiguousarray(rows, np.int64))

    def gather_rows(self, indices: Array) -> Array:
        """Copy the rows at `indices` to a column-major array."""
        if 4 * len(indices) > len(self):  # Arrow's own `take` is slower than a copy and NumPy's
            return np.asarray(self).T.take(indices, axis=1).T
        return np.asarray(ArrowColumns(self.batch.take(as_arrow(indices))))

    def mark_incomplete(self, mask: Array) -> None:
        """Set `mask` for the rows that are not finite."""
        mask |= ~np.isfinite(self).all(axis=1)

    def get_null_mask(self) -> Array | None:
        """Return a mask of the rows with nulls, if that is known without reading the values."""
        return None


def as_arrow(values: Array) -> Any:
    """Wrap numeric `values` as `pa.array` does, but without importing pandas, which takes 0.3 s."""
    import pyarrow as pa

    arrow_buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), arrow_buffers)


class ColumnRun(NamedTuple):
    columns: range
    dtype: np.dtype[Any] | None  # None unless they are float64 or float32


# A list, since schemas are quick to compare but slow to hash.
_recent_runs: list[tuple[Any, list[ColumnRun]]] = []


def find_column_runs(schema: Any) -> list[ColumnRun]:
    """Split `schema` into runs of adjacent columns of one type."""
    for known_schema, runs in _recent_runs[:]:
        if known_schema.equals(schema):
            return runs
    runs, stop = [], 0
    for name, group in itertools.groupby(map(str, schema.types)):
        start, stop = stop, stop + len(list(group))
        runs.append(ColumnRun(range(start, stop), _DTYPES.get(name)))
    _recent_runs[:] = [(schema, runs), *_recent_runs[:31]]
    return runs


def count_columns(buffer: ColumnBuffer) -> int:
    return 1 if buffer.ndim == 1 else int(buffer.shape[1])


def is_sparse(buffers: ColumnBuffers) -> bool:
    return not all(isinstance(buffer, (np.ndarray, ArrowColumns)) for buffer in buffers)


def iter_column_spans(buffers: ColumnBuffers) -> Iterator[tuple[slice, ColumnBuffer]]:
    """Yield each of `buffers` with the slice of the block's columns that it holds."""
    stop = 0
    for buffer in buffers:
        start, stop = stop, stop + count_columns(buffer)
        yield slice(start, stop), buffer


def to_dense(buffers: ColumnBuffers) -> Array:
    """Copy `buffers` to one float64 matrix."""
    arrays = [each.toarray() if is_sparse([each]) else np.asarray(each) for each in buffers]
    arrays = [array[:, None] if array.ndim == 1 else array for array in arrays]
    return np.concatenate(arrays, axis=1, dtype=float)


def find_null_rows(buffers: ColumnBuffers) -> Array:
    """Return the indices of the rows that are known to hold nulls without reading any value."""
    results = (buffer.get_null_mask() for buffer in buffers if isinstance(buffer, ArrowColumns))
    masks = [mask for mask in results if mask is not None]
    return np.flatnonzero(functools.reduce(np.logical_or, masks)) if masks else NO_ROWS


def find_incomplete_rows(buffers: ColumnBuffers) -> Array:
    """Return the sorted indices of the rows that hold NaN or infinity."""
    incomplete = np.zeros(buffers[0].shape[0] if buffers else 0, bool)
    for buffer in buffers:
        if isinstance(buffer, ArrowColumns):
            buffer.mark_incomplete(incomplete)
        elif buffer.dtype.kind == "f":
            incomplete[find_entries(buffer, lambda values: ~np.isfinite(values))[0]] = True
    return np.flatnonzero(incomplete)


def find_entries(buffer: ColumnBuffer, predicate: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Return the row and column indices of the stored values that satisfy `predicate`."""
    if is_sparse([buffer]):
        entries = np.flatnonzero(predicate(buffer.data))
        return np.searchsorted(buffer.indptr, entries, side="right") - 1, buffer.indices[entries]
    mask = predicate(buffer)
    # Searching in memory order is several times faster than `np.nonzero` on a matrix.
    if mask.flags.f_contiguous:
        return np.divmod(np.flatnonzero(mask.T), len(mask))[::-1]
    return np.divmod(np.flatnonzero(mask), count_columns(buffer))


def to_matrices(buffers: ColumnBuffers) -> list[ColumnBuffer]:
    """Return `buffers` as CSR matrices and two-dimensional arrays, stacking adjacent vectors."""
    result: list[ColumnBuffer] = []
    for (ndim, _), run in itertools.groupby(buffers, attrgetter("ndim", "dtype")):
        if ndim == 1:
            result.append(np.stack(list(run)).T)
        else:
            result += [buffer if is_sparse([buffer]) else np.asarray(buffer) for buffer in run]
    return result


def take_rows(buffers: ColumnBuffers, rows: Array) -> list[ColumnBuffer]:
    """Copy the rows at the indices `rows`, as `to_matrices` returns them."""
    taken = []
    for buffer in buffers:
        # `take` is the fastest gather, but first copies an array that is not contiguous.
        is_contiguous = isinstance(buffer, np.ndarray) and buffer.flags.c_contiguous
        taken.append(buffer.take(rows, axis=0) if is_contiguous else buffer[rows])
    return to_matrices(taken)


def take_columns(buffers: ColumnBuffers, is_selected: Array) -> list[ColumnBuffer]:
    """Return the columns in the mask `is_selected`, as dense buffers of their own dtypes."""
    taken = []
    for span, buffer in iter_column_spans(buffers):
        mask = is_selected[span]
        if mask.any():
            selected = buffer if mask.all() else buffer[:, np.flatnonzero(mask)]
            taken.append(selected.toarray() if is_sparse([selected]) else selected)
    return taken


def find_dense_columns(buffers: ColumnBuffers, weights: Array | None) -> Array:
    """Mask the columns of dense `buffers`, and the sparse ones that are stored in many rows."""
    is_dense = np.ones(sum(map(count_columns, buffers)), bool)
    total_weight = buffers[0].shape[0] if weights is None else weights.sum()
    for span, buffer in iter_column_spans(buffers):
        if is_sparse([buffer]):
            entry_weights = None if weights is None else np.repeat(weights, np.diff(buffer.indptr))
            stored_weights = np.bincount(buffer.indices, entry_weights, minlength=buffer.shape[1])
            is_dense[span] = stored_weights > config.MAX_SPARSE_DENSITY * total_weight
    return is_dense


def create_csr(values: Array, indices: Array, indptr: Array, width: int) -> ColumnBuffer:
    """Return a CSR matrix that shares these arrays. SciPy's constructor would copy a view."""
    import scipy.sparse

    matrix = scipy.sparse.csr_array((len(indptr) - 1, width), dtype=values.dtype)
    matrix.data, matrix.indices, matrix.indptr = values, indices, indptr
    return matrix


def slice_csr_rows(matrix: ColumnBuffer, start: int, stop: int) -> ColumnBuffer:
    """Return rows `start` to `stop` of a CSR matrix, without a copy of their entries."""
    indptr = matrix.indptr[start : stop + 1]
    entries = slice(indptr[0], indptr[-1])
    values, indices = matrix.data[entries], matrix.indices[entries]
    return create_csr(values, indices, indptr - indptr[0], matrix.shape[1])


def choose_tile_order(buffers: ColumnBuffers) -> Literal["C", "F"]:
    """Return the memory order of the tile that `buffers` fill fastest."""
    votes = 0
    for buffer in buffers:
        width = count_columns(buffer)
        votes += width if width < 24 or is_column_major(buffer) else -width
    return "F" if votes > 0 else "C"


def is_column_major(buffer: ColumnBuffer) -> bool:
    if buffer.ndim == 1 or isinstance(buffer, ArrowColumns):
        return True
    return bool(buffer.strides[0] < buffer.strides[1])


def split_rows(
    buffers: ColumnBuffers, width: int, itemsize: int, for_products: bool = True
) -> Iterator[tuple[slice, ColumnBuffers]]:
    """Yield ranges of rows that each make one tile, with their part of `buffers`.

    A tile should stay in the cache, yet be long enough to amortize one call per buffer and, with
    `for_products`, the addition of its `width` × `width` product.
    """
    row_count, row_bytes = buffers[0].shape[0], width * itemsize
    target_rows = max(
        config.TILE_BYTES // row_bytes,
        8 * width if for_products else 16,
        min(1024 * len(buffers), 16384),
    )
    if for_products and itemsize == 4:  # float32 sums accumulate rounding errors
        target_rows = min(target_rows, max(2048, 8 * width))
    memory_rows = max(config.MAX_TILE_BYTES // row_bytes, min(4096, 2**24 // width), 1)
    max_rows = min(target_rows, memory_rows)
    if row_count <= max_rows:
        yield slice(0, row_count), buffers
        return
    step = math.ceil(row_count / math.ceil(row_count / max_rows))
    if step > 512:
        step += (16 - step) % 32  # so that the columns start in different cache sets
    for start in range(0, row_count, step):
        rows = slice(start, start + step)
        yield rows, [buffer[rows] for buffer in buffers]


def get_scratch_array(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return an aligned, uninitialized array, valid until this thread next requests `name`.

    New memory costs a page fault every 4 kB, which is more than filling it costs.
    """
    size = math.prod(shape) * dtype.itemsize
    memory = getattr(_scratch, name, None)
    if memory is None or len(memory) < size:
        memory = np.empty(size + _CACHE_LINE_BYTES, np.uint8)
        memory = memory[-memory.ctypes.data % _CACHE_LINE_BYTES :]
        setattr(_scratch, name, memory)
    return np.ndarray(shape, dtype, memory)


def release_large_scratch() -> None:
    for name, memory in list(vars(_scratch).items()):
        if len(memory) > config.MAX_SCRATCH_BYTES:
            delattr(_scratch, name)


def center_tile(buffers: ColumnBuffers, shift: Array, scratch_name: str = "tile") -> Array:
    """Return `buffers − shift` in the dtype of `shift`, in the scratch array `scratch_name`."""
    shape = len(buffers[0]), len(shift)
    if choose_tile_order(buffers) == "C":
        return fill_tile(get_scratch_array(scratch_name, shape, shift.dtype), buffers, shift)
    return fill_tile(get_scratch_array(scratch_name, shape[::-1], shift.dtype).T, buffers, shift)


def iter_column_chunks(matrix: Array) -> Iterator[slice]:
    """Yield slices of the columns of `matrix` that each fit in the cache."""
    step = max(config.TILE_COLUMNS * config.TILE_ROWS // max(len(matrix), 1), 16)
    for start in range(0, matrix.shape[1], step):
        yield slice(start, start + step)


def center_columns(
    matrix: Array, weights: Array, impute: bool = False
) -> tuple[Array, Array, Array, Array]:
    """Center `matrix` on its weighted means, and multiply its rows by the roots of `weights`.

    Return the result, which is valid until this thread's next call, and for each column the weight
    of its values and its mean as a shift and a remainder. With `impute`, NaN counts as the mean.
    """
    shift = matrix[weights.argmax()].astype(float)
    present_weights = np.full(len(shift), weights.sum())
    is_missing = np.isnan(matrix) if impute else np.zeros(0, bool)
    has_missing = is_missing.any()
    if has_missing:
        columns = np.flatnonzero(is_missing.any(axis=0))
        cell_weights = ~is_missing[:, columns] * weights[:, None]
        present_weights[columns] = cell_weights.sum(axis=0)
        shift[columns] = matrix[cell_weights.argmax(axis=0), columns]
        shift[present_weights == 0] = 0
    tile = center_tile([matrix], shift, "centered columns")
    if has_missing:
        np.copyto(tile, 0, where=is_missing)
    remainder = np.dot(weights, tile) / np.where(present_weights > 0, present_weights, 1)
    tile -= remainder
    if has_missing:
        np.copyto(tile, 0, where=is_missing)
    if (weights != 1).any():
        tile *= np.sqrt(weights)[:, None]
    return tile, present_weights, shift, remainder


def is_beyond_float64(buffer: ColumnBuffer, shift: Array) -> bool:
    """Return whether values near `shift` would lose digits if cast to float64 before centering."""
    if buffer.dtype.kind == "f":
        return bool(buffer.dtype.itemsize > 8)
    return bool(buffer.dtype.itemsize == 8 and np.abs(shift).max(initial=0) > _MAX_EXACT_INTEGER)


def fill_tile(tile: Array, buffers: ColumnBuffers, shift: Array) -> Array:
    """Write `buffers − shift` to `tile`, and return it."""
    for columns, buffer in iter_column_spans(buffers):
        values = buffer[:, None] if buffer.ndim == 1 else np.asarray(buffer)
        origin, out = shift[columns], tile[:, columns]
        if values.dtype.kind != "f" and is_beyond_float64(values, origin):
            # float64 cannot hold these integers, but it holds each half and the difference.
            low = values & 0xFFFFFFFF
            np.subtract(values - low, origin, out=out)
            out += low
        elif is_column_major(tile):
            # Written transposed, NumPy's inner loop runs down the long side.
            np.subtract(values.T, origin[:, None], out=out.T, order="C")
        else:
            np.subtract(values, origin, out=out)
    return tile


_lock = threading.Lock()
_limit_holder_count = 0
_limiter: Any = None


@functools.cache
def _get_blas_controller(scipy_loaded: bool) -> Any:
    """Find the BLAS libraries, which is slow, again only after SciPy has loaded its own."""
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. The limit is process-wide, so the last holder restores it."""
    global _limit_holder_count, _limiter
    with _lock:
        if not _limit_holder_count:
            controller = _get_blas_controller("scipy.linalg" in sys.modules)
            _limiter = controller.limit(limits=1, user_api="blas")
        _limit_holder_count += 1
    try:
        yield
    finally:
        with _lock:
            _limit_holder_count -= 1
            if not _limit_holder_count:
                _limiter.restore_original_limits()


def limit_blas_threads_if_small(width: int) -> contextlib.AbstractContextManager[None]:
    """Limit BLAS to one thread for a `width` at which NumPy's and SciPy's pools only contend."""
    return limit_blas_threads() if 32 < width <= 1000 else contextlib.nullcontext()
