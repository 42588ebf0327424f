"""The estimators against scikit-learn, solves on the rows and their defining identities."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.special
import scipy.stats
from helpers import (
    BILL,
    BODY,
    PENGUINS,
    assert_close,
    assert_close_up_to_sign,
    assert_describes,
    correlated,
    qr_cca,
    residuals,
    write_parts,
)
from sklearn import cross_decomposition, decomposition, discriminant_analysis, linear_model
from sklearn.covariance import oas
from sklearn.metrics import r2_score
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import streamcca as sc

CONVERGED = {"tol": 1e-22, "max_iter": 5000}


@pytest.fixture
def xy(frame):
    return frame.to_numpy()[:, :4] * [1, 10, 0.1, 3], frame.to_numpy()[:, 4:] * [5, 1, 0.3]


def get_expected_failures(model):
    if isinstance(model, sc.CCA) and not model.ridge:
        reason = "15 rows of 30 columns force correlations of 1"
        return {
            f"check_sample_weight_equivalence_on_{kind}_data": reason
            for kind in ("dense", "sparse")
        }
    return {}


@parametrize_with_checks(
    [
        sc.CCA(),
        sc.CCA(ridge=0.1),
        sc.PCA(),
        sc.PCA(missing="drop"),
        sc.PLSRegression(),
        sc.PLSCanonical(),
        sc.PLSSVD(),
        sc.LinearRegression(),
        sc.Ridge(),
        sc.PCR(),
        sc.RDA(),
        sc.KernelCCA(n_landmarks=40),
        sc.SparseCCA(n_nonzero=2),
        sc.SparsePLS(n_nonzero=5),
    ],
    expected_failed_checks=get_expected_failures,
)
def test_estimators_pass_sklearn_checks(estimator, check):
    check(estimator)


def test_cca_satisfies_identities(xy):
    X, Y = xy
    model = sc.CCA().fit(X, Y)
    correlations, coefficients = qr_cca(X, Y)
    u, v = model.transform(X, Y)
    assert_close(model.correlations_, correlations)
    assert_close_up_to_sign(model.x_coef_, coefficients)
    assert_close(
        np.cov(u.T, v.T),
        np.block([[np.eye(3), np.diag(correlations)], [np.diag(correlations), np.eye(3)]]),
    )
    assert_close(model.x_loadings_, np.corrcoef(X.T, u.T)[:4, 4:])
    assert_close(model.predict(X), linear_model.LinearRegression().fit(u, Y).predict(u))
    assert_close(model.inverse_transform(u, v)[1], Y)
    assert (model.x_coef_[np.abs(model.x_coef_).argmax(axis=0), range(3)] > 0).all()
    held_out = [np.corrcoef(u[:99, i], v[:99, i])[0, 1] for i in range(3)]
    assert model.score(X[:99], Y[:99]) == pytest.approx(np.mean(held_out), abs=1e-12)


def test_cca_ridge_applies_to_correlation_matrix(xy):
    X, Y = xy
    model = sc.CCA(ridge=(0.3, 0.1)).fit(X, Y)
    a = model.x_coef_ * X.std(axis=0, ddof=1)[:, None]
    assert_close(a.T @ (np.corrcoef(X.T) + 0.3 * np.eye(4)) @ a, np.eye(3))
    u, v = model.transform(X, Y)
    assert_close(model.correlations_, np.corrcoef(u.T, v.T).diagonal(3))
    assert "withheld" in model.summary()


def test_cca_auto_ridge_equals_oracle_approximating_shrinkage():
    values = correlated(40, 50)
    model = sc.CCA(2, ridge="auto", scale=False).fit(values[:, :30], values[:, 30:])
    shrinkage = oas(values[:, :30])[1]
    assert model.ridge_[0] == pytest.approx(
        values[:, :30].var(axis=0, ddof=1).mean() * shrinkage / (1 - shrinkage)
    )


def test_cca_n_pcs_uses_leading_components(xy):
    scores = [decomposition.PCA(2).fit_transform(view) for view in xy]
    assert_close(sc.CCA(n_pcs=2, scale=False).fit(*xy).correlations_, qr_cca(*scores)[0])


@pytest.mark.parametrize("k", [None, 2, 0.9])
@pytest.mark.parametrize("whiten", [False, True])
def test_pca_equals_sklearn(k, whiten, frame):
    values = frame.to_numpy()
    ours = sc.PCA(k, whiten=whiten).fit(values)
    theirs = decomposition.PCA(k, whiten=whiten, svd_solver="full").fit(values)
    for name in (
        "components_",
        "explained_variance_",
        "explained_variance_ratio_",
        "singular_values_",
        "mean_",
        "noise_variance_",
        "n_components_",
    ):
        assert_close(getattr(ours, name), getattr(theirs, name))
    scores = theirs.transform(values)
    assert_close(ours.transform(values), scores)
    assert_close(ours.inverse_transform(scores), theirs.inverse_transform(scores))
    if not whiten:  # scikit-learn's likelihood changes with `whiten`, though the model does not
        assert_close(ours.get_precision(), theirs.get_precision())
        assert_close(ours.score_samples(values), theirs.score_samples(values))
        assert_close(ours.score(values[:50]), theirs.score(values[:50]))


@pytest.mark.parametrize("name", ["PLSRegression", "PLSCanonical", "PLSSVD"])
@pytest.mark.parametrize("scale", [True, False])
def test_pls_equals_sklearn(name, scale, xy):
    X, Y = xy
    ours = getattr(sc, name)(3, scale=scale).fit(X, Y)
    theirs = getattr(cross_decomposition, name)(
        3, scale=scale, **({} if name == "PLSSVD" else CONVERGED)
    ).fit(X, Y)
    kinds = ["weights"] if name == "PLSSVD" else ["weights", "loadings", "rotations"]
    for attribute in (f"{view}_{kind}_" for view in "xy" for kind in kinds):
        assert_close(getattr(ours, attribute), getattr(theirs, attribute), 1e-8)
    scores = theirs.transform(X, Y)
    assert_close(ours.transform(X, Y), scores, 1e-8)
    if name != "PLSSVD":
        assert_close(ours.predict(X), theirs.predict(X), 1e-8)
        assert_close(ours.predict(X), X @ ours.coef_.T + ours.intercept_)
        assert_close(ours.score(X, Y), theirs.score(X, Y), 1e-8)
        assert_close(
            np.hstack(ours.inverse_transform(*scores)),
            np.hstack(theirs.inverse_transform(*scores)),
            1e-8,
        )


def test_vip_equals_definition(xy):
    theirs = cross_decomposition.PLSRegression(2, **CONVERGED).fit(*xy)
    explained = (theirs.x_scores_**2).sum(axis=0) * (theirs.y_loadings_**2).sum(axis=0)
    assert_close(
        sc.PLSRegression(2).fit(*xy).vip_,
        np.sqrt(4 * theirs.x_weights_**2 @ explained / explained.sum()),
        1e-8,
    )


def test_pls_handles_more_components_than_rank(xy):
    X, y = np.column_stack([xy[0], xy[0]]), xy[1][:, 0]
    model = sc.PLSRegression(7).fit(X, y)
    assert_close(model.predict(X), linear_model.LinearRegression().fit(xy[0], y).predict(xy[0]))
    assert "No covariance is left for the last 3" in model.summary()


@pytest.mark.parametrize("flat", [False, True])
def test_regressions_equal_sklearn(flat, xy, rng):
    X, Y, weights = xy[0], xy[1][:, 0] if flat else xy[1], rng.uniform(0, 3, 600)
    alpha = 50.0 if flat else np.array([0, 50, 3000.0])
    for ours, theirs in (
        (sc.LinearRegression(), linear_model.LinearRegression()),
        (sc.Ridge(alpha), linear_model.Ridge(alpha)),
    ):
        ours.fit(X, Y, weights), theirs.fit(X, Y, weights)
        assert_close(ours.coef_, theirs.coef_)
        assert_close(ours.intercept_, theirs.intercept_)
        assert_close(ours.predict(X), theirs.predict(X))
        assert_close(
            ours.score(X[:99], Y[:99], weights[:99]), theirs.score(X[:99], Y[:99], weights[:99])
        )
    pipeline = make_pipeline(decomposition.PCA(2), linear_model.LinearRegression()).fit(X, Y)
    assert_close(sc.PCR(2).fit(X, Y).predict(X), pipeline.predict(X))
    assert_close(
        sc.PCR(2).fit(X, Y).r2_,
        np.squeeze(r2_score(Y, pipeline.predict(X), multioutput="raw_values")),
    )


def test_linear_regression_tests_equal_scipy(xy):
    x, y = xy[0][:30, :1], xy[1][:30, 2]
    model, line = sc.LinearRegression().fit(x, y), scipy.stats.linregress(x[:, 0], y)
    actual = model.coef_se_[0], model.intercept_se_, model.coef_p_[0], model.f_p_, model.r2_
    assert actual == pytest.approx(
        (line.stderr, line.intercept_stderr, line.pvalue, line.pvalue, line.rvalue**2)
    )


def test_fit_withholds_invalid_classical_tests(xy):
    X, Y = xy
    exact = sc.LinearRegression().fit(X, X @ [1, 2, 3, 4] + 5)
    assert (
        exact.residual_sd_ == 0 and np.isnan(exact.coef_p_).all() and "Exact fit" in exact.summary()
    )
    for kind in (sc.LinearRegression, sc.CCA):
        for model in (
            kind().fit(X, Y, np.full(600, 1.5)),
            kind().fit(X, Y).partial_fit(X, Y, decay=0.9),
        ):
            assert "withheld" in model.summary()
            assert not any("p" in table for table in model.summary().tables.values())
            assert kind is sc.CCA or np.isnan([model.coef_se_, model.coef_p_]).all()


def test_p_values_reject_at_nominal_rate(rng):
    p_values = [
        sc.CCA().fit(rows[:, :3], rows[:, 3:5], covariates=rows[:, 5:]).p_values_[0]
        for rows in rng.standard_normal((1500, 30, 9))
    ]
    assert 0.035 < np.mean(np.array(p_values) < 0.05) < 0.065
    assert scipy.stats.kstest(p_values, "uniform").pvalue > 0.01


@pytest.mark.parametrize("model", [sc.PCA(2, scale=True), sc.PLSRegression(2)], ids=repr)
def test_diagnostics_equal_definition(model, xy):
    X = xy[0]
    scores = model.fit(*xy).transform(X)
    q = (((X - model.inverse_transform(scores)) / X.std(axis=0, ddof=1)) ** 2).sum(axis=1)
    assert_close(
        model.diagnostics(X),
        np.column_stack([(scores**2 / scores.var(axis=0, ddof=1)).sum(axis=1), q]),
    )


def test_solve_generalized_matches_reference(xy):
    X, Y = xy
    cov = np.cov(X.T, Y.T)
    within = scipy.linalg.block_diag(cov[:4, :4], cov[4:, 4:])
    cca, svd, pca = sc.CCA().fit(X, Y), sc.PLSSVD(3, scale=False).fit(X, Y), sc.PCA(3).fit(X)
    values, vectors = sc.solve_generalized(cov - within, within, 3)
    assert_close(values, cca.correlations_)
    assert_close_up_to_sign(vectors * np.sqrt(2), np.vstack([cca.x_coef_, cca.y_coef_]))
    values, vectors = sc.solve_generalized(cov - within, np.eye(7), 3)
    assert_close(values, svd.covariances_)
    assert_close_up_to_sign(vectors * np.sqrt(2), np.vstack([svd.x_weights_, svd.y_weights_]))
    values, vectors = sc.solve_generalized(cov[:4, :4], None, 3)
    assert_close(values, pca.explained_variance_)
    assert_close(vectors, pca.components_.T)
    product = np.linalg.solve(cov[:4, :4], cov[:4, 4:]) @ np.linalg.solve(cov[4:, 4:], cov[4:, :4])
    assert_close(product @ cca.x_coef_, cca.x_coef_ * cca.correlations_**2)
    assert_close(np.sort(np.linalg.eigvals(product).real)[:0:-1], cca.correlations_**2)
    with pytest.raises(sc.InputError, match="symmetric"):
        sc.solve_generalized(product, None, 1)


def test_multi_cca_matches_reference(frame, xy):
    two = sc.MultiCCA(3, ridge=0.2).fit(list(xy))
    assert_close(
        np.vstack(two.coef_),
        np.vstack([getattr(sc.CCA(ridge=0.2).fit(*xy), f"{v}_coef_") for v in "xy"]),
    )
    selectors = [["x0", "x1"], ["x2", "x3"], "y*"]
    model = sc.MultiCCA().fit([sc.read(frame)[selector] for selector in selectors])
    cov = frame.cov().to_numpy()
    within = scipy.linalg.block_diag(cov[:2, :2], cov[2:4, 2:4], cov[4:, 4:])
    values, vectors = scipy.linalg.eigh(cov - within, within)
    assert_close(model.eigenvalues_, values[:-3:-1])
    assert sc.principal_angles(model.coef_[2][:, 0], vectors[4:, -1])[0] < 1e-9
    assert_close(
        np.vstack(sc.MultiCCA().fit_stats(sc.scan(frame), selectors).coef_), np.vstack(model.coef_)
    )
    assert_close(np.var(model.transform([frame] * 3), axis=1, ddof=1), np.ones((3, 2)))
    assert model.score([frame] * 3) == pytest.approx(model.correlations_.mean())
    assert "view2" in model.summary().lower()


@pytest.mark.parametrize("kernel", ["rbf", "polynomial", "linear"])
def test_kernel_cca_is_exact_with_all_landmarks(kernel, rng):
    X = rng.standard_normal((120, 3))
    Y = np.column_stack([X[:, 0] ** 2, np.sin(X[:, 1])]) + 0.3 * rng.standard_normal((120, 2))
    smoothers = []
    for view in (X, Y):
        centring = np.eye(120) - 1 / 120
        K = (
            centring
            @ pairwise_kernels(view, metric=kernel, filter_params=True, gamma=0.4)
            @ centring
        )
        smoothers.append(np.linalg.solve(K + 119 * 0.01 * np.eye(120), K))
    exact = np.sqrt(np.sort(np.linalg.eigvals(smoothers[0] @ smoothers[1]).real)[:-3:-1])
    model = sc.KernelCCA(kernel=kernel, n_landmarks=120, ridge=0.01, gamma=0.4, scale=False).fit(
        X, Y
    )
    assert_close(model.regularized_correlations_, exact, 1e-8)


def test_kernel_cca_finds_nonlinear_link_in_sorted_file(rng, tmp_path):
    x = np.concatenate([np.sort(rng.standard_normal(1_000_000)), rng.standard_normal(20_000)])
    rows = pd.DataFrame({"x": x, "y": x**2 + 0.1 * rng.standard_normal(len(x))})
    data, held_out = sc.read(write_parts(tmp_path, rows[:1_000_000], 4)), rows[1_000_000:]
    assert sc.KernelCCA().fit(data["x"], data["y"]).score(held_out, held_out) > 0.9
    assert abs(sc.CCA().fit(data["x"], data["y"]).score(held_out, held_out)) < 0.05


def test_kernel_cca_partial_fit_keeps_feature_map(xy):
    X, Y = xy
    one = sc.KernelCCA(n_landmarks=50).partial_fit(X[:200], Y[:200])
    other, gamma = pickle.loads(pickle.dumps(one)), one.gamma_
    one.partial_fit(X[200:], Y[200:])
    other.partial_fit(iter(np.split(X[200:], 4)), Y[200:])
    assert (one.n_rows_, list(one.gamma_)) == (600, list(gamma))
    assert_close(one.transform(X), other.transform(X), 1e-8)
    assert not hasattr(one, "fit_stats")


@pytest.mark.parametrize(
    "model", [sc.CCA(), sc.PCA(2, scale=True), sc.PLSRegression(), sc.PLSSVD(), sc.RDA()], ids=repr
)
def test_fit_with_covariates_equals_fit_on_residuals(model, penguins):
    data, dummies = sc.read(PENGUINS), pd.get_dummies(penguins[["species", "sex"]])
    X, Y = residuals(penguins[BILL], dummies), residuals(penguins[BODY], dummies)
    expected = model.fit(X, Y).transform(X)
    model.fit(data[BILL], data[BODY], covariates=["species", "sex"])
    assert_close(model.transform(data).compute(), expected)
    assert_close(
        model.transform(penguins[BILL].to_numpy(), covariates=penguins[["species", "sex"]]),
        expected,
    )


def test_regression_includes_covariates(xy):
    X, Y = xy
    full, partial = (
        sc.LinearRegression().fit(X, Y),
        sc.LinearRegression().fit(X[:, :2], Y, covariates=X[:, 2:]),
    )
    assert_close(np.hstack([partial.coef_, partial.covariate_coef_]), full.coef_)
    assert_close(partial.coef_se_, full.coef_se_[:, :2])
    assert_close(partial.intercept_, full.intercept_)
    assert_close(partial.predict(X[:, :2], covariates=X[:, 2:]), full.predict(X))
    with pytest.raises(sc.InputError, match="pass covariates"):
        partial.predict(X[:, :2])


@pytest.mark.usefixtures("small_tasks")
def test_fit_handles_late_levels(penguins, tmp_path):
    rows = penguins.sort_values("species", ascending=False).assign(year=np.arange(333) // 150)
    data = sc.read(write_parts(tmp_path, rows, 5), categorical="year")
    stats = sc.scan(data[[*BILL, "species", "year"]])
    assert stats.columns[2:] == [
        "species=Adelie",
        "species=Chinstrap",
        "species=Gentoo",
        "year=0",
        "year=1",
        "year=2",
    ]
    assert_describes(stats, pd.get_dummies(rows[[*BILL, "species", "year"]].astype({"year": str})))
    model = sc.CCA()
    for start in range(0, 333, 50):
        model.partial_fit(rows[BILL + BODY][start : start + 50], rows.species[start : start + 50])
    lda = discriminant_analysis.LinearDiscriminantAnalysis().fit(rows[BILL + BODY], rows.species)
    assert_close_up_to_sign(model.x_coef_ / model.x_coef_[0], lda.scalings_ / lda.scalings_[0])


def test_pls_classifies_labels(penguins):
    model = sc.PLSRegression(3).fit(penguins[BILL + BODY].to_numpy(), penguins.species.to_numpy())
    predicted = np.unique(penguins.species)[
        model.predict(penguins[BILL + BODY].to_numpy()).argmax(axis=1)
    ]
    assert (predicted == penguins.species).mean() > 0.95


@pytest.mark.parametrize("n_rows", [100, 3000])
def test_fit_rejects_id_like_columns(n_rows):
    rows = pd.DataFrame({"a": np.arange(n_rows) % 7, "id": [f"row{i}" for i in range(n_rows)]})
    with pytest.raises(sc.InputError, match="'id'.*looks like an ID"):
        sc.PCA().fit(rows, covariates="id")


def test_transform_matches_columns_by_name(penguins):
    model = sc.CCA().fit(penguins[BILL], penguins[BODY], covariates=penguins[["island"]])
    assert_close(model.transform(penguins.iloc[:, ::-1]), model.transform(penguins))
    with pytest.raises(sc.InputError, match="no column 'bill_depth_mm'"):
        model.transform(penguins.drop(columns="bill_depth_mm"))
    with pytest.raises(sc.InputError, match="differs from the columns"):
        model.transform(sc.read(penguins)[BODY])
    with pytest.raises(
        sc.InputError, match=r"row 0 .*'Atlantis', which is none of the fitted levels"
    ):
        model.transform(penguins.assign(island="Atlantis"))


def test_fit_stats_selects_any_columns(frame):
    stats = sc.scan(frame.filter(like="x"), frame.filter(like="y"))
    assert_close(
        sc.CCA().fit_stats(stats).correlations_,
        qr_cca(frame.filter(like="x"), frame.filter(like="y"))[0],
    )
    model = sc.LinearRegression().fit_stats(stats, x=["y2", "x1"], y="x0")
    assert_close(
        model.coef_, linear_model.LinearRegression().fit(frame[["y2", "x1"]], frame.x0).coef_
    )
    assert sc.Ridge().fit_stats(sc.scan(frame), y="y*").stats_.columns == list(frame)
    with pytest.raises(sc.InputError, match="Say which columns are y"):
        sc.CCA().fit_stats(sc.scan(frame))


def test_partial_fit_defers_solve_and_builds_no_graph(xy, monkeypatch):
    X, Y = xy
    monkeypatch.setattr("streamcca.execution.local.Graph", None)
    model = sc.CCA().partial_fit(X[:1], Y[:1])
    with pytest.raises(sc.InputError, match="Too few rows"):
        _ = model.correlations_
    assert_close(model.partial_fit(X[1:], Y[1:]).correlations_, qr_cca(X, Y)[0])


def test_partial_fit_decay_equals_geometric_weights(frame):
    model = sc.PCA()
    for batch in np.split(frame.to_numpy(), 6):
        model.partial_fit(batch, decay=0.8)
    weighted = sc.PCA().fit(frame, sample_weight=np.repeat(0.8 ** np.arange(5, -1, -1), 100))
    assert_close(model.explained_variance_, weighted.explained_variance_)


def test_estimators_work_in_sklearn_tools(frame):
    X, y = frame.filter(like="x"), frame.y0
    search = GridSearchCV(make_pipeline(sc.PCA(), sc.Ridge()), {"pca__n_components": [1, 4]}).fit(
        X, y
    )
    assert search.best_params_ == {"pca__n_components": 4}
    assert list(sc.PCA(2).set_output(transform="pandas").fit_transform(X)) == ["pca0", "pca1"]


@pytest.mark.parametrize("canonical", [False, True])
@pytest.mark.parametrize(("p", "size"), [(20, 1), (45, 1), (45, 1e100)])
def test_pls_of_many_columns_equals_row_deflation(canonical, p, size):
    values = correlated(400, 70) * np.logspace(0, -3, 70)[np.arange(70) * 3 % 70]
    X, Y = np.split(values - values.mean(axis=0), [p], axis=1)
    kind = sc.PLSCanonical if canonical else sc.PLSRegression
    model, expected = kind(18, scale=False).fit(X * size, Y * size), []
    for _ in range(18):
        left, _, right = np.linalg.svd(X.T @ Y)
        expected.append(left[:, 0])
        t = X @ left[:, :1]
        u = Y @ right[:1].T if canonical else t
        X, Y = X - t @ (t.T @ X) / (t.T @ t), Y - u @ (u.T @ Y) / (u.T @ u)
    assert_close_up_to_sign(model.x_weights_, np.transpose(expected), 1e-8)


def test_fit_uses_numpy_routines_without_scipy(xy, monkeypatch):
    monkeypatch.setattr("streamcca.linalg.decomposition.should_use_scipy", lambda size: False)
    X, Y = xy
    assert_close(sc.CCA().fit(X, Y).correlations_, qr_cca(X, Y)[0])
    assert_close(sc.CCA().fit(np.hstack([X, X[:, :1]]), Y).correlations_, qr_cca(X, Y)[0])
