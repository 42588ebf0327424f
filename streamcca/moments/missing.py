"""Moments of rows with missing values, and counts of the rows that were dropped for them.

Write d for a value minus the mean of its column, or 0 if it is missing, and o for 1 where a value
is present. The comoment Σ d dᵀ is that of the rows imputed with their means. Merging moves the
means, which takes two more sums over the incomplete columns: Σ o dᵀ and Σ o oᵀ. Both mean
imputation and pairwise covariances follow from these.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from streamcca.exceptions import InputError, format_names, issue_warning
from streamcca.moments.moments import Moments, add_with_error, subtract_means
from streamcca.schema.categorical import Labels
from streamcca.types import Array

#: The values of `missing` under which an incomplete row is counted, and all valid values.
IMPUTING_RULES = ("mean", "pairwise")
MISSING_RULES = ("error", "drop", *IMPUTING_RULES)

_MIN_PAIR_WEIGHT = 1.05  # a covariance needs more than one row, and the count is rounded


@dataclass(frozen=True, eq=False)
class MissingValueMoments(Moments):
    """The moments of rows whose missing values equal their columns' means, also after merges."""

    incomplete_columns: Array  # (g,): their sorted indices
    pair_weights: Array  # (g, g): Σ weight × o oᵀ
    partial_sums: Array  # (g, p): Σ weight × o dᵀ

    @classmethod
    def from_moments(cls, moments: Moments) -> MissingValueMoments:
        if isinstance(moments, MissingValueMoments):
            return moments
        empty = np.empty(0, int), np.empty((0, 0)), np.empty((0, len(moments.shift)))
        return cls(*_get_base_fields(moments), *empty)

    @classmethod
    def from_indicators(
        cls, moments: Moments, incomplete: Array, fills: Array
    ) -> MissingValueMoments:
        """Convert the moments of rows whose missing values were set to `fills`.

        `moments` ends with one indicator for each `incomplete` column: 1 where it is missing.
        """
        width = len(moments.shift) - len(incomplete)
        shift, remainder = moments.shift[:width], moments.remainder[:width].copy()
        absent = moments.shift[width:] + moments.remainder[width:]
        present = (1 - moments.shift[width:]) - moments.remainder[width:]
        # Raising a column's fill by `fill_change` adds that multiple of its indicator.
        mean_offset = (shift[incomplete] - fills[incomplete]) + remainder[incomplete]
        fill_change = np.divide(
            mean_offset, present, out=np.zeros(len(incomplete)), where=present > 0
        )
        remainder[incomplete] += fill_change * absent
        indicator_comoment = moments.comoment[width:, width:]
        cross = moments.comoment[width:, :width].copy()
        comoment = moments.comoment[:width, :width].copy()
        _add_indicators(comoment, cross, indicator_comoment, incomplete, fill_change)
        pair_weights = indicator_comoment + moments.weight * np.outer(present, present)
        counts = moments.n_rows, moments.n_support, moments.weight
        return cls(*counts, shift, remainder, comoment, incomplete, pair_weights, -cross)

    @property
    def present_weights(self) -> Array:
        """(p,): the weight of the rows in which each column has a value."""
        present = np.full(len(self.shift), float(self.weight))
        present[self.incomplete_columns] = self.pair_weights.diagonal()
        return present

    @property
    def mean(self) -> Array:
        return np.where(self.present_weights > 0, self.shift + self.remainder, np.nan)

    def __add__(self, other: Moments) -> Moments:
        other = MissingValueMoments.from_moments(other)
        n_rows = self.n_rows + other.n_rows
        incomplete = np.union1d(self.incomplete_columns, other.incomplete_columns)
        if not (self.weight and other.weight):
            return replace(self if self.weight else other, n_rows=n_rows)
        left_weights, right_weights = self.present_weights, other.present_weights
        is_left_heavier = left_weights >= right_weights  # whose mean is then the more accurate
        difference = subtract_means(other, self)
        difference[(left_weights == 0) | (right_weights == 0)] = 0
        difference /= np.where(left_weights + right_weights > 0, left_weights + right_weights, 1)
        shift, remainder = add_with_error(
            np.where(is_left_heavier, self.shift, other.shift),
            np.where(
                is_left_heavier,
                self.remainder + difference * right_weights,
                other.remainder - difference * left_weights,
            ),
        )
        sums = zip(
            self._recenter_sums(-difference * right_weights, incomplete),
            other._recenter_sums(difference * left_weights, incomplete),
            strict=True,
        )
        comoment, pair_weights, partial_sums = (first + second for first, second in sums)
        counts = n_rows, self.n_support + other.n_support, self.weight + other.weight
        return MissingValueMoments(
            *counts, shift, remainder, comoment, incomplete, pair_weights, partial_sums
        )

    __radd__ = __add__

    def _recenter_sums(self, distance: Array, incomplete: Array) -> tuple[Array, Array, Array]:
        """Return the three sums, with d measured from a point `distance` below the means."""
        pairs, partial_sums = self.expand_sums()
        moved = partial_sums * distance[:, None]
        partial_sums += pairs * distance
        moved += moved.T
        moved += pairs * np.outer(distance, distance) + self.comoment
        return (moved, pairs[np.ix_(incomplete, incomplete)], partial_sums[incomplete])

    def expand_sums(self) -> tuple[Array, Array]:
        """Return `pair_weights` and `partial_sums` as new (p, p) matrices."""
        present = self.present_weights
        pairs, partial_sums = np.minimum.outer(present, present), np.zeros(self.comoment.shape)
        pairs[np.ix_(self.incomplete_columns, self.incomplete_columns)] = self.pair_weights
        partial_sums[self.incomplete_columns] = self.partial_sums
        return pairs, partial_sums

    def scale_weights(self, factor: float) -> Moments:
        return replace(
            self,
            weight=self.weight * factor,
            comoment=self.comoment * factor,
            pair_weights=self.pair_weights * factor,
            partial_sums=self.partial_sums * factor,
        )

    def take_columns(self, columns: Array) -> Moments:
        taken = super().take_columns(columns)
        if taken is self:
            return self
        incomplete = np.flatnonzero(np.isin(columns, self.incomplete_columns))
        if not len(incomplete):
            return Moments(*_get_base_fields(taken))
        rows = np.searchsorted(self.incomplete_columns, columns[incomplete])
        partial_sums = self.partial_sums[np.ix_(rows, columns)] * (columns >= 0)
        return type(self)(
            *_get_base_fields(taken),
            incomplete,
            self.pair_weights[np.ix_(rows, rows)],
            partial_sums,
        )


