"""Masked values in NetCDF files, compared with netCDF4."""

import os

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import xarray as xr
from helpers import assert_describes, correlated

import streamcca as sc

DTYPES = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"]
CASE_COUNT = int(os.environ.get("STREAMCCA_FILL_CASES", 20))
ROW_COUNT = 24


def draw_attributes(rng, dtype):
    """Return CF attributes, and the stored values at which a mask may start or end."""
    attributes = {}
    is_unsigned = dtype.kind == "i" and rng.random() < 0.4
    high = -3 if is_unsigned and dtype.itemsize == 1 else 100
    extreme = np.iinfo(dtype).max if dtype.kind == "u" else -1
    if is_unsigned:
        attributes["_Unsigned"] = "true"
    if rng.random() < 0.4:
        choices = [0, extreme, 99] + [np.nan] * (dtype.kind == "f")
        attributes["_FillValue"] = dtype.type(choices[rng.integers(len(choices))])
    if rng.random() < 0.4:
        attributes["missing_value"] = np.array([extreme, 98][: rng.integers(1, 3)], dtype)
    for key, value in (("valid_range", [2, high]), ("valid_min", 3), ("valid_max", high)):
        if rng.random() < 0.2:
            attributes[key] = np.array(value, dtype)
    float_type = [np.float32, np.float64][rng.integers(2)]
    for key, value in (("scale_factor", rng.choice([0.01, -0.5])), ("add_offset", 280)):
        if rng.random() < 0.4:
            attributes[key] = float_type(value)
    if rng.random() < 0.3:
        attributes["units"] = "days"
    default = netCDF4.default_fillvals[dtype.str[1:]]
    edges = [0, 1, 2, 3, 98, 99, high, high + 1]
    # Where they are not masked, the extremes of wide types would hide errors in other values.
    if dtype.itemsize <= 2 or "_FillValue" not in attributes:
        edges.append(default)
    if dtype.itemsize <= 2 or "missing_value" in attributes:
        edges.append(extreme)
    return attributes, np.array(edges, dtype)


def write_variable(file, name, dims, values, attributes):
    attributes = dict(attributes)
    fill_value = attributes.pop("_FillValue", None)
    variable = file.createVariable(name, values.dtype, dims, fill_value=fill_value)
    variable.set_auto_maskandscale(False)
    variable.setncatts(attributes)
    variable[: len(values)] = values


@pytest.mark.filterwarnings("ignore:variable .* has multiple fill values")
@pytest.mark.parametrize("seed", sorted({*range(CASE_COUNT), 457, 935}))  # xarray misses these
def test_scan_masks_as_netcdf4(seed, tmp_path):
    rng, dtype = np.random.default_rng(seed), np.dtype(DTYPES[seed % len(DTYPES)])
    attributes, edges = draw_attributes(rng, dtype)
    values = rng.integers(10, 90, (ROW_COUNT, 2)).astype(dtype)
    values[: len(edges), 0] = edges
    is_classic = dtype.kind != "u" and dtype != "i8" and rng.random() < 0.3
    path = tmp_path / "a.nc"
    with netCDF4.Dataset(path, "w", format="NETCDF3_CLASSIC" if is_classic else "NETCDF4") as file:
        file.createDimension("time", ROW_COUNT)
        file.createDimension("cell", 2)
        write_variable(file, "v", ("time", "cell"), values, attributes | {"coordinates": "c"})
        write_variable(file, "c", ("time",), values[:, 0], attributes)
    with netCDF4.Dataset(path) as file, np.errstate(all="ignore"):
        expected = np.ma.compress_rows(file["v"][:]).astype(float)
    engine = "netcdf4" if is_classic else "h5netcdf"
    opened = xr.load_dataset(path, engine=engine)
    undecoded = xr.load_dataset(path, engine=engine, mask_and_scale=False)
    # xarray unpacks some types in float32 where netCDF4 uses float64.
    for data, tolerance in ((path, 1e-10), (opened, 1e-4), (undecoded, 1e-10)):
        source = sc.read(data, sample_dims="time")
        assert_describes(sc.scan(source["v"], missing="drop"), expected, tolerance)
        assert_describes(sc.scan(source["c"], missing="drop"), expected[:, :1], tolerance)
    if not is_classic:
        with h5py.File(path) as file:
            assert_describes(sc.scan(file["v"], missing="drop"), expected)


