"""Find ingested rows in new files, by digests and by samples of rows."""

import contextlib
import functools
import hashlib
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from streamcca import config
from streamcca.exceptions import InputError, format_names
from streamcca.incremental.diff import (
    REBUILD,
    VANISHED,
    ChangedError,
    Listing,
    UpdatePlan,
    parse_file_size,
)
from streamcca.incremental.sources import PendingRows
from streamcca.moments.manifest import Manifest, ManifestEntry, get_digest_row_count, group_entries
from streamcca.query.plan import ScanPlan
from streamcca.readers import digests
from streamcca.readers.base import LOG_MARK, Batching, ColumnRequest, Fragment
from streamcca.storage.paths import Location
from streamcca.types import Array, StorageOptions

_MAX_EXPECTED_COUNT = 0.1  # a row that chance gives more often is no evidence


class Match(NamedTuple):
    """A new row that equals a sampled row."""

    location: str  # of the new file
    row_hash: int
    expected_count: float  # of such rows in its chunk, if the columns were independent


class Screening(NamedTuple):
    """What a comparison of new rows with the samples found, in chunks of bounded size."""

    matches: list[Match]  # of each sampled row, the first in each batch
    chunk_count: int
    row_count: int  # of the largest chunk
    duplicate_count: int  # the most rows in a chunk that equal another row of it


