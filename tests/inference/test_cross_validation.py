"""Cross-validation and the bootstrap, against refits on the rows."""

import itertools
import json

import numpy as np
import pytest
import scipy.stats
from helpers import (
    assert_close,
    correlated,
    write_parquet,
)
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, TimeSeriesSplit

import streamcca as sc
from streamcca.models.pca import PCA

X, Y, Z = ["x0", "x1", "x2"], ["y0", "y1", "y2"], ["x3"]


@pytest.mark.parametrize(
    ("model", "grid"),
    [
        (sc.CCA(), {"ridge": [0, 0.1, 3, "auto"], "n_components": [2, 1], "scale": [True, False]}),
        (sc.PLSRegression(), {"n_components": [1, 3, 2], "scale": [True, "x"]}),
        (sc.PLSSVD(), {"n_components": [1, 2]}),
        (sc.Ridge(), {"alpha": [0, 10, 1e4]}),
        (sc.PCR(), {"n_components": [1, 2, 0.5, None]}),
        (sc.RDA(), {"n_components": [1, 2]}),
        (sc.LinearRegression(), {}),
        (sc.PCA(scale=True), {"n_components": [1, 2]}),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("covariates", [None, Z])
def test_cross_validate_equals_refits(model, grid, covariates, frame, rng):
    site = rng.choice(4, 600, p=[0.1, 0.2, 0.3, 0.4])
    rows = frame + site[:, None] * np.arange(7) / 5
    y = None if isinstance(model, sc.PCA) else Y
    result = sc.cross_validate(model, sc.scan(rows, by=site), grid, x=X, y=y, covariates=covariates)
    assert list(result.results_)[: len(grid)] == list(grid)
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    expected = []
    for point in points:
        total = 0
        for held_out in (site == value for value in range(4)):
            refit = (
                clone(model)
                .set_params(**point)
                .fit(sc.read(rows[~held_out])[X], rows[~held_out][Y], covariates=covariates)
            )
            if result.metric == "rmse":
                total += (
                    ((refit.predict(rows[held_out]) - rows[held_out][Y].to_numpy()) ** 2)
                    .mean(axis=1)
                    .sum()
                )
            else:
                total += refit.score(rows[held_out], rows[held_out]) * held_out.sum()
        expected.append(np.sqrt(total / 600) if result.metric == "rmse" else total / 600)
    assert_close(result.results_[result.metric], expected)
    assert result.best_score_ == pytest.approx(
        (min if result.metric == "rmse" else max)(expected), rel=1e-12
    )
    assert result.best_estimator_.n_rows_ == 600
    assert result.best_params_.items() <= result.best_estimator_.get_params().items()
    if result.metric == "rmse":
        assert_close(result.results_["q2"], 1 - np.square(expected) / rows[Y].var(ddof=0).mean())


def test_cross_validate_skips_unfittable_candidate():
    values = correlated(30, 40)
    stats = sc.scan(values[:, :20], values[:, 20:], folds=3)
    with pytest.warns(sc.DataWarning, match="Too few rows"):
        result = sc.cross_validate(sc.CCA(1), stats, {"ridge": [0, 1]})
    assert result.best_params_ == {"ridge": 1} and np.isnan(result.results_["correlation"][0])


def test_validation_rejects_bad_arguments(frame):
    with pytest.raises(sc.InputError, match="Scan with folds="):
        sc.cross_validate(sc.PCA(), sc.scan(frame), {})
    with pytest.raises(sc.InputError, match="no option 'rigde'"):
        sc.cross_validate(sc.CCA(), sc.scan(frame, folds=3), {"rigde": [1]})


@pytest.mark.parametrize("n_groups", [10, 30])
def test_bootstrap_intervals_cover(n_groups, rng):
    truth, covered = np.array([0.7, 0.3]), {"correlations": [], "x_coef": [], "x_loadings": []}
    for _ in range(200):
        A = rng.standard_normal((1000, 3))
        B = A[:, :2] * truth + rng.standard_normal((1000, 2)) * np.sqrt(1 - truth**2)
        intervals = sc.bootstrap(
            sc.CCA(), sc.scan(A, B, folds=n_groups), n_resamples=40, random_state=rng
        )
        for name, hits in covered.items():
            true = truth if name == "correlations" else np.eye(3, 2)
            hits.append((intervals.low[name] <= true) & (true <= intervals.high[name]))
    assert (
        (np.mean(covered["correlations"], axis=0) >= 0.9)
        & (np.mean(covered["correlations"], axis=0) <= 0.98)
    ).all()
    assert 0.9 <= np.mean(covered["x_coef"]) <= 0.98
    assert 0.9 <= np.mean(covered["x_loadings"]) <= 0.98


def test_bootstrap_aligns_signs(rng):
    shared = rng.standard_normal((3000, 1))
    rows = shared * [1, -1, 0] + 0.3 * rng.standard_normal((3000, 3))  # a tie decides the sign
    intervals = sc.bootstrap(sc.PCA(1), sc.scan(rows, folds=30))
    assert intervals.se["components"].max() < 0.02


@pytest.mark.parametrize(
    "model",
    [
        sc.PLSRegression(),
        sc.LinearRegression(),
        sc.RDA(),
        sc.CCA(ridge=0.1),
        sc.PCR(2),
        sc.PLSSVD(),
    ],
    ids=repr,
)
def test_bootstrap_keeps_columns_of_fitted_model(model, frame):
    stats = sc.scan(frame, folds=40)
    intervals = sc.bootstrap(model.fit_stats(stats, x=X, y=Y), stats, n_resamples=100)
    for name in intervals.estimate:
        assert_close(intervals[name]["estimate"], np.ravel(getattr(model, f"{name}_")))
        assert (intervals[name]["low"] <= intervals[name]["high"]).all()
    if isinstance(model, sc.LinearRegression):
        np.testing.assert_allclose(intervals.se["coef"], model.coef_se_, rtol=0.4)


def test_validation_rejects_counts_over_limits(frame):
    stats = sc.scan(frame, folds=5)
    with pytest.raises(sc.InputError, match="n_resamples must be at most 100,000"):
        sc.bootstrap(sc.PCA(1), stats, n_resamples=10**10)
    with pytest.raises(sc.InputError, match="2,000,000,000,000 combinations"):
        sc.cross_validate(sc.PCA(), stats, {"n_components": range(10**12), "scale": [True, False]})


def test_cross_validate_shares_solve_only_for_nested_components(frame, monkeypatch):
    stats, solve, counts = sc.scan(frame, folds=3), PCA._solve_problem, []
    monkeypatch.setattr(
        PCA, "_solve_problem", lambda spec, p: counts.append(spec.n_components) or solve(spec, p)
    )
    shared = sc.cross_validate(sc.PCA(), stats, {"n_components": [1, 2]})
    assert counts[:-1] == [2] * 3
    counts.clear()
    monkeypatch.setattr(PCA, "_get_nested_count", lambda spec: 0)
    apart = sc.cross_validate(sc.PCA(), stats, {"n_components": [1, 2]})
    assert counts[:-1] == [1, 2] * 3
    assert_close(shared.results_, apart.results_)


def test_cross_validate_forward_equals_time_series_split(frame):
    rows = frame + np.linspace(0, 3, 600)[:, None]
    stats, grid = sc.scan(rows[X], rows[Y], folds=6, shuffle=False), {"alpha": [1, 1e3]}
    result = sc.cross_validate(sc.Ridge(), stats, grid, forward=True)
    for index, alpha in enumerate(grid["alpha"]):
        squares = []
        for earlier, later in TimeSeriesSplit(5).split(rows):
            refit = Ridge(alpha).fit(rows[X].iloc[earlier], rows[Y].iloc[earlier])
            errors = refit.predict(rows[X].iloc[later]) - rows[Y].iloc[later].to_numpy()
            squares.append(np.mean(errors**2))
        rmse = np.sqrt(np.mean(squares))
        assert_close(result.results_["rmse"][index], rmse)
        assert_close(result.results_["q2"][index], 1 - rmse**2 / rows[Y][100:].var(ddof=0).mean())
        assert_close(result.standard_errors_[index], scipy.stats.sem(squares) / (2 * rmse))
    with pytest.raises(sc.InputError, match="folds=6 has none.*shuffle=False"):
        sc.cross_validate(sc.Ridge(), sc.scan(rows[X], rows[Y], folds=6), forward=True)


@pytest.mark.parametrize("model", [sc.CCA(ridge=0.1), sc.PLSCanonical(), sc.PLSSVD()], ids=repr)
def test_cross_validate_reports_correlation_per_component(model, frame):
    stats = sc.scan(frame[X], frame[Y], folds=4, shuffle=False)
    actual = sc.cross_validate(model, stats, {"n_components": [1, 3]}).correlations_
    expected = []
    for training, held_out in KFold(4).split(frame):
        refit = (
            clone(model)
            .set_params(n_components=3)
            .fit(frame[X].iloc[training], frame[Y].iloc[training])
        )
        u, v = refit.transform(frame[X].iloc[held_out], frame[Y].iloc[held_out])
        expected.append(np.corrcoef(u.T, v.T).diagonal(3))
    assert_close(actual.loc[1], np.mean(expected, axis=0))
    assert_close(actual.loc[0, 1], actual.loc[1, 1])
    assert actual.loc[0, [2, 3]].isna().all()
    assert sc.cross_validate(sc.PCR(1), stats).correlations_ is None


@pytest.mark.parametrize(
    ("model", "name", "values"),  # the simplest first
    [
        (sc.PLSRegression(), "n_components", range(1, 13)),
        (sc.Ridge(), "alpha", np.logspace(5, -1, 13).tolist()),
        (sc.CCA(1), "ridge", np.logspace(2, -3, 11).tolist()),
        (sc.SparsePLS(2), "n_nonzero", range(1, 13)),
    ],
)
def test_cross_validate_selects_simplest_within_one_standard_error(model, name, values):
    rows = correlated(300, 14)
    stats = sc.scan(rows[:, :12], rows[:, 12:], folds=6)
    result = sc.cross_validate(model, stats, {name: list(values)[::-1]})
    distances = (result.results_[result.metric] - result.best_score_).abs()
    last = distances.index[distances <= result.standard_errors_[result.best_index_]][-1]
    assert result.simplest_index_ == last > result.best_index_
    assert result.simplest_estimator_.get_params()[name] == result.simplest_params_[name]


def test_cross_validate_by_subject_prevents_leakage(rng):
    subject = np.arange(1500) // 50
    values = rng.standard_normal((30, 20))[subject] + 0.3 * rng.standard_normal((1500, 20))
    leaky, honest = (
        sc.cross_validate(
            sc.CCA(1, ridge=0.1), sc.scan(values[:, :10], values[:, 10:], folds=5, **o)
        )
        for o in ({}, {"fold_by": subject})
    )
    assert leaky.best_score_ > 0.8 and honest.best_score_ < 0.4


def test_cross_validate_imputes_from_training_folds(frame, rng):
    rows = (frame + np.linspace(0, 5, 600)[:, None]).mask(rng.random((600, 7)) < 0.15)
    stats = sc.scan(rows[X], rows[Y], folds=3, shuffle=False, missing="mean")
    squares = []
    for training, held_out in KFold(3).split(rows):
        filled = rows.fillna(rows.iloc[training].mean())
        refit = Ridge().fit(filled[X].iloc[training], filled[Y].iloc[training])
        squares.append((refit.predict(filled[X].iloc[held_out]) - filled[Y].iloc[held_out]) ** 2)
    assert_close(sc.cross_validate(sc.Ridge(), stats).best_score_, np.sqrt(np.mean(squares)))
    intervals = sc.bootstrap(sc.CCA(1), sc.scan(rows[X], rows[Y], folds=20, missing="mean"))
    assert 0 < intervals.low["correlations"] < intervals.estimate["correlations"]


def generate_linked_views(rng, n_rows, width, correlations):
    A, B = rng.standard_normal((2, n_rows, width))
    k, truth = len(correlations), np.array(correlations)
    B[:, :k] = A[:, :k] * truth + B[:, :k] * np.sqrt(1 - truth**2)
    return A, B


@pytest.mark.parametrize(
    ("truth", "widest"), [([0], 0.5), ([0.25], 0.5), ([0.6], 0.35), ([0.3] * 4, 0.6)]
)
def test_bootstrap_covers_correlations_with_15_rows_per_column(truth, widest, rng):
    ends = []
    for _ in range(40):
        stats = sc.scan(*generate_linked_views(rng, 180, 4 if truth[1:] else 6, truth), folds=10)
        intervals = sc.bootstrap(sc.CCA(len(truth)), stats, n_resamples=15, random_state=rng)
        ends.append([intervals.low["correlations"], intervals.high["correlations"]])
    low, high = np.swapaxes(ends, 0, 1)
    assert ((low <= truth) & (truth <= high)).mean(axis=0).min() >= 0.9
    assert (high - low).mean() < widest


def test_bootstrap_interval_of_noise_includes_zero(rng):
    stats = sc.scan(rng.normal(size=(200, 20)), rng.normal(size=(200, 20)), folds=50)
    intervals = sc.bootstrap(sc.CCA(1), stats, n_resamples=50)
    assert intervals.estimate["correlations"] > 0.5 and intervals.low["correlations"] == 0


def test_cli_cross_validates(cli, frame, tmp_path):
    data = write_parquet(
        tmp_path / "d" / "1.parquet", frame.assign(who=np.arange(600) // 20)
    ).parent
    command = "regress", data, "-x", "x*", "-y", "y*", "--method", "pcr", "--cv", 6, "--json"
    grid, views = {"n_components": [1, 2, 3, 4]}, (sc.read(data)["x*"], sc.read(data)["y*"])
    for flags, options in (
        (["--forward"], {"shuffle": False}),
        (["--fold-by=who"], {"fold_by": "who"}),
    ):
        stats = sc.scan(*views, folds=6, **options)
        result = sc.cross_validate(sc.PCR(), stats, grid, forward="--forward" in flags)
        actual = json.loads(cli(*command, *flags, "--one-se", "-o", tmp_path / "m")[1])
        assert_close([row["rmse"] for row in actual["cv_results"]], result.results_["rmse"])
        assert actual["n_components"] == result.simplest_params_["n_components"]
        assert cli("update", tmp_path / "m", data)[0] == 0
    assert "--forward needs --cv" in cli("cca", data, "-y", "y*", "--forward")[2]
