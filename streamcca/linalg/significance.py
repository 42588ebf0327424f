"""Run the classical tests, which assume independent rows and normal errors."""

import math
from typing import NamedTuple

import numpy as np

from streamcca.moments.missing import has_missing_values
from streamcca.moments.stats import Stats
from streamcca.types import Array


class FTest(NamedTuple):
    statistic: float
    f: float
    df1: float
    df2: float
    p: float


def find_test_obstacle(stats: Stats) -> str | None:
    """Return the reason why classical tests do not hold for `stats`, if there is one."""
    if stats.schema.has_lags:
        return "the source is lagged, so its rows are not independent"
    if has_missing_values(stats.moments):
        return "some values are missing"
    if stats.schema.has_covariates_by_view:
        return "the views have different covariates"
    if stats.decayed:
        return "earlier rows were down-weighted"
    return "the weights are not whole numbers" if stats.fractional_weights else None


def _run_f_test(statistic: float, odds: float, df1: float, df2: float) -> FTest:
    f = odds * df2 / df1 if df2 > 0 else math.nan
    return FTest(float(statistic), float(f), df1, df2, float(compute_f_p_values(f, df1, df2)))


def run_sequential_wilks_tests(correlations: Array, p: int, q: int, n: float) -> list[FTest]:
    """Test i asks whether correlations i, i + 1, ... are all zero, by Rao's F approximation.

    `p` and `q` are the ranks of the views, and `n` is the rows less the rank of the covariates.
    """
    tests = []
    with np.errstate(divide="ignore", over="ignore"):
        logs = np.cumsum(np.log1p(-(correlations**2))[::-1])[::-1]
        for index, log_lambda in enumerate(logs):
            a, b = p - index, q - index
            root = math.sqrt((a**2 * b**2 - 4) / (a**2 + b**2 - 5)) if a**2 + b**2 > 5 else 1
            df2 = (n - 1.5 - (p + q) / 2) * root - a * b / 2 + 1
            tests.append(_run_f_test(np.exp(log_lambda), np.expm1(-log_lambda / root), a * b, df2))
    return tests


def run_overall_tests(correlations: Array, p: int, q: int, n: float) -> dict[str, FTest]:
    """Test in four ways that all `correlations` are zero, with the F values of R's anova.mlm."""
    s, larger = min(p, q), max(p, q)
    squares = correlations**2
    with np.errstate(divide="ignore"):
        odds = squares / (1 - squares)
        pillai, hotelling = squares.sum(), odds.sum()
        return {
            "Wilks": run_sequential_wilks_tests(correlations, p, q, n)[0],
            "Pillai": _run_f_test(pillai, pillai / (s - pillai), p * q, s * (n - 1 - larger)),
            "Hotelling-Lawley": _run_f_test(
                hotelling, hotelling / s, p * q, s * (n - p - q - 2) + 2
            ),
            "Roy": _run_f_test(odds[0], odds[0], larger, n - 1 - larger),
        }


def compute_t_p_values(t: Array, freedom: float) -> Array:
    return compute_f_p_values(t**2, 1, freedom)


def compute_f_p_values(f: Array | float, df1: float, df2: float) -> Array:
    from scipy import special

    return special.fdtrc(df1, df2, f)
