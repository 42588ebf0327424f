"""A solver's input and output, and how statistics become that input: scaling and covariates.

Pairwise covariances may have a negative eigenvalue. A solver that maximizes a correlation then
finds that direction, with a correlation of 1 or more that the data does not have.

An imputed mean lacks the covariates' effect on its row, so the residuals of two incomplete columns
correlate. Pairwise covariances each have the covariates' variance over other rows, which no Schur
complement removes. Both need each column's residuals over the rows that have it, whose
cross-products are sums of products of four terms (two missing-value indicators and two
covariates). Statistics do not hold those.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple

import numpy as np

from streamcca.exceptions import InputError, check_count, format_names
from streamcca.linalg.decomposition import (
    Whitening,
    compute_principal_axes,
    resolve_variances,
    solve_least_squares,
    whiten_covariance,
)
from streamcca.moments.missing import MissingValueMoments, PairwiseMoments, compute_missing_shares
from streamcca.moments.moments import ColumnMoments, Moments
from streamcca.moments.stats import Stats
from streamcca.schema.features import COVARIATES, FeatureSchema, build_id_column_error
from streamcca.types import Array


@dataclass(frozen=True, eq=False)
class Problem:
    """The scaled covariance of some views, with any covariates regressed out."""

    cov: Array
    views: Sequence[slice]
    weight: float
    n_support: int
    covariate_rank: int = 0
    deviations: Array | None = None  # before the covariates were regressed out
    widths: Sequence[int] | None = None  # the views' true widths, if `cov` is in a reduced basis
    many_ridges: bool = False  # one eigendecomposition per view then serves every ridge
    _whitenings: dict[int, Whitening] = field(default_factory=dict, init=False)
    _spectra: dict[int, tuple[Array, Array]] = field(default_factory=dict, init=False)

    @property
    def degrees_of_freedom(self) -> int:
        """The dimension of the space in which the centered columns lie."""
        return self.n_support - 1 - self.covariate_rank

    def get_width(self, view: int) -> int:
        return self.widths[view] if self.widths else len(self.get_block(view, view))

    def get_block(self, first: int, second: int) -> Array:
        return self.cov[self.views[first], self.views[second]]

    def get_whitening(self, view: int) -> Whitening:
        if view not in self._whitenings:
            deviations = None if self.deviations is None else self.deviations[self.views[view]]
            self._whitenings[view] = whiten_covariance(self.get_block(view, view), deviations)
        return self._whitenings[view]

    def compute_inverse_root(
        self, view: int, ridge: float = 0.0, n_axes: int | None = None
    ) -> Array:
        """Return W with Wᵀ(Σ + ridge·I)W = I, on all of `view` or its `n_axes` principal axes."""
        cov = self.get_block(view, view)
        if n_axes is not None:
            values, vectors = compute_principal_axes(cov, min(n_axes, len(cov)))
            values = resolve_variances(values, vectors, cov.diagonal())
        elif ridge == 0:
            return self.get_whitening(view).matrix
        elif self.many_ridges:
            if view not in self._spectra:
                self._spectra[view] = compute_principal_axes(cov, len(cov))
            values, vectors = self._spectra[view]
        else:
            return whiten_covariance(cov + ridge * np.eye(len(cov))).matrix
        return vectors[:, values > 0] / np.sqrt(values[values > 0] + ridge)

    def build_solution(
        self, values: Array, rotations: Sequence[Array], weights: Sequence[Array] | None = None
    ) -> Solution:
        """Complete a solver's directions with the covariances of their scores."""
        structure = np.array(
            [self.cov[:, view] @ r for view, r in zip(self.views, rotations, strict=True)]
        )
        axes = tuple(
            Axes(w, r, structure[:, view])
            for view, w, r in zip(self.views, weights or rotations, rotations, strict=True)
        )
        return Solution(values, axes, np.array([a.rotations.T @ a.structure for a in axes]))


