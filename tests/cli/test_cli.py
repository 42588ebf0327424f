"""The command line."""

import json
import os
import pty
import re
import subprocess
import sys
import termios
import types

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from helpers import (
    BILL,
    BODY,
    COMMAND,
    PENGUIN_CORRELATIONS,
    PENGUINS,
    ROOT,
    assert_close,
    write_parquet,
    write_zarr,
)

import streamcca as sc

MODEL = "pca.model"
XY = ["-x", "bill*", "-y", ",".join(BODY)]


def test_cca_command_fits_penguins(cli, penguins, tmp_path):
    code, out, err = cli("cca", PENGUINS, *XY)
    assert (code, err) == (0, "") and "0.7876" in out and "0.08639" in out
    stores = [
        write_zarr(tmp_path / name, penguins[columns].astype(float))
        for name, columns in (("x", BILL), ("y", BODY))
    ]
    result = json.loads(cli("cca", *stores, "--json")[1])
    assert result["correlations"] == pytest.approx(PENGUIN_CORRELATIONS, abs=5e-9)
    assert result["n_rows"] == 333


@pytest.mark.parametrize(
    ("arguments", "model", "result"),
    [
        (
            ["cca", "--ridge", "0.1,0.2", "--no-scale", "-k", "1"],
            sc.CCA(1, ridge=(0.1, 0.2), scale=False),
            "x_coef",
        ),
        (["pls"], sc.PLSRegression(), "vip"),
        (["pls", "--method", "svd"], sc.PLSSVD(), "covariances"),
        (["pls", "--method", "canonical"], sc.PLSCanonical(), "y_rotations"),
        (["pca", "--scale", "-k", "0.5"], sc.PCA(0.5, scale=True), "components"),
        (["regress"], sc.LinearRegression(), "coef_p"),
        (["regress", "--alpha", "30"], sc.Ridge(30), "coef"),
        (["regress", "-k", "1"], sc.PCR(1), "coef"),
        (["rda", "--scale"], sc.RDA(scale=True), "y_axes"),
        (["kcca", "--landmarks", "40"], sc.KernelCCA(n_landmarks=40), "correlations"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_fit_commands_match_library(arguments, model, result, cli, penguins, tmp_path):
    expected = getattr(
        model.fit(sc.read(PENGUINS)[BILL], sc.read(PENGUINS)[BODY], covariates="sex"), f"{result}_"
    )
    selection = [*(XY[:2] if arguments[0] == "pca" else XY), "--covariates", "sex"]
    code, out, _ = cli(
        *arguments,
        PENGUINS,
        *selection,
        "--json",
        "-o",
        tmp_path / "m",
        "--report",
        tmp_path / "r.html",
        "--color",
        "island",
    )
    assert code == 0 and (tmp_path / "r.html").read_text().count("<img") >= 1
    assert_close(json.loads(out)[result], expected)
    assert cli("info", tmp_path / "m")[1] == f"{sc.load(tmp_path / 'm').summary()}\n"
    if arguments[0] != "kcca":
        cli("scan", PENGUINS, "-x", "*_mm,*_g,sex", "-o", tmp_path / "s")
        assert_close(
            json.loads(cli(*arguments, tmp_path / "s", *selection, "--json")[1])[result], expected
        )


@pytest.mark.parametrize(
    ("arguments", "chosen"),
    [
        (["cca"], "ridge"),
        (["pls"], "n_components"),
        (["regress"], "alpha"),
        (["regress", "--method", "pcr"], "n_components"),
    ],
)
def test_fit_command_cross_validates(arguments, chosen, cli, tmp_path):
    result = json.loads(
        cli(*arguments, PENGUINS, *XY, "--cv", 5, "--json", "--report", tmp_path / "r.html")[1]
    )
    scores = pd.DataFrame(result["cv_results"]).set_index(chosen)
    assert result["best_params"] == {
        chosen: scores.correlation.idxmax() if chosen == "ridge" else scores.rmse.idxmin()
    }
    assert 'alt="Cross-validation"' in (tmp_path / "r.html").read_text()
    assert "Best by held-out" in cli(*arguments, PENGUINS, *XY, "--cv", 5)[1]


def test_fit_command_bootstraps(cli):
    intervals = json.loads(cli("cca", PENGUINS, *XY, "--bootstrap", 30, "--json")[1])["intervals"]
    assert (
        0.7
        < intervals["low"]["correlations"][0]
        < 0.7876
        < intervals["high"]["correlations"][0]
        < 0.85
    )
    assert "95% bootstrap intervals" in cli("cca", PENGUINS, *XY, "--bootstrap", 30)[1]


def test_merge_command_pools_statistics(cli, penguins, tmp_path):
    for island in penguins.island.unique():
        cli(
            "scan",
            write_parquet(tmp_path / f"{island}.parquet", penguins[penguins.island == island]),
            *XY,
            "-o",
            tmp_path / f"{island}.stats",
        )
    files = sorted(tmp_path.glob("*.stats"))
    assert cli("merge", *files, "-o", tmp_path / "all")[0] == 0
    merged = json.loads(cli("cca", tmp_path / "all", "--json")[1])
    assert merged["correlations"] == pytest.approx(PENGUIN_CORRELATIONS, abs=5e-9)
    assert (
        "already been counted"
        in cli("merge", tmp_path / "all", files[0], "-o", tmp_path / "twice")[2]
    )


def test_write_commands_match_library(cli, penguins, tmp_path):
    cli("pls", PENGUINS, *XY, "-o", model := tmp_path / "m")
    fitted, males = sc.load(model), penguins[penguins.sex == "male"]
    for arguments, expected in (
        (["transform"], fitted.transform(males)),
        (["transform", *XY], np.hstack(fitted.transform(males, males))),
        (["transform", "--diagnostics"], fitted.diagnostics(males)),
        (["predict"], fitted.predict(males)),
    ):
        assert (
            cli(
                *arguments,
                model,
                PENGUINS,
                "-o",
                tmp_path / "out",
                "--keep",
                "island",
                "--where",
                "sex == 'male'",
                "--overwrite",
            )[0]
            == 0
        )
        written = pd.read_parquet(tmp_path / "out")
        assert list(written.pop("island")) == list(males.island)
        assert_close(written, expected)


def test_info_command_describes_each_input(cli):
    assert "333 rows" in cli("info", PENGUINS)[1]
    assert json.loads(cli("info", PENGUINS, "--json")[1])["columns"][0] == {
        "name": "species",
        "kind": "text",
        "width": None,
        "in_globs": False,
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cca", "nowhere.parquet", *XY], "does not exist"),
        (["cca", PENGUINS], "Say what Y is"),
        (["cca", PENGUINS, "-y", "body_mas_g"], "Did you mean 'body_mass_g'"),
        (["cca", PENGUINS, *XY, "-k", "3"], "at most 2"),
        (["cca", PENGUINS, *XY, "-k", "1.5"], "whole number"),
        (["cca", PENGUINS, *XY, "--ridge", "-1"], "at least 0"),
        (["cca", PENGUINS, *XY, "--ridge", "1,2,3"], "one for each"),
        (["cca", PENGUINS, *XY, "--cv", "1"], "at least 2"),
        (["cca", PENGUINS, *XY, "--weights", "sex"], "not numbers"),
        (["pca", PENGUINS, "--where", "sex == 'x'"], "Too few rows"),
        (["pca", PENGUINS, "-o", PENGUINS.parent], "Is a directory"),
        (["pca", ROOT / "README.md"], "is not Parquet"),
        (["pca", "gopher9://host/file"], "Cannot open"),
        (["regress", PENGUINS, *XY, "--scale"], "does not apply"),
        (["transform", PENGUINS, PENGUINS, "-o", "unused"], "not a streamcca file"),
        (["update", PENGUINS, PENGUINS], "not a streamcca file"),
    ],
)
def test_main_reports_bad_input_in_one_line(arguments, message, cli):
    code, out, err = cli(*arguments)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        (["--help"], "numpy"),
        (["scan", PENGUINS, "-o", "s"], "sklearn pandas scipy"),
        (["scan", PENGUINS, "--by", "species", "-o", "s"], "sklearn pandas scipy"),
        (["scan", PENGUINS, "--x-steps", "savgol(3, 1)", "-o", "s"], "sklearn pandas scipy"),
        (["update", "s", PENGUINS], "sklearn scipy"),
        (["cca", PENGUINS, *XY, "-o", "m"], "sklearn pandas"),
        (["pls", PENGUINS, *XY, "--cv", "5", "--bootstrap", "5", "--report", "r.html"], "sklearn"),
        (["cca", "by_island", *XY], "sklearn pandas"),
        (["update", MODEL, PENGUINS, "--overlap", "skip"], "sklearn"),
        (["transform", MODEL, PENGUINS, "-o", "out"], "sklearn pandas"),
        (["info", MODEL], "sklearn pandas"),
    ],
)
def test_main_imports_lazily(arguments, absent, penguins, tmp_path):
    sc.PCA().fit(penguins).save(tmp_path / MODEL)
    penguins.assign(n=1).to_parquet(tmp_path / "by_island", partition_cols=["island", "n"])
    run = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        check=True,
    )
    imported = set(re.findall(r"[\w.]+$", run.stderr, re.MULTILINE))
    assert not imported & set(absent.split()) and "streamcca.exceptions" in imported


