"""Tests, intervals and reports that must not state a false finding."""

import html
import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.signal
import scipy.stats
from helpers import assert_close, qr_cca, residuals

import streamcca as sc


def generate_ar1(rng, row_count, column_count, coefficient):
    noise = rng.standard_normal((row_count + 50, column_count))
    return scipy.signal.lfilter([1], [1, -coefficient], noise, axis=0)[50:]


def count_rejections(model, generate_views, trial_count):
    """Count the seeded data sets in which the last component has p ≤ 0.05."""
    count = 0
    for seed in range(trial_count):
        X, Y, options = generate_views(np.random.default_rng(seed))
        test = sc.permutation_test(model, X, Y, n_resamples=19, random_state=seed, **options)
        count += test.p_values_[-1] <= 0.05
    return count


@pytest.fixture
def confounded(rng):
    """x0, x1, y0 and y1 are independent given `age`."""
    age = rng.standard_normal((240, 1))
    values = np.column_stack([age + rng.standard_normal((240, 4)), age])
    return pd.DataFrame(values, columns=["x0", "x1", "y0", "y1", "age"])


@pytest.fixture
def read_report(tmp_path, monkeypatch):
    monkeypatch.setattr("streamcca.reporting.html._render_image", lambda draw: "")

    def read(model, **results):
        sc.report(model, tmp_path / "report.html", **results)
        return html.unescape((tmp_path / "report.html").read_text(encoding="utf-8"))

    return read


def test_permutation_test_holds_level_for_rare_events():
    def generate_views(rng):
        return *(rng.random((2, 4000, 1)) < 0.01).astype(float), {}

    assert count_rejections(sc.CCA(1), generate_views, 25) <= 2


def test_permutation_test_rotations_match_beta_distribution():
    """Without a joint event flips barely vary, and r² of normal rows is Beta(1/2, (n − 2)/2)."""
    x, y = np.zeros((2, 60, 1))
    x[0::30], y[1::30] = 1, 1
    test = sc.permutation_test(sc.CCA(1), x, y, n_resamples=1999)
    expected = scipy.stats.beta(0.5, 29)
    assert scipy.stats.kstest(test.null_distribution_[:, 0] ** 2, expected.cdf).pvalue > 0.01
    assert test.p_values_[0] == pytest.approx(scipy.stats.pearsonr(x, y).pvalue[0], abs=0.03)


def test_permutation_test_rotations_match_correlations_of_normal_rows(rng):
    x, y = np.zeros((2, 40, 3))
    x[[0, 8, 16], [0, 1, 2]], y[[4, 12, 20], [0, 1, 2]] = 1, 1
    test = sc.permutation_test(sc.CCA(1), x, y[:, :2], n_resamples=499)
    expected = [qr_cca(x, rng.standard_normal((40, 2)))[0][0] for _ in range(500)]
    assert scipy.stats.ks_2samp(test.null_distribution_[:, 0], expected).pvalue > 0.01


@pytest.mark.parametrize(
    ("model", "signal"),
    [(sc.PLSSVD(1), 0), (sc.CCA(1, ridge=1.0, solver="covariance"), 0), (sc.PLSSVD(2), 2)],
    ids=["gram", "covariance", "second component"],
)
def test_permutation_test_holds_level_for_wide_unequal_autocorrelated_rows(model, signal):
    def generate_views(rng):
        values = generate_ar1(rng, 40, 100, 0.7) + signal * rng.standard_normal((40, 1))
        values *= np.exp(0.4 * rng.standard_normal((40, 1)))
        options = {"covariates": rng.standard_normal((40, 2)), "weights": rng.uniform(1, 3, 40)}
        return values[:, :80], values[:, 80:], options

    assert count_rejections(model, generate_views, 20) <= scipy.stats.binom.ppf(0.999, 20, 0.05)


@pytest.mark.parametrize("model", [sc.PLSSVD(1), sc.CCA(1, ridge=1.0)], ids=repr)
def test_permutation_test_detects_sorted_classes_in_wide_data(model):
    def generate_views(rng):
        is_case = (np.arange(40) >= 20)[:, None].astype(float)
        return rng.standard_normal((40, 100)) + 0.6 * is_case, is_case, {}

    assert count_rejections(model, generate_views, 6) == 6


