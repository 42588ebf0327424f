"""Pairing and lags are checked against the rows' labels, in whatever form those are stored."""

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from helpers import assert_close, assert_describes, write_parquet, write_parts

import streamcca as sc

DAYS = pd.date_range("2020-01-01", periods=41, name="date")
SAMPLES = pd.Index([f"S{number:02}" for number in range(41)], name="sample")


def write_csv(frame, path, **options):
    frame.to_csv(path.with_suffix(".csv"), **options)
    return path.with_suffix(".csv")


def write_indexed_parquet(frame, path):
    frame.to_parquet(path)
    return path


def build_cube(frame):
    return xr.DataArray(frame.to_numpy(), {"time": frame.index.to_numpy()}, ["time", "cell"])


def write_netcdf(frame, path):
    build_cube(frame).to_dataset(name="v").to_netcdf(path.with_suffix(".nc"), engine="scipy")
    return sc.read(path.with_suffix(".nc"), sample_dims="time")


# Each stores the index of a frame in another way.
FORMS = {
    "pandas": lambda frame, path: frame,
    "column": lambda frame, path: frame.reset_index(),
    "parquet index": write_indexed_parquet,
    "parquet column": lambda frame, path: write_parquet(path, frame.reset_index()),
    "csv column": write_csv,
    "csv row names": lambda frame, path: write_csv(frame, path, index_label=""),
    "dask": lambda frame, path: dd.from_pandas(frame, 2, sort=False),
    "stream": lambda frame, path: iter([frame.iloc[:25], frame.iloc[25:]]),
    "xarray": lambda frame, path: build_cube(frame),
    "netcdf": write_netcdf,
}
FORM_PAIRS = [("pandas", form) for form in FORMS] + [
    ("parquet column", "parquet column"),
    ("parquet column", "csv column"),
    ("csv row names", "csv row names"),
    ("csv row names", "parquet index"),
    ("xarray", "csv column"),
    ("netcdf", "parquet column"),
    ("stream", "stream"),
]


@pytest.fixture
def views(rng):
    values = rng.normal(size=(41, 3))
    return pd.DataFrame(values[:, :2], DAYS, ["a", "b"]), pd.DataFrame(values[:, 2], DAYS, ["c"])


def drop_row(frame, position):
    return frame.iloc[np.arange(len(frame)) != position]


@pytest.mark.parametrize(("x_form", "y_form"), FORM_PAIRS)
def test_scan_checks_dates_in_any_form(x_form, y_form, views, tmp_path):
    def scan(x, y):
        return sc.scan(FORMS[x_form](x, tmp_path / "x"), FORMS[y_form](y, tmp_path / "y"))

    x, y = views
    assert_describes(scan(x, y), x.join(y))
    with pytest.raises(sc.InputError, match="another order|in different rows"):
        scan(x, y.iloc[::-1])
    with pytest.raises(sc.InputError, match="in different rows"):
        scan(drop_row(x, 3), drop_row(y, 30))


