"""CCA of the penguins file, and then of more rows than would fit in many a laptop's memory."""

import sys
from pathlib import Path

import dask.array as da
import numpy as np

import streamcca as sc

penguins = sc.read(Path(__file__).with_name("penguins.parquet"))
cca = sc.CCA().fit(penguins["bill_*"], penguins[["flipper_length_mm", "body_mass_g"]])
print(cca.summary()["correlations"].round(8).to_string(float_format="{:.8f}".format))

n_rows = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000_000
print(f"\nNow {n_rows:,} generated rows of 16 columns ({n_rows * 128 / 1e9:.1f} GB), in one pass:")
noise = da.random.default_rng(0).random((n_rows, 16), chunks=(250_000, 16))
truth = np.array([0.9, 0.6, 0.3, 0, 0, 0, 0, 0])
X = noise[:, :8]
Y = X * truth + noise[:, 8:] * np.sqrt(1 - truth**2)
print("true correlations: ", truth[:3])
print("found correlations:", sc.CCA(3).fit(X, Y).correlations_.round(4))
