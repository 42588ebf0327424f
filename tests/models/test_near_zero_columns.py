"""Columns far smaller than the others, as sentence embeddings have, in unscaled models."""

import numpy as np
import pytest
from helpers import assert_close

import streamcca as sc

SMALL_COLUMNS = [5, 9]
every_solver = pytest.mark.parametrize("solver", ["covariance", "gram", "iterative"])
every_scale = pytest.mark.parametrize("scale", [1e-18, 1e-33])


def generate_embeddings(scale, is_normalized=False):
    """Return X, X without its small columns, and y. As after LayerNorm, rows may sum to 0."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 16)) @ rng.normal(size=(16, 16))
    y = x[:, :3] + rng.normal(size=(300, 3))
    is_large = ~np.isin(np.arange(16), SMALL_COLUMNS)
    if is_normalized:
        x[:, is_large] -= x[:, is_large].mean(axis=1, keepdims=True)
    x[:, SMALL_COLUMNS] *= scale
    return x, x[:, is_large], y


def compute_mahalanobis_squares(values):
    left, singular_values, _ = np.linalg.svd(values - values.mean(axis=0), full_matrices=False)
    return (left[:, singular_values > 1e-9] ** 2).sum(axis=1) * (len(values) - 1)


@every_solver
@every_scale
@pytest.mark.parametrize("is_normalized", [False, True])
@pytest.mark.parametrize("rotation", [None, "varimax"])
def test_pca_whitens_only_resolved_components(solver, scale, is_normalized, rotation):
    x, large, _ = generate_embeddings(scale, is_normalized)
    model = sc.PCA(whiten=True, solver=solver, rotation=rotation).fit(x)
    rank = 14 - is_normalized
    assert_close(model.transform(x).std(axis=0, ddof=1), np.arange(16) < rank, 1e-8)
    diagnostics = model.diagnostics(x)
    assert_close(diagnostics[:, 0], compute_mahalanobis_squares(large), 1e-8)
    assert_close(model.contributions(x, statistic="t2").sum(axis=1), diagnostics[:, 0], 1e-8)
    assert diagnostics[:, 1].max() < 1e-20
    assert_close(model.limits(0.99).t2, sc.PCA(rank).fit(large).limits(0.99).t2)


@every_solver
@pytest.mark.parametrize("component_count", [14, 15, 16])
def test_score_rejects_likelihood_of_rounding_errors(solver, component_count):
    x = generate_embeddings(1e-33)[0]
    with pytest.raises(sc.InputError, match="no likelihood"):
        sc.PCA(component_count, solver=solver).fit(x).score(x)


@every_solver
@pytest.mark.parametrize("model_class", [sc.PCR, sc.PLSRegression])
@pytest.mark.parametrize("is_normalized", [False, True])
def test_predict_ignores_unresolved_components(solver, model_class, is_normalized):
    x, large, y = generate_embeddings(1e-33, is_normalized)
    model = model_class(16, scale=False, solver=solver).fit(x, y)
    design = np.column_stack([np.ones(300), large])
    assert_close(model.predict(x), design @ np.linalg.lstsq(design, y)[0], 1e-7)
    if model_class is sc.PLSRegression:
        assert (model.diagnostics(x) > model.limits(0.99)).mean(axis=0).max() < 0.02


@every_solver
def test_cca_whitens_only_resolved_principal_axes(solver):
    x, large, y = generate_embeddings(1e-33, is_normalized=True)
    model = sc.CCA(scale=False, n_pcs=(15, None), solver=solver).fit(x, y)
    assert_close(model.correlations_, sc.CCA().fit(large, y).correlations_, 1e-8)
    assert_close(model.transform(x).std(axis=0, ddof=1), np.ones(3), 1e-8)


@every_solver
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_scaled_pca_keeps_small_columns(solver, dtype):
    x = generate_embeddings(1e-33)[0].astype(dtype)
    model = sc.PCA(scale=True, solver=solver).fit(x)
    expected = compute_mahalanobis_squares(x / x.std(axis=0, dtype=float))
    assert_close(model.diagnostics(x)[:, 0], expected, 1e-7)


def test_limits_hold_for_residuals_near_rounding():
    x = generate_embeddings(1e-6, is_normalized=True)[0]
    model = sc.PCA(13).fit(x)
    assert (model.diagnostics(x)[:, 1] > model.limits(0.99).q).mean() < 0.02
