"""Missing values beside covariates, under the rules that keep incomplete rows."""

import format_samples
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import assert_close, assert_close_up_to_sign, qr_cca, residuals
from sklearn.cross_decomposition import PLSRegression

import streamcca as sc

X, Y = ["x0", "x1", "x2"], ["y0", "y1"]
SOLVERS = ["covariance", "gram", "iterative"]


def generate_confounded_frame(row_count=300, seed=0):
    """The x and y columns are independent given `age` and `site`."""
    rng = np.random.default_rng(seed)
    age, site = rng.normal(size=row_count), rng.integers(3, size=row_count)
    values = 5 * age[:, None] + 3 * site[:, None] + rng.normal(size=(row_count, 5))
    frame = pd.DataFrame(values, columns=X + Y)
    return frame.assign(age=50 + 10 * age, site=np.array(["a", "b", "c"])[site])


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("missing", ["mean", "pairwise"])
def test_fit_drops_rows_without_covariate(missing, solver):
    frame = generate_confounded_frame()
    frame.loc[::10, "age"] = np.nan
    model = sc.CCA(2, missing=missing, solver=solver).fit(frame[X], frame[Y], covariates=frame.age)
    complete = frame.dropna()
    expected = qr_cca(residuals(complete[X], complete.age), residuals(complete[Y], complete.age))[0]
    assert (model.n_rows_, model.n_dropped_) == (270, 30)
    assert_close(model.correlations_, expected, 1e-8)


@pytest.mark.parametrize("missing", ["mean", "pairwise"])
def test_scan_drops_rows_without_covariate(missing, small_tasks):
    frame = generate_confounded_frame()
    frame.loc[::10, "age"] = frame.loc[::4, "x0"] = np.nan
    stats = sc.scan(sc.read(frame)[X], covariates="age", by="site", missing=missing)
    expected = frame.dropna(subset="age")[[*X, "age"]]
    expected = expected.fillna(expected.mean()) if missing == "mean" else expected
    assert (stats.n_rows, stats.n_dropped) == (270, 30)
    assert_close(stats.cov(), expected.cov())


def test_scan_rejects_infinite_covariate():
    frame = generate_confounded_frame()
    frame.loc[7, "age"] = np.inf
    with pytest.raises(sc.InputError, match=r"'age'.*infinity"):
        sc.scan(sc.read(frame)[X], covariates="age", missing="mean")


@pytest.mark.parametrize("solver", ["gram", "iterative"])
@pytest.mark.parametrize("column", ["x1", "y0", "age", "weight"])
@pytest.mark.parametrize("is_stored", [False, True])
def test_fit_drops_row_beside_covariate_and_weight(solver, column, is_stored, tmp_path):
    frame = generate_confounded_frame(60).assign(weight=np.arange(60) % 3 + 1.0)
    frame.loc[5, column] = np.nan
    frame.to_parquet(tmp_path / "data.parquet")
    data = sc.read(tmp_path / "data.parquet" if is_stored else frame)
    model = sc.CCA(2, missing="drop", solver=solver)
    model.fit(data[X], data[Y], sample_weight="weight", covariates="age")
    complete = frame.dropna()
    repeated = complete.loc[complete.index.repeat(complete.weight)]
    expected = qr_cca(residuals(repeated[X], repeated.age), residuals(repeated[Y], repeated.age))[0]
    assert (model.n_rows_, model.n_dropped_) == (59, 1)
    assert_close(model.correlations_, expected, 1e-8)


def generate_incomplete_frame(row_count=300):
    """Older subjects lack all measurements more often, and some lack the covariate."""
    frame = generate_confounded_frame(row_count)
    rng = np.random.default_rng(1)
    frame.loc[(frame.age > 55) & (rng.random(row_count) < 0.6), X + Y] = np.nan
    frame[X + Y] = frame[X + Y].mask(rng.random((row_count, 5)) < 0.05)
    frame.loc[::25, "age"] = np.nan
    return frame


