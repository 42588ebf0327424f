"""The accuracy rules: sums about a shift, and the test that allows float32 products.

The shift is each column's value nearest its mean. It lies within one standard deviation of the
mean, and makes a constant exactly zero. A *segment* is the rows of a group that share one shift.
When the mean drifts away, the segment is closed into Moments and a new one begins.

Rounding moves entry (i, j) of a product by about ε·√(DᵢDⱼ), where D holds the sums of squares
that were multiplied. If the centered cross-products C satisfy C ⪰ τ·D, that error is small relative
to C in every direction, and stays so in sums, column subsets and Schur complements. C only grows
as rows are added, so C ⪰ g·τ·D also covers later rows until D has grown g-fold.
"""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

from streamcca.kernels.backend import N_ROWS, WEIGHT, Backend, NumericBlock, Sums, sort_by_group
from streamcca.kernels.buffers import (
    ColumnBuffers,
    find_dense_columns,
    find_incomplete_rows,
    is_sparse,
    take_columns,
    to_dense,
)
from streamcca.moments.moments import Moments
from streamcca.types import Array

_SAMPLE_ROWS = 32
# For all groups together. A poor shift is detected later, so many groups may have few rows each.
_MAX_SAMPLED_ROWS = 8192
# The largest share of a sum of squares that the correction for the shift may cancel.
_MAX_CANCELED_SHARE = 0.98
_TAU = 1e-3
# With fewer rows the float32 test fails by chance, and float64 costs next to nothing.
_MIN_SINGLE_ROWS = 2048
_MAX_UNSCALED_MAGNITUDE = 2.0**24
_CACHED_VALUES = 1 << 16


class OutOfRangeError(ArithmeticError):
    """The squares of a column do not fit in float64. The argument is the column's index."""


class GroupedRows(Protocol):
    """Rows that may be multiplied more than once. `groups` are indices in ascending order."""

    def select_groups(self, groups: Array) -> NumericBlock: ...

    def compute_sums(self, groups: Array, shift: Array, factors: Array | None = None) -> Sums: ...


class _Summary(NamedTuple):
    """The vectors of `Sums` that the rules test, in host memory."""

    counts: Array
    sums: Array
    squares: Array

    def has_drifted(self) -> Array:
        """Return, for each group, whether a column's mean lies too far from its shift."""
        mean_squares = self.sums * (self.sums / self.counts[:, WEIGHT, None])
        return np.asarray((mean_squares > _MAX_CANCELED_SHARE * self.squares).any(axis=1))

    def mask_out_of_range(self) -> Array:
        """Mask the sums of squares that have overflowed or underflowed."""
        return ~(self.squares < 1e300) | ((self.squares < 1e-290) & (self.sums != 0))


