"""Write one self-contained HTML page about a model."""

from __future__ import annotations

import base64
import html
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from streamcca.exceptions import InputError, escape_control_characters, import_extra
from streamcca.inference.drift import Drift
from streamcca.models.model import Model, get_fitted
from streamcca.models.summary import Summary, format_value, render_facts, render_tables
from streamcca.moments.serialization import check_not_data
from streamcca.reporting import plot_inference, plot_results, plot_scores
from streamcca.reporting.plot_results import Axes
from streamcca.schema.features import COVARIATES, FeatureSchema
from streamcca.storage.atomic import write_bytes
from streamcca.storage.paths import Location
from streamcca.types import Array, Data, Path, StorageOptions

if TYPE_CHECKING:
    from streamcca.inference.bootstrap import Bootstrap
    from streamcca.inference.cross_validation import CrossValidation
    from streamcca.inference.permutation import PermutationTest

_Plot = Callable[..., Axes]

_SIGNIFICANCE_LEVEL = 0.05
_METRIC_NAMES = {
    "rmse": "error (RMSE)",
    "correlation": "mean correlation",
    "log_likelihood": "log-likelihood",
}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 76rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem } .findings { font-size: 1.15rem; max-width: 50rem }
h4 { margin: 0 0 .3rem }
.plots { display: grid; gap: 1rem;
         grid-template-columns: repeat(auto-fill, minmax(min(28rem, 100%), 1fr)) }
