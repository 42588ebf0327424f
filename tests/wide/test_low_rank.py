"""Statistics of few rows and many columns hold a factor, and behave like any others."""

import numpy as np
import pytest
from helpers import assert_close, assert_describes, correlated, lists, write_parquet
from sklearn.base import clone
from test_solvers import MODELS, assert_same_results, make_views

import streamcca as sc
from streamcca import config
from streamcca.moments.moments import LowRankMoments


@pytest.fixture
def narrow_factors(monkeypatch):
    monkeypatch.setattr(config, "MIN_LOW_RANK_COLUMNS", 100)


def is_low_rank(stats):
    return isinstance(stats.moments, LowRankMoments) and "comoment" not in vars(stats.moments)


@pytest.mark.parametrize("model", [*MODELS, sc.PCA(0.9), sc.CCA(2, ridge="auto")], ids=repr)
@pytest.mark.parametrize("y_width", [4, 70])
def test_fit_low_rank_matches_dense(model, y_width, rng, monkeypatch):
    data, covariates = (*make_views(40, y_width), rng.integers(0, 4, 40)), rng.random((40, 2))
    expected = clone(model).fit(*data, covariates=covariates)
    monkeypatch.setattr(config, "MIN_LOW_RANK_COLUMNS", 100)
    fitted = clone(model).fit(*data, covariates=covariates)
    assert_same_results(fitted, expected, data[0], covariates=covariates)
    assert fitted.summary().tables.keys() == expected.summary().tables.keys()
    assert is_low_rank(fitted.stats_) and not is_low_rank(expected.stats_)


def test_save_low_rank_is_small_and_updatable(tmp_path):
    values = correlated(120, 6000)
    write_parquet(tmp_path / "data/a.parquet", {"e": lists(values[:80])})
    sc.PCA().fit(tmp_path / "data").save(tmp_path / "m")
    write_parquet(tmp_path / "data/b.parquet", {"e": lists(values[80:])})
    model = sc.update(tmp_path / "m", tmp_path / "data")
    assert (tmp_path / "m").stat().st_size < 3 * values.nbytes
    assert_close(model.singular_values_, np.linalg.svd(values - values.mean(axis=0), False, False))
    assert_close(model.components_ @ model.components_.T, np.eye(120))
    assert "120 rows" in model.summary() and is_low_rank(model.stats_)
    saved = sc.load(tmp_path / "m").stats_.moments.factor
    assert_close(saved @ saved.T, np.diag((saved**2).sum(axis=1)))  # so it holds no single row


@pytest.mark.usefixtures("narrow_factors", "small_tasks")
def test_partial_fit_converts_low_rank_to_dense():
    values, model = correlated(90, 120, offset=1e8), sc.PCA(2, missing="drop")
    values[3, 7] = np.nan
    for start, stop in [(0, 1), (1, 12), (12, 13), (13, 18), (18, 40), (40, 90)]:
        model.partial_fit(values[start:stop])
        assert is_low_rank(model.stats_) == (stop <= 18)
        if stop > 3:
            assert_describes(model.stats_, np.delete(values[:stop], 3, axis=0))
    assert_describes(sc.scan(iter(np.split(values[10:], 8))), values[10:])
    assert_describes(sc.scan(values[10:20]) + sc.scan(values[20:]), values[10:])


def test_low_rank_handles_decay_missing_values_and_extremes(monkeypatch):
    values, labels = correlated(24, 120), np.array(list("ab" * 6 + "bc" * 6))
    incomplete, integers = values.copy(), 2**60 + (9 * values).astype(int)
    incomplete[5, 5] = np.nan

    def compute_covariances():
        model = sc.PLSSVD().fit(values[:12], labels[:12])
        model.partial_fit(values[12:], labels[12:], decay=0.5)
        scans = [sc.scan(incomplete, missing="mean"), sc.scan(integers), sc.scan(values * 1e-120)]
        return [stats.cov() for stats in (model.stats_, *scans)]

    expected = compute_covariances()
    monkeypatch.setattr(config, "MIN_LOW_RANK_COLUMNS", 100)
    for actual, reference in zip(compute_covariances(), expected, strict=True):
        assert_close(actual, reference)
    with pytest.raises(sc.InputError, match="out of float64's range"):
        sc.scan(values * 1e-170)
