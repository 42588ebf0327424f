"""The coordinates of an xarray object are used only if they are selected by name."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import assert_close, assert_describes, correlated, residuals

import streamcca as sc

VALUES = correlated(36, 4)


@pytest.fixture(params=["standard", "noleap"])
def field(request):
    times = xr.date_range("2000-01-01", periods=36, freq="MS", calendar=request.param)
    array = xr.DataArray(VALUES[:, :3], {"time": times}, ["time", "cell"])
    return array.assign_coords(season=array.time.dt.season, run=("time", np.arange(36) // 12))


def build_series(field, values, name):
    return xr.DataArray(values, field["time"].coords, ["time"], name)


@pytest.mark.parametrize("name", [None, "index"])
def test_scan_excludes_coordinates_from_every_role(field, name):
    series = build_series(field, VALUES[:, 3], name)
    assert_describes(sc.scan(field), VALUES[:, :3])
    assert_describes(sc.scan(field, series), VALUES)
    assert_describes(sc.scan(field, covariates=series), VALUES)
    weights = 1 + np.arange(36) % 3
    stats = sc.scan(field, weights=build_series(field, weights, name))
    assert_close(stats.cov(), np.cov(VALUES[:, :3].T, fweights=weights))
    labels = build_series(field, np.array(["A", "B"] * 18), name)
    assert_describes(sc.scan(field, by=labels).group("B"), VALUES[1::2, :3])
    assert_describes(sc.scan(field, labels), np.c_[VALUES[:, :3], pd.get_dummies(labels.values)])


def test_scan_excludes_coordinates_of_dataset_of_covariates(field):
    covariates = build_series(field, VALUES[:, 3], "index").to_dataset()
    assert_describes(sc.scan(field, covariates=sc.read(covariates, sample_dims="time")), VALUES)


def test_scan_groups_by_coordinate_that_is_passed_or_named(field):
    expected = VALUES[field["season"] == "JJA", :3]
    for by in ("season", field["season"], field["time"].dt.season):
        assert_describes(sc.scan(field, by=by).group("JJA"), expected)


def test_fit_removes_trend_of_time_coordinate_that_is_passed_or_named(field):
    days = (field.indexes["time"] - field.indexes["time"][0]).days
    variances = np.linalg.svd(residuals(VALUES[:, :3], days), compute_uv=False) ** 2
    for covariates in ("time", field["time"]):
        model = sc.PCA(3).fit(field, covariates=covariates)
        assert_close(model.explained_variance_ratio_, variances / variances.sum())
