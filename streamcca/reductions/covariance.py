"""Reduce rows to `Stats`, with moments for each group or fold."""

import bisect
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from streamcca import config
from streamcca.exceptions import InputError
from streamcca.execution import run_reduction
from streamcca.execution.reduction import Reduction
from streamcca.kernels import JobSize
from streamcca.kernels.accumulator import LowRankAccumulator, OutOfRangeError
from streamcca.kernels.buffers import ColumnBuffers
from streamcca.kernels.missing_values import ImputingAccumulator
from streamcca.moments.manifest import Manifest, ScanOptions
from streamcca.moments.missing import IMPUTING_RULES, DroppedRowCounts
from streamcca.moments.moments import check_matrix_memory
from streamcca.moments.stats import Stats, finalize_stats, merge_stats
from streamcca.query.blocks import Block, build_range_error
from streamcca.query.plan import Partition, RowCountError, ScanPlan, count_rows
from streamcca.readers import digests
from streamcca.readers.base import Batch, DeferredFragment, RowRange
from streamcca.schema.categorical import Labels, assign_row_folds, assign_subject_folds
from streamcca.schema.features import FeatureGroup, FeatureSchema
from streamcca.types import Array


def build_scan_options(plan: ScanPlan, **options: Any) -> ScanOptions:
    """Return the scan options of `plan`. `shuffle=None` is False for folds of lagged rows."""
    options = {
        "missing": plan.columns.missing,
        "period": plan.columns.period,
        **plan.side_names,
        **options,
    }
    needs_consecutive_folds = (
        plan.schema.has_lags and options.get("folds") is not None and options.get("by") is None
    )
    if options.get("shuffle", True) is None:
        options["shuffle"] = not needs_consecutive_folds
    if needs_consecutive_folds and options.get("shuffle", True):
        raise InputError(
            f"A lagged source cannot have folds={options['folds']} at random, since its rows are "
            "not independent. With scan, omit shuffle. With update, whose new rows would move "
            "consecutive folds, use by= on a column of times with period=, or fold_by=."
        )
    return ScanOptions(read_options=plan.read_options, **options)


def compute_stats(
    plan: ScanPlan,
    options: ScanOptions,
    first_row: int = 0,
    *,
    start: Stats | None = None,
    on_partial: Callable[[Stats], None] | None = None,
) -> Stats:
    """Compute the Stats of the rows of `plan` or, if it has outputs, of those.

    `first_row` continues the count by which rows that are in no file get their folds. For `start`
    and `on_partial` see `run_reduction`.
    """
    fragments = plan.datasets[0].fragments
    first = fragments[0] if fragments else None
    is_uncounted = isinstance(first, DeferredFragment) and first.n_rows is None
    if is_uncounted and options.folds:
        plan = plan.load_row_counts()
    if first and first.version is not None:
        first_row = 0
    reduction = MomentsReduction(plan, options, first_row)
    plan = plan.derive(missing=options.missing)
    digested_datasets = () if plan.columns.outputs else plan.datasets
    chunk_digests = digests.compute_scan_chunk_digests(digested_datasets)
    try:
        stats = run_reduction(plan, reduction, start=start, on_partial=on_partial)
    except RowCountError:
        if not is_uncounted:
            raise
        # Dask collections were first paired partition by partition, to save counting their rows.
        stats = run_reduction(plan.load_row_counts(), reduction)
    if options.missing != "error" and not plan.columns.outputs:
        stats.drops.warn_many_dropped(stats.n_rows)
    stats = finalize_stats(stats)
    return replace(stats, manifest=digests.attach_chunk_digests(stats.manifest, chunk_digests))


