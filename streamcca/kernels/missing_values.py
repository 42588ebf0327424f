"""Apply the `missing` rule to rows, for all three solvers: drop them or impute their values."""

from collections.abc import Callable, Hashable

import numpy as np

from streamcca.kernels import JobSize
from streamcca.kernels.accumulator import Accumulator, LowRankAccumulator
from streamcca.kernels.backend import sort_by_group
from streamcca.kernels.buffers import (
    NO_ROWS,
    ColumnBuffer,
    ColumnBuffers,
    center_columns,
    find_entries,
    find_incomplete_rows,
    is_sparse,
    iter_column_chunks,
    iter_column_spans,
    take_columns,
    take_rows,
    to_dense,
    to_matrices,
)
from streamcca.moments.missing import IMPUTING_RULES, MissingValueMoments
from streamcca.moments.moments import ColumnMoments, Moments, merge_moments_by_key
from streamcca.schema.categorical import Labels
from streamcca.types import Array

_MEDIAN_SAMPLE_ROWS = 31
# A sparse column is centered explicitly if less than this share of its squares is about its mean.
_MIN_CENTERED_SHARE = 1e-4


def apply_missing_rule(
    missing: str,
    buffers: ColumnBuffers,
    is_unlabeled: Array | None = None,
    incomplete: Array | None = None,
) -> tuple[Array, Array]:
    """Return the sorted indices of the rows to drop, and of the rows to impute.

    Rows in the mask `is_unlabeled` and rows with infinity are never imputed. `incomplete` holds
    the indices of the non-finite rows, if they are known. The caller knows the rows' origin, so it
    raises for a dropped row that holds infinity, and for any under `missing="error"`.
    """
    if incomplete is None:
        incomplete = find_incomplete_rows(buffers)
    unlabeled = NO_ROWS
    if is_unlabeled is not None:
        unlabeled = np.flatnonzero(is_unlabeled)
        incomplete = incomplete[~is_unlabeled[incomplete]]
    is_dropped = np.full(len(incomplete), missing not in IMPUTING_RULES)
    if not is_dropped.all():
        for buffer in take_rows(buffers, incomplete):
            is_dropped[find_entries(buffer, np.isinf)[0]] = True
    return np.sort(np.append(unlabeled, incomplete[is_dropped])), incomplete[~is_dropped]


def impute_values(
    buffers: ColumnBuffers,
    means: Array,
    covariates: Array | None = None,
    slopes: Array | None = None,
) -> list[ColumnBuffer]:
    """Return a copy of `buffers` with `means + covariates @ slopes` in place of each NaN."""

    def predict_values(rows: Array, columns: Array) -> Array:
        values = means[columns]
        if covariates is not None and slopes is not None:
            for covariate, slope in zip(covariates.T, slopes, strict=True):
                values += covariate[rows] * slope[columns]
        return values

    copies = [
        matrix.astype(np.promote_types(matrix.dtype, float)) for matrix in to_matrices(buffers)
    ]
    with np.errstate(invalid="ignore"):  # an infinite covariate is reported later
        _fill_missing_values(copies, predict_values)
    return copies


def _fill_missing_values(
    buffers: ColumnBuffers, compute_fills: Callable[[Array, Array], Array]
) -> Array:
    """Overwrite each NaN with `compute_fills(rows, columns)`, and return `(rows, columns)`."""
    indices = []
    for span, matrix in iter_column_spans(buffers):
        rows, columns = find_entries(matrix, np.isnan)
        indices.append((rows, span.start + columns))
        fills = compute_fills(*indices[-1])
        if is_sparse([matrix]):
            matrix.data[np.isnan(matrix.data)] = fills
        else:
            matrix[rows, columns] = fills
    return np.concatenate(indices, axis=1)


