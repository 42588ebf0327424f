"""Plot the results of cross-validation, permutation tests and drift."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING, Any

import numpy as np

from streamcca.exceptions import InputError, check_count
from streamcca.models.summary import format_value
from streamcca.reporting.plot_results import Axes, escape_label, prepare_axes

if TYPE_CHECKING:
    from streamcca.inference.cross_validation import CrossValidation
    from streamcca.inference.drift import Drift
    from streamcca.inference.permutation import PermutationTest

_MAX_COMPONENT_COUNT = 12
_MAX_COLUMN_COUNT = 20


def cross_validation(result: CrossValidation[Any], *, ax: Axes = None) -> Axes:
    """The held-out metric against the grid's longest axis, with a line for each other setting.

    Parameters
    ----------
    result : CrossValidation
        From `cross_validate` with a grid.
    ax : matplotlib Axes, optional
        Where to draw; by default, a new figure.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> result = sc.cross_validate(sc.Ridge(), sc.scan(X, Y, folds=5), {"alpha": [1, 100, 1e4]})
    >>> sc.plot.cross_validation(result).get_xlabel()
    'alpha'
    """
    table, metric = result.results_, result.metric
    if not result.best_params_:
        raise InputError("This cross-validation has no grid to plot against.")
    along = max(result.best_params_, key=lambda name: table[name].astype(str).nunique())
    others = [name for name in result.best_params_ if name != along]
    is_numeric = all(isinstance(value, numbers.Real) for value in table[along])
    x = table[along].astype(float) if is_numeric else table[along].map(_format_tick)
    settings = [", ".join(f"{name}={table[name][row]}" for name in others) for row in table.index]
    ax = prepare_axes(ax, "Cross-validation", along, f"Held-out {metric.replace('_', ' ')}")
    for setting, rows in table.groupby(np.array(settings), sort=False).groups.items():
        rows = x[rows].sort_values().index if is_numeric else rows
        ax.plot(x[rows], table[metric][rows], marker="o", markersize=4, label=escape_label(setting))
    ax.plot(x[result.best_index_], result.best_score_, "k*", markersize=13, label="best")
    error, simplest = result.standard_errors_[result.best_index_], result.simplest_index_
    if np.isfinite(error):
        bound = result.best_score_ + (error if metric == "rmse" else -error)
        ax.axhline(bound, color="0.5", linestyle=":", label="one standard error")
    if simplest != result.best_index_:
        ring = {"markersize": 12, "fillstyle": "none", "label": "simplest within it"}
        ax.plot(x[simplest], table[metric][simplest], "ko", **ring)
    if is_numeric and x.max() > 200 * x[x > 0].min():
        if x.min() > 0:
            ax.set_xscale("log")
        else:
            ax.set_xscale("symlog", linthresh=x[x > 0].min())
    elif is_numeric and (x % 1 == 0).all():
        ax.xaxis.get_major_locator().set_params(integer=True)
    ax.legend(frameon=False)
    return ax


def permutation_test(
    result: PermutationTest[Any], component: int | None = None, *, ax: Axes = None
) -> Axes:
    """The observed statistics against their null distributions.

    Parameters
    ----------
    result : PermutationTest
        From `permutation_test`.
    component : int, optional
        Counting from 1: draw a histogram of this one. By default, violins of the first 12.
    ax : matplotlib Axes, optional
        Where to draw; by default, a new figure.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> test = sc.permutation_test(sc.CCA(), sc.scan(X, Y, folds=25))
    >>> sc.plot.permutation_test(test, component=1).get_title()
    'Permutation test of component 1: p = 0.001'
    """
    null, observed, p = result.null_distribution_, result.statistics_, result.p_values_
    if component is not None:
        check_count("component", component, max_value=len(observed))
        title = f"Permutation test of component {component}: p = {p[component - 1]:.2g}"
        ax = prepare_axes(ax, title, "Statistic", "Resamples")
        ax.hist(null[:, component - 1], bins=30, color="0.7", label="by chance")
        ax.axvline(observed[component - 1], color="C3", label="observed")
    else:
        ax = prepare_axes(ax, "Permutation test", "Component", "Statistic")
        indices = np.arange(min(len(observed), _MAX_COMPONENT_COUNT))
        varies = indices[np.ptp(null[:, indices], axis=0) > 0]
        violins = (
            ax.violinplot(null[:, varies], varies + 1, showextrema=False) if len(varies) else {}
        )
        for index, body in enumerate(violins.get("bodies", ())):
            body.set(facecolor="0.7", alpha=1, label=None if index else "by chance")
        ax.plot(indices + 1, observed[indices], "o", color="C3", label="observed")
        ax.set_xticks(
            indices + 1,
            [f"{c + 1}\np = {p[c]:.2g}" for c in indices],
            fontsize="small" if len(indices) < 8 else 5,
        )
        ax.set_ylim(bottom=0)
    ax.legend(frameon=False)
    return ax


def drift(result: Drift, *, ax: Axes = None) -> Axes:
    """The shift in mean and the change of scale of each column; of many, the 20 that moved most.

    Parameters
    ----------
    result : Drift
        From `drift`.
    ax : matplotlib Axes, optional
        Where to draw; by default, a new figure.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> sc.plot.drift(sc.drift(sc.scan(X[:150]), sc.scan(X[150:]))).get_title()
    'Drift'
    """
    names, _, values = result._rank_columns()
    shifts, ratios = values[:_MAX_COLUMN_COUNT].T
    title = "Drift"
    if len(shifts) < len(names):
        title += f": the {len(shifts)} largest of {len(names):,}"
    ax = prepare_axes(ax, title, "Earlier standard deviations from the earlier mean", "")
    rows = np.arange(len(shifts))
    is_finite = ~np.isinf(shifts) & np.isfinite(ratios)
    ax.axvspan(-1, 1, color="0.9", label="before: mean ± 1 sd")
    ax.axvline(0, color="0.5", linewidth=0.8)
    means, label = np.nan_to_num(shifts[is_finite]), "after: mean ± 1 sd"
    ax.errorbar(means, rows[is_finite], xerr=ratios[is_finite], fmt="o", capsize=3, label=label)
    for row in rows[~is_finite]:
        ax.text(0, row, "was constant", color="C3", ha="center", va="center", fontsize="small")
    ax.set_yticks(rows, [escape_label(name) for name in names[: len(rows)]], fontsize="small")
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=2)
    return ax


def _format_tick(value: object) -> str:
    return escape_label(format_value(value))
