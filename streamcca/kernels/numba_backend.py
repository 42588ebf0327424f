"""The Numba back end, and its kernel for dense sums: center a cached tile, then multiply it.

The rows of a *window* are sorted into *runs*, each of one group and short enough for the cache. A
tile holds one or more runs as *panels*: as many columns as fill one vector, row after row.

LLVM's vectorizer keeps too few sums in registers and cannot transpose. The inner loops are written
in LLVM's portable vectors, which it maps to the processor's instructions.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from streamcca import config
from streamcca.kernels.backend import N_ROWS, N_SUPPORT, WEIGHT, AffineMap, NumericBlock, Sums
from streamcca.kernels.buffers import (
    NO_ROWS,
    ColumnBuffer,
    ColumnBuffers,
    find_incomplete_rows,
    get_scratch_array,
    is_beyond_float64,
    is_column_major,
    is_sparse,
    iter_column_spans,
)
from streamcca.kernels.numba_columns import (
    ADDRESS,
    KIND,
    STRIDE,
    TABLE,
    Function,
    NumbaArrowColumns,
    clear_matrix,
    compile_entry,
    compile_helper,
    copy_lower_triangle,
    create_readonly_type,
    describe_columns,
    get_address,
    intrinsic,
    project_rows,
    read_value,
)
from streamcca.kernels.numpy_backend import MatrixProduct, NumpyBackend
from streamcca.types import Array

_NO_CODES, _NO_WEIGHTS = np.empty(0, np.int32), np.empty(0)
_GROUP, _START, _STOP = range(3)  # of a run
_CACHE_LINE_BYTES = 64


class NumbaBackend(NumpyBackend):
    """Runs compiled kernels where they are faster, and NumPy elsewhere.

    Importing a module compiles its kernels, so `numba_sparse` is imported only for sparse rows.
    """

    arrow_columns = NumbaArrowColumns

    def apply_affine_map(self, buffers: ColumnBuffers, mapping: AffineMap, out: Array) -> Array:
        is_columnar = not is_sparse(buffers) and all(map(is_column_major, buffers))
        suits_kernel = is_columnar and mapping.is_thin and out.dtype == np.float64
        if not (suits_kernel and _can_read_as_float64(buffers, mapping.shift)):
            return super().apply_affine_map(buffers, mapping, out)
        is_finite = project_rows(buffers, mapping.shift, mapping.factors[0], mapping.offset, out)
        return NO_ROWS if is_finite else find_incomplete_rows(buffers)

    def _compute_dense_sums(self, block: NumericBlock, shift: Array, factors: Array | None) -> Sums:
        is_wide = shift.shape[1] > config.MAX_COMPILED_COLUMNS
        if is_wide or not _can_read_as_float64(block.buffers, shift):
            return super()._compute_dense_sums(block, shift, factors)
        return compute_fused_sums(block, shift, factors)

    def _multiply_sparse(self, matrix: ColumnBuffer, weights: Array | None, out: Array) -> Array:
        from streamcca.kernels.numba_sparse import multiply_sparse

        return multiply_sparse(matrix, weights, out)

    def _create_sparse_product(self, directions: Array) -> MatrixProduct:
        from streamcca.kernels.numba_sparse import PanelProduct

        return PanelProduct(directions)


def _can_read_as_float64(buffers: ColumnBuffers, shift: Array) -> bool:
    """Return whether the values lose no digits as float64, in which the kernels read them."""
    return not any(
        is_beyond_float64(buffer, shift[..., span]) for span, buffer in iter_column_spans(buffers)
    )


def compute_fused_sums(rows: NumericBlock, shift: Array, factors: Array | None) -> Sums:
    """Implement `Backend.compute_sums` for dense `rows`."""
    columns = describe_columns(rows.buffers)
    group_count, width = shift.shape
    if width != columns.table.shape[1] or not shift.size:
        raise ValueError(f"shift must have one value per buffer column; got shape {shift.shape}.")
    if any(a is not None and a.shape != (columns.row_count,) for a in (rows.codes, rows.weights)):
        raise ValueError(f"codes and weights must match the buffers' {columns.row_count} rows.")
    if rows.codes is not None and rows.codes.max(initial=-1) >= group_count:
        raise ValueError(f"codes must be below {group_count}; got {rows.codes.max()}.")
    lanes = VECTOR_BYTES // shift.itemsize
    padded = width + -width % lanes
    scaling = np.ones((2, group_count, padded), shift.dtype)
    scaling[0, :, :width] = shift
    if factors is not None:
        scaling[1, :, :width] = factors
    window = tile_rows = run_rows = config.MAX_RUN_ROWS
    if group_count > 1:
        window = max(min(config.SORTED_ROWS_PER_GROUP * group_count, columns.row_count), run_rows)
        if is_column_major(rows.buffers[0]):  # adjacent values are then read together
            tile_rows = max(min(window, config.MAX_SORTED_TILE_BYTES // shift[0].nbytes), run_rows)
    # Panels are an odd number of cache lines long, to avoid conflict misses.
    tile = get_scratch_array(
        "tile", (padded // lanes, tile_rows + (2 - tile_rows) % 4, lanes), shift.dtype
    )
    is_cached = window * shift[0].nbytes <= config.MAX_PREFETCHED_BYTES
    line_count = is_cached * (8 * run_rows // _CACHE_LINE_BYTES + 1) * width
    counts, sums = np.zeros((group_count, 3)), np.zeros((group_count, padded))
    cross_products = get_scratch_array("products", (group_count, padded, padded), np.dtype(float))
    _compile_kernel(shift.itemsize)(
        columns.table,
        columns.row_count,
        _NO_CODES if rows.codes is None else np.ascontiguousarray(rows.codes, np.int32),
        _NO_WEIGHTS if rows.weights is None else np.ascontiguousarray(rows.weights, float),
        scaling,
        run_rows,
        tile,
        np.ones(window, shift.dtype),
        np.empty(window, np.int64),
        np.empty(group_count + 1, np.int64),
        np.empty((group_count + window // run_rows + 1, 3), np.int64),
        np.arange(run_rows + lanes),
        np.empty(line_count + 1, np.int64),
        counts,
        sums,
        cross_products,
    )
    return Sums(counts, sums[:, :width], cross_products[:, :width, :width])


VECTOR_BYTES = 32
#: `multiply_band` keeps this many times 3 vectors of sums, and so fills AVX2's 16 registers.
BAND_COLUMNS = 4
PREFETCH_PERIOD = 256

_INDEX, _LANE = ir.IntType(64), ir.IntType(32)


class _VectorBuilder:
    """Emits LLVM instructions on vectors of `dtype`."""

    def __init__(self, context: Any, builder: Any, dtype: Any) -> None:
        self.builder, self.size = builder, dtype.bitwidth // 8
        self.lanes = VECTOR_BYTES // self.size
        self.number = context.get_value_type(dtype)
        self.vector = ir.VectorType(self.number, self.lanes)

    def compute_address(self, address: Any, index: Any, step: Any) -> Any:
        """Emit `address + index × step`, for constants or LLVM values."""
        index, step = (_INDEX(n) if isinstance(n, int) else n for n in (index, step))
        return self.builder.add(address, self.builder.mul(index, step))

    def load(self, address: Any, kind: Any = None) -> Any:
        pointer = self.builder.inttoptr(address, (kind or self.vector).as_pointer())
        return self.builder.load(pointer, align=1)

    def store(self, address: Any, value: Any) -> None:
        self.builder.store(value, self.builder.inttoptr(address, value.type.as_pointer()), align=1)

    def gather_lanes(self, addresses: list[Any]) -> Any:
        vector = self.vector(None)
        for lane, address in enumerate(addresses):
            number = self.load(address, self.number)
            vector = self.builder.insert_element(vector, number, _LANE(lane))
        return vector

    def broadcast_value(self, address: Any) -> Any:
        first = self.gather_lanes([address])
        return self.builder.shuffle_vector(first, first, ir.VectorType(_LANE, self.lanes)(None))

    def prefetch_line(self, address: Any) -> None:
        """Prefetch `address` into the L2 cache. An invalid address is ignored."""
        pointer = self.builder.inttoptr(address, cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _LANE, _LANE, _LANE])
        function = cgutils.get_or_insert_function(self.builder.module, kind, "llvm.prefetch.p0")
        self.builder.call(function, [pointer, _LANE(0), _LANE(2), _LANE(1)])

    def allocate_sum(self) -> Any:
        return cgutils.alloca_once_value(self.builder, self.vector(None))

    def add_product(self, total: Any, a: Any, b: Any, flags: tuple[str, ...] = ()) -> None:
        product = self.builder.fmul(a, b, flags=flags)
        self.builder.store(self.builder.fadd(self.builder.load(total), product, flags=flags), total)

    def add_to_doubles(self, address: Any, total: Any) -> None:
        doubles, value = ir.VectorType(ir.DoubleType(), self.lanes), self.builder.load(total)
        if self.size < 8:
            value = self.builder.fpext(value, doubles)
        self.store(address, self.builder.fadd(self.load(address, doubles), value))


@intrinsic(prefer_literal=True)
def center_panel(_: Any, dtype: Any, adjacent: Any, operands: Any) -> Any:
    """Fill a panel with (value − shift) × factor × root, and add root × that to `sums`.

    `operands` holds the addresses and counts that are unpacked below. Lane j of row r is read at
    sources[j] + rows[r] × stride; if the lanes are `adjacent`, with one instruction.
    """
    if not isinstance(adjacent, types.BooleanLiteral):
        return None

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        v = _VectorBuilder(context, builder, dtype.dtype)
        sources, stride, rows, row_count, shift, factors, roots, panel, sums = cgutils.unpack_tuple(
            builder, arguments[2]
        )
        starts = [v.load(v.compute_address(sources, lane, 8), _INDEX) for lane in range(v.lanes)]
        shift, factors, total = v.load(shift), v.load(factors), v.allocate_sum()
        with cgutils.for_range(builder, row_count) as loop:
            row = v.load(v.compute_address(rows, loop.index, 8), _INDEX)
            lanes = [v.compute_address(start, row, stride) for start in starts]
            values = v.load(lanes[0]) if adjacent.literal_value else v.gather_lanes(lanes)
            root = v.broadcast_value(v.compute_address(roots, loop.index, v.size))
            values = builder.fmul(builder.fmul(builder.fsub(values, shift), factors), root)
            v.store(v.compute_address(panel, loop.index, VECTOR_BYTES), values)
            v.add_product(total, values, root)
        v.add_to_doubles(sums, total)

    return types.none(dtype, adjacent, types.UniTuple(types.int64, 9)), generate_ir


@intrinsic(prefer_literal=True)
def multiply_band(_: Any, dtype: Any, panel_count: Any, operands: Any) -> Any:
    """Add the products of `BAND_COLUMNS` columns with `panel_count` panels to a matrix.

    It also prefetches `prefetch_rate` addresses of `prefetch_list` per `PREFETCH_PERIOD` rows.
    """
    if not isinstance(panel_count, types.IntegerLiteral):
        return None

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        v = _VectorBuilder(context, builder, dtype.dtype)
        band, panels, panel_bytes, row_count, out, out_stride, prefetch_list, prefetch_rate = (
            cgutils.unpack_tuple(builder, arguments[2])
        )
        starts = [
            v.compute_address(panels, j, panel_bytes) for j in range(panel_count.literal_value)
        ]
        totals = [[v.allocate_sum() for _ in starts] for _ in range(BAND_COLUMNS)]
        with cgutils.for_range(builder, row_count) as loop:
            line_index = builder.udiv(
                builder.mul(loop.index, prefetch_rate), _INDEX(PREFETCH_PERIOD)
            )
            v.prefetch_line(v.load(v.compute_address(prefetch_list, line_index, 8), _INDEX))
            vectors = [
                v.load(v.compute_address(start, loop.index, VECTOR_BYTES)) for start in starts
            ]
            for i, line in enumerate(totals):
                number = v.broadcast_value(
                    v.compute_address(v.compute_address(band, loop.index, VECTOR_BYTES), i, v.size)
                )
                for total, vector in zip(line, vectors, strict=True):
                    v.add_product(total, number, vector, ("contract",))
        for i, line in enumerate(totals):
            for j, total in enumerate(line):
                v.add_to_doubles(
                    v.compute_address(v.compute_address(out, i, out_stride), j, 8 * v.lanes), total
                )

    return types.none(dtype, panel_count, types.UniTuple(types.int64, 8)), generate_ir


@compile_helper
def _sort_window(codes: Array, start: int, stop: int, order: Array, ends: Array) -> None:
    """Sort rows `start` to `stop` by `codes` into `order`. Group g then ends at `ends[g]`."""
    for group in range(len(ends)):
        ends[group] = 0
    if len(ends) == 2:
        end = 0
        for row in range(start, stop):
            order[np.uint64(end)] = row
            end += not len(codes) or codes[np.uint64(row)] >= 0
        ends[0] = end
        return
    for row in range(start, stop):
        code = codes[np.uint64(row)] if len(codes) else 0
        if code >= 0:
            ends[code + 1] += 1
    for group in range(1, len(ends)):
        ends[group] += ends[group - 1]
    for row in range(start, stop):
        code = codes[np.uint64(row)] if len(codes) else 0
        if code >= 0:
            order[np.uint64(ends[code])] = row
            ends[code] += 1


@compile_helper
def _split_runs(ends: Array, run_rows: int, runs: Array) -> int:
    """Split the groups into `runs` of at most `run_rows` rows, and return their count."""
    run_count = start = 0
    for group in range(len(ends) - 1):
        while start < ends[group]:
            stop = min(start + run_rows, ends[group])
            runs[run_count, _GROUP] = group
            runs[run_count, _START], runs[run_count, _STOP] = start, stop
            run_count, start = run_count + 1, stop
    return run_count


@compile_helper
def _fill_tile(
    table: Array,
    order: Array,
    runs: Array,
    scaling: Array,
    roots: Array,
    work: Array,
    tile: Array,
    sums: Array,
) -> None:
    """Center `runs` into `tile`. `work` holds 0, 1, 2, ..., and then one slot for each lane."""
    panel_count, _, lanes = tile.shape
    size, last, spare = tile.itemsize, table.shape[1] - 1, len(work) - lanes
    for panel in range(panel_count):
        stride, has_tile_dtype, is_adjacent = table[STRIDE, panel * lanes], True, True
        for lane in range(lanes):
            j = min(panel * lanes + lane, last)  # spare lanes repeat the last column
            work[spare + lane] = table[ADDRESS, j]
            has_tile_dtype &= table[KIND, j] == (size == 4) and table[STRIDE, j] == stride
            is_adjacent &= work[spare + lane] == work[spare] + lane * size
        for run in range(len(runs)):
            group, start, stop = runs[run, _GROUP], runs[run, _START], runs[run, _STOP]
            top = start - runs[0, _START]
            out = get_address(tile) + panel * tile.strides[0] + top * VECTOR_BYTES
            rows = get_address(order) + 8 * start
            if not has_tile_dtype:  # convert into the panel, to be centered in place
                for lane in range(lanes):
                    j = min(panel * lanes + lane, last)
                    address, step, kind = table[ADDRESS, j], table[STRIDE, j], table[KIND, j]
                    for r in range(stop - start):
                        value = read_value(address + order[np.uint64(start + r)] * step, kind)
                        tile[panel, np.uint64(top + r), lane] = value
                work[spare], stride, rows = out, VECTOR_BYTES, get_address(work)
            shift = get_address(scaling) + group * scaling.strides[1] + panel * VECTOR_BYTES
            operands = (
                get_address(work) + 8 * spare,
                stride,
                rows,
                stop - start,
                shift,
                shift + scaling.strides[0],
                get_address(roots) + start * size,
                out,
                get_address(sums) + group * sums.strides[0] + 8 * panel * lanes,
            )
            if is_adjacent or not has_tile_dtype:
                center_panel(tile.dtype, True, operands)
            else:
                center_panel(tile.dtype, False, operands)


@compile_helper
def _list_lines(table: Array, start: int, stop: int, lines: Array) -> int:
    """Fill `lines` with the cache lines of rows `start` to `stop`, and return their count."""
    count = end = 0
    for j in range(table.shape[1]):
        first = table[ADDRESS, j] + start * table[STRIDE, j]
        if not end - (stop - start) * table[STRIDE, j] <= first < end:  # else already listed
            end = first + (stop - start) * table[STRIDE, j]
            limit = first + (len(lines) - 1 - count) * _CACHE_LINE_BYTES
            for address in range(first, min(end, limit), _CACHE_LINE_BYTES):
                lines[np.uint64(count)] = address
                count += 1
    return count


@compile_helper
def _multiply_run(
    tile: Array, top: int, row_count: int, width: int, out: int, lines: Array
) -> None:
    """Add the lower triangle of a run's products to the matrix at `out`, three panels at a time.

    Memory would be idle meanwhile, so `lines` are prefetched at a constant rate.
    """
    panel_count, _, lanes = tile.shape
    start, step = get_address(tile) + top * VECTOR_BYTES, tile.strides[0]
    out_stride, call_count = 8 * panel_count * lanes, 0
    for left in range(0, panel_count, 3):
        call_count += -(-(width - left * lanes) // BAND_COLUMNS)
    prefetch_list, per_call = get_address(lines), len(lines) // call_count
    prefetch_rate = PREFETCH_PERIOD * per_call // row_count
    for left in range(0, panel_count, 3):
        for panel in range(left, panel_count):
            for lane in range(0, min(lanes, width - panel * lanes), BAND_COLUMNS):
                band = start + panel * step + lane * tile.itemsize
                corner = out + (panel * lanes + lane) * out_stride + 8 * left * lanes
                operands = (
                    band,
                    start + left * step,
                    step,
                    row_count,
                    corner,
                    out_stride,
                    prefetch_list,
                    prefetch_rate,
                )
                prefetch_list += 8 * per_call
                if panel == left:
                    multiply_band(tile.dtype, 1, operands)
                elif panel == left + 1:
                    multiply_band(tile.dtype, 2, operands)
                else:
                    multiply_band(tile.dtype, 3, operands)


@functools.cache
def _compile_kernel(itemsize: int) -> Function:
    """Compile `_sum_rows` for products of `itemsize` bytes, since most jobs need only one size."""
    number = types.float32 if itemsize == 4 else types.float64
    count, indices, doubles = types.int64, types.int64[::1], types.float64
    inputs = (
        TABLE,
        count,
        create_readonly_type(types.int32),
        create_readonly_type(doubles),
        number[:, :, ::1],
        count,
    )
    work = number[:, :, ::1], number[::1], indices, indices, count[:, ::1], indices, indices
    results = doubles[:, ::1], doubles[:, ::1], doubles[:, :, ::1]
    return compile_entry(types.none(*inputs, *work, *results))(_sum_rows)


def _sum_rows(
    table: Array,
    row_count: int,
    codes: Array,
    weights: Array,
    scaling: Array,  # the shifts and the factors
    run_rows: int,
    tile: Array,
    roots: Array,  # of the weights of a window's rows, in their order
    order: Array,
    ends: Array,
    runs: Array,
    work: Array,
    lines: Array,
    counts: Array,
    sums: Array,
    cross_products: Array,
) -> None:
    for group in range(len(cross_products)):
        clear_matrix(cross_products[group])
    for window in range(0, row_count, len(order)):
        _sort_window(codes, window, min(window + len(order), row_count), order, ends)
        run_count = _split_runs(ends, run_rows, runs)
        for run in range(run_count):
            group, start, stop = runs[run, _GROUP], runs[run, _START], runs[run, _STOP]
            support, weight = stop - start, float(stop - start)
            if len(weights):
                support, weight = 0, 0.0
                for r in range(np.uint64(start), np.uint64(stop)):
                    value = weights[np.uint64(order[r])]
                    roots[r] = np.sqrt(value)
                    support, weight = support + (value > 0), weight + value
            counts[group, N_ROWS] += stop - start
            counts[group, N_SUPPORT] += support
            counts[group, WEIGHT] += weight
        low = 0
        while low < run_count:
            high, top = low + 1, runs[low, _START]
            while high < run_count and runs[high, _STOP] - top <= tile.shape[1]:
                high += 1
            _fill_tile(table, order, runs[low:high], scaling, roots, work, tile, sums)
            for run in range(low, high):
                group, start, stop = runs[run, _GROUP], runs[run, _START], runs[run, _STOP]
                out = get_address(cross_products) + group * cross_products.strides[0]
                next_window = window + len(order)
                line_count = _list_lines(table, next_window + start, next_window + stop, lines)
                _multiply_run(
                    tile, start - top, stop - start, table.shape[1], out, lines[:line_count]
                )
            low = high
    for group in range(len(cross_products)):
        copy_lower_triangle(cross_products[group])
