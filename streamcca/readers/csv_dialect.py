"""Read the bytes, lines and records of a CSV file within size limits, and detect its dialect."""

import codecs
import contextlib
import csv
import io
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamcca import config
from streamcca.exceptions import InputError
from streamcca.readers.base import DEFAULTS, ReadOptions
from streamcca.readers.discovery import File
from streamcca.types import Array

MAX_LINE_BYTES, MAX_COLUMNS = 4 << 20, 500_000
SEPARATORS = "\t;|,"  # commas last, since they also serve inside numbers and names
BLANK_CELLS = f' "{SEPARATORS}'  # spreadsheets write an empty row as a line of separators
BLANK = f"{BLANK_CELLS}\r\n"
_CODECS = {"gz": "gzip", "gzip": "gzip", "bz2": "bz2", "zst": "zstd", "zstd": "zstd", "lz4": "lz4"}


@contextlib.contextmanager
def open_bytes(file: File, options: ReadOptions) -> Iterator[pa.NativeFile]:
    suffix, encoding = file.location.name.rpartition(".")[2].lower(), options.encoding or "UTF-8"
    try:
        with file.location.open(file.file_version.size) as stream:
            if suffix == "zip":
                archive = zipfile.ZipFile(stream)
                names = [name for name in archive.namelist() if not re.search("^__MAC|/$", name)]
                if len(names) != 1:
                    raise InputError(f"{file.name} holds {len(names)} files. Unpack it first.")
                stream = pa.PythonFile(archive.open(names[0]), mode="r")
            elif suffix == "xz":
                stream = pa.PythonFile(lzma.LZMAFile(stream), mode="r")  # noqa: SIM115
            elif suffix in _CODECS or not file.location.is_local:
                stream = pa.input_stream(stream, _CODECS.get(suffix), buffer_size=1 << 20)
            yield pa.transcoding_input_stream(stream, encoding, "utf-8")
    except (lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(error) from None
    except UnicodeError:
        raise InputError(
            f"{file.name} is not {encoding} text. Name its encoding, as in "
            "read(..., encoding='cp1252') or --encoding utf-16."
        ) from None


def iter_lines(stream: pa.NativeFile, name: str) -> Iterator[str]:
    text = io.TextIOWrapper(stream, "utf-8-sig", newline="")
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_BYTES + 1), ""), 1):
        if number == 1 and "\0" in line:
            raise UnicodeError  # UTF-16 without a byte order mark
        if len(line) > MAX_COLUMNS and (
            len(line) > MAX_LINE_BYTES or max(map(line.count, SEPARATORS)) >= MAX_COLUMNS
        ):
            raise InputError(
                f"{name}, line {number} is past the limit for CSV of {MAX_LINE_BYTES >> 20} MiB or "
                f"{MAX_COLUMNS:,} columns. Check its line ends, or store it as Parquet or Zarr."
            )
        yield line


def iter_blocks(stream: pa.NativeFile) -> Iterator[Array]:
    """Yield blocks of complete lines. Raise ArrowInvalid if there is no line feed to split at."""
    remainder = np.empty(0, np.uint8)
    while len(remainder) < MAX_LINE_BYTES:
        # Arrow's memory pool reuses buffers, and `readinto` releases the GIL.
        block = np.frombuffer(pa.allocate_buffer(len(remainder) + config.CSV_READ_BYTES), np.uint8)
        block[: (end := len(remainder))] = remainder
        while end < len(block) and (byte_count := stream.readinto(block[end:])):
            end += byte_count
        if end < len(block):
            yield from filter(len, [block[:end]])
            return
        tail = max(end - config.CSV_THREAD_BYTES, 0)  # Arrow accepts no longer line
        line_feeds = tail + np.flatnonzero(block[tail:] == ord("\n"))
        lines, remainder = np.split(block, [line_feeds[-1] + 1 if len(line_feeds) else 0])
        yield from filter(len, [lines])
    raise pa.ArrowInvalid


def has_byte(lines: Array, character: bytes) -> bool:
    return bool(np.strings.find(lines.view(f"S{len(lines)}"), character)[0] >= 0)


def concatenate_bodies(contents: Sequence[bytes], head: bytes) -> tuple[Array, list[int]] | None:
    """Return the lines after `head` in all `contents`, and the line count of each.

    Return None if a file has another head, or a carriage return without a line feed.
    """
    bodies = []
    for content in contents:
        start, end = len(codecs.BOM_UTF8) * content.startswith(codecs.BOM_UTF8), len(content)
        while end and content[end - 1] in b"\r\n":
            end -= 1
        if end <= start + len(head) or not content.startswith(head, start):
            return None
        bodies.append(memoryview(content)[start + len(head) : end])
    lines = np.frombuffer(b"\n".join([*bodies, b""]), np.uint8)
    if has_byte(lines, b"\r") and (lines[1:][lines[:-1] == ord("\r")] != ord("\n")).any():
        return None  # Arrow would end a line there
    return lines, [1 + int(np.count_nonzero(np.asarray(body) == ord("\n"))) for body in bodies]


