"""Summaries, plots and the HTML report."""

import html
import pickle
import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import (
    BILL,
    BODY,
    PENGUIN_CORRELATIONS,
    PENGUINS,
    assert_close,
    correlated,
    write_parts,
)

import streamcca as sc
from streamcca.models.base import BaseModel
from streamcca.models.summary import format_value

HOSTILE = "_<script>alert(1)</script> $\\x^{$"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def model(penguins):
    return sc.CCA().fit(penguins[BILL], penguins[BODY])


def test_summary_gives_text_html_and_frames(model, penguins):
    summary = model.summary()
    standardised = summary.tables["x_standardised_coefficients"]
    assert list(standardised.index) == BILL
    assert_close(standardised, model.x_coef_ * penguins[BILL].std().to_numpy()[:, None])
    assert all(
        text in form
        for text in ("Pillai", "0.7876")
        for form in (repr(summary), summary._repr_html_())
    )
    assert "0.78763" not in summary
    assert list(summary["correlations"]["correlation"].round(8)) == PENGUIN_CORRELATIONS
    assert pickle.loads(pickle.dumps(summary))["redundancy"].equals(summary["redundancy"])


def test_summary_tests_use_all_correlations(model, penguins):
    one = sc.CCA(1).fit(penguins[BILL], penguins[BODY])
    assert_close(one.summary()["overall_tests"], model.summary()["overall_tests"])


def test_summary_truncates_text_but_not_tables():
    summary = sc.PCA().fit(correlated(200, 100)).summary()
    assert summary["components"].shape == (100, 100)
    assert len(summary.splitlines()) < 100 and "x99" in summary


def test_plots_show_model_values(model, penguins):
    assert_close(
        [bar.get_height() for bar in sc.plot.correlations(model).patches], model.correlations_
    )
    assert_close(
        [bar.get_width() for bar in sc.plot.loadings(model, [1]).patches],
        [*model.x_loadings_[:, 0], *model.y_loadings_[:, 0]],
    )
    pca = sc.PCA().fit(penguins)
    assert_close(
        [bar.get_height() for bar in sc.plot.scree(pca).patches], pca.explained_variance_ratio_
    )
    u, v = model.transform(penguins, penguins)
    gentoo = (penguins.species == "Gentoo").to_numpy()
    points = sc.plot.scores(model, PENGUINS, PENGUINS, color="species").collections[2]
    assert points.get_label() == "Gentoo"
    assert_close(
        np.sort(points.get_offsets(), axis=0),
        np.sort(np.column_stack([u[gentoo, 0], v[gentoo, 0]]), axis=0),
    )
    boxes = sc.plot.scores_by_group(model, PENGUINS, "species")
    assert boxes.lines[-2].get_ydata()[0] == pytest.approx(np.median(u[gentoo, 0]))


def test_plot_cross_validation_draws_curve(frame):
    result = sc.cross_validate(sc.Ridge(), sc.scan(frame, folds=3), {"alpha": [0, 1, 1e4]}, y="y*")
    assert_close(sc.plot.cross_validation(result).lines[0].get_ydata(), result.results_["rmse"])


def test_plot_scores_samples_whole_source(tmp_path):
    rows = pd.DataFrame(correlated(300_000, 3), columns=list("abc")).assign(
        part=np.arange(300_000) // 100_000
    )
    data = sc.read(write_parts(tmp_path, rows, 6))[["a", "b", "c"]]
    groups = sc.plot.scores(sc.PCA(2).fit(data), data, color="part", n_rows=900).collections
    counts = [len(points.get_offsets()) for points in groups]
    assert sum(counts) == 900 and min(counts) > 250


def test_report_is_self_contained_and_escapes_text(penguins, tmp_path):
    rows = penguins.rename(columns={BILL[0]: HOSTILE}).replace("Gentoo", HOSTILE)
    X, Y = sc.read(rows)[[HOSTILE, BILL[1]]], rows[BODY]
    model = sc.CCA().fit(X, Y)
    sc.report(model, tmp_path / "r.html", X, Y, color="species")
    page = (tmp_path / "r.html").read_text()
    assert "<script" not in page + model.summary()._repr_html_() and "&lt;script&gt;" in page
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 4


def test_build_tables_defaults_to_all_results(model):
    tables = BaseModel._build_tables(model._get_fitted()).by_name
    assert_close(tables["by_component"].to_frame()["correlations"], model.correlations_)
    assert tables["y_cross_loadings"].to_frame().equals(model.summary()["y_cross_loadings"])


