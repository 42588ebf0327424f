"""NetCDF and HDF5 files, and the CF conventions in any format, against xarray and netCDF4."""

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import assert_close, assert_describes, correlated, residuals

import streamcca as sc

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
PACKED = {"dtype": "int16", "scale_factor": 0.002, "add_offset": 10.0, "_FillValue": -32768}


@pytest.fixture
def ocean():
    values = correlated(36, 24).reshape(36, 2, 3, 4)
    values[:, 0, 0, :2] = np.nan
    times = pd.date_range("2000-01-01", periods=36, freq="MS")
    coords = {"time": times, "lat": [-30.0, 0.1, 45], "lon": np.arange(4) * 90.0}
    cubes = {name: (list(coords), values[:, at]) for at, name in enumerate(["sst", "slp"])}
    return xr.Dataset(
        cubes | {"issued": ("time", times)}, coords | {"month": ("time", times.month)}
    )


def to_rows(*cubes):
    values = np.hstack([cube.values.reshape(len(cube), -1) for cube in cubes])
    return values[:, ~np.isnan(values).all(axis=0)]


def read(data, **options):
    return sc.read(data, sample_dims="time", **options)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize("encoding", [{}, PACKED], ids=["plain", "packed"])
def test_fit_reads_single_file(format, encoding, ocean, tmp_path):
    path = tmp_path / "a.nc"
    ocean.to_netcdf(path, format=format, engine="netcdf4", encoding={"sst": encoding})
    expected, data = xr.load_dataset(path), read(path)
    stats = sc.scan(data["sst"], data["slp"], by="month")
    assert_describes(stats, to_rows(expected.sst, expected.slp))
    assert_describes(stats.group(3), to_rows(expected.sst, expected.slp)[2::12])
    assert sc.scan(data).columns == stats.columns
    with pytest.raises(sc.InputError, match="sample_dims='time'"):
        sc.scan(path)


def write_years(directory, ocean):
    """Names that are out of order, and grids that are turned about."""
    directory.mkdir()
    ocean.isel(time=slice(12)).to_netcdf(directory / "c.nc")
    turned = ocean.isel(time=slice(12, 35), lat=slice(None, None, -1)).transpose("lon", ...)
    turned.to_netcdf(directory / "a.nc", encoding={"lat": {"dtype": "f4"}})
    ocean.isel(time=35).to_netcdf(directory / "b.nc")
    return directory


@pytest.mark.parametrize("where", ["directory", "glob", "s3"])
def test_scan_concatenates_files_by_date(where, ocean, tmp_path, request):
    path, options = write_years(tmp_path / "d", ocean), {"feature_weights": "coslat"}
    expected = sc.PCA(2).fit(read(ocean.sst, **options))
    if where == "s3":
        s3 = request.getfixturevalue("s3")
        path, options["storage_options"] = s3.put(path, "d"), s3.options
    data = read(f"{path}/*.nc" if where == "glob" else path, **options)
    model = sc.PCA(2).fit(data["sst"])
    assert_describes(model.stats_, to_rows(ocean.sst))
    xr.testing.assert_allclose(model.patterns(), expected.patterns())
    xr.testing.assert_allclose(model.transform(data).compute(), expected.transform(read(ocean)))


def test_update_ingests_new_files(ocean, tmp_path):
    (directory := tmp_path / "d").mkdir()
    ocean.isel(time=slice(12)).to_netcdf(directory / "1.nc")
    sc.update(tmp_path / "s", read(directory)["sst"], by="month")
    ocean.isel(time=slice(12, None)).to_netcdf(directory / "2.nc")
    content = (directory / "2.nc").read_bytes()
    (directory / "3.nc").write_bytes(content[:2000])
    with pytest.warns(sc.DataWarning, match="half-written"):
        stats = sc.update(tmp_path / "s", directory)
    assert_describes(stats.group(2), to_rows(ocean.sst)[1::12])


@pytest.mark.parametrize("first", [sc.update, lambda path, data: sc.scan(data).save(path)])
def test_update_rejects_ingested_dates(first, ocean, tmp_path):
    (directory := tmp_path / "d").mkdir()
    ocean.isel(time=slice(0, 12, 2)).to_netcdf(directory / "1.nc")
    first(tmp_path / "s", read(directory)["sst"])
    ocean.isel(time=slice(10, None)).to_netcdf(directory / "2.nc")
    with pytest.raises(sc.InputError, match=r"1\.nc and .*2\.nc both hold 2000-11-01"):
        sc.update(tmp_path / "s", directory)
    ocean.isel(time=slice(1, 12, 2)).to_netcdf(directory / "2.nc")
    assert_describes(sc.update(tmp_path / "s", directory), to_rows(ocean.sst)[:12])


