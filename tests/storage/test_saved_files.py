"""Saved statistics and models."""

import os
import pickle
import re
import shutil
import struct
from pathlib import Path

import format_samples as samples
import fsspec
import numpy as np
import pandas as pd
import pytest
from helpers import (
    BILL,
    BODY,
    PENGUIN_CORRELATIONS,
    assert_close,
    assert_close_up_to_sign,
    assert_describes,
    centred,
    write_parquet,
)
from tables import files_read

import streamcca as sc
from streamcca.incremental import read_state
from streamcca.moments import serialization
from streamcca.storage.paths import FileVersion, Location

FORMATS = Path(__file__).parents[1] / "formats"
MODELS = [
    sc.CCA(ridge=(0.1, 0.2)),
    sc.PCA(0.9, whiten=True),
    sc.PLSRegression(scale="x"),
    sc.PLSCanonical(),
    sc.PLSSVD(),
    sc.LinearRegression(),
    sc.Ridge(np.array([1.0, 2.0])),
    sc.PCR(1),
    sc.RDA(),
    sc.KernelCCA(n_landmarks=30),
    sc.MultiCCA(),
]


def select_arguments(model, data):
    return (
        [[data[BILL], data[BODY]]] if isinstance(model, sc.MultiCCA) else [data[BILL], data[BODY]]
    )


def compute_outputs(model, rows):
    X = select_arguments(model, rows)[0]
    return (
        model.predict(X, covariates=rows[["sex"]])
        if hasattr(model, "predict")
        else model.transform(X, covariates=rows[["sex"]])
    )


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_load_restores_model_for_partial_fit_and_update(model, penguins, tmp_path):
    first, rest, data = penguins[::2], penguins[1::2], sc.read(tmp_path / "d")
    write_parquet(tmp_path / "d/1.parquet", first)
    model.fit(*select_arguments(model, data), covariates="sex").save(tmp_path / "m")
    loaded = sc.load(tmp_path / "m")
    assert repr(loaded) == repr(model)
    assert np.array_equal(compute_outputs(loaded, penguins), compute_outputs(model, penguins))
    assert loaded.summary() == model.summary()

    write_parquet(tmp_path / "d/2.parquet", rest)
    updated = sc.update(tmp_path / "m", tmp_path / "d")
    loaded.partial_fit(*select_arguments(model, rest), covariates=rest[["sex"]])
    assert type(updated) is type(model) and updated.n_rows_ == 333
    assert_close(compute_outputs(updated, penguins), compute_outputs(loaded, penguins), 1e-8)
    if not isinstance(model, sc.KernelCCA):
        assert_close(
            compute_outputs(updated, penguins),
            compute_outputs(model.fit(*select_arguments(model, data), covariates="sex"), penguins),
        )


@pytest.mark.parametrize(
    "keys",
    [
        [1, 2],
        ["a", "$date"],
        [0.5, np.inf],
        [True, False],
        pd.to_datetime(["2024-01-01", "2024-02-01"]).date,
        pd.to_datetime(["2024-01-01 10:00", "2024-02-01 11:00"], utc=True),
    ],
)
def test_load_restores_stats_exactly(keys, frame, tmp_path):
    rows = (frame + 1e8).assign(key=list(keys) * 300, w=0.5)
    rows.loc[7, "x1"] = np.nan
    stats = sc.scan(
        write_parquet(tmp_path / "t.parquet", rows), by="key", weights="w", missing="drop"
    )
    stats.save(tmp_path / "s")
    loaded = sc.load(tmp_path / "s")
    assert (loaded.groups, loaded.manifest, loaded.drops, loaded.scan_options) == (
        sorted(keys),
        stats.manifest,
        stats.drops,
        stats.scan_options,
    )
    assert loaded.cov().equals(stats.cov())
    assert loaded.group(keys[1]).n_dropped == 1


def test_load_format_version_1(penguins):
    stats, model = sc.load(FORMATS / "1.stats"), sc.load(FORMATS / "1.model")
    assert (stats.groups, len(stats.manifest)) == (["Adelie", "Chinstrap", "Gentoo"], 1)
    assert_describes(stats, pd.get_dummies(penguins[[*BILL, *BODY, "sex"]]))
    assert model.correlations_ == pytest.approx(PENGUIN_CORRELATIONS, abs=5e-9)
    assert model.partial_fit(penguins[BILL], penguins[BODY]).n_rows_ == 666


