"""Tables with a transaction log: Parquet files read with the table's names, types and deletes."""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamcca.exceptions import InputError, MissingPathError
from streamcca.readers import digests
from streamcca.readers.base import (
    LOG_MARK,
    Batch,
    Batching,
    ColumnRequest,
    Field,
    ReadOptions,
    TransactionLog,
)
from streamcca.readers.convert import classify_arrow_type, infer_list_width
from streamcca.readers.discovery import File
from streamcca.readers.files import (
    FileDataset,
    FileFragment,
    ParsedFiles,
    UnopenedFragment,
    translate_read_errors,
)
from streamcca.readers.filters import RowFilter
from streamcca.readers.parquet import Keys, ParquetFragment, create_reader, read_coalesced
from streamcca.storage.paths import FileVersion, Location
from streamcca.types import Array


class Column(NamedTuple):
    """A column of the table, and its names in the files."""

    field: pa.Field
    stored_names: Sequence[str]
    id: int | None = None  # takes precedence over the names, in a file that has field IDs
    default: object = None  # its value in files written before it was added
    is_key: bool = False  # the table is partitioned by it


class DataFile(NamedTuple):
    """A file's entry in the log."""

    url: str
    size: int
    n_rows: int | None
    keys: Mapping[str, object]  # its partition values
    deletes: str = ""  # identifies its deleted rows, if there are any


# Returns the indices of a file's deleted rows. It is pickled for the workers.
DeletedRows = Callable[[], Array]


class ListedFragment(UnopenedFragment):
    """A file of a table, as its log describes it."""

    def __init__(
        self, file: File, reader: TableReader, data_file: DataFile, deleted: DeletedRows | None
    ) -> None:
        super().__init__(file, reader, data_file.n_rows)
        self.keys = data_file.keys
        self.deleted = deleted
        self.is_coalescible = deleted is None


class _ColumnMapping(NamedTuple):
    """Maps the table's columns to those of files with one stored schema."""

    stored: pa.Schema
    schema: pa.Schema  # the columns that the files hold, with the table's names
    renamed: Mapping[str, str]  # stored names by table name, where they differ
    casts: Mapping[str, pa.DataType]  # where the stored type would change a filter or a period
    absent: Mapping[str, pa.Scalar]


