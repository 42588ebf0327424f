"""The covariance, Gram and iterative solvers give the same models, and "auto" picks among them."""

import re

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from helpers import (
    assert_close,
    assert_close_up_to_sign,
    centred,
    correlated,
    lists,
    residuals,
    write_parquet,
    write_zarr,
)
from sklearn.base import clone

import streamcca as sc
from streamcca import config, kernels
from streamcca.moments import moments

TOLERANCES = {"gram": 1e-8, "iterative": 1e-5}  # on directions; values are held to 1e-6
MODELS = [
    sc.PCA(3),
    sc.PCA(4, scale=True, whiten=True),
    sc.PCA(3, rotation="varimax"),
    sc.PCR(3),
    sc.PLSSVD(3),
    sc.PLSRegression(4),
    sc.PLSRegression(scale=False),
    sc.PLSCanonical(3),
    sc.Ridge(30.0),
    sc.CCA(3, ridge=0.5),
    sc.CCA(2, ridge=(2, 0.1), scale=False),
    sc.CCA(n_pcs=(5, 3)),
    sc.CCA(2, ridge=(0, 1), n_pcs=(4, None)),
]
each_solver = pytest.mark.parametrize("solver", TOLERANCES)


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    """Make small data take several panels, tiles, passes and restarts."""
    sizes = {
        "PANEL_VALUES": 0,
        "MIN_PANEL_COLUMNS": 25,
        "MAX_FULL_BASIS_COLUMNS": 8,
        "WIDE_BLOCK_DIRECTIONS": 8,
    }
    for name, value in (sizes | {"TILE_ROWS": 16, "TILE_COLUMNS": 64}).items():
        monkeypatch.setattr(config, name, value)


def with_solver(solver, model, **options):
    return clone(model).set_params(solver=solver, **options)


def assert_close_with_nan(actual, expected, tolerance):
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert np.array_equal(np.isnan(actual), np.isnan(expected))
    assert_close(np.nan_to_num(actual), np.nan_to_num(expected), tolerance)


def assert_same_results(model, expected, *rows, **options):
    tolerance = TOLERANCES.get(model.solver, 1e-8)
    for name in dir(type(model)):
        if name.endswith("_") and name[0] != "_" and name not in ("stats_", "n_passes_"):
            is_value = name in ("explained_variance_", "correlations_", "covariances_", "r2_")
            limit = min(tolerance, 1e-6) if is_value else tolerance
            assert_close_with_nan(getattr(model, name), getattr(expected, name), limit)
    for method in ("transform", "predict"):
        if hasattr(model, method):
            outputs = [getattr(m, method)(*rows, **options) for m in (model, expected)]
            assert_close_with_nan(*outputs, tolerance)


def make_views(n_rows, y_width, x_width=200, offset=1e6):
    width = x_width + y_width
    values = correlated(n_rows, width, offset=offset) * np.linspace(0.5, 2, width)
    values[:, 5] = 0.1
    return values[:, :x_width], values[:, x_width:]


def make_spectrum(n_rows, width, variances, seed=0):
    """Rows whose covariance has exactly these eigenvalues."""
    random = np.random.default_rng(seed)
    scores = np.linalg.qr(centred(random.standard_normal((n_rows, len(variances)))))[0]
    axes = np.linalg.qr(random.standard_normal((width, len(variances))))[0]
    return scores * np.sqrt(np.multiply(variances, n_rows - 1)) @ axes.T


@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize("y_width", [4, 150])
def test_fit_matches_covariance_solver(model, y_width, rng, tmp_path):
    (X, Y), weights = make_views(60, y_width), rng.integers(0, 4, 60)
    expected = with_solver("covariance", model).fit(X, Y, weights)
    assert expected.n_passes_ == 1
    for solver in TOLERANCES:
        with_solver(solver, model).fit(X, Y, weights).save(tmp_path / "m")
        assert_same_results(fitted := sc.load(tmp_path / "m"), expected, X)
        assert (
            get_solver_name(fitted) == solver
            and fitted.n_passes_ > 1
            and not hasattr(fitted, "stats_")
        )
        with pytest.raises(sc.InputError, match="cannot partial_fit"):
            fitted.partial_fit(X, Y)


