"""Accumulate the moments of blocks: number their groups, find incomplete rows and size products.

`precision` holds the accuracy rules, and the selected back end does the arithmetic.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from streamcca import config, kernels
from streamcca.kernels.backend import Backend, NumericBlock, Sums, sort_by_group
from streamcca.kernels.buffers import (
    NO_ROWS,
    ColumnBuffers,
    center_columns,
    choose_tile_order,
    count_columns,
    fill_tile,
    find_incomplete_rows,
    find_null_rows,
    is_sparse,
    release_large_scratch,
    to_dense,
)
from streamcca.kernels.precision import OutOfRangeError, ShiftedAccumulator, can_cast_to_single
from streamcca.moments.moments import (
    LowRankMoments,
    Moments,
    check_matrix_memory,
    get_max_factor_rows,
)
from streamcca.schema.categorical import Labels
from streamcca.types import Array

__all__ = ["Accumulator", "LowRankAccumulator", "OutOfRangeError"]

_MAX_COPIED_VALUE = 1e15  # below this, float64 holds every integer
_MIN_FACTOR_VALUE = 1e-100  # below this or above its inverse, squares need the range check


class _Block:
    """Rows whose codes index `group_indices`, the accumulator's indices of their groups."""

    def __init__(
        self, rows: NumericBlock, group_indices: Array, backend: Backend, is_searched: bool = True
    ) -> None:
        self.rows, self._group_indices, self._backend = rows, group_indices, backend
        self.groups = group_indices if len(group_indices) == 1 else np.unique(group_indices)
        self.excluded_count = 0
        self._is_searched = is_searched

    def exclude_rows(self, indices: Array) -> bool:
        """Set the code -1 for the rows at `indices`, and return whether that changed any."""
        codes = self.rows.codes
        if codes is not None:
            indices = indices[codes[indices] >= 0]
        if not len(indices):
            return False
        codes = np.zeros(self.rows.row_count, np.int8) if codes is None else codes.copy()
        codes[indices] = -1
        self.rows = self.rows._replace(codes=codes)
        self.excluded_count += len(indices)
        return True

    def exclude_incomplete_rows(self) -> bool:
        """Search once for rows that are not finite, and return whether any more were excluded."""
        if self._is_searched:
            return False
        self._is_searched = True
        buffers, weights, _ = self.rows
        searched = buffers if weights is None else [*buffers, weights]
        return self.exclude_rows(find_incomplete_rows(searched))

    def split_groups(self) -> Iterator[_Block]:
        """Yield one block for each group that has rows."""
        if self.rows.codes is None:
            yield self
            return
        self.exclude_incomplete_rows()
        rows = self.select_groups(self.groups)
        assert rows.codes is not None
        order, edges = sort_by_group(rows.codes, len(self.groups))
        for code in np.flatnonzero(np.diff(edges)):
            members = rows.take_rows(order[edges[code] : edges[code + 1]])
            yield _Block(members, self.groups[code, None], self._backend)

    def split_dense(self, row_count: int) -> Iterator[_Block]:
        """Yield dense blocks of `row_count` rows. Incomplete rows must have been excluded."""
        for start in range(0, self.rows.row_count, row_count):
            rows = self.rows.slice_rows(slice(start, start + row_count))
            arrays = [each.toarray() if is_sparse([each]) else each for each in rows.buffers]
            yield _Block(rows._replace(buffers=arrays), self._group_indices, self._backend)

    def get_row_groups(self) -> Array:
        """Return each row's group index, or -1 if the row is excluded."""
        if self.rows.codes is None:
            return self._group_indices.repeat(self.rows.row_count)
        return np.append(self._group_indices, -1).take(self.rows.codes)

    def select_groups(self, groups: Array) -> NumericBlock:
        """Return the rows with codes that index `groups`, and -1 for those of other groups."""
        if self.rows.codes is None or np.array_equal(groups, self._group_indices):
            return self.rows
        positions = np.searchsorted(groups, self._group_indices)
        is_selected = groups.take(positions, mode="clip") == self._group_indices
        new_codes = np.append(np.where(is_selected, positions, -1), -1)
        new_codes = new_codes.astype(np.min_scalar_type(-len(groups)))
        return self.rows._replace(codes=new_codes.take(self.rows.codes))

    def compute_sums(self, groups: Array, shift: Array, factors: Array | None = None) -> Sums:
        sums = self._backend.compute_sums(self.select_groups(groups), shift, factors)
        # A value that is not finite shows in the squares, so complete data needs no other check.
        if not self._backend.xp.isfinite(sums.squares).all() and self.exclude_incomplete_rows():
            return self.compute_sums(groups, shift, factors)
        return sums


