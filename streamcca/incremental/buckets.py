"""Accumulate moments in buckets of files, and apply the window of `keep_groups` to them."""

import calendar
import itertools
import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamcca import config
from streamcca.exceptions import InputError, format_names, issue_warning
from streamcca.execution import run_reduction
from streamcca.execution.reduction import Reduction
from streamcca.incremental.diff import parse_file_size
from streamcca.moments.manifest import Manifest, ScanOptions
from streamcca.moments.stats import Stats, merge_stats
from streamcca.query import grouping
from streamcca.query.blocks import Block
from streamcca.query.plan import Partition, ScanPlan
from streamcca.reductions.covariance import MomentsReduction
from streamcca.schema.categorical import AmbiguousDatesError, get_natural_key, sort_by_time
from streamcca.types import Array


class BucketsReduction(Reduction[list[Stats]]):
    """Accumulates moments with a bucket for each partition, as far as `max_bytes` allows."""

    records_manifest = records_fingerprints = True

    def __init__(
        self, plan: ScanPlan, scan_options: ScanOptions, max_bytes: int, file_count: int
    ) -> None:
        """`file_count` is that of the whole source, of which `plan` may read only a few files."""
        self._moments, self._max_bytes = MomentsReduction(plan, scan_options, 0), max_bytes
        self.products_per_row, self.result_value_count = (
            self._moments.products_per_row,
            self._moments.result_value_count,
        )
        bucket_count = max_bytes // (8 * self.products_per_row * (scan_options.folds or 1) or 1)
        share = min(bucket_count, config.MAX_BUCKET_COUNT, file_count) / max(file_count, 1)
        self.min_partition_count = max(1, math.floor(share * len(plan.row_ranges[0])))

    def reduce_blocks(self, blocks: Iterator[Block], partition: Partition) -> list[Stats]:
        return [self._moments.reduce_blocks(blocks, partition)]

    def merge_results(self, left: list[Stats], right: list[Stats]) -> list[Stats]:
        return _merge_buckets_to_limit(left + right, self._max_bytes)

    def attach_manifest(self, result: list[Stats], manifest: Manifest) -> list[Stats]:
        return [replace(merge_stats(*result), manifest=manifest)]


def count_input_rows(stats: Stats) -> int:
    return stats.n_rows + stats.n_dropped + stats.n_expired


def compute_bucket_budget(versions: Mapping[str, str]) -> int:
    """Return the bytes that the buckets of files with `versions` may take; 0 for an array."""
    if not all(versions.values()):
        return 0
    data_bytes = (
        sum(map(parse_file_size, versions.values())) + len(versions) * config.FILE_OPEN_COST_BYTES
    )
    share = config.MAX_BUCKET_DATA_SHARE * data_bytes
    return int(min(max(share, config.MIN_BUCKET_BYTES), config.MAX_BUCKET_BYTES))


def limit_buckets(buckets: Sequence[Stats], max_bytes: int) -> tuple[list[Stats], bool]:
    """Merge `buckets` as they are to be saved, and return whether they fit in `max_bytes`."""
    buckets = _merge_small_buckets(_merge_buckets_to_limit(buckets, max_bytes))
    return buckets, max_bytes > 0 and _count_bytes(*buckets) <= max_bytes


def _count_bytes(*buckets: Stats) -> int:
    return sum(8 * bucket.schema.width**2 * len(bucket.parts) for bucket in buckets)


def _merge_buckets_to_limit(buckets: Sequence[Stats], max_bytes: int) -> list[Stats]:
    """Expire groups, and merge adjacent `buckets` until they are within the limits.

    Adjacent buckets hold files from the same update, which are usually rewritten together.
    """
    buckets = expire_groups(buckets)
    byte_count = _count_bytes(*buckets)
    row_counts: list[int] = []
    while len(buckets) > 1 and (len(buckets) > config.MAX_BUCKET_COUNT or byte_count > max_bytes):
        row_counts = row_counts or list(map(count_input_rows, buckets))
        index = int(np.argmin(np.add(row_counts[:-1], row_counts[1:])))
        pair = slice(index, index + 2)
        merged = merge_stats(*buckets[pair])
        byte_count += _count_bytes(merged) - _count_bytes(*buckets[pair])
        buckets[pair], row_counts[pair] = [merged], [sum(row_counts[pair])]
    return buckets


def _merge_small_buckets(buckets: Sequence[Stats]) -> list[Stats]:
    """Merge each of `buckets` whose moments would disclose its rows with its smaller neighbor.

    A bucket whose rows were all dropped, or have expired, discloses none.
    """
    empty = [bucket for bucket in buckets if not bucket.n_rows]
    filled = [bucket for bucket in buckets if bucket.n_rows]
    group_rows: Counter[Hashable] = Counter()
    for bucket in filled:
        group_rows.update({key: part.n_support for key, part in bucket.parts.items()})
    index = 0
    while len(filled) > 1 and index < len(filled):
        if not _is_too_small(filled[index], group_rows):
            index += 1
            continue
        neighbors = [other for other in (index - 1, index + 1) if 0 <= other < len(filled)]
        index = min(index, min(neighbors, key=lambda other: filled[other].n_rows))
        filled[index : index + 2] = [merge_stats(filled[index], filled[index + 1])]
    return list(buckets) if len(empty) + len(filled) == len(buckets) else empty + filled


