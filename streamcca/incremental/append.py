"""Append to a directory of outputs, so that it has each input row once after any interruption.

A record in the directory lists the output files, with the input rows of each. A file is written
under a hidden name, added to the record, and only then renamed. So a reader never sees a row
twice, and the next call completes the work of an interrupted one.
"""

from __future__ import annotations

import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from streamcca import kernels
from streamcca.exceptions import InputError, MissingPathError
from streamcca.execution import run_reduction
from streamcca.execution.reduction import Reduction
from streamcca.incremental import check_resumable, save_checkpoints
from streamcca.incremental.diff import Bucket, ChangedError, UpdateOptions, apply_plan, plan_update
from streamcca.incremental.fingerprints import find_overlaps
from streamcca.incremental.sources import PendingRows, list_source
from streamcca.moments import serialization
from streamcca.moments.manifest import Manifest, merge_entries
from streamcca.moments.serialization import Document, decode_manifest, encode_manifest
from streamcca.query.blocks import Block
from streamcca.query.plan import Partition, ScanPlan
from streamcca.readers.digests import attach_chunk_digests, compute_chunk_digests
from streamcca.reductions.outputs import (
    UNSHARED_STORAGE_MESSAGE,
    OutputColumns,
    infer_output_format,
    prepare_output_plan,
    write_empty_parquet,
    write_parquet_file,
)
from streamcca.storage import atomic
from streamcca.storage.atomic import APPEND_RECORD_NAME
from streamcca.storage.paths import Location

_OUTPUT_NAME = re.compile(r"\.?part-[0-9a-f-]+\.parquet")
_RESULT_OPTIONS = (
    "filter",
    "layer",
    "na_values",
)  # options of `read` that change rows or their scores
_EMPTY_FILE_NAME = "part-0.parquet"  # holds the columns of an output without rows


@dataclass(frozen=True)
class _Output:
    """Output files, and the manifest of their input rows."""

    files: tuple[str, ...]
    row_count: int
    manifest: Manifest = ()


def _merge_outputs(*outputs: _Output) -> _Output:
    files = tuple(name for output in outputs for name in output.files)
    return _Output(files, sum(output.row_count for output in outputs))


def _merge_manifests(outputs: Sequence[_Output]) -> Manifest:
    return merge_entries(entry for output in outputs for entry in output.manifest)


def append_rows(scan_plan: ScanPlan, target: Location, overwrite: bool, form: OutputColumns) -> int:
    """Write the outputs that `target` lacks, or all if `overwrite`, and return their row count."""
    scan_plan = prepare_output_plan(scan_plan, form)
    check_resumable(scan_plan, "append=True", "a new path for each call")
    if infer_output_format(target) != "directory":
        raise InputError(f"append=True writes a folder of Parquet files; got path={target}.")
    inside = target.get_canonical_name() + "/"
    if any(
        fragment.name.startswith(inside) for d in scan_plan.datasets for fragment in d.fragments
    ):
        raise InputError(f"{target} holds the input. Write the output somewhere else.")
    _OutputDirectory(target, scan_plan, form, overwrite)  # refuses before a lock file is created
    return atomic.run_with_lock(
        target.with_suffix(f"/{APPEND_RECORD_NAME}"),
        lambda lock: _append_pending_rows(
            scan_plan, _OutputDirectory(target, scan_plan, form, overwrite, lock)
        ),
    )


