"""CSV as people save it gives the clean file's result, or a message that names the cause."""

import gzip
import re
import zipfile

import dask
import numpy as np
import pandas as pd
import pytest
from helpers import (
    BILL,
    BODY,
    PENGUIN_CORRELATIONS,
    assert_describes,
    correlated,
)

import streamcca as sc
from streamcca import config
from streamcca.readers import csv, csv_dialect


def format_csv(rows, **options):
    return rows.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def header(text, change):
    first, _, rest = text.partition("\n")
    return f"{change(first)}\n{rest}"


SPELLINGS = {
    "clean": format_csv,
    "semicolons": lambda rows: format_csv(rows, sep=";"),
    "tabs": lambda rows: format_csv(rows, sep="\t"),
    "bars": lambda rows: format_csv(rows, sep="|"),
    "decimal commas": lambda rows: format_csv(rows, sep=";", decimal=","),
    "decimal commas and tabs": lambda rows: format_csv(rows, sep="\t", decimal=","),
    "quoted decimal commas": lambda rows: format_csv(rows, decimal=","),
    "all quoted": lambda rows: format_csv(rows, quoting=1),
    "bom": lambda rows: "\ufeff" + format_csv(rows[[*BILL, *BODY, "species"]]),
    "crlf": lambda rows: format_csv(rows, lineterminator="\r\n"),
    "cr": lambda rows: format_csv(rows, lineterminator="\r"),
    "no last line end": lambda rows: format_csv(rows).rstrip(),
    "blank lines": lambda rows: "\n" + format_csv(rows, lineterminator="\n\n") + "  \n",
    "rows of separators": lambda rows: (
        format_csv(rows).replace("\nGentoo", "\n,,,,,,\nGentoo") + ",,,,,,\n"
    ),
    "title": lambda rows: "Penguins, 2007 to 2009\nSource: Palmer; LTER\n\n" + format_csv(rows),
    "padded title": lambda rows: "Penguins,,,,,,\n2009,,,,,,\n,,,,,,\n" + format_csv(rows),
    "title and crlf": lambda rows: (
        "sep=;\r\n\r\n" + format_csv(rows, sep=";", decimal=",", lineterminator="\r\n")
    ),
    "title and cr": lambda rows: "Penguins\r\r" + format_csv(rows, lineterminator="\r"),
    "upper-case header": lambda rows: header(format_csv(rows), str.upper),
    "spaced header": lambda rows: header(
        format_csv(rows), lambda line: line.title().replace("_", " ").replace(",", " , ")
    ),
    "spaces after commas": lambda rows: format_csv(rows).replace(",", ", "),
    "index": lambda rows: format_csv(rows, index=True),
    "trailing separators": lambda rows: format_csv(rows).replace("\n", ",\n"),
    "notes with separators": lambda rows: format_csv(
        rows.assign(note='a;b, "c"\nd|e', tags="x;y;z")
    ),
    "lists in cells": lambda rows: format_csv(rows.assign(tags="x;y;z")),
    "exponents": lambda rows: format_csv(rows, float_format="%.6E"),
    "numbers alone with decimal commas": lambda rows: format_csv(
        rows[BILL + BODY].astype(float), sep=";", decimal=","
    ),
}


def set_block_bytes(monkeypatch, size):
    for name in ("CSV_BLOCK_BYTES", "CSV_READ_BYTES", "CSV_THREAD_BYTES"):
        monkeypatch.setattr(config, name, size)


