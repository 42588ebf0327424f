"""Build and format summaries. Printing one does not import pandas."""

from __future__ import annotations

import functools
import html
import itertools
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, SupportsIndex, TypeAlias

import numpy as np

from streamcca.exceptions import escape_control_characters, format_names
from streamcca.linalg.problem import Problem
from streamcca.models.state import Fit
from streamcca.moments.missing import compute_missing_shares
from streamcca.moments.moments import LowRankMoments
from streamcca.schema.features import COVARIATES, FeatureSchema
from streamcca.types import Array

if TYPE_CHECKING:
    import pandas as pd

#: A range numbers the components. Tuples are labels of several levels.
Labels: TypeAlias = Sequence[object]

_MAX_ROW_COUNT = 40
_MAX_COLUMN_COUNT = 10


class Table(NamedTuple):
    rows: Labels
    columns: Labels
    values: Array

    @classmethod
    def from_columns(cls, rows: Labels, columns: Mapping[str, Array]) -> Table:
        return cls(rows, list(columns), np.column_stack(list(columns.values())))

    def transpose(self) -> Table:
        return Table(self.columns, self.rows, self.values.T)

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self.values, _build_index(self.rows), _build_index(self.columns))

    def to_text(self) -> str:
        cells, label_count = self._format_cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        sides = "<" * label_count + ">" * (len(widths) - label_count)
        lines = (zip(row, sides, widths, strict=True) for row in cells)
        return "\n".join("  ".join(f"{c:{side}{w}}" for c, side, w in line) for line in lines)

    def to_html(self) -> str:
        (head, *body), label_count = self._format_cells()

        def render_row(cells: Sequence[str], heading_count: int) -> str:
            tags = ["th"] * heading_count + ["td"] * len(cells)
            tagged = (f"<{t}>{html.escape(c)}</{t}>" for c, t in zip(cells, tags, strict=False))
            return f"<tr>{''.join(tagged)}</tr>"

        rows = "".join(render_row(cells, label_count) for cells in body)
        return f"<table><thead>{render_row(head, len(head))}</thead><tbody>{rows}</tbody></table>"

    def _format_cells(self) -> tuple[list[list[str]], int]:
        """Return the cells' text, of only the corners of a large table, and the label count."""
        rows = _select_ends(len(self.rows), _MAX_ROW_COUNT)
        columns = _select_ends(len(self.columns), _MAX_COLUMN_COUNT)
        label_count = len(_format_levels(self.rows[0])) if self.rows else 1
        is_by_component = isinstance(self.rows, range) or isinstance(self.columns, range)
        head = [*[""] * (label_count - 1), "component" if is_by_component else ""]
        cells = [
            head
            + ["..." if c is None else escape_control_characters(self.columns[c]) for c in columns]
        ]
        for r in rows:
            labels = ["..."] * label_count if r is None else _format_levels(self.rows[r])
            values = ("..." if None in (r, c) else format_value(self.values[r, c]) for c in columns)
            cells.append([*labels, *values])
        return cells, label_count


class Tables(NamedTuple):
    by_name: dict[str, Table]
    remarks: list[str]


def _format_levels(label: object) -> list[str]:
    return list(map(escape_control_characters, label if isinstance(label, tuple) else [label]))