def compute_imputed_residuals(values, covariates):
    """Regress each column over the rows that have it. A missing value has the residual 0."""
    values, design = np.asarray(values), pd.get_dummies(covariates, dtype=float).to_numpy()
    result = np.zeros(values.shape)
    for index, is_present in enumerate(~np.isnan(values.T)):
        result[is_present, index] = residuals(values[is_present, index], design[is_present])
    return result


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("y_covariates", [["age", "site"], ["age"]])
def test_fit_predicts_missing_values_from_covariates(solver, y_covariates, small_tasks):
    frame = generate_incomplete_frame().assign(weight=np.arange(300) % 3)
    data, covariates = sc.read(frame), {"x": ["age", "site"], "y": y_covariates}
    model = sc.CCA(2, missing="mean", solver=solver)
    model.fit(data[X], data[Y], sample_weight="weight", covariates=covariates)
    rows = frame.loc[frame.index.repeat(frame.weight)].dropna(subset="age")
    x = compute_imputed_residuals(rows[X], rows[covariates["x"]])
    y = compute_imputed_residuals(rows[Y], rows[covariates["y"]])
    correlations, coefficients = qr_cca(x, y)
    assert_close(model.correlations_, correlations, 1e-8)
    assert_close_up_to_sign(model.transform(rows), x @ coefficients, 1e-7)
    assert correlations[0] < 0.25
    assert np.isnan(model.p_values_).all()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.csr_array])
def test_pca_predicts_missing_values_of_wide_data(solver, container):
    rng = np.random.default_rng(0)
    age = pd.DataFrame({"age": rng.normal(size=30)})
    values = 5 * age.to_numpy() + rng.normal(size=(30, 80)) * np.geomspace(4, 0.5, 80)
    values[:5, :60] = age.iloc[9] = np.nan
    model = sc.PCA(3, missing="mean", solver=solver).fit(container(values), covariates=age)
    expected = compute_imputed_residuals(np.delete(values, 9, axis=0), age.dropna())
    assert_close(model.singular_values_, np.linalg.svd(expected)[1][:3], 1e-7)
    assert np.isnan(model.explained_variance_se_).all()


@pytest.mark.parametrize("missing", ["mean", "pairwise"])
def test_transform_predicts_missing_values_and_skips_rows_without_covariate(missing):
    frame = generate_confounded_frame()
    model = sc.PCA(2, missing=missing).fit(sc.read(frame)[X], covariates="age")
    expected = residuals(frame[X], frame.age)
    expected[0, 1], expected[1] = 0, np.nan
    frame.loc[0, "x1"] = frame.loc[1, "age"] = np.nan
    np.testing.assert_allclose(model.transform(frame), expected @ model.components_.T)


def test_save_restores_model_with_predicted_values(tmp_path):
    frame = generate_incomplete_frame()
    model = sc.LinearRegression(missing="mean")
    model.fit(sc.read(frame)[X], frame["y0"], covariates="age").save(tmp_path / "model")
    loaded = sc.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(frame), model.predict(frame))
    assert str(loaded.summary()) == str(model.summary())
    assert np.isnan(loaded.coef_p_).all()
    with pytest.raises(AttributeError, match="missing='drop'"):
        _ = loaded.stats_


@pytest.mark.parametrize("incomplete_columns", [X, X + Y])
def test_fit_takes_pairwise_covariances_of_residuals(incomplete_columns):
    frame = generate_confounded_frame()
    frame[incomplete_columns] = generate_incomplete_frame()[incomplete_columns]
    model = sc.PLSSVD(2, scale=False, missing="pairwise")
    model.fit(sc.read(frame)[X], frame[Y], covariates=["age", "site"])
    values = compute_imputed_residuals(frame[X + Y], frame[["age", "site"]])
    is_present = frame[X + Y].notna().to_numpy(float)
    cov = values.T @ values / (is_present.T @ is_present - 1)
    assert_close(model.covariances_, np.linalg.svd(cov[:3, 3:])[1], 1e-8)


