"""Lags, against pandas' shift and deeptime's VAMP."""

import functools
import os
import tempfile
from pathlib import Path
from unittest import mock

import dask.array as da
import dask.dataframe as dd
import hypothesis
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from helpers import (
    assert_close,
    assert_describes,
    correlated,
    write_parquet,
    write_parts,
    write_zarr,
)
from hypothesis import strategies as st
from scipy import sparse
from servers import LOOPBACK

import streamcca as sc

X = ["x0", "x1"]


def shift_frame(frame, lags, by=()):
    """The lagged columns and then the present ones, in the rows that have them all."""
    series = frame.groupby(list(by))[X] if by else frame[X]
    return pd.concat([*(series.shift(lag) for lag in lags), frame[X]], axis=1).dropna()


def scan(source, *lag, scanning=None, **options):
    return sc.scan(source[X].lag(*lag, **options), source[X], **scanning or {})


@hypothesis.settings(
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture], max_examples=25
)
@hypothesis.given(
    lags=st.lists(st.integers(1, 12), min_size=1, max_size=3, unique=True),
    cuts=st.lists(st.integers(0, 600), max_size=5),
    keys=st.sampled_from([None, "runs", "interleaved"]),
    per_file=st.booleans(),
    kind=st.sampled_from(["parquet", "parquet", "filtered", "csv"]),
)
def test_lag_matches_pandas_for_any_storage(frame, small_tasks, lags, cuts, keys, per_file, kind):
    random = np.random.default_rng(len(cuts))
    series = (
        np.arange(600) // 70 % 5
        if keys == "runs"
        else random.choice(4, 600, p=[0.5, 0.3, 0.17, 0.03])
    )
    frame = frame.assign(id=series, file=np.searchsorted(sorted(cuts), np.arange(600)))
    with tempfile.TemporaryDirectory() as directory:
        for index, part in frame.groupby("file"):
            if kind == "csv":
                part.to_csv(f"{directory}/{index}.csv", index=False)
            else:
                write_parquet(Path(directory, f"{index}.parquet"), part, row_group_size=23)
        source = sc.read(directory, filter="y0 > 9" if kind == "filtered" else None)
        stats = scan(source, lags, within=keys and "id", per_file=per_file)
    rows = frame[frame.y0 > 9] if kind == "filtered" else frame
    assert_describes(stats, shift_frame(rows, lags, ["id"] * bool(keys) + ["file"] * per_file))
    assert stats.n_dropped == 0


def test_lag_supports_every_source_type(frame, tmp_path, small_tasks):
    values, expected = frame[X].to_numpy(), shift_frame(frame, [3, 50])
    for data in (
        values,
        sparse.csr_array(values),
        write_zarr(tmp_path / "a.zarr", values, chunks=(32, 1)),
        da.from_array(values, (41, 2)),
        dd.from_pandas(frame[X], npartitions=17),
        iter(np.array_split(values, 30)),
    ):
        source = sc.read(data)
        assert_describes(sc.scan(source.lag([3, 50]), source), expected)
    lagged = sc.read(write_parts(tmp_path / "x", frame[X], 7, row_group_size=20)).lag([3, 50])
    assert_describes(sc.scan(lagged, values), expected)
    keyed = frame.assign(id=np.arange(600) % 7)
    source = sc.read(dd.from_pandas(keyed, npartitions=5))
    assert_describes(scan(source, 2, within="id"), shift_frame(keyed, [2], ["id"]))


def test_lag_reads_self_paired_source_once(frame):
    source = sc.read(iter([frame]))
    assert_describes(scan(source, 1), shift_frame(frame, [1]))


def test_lag_excludes_within_column_from_features(frame):
    data = sc.read(frame[X].assign(id=np.arange(600) % 3))
    assert sc.scan(data.lag(1, within="id"), data).columns == ["x0.lag1", "x1.lag1", *X]


def test_lag_with_groups_weights_transforms_and_missing_values(frame, small_tasks, rng):
    frame = frame.assign(g=np.arange(600) % 2, w=rng.integers(1, 4, 600))
    rows, data = shift_frame(frame, [5]), sc.read(frame)
    stats = scan(data, 5, scanning={"by": "g", "weights": "w"})
    repeated = rows.loc[rows.index.repeat(frame.w[5:])]
    assert_close(stats.group(1).cov(), repeated[repeated.index % 2 == 1].cov())
    assert_describes(scan(data, 5, scanning={"folds": 4}), rows)
    assert_describes(sc.scan(data[X].lag(5).clip(9), data[X].clip(9)), rows.clip(9))
    frame.loc[[2, 100], "x1"] = np.nan
    both = pd.concat([frame[X].shift(5), frame[X]], axis=1)[5:]
    assert_close(scan(sc.read(frame), 5, scanning={"missing": "pairwise"}).cov(), both.cov())
    dropping = scan(sc.read(frame), 5, scanning={"missing": "drop"})
    assert_describes(dropping, both.dropna())
    assert dropping.n_dropped == 3


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("by", [[], ["id"], ["file"]])
def test_update_continues_lagged_series(frame, tmp_path, by, suffix):
    frame = frame.assign(
        id=np.arange(600) % 3, file=np.searchsorted([200, 202, 400], np.arange(600))
    )
    (directory := tmp_path / "data").mkdir()
    x, path = sc.read(directory)[X], tmp_path / "live.stats"
    first = x.lag(4, within="id" if "id" in by else None, per_file="file" in by), x
    for index, part in frame.groupby("file"):
        getattr(part, f"to_{suffix}")(directory / f"{index}.{suffix}", index=False)
        stats = sc.update(path, *(first if index % 2 == 0 else [directory]))
        assert_describes(stats, shift_frame(frame[frame.file <= index], [4], by))
    (directory / f"2.{suffix}").unlink()
    rebuilt = sc.update(path, directory, on_change="rebuild")
    assert_describes(rebuilt, shift_frame(frame[frame.file != 2], [4], by))