def _is_too_small(bucket: Stats, group_rows: Mapping[Hashable, int]) -> bool:
    """Return whether `bucket` discloses more about single rows than the total does."""
    counts = {key: part.n_support for key, part in bucket.parts.items() if part.n_support}
    if sum(counts.values()) < config.MIN_BUCKET_ROWS:
        return True
    return any(n < min(config.MIN_BUCKET_GROUP_ROWS, group_rows[key]) for key, n in counts.items())


_CALENDAR = re.compile(r"(.*_)?(year|yyyy|quarter|month|week|day|date|hour|dt|mm|dd)", re.I)
_CYCLIC_PART = re.compile(rf".+\.({'|'.join(part for part in grouping.PARTS if part != 'year')})")
_NAMES = [*calendar.month_name, *calendar.month_abbr, *calendar.day_name, *calendar.day_abbr]
_CALENDAR_NAME = re.compile("|".join(map(re.escape, filter(None, _NAMES))), re.I)
_MAX_CYCLE_LENGTH = 366
_CYCLE_ENDS = {23, *range(26, 32), 52, 53, 59, 365, 366}  # a month's last workday may be the 26th
# Small numbers end a cycle only under such names.
_NAMED_ENDS: dict[str, Sequence[int]] = {"month": [12], "quarter": [4], "hour": range(15, 25)}
_NAMED_ENDS |= dict.fromkeys(["weekday", "dow", "dayofweek", "day_of_week"], range(4, 8))


def _find_window(buckets: Sequence[Stats]) -> list[Hashable]:
    """Return the greatest `keep_groups` keys of `buckets`, including expired ones."""
    keys = {key for bucket in buckets for key in (*bucket.parts, *bucket.expired)}
    return sort_by_time(keys)[-(buckets[0].scan_options.keep_groups or len(keys)) :]


def expire_groups(buckets: Sequence[Stats]) -> list[Stats]:
    """Expire the groups before the window, and any that has expired in one of `buckets`."""
    if not (buckets and buckets[0].scan_options.keep_groups):
        return list(buckets)
    try:
        window = _find_window(buckets)
    except AmbiguousDatesError:  # later keys may resolve it, and `check_window` sees them all
        return list(buckets)
    expired_keys = {key for bucket in buckets for key in bucket.expired}
    if len(window) == buckets[0].scan_options.keep_groups:
        keys = {key for bucket in buckets for key in (*bucket.parts, *bucket.drops.by_group)}
        ordered = sort_by_time((keys | {window[0]}) - {None})
        expired_keys.update(ordered[: ordered.index(window[0])])
    return [_expire_keys(bucket, expired_keys) for bucket in buckets]


def _expire_keys(stats: Stats, keys: set[Hashable]) -> Stats:
    expired = Counter({key: part.n_rows for key, part in stats.parts.items() if key in keys})
    expired.update({key: n for key, n in stats.drops.by_group.items() if key in keys})
    if not expired:
        return stats
    return replace(
        stats,
        parts={key: part for key, part in stats.parts.items() if key not in keys},
        drops=stats.drops.select_groups(stats.drops.by_group.keys() - keys),
        expired=expired + Counter(stats.expired),
    )


def find_incomplete_buckets(buckets: Sequence[Stats]) -> list[Stats]:
    """Return the `buckets` with expired groups that are inside the window again."""
    window = set(_find_window(buckets)) if any(bucket.expired for bucket in buckets) else set()
    return [bucket for bucket in buckets if not window.isdisjoint(bucket.expired)]


def check_window(earlier: Stats | None, stats: Stats) -> None:
    """Refuse a cyclic window key, and warn of new rows that are older than the window."""
    if not stats.scan_options.keep_groups:
        return
    name = stats.scan_options.key_names[0]
    keys = sort_by_time([*stats.parts, *stats.expired])  # refuses ambiguous dates
    has_calendar_names = len(keys) > 1 and all(_CALENDAR_NAME.fullmatch(str(key)) for key in keys)
    if has_calendar_names or _CYCLIC_PART.fullmatch(name):
        raise _create_cyclic_key_error(name)
    if not stats.expired:
        return
    late: Counter[Hashable] = Counter()
    if earlier and earlier.groups:
        newly_expired = Counter(stats.expired) - Counter(earlier.expired)
        ordered = sort_by_time({*newly_expired, *earlier.groups})
        first = next(key for key in ordered if key in earlier.parts)
        late = Counter({key: newly_expired[key] for key in ordered[: ordered.index(first)]})
    if _is_cyclic(stats, name, late):
        raise _create_cyclic_key_error(name)
    if late:
        issue_warning(
            f"{late.total():,} new rows are older than the window ({format_names(late, 3)}), and "
            "were left out. Raise keep_groups to include them."
        )