@dataclass(frozen=True)
class Axes:
    """The components of one view, in scaled units."""

    weights: Array  # (p, k): the directions that the solver found
    rotations: Array  # (p, k): scores = columns @ rotations; equal to `weights` without deflation
    structure: Array  # (views, p, k): covariance of each column with each view's scores

    def flip_signs(self, signs: Array) -> Axes:
        weights = self.weights * signs
        rotations = weights if self.rotations is self.weights else self.rotations * signs
        return Axes(weights, rotations, self.structure * signs)


@dataclass(frozen=True)
class Solution:
    values: Array  # (k,): what each component maximizes
    axes: tuple[Axes, ...]
    score_cov: Array  # (views, views, k, k)
    ridges: tuple[float, ...] = ()  # per view, as used

    def get_score_variances(self, view: int) -> Array:
        return np.maximum(self.score_cov[view, view].diagonal(), 0)

    def compute_correlations(self, first: int = 0, second: int = 1) -> Array:
        left, right = (np.sqrt(self.get_score_variances(view)) for view in (first, second))
        return divide_or_zero(self.score_cov[first, second].diagonal(), left * right).clip(-1, 1)

    def select_components(self, components: slice | Array) -> Solution:
        axes = (
            Axes(a.weights[:, components], a.rotations[:, components], a.structure[..., components])
            for a in self.axes
        )
        score_cov = self.score_cov[..., components][..., components, :]
        return Solution(self.values[components], tuple(axes), score_cov, self.ridges)

    def flip_signs(self, signs: Array) -> Solution:
        score_cov = self.score_cov * signs * signs[:, None]
        axes = tuple(each.flip_signs(signs) for each in self.axes)
        return Solution(self.values, axes, score_cov, self.ridges)


def divide_or_zero(numerator: Array, denominator: Array | float) -> Array:
    """Return the quotient, or 0 where `denominator` is 0."""
    return np.divide(numerator, np.where(denominator == 0, np.inf, denominator))


def resolve_component_count(requested: float | None, maximum: int, reason: str) -> int:
    """Validate `requested` against `maximum`, and return it, or `maximum` if it is None."""
    if maximum < 1:
        raise InputError(
            "There is nothing to fit: every column of a view is constant, or is explained by the "
            "covariates. Select columns that vary."
        )
    if requested is None:
        return maximum
    check_count("n_components", requested)
    if requested > maximum:
        raise InputError(f"n_components={requested} is too many: use at most {maximum}, {reason}.")
    return int(requested)


# A residual variance below this share of the column's variance is rounding error.
_MIN_RESIDUAL_SHARE = 1e-12


@dataclass(frozen=True)
class ColumnScaling:
    """Maps a role's columns to the solver's: (column − mean − covariates @ slopes) / scale."""

    shift: Array
    remainder: Array
    deviations: Array  # of the residuals on the covariates
    scale: Array
    slopes: Array  # (covariates, columns)
    explained: Array | float = 0.0  # the variance that the covariates explain
    covariance: Array | None = None  # of the covariates' role only; formats 1 and 2 lack it

    @property
    def mean(self) -> Array:
        return self.shift + self.remainder

    @property
    def scaled_deviations(self) -> Array:
        """The scaled standard deviations of the residuals."""
        return self.deviations / self.scale

    @property
    def total_deviations(self) -> Array:
        """The scaled standard deviations before the covariates are regressed out."""
        return np.sqrt(self.deviations**2 + self.explained) / self.scale

    @property
    def factors(self) -> Array:
        """The multipliers of the residuals: 1 / scale, or 0 where they are rounding error."""
        return (self.deviations > 0) / self.scale

    def take_columns(self, columns: Array) -> ColumnScaling:
        """Return the scaling of `columns`, which are indices or a mask."""
        arrays = (getattr(self, name)[..., columns] for name in _COLUMN_FIELDS)
        covariance = self.covariance
        if covariance is not None:
            covariance = covariance[np.ix_(columns, columns)]
        return ColumnScaling(*arrays, covariance=covariance)  # type: ignore[misc]


_COLUMN_FIELDS = "shift", "remainder", "deviations", "scale", "slopes", "explained"


