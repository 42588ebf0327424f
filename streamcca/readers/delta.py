"""Delta tables. `deltalake` resolves the snapshot, and the Parquet reader reads its files."""

import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from streamcca.exceptions import InputError, MissingPathError, format_names, import_extra
from streamcca.readers.base import ReadOptions
from streamcca.readers.discovery import File
from streamcca.readers.tables import (
    Column,
    Commit,
    DataFile,
    DeletedRows,
    TableDataset,
    build_s3_options,
    translate_table_errors,
)
from streamcca.storage.paths import Location
from streamcca.types import Array

_KIND = "a Delta table"
# The reader features of the protocol that are implemented here, or do not affect reading.
_READER_FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint"}
_READER_FEATURES |= {"typeWidening", "typeWidening-preview", "vacuumProtocolCheck"}
_READER_FEATURES |= {"variantType", "variantType-preview"}
# Maps the option names of s3fs and botocore to those of the object_store crate.
_S3_NAMES = {
    "key": "aws_access_key_id",
    "username": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "password": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "aws_endpoint_url",
    "region_name": "aws_region",
    "profile": "aws_profile",
    "anon": "aws_skip_signature",
    "requester_pays": "aws_request_payer",
}


def open_directory(name: str, directories: Sequence[File], options: ReadOptions) -> TableDataset:
    if len(directories) > 1:
        raise InputError(f"{name} are several tables. Scan each, and add the statistics.")
    root = directories[0].location
    return _load_table(root, root.url, _to_deltalake_options(root), options)


def open_object(name: str, table: Any, options: ReadOptions) -> TableDataset:
    """Open the version that `table` has loaded, unless `options` requests another."""
    storage_options = table._storage_options or {}  # deltalake has no public accessor
    root = Location.from_path(
        unquote(table.table_uri).rstrip("/"), _to_fsspec_options(table, storage_options)
    )
    if options.version not in (None, table.version()):
        return _load_table(root, table.table_uri, storage_options, options)
    with translate_table_errors(root, _KIND):
        return DeltaDataset(root, table, options)


def _load_table(
    root: Location, url: str, storage_options: Mapping[str, str], options: ReadOptions
) -> TableDataset:
    deltalake = import_extra("deltalake", "delta")
    with translate_table_errors(root, _KIND):
        table = deltalake.DeltaTable(url, options.version, dict(storage_options) or None)
        return DeltaDataset(root, table, options)


