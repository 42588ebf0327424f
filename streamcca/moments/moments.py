"""The count, mean and centered cross-products of a set of rows, and their memory limits."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from streamcca import config
from streamcca.exceptions import InputError
from streamcca.types import Array


@dataclass(frozen=True, eq=False)
class Moments:
    """An immutable summary of rows, with an identity (`create_empty`) and an exact `+`.

    The mean is `shift + remainder`. Holding it in two parts keeps the digits of a difference
    between two means that one float64 would lose at a large offset.
    """

    n_rows: int
    n_support: int  # rows of positive weight
    weight: float
    shift: Array  # (p,)
    remainder: Array  # (p,)
    comoment: Array  # (p, p): the sum of weight × (row − mean)(row − mean)ᵀ

    @classmethod
    def create_empty(cls, width: int, n_rows: int = 0) -> Moments:
        return cls(n_rows, 0, 0.0, np.zeros(width), np.zeros(width), np.zeros((width, width)))

    @property
    def mean(self) -> Array:
        return self.shift + self.remainder

    @property
    def cov(self) -> Array:
        return self.comoment / (self.weight - 1)

    def __add__(self, other: Moments) -> Moments:
        """Merge by the pairwise update of Chan, Golub and LeVeque (1979)."""
        heavy, light = (self, other) if self.weight >= other.weight else (other, self)
        row_count = self.n_rows + other.n_rows
        if light.weight == 0:
            return replace(heavy, n_rows=row_count)
        weight = heavy.weight + light.weight
        shift, remainder, correction = _merge_means(heavy, light, light.weight / weight)
        fields = row_count, self.n_support + other.n_support, weight, shift, remainder
        if isinstance(self, LowRankMoments) and isinstance(other, LowRankMoments):
            factor = np.vstack([self.factor, other.factor, correction])
            return LowRankMoments(*fields, factor).expand_if_large()
        comoment = correction[:, None] * correction
        comoment += heavy.comoment
        comoment += light.comoment
        return Moments(*fields, comoment)

    def scale_weights(self, factor: float) -> Moments:
        """Return the moments of the same rows with every weight multiplied by `factor`."""
        return replace(self, weight=self.weight * factor, comoment=self.comoment * factor)

    def take_columns(self, columns: Array) -> Moments:
        """Return the moments of the indices `columns`, in which -1 is a new column of zeros."""
        if len(columns) == len(self.shift) and (columns == np.arange(len(columns))).all():
            return self
        if not len(self.shift):
            return replace(
                Moments.create_empty(len(columns), self.n_rows),
                n_support=self.n_support,
                weight=self.weight,
            )
        shift, remainder = self.shift[columns], self.remainder[columns]
        comoment = self.comoment[np.ix_(columns, columns)]
        is_new = columns < 0
        shift[is_new] = remainder[is_new] = comoment[is_new] = comoment[:, is_new] = 0
        return replace(self, shift=shift, remainder=remainder, comoment=comoment)


def get_max_factor_rows(width: int) -> int:
    """Return the largest number of rows for which a factor replaces the matrix."""
    if width < config.MIN_LOW_RANK_COLUMNS:
        return 0
    return int(config.MAX_LOW_RANK_ROWS_PER_COLUMN * width)


@dataclass(frozen=True, eq=False, repr=False)
class LowRankMoments(Moments):
    """Moments of far fewer rows than columns. `comoment` is factorᵀ·factor, computed on demand."""

    comoment: Array = field(init=False)
    factor: Array  # (r, p)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Array:
            if name != "comoment":
                raise AttributeError(name)
            return vars(self).setdefault(name, self.factor.T @ self.factor)

    def __add__(self, other: Moments) -> Moments:
        if isinstance(other, LowRankMoments) or not other.weight:
            return super().__add__(other)
        return self.expand_factor() + other  # which lets a subclass of Moments take over

    def expand_factor(self) -> Moments:
        counts = self.n_rows, self.n_support, self.weight
        return Moments(*counts, self.shift, self.remainder, self.factor.T @ self.factor)

    def expand_if_large(self) -> Moments:
        """Return plain Moments if `factor` has too many rows for its width."""
        is_small = len(self.factor) <= get_max_factor_rows(len(self.shift))
        return self if is_small else self.expand_factor()

    def scale_weights(self, factor: float) -> Moments:
        return replace(self, weight=self.weight * factor, factor=self.factor * np.sqrt(factor))

    def take_columns(self, columns: Array) -> Moments:
        arrays = self.shift, self.remainder, self.factor
        shift, remainder, factor = (np.where(columns < 0, 0, a[..., columns]) for a in arrays)
        return replace(self, shift=shift, remainder=remainder, factor=factor).expand_if_large()


def compute_quadratic_form(moments: Moments, matrix: Array) -> Array:
    """Return matrixᵀ·comoment·matrix."""
    if isinstance(moments, LowRankMoments):
        half = moments.factor @ matrix
        return half.T @ half
    return matrix.T @ moments.comoment @ matrix


def sum_moments(parts: Sequence[Moments]) -> Moments:
    """Merge `parts`. Plain Moments are merged in one step, which saves a matrix for each."""
    if len(parts) < 3 or any(type(part) is not Moments or not part.weight for part in parts):
        return functools.reduce(operator.add, parts)
    weights = np.array([part.weight for part in parts])
    heavy, weight = parts[int(weights.argmax())], float(weights.sum())
    differences = np.array([part.shift for part in parts]) - heavy.shift
    differences += np.array([part.remainder for part in parts]) - heavy.remainder
    step = weights / weight @ differences
    corrections = (differences - step) * np.sqrt(weights)[:, None]
    comoment = corrections.T @ corrections
    for part in parts:
        comoment += part.comoment
    counts = sum(part.n_rows for part in parts), sum(part.n_support for part in parts)
    return Moments(*counts, weight, *add_with_error(heavy.shift, heavy.remainder + step), comoment)


def merge_moments_by_key(*mappings: Mapping[Hashable, Moments]) -> dict[Hashable, Moments]:
    by_key: dict[Hashable, list[Moments]] = {}
    for parts in mappings:
        for key, part in parts.items():
            by_key.setdefault(key, []).append(part)
    return {key: sum_moments(parts) for key, parts in by_key.items()}


class ColumnMoments(NamedTuple):
    """The moments of each column alone, over the rows in which it has a value."""

    weight: Array
    shift: Array
    remainder: Array
    squares: Array  # about the mean

    @classmethod
    def create_empty(cls, width: int) -> ColumnMoments:
        return cls(*np.zeros((4, width)))

    def merge_moments(self, other: ColumnMoments) -> ColumnMoments:
        is_heavy = self.weight >= other.weight
        heavy = ColumnMoments(*np.where(is_heavy, self, other))
        light = ColumnMoments(*np.where(is_heavy, other, self))
        weight = heavy.weight + light.weight
        share = light.weight / np.where(weight > 0, weight, 1)
        shift, remainder, correction = _merge_means(heavy, light, share)
        squares = heavy.squares + light.squares + correction**2
        return ColumnMoments(weight, shift, remainder, squares)

    def take_columns(self, columns: Array, weight: float) -> ColumnMoments:
        """Return the moments of the indices `columns`, in which -1 is zeros of total `weight`."""
        fills = weight, 0, 0, 0
        padded = (np.append(values, fill) for values, fill in zip(self, fills, strict=True))
        return ColumnMoments(*(values[columns] for values in padded))


def subtract_means(left: Moments | ColumnMoments, right: Moments | ColumnMoments) -> Array:
    """Return the mean of `left` minus that of `right`, without rounding either mean."""
    return (left.shift - right.shift) + (left.remainder - right.remainder)


def _merge_means(
    heavy: Moments | ColumnMoments, light: Moments | ColumnMoments, share: float | Array
) -> tuple[Array, Array, Array]:
    """Return the merged shift and remainder, and the vector whose square joins the comoments.

    `share` is the weight of `light`, as a fraction of both.
    """
    difference = subtract_means(light, heavy)
    shift, remainder = add_with_error(heavy.shift, heavy.remainder + difference * share)
    return shift, remainder, difference * np.sqrt(heavy.weight * share)


def add_with_error(a: Array, b: Array) -> tuple[Array, Array]:
    """Return the rounded sum of `a` and `b`, and its rounding error (Knuth's TwoSum)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


MAX_GROUP_COUNT = 100_000
# Matrices alive at once: for each group while scanning and merging, and for the solve.
_COPIES_PER_GROUP = 6
_COPIES_TO_SOLVE = 6
_MIN_CHECKED_BYTES = 64 << 20


@functools.cache
def get_memory_bytes() -> int:
    """Return this machine's memory in bytes, or its container's limit if that is less."""
    import psutil

    return int(min(psutil.virtual_memory().total, *_iter_cgroup_limits(), math.inf))


def _iter_cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and its ancestors, in versions 1 and 2."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.is_file() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        tree, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        innermost = Path(group.lstrip("/"))
        for directory in (innermost, *innermost.parents):
            path = root / "sys/fs/cgroup" / tree / directory / name
            if path.is_file() and (text := path.read_text().strip()).isdigit():
                yield int(text)


def format_gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def estimate_required_bytes(width: int, group_count: int = 1) -> int:
    return 8 * width**2 * (_COPIES_PER_GROUP * group_count + _COPIES_TO_SOLVE)


def get_max_width() -> int:
    """Return the most columns whose matrix this machine can accumulate and solve."""
    return math.isqrt(get_memory_bytes() // estimate_required_bytes(1))


def check_matrix_memory(width: int, group_count: int = 1) -> None:
    required_bytes = estimate_required_bytes(width, group_count)
    fits_in_memory = required_bytes < _MIN_CHECKED_BYTES or required_bytes <= get_memory_bytes()
    if fits_in_memory and group_count <= MAX_GROUP_COUNT:
        return
    available = format_gigabytes(get_memory_bytes())
    cost = f"about {format_gigabytes(required_bytes)} of memory, and this machine has {available}"
    if width > get_max_width():
        raise InputError(
            f"{width:,} columns make a matrix of {format_gigabytes(8 * width**2)}; the job needs "
            f"{cost}. Select at most {get_max_width():,} columns."
        )
    max_groups = (get_memory_bytes() // (8 * width**2) - _COPIES_TO_SOLVE) // _COPIES_PER_GROUP
    raise InputError(
        f"Too many groups: {group_count:,} groups of {width:,} columns need {cost}. "
        f"Use at most {min(max_groups, MAX_GROUP_COUNT):,} groups, or fewer columns."
    )


def get_max_threads(value_count: int) -> int | None:
    """Return how many threads can each hold matrices of `value_count` values, or None if small."""
    required_bytes = 8 * value_count * _COPIES_PER_GROUP
    if required_bytes < _MIN_CHECKED_BYTES:
        return None
    return max(1, 2 * get_memory_bytes() // required_bytes)
