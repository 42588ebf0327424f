"""Define partial least squares. Results are named as in scikit-learn, and are in scaled units."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar

import numpy as np

from streamcca.exceptions import check_choice
from streamcca.kernels.backend import AffineMap
from streamcca.linalg.problem import Problem, Solution, divide_or_zero
from streamcca.linalg.solvers import solve_pls_svd
from streamcca.linalg.sparse_solvers import solve_pls
from streamcca.models.base import Options, PermutationRule, PerView, result
from streamcca.models.monitoring import Monitor
from streamcca.models.predictor import Predictor, build_component_grid
from streamcca.models.summary import Tables, describe_explained_y
from streamcca.models.transformer import (
    CorrelationMixin,
    SparseMixin,
    Transformer,
    limit_default_count,
)
from streamcca.moments.stats import Stats
from streamcca.types import Array
from streamcca.wide.krylov import Condition, SolverSpec, build_pls_condition


class PLSMixin(Transformer):
    """What all PLS models share."""

    _transforms_y = True
    _is_nested = True

    @result("x", "component", resampled=True)
    def x_weights_(self) -> Array:
        return self._fit.get_weights(0)

    @result("y", "component", resampled=True)
    def y_weights_(self) -> Array:
        return self._fit.get_weights(1)

    def _get_standardized(self, view_count: int) -> Sequence[bool]:
        check_choice("scale", self.scale, (True, False, "x"))
        return [bool(self.scale), bool(self.scale) and self.scale != "x"]

    def _resolve_count(self, max_count: float) -> int | None:
        return limit_default_count(self.n_components, max_count)

    def _build_tables(self) -> Tables:
        values = self._fit.solution.values
        pairs = {"covariance": values, "correlation": self._fit.compute_correlations()}
        tables = {"paired_scores": self._build_component_table(pairs)}
        tables |= {name: self._build_matrix_table(name) for name in ("x_weights", "y_weights")}
        empty_count = np.count_nonzero(values == 0)
        remark = f"No covariance is left for the last {empty_count} component(s)."
        return Tables(tables, [remark] if empty_count else [])


class DeflationMixin(PLSMixin, Monitor, Predictor):
    """A PLS model that regresses each component's scores out of the views."""

    #: The view whose scores are regressed out of y.
    _y_deflation_view: ClassVar[int]

    @result("x", "component")
    def x_rotations_(self) -> Array:
        return self._fit.solution.axes[0].rotations

    @result("y", "component")
    def y_rotations_(self) -> Array:
        return self._fit.solution.axes[1].rotations

    @result("x", "component", resampled=True)
    def x_loadings_(self) -> Array:
        return self._fit.compute_slopes(0, 0)

    @result("y", "component", resampled=True)
    def y_loadings_(self) -> Array:
        return self._fit.compute_slopes(1, self._y_deflation_view)

    @result("component")
    def x_explained_variance_ratio_(self) -> Array:
        return self._fit.compute_explained_ratio(0, 0)

    @result("component")
    def y_explained_variance_ratio_(self) -> Array:
        return self._fit.compute_explained_ratio(1, self._y_deflation_view)

    def _build_solver_spec(self) -> SolverSpec:
        return replace(super()._build_solver_spec(), build_conditions=self._build_conditions)

    def _build_conditions(self, problem: Problem, max_count: int) -> list[Condition]:
        solution, is_regression = self._solve_problem(problem), self._y_deflation_view == 0
        return [build_pls_condition(problem, solution, view, is_regression) for view in (0, 1)]

    def _compute_y_slopes(self) -> Array:
        return self.y_loadings_.T

    def _compute_inverse(self, view: int) -> Array:
        return (self.y_loadings_ if view else self.x_loadings_).T

    def _compute_variance_shares(self) -> dict[str, Array]:
        return {"x": self.x_explained_variance_ratio_, "y": self.y_explained_variance_ratio_}

    def _build_tables(self) -> Tables:
        shared, remarks = super()._build_tables()
        shares = self._compute_variance_shares()
        shares |= {f"{role} cumulative": share.cumsum() for role, share in shares.items()}
        tables = {"paired_scores": shared["paired_scores"]}
        tables["variance_explained"] = self._build_component_table(shares)
        tables |= shared
        tables |= {name: self._build_matrix_table(name) for name in ("x_loadings", "y_loadings")}
        if hasattr(self, "coef_"):  # which may be too large
            tables["coefficients"] = self._build_coefficient_table()
        return Tables(tables, remarks)


