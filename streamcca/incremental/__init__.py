"""Saved state and its checkpoints, on which scans resume and updates ingest each row once."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from streamcca import config
from streamcca.exceptions import InputError, MissingPathError
from streamcca.incremental.diff import Bucket, ChangedError, UpdateOptions, apply_plan, plan_update
from streamcca.incremental.sources import PendingRows, list_source, list_text_keys
from streamcca.moments import serialization
from streamcca.moments.manifest import ScanOptions
from streamcca.moments.serialization import Document
from streamcca.moments.stats import (
    Stats,
    finalize_stats,
    find_key_texts,
    merge_stats,
    reindex_stats,
)
from streamcca.query.plan import ScanPlan
from streamcca.query.source import Source
from streamcca.readers.digests import hash_chunks
from streamcca.readers.discovery import Paths
from streamcca.reductions.covariance import compute_stats, describe_fold_inputs
from streamcca.storage import atomic
from streamcca.storage.paths import Location

T = TypeVar("T")


@dataclass(frozen=True)
class SavedState:
    """The content of a saved file."""

    stats: Stats | None = None  # None for a model without statistics, or before the first update
    model: Document = None
    buckets: tuple[Stats, ...] = ()  # `stats` again, split by files so that a few can be replaced
    is_overlap_resolved: bool = False  # an update was told if its source has the rows from memory
    # In a checkpoint: "scan", or the `checksum` of the state that is being updated.
    unfinished: str | None = None
    request: str | None = None  # the digest of the call that saved a checkpoint
    checksum: str = field(default="new", compare=False)  # of the file from which it was read

    def to_bytes(self) -> bytes:
        stats = self.stats
        buckets = [reindex_stats(bucket, stats.schema) for bucket in self.buckets if stats]
        return serialization.encode_file(
            stats, self.model, buckets, self.unfinished, self.request, self.is_overlap_resolved
        )


def read_state(location: Location) -> SavedState | None:
    """Read a saved file of any format version, or return None if there is no file."""
    try:
        content = location.read_bytes()
    except MissingPathError:
        return None
    with serialization.translate_decode_errors(repr(location), "header"):
        document = serialization.unpack_document(content, repr(location))
        serialization.migrate_document(document, serialization.get_format_version(content))
        stats, buckets = None, tuple[Stats, ...]()
        if document["stats"]:
            stats, buckets = serialization.decode_stats(document["stats"], Stats)
    return SavedState(
        stats,
        document.get("model"),
        buckets,
        document.get("is_overlap_resolved", False),
        document.get("unfinished"),
        document.get("request"),
        serialization.get_checksum(content),
    )


def read_finished_state(location: Location) -> SavedState:
    """Read a saved file, and refuse a checkpoint."""
    state = read_state(location)
    if state is None and not get_checkpoint_location(location).exists():
        raise MissingPathError(f"{location} does not exist. Check the path.")
    if state is None or state.unfinished is not None:
        raise create_unfinished_error(location)
    return state


def create_unfinished_error(location: Location) -> InputError:
    return InputError(
        f"The scan for {location} is unfinished. Run the same command again to resume it."
    )


def get_checkpoint_location(location: Location) -> Location:
    if location.is_local:
        location = Location(location.get_canonical_name())
    return location.with_suffix(".partial")


@contextlib.contextmanager
def save_checkpoints(save: Callable[[T], None]) -> Iterator[Callable[[T], None]]:
    """Yield an `on_partial` that calls `save` at intervals, and if the run is interrupted."""
    unsaved: list[T] = []
    due_time = time.monotonic() + config.MIN_CHECKPOINT_SECONDS

    def on_partial(total: T) -> None:
        nonlocal due_time
        unsaved[:] = [total]
        start_time = time.monotonic()
        if start_time >= due_time:
            save(total)
            unsaved.clear()
            interval = (time.monotonic() - start_time) / config.MAX_CHECKPOINT_TIME_SHARE
            due_time = time.monotonic() + max(config.MIN_CHECKPOINT_SECONDS, interval)

    try:
        yield on_partial
    except (KeyboardInterrupt, ConnectionError):
        for total in unsaved:
            with contextlib.suppress(OSError):
                save(total)
        raise


def hash_request(arguments: Mapping[str, object]) -> str:
    """Return a digest of the `arguments` of a call, which ignores the spelling of their paths."""

    def describe_argument(value: object) -> object:
        if not isinstance(value, Source):
            return type(value).__name__
        paths = (
            [path.get_canonical_name() for path in value.data]
            if isinstance(value.data, Paths)
            else None
        )
        return [paths, value.selectors, value.options.to_dict()]

    return hash_chunks([json.dumps(arguments, default=describe_argument, sort_keys=True).encode()])


def check_resumable(
    scan_plan: ScanPlan, purpose: str, remedy: str = "partial_fit, or scan and +"
) -> None:
    """Raise InputError, which names `purpose` and `remedy`, unless `scan_plan` reads only files."""
    for dataset in scan_plan.datasets:
        if any(fragment.version is None for fragment in dataset.fragments[:1]):
            raise InputError(
                f"{purpose} needs files, so that it can record which rows it has read, but "
                f"{dataset.name} is not read from one. For data in memory use {remedy}."
            )


def scan_with_checkpoint(
    scan_plan: ScanPlan,
    scan_options: ScanOptions,
    location: Location,
    arguments: Mapping[str, object],
) -> Stats:
    """Scan `scan_plan`, saving progress at `location`. A call with the same `arguments` resumes."""
    check_resumable(scan_plan, "A checkpoint")
    request = hash_request({**arguments, "extent": describe_fold_inputs(scan_plan, scan_options)})
    start = Stats(scan_plan.schema, {}, scan_options)
    saved = read_state(location)
    if saved:
        earlier = _validate_checkpoint(saved, start, location)
        # Only the end of an array can be checked, which suffices to resume but not to skip a scan.
        is_checkable = saved.unfinished or all(entry.version for entry in earlier.manifest)
        # Format version 1 has no request.
        if earlier.manifest and is_checkable and saved.request in (request, None):
            with contextlib.suppress(ChangedError):  # a scan is of the files as they are now
                start, scan_plan = _plan_resumed_scan(scan_plan, earlier)

    def save_stats(stats: Stats, unfinished: str | None = "scan") -> None:
        state = SavedState(finalize_stats(stats), unfinished=unfinished, request=request)
        atomic.write_bytes(location, state.to_bytes())

    with save_checkpoints(save_stats) as on_partial:
        stats = compute_stats(scan_plan, scan_options, start=start, on_partial=on_partial)
    save_stats(stats, None)
    return stats


def _validate_checkpoint(saved: SavedState, empty: Stats, location: Location) -> Stats:
    earlier = saved.stats
    if (
        earlier
        and not saved.model
        and earlier.scan_options == empty.scan_options
        and not earlier.decayed
    ):
        with contextlib.suppress(InputError):
            return replace(earlier, schema=earlier.schema.merge_levels(empty.schema))
    raise InputError(
        f"checkpoint={location} is from a scan with other columns or options. Repeat that scan to "
        "finish it, or delete the file."
    )


def _plan_resumed_scan(scan_plan: ScanPlan, earlier: Stats) -> tuple[Stats, ScanPlan]:
    """Return the statistics to start from, and the plan of the rows that they lack."""
    listing = list_source(scan_plan.datasets, earlier.manifest)
    plan = plan_update([Bucket(earlier.manifest)], listing, UpdateOptions("error"))
    if plan.unlisted or find_key_texts(earlier, list_text_keys(scan_plan.datasets)):
        raise ChangedError
    (start,) = apply_plan(plan, [earlier], merge_stats)
    return start, scan_plan.select_rows(PendingRows(start.manifest).find_ranges(scan_plan))
