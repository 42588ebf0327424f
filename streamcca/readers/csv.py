"""CSV files: convert cells to values, and reject rows that are not observations."""

import bisect
import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import compress, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from streamcca import config
from streamcca.exceptions import InputError
from streamcca.kernels.buffers import as_arrow
from streamcca.readers import csv_dialect
from streamcca.readers.base import (
    Batch,
    Batching,
    ColumnRequest,
    Field,
    FragmentWithHeader,
    Kind,
    ReadOptions,
    create_missing_column_error,
)
from streamcca.readers.csv_dialect import (
    BLANK,
    BLANK_CELLS,
    GROUPED,
    MISSING,
    NUMBER,
    Dialect,
    find_dialect,
)
from streamcca.readers.discovery import File
from streamcca.readers.files import FileFragment, ParsedFiles, SampledDataset, translate_read_errors
from streamcca.storage.registry import is_compressed
from streamcca.types import Array

MISSING_LABELS = ["", "NA", "N/A", "#N/A", "NULL", "\\N"]  # "None" or "-" may be categories
TOTAL = re.compile(r"((grand |sub)?totals?|sum|average|avg|mean)\b.{0,20}", re.IGNORECASE)
EDGE_ROW_COUNT = 10  # at each end of a file, in which totals, codes and footnotes are looked for
_MISSING_DATES = MISSING | {"nat"}
_BLANK_LINE = re.compile(rf"[\r\n][{BLANK_CELLS}]+(?![^\r\n])".encode())


def _drop_blank_rows(table: pa.RecordBatch) -> pa.RecordBatch:
    is_filled = False
    for column in table.columns:
        is_filled = pc.or_(is_filled, pc.not_equal(pc.utf8_trim(column, BLANK), ""))
        if pc.all(is_filled).as_py():
            return table
    return table.filter(is_filled)


def _find_unclosed_quote(table: pa.RecordBatch, dialect: Dialect) -> tuple[int, int] | None:
    """Return the (row, column) of a cell that spans the end of its row and the start of another."""
    separator = re.escape(dialect.separator)
    number = rf"[^\w{separator}\r\n]*(\d[^{separator}\r\n]*|(?i:n/?a|nan|null|none|true|false)?)"
    text = rf'("[^"]*"|[^{separator}\r\n]*)'
    patterns = [number if is_numeric else text for is_numeric in dialect.numeric]
    for index, column in enumerate(table.columns):
        content = column.buffers()[2].to_pybytes() if isinstance(column, pa.StringArray) else b""
        if b"\n" in content or b"\r" in content:
            row_end = "".join(separator + pattern for pattern in patterns[index + 1 :][-20:])
            row_start = "".join(pattern + separator for pattern in patterns[: min(index, 20)])
            is_match = pc.match_substring_regex(column, rf"{row_end}[\r\n]+{row_start}")
            if is_match.true_count:
                return pc.index(is_match, True).as_py(), index
    return None


def _find_labeled_rows(table: pa.RecordBatch, rows: Array, dialect: Dialect) -> dict[int, str]:
    """Return the labels in `rows` that are like "Total", or are a word in place of a date."""
    labels: dict[int, str] = {}
    for index, column in enumerate(table.columns):
        if not isinstance(column, pa.StringArray):
            continue
        is_date_column = index == 0 and dialect.starts_with_dates
        cells = column.take(as_arrow(rows)).to_pylist()
        for row, label in zip(rows.tolist(), map(str.strip, cells), strict=True):
            is_word = is_date_column and label[:1].isalpha() and label.lower() not in _MISSING_DATES
            if is_word or TOTAL.fullmatch(label):
                labels.setdefault(row, label)
    return labels


def get_edge_rows(lengths: Sequence[int]) -> Array:
    """Return the first and last `EDGE_ROW_COUNT` rows of consecutive runs with these `lengths`."""
    stops = np.cumsum(lengths)[:, None]
    starts = stops - np.array(lengths)[:, None]
    offsets = np.arange(EDGE_ROW_COUNT)
    rows = np.hstack([starts + offsets, stops - 1 - offsets])
    return np.unique(rows[(starts <= rows) & (rows < stops)])


