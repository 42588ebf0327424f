"""Steps, against NumPy, SciPy and scanpy's formula; covariates by view and from dates."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import (
    assert_close,
    assert_describes,
    lists,
    qr_cca,
    residuals,
    write_parquet,
    write_parts,
)
from scipy import signal, sparse

import streamcca as sc
from streamcca.kernels.numpy_backend import NumpyBackend


def snv(rows):
    return (rows - rows.mean(axis=1, keepdims=True)) / rows.std(axis=1, ddof=1, keepdims=True)


def normalize(rows, total):
    return rows / rows.sum(axis=1, keepdims=True) * total


@pytest.fixture
def spectra(rng):
    values = rng.random((200, 20)) + np.linspace(1, 3, 20) * rng.uniform(1, 2, (200, 1))
    frame = pd.DataFrame(values, columns=[f"nm{at}" for at in range(20)])
    return frame.assign(fat=values[:, 3] / values[:, 9] + rng.random(200) / 50, batch="a")


STEPS = {
    "log": (lambda s: s.log(), np.log),
    "log1p": (lambda s: s.log1p(), np.log1p),
    "sqrt": (lambda s: s.sqrt(), np.sqrt),
    "clip": (lambda s: s.clip(2, 4), lambda v: v.clip(2, 4)),
    "clip above": (lambda s: s.clip(high=4), lambda v: v.clip(None, 4)),
    "counts": (lambda s: s.normalize(1e4).log1p(), lambda v: np.log1p(normalize(v, 1e4))),
    "spectra": (
        lambda s: s.snv().savgol(7, 2, deriv=1),
        lambda v: signal.savgol_filter(snv(v), 7, 2, deriv=1),
    ),
    "function": (lambda s: s.map_blocks(np.diff).clip(0), lambda v: np.diff(v).clip(0)),
}


@pytest.mark.parametrize("name", STEPS)
def test_transform_step_matches_formula_and_is_repeated(spectra, tmp_path, small_tasks, name):
    step, formula = STEPS[name]
    values = spectra.filter(like="nm").to_numpy()
    before, directory = values.copy(), write_parts(tmp_path / "data", spectra, 3)
    listed = write_parquet(tmp_path / "lists.parquet", {"nm": lists(values)})
    expected = sc.PCA(3).fit(formula(values)).transform(formula(values))
    for source in (
        sc.read(directory)["nm*"],
        sc.read(listed),
        sc.read(values),
        sc.read(sparse.csr_array(values)),
    ):
        model = sc.PCA(3).fit(step(source))
        assert_describes(model.stats_, formula(values))
        for data in (source, step(source), values):
            assert_close(model.transform(data), expected, 1e-8)
    assert (values == before).all()


@pytest.mark.parametrize("width", [5, 77, 100, 301])
@pytest.mark.parametrize(
    ("window", "order", "deriv"), [(5, 2, 0), (4, 3, 2), (5, 1, 1), (4, 1, 0), (1, 0, 0)]
)
def test_savgol_matches_scipy(rng, width, window, order, deriv):
    values = rng.standard_normal((30, width))
    stats = sc.scan(sc.read(values).savgol(window, order, deriv))
    assert_describes(stats, signal.savgol_filter(values, window, order, deriv))


def test_load_restores_transforms_for_raw_data(spectra, tmp_path):
    values = signal.savgol_filter(snv(spectra.filter(like="nm").to_numpy()), 5, 2)
    expected = sc.PLSRegression(3).fit(values, np.log(spectra["fat"].to_numpy()))
    write_parquet(tmp_path / "data/0.parquet", spectra[:80])
    data, path = sc.read(tmp_path / "data"), tmp_path / "fat.model"
    model = sc.PLSRegression(3).fit(data["nm*"].snv().savgol(5, 2), data["fat"].log())
    model.save(path)
    write_parquet(tmp_path / "data/1.parquet", spectra[80:])
    for whole in sc.load(path).partial_fit(spectra[80:]), sc.update(path, tmp_path / "data"):
        assert_close(whole.predict(spectra.iloc[:, ::-1]), expected.predict(values))
    assert "Steps of x: snv().savgol(5, 2, 0)" in model.summary()
    write_parquet(tmp_path / "data/2.parquet", spectra[:9] * 2)
    for other in data["nm*"].snv(), data["nm*"].snv().savgol(7, 2), data["nm*"].log():
        for use in model.predict, model.partial_fit, lambda s: sc.update(path, s):
            with pytest.raises(sc.InputError, match=r"first read with snv\(\).savgol"):
                use(other)
    with pytest.raises(sc.InputError, match="first read with no steps"):
        sc.PCA(1).fit(spectra).transform(data.log())
    with pytest.raises(sc.InputError, match="prepared differently"):
        sc.scan(sc.read(spectra).log()) + sc.scan(spectra)


def test_getitem_selects_before_or_after_transform(spectra):
    data, values = sc.read(spectra), spectra.filter(like="nm").to_numpy()
    parametrize_cases = [
        (data.drop(["fat", "batch", "nm1?"]).snv(), snv(values[:, :10])),
        (data["nm*"].snv().drop("nm1?"), snv(values)[:, :10]),
        (
            data["nm*"].snv()[["nm15", "nm12"]].clip(0.1).normalize(1),
            normalize(snv(values)[:, [15, 12]].clip(0.1), 1),
        ),
        (data.log()["nm1?"], np.log(values[:, 10:])),
        (data[["nm0", "nm1", "fat"]].drop("fat"), values[:, :2]),
        (sc.read(values).drop("x0").snv().drop("x1"), snv(values[:, 1:])[:, 1:]),
    ]
    for source, expected in parametrize_cases:
        model = sc.PCA(1).fit(source)
        assert model.stats_.columns == source.columns
        assert_describes(model.stats_, expected, 1e-9)
        for again in (source, source.data):
            assert_close(model.transform(again), (expected - model.mean_) @ model.components_.T)
    twins = sc.scan(data["nm*"].snv()["nm3"], spectra.copy().filter(like="nm"))
    assert twins.mean()["x.nm3"] == pytest.approx(snv(values)[:, 3].mean())
    both = sc.scan(data.drop("fat"), data.drop("nm*"))
    assert both.schema.list_features("y") == ["fat"] and not both.schema.list_features("x").count(
        "fat"
    )


def test_fit_stats_on_subset_transforms_whole_row(spectra):
    data, values = sc.read(spectra), snv(spectra.filter(like="nm").to_numpy())
    stats = sc.scan(data["nm*"].snv(), data["fat"].sqrt(), folds=4)
    model = sc.Ridge().fit_stats(stats, x=["nm7", "fat", "nm2"], y="nm0")
    X = np.column_stack([values[:, 7], np.sqrt(spectra["fat"]), values[:, 2]])
    assert_close(model.predict(spectra), sc.Ridge().fit(X, values[:, 0]).predict(X))
    best = sc.cross_validate(sc.PLSRegression(), stats, {"n_components": [1, 2]}).best_estimator_
    assert best.score(spectra) == pytest.approx(best.score(data["nm*"].snv(), data["fat"]))


def test_load_requires_map_blocks_function(spectra, tmp_path):
    data = sc.read(spectra)["nm*"]
    model = sc.PCA(2).fit(data.map_blocks(lambda rows: 1 / rows))
    model.save(tmp_path / "a.model")
    loaded = sc.load(tmp_path / "a.model")
    with pytest.raises(sc.InputError, match="function cannot be saved"):
        loaded.transform(spectra)
    with pytest.raises(sc.InputError, match="another function"):
        loaded.transform(data.map_blocks(lambda rows: 2 / rows))
    assert_close(loaded.transform(data.map_blocks(np.reciprocal)), model.transform(spectra))
    with pytest.raises(sc.InputError, match="a row of numbers for each row"):
        sc.scan(data.map_blocks(lambda rows: rows[1:]))


def test_scan_does_not_modify_sparse_input_with_unsorted_indices():
    counts = sparse.csr_array(([4, 9, 1, 16], [2, 0, 1, 1], [0, 2, 4]), (2, 3))
    assert_describes(sc.scan(sc.read(counts).sqrt()), np.sqrt([[9, 0, 4], [0, 17, 0]]))
    assert counts.indices.tolist() == [2, 0, 1, 1]


def test_scan_preserves_sparsity_through_transforms(monkeypatch):
    counts = sparse.random_array((300, 40), density=0.3, rng=0, format="csr") * 20
    expected = np.log1p(normalize(np.sqrt(counts.toarray()), 1e4)).clip(0, 7)
    calls, real = [], NumpyBackend._compute_sparse_sums
    monkeypatch.setattr(
        NumpyBackend, "_compute_sparse_sums", lambda *a: calls.append(1) or real(*a)
    )
    assert_describes(sc.scan(sc.read(counts).sqrt().normalize(1e4).log1p().clip(0, 7)), expected)
    assert calls
    assert_describes(sc.scan(sc.read(counts).clip(1)), counts.toarray().clip(1))


@pytest.mark.parametrize(
    ("step", "row", "message"),
    [
        (lambda s: s.log(), [1, 0, 1], r"'b', row 150 .* gives 0 to log\(\)"),
        (lambda s: s.log1p(), [1, 1, -1], r"'c', row 150 .* gives -1 to log1p\(\)"),
        (lambda s: s.sqrt(), [1, -2, 1], r"'b', row 150 .* gives -2 to sqrt\(\)"),
        (lambda s: s.snv(), [0.1, 0.1, 0.1], "row 150 .* constant row"),
        (lambda s: s.normalize(1), [0, 0, 0], "row 150 .* sums to 0"),
        (lambda s: s.snv(), [1, 2, np.inf], "'c', row 150 .* infinity"),
    ],
)
def test_scan_reports_row_of_value_outside_domain(rng, tmp_path, small_tasks, step, row, message):
    frame = pd.DataFrame(rng.random((200, 3)), columns=[*"abc"])
    frame.loc[150] = row
    with pytest.raises(sc.InputError, match=f"a.parquet.*{message}"):
        sc.scan(step(sc.read(write_parquet(tmp_path / "a.parquet", frame))), missing="drop")
    with pytest.raises(sc.InputError, match="row 150"):
        sc.scan(step(sc.read(sparse.csr_array(frame.to_numpy()))), missing="mean")


def test_scan_propagates_missing_value_only_in_row_wise_transform(rng):
    values = rng.random((50, 6))
    values[7, 4], values[7, 0] = np.nan, 0
    with pytest.raises(sc.InputError, match=r"'x4', row 7 .* missing value"):
        sc.scan(sc.read(values).savgol(3, 1))
    for data in values, sparse.csr_array(values):
        stats = sc.scan(sc.read(data).normalize(1), missing="pairwise")
        assert_close(stats.cov(), pd.DataFrame(normalize(values, 1)).cov())
        stats = sc.scan(sc.read(data).sqrt(), missing="pairwise")
        assert_close(stats.cov(), pd.DataFrame(np.sqrt(values)).cov())


def test_source_rejects_invalid_transform_arguments(spectra):
    data = sc.read(spectra)
    for invalid_call in (
        lambda: data.clip(3, 1),
        lambda: data.clip(),
        lambda: data.normalize(0),
        lambda: data.savgol(5, 5),
        lambda: data.lag(-1),
        lambda: data.lag([1, 1]),
        lambda: data.lag(10**9),
        lambda: data.lag([0, 1]).snv(),
        lambda: sc.scan(data.savgol(51, 2)),
        lambda: sc.scan(data[["nm0", "batch"]].log()),
        lambda: sc.scan(data.drop("fatt")),
        lambda: sc.scan(data["nm*"], weights=data["fat"].sqrt()),
        lambda: sc.scan(data["nm*"].snv().drop("nm*")),
        lambda: sc.scan(data["nm*"].log(), data["nm1"]),
    ):
        with pytest.raises(sc.InputError):
            invalid_call()


def test_cli_parses_transforms_without_evaluating(spectra, tmp_path, cli):
    path, model = write_parquet(tmp_path / "a.parquet", spectra), tmp_path / "a.model"
    fit = "pls", path, "-y", "fat", "-o", model, "--x-steps"
    assert cli(*fit, "drop('nm0').snv().savgol(11, 2, deriv=1)", "--y-steps", "log()")[0] == 0
    assert cli("predict", model, path, "-o", tmp_path / "out.parquet")[0] == 0
    values = signal.savgol_filter(snv(spectra.iloc[:, 1:20].to_numpy()), 11, 2, deriv=1)
    expected = sc.PLSRegression().fit(values, np.log(spectra["fat"])).predict(values)
    assert_close(pd.read_parquet(tmp_path / "out.parquet")["fat"], expected)
    marker = tmp_path / "marker"
    for text in (
        f"clip(open({str(marker)!r}, 'w'))",
        "map_blocks(print)",
        "__class__()",
        "snv",
        "snv(1)",
        "clip('a')",
        "lag(1.5)",
        "log()." * 1000 + "log()",
        "clip(" + "(" * 4000 + ")" * 4001,
        "log()" * 10_000,
    ):
        code, _, error = cli(*fit, text)
        assert code and len(error) < 400 and "Traceback" not in error
    assert not marker.exists()


@pytest.mark.parametrize("as_names", [True, False])
def test_fit_with_covariates_by_view(frame, tmp_path, as_names):
    own = {"x": ["x2", "x3"], "y": ["x3", "y2"]}
    X, y = frame[["x0", "x1"]], frame[["y0", "y1"]]
    left = residuals(X, frame[own["x"]]), residuals(y, frame[own["y"]])
    data = sc.read(frame)
    views = (data["x*"], data[["y0", "y1"]]) if as_names else (X, y)
    covariates = own if as_names else {view: frame[names].to_numpy() for view, names in own.items()}
    sc.CCA().fit(*views, covariates=covariates).save(tmp_path / "a.model")
    model, expected = sc.load(tmp_path / "a.model"), sc.CCA().fit(*left)
    assert_close(model.correlations_, qr_cca(*left)[0])
    assert_close(model.transform(*views, covariates=covariates), expected.transform(*left))
    assert_close(model.transform(views[0], covariates=covariates), expected.transform(left[0]))
    assert_close(
        model.predict(views[0], covariates=covariates), expected.predict(left[0]) + y - left[1]
    )
    assert_close(
        model.partial_fit(*views, covariates=covariates).correlations_, expected.correlations_
    )


def test_fit_stats_and_cli_with_covariates_by_view(frame, tmp_path, cli):
    X, y, own = ["x0", "x1"], ["y0", "y1"], {"y": "x3"}
    expected = qr_cca(frame[X], residuals(frame[y], frame["x3"]))[0]
    stats = sc.scan(frame, folds=5)
    model = sc.CCA().fit_stats(stats, X, y, covariates=own)
    assert_close(model.correlations_, expected)
    assert_close(sc.cross_validate(model, stats).best_estimator_.correlations_, expected)
    path = write_parquet(tmp_path / "a.parquet", frame)
    cli("cca", path, "-x", "x0,x1", "-y", "y0,y1", "--y-covariates", "x3", "-o", tmp_path / "m")
    assert_close(sc.load(tmp_path / "m").correlations_, expected)
    with pytest.raises(sc.InputError, match="the views are 'x', 'y'"):
        sc.scan(sc.read(frame)[X], sc.read(frame)[y], covariates={"Y": "x3"})
    with pytest.raises(sc.InputError, match="one role"):
        sc.scan(sc.read(frame)[X], sc.read(frame)[y], covariates={"y": "y0"})


def test_fit_removes_seasonal_cycle_and_trend_of_dates(frame, tmp_path, small_tasks):
    times = pd.date_range("2001-01-01 23:30", periods=len(frame), freq="5D", tz="America/New_York")
    seconds = times.asi8 / 1e9
    design = np.column_stack(
        [pd.get_dummies(times.month, dtype=float), (seconds - seconds[0]) / 1e8]
    )
    values = frame + 5 * np.sin(times.month.to_numpy())[:, None] + design[:, -1:]
    anomalies = residuals(values, design)
    expected = sc.PCA(2).fit(anomalies).transform(anomalies)
    table = values.assign(time=times)
    table.to_csv(tmp_path / "a.csv", index=False)
    for data in table, write_parts(tmp_path / "data", table, 3), tmp_path / "a.csv":
        sc.PCA(2).fit(data, covariates=["time.month", "time"]).save(tmp_path / "a.model")
        model = sc.load(tmp_path / "a.model")
        assert_close(model.transform(data), expected, 1e-8)
        assert_close(model.transform(table), expected, 1e-8)
    assert sc.scan(table, by="time.quarter").groups == [1, 2, 3, 4]
    trend = sc.PCA(2).fit(values, covariates=table[["time"]]).explained_variance_
    assert_close(trend, sc.PCA(2).fit(residuals(values, design[:, -1])).explained_variance_)
    with pytest.raises(sc.InputError, match="neither numbers nor text"):
        sc.scan(sc.read(table)[["x0", "time"]])
    with pytest.raises(sc.InputError, match="one role|only be a covariate"):
        sc.scan(sc.read(table)[["x0", "time"]], covariates=["time.month", "time"])


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_fit_cube_anomalies_match_xarray(rng, calendar):
    times = xr.date_range("2000-01-01", periods=72, freq="MS", calendar=calendar)
    cube = xr.DataArray(rng.random((72, 3, 4)), {"time": times}, ("time", "lat", "lon"), "sst")
    anomalies = cube.groupby("time.month") - cube.groupby("time.month").mean()
    model = sc.PCA(3).fit(sc.read(cube, sample_dims="time"), covariates="time.month")
    expected = sc.PCA(3).fit(anomalies.to_numpy().reshape(72, -1))
    assert_close(model.explained_variance_, expected.explained_variance_)
