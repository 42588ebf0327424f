"""Ill-conditioned inputs give accurate results by default, on both back ends."""

import re

import mpmath
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import (
    assert_close,
    assert_close_up_to_sign,
    assert_describes,
    correlated,
    qr_cca,
    write_parquet,
    write_zarr,
)
from hypothesis import given
from hypothesis import strategies as st
from kernel_backends import each_backend  # noqa: F401

import streamcca as sc

pytestmark = pytest.mark.usefixtures("each_backend")


def generate_ill_conditioned(kind, row_count=40_000):
    values = correlated(row_count, 6)
    if kind == "offset":
        return values + 1e8
    if kind == "drift":
        return values + np.linspace(0, 1e3, row_count)[:, None] * [1, 0, 0, 0, 0.01, 0] + 1e8
    if kind == "jump":
        values[row_count // 2 :, 0] += 1e9
    if kind == "outlier first":
        values[0, 0] = 1e12
    if kind == "start unlike the rest":
        values[:3, 1] = -1e7
    if kind == "scales":
        values *= [1e-30, 1e30, 1, 1e15, 1e-15, 1e-30]
    return values


@pytest.mark.parametrize(
    "kind", ["offset", "drift", "jump", "outlier first", "start unlike the rest", "scales"]
)
@pytest.mark.parametrize("first_batch", [1, 3, 40_000])
def test_scan_is_accurate_on_ill_conditioned_values(kind, first_batch):
    values = generate_ill_conditioned(kind)
    batches = np.split(values, np.arange(first_batch, len(values), 5000))
    stats = sc.scan(iter(batches))
    assert_describes(stats, values, 1e-12)
    model = sc.CCA().fit_stats(stats, x=["x0", "x1", "x2"], y=["x3", "x4", "x5"])
    correlations, coefficients = qr_cca(values[:, :3], values[:, 3:])
    deviations = values[:, :3].std(axis=0)[:, None]
    assert_close(model.correlations_, correlations)
    assert_close_up_to_sign(model.x_coef_ * deviations, coefficients * deviations)


def test_transform_is_accurate_at_large_offset():
    values = generate_ill_conditioned("offset", 500)
    u, v = sc.CCA().fit_transform(values[:, :3], values[:, 3:])
    assert np.abs(u.mean(axis=0)).max() < 1e-13
    assert_close(v.var(axis=0, ddof=1), np.ones(3), 1e-12)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "?", "f2"])
def test_scan_casts_before_arithmetic(dtype, rng, tmp_path):
    if dtype in "?f2":
        values = (rng.uniform(0, 6e4, (500, 3)) * (rng.random((500, 3)) < 0.6)).astype(dtype)
    else:
        values = rng.integers(
            np.iinfo(dtype).min, np.iinfo(dtype).max, (500, 3), dtype, endpoint=True
        )
    assert_describes(sc.scan(values), values)
    assert_describes(
        sc.scan(write_parquet(tmp_path / "t.parquet", dict(zip("abc", values.T, strict=True)))),
        values,
    )


@pytest.mark.parametrize("with_null", [False, True])
def test_scan_is_exact_on_integers_beyond_float64(with_null, rng):
    if with_null and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("this platform has no extended precision")
    small = rng.integers(-50, 50, (400, 2))
    large = small + (2**62 + 1)
    mask = np.arange(400) < with_null
    table = pa.table(
        {"a": pa.array(large[:, 0], mask=mask), "b": large[:, 1], "c": np.full(400, 2**62 + 1)}
    )
    cov = sc.scan(table, missing="drop").cov().to_numpy()
    assert_close(cov[:2, :2], np.cov(small[~mask].T))
    assert not cov[2].any()


@pytest.mark.parametrize("scale", [1e200, 1e-200])
def test_scan_rejects_squares_out_of_range(scale):
    with pytest.raises(sc.InputError, match=r"'x1'.*Rescale"):
        sc.scan(correlated(50, 2) * [1, scale])


def test_cca_reports_constant_and_collinear_columns(frame):
    X, Y = frame.filter(like="x"), frame.filter(like="y")
    augmented = X.assign(flat=0.1, total=X.x0 + 2 * X.x1)
    model = sc.CCA().fit(augmented, Y, np.full(len(X), 0.3))
    assert_close(model.correlations_, qr_cca(X, Y)[0])
    assert not model.x_coef_[4].any()
    assert "Constant in x, and so unused: flat" in model.summary()
    assert "Collinear in x, which has rank 4: x0, x1, total" in model.summary()


