"""Updates of directories whose files are rewritten, copied, compacted or half-written."""

import dataclasses
import os
import shutil
import time
import zipfile

import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import (
    assert_close,
    assert_describes,
    correlated,
    write_parquet,
    write_parts,
    write_zarr,
)
from tables import files_read

import streamcca as sc
from streamcca import config
from streamcca.incremental import read_finished_state
from streamcca.incremental.update import UpdateRequest, update_file
from streamcca.readers.files import FileChangedError
from streamcca.readers.parquet import ParquetDataset
from streamcca.storage.paths import FileVersion, Location


def read_buckets(path):
    return read_finished_state(Location.from_path(path)).buckets


def test_update_rebuild_reads_only_changed_bucket(tmp_path):
    frame = pd.DataFrame(correlated(30_000, 4, offset=1e8), columns=list("abcd"))
    frame.loc[15_000:15_009] *= 1e4  # subtracting these rows would leave no digits
    directory = write_parts(tmp_path / "d", frame, 300)
    sc.update(tmp_path / "s", directory, folds=3)
    frame.loc[15_000:15_009] = correlated(10, 4, seed=1, offset=1e8)
    write_parquet(directory / "part.150.parquet", frame[15_000:15_100])
    with files_read() as read:
        stats = sc.update(tmp_path / "s", directory, on_change="rebuild")
    assert len(read) <= 6 and len(stats.manifest) == 300
    assert_describes(stats, frame)
    assert_close(stats.group(2).cov(), sc.scan(directory, folds=3).group(2).cov())


