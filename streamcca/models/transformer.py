"""Define the mixins of models with components."""

import functools
import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Unpack

import numpy as np
from numpy.typing import ArrayLike

from streamcca.exceptions import InputError, check_choice, check_count
from streamcca.kernels.backend import AffineMap
from streamcca.linalg.decomposition import solve_least_squares
from streamcca.linalg.problem import Problem, divide_or_zero, get_view_roles
from streamcca.models.base import PerView, expand_per_view, result
from streamcca.models.model import Model, Output, Rows, WriteOptions, get_fitted
from streamcca.models.summary import Table, format_largest
from streamcca.moments.moments import Moments
from streamcca.readers import cubes
from streamcca.schema.features import FeatureSchema
from streamcca.types import Array, Data, Path, Views
from streamcca.wide import krylov

if TYPE_CHECKING:
    import xarray as xr


class Transformer(Model):
    """The methods of a model with components.

    Attributes
    ----------
    n_components_ : int
        The number of components, k.

    Examples
    --------
    >>> sc.PCA().fit(X).n_components_
    2
    """

    _has_components = True
    #: The views whose widths limit the number of components; by default, all.
    _limiting_views: ClassVar[slice] = slice(None)
    #: Whether a fit with more components starts with the components of a fit with fewer.
    _is_nested: ClassVar[bool] = False
    #: Whether `fit_transform` also returns y's scores.
    _transforms_y: ClassVar[bool] = False
    _default_pattern: ClassVar[str] = "weights"

    n_components: Any
    scale: bool | str

    @result()
    def n_components_(self) -> int:
        return self._fit.component_count

    def transform(
        self, X: Data | None = None, y: Data | None = None, *, covariates: Data | None = None
    ) -> Rows:
        """The scores of some rows.

        Parameters
        ----------
        X, y, covariates : data
            As for `fit`. Columns with names are found by name, and covariates in X's table.

        Returns
        -------
        array of shape (n, k), or a tuple of them
            The scores of X, of y or of both. Data in memory gives NumPy arrays. Lazy data gives
            Dask arrays, with NaN for an incomplete row, and a cube gives DataArrays.

        Examples
        --------
        >>> model = sc.CCA(1).fit(X, Y)
        >>> model.transform(X[:2]).round(2)
        array([[1.07],
               [0.64]])
        >>> model.transform("penguins.parquet").compute().shape
        (333, 1)
        >>> model.transform(y=Y).shape
        (333, 1)
        """
        scores = self._compute_output("scores", X, y, covariates)
        return scores[0] if len(scores) == 1 else tuple(scores)

    def fit_transform(
        self,
        X: Data,
        y: Data | None = None,
        sample_weight: Data | float | None = None,
        *,
        covariates: Data | None = None,
    ) -> Rows:
        """`fit`, then `transform`.

        Parameters
        ----------
        X, y, sample_weight, covariates : data
            As for `fit`.

        Returns
        -------
        array of shape (n, k), or a tuple of them
            X's scores. As in scikit-learn, `CCA` and the PLS models give those of X and y.

        Examples
        --------
        >>> sc.PCA(1).fit_transform(X).shape
        (333, 1)
        """
        self.fit(X, y, sample_weight, covariates=covariates)
        return self.transform(X, y if self._transforms_y else None, covariates=covariates)

    def transform_to(
        self,
        path: Path,
        X: Data | None = None,
        y: Data | None = None,
        **options: Unpack[WriteOptions],
    ) -> int:
        """Stream the scores to storage, in row order.

        Parameters
        ----------
        path : str or path
            Ends in .zarr, ends in .parquet, or is a directory for Parquet files.
        X, y : data
            As for `transform`.
        **options
            `keep` names columns of X's table to carry along, `covariates` is as for `transform`,
            `overwrite=True` replaces existing output, `append=True` keeps a directory in step with
            its input, `vector` names one column of float32 lists for all the scores, and
            `storage_options` serves URLs.

        Returns
        -------
        int
            The number of rows written.

        Examples
        --------
        >>> sc.PCA(1).fit(X).transform_to("scores.parquet", "penguins.parquet", keep="species")
        333
        >>> sorted(pd.read_parquet("scores.parquet"))
        ['pca0', 'species']
        """
        return self._write_output("scores", path, self._check_views(X, y, True), **options)

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """The names of X's scores.

        Parameters
        ----------
        input_features : array of str, optional
            Only checked against the fitted columns.

        Returns
        -------
        ndarray of shape (k,)

        Examples
        --------
        >>> sc.PCA(2).fit(X).get_feature_names_out()
        array(['pca0', 'pca1'], dtype=object)
        """
        names = self._get_fitted()._get_score_names(0)
        if input_features is not None:
            expected = getattr(self, "feature_names_in_", input_features)
            if not np.array_equal(expected, input_features):
                raise InputError("input_features is not equal to feature_names_in_.")
            if np.size(input_features) != self.n_features_in_:
                raise InputError(
                    f"input_features should have length equal to {self.n_features_in_}."
                )
        return np.array(names, object)

    def patterns(self, view: str = "x", kind: str | None = None) -> "xr.DataArray | xr.Dataset":
        """The components of a cube, as maps on its grid.

        Parameters
        ----------
        view : str, default "x"
            "x" or "y"; for `MultiCCA`, "view0", "view1" and so on.
        kind : {"weights", "homogeneous", "heterogeneous"}, optional
            The weights, or each cell's correlation with its own view's scores or with the other
            view's. By default the weights or, for the CCAs, the homogeneous correlations.

        Returns
        -------
        DataArray of shape (k, ...), or a Dataset of them for several variables
            Cells that were left out are NaN.

        Examples
        --------
        >>> import xarray as xr
        >>> values = np.random.default_rng(0).normal(size=(50, 3, 4))
        >>> cube = xr.DataArray(values, dims=["time", "lat", "lon"], name="sst")
        >>> dict(sc.PCA(2).fit(sc.read(cube, sample_dims="time")).patterns().sizes)
        {'component': 2, 'lat': 3, 'lon': 4}
        """
        fitted = self._get_fitted()
        fit = fitted._fit
        check_choice("view", view, fit.roles)
        if fit.schema.maps:
            raise InputError("A kernel model has no patterns on the columns. Use its scores.")
        check_choice("kind", kind, (None, "weights", "homogeneous", "heterogeneous"))
        index, kind = fit.roles.index(view), kind or self._default_pattern
        score_view = index if kind == "homogeneous" else 1 - index
        if kind == "weights":
            values = fit.get_weights(index)
        elif (kind == "homogeneous" or len(fit.roles) == 2) and fit.has_scores(score_view):
            values = fit.compute_loadings(index, score_view)
        else:
            raise InputError(f"A {self._name} has no {kind} pattern of {view}.")
        components = {"component": fitted._get_score_names(index)}
        return cubes.to_gridded(values.T, components, fit.schema.get_variables(view))

    def _get_standardized(self, view_count: int) -> Sequence[bool]:
        check_choice("scale", self.scale, (True, False))
        return [bool(self.scale)] * view_count

    def _get_nested_count(self) -> int:
        return self._get_fixed_count() if self._is_nested else 0

    def _get_fixed_count(self) -> int:
        return int(self.n_components) if isinstance(self.n_components, numbers.Integral) else 0

    def _resolve_count(self, max_count: float) -> int | None:
        """Return the number of components to solve for, where there can be `max_count`."""
        return self.n_components

    def _get_max_count(self, schema: FeatureSchema) -> float:
        """Return a bound on the components. Levels are not known until the rows are read."""
        widths = [
            len(schema.list_features(role))
            for role in get_view_roles(schema)[self._limiting_views]
            if all(variable.levels is None for variable in schema.get_variables(role))
        ]
        return min(widths, default=np.inf)

    def _check_options(self, schema: FeatureSchema) -> None:
        super()._check_options(schema)
        max_count = self._get_max_count(schema)
        count = self._resolve_count(max_count)
        if count is None:
            return
        check_count("n_components", count)
        if count > max_count:
            raise InputError(
                f"n_components={count} is too many: use at most {max_count}, the number of columns."
            )

    def _build_solver_spec(self) -> krylov.SolverSpec:
        count = self._get_fixed_count()
        spec = super()._build_solver_spec()
        return replace(spec, component_count=count, limiting_views=self._limiting_views)

    def _get_score_names(self, view: int) -> list[str]:
        prefix = ("y_" if view else "") + self._name.lower()
        return [f"{prefix}{index}" for index in range(self.n_components_)]

    def _compute_score_coefficients(self, view: int) -> Array:
        return self._fit.compute_coefficients(view)

    @functools.cached_property
    def _score_maps(self) -> list[AffineMap]:
        return [
            self._fit.build_linear_map(
                view, self._compute_score_coefficients(view), self._get_score_names(view)
            )
            for view in range(len(self._fit.roles))
        ]

    def _select_score_maps(self, views: Views) -> list[AffineMap]:
        maps = [self._score_maps[v] for v, data in enumerate(views.values()) if data is not None]
        if not maps:
            raise InputError("X is None. Pass a path, an array or a data frame.")
        return maps

    def _build_output_maps(self, output: Output, views: Views) -> list[AffineMap]:
        if output == "scores":
            return self._select_score_maps(views)
        return super()._build_output_maps(output, views)

    def _build_held_out_maps(self) -> list[AffineMap]:
        """Return score maps whose leading outputs do not depend on the later components."""
        return self._score_maps

    def _compute_held_out_correlations(self, moments: Moments) -> Array:
        fit = self._fit
        has_pairs = self._metric == "correlation" or fit.has_scores(-1)
        if not (has_pairs and len(fit.roles) > 1 and moments.n_support > 2):
            return np.zeros(0)
        scores = fit.map_moments(moments, self._build_held_out_maps())
        return _compute_paired_correlations(scores, len(fit.roles))

    def _compute_variance_shares(self) -> dict[str, Array]:
        """Return the (k,) shares of variance that the components explain, by label."""
        roles = enumerate(self._fit.roles)
        return {role: self._fit.compute_explained_ratio(view, view) for view, role in roles}

    def _build_component_table(self, columns: dict[str, Array]) -> Table:
        return Table.from_columns(self._fit.get_labels("component"), columns)

    def _describe_result(self, interval: str) -> str:
        view_count = len(self._fit.roles)
        if view_count == 1:
            return super()._describe_result(interval)
        first, *others = self._fit.compute_correlations()
        views = "x and y" if view_count == 2 else f"the {view_count} views"
        text = f"the first scores of {views} correlate at {first:.2f}{interval}"
        return f"{text}, and the second at {others[0]:.2f}" if others else text

    def _describe_columns(self) -> str:
        fit, parts = self._fit, []
        for view, role in enumerate(fit.roles[:3]):
            loadings = fit.compute_loadings(view, view)[:, 0]
            if self._is_sparse:
                loadings *= fit.get_weights(view)[:, 0] != 0
            suffix = f" in {role}" if len(fit.roles) > 1 else ""
            parts.append(format_largest(fit.schema.list_features(role), loadings) + suffix)
        return f"the first component goes most closely with {', and with '.join(parts)}"