def write_csv(tmp_path, text, name="p.csv", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return tmp_path / name


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_scan_reads_dialect_variants(spelling, penguins, tmp_path):
    path = write_csv(tmp_path, SPELLINGS[spelling](penguins))
    assert_describes(sc.scan(path), penguins[BILL + BODY])
    model = sc.CCA().fit(sc.read(path)["bill_*"], sc.read(path)[BODY])
    assert model.correlations_ == pytest.approx(PENGUIN_CORRELATIONS, abs=5e-9)


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.bz2", "csv.xz", "csv.zip", "tsv", "txt"])
def test_scan_reads_each_compression_and_suffix(suffix, penguins, tmp_path):
    penguins.to_csv(tmp_path / f"p.{suffix}", index=False, sep="\t")
    assert_describes(sc.scan(tmp_path / f"p.{suffix}"), penguins[BILL + BODY])


@pytest.mark.parametrize(
    "missing", ["", "NA", " NA", "N/A", "#N/A", "null", "None", "<NA>", ".", "?", "\\N", "NaN", "-"]
)
def test_scan_recognizes_missing_value_markers(missing, penguins, tmp_path):
    penguins.loc[[0, 200], "bill_depth_mm"] = np.nan
    path = write_csv(tmp_path, "Title\n\n" + format_csv(penguins, na_rep=missing))
    assert_describes(sc.scan(path, missing="drop"), penguins[BILL + BODY].dropna())
    with pytest.raises(sc.InputError, match="column 'bill_depth_mm', line 4 has a missing value"):
        sc.scan(path)


@pytest.mark.parametrize("cell", ["tbd", "39.1 mm", "3,750", "39,1", "1 234", "<5"])
@pytest.mark.parametrize("row", [0, 332, 40_000])
def test_scan_names_non_numeric_cell(cell, row, penguins, tmp_path):
    rows = penguins.iloc[np.arange(max(row + 1, 333)) % 333].reset_index(drop=True).astype(str)
    rows.loc[row, "body_mass_g"] = cell
    path = write_csv(tmp_path, format_csv(rows))
    for data in (sc.read(path), sc.read(path)["body_mass_g"]):
        with pytest.raises(
            sc.InputError, match=rf"line {row + 2}, column 'body_mass_g': '{re.escape(cell)}'"
        ):
            sc.scan(data, missing="drop")


@pytest.mark.parametrize("form", ["${:.0f}", "{:.0f} g", "{:.0f}%"])
def test_scan_rejects_formatted_amounts(form, penguins, tmp_path):
    path = write_csv(
        tmp_path, format_csv(penguins.assign(body_mass_g=penguins.body_mass_g.map(form.format)))
    )
    with pytest.raises(sc.InputError, match="line 2, column 'body_mass_g'"):
        sc.scan(path)


def test_scan_rejects_ambiguous_numbers(tmp_path):
    path = write_csv(tmp_path, "a;b\n1.234;7\n12.500;9\n3.750;2\n")
    with pytest.raises(
        sc.InputError, match=r"line 2, column 'a': '1\.234' could be read .*decimal="
    ):
        sc.scan(path)
    assert_describes(sc.scan(sc.read(path, decimal=".")), [[1.234, 7], [12.5, 9], [3.75, 2]])
    assert_describes(sc.scan(sc.read(path, thousands=".")), [[1234, 7], [12500, 9], [3750, 2]])


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_scan_requires_explicit_encoding(encoding, penguins, tmp_path):
    path = write_csv(tmp_path, format_csv(penguins.replace("Adelie", "Adélie")), encoding=encoding)
    with pytest.raises(sc.InputError, match="not UTF-8.*encoding="):
        sc.scan(path)
    assert sc.scan(sc.read(path, encoding=encoding), by="species").groups[0] == "Adélie"


def test_scan_requires_header_line_without_header(penguins, tmp_path):
    path = write_csv(tmp_path, format_csv(penguins, header=False))
    with pytest.raises(sc.InputError, match="header_line=0"):
        sc.scan(path)
    assert_describes(sc.scan(sc.read(path, header_line=0)), penguins[BILL + BODY])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Adelie,Dream,1,2\n", "line 102 has 4 cells"),
        ('Adelie,Dream,1,2,3,4,"male\n', "line 102: a quote"),
        ('"Adelie,Dream,1,2,3,4,male\n', r"line \d+ has 1 cells.*quotes"),
    ],
)
def test_scan_names_malformed_line(line, message, penguins, tmp_path):
    lines = format_csv(penguins).splitlines(keepends=True)
    with pytest.raises(sc.InputError, match=message):
        sc.scan(write_csv(tmp_path, "".join([*lines[:101], line, *lines[101:]])))


def test_scan_rejects_total_row(penguins, tmp_path):
    path = write_csv(tmp_path, format_csv(penguins) + "Total,,14649.6,5715.9,66922,1400950,\n\n")
    with pytest.raises(sc.InputError, match="line 335 is labeled 'Total'"):
        sc.scan(path)
    assert (
        sc.scan(write_csv(tmp_path, format_csv(penguins.replace("female", "Total")))).n_rows == 333
    )


