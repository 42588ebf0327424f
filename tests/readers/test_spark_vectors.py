"""Spark ML's vector columns read like lists."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import assert_close, assert_describes

import streamcca as sc

# The SQL type of Spark's VectorUDT.
VECTOR = pa.struct(
    [
        pa.field("type", pa.int8(), nullable=False),
        ("size", pa.int32()),
        ("indices", pa.list_(pa.field("element", pa.int32(), nullable=False))),
        ("values", pa.list_(pa.field("element", pa.float64(), nullable=False))),
    ]
)


def encode_vector(row, is_sparse):
    if np.isnan(row).all():
        return None
    if not is_sparse:
        return {"type": 1, "values": row}
    return {"type": 0, "size": len(row), "indices": np.flatnonzero(row), "values": row[row != 0]}


def write_vectors(path, vectors):
    pq.write_table(pa.table({"features": pa.array(vectors, VECTOR)}), path, row_group_size=70)
    return path


@pytest.fixture
def rows(rng):
    return rng.normal(size=(300, 12)) * (rng.random((300, 12)) < 0.2)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("share_sparse", [0, 0.5, 1])
def test_scan_reads_dense_and_sparse_vectors(rows, rng, share_sparse, tmp_path):
    rows[[0, 150]] = np.nan
    vectors = list(map(encode_vector, rows, rng.random(300) < share_sparse))
    path, complete = (
        write_vectors(tmp_path / "a.parquet", vectors),
        np.delete(rows, [0, 150], axis=0),
    )
    with pytest.raises(sc.InputError, match=r"features.*row 0"):
        sc.scan(path)
    assert_describes(sc.scan(path, missing="drop"), complete)
    filled = np.where(np.isnan(rows), complete.mean(axis=0), rows)
    assert_describes(sc.scan(path, missing="mean"), filled)
    assert_describes(sc.scan(sc.read(path)["features.3"], missing="drop"), complete[:, [3]])
    pca = sc.PCA(2, missing="drop").fit(path)
    assert_close(np.asarray(pca.transform(path))[1:150], pca.transform(complete[:149]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": 13}, "13 values where 12"),
        ({"indices": [12], "values": [1.0]}, "indices do not fit"),
        ({"indices": [1, 2], "values": [1.0]}, "indices do not fit"),
    ],
)
def test_scan_names_malformed_vector(rows, change, message, tmp_path):
    vectors = [encode_vector(row, True) for row in rows]
    vectors[200] |= change
    with pytest.raises(sc.InputError, match=f"a.parquet.*row 200.*{message}"):
        sc.scan(write_vectors(tmp_path / "a.parquet", vectors))
