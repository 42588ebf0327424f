"""Open and list the sources of an update, and find the rows that a manifest lacks."""

import itertools
import os
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from streamcca import config
from streamcca.exceptions import InputError, UnreadableFileError, format_names, issue_warning
from streamcca.incremental.diff import REBUILD, ChangedError, Compaction, Listing
from streamcca.moments.manifest import (
    Manifest,
    ManifestEntry,
    get_digest_row_count,
    group_entries,
    is_text_key,
    merge_entries,
)
from streamcca.moments.stats import Stats, convert_keys_to_text, find_key_texts
from streamcca.query.plan import RowIndex, ScanPlan, count_rows
from streamcca.query.planner import plan_rows, plan_scan
from streamcca.query.source import Source, is_same_data, open_source
from streamcca.readers import digests
from streamcca.readers.base import (
    LOG_MARK,
    ColumnRequest,
    Dataset,
    Fragment,
    HivePartitioned,
    RowRange,
    TransactionLog,
)
from streamcca.readers.digests import GrowingFragment
from streamcca.readers.discovery import File, NoFilesError
from streamcca.readers.files import FileDataset, map_files
from streamcca.storage import paths, registry
from streamcca.storage.paths import Location
from streamcca.types import StorageOptions, Views

_MAX_COMMIT_COUNT = 1000  # searched for compactions; beyond it, reading the files is as fast


class SourceOpener:
    """Opens each source once, so that one call sees one state of its data.

    A Hive key is text if it is so in the `manifest` of earlier rows, or in the directories now.
    """

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._opened: list[tuple[Source, list[Dataset]]] = []

    def __call__(self, source: Source, label: str) -> Sequence[Dataset]:
        for other, datasets in self._opened:
            if source is other or is_same_data(source, other):
                return datasets
        datasets = list(map(self._apply_text_keys, open_source(source, label)))
        self._opened.append((source, datasets))
        return datasets

    def _apply_text_keys(self, dataset: Dataset) -> Dataset:
        if not isinstance(dataset, HivePartitioned):
            return dataset
        return dataset.with_text_keys(lambda key: is_text_key(self._manifest, key))

    def open_nonempty(self, source: Source, label: str) -> Sequence[Dataset]:
        """Open `source` for a scan plan, which takes its columns from a file or a table's log."""
        datasets = self(source, label)
        for dataset in datasets:
            if not (isinstance(dataset, TransactionLog) or dataset.fragments):
                raise NoFilesError(f"{dataset.name} has no complete file yet. Try again later.")
        return datasets

    @property
    def datasets(self) -> list[Dataset]:
        return [dataset for _, datasets in self._opened for dataset in datasets]

    def replace_datasets(self, convert: Callable[[Dataset], Dataset]) -> None:
        for _, datasets in self._opened:
            datasets[:] = map(convert, datasets)


def list_text_keys(datasets: Iterable[Dataset]) -> set[str]:
    """Return the Hive keys that any of `datasets` reads as text."""
    partitioned = (dataset for dataset in datasets if isinstance(dataset, HivePartitioned))
    return {key for dataset in partitioned for key in dataset.list_text_keys()}


def list_source(
    datasets: Sequence[Dataset],
    manifest: Manifest,
    storage_options: StorageOptions | None = None,
    min_file_age: float = 0,
) -> Listing:
    """Gather what `plan_update` needs. It reads listings and logs, and the ends of arrays."""
    entries = {entry.location: entry for entry in manifest}
    files: list[File] = []
    versions: dict[str, str] = {}
    changed_arrays = set()
    for dataset in datasets:
        if isinstance(dataset, FileDataset):
            files += dataset.files
            continue
        for array in dataset.fragments:
            versions[array.name] = array.version or ""
            if array.name in entries and _has_array_changed(array, entries[array.name]):
                changed_arrays.add(array.name)
    versions |= {file.name: file.file_version.version for file in files}
    unlisted = [each for name, each in entries.items() if name not in versions and not each.gone]
    logged: set[str] = set()
    compactions: list[Compaction] = []
    table_roots: tuple[str, ...] = ()
    for dataset in datasets:
        if isinstance(dataset, TransactionLog):
            root = dataset.root.get_canonical_name() + "/"
            removed = {
                entry.location
                for entry in unlisted
                if dataset.log_mark in entry.version or entry.location.startswith(root)
            }
            compactions += _find_compactions(dataset, entries, removed) if removed else []
            logged.update(removed, (file.name for file in dataset.files))
        elif isinstance(dataset, FileDataset) and unlisted:
            table_roots += tuple(_find_table_roots(dataset.files, unlisted))
    logged.update(entry.location for compaction in compactions for entry in compaction.added)
    vanished = logged - versions.keys()
    for entry in unlisted:
        if entry.location.startswith(table_roots) or _is_retargeted(entry):
            vanished.add(entry.location)
    storage_options = storage_options or (files[0].location.options if files else None)
    unlisted = [entry for entry in unlisted if entry.location not in vanished]
    return Listing(
        versions,
        _read_versions(unlisted, versions, storage_options) | dict.fromkeys(vanished),
        changed_arrays,
        logged,
        compactions,
        {file.name for file in files if min_file_age and 0 <= _get_age(file) < min_file_age},
        storage_options,
    )


