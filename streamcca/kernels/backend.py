"""The interface of a back end, and the types of its arguments and results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from streamcca import config
from streamcca.kernels.buffers import ArrowColumns, ColumnBuffers, take_rows
from streamcca.types import Array

DeviceArray: TypeAlias = Any  # of a back end's `xp`
N_ROWS, N_SUPPORT, WEIGHT = range(3)  # the columns of `Sums.counts`
_MAX_UNCENTERED_OFFSET = 100  # in standard deviations, which costs two of float64's 16 digits


class Backend(Protocol):
    """Arithmetic only: NaN, overflow and cancellation show in the results, for callers to check.

    One instance serves all threads.
    """

    #: The array namespace of the running sums, with `asarray`, `zeros`, `isfinite` and `float64`.
    #: Its arrays support NumPy's arithmetic and indexing, `all` and `diagonal`.
    xp: Any
    #: Where `xp` allocates them.
    device: Any
    #: The buffer in which readers wrap Arrow's float columns.
    arrow_columns: type[ArrowColumns]

    def to_numpy(self, array: DeviceArray) -> Array:
        """Return `array` in host memory, with a copy only if it is on another device."""

    def compute_sums(self, block: NumericBlock, shift: Array, factors: Array | None = None) -> Sums:
        """Sum `(row − shift) × factors` and its outer product, multiplying in the dtype of `shift`.

        `shift` and `factors` have shape (groups, columns). A sparse block has one group, complete
        rows and a float64 shift. The result is valid until this thread's next call.
        """

    def multiply_covariance(
        self,
        blocks: Iterable[NumericBlock],
        center: ColumnCenter,
        directions: Array,
        allow_single: bool = False,
    ) -> CovarianceProducts:
        """Multiply the centered cross-products of complete `blocks` by `directions` (p, b).

        It takes all blocks of a task, since its (p, b) sums may be larger than one block.
        """

    def apply_affine_map(self, buffers: ColumnBuffers, mapping: AffineMap, out: Array) -> Array:
        """Write the mapped rows to `out`, and return the indices of the non-finite input rows."""


class NumericBlock(NamedTuple):
    """A block of rows as numbers."""

    buffers: ColumnBuffers
    weights: Array | None = None
    codes: Array | None = None  # each row's group, or -1 to exclude it; None for one group

    @property
    def row_count(self) -> int:
        return int(self.buffers[0].shape[0])

    def take_rows(self, indices: Array) -> NumericBlock:
        """Copy the rows at `indices` into a block of one group."""
        weights = None if self.weights is None else self.weights[indices]
        return NumericBlock(take_rows(self.buffers, indices), weights)

    def slice_rows(self, rows: slice) -> NumericBlock:
        weights, codes = (None if array is None else array[rows] for array in self[1:])
        return NumericBlock([buffer[rows] for buffer in self.buffers], weights, codes)

    def count_rows(self) -> tuple[float, float, float]:
        """Return N_ROWS, N_SUPPORT and WEIGHT, ignoring `codes`."""
        if self.weights is None:
            return (self.row_count,) * 3
        return self.row_count, int(np.count_nonzero(self.weights)), self.weights.sum()


def sort_by_group(codes: Array, group_count: int) -> tuple[Array, Array]:
    """Return the row indices sorted by `codes`, and the `group_count + 1` group boundaries."""
    order = np.argsort(codes, kind="stable")
    starts = np.searchsorted(codes, np.arange(group_count, dtype=codes.dtype), sorter=order)
    return order, np.append(starts, len(codes))


class Sums(NamedTuple):
    """Weighted sums of (row − shift) and of its outer product, for each of g groups."""

    counts: DeviceArray  # (g, 3): N_ROWS, N_SUPPORT (the rows of positive weight) and WEIGHT
    sums: DeviceArray  # (g, p)
    cross_products: DeviceArray  # (g, p, p)

    @property
    def squares(self) -> DeviceArray:
        return self.cross_products.diagonal(0, 1, 2)

    def select_groups(self, groups: Array | slice) -> Sums:
        return Sums(*(array[groups] for array in self))


class ColumnCenter(NamedTuple):
    """The column means, as `shift + remainder`."""

    shift: Array
    remainder: Array
    is_far: Array  # masks the columns whose shift must be subtracted before they are multiplied


class CovarianceProducts(NamedTuple):
    """Sums over rows z, where `scores` is (z − mean) @ directions."""

    n_rows: int
    images: Array  # (p, b): Σ weight × (z − shift) scoresᵀ
    scores: Array  # (b,): Σ weight × scores. It is 0 over all rows, so the remainder cancels.

    def merge_products(self, other: CovarianceProducts) -> CovarianceProducts:
        return CovarianceProducts(
            self.n_rows + other.n_rows, self.images + other.images, self.scores + other.scores
        )


@dataclass(frozen=True, eq=False)
class AffineMap:
    """row → ((row − shift) @ matrix [@ then]) + offset, on the columns of `roles`."""

    roles: Sequence[str]
    names: Sequence[str]  # of the outputs
    shift: Array
    matrix: Array
    offset: Array
    second_matrix: Array | None = None  # keeps a map between two wide views in its two thin factors
    # Replaces the result by a function of (row − shift), which it may overwrite, and of the result.
    postprocess: Callable[[Array, Array], Array] | None = None
    deviations: Array | None = None  # of the fitted columns

    def estimate_seconds_saved(self, row_count: int) -> float:
        """Estimate how much less time mapping `row_count` rows takes with Numba."""
        return self.is_thin * 8 * row_count * len(self.shift) * config.SAVED_SECONDS_PER_BYTE

    @functools.cached_property
    def factors(self) -> list[Array]:
        """One C-ordered matrix, or two if multiplying by them in turn is less work."""
        factors = [self.matrix]
        if self.second_matrix is not None:
            factors.append(self.second_matrix)
            if (
                len(self.matrix) * self.second_matrix.shape[1]
                <= self.matrix.size + self.second_matrix.size
            ):
                factors = [self.matrix @ self.second_matrix]
        return list(map(np.ascontiguousarray, factors))  # or SciPy would copy them for each block

    @property
    def is_thin(self) -> bool:
        """Whether it is one product with so few outputs that centering takes most of its time."""
        is_one_product = self.postprocess is None and len(self.factors) == 1
        return is_one_product and 0 < len(self.offset) <= config.MAX_COMPILED_OUTPUTS

    @functools.cached_property
    def uses_every_column(self) -> bool:
        return all(factor.any(axis=1).all() for factor in self.factors)

    @functools.cached_property
    def uncentered_offset(self) -> Array | None:
        """The offset for uncentered rows, or None if they are too far from 0 to skip centering."""
        if self.deviations is None or self.postprocess:
            return None
        sizes = np.abs(self.factors[0])
        if (np.abs(self.shift) @ sizes > _MAX_UNCENTERED_OFFSET * (self.deviations @ sizes)).any():
            return None
        return self.offset - functools.reduce(np.matmul, self.factors, self.shift)
