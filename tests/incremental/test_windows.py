"""Windows of the latest groups."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, assert_describes, write_parquet, write_parts
from tables import files_read

import streamcca as sc


@pytest.fixture
def hours(frame):
    """25 days of hourly rows, over the night in which Berlin's clocks go forward."""
    return frame.assign(ts=pd.date_range("2024-03-20", periods=600, freq="h", tz="Europe/Berlin"))


def assert_window(stats, rows, period, size):
    keys = rows["ts"].dt.tz_localize(None).dt.to_period(period).astype(str)
    inside = keys.isin(window := sorted(set(keys))[-size:])
    assert (stats.groups, stats.n_expired) == (window, (~inside).sum())
    for key in window:
        assert_close(stats.group(key).mean(), rows[keys == key].drop(columns="ts").mean())
    assert_describes(stats, rows[inside].drop(columns="ts"))


@pytest.mark.parametrize(("period", "size"), [("D", 7), ("W", 2), ("M", 1)])
def test_update_window_of_periods(period, size, hours, tmp_path):
    for stop in range(100, 601, 100):
        write_parquet(tmp_path / f"d/{stop}.parquet", hours[stop - 100 : stop])
        first = {"by": "ts", "period": period, "keep_groups": size} if stop == 100 else {}
        assert_window(
            sc.update(tmp_path / "s", tmp_path / "d", **first), hours[:stop], period, size
        )
    with pytest.raises(sc.InputError, match="period='.*', not 'h'"):
        sc.update(tmp_path / "s", tmp_path / "d", period="h")


def test_update_window_merges_or_reports_late_rows(hours, tmp_path):
    late = hours.index % 10 == 0
    write_parquet(tmp_path / "d/1.parquet", hours[~late])
    before = sc.update(tmp_path / "s", tmp_path / "d", by="ts", period="D", keep_groups=3)
    write_parquet(tmp_path / "d/2.parquet", hours[late & (hours.index > 100)])
    write_parquet(tmp_path / "d/3.parquet", hours[late & (hours.index <= 100)])
    n_old = (late & (hours["ts"] < "2024-04-12")).sum()
    with pytest.warns(sc.DataWarning, match=f"{n_old} new rows are older than the window"):
        stats = sc.update(tmp_path / "s", tmp_path / "d")
    assert stats.n_expired - before.n_expired == n_old
    assert f"{stats.n_expired} rows older than the window" in repr(sc.load(tmp_path / "s"))
    for key in (pd.Period("2024-04-13"), hours["ts"][590], hours["ts"][590].date()):
        assert_describes(stats.group(key), hours[575:599].drop(columns="ts"))


def test_update_window_rereads_expired_groups(hours, tmp_path):
    for start in range(0, 599, 100):
        write_parquet(tmp_path / f"d/{start}.parquet", hours[start : min(start + 100, 599)])
    sc.update(tmp_path / "s", tmp_path / "d", by="ts", period="D", keep_groups=2)
    with files_read() as read:
        assert_window(sc.update(tmp_path / "s", tmp_path / "d", keep_groups=3), hours[:599], "D", 3)
    assert len(read) == 1
    (tmp_path / "d/500.parquet").unlink()
    assert_window(
        sc.update(tmp_path / "s", tmp_path / "d", on_change="rebuild"), hours[:500], "D", 3
    )


def test_update_window_holds_no_partial_group(frame, tmp_path):
    for day in range(3):
        write_parquet(tmp_path / f"d/{day}.parquet", frame[day::4].assign(day=1000 + day))
    sc.update(tmp_path / "s", tmp_path / "d", by="day", keep_groups=2)
    (tmp_path / "d/0.parquet").unlink()
    write_parquet(tmp_path / "d/late.parquet", frame[3::4].assign(day=1000))
    with pytest.warns(sc.DataWarning, match="150 new rows are older"):
        stats = sc.update(tmp_path / "s", tmp_path / "d", keep_groups=5, on_change="keep")
    assert (stats.groups, stats.n_expired) == ([1001, 1002], 300)