def _append_pending_rows(scan_plan: ScanPlan, directory: _OutputDirectory) -> int:
    listing = list_source(scan_plan.datasets, _merge_manifests(directory.outputs))
    options = UpdateOptions("replace", follows_compactions=not scan_plan.lags)
    plan = plan_update([Bucket(output.manifest) for output in directory.outputs], listing, options)
    retained = apply_plan(plan, directory.outputs, _merge_outputs)
    pending = PendingRows(_merge_manifests(retained))
    for dataset, requests in zip(scan_plan.datasets, scan_plan.requests, strict=True):
        # A copy of scored files, as after `cp -r`, would give their rows a second time.
        fragments = pending.find_new_fragments(dataset)
        for overlap in find_overlaps(
            fragments, requests, (), plan.unlisted, listing.storage_options
        ):
            raise _create_overwrite_error(
                f"{overlap.format_evidence()}. Leave that file out", retained
            )
    if scan_plan.depends_on_order and (plan.changes or directory.has_lost_files):
        retained, pending = [], PendingRows(())
    try:
        scan_plan = pending.restrict_plan(pending.truncate_arrays(scan_plan))
    except ChangedError:
        if plan.unlisted:  # whose output would be lost
            raise _create_overwrite_error(
                f"{scan_plan.datasets[0].name} does not continue {plan.unlisted[0].location}, but "
                "its rows are paired or lagged. Pass the whole series",
                directory.outputs,
            ) from None
        retained, pending = [], PendingRows(())
        scan_plan = pending.restrict_plan(pending.truncate_arrays(scan_plan))
    chunks = compute_chunk_digests(scan_plan.row_ranges)
    outputs = retained
    if any(scan_plan.row_ranges):
        stem = f"part-{directory.generation:06}-{uuid.uuid4().hex[:8]}"
        reduction = _WriteHiddenFiles(directory.target, directory.form, stem)
        with save_checkpoints(directory.commit_outputs) as on_partial:
            outputs = run_reduction(scan_plan, reduction, start=retained, on_partial=on_partial)
    directory.commit_outputs(
        [replace(w, manifest=attach_chunk_digests(w.manifest, chunks)) for w in outputs]
    )
    return sum(output.row_count for output in outputs[len(retained) :])


def _create_overwrite_error(
    problem_and_remedy: str, outputs: Sequence[_Output] | None
) -> InputError:
    """Suggest overwrite=True. `outputs` is None if the directory has no record."""
    row_count = "all" if outputs is None else f"the {sum(output.row_count for output in outputs):,}"
    return InputError(
        f"{problem_and_remedy}, or add overwrite=True (--overwrite) to start again, which "
        f"discards {row_count} rows of the output."
    )


class _OutputDirectory:
    """The output directory and its record. Construction refuses one that cannot be continued."""

    def __init__(
        self,
        target: Location,
        scan_plan: ScanPlan,
        form: OutputColumns,
        overwrite: bool,
        lock: atomic.WriteLock | None = None,
    ) -> None:
        self.target, self.form, self._query, self._lock = target, form, scan_plan, lock
        # Listed before the record is read, so that no file of a later commit seems an orphan.
        self._names = set(target.list_names())
        self._model = _fingerprint_model(scan_plan, form)
        visible = {name for name in self._names if name[0] not in "._"}
        is_file = not self._names and (target.read_info() or {}).get("type") == "file"
        if is_file or not all(map(_OUTPUT_NAME.fullmatch, visible)):
            raise InputError(
                f"{target} holds other files than output. Remove it, or choose another path."
            )
        record = self._read_record()
        if not overwrite and (
            visible if record is None else not _is_same_model(record, self._model)
        ):
            cause = (
                "without append=True" if record is None else "by another model, or other options"
            )
            raise _create_overwrite_error(
                f"{target} was written {cause}, so its rows cannot be continued. Choose another "
                "path",
                record and _decode_outputs(record),
            )
        self.generation = record["generation"] + 1 if record else 0
        self._recorded = None if overwrite or record is None else _decode_outputs(record)
        present = {name.lstrip(".") for name in self._names}
        self.outputs = [
            output for output in self._recorded or () if present.issuperset(output.files)
        ]
        self.has_lost_files = len(self.outputs) < len(self._recorded or ())

    def _locate_file(self, name: str) -> Location:
        return self.target.with_suffix(f"/{name}")

    def _read_record(self) -> Document:
        try:
            return serialization.unpack_document(
                self._locate_file(APPEND_RECORD_NAME).read_bytes(),
                repr(self._locate_file(APPEND_RECORD_NAME)),
            )
        except MissingPathError:
            return None

    def commit_outputs(self, outputs: list[_Output]) -> None:
        """Record `outputs`, remove all other output files, and make the new ones visible."""
        assert self._lock
        files = {name for output in outputs for name in output.files}
        new_names = {f".{name}" for name in files - self._names} - self._names
        if new_names and not new_names.issubset(self.target.list_names()):
            raise InputError(UNSHARED_STORAGE_MESSAGE)
        self._names |= new_names
        is_changed = outputs != self._recorded
        if is_changed:
            record = {
                "model": self._model,
                "generation": self.generation,
                **_encode_outputs(outputs),
            }
            self._lock.write(serialization.pack_document(record))
            self._recorded = outputs
        for name in sorted(filter(_OUTPUT_NAME.fullmatch, self._names)):
            # A hidden file may be another writer's, until our commit has made that one fail.
            is_orphan = name.lstrip(".") not in (files or {_EMPTY_FILE_NAME})
            if is_orphan and (is_changed or self.target.is_local or name[0] != "."):
                atomic.remove(self._locate_file(name))
                self._names.remove(name)
        if not files and _EMPTY_FILE_NAME not in self._names:
            write_empty_parquet(self._query, self._locate_file(f".{_EMPTY_FILE_NAME}"), self.form)
        for name in sorted((files or {_EMPTY_FILE_NAME}) - self._names):
            try:
                atomic.rename(self._locate_file(f".{name}"), self._locate_file(name))
            except MissingPathError:  # another appender has read the record, and renamed it first
                if not self._locate_file(name).exists():
                    raise atomic.ConflictError from None
            self._names.discard(f".{name}")
            self._names.add(name)


