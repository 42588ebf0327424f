"""Timestamps and partition keys are compared and written as what they are."""

import datetime
from urllib.parse import quote

import deltalake
import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import write_parquet
from pyiceberg.types import DoubleType
from tables import iceberg_table, rows

import streamcca as sc

TIMES = [datetime.datetime(year, 12, 31, 1, 2, 3, 4) for year in (1500, 2020, 2300, 9999)]


def get_selected_rows(path, row_filter):
    """Return the indices of the rows that `row_filter` selects, given that row i holds 2**i."""
    stats = sc.scan(sc.read(path, filter=row_filter)["row"])
    total = round(stats.mean()["row"] * stats.n_rows) if stats.n_rows else 0
    return [index for index in range(16) if total >> index & 1]


def write_int96_file(path):
    columns = {"row": 2.0 ** np.arange(4), "valid_to": pa.array(TIMES, pa.timestamp("us"))}
    return write_parquet(path, columns, use_deprecated_int96_timestamps=True, store_schema=False)


def test_filter_compares_int96_timestamps_in_any_year(tmp_path):
    path = write_int96_file(tmp_path / "a.parquet")
    assert get_selected_rows(path, "valid_to < '2024-01-01'") == [0, 1]
    assert get_selected_rows(path, "valid_to >= '9999-01-01'") == [3]


def test_scan_groups_many_int96_files_by_year(tmp_path):
    for index in range(40):
        write_int96_file(tmp_path / f"{index}.parquet")
    assert sc.scan(tmp_path, by="valid_to.year").groups == [1500, 2020, 2300, 9999]


def test_transform_to_writes_int96_timestamps_in_microseconds(tmp_path):
    source = sc.read(write_int96_file(tmp_path / "a.parquet"))
    sc.PCA(1).fit(source).transform_to(tmp_path / "scores.parquet", source, keep="valid_to")
    assert pq.read_schema(tmp_path / "scores.parquet").field("valid_to").type.unit == "us"
    written = duckdb.read_parquet(str(tmp_path / "scores.parquet"))["valid_to"].fetchall()
    assert [time for (time,) in written] == TIMES


HOURS = ["2023-11-14 09:00:00", "2023-11-14 18:00:00", "2023-11-14 18:00:00.5"]
DAYS = ["2023-11-13", "2023-11-14", "__HIVE_DEFAULT_PARTITION__"]
PRICES = ["-2.5", "9.5", "10.25", "1e3", "NaN"]
FLAGS = ["true", "False", "__HIVE_DEFAULT_PARTITION__"]


@pytest.mark.parametrize(
    ("keys", "row_filter", "expected"),
    [
        (HOURS, "k >= '2023-11-14T18:00:00'", [1, 2]),
        (HOURS, "k == '2023-11-14T18:00'", [1]),
        (HOURS, "k not in ['2023-11-14T09']", [1, 2]),
        (HOURS, [("k", "<", datetime.datetime(2023, 11, 14, 10))], [0]),
        (["2023-11-14T10:00:00+02:00", "2023-11-14T09:00:00Z"], "k < '2023-11-14T08:30Z'", [0]),
        (DAYS, "k >= '2023-11-14 00:00'", [1]),
        (DAYS, [("k", "==", datetime.date(2023, 11, 13))], [0]),
        (DAYS, "k is None", [2]),
        (PRICES, "k > 9.75", [2, 3]),
        (PRICES, "k > '9.75'", [2, 3]),
        (PRICES, "k != 1000", [0, 1, 2]),
        (PRICES, "k is None", [4]),
        (["1.1", "1.10", "1.2"], "k == '1.10'", [1]),
        (FLAGS, "k", [0]),
        (FLAGS, "k == False", [1]),
        (FLAGS, "k == 'false'", [1]),
        (["B", "a", "2023-11-14"], "k < 'a'", [0, 2]),
    ],
)
def test_filter_compares_hive_keys_by_type(keys, row_filter, expected, tmp_path):
    for index, key in enumerate(keys):
        write_parquet(tmp_path / f"k={quote(key)}" / "0.parquet", {"row": [2.0**index]})
    assert get_selected_rows(tmp_path, row_filter) == expected


def test_scan_keeps_filtered_hive_keys_as_text_groups(tmp_path):
    for day in DAYS[:2]:
        write_parquet(tmp_path / f"k={day}" / "0.parquet", {"row": [1.0, 2.0]})
    assert sc.scan(sc.read(tmp_path, filter="k > '2023-11-13'"), by="k").groups == ["2023-11-14"]


@pytest.mark.parametrize(
    ("keys", "row_filter"),
    [
        (pa.array(HOURS[:2]).cast(pa.timestamp("us")), "k >= '2023-11-14T18:00:00'"),
        (pa.array([9.5, 10.25]), "k > 9.75"),
        (pa.array([False, True]), "k == True"),
    ],
)
def test_filter_compares_delta_partition_keys_by_type(keys, row_filter, tmp_path):
    deltalake.write_deltalake(tmp_path, pa.table({"row": [1.0, 2.0], "k": keys}), partition_by="k")
    assert get_selected_rows(tmp_path, row_filter) == [1]


def test_scan_matches_iceberg_name_mapping_case_sensitively(tmp_path):
    table = iceberg_table(tmp_path, partitioned=False)
    table.add_files([write_parquet(tmp_path / "imported.parquet", rows(0)).as_uri()])
    table.update_schema().delete_column("x0").commit()
    table.update_schema().add_column("X0", DoubleType()).commit()
    table.append(pa.table({"X0": [10.0, 20.0]}))
    assert sc.scan(sc.read(table)["X0"], missing="mean").mean()["X0"] == 15