def test_update_lags_files_in_date_order(ocean, tmp_path):
    (directory := tmp_path / "d").mkdir()
    ocean.isel(time=slice(6, 12)).to_netcdf(directory / "jul.nc")
    sc.update(tmp_path / "s", read(directory)["slp"].lag(1))
    ocean.isel(time=slice(12, None)).to_netcdf(directory / "jan.nc")
    assert_describes(sc.update(tmp_path / "s", directory), to_rows(ocean.slp)[6:-1])
    ocean.isel(time=slice(6)).to_netcdf(directory / "start.nc")
    with pytest.raises(sc.InputError, match="sorts before files already counted"):
        sc.update(tmp_path / "s", directory)


def test_scan_rejects_incompatible_files(ocean, tmp_path):
    early, late = ocean.isel(time=slice(12)), ocean.isel(time=slice(12, None))
    early.to_netcdf(tmp_path / "a.nc")
    for other, message in (
        (ocean.isel(time=slice(11, None)), r"a\.nc and .*b\.nc both hold 2000-12-01"),
        (late.assign_coords(lon=late.lon + 1), r"b\.nc sst lies on other coordinates"),
        (late.drop_vars("sst"), r"b\.nc has no column 'sst'"),
    ):
        other.to_netcdf(tmp_path / "b.nc")
        with pytest.raises(sc.InputError, match=message):
            sc.scan(read(tmp_path)["sst"])


def test_scan_accepts_shared_dates_of_ensemble_members(ocean, tmp_path):
    for member in (1, 2):
        (ocean.slp * member).assign_coords(member=member).to_netcdf(tmp_path / f"{member}.nc")
    assert_describes(
        sc.scan(read(tmp_path)), np.vstack([to_rows(ocean.slp), 2 * to_rows(ocean.slp)])
    )


def write_variable(cubes, form, directory, **options):
    if form == "object":
        return cubes
    if form == "zarr":
        cubes.to_zarr(directory / "c.zarr", **options)
        return directory / "c.zarr"
    cubes.to_netcdf(directory / "c.nc", **options)
    return directory / "c.nc"


@pytest.mark.parametrize("form", ["object", "zarr", "netcdf"])
@pytest.mark.parametrize("calendar", ["360_day", "noleap"])
def test_scan_supports_cftime_calendars(form, calendar, ocean, tmp_path):
    times = xr.date_range("2000-01-30", periods=36, freq="10D", calendar=calendar)
    ocean = ocean.drop_vars("month").assign_coords(time=times).assign(issued=("time", times.values))
    data, values = read(write_variable(ocean, form, tmp_path)), to_rows(ocean.sst, ocean.slp)
    assert len(sc.scan(data).columns) == values.shape[1]
    stats = sc.scan(data[["sst", "slp"]], by="time.month")
    assert_describes(stats.group(2), values[times.month == 2])
    model = sc.PCA(2).fit(data["sst"], covariates=["time.month", "time"])
    design = pd.get_dummies(times.month).assign(trend=np.arange(36))
    singular = np.linalg.svd(residuals(to_rows(ocean.sst), design), compute_uv=False)
    assert_close(model.explained_variance_ratio_, singular[:2] ** 2 / (singular**2).sum())
    assert model.transform(data).indexes["time"].equals(times)
    model.transform_to(tmp_path / "out", data, keep="time")
    assert pd.read_parquet(tmp_path / "out").time[3] == times[3].isoformat()
    later = read(ocean.slp.assign_coords(time=pd.date_range("2000-01-30", periods=36)))
    with pytest.raises(sc.InputError, match="different time coordinates.*position 1"):
        sc.scan(data["sst"], later)


@pytest.mark.parametrize("form", ["object", "zarr", "netcdf"])
def test_scan_excludes_dates_from_features(form, ocean, tmp_path):
    ocean["start"] = ("time", np.arange(36.0), {"units": "months since 1960-01-01"})
    for cubes, name in ((ocean, "a"), (ocean.drop_vars("start"), "b")):
        (tmp_path / name).mkdir()
        data = write_variable(cubes, form, tmp_path / name)
        assert len(sc.scan(read(data)).columns) == 22
    assert sc.scan(read(data), by="issued").groups == list(ocean.indexes["time"])
    if form == "zarr":
        assert len(sc.read(data).columns) == 24


