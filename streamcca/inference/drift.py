"""Compare two sets of statistics, or the subspaces of two models."""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from streamcca.exceptions import (
    InputError,
    build_unknown_column_error,
    check_choice,
    check_count,
    format_names,
)
from streamcca.linalg.decomposition import compute_leading_eigh
from streamcca.linalg.problem import divide_or_zero
from streamcca.models.model import Model
from streamcca.models.state import Fit
from streamcca.models.summary import Summary, Table, format_value
from streamcca.moments.stats import Stats, check_enough_rows
from streamcca.schema.features import COVARIATES, FeatureSchema, check_same_grid, check_same_units
from streamcca.types import Array, Selector

if TYPE_CHECKING:
    import pandas as pd

_MAX_AXIS_COUNT = 10
_EXPLAINED_SHARE = 0.8


def principal_angles(a: Model | ArrayLike, b: Model | ArrayLike, *, view: str = "x") -> Array:
    """The angles between the subspaces of two fits.

    Parameters
    ----------
    a, b : fitted estimator or array of shape (p, k)
        A model's subspace is that of its weights, in its scaled units. Two models are matched by
        column name.
    view : str, default "x"
        Whose weights to compare.

    Returns
    -------
    ndarray of shape (k,)
        In radians, ascending: 0 is a shared direction, and π/2 an orthogonal one.

    Examples
    --------
    >>> sc.principal_angles(sc.PCA(1).fit(X[::2]), sc.PCA(1).fit(X[1::2])).round(2)
    array([0.16])
    """
    (first, first_names) = _get_basis(a, view)
    (second, second_names) = _get_basis(b, view)
    if first_names and second_names:
        if different := set(first_names) ^ set(second_names):
            raise InputError(
                f"The two fits have other columns: only one has {format_names(sorted(different))}."
            )
        second = second[_find_indices(first_names, second_names)]
    if len(first) != len(second):
        raise InputError(
            f"The bases have {len(first)} and {len(second)} rows. Give each a row per column."
        )
    return _compute_subspace_angles(first, second)


def _compute_subspace_angles(first: Array, second: Array) -> Array:
    import scipy.linalg

    if not (first.any() and second.any()):
        return np.zeros(0)
    return scipy.linalg.subspace_angles(first, second)[::-1]


def _get_basis(subspace: Model | ArrayLike, view: str) -> tuple[Array, list[str]]:
    if not isinstance(subspace, Model):
        matrix = np.asarray(subspace, dtype=float)
        return matrix.reshape(len(matrix), -1), []
    fit = subspace._get_fitted()._fit
    view = fit.roles[0] if view == "x" else view
    check_choice("view", view, fit.roles)
    if fit.schema.maps:
        raise InputError(
            "Kernel models have no common basis. Compare their scores on the same rows."
        )
    return fit.get_weights(fit.roles.index(view)), fit.schema.list_features(view)


