"""Define the options, solve and fitted state that every model has.

Fitting stores a snapshot on the model: a private copy with the options of that call and the fitted
state. Results and their caches live on the snapshot, so a later `set_params` or a failed fit cannot
corrupt them. The methods that read `_fit` must be called on a snapshot; see `get_fitted`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from streamcca.exceptions import InputError, check_choice, format_names
from streamcca.kernels.buffers import limit_blas_threads_if_small
from streamcca.linalg.decomposition import choose_signs
from streamcca.linalg.problem import (
    Basis,
    Problem,
    Solution,
    build_problem,
    check_imputation,
    check_pairwise_covariances,
    find_imputation_error,
    get_view_roles,
    wrap_if_indefinite,
)
from streamcca.linalg.row_space import build_low_rank_basis
from streamcca.models.state import Axis, Fit
from streamcca.models.summary import Table, Tables
from streamcca.moments.manifest import ScanOptions
from streamcca.moments.missing import IMPUTING_RULES
from streamcca.moments.moments import LowRankMoments
from streamcca.moments.stats import (
    Stats,
    check_enough_rows,
    drop_unused_levels,
    find_needless_drop_columns,
    reindex_stats,
)
from streamcca.schema.features import COVARIATES, FeatureGroup, FeatureSchema, list_selectors
from streamcca.schema.selectors import (
    ColumnCatalog,
    assign_roles,
    check_no_overlap,
    merge_covariates,
    subtract_variables,
)
from streamcca.types import Array, Selector

T = TypeVar("T")
Options: TypeAlias = Mapping[str, Any]
#: The columns of one view or, for a model of many views, of each.
Selectors: TypeAlias = Selector | Sequence[Selector] | None
#: One value for all views, or one for each.
PerView: TypeAlias = T | Sequence[T] | Array
Seed: TypeAlias = "int | np.random.RandomState | np.random.Generator | None"

_STATE_ATTRIBUTES = "_stats", "_fit", "_last_read", "_saved_flips"


class Result(property):
    """A read-only fitted attribute with labeled axes. Its `name` lacks the trailing underscore."""

    def __init__(self, compute: Callable[[Any], Any], axes: tuple[Axis, ...], resampled: bool):
        super().__init__(self._get_value)
        self.compute, self.axes, self.resampled = compute, axes, resampled
        self.name = compute.__name__.removesuffix("_")

    def _get_value(self, model: BaseModel) -> Any:
        if not model._is_snapshot:
            return model._get_fitted()._export_result(self.name)
        if self.name in model._fit.cached_results:
            return model._fit.cached_results[self.name]
        return self.compute(model)


def result(*axes: Axis, resampled: bool = False) -> Callable[[Callable[[Any], Any]], Any]:
    """Declare a fitted attribute. `bootstrap` gives intervals for those that are `resampled`."""
    return lambda compute: Result(compute, axes, resampled)


class PermutationRule(NamedTuple):
    """How a model whitens and deflates its views, which `permutation_test` repeats."""

    unwhitened_views: tuple[int, ...] = ()
    #: Views that are deflated by their earlier directions, rather than their earlier scores.
    orthogonal_views: tuple[int, ...] = ()
    deflates_by_x: bool = False
    #: The statistic is this power of the greatest singular value.
    power: int = 1


class BaseModel:
    """A subclass is a dataclass of options that defines `_name`, `_metric` and `_solve_problem`."""

    _name: ClassVar[str]
    #: The held-out metric of cross-validation: "rmse", "correlation" or "log_likelihood".
    _metric: ClassVar[str]
    #: Empty if X is a list of any number of views.
    _roles: ClassVar[tuple[str, ...]] = ("x", "y")
    #: Options that do not affect the solve, and so apply as soon as they are set.
    _immediate_options: ClassVar[tuple[str, ...]] = ("missing",)
    _scales_before_covariates: ClassVar[bool] = False
    _prefers_covariance: ClassVar[bool] = False
    _has_components: ClassVar[bool] = False
    _is_sparse: ClassVar[bool] = False
    _permutation_rule: ClassVar[PermutationRule | None] = None
    _not_fitted_error: ClassVar[type[AttributeError]] = AttributeError

    missing: str
    _snapshot: Any = None
    # The state of a snapshot, together with `_fit`.
    _stats: Stats | None = None
    _last_read: Fit | None = None  # of these statistics or earlier ones; its signs are preserved
    _saved_flips: Sequence[int] | None = None  # from a file; see `_find_flips`

    # Options

    @classmethod
    @functools.cache
    def _get_defaults(cls) -> Options:
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        return {option.name: option.default for option in fields}

    @property
    def _options(self) -> Options:
        return {name: getattr(self, name) for name in sorted(self._get_defaults())}

    @property
    def _solver(self) -> str:
        return getattr(self, "solver", "covariance")

    @property
    def _precision(self) -> str:
        return getattr(self, "precision", "double")

    def _has_same_options(self, other: BaseModel) -> bool:
        return all(value is getattr(other, name) for name, value in self._options.items())

    def _create_copy(self, **attributes: Any) -> Self:
        """Return a model with only the options of this one, and `attributes`."""
        model = object.__new__(type(self))
        vars(model).update(self._options, **attributes)
        return model

    def _with_options(self, options: Options) -> Self:
        """Return an unfitted copy with some `options` replaced."""
        for name in options:
            if name not in self._options:
                names = format_names(self._options, 20)
                raise InputError(f"{self._name} has no option {name!r}. It has: {names}.")
        return self._create_copy(**options)

    def _format_options(self) -> str:
        """Return the constructor call, with the options that differ from their defaults."""
        arguments = []
        for name, value in self._options.items():
            text = " ".join(repr(value).split())
            if text != repr(self._get_defaults()[name]):
                arguments.append(f"{name}={text}")
        return f"{self._name}({', '.join(arguments)})"

    def _check_options(self, schema: FeatureSchema) -> None:
        """Reject, before any row is read, options that could never be solved for `schema`."""
        self._get_standardized(len(get_view_roles(schema)))
        check_choice("solver", self._solver, ("auto", "covariance", "gram", "iterative"))
        ScanOptions(missing=self.missing, precision=self._precision)

    def _get_standardized(self, view_count: int) -> Sequence[bool]:
        """Return, per view, whether it is divided by its standard deviations."""
        return [False] * view_count

    def _get_reducible(self, view_count: int) -> Sequence[bool]:
        """Return, per view, whether any orthonormal basis of its rows gives the same solution."""
        return ["solver" in self._options] * view_count

    def _get_pc_counts(self, view_count: int) -> Sequence[int | None]:
        """Return, per view, the number of principal components to which the solve is limited."""
        return [None] * view_count

    def _get_nested_count(self) -> int:
        """Return `n_components` if a fit with more components starts with this fit, else 0."""
        return 0

    def _build_default_grid(self, stats: Stats) -> Options:
        """Return the candidates of the command line's --cv."""
        raise InputError(f"{self._name} has nothing for --cv to choose. Leave it out.")

    # Selection of columns

    def _assign_roles(self, x: T, y: T) -> dict[str, T]:
        """Return the arguments X and y, whether data or selectors, by role."""
        return dict(zip(self._roles, (x, y), strict=False))

    def _assign_selectors(
        self, schema: FeatureSchema, x: Selectors, y: Selectors
    ) -> dict[str, Any]:
        return self._assign_roles(x, y)

    def _get_selectors(self, schema: FeatureSchema) -> tuple[Any, Any, Any]:
        """Return the x, y and covariates that select the columns of `schema`."""
        y = list_selectors(schema.get_variables("y")) or None
        return list_selectors(schema.get_variables("x")), y, get_covariate_selectors(schema)

    def _select_stats(
        self, stats: Stats, x: Selectors = None, y: Selectors = None, covariates: Selectors = None
    ) -> Stats:
        """Return the statistics of the model's columns, which default to the scan's X and y."""
        if not isinstance(stats, Stats):
            raise InputError(f"Expected Stats, from scan or load, but got {type(stats).__name__}.")
        selectors = self._assign_selectors(stats.schema, x, y)
        selectors[COVARIATES] = covariates
        selected = _select_columns(stats, selectors, ScanOptions(missing=self.missing).missing)
        self._check_options(selected.schema)
        check_imputation(selected)
        return selected

    # Solving

    def _solve_problem(self, problem: Problem) -> Solution:
        raise NotImplementedError

    def _finalize_solution(self, solution: Solution) -> Solution:
        """Apply any last step that needs the columns themselves rather than a basis."""
        return solution

    def _summarize_problem(self, problem: Problem, solution: Solution) -> dict[str, Array]:
        """Return what a fit without statistics must cache of `problem`, besides its results."""
        return {}

    def _build_basis(self, stats: Stats) -> Basis:
        check_enough_rows(stats.moments, stats.n_dropped)
        check_pairwise_covariances(stats)
        standardized = self._get_standardized(len(get_view_roles(stats.schema)))
        problem, units = build_problem(
            stats.moments, stats.schema, standardized, self._scales_before_covariates
        )
        basis = Basis(stats.schema, units, problem, replace, stats.n_rows, stats.n_dropped)
        return wrap_if_indefinite(basis, stats)

    def _build_smallest_basis(self, stats: Stats) -> Basis:
        basis = None
        if isinstance(stats.moments, LowRankMoments):
            count = len(get_view_roles(stats.schema))
            basis = build_low_rank_basis(
                stats, self._get_standardized(count), self._get_reducible(count)
            )
        return basis or self._build_basis(stats)

    def _solve_unsigned(self, source: Stats | Basis) -> Self:
        """Return a snapshot whose components have arbitrary signs, as suffices for a refit."""
        stats = source if isinstance(source, Stats) else None
        basis = self._build_smallest_basis(source) if isinstance(source, Stats) else source
        solution = self._solve_problem(basis.problem)
        fit = Fit(
            stats,
            basis.schema,
            basis.scalings,
            self._finalize_solution(basis.back_project(solution)),
            basis.problem.weight,
            basis.n_rows,
            basis.n_dropped,
            solver=basis.solver,
            n_passes=basis.n_passes,
            is_counted=basis.is_counted,
        )
        if basis.problem.widths is not None:  # a reduced problem cannot be rebuilt cheaply
            fit = replace(fit, cached_results=self._summarize_problem(basis.problem, solution))
        return self._with_fit(fit)

    def _solve_signed(self, source: Stats | Basis) -> Self:
        """Return a snapshot whose components follow the sign rule."""
        with limit_blas_threads_if_small(source.schema.width):
            fitted = self._solve_unsigned(source)
            if not self._has_components:
                return fitted
            return self._with_fit(
                fitted._fit.flip_signs(choose_signs(fitted._get_sign_reference()))
            )

    def _get_sign_reference(self) -> Array:
        """Return the (rows, k) matrix to which the sign rule applies."""
        return self._fit.get_weights(0)

    def _rebuild_problem(self) -> Problem:
        return self._build_basis(self._fit.require_stats()).problem

    # Fitted state

    @property
    def _is_snapshot(self) -> bool:
        return self._stats is not None or "_fit" in vars(self)

    def _with_fit(self, fit: Fit) -> Self:
        return self._create_copy(_stats=fit.stats, _fit=fit)

    def _replace_fit(self, **changes: Any) -> Self:
        return self._with_fit(replace(self._fit, **changes))

    @functools.cached_property
    def _fit(self) -> Fit:
        """The solution of `_stats`, found on first use, with the signs last read or saved."""
        if self._stats is None:
            raise AttributeError("Only a snapshot has a _fit.")
        fit = self._solve_signed(self._stats)._fit
        if self._has_components and self._saved_flips:
            is_flipped = np.isin(np.arange(fit.component_count), self._saved_flips)
            return fit.flip_signs(np.where(is_flipped, -1, 1))
        if self._has_components and self._last_read:
            return fit.align_signs(self._last_read)
        return fit

    def _get_snapshot(self) -> Self:
        """Return the snapshot, which may not be solved yet."""
        if self._is_snapshot:
            return self
        snapshot = self._snapshot
        if snapshot is None:
            raise self._not_fitted_error(
                f"This {type(self).__name__} is not fitted yet. Call fit first."
            )
        options = {name: getattr(self, name) for name in self._immediate_options}
        if any(value != getattr(snapshot, name) for name, value in options.items()):
            state = {
                name: value for name, value in vars(snapshot).items() if name in _STATE_ATTRIBUTES
            }
            self._snapshot = snapshot._create_copy(**options, **state)
        return self._snapshot

    def _get_fitted(self) -> Self:
        """Return the solved snapshot, and record that its signs have been read."""
        snapshot = self._get_snapshot()
        snapshot._last_read = snapshot._fit
        return snapshot

    @property
    def _source(self) -> Stats | Fit:
        """The object that has the columns and row counts without a solve."""
        snapshot = self._get_snapshot()
        return snapshot._stats or snapshot._fit

    def _find_flips(self) -> list[int]:
        """Return the components whose sign differs from that of a fresh fit."""
        if self._has_components:
            with contextlib.suppress(InputError):  # too few rows so far
                reference = self._get_fitted()._get_sign_reference()
                return np.flatnonzero(choose_signs(reference) < 0).tolist()
        return []

    def _resume_from(self, previous: BaseModel, stats: Stats) -> Self:
        """Return an unsolved snapshot of `stats`, with the signs of the snapshot `previous`."""
        # Formats 1 and 2 could hold statistics that fail this check.
        if not (previous._stats and find_imputation_error(previous._stats)):
            check_imputation(stats)
        if previous._saved_flips is not None:
            previous._find_flips()  # saved signs count as read
        # Without its statistics, which would keep a second matrix alive.
        last_read = previous._last_read and replace(previous._last_read, stats=None)
        return self._create_copy(_stats=stats, _last_read=last_read)

    def _strip_stats(self) -> Self:
        """Return a snapshot with the same results and no statistics."""
        stripped = self._replace_fit(stats=None, is_stripped=True)
        cached_results = {}
        for name, declared in self._get_results().items():
            is_vector = declared.axes in (("component",), ("y",))
            if (is_vector or not hasattr(stripped, f"{name}_")) and hasattr(self, f"{name}_"):
                cached_results[name] = getattr(self, f"{name}_")
        return stripped._replace_fit(cached_results=cached_results)

    # Results

    @classmethod
    @functools.cache
    def _get_results(cls) -> dict[str, Result]:
        members = (member for base in reversed(cls.__mro__) for member in vars(base).values())
        return {member.name: member for member in members if isinstance(member, Result)}

    def _export_result(self, name: str) -> Any:
        """Return the result `name` in the shape that users get."""
        return getattr(self, f"{name}_")

    def _export_results(self) -> dict[str, Any]:
        """Return all results, except any that is too large to form."""
        values = {}
        for name in self._get_results():
            with contextlib.suppress(AttributeError):
                values[name] = self._export_result(name)
        return values

    def _build_matrix_table(self, name: str) -> Table:
        rows, columns = map(self._fit.get_labels, self._get_results()[name].axes)
        return Table(rows, columns, join_views(getattr(self, f"{name}_")))

    def _build_vector_table(self, **names: str) -> Table:
        """Tabulate results that share one axis. The keywords are their column labels."""
        (axis,) = self._get_results()[next(iter(names.values()))].axes
        columns = {label: getattr(self, f"{name}_") for label, name in names.items()}
        return Table.from_columns(self._fit.get_labels(axis), columns)

    def _build_tables(self) -> Tables:
        """Return the tables and remarks of the summary; by default, all vectors and matrices."""
        axes = {name: self._get_results()[name].axes for name in self._export_results()}
        tables = {}
        for name, own_axes in axes.items():
            if len(own_axes) == 1:
                names = {other: other for other in axes if axes[other] == own_axes}
                tables[f"by_{own_axes[0]}"] = self._build_vector_table(**names)
            elif len(own_axes) == 2:
                tables[name] = self._build_matrix_table(name)
        return Tables(tables, [])


