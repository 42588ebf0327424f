"""Run each command: convert its options, call the library, and print the result."""

import datetime
import functools
import json
import math
import operator
import sys
import time
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

import streamcca  # which imports the inference and reports, and so pandas, on first use
from streamcca.api import scan
from streamcca.exceptions import (
    InputError,
    MissingPathError,
    escape_control_characters,
    format_names,
    import_extra,
    issue_warning,
)
from streamcca.incremental import SavedState, get_checkpoint_location, read_finished_state
from streamcca.incremental.update import UpdateRequest, update_file
from streamcca.models import MODEL_CLASSES, restore_model, update_model_record
from streamcca.models.model import Model
from streamcca.models.monitoring import Monitor
from streamcca.models.summary import format_value
from streamcca.moments.serialization import check_not_data, is_saved_file
from streamcca.moments.stats import Stats, check_enough_rows, merge_groups
from streamcca.query.plan import count_rows
from streamcca.query.source import Source, open_source, read
from streamcca.query.transforms import apply_transform_text
from streamcca.readers.base import Dataset, Kind
from streamcca.readers.discovery import NoFilesError
from streamcca.readers.files import FileChangedError
from streamcca.schema.categorical import choose_group_key
from streamcca.storage import atomic
from streamcca.storage.paths import Location, redact_urls
from streamcca.types import Selector, Views

DRIFT_EXIT_STATUS = 3  # 1 and 2 are those of errors
_MAX_FILE_AGE_SECONDS = 5  # the longest that --watch waits for a file to stop changing
_TRANSIENT_ERRORS = (NoFilesError, MissingPathError, FileChangedError, ConnectionError)

_READ_OPTIONS = ("absent_chunks", "layer", "na_values", "feature_weights", "sample_dims", "version")
_CSV_OPTIONS = ("encoding", "separator", "decimal", "thousands", "header_line", "quoting")
_SCAN_OPTIONS = ("weights", "covariates", "missing", "precision", "fold_by")
_STEP_OPTIONS = ("x_steps", "y_steps", "na_values")
_ROW_OPTIONS = ("y_data", "weights", "where", "categorical", "sample_dims", "version", "color")
#: By an option's destination: its flag, and the options of which it requires one.
_REQUIREMENTS = {
    "forward": ("--forward", ["cv"]),
    "one_se": ("--one-se", ["cv"]),
    "folds": ("--folds", ["permutations"]),
    "shuffle": ("--no-shuffle", ["cv", "bootstrap", "permutations"]),
    "fold_by": ("--fold-by", ["cv", "bootstrap", "permutations"]),
}
#: By --method, or else by command.
_MODEL_NAMES = {"cca": "CCA", "pca": "PCA", "rda": "RDA", "kcca": "KernelCCA"}
_MODEL_NAMES |= {"regression": "PLSRegression", "canonical": "PLSCanonical", "svd": "PLSSVD"}
_MODEL_NAMES |= {"pls": "PLSRegression", "ols": "LinearRegression", "ridge": "Ridge", "pcr": "PCR"}
_SPARSE_NAMES = {"CCA": "SparseCCA", "PLSRegression": "SparsePLS"}


def run_fit(args: Namespace) -> None:
    model, saved = _create_model(args), _read_if_saved(args, args.data)
    X = y = None
    if saved:
        stats = _select_saved_stats(args, model, saved)
    else:
        stats, (X, y) = None, _read_views(args)
        if y is None and "y" in model._roles:
            raise InputError("Say what Y is, with -y SEL or a second path.")
    _check_validation_options(args, model, stats)
    model, validation = _fit_model(args, model, X, y, stats)
    limits = None if args.limits is None else cast(Monitor, model).limits(args.limits)
    options = args.storage_options
    if args.report:
        streamcca.report(
            model, args.report, X, y, color=args.color, storage_options=options, **validation
        )
    if args.output:
        model.save(args.output, stats=not args.no_stats, storage_options=options)
    if args.json:
        document = _serialize_model(model) | _serialize_validation(**validation)
        if limits:
            document["limits"] = limits._asdict()
        if model.n_dropped_:
            issue_warning(f"{model.n_dropped_:,} rows with missing values were dropped.")
        _print_json(document)
        return
    print(model.summary())
    for name, result in validation.items():
        print("\nCross-validation" if name == "cv" else "", result, sep="\n")
    if limits:
        print(f"\nControl limits at {args.limits:g}: T² {limits.t2:.6g}, Q {limits.q:.6g}")