def test_scan_handles_type_change_in_later_block(tmp_path, monkeypatch):
    set_block_bytes(monkeypatch, 1000)
    path = write_csv(tmp_path, "a,b,c\n" + "1,,true\n" * 3000 + "1.5,2,FALSE\n4,3,True\n")
    with pytest.warns(sc.DataWarning):  # most rows are dropped
        assert_describes(sc.scan(path, missing="drop"), [[1.5, 2, 0], [4, 3, 1]])


def test_scan_matches_headers_across_dialects(penguins, tmp_path):
    (directory := tmp_path / "d").mkdir()
    write_csv(directory, SPELLINGS["decimal commas"](penguins[:100]), "1.csv")
    sc.update(tmp_path / "s", directory, by="species")
    write_csv(directory, SPELLINGS["spaced header"](penguins[100:].iloc[:, ::-1]), "2.csv")
    assert_describes(sc.update(tmp_path / "s", directory), penguins[BILL + BODY])
    assert_describes(sc.scan(directory), penguins[BILL + BODY])


@pytest.mark.parametrize("first", ["clean", "semicolons", "decimal commas", "title", "all quoted"])
def test_scan_detects_dialect_per_file(first, penguins, tmp_path):
    rows, columns = penguins.dropna(), BILL + BODY
    (tmp_path / "0.csv").write_text(SPELLINGS[first](rows), "utf-8", newline="")
    for spell in SPELLINGS.values():
        (tmp_path / "1.csv").write_text(spell(rows), "utf-8", newline="")
        assert_describes(sc.scan(sc.read(tmp_path)[columns]), np.tile(rows[columns], (2, 1)))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("a;b\n1.5;2\n2.5;3\n", "a;b\n1.234;2\n2.345;3\n", "more than one way"),
        ("a,b\n1,x\n2,y\n", "a,b\n1,2\n2,3\n", "'x' is not a number"),
    ],
)
def test_scan_rejects_ambiguous_file_after_unambiguous_one(first, second, message, tmp_path):
    (tmp_path / "0.csv").write_text(first)
    (tmp_path / "1.csv").write_text(second)
    with pytest.raises(sc.InputError, match=message):
        sc.scan(tmp_path)


def format_numbered_rows(line, n_rows=40):
    return "".join(line.format(i=i, m=i % 5, n=i + 1) + "\n" for i in range(n_rows))


@pytest.mark.parametrize(
    ("head", "line", "names"),
    [
        ("y,2020", "{i},{m}", ["y", "2020"]),
        ("2020,y", "{i},{m}", ["2020", "y"]),
        ("Yields\ny;2020", "{i};{m}", ["y", "2020"]),
        ('"a","b"', '"r{i}",{i},{m}', ["a", "b"]),  # R's write.table, in four ways
        ('"a","b"', '"{n}",{i},{m}', ["a", "b"]),
        ("a\tb", "gene{i}\t{i}\t{m}", ["a", "b"]),
        ("a;b", "{n};{i},0;{m}", ["a", "b"]),
        ('"","a","b"', '"{n}",{i},{m}', ["a", "b"]),  # R's write.csv
        (",,,a,b", "{n},{n},{n},{i},{m}", ["a", "b"]),  # pandas' index of three levels
        ("a,b", "{i},{m},", ["a", "b"]),
        ("a,size,b", '{i},5" pipe,{m}', ["a", "b"]),
        ("a,note,b", '{i},"Dear Sir,\nyes, no, 3,\nthanks, Bo",{m}', ["a", "b"]),
        ("note,a,b", '"one,\ntwo",{i},{m}', ["a", "b"]),
    ],
)
@pytest.mark.parametrize("n_rows", [40, 60])
def test_scan_reads_unambiguous_headers_and_quotes(head, line, names, n_rows, tmp_path):
    stats = sc.scan(write_csv(tmp_path, f"{head}\n{format_numbered_rows(line, n_rows)}"))
    assert list(stats.columns) == names
    assert_describes(stats, [[i, i % 5] for i in range(n_rows)])


@pytest.mark.parametrize("line", ["{m},{i},{i}", "{i}.5,{i},{m}"])
def test_scan_rejects_short_header(line, tmp_path):
    with pytest.raises(sc.InputError, match="line 2 has 3 cells, but the header has 2"):
        sc.scan(write_csv(tmp_path, f"a,b\n{format_numbered_rows(line)}"))


def test_scan_reads_single_column_with_decimal_commas(tmp_path):
    stats = sc.scan(write_csv(tmp_path, "a\n" + format_numbered_rows("{n},5")))
    assert_describes(stats, np.arange(40)[:, None] + 1.5)


