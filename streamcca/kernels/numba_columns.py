"""How Numba compiles the kernels, and how they read dense buffers through a table of addresses.

`describe_columns` is the only source of such tables. It admits only the dtypes that `read_value`
reads, so a row index below the buffers' length always addresses memory that they own.
"""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import numba.extending
import numpy as np
from numba import types

from streamcca.kernels.buffers import (
    ArrowColumns,
    ColumnBuffer,
    ColumnBuffers,
    get_scratch_array,
    iter_column_spans,
)
from streamcca.types import Array

Function = Callable[..., Any]

# Never "nnan" or "ninf": a value that is not finite must show in the sums.
# The kernels allocate nothing, and without Numba's reference counts they compile faster.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract"},
    "_nrt": False,
    "no_cfunc_wrapper": True,
}

#: For functions that write LLVM instructions. Their first argument is not passed by callers.
intrinsic: Any = numba.extending.intrinsic

#: For functions that only compiled code calls.
_INNER: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
compile_helper: Callable[[Function], Function] = numba.njit(**_INNER)


def compile_entry(signature: Any) -> Callable[[Function], Function]:
    """Compile a function at once for `signature` only, and cache the result where possible.

    Numba recompiles a cached function when its own file changes, but not when a helper's does.
    """

    def compile_function(function: Function) -> Function:
        try:
            return _compile_cached(function, signature)
        except (RuntimeError, OSError):  # no directory can be written, or the disk is full
            return numba.njit(signature, **_OPTIONS)(function)

    return compile_function


def _compile_cached(function: Function, signature: Any) -> Function:
    """Load `function` from Numba's cache, which is rebuilt if it cannot be read."""
    dispatcher = numba.njit(cache=True, **_OPTIONS)(function)
    for overload in signature if isinstance(signature, list) else [signature]:
        try:
            dispatcher.compile(overload)
        except Exception:  # unpickling a damaged file can raise any exception
            dispatcher.recompile()  # empties the cache's index
            dispatcher.compile(overload)
    dispatcher.disable_compile()
    return dispatcher


def create_readonly_type(dtype: Any, ndim: int = 1) -> Any:
    """Return Numba's type of a contiguous, read-only array."""
    return types.Array(dtype, ndim, "C", readonly=True)


@intrinsic
def to_pointer(_: Any, address: Any, dtype: Any) -> Any:
    """Cast `address` to a pointer to `dtype`, whose indexing is unchecked."""
    result = types.CPointer(dtype.dtype)

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, dtype), generate_ir


