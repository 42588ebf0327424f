"""Define CCA with kernels, and CCA of more than two views."""

import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NoReturn, Self

import numpy as np

from streamcca.exceptions import InputError, check_choice, check_count
from streamcca.kernels.backend import AffineMap
from streamcca.linalg.problem import Problem, Solution, get_view_roles
from streamcca.linalg.solvers import solve_cca, solve_multi_cca
from streamcca.models.base import (
    PerView,
    Seed,
    Selectors,
    T,
    expand_per_view,
    get_covariate_selectors,
    result,
)
from streamcca.models.cca import RidgeMixin
from streamcca.models.summary import Tables, describe_withheld_tests
from streamcca.models.transformer import Transformer, limit_default_count
from streamcca.moments.moments import check_matrix_memory
from streamcca.moments.stats import Stats
from streamcca.query.plan import ScanPlan
from streamcca.reductions.sampling import sample_rows
from streamcca.schema.features import KERNELS, FeatureSchema, KernelMap, list_selectors
from streamcca.types import Array, Selector, Views


@dataclass(eq=False, repr=False)
class KernelCCA(RidgeMixin, Transformer):
    """CCA of nonlinear functions of X and of y.

    The first fitting call reads the data twice: once to draw landmarks from all of it, which
    freezes the feature map, and once to count. So that call cannot take a stream, and there is no
    `fit_stats`. With every row a landmark it is exact kernel CCA.

    Parameters
    ----------
    n_components : int or None, default 2
        The number of pairs, k.
    kernel : {"rbf", "polynomial", "linear"}, default "rbf"
        The kernel of both views.
    n_landmarks : int, default 300
        The rows on which the functions are built.
    ridge : float, "auto" or a pair of those, default 1e-4
        The penalty on a function's squared norm, beside its variance.
    gamma : float or pair of float, optional
        As in scikit-learn's kernels. By default one over the median squared distance between
        landmarks (rbf), or over the number of columns (polynomial).
    degree : int, default 3
        Of the polynomial kernel.
    coef0 : float, default 1.0
        The constant of the polynomial kernel.
    scale : bool, default True
        Standardize the columns before the kernel.
    random_state : int, RandomState, Generator or None, default 0
        Decides the landmarks.
    missing : {"error", "drop"}, default "error"
        Whether a missing value is refused, or its row left out.

    Attributes
    ----------
    correlations_ : ndarray of shape (k,)
        Correlations of the paired scores.
    regularized_correlations_ : ndarray of shape (k,)
        The maximized objective, by which components are ordered.
    gamma_ : ndarray of shape (2,)
        The kernel coefficients that were used.

    Examples
    --------
    >>> x = np.linspace(-1, 1, 200)[:, None]
    >>> sc.KernelCCA(1).fit(x, x**2).correlations_.round(2)
    array([1.])
    """

    _name = "KernelCCA"

    n_components: int | None = 2
    _: KW_ONLY
    kernel: str = "rbf"
    n_landmarks: int = 300
    ridge: PerView[float | str] = 1e-4
    gamma: PerView[float | None] = None
    degree: int = 3
    coef0: float = 1.0
    scale: bool = True
    random_state: Seed = 0
    missing: str = "error"

    @result("component")
    def regularized_correlations_(self) -> Array:
        return self._fit.solution.values

    @result("view")
    def gamma_(self) -> Array:
        return np.array([kernel_map.gamma for kernel_map in self._fit.schema.maps.values()])

    @property
    def fit_stats(self) -> NoReturn:
        """Not available, since the features are made from the rows."""
        raise AttributeError("KernelCCA has no fit_stats: its features are made from the rows.")

    def _assign_selectors(self, schema: FeatureSchema, x: Selectors, y: Selectors) -> NoReturn:
        raise InputError("KernelCCA cannot be fitted from statistics. Score it on held-out rows.")

    def _get_standardized(self, view_count: int) -> Sequence[bool]:
        return [False, False]  # the ridge acts on the features' own scale

    def _get_max_count(self, schema: FeatureSchema) -> float:
        return np.inf

    def _check_options(self, schema: FeatureSchema) -> None:
        super()._check_options(schema)
        # A kernel is not linear in an imputed value.
        check_choice("missing", self.missing, ("error", "drop"))
        check_choice("kernel", self.kernel, KERNELS)
        check_count("n_landmarks", self.n_landmarks, min_value=2)
        check_count("degree", self.degree)
        for gamma in expand_per_view("gamma", self.gamma, 2):
            is_positive = isinstance(gamma, numbers.Real) and 0 < float(gamma) < np.inf
            if gamma is not None and not is_positive:
                raise InputError(f"gamma must be a positive number or None; got {gamma!r}.")

    def _scan_small_arrays(self, *arguments: Any) -> None:
        """Return None, since the kernel map is part of a plan."""

    def _plan_fit(self, *arguments: Any, **options: Any) -> ScanPlan:
        """Draw the landmarks in a pass of their own, which fixes the map to features."""
        plan = super()._plan_fit(*arguments, **options)
        if plan.is_stream:
            raise InputError(
                "KernelCCA draws landmarks before it counts, and a stream can be read only once. "
                "First call partial_fit on a representative batch, and then on the stream."
            )
        check_matrix_memory(2 * min(self.n_landmarks, plan.n_rows or self.n_landmarks))
        sample = sample_rows(plan, self.n_landmarks, self._draw_seed())
        maps = {
            role: KernelMap.from_landmarks(
                sample.matrices[role], self.kernel, gamma, self.degree, self.coef0, self.scale
            )
            for role, gamma in zip("xy", expand_per_view("gamma", self.gamma, 2), strict=True)
        }
        return plan.derive(schema=replace(sample.schema, maps=maps))

    def _draw_seed(self) -> int:
        """Return the landmarks' seed. None uses NumPy's global state, as scikit-learn does."""
        state = self.random_state
        if isinstance(state, np.random.Generator):
            return int(state.integers(2**31))
        if not (state is None or isinstance(state, np.random.RandomState)):
            check_count("random_state", state, min_value=0, max_value=2**32 - 1)
            state = np.random.RandomState(state)
        return int((state or np.random).randint(2**31))

    def _solve_problem(self, problem: Problem) -> Solution:
        rank = min(problem.get_whitening(view).rank for view in (0, 1))
        count = limit_default_count(self.n_components, rank)
        return solve_cca(problem, count, self._resolve_ridges(problem), (None, None))

    def _get_sign_reference(self) -> Array:
        """Return the landmarks' scores, which unlike the features do not depend on a basis."""
        kernel_map = self._fit.schema.maps["x"]
        features = kernel_map.transform_rows(
            kernel_map.landmarks * kernel_map.scale + kernel_map.center
        )
        return (features - self._fit.get_units(0).mean) @ self._fit.compute_coefficients(0)

    def _build_tables(self) -> Tables:
        pairs = self._build_vector_table(
            correlation="correlations", regularized="regularized_correlations"
        )
        remark = describe_withheld_tests("they do not hold for kernels")
        return Tables({"correlations": pairs}, [remark])

    def _describe_columns(self) -> str:
        return ""