class MomentsReduction(Reduction[Stats]):
    records_manifest = True

    def __init__(self, plan: ScanPlan, options: ScanOptions, first_row: int) -> None:
        self._options = options
        self._schema = plan.schema
        if plan.columns.outputs:
            outputs = FeatureGroup("output", "x", "", len(plan.columns.output_names))
            self._schema = FeatureSchema((outputs,))
        fold_count = options.folds or 1
        check_matrix_memory(self._schema.width, fold_count)
        self.products_per_row = self._schema.width**2
        self.result_value_count = self.products_per_row * fold_count
        if options.key_names:
            self.result_value_count = max(self.products_per_row, config.ASSUMED_GROUPED_VALUES)
        self._first_row = first_row
        self._boundaries: dict[str, _FoldBoundaries] = {}
        if options.folds and options.by is None and not options.shuffle:
            self._boundaries = _find_fold_boundaries(plan, options.folds)

    def reduce_blocks(self, blocks: Iterator[Block], partition: Partition) -> Stats:
        schema = self._schema

        def widen_schema(block: Block) -> FeatureSchema:
            nonlocal schema
            if not block.columns.outputs and (levels := block.get_levels()):
                # The inputs of a kernel map keep the levels with which it was fitted.
                levels = {
                    i: levels[i] for i in levels if schema.variables[i].role not in schema.maps
                }
                schema = schema.with_levels(levels)
            return schema

        segments = itertools.groupby(filter(_has_predecessors, blocks), widen_schema)
        results = (self._accumulate_blocks(*segment, partition) for segment in segments)
        first = next(results, Stats(schema, {}, self._options))
        return functools.reduce(merge_stats, results, first)

    def merge_results(self, left: Stats, right: Stats) -> Stats:
        return merge_stats(left, right)

    def attach_manifest(self, result: Stats, manifest: Manifest) -> Stats:
        return replace(result, manifest=manifest)

    def _accumulate_blocks(
        self, schema: FeatureSchema, blocks: Iterator[Block], partition: Partition
    ) -> Stats:
        """Reduce `blocks`, whose levels are all in `schema`."""
        options = self._options
        job_size = None
        if partition.total_row_count:
            job_size = JobSize(partition.total_row_count, partition.total_thread_count)
        allow_single = options.precision == "auto"
        is_imputing = options.missing in IMPUTING_RULES
        accumulator_class = ImputingAccumulator if is_imputing else LowRankAccumulator
        expects_missing = options.missing == "drop"
        accumulator = accumulator_class(schema.width, allow_single, job_size, expects_missing)
        drops = DroppedRowCounts()
        has_fractional_weights = False
        try:
            for block in blocks:
                origin = block.batches[0].origin
                if block.columns.outputs:
                    buffers: ColumnBuffers = [block.compute_outputs()]
                else:
                    buffers = block.get_features(list(block.columns.roles), schema)
                weights = block.weights
                groups = self._assign_folds(block, options.folds) if options.folds else block.by
                if weights is not None and not has_fractional_weights:
                    has_fractional_weights = bool((weights > np.floor(weights)).any())
                dropped = accumulator.add_block(buffers, weights, groups, block.mask_unlabeled())
                if len(dropped):
                    drops += block.record_dropped_rows(block.with_predecessors(dropped), groups)
                del block, buffers  # or they would stay in memory while the next block is read
            moments = accumulator.finish_moments()
        except OutOfRangeError as error:
            column = schema.columns[error.args[0]]
            raise build_range_error(origin, column) from None
        return Stats(
            schema,
            moments,
            options,
            drops=drops,
            used_single=accumulator.used_single,
            fractional_weights=has_fractional_weights,
        )

    def _assign_folds(self, block: Block, fold_count: int) -> Labels:
        """Assign each row to a fold: by its subject, at random, or by its position."""
        batches = block.batches[0].members
        if block.by:
            folds = np.append(assign_subject_folds(block.by.levels, fold_count), np.int32(-1))
            codes = [folds[block.by.codes]]
        elif self._options.shuffle:
            codes = [assign_row_folds(b.rows, self._first_row, b.seed, fold_count) for b in batches]
        else:
            codes = [self._boundaries[batch.origin].assign_folds(batch.rows) for batch in batches]
        return Labels(np.concatenate(codes), list(range(fold_count)))


