"""Plot a model's results, which needs no rows."""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from streamcca.exceptions import (
    InputError,
    check_choice,
    escape_control_characters,
    format_names,
    import_extra,
)
from streamcca.models.model import Model
from streamcca.models.predictor import get_predictor
from streamcca.models.state import Fit
from streamcca.models.transformer import Transformer, get_transformer
from streamcca.schema.features import FeatureSchema
from streamcca.types import Array

Axes: TypeAlias = Any  # of matplotlib, which is an extra
Field: TypeAlias = Any  # a DataArray of xarray, which is an extra

_NUMBERED = re.compile(r"(\D*)([0-9]+(?:[.,][0-9]+)?)(.*)", re.DOTALL)
_MIN_SPECTRUM_POINTS = 10
_MAX_BAR_COUNT = 24
_MAX_LABEL_LENGTH = 40


def prepare_axes(ax: Axes, title: str, xlabel: str, ylabel: str) -> Axes:
    if ax is None:
        ax = import_extra("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
    ax.set(title=title, xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def escape_label(text: object) -> str:
    """Shorten a user's `text`, and keep matplotlib from reading it as mathematics or as hidden."""
    label = escape_control_characters(text)
    if len(label) > _MAX_LABEL_LENGTH:
        label = f"{label[: _MAX_LABEL_LENGTH - 1]}…"
    return ("\u200b" if label.startswith("_") else "") + label.replace("$", r"\$")


def check_component(model: Model, component: int = 1) -> Transformer:
    """Return the snapshot of `model`, which must have the 1-based `component`."""
    fitted = get_transformer(model)
    if not 1 <= component <= fitted.n_components_:
        raise InputError(f"component counts from 1 to {fitted.n_components_}; got {component}.")
    return fitted


class Spectrum(NamedTuple):
    positions: Array
    label: str


def _detect_spectrum(
    schema: FeatureSchema, role: str, curves: bool | None = None
) -> Spectrum | None:
    """Return the columns' positions, if they are named like nm1100 or have such a coordinate.

    Names that only count, as x0, x1, ... do, are a spectrum only if `curves` is True.
    """
    spectrum = None if curves is False else _parse_spectrum(schema, role)
    if spectrum or not curves:
        return spectrum
    return Spectrum(np.arange(len(schema.list_features(role))), "Column")


def _parse_spectrum(schema: FeatureSchema, role: str) -> Spectrum | None:
    first, *others = schema.get_variables(role)
    if (grid := first.grid) and not others:
        if len(grid.dims) > 1 or grid.unlabeled or grid.coords[0].dtype.kind not in "iuf":
            return None
        positions, label = grid.coords[0][np.array(first.positions)].astype(float), grid.dims[0]
    else:
        matches = [_NUMBERED.fullmatch(name) for name in schema.list_features(role)]
        parts = [match.groups() for match in matches if match]
        if len(parts) < len(matches) or len({(before, after) for before, _, after in parts}) != 1:
            return None
        positions = np.array([float(number.replace(",", ".")) for _, number, _ in parts])
        unit = f"{parts[0][0]} {parts[0][2]}".strip(" _.")
        label = f"Wavelength ({unit})" if len(unit) > 1 else "Wavelength"
    steps = np.diff(positions)
    is_ordered = len(positions) >= _MIN_SPECTRUM_POINTS and ((steps > 0).all() or (steps < 0).all())
    is_counter = positions.min() <= 1 and (positions % 1 == 0).all()
    return Spectrum(positions, label) if is_ordered and not is_counter else None


def _draw_curves(ax: Axes, spectrum: Spectrum, series: Sequence[str], values: Array) -> Axes:
    """Draw a line for each column of `values`, broken where a band has been left out."""
    steps = np.abs(np.diff(spectrum.positions))
    breaks = 1 + np.flatnonzero(steps > 5 * np.median(steps)) if len(steps) else np.zeros(0, int)
    positions = np.insert(spectrum.positions.astype(float), breaks, np.nan)
    for label, curve in zip(series, values.T, strict=True):
        ax.plot(
            positions, np.insert(curve, breaks, np.nan), linewidth=1.2, label=escape_label(label)
        )
    ax.axhline(0, color="black", linewidth=0.8)
    ax.set_xlabel(escape_label(spectrum.label))
    ax.legend(frameon=False, fontsize="small")
    return ax


def _draw_component_bars(ax: Axes, series: Mapping[str, Array]) -> Axes:
    width = 0.8 / len(series)
    for index, (label, values) in enumerate(series.items()):
        positions = np.arange(1, len(values) + 1) + (index - (len(series) - 1) / 2) * width
        ax.bar(positions, values, width, label=label)
    ax.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    if len(series) > 1:
        ax.legend(frameon=False)
    return ax


def correlations(model: Model, *, ax: Axes = None) -> Axes:
    """A bar for the correlation of each pair of scores.

    Parameters
    ----------
    model : estimator
        A fitted model with components.
    ax : matplotlib Axes, optional
        Where to draw; by default, a new figure.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> len(sc.plot.correlations(sc.CCA().fit(X, Y)).patches)
    2
    """
    fitted = check_component(model)
    fit = fitted._fit
    if len(fit.roles) < 2:
        raise InputError(f"{fitted._name} has one view and so no correlations. Use plot.scree.")
    values = fit.compute_correlations()
    ax = prepare_axes(ax, "Correlations of the paired scores", "Component", "Correlation")
    ax.set_ylim(min(0, values.min()), 1)
    return _draw_component_bars(ax, {"correlation": values})


def scree(model: Model, *, ax: Axes = None) -> Axes:
    """A bar for the share of each view's variance that each component explains.

    Principal components have North's sampling errors as whiskers. Where those of two overlap,
    the two are not told apart.

    Parameters
    ----------
    model : estimator
        A fitted model with components.
    ax : matplotlib Axes, optional
        Where to draw; by default, a new figure.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> sc.plot.scree(sc.PCA().fit(penguins)).get_title()
    'Variance explained'
    """
    fitted = check_component(model)
    series = fitted._compute_variance_shares()
    ax = prepare_axes(ax, "Variance explained", "Component", "Share of variance")
    _draw_component_bars(ax, series)
    errors = getattr(fitted, "explained_variance_se_", np.nan)
    if np.isfinite(errors).all():
        errors = errors / (fitted._fit.compute_total_variance(0) or 1)
        numbers, label = fitted._fit.get_labels("component"), "North's sampling error"
        ax.errorbar(numbers, series["share"], errors, label=label, fmt="none", color="black")
        ax.legend(frameon=False)
    return ax


def _draw_column_bars(ax: Axes, names: Sequence[str], series: Sequence[str], values: Array) -> Axes:
    """Draw horizontal bars; of many `names`, only those with the largest `values`."""
    rows = np.sort(np.argsort(-np.abs(values).max(axis=1), kind="stable")[:_MAX_BAR_COUNT])
    if len(rows) < len(names):
        ax.set_title(f"{ax.get_title()}: the {len(rows)} largest of {len(names):,}")
    height = 0.8 / len(series)
    for index, label in enumerate(series):
        ax.barh(
            np.arange(len(rows)) + (index + 0.5) * height - 0.4,
            values[rows, index],
            height,
            label=escape_label(label),
        )
    ax.set_yticks(range(len(rows)), [escape_label(names[row]) for row in rows], fontsize="small")
    ax.invert_yaxis()
    ax.axvline(0, color="black", linewidth=0.8)
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
    return ax


def _select_components(
    model: Model, components: Sequence[int] | None
) -> tuple[Transformer, Array, list[str]]:
    """Return the snapshot of `model`, and the indices and labels of `components`."""
    fitted = get_transformer(model)
    numbers = list(components or (1, 2)[: fitted.n_components_])
    for number in numbers:
        check_component(model, number)
    if fitted._fit.schema.maps:
        raise InputError("A kernel model has no loadings on the columns. Plot its scores.")
    return fitted, np.array(numbers) - 1, [f"Component {number}" for number in numbers]


def _label_columns(fit: Fit) -> list[str]:
    template = "{} ({})" if len(fit.roles) > 1 else "{}"
    return [
        template.format(name, role) for role in fit.roles for name in fit.schema.list_features(role)
    ]


def loadings(
    model: Model,
    components: Sequence[int] | None = None,
    *,
    curves: bool | None = None,
    ax: Axes = None,
) -> Axes:
    """The correlation of each column with some components' scores; of many, the 24 largest.

    A spectrum gets curves over its wavelengths instead: X's `x_loadings_`, or else its weights.

    Parameters
    ----------
    model : estimator
        A fitted model with components.
    components : list of int, optional
        Counting from 1; by default 1 and 2.
    curves : bool, optional
        Whether X is a spectrum. By default it is if it has 10 or more columns that are named by
        their wavelengths, such as nm1100, or lie along one numeric coordinate.
    ax : matplotlib Axes, optional
        Where to draw; by default, a new figure.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> len(sc.plot.loadings(sc.PCA().fit(penguins), components=[1]).patches)
    4
    """
    fitted, indices, series = _select_components(model, components)
    fit = fitted._fit
    if spectrum := _detect_spectrum(fit.schema, fit.roles[0], curves):
        values = getattr(fitted, "x_loadings_", fit.get_weights(0))[:, indices]
        return _draw_curves(prepare_axes(ax, "Loadings", "", "Loading"), spectrum, series, values)
    views = range(len(fit.roles))
    own = [view if fit.has_scores(view) else 0 for view in views]
    values = np.concatenate([fit.compute_loadings(view, own[view]) for view in views])
    ax = prepare_axes(ax, "Loadings", "Correlation with the scores", "")
    ax.set(xlim=(-1, 1), xticks=[-1, -0.5, 0, 0.5, 1])
    return _draw_column_bars(ax, _label_columns(fit), series, values[:, indices])


def weights(model: Model, components: Sequence[int] | None = None, *, ax: Axes = None) -> Axes:
    """The weights of the columns that some components use, such as those of a sparse model.

    Parameters
    ----------
    model : estimator
        A fitted model with components.
    components : list of int, optional
        Counting from 1; by default 1 and 2.
    ax : matplotlib Axes, optional
        Where to draw; by default, a new figure.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> len(sc.plot.weights(sc.SparseCCA(1, n_nonzero=1).fit(X, Y)).patches)
    2
    """
    fitted, indices, series = _select_components(model, components)
    fit = fitted._fit
    values = np.concatenate([fit.get_weights(view) for view in range(len(fit.roles))])[:, indices]
    used, names = np.flatnonzero(values.any(axis=1)), _label_columns(fit)
    ax = prepare_axes(ax, "Weights", "Weight of the scaled column", "")
    return _draw_column_bars(ax, [names[row] for row in used], series, values[used])


def coefficients(model: Model, *, curves: bool | None = None, ax: Axes = None) -> Axes:
    """A regression's slopes for its first four responses, in standard deviations.

    Parameters
    ----------
    model : estimator
        A fitted model that predicts.
    curves : bool, optional
        As for `loadings`.
    ax : matplotlib Axes, optional
        Where to draw; by default, a new figure.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> sc.plot.coefficients(sc.Ridge().fit(X, Y)).get_title()
    'Standardised coefficients'
    """
    fitted = get_predictor(model)
    fit = fitted._fit
    x, y = fit.get_units(0).deviations, fit.get_units(1).deviations
    values = fitted.coef_.T * x[:, None] / np.where(y > 0, y, 1)
    names = fit.schema.list_features("y")[:4]
    unit = "Change in y per change in x, in standard deviations"
    if spectrum := _detect_spectrum(fit.schema, "x", curves):
        ax = prepare_axes(ax, "Standardised coefficients", "", "Slope, in standard deviations")
        return _draw_curves(ax, spectrum, names, values[:, :4])
    ax = prepare_axes(ax, "Standardised coefficients", unit, "")
    return _draw_column_bars(ax, fit.schema.list_features("x"), names, values[:, :4])


def patterns(
    model: Model,
    component: int = 1,
    *,
    view: str = "x",
    kind: str | None = None,
    variable: str | None = None,
    at: Mapping[str, Hashable] | None = None,
    ax: Axes = None,
) -> Axes:
    """A map of one component of a cube. Cells that were left out are gray.

    Parameters
    ----------
    model : estimator
        A model with components, fitted on a cube.
    component : int, default 1
        Counting from 1.
    view, kind : str, optional
        As for the model's `patterns`.
    variable : str, optional
        Which variable of the view; by default its first on a grid.
    at : dict, optional
        For a cube of three or more dimensions, where to cut it, such as `{"level": 500}`.
    ax : matplotlib Axes, optional
        Where to draw; by default, a new figure.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> import numpy as np, xarray as xr
    >>> values = np.random.default_rng(0).normal(size=(50, 4, 6))
    >>> cube = sc.read(xr.DataArray(values, dims=["time", "lat", "lon"]), sample_dims="time")
    >>> sc.plot.patterns(sc.PCA(2).fit(cube), component=2).get_ylabel()
    'lat'
    """
    fitted = check_component(model, component)
    fit = fitted._fit
    view = fit.roles[0] if view == "x" else view
    field, title = fitted.patterns(view, kind), f"Component {component}"
    if hasattr(field, "data_vars") or variable is not None:
        names = [each.name for each in fit.schema.get_variables(view) if each.grid]
        variable = variable or names[0]
        check_choice("variable", variable, names)
        field = field[variable] if hasattr(field, "data_vars") else field
        title += f" of {variable}"
    elif len(fit.roles) > 1:
        title += f" of {view}"
    field = _slice_field(field.isel(component=component - 1, drop=True), at or {})
    kind = kind or fitted._default_pattern
    label = "Weight" if kind == "weights" else f"{kind.capitalize()} correlation"
    return _draw_field(prepare_axes(ax, escape_label(title), "", ""), field, label)


def _slice_field(field: Field, at: Mapping[str, Hashable]) -> Field:
    try:
        field = field.sel(at)
    except (KeyError, ValueError):
        raise InputError(
            f"at={dict(at)} is not on the grid. Give values of {format_names(field.dims)}."
        ) from None
    field = field.squeeze() if field.size > 1 else field
    if not 0 < field.ndim < 3:
        dimensions = format_names(field.dims) or "none"
        raise InputError(
            f"A map needs one or two dimensions, and this has {dimensions}. Cut a cube with at=, "
            "as in at={'level': 500}."
        )
    return field


def _find_coordinate(field: Field, stem: str) -> Field:
    """Return the coordinate "lat" or "lon" under any of its usual names, or None."""
    names = {stem, f"nav_{stem}", {"lat": "latitude", "lon": "longitude"}[stem]}
    matches = (c for name, c in field.coords.items() if str(name).lower() in names and c.ndim)
    return next(matches, None)


def _convert_to_numbers(coordinate: Field) -> Field:
    is_number = coordinate.dtype.kind in "iufM"
    return coordinate if is_number else coordinate.copy(data=np.arange(coordinate.size))


def _draw_field(ax: Axes, field: Field, label: str) -> Axes:
    limit = float(np.nanmax(np.abs(field.values), initial=0)) or 1
    color_options = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}
    vertical = _find_coordinate(field, "lat")
    horizontal = _find_coordinate(field, "lon")
    is_geographic = (
        vertical is not None
        and horizontal is not None
        and {*vertical.dims, *horizontal.dims} == {*field.dims}
    )
    if field.ndim == 1 and not is_geographic:
        along = field[field.dims[0]].reset_coords(drop=True)
        ax.plot(along if along.dtype.kind in "iufM" else np.arange(field.size), field.values)
        ax.axhline(0, color="black", linewidth=0.8)
        ax.set(xlabel=escape_label(along.name), ylabel=label)
        return ax
    if field.ndim == 1:  # stations, or cells that were stacked
        artist = ax.scatter(
            horizontal, vertical, c=field.values, edgecolors="0.5", linewidths=0.3, **color_options
        )
    else:
        if not is_geographic:
            vertical, horizontal = (_convert_to_numbers(field[dim]) for dim in field.dims)
        if vertical.ndim == horizontal.ndim == 1:
            field = field.transpose(*vertical.dims, *horizontal.dims).sortby([vertical, horizontal])
            x, y = np.sort(horizontal), np.sort(vertical)
        else:  # a curvilinear grid
            x, y = (c.broadcast_like(field).transpose(*field.dims) for c in (horizontal, vertical))
        artist = ax.pcolormesh(x, y, field, shading="nearest", rasterized=True, **color_options)
        ax.set_facecolor("0.75")
    ax.set(xlabel=escape_label(horizontal.name), ylabel=escape_label(vertical.name))
    ax.figure.colorbar(artist, ax=ax, label=label)
    return ax