def test_permutation_test_row_modes_keep_each_view_orthonormal(rng):
    """X spans all centered rows, so every orthogonal resample of y is fitted exactly too."""
    X, Y = generate_ar1(rng, 20, 60, 0.7), generate_ar1(rng, 20, 1, 0.7)
    test = sc.permutation_test(sc.CCA(1, ridge=1e-7), X, Y, n_resamples=19)
    assert_close(test.null_distribution_, np.ones((19, 1)), 1e-5)
    assert test.method == "19 sign flips of 19 decorrelated row modes"
    assert test.estimator_.x_weights_.shape == (60, 1)


def test_permutation_test_gives_same_null_for_wide_csv_as_for_frame(rng, tmp_path):
    frame = pd.DataFrame(generate_ar1(rng, 30, 50, 0.5)).add_prefix("x")
    frame = frame.assign(y0=rng.normal(size=30), y1=rng.normal(size=30), w=rng.integers(0, 4, 30))
    frame = frame.assign(site=np.where(frame.w, rng.choice(["a", "b"], 30), "unused"))
    frame.loc[3, "x1"] = np.nan
    frame.to_csv(tmp_path / "wide.csv", index=False)
    actual, expected = (
        sc.permutation_test(
            sc.PLSSVD(2, missing="mean"), data["x*"], data["y*"], covariates="site", weights="w"
        )
        for data in (sc.read(tmp_path / "wide.csv"), sc.read(frame))
    )
    assert "Gram" in expected.estimator_.summary() and "Gram" not in actual.estimator_.summary()
    assert_close(actual.statistics_, actual.estimator_.covariances_)
    assert_close(actual.null_distribution_, expected.null_distribution_, 1e-6)


def test_permutation_test_rejects_wide_statistics_in_consecutive_folds(rng):
    X, Y = rng.standard_normal((2, 40, 30))
    with pytest.raises(sc.InputError, match="40 rows of 60 columns.*shuffle=False"):
        sc.permutation_test(sc.PLSSVD(1), sc.scan(X, Y, folds=20, shuffle=False))


def test_permutation_test_rejects_more_resamples_than_row_modes_allow(rng):
    X, Y = rng.standard_normal((2, 9, 30))
    with pytest.raises(sc.InputError, match="at most 127 resamples"):
        sc.permutation_test(sc.PLSSVD(1), X, Y)


@pytest.mark.parametrize("covariates", ["age", {"x": "age", "y": "age"}], ids=str)
def test_permutation_test_uses_covariates_of_fitted_model(confounded, covariates):
    X, Y = sc.read(confounded)["x*"], sc.read(confounded)["y*"]
    model = sc.CCA(1).fit(X, Y, covariates=covariates)
    values = residuals(confounded.to_numpy()[:, :4], confounded[["age"]].to_numpy())
    test = sc.permutation_test(model, X, Y, n_resamples=19)
    assert_close(test.statistics_, qr_cca(values[:, :2], values[:, 2:])[0][:1])


def test_permutation_test_requires_unnamed_covariates_again(confounded):
    X, Y, age = np.split(confounded.to_numpy(), [2, 4], axis=1)
    with pytest.raises(sc.InputError, match="covariates="):
        sc.permutation_test(sc.CCA(1).fit(X, Y, covariates=age), X, Y)


@pytest.mark.parametrize("selectors", [{"x": "x*", "y": "y*"}, {"covariates": "age"}], ids=str)
def test_validation_completes_selectors_from_fitted_model(confounded, selectors):
    stats = sc.scan(confounded, folds=12)
    model = sc.CCA(1).fit_stats(stats, "x*", "y*", covariates="age")
    for estimator in (
        sc.permutation_test(model, stats, n_resamples=19, **selectors).estimator_,
        sc.bootstrap(model, stats, n_resamples=10, **selectors).estimator_,
        sc.cross_validate(model, stats, **selectors).best_estimator_,
    ):
        assert_close(estimator.correlations_, model.correlations_)