def test_format_value_keeps_four_digits_or_whole_counts():
    values = [
        0.5,
        -0.086386,
        9.99996,
        999.96,
        4207.057,
        123456.7,
        123456.0,
        2.5e-7,
        1.23456e9 + 0.5,
    ]
    texts = "0.5000 -0.08639 10.00 1000 4207 123500 123456 2.500e-07 1.235e+09"
    assert list(map(format_value, values)) == texts.split()
    assert list(map(format_value, [np.nan, np.inf, 0.0])) == ["–", "inf", "0"]


def read_findings(path):
    return html.unescape(re.search('<p class="findings">(.*?)</p>', path.read_text())[1])


def test_report_starts_with_findings_and_includes_validation(penguins, tmp_path):
    stats, path = (
        sc.scan(penguins[BILL], penguins[BODY], folds=25, shuffle=False),
        tmp_path / "r.html",
    )
    test, intervals = (
        sc.permutation_test(sc.CCA(), stats),
        sc.bootstrap(sc.CCA(), stats, n_resamples=20),
    )
    sc.report(
        test.estimator_, path, test=test, intervals=intervals, cv=sc.cross_validate(sc.CCA(), stats)
    )
    first, second, third = re.split(r"(?<=\.) ", read_findings(path))
    assert f"correlate at 0.79 (95% interval {intervals.low['correlations'][0]:.2f} to" in first
    assert "bill_length_mm" in second and "first component beyond chance (p = 0.001)" in third
    page = path.read_text()
    assert 'alt="Permutation test"' in page and "95% intervals of correlations" in page
    with pytest.raises(sc.InputError, match="another model"):
        sc.report(sc.CCA(ridge=1).fit_stats(stats), path, test=test)


