"""The lag stage: give each row the values of its predecessors, which may be in earlier blocks."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamcca.exceptions import InputError
from streamcca.kernels.buffers import (
    ColumnBuffer,
    ColumnBuffers,
    choose_tile_order,
    count_columns,
    is_sparse,
    iter_column_spans,
)
from streamcca.query import alignment
from streamcca.query.alignment import NULL_KEY
from streamcca.query.blocks import Block, ColumnRef, take_features
from streamcca.query.plan import (
    BlockLoader,
    RowIndex,
    RowRanges,
    ScanPlan,
    count_rows,
    get_sample_coords,
)
from streamcca.query.transforms import stack_sparse
from streamcca.readers.base import Dataset, Field, Kind, Locality, RowRange
from streamcca.readers.files import FileDataset
from streamcca.schema.categorical import Labels
from streamcca.types import Array

_MAX_HISTORY_RANGES = 8  # of one partition, since each may cost a whole row group


@dataclass(frozen=True)
class LagStage:
    """Implements `plan.SequentialStage` for the column references that have a `lag`."""

    max_lag: int
    anchor: ColumnRef  # a stored column of the lagged source, whose files are those of `per_file`
    within: ColumnRef | None
    per_file: bool

    def map_refs(self, function: Callable[[ColumnRef], ColumnRef]) -> LagStage:
        within = self.within and function(self.within)
        return replace(self, anchor=function(self.anchor), within=within)

    def shift_blocks(
        self, history: Iterable[BlockLoader], loaders: Iterable[BlockLoader]
    ) -> Iterator[BlockLoader]:
        """Convert each block in this thread, since it depends on the one before it."""
        state = _LagState(self)
        for load_block in history:
            state.shift_block(load_block())
        for load_block in loaders:
            for block in state.shift_block(load_block()):
                yield functools.partial(_get_block, block)

    def attach_history(
        self, plan: ScanPlan, splits: Iterable[RowRanges]
    ) -> Iterable[tuple[RowRanges, RowRanges]]:
        """Return the rows of each partition, and the earlier rows that it needs."""
        if not plan.is_stream and all(plan.row_ranges):
            if all(count_rows(dataset.list_row_ranges()) is not None for dataset in plan.datasets):
                finder = _HistoryFinder(plan, self)
                partitions = itertools.chain.from_iterable(map(_split_at_discontinuities, splits))
                return [(ranges, finder.find_history(ranges)) for ranges in partitions]
            # A row of a text file has no known offset, so one task reads all the files in order.
            if not self.per_file or len(plan.datasets) > 1:
                history = list(map(_list_earlier_rows, plan.datasets, plan.row_ranges))
                return [(plan.row_ranges, history if all(history) else ())]
        return zip(splits, itertools.repeat(()))

    def check_time_order(self, plan: ScanPlan) -> None:
        """Read the times of the lagged source. `_LagState` checks streams and Dask frames."""
        dataset = plan.datasets[self.anchor.dataset]
        if dataset.fragments[0].locality is Locality.STREAM:
            return
        labels = _find_times(dataset, plan.dropped_names)
        if labels is None or not alignment.is_readable(labels):
            return
        (request,) = labels.requests[0]
        field = labels.datasets[0].fields.get(request.name)
        if field and field.kind is Kind.NUMBER:
            request = request._replace(form="numbers")
        times = replace(labels.columns.keep[0], dataset=len(plan.datasets))
        datasets = [*plan.datasets, *labels.datasets]
        requests = [*plan.requests, [request]]
        refs = [times, self.within] if self.within else [times]
        time_plan = replace(plan, datasets=datasets, requests=requests, rows=None)
        time_plan = time_plan.select_columns(with_lags=False, keep=refs)
        if time_plan.datasets == [dataset] and isinstance(dataset, FileDataset):
            first_ranges = plan.row_ranges[self.anchor.dataset][:1]
            time_plan = time_plan.select_rows([_select_new_files(dataset, first_ranges)])
        times = time_plan.columns.keep[0]
        within = self.within and time_plan.columns.keep[-1]
        tracker = _SeriesTracker(replace(self, anchor=times, within=within))
        label_name = "index" if request.name in ("index", "") else f"column {request.name!r}"
        for block in time_plan.read_blocks():
            column = block.read_column(times)
            tracker.reset_on_new_file(block)
            if pa.types.is_floating(column.type):  # cftime's dates, in days
                days = column.to_numpy(zero_copy_only=False)
                tracker.check_times(block, (86_400e6 * days).astype(np.int64), label_name)
            elif (parsed := alignment.parse_times(column)) is not None:
                tracker.check_times(block, alignment.to_keys(parsed), label_name)
            elif column.null_count < len(column):  # the labels are not times
                return


def _get_block(block: Block) -> Block:
    return block


def _find_times(dataset: Dataset, dropped_names: frozenset[str]) -> ScanPlan | None:
    """Plan a read of a time coordinate or index, else a time column, else an index of text."""
    if hasattr(dataset.get_row_labels(), "dask"):
        return None
    dimensions = (get_sample_coords(dataset) or {}).items()
    names = [name for name, labels in dimensions if _get_index_times(labels) is not None]
    if names and names[0] in dataset.fields:  # as stored, which tells each row's file
        return None if names[0] in dropped_names else alignment.plan_index(dataset, names[0])
    index = alignment.get_index(dataset) if names or not dimensions else None
    times = _get_index_times(index)
    if times is not None:
        return alignment.plan_index(dataset, times.view("m8[us]"))
    name = alignment.find_time_column(dataset)
    if isinstance(index, str):  # CSV row names are not a field
        field = dataset.fields.get(index, Field(Kind.LABEL))
        if field.is_time or (name is None and field.kind is Kind.LABEL):
            name = index
    if name is not None:
        return None if name in dropped_names else alignment.plan_index(dataset, name)
    if getattr(index, "inferred_type", None) in ("string", "date", "datetime"):
        return alignment.plan_index(dataset, index)
    return None


def _get_index_times(index: Any) -> Array | None:
    """Return the first level of times of a pandas or cftime `index` as int64 keys, if any."""
    for number, level in enumerate(getattr(index, "levels", ())):
        if hasattr(level, "asi8"):
            return _get_index_times(index.get_level_values(number))
    if hasattr(index, "as_unit"):  # the batches of a stream may differ in resolution
        index = index.as_unit("us")
    return getattr(index, "asi8", None)


def _select_new_files(dataset: Dataset, first_ranges: Sequence[RowRange]) -> list[RowRange]:
    """Return the files from that of `first_ranges` on, and the one before, which they continue."""
    ranges = dataset.list_row_ranges()
    first_names = {row_range.fragment.name for row_range in first_ranges}
    first = next(
        (n for n, row_range in enumerate(ranges) if row_range.fragment.name in first_names),
        len(ranges),
    )
    return ranges[max(first - 1, 0) :]


class _Shift(NamedTuple):
    """Indices into the retained rows followed by the rows of a block."""

    retained_count: int
    sources: dict[int, Any]  # by lag: each row's predecessor, or any row if it has none
    has_no_predecessor: Array  # a mask of the block's rows
    retained_rows: slice | Array  # for the next block


class _SeriesTracker:
    """Follows the rows of each series in order, and tells which of them later rows may need."""

    def __init__(self, lags: LagStage) -> None:
        self._lags = lags
        self._file = ("", 0)
        self._row_count = 0
        self._series_ids: dict[Hashable, int] = {}  # by the value of `within`
        self._last_times = np.empty(0, np.int64)  # by series ID
        self.retained_series = np.empty(0, np.intp)  # the series ID of each retained row

    def reset_on_new_file(self, block: Block) -> bool:
        """Forget the earlier rows if `block` starts a file under `per_file`. Return whether so."""
        batch = block.batches[self._lags.anchor.dataset]
        file = batch.origin, batch.item_number
        if not self._lags.per_file or file == self._file:
            return False
        self._file = file
        self._row_count = 0
        self.retained_series = self.retained_series[:0]
        self._last_times = self._last_times[:0]
        return True

    def get_series_ids(self, block: Block) -> Array:
        """Return the series ID of each row of `block`, or -1 for a row in no series."""
        if self._lags.within is None:
            return np.zeros(block.n_rows, np.intp)
        codes, levels = block.read_column(self._lags.within)
        ids = [self._series_ids.setdefault(level, len(self._series_ids)) for level in levels]
        return np.array([*ids, -1], np.intp)[codes]

    def check_times(self, block: Block, times: Array, label_name: str) -> None:
        """Reject a row of `block` whose time is before that of the previous row of its series."""
        series = self.get_series_ids(block)
        new_series_count = max(len(self._series_ids), 1) - len(self._last_times)
        self._last_times = np.append(self._last_times, np.full(new_series_count, NULL_KEY))
        rows = np.flatnonzero((series >= 0) & (times != NULL_KEY))
        if self._lags.within:
            rows = rows[np.argsort(series[rows], kind="stable")]
        series, times = series[rows], times[rows]
        is_first = np.diff(series, prepend=-1) != 0
        previous_times = np.roll(times, 1)
        previous_times[is_first] = self._last_times[series[is_first]]
        unsorted_rows = rows[times < previous_times]
        if len(unsorted_rows):
            batch = block.batches[self._lags.anchor.dataset]
            raise InputError(
                f"lag() needs rows in time order, but the {label_name} of {batch.origin} decreases "
                f"at row {batch.rows[int(unsorted_rows.min())]} (counting from 0). Sort the rows "
                "by time or, for several series, pass within= or per_file=True. To lag in stored "
                "order, drop() the time column, or remove the index with reset_index(drop=True) or "
                "drop_vars()."
            )
        is_last = np.roll(is_first, -1)
        self._last_times[series[is_last]] = times[is_last]

    def shift_single_series(self, n_rows: int, lags: Iterable[int]) -> _Shift:
        """Advance by `n_rows`. `max_lag` rows count as retained even before so many were read."""
        max_lag = self._lags.max_lag
        has_no_predecessor = np.arange(n_rows) < max_lag - self._row_count
        self._row_count += n_rows
        sources = {lag: slice(max_lag - lag, max_lag - lag + n_rows) for lag in lags}
        return _Shift(max_lag, sources, has_no_predecessor, slice(n_rows, None))

    def shift_each_series(self, series: Array, lags: Iterable[int]) -> _Shift:
        """Advance by rows whose series IDs are `series`."""
        max_lag = self._lags.max_lag
        retained_count = len(self.retained_series)
        all_series = np.concatenate([self.retained_series, series])
        # NumPy sorts keys of up to 16 bits in linear time.
        dtype = np.min_scalar_type(-len(self._series_ids) - 1)
        order = np.argsort(all_series.astype(dtype), kind="stable")
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order))
        new_ranks = ranks[retained_count:]
        sources = {lag: order[np.maximum(new_ranks - lag, 0)] for lag in {*lags, max_lag}}
        is_other_series = all_series[sources[max_lag]] != series
        has_no_predecessor = (new_ranks < max_lag) | is_other_series | (series < 0)
        later_series = np.append(all_series[order], -1).take(ranks + max_lag, mode="clip")
        retained_rows = np.flatnonzero((later_series != all_series) & (all_series >= 0))
        self.retained_series = all_series[retained_rows]
        return _Shift(retained_count, sources, has_no_predecessor, retained_rows)


class _LagState:
    """The rows that the later blocks of one partition may need.

    A lagged column reference has one input, which all lags of the same columns share.
    """

    def __init__(self, lags: LagStage) -> None:
        self._lags = lags
        self._tracker = _SeriesTracker(lags)
        self._retained: dict[ColumnRef, ColumnBuffer] = {}  # by input

    def shift_block(self, block: Block) -> list[Block]:
        """Return the rows of `block`, with earlier values in their lagged columns."""
        if self._tracker.reset_on_new_file(block):
            self._retained = {}
        times = _get_index_times(block.batches[self._lags.anchor.dataset].index)
        if times is not None:
            self._tracker.check_times(block, times, "index")
        max_lag = self._lags.max_lag
        refs = [ref for ref in block.columns.feature_refs if ref.lag]
        if self._lags.within or block.n_rows < 3 * max_lag:
            return [self._append_to_retained(block, refs)]
        # Only the first rows need the previous block. For the others, a lag is a slice.
        head = self._append_to_retained(_slice_block(block, slice(0, max_lag), {}), refs)
        shifted = {}
        for ref in refs:
            buffers = block.read_column(ref.inputs[0])
            rows = slice(max_lag - ref.lag, -ref.lag)
            shifted[ref] = take_features(_slice_values(buffers, rows), ref.features)
            last_rows = _slice_values(buffers, slice(block.n_rows - max_lag, None))
            self._retained[ref.inputs[0]] = _stack_rows(None, 0, last_rows)
        return [head, _slice_block(block, slice(max_lag, None), shifted)]

    def _append_to_retained(self, block: Block, refs: Sequence[ColumnRef]) -> Block:
        lags = {ref.lag for ref in refs}
        if self._lags.within:
            shift = self._tracker.shift_each_series(self._tracker.get_series_ids(block), lags)
        else:
            shift = self._tracker.shift_single_series(block.n_rows, lags)
        matrices = {}
        for source in {ref.inputs[0] for ref in refs}:
            retained = self._retained.get(source)
            matrices[source] = _stack_rows(retained, shift.retained_count, block.cache[source])
            self._retained[source] = matrices[source][shift.retained_rows].copy()
        shifted = {
            ref: take_features([matrices[ref.inputs[0]][shift.sources[ref.lag]]], ref.features)
            for ref in refs
        }
        block = Block(block.columns, block.batches, block.position, block.cache | shifted)
        if shift.has_no_predecessor.any():
            block.has_no_predecessor = shift.has_no_predecessor
        return block


def _slice_block(block: Block, rows: slice, shifted: dict[ColumnRef, ColumnBuffers]) -> Block:
    """Return `rows` of `block` without a copy, with the values `shifted` replacing its own."""
    unshifted = block.cache.keys() - shifted
    cache = {ref: _slice_values(block.cache[ref], rows) for ref in unshifted}
    batches = [batch[rows] for batch in block.batches]
    return Block(block.columns, batches, block.position + rows.start, cache | shifted)


def _slice_values(values: Any, rows: slice) -> Any:
    if isinstance(values, Labels):
        return Labels(values.codes[rows], values.levels)
    return [buffer[rows] for buffer in values]


def _stack_rows(
    retained: ColumnBuffer | None, retained_count: int, buffers: ColumnBuffers
) -> ColumnBuffer:
    """Return the `retained` rows, or else zeros, above the rows of `buffers`."""
    width = sum(map(count_columns, buffers))
    all_buffers = buffers if retained is None else [retained, *buffers]
    if is_sparse(all_buffers):
        from scipy import sparse

        upper = sparse.csr_array((retained_count, width) if retained is None else retained)
        return sparse.vstack([upper, stack_sparse(buffers)], "csr")
    dtype = np.result_type(*(buffer.dtype for buffer in all_buffers))
    matrix = np.empty((retained_count + len(buffers[0]), width), dtype, choose_tile_order(buffers))
    matrix[:retained_count] = 0 if retained is None else retained
    for columns, buffer in iter_column_spans(buffers):
        matrix[retained_count:, columns] = buffer[:, None] if buffer.ndim == 1 else buffer
    return matrix


def _split_at_discontinuities(ranges: RowRanges) -> list[RowRanges]:
    """Only the first range of a partition has a history, so any other must start its file."""
    if len(ranges) > 1:  # paired rows are always contiguous
        return [ranges]
    starts = [index for index, row_range in enumerate(ranges[0]) if row_range.start or not index]
    return [[ranges[0][start:stop]] for start, stop in itertools.pairwise([*starts, None])]


def _list_earlier_rows(dataset: Dataset, ranges: Sequence[RowRange]) -> list[RowRange]:
    first, start, _ = ranges[0]
    earlier = dataset.list_row_ranges()[: dataset.fragments.index(first)]
    return [*earlier, RowRange(first, 0, start)] if start else earlier


class _HistoryFinder:
    """Finds the earlier rows that each partition needs. The partitions must come in row order.

    With `within` or a filter, the row numbers do not tell, so one key column is read.
    """

    def __init__(self, plan: ScanPlan, lags: LagStage) -> None:
        self._lags = lags
        self._indexes = [RowIndex(dataset.list_row_ranges()) for dataset in plan.datasets]
        fragments = plan.datasets[0].fragments
        offsets = itertools.accumulate((f.n_rows or 0 for f in fragments), initial=0)
        self._offsets = dict(zip(fragments, offsets, strict=False))
        key = lags.within or lags.anchor
        self._key_index = self._indexes[key.dataset]
        self._keys = plan.select_columns(with_lags=False, keep=[key])
        within = lags.within and self._keys.columns.keep[0]
        self._tracker = _SeriesTracker(replace(lags, within=within))
        self._retained_rows = np.empty(0, np.intp)
        self._next_row = 0

    def find_history(self, ranges: RowRanges) -> RowRanges:
        first = self._offsets[ranges[0][0].fragment] + ranges[0][0].start
        series_start = 0
        if self._lags.per_file:
            index = self._indexes[self._lags.anchor.dataset]
            series_start = index.offsets[index.find_range(first)]
        if first == series_start:
            return ()
        bounds = [(max(first - self._lags.max_lag, series_start), first)]
        if self._lags.within or self._keys.datasets[0].filtered:
            last = self._offsets[ranges[0][-1].fragment] + (ranges[0][-1].stop or 0)
            bounds = _cover_rows(self._find_predecessors(series_start, first, last))
        if not bounds:
            return ()
        return [[r for pair in bounds for r in index.slice_rows(*pair)] for index in self._indexes]

    def _find_predecessors(self, series_start: int, first: int, last: int) -> Array:
        """Return the rows from `series_start` on that rows `first` to `last` need."""
        self._read_keys(max(self._next_row, series_start), first)
        series, rows = self._tracker.retained_series, self._retained_rows
        if self._lags.per_file:  # the later files of the partition need no history
            last = min(last, self._key_index.offsets[self._key_index.find_range(first) + 1])
        return rows[np.isin(series, self._read_keys(first, last)) & (rows >= series_start)]

    def _read_keys(self, first: int, last: int) -> Array:
        """Track rows `first` to `last`, and return their distinct series IDs."""
        self._next_row = last
        distinct_series = np.empty(0, np.intp)
        for row_range in self._key_index.slice_rows(first, last):
            for block in self._keys.select_rows([[row_range]]).read_blocks():
                rows = block.position + np.arange(block.n_rows)
                if self._keys.datasets[0].filtered:
                    rows = np.asarray(block.batches[0].rows, np.intp) - row_range.start
                series = self._tracker.get_series_ids(block)
                retained = self._tracker.shift_each_series(series, ()).retained_rows
                self._retained_rows = np.concatenate([self._retained_rows, first + rows])[retained]
                distinct_series = np.union1d(distinct_series, series)
            first += (row_range.stop or 0) - row_range.start
        return distinct_series


def _cover_rows(rows: Array) -> list[tuple[int, int]]:
    """Return a few ranges that hold the ascending `rows`, split where those are farthest apart."""
    distances = np.diff(rows)
    farthest = np.sort(np.argsort(distances)[-(_MAX_HISTORY_RANGES - 1) :])
    runs = np.split(rows, farthest[distances[farthest] > 1] + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]
