"""Test the link between views stepwise, for any ridge, weights and covariates."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic

import numpy as np

from streamcca.exceptions import InputError, check_count, format_names
from streamcca.execution import run_reduction
from streamcca.inference.resampling import (
    CrossFunction,
    FlippedMoments,
    FlippedRowModes,
    FlippedRows,
    M,
    NullDistribution,
    RotatedRows,
    check_resamples,
    get_groups,
    select_stats,
)
from streamcca.kernels.buffers import limit_blas_threads_if_small
from streamcca.linalg.decomposition import (
    compute_leading_eigh,
    solve_least_squares,
    whiten_covariance,
)
from streamcca.linalg.problem import Basis, Problem, Solution, check_imputation, divide_or_zero
from streamcca.models.base import PermutationRule, Seed, Selectors, get_covariate_selectors
from streamcca.models.model import Model, check_model
from streamcca.models.summary import Table
from streamcca.moments.missing import has_missing_values, impute_moments
from streamcca.moments.stats import Stats, merge_groups
from streamcca.query.plan import ScanPlan
from streamcca.reductions.column_statistics import (
    ColumnStatisticsReduction,
    impute_from_covariates,
    load_rows,
)
from streamcca.reductions.covariance import build_scan_options, compute_fold_starts, compute_stats
from streamcca.reductions.sampling import sample_rows
from streamcca.schema.categorical import assign_subject_folds
from streamcca.schema.features import COVARIATES
from streamcca.types import Array, Data, Views
from streamcca.wide import gram

Pairs = Mapping[tuple[int, int], Array]  # (n, p, q) cross-covariances, by pair of views
_Results = tuple[Array, Array, str]  # the statistics, their null distribution, and the method

# The blocks are long, and still have more sign patterns than there can be resamples.
_DEFAULT_FOLD_COUNT = 20
_MAX_LOADED_ROW_COUNT = 1000  # unless the columns are more; decorrelating the rows is cubic in them
_MAX_BATCH_VALUES = 1 << 21
_MIN_PARTIAL_EIGH_SIZE = 64  # columns, from which one eigenvalue is worth finding alone
_TIE_TOLERANCE = 1e-9


@dataclass(frozen=True, repr=False)
class PermutationTest(Generic[M]):
    """The result of `permutation_test`. `plot.permutation_test` draws it.

    Attributes
    ----------
    p_values_ : ndarray of shape (k,)
        Of the hypothesis that nothing is left once the earlier components are taken out. None is
        below the one before it, or below 1 / (n_resamples + 1).
    statistics_ : ndarray of shape (k,)
        What each component maximizes: a (regularized) correlation, a covariance or a variance.
    null_distribution_ : ndarray of shape (n_resamples, k)
        The same of each resample. Where there are two kinds of resample, a component has those
        that gave its p-value.
    method : str
        What was resampled, in words.
    estimator_ : estimator
        Fitted on all the rows.

    Examples
    --------
    >>> test = sc.permutation_test(sc.CCA(), sc.scan(X, Y, folds=25), n_resamples=199)
    >>> test.statistics_.round(4), test.null_distribution_.shape
    (array([0.7876, 0.0864]), (199, 2))
    """

    estimator_: M
    statistics_: Array
    null_distribution_: Array
    method: str

    @property
    def p_values_(self) -> Array:
        exceedance_count = _count_exceedances(self.null_distribution_, self.statistics_)
        return np.maximum.accumulate((1 + exceedance_count) / (1 + len(self.null_distribution_)))

    def _build_table(self) -> Table:
        columns = {
            "statistic": self.statistics_,
            "null median": np.median(self.null_distribution_, axis=0),
            "null 95%": np.quantile(self.null_distribution_, 0.95, axis=0),
            "p": self.p_values_,
        }
        return Table.from_columns(range(1, len(self.statistics_) + 1), columns)

    def __repr__(self) -> str:
        return f"Permutation test, by {self.method}\n{self._build_table().to_text()}"


def permutation_test(
    model: M,
    stats: Stats | Data,
    y: Data | None = None,
    *,
    n_resamples: int = 999,
    random_state: Seed = 0,
    x: Selectors = None,
    covariates: Data | None = None,
    weights: Data | None = None,
    folds: int | None = None,
    fold_by: Data | None = None,
) -> PermutationTest[M]:
    """Test, component by component, whether the views are linked beyond chance.

    Each resample reverses the sign of some groups' cross-products, so no row is read again. The
    groups must be independent of each other: use `shuffle=False` for a time series, and `fold_by`
    for repeated measures. Where the flips vary less than independent normal rows would, as with
    rare events, those give the p-value. Data with few rows for its columns is flipped in a basis
    that allows for autocorrelation and unequal row scales. A component is tested on what the
    earlier ones leave.

    Parameters
    ----------
    model : estimator
        A CCA, a PLS or RDA, dense or sparse. It is left as it is.
    stats : Stats or data
        From a scan with `folds` or `by`; 999 resamples need 11 groups. Or X itself, as for `fit`,
        which serves kernels and data with more columns than rows too.
    y : str, list of str or data, optional
        With Stats, the columns of y, as for `fit_stats`. Otherwise y itself.
    n_resamples : int, default 999
        From 19 to 100,000.
    random_state : int, Generator or None, default 0
        Decides the resamples.
    x : str or list of str, optional
        With Stats, the columns of X. Without selectors, a fitted model keeps its own columns.
    covariates : str, list of str or data, optional
        As for `fit_stats` or `fit`. By default, a fitted model keeps its own.
    weights : str or data, optional
        With data, as for `scan`.
    folds : int, optional
        With data, the number of consecutive blocks; by default 20. Data with more columns than
        rows is also flipped in blocks only if this is given.
    fold_by : str, list of str or data, optional
        With data, the subjects, whose rows then stay together in place of consecutive ones.

    Returns
    -------
    PermutationTest

    Examples
    --------
    >>> stats = sc.scan(X, Y, folds=25, shuffle=False)
    >>> sc.permutation_test(sc.CCA(ridge=0.1), stats).p_values_ < 0.01
    array([ True, False])
    """
    check_model(model)
    check_testable(model, n_resamples)
    if folds is not None:
        check_count("folds", folds, min_value=2)
    if isinstance(stats, Stats):
        if not (weights is None and folds is None and fold_by is None):
            raise InputError(
                "Statistics already have their weights and groups. Give those to scan."
            )
        fitted = model._solve_signed(select_stats(model, stats, x, y, covariates))
        results = _resample_groups(fitted, n_resamples, random_state)
    else:
        if x is not None:
            raise InputError("x= selects among statistics. Select the data itself: data['x*'].")
        views = model._assign_roles(stats, y)
        if covariates is None:
            covariates = _get_fitted_covariates(model, views)
        plan = model._plan_fit(views, weights, covariates, fold_by)
        fitted, results = _resample_data(model, plan, folds, n_resamples, random_state)
    return PermutationTest(model._clone_fitted(fitted), *results)


def check_testable(model: Model, n_resamples: int) -> None:
    _get_rule(model)
    check_resamples(n_resamples, 19)


def _get_rule(model: Model) -> PermutationRule:
    if model._permutation_rule is None:
        raise InputError(
            f"{model._name} has no paired components to test. Use a CCA, a PLS or RDA; RDA tests a "
            "regression on many responses."
        )
    return model._permutation_rule


def _get_fitted_covariates(model: Model, views: Views) -> Data | None:
    """Return the names in X's table of the covariates that `model` was fitted with, if any."""
    schema = model._snapshot and model._source.schema
    if schema is None or COVARIATES not in schema.role_slices:
        return None
    is_named = all(
        v.field and v.chain is None and not v.lag for v in schema.get_variables(COVARIATES)
    )
    if not is_named or isinstance(next(iter(views.values())), np.ndarray):
        names = format_names(schema.list_features(COVARIATES))
        raise InputError(
            f"The model was fitted with the covariates {names}. Pass them as covariates=, or test "
            "an unfitted model."
        )
    return get_covariate_selectors(schema)