def concatenate_scalings(scalings: Sequence[ColumnScaling]) -> ColumnScaling:
    """Return one scaling for the columns of all `scalings`."""
    arrays = ([getattr(scaling, name) for scaling in scalings] for name in _COLUMN_FIELDS)
    return ColumnScaling(*(np.concatenate(each, axis=-1) for each in arrays))


def compute_scaling(
    shift: Array,
    remainder: Array,
    variances: Array,
    residual_variances: Array,
    slopes: Array,
    standardize: bool,
    weight_roots: Array,
    scale_first: bool = False,
) -> ColumnScaling:
    """Decide how columns are centered and scaled. All three solvers use this rule.

    `residual_variances` are what the regression on the covariates leaves of `variances`.
    `standardize` divides by their roots or, with `scale_first`, by those of `variances`.
    """
    variances = np.maximum(variances, 0)
    is_rounding = residual_variances <= _MIN_RESIDUAL_SHARE * variances
    residual_variances = np.where(is_rounding, 0, residual_variances)
    divisors = np.sqrt(variances if scale_first else residual_variances)
    scale = np.where(standardize & (divisors > 0), divisors, 1.0) / weight_roots
    explained = variances - residual_variances
    return ColumnScaling(shift, remainder, np.sqrt(residual_variances), scale, slopes, explained)


def get_view_roles(schema: FeatureSchema) -> list[str]:
    return [role for role in schema.role_slices if role != COVARIATES]


def compute_weight_roots(schema: FeatureSchema, role: str) -> Array:
    """Return the square roots of a cube's feature weights, which multiply the scaled columns."""
    span = schema.role_slices[role]
    weights = np.ones(span.stop - span.start)
    start = 0
    for variable in schema.get_variables(role):
        if variable.grid and variable.grid.weights is not None and role not in schema.maps:
            weights[start : start + variable.size] = variable.grid.weights.take(variable.positions)
        start += variable.size
    return np.sqrt(np.maximum(weights, 1e-40))  # a weight of zero must still be invertible


def whiten_covariates(cov: Array, schema: FeatureSchema, role: str) -> Array:
    """Return a (covariates, rank) matrix that whitens the covariates regressed out of `role`."""
    if role == COVARIATES or not len(cov):
        return np.zeros((len(cov), 0))
    is_used = schema.mask_covariates(role)
    return whiten_covariance(cov * is_used * is_used[:, None]).matrix


class CovariateFit(NamedTuple):
    """The regression of all p columns on the c covariates."""

    covariance: Array  # (c, c), of the covariates
    slopes: Array  # (c, p)
    residual_variances: Array  # (p,)
    rank: int  # the largest of any view's covariates


def regress_covariates(schema: FeatureSchema, variances: Array, cross_cov: Array) -> CovariateFit:
    """Regress each view on its covariates, given their covariances (c, p) with all columns."""
    covariance = cross_cov[:, schema.role_slices.get(COVARIATES, slice(0))]
    covariance = (covariance + covariance.T) / 2
    slopes = np.zeros(cross_cov.shape)
    residual_variances = variances.copy()
    rank = 0
    for role, span in schema.role_slices.items():
        root = whiten_covariates(covariance, schema, role)
        projections = root.T @ cross_cov[:, span]
        slopes[:, span] = root @ projections
        residual_variances[span] -= (projections**2).sum(axis=0)
        rank = max(rank, root.shape[1])
    return CovariateFit(covariance, slopes, residual_variances, rank)


def scale_roles(
    schema: FeatureSchema,
    moments: Moments | ColumnMoments,
    variances: Array,
    fit: CovariateFit,
    standardize: Sequence[bool],
    scale_first: bool = False,
) -> dict[str, ColumnScaling]:
    """Call `compute_scaling` for each role. `standardize` has one flag per view."""
    scalings = {}
    for (role, span), is_scaled in zip(
        schema.role_slices.items(), [*standardize, False], strict=False
    ):
        scalings[role] = compute_scaling(
            moments.shift[span],
            moments.remainder[span],
            variances[span],
            fit.residual_variances[span],
            fit.slopes[:, span],
            is_scaled,
            compute_weight_roots(schema, role),
            scale_first,
        )
    if COVARIATES in scalings:
        scalings[COVARIATES] = replace(scalings[COVARIATES], covariance=fit.covariance)
    return scalings


