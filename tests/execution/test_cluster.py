"""The same results on worker processes, also when they come and go."""

import json
import os
import subprocess
import threading

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr
from distributed import Client, LocalCluster, get_task_stream
from distributed.core import Status
from helpers import (
    BODY,
    COMMAND,
    PENGUIN_CORRELATIONS,
    PENGUINS,
    assert_close,
    assert_describes,
    correlated,
    watch_footers,
    write_parquet,
    write_parts,
    write_zarr,
)
from servers import LOOPBACK, scheduler_command, worker_command

import streamcca as sc
from streamcca.kernels.accumulator import Accumulator

pytestmark = [pytest.mark.usefixtures("small_tasks"), pytest.mark.xdist_group("cluster")]


@pytest.fixture(scope="module")
def cluster():
    environment = dict(os.environ)
    with LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK) as cluster:
        yield cluster
    os.environ.clear()
    os.environ.update(environment)  # LocalCluster limits this process's BLAS threads too


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client


def test_fit_transfers_only_moments(client, tmp_path):
    rows = pd.DataFrame(correlated(200_000, 4), columns=list("abcd"))
    with pytest.MonkeyPatch.context() as patch, get_task_stream(client) as stream:
        patch.setattr("streamcca.config.MAX_BLOCK_ROWS", 9999)
        model = sc.CCA().fit(
            sc.read(write_parts(tmp_path, rows, 16))[["a", "b"]], sc.read(tmp_path)[["c", "d"]]
        )
    assert_describes(model.stats_, rows)
    assert len({task["worker"] for task in stream.data}) == 2
    assert (
        0
        < sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())
        < 200_000
    )
    assert not any(client.run(lambda: "sklearn" in __import__("sys").modules).values())


def test_scan_pairs_files_memory_and_dask_sources(client, frame, tmp_path):
    X, Y = frame.filter(like="x"), frame.filter(like="y")
    files, store = write_parts(tmp_path / "x", X, 5), write_zarr(tmp_path / "y", Y, chunks=(70, 2))
    persisted = da.from_array(X.to_numpy(), 50).persist()
    for pair in (
        (files, store),
        (files, Y),
        (persisted, store),
        (dd.from_pandas(X, 3), Y.to_numpy()),
        (iter([X]), store),
    ):
        assert_describes(sc.scan(*pair, folds=3), frame)


def test_scan_rereads_changed_files(client, frame, tmp_path):
    data = sc.read(write_parts(tmp_path, frame * 3, 4))
    model = sc.PCA(2).fit(data)
    persisted_scores = model.transform(data).persist()
    persisted_scores.compute()
    write_parts(tmp_path, frame, 4)
    assert_describes(sc.scan(data), frame)
    assert_close(model.transform(data).compute(), model.transform(frame))


def test_update_reports_worker_error_and_recovers(client, frame, tmp_path):
    sc.update(tmp_path / "s", write_parts(tmp_path / "d", frame[:400], 9))
    write_parquet(tmp_path / "d/new.parquet", frame[400:].assign(x1=np.nan))
    with pytest.raises(sc.InputError, match=r"new\.parquet, column 'x1', row 0"):
        sc.update(tmp_path / "s", tmp_path / "d")
    write_parquet(tmp_path / "d/new.parquet", frame[400:])
    assert_describes(sc.update(tmp_path / "s", tmp_path / "d"), frame)


