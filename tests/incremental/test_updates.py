"""Updates count each row exactly once, whatever happens to the files or the process."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import (
    COMMAND,
    assert_close,
    assert_describes,
    correlated,
    lists,
    watch_footers,
    write_parquet,
    write_parts,
    write_zarr,
)
from hypothesis import given
from hypothesis import strategies as st

import streamcca as sc
from streamcca.query.plan import ScanPlan


@pytest.fixture
def live(frame, tmp_path):
    """A directory of 400 ingested rows in four files, and its statistics file."""
    directory = write_parts(tmp_path / "d", frame[:400], 4)
    sc.update(tmp_path / "s", directory)
    return directory, tmp_path / "s"


@given(
    st.lists(
        st.tuples(st.integers(0, 40), st.integers(0, 40), st.booleans()), min_size=1, max_size=6
    )
)
def test_update_sequence_equals_one_fit(steps):
    """X arrives as Parquet files and y as Zarr rows, each at its own pace."""
    values = correlated(300, 5, offset=1e6)
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings():
        warnings.simplefilter("ignore", sc.DataWarning)
        directory, n_x = Path(name), 0
        y = zarr.create_array(directory / "y", shape=(0, 2), chunks=(16, 1), dtype=float)
        for index, (more_x, more_y, update) in enumerate([(2, 2, True), *steps, (300, 300, True)]):
            write_parquet(
                directory / f"x/{index}.parquet",
                {"e": lists(values[n_x : n_x + more_x, :3])},
                row_group_size=9,
            )
            y.append(values[y.shape[0] : y.shape[0] + more_y, 3:])
            n_x += more_x
            if update:
                stats = sc.update(directory / "s", directory / "x", directory / "y", folds=3)
                assert_describes(stats, values[: min(n_x, y.shape[0])])
        assert_close(
            stats.group(1).mean(),
            sc.scan(directory / "x", directory / "y", folds=3).group(1).mean(),
        )


def test_update_opens_only_new_files(live, frame, monkeypatch):
    directory, path = live
    opened = watch_footers(monkeypatch)
    write_parquet(directory / "early.parquet", frame[400:])
    assert_describes(sc.update(path, directory), frame)
    assert len(opened) == 2  # the new one: to plan, and to read


def test_update_is_idempotent(live, tmp_path, monkeypatch):
    directory, path = live
    before = path.read_bytes(), path.stat().st_mtime_ns
    (tmp_path / "link").symlink_to(directory)
    monkeypatch.chdir(directory)
    for spelling in (
        directory,
        f"{directory}/",
        ".",
        "../link",
        "*.parquet",
        f"file://{directory}",
        ["part.1.parquet"],
    ):
        assert sc.update(path, spelling).n_rows == 400
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before


def test_update_reuses_saved_columns_and_options(frame, tmp_path):
    rows = frame.assign(w=np.arange(600) % 3, kind=np.arange(600) // 250, site=list("ab") * 300)
    rows.loc[[5, 500], "x0"] = np.nan
    data = sc.read(tmp_path / "d", categorical="kind", filter="x1 > 8")
    options = {"weights": "w", "by": "site", "missing": "drop"}
    write_parquet(tmp_path / "d/1.parquet", rows[:300])
    sc.update(tmp_path / "s", data["x*"], data[["y0", "kind"]], **options)
    write_parquet(tmp_path / "d/2.parquet", rows[300:].assign(x9=1.0))
    stats = sc.update(tmp_path / "s", tmp_path / "d")
    expected = sc.scan(data["x[0-3]"], data[["y0", "kind"]], **options)
    assert (stats.columns, stats.n_dropped) == (expected.columns, expected.n_dropped)
    assert_close(stats.group("b").cov(), expected.group("b").cov())
    write_parquet(tmp_path / "d/3.parquet", rows)
    for X, changed in (
        (data, {"by": "kind"}),
        (data, {"folds": 3}),
        (data["x1"], {}),
        (sc.read(tmp_path / "d", filter="x1 > 0"), {}),
    ):
        with pytest.raises(sc.InputError):
            sc.update(tmp_path / "s", X, **changed)


def test_update_defers_half_written_file(live, frame):
    directory, path = live
    content = write_parquet(directory / "part.4.parquet", frame[400:500]).read_bytes()
    (directory / "part.4.parquet").write_bytes(content[:999])
    write_parquet(directory / "part.5.parquet", frame[500:])
    with pytest.warns(sc.DataWarning, match=r"part\.4\.parquet .*left for next time"):
        assert sc.update(path, directory).n_rows == 500
    os.utime(directory / "part.4.parquet", (time.time() - 3700,) * 2)
    with pytest.raises(sc.InputError, match=r"part\.4\.parquet .*over an hour"):
        sc.update(path, directory)
    (directory / "part.4.parquet").write_bytes(content)
    assert_describes(sc.update(path, directory), frame)


def test_update_defers_paired_rows_after_half_written_file(frame, tmp_path):
    X, Y = (
        write_parts(tmp_path / "x", frame.iloc[:, :4], 3),
        write_parts(tmp_path / "y", frame.iloc[:, 4:], 4),
    )
    content = (X / "part.1.parquet").read_bytes()
    (X / "part.1.parquet").write_bytes(b"")
    with pytest.warns(sc.DataWarning):
        assert_describes(sc.update(tmp_path / "s", X, Y), frame[:200])
    (X / "part.1.parquet").write_bytes(content)
    assert_describes(sc.update(tmp_path / "s", X, Y), frame)
    write_parquet(X / "part.0b.parquet", frame), write_parquet(Y / "part.9.parquet", frame)
    with pytest.raises(sc.InputError, match="sorts before files already counted"):
        sc.update(tmp_path / "s", X, Y)


@pytest.mark.parametrize("change", ["changed", "vanished"])
def test_update_on_change_with_changed_file(change, live, frame):
    directory, path = live
    before, now = path.read_bytes(), frame.drop(range(100, 200))
    (directory / "part.1.parquet").unlink()
    if change == "changed":
        write_parquet(directory / "part.1.parquet", frame[199:99:-1] * 2)
        now = pd.concat([now, frame[100:200] * 2])
    write_parquet(directory / "part.4.parquet", frame[400:])
    with pytest.raises(sc.InputError, match=rf"part\.1\.parquet has {change}.*'rebuild'.*'keep'"):
        sc.update(path, directory)
    assert path.read_bytes() == before
    assert_describes(sc.update(path, directory, on_change="keep"), frame)
    assert_describes(sc.update(path, directory), frame)
    path.write_bytes(before)
    assert_describes(sc.update(path, directory, on_change="rebuild"), now)


@pytest.mark.parametrize("how", ["renamed", "compacted", "with new rows", "shuffled"])
def test_update_does_not_duplicate_compacted_rows(how, live, frame):
    directory, path = live
    rows = {
        "with new rows": frame,
        "shuffled": frame[:400].sample(frac=1, random_state=0),
    }.get(how, frame[:400])
    (directory / "part.0.parquet").rename(directory / "compacted.parquet")
    if how != "renamed":
        for index in (1, 2, 3):
            (directory / f"part.{index}.parquet").unlink()
        write_parquet(directory / "compacted.parquet", rows)
    if how in ("renamed", "compacted"):
        assert_describes(sc.update(path, directory, on_change="keep"), frame[:400])
        assert_describes(sc.update(path, directory), frame[:400])
    else:
        with pytest.raises(sc.InputError, match=r"would count twice.*rebuild"):
            sc.update(path, directory, on_change="keep")


def test_update_ingests_files_with_equal_first_rows(frame, tmp_path):
    frame[frame.index % 100 < 20] = 0
    sc.update(tmp_path / "s", directory := write_parts(tmp_path / "d", frame[:500], 5))
    (directory / "part.0.parquet").unlink()
    write_parquet(directory / "part.5.parquet", frame[500:])
    assert_describes(sc.update(tmp_path / "s", directory, on_change="keep"), frame)


def test_update_defers_unwritten_zarr_rows(frame, tmp_path):
    values, path = frame.to_numpy().copy(), tmp_path / "s"
    values[590:] = 0
    array = zarr.open_array(store := write_zarr(tmp_path / "z", values[:130], chunks=(50, 4)))
    sc.update(path, store)
    array.resize((600, 7))
    array[130:170] = values[130:170]
    with pytest.warns(sc.DataWarning, match="last 430 rows .*held back.*stop="):
        assert_describes(sc.update(path, store), values[:170])
    array[170:] = values[170:]
    assert_describes(sc.update(path, store, stop=300), values[:300])
    assert_describes(sc.update(path, store, stop=600), values)
    with pytest.raises(sc.InputError, match="stop=700"):
        sc.update(path, store, stop=700)


@pytest.mark.parametrize("change", ["tail", "shrunk"])
def test_update_detects_changed_zarr_tail(change, frame, tmp_path):
    array = zarr.open_array(store := write_zarr(tmp_path / "z", frame, chunks=(50, 4)))
    sc.update(tmp_path / "s", store)
    if change == "tail":
        array[580, 6] = 0.5
    else:
        array.resize((500, 7))
    with pytest.raises(sc.InputError, match="has changed in the rows before row 600"):
        sc.update(tmp_path / "s", store)
    assert_describes(sc.update(tmp_path / "s", store, on_change="rebuild"), array[:])


def test_update_stops_at_shortest_array_of_group(frame, tmp_path):
    group, values = zarr.open_group(tmp_path / "z"), frame.to_numpy()
    group.create_array("a", data=values[:, :4], chunks=(64, 4))
    group.create_array("b", data=values[:250, 4:], chunks=(100, 3))
    zarr.consolidate_metadata(tmp_path / "z")
    data = sc.read(tmp_path / "z")
    with pytest.warns(sc.DataWarning, match="wait until"):
        assert sc.update(tmp_path / "s", data["a"], data["b"]).n_rows == 250
    zarr.open_array(tmp_path / "z/b").append(values[250:, 4:])
    assert_describes(sc.update(tmp_path / "s", data), values)


def test_update_window_of_days(frame, tmp_path):
    for day in range(1, 13):
        write_parquet(
            tmp_path / f"d/day=2024-01-{day:02}/p.parquet", frame[day * 50 - 50 : day * 50]
        )
        stats = sc.update(
            tmp_path / "s", tmp_path / "d", **({"by": "day", "keep_groups": 3} if day == 1 else {})
        )
    assert stats.groups == ["2024-01-10", "2024-01-11", "2024-01-12"]
    assert_describes(stats, frame[450:])


def test_update_failure_preserves_file(live, frame):
    directory, path = live
    before = path.read_bytes()
    (
        write_parquet(directory / "part.4.parquet", frame),
        write_parquet(directory / "part.5.parquet", frame * np.inf),
    )
    with pytest.raises(sc.InputError, match="infinity"):
        sc.update(path, directory)
    with pytest.raises(sc.InputError, match="needs files"):
        sc.update(path, frame)
    assert path.read_bytes() == before


def test_update_concurrent_calls_lose_no_rows(frame, tmp_path):
    files = sorted(write_parts(tmp_path / "d", frame, 6).iterdir())
    processes = [subprocess.Popen([*COMMAND, "update", tmp_path / "s", file]) for file in files[:3]]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda file: sc.update(tmp_path / "s", file), files[2:]))
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert_describes(sc.load(tmp_path / "s"), frame)


@pytest.fixture
def interrupt(monkeypatch):
    """Counts the rows tallied, and raises KeyboardInterrupt from row `state["at"]` on."""
    state, original = {"rows": 0, "at": 400}, ScanPlan.read_partition

    def blocks(query, task, *others):
        (spans,) = task.row_ranges
        is_opened = task.offset is not None and task.n_rows is not None  # or it has 30 rows a file
        offset = task.offset if is_opened else 30 * int(spans[0].fragment.name.split(".")[-2])
        if offset >= state["at"]:
            raise KeyboardInterrupt
        state["rows"] += task.n_rows if is_opened else 30 * len(spans)
        return original(query, task, *others)

    monkeypatch.setattr(ScanPlan, "read_partition", blocks)
    return state


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("action", ["scan", "update"])
@pytest.mark.parametrize("kind", ["files", "row groups", "zarr"])
def test_checkpoint_resumes_after_ctrl_c(action, kind, interrupt, frame, tmp_path):
    data, path = tmp_path / "d", tmp_path / "s"
    {
        "files": lambda: write_parts(data, frame, 20),
        "row groups": lambda: write_parquet(data, frame, row_group_size=20),
        "zarr": lambda: write_zarr(data, frame, chunks=(20, 7)),
    }[kind]()
    run = lambda: sc.scan(data, checkpoint=path) if action == "scan" else sc.update(path, data)  # noqa: E731
    with pytest.raises(KeyboardInterrupt):
        run()
    with pytest.raises(sc.InputError, match="unfinished"):
        sc.load(path)
    interrupt.update(rows=0, at=600)
    assert_describes(run(), frame)
    assert interrupt["rows"] <= 300
    assert_describes(sc.load(path), frame)


@pytest.mark.usefixtures("small_tasks")
def test_scan_checkpoint_requires_same_files_and_options(interrupt, frame, tmp_path):
    data, path = write_parts(tmp_path / "d", frame * 2, 20), tmp_path / "s"
    with pytest.raises(KeyboardInterrupt):
        sc.scan(data, checkpoint=path)
    interrupt["at"] = 600
    for X, options in ((sc.read(data)["x*"], {}), (data, {"folds": 2})):
        with pytest.raises(sc.InputError, match="other columns or options"):
            sc.scan(X, checkpoint=path, **options)
    assert_describes(sc.scan(write_parts(data, frame, 20), checkpoint=path), frame)
    (data / "part.0.parquet").unlink()
    assert_describes(sc.scan(data, checkpoint=path), frame[30:])


# The command line with tiny tasks and a checkpoint after each, so that kills land everywhere.
CHECKPOINTING_SCRIPT = """
import sys
from streamcca import config
from streamcca.cli import commands, main
import dask.threaded, dask.highlevelgraph, filelock, pandas
import streamcca.readers.parquet, streamcca.api
config.MIN_PARTITION_VALUES = config.MAX_PARTITION_VALUES = 64
config.MIN_PARTITION_ROWS_PER_COLUMN = 0
config.MIN_CHECKPOINT_SECONDS, config.MAX_CHECKPOINT_TIME_SHARE = 0, 10
print(flush=True)
main.main(sys.argv[1:])
"""


@pytest.mark.parametrize("action", ["scan", "update"])
def test_checkpoint_resumes_after_kill_9(action, rng, tmp_path):
    frame = pd.DataFrame(correlated(30_000, 4, offset=1e6), columns=list("abcd"))
    data, path = write_parts(tmp_path / "d", frame, 20, row_group_size=150), tmp_path / "s"
    arguments = ["scan", data, "-o", path] if action == "scan" else ["update", path, data]
    checkpoints, n_kills = set(), 0
    progress = lambda: [file.stat().st_mtime_ns for file in tmp_path.glob("s.partial")]  # noqa: E731
    while n_kills < 10:
        before = progress()
        with subprocess.Popen(
            [sys.executable, "-c", CHECKPOINTING_SCRIPT, *arguments], stdout=subprocess.PIPE
        ) as process:
            process.stdout.readline()
            with contextlib.suppress(FileNotFoundError):  # it has just finished
                while progress() == before and process.poll() is None:
                    time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.08))
            process.kill()
        n_kills += process.returncode == -signal.SIGKILL
        assert process.returncode in (0, -signal.SIGKILL)
        if path.exists():  # then it is finished, and another round begins
            assert_describes(sc.load(path), frame)
            path.unlink()
        elif (partial := tmp_path / "s.partial").exists():
            checkpoints.add(partial.read_bytes())
    subprocess.run([*COMMAND, *arguments], check=True)
    assert_describes(sc.load(path), frame)
    assert len(checkpoints) > 3 and not (tmp_path / "s.partial").exists()


@pytest.mark.parametrize("action", ["scan", "update"])
def test_command_handles_real_ctrl_c(action, tmp_path):
    frame = pd.DataFrame(correlated(30_000, 4), columns=list("abcd"))
    data, path = write_parts(tmp_path / "d", frame, 20, row_group_size=15), tmp_path / "s"
    arguments = ["scan", data, "-o", path] if action == "scan" else ["update", path, data]
    with subprocess.Popen(
        [sys.executable, "-c", CHECKPOINTING_SCRIPT, *arguments],
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background job ignores the signal, and its children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not (tmp_path / "s.partial").exists() and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == "streamcca: interrupted. The same command resumes.\n"
    assert process.returncode == 130 and not path.exists()
    subprocess.run([*COMMAND, *arguments], check=True)
    assert_describes(sc.load(path), frame)


def test_update_with_swapped_arguments_creates_no_file(frame, tmp_path):
    data = write_parquet(tmp_path / "d.parquet", frame)
    with pytest.raises(sc.InputError, match="not a streamcca file"):
        sc.update(data, tmp_path / "live.stats")
    assert list(tmp_path.iterdir()) == [data]


def test_update_command_watch(frame, tmp_path):
    (directory := tmp_path / "d").mkdir()
    command = [
        *COMMAND,
        "update",
        tmp_path / "s",
        directory,
        "--watch",
        "--interval",
        "0.05",
        "--json",
    ]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert "Waiting" in process.stderr.readline()
            for index in range(3):
                write_parquet(
                    directory / f"{index}.parquet", frame[index * 200 : index * 200 + 200]
                )
                assert json.loads(process.stdout.readline())["n_rows"] == index * 200 + 200
        finally:
            process.terminate()
    assert_describes(sc.load(tmp_path / "s"), frame)