def _get_age(file: File) -> float:
    return time.time() - file.file_version.modified


def _has_array_changed(array: Fragment, entry: ManifestEntry) -> bool:
    if (entry.tail or entry.chunks) and entry.stop > (array.n_rows or 0):
        return True
    tail_row_count = get_digest_row_count(entry.tail)
    if entry.tail and entry.tail != digests.read_tail(array, entry.stop, tail_row_count):
        return True
    if entry.chunks and isinstance(array, GrowingFragment):
        return array.has_changed(entry.stop, entry.chunks)
    return False


def _is_retargeted(entry: ManifestEntry) -> bool:
    """Return whether the path under which a file was ingested now leads to another, or to none."""
    if not (entry.path and os.path.isdir(os.path.dirname(entry.path))):
        return False
    return os.path.realpath(entry.path) != entry.location


def _read_versions(
    entries: Sequence[ManifestEntry], listed: Iterable[str], storage_options: StorageOptions | None
) -> dict[str, str | None]:
    """Return the current version of each file of `entries` that its location suffices to reach.

    A URL's query is not saved, and only its log has the version of a table's file.
    """
    if not entries:
        return {}
    shortened = {
        paths.to_legacy_name(url) for url in listed if "::" in url or paths.has_digest(url)
    }
    reachable = [
        entry
        for entry in entries
        if not (paths.has_digest(entry.location) or LOG_MARK in entry.version)
        and not (entry.has_legacy_name and entry.location in shortened)
    ]
    locations = [Location.from_path(entry.location, storage_options) for entry in reachable]
    file_versions = zip(reachable, map_files(Location.read_version, locations), strict=True)
    # An array has no version, so only its absence is noticed.
    return {
        entry.location: file_version and entry.version and file_version.version
        for entry, file_version in file_versions
    }


def _find_table_roots(files: Sequence[File], entries: Sequence[ManifestEntry]) -> Iterator[str]:
    """Yield the root of each table that holds one of `files` and one of `entries`.

    A list of files inside a table that has a log is the whole state of that table.
    """
    formats = [format for format in registry.FILES if format.has_log]
    directories = _list_ancestors(file.name for file in files)
    for directory in directories & _list_ancestors(entry.location for entry in entries):
        try:
            if registry.find_by_markers(files[0].location.with_path(directory), among=formats):
                yield directory + (os.sep if files[0].location.is_local else "/")
        except (InputError, PermissionError):  # an ancestor may be closed to this user
            continue


def _list_ancestors(locations: Iterable[str]) -> set[str]:
    ancestors: set[str] = set()
    for location in locations:
        directory = os.path.dirname(location)
        while directory and directory not in ancestors and not directory.endswith(":"):
            ancestors.add(directory)
            directory = os.path.dirname(directory)
    return ancestors


