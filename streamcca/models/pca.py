"""Define principal component analysis."""

import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import numpy as np

from streamcca.exceptions import InputError, check_choice, format_names
from streamcca.kernels.backend import AffineMap
from streamcca.linalg import solvers
from streamcca.linalg.decomposition import ROUNDING_SHARE
from streamcca.linalg.problem import Problem, Solution, divide_or_zero
from streamcca.linalg.significance import find_test_obstacle
from streamcca.models.base import Seed, result
from streamcca.models.model import Output, Rows
from streamcca.models.monitoring import Monitor
from streamcca.models.summary import Table, Tables, format_component_count, format_share
from streamcca.models.transformer import Transformer
from streamcca.moments.moments import Moments
from streamcca.schema.features import FeatureSchema
from streamcca.types import Array, Data, Views
from streamcca.wide.krylov import SolverSpec


class PrincipalAxesMixin(Transformer):
    """What PCA and PCR share. Their `n_components` may be a fraction of X's variance."""

    _limiting_views = slice(1)
    _is_nested = True

    @result("component", resampled=True)
    def explained_variance_(self) -> Array:
        return self._fit.solution.values

    @result("component", resampled=True)
    def explained_variance_ratio_(self) -> Array:
        return divide_or_zero(self._fit.solution.values, self._fit.compute_total_variance(0))

    @result("component")
    def explained_variance_se_(self) -> Array:
        # North, Bell, Cahalan and Moeng (1982), for eigenvalues of independent normal rows.
        fit = self._fit
        is_counted = not find_test_obstacle(fit.stats) if fit.stats else fit.is_counted
        is_valid = is_counted and not (self._options.get("rotation") or fit.schema.has_lags)
        return fit.solution.values * (np.sqrt(2 / fit.weight) if is_valid else np.nan)

    @result("component", "x", resampled=True)
    def components_(self) -> Array:
        return self._fit.get_weights(0).T

    def _resolve_count(self, max_count: float) -> int | None:
        return None if solvers.is_fraction(self.n_components) else self.n_components

    def _build_solver_spec(self) -> SolverSpec:
        spec, view_count = super()._build_solver_spec(), len(self._roles)
        obstacle = None if spec.component_count else "Set n_components to a count, such as 50"
        return replace(
            spec,
            principal_counts=[spec.component_count or None, 0][:view_count],
            obstacles=[obstacle, None][:view_count],
        )

    def _compute_variance_shares(self) -> dict[str, Array]:
        return {"share": self.explained_variance_ratio_}

    def _build_variance_table(self) -> Table:
        shares, errors = self.explained_variance_ratio_, self.explained_variance_se_
        columns = {"variance": self.explained_variance_, "share": shares}
        columns["cumulative"] = shares.cumsum()
        if np.isfinite(errors).all():
            columns["se"] = errors
        return self._build_component_table(columns)

    def _describe_mixing(self) -> list[str]:
        """Apply North's rule: neighbors closer than a sampling error are mixtures of each other."""
        eigengaps = -np.diff(self.explained_variance_)
        runs: list[list[int]] = []
        for number in (1 + np.flatnonzero(eigengaps < self.explained_variance_se_[:-1])).tolist():
            if runs and runs[-1][1] == number:
                runs[-1][1] += 1
            else:
                runs.append([number, number + 1])
        if not runs:
            return []
        mixed = format_names(f"{a} {'and' if b == a + 1 else 'to'} {b}" for a, b in runs)
        return [f"Components closer than North's sampling error (se), which may be mixed: {mixed}"]