def _create_model(args: Namespace) -> Model:
    method = args.method or args.command
    if method == "regress" and args.n_components is not None:
        method = "pcr"
    elif method == "regress":
        method = "ridge" if args.alpha is not None or args.cv else "ols"
    # An option's destination in the parser is its name in the models.
    names = {name for model in MODEL_CLASSES.values() for name in model._get_defaults()}
    options, name = _get_options(args, *names), _MODEL_NAMES[method]
    if method in ("pls", "regression") and args.cv:
        options.setdefault("n_components", None)
    if method == "kcca":
        options.pop("precision", None)  # its features are always float64
    if "n_nonzero" in options:
        name = _SPARSE_NAMES.get(name, name)
    model_class = MODEL_CLASSES[name]
    if unused := sorted(options.keys() - model_class._get_defaults().keys()):
        raise InputError(f"{format_names(unused)} does not apply to {name}. Leave it out.")
    if args.limits is not None and not hasattr(model_class, "limits"):
        raise InputError(f"{name} has no T² or Q. Leave out --limits.")
    if args.no_stats and not args.output:
        raise InputError("--no-stats says how to save the model. Give -o MODEL too.")
    if args.cv and options.keys() & {"ridge", "alpha"}:
        raise InputError("--cv chooses the ridge. Give one or the other.")
    return model_class(**options)


def _select_saved_stats(args: Namespace, model: Model, saved: SavedState) -> Stats:
    if args.command == "kcca":
        raise InputError(f"{args.data} holds statistics, and kcca needs the rows. Pass the data.")
    if options := _get_options(args, *_ROW_OPTIONS, *_STEP_OPTIONS):
        raise InputError(
            f"{args.data} holds statistics, so {format_names(options)} cannot apply. Pass the data."
        )
    return model._select_stats(_get_stats(saved), args.x, _get_y_selector(args), args.covariates)


def _check_validation_options(args: Namespace, model: Model, saved: Stats | None) -> None:
    if args.report:
        import_extra("matplotlib", "plot")
    for name in _get_options(args, *_REQUIREMENTS):
        flag, required = _REQUIREMENTS[name]
        if not _get_options(args, *required):
            raise InputError(f"{flag} needs --{' or --'.join(required)}.")
    if args.fold_by and (args.forward or args.shuffle is False):
        raise InputError(
            "The folds of --fold-by have no order. Leave out --forward and --no-shuffle."
        )
    if (saved or args.cv or args.bootstrap) and model._solver not in ("auto", "covariance"):
        raise InputError(f"--solver {model._solver} works from rows, and this job from statistics.")
    if args.cv and args.bootstrap and args.cv != args.bootstrap:
        raise InputError(
            "--cv and --bootstrap share the folds of one scan. Give them the same number; got "
            f"{args.cv} and {args.bootstrap}."
        )
    if args.permutations is not None:
        from streamcca.inference.permutation import check_testable

        check_testable(model, args.permutations)
    if not saved:
        return
    if args.fold_by or (args.shuffle is False and saved.scan_options.shuffle):
        raise InputError(
            f"{args.data} already has its groups ({saved.scan_options.grouping}). Give --fold-by "
            "or --no-shuffle to the scan."
        )
    for count in _get_options(args, "cv", "bootstrap", "folds").values():
        if count != len(saved.groups):
            raise InputError(
                f"{args.data} has {len(saved.groups)} groups, not {count}. Ask for as many, or "
                f"scan with --folds {count}."
            )


