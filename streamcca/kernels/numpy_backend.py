"""The back end that runs on NumPy, BLAS and SciPy's sparse matrices.

Centering would fill a sparse matrix. A column that is zero in most rows has a mean that is small
beside its standard deviation, so it needs no shift and stays sparse. The others are made dense.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from streamcca import config
from streamcca.kernels.backend import (
    AffineMap,
    Backend,
    ColumnCenter,
    CovarianceProducts,
    NumericBlock,
    Sums,
    sort_by_group,
)
from streamcca.kernels.buffers import (
    NO_ROWS,
    ArrowColumns,
    ColumnBuffer,
    ColumnBuffers,
    center_tile,
    count_columns,
    create_csr,
    find_dense_columns,
    find_incomplete_rows,
    get_scratch_array,
    is_sparse,
    iter_column_chunks,
    iter_column_spans,
    slice_csr_rows,
    split_rows,
    take_columns,
    to_dense,
    to_matrices,
)
from streamcca.types import Array


class MatrixProduct(Protocol):
    """The two products of `multiply_covariance`, for one range of columns."""

    def add_scores(self, matrix: ColumnBuffer, scores: Array) -> None:
        """Add `matrix @ directions` to `scores`."""

    def add_images(self, matrix: ColumnBuffer, scores: Array) -> None:
        """Add `matrix.T @ scores` to the images."""

    def get_images(self) -> Array: ...


class NumpyBackend(Backend):
    xp: Any = np
    device: Any = "cpu"
    arrow_columns = ArrowColumns

    def to_numpy(self, array: Array) -> Array:
        return array

    def compute_sums(self, block: NumericBlock, shift: Array, factors: Array | None = None) -> Sums:
        if is_sparse(block.buffers):
            return self._compute_sparse_sums(block, shift[0])
        return self._compute_dense_sums(block, shift, factors)

    def multiply_covariance(
        self,
        blocks: Iterable[NumericBlock],
        center: ColumnCenter,
        directions: Array,
        allow_single: bool = False,
    ) -> CovarianceProducts:
        products: dict[tuple[int, int, bool, bool], MatrixProduct] = {}

        def get_product(span: slice, matrix: ColumnBuffer) -> MatrixProduct:
            shift, is_far = center.shift[span], center.is_far[span]
            is_csr, needs_no_tile = is_sparse([matrix]), _is_blas_ready(matrix) and not is_far.any()
            key = span.start, span.stop, is_csr, needs_no_tile
            if key in products:
                return products[key]
            if is_csr or needs_no_tile:
                create = self._create_sparse_product if is_csr else _PlainProduct
                products[key] = _UncenteredProduct(shift, is_far, directions[span], create)
            else:
                dtype = np.float32 if allow_single else float
                products[key] = _CenteredProduct(shift, directions[span], dtype)
            return products[key]

        offset = -center.remainder @ directions
        row_count, score_sums = 0, np.zeros_like(offset)
        with np.errstate(all="ignore"):
            for block in itertools.chain.from_iterable(map(_split_for_cache, blocks)):
                operands = [
                    (get_product(*pair), pair[1]) for pair in iter_column_spans(block.buffers)
                ]
                scores = np.tile(offset, (block.row_count, 1))
                for product, matrix in operands:
                    product.add_scores(matrix, scores)
                if block.weights is not None:
                    scores *= block.weights[:, None]
                for product, matrix in operands:
                    product.add_images(matrix, scores)
                score_sums += scores.sum(axis=0)
                row_count += block.row_count
        images = np.zeros(directions.shape)
        for (start, stop, *_), product in products.items():
            images[start:stop] += product.get_images()
        return CovarianceProducts(row_count, images, score_sums)

    def apply_affine_map(self, buffers: ColumnBuffers, mapping: AffineMap, out: Array) -> Array:
        with np.errstate(all="ignore"):
            if is_sparse(buffers) and mapping.postprocess is None:
                _map_sparse_rows(buffers, mapping, out)
                return find_incomplete_rows(buffers)
            incomplete = [
                rows.start + _map_tile(tile, mapping, out[rows])
                for rows, tile in split_rows(buffers, len(mapping.shift), 8, for_products=False)
            ]
        return np.concatenate(incomplete)

    def _compute_dense_sums(self, block: NumericBlock, shift: Array, factors: Array | None) -> Sums:
        group_count, width = shift.shape
        counts, sums = np.empty((group_count, 3)), np.zeros(shift.shape)
        cross_products = get_scratch_array("products", (group_count, width, width), np.dtype(float))
        product = get_scratch_array("product", (width, width), shift.dtype)
        for group, members in enumerate(_split_groups(block, group_count)):
            counts[group] = members.count_rows()
            for rows, buffers in split_rows(members.buffers, width, shift.itemsize):
                tile = center_tile(buffers, shift[group])
                if factors is not None:
                    tile *= factors[group]
                if members.weights is None:
                    roots = np.ones(len(tile), tile.dtype)
                else:
                    roots = np.sqrt(members.weights[rows]).astype(tile.dtype, copy=False)
                    tile *= roots[:, None]
                sums[group] += np.dot(roots, tile)
                # np.dot sees that the operands are one matrix, calls syrk and releases the GIL.
                np.dot(tile.T, tile, out=product)
                if rows.start:
                    cross_products[group] += product
                elif buffers is members.buffers and group_count == 1:  # the only tile
                    return Sums(counts, sums, product[None])
                else:
                    cross_products[group] = product
        return Sums(counts, sums, cross_products)

    def _compute_sparse_sums(self, block: NumericBlock, shift: Array) -> Sums:
        widths = list(map(count_columns, block.buffers))
        is_dense = np.repeat([not is_sparse([buffer]) for buffer in block.buffers], widths)
        is_dense |= shift != 0
        matrix = _join_sparse_columns(block.buffers, is_dense)
        products = get_scratch_array("sparse products", (len(shift), len(shift)), shift.dtype)
        sums = self._multiply_sparse(matrix, block.weights, products)
        if is_dense.any():
            buffers, columns = take_columns(block.buffers, is_dense), np.flatnonzero(is_dense)
            weighted = _scale_sparse_rows(matrix, block.weights)
            mixed = np.zeros((len(shift), len(columns))).T
            for rows, tile in split_rows(buffers, len(columns), 8, for_products=False):
                mixed += (weighted[rows].T @ center_tile(tile, shift[columns])).T
            dense_sums = self.compute_sums(
                NumericBlock(buffers, block.weights), shift[None, columns]
            )
            mixed[:, columns], sums[columns] = dense_sums.cross_products[0], dense_sums.sums[0]
            products[columns], products[:, columns] = mixed, mixed.T
        return Sums(np.array([block.count_rows()], float), sums[None], products[None])

    def _multiply_sparse(self, matrix: ColumnBuffer, weights: Array | None, out: Array) -> Array:
        """Write the weighted cross-products of `matrix` to `out`, and return its weighted sums.

        SciPy's product spends most of its time on the sparsity pattern. This gathers a row of
        `matrix` for each entry of its transpose, and lets `toarray` add up the duplicates.
        """
        transpose = _scale_sparse_rows(matrix, weights).T.tocsr()
        gathered_counts = np.append(0, np.diff(matrix.indptr)[transpose.indices].cumsum())
        band_indices = gathered_counts[transpose.indptr[:-1]] // config.MAX_GATHERED_ENTRIES
        starts = np.flatnonzero(np.diff(band_indices, prepend=-1)).tolist()
        for start, stop in itertools.pairwise([*starts, len(out)]):
            band = slice_csr_rows(transpose, start, stop)
            rows = matrix[band.indices]
            rows.data *= band.data.repeat(np.diff(rows.indptr))
            gathered = create_csr(rows.data, rows.indices, rows.indptr[band.indptr], len(out))
            gathered.toarray(out=out[start:stop])
        if weights is not None:  # which were rounded into one operand only
            out[:] = (out + out.T) / 2
        return transpose @ np.ones(matrix.shape[0])

    def _create_sparse_product(self, directions: Array) -> MatrixProduct:
        return _PlainProduct(directions)


def _split_groups(block: NumericBlock, group_count: int) -> Iterator[NumericBlock]:
    if block.codes is None:
        yield block
        return
    order, edges = sort_by_group(block.codes, group_count)
    block = block.take_rows(order[edges[0] :])
    for start, stop in itertools.pairwise((edges - edges[0]).tolist()):
        yield block.slice_rows(slice(start, stop))


def _join_sparse_columns(buffers: ColumnBuffers, is_dense: Array) -> ColumnBuffer:
    """Return `buffers` as one float64 CSR matrix, in which the columns `is_dense` are empty."""
    terms = []
    for span, buffer in iter_column_spans(buffers):
        if not is_sparse([buffer]):
            continue
        indices = buffer.indices + span.start if span.start else buffer.indices
        values = buffer.data.astype(float, copy=False)
        matrix = create_csr(values, indices, buffer.indptr, len(is_dense))
        if is_dense[span].any():
            matrix = matrix.copy()
            matrix.data[is_dense[matrix.indices]] = 0
            matrix.eliminate_zeros()
        terms.append(matrix)
    return functools.reduce(operator.add, terms)


def _scale_sparse_rows(matrix: ColumnBuffer, weights: Array | None) -> ColumnBuffer:
    if weights is None:
        return matrix
    values = matrix.data * np.repeat(weights, np.diff(matrix.indptr))
    return create_csr(values, matrix.indices, matrix.indptr, matrix.shape[1])


def _is_blas_ready(buffer: ColumnBuffer) -> bool:
    """Return whether BLAS can multiply `buffer` in float64 without a copy."""
    is_matrix = isinstance(buffer, np.ndarray) and buffer.ndim == 2
    return is_matrix and buffer.dtype == float and min(buffer.strides) == 8


def _map_tile(buffers: ColumnBuffers, mapping: AffineMap, out: Array) -> Array:
    tile, offset = buffers[0], mapping.uncentered_offset
    if offset is None or len(buffers) > 1 or not _is_blas_ready(tile):
        tile = center_tile([to_dense(buffers)] if is_sparse(buffers) else buffers, mapping.shift)
        offset = mapping.offset
    operand = functools.reduce(np.matmul, mapping.factors[:-1], tile)
    result = np.matmul(operand, mapping.factors[-1], None if mapping.postprocess else out)
    # BLAS may skip a coefficient of zero, but any other propagates NaN and infinity.
    is_complete = mapping.uses_every_column and np.isfinite(result.sum())
    result += offset
    incomplete = NO_ROWS if is_complete else find_incomplete_rows([tile])
    if mapping.postprocess:
        out[:] = mapping.postprocess(tile, result)
    return incomplete


def _map_sparse_rows(buffers: ColumnBuffers, mapping: AffineMap, out: Array) -> None:
    matrix, *later_factors = mapping.factors
    shift, offset = mapping.shift, mapping.uncentered_offset
    if len(buffers) == 1 and offset is not None:
        product = buffers[0] @ matrix
    else:
        offset, is_dense = mapping.offset, find_dense_columns(buffers, None)
        product = _join_sparse_columns(buffers, is_dense) @ matrix - (shift * ~is_dense) @ matrix
        if is_dense.any():
            tile = center_tile(take_columns(buffers, is_dense), shift[is_dense])
            product += tile @ matrix[is_dense]
    np.add(functools.reduce(np.matmul, later_factors, product), offset, out)


def _split_for_cache(block: NumericBlock) -> Iterator[NumericBlock]:
    """Yield `block` as matrices, in ranges of rows that stay in the cache for both products."""
    block = NumericBlock(to_matrices(block.buffers), block.weights)
    if is_sparse(block.buffers):
        yield block
        return
    width = sum(map(count_columns, block.buffers))
    step = max(config.TILE_ROWS, config.TILE_ROWS * config.TILE_COLUMNS // width)
    for start in range(0, block.row_count, step):
        yield block.slice_rows(slice(start, start + step))


class _PlainProduct:
    def __init__(self, directions: Array) -> None:
        self._directions, self._images = directions, np.zeros(directions.shape)

    def add_scores(self, matrix: ColumnBuffer, scores: Array) -> None:
        scores += matrix @ self._directions

    def add_images(self, matrix: ColumnBuffer, scores: Array) -> None:
        self._images += matrix.T @ scores

    def get_images(self) -> Array:
        return self._images


class _CenteredProduct:
    """Multiplies `matrix − shift` in `dtype`, one tile at a time."""

    def __init__(self, shift: Array, directions: Array, dtype: type) -> None:
        self._shift: Array = shift.astype(dtype)
        self._directions: Array = directions.astype(dtype, copy=False)
        self._shift_error = self._shift - shift
        self._offset = self._shift_error @ directions
        self._images, self._score_sums = np.zeros(directions.shape), np.zeros_like(self._offset)

    def add_scores(self, matrix: ColumnBuffer, scores: Array) -> None:
        scores += self._offset
        for columns in iter_column_chunks(matrix):
            scores += self._center_columns(matrix, columns) @ self._directions[columns]

    def add_images(self, matrix: ColumnBuffer, scores: Array) -> None:
        self._score_sums += scores.sum(axis=0)
        scores = scores.astype(self._shift.dtype, copy=False)
        for columns in iter_column_chunks(matrix):
            self._images[columns] += self._center_columns(matrix, columns).T @ scores

    def get_images(self) -> Array:
        if self._shift_error.any():
            self._images += np.outer(self._shift_error, self._score_sums)
        return self._images

    def _center_columns(self, matrix: Array, columns: slice) -> Array:
        return center_tile([matrix[:, columns]], self._shift[columns])


class _UncenteredProduct:
    """Multiplies `matrix` uncentered, and subtracts the product of `shift` from the results.

    The columns `is_far`, which only a sparse matrix may have, are centered first.
    """

    def __init__(
        self,
        shift: Array,
        is_far: Array,
        directions: Array,
        create_product: Callable[[Array], MatrixProduct],
    ) -> None:
        self._shift, self._far_columns = shift, np.flatnonzero(is_far)
        self._far_product = _CenteredProduct(shift[is_far], directions[is_far], float)
        if is_far.any():
            directions = directions * ~is_far[:, None]
        self._product = create_product(directions)
        self._offset = shift @ directions
        self._score_sums = np.zeros_like(self._offset)

    def add_scores(self, matrix: ColumnBuffer, scores: Array) -> None:
        scores -= self._offset
        self._product.add_scores(matrix, scores)
        if len(self._far_columns):
            self._far_product.add_scores(matrix[:, self._far_columns].toarray(), scores)

    def add_images(self, matrix: ColumnBuffer, scores: Array) -> None:
        self._score_sums += scores.sum(axis=0)
        self._product.add_images(matrix, scores)
        if len(self._far_columns):
            self._far_product.add_images(matrix[:, self._far_columns].toarray(), scores)

    def get_images(self) -> Array:
        images = self._product.get_images()
        images -= np.outer(self._shift, self._score_sums)
        images[self._far_columns] = self._far_product.get_images()
        return images
