"""Parquet files, with hive keys from their directories."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamcca import config
from streamcca.exceptions import InputError, UnreadableFileError
from streamcca.kernels.buffers import as_arrow
from streamcca.readers.base import (
    INT96_UNIT,
    Batch,
    Batching,
    ColumnRequest,
    Field,
    FragmentWithHeader,
    HivePartitioned,
    Kind,
    ReadOptions,
    create_missing_column_error,
)
from streamcca.readers.convert import classify_arrow_type, infer_list_width
from streamcca.readers.discovery import File
from streamcca.readers.files import FileFragment, ParsedFiles, SampledDataset, translate_read_errors
from streamcca.types import Array

if TYPE_CHECKING:  # importing pyarrow.compute would slow down every start
    from streamcca.readers.filters import RowFilter

Keys = Mapping[str, pa.Scalar]  # columns that are constant in a file, and not stored in it

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class ParquetFragment(FileFragment, FragmentWithHeader):
    n_rows: int

    def __init__(
        self,
        file: File,
        footer: pq.FileMetaData,
        schema: pa.Schema,
        keys: Keys,
        row_filter: RowFilter | None,
        groups: Sequence[int] | None,
        cache_header: bool,
    ) -> None:
        """`groups` are the row groups that `row_filter` may match, or None for all.

        `cache_header` suits only an immediate read, since footers can be larger than the plan.
        """
        super().__init__(file)
        all_groups = range(footer.num_row_groups)
        sizes = (footer.row_group(group).num_rows for group in all_groups)
        self.offsets = [0, *itertools.accumulate(sizes)]
        self.n_rows = self.offsets[-1]
        if self.n_rows != footer.num_rows or self.offsets != sorted(self.offsets):
            raise ValueError(
                f"its row groups hold {self.n_rows} rows, but its footer says {footer.num_rows}"
            )
        self.schema, self.keys, self.row_filter = schema, keys, row_filter
        self.signature = (schema, *keys)
        self._groups = all_groups if groups is None else groups
        self._footer = footer if cache_header else None

    def is_column_missing(self, name: str) -> bool:
        return name not in self.keys and not self.schema.get_all_field_indices(name)

    def find_split_offset(self, row: int) -> int:
        return self.offsets[bisect.bisect_left(self.offsets, row)]

    def estimate_reader_bytes(self, requests: Sequence[ColumnRequest]) -> int:
        if self._is_short_and_wide(len(requests)):
            return 8 * self._group_rows * sum(request.width or 1 for request in requests)
        return sum(self._estimate_column_bytes(request.width or 1) for request in requests)

    @property
    def _group_rows(self) -> int:
        return self.n_rows // max(len(self.offsets) - 1, 1)

    def _estimate_column_bytes(self, width: int) -> int:
        return min(config.PARQUET_BYTES_PER_COLUMN, 24 * self._group_rows * width)

    def _is_short_and_wide(self, column_count: int) -> bool:
        """Return whether a decoded row group is much smaller than its column readers."""
        return (
            column_count > 2 * config.MAX_PARQUET_DECODE_COLUMNS
            and column_count * self._estimate_column_bytes(1) > config.MAX_READER_BYTES_PER_CORE
            and self._estimate_column_bytes(1) > 16 * self._group_rows
        )

    def read_batches(
        self, requests: Sequence[ColumnRequest], start: int, stop: int | None, batching: Batching
    ) -> Iterator[Batch]:
        names = [request.name for request in requests]
        stored, key_names = _split_columns(names, self.row_filter, self.keys)
        stop, seed = self.n_rows if stop is None else stop, self.seed
        with self.check_version_on_exit():
            for first, batch in self._decode_batches(stored, start, stop, batching):
                keys = {name: pa.repeat(self.keys[name], len(batch)) for name in key_names}
                values, selected = _filter_and_select(batch, keys, self.row_filter, names)
                rows = range(first, first + len(batch)) if selected is None else first + selected
                if len(rows):
                    yield Batch(values, self.name, rows, seed)

    def _decode_batches(
        self, columns: list[str], start: int, stop: int, batching: Batching
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yield rows `start` to `stop` as record batches, each with the index of its first row."""
        groups = [g for g in self._groups if self.offsets[g] < stop and self.offsets[g + 1] > start]
        is_wide = self._is_short_and_wide(len(columns))
        decode = _decode_column_groups if is_wide else _decode_streaming
        for reader, run in self._iter_readers(groups, len(columns)):
            row = self.offsets[run[0]]
            for batch in decode(reader, run, columns, batching):
                low, high = max(start - row, 0), min(stop - row, len(batch))
                if low < high:
                    yield row + low, batch if high - low == len(batch) else batch[low:high]
                row += len(batch)
                if row >= stop:
                    return
            if row != self.offsets[run[-1] + 1]:
                raise ValueError(f"its rows end at {row}, before the footer says that they do")

    def _iter_readers(
        self, groups: list[int], column_count: int
    ) -> Iterator[tuple[pq.ParquetFile, list[int]]]:
        """Yield each run of consecutive row groups with a reader, which prefetches if remote."""
        buffer_size, bytes_per_row = config.PARQUET_BUFFER_BYTES, 0.0
        if not self.file.location.is_local:
            buffer_size = max(config.MAX_PARQUET_PREFETCH_BYTES // max(column_count, 1), 1)
            fraction = min(1, 4 * column_count / max(len(self.schema), 1))
            bytes_per_row = fraction * self.stored_bytes / max(self.n_rows, 1)

        def estimate_fetched_bytes(first: int, last: int) -> float:
            return (self.offsets[last + 1] - self.offsets[first]) * bytes_per_row

        runs: list[list[int]] = []
        for group in groups:
            follows = runs and runs[-1][-1] == group - 1
            if (
                follows
                and estimate_fetched_bytes(runs[-1][0], group) <= config.MAX_PARQUET_PREFETCH_BYTES
            ):
                runs[-1].append(group)
            else:
                runs.append([group])
        with self.file.location.open(self.stored_bytes) as handle:
            footer = self._footer
            for run in runs:
                size = estimate_fetched_bytes(run[0], run[-1])
                prefetch = 0 < size <= 2 * config.MAX_PARQUET_PREFETCH_BYTES
                reader = create_reader(handle, footer, prefetch, 0 if prefetch else buffer_size)
                footer = reader.metadata
                yield reader, run


class ParquetDataset(SampledDataset, HivePartitioned):
    def __init__(self, name: str, files: Sequence[File], options: ReadOptions) -> None:
        super().__init__(name, files, options)
        self.filtered = options.filter is not None
        self.key_types: dict[str, pa.DataType] = {}
        self._comparison_types: dict[str, pa.DataType] = {}  # of text keys, in filters
        for key, texts in _collect_key_values(files).items():
            is_integer = all(map(_is_integer, texts))
            self.key_types[key] = pa.int64() if is_integer else pa.string()
            if self.filtered and not is_integer and (dtype := _infer_comparison_type(texts)):
                self._comparison_types[key] = dtype
        # Caches: the distinct schemas, and the filter for each schema and set of keys.
        self._schemas: list[pa.Schema] = []
        self._filters: dict[tuple[object, ...], RowFilter] = {}

    def prune_files(self, files: Sequence[File]) -> Sequence[File]:
        """Take the column types from the first readable footer, and filter by the hive keys."""
        for file in files if self.filtered and self.key_types else ():
            with contextlib.suppress(UnreadableFileError):
                example = self.open_file(file)
                keys = [self._parse_keys(other, example.schema) for other in files]
                return list(
                    itertools.compress(files, example.row_filter.match_partitions(keys))
                ) or [file]
        return files

    def open_fragment(self, file: File, cache_header: bool = False) -> ParquetFragment:
        with file.location.open(file.file_version.size) as handle:
            reader = create_reader(handle)
            schema = self._get_shared_schema(reader)
            keys = self._parse_keys(file, schema)
            row_filter = self._bind_filter(file, schema, keys) if self.filtered else None
            groups = row_filter.select_row_groups(handle, keys) if row_filter else None
        return ParquetFragment(
            file, reader.metadata, schema, keys, row_filter, groups, cache_header
        )

    def _get_shared_schema(self, reader: pq.ParquetFile) -> pa.Schema:
        stored = reader.schema_arrow
        for schema in reversed(self._schemas):
            if schema.equals(stored):
                return schema
        _check_column_types(reader.metadata)  # a damaged schema differs from all earlier ones
        pandas_metadata = (reader.metadata.metadata or {}).get(b"pandas", b"{}")
        schema = stored.with_metadata({b"pandas": pandas_metadata})
        self._schemas.append(schema)
        return schema

    def _bind_filter(self, file: File, schema: pa.Schema, keys: Keys) -> RowFilter:
        from streamcca.readers.filters import RowFilter

        signature = (self._schemas.index(schema), *keys)
        if signature not in self._filters:
            self._filters[signature] = RowFilter.bind_schema(
                self.options.filter, schema, keys, file.name, self._comparison_types
            )
        return self._filters[signature]

    def can_coalesce(self, requests: Sequence[ColumnRequest]) -> bool:
        return not any(self.fragments[0].is_column_missing(request.name) for request in requests)

    def parse_coalesced(
        self,
        fragments: Sequence[FileFragment],
        contents: Sequence[bytes],
        requests: Sequence[ColumnRequest],
        batching: Batching,
    ) -> ParsedFiles | None:
        example, readers = self.fragments[0], list(map(create_reader, contents))
        if not all(reader.schema_arrow.equals(example.schema) for reader in readers):
            return None
        keys = (self._parse_keys(fragment.file, example.schema) for fragment in fragments)
        return read_coalesced(readers, requests, example.row_filter, example.keys, keys, batching)

    def list_text_keys(self) -> set[str]:
        return {key for key, dtype in self.key_types.items() if dtype == pa.string()}

    def with_text_keys(self, is_text: Callable[[str], bool]) -> Self:
        text_types = dict.fromkeys(filter(is_text, self.key_types), pa.string())
        if text_types.keys() <= self.list_text_keys():
            return self
        return self.replace(key_types=self.key_types | text_types, _filters={}, _headers={})

    def get_row_labels(self) -> range | str | None:
        (index, *others) = _get_pandas_indexes(self._examples[0].schema) or [""]
        if index and isinstance(index, str) and not others:
            return index
        # A range index restarts in each file, so it does not order several files.
        if isinstance(index, dict) and len(self.fragments) == 1:
            rows = range(index["start"], index["stop"], index["step"])
            return rows if len(rows) == self.fragments[0].n_rows else None
        return None

    def _parse_keys(self, file: File, schema: pa.Schema) -> dict[str, pa.Scalar]:
        if not self.key_types:
            return {}
        return {
            key: _parse_key(text, self.key_types[key])
            for key, text in file.hive_keys.items()
            if schema.get_field_index(key) < 0
        }

    @functools.cached_property
    def _examples(self) -> list[ParquetFragment]:
        """One file for each distinct schema and set of keys."""
        examples: dict[object, ParquetFragment] = {}
        # Writers often give the columns of an empty file arbitrary types.
        non_empty = [fragment for fragment in self.examples if fragment.n_rows]
        for fragment in non_empty or self.fragments[:1]:
            examples.setdefault((id(fragment.schema), *fragment.keys), fragment)
        return list(examples.values())

    @functools.cached_property
    def fields(self) -> dict[str, Field]:  # type: ignore[override]
        fields: dict[str, Field] = {}
        for fragment in self._examples:
            index = _list_index_columns(fragment.schema)
            for name, dtype in zip(fragment.schema.names, fragment.schema.types, strict=True):
                field = classify_arrow_type(dtype)
                if name not in fields or field.in_globs or fields[name] == Field(Kind.NUMBER):
                    fields[name] = field._replace(in_globs=False) if name in index else field
        for key, dtype in self.key_types.items():
            fields.setdefault(key, classify_arrow_type(dtype)._replace(in_globs=False))
        return fields

    def get_width(self, name: str) -> int | None:
        if not self.fields[name].vector:
            return None
        self.check_columns([ColumnRequest(name, "numbers")])
        dtype = self._examples[0].schema.field(name).type
        fragments = (fragment for fragment in self.fragments if fragment.n_rows != 0)
        chunks = (
            chunk for fragment in fragments for chunk in _iter_column_chunks(fragment.file, name)
        )
        return infer_list_width(dtype, chunks, name, self.name)

    def check_columns(self, requests: Sequence[ColumnRequest]) -> None:
        for fragment in self._examples:
            for request in requests:
                if request.name not in fragment.keys:
                    _check_column(fragment, request)


def create_reader(
    source: pa.NativeFile | bytes,
    metadata: pq.FileMetaData | None = None,
    pre_buffer: bool = False,
    buffer_size: int = 0,
) -> pq.ParquetFile:
    return pq.ParquetFile(
        pa.BufferReader(source) if isinstance(source, bytes) else source,
        metadata=metadata,
        pre_buffer=pre_buffer,
        buffer_size=buffer_size,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=INT96_UNIT,
    )


def read_coalesced(
    readers: Sequence[pq.ParquetFile],
    requests: Sequence[ColumnRequest],
    row_filter: RowFilter | None,
    key_names: Collection[str],
    keys: Iterable[Mapping[str, pa.Scalar]],
    batching: Batching,
) -> ParsedFiles | None:
    """Read small files of one schema into one batch. `keys` has each file's `key_names` values."""
    names = [request.name for request in requests]
    lengths = [reader.metadata.num_rows for reader in readers]
    if sum(lengths) > batching.rows:  # a few bytes can encode any number of rows
        return None
    stored, key_names = _split_columns(names, row_filter, key_names)
    tables = [reader.read(stored, use_threads=False) for reader in readers]
    keys = list(keys) if key_names else []
    if list(map(len, tables)) != lengths or any(key_names - file_keys.keys() for file_keys in keys):
        return None
    (batch,) = pa.concat_tables(tables).combine_chunks().to_batches()
    key_columns = {
        name: pa.concat_arrays(map(pa.repeat, (file_keys[name] for file_keys in keys), lengths))
        for name in key_names
    }
    values, selected = _filter_and_select(batch, key_columns, row_filter, names)
    return ParsedFiles(values, lengths, selected_rows=selected)


def _split_columns(
    names: list[str], row_filter: RowFilter | None, key_names: Collection[str]
) -> tuple[list[str], set[str]]:
    """Return the stored columns and the keys that `names` and `row_filter` need."""
    needed = dict.fromkeys(names + (row_filter.columns if row_filter else []))
    return [name for name in needed if name not in key_names], needed.keys() & key_names


def _filter_and_select(
    batch: pa.RecordBatch,
    key_columns: Mapping[str, pa.Array],
    row_filter: RowFilter | None,
    names: list[str],
) -> tuple[pa.RecordBatch, Array | None]:
    """Return the columns `names` of the matching rows, and their indices if there is a filter."""
    for name, column in key_columns.items():
        batch = batch.append_column(name, column)
    values = batch if batch.schema.names == names else batch.select(names)
    if row_filter is None:
        return values, None
    selected = row_filter.find_matching_rows(batch)
    return values.take(selected), selected


def _decode_streaming(
    reader: pq.ParquetFile, groups: list[int], columns: list[str], batching: Batching
) -> Iterator[pa.RecordBatch]:
    return reader.iter_batches(batching.rows, groups, columns, use_threads=batching.threads)


def _decode_column_groups(
    reader: pq.ParquetFile, groups: list[int], columns: list[str], batching: Batching
) -> Iterator[pa.RecordBatch]:
    size = config.MAX_PARQUET_DECODE_COLUMNS
    for group in groups:
        decoded: dict[str, pa.ChunkedArray] = {}
        for start in range(0, len(columns), size):
            table = reader.read_row_group(group, columns[start : start + size], batching.threads)
            decoded |= dict(zip(table.column_names, table.columns, strict=True))
        yield from pa.table(decoded).to_batches(batching.rows)


def _iter_column_chunks(file: File, name: str) -> Iterator[pa.Array]:
    """Yield the column `name` in short chunks, without filtering or prefetching."""
    with translate_read_errors(file), file.location.open(file.file_version.size) as handle:
        reader = create_reader(handle, buffer_size=1 << 20)
        for batch in reader.iter_batches(64, columns=[name], use_threads=False):
            yield batch.column(name)


def _check_column(fragment: ParquetFragment, request: ColumnRequest) -> None:
    indices = fragment.schema.get_all_field_indices(request.name)
    if not indices:
        raise create_missing_column_error(request.name, fragment.name)
    if len(indices) > 1:
        raise InputError(
            f"{fragment.name} has several columns named {request.name!r}. Rename them."
        )
    dtype = fragment.schema.field(indices[0]).type
    if request.form == "numbers" and classify_arrow_type(dtype).kind is not Kind.NUMBER:
        raise InputError(
            f"Column {request.name!r} of {fragment.name} holds {dtype}, but numbers elsewhere. "
            "Rewrite that file with a numeric type."
        )


def _get_pandas_indexes(schema: pa.Schema) -> list[str | dict[str, int]]:
    """Return the column name, or the range, of each level of the pandas index."""
    return json.loads(schema.metadata[b"pandas"]).get("index_columns", [])


def _list_index_columns(schema: pa.Schema) -> set[str]:
    names = {name for name in _get_pandas_indexes(schema) if isinstance(name, str)}
    return names | {"__index_level_0__", "__null_dask_index__"}


def _check_column_types(metadata: pq.FileMetaData) -> None:
    """Reject a schema that disagrees with the column chunks, which pyarrow would decode wrongly."""
    group, schema = metadata.row_group(0) if metadata.num_row_groups else None, metadata.schema
    for index in range(metadata.num_columns if group else 0):
        declared, stored = schema.column(index), group.column(index).physical_type  # type: ignore[union-attr]
        if declared.physical_type != stored:
            raise ValueError(
                f"its column {declared.path!r} holds {stored}, but its schema says "
                f"{declared.physical_type}"
            )


def _collect_key_values(files: Sequence[File]) -> dict[str, set[str]]:
    """Return the distinct values of each hive key, without the null marker."""
    values: dict[str, set[str]] = {}
    keyed = (file for file in files if "=" in file.location.url)
    for file in {file.location.url.rpartition("/")[0]: file for file in keyed}.values():
        for key, text in file.hive_keys.items():
            values.setdefault(key, set()).add(text)
    return {key: texts - {_HIVE_NULL} for key, texts in values.items()}


def _infer_comparison_type(texts: set[str]) -> pa.DataType | None:
    """Return the time, boolean or float type that all `texts` can be cast to, if any."""
    for dtype in (pa.timestamp("us"), pa.timestamp("us", "UTC"), pa.bool_(), pa.float64()):
        with contextlib.suppress(pa.ArrowInvalid):
            return pa.array(texts).cast(dtype).type
    return None


def _parse_key(text: str, dtype: pa.DataType) -> pa.Scalar:
    """Convert a hive key's `text` to `dtype` without `pa.scalar`, which imports pandas."""
    if text == _HIVE_NULL:
        return pa.nulls(1, dtype)[0]
    if dtype == pa.int64():
        return as_arrow(np.array([int(text)], np.int64))[0]
    offsets = np.array([0, len(content := text.encode())], np.int32)
    return pa.StringArray.from_buffers(1, pa.py_buffer(offsets), pa.py_buffer(content))[0]


def _is_integer(text: str) -> bool:
    digits = text.removeprefix("-")
    return digits.isascii() and digits.isdigit() and abs(int(text)) <= np.iinfo(np.int64).max
