"""Datasets of files: parallel or deferred header reads, version checks, and coalesced reads."""

from __future__ import annotations

import abc
import contextlib
import fnmatch
import functools
import itertools
import operator
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import pyarrow as pa

from streamcca import config
from streamcca.exceptions import InputError, MissingPathError, UnreadableFileError
from streamcca.moments.manifest import ManifestEntry
from streamcca.readers.base import (
    UNTYPED,
    Batch,
    Batching,
    ColumnRequest,
    Dataset,
    Fragment,
    ReadOptions,
    RowRange,
    create_missing_column_error,
)
from streamcca.readers.discovery import File, check_content
from streamcca.storage.paths import FileVersion, Location, is_transient_error, read_small_file
from streamcca.types import Array

T = TypeVar("T")
Stored = TypeVar("Stored", File, Location)


class FileChangedError(InputError):
    """A file's version differs from the one that was listed."""


@contextlib.contextmanager
def translate_read_errors(file: File) -> Iterator[None]:
    """Translate a decoder's exception into an UnreadableFileError that names `file`."""
    with file.location.translate_errors():
        try:
            yield
        except (InputError, FileNotFoundError, PermissionError):
            raise
        except (ValueError, OSError, EOFError, NotImplementedError) as error:
            if is_transient_error(error):
                raise
            check_content(file)
            raise UnreadableFileError(
                f"{file.name} cannot be read as {file.format}: "
                f"{file.location.redact_error(error)}. It may be truncated, damaged or still being "
                "written: replace or remove it."
            ) from None


def map_files(action: Callable[[Stored], T], files: Sequence[Stored]) -> list[T]:
    """Apply `action` to `files` in parallel, since I/O latency dominates."""
    is_local = all((f.location if isinstance(f, File) else f).is_local for f in files[:1])
    size = config.LOCAL_FILES_PER_CALL if is_local else 1
    if len(files) <= size:
        return list(map(action, files))
    groups = (files[start : start + size] for start in range(0, len(files), size))
    thread_count = config.MAX_LOCAL_REQUESTS if is_local else config.MAX_REMOTE_REQUESTS
    with ThreadPoolExecutor(thread_count) as pool:
        results = pool.map(lambda group: list(map(action, group)), groups)
        return list(itertools.chain.from_iterable(results))


def map_fragments(action: Callable[[Any], T], fragments: Sequence[FileFragment]) -> list[T]:
    """Apply `action` to `fragments` in parallel."""
    by_name = {fragment.name: fragment for fragment in fragments}
    files = [fragment.file for fragment in fragments]
    return map_files(lambda file: action(by_name[file.name]), files)


class FileFragment(Fragment):
    def __init__(self, file: File) -> None:
        self.file = file
        self.name = file.name
        self.location = file.location
        self.version = file.file_version.version
        self.stored_bytes = file.file_version.size

    @property
    def seed(self) -> int:
        return zlib.crc32(self.file.short_name.encode(errors="replace"))

    @contextlib.contextmanager
    def check_version_on_exit(self) -> Iterator[None]:
        """Translate read errors, and on exit check that the file still has its listed version."""
        try:
            with translate_read_errors(self.file):
                yield
        except UnreadableFileError:
            self._check_version()
            raise
        self._check_version()

    def _check_version(self) -> None:
        if self.file.file_version.modified < 0:  # the files in a table's log are immutable
            return
        file_version = self.file.location.read_version()
        if file_version is None:
            raise MissingPathError(f"{self.name} vanished while it was being read. Run again.")
        if file_version.version != self.version:
            raise FileChangedError(
                f"{self.name} changed while it was being read. Run again once it is complete."
            )


class ParsedFiles(NamedTuple):
    """The rows of several files in one record batch."""

    values: pa.RecordBatch  # a column for each request
    lengths: Sequence[int]  # the row count of each file
    first_line: int | None = None  # of the first row of a text file with one line per row
    selected_rows: Array | None = None  # with a filter, the indices of `values` among all rows


