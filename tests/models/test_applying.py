"""Control limits, contributions, rotation, labels, maps, and models saved without statistics."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.stats
import xarray as xr
from helpers import BILL, BODY, PENGUINS, assert_close, assert_close_up_to_sign, correlated
from sklearn.base import clone
from sklearn.decomposition._factor_analysis import _ortho_rotation

import streamcca as sc
from streamcca.linalg.decomposition import compute_leading_eigh
from streamcca.models import MODEL_CLASSES

NOISE = {
    "even": np.ones(20),
    "one dominant": np.r_[4, np.ones(59)],
    "graded": np.logspace(0, -2, 12),
    "one left": np.ones(4),
    "more columns than rows": np.ones(150),
}


@pytest.mark.parametrize("noise", NOISE)
@pytest.mark.parametrize("model", [sc.PCA(3), sc.PLSRegression(3, scale=False)], ids=repr)
@pytest.mark.parametrize("n_rows", [100, 1000])
def test_limits_are_exceeded_at_nominal_rate(noise, model, n_rows, rng):
    deviations, rates = NOISE[noise], []
    mixing = 20 * np.linalg.qr(rng.standard_normal((len(deviations), 3)))[0].T
    mixing *= np.sqrt(max(1, len(deviations) / 20))

    def draw(n):
        factors = rng.standard_normal((n, 3))
        return factors @ mixing + rng.standard_normal((n, len(deviations))) * deviations, factors

    fresh = draw(6000)[0]
    for _ in range(40 if n_rows == 100 else 8):
        model.fit(*draw(n_rows))
        rates.append((model.diagnostics(fresh) > model.limits(0.99)).mean(axis=0))
    assert np.mean(rates, axis=0) == pytest.approx([0.01, 0.01], abs=0.005)


def test_limits_t2_equals_textbook_value(frame):
    expected = 2 * (600**2 - 1) / (600 * 598) * scipy.stats.f.ppf(0.95, 2, 598)
    assert sc.PCA(2).fit(frame).limits(0.95).t2 == pytest.approx(expected, rel=1e-9)
    with pytest.raises(sc.InputError, match="between 0 and 1"):
        sc.PCA(2).fit(frame).limits(99)


def test_limits_ignore_rounding_with_all_components(frame):
    model = sc.PCA().fit(frame + 1e4)
    assert (model.diagnostics(frame + 1e4)[:, 1] < model.limits().q).all()


def test_limits_agree_between_solvers(tmp_path, rng):
    X = rng.standard_normal((40, 2)) @ rng.standard_normal((2, 10_050))
    X += rng.standard_normal(X.shape)
    model = sc.PCA(2).fit(X)
    model.save(tmp_path / "m")
    coordinates = (X - X.mean(axis=0)) @ np.linalg.qr((X - X.mean(axis=0)).T)[0]
    assert_close(sc.load(tmp_path / "m").limits(), sc.PCA(2).fit(coordinates).limits(), 1e-8)


@pytest.mark.parametrize(
    "model", [sc.PCA(2, scale=True), sc.PCA(2, rotation="varimax"), sc.PLSRegression(2)], ids=repr
)
def test_contributions_sum_to_statistic_and_identify_fault(model, rng):
    rows = rng.standard_normal((500, 2)) @ rng.standard_normal((2, 31))
    rows += 0.3 * rng.standard_normal(rows.shape)
    X, z = rows[:, :30], rng.standard_normal((500, 1))
    model.fit(X, rows[:, 30], covariates=z)
    faulty = X[:30] + 10 * np.eye(30)
    parts = [model.contributions(faulty, name, covariates=z[:30]) for name in ("t2", "q")]
    assert_close(np.sum(parts, axis=2).T, model.diagnostics(faulty, covariates=z[:30]))
    assert np.min(parts) >= 0 and parts[1].argmax(axis=1).tolist() == list(range(30))


def test_contributions_t2_use_symmetric_root(frame):
    root = scipy.linalg.sqrtm(np.linalg.inv(frame.cov()))
    expected = ((frame - frame.mean()).to_numpy() @ root) ** 2
    assert_close(sc.PCA().fit(frame).contributions(sc.read(frame), "t2").compute(), expected)


def compute_loadings(model):
    return model.components_.T * np.sqrt(model.explained_variance_)


def test_varimax_equals_sklearn_with_kaiser_normalization():
    X = correlated(400, 12)
    plain, model = sc.PCA(4).fit(X), sc.PCA(4, rotation="varimax").fit(X)
    lengths = np.linalg.norm(compute_loadings(plain), axis=1)[:, None]
    expected = _ortho_rotation(compute_loadings(plain) / lengths, tol=-1, max_iter=3000).T * lengths
    expected = expected[:, np.argsort(-(expected**2).sum(axis=0))]
    assert_close_up_to_sign(compute_loadings(model), expected, 1e-8)
    scores = model.transform(X)
    assert_close(np.cov(scores.T), np.diag(model.explained_variance_))
    assert_close(model.inverse_transform(scores), plain.inverse_transform(plain.transform(X)))
    assert_close(model.diagnostics(X), plain.diagnostics(X))
    assert_close(model.score_samples(X), plain.score_samples(X))
    assert_close(model.get_covariance(), plain.get_covariance())


def test_varimax_equals_xeofs():
    """Recorded from xeofs 3.0.6 on the same rows, to nine decimals:

    EOFRotator(3, rtol=1e-16, max_iter=10_000).fit(EOF(3, solver="full").fit(rows, "time"))
    """
    components = [
        [-0.382550051, -0.613013804, 0.621961007, 0.003655398, -0.242078172, -0.180052317],
        [-0.148590070, -0.290780747, 0.711736348, 0.023358537, -0.301488703, -0.543468361],
        [-0.167878182, 0.182644603, 0.640578827, 0.624359034, 0.098712614, -0.358536257],
    ]
    scores = [[5.665362897, -9.812503649, 3.337686386], [1.044223660, -4.223903530, -0.764278245]]
    model = sc.PCA(3, rotation="varimax").fit(X := correlated(200, 6))
    assert_close(model.components_, components, 1e-8)
    assert_close(model.transform(X[:2]), scores, 1e-8)
    assert_close(model.explained_variance_, [75.822202327, 61.556547684, 6.591896772], 1e-8)
    assert_close(model.explained_variance_ratio_, [0.516269211, 0.419135152, 0.044883863], 1e-8)


def test_varimax_finds_optimum_of_two_columns():
    X = correlated(100, 2)
    loadings = compute_loadings(sc.PCA(2, scale=True, rotation="varimax").fit(X))
    angles = np.linspace(0, np.pi / 2, 1000)
    turns = np.array([[np.cos(angles), -np.sin(angles)], [np.sin(angles), np.cos(angles)]]).T
    assert ((loadings @ turns) ** 2).var(axis=1).sum(axis=1).argmax() in (0, 999)


def test_varimax_ignores_constant_column():
    X, model = correlated(300, 8), sc.PCA(3, rotation="varimax")
    expected = model.fit(X).components_
    assert_close(np.delete(model.fit(np.insert(X, 4, 7, axis=1)).components_, 4, axis=1), expected)


def test_varimax_preserves_components_without_variance(frame):
    model = sc.PCA(rotation="varimax").fit(rows := frame.assign(again=frame.x0, constant=1))
    assert np.count_nonzero(model.explained_variance_) == 7
    assert_close(model.inverse_transform(model.transform(rows)), rows)


def test_varimax_works_with_wide_solver_and_cross_validation(rng):
    X = np.repeat(rng.standard_normal((30, 3)) * [3, 2.9, 2.8], 3400, axis=1)
    X += rng.standard_normal(X.shape)
    plain, model = sc.PCA(3).fit(X), sc.PCA(3, rotation="varimax").fit(X)
    lengths = np.linalg.norm(compute_loadings(plain), axis=1)[:, None]
    expected = _ortho_rotation(compute_loadings(plain) / lengths, tol=-1, max_iter=50).T * lengths
    assert_close(np.sort((expected**2).sum(axis=0))[::-1], model.explained_variance_, 1e-8)
    stats, grid = sc.scan(correlated(300, 6), folds=3), {"n_components": [1, 2, 3]}
    assert_close(
        *(sc.cross_validate(each, stats, grid).results_ for each in map(clone, (plain, model)))
    )


def test_explained_variance_se_matches_eigenvalue_spread(rng):
    fits = [sc.PCA().fit(rng.standard_normal((400, 3)) * [4, 2, 1]) for _ in range(400)]
    spread = np.std([each.explained_variance_ for each in fits], axis=0)
    assert np.mean([f.explained_variance_se_ for f in fits], axis=0) == pytest.approx(spread, 0.1)


@pytest.mark.parametrize("kind", [sc.PLSSVD, sc.CCA])
def test_patterns_equal_correlation_maps(kind):
    values = correlated(80, 18)
    cubes = [
        xr.DataArray(part.reshape(80, -1, 3), dims=["time", "lat", "lon"], name=name)
        for part, name in ((values[:, :12], "sst"), (values[:, 12:], "rain"))
    ]
    model = kind(2).fit(*(sc.read(cube, sample_dims="time") for cube in cubes))
    scores = model.transform(*(sc.read(cube, sample_dims="time") for cube in cubes))
    for view, role in enumerate("xy"):
        for name, of in (("homogeneous", view), ("heterogeneous", 1 - view)):
            expected = xr.corr(scores[of], cubes[view], "time")
            assert_close(model.patterns(role, name), expected.transpose("component", ...))
    with pytest.raises(sc.InputError, match="no heterogeneous"):
        sc.PCA(1).fit(sc.read(cubes[0], sample_dims="time")).patterns(kind="heterogeneous")


def test_predict_labels_returns_classes(penguins, cli, tmp_path):
    X = penguins[BILL + BODY]
    model = sc.PLSRegression(3).fit(X, penguins.species)
    expected = np.unique(penguins.species)[model.predict(X).argmax(axis=1)].tolist()
    assert model.predict_labels(X).tolist() == expected
    model.save(tmp_path / "m")
    assert cli("predict", tmp_path / "m", PENGUINS, "--labels", "-o", tmp_path / "out")[0] == 0
    assert pd.read_parquet(tmp_path / "out").species.tolist() == expected
    incomplete = sc.read(X.assign(body_mass_g=X.body_mass_g.where(X.index != X.index[0])))
    assert model.predict_labels(incomplete).compute().tolist() == [None, *expected[1:]]
    data = sc.read(X.assign(code=pd.factorize(penguins.species, sort=True)[0]), categorical="code")
    codes = sc.PLSRegression(3).fit(data[BILL + BODY], data["code"]).predict_labels(X)
    assert np.unique(penguins.species)[codes].tolist() == expected
    with pytest.raises(sc.InputError, match="one categorical column"):
        sc.PLSRegression().fit(penguins[BILL], penguins[BODY]).predict_labels(X)


def test_transform_accepts_y_alone(penguins, cli, tmp_path):
    model = sc.CCA().fit(penguins[BILL], penguins[BODY], covariates=penguins[["sex"]])
    expected = model.transform(penguins, penguins)[1]
    assert_close(model.transform(y=penguins.drop(columns=BILL)), expected)
    assert_close(model.transform(y=PENGUINS).compute(), expected)
    model.transform_to(tmp_path / "a.parquet", y=PENGUINS), model.save(tmp_path / "m")
    cli("transform", tmp_path / "m", PENGUINS, "--only-y", "-o", tmp_path / "b.parquet")
    for name in ("a.parquet", "b.parquet"):
        assert_close(pd.read_parquet(tmp_path / name)[["y_cca0", "y_cca1"]], expected)
    with pytest.raises(sc.InputError, match="X is None"):
        model.transform()


@pytest.mark.parametrize("name", MODEL_CLASSES)
def test_save_without_stats_preserves_results(name, penguins, tmp_path):
    views = [penguins[BILL], penguins[BODY]]
    views = [views] if name == "MultiCCA" else views
    model = getattr(sc, name)().fit(*views)
    model.save(tmp_path / "m", stats=False), sc.load(tmp_path / "m").save(tmp_path / "m")
    loaded = sc.load(tmp_path / "m")
    for result in model._get_results():
        np.testing.assert_allclose(
            *(getattr(each, f"{result}_") for each in (loaded, model)), 1e-12
        )
    assert_close(loaded.score(*views), model.score(*views))
    assert loaded.summary().heading == model.summary().heading
    assert not hasattr(model, "limits") or loaded.limits() == model.limits()
    assert not hasattr(loaded, "stats_") and b"comoment" not in (tmp_path / "m").read_bytes()
    with pytest.raises(sc.InputError, match="cannot partial_fit"):
        loaded.partial_fit(*views)


def test_save_without_stats_is_size_of_weights(rng, tmp_path):
    model = sc.PCA(32).fit(X := rng.standard_normal((700, 512)))
    model.save(tmp_path / "m", stats=False)
    assert (tmp_path / "m").stat().st_size < 1.25 * model.components_.nbytes
    assert_close(sc.load(tmp_path / "m").transform(X), model.transform(X))


def test_cli_applies_saved_model(cli, penguins, tmp_path):
    options = "--scale", "-k", 2, "--rotation", "varimax", "--limits", 0.95
    out = cli("pca", PENGUINS, *options, "--json", "--no-stats", "-o", tmp_path / "m")[1]
    model = sc.PCA(2, scale=True, rotation="varimax").fit(penguins)
    assert json.loads(out)["limits"] == pytest.approx(model.limits(0.95)._asdict())
    assert "Control limits at 0.95" in cli("pca", PENGUINS, *options)[1]
    cli("transform", tmp_path / "m", PENGUINS, "--contributions", "q", "-o", tmp_path / "out")
    assert_close(pd.read_parquet(tmp_path / "out")[BILL + BODY], model.contributions(penguins))
    assert "without" in cli("pca", tmp_path / "m")[2]


def test_save_without_stats_keeps_imputation_rule(frame, tmp_path):
    incomplete = frame.mask(np.eye(*frame.shape, dtype=bool))
    model = sc.PCA(2).fit_stats(sc.scan(incomplete, missing="mean"))
    model.save(tmp_path / "m", stats=False)
    assert_close(
        sc.load(tmp_path / "m").transform(incomplete),
        model.transform(incomplete.fillna(incomplete.mean())),
    )


@pytest.mark.parametrize("dtype", ["float64", "float32", "int16"])
def test_fit_on_arrays_equals_fit_on_source(dtype):
    X, y = np.split((100 * correlated(200, 5)).astype(dtype), [4], axis=1)
    model = sc.PLSRegression(2).fit(X, y[:, 0])
    assert_close(model.transform(X, y[:, 0]), model.transform(sc.read(X), y[:, 0]))
    assert_close(model.diagnostics(X[::-2]), model.diagnostics(sc.read(X[::-2])).compute())
    with pytest.raises(sc.InputError, match="row 3"):
        model.predict(np.where(np.arange(200)[:, None] == 3, np.nan, X))


@pytest.mark.parametrize("dtypes", [{}, {"a": "float32", "b": "int64"}, {"a": "category"}])
def test_fit_on_frames_equals_fit_on_source(dtypes):
    table = pd.DataFrame((2 * correlated(200, 5)).round(), columns=[*"abcde"]).astype(dtypes)
    table["b"] += 2**60 if "b" in dtypes else 0
    X, y = table.iloc[:, :4], table["e"]
    model, expected = (sc.PLSRegression(2).fit(*xy) for xy in ((X, y), map(sc.read, (X, y))))
    assert model.stats_.schema.variables == expected.stats_.schema.variables
    assert_close(model.coef_, expected.coef_)
    for rows in (X, X.iloc[:, ::-1]):
        assert_close(model.predict(rows), expected.predict(sc.read(X)).compute())
    assert_close(model.partial_fit(X.iloc[:, ::-1], y).coef_, expected.coef_)
    with pytest.raises(sc.InputError, match="order"):
        model.fit(X, y[::-1])


def test_feature_names_in_lists_genes():
    cells = pytest.importorskip("anndata").AnnData(correlated(30, 4))
    cells.var_names = [*"abcd"]
    assert sc.PCA(1).fit(cells).feature_names_in_.tolist() == [*"abcd"]
    assert sc.PCA(1).fit(sc.read(cells)[["d", "b"]].log1p()).feature_names_in_.tolist() == [*"db"]


def test_cli_limits_avoid_iterative_solver(cli, tmp_path, monkeypatch):
    np.save(path := tmp_path / "wide.npy", X := correlated(40, 300))
    monkeypatch.setattr("streamcca.config.MAX_AUTO_COVARIANCE_COLUMNS", 100)
    monkeypatch.setattr("streamcca.wide.selection.estimate_seconds", lambda r, *_: r != "iterative")
    assert json.loads(cli("pca", path, "-k", 2, "--json")[1])["route"] == "iterative"
    actual = json.loads(cli("pca", path, "-k", 2, "--limits", 0.99, "--json")[1])["limits"]
    assert actual == pytest.approx(sc.PCA(2, solver="covariance").fit(X).limits(0.99)._asdict())
    assert "Leave out --limits" in cli("pca", path, "--solver", "iterative", "--limits", 0.99)[2]


@pytest.mark.parametrize("is_turned", [False, True])
def test_compute_leading_eigh_finds_repeated_eigenvalue(is_turned, rng, monkeypatch):
    values = np.r_[9, 9, 5, 4, np.ones(396)]
    axes = np.linalg.qr(rng.standard_normal((400, 400)))[0] if is_turned else np.eye(400)
    missing_one = values[[3, 2, 0]], axes[:, [3, 2, 0]]
    monkeypatch.setattr("scipy.sparse.linalg.eigsh", lambda *_, **__: missing_one)
    assert_close(compute_leading_eigh(axes * values @ axes.T, 3)[0], [9, 9, 5])