@dataclass
class TableReader:
    columns: Sequence[Column]
    row_filter: object
    _mappings: list[_ColumnMapping] = field(default_factory=list)

    @functools.cached_property
    def types(self) -> dict[str, pa.DataType]:
        return {column.field.name: column.field.type for column in self.columns}

    def to_scalars(self, keys: Mapping[str, object]) -> dict[str, pa.Scalar]:
        return {name: pa.scalar(value, self.types[name]) for name, value in keys.items()}

    def open_listed(self, listed: ListedFragment, cache_header: bool) -> ParquetFragment:
        file = listed.file
        with _translate_snapshot_errors(file), file.location.open(file.file_version.size) as handle:
            reader = create_reader(handle)
            mapping = self._map_columns(reader, file)
            keys = self._get_keys(mapping, listed)
            row_filter = self._bind_filter(mapping, keys, file)
            # The footer's statistics use the stored names and types.
            changed = {
                *mapping.renamed,
                *mapping.casts,
                *mapping.absent.keys() & mapping.stored.names,
            }
            groups = None
            if row_filter and changed.isdisjoint(row_filter.columns):
                groups = row_filter.select_row_groups(handle, keys)
            fragment = _TableFragment(
                file, reader.metadata, mapping.schema, keys, row_filter, groups, cache_header
            )
        return fragment.replace(mapping=mapping, deleted=listed.deleted)

    def _get_keys(self, mapping: _ColumnMapping, listed: ListedFragment) -> Keys:
        return {**mapping.absent, **self.to_scalars(listed.keys)}

    def can_coalesce(self, requests: Sequence[ColumnRequest]) -> bool:
        return True

    def parse_coalesced(
        self,
        fragments: Sequence[Any],
        contents: Sequence[bytes],
        requests: Sequence[ColumnRequest],
        batching: Batching,
    ) -> ParsedFiles | None:
        readers, first = list(map(create_reader, contents)), fragments[0]
        mapping = self._map_columns(readers[0], first.file)
        for reader, fragment in zip(readers, fragments, strict=True):
            if (
                self._map_columns(reader, fragment.file) is not mapping
                or fragment.keys.keys() != first.keys.keys()
            ):
                return None
        first_keys = self._get_keys(mapping, first)
        row_filter = self._bind_filter(mapping, first_keys, first.file)
        names = [request.name for request in requests] + (row_filter.columns if row_filter else [])
        if not {*mapping.renamed, *mapping.casts}.isdisjoint(names):
            return None
        keys = (self._get_keys(mapping, fragment) for fragment in fragments)
        return read_coalesced(readers, requests, row_filter, first_keys, keys, batching)

    def _bind_filter(
        self, mapping: _ColumnMapping, keys: Mapping[str, pa.Scalar], file: File
    ) -> RowFilter | None:
        if self.row_filter is None:
            return None
        schema = pa.schema(f for f in mapping.schema if f.name not in keys)
        return RowFilter.bind_schema(self.row_filter, schema, keys, file.name)

    def _map_columns(self, reader: pq.ParquetFile, file: File) -> _ColumnMapping:
        stored = reader.schema_arrow.remove_metadata()
        for mapping in reversed(self._mappings):
            if mapping.stored.equals(stored, check_metadata=True):
                return mapping
        by_id = {int((f.metadata or {}).get(b"PARQUET:field_id", -1)): f for f in stored}
        by_name = {f.name: f for f in stored}
        by_folded_name = {f.name.casefold(): f for f in stored}
        fields, renamed, casts, absent = [], {}, {}, {}
        for table_field, names, id, default, _ in self.columns:
            if id is not None and by_id.keys() != {-1}:
                stored_field = by_id.get(id)
            else:
                matches = [by_name.get(name) for name in names]
                if id is None:  # Delta's names ignore case; Iceberg's name mapping does not
                    matches += [by_folded_name.get(name.casefold()) for name in names]
                stored_field = next(filter(None, matches), None)
            if stored_field is None:
                absent[table_field.name] = pa.scalar(default, table_field.type)
                continue
            if stored_field.name != table_field.name:
                renamed[table_field.name] = stored_field.name
            is_cast = pa.types.is_floating(table_field.type) or pa.types.is_timestamp(
                table_field.type
            )
            if is_cast and stored_field.type != table_field.type:
                casts[table_field.name] = table_field.type
            fields.append(
                pa.field(table_field.name, casts.get(table_field.name, stored_field.type))
            )
        if not fields and not any(column.stored_names for column in self.columns):
            raise InputError(
                f"{file.name} has no field IDs, and its table no name mapping, so its columns "
                "cannot be identified. Set the table's property schema.name-mapping.default."
            )
        mapping = _ColumnMapping(stored, pa.schema(fields), renamed, casts, absent)
        self._mappings.append(mapping)
        return mapping