class PairwiseMoments(MissingValueMoments):
    @property
    def cov(self) -> Array:
        """The covariances over the rows that have both columns, or NaN where those are too few."""
        pairs, partial_sums = self.expand_sums()
        pairs[pairs < _MIN_PAIR_WEIGHT] = np.nan
        return (self.comoment - partial_sums * partial_sums.T / pairs) / (pairs - 1)


def check_correlations(moments: Moments, names: Sequence[str]) -> None:
    """Reject pairwise correlations that need a column's variance over only some of its rows."""
    if not isinstance(moments, PairwiseMoments):
        return
    pairs, _ = moments.expand_sums()
    is_subset = (pairs >= _MIN_PAIR_WEIGHT) & (pairs < (1 - 1e-9) * moments.present_weights)
    if is_subset.any():
        first, second = (names[index] for index in np.argwhere(is_subset)[0])
        raise InputError(
            f"Under missing='pairwise', corr() needs the variance of {second!r} over the rows that "
            f"have {first!r}, which statistics do not hold. Use cov(), or scan with missing='drop' "
            "or 'mean'. A scan of two columns with missing='drop' gives their pairwise correlation."
        )


def _get_base_fields(moments: Moments) -> tuple[int, int, float, Array, Array, Array]:
    counts = moments.n_rows, moments.n_support, moments.weight
    return *counts, moments.shift, moments.remainder, moments.comoment


