"""Drift between two sets of rows, against pandas and SciPy."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from helpers import assert_close, correlated, write_parquet

import streamcca as sc


@pytest.fixture
def later(frame):
    rows = pd.DataFrame(correlated(500, 7, seed=1), columns=frame.columns)
    return rows.assign(x1=rows.x1 + 4, y0=10 + 3 * (rows.y0 - 10), x3=20 - rows.x3)


def test_drift_equals_pandas(frame, later):
    result = sc.drift(sc.scan(frame), sc.scan(later[later.columns[::-1]]), n_components=2)
    assert list(result.columns_.index) == list(frame)
    assert_close(result.columns_["mean_shift"], (later.mean() - frame.mean()) / frame.std())
    assert_close(result.columns_["scale_ratio"], later.std() / frame.std())
    changes = (later.corr() - frame.corr()).stack()
    assert_close(result.pairs_["change"].abs(), changes.abs().nlargest(20)[::2])
    for pair in result.pairs_.itertuples():
        assert_close(pair.after, later[pair.first].corr(later[pair.second]))
    axes = (np.linalg.eigh(rows.corr())[1][:, -2:] for rows in (frame, later))
    assert_close(result.angles_, scipy.linalg.subspace_angles(*axes)[::-1], 1e-7)
    sizes = result.columns_.mean_shift, np.log(result.columns_.scale_ratio), changes
    assert_close(result.largest_, max(each.abs().max() for each in sizes))
    assert "mean: x1" in repr(result) and "scale: y0" in result._repr_html_()


def test_drift_detects_shift_with_equal_angles(frame):
    models = sc.PCA(2).fit(frame + 1e9), sc.PCA(2).fit(frame + 1e9 + 0.5)
    result = sc.drift(*models)
    assert_close(result.columns_["mean_shift"], 0.5 / frame.std(), 1e-6)
    assert result.angles_.max() < 1e-6 and sc.drift(models[0], models[0]).largest_ == 0


def test_drift_compares_model_with_wider_statistics(frame, later, tmp_path):
    model = sc.PLSSVD(1).fit(frame[["x0", "x1"]], frame[["y0"]])
    result = sc.drift(model, sc.scan(later))
    assert list(result.columns_.index) == ["x0", "x1", "y0"]
    refit = sc.PLSSVD(1).fit(later[["x0", "x1"]], later[["y0"]])
    assert_close(result.angles_, sc.principal_angles(model, refit))
    model.save(tmp_path / "m", stats=False)
    shipped = sc.drift(sc.load(tmp_path / "m"), refit)
    assert_close(shipped.columns_, result.columns_)
    assert shipped.pairs_.empty and "Correlations are not compared" in repr(shipped)


def test_drift_reports_constant_columns_and_new_levels():
    before = pd.DataFrame(
        {"same": 1.0, "stuck": 2.0, "dying": [1.0, 2, 3, 4], "kind": list("abab")}
    )
    after = before.assign(stuck=3.0, dying=2.5, kind=list("abac"))
    result = sc.drift(*(sc.scan(sc.read(rows)[list(before)]) for rows in (before, after)))
    actual = result.columns_.loc[["same", "stuck", "dying", "kind=c"]].to_numpy().tolist()
    assert actual == [[0, 1], [np.inf, 1], [0, 0], [np.inf, np.inf]]
    assert result.largest_ == np.inf and "New levels: kind=c" in result.summary().facts
    assert [text.get_text() for text in sc.plot.drift(result).texts] == ["was constant"] * 2


def test_drift_rejects_incomparable_inputs(frame):
    whole, part = sc.scan(frame), sc.scan(frame.drop(columns="y1"))
    with pytest.raises(sc.InputError, match="rows after have no column y1.*columns="):
        sc.drift(whole, part)
    assert len(sc.drift(whole, part, columns=["x*", "y2"]).columns_) == 5
    with pytest.raises(sc.InputError, match="'x0' has been through other steps"):
        sc.drift(whole, sc.scan(sc.read(frame).clip(0, 12)))
    with pytest.raises(sc.InputError, match="after must be Stats.*scan"):
        sc.drift(whole, frame)
    published = sc.drift(sc.Stats.from_covariance(frame.cov(), 600), whole)
    assert published.columns_["mean_shift"].isna().all() and published.largest_ < 1e-12


def test_drift_command_sets_exit_status(cli, frame, later, tmp_path):
    sc.PCA(2).fit(frame).save(before := tmp_path / "a.model")
    sc.scan(later).save(after := tmp_path / "b.stats")
    expected = sc.drift(sc.load(before), sc.load(after))
    assert cli("drift", before, after) == (0, f"{expected}\n", "")
    assert cli("drift", before, after, "--threshold", expected.largest_ * 1.01)[0] == 0
    data = write_parquet(tmp_path / "b.parquet", later)
    code, out, err = cli(
        "drift", before, data, "--threshold", 0.5, "--json", "--report", tmp_path / "r"
    )
    actual = json.loads(out)
    assert code == 3 and actual["drifted"] and "past the threshold" in err
    assert_close(pd.DataFrame(actual["columns"]).T, expected.columns_)
    assert 'alt="Drift"' in (tmp_path / "r").read_text()
    assert cli("drift", before, tmp_path / "absent.stats", "--threshold", 1)[0] == 1
