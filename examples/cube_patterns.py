"""The leading patterns of a cube with a land mask and too many cells for a covariance matrix."""

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr

import streamcca as sc

random = np.random.default_rng(0)
time = xr.date_range("2000-01-01", periods=240, freq="MS")
lat = xr.DataArray(values := np.arange(-89.25, 90, 1.5), {"lat": values})
lon = xr.DataArray(values := np.arange(0, 360, 1.5), {"lon": values})
season = xr.DataArray(np.cos(np.arange(240) * np.pi / 6), {"time": time})
warming = xr.DataArray(random.standard_normal(240), {"time": time})
sst = 3 * season * np.sin(np.deg2rad(lat)) + 3 * warming * np.exp(
    -((lat / 15) ** 2) - ((lon - 220) / 50) ** 2
)
sst = (15 + sst + 0.3 * random.standard_normal(sst.shape)).where(
    np.hypot(lat - 25, (lon - 80) / 1.6) > 32
)

cube = sc.read(sst.rename("sst"), sample_dims="time", feature_weights="coslat")
pca = sc.PCA(2).fit(cube)
print("Share of variance:", pca.explained_variance_ratio_.round(2))

figure, axes = plt.subplots(2, 2, figsize=(11, 6), layout="constrained")
for pattern, scores, (left, right) in zip(
    pca.patterns(), pca.transform(cube).compute().T, axes, strict=True
):
    pattern.plot(ax=left)
    left.set_facecolor("0.6")
    scores.plot(ax=right)
figure.savefig("patterns.png")
