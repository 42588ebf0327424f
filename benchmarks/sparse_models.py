"""SparseCCA and SparsePLS against cca-zoo's sparse methods: supports found, and time."""

import itertools
import os
import warnings

import numpy as np
import scipy.linalg
from threadpoolctl import threadpool_limits

from benchmarks.harness import Section, at_least, best_of, compare

WIDTHS, N_NONZERO = (100, 60), 5
N_TRIALS = int(os.environ.get("STREAMCCA_TRIALS", 30))
# (rows, correlation of neighbouring columns, canonical correlation)
CASES = [(200, 0.0, 0.8), (1000, 0.0, 0.5), (400, 0.8, 0.9), (4000, 0.8, 0.6)]
# Each peer is judged at the best of these settings, in hindsight. The elastic-net methods are left
# out: ElasticNetCCA takes about ten seconds for a fit of 400 rows, and IPLSCCA is the lasso.
BY_COVARIANCE = {  # like PLS, these leave out Σxx and Σyy
    "SpanCCA": [{"span": N_NONZERO}],
    "PMDCCA": [{"l1_bound": bound} for bound in (0.2, 0.25, 0.35)],
    "ParkhomenkoCCA": [{"alpha": alpha} for alpha in (0.03, 0.1, 0.3)],
}
BY_CORRELATION = {
    "IPLSCCA": [{"alpha": alpha} for alpha in (0.02, 0.05, 0.1)],
    "SAR": [{}],
    "ADMMCCA": [{"alpha": alpha} for alpha in (0.03, 0.1)],
    "OrthogonalMatchingPursuitCCA": [{"n_nonzero_coefs": N_NONZERO}],
}
PEERS = BY_COVARIANCE | BY_CORRELATION
OURS = {name: [{"n_nonzero": N_NONZERO}] for name in ("SparseCCA", "SparsePLS")}
ESTIMATES = {"weights": "SparseCCA", "loadings": "SparsePLS"}


def planted(sparse, n_rows, neighbours, correlation, seed):
    """Two views with one canonical pair, and the columns of its sparse "weights" or "loadings".

    CCA estimates the weights, and PLS the loadings, which are Σ times the weights. Sparse loadings
    are those of a factor that the views share, on top of their correlated noise.
    """
    random = np.random.default_rng(seed)
    covs = [scipy.linalg.toeplitz(neighbours ** np.arange(width)) for width in WIDTHS]
    supports = [np.sort(random.choice(width, N_NONZERO, replace=False)) for width in WIDTHS]
    patterns = []
    for cov, support in zip(covs, supports, strict=True):
        signs = random.choice([-1.0, 1.0], N_NONZERO)
        direction = np.eye(len(cov))[:, support] @ signs
        if sparse == "loadings":
            size = direction @ np.linalg.solve(cov, direction)
            cov += np.outer(direction, direction) * correlation / (1 - correlation) / size
        pattern = direction if sparse == "loadings" else cov @ direction
        patterns.append(pattern / np.sqrt(pattern @ np.linalg.solve(cov, pattern)))
    cross = correlation * np.outer(*patterns)
    root = np.linalg.cholesky(np.block([[covs[0], cross], [cross.T, covs[1]]]))
    rows = random.standard_normal((n_rows, sum(WIDTHS))) @ root.T
    return [view.copy() for view in np.split(rows, [WIDTHS[0]], axis=1)], supports


def weights(name, options, views):
    if name in OURS:
        import streamcca as sc

        model = getattr(sc, name)(1, **options).fit(*views)
        return model.x_weights_, model.y_weights_
    import cca_zoo.sparse

    model = getattr(cca_zoo.sparse, name)(1, **options)
    if "random_state" in model.get_params():
        model.set_params(random_state=0)
    with warnings.catch_warnings(action="ignore"):
        return model.fit(views).weights_


def recovers(found, supports):
    """Whether the largest weights are the planted columns, so that further small ones are free."""
    sizes = [np.abs(each[:, 0]) for each in found]
    return all(
        size[support].min() > np.delete(size, support).max()
        for size, support in zip(sizes, supports, strict=True)
    )


@threadpool_limits.wrap(limits=1)  # threads only slow such small fits
def best_method(trials, methods, least=0):
    """How often the best of these, at its best setting, recovers both supports; and its name.

    Only a setting with the fewest misses so far runs its next trial, which spares most fits. Once
    none can succeed `least` times, the count is an upper bound and there is no name.
    """
    settings = [(name, options) for name in methods for options in methods[name]]
    misses, done = np.zeros((2, len(settings)), int)
    while done[leader := misses.argmin()] < len(trials):
        if (possible := len(trials) - int(misses[leader])) < least:
            return possible, None
        views, supports = trials[done[leader]]
        misses[leader] += not recovers(weights(*settings[leader], views), supports)
        done[leader] += 1
    return len(trials) - int(misses[leader]), settings[leader][0]


def fit(name, n_rows=100_000):
    views, supports = planted("weights", n_rows, 0.8, 0.6, 0)
    settings = (OURS | PEERS)[name]
    return lambda: recovers(weights(name, settings[len(settings) // 2], views), supports)


def run():
    section = Section(
        "Sparse models",
        f"One pair with {N_NONZERO} of {WIDTHS[0]} and of {WIDTHS[1]} columns, planted in the "
        "weights, which CCA estimates, or in the loadings, which PLS estimates. The trials of "
        f"{N_TRIALS} in which the largest weights are the planted columns, with each of cca-zoo's "
        'sparse methods at its best setting; the target is the best of those, and "its like" '
        "the best that maximises covariance. Then seconds for 100,000 rows.",
        ["case", *OURS, "best peer"],
    )
    for (sparse, judged), case in itertools.product(ESTIMATES.items(), CASES):
        trials = [planted(sparse, *case, seed) for seed in range(N_TRIALS)]
        ours = {name: best_method(trials, {name: OURS[name]})[0] for name in OURS}
        serves_both = sparse == "weights" and case[1] == 0  # the loadings are then sparse too
        theirs, best = best_method(trials, PEERS, 0 if serves_both else ours[judged])
        label = "sparse {}, {:,} rows, neighbours at {}, correlation {}".format(sparse, *case)
        cells = ours | {judged: at_least(ours[judged], theirs, "")}
        if serves_both:
            alike = best_method(trials, BY_COVARIANCE)[0]
            cells["SparsePLS"] = f"{at_least(ours['SparsePLS'], theirs, '')}; its like: {alike}"
        section.add(label, *cells.values(), best or "none ahead")
    quickest = sorted(PEERS, key=lambda name: best_of(fit(name, 5000), 1))[:2]
    timings = compare({name: (fit, name) for name in [*OURS, *quickest]})
    seconds, fastest = min((timings[name].seconds, name) for name in quickest)
    section.add("seconds", *(timings[n].seconds for n in OURS), f"{seconds:.3g} ({fastest})")
    for name in OURS:
        section.at_least(f"{name}, against the fastest peer", seconds / timings[name].seconds, 10)
    return section