@dataclass(eq=False, repr=False)
class MultiCCA(RidgeMixin, Transformer):
    """Scores of two or more views whose pairwise covariances sum to the most, for their variances.

    X is a list of views in every method. With two views the result is that of `CCA`.

    Parameters
    ----------
    n_components : int or None, default 2
        The number of components, k.
    ridge : float, "auto" or one of those per view, default 0.0
        As for `CCA`.
    scale : bool, default True
        As for `CCA`.
    missing, precision : str
        As for `CCA`.

    Attributes
    ----------
    correlations_ : ndarray of shape (k,)
        Correlations of the scores, averaged over the pairs of views.
    eigenvalues_ : ndarray of shape (k,)
        The maximized objective.
    coef_ : list of ndarray of shape (p, k)
        Per view: its scores are its centered columns times these.
    loadings_ : list of ndarray of shape (p, k)
        Per view, the correlations of its columns with its scores.

    Examples
    --------
    >>> views = [X, Y[["flipper_length_mm"]], Y[["body_mass_g"]]]
    >>> sc.MultiCCA(1).fit(views).correlations_.round(2)
    array([0.78])
    """

    _name = "MultiCCA"
    _roles = ()
    _is_nested = True

    n_components: int | None = 2
    _: KW_ONLY
    ridge: PerView[float | str] = 0.0
    scale: bool = True
    missing: str = "error"
    precision: str = "auto"

    @result("component")
    def eigenvalues_(self) -> Array:
        return self._fit.solution.values

    @result("columns", "component", resampled=True)
    def coef_(self) -> list[Array]:
        return [self._fit.compute_coefficients(view) for view in range(len(self._fit.roles))]

    @result("columns", "component", resampled=True)
    def loadings_(self) -> list[Array]:
        return [self._fit.compute_loadings(view, view) for view in range(len(self._fit.roles))]

    def fit_stats(
        self,
        stats: Stats,
        x: Selectors = None,
        y: Selector | None = None,
        *,
        covariates: Selector | None = None,
        views: Selectors = None,
    ) -> Self:
        """Solve from statistics, without reading rows.

        Parameters
        ----------
        stats : Stats
            From `scan`, `update` or `load`.
        x, views : list
            A selector for each view, under either name.
        y : None
            Not used.
        covariates : str or list of str, optional
            Columns to regress out first.

        Returns
        -------
        self

        Examples
        --------
        >>> stats = sc.scan(penguins)
        >>> len(sc.MultiCCA(1).fit_stats(stats, ["bill*", "flipper*", "body*"]).coef_)
        3
        """
        return super().fit_stats(stats, x if views is None else views, y, covariates=covariates)

    def _assign_roles(self, x: T, y: T) -> dict[str, T]:
        if not isinstance(x, list | tuple) or len(x) < 2 or y is not None:
            raise InputError("MultiCCA takes a list of at least two views, as in fit([A, B, C]).")
        return {f"view{index}": view for index, view in enumerate(x)}

    def _assign_selectors(
        self, schema: FeatureSchema, x: Selectors, y: Selectors
    ) -> dict[str, Any]:
        if x is None and "view0" in schema.role_slices:
            return dict.fromkeys(get_view_roles(schema))
        return self._assign_roles(x, y)

    def _get_selectors(self, schema: FeatureSchema) -> tuple[Any, Any, Any]:
        views = [list_selectors(schema.get_variables(role)) for role in get_view_roles(schema)]
        return views, None, get_covariate_selectors(schema)

    def _solve_problem(self, problem: Problem) -> Solution:
        return solve_multi_cca(problem, self.n_components, self._resolve_ridges(problem))

    def _get_score_names(self, view: int) -> list[str]:
        return [f"view{view}_multicca{index}" for index in range(self.n_components_)]

    def _select_score_maps(self, views: Views) -> list[AffineMap]:
        view_count = len(self._fit.roles)
        if len(views) != view_count:
            raise InputError(f"The model has {view_count} views, but {len(views)} were given.")
        return super()._select_score_maps(views)

    def _build_tables(self) -> Tables:
        pairs = self._build_vector_table(correlation="correlations", eigenvalue="eigenvalues")
        tables = {
            "correlations": pairs,
            "coefficients": self._build_matrix_table("coef"),
            "loadings": self._build_matrix_table("loadings"),
        }
        return Tables(tables, [])