class FileOpener(Protocol):
    """Opens files that are expected to have the same schema."""

    def open_listed(self, fragment: Any, cache_header: bool) -> FileFragment: ...

    def can_coalesce(self, requests: Sequence[ColumnRequest]) -> bool: ...

    def parse_coalesced(
        self,
        fragments: Sequence[Any],
        contents: Sequence[bytes],
        requests: Sequence[ColumnRequest],
        batching: Batching,
    ) -> ParsedFiles | None:
        """Return None, or raise, unless the result equals that of reading each file separately."""


class UnopenedFragment(FileFragment):
    """A file whose header is read by the task that reads its rows."""

    is_coalescible = True

    def __init__(self, file: File, opener: FileOpener, estimated_row_count: int | None) -> None:
        super().__init__(file)
        self.opener = opener
        self.estimated_row_count = estimated_row_count

    def load_header(self, cache_header: bool = True) -> FileFragment:
        return self.opener.open_listed(self, cache_header)

    def read_batches(
        self, requests: Sequence[ColumnRequest], start: int, stop: int | None, batching: Batching
    ) -> Iterator[Batch]:
        return self.load_header().read_batches(requests, start, stop, batching)


class FileDataset(Dataset):
    """Files of one format. Their headers are read on first use."""

    _headers: Mapping[str, FileFragment] = {}  # by name, the files that `drop_unreadable` opened

    def __init__(self, name: str, files: Sequence[File], options: ReadOptions) -> None:
        self.name = name
        self.files = files
        self.options = options

    @abc.abstractmethod
    def open_fragment(self, file: File) -> FileFragment:
        """Read the header of `file`."""

    @functools.cached_property
    def fragments(self) -> list[Any]:  # type: ignore[override]
        return map_files(self.open_file, self.files)

    def open_file(self, file: File) -> Any:
        """Call `open_fragment` with its errors translated, unless the header is cached."""
        with translate_read_errors(file):
            return self._headers.get(file.name) or self.open_fragment(file)

    def prune_files(self, files: Sequence[File]) -> Sequence[File]:
        """Return the `files` whose paths do not rule out a match of the filter."""
        return files

    def with_files(self, files: Sequence[File]) -> Self:
        return self.replace(files=files)

    def with_ingested_files(self, ingested: Sequence[tuple[File, ManifestEntry]]) -> Self:
        """Return a dataset that is also validated against the files of earlier updates."""
        return self

    def drop_unreadable(
        self, suspects: Sequence[File]
    ) -> tuple[Self, list[tuple[File, UnreadableFileError]]]:
        """Open `suspects`. Return a dataset without the unreadable ones, and their errors."""
        headers: dict[str, FileFragment] = {}
        errors: dict[str, UnreadableFileError] = {}

        def try_open(file: File) -> None:
            try:
                headers[file.name] = self.open_file(file)
            except UnreadableFileError as error:
                errors[file.name] = error

        map_files(try_open, self.prune_files(suspects))
        files = [file for file in self.files if file.name not in errors]
        unreadable = [(file, errors[file.name]) for file in suspects if file.name in errors]
        return self.replace(files=files, _headers=headers), unreadable

    @property
    def has_unopened_fragments(self) -> bool:
        return bool(self.fragments) and isinstance(self.fragments[-1], UnopenedFragment)

    def load_row_counts(self) -> Self:
        return self._opened_dataset if self.has_unopened_fragments else self

    @functools.cached_property
    def _opened_dataset(self) -> Self:
        load_header = operator.methodcaller("load_header", cache_header=False)
        return self.with_fragments(map_fragments(load_header, self.fragments))


