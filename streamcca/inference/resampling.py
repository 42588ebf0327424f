"""Provide the folds and null distributions of the resampling methods.

Each null distribution works in the coordinates of a Problem, on linear maps of its columns.
"""

import abc
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import scipy.linalg
from scipy import sparse

from streamcca.exceptions import InputError, check_count
from streamcca.linalg.decomposition import whiten_covariance
from streamcca.linalg.problem import Basis, Problem, get_view_roles
from streamcca.models.base import Options, Selectors
from streamcca.models.model import Model
from streamcca.moments.moments import Moments, sum_moments
from streamcca.moments.stats import Stats
from streamcca.schema.features import COVARIATES
from streamcca.types import Array

M = TypeVar("M", bound=Model)

MAX_RESAMPLE_COUNT = 100_000
MAX_DRAW_COUNT = 100_000_000  # resamples × groups, of 4 bytes each


def check_resamples(n_resamples: int, min_count: int, group_count: int = 1) -> None:
    check_count(
        "n_resamples",
        n_resamples,
        min_count,
        min(MAX_RESAMPLE_COUNT, MAX_DRAW_COUNT // group_count),
    )


def select_stats(
    model: Model,
    stats: Stats,
    x: Selectors,
    y: Any,
    covariates: Any,
    options: Options | None = None,
) -> Stats:
    """Select columns for `model` with `options`. A fitted model's own columns are the defaults."""
    if model._snapshot is not None:
        fitted_x, fitted_y, fitted_covariates = model._get_selectors(model._source.schema)
        if covariates is None:
            covariates = fitted_covariates
        if x is None and y is None:
            x, y = fitted_x, fitted_y
    return model._with_options(options or {})._select_stats(stats, x, y, covariates)


def get_groups(stats: Stats, min_count: int) -> list[Moments]:
    """Return the groups of `stats` with positive weight, in order; at least `min_count`."""
    scan_options = stats.scan_options
    if (
        stats.schema.has_lags
        and scan_options.folds
        and scan_options.by is None
        and scan_options.shuffle
    ):
        raise InputError(
            f"These statistics have lagged columns in random folds ({scan_options.grouping}), "
            "which are not independent of each other. Scan again: a lagged source gets "
            "consecutive folds."
        )
    groups = [stats.parts[key] for key in stats.groups if stats.parts[key].weight]
    if len(groups) < min_count:
        raise InputError(
            f"This needs statistics in at least {min_count} groups, and these have "
            f"{len(groups)}. Scan with folds= or by=."
        )
    return groups


def with_moments(stats: Stats, moments: Moments) -> Stats:
    """Return statistics of other `moments`, with the columns and options of `stats`."""
    return Stats(stats.schema, {None: moments}, stats.scan_options, used_single=stats.used_single)


def split_leave_one_out(
    parts: Sequence[Moments], outside: Sequence[Moments] = ()
) -> Iterator[tuple[Moments, Moments]]:
    """Yield (the sum of the others, the part) for each of `parts`.

    Recursive halving avoids subtraction, which would cancel digits.
    """
    if len(parts) == 1:
        yield outside[0], parts[0]
        return
    first, second = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    yield from split_leave_one_out(first, [sum_moments([*outside, *second])])
    yield from split_leave_one_out(second, [sum_moments([*outside, *first])])


def split_forward(parts: Sequence[Moments]) -> Iterator[tuple[Moments, Moments]]:
    """Yield (the sum of the earlier parts, the part) for each of `parts` but the first."""
    return zip(itertools.accumulate(parts[:-1]), parts[1:], strict=True)


_MAX_ORDER = 8
_ROWS_PER_ORDER = 15
_MAX_ITERATION_COUNT = 30
_SCALE_TOLERANCE = 3e-3
_MIN_RELATIVE_SCALE = 1e-2  # a row that the covariates fit exactly has no scale of its own
_MAX_REFLECTION = 0.999
_MIN_Z_SCORE = 2


def compute_decorrelating_basis(rows: Array, confounds: Array) -> Array:
    """Return the (n, n − c) eigenvectors of the fitted covariance between the (n, p) `rows`.

    `rows` are residuals of the (n, c) orthonormal `confounds`, and the result is an orthonormal
    basis of their complement. Coordinates in this basis are uncorrelated under the model D·T·D,
    where the diagonal D holds a scale for each row and T is the covariance of a stationary
    autoregression. Its precision matrix is banded, so each iteration is linear in the rows.
    """
    whitener = _fit_whitener(rows / np.sqrt(np.vdot(rows, rows) / len(rows)), confounds)
    complement = scipy.linalg.null_space(confounds.T)
    # The inverse of the residuals' covariance is the Gram matrix of `whitened`.
    whitened = whitener @ complement
    whitened_confounds = np.linalg.qr(whitener @ confounds)[0]
    whitened -= whitened_confounds @ (whitened_confounds.T @ whitened)
    return complement @ np.linalg.eigh(whitened.T @ whitened)[1]


def _fit_whitener(rows: Array, confounds: Array) -> sparse.csr_array:
    """Return the banded W with WᵀW = (D·T·D)⁻¹, by expectation-maximization.

    The unobserved quantity is the part of the rows that was removed with the `confounds`.
    """
    order = min(_MAX_ORDER, 1 + len(rows) // _ROWS_PER_ORDER)
    scales = np.linalg.norm(rows, axis=1).clip(_MIN_RELATIVE_SCALE)
    whitener = sparse.diags_array(1 / scales, format="csr")
    for _ in range(_MAX_ITERATION_COUNT):
        scaled = _restore_confounded_part(rows, confounds, whitener) / scales[:, None]
        serial_whitener = _fit_autoregression(scaled, order)
        factors = _compute_scale_factors(scaled, serial_whitener, order)
        previous_scales, scales = scales, (scales * factors).clip(_MIN_RELATIVE_SCALE)
        whitener = serial_whitener @ sparse.diags_array(1 / scales)
        if np.std(scales / previous_scales) < _SCALE_TOLERANCE:
            break
    return whitener


def _restore_confounded_part(rows: Array, confounds: Array, whitener: sparse.csr_array) -> Array:
    """Return F such that F·Fᵀ is the expected Gram matrix before the `confounds` were removed."""
    axes, triangle = np.linalg.qr(whitener @ confounds)
    uncertainty = np.linalg.solve(triangle.T, confounds.T).T
    return np.column_stack([rows - uncertainty @ (axes.T @ (whitener @ rows)), uncertainty])


def _fit_autoregression(rows: Array, order: int) -> sparse.csr_array:
    """Return the filter that whitens `rows` down their columns, by Burg's method.

    Row t of the result applies the prediction-error filter of order min(t, `order`).
    """
    row_count = len(rows)
    forward, backward = rows, rows
    bands = np.zeros((order + 1, row_count))  # by lag and row
    bands[0] = 1
    for lag in range(1, order + 1):
        forward, backward = forward[1:], backward[:-1]
        reflection = _estimate_reflection(forward, backward)
        forward, backward = forward - reflection * backward, backward - reflection * forward
        taps = bands[: lag + 1, lag:]
        taps[:] = (taps - reflection * taps[::-1]) / np.sqrt(1 - reflection**2)
    diagonals = [bands[lag, lag:] for lag in range(order + 1)]
    return sparse.diags_array(diagonals, offsets=-np.arange(order + 1), format="csr")


def _estimate_reflection(forward: Array, backward: Array) -> float:
    """Return the partial autocorrelation of two prediction errors, or 0 if it may be chance.

    Spurious autocorrelation would concentrate a smooth effect, such as that of sorted classes, in
    a few modes, whose sign flips have little power.
    """
    products = np.einsum("ij,ij->i", forward, backward)
    if abs(products.sum()) <= _MIN_Z_SCORE * np.linalg.norm(products):
        return 0.0
    energy = np.vdot(forward, forward) + np.vdot(backward, backward)
    return float(np.clip(2 * products.sum() / energy, -_MAX_REFLECTION, _MAX_REFLECTION))


def _compute_scale_factors(rows: Array, serial_whitener: sparse.csr_array, order: int) -> Array:
    """Return the factor by which one damped Newton step on the likelihood changes each scale."""
    row_count = len(rows)
    precision = serial_whitener.T @ serial_whitener
    hessian = np.zeros((order + 1, row_count))  # the lower bands
    for lag in range(order + 1):
        products = np.einsum("ij,ij->i", rows[lag:], rows[: row_count - lag])
        hessian[lag, : row_count - lag] = products * precision.diagonal(lag)
    hessian[0] += 1
    gradient = np.einsum("ij,ij->i", rows, precision @ rows) - 1
    step = scipy.linalg.solveh_banded(hessian, gradient, lower=True)
    return 1 / (1 - step / (1 + np.abs(step).max()))


#: (draws of the first view, draws of the second), each (n, groups) -> (n, p, q)
CrossFunction: TypeAlias = Callable[[Array, Array], Array]

_ROUNDING = 1e-7  # an eigenvalue of 0, as with as many flips as not, has the same sign everywhere
_RANK_TOLERANCE = 1e-12


class NullDistribution(abc.ABC):
    """Reverses the signs of whole groups, unless a subclass says otherwise."""

    group_count: int
    action = "sign flips"
    units = "groups"
    values_per_draw: int  # held while a resample is formed, beside its result

    def count_distinct(self) -> int:
        return 2 ** min(self.group_count - 1, 64)  # reversing all the signs changes nothing

    def get_identity(self) -> Array:
        return np.ones((1, self.group_count))

    def draw_resamples(self, generator: np.random.Generator, count: int) -> Array:
        return np.where(generator.random((count, self.group_count)) < 0.5, -1.0, 1.0)

    def prepare_step(self, deflations: Sequence[Array]) -> None:  # noqa: B027
        """Adapt to one component. `deflations` map the columns to what is left of each view."""

    @abc.abstractmethod
    def build_cross_function(self, left: Array, right: Array) -> CrossFunction:
        """Return the function that gives resampled covariances of the maps `left` and `right`."""


def _build_flip_function(
    products: Callable[[Array], Array], confounded: Sequence[Array]
) -> CrossFunction:
    """Flip rows that are free of their mean and covariates, such that they stay free of them.

    A plain flip D would turn part of a view towards those confounds, where it meets nothing in the
    other view, and so the null would be too narrow. With Q an orthonormal basis of the confounds
    and R = I − QQᵀ, the orthogonal map of R's range that is nearest to D is

        RDR − RDQ·V·diag(sign β / (1 + |β|))·Vᵀ·QᵀDR,  where QᵀDQ = V·diag(β)·Vᵀ.

    `products` gives XᵀDY for each row of signs. `confounded` has QᵀX, QᵀY and QᵀQ for each group.
    """

    def compute_crosses(first: Array, second: Array) -> Array:
        x, y, own = (np.tensordot(first * second, each, 1) for each in confounded)
        values, vectors = np.linalg.eigh(own)
        factors = np.where(values > -_ROUNDING, 1, -1) / (1 + np.abs(values))
        projected = (x.mT @ vectors) * factors[:, None]
        return products(first * second) - projected @ (vectors.mT @ y)

    return compute_crosses


class FlippedMoments(NullDistribution):
    def __init__(self, basis: Basis, groups: Sequence[Moments], total: Moments) -> None:
        self._groups, self.group_count = groups, len(groups)
        self.values_per_draw = len(groups) + basis.schema.width**2
        self._mean_differences = np.array(
            [(g.shift - total.shift) + (g.remainder - total.remainder) for g in groups]
        )
        views = [units for role, units in basis.scalings.items() if role != COVARIATES]
        self._scale = np.concatenate([units.scale for units in views])[:, None]
        self._slopes = np.concatenate([units.slopes for units in views], axis=1)
        # The covariates that every view is free of.
        schema, self._weight = basis.schema, total.weight
        is_shared = np.all(
            [schema.mask_covariates(role) for role in get_view_roles(schema)], axis=0
        )
        self._shared = np.arange(schema.width)[schema.role_slices.get(COVARIATES, slice(0))][
            is_shared
        ]
        self._root = whiten_covariance(total.comoment[np.ix_(self._shared, self._shared)]).matrix

    def _map_to_stored_columns(self, matrix: Array) -> Array:
        """Convert a linear map of the scaled residuals to a map of the stored columns."""
        return np.concatenate([scaled := matrix / self._scale, -self._slopes @ scaled])

    def build_cross_function(self, left: Array, right: Array) -> CrossFunction:
        confounds = np.zeros((self._mean_differences.shape[1], self._root.shape[1]))
        confounds[self._shared] = self._root
        x = self._map_to_stored_columns(left) / (self._weight - 1)
        y = self._map_to_stored_columns(right)
        by_group = []
        for group, mean_difference in zip(self._groups, self._mean_differences, strict=True):
            about_mean = group.comoment + group.weight * np.outer(mean_difference, mean_difference)
            # The first confound is the constant, 1/√weight.
            share = group.weight / np.sqrt(self._weight)
            of_columns = np.vstack([share * mean_difference, confounds.T @ about_mean])
            of_constant = np.append(
                group.weight / self._weight, share * mean_difference @ confounds
            )
            own = np.column_stack([of_constant, of_columns @ confounds])
            products = np.linalg.multi_dot([x.T, about_mean, y])
            by_group.append((products, of_columns @ x, of_columns @ y, own))
        products, *confounded = map(np.array, zip(*by_group, strict=True))
        return _build_flip_function(lambda signs: np.tensordot(signs, products, 1), confounded)


class FlippedRows(NullDistribution):
    """The flips of `FlippedMoments`, from the rows themselves."""

    def __init__(self, problem: Problem, rows: Array, confounds: Array, groups: Array) -> None:
        """`confounds` is an orthonormal basis of what every view is free of."""
        self._problem, self._rows, self._confounds = problem, rows, confounds
        self._codes = np.unique(groups, return_inverse=True)[1]
        self.group_count, self.values_per_draw = int(self._codes.max()) + 1, rows.size

    def build_cross_function(self, left: Array, right: Array) -> CrossFunction:
        x, y = self._rows @ left / (self._problem.weight - 1), self._rows @ right
        members = [self._codes == code for code in range(self.group_count)]
        confounded = [
            np.array([self._confounds[rows].T @ each[rows] for rows in members])
            for each in (x, y, self._confounds)
        ]
        return _build_flip_function(
            lambda signs: x.T @ (signs[:, self._codes, None] * y), confounded
        )


class FlippedRowModes(NullDistribution):
    """Flip coordinates in a basis that decorrelates the rows, where blocks would be too short.

    With many columns, even the weak dependence across the edges of blocks adds up to a link between
    the views. Every flip in this basis preserves the fitted row scales and autocorrelation.
    """

    units = "decorrelated row modes"

    def __init__(self, problem: Problem, rows: Array, confounds: Array) -> None:
        """`confounds` is an orthonormal basis of what every view is free of."""
        self._rows, self._confounds = rows / np.sqrt(problem.weight - 1), confounds
        self._views = problem.views
        self.group_count, self.values_per_draw = len(rows) - confounds.shape[1], rows.size

    def prepare_step(self, deflations: Sequence[Array]) -> None:
        # One view whose distribution the flips preserve suffices. This one is estimated best.
        deflated = [self._rows @ deflation for deflation in deflations]
        view = int(np.argmax([_compute_effective_rank(rows) for rows in deflated]))
        # Every deflated view is nearly orthogonal to the earlier scores. Making those modes of
        # their own keeps it so, where other flips would make the null too narrow.
        scores = scipy.linalg.orth(self._rows[:, self._views[view]] - deflated[view], _ROUNDING)
        residuals = deflated[view] - scores @ (scores.T @ deflated[view])
        others = compute_decorrelating_basis(residuals, np.hstack([self._confounds, scores]))
        self._modes = np.hstack([scores, others]).T @ self._rows

    def build_cross_function(self, left: Array, right: Array) -> CrossFunction:
        x, y = self._modes @ left, self._modes @ right
        return lambda first, second: x.T @ ((first * second)[:, :, None] * y)


def _compute_effective_rank(rows: Array) -> float:
    """Return tr(Σ)² / tr(Σ²): the number of independent columns that `rows` are worth."""
    gram = rows @ rows.T
    return float(np.trace(gram) / np.linalg.norm(gram)) ** 2


class RotatedRows(NullDistribution):
    """Rotate one view's rows uniformly at random: the exact null of independent normal rows.

    Flips assume that a group's cross-product is as likely to be positive as negative. That of rare
    events is almost always slightly negative, so flips alone would report a link.
    """

    action = "rotations"
    units = "independent normal rows"

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.group_count, self.values_per_draw = problem.n_support, len(problem.cov) ** 2

    def draw_resamples(self, generator: np.random.Generator, count: int) -> Array:
        """Return a seed for each resample, since a rotation has too many entries to draw."""
        return generator.integers(2**63, size=(count, 1))

    def get_identity(self) -> Array:
        return np.zeros((1, 1), int)

    def build_cross_function(self, left: Array, right: Array) -> CrossFunction:
        x, y = (_factorize_covariance(each.T @ self._problem.cov @ each) for each in (left, right))
        dimension = max(self._problem.degrees_of_freedom, len(x), len(y))

        def compute_crosses(first: Array, second: Array) -> Array:
            generator = np.random.default_rng([first[0, 0], second[0, 0]])
            return (
                x.T @ _draw_rotation_corners(generator, len(second), len(x), len(y), dimension) @ y
            )

        return compute_crosses


def _factorize_covariance(cov: Array) -> Array:
    """Return the (rank, p) F with FᵀF = `cov`."""
    values, vectors = np.linalg.eigh(cov)
    is_positive = values > _RANK_TOLERANCE * values[-1]
    return (vectors[:, is_positive] * np.sqrt(values[is_positive])).T


def _draw_rotation_corners(
    generator: np.random.Generator, count: int, row_count: int, column_count: int, dimension: int
) -> Array:
    """Draw the (`row_count`, `column_count`) corners of `count` uniform orthogonal matrices.

    Their columns are orthonormalized normal vectors of length `dimension`. Bartlett's triangular
    factor replaces the entries below the corner, so the cost does not depend on `dimension`.
    """
    if row_count < column_count:
        return _draw_rotation_corners(generator, count, column_count, row_count, dimension).mT
    diagonal = np.arange(min(dimension - row_count, column_count))
    normal = generator.standard_normal((count, row_count + len(diagonal), column_count))
    below = normal[:, row_count:]
    below[:] = np.triu(below)
    squares = generator.chisquare(dimension - row_count - diagonal, (count, len(diagonal)))
    below[:, diagonal, diagonal] = np.sqrt(squares)
    axes, triangles = np.linalg.qr(normal)
    return axes[:, :row_count] * np.sign(triangles.diagonal(axis1=1, axis2=2))[:, None]