@each_solver
@pytest.mark.parametrize("model", [MODELS[i] for i in (1, 3, 5, 8, 9)], ids=repr)
@pytest.mark.parametrize("by_view", [False, True])
def test_fit_with_covariates(solver, model, by_view, rng):
    (X, Y), weights = make_views(60, 4, offset=10), rng.uniform(0.5, 2, 60)
    table = pd.DataFrame({"t": 1e6 + X[:, 0], "site": list("abc") * 20, "u": rng.random(60)})
    covariates = table
    if by_view:
        covariates = {"x": table[["t", "site"]]} | ({} if type(model) is sc.PCA else {"y": table.u})
    expected = with_solver("covariance", model).fit(X, Y, weights, covariates=covariates)
    fitted = with_solver(solver, model).fit(X, Y, weights, covariates=covariates)
    assert_same_results(fitted, expected, X, covariates=covariates)


@each_solver
def test_pca_matches_svd_of_residuals(solver, rng):
    (X, _), covariates = make_views(60, 0, offset=1e8), rng.random((60, 2))
    _, values, axes = np.linalg.svd(residuals(centred(X), covariates), full_matrices=False)
    model = sc.PCA(5, solver=solver).fit(X, covariates=covariates)
    assert_close(model.singular_values_, values[:5], 1e-9)
    assert_close_up_to_sign(model.components_.T, axes[:5].T, 1e-5)


FORMS = {
    "numpy": lambda v, p: v,
    "frame": lambda v, p: pd.DataFrame({f"x{i}": column for i, column in enumerate(v.T)}),
    "zarr by row": lambda v, p: write_zarr(p, v, chunks=(8, v.shape[1])),
    "zarr by column": lambda v, p: write_zarr(p, v, chunks=(len(v), 37)),
    "parquet": lambda v, p: write_parquet(p, {"e": lists(v)}, row_group_size=9),
    "dask": lambda v, p: da.from_array(v, chunks=(8, -1)),
    "sparse": lambda v, p: scipy.sparse.csr_array(v),
}


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("solver", "is_short_of_memory", "missing"),
    [
        ("gram", False, "drop"),
        ("gram", True, "mean"),
        ("iterative", False, "mean"),
        ("iterative", True, "drop"),
        ("iterative", True, "mean"),
    ],
)
def test_fit_any_source_with_missing_values(
    form, solver, is_short_of_memory, missing, tmp_path, monkeypatch
):
    values, labels = correlated(30, 90), np.array(["a", "b", "c", None] * 7 + ["a", "b"], object)
    values[[4, 0], [60, 70]], labels[4] = np.nan, "only here"
    values[0, 70] = np.nan if missing == "mean" else 1
    expected = sc.PLSRegression(missing=missing).fit(values, labels)
    if is_short_of_memory:
        monkeypatch.setattr("streamcca.config.MAX_PANEL_BYTES", 0)
        monkeypatch.setattr(config, "MAX_CACHED_BYTES", 0)
        monkeypatch.setattr(config, "MAX_SPILLED_MEMORY_SHARE", 0.25 * (missing == "mean"))
    X = FORMS[form](values, tmp_path / "x")
    fitted = sc.PLSRegression(missing=missing, solver=solver).fit(X, labels)
    assert_same_results(fitted, expected, values[5:])
    with pytest.raises(sc.InputError, match=r"column '(x|e\.)(60', row 4|70', row 0)"):
        sc.PCA(2, solver=solver).fit(X)


