"""Iceberg tables. `pyiceberg` resolves the snapshot, and the Parquet reader reads its files."""

import functools
import io
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from streamcca.exceptions import InputError, MissingPathError, import_extra
from streamcca.readers.base import ReadOptions
from streamcca.readers.discovery import File
from streamcca.readers.files import translate_read_errors
from streamcca.readers.tables import (
    Column,
    Commit,
    DataFile,
    DeletedRows,
    TableDataset,
    build_s3_options,
    strip_file_scheme,
    translate_table_errors,
)
from streamcca.storage.paths import Location
from streamcca.types import Array

_KIND = "an Iceberg table"


def open_path(name: str, files: Sequence[File], options: ReadOptions) -> TableDataset:
    """Open a metadata file, or a directory whose version hint names one."""
    if len(files) > 1:
        raise InputError(f"{name} are several Iceberg tables or versions. Pass one.")
    import_extra("pyiceberg", "iceberg")
    from pyiceberg.catalog.noop import NoopCatalog
    from pyiceberg.serializers import FromInputFile
    from pyiceberg.table import StaticTable

    location = files[0].location
    if not location.name.endswith((".metadata.json", ".metadata.json.gz")):
        location = _resolve_version_hint(location)
    with translate_table_errors(location, _KIND):
        files_io: Any = _FileIO(location)
        metadata = FromInputFile.table_metadata(files_io.new_input(location.url))
        table = StaticTable(("", ""), metadata, location.url, files_io, NoopCatalog(""))
        return IcebergDataset(_to_location(metadata.location, location), table, options)


def open_object(name: str, table: Any, options: ReadOptions) -> TableDataset:
    """Open the snapshot that `table` has loaded, unless `options` requests another."""
    url = table.location()
    root = Location.from_path(strip_file_scheme(url), _to_fsspec_options(url, table.io.properties))
    with translate_table_errors(root, _KIND):
        return IcebergDataset(root, table, options)


def _resolve_version_hint(root: Location) -> Location:
    """Return the current metadata file. The newest one may belong to a failed commit."""
    directory = root.with_suffix("/metadata")
    try:
        hint = directory.with_suffix("/version-hint.text").read_bytes().decode().strip()
    except MissingPathError:
        raise InputError(
            f"{root} is an Iceberg table without metadata/version-hint.text, so only its catalog "
            "knows its current state. Pass the table from catalog.load_table(...), or the path "
            "of its current .metadata.json file."
        ) from None
    names = set(directory.list_names())

    def find_file(stem: str) -> str | None:
        spellings = (stem, f"{stem}.metadata.json", f"{stem}.gz.metadata.json")
        return next((name for name in spellings if name in names), None)

    # A table without a catalog commits by creating the next number, and writes the hint after.
    while hint.isdecimal() and find_file(f"v{int(hint) + 1}"):
        hint = str(int(hint) + 1)
    if not (name := find_file(f"v{hint}") or find_file(hint)):
        raise InputError(
            f"The version hint of {root} names no metadata file. Pass the current one."
        )
    return directory.with_suffix(f"/{name}")


def _to_location(url: str, base: Location) -> Location:
    return Location.from_path(strip_file_scheme(url), base.options)


@dataclass(frozen=True)
class _FileIO:
    """The read methods of pyiceberg's FileIO and InputFile, with the options of `base`."""

    base: Location
    location: str = ""

    def new_input(self, location: str) -> "_FileIO":
        return _FileIO(self.base, location)

    def open(self, seekable: bool = True) -> io.BytesIO:
        return io.BytesIO(_to_location(self.location, self.base).read_bytes())


