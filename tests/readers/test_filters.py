"""A filter selects the same rows in every syntax, and with any row group size."""

import datetime
import decimal
import functools
import operator

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from helpers import write_parquet
from hypothesis import given
from hypothesis import strategies as st

import streamcca as sc

K, S, F = pc.field("k"), pc.field("s"), pc.field("f")
TABLE = pa.table(
    {
        "k": [1.0, 1.0, np.nan, 1.0, None, 1.0, 0.0, 2.0, np.nan, np.nan, None, None],
        "s": ["A", "A", "A", None, "B", "B", "A", "C", None, None, "C", "A"],
        "f": np.float32([0.1, 0.1, 0.1, 0.05, 0.2, 0.7] * 2),
        "d": [decimal.Decimal(text) for text in ["0.1", "0.3", "1.1"] * 4],
        "row": 2.0 ** np.arange(12),
    }
)


@pytest.fixture(scope="module")
def select_rows(tmp_path_factory):
    """The numbers of the rows that a filter keeps, which must not depend on the row groups."""
    directory = tmp_path_factory.mktemp("filters")
    paths = [write_parquet(directory / f"{n}.parquet", TABLE, row_group_size=n) for n in (2, 3, 12)]

    def rows(row_filter):
        found = set()
        for path in paths:
            stats = sc.scan(sc.read(path, filter=row_filter)["row"])
            found.add(round(stats.mean()["row"] * stats.n_rows) if stats.n_rows else 0)
        (total,) = found
        return [row for row in range(12) if total >> row & 1]

    return rows


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (
            [
                "k != 1",
                "not k == 1",
                "k not in [1]",
                "1 != k",
                [("k", "!=", 1)],
                K != 1,
                ~K.isin([1]),
            ],
            [6, 7],
        ),
        (
            [
                "s != 'A'",
                "s not in ['A']",
                "not s in ('A',)",
                [("s", "not in", {"A"})],
                S != "A",
                ~S.isin(["A"]),
            ],
            [4, 5, 7, 10],
        ),
        (
            [
                "k is None",
                "k == None",
                "not k != None",
                "k in [None]",
                [("k", "=", None)],
                K.is_null(nan_is_null=True),
            ],
            [2, 4, 8, 9, 10, 11],
        ),
        (
            ["k is not None and s in ['B', None]", [("k", "!=", None), ("s", "in", ["B", None])]],
            [3, 5],
        ),
        (["s not in ['A', None]", ~S.isin(["A"]) & S.is_valid()], [4, 5, 7, 10]),
        (
            [
                "f <= 0.1",
                "0.1 >= f",
                "f in [0.05, 0.1]",
                [("f", "<=", 0.1)],
                F <= 0.1,
                np.float32(0.1) >= F,
                F.isin([0.05, 0.1]),
            ],
            [0, 1, 2, 3, 6, 7, 8, 9],
        ),
        (
            [
                "f == 0.7",
                "f >= 0.7",
                F == 0.7,
                pa.scalar(0.7, pa.float32()) == F,
                F.isin([0.7]) & (F >= 0.7),
            ],
            [5, 11],
        ),
        (["d == 0.3", "d in [0.3]", "0.1 < d < 1.1", [("d", "==", 0.3)]], [1, 4, 7, 10]),
        (
            ["k == 0 or s == 'B'", [[("k", "==", 0)], [("s", "==", "B")]], (K == 0) | (S == "B")],
            [4, 5, 6],
        ),
        (["k in []", "k > 5"], []),
        ([K.is_nan()], [2, 8, 9]),
    ],
)
def test_filter_syntaxes_select_same_rows(spellings, expected, select_rows):
    assert [select_rows(variant) for variant in spellings] == [expected] * len(spellings)