@each_solver
@pytest.mark.parametrize("view", [0, 1])
def test_fit_applies_missing_rule(solver, view, rng):
    data, weights = make_views(40, 3), rng.integers(0, 3, 40)
    clean = sc.PLSSVD(missing="pairwise", solver=solver).fit(*data)
    assert_same_results(clean, sc.PLSSVD().fit(*data), data[0])
    data[view][rng.random(data[view].shape) < 0.1] = np.nan
    expected = sc.PLSSVD(missing="mean").fit(*data, weights)
    fitted = sc.PLSSVD(missing="mean", solver=solver).fit(*data, weights)
    assert_same_results(fitted, expected, data[0])
    with pytest.raises(sc.InputError, match="missing='mean'"):
        sc.PLSSVD(missing="pairwise", solver=solver).fit(*data)
    data[view][7, 1] = np.inf
    with pytest.raises(sc.InputError, match="1', row 7 .*holds infinity"):
        sc.PLSSVD(missing="mean", solver=solver).fit(*data)
    data[view][:, 1] = np.nan
    with pytest.raises(sc.InputError, match="1' has no value"):
        sc.PLSSVD(missing="mean", solver=solver).fit(*data)


@pytest.mark.usefixtures("small_tasks")
@each_solver
@pytest.mark.parametrize(
    "prepared",
    [
        lambda counts: sc.read(scipy.sparse.csr_array(counts)).normalize(100).log1p(),
        lambda counts: sc.read(counts).snv(),
        lambda counts: sc.read(counts).lag([0, 2]),
        lambda counts: sc.read(counts, na_values=[7]),
    ],
    ids=["sparse steps", "snv", "lags", "na_values"],
)
def test_fit_with_transforms_and_lags(solver, prepared, rng, monkeypatch):
    monkeypatch.setattr(config, "MAX_CACHED_BYTES", 0)
    source = prepared(rng.poisson(np.exp(correlated(50, 120, offset=0) / 6)).astype(float))
    expected = sc.PCA(3, missing="mean").fit(source)
    assert_same_results(sc.PCA(3, missing="mean", solver=solver).fit(source), expected, source)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_iterative_sparse_rows_with_large_offset(is_compiled, dtype, rng, monkeypatch):
    monkeypatch.setattr(kernels, "_is_numba_enabled", is_compiled)
    values = (rng.random((400, 300)) < 0.05) * rng.integers(1, 9, (400, 300))
    values[:, :20] *= np.arange(2, 22)
    values[:, 40] = 10**7 + 30 * values[:, 0] // 7
    X, weights = scipy.sparse.csr_array(values.astype(dtype)), rng.random(400)
    for model in (sc.PCA(12), sc.PCA(3, scale=True), sc.Ridge(5.0), sc.PLSRegression(3)):
        data = values[:, 1:4] + rng.random((400, 3)), weights
        covariates = {"covariates": rng.random(400)}
        expected = with_solver("covariance", model).fit(values.astype(float), *data, **covariates)
        fitted = with_solver("iterative", model).fit(X, *data, **covariates)
        assert_same_results(fitted, expected, X, **covariates)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(
    "variances",
    [
        1 / np.arange(1, 200),
        np.linspace(1, 0.5, 199),
        [9] * 2 + [5] * 14 + list(1 / np.arange(1, 150)),
        [4, 3, 2, 1],
    ],
    ids=["1/i", "nearly flat", "repeated", "low rank"],
)
def test_iterative_finds_eigenvalues(form, variances):
    X = form(make_spectrum(200, 400, variances))
    model, expected = sc.PCA(18, solver="iterative").fit(X), np.pad(variances, (0, 18))[:18]
    np.testing.assert_allclose(model.explained_variance_, expected, rtol=1e-6)
    assert_close(model.components_ @ model.components_.T, np.eye(18), 1e-9)
    assert np.array_equal(sc.PCA(18, solver="iterative").fit(X).components_, model.components_)


@pytest.mark.parametrize(("power", "is_enough"), [(1, True), (6, False)])
def test_iterative_uses_float32_only_if_accurate(power, is_enough, monkeypatch):
    X = (make_spectrum(200, 400, np.arange(1.0, 200) ** -power) + 0.5).astype(np.float32)
    expected = np.linalg.svd(centred(X), compute_uv=False)[:8] ** 2 / 199
    monkeypatch.setattr(config, "MIN_FLOAT32_VALUES", 0)
    double = sc.PCA(8, solver="iterative", precision="double").fit(X)
    model = sc.PCA(8, solver="iterative").fit(X)
    np.testing.assert_allclose(model.explained_variance_, expected, rtol=1e-6)
    assert np.array_equal(model.components_, double.components_) != is_enough


