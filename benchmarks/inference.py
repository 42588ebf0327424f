"""Level and power of the permutation test, coverage of the bootstrap, and the test's speed."""

from typing import NamedTuple

import numpy as np

from benchmarks import data
from benchmarks.harness import MISSED, Section, compare

NULL_TRIALS, POWER_TRIALS, COVERAGE_TRIALS = 600, 1500, 200
TEST_RESAMPLES, BLOCK_COUNT, RIDGE = 39, 20, 0.1
MAX_LEVEL, MIN_POWER_RATIO = 8, 0.85
SHAPE, RESAMPLES = (20_000, 40), 199


class Scenario(NamedTuple):
    """Two views of normal noise, and what is changed about them."""

    row_count: int
    widths: tuple[int, int]
    model: str = "CCA"
    autocorrelation: float = 0
    scale_spread: float = 0  # of the logarithm of a row scale that both views share
    event_rate: float = 0
    is_skewed: bool = False
    is_weighted: bool = False
    covariate_count: int = 0
    missing_covariate_share: float = 0
    rows_per_subject: int = 0
    is_lagged: bool = False
    signal: float = 0  # the loading of every column on one shared factor
    tested_component: int = 1


TALL, WIDE = Scenario(1000, (5, 5)), Scenario(60, (150, 20), "PLSSVD")
WIDE_CCA = WIDE._replace(model="CCA")
BOTH = {"autocorrelation": 0.7, "scale_spread": 0.4}
NULLS = [
    ("independent", TALL),
    ("skewed, with weights", TALL._replace(is_skewed=True, is_weighted=True)),
    ("AR(1) at 0.9", Scenario(4000, (5, 5), autocorrelation=0.9)),
    (
        "lagged AR(1) at 0.9, default folds",
        Scenario(2000, (3, 3), autocorrelation=0.9, is_lagged=True),
    ),
    ("events in 0.5% of the rows", Scenario(10000, (1, 1), event_rate=0.005)),
    ("events in 2% of the rows", Scenario(2000, (10, 10), event_rate=0.02)),
    (
        "events in 2%, with weights and 2 covariates",
        Scenario(2000, (1, 1), event_rate=0.02, is_weighted=True, covariate_count=2),
    ),
    ("30 covariates", Scenario(300, (10, 10), covariate_count=30)),
    (
        "a covariate missing in 10%, missing='mean'",
        TALL._replace(covariate_count=1, missing_covariate_share=0.1),
    ),
    ("subjects of 10 rows", Scenario(600, (5, 5), rows_per_subject=10)),
    ("the pair after a strong one", TALL._replace(signal=1, tested_component=2)),
    ("independent, skewed", WIDE_CCA._replace(is_skewed=True)),
    ("unequal rows", WIDE._replace(scale_spread=0.4)),
    ("AR(1) at 0.9", WIDE._replace(autocorrelation=0.9)),
    ("unequal rows, AR(1) at 0.7", WIDE._replace(**BOTH)),
    ("unequal rows, AR(1) at 0.7", WIDE_CCA._replace(**BOTH)),
    (
        "the same, with weights and 3 covariates",
        WIDE._replace(**BOTH, is_weighted=True, covariate_count=3),
    ),
    (
        "the same, for the pair after a strong one",
        WIDE._replace(**BOTH, signal=2, tested_component=2),
    ),
    ("events in 5% of the rows", WIDE._replace(event_rate=0.05)),
    ("unequal rows, AR(1) at 0.7", Scenario(120, (20, 20), "PLSSVD", **BOTH)),
]
ALTERNATIVES = [
    TALL._replace(signal=0.14),
    TALL._replace(signal=0.17),
    Scenario(60, (200, 5), "PLSSVD", signal=0.22),
    Scenario(60, (200, 5), "PLSSVD", signal=0.28),
    Scenario(60, (200, 5), signal=0.3),
]


def generate_views(random, scenario):
    """Return X, Y and the options of `permutation_test` that describe their rows."""
    from scipy.signal import lfilter

    row_count, options = scenario.row_count, {}
    noise = random.standard_normal((row_count + 100, sum(scenario.widths)))
    values = lfilter([1], [1, -scenario.autocorrelation], noise, axis=0)[100:]
    if scenario.event_rate:
        values = (random.random(values.shape) < scenario.event_rate).astype(float)
    if scenario.is_skewed:
        values = np.exp(values)
    if scenario.rows_per_subject:
        options["fold_by"] = np.arange(row_count) // scenario.rows_per_subject
        values += random.standard_normal(values.shape)[options["fold_by"]]
    values += scenario.signal * random.standard_normal((row_count, 1))
    values *= np.exp(scenario.scale_spread * random.standard_normal((row_count, 1)))
    if scenario.covariate_count:
        covariates = random.standard_normal((row_count, scenario.covariate_count))
        values += covariates @ random.standard_normal((scenario.covariate_count, values.shape[1]))
        covariates[random.random(row_count) < scenario.missing_covariate_share] = np.nan
        options["covariates"] = covariates
    if scenario.is_weighted:
        options["weights"] = random.exponential(size=row_count)
    return *np.split(values, scenario.widths[:1], axis=1), options


def compute_p_value(random, scenario):
    import streamcca as sc

    X, Y, options = generate_views(random, scenario)
    model = getattr(sc, scenario.model)(scenario.tested_component)
    if scenario.model == "CCA":
        model.set_params(ridge=RIDGE)
    if scenario.missing_covariate_share:
        model.set_params(missing="mean")
    if scenario.is_lagged:
        X, Y = sc.scan(sc.read(X).lag([1, 2]), Y, folds=BLOCK_COUNT), None
    test = sc.permutation_test(
        model, X, Y, n_resamples=TEST_RESAMPLES, random_state=random, **options
    )
    return test.p_values_[-1]


