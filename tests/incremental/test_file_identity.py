"""A file is skipped only on proof, and refused only on evidence beyond chance."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import anndata
import filelock
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import zarr
from helpers import assert_close, assert_describes, lists, write_parquet, write_zarr

import streamcca as sc
from streamcca.execution import reduction
from streamcca.incremental.fingerprints import Match, Screening, compute_log_probability
from streamcca.storage import atomic


def generate_frame(seed, row_count=200):
    values = np.random.default_rng(seed).normal(size=(row_count, 3))
    return pd.DataFrame(values, columns=list("abc"))


def generate_coarse_frame(kind, seed):
    rng = np.random.default_rng([seed, 7])
    alarms = (rng.random((500, 3)) < 0.01).astype(float)
    daylight = np.maximum(np.sin((np.arange(288) / 12 - 6) / 12 * np.pi), 0)[:, None]
    values = {
        "rare events": lambda: alarms,
        "rounded": lambda: rng.normal(20, 1, (1440, 3)).round(1),
        "zero runs": lambda: (daylight * rng.uniform(50, 100, (288, 3))).round(2),
        "constant": lambda: np.full((50, 3), 12.345),
        "one row": lambda: rng.integers(0, 2, (1, 3)),
        "time of day": lambda: np.column_stack([np.arange(500), alarms[:, :2]]),
        "random walk": lambda: rng.normal(0, 0.3, (1000, 3)).cumsum(axis=0).round(),
    }[kind]()
    return pd.DataFrame(values, columns=list("abc"))


def write_frames(directory, frames):
    for index, frame in enumerate(frames):
        write_parquet(directory / f"{index}.parquet", frame)
    return directory


@pytest.fixture
def without_scan_digests(monkeypatch):
    """Make each scan count as a large one."""
    monkeypatch.setattr(reduction, "MAX_DIGESTED_SCAN_VALUES", 0)


@pytest.mark.parametrize(
    "kind",
    ["rare events", "rounded", "zero runs", "constant", "one row", "time of day", "random walk"],
)
def test_update_keep_counts_new_coarse_files(kind, tmp_path):
    frames = [generate_coarse_frame(kind, seed) for seed in range(6)]
    for index, frame in enumerate(frames):
        path = write_parquet(tmp_path / f"d/{index}.parquet", frame)
        os.utime(path, (1e9, 1e9))  # as in an archive with normalized times
        (tmp_path / f"d/{index - 1}.parquet").unlink(missing_ok=True)
        stats = sc.update(tmp_path / "s", tmp_path / "d", on_change="keep")
    assert_describes(stats, pd.concat(frames))


@pytest.mark.parametrize("key", ["text", "string view", "time", "directory"])
def test_update_keep_counts_file_with_other_group_key(key, tmp_path):
    days = ["2024-01-01", "2024-01-02"]
    options = {"period": "D"} if key == "time" else {}
    for day in days:
        shutil.rmtree(tmp_path / "d", ignore_errors=True)
        if key == "directory":
            write_parquet(tmp_path / f"d/day={day}/0.parquet", generate_frame(0))
        else:
            frame = generate_frame(0).assign(day=pd.Timestamp(day) if options else day)
            table = pa.table(frame)
            if key == "string view":
                table = table.set_column(3, "day", table["day"].cast(pa.string_view()))
            write_parquet(tmp_path / f"d/{day}.parquet", table)
        stats = sc.update(tmp_path / "s", tmp_path / "d", by="day", on_change="keep", **options)
    assert stats.groups == days
    assert all(entry.head and entry.sample and entry.digests for entry in stats.manifest)
    assert_describes(stats.group(days[1]), generate_frame(0))


@pytest.mark.parametrize("row", [0, 9, 1500])
def test_update_keep_refuses_file_that_differs_in_one_value(row, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(2000, 20))).add_prefix("x")
    sc.update(tmp_path / "s", write_frames(tmp_path / "d", [frame]))
    edited = frame.copy()
    edited.loc[row, "x1"] *= -1  # a column that is not probed
    (tmp_path / "d/0.parquet").unlink()
    write_parquet(tmp_path / "d/1.parquet", edited)
    with pytest.raises(sc.InputError, match=r"1\.parquet seems.*2,000 rows.*overlap='add'"):
        sc.update(tmp_path / "s", tmp_path / "d", on_change="keep")
    shutil.copy(tmp_path / "s", tmp_path / "t")
    for path, overlap, expected in (("s", "add", [frame, edited]), ("t", "skip", [frame])):
        sc.update(tmp_path / path, tmp_path / "d", on_change="keep", overlap=overlap)
        stats = sc.update(tmp_path / path, tmp_path / "d", on_change="keep")
        assert_describes(stats, pd.concat(expected))


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("row_filter", [None, "a > 0"])
def test_update_keep_proves_concatenation_in_other_row_groups(row_filter, tmp_path):
    frame = generate_frame(0, 300)
    is_null = np.arange(300) == 170
    table = pa.table(frame).append_column("vector", lists(generate_frame(1, 300).to_numpy()))
    table = table.append_column("count", pa.array(np.arange(300) % 7, mask=is_null))
    table = table.append_column("flag", pa.array(np.arange(300) % 3 == 0, mask=is_null))
    table = table.append_column("site", pa.array(list("NS") * 150).dictionary_encode())
    for index in range(2):
        write_parquet(
            tmp_path / f"d/{index}.parquet", table[150 * index :][:150], row_group_size=40
        )
    source = sc.read(tmp_path / "d", filter=row_filter)
    expected = sc.update(tmp_path / "s", source, by="site", missing="drop")
    shutil.rmtree(tmp_path / "d")
    write_parquet(tmp_path / "d/all.parquet", table, row_group_size=110)
    actual = sc.update(tmp_path / "s", source, on_change="keep")
    assert actual.n_rows == expected.n_rows
    assert_close(actual.cov(), expected.cov())


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_update_skip_counts_rest_of_file_with_proven_start(suffix, tmp_path):
    frame = generate_frame(0, 300)
    (tmp_path / "d").mkdir()
    getattr(frame[:200], f"to_{suffix}")(tmp_path / f"d/0.{suffix}", index=False)
    sc.update(tmp_path / "s", tmp_path / "d")
    (tmp_path / f"d/0.{suffix}").unlink()
    getattr(frame, f"to_{suffix}")(tmp_path / f"d/1.{suffix}", index=False)
    with pytest.raises(sc.InputError, match="begins with the rows of.*the 200 rows"):
        sc.update(tmp_path / "s", tmp_path / "d", on_change="keep")
    sc.update(tmp_path / "s", tmp_path / "d", on_change="keep", overlap="skip")
    assert_describes(sc.update(tmp_path / "s", tmp_path / "d"), frame)


@pytest.mark.parametrize("on_change", ["keep", None])
def test_update_counts_new_file_under_name_of_gone_file(on_change, tmp_path):
    frames = [generate_frame(seed) for seed in range(4)]
    sc.update(tmp_path / "s", write_frames(tmp_path / "d", frames[:2]))
    for frame in frames[2:]:
        (tmp_path / "d/0.parquet").unlink()
        sc.update(tmp_path / "s", tmp_path / "d", on_change="keep")
        write_parquet(tmp_path / "d/0.parquet", frame)
        stats = sc.update(tmp_path / "s", tmp_path / "d", on_change=on_change)
    assert_describes(stats, pd.concat(frames))


@pytest.mark.usefixtures("without_scan_digests")
@pytest.mark.parametrize("origin", ["update", "scan"])
def test_update_does_not_recount_copied_directory(origin, tmp_path):
    frames = [generate_coarse_frame(kind, 0) for kind in ("zero runs", "constant", "rare events")]
    old = write_frames(tmp_path / "old", frames)
    if origin == "update":
        sc.update(tmp_path / "s", old)
    else:
        sc.scan(old).save(tmp_path / "s")
    new = shutil.copytree(old, tmp_path / "new", copy_function=shutil.copy)
    with pytest.raises(sc.InputError, match=r"0\.parquet is a copy of.*838 rows.*overlap='skip'"):
        sc.update(tmp_path / "s", new)
    assert_describes(sc.update(tmp_path / "s", new, on_change="keep"), pd.concat(frames))


def test_update_keep_skips_each_of_two_copies(tmp_path):
    sc.update(tmp_path / "s", write_frames(tmp_path / "old", [generate_frame(0)]))
    new = write_frames(tmp_path / "new", [generate_frame(seed) for seed in (0, 1, 0)])
    expected = pd.concat([generate_frame(0), generate_frame(1)])
    assert_describes(sc.update(tmp_path / "s", new, on_change="keep"), expected)


@pytest.mark.parametrize("suffix", ["npy", "h5ad"])
def test_update_keep_proves_rename_of_array_file(suffix, tmp_path):
    values = np.maximum(generate_frame(0).to_numpy(), 0)
    (tmp_path / "d").mkdir()
    path = tmp_path / f"d/0.{suffix}"
    if suffix == "npy":
        np.save(path, np.asfortranarray(values))
    else:
        anndata.AnnData(scipy.sparse.csr_matrix(values)).write_h5ad(path)
    sc.update(tmp_path / "s", tmp_path / "d")
    path.rename(path.with_stem("1"))
    assert_describes(sc.update(tmp_path / "s", tmp_path / "d", on_change="keep"), values)


def test_update_refuses_copied_zarr_array(tmp_path):
    values = pd.concat(generate_coarse_frame("zero runs", seed) for seed in range(2)).to_numpy() + 1
    sc.scan(write_zarr(tmp_path / "old", values[:288], chunks=(100, 3))).save(tmp_path / "s")
    new = shutil.copytree(tmp_path / "old", tmp_path / "new")
    zarr.open_array(new).append(values[288:])
    with pytest.raises(sc.InputError, match="new seems to hold rows of .*old"):
        sc.update(tmp_path / "s", new)
    assert_describes(sc.update(tmp_path / "s", new, overlap="skip"), values)


@pytest.mark.usefixtures("without_scan_digests")
@pytest.mark.parametrize("change", ["renamed", "concatenated", "sorted"])
def test_update_keep_refuses_moved_rows_without_digest(change, tmp_path):
    frames = [generate_frame(seed) for seed in range(2)]
    sc.scan(write_frames(tmp_path / "d", frames)).save(tmp_path / "s")
    (tmp_path / "d/0.parquet").rename(tmp_path / "d/moved.parquet")
    if change != "renamed":
        (tmp_path / "d/1.parquet").unlink()
        rows = pd.concat(frames, ignore_index=True)
        rows = rows.sort_values("a", ignore_index=True) if change == "sorted" else rows
        write_parquet(tmp_path / "d/moved.parquet", rows)
    with pytest.raises(sc.InputError, match=r"moved\.parquet seems to hold"):
        sc.update(tmp_path / "s", tmp_path / "d", on_change="keep")


def test_update_keep_refuses_shuffled_compaction_of_tiny_files(tmp_path):
    frame = generate_frame(0, 60)
    frames = [frame[row : row + 2] for row in range(0, 60, 2)]
    sc.update(tmp_path / "s", write_frames(tmp_path / "d", frames))
    shutil.rmtree(tmp_path / "d")
    write_parquet(tmp_path / "d/all.parquet", frame.sort_values("a"))
    with pytest.raises(sc.InputError, match=r"all\.parquet seems to hold"):
        sc.update(tmp_path / "s", tmp_path / "d", on_change="keep")


@pytest.mark.parametrize("value_count", [40, 300, 2000, 20_000])
def test_compute_log_probability_bounds_simulated_rate(value_count):
    rng = np.random.default_rng(value_count)
    log_probabilities = []
    for _ in range(400):
        sample = np.unique(rng.integers(0, value_count, 32))
        values, counts = np.unique(rng.integers(0, value_count, 100), return_counts=True)
        matches = [Match("", 0, 0.0)] * int(np.isin(sample, values).sum())
        screening = Screening([], 1, 100, int(counts[counts > 1].sum()))
        log_probabilities.append(compute_log_probability(screening, matches, len(sample), 0))
    assert np.mean(np.array(log_probabilities) < np.log(0.05)) <= 0.05
    assert min(log_probabilities) > np.log(1e-3)


@pytest.mark.parametrize("on_change", ["rebuild", "keep"])
def test_update_detects_retargeted_symlink(on_change, tmp_path):
    frames, link = [generate_frame(seed) for seed in range(3)], tmp_path / "current"
    link.symlink_to(write_frames(tmp_path / "v1", frames[:2]))
    sc.update(tmp_path / "s", link)
    link.unlink()
    link.symlink_to(write_frames(tmp_path / "v2", [pd.concat(frames[:2]), frames[2]]))
    with pytest.raises(sc.InputError, match=r"v1/0\.parquet.* has vanished.* 400 of the 400"):
        sc.update(tmp_path / "s", link)
    with (
        pytest.warns(UserWarning, match="up to 400 of") if on_change == "rebuild" else nullcontext()
    ):
        assert_describes(sc.update(tmp_path / "s", link, on_change=on_change), pd.concat(frames))


def test_update_rebuild_reports_discarded_rows(tmp_path):
    frames = [generate_frame(seed, 100 + seed) for seed in range(3)]
    sc.update(tmp_path / "s", write_frames(tmp_path / "d", frames))
    (tmp_path / "d/0.parquet").unlink()
    sc.update(tmp_path / "s", tmp_path / "d", on_change="keep")
    (tmp_path / "d/1.parquet").unlink()
    with pytest.raises(sc.InputError, match="'rebuild'.* up to 201 of the 303"):
        sc.update(tmp_path / "s", tmp_path / "d")
    with pytest.warns(UserWarning, match="up to 201 of the 303"):
        assert_describes(sc.update(tmp_path / "s", tmp_path / "d", on_change="rebuild"), frames[2])


@pytest.mark.parametrize("overlap", ["add", "skip"])
def test_update_requires_overlap_once_for_rows_from_memory(overlap, cli, tmp_path):
    frames = [generate_frame(seed) for seed in range(3)]
    sc.PCA(2).fit(frames[0]).save(tmp_path / "m")
    write_frames(tmp_path / "d", frames[:2] if overlap == "skip" else frames[1:2])
    for on_change in (None, "keep", "rebuild"):
        with pytest.raises(sc.InputError, match="200 of the counted rows came from memory"):
            sc.update(tmp_path / "m", tmp_path / "d", on_change=on_change)
    assert "--overlap skip" in cli("update", tmp_path / "m", tmp_path / "d")[2]
    assert cli("update", tmp_path / "m", tmp_path / "d", "--overlap", overlap)[0] == 0
    write_parquet(tmp_path / "d/9.parquet", frames[2])
    assert_describes(sc.update(tmp_path / "m", tmp_path / "d").stats_, pd.concat(frames))


def test_update_skip_refuses_source_with_too_few_rows(tmp_path):
    sc.scan(generate_frame(0)).save(tmp_path / "s")
    write_frames(tmp_path / "d", [generate_frame(0)[:150]])
    with pytest.raises(sc.InputError, match="overlap='skip'.* at least 50 of them"):
        sc.update(tmp_path / "s", tmp_path / "d", overlap="skip")
    with pytest.raises(sc.InputError, match="overlap.*'maybe'"):
        sc.update(tmp_path / "s", tmp_path / "d", overlap="maybe")
    assert sc.load(tmp_path / "s").n_rows == 200


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_partial_fit_counts_only_appended_rows(suffix, tmp_path):
    frame, path, model = generate_frame(0, 600), tmp_path / f"log.{suffix}", sc.PCA(2)
    for stop in (200, 400, 600):
        getattr(frame[:stop], f"to_{suffix}")(path, index=False)
        assert_describes(model.partial_fit(path).stats_, frame[:stop])
    with pytest.raises(sc.InputError, match="already been counted"):
        model.partial_fit(path)
    getattr(frame.drop(50), f"to_{suffix}")(path, index=False)
    with pytest.raises(sc.InputError, match="600 rows were counted, but begins with the same"):
        model.partial_fit(path)


def test_partial_fit_counts_replaced_file_with_equal_start(tmp_path):
    frames, model = [generate_coarse_frame("zero runs", seed) for seed in range(2)], sc.PCA(2)
    for frame in frames:
        model.partial_fit(write_parquet(tmp_path / "batch.parquet", frame))
    assert_describes(model.stats_, pd.concat(frames))


def test_update_of_sum_takes_filter_of_either_operand(tmp_path):
    frames = [generate_frame(seed).assign(site=list("AB") * 100) for seed in range(3)]
    sources = [
        sc.read(write_frames(tmp_path / site, [frame]), filter=f"site == '{site}'")
        for site, frame in zip("AB", frames, strict=False)
    ]
    (sc.scan(sources[0]) + sc.scan(sources[1])).save(tmp_path / "s")
    write_parquet(tmp_path / "B/1.parquet", frames[2])
    with pytest.raises(sc.InputError, match="different values of filter.*filter=None"):
        sc.update(tmp_path / "s", tmp_path / "B")
    expected = pd.concat([frames[0][::2], frames[1][1::2], frames[2][1::2]])
    assert_describes(sc.update(tmp_path / "s", sources[1]), expected[list("abc")])


@pytest.mark.parametrize("date_format", ["%m/%d/%Y", "%d.%m.%Y", "%b %d, %Y", "%m/%d/%Y %H:%M"])
def test_update_window_orders_text_dates_by_time(date_format, tmp_path):
    days = list(pd.date_range("2023-12-30", periods=4).strftime(date_format))
    frames = [generate_frame(seed, 20).assign(day=day) for seed, day in enumerate(days)]
    directory = write_frames(tmp_path / "d", frames)
    assert set(sc.update(tmp_path / "s", directory, by="day", keep_groups=3).groups) == {*days[1:]}
    assert sc.scan(directory, by="day").latest(1).groups == days[3:]


@pytest.mark.parametrize("days", [["01/02/2024", "02/01/2024"], ["Dec", "Jan"]])
def test_update_window_refuses_keys_without_order(days, tmp_path):
    directory = write_frames(tmp_path / "d", [generate_frame(0).assign(day=days * 100)])
    with pytest.raises(sc.InputError, match="'01/02/2024'|key day"):
        sc.update(tmp_path / "s", directory, by="day", keep_groups=1)


def test_update_locks_without_flock(tmp_path, monkeypatch):
    def raise_enosys(*arguments):
        raise OSError(errno.ENOSYS, "flock is not implemented")

    sc.update(tmp_path / "s", write_frames(tmp_path / "d", [generate_frame(0)]))
    monkeypatch.setattr("fcntl.flock", raise_enosys)
    monkeypatch.setattr(atomic, "_SOFT_LOCK_TIMEOUT_SECONDS", 0.1)
    write_parquet(tmp_path / "d/1.parquet", generate_frame(1))
    with (
        filelock.SoftFileLock(tmp_path / ".s.lock.soft"),
        ThreadPoolExecutor(1) as pool,
        pytest.raises(sc.InputError, match=r"\.s\.lock\.soft has been held"),
    ):
        pool.submit(sc.update, tmp_path / "s", tmp_path / "d").result()
    assert sc.update(tmp_path / "s", tmp_path / "d").n_rows == 400


@pytest.mark.xdist_group("s3")
def test_transform_to_tolerates_appender_that_renames_first(s3, tmp_path, monkeypatch):
    model = sc.PCA(2).fit(write_frames(tmp_path / "d", [generate_frame(0)]))
    rename = atomic.rename

    def append_scores():
        options = {"append": True, "storage_options": s3.options}
        return model.transform_to(f"{s3.url}/out", tmp_path / "d", **options)

    def rename_after_other_appender(source, target):
        monkeypatch.setattr(atomic, "rename", rename)
        assert append_scores() == 0
        rename(source, target)

    monkeypatch.setattr(atomic, "rename", rename_after_other_appender)
    assert append_scores() == 200
    assert len(pd.read_parquet(f"{s3.url}/out".removeprefix("s3://"), filesystem=s3.files)) == 200
