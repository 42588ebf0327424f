"""Units, time origins and calendars must agree between files, and with an earlier fit."""

import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from helpers import assert_close, assert_describes, correlated, residuals

import streamcca as sc

VALUES = correlated(40, 3)
DAYS = {"units": "days since 2000-01-01"}


def build_cube(index, units=None, time_attributes=DAYS, first_time=None):
    times = np.arange(20) + (20 * index if first_time is None else first_time)
    attributes = {"units": units} if units else {}
    variable = ("time", "cell"), VALUES[20 * index : 20 * index + 20], attributes
    return xr.Dataset({"v": variable}, {"time": ("time", times, time_attributes)})


def write_netcdf(directory, index, *arguments, **options):
    directory.mkdir(exist_ok=True)
    build_cube(index, *arguments, **options).to_netcdf(directory / f"{index}.nc", engine="scipy")
    return sc.read(directory / f"{index}.nc", sample_dims="time")["v"]


def write_hdf5(directory, index, units):
    directory.mkdir(exist_ok=True)
    with h5py.File(directory / f"{index}.h5", "w") as file:
        file["v"] = build_cube(index)["v"].values
        file["v"].attrs["units"] = np.bytes_(units)
    return sc.read(directory / f"{index}.h5")["v"]


def write_zarr(directory, index, units):
    group = zarr.create_group(directory / f"{index}.zarr")
    group.create_array("v", data=build_cube(index)["v"].values, attributes={"units": units})
    return sc.read(directory / f"{index}.zarr")["v"]


def read_all(directory, write=write_netcdf):
    if write is write_netcdf:
        return sc.read(directory, sample_dims="time")["v"]
    return sc.read(sorted(directory.iterdir()))["v"]


@pytest.mark.parametrize("write", [write_netcdf, write_hdf5, write_zarr])
def test_scan_and_update_reject_other_units(write, tmp_path):
    directory = tmp_path / "data"
    sc.update(tmp_path / "stats", write(directory, 0, "K"))
    later = write(directory, 1, "degC")
    with pytest.raises(sc.InputError, match=r"units='degC' in .*1\.\w+.*units='K' in .*0\.\w+"):
        sc.scan(read_all(directory, write))
    for source in (later, read_all(directory, write)):
        with pytest.raises(sc.InputError, match="units='degC'.*units='K'"):
            sc.update(tmp_path / "stats", source)
    assert_describes(sc.load(tmp_path / "stats"), VALUES[:20])


@pytest.mark.parametrize("name", ["v", None])
def test_saved_model_rejects_other_units(name, tmp_path):
    earlier = write_netcdf(tmp_path, 0, "K")
    later = build_cube(1, "degC")["v"].rename(name)
    sc.PCA(1).fit(earlier).save(tmp_path / "model")
    model = sc.load(tmp_path / "model")
    with_steps = sc.PCA(1).fit(earlier.clip(-99, 99))
    for method in (model.transform, model.partial_fit, with_steps.transform):
        with pytest.raises(sc.InputError, match="units='degC'.*units='K'"):
            method(later)
    assert_close(model.transform(later.values), (VALUES[20:] - model.mean_) @ model.components_.T)


def test_add_and_drift_reject_other_units():
    earlier, later = sc.scan(build_cube(0, "K")["v"]), sc.scan(build_cube(1, "degC")["v"])
    with pytest.raises(sc.InputError, match="units='degC'.*units='K'"):
        earlier + later
    with pytest.raises(sc.InputError, match="units='degC'.*units='K'"):
        sc.drift(earlier, later)


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("K", "Kelvin", True),
        ("m/s", "m s**-1", True),
        ("kg m-2 s-1", "kg/m^2/s", True),
        ("K", None, True),
        ("months since 1960-01-01", "months since 1960-1-1 00:00:00", True),
        ("m s-1", "ms-1", False),
        ("mm", "Mm", False),
        ("g/kg", "kg/kg", False),
        ("1", "1e-3", False),
        ("months since 1960-01-01", "months since 1960-01-10", False),
    ],
)
def test_partial_fit_compares_units_not_spellings(first, second, is_same):
    model = sc.PCA(1).fit(sc.read(build_cube(0, first)["v"])["v"])
    later = sc.read(build_cube(1, second)["v"])["v"]
    if is_same:
        assert_describes(model.partial_fit(later).stats_, VALUES)
    else:
        with pytest.raises(sc.InputError, match="units="):
            model.partial_fit(later)


@pytest.mark.parametrize("calendars", [("standard", "gregorian"), ("noleap", "365_day")])
def test_fit_converts_time_origins(calendars, tmp_path):
    write_netcdf(tmp_path, 0, time_attributes=DAYS | {"calendar": calendars[0]})
    attributes = {"units": "days since 2000-01-21", "calendar": calendars[1]}
    write_netcdf(tmp_path, 1, time_attributes=attributes, first_time=0)
    variances = np.linalg.svd(residuals(VALUES, np.arange(40)), compute_uv=False) ** 2
    model = sc.PCA(3).fit(read_all(tmp_path), covariates="time")
    assert_close(model.explained_variance_ratio_, variances / variances.sum())


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (DAYS, DAYS | {"calendar": "noleap"}, "noleap.*standard"),
        (DAYS | {"calendar": "noleap"}, DAYS | {"calendar": "360_day"}, "360_day.*noleap"),
        ({"units": "months since 1960-01-01"}, {"units": "months since 1970-01-01"}, "1970.*1960"),
    ],
)
def test_scan_and_update_reject_other_time_axis(first, second, message, tmp_path):
    directory = tmp_path / "data"
    earlier = write_netcdf(directory, 0, time_attributes=first)
    sc.update(tmp_path / "stats", earlier)
    later = write_netcdf(directory, 1, time_attributes=second)
    with pytest.raises(sc.InputError, match=message):
        sc.scan(read_all(directory))
    with pytest.raises(sc.InputError, match=message):
        sc.update(tmp_path / "stats", read_all(directory))
    with pytest.raises(sc.InputError, match=message):
        sc.PCA(1).fit(earlier, covariates="time").transform(later)
    assert sc.PCA(1).fit(earlier).transform(later).shape == (20, 1)


def test_scan_rejects_paired_cubes_with_other_time_origin(tmp_path):
    x = write_netcdf(tmp_path, 0, time_attributes={"units": "months since 1960-01-01"})
    y = build_cube(1, time_attributes={"units": "months since 1970-01-01"}, first_time=0)["v"]
    with pytest.raises(sc.InputError, match="1970.*1960"):
        sc.scan(x, y)


def test_scan_accepts_file_without_times(tmp_path):
    attributes = DAYS | {"calendar": "noleap"}
    write_netcdf(tmp_path, 0, time_attributes=attributes)
    build_cube(1, time_attributes=attributes).isel(time=[]).to_netcdf(tmp_path / "1.nc")
    assert_describes(sc.scan(read_all(tmp_path), by="time.year").group(2000), VALUES[:20])