def compare_with_other_rows(
    tables: Iterable[pa.RecordBatch], candidates: Collection[int]
) -> tuple[dict[int, Array], set[int]]:
    """Return the numbers of each row in `candidates`, and those rows that sum up the other rows.

    Most numbers of such a row are their column's sum or mean, or over twice any other value.
    """
    total, count, peak, offset = 0.0, 0, 0.0, 0
    values: dict[int, Array] = {}
    for table in tables:
        block = np.column_stack([column.to_numpy(zero_copy_only=False) for column in table])
        indices = [row - offset for row in candidates if 0 <= row - offset < len(block)]
        values |= {offset + index: block[index] for index in indices}
        others = np.delete(block, indices, axis=0)
        total = total + np.nansum(others, 0, float)
        count = count + np.isfinite(others).sum(0)
        peak = np.fmax(peak, np.fmax.reduce(abs(others), initial=0))
        offset += len(block)
    totals = set()
    for row, numbers in values.items():
        rounding = [0.51 * 10.0 ** -len(f"{value:.10g}".partition(".")[2]) for value in numbers]
        fits = np.isclose(numbers, [total, total / np.maximum(count, 1)], 1e-9, rounding).any(0)
        if np.any(count) and 2 * sum(fits | (abs(numbers) > 2 * peak)) > sum(np.isfinite(numbers)):
            totals.add(row)
    return values, totals


def _to_validated_batch(table: pa.Table, floats: list[int], lines: Array) -> pa.RecordBatch:
    """Raise ArrowInvalid if a row is blank, a number may be rounded, or a quote is unclosed."""
    if len(table) and "\n" not in str(table[-1][-1]):
        (batch,) = table.combine_chunks().to_batches()
        values = batch.select(floats).to_tensor(null_to_nan=True, row_major=False).to_numpy()
        has_empty_row = np.isnan(values[np.isnan(values[:, 0])]).all(axis=1).any()
        has_blank = has_empty_row and _BLANK_LINE.search(b"\n" + lines.tobytes())
        magnitude = max(np.fmax.reduce(values, None), -np.fmin.reduce(values, None))
        if not (has_blank or magnitude >= 2**53):
            return batch
    raise pa.ArrowInvalid


def _can_coalesce_files(table: pa.RecordBatch, lengths: Sequence[int], dialect: Dialect) -> bool:
    """Return False if any file may hold a row of totals, or numbers where the first has text."""
    number = rf"(?i)^\s*({NUMBER})\s*$"
    for column, is_numeric in zip(table.columns, dialect.numeric, strict=True):
        is_text = isinstance(column, pa.StringArray) and not is_numeric
        if is_text and pc.match_substring_regex(column.unique(), number).true_count:
            return False
    return not _find_labeled_rows(table, get_edge_rows(lengths), dialect)


def as_numbers(text: pa.Array, decimal: str | None, thousands: str | None) -> pa.Array | None:
    """Parse `text` as numbers. Return None if a cell is not a number."""
    for is_regular in (True, False) if decimal == "." and not thousands else (False,):
        if is_regular:
            cells = _trim_cells(text, MISSING_LABELS)
        else:
            cells = _normalize_numbers(text, decimal, thousands)
        for dtype in (pa.int64(), pa.float64()):  # int64 keeps every digit
            with contextlib.suppress(pa.ArrowInvalid):
                cells[:8].cast(dtype)  # a failing cast takes as long as a whole one
                return cells.cast(dtype)
    return None


def _find_invalid_number(
    text: pa.Array, decimal: str | None, thousands: str | None
) -> tuple[int, str]:
    marks = decimal, thousands
    row = bisect.bisect(range(len(text)), 0, key=lambda n: not as_numbers(text[: n + 1], *marks))
    if re.fullmatch(r"[-+−]?\d[\d.,'’\s]*", cell := text[row].as_py().strip()):
        return row, (
            f"{cell!r} could be read in more than one way. Say how numbers are written, with "
            "decimal= and thousands= (--decimal, --thousands)."
        )
    return row, (
        f"{cell!r} is not a number. Correct or empty that cell, or remove a row that is not data; "
        "if the column holds categories, list it in categorical=."
    )


def _normalize_numbers(text: pa.Array, decimal: str | None, thousands: str | None) -> pa.Array:
    """Rewrite numbers in the form that Arrow parses. Ambiguous cells stay unparsable."""
    text = pc.utf8_lower(pc.utf8_trim(text, ' "'))
    text = pc.replace_substring(_trim_cells(text, MISSING), "−", "-")
    for word, digit in (("true", "1"), ("false", "0")):
        text = pc.if_else(pc.equal(text, word), digit, text)
    if thousands:
        grouped = rf"^[-+]?\d{{1,3}}(\Q{thousands}\E\d{{3}})+([.,]\d*)?$"
        joined = pc.replace_substring(text, thousands, "")
        text = pc.if_else(pc.match_substring_regex(text, grouped), joined, text)
    if decimal == ",":
        return pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
    return text if decimal else pc.if_else(pc.match_substring_regex(text, GROUPED), "?", text)


