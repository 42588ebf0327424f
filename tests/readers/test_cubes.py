"""Labelled cubes."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import (
    assert_close,
    assert_close_up_to_sign,
    assert_describes,
    centred,
    correlated,
)

import streamcca as sc

PACKED = {"dtype": "int16", "scale_factor": 0.002, "add_offset": 10.0, "_FillValue": -32768}


@pytest.fixture
def cubes():
    values = correlated(40, 2 * 8 * 12).reshape(40, 2, 8, 12)
    values[:, 0, :3, 5:] = np.nan
    coords = {
        "time": pd.date_range("2000-01-01", periods=40),
        "lat": np.linspace(-90, 80, 8),
        "lon": np.arange(12) * 30.0,
    }
    return xr.Dataset(
        {"sst": (list(coords), values[:, 0]), "slp": (list(coords), values[:, 1])}, coords
    )


@pytest.fixture
def force_wide_solver(monkeypatch):
    """Call it to make small data use a wide solver, in several panels."""

    def switch_on():
        for name, value in {
            "MAX_AUTO_COVARIANCE_COLUMNS": 10,
            "PANEL_VALUES": 0,
            "MIN_PANEL_COLUMNS": 25,
        }.items():
            monkeypatch.setattr(f"streamcca.config.{name}", value)

    return switch_on


def flatten_cube(cube, weights=1.0):
    values = (cube * weights).transpose("time", "lat", "lon").values.reshape(cube.sizes["time"], -1)
    return centred(values[:, ~np.isnan(values[0])])


def select_valid_cells(maps):
    values = maps.values.reshape(len(maps), -1)
    return values[:, ~np.isnan(values[0])].T


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("chunks", [(1, 8, 12), (40, 3, 5)])
@pytest.mark.parametrize("form", ["zarr 2", "zarr 3", "dask", "lazy", "undecoded", "transposed"])
def test_fit_decodes_packed_masked_cube(is_wide, chunks, form, cubes, force_wide_solver, tmp_path):
    encoding = dict.fromkeys(cubes, PACKED | {"chunks": chunks})
    cubes.to_zarr(
        path := tmp_path / "c.zarr",
        encoding=encoding,
        zarr_format=2 if form == "zarr 2" else 3,
        consolidated=False,
    )
    decoded = xr.open_zarr(path, consolidated=False).load()
    opened = {
        "dask": lambda: xr.open_zarr(path, consolidated=False),
        "lazy": lambda: xr.open_zarr(path, consolidated=False, chunks=None),
        "undecoded": lambda: xr.open_zarr(path, consolidated=False, mask_and_scale=False).load(),
        "transposed": lambda: decoded.transpose("lat", "time", "lon"),
    }.get(form, lambda: path)()
    if is_wide:
        force_wide_solver()
    data, roots = (
        sc.read(opened, sample_dims="time", feature_weights="coslat"),
        np.sqrt(np.cos(np.deg2rad(decoded.lat))),
    )
    X, Y = flatten_cube(decoded.sst, roots), flatten_cube(decoded.slp, roots)

    pca = sc.PCA(3).fit(data["sst"]) if not is_wide else sc.PCA(3).fit(data)
    A = X
    if is_wide:
        A = np.hstack([Y, X] if next(iter(pca.patterns())) == "slp" else [X, Y])
    _, values, axes = np.linalg.svd(A, full_matrices=False)
    assert hasattr(pca, "stats_") != is_wide
    assert_close(pca.explained_variance_, values[:3] ** 2 / 39)
    assert_close_up_to_sign(pca.components_.T, axes[:3].T)

    svd = sc.PLSSVD(2, scale=False).fit(data["sst"], data["slp"])
    left, values, right = np.linalg.svd(X.T @ Y / 39)
    maps, scores = svd.patterns(), svd.transform(data)
    assert_close(svd.covariances_, values[:2])
    assert_close_up_to_sign(select_valid_cells(maps), left[:, :2])
    assert_close_up_to_sign(select_valid_cells(svd.patterns("y")), right[:2].T)
    assert maps.dims == ("component", "lat", "lon") and maps.lat.equals(decoded.lat)
    assert (maps[0].isnull() == decoded.sst[0].isnull()).all()
    assert scores.dims == ("time", "component") and (scores.time == decoded.time).all()
    assert_close_up_to_sign(scores.values, X @ left[:, :2])


def test_scan_groups_by_coordinate_of_several_sample_dims(cubes):
    members = xr.concat([cubes.slp, cubes.slp**2], "member").assign_coords(
        month=cubes.time.dt.month
    )
    data = sc.read(members, sample_dims=["time", "member"])
    stats = sc.scan(data, by="month")
    assert_describes(stats.group(2), members.transpose("time", ...).values[31:].reshape(18, -1))
    assert sc.PCA(2).fit_stats(stats).transform(data).shape == (40, 2, 2)


def test_fit_handles_intermittently_missing_cells(cubes):
    cube = cubes.sst.copy()
    cube[:2, 7, 0] = np.nan
    with pytest.raises(sc.InputError, match=r"'sst\.84', row 0"):
        sc.scan(sc.read(cube, sample_dims="time"))
    assert_close(
        sc.scan(sc.read(cube, sample_dims="time"), missing="drop").cov(),
        np.cov(flatten_cube(cube[2:]).T),
    )


def test_fit_rejects_misaligned_cubes(cubes):
    with pytest.raises(sc.InputError, match=r"different time coordinates: 2000-01-01.*2000-01-02"):
        sc.scan(read(cubes.sst[:-1]), read(cubes.slp[1:]))
    with pytest.raises(sc.InputError, match="other coordinates"):
        sc.PCA(1).fit(read(cubes.slp)).transform(read(cubes.slp.assign_coords(lat=cubes.lat + 1)))
    with pytest.raises(sc.InputError, match="sample_dims='time'"):
        sc.scan(cubes)


def read(cube, **options):
    return sc.read(cube, sample_dims="time", **options)


def build_curvilinear_cube(cube, offset=0):
    lat = (cube.lat + cube.lon / 100 + offset).clip(max=90)
    return (
        cube.drop_vars(["lat", "lon"])
        .rename(lat="j", lon="i")
        .assign_coords(lat=(("j", "i"), lat.values))
    )


def test_transform_compares_curvilinear_coordinates(cubes, tmp_path):
    cube = build_curvilinear_cube(cubes.sst)
    sc.PCA(2).fit(read(cube, feature_weights="coslat")).save(tmp_path / "m")
    model = sc.load(tmp_path / "m")
    assert_close(model.transform(read(cube.T)), model.transform(read(cube)))
    for other in (build_curvilinear_cube(cubes.sst, 1), cube[:, ::-1], cube.drop_vars("lat")):
        with pytest.raises(sc.InputError, match="other coordinates.* lat"):
            model.transform(read(other))
    with pytest.raises(sc.InputError, match="other coordinates"):
        sc.scan(read(cube)) + sc.scan(read(build_curvilinear_cube(cubes.sst, 1)))


TURNS = {
    "transposed": lambda cube: cube.transpose("lon", "time", "lat"),
    "reversed": lambda cube: cube.sortby("lat", ascending=False),
    "rolled": lambda cube: cube.roll(lon=5, roll_coords=True).T.chunk(time=7),
    "float32": lambda cube: cube.assign_coords(lat=cube.lat.astype("f4"))[:, ::-1],
    "nameless": lambda cube: cube.rename(None)[:, ::-1],
}


@pytest.mark.parametrize("turn", TURNS)
def test_transform_matches_cells_by_label(turn, cubes):
    model, turned = sc.PCA(2).fit(read(cubes.sst[:25])), TURNS[turn](cubes.sst[25:])
    xr.testing.assert_allclose(
        model.transform(read(turned)).compute(), model.transform(read(cubes.sst[25:])).compute()
    )
    assert_close(model.partial_fit(read(turned)).stats_.cov(), np.cov(flatten_cube(cubes.sst).T))


def test_fit_accepts_stacked_dimensions(cubes, tmp_path):
    cube = xr.concat([cubes.sst, cubes.sst**2], pd.Index(["a", "b"], name="member"))
    stacked = cube.stack(sample=["time", "member"], cell=["lat", "lon"])
    plain = sc.read(cube, sample_dims=["time", "member"], feature_weights="coslat")
    expected, data = sc.PCA(2).fit(plain), sc.read(stacked, feature_weights="coslat")
    sc.PCA(2).fit(data).save(tmp_path / "m")
    model, scores = sc.load(tmp_path / "m"), expected.transform(plain).compute()
    for each in (stacked, stacked[:, ::-1]):
        found = model.transform(sc.read(each)).compute().unstack("sample")
        xr.testing.assert_allclose(found.transpose(*scores.dims), scores)
    xr.testing.assert_allclose(model.patterns().unstack("cell"), expected.patterns())
    assert_close(sc.scan(data, by="member").group("a").cov(), np.cov(flatten_cube(cubes.sst).T))


def test_patterns_keep_exactly_the_input_coordinates(cubes):
    cube = build_curvilinear_cube(cubes.sst).drop_vars("time")
    model = sc.PCA(2).fit(read(cube))
    assert list(model.transform(read(cube)).coords) == ["component"]
    assert set(model.patterns().coords) == {"component", "lat"}
    assert model.patterns().lat.equals(cube.lat)


def test_predict_and_inverse_transform_return_gridded_values(cubes):
    data = read(cubes)
    pca = sc.PCA(39).fit(data["sst"])
    xr.testing.assert_allclose(pca.inverse_transform(pca.transform(data)).compute(), cubes.sst)
    pls = sc.PLSRegression(2).fit(data["slp"], data["sst"])
    predicted = pls.predict(data).compute()
    xr.testing.assert_equal(predicted.isnull(), cubes.sst.isnull())
    assert_close(select_valid_cells(predicted).T, pls.predict(cubes.slp.values.reshape(40, -1)))


def test_coslat_accepts_latitudes_in_radians(cubes):
    def variances(latitudes, **attrs):
        cube = cubes.sst.assign_coords(lat=("lat", latitudes, attrs))
        return sc.PCA(2).fit(read(cube, feature_weights="coslat")).explained_variance_

    radians = np.deg2rad(cubes.lat.values)
    assert_close(variances(radians, units="radian"), variances(cubes.lat.values))
    values = flatten_cube(cubes.sst, np.sqrt(np.cos(np.deg2rad(np.deg2rad(cubes.lat)))))
    expected = np.linalg.svd(values, compute_uv=False)[:2] ** 2 / 39
    assert_close(variances(radians, units="degrees_north"), expected)
    with pytest.raises(sc.InputError, match="may be in radians.*units"):
        variances(radians)
    with pytest.raises(sc.InputError, match="170, which is no latitude"):
        variances(cubes.lat.values + 90)


def test_update_groups_cube_by_coordinate(cubes, tmp_path):
    cubes, path = cubes.assign_coords(month=cubes.time.dt.month), tmp_path / "c.zarr"
    cubes.isel(time=slice(35)).to_zarr(path, consolidated=False)
    sc.update(tmp_path / "s", read(path)["sst"], by="month")
    cubes.isel(time=slice(35, None)).to_zarr(path, append_dim="time", consolidated=False)
    assert_close(
        sc.update(tmp_path / "s", path).group(2).cov(), np.cov(flatten_cube(cubes.sst[31:]).T)
    )


def test_update_ingests_appended_time_steps(cubes, tmp_path):
    cubes.isel(time=slice(25)).to_zarr(path := tmp_path / "c.zarr", consolidated=False)
    sc.PCA(2).fit(sc.read(path, sample_dims="time", feature_weights="coslat")["sst"]).save(
        tmp_path / "m"
    )
    cubes.isel(time=slice(25, None)).to_zarr(path, append_dim="time", consolidated=False)
    expected = sc.PCA(2).fit(sc.read(cubes.sst, sample_dims="time", feature_weights="coslat"))
    xr.testing.assert_allclose(sc.update(tmp_path / "m", path).patterns(), expected.patterns())
