"""The planner validates once, reads no more than it must, and adds only the stages in use."""

import os
import pathlib
import sys
from unittest import mock

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster, get_task_stream
from helpers import assert_close, assert_describes, correlated, write_parquet, write_parts
from servers import LOOPBACK

import streamcca as sc

STAGE_MODULES = {"alignment", "grouping", "lags", "transforms"}


@pytest.fixture
def rows():
    return pd.DataFrame(correlated(400, 3), columns=list("abc")).assign(id=np.arange(400) * 3)


@pytest.fixture
def count_read_values(monkeypatch):
    """Return a function that counts the values read so far from a column of Parquet files."""
    batches, iter_batches = [], pq.ParquetFile.iter_batches

    def record_batches(*args, **kwargs):
        for batch in iter_batches(*args, **kwargs):
            batches.append(batch)
            yield batch

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", record_batches)
    return lambda name: sum(len(batch) for batch in batches if name in batch.schema.names)


def trace_stage_modules(function):
    paths = set()
    with dask.config.set(num_workers=1):
        sys.setprofile(lambda frame, event, argument: paths.add(frame.f_code.co_filename))
        try:
            function()
        finally:
            sys.setprofile(None)
    modules = {path.stem for path in map(pathlib.Path, paths) if path.parent.name == "query"}
    assert "blocks" in modules  # the rows were read in the profiled thread
    return modules & STAGE_MODULES


def test_fit_runs_only_the_stages_in_use(rows, tmp_path):
    data = sc.read(write_parquet(tmp_path / "rows", rows))
    sc.CCA().fit(data["a"], data["b"])  # an import would count as a call
    assert trace_stage_modules(lambda: sc.CCA().fit(data["a"], data["b"])) == set()
    clipped = data["a"].clip(0)
    assert trace_stage_modules(lambda: sc.CCA().fit(clipped, data["b"])) == {"transforms"}


def test_fit_checks_labels_once_in_several_passes(rows, tmp_path, count_read_values):
    x = sc.read(write_parquet(tmp_path / "x", rows[["id", "a", "b"]]))[["a", "b"]]
    y = sc.read(write_parquet(tmp_path / "y", rows[["id", "c"]]))["c"]
    sc.CCA(solver="gram").fit(x, y)
    assert count_read_values("id") == 2 * len(rows)


def test_update_reads_times_of_new_files_and_one_before(rows, tmp_path, count_read_values):
    rows = rows[["a"]].assign(date=pd.date_range("2020-01-01", periods=len(rows)))
    source = sc.read(tmp_path / "data").lag(1)
    for number in range(4):
        write_parquet(tmp_path / f"data/{number}.parquet", rows[100 * number :][:100])
        earlier_count = count_read_values("date")
        stats = sc.update(tmp_path / "a.stats", source)
    assert count_read_values("date") - earlier_count == 200
    assert_describes(stats, rows[["a"]][:-1])


def test_append_checks_labels_of_new_rows(rows, tmp_path):
    def append_rows(number, x_rows, y_rows):
        write_parquet(tmp_path / f"x/{number}.parquet", x_rows[["id", "a"]])
        write_parquet(tmp_path / f"y/{number}.parquet", y_rows[["id", "b"]])
        x, y = sc.read(tmp_path / "x")["a"], sc.read(tmp_path / "y")["b"]
        return model.transform_to(tmp_path / "scores", x, y, append=True)

    model = sc.CCA().fit(rows[["a"]], rows[["b"]])
    assert append_rows(0, rows[:200], rows[:200]) == 200
    with pytest.raises(sc.InputError, match="'id' in another order"):
        append_rows(1, rows[200:], rows[200:][::-1])


def test_transform_does_not_compute_paired_dask_arrays(rows):
    def record_call(chunk):
        computed_chunks.append(chunk)
        return chunk

    values, computed_chunks = rows[["a", "b", "c"]].to_numpy(), []
    array = da.from_array(values, (100, 3)).map_blocks(record_call, meta=values[:0])
    model = sc.CCA().fit(values[:, :2], values[:, 2:])
    scores, _ = model.transform(array[:, :2], array[:, 2:])
    assert not computed_chunks
    assert_close(scores.compute(), model.transform(values[:, :2]))


def test_scan_checks_labels_on_cluster_workers(rows, tmp_path, monkeypatch):
    monkeypatch.setattr("streamcca.config.COMPARED_LABEL_COUNT", 10)
    indexed = rows.set_index("id")
    x_files = sc.read(write_parts(tmp_path / "x", rows[["id", "a"]], 4))["a"]
    y_files = sc.read(write_parts(tmp_path / "y", rows[["id", "b"]][::-1], 3))["b"]
    with (
        mock.patch.dict(os.environ),
        LocalCluster(n_workers=1, threads_per_worker=2, **LOOPBACK) as cluster,
        Client(cluster) as client,
    ):
        x, y, reversed_y = (
            dd.from_pandas(frame, 4, sort=False).persist()
            for frame in (indexed[["a"]], indexed[["b"]], indexed[["b"]][::-1])
        )
        assert_describes(sc.scan(x, y), rows[["a", "b"]])
        for views in (x, reversed_y), (indexed[["a"]], reversed_y), (x_files, y_files):
            with (
                get_task_stream(client) as stream,
                pytest.raises(sc.InputError, match="another order"),
            ):
                sc.scan(*views)
            assert any("sum_hashes" in str(task["key"]) for task in stream.data)