TERMS = [(f"k {op} 1",) * 2 for op in ("==", "!=", "<", ">=")] + [
    ("k is None", "k is null"),
    ("k is not None", "k is not null"),
    ("k in [1, 2]", "k in (1, 2)"),
    ("s not in ['A', 'C']", "s not in ('A', 'C')"),
    ("s == 'A'", "s = 'A'"),
    ("k < f", "k < f"),
]
CONDITIONS = st.recursive(
    st.sampled_from(TERMS),
    lambda inner: (
        inner.map(lambda pair: tuple(f"not ({text})" for text in pair))
        | st.tuples(inner, st.sampled_from(["and", "or"]), inner).map(
            lambda t: tuple(f"({a}) {t[1]} ({b})" for a, b in zip(t[0], t[2], strict=True))
        )
    ),
    max_leaves=4,
)


@given(CONDITIONS)
def test_filter_matches_sql_semantics(select_rows, condition):
    rows = duckdb.connect().from_arrow(TABLE).select("nullif(k, 'nan'::double) as k, s, f, row")
    expected = [int(np.log2(row[-1])) for row in rows.filter(condition[1]).fetchall()]
    assert select_rows(condition[0]) == expected


@pytest.mark.parametrize(
    ("row_filter", "message"),
    [
        ("k < None", "is None"),
        ("None >= k", "is None"),
        ([("k", ">", None)], "is None"),
        (K < None, r"is_null\(\)"),
        ("s in 'A'", "goes with a list"),
        ([("k", "~", 1)], "unknown"),
        ([("kk", "<", 1)], "no column 'kk'"),
        ([], "empty"),
        (~S.isin(["A"]) | (K > 1), "where 's' is missing"),
        ("not " * 2000 + "k > 0", "too large"),
        ("(" * 300 + "k > 0" + ")" * 300, "too many nested|too large"),
        (" or ".join(["k > 0"] * 10_000), "too large"),
        ("k > " + "1+" * 200_000 + "1", "too large"),
        ([("k", ">", 0)] * 10_000, "too large"),
        (functools.reduce(operator.or_, [K > 0] * 2000), "too large"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_scan_rejects_invalid_filter(row_filter, message, select_rows):
    with pytest.raises(sc.InputError, match=message) as caught:
        select_rows(row_filter)
    assert len(str(caught.value)) < 800


@pytest.mark.parametrize(
    ("row_filter", "first"),
    [
        ("ts >= '2024-01-02'", 24),
        ("ts >= '2024-01-02T00:00:00Z'", 33),
        ("ts in ['2024-01-02 05:00', '2024-01-02T00:00:00+00:00']", 29),
        ([("ts", ">=", datetime.datetime(2024, 1, 2))], 24),
        ([("ts", ">=", datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC))], 33),
    ],
)
def test_filter_uses_time_zone_of_column(row_filter, first, tmp_path):
    times = pd.date_range("2024-01-01", periods=34, freq="h", tz="Asia/Tokyo")
    path = write_parquet(tmp_path / "t.parquet", {"ts": times, "hour": np.arange(34)})
    assert sc.scan(sc.read(path, filter=row_filter)).mean()["hour"] == (first + 33) / 2


def test_scan_accepts_large_filter_within_limits(select_rows):
    assert select_rows(" or ".join(f"k == {value}" for value in range(2, 202))) == [7]
    assert select_rows(f"k in {list(range(2, 20_000))}") == [7]


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        (~S.isin(["A"]) & K.is_valid(), "s not in ['A'] and k is not None"),
        (~S.isin(["A"]) & ((K == 1) | (K == 2)), "s not in ['A'] and (k == 1 or k == 2)"),
        (S.isin(["C"]) | ~(K == 1), "s in ['C'] or not k == 1"),
        (F.isin([*np.arange(1.0, 50), 0.7, *np.arange(50.0, 99)]), "f == 0.7"),
    ],
)
def test_expression_matches_text_filter(expression, text, select_rows):
    assert select_rows(expression) == select_rows(text) != []


@pytest.mark.parametrize("name", ["a > null", "is_nan(", "line\nbreak", 'quote"'])
def test_expression_accepts_any_column_name(name, tmp_path):
    path = write_parquet(tmp_path / "t.parquet", {name: [1.0, np.nan, 2.0], "x": [1.0, 2.0, 4.0]})
    assert sc.scan(sc.read(path, filter=pc.field(name) != 1)["x"]).mean()["x"] == 4