@pytest.mark.parametrize("version", [1, 2, 3])
def test_load_models_of_each_version(version):
    kernel, cube, wide = (
        sc.load(FORMATS / f"{version}-{name}.model") for name in ("kernel", "cube", "wide")
    )
    X, Y = np.split(samples.values(60, 4), 2, 1)
    scores = np.hstack(kernel.transform(X, Y))
    assert_close(np.corrcoef(scores.T)[0, 1], kernel.correlations_[0], 1e-2)
    assert kernel.partial_fit(X[:9], Y[:9]).n_rows_ == 69

    cells = samples.cube() * np.sqrt(np.cos(np.deg2rad(samples.cube()["lat"])))
    variances = np.linalg.eigvalsh(np.cov(cells.values.reshape(30, 6)[:, 1:].T))
    assert_close(cube.explained_variance_, variances[::-1][:2])
    scores = cube.transform(sc.read(samples.cube(), sample_dims="time"))
    assert_close(scores.var("time", ddof=1), cube.explained_variance_)

    left, values, _ = np.linalg.svd(centred(samples.wide()), full_matrices=False)
    assert_close_up_to_sign(wide.transform(samples.wide()), left[:, :1] * values[0])


@pytest.mark.parametrize("version", [2, 3])
def test_load_stats_with_missing_values_periods_folds_and_factor(version):
    pairwise, subjects, blocks, factor = (
        sc.load(FORMATS / f"{version}-{name}.stats")
        for name in ("gaps", "subjects", "blocks", "factor")
    )
    rows = samples.table().replace(-999, np.nan)
    numbers = rows[list("abcde")]
    assert_close(pairwise.cov(), numbers.cov())
    assert_close(pairwise.group(("2024-01", "S")).cov(), numbers[1:31:2].cov())
    assert_describes(blocks, numbers[20:40].fillna(numbers[20:40].mean()))
    assert_describes(subjects, numbers.dropna())
    fresh = samples.prepared_statistics(sc)["subjects"]
    assert_close(subjects.group(2).mean(), fresh.group(2).mean())  # so that new rows join theirs
    assert_describes(factor + sc.scan(samples.values(5, 1000)[3:]), samples.values(5, 1000))


@pytest.mark.parametrize("version", [2, 3])
def test_load_model_with_transforms_accepts_raw_rows(version):
    rows = samples.table()
    for name, fitted in samples.prepared_models(sc).items():
        if (version, name) == (2, "steps"):  # a fit imputes differently: see test_imputation.py
            continue
        loaded = sc.load(FORMATS / f"{version}-{name}.model")
        assert repr(loaded) == repr(fitted)
        np.testing.assert_allclose(loaded.transform(rows), fitted.transform(rows), atol=1e-7)
        assert hasattr(loaded, "stats_") == (name not in ("iterative", "stripped", "steps"))
        if hasattr(loaded, "stats_"):
            assert loaded.partial_fit(rows).n_rows_ == 2 * fitted.n_rows_
        if name == "stripped":
            assert_close(loaded.predict(rows), fitted.predict(rows))
            assert_close(loaded.limits(0.99), fitted.limits(0.99))


def test_file_format_page_names_every_key():
    def fields(value):
        pairs = value.items() if isinstance(value, dict) else ()
        for name, item in pairs:
            yield name
            if name not in ("options", "reading", "kept", "auxiliary", "stacked"):
                is_by_role = name in ("maps", "units") and isinstance(item, dict)
                yield from fields(list(item.values()) if is_by_role else item)
        for item in value if isinstance(value, list) else ():
            yield from fields(item)

    documents = [
        serialization.unpack_document(path.read_bytes(), "") for path in FORMATS.glob("[23]-*")
    ]
    page = (FORMATS.parents[1] / "docs/file-format.md").read_text()
    named = re.findall(r"\w+", " ".join(re.findall("`(.+?)`", page)))
    assert set(fields(documents)) - set(named) == set()


@pytest.fixture
def events(monkeypatch):
    """Put the files behind the samples back, with the versions that a saved file has for them."""
    store, versions, original = fsspec.filesystem("memory"), {}, FileVersion.from_info

    def get_saved_version(info):
        actual = original(info)
        return actual._replace(version=versions.get(info["name"].split("/")[-2], actual.version))

    def put(days, saved):
        samples.put_events(days)
        for entry in read_state(Location.from_path(saved)).stats.manifest:
            versions[entry.location.split("/")[-2]] = entry.version
        return pd.concat(map(samples.events, days), keys=days).dropna()

    monkeypatch.setattr(FileVersion, "from_info", get_saved_version)
    yield put
    store.rm(samples.EVENTS, recursive=True)


