"""Tune a model from grouped statistics, without reading a row."""

import itertools
import math
import operator
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeAlias

import numpy as np
import pandas as pd

from streamcca.exceptions import InputError, check_choice, escape_lines, format_names, issue_warning
from streamcca.inference.resampling import (
    M,
    get_groups,
    select_stats,
    split_forward,
    split_leave_one_out,
    with_moments,
)
from streamcca.kernels.buffers import limit_blas_threads_if_small
from streamcca.linalg.problem import Basis, get_view_roles
from streamcca.models.base import Options, Selectors
from streamcca.models.model import Model, check_model
from streamcca.models.summary import Table, format_value
from streamcca.moments.missing import impute_moments
from streamcca.moments.moments import Moments, sum_moments
from streamcca.moments.stats import Stats
from streamcca.types import Array, Selector

Grid: TypeAlias = Mapping[str, Collection[object]]

MAX_CANDIDATE_COUNT = 100_000


@dataclass(frozen=True, repr=False)
class CrossValidation(Generic[M]):
    """The result of `cross_validate`.

    Attributes
    ----------
    results_ : DataFrame
        A row per candidate, in grid order: its options and its held-out metrics.
    correlations_ : DataFrame of shape (candidates, k) or None
        The held-out correlation of each pair of scores, for models that have pairs.
    standard_errors_ : Series of shape (candidates,)
        Of the deciding metric, from its spread over the held-out groups.
    metric : str
        The column of `results_` that decided.
    best_index_, best_params_, best_score_ : int, dict and float
        The winner's row, options and metric.
    best_estimator_ : estimator
        The winner, fitted on all the rows.
    simplest_index_, simplest_params_, simplest_estimator_ : int, dict and estimator
        The same of the simplest candidate within one standard error of the winner: that with the
        fewest components, then the fewest columns or axes, then the largest ridge.
    press_ : DataFrame of shape (candidates, q) or None
        Held-out sums of squared errors, for models that predict.
    forward : bool
        Whether each fit used the earlier groups only.

    Examples
    --------
    >>> result = sc.cross_validate(sc.Ridge(), sc.scan(X, Y, folds=5), {"alpha": [1, 1e6]})
    >>> list(result.results_), result.metric
    (['alpha', 'rmse', 'q2'], 'rmse')
    """

    results_: pd.DataFrame
    metric: str
    best_index_: int
    best_params_: Options
    best_estimator_: M
    simplest_index_: int
    simplest_params_: Options
    simplest_estimator_: M
    standard_errors_: pd.Series
    correlations_: pd.DataFrame | None
    press_: pd.DataFrame | None
    forward: bool

    @property
    def best_score_(self) -> float:
        return float(self.results_[self.metric].iloc[self.best_index_])

    def _build_table(self) -> Table:
        """Tabulate the results, with each correlation where there are several."""
        table = self.results_.assign(se=self.standard_errors_)
        if self.correlations_ is not None and self.correlations_.shape[1] > 1:
            table = table.join(self.correlations_.iloc[:, :4].add_prefix("r"))
        return Table(list(table.index), list(table), table.to_numpy(object))

    def _describe_choices(self) -> list[str]:
        if not self.best_params_:
            return []
        return [
            f"Best by held-out {self.metric}: {_format_options(self.best_params_)}",
            f"Simplest within one standard error: {_format_options(self.simplest_params_)}",
        ]

    def __repr__(self) -> str:
        table = self._build_table().to_frame().map(format_value).to_string(index=False)
        return escape_lines("\n".join([table, "", *self._describe_choices()]).rstrip())


def _format_options(options: Options) -> str:
    def round_value(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(round_value, value))
        return float(f"{value:.4g}") if isinstance(value, float) else value

    return str({name: round_value(value) for name, value in options.items()})


