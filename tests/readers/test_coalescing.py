"""Coalesced reads of small files give the same results and errors as separate reads."""

import os
from unittest import mock

import deltalake
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import assert_close, assert_describes, correlated, lists

import streamcca as sc
from streamcca import config
from streamcca.readers import files

N_FILES, IRREGULAR = 24, 5  # the odd file is not among those whose headers are read first
NUMBERS = ["a", "b", "c"]


def generate_rows(index):
    n_rows = 55 + index
    rows = pd.DataFrame(correlated(n_rows, 3, seed=index).round(4), columns=NUMBERS)
    return rows.assign(site=np.resize(["N", "S", "E"], n_rows), n=np.arange(n_rows) % 2)


ALL = pd.concat(map(generate_rows, range(N_FILES)), ignore_index=True)


def run_and_catch(job):
    try:
        return job()
    except sc.InputError as error:
        return str(error).partition(", which would lose")[0]  # which depends on the batch size


def compare_with_separate_reads(job):
    """Assert that coalescing changes no result; return it and the coalesced file names."""
    names, original = [], files.CoalescedFragment.read_batches

    def read(coalesced, *arguments):
        names.extend(os.path.basename(part.name) for part, *_ in coalesced.members)
        return original(coalesced, *arguments)

    with mock.patch.object(files.CoalescedFragment, "read_batches", read):
        together = run_and_catch(job)
    with mock.patch.object(config, "MAX_COALESCED_FILE_BYTES", 0):
        alone = run_and_catch(job)
    assert type(together) is type(alone)
    if isinstance(alone, sc.Stats):
        assert (together.columns, together.groups) == (alone.columns, alone.groups)
        assert (together.manifest, together.drops) == (alone.manifest, alone.drops)
        for key, part in alone.parts.items():
            assert together.parts[key].n_rows == part.n_rows
            assert_close(together.parts[key].comoment, part.comoment)
    else:
        np.testing.assert_equal(together, alone)
    return together, names


def write_csvs(directory, odd=None, every=lambda text: text):
    for index in range(N_FILES):
        rows = generate_rows(index)
        text = odd(rows) if odd and index == IRREGULAR else every(rows.to_csv(index=False))
        (directory / f"{index}.csv").write_bytes(text.encode())
    return directory


def format_csv(rows, **options):
    return rows.to_csv(index=False, **options)


def with_cell(rows, column, value, row=7):
    rows = rows.astype({column: object})
    rows.loc[row, column] = value
    return format_csv(rows)