def test_cca_retains_eigenvalue_of_1e_10(rng):
    base, signal = rng.standard_normal((2, 2000))
    X = np.column_stack([base, base + 1.6e-5 * signal])
    assert 1e-10 < np.linalg.eigvalsh(np.corrcoef(X.T))[0] < 2e-10
    assert sc.CCA().fit(X, signal).correlations_[0] > 0.9999


def test_cca_rejects_too_few_rows(rng):
    X, Y = rng.standard_normal((12, 7)), rng.standard_normal((12, 5))
    with pytest.raises(sc.InputError, match=r"Too few rows.*ridge"):
        sc.CCA().fit(X, Y)
    assert sc.CCA().fit(X[:, :6], Y).correlations_[0] < 1
    assert sc.CCA(ridge=0.5).fit(X, Y).regularized_correlations_[0] < 0.99
    with pytest.raises(sc.InputError, match="ridge"):
        sc.CCA().fit(X[:, :6], Y, covariates=X[:, 6])
    with pytest.raises(sc.InputError, match="ridge"):
        sc.CCA(ridge=(0, 1)).fit(rng.standard_normal((12, 11)), Y)


@pytest.mark.parametrize("seed", range(3))
def test_pca_resolves_variances_of_different_magnitudes(seed):
    scales = np.random.default_rng(seed).permutation(np.logspace(-8, 8, 9))
    values = correlated(300, 9, seed) * scales
    with mpmath.workdps(80):
        exact = mpmath.eigsy(mpmath.matrix(np.cov(values.T).tolist()), eigvals_only=True)
    np.testing.assert_allclose(
        sc.PCA().fit(values).explained_variance_, sorted(map(float, exact))[::-1], rtol=1e-10
    )


def test_pca_signs_are_stable_with_tied_entries():
    values = correlated(500, 2) * [1, -1]
    for split_offset in range(5, 500, 45):
        components = (
            sc.PCA(scale=True)
            .partial_fit(values[:split_offset])
            .partial_fit(values[split_offset:])
            .components_
        )
        assert (components[:, 0] > 0).all()


@pytest.mark.parametrize("repeated", [False, True])
def test_pca_finds_few_components_of_many_columns(repeated, rng):
    variances = np.concatenate([[9, 9, 9] if repeated else [9, 8, 7], np.linspace(5, 1, 397)])
    axes = np.linalg.qr(rng.standard_normal((400, 400)))[0]
    model = sc.PCA(3).fit_stats(sc.Stats.from_covariance(axes * variances @ axes.T, 1000))
    assert_close(model.explained_variance_, variances[:3], 1e-12)
    assert sc.principal_angles(model, axes[:, :3]).max() < 1e-9


@given(st.lists(st.integers(0, 200), max_size=8), st.sampled_from([0, 1e8]), st.integers(0, 99))
def test_partial_fit_is_independent_of_batching(split_offsets, offset, seed):
    values = correlated(200, 5, seed, offset)
    whole, incremental = sc.CCA().fit(values[:, :3], values[:, 3:]), sc.CCA()
    for batch in np.split(values, sorted([0, 1, *split_offsets])):
        incremental.partial_fit(batch[:, :3], batch[:, 3:])
    assert_close(incremental.x_coef_, whole.x_coef_)
    assert_close(incremental.y_coef_, whole.y_coef_)


@given(st.permutations(range(4)), st.integers(0, 99))
def test_stats_addition_is_associative_and_commutative(order, seed):
    values = correlated(90, 3, seed, 1e8)
    a, b, c, d = (sc.scan(np.split(values, [0, 1, 40])[index]) for index in order)
    assert_describes((a + b) + (c + d), values, 1e-13)
    assert_describes(sum([a, b, c, d]), values, 1e-13)


@given(st.integers(0, 99))
def test_scan_counts_weights_as_repeated_rows(seed):
    values, weights = correlated(60, 4, seed, 1e6), np.random.default_rng(seed).integers(0, 4, 60)
    values[weights == 0] = 1e20
    weighted = sc.scan(values, weights=weights)
    assert weighted.weight_sum == weights.sum()
    assert_close(weighted.cov(), np.cov(np.repeat(values, weights, axis=0).T))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1, 1], "row 1.*not negative"),
        ([1, 1, np.inf], "row 2.*finite"),
        ([1, np.nan, 1], "row 1.*missing"),
        ([0.1, 0.2, 0.7], "sum must exceed 1"),
        ([1, 1], "row counts differ"),
    ],
)
def test_scan_rejects_invalid_weights(weights, message):
    with pytest.raises(sc.InputError, match=message):
        sc.scan(correlated(3, 2), weights=weights)