@pytest.mark.parametrize(
    ("dtype", "attrs"),
    [
        ("i2", {"scale_factor": 0.01, "add_offset": 280.0, "missing_value": np.int16(120)}),
        ("i2", {"scale_factor": -0.01, "valid_range": np.int16([-100, 100])}),
        ("i2", {"valid_min": np.int16(-100), "valid_max": np.int16(100)}),
        ("f4", {"valid_range": np.float32([-100, 100])}),
        ("i1", {"_Unsigned": "true", "scale_factor": 0.5, "valid_range": np.int8([0, -100])}),
    ],
)
@pytest.mark.parametrize("form", ["netcdf", "opened", "dask", "undecoded", "zarr", "h5py", "hdf5"])
def test_scan_unpacks_and_applies_valid_range(dtype, attrs, form, rng, tmp_path):
    values = rng.integers(-100, 101, (40, 3)).astype(dtype)
    values[:3, 0], values[3] = [-100, 100, 120], 5
    values[4:] = abs(values[4:]) if "_Unsigned" in attrs else values[4:]
    values[2, 0] = -3 if "_Unsigned" in attrs else 120
    values[:3, 1:] = 7
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("time", 40), file.createDimension("cell", 3)
        file.createVariable("t", dtype, ("time", "cell"))[:] = values
        file["t"].setncatts(attrs)
        expected = np.ma.compress_rows(file["t"][:])
    assert len(expected) == 39
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("t", data=values).attrs.update(attrs)
    raw = xr.load_dataset(path, decode_cf=False)
    data = {
        "netcdf": lambda: read(path),
        "opened": lambda: read(xr.load_dataset(path)),
        "dask": lambda: read(xr.load_dataset(path).chunk(time=9)),
        "undecoded": lambda: read(raw),
        "zarr": lambda: read(write_variable(raw.drop_encoding(), "zarr", tmp_path)),
        "h5py": lambda: h5py.File(tmp_path / "a.h5")["t"],
        "hdf5": lambda: tmp_path / "a.h5",
    }[form]()
    assert_describes(sc.scan(data, missing="drop"), expected, 1e-6)


def test_scan_applies_valid_range_in_unpacked_units(ocean, tmp_path):
    ocean.slp.attrs["valid_range"] = np.float32([-20, 40])
    ocean.slp[4, 0, 0] = 55
    path = write_variable(ocean[["slp"]], "netcdf", tmp_path, encoding={"slp": PACKED})
    expected = np.delete(to_rows(xr.load_dataset(path).slp), 4, axis=0)
    assert_describes(sc.scan(read(path), missing="drop"), expected)


def test_scan_handles_inherited_valid_range(ocean):
    cube = ocean.slp.assign_attrs(valid_range=[150, 400])
    assert_describes(sc.scan(read(cube)), to_rows(cube))
    cube = (cube + 270).assign_attrs(valid_range=[150, 400])
    cube[3, 1, 1] = -999
    with pytest.raises(sc.InputError, match="-999.*outside its valid_range.*where"):
        sc.scan(read(cube))


def test_scan_masks_unwritten_values(frame, tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", 620), file.createDimension("cell", 7)
        file.createVariable("t", "f8", ("time", "cell"))[:600] = frame.to_numpy()
    with pytest.raises(sc.InputError, match="row 600 .*missing"):
        sc.scan(read(tmp_path / "a.nc"))
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("t", (700, 7), float, chunks=(100, 7))[:600] = frame.to_numpy()
    with pytest.raises(sc.InputError, match="6 of the 7 chunks.*absent_chunks='fill'"):
        sc.scan(path)
    assert sc.scan(sc.read(path, absent_chunks="fill")).n_rows == 700


@pytest.mark.usefixtures("small_tasks")
def test_scan_reads_plain_hdf5_files(frame, tmp_path):
    for index, part in enumerate(np.split(frame.to_numpy(), 2)):
        with h5py.File(tmp_path / f"{index}.h5", "w") as file:
            file.create_dataset("run/spectra", data=part[:, :6], chunks=(70, 4), compression="gzip")
            file["fat"], file["nm"], file["site"] = part[:, 6], np.arange(6), ["A", "B"] * 150
    data = sc.read(tmp_path)
    stats = sc.scan(data["run/spectra"], data["fat"], by="site")
    assert_describes(stats.group("B"), frame[1::2])
    assert sorted(sc.scan(data).left_out) == ["nm", "site"]
    with pytest.raises(sc.InputError, match="'nm' .* has 6 rows"):
        sc.scan(data["nm"])