def _trim_cells(text: pa.Array, missing: Iterable[str]) -> pa.Array:
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(text, pa.array(missing)), pa.scalar(None, pa.string()), text)


Requests = Sequence[ColumnRequest]
ColumnIndices = list[tuple[int, str]]  # the column index and the form of each request

_NULLS = [*MISSING, *map(str.upper, MISSING), "None"]


def normalize_header(name: str) -> str:
    """Return a key for `name` that ignores letter case and spacing."""
    return re.sub(r"[\s_]+", "_", name.strip()).casefold()


@functools.lru_cache(4)
def _index_headers(names: tuple[str, ...]) -> dict[str, list[int]]:
    indices = defaultdict[str, list[int]](list)
    for index, name in enumerate(names):
        indices[normalize_header(name)].append(index)
    return indices


class CsvFragment(FileFragment, FragmentWithHeader):
    def __init__(self, file: File, options: ReadOptions) -> None:
        super().__init__(file)
        self._options, self.dialect = options, find_dialect(file, options)
        self._open = functools.partial(csv_dialect.open_bytes, file, options)
        self.signature = self.dialect.names, self.dialect.numeric
        self._codes = [code for code in options.na_values if isinstance(code, str)]

    def is_column_missing(self, name: str) -> bool:
        return normalize_header(name) not in _index_headers(self.dialect.names)

    def find_indices(self, requests: Requests) -> Iterator[tuple[int, str]]:
        names = self.dialect.names
        by_key = _index_headers(names)
        for name, form, _ in requests:
            matches = by_key.get(normalize_header(name))
            if not matches:
                raise create_missing_column_error(name, self.name)
            indices = [index for index in matches if names[index] == name] or matches
            if len(indices) > 1:
                raise InputError(f"{self.name} has several columns named {name!r}. Rename them.")
            yield indices[0], form

    def read_batches(
        self, requests: Requests, start: int, stop: int | None, batching: Batching
    ) -> Iterator[Batch]:
        selection, rows = list(self.find_indices(requests)), range(0)
        labels: dict[int, str] = {}
        with self.check_version_on_exit():
            for table in self._iter_tables(selection, batching.threads):
                table = table[: None if stop is None else stop - rows.stop]
                self._check_quotes(table, rows.stop)
                rows = range(rows.stop, rows.stop + len(table))
                edges = get_edge_rows([len(table)])
                for row, label in _find_labeled_rows(table, edges, self.dialect).items():
                    labels[rows[row]] = label
                values = self.convert_columns(table, selection, rows.start)
                yield Batch(values, self.name, rows, self.seed, self._find_line)
                if rows.stop == stop:
                    return
            edge_rows = labels.keys() & get_edge_rows([rows.stop]).tolist()
            self._check_labeled_rows({row: labels[row] for row in edge_rows}, selection)

    def _iter_tables(self, selection: ColumnIndices, threads: bool) -> Iterator[pa.RecordBatch]:
        """Yield blocks with parsed numbers and, from the first irregular block on, with text."""
        parsed_count = read_count = 0
        if floats := self.list_float_columns(selection):
            skip_count = self.dialect.header_line
            with contextlib.suppress(pa.ArrowInvalid), self._open() as stream:
                # Blocks are split here, since Arrow's streaming reader has only one thread.
                for lines in csv_dialect.iter_blocks(stream):
                    table = self.parse_block(lines, floats, skip_count, threads)
                    skip_count = 0
                    parsed_count += len(table)
                    yield table
                return
        try:
            with self._open() as stream:
                tables = csv.open_csv(stream, *self._build_arrow_options([]))
                for table in map(_drop_blank_rows, tables):
                    yield from filter(len, [table[max(parsed_count - read_count, 0) :]])
                    read_count += len(table)
        except pa.ArrowInvalid:
            for line, cells in self._iter_records():
                if len(cells) != len(self.dialect.names):
                    raise InputError(
                        f"{self.name}, line {line} has {len(cells)} cells, but the header has "
                        f"{len(self.dialect.names)}. Correct or remove that line, and check its "
                        "quotes; quoting=False (--no-quoting) makes them ordinary characters."
                    ) from None
            # Arrow also fails if no rows are left, which is not an error here.
            if self._find_line(max(parsed_count, read_count)):
                raise

    def list_float_columns(self, selection: ColumnIndices) -> list[int]:
        """Return the columns that Arrow can parse as numbers, if their cells are regular."""
        if not self.dialect.decimal or self._options.thousands or self._codes:
            return []
        non_numeric = {index for index, form in selection if form != "numbers"}
        return list({index for index, _ in selection} - non_numeric)

    def parse_block(
        self, lines: Array, floats: list[int], skip_count: int, threads: bool
    ) -> pa.RecordBatch:
        read_options, parse_options, _ = options = self._build_arrow_options(floats)
        read_options.use_threads = threads
        read_options.block_size = config.CSV_THREAD_BYTES
        read_options.skip_rows = skip_count
        parse_options.newlines_in_values = csv_dialect.has_byte(lines, b'"')
        return _to_validated_batch(csv.read_csv(pa.py_buffer(lines), *options), floats, lines)

    def _build_arrow_options(self, floats: list[int]) -> tuple[Any, ...]:
        """Declare all types, since one inferred from the first block may fail on later blocks."""
        types = {str(index): pa.string() for index in range(len(self.dialect.names))}
        types |= {str(index): pa.float64() for index in floats}
        size, skipped = config.CSV_BLOCK_BYTES, self.dialect.header_line
        read_options = csv.ReadOptions(column_names=list(types), skip_rows=skipped, block_size=size)
        parse_options = csv.ParseOptions(
            delimiter=self.dialect.separator,
            quote_char=self._options.quoting is not False and '"',
            newlines_in_values=True,
            invalid_row_handler=lambda row: (
                "error" if row.text.strip(csv_dialect.BLANK) else "skip"
            ),
        )
        convert_options = csv.ConvertOptions(column_types=types, null_values=_NULLS)
        convert_options.decimal_point = self.dialect.decimal or "."
        return read_options, parse_options, convert_options

    def _iter_records(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the data rows with their line numbers. This is slow, and only for messages."""
        with translate_read_errors(self.file), self._open() as stream:
            lines = csv_dialect.iter_lines(stream, self.name)
            rows = csv_dialect.iter_records(lines, self.dialect.separator, self._options)
            yield from (row for row in rows if row[0] > self.dialect.header_line)

    def _find_line(self, row: int) -> int:
        return next(islice(self._iter_records(), row, None), (0,))[0]

    def convert_columns(
        self, table: pa.RecordBatch, selection: ColumnIndices, first_row: int
    ) -> pa.RecordBatch:
        columns = [
            self._convert_column(table[index], index, form, first_row) for index, form in selection
        ]
        return pa.RecordBatch.from_arrays(columns, [""] * len(selection))

    def _convert_column(self, column: pa.Array, index: int, form: str, first_row: int) -> pa.Array:
        if form == "raw" or isinstance(column, pa.DoubleArray):
            return column
        column = _trim_cells(column, self._codes) if self._codes else column
        marks = self.dialect.decimal, self._options.thousands
        is_numeric = form == "numbers" or self.dialect.numeric[index]
        if is_numeric and (numbers := as_numbers(column, *marks)):
            return numbers
        if form == "labels":
            return _trim_cells(column, MISSING_LABELS)
        row, reason = _find_invalid_number(column, *marks)
        line, name = self._find_line(first_row + row), self.dialect.names[index]
        raise InputError(f"{self.name}, line {line}, column {name!r}: {reason}")

    def _check_quotes(self, table: pa.RecordBatch, first_row: int) -> None:
        """Reject an unclosed quote, which Arrow silently extends over the following rows."""
        if self._options.quoting is None and (cell := _find_unclosed_quote(table, self.dialect)):
            row, index = first_row + cell[0], cell[1]
            line = self._find_line(row - 1) if row else self.dialect.header_line
            raise InputError(
                f"{self.name}, line {line + 1}: a quote in column {self.dialect.names[index]!r} "
                "runs on over what look like further rows. Pass quoting=False (--no-quoting) if "
                "quotes are ordinary characters here, or quoting=True if it is all one cell."
            )

    def _check_labeled_rows(self, labels: dict[int, str], selection: ColumnIndices) -> None:
        """Reject a row of sums or means, and a row of numbers that has a word for its date."""
        labels = {row: label for row, label in labels.items() if label not in self._codes}
        numeric = [(index, form) for index, form in selection if form == "numbers"]
        if not (labels and numeric):
            return
        tables = (
            self.convert_columns(table, numeric, 0) for table in self._iter_tables(numeric, False)
        )
        values, totals = compare_with_other_rows(tables, labels)
        for row, label in sorted(labels.items()):
            if row in totals:
                raise InputError(
                    f"{self.name}, line {self._find_line(row)} is labeled {label!r}, and its "
                    "numbers sum up the other rows. Remove that line."
                )
            is_undated = self.dialect.starts_with_dates and not TOTAL.fullmatch(label)
            if is_undated and np.isfinite(values[row]).any():
                raise InputError(
                    f"{self.name}, line {self._find_line(row)} has {label!r} in place of a date, "
                    "so it may not be an observation. Remove that line, or pass "
                    f"na_values=[{label!r}] to count it."
                )


class CsvDataset(SampledDataset):
    normalize_name = staticmethod(normalize_header)

    def open_fragment(self, file: File, cache_header: bool = False) -> CsvFragment:
        return CsvFragment(file, self.options)

    @functools.cached_property
    def fields(self) -> dict[str, Field]:  # type: ignore[override]
        spellings: dict[str, str] = {}
        numeric_flags, integer_names = defaultdict[str, set[bool | None]](set), set[str]()
        dialects = {example.signature: example.dialect for example in self.examples}
        for dialect in dialects.values():
            for name, is_numeric in zip(dialect.names, dialect.numeric, strict=True):
                if name not in numeric_flags:
                    name = spellings.get(normalize_header(name), name)
                numeric_flags[name].add(is_numeric)
            spellings = {normalize_header(name): name for name in dialect.names} | spellings
            is_integer = (cell.strip().isdigit() for cell in dialect.first_row)
            integer_names.update(compress(dialect.names, is_integer))
        numeric_flags.pop("", None)  # a row index, or the column after a trailing separator
        fields = {}
        for name, flags in numeric_flags.items():
            if flags - {None} == {False}:
                fields[name] = Field(Kind.LABEL)
            else:
                in_globs = not re.fullmatch(r"Unnamed: \d+", name)
                fields[name] = Field(Kind.NUMBER, False, in_globs, name in integer_names)
        return fields

    def get_row_labels(self) -> str | None:
        """Return the name of the column of row names, as pandas and R write it, if any."""
        name = self.examples[0].dialect.names[0] if self.examples else None
        return name if name in ("", "Unnamed: 0") else None

    def list_untyped_fields(self) -> set[str]:
        columns = (zip(p.dialect.names, p.dialect.numeric, strict=True) for p in self.examples)
        return {
            name for pairs in columns for name, is_numeric in pairs if name and is_numeric is None
        }

    def can_coalesce(self, requests: Requests) -> bool:
        """Unless the separator is a comma, the decimal mark must be detected in each file."""
        example = self.fragments[0]
        if self.options.encoding or is_compressed(example.file.location.name):
            return False
        if any(example.is_column_missing(request.name) for request in requests):
            return False
        marks = example.dialect.separator, example.dialect.decimal
        if marks != (",", ".") and not self.options.decimal:
            return False
        return bool(example.list_float_columns(list(example.find_indices(requests))))

    def parse_coalesced(
        self,
        fragments: Sequence[FileFragment],
        contents: Sequence[bytes],
        requests: Requests,
        batching: Batching,
    ) -> ParsedFiles | None:
        example = self.fragments[0]
        dialect, selection = example.dialect, list(example.find_indices(requests))
        if not (bodies := csv_dialect.concatenate_bodies(contents, dialect.head.encode())):
            return None
        lines, lengths = bodies
        table = example.parse_block(
            lines, example.list_float_columns(selection), 0, batching.threads
        )
        # Blank lines, and line ends inside quotes, make fewer rows than lines.
        if len(table) != sum(lengths) or not _can_coalesce_files(table, lengths, dialect):
            return None
        values = example.convert_columns(table, selection, 0)
        for (index, form), dtype in zip(selection, values.schema.types, strict=True):
            if form == "labels" and dialect.numeric[index] and dtype != pa.int64():
                return None  # some of the files would have given integers
        return ParsedFiles(values, lengths, dialect.header_line + 1)

    def check_columns(self, requests: Requests) -> None:
        by_header = {example.dialect.names: example for example in reversed(self.examples)}
        for example in by_header.values():
            list(example.find_indices(requests))