@pytest.mark.usefixtures("small_tasks")
def test_update_rebuild_with_file_in_several_buckets(frame, tmp_path, monkeypatch):
    monkeypatch.setattr(config, "MAX_BUCKET_COUNT", 4)
    frame["kind"] = np.where(frame.index // 100 == 2, "rare", np.array(["a", "b"])[frame.index % 2])
    directory = write_parts(tmp_path / "d", frame, 6, row_group_size=10)
    data = sc.read(directory)[["x*", "kind"]]
    sc.update(tmp_path / "s", data)
    assert sum(len(bucket.manifest) for bucket in read_buckets(tmp_path / "s")) > 6
    for number in (2, 5, 0):
        (directory / f"part.{number}.parquet").unlink()
        stats = sc.update(tmp_path / "s", directory, on_change="rebuild")
        assert_describes(stats, pd.get_dummies(pd.read_parquet(directory).filter(regex="x|kind")))


@pytest.mark.parametrize(
    ("width", "n_buckets"), [(30, range(20, 21)), (200, range(2, 7)), (600, [0])]
)
def test_update_bounds_size_of_buckets(width, n_buckets, tmp_path):
    values = correlated(2000, width)
    (tmp_path / "d").mkdir()
    for index, some in enumerate(np.split(values, 20)):
        np.save(tmp_path / f"d/{index}.npy", some)
    sc.update(tmp_path / "s", tmp_path / "d")
    assert len(read_buckets(tmp_path / "s")) in n_buckets
    assert (tmp_path / "s").stat().st_size < 8 * width**2 + config.MIN_BUCKET_BYTES + 100_000
    (tmp_path / "d/0.npy").unlink()
    assert_describes(sc.update(tmp_path / "s", tmp_path / "d", on_change="rebuild"), values[100:])


def test_update_rebuild_discards_unlisted_rows(frame, tmp_path):
    for name, some in (("a", frame[:200]), ("b", frame[200:])):
        stats = sc.update(
            tmp_path / "s", write_parts(tmp_path / name, some, 4), on_change="rebuild"
        )
    assert_describes(stats, frame)
    (tmp_path / "b/part.0.parquet").unlink()
    assert_describes(sc.update(tmp_path / "s", tmp_path / "b", on_change="rebuild"), frame[300:])


@pytest.mark.parametrize("when", ["at once", "old ones first", "new ones first"])
@pytest.mark.parametrize("kind", ["floats", "held values", "whole numbers"])
def test_update_keep_refuses_sorted_split_and_mixed_rows(kind, when, frame, tmp_path):
    frame = {
        "floats": frame,
        "held values": frame.iloc[np.arange(600) // 3],
        "whole numbers": frame.round().astype(int),
    }[kind]
    sc.update(tmp_path / "s", directory := write_parts(tmp_path / "d", frame[:400], 4))
    for path in list(directory.iterdir()) if when != "new ones first" else ():
        path.unlink()
    if when == "old ones first":
        assert sc.update(tmp_path / "s", directory, on_change="keep").n_rows == 400
    write_parts(directory / "new", frame.sort_values(["x2", "x0"])[7:], 3)
    with pytest.raises(sc.InputError, match="would count twice"):
        sc.update(tmp_path / "s", directory, on_change="keep")
    assert sc.load(tmp_path / "s").n_rows == 400


@pytest.mark.parametrize("n_values", [2, 5, 12, 40, 10**9])
def test_update_keep_accepts_coincidentally_equal_rows(n_values, rng, tmp_path):
    frame = pd.DataFrame(rng.integers(0, n_values, (24_000, 3)), columns=list("abc"))
    for day in range(12):
        write_parquet(tmp_path / f"d/{day}.parquet", frame[2000 * day : 2000 * day + 2000])
        (tmp_path / f"d/{day - 2}.parquet").unlink(missing_ok=True)
        stats = sc.update(tmp_path / "s", tmp_path / "d", on_change="keep")
    assert_describes(stats, frame)


def test_update_keep_bounds_opens_per_new_file(frame, tmp_path):
    sc.update(tmp_path / "s", directory := write_parts(tmp_path / "d", frame[:500], 50))
    shutil.rmtree(directory)
    write_parts(directory / "new", frame[500:], 10)
    with files_read() as read:
        assert_describes(sc.update(tmp_path / "s", directory, on_change="keep"), frame)
    assert len(read) <= 30


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_update_refuses_copy_in_other_directory(suffix, frame, tmp_path):
    (tmp_path / "a").mkdir()
    for index in range(2):
        getattr(frame[index::2], f"to_{suffix}")(tmp_path / f"a/{index}.{suffix}", index=False)
    sc.update(tmp_path / "s", tmp_path / "a")
    before = (tmp_path / "s").read_bytes()
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    with pytest.raises(sc.InputError, match=rf"b/0.{suffix} is a copy of .*a/0.{suffix}"):
        sc.update(tmp_path / "s", tmp_path / "b")
    for on_change in ("keep", "rebuild"):
        (tmp_path / "s").write_bytes(before)
        assert_describes(sc.update(tmp_path / "s", tmp_path / "b", on_change=on_change), frame)
        assert_describes(sc.update(tmp_path / "s", tmp_path / "b"), frame)


def test_update_ingests_equal_files_in_one_directory(frame, tmp_path):
    sc.update(tmp_path / "s", write_parts(tmp_path / "d", frame, 1))
    shutil.copy(tmp_path / "d/part.0.parquet", tmp_path / "d/part.1.parquet")
    assert sc.update(tmp_path / "s", tmp_path / "d").n_rows == sc.scan(tmp_path / "d").n_rows


def test_update_defers_csv_with_partial_last_line(frame, tmp_path):
    (directory := tmp_path / "d").mkdir()
    frame[:300].to_csv(directory / "0.csv", index=False)
    text = frame[300:].to_csv(index=False)
    (directory / "1.csv").write_text(text[: text.index("\n", 5000) - 9])
    with pytest.warns(sc.DataWarning, match=r"1\.csv ends in mid-line"):
        assert_describes(sc.update(tmp_path / "s", directory), frame[:300])
    (directory / "1.csv").write_text(text.rstrip())  # some writers never end the last line
    os.utime(directory / "1.csv", (time.time() - 90,) * 2)
    assert_describes(sc.update(tmp_path / "s", directory), frame)


@pytest.mark.parametrize("options", [{}, {"zarr_format": 2}, {"shards": (100, 7)}])
def test_update_detects_change_to_early_zarr_rows(options, frame, tmp_path):
    values = frame.to_numpy()
    store = write_zarr(tmp_path / "z", values[:330], chunks=(50, 7), **options)
    sc.update(tmp_path / "s", store)
    (array := zarr.open_array(store)).append(values[330:])
    assert_describes(sc.update(tmp_path / "s", store), values)
    array[3, 3] = 99
    with pytest.raises(sc.InputError, match="has changed in the rows before row 600"):
        sc.update(tmp_path / "s", store)
    assert_describes(sc.update(tmp_path / "s", store, on_change="rebuild"), array[:])


@pytest.mark.parametrize("order", [["01", "2", "A"], ["A", "01", "2"]])
@pytest.mark.parametrize("role", ["by", "level"])
def test_update_keeps_one_type_per_hive_key(role, order, frame, tmp_path):
    def arguments(data):
        source = sc.read(data, categorical=["site"] if role == "level" else [])
        return source[["x0", "site"] if role == "level" else "x0"]

    by, model, batches = "site" if role == "by" else None, sc.PCA(1), []
    for index, site in enumerate([*order, "01"]):
        path = write_parquet(tmp_path / f"d/site={site}/{index}.parquet", frame[index::4])
        sc.update(tmp_path / "whole", arguments(tmp_path / "d"), by=by)
        sc.update(tmp_path / "listed", arguments([path]), by=by)
        batches.append(sc.scan(arguments([path]), by=by))
        model.partial_fit(arguments([path]))
    fresh = sc.scan(arguments(tmp_path / "d"), by=by)
    assert fresh.groups == ["01", "2", "A"] or fresh.columns[1:] == ["site=01", "site=2", "site=A"]
    for stats in (sc.load(tmp_path / "whole"), sc.load(tmp_path / "listed"), sum(batches)):
        assert (stats.groups, stats.columns) == (fresh.groups, fresh.columns)
        assert_close(stats.cov(), fresh.cov())
    assert_close(model.stats_.cov(), fresh.cov())


@pytest.mark.parametrize("action", ["scan", "update"])
def test_checkpoint_resumes_only_same_request(action, frame, tmp_path, small_tasks):
    a, b = (write_parts(tmp_path / n, frame * scale, 20) for n, scale in (("a", 1), ("b", 2)))
    first, second = ((a, b), (b, a)) if action == "scan" else ((a,), (b,))
    run = lambda *data: (  # noqa: E731
        sc.scan(*data, checkpoint=tmp_path / "s")
        if action == "scan"
        else sc.update(tmp_path / "s", *data)
    )
    with pytest.raises(KeyboardInterrupt), files_read(fail_at=15 * len(first)):
        run(*first)
    assert list(tmp_path.glob("s*"))
    assert_describes(run(*second), np.hstack([frame * 2, frame][: len(second)]))


def test_update_defers_footers_of_many_old_files(frame, tmp_path, monkeypatch):
    directory = write_parts(tmp_path / "d", frame, 120)
    for path in directory.iterdir():
        os.utime(path, (time.time() - 4000,) * 2)
    (directory / "new.parquet").write_bytes(b"PAR1")
    opened, original = [], ParquetDataset.open_file
    monkeypatch.setattr(ParquetDataset, "open_file", lambda *a: opened.append(a) or original(*a))
    with pytest.warns(sc.DataWarning, match="new.parquet cannot be read yet"):
        assert_describes(sc.update(tmp_path / "s", directory), frame)
    assert len(opened) < 10


def test_update_file_applies_min_file_age(frame, tmp_path):
    directory, target = write_parts(tmp_path / "d", frame, 2), Location.from_path(tmp_path / "s")
    os.utime(directory / "part.0.parquet", (time.time() - 90,) * 2)
    request = UpdateRequest({"x": sc.read(directory)}, min_file_age=60)
    assert update_file(target, request, None).stats.n_rows == 300
    (directory / "part.0.parquet").touch()
    with pytest.raises(FileChangedError, match="is being written"):
        update_file(target, request, None)


def test_update_rejects_url_without_version(frame, tmp_path, monkeypatch):
    monkeypatch.setattr(
        FileVersion, "from_info", lambda info: FileVersion(size := info["size"], f"{size}:0.0", 0)
    )
    url = f"memory://{tmp_path.name}/a.parquet"
    frame.to_parquet(url)
    sc.update(tmp_path / "s", url)
    frame.rename(columns={"x0": "x1", "x1": "x0"}).to_parquet(url)
    with pytest.raises(sc.InputError, match="may have changed"):
        sc.update(tmp_path / "s", url)


def test_update_migrates_legacy_url_without_archive(frame, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", frame.to_csv(index=False))
    stats = sc.scan(url := f"zip://a.csv::{tmp_path}/a.zip")
    (entry,) = stats.manifest
    size = entry.version.partition(":")[0]
    old = entry._replace(location="zip://a.csv", version=f"{size}:0.0", has_legacy_name=True)
    dataclasses.replace(stats, manifest=(old,)).save(tmp_path / "s")
    stats = sc.update(tmp_path / "s", url)
    assert (stats.n_rows, stats.manifest[0][:2]) == (600, entry[:2])


def test_update_detects_change_to_early_zarr_rows_after_fit(frame, tmp_path, small_tasks):
    store = write_zarr(tmp_path / "z", frame.to_numpy(), chunks=(50, 7))
    sc.PCA(1).fit(store).save(tmp_path / "m")
    (array := zarr.open_array(store)).append(frame.to_numpy()[:70])
    sc.PCA(1).fit(store).save(tmp_path / "n")
    assert_describes(sc.update(tmp_path / "m", store).stats_, array[:])
    array[3, 3] = 99
    with pytest.raises(sc.InputError, match="has changed in the rows before row 670"):
        sc.update(tmp_path / "n", store)