@dataclass(frozen=True, repr=False)
class Drift:
    """The result of `drift`. It prints as its summary, and `plot.drift` draws it.

    Attributes
    ----------
    columns_ : DataFrame of shape (n_features, 2)
        By column: `mean_shift`, in earlier standard deviations, and `scale_ratio`, the later
        standard deviation over the earlier. They are infinite where a constant column has changed.
    pairs_ : DataFrame of shape (n_pairs, 5)
        The pairs of columns (`first`, `second`) whose correlation changed most, with its value
        `before` and `after`, and its `change`.
    angles_ : ndarray of shape (k,)
        Between the two sides' components, in radians, ascending.
    largest_ : float
        The largest mean shift, logarithm of a scale ratio or change of a correlation, in size.

    Examples
    --------
    >>> result = sc.drift(sc.scan(X), sc.scan(X * [1, 2]))
    >>> result.columns_["scale_ratio"].round(2).to_dict()
    {'bill_length_mm': 1.0, 'bill_depth_mm': 2.0}
    """

    _columns: Table
    _pairs: Table
    angles_: Array
    _n_rows: tuple[int, int]
    _remarks: Sequence[str]

    @functools.cached_property
    def columns_(self) -> pd.DataFrame:
        return self._columns.to_frame().rename_axis("column")

    @functools.cached_property
    def pairs_(self) -> pd.DataFrame:
        import pandas as pd

        names = pd.DataFrame(list(self._pairs.rows), columns=["first", "second"])
        return names.join(pd.DataFrame(self._pairs.values, columns=self._pairs.columns))

    @property
    def largest_(self) -> float:
        changes = np.abs(self._pairs.values[:, 2])
        return float(changes.max(initial=self._compute_magnitudes().max()))

    def _compute_magnitudes(self) -> Array:
        """Return the (p, 2) absolute mean shifts and log scale ratios."""
        shifts, ratios = self._columns.values.T
        with np.errstate(divide="ignore"):
            sizes = np.abs(np.column_stack([shifts, np.log(ratios)]))
        return np.where(np.isnan(sizes), 0, sizes)

    def _rank_columns(self) -> Table:
        order = np.argsort(-self._compute_magnitudes().max(axis=1), kind="stable")
        names, columns, values = self._columns
        return Table([names[row] for row in order], columns, values[order])

    def summary(self) -> Summary:
        """The largest changes in words, and the tables, with the columns that moved most first.

        Returns
        -------
        Summary

        Examples
        --------
        >>> sc.drift(sc.scan(X), sc.scan(X * [1, 2])).summary().facts[1]
        'Largest change of scale: bill_depth_mm, to 2.000 times its earlier standard deviation'
        """
        tables = {"columns": self._rank_columns()}
        if self._pairs.rows:
            tables["correlations_that_changed_most"] = self._pairs
        if k := len(self.angles_):
            angles = {"radians": self.angles_, "degrees": np.degrees(self.angles_)}
            tables["angles_between_the_components"] = Table.from_columns([*range(1, k + 1)], angles)
        heading = "Drift from {:,} rows to {:,} rows".format(*self._n_rows)
        return Summary(heading, [*self._describe_largest_changes(), *self._remarks], tables)

    def _describe_largest_changes(self) -> Iterator[str]:
        (names, _, values) = self._columns
        (moved, scaled) = self._compute_magnitudes().argmax(axis=0)
        if not np.isnan(shift := values[moved, 0]):
            yield f"Largest shift of a mean: {names[moved]}, by {shift:+.4g} standard deviations"
        yield (
            f"Largest change of scale: {names[scaled]}, to {values[scaled, 1]:#.4g} times its "
            "earlier standard deviation"
        )
        for pair, (before, after, _) in zip(self._pairs.rows[:1], self._pairs.values, strict=False):
            yield (
                f"Largest change of a correlation: {' with '.join(pair)}, "  # type: ignore[arg-type]
                f"from {format_value(before)} to {format_value(after)}"
            )

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def drift(
    before: Stats | Model,
    after: Stats | Model,
    *,
    columns: Selector | None = None,
    n_components: int | None = None,
    n_pairs: int = 10,
) -> Drift:
    """Compare the means, scales, correlations and components of two sets of rows.

    No row is read. Columns are matched by name.

    Parameters
    ----------
    before, after : Stats or fitted estimator
        A model stands for the rows that it was fitted on. Statistics that are compared with a
        model may have further columns.
    columns : str or list of str, optional
        Names or globs of the columns to compare; by default all.
    n_components : int, optional
        How many components the angles are between. Those of models are their weights on X, all by
        default. Those of two Stats are the principal axes of their correlations: by default as
        many as explain 80% of the earlier variance, and at most 10.
    n_pairs : int, default 10
        How many pairs of columns to list.

    Returns
    -------
    Drift

    Examples
    --------
    >>> stats = sc.scan(penguins, by="species")
    >>> sc.drift(stats.group("Adelie"), stats.group("Gentoo")).columns_.round(2)
                       mean_shift  scale_ratio
    column...
    bill_length_mm           3.28         1.17
    ...
    """
    check_count("n_pairs", n_pairs)
    if n_components is not None:
        check_count("n_components", n_components)
    sides = _Side(before, "before"), _Side(after, "after")
    names, remarks = _select_shared_names(*sides, columns), []
    # A model without statistics knows only the spread that its covariates leave.
    is_partial = any(not side.stats and COVARIATES in side.schema.role_slices for side in sides)
    if is_partial:
        remarks.append("Standard deviations are those left by the covariates.")
    first, second = (side.summarize_columns(names, is_partial) for side in sides)
    mean_difference = (second.shift - first.shift) + (second.remainder - first.remainder)
    if not all(side.stats.mean_known for side in sides if side.stats):
        mean_difference[:] = np.nan
        remarks.append("The means are not compared, since one side was made without them.")
    with np.errstate(divide="ignore", invalid="ignore"):
        shifts = np.where(mean_difference == 0, 0, mean_difference / first.deviations)
        is_same = first.deviations == second.deviations
        ratios = np.where(is_same, 1, second.deviations / first.deviations)
    for word, (side, other) in (("New", sides[::-1]), ("Vanished", sides)):
        only = set(side.schema.columns) - set(other.schema.columns)
        if levels := [name for name in names if name in only]:
            remarks.append(f"{word} levels: {format_names(levels)}")
    correlations = [first.correlations, second.correlations]
    if not all(side.stats for side in sides):
        remarks.append("Correlations are not compared, since a model keeps no statistics.")
        correlations = []
    try:
        angles = _compute_component_angles(sides, names, correlations, n_components)
    except InputError as error:
        angles = np.zeros(0)
        remarks.append(f"Components are not compared: {error}")
    return Drift(
        Table.from_columns(names, {"mean_shift": shifts, "scale_ratio": ratios}),
        _find_changed_pairs(names, correlations, [first.deviations, second.deviations], n_pairs),
        angles,
        (sides[0].n_rows, sides[1].n_rows),
        remarks,
    )