def _fit_model(
    args: Namespace, model: Model, X: Source | None, y: Source | None, saved: Stats | None
) -> tuple[Model, dict[str, Any]]:
    """Fit `model` to the data or `saved`. Also return the validation arguments of `report`."""
    stats, validation = saved, dict[str, Any]()
    if X and (folds := args.cv or args.bootstrap):
        shuffle = False if args.forward else args.shuffle
        options = _get_options(args, *_SCAN_OPTIONS)
        stats = model._select_stats(scan(X, y, folds=folds, shuffle=shuffle, **options))
    elif X and args.limits is not None:
        model = _exclude_iterative_solver(args, model, model._assign_roles(X, y))
    if stats and args.cv:
        check_enough_rows(stats.moments, stats.n_dropped)
        grid = model._build_default_grid(stats)
        cv = streamcca.cross_validate(model, stats, grid, forward=bool(args.forward))
        validation["cv"], model = cv, cv.simplest_estimator_ if args.one_se else cv.best_estimator_
    elif stats:
        model.fit_stats(stats)
    if args.permutations is not None:
        options = {} if saved else _get_options(args, "covariates", "weights", "folds", "fold_by")
        data = saved or cast(Source, X)
        validation["test"] = streamcca.permutation_test(
            model._clone_unfitted(), data, y, n_resamples=args.permutations, **options
        )
        if args.cv and "ridge" in model._options:
            issue_warning(
                "--cv chose the ridge on the rows that are tested, so p may be too small."
            )
        if not stats:
            model = validation["test"].estimator_
    elif X and not stats:
        model.fit(X, y, args.weights, covariates=args.covariates)
    if stats and args.bootstrap:
        validation["intervals"] = streamcca.bootstrap(model._clone_unfitted(), stats)
    if stats and not stats.scan_options.shuffle:  # so that the saved model can be updated
        model = model._clone_fitted(model._get_fitted()._replace_fit(stats=merge_groups(stats)))
    return model, validation


def _exclude_iterative_solver(args: Namespace, model: Model, views: Views) -> Model:
    """Avoid the solver that gives no limit of Q, rather than fail after all its passes."""
    solvers = model._rank_solvers(model._plan_fit(views, args.weights, args.covariates))
    if solvers == ["iterative"]:
        raise InputError(
            "The iterative solver gives no limit of Q. Leave out --limits, and take a quantile of "
            "what `transform --diagnostics` writes for rows that are in control."
        )
    return model._with_options({"solver": solvers[1]}) if solvers[0] == "iterative" else model


def run_write(args: Namespace) -> None:
    location = Location.from_path(args.model, args.storage_options)
    saved = read_finished_state(location)
    if saved.model is None:
        raise InputError(
            f"{location} holds statistics, not a model. Fit one from it with -o MODEL."
        )
    model = restore_model(saved.model, saved.stats, repr(location))
    X, y = _read_views(args)
    # The views of a MultiCCA are all in one table.
    views: Views = dict.fromkeys(model._get_fitted()._fit.roles, X)
    if model._roles:
        views = model._assign_roles(X, y if args.written == "scores" else None)
    if args.only_y:
        if "y" not in views:
            raise InputError(f"A {model._name} has no Y. Leave out --only-y.")
        views = {"x": None, "y": y or X}
    if args.contributions:
        args.written, views = f"{args.contributions}_contributions", {"x": X}
    options = _get_options(args, "keep", "vector", "append", "overwrite", "storage_options")
    row_count = model._write_output(args.written, args.output, views, **options)
    print(
        escape_control_characters(f"Wrote {row_count:,} rows to {redact_urls(args.output)}"),
        file=sys.stderr,
    )


def run_scan(args: Namespace) -> None:
    target = Location.from_path(args.output, args.storage_options)
    check_not_data(target)
    checkpoint = get_checkpoint_location(target)
    names = *_SCAN_OPTIONS, "by", "period", "folds", "shuffle", "storage_options"
    stats = scan(*_read_views(args), checkpoint=checkpoint.url, **_get_options(args, *names))
    stats.save(args.output, storage_options=args.storage_options)
    atomic.remove(checkpoint)
    _print_stats(stats, args.json)


def run_update(args: Namespace) -> None:
    if not args.interval > 0:
        raise InputError(f"--interval must be a positive number of seconds; got {args.interval}.")
    X, y = _read_views(args)
    request = UpdateRequest(
        {"x": X} if y is None else {"x": X, "y": y},
        options=_get_options(args, "period", "folds", "missing", "precision", "keep_groups"),
        **_get_options(args, "on_change", "overlap", "stop", "weights", "covariates"),
        by=choose_group_key(args.by, args.fold_by, args.folds),
        min_file_age=min(args.interval, _MAX_FILE_AGE_SECONDS) if args.watch else 0,
    )
    last_ledger = last_message = None
    while True:
        try:
            location = Location.from_path(args.target, args.storage_options)
            stats = _get_stats(update_file(location, request, update_model_record))
        except _TRANSIENT_ERRORS as error:
            if not args.watch:
                raise
            if str(error) != last_message:
                issue_warning(f"Waiting: {error}")
            last_message = str(error)
        else:
            if stats.manifest != last_ledger:
                _print_stats(stats, args.json)
            last_ledger, last_message = stats.manifest, None
        if not args.watch:
            return
        time.sleep(args.interval)


