"""Predict fat from spectra that scatter distorts. The saved model takes raw spectra."""

import tempfile

import numpy as np
import pandas as pd

import streamcca as sc

random = np.random.default_rng(0)
nm = np.arange(850, 1050, 2)
fat = random.uniform(5, 45, 600)
bands = np.exp(-(((nm - np.array([[930], [970]])) / 18) ** 2))
absorbance = np.column_stack([fat, 100 - fat]) @ bands / 100
gain, offset = random.uniform(0.5, 1.5, (2, 600, 1))
measured = gain * absorbance + offset + 0.002 * random.standard_normal(absorbance.shape)
samples = pd.DataFrame(measured, columns=[f"nm{each}" for each in nm]).assign(fat=fat)

data, new = sc.read(samples[:400]), samples[400:]
raw = sc.PLSRegression(2, scale=False).fit(data["nm*"], data["fat"])
steps = data["nm*"].snv().savgol(11, 2, deriv=1)
with tempfile.TemporaryDirectory() as directory:
    sc.PLSRegression(2, scale=False).fit(steps, data["fat"]).save(f"{directory}/fat.model")
    model = sc.load(f"{directory}/fat.model")
print(f"R² on new samples: {raw.score(new):.3f} raw, {model.score(new):.3f} with the steps")
