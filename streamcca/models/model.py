"""Define `Model`: the methods that fit, score, save and apply every model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, TypeAlias, TypedDict, TypeGuard

import numpy as np

from streamcca import config
from streamcca.exceptions import InputError
from streamcca.incremental.append import append_rows
from streamcca.incremental.sources import plan_continuation
from streamcca.kernels.backend import AffineMap
from streamcca.linalg.problem import (
    check_imputation,
    find_imputation_error,
    normalize_divisors,
    replace_moments,
)
from streamcca.models.base import BaseModel, Selectors
from streamcca.models.saved import save_model
from streamcca.models.summary import Summary, build_summary
from streamcca.moments import moments
from streamcca.moments.manifest import ScanOptions, check_disjoint
from streamcca.moments.missing import IMPUTING_RULES, resolve_missing_rule
from streamcca.moments.moments import Moments
from streamcca.moments.stats import Stats, merge_groups, merge_stats, scale_weights
from streamcca.query.plan import ScanPlan
from streamcca.query.planner import plan_scan
from streamcca.query.selection import list_role_inputs
from streamcca.query.source import as_names, as_source, get_storage_options, is_lazy
from streamcca.readers import cubes
from streamcca.reductions.column_statistics import impute_from_covariates
from streamcca.reductions.covariance import build_scan_options, compute_stats
from streamcca.reductions.outputs import OutputColumns, collect_lazily, collect_outputs, write_rows
from streamcca.reductions.small_arrays import (
    compute_output_moments,
    map_small_arrays,
    scan_small_arrays,
)
from streamcca.schema.features import COVARIATES
from streamcca.storage.paths import Location
from streamcca.types import Array, Data, Path, Selector, StorageOptions, Views
from streamcca.wide import gram, iterative
from streamcca.wide.krylov import NotConvergedError, SolverSpec
from streamcca.wide.selection import rank_solvers

#: "scores", "predictions", "labels", "diagnostics", "q_contributions" or "t2_contributions".
Output: TypeAlias = str
#: A NumPy array for data in memory, a Dask array for lazy data, a DataArray for a cube.
Rows: TypeAlias = Any


class WriteOptions(TypedDict, total=False):
    keep: Selector | None
    covariates: Data | None
    overwrite: bool
    append: bool
    vector: str | None
    storage_options: StorageOptions | None


class Model(BaseModel):
    """The methods and attributes of every model.

    Options are checked when the model is fitted. After `set_params`, `missing` and `whiten` apply
    at once, and the others from the next fitting call.

    Attributes
    ----------
    stats_ : Stats
        The statistics of the model's columns. A fit by the Gram or iterative solver has none, nor
        does a model saved with `stats=False`.
    n_rows_, n_samples_seen_ : int
        The rows counted.
    n_dropped_ : int
        The rows left out for missing values.
    n_passes_ : int
        The passes over the data that `fit` took.
    n_features_in_ : int
        X's columns as given, a categorical one counting as one.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if they all have one.

    Examples
    --------
    >>> model = sc.PCA(2).fit(penguins)
    >>> model.n_rows_, model.n_features_in_
    (333, 4)
    """

    def fit(
        self,
        X: Data,
        y: Data | None = None,
        sample_weight: Data | float | None = None,
        *,
        covariates: Data | None = None,
    ) -> Self:
        """Read the data once and solve. If that fails, the model stays as it was.

        Parameters
        ----------
        X, y : data of shape (n, p) and (n, q)
            Anything that `read` takes, or a selection of a source. They are paired row by row.
        sample_weight : float, str or data of shape (n,), optional
            How many rows each row counts as. A string names a column of X's table.
        covariates : str, list of str or data of shape (n, c), optional
            Columns to regress out of X and y first. A date stands for a linear trend, and
            "time.month" for a part of it. `{"x": ..., "y": ...}` gives each view its own.

        Returns
        -------
        self

        Examples
        --------
        >>> data = sc.read("penguins.parquet")
        >>> sc.CCA().fit(data["bill*"], data["body*"], covariates="species").correlations_.round(2)
        array([0.69])
        """
        views, weights = self._check_views(X, y), _convert_weights(sample_weight)
        if self._solver in ("auto", "covariance"):
            stats = self._scan_small_arrays(views, weights, covariates)
            if stats:
                self._check_options(stats.schema)
                return self._set_snapshot(self._solve_signed(stats))
        plan = self._plan_fit(views, weights, covariates)
        solver, *fallbacks = self._rank_solvers(plan)
        try:
            return self._set_snapshot(self._run_solver(solver, plan))
        except NotConvergedError:
            if not fallbacks:
                raise
        return self._set_snapshot(self._run_solver(fallbacks[0], plan))

    def partial_fit(
        self,
        X: Data,
        y: Data | None = None,
        sample_weight: Data | float | None = None,
        *,
        covariates: Data | None = None,
        decay: float = 1.0,
    ) -> Self:
        """Add rows, so that the model equals a fit on all rows so far.

        The solve waits until a result is read. Each component keeps the sign that it had when a
        result was last read or saved. If the call fails, the model stays as it was.

        Parameters
        ----------
        X, y, sample_weight, covariates : data
            As for `fit`.
        decay : float, default 1.0
            First multiplies the weight of all earlier rows; above 0 and at most 1.

        Returns
        -------
        self

        Examples
        --------
        >>> sc.PCA(1).partial_fit(X[:100]).partial_fit(X[100:]).n_rows_
        333
        """
        views = self._check_views(X, y, allow_empty=True)
        weights = _convert_weights(sample_weight)
        if not 0 < decay <= 1:
            raise InputError(f"decay must be above 0 and at most 1; got {decay!r}.")
        if self._snapshot is None:
            stats = self._scan_rows(self._plan_fit(views, weights, covariates))
            check_imputation(stats)
            return self._set_snapshot(self._create_copy(_stats=stats))
        previous = self._get_snapshot()
        stats = _get_resumable_stats(previous)
        if not self._has_same_options(previous):
            self._check_options(stats.schema)
        folds = stats.scan_options.folds
        batch = self._scan_small_arrays(views, weights, covariates)
        if batch is None or folds or batch.schema.variables != stats.schema.variables:
            missing = resolve_missing_rule(self.missing, stats.scan_options.missing)
            stats, plan = plan_continuation(
                stats, views, weights=weights, covariates=covariates, missing=missing
            )
            batch = self._scan_rows(plan, folds, stats.n_rows + stats.n_dropped)
        check_disjoint(stats.manifest, batch.manifest)
        if decay < 1:
            stats = scale_weights(stats, decay)
        return self._set_snapshot(self._resume_from(previous, merge_stats(stats, batch)))

    def fit_stats(
        self,
        stats: Stats,
        x: Selectors = None,
        y: Selector | None = None,
        *,
        covariates: Selector | None = None,
    ) -> Self:
        """Solve from statistics, without reading rows.

        Parameters
        ----------
        stats : Stats
            From `scan`, `update` or `load`.
        x, y, covariates : str or list of str, optional
            Names or globs of its columns. By default each is what it was in the scan.

        Returns
        -------
        self

        Examples
        --------
        >>> stats = sc.scan("penguins.parquet")
        >>> sc.CCA().fit_stats(stats, x="bill*", y=["flipper*", "body*"]).correlations_.round(2)
        array([0.79, 0.09])
        """
        return self._set_snapshot(self._solve_signed(self._select_stats(stats, x, y, covariates)))

    def score(
        self,
        X: Data,
        y: Data | None = None,
        sample_weight: Data | float | None = None,
        *,
        covariates: Data | None = None,
    ) -> float:
        """Judge the model on some rows; higher is better.

        Parameters
        ----------
        X, y, sample_weight, covariates : data
            As for `fit`. Columns with names are found by name, in X's table if not given.

        Returns
        -------
        float
            For the CCAs and `PLSSVD`, the mean correlation of the paired scores. For `PCA`, the
            mean log-likelihood. For the others, R² averaged over the responses.

        Examples
        --------
        >>> round(sc.CCA(1).fit(X[::2], Y[::2]).score(X[1::2], Y[1::2]), 2)
        0.75
        """
        fitted, weights = self._get_fitted(), _convert_weights(sample_weight)
        maps = fitted._build_metric_maps()
        views = self._check_views(X, y)
        if weights is None and covariates is None and _is_numpy_only(views):
            output_moments = compute_output_moments(views, fitted._fit.schema, maps)
            if output_moments:
                return fitted._compute_metric(output_moments)
        plan = fitted._plan_outputs(maps, views, covariates, weights=weights).derive(outputs=maps)
        stats = compute_stats(plan, build_scan_options(plan))
        if not stats.weight_sum:
            raise InputError("There are no complete rows of positive weight to score.")
        return fitted._compute_metric(stats.moments)

    def summary(self) -> Summary:
        """The results, with labels.

        Returns
        -------
        Summary
            Text when printed, HTML in a notebook, and data frames in `.tables`.

        Examples
        --------
        >>> list(sc.PCA(2).fit(X).summary().tables)
        ['variance_explained', 'components']
        """
        fitted = self._get_fitted()
        call, results = fitted._format_options(), fitted._build_tables()
        return build_summary(fitted._fit, call, results, self._options, fitted._rebuild_problem)

    def save(
        self, path: Path, *, stats: bool = True, storage_options: StorageOptions | None = None
    ) -> None:
        """Write one checksummed file, atomically, which `load` reads and `update` adds to.

        Parameters
        ----------
        path : str or path
            A file or URL.
        stats : bool, default True
            False leaves out the statistics. The file is then about the size of the weights, and
            the model has all its results and can be applied, but cannot learn more rows.
        storage_options : dict, optional
            For a URL; passed to fsspec.

        Examples
        --------
        >>> sc.PCA(2).fit(X).save("bills.model")
        >>> sc.load("bills.model")
        PCA(n_components=2)
        """
        save_model(self, path, storage_options, with_stats=stats)

    @property
    def stats_(self) -> Stats:
        snapshot = self._get_snapshot()
        return snapshot._stats or snapshot._fit.require_stats()

    @property
    def n_rows_(self) -> int:
        return self._source.n_rows

    n_samples_seen_ = n_rows_

    @property
    def n_dropped_(self) -> int:
        return self._source.n_dropped

    @property
    def n_passes_(self) -> int:
        return getattr(self._source, "n_passes", 1)

    # The hooks of `estimators.Estimator`

    def _check_data(self, data: Any, name: str, allow_empty: bool) -> Data | None:
        return data

    def _check_scores(self, scores: Rows) -> Rows:
        return scores

    def _clone_unfitted(self) -> Self:
        return self._create_copy()

    # Fitting

    def _check_views(self, X: Data | None, y: Data | None, allow_empty: bool = False) -> Views:
        return {
            role: self._check_data(data, "y" if role == "y" else "X", allow_empty)
            for role, data in self._assign_roles(X, y).items()
        }

    def _set_snapshot(self, snapshot: Model) -> Self:
        """Change the fitted state. Nothing else does, so an earlier failure changes nothing."""
        schema = snapshot._source.schema
        variables = list_role_inputs(schema, next(iter(schema.role_slices)))
        self.n_features_in_ = sum(len(variable.positions) for variable in variables)
        vars(self).pop("feature_names_in_", None)
        if all(v.labels or (v.field and v.width is None) for v in variables):
            names = [(v.labels or [v.field])[i] for v in variables for i in v.positions]
            self.feature_names_in_ = np.array(names, object)
        self._snapshot = snapshot
        return self

    def _clone_fitted(self, snapshot: Model) -> Self:
        """Return a new model of this class, with the options and state of `snapshot`."""
        model = self._clone_unfitted()
        vars(model).update(snapshot._options)
        return model._set_snapshot(snapshot)

    def _scan_small_arrays(
        self, views: Views, weights: Data | float | None, covariates: Data | None
    ) -> Stats | None:
        """Return the statistics of small NumPy arrays, or None if the data needs a plan."""
        if weights is not None or covariates is not None or not _is_numpy_only(views):
            return None
        options = ScanOptions(missing=self.missing, precision=self._precision)
        return scan_small_arrays(views, options)

    def _plan_fit(
        self,
        views: Views,
        weights: Data | float | None,
        covariates: Data | None,
        by: Data | None = None,
    ) -> ScanPlan:
        """Plan the first scan of a model, and check the options against its columns."""
        plan = plan_scan(views, weights=weights, by=by, covariates=covariates, missing=self.missing)
        if "y" in self._roles and "y" not in plan.schema.role_slices:
            raise InputError(
                f"{self._name} requires y to be passed, but the target y is None. "
                "Select both sides, as in fit(data['x*'], data['y*'])."
            )
        if "y" in plan.schema.role_slices and "y" not in self._roles:  # from a stream of pairs
            raise InputError(f"{self._name} takes batches of X alone, not (X, y) pairs.")
        self._check_options(plan.schema)
        return plan

    def _build_solver_spec(self) -> SolverSpec:
        """Describe the model to the Gram and iterative solvers, if it has the option `solver`."""
        view_count = len(self._roles)
        return SolverSpec(
            self._get_standardized(view_count),
            self._get_reducible(view_count),
            self._precision,
            self._get_pc_counts(view_count),
            obstacles=[None] * view_count,
        )

    def _rank_solvers(self, plan: ScanPlan) -> list[str]:
        if self._solver != "auto":
            return [self._solver]
        # The matrix allows updates, so it is preferred unless it is large and of low rank.
        width = plan.schema.width
        if width <= moments.get_max_width() and (
            width <= config.MAX_AUTO_COVARIANCE_COLUMNS
            or self._prefers_covariance
            or COVARIATES in plan.schema.role_slices
            or self.missing in IMPUTING_RULES
            or plan.n_rows is None
            or 2 * plan.n_rows > width
        ):
            return ["covariance"]
        return rank_solvers(self._build_solver_spec(), plan)

    def _run_solver(self, solver: str, plan: ScanPlan) -> Self:
        if solver != "covariance":
            module = gram if solver == "gram" else iterative
            with module.compute_basis(self._build_solver_spec(), plan) as basis:
                return self._solve_signed(basis)
        stats = self._scan_rows(plan)
        if plan.is_stream or not find_imputation_error(stats):
            check_imputation(stats)
            return self._solve_signed(stats)
        # Means in place of missing values would link the columns, so scan again with predictions.
        plan, pass_count = impute_from_covariates(plan, self.missing)
        stats = replace_moments(stats, self._scan_rows(plan).moments)
        fitted = self._solve_signed(stats)._replace_fit(stats=normalize_divisors(stats))
        # More rows would change every predicted value, so these statistics cannot be continued.
        return fitted._strip_stats()._replace_fit(
            is_stripped=False, is_counted=False, n_passes=pass_count + 2
        )

    def _scan_rows(self, plan: ScanPlan, folds: int | None = None, first_row: int = 0) -> Stats:
        scan_options = build_scan_options(plan, folds=folds, precision=self._precision)
        return compute_stats(plan, scan_options, first_row)

    # Evaluation

    def _build_metric_maps(self) -> list[AffineMap]:
        """Return the maps from whose output moments `_compute_metric` gives `score`."""
        raise NotImplementedError

    def _compute_metric(self, outputs: Moments) -> float:
        raise NotImplementedError

    def _compute_held_out_sums(self, moments: Moments) -> dict[str, Array]:
        """Return, by metric, sums that add up over folds, from the `moments` of held-out rows.

        "rmse" has the squared errors of each response; the others have (weight × value, weight).
        """
        return {}

    def _compute_held_out_correlations(self, moments: Moments) -> Array:
        """Return the correlation of each pair of scores; empty without pairs or enough rows."""
        return np.zeros(0)

    def _measure_complexity(self) -> tuple[float, ...]:
        """Return a key that sorts by components, then columns or axes, then weaker ridges."""
        fit = self._fit
        widths = [len(fit.units[role].shift) for role in fit.roles]
        counts = zip(self._get_dimension_limits(len(widths)), widths, strict=True)
        dimension = sum(min(count or width, width) for count, width in counts)
        return fit.component_count, dimension, -sum(fit.solution.ridges)

    def _get_dimension_limits(self, view_count: int) -> Sequence[int | None]:
        return self._get_pc_counts(view_count)

    def _describe_result(self, interval: str) -> str:
        """Return the main finding of a report. `interval` is that of the first correlation."""
        return f"a {self._name} was fitted"

    def _describe_columns(self) -> str:
        """Return the finding of a report about the most important columns, if there is one."""
        return ""

    # Application to rows

    def _build_output_maps(self, output: Output, views: Views) -> list[AffineMap]:
        raise InputError(f"A {self._name} has no {output}. Use another command or model.")

    def _plan_outputs(
        self, maps: Sequence[AffineMap], views: Views, covariates: Data | None, **options: Any
    ) -> ScanPlan:
        """Bind `views` to the fitted columns that `maps` use. `options` are for `plan_scan`."""
        fit = self._fit
        roles = [
            role for role in fit.schema.role_slices if any(role in each.roles for each in maps)
        ]
        if views.get("x") is None and roles[0] == "y":
            views = {"y": views["y"]}
        scanned_rule = fit.stats.scan_options.missing if fit.stats else "error"
        options.setdefault("missing", resolve_missing_rule(self.missing, scanned_rule))
        schema = fit.schema.select_roles(roles)
        plan = plan_scan(views, covariates=covariates, like=schema, **options)
        if plan.columns.missing not in IMPUTING_RULES:
            return plan
        means = {role: fit.units[role].mean for role in plan.columns.roles}
        slopes = {role: fit.units[role].slopes for role in means if role != COVARIATES}
        return plan.derive(means=means, slopes=slopes if COVARIATES in means else None)

    def _collect_outputs(
        self, maps: Sequence[AffineMap], views: Views, covariates: Data | None
    ) -> tuple[list[Rows], cubes.DimensionLabels | None]:
        """Return a matrix for each of `maps` and, for a cube, the labels of their rows."""
        arrays: Views = {role: data for role, data in views.items() if data is not None}
        if covariates is None and _is_numpy_only(arrays):
            outputs = map_small_arrays(arrays, self._fit.schema, maps)
            if outputs:
                return outputs, None
        plan = self._plan_outputs(maps, views, covariates).derive(outputs=maps)
        if any(is_lazy(data) for data in views.values()):
            return collect_lazily(plan), plan.sample_coords
        return collect_outputs(plan), None

    def _compute_output(
        self,
        output: Output,
        X: Data | None,
        y: Data | None,
        covariates: Data | None,
        grid_role: str = "",
    ) -> list[Rows]:
        """Return `output` for each view. `grid_role` has the columns that it stands for, if any."""
        fitted = self._get_fitted()
        views = self._check_views(X, y, allow_empty=True)
        maps = fitted._build_output_maps(output, views)
        matrices, samples = fitted._collect_outputs(maps, views, covariates)
        if not samples:
            return matrices
        variables = fitted._fit.schema.get_variables(grid_role)
        if any(variable.grid for variable in variables):
            return [cubes.to_gridded(matrices[0], samples, variables)]
        return [
            cubes.as_cube(matrix, {**samples, "component": list(each.names)}, self._name)
            for matrix, each in zip(matrices, maps, strict=True)
        ]

    def _write_output(
        self,
        output: Output,
        path: Path,
        views: Views,
        *,
        keep: Selector | None = None,
        covariates: Data | None = None,
        overwrite: bool = False,
        append: bool = False,
        vector: str | None = None,
        storage_options: StorageOptions | None = None,
    ) -> int:
        """Stream `output` to `path`, and return the number of rows written."""
        fitted = self._get_fitted()
        maps = fitted._build_output_maps(output, views)
        if output in ("predictions", "labels") and keep is not None:  # which may include y itself
            taken = as_names(keep, "keep")
            names = [f"{name}_predicted" if name in taken else name for name in maps[0].names]
            maps = [replace(maps[0], names=names)]
        sources = {r: as_source(v, storage_options) for r, v in views.items() if v is not None}
        plan = fitted._plan_outputs(maps, sources, covariates, keep=keep, defer_checks=append)
        options = storage_options or get_storage_options(next(iter(sources.values())), path)
        levels = fitted._fit.schema.get_variables("y")[0].levels if output == "labels" else None
        form = OutputColumns(output, vector, levels)
        write = append_rows if append else write_rows
        return write(plan.derive(outputs=maps), Location.from_path(path, options), overwrite, form)


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise InputError(f"Expected one of streamcca's models, but got {type(model).__name__}.")


def get_fitted(model: Model) -> Model:
    """Return the solved snapshot of a user's argument `model`."""
    check_model(model)
    return model._get_fitted()


def _is_numpy_only(views: Views) -> TypeGuard[Mapping[str, Array]]:
    return all(type(data) is np.ndarray for data in views.values())


def _convert_weights(weights: Data | float | None) -> Data | float | None:
    if hasattr(weights, "__array__") and not hasattr(weights, "shape"):
        return np.asarray(weights)
    return weights


def _get_resumable_stats(snapshot: Model) -> Stats:
    """Return the statistics of `snapshot`, without any groups that new rows could not join."""
    stats = snapshot._stats
    if stats is None:
        remedy = "Call fit on all the rows"
        if snapshot._fit.is_stripped or snapshot._fit.solver != "covariance":
            remedy += ", with solver='covariance' if that fits in memory"
        raise InputError(f"This model keeps no statistics, so it cannot partial_fit. {remedy}.")
    has_lagged_folds = stats.schema.has_lags and stats.scan_options.folds
    if stats.scan_options.by is not None or not stats.scan_options.shuffle or has_lagged_folds:
        return merge_groups(stats)
    return stats