@intrinsic
def get_address(_: Any, array: Any) -> Any:
    """Return the address of the first value of `array`."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.ptrtoint(data, context.get_value_type(types.int64))

    return types.int64(array), generate_ir


_TRANSPOSE_ROWS = 16


@compile_helper
def clear_matrix(matrix: Array) -> None:
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            matrix[i, j] = 0


@compile_helper
def copy_lower_triangle(matrix: Array) -> None:
    """Copy the lower triangle to the upper, in bands that stay in the cache."""
    for low in range(0, len(matrix), _TRANSPOSE_ROWS):
        high = min(low + _TRANSPOSE_ROWS, len(matrix))
        for j in range(high):
            for i in range(max(low, j + 1), high):
                matrix[j, np.uint64(i)] = matrix[np.uint64(i), j]


ADDRESS, STRIDE, KIND = range(3)
_VALUES, _BITMAP, _FIRST_BIT = range(3)  # the rows of a table of Arrow buffers
_TYPES = "f8", "f4", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1"
_KINDS = {np.dtype(code): kind for kind, code in enumerate(_TYPES)}
FLOAT64, FLOAT32 = 0, 1
TABLE = create_readonly_type(types.int64, 2)


class ColumnTable(NamedTuple):
    table: Array  # (3, p): each column's ADDRESS, STRIDE in bytes and KIND
    row_count: int
    owners: ColumnBuffers  # keep the memory alive


def describe_columns(buffers: ColumnBuffers) -> ColumnTable:
    owners = [_make_readable(buffer) for buffer in buffers]
    row_count = len(owners[0])
    if any(len(buffer) != row_count for buffer in owners):
        raise ValueError(f"The buffers must have one length; got {list(map(len, owners))}.")
    table = np.empty((3, sum(buffer.shape[1] for buffer in owners)), np.int64)
    for span, buffer in iter_column_spans(owners):
        columns = table[:, span]
        columns[KIND] = _KINDS[buffer.dtype]
        if isinstance(buffer, NumbaArrowColumns):
            columns[ADDRESS], columns[STRIDE] = buffer.addresses, buffer.dtype.itemsize
        else:
            columns[ADDRESS] = buffer.ctypes.data + np.arange(buffer.shape[1]) * buffer.strides[1]
            columns[STRIDE] = buffer.strides[0]
    return ColumnTable(table, row_count, owners)


def _make_readable(buffer: ColumnBuffer) -> ColumnBuffer:
    if isinstance(buffer, ArrowColumns):
        if not isinstance(buffer, NumbaArrowColumns):  # it was read before Numba was loaded
            buffer = NumbaArrowColumns(buffer.batch)
        return buffer if buffer.locate_columns() else np.asarray(buffer)
    if not isinstance(buffer, np.ndarray) or buffer.ndim not in (1, 2):
        raise TypeError(f"A buffer must be a dense vector or matrix; got {type(buffer).__name__}.")
    if buffer.dtype == bool:
        buffer = buffer.astype(np.uint8)  # a view would show whichever byte stands for True
    if buffer.dtype not in _KINDS or not buffer.flags.aligned:
        kind = np.dtype("f4" if buffer.dtype.char == "e" else buffer.dtype.newbyteorder("="))
        if kind not in _KINDS:
            raise TypeError(f"Compiled code cannot read {buffer.dtype}.")
        buffer = buffer.astype(kind)
    return buffer[:, None] if buffer.ndim == 1 else buffer


# The ArrowArray of the C data interface is ten 64-bit fields. The ninth frees what was exported.
_ArrowArray, _RELEASE = ctypes.c_int64 * 10, 8
_Release = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class NumbaArrowColumns(ArrowColumns):
    """Reads Arrow's buffers in place. Columns with nulls are copied, with NaN for each null."""

    addresses: Array | None = None  # of the columns, once they are located
    _null_mask: Array | None = None

    def locate_columns(self) -> bool:
        """Set `addresses`, and return False if the batch cannot be read in place."""
        if self.addresses is not None:
            return True
        buffers = np.empty((3, self.shape[1]), np.int64)
        exported = _ArrowArray()
        address = ctypes.addressof(exported)
        self.batch._export_to_c(address)
        try:
            nullable_count = _find_buffers(address, len(self), self.dtype.itemsize, buffers)
        finally:  # the buffers live as long as the batch
            _Release(exported[_RELEASE])(address)
        if nullable_count < 0:
            return False
        if nullable_count:
            self._copies = np.empty((nullable_count, len(self)), self.dtype)
            self._null_mask = np.zeros(len(self), bool)
            _copy_with_nan(buffers, self._copies.ctypes.data, self.dtype.itemsize, self._null_mask)
        self.addresses = buffers[_VALUES]
        return True

    def get_null_mask(self) -> Array | None:
        self.locate_columns()
        return self._null_mask

    def mark_incomplete(self, mask: Array) -> None:
        columns = describe_columns([self])
        if mask.shape != (len(self),) or (columns.table[STRIDE] != self.dtype.itemsize).any():
            raise ValueError(f"mask must match {len(self)} contiguous rows; got {mask.shape}.")
        _mark_incomplete(columns.table, mask.view(np.uint8))

    def gather_rows(self, indices: Array) -> Array:
        columns = describe_columns([self])
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"indices must lie between 0 and {len(self) - 1}.")
        out = np.empty((self.shape[1], len(indices)))
        _gather_rows(columns.table, indices, out)
        return out.T.astype(self.dtype, copy=False)