@pytest.mark.parametrize(
    "arguments",
    [
        ["pca", "s3://bucket/d", "--storage-option", "secret:hunter2"],
        ["pca", "s3://bucket/d", "--storage-option", "hunter2=="],
        ["pca", "s3://bucket/d", "--storage-option", "secret", "hunter2"],
        ["pca", "s3://bucket/d", "--storage-option", "secret=", "hunter2"],
        ["pca", "s3://bucket/d", "--storage-options", "secret=hunter2"],
        ["cca", "s3://bucket/d", "--storage_option=secret=hunter2"],
        ["cca", "s3://bucket/d", "--s=secret=hunter2"],
        ["--storage-option", "secret=hunter2", "pca", "s3://bucket/d"],
    ],
)
def test_main_hides_mistyped_storage_option(arguments, cli):
    code, out, err = cli(*arguments)
    assert code == 2 and "hunter2" not in out + err


def test_main_escapes_control_characters(cli, penguins, tmp_path):
    name = "bill\x1b]0;owned\x07\x9b2J\r\u202e"
    rows = penguins.rename(columns={BILL[0]: name, "sex": f"sex{name}"}).replace("Dream", name)
    path = write_parquet(tmp_path / f"{name}.parquet", rows)
    incomplete = write_parquet(tmp_path / "gappy.parquet", rows.assign(**{name: np.nan}))
    outputs = [
        cli("info", path),
        cli("scan", path, "-o", tmp_path / "s", "--by", "island"),
        cli("regress", path, *XY, "--covariates", "island", "--bootstrap", 5),
        cli("cca", path, *XY, "--json"),
        cli("cca", incomplete, *XY),
        cli("cca", path, "-y", "nothing like it"),
        cli("cca", tmp_path / f"{name}.csv", *XY),
    ]
    texts = [out + err for _, out, err in outputs] + [repr(sc.read(path)[name])]
    with pytest.raises(sc.InputError) as caught:
        sc.scan(tmp_path / name)
    for text in (*texts, str(caught.value)):
        assert "owned" in text and text.replace("\n", "").isprintable()


