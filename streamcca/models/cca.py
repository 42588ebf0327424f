"""Define canonical correlation analysis, dense and sparse."""

import functools
import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple

import numpy as np

from streamcca.exceptions import InputError
from streamcca.kernels.backend import AffineMap
from streamcca.linalg.problem import Problem, Solution, get_view_roles
from streamcca.linalg.significance import (
    FTest,
    find_test_obstacle,
    run_overall_tests,
    run_sequential_wilks_tests,
)
from streamcca.linalg.solvers import estimate_shrinkage_ridge, solve_cca, solve_discriminant
from streamcca.linalg.sparse_solvers import solve_sparse_cca
from streamcca.models.base import Options, PermutationRule, PerView, expand_per_view, result
from streamcca.models.predictor import Predictor
from streamcca.models.summary import Table, Tables, describe_test_weights, describe_withheld_tests
from streamcca.models.transformer import (
    CorrelationMixin,
    Reconstructor,
    SparseMixin,
    check_counts,
    limit_default_count,
)
from streamcca.moments.stats import Stats
from streamcca.schema.features import COVARIATES, FeatureSchema
from streamcca.types import Array
from streamcca.wide.krylov import SolverSpec


class RidgeMixin(CorrelationMixin):
    """A CCA that whitens each view with a ridge."""

    _permutation_rule = PermutationRule()

    ridge: PerView[float | str]

    def _check_options(self, schema: FeatureSchema) -> None:
        super()._check_options(schema)
        for ridge in expand_per_view("ridge", self.ridge, len(get_view_roles(schema))):
            is_valid = isinstance(ridge, numbers.Real) and 0 <= float(ridge) < np.inf
            if ridge != "auto" and not is_valid:
                raise InputError(f"ridge must be a number of at least 0, or 'auto'; got {ridge!r}.")

    def _resolve_ridges(self, problem: Problem) -> list[float]:
        return [
            estimate_shrinkage_ridge(problem, view) if ridge == "auto" else float(ridge)
            for view, ridge in enumerate(expand_per_view("ridge", self.ridge, len(problem.views)))
        ]

    def _get_sign_reference(self) -> Array:
        return self._fit.compute_coefficients(0)

    def _build_default_grid(self, stats: Stats) -> Options:
        variances = stats.moments.cov.diagonal()
        x, y = (variances[stats.schema.role_slices[role]].mean() for role in ("x", "y"))
        ridges = np.logspace(-4, 2, 13).tolist()
        return {"ridge": [ridge if self.scale else (ridge * x, ridge * y) for ridge in ridges]}


class CanonicalTests(NamedTuple):
    """Tests on all correlations, however few components the model keeps."""

    sequential: list[FTest]
    overall: dict[str, FTest]


