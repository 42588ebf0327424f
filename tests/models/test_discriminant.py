"""`predict_labels` against scikit-learn's linear discriminant analysis."""

import numpy as np
import pandas as pd
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import streamcca as sc

CLASSES = np.array(["low", "middle", "high", "highest"])


def generate_classes(row_count=600, column_count=5):
    """Overlapping classes of unequal size, whose means lie near a line."""
    rng = np.random.default_rng(0)
    indices = rng.choice(4, row_count, p=[0.5, 0.1, 0.3, 0.1])
    means = 0.4 * rng.normal(size=(4, column_count)) + np.arange(4)[:, None]
    return means[indices] + rng.normal(size=(row_count, column_count)) + 100, CLASSES[indices]


def predict_expected(x, labels):
    return LinearDiscriminantAnalysis().fit(x, labels).predict(x).tolist()


@pytest.mark.parametrize("solver", ["covariance", "gram", "iterative"])
@pytest.mark.parametrize("has_covariates", [False, True])
def test_predict_labels_equals_lda(solver, has_covariates, tmp_path):
    x, labels = generate_classes()
    expected = predict_expected(x, labels)
    x, covariates = (x[:, :3], x[:, 3:]) if has_covariates else (x, None)
    model = sc.CCA(solver=solver).fit(x, labels, covariates=covariates)
    model.save(tmp_path / "model", stats=False)
    assert model.predict_labels(x, covariates=covariates).tolist() == expected
    assert sc.load(tmp_path / "model").predict_labels(x, covariates=covariates).tolist() == expected


@pytest.mark.parametrize(
    "model",
    [
        sc.CCA(1),
        sc.CCA(2, ridge=0.5),
        sc.CCA(2, n_pcs=(3, None)),
        sc.SparseCCA(2, n_nonzero=(2, None)),
    ],
)
def test_predict_labels_applies_lda_to_kept_scores(model):
    x, labels = generate_classes()
    model.fit(x, labels)
    assert model.predict_labels(x).tolist() == predict_expected(model.transform(x), labels)


def test_predict_labels_takes_priors_from_weights():
    x, labels = generate_classes()
    weights = pd.Series(labels).map({"low": 1, "middle": 5, "high": 2, "highest": 0}).to_numpy()
    reference = LinearDiscriminantAnalysis().fit(x.repeat(weights, 0), labels.repeat(weights))
    model = sc.CCA().fit(x, labels, sample_weight=weights)
    assert model.predict_labels(x).tolist() == reference.predict(x).tolist()


def test_predict_labels_separates_classes_without_variance():
    x, labels = generate_classes()
    x[:, 0] = pd.factorize(labels)[0]
    assert sc.CCA().fit(x, labels).predict_labels(x).tolist() == labels.tolist()


def test_predict_labels_of_factored_statistics_with_covariate():
    x, labels = generate_classes(80, 1001)
    x, covariate = x[:, 1:], x[:, :1]
    model = sc.CCA(1, n_pcs=(2, None)).fit(x, labels, covariates=covariate)
    features = np.column_stack([model.transform(x, covariates=covariate), covariate])
    expected = predict_expected(features, labels)
    assert model.predict_labels(x, covariates=covariate).tolist() == expected