def _create_cyclic_key_error(name: str) -> InputError:
    return InputError(
        f"The key {name or 'of by='} seems to start again, as the day of the month does, so "
        "its greatest values are not its latest. Start a new file with a key that only grows: "
        "by=['year', 'month', 'day'], or a column of times with period='D'."
    )


def check_key_order(plan: ScanPlan, buckets: Sequence[Stats]) -> None:
    """Refuse a calendar key that wraps around within the rows of `plan`.

    The key column is read again, but only if its values reach the end of a cycle.
    """
    if not any(bucket.expired for bucket in buckets):
        return
    name = buckets[0].scan_options.key_names[0]
    is_hive_key = any(f"/{name}=" in row_range.fragment.name for row_range in plan.row_ranges[0])
    if is_hive_key or not plan.datasets[0].is_ordered:
        return  # the order of a table's files, or of several sites' directories, is not temporal
    numbers = _parse_leading_numbers(
        key for bucket in buckets for key in (*bucket.parts, *bucket.expired)
    )
    is_calendar = _CALENDAR.fullmatch(name) or name.lower() in _NAMED_ENDS
    min_value = 1 if name.lower().endswith(("month", "day")) and name.lower() != "weekday" else 0
    if is_calendar and numbers[0] >= min_value and _is_cycle_end(name, numbers[-1]):
        key_plan = plan.select_columns(by=plan.columns.by[:1], with_lags=False)
        decreases = run_reduction(key_plan.derive(missing="drop"), _KeyOrderReduction()).decreases
        # In rows without a temporal order, values also decrease from and to mid-cycle.
        if decreases and all(
            _is_cycle_end(name, high) and 2 * low < high for high, low in decreases
        ):
            raise _create_cyclic_key_error(name)


def _is_cycle_end(name: str, number: int) -> bool:
    return number in _CYCLE_ENDS or number in _NAMED_ENDS.get(name.lower(), ())


def _parse_leading_numbers(keys: Iterable[Hashable]) -> list[int]:
    """Return the sorted first components of `keys`, with -1 for any that is not an integer."""
    texts = {str(key[0] if isinstance(key, tuple) else key) for key in keys}
    return sorted(int(text) if text.isdecimal() else -1 for text in texts)


def _is_cyclic(stats: Stats, name: str, late: Iterable[Hashable]) -> bool:
    """Return whether the key `name` seems to wrap around, given the keys of `late` rows."""
    numbers = _parse_leading_numbers([*stats.parts, *stats.expired])
    newest = numbers[-1]
    if numbers[0] < 0 or newest > _MAX_CYCLE_LENGTH:
        return False
    if _is_cyclic_in_directories(stats, name):
        return True
    if not _is_cycle_end(name, newest):
        return False
    # Modulo the cycle, a key that is over half a cycle behind is closer ahead.
    has_jump = any(2 * (b - a) > newest + 1 for a, b in itertools.pairwise(numbers))
    return has_jump or any(2 * number < newest for number in _parse_leading_numbers(late))


def _is_cyclic_in_directories(stats: Stats, name: str) -> bool:
    """Return whether the Hive key `name` restarts below a calendar key, as in month=2/day=1."""
    seen = set()
    for directory in {entry.location.rpartition("/")[0] for entry in stats.manifest}:
        outer = ""
        for key, value in re.findall("([^/=]+)=([^/]+)", directory):
            if key == name and value.isdecimal():
                seen.add((outer, int(value)))
            outer += f"{value}/" if _CALENDAR.fullmatch(key) else ""
    ordered = sorted(seen, key=lambda pair: (get_natural_key(pair[0]), pair[1]))
    return any(b <= a for (_, a), (_, b) in itertools.pairwise(ordered))


class _KeyOrder(NamedTuple):
    """The order of an integer key in consecutive rows."""

    ends: list[int]  # the first and the last value; empty without rows
    decreases: set[tuple[int, int]]  # each value that a smaller one follows, and that one


class _KeyOrderReduction(Reduction[_KeyOrder]):
    needs_row_order = True

    def reduce_blocks(self, blocks: Iterator[Block], partition: Partition) -> _KeyOrder:
        order = _KeyOrder([], set())
        for block in blocks:
            assert block.by
            codes, levels = block.by
            values = np.array([int(str(level)) for level in levels], int)[codes[codes >= 0]]
            ends = [*values[:1], *values[-1:]]
            order = self.merge_results(order, _KeyOrder(ends, _find_decreases(values)))
        return order

    def merge_results(self, left: _KeyOrder, right: _KeyOrder) -> _KeyOrder:
        ends = left.ends + right.ends
        boundary = _find_decreases(np.array(ends[1:-1]))
        return _KeyOrder(ends[:1] + ends[-1:], left.decreases | boundary | right.decreases)


def _find_decreases(values: Array) -> set[tuple[int, int]]:
    indices = np.flatnonzero(values[1:] < values[:-1])
    return set(zip(values[indices].tolist(), values[indices + 1].tolist(), strict=True))
