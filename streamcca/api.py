"""Define the public functions `scan`, `load` and `update`."""

from __future__ import annotations

from typing import Any, TypeAlias

import streamcca
from streamcca.exceptions import InputError
from streamcca.incremental import SavedState, read_finished_state, scan_with_checkpoint
from streamcca.incremental.update import UpdateRequest, update_file
from streamcca.moments.stats import Stats, check_weight_sum
from streamcca.query.planner import plan_scan
from streamcca.query.source import as_source, get_storage_options
from streamcca.reductions.covariance import build_scan_options, compute_stats
from streamcca.schema.categorical import choose_group_key
from streamcca.storage.paths import Location
from streamcca.types import Data, Path, StorageOptions


def scan(
    X: Data,
    y: Data | None = None,
    *,
    weights: Data | None = None,
    by: Data | None = None,
    period: str | None = None,
    covariates: Data | None = None,
    folds: int | None = None,
    shuffle: bool | None = None,
    fold_by: Data | None = None,
    missing: str = "error",
    precision: str = "auto",
    checkpoint: Path | None = None,
    storage_options: StorageOptions | None = None,
) -> Stats:
    """Read the data once, and return all that any model needs to know about it.

    Parameters
    ----------
    X, y : data of shape (n_rows, n_features)
        Anything that `read` takes, or a selection of it. Two sources are paired row by row.
    weights : str or data of shape (n_rows,), optional
        A column of X's table, a selection or an array. A weight counts as that many rows.
    by : str, list of str, or data of shape (n_rows,), optional
        Keep separate statistics for each value. Several columns give tuples as keys.
    period : str, optional
        Group the times in `by` by one of pandas' period aliases, such as "h", "D", "W" or "M", on
        the clock of their own time zone. The keys are text, such as "2024-01-31".
    covariates : str, list of str, or data of shape (n_rows, n_covariates), optional
        Columns that the models fitted from these statistics regress out first. Dates and
        their parts, such as "time.month", may be among them. `{"x": ..., "y": ...}` gives each view
        its own.
    folds : int, optional
        Keep separate statistics for this many random folds of near-equal size.
    shuffle : bool, optional
        False makes the folds consecutive blocks of rows, as a time series needs. That is the
        default for a lagged source, which refuses True.
    fold_by : str, list of str, or data of shape (n_rows,), optional
        Keep all the rows of each value, such as a subject, in one of the `folds`.
    missing : {"error", "drop", "mean", "pairwise"}
        Stop at a missing value, leave its row out and count it, fill it with its column's mean,
        or take each covariance from the rows that have both columns.
    precision : {"auto", "double"}
        "auto" takes float32 products of narrow types where a test shows that to be safe.
    checkpoint : path or URL, optional
        A file in which to save progress. The same call resumes from it.
    storage_options : dict, optional
        For URLs among X, y and `checkpoint`.

    Returns
    -------
    Stats

    Examples
    --------
    >>> import pandas as pd
    >>> import streamcca as sc
    >>> rows = pd.DataFrame({"a": [1, 2, 4, 8], "b": [1, 0, 1, 3], "site": ["N", "N", "S", "S"]})
    >>> stats = sc.scan(rows, by="site")
    >>> stats
    <Stats: 4 rows; 2 columns (a, b); 2 groups (by=site)>
    >>> stats.group("S").mean().to_dict()
    {'a': 6.0, 'b': 2.0}
    """
    views = {
        role: None if data is None else as_source(data, storage_options)
        for role, data in (("x", X), ("y", y))
    }
    by = choose_group_key(by, fold_by, folds)
    plan = plan_scan(
        views, weights=weights, by=by, period=period, covariates=covariates, missing=missing
    )
    scan_options = build_scan_options(plan, folds=folds, shuffle=shuffle, precision=precision)
    if checkpoint is None:
        stats = compute_stats(plan, scan_options)
    else:
        options = storage_options or get_storage_options(as_source(views["x"] or X), checkpoint)
        arguments = {**views, "weights": weights, "by": by, "covariates": covariates}
        stats = scan_with_checkpoint(
            plan, scan_options, Location.from_path(checkpoint, options), arguments
        )
    if weights is not None and stats.n_rows > 1:
        check_weight_sum(stats.weight_sum)
    return stats


