"""Real Delta and Iceberg tables for the tests, and a record of the files that get read."""

import contextlib
import json
import struct
import uuid
import zlib
from pathlib import Path
from unittest import mock

import deltalake
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from helpers import correlated
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.io.pyarrow import _dataframe_to_data_files
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestWriterV2,
)
from pyiceberg.table.snapshots import Operation
from pyroaring import BitMap

from streamcca.readers import files
from streamcca.readers.parquet import ParquetFragment

FEATURES = ["x0", "x1", "x2"]


def rows(first, n_rows=60, days=(0, 1, 2)):
    """Rows with the IDs from `first` on, at a large offset, where subtraction would show."""
    frame = pd.DataFrame(correlated(n_rows, 3, seed=first, offset=1e6), columns=FEATURES)
    ids = np.arange(first, first + n_rows)
    return pa.table(frame.assign(id=ids, day=np.array(days)[ids % len(days)]))


@contextlib.contextmanager
def files_read(fail_at=None, error=KeyboardInterrupt):
    """The names of the Parquet files whose rows are read. The read number `fail_at` raises."""
    names, read_one, read_bundle = (
        [],
        ParquetFragment.read_batches,
        files.CoalescedFragment.read_batches,
    )

    def note(part):
        if fail_at is not None and len(names) >= fail_at:
            raise error
        names.append(part.name)

    def alone(part, *arguments):
        note(part)
        return read_one(part, *arguments)

    def together(bundle, *arguments):
        for part, *_ in bundle.members:
            note(part)
        return read_bundle(bundle, *arguments)

    with (
        mock.patch.object(ParquetFragment, "read_batches", alone),
        mock.patch.object(files.CoalescedFragment, "read_batches", together),
    ):
        yield names


def delta_rows(path, **options):
    return pa.table(deltalake.DeltaTable(path, **options).scan()).to_pandas()


def commit(path, *actions):
    """Write the next entry of a Delta log, for what deltalake reads but does not write."""
    version = deltalake.DeltaTable(path).version() + 1
    text = "".join(json.dumps(action) + "\n" for action in actions)
    Path(path, "_delta_log", f"{version:020}.json").write_text(text)


def logged(path, kind):
    lines = (line for log in sorted(Path(path, "_delta_log").glob("*.json")) for line in log.open())
    return [action[kind] for action in map(json.loads, lines) if kind in action]


def roaring(positions):
    """A 64-bit bitmap with its magic number, as both formats store a deletion vector."""
    return struct.pack("<IQI", 1681511377, 1, 0) + BitMap(positions).serialize()


def add_deletion_vector(path, add, positions):
    """Delete rows of the file of an `add` action, and return the action that replaces it."""
    bitmap, file = roaring(positions), Path(path, f"deletion_vector_{uuid.uuid4()}.bin")
    size, checksum = (struct.pack(">I", n) for n in (len(bitmap), zlib.crc32(bitmap)))
    file.write_bytes(b"\1" + size + bitmap + checksum)
    vector = {"storageType": "p", "pathOrInlineDv": file.as_uri(), "offset": 1}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": len(positions)}
    commit(path, {"remove": add}, {"add": (new := add | {"deletionVector": vector})})
    return new


def iceberg_table(directory, warehouse=None, partitioned=True, **properties):
    # With pyarrow's FileIO, pyiceberg may ask AWS for a bucket's region.
    properties["py-io-impl"] = "pyiceberg.io.fsspec.FsspecFileIO"
    warehouse = warehouse or directory.as_uri()
    catalog = SqlCatalog("c", uri=f"sqlite:///{directory}/c.db", warehouse=warehouse, **properties)
    catalog.create_namespace("n")
    table = catalog.create_table("n.t", rows(0).schema.remove_metadata())
    if partitioned:
        with table.update_spec() as spec:
            spec.add_identity("day")
    return table


def compact_iceberg(table):
    """A "replace" snapshot, as Spark's rewrite_data_files makes and pyiceberg has no call for."""
    old, data = [task.file for task in table.scan().plan_files()], table.scan().to_arrow()
    with table.transaction() as transaction, transaction.update_snapshot().overwrite() as rewrite:
        summary = rewrite._summary

        def as_replace(properties):
            made = summary(properties)
            return type(made)(Operation.REPLACE, **made.additional_properties)

        rewrite._summary = as_replace
        for file in old:
            rewrite.delete_data_file(file)
        for file in _dataframe_to_data_files(transaction.table_metadata, data, table.io):
            rewrite.append_data_file(file)


def add_delete_file(table, target, positions, kind="parquet"):
    """Commit a delete file for one data file, as engines that merge on read do."""
    path = Path(target.file_path.removeprefix("file://")).with_name(f"deletes-{uuid.uuid4()}")
    if kind == "puffin":
        bitmap = roaring(positions)
        blob = struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
        properties = {"referenced-data-file": target.file_path, "cardinality": str(len(positions))}
        entry = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1}
        entry |= {"sequence-number": -1, "offset": 4, "length": len(blob), "properties": properties}
        footer = json.dumps({"blobs": [entry]}).encode()
        path.write_bytes(b"PFA1%bPFA1%b%bPFA1" % (blob, footer, struct.pack("<II", len(footer), 0)))
    else:
        pq.write_table(
            pa.table({"file_path": [target.file_path] * len(positions), "pos": positions}), path
        )
    file = DataFile.from_args(
        content=DataFileContent.EQUALITY_DELETES
        if kind == "equality"
        else DataFileContent.POSITION_DELETES,
        file_path=f"file://{path}",
        file_format=FileFormat.PUFFIN if kind == "puffin" else FileFormat.PARQUET,
        partition=target.partition,
        record_count=len(positions),
        file_size_in_bytes=path.stat().st_size,
    )
    file.spec_id = target.spec_id
    with (
        mock.patch.object(ManifestWriterV2, "content", lambda self: ManifestContent.DELETES),
        table.transaction() as transaction,
        transaction.update_snapshot().fast_append() as append,
    ):
        append.append_data_file(file)