def join_views(value: Array | list[Array]) -> Array:
    """Return a result as one array, stacking a list that has a matrix for each view."""
    return np.concatenate(value) if isinstance(value, list) else np.asarray(value)


def expand_per_view(name: str, value: Any, view_count: int) -> list[Any]:
    """Return the option `name` as a list with one value for each view."""
    if not isinstance(value, list | tuple | np.ndarray):
        return [value] * view_count
    if len(value) != view_count:
        raise InputError(
            f"{name} must be one value, or one for each of the {view_count} views; got {value!r}."
        )
    return list(value)


def _select_columns(stats: Stats, selectors: Mapping[str, Any], missing: str) -> Stats:
    """Return the statistics of the columns that `selectors` give each role.

    A role without a selector gets the columns that had that role in the scan, less those
    selected for another.
    """
    schema, views = stats.schema, [role for role in selectors if role != COVARIATES]
    if schema.maps:
        raise InputError(
            "These statistics are of a KernelCCA's features; no other model fits them."
        )
    variables = (replace(v, views=None) if v.views else v for v in schema.variables)
    resolver = ColumnCatalog.from_variables("The statistics", variables)
    patterns = {role: _as_list(selectors[role]) for role in views if selectors[role] is not None}
    if selectors[COVARIATES] is None:
        selected = assign_roles(resolver, patterns, schema.get_variables(COVARIATES))
    else:
        covariates = _select_covariates(resolver, selectors[COVARIATES], views)
        selected = assign_roles(resolver, patterns, covariates)
        check_no_overlap(list(itertools.chain(covariates, *selected.values())))
        selected[COVARIATES] = covariates
    taken = list(itertools.chain(*selected.values()))
    for role in selectors:
        if role not in selected:
            selected[role] = subtract_variables(schema.get_variables(role), taken)
            if not selected[role] and role != COVARIATES:
                raise InputError(
                    f"Say which columns are {role}, as in fit_stats(stats, {role}='name*') or "
                    f"-{role} 'name*'. The statistics hold: {format_names(stats.columns, 20)}."
                )
    schema = replace(schema, variables=tuple(v for role in selectors for v in selected[role]))
    if "y" in patterns:
        schema = replace(schema, flat_y=[selectors["y"]] == list(schema.list_features("y")))
    subset = reindex_stats(stats, schema)
    if missing in IMPUTING_RULES and missing != subset.scan_options.missing:
        subset = replace(subset, scan_options=replace(subset.scan_options, missing=missing))
    if missing != "drop" and (unused := find_needless_drop_columns(stats, schema)):
        raise InputError(
            f"The scan dropped rows for missing values in {format_names(unused)}, which this model "
            "does not use. Scan only the model's columns, or give the model missing='drop' to "
            "accept the loss."
        )
    return drop_unused_levels(subset)


def _as_list(selector: Selector) -> list[str]:
    return [selector] if isinstance(selector, str) else list(selector)


def _select_covariates(
    resolver: ColumnCatalog, selector: Any, views: Sequence[str]
) -> list[FeatureGroup]:
    if not isinstance(selector, Mapping):
        return assign_roles(resolver, {COVARIATES: _as_list(selector)})[COVARIATES]
    by_view = {
        view: resolver.match_selectors(_as_list(own or ())) for view, own in selector.items()
    }
    return merge_covariates(by_view, views)


def get_covariate_selectors(schema: FeatureSchema) -> Selector | Mapping[str, Selector] | None:
    """Return the value of `covariates` that selects those of `schema` again, by view if needed."""
    covariates = schema.get_variables(COVARIATES)
    if not schema.has_covariates_by_view:
        return list_selectors(covariates) or None
    return {
        role: list_selectors(v for v in covariates if v.views is None or role in v.views)
        for role in get_view_roles(schema)
    }