#: Stats, or an estimator of whichever class the file names.
Loaded: TypeAlias = Any


def load(path: Path, *, storage_options: StorageOptions | None = None) -> Loaded:
    """Open a saved file. Nothing in it is run.

    Parameters
    ----------
    path : str or path
        A file or URL written by `save`, `update` or the command line.
    storage_options : dict, optional
        For a URL; passed to fsspec.

    Returns
    -------
    Stats or estimator
        Whichever was saved.

    Examples
    --------
    >>> sc.scan(X).save("bills.stats")
    >>> sc.load("bills.stats").n_rows
    333
    """
    location = Location.from_path(path, storage_options)
    return _restore_content(read_finished_state(location), location)


def update(
    path: Path,
    X: Data,
    y: Data | None = None,
    *,
    on_change: str | None = None,
    overlap: str | None = None,
    keep_groups: int | None = None,
    stop: int | None = None,
    weights: Data | None = None,
    by: Data | None = None,
    period: str | None = None,
    covariates: Data | None = None,
    folds: int | None = None,
    fold_by: Data | None = None,
    missing: str | None = None,
    precision: str | None = None,
    storage_options: StorageOptions | None = None,
) -> Loaded:
    """Bring a saved file up to date, reading only what has changed.

    The first call creates the file, and later calls repeat its columns and options. After an
    interruption the same call resumes. Each component of a model keeps its sign.

    Parameters
    ----------
    path : str or path
        Saved statistics or a saved model, or where to create statistics.
    X, y : paths, Delta or Iceberg tables, or selections of them
        The data as it is now, counted or not.
    on_change : {"error", "rebuild", "keep"}, optional
        What to do if a counted file has changed or vanished: refuse, follow the data as it is now,
        or keep the rows as they were counted. By default a Delta or Iceberg table is followed,
        and any other change is refused.
    overlap : {"add", "skip"}, optional
        What to do if the source may hold counted rows: because some came from memory, or because
        a new file seems to repeat a counted one. "add" counts the rows as new, and "skip" does not
        count them again. By default either case is refused.
    keep_groups : int, optional
        Keep only this many of the latest groups of `by`.
    stop : int, optional
        The number of rows of a Zarr array that are completely written.
    weights, by, period, covariates, folds, fold_by, missing, precision : optional
        As for `scan`. By default, as saved.
    storage_options : dict, optional
        For URLs among the arguments; passed to fsspec.

    Returns
    -------
    Stats or estimator
        What the file now holds.

    Examples
    --------
    >>> Path("events").mkdir()
    >>> penguins[:200].to_parquet("events/1.parquet")
    >>> sc.update("live.stats", "events/").n_rows
    200
    >>> penguins[200:].to_parquet("events/2.parquet")
    >>> sc.update("live.stats", "events/").n_rows
    333
    """
    from streamcca.models import update_model_record  # `scan` need not import the models

    if X is None:
        raise InputError("X is None. Pass the path of the data.")
    data = {"x": X} if y is None else {"x": X, "y": y}
    views = {role: as_source(each, storage_options) for role, each in data.items()}
    options = {
        "period": period,
        "folds": folds,
        "missing": missing,
        "precision": precision,
        "keep_groups": keep_groups,
    }
    explicit = {name: value for name, value in options.items() if value is not None}
    location = Location.from_path(path, storage_options or get_storage_options(views["x"], path))
    by = choose_group_key(by, fold_by, folds)
    request = UpdateRequest(
        views, on_change, stop, weights, by, covariates, explicit, overlap=overlap
    )
    return _restore_content(update_file(location, request, update_model_record), location)


def _restore_content(saved: SavedState, location: Location) -> Loaded:
    if saved.model is None:
        return saved.stats
    from streamcca.models import restore_model

    model = restore_model(saved.model, saved.stats, repr(location))
    estimator_class = getattr(streamcca, model._name)  # only this imports scikit-learn
    return estimator_class(**model._options)._set_snapshot(model._get_snapshot())