@compile_entry(types.int64(types.int64, types.int64, types.int64, types.int64[:, ::1]))
def _find_buffers(batch: int, row_count: int, itemsize: int, buffers: Array) -> int:
    """Fill in `buffers` for an exported batch, and count its columns with nulls; else return -1.

    An ArrowArray of the C data interface starts with these 64-bit fields.
    """
    length, null_count, offset, n_buffers, n_children, pointers, children = 0, 1, 2, 3, 4, 5, 6
    parent, nullable_count = to_pointer(batch, np.int64), 0
    if parent[n_children] != buffers.shape[1] or parent[offset] != 0:
        return -1
    for column in range(buffers.shape[1]):
        child = to_pointer(to_pointer(parent[children], np.int64)[column], np.int64)
        if child[length] < row_count or child[n_buffers] != 2:
            return -1
        bitmap = to_pointer(child[pointers], np.int64)[0] if child[null_count] else 0
        values = to_pointer(child[pointers], np.int64)[1]
        if values == 0 or values % itemsize:
            return -1
        buffers[_VALUES, column] = values + child[offset] * itemsize
        buffers[_BITMAP, column] = bitmap
        buffers[_FIRST_BIT, column] = child[offset]
        nullable_count += bitmap != 0
    return nullable_count


@compile_entry(types.none(types.int64[:, ::1], types.int64, types.int64, types.boolean[::1]))
def _copy_with_nan(buffers: Array, target: int, itemsize: int, nulls: Array) -> None:
    """Copy the columns with a bitmap end to end to the address `target`, and mark their `nulls`."""
    for column in range(buffers.shape[1]):
        if not buffers[_BITMAP, column]:
            continue
        source, destination = (
            to_pointer(buffers[_VALUES, column], np.int32),
            to_pointer(target, np.int32),
        )
        for word in range(len(nulls) * itemsize // 4):
            destination[word] = source[word]
        bitmap, first_bit = (
            to_pointer(buffers[_BITMAP, column], np.uint8),
            buffers[_FIRST_BIT, column],
        )
        bit = first_bit
        while bit < first_bit + len(nulls):
            if bitmap[bit >> 3] == 0xFF:
                bit = (bit | 7) + 1
                continue
            if not bitmap[bit >> 3] >> (bit & 7) & 1:
                nulls[bit - first_bit] = True
                if itemsize == 8:
                    to_pointer(target, np.float64)[bit - first_bit] = np.nan
                else:
                    to_pointer(target, np.float32)[bit - first_bit] = np.nan
            bit += 1
        buffers[_VALUES, column] = target
        target += len(nulls) * itemsize


@compile_helper
def read_value(address: int, kind: int) -> float:
    if kind == FLOAT64:
        return to_pointer(address, np.float64)[0]
    if kind == FLOAT32:
        return np.float64(to_pointer(address, np.float32)[0])
    if kind == 2:
        return np.float64(to_pointer(address, np.int64)[0])
    if kind == 3:
        return np.float64(to_pointer(address, np.int32)[0])
    if kind == 4:
        return np.float64(to_pointer(address, np.int16)[0])
    if kind == 5:
        return np.float64(to_pointer(address, np.int8)[0])
    if kind == 6:
        return np.float64(to_pointer(address, np.uint64)[0])
    if kind == 7:
        return np.float64(to_pointer(address, np.uint32)[0])
    if kind == 8:
        return np.float64(to_pointer(address, np.uint16)[0])
    return np.float64(to_pointer(address, np.uint8)[0])


@compile_entry(types.none(TABLE, types.uint8[::1]))
def _mark_incomplete(table: Array, incomplete: Array) -> None:
    for j in range(table.shape[1]):
        address = table[ADDRESS, j]
        if table[KIND, j] == FLOAT64:
            for row in range(len(incomplete)):
                incomplete[row] |= not abs(to_pointer(address, np.float64)[row]) < np.inf
        else:
            for row in range(len(incomplete)):
                incomplete[row] |= not abs(to_pointer(address, np.float32)[row]) < np.inf


@compile_entry(types.none(TABLE, create_readonly_type(types.int64), types.float64[:, ::1]))
def _gather_rows(table: Array, rows: Array, out: Array) -> None:
    for j in range(len(out)):
        address, stride, kind = table[ADDRESS, j], table[STRIDE, j], table[KIND, j]
        for index in range(len(rows)):
            out[j, index] = read_value(address + rows[index] * stride, kind)


_CHUNK_ROWS = 504  # so that the chunks stay in the L1 cache, without conflict misses


def project_rows(
    buffers: ColumnBuffers, shift: Array, matrix: Array, offset: Array, out: Array
) -> bool:
    """Write `(buffers − shift) @ matrix + offset` to `out`, and return whether it is all finite."""
    columns = describe_columns(buffers)
    width, output_count = columns.table.shape[1], len(offset)
    shapes = (width,), (width, output_count), (output_count,), (columns.row_count, output_count)
    if (shift.shape, matrix.shape, offset.shape, out.shape) != shapes:
        raise ValueError(f"shift, matrix, offset and out must have the shapes {shapes}.")
    shift, matrix, offset = (np.ascontiguousarray(a, float) for a in (shift, matrix, offset))
    chunks = get_scratch_array("chunks", (4 + output_count, _CHUNK_ROWS), np.dtype(float))
    return bool(_project_rows(columns.table, shift, matrix, offset, chunks, out))


@compile_helper
def _center_chunk(table: Array, column: int, start: int, shift: float, chunk: Array) -> None:
    stride, kind = table[STRIDE, column], table[KIND, column]
    address = table[ADDRESS, column] + start * stride
    if kind == FLOAT64 and stride == 8:
        for r in range(len(chunk)):
            chunk[r] = to_pointer(address, np.float64)[r] - shift
    elif kind == FLOAT32 and stride == 4:
        for r in range(len(chunk)):
            chunk[r] = to_pointer(address, np.float32)[r] - shift
    else:
        for r in range(len(chunk)):
            chunk[r] = read_value(address + r * stride, kind) - shift


_VECTOR, _MATRIX = create_readonly_type(types.float64), create_readonly_type(types.float64, 2)


@compile_entry(
    types.boolean(TABLE, _VECTOR, _MATRIX, _VECTOR, types.float64[:, ::1], types.float64[:, :])
)
def _project_rows(
    table: Array, shift: Array, matrix: Array, offset: Array, chunks: Array, out: Array
) -> bool:
    """Map four columns at a time. The first four `chunks` hold them, and the rest the outputs."""
    last, is_finite = len(shift) - 1, True
    a, b, c, d = chunks[0], chunks[1], chunks[2], chunks[3]
    for start in range(0, len(out), _CHUNK_ROWS):
        row_count = min(_CHUNK_ROWS, len(out) - start)
        for k in range(len(offset)):
            for r in range(row_count):
                chunks[4 + k, r] = 0
        for j in range(0, len(shift), 4):
            for lane in range(4):
                if j + lane <= last:
                    _center_chunk(table, j + lane, start, shift[j + lane], chunks[lane][:row_count])
                else:
                    for r in range(row_count):
                        chunks[lane, r] = 0
            for k in range(len(offset)):
                total, u, v = chunks[4 + k], matrix[j, k], matrix[min(j + 1, last), k]
                w, x = matrix[min(j + 2, last), k], matrix[min(j + 3, last), k]
                for r in range(row_count):
                    total[r] = total[r] + a[r] * u + b[r] * v + c[r] * w + d[r] * x
        for k in range(len(offset)):
            for r in range(row_count):
                out[np.uint64(start + r), k] = value = chunks[4 + k, r] + offset[k]
                is_finite &= abs(value) < np.inf
    return is_finite
