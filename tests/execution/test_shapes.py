"""Inputs whose shapes select special code paths give the same results as any others."""

import tracemalloc

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.linalg
from helpers import (
    assert_close,
    assert_describes,
    centred,
    correlated,
    exact_cov,
    lists,
    qr_cca,
    write_parquet,
    write_parts,
)
from hypothesis import given
from hypothesis import strategies as st

import streamcca as sc


@given(
    width=st.integers(1, 26),
    n_rows=st.integers(1900, 20_000),
    order=st.sampled_from("CF"),
    dtype=st.sampled_from(["f8", "f4", "i2"]),
)
def test_scan_tall_arrays(width, n_rows, order, dtype):
    values = np.asarray(20 * correlated(n_rows, width), dtype, order=order)
    stats = sc.scan(values)
    assert_describes(stats, values, 1e-13 if dtype == "f8" else 1e-6)
    assert np.array_equal(stats.cov(), stats.cov().T)


def iter_short_batches(values, size=50):
    """Batches in one reused buffer, as a data loader may give them."""
    buffer = np.empty((size, values.shape[1]), values.dtype)
    for start in range(0, len(values), size):
        n_rows = len(values[start : start + size])
        buffer[:n_rows] = values[start : start + size]
        yield buffer[:n_rows]


@pytest.mark.parametrize("dtype", ["f8", "f4", "i1"])
def test_scan_short_wide_batches(dtype, rng):
    values = (3 * correlated(6010, 130, offset=0)).astype(dtype)
    weights = rng.integers(0, 3, len(values))
    assert_describes(sc.scan(iter_short_batches(values), precision="double"), values, 1e-13)
    automatic = sc.scan(iter_short_batches(values))
    assert_describes(automatic, values, 1e-6)
    assert automatic.precision == ("double" if dtype == "f8" else "single")
    weighted = sc.scan(iter_short_batches(values), weights=weights, precision="double")
    assert_close(weighted.cov(), exact_cov(values.repeat(weights, axis=0)))


def test_scan_short_batches_preserves_precision(rng):
    integers = 2**60 + rng.integers(0, 1000, (900, 130))
    assert_close(sc.scan(iter_short_batches(integers)).cov(), exact_cov(integers - 2**60))
    values = correlated(900, 130, offset=1e4)
    values[:300] = values[:300].astype("f4")
    widening = [*np.split(values[:300].astype("f4"), 6), *np.split(values[300:], 12)]
    assert_describes(sc.scan(iter(widening)), values)


def test_scan_short_batches_reports_invalid_values():
    values = correlated(900, 130)
    values[423, 7] = np.nan
    with pytest.raises(sc.InputError, match="'x7', row 423 "):
        sc.scan(iter_short_batches(values))
    assert_describes(
        sc.scan(iter_short_batches(values), missing="drop"), np.delete(values, 423, axis=0)
    )
    values[:, 7] = 0
    values[-1, 7] = 1e-160
    with pytest.raises(sc.InputError, match="'x7': its squares"):
        sc.scan(iter_short_batches(values))


def test_scan_folds_of_batches_that_become_collinear():
    values = correlated(30_000, 130, offset=100).astype("f4")
    values[20_000:, 1] = values[20_000:, 0] = 1e3 * (values[20_000:, 2] - 100)
    stats = sc.scan(iter_short_batches(values, 300), folds=3)
    whole = sc.scan(values, folds=3, precision="double")
    for fold in range(3):
        actual, exact = (s.group(fold).moments.cov for s in (stats, whole))
        assert_close(scipy.linalg.eigvalsh(actual, exact), np.ones(130), 1e-3)  # in every direction
    x, y = [f"x{i}" for i in range(80)], [f"x{i}" for i in range(80, 130)]
    model = sc.CCA().fit_stats(stats, x, y)
    assert_close(model.correlations_, qr_cca(values[:, :80], values[:, 80:])[0], 1e-6)


@pytest.fixture
def tiny_files(frame, tmp_path):
    """Twenty files of 30 rows, with a column whose type changes and a list column."""
    frame = frame.assign(x1=frame.x1.round(), site=np.resize(["A", "B", "C"], len(frame)))
    for index in range(20):
        rows = frame[30 * index : 30 * index + 30].astype({"x1": "i4" if index % 7 else "f8"})
        columns = dict(rows.items()) | {"e": lists(rows[["y0", "y1"]].to_numpy() ** 2)}
        write_parquet(tmp_path / "d" / f"part.{index}.parquet", columns)
    return tmp_path / "d", frame


@pytest.mark.parametrize("options", [{"folds": 4}, {"by": "site"}])
@pytest.mark.parametrize("row_filter", [None, "x0 > 9"])
def test_scan_groups_tiny_files_as_separate_scans_do(tiny_files, options, row_filter):
    directory, _ = tiny_files
    combined = sc.scan(sc.read(directory, filter=row_filter), **options)
    separate = sum(
        sc.scan(sc.read(file, filter=row_filter), **options) for file in directory.iterdir()
    )
    assert combined.groups == separate.groups
    for key in combined.groups:
        assert combined.group(key).n_rows == separate.group(key).n_rows
        assert_close(combined.group(key).cov(), separate.group(key).cov())


def test_scan_tiny_files_preserves_order_and_names(tiny_files, tmp_path):
    directory, frame = tiny_files
    X = frame.filter(like="x")
    model = sc.PCA(2).fit(X)
    assert_close(model.transform(directory).compute(), model.transform(X))
    paired = sc.scan(
        sc.read(directory)["x*"], write_parts(tmp_path / "y", frame.filter(like="y"), 13)
    )
    assert_describes(paired, frame.drop(columns="site"))
    X.loc[30 * 11 + 4, "x2"] = None
    with pytest.raises(sc.InputError, match=r"part\.11\.parquet, column 'x2', row 4 "):
        sc.scan(write_parts(tmp_path / "incomplete", X, 20))
    assert_describes(sc.scan(tmp_path / "incomplete", missing="drop"), X.dropna())


