"""Which files of a directory count, and what is said of the others."""

import gzip
import json

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import assert_describes, write_parquet, write_zarr
from pyarrow import feather

import streamcca as sc
from streamcca.storage import registry


def test_scan_lists_files_in_natural_order(tmp_path):
    expected = ["a1/part.2", "a1/part.10", "a2/part.01", "a2/part.1", "a10/part.0", "b"]
    for index, name in enumerate(expected):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pd.DataFrame({"index": [float(index)]}).to_parquet(tmp_path / f"{name}.parquet")
    assert sc.scan(tmp_path, np.arange(len(expected))).corr().iloc[0, 1] == pytest.approx(1)


@pytest.mark.parametrize(
    "suffix", [s for f in registry.FILES if f.opener and not f.has_log for s in f.suffixes]
)
def test_save_rejects_existing_data_file(suffix, frame, tmp_path):
    path = tmp_path / f"data.{suffix}"
    path.write_bytes(b"data")
    with pytest.raises(sc.InputError, match="is a data file"):
        sc.scan(frame).save(path)
    assert path.read_bytes() == b"data"


@pytest.mark.parametrize("asked", ["", "*", "*.parquet*"])
def test_scan_detects_parquet_with_unknown_suffix(asked, frame, tmp_path):
    odd = write_parquet(tmp_path / "a.parquet.2024-01-02", frame[200:])
    assert_describes(sc.scan(tmp_path / asked), frame[200:])
    usual = write_parquet(tmp_path / "a.parquet", frame[:200])
    with pytest.raises(sc.InputError, match=r"2024-01-02 is Parquet under another suffix.*list"):
        sc.scan(tmp_path / asked)
    assert_describes(sc.scan([usual, odd]), frame)
    assert_describes(sc.scan(tmp_path / "*.parquet"), frame[:200])


@pytest.fixture(params=["local", "s3"])
def scan_path(request, tmp_path):
    """Scan a path in `tmp_path`, there or from a copy on S3."""
    if request.param == "local":
        return lambda path: sc.scan(tmp_path / path)
    s3 = request.getfixturevalue("s3")
    return lambda path: sc.scan(
        f"{s3.put(tmp_path / 'out', 'out').removesuffix('out')}{path}", storage_options=s3.options
    )


@pytest.mark.parametrize("asked", ["out", "out/k=1", "out/*/*.parquet"])
def test_scan_follows_spark_stream_log(asked, scan_path, frame, tmp_path):
    def log(batch, *names):
        entries = [{"path": f"hdfs://old/place/k=1/{name}", "action": "add"} for name in names]
        (directory / batch).write_text("\n".join(["v1", *map(json.dumps, entries)]))

    (directory := tmp_path / "out/_spark_metadata").mkdir(parents=True)
    for index, name in enumerate(["a", "b c", "d", "expired", "failed"]):
        write_parquet(tmp_path / f"out/k=1/part-{name}.parquet", frame[index % 3 :: 3])
    log("8", "part-expired.parquet")
    log("9.compact", "part-a.parquet", "part-b%20c.parquet")
    log("10", "part-d.parquet")
    log(".11.tmp", "part-failed.parquet")
    assert_describes(scan_path(asked), frame)


@pytest.mark.parametrize("asked", ["out", "out/*.parquet"])
def test_scan_follows_databricks_commit_files(asked, scan_path, frame, tmp_path):
    names = [f"part-0000{i}-tid-{job}-ab-{i}-c000.parquet" for i, job in enumerate([1, 2, 2, 3, 4])]
    replaced, current, _retried, _running, vacuumed = names
    for name in names:
        rows = frame[:100] if name == current else frame[100:] if name == vacuumed else frame
        write_parquet(tmp_path / "out" / name, rows)
    for job, added, removed in ((1, [replaced], []), (2, [current], [replaced])):
        commit = json.dumps({"added": added, "removed": removed})
        (tmp_path / f"out/_committed_{job}").write_text(commit)
    for job in (1, 2, 3):
        (tmp_path / f"out/_started_{job}").touch()
    assert_describes(scan_path(asked), frame)


def test_scan_rejects_incomplete_spark_log(frame, tmp_path):
    (log := tmp_path / "_spark_metadata").mkdir()
    write_parquet(tmp_path / "part-0.parquet", frame)
    with pytest.raises(sc.InputError, match="committed no file"):
        sc.scan(tmp_path)
    (log / "0").write_text('v1\n{"path": "/part-0.parq')
    with pytest.raises(sc.InputError, match="_spark_metadata cannot be read"):
        sc.scan(tmp_path)
    (log / "0").write_text('v1\n{"path": "/part-0.parquet"}')
    write_parquet(tmp_path / "by_hand.parquet", frame)
    with pytest.warns(sc.DataWarning, match="by_hand.parquet is left out"):
        assert_describes(sc.scan(tmp_path), frame)


def test_scan_reads_directory_of_zarr_stores(scan_path, frame, tmp_path):
    for index in range(2):
        write_zarr(tmp_path / f"out/{index}.zarr", frame[index::2])
    assert_describes(scan_path("out"), frame)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.feather", r"does not read \(Arrow IPC\).*pyarrow.dataset"),
        ("arrow.bin", "Arrow IPC"),
        ("a.xlsx", "Excel.*as CSV"),
        ("a.json", "JSON"),
        ("a.data", "names no other format"),
        ("a.gz", "gzip"),
        ("arrow.parquet", "holds Arrow IPC, not Parquet"),
        ("hdf5.parquet", "holds NetCDF or HDF5, not Parquet"),
    ],
)
def test_scan_names_unsupported_format(name, message, frame, tmp_path):
    path = tmp_path / name
    if name.startswith("arrow") or name.endswith("feather"):
        feather.write_feather(pa.table(frame), path)
    elif name.startswith("hdf5"):
        with h5py.File(path, "w") as file:
            file["a"] = frame.to_numpy()
    else:
        text = frame.to_csv().encode()
        path.write_bytes(gzip.compress(text) if name.endswith("gz") else text)
    with pytest.raises(sc.InputError, match=message) as caught:
        sc.scan(path)
    assert "remove" not in str(caught.value)


def test_scan_reports_corrupt_file_in_its_own_format(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"a,b\n" + b"1,2\n" * 99_999)[:-50])
    with pytest.raises(sc.InputError, match="cannot be read as CSV"):
        sc.scan(tmp_path / "a.csv.gz")


def test_scan_names_unsupported_format_of_directory(tmp_path):
    (tmp_path / "a.orc").write_bytes(b"ORC")
    with pytest.raises(sc.InputError, match=r"holds no Parquet.*a\.orc .*\(ORC\)"):
        sc.scan(tmp_path)


@pytest.mark.parametrize("pattern", ["", "*", "*/*.parquet", "**/*.parquet", "*/a.parquet"])
def test_scan_rejects_broken_link_to_directory(pattern, frame, tmp_path):
    write_parquet(tmp_path / "year=2023" / "a.parquet", frame)
    (tmp_path / "notes.txt").symlink_to(tmp_path / "absent")
    (tmp_path / "_latest").symlink_to(tmp_path / "absent")
    assert sc.scan(tmp_path / pattern).n_rows == len(frame)
    (tmp_path / "year=2024").symlink_to(tmp_path / "unmounted")
    with pytest.raises(sc.InputError, match="year=2024 is a broken link"):
        sc.scan(tmp_path / pattern)