class IcebergDataset(TableDataset):
    def __init__(self, root: Location, table: Any, options: ReadOptions) -> None:
        from pyiceberg.io.pyarrow import schema_to_pyarrow
        from pyiceberg.transforms import IdentityTransform

        if options.version is not None and table.snapshot_by_id(options.version) is None:
            raise InputError(
                f"{root} has no snapshot {options.version}. For Iceberg, version= is the ID of a "
                "snapshot that has not expired, as in table.history()."
            )
        scan = table.scan(snapshot_id=options.version)
        self._table, self._snapshot, schema = table, scan.snapshot(), scan.projection()
        names = {field.field_id: field.name for field in schema.fields}
        self._key_positions = {
            spec_id: {
                names[field.source_id]: position
                for position, field in enumerate(spec.fields)
                if isinstance(field.transform, IdentityTransform) and field.source_id in names
            }
            for spec_id, spec in table.specs().items()
        }
        keys = self._key_positions[table.spec().spec_id]
        mapping = {field.field_id: field.names for field in table.name_mapping() or ()}
        columns = [
            Column(
                arrow_field,
                mapping.get(f.field_id, ()),
                f.field_id,
                f.initial_default,
                f.name in keys,
            )
            for f, arrow_field in zip(schema.fields, schema_to_pyarrow(schema), strict=True)
        ]
        tasks = _plan_files(scan, root)
        self._deletes = {task.file.file_path: task.delete_files for task in tasks}
        data_files = [self._to_data_file(task.file, task.delete_files) for task in tasks]
        # A name that once referred to another column no longer refers to the ingested values.
        pairs = {
            (f.name, f.field_id) for version in table.schemas().values() for f in version.fields
        }
        uses = Counter(name for name, _ in pairs)
        binding = "".join(f"{name}={id}," for id, name in sorted(names.items()) if uses[name] > 1)
        identity = str(table.metadata.table_uuid)
        super().__init__(root, identity, columns, data_files, options, binding)

    def _to_data_file(self, file: Any, deletes: Sequence[Any] = ()) -> DataFile:
        keys = {
            name: file.partition[position]
            for name, position in self._key_positions[file.spec_id].items()
        }
        paths = " ".join(sorted(delete_file.file_path for delete_file in deletes))
        return DataFile(file.file_path, file.file_size_in_bytes, file.record_count, keys, paths)

    def get_delete_loader(self, data_file: DataFile) -> DeletedRows:
        files = [
            self.to_file(
                DataFile(delete_file.file_path, delete_file.file_size_in_bytes, None, {})
            )._replace(format=delete_file.file_format.name.title())
            for delete_file in self._deletes[data_file.url]
        ]
        return functools.partial(_read_deleted_rows, files, data_file.url)

    def iter_commits(self) -> Iterator[Commit]:
        from pyiceberg.manifest import ManifestContent, ManifestEntryStatus
        from pyiceberg.table.snapshots import Operation, ancestors_of

        ancestors = list(ancestors_of(self._snapshot, self._table.metadata))
        is_rewrite = [
            bool(s.summary and s.summary.operation == Operation.REPLACE) for s in ancestors
        ]
        for index, snapshot in enumerate(ancestors):
            if not any(is_rewrite[index:]):
                return
            with translate_table_errors(self.root, _KIND):
                entries = [
                    entry
                    for manifest in snapshot.manifests(self._table.io)
                    if manifest.added_snapshot_id == snapshot.snapshot_id
                    and manifest.content == ManifestContent.DATA
                    for entry in manifest.fetch_manifest_entry(self._table.io, False)
                ]
            added, removed = (
                [self._to_data_file(entry.data_file) for entry in entries if entry.status == status]
                for status in (ManifestEntryStatus.ADDED, ManifestEntryStatus.DELETED)
            )
            yield Commit(added, removed, not is_rewrite[index])


def _plan_files(scan: Any, root: Location) -> list[Any]:
    """Return the snapshot's data files, each with its delete files, in a deterministic order."""
    try:
        tasks = sorted(scan.plan_files(), key=lambda task: task.file.file_path)
    except ValueError as error:
        if "equality deletes" not in str(error):
            raise
        raise InputError(
            f"{root} has equality delete files, which pyiceberg cannot apply. Compact the table "
            "first, for example with Spark's rewrite_data_files."
        ) from None
    for file in (file for task in tasks for file in (task.file, *task.delete_files)):
        if file.file_format.name not in ("PARQUET", "PUFFIN"):
            raise InputError(
                f"{root} has {file.file_format.name} files, and streamcca reads only its Parquet "
                "files. Rewrite them, or pass table.scan().to_arrow_batch_reader()."
            )
    return tasks


def _read_deleted_rows(files: Sequence[File], url: str) -> Array:
    """Return the rows of the data file `url` that the delete `files` or deletion vectors list."""
    positions = [np.empty(0, np.int64)]
    for file in files:
        with translate_read_errors(file), file.location.open(file.file_version.size) as handle:
            if file.format == "Parquet":
                rows = pq.read_table(handle, columns=["pos"], filters=[("file_path", "=", url)])
                positions.append(rows["pos"].to_numpy())
                continue
            from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
            from pyiceberg.table.puffin import PuffinFile

            vectors = deletion_vectors_from_puffin_file(PuffinFile(handle.read()))
            positions += [
                v.to_vector().to_numpy() for v in vectors if v.referenced_data_file == url
            ]
    return np.concatenate(positions)


def _to_fsspec_options(url: str, properties: Mapping[str, str]) -> dict[str, object]:
    if not url.startswith("s3"):
        if url.startswith(("gs", "gcs")):
            token = properties.get("gcs.oauth2.token")
            return {"token": token} if token else {}
        return {n[5:].replace("-", "_"): v for n, v in properties.items() if n.startswith("adls.")}
    names = (
        "endpoint",
        "access-key-id",
        "secret-access-key",
        "session-token",
        "region",
        "anonymous",
    )
    return build_s3_options(
        *(properties.get(f"s3.{name}") or properties.get(f"client.{name}") for name in names)
    )