def test_scan_does_not_modify_input_buffers(tmp_path):
    values = correlated(1000, 2).T.copy()
    before, is_null = values.copy(), np.arange(1000) % 301 == 5
    table = pa.table({"a": pa.array(values[0], mask=is_null), "b": values[1], "id": range(1000)})
    assert table["a"].chunk(0).buffers()[1].address == values.ctypes.data
    for data in (table, table.to_reader(), write_parquet(tmp_path / "t.parquet", table)):
        assert_describes(sc.scan(sc.read(data)[["a", "b"]], missing="drop"), before.T[~is_null])
    assert np.array_equal(values, before)
    model = sc.PCA(1).fit(pd.DataFrame(before.T, columns=["a", "b"]))
    model.transform_to(tmp_path / "out.parquet", tmp_path / "t.parquet", keep="a")
    assert pq.read_table(tmp_path / "out.parquet")["a"].equals(table["a"])


@pytest.mark.parametrize("thread_count", [2, 16])
@pytest.mark.parametrize("shape", [(300_000, 5), (9000, 1500)])
def test_scan_one_row_group_on_many_threads(thread_count, shape, tmp_path):
    values = correlated(*shape)
    path = write_parquet(tmp_path / "t.parquet", {"e": lists(values)}, use_dictionary=False)
    with dask.config.set(num_workers=thread_count):
        stats = sc.scan(path)
    assert stats.n_rows == len(values)
    assert_close(stats.cov(), np.cov(values.T))


def test_fit_small_arrays_validates_shapes_and_options():
    values = correlated(50, 4)
    X, y = values[:, :3], values[:, 3]
    assert sc.PLSRegression().fit(X, y).predict(X).shape == (50,)
    assert sc.PLSRegression().fit(X, y[:, None]).predict(X).shape == (50, 1)
    named = sc.PCA().fit(pd.DataFrame(X, columns=list("abc")))
    assert not hasattr(named.fit(X), "feature_names_in_")
    with pytest.raises(sc.InputError, match="4 features"):
        named.partial_fit(values)
    with pytest.raises(sc.InputError, match="row counts differ"):
        sc.CCA().fit(X, y[1:])
    with pytest.raises(sc.InputError, match="missing must be"):
        sc.PCA(missing="skip").fit(X)


@pytest.mark.parametrize("offset", [0, 50, 1e4, 1e12])
@pytest.mark.parametrize("order", "CF")
def test_transform_is_accurate_at_any_offset(offset, order):
    values = np.asarray(correlated(3000, 30, offset=offset), order=order)
    model = sc.PCA(3).fit(values)
    assert_close(model.transform(values), centred(values) @ model.components_.T, 1e-13)
    ridge = sc.Ridge().fit(values[:, 1:], y := centred(values)[:, 0])
    expected = centred(values)[:, 1:] @ ridge.coef_ + y.mean()
    assert_close(ridge.predict(values[:, 1:]), expected, 1e-13)


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
@pytest.mark.parametrize("column", [0, 1])
@pytest.mark.parametrize("k", [1, 2])
def test_transform_rejects_non_finite_value_with_zero_coefficient(invalid_value, column, k):
    values = correlated(500, 4, offset=0)
    values[:, 0] = 0
    model = sc.PCA(k).fit(values)
    values[321, column] = invalid_value
    for method in (model.transform, model.diagnostics):
        with pytest.raises(sc.InputError, match=f"'x{column}', row 321 "):
            method(values)


@pytest.mark.usefixtures("small_tasks")
def test_fit_consolidated_and_fragmented_frames():
    values = correlated(500, 12)
    one = pd.DataFrame(values, columns=list("abcdefghijkl"), copy=False)
    many = pd.concat([one[[name]].copy() for name in one], axis=1)
    for frame in (one, many, one.iloc[::-1].iloc[::-1], one.copy()):
        model = sc.PCA(2).fit(frame)
        assert_describes(model.stats_, values)
        scores = model.transform(frame.iloc[:, ::-1])
        assert_close(scores, centred(values) @ model.components_.T)


@pytest.mark.usefixtures("small_tasks")
def test_scan_many_small_groups(rng, monkeypatch):
    monkeypatch.setattr("streamcca.config.MAX_BLOCK_ROWS", 1000)
    values, keys = correlated(6000, 3), rng.integers(300, size=6000)
    stats = sc.scan(values, by=keys)
    for key in range(0, 300, 17):
        assert_describes(stats.group(key), values[keys == key])


@pytest.mark.parametrize("is_text", [False, True])
def test_kernel_cca_bounds_memory_by_mapped_width(is_text, tmp_path):
    X, Y = np.split(rows := correlated(100_000, 2), 2, axis=1)
    if is_text:
        pd.DataFrame(rows, columns=["x", "y"]).to_csv(tmp_path / "t.csv", index=False)
        X, Y = (sc.read(tmp_path / "t.csv")[name] for name in "xy")
    tracemalloc.start()
    with dask.config.set(num_workers=1):
        model = sc.KernelCCA(1, n_landmarks=400, gamma=3000).fit(X, Y)
        model.transform(X).compute() if is_text else model.transform(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(model.stats_.columns) > 600
    assert peak < 100_000 * 600 * 8 / 3