def find_sources(
    screening: Screening, entries: Sequence[ManifestEntry]
) -> dict[str, ManifestEntry]:
    """Return, by new file, one of `entries` whose rows it holds beyond chance.

    Each entry is tested, and so are those that are gone together, since each may have few rows.
    """
    hashes = np.frombuffer(b"".join(entry.sample for entry in entries), "<u8")
    owners = np.repeat(np.arange(len(entries)), [len(entry.sample) // 8 for entry in entries])
    _, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    is_shared = counts[inverse] > 1  # a row that several ingested files have is no evidence
    by_hash = {match.row_hash: match for match in screening.matches}
    is_matched = np.isin(hashes, np.array(list(by_hash), "<u8")) & ~is_shared
    by_owner: dict[int, list[tuple[Match, ManifestEntry]]] = {}
    for owner, value in zip(owners[is_matched].tolist(), hashes[is_matched].tolist(), strict=True):
        match = by_hash[value]
        if screening.chunk_count * match.expected_count < _MAX_EXPECTED_COUNT:
            by_owner.setdefault(owner, []).append((match, entries[owner]))
    sample_sizes = np.bincount(owners)
    shared_counts = np.bincount(owners, is_shared)
    groups = [[index] for index in by_owner]
    groups.append([index for index, entry in enumerate(entries) if entry.gone])
    log_limit = math.log(config.MAX_FALSE_REFUSAL_PROBABILITY / (len(entries) + 1))
    sources: dict[str, ManifestEntry] = {}
    for group in groups:
        pairs = [pair for index in group for pair in by_owner.get(index, ())]
        sample_size = int(sample_sizes[group].sum())
        # A file that is still there may share a few rows with a new one, as a scan would count.
        if not pairs or (not pairs[0][1].gone and 2 * len(pairs) < sample_size):
            continue
        matches = [match for match, _ in pairs]
        shared_count = int(shared_counts[group].sum())
        if compute_log_probability(screening, matches, sample_size, shared_count) < log_limit:
            sources = {match.location: entry for match, entry in pairs} | sources
    return sources


def compute_log_probability(
    screening: Screening, matches: Sequence[Match], sample_size: int, shared_count: int
) -> float:
    """Bound the log probability that new rows have as many `matches` with a sample by chance.

    It is the larger result of two models, and neither assumes anything about the entropy:

    - The sampled and the new rows are exchangeable. Then equal rows are as common among the new
      rows as between the two sets, and only rows that have an equal can match.
    - The columns are independent, with the frequencies that they have in the new rows. This
      covers a column that runs through the same values in each file, such as the time of day.

    `shared_count` of the `sample_size` sampled rows are also in the sample of another file.
    """
    match_count = len(matches)
    total = screening.row_count + sample_size
    duplicate_count = screening.chunk_count * (screening.duplicate_count + 1) + shared_count
    log_choices = _log_binomial(sample_size, match_count)
    match_rate = (duplicate_count + 2 * match_count) / total
    by_rows = log_choices + match_count * math.log(match_rate)
    # This bound is the tighter one if the sample is about as large as the new rows.
    crossing_rate = 2 * sample_size * screening.row_count / (total * (total - 1))
    by_pairs = _log_binomial(duplicate_count + match_count, match_count)
    by_pairs += match_count * math.log(crossing_rate)
    exchangeable = math.log(2) + min(by_rows, by_pairs)
    expected_counts = [screening.chunk_count * match.expected_count for match in matches]
    independent = log_choices + sum(math.log(max(count, 1e-300)) for count in expected_counts)
    return max(exchangeable, independent)


def _log_binomial(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


_HIVE_KEY = re.compile(r"[^/\\]+=[^/\\]*(?=[/\\])")
_READ_BYTES = 8 << 20


class Overlap(NamedTuple):
    """A new file that holds ingested rows."""

    entry: ManifestEntry  # of the rows that are left out if it is skipped
    source: ManifestEntry  # of an ingested file that has those rows
    is_proven: bool = False  # by a digest of all their values, or of the bytes of both files
    is_coincidence: bool = False  # the rows are so coarse that new ones could equal them

    def format_evidence(self) -> str:
        relation = "seems to hold rows of"
        if self.is_proven:
            relation = "is a copy of" if self.entry.finished else "begins with the rows of"
        return f"{self.entry.location} {relation} {self.source.location}"


def find_copies(
    scan_plan: ScanPlan,
    pending: PendingRows,
    manifest: Manifest,
    plan: UpdatePlan,
    listing: Listing,
    keep: bool,
    choice: str | None,
) -> list[ManifestEntry]:
    """Return entries for the new files of `scan_plan` that hold only rows of `manifest`.

    `keep` and `choice` are those of `resolve_overlaps`, which refuses undecided overlaps.
    """
    # Without "keep", equal files in one source are both ingested, as they are in a scan.
    screened = manifest if keep else [entry for entry in manifest if entry.gone]
    if choice == "add" and not screened:
        return []
    retained = {entry.location for entry in manifest} if plan.unlisted else ()
    unlisted = [entry for entry in plan.unlisted if entry.location in retained]
    vanished = [entry for entry in screened if plan.changes.get(entry.location) == VANISHED]
    may_be_reordered = len(vanished) > 1 and not all(entry.sample for entry in vanished)
    if may_be_reordered:
        scan_plan = scan_plan.load_row_counts()
    overlaps: list[Overlap] = []
    for dataset, requests in zip(scan_plan.datasets, scan_plan.requests, strict=True):
        fragments = pending.find_new_fragments(dataset)
        detected = find_overlaps(fragments, requests, screened, unlisted, listing.storage_options)
        if may_be_reordered and not detected:
            detected = _find_reorderings(fragments, vanished)
        overlaps += detected
    return resolve_overlaps(overlaps, keep, choice)


def resolve_overlaps(
    overlaps: Sequence[Overlap], keep: bool, choice: str | None
) -> list[ManifestEntry]:
    """Return the entries to record without counting their rows, or refuse. It does no I/O.

    `keep` is whether on_change is "keep", and `choice` is the `overlap` parameter of `update`.
    """
    entries, undecided = [], []
    for overlap in overlaps:
        is_copy = overlap.is_proven and overlap.entry.finished
        if choice == "skip" or (is_copy and (keep or overlap.source.gone)):
            entries.append(overlap.entry)
        elif choice is None:
            undecided.append(overlap)
    if not undecided:
        return entries
    skipped = [overlap.entry for overlap in undecided]
    row_count = sum(entry.stop for entry in skipped)
    raise ChangedError(
        f"{undecided[0].format_evidence()}, whose rows have been counted and would count twice. "
        f"If the {row_count:,} rows in {format_names([entry.location for entry in skipped], 3)} "
        "are new, pass overlap='add' (--overlap add). If they are all counted, pass "
        "overlap='skip'; if only some are, first write the others to a file of their own. Both "
        f"keep every counted row. Or use {REBUILD}."
    )


def find_overlaps(
    fragments: Sequence[Fragment],
    requests: Sequence[ColumnRequest],
    screened_entries: Sequence[ManifestEntry],
    unlisted: Sequence[ManifestEntry],
    options: StorageOptions | None = None,
) -> list[Overlap]:
    """Read the new `fragments` as far as is needed to find ingested rows in them.

    The rows of `screened_entries` are looked for in any order. Other entries of `unlisted`, whose
    files exist but are not in the source, are compared only with fragments of their own size.
    """
    if not screened_entries:
        sizes = {parse_file_size(entry.version) for entry in unlisted}
        fragments = [
            fragment for fragment in fragments if parse_file_size(fragment.version) in sizes
        ]
    if not fragments:
        return []
    entries = list(dict.fromkeys([*screened_entries, *unlisted])) if unlisted else screened_entries
    # A copy of an array has no proof, so its samples are needed too.
    is_screened = bool(screened_entries) or not fragments[0].version
    sampled = [entry for entry in entries if entry.sample and is_screened]
    by_probe = group_entries(sampled, "probe")
    screenings = {
        probe: _search_samples(fragments, probe, probed) for probe, probed in by_probe.items()
    }
    # Only a fragment with sampled rows can be a copy of a sampled file; the others are not read.
    candidates = {match.location for each in screenings.values() for match in each.matches}
    sampled_heads = {"", *(entry.head for entry in sampled)}
    if not sampled or any(entry.head not in sampled_heads for entry in entries):
        candidates = {fragment.name for fragment in fragments}
    if not candidates:
        return []
    matcher = _Matcher(entries, requests, unlisted, options, len(fragments))
    matches = (
        matcher.match_fragment(fragment) for fragment in fragments if fragment.name in candidates
    )
    overlaps = {overlap.entry.location: overlap for overlap in matches if overlap}
    if all(overlap.is_coincidence for overlap in overlaps.values()):
        overlaps = {}
    others = {fragment.name: fragment for fragment in fragments if fragment.name not in overlaps}
    for probe, screening in screenings.items():
        remaining = [match for match in screening.matches if match.location in others]
        sources = find_sources(screening._replace(matches=remaining), by_probe[probe])
        for name, source in sources.items():
            overlaps[name] = Overlap(_create_whole_entry(others[name], requests), source)
    return list(overlaps.values())


def _find_reorderings(
    fragments: Sequence[Fragment], vanished: Sequence[ManifestEntry]
) -> list[Overlap]:
    """Return the `fragments` that may be a reordering of `vanished` files that have no samples.

    Only the row count can show that: fewer files have arrived, with exactly as many rows.
    """
    row_count = sum(entry.stop - entry.start for entry in vanished)
    matching = [fragment for fragment in fragments if fragment.n_rows == row_count]
    if (
        len(fragments) < len(vanished)
        and sum(fragment.n_rows or 0 for fragment in fragments) == row_count
    ):
        matching = list(fragments)
    entries = [
        digests.create_entry(fragment, 0, fragment.n_rows)
        for fragment in matching
        if fragment.n_rows
    ]
    return [Overlap(entry, vanished[0]) for entry in entries]


def _create_whole_entry(fragment: Fragment, requests: Sequence[ColumnRequest]) -> ManifestEntry:
    """Return an entry for all rows of `fragment`. Only reading a text file can count them."""
    row_count = fragment.load_header().n_rows
    if row_count is None:
        batches = fragment.read_batches(requests[:1], 0, None, Batching(1 << 16))
        row_count = max((int(batch.rows[-1]) + 1 for batch in batches), default=0)
    return digests.create_entry(fragment, 0, row_count)


def _has_same_unique_version(fragment: Fragment, entry: ManifestEntry) -> bool:
    """Return whether both have one size and ETag, or one size and time to under a second."""
    is_coarse = entry.version.endswith((".0", "000000000")) or LOG_MARK in entry.version
    return bool(entry.version) and entry.version == fragment.version and not is_coarse


class _Matcher:
    """Compares new fragments with the entries that begin or end with the same rows."""

    def __init__(
        self,
        entries: Sequence[ManifestEntry],
        requests: Sequence[ColumnRequest],
        unlisted: Sequence[ManifestEntry],
        options: StorageOptions | None,
        fragment_count: int,
    ) -> None:
        self._entries, self._requests, self._options = entries, requests, options
        self._existing = {entry.location for entry in unlisted}
        self._comparison_count = fragment_count * len(entries)
        self._indices: dict[str, list[int]] = {}  # by head
        for index, entry in enumerate(entries):
            self._indices.setdefault(entry.head, []).append(index)
        self._probes = {entry.probe for entry in entries if entry.head}
        self._file_digests: dict[str, bytes] = {}

    def match_fragment(self, fragment: Fragment) -> Overlap | None:
        """Return the strongest overlap that does not rest on samples."""
        overlap = None if fragment.version else self._match_tail(fragment)
        if overlap:
            return overlap
        candidates: list[tuple[int, Array]] = []
        for probe in self._probes:
            for head, features in digests.read_heads(fragment, probe).items():
                candidates += [(index, features) for index in self._indices.get(head, ())]
        indices = [index for index, _ in candidates]
        proof = self._compare_values(fragment, indices) or self._compare_bytes(fragment, indices)
        if proof and (proof.entry.finished or not proof.is_coincidence):
            return proof
        for index, features in candidates:
            entry = self._entries[index]
            is_renamed = _has_same_unique_version(fragment, entry) and not entry.digests
            has_only_head = len(self._indices[entry.head]) == 1 and not entry.sample
            if is_renamed or (has_only_head and self._is_distinctive([features])):
                return Overlap(_create_whole_entry(fragment, self._requests), entry)
        return None

    def _is_distinctive(self, chunks: Iterable[Array]) -> bool:
        return any(digests.is_beyond_chance(chunk, self._comparison_count) for chunk in chunks)

    def _compare_values(self, fragment: Fragment, indices: Sequence[int]) -> Overlap | None:
        """Compare `fragment` with each entry at `indices`, and with those that follow it."""
        by_digest = {self._entries[index].digests: index for index in reversed(indices)}
        by_digest.pop((), None)
        # One read for each distinct list of stops, however many candidates share it.
        stop_lists = {tuple(stop for stop, _ in pairs) for pairs in by_digest}
        overlap = None
        for stops in sorted(stop_lists, key=lambda stops: -stops[-1]) if fragment.version else ():
            if fragment.n_rows is not None and fragment.n_rows < stops[-1]:
                continue
            actual = digests.compute_digests(fragment, self._requests, stops)
            index = by_digest.get(actual)
            if index is None:
                continue
            source = self._entries[index]
            following = (self._entries[other] for other in range(index, len(self._entries)))
            entry = digests.match_entries(fragment, self._requests, following)
            if entry:
                overlap = self._create_proof(fragment, entry, source)
                if entry.finished:
                    break
        return overlap

    def _compare_bytes(self, fragment: Fragment, indices: Sequence[int]) -> Overlap | None:
        """Compare `fragment` with the ingested files that have no digest, but can still be read."""
        size = parse_file_size(fragment.version)
        for source in (self._entries[index] for index in indices):
            is_whole = (
                source.finished and not source.start and parse_file_size(source.version) == size
            )
            if source.digests or source.location not in self._existing or not is_whole:
                continue
            if _HIVE_KEY.findall(source.location) != _HIVE_KEY.findall(fragment.name):
                continue
            with contextlib.suppress(InputError):  # a directory, or not readable
                if self._hash_file(source.location, size) == self._hash_file(fragment.name, size):
                    return self._create_proof(
                        fragment, digests.create_entry(fragment, 0, source.stop), source
                    )
        return None

    def _hash_file(self, name: str, size: int) -> bytes:
        if name not in self._file_digests:
            location, file_hash = Location.from_path(name, self._options), hashlib.sha256()
            with location.translate_errors(), location.open(size) as file:
                while content := file.read(_READ_BYTES):
                    file_hash.update(content)
            self._file_digests[name] = file_hash.digest()
        return self._file_digests[name]

    def _create_proof(
        self, fragment: Fragment, entry: ManifestEntry, source: ManifestEntry
    ) -> Overlap:
        chunks = digests.read_features(fragment, source.probe, 0, entry.stop)  # read lazily
        is_distinctive = _has_same_unique_version(fragment, source) or self._is_distinctive(chunks)
        entry = entry._replace(head=source.head, probe=source.probe)
        return Overlap(entry, source, is_proven=True, is_coincidence=not is_distinctive)

    def _match_tail(self, fragment: Fragment) -> Overlap | None:
        """Compare the array `fragment` with the last ingested rows of other arrays."""
        read_tail = functools.cache(functools.partial(digests.read_tail, fragment))
        for source in self._entries:
            row_count = get_digest_row_count(source.tail)
            if not row_count or source.stop > (fragment.n_rows or 0):
                continue
            if read_tail(source.stop, row_count) != source.tail:
                continue
            probe = digests.choose_probe(tuple(self._requests))[1]
            chunks = digests.read_features(fragment, probe, source.stop - row_count, source.stop)
            if self._is_distinctive(chunks):
                entry = digests.create_entry(fragment, 0, source.stop)
                entry = entry._replace(head=source.head, probe=source.probe, tail=source.tail)
                return Overlap(entry, source)
        return None


def _search_samples(
    fragments: Sequence[Fragment], probe: str, entries: Sequence[ManifestEntry]
) -> Screening:
    """Look for the sampled rows of `entries` among all rows of `fragments`."""
    samples = np.sort(np.frombuffer(b"".join(entry.sample for entry in entries), "<u8"))
    matches: list[Match] = []
    chunk_count = row_count = duplicate_count = 0
    for batches, names in _read_chunks(fragments, probe):
        hashes = np.concatenate([digests.hash_rows(batch) for batch in batches])
        # A sensor that holds its value repeats a row, which is no coincidence.
        is_change = np.append(True, hashes[1:] != hashes[:-1])
        ends = np.cumsum(list(map(len, batches)))
        is_change[ends[:-1]] = True  # so that each file has its own matches
        rows = np.flatnonzero(is_change)
        ordered = np.sort(hashes[rows])
        is_repeat = np.concatenate([[False], ordered[1:] == ordered[:-1], [False]])
        chunk_count += 1
        row_count = max(row_count, len(rows))
        duplicate_count = max(duplicate_count, int((is_repeat[1:] | is_repeat[:-1]).sum()))
        nearest = ordered.take(ordered.searchsorted(samples), mode="clip")
        present = samples[nearest == samples]
        if not len(present):
            continue
        matched = np.flatnonzero(np.isin(hashes[rows], present))
        holders = ends.searchsorted(rows[matched], "right")
        keys = hashes[rows[matched]] + holders.astype(np.uint64)
        first = np.unique(keys, return_index=True)[1]
        matched, holders = matched[first], holders[first]
        expected_counts = np.full(len(matched), float(len(rows)))
        for column in np.concatenate(batches).view(np.uint64)[rows].T:
            values = np.sort(column)
            counts = values.searchsorted(column[matched], "right")
            expected_counts *= (counts - values.searchsorted(column[matched])) / len(rows)
        for row, holder, count in zip(rows[matched], holders, expected_counts, strict=True):
            matches.append(Match(names[holder], int(hashes[row]), float(count)))
    return Screening(matches, chunk_count, row_count, duplicate_count)


def _read_chunks(
    fragments: Sequence[Fragment], probe: str
) -> Iterator[tuple[list[Array], list[str]]]:
    """Yield the probed features of `fragments` in bounded chunks: batches, and the name of each."""
    batches: list[Array] = []
    names: list[str] = []
    value_count = 0
    for fragment in fragments:
        for batch in digests.read_features(fragment, probe):
            if value_count >= config.SCREENED_CHUNK_VALUES:
                yield batches, names
                batches, names, value_count = [], [], 0
            batches.append(batch)
            names.append(fragment.name)
            value_count += batch.size
    if batches:
        yield batches, names