def _find_compactions(
    table: TransactionLog, entries: Mapping[str, ManifestEntry], removed: set[str]
) -> Iterator[Compaction]:
    """Yield the rewrites of ingested files that changed no data, oldest first."""
    rewrites: list[tuple[Sequence[Any], Sequence[Any]]] = []
    for commit in itertools.islice(table.iter_commits(), _MAX_COMMIT_COUNT):
        if any(table.to_file(data_file).name in entries for data_file in commit.added):
            break
        if not commit.changes_data:
            rewrites += _split_by_partition(commit.added, commit.removed)
        removed = removed - {table.to_file(data_file).name for data_file in commit.removed}
        if not removed:
            break
    whole = {name: entry for name, entry in entries.items() if entry.finished and not entry.start}
    for new_files, old_files in reversed(rewrites):
        old_entries = [_create_table_entry(table, data_file) for data_file in old_files]
        new_entries = [_create_table_entry(table, data_file) for data_file in new_files]
        ingested = [whole.get(entry.location) for entry in old_entries]
        if [entry and entry.version for entry in ingested] != [e.version for e in old_entries]:
            continue
        # Rows that were deleted since, or a missing row count, show in the totals.
        row_counts = [entry.stop for entry in new_entries]
        if all(row_counts) and 0 < sum(row_counts) == sum(e.stop for e in ingested if e):
            yield Compaction({whole.pop(e.location).location for e in old_entries}, new_entries)
            whole |= {entry.location: entry for entry in new_entries}


def _create_table_entry(table: TransactionLog, data_file: Any) -> ManifestEntry:
    file = table.to_file(data_file)
    return ManifestEntry(file.name, file.file_version.version, 0, data_file.n_rows or 0, True)


def _split_by_partition(
    added: Sequence[Any], removed: Sequence[Any]
) -> Collection[tuple[Sequence[Any], Sequence[Any]]]:
    """Split a rewrite into one for each partition, since rows stay in their partition."""
    by_keys: dict[Hashable, tuple[list[Any], list[Any]]] = {}
    for side, data_files in enumerate((added, removed)):
        for data_file in data_files:
            by_keys.setdefault(frozenset(data_file.keys.items()), ([], []))[side].append(data_file)
    return by_keys.values() if all(map(all, by_keys.values())) else [(added, removed)]


