"""100 sensors that each miss 4% of their readings, which the logger writes as -999."""

import tempfile
import warnings

import numpy as np
import pandas as pd

import streamcca as sc

random = np.random.default_rng(0)
truth = random.standard_normal((20_000, 2)) @ random.standard_normal((2, 100))
truth += 20 + random.standard_normal(truth.shape)
logged = pd.DataFrame(np.where(random.random(truth.shape) < 0.04, -999, truth)).add_prefix("s")
print("Complete data:", sc.PCA(2).fit(truth).explained_variance_.round())

with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
    logged.to_parquet(f"{directory}/day.parquet")
    sensors = sc.read(directory, na_values=[-999])
    for rule in ("drop", "mean", "pairwise"):
        pca = sc.PCA(2, missing=rule).fit(sensors)
        print(f"{rule}: {pca.n_rows_:,} rows,", pca.explained_variance_.round())

# The model knows about -999, and imputes the missing values of new rows with the means.
print("Rows with scores:", np.isfinite(pca.transform(logged)).all(axis=1).sum())