def _select_ends(n: int, max_count: int) -> list[int | None]:
    return (
        [*range(n)]
        if n <= max_count
        else [*range(max_count // 2), None, *range(n - max_count // 2, n)]
    )


def format_value(value: object) -> str:
    """Format `value` with four significant digits, or with all those of a whole number."""
    if isinstance(value, tuple):
        return f"({', '.join(map(format_value, value))})"
    if not isinstance(value, float):
        return escape_control_characters(value)
    if value != value:
        return "–"
    if value.is_integer() and abs(value) < 1e12:
        return str(int(value))
    text = f"{value:#.4g}"
    rounded = float(text)
    return f"{rounded:.0f}" if 1000 <= abs(rounded) < 1e7 else text


def _build_index(labels: Labels) -> pd.Index:
    import pandas as pd

    return pd.Index(labels, name="component" if isinstance(labels, range) else None)


class Summary(str):
    """The text of a summary, which a notebook shows as HTML.

    Attributes
    ----------
    heading : str
        The model and its number of rows.
    facts : list of str
        What was read and left out, and remarks on the results.
    tables : dict of DataFrame
        The tables by name, whole and at full precision. `summary[name]` gives one too.

    Examples
    --------
    >>> summary = sc.CCA().fit(X, Y).summary()
    >>> summary.heading
    'CCA() on 333 rows'
    >>> summary["overall_tests"].index.tolist()
    ['Wilks', 'Pillai', 'Hotelling-Lawley', 'Roy']
    """

    heading: str
    facts: list[str]
    _tables: Mapping[str, Table]

    def __new__(cls, heading: str, facts: Sequence[str], tables: Mapping[str, Table]) -> Summary:
        heading, facts = (
            escape_control_characters(heading),
            list(map(escape_control_characters, facts)),
        )
        lines = [
            textwrap.fill(fact, 100, subsequent_indent="  ", break_on_hyphens=False)
            for fact in facts
        ]
        blocks = (f"{format_title(name)}\n{table.to_text()}" for name, table in tables.items())
        summary = super().__new__(cls, "\n\n".join(["\n".join([heading, *lines]), *blocks]))
        summary.heading, summary.facts, summary._tables = heading, facts, tables
        return summary

    @functools.cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {name: table.to_frame() for name, table in self._tables.items()}

    def __getnewargs__(self) -> tuple[object, ...]:  # type: ignore[override]
        return self.heading, self.facts, self._tables

    def __repr__(self) -> str:
        return str(self)

    def __getitem__(self, key: str | SupportsIndex | slice) -> pd.DataFrame | str:
        return self.tables[key] if isinstance(key, str) else super().__getitem__(key)

    def _repr_html_(self) -> str:
        # The classes keep a notebook from reading dollar signs in names as mathematics.
        body = render_facts(self.facts) + render_tables(self._tables)
        title = f"<h3>{html.escape(self.heading)}</h3>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{title}{body}</div>'


def render_facts(facts: Sequence[str]) -> str:
    return "<ul>" + "".join(f"<li>{html.escape(fact)}</li>" for fact in facts) + "</ul>"


def render_tables(tables: Mapping[str, Table]) -> str:
    return "".join(
        f"<section><h4>{html.escape(format_title(name))}</h4>{table.to_html()}</section>"
        for name, table in tables.items()
    )


def format_title(name: str) -> str:
    title = name.replace("_", " ")
    return title[0].upper() + title[1:]


def format_share(value: float) -> str:
    return f"{value:.0%}" if 0.095 <= value <= 0.99 else f"{value:.1%}"


def format_component_count(count: int, verb: str) -> str:
    return f"one component {verb}s" if count == 1 else f"{count} components {verb}"


def format_largest(names: Sequence[str], values: Array) -> str:
    """Join up to three `names` whose `values` are at least half the largest in magnitude."""
    sizes = np.abs(values)
    order = np.argsort(-sizes, kind="stable")[:3]
    *others, last = (names[index] for index in order if sizes[index] >= sizes.max() / 2)
    return f"{', '.join(others)} and {last}" if others else last


def describe_explained_y(shares: Array) -> str:
    subject = format_component_count(len(shares), "explain")
    return f"{subject} {format_share(shares.sum())} of the variance of y"


def describe_withheld_tests(reason: str) -> str:
    return f"Classical tests are withheld: {reason}."


def describe_test_weights(fit: Fit) -> list[str]:
    if not fit.is_weighted:
        return []
    return [
        f"Classical tests take the weights as frequencies: the {fit.n_rows:,} rows count as "
        f"{fit.weight:,.0f} independent rows. Sampling weights make their p-values too small."
    ]


def build_summary(
    fit: Fit,
    call: str,
    results: Tables,
    options: Collection[str],
    get_problem: Callable[[], Problem],
) -> Summary:
    """Describe what `fit` read and how it was solved, above the tables of its `results`.

    `call` is the model's constructor call, and `options` are the names of its options.
    """
    tables, remarks = results
    facts = [*_describe_views(fit.schema), *_describe_rows(fit)]
    if fit.stats and (shares := compute_missing_shares(fit.stats.moments)).any():
        is_pairwise = fit.stats.scan_options.missing == "pairwise"
        rule = "covariances are pairwise" if is_pairwise else "they are filled with the means"
        facts.append(f"{shares.mean():.2%} of the values are missing, and {rule}.")
        tables["missing_values"] = Table.from_columns(fit.schema.columns, {"share": shares})
    facts += [
        *_describe_solver(fit, "solver" in options),
        *_describe_columns(fit, get_problem),
        *remarks,
    ]
    selections = {}
    for view, role in enumerate(fit.roles if "n_nonzero" in options else ()):
        is_used = fit.get_weights(view) != 0
        if not is_used.all():
            table = selections[f"{role}_selected"] = _build_selection_table(fit, view)
            facts.append(
                f"Used in {role}: {len(table.rows):,} of {len(is_used):,} columns; by "
                f"component, {format_names(is_used.sum(axis=0))}"
            )
    return Summary(f"{call} on {fit.n_rows:,} rows", facts, selections | tables)


def _build_selection_table(fit: Fit, view: int) -> Table:
    """Tabulate the columns with a nonzero weight, by their first component and then by size."""
    weights, names = fit.get_weights(view), fit.schema.list_features(fit.roles[view])
    used = np.flatnonzero(weights.any(axis=1))
    first = (weights[used] != 0).argmax(axis=1)
    used = used[np.lexsort([-np.abs(weights[used, first]), first])]
    return Table([names[row] for row in used], fit.get_labels("component"), weights[used])


def _describe_views(schema: FeatureSchema) -> Iterator[str]:
    for role in schema.role_slices:
        names = schema.list_input_features(role)
        count = f" ({len(names):,} columns)" if len(names) > 8 else ""
        yield f"{format_title(role)}: {format_names(names)}{count}"
        if steps := schema.describe_transforms(role):
            yield f"Steps of {role}: {steps}"
    for role in schema.role_slices:
        if schema.has_covariates_by_view and role != COVARIATES:
            own = itertools.compress(schema.list_features(COVARIATES), schema.mask_covariates(role))
            yield f"Covariates of {role}: {format_names(own) or 'none'}"


def _describe_rows(fit: Fit) -> Iterator[str]:
    if fit.weight != fit.n_rows:
        yield f"Sum of weights: {fit.weight:,.8g}"
    if fit.n_dropped:
        counts = fit.stats.drops.by_column if fit.stats else {}
        causes = (
            f"; missing in {format_names(f'{name} ({count:,})' for name, count in counts.items())}"
        )
        yield f"Dropped for missing values: {fit.n_dropped:,} rows{causes if counts else ''}"
    if fit.schema.left_out:
        names = format_names(fit.schema.left_out, 20)
        yield f"Left out, as they were not selected by name: {names}"


def _describe_solver(fit: Fit, has_choice: bool) -> Iterator[str]:
    consequence = "so it cannot partial_fit or be updated."
    if fit.stats:
        if has_choice:
            yield "Fitted by the covariance solver."
        if fit.stats.used_single:
            yield "Products were taken in float32 where a test showed that to be safe."
    elif fit.is_stripped:
        yield f"Saved without statistics, {consequence}"
    elif fit.solver == "covariance":
        yield f"Missing values were predicted from the covariates, {consequence}"
    else:
        name = "iterative" if fit.solver == "iterative" else "Gram"
        passes = f" in {fit.n_passes} passes" if fit.n_passes > 1 else ""
        reason = "A wide solver keeps no statistics"
        yield f"Fitted by the {name} solver{passes}. {reason}, {consequence}"


def _describe_columns(fit: Fit, get_problem: Callable[[], Problem]) -> Iterator[str]:
    schema, problem = fit.schema, None
    # The rank of a factor's columns would take the whole matrix, which the factor avoids.
    if fit.stats and isinstance(fit.stats.moments, LowRankMoments):
        yield "There are more columns than rows, so the columns are collinear."
    elif fit.stats and not schema.maps:
        problem = get_problem()
    for view, role in enumerate(fit.roles):
        if kernel := schema.maps.get(role):
            count = len(kernel.landmarks)
            yield f"{format_title(role)} kernel: {count:,} landmarks, gamma {kernel.gamma:.4g}"
            continue
        names = schema.list_features(role)
        if constant := format_names(itertools.compress(names, fit.units[role].deviations == 0), 20):
            condition = " given the covariates" if COVARIATES in schema.role_slices else ""
            yield f"Constant in {role}{condition}, and so unused: {constant}"
        if problem and (whitening := problem.get_whitening(view)).collinear.any():
            collinear = format_names(itertools.compress(names, whitening.collinear), 20)
            yield f"Collinear in {role}, which has rank {whitening.rank:,}: {collinear}"
