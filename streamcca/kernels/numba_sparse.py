"""Compiled products of a CSR matrix: with its transpose, and with a few dense directions."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from streamcca import config
from streamcca.kernels.buffers import ColumnBuffer
from streamcca.kernels.numba_columns import (
    clear_matrix,
    compile_entry,
    copy_lower_triangle,
    create_readonly_type,
    get_address,
    intrinsic,
)
from streamcca.types import Array

_CSR = (
    create_readonly_type(types.uint64),
    create_readonly_type(types.uint32),
    create_readonly_type(types.float64),
)
_WORK = types.int64[::1], types.uint64[::1]
_INVALID, _UNSORTED, _SORTED = range(3)


def _validate_csr(matrix: ColumnBuffer) -> tuple[Array, Array, Array]:
    """Return the indptr, indices and data of `matrix`, with ascending indices in each row."""
    row_count, width = matrix.shape
    columns = matrix.indices
    if columns.dtype != np.int32:
        columns = columns.clip(-1, width).astype(np.int32)
    arrays = (
        np.ascontiguousarray(matrix.indptr, np.int64).view(np.uint64),
        np.ascontiguousarray(columns).view(np.uint32),
        np.ascontiguousarray(matrix.data, float),
    )
    state = _classify_csr(*arrays, width) if len(arrays[0]) == row_count + 1 else _INVALID
    if state == _INVALID:
        raise ValueError(f"The indices of a sparse matrix lie outside its shape {matrix.shape}.")
    if state == _UNSORTED:
        matrix = matrix.copy()
        matrix.has_sorted_indices = matrix.has_canonical_format = False
        matrix.sum_duplicates()
        return _validate_csr(matrix)
    return arrays


@compile_entry(types.int64(*_CSR, types.int64))
def _classify_csr(starts: Array, columns: Array, values: Array, width: int) -> int:
    state = _SORTED
    for row in range(len(starts) - 1):
        if not starts[row] <= starts[row + 1] <= np.uint64(min(len(columns), len(values))):
            return _INVALID
        previous = -1
        for entry_index in range(starts[row], starts[row + 1]):
            if columns[entry_index] >= width:
                return _INVALID
            if columns[entry_index] <= previous:
                state = _UNSORTED
            previous = columns[entry_index]
    return state


def multiply_sparse(matrix: ColumnBuffer, weights: Array | None, out: Array) -> Array:
    """Write the weighted products of the columns to `out`, and return their weighted sums."""
    row_count, width = matrix.shape
    weights = np.ones(row_count) if weights is None else np.ascontiguousarray(weights, float)
    if weights.shape != (row_count,) or out.shape != (width, width):
        raise ValueError(f"weights and out must match a matrix of shape {matrix.shape}.")
    starts, columns, values = _validate_csr(matrix)
    # Bands of equal area. Each costs a visit to every row, so they are no more than its entries.
    band_count = max(
        min(4 * width**2 // config.SPARSE_BAND_BYTES, len(values) // max(row_count, 1)), 1
    )
    edges = np.ceil(width * np.sqrt(np.arange(1, band_count + 1) / band_count)).astype(np.int64)
    sums = np.zeros(width)
    _multiply_sparse(starts, columns, values, weights, edges, starts[:-1].copy(), sums, out)
    return sums


@compile_entry(
    types.none(
        *_CSR,
        create_readonly_type(types.float64),
        *_WORK,
        types.float64[::1],
        types.float64[:, ::1],
    )
)
def _multiply_sparse(
    starts: Array,
    columns: Array,
    values: Array,
    weights: Array,
    edges: Array,
    cursors: Array,  # in each row
    sums: Array,
    cross_products: Array,
) -> None:
    """Fill the lower triangle one band at a time, so that its scattered cells stay in cache."""
    clear_matrix(cross_products)
    for edge in edges:
        for row in range(len(weights)):
            entry_index, start, stop = cursors[row], starts[row], starts[row + 1]
            while entry_index < stop and columns[entry_index] < edge:
                column, value = columns[entry_index], weights[row] * values[entry_index]
                sums[column] += value
                entry_index += np.uint64(1)
                for other in range(start, entry_index):
                    cross_products[column, columns[other]] += value * values[other]
            cursors[row] = entry_index
    copy_lower_triangle(cross_products)


_LANES = 8  # float64 values in a cache line, so that an entry of the matrix touches one line
_LINE = ir.VectorType(ir.DoubleType(), _LANES)
_INDEX, _LANE = ir.IntType(64), ir.IntType(32)


class PanelProduct:
    """A `MatrixProduct` that holds its directions (p, b) and images as panels of eight columns."""

    def __init__(self, directions: Array) -> None:
        self._shape = directions.shape
        self._directions = _as_panels(directions)
        self._images = _allocate_aligned(self._directions.shape)

    def add_scores(self, matrix: ColumnBuffer, scores: Array) -> None:
        panels = _allocate_aligned((len(self._directions), len(scores), _LANES))
        _multiply_panels(*self._validate_operands(matrix, scores), self._directions, panels, False)
        scores += _from_panels(panels, self._shape[1])

    def add_images(self, matrix: ColumnBuffer, scores: Array) -> None:
        _multiply_panels(
            *self._validate_operands(matrix, scores), self._images, _as_panels(scores), True
        )

    def get_images(self) -> Array:
        return _from_panels(self._images, self._shape[1])

    def _validate_operands(self, matrix: ColumnBuffer, scores: Array) -> tuple[Array, Array, Array]:
        starts = np.ascontiguousarray(matrix.indptr, np.int64)
        columns = np.ascontiguousarray(matrix.indices, np.int32).view(np.uint32)
        values = np.ascontiguousarray(matrix.data, np.float32 if matrix.dtype == "f4" else float)
        if (len(starts) - 1, self._shape[1]) != scores.shape or matrix.shape[1] != self._shape[0]:
            raise ValueError(f"directions and scores must match a matrix of shape {matrix.shape}.")
        if starts.min() < 0 or starts.max() > min(len(columns), len(values)):
            raise ValueError(
                f"The indices of a sparse matrix lie outside its shape {matrix.shape}."
            )
        return starts, columns, values


def _allocate_aligned(shape: tuple[int, ...]) -> Array:
    size = int(np.prod(shape))
    memory = np.zeros(size + _LANES)
    return memory[-(memory.ctypes.data // 8) % _LANES :][:size].reshape(shape)


def _as_panels(matrix: Array) -> Array:
    panels = _allocate_aligned((-(-matrix.shape[1] // _LANES), len(matrix), _LANES))
    for index, panel in enumerate(panels):
        columns = matrix[:, index * _LANES : (index + 1) * _LANES]
        panel[:, : columns.shape[1]] = columns
    return panels


def _from_panels(panels: Array, width: int) -> Array:
    return panels.transpose(1, 0, 2).reshape(panels.shape[1], -1)[:, :width]


@intrinsic(prefer_literal=True)
def _accumulate_row(_: Any, is_transposed: Any, columns: Any, values: Any, operands: Any) -> Any:
    """Add each value × its column's line to the row's line or, if `is_transposed`, the reverse.

    A column outside the matrix counts as its last, so that no other memory is touched.
    """
    if not isinstance(is_transposed, types.BooleanLiteral):
        return None

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start, stop, last, lines, row = cgutils.unpack_tuple(builder, arguments[3])
        column_data, value_data = (
            context.make_array(kind)(context, builder, array).data
            for kind, array in zip((columns, values), arguments[1:3], strict=True)
        )
        lines, row = (builder.inttoptr(address, _LINE.as_pointer()) for address in (lines, row))
        row_sum = cgutils.alloca_once_value(builder, builder.load(row, align=8))
        with cgutils.for_range(builder, stop, start) as loop:
            column = builder.zext(builder.load(builder.gep(column_data, [loop.index])), _INDEX)
            column = builder.select(builder.icmp_unsigned("<", column, last), column, last)
            line = builder.gep(lines, [column])
            value = builder.load(builder.gep(value_data, [loop.index]))
            value = context.cast(builder, value, values.dtype, types.float64)
            first = builder.insert_element(_LINE(None), value, _LANE(0))
            value = builder.shuffle_vector(first, first, ir.VectorType(_LANE, _LANES)(None))
            source, target = (row_sum, line) if is_transposed.literal_value else (line, row_sum)
            product = builder.fmul(value, builder.load(source, align=8), flags=("contract",))
            total = builder.fadd(builder.load(target, align=8), product, flags=("contract",))
            builder.store(total, target, align=8)
        if not is_transposed.literal_value:
            builder.store(builder.load(row_sum), row, align=8)

    return types.none(is_transposed, columns, values, types.UniTuple(types.int64, 5)), generate_ir


_PANELS = types.float64[:, :, ::1]


@compile_entry(
    [
        types.none(
            create_readonly_type(types.int64),
            create_readonly_type(types.uint32),
            create_readonly_type(t),
            _PANELS,
            _PANELS,
            types.bool_,
        )
        for t in (types.float32, types.float64)
    ]
)
def _multiply_panels(
    starts: Array,
    columns: Array,
    values: Array,
    by_column: Array,
    by_row: Array,
    is_transposed: bool,
) -> None:
    last = by_column.shape[1] - 1
    for panel in range(len(by_column)):
        lines, rows = get_address(by_column[panel]), get_address(by_row[panel])
        for row in range(len(starts) - 1):
            operands = starts[row], starts[row + 1], last, lines, rows + 8 * _LANES * row
            if is_transposed:
                _accumulate_row(True, columns, values, operands)
            else:
                _accumulate_row(False, columns, values, operands)