class CanonicalMixin(RidgeMixin, Reconstructor, Predictor):
    """The results of CCA and SparseCCA."""

    _default_pattern = "homogeneous"
    _is_nested = True

    @result("component")
    def regularized_correlations_(self) -> Array:
        return self._fit.solution.values

    @result("component")
    def p_values_(self) -> Array:
        if isinstance(self._tests, str):
            return np.full(self.n_components_, np.nan)
        return np.array([test.p for test in self._tests.sequential[: self.n_components_]])

    @result("view")
    def ridge_(self) -> Array:
        return np.array(self._fit.solution.ridges)

    @result("x")
    def x_mean_(self) -> Array:
        return self._fit.get_units(0).mean

    @result("y")
    def y_mean_(self) -> Array:
        return self._fit.get_units(1).mean

    @result("x", "component", resampled=True)
    def x_coef_(self) -> Array:
        return self._fit.compute_coefficients(0)

    @result("y", "component", resampled=True)
    def y_coef_(self) -> Array:
        return self._fit.compute_coefficients(1)

    @result("x", "component")
    def x_weights_(self) -> Array:
        return self._normalize_weights(self._fit.get_weights(0))

    @result("y", "component")
    def y_weights_(self) -> Array:
        return self._normalize_weights(self._fit.get_weights(1))

    @result("x", "component", resampled=True)
    def x_loadings_(self) -> Array:
        return self._fit.compute_loadings(0, 0)

    @result("y", "component", resampled=True)
    def y_loadings_(self) -> Array:
        return self._fit.compute_loadings(1, 1)

    @result("x", "component")
    def x_cross_loadings_(self) -> Array:
        return self._fit.compute_loadings(0, 1)

    @result("y", "component")
    def y_cross_loadings_(self) -> Array:
        return self._fit.compute_loadings(1, 0)

    @result("component")
    def x_redundancy_(self) -> Array:
        return self._compute_redundancy(0, 1)

    @result("component")
    def y_redundancy_(self) -> Array:
        return self._compute_redundancy(1, 0)

    @functools.cached_property
    def _tests(self) -> CanonicalTests | str:
        """The classical tests, or the reason why they do not hold."""
        fit = self._fit
        if self._is_sparse:
            return "the columns were chosen on the same rows"
        if any(fit.solution.ridges) or self._options["n_pcs"] is not None:
            return "the fit is regularized"
        if fit.stats is None:
            return "the model holds no statistics"
        if reason := find_test_obstacle(fit.stats):
            return reason
        problem = self._rebuild_problem()
        values = solve_cca(problem, None, (0, 0), (None, None)).values
        values = np.where(values > 1 - 1e-14, 1.0, values)
        p, q = (problem.get_whitening(view).rank for view in (0, 1))
        n = problem.weight - problem.covariate_rank
        return CanonicalTests(
            run_sequential_wilks_tests(values, p, q, n), run_overall_tests(values, p, q, n)
        )

    def _normalize_weights(self, weights: Array) -> Array:
        """Return each direction less its part along the earlier ones, as deflation leaves it."""
        basis, triangle = np.linalg.qr(weights)
        return basis * np.where(triangle.diagonal() < 0, -1, 1)

    def _compute_redundancy(self, view: int, score_view: int) -> Array:
        """Return the (k,) shares of the standardized variance of `view` that scores explain."""
        varies = self._fit.get_units(view).deviations > 0
        return (self._fit.compute_loadings(view, score_view)[varies] ** 2).mean(axis=0)

    def _build_class_score_map(self) -> AffineMap:
        """Map rows to the linear discriminant functions of the scores and any covariates.

        The predictions are the indicators' projection on those, so they give the same rule
        (Hastie, Tibshirani and Buja 1994), and their covariance is also that with the indicators.
        """
        fit, predictions, slopes = self._fit, self._prediction_map, self._compute_y_slopes()
        y = fit.get_units(1)
        cov = slopes.T @ fit.solution.score_cov[0, 0] @ slopes * np.outer(y.scale, y.scale)
        if COVARIATES in fit.units:
            covariance = fit.units[COVARIATES].covariance
            if covariance is None:  # saved without statistics in format 1 or 2
                return predictions
            cov += y.slopes.T @ covariance @ y.slopes
        matrix, offset = solve_discriminant(cov * (fit.weight - 1) / fit.weight, y.mean)
        assert predictions.second_matrix is not None
        offset += (predictions.offset - y.mean) @ matrix
        return replace(predictions, second_matrix=predictions.second_matrix @ matrix, offset=offset)

    def _build_tables(self) -> Tables:
        fit, remarks = self._fit, []
        pairs = {"correlation": self.correlations_, "squared": self.correlations_**2}
        if self.ridge_.any():
            pairs["regularized"] = self.regularized_correlations_
            remarks.append("Ridge: {:.4g} on x, {:.4g} on y".format(*self.ridge_))
        tables = {"correlations": self._build_component_table(pairs)}
        if isinstance(self._tests, str):
            remarks.append(describe_withheld_tests(self._tests))
        else:
            remarks += describe_test_weights(fit)
            sequential, overall = self._tests
            tables["sequential_Wilks_tests"] = Table(
                range(1, len(sequential) + 1), ["lambda", *FTest._fields[1:]], np.array(sequential)
            )
            tables["overall_tests"] = Table(
                [*overall], FTest._fields, np.array([*overall.values()])
            )
        for role in fit.roles:
            table = tables[f"{role}_coefficients"] = self._build_matrix_table(f"{role}_coef")
            standardized = table.values * fit.units[role].deviations[:, None]
            tables[f"{role}_standardised_coefficients"] = table._replace(values=standardized)
            for name in (f"{role}_loadings", f"{role}_cross_loadings"):
                tables[name] = self._build_matrix_table(name)
        redundancy = {
            "x by own scores": self._compute_redundancy(0, 0),
            "y by own scores": self._compute_redundancy(1, 1),
            "x by y scores": self.x_redundancy_,
            "y by x scores": self.y_redundancy_,
        }
        tables["redundancy"] = self._build_component_table(redundancy)
        return Tables(tables, remarks)