class _ColumnSummary(NamedTuple):
    shift: Array
    remainder: Array
    deviations: Array
    correlations: Array  # 0 for a constant column; empty without statistics


class _Side:
    """The argument `name` of `drift`: statistics, or a model that may have none."""

    def __init__(self, value: object, name: str) -> None:
        self.fitted = value._get_fitted() if isinstance(value, Model) else None
        source = self.fitted._fit if self.fitted else value
        if not isinstance(source, Stats | Fit):
            raise InputError(
                f"{name} must be Stats or a fitted model, but is {type(value).__name__}. "
                "Pass scan(data), or load(path) for a saved file."
            )
        if isinstance(source, Stats):
            check_enough_rows(source.moments, source.n_dropped)
        if source.schema.maps:
            raise InputError("A kernel model does not describe its columns. Compare two scans.")
        self.stats = source.stats if isinstance(source, Fit) else source
        self.schema, self.n_rows = source.schema, source.n_rows

    def summarize_columns(self, names: Sequence[str], is_partial: bool) -> _ColumnSummary:
        """Summarize the columns `names`. A level that never occurred is a column of zeros."""
        indices = _find_indices(names, self.schema.columns)
        correlations = np.zeros((0, 0))
        if self.stats:
            moments = self.stats.moments.take_columns(indices)
            cov = moments.cov
            deviations = np.sqrt(np.maximum(cov.diagonal(), 0))
            correlations = divide_or_zero(
                divide_or_zero(cov, deviations), deviations[:, None]
            ).clip(-1, 1)
            if not is_partial:
                return _ColumnSummary(moments.shift, moments.remainder, deviations, correlations)
        if not self.fitted:
            raise InputError(
                "A model with covariates and no statistics can be compared only with another "
                "model. Fit the same model to these statistics first."
            )
        units = (self.fitted._fit.units[role] for role in self.schema.role_slices)
        values = np.hstack([[u.shift, u.remainder, u.deviations] for u in units])
        shift, remainder, deviations = np.where(indices < 0, 0, values[:, indices])
        return _ColumnSummary(shift, remainder, deviations, correlations)


def _find_indices(names: Sequence[str], columns: Sequence[str]) -> Array:
    indices = {name: index for index, name in enumerate(columns)}
    return np.array([indices.get(name, -1) for name in names], int)


def _map_features_to_columns(schema: FeatureSchema) -> dict[str, str]:
    """Map each feature to what the other side must have: itself, or a level's column."""
    return {
        name: name if v.levels is None else v.name for v in schema.variables for name in v.features
    }


