"""Define linear regression: plain, with a ridge, on principal components, and of reduced rank."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from streamcca.exceptions import InputError, format_names
from streamcca.kernels.backend import AffineMap
from streamcca.linalg.decomposition import compute_principal_axes, whiten_covariance
from streamcca.linalg.problem import Problem, Solution, divide_or_zero
from streamcca.linalg.significance import compute_f_p_values, compute_t_p_values, find_test_obstacle
from streamcca.linalg.solvers import solve_pca, solve_rda, solve_ridge
from streamcca.models.base import Options, PermutationRule, Seed, result
from streamcca.models.pca import PrincipalAxesMixin
from streamcca.models.predictor import Predictor, build_component_grid, compute_r2
from streamcca.models.summary import (
    Table,
    Tables,
    describe_explained_y,
    describe_test_weights,
    describe_withheld_tests,
    format_largest,
    format_share,
)
from streamcca.models.transformer import Transformer
from streamcca.moments.stats import Stats
from streamcca.schema.features import COVARIATES, FeatureSchema
from streamcca.types import Array, Views
from streamcca.wide.krylov import Condition, SolverSpec, build_ridge_condition

# A residual sum of squares below this share of the total cannot be told from rounding.
_EXACT_FIT_SHARE = 5e-15


class LeastSquaresMixin(Predictor):
    """What LinearRegression, Ridge and PCR share."""

    _prefers_covariance = True

    @result("y")
    def r2_(self) -> Array:
        return compute_r2(*self._sums_of_squares)

    def _check_options(self, schema: FeatureSchema) -> None:
        super()._check_options(schema)
        fit_intercept = self._options.get("fit_intercept", True)
        if fit_intercept not in (True,):
            raise InputError(
                "streamcca works from centered cross-products, so it always fits an intercept. "
                f"Leave out fit_intercept={fit_intercept!r}."
            )

    def _compute_y_slopes(self) -> Array:
        return np.eye(self._fit.component_count)  # the solver's scores are the fitted values

    def _export_result(self, name: str) -> Any:
        """Drop the response axis for a y of one dimension, as scikit-learn does."""
        value = super()._export_result(name)
        is_flat = self._fit.schema.flat_y and "y" in self._get_results()[name].axes
        return value[0] if is_flat else value

    @functools.cached_property
    def _sums_of_squares(self) -> tuple[Array, Array]:
        """The residual and total sums of squares of each response."""
        fit = self._fit
        if fit.stats:
            residual, total = self._compute_sums_of_squares(fit.stats.moments)
        else:
            y = fit.get_units(1)
            slopes = self._compute_y_slopes()
            solution = fit.solution
            cross = solution.axes[1].structure[0].T
            explained = ((2 * cross - solution.score_cov[0, 0] @ slopes) * slopes).sum(axis=0)
            residual = (y.deviations**2 - explained * y.scale**2) * (fit.weight - 1)
            total = (y.deviations**2 + y.explained) * (fit.weight - 1)
        return np.where(residual > _EXACT_FIT_SHARE * total, residual, 0), total

    def _build_tables(self) -> Tables:
        r2 = self._build_vector_table(r2="r2")
        return Tables({"fit": r2, "coefficients": self._build_coefficient_table()}, [])

    def _describe_result(self, interval: str) -> str:
        r2, names = self.r2_, self._fit.schema.list_features("y")
        if len(names) == 1:
            return f"the model explains {format_share(r2[0])} of the variance of {names[0]}"
        low, high = (f"{format_share(r2[i])} ({names[i]})" for i in (r2.argmin(), r2.argmax()))
        return f"the model explains from {low} to {high} of each response's variance"

    def _describe_columns(self) -> str:
        fit = self._fit
        slopes = fit.compute_coefficients(0) @ self._compute_y_slopes()
        slopes *= fit.get_units(0).deviations[:, None]
        sizes = np.linalg.norm(divide_or_zero(slopes, fit.get_units(1).scaled_deviations), axis=1)
        names = format_largest(fit.schema.list_features("x"), sizes)
        return f"per standard deviation, it gives most weight to {names}"


class _Errors(NamedTuple):
    freedom: float
    variance: Array  # (q,) of the residuals
    tested_variance: Array  # the same, or NaN where the tests do not hold
    slopes: Array  # (p,) standard errors, per unit of residual deviation
    intercept: float


def _compute_statistic(estimate: Array, error: Array) -> Array:
    return estimate / np.where(error > 0, error, np.nan)


@dataclass(eq=False, repr=False)
class LinearRegression(LeastSquaresMixin, Predictor):
    """Least squares for any number of responses, with the classical tests.

    Standard errors and tests are NaN where they do not hold: with fractional weights, after
    `decay`, for collinear columns, and (the tests) for an exact fit.

    As in scikit-learn, a y of one dimension gives results without the axis of length q.

    Parameters
    ----------
    fit_intercept : True
        Accepted as in scikit-learn. An intercept is always fitted, so False is refused.
    missing, precision : str
        As for `CCA`.

    Attributes
    ----------
    coef_se_, coef_t_, coef_p_ : ndarray of shape (q, p)
        The slopes' standard errors, t statistics and two-sided p-values.
    intercept_se_, intercept_t_, intercept_p_ : ndarray of shape (q,)
        The same for the intercepts.
    r2_, adj_r2_ : ndarray of shape (q,)
        R² on the fitted rows, and its adjusted value.
    f_, f_p_ : ndarray of shape (q,)
        The test that all of X's slopes are zero, given any covariates.
    residual_sd_ : ndarray of shape (q,)
        The standard deviation of the residuals.
    df_residual_ : float
        Their degrees of freedom.
    rank_ : int
        The rank of the centered X.

    Examples
    --------
    >>> model = sc.LinearRegression().fit(X, penguins["body_mass_g"])
    >>> model.coef_.round(1), model.coef_se_.round(1)
    (array([  74.8, -145.5]), array([ 6.1, 16.9]))
    """

    _name = "LinearRegression"

    _: KW_ONLY
    fit_intercept: bool = True
    missing: str = "error"
    precision: str = "auto"

    @result()
    def rank_(self) -> int:
        return self._rebuild_problem().get_whitening(0).rank

    @result()
    def df_residual_(self) -> float:
        return self._errors.freedom

    @result("y")
    def residual_sd_(self) -> Array:
        return np.sqrt(self._errors.variance)

    @result("y")
    def adj_r2_(self) -> Array:
        total_variance = divide_or_zero(self._sums_of_squares[1], self._fit.weight - 1)
        return compute_r2(self._errors.variance, total_variance)

    @result("y", "x")
    def coef_se_(self) -> Array:
        return np.sqrt(self._errors.tested_variance)[:, None] * self._errors.slopes

    @result("y", "x")
    def coef_t_(self) -> Array:
        return _compute_statistic(self.coef_, self.coef_se_)

    @result("y", "x")
    def coef_p_(self) -> Array:
        return compute_t_p_values(self.coef_t_, self.df_residual_)

    @result("y")
    def intercept_se_(self) -> Array:
        return np.sqrt(self._errors.tested_variance) * self._errors.intercept

    @result("y")
    def intercept_t_(self) -> Array:
        return _compute_statistic(self.intercept_, self.intercept_se_)

    @result("y")
    def intercept_p_(self) -> Array:
        return compute_t_p_values(self.intercept_t_, self.df_residual_)

    @result("y")
    def f_(self) -> Array:
        fit = self._fit
        explained = (
            fit.solution.get_score_variances(0) * fit.get_units(1).scale ** 2 * (fit.weight - 1)
        )
        return _compute_statistic(explained / max(self.rank_, 1), self._errors.tested_variance)

    @result("y")
    def f_p_(self) -> Array:
        return compute_f_p_values(self.f_, self.rank_, self.df_residual_)

    def _solve_problem(self, problem: Problem) -> Solution:
        return solve_ridge(problem, np.zeros(problem.get_width(1)))

    @functools.cached_property
    def _errors(self) -> _Errors:
        stats = self._fit.require_stats()
        spans = stats.schema.role_slices
        predictors = stats.moments.take_columns(np.r_[spans["x"], spans.get(COVARIATES, slice(0))])
        whitening = whiten_covariance(predictors.comoment)
        freedom = predictors.weight - 1 - whitening.rank
        variance = self._sums_of_squares[0] / (freedom if freedom > 0 else np.nan)
        slopes = np.linalg.norm(whitening.matrix, axis=1)
        slopes[whitening.constant | whitening.collinear] = np.nan
        leverage = 1 / predictors.weight + np.sum((predictors.mean @ whitening.matrix) ** 2)
        intercept = np.nan if whitening.collinear.any() else np.sqrt(leverage)
        tested_variance = variance * (np.nan if find_test_obstacle(stats) else 1)
        return _Errors(freedom, variance, tested_variance, slopes[spans["x"]], intercept)

    def _build_tables(self) -> Tables:
        fit, estimates = self._fit, self._build_coefficient_table()
        columns = {"estimate": estimates.values.T.ravel()}
        measures = {"r2": "r2", "adjusted_r2": "adj_r2", "residual_sd": "residual_sd"}
        if reason := fit.stats and find_test_obstacle(fit.stats):
            remarks = [describe_withheld_tests(reason)]
        else:
            remarks = [f"Residual degrees of freedom: {self.df_residual_:,.0f}"]
            if np.isfinite(self.f_p_).any():
                remarks += describe_test_weights(fit)
            measures |= {"f": "f", "p": "f_p"}
            untested = np.full(self.covariate_coef_.shape, np.nan)
            for name in ("se", "t", "p"):
                tested = getattr(self, f"intercept_{name}_"), getattr(self, f"coef_{name}_")
                columns[name] = np.column_stack([*tested, untested]).ravel()
        if exact := format_names(itertools.compress(estimates.columns, self.residual_sd_ == 0), 20):
            remarks.append(f"Exact fit to rounding, so there is no t or p: {exact}")
        rows = list(itertools.product(estimates.columns, estimates.rows))
        tables = {
            "fit": self._build_vector_table(**measures),
            "coefficients": Table.from_columns(rows, columns),
        }
        return Tables(tables, remarks)


@dataclass(eq=False, repr=False)
class Ridge(LeastSquaresMixin, Predictor):
    """Least squares with a penalty: minimizes ‖y − Xw‖² + alpha·‖w‖².

    As in scikit-learn, a y of one dimension gives results without the axis of length q.

    Parameters
    ----------
    alpha : float or array of shape (q,), default 1.0
        The penalty, for all responses or for each.
    fit_intercept : True
        Accepted as in scikit-learn. An intercept is always fitted, so False is refused.
    random_state : int, RandomState, Generator or None, optional
        Accepted as in scikit-learn. The solution is exact, and does not depend on it.
    solver, missing, precision : str
        As for `CCA`.

    Attributes
    ----------
    r2_ : ndarray of shape (q,)
        R² on the fitted rows.

    Examples
    --------
    >>> sc.Ridge(alpha=100).fit(X, penguins["body_mass_g"]).coef_.round(1)
    array([  74.9, -135. ])
    """

    _name = "Ridge"

    alpha: float | Sequence[float] | Array = 1.0
    _: KW_ONLY
    fit_intercept: bool = True
    random_state: Seed = None
    solver: str = "auto"
    missing: str = "error"
    precision: str = "auto"

    def _check_options(self, schema: FeatureSchema) -> None:
        super()._check_options(schema)
        alpha = np.asarray(self.alpha)
        is_numeric = alpha.dtype.kind in "iuf" and alpha.ndim <= 1
        if not (is_numeric and ((alpha >= 0) & (alpha < np.inf)).all()):
            raise InputError(f"alpha must be a number of at least 0; got {self.alpha!r}.")

    def _get_reducible(self, view_count: int) -> Sequence[bool]:
        return [bool(np.min(self.alpha) > 0), False]

    def _solve_problem(self, problem: Problem) -> Solution:
        q = problem.get_width(1)
        if np.size(self.alpha) not in (1, q):
            raise InputError(
                f"alpha must be one number, or one for each of the {q} responses; got "
                f"{np.size(self.alpha)} numbers."
            )
        return solve_ridge(problem, np.broadcast_to(self.alpha, q) / (problem.weight - 1))

    def _build_solver_spec(self) -> SolverSpec:
        x_obstacle = None if np.min(self.alpha) > 0 else "Set alpha above 0"
        return replace(
            super()._build_solver_spec(),
            obstacles=[x_obstacle, "Fit fewer responses at a time"],
            limiting_views=slice(1, 2),
            build_conditions=self._build_conditions,
            is_penalized=True,
            remedy="Raise alpha",
        )

    def _build_conditions(self, problem: Problem, max_count: int) -> list[Condition]:
        return [build_ridge_condition(self._solve_problem(problem))]

    def _build_default_grid(self, stats: Stats) -> Options:
        variance = stats.moments.cov.diagonal()[stats.schema.role_slices["x"]].mean()
        alphas = np.logspace(-8, 2, 21) * variance * stats.weight_sum
        return {"alpha": alphas.tolist()}

    def _measure_complexity(self) -> tuple[float, ...]:
        return (-float(np.sum(self.alpha)),)


@dataclass(eq=False, repr=False)
class PCR(LeastSquaresMixin, PrincipalAxesMixin, Transformer, Predictor):
    """Regression on X's leading principal components.

    As in scikit-learn, a y of one dimension gives results without the axis of length q.

    Parameters
    ----------
    n_components : int or float, optional
        The number of components, k, or the fraction of X's variance to explain. By default, all.
    scale : bool, default False
        Divide X's columns by their standard deviations first.
    solver, missing, precision : str
        As for `CCA`.

    Attributes
    ----------
    components_ : ndarray of shape (k, p)
        The principal axes, of unit length.
    explained_variance_ : ndarray of shape (k,)
        The variance along each axis.
    explained_variance_ratio_ : ndarray of shape (k,)
        Its share of X's total variance.
    explained_variance_se_ : ndarray of shape (k,)
        North's sampling errors, λ·√(2/n), for independent rows. Axes whose variances are closer
        than these cannot be told apart. NaN where they do not hold.
    r2_ : ndarray of shape (q,)
        R² on the fitted rows.

    Examples
    --------
    >>> sc.PCR(1).fit(X, Y).r2_.round(2)
    array([0.45, 0.36])
    """

    _name = "PCR"

    n_components: int | float | None = None
    _: KW_ONLY
    scale: bool = False
    solver: str = "auto"
    missing: str = "error"
    precision: str = "auto"

    def _get_standardized(self, view_count: int) -> Sequence[bool]:
        return [*super()._get_standardized(1), False]

    def _solve_problem(self, problem: Problem) -> Solution:
        return solve_pca(problem, self.n_components or problem.get_whitening(0).rank or None)

    def _build_default_grid(self, stats: Stats) -> Options:
        return build_component_grid(stats, self.n_components)

    def _compute_y_slopes(self) -> Array:
        return self._fit.compute_slopes(1, 0).T

    def _select_score_maps(self, views: Views) -> list[AffineMap]:
        if views.get("y") is not None:
            raise InputError("PCR has scores of X only. Leave y out.")
        return super()._select_score_maps(views)

    def _build_tables(self) -> Tables:
        tables, _ = super()._build_tables()
        tables["variance_explained"] = self._build_variance_table()
        return Tables(tables, self._describe_mixing())


@dataclass(eq=False, repr=False)
class RDA(Transformer, Predictor):
    """The principal components of the part of y that X explains. Results follow R's vegan.

    Parameters
    ----------
    n_components : int, optional
        The number of constrained axes, k. By default, all.
    scale : bool, default False
        Divide y's columns by their standard deviations first.
    missing, precision : str
        As for `CCA`.

    Attributes
    ----------
    explained_variance_, explained_variance_ratio_ : ndarray of shape (k,)
        The eigenvalues of the constrained axes, and their shares of the total.
    y_axes_ : ndarray of shape (q, k)
        The constrained axes, of unit length.
    x_coef_ : ndarray of shape (p, k)
        The centered X times these gives the fitted values' coordinates on the axes.
    total_variance_ : float
        The sum of y's variances.
    conditional_variance_, constrained_variance_, residual_variance_ : float
        Its parts that the covariates explain, that X explains on all axes, and that is left.
    residual_eigenvalues_ : ndarray
        The variances of the unconstrained axes.
    constrained_share_, adj_r2_ : float
        R², which is semipartial where there are covariates, and its adjusted value.
    f_ : float
        The pseudo-F statistic. Its p-value would need permutations.

    Examples
    --------
    >>> round(sc.RDA(scale=True).fit(X, Y).constrained_share_, 2)
    0.54
    """

    _name = "RDA"
    _is_nested = True
    _scales_before_covariates = True
    _permutation_rule = PermutationRule(unwhitened_views=(1,), orthogonal_views=(1,), power=2)

    n_components: int | None = None
    _: KW_ONLY
    scale: bool = False
    missing: str = "error"
    precision: str = "auto"

    @result("component", resampled=True)
    def explained_variance_(self) -> Array:
        return self._fit.solution.values

    @result("component", resampled=True)
    def explained_variance_ratio_(self) -> Array:
        return divide_or_zero(self._fit.solution.values, self.total_variance_)

    @result("y", "component", resampled=True)
    def y_axes_(self) -> Array:
        return self._fit.get_weights(1)

    @result("x", "component", resampled=True)
    def x_coef_(self) -> Array:
        return self._fit.compute_coefficients(0)

    @result()
    def total_variance_(self) -> float:
        variances = self._fit.require_stats().moments.cov.diagonal()[
            self._fit.schema.role_slices["y"]
        ]
        return float((variances / self._fit.get_units(1).scale ** 2).sum())

    @result()
    def conditional_variance_(self) -> float:
        return max(self.total_variance_ - self._fit.compute_total_variance(1), 0.0)

    @result()
    def constrained_variance_(self) -> float:
        return float((self._explained[0] ** 2).sum())

    @result()
    def residual_variance_(self) -> float:
        return max(self._fit.compute_total_variance(1) - self.constrained_variance_, 0.0)

    @result()
    def residual_eigenvalues_(self) -> Array:
        problem, explained = self._rebuild_problem(), self._explained[0]
        residual = problem.get_block(1, 1) - explained.T @ explained
        count = min(len(residual), problem.degrees_of_freedom - len(explained))
        return compute_principal_axes(residual, count)[0] if count > 0 else np.zeros(0)

    @result()
    def constrained_share_(self) -> float:
        return self.constrained_variance_ / self.total_variance_

    @result()
    def adj_r2_(self) -> float:
        gain = self._fit.compute_total_variance(1) / self._explained[1] - self._mean_square_error
        return (self._fit.weight - 1) * gain / self.total_variance_

    @result()
    def f_(self) -> float:
        mean_square = self.constrained_variance_ / len(self._explained[0])
        return mean_square / (self._mean_square_error or np.nan)

    @functools.cached_property
    def _explained(self) -> tuple[Array, float]:
        """E, such that EᵀE is the covariance of y's fitted values, and y's degrees of freedom."""
        problem = self._rebuild_problem()
        freedom = problem.weight - 1 - problem.covariate_rank
        return problem.compute_inverse_root(0).T @ problem.get_block(0, 1), freedom

    @property
    def _mean_square_error(self) -> float:
        explained, freedom = self._explained
        freedom -= len(explained)
        return self.residual_variance_ / freedom if freedom > 0 else np.nan

    def _get_standardized(self, view_count: int) -> Sequence[bool]:
        return [False, *super()._get_standardized(1)]

    def _solve_problem(self, problem: Problem) -> Solution:
        return solve_rda(problem, self.n_components)

    def _get_sign_reference(self) -> Array:
        return self.y_axes_

    def _compute_y_slopes(self) -> Array:
        return self.y_axes_.T

    def _compute_variance_shares(self) -> dict[str, Array]:
        return {"share": self.explained_variance_ratio_}

    def _build_tables(self) -> Tables:
        kinds = ["total", "conditional", "constrained", "residual"]
        variances = np.array([getattr(self, f"{kind}_variance_") for kind in kinds])
        partition = {"variance": variances, "share": variances / self.total_variance_}
        shares = self.explained_variance_ratio_
        axes = {
            "variance": self.explained_variance_,
            "share": shares,
            "cumulative": shares.cumsum(),
        }
        tables = {
            "partition_of_variance": Table.from_columns(kinds, partition),
            "variance_explained": self._build_component_table(axes),
            "y_axes": self._build_matrix_table("y_axes"),
            "x_coefficients": self._build_matrix_table("x_coef"),
        }
        return Tables(tables, [f"Adjusted R²: {self.adj_r2_:.4g}; pseudo-F: {self.f_:.4g}"])

    def _describe_result(self, interval: str) -> str:
        return describe_explained_y(self.explained_variance_ratio_)