@pytest.mark.parametrize("column", range(3))
@pytest.mark.parametrize("marks", [(20, 70), (0, 1), (98, 99)])
@pytest.mark.parametrize("mark", ['"', '"so'])
def test_scan_loses_no_rows_to_unclosed_quotes(column, marks, mark, tmp_path):
    rows = [["a", "b"], *([str(i), str(i % 7)] for i in range(100))]
    for at, row in enumerate(rows, -1):
        row.insert(column, mark if at in marks else "ok")
    path = write_csv(tmp_path, "".join(",".join(row) + "\n" for row in rows))
    with pytest.raises(sc.InputError, match=f"line {marks[0] + 2}: a quote .* quoting=False"):
        sc.scan(path)
    assert_describes(sc.scan(sc.read(path, quoting=False)), [[i, i % 7] for i in range(100)])
    assert sc.scan(sc.read(path, quoting=True)).n_rows == 100 - (marks[1] - marks[0])


@pytest.mark.parametrize("label", ["mean", "sum", "Total"])
def test_scan_accepts_any_label_on_ordinary_last_row(label, tmp_path):
    text = f"a,b,pooling\n{format_numbered_rows('{i},{m},max', 39)}39,4,{label}\n"
    assert_describes(sc.scan(write_csv(tmp_path, text)), [[i, i % 5] for i in range(40)])


@pytest.mark.parametrize("block_bytes", [1000, 1 << 20])
@pytest.mark.parametrize(
    "line",
    [
        "Mean,,43.99,17.16,200.97,4207.06,",
        "Average:,,44,17,201,4207,",
        '"Grand total",,,,,1400950,',
        "Total (n=333),,14649.6,5715.9,200.97,1400950,",
        "Sum,,14000,5000,60000,1300000,",  # of rows that were edited since
    ],
)
def test_scan_rejects_summary_rows(line, block_bytes, penguins, tmp_path, monkeypatch):
    set_block_bytes(monkeypatch, block_bytes)
    with pytest.raises(sc.InputError, match="line 335 is labeled"):
        sc.scan(write_csv(tmp_path, f"{format_csv(penguins)}{line}\n"), missing="drop")


AXES = {
    "nanometres": np.arange(400, 460, 2),
    "falling wavenumbers": np.round(4000 - 3.857 * np.arange(30)),
    "not contiguous": np.r_[900:910, 950:960] + 0.5,
    "years": np.arange(2019, 2022),
    "pandas' default": np.arange(12),
}


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("ids", ["none", "text", "numbers", "unnamed", "row names"])
@pytest.mark.parametrize("title", ["", "Spectra\n"])
def test_scan_accepts_wavelengths_as_header(axis, ids, title, tmp_path):
    rows = pd.DataFrame(correlated(25, len(AXES[axis])), columns=AXES[axis].astype(str))
    options = {
        "none": {},
        "text": {"index": True, "index_label": "sample", "sep": ";", "decimal": ","},
        "numbers": {"index": True, "index_label": "id"},
        "unnamed": {"index": True},
        "row names": {"index": True, "index_label": False},
    }[ids]
    rows.index = rows.index.map("s{}".format) if ids in ("text", "row names") else rows.index
    data = sc.read(write_csv(tmp_path, title + format_csv(rows, **options)))
    assert_describes(sc.scan(data[list(rows)]), rows)


def test_scan_does_not_take_data_row_for_wavelengths(tmp_path):
    random = np.random.default_rng(0)
    for width in [3, 4, 5, 12] * 10:
        for values in (
            random.integers(1, 6, (30, width)),
            random.random((30, width)).cumsum(1),
            np.arange(30 * width).reshape(30, width),
        ):
            with pytest.raises(sc.InputError, match="header_line=0"):
                sc.scan(write_csv(tmp_path, format_csv(pd.DataFrame(values), header=False)))