@pytest.mark.parametrize("version", ["1", "2", "2-stacked", "3"])
def test_update_window_of_each_version(version, events, tmp_path):
    path = shutil.copy(FORMATS / f"{version}-window.stats", tmp_path)
    rows, saved = events(range(5), path), sc.load(path)
    assert_describes(saved, rows.loc[1:3])
    assert (saved.groups, saved.n_dropped, saved.group(2).n_dropped) == ([1, 2, 3], 3, 1)
    with files_read() as read:
        assert_describes(sc.update(path, samples.EVENTS), rows.loc[2:4])
    assert len(read) == 1
    store, before = fsspec.filesystem("memory"), Path(path).read_bytes()
    name = samples.EVENTS.removeprefix("memory:/")
    store.store[f"{name}/day=3/1.parquet"] = store.store.pop(f"{name}/day=3/0.parquet")
    options = {"on_change": "keep"}
    if version != "3":  # no digest proves the rename
        with pytest.raises(sc.InputError, match="day=3/1.parquet seems to hold.*overlap='skip'"):
            sc.update(path, samples.EVENTS, **options)
        options["overlap"] = "skip"
    assert_describes(sc.update(path, samples.EVENTS, **options), rows.loc[2:4])
    Path(path).write_bytes(before)
    store.rm(f"{samples.EVENTS}/day=4", recursive=True)
    assert_describes(sc.update(path, samples.EVENTS, on_change="rebuild"), rows.loc[1:3])


def test_scan_resumes_checkpoint_of_version_1(events, tmp_path):
    path = shutil.copy(FORMATS / "1-scan.checkpoint", tmp_path)
    rows = events(range(4), path)
    with pytest.raises(sc.InputError, match="unfinished"):
        sc.load(path)
    with files_read() as read:
        assert_describes(sc.scan(samples.EVENTS, missing="drop", checkpoint=path), rows)
    assert len(read) == 2


def test_load_applies_defaults_for_absent_keys(frame, tmp_path):
    stats = sc.scan(write_parquet(tmp_path / "t.parquet", frame))
    stats.save(tmp_path / "s")
    document = serialization.unpack_document((tmp_path / "s").read_bytes(), "s")
    saved = document["stats"]
    assert "decayed" not in saved
    del saved["recipe"]["period"], saved["ledger"]["chunks"]
    del saved["layout"]["flat_y"], saved["layout"]["variables"][0]["levels"], document["request"]
    (tmp_path / "s").write_bytes(serialization.pack_document(document))
    loaded = sc.load(tmp_path / "s")
    assert (loaded.scan_options, loaded.manifest) == (stats.scan_options, stats.manifest)
    assert_describes(loaded, frame)


def test_load_detects_damage_at_any_offset(frame, tmp_path):
    sc.scan(frame).save(path := tmp_path / "s")
    content = path.read_bytes()
    flipped = [
        content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]
        for at in range(0, len(content), 7)
    ]
    for damaged in [*flipped, content[:-1], content[:30], content[:10], b"", content + b"\n"]:
        path.write_bytes(damaged)
        with pytest.raises(sc.InputError, match="damaged"):
            sc.load(path)


def test_load_rejects_newer_version(frame, tmp_path):
    sc.scan(frame).save(path := tmp_path / "s")
    content = path.read_bytes()
    path.write_bytes(content[:8] + struct.pack("<I", 4) + content[12:])
    with pytest.raises(sc.InputError, match=r"format version 4.*Upgrade"):
        sc.load(path)


def test_load_rejects_pickle(frame, tmp_path):
    (tmp_path / "p").write_bytes(pickle.dumps(sc.scan(frame)))
    with pytest.raises(sc.InputError, match="not a streamcca file"):
        sc.load(tmp_path / "p")


def test_save_failure_preserves_old_file(frame, tmp_path, monkeypatch):
    sc.scan(frame).save(tmp_path / "s")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(sc.InputError, match="No space"):
        sc.scan(frame[:9]).save(tmp_path / "s")
    assert (sc.load(tmp_path / "s").n_rows, os.listdir(tmp_path)) == (600, ["s"])


def test_save_does_not_overwrite_data_file(frame, tmp_path):
    path = write_parquet(tmp_path / "t.parquet", frame)
    with pytest.raises(sc.InputError, match="is a data file"):
        sc.scan(path).save(path)


def test_save_writes_options_of_fitted_results(frame, tmp_path):
    sc.PCA(2).fit(frame).set_params(n_components=5).save(tmp_path / "m")
    assert sc.load(tmp_path / "m").n_components_ == 2


def test_corr_equals_pandas_or_is_rejected_under_pairwise(frame):
    frame.iloc[::7] = np.nan
    assert_close(sc.scan(frame, missing="pairwise").corr(), frame.corr())
    frame.loc[frame.x1 > 11, "x0"] = np.nan
    with pytest.raises(sc.InputError, match="missing='pairwise'.*'x1'.*'x0'.*missing='drop'"):
        sc.scan(frame, missing="pairwise").corr()
    pair = frame[["x0", "x1"]]
    assert_close(sc.scan(pair, missing="drop").corr(), pair.corr())


def test_stats_dir_lists_only_documented_names(frame):
    names = {name for name in dir(sc.scan(frame)) if not name.startswith("_")}
    attributes = "n_rows n_dropped n_expired weight_sum columns left_out groups precision"
    methods = "from_covariance mean cov corr group latest save"
    assert names == {*attributes.split(), *methods.split()}
