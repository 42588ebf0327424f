"""Rows are paired by position, unless their labels show that to be a mistake."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from helpers import assert_describes, correlated, write_parquet, write_parts

import streamcca as sc

X, Y = ["x0", "x1", "x2", "x3"], ["y0", "y1", "y2"]
INDEXES = {
    "range": lambda n: pd.RangeIndex(n),
    "text": lambda n: pd.Index([f"s{i}" for i in range(n)]),
    "times": lambda n: pd.date_range("2020-01-01", periods=n, tz="Asia/Tokyo"),
    "levels": lambda n: pd.MultiIndex.from_product([["a", "b"], range(n // 2)]),
    "mixed": lambda n: pd.Index([i if i % 2 else f"s{i}" for i in range(n)]),
    "repeated": lambda n: pd.Index(np.arange(n) // 7),
}


def shuffle_rows(rows):
    return rows.sample(frac=1, random_state=0)


def store_rows(rows, path):
    rows.to_parquet(path)
    return path


@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("role", ["y", "weights", "covariates", "by"])
def test_scan_rejects_permuted_index(index, role, frame):
    frame.index = INDEXES[index](600)
    other = frame.y0.abs().round() + 1
    with pytest.raises(sc.InputError, match=r"same index in another order.*y\.loc\[X\.index\]"):
        sc.scan(frame[X], **{role: shuffle_rows(other)})
    assert sc.scan(frame[X], **{role: other.copy()}).n_rows == 600


def test_scan_accepts_unrelated_labels(frame, tmp_path):
    mixed = shuffle_rows(frame)
    assert_describes(sc.scan(frame[X], frame[Y].set_index(frame.index + 1)), frame)
    assert_describes(sc.scan(mixed[X][:300], mixed[Y][:300].reset_index(drop=True)), mixed[:300])
    x = write_parquet(tmp_path / "x.parquet", frame[X].assign(id=np.arange(600)))
    y = write_parquet(tmp_path / "y.parquet", frame[Y].assign(id=np.arange(600) + 600))
    assert_describes(sc.scan(sc.read(x)["x*"], sc.read(y)["y*"]), frame)


@pytest.mark.parametrize("x_form", ["frame", "file", "dask"])
@pytest.mark.parametrize("y_form", ["frame", "file", "dask"])
def test_scan_checks_index_in_any_storage(x_form, y_form, frame, tmp_path):
    def convert_rows(rows, form, name):
        if form == "dask":
            return dd.from_pandas(rows, 3, sort=False)
        return store_rows(rows, tmp_path / name) if form == "file" else rows

    x = convert_rows(frame[X], x_form, "x.parquet")
    with pytest.raises(sc.InputError, match="same index in another order"):
        sc.scan(x, convert_rows(shuffle_rows(frame[Y]), y_form, "y.parquet"))
    assert_describes(sc.scan(x, convert_rows(frame[Y], y_form, "y.parquet")), frame)


def test_scan_rejects_dask_frame_shuffled_within_partitions(frame):
    both = dd.from_pandas(frame, 3)
    with pytest.raises(sc.InputError, match="same index in another order"):
        sc.scan(both[X], shuffle_rows(both[Y]))


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("ids", [np.arange(600), np.array([f"s{i}" for i in range(600)])])
@pytest.mark.parametrize("moved", [slice(None), slice(0, 2), slice(598, None)])
def test_scan_rejects_permuted_id_column(ids, moved, frame, tmp_path, monkeypatch):
    monkeypatch.setattr("streamcca.config.COMPARED_LABEL_COUNT", 50)
    rows, order = frame.assign(id=ids, year=2020), np.arange(600)
    order[moved] = order[moved][::-1]
    x = sc.read(write_parts(tmp_path / "x", rows[["year", "id", *X]], 20))["x*"]
    y = sc.read(write_parts(tmp_path / "y", rows[["id", "year", *Y]].iloc[order], 3))["y*"]
    for job in (sc.scan, sc.CCA().fit, lambda *views: sc.update(tmp_path / "s", *views)):
        with pytest.raises(sc.InputError, match="same values of 'id' in another order.*Sort both"):
            job(x, y)
    assert not (tmp_path / "s").exists()


def test_scan_prefers_matching_id_to_mismatched_column(frame):
    rows = frame.assign(id=[f"s{i}" for i in range(600)])
    x, y = rows.assign(rank=rows.x0.argsort()), rows.assign(rank=rows.y0.argsort())
    assert_describes(sc.scan(sc.read(x)["x*"], sc.read(y)["y*"]), frame)


def test_scan_reads_only_ends_of_matching_labels(tmp_path, monkeypatch):
    monkeypatch.setattr("streamcca.config.COMPARED_LABEL_COUNT", 100)
    rows = pd.DataFrame(correlated(5000, 2), columns=["a", "b"]).assign(id=np.arange(5000))
    x, y = (write_parquet(tmp_path / n, rows[[n, "id"]], row_group_size=100) for n in "ab")
    read, original = [], pq.ParquetFile.iter_batches

    def count_batches(*args, **kwargs):
        for batch in original(*args, **kwargs):
            read.append(len(batch) * ("id" in batch.schema.names))
            yield batch

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", count_batches)
    assert_describes(sc.scan(sc.read(x)["a"], sc.read(y)["b"]), rows[["a", "b"]])
    assert sum(read) == 400


@pytest.mark.parametrize("n_compared", [50, 5000])
def test_scan_compares_id_between_csv_and_parquet(n_compared, frame, tmp_path, monkeypatch):
    monkeypatch.setattr("streamcca.config.COMPARED_LABEL_COUNT", n_compared)
    rows = frame.assign(id=np.arange(600))
    x = sc.read(write_parts(tmp_path / "x", rows[["id", *X]], 2))["x*"]
    rows[["id", *Y]].to_csv(path := tmp_path / "y.csv", index=False)
    assert_describes(sc.scan(x, sc.read(path)["y*"]), frame)
    shuffle_rows(rows[["id", *Y]]).to_csv(path, index=False)
    with pytest.raises(sc.InputError, match="same values of 'id' in another order"):
        sc.scan(x, sc.read(path)["y*"])
