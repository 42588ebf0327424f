"""SparseCCA and SparsePLS, against exhaustive search, the dense models and planted supports."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from helpers import assert_close, assert_close_up_to_sign, correlated, qr_cca, write_parquet
from sklearn.base import clone

import streamcca as sc


def generate_planted_supports(
    rng, n_rows=3000, widths=(40, 25), correlations=(0.8, 0.5), neighbours=0.8
):
    """Views with correlated neighbours, whose canonical pairs have 3 columns each."""
    covs = [scipy.linalg.toeplitz(neighbours ** np.arange(width)) for width in widths]
    directions = []
    for cov in covs:
        direction = np.zeros((len(cov), 2))
        for pair, part in enumerate(np.array_split(np.arange(len(cov)), 2)):
            direction[rng.choice(part[2:-2], 3, replace=False), pair] = rng.choice([-1, 1], 3)
        directions.append(direction / np.sqrt(np.diag(direction.T @ cov @ direction)))
    cross = covs[0] @ directions[0] * correlations @ directions[1].T @ covs[1]
    cov = np.block([[covs[0], cross], [cross.T, covs[1]]])
    rows = rng.multivariate_normal(np.zeros(len(cov)), cov, n_rows) * rng.uniform(0.1, 9, len(cov))
    return np.split(rows + 100, [widths[0]], axis=1), directions


@pytest.mark.parametrize("seed", range(5))
def test_sparse_cca_recovers_planted_supports(seed):
    views, directions = generate_planted_supports(np.random.default_rng(seed), 20_000)
    model = sc.SparseCCA(2, n_nonzero=3).fit(*views)
    assert np.array_equal(model.x_coef_ != 0, directions[0] != 0)
    assert np.array_equal(model.y_weights_ != 0, directions[1] != 0)
    used = [view[:, each[:, 0] != 0] for view, each in zip(views, directions, strict=True)]
    assert_close(model.correlations_[0], qr_cca(*used)[0][0])
    assert_close(np.var(model.transform(*views), axis=1, ddof=1), np.ones((2, 2)))
    assert np.isnan(model.p_values_).all() and "withheld" in model.summary()


@pytest.mark.parametrize("seed", range(5))
def test_sparse_pls_recovers_shared_factor_loadings(seed):
    random = np.random.default_rng(seed)
    factor, views, supports = random.standard_normal((400, 1)), [], []
    for width in (100, 60):
        noise = scipy.linalg.toeplitz(0.8 ** np.arange(width))
        views.append(random.multivariate_normal(np.zeros(width), noise, 400))
        supports.append(sorted(random.choice(width, 5, replace=False)))
        views[-1][:, supports[-1]] += factor * random.choice([-0.8, 0.8], 5)
    model = sc.SparsePLS(1, n_nonzero=5).fit(*views)
    assert [list(np.flatnonzero(w)) for w in (model.x_weights_, model.y_weights_)] == supports


@pytest.mark.parametrize("kind", [sc.SparseCCA, sc.SparsePLS])
def test_sparse_cca_first_pair_equals_exhaustive_search(kind, rng):
    n_found = 0
    for _ in range(20):
        rows = rng.standard_normal((60, 13)) @ (np.eye(13) + 0.4 * rng.standard_normal((13, 13)))
        X, Y, cross = rows[:, :8], rows[:, 8:], np.corrcoef(rows.T)[:8, 8:]
        supports = itertools.product(*map(itertools.combinations, (range(8), range(5)), (3, 2)))
        model = kind(1, n_nonzero=(3, 2)).fit(X, Y)
        if kind is sc.SparseCCA:
            best = max(qr_cca(X[:, s], Y[:, t])[0][0] for s, t in supports)
            actual = model.correlations_[0]
        else:
            best = max(np.linalg.norm(cross[np.ix_(s, t)], 2) for s, t in supports)
            actual = (model.x_weights_.T @ cross @ model.y_weights_).item()
            actual /= np.linalg.norm(model.y_weights_)
        assert 0.95 * best < actual < best + 1e-12
        n_found += actual > best - 1e-12
    assert n_found >= 18


@pytest.mark.parametrize("n_nonzero", [None, 50])
def test_sparse_models_without_limit_equal_dense_models(n_nonzero):
    X, Y = np.split(correlated(300, 9), [5], axis=1)
    for sparse, dense, names in (
        (sc.SparseCCA(3), sc.CCA(3), ("x_coef_", "y_coef_", "correlations_", "coef_")),
        (sc.SparseCCA(3, ridge=0.3), sc.CCA(3, ridge=0.3), ("x_coef_", "correlations_")),
        (sc.SparsePLS(3), sc.PLSRegression(3), ("x_weights_", "y_weights_", "coef_", "vip_")),
    ):
        sparse.set_params(n_nonzero=n_nonzero).fit(X, Y), dense.fit(X, Y)
        for name in names:
            assert_close(getattr(sparse, name), getattr(dense, name))


def test_sparse_pls_equals_thresholded_nipals(rng):
    values = correlated(200, 31)
    X, y = values[:, :30] - values[:, :30].mean(axis=0), values[:, 30] - values[:, 30].mean()
    model, left, scores = sc.SparsePLS(3, n_nonzero=4, scale=False).fit(X, y), X, []
    for weights in model.x_weights_.T:
        covariances = left.T @ y
        covariances[np.argsort(np.abs(covariances))[:-4]] = 0
        assert_close_up_to_sign(
            weights[:, None], covariances[:, None] / np.linalg.norm(covariances)
        )
        scores.append(t := left @ weights)
        left = left - np.outer(t, t @ left) / (t @ t)
    scores = np.transpose(scores)
    assert_close(model.predict(X), scores @ np.linalg.lstsq(scores, y)[0])
    assert np.array_equal(model.coef_[0] != 0, model.x_weights_.any(axis=1))


@pytest.mark.parametrize("kind", [sc.SparseCCA, sc.SparsePLS])
def test_sparse_models_handle_constant_and_repeated_columns(kind, rng):
    (X, Y), _ = generate_planted_supports(rng)
    model = kind(2, n_nonzero=(50, 3)).fit(np.column_stack([np.ones(len(X)), X, X[:, :3]]), Y)
    assert not model.x_weights_[0].any() and np.isfinite(model.coef_).all()
    if kind is sc.SparseCCA:
        assert_close(model.correlations_, clone(model).fit(X, Y).correlations_)


def test_sparse_models_handle_wide_data(rng):
    X, Y = rng.standard_normal((2, 60, 300))
    Y[:, 7] = X[:, 3] - X[:, 200] + 0.2 * Y[:, 7]
    model = sc.SparseCCA(1, n_nonzero=(2, 1)).fit(X, Y)
    assert (np.flatnonzero(model.x_coef_).tolist(), np.flatnonzero(model.y_coef_)) == ([3, 200], 7)
    with pytest.raises(sc.InputError, match="Too few rows"):
        sc.SparseCCA(1, n_nonzero=40).fit(X, Y)
    with pytest.raises(sc.InputError, match="n_nonzero must be a whole number"):
        sc.SparsePLS(n_nonzero=(3, 0)).fit(X, Y)


def test_sparse_models_update_and_cross_validate(rng, tmp_path):
    (X, Y), _ = generate_planted_supports(rng, correlations=(0.8, 0))
    for model in (sc.SparseCCA(2, n_nonzero=(3, 3)), sc.SparsePLS(2, n_nonzero=3)):
        model.partial_fit(X[:1000], Y[:1000]).save(tmp_path / "m")
        continued = sc.load(tmp_path / "m").partial_fit(X[1000:], Y[1000:])
        assert_close(continued.coef_, model.fit(X, Y).coef_)
    result = sc.cross_validate(sc.SparseCCA(1), sc.scan(X, Y, folds=5), {"n_nonzero": [1, 3, 20]})
    assert result.best_params_ == {"n_nonzero": 3}


def test_cli_fits_sparse_models(cli, rng, tmp_path):
    views, _ = generate_planted_supports(rng)
    names = [f"{role}{i}" for role, width in (("x", 40), ("y", 25)) for i in range(width)]
    path = write_parquet(tmp_path / "t.parquet", pd.DataFrame(np.hstack(views), columns=names))
    for command, kind in (("cca", sc.SparseCCA), ("pls", sc.SparsePLS)):
        out = cli(command, path, "-y", "y*", "--n-nonzero", "3,2", "--json")[1]
        assert_close(json.loads(out)["x_weights"], kind(n_nonzero=(3, 2)).fit(*views).x_weights_)
