"""An update notices rewritten rows in the last, incomplete chunk or shard of a Zarr array."""

import numpy as np
import pytest
import zarr
from helpers import assert_describes

import streamcca as sc

# 600 rows of 256 columns exceed the last rows whose digest the ledger holds.
VALUES = np.random.default_rng(0).normal(size=(700, 256))
LAYOUTS = {
    "shard": {"chunks": (100, 256), "shards": (1000, 256)},
    "chunk": {"chunks": (1000, 128)},
}


def assert_mean(stats, values):
    assert stats.n_rows == len(values)
    np.testing.assert_allclose(stats.mean(), values.mean(axis=0))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("first_call", "appended_count"), [("update", 0), ("update", 100), ("scan", 0)]
)
def test_update_detects_rewritten_rows_in_last_chunk(layout, first_call, appended_count, tmp_path):
    store, path = tmp_path / "a.zarr", tmp_path / "stats"
    array = zarr.create_array(store, data=VALUES[:600], **LAYOUTS[layout])
    if first_call == "update":
        sc.update(path, store)
    else:
        sc.scan(store).save(path)
    array[0, 200] = 99
    array.append(VALUES[600 : 600 + appended_count])
    with pytest.raises(sc.InputError, match="changed in the rows before row 600"):
        sc.update(path, store)
    assert_mean(sc.update(path, store, on_change="rebuild"), array[:])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_update_accepts_appends_to_last_chunk(layout, tmp_path):
    store, path = tmp_path / "a.zarr", tmp_path / "stats"
    array = zarr.create_array(store, data=VALUES[:600], **LAYOUTS[layout])
    sc.scan(store).save(path)
    for stop in (650, 700, 700):
        array.append(VALUES[array.shape[0] : stop])
        assert_mean(sc.update(path, store), VALUES[:stop])


def test_update_accepts_appends_to_text_array(tmp_path):
    group, labels = zarr.create_group(tmp_path / "a.zarr"), np.array(["A", "B"] * 10, "T")
    group.create_array("x", data=VALUES[:20, :2], chunks=(100, 2))
    group.create_array("site", data=labels, chunks=(100,))
    sc.update(tmp_path / "stats", tmp_path / "a.zarr", by="site")
    group["x"].append(VALUES[20:40, :2])
    group["site"].append(labels)
    stats = sc.update(tmp_path / "stats", tmp_path / "a.zarr")
    assert_describes(stats.group("B"), VALUES[1:40:2, :2])
