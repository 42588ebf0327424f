"""Define the mixin of models whose X scores are uncorrelated: T², Q and their control limits."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, Self, Unpack

import numpy as np

from streamcca.exceptions import InputError, check_choice
from streamcca.kernels.backend import AffineMap
from streamcca.linalg.decomposition import ROUNDING_SHARE
from streamcca.linalg.problem import Problem, Solution, divide_or_zero
from streamcca.models.model import Output, Rows, WriteOptions
from streamcca.models.transformer import Reconstructor
from streamcca.types import Array, Data, Path, Views

# Q is at most a χ² of one degree of freedom times its mean, and below this in 99.999% of the rows.
_MAX_Q_OVER_MEAN = 20


class Limits(NamedTuple):
    t2: float
    q: float


class _Statistics(NamedTuple):
    """Computes T² and Q from a centered tile, which it overwrites, and the tile's scores."""

    remainder: Array
    covariate_slopes: Array
    scale: Array
    loadings: Array  # (k, p)
    precision: Array  # (k,): one over the scores' variances

    def compute_residuals(self, tile: Array, scores: Array) -> Array:
        tile -= self.remainder
        residuals = tile[:, : len(self.scale)]
        if len(self.covariate_slopes):
            residuals -= tile[:, len(self.scale) :] @ self.covariate_slopes
        residuals /= self.scale
        residuals -= np.matmul(scores, self.loadings, np.empty_like(residuals))
        return residuals

    def compute_distances(self, tile: Array, scores: Array) -> Array:
        residuals = self.compute_residuals(tile, scores)
        q = np.einsum("ij,ij->i", residuals, residuals)
        return np.column_stack([scores**2 @ self.precision, q])

    def compute_q_contributions(self, tile: Array, scores: Array) -> Array:
        return self.compute_residuals(tile, scores) ** 2


def _compute_t2_contributions(root: Array, tile: Array, scores: Array) -> Array:
    return (scores @ root) ** 2


