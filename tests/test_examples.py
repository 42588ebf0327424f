"""The examples, and the code in the README, run and give what they claim."""

import dataclasses
import re
import runpy
import sys
import types

import numpy as np
import pytest
from helpers import BILL, BODY, ROOT, assert_close, assert_describes, residuals

import streamcca as sc
from streamcca.storage import registry

EXPECTED = {
    "quickstart": (r"0\.78763151.*0\.08638695.*found correlations: \[0\.(900|899|9 )", 0),
    "penguins": (r"0\.78763151.*Given species and sex: \[0\.\d+", 3),
    "pls_cross_validation": (r"Best by held-out rmse: \{'n_components': 4\}", 2),
    "kernel_cca": (
        r"CCA: held-out correlation 0\.0\d\nKernelCCA: held-out correlation (0\.99|1\.00)",
        1,
    ),
    "live_directory": (r"hour 3: 20,000 rows, drift 0°.*hour 6: 35,000 rows, drift [23]\d°", 0),
    "live_table": (r"20,000 rows, slope 4\.0.*slope 2\.0.*compacted: 15,000 rows, slope 2\.0", 0),
    "sensor_missing_values": (
        r"Complete data: (\[.*?\]).*drop: 3\d\d rows.*pairwise: 20,000 rows, \1.*scores: 20000",
        0,
    ),
    "spectra": (r"0\.6\d\d raw, 0\.99\d with the steps", 0),
    "single_cell": (r"11% of the counts.*own type: 100%", 0),
    "climate_anomalies": (r"None: .* at 0\.0\d.*'time'\]: .* at 0\.99.*later: 0\.[67]", 0),
    "cube_patterns": (r"Share of variance: \[0\.[678]\d? +0\.[012]", 1),
}


@pytest.mark.parametrize(
    "script", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem
)
def test_example(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script.name, "1000000"])
    runpy.run_path(str(script))
    pattern, n_pictures = EXPECTED[script.stem]
    assert re.search(pattern, capsys.readouterr().out, re.DOTALL)
    assert len(list(tmp_path.glob("*.png"))) == n_pictures


def test_readme_code_runs(frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "events").mkdir()
    frame.assign(id=[f"row {i}" for i in range(600)]).to_parquet("events/1.parquet")
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(code, names := {})
    assert names["stats"].n_rows == names["best"].n_rows_ == 600
    assert list((tmp_path / "scores").iterdir())


def run_guide_example(heading):
    """Run the code under `heading` in the development guide, and return its globals."""
    section = (ROOT / "docs/development.md").read_text().partition(f"## {heading}\n")[2]
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names := {"__name__": __name__})
    return names


def test_guide_reduction_finds_column_maxima(penguins, monkeypatch):
    monkeypatch.chdir(ROOT)
    names = run_guide_example("Adding a reduction")
    assert list(names["maxima"]) == list(penguins.max(numeric_only=True))


def test_guide_model_predicts_as_least_squares(penguins, monkeypatch):
    monkeypatch.chdir(ROOT)
    model = run_guide_example("Adding a model")["ReducedRank"](n_components=2)
    X, Y = penguins[BILL], penguins[BODY]
    assert_close(model.fit(X, Y).predict(X), Y - residuals(Y, X))


def test_guide_format_is_scanned_once_registered(frame, tmp_path, monkeypatch):
    module = types.SimpleNamespace(**run_guide_example("Adding a format"))
    monkeypatch.setitem(sys.modules, "streamcca.readers.npz", module)
    npz = dataclasses.replace(registry.BY_NAME["NumPy archive"], opener="npz:NpzDataset")
    monkeypatch.setitem(registry.BY_NAME, npz.name, npz)
    np.savez(tmp_path / "a.npz", x=frame.to_numpy())
    assert_describes(sc.scan(tmp_path / "a.npz"), frame)