def cross_validate(
    model: M,
    stats: Stats,
    grid: Grid | Sequence[Grid] | None = None,
    *,
    forward: bool = False,
    x: Selectors = None,
    y: Selector | None = None,
    covariates: Selector | None = None,
) -> CrossValidation[M]:
    """Hold out each group of some statistics in turn, for each combination of options.

    Means, scales, covariates and the imputed values come from the training groups only.
    Regression models are judged by `rmse` (pooled over rows and responses, in original units), CCA
    and its relatives by the mean held-out `correlation`, and PCA by `log_likelihood`.

    Parameters
    ----------
    model : estimator
        Has the options that the grid does not set. It is left as it is.
    stats : Stats
        From a scan with `folds` or `by`. A time series needs `shuffle=False`, and repeated
        measures need `fold_by`.
    grid : dict or list of dict, optional
        The values to try, by option; at most 100,000 combinations.
    forward : bool, default False
        Fit on the earlier groups only, as a forecast must. The first group is then never held out.
    x, y, covariates : str or list of str, optional
        As for `fit_stats`. Without them, a fitted model keeps its own columns.

    Returns
    -------
    CrossValidation

    Examples
    --------
    >>> stats = sc.scan(X, Y, folds=5)
    >>> sc.cross_validate(sc.PCR(), stats, {"n_components": [1, 2]}).best_estimator_
    PCR(n_components=2)
    """
    check_model(model)
    points = _expand_grid({} if grid is None else grid)
    selected = select_stats(model, stats, x, y, covariates, points[0])
    return search_grid(model, selected, points, forward)


def _expand_grid(grid: Grid | Sequence[Grid]) -> list[Options]:
    grids = [grid] if isinstance(grid, Mapping) else grid
    for name, values in (item for axes in grids for item in axes.items()):
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise InputError(f"The grid's {name!r} must be a list of values; got {values!r}.")
    count = sum(math.prod(map(len, axes.values())) for axes in grids)
    if not 0 < count <= MAX_CANDIDATE_COUNT:
        raise InputError(
            f"The grid has {count:,} combinations. Give it from 1 to {MAX_CANDIDATE_COUNT:,}."
        )
    return [
        dict(zip(axes, values, strict=True))
        for axes in grids
        for values in itertools.product(*axes.values())
    ]


def search_grid(
    model: M, stats: Stats, points: Sequence[Options], forward: bool = False
) -> CrossValidation[M]:
    """Cross-validate the options in `points`, on `stats` of only the model's columns."""
    check_choice("forward", forward, (True, False))
    candidates = [model._with_options(point) for point in points]
    groups = get_groups(stats, min_count=2)
    if forward and stats.scan_options.folds and stats.scan_options.shuffle:
        raise InputError(
            f"forward=True needs groups in order of time, and {stats.scan_options.grouping} has "
            "none. Scan with shuffle=False (--no-shuffle), or with by= on a column of times."
        )
    for candidate in candidates:
        candidate._check_options(stats.schema)
    splits = split_forward(groups) if forward else split_leave_one_out(groups)
    records, failures = _evaluate_candidates(candidates, stats, splits)
    if len(failures) == len(points):
        raise failures[0]
    if failures:
        issue_warning(
            f"{format_names(points[i] for i in failures)} could not be fitted in every fold: "
            f"{failures[min(failures)]}"
        )
    for index in failures:
        records[index] = _CandidateScores()
    tested = sum_moments(groups[1:]) if forward else stats.moments
    metrics = [_compute_metrics(record.sums, tested, stats) for record in records]
    results = pd.DataFrame(map(operator.or_, points, metrics))
    metric = model._metric
    if metric not in results or results[metric].isna().all():
        raise InputError(
            f"The held-out groups have no {metric}. Use larger groups, or fewer components."
        )
    losses = results[metric].to_numpy() * (1 if metric == "rmse" else -1)
    errors = pd.Series([record.compute_standard_error(metric) for record in records], name="se")
    best = int(np.nanargmin(losses))
    near = np.flatnonzero(losses <= losses[best] + np.nan_to_num(errors[best])).tolist()
    simplest = min(near, key=lambda index: (records[index].complexity, losses[index]))
    press = None
    if "rmse" in results:
        names = stats.schema.list_features("y")
        failed = np.full(len(names), np.nan)
        press = pd.DataFrame([r.sums.get("rmse", failed) for r in records], columns=names)
    correlations = pd.DataFrame([record.compute_correlations() for record in records])
    correlations.columns = pd.RangeIndex(1, correlations.shape[1] + 1, name="component")
    fits = {index: candidates[index]._solve_signed(stats) for index in {best, simplest}}
    return CrossValidation(
        results,
        metric,
        *(best, points[best], model._clone_fitted(fits[best])),
        *(simplest, points[simplest], model._clone_fitted(fits[simplest])),
        errors,
        None if correlations.empty else correlations,
        press,
        forward,
    )