def test_update_rejects_files_that_break_lagged_series(frame, tmp_path):
    x = sc.read(write_parquet(tmp_path / "data/5.parquet", frame[:300]).parent)[X]
    sc.update(path := tmp_path / "live.stats", x.lag(1), x)
    with pytest.raises(sc.InputError, match="no predecessors"):
        sc.update(path, write_parquet(tmp_path / "other/6.parquet", frame[300:]))
    write_parquet(tmp_path / "data/1.parquet", frame[300:])
    with pytest.raises(sc.InputError, match="sorts before"):
        sc.update(path, tmp_path / "data")


def test_transform_repeats_fitted_lags(frame, tmp_path, small_tasks):
    x = sc.read(write_parts(tmp_path / "data", frame, 4, row_group_size=40))[X]
    sc.PCA(2).fit(x.lag([0, 1, 2])).save(tmp_path / "a.model")
    model = sc.load(tmp_path / "a.model")
    rows = pd.concat([frame[X].shift(lag) for lag in range(3)], axis=1).to_numpy()
    expected = (rows - model.mean_) @ model.components_.T
    assert model.stats_.columns == ["x0", "x1", "x0.lag1", "x1.lag1", "x0.lag2", "x1.lag2"]
    model.transform_to(tmp_path / "out", x)
    results = [model.transform(data) for data in (frame, frame[X].to_numpy(), x, x.lag([0, 1, 2]))]
    for scores in (*results, pd.read_parquet(tmp_path / "out")):
        assert np.isnan(np.asarray(scores)[:2]).all()
        assert_close(np.asarray(scores)[2:], expected[2:])
    with pytest.raises(sc.InputError, match=r"first read with lag\(\[0, 1, 2\]\)"):
        model.transform(x.lag([0, 1, 2], per_file=True))
    forecast = sc.Ridge().fit(x.lag(1), x)
    assert forecast.score(frame) == pytest.approx(np.mean(forecast.r2_))


def test_lagged_cca_matches_deeptime_vamp(rng, tmp_path):
    decomposition = pytest.importorskip("deeptime.decomposition")
    from scipy.signal import lfilter

    runs = [lfilter([1], [1, -0.9], rng.standard_normal((n, 4)), axis=0) for n in (900, 400, 700)]
    for index, run in enumerate(runs):
        write_parquet(tmp_path / f"{index}.parquet", pd.DataFrame(run, columns=[*"abcd"]))
    x = sc.read(tmp_path)
    expected = decomposition.VAMP(lagtime=10).fit(runs).fetch_model().singular_values
    assert_close(sc.CCA().fit(x.lag(10, per_file=True), x).correlations_, expected)


def test_lag_rejects_unordered_table(frame, tmp_path):
    deltalake = pytest.importorskip("deltalake")
    for rows in (frame[:300], frame[300:]):
        deltalake.write_deltalake(tmp_path, rows.reset_index(drop=True), mode="append")
    with pytest.raises(sc.InputError, match="no order to lag"):
        scan(sc.read(tmp_path), 1)
    expected = shift_frame(frame.assign(file=np.arange(600) // 300), [1], ["file"])
    assert_describes(scan(sc.read(tmp_path), 1, per_file=True), expected)


def test_lag_with_transforms_and_missing_values_on_cluster(frame, tmp_path, small_tasks):
    frame = frame.assign(id=np.arange(600) % 7)
    frame.loc[::9, "x1"] = np.nan
    x = sc.read(write_parts(tmp_path / "data", frame, 5, row_group_size=30))[X]
    halved = x.clip(8).map_blocks(lambda rows: rows / 2)
    earlier = (frame[X].clip(8) / 2).groupby(frame.id).shift(2)
    rows = pd.concat([earlier, frame[["y0"]]], axis=1)[14:]
    cluster = functools.partial(LocalCluster, n_workers=1, threads_per_worker=2, **LOOPBACK)
    # LocalCluster limits this process's BLAS threads too.
    with mock.patch.dict(os.environ), cluster() as workers, Client(workers):
        views = halved.lag(2, within="id"), frame[["y0"]]
        assert_close(sc.scan(*views, missing="pairwise", folds=3).cov(), rows.cov())
        model = sc.Ridge(missing="mean").fit(*views)
        predicted = model.predict(x).compute()
    filled = rows.fillna(rows.mean()).to_numpy()
    expected = sc.Ridge().fit(filled[:, :2], filled[:, 2:]).predict(filled[:, :2])
    assert_close(predicted[14:], expected)


@pytest.mark.parametrize("solver", ["covariance", "gram", "iterative"])
def test_fit_applies_transforms_and_lags_with_every_solver(solver):
    values = np.exp(correlated(60, 40, offset=0) / 5)
    source = sc.read(values).log().lag([0, 2])
    model = sc.PCA(2, solver=solver).fit(source)
    expected = np.linalg.eigvalsh(np.cov(np.log(np.c_[values[2:], values[:-2]]).T))[:-3:-1]
    assert_close(model.explained_variance_, expected, 1e-6)
    assert (model.n_rows_, model.n_dropped_) == (58, 0)