class PendingRows:
    """Finds the rows that `manifest` lacks, and that are ready to be read."""

    def __init__(self, manifest: Manifest) -> None:
        self._entries = group_entries(manifest, "location")
        self._whole = {e.location: e for e in manifest if e.finished and not e.start}
        self._incomplete: set[str] = set()  # files and arrays that are still being written
        self._listed: dict[str, list[str]] = {}  # the files of each dataset, before filtering

    def filter_files(
        self, dataset: Dataset, unsettled: Collection[str], is_paired: bool, has_lags: bool
    ) -> Dataset:
        """Remove the ingested files, unless `has_lags`, and those that may be half-written.

        It precedes any read of a header, so that an ingested file costs only its listing.
        """
        if not isinstance(dataset, FileDataset):
            return dataset
        self._listed[dataset.name] = [file.name for file in dataset.files]
        pending, ingested = [], []
        for file in dataset.files:
            entry = self._whole.get(file.name)
            if entry and not has_lags:
                ingested.append((file, entry))
            elif not entry and (file.name in unsettled or _has_partial_last_line(file)):
                self._incomplete.add(file.name)
            else:
                pending.append(file)
        suspects = [file for file in pending if _get_age(file) <= config.MAX_UNREADABLE_SECONDS]
        # Of many old files, the tasks read the headers. A table's log lists only complete files.
        if is_paired or len(pending) <= max(2 * len(suspects), config.MAX_CLIENT_OPENED_FILES):
            suspects = [file for file in pending if file.file_version.modified >= 0]
        dataset, errors = dataset.with_files(pending).drop_unreadable(suspects)
        for file, error in errors:
            if _get_age(file) > config.MAX_UNREADABLE_SECONDS:
                raise UnreadableFileError(f"{error} It has not changed for over an hour.")
            issue_warning(
                f"{file.name} cannot be read yet and may be half-written. It is left for next time."
            )
            self._incomplete.add(file.name)
        return dataset.with_ingested_files(ingested) if ingested and dataset.files else dataset

    def find_new_fragments(self, dataset: Dataset) -> list[Fragment]:
        return [p for p in dataset.fragments if p.name not in self._entries and p.n_rows != 0]

    def mark_ingested(self, entries: Sequence[ManifestEntry]) -> None:
        self._entries |= group_entries(entries, "location")

    def truncate_arrays(self, plan: ScanPlan, stop: int | None = None) -> ScanPlan:
        """End each Zarr array at `stop` or its last written row: an append sets the shape first."""
        arrays = [
            d for d in plan.datasets if d.fragments and isinstance(d.fragments[0], GrowingFragment)
        ]
        if stop is not None and {len(dataset.fragments) for dataset in arrays} != {1}:
            raise InputError(
                f"stop={stop} is the committed row count of one Zarr store. Leave it out here."
            )
        datasets = list(plan.datasets)
        for dataset in arrays:
            fragments = [self._truncate_array(fragment, stop) for fragment in dataset.fragments]  # type: ignore[arg-type]
            datasets[datasets.index(dataset)] = dataset.with_fragments(fragments)
        return replace(plan, datasets=datasets)

    def _truncate_array(self, fragment: GrowingFragment, stop: int | None) -> Fragment:
        ingested_count = max(
            (entry.stop for entry in self._entries.get(fragment.name, ())), default=0
        )
        if stop is None:
            stop = fragment.count_written_rows(ingested_count)
            if stop < fragment.n_rows:
                self._incomplete.add(fragment.name)
                issue_warning(
                    f"The last {fragment.n_rows - stop:,} rows of {fragment.name} hold only the "
                    "fill value, so they are held back as unwritten. If they are real, pass stop=."
                )
        elif not ingested_count <= stop <= fragment.n_rows:
            raise InputError(
                f"stop={stop} must lie between the {ingested_count} rows already ingested and the "
                f"{fragment.n_rows} rows of {fragment.name}."
            )
        return fragment.truncate(stop)

    def find_ranges(self, plan: ScanPlan) -> list[list[RowRange]]:
        """Return the pending row ranges of each dataset of `plan`."""
        fragments = [dataset.fragments for dataset in plan.datasets]
        if plan.depends_on_order:
            self._check_order(plan)
            fragments = list(map(self._find_pairable_fragments, plan.datasets))
        return [
            [row_range for fragment in each for row_range in self._iter_ranges(fragment)]
            for each in fragments
        ]

    def restrict_plan(self, plan: ScanPlan) -> ScanPlan:
        """Restrict `plan` to the pending rows, as far as all its paired sources reach."""
        pending = ready = self.find_ranges(plan)
        totals = list(map(count_rows, pending))
        if len(pending) > 1 and None not in totals:
            row_count = min(total or 0 for total in totals)
            ready = [RowIndex(row_ranges).slice_rows(0, row_count) for row_ranges in pending]
        elif set(totals) == {None} or not all(pending):  # text files are paired file by file
            ready = [row_ranges[: min(map(len, pending))] for row_ranges in pending]
        for dataset, all_ranges, row_ranges in zip(plan.datasets, pending, ready, strict=True):
            if all_ranges != row_ranges:
                issue_warning(
                    f"Some new rows of {dataset.name} wait until the other source has them too."
                )
        return plan_rows(plan, ready)

    def _check_order(self, plan: ScanPlan) -> None:
        """Refuse new files that would change the pairs or lags of ingested rows."""
        preceding: set[str] = set()  # the last ingested file of a dataset, and all before it
        for names in map(self._list_names, plan.datasets):
            preceding.update(itertools.dropwhile(lambda n: n not in self._entries, names[::-1]))
        if self._entries and not preceding and plan.schema.lags_across_files:
            raise ChangedError(
                f"{plan.datasets[0].name} holds none of the ingested files, so its first rows "
                f"have no predecessors to lag. Pass the whole series, or use {REBUILD}."
            )
        new_names = (
            fragment.name for each in plan.datasets for fragment in self.find_new_fragments(each)
        )
        late_names = [name for name in new_names if name in preceding]
        if late_names:
            raise ChangedError(
                f"{format_names(late_names, 3)} is new but sorts before files already counted, so "
                f"the rows may have been paired or lagged wrongly. Use {REBUILD}."
            )

    def _list_names(self, dataset: Dataset) -> list[str]:
        """List the files in row order, which for dated files is not the order of their names."""
        opened = [fragment.name for fragment in dataset.fragments]
        listed = self._listed.get(dataset.name, opened)
        return opened if len(opened) == len(listed) else listed

    def _find_pairable_fragments(self, dataset: Dataset) -> list[Fragment]:
        """Return the fragments up to the first incomplete one: later rows have no position yet."""
        names = set()
        for name in self._list_names(dataset):
            names.add(name)
            if name in self._incomplete:
                break
        return [fragment for fragment in dataset.fragments if fragment.name in names]

    def _iter_ranges(self, fragment: Fragment) -> Iterator[RowRange]:
        row = 0
        for entry in sorted(self._entries.get(fragment.name, ()), key=lambda entry: entry.start):
            if entry.start > row:
                yield RowRange(fragment, row, entry.start)
            if entry.finished:
                return
            row = max(row, entry.stop)
        if fragment.n_rows is None or row < fragment.n_rows:
            yield RowRange(fragment, row, fragment.n_rows)


