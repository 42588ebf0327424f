"""Plot scores, on a bounded sample drawn from the whole source."""

import numbers
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from streamcca.exceptions import InputError, check_count
from streamcca.kernels import map_complete_rows
from streamcca.models.model import Model
from streamcca.reductions.sampling import sample_rows
from streamcca.reporting.plot_results import Axes, check_component, escape_label, prepare_axes
from streamcca.schema.categorical import sort_labels
from streamcca.types import Array, Data

_MAX_GROUP_COUNT = 20
_MAX_SAMPLED_VALUES = 1 << 25
_DEFAULT_ROW_COUNT = 5000


class ScoreSample(NamedTuple):
    scores: list[Array]  # per view
    labels: Array | None
    label_name: str


def get_groups(sample: ScoreSample) -> list[Hashable]:
    """Return the distinct labels of `sample`, or none if they are too many to tell apart."""
    distinct = set() if sample.labels is None else set(sample.labels)
    return sort_labels(distinct) if len(distinct) <= _MAX_GROUP_COUNT else []


def sample_scores(
    model: Model,
    X: Data,
    y: Data | None,
    by: Data | None,
    covariates: Data | None,
    n_rows: int = _DEFAULT_ROW_COUNT,
) -> ScoreSample:
    """Return the scores of a uniform sample of the complete rows."""
    check_count("n_rows", n_rows)
    fitted = check_component(model)
    fit, data = fitted._fit, fitted._assign_roles(X, y)
    indices = [
        v for v, role in enumerate(fit.roles) if data.get(role) is not None and fit.has_scores(v)
    ]
    maps = [fitted._score_maps[view] for view in indices]
    views = {fit.roles[view]: data[fit.roles[view]] for view in indices}
    plan = fitted._plan_outputs(maps, views, covariates, by=by, missing="drop")
    sample = sample_rows(plan, min(n_rows, 1 + _MAX_SAMPLED_VALUES // plan.schema.width), 0)
    if sample.schema.variables != plan.schema.variables:
        raise InputError("These rows have levels that the model was not fitted on. Fit it on them.")
    kernel_maps = fit.schema.maps
    features = {
        r: kernel_maps[r].transform_rows(m) if r in kernel_maps else m
        for r, m in sample.matrices.items()
    }
    scores = [map_complete_rows(each, [features[role] for role in each.roles]) for each in maps]
    return ScoreSample(scores, sample.labels, str(plan.side_names.get("by", "")))


def scores(
    model: Model,
    X: Data,
    y: Data | None = None,
    *,
    color: Data | None = None,
    component: int = 1,
    covariates: Data | None = None,
    n_rows: int = _DEFAULT_ROW_COUNT,
    ax: Axes = None,
) -> Axes:
    """X's scores against y's for one component or, without y, against X's next component.

    Parameters
    ----------
    model : estimator
        A fitted model with components.
    X, y : data
        As for `transform`.
    color : str or array of shape (n,), optional
        A column of X's table, or a label for each row.
    component : int, default 1
        Counting from 1.
    covariates : data, optional
        As for `transform`.
    n_rows : int, default 5000
        The size of the uniform sample of complete rows that is drawn, in one read of the data.
    ax : matplotlib Axes, optional
        Where to draw; by default, a new figure.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> ax = sc.plot.scores(sc.PCA(2).fit(X), "penguins.parquet", color="species")
    >>> [points.get_label() for points in ax.collections]
    ['Adelie', 'Chinstrap', 'Gentoo']
    """
    check_component(model, component)
    return draw_scores(sample_scores(model, X, y, color, covariates, n_rows), component, ax=ax)


def scores_by_group(
    model: Model,
    X: Data,
    by: Data,
    *,
    component: int = 1,
    covariates: Data | None = None,
    n_rows: int = _DEFAULT_ROW_COUNT,
    ax: Axes = None,
) -> Axes:
    """Box plots of X's scores, for up to 20 groups.

    Parameters
    ----------
    model : estimator
        A fitted model with components.
    X : data
        As for `transform`.
    by : str or array of shape (n,)
        A column of X's table, or a label for each row.
    component : int, default 1
        Counting from 1.
    covariates : data, optional
        As for `transform`.
    n_rows : int, default 5000
        The size of the uniform sample of complete rows that is drawn, in one read of the data.
    ax : matplotlib Axes, optional
        Where to draw; by default, a new figure.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> sc.plot.scores_by_group(sc.PCA(1).fit(X), "penguins.parquet", by="sex").get_title()
    'Score 1 by sex'
    """
    check_component(model, component)
    return draw_boxes(sample_scores(model, X, None, by, covariates, n_rows), component, ax=ax)


def _choose_colors(n: int) -> list[tuple[float, ...]]:
    import matplotlib

    return [matplotlib.colormaps["tab10" if n <= 10 else "tab20"](index) for index in range(n)]


def draw_scores(sample: ScoreSample, component: int = 1, *, ax: Axes = None) -> Axes:
    first, labels = sample.scores[0], sample.labels
    horizontal, title = first[:, component - 1], f"Scores of {len(first):,} rows"
    if len(sample.scores) > 1:
        vertical = sample.scores[1][:, component - 1]
        names = (f"X score {component}", f"Y score {component}")
    elif first.shape[1] > component:
        vertical, names = first[:, component], (f"Score {component}", f"Score {component + 1}")
    else:
        vertical = np.random.default_rng(0).uniform(size=len(first))
        names = (f"Score {component}", "Random jitter")
    ax = prepare_axes(ax, title, *names)
    style = {"s": 16 if len(first) < 1000 else 6, "alpha": 0.7, "linewidths": 0}
    if labels is None:
        ax.scatter(horizontal, vertical, **style)
    elif groups := get_groups(sample):
        for group, color in zip(groups, _choose_colors(len(groups)), strict=True):
            rows = labels == group
            ax.scatter(
                horizontal[rows], vertical[rows], color=color, label=escape_label(group), **style
            )
        ax.legend(
            title=escape_label(sample.label_name),
            frameon=False,
            markerscale=1.6,
            loc="upper left",
            bbox_to_anchor=(1, 1),
        )
    elif all(isinstance(label, numbers.Real) for label in labels):
        points = ax.scatter(horizontal, vertical, c=labels.astype(float), **style)
        ax.figure.colorbar(points, ax=ax, label=escape_label(sample.label_name))
    else:
        raise _create_group_count_error(sample)
    return ax


def draw_boxes(sample: ScoreSample, component: int = 1, *, ax: Axes = None) -> Axes:
    groups = get_groups(sample)
    if not groups:
        raise _create_group_count_error(sample)
    values = sample.scores[0][:, component - 1]
    name = escape_label(sample.label_name or "group")
    ax = prepare_axes(ax, f"Score {component} by {name}", "", f"X score {component}")
    artist = ax.boxplot(
        [values[sample.labels == group] for group in groups],
        patch_artist=True,
        medianprops={"color": "black"},
    )
    for box, color in zip(artist["boxes"], _choose_colors(len(groups)), strict=True):
        box.set(facecolor=color, alpha=0.7)
    slant = {"rotation": 45, "ha": "right"} if len(groups) > 6 else {}
    ax.set_xticks(range(1, len(groups) + 1), [escape_label(group) for group in groups], **slant)
    return ax


def _create_group_count_error(sample: ScoreSample) -> InputError:
    return InputError(
        f"{sample.label_name or 'The label'} has over {_MAX_GROUP_COUNT} values. Plot by a "
        "coarser one."
    )
