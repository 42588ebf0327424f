"""Output that follows its input: each row once, whatever happens."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import deltalake
import pandas as pd
import pyarrow as pa
import pytest
import zarr
from helpers import assert_close, write_parquet, write_zarr
from tables import FEATURES, delta_rows, files_read, rows

import streamcca as sc
from streamcca import config
from streamcca.storage import atomic


@pytest.fixture
def model():
    return sc.PCA(2).fit(rows(0).select(FEATURES))


def write_input_files(directory, *firsts):
    for first in firsts:
        write_parquet(directory / f"{first}.parquet", rows(first))
    return directory


def assert_scores(directory, model, frame):
    actual, frame = pd.read_parquet(directory).sort_values("id"), frame.sort_values("id")
    assert actual["id"].tolist() == frame["id"].tolist()
    assert_close(actual.drop(columns="id"), model.transform(frame[FEATURES]))


def list_modification_times(directory):
    return {
        path.name: path.stat().st_mtime_ns for path in directory.iterdir() if path.name[0] != "."
    }


def test_transform_to_append_follows_directory(model, tmp_path):
    data, out = write_input_files(tmp_path / "d", 0, 60, 120), tmp_path / "out"
    append = lambda: model.transform_to(out, data, keep="id", append=True)  # noqa: E731
    assert append() == 180
    before = list_modification_times(out)
    assert append() == 0 and list_modification_times(out) == before
    write_input_files(data, 180)
    (data / "0.parquet").unlink()
    write_parquet(data / "60.parquet", rows(500, 7))
    with files_read() as read:
        assert append() == 67
    assert len(read) == 2
    assert_scores(out, model, pd.read_parquet(data))
    next(out.glob("part*")).unlink()
    assert append() > 0
    assert_scores(out, model, pd.read_parquet(data))


def test_transform_to_append_follows_delta_table(model, tmp_path):
    path, out = tmp_path / "t", tmp_path / "out"
    append = lambda: model.transform_to(out, path, keep="id", append=True)  # noqa: E731
    for first in (0, 60):
        deltalake.write_deltalake(path, rows(first), mode="append", partition_by=["day"])
        assert append() == 60
    table = deltalake.DeltaTable(path)
    table.optimize.compact()
    assert append() == 0
    table.delete("id = 3")
    assert append() == 39
    assert_scores(out, model, delta_rows(path))
    table.delete()
    assert append() == 0 and pd.read_parquet(out).empty
    deltalake.write_deltalake(path, rows(7), mode="append")
    assert append() == 60
    assert_scores(out, model, delta_rows(path))


def test_transform_to_append_follows_zarr_array(tmp_path):
    values = rows(0).select(FEATURES).to_pandas().to_numpy()
    model, store = sc.PCA(2).fit(values), write_zarr(tmp_path / "z", values[:25], chunks=(10, 3))
    assert model.transform_to(tmp_path / "out", store, append=True) == 25
    zarr.open_array(store).append(values[25:])
    assert model.transform_to(tmp_path / "out", store, append=True) == 35
    assert_close(pd.read_parquet(tmp_path / "out"), model.transform(values))


def test_predict_to_and_diagnostics_to_append(model, tmp_path):
    table = rows(0)
    regression = sc.Ridge().fit(table.select(["x0", "x1"]), table.select(["x2"]))
    for first in (0, 60):
        data = write_input_files(tmp_path / "d", first)
        assert regression.predict_to(tmp_path / "p", data, append=True) == 60
        assert model.diagnostics_to(tmp_path / "q", data, append=True) == 60
    assert_close(pd.read_parquet(tmp_path / "p"), regression.predict(pd.read_parquet(data)))


class KilledError(BaseException):
    pass


def test_transform_to_append_survives_kill_at_any_step(model, tmp_path, monkeypatch):
    monkeypatch.setattr(config, "MIN_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(config, "MAX_CHECKPOINT_TIME_SHARE", 1e9)
    for kill_step in itertools.count():
        data, out = (
            write_input_files(tmp_path / f"d{kill_step}", 0, 60),
            tmp_path / f"out{kill_step}",
        )
        model.transform_to(out, data, keep="id", append=True)
        (data / "0.parquet").unlink()
        write_parquet(data / "new.parquet", rows(30, 30))  # half of them moved here
        write_input_files(data, 120, 180)
        steps = itertools.count()

        def wrap_with_kill(action, steps=steps, kill_step=kill_step):
            def step(*arguments):
                if next(steps) >= kill_step:
                    raise KilledError
                action(*arguments)

            return step

        with monkeypatch.context() as patch:
            for name in ("write_bytes", "remove", "rename"):
                patch.setattr(atomic, name, wrap_with_kill(getattr(atomic, name)))
            try:
                model.transform_to(out, data, keep="id", append=True)
                break
            except KilledError:
                assert pd.read_parquet(out)["id"].is_unique
        model.transform_to(out, data, keep="id", append=True)
        assert_scores(out, model, pd.read_parquet(data))
        assert not list(out.glob(".part*"))
    assert kill_step >= 5


def test_transform_to_append_serializes_concurrent_calls(model, tmp_path):
    data, out = write_input_files(tmp_path / "d", 0, 60, 120), tmp_path / "out"
    with ThreadPoolExecutor(3) as pool:
        counts = pool.map(lambda _: model.transform_to(out, data, keep="id", append=True), range(3))
        assert sorted(counts) == [0, 0, 180]
    assert_scores(out, model, pd.read_parquet(data))


def test_transform_to_append_rejects_incompatible_target(model, tmp_path):
    data, out = write_input_files(tmp_path / "d", 0), tmp_path / "out"
    model.transform_to(out, data, keep="id", append=True)
    model.transform_to(tmp_path / "plain", data)
    model.save(tmp_path / "m")
    loaded, before = sc.load(tmp_path / "m"), list_modification_times(out)
    assert loaded.transform_to(out, data, keep="id", append=True) == 0
    other = loaded.partial_fit(rows(60, 1).select(FEATURES))
    for message, writer, target, source, keep in (
        ("another model", other, out, data, "id"),
        ("other options", model, out, data, None),
        ("other options", model, out, sc.read(data, filter="id > 5"), "id"),
        ("without append=True", model, tmp_path / "plain", data, None),
        ("folder of Parquet", model, tmp_path / "a.zarr", data, None),
        ("needs files", model, out, rows(0), "id"),
        ("holds the input", model, data, data, None),
        ("other files", model, write_input_files(tmp_path / "e", 0), data, None),
        ("other files", model, tmp_path / "m", data, None),
    ):
        with pytest.raises(sc.InputError, match=message):
            writer.transform_to(target, source, keep=keep, append=True)
    assert list_modification_times(out) == before and os.listdir(data) == os.listdir(
        tmp_path / "e"
    ) == ["0.parquet"]
    assert other.transform_to(out, data, keep="id", append=True, overwrite=True) == 60
    assert_scores(out, other, pd.read_parquet(data))
    assert model.transform_to(out, data, keep="id", overwrite=True) == 60


@pytest.mark.xdist_group("s3")
def test_transform_to_append_on_s3(model, s3, tmp_path, monkeypatch):
    monkeypatch.setattr(config, "MIN_CHECKPOINT_SECONDS", 0)
    data, options = write_input_files(tmp_path / "d", 0, 60), {"storage_options": s3.options}
    assert model.transform_to(f"{s3.url}/out", data, keep="id", append=True, **options) == 120
    (data / "0.parquet").unlink()
    assert (
        model.transform_to(
            f"{s3.url}/out", write_input_files(data, 120), keep="id", append=True, **options
        )
        == 60
    )
    s3.files.get(f"{s3.url}/out", str(tmp_path / "copy"), recursive=True)
    assert_scores(tmp_path / "copy", model, pa.concat_tables([rows(60), rows(120)]).to_pandas())


def test_transform_command_appends_many_small_files(cli, model, tmp_path):
    data, out = write_input_files(tmp_path / "d", *range(0, 1800, 60)), tmp_path / "out"
    model.save(tmp_path / "m")
    append = lambda: cli("transform", tmp_path / "m", data, "-o", out, "--keep", "id", "--append")  # noqa: E731
    assert "Wrote 1,800 rows" in append()[2]
    (data / "600.parquet").unlink()
    write_input_files(data, 5000)
    assert "Wrote 60 rows" in append()[2]
    assert_scores(out, model, pd.read_parquet(data))