class ImputingAccumulator(LowRankAccumulator):
    """Accumulates the moments of each group under the rules "mean" and "pairwise".

    Rows to impute have an accumulator of their own, so complete data pays nothing for the rule. A
    missing value is filled with a typical value of its column and group, and marked in an indicator
    column. The sums of both determine the moments with the final means as fills.
    """

    def __init__(
        self, width: int, allow_single: bool, job: JobSize | None, expects_missing: bool
    ) -> None:
        super().__init__(width, allow_single, job, expects_missing)
        self._imputed: Accumulator | None = None
        self._imputed_moments: dict[Hashable, Moments] = {}  # with earlier indicators or fills
        self._has_indicator = np.zeros(width, bool)
        self._fills: dict[Hashable, Array] = {}  # NaN where a group has had no value yet

    def add_block(
        self,
        buffers: ColumnBuffers,
        weights: Array | None = None,
        groups: Labels | None = None,
        is_unlabeled: Array | None = None,
    ) -> Array:
        """Add rows, and return the indices of those dropped. See `apply_missing_rule`."""
        incomplete = super().add_block(buffers, weights, groups, is_unlabeled)
        dropped, imputed = apply_missing_rule("mean", buffers, is_unlabeled, incomplete)
        if len(imputed):
            codes, keys = groups or (np.zeros(buffers[0].shape[0], np.int8), [None])
            weights = None if weights is None else weights[imputed]
            self._add_imputed(take_rows(buffers, imputed), weights, Labels(codes[imputed], keys))
        return dropped

    def finish_moments(self) -> dict[Hashable, Moments]:
        self._flush_imputed()
        return merge_moments_by_key(super().finish_moments(), self._imputed_moments)

    def _add_imputed(self, buffers: ColumnBuffers, weights: Array | None, groups: Labels) -> None:
        fills = np.nan_to_num(self._update_fills(buffers, weights, groups))
        rows, columns = _fill_missing_values(
            buffers, lambda rows, columns: fills[groups.codes[rows], columns]
        )
        if not self._has_indicator[columns].all():
            self._flush_imputed()
            self._has_indicator[columns] = True
        shape = len(groups.codes), int(self._has_indicator.sum())
        cells = rows, self._has_indicator.cumsum()[columns] - 1
        if is_sparse(buffers):
            import scipy.sparse

            indicators = scipy.sparse.csr_array((np.ones(len(rows)), cells), shape)
        else:
            indicators = np.zeros(shape, np.uint8, "F")
            indicators[cells] = 1
        if self._imputed is None:
            self._imputed = Accumulator(self._width + shape[1], self._allow_single, self._job)
        self._imputed.add_block([*buffers, indicators], weights, groups)

    def _update_fills(self, buffers: ColumnBuffers, weights: Array | None, groups: Labels) -> Array:
        """Choose the fills that are still unknown, and return those of all `groups` (g, p)."""
        codes, keys = groups
        unknown = np.full(self._width, np.nan)
        fills = np.array([self._fills.get(key, unknown) for key in keys])
        is_pending = np.isnan(fills).any(axis=1)
        if not is_pending.any():
            return fills
        if weights is not None:
            codes = np.where(weights, codes, -1)
        order, edges = sort_by_group(codes, len(keys))
        updates = {}
        for code in np.flatnonzero(is_pending & (np.diff(edges) > 0)).tolist():
            is_unknown = np.isnan(fills[code])
            values = _find_typical_values(buffers, order[edges[code] : edges[code + 1]], is_unknown)
            if keys[code] in self._fills and not np.isnan(values).all():
                self._flush_imputed()  # whose sums used 0 as the fill of these columns
            fills[code, is_unknown] = values
            updates[keys[code]] = fills[code].copy()
        self._fills |= updates
        return fills

    def _flush_imputed(self) -> None:
        if self._imputed is None:
            return
        incomplete_columns = np.flatnonzero(self._has_indicator)
        moments: dict[Hashable, Moments] = {}
        for key, part in self._imputed.finish_moments().items():
            if part.weight:
                fills = np.nan_to_num(self._fills[key])
                moments[key] = MissingValueMoments.from_indicators(part, incomplete_columns, fills)
            else:
                moments[key] = Moments.create_empty(self._width, part.n_rows)
        self._imputed_moments = merge_moments_by_key(self._imputed_moments, moments)
        self.used_single |= self._imputed.used_single
        self._imputed = None


def _find_typical_values(buffers: ColumnBuffers, rows: Array, is_selected: Array) -> Array:
    """Return a value near the median of each selected column in `rows`, or NaN if it has none."""
    sampled_rows = rows[:: 1 + len(rows) // _MEDIAN_SAMPLE_ROWS]
    sample = to_dense(take_rows(buffers, sampled_rows))[:, is_selected]
    sample.sort(axis=0)  # NaN comes last
    middle = np.count_nonzero(~np.isnan(sample), axis=0) // 2
    values = sample[middle, np.arange(len(middle))]
    is_unsampled = np.isnan(values)
    if len(sampled_rows) < len(rows) and is_unsampled.any():
        is_rare = is_selected.copy()
        is_rare[is_selected] = is_unsampled
        values[is_unsampled] = np.fmax.reduce(
            to_dense(take_columns(buffers, is_rare))[rows], axis=0
        )
    return values


def compute_column_moments(buffers: ColumnBuffers, weights: Array) -> ColumnMoments:
    """Compute each column's moments over the rows in which it is not NaN.

    `weights` must be positive. Infinity shows in the squares.
    """
    results = []
    with np.errstate(all="ignore"):
        for matrix in to_matrices(buffers):
            summarize = _summarize_sparse if is_sparse([matrix]) else _summarize_dense
            results.append(summarize(matrix, weights))
    return ColumnMoments(*np.concatenate(results, axis=1))


def _summarize_dense(matrix: Array, weights: Array) -> Array:
    result = np.empty((4, matrix.shape[1]))
    for columns in iter_column_chunks(matrix):
        tile, *summary = center_columns(matrix[:, columns], weights, impute=True)
        result[:, columns] = *summary, np.einsum("ij,ij->j", tile, tile)
    return result


def _summarize_sparse(matrix: ColumnBuffer, weights: Array) -> Array:
    import scipy.sparse

    width = matrix.shape[1]
    if matrix.nnz and not 0 <= matrix.indices.min() <= matrix.indices.max() < width:
        raise ValueError(f"The indices of a sparse matrix lie outside its {width} columns.")
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    rows, columns = find_entries(matrix, np.isnan)
    present_weights = weights.sum() - np.bincount(columns, weights[rows], width)
    present_weights[np.bincount(columns, minlength=width) == len(weights)] = 0
    values = matrix.data.astype(float)
    if len(rows):
        values[np.isnan(values)] = 0
    transpose = scipy.sparse.csc_array((values, matrix.indices, matrix.indptr), matrix.shape[::-1])
    sums = transpose @ weights
    transpose.data **= 2
    squares = transpose @ weights
    means = sums / np.where(present_weights > 0, present_weights, 1)
    centered_squares = np.maximum(squares - sums * means, 0)
    result = np.stack([present_weights, np.zeros(width), means, centered_squares])
    offset_columns = np.flatnonzero(centered_squares < _MIN_CENTERED_SHARE * squares)
    if len(offset_columns):
        result[:, offset_columns] = _summarize_dense(matrix[:, offset_columns].toarray(), weights)
    return result
