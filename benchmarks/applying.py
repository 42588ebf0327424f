"""Scores, predictions, frames and groups in memory, against scikit-learn and pandas."""

import numpy as np

from benchmarks import data
from benchmarks.harness import Section, compare, compare_jobs, show, unanswered

SHAPES = [(300, 4), (20_000, 60), (1_000_000, 40)]


def jobs(library, n_rows, width):
    import pandas as pd

    if library == "streamcca":
        from streamcca import PCA, Ridge, scan
    else:
        from sklearn.decomposition import PCA
        from sklearn.linear_model import Ridge

    X = data.rows(n_rows, width)
    y, frame = X[:, 0] * X[:, 1], pd.DataFrame(X, columns=[f"x{i}" for i in range(width)])
    few, many = (np.random.default_rng(0).integers(n, size=n_rows) for n in (20, 2000))

    def by(keys):
        return scan(X, by=keys) if library == "streamcca" else frame.groupby(keys).cov()

    pca, ridge = PCA(3).fit(X), Ridge().fit(X, y)
    return unanswered(
        {
            "`PCA.fit` on a frame": lambda: PCA(3).fit(frame),
            "`Ridge.fit`": lambda: Ridge().fit(X, y).coef_,
            "`PCA.transform`": lambda: pca.transform(X),
            "`PCA.score`": lambda: pca.score(X),
            "`Ridge.predict`": lambda: ridge.predict(X),
            "`Ridge.score`": lambda: ridge.score(X, y),
            "20 groups": lambda: by(few),
            "2,000 groups": lambda: by(many),
        }
    )


def category(kind):
    """The same 1,000 levels as features, or as groups."""
    import pandas as pd

    import streamcca as sc

    frame = pd.DataFrame(data.rows(1_000_000, 20)).add_prefix("x")
    frame["level"] = pd.Categorical(np.random.default_rng(0).integers(1000, size=len(frame)))
    if kind == "by":
        return lambda: sc.scan(frame, by="level").n_rows
    return lambda: sc.scan(sc.read(frame)[["x*", "level"]]).n_rows


def run():
    section = Section(
        "Other work in memory",
        "Milliseconds for streamcca / for the peer, on float64 data. The peer is scikit-learn, or"
        " for the covariances of interleaved groups pandas.",
        ["job", *(f"{n_rows:,} × {width}" for n_rows, width in SHAPES)],
    )
    libraries = ("streamcca", "peers")
    columns = [compare_jobs({each: (jobs, each, *shape) for each in libraries}) for shape in SHAPES]
    for job in columns[0]:
        pairs = ([1e3 * timing.seconds for timing in column[job].values()] for column in columns)
        section.add(job, *(" / ".join(map(show, pair)) for pair in pairs))
    ours, theirs = (timing.seconds for timing in columns[-1]["2,000 groups"].values())
    section.at_least("2,000 groups of the largest input, pandas over streamcca", theirs / ours, 2)
    coded, grouped = compare({kind: (category, kind) for kind in ("features", "by")}).values()
    name = "a category of 1,000 levels beside 1,000,000 × 20, over `by=` on that column"
    section.at_most(name, coded.seconds / grouped.seconds, 3)
    return section