@pytest.mark.parametrize(
    ("model", "said"),
    [
        (sc.PCA(2), lambda m: f"2 components hold {m.explained_variance_ratio_.sum():.0%}"),
        (sc.PLSRegression(1), lambda m: f"explains {m.y_explained_variance_ratio_[0]:.0%}"),
        (sc.RDA(2), lambda m: f"explain {m.explained_variance_ratio_.sum():.0%}"),
        (sc.Ridge(), lambda m: f"to {m.r2_.max():.0%} (y{m.r2_.argmax()})"),
        (sc.PCR(2), lambda m: f"from {m.r2_.min():.0%}"),
        (sc.PLSCanonical(1), lambda m: "the first scores of x and y correlate"),
        (sc.KernelCCA(1, n_landmarks=20), lambda m: f"at {m.correlations_[0]:.2f}"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_report_states_findings_of_each_model(model, said, frame, tmp_path, monkeypatch):
    monkeypatch.setattr("streamcca.reporting.html._render_image", lambda draw: "")
    sc.report(model.fit(frame.filter(like="x"), frame.filter(like="y")), tmp_path / "r")
    assert said(model) in (text := read_findings(tmp_path / "r")) and 1 <= text.count(". ") <= 2


def test_plots_show_validation_results(frame):
    stats = sc.scan(frame.filter(like="x"), frame.filter(like="y"), folds=12)
    test = sc.permutation_test(sc.CCA(), stats, n_resamples=99)
    assert_close(sc.plot.permutation_test(test).lines[0].get_ydata(), test.statistics_)
    assert sum(bar.get_height() for bar in sc.plot.permutation_test(test, 2).patches) == 99
    drift = sc.drift(stats.group(0), stats.group(1))
    points = sc.plot.drift(drift).containers[0].lines[0].get_xdata()
    assert_close(sorted(points), sorted(drift.columns_["mean_shift"]))


def test_summary_and_scree_show_north_errors(rng):
    axes = np.linalg.qr(np.column_stack([np.ones(200), rng.standard_normal((200, 4))]))[0][:, 1:]
    variances = np.array([9, 4, 3.8, 1])
    model = sc.PCA().fit(axes * np.sqrt(199 * variances))
    assert_close(model.summary()["variance_explained"]["se"], variances / 10)
    assert model.summary().facts[-1].endswith("may be mixed: 2 and 3")
    whiskers = np.array(sc.plot.scree(model).collections[0].get_segments())[..., 1]
    assert_close(whiskers, np.outer(variances / variances.sum(), [0.9, 1.1]))
    assert "se" not in sc.PCA(2, rotation="varimax").fit(axes).summary()["variance_explained"]


@pytest.mark.parametrize("name", ["nm{}", "{}", "X{}.5cm"])
def test_plot_loadings_draws_spectra_as_curves(name):
    rows = pd.DataFrame(
        correlated(80, 31), columns=[*map(name.format, range(900, 1200, 10)), "fat"]
    )
    model = sc.PLSRegression().fit(rows.iloc[:, :30], rows["fat"])
    curve = sc.plot.loadings(model).lines[1]
    assert_close(np.floor(curve.get_xdata()), range(900, 1200, 10))
    assert_close(curve.get_ydata(), model.x_loadings_[:, 1])
    assert len(sc.plot.coefficients(model).lines[0].get_xdata()) == 30
    assert len(sc.plot.loadings(model, [1], curves=False).patches) == 24
    assert len(sc.plot.loadings(sc.PCA(1).fit(rows.to_numpy())).patches) == 24


@pytest.fixture
def cube():
    values = correlated(60, 24).reshape(60, 2, 4, 3)
    coords = {"level": [850, 500], "lon": [0, 10, 20, 30], "lat": [40.0, 20, 0]}
    return xr.DataArray(values, coords, ["time", *coords], name="t")


def test_plot_patterns_orients_maps(cube, tmp_path):
    model = sc.PCA(2).fit(sc.read(cube, sample_dims="time"))
    ax = sc.plot.patterns(model, 2, kind="homogeneous", at={"level": 500})
    scores = xr.DataArray(
        np.asarray(model.transform(sc.read(cube, sample_dims="time")))[:, 1], dims="time"
    )
    expected = xr.corr(cube.sel(level=500), scores, "time").sortby("lat").transpose("lat", "lon")
    assert_close(ax.collections[0].get_array(), expected)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("lon", "lat")
    with pytest.raises(sc.InputError, match="level, lon, lat.*at="):
        sc.plot.patterns(model)
    sc.report(sc.PCA(2).fit(sc.read(cube[:, :1], sample_dims="time")), tmp_path / "r")
    assert 'alt="Component 2"' in (tmp_path / "r").read_text()


def test_plot_patterns_handles_stations_and_curvilinear_grids(cube):
    stations = cube[:, 0].stack(cell=["lat", "lon"])
    model = sc.PCA(1).fit(sc.read(stations, sample_dims="time"))
    points = sc.plot.patterns(model).collections[0]
    assert_close(points.get_offsets(), np.column_stack([stations.lon, stations.lat]))
    assert_close(points.get_array(), model.components_[0])
    curved = cube[:, 0].rename(lon="i", lat="j")
    curved = curved.assign_coords(lat=curved.j + curved.i / 9, lon=curved.i - curved.j / 9)
    model = sc.PCA(1).fit(sc.read(curved, sample_dims="time"))
    assert_close(sc.plot.patterns(model).collections[0].get_array().ravel(), model.components_[0])


@pytest.mark.parametrize("kind", [sc.SparseCCA, sc.SparsePLS])
def test_summary_lists_columns_of_sparse_model(kind, rng):
    X, Y = rng.standard_normal((2, 500, 60))
    Y[:, 30] += 2 * X[:, 33] + X[:, 25]
    model = kind(1, n_nonzero=(2, 1)).fit(X, Y)
    summary = model.summary()
    assert list(summary["x_selected"].index) == ["x33", "x25"]
    assert "Used in y: 1 of 60 columns; by component, 1" in summary.facts
    labels = [label.get_text() for label in sc.plot.weights(model).get_yticklabels()]
    assert labels == ["x25 (x)", "x33 (x)", "y30 (y)"]


def test_summary_describes_preparation(frame, tmp_path):
    frame.loc[:59, "x1"] = np.nan
    data = sc.read(frame)
    model = sc.CCA(missing="mean").fit(data["x*"].clip(0, 20), data["y*"])
    summary = model.summary()
    assert_close(summary["missing_values"]["share"], frame.isna().mean())
    for text in (
        "Steps of x: clip(",
        "filled with the means",
        "tests are withheld",
        "covariance solver",
    ):
        assert text in summary
    model.save(tmp_path / "m", stats=False)
    assert "Saved without statistics" in sc.load(tmp_path / "m").summary()
