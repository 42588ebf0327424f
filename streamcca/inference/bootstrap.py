"""Compute bootstrap intervals from the statistics of groups or folds."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic

import numpy as np
import pandas as pd
from scipy import optimize, special

from streamcca.exceptions import InputError, format_names
from streamcca.inference.resampling import (
    M,
    check_resamples,
    get_groups,
    select_stats,
    split_leave_one_out,
    with_moments,
)
from streamcca.kernels.buffers import limit_blas_threads_if_small
from streamcca.linalg.problem import divide_or_zero
from streamcca.models.base import Seed, Selectors, join_views
from streamcca.models.model import Model, check_model
from streamcca.models.state import Fit
from streamcca.models.summary import Table
from streamcca.models.transformer import get_transformer
from streamcca.moments.missing import impute_moments
from streamcca.moments.moments import Moments, sum_moments
from streamcca.moments.stats import Stats
from streamcca.reductions.covariance import compute_fold_starts
from streamcca.types import Array, Selector

# On noise in 10 + 10 columns, the held-out correlation spread 1.4 times as widely as one of fixed
# directions with 5 folds, and 1.8 times with 10, whose fits share more rows.
_FOLD_COUNT = 5
_BATCHES_PER_FOLD = 10  # their spread gives the error


def _apply_fisher_transform(correlations: Array) -> Array:
    return np.arctanh(correlations.clip(-1 + 1e-15, 1 - 1e-15))


def _compute_correlation_interval(
    fitted: Model, groups: Sequence[Moments], bias: Array, se: Array, t: float
) -> tuple[Array, Array]:
    """Return bounds for the correlations, given the bootstrap's `bias` and `se` on Fisher's scale.

    A fitted correlation exceeds the true one. A resample shows only part of that excess, and on
    pure noise almost none. But no pair of directions does better on new rows than the best pair,
    so the truth lies between the held-out and the fitted correlation, up to their errors.
    """
    z = _apply_fisher_transform(fitted._fit.compute_correlations())
    held_out_z, held_out_se = _estimate_held_out(fitted, groups)
    # In noise, two folds that agree by luck each lift the other's held-out value, which doubles the
    # variance that their spread shows. That fades out for values that noise could not reach.
    margin = t * np.maximum(se, held_out_se)
    chance = (2 - divide_or_zero(held_out_z, np.sqrt(2) * margin)).clip(0, 1)
    low = np.minimum(z - bias, held_out_z) - margin * np.sqrt(1 + chance)
    high = np.maximum(z + t * se, _compute_tied_upper_bound(z, se, t))
    return np.tanh(np.minimum(low, z)).clip(0), np.tanh(high)


def _compute_tied_upper_bound(z: Array, se: Array, t: float) -> Array:
    """Return upper bounds for `z` that allow for ties, which a fit spreads apart."""
    high, first = np.empty(len(z)), 0
    for index in range(len(z)):
        if index and z[index - 1] - z[index] > t * np.hypot(se[index - 1], se[index]):
            first = index
        run = slice(first, index + 1)
        high[index] = z[run].mean() + t * np.linalg.norm(se[run]) / (index + 1 - first)
    return high


def _split_groups(groups: Sequence[Moments], max_count: int) -> list[Sequence[Moments]]:
    edges = [0, *compute_fold_starts(len(groups), max_count), len(groups)]
    return [groups[start:stop] for start, stop in itertools.pairwise(edges)]


def _estimate_held_out(fitted: Model, groups: Sequence[Moments]) -> tuple[Array, Array]:
    """Return the held-out correlations and their standard errors, on Fisher's scale.

    Scores are pooled over the folds before they are correlated, since a group may be one row.
    """
    stats = fitted._fit.require_stats()
    k = fitted._fit.component_count
    view_count = len(fitted._fit.roles)
    model = fitted._with_options({"n_components": k})
    folds = [
        list(map(sum_moments, _split_groups(fold, _BATCHES_PER_FOLD)))
        for fold in _split_groups(groups, _FOLD_COUNT)
    ]
    sums = []
    splits = split_leave_one_out(list(map(sum_moments, folds)))
    for (training, _), batches in zip(splits, folds, strict=True):
        try:
            refit = get_transformer(model._solve_unsigned(with_moments(stats, training)))
        except InputError:  # as a few resamples may
            continue
        for batch in batches:
            scores = refit._fit.map_moments(impute_moments(batch, training), refit._score_maps)
            products = scores.comoment + scores.weight * np.outer(scores.mean, scores.mean)
            sums.append(products.reshape(view_count, k, view_count, k).diagonal(axis1=1, axis2=3))
    if len(sums) < 2:
        raise InputError("Too few groups can be held out from a fit. Use more rows, or a ridge.")
    by_batch, (a, b) = np.array(sums), np.triu_indices(view_count, 1)  # (batches, views, views, k)
    squares = by_batch[:, np.arange(view_count), np.arange(view_count)]
    totals = squares.sum(axis=0).clip(0)
    parts = divide_or_zero(by_batch[:, a, b], np.sqrt(totals[a] * totals[b]))
    shares, correlations = divide_or_zero(squares, totals), parts.sum(axis=0)
    influence = (parts - correlations * (shares[:, a] + shares[:, b]) / 2).mean(axis=1)
    z = _apply_fisher_transform(correlations.mean(axis=0))
    se = np.sqrt((influence**2).sum(axis=0) * len(sums) / (len(sums) - 1))
    return z, se * np.cosh(z) ** 2


@dataclass(frozen=True, repr=False)
class Bootstrap(Generic[M]):
    """The result of `bootstrap`. `intervals[name]` gives one result as a labeled frame.

    Attributes
    ----------
    estimate, low, high, se : dict of ndarray
        By a result's name without its underscore, an array of that result's shape.
    level : float
        The confidence level.
    estimator_ : estimator
        Model on all the rows.

    Examples
    --------
    >>> intervals = sc.bootstrap(sc.CCA(1), sc.scan(X, Y, folds=30))
    >>> intervals.low["x_coef"].shape, list(intervals["x_coef"])
    ((2, 1), ['estimate', 'low', 'high', 'se'])
    """

    estimator_: M
    level: float
    estimate: dict[str, Array]
    low: dict[str, Array]
    high: dict[str, Array]
    se: dict[str, Array]

    def _build_table(self, name: str) -> Table:
        fitted = self.estimator_._get_fitted()
        labels = [fitted._fit.get_labels(axis) for axis in fitted._get_results()[name].axes]
        rows = labels[0] if len(labels) == 1 else list(itertools.product(*labels))
        parts = ("estimate", "low", "high", "se")
        return Table.from_columns(rows, {part: getattr(self, part)[name].ravel() for part in parts})

    def __getitem__(self, name: str) -> pd.DataFrame:
        name = name.removesuffix("_")
        if name not in self.estimate:
            raise KeyError(
                f"There is no interval for {name!r}. There are: {format_names(self.estimate, 20)}."
            )
        frame = self._build_table(name).to_frame()
        axes = self.estimator_._get_results()[name].axes
        frame.index.names = [axis if axis == "component" else None for axis in axes]
        return frame

    def __repr__(self) -> str:
        tables = (f"{name}\n{self._build_table(name).to_text()}" for name in self.estimate)
        return "\n\n".join([f"{100 * self.level:g}% bootstrap intervals", *tables])


def bootstrap(
    model: M,
    stats: Stats,
    *,
    n_resamples: int = 200,
    level: float = 0.95,
    random_state: Seed = 0,
    x: Selectors = None,
    y: Selector | None = None,
    covariates: Selector | None = None,
) -> Bootstrap[M]:
    """Intervals for a model's results, from refits on groups drawn with replacement.

    An interval is the estimate, less its bootstrap bias, ± t × its bootstrap standard error.
    Student's t on the number of groups keeps the coverage right with few of them, where
    percentiles are too narrow. The interval of a correlation reaches from below its
    held-out value to above its fitted one, since a fit finds correlation in noise too.

    Parameters
    ----------
    model : estimator
        It is left as it is.
    stats : Stats
        From a scan with `folds` or `by`, in at least 5 groups.
    n_resamples : int, default 200
        From 10 to 100,000.
    level : float, default 0.95
        The confidence level.
    random_state : int, Generator or None, default 0
        Decides the resamples.
    x, y, covariates : str or list of str, optional
        As for `fit_stats`. Without them, a fitted model keeps its own columns.

    Returns
    -------
    Bootstrap

    Examples
    --------
    >>> intervals = sc.bootstrap(sc.CCA(1), sc.scan(X, Y, folds=30))
    >>> print(intervals.low["correlations"] < 0.7876, intervals.high["correlations"] > 0.7876)
    [ True] [ True]
    """
    check_model(model)
    fitted = model._solve_signed(select_stats(model, stats, x, y, covariates))
    groups = get_groups(fitted._fit.require_stats(), min_count=5)
    check_resamples(n_resamples, 10, len(groups))
    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95; got {level!r}.")
    estimate = _collect_results(fitted)
    center = _transform_correlations(estimate)
    with limit_blas_threads_if_small(fitted._fit.schema.width):
        refits = _refit_resamples(fitted, groups, n_resamples, random_state)
        bias, deviation = _compute_bias_and_deviation(center, refits)
    inflation = len(groups) / (len(groups) - 1)
    t = special.stdtrit(len(groups) - 1, (1 + level) / 2)
    low, high, se = {}, {}, {}
    for name in estimate:
        middle = center[name] - inflation * bias[name]
        se[name] = np.sqrt(inflation) * deviation[name]
        low[name], high[name] = middle - t * se[name], middle + t * se[name]
    if "correlations" in estimate:
        spread = inflation * bias["correlations"], se["correlations"], t
        with limit_blas_threads_if_small(fitted._fit.schema.width):
            low["correlations"], high["correlations"] = _compute_correlation_interval(
                fitted, groups, *spread
            )
        se["correlations"] = se["correlations"] * (1 - estimate["correlations"] ** 2)
    return Bootstrap(model._clone_fitted(fitted), level, estimate, low, high, se)


def _collect_results(fitted: Model) -> dict[str, Array]:
    results = [result for result in fitted._get_results().values() if result.resampled]
    results.sort(key=lambda result: result.axes != ("component",))
    return {result.name: join_views(fitted._export_result(result.name)) for result in results}


def _transform_correlations(results: dict[str, Array]) -> dict[str, Array]:
    if "correlations" not in results:
        return results
    return results | {"correlations": _apply_fisher_transform(results["correlations"])}


def _refit_resamples(
    reference: Model, groups: Sequence[Moments], n_resamples: int, random_state: Seed
) -> Iterator[Model]:
    model, failure_count = reference, 0
    if reference._has_components:
        model = reference._with_options({"n_components": reference._fit.component_count})
    # Each group is drawn equally often overall, which takes most of the noise out of the bias.
    draws = np.tile(np.arange(len(groups), dtype=np.int32), n_resamples)
    np.random.default_rng(random_state).shuffle(draws)
    for draw in draws.reshape(n_resamples, -1):
        counts = zip(*np.unique(draw, return_counts=True), strict=True)
        moments = sum_moments([groups[group].scale_weights(count) for group, count in counts])
        try:
            fitted = model._solve_unsigned(with_moments(reference._fit.require_stats(), moments))
        except InputError as error:
            failure_count += 1
            if failure_count > n_resamples / 10:
                raise InputError(f"Too many resamples cannot be fitted. {error}") from None
        else:
            if model._has_components:
                fitted = model._with_fit(_align_components(fitted._fit, reference._fit))
            yield fitted


def _compute_bias_and_deviation(
    center: Mapping[str, Array], refits: Iterator[Model]
) -> tuple[dict[str, Array], dict[str, Array]]:
    sums = dict.fromkeys(center, np.zeros(()))
    squares = dict.fromkeys(center, np.zeros(()))
    count = 0
    for fitted in refits:
        count += 1
        for name, value in _transform_correlations(_collect_results(fitted)).items():
            change = value - center[name]
            sums[name] = sums[name] + change
            squares[name] = squares[name] + change**2
    bias = {name: sums[name] / count for name in center}
    variance = {name: (squares[name] - count * bias[name] ** 2) / (count - 1) for name in center}
    return bias, {name: np.sqrt(np.maximum(value, 0)) for name, value in variance.items()}


def _align_components(fit: Fit, reference: Fit) -> Fit:
    """Reorder and flip the components so that X's scores correlate with those of `reference`."""
    covariances = reference.compute_x_covariances().T @ fit.compute_coefficients(0)
    deviations = [np.sqrt(each.solution.get_score_variances(0)) for each in (reference, fit)]
    correlations = divide_or_zero(covariances, np.outer(*deviations))
    rows, order = optimize.linear_sum_assignment(np.abs(correlations), maximize=True)
    signs = np.where(correlations[rows, order] < 0, -1.0, 1.0)
    return replace(fit, solution=fit.solution.select_components(order).flip_signs(signs))
