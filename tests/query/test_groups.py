"""Groups, folds, windows and the algebra of statistics."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from helpers import (
    assert_close,
    assert_describes,
    qr_cca,
    write_parquet,
    write_parts,
    write_zarr,
)

import streamcca as sc


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("as_array", [False, True])
def test_scan_by_matches_groupby(as_array, frame, rng, tmp_path):
    days = rng.choice(["day2", "day9", "day10"], 600)
    stats = sc.scan(
        write_parts(tmp_path, frame.assign(day=days), 4), by=days if as_array else "day"
    )
    assert stats.groups == ["day2", "day9", "day10"]
    assert_describes(stats, frame)
    assert_describes(stats.group("day9"), frame[days == "day9"])
    assert_describes(stats.latest(2), frame[days != "day2"])
    with pytest.raises(sc.InputError, match="no group 'day3'"):
        stats.group("day3")


def test_scan_with_missing_group_keys(frame):
    rows = frame.assign(site=[None, *"ab" * 299, "a"])
    with pytest.raises(sc.InputError, match="column 'site', row 0"):
        sc.scan(rows, by="site")
    assert_describes(sc.scan(rows, by="site", missing="drop"), frame[1:])


def compute_fold_means(stats):
    return [stats.group(fold).mean().to_numpy() for fold in stats.groups]


def test_scan_folds_are_independent_of_chunking(frame, tmp_path, request):
    values = frame.to_numpy()
    in_memory = sc.scan(values, folds=7)
    in_a_file = sc.scan(write_parquet(tmp_path / "a/t.parquet", frame), folds=7)
    assert {in_memory.group(fold).n_rows for fold in range(7)} == {85, 86}
    request.getfixturevalue("small_tasks")
    for data in (
        write_zarr(tmp_path / "z", values, chunks=(31, 3)),
        da.from_array(values, 45),
        dd.from_pandas(frame, 4),
        iter(np.split(values, [1, 99])),
    ):
        assert_close(compute_fold_means(sc.scan(data, folds=7)), compute_fold_means(in_memory))
    moved = write_parquet(tmp_path / "b/t.parquet", frame, row_group_size=11)
    assert_close(compute_fold_means(sc.scan(moved, folds=7)), compute_fold_means(in_a_file))
    continued = sc.PCA().fit_stats(sc.scan(values[:101], folds=7)).partial_fit(values[101:])
    assert_close(compute_fold_means(continued.stats_), compute_fold_means(in_memory))


def test_scan_folds_do_not_align_with_period():
    assert (
        np.abs(np.array(compute_fold_means(sc.scan(np.arange(70_000) % 7, folds=7))) - 3).max()
        < 0.1
    )


def test_add_rejects_incompatible_statistics(frame):
    stats = sc.scan(frame)
    others = {
        "other columns": sc.scan(frame.iloc[:, 1:]),
        "order differs": sc.scan(frame.iloc[:, ::-1]),
        "folds=3": sc.scan(frame, folds=3),
        "weights=an array": sc.scan(frame, weights=np.ones(600)),
        "without its means": sc.Stats.from_covariance(frame.cov(), 600),
    }
    for message, other in others.items():
        with pytest.raises(sc.InputError, match=message):
            stats + other


@pytest.mark.parametrize("write", [write_parquet, write_zarr])
def test_add_rejects_same_file_twice(write, frame, tmp_path):
    path = write(tmp_path / "a", frame[:300])
    (tmp_path / "link").symlink_to(path)
    model = sc.PCA().fit(path)
    for again in (
        lambda: model.stats_ + sc.scan(tmp_path / "link"),
        lambda: model.partial_fit(path),
    ):
        with pytest.raises(sc.InputError, match="already been counted"):
            again()
    assert_describes(model.partial_fit(write(path, frame[300:])).stats_, frame)


def test_from_covariance(frame):
    published = sc.Stats.from_covariance(frame[:200].cov(), 200, frame[:200].mean()[::-1])
    assert_describes(published + sc.scan(frame[200:]), frame)
    model = sc.CCA().fit_stats(sc.Stats.from_covariance(frame.corr(), 600), x="x*", y="y*")
    assert_close(model.correlations_, qr_cca(frame.filter(like="x"), frame.filter(like="y"))[0])
    assert_close(published.corr(), frame[:200].corr())
    for matrix, message in (
        ([[1, 2], [2, 1]], "eigenvalue"),
        ([[1, 0.5], [0, 1]], "symmetric"),
        ([1, 2], "square"),
    ):
        with pytest.raises(sc.InputError, match=message):
            sc.Stats.from_covariance(matrix, 9)


def test_principal_angles(rng):
    rows = pd.DataFrame(rng.standard_normal((500, 3)) * [5, 3, 1], columns=list("abc"))
    before = sc.PCA(2).fit(rows)
    assert sc.principal_angles(before, sc.PCA(2).fit(rows.iloc[:, ::-1])).max() < 1e-12
    tilted = np.array([[1, 0], [0, np.cos(0.3)], [0, np.sin(0.3)]])
    assert_close(sc.principal_angles(np.eye(3, 2), tilted), [0, 0.3])
    assert sc.principal_angles(before, sc.PCA(2).fit(rows * [1, 0.01, 1]))[1] > 1.5


@pytest.mark.parametrize("in_files", [True, False])
def test_add_accepts_each_group_of_one_scan_once(in_files, frame, tmp_path):
    rows = frame.assign(site=list("abc") * 200)
    halves = [rows[:300], rows[300:]]
    if in_files:
        halves = [write_parquet(tmp_path / f"{n}.parquet", half) for n, half in enumerate(halves)]
    scans = [sc.scan(half, by="site") for half in halves]
    total = sum(stats.group(site) for stats in scans for site in "ab")
    assert_describes(total, frame[rows["site"] != "c"])
    assert len(total.manifest) == 2 * in_files
    first = scans[0]
    for other in (first, first.group("b"), first.latest(2), first.group("a") + first.group("b")):
        with pytest.raises(sc.InputError, match="already been counted"):
            other + first.group("b")
    if in_files:
        total.save(tmp_path / "s")
        assert (sc.load(tmp_path / "s") + first.group("c")).n_rows == 500
        with pytest.raises(sc.InputError, match="already been counted"):
            sc.load(tmp_path / "s") + first.group("a")


@pytest.mark.usefixtures("small_tasks")
def test_group_reports_own_dropped_rows(frame):
    rows = frame.assign(site=list("abc") * 200)
    rows.loc[[0, 3, 300], "x0"] = rows.loc[[1, 3], "y2"] = np.nan
    stats = sc.scan(rows, by="site", missing="drop")
    actual = [(group.n_dropped, group.drops.by_column) for group in map(stats.group, "abc")]
    assert actual == [(3, {"x0": 3, "y2": 1}), (1, {"y2": 1}), (0, {})]
    assert sc.PCA(1).fit_stats(stats.group("b"), "y*").n_rows_ == 199
    with pytest.raises(sc.InputError, match="missing values in x0,"):
        sc.PCA(1).fit_stats(stats.group("a"), "y*")


def test_scan_reads_column_named_weights_as_feature(frame):
    rows = frame.assign(weights=frame["x0"] ** 2, w=2.0)
    rows.loc[0, "weights"] = rows.loc[1, "w"] = np.nan
    for weights in (None, "w", np.ones(600)):
        stats = sc.scan(sc.read(rows)[["x*", "weights"]], weights=weights, missing="drop")
        assert stats.mean()["weights"] == pytest.approx(rows["weights"][stats.n_dropped :].mean())
        with pytest.raises(sc.InputError, match="missing values in weights,"):
            sc.PCA(1).fit_stats(stats, "x*")
    stats = sc.scan(sc.read(rows)["x*"], weights="w", missing="drop")
    assert sc.PCA(1).fit_stats(stats, "x[01]").n_rows_ == 599


@pytest.mark.parametrize("rounded", [np.float64, np.float32, np.float16, lambda w: w.round(4)])
def test_scan_rejects_weights_that_sum_to_one(rounded, frame, rng, tmp_path):
    weights = rng.uniform(size=600)
    rows = frame.assign(w=rounded(weights / weights.sum()).astype(float) * (1 + 1e-7))
    path = write_parquet(tmp_path / "t.parquet", rows)
    for call in (
        lambda: sc.scan(rows, weights="w"),
        lambda: sc.PCA().fit(rows, sample_weight="w"),
        lambda: sc.update(tmp_path / "s", path, weights="w"),
    ):
        with pytest.raises(sc.InputError, match=r"weights sum to .*weights / weights.mean\(\)"):
            call()


def test_scan_warns_if_most_rows_are_dropped(frame, tmp_path):
    frame.loc[:299, "x1"] = np.nan
    assert sc.scan(frame, missing="drop").n_dropped == 300
    frame.loc[290:309, "y0"] = np.nan
    path = write_parquet(tmp_path / "t.parquet", frame)
    for call in (
        lambda: sc.scan(frame, missing="drop"),
        lambda: sc.PCA(missing="drop").fit(path),
        lambda: sc.update(tmp_path / "s", path, missing="drop"),
    ):
        with pytest.warns(
            sc.DataWarning, match=r"310 of 600 rows \(52%\).*'x1' \(300\), 'y0' \(20\)"
        ):
            call()