@pytest.mark.parametrize("seed", range(12))
def test_scan_is_independent_of_block_size(seed, tmp_path, monkeypatch):
    random = np.random.default_rng(seed)
    set_block_bytes(monkeypatch, int(random.integers(100, 3000)))
    values = correlated(300, 2, seed)
    lines = [f"{a},x,{b}" for a, b in values]
    at = int(random.integers(150, 300))
    lines[at] = [
        f"\n{lines[at]}",
        f" ,,\n{lines[at]}",
        lines[at].replace("x", '"x\ny"'),
        f"{lines[at - 1]}\r{lines[at]}",
        lines[at].replace(",", " ,"),
        f"?,x,1\n{lines[at]}",
    ][seed % 6]
    values = np.insert(values, at, values[at - 1], 0) if seed % 6 == 3 else values
    text = "\n".join(["Title", "a,note,b", *lines]).replace("\n", "\r\n" if seed > 5 else "\n")
    with dask.config.set(num_workers=2):
        assert_describes(sc.scan(write_csv(tmp_path, text), missing="drop"), values)
        with pytest.raises(sc.InputError, match=f"line {len(text.splitlines()) + 1}, column 'b'"):
            sc.scan(write_csv(tmp_path, text + "\n1,x,oops\n"), missing="drop")


@pytest.mark.parametrize("column", range(3))
@pytest.mark.parametrize("block_bytes", range(101, 120, 3))
def test_scan_handles_block_boundary_in_quoted_cell(column, block_bytes, tmp_path, monkeypatch):
    set_block_bytes(monkeypatch, block_bytes)
    rows = pd.DataFrame({"a": np.arange(60), "b": np.arange(60) % 7})
    rows.insert(column, "note", ["plain"] * 20 + ["one\ntwo\nthree"] * 40)
    stats = sc.scan(write_csv(tmp_path, format_csv(rows)), by="note")
    assert stats.groups == ["one\ntwo\nthree", "plain"]
    assert_describes(stats.group("one\ntwo\nthree"), rows[["a", "b"]][20:])


def test_scan_reads_long_file_without_line_feeds(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "CSV_READ_BYTES", 1000)
    monkeypatch.setattr(csv_dialect, "MAX_LINE_BYTES", 1003)
    rows = pd.DataFrame({"a": correlated(400, 1)[:, 0]})
    assert_describes(sc.scan(write_csv(tmp_path, format_csv(rows, lineterminator="\r"))), rows)


@pytest.mark.parametrize(
    ("line", "n_dropped"), [("NA,NA,", 1), (",,x", 1), (",,", 0), ('"", ,', 0)]
)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("at", [0, 20, 40])
def test_scan_counts_row_of_missing_values_but_not_blank_row(line, n_dropped, end, at, tmp_path):
    lines = format_numbered_rows("{i},{m},x").splitlines()
    text = end.join(["a,b,note", *lines[:at], line, *lines[at:]])
    stats = sc.scan(write_csv(tmp_path, text), missing="drop")
    assert stats.n_dropped == n_dropped
    assert_describes(stats, [[i, i % 5] for i in range(40)])


@pytest.mark.parametrize("n_rows", [10, 100])
def test_scan_keeps_long_integers_exact(n_rows, tmp_path):
    path = write_csv(tmp_path, "t,b\n" + "".join(f"{2**60 + i},{i % 5}\n" for i in range(n_rows)))
    assert sc.scan(path).cov().iloc[0, 0] == pytest.approx(np.arange(n_rows).var(ddof=1), 1e-12)


@pytest.mark.parametrize("n_before", [0, 2000])
@pytest.mark.parametrize("suffix", ["csv", "csv.gz"])
@pytest.mark.parametrize("line", [b"1" * (9 << 20), b"1," * 500_001], ids=["long", "wide"])
def test_scan_rejects_line_over_size_limit(n_before, suffix, line, tmp_path):
    content = b"a,b\n" + b"1,2\n" * n_before + line + b"\n"
    (path := tmp_path / f"p.{suffix}").write_bytes(
        gzip.compress(content, 1) if suffix == "csv.gz" else content
    )
    with pytest.raises(sc.InputError, match=f"line {n_before + 2} is past the limit"):
        sc.scan(path)


def test_scan_normalizes_headers_in_linear_time(tmp_path, monkeypatch):
    names, calls, fold = [f"Gene {i}" for i in range(300)], [], csv.normalize_header
    monkeypatch.setattr(csv, "normalize_header", lambda name: calls.append(name) or fold(name))
    rows = pd.DataFrame(correlated(6, 300), columns=names)
    write_csv(tmp_path, format_csv(rows[:3]), "0.csv")
    write_csv(tmp_path, header(format_csv(rows[3:].iloc[:, ::-1]), str.upper), "1.csv")
    assert_describes(sc.scan(tmp_path), rows)
    assert len(calls) < 20 * len(names)


