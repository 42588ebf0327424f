"""Threads, the order of errors, and memory limits."""

from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
import zarr
from dask.callbacks import Callback
from helpers import assert_describes, write_parquet, write_parts

import streamcca as sc
from streamcca.moments import moments


@pytest.mark.usefixtures("small_tasks")
def test_scan_preserves_dask_callbacks_across_threads(frame, tmp_path):
    directory, graphs = write_parts(tmp_path, frame, 6), []
    with Callback(start=graphs.append), ThreadPoolExecutor(4) as pool:
        before = set(Callback.active)
        for stats in pool.map(sc.scan, [directory] * 12):
            assert_describes(stats, frame)
        assert Callback.active == before
    assert len(graphs) == 12


@pytest.mark.usefixtures("small_tasks")
def test_scan_reports_first_invalid_row(frame, tmp_path):
    frame.loc[149:, "x1"] = np.nan
    directory = write_parts(tmp_path, frame, 8)
    for _ in range(5):
        with pytest.raises(sc.InputError, match=r"part\.1\.parquet, column 'x1', row 74 "):
            sc.scan(directory)


def test_scan_error_counts_incomplete_rows(frame):
    frame.loc[frame.index % 4 > 0, "y2"] = np.nan
    with pytest.raises(sc.InputError, match=r"would lose 450 of the 600 rows .*\(75%\)"):
        sc.scan(frame)


@pytest.mark.parametrize(
    ("membership", "tree", "name"),
    [
        ("0::/a/b/c", "", "memory.max"),
        ("5:cpu:/x\n4:memory:/a/b/c", "memory", "memory.limit_in_bytes"),
    ],
)
def test_cgroup_limits_include_parent_groups(membership, tree, name, tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership)
    for group, limit in {"a": "5000", "a/b": "7000\n", "a/b/c": "max", "x": "10"}.items():
        (directory := tmp_path / "sys/fs/cgroup" / tree / group).mkdir(parents=True)
        (directory / name).write_text(limit)
    assert min(moments._iter_cgroup_limits(tmp_path)) == 5000


def test_scan_splits_tasks_over_several_graphs(tmp_path, monkeypatch):
    monkeypatch.setattr("streamcca.config.MAX_GRAPH_TASKS_PER_THREAD", 2)
    monkeypatch.setattr("streamcca.config.MIN_PARTITION_VALUES", 1)
    monkeypatch.setattr("streamcca.config.MAX_PARTITION_VALUES", 1)
    rows = np.random.default_rng(0).normal(size=(13_000, 2))
    zarr.create_array(tmp_path / "rows.zarr", data=rows, chunks=(1000, 2))
    assert_describes(sc.scan(tmp_path / "rows.zarr"), rows)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("thread_count", [2, 5])
def test_scan_on_shared_partition_is_deterministic(thread_count, frame, tmp_path):
    path = write_parquet(tmp_path / "one_row_group.parquet", frame)
    with dask.config.set(num_workers=thread_count):
        results = [sc.scan(path) for _ in range(5)]
    assert_describes(results[0], frame)
    assert all(stats.cov().equals(results[0].cov()) for stats in results)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("first_row", [0, 40, 80, 599])
def test_shared_partition_reports_first_invalid_row(first_row, frame, tmp_path):
    model = sc.PCA(1).fit(frame)
    frame.loc[first_row:, "x1"] = np.inf
    path = write_parquet(tmp_path / "one_row_group.parquet", frame)
    with dask.config.set(num_workers=3):
        with pytest.raises(sc.InputError, match=f"'x1', row {first_row} "):
            sc.scan(path)
        with pytest.raises(sc.InputError, match=f"'x1', row {first_row} "):
            model.transform_to(tmp_path / "scores.parquet", path)
