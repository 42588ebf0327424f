"""Scores and predictions for every row: lazy, or written to storage."""

import os

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from helpers import (
    assert_close,
    write_parquet,
    write_parts,
)

import streamcca as sc
from streamcca.query.plan import ScanPlan

pytestmark = pytest.mark.usefixtures("small_tasks")


@pytest.fixture
def model(frame):
    return sc.CCA(2).fit(frame.filter(like="x"), frame.filter(like="y"))


@pytest.fixture
def rows(frame):
    rows = frame.assign(id=np.arange(600) + 2**60, tag=[f"=t{i}" for i in range(600)])
    rows.loc[123, "x2"] = np.nan
    return rows


def compute_expected_scores(model, rows):
    return (rows.filter(like="x").to_numpy() - model.x_mean_) @ model.x_coef_


def read_output(path):
    if not path.name.endswith(".zarr"):
        return pd.read_parquet(path)
    store = zarr.open(path, mode="r")
    arrays = {"": store} if isinstance(store, zarr.Array) else dict(store.arrays())
    main = next(array for array in arrays.values() if array.ndim == 2)
    passthrough = {name: list(arrays[name][:]) for name in sorted(arrays) if arrays[name].ndim == 1}
    return pd.DataFrame(passthrough | dict(zip(main.attrs["columns"], main[:].T, strict=True)))


def test_transform_is_lazy_and_reads_once(model, rows, tmp_path, monkeypatch):
    data = sc.read(write_parts(tmp_path, rows, 12))
    read, original = [], ScanPlan.read_partition
    monkeypatch.setattr(
        ScanPlan, "read_partition", lambda *a: read.append(a[1].n_rows) or original(*a)
    )
    u, v = model.transform(data["x*"], data["y*"])
    assert isinstance(u, da.Array) and u.shape == (600, 2) and not read
    u, v = da.compute(u, v)
    assert sum(read) == 600
    np.testing.assert_allclose(u, compute_expected_scores(model, rows), atol=1e-12)
    assert np.isnan(u[123]).all() and np.isfinite(v).all()
    assert_close(model.predict(data)[:100].compute(), model.predict(rows[:100]))


def test_transform_applies_missing_rule_in_memory(model, rows):
    with pytest.raises(sc.InputError, match="row 123"):
        model.transform(rows)
    assert np.isnan(model.set_params(missing="drop").transform(rows)).sum() == 2


@pytest.mark.parametrize("name", ["out", "out.parquet", "out.zarr"])
@pytest.mark.parametrize("kind", ["parquet", "filtered", "frame", "dask", "stream"])
def test_transform_to_writes_scores_and_passthrough_columns(
    name, kind, model, rows, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "streamcca.config.OUTPUT_CHUNK_VALUES", 4 * (32 if kind == "parquet" else 130)
    )
    data = {
        "parquet": lambda: write_parts(tmp_path / "d", rows, 12),
        "filtered": lambda: sc.read(
            write_parts(tmp_path / "d", pd.concat([rows.assign(id=0), rows]), 7), filter="id > 0"
        ),
        "frame": lambda: rows,
        "dask": lambda: dd.from_pandas(rows, 11),
        "stream": lambda: iter([rows[:7], rows[7:]]),
    }[kind]()
    assert model.transform_to(tmp_path / name, data, keep=["id", "tag"]) == 600
    written = read_output(tmp_path / name)
    assert list(written) == ["id", "tag", "cca0", "cca1"]
    assert list(written.id) == list(rows.id) and list(written.tag) == list(rows.tag)
    np.testing.assert_allclose(
        written[["cca0", "cca1"]], compute_expected_scores(model, rows), atol=1e-12
    )


def test_predict_to_and_transform_to_name_columns(model, frame, tmp_path):
    model.predict_to(tmp_path / "p", frame, keep="y1")
    assert list(read_output(tmp_path / "p")) == ["y1", "y0", "y1_predicted", "y2"]
    model.predict_to(tmp_path / "p.zarr", frame)
    assert_close(zarr.open_array(tmp_path / "p.zarr")[:], model.predict(frame))
    model.transform_to(tmp_path / "both", frame, frame)
    assert_close(
        read_output(tmp_path / "both")[["y_cca0", "y_cca1"]], model.transform(frame, frame)[1]
    )


@pytest.mark.parametrize("name", ["out", "out.parquet", "out.zarr"])
def test_transform_to_overwrites_atomically_on_request(name, model, frame, tmp_path):
    invalid = frame.copy()
    invalid.loc[590, "x0"] = np.inf
    with pytest.raises(sc.InputError, match="infinity"):
        model.transform_to(tmp_path / name, invalid)
    assert not os.listdir(tmp_path)
    model.transform_to(tmp_path / name, frame)
    with pytest.raises(sc.InputError, match="overwrite=True"):
        model.transform_to(tmp_path / name, frame[:5])
    with pytest.raises(sc.InputError, match="infinity"):
        model.transform_to(tmp_path / name, invalid, overwrite=True)
    assert len(read_output(tmp_path / name)) == 600
    model.transform_to(tmp_path / name, frame[:0], overwrite=True)
    assert (read_output(tmp_path / name).shape, os.listdir(tmp_path)) == ((0, 2), [name])


def test_transform_to_refuses_to_overwrite_input_or_foreign_files(model, frame, tmp_path):
    directory = write_parts(tmp_path / "d", frame, 2)
    with pytest.raises(sc.InputError, match="holds the input"):
        model.transform_to(directory, directory, overwrite=True)
    (directory / "thesis.tex").write_text("years of work")
    with pytest.raises(sc.InputError, match="holds other files"):
        model.transform_to(directory, frame, overwrite=True)


@pytest.mark.parametrize("is_killed", [False, True])
def test_transform_to_restores_output_after_interrupt(is_killed, frame, tmp_path, monkeypatch):
    model, rename, calls = sc.PCA(1).fit(frame), os.rename, []
    model.transform_to(tmp_path / "out", frame)

    def interrupt_rename(source, target):
        calls.append(source)
        if len(calls) == 2 or (is_killed and len(calls) > 2):
            raise KeyboardInterrupt
        rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "rename", interrupt_rename)
        model.transform_to(tmp_path / "out", frame[:9], overwrite=True)
    if is_killed:
        with pytest.raises(sc.InputError, match="exists"):
            model.transform_to(tmp_path / "out", frame[:9])
    assert len(pd.read_parquet(tmp_path / "out")) == 600
    assert model.transform_to(tmp_path / "out", frame[:9], overwrite=True) == 9
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("name", ["out", "out.parquet", "out.zarr", "appended"])
def test_transform_to_writes_float32_vector(name, frame, tmp_path):
    model = sc.PCA(3).fit(frame)
    expected = model.transform(frame).astype("f4")
    frame.loc[5, "x0"], expected[5] = np.nan, np.nan
    path = write_parquet(tmp_path / "t.parquet", frame.assign(id=range(600)))
    model.transform_to(tmp_path / name, path, keep="id", vector="e", append=name == "appended")
    if name.endswith("zarr"):
        actual = zarr.open_group(tmp_path / name)["e"][:]
    else:
        table = pq.read_table(tmp_path / name)
        assert table.schema.types == [pa.int64(), pa.list_(pa.float32(), 3)]
        actual = np.stack(table["e"].to_numpy())
    np.testing.assert_allclose(actual, expected, rtol=1e-6, strict=True)
    with pytest.raises(sc.InputError, match="keep=id is also the name of an output"):
        model.transform_to(tmp_path / "other", path, keep="id", vector="id")