SLOW_SCAN = """
import time, dask.array as da, streamcca as sc
rows = da.random.random((8000, 3), chunks=(1000, 3))
sc.scan(rows.map_blocks(lambda block: time.sleep(0.4) or block, meta=rows._meta))
"""


def test_main_shows_progress_only_in_terminal():
    command, environment = [sys.executable, "-c", SLOW_SCAN], os.environ | {"DASK_NUM_WORKERS": "2"}
    assert subprocess.run(command, capture_output=True, check=True, env=environment).stderr == b""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    subprocess.run(command, stderr=theirs, check=True, env=environment)
    assert re.search(r"\d+%.*<\d\d:\d\d.* rows/s", os.read(ours, 9999).decode(errors="ignore"))


def test_update_watch_retries_file_changed_during_read(cli, frame, tmp_path, monkeypatch):
    path, read, looks = write_parquet(tmp_path / "d/a.parquet", frame[:100]), pq.ParquetFile, []

    def open_during_write(*arguments, **options):
        handle = read(*arguments, **options)
        monkeypatch.setattr(pq, "ParquetFile", read)
        write_parquet(path, frame)
        os.utime(path, (1, 1))
        return handle

    def sleep(seconds):
        looks.append(seconds)
        if len(looks) == 2:
            raise KeyboardInterrupt

    os.utime(path, (0, 0))
    monkeypatch.setattr(pq, "ParquetFile", open_during_write)
    monkeypatch.setattr("streamcca.cli.commands.time", types.SimpleNamespace(sleep=sleep))
    code, out, err = cli("update", tmp_path / "s", path.parent, "--watch", "--json")
    assert code == 130 and "Waiting" in err and "changed while" in err
    assert json.loads(out)["n_rows"] == 600