def _select_shared_names(before: _Side, after: _Side, columns: Selector | None) -> list[str]:
    sides = before, after
    owners = [_map_features_to_columns(side.schema) for side in sides]
    known = owners[0] | owners[1]
    names = list(known)
    if columns is not None:
        names = []
        for pattern in [columns] if isinstance(columns, str) else columns:
            matches = [
                name for name in known if pattern in (name, known[name], name.rpartition(".")[0])
            ]
            matches = matches or fnmatch.filter(known, pattern)
            if not matches:
                raise build_unknown_column_error(pattern, known, "What is compared")
            names += matches
        names = list(dict.fromkeys(names))
    elif bool(before.fitted) != bool(after.fitted):  # the statistics may have further columns
        used = set(owners[0 if before.fitted else 1].values())
        names = [name for name in names if known[name] in used]
    for word, own in zip(("before", "after"), owners, strict=True):
        if absent := {known[name] for name in names} - set(own.values()):
            raise InputError(
                f"The rows {word} have no column {format_names(sorted(absent))}. Name the columns "
                "that both sides have, with columns= (--columns)."
            )
    if not names:
        raise InputError("columns is empty. Name at least one column, or leave it out.")
    chosen, later = set(names), {v.name: v for v in after.schema.variables}
    for variable in before.schema.variables:
        if variable.name in later and not chosen.isdisjoint(variable.features):
            other = later[variable.name]
            check_same_grid(variable, other.grid)
            check_same_units(
                variable.name, variable.units, other.units, "the rows before", "the rows after"
            )
            if before.schema.get_transforms(variable) != after.schema.get_transforms(other):
                raise InputError(
                    f"{variable.name!r} has been through other steps before. Give both the same."
                )
    return names


def _find_changed_pairs(
    names: Sequence[str], correlations: Sequence[Array], deviations: Sequence[Array], max_count: int
) -> Table:
    headers = ["before", "after", "change"]
    if not correlations:
        return Table([], headers, np.zeros((0, 3)))
    before, after = correlations
    varies = (deviations[0] > 0) & (deviations[1] > 0)
    sizes = np.abs(after - before)
    is_pair = np.triu(np.outer(varies, varies), 1) & np.isfinite(sizes)
    sizes[~is_pair] = -1
    count, flat = min(max_count, int(is_pair.sum())), sizes.ravel()
    largest = np.argpartition(flat, -count)[len(flat) - count :]
    indices = np.unravel_index(largest[np.lexsort([largest, -flat[largest]])], sizes.shape)
    values = np.column_stack([before[indices], after[indices], after[indices] - before[indices]])
    return Table([(names[a], names[b]) for a, b in zip(*indices, strict=True)], headers, values)


def _compute_component_angles(
    sides: Sequence[_Side], names: Sequence[str], correlations: Sequence[Array], k: int | None
) -> Array:
    model = sides[0].fitted or sides[1].fitted
    if not model:
        before, after = map(np.nan_to_num, correlations)
        return _compute_principal_axes_angles(before, after, k)
    bases = []
    for side in sides:
        fitted = side.fitted
        if not fitted:
            assert side.stats
            selectors = model._get_selectors(model._fit.schema)
            fitted = model._solve_signed(model._select_stats(side.stats, *selectors))
        indices = _find_indices(names, fitted._fit.schema.list_features(fitted._fit.roles[0]))
        bases.append(fitted._fit.get_weights(0)[indices, :k] * (indices >= 0)[:, None])
    return _compute_subspace_angles(*bases)


def _compute_principal_axes_angles(before: Array, after: Array, k: int | None) -> Array:
    """Return the angles between the `k` leading axes of two correlation matrices."""
    # By default, leave one axis out: all of them would span the same space, whatever had changed.
    count = min(k or _MAX_AXIS_COUNT, len(before) - (k is None))
    if not count:
        return np.zeros(0)
    values, axes = compute_leading_eigh(before, count)
    if k is None:
        needed = 1 + int(values.cumsum().searchsorted(_EXPLAINED_SHARE * np.trace(before)))
        count = min(count, needed)
    return _compute_subspace_angles(axes[:, :count], compute_leading_eigh(after, count)[1])