def test_iterative_pass_count_depends_on_spectrum():
    steep, flat = (make_spectrum(200, 400, np.arange(1.0, 200) ** -power) for power in (3, 0.1))
    passes = [sc.PCA(5, solver="iterative").fit(X).n_passes_ for X in (steep, flat)]
    assert passes[0] + 3 < passes[1]


@each_solver
@pytest.mark.parametrize("missing", ["drop", "mean"])
def test_fit_both_views_from_one_table(solver, missing, tmp_path):
    frame = pd.DataFrame(correlated(60, 34), columns=[f"{v}{i}" for v in "xy" for i in range(17)])
    frame.iloc[3, 20] = np.nan
    data = sc.read(write_parquet(tmp_path / "t.parquet", frame))
    model = sc.PLSSVD(2, missing=missing)
    fitted = with_solver(solver, model).fit(data["x*"], data["y*"])
    assert_same_results(fitted, model.fit(data["x*"], data["y*"]), frame)


def test_iterative_ridge_with_small_penalty():
    X, Y = make_views(120, 1, 400, offset=0)
    X, Y = 30 * centred(X), centred(Y)
    expected = X.T @ np.linalg.solve(X @ X.T + np.eye(120), Y)
    assert_close(sc.Ridge(solver="iterative").fit(X, Y).coef_, expected.T, 1e-6)


@each_solver
def test_fit_degenerate_views(solver):
    X, Y = make_views(40, 150)
    low = make_spectrum(40, 200, [3, 2])
    assert_same_results(sc.Ridge(solver=solver).fit(low, Y), sc.Ridge().fit(low, Y), low)
    assert not sc.Ridge(solver=solver).fit(X, np.ones(40)).coef_.any()
    with pytest.raises(sc.InputError, match="nothing to fit"):
        sc.CCA(1, ridge=1, solver=solver).fit(np.ones((40, 200)), Y)
    with pytest.raises(sc.InputError, match="nothing to fit"):
        sc.PCA(1, solver=solver).fit(np.ones((40, 200)))
    with pytest.raises(sc.InputError, match="at most 2, the lowest rank"):
        sc.CCA(3, ridge=1, solver=solver).fit(low, Y)
    with pytest.raises(sc.InputError, match="Too few rows"):
        sc.PCA(1, solver=solver).fit(X[:1])


@pytest.mark.usefixtures("small_tasks")
def test_fit_on_cluster(tmp_path):
    from distributed import Client, get_task_stream
    from servers import LOOPBACK

    X, Y = make_views(60, 3, offset=10)
    expected = sc.PLSRegression(2).fit(X, Y)
    path = write_zarr(tmp_path / "x", X, chunks=(15, 50))
    with Client(n_workers=1, threads_per_worker=2, processes=False, **LOOPBACK) as client:
        for solver in TOLERANCES:
            with get_task_stream(client) as stream:
                fitted = sc.PLSRegression(2, solver=solver).fit(path, Y)
            assert_same_results(fitted, expected, X)
            assert len(stream.data) >= fitted.n_passes_


def test_iterative_raises_without_convergence(monkeypatch):
    X, Y = make_views(100, 1)
    graded = X * np.where(np.arange(200) == 7, 1e7, 1)
    with pytest.raises(sc.InputError, match="scale=True"):
        sc.PCA(3, solver="iterative").fit(graded)
    monkeypatch.setattr(config, "MAX_PASSES", 2)
    with pytest.raises(sc.InputError, match=r"did not converge in 2 passes.*Raise alpha"):
        sc.Ridge(solver="iterative").fit(X, Y)