def _has_partial_last_line(file: File) -> bool:
    """Warn and return True if a recent, uncompressed text file lacks its last line break."""
    size = file.file_version.size
    if not size or _get_age(file) >= config.MIN_UNTERMINATED_AGE_SECONDS:
        return False
    is_text = "quoting" in registry.BY_NAME[file.format].options
    if not is_text or registry.split_suffixes(file.name)[1] != file.name.lower().rpartition(".")[2]:
        return False
    with file.location.translate_errors(), file.location.open(size) as handle:
        handle.seek(max(size - 4, 0))
        if handle.read(4).rstrip(b"\0").endswith((b"\n", b"\r")):  # UTF-16 and UTF-32 add zeros
            return False
    issue_warning(
        f"{file.name} ends in mid-line and may be half-written. It is left for next time."
    )
    return True


def plan_continuation(earlier: Stats, views: Views, **options: Any) -> tuple[Stats, ScanPlan]:
    """Plan the scan of `partial_fit`, with the `options` of `plan_scan`.

    Return the statistics to which its result is added, and the plan. Of an ingested file that has
    had rows appended, the plan has only those.
    """
    opener = SourceOpener(earlier.manifest)
    plan = plan_scan(views, like=earlier.schema, opener=opener, **options)
    texts = find_key_texts(earlier, list_text_keys(plan.datasets))
    earlier = convert_keys_to_text(earlier, texts)
    plan = plan.derive(schema=earlier.schema)
    if not any(first.version for dataset in plan.datasets for first in dataset.fragments[:1]):
        return earlier, plan
    manifest = list(merge_entries(earlier.manifest))
    indices = {entry.location: index for index, entry in enumerate(manifest)}
    starts: dict[str, int] = {}
    for dataset, requests in zip(plan.datasets, plan.requests, strict=True):
        for fragment in dataset.fragments:
            index, version = indices.get(fragment.name), fragment.version
            if index is None or not version or version == manifest[index].version:
                continue
            if _is_appended(fragment, requests, manifest[index], plan):
                manifest[index] = manifest[index]._replace(version=version, finished=False)
                starts[fragment.name] = manifest[index].stop
    if not starts:
        return earlier, plan
    ranges = [rows._replace(start=starts.get(rows.fragment.name, 0)) for rows in plan.row_ranges[0]]
    return replace(earlier, manifest=tuple(manifest)), plan.select_rows([ranges])


def _is_appended(
    fragment: Fragment, requests: Sequence[ColumnRequest], entry: ManifestEntry, plan: ScanPlan
) -> bool:
    """Return whether `fragment` extends `entry`. Raise if those rows cannot be skipped."""
    head_features = digests.read_heads(fragment, entry.probe).get(entry.head)
    if head_features is None:
        return False
    prefix = digests.match_entries(fragment, requests, [entry])
    chunks = (
        digests.read_features(fragment, entry.probe, 0, entry.stop) if prefix else [head_features]
    )
    if not any(digests.is_beyond_chance(chunk, 1) for chunk in chunks):
        return False
    if prefix is None or prefix.finished or entry.groups or len(plan.datasets) > 1 or plan.lags:
        raise InputError(
            f"{fragment.name} has changed since its {entry.stop:,} rows were counted, but begins "
            "with the same rows, which would count twice. Pass only the new rows, or call fit on "
            "all the rows."
        )
    return True