class _RowBuffer:
    """Exact copies of short blocks of wide rows, collected until they are worth a product.

    Each product costs a few passes over a width × width matrix, as much as multiplying several
    hundred rows. Folds, small row groups and the batches of a stream often have fewer.
    """

    def __init__(self, like: ColumnBuffers, shape: tuple[int, int], dtype: np.dtype[Any]) -> None:
        self.values = np.empty(shape, dtype, choose_tile_order(like))
        self.row_count = 0
        self._weights: list[Array] = []
        self._groups: list[Array] = []

    def append_block(self, block: _Block) -> bool:
        """Copy `block` and return True, unless a value is so large that a copy may round it."""
        buffers, weights, _ = block.rows
        copy = self.values[self.row_count : self.row_count + block.rows.row_count]
        fill_tile(copy, buffers, np.zeros(copy.shape[1], copy.dtype))
        if copy.itemsize == 8:
            low, high = np.fmin.reduce(copy, axis=None), np.fmax.reduce(copy, axis=None)
            if not -_MAX_COPIED_VALUE < low <= high < _MAX_COPIED_VALUE:
                return False
        self.row_count += len(copy)
        self._groups.append(block.get_row_groups())
        if weights is not None:
            self._weights.append(weights.copy())
        return True

    def pop_block(self, backend: Backend) -> _Block:
        """Remove and return all rows, which are valid until the next `append_block`."""
        weights = np.concatenate(self._weights) if self._weights else None
        row_groups = np.concatenate(self._groups)
        groups = np.unique(row_groups[row_groups >= 0])
        codes = np.where(row_groups < 0, -1, np.searchsorted(groups, row_groups))
        rows = NumericBlock(
            [self.values[: self.row_count]], weights, codes if codes.any() else None
        )
        self.row_count, self._weights, self._groups = 0, [], []
        return _Block(rows, groups, backend)