def _encode_outputs(outputs: Sequence[_Output]) -> Document:
    return {
        "outputs": [[output.files, output.row_count, len(output.manifest)] for output in outputs],
        "ledger": encode_manifest([entry for output in outputs for entry in output.manifest]),
    }


def _decode_outputs(record: Document) -> list[_Output]:
    entries = iter(decode_manifest(record["ledger"]))
    return [
        _Output(tuple(files), row_count, tuple(next(entries) for _ in range(entry_count)))
        for files, row_count, entry_count in record["outputs"]
    ]


def _fingerprint_model(scan_plan: ScanPlan, form: OutputColumns) -> Document:
    """Return the names that determine the outputs, and the outputs of a few fixed rows.

    A checksum would not do: a loaded model is solved again, and its last digits may differ.
    """
    values = []
    for output in scan_plan.columns.outputs:
        pattern = np.sin(np.arange(1.0, 1 + 3 * len(output.shift)) ** 1.5).reshape(3, -1)
        rows = output.shift + pattern * (1 if output.deviations is None else output.deviations)
        values += [pattern @ output.shift, kernels.map_complete_rows(output, [rows]).ravel()]
    passthrough = [name for binding in scan_plan.columns.keep for name in binding.names]
    read_options = scan_plan.read_options.values()
    filters = [
        options[name] for options in read_options for name in _RESULT_OPTIONS if name in options
    ]
    filters += ["filled"] * (scan_plan.columns.means is not None)
    filters += filter(None, map(scan_plan.schema.describe_transforms, scan_plan.schema.role_slices))
    names = [scan_plan.schema.columns, list(scan_plan.columns.output_names), passthrough, filters]
    names += [[form.vector, *(form.levels or ())]]
    return {"names": repr(names), "values": values}


def _is_same_model(record: Document, model: Document) -> bool:
    return record["model"]["names"] == model["names"] and all(
        np.allclose(expected, actual, rtol=0, atol=1e-9 * np.abs(expected).max(initial=0))
        for expected, actual in zip(model["values"], record["model"]["values"], strict=True)
    )


@dataclass(frozen=True)
class _WriteHiddenFiles(Reduction[list[_Output]]):
    target: Location
    form: OutputColumns
    stem: str
    needs_row_order = records_manifest = True
    splits_by_fragment = True  # so that removing one input file removes no other's output

    def reduce_blocks(self, blocks: Iterator[Block], partition: Partition) -> list[_Output]:
        # A task that runs twice, as on a cluster it may, must not write to one file twice.
        name = f"{self.stem}-{partition.index:08}-{uuid.uuid4().hex[:4]}.parquet"
        row_count = write_parquet_file(blocks, self.target.with_suffix(f"/.{name}"), self.form)
        return [_Output((name,) if row_count else (), row_count)]

    def attach_manifest(self, result: list[_Output], manifest: Manifest) -> list[_Output]:
        return [replace(output, manifest=manifest) for output in result]
