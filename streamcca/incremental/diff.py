"""Decide what an update does with the ingested rows. This module performs no I/O.

Ingested rows are held in buckets. Nothing is ever subtracted, which would lose digits: a bucket
with a changed file is dropped, and its files are read again.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from streamcca.exceptions import InputError, format_names
from streamcca.moments.manifest import Manifest, ManifestEntry, merge_entries
from streamcca.readers.files import FileChangedError
from streamcca.storage import paths
from streamcca.types import StorageOptions

REBUILD = "on_change='rebuild' (--on-change rebuild) to read all the data again"
VANISHED = "has vanished"
_NO_VERSION = ":0.0"  # the end of a version, if the server reports neither an ETag nor a time

T = TypeVar("T")


class ChangedError(InputError):
    """The source no longer holds the rows that were ingested."""


class Compaction(NamedTuple):
    """Old and new files that, according to a table's log, hold the same rows."""

    removed: Collection[str]
    added: Sequence[ManifestEntry]


class Listing(NamedTuple):
    """The current state of a source, and of the ingested files outside it. Keys are locations."""

    versions: Mapping[str, str]  # of the files and arrays of the source
    # Of ingested files outside the source: None if one has vanished, absent if it is unreachable.
    unlisted_versions: Mapping[str, str | None] = {}
    changed_arrays: Collection[str] = ()  # whose ingested rows were overwritten
    logged: Collection[str] = ()  # files for whose changes a table's log accounts
    compactions: Sequence[Compaction] = ()  # oldest first
    unsettled: Collection[str] = ()  # files that may still be being written
    storage_options: StorageOptions | None = None  # with which to open the unlisted files


class Bucket(NamedTuple):
    """The manifest of rows that can only be retained or dropped together."""

    manifest: Manifest
    is_rereadable: bool = True  # False if some rows came from memory, or were decayed
    indices: tuple[int, ...] = ()  # in a plan: the saved buckets that are merged into it

    def is_covered_by(self, locations: Collection[str]) -> bool:
        """Return whether reading `locations` would restore all rows of the bucket."""
        return self.is_rereadable and all(entry.location in locations for entry in self.manifest)


class UpdateOptions(NamedTuple):
    # As for `streamcca.update`. "replace" drops the buckets of changed files, and no others.
    on_change: str | None = None
    follows_compactions: bool = True  # False if a row's result depends on its file, as lags do
    is_resumed: bool = False  # the buckets are those of a checkpoint


class UpdatePlan(NamedTuple):
    """The buckets to retain. The rows of the source that they lack are to be read."""

    buckets: list[Bucket]
    changes: Mapping[str, str]  # what happened to each changed file, as a predicate for messages
    unlisted: list[ManifestEntry]  # of unchanged files that are not in the source
    is_merged: bool  # the buckets were merged, since they hold rows that cannot be read again


def plan_update(buckets: Sequence[Bucket], listing: Listing, options: UpdateOptions) -> UpdatePlan:
    """Compare the manifests of `buckets` with `listing`. Raise if `options` refuse a change."""
    on_change = options.on_change
    buckets = [
        Bucket(_rename_entries(bucket.manifest, listing), bucket.is_rereadable, (index,))
        for index, bucket in enumerate(buckets)
    ]
    if on_change not in ("keep", "error") and options.follows_compactions:
        buckets = _apply_compactions(buckets, listing.compactions)
    manifest = merge_entries(entry for bucket in buckets for entry in bucket.manifest)
    if on_change == "keep":  # the entries of the removed files stay, for their samples
        added = (entry for compaction in listing.compactions for entry in compaction.added)
        manifest += tuple(entry._replace(probe=manifest[0].probe) for entry in added)
    changes = find_changes(manifest, listing)
    known = listing.versions.keys() | changes
    unlisted = [entry for entry in manifest if entry.location not in known and not entry.gone]
    if not changes:
        return UpdatePlan(buckets, changes, unlisted, is_merged=False)
    _check_changes(changes, listing, options)
    if on_change == "keep":
        manifest = tuple(_amend_entry(entry, changes, listing) for entry in manifest)
        return UpdatePlan([_merge_buckets(buckets, manifest)], changes, unlisted, is_merged=True)
    retained = []
    for bucket in buckets:
        is_changed = any(entry.location in changes for entry in bucket.manifest)
        if on_change == "rebuild":
            is_changed = is_changed or not bucket.is_covered_by(known)
        if not is_changed:
            retained.append(bucket)
        elif on_change is None and not bucket.is_covered_by(known):
            raise ChangedError(
                f"{next(iter(changes))} has left its table, but its rows were ingested together "
                "with rows from elsewhere, or were decayed. Keep a file for each table, or use "
                f"{REBUILD} from this table alone."
            )
    return UpdatePlan(retained, changes, unlisted, is_merged=False)


def apply_plan(plan: UpdatePlan, saved: Sequence[T], merge: Callable[..., T]) -> list[T]:
    """Return what `plan` retains of the `saved` buckets, which are dataclasses with a manifest.

    `merge` combines any number of them. A bucket that does not change is returned as it is.
    """
    retained = []
    for bucket in plan.buckets:
        items: list[Any] = [saved[index] for index in bucket.indices]
        if len(items) > 1 or bucket.manifest != items[0].manifest:
            items[0] = replace(merge(*items), manifest=bucket.manifest)  # type: ignore[type-var]
        retained.append(items[0])
    return retained