def iter_records(
    lines: Iterable[str], separator: str, options: ReadOptions
) -> Iterator[tuple[int, list[str]]]:
    """Yield the records that are not blank, each with the number of its last line."""
    quote = None if options.quoting is False else '"'
    reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True)
    try:
        yield from ((reader.line_num, row) for row in reader if "".join(row).strip(BLANK))
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}; a quote may be unclosed") from None


MISSING = {"", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "null", "none", "nil"}
MISSING |= {".", "?", "-", "--", "\\n", "missing"}  # in lower case
GROUPED = r"^[-+−]?[1-9]\d{0,2}[.,]\d{3}$"  # a fraction, or thousands?

_DIGITS = r"[-+−]?(\d+(,\d\d)*([.,'’\s]\d{3})*([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?"
# Also amounts such as "$3,750", "(12)", "12%" or "39.1 mm": they must not be taken for categories.
_AMOUNT = rf"[-+(<>~'=\"]*[$€£¥]?\s?{_DIGITS}(\s?[%$€£¥)\"-]|\s[a-zµ°]{{1,3}})?"
NUMBER = rf"{_AMOUNT}|[-+]?inf|true|false"
_NUMBER = re.compile(rf"-?\d++\.?\d*+|{NUMBER}", re.IGNORECASE)
_FRACTION = re.compile(rf"^(?!{GROUPED})[-+−]?\d*([.,])\d+(?:[eE][-+]?\d+)?$", re.MULTILINE)
_DATE = re.compile(r"\d{4}[-/]\d\d?\b|\d\d?([-/.])\w{1,3}\1\d{2,4}\b")
_PLAIN_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?")
_PLAIN_ROW_COUNT = 50


class Dialect(NamedTuple):
    separator: str
    header_line: int
    names: tuple[str, ...]
    numeric: tuple[bool | None, ...]  # None where the first lines hold no value
    decimal: str | None  # None if the first lines do not show it
    first_row: list[str]
    head: str  # the lines up to the header's end
    starts_with_dates: bool = False  # whether the first column holds dates


def _is_text(cell: str) -> bool:
    return not _NUMBER.fullmatch(cell.strip()) and cell.strip().lower() not in MISSING


def _is_numeric(cells: Iterable[str]) -> bool | None:
    """Return whether at least half of the first 100 values are numbers; None if there are none."""
    values = (cell for cell in map(str.strip, cells) if cell.lower() not in MISSING)
    votes = list(map(_NUMBER.fullmatch, islice(values, 100)))
    return 2 * votes.count(None) <= len(votes) if votes else None


def find_dialect(file: File, options: ReadOptions) -> Dialect:
    with open_bytes(file, options) as stream:
        lines, size = [], 0
        for line in islice(iter_lines(stream, file.name), 1000):
            lines.append(line)
            if len(lines) == 1 + _PLAIN_ROW_COUNT and options is DEFAULTS:
                dialect = _find_plain_dialect(*lines)
                if dialect:
                    return dialect
            if (size := size + len(line)) > (1 << 20) + 10 * len(line):
                break
    # The unit separator does not occur, and so stands for a single column.
    separators = options.separator or "".join(m for m in SEPARATORS if any(m in x for x in lines))
    separators += "" if options.separator or "," in "".join(lines[:1]) else "\x1f"
    candidates = (_Candidate(lines, separator, options) for separator in separators)
    table = max(candidates, key=_Candidate.compute_score)
    header_line = options.header_line
    if header_line is None:
        header_line = table.find_header_line(file.name)
    if header_line and header_line not in table.rows:
        raise InputError(f"{file.name}: header_line={header_line} is blank or past the start.")
    header = table.rows.get(header_line) or [f"x{index}" for index in range(table.width)]
    names = tuple(map(str.strip, header))
    later_rows = (row for number, row in table.rows.items() if number > header_line)
    body = [row for row in later_rows if len(row) == len(names)]
    columns = list(zip(*body, strict=True)) or [()] * len(names)
    numeric = tuple(map(_is_numeric, columns))
    numbers = "\n".join(c.strip() for cells in compress(columns, numeric) for c in cells[:100])
    votes = _FRACTION.findall(numbers)
    decimal = "." if table.separator == "," else None
    if votes:
        decimal = max(".,", key=votes.count)
    decimal = options.decimal or {".": ",", ",": "."}.get(options.thousands or "", decimal)
    first_row, head = body[0] if body else [], "".join(lines[:header_line])
    has_dates = _is_date_column(columns[0][:100])
    return Dialect(
        table.separator, header_line, names, numeric, decimal, first_row, head, has_dates
    )