def _resample_groups(fitted: Model, n_resamples: int, random_state: Seed) -> _Results:
    """Test the snapshot `fitted`, which has grouped statistics."""
    stats = fitted._fit.require_stats()
    _check_not_pairwise(stats)
    if not stats.scan_options.shuffle and stats.n_rows < stats.schema.width:
        raise InputError(
            f"With {stats.n_rows:,} rows of {stats.schema.width:,} columns, consecutive folds "
            f"({stats.scan_options.grouping}) are too short to be independent. Test the data "
            "instead of its statistics or, if the rows are independent, scan with random folds."
        )
    groups = [impute_moments(group, stats.moments) for group in get_groups(stats, min_count=2)]
    basis = fitted._build_basis(stats)
    flips = FlippedMoments(basis, groups, stats.moments)
    _check_resolution(flips, n_resamples)
    nulls = [flips, RotatedRows(basis.problem)]
    results = _test_stepwise(
        fitted, basis.problem, fitted._fit.solution, nulls, n_resamples, random_state
    )
    return *results, _describe_method(n_resamples, nulls, stats.scan_options.grouping)


def _check_not_pairwise(stats: Stats) -> None:
    if stats.scan_options.missing == "pairwise" and has_missing_values(stats.moments):
        raise InputError(
            "Pairwise covariances are not sums over groups, so they cannot be resampled. Use "
            "missing='mean' (--missing mean)."
        )