def _has_predecessors(block: Block) -> bool:
    """Return False for a block that lies wholly within the first rows of a lagged series."""
    return block.has_no_predecessor is None or not block.has_no_predecessor.all()


def describe_fold_inputs(plan: ScanPlan, options: ScanOptions) -> str | None:
    """Describe the fragments that consecutive folds depend on, for comparison on resuming."""
    fragments = () if options.shuffle else plan.load_row_counts().datasets[0].fragments
    return str([(f.name, f.n_rows, f.version) for f in fragments]) if fragments else None


def compute_fold_starts(row_count: int, fold_count: int) -> list[int]:
    """Return the first row of each fold but the first. The first folds take the remainder."""
    size, remainder = divmod(row_count, fold_count)
    return [fold * size + min(fold, remainder) for fold in range(1, min(fold_count, row_count))]


class _FoldBoundaries(NamedTuple):
    """The consecutive folds of one file or array."""

    first_fold: int
    start_rows: list[int]  # of the following folds

    def assign_folds(self, rows: range | Array) -> Array:
        offsets = [bisect.bisect_left(rows, row) for row in self.start_rows]
        lengths = np.diff([0, *offsets, len(rows)])
        return (self.first_fold + np.arange(len(lengths), dtype=np.int32)).repeat(lengths)


class _Segment(NamedTuple):
    origin: str
    rows: range
    row_count: int  # fewer than `rows` if a filter has removed some


class _ListSegments(Reduction[list[_Segment]]):
    needs_row_order = True

    def reduce_blocks(self, blocks: Iterator[Block], partition: Partition) -> list[_Segment]:
        return [
            _Segment(batch.origin, range(batch.rows[0], batch.rows[-1] + 1), len(batch))
            for batch in _iter_batches(blocks)
        ]


def _iter_batches(blocks: Iterator[Block]) -> Iterator[Batch]:
    return (batch for block in blocks for batch in block.batches[0].members if len(batch))


def _find_fold_boundaries(plan: ScanPlan, fold_count: int) -> dict[str, _FoldBoundaries]:
    """Split the whole first dataset of `plan` into consecutive folds. The keys are origins."""
    if plan.is_stream:
        raise InputError(
            "Consecutive folds (shuffle=False, or a lagged source) need the number of rows, which "
            "a stream does not know beforehand. Group it with by= on a column of times or of "
            "block numbers."
        )
    plan = plan.select_columns(with_lags=False).load_row_counts()
    (dataset,) = plan.datasets
    if dataset.filtered or count_rows(dataset.list_row_ranges()) is None:
        segments = run_reduction(plan.select_rows([dataset.list_row_ranges()]), _ListSegments())
    else:
        lengths = Counter[str]()  # the partitions of a Dask collection share a name and a count
        for fragment in dataset.fragments:
            lengths[fragment.name] += fragment.n_rows or 0
        segments = [_Segment(name, range(length), length) for name, length in lengths.items()]
    offsets = [0, *itertools.accumulate(segment.row_count for segment in segments)]
    starts = compute_fold_starts(offsets[-1], fold_count)
    boundaries: dict[str, _FoldBoundaries] = {}
    for (origin, stored_rows, row_count), offset in zip(segments, offsets, strict=False):
        first_fold = bisect.bisect_left(starts, offset)
        inner_starts = starts[first_fold : bisect.bisect_left(starts, offset + row_count)]
        rows: range | Array = stored_rows
        if inner_starts and row_count < len(rows):  # read again to find the filtered rows
            fragment = next(fragment for fragment in dataset.fragments if fragment.name == origin)
            blocks = plan.select_rows([[RowRange(fragment, rows[0], rows[-1] + 1)]]).read_blocks()
            rows = np.concatenate([batch.rows for batch in _iter_batches(blocks)])
        boundaries.setdefault(origin, _FoldBoundaries(first_fold, []))
        boundaries[origin].start_rows.extend(int(rows[start - offset]) for start in inner_starts)
    return boundaries