def test_r2_follows_pairwise_covariances_of_residuals():
    frame = generate_incomplete_frame().dropna(subset="age")
    model = sc.LinearRegression(missing="pairwise")
    model.fit(sc.read(frame)[X], frame["y0"], covariates=["age", "site"])
    values = compute_imputed_residuals(frame[[*X, "y0"]], frame[["age", "site"]])
    is_present = frame[[*X, "y0"]].notna().to_numpy(float)
    cov = values.T @ values / (is_present.T @ is_present - 1)
    residual_variance = 1 / np.linalg.inv(cov)[3, 3] * (len(frame) - 1) / (len(frame) - 7)
    assert model.residual_sd_**2 == pytest.approx(residual_variance)
    assert model.r2_ > 0.95


@pytest.mark.parametrize("missing", ["mean", "pairwise"])
def test_statistics_reject_missing_values_that_link_views(missing):
    frame = generate_incomplete_frame()
    data, model = sc.read(frame), sc.CCA(1, missing=missing)
    stats = sc.scan(data[X], data[Y], covariates="age", missing=missing, folds=3)
    batches = sc.read(iter([frame]))
    calls = [
        lambda: model.fit_stats(stats),
        lambda: sc.cross_validate(model, stats, {"n_components": [1]}),
        lambda: sc.bootstrap(model, stats),
        lambda: model.partial_fit(data[X], data[Y], covariates="age"),
        lambda: model.fit(batches[X], batches[Y], covariates="age"),
    ]
    for call in calls:
        with pytest.raises(sc.InputError, match=f"missing='{missing}'.*x0.*missing='drop'"):
            call()


def test_partial_fit_rejects_linking_batch_and_keeps_model():
    complete, data = sc.read(generate_confounded_frame()), sc.read(generate_incomplete_frame())
    model = sc.PCA(1, missing="mean").fit(complete[X], covariates="age")
    with pytest.raises(sc.InputError, match="missing='mean'.*x0"):
        model.partial_fit(data[X], covariates="age")
    assert model.n_rows_ == 300


def test_fit_stats_accepts_mean_imputation_in_one_view():
    frame = generate_confounded_frame()
    frame.loc[frame.age > 60, X] = np.nan
    stats = sc.scan(frame[[*X, *Y, "age"]], missing="mean")
    model = sc.CCA().fit_stats(stats, x=X, y=Y, covariates="age")
    x = residuals(frame[X].fillna(frame[X].mean()), frame.age)
    assert_close(model.correlations_, qr_cca(x, residuals(frame[Y], frame.age))[0])
    with pytest.raises(sc.InputError, match="missing='pairwise'.*x0"):
        sc.CCA(missing="pairwise").fit_stats(stats, x=X, y=Y, covariates="age")


def test_load_keeps_mean_imputation_of_version_2_model():
    rows, model = format_samples.table(), sc.load(format_samples.DIRECTORY / "2-steps.model")
    table = rows.replace(-999, np.nan)
    x, y = np.log(table[["a", "b", "c"]]), table[["d", "e"]]
    x = x.sub(x.mean(axis=1, skipna=False), axis=0).div(x.std(axis=1), axis=0)
    x = residuals(x.fillna(x.mean()), np.column_stack([rows.ts.dt.month, rows.index]))
    y = residuals(y.fillna(y.mean()), rows.site == "N")
    expected = PLSRegression(1, tol=1e-14).fit(x, y).transform(x)
    is_complete = table.a.notna().to_numpy()
    assert_close_up_to_sign(model.transform(rows)[is_complete], expected[is_complete], 1e-6)
    assert model.partial_fit(rows).n_rows_ == 120


@pytest.mark.parametrize("missing", ["mean", "pairwise"])
def test_fit_stats_rejects_incomplete_covariate(missing):
    frame = generate_confounded_frame()
    frame.loc[::10, "age"] = np.nan
    with pytest.raises(sc.InputError, match=r"covariates age have missing.*covariates="):
        sc.CCA().fit_stats(sc.scan(frame, missing=missing), x=X, y=Y, covariates="age")