class Accumulator:
    """Accumulates the moments of the complete rows of blocks of `width` columns.

    The size of the whole `job` may justify compiled code. `expects_missing` only saves time.
    """

    def __init__(
        self,
        width: int,
        allow_single: bool = False,
        job: kernels.JobSize | None = None,
        expects_missing: bool = False,
    ) -> None:
        check_matrix_memory(width)
        self._width, self._allow_single, self._job = width, allow_single, job
        self._expects_missing = expects_missing
        self._backend = kernels.select_backend()
        self._shifted = ShiftedAccumulator(width, self._backend)
        self._group_indices: dict[Hashable, int] = {}
        self._buffer: _RowBuffer | None = None
        self._row_count = 0
        self.used_single = False  # whether `finish_moments` has returned a float32 product

    def add_block(
        self,
        buffers: ColumnBuffers,
        weights: Array | None = None,
        groups: Labels | None = None,
        is_unlabeled: Array | None = None,
    ) -> Array:
        """Add the complete rows, and return the sorted indices of the others.

        A row is incomplete if a value or its weight is not finite, its group code is -1, or it is
        in the mask `is_unlabeled`. Every call has `weights`, or none. Raises OutOfRangeError.
        """
        codes, keys = groups or (None, [None])
        if is_unlabeled is not None:
            codes = np.where(is_unlabeled, -1, 0 if codes is None else codes)
        rows = NumericBlock(buffers, weights, codes)
        self._check_shapes(rows, len(keys))
        if not rows.row_count:
            return NO_ROWS
        has_unlabeled = codes is not None and codes.min() < 0
        if len(keys) == 1 and not has_unlabeled:
            rows = NumericBlock(buffers, weights)
        is_first_block = not self._row_count
        self._row_count += rows.row_count
        seconds_saved = kernels.estimate_seconds_saved(buffers, len(keys))
        job = self._job or kernels.JobSize(self._row_count)
        self._backend = kernels.select_backend(seconds_saved, rows.row_count, job)
        block = _Block(rows, self._index_groups(keys), self._backend, is_searched=False)
        if block.exclude_rows(find_null_rows(buffers)) and is_first_block:
            self._expects_missing = False  # beyond the nulls, which need no search
        null_count = block.excluded_count
        # Searching first is cheaper than multiplying twice.
        if self._expects_missing or is_sparse(buffers):
            block.exclude_incomplete_rows()
        if block.rows.codes is None or block.rows.codes.max() >= 0:
            with np.errstate(all="ignore"):
                self._add_rows(block)
        self._expects_missing = block.excluded_count > null_count
        return NO_ROWS if block.rows.codes is None else np.flatnonzero(block.rows.codes < 0)

    def finish_moments(self) -> dict[Hashable, Moments]:
        """Return the moments of the groups that have rows. Without groups, the key is None."""
        with np.errstate(all="ignore"):
            self._flush_buffer()
            self._buffer = None
            release_large_scratch()
            moments = self._shifted.finish_moments()
        self.used_single |= self._shifted.used_single
        return {key: moments[i] for key, i in self._group_indices.items() if i in moments}

    def finish_ungrouped_moments(self) -> Moments:
        """Return the moments of the rows that came without groups."""
        return self.finish_moments().get(None) or Moments.create_empty(self._width)

    def _check_shapes(self, rows: NumericBlock, group_count: int) -> None:
        lengths = {each.shape[0] for each in (*rows.buffers, *rows[1:]) if each is not None}
        width = sum(map(count_columns, rows.buffers))
        if len(lengths) > 1 or width != self._width:
            raise ValueError(
                f"A block must have {self._width} columns of one length; got {width} columns with "
                f"lengths {sorted(lengths)}."
            )
        if rows.codes is not None and rows.codes.max(initial=-1) >= group_count:
            raise ValueError(f"codes must be below {group_count}; got {rows.codes.max()}.")

    def _index_groups(self, keys: list[Hashable]) -> Array:
        known_count = len(self._group_indices)
        indices = [self._group_indices.setdefault(key, len(self._group_indices)) for key in keys]
        group_count = len(self._group_indices)
        if group_count > max(known_count, 1):
            check_matrix_memory(self._width, group_count)
            self._shifted.reserve_groups(group_count)
        return np.array(indices, np.intp)

    def _can_use_single(self, block: _Block) -> bool:
        return self._allow_single and can_cast_to_single(block.rows.buffers)

    def _add_rows(self, block: _Block) -> None:
        if not self._try_buffering(block):
            self._multiply_block(block)

    def _multiply_block(self, block: _Block) -> None:
        is_narrow = self._width <= config.MAX_COMPILED_COLUMNS
        has_sparse = is_sparse(block.rows.buffers)
        group_count, value_count = len(block.groups), block.rows.row_count * self._width
        has_small_groups = value_count < config.MIN_SPARSE_GROUP_VALUES * group_count
        chunks: Iterable[_Block] = [block]
        if has_sparse and is_narrow and group_count > 1 and has_small_groups:
            chunks = block.split_dense(config.MAX_SUMS_BYTES // (8 * self._width))
        elif has_sparse or not is_narrow:
            chunks = block.split_groups()
        allow_single = self._can_use_single(block)
        step = max(config.MAX_SUMS_BYTES // (8 * self._width**2), 1)
        for chunk in chunks:
            for start in range(0, len(chunk.groups), step):
                self._shifted.add_rows(chunk, chunk.groups[start : start + step], allow_single)

    def _try_buffering(self, block: _Block) -> bool:
        """Copy `block` to the row buffer if it is wide and short, and return whether it was."""
        buffers, row_count = block.rows.buffers, block.rows.row_count
        is_narrow = self._width < config.MIN_BUFFERED_COLUMNS
        if is_narrow or is_sparse(buffers) or _has_long_double(buffers):
            return False
        dtype = np.dtype(np.float32 if self._can_use_single(block) else float)
        # A group's rows take at most the memory of two width × width matrices.
        rows_per_group = min(config.MAX_BUFFERED_ROWS, 16 * self._width // dtype.itemsize)
        capacity = len(block.groups) * rows_per_group
        if 2 * row_count > capacity:
            return False
        block.exclude_incomplete_rows()  # while the caller can still locate them
        buffer = self._buffer
        if buffer is None or buffer.values.dtype != dtype or len(buffer.values) < capacity:
            self._flush_buffer()
            buffer = self._buffer = _RowBuffer(buffers, (capacity, self._width), dtype)
        elif buffer.row_count + row_count > len(buffer.values):
            self._flush_buffer()
        return buffer.append_block(block)

    def _flush_buffer(self) -> None:
        if self._buffer and self._buffer.row_count:
            self._multiply_block(self._buffer.pop_block(self._backend))


class LowRankAccumulator(Accumulator):
    """Retains rows without groups as a factor of their matrix, until they are too many for one."""

    def __init__(
        self, width: int, allow_single: bool, job: kernels.JobSize | None, expects_missing: bool
    ) -> None:
        super().__init__(width, allow_single, job, expects_missing)
        self._free_rows = get_max_factor_rows(width)
        if job and job.n_rows > self._free_rows:
            self._free_rows = 0
        self._retained: list[NumericBlock] = []

    def finish_moments(self) -> dict[Hashable, Moments]:
        with np.errstate(all="ignore"):
            moments = self._build_low_rank_moments() if self._retained else None
            if moments:
                return {None: moments}
            self._flush_retained()
        return super().finish_moments()

    def _add_rows(self, block: _Block) -> None:
        buffers, weights, _ = block.rows
        has_room = block.rows.row_count <= self._free_rows
        if has_room and list(self._group_indices) == [None] and not _has_long_double(buffers):
            values = to_dense(buffers)
            if not (np.abs(values) > _MAX_COPIED_VALUE).any():
                block.exclude_incomplete_rows()
                complete = np.flatnonzero(block.get_row_groups() >= 0)
                if len(complete):
                    self._retained.append(NumericBlock([values], weights).take_rows(complete))
                    self._free_rows -= len(complete)
                return
        self._flush_retained()
        super()._add_rows(block)

    def _build_low_rank_moments(self) -> Moments | None:
        """Return the moments of the retained rows, or None if a square may be out of range."""
        values = np.concatenate([rows.buffers[0] for rows in self._retained])
        weights = np.ones(len(values))
        if self._retained[0].weights is not None:
            weights = np.concatenate([rows.weights for rows in self._retained])
        centered, _, shift, remainder = center_columns(values, weights)
        factor = centered[(weights > 0) & (len(values) > 1)]  # a single row has rank 0
        release_large_scratch()
        sizes = np.abs(factor).max(axis=0, initial=0)
        sizes = sizes[sizes != 0]
        if not ((sizes > _MIN_FACTOR_VALUE) & (sizes < 1 / _MIN_FACTOR_VALUE)).all():
            return None
        counts = len(values), int(np.count_nonzero(weights)), float(weights.sum())
        return LowRankMoments(*counts, shift, remainder, factor)

    def _flush_retained(self) -> None:
        retained, self._retained, self._free_rows = self._retained, [], 0
        for rows in retained:
            super()._add_rows(_Block(rows, np.zeros(1, np.intp), self._backend))


def _has_long_double(buffers: ColumnBuffers) -> bool:
    return any(buffer.dtype.itemsize > 8 for buffer in buffers)