def _residualize_covariance(cov: Array, schema: FeatureSchema) -> CovariateFit:
    """Overwrite `cov` with the covariance of the residuals on the covariates."""
    span = schema.role_slices.get(COVARIATES, slice(0))
    covariance, slopes, _, rank = regress_covariates(schema, cov.diagonal(), cov[span])
    if schema.has_covariates_by_view:
        half = slopes.T @ (cov[span] - covariance @ slopes / 2)
        cov -= half + half.T
    elif rank:  # the Schur complement
        projections = whiten_covariance(covariance).matrix.T @ cov[span]
        cov -= projections.T @ projections
    return CovariateFit(covariance, slopes, cov.diagonal(), rank)


def build_problem(
    moments: Moments, schema: FeatureSchema, standardize: Sequence[bool], scale_first: bool = False
) -> tuple[Problem, dict[str, ColumnScaling]]:
    """Regress the covariates out of `moments`, and scale the views. See `scale_roles`."""
    for variable in schema.variables:
        if variable.levels and variable.size > max(20, 0.8 * moments.n_rows):
            raise build_id_column_error(
                variable.name, f"{variable.size:,} distinct values in {moments.n_rows:,} rows"
            )
    cov = moments.cov
    variances = cov.diagonal().copy()
    fit = _residualize_covariance(cov, schema)
    scalings = scale_roles(schema, moments, variances, fit, standardize, scale_first)
    roles = get_view_roles(schema)
    scaling = concatenate_scalings([scalings[role] for role in roles])
    factors = scaling.factors
    cov = cov[: len(factors), : len(factors)]
    if (factors != 1).any():
        cov *= factors
        cov *= factors[:, None]
    views = [schema.role_slices[role] for role in roles]
    deviations = scaling.total_deviations if fit.rank else None
    return Problem(cov, views, moments.weight, moments.n_support, fit.rank, deviations), scalings


@dataclass(frozen=True)
class Basis:
    """A small problem that has the same solution as the large one."""

    schema: FeatureSchema
    scalings: dict[str, ColumnScaling]
    problem: Problem  # in the coordinates of the basis
    back_project: Callable[[Solution], Solution]  # to the columns; it may read the data again
    n_rows: int
    n_dropped: int
    solver: str = "covariance"
    n_passes: int = 1
    is_counted: bool = True  # no imputed values, fractional weights or covariates by view
    # Where they were loaded, the rows in order: residuals on the covariates, times the roots of
    # `row_weights`, so that problem.cov is coordinatesᵀ·coordinates / (problem.weight − 1).
    coordinates: Array | None = None
    row_weights: Array | None = None
    row_indices: Array | None = None  # among all rows that were read
    confounds: Array | None = None  # (n, c): orthonormal, spanning the weighted 1 and covariates


_EIGENVALUE_TOLERANCE = {"double": 1e-9, "single": 1e-5}  # of an eigenvalue of the correlations
_MAX_SAFE_CORRELATION = 0.9


def check_pairwise_covariances(stats: Stats) -> None:
    """Reject undefined pairwise covariances, and covariates that cannot be regressed out."""
    if not isinstance(stats.moments, PairwiseMoments):
        return
    cov, names = stats.moments.cov, stats.columns
    is_undefined = np.isnan(cov)
    if is_undefined.any():
        empty_columns = np.flatnonzero(is_undefined.diagonal())
        columns = empty_columns[:1] if len(empty_columns) else np.argwhere(is_undefined)[0]
        raise InputError(
            f"Fewer than 2 rows have {' and '.join(repr(names[index]) for index in columns)}, so "
            "missing='pairwise' finds no covariance. Exclude a column, or use missing='mean'."
        )
    if span := stats.schema.role_slices.get(COVARIATES):
        rounding = _EIGENVALUE_TOLERANCE[stats.precision]
        if _compute_deficit(cov[span, span]) > rounding or _is_overexplained(
            cov[span, span], cov[span], cov.diagonal() * (1 + rounding)
        ):
            raise _build_indefinite_error(
                "the covariates cannot be regressed out, with or without a ridge"
            )