SAVED = {
    "plain": lambda text: text,
    "Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "no last line end": str.rstrip,
    "blank lines at the end": lambda text: text + "\n\n",
    "quoted": lambda text: text.replace("N", '"N, or north"'),
    "titled": lambda text: "Export\n\n" + text,
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("options", [{}, {"folds": 3}, {"by": "site"}, {"by": "n"}])
def test_scan_coalesces_csv_files_of_one_schema(saved, options, tmp_path):
    write_csvs(tmp_path, every=SAVED[saved])
    stats, names = compare_with_separate_reads(
        lambda: sc.scan(sc.read(tmp_path)[NUMBERS], **options)
    )
    assert_describes(stats, ALL[NUMBERS])
    assert len(names) >= N_FILES - 2


ODD_CSV = {
    "columns in another order": lambda rows: format_csv(rows.iloc[:, ::-1]),
    "a blank line": lambda rows: format_csv(rows).replace(",1\n", ",1\n\n", 1),
    "a row of separators": lambda rows: format_csv(rows).replace(",1\n", ",1\n,,,,\n", 1),
    "a blank line and a lone CR": lambda rows: (
        format_csv(rows).replace(",1\n", ",1\r", 1).replace(",0\n", ",0\n\n", 1)
    ),
    "semicolons": lambda rows: format_csv(rows, sep=";", decimal=","),
    "a line end in a cell": lambda rows: with_cell(rows, "site", "north\nwest"),
    "a text column left empty": lambda rows: format_csv(rows.assign(site=None)),
}


@pytest.mark.parametrize("odd", ODD_CSV)
def test_scan_reads_irregular_csv_file(odd, tmp_path):
    write_csvs(tmp_path, ODD_CSV[odd])
    assert_describes(
        compare_with_separate_reads(lambda: sc.scan(tmp_path, folds=3))[0], ALL[[*NUMBERS, "n"]]
    )


def test_scan_attributes_rows_despite_offsetting_line_counts(tmp_path):
    write_csvs(tmp_path, lambda rows: format_csv(rows).replace(",1\n", ",1\r", 1))
    blank = format_csv(generate_rows(IRREGULAR + 1)).replace(",1\n", ",1\n\n", 1)
    (tmp_path / f"{IRREGULAR + 1}.csv").write_text(blank)
    stats, _ = compare_with_separate_reads(lambda: sc.scan(tmp_path))
    assert [entry.stop for entry in stats.manifest] == [
        len(generate_rows(i)) for i in range(N_FILES)
    ]


@pytest.mark.parametrize("n_files", [8, N_FILES])
def test_scan_keeps_text_type_despite_empty_csv_column(n_files, tmp_path):
    for index in range(n_files):
        rows = generate_rows(index)[[*NUMBERS, "site"]]
        rows = rows if index == 3 else rows.assign(site=None)
        rows[: 0 if index == 4 else None].to_csv(tmp_path / f"{index}.csv", index=False)
    stats = sc.scan(tmp_path)
    assert stats.left_out == ["site"]
    assert_describes(stats, pd.concat(generate_rows(i)[NUMBERS] for i in range(n_files) if i != 4))


def test_scan_accepts_header_only_file(tmp_path):
    write_csvs(tmp_path, lambda rows: format_csv(rows[:0]))
    assert compare_with_separate_reads(lambda: sc.scan(tmp_path))[0].n_rows == len(ALL) - len(
        generate_rows(IRREGULAR)
    )


BAD_CSV = {
    "line 9, column 'b'": lambda rows: with_cell(rows, "b", "oops"),
    "column 'b', line 9": lambda rows: with_cell(rows, "b", None),
    "holds infinity": lambda rows: with_cell(rows, "b", np.inf),
    "is labeled 'Total'": lambda rows: (
        format_csv(rows) + ",".join(map(str, rows[NUMBERS].sum())) + f",Total,{rows.n.sum()}\n"
    ),
    "holds text, but numbers": lambda rows: format_csv(rows.assign(site=1.5)),
    "has no column 'c'": lambda rows: format_csv(rows.drop(columns="c")),
    "has no column 'd'": lambda rows: format_csv(rows.assign(d=1.5)),
    "has 3 cells": lambda rows: format_csv(rows) + "1,2,3\n",
    "quote": lambda rows: format_csv(rows).replace(",S,", ',"S,', 1).replace(",N,1", ',N",1', 1),
}


@pytest.mark.parametrize("message", BAD_CSV)
def test_scan_names_invalid_csv_file(message, tmp_path):
    write_csvs(tmp_path, BAD_CSV[message])
    found = compare_with_separate_reads(lambda: sc.scan(tmp_path))[0]
    assert message in found
    assert ("/0.csv" if message == "has no column 'd'" else f"/{IRREGULAR}.csv") in found


@pytest.mark.parametrize("value", ["one", 0.5, 2**60 + 1])
def test_scan_types_labels_per_file(value, tmp_path):
    write_csvs(tmp_path, lambda rows: with_cell(rows, "n", value))
    stats, _ = compare_with_separate_reads(lambda: sc.scan(sc.read(tmp_path)[NUMBERS], by="n"))
    assert {0, 1, value} <= set(stats.groups)


def write_parquets(directory, odd=None, group_rows=40):
    for index in range(N_FILES):
        table = pa.Table.from_pandas(generate_rows(index)).append_column(
            "e", lists(generate_rows(index)[NUMBERS].to_numpy() ** 2)
        )
        path = directory / f"day={index // 5}" / f"{index}.parquet"
        path.parent.mkdir(exist_ok=True)
        table = odd(table) if odd and index == IRREGULAR else table
        pq.write_table(table, path, row_group_size=group_rows, write_page_checksum=True)
    return directory


@pytest.mark.parametrize("options", [{}, {"folds": 3}, {"by": "site"}, {"by": ["day", "n"]}])
def test_scan_coalesces_parquet_files_of_one_schema(options, tmp_path):
    write_parquets(tmp_path)
    stats, names = compare_with_separate_reads(
        lambda: sc.scan(sc.read(tmp_path)[[*NUMBERS, "e"]], **options)
    )
    assert_describes(stats, np.hstack([ALL[NUMBERS], ALL[NUMBERS] ** 2]))
    assert len(names) >= N_FILES - 2


@pytest.mark.parametrize("row_filter", ["a > 10", "a > 14 or day == 3", "site == 'E' and n == 1"])
@pytest.mark.parametrize("kind", ["directory", "table"])
def test_scan_coalesces_filtered_files(row_filter, kind, tmp_path):
    rows = pd.concat(generate_rows(index).assign(day=index // 5) for index in range(N_FILES))
    if kind == "directory":
        write_parquets(tmp_path, group_rows=None)  # or the ledger would sample other rows
    else:
        deltalake.write_deltalake(tmp_path, rows.reset_index(drop=True), partition_by="day")
    source = sc.read(tmp_path, filter=row_filter)[["b", "c"]]
    stats, names = compare_with_separate_reads(lambda: sc.scan(source, folds=3))
    assert_describes(stats, rows.query(row_filter)[["b", "c"]])
    assert len(names) >= 5


def test_scan_continues_after_fully_filtered_files(tmp_path, monkeypatch):
    monkeypatch.setattr("streamcca.config.MAX_COALESCED_COUNT", 3)
    odd = write_parquets(tmp_path, lambda table: table.set_column(4, "n", [[7] * len(table)]))
    stats, names = compare_with_separate_reads(
        lambda: sc.scan(sc.read(odd, filter="n == 7")[NUMBERS])
    )
    assert_describes(stats, generate_rows(IRREGULAR)[NUMBERS])
    assert (len(stats.manifest), len(names)) == (N_FILES, N_FILES - 1)


ODD_PARQUET = {
    "no rows": lambda table: table[:0],
    "another order": lambda table: table.select(table.column_names[::-1]),
    "another type": lambda table: table.set_column(4, "n", table["n"].cast("int8")),
    "a null": lambda table: table.set_column(0, "a", [[None, *table["a"].to_pylist()[1:]]]),
    "another column": lambda table: table.append_column("d", table["a"]),
    "a column less": lambda table: table.drop_columns("b"),
}


@pytest.mark.parametrize("missing", ["error", "drop"])
@pytest.mark.parametrize("odd", ODD_PARQUET)
def test_scan_reads_irregular_parquet_file(odd, missing, tmp_path):
    write_parquets(tmp_path, ODD_PARQUET[odd])
    found = compare_with_separate_reads(lambda: sc.scan(tmp_path, missing=missing, folds=2))[0]
    if "column" in odd or (odd, missing) == ("a null", "error"):
        assert (
            "has no column" if "column" in odd else f"{IRREGULAR}.parquet, column 'a', row 0"
        ) in found
    else:
        lost = {"no rows": len(generate_rows(IRREGULAR)), "a null": 1}.get(odd, 0)
        assert found.n_rows == len(ALL) - lost


@pytest.mark.parametrize("damage", [lambda b: b[:-20], lambda b: b[:60] + b"\xff" * 4 + b[64:]])
def test_scan_names_corrupt_parquet_file(damage, tmp_path):
    path = write_parquets(tmp_path) / "day=1" / f"{IRREGULAR}.parquet"
    path.write_bytes(damage(path.read_bytes()))
    assert (
        f"{IRREGULAR}.parquet cannot be read"
        in compare_with_separate_reads(lambda: sc.scan(tmp_path))[0]
    )


@pytest.mark.parametrize("change", ["changed", "does not exist"])
def test_scan_rejects_file_changed_after_listing(change, tmp_path, monkeypatch):
    path, original = write_csvs(tmp_path) / f"{IRREGULAR}.csv", files._read_contents

    def contents(parts):
        if path.exists() and any(part.name.endswith(f"/{IRREGULAR}.csv") for part in parts):
            path.write_text(format_csv(generate_rows(0))) if change == "changed" else path.unlink()
        return original(parts)

    monkeypatch.setattr(files, "_read_contents", contents)
    with pytest.raises(sc.InputError, match=rf"{IRREGULAR}\.csv {change}"):
        sc.scan(tmp_path)


def test_scan_does_not_coalesce_highly_compressed_files(tmp_path):
    for index in range(N_FILES):
        n_rows = 2_000_000 if index == IRREGULAR else 10
        pq.write_table(pa.table({"a": np.full(n_rows, index, "f8")}), tmp_path / f"{index}.parquet")
    stats, names = compare_with_separate_reads(lambda: sc.scan(tmp_path))
    assert stats.n_rows == 2_000_000 + 10 * (N_FILES - 1)
    assert f"{IRREGULAR}.parquet" not in names


@pytest.mark.parametrize("write", [write_csvs, write_parquets])
def test_transform_keeps_row_order_of_coalesced_files(write, tmp_path, monkeypatch):
    monkeypatch.setattr("streamcca.config.MAX_BLOCK_ROWS", 700)
    source, X = sc.read(write(tmp_path))[NUMBERS], ALL[NUMBERS]
    model = sc.PCA(2).fit(X)
    model.transform_to(tmp_path / "_scores.parquet", source)
    assert_close(pd.read_parquet(tmp_path / "_scores.parquet"), model.transform(X))
    assert_describes(sc.scan(source.lag([2]), source), np.hstack([X[:-2], X[2:]]))


def test_update_recognizes_copy_of_coalesced_file(tmp_path):
    (directory := tmp_path / "d").mkdir()
    sc.scan(write_parquets(directory)).save(tmp_path / "s")
    (directory / "day=1" / f"{IRREGULAR}.parquet").rename(directory / "day=1" / "moved.parquet")
    assert sc.update(tmp_path / "s", directory, on_change="keep").n_rows == len(ALL)


def test_scan_coalesces_table_files(tmp_path):
    for index in range(6):
        rows = generate_rows(index).assign(**{"d": 1.0} if index > 2 else {})
        options = {"mode": "append", "partition_by": "site", "schema_mode": "merge"}
        deltalake.write_deltalake(tmp_path, rows, **options)
    expected = pd.concat(map(generate_rows, range(6)))
    stats, _ = compare_with_separate_reads(
        lambda: sc.scan(sc.read(tmp_path)[[*NUMBERS, "d"]], missing="mean")
    )
    assert_close(stats.mean(), [*expected[NUMBERS].mean(), 1])
    stats, names = compare_with_separate_reads(
        lambda: sc.scan(sc.read(tmp_path, version=2)[NUMBERS], by="site")
    )
    assert_describes(stats.group("S"), ALL[:168].query("site == 'S'")[NUMBERS])
    assert len(names) == 9


@pytest.mark.parametrize("write", [write_csvs, write_parquets])
def test_scan_coalesces_files_on_s3(write, s3, tmp_path):
    url = s3.put(write(tmp_path), "d")
    stats, names = compare_with_separate_reads(
        lambda: sc.scan(sc.read(url, storage_options=s3.options)[NUMBERS])
    )
    assert_describes(stats, ALL[NUMBERS])
    assert len(names) >= N_FILES - 2
