"""Data, statistics and output on an S3 server."""

import io
import logging
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import (
    PENGUINS,
    assert_close,
    assert_describes,
    correlated,
    write_parquet,
    write_parts,
    write_zarr,
)

import streamcca as sc


def test_scan_reads_parquet_zarr_and_csv(s3, frame, tmp_path):
    frame.to_csv(tmp_path / "t.csv", index=False)
    s3.put(write_parts(tmp_path / "d", frame, 12), "d"), s3.put(tmp_path / "t.csv", "t.csv")
    s3.put(write_zarr(tmp_path / "z", frame, chunks=(100, 4)), "z")
    s3.files.pipe(f"{s3.url}/d/_temporary/x.parquet", b"junk")
    for name in ("d", "d/", "d/part.*.parquet", "z", "t.csv"):
        stats = sc.scan(sc.read(f"{s3.url}/{name}", storage_options=s3.options), frame.y0)
        assert_describes(stats, frame.assign(again=frame.y0))
    s3.files.pipe(f"{s3.url}/d/_delta_log/0.json", b"{}")
    with pytest.raises(sc.InputError, match="Delta"):
        sc.scan(f"{s3.url}/d/*.parquet", storage_options=s3.options)


def test_scan_fetches_selected_columns_in_few_requests(s3, tmp_path):
    wide = pd.DataFrame(correlated(20_000, 60)).add_prefix("c")
    path = write_parquet(tmp_path / "t.parquet", wide, row_group_size=10_000)
    data = sc.read(s3.put(path, "t.parquet"), storage_options=s3.options)
    s3.reset()
    assert_describes(sc.scan(data["c1?"]), wide.iloc[:, 10:20])
    ranges = [request[2].removeprefix("bytes=").split("-") for request in s3.requests if request[2]]
    assert len(s3.requests) <= 12
    assert sum(int(last) - int(first) for first, last in ranges) < 0.2 * path.stat().st_size


def test_update_detects_new_and_changed_remote_files(s3, frame, tmp_path):
    data, target = sc.read(f"{s3.url}/d", storage_options=s3.options), f"{s3.url}/live.stats"
    s3.put(write_parquet(tmp_path / "t", frame[:200]), "d/1.parquet")
    sc.update(target, data)
    s3.put(write_parquet(tmp_path / "t", frame[200:]), "d/2.parquet")
    assert_describes(sc.update(target, data), frame)
    assert_describes(sc.load(target, storage_options=s3.options), frame)
    assert b"dummy" not in s3.files.cat(target)
    s3.put(write_parquet(tmp_path / "t", frame[199::-1]), "d/1.parquet")
    with pytest.raises(sc.InputError, match=r"d/1\.parquet has changed"):
        sc.update(target, data)


def test_update_follows_growing_zarr_array(s3, frame, tmp_path):
    array = zarr.create_array(
        f"{s3.url}/z", data=frame[:250].to_numpy(), chunks=(100, 7), storage_options=s3.options
    )
    sc.update(tmp_path / "s", f"{s3.url}/z", storage_options=s3.options)
    array.append(frame[250:].to_numpy())
    assert_describes(sc.update(tmp_path / "s", f"{s3.url}/z", storage_options=s3.options), frame)


def test_update_racing_calls_lose_no_rows(s3, frame, tmp_path):
    files, target = list(write_parts(tmp_path, frame, 4).iterdir()), f"{s3.url}/s"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda file: sc.update(target, file, storage_options=s3.options), files))
    assert sum(method == "PUT" and path.endswith("/s") for method, path, _ in s3.requests) > 4
    assert_describes(sc.load(target, storage_options=s3.options), frame)


def test_update_rejects_store_without_conditional_writes(s3):
    s3.before_request = lambda environ: environ.pop("HTTP_IF_MATCH", None)
    for target in (f"{s3.url}/s", "memory://live.stats"):
        with pytest.raises(sc.InputError, match="no conditional writes"):
            sc.update(target, PENGUINS, storage_options=s3.options)
    assert not s3.files.find(s3.url)


@pytest.mark.parametrize(
    "write",
    [lambda p, f: write_parts(p, f, 12), lambda p, f: write_zarr(p, f, chunks=(40, 7))],
    ids=["parquet", "zarr"],
)
@pytest.mark.usefixtures("small_tasks")
def test_scan_retries_transient_errors(write, s3, frame, tmp_path):
    url = s3.put(write(tmp_path / "d", frame), "d")
    s3.reset()
    s3.failing_share = 0.15
    without_botocore_retries = s3.options | {"config_kwargs": {"retries": {"max_attempts": 0}}}
    assert_describes(sc.scan(url, storage_options=without_botocore_retries), frame)
    assert s3.failures


def test_scan_reports_permanent_errors_without_credentials(s3, caplog):
    data = sc.read(s3.put(PENGUINS, "p.parquet"), storage_options=s3.options)
    with pytest.raises(FileNotFoundError, match="typo does not exist"):
        sc.scan(f"{s3.url}/typo", storage_options=s3.options)
    s3.reset()
    s3.failing_share, s3.failure = 1, ("403 Forbidden", "AccessDenied")
    with (
        caplog.at_level(logging.INFO),
        pytest.raises(sc.InputError, match=r"p\.parquet.*credentials") as caught,
    ):
        sc.scan(data)
    assert len(s3.requests) <= 3
    assert "dummy" not in "".join(
        [*traceback.format_exception(caught.value), caplog.text, repr(data)]
    )


def test_errors_redact_url_credentials():
    data = sc.read("memory://user:hunter2@bucket/t.parquet?token=abc")
    with pytest.raises(sc.InputError) as caught:
        sc.scan(data)
    assert "bucket/t.parquet" in str(caught.value)
    assert not any(secret in f"{caught.value}{data}" for secret in ("hunter2", "abc"))


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("name", ["out", "out.parquet", "out.zarr"])
def test_transform_to_writes_to_s3(name, s3, frame):
    model, target = sc.PCA(2).fit(frame), f"{s3.url}/{name}"
    with pytest.raises(sc.InputError, match="infinity"):
        model.transform_to(target, pd.concat([frame, frame * np.inf]), storage_options=s3.options)
    assert not s3.files.find(s3.url)
    model.transform_to(target, pd.concat([frame] * 2), storage_options=s3.options)
    with pytest.raises(sc.InputError, match="exists"):
        model.transform_to(target, frame, storage_options=s3.options)
    model.transform_to(target, frame[:99], storage_options=s3.options, overwrite=True)
    if name.endswith("zarr"):
        written = zarr.open_array(target, mode="r", storage_options=s3.options)[:]
    else:
        written = pd.concat(
            pd.read_parquet(io.BytesIO(s3.files.cat(file))) for file in s3.files.find(s3.url)
        )
    assert_close(written, model.transform(frame[:99]))


def test_transform_to_reports_old_output_that_cannot_be_deleted(s3, frame):
    """S3 answers a bulk delete with status 200, and lists the keys that failed in the body."""
    model, target = sc.PCA(2).fit(frame), f"{s3.url}/out"
    model.transform_to(target, frame, storage_options=s3.options)
    s3.refuses_deletes = True
    with pytest.raises(sc.InputError, match="AccessDenied"):
        model.transform_to(target, frame[:99], storage_options=s3.options, overwrite=True)