def _resample_data(
    model: M, plan: ScanPlan, folds: int | None, n_resamples: int, random_state: Seed
) -> tuple[M, _Results]:
    """Fit and test `model` by a scan in groups or, where the rows are few, from the rows."""
    is_by_subject = bool(plan.columns.by)
    ungrouped = plan.derive(by=())
    scan_options = build_scan_options(
        plan, folds=folds or _DEFAULT_FOLD_COUNT, shuffle=is_by_subject, precision=model._precision
    )
    if _should_use_gram(model, plan):
        with gram.compute_basis(model._build_solver_spec(), ungrouped) as basis:
            nulls = _choose_row_nulls(basis, plan, folds, n_resamples)
            fitted = model._solve_signed(basis)
    else:
        if not plan.is_stream:
            plan, _ = impute_from_covariates(plan)
        stats = compute_stats(plan, scan_options)
        check_imputation(stats)
        grouped = model._solve_signed(stats)
        fitted = grouped._replace_fit(stats=merge_groups(stats))
        if plan.columns.slopes:  # `stats` do not record that values were missing
            fitted = model._run_solver("covariance", ungrouped)
        if is_by_subject or not _has_few_rows(stats):
            return fitted, _resample_groups(grouped, n_resamples, random_state)
        _check_not_pairwise(stats)
        basis = _load_rows(model._build_basis(stats), plan)
        nulls = _choose_row_nulls(basis, plan, folds, n_resamples)
    solution = model._solve_problem(basis.problem)
    results = _test_stepwise(model, basis.problem, solution, nulls, n_resamples, random_state)
    return fitted, (*results, _describe_method(n_resamples, nulls, scan_options.grouping))


