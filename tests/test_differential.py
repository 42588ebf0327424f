"""Seeded combinations of every option of the data, against plain NumPy and pandas.

`STREAMCCA_SEEDS=0:10000 pytest tests/test_differential.py` runs that range of seeds, and
`STREAMCCA_SEEDS=417` one of them. Only `configure_internals` depends on the package's internals.
"""

import dataclasses
import math
import os

import dask
import differential_reference as reference
import numpy as np
import pytest
from differential_cases import (
    MATRIX_FORMATS,
    build_arguments,
    draw_case,
    generate_rows,
    store_rows,
)
from distributed import Client, LocalCluster
from helpers import assert_close
from servers import LOOPBACK

import streamcca as sc

DOUBLE_TOLERANCE, SINGLE_TOLERANCE, ITERATIVE_TOLERANCE = 1e-9, 1e-5, 1e-5
MIN_SINGLE_PRECISION_ROWS = 2048


def list_seeds():
    start, _, stop = os.environ.get("STREAMCCA_SEEDS", "0:300").partition(":")
    return range(int(start), int(stop or int(start) + 1))


def configure_internals(case, request, monkeypatch):
    """Select the kernel, and make small data take the many tasks and blocks of large data."""
    monkeypatch.setattr("streamcca.kernels._is_numba_enabled", case.kernel == "compiled")
    monkeypatch.setattr("streamcca.config.NUMBA_LOAD_SECONDS", math.inf)
    if case.has_small_tasks:
        request.getfixturevalue("small_tasks")