@pytest.mark.parametrize(
    ("dtype", "attributes", "stored"),
    [
        ("f4", {"missing_value": -999.9}, -999.9),
        ("i2", {"missing_value": "-9999"}, -9999),
        ("i1", {"_Unsigned": "true", "missing_value": np.int16(255)}, -1),
    ],
)
def test_scan_masks_missing_value_of_another_type(dtype, attributes, stored, tmp_path):
    """netCDF4 warns about these attributes, and ignores them."""
    values = np.arange(12).reshape(6, 2).astype(dtype) ** 2
    values[0, 0] = stored
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", data=values).attrs.update(attributes)
    assert_describes(sc.scan(tmp_path / "a.h5", missing="drop"), values[1:])


def write_series(path, time_dtype, time_attributes, written_count=10, start=0):
    """Write 12 rows, of which `written_count` have a time and an ID."""
    values = correlated(12, 2)
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", None)
        file.createDimension("cell", 2)
        write_variable(file, "v", ("time", "cell"), values, {})
        times = (start + 20 * np.arange(written_count)).astype(time_dtype)
        write_variable(file, "time", ("time",), times, time_attributes)
        write_variable(file, "issued", ("time",), times, time_attributes)
        write_variable(file, "id", ("time",), 2**60 + np.arange(written_count) % 2, {})
    return values


@pytest.mark.parametrize("name", ["time", "issued"])
@pytest.mark.parametrize("calendar", ["standard", "360_day"])
@pytest.mark.parametrize("time_dtype", ["i4", "f8"])
def test_scan_masks_unwritten_times(time_dtype, calendar, name, tmp_path):
    attributes = {"units": "days since 2000-01-01", "calendar": calendar}
    values = write_series(tmp_path / "a.nc", time_dtype, attributes)
    write_series(tmp_path / "b.nc", time_dtype, attributes, start=400)
    source = sc.read(tmp_path, sample_dims="time")["v"]
    assert sc.scan(source).n_rows == 24
    stats = sc.scan(source, by=f"{name}.year", missing="drop")
    assert stats.groups == [2000, 2001]
    assert_describes(stats.group(2000), values[:10])
    assert sc.PCA(1, missing="drop").fit(source, covariates=name).stats_.n_rows == 20


def test_scan_decodes_times_despite_variable_in_months(tmp_path):
    values = write_series(tmp_path / "a.nc", "f8", {"units": "days since 2000-01-01"}, 12)
    with netCDF4.Dataset(tmp_path / "a.nc", "a") as file:
        file["issued"].units = "months since 1960-01-01"
    stats = sc.scan(sc.read(tmp_path / "a.nc", sample_dims="time")["v"], by="time.month")
    assert_describes(stats.group(1), values[:2])


def test_transform_to_keeps_masked_integers_exact(tmp_path):
    write_series(tmp_path / "a.nc", "f8", {"units": "days since 2000-01-01"})
    source = sc.read(tmp_path / "a.nc", sample_dims="time")
    sc.PCA(1).fit(source["v"]).transform_to(tmp_path / "b.parquet", source, keep=["id", "time"])
    table = pq.read_table(tmp_path / "b.parquet")
    assert table["id"].to_pylist() == [2**60, 2**60 + 1] * 5 + [None] * 2
    times = pd.date_range("2000-01-01", periods=10, freq="20D")
    assert table["time"].to_pylist() == [*times, None, None]


def test_patterns_mask_cell_coordinates(tmp_path):
    write_series(tmp_path / "a.nc", "f8", {"units": "days since 2000-01-01"})
    with netCDF4.Dataset(tmp_path / "a.nc", "a") as file:
        write_variable(file, "cell", ("cell",), np.int16([150]), {"scale_factor": 0.1})
    source = sc.read(tmp_path / "a.nc", sample_dims="time")["v"]
    model = sc.PCA(1).fit(source)
    np.testing.assert_array_equal(model.patterns()["cell"], [15, np.nan])
    assert model.transform(source).shape == (12, 1)


def test_scan_ignores_attributes_of_variable_without_rows(tmp_path):
    values = write_series(tmp_path / "a.nc", "f8", {"units": "days since 2000-01-01"})
    with netCDF4.Dataset(tmp_path / "a.nc", "a") as file:
        write_variable(file, "area", ("cell",), np.ones(2), {"valid_range": "none"})
    assert_describes(sc.scan(sc.read(tmp_path / "a.nc", sample_dims="time")["v"]), values)