def find_changes(manifest: Manifest, listing: Listing) -> dict[str, str]:
    """Return what happened to each file of `manifest` that has changed, by its location."""
    changes = {}
    for location, entry in {entry.location: entry for entry in manifest}.items():
        version = _get_current_version(entry, listing)
        if version is None:
            changes[location] = VANISHED
        elif location in listing.changed_arrays:
            changes[location] = f"has changed in the rows before row {entry.stop}"
        elif version != entry.version:
            changes[location] = "has changed"
        elif version.endswith(_NO_VERSION) and location in listing.versions:
            changes[location] = "may have changed undetected"
    return changes


def _get_current_version(entry: ManifestEntry, listing: Listing) -> str | None:
    if entry.location in listing.versions:
        return listing.versions[entry.location]
    return listing.unlisted_versions.get(entry.location, entry.version)


def _check_changes(changes: Mapping[str, str], listing: Listing, options: UpdateOptions) -> None:
    for location in changes.keys() & listing.unsettled:
        raise FileChangedError(f"{location} is being written. Run again once it is complete.")
    refused = []
    if options.on_change is None:
        refused = [location for location in changes if location not in listing.logged]
    elif options.on_change == "error" or options.is_resumed:
        refused = list(changes)  # a resumed update then starts from the finished file
    if refused:
        change = changes[refused[0]]
        names = format_names([location for location in refused if changes[location] == change], 3)
        raise ChangedError(
            f"{names} {change} since it was ingested. Use {REBUILD}, or on_change='keep' to keep "
            "the rows as they were."
        )


def _amend_entry(entry: ManifestEntry, changes: Collection[str], listing: Listing) -> ManifestEntry:
    """Amend `entry` so that its rows stay ingested, and its changed file is not read again."""
    if entry.location not in changes:
        return entry
    version = _get_current_version(entry, listing)
    if version is None:
        return entry._replace(gone=True)
    if not version:
        return entry._replace(tail="", chunks="")
    digests = () if entry.start else entry.digests  # they begin at row `start`
    return entry._replace(version=version, start=0, finished=True, gone=False, digests=digests)


def _merge_buckets(buckets: Sequence[Bucket], manifest: Manifest) -> Bucket:
    indices = tuple(index for bucket in buckets for index in bucket.indices)
    return Bucket(manifest, all(bucket.is_rereadable for bucket in buckets), indices)


def _apply_compactions(
    buckets: Sequence[Bucket], compactions: Iterable[Compaction]
) -> list[Bucket]:
    """Merge the buckets of the removed files of each compaction, and list the added files."""
    by_index = dict(enumerate(buckets))
    holders: dict[str, set[int]] = {}  # the buckets that have rows of each file
    for index, bucket in by_index.items():
        for entry in bucket.manifest:
            holders.setdefault(entry.location, set()).add(index)
    for removed, added in compactions:
        indices = sorted({index for location in removed for index in holders.pop(location)})
        merged = list(map(by_index.pop, indices))
        entries = (entry for bucket in merged for entry in bucket.manifest)
        manifest = (*(entry for entry in entries if entry.location not in removed), *added)
        by_index[indices[0]] = _merge_buckets(merged, manifest)
        for entry in manifest:
            holders.setdefault(entry.location, set()).difference_update(indices)
            holders[entry.location].add(indices[0])
    return [by_index[index] for index in sorted(by_index)]


def _rename_entries(manifest: Manifest, listing: Listing) -> Manifest:
    """Release the locations of vanished files that others have taken, and update legacy ones."""
    reused = find_changes(tuple(entry for entry in manifest if entry.gone), listing)
    # Format version 1 named a URL without its query or archive, and missed some servers' times.
    unclaimed: dict[str, list[str]] = {}
    if any(entry.has_legacy_name and "://" in entry.location for entry in manifest):
        for location in sorted(listing.versions.keys() - {entry.location for entry in manifest}):
            unclaimed.setdefault(paths.to_legacy_name(location), []).append(location)
    entries = []
    for entry in manifest:
        if entry.gone and entry.location in reused:
            entry = entry._replace(location=f"{entry.location}#{entry.version or entry.tail}")
        elif entry.has_legacy_name and "://" in entry.location:
            entry = _migrate_entry(entry, listing.versions, unclaimed.get(entry.location, []))
        entries.append(entry)
    return tuple(entries)


def _migrate_entry(
    entry: ManifestEntry, versions: Mapping[str, str], candidates: list[str]
) -> ManifestEntry:
    """Give a legacy `entry` its current location, which is removed from `candidates`."""
    if candidates and entry.location not in versions:
        location = min(candidates, key=lambda candidate: versions[candidate] != entry.version)
        candidates.remove(location)
        entry = entry._replace(location=location)
    version = versions.get(entry.location, "")
    if entry.version == f"{parse_file_size(version)}{_NO_VERSION}":
        return entry._replace(version=version)
    return entry


def parse_file_size(version: str | None) -> int:
    """Return the size in bytes with which the `version` of a file starts, or 0 for an array."""
    return int((version or "0").partition(":")[0])
