"""Bring a saved file up to date: list the source, plan the update, and read the pending rows."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from streamcca.exceptions import InputError, check_choice, check_count, format_names
from streamcca.execution import run_reduction
from streamcca.incremental import (
    SavedState,
    check_resumable,
    create_unfinished_error,
    fingerprints,
    get_checkpoint_location,
    hash_request,
    read_state,
    save_checkpoints,
)
from streamcca.incremental.buckets import (
    BucketsReduction,
    check_key_order,
    check_window,
    compute_bucket_budget,
    count_input_rows,
    expire_groups,
    find_incomplete_buckets,
    limit_buckets,
)
from streamcca.incremental.diff import (
    REBUILD,
    Bucket,
    ChangedError,
    Listing,
    UpdateOptions,
    UpdatePlan,
    apply_plan,
    find_changes,
    plan_update,
)
from streamcca.incremental.sources import PendingRows, SourceOpener, list_source, list_text_keys
from streamcca.moments import missing
from streamcca.moments.manifest import ManifestEntry, ScanOptions, merge_entries
from streamcca.moments.serialization import Document
from streamcca.moments.stats import (
    Stats,
    check_weight_sum,
    convert_keys_to_text,
    finalize_stats,
    find_key_texts,
    merge_groups,
    merge_stats,
)
from streamcca.query.plan import ScanPlan
from streamcca.query.planner import plan_scan
from streamcca.query.source import Source, as_source, get_storage_options
from streamcca.readers.base import LOG_MARK, Dataset
from streamcca.readers.digests import attach_chunk_digests, compute_chunk_digests
from streamcca.readers.discovery import NoFilesError
from streamcca.reductions.covariance import build_scan_options
from streamcca.schema.categorical import sort_labels
from streamcca.storage import atomic
from streamcca.storage.paths import Location
from streamcca.types import Data

#: Converts the document of a model, given its old and its new statistics.
ModelUpdater = Callable[[Document, Stats, Stats], Document]
SaveState = Callable[[SavedState], None]


@dataclass(frozen=True)
class UpdateRequest:
    """The arguments of an update. None stands for the saved value."""

    views: Mapping[str, Source]
    on_change: str | None = None  # None follows a table's log, and is otherwise "error"
    stop: int | None = None
    weights: Data | None = None
    by: Data | None = None
    covariates: Data | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # the scan options that were passed
    min_file_age: float = 0  # the minimum age in seconds of a file that is read
    overlap: str | None = None  # "add" or "skip" rows that may be ingested already; None refuses

    def __post_init__(self) -> None:
        check_choice("on_change", self.on_change, (None, "error", "rebuild", "keep"))
        check_choice("overlap", self.overlap, (None, "add", "skip"))
        if self.stop is not None:
            check_count("stop", self.stop, min_value=0)

    def compute_digest(self) -> str:
        """Return the digest by which a checkpoint is matched with the call that saved it."""
        return hash_request(
            {
                "views": self.views,
                "on_change": self.on_change,
                "stop": self.stop,
                "weights": self.weights,
                "by": self.by,
                "covariates": self.covariates,
                "options": self.options,
                "settle": self.min_file_age,
                "overlap": self.overlap,
            }
        )


def update_file(
    location: Location, request: UpdateRequest, update_model: ModelUpdater
) -> SavedState:
    """Update or create the file at `location`, and return its content."""
    if location.is_local and not atomic.get_lock_location(location).exists():
        read_state(location)  # refuses a file of another kind before a lock file is created
    update = functools.partial(_update_locked_file, location, request, update_model)
    return atomic.run_with_lock(location, update)


def _update_locked_file(
    location: Location, request: UpdateRequest, update_model: ModelUpdater, lock: atomic.WriteLock
) -> SavedState:
    before = _read_updatable_state(location)
    # Progress goes to a separate file, so that readers keep a finished result meanwhile.
    checkpoint_location, digest = get_checkpoint_location(location), request.compute_digest()

    def save_checkpoint(state: SavedState) -> None:
        state = replace(state, unfinished=before.checksum, request=digest)
        atomic.write_bytes(checkpoint_location, state.to_bytes())

    earlier = before.stats
    is_unresolved = earlier and _count_memory_rows(earlier) and not before.is_overlap_resolved
    resolves_overlap = bool(is_unresolved and request.overlap)
    replaces_rows = resolves_overlap and request.overlap == "skip"
    # Each of these states is tried if the rows of the previous one have changed.
    starts = [_clear_rows(before) if replaces_rows else before]
    checkpoint = read_state(checkpoint_location)
    if checkpoint and (checkpoint.unfinished, checkpoint.request) == (before.checksum, digest):
        starts.insert(0, checkpoint)
    if earlier and request.on_change == "rebuild":
        starts.append(_clear_rows(before))
    for start in starts:
        with contextlib.suppress(*[] if start is starts[-1] else [ChangedError]):
            after = _update_state(start, request, save_checkpoint)
            break
    if after is not before or resolves_overlap:
        assert after.stats
        if earlier and request.on_change == "rebuild":
            _warn_of_discarded_rows(earlier, after.stats)
        elif earlier and replaces_rows:
            _check_no_rows_lost(earlier, after.stats)
        is_rebuilt = after.buckets and not before.buckets
        _check_result(None if is_rebuilt else earlier, after.stats)
        model = before.model and earlier and update_model(before.model, earlier, after.stats)
        is_resolved = before.is_overlap_resolved or resolves_overlap
        after = SavedState(after.stats, model, after.buckets, is_resolved)
        lock.write(after.to_bytes())
    atomic.remove(checkpoint_location)
    return after


def _read_updatable_state(location: Location) -> SavedState:
    state = read_state(location) or SavedState()
    if state.unfinished is not None:
        raise create_unfinished_error(location)
    if state.model and state.stats is None:
        raise InputError(
            f"{location} was fitted without a covariance matrix, so it cannot be updated. Fit it "
            "again, with solver='covariance' if that fits in memory."
        )
    if state.stats is None or state.stats.scan_options.shuffle:
        return state
    if not state.model:  # which needs no folds
        raise InputError(
            f"{location} has folds of consecutive rows, which new rows would all move. Scan again, "
            "or start a file whose groups can grow, with by= on a column of times and period=."
        )
    return replace(state, stats=merge_groups(state.stats))


def _clear_rows(state: SavedState) -> SavedState:
    assert state.stats
    return SavedState(Stats(state.stats.schema, {}, state.stats.scan_options))


def _check_result(earlier: Stats | None, stats: Stats) -> None:
    check_window(earlier, stats)
    if stats.n_dropped > (earlier.n_dropped if earlier else 0):
        stats.drops.warn_many_dropped(stats.n_rows)
    if stats.fractional_weights and stats.n_rows > 1:
        check_weight_sum(stats.weight_sum)


def _update_state(state: SavedState, request: UpdateRequest, save: SaveState) -> SavedState:
    """Return `state` with the rows that it lacks, or `state` itself if nothing has changed."""
    earlier = state.stats
    manifest = earlier.manifest if earlier else ()
    opener = SourceOpener(manifest)
    create_scan_plan = _open_sources(request, earlier, opener)
    storage_options = next(filter(None, map(get_storage_options, request.views.values())), None)
    listing = list_source(opener.datasets, manifest, storage_options, request.min_file_age)
    try:
        state, plan = _apply_update(state, request, opener, create_scan_plan, listing, save)
    except ChangedError as error:
        raise ChangedError(f"{error} {_describe_rebuild(earlier, listing)}") from None
    # Deleting the latest rows can move the window back to groups that had expired.
    if _find_buckets_to_reread(_get_buckets(state), request, listing, plan):
        return _update_state(state, request, save)
    return state


def _apply_update(
    state: SavedState,
    request: UpdateRequest,
    opener: SourceOpener,
    create_scan_plan: Callable[..., ScanPlan],
    listing: Listing,
    save: SaveState,
) -> tuple[SavedState, UpdatePlan]:
    """Plan the update of `state`, retain the planned buckets, and read the rows that they lack."""
    saved_buckets = buckets = _get_buckets(state)
    empty = None  # statistics without rows, which hold the schema and the options
    if state.stats:
        empty, buckets = _apply_options(state.stats, buckets, request, opener.datasets)
    # A row's random fold and its lags depend on its file, so a compaction changes them.
    has_random_folds = empty and empty.scan_options.folds and empty.scan_options.by is None
    follows_compactions = not (has_random_folds or (empty and empty.schema.has_lags))
    options = UpdateOptions(request.on_change, follows_compactions, bool(state.unfinished))
    plan = plan_update(list(map(_describe_bucket, buckets)), listing, options)
    buckets = apply_plan(plan, buckets, merge_stats)
    incomplete = _find_buckets_to_reread(buckets, request, listing, plan)
    buckets = [bucket for bucket in buckets if bucket not in incomplete]
    # Rows that did not come from an update may be of any origin, and so stay in one bucket.
    is_bucketed = not buckets or (bool(state.buckets) and not plan.is_merged)

    manifest = merge_entries(entry for bucket in buckets for entry in bucket.manifest)
    pending = PendingRows(manifest)
    is_paired = len(opener.datasets) > 1
    has_lags = bool(empty and empty.schema.lags_across_files)
    opener.replace_datasets(
        lambda dataset: pending.filter_files(dataset, listing.unsettled, is_paired, has_lags)
    )
    scan_plan = None
    with contextlib.suppress(*[NoFilesError] if manifest else []):  # there is no new file
        scan_plan = create_scan_plan(like=empty.schema if empty else None)
    if scan_plan:
        check_resumable(scan_plan, "An update")
        empty = empty or Stats(
            scan_plan.schema, {}, build_scan_options(scan_plan, **request.options)
        )
        _check_same_options(empty.scan_options, scan_plan.side_names, scan_plan.datasets)
        scan_plan = pending.truncate_arrays(scan_plan, request.stop)
        is_keep = request.on_change == "keep"
        copies = fingerprints.find_copies(
            scan_plan, pending, manifest, plan, listing, is_keep, request.overlap
        )
        if copies:  # they are recorded without being read
            buckets = [replace(merge_stats(*buckets), manifest=(*manifest, *copies))]
            is_bucketed = False
            pending.mark_ingested(copies)
        scan_plan = pending.restrict_plan(scan_plan)
        is_paired = scan_plan.depends_on_order
    assert empty
    # Paired rows depend on all the rows before them, so they cannot be replaced in buckets.
    max_bytes = compute_bucket_budget(listing.versions) if is_bucketed and not is_paired else 0

    def create_state(buckets: Sequence[Stats]) -> SavedState:
        merged, fits = limit_buckets(buckets, max_bytes)
        total = finalize_stats(merge_stats(empty, *merged))
        return SavedState(total, None, tuple(merged) if fits else (), state.is_overlap_resolved)

    def save_buckets(buckets: list[Stats]) -> None:
        save(create_state(buckets))

    if scan_plan and any(scan_plan.row_ranges):
        if not (state.is_overlap_resolved or request.overlap):
            _check_no_memory_rows(buckets, scan_plan.datasets[0].name)
        chunks = compute_chunk_digests(scan_plan.row_ranges)
        reduction = BucketsReduction(
            scan_plan, empty.scan_options, max_bytes, len(listing.versions)
        )
        with save_checkpoints(save_buckets) as on_partial:
            buckets = run_reduction(scan_plan, reduction, start=buckets, on_partial=on_partial)
        if chunks:
            buckets = [
                replace(b, manifest=attach_chunk_digests(b.manifest, chunks)) for b in buckets
            ]
        check_key_order(scan_plan, buckets)
        _check_no_omitted_groups(buckets, listing)
    elif (
        state.stats and buckets == saved_buckets and empty.scan_options == state.stats.scan_options
    ):
        return state, plan
    return create_state(buckets), plan


def _get_buckets(state: SavedState) -> list[Stats]:
    stats = state.stats
    if state.buckets or not (stats and (stats.parts or stats.manifest or stats.n_dropped)):
        return list(state.buckets)
    return [stats]


def _describe_bucket(stats: Stats) -> Bucket:
    has_only_file_rows = count_input_rows(stats) <= _count_entry_rows(stats.manifest)
    return Bucket(stats.manifest, has_only_file_rows and not (stats.decayed or stats.partly_listed))


def _find_buckets_to_reread(
    buckets: Sequence[Stats], request: UpdateRequest, listing: Listing, plan: UpdatePlan
) -> list[Stats]:
    """Return the buckets with expired groups inside the window, if all can be read again."""
    incomplete = [] if request.on_change == "keep" else find_incomplete_buckets(buckets)
    locations = listing.versions.keys() | plan.changes if incomplete else ()
    is_covered = all(_describe_bucket(bucket).is_covered_by(locations) for bucket in incomplete)
    return incomplete if is_covered else []


def _check_no_omitted_groups(buckets: Sequence[Stats], listing: Listing) -> None:
    """Refuse new rows of a group whose earlier rows `group` or `latest` omitted."""
    omitted = {key for bucket in buckets for key in bucket.omitted}
    restored = omitted and omitted.intersection(key for bucket in buckets for key in bucket.parts)
    entries = (entry for bucket in buckets for entry in bucket.manifest)
    if restored and any(entry.groups and entry.location in listing.versions for entry in entries):
        raise ChangedError(
            "The saved statistics leave out the earlier rows of "
            f"{format_names(sort_labels(restored))}, which has new ones. Update the statistics of "
            f"all groups and then choose among them, or use {REBUILD}."
        )


def _open_sources(
    request: UpdateRequest, earlier: Stats | None, opener: SourceOpener
) -> Callable[..., ScanPlan]:
    """Open the sources of `request`, completed with the arguments that `earlier` has saved.

    Return `plan_scan` with all its arguments but `like`.
    """
    saved = earlier.scan_options if earlier else ScanOptions()
    views = dict(request.views)
    sides = {"weights": request.weights, "by": request.by, "covariates": request.covariates}
    if earlier:
        if "x" not in earlier.schema.role_slices:  # a MultiCCA, whose views are all in one table
            views = {next(iter(earlier.schema.role_slices)): views["x"]}
        for role, source in views.items():
            views[role] = _restore_read_options(source, role, request, earlier)
    for role, name in ("weights", saved.weights), ("by", saved.by):
        if sides[role] is None and name == "":
            raise InputError(
                f"{role} came from a source of its own. Pass {role}= again, as a file."
            )
        if sides[role] is None:
            sides[role] = name

    def open_argument(role: str, data: Any) -> Any:
        if isinstance(data, Mapping):  # covariates by view
            return {view: open_argument(role, each) for view, each in data.items()}
        if isinstance(data, int | float | None) or _parse_names(data) is not None:
            return data
        source = as_source(data)
        # If a directory has become empty, all its files have vanished.
        with contextlib.suppress(*[NoFilesError] if earlier and earlier.manifest else []):
            opener(source, "X" if role == "x" else role)
        return source

    views = {role: open_argument(role, data) for role, data in views.items()}
    return functools.partial(
        plan_scan,
        views,
        **{role: open_argument(role, data) for role, data in sides.items()},
        period=request.options.get("period", saved.period),
        missing=request.options.get("missing", saved.missing),
        opener=opener.open_nonempty,
        defer_checks=True,
    )


def _parse_names(data: object) -> str | tuple[str, ...] | None:
    """Return the column names in `data` as scan options hold them, or None if it is data."""
    if isinstance(data, list | tuple) and all(isinstance(name, str) for name in data[:1]):
        return data[0] if len(data) == 1 else tuple(data)
    return data if isinstance(data, str) else None


def _restore_read_options(
    source: Source, role: str, request: UpdateRequest, earlier: Stats
) -> Source:
    by_role = earlier.scan_options.read_options
    if source.data is request.views["x"].data:  # whichever role it had in the scan
        saved = dict(by_role.get("x", by_role.get("view0", {})))
    else:
        saved = dict(by_role.get(role, {}))
    actual = source.options.to_dict()
    for name, value in list(saved.items()):
        if not (isinstance(value, dict) and "one_of" in value):
            continue
        # The operands of a sum were read with different values, so the caller chooses one.
        if name != "version" and actual.get(name) not in value["one_of"]:
            raise InputError(
                f"The saved statistics pool rows that were read with different values of {name}: "
                f"{format_names(map(repr, value['one_of']))}. Pass read() the one for this "
                f"source; got {name}={actual.get(name)!r}."
            )
        del saved[name]
        if name in actual:
            saved[name] = actual[name]
    known = {value for variable in earlier.schema.variables for value in variable.na_values}
    known.update(saved.get("na_values", ()))
    added = [repr(value) for value in source.options.na_values if value not in known]
    if added:
        raise InputError(
            f"The saved statistics were read without the na_values {format_names(added)}, which "
            "ingested rows may hold. Leave them out, or start a new statistics file."
        )
    options = replace(source.options, na_values=()) if "na_values" in saved else source.options
    return replace(source, options=options.merge_saved_options(saved))


def _apply_options(
    earlier: Stats, buckets: list[Stats], request: UpdateRequest, datasets: Sequence[Dataset]
) -> tuple[Stats, list[Stats]]:
    """Return empty statistics and the `buckets`, under the requested options and current keys.

    Only options that leave the ingested rows valid may change.
    """
    saved = earlier.scan_options
    requested = {name: request.options.get(name) for name in ("folds", "period")}
    requested |= {"weights": _parse_names(request.weights), "by": _parse_names(request.by)}
    _check_same_options(saved, {name: v for name, v in requested.items() if v}, datasets)
    options = replace(saved, **request.options)
    imputes = options.missing in missing.IMPUTING_RULES
    if imputes != (saved.missing in missing.IMPUTING_RULES) and (
        earlier.n_dropped if imputes else missing.has_missing_values(earlier.moments)
    ):
        raise ChangedError(
            f"Rows with missing values were ingested under missing={saved.missing!r}, not "
            f"{options.missing!r}. Leave missing out, or use {REBUILD}."
        )
    texts = find_key_texts(earlier, list_text_keys(datasets))
    if texts or options != saved:
        converted = [convert_keys_to_text(replace(b, scan_options=options), texts) for b in buckets]
        buckets = expire_groups(converted)
    return convert_keys_to_text(Stats(earlier.schema, {}, options), texts), buckets


def _check_same_options(
    saved: ScanOptions, requested: Mapping[str, object], datasets: Sequence[Dataset]
) -> None:
    def normalize_names(value: object) -> object:
        """Compare names as the data does: CSV headers match in any letter case."""
        if isinstance(value, tuple):
            return tuple(map(normalize_names, value))
        return datasets[0].normalize_name(value) if datasets and isinstance(value, str) else value

    for name, value in requested.items():
        expected = getattr(saved, name)
        is_same_name = name != "period" and normalize_names(value) == normalize_names(expected)
        if value != expected and not is_same_name:
            raise InputError(
                f"The saved statistics have {name}={expected!r}, not {value!r}. "
                f"Leave {name} out, or start a new file."
            )


def _count_entry_rows(entries: Iterable[ManifestEntry]) -> int:
    return sum(entry.stop - entry.start for entry in entries)


def _count_memory_rows(stats: Stats) -> int:
    """Bound the number of rows of `stats` for which no manifest entry accounts."""
    if stats.manifest and not stats.partly_listed:
        return 0
    # A filter, or a pair of sources, makes the entries cover more rows than were ingested.
    surplus = max(count_input_rows(stats) - _count_entry_rows(stats.manifest), 0)
    return stats.n_rows and (surplus or stats.n_rows)


def _check_no_memory_rows(buckets: Sequence[Stats], source_name: str) -> None:
    """Rows from memory have no fingerprints, so only the caller knows if the source has them."""
    for row_count in filter(None, map(_count_memory_rows, buckets)):
        raise InputError(
            f"{row_count:,} of the counted rows came from memory, so it is unknown whether "
            f"{source_name} holds them. Pass overlap='skip' (--overlap skip) if it does, or "
            "overlap='add' if all its rows are new. Later updates need neither."
        )


def _count_lost_rows(stats: Stats, retained: Iterable[str], memory_row_count: int = 0) -> int:
    """Bound the rows of `stats` that are outside the `retained` files, or came from memory."""
    retained = set(retained)
    lost_entries = (entry for entry in stats.manifest if entry.location not in retained)
    return min(_count_entry_rows(lost_entries) + memory_row_count, count_input_rows(stats))


def _describe_rebuild(stats: Stats | None, listing: Listing) -> str:
    """Say how many rows of `stats` on_change="rebuild" would discard."""
    if stats:
        unchanged = listing.versions.keys() - find_changes(stats.manifest, listing)
        row_count = _count_lost_rows(stats, unchanged, _count_memory_rows(stats))
        if row_count:
            return (
                f"A rebuild discards up to {row_count:,} of the {count_input_rows(stats):,} "
                "ingested rows, and reads only what the source holds now."
            )
    return "A rebuild discards no rows."


def _warn_of_discarded_rows(before: Stats, after: Stats) -> None:
    """Warn without DataWarning, which programs may turn into errors: a rebuild was requested."""
    retained = [entry.location for entry in after.manifest]
    retained += [e.location for e in before.manifest if LOG_MARK in e.version and not e.gone]
    memory_row_count = 0 if _count_memory_rows(after) else _count_memory_rows(before)
    row_count = _count_lost_rows(before, retained, memory_row_count)
    if row_count:
        message = (
            f"on_change='rebuild' discards up to {row_count:,} of the "
            f"{count_input_rows(before):,} ingested rows, which came from memory or from files "
            f"that the source does not list. It now has {count_input_rows(after):,} rows."
        )
        warnings.warn(message, stacklevel=6)


def _check_no_rows_lost(before: Stats, after: Stats) -> None:
    """Refuse to replace the rows from memory with a source that cannot hold all of `before`."""
    lost_count = _count_lost_rows(before, (entry.location for entry in after.manifest))
    lost_count = max(lost_count, count_input_rows(before) - count_input_rows(after))
    if lost_count or before.decayed:
        loss = f"at least {lost_count:,} of them are not in the source"
        raise InputError(
            f"overlap='skip' reads the source in place of the {count_input_rows(before):,} "
            f"ingested rows, but {loss if lost_count else 'their weights were decayed'}. Pass "
            f"only the new files with overlap='add', or accept that loss and add {REBUILD}."
        )