def _has_few_rows(stats: Stats) -> bool:
    """Return whether blocks are too short: their edges' effect grows with the width."""
    width = stats.schema.width
    return stats.n_rows < max(width, min(width**2 // 10, _MAX_LOADED_ROW_COUNT))


def _load_rows(basis: Basis, plan: ScanPlan) -> Basis:
    """Return `basis`, which was built from statistics, with the rows of `plan` added."""
    plan, schema = plan.load_row_counts(), basis.schema
    sample = load_rows(plan, run_reduction(plan, ColumnStatisticsReduction(plan.schema)))
    weights, rows = sample.weights, np.hstack(list(sample.matrices.values()))
    assert weights is not None
    rows = rows[:, schema.locate_columns(sample.schema)]  # without the levels of weight 0
    rows -= np.concatenate([basis.scalings[role].shift for role in schema.role_slices])
    rows -= np.concatenate([basis.scalings[role].remainder for role in schema.role_slices])
    rows *= np.sqrt(weights)[:, None]
    covariates = rows[:, schema.role_slices.get(COVARIATES, slice(0))]
    residuals = [
        (rows[:, schema.role_slices[role]] - covariates @ units.slopes) / units.scale
        for role, units in basis.scalings.items()
        if role != COVARIATES
    ]
    whitened_covariates = covariates @ whiten_covariance(covariates.T @ covariates).matrix
    confounds = np.linalg.qr(np.column_stack([np.sqrt(weights), whitened_covariates]))[0]
    return replace(
        basis, coordinates=np.hstack(residuals), row_weights=weights, confounds=confounds
    )


def _should_use_gram(model: Model, plan: ScanPlan) -> bool:
    solver = model._solver
    if solver == "iterative":
        raise InputError(
            "The iterative solver keeps neither rows nor groups, so it cannot be tested. Use "
            "solver='auto' (--solver auto)."
        )
    if solver != "auto" or plan.is_stream:
        return solver == "gram"
    if plan.n_rows is None or plan.n_rows >= plan.schema.width:
        return False
    try:
        gram.check_supported(model._build_solver_spec(), plan)
    except InputError:
        return False
    return True


def _choose_row_nulls(
    basis: Basis, plan: ScanPlan, folds: int | None, n_resamples: int
) -> list[NullDistribution]:
    """Return the null distributions for a `basis` with rows. Wide data has groups on request."""
    rows, weights, confounds = basis.coordinates, basis.row_weights, basis.confounds
    assert rows is not None and weights is not None and confounds is not None
    if basis.schema.has_covariates_by_view:  # keep those that every view is free of
        overlaps = confounds.T @ divide_or_zero(rows, np.linalg.norm(rows, axis=0))
        squares, vectors = np.linalg.eigh(overlaps @ overlaps.T)
        confounds = confounds @ vectors[:, squares < _TIE_TOLERANCE]
    has_weight = weights > 0
    rows, confounds = rows[has_weight], confounds[has_weight]
    nulls: list[NullDistribution] = []
    is_wide = len(rows) < basis.schema.width and not basis.schema.maps
    if plan.columns.by or folds is not None or not is_wide:
        groups = _assign_groups(basis, plan, folds or _DEFAULT_FOLD_COUNT)[has_weight]
        nulls.append(FlippedRows(basis.problem, rows, confounds, groups))
        _check_resolution(nulls[-1], n_resamples)
    if plan.columns.by:
        return [*nulls, RotatedRows(basis.problem)]
    nulls.append(FlippedRowModes(basis.problem, rows, confounds))
    _check_resolution(nulls[-1], n_resamples)
    return nulls


def _assign_groups(basis: Basis, plan: ScanPlan, fold_count: int) -> Array:
    """Return the fold of each row of `basis`: that of its subject, or its consecutive block."""
    assert basis.coordinates is not None
    if not plan.columns.by:
        row_count = len(basis.coordinates)
        return np.searchsorted(
            compute_fold_starts(row_count, fold_count), np.arange(row_count), "right"
        )
    subjects = sample_rows(plan.select_columns(by=plan.columns.by).derive(missing="error"), None)
    assert subjects.labels is not None and basis.row_indices is not None
    labels = subjects.labels[subjects.rows.searchsorted(basis.row_indices)]
    return assign_subject_folds(labels.tolist(), fold_count)


def _check_resolution(flips: NullDistribution, n_resamples: int) -> None:
    distinct = flips.count_distinct()
    if distinct <= n_resamples:
        fewer = f", or ask for at most {distinct - 1:,} resamples" if distinct > 19 else ""
        source = "more rows" if isinstance(flips, FlippedRowModes) else "folds= or by="
        raise InputError(
            f"Too few {flips.units}: {flips.group_count} have only {distinct:,} distinct sign "
            f"flips, so p cannot fall to 1/{n_resamples + 1:,}. Use {source} for at least "
            f"{int(n_resamples).bit_length() + 1} {flips.units}{fewer}."
        )
    check_resamples(n_resamples, 19, flips.group_count)


def _describe_method(n_resamples: int, nulls: Sequence[NullDistribution], grouping: str) -> str:
    descriptions = []
    for null in nulls:
        suffix = f" ({grouping})" if null.units == "groups" else ""
        descriptions.append(f"{null.action} of {null.group_count:,} {null.units}{suffix}")
    return f"{n_resamples:,} {', and as many '.join(descriptions)}"


def _test_stepwise(
    model: Model,
    problem: Problem,
    solution: Solution,
    nulls: Sequence[NullDistribution],
    n_resamples: int,
    random_state: Seed,
) -> tuple[Array, Array]:
    """Return the (k,) observed statistics and the (n_resamples, k) resampled ones."""
    views = range(len(problem.views))
    seed = int(np.random.default_rng(random_state).integers(2**63))
    roots = [_compute_whitening(model, problem, solution, view) for view in views]
    statistic = _choose_statistic(model, problem)
    observed = np.zeros(len(solution.values))
    resampled = np.zeros((n_resamples, len(observed)))
    with limit_blas_threads_if_small(len(problem.cov)):
        for step in np.flatnonzero(solution.values).tolist():
            deflations = [_build_deflation(step, model, problem, solution, view) for view in views]
            for null in nulls:
                null.prepare_step(deflations)
            maps = [deflations[view] @ roots[view] for view in views]
            pairs = list(itertools.combinations(views, 2))
            crosses = [
                {(a, b): n.build_cross_function(maps[a], maps[b]) for a, b in pairs} for n in nulls
            ]
            identity = nulls[0].get_identity()
            (observed[step],) = statistic({p: crosses[0][p](identity, identity) for p in pairs})
            candidates = [
                _resample_statistic(statistic, problem, null, null_crosses, n_resamples, seed)
                for null, null_crosses in zip(nulls, crosses, strict=True)
            ]
            resampled[:, step] = _choose_resamples(candidates, observed[step])
    return observed, resampled


def _choose_resamples(candidates: Sequence[Array], observed: float) -> Array:
    """Return the first of `candidates`, unless the last is wider and gives a larger p-value.

    Wider means that the mean is larger by a standard error. Always taking the larger p-value would
    cost power where the two differ only by Monte Carlo error.
    """
    first, last = candidates[0], candidates[-1]
    standard_error = np.sqrt((first.var() + last.var()) / len(first))
    is_wider = last.mean() > first.mean() + standard_error
    if is_wider and _count_exceedances(last, observed) > _count_exceedances(first, observed):
        return last
    return first


def _resample_statistic(
    statistic: Callable[[Pairs], Array],
    problem: Problem,
    null: NullDistribution,
    crosses: Mapping[tuple[int, int], CrossFunction],
    n_resamples: int,
    seed: int,
) -> Array:
    """Return `statistic` of each resample. One `seed` gives every component the same draws."""
    batch_size = max(1, _MAX_BATCH_VALUES // max(len(problem.cov) ** 2, null.values_per_draw))
    generators = [np.random.default_rng([seed, view]) for view in range(1, len(problem.views))]
    batches = []
    for start in range(0, n_resamples, batch_size):
        count = min(batch_size, n_resamples - start)
        draws = [
            null.get_identity(),
            *(null.draw_resamples(generator, count) for generator in generators),
        ]
        pairs = {(a, b): cross(draws[a], draws[b]) for (a, b), cross in crosses.items()}
        batches.append(statistic(pairs))
    return np.concatenate(batches)


def _count_exceedances(resampled: Array, observed: Array | float) -> Array:
    """Count, in each column of `resampled`, the values that are at least `observed`."""
    return (resampled >= observed * (1 - _TIE_TOLERANCE)).sum(axis=0)


def _compute_whitening(model: Model, problem: Problem, solution: Solution, view: int) -> Array:
    """Return the whitening of `view`, after which a dense model maximizes covariance."""
    if view in _get_rule(model).unwhitened_views:
        return np.eye(len(problem.get_block(view, view)))
    pc_count = model._get_pc_counts(len(problem.views))[view]
    return problem.compute_inverse_root(
        view, solution.ridges[view] if solution.ridges else 0, pc_count
    )


def _build_deflation(
    step: int, model: Model, problem: Problem, solution: Solution, view: int
) -> Array:
    """Return the map from all columns to `view`, deflated by the first `step` components."""
    by = 0 if _get_rule(model).deflates_by_x else view
    earlier, metric = solution.axes[by].rotations[:, :step], problem.get_block(by, by)
    if view in _get_rule(model).orthogonal_views:
        metric = np.eye(len(metric))
    along = metric @ earlier + (solution.ridges[by] * earlier if solution.ridges else 0)
    cross = along.T if by == view else earlier.T @ problem.get_block(by, view)
    matrix = np.zeros((len(problem.cov), cross.shape[1]))
    np.fill_diagonal(matrix[problem.views[view]], 1)
    matrix[problem.views[by]] -= earlier @ solve_least_squares(earlier.T @ along, cross)
    return matrix


def _choose_statistic(model: Model, problem: Problem) -> Callable[[Pairs], Array]:
    """Return a function that gives the value of the first component of each resample."""
    if model._is_sparse:
        first = model._with_options({"n_components": 1})
        return lambda pairs: np.array(
            [_refit_sparse(first, problem, cross) for cross in pairs[0, 1]]
        )
    if len(problem.views) > 2:
        return _compute_multiview_statistic
    power = _get_rule(model).power / 2
    return lambda pairs: _compute_max_squared_singular_values(pairs[0, 1]) ** power


def _refit_sparse(model: Model, problem: Problem, cross: Array) -> float:
    """Refit a sparse `model` on `cross`, so that the null includes the gain of selection."""
    (x, y), cov = problem.views, problem.cov.copy()
    cov[x, y], cov[y, x] = cross, cross.T
    return float(model._solve_problem(replace(problem, cov=cov)).values[0])


def _compute_max_squared_singular_values(crosses: Array) -> Array:
    short = crosses if crosses.shape[1] <= crosses.shape[2] else crosses.mT
    return _compute_max_eigenvalues(short @ short.mT).clip(0)


def _compute_multiview_statistic(pairs: Pairs) -> Array:
    sizes = [pairs[0, 1].shape[1], *(each.shape[2] for (a, _), each in pairs.items() if a == 0)]
    ends = np.cumsum([0, *sizes])
    between = np.zeros((len(pairs[0, 1]), ends[-1], ends[-1]))
    for (a, b), cross in pairs.items():
        between[:, ends[a] : ends[a + 1], ends[b] : ends[b + 1]] = cross
    return _compute_max_eigenvalues(between + between.mT)


def _compute_max_eigenvalues(matrices: Sequence[Array] | Array) -> Array:
    if len(matrices[0]) < _MIN_PARTIAL_EIGH_SIZE:
        return np.linalg.eigvalsh(matrices)[:, -1]
    return np.array([compute_leading_eigh(matrix, 1)[0][0] for matrix in matrices])
