"""Choose the number of PLS components for noisy spectra, from one scan."""

import numpy as np

import streamcca as sc

random = np.random.default_rng(0)
amounts = random.uniform(size=(400, 4))  # of four substances, whose peaks overlap
peaks = np.exp(-(((np.linspace(0, 1, 150) - np.c_[[0.35, 0.45, 0.55, 0.65]]) / 0.1) ** 2))
spectra = amounts @ peaks + 0.05 * random.standard_normal((400, 150))

stats = sc.scan(spectra, amounts[:, :2], folds=10)
result = sc.cross_validate(sc.PLSRegression(scale=False), stats, {"n_components": range(1, 13)})
print(result)
sc.plot.cross_validation(result).figure.savefig("cross-validation.png")
sc.plot.scree(result.best_estimator_).figure.savefig("variance-explained.png")