class ShiftedAccumulator:
    """Adds up the sums of numbered groups. Each rule tests many groups at once.

    The running sums stay on the device of `backend`. A matrix reaches the host only when its
    segment is closed, or for the float32 test.
    """

    def __init__(self, width: int, backend: Backend) -> None:
        self.used_single = False
        self._width, self._backend = width, backend
        self._closed: dict[int, Moments] = {}
        self._allocate_state(1)

    def reserve_groups(self, group_count: int) -> None:
        if group_count > len(self._shift):
            old_state = self._list_state()
            self._allocate_state(max(group_count, len(self._shift) * 3 // 2))
            for old, new in zip(old_state, self._list_state(), strict=True):
                new[: len(old)] = old

    def add_rows(self, block: GroupedRows, groups: Array, allow_single: bool) -> None:
        """Add the rows of `groups`, trying float32 products first if `allow_single`."""
        new_groups = groups[self._get_counts()[groups, WEIGHT] == 0]
        if len(new_groups):
            sample_size = min(max(_MAX_SAMPLED_ROWS // len(new_groups), 3), _SAMPLE_ROWS)
            self._update_shifts(block, new_groups, sample_size, allow_single)
        if allow_single:
            groups = self._try_single(block, groups)
            if not len(groups):
                return
        sums = self._compute_double_sums(block, groups)
        has_drifted = self._summarize_totals(groups, sums).has_drifted()
        self._add_sums(groups, sums, ~has_drifted)
        for group in groups[has_drifted, None]:
            self._close_segments(group.tolist(), group)
            for array in self._list_state():
                array[group] = 0
            self._update_shifts(block, group, None, allow_single)
            self._add_sums(group, self._compute_double_sums(block, group), np.ones(1, bool))

    def finish_moments(self) -> dict[int, Moments]:
        """Close every segment, and return the moments of the groups that have rows."""
        used_groups = np.flatnonzero(self._get_counts()[:, N_ROWS])
        if len(used_groups):
            stop = int(used_groups[-1]) + 1
            self._close_segments(range(stop), slice(stop))
            self._allocate_state(len(self._shift))  # the moments now own the old memory
        return self._closed

    def _allocate_state(self, group_count: int) -> None:
        xp, device = self._backend.xp, self._backend.device
        shape = group_count, self._width
        shapes = (group_count, 3), shape, (*shape, self._width)
        self._totals = Sums(*(xp.zeros(each, dtype=xp.float64, device=device) for each in shapes))
        self._shift = np.zeros(shape)
        # For float32: the factors (0 until chosen), how far the squares may grow before the next
        # test, how often the test has failed, and how many blocks to leave to float64.
        self._factors, self._max_squares = np.zeros((2, *shape))
        self._failure_counts, self._backoff_blocks = np.zeros((2, group_count))

    def _list_state(self) -> list[Array]:
        single_state = self._factors, self._max_squares, self._failure_counts, self._backoff_blocks
        return [*self._totals, self._shift, *single_state]

    def _get_counts(self) -> Array:
        return self._backend.to_numpy(self._totals.counts)

    def _summarize_sums(self, sums: Sums) -> _Summary:
        return _Summary(*map(self._backend.to_numpy, (sums.counts, sums.sums, sums.squares)))

    def _summarize_totals(self, groups: Array, sums: Sums) -> _Summary:
        """Summarize the segments of `groups` as they would be with `sums` added."""
        pairs = zip(self._summarize_sums(self._totals), self._summarize_sums(sums), strict=True)
        return _Summary(*(total[groups] + increment for total, increment in pairs))

    def _update_shifts(
        self, block: GroupedRows, groups: Array, sample_size: int | None, allow_single: bool
    ) -> None:
        shift, sample = _choose_shifts(block.select_groups(groups), len(groups), sample_size)
        self._shift[groups] = shift
        self._factors[groups] = _choose_factors(sample) if allow_single else 0

    def _add_sums(self, groups: Array, sums: Sums, is_accepted: Array) -> None:
        if not is_accepted.all():
            groups, sums = groups[is_accepted], sums.select_groups(is_accepted)
        is_consecutive = len(groups) and groups[-1] - groups[0] == len(groups) - 1
        index = slice(groups[0], groups[-1] + 1) if is_consecutive else groups  # saves a copy
        for total, increment in zip(self._totals, sums, strict=True):
            total[index] += increment

    def _compute_double_sums(self, block: GroupedRows, groups: Array) -> Sums:
        sums = block.compute_sums(groups, self._shift[groups])
        summary = self._summarize_sums(sums)
        is_invalid = summary.mask_out_of_range()
        if is_invalid.any():
            # Rows of negligible weight may underflow without harm.
            is_invalid &= (summary.counts[:, WEIGHT, None] > 1e-100) | ~np.isfinite(summary.squares)
            if is_invalid.any():
                raise OutOfRangeError(int(is_invalid.any(axis=0).argmax()))
        return sums

    def _try_single(self, block: GroupedRows, groups: Array) -> Array:
        """Add float32 products where they are shown to be accurate, and return the other groups."""
        is_added = self._select_single_candidates(block.select_groups(groups), groups)
        candidates = groups[is_added]
        if not len(candidates):
            return groups
        sums, is_accepted = self._compute_single_sums(block, candidates)
        has_weight = self._backend.to_numpy(sums.counts)[:, WEIGHT] > 0
        totals = self._summarize_totals(candidates, sums)
        is_accepted &= has_weight & ~totals.has_drifted()
        needs_test = is_accepted & (totals.squares > self._max_squares[candidates]).any(axis=1)
        for index in np.flatnonzero(needs_test):
            group = candidates[index]
            counts, column_sums, squares = (array[index] for array in totals)
            products = self._totals.cross_products[group] + sums.cross_products[index]
            comoment = self._backend.to_numpy(products)
            _center_products(comoment[None], column_sums[None], counts[WEIGHT, None])
            growth = _find_safe_growth(comoment, squares, counts[N_ROWS])
            if growth:
                self._max_squares[group] = growth * squares
            is_accepted[index] = growth > 0
        # Exponential backoff, so that ill-conditioned data wastes few products.
        rejected = candidates[has_weight & ~is_accepted]
        self._failure_counts[rejected] += 1
        self._backoff_blocks[rejected] = 2 ** self._failure_counts[rejected] - 2
        self._add_sums(candidates, sums, is_accepted)
        self.used_single |= bool(is_accepted.any())
        is_added[is_added] = is_accepted
        return groups[~is_added]

    def _select_single_candidates(self, rows: NumericBlock, groups: Array) -> Array:
        """Mask the `groups` to try in float32, and count this block against each one's backoff."""
        min_rows = max(_MIN_SINGLE_ROWS, 2 * self._width)
        row_counts = self._get_counts()[groups, N_ROWS]
        if rows.codes is None:
            row_counts += rows.row_count
        elif (row_counts < min_rows).any():
            row_counts += np.bincount(rows.codes[rows.codes >= 0], minlength=len(groups))
        is_waiting = self._backoff_blocks[groups] > 0
        self._backoff_blocks[groups] -= is_waiting
        # No factors were chosen if the shift came from rows of a wider dtype.
        return (row_counts >= min_rows) & ~is_waiting & (self._factors[groups, 0] != 0)

    def _compute_single_sums(self, block: GroupedRows, groups: Array) -> tuple[Sums, Array]:
        """Return the sums, and a mask of the groups whose squares are within float32's range."""
        shift, factors = self._shift[groups].astype(np.float32), self._factors[groups]
        is_scaled = (factors != 1).any()
        sums = block.compute_sums(groups, shift, factors.astype(np.float32) if is_scaled else None)
        squares = self._backend.to_numpy(sums.squares)
        is_in_range = _is_in_single_range(block.select_groups(groups), shift, squares)
        if is_scaled:
            divisors = self._backend.xp.asarray(factors, device=self._backend.device)
            products = sums.cross_products / (divisors[:, :, None] * divisors[:, None])
            sums = Sums(sums.counts, sums.sums / divisors, products)
        return sums, is_in_range

    def _close_segments(self, groups: Iterable[int], index: Array | slice) -> None:
        """Convert the sums of `groups`, at `index`, to Moments. A slice is not copied."""
        sums = Sums(*map(self._backend.to_numpy, self._totals.select_groups(index)))
        for group, moments in zip(groups, _convert_sums(sums, self._shift[index]), strict=True):
            if moments.n_rows:
                earlier = self._closed.get(group)
                self._closed[group] = moments if earlier is None else earlier + moments


def compute_block_moments(
    buffers: ColumnBuffers, backend: Backend, allow_single: bool
) -> Moments | None:
    """Return the moments of dense `buffers` about their first row, in one float64 product.

    The result is None if a rule rejects that product, or if float32 should be tried.
    """
    if allow_single and len(buffers[0]) >= _MIN_SINGLE_ROWS and can_cast_to_single(buffers):
        return None
    shift = to_dense([buffer[:1] for buffer in buffers])
    with np.errstate(all="ignore"):
        sums = backend.compute_sums(NumericBlock(buffers), shift, None)
        sums = Sums(*(backend.to_numpy(array).copy() for array in sums))
        summary = _Summary(sums.counts, sums.sums, sums.squares)
        if summary.mask_out_of_range().any() or summary.has_drifted().any():
            return None
    return _convert_sums(sums, shift)[0]


def _convert_sums(sums: Sums, shifts: Array) -> list[Moments]:
    """Convert `sums` in host memory to the moments of each group, which take over that memory."""
    counts, column_sums, comoments = sums
    weights = np.where(counts[:, WEIGHT] == 0, 1, counts[:, WEIGHT])
    squares = comoments.diagonal(0, 1, 2)  # a view, which follows the centering
    noise = 1e-14 * squares
    _center_products(comoments, column_sums, weights)
    # Only where no float64 equals the constant, as with integers beyond 2^53.
    is_constant = (squares <= noise) & (noise > 0)
    if is_constant.any():
        comoments[is_constant] = comoments.mT[is_constant] = 0
    fields = counts.tolist(), shifts, column_sums / weights[:, None], comoments
    return [
        Moments(int(row_count), int(support), weight, *arrays)
        for (row_count, support, weight), *arrays in zip(*fields, strict=True)
    ]


def _center_products(products: Array, sums: Array, weights: Array) -> None:
    """Turn `products` about the shift (g, p, p) into products about the mean, in cached chunks."""
    roots = sums / np.sqrt(weights)[:, None]
    step = max(_CACHED_VALUES // max(roots.size, 1), 1)
    for start in range(0, roots.shape[1], step):
        rows = slice(start, start + step)
        products[:, rows] -= roots[:, rows, None] * roots[:, None]


def _choose_shifts(
    block: NumericBlock, group_count: int, sample_size: int | None
) -> tuple[Array, Array]:
    """Return each group's shift (g, p), and a few of its rows minus that shift (g, rows, p).

    It inspects `sample_size` rows of each group or, with None, all rows of a single group.
    """
    if is_sparse(block.buffers):
        is_dense = find_dense_columns(block.buffers, block.weights)
        shift = np.zeros((1, len(is_dense)))
        if is_dense.any():
            dense_block = NumericBlock(take_columns(block.buffers, is_dense), block.weights)
            shift[:, is_dense] = _choose_shifts(dense_block, 1, sample_size)[0]
        return shift, np.zeros((1, *shift.shape))
    values, weights = _sample_rows(block, group_count, sample_size)
    _, row_count, width = values.shape
    shares = weights / weights.sum(axis=1, keepdims=True)
    distances = np.abs(values - shares[:, None] @ values)
    is_unused = weights == 0
    distances[is_unused], values[is_unused] = np.inf, 0
    shift = values[np.arange(group_count)[:, None], distances.argmin(axis=1), np.arange(width)]
    step = 1 + row_count // (2 * _SAMPLE_ROWS)
    sample = values[:, ::step] - shift[:, None]
    sample[is_unused[:, ::step]] = 0
    return shift, sample


def _sample_rows(
    block: NumericBlock, group_count: int, sample_size: int | None
) -> tuple[Array, Array]:
    """Return evenly spaced rows (g, size, p), and their weights, which are 0 for unusable rows."""
    if block.codes is None:
        step = max(block.row_count // sample_size, 1) if sample_size else 1
        indices = np.arange(0, block.row_count, step)
        weights = np.ones(len(indices))
    else:
        order, edges = sort_by_group(block.codes, group_count)
        lengths = np.diff(edges)[:, None]
        size = sample_size or max(lengths.item(), 1)
        positions = edges[:-1, None] + np.arange(size) * lengths // size
        indices = order.take(positions.ravel(), mode="clip")
        weights = np.repeat(lengths > 0, size).astype(float)
    sample = block.take_rows(indices)
    values = to_dense(sample.buffers)
    if sample.weights is not None:
        weights *= sample.weights
    unusable = find_incomplete_rows([values, weights])
    values[unusable] = weights[unusable] = 0
    return values.reshape(group_count, -1, values.shape[1]), weights.reshape(group_count, -1)


def can_cast_to_single(buffers: ColumnBuffers) -> bool:
    """Return whether `buffers` are dense, and float32 holds every value of their dtypes exactly."""
    return not is_sparse(buffers) and all(np.can_cast(each.dtype, np.float32) for each in buffers)


def _choose_factors(sample: Array) -> Array:
    """Choose the multipliers (g, p) of centered columns from a `sample` of rows (g, rows, p).

    Powers of two keep squares within float32's range. Values with few digits, such as former
    float16, round with a bias that adds up, so an irrational factor fills their mantissas. Small
    integers are not scaled, since a tile's sums of their products are exact.
    """
    magnitudes = np.abs(sample).max(axis=1)
    is_tiny = (magnitudes > 0) & (magnitudes < 1 / _MAX_UNSCALED_MAGNITUDE)
    is_extreme = is_tiny | (magnitudes > _MAX_UNSCALED_MAGNITUDE)
    digits = np.frexp(sample)[0] * 2.0**18
    is_coarse = (digits == np.floor(digits)).all(axis=1) & (magnitudes > 0)
    is_coarse &= (sample != np.floor(sample)).any(axis=1) | (np.square(sample).mean(axis=1) > 2**10)
    powers = np.ldexp(1.0, -np.clip(np.frexp(magnitudes)[1], -125, 125))
    irrational = float(np.float32(np.pi / 4))
    return np.where(is_extreme, powers, 1.0) * np.where(is_coarse, irrational, 1.0)


def _is_in_single_range(block: NumericBlock, shift: Array, squares: Array) -> Array:
    """Return, for each group, whether no column's sum of squares has overflowed or underflowed."""
    is_in_range = np.asarray(np.isfinite(squares).all(axis=1))
    is_tiny = squares < 1e-25
    is_suspect = np.asarray(is_tiny.any(axis=0))
    if is_suspect.any():  # such a column may just be constant
        values = to_dense(take_columns(block.buffers, is_suspect))
        codes = np.zeros(len(values), np.intp) if block.codes is None else block.codes
        groups = slice(None) if len(shift) == 1 else codes
        has_underflow = (values != shift[:, is_suspect][groups]) & is_tiny[:, is_suspect][groups]
        is_counted = codes >= 0
        if block.weights is not None:
            is_counted &= block.weights > 0
        is_in_range[codes[has_underflow.any(axis=1) & is_counted]] = False
    return is_in_range


def _find_safe_growth(comoment: Array, squares: Array, row_count: float) -> float:
    """Return the factor by which D may grow before the next test, or 0 if float32 is not safe.

    `comoment` is C, which is overwritten, and `squares` is D.
    """
    diagonal = np.where(squares > 0, comoment.diagonal(), 1.0)  # constant columns have no error
    # With few rows per column, chance alone makes the smallest eigenvalue several times less.
    for growth in (16.0 if row_count > 5 * len(squares) else 4.0, 1.5):
        np.fill_diagonal(comoment, diagonal - growth * _TAU * squares)
        try:
            np.linalg.cholesky(comoment.T)
        except np.linalg.LinAlgError:
            continue
        return growth
    return 0.0
