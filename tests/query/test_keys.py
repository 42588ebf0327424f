"""Groups by periods of time and by several columns, against pandas."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_describes, write_parts

import streamcca as sc

pytestmark = pytest.mark.usefixtures("small_tasks")


def assert_same_groups(stats, frame, keys):
    expected = dict(list(frame.groupby(keys)))
    assert stats.groups == list(expected)
    for key, rows in expected.items():
        assert stats.group(key).n_rows == len(rows)
        np.testing.assert_allclose(stats.group(key).mean(), rows.mean())


@pytest.mark.parametrize("period", ["D", "W", "M", "Q", "Y"])
@pytest.mark.parametrize("zone", [None, "America/New_York"])
def test_scan_groups_by_period(period, zone, frame, tmp_path):
    times = pd.date_range("2023-10-25", periods=600, freq="5h", tz=zone)
    stats = sc.scan(write_parts(tmp_path, frame.assign(ts=times), 3), by="ts", period=period)
    assert_same_groups(stats, frame, times.tz_localize(None).to_period(period).astype(str))


def test_scan_groups_by_multiple_of_period(frame):
    times = pd.date_range("2024-01-01 02:30", periods=600, freq="7min")
    stats = sc.scan(frame, by=times.to_numpy(), period="6h")
    assert_same_groups(stats, frame, times.floor("6h").strftime("%Y-%m-%d %H:00"))


def test_scan_groups_dates_and_text_by_period(frame, tmp_path):
    days = pd.date_range("2023-12-20", periods=600)
    frame.assign(day=days).to_csv(tmp_path / "t.csv", index=False)
    for data in (frame.assign(day=days.date), tmp_path / "t.csv"):
        assert_same_groups(sc.scan(data, by="day", period="M"), frame, days.strftime("%Y-%m"))


def test_scan_groups_by_several_columns(frame, tmp_path):
    times = pd.date_range("2023-01-01", periods=600)
    rows = frame.assign(year=times.year, month=times.month, ts=times, site=["b", "a"] * 300)
    data = sc.read(write_parts(tmp_path, rows, 4))
    assert_same_groups(sc.scan(data, by=["year", "month"]), frame, [rows.year, rows.month])
    stats = sc.scan(data[list(frame)], by=["site", "ts"], period="Y")
    assert_same_groups(stats, frame, [rows.site, rows.year.astype(str)])


def test_scan_with_partly_missing_key(frame):
    rows = frame.assign(a=["p", "q"] * 300, ts=pd.date_range("2024-01-01", periods=600))
    rows.loc[3, "a"] = rows.loc[8, "ts"] = None
    with pytest.raises(sc.InputError, match=r"column 'a', row 3 .*lose 2 of the"):
        sc.scan(rows, by=["a", "ts"], period="M")
    assert_describes(sc.scan(rows, by=["a", "ts"], period="M", missing="drop"), frame.drop([3, 8]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "site", "period": "daily"}, "period aliases"),
        ({"by": "site", "period": "D"}, r"row 0 .*'north'.*needs dates"),
        ({"by": "n", "period": "D"}, "needs dates"),
        ({"period": "D"}, "needs by="),
        ({"by": ["site", "sight"]}, "no column 'sight'"),
    ],
)
def test_scan_rejects_invalid_grouping_options(options, message, frame):
    with pytest.raises(sc.InputError, match=message):
        sc.scan(frame.assign(site="north", n=np.arange(600)), **options)