.tables { display: flex; flex-wrap: wrap; gap: 1.5rem 3rem }
img { width: 100% } section { max-width: 100%; overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .15rem .6rem; text-align: right; border-bottom: 1px solid #e4e4e4 }
tbody th { text-align: left; font-weight: 500; vertical-align: top }
"""


def report(
    model: Model | Drift,
    path: Path,
    X: Data | None = None,
    y: Data | None = None,
    *,
    color: Data | None = None,
    covariates: Data | None = None,
    cv: CrossValidation[Any] | None = None,
    test: PermutationTest[Any] | None = None,
    intervals: Bootstrap[Any] | None = None,
    storage_options: StorageOptions | None = None,
) -> None:
    """Write what a model found, its plots and its tables as one HTML page that needs no other file.

    Parameters
    ----------
    model : estimator or Drift
        A fitted model, or the result of `drift`.
    path : str or path
        A file or URL.
    X, y, covariates : data, optional
        As for `transform`. With X, the page also plots the scores of a sample of rows.
    color : str or array of shape (n,), optional
        Colors those scores: a column of X's table, or a label for each row.
    cv : CrossValidation, optional
        Adds its table and curve, and the held-out metric of `model` on the same groups.
    test : PermutationTest, optional
        Adds its p-values and null distributions.
    intervals : Bootstrap, optional
        Adds its intervals.
    storage_options : dict, optional
        For a URL; passed to fsspec.

    Examples
    --------
    >>> sc.report(sc.CCA().fit(X, Y), "penguins.html")
    >>> Path("penguins.html").read_text().count("<img")
    2
    """
    location = Location.from_path(path, storage_options)
    check_not_data(location)
    if isinstance(model, Drift):
        page = _render_page(model.summary(), [], [partial(plot_inference.drift, model)])
        write_bytes(location, page)
        return
    fitted = get_fitted(model)
    for name, result in (("test", test), ("intervals", intervals)):
        if result and not _is_same_fit(result.estimator_, fitted):
            raise InputError(
                f"{name} is of another model or other rows. Report on {name}.estimator_."
            )
    held_out_score = _compute_held_out_score(model, cv) if cv else None
    plots = list(_choose_plots(fitted))
    if X is not None and fitted._has_components:
        sample = plot_scores.sample_scores(fitted, X, y, color, covariates)
        plots.append(partial(plot_scores.draw_scores, sample))
        if plot_scores.get_groups(sample):
            plots.append(partial(plot_scores.draw_boxes, sample))
    summary = fitted.summary()
    facts, tables = summary.facts, dict(summary._tables)
    if test:
        plots.append(partial(plot_inference.permutation_test, test))
        facts.append(f"Permutation test: {test.method}")
        tables["permutation_test"] = test._build_table()
    if cv:
        if cv.best_params_:
            plots.append(partial(plot_inference.cross_validation, cv))
        facts += cv._describe_choices()
        tables["cross-validation"] = cv._build_table()
    if intervals:
        for name in intervals.estimate:
            tables[f"{100 * intervals.level:g}% intervals of {name}"] = intervals._build_table(name)
    findings = _describe_findings(fitted, held_out_score, test, intervals)
    write_bytes(location, _render_page(Summary(summary.heading, facts, tables), findings, plots))


def _is_same_fit(first: Model, second: Model) -> bool:
    fits = [get_fitted(model)._fit for model in (first, second)]
    shapes = [(f.component_count, f.n_rows, f.schema.columns, f.schema.role_slices) for f in fits]
    if first._name != second._name or shapes[0] != shapes[1]:
        return False
    # The values of a regression are only its ridges, so the scores' variances must agree too.
    actual, expected = ([fit.solution.values, fit.solution.get_score_variances(0)] for fit in fits)
    return np.allclose(actual, expected, 1e-4, 1e-6 * np.abs(expected).max(axis=1, keepdims=True))


def _compute_held_out_score(model: Model, cv: CrossValidation[Any]) -> float:
    """Return the metric of `model`, which need not be a candidate, on the groups of `cv`."""
    from streamcca.inference.cross_validation import search_grid

    best = cv.best_estimator_
    if (
        best._name == model._name
        and best.stats_.schema.role_slices == model._source.schema.role_slices
    ):
        own = search_grid(model._clone_fitted(model._get_fitted()), best.stats_, [{}], cv.forward)
        if _is_same_fit(own.best_estimator_, model):
            return own.best_score_
    raise InputError(
        "cv is of another model or other rows. Report on cv.best_estimator_, or cross-validate "
        f"this {model._name} on the rows and columns that it was fitted on."
    )


def _describe_findings(
    fitted: Model,
    held_out_score: float | None,
    test: PermutationTest[Any] | None,
    intervals: Bootstrap[Any] | None,
) -> list[str]:
    """Return sentences on what was found, in which columns, and how far that can be trusted."""
    fit, interval, evidence = fitted._fit, "", []
    if intervals and "correlations" in intervals.estimate:
        low, high = intervals.low["correlations"][0], intervals.high["correlations"][0]
        interval = f" ({100 * intervals.level:g}% interval {low:.2f} to {high:.2f})"
    p_values = getattr(fitted, "p_values_", np.full(1, np.nan))
    if test:
        evidence.append(f"a permutation test {_describe_significance(test.p_values_)}")
    elif np.isfinite(p_values).all():
        weighting = " and takes weights as frequencies" if fit.is_weighted else ""
        outcome = _describe_significance(p_values)
        evidence.append(f"a test that assumes independent, normal rows{weighting} {outcome}")
    if held_out_score is not None:
        metric = _METRIC_NAMES[fitted._metric]
        evidence.append(f"on held-out rows the {metric} is {format_value(held_out_score)}")
    if not evidence and len(fit.roles) > 1:
        evidence.append("this describes the fitted rows, and new rows usually do less well")
    condition = "with the covariates taken out, " if COVARIATES in fit.schema.role_slices else ""
    sentences = (
        f"In {fit.n_rows:,} rows, {condition}{fitted._describe_result(interval)}",
        fitted._describe_columns(),
        ", and ".join(evidence),
    )
    return [f"{text[0].upper()}{text[1:]}." for text in sentences if text]


def _describe_significance(p_values: Array) -> str:
    count = int(np.cumprod(p_values <= _SIGNIFICANCE_LEVEL).sum())
    if not count:
        return f"cannot tell this from chance (p = {p_values[0]:.2g})"
    largest = p_values[:count].max()
    bound = "< 0.001" if largest < 0.001 else f"{'=' if count == 1 else '≤'} {largest:.2g}"
    components = "the first component" if count == 1 else f"the first {count} components"
    return f"finds {components} beyond chance (p {bound})"


def _render_page(summary: Summary, findings: Sequence[str], plots: Sequence[_Plot]) -> bytes:
    heading = html.escape(summary.heading)
    paragraph = html.escape(escape_control_characters(" ".join(findings)))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{heading}</title><style>{_STYLE}</style><h1>{heading}</h1>"
        f'<p class="findings">{paragraph}</p>{render_facts(summary.facts)}'
        f'<div class="plots">{"".join(map(_render_image, plots))}</div>'
        f'<h2>Tables</h2><div class="tables">{render_tables(summary._tables)}</div></html>'
    ).encode()


def _choose_plots(fitted: Model) -> Iterator[_Plot]:
    """Yield the plots of `fitted` that need no rows."""
    if not fitted._has_components:
        yield partial(plot_results.coefficients, fitted)
        return
    overview = plot_results.correlations if fitted._metric == "correlation" else plot_results.scree
    yield partial(overview, fitted)
    fit = fitted._fit
    if fit.schema.maps:
        return
    map_roles = [role for role in fit.roles if _is_map(fit.schema, role)]
    for component, role in itertools.product((1, 2)[: fit.component_count], map_roles):
        yield partial(plot_results.patterns, fitted, component, view=role)
    if map_roles != fit.roles:
        yield partial(plot_results.loadings, fitted)
    if fitted._is_sparse:
        yield partial(plot_results.weights, fitted)


def _is_map(schema: FeatureSchema, role: str) -> bool:
    grid = next((variable.grid for variable in schema.get_variables(role) if variable.grid), None)
    return grid is not None and sum(length > 1 for length in grid.shape) == 2


def _render_image(draw: _Plot) -> str:
    figure_class = import_extra("matplotlib.figure", "plot").Figure
    figure = figure_class(figsize=(6.4, 4.4), layout="constrained")
    png = io.BytesIO()
    title = draw(ax=figure.add_subplot()).get_title()
    figure.savefig(png, format="png", dpi=130, metadata={"Software": None})
    data = base64.b64encode(png.getvalue()).decode()
    return f'<img alt="{html.escape(title)}" src="data:image/png;base64,{data}">'