def _add_indicators(
    comoment: Array, cross: Array, indicator_comoment: Array, incomplete: Array, coefficients: Array
) -> None:
    """Add `coefficients` × its indicator to each `incomplete` column, in `comoment` and `cross`.

    `cross` holds the centered products of the indicators with the columns.
    """
    comoment[incomplete] += coefficients[:, None] * cross
    cross[:, incomplete] += indicator_comoment * coefficients
    comoment[:, incomplete] += cross.T * coefficients
    comoment += comoment.T.copy()
    comoment /= 2


def with_missing_rule(rule: str, moments: Moments) -> Moments:
    """Return `moments` as the class whose `cov` follows the missing-value `rule`."""
    if not isinstance(moments, MissingValueMoments):
        return moments
    kind = PairwiseMoments if rule == "pairwise" else MissingValueMoments
    return kind(
        *_get_base_fields(moments),
        moments.incomplete_columns,
        moments.pair_weights,
        moments.partial_sums,
    )


def resolve_missing_rule(requested: str, earlier: str) -> str:
    """Return `requested`, unless it is the default and the `earlier` scan imputed values."""
    return earlier if requested == "error" and earlier in IMPUTING_RULES else requested


def impute_moments(moments: Moments, training: Moments) -> Moments:
    """Return the moments of the same rows, imputed with the means of `training`."""
    if not isinstance(moments, MissingValueMoments) or not moments.weight:
        return moments
    incomplete = moments.incomplete_columns
    present = moments.pair_weights.diagonal() / moments.weight
    shift = moments.shift.copy()
    remainder, comoment = moments.remainder.copy(), moments.comoment.copy()
    empty = incomplete[present == 0]
    shift[empty], remainder[empty] = training.shift[empty], training.remainder[empty]
    fill_change = ((training.shift - shift) + (training.remainder - remainder))[incomplete]
    remainder[incomplete] += fill_change * (1 - present)
    indicator_comoment = moments.pair_weights - moments.weight * np.outer(present, present)
    _add_indicators(comoment, -moments.partial_sums, indicator_comoment, incomplete, fill_change)
    return Moments(moments.n_rows, moments.n_support, moments.weight, shift, remainder, comoment)


def compute_missing_shares(moments: Moments) -> Array:
    """Return, for each column, the share of the weight of the rows in which it is missing."""
    if not isinstance(moments, MissingValueMoments):
        return np.zeros(len(moments.shift))
    return (1 - moments.present_weights / (moments.weight or np.inf)).clip(0, 1)


def has_missing_values(moments: Moments) -> bool:
    return bool(compute_missing_shares(moments).any())


K = TypeVar("K")

_MAX_CAUSE_COUNT = 200
#: The group of counts from format version 1, which did not record groups.
ANY_GROUP = ()


