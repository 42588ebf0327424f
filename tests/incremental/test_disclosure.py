"""Saved files hold neither single rows nor, unless an update wrote them, hashes of single rows."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_describes, correlated, write_parquet, write_zarr

import streamcca as sc
from streamcca.incremental import read_finished_state
from streamcca.storage.paths import Location

SECRET = pd.DataFrame({"a": [123456.78], "b": [42.4242], "c": [-7.77]})


def generate_frame(seed, row_count=150):
    return pd.DataFrame(correlated(row_count, 3, seed=seed), columns=list("abc"))


def test_update_merges_buckets_under_100_rows(tmp_path):
    frames = [
        generate_frame(0),
        generate_frame(1),
        SECRET,
        generate_frame(2),
        generate_frame(3, 99),
    ]
    for index, frame in enumerate(frames):
        write_parquet(tmp_path / f"d/{index}.parquet", frame)
        stats = sc.update(tmp_path / "s", tmp_path / "d")
        assert SECRET.to_numpy().tobytes() not in (tmp_path / "s").read_bytes()
    buckets = read_finished_state(Location.from_path(tmp_path / "s")).buckets
    assert [bucket.n_rows for bucket in buckets] == [150, 151, 249]
    assert_describes(stats, pd.concat(frames))


@pytest.mark.parametrize("cause", ["dropped rows", "zero weights", "group"])
def test_update_merges_bucket_with_one_effective_row(cause, tmp_path):
    options = {"missing": "drop", "weights": "w", "by": "site"}
    write_parquet(tmp_path / "d/0.parquet", generate_frame(0).assign(w=1, site="N"))
    sc.update(tmp_path / "s", tmp_path / "d", **options)
    change = {"dropped rows": {"a": np.nan}, "zero weights": {"w": 0}, "group": {"site": "S"}}
    others = generate_frame(1).assign(**{"w": 1, "site": "N"} | change[cause])
    rows = pd.concat([SECRET.assign(w=1, site="N"), others], ignore_index=True)
    write_parquet(tmp_path / "d/1.parquet", rows)
    sc.update(tmp_path / "s", tmp_path / "d")
    assert SECRET.to_numpy().tobytes() not in (tmp_path / "s").read_bytes()


@pytest.mark.parametrize("writer", ["save of update", "model", "scan -o", "merge"])
def test_save_writes_no_hash_of_single_row(writer, cli, tmp_path):
    write_parquet(tmp_path / "d/0.parquet", generate_frame(0))
    write_parquet(tmp_path / "d/1.parquet", SECRET)
    stats = sc.update(tmp_path / "live", tmp_path / "d")
    large, single = stats.manifest
    hashes = [large.sample[:8], single.sample, single.head.encode(), single.digests[0][1].encode()]
    assert all(value and value in (tmp_path / "live").read_bytes() for value in hashes)
    {
        "save of update": lambda: stats.save(tmp_path / "s"),
        "model": lambda: sc.PCA(1).fit_stats(stats).save(tmp_path / "s"),
        "scan -o": lambda: cli("scan", tmp_path / "d", "-o", tmp_path / "s"),
        "merge": lambda: cli("merge", tmp_path / "live", "-o", tmp_path / "s"),
    }[writer]()
    assert not any(value in (tmp_path / "s").read_bytes() for value in hashes)


def test_save_writes_no_hash_of_single_array_row(tmp_path):
    store = write_zarr(tmp_path / "z", SECRET.to_numpy(), chunks=(10, 3))
    sc.PCA(1).partial_fit(store).partial_fit(generate_frame(0).to_numpy()).stats_.save(
        tmp_path / "s"
    )
    (entry,) = sc.load(tmp_path / "s").manifest
    assert (entry.head, entry.tail, entry.sample, entry.digests) == ("", "", b"", ())
    with pytest.raises(sc.InputError, match="already been counted"):
        sc.load(tmp_path / "s") + sc.scan(store)