def wrap_if_indefinite(basis: Basis, stats: Stats) -> Basis:
    """Return `basis`, wrapped so that an indefinite matrix gives a valid solution or an error."""
    problem = basis.problem
    if not isinstance(stats.moments, PairwiseMoments):
        return basis
    deficit = _compute_deficit(problem.cov)
    if deficit <= _EIGENVALUE_TOLERANCE[stats.precision]:
        return basis
    init_fields = {each.name: getattr(problem, each.name) for each in fields(problem) if each.init}
    back_project = functools.partial(_check_solution, problem, deficit)
    return replace(basis, problem=_IndefiniteProblem(**init_fields), back_project=back_project)


@dataclass(frozen=True, eq=False)
class _IndefiniteProblem(Problem):
    def compute_inverse_root(
        self, view: int, ridge: float = 0.0, n_axes: int | None = None
    ) -> Array:
        if n_axes is None:  # leading principal axes have positive variances
            min_ridge = max(-2 * np.linalg.eigvalsh(self.get_block(view, view))[0], 0)
            if ridge <= min_ridge:
                remedy = f"a ridge above {1.05 * min_ridge:.2g}" if min_ridge else "a ridge"
                raise _build_indefinite_error("this model would have to invert them", remedy)
        return super().compute_inverse_root(view, ridge, n_axes)


def _compute_deficit(cov: Array) -> float:
    """Return how far the smallest eigenvalue of the correlations of `cov` lies below 0."""
    scale = divide_or_zero(np.ones(len(cov)), np.sqrt(np.maximum(cov.diagonal(), 0)))
    return -float(np.linalg.eigvalsh(cov * scale * scale[:, None])[0])


def _is_overexplained(cov: Array, cross: Array, variances: Array) -> bool:
    return bool(((solve_least_squares(cov, cross) * cross).sum(axis=0) > variances).any())


def _check_solution(problem: Problem, deficit: float, solution: Solution) -> Solution:
    """Return `solution` if it is valid, repair it if its ridges allow that, or else raise.

    Where ridges make the matrix definite, the directions are valid even if their scores'
    covariances are not. Those are recomputed with the variances raised by twice the `deficit`.
    """
    if _is_valid_solution(problem, deficit, solution):
        return solution
    if solution.ridges:
        ridges = np.repeat(solution.ridges, [view.stop - view.start for view in problem.views])
        raised = replace(problem, cov=problem.cov + np.diag(2 * deficit * problem.cov.diagonal()))
        rotations = [axes.rotations for axes in solution.axes]
        repaired = replace(
            raised.build_solution(solution.values, rotations), ridges=solution.ridges
        )
        pairs = itertools.combinations(range(len(rotations)), 2)
        largest = max(np.abs(repaired.compute_correlations(*pair)).max() for pair in pairs)
        if _compute_deficit(problem.cov + np.diag(ridges)) < 0 and largest < _MAX_SAFE_CORRELATION:
            return repaired
    raise _build_indefinite_error(
        "a correlation comes near 1 spuriously", "a larger ridge or fewer components"
    )


def _is_valid_solution(problem: Problem, deficit: float, solution: Solution) -> bool:
    """Return whether each correlation lies further from 1 than repairing the matrix moves it."""
    views, axes = range(len(problem.views)), solution.axes
    column_variances = [problem.get_block(view, view).diagonal() for view in views]
    variances = [solution.score_cov[view, view].diagonal() for view in views]
    repairs = [deficit * column_variances[view] @ axes[view].rotations ** 2 for view in views]
    if any((each < 0).any() for each in variances):
        return False
    for a, b in itertools.combinations(views, 2):
        cross = np.abs(solution.score_cov[a, b].diagonal())
        actual = divide_or_zero(cross, np.sqrt(variances[a] * variances[b]))
        repaired = divide_or_zero(
            cross, np.sqrt((variances[a] + repairs[a]) * (variances[b] + repairs[b]))
        )
        if (actual > np.maximum((1 + repaired) / 2, _MAX_SAFE_CORRELATION)).any():
            return False
    scores = solution.score_cov[0, 0]
    return not any(
        _is_overexplained(scores, axes[v].structure[0].T, column_variances[v]) for v in views[1:]
    )