class DeltaDataset(TableDataset):
    def __init__(self, root: Location, table: Any, options: ReadOptions) -> None:
        if unsupported := set(table.protocol().reader_features or ()) - _READER_FEATURES:
            raise InputError(
                f"{root} needs the Delta reader feature {format_names(sorted(unsupported))}, which "
                "streamcca lacks. Pass the table's Arrow batches instead."
            )
        self._table, self._version, metadata = table, table.version(), table.metadata()
        self._prefix = root.url.rstrip("/")
        mode = metadata.configuration.get("delta.columnMapping.mode", "none")
        columns = [
            _create_column(field, mode, field.name in metadata.partition_columns)
            for field in pa.schema(table.schema().to_arrow())
        ]
        actions = pa.table(table.get_add_actions())
        action_names = ["path", "size_bytes", "num_records", "partition", "deletion_vector"]
        actions = actions.select(
            [n for n in ("modification_time", *action_names) if n in actions.schema.names]
        )
        rows = actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])
        data_files = [
            DataFile(
                self._to_url(row["path"]),
                row["size_bytes"],
                row.get("num_records"),
                row.get("partition") or {},
                str(row.get("deletion_vector") or ""),
            )
            for row in rows.to_pylist()
        ]
        # A column that is dropped and added again has its old name, but none of its old values.
        binding = ""
        if mode != "none":
            binding = str(sorted((column.field.name, column.stored_names) for column in columns))
        super().__init__(root, str(metadata.id), columns, data_files, options, binding)

    def _to_url(self, path: str) -> str:
        is_absolute = "://" in path or path.startswith(("file:", "/"))
        return unquote(path) if is_absolute else f"{self._prefix}/{unquote(path)}"

    @functools.cached_property
    def _deleted(self) -> dict[str, Array]:
        """The deleted rows by file URL. deltalake returns the vectors of all files at once."""
        with translate_table_errors(self.root, _KIND):
            batches = pa.RecordBatchReader.from_stream(self._table.deletion_vectors())
            return {
                unquote(url.as_py()): np.flatnonzero(
                    ~is_selected.values.to_numpy(zero_copy_only=False)
                )
                for batch in batches
                for url, is_selected in zip(
                    batch["filepath"], batch["selection_vector"], strict=True
                )
            }

    def get_delete_loader(self, data_file: DataFile) -> DeletedRows:
        url = data_file.url.replace(self._prefix, unquote(self._table.table_uri).rstrip("/"), 1)
        if self._table.version() != self._version or url not in self._deleted:
            raise InputError(
                f"deltalake did not supply the deletion vector of {Location.from_path(url)}. Run "
                "again, or purge the table's deletion vectors."
            )
        return self._deleted[url].copy

    def iter_commits(self) -> Iterator[Commit]:
        for version in range(self._version, -1, -1):
            try:
                log = self.root.with_suffix(f"/_delta_log/{version:020}.json").read_bytes()
            except MissingPathError:  # log retention has removed it
                return
            actions = [json.loads(line) for line in log.splitlines() if line.strip()]
            added, removed = (
                [a[action_type] for a in actions if a.get(action_type)]
                for action_type in ("add", "remove")
            )
            yield Commit(
                list(map(self._parse_action, added)),
                list(map(self._parse_action, removed)),
                any(
                    action["dataChange"] or action.get("deletionVector")
                    for action in added + removed
                ),
            )

    def _parse_action(self, action: Mapping[str, Any]) -> DataFile:
        n_rows = json.loads(action.get("stats") or "{}").get("numRecords")
        keys = action.get("partitionValues") or {}
        return DataFile(self._to_url(action["path"]), action.get("size") or 0, n_rows, keys)


def _create_column(field: pa.Field, mode: str, is_key: bool) -> Column:
    if mode == "none":
        return Column(field, [field.name], is_key=is_key)
    name = field.metadata[b"delta.columnMapping.physicalName"].decode()
    id = int(field.metadata[b"delta.columnMapping.id"]) if mode == "id" else None
    return Column(field, [name], id, is_key=is_key)


def _to_deltalake_options(root: Location) -> dict[str, str]:
    storage_options = {**(root.options or {}), **(root.options or {}).get("client_kwargs", {})}
    options = {
        n: str(value)
        for n, value in storage_options.items()
        if value and isinstance(value, str | bool)
    }
    if not root.url.startswith("s3"):
        return options  # adlfs names its keys as object_store does
    options = {_S3_NAMES.get(name, name): value for name, value in options.items()}
    endpoint = options.get("aws_endpoint_url") or os.environ.get("AWS_ENDPOINT_URL_S3")
    if endpoint := endpoint or os.environ.get("AWS_ENDPOINT_URL"):
        options |= {"aws_endpoint_url": endpoint, "allow_http": str(endpoint.startswith("http:"))}
    return options


def _to_fsspec_options(table: Any, storage_options: Mapping[str, str]) -> dict[str, object]:
    if not table.table_uri.startswith("s3"):
        prefixes = "azure_storage_", "azure_"
        options: dict[str, object] = {
            functools.reduce(str.removeprefix, prefixes, name.lower()): value
            for name, value in storage_options.items()
        }
        account = options.pop("google_service_account", None) or options.pop(
            "service_account", None
        )
        return options | ({"token": account} if account else {})
    s3_options = {
        name.lower().removeprefix("aws_"): value for name, value in storage_options.items()
    }
    return build_s3_options(
        s3_options.get("endpoint_url") or s3_options.get("endpoint"),
        s3_options.get("access_key_id"),
        s3_options.get("secret_access_key"),
        s3_options.get("session_token") or s3_options.get("token"),
        s3_options.get("region") or s3_options.get("default_region"),
        s3_options.get("skip_signature"),
    ) | ({"profile": s3_options["profile"]} if "profile" in s3_options else {})
