"""Plots of fitted models (extra: `plot`). Each draws on `ax`, or a new figure, and returns it."""

from streamcca.reporting.plot_inference import cross_validation, drift, permutation_test
from streamcca.reporting.plot_results import (
    coefficients,
    correlations,
    loadings,
    patterns,
    scree,
    weights,
)
from streamcca.reporting.plot_scores import scores, scores_by_group

__all__ = [
    "coefficients",
    "correlations",
    "cross_validation",
    "drift",
    "loadings",
    "patterns",
    "permutation_test",
    "scores",
    "scores_by_group",
    "scree",
    "weights",
]
