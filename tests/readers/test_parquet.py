"""Parquet footers: read by the tasks where the files are many, and checked wherever read."""

import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import assert_close, assert_describes, lists, watch_footers, write_parquet, write_parts

import streamcca as sc

pytestmark = pytest.mark.usefixtures("small_tasks")


@pytest.fixture
def many(frame, tmp_path):
    """40 files, of which the caller opens 0, 13, 26 and 39."""
    return write_parts(tmp_path / "d", frame, 40)


def test_scan_reads_few_footers_when_planning(many, frame, monkeypatch):
    threads = watch_footers(monkeypatch)
    stats = sc.scan(many, folds=3)
    assert_describes(stats, frame)
    assert threads.count(threading.get_ident()) == 4
    alone = sum(sc.scan(file, folds=3) for file in many.iterdir())
    assert sorted(stats.manifest) == sorted(alone.manifest)
    assert_close(stats.group(1).cov(), alone.group(1).cov())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.drop(columns="x2"), r"part\.7\.parquet has no column 'x2'"),
        (lambda rows: rows.assign(x9=1.0), r"part\.0\.parquet has no column 'x9'"),
        (lambda rows: rows.astype({"x1": str}), r"'x1' of .*part\.7\.parquet holds .*string"),
    ],
)
def test_scan_validates_unsampled_file(change, message, many, frame):
    write_parquet(many / "part.7.parquet", change(frame[105:120]))
    for job in (sc.scan, lambda data: sc.scan(data, frame.y0)):
        with pytest.raises(sc.InputError, match=message):
            job(sc.read(many)["x*"])


def test_scan_accepts_compatible_schema_differences(many, frame):
    rows = frame[105:120].iloc[:, ::-1].assign(z=1.0, x_note="a")
    write_parquet(many / "part.7.parquet", rows)
    write_parquet(many / "part.7b.parquet", {"x0": pa.array([], pa.string())})
    assert_describes(sc.scan(sc.read(many)["x*"]), frame.filter(like="x"))


def test_scan_types_column_that_is_null_in_sampled_files(frame, tmp_path):
    for index in range(20):
        rows = frame[30 * index : 30 * index + 30]
        late = rows.x1 if index in (3, 4) else pa.nulls(30)
        write_parquet(tmp_path / f"{index}.parquet", {"x0": rows.x0, "x1": late})
    with pytest.warns(sc.DataWarning, match="540 of 600"):
        assert_describes(sc.scan(tmp_path, missing="drop"), frame[["x0", "x1"]][90:150])


def test_many_files_support_filters_lists_and_transform(frame, tmp_path):
    for index in range(40):
        rows = frame[15 * index : 15 * index + 15]
        columns = {"x0": rows.x0, "e": lists(rows[["x1", "x2"]].to_numpy(), fixed=False)}
        write_parquet(tmp_path / f"d/k={index % 2}/{index}.parquet", columns)
    expected = frame[(np.arange(600) // 15 % 2 == 1) & (frame.x0 > 9)][["x0", "x1", "x2"]]
    data = sc.read(tmp_path / "d", filter="k == 1 and x0 > 9")
    model = sc.PCA(2).fit(data)
    assert_describes(model.stats_, expected)
    model.transform_to(tmp_path / "out", data)
    assert_close(pd.read_parquet(tmp_path / "out"), model.transform(expected.to_numpy()))
    assert model.transform(tmp_path / "d").shape == (600, 2)


def write_with_changed_footer(path, old, new):
    content = path.read_bytes()
    start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    assert old in content[start:]
    path.write_bytes(content[:start] + content[start:].replace(old, new, 1))
    return path


def test_scan_rejects_inconsistent_row_counts(tmp_path):
    path = write_parquet(tmp_path / "t.parquet", {"a": np.arange(50.0)}, row_group_size=20)
    write_with_changed_footer(
        path, b"\x16\x64", b"\x16\x66"
    )  # Thrift for the total of 50, and for 51
    assert pq.read_metadata(path).num_rows == 51
    with pytest.raises(sc.InputError, match=r"t\.parquet cannot be read.*hold 50 rows.*says 51"):
        sc.scan(path)


@pytest.mark.parametrize("store_schema", [False, True])
def test_scan_rejects_schema_that_contradicts_column(store_schema, tmp_path):
    path = write_parquet(tmp_path / "t.parquet", {"a": np.arange(50.0)}, store_schema=store_schema)
    write_with_changed_footer(path, b"\x15\x0a\x25", b"\x15\x04\x25")  # DOUBLE becomes INT64
    assert pq.read_metadata(path).schema.column(0).physical_type == "INT64"
    with pytest.raises(sc.InputError, match="'a' holds DOUBLE, but its schema says INT64"):
        sc.scan(path)


def test_scan_handles_column_named_like_list_feature(frame, tmp_path):
    columns = {"emb": lists(frame[["x0", "x1"]].to_numpy()), "emb.0": frame.y0}
    path = write_parquet(tmp_path / "t.parquet", columns)
    stats = sc.scan(path)
    assert stats.columns == ["emb.0", "emb.1", "emb.0 (column)"]
    assert_describes(stats, frame[["x0", "x1", "y0"]])
    model = sc.PCA(1).fit_stats(stats, x=["emb.0 (column)", "emb.1"])
    assert_close(model.transform(path).compute(), model.transform(frame[["y0", "x1"]].to_numpy()))


@pytest.mark.parametrize("condition", [None, "x0 > 0"])
def test_scan_decodes_wide_file_in_column_groups(tmp_path, monkeypatch, condition):
    monkeypatch.setattr("streamcca.config.MAX_PARQUET_DECODE_COLUMNS", 3)
    monkeypatch.setattr("streamcca.config.MAX_READER_BYTES_PER_CORE", 1000)
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(900, 11))).add_prefix("x")
    rows.to_parquet(tmp_path / "wide.parquet", row_group_size=400)
    backwards = list(rows)[::-1]
    stats = sc.scan(sc.read(tmp_path / "wide.parquet", filter=condition)[backwards])
    assert_describes(stats, (rows.query(condition) if condition else rows)[backwards])