@dataclass(eq=False, repr=False)
class CCA(CanonicalMixin, Reconstructor, Predictor):
    """Pairs of linear combinations of X and of y that correlate as strongly as possible.

    Parameters
    ----------
    n_components : int, optional
        The number of pairs, k. By default, as many as the ranks allow.
    ridge : float, "auto" or a pair of those, default 0.0
        Added to the diagonal of each view's matrix. "auto" is a closed-form shrinkage.
    scale : bool, default True
        Whether `ridge` and `n_pcs` apply to the correlation matrix, or to the covariance.
    n_pcs : int or pair of int, optional
        Use only this many leading principal components of each view.
    solver : {"auto", "covariance", "gram", "iterative"}, default "auto"
        The solver of `fit`. "covariance" guarantees `stats_` and `partial_fit`.
    missing : {"error", "drop", "mean", "pairwise"}, default "error"
        Refuse a missing value, leave its row out, fill it with its column's mean, or take each
        covariance from the rows that have both columns.
    precision : {"auto", "double"}, default "auto"
        "double" never multiplies in float32.

    Attributes
    ----------
    correlations_ : ndarray of shape (k,)
        Correlations of the paired scores.
    regularized_correlations_ : ndarray of shape (k,)
        The maximized objective, by which components are ordered.
    p_values_ : ndarray of shape (k,)
        Wilks tests that this and all later correlations are zero; NaN where they do not hold.
    ridge_ : ndarray of shape (2,)
        The ridges that were used.
    x_mean_, y_mean_ : ndarray of shape (p,) and (q,)
        The columns' means.
    x_coef_, y_coef_ : ndarray of shape (p, k) and (q, k)
        Scores are the centered columns times these. Without a ridge, they have variance 1.
    x_weights_, y_weights_ : ndarray of shape (p, k) and (q, k)
        scikit-learn's weights: the directions in scaled units, made orthonormal in order.
    x_loadings_, y_loadings_ : ndarray of shape (p, k) and (q, k)
        Correlations of a view's columns with its own scores.
    x_cross_loadings_, y_cross_loadings_ : ndarray of shape (p, k) and (q, k)
        Correlations of a view's columns with the other view's scores.
    x_redundancy_, y_redundancy_ : ndarray of shape (k,)
        The share of a view's standardized variance that each of the other's scores explains.

    Examples
    --------
    >>> model = sc.CCA().fit(X, Y)
    >>> model.correlations_.round(4)
    array([0.7876, 0.0864])
    """

    _name = "CCA"
    _transforms_y = True

    n_components: int | None = None
    _: KW_ONLY
    ridge: PerView[float | str] = 0.0
    scale: bool = True
    n_pcs: PerView[int | None] = None
    solver: str = "auto"
    missing: str = "error"
    precision: str = "auto"

    def _check_options(self, schema: FeatureSchema) -> None:
        super()._check_options(schema)
        check_counts("n_pcs", self.n_pcs)

    def _get_pc_counts(self, view_count: int) -> Sequence[int | None]:
        return expand_per_view("n_pcs", self.n_pcs, view_count)

    def _solve_problem(self, problem: Problem) -> Solution:
        ridges = self._resolve_ridges(problem)
        return solve_cca(problem, self.n_components, ridges, self._get_pc_counts(2))

    def _build_solver_spec(self) -> SolverSpec:
        spec = super()._build_solver_spec()
        obstacles = list(spec.obstacles)
        for view, ridge in enumerate(expand_per_view("ridge", self.ridge, 2)):
            if ridge == "auto":
                obstacles[view] = "Give ridge as a number, since 'auto' needs the whole matrix"
            elif not (ridge or spec.principal_counts[view]):
                obstacles[view] = "Regularize with ridge (such as ridge=0.1) or n_pcs"
        return replace(
            spec,
            obstacles=obstacles,
            build_conditions=self._build_conditions,
            is_penalized=True,
            remedy="Raise ridge, ask for fewer components or n_pcs",
        )