class Monitor(Reconstructor):
    """The methods of a model that can say how unusual a row is.

    Examples
    --------
    >>> t2, q = sc.PCA(1).fit(X).diagnostics(X).T
    >>> print(t2.mean().round(2))
    1.0
    """

    def diagnostics(self, X: Data, *, covariates: Data | None = None) -> Rows:
        """Hotelling's T² within the components, and the squared residual Q outside them.

        Parameters
        ----------
        X, covariates : data
            As for `transform`.

        Returns
        -------
        array of shape (n, 2)
            T² and Q, of the same kind as the result of `transform`.

        Examples
        --------
        >>> sc.PCA(1).fit(X).diagnostics(X[:1]).round(2)
        array([[0.83, 1.15]])
        """
        return self._compute_output("diagnostics", X, None, covariates)[0]

    def limits(self, level: float = 0.99) -> Limits:
        """The control limits of T² and Q.

        They are for new rows of the fitted distribution, taken to be normal.

        Parameters
        ----------
        level : float, default 0.99
            The share of such rows that stays below each limit.

        Returns
        -------
        t2, q : float

        Examples
        --------
        >>> model = sc.PCA(2, scale=True).fit(penguins)
        >>> np.round(model.limits(0.99), 1)
        array([9.4, 2.6])
        >>> (model.diagnostics(penguins) > model.limits(0.99)).sum(axis=0)
        array([1, 3])
        """
        fitted = self._get_fitted()
        if not 0 < level < 1:
            raise InputError(f"level must lie between 0 and 1, such as 0.99; got {level!r}.")
        fit, summary = fitted._fit, fitted._summarize_residuals().get("residuals", np.zeros(1))
        # A basis that does not span the rows leaves out some of the residuals.
        if not np.isclose(summary[0], fit.compute_total_variance(0), rtol=1e-6, atol=0):
            raise InputError(
                "The limit of Q needs the covariance of the residuals, which this fit did not "
                "form. Fit with solver='covariance' or 'gram' if one of them fits in memory, or "
                "take a quantile of `diagnostics` on rows that are in control."
            )
        count = int(np.count_nonzero(fit.solution.get_score_variances(0)))
        return _compute_limits(level, fit.weight, count, summary)

    def contributions(
        self, X: Data, statistic: str = "q", *, covariates: Data | None = None
    ) -> Rows:
        """Each column's part in a row's Q or T², which shows what caused an alarm.

        Parameters
        ----------
        X, covariates : data
            As for `transform`.
        statistic : {"q", "t2"}, default "q"
            Which one to divide among the columns.

        Returns
        -------
        array of shape (n, p)
            Not negative, and each row adds up to its statistic. A cube gives a field on its grid.

        Examples
        --------
        >>> model = sc.PCA(1, scale=True).fit(penguins)
        >>> faulty = penguins[:1].assign(bill_depth_mm=30)
        >>> model.feature_names_in_[model.contributions(faulty).argmax()]
        'bill_depth_mm'
        """
        check_choice("statistic", statistic, ("q", "t2"))
        output = f"{statistic}_contributions"
        return self._compute_output(output, X, None, covariates, grid_role="x")[0]

    def diagnostics_to(self, path: Path, X: Data, **options: Unpack[WriteOptions]) -> int:
        """Stream T² and Q to storage, in row order.

        Parameters
        ----------
        path, X, **options
            As for `transform_to`.

        Returns
        -------
        int
            The number of rows written.

        Examples
        --------
        >>> sc.PCA(1).fit(X).diagnostics_to("distances/", "penguins.parquet")
        333
        """
        return self._write_output("diagnostics", path, self._check_views(X, None, True), **options)

    @functools.cached_property
    def _distance_parts(self) -> tuple[AffineMap, _Statistics]:
        """The map from rows to X's scores, and the functions that complete it."""
        fit = self._fit
        units = fit.get_units(0)
        scores = fit.build_linear_map(0, fit.compute_coefficients(0), [])
        remainder = np.concatenate([fit.units[role].remainder for role in scores.roles])
        precision = divide_or_zero(
            np.ones(fit.component_count), fit.solution.get_score_variances(0)
        )
        # A component without variance has no slopes, but it is still a direction.
        loadings = np.where(precision > 0, fit.compute_slopes(0, 0), fit.get_weights(0)).T
        return scores, _Statistics(remainder, units.slopes, units.scale, loadings, precision)

    def _build_output_maps(self, output: Output, views: Views) -> list[AffineMap]:
        if output not in ("diagnostics", "q_contributions", "t2_contributions"):
            return super()._build_output_maps(output, views)
        scores, statistics = self._distance_parts
        if output == "diagnostics":
            return [replace(scores, names=["t2", "q"], postprocess=statistics.compute_distances)]
        names = self._fit.schema.list_features("x")
        if output == "q_contributions":
            return [replace(scores, names=names, postprocess=statistics.compute_q_contributions)]
        # T² = ‖D^(1/2)·x‖², where D = R·Λ⁻¹·Rᵀ and the root is symmetric.
        roots = np.sqrt(statistics.precision)
        left, _, right = np.linalg.svd(self._fit.solution.axes[0].rotations * roots, False)
        postprocess = functools.partial(_compute_t2_contributions, (left @ right * roots).T)
        return [replace(scores, names=names, postprocess=postprocess)]

    def _summarize_problem(self, problem: Problem, solution: Solution) -> dict[str, Array]:
        """Return X's variance, the rank of the covariates, and the traces of E, E² and E³.

        E is the covariance of what X's scores leave of X, as a share of that variance.
        """
        cov = problem.get_block(0, 0)
        total = float(np.trace(cov))
        explained = divide_or_zero(
            solution.axes[0].structure[0], np.sqrt(solution.get_score_variances(0))
        )
        residual = divide_or_zero(cov - explained @ explained.T, total)
        squared = residual.T @ residual
        traces = np.trace(residual), np.trace(squared), np.vdot(squared, residual)
        return {"residuals": np.array([total, problem.covariate_rank, *traces])}

    def _summarize_residuals(self) -> Mapping[str, Array]:
        fit = self._fit
        if fit.stats is None or "residuals" in fit.cached_results:
            return fit.cached_results
        return self._summarize_problem(self._rebuild_problem(), fit.solution)

    def _strip_stats(self) -> Self:
        stripped = super()._strip_stats()
        cached_results = {**stripped._fit.cached_results, **self._summarize_residuals()}
        return stripped._replace_fit(cached_results=cached_results)


def _compute_limits(level: float, weight: float, k: int, summary: Array) -> Limits:
    """Return the limits for `k` components that vary. See `_summarize_problem` for `summary`."""
    from scipy import special

    total, covariate_rank, *traces = summary
    term_count = 1 + covariate_rank  # in each column's mean
    m = weight - term_count - k  # the degrees of freedom of the residuals
    if m <= 2:
        raise InputError(f"Too few rows for the limits of {k} components. Keep fewer.")
    inflation = (weight - 1) * (1 + term_count / weight)
    t2 = inflation * k / (m + 1) * special.fdtri(k, m + 1, level)
    if traces[0] < ROUNDING_SHARE:  # the components span the rows, and Q is their rounding error
        return Limits(float(t2), float(total * ROUNDING_SHARE * _MAX_Q_OVER_MEAN))

    # The fitted residuals are a sample of m rows. These are the unbiased estimates of the true
    # traces, which plain powers overstate.
    s1, s2, s3 = (trace * ((weight - 1) / m) ** power for power, trace in enumerate(traces, 1))
    second = max(m**2 / ((m - 1) * (m + 2)) * (s2 - s1**2 / m), 1e-6 * s2)
    third = m**4 / ((m**2 - 4) * (m - 1) * (m + 4)) * (s3 - 3 * s1 * s2 / m + 2 * s1**3 / m**2)
    third = np.clip(third, second**2 / s1, second**1.5)
    # A new row's residual also holds the error of the fit, which grows with its T². Against the
    # estimate s1, Q is then like an F variable, whose numerator has Q's first three moments.
    error = 1 + term_count / weight + k / m
    numerator = second**3 / third**2
    variance = second + s1**2 * k / (error * m) ** 2
    spread = numerator * (special.fdtri(numerator, numerator * m, level) - 1)
    return Limits(float(t2), float(total * error * (s1 + spread * np.sqrt(variance / numerator))))