@pytest.fixture(scope="module")
def client():
    """Workers in this process, so that they use the selected kernel. Tasks still travel by TCP."""
    # Otherwise the idle cluster would take CPU time throughout the other cases.
    monitoring = {"worker.profile.enabled": False, "admin.tick.interval": "1s"}
    monitoring |= {"admin.system-monitor.interval": "10s", "worker.memory.monitor-interval": "10s"}
    with (
        dask.config.set({f"distributed.{name}": value for name, value in monitoring.items()}),
        LocalCluster(n_workers=2, threads_per_worker=1, processes=False, **LOOPBACK) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def predict_source_errors(case):
    """Return a pattern for each documented reason to reject any use of the case's data."""
    patterns = []
    if case.has_filter and case.format not in ("parquet", "delta"):
        patterns.append("filter")
    if case.format == "delta" and case.file_count > 1 and case.lags:
        patterns += [] if case.lag_scope == "per_file" else ["per_file"]
    return patterns


def predict_scan_errors(case, features, uses_groups):
    _, dropped_count = reference.select_rows(case, features, uses_groups)
    is_incomplete = case.missing == "error" and dropped_count > 0
    return predict_source_errors(case) + ["missing value"] * is_incomplete


def predict_fit_errors(case, features):
    patterns = predict_scan_errors(case, features, uses_groups=False)
    is_counted, _ = reference.select_rows(case, features)
    if case.solver == "gram" and (case.format in ("csv", "stream") or case.has_filter):
        patterns.append("number of rows")
    if case.solver == "iterative" and case.format == "stream":
        patterns.append("stream")
    is_incomplete = features.join_columns()[is_counted].isna().any(axis=None)
    if case.solver in ("gram", "iterative") and case.missing == "pairwise" and is_incomplete:
        patterns.append("missing='pairwise'")
    if case.format == "stream" and reference.needs_predictions(case, features, is_counted):
        patterns.append("covariates' effect")
    return patterns


def call_or_expect_error(error_patterns, function):
    """Return the function's result or, if an error is predicted, check it and return None."""
    if not error_patterns:
        return function()
    with pytest.raises(sc.InputError, match="|".join(error_patterns)):
        function()
    return None


def get_tolerance(case):
    is_narrow_type = case.dtype in ("float32", "int16", "uint8")
    is_single = is_narrow_type and case.row_count >= MIN_SINGLE_PRECISION_ROWS
    return SINGLE_TOLERANCE if is_single else DOUBLE_TOLERANCE


def check_moments(case, features, stats, is_counted):
    weights = features.weights[is_counted]
    assert (stats.n_rows, stats.weight_sum) == (is_counted.sum(), pytest.approx(weights.sum()))
    if weights.sum() < 2:  # a small group, whose covariances may be refused
        return
    columns = features.join_columns()
    means, cov = reference.compute_moments(columns[is_counted], weights, case.missing)
    deviations = np.nanstd(columns, axis=0)
    scale, tolerance = np.outer(deviations, deviations), get_tolerance(case)
    np.testing.assert_allclose(
        stats.mean().to_numpy() / deviations, means / deviations, 1e-14, tolerance
    )
    np.testing.assert_allclose(stats.cov().to_numpy() / scale, cov / scale, 0, tolerance)


def check_scan(case, features, stored):
    """Compare the counts, means and covariances, in all and by group. Return the statistics."""

    def scan_rows():
        arguments = build_arguments(case, stored)
        return sc.scan(
            *arguments.views,
            weights=arguments.weights,
            by=arguments.by,
            folds=3 if case.groups == "folds" else None,
            covariates=arguments.covariates,
            missing=case.missing,
        )

    uses_groups = case.groups == "by"
    stats = call_or_expect_error(predict_scan_errors(case, features, uses_groups), scan_rows)
    if stats is None:
        return None
    is_counted, dropped_count = reference.select_rows(case, features, uses_groups)
    assert stats.n_dropped == dropped_count
    check_moments(case, features, stats, is_counted)
    keys = sorted(set(features.groups[is_counted])) if uses_groups else []
    assert len(stats.groups) == (3 if case.groups == "folds" else len(keys))
    for label, key in zip(stats.groups, keys, strict=False):
        assert label in (key, "abc"[int(key)])
        check_moments(case, features, stats.group(label), is_counted & (features.groups == key))
    return stats


def build_model(case):
    options = {"missing": case.missing, "solver": case.solver}
    if case.model == "Ridge":
        return sc.Ridge(reference.RIDGE_ALPHA, **options)
    if case.model == "CCA":
        options["ridge"] = reference.CCA_RIDGE
    return getattr(sc, case.model)(reference.COMPONENT_COUNT, scale=case.scale, **options)


def get_results(case, model):
    """Return the attributes that `reference.Solution` calls its values and directions."""
    if case.model == "Ridge":
        return None, model.coef_.T
    if case.model == "PCA":
        return model.explained_variance_, model.components_.T
    if case.model == "CCA":
        return model.regularized_correlations_, model.x_coef_
    return model.covariances_, model.x_weights_


def check_results(case, model, expected, tolerance):
    """Compare the values and directions. Return the signs of the model's components."""
    values, directions = get_results(case, model)
    signs = 1
    if values is not None:
        assert_close(values, expected.values, tolerance)
        signs = np.sign((directions * expected.directions).sum(axis=0))
    assert_close(directions * signs, expected.directions, tolerance)
    return signs


def check_outputs(case, model, stored, expected, signs, tolerance):
    arguments = build_arguments(case, stored)
    options = {"covariates": arguments.covariates} if case.format in MATRIX_FORMATS else {}
    apply_model = model.predict if case.model == "Ridge" else model.transform
    actual = np.asarray(apply_model(arguments.raw_x, **options)).reshape(-1, expected.shape[1])
    actual = actual * signs
    if case.format == "delta":  # whose files have no order
        actual, expected = np.sort(actual, axis=0), np.sort(expected, axis=0)
    spread = np.nanmax(expected) - np.nanmin(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-14, atol=tolerance * spread)


def check_model(case, features, stored, stats):
    """Compare a fit on the rows, its scores or predictions, and a fit on `stats`."""

    def fit_model():
        arguments = build_arguments(case, stored)
        sides = {"sample_weight": arguments.weights, "covariates": arguments.covariates}
        return build_model(case).fit(*arguments.views, **sides)

    model = call_or_expect_error(predict_fit_errors(case, features), fit_model)
    if model is None:
        return
    is_counted, dropped_count = reference.select_rows(case, features)
    assert (model.n_rows_, model.n_dropped_) == (is_counted.sum(), dropped_count)
    expected = reference.solve_model(case, reference.build_problem(case, features))
    tolerance = get_tolerance(case) + 1e-3 * get_tolerance(case) * expected.condition
    if case.solver == "iterative":
        tolerance = max(tolerance, ITERATIVE_TOLERANCE)
    signs = check_results(case, model, expected, tolerance)
    check_outputs(case, model, stored, expected.outputs, signs, tolerance)
    if stats is None or stats.n_rows != model.n_rows_:  # a missing group key drops further rows
        return
    patterns = ["covariates' effect"] * reference.needs_predictions(case, features, is_counted)
    model.set_params(solver="auto")
    if call_or_expect_error(patterns, lambda: model.fit_stats(stats)):
        check_results(case, model, expected, tolerance)


def replace_unsolvable_model(case, rows):
    """Only PCA takes every indefinite pairwise matrix. test_missing.py tests the other models."""
    if case.missing != "pairwise":
        return case
    cov = reference.build_problem(case, reference.prepare_features(case, rows)).cov
    deviations = np.sqrt(cov.diagonal())
    is_indefinite = np.linalg.eigvalsh(cov / np.outer(deviations, deviations))[0] < -1e-11
    return dataclasses.replace(case, model="PCA") if is_indefinite else case


@pytest.mark.filterwarnings("ignore:missing='drop' left out")
@pytest.mark.parametrize("seed", list_seeds())
def test_scan_and_fit_equal_reference(seed, request, monkeypatch, tmp_path):
    case = draw_case(seed)
    rows = generate_rows(case)
    case = replace_unsolvable_model(case, rows)
    print(case)  # which pytest shows on failure
    stored, features = store_rows(case, rows, tmp_path), reference.prepare_features(case, rows)
    configure_internals(case, request, monkeypatch)
    scheduler = request.getfixturevalue("client") if case.scheduler == "cluster" else case.scheduler
    with dask.config.set(scheduler=scheduler):
        stats = check_scan(case, features, stored)
        check_model(case, features, stored, stats)