@dataclass(eq=False, repr=False)
class PCA(PrincipalAxesMixin, Monitor):
    """The directions of greatest variance. Results are named as in scikit-learn.

    Parameters
    ----------
    n_components : int or float, optional
        The number of components, k, or the fraction of X's variance to explain. By default, all.
    scale : bool, default False
        Divide X's columns by their standard deviations first.
    whiten : bool, default False
        Give the scores variance 1.
    rotation : {None, "varimax"}, default None
        Rotate the k loadings so that each has few large entries, as R's `varimax` does. The scores
        stay uncorrelated and explain the same total, but the axes are no longer orthogonal.
    random_state : int, RandomState, Generator or None, optional
        Accepted as in scikit-learn. The solution is exact, and does not depend on it.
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
    singular_values_ : ndarray of shape (k,)
        Those of the centered, scaled rows.
    mean_, scale_ : ndarray of shape (p,)
        What is subtracted from each column, and what it is then divided by.
    noise_variance_ : float
        The mean variance of the components that were not kept.
    n_samples_ : int
        The rows counted.

    Examples
    --------
    >>> sc.PCA(2, scale=True).fit("penguins.parquet").explained_variance_ratio_.round(2)
    array([0.69, 0.19])
    """

    _name = "PCA"
    _metric = "log_likelihood"
    _roles = ("x",)
    _immediate_options = ("missing", "whiten")

    n_components: int | float | None = None
    _: KW_ONLY
    scale: bool = False
    whiten: bool = False
    rotation: str | None = None
    random_state: Seed = None
    solver: str = "auto"
    missing: str = "error"
    precision: str = "auto"

    @result("component")
    def singular_values_(self) -> Array:
        return np.sqrt(self._fit.solution.values * (self._fit.weight - 1))

    @result("x")
    def mean_(self) -> Array:
        return self._fit.get_units(0).mean

    @result("x")
    def scale_(self) -> Array:
        return self._fit.get_units(0).scale

    @result()
    def n_samples_(self) -> int:
        return self._fit.n_rows

    @result()
    def noise_variance_(self) -> float:
        fit = self._fit
        dimension = min(len(self.scale_), max(fit.weight, fit.n_rows)) - fit.component_count
        total_variance = fit.compute_total_variance(0)
        residual_variance = total_variance - fit.solution.values.sum()
        if dimension <= 0 or residual_variance < ROUNDING_SHARE * total_variance:
            return 0.0
        return residual_variance / dimension

    def get_covariance(self) -> Array:
        """The covariance under the probabilistic PCA model.

        Returns
        -------
        ndarray of shape (p, p)
            In the data's units.

        Examples
        --------
        >>> np.allclose(sc.PCA().fit(X).get_covariance(), X.cov())
        True
        """
        axes, noise = self._get_fitted()._unrotated, self.noise_variance_
        cov = (
            axes.components_.T * np.maximum(axes.explained_variance_ - noise, 0) @ axes.components_
        )
        return (cov + noise * np.eye(len(cov))) * self.scale_ * self.scale_[:, None]

    def get_precision(self) -> Array:
        """The inverse of `get_covariance`.

        Returns
        -------
        ndarray of shape (p, p)

        Examples
        --------
        >>> np.allclose(sc.PCA().fit(X).get_precision() @ X.cov(), np.eye(2))
        True
        """
        return np.linalg.inv(self.get_covariance())

    def score_samples(self, X: Data, *, covariates: Data | None = None) -> Rows:
        """The log-likelihood of each row under the probabilistic PCA model.

        Parameters
        ----------
        X, covariates : data
            As for `transform`.

        Returns
        -------
        array of shape (n,)

        Examples
        --------
        >>> sc.PCA(1).fit(X).score_samples(X[:2]).round(1)
        array([-4.8, -4.5])
        """
        return self._compute_output("log_likelihood", X, None, covariates)[0][..., 0]

    def _check_options(self, schema: FeatureSchema) -> None:
        check_choice("whiten", self.whiten, (True, False))
        check_choice("rotation", self.rotation, (None, "varimax"))
        super()._check_options(schema)

    def _get_nested_count(self) -> int:
        return 0 if self.rotation else super()._get_nested_count()

    def _build_solver_spec(self) -> SolverSpec:
        return replace(super()._build_solver_spec(), needs_only_eigenvalues=not self.rotation)

    def _solve_problem(self, problem: Problem) -> Solution:
        return solvers.solve_pca(problem, self.n_components)

    def _finalize_solution(self, solution: Solution) -> Solution:
        return solvers.rotate_varimax(solution) if self.rotation else solution

    @property
    def _unrotated(self) -> Self:
        """The snapshot of the principal axes, on which the probabilistic model is defined."""
        if self.rotation is None:
            return self
        return self._with_fit(
            self._fit.with_solution(solvers.restore_principal_axes(self._fit.solution))
        )

    def _get_score_scale(self) -> Array | float:
        return np.sqrt(self._fit.solution.get_score_variances(0)) if self.whiten else 1.0

    def _compute_score_coefficients(self, view: int) -> Array:
        return divide_or_zero(self._fit.compute_coefficients(0), self._get_score_scale())

    def _compute_inverse(self, view: int) -> Array:
        return (self._fit.get_weights(0) * self._get_score_scale()).T

    def _compute_likelihood_terms(self) -> tuple[float, Array]:
        """Return c and w such that a row's log-likelihood is c − w·(T², Q) / 2."""
        noise = self.noise_variance_
        noise_variances = np.full(len(self.scale_) - self.n_components_, noise)
        variances = np.concatenate([self._fit.solution.get_score_variances(0), noise_variances])
        if not variances.min() > 0:
            raise InputError(
                "The fitted rows leave no variance in some direction, so there is no likelihood. "
                "Keep fewer components."
            )
        constant = -0.5 * np.log(2 * np.pi * variances).sum() - np.log(self.scale_).sum()
        return float(constant), np.array([1, 1 / noise if noise else 0])

    def _build_metric_maps(self) -> list[AffineMap]:
        axes = self._unrotated
        scores, statistics = axes._distance_parts
        terms = axes._compute_likelihood_terms()
        postprocess = functools.partial(
            _compute_log_likelihoods, statistics.compute_distances, *terms
        )
        return [replace(scores, names=["log_likelihood"], postprocess=postprocess)]

    def _build_output_maps(self, output: Output, views: Views) -> list[AffineMap]:
        if output == "log_likelihood":
            return self._build_metric_maps()
        return super()._build_output_maps(output, views)

    def _compute_metric(self, outputs: Moments) -> float:
        return float(outputs.mean[0])

    def _compute_held_out_sums(self, moments: Moments) -> dict[str, Array]:
        likelihood = self._unrotated._compute_mean_likelihood(moments)
        return {"log_likelihood": np.array([likelihood, 1]) * moments.weight}

    def _compute_mean_likelihood(self, moments: Moments) -> float:
        """Return `score` from the `moments` of the rows, or NaN where there is no likelihood."""
        try:
            constant, weights = self._compute_likelihood_terms()
        except InputError:
            return np.nan
        fit, axes = self._fit, self._fit.get_weights(0)
        scaling = fit.build_linear_map(0, np.diag(1 / self.scale_), [])
        scaled = fit.map_moments(moments, [scaling])
        second = scaled.comoment / max(scaled.weight, 1e-300) + np.outer(scaled.mean, scaled.mean)
        squares = np.einsum("ij,ij->j", axes, second @ axes)
        distances = [(squares / fit.solution.values).sum(), np.trace(second) - squares.sum()]
        return constant - 0.5 * float(weights @ distances)

    def _build_tables(self) -> Tables:
        tables = {
            "variance_explained": self._build_variance_table(),
            "components": self._build_matrix_table("components").transpose(),
        }
        return Tables(tables, self._describe_mixing())

    def _describe_result(self, interval: str) -> str:
        shares = self.explained_variance_ratio_
        subject = format_component_count(len(shares), "hold")
        first = f", and the first alone {format_share(shares[0])}" if len(shares) > 1 else ""
        return f"{subject} {format_share(shares.sum())} of the variance{first}"


def _compute_log_likelihoods(
    compute_distances: Callable[[Array, Array], Array],
    constant: float,
    weights: Array,
    tile: Array,
    scores: Array,
) -> Array:
    return constant - 0.5 * compute_distances(tile, scores) @ weights[:, None]