@pytest.mark.parametrize("columns", [["age"], ["x0", "x1", "y0", "y1"]], ids=str)
def test_permutation_test_creates_no_link_by_imputation(confounded, columns):
    confounded.iloc[:, :4] += 3 * confounded[["age"]].to_numpy()
    confounded.loc[::8, columns] = np.nan
    data, model = sc.read(confounded), sc.CCA(1, missing="mean")
    test = sc.permutation_test(model, data["x*"], data["y*"], covariates="age", n_resamples=99)
    complete = confounded.dropna().to_numpy()
    values = residuals(complete[:, :4], complete[:, 4:])
    assert_close(test.statistics_, qr_cca(values[:, :2], values[:, 2:])[0][:1])
    assert_close(test.statistics_, test.estimator_.correlations_)
    assert test.p_values_[0] > 0.05


def test_scan_gives_lagged_source_consecutive_folds(confounded):
    lagged = sc.read(confounded)["x0"].lag(1)
    stats = sc.scan(lagged, folds=4)
    expected = confounded.x0.shift(1).groupby(np.arange(240) // 60).mean()
    assert_close([stats.group(fold).mean().iloc[0] for fold in range(4)], expected)
    subjects = sc.scan(lagged, folds=4, fold_by=np.arange(240) % 4)
    assert sorted(subjects.group(fold).n_rows for fold in range(4)) == [59, 60, 60, 60]


def test_scan_and_update_reject_random_folds_of_lagged_source(confounded, tmp_path):
    confounded.to_parquet(tmp_path / "rows.parquet")
    lagged = sc.read(tmp_path / "rows.parquet").lag(1)
    with pytest.raises(sc.InputError, match="lagged.*folds=4"):
        sc.scan(lagged, folds=4, shuffle=True)
    with pytest.raises(sc.InputError, match="lagged.*folds=4"):
        sc.update(tmp_path / "saved.stats", lagged, folds=4)


@pytest.mark.parametrize("validate", [sc.permutation_test, sc.bootstrap, sc.cross_validate])
def test_validation_rejects_saved_random_folds_of_lagged_source(confounded, validate):
    data = sc.read(confounded)
    stats = sc.scan(data["x*"].lag(1), data["y*"], folds=12)
    as_in_format_2 = replace(stats, scan_options=replace(stats.scan_options, shuffle=True))
    with pytest.raises(sc.InputError, match="lagged columns in random folds"):
        validate(sc.CCA(1), as_in_format_2)


def test_fit_withholds_classical_tests_for_lagged_source(confounded, read_report):
    X, Y = sc.read(confounded)["x*"].lag(1), sc.read(confounded)["y*"]
    cca, regression = sc.CCA().fit(X, Y), sc.LinearRegression().fit(X, Y)
    for values in (cca.p_values_, regression.coef_p_, regression.coef_se_, regression.f_p_):
        assert np.isnan(values).all()
    for model in (cca, regression):
        assert "withheld: the source is lagged" in model.summary()
    assert "a test that assumes" not in read_report(cca)
    for solver in ("covariance", "gram"):
        assert np.isnan(sc.PCA(1, solver=solver).fit(X).explained_variance_se_).all()


def test_cli_treats_lagged_source_as_time_series(confounded, cli, tmp_path):
    confounded.to_parquet(path := tmp_path / "rows.parquet")
    arguments = [path, "-x", "x*", "-y", "y*", "--x-steps", "lag(1)"]
    cli("scan", *arguments, "--folds", 6, "-o", tmp_path / "saved.stats")
    assert "shuffle=False" in repr(sc.load(tmp_path / "saved.stats"))
    assert "withheld: the source is lagged" in cli("cca", *arguments)[1]
    for option in ("--cv", "--bootstrap"):
        default, consecutive = (
            json.loads(cli("cca", *arguments, option, 6, "--json", *flags)[1])
            for flags in ([], ["--no-shuffle"])
        )
        assert default == consecutive


@pytest.mark.parametrize("model", [sc.CCA(), sc.LinearRegression()], ids=repr)
def test_summary_says_weights_are_frequencies_beside_classical_tests(model, confounded):
    X, Y = confounded[["x0", "x1"]], confounded[["y0", "y1"]]
    facts = " ".join(model.fit(X, Y, np.full(240, 3)).summary().facts)
    assert "weights as frequencies: the 240 rows count as 720" in facts
    for weights in (None, np.full(240, 1.5)):
        assert "frequencies" not in model.fit(X, Y, weights).summary()


def test_report_says_weights_are_frequencies(confounded, read_report):
    model = sc.CCA().fit(confounded[["x0"]], confounded[["y0"]], np.full(240, 3))
    assert "normal rows and takes weights as frequencies finds" in read_report(model)


@pytest.mark.parametrize(("alpha", "forward"), [(1e4, False), (300, False), (300, True)])
def test_report_gives_held_out_error_of_reported_model(confounded, read_report, alpha, forward):
    from sklearn.linear_model import Ridge

    X, y = confounded[["x0", "x1"]].to_numpy(), confounded["y0"].to_numpy()
    stats = sc.scan(X, y, folds=4, shuffle=False)
    cv = sc.cross_validate(sc.Ridge(), stats, {"alpha": [1, 1e4]}, forward=forward)
    folds, errors = np.arange(240) // 60, []
    for fold in range(int(forward), 4):
        training = folds < fold if forward else folds != fold
        predictions = Ridge(alpha).fit(X[training], y[training]).predict(X[folds == fold])
        errors.append(predictions - y[folds == fold])
    text = read_report(sc.Ridge(alpha).fit(X, y), cv=cv)
    actual = float(re.search(r"\(RMSE\) is (\d+\.\d+)", text)[1])
    assert actual == pytest.approx(np.sqrt(np.mean(np.square(errors))), rel=5e-4)


def test_report_rejects_results_of_other_model_or_rows(confounded, read_report):
    X, y = confounded[["x0", "x1"]], confounded["y0"]
    stats = sc.scan(X, y, folds=6)
    cv = sc.cross_validate(sc.LinearRegression(), stats)
    intervals = sc.bootstrap(sc.LinearRegression(), stats, n_resamples=10)
    for model in (
        sc.Ridge().fit(X, y),
        sc.LinearRegression().fit(X, 2 * y),
        sc.LinearRegression().fit(X, confounded["y1"]),
        sc.LinearRegression().fit(X, y, covariates=confounded[["age"]]),
    ):
        for name, result in (("cv", cv), ("intervals", intervals)):
            with pytest.raises(sc.InputError, match=f"{name} is of another model or other rows"):
                read_report(model, **{name: result})


def test_bootstrap_se_of_mean_equals_textbook_value(rng):
    """With one design in all g groups, the pooled slope is the mean of the groups' slopes.

    Its resampled variance is (g − 1)/g times s²/g, which the factor g/(g − 1) corrects. The
    resamples are redrawn here, so that the comparison has no Monte Carlo error.
    """
    group_count, resample_count = 5, 400
    slopes, x = rng.standard_normal(group_count), np.array([-1.0, 0.0, 1.0])
    groups = np.arange(group_count).repeat(len(x))
    stats = sc.scan(np.tile(x, group_count)[:, None], np.outer(slopes, x).ravel(), by=groups)
    result = sc.bootstrap(sc.LinearRegression(), stats, n_resamples=resample_count, random_state=1)
    draws = np.random.default_rng(1).permutation(np.tile(slopes, resample_count))
    means = draws.reshape(resample_count, group_count).mean(axis=1)
    expected = np.sqrt(group_count / (group_count - 1)) * means.std(ddof=1)
    assert result.se["coef"].item() == pytest.approx(expected, rel=1e-10)
    assert expected == pytest.approx(scipy.stats.sem(slopes), rel=0.06)
    margin = scipy.stats.t.ppf(0.975, group_count - 1) * expected
    assert result.high["coef"].item() == pytest.approx(slopes.mean() + margin, rel=1e-10)


def test_summary_says_missing_values_were_predicted_from_covariates(confounded):
    confounded.loc[::8, ["x0", "y0"]] = np.nan
    data = sc.read(confounded)
    summary = sc.CCA(1, missing="mean").fit(data["x*"], data["y*"], covariates="age").summary()
    assert "predicted from the covariates" in summary and "Gram" not in summary
