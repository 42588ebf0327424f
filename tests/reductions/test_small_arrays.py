"""Small NumPy arrays give the same results and errors with and without their special path."""

import numpy as np
import pytest
from helpers import assert_close, assert_describes, correlated, qr_cca

import streamcca as sc


@pytest.fixture(params=[0, 1 << 21], ids=["planned", "direct"], autouse=True)
def each_path(request, monkeypatch):
    monkeypatch.setattr("streamcca.config.MAX_SMALL_ARRAY_VALUES", request.param)


@pytest.mark.parametrize("dtype", ["f8", "f4", "i2"])
def test_fit_and_partial_fit_equal_reference(dtype):
    values = (10 * correlated(500, 5, offset=1e3)).astype(dtype)
    X, y = values[:, :4], values[:, 4]
    expected, _ = qr_cca(X, y[:, None])
    for model in (
        sc.CCA().fit(X, y),
        sc.CCA().partial_fit(X[:9], y[:9]).partial_fit(X[9:], y[9:]),
    ):
        assert_describes(model.stats_, values)
        assert_close(model.correlations_, expected)
        assert_close(model.transform(X), (X - X.mean(axis=0, dtype=float)) @ model.x_coef_)
        assert model.predict(X).shape == y.shape
        assert model.score(X, y) == pytest.approx(expected[0])


@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "row 7"), (np.inf, "row 7"), (1e200, "out of float64's range")]
)
def test_fit_and_partial_fit_report_invalid_value(value, message):
    values = correlated(50, 3)
    model = sc.PCA(1).fit(values)
    values[7, 1] = value
    for method in (model.fit, model.partial_fit):
        with pytest.raises(sc.InputError, match=message):
            method(values)
    assert model.n_rows_ == 50


def test_partial_fit_and_transform_reject_other_width():
    model = sc.PCA(1).fit(correlated(50, 3))
    for method in (model.partial_fit, model.transform):
        with pytest.raises(sc.InputError, match="4 features"):
            method(correlated(50, 4))


def test_partial_fit_and_transform_apply_saved_steps():
    values = correlated(100, 3, offset=50)
    model = sc.PCA(1).fit(sc.read(values[:50]).log()).partial_fit(values[50:])
    assert_describes(model.stats_, np.log(values))
    assert_close(model.transform(values), (np.log(values) - model.mean_) @ model.components_.T)


def test_fit_is_exact_with_outlying_first_row():
    values = correlated(500, 3, offset=1e8)
    values[0, 1] = 1e12
    assert_describes(sc.PCA(1).fit(values).stats_, values, 1e-12)