class Reconstructor(Transformer):
    """The method of a model whose scores can be mapped back to columns.

    Examples
    --------
    >>> model = sc.PCA().fit(X)
    >>> np.allclose(model.inverse_transform(model.transform(X)), X)
    True
    """

    def inverse_transform(self, X: Rows, y: Rows = None) -> Rows:
        """The least-squares estimate of the columns from their scores, at the covariates' mean.

        Parameters
        ----------
        X, y : array of shape (n, k)
            The scores of X and, optionally, of y.

        Returns
        -------
        array of shape (n, p), or with y a tuple of that and one of shape (n, q)
            The labeled scores of a cube give a field on its grid.

        Examples
        --------
        >>> sc.PCA(1).fit(X).inverse_transform([[0.0]]).round(1)
        array([[44. , 17.2]])
        """
        fitted = self._get_fitted()
        x_columns = fitted._restore_columns(0, self._check_scores(X))
        if y is None:
            return x_columns
        return x_columns, fitted._restore_columns(1, self._check_scores(y))

    def _compute_inverse(self, view: int) -> Array:
        """Return the (k, p) slopes of the scaled columns of `view` on its scores."""
        solution = self._fit.solution
        return solve_least_squares(
            solution.score_cov[view, view], solution.axes[view].structure[view].T
        )

    def _restore_columns(self, view: int, scores: Rows) -> Rows:
        """Return the columns of `view`, on its grid if it has one and `scores` are labeled."""
        fit, samples = self._fit, None
        if hasattr(scores, "dims"):
            scores, samples = cubes.as_rows(scores)
        if scores.shape[-1] != fit.component_count:
            raise InputError(
                f"The scores have {scores.shape[-1]} columns, but the model has "
                f"{fit.component_count}."
            )
        columns = scores @ (self._compute_inverse(view) * fit.get_units(view).scale)
        columns += fit.get_units(view).mean
        if samples is None:
            return columns
        variables = fit.schema.get_variables(fit.roles[view])
        if any(variable.grid for variable in variables):
            return cubes.to_gridded(columns, samples, variables)
        return columns.reshape(*map(len, samples.values()), columns.shape[1])