def test_scan_resumes_from_checkpoint(client, frame, tmp_path, monkeypatch):
    monkeypatch.setattr("streamcca.config.MIN_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr("streamcca.config.MAX_PARTITION_VALUES", 64)
    directory = write_parts(tmp_path / "d", frame, 30)
    write_parquet(directory / "part.29.parquet", frame[580:] * np.inf)
    with pytest.raises(sc.InputError, match="infinity"):
        sc.scan(directory, checkpoint=tmp_path / "s")
    write_parquet(directory / "part.29.parquet", frame[580:])
    row_counts = []
    monkeypatch.setattr(
        "streamcca.execution.reduction.Progress.update", lambda _, n: row_counts.append(n)
    )
    assert_describes(sc.scan(directory, checkpoint=tmp_path / "s"), frame)
    assert 0 < sum(row_counts) < 600


def test_transform_to_writes_on_workers(client, frame, tmp_path):
    data = sc.read(write_parts(tmp_path / "d", frame, 12))
    for model in (sc.PCA(2).fit(data), sc.KernelCCA(n_landmarks=20).fit(data["x*"], data["y*"])):
        model.transform_to(tmp_path / "out", data, overwrite=True)
        model.transform_to(tmp_path / "out.zarr", data, overwrite=True)
        assert_close(pd.read_parquet(tmp_path / "out"), model.transform(frame))
        assert_close(zarr.open_array(tmp_path / "out.zarr")[:], model.transform(frame))
    assert np.isfinite(
        [
            sc.PCA(2).fit(data).score(data),
            *sc.PCA(2).fit(data).diagnostics(data).sum(axis=0).compute(),
        ]
    ).all()
    assert not any(client.run(lambda: "sklearn" in __import__("sys").modules).values())


def test_scan_retries_failed_s3_requests(client, s3, frame, tmp_path):
    url = s3.put(write_parts(tmp_path / "d", frame, 6), "d")
    s3.failing_share = 0.1
    assert_describes(sc.scan(url, storage_options=s3.options), frame)
    assert s3.failures
    assert "dummy" not in str(client.get_worker_logs()) + str(client.get_scheduler_logs())


def test_scan_reports_unreachable_path(client, frame):
    import fsspec

    fsspec.filesystem("memory").pipe("/only-here/t.parquet", frame.to_parquet())
    with pytest.raises(FileNotFoundError, match=r"worker on .* cannot reach.*only-here"):
        sc.scan("memory://only-here/t.parquet")


@pytest.fixture
def address(tmp_path):
    with scheduler_command(tmp_path) as address:
        yield address


def test_scan_survives_killed_worker(address, s3, frame, tmp_path):
    url = s3.put(write_parts(tmp_path / "d", frame, 30), "d")
    with worker_command(address) as first, Client(address) as client:
        client.wait_for_workers(1)
        s3.reset()
        halfway, replaced, results = threading.Event(), threading.Event(), []

        def block_request_mid_scan(environ):
            if (
                environ["REQUEST_METHOD"] == "HEAD"
                and environ["PATH_INFO"].endswith("part.20.parquet")
                and any(client.processing().values())
            ):
                halfway.set()
                replaced.wait(60)

        s3.before_request = block_request_mid_scan
        scan = threading.Thread(
            target=lambda: results.append(sc.scan(url, storage_options=s3.options))
        )
        scan.start()
        assert halfway.wait(60)
        with worker_command(address):
            client.wait_for_workers(2)
            first.kill()
            replaced.set()
            scan.join(100)
    assert_describes(results[0], frame)
    assert len(results[0].manifest) == 30


def test_cli_uses_scheduler_and_reports_missing_package(address, tmp_path):
    command = [
        *COMMAND,
        "cca",
        PENGUINS,
        "-x",
        "bill*",
        "-y",
        ",".join(BODY),
        "--json",
        "--scheduler",
        address,
    ]
    with worker_command(address), Client(address) as client:
        client.wait_for_workers(1)
        output = subprocess.run(command, capture_output=True, check=True).stdout
        assert json.loads(output)["correlations"] == pytest.approx(PENGUIN_CORRELATIONS, abs=5e-9)
        assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
        (tmp_path / "streamcca.py").write_text(
            "raise ModuleNotFoundError(\"No module named 'streamcca'\")"
        )
        with worker_command(address, cwd=tmp_path):
            client.wait_for_workers(2)
            failed = subprocess.run(command, capture_output=True, text=True)
    assert failed.returncode == 1 and "Traceback" not in failed.stderr
    assert "lacks a package: No module named 'streamcca'" in failed.stderr


def test_scan_shares_row_group_among_worker_threads(frame, tmp_path, monkeypatch):
    path, threads = write_parquet(tmp_path / "t.parquet", frame), set()
    add_block = Accumulator.add_block

    def record_thread(*arguments):
        threads.add(threading.get_ident())
        return add_block(*arguments)

    monkeypatch.setattr(Accumulator, "add_block", record_thread)
    with Client(n_workers=1, threads_per_worker=3, processes=False, **LOOPBACK):
        assert_describes(sc.scan(path), frame)
    assert len(threads) == 3


def test_scan_inside_task_releases_its_thread(client, frame, tmp_path):
    directory = write_parts(tmp_path, frame, 4)
    futures = [client.submit(sc.scan, directory, pure=False) for _ in range(3)]
    for future in futures:
        assert_describes(future.result(timeout=60), frame)


def test_scan_reads_footers_on_workers(client, frame, tmp_path, monkeypatch):
    directory, opened = write_parts(tmp_path, frame, 60), watch_footers(monkeypatch)
    assert_describes(sc.scan(directory), frame)
    assert len(opened) == 4


def test_scan_reports_paused_workers(client, frame, tmp_path, monkeypatch):
    def set_status(name, dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = False  # or it would resume by itself
        dask_worker.status = Status[name]

    monkeypatch.setattr("streamcca.execution.distributed._POLL_SECONDS", 0.2)
    monkeypatch.setattr("streamcca.execution.distributed._PAUSE_TIMEOUT_SECONDS", 0.7)
    client.run(set_status, "paused")
    try:
        with (
            pytest.warns(sc.DataWarning, match="2 of 2 workers are paused"),
            pytest.raises(ConnectionError, match="paused.*memory"),
        ):
            sc.scan(write_parts(tmp_path, frame, 4))
    finally:
        client.run(set_status, "running")
    assert_describes(sc.scan(tmp_path), frame)


def test_scan_rejects_version_mismatch(client, monkeypatch):
    monkeypatch.setattr(sc, "__version__", "9.9")
    with pytest.raises(sc.InputError, match=r"has streamcca .*, not 9\.9"):
        sc.scan(PENGUINS)