def test_update_window_expires_dropped_rows(frame, tmp_path):
    rows = frame.assign(day=np.arange(600) // 100 + 1000.0)
    rows.loc[[0, 1], "x0"] = rows.loc[550, "x1"] = rows.loc[560, "day"] = np.nan
    path = write_parquet(tmp_path / "d.parquet", rows)
    stats = sc.update(tmp_path / "s", path, by="day", keep_groups=2, missing="drop")
    assert (stats.n_rows, stats.n_expired, stats.drops.by_column) == (198, 400, {"x1": 1, "day": 1})


def add_file(directory, frame, day, in_folders):
    rows = frame[day.dayofyear * 5 :][:5]
    if in_folders:
        write_parquet(directory / f"month={day.month}/day={day.day}/0.parquet", rows)
    else:
        write_parquet(directory / f"{day.date()}.parquet", rows.assign(day=day.day))


@pytest.mark.parametrize("in_folders", [True, False])
@pytest.mark.parametrize(("first", "has_updated"), [("01-29", False), ("01-01", True)])
def test_update_rejects_cyclic_window_key(first, has_updated, in_folders, frame, tmp_path):
    for day in pd.date_range(f"2024-{first}", "2024-02-01"):
        if day.month == 2 and has_updated:
            stats = sc.update(tmp_path / "s", tmp_path / "d", by="day", keep_groups=3)
            assert stats.groups == [29, 30, 31]
        add_file(tmp_path / "d", frame, day, in_folders)
    with pytest.raises(sc.InputError, match=r"key day seems to start again.*'month', 'day'"):
        sc.update(tmp_path / "s", tmp_path / "d", by="day", keep_groups=3)


@pytest.mark.parametrize("n_files", [1, 5])
def test_update_rejects_cyclic_window_key_in_first_call(n_files, frame, tmp_path, small_tasks):
    rows = frame.assign(day=pd.date_range("2024-01-01", periods=600, freq="3h").day)
    with pytest.raises(sc.InputError, match="key day seems to start again"):
        sc.update(
            tmp_path / "s", write_parts(tmp_path / "d", rows, n_files), by="day", keep_groups=3
        )
    january = write_parts(tmp_path / "e", rows[:248].sample(frac=1, random_state=0), n_files)
    assert sc.update(tmp_path / "s", january, by="day", keep_groups=3).groups == [29, 30, 31]


def test_update_window_accepts_only_year_as_leading_date_part(hours, tmp_path):
    path = write_parquet(tmp_path / "d.parquet", hours)
    with pytest.raises(sc.InputError, match=r"key ts\.month seems to start again"):
        sc.update(tmp_path / "s", path, by="ts.month", keep_groups=3)
    stats = sc.update(tmp_path / "s", path, by=["ts.year", "ts.month"], keep_groups=1)
    assert stats.groups == [(2024, 4)]


def test_update_window_of_tuples_crosses_month_end(frame, tmp_path):
    for day in pd.date_range("2024-01-08", "2024-02-02", freq="3D"):
        add_file(tmp_path / "d", frame, day, True)
        first = {"by": ["month", "day"], "keep_groups": 2} if day.day == 8 else {}
        stats = sc.update(tmp_path / "s", tmp_path / "d", **first)
    assert stats.groups == [(1, 29), (2, 1)]
    assert_describes(stats, pd.concat([frame[145:150], frame[160:165]]))


@pytest.mark.parametrize("days", [[1, 2, 3, 4, 5], [1, 9, 17, 25, 31]])
def test_update_window_accepts_same_days_at_several_sites(days, frame, tmp_path):
    for number in range(10):
        path = tmp_path / f"d/site={number // 5}/day={days[number % 5]}/0.parquet"
        write_parquet(path, frame[number::10])
    assert sc.update(tmp_path / "s", tmp_path / "d", by="day", keep_groups=2).n_rows == 240


@pytest.mark.parametrize(("name", "wraps"), [("month", True), ("day", False), ("batch", False)])
def test_update_window_rejects_small_key_only_at_cycle_end(name, wraps, frame, tmp_path):
    write_parquet(tmp_path / "d/1.parquet", frame.assign(**{name: np.arange(600) // 50 + 1}))
    sc.update(tmp_path / "s", tmp_path / "d", by=name, keep_groups=3)
    write_parquet(tmp_path / "d/2.parquet", frame[:9].assign(**{name: 1}))
    refusal = pytest.raises(sc.InputError, match="seems to start again")
    with refusal if wraps else pytest.warns(sc.DataWarning, match="9 new rows are older"):
        sc.update(tmp_path / "s", tmp_path / "d")


def test_update_command_window(cli, hours, tmp_path):
    path = write_parquet(tmp_path / "d.parquet", hours.assign(site="A"))
    options = ["--by", "ts,site", "--period", "M", "--keep-groups", "1", "--json"]
    printed = json.loads(cli("update", tmp_path / "s", path, *options)[1])
    assert (printed["groups"], printed["n_expired"]) == ([["2024-04", "A"]], 287)