class CorrelationMixin(Transformer):
    """A model that is evaluated by the correlations of its views' scores."""

    _metric = "correlation"

    @result("component", resampled=True)
    def correlations_(self) -> Array:
        return self._fit.compute_correlations()

    def _build_metric_maps(self) -> list[AffineMap]:
        return self._score_maps

    def _compute_metric(self, outputs: Moments) -> float:
        return float(_compute_paired_correlations(outputs, len(self._fit.roles)).mean())

    def _build_conditions(self, problem: Problem, max_count: int) -> list[krylov.Condition]:
        """Return the equations of up to `max_count` pairs, for the iterative solver."""
        solution = self._solve_problem(problem)
        count = len(solution.values)
        ranks = [problem.get_whitening(view).rank for view in (0, 1)]
        max_count = min(max_count, *ranks, *filter(None, self._get_pc_counts(2)))
        if max_count > count:
            solution = self._create_copy(n_components=max_count)._solve_problem(problem)
        return [krylov.build_pair_condition(solution, view, count) for view in (0, 1)]


class SparseMixin(Transformer):
    """A model that uses at most `n_nonzero` columns of each view in a component."""

    _is_sparse = True

    n_nonzero: PerView[int | None]

    def _check_options(self, schema: FeatureSchema) -> None:
        super()._check_options(schema)
        check_counts("n_nonzero", self.n_nonzero)

    def _get_dimension_limits(self, view_count: int) -> Sequence[int | None]:
        return expand_per_view("n_nonzero", self.n_nonzero, view_count)

    def _resolve_nonzero_counts(self, problem: Problem) -> list[int]:
        counts = zip(self._get_dimension_limits(2), map(problem.get_width, (0, 1)), strict=True)
        return [min(count or width, width) for count, width in counts]


def check_counts(name: str, value: object) -> None:
    """Check an option that is None or a count, for both views or for each."""
    for count in expand_per_view(name, value, 2):
        if count is not None:
            check_count(name, count)


def get_transformer(model: Model) -> Transformer:
    """Return the solved snapshot of `model`, which must have components."""
    fitted = get_fitted(model)
    if not isinstance(fitted, Transformer):
        raise InputError(f"{fitted._name} has no components. Use plot.coefficients.")
    return fitted


def limit_default_count(count: int | None, max_count: float) -> int | None:
    """Reduce the default of two components to one where, as with one response, there is one."""
    return 1 if count == 2 and max_count == 1 else count


def _compute_paired_correlations(scores: Moments, view_count: int) -> Array:
    """Return the (k,) correlations of paired `scores`, averaged over the pairs of views."""
    k = len(scores.shift) // view_count
    blocks = scores.comoment.reshape(view_count, k, view_count, k).diagonal(axis1=1, axis2=3)
    norms = np.sqrt(np.maximum(blocks.diagonal().T, 0))
    return divide_or_zero(blocks, norms[:, None] * norms)[np.triu_indices(view_count, 1)].mean(
        axis=0
    )