def compute_reference_p_value(random, scenario):
    """The plain test in NumPy: flip blocks of tall data, and permute blocks of wide data."""
    views = []
    for view in generate_views(random, scenario)[:2]:
        scores, lengths, _ = np.linalg.svd((view - view.mean(0)) / view.std(0, ddof=1), False)
        if scenario.model == "CCA":
            lengths /= np.sqrt(lengths**2 + RIDGE * (len(view) - 1))
        views.append(scores * lengths)
    x, y = views
    blocks = y.reshape(BLOCK_COUNT, -1, y.shape[1])
    if scenario.row_count > sum(scenario.widths):
        resamples = random.choice([-1, 1], (TEST_RESAMPLES, BLOCK_COUNT, 1, 1)) * blocks
    else:
        resamples = blocks[random.random((TEST_RESAMPLES, BLOCK_COUNT)).argsort()]
    null = np.linalg.norm(x.T @ resamples.reshape(-1, *y.shape), 2, axis=(1, 2))
    return (1 + np.sum(null >= np.linalg.norm(x.T @ y, 2))) / (1 + TEST_RESAMPLES)


def measure_rejection_rate(scenario, trial_count, compute=compute_p_value):
    """Return the percentage of p-values up to 0.05. Each `compute` meets the same data sets."""
    p_values = [compute(np.random.default_rng(seed), scenario) for seed in range(trial_count)]
    return 100 * np.mean(np.array(p_values) <= 0.05)


def describe_shape(scenario):
    return "{}, {:,} × ({}+{})".format(scenario.model, scenario.row_count, *scenario.widths)


def covered(truth, width=10, n_trials=COVERAGE_TRIALS):
    """The share of intervals that hold the truth, and their mean ends."""
    import streamcca as sc

    random, ends = np.random.default_rng(0), []
    for _ in range(n_trials):
        X, Y = random.standard_normal((2, 15 * 2 * width, width))
        Y[:, 0] = truth * X[:, 0] + np.sqrt(1 - truth**2) * Y[:, 0]
        stats = sc.scan(X, Y, folds=20)
        found = sc.bootstrap(sc.CCA(1), stats, n_resamples=30, random_state=random)
        ends.append([found.low["correlations"][0], found.high["correlations"][0]])
    low, high = np.transpose(ends)
    return 100 * np.mean((low <= truth) & (truth <= high)), low.mean(), high.mean()


def permutations(library):
    X, Y = (view.copy() for view in np.split(data.rows(*SHAPE), 2, axis=1))
    if library == "streamcca":
        import streamcca as sc

        return lambda: sc.permutation_test(sc.CCA(3), X, Y, n_resamples=RESAMPLES).statistics_
    from cca_zoo.linear import CCA

    def refits():
        random = np.random.default_rng(0)
        for _ in range(RESAMPLES):
            CCA(3).fit([X, random.permutation(Y)])
        u, v = CCA(3).fit([X, Y]).transform([X, Y])
        return np.corrcoef(u.T, v.T).diagonal(3)

    return refits


def _within(percent, least, most):
    return f"{percent:.1f}% ({least} to {most}{'' if least <= percent <= most else f', {MISSED}'})"


def run():
    from streamcca.kernels.buffers import limit_blas_threads

    section = Section(
        "Tests and intervals",
        f"Seeded simulations. A 5% permutation test with {TEST_RESAMPLES} resamples meets "
        f"{NULL_TRIALS} data sets with no link, so each level has a standard error of about 0.9 "
        f"points. CCA has a ridge of {RIDGE}. Unequal rows share a scale whose logarithm has a "
        f"standard deviation of 0.4. Power is on {POWER_TRIALS:,} data sets of independent rows "
        f"with one shared factor, beside a plain test in NumPy on the same data: sign flips of "
        f"{BLOCK_COUNT} blocks of tall data, and permutations of as many of wide data. The 95% "
        f"bootstrap interval of the first correlation meets {COVERAGE_TRIALS} data sets of "
        "300 × (10+10), which is 15 rows a column.",
        ["data", "rejected or covered", "plain test, or mean interval"],
    )
    with limit_blas_threads():
        for name, scenario in NULLS:
            level = measure_rejection_rate(scenario, NULL_TRIALS)
            label = f"level: {describe_shape(scenario)}, {name}"
            section.add(label, _within(level, 0, MAX_LEVEL), None)
        for scenario in ALTERNATIVES:
            power = measure_rejection_rate(scenario, POWER_TRIALS)
            reference = measure_rejection_rate(scenario, POWER_TRIALS, compute_reference_p_value)
            label = f"power: {describe_shape(scenario)}, loadings of {scenario.signal}"
            section.add(label, f"{power:.1f}%", f"{reference:.1f}%")
            section.at_least(f"{label}, against the plain test", power / reference, MIN_POWER_RATIO)
        for truth in (0, 0.25, 0.6):
            percent, low, high = covered(truth)
            name = f"interval: a correlation of {truth}"
            section.add(name, _within(percent, 90, 100), f"{low:.2f} to {high:.2f}")
    ours, theirs = compare(
        {each: (permutations, each) for each in ("streamcca", "cca-zoo")}
    ).values()
    assert ours.error(theirs.answer) < 1e-6
    name = (
        f"{RESAMPLES} resamples of {SHAPE[0]:,} × (20+20), scan included, against cca-zoo's refits"
    )
    section.at_least(name, theirs.seconds / ours.seconds, 50)
    return section
