"""Arrays in memory, against the fastest library for the same model."""

import numpy as np

from benchmarks import data, peers
from benchmarks.harness import Section, at_least, compare

SHAPES = [(300, 4), (3000, 30), (40_000, 100), (5000, 1000), (1_000_000, 20), (500_000, 200)]
# scikit-learn's iterative CCA and PLS take minutes on the larger shapes.
_ITERATIVE_UP_TO = 100_000


def fit(library, model, n_rows, width):
    values, p = data.rows(n_rows, width), width * 5 // 8
    X, Y = (values, None) if model == "PCA" else (values[:, :p].copy(), values[:, p:].copy())
    k = min(3, width - p)
    if library == "streamcca":
        import streamcca as sc

        result = {"PCA": "components_", "CCA": "x_coef_", "PLSRegression": "coef_"}[model]
        estimator = getattr(sc, model)
        return lambda: np.size(getattr(estimator(k).fit(X, Y), result))
    if library == "cca-zoo":
        from cca_zoo.linear import CCA

        return lambda: bool(CCA(k).fit([X, Y]))
    if library.startswith("ikpls"):
        from ikpls.numpy import PLS

        return lambda: bool(PLS(algorithm=int(library[-1])).fit(X, Y, k))
    from sklearn import cross_decomposition, decomposition

    estimator = getattr(decomposition if model == "PCA" else cross_decomposition, model)
    return lambda: bool(estimator(k).fit(X, Y))


def run():
    section = Section(
        "Arrays in memory",
        "Milliseconds to fit up to 3 components on float64 arrays, with each library's defaults. At"
        " 1,000 columns scikit-learn's default PCA is randomised, and so approximate.",
        ["shape", "model", "streamcca", "fastest peer", "its time over ours"],
    )
    for n_rows, width in SHAPES:
        iterative = ["scikit-learn"] if n_rows * width <= _ITERATIVE_UP_TO else []
        rivals = {
            "PCA": ["scikit-learn"],
            "CCA": ["cca-zoo", *iterative],
            "PLSRegression": ["ikpls 1", "ikpls 2", *iterative],
        }
        for model, libraries in rivals.items():
            cases = {each: (fit, each, model, n_rows, width) for each in ["streamcca", *libraries]}
            shape, bound = f"{n_rows:,} × {width:,}", 1
            if (model, n_rows, width) == ("PLSRegression", 5000, 1000):
                cases["floor"], bound = (peers.covariance_product, n_rows, width), 1.5
            ours, *times = (1e3 * timing.seconds for timing in compare(cases).values())
            if "floor" in cases:
                floor = times.pop()
                section.ratio(f"{shape}: ikpls over BLAS's product alone", min(times) / floor)
            section.add(
                shape, model, ours, libraries[np.argmin(times)], at_least(min(times) / ours, bound)
            )
    return section
