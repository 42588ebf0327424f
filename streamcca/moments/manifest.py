"""The manifest of ingested rows, and the options with which they were scanned."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import unquote

from streamcca.exceptions import InputError, check_choice, check_count, format_names
from streamcca.moments.missing import MISSING_RULES

INTEGER = re.compile("-?[0-9]+")


class ManifestEntry(NamedTuple):
    """Rows `start` to `stop` of one file or Zarr array."""

    location: str  # canonical, and free of credentials
    version: str  # size with modification time or ETag; "" for an array, which may grow
    start: int
    stop: int
    finished: bool  # `stop` was the last row
    head: str = ""  # "row count:digest" of the first rows in the `probe` columns
    tail: str = ""  # "row count:digest" of an array's last ingested rows
    gone: bool = False  # it has vanished, and the user chose to keep its rows
    probe: str = ""  # the columns of `head` and `sample`, as JSON
    sample: bytes = b""  # 64-bit hashes of a few rows, by which they are recognized anywhere
    chunks: str = ""  # a digest of the versions of an array's ingested chunks
    groups: tuple[Hashable, ...] | None = None  # if only these groups of its rows are held
    dates: str = ""  # the first and last, as "first/last", in a file of a dated series
    digests: tuple[tuple[int, str], ...] = ()  # (stop, digest of all values) for each row range
    path: str = ""  # the path as given, if a symbolic link makes it differ from `location`
    has_legacy_name: bool = False  # `location` may be a URL as format version 1 shortened it


Manifest = tuple[ManifestEntry, ...]


def group_entries(entries: Iterable[ManifestEntry], *fields: str) -> dict[Any, list[ManifestEntry]]:
    """Group `entries` by the value of one of their `fields`, or by the tuple of several."""
    get_key = operator.attrgetter(*fields)
    groups: dict[Any, list[ManifestEntry]] = {}
    for entry in entries:
        groups.setdefault(get_key(entry), []).append(entry)
    return groups


def merge_entries(entries: Iterable[ManifestEntry]) -> Manifest:
    """Merge the `entries` of each file that are adjacent, or that differ only in their groups."""
    entries = tuple(entries)
    if len({entry.location for entry in entries}) == len(entries):
        return entries
    result: list[ManifestEntry] = []
    for same_file in group_entries(entries, "location", "version").values():
        first, *others = sorted(same_file, key=lambda entry: entry.start)
        result.append(first)
        for entry in others:
            last = result[-1]
            if 0 < entry.start == last.stop:
                result[-1] = _concatenate_entries(last, entry)
            elif last.groups and entry.groups and last == entry._replace(groups=last.groups):
                result[-1] = last._replace(groups=last.groups + entry.groups)
            else:
                result.append(entry)
    return tuple(result)


def _concatenate_entries(first: ManifestEntry, second: ManifestEntry) -> ManifestEntry:
    """Join the entries of two adjacent row ranges of one file."""
    sample = second.sample
    if first.probe == second.probe:  # the smallest hashes favor neither range
        both = first.sample + second.sample
        hashes = sorted({both[offset : offset + 8] for offset in range(0, len(both), 8)})
        sample = b"".join(hashes)[: max(len(first.sample), len(second.sample))]
    return second._replace(
        start=first.start,
        head=first.head if first.probe == second.probe else "",
        sample=sample,
        groups=first.groups,
        digests=first.digests + second.digests if first.digests and second.digests else (),
    )


def get_digest_row_count(digest: str) -> int:
    """Return the number of rows that a `head` or `tail` covers, or 0 if it does not say."""
    return int(digest.rpartition(":")[0] or 0)


def remove_row_hashes(entry: ManifestEntry) -> ManifestEntry:
    """Remove from `entry` every hash or digest that may cover a single row."""
    head_row_count = get_digest_row_count(entry.head)
    stops = [entry.start, *(stop for stop, _ in entry.digests)]
    has_short_range = any(stop - start < 2 for start, stop in itertools.pairwise(stops))
    return entry._replace(
        sample=b"",
        head=entry.head if head_row_count > 1 else "",
        tail=entry.tail if get_digest_row_count(entry.tail) > 1 else "",
        digests=() if has_short_range or head_row_count == 1 else entry.digests,
    )


def select_groups(manifest: Manifest, keys: Sequence[Hashable]) -> Manifest:
    """Restrict the entries of a manifest to the groups `keys`."""
    selected = tuple(keys)
    narrowed = (
        entry._replace(
            groups=selected if entry.groups is None else tuple(k for k in entry.groups if k in keys)
        )
        for entry in manifest
    )
    return tuple(entry for entry in narrowed if entry.groups)


def check_disjoint(ingested: Manifest, new: Manifest) -> None:
    """Raise InputError if `new` has a file, or rows of an array, that `ingested` has."""
    if not new:
        return
    seen = group_entries(ingested, "location", "version")
    repeated = [
        entry.location
        for entry in new
        for other in seen.get((entry.location, entry.version), ())
        if entry.start < other.stop and not _is_replaced_array(other, entry)
        if entry.groups is None or other.groups is None or set(entry.groups) & set(other.groups)
    ]
    if repeated:
        raise InputError(
            f"{format_names(repeated, 3)} has already been counted, and adding it would count "
            "its rows twice. Pass only new files, or let streamcca.update find the new rows."
        )


def _is_replaced_array(old: ManifestEntry, new: ManifestEntry) -> bool:
    """Return whether the first rows show that an array was replaced. Arrays have no `version`."""
    row_count = get_digest_row_count(old.head)
    is_comparable = old.probe == new.probe and 0 < row_count == get_digest_row_count(new.head)
    return not old.version and is_comparable and old.head != new.head


@dataclass(frozen=True)
class ScanOptions:
    """The options of a scan, which are saved with its statistics."""

    weights: str | None = None  # the column's name; "" if it came from outside X's table
    by: str | tuple[str, ...] | None = None  # likewise; a tuple if the keys are tuples
    folds: int | None = None  # with `by`, which is then `fold_by`, its values are assigned to them
    missing: str = "error"
    precision: str = "auto"
    keep_groups: int | None = None
    read_options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by role
    period: str | None = None
    shuffle: bool = True  # False for folds of consecutive rows

    def __post_init__(self) -> None:
        check_choice("missing", self.missing, MISSING_RULES)
        check_choice("precision", self.precision, ("auto", "double"))
        if self.folds is not None:
            check_count("folds", self.folds, min_value=2)
        check_choice("shuffle", self.shuffle, (True, False))
        if not self.shuffle and (self.folds is None or self.by is not None):
            raise InputError("shuffle=False needs folds=, without fold_by, to split rows in order.")
        if self.keep_groups is not None:
            check_count("keep_groups", self.keep_groups)
        for name in ("keep_groups", "period"):
            if getattr(self, name) is not None and not self.key_names:
                raise InputError(f"{name} needs by=, which defines the groups.")

    @property
    def key_names(self) -> tuple[str, ...]:
        """The columns whose values are the group keys."""
        if self.folds:
            return ()
        return (self.by,) if isinstance(self.by, str) else self.by or ()

    @property
    def grouping(self) -> str:
        if self.folds and self.by is None:
            return f"folds={self.folds}{'' if self.shuffle else ', shuffle=False'}"
        if self.by is None:
            return "no groups"
        by = f"by={list(self.by) if isinstance(self.by, tuple) else self.by or 'an array'}"
        if self.folds:
            return f"folds={self.folds}, fold_{by}"
        return f"{by}, period={self.period}" if self.period else by

    @property
    def weighting(self) -> str:
        return "no weights" if self.weights is None else f"weights={self.weights or 'an array'}"


def merge_read_options(
    operands: Sequence[Mapping[str, Mapping[str, Any]]],
) -> dict[str, dict[str, Any]]:
    """Merge options by role. One that differs becomes {"one_of": values}, with None if absent."""
    merged: dict[str, dict[str, Any]] = {}
    keys = ((role, name) for operand in operands for role in operand for name in operand[role])
    for role, name in dict.fromkeys(keys):
        values: list[Any] = []
        for operand in operands:
            value = operand.get(role, {}).get(name)
            choices = value.get("one_of", [value]) if isinstance(value, dict) else [value]
            values += [choice for choice in choices if choice not in values]
        merged.setdefault(role, {})[name] = values[0] if len(values) == 1 else {"one_of": values}
    return merged


def list_key_values(manifest: Manifest, name: str) -> set[str]:
    """Return the values of the Hive key `name` in the paths of the files of `manifest`."""
    pattern = re.compile(rf"[/\\]{re.escape(name)}=([^/\\]+)(?=[/\\])")
    matches = (pattern.findall(entry.location) for entry in manifest)
    return {unquote(values[-1]) for values in matches if values} - {"__HIVE_DEFAULT_PARTITION__"}


def is_text_key(manifest: Manifest, name: str) -> bool:
    """Return whether any value of the Hive key `name` in `manifest` is not an integer."""
    return not all(map(INTEGER.fullmatch, list_key_values(manifest, name)))