@dataclass(eq=False, repr=False)
class SparseCCA(SparseMixin, CanonicalMixin, Reconstructor, Predictor):
    """CCA in which each score uses only a few columns.

    The columns are chosen with their covariances within each view, and their coefficients are
    not shrunk. A later pair is found in what the earlier scores leave, so the scores of one view
    may correlate. The search is local, and the same on every run.

    Parameters
    ----------
    n_components : int or None, default 2
        The number of pairs, k.
    n_nonzero : int or pair of int, optional
        The most columns of each view in a component. None, or a view's width, leaves it dense.
    ridge : float, "auto" or a pair of those, default 0.0
        Added to the diagonal of each view's matrix. "auto" is a closed-form shrinkage.
    scale : bool, default True
        Whether `ridge` applies to the correlation matrix, or to the covariance.
    missing, precision : str
        As for `CCA`.

    Attributes
    ----------
    correlations_ : ndarray of shape (k,)
        Correlations of the paired scores.
    regularized_correlations_ : ndarray of shape (k,)
        The maximized objective.
    p_values_ : ndarray of shape (k,)
        NaN, since classical tests do not hold after a choice of columns.
    ridge_ : ndarray of shape (2,)
        The ridges that were used.
    x_mean_, y_mean_ : ndarray of shape (p,) and (q,)
        The columns' means.
    x_coef_, y_coef_ : ndarray of shape (p, k) and (q, k)
        Scores are the centered columns times these. Without a ridge, they have variance 1.
    x_weights_, y_weights_ : ndarray of shape (p, k) and (q, k)
        The directions in scaled units, of unit length.
    x_loadings_, y_loadings_ : ndarray of shape (p, k) and (q, k)
        Correlations of a view's columns with its own scores.
    x_cross_loadings_, y_cross_loadings_ : ndarray of shape (p, k) and (q, k)
        Correlations of a view's columns with the other view's scores.
    x_redundancy_, y_redundancy_ : ndarray of shape (k,)
        The share of a view's standardized variance that each of the other's scores explains.

    Examples
    --------
    >>> model = sc.SparseCCA(1, n_nonzero=(2, 1)).fit(X, Y)
    >>> model.correlations_.round(2), model.y_coef_[:, 0] != 0
    (array([0.79]), array([ True, False]))
    """

    _name = "SparseCCA"
    _permutation_rule = PermutationRule(unwhitened_views=(0, 1))

    n_components: int | None = 2
    _: KW_ONLY
    n_nonzero: PerView[int | None] = None
    ridge: PerView[float | str] = 0.0
    scale: bool = True
    missing: str = "error"
    precision: str = "auto"

    def _resolve_count(self, max_count: float) -> int | None:
        return limit_default_count(self.n_components, max_count)

    def _solve_problem(self, problem: Problem) -> Solution:
        count = self._resolve_count(min(problem.get_whitening(view).rank for view in (0, 1)))
        ridges = self._resolve_ridges(problem)
        return solve_sparse_cca(problem, count, ridges, self._resolve_nonzero_counts(problem))

    def _normalize_weights(self, weights: Array) -> Array:
        return weights / np.linalg.norm(weights, axis=0)