def _find_plain_dialect(header: str, *rows: str) -> Dialect | None:
    """Return the dialect of names above plain numbers, which the general rules find far slower."""
    if "".join(rows).encode().translate(None, b"0123456789.,e+-\r\n"):
        return None
    names = tuple(map(str.strip, next(csv.reader([header], skipinitialspace=True))))
    first_row = rows[0].rstrip().split(",")
    is_plain = all(map(_PLAIN_NUMBER.fullmatch, first_row)) and all(map(_is_text, names))
    if not is_plain or not 1 < len(names) == len(first_row):
        return None
    return Dialect(",", 1, names, (True,) * len(names), ".", first_row, header)


def _is_date_column(cells: Iterable[str]) -> bool:
    """Return whether over three quarters of the non-empty `cells` are dates."""
    matches = [_DATE.match(cell.strip()) for cell in cells if cell.strip()]
    return 4 * matches.count(None) < len(matches)


class _Candidate:
    """The first lines of a file, split at one separator. `rows` is keyed by line number."""

    def __init__(self, lines: list[str], separator: str, options: ReadOptions) -> None:
        self.separator, self.rows = separator, dict(iter_records(lines, separator, options))
        for row in self.rows.values() if options.na_values else ():
            row[:] = ["" if cell.strip() in options.na_values else cell for cell in row]
        if not self.rows:
            raise ValueError("it is empty")
        self.width = Counter(sorted(map(len, self.rows.values()))[::-1]).most_common(1)[0][0]
        self.full_lines = [line for line, row in self.rows.items() if len(row) == self.width]
        late_lines = self.full_lines[len(self.full_lines) // 2 :][:20]  # below any title
        late_rows = [self.rows[line] for line in late_lines]
        self.numeric = [bool(_is_numeric(cells)) for cells in zip(*late_rows, strict=True)]
        unnamed_lines = (line for line in self.full_lines if self._count_names(line) == 0)
        self.data_lines = data_lines = list(islice(unnamed_lines, 20))
        leading_lines = [line for line in self.rows if not data_lines or line < data_lines[0]]
        if leading_lines and data_lines and len(self.rows[leading_lines[-1]]) == self.width - 1:
            short_row = self.rows[leading_lines[-1]]
            first_cells = [self.rows[line][0] for line in data_lines]
            is_index = self.width > 2 or lines[data_lines[0] - 1].startswith('"')
            are_labels = not self.numeric[0] or (is_index and "".join(first_cells).isdigit())
            if not any(row[-1] for row in late_rows):  # a separator ends every row but the header
                short_row.append("")
            elif are_labels and len(set(first_cells)) == len(first_cells):
                short_row.insert(0, "")  # R's row names
            if len(short_row) == self.width and self._count_names(leading_lines[-1]) == 0:
                data_lines.insert(0, leading_lines.pop())  # numbers, which may still be wavelengths
        scores = {
            line: (len(self.rows[line]) == self.width, names, sum(map(bool, self.rows[line])))
            for line in leading_lines
            if (names := self._count_names(line))
        }
        best = max(scores.values(), default=None)
        self.header_lines = [line for line, score in scores.items() if score == best]

    def _select_numeric_cells(self, line: int) -> list[str]:
        return list(compress(self.rows[line], self.numeric))

    def _count_names(self, line: int) -> int | None:
        """Count the numeric columns with text in `line`; None if most, and the last, are empty."""
        cells, count = self._select_numeric_cells(line), sum(self.numeric)
        is_filled = any(cells[count - 1 :]) or 2 * sum(map(bool, cells)) > count
        return sum(map(_is_text, cells)) if is_filled else None

    def compute_score(self) -> tuple[int, ...]:
        return bool(self.header_lines), sum(self.numeric), self.width > 1, len(self.full_lines)

    def find_header_line(self, name: str) -> int:
        headers = self.header_lines
        if len(headers) > 1:
            raise InputError(
                f"{name}: line {headers[0]} and line {headers[1]} could each be the header. Pass "
                "header_line=, and remove any row of units below it."
            )
        line = (headers or self.data_lines or self.full_lines)[0]
        numeric_rows = map(self._select_numeric_cells, self.data_lines)
        if headers or not any(self.numeric) or _is_scale(*numeric_rows):
            return line
        raise InputError(
            f"{name}, line {line}: numbers stand where column names are expected. Pass "
            "header_line=0 if there is no header, or the header's line number."
        )


def _is_scale(*rows: list[str]) -> bool:
    """Return whether the first row is an axis such as wavelengths or years, unlike the others."""
    matches = [[_PLAIN_NUMBER.fullmatch(c.replace(",", ".")) for c in row] for row in rows]
    values = np.array([[float(cell[0]) if cell else np.nan for cell in row] for row in matches])
    if len(rows) < 2 or (values := values[:, ~np.isnan(values[0])]).shape[1] < 3:
        return False
    steps, first, below = np.diff(values), values[0], values[1:]
    is_ordered = abs(np.sign(steps).sum(1)) == steps.shape[1]
    is_apart = not ((below >= first.min()).any() and (below <= first.max()).any())
    return bool(is_ordered[0] and is_ordered[1:].mean() < 0.5 and (is_apart or len(first) > 9))