def run_merge(args: Namespace) -> None:
    parts, paths_by_content = [], dict[object, str]()
    for path in args.inputs:
        part = _get_stats(read_finished_state(Location.from_path(path, args.storage_options)))
        # Statistics of data in memory have no manifest that would reveal a repeat.
        moments = part.moments
        content = part.n_rows, moments.mean.tobytes(), moments.comoment.diagonal().tobytes()
        if part.n_rows and content in paths_by_content:
            raise InputError(
                f"{path} holds the same rows as {paths_by_content[content]}, so they have "
                "already been counted. Name each site's file once."
            )
        paths_by_content[content] = path
        parts.append(part)
    stats = functools.reduce(operator.add, parts)
    stats.save(args.output, storage_options=args.storage_options)
    _print_stats(stats, args.json)


def run_info(args: Namespace) -> None:
    content = _load_if_saved(args, args.data)
    if content is None:
        _print_columns(open_source(_read_source(args, args.data), "The data"), args.json)
    elif isinstance(content, Stats):
        _print_stats(content, args.json)
    elif args.json:
        options = content._get_snapshot()._options
        _print_json({"model": content._name, "params": options} | _serialize_model(content))
    else:
        print(content.summary())


def run_drift(args: Namespace) -> None:
    if args.threshold is not None and not args.threshold >= 0:
        raise InputError(f"--threshold must be a number of at least 0; got {args.threshold}.")
    if args.report:
        import_extra("matplotlib", "plot")
    before, after = (
        _load_if_saved(args, path)
        or scan(_read_source(args, path), **_get_options(args, "missing"))
        for path in (args.before, args.after)
    )
    options = _get_options(args, "columns", "n_components", "n_pairs")
    result = streamcca.drift(before, after, **options)
    has_drifted = args.threshold is not None and result.largest_ > args.threshold
    if args.report:
        streamcca.report(result, args.report, storage_options=args.storage_options)
    if args.json:
        document = {
            "columns": result.columns_.to_dict("index"),
            "pairs": result.pairs_.to_dict("records"),
            "angles": result.angles_,
            "largest": result.largest_,
            "threshold": args.threshold,
            "drifted": has_drifted,
        }
        _print_json(document)
    else:
        print(result, flush=True)
    if has_drifted:
        message = f"streamcca: drift of {format_value(result.largest_)} is past the threshold"
        print(message, file=sys.stderr)
        sys.exit(DRIFT_EXIT_STATUS)


# Input


def _get_options(args: Namespace, *names: str) -> dict[str, Any]:
    """Return those of `names` that the user set, so that the rest keep the library's defaults."""
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


def _get_y_selector(args: Namespace) -> Selector | None:
    return args.y[0] if args.y and len(args.y) == 1 else args.y


def _read_source(args: Namespace, path: str, is_first: bool = True) -> Source:
    options = _get_options(args, *_READ_OPTIONS, *_CSV_OPTIONS, "storage_options")
    if is_first:
        options |= _get_options(args, "categorical")
    source = read(path, filter=args.where, **options)
    if getattr(args, "y_data", None) and source.options.absent_chunks != "error":
        # The flag is shared by two paths, of which only one may have chunks.
        return replace(source, options=replace(source.options, inherited=("absent_chunks",)))
    return source


def _read_views(args: Namespace) -> tuple[Source, Source | None]:
    source = _read_source(args, args.data)
    y = _read_source(args, args.y_data, is_first=False) if args.y_data else None
    if selector := _get_y_selector(args):
        y = (y or source)[selector]
    y_steps = getattr(args, "y_steps", None)
    if y is None and y_steps is not None:
        raise InputError("--y-steps needs a Y. Say what that is, with -y SEL or a second path.")
    X = apply_transform_text(source[args.x] if args.x else source, args.x_steps)
    return X, y and apply_transform_text(y, y_steps)