class SampledDataset(FileDataset, FileOpener):
    """Files whose fragments have a `signature`, which is equal for equal column names and types.

    If a sample of many files has one signature, the tasks read the other headers. Their opener is
    a copy of this dataset with only the first file.
    """

    _requests: Sequence[ColumnRequest] = ()
    _globs: Sequence[str] = ()

    @functools.cached_property
    def fragments(self) -> list[Any]:  # type: ignore[override]
        files = self.prune_files(self.files)
        count = config.SAMPLED_FILE_COUNT
        if len(files) <= 4 * count or all(file.name in self._headers for file in files):
            return map_files(self.open_file, files)
        indices = [index * (len(files) - 1) // (count - 1) for index in range(count)]
        sample = map_files(self.open_file, [files[index] for index in indices])
        opener = self._select_fragment(sample[0])
        # A writer gives arbitrary types to columns that have no values.
        is_uniform = all(p.signature == sample[0].signature and p.n_rows != 0 for p in sample)
        if not is_uniform or opener.list_untyped_fields():
            return map_files(self.open_file, files)
        rows_per_byte = sum(p.n_rows or 0 for p in sample) / sum(p.stored_bytes for p in sample)
        unopened = [
            UnopenedFragment(f, opener, int(f.file_version.size * rows_per_byte)) for f in files[1:]
        ]
        return [sample[0], *unopened]

    @property
    def examples(self) -> list[Any]:
        """The fragments whose headers have been read, which define the fields."""
        return self.fragments[:1] if self.has_unopened_fragments else self.fragments

    def list_untyped_fields(self) -> set[str]:
        """Return the fields that have no value from which to infer a type."""
        return {name for name, field in self.fields.items() if field == UNTYPED}

    @abc.abstractmethod
    def open_fragment(self, file: File, cache_header: bool = False) -> Any:
        """Read the header of `file`. With `cache_header`, keep all of it for an immediate read."""

    def _select_fragment(self, fragment: FileFragment) -> Self:
        return self.replace(files=[fragment.file], fragments=[fragment], _headers={})

    def select_columns(self, requests: Sequence[ColumnRequest], globs: Sequence[str]) -> Self:
        self.check_columns(requests)
        if not self.has_unopened_fragments:
            return self
        first, *others = self.fragments
        opener = others[0].opener.replace(fragments=[first], _requests=requests, _globs=globs)
        unopened = [
            UnopenedFragment(fragment.file, opener, fragment.estimated_row_count)
            for fragment in others
        ]
        return self.with_fragments([first, *unopened])

    def open_listed(self, fragment: UnopenedFragment, cache_header: bool) -> FileFragment:
        """Open `fragment`, with the validation that it would have had at planning time."""
        with translate_read_errors(fragment.file):
            opened = self.open_fragment(fragment.file, cache_header)
        if opened.signature != self.fragments[0].signature and opened.n_rows != 0:
            self._check_compatible(self._select_fragment(opened))
        return opened

    def _check_compatible(self, other: SampledDataset) -> None:
        """Raise InputError if `other` lacks a requested column, or adds one that a glob matches."""
        other.check_columns(self._requests)
        expected_fields = {self.normalize_name(name): field for name, field in self.fields.items()}
        untyped = other.list_untyped_fields()
        for name, field in other.fields.items():
            key = self.normalize_name(name)
            expected = expected_fields.get(key)
            is_new = field.in_globs and not (expected and (expected.in_globs or name in untyped))
            if is_new and any(fnmatch.fnmatchcase(key, glob) for glob in self._globs):
                if expected is None:
                    raise create_missing_column_error(name, self.fragments[0].name)
                raise InputError(
                    f"Column {name!r} of {self.fragments[0].name} holds {expected.kind.value}, "
                    f"but numbers in {other.fragments[0].name}. Give it one type, or select the "
                    "columns by name."
                )


class _CoalescedBatch(Batch):
    """The rows of several files. Its `members` have the origin and row numbers, but no values."""

    def __init__(self, values: pa.RecordBatch, members: Sequence[Batch]) -> None:
        first, last = members[0].origin, members[-1].origin
        origin = first if first == last else f"One of the files from {first} to {last}"
        super().__init__(values, origin, range(sum(map(len, members))))
        self._members = members

    def __getitem__(self, rows: slice) -> _CoalescedBatch:
        start, stop, _ = rows.indices(len(self))
        members = []
        for member in self._members:
            if start < len(member) and stop > 0:
                members.append(member[max(start, 0) : stop])
            start -= len(member)
            stop -= len(member)
        return _CoalescedBatch(self.values[rows], members)

    @property
    def members(self) -> Sequence[Batch]:
        return self._members

    def describe_cell(self, row: int, column: str) -> str:
        return self[row : row + 1].members[0].describe_cell(0, column)


class CoalescedFragment(Fragment):
    """Small files that were parsed together."""

    def __init__(self, fragments: Sequence[FileFragment], parsed: ParsedFiles) -> None:
        values, lengths, first_line, selected = parsed
        line_of = None if first_line is None else functools.partial(operator.add, first_line)
        rows_by_file: Sequence[range | Array] = list(map(range, lengths))
        if selected is not None:
            starts = np.cumsum([0, *lengths[:-1]])
            segments = np.split(selected, selected.searchsorted(starts[1:]))
            rows_by_file = list(map(np.subtract, segments, starts))
        batches = [
            Batch([], fragment.name, rows, fragment.seed, line_of)
            for fragment, rows in zip(fragments, rows_by_file, strict=True)
            if len(rows)
        ]
        self.name = fragments[0].name
        self.members = [
            RowRange(fragment, 0, n) for fragment, n in zip(fragments, lengths, strict=True) if n
        ]
        self._batches = [_CoalescedBatch(values, batches)] if batches else []

    def read_batches(
        self, requests: Sequence[ColumnRequest], start: int, stop: int | None, batching: Batching
    ) -> Iterator[Batch]:
        return iter(self._batches)


def coalesce_ranges(
    row_ranges: Sequence[RowRange], requests: Sequence[ColumnRequest], batching: Batching
) -> Iterator[RowRange]:
    """Yield `row_ranges`, with each run of small files of one schema replaced by one fragment.

    A run that fails to parse is read file by file, which produces the error messages.
    """
    failure_count = 0
    for opener, group in itertools.groupby(row_ranges, _get_opener):
        if opener is None or not opener.can_coalesce(requests):
            yield from group
            continue
        for run in _split_runs(list(group), batching.rows):
            if len(run) > 1 and failure_count < config.MAX_COALESCE_FAILURES:
                fragments = [row_range.fragment for row_range in run]
                coalesced = _read_run(opener, fragments, requests, batching)
                if coalesced:
                    yield RowRange(coalesced, 0, None)
                    continue
                failure_count += 1
            yield from run


def _get_opener(row_range: RowRange) -> FileOpener | None:
    fragment, start, stop = row_range
    is_small = (
        fragment.stored_bytes <= config.MAX_COALESCED_FILE_BYTES and not start and stop is None
    )
    if is_small and isinstance(fragment, UnopenedFragment) and fragment.is_coalescible:
        return fragment.opener
    return None


def _split_runs(row_ranges: Sequence[RowRange], block_rows: int) -> Iterator[Sequence[RowRange]]:
    start = byte_count = row_count = 0
    for stop, (fragment, _, _) in enumerate(row_ranges, 1):
        byte_count += fragment.stored_bytes
        row_count += fragment.estimated_row_count or 0
        is_full = byte_count >= config.MAX_COALESCED_BYTES or 4 * row_count > block_rows
        if is_full or stop in (start + config.MAX_COALESCED_COUNT, len(row_ranges)):
            yield row_ranges[start:stop]
            start, byte_count, row_count = stop, 0, 0


def _read_run(
    opener: FileOpener,
    fragments: Sequence[Any],
    requests: Sequence[ColumnRequest],
    batching: Batching,
) -> CoalescedFragment | None:
    try:
        parsed = opener.parse_coalesced(fragments, _read_contents(fragments), requests, batching)
    except (ValueError, OSError, pa.ArrowException) as error:
        if is_transient_error(error):
            raise
        return None
    return CoalescedFragment(fragments, parsed) if parsed and any(parsed.lengths) else None


def _read_contents(fragments: Sequence[FileFragment]) -> list[bytes]:
    if fragments[0].file.location.is_local:
        return list(map(_read_local_file, fragments))
    return map_fragments(_read_remote_file, fragments)


def _read_local_file(fragment: FileFragment) -> bytes:
    content, stat = read_small_file(fragment.file.location.url, fragment.stored_bytes)
    if (
        fragment.file.file_version.modified >= 0
        and FileVersion.from_stat(stat).version != fragment.version
    ):
        raise FileChangedError(fragment.name)
    return content


def _read_remote_file(fragment: FileFragment) -> bytes:
    with (
        fragment.check_version_on_exit(),
        fragment.file.location.open(fragment.stored_bytes) as handle,
    ):
        return handle.read()