class _CandidateScores:
    """The held-out metrics of one candidate, accumulated over the folds."""

    def __init__(self) -> None:
        self.sums: dict[str, Array] = {}
        self.complexity: tuple[float, ...] = ()
        self._values, self._weights = array("d"), array("d")  # of the deciding metric, by group
        self._pairs = np.zeros((2, 0))  # weight × correlation and weight, by component

    def add_fold(self, fitted: Model, held_out: Moments, correlations: Array) -> None:
        self.complexity = self.complexity or fitted._measure_complexity()
        sums = fitted._compute_held_out_sums(held_out)
        if fitted._metric == "correlation" and len(correlations):
            sums = {"correlation": np.array([correlations.mean(), 1]) * held_out.weight} | sums
        for name, value in sums.items():
            self.sums[name] = self.sums.get(name, 0) + value
            if name == fitted._metric:
                total = value.mean() if name == "rmse" else value[0]
                self._values.append(total / held_out.weight)
                self._weights.append(held_out.weight)
        k = len(correlations)
        if k > self._pairs.shape[1]:  # the rank may differ between folds
            self._pairs = np.pad(self._pairs, [(0, 0), (0, k - self._pairs.shape[1])])
        self._pairs[0, :k] += held_out.weight * correlations
        self._pairs[1, :k] += held_out.weight

    def compute_correlations(self) -> Array:
        return self._pairs[0] / self._pairs[1]

    def compute_standard_error(self, metric: str) -> float:
        count = len(self._values)
        if count < 2:
            return math.nan
        values = np.array(self._values)
        shares = np.divide(self._weights, sum(self._weights))
        mean = shares @ values
        error = math.sqrt(count / (count - 1)) * float(np.linalg.norm(shares * (values - mean)))
        return error / (2 * math.sqrt(mean)) if metric == "rmse" and mean else error


def _evaluate_candidates(
    candidates: Sequence[Model], stats: Stats, splits: Iterable[tuple[Moments, Moments]]
) -> tuple[list[_CandidateScores], dict[int, InputError]]:
    records = [_CandidateScores() for _ in candidates]
    families = _group_nested_candidates(candidates)
    failures: dict[int, InputError] = {}
    with limit_blas_threads_if_small(stats.schema.width):
        for training, held_out in splits:
            held_out = impute_moments(held_out, training)
            fold = with_moments(stats, training)
            for largest, members in _fit_families(candidates, families, fold, failures):
                correlations = largest._compute_held_out_correlations(held_out)
                records[members[0]].add_fold(largest, held_out, correlations)
                for index in members[1:]:
                    count = candidates[index]._get_nested_count()
                    fit = largest._fit.with_solution(
                        largest._fit.solution.select_components(slice(count))
                    )
                    records[index].add_fold(largest._with_fit(fit), held_out, correlations[:count])
    return records, failures


def _group_nested_candidates(candidates: Sequence[Model]) -> list[list[int]]:
    """Group the indices of `candidates` that one solve serves, by descending component count."""
    families: dict[object, list[int]] = {}
    for index, model in enumerate(candidates):
        options = {
            n: v.tolist() if isinstance(v, np.ndarray) else v for n, v in model._options.items()
        }
        key = repr(options | {"n_components": None}) if model._get_nested_count() else index
        families.setdefault(key, []).append(index)
    return [sorted(f, key=lambda i: -candidates[i]._get_nested_count()) for f in families.values()]


def _fit_families(
    candidates: Sequence[Model],
    families: Sequence[Sequence[int]],
    training: Stats,
    failures: dict[int, InputError],
) -> Iterator[tuple[Model, Sequence[int]]]:
    """Yield each family's largest fit on `training`, and the candidates that it serves.

    One problem serves each scaling, and one factorization every ridge. Errors go to `failures`.
    """
    bases: dict[tuple[bool, ...], Basis] = {}
    view_count = len(get_view_roles(training.schema))
    for family in families:
        members = [index for index in family if index not in failures]
        for position, index in enumerate(members):
            model = candidates[index]
            try:
                scaling = tuple(model._get_standardized(view_count))
                if scaling not in bases:
                    basis = model._build_basis(training)
                    problem = replace(basis.problem, many_ridges=len(families) > 2)
                    bases[scaling] = replace(basis, problem=problem)
                largest = model._solve_unsigned(bases[scaling])
            except InputError as error:
                failures[index] = error
            else:
                yield largest, members[position:]
                break


def _compute_metrics(sums: Mapping[str, Array], tested: Moments, stats: Stats) -> dict[str, float]:
    scores = {name: value[0] / value[1] for name, value in sums.items() if name != "rmse"}
    if "rmse" in sums:
        squares = tested.comoment.diagonal()[stats.schema.role_slices["y"]].sum()
        scores["rmse"] = np.sqrt(sums["rmse"].mean() / tested.weight)
        scores["q2"] = 1 - sums["rmse"].sum() / squares if squares else np.nan
    return scores