def _read_if_saved(args: Namespace, path: str) -> SavedState | None:
    """Return the content of the saved file at `path`, or None if it holds data."""
    location = Location.from_path(path, args.storage_options)
    is_absent = location.is_local and not location.exists()
    is_unfinished = is_absent and get_checkpoint_location(location).exists()
    if is_unfinished or is_saved_file(location) or path.endswith((".stats", ".model")):
        return read_finished_state(location)
    return None


def _load_if_saved(args: Namespace, path: str) -> Stats | Model | None:
    saved = _read_if_saved(args, path)
    if saved is None:
        return None
    if saved.model is None:
        return _get_stats(saved)
    return restore_model(saved.model, saved.stats, redact_urls(path))


def _get_stats(saved: SavedState) -> Stats:
    if saved.stats is None:
        raise InputError("That model holds no statistics: it was fitted or saved without them.")
    return saved.stats


# Output


def _print_json(document: Mapping[str, object]) -> None:
    print(json.dumps(_convert_to_json(document), allow_nan=False), flush=True)


def _convert_to_json(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        is_finite = value.dtype.kind == "f" and np.isfinite(np.asarray(value)).all()
        return value.tolist() if is_finite else _convert_to_json(value.tolist())
    if isinstance(value, dict):
        return {str(name): _convert_to_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_to_json, value))
    if isinstance(value, datetime.date):
        return value.isoformat()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _serialize_model(model: Model) -> dict[str, object]:
    fitted = model._get_fitted()
    fit, schema = fitted._fit, fitted._fit.schema
    return {
        **fitted._export_results(),
        **{f"{role}_columns": schema.list_input_features(role) for role in schema.role_slices},
        "n_rows": fit.n_rows,
        "n_dropped": fit.n_dropped,
        "route": fit.solver,
        "n_passes": fit.n_passes,
        "n_features_in": model.n_features_in_,
        "left_out": schema.left_out,
    }


def _serialize_validation(
    cv: Any = None, test: Any = None, intervals: Any = None
) -> dict[str, Any]:
    document = {}
    if cv:
        document = {
            "best_params": cv.best_params_,
            "simplest_params": cv.simplest_params_,
            "cv_results": cv.results_.to_dict("records"),
            "cv_standard_errors": cv.standard_errors_.values,
            "cv_correlations": None if cv.correlations_ is None else cv.correlations_.values,
        }
    if test:
        names = "p_values", "statistics", "null_distribution"
        results = {name: getattr(test, f"{name}_") for name in names}
        document["permutation_test"] = {"method": test.method, **results}
    if intervals:
        document["intervals"] = {n: getattr(intervals, n) for n in ("level", "low", "high", "se")}
    return document


def _print_stats(stats: Stats, as_json: bool) -> None:
    if not as_json:
        print(f"{repr(stats)[1:-1]}; {len(stats.manifest):,} files counted", flush=True)
        return
    names = ("n_rows", "n_dropped", "weight_sum", "columns", "left_out", "groups", "precision")
    counts = {"n_expired": stats.n_expired, "n_files": len(stats.manifest)}
    _print_json({name: getattr(stats, name) for name in names} | counts)


def _print_columns(datasets: list[Dataset], as_json: bool) -> None:
    first = datasets[0]
    row_count = None if first.filtered else count_rows(first.load_row_counts().list_row_ranges())
    columns = [_describe_column(dataset, name) for dataset in datasets for name in dataset.fields]
    if as_json:
        _print_json({"n_rows": row_count, "n_files": len(first.fragments), "columns": columns})
        return
    rows = "rows not counted" if row_count is None else f"{row_count:,} rows"
    print(f"{rows} in {len(first.fragments):,} file(s)")
    names = [escape_control_characters(column["name"]) for column in columns]
    max_length = max(map(len, names), default=0)
    for name, column in zip(names, columns, strict=True):
        width = f" × {column['width']:,}" if column["width"] else ""
        remark = "" if column["in_globs"] else " (used only if selected by name)"
        print(f"  {name:{max_length}}  {column['kind']}{width}{remark}")


def _describe_column(dataset: Dataset, name: str) -> dict[str, object]:
    field = dataset.fields[name]
    return {
        "name": name or "(array)",
        "kind": field.kind.value,
        "width": dataset.get_width(name) if field.kind is Kind.NUMBER and field.in_globs else None,
        "in_globs": field.in_globs,
    }