class _TableFragment(ParquetFragment):
    mapping: _ColumnMapping
    deleted: DeletedRows | None

    def check_version_on_exit(self) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        return _translate_snapshot_errors(self.file)  # a table's files are immutable

    def read_batches(
        self, requests: Sequence[ColumnRequest], start: int, stop: int | None, batching: Batching
    ) -> Iterator[Batch]:
        batches = super().read_batches(requests, start, stop, batching)
        return _drop_deleted_rows(np.sort(self.deleted()), batches) if self.deleted else batches

    def _decode_batches(
        self, columns: list[str], start: int, stop: int, batching: Batching
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        stored = [self.mapping.renamed.get(name, name) for name in columns]
        casts = self.mapping.casts.keys() & columns
        for first, batch in super()._decode_batches(stored, start, stop, batching):
            if stored != columns or casts:
                batch = batch.select(stored).rename_columns(columns)
                for name in casts:
                    column = batch[name].cast(self.mapping.casts[name], safe=False)
                    batch = batch.set_column(columns.index(name), name, column)
            yield first, batch


def _drop_deleted_rows(deleted: Array, batches: Iterator[Batch]) -> Iterator[Batch]:
    for batch in batches:
        low, high = np.searchsorted(deleted, [batch.rows[0], batch.rows[-1] + 1])
        if low == high:
            yield batch
            continue
        rows = np.array(batch.rows)
        selected = np.flatnonzero(~np.isin(rows, deleted[low:high]))
        if len(selected):
            yield replace(batch, values=batch.values.take(selected), rows=rows[selected])  # type: ignore[union-attr]


@contextlib.contextmanager
def _translate_snapshot_errors(file: File) -> Iterator[None]:
    try:
        with translate_read_errors(file):
            yield
    except MissingPathError:
        raise MissingPathError(
            f"{file.name} is in the table's snapshot, but not in its store. If it has been "
            "vacuumed or has expired, read a later version."
        ) from None


class Commit(NamedTuple):
    added: Sequence[DataFile]
    removed: Sequence[DataFile]
    changes_data: bool


class TableDataset(FileDataset, TransactionLog):
    """A snapshot of a table. The log has the schema, so footers are read only by the tasks."""

    def __init__(
        self,
        root: Location,
        identity: str,
        columns: Sequence[Column],
        data_files: Sequence[DataFile],
        options: ReadOptions,
        binding: str = "",
    ) -> None:
        """`binding` changes whenever a column name is reassigned to other stored values."""
        self.root, self._directories = root, dict[str, tuple[Location, str]]()
        self.log_mark = LOG_MARK + digests.hash_chunks([identity.encode()])[:8]
        self._binding = binding
        self._reader = TableReader(columns, options.filter)
        files = list(map(self.to_file, data_files))
        super().__init__(repr(root), files, options)
        self._data_files = {
            f.name: data_file for f, data_file in zip(files, data_files, strict=True)
        }
        self.filtered = options.filter is not None or any(
            data_file.deletes for data_file in data_files
        )
        self.is_ordered = len(files) <= 1

    @functools.cached_property
    def fields(self) -> dict[str, Field]:  # type: ignore[override]
        fields = {}
        for column in self._reader.columns:
            field, name = classify_arrow_type(column.field.type), column.field.name
            is_label = column.is_key or name == "__index_level_0__"
            fields[name] = field._replace(in_globs=False) if is_label else field
        return fields

    @abc.abstractmethod
    def iter_commits(self) -> Iterator[Commit]:
        """Yield the commits from the snapshot's own backward, as far as the log goes."""

    @abc.abstractmethod
    def get_delete_loader(self, data_file: DataFile) -> DeletedRows: ...

    def to_file(self, data_file: DataFile) -> File:
        directory, _, name = data_file.url.rpartition("/")
        if directory not in self._directories:
            location = Location.from_path(strip_file_scheme(directory), self.root.options)
            self._directories[directory] = location, location.get_canonical_name()
        location, canonical = self._directories[directory]
        state = self._binding + data_file.deletes
        version = f"{data_file.size}{self.log_mark}"
        if state:
            version += f":{digests.hash_chunks([state.encode()])}"
        location = Location(f"{location.url}/{name}", location.options)
        return File(
            location, f"{canonical}/{name}", "Parquet", FileVersion(data_file.size, version, -1)
        )

    @functools.cached_property
    def fragments(self) -> list[FileFragment]:  # type: ignore[override]
        fragments = list(map(self._create_fragment, self.files))
        if self._reader.row_filter is not None:
            schema = pa.schema(column.field for column in self._reader.columns)
            row_filter = RowFilter.bind_schema(self._reader.row_filter, schema, {}, self.name)
            possible = row_filter.match_partitions(
                [self._reader.to_scalars(fragment.keys) for fragment in fragments]
            )
            return list(itertools.compress(fragments, possible))
        return list(fragments)

    def _create_fragment(self, file: File) -> ListedFragment:
        data_file = self._data_files[file.name]
        deleted = self.get_delete_loader(data_file) if data_file.deletes else None
        return ListedFragment(file, self._reader, data_file, deleted)

    def open_fragment(self, file: File) -> FileFragment:
        return self._create_fragment(file).load_header(cache_header=False)

    def get_width(self, name: str) -> int | None:
        if not self.fields[name].vector:
            return None
        requests = [ColumnRequest(name, "raw")]
        batches = (
            batch
            for p in self.fragments
            for batch in p.read_batches(requests, 0, None, Batching(64))
        )
        chunks = (batch.values[0] for batch in batches)
        return infer_list_width(self._reader.types[name], chunks, name, self.name)


@contextlib.contextmanager
def translate_table_errors(root: Location, description: str) -> Iterator[None]:
    """Translate a library's exception into an InputError that names `root`, without secrets."""
    try:
        yield
    except (InputError, ConnectionError):
        raise
    except Exception as error:  # each library has its own exceptions
        raise InputError(
            f"{root} cannot be read as {description}: {root.redact_error(error)}. Check the path, "
            "version= and storage_options."
        ) from None


def build_s3_options(
    endpoint: object, key: object, secret: object, token: object, region: object, anon: object
) -> dict[str, object]:
    """Return the s3fs options for the store of a library's table object."""
    options = {"endpoint_url": endpoint, "key": key, "secret": secret, "token": token}
    options |= {"client_kwargs": region and {"region_name": region}}
    options |= {"anon": str(anon).lower() == "true"}
    return {name: value for name, value in options.items() if value}


def strip_file_scheme(url: str) -> str:
    """Convert a `file:` URL with any number of slashes to a path. Return other URLs unchanged."""
    return "/" + url.removeprefix("file:").lstrip("/") if url.startswith("file:") else url
