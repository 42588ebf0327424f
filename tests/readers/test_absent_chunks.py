"""Absent chunks are missing if their fill value is masked, and otherwise rejected."""

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from helpers import assert_describes, correlated

import streamcca as sc

VALUES = correlated(40, 4)
REFUSAL = "absent_chunks='fill'"


def write_all_but_corner(array):
    """Leave rows 20 to 29 of the last two columns unwritten."""
    array[:, :2] = VALUES[:, :2]
    array[:20, 2:] = VALUES[:20, 2:]
    array[30:, 2:] = VALUES[30:, 2:]


def write_zarr(directory, fill_value, **options):
    path = directory / "a.zarr"
    options |= {"shape": (40, 4), "chunks": (10, 2), "dtype": "f8", "fill_value": fill_value}
    write_all_but_corner(zarr.create_array(path, **options))
    return path


def write_hdf5(directory, fill_value):
    with h5py.File(directory / "a.h5", "w") as file:
        dataset = file.create_dataset("x", (40, 4), "f8", chunks=(10, 2), fillvalue=fill_value)
        write_all_but_corner(dataset)
    return directory / "a.h5"


def write_virtual(directory, fill_value, fault):
    layout = h5py.VirtualLayout((40, 4), "f8")
    layout[:, :2] = h5py.VirtualSource("whole.h5", "x", (40, 4))[:, :2]
    layout[:20, 2:] = h5py.VirtualSource("whole.h5", "x", (40, 4))[:20, 2:]
    layout[30:, 2:] = h5py.VirtualSource("a.h5", "x", (40, 4))[30:, 2:]
    corners = {"file": ("absent.h5", "x"), "dataset": ("whole.h5", "y"), "chunk": ("a.h5", "x")}
    if fault in corners:
        layout[20:30, 2:] = h5py.VirtualSource(*corners[fault], (40, 4))[20:30, 2:]
    elif fault is None:
        layout[20:30, 2:] = h5py.VirtualSource("whole.h5", "x", (40, 4))[20:30, 2:]
    write_hdf5(directory, fill_value)
    with h5py.File(directory / "whole.h5", "w") as file:
        file["x"] = VALUES
    with h5py.File(directory / "virtual.h5", "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=7 if fault == "chunk" else fill_value)
    return directory / "virtual.h5"


WRITERS = {
    "zarr": write_zarr,
    "zarr 2": lambda *arguments: write_zarr(*arguments, zarr_format=2),
    "shards": lambda *arguments: write_zarr(*arguments, shards=(20, 4)),
    "other codec": lambda *arguments: write_zarr(*arguments, compressors=zarr.codecs.Crc32cCodec()),
    "other codec in shards": lambda *arguments: write_zarr(
        *arguments, shards=(20, 4), compressors=zarr.codecs.Crc32cCodec()
    ),
    "hdf5": write_hdf5,
    "virtual file": lambda *arguments: write_virtual(*arguments, "file"),
    "virtual dataset": lambda *arguments: write_virtual(*arguments, "dataset"),
    "virtual chunk": lambda *arguments: write_virtual(*arguments, "chunk"),
    "virtual unmapped": lambda *arguments: write_virtual(*arguments, "unmapped"),
}
COMPLETE_ROWS = np.delete(VALUES, np.s_[20:30], axis=0)


@pytest.mark.parametrize("writer", WRITERS)
def test_scan_rejects_absent_chunk_unless_filled_or_masked(writer, tmp_path):
    path = WRITERS[writer](tmp_path, -1)
    with pytest.raises(sc.InputError, match=f"all -1.0, .*{REFUSAL}"):
        sc.scan(path, missing="drop")
    filled = VALUES.copy()
    filled[20:30, 2:] = -1
    assert_describes(sc.scan(sc.read(path, absent_chunks="fill")), filled)
    assert_describes(sc.scan(sc.read(path, na_values=[-1]), missing="drop"), COMPLETE_ROWS)


@pytest.mark.parametrize("writer", WRITERS)
def test_scan_treats_absent_chunk_of_nan_as_missing(writer, tmp_path):
    path = WRITERS[writer](tmp_path, np.nan)
    with pytest.raises(sc.InputError, match=r"row 20 .*missing"):
        sc.scan(path)
    assert_describes(sc.scan(path, missing="drop"), COMPLETE_ROWS)


@pytest.mark.parametrize("format", ["zarr", "hdf5"])
@pytest.mark.parametrize("fill_value", [0, -9999])
def test_scan_compares_fill_value_with_cf_attribute(format, fill_value, tmp_path):
    if format == "zarr":
        attributes = {"missing_value": -9999}
        write_zarr(tmp_path, fill_value, attributes=attributes, dimension_names=["time", "cell"])
        zarr.create_group(tmp_path)
        source = sc.read(zarr.open_group(tmp_path), sample_dims="time")
    else:
        source = write_hdf5(tmp_path, fill_value)
        with h5py.File(source, "a") as file:
            file["x"].attrs["_FillValue"] = -9999.0
    if fill_value:
        assert_describes(sc.scan(source, missing="drop"), COMPLETE_ROWS)
    else:
        with pytest.raises(sc.InputError, match=REFUSAL):
            sc.scan(source, missing="drop")


def test_scan_reads_complete_virtual_dataset(tmp_path):
    """One source has an absent chunk outside its mapping."""
    path = write_virtual(tmp_path, 0, None)
    assert_describes(sc.scan(path), VALUES)
    with h5py.File(path) as file:
        assert_describes(sc.scan(file["x"]), VALUES)


@pytest.mark.parametrize("dtype", ["f8", [("a", "f8"), ("b", "f8")]])
def test_scan_rejects_unallocated_hdf5_dataset(dtype, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file, pytest.raises(sc.InputError, match=REFUSAL):
        sc.scan(file.create_dataset("x", (40,), dtype))


@pytest.mark.parametrize(("dtype", "fill_value"), [("i1", None), ("f8", False)])
@pytest.mark.parametrize("time_size", [40, None])
def test_scan_rejects_unwritten_netcdf_values_without_mask(dtype, fill_value, time_size, tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", time_size)
        file.createVariable("time", "f8", "time")[:40] = np.arange(40)
        options = {"fill_value": fill_value, "chunksizes": [10]}
        file.createVariable("v", dtype, "time", **options)[:30] = np.arange(30)
    with pytest.raises(sc.InputError, match=rf"a\.nc v: .*{REFUSAL}"):
        sc.scan(sc.read(tmp_path / "a.nc", sample_dims="time"), missing="drop")


def test_fit_rejects_absent_chunk_in_later_panel(tmp_path, monkeypatch):
    for name, value in {
        "MAX_AUTO_COVARIANCE_COLUMNS": 10,
        "PANEL_VALUES": 0,
        "MIN_PANEL_COLUMNS": 25,
    }.items():
        monkeypatch.setattr(f"streamcca.config.{name}", value)
    array = zarr.create_array(tmp_path / "a.zarr", shape=(12, 100), chunks=(12, 25), dtype="f8")
    array[:, :75] = correlated(12, 75)
    with pytest.raises(sc.InputError, match=rf"\(0, 3\).*{REFUSAL}"):
        sc.PCA(2).fit(tmp_path / "a.zarr")


def test_scan_rejects_absent_chunk_of_text(tmp_path):
    group = zarr.create_group(tmp_path / "a.zarr")
    group.create_array("x", data=VALUES)
    group.create_array("site", shape=(40,), chunks=(10,), dtype=str)[:30] = ["A", "B"] * 15
    with pytest.raises(sc.InputError, match=f"site, rows 30 to 39.*{REFUSAL}"):
        sc.scan(tmp_path / "a.zarr", by="site")


@pytest.mark.parametrize("name", ["time", "cell"])
def test_scan_rejects_absent_chunk_of_coordinate(name, tmp_path):
    coordinates = {"time": pd.date_range("2000-01-01", periods=40), "cell": np.arange(4)}
    cube = xr.Dataset({"v": (("time", "cell"), VALUES)}, coordinates)
    path = tmp_path / "a.zarr"
    cube.to_zarr(path, encoding={name: {"chunks": (1,)}}, consolidated=False)
    source = sc.read(path, sample_dims="time")
    assert not (path / name / "c/0").exists()  # it holds only the fill value, 0
    assert_describes(sc.scan(source, by="time.month").group(2), VALUES[31:])
    (path / name / "c/2").unlink()
    with pytest.raises(sc.InputError, match=f"{name}, rows .*{REFUSAL}"):
        sc.scan(source, by="time.month")