class RegressionMixin(DeflationMixin):
    """What PLSRegression and SparsePLS share."""

    _y_deflation_view = 0
    _limiting_views = slice(1)
    _permutation_rule = PermutationRule(unwhitened_views=(0, 1), deflates_by_x=True)

    @result("x", resampled=True)
    def vip_(self) -> Array:
        explained, weights = self.y_explained_variance_ratio_, self.x_weights_
        return np.sqrt(len(weights) * divide_or_zero(weights**2 @ explained, explained.sum()))

    def _resolve_count(self, max_count: float) -> int | None:
        return self.n_components

    def _build_default_grid(self, stats: Stats) -> Options:
        return build_component_grid(stats, self.n_components)

    def _build_held_out_maps(self) -> list[AffineMap]:
        # Unlike y_weights_, y_rotations_ depend on the later components.
        coefficients = self.y_weights_ / self._fit.get_units(1).scale[:, None]
        return [self._score_maps[0], self._fit.build_linear_map(1, coefficients, [])]

    def _build_tables(self) -> Tables:
        tables, remarks = super()._build_tables()
        return Tables(tables | {"VIP": self._build_vector_table(vip="vip")}, remarks)

    def _describe_result(self, interval: str) -> str:
        return describe_explained_y(self.y_explained_variance_ratio_)


@dataclass(eq=False, repr=False)
class PLSRegression(RegressionMixin, Monitor, Predictor):
    """Regression on the components of X that covary most with y (converged NIPALS).

    Parameters
    ----------
    n_components : int or None, default 2
        The number of components, k.
    scale : bool or "x", default True
        True divides X and y by their standard deviations; "x" only X, as R's pls does.
    solver, missing, precision : str
        As for `CCA`.

    Attributes
    ----------
    x_weights_, y_weights_ : ndarray of shape (p, k) and (q, k)
        The directions of greatest covariance, in scaled units.
    x_rotations_, y_rotations_ : ndarray of shape (p, k) and (q, k)
        A view's scores are its scaled columns times these.
    x_loadings_, y_loadings_ : ndarray of shape (p, k) and (q, k)
        Slopes of the scaled columns on the scores that deflate them.
    x_explained_variance_ratio_, y_explained_variance_ratio_ : ndarray of shape (k,)
        The shares of each scaled view's variance that those scores explain.
    vip_ : ndarray of shape (p,)
        Variable importance in projection. The mean of its squares is 1.

    Examples
    --------
    >>> sc.PLSRegression(1).fit(X, Y).vip_.round(2)
    array([1.08, 0.91])
    """

    _name = "PLSRegression"

    n_components: int | None = 2
    _: KW_ONLY
    scale: bool | str = True
    solver: str = "auto"
    missing: str = "error"
    precision: str = "auto"

    def _solve_problem(self, problem: Problem) -> Solution:
        return solve_pls(problem, self.n_components, canonical=False)