@dataclass(frozen=True)
class DroppedRowCounts:
    """Counts of the rows that were dropped for missing values."""

    by_group: Mapping[Hashable, int] = field(default_factory=dict)
    # By group and column.
    missing_counts: Mapping[tuple[Hashable, str], int] = field(default_factory=dict)
    # Sets of columns that were missing together. A row was lost needlessly, for some model, if
    # the model uses none of its set; so only the smallest sets matter.
    causes: frozenset[frozenset[str]] = frozenset()

    @classmethod
    def from_mask(
        cls, missing: Array, names: Sequence[str], groups: Labels | None = None
    ) -> DroppedRowCounts:
        """Count dropped rows from their mask `missing` (rows, columns), set in every row."""
        keys = [None, *(groups.levels if groups else ())]
        codes = groups.codes.astype(np.intp) + 1 if groups else np.zeros(len(missing), np.intp)
        by_group = {keys[code]: count for code, count in _count_codes(codes)}
        rows, columns = np.nonzero(missing)
        missing_counts: Counter[tuple[Hashable, str]] = Counter()
        for cell, count in _count_codes(codes[rows] * len(names) + columns):
            missing_counts[keys[cell // len(names)], names[cell % len(names)]] += count
        single = missing[np.count_nonzero(missing, axis=1) == 1].any(axis=0)
        patterns = {row.tobytes(): row for row in missing[~missing[:, single].any(axis=1)]}
        causes = [frozenset([names[column]]) for column in np.flatnonzero(single).tolist()]
        causes += [frozenset(itertools.compress(names, row)) for row in patterns.values()]
        return cls(by_group, dict(missing_counts), _select_minimal_causes(causes))

    @property
    def n_rows(self) -> int:
        return sum(self.by_group.values())

    @property
    def by_column(self) -> dict[str, int]:
        return _sum_counts((name, count) for (_, name), count in self.missing_counts.items())

    def __add__(self, other: DroppedRowCounts) -> DroppedRowCounts:
        if not (self.by_group and other.by_group):
            return self if self.by_group else other
        return DroppedRowCounts(
            _sum_counts(other.by_group.items(), self.by_group),
            _sum_counts(other.missing_counts.items(), self.missing_counts),
            _select_minimal_causes(self.causes | other.causes),
        )

    def select_groups(self, groups: Collection[Hashable]) -> DroppedRowCounts:
        by_group = {group: count for group, count in self.by_group.items() if group in groups}
        if not by_group:
            return DroppedRowCounts()
        missing_counts = {
            cell: count
            for cell, count in self.missing_counts.items()
            if cell[0] in by_group or cell[0] == ANY_GROUP
        }
        names = {name for _, name in missing_counts}
        return DroppedRowCounts(
            by_group, missing_counts, frozenset(cause for cause in self.causes if cause <= names)
        )

    def rename_groups(self, new_key: Callable[[Hashable], Hashable]) -> DroppedRowCounts:
        return DroppedRowCounts(
            _sum_counts((new_key(group), count) for group, count in self.by_group.items()),
            _sum_counts(
                ((new_key(group), name), count)
                for (group, name), count in self.missing_counts.items()
            ),
            self.causes,
        )

    def find_unused_causes(self, used: Collection[str]) -> list[str]:
        """Return the columns that caused drops of rows in which all `used` columns are present."""
        return sorted({name for cause in self.causes if cause.isdisjoint(used) for name in cause})

    def warn_many_dropped(self, retained_count: int) -> None:
        warn_many_dropped(retained_count, self.n_rows, self.by_column)


def warn_many_dropped(
    retained_count: int, dropped_count: int, by_column: Mapping[str, int]
) -> None:
    """Warn if over half the rows were dropped. If none remain, the caller raises instead."""
    if dropped_count > retained_count > 0:
        total = retained_count + dropped_count
        counts = (f"{name!r} ({count:,})" for name, count in Counter(by_column).most_common())
        issue_warning(
            f"missing='drop' left out {dropped_count:,} of {total:,} rows "
            f"({dropped_count / total:.0%}), for missing values in {format_names(counts)}. "
            "Exclude the columns with the most missing values, or use missing='mean'."
        )


def _count_codes(codes: Array) -> Iterable[tuple[int, int]]:
    values, counts = np.unique(codes, return_counts=True)
    return zip(values.tolist(), counts.tolist(), strict=True)


def _sum_counts(
    counts: Iterable[tuple[K, int]], start: Mapping[K, int] | None = None
) -> dict[K, int]:
    total = dict(start or {})
    for key, count in counts:
        total[key] = total.get(key, 0) + count
    return total


def _select_minimal_causes(causes: Collection[frozenset[str]]) -> frozenset[frozenset[str]]:
    single = {name for cause in causes if len(cause) == 1 for name in cause}
    joint = {cause for cause in causes if cause.isdisjoint(single)}
    if len(joint) > _MAX_CAUSE_COUNT:  # single columns as causes can only reject more models
        single, joint = single.union(*joint), set()
    return frozenset(joint | {frozenset([name]) for name in single})