@pytest.mark.parametrize("role", ["y", "weights", "by", "covariates"])
@pytest.mark.parametrize(
    "index",
    [
        SAMPLES,
        pd.Index(np.arange(41) * 3),
        DAYS.to_period(),
        DAYS.tz_localize("Asia/Tokyo"),
        pd.MultiIndex.from_arrays([np.arange(41) // 5, np.arange(41) % 5]),
    ],
    ids=["text", "integers", "periods", "zoned", "levels"],
)
def test_scan_rejects_indexes_that_overlap_but_disagree(index, role, views):
    x = drop_row(views[0].set_axis(index), 3)
    other = drop_row(pd.Series(1.0 + np.arange(41) % 2, index, name="c"), 30)
    with pytest.raises(sc.InputError, match=r"share index labels.*X\.align"):
        sc.scan(x, **{role: other})
    assert sc.scan(x, **{role: other.to_numpy()}).n_rows == 40
    x, other = x.align(other, join="inner", axis=0)
    assert sc.scan(x, **{role: other}).n_rows == 39


@pytest.mark.parametrize("role", ["weights", "by", "covariates"])
def test_scan_checks_date_column_of_side_source(role, views, tmp_path):
    side = pd.DataFrame({"w": 1.0 + np.arange(41) % 2, "date": DAYS})
    source = sc.read(write_parquet(tmp_path / "side", side.iloc[::-1]))
    with pytest.raises(sc.InputError, match="'date' in another order"):
        sc.scan(views[0].reset_index(), **{role: source if role == "covariates" else source["w"]})


def test_scan_checks_every_label_in_memory(views, monkeypatch):
    monkeypatch.setattr("streamcca.config.COMPARED_LABEL_COUNT", 5)
    with pytest.raises(sc.InputError, match="in different rows"):
        sc.scan(drop_row(views[0], 18), drop_row(views[1], 22))


@pytest.mark.parametrize("row_count", [5, 1000])
def test_scan_checks_labels_across_csv_files(row_count, views, tmp_path, monkeypatch):
    monkeypatch.setattr("streamcca.config.COMPARED_LABEL_COUNT", row_count)
    x, y = (view.set_axis(SAMPLES) for view in views)
    paths = [write_csv(x.iloc[:2], tmp_path / "x0"), write_csv(x.iloc[2:], tmp_path / "x1")]
    assert_describes(sc.scan(paths, write_csv(y, tmp_path / "y")), x.join(y))
    with pytest.raises(sc.InputError, match="'sample' in another order"):
        sc.scan(paths, write_csv(y.iloc[[0, 1, *range(40, 1, -1)]], tmp_path / "y"))


def test_scan_checks_columns_that_identify_rows_together(views):
    keys = {"site": np.repeat(list("ABCDEF"), 7)[:41], "date": np.tile(DAYS[:7], 6)[:41]}
    x, y = (view.reset_index(drop=True).assign(**keys) for view in views)
    assert sc.scan(x, y).n_rows == 41
    x, y = (drop_row(*pair).reset_index(drop=True) for pair in ((x, 3), (y, 30)))
    with pytest.raises(sc.InputError, match="share values of 'site', 'date'"):
        sc.scan(x, y)


def test_scan_checks_indexes_in_stream_of_pairs(views):
    x, y = drop_row(views[0], 3), drop_row(views[1], 30)
    with pytest.raises(sc.InputError, match=r"share index labels.*X\.align"):
        sc.scan(iter([(x, y)]))
    assert sc.scan(iter([x.align(y, join="inner", axis=0)])).n_rows == 39


def test_scan_accepts_intended_offset_once_dates_are_dropped(views):
    x, y = views[0][:-1].reset_index(), views[1][1:].reset_index()
    with pytest.raises(sc.InputError, match=r"share values of 'date'.*drop\('date'\)"):
        sc.scan(x, y)
    assert_describes(sc.scan(sc.read(x).drop("date"), y), np.hstack([views[0][:-1], views[1][1:]]))


HOURS = pd.date_range("2020-01-01", periods=41, freq="h", tz="Europe/Paris")
LEGITIMATE_PAIRS = {
    "row numbers from 1": lambda x, y: (x.set_axis(range(41)), y.set_axis(range(1, 42))),
    "one index reset": lambda x, y: (x.set_axis(np.arange(41) * 2), y.set_axis(range(41))),
    "concatenated": lambda x, y: (x.set_axis(np.arange(41) % 9), y.set_axis(np.arange(41) % 5)),
    "disjoint dates": lambda x, y: (x, y.shift(365, freq="D")),
    "local times": lambda x, y: (x.set_axis(HOURS), y.set_axis(HOURS.tz_localize(None))),
    "other zone": lambda x, y: (x.set_axis(HOURS), y.set_axis(HOURS.tz_convert("UTC"))),
    "missing date": lambda x, y: (x, y.set_axis(DAYS.where(np.arange(41) != 5))),
    "visits of one sample": lambda x, y: (
        x.reset_index().set_axis(SAMPLES),
        y.shift(3, freq="D").reset_index().set_axis(SAMPLES),
    ),
    "unrelated columns": lambda x, y: (
        x.reset_index(drop=True).assign(age=np.arange(41) % 9 + 20, kind=["u", "v"] * 20 + ["u"]),
        y.reset_index(drop=True).assign(age=np.arange(41) % 7 + 20, kind=["u"] * 9 + ["v"] * 32),
    ),
}


@pytest.mark.parametrize("case", LEGITIMATE_PAIRS)
def test_scan_accepts_legitimate_pair(case, views):
    x, y = LEGITIMATE_PAIRS[case](*views)
    assert_describes(sc.scan(sc.read(x)[["a", "b"]], sc.read(y)["c"]), np.hstack(views))


def test_scan_accepts_label_column_that_one_file_lacks(views, tmp_path):
    x, y = (view.set_axis(SAMPLES).reset_index() for view in views)
    paths = [write_parquet(tmp_path / "0", x[:9]), write_parquet(tmp_path / "1", x[9:][["a", "b"]])]
    assert_describes(sc.scan(paths, y), np.hstack(views))


def query_duckdb(frame):
    return duckdb.connect().from_df(frame)


UNORDERED_QUERIES = {
    "unique": lambda frame: pl.from_pandas(frame).lazy().unique(),
    "group_by": lambda frame: pl.from_pandas(frame).lazy().sort("a").group_by("a").sum(),
    "join": lambda frame: pl.from_pandas(frame).lazy().join(pl.LazyFrame(frame[["a"]]), on="a"),
    "distinct": lambda frame: query_duckdb(frame).distinct(),
    "sql join": lambda frame: query_duckdb(frame).query("t", "from t join t as u using (a, b)"),
}


@pytest.mark.parametrize("case", UNORDERED_QUERIES)
def test_scan_rejects_pairing_and_lags_of_unordered_query(case, views):
    frame, build = views[0].reset_index(drop=True), UNORDERED_QUERIES[case]
    with pytest.raises(sc.InputError, match="no order.*cannot be paired"):
        sc.scan(build(frame).select("a"), build(frame).select("b"))
    with pytest.raises(sc.InputError, match="no order to lag"):
        sc.scan(sc.read(build(frame)).lag(1))
    source = sc.read(build(frame))
    assert_describes(sc.scan(source["a"], source["b"]), frame)
    sorted_frame = frame.sort_values("a")
    assert_describes(sc.scan(build(frame).sort("a").select("a"), sorted_frame["b"]), frame)


def test_scan_rejects_two_executions_of_sort_with_arbitrary_ties(views):
    query = pl.from_pandas(views[0]).lazy().unique().sort(pl.col("a") > 0)
    with pytest.raises(sc.InputError, match="execute the same query"):
        sc.scan(query.select("a"), query.select("b"))


def test_scan_rejects_dask_arrays_from_separate_shuffles(views):
    frame = dd.from_pandas(views[0], 3).shuffle("a", shuffle_method="disk")
    for x in (frame[["a"]], frame[["a"]].to_dask_array()):
        with pytest.raises(sc.InputError, match="X, y come from separate shuffles"):
            sc.scan(x, frame["b"].to_dask_array())
    array = frame.to_dask_array()
    assert_describes(sc.scan(array[:, :1], array[:, 1]), views[0])
    assert_describes(sc.scan(frame[["a"]], frame["b"]), views[0])


def test_scan_rejects_query_sorted_at_random(views):
    lazy_frame = pl.from_pandas(views[0]).lazy().sort(pl.col("a").shuffle())
    for query in (lazy_frame, query_duckdb(views[0]).order("random()")):
        with pytest.raises(sc.InputError, match="no order"):
            sc.scan(query, views[1])


def test_scan_matches_index_levels_by_name(rng):
    cube = xr.DataArray(rng.normal(size=(4, 3)), {"time": DAYS[:4].values, "member": list("abc")})
    x = sc.read(cube, sample_dims=["member", "time"])
    y = cube.to_series()
    with pytest.raises(sc.InputError, match="same index in another order"):
        sc.scan(x, y)
    assert_describes(sc.scan(x, y.sort_index(level="member")), np.column_stack([y, y]))


def test_scan_pairs_two_selections_of_ordered_query(views):
    query = pl.from_pandas(views[0]).lazy().unique(maintain_order=True)
    assert_describes(sc.scan(query.select("a"), query.select("b")), views[0])


@pytest.mark.parametrize("form", FORMS)
def test_lag_checks_that_times_are_sorted(form, views, tmp_path):
    def scan(frame):
        return sc.scan(sc.read(FORMS[form](frame, tmp_path / "x")).lag(1))

    x = views[0]
    assert_describes(scan(x), x[:-1])
    with pytest.raises(sc.InputError, match="time order.*decreases at row"):
        scan(pd.concat([x[16:], x[:16]]))  # at the border of two batches of the stream


@pytest.mark.parametrize(
    "index",
    [
        DAYS.to_period(),
        DAYS - DAYS[0],
        pd.Index(DAYS.date),
        DAYS.astype(str),
        pd.MultiIndex.from_arrays([["A"] * 41, DAYS]),
        xr.date_range("2000-02-01", periods=41, calendar="360_day", use_cftime=True),
    ],
    ids=["periods", "durations", "dates", "text", "levels", "cftime"],
)
def test_lag_checks_any_type_of_time_index(index, views):
    x = views[0].set_axis(index)
    assert_describes(sc.scan(sc.read(x).lag(1)), x.iloc[:-1])
    with pytest.raises(sc.InputError, match="index of X decreases at row 1 "):
        sc.scan(sc.read(x.iloc[::-1]).lag(1))


def test_lag_checks_times_within_each_series(views, tmp_path):
    panel = views[0][:40].set_axis(DAYS[:20].append(DAYS[:20])).assign(site=["A"] * 20 + ["B"] * 20)
    expected = panel.groupby("site").shift(1).dropna()
    source = sc.read(write_parts(tmp_path, panel.reset_index(), 2))
    with pytest.raises(sc.InputError, match="column 'date' of .*part.1.parquet decreases at row 0"):
        sc.scan(source.lag(1))
    assert_describes(sc.scan(source.lag(1, per_file=True)), expected)
    assert_describes(sc.scan(source.drop("date").lag(1)), views[0][:39])
    for data in (source, panel, panel.sort_index(), [panel[:7], panel[7:]]):
        assert_describes(sc.scan(sc.read(data).lag(1, within="site")), expected)
    with pytest.raises(sc.InputError, match="decreases at row 39"):
        sc.scan(sc.read(panel.iloc[[*range(38), 39, 38]]).lag(1, within="site"))


def test_update_rejects_lagged_file_that_precedes_the_last(views, tmp_path):
    rows = views[0].reset_index()
    source = sc.read(tmp_path / "data").lag(1)
    write_parquet(tmp_path / "data/0.parquet", rows[20:])
    sc.update(tmp_path / "a.stats", source)
    write_parquet(tmp_path / "data/1.parquet", rows[:20])
    with pytest.raises(sc.InputError, match="1.parquet decreases at row 0"):
        sc.update(tmp_path / "a.stats", source)
    assert_close(sc.load(tmp_path / "a.stats").mean(), views[0][20:-1].mean())