def generate_narrow_values(kind, row_count=120_000):
    values = correlated(row_count, 24)
    noise = np.random.default_rng(1).standard_normal(row_count)
    if kind == "offset":
        values += 1e4
    if kind == "tiny and huge":
        values[:, [2, 20, 5]] *= [1e-33, 1e-33, 1e30]
    if kind == "constant":
        values[:, 3] = 0.1
    if kind == "ill-conditioned":
        values[:, 1] = values[:, 0] + 1e-3 * (noise + values[:, 20])
    if kind == "collinear":
        values[:, 1] = 2 * values[:, 0]
    if kind == "late":
        late = slice(row_count // 2, None)
        values[late, 0] *= 1e3
        values[late, 1] = values[late, 0] + values[late, 20]
    if kind == "grows out of range":
        values[: row_count // 2, 4] *= 1e-25
        values[row_count // 2 :, 4] *= 1e25
    return values.astype({"float16": "f2", "int8": "i1"}.get(kind, "f4"))


SAFE = ["plain", "offset", "tiny and huge", "constant", "float16", "int8"]


@pytest.mark.parametrize(
    "kind", [*SAFE, "ill-conditioned", "collinear", "late", "grows out of range"]
)
def test_fit_uses_float32_only_where_safe(kind, tmp_path):
    values = generate_narrow_values(kind)
    X, Y = write_zarr(tmp_path / "x.zarr", values[:, :14], chunks=(30_000, 7)), values[:, 14:]
    fast, double = sc.CCA().fit(X, Y), sc.CCA(precision="double").fit(X, Y)
    assert double.stats_.precision == "double"
    assert_describes(double.stats_, values)
    assert np.abs(fast.correlations_ - double.correlations_).max() < (
        1e-6 if kind in SAFE else 1e-5
    )
    if kind not in ("late", "grows out of range"):
        assert fast.stats_.precision == ("single" if kind in SAFE else "double")


def test_scan_tests_float32_per_group():
    values, group = generate_narrow_values("plain"), np.arange(120_000) % 2
    values[1::2] = generate_narrow_values("ill-conditioned")[1::2]
    stats = sc.scan(values[:, :14], values[:, 14:], by=group)
    assert stats.precision == "single"
    assert_describes(stats.group(1), values[1::2])


def test_scan_uses_float32_with_weights_and_missing_values(rng):
    values, weights = generate_narrow_values("offset"), rng.integers(0, 3, 120_000)
    values[::97, 5] = np.nan
    stats = sc.scan(values, weights=weights, missing="drop")
    is_complete = ~np.isnan(values[:, 5])
    assert (stats.precision, stats.n_dropped) == ("single", (~is_complete).sum())
    assert_close(
        stats.cov(),
        np.cov(values[is_complete].T.astype(float), fweights=weights[is_complete]),
        1e-6,
    )


@pytest.mark.parametrize("dtype", ["f8", "i4"])
def test_scan_never_narrows_wide_dtypes(dtype):
    frame = pd.DataFrame(generate_narrow_values("plain")).astype({3: dtype})
    assert sc.scan(frame).precision == "double"


@pytest.mark.parametrize("row_count", [700, 20_000])
def test_fit_drops_nulls_and_nan_in_parquet_column_runs(row_count, rng, tmp_path):
    types = ["f8", "f8", "f8", "i4", "f4", "f4", "f8"]
    columns = [c.astype(t) for c, t in zip(correlated(row_count, 7).T, types, strict=True)]
    nulls = rng.random((7, row_count)) < 0.01
    columns[1][~nulls.any(axis=0) & (np.arange(row_count) % 300 == 5)] = np.nan
    table = {f"x{j}": pa.array(column, mask=nulls[j]) for j, column in enumerate(columns)}
    path = write_parquet(tmp_path / "t.parquet", table)
    values = np.where(nulls, np.nan, np.array(columns, float)).T
    is_complete = ~np.isnan(values).any(axis=1)
    model = sc.PCA(2, missing="drop").fit(path)
    assert model.n_dropped_ == (~is_complete).sum()
    assert_describes(model.stats_, values[is_complete])
    assert_describes(sc.scan(path, missing="drop", folds=3), values[is_complete])
    scores = np.asarray(model.transform(path))
    assert np.isnan(scores[~is_complete]).all()
    assert_close(scores[is_complete], (values[is_complete] - model.mean_) @ model.components_.T)
    with pytest.raises(sc.InputError, match=r"column 'x\d', row \d+ .*missing value") as error:
        sc.scan(path)
    column, row = re.search(r"'x(\d)', row (\d+)", str(error.value)).groups()
    assert np.isnan(values[int(row), int(column)])