def test_fit_rejects_streams_and_changing_data(monkeypatch):
    X, _ = make_views(100, 0, offset=10)
    with pytest.raises(sc.InputError, match=r"stream.*Parquet"):
        sc.PCA(2, solver="iterative").fit(iter([X]))
    with pytest.raises(sc.InputError, match=r"stream.*Parquet"):
        sc.PCA(2, solver="gram").fit(iter([X]))
    reads = iter(range(1000))

    def load_changing_values():
        values = X.copy()
        values[3, 4] += next(reads) > 2
        return values

    monkeypatch.setattr(config, "MAX_CACHED_BYTES", 0)
    monkeypatch.setattr(config, "MAX_SPILLED_MEMORY_SHARE", 0)
    with pytest.raises(sc.InputError, match="changed between two passes"):
        sc.PCA(5, solver="iterative").fit(
            da.from_delayed(dask.delayed(load_changing_values)(), X.shape, float)
        )


@pytest.mark.parametrize(
    ("model", "remedy"),
    [
        (sc.PCA(), "n_components to a count"),
        (sc.PCA(0.9), "n_components to a count"),
        (sc.CCA(1), "ridge"),
        (sc.CCA(1, ridge="auto"), "ridge as a number"),
        (sc.Ridge(0.0), "alpha above 0"),
    ],
    ids=repr,
)
def test_iterative_rejects_unsupported_options(model, remedy):
    with pytest.raises(sc.InputError, match=remedy):
        with_solver("iterative", model).fit(correlated(10, 2001), correlated(10, 2))


@pytest.mark.parametrize(
    "model", [sc.PCA(0.8, scale=True), sc.CCA(2, ridge="auto", scale=False)], ids=repr
)
def test_gram_supports_full_spectrum_options(model):
    X, Y = make_views(30, 70)
    assert_same_results(
        with_solver("gram", model).fit(X, Y), with_solver("covariance", model).fit(X, Y), X
    )


def get_solver_name(model):
    return re.search(r"(covariance|gram|iterative) (route|solver)", str(model.summary()).lower())[1]


def test_auto_prefers_covariance_then_fastest_solver(monkeypatch):
    monkeypatch.setattr(config, "MAX_SMALL_ARRAY_VALUES", 0)
    monkeypatch.setattr(config, "MAX_AUTO_COVARIANCE_COLUMNS", 100)
    monkeypatch.setattr(moments, "get_max_width", lambda: 1200)
    thin = scipy.sparse.random(600, 1300, density=0.002, format="csr", rng=0)
    cases = [
        (correlated(10, 100), "covariance"),
        (correlated(150, 200), "covariance"),
        (correlated(20, 200), "gram"),
        (correlated(20, 1300), "gram"),
        (correlated(601, 1300), "iterative"),
        (thin, "iterative"),
    ]
    assert [get_solver_name(sc.PCA(2).fit(X)) for X, _ in cases] == [name for _, name in cases]
    X = correlated(20, 200)
    assert get_solver_name(sc.Ridge().fit(X, X[:, 0])) == "covariance"
    assert sc.PCA(2, solver="covariance").fit(X).partial_fit(X).n_rows_ == 40
    monkeypatch.setattr(config, "MAX_PASSES", 1)
    assert get_solver_name(sc.PCA(2).fit(thin)) == "gram"


def test_auto_selects_gram_for_column_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "MAX_AUTO_COVARIANCE_COLUMNS", 100)
    monkeypatch.setattr(config, "SOLVE_PRODUCTS", 20)
    monkeypatch.setattr("streamcca.config.MAX_CHUNK_ROW_BYTES", 300_000)
    rows = correlated(600, 1300)
    for chunks, solver in (((20, 1300), "iterative"), ((600, 100), "gram")):
        zarr.create_array(path := tmp_path / f"{solver}.zarr", data=rows, chunks=chunks)
        assert get_solver_name(sc.PCA(2).fit(path)) == solver


def test_auto_fits_very_wide_data():
    values = correlated(20, 10_001)
    model = sc.PCA(2).fit(values)
    assert not hasattr(model, "stats_")
    assert_close(model.singular_values_, np.linalg.svd(centred(values), compute_uv=False)[:2])
    with pytest.raises(sc.InputError, match="ridge"):
        sc.CCA().fit(values, values[:, :2] ** 2)
    huge = scipy.sparse.eye_array(300_000, format="csr")
    with pytest.raises(sc.InputError, match=r"300,000 columns need.*n_components to a count"):
        sc.PCA().fit(huge)