@dataclass(eq=False, repr=False)
class SparsePLS(SparseMixin, RegressionMixin, Monitor, Predictor):
    """PLS regression in which each direction uses only a few columns.

    Columns of X that no component uses have a `coef_` of zero. Every response is predicted.

    Parameters
    ----------
    n_components : int or None, default 2
        The number of components, k.
    n_nonzero : int or pair of int, optional
        The most columns of each view in a component. None, or a view's width, leaves it dense.
    scale : bool or "x", default True
        True divides X and y by their standard deviations; "x" only X, as R's pls does.
    missing, precision : str
        As for `CCA`.

    Attributes
    ----------
    x_weights_, y_weights_, x_rotations_, y_rotations_, x_loadings_, y_loadings_ : ndarray
        As for `PLSRegression`.
    x_explained_variance_ratio_, y_explained_variance_ratio_ : ndarray of shape (k,)
        As for `PLSRegression`.
    vip_ : ndarray of shape (p,)
        Variable importance in projection. The mean of its squares is 1.

    Examples
    --------
    >>> sc.SparsePLS(1, n_nonzero=(1, None)).fit(X, Y).x_weights_[:, 0] != 0
    array([ True, False])
    """

    _name = "SparsePLS"
    _transforms_y = False

    n_components: int | None = 2
    _: KW_ONLY
    n_nonzero: PerView[int | None] = None
    scale: bool | str = True
    missing: str = "error"
    precision: str = "auto"

    def _solve_problem(self, problem: Problem) -> Solution:
        counts = self._resolve_nonzero_counts(problem)
        return solve_pls(problem, self.n_components, canonical=False, counts=counts)


@dataclass(eq=False, repr=False)
class PLSCanonical(DeflationMixin, Monitor, Predictor):
    """Symmetric PLS, in which each view is deflated by its own scores.

    Parameters
    ----------
    n_components : int or None, default 2
        The number of components, k.
    scale : bool or "x", default True
        True divides X and y by their standard deviations; "x" only X, as R's pls does.
    solver, missing, precision : str
        As for `CCA`.

    Attributes
    ----------
    x_weights_, y_weights_, x_rotations_, y_rotations_, x_loadings_, y_loadings_ : ndarray
        As for `PLSRegression`.
    x_explained_variance_ratio_, y_explained_variance_ratio_ : ndarray of shape (k,)
        As for `PLSRegression`.

    Examples
    --------
    >>> sc.PLSCanonical().fit(X, Y).y_explained_variance_ratio_.round(2)
    array([0.94, 0.06])
    """

    _name = "PLSCanonical"
    _y_deflation_view = 1
    _permutation_rule = PermutationRule(unwhitened_views=(0, 1))

    n_components: int | None = 2
    _: KW_ONLY
    scale: bool | str = True
    solver: str = "auto"
    missing: str = "error"
    precision: str = "auto"

    def _solve_problem(self, problem: Problem) -> Solution:
        count = self._resolve_count(min(problem.get_block(0, 1).shape))
        return solve_pls(problem, count, canonical=True)


@dataclass(eq=False, repr=False)
class PLSSVD(PLSMixin, CorrelationMixin, Transformer):
    """The SVD of the cross-covariance, also known as maximum covariance analysis.

    Parameters
    ----------
    n_components : int or None, default 2
        The number of components, k.
    scale : bool or "x", default True
        True divides X and y by their standard deviations; "x" only X, as R's pls does.
    solver, missing, precision : str
        As for `CCA`.

    Attributes
    ----------
    x_weights_, y_weights_ : ndarray of shape (p, k) and (q, k)
        The directions of greatest covariance, in scaled units.
    covariances_ : ndarray of shape (k,)
        Covariances of the paired scores: the singular values.
    correlations_ : ndarray of shape (k,)
        Correlations of the paired scores.

    Examples
    --------
    >>> sc.PLSSVD(1).fit(X, Y).covariances_.round(2)
    array([1.15])
    """

    _name = "PLSSVD"
    _permutation_rule = PermutationRule(unwhitened_views=(0, 1), orthogonal_views=(0, 1))

    n_components: int | None = 2
    _: KW_ONLY
    scale: bool | str = True
    solver: str = "auto"
    missing: str = "error"
    precision: str = "auto"

    @result("component", resampled=True)
    def covariances_(self) -> Array:
        return self._fit.solution.values

    def _build_solver_spec(self) -> SolverSpec:
        return replace(super()._build_solver_spec(), build_conditions=self._build_conditions)

    def _solve_problem(self, problem: Problem) -> Solution:
        return solve_pls_svd(problem, self._resolve_count(min(problem.get_block(0, 1).shape)))