def test_scan_rejects_archive_without_exactly_one_file(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "p.csv.zip", "w") as archive:
        archive.writestr("__MACOSX/._a.csv", "")
        archive.writestr("a.csv", "a,b\n1,2\n3,5\n")
    assert_describes(sc.scan(path), [[1, 2], [3, 5]])
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("b.csv", "a,b\n1,2\n")
    with pytest.raises(sc.InputError, match="holds 2 files"):
        sc.scan(path)
    for suffix in ("zip", "xz", "gz"):
        with pytest.raises(sc.InputError, match="damaged"):
            sc.scan(write_csv(tmp_path, "not an archive", f"bad.csv.{suffix}"))


def test_read_rejects_unknown_encoding(tmp_path):
    with pytest.raises(sc.InputError, match="'utf-9' is not a known encoding"):
        sc.scan(sc.read(write_csv(tmp_path, "a,b\n1,2\n3,5\n"), encoding="utf-9"))


def test_scan_validates_unsampled_file(penguins, tmp_path):
    for index, start in enumerate(range(0, 333, 10)):
        spell = SPELLINGS["title and crlf" if index == 5 else "clean"]
        write_csv(tmp_path, spell(penguins[start : start + 10]), f"{index}.csv")
    assert_describes(sc.scan(tmp_path), penguins[BILL + BODY])


@pytest.mark.filterwarnings("ignore:missing=.drop. left out")
@pytest.mark.parametrize("share", [0.1, 0.7])
def test_scan_applies_text_na_values(tmp_path, share):
    rng = np.random.default_rng(5)
    rows = pd.DataFrame(rng.normal(size=(300, 3)), columns=list("abc"))
    rows.loc[rng.random(300) < share, "b"] = np.nan
    rows.to_csv(tmp_path / "lab.csv", index=False, na_rep=" n.d.")
    stats = sc.scan(sc.read(tmp_path / "lab.csv", na_values=["n.d."]), missing="drop")
    assert_describes(stats, rows.dropna().to_numpy())


def format_counts(labels, extra_rows):
    """Return a CSV text of counts, and the counts. `extra_rows` maps an index to a further line."""
    counts = np.random.default_rng(0).integers(1, 100, (len(labels), 2))
    lines = [f"{label},{a},{b}" for label, (a, b) in zip(labels, counts, strict=True)]
    for index, line in extra_rows.items():
        lines.insert(index, line.format(*counts.sum(axis=0)))
    return "\n".join(["label,a,b", *lines, ""]), counts


@pytest.mark.parametrize("file_count", [1, 40])
@pytest.mark.parametrize(
    ("extra_rows", "line"),
    [
        ({0: "Total,{},{}"}, 2),
        ({40: "Total,{},{}", 41: "Source: census,,"}, 42),
        ({40: "Total,{},{}", 41: "Mean,50,50", 42: "Note,,"}, 42),
    ],
)
def test_scan_rejects_total_row_at_either_end(extra_rows, line, file_count, tmp_path):
    labels = [f"region{index}" for index in range(40)]
    for index in range(file_count):
        text, _ = format_counts(labels, extra_rows if index == file_count // 2 else {})
        (tmp_path / f"{index}.csv").write_text(text)
    with pytest.raises(sc.InputError, match=f"{file_count // 2}.csv, line {line} .* 'Total'"):
        sc.scan(tmp_path, missing="drop")


@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "%m/%d/%Y", "%d.%m.%y", "%d-%b-%Y", "%Y-%m"])
@pytest.mark.parametrize("index", [0, 1, 30])
def test_scan_rejects_word_in_date_column_unless_declared_missing(index, date_format, tmp_path):
    dates = pd.date_range("2020-01-01", periods=30, freq="MS").strftime(date_format)
    text, counts = format_counts(dates, {index: "Codes:,5,2"})
    path = write_csv(tmp_path, text)
    with pytest.raises(sc.InputError, match=f"line {index + 2} has 'Codes:'.*na_values"):
        sc.scan(path)
    assert_describes(sc.scan(sc.read(path, na_values=["Codes:"])), [*counts, [5, 2]])


def test_scan_accepts_missing_date_and_footnote(tmp_path):
    dates = ["NA", "NaT", *pd.date_range("2020-01-01", periods=30).strftime("%Y-%m-%d")]
    text, counts = format_counts(dates, {32: "Source: census,,"})
    assert_describes(sc.scan(write_csv(tmp_path, text), missing="drop"), counts)