def _build_indefinite_error(consequence: str, remedy: str = "fewer columns") -> InputError:
    return InputError(
        "The pairwise covariances are not positive definite, since each pair of columns has rows "
        f"of its own, so {consequence}. Use missing='mean' (--missing mean), or {remedy}."
    )


# A smaller share of the weight is the rounding error of a difference between two sums of weights.
_MIN_MISSING_SHARE = 1e-12


def find_linked_columns(schema: FeatureSchema, shares: Array, missing: str) -> Array:
    """Mask the columns that the rule `missing` would link, given their missing `shares`.

    Under "mean", that takes incomplete columns in two views, or two in a model of one view.
    """
    is_incomplete = (shares > _MIN_MISSING_SHARE) & (shares < 1)
    if COVARIATES not in schema.role_slices:
        return np.zeros_like(is_incomplete)
    counts = [
        np.count_nonzero(is_incomplete[schema.role_slices[role]]) for role in get_view_roles(schema)
    ]
    linked_count = counts[0] if len(counts) == 1 else np.count_nonzero(counts)
    return is_incomplete & (linked_count > 1 or missing == "pairwise")


def find_imputation_error(stats: Stats) -> InputError | None:
    """Return the error for statistics that cannot have their covariates regressed out."""
    schema, missing = stats.schema, stats.scan_options.missing
    if COVARIATES not in schema.role_slices:
        return None
    shares = compute_missing_shares(stats.moments)
    is_incomplete = shares[schema.role_slices[COVARIATES]] > _MIN_MISSING_SHARE
    if is_incomplete.any():
        names = np.array(schema.list_features(COVARIATES))[is_incomplete].tolist()
        return InputError(
            f"The covariates {format_names(names)} have missing values in these statistics, so "
            "they cannot be regressed out. Scan or fit the data again with covariates= "
            "(--covariates), which drops the rows that lack one."
        )
    is_linked = find_linked_columns(schema, shares, missing)
    if not is_linked.any():
        return None
    names = np.array(schema.columns)[is_linked].tolist()
    return InputError(
        f"missing={missing!r} would leave the covariates' effect in {format_names(names)}, and so "
        "create false correlations: statistics cannot regress each column over the rows that have "
        "it. Call fit on data that can be read more than once, or scan with missing='drop'."
    )


def check_imputation(stats: Stats) -> None:
    if error := find_imputation_error(stats):
        raise error


def replace_moments(stats: Stats, imputed: Moments) -> Stats:
    """Return `stats` with the moments of the same rows after `impute_from_covariates`.

    The record of missing values stays, since it withholds the classical tests.
    """
    moments, comoment = stats.moments, imputed.comoment
    assert isinstance(moments, MissingValueMoments)
    if stats.scan_options.missing == "pairwise":
        # A predicted value has the residual 0, so only the residuals' divisors must change.
        roles = get_view_roles(stats.schema)
        problem, scalings = build_problem(imputed, stats.schema, [False] * len(roles))
        scale = np.concatenate([scalings[role].scale for role in roles])
        residual_cov = np.pad(problem.cov * np.outer(scale, scale), (0, len(comoment) - len(scale)))
        pair_weights, _ = moments.expand_sums()
        comoment = imputed.cov * (pair_weights - 1) + residual_cov * (moments.weight - pair_weights)
    moments = replace(
        moments,
        shift=imputed.shift,
        remainder=imputed.remainder,
        comoment=comoment,
        partial_sums=np.zeros_like(moments.partial_sums),
    )
    return replace(stats, parts={None: moments})


def normalize_divisors(stats: Stats) -> Stats:
    """Return statistics with the same covariances, whose cross-products are proportional to them.

    R² comes from the cross-products, in which unequal divisors would leave the covariates' effect.
    """
    moments = replace(stats.moments, comoment=stats.moments.cov * (stats.moments.weight - 1))
    return replace(
        stats, parts={None: moments}, scan_options=replace(stats.scan_options, missing="mean")
    )
