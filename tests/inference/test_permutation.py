"""Permutation tests, against resamples of the rows and by their error rates."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.signal
from helpers import BILL, BODY, PENGUINS, assert_close, correlated, qr_cca, residuals

import streamcca as sc
from streamcca.moments.stats import merge_groups

# Each model, and what its components maximise.
MODELS = [
    (sc.CCA(3), lambda m: m.correlations_),
    (sc.CCA(3, ridge=(0.5, "auto"), scale=False), lambda m: m.regularized_correlations_),
    (sc.CCA(2, n_pcs=(3, 2)), lambda m: m.correlations_),
    (sc.SparseCCA(2, n_nonzero=2, ridge=0.1), lambda m: m.regularized_correlations_),
    (sc.RDA(3, scale=True), lambda m: m.explained_variance_),
    (sc.PLSSVD(3), lambda m: m.covariances_),
    *(
        (model, lambda m: m.summary()["paired_scores"]["covariance"])
        for model in (sc.PLSCanonical(3), sc.PLSRegression(3), sc.SparsePLS(2, n_nonzero=2))
    ),
]


@pytest.mark.parametrize(("model", "values"), MODELS, ids=[repr(m) for m, _ in MODELS])
def test_permutation_test_statistics_equal_model_values(model, values, rng):
    rows = correlated(400, 10, offset=1e6)
    X, Y, options = rows[:, :5], rows[:, 5:9], {"covariates": rows[:, 9:]}
    weights = rng.uniform(0.5, 2, 400)
    test = sc.permutation_test(
        model, sc.scan(X, Y, folds=12, weights=weights, **options), n_resamples=39
    )
    assert_close(test.statistics_, values(test.estimator_), 1e-7)
    assert test.p_values_[0] == 1 / 40 and (np.diff(test.p_values_) >= 0).all()
    assert test.null_distribution_.shape == (39, len(test.p_values_))


def test_permutation_test_null_equals_row_flips(rng):
    rows = correlated(120, 7)
    E = residuals(rows[:, :5], rows[:, 5:])
    x, y = np.linalg.qr(E[:, :3])[0], np.linalg.qr(E[:, 3:])[0]
    free, possible = scipy.linalg.null_space(np.column_stack([np.ones(120), rows[:, 5:]]).T), []
    for signs in itertools.product([1, -1], repeat=5):
        flips = np.repeat([1, *signs], 20)[:, None]
        turn = scipy.linalg.polar(free.T @ (flips * free))[0]  # the nearest orthogonal map
        possible.append(np.linalg.norm(x.T @ free @ turn @ free.T @ y, 2))
    stats = sc.scan(rows[:, :3], rows[:, 3:5], covariates=rows[:, 5:], folds=6, shuffle=False)
    null = sc.permutation_test(sc.CCA(1), stats, n_resamples=31).null_distribution_
    assert np.abs(null - possible).min(axis=1).max() < 1e-10 and len(np.unique(null.round(8))) > 15


def generate_independent(rng):
    return *rng.standard_normal((2, 400, 4)), {}


def generate_skewed(rng):
    return *rng.lognormal(size=(2, 400, 4)), {"weights": rng.exponential(size=400)}


def generate_autocorrelated(rng):
    return *scipy.signal.lfilter([1], [1, -0.9], rng.standard_normal((2, 4000, 4)), axis=1), {}


def generate_confounded(rng):
    Z = rng.standard_normal((200, 40))
    return *(Z @ rng.standard_normal((2, 40, 10)) + rng.standard_normal((2, 200, 10))), {
        "covariates": Z
    }


@pytest.mark.parametrize(
    "null", [generate_independent, generate_skewed, generate_autocorrelated, generate_confounded]
)
def test_permutation_test_holds_level(null, rng):
    p_values = []
    for _ in range(200):
        X, Y, options = null(rng)
        stats = sc.scan(X, Y, folds=20, shuffle=False, **options)
        test = sc.permutation_test(sc.CCA(1, ridge=0.1), stats, n_resamples=39, random_state=rng)
        p_values.append(test.p_values_[0])
    assert 0.02 <= np.mean(np.array(p_values) <= 0.05) <= 0.09


@pytest.mark.parametrize("model", [sc.CCA(3), sc.PLSSVD(3), sc.PLSRegression(3)], ids=repr)
def test_permutation_test_deflates_strong_component(model, rng):
    rejected = []
    for _ in range(60):
        X, Y = rng.standard_normal((2, 600, 4))
        Y[:, :2] += X[:, :2] * [10, 0.4]
        test = sc.permutation_test(model, sc.scan(X, Y, folds=20), n_resamples=39, random_state=rng)
        rejected.append(test.p_values_ <= 0.05)
    first, second, third = np.mean(rejected, axis=0)
    assert first == 1 and second > 0.9 and third <= 0.1


def test_permutation_test_supports_many_views_and_kernels(rng):
    shared = rng.standard_normal((500, 1))
    views = [shared + rng.standard_normal((500, 3)) for _ in range(3)]
    test = sc.permutation_test(sc.MultiCCA(2), views, n_resamples=199)
    assert_close(test.statistics_[0], test.estimator_.eigenvalues_[0])
    assert test.p_values_[0] == 0.005 and test.p_values_[1] > 0.05
    kernel, noise = sc.KernelCCA(1, n_landmarks=30), rng.standard_normal((500, 1))
    assert sc.permutation_test(kernel, shared, shared**2 + noise, n_resamples=99).p_values_ == 0.01
    assert sc.permutation_test(kernel, shared, noise, n_resamples=99).p_values_ > 0.05


def test_permutation_test_imputes_means(frame, rng):
    rows = frame.mask(rng.random(frame.shape) < 0.1)
    gapped, filled = (
        sc.permutation_test(sc.CCA(2), sc.scan(data, folds=12, missing="mean"), x="x*", y="y*")
        for data in (rows, rows.fillna(rows.mean()))
    )
    assert_close(gapped.null_distribution_, filled.null_distribution_)
    with pytest.raises(sc.InputError, match="missing='mean'"):
        sc.permutation_test(sc.PLSSVD(1), sc.scan(rows, folds=12, missing="pairwise"), y="y*")


@pytest.mark.parametrize("side", ["weights", "covariates", "fold_by"])
def test_permutation_test_gram_solver_flips_heterogeneous_rows(side, rng):
    rows = correlated(48, 90)
    sides = {
        "weights": rng.uniform(1, 2, 48),
        "covariates": rows[:, 88:],
        "fold_by": rng.permutation(48) // 2,
    }
    gram, covariance = (
        sc.permutation_test(
            sc.CCA(2, ridge=1.0, solver=solver),
            rows[:, :80],
            rows[:, 80:88],
            folds=12,
            **{side: sides[side]},
        )
        for solver in ("auto", "covariance")
    )
    assert "Gram" in gram.estimator_.summary()
    assert_close(gram.statistics_, covariance.statistics_, 1e-8)
    assert_close(gram.null_distribution_, covariance.null_distribution_, 1e-8)


@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_permutation_test_supports_covariates_by_view(solver, rng):
    rows = pd.DataFrame(
        correlated(60, 12), columns=[*(f"x{i}" for i in range(6)), "y0", "y1", "y2", *"abc"]
    )
    data, covariates = sc.read(rows), {"x": ["a", "b"], "y": ["b", "c"]}
    model = sc.PLSSVD(2, solver=solver)
    test = sc.permutation_test(model, data["x*"], data["y*"], covariates=covariates, n_resamples=19)
    assert_close(test.statistics_, test.estimator_.covariances_, 1e-8)


def test_permutation_test_holds_level_for_wide_data_with_covariates(rng):
    p_values = []
    for _ in range(60):
        X, Y, Z = (rng.standard_normal((30, width)) for width in (100, 4, 3))
        test = sc.permutation_test(sc.CCA(1, ridge=0.1), X, Y, covariates=Z, n_resamples=19)
        p_values.append(test.p_values_[0])
    assert 0.4 < np.mean(p_values) < 0.65


def test_permutation_test_rejects_bad_arguments(frame):
    stats = sc.scan(frame.filter(like="x"), frame.filter(like="y"), folds=10)
    with pytest.raises(sc.InputError, match="only 512 distinct.*at least 11 groups.*at most 511"):
        sc.permutation_test(sc.CCA(), stats)
    with pytest.raises(sc.InputError, match="Scan with folds="):
        sc.permutation_test(sc.CCA(), merge_groups(stats))
    with pytest.raises(sc.InputError, match="PCA has no paired components"):
        sc.permutation_test(sc.PCA(), stats)
    with pytest.raises(sc.InputError, match="at most 100,000"):
        sc.permutation_test(sc.CCA(), stats, n_resamples=10**9)
    with pytest.raises(sc.InputError, match="Give those to scan"):
        sc.permutation_test(sc.CCA(), stats, folds=20)


def test_cli_runs_permutation_test(cli, penguins, tmp_path):
    views, asked = ["-x", "bill*", "-y", ",".join(BODY)], ["--permutations", 199]
    expected = sc.permutation_test(sc.CCA(), penguins[BILL], penguins[BODY], n_resamples=199)
    assert_close(expected.statistics_, qr_cca(penguins[BILL], penguins[BODY])[0])
    cli("scan", PENGUINS, *views, "--folds", 20, "--no-shuffle", "-o", tmp_path / "s")
    for data in ([PENGUINS, *views], [tmp_path / "s"]):
        actual = json.loads(cli("cca", *data, *asked, "--json")[1])["permutation_test"]
        assert actual["p_values"] == expected.p_values_.tolist()
    assert "199 sign flips of 20 groups" in cli("rda", PENGUINS, *views, *asked)[1]
    assert "Too few groups" in cli("pls", PENGUINS, *views, *asked, "--folds", 6)[2]
