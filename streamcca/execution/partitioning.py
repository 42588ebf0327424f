"""Split the rows of a scan plan into partitions, and assign threads to them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from streamcca import config
from streamcca.execution.reduction import Executor, Reduction, Result
from streamcca.moments import moments
from streamcca.query.plan import Partition, RowIndex, RowRanges, ScanPlan, count_rows
from streamcca.readers.base import DeferredFragment

_BASE_FRAGMENTS = 8  # a partition may always have this many fragments
_MAX_OVERSHOOT = 8  # the factor by which a partition may grow to end on a shared boundary


def plan_partitions(
    plan: ScanPlan,
    reduction: Reduction[Result],
    executor: Executor,
    is_single_partition: bool = False,
) -> list[Partition]:
    """Split `plan` into partitions in row order, each with the threads that it may use."""
    thread_count = sum(executor.thread_counts)
    if executor.in_process:
        value_count = reduction.products_per_row + reduction.result_value_count
        memory_limit = moments.get_max_threads(value_count)
        thread_count = min(thread_count, memory_limit or thread_count)
    splits: Iterable[RowRanges] = [plan.row_ranges]
    if not is_single_partition:
        splits = _split_rows(plan, reduction, thread_count, executor.task_seconds)
    partitions = plan.create_partitions(splits)
    if plan.is_stream:  # which may reuse its buffer, so a batch must be consumed before the next
        core_count = 1
    elif executor.in_process:
        core_count = math.ceil(thread_count / len(partitions))
        core_count = max(core_count, min(_count_reader_cores(plan, partitions), thread_count))
    else:
        tasks_per_worker = math.ceil(len(partitions) / len(executor.thread_counts))
        core_count = min(executor.thread_counts) // tasks_per_worker
    if core_count > 1:
        width = plan.width
        partitions = [_assign_cores(p, core_count, width, len(partitions)) for p in partitions]
    row_count = sum(partition.estimated_row_count for partition in partitions) or None
    return [
        dataclasses.replace(p, total_row_count=row_count, total_thread_count=thread_count)
        for p in partitions
    ]


def _split_rows(
    plan: ScanPlan, reduction: Reduction[Result], thread_count: int, task_seconds: float
) -> Iterable[RowRanges]:
    ranges = plan.row_ranges
    row_count = plan.count_paired_rows(ranges) if all(ranges) else 0
    if row_count == 0:
        return [ranges]
    fragments = [rows.fragment for rows in ranges[0]]
    is_deferred = [isinstance(each[0].fragment, DeferredFragment) for each in ranges]
    density = 1 if plan.fills_zeros else fragments[0].density
    width = max(math.ceil(density * plan.width), len(plan.columns.output_names), 1)
    count_tasks = functools.partial(_count_tasks, reduction, thread_count, task_seconds, width)
    if row_count is not None:
        value_count = row_count * width + (max(map(len, ranges)) - 1) * config.FILE_OPEN_COST_VALUES
        task_count = count_tasks(value_count, is_deferred[0])
        max_fragments = 1 + value_count // (task_count * config.FILE_OPEN_COST_VALUES)
        max_fragments = 1 if reduction.splits_by_fragment else max(max_fragments, _BASE_FRAGMENTS)
        return _split_at_boundaries(ranges, math.ceil(row_count / task_count), max_fragments)
    is_paired = len(ranges) > 1
    is_aligned = all(is_deferred) and len(set(map(len, ranges))) == 1
    if is_aligned or (reduction.splits_by_fragment and not is_paired):
        return ([[rows] for rows in group] for group in zip(*ranges, strict=True))
    if is_paired:
        return [ranges]
    # A byte of text takes about as long as a value of Parquet.
    sizes = [
        config.FILE_OPEN_COST_VALUES + ((f.estimated_row_count or 0) * width or f.stored_bytes)
        for f in fragments
    ]
    task_size = sum(sizes) / count_tasks(sum(sizes), False)
    is_coarse = max(sizes) > task_size and len(sizes) < config.MIN_FILES_PER_THREAD * thread_count
    if is_coarse and plan.rows is None:
        plan = plan.load_row_counts()
        if count_rows(plan.row_ranges[0]) is not None:
            return _split_rows(plan, reduction, thread_count, task_seconds)
    offsets = zip(itertools.accumulate(sizes, initial=0), ranges[0], strict=False)
    groups = itertools.groupby(offsets, lambda pair: pair[0] // task_size)
    return ([[rows for _, rows in group]] for _, group in groups)


def _split_at_boundaries(ranges: RowRanges, step: int, max_fragments: int) -> Iterator[RowRanges]:
    """Yield about `step` rows, of up to `max_fragments` fragments, in whole row groups."""
    indexes = list(map(RowIndex, ranges))

    def find_boundary(row: int) -> int:
        return max(_find_boundary(index, row) for index in indexes)

    start = 0
    while start < indexes[0].offsets[-1]:
        # Up to the next multiple, or rounding each one up would leave too few to share evenly.
        stop = start - start % step + step
        for index in indexes:
            last_fragment = min(index.find_range(start) + max_fragments, len(index.row_ranges))
            stop = min(stop, index.offsets[last_fragment])
        # Move on to a boundary of all datasets, or so far that little is decoded twice.
        stop = find_boundary(stop)
        max_stop = start + _MAX_OVERSHOOT * (stop - start)
        while stop < (boundary := find_boundary(stop)) <= max_stop:
            stop = boundary
        yield [index.slice_rows(start, stop) for index in indexes]
        start = stop


def _find_boundary(index: RowIndex, row: int) -> int:
    """Return the first row from `row` on at which reading can start without wasted work."""
    position = index.find_range(row)
    if row == index.offsets[position]:
        return row
    fragment, start, _ = index.row_ranges[position]
    origin = index.offsets[position] - start
    return min(origin + fragment.find_split_offset(row - origin), index.offsets[position + 1])


def _count_tasks(
    reduction: Reduction[Result],
    thread_count: int,
    task_seconds: float,
    width: int,
    value_count: int,
    has_inputs: bool,
) -> int:
    """Choose enough tasks to share the work evenly, each long enough to amortize its merge."""
    tasks_per_thread = config.TASKS_PER_THREAD
    min_size = 1.0
    if task_seconds:
        product_seconds = config.SECONDS_PER_PRODUCT * reduction.products_per_row
        value_seconds = config.SECONDS_PER_VALUE + product_seconds / width
        # Past this many, a thread waits longer for its task than it shortens the others.
        useful_count = math.ceil(math.sqrt(value_count * value_seconds / task_seconds))
        thread_count = min(thread_count, useful_count)
        min_size = thread_count * task_seconds / config.MAX_SCHEDULER_SHARE / value_seconds
        tasks_per_thread = config.TASKS_PER_WORKER_THREAD
    size = min(value_count / (tasks_per_thread * thread_count), config.MAX_PARTITION_VALUES)
    if not has_inputs:  # a task holds all its Dask chunks at once
        merge_size = config.MIN_PARTITION_ROWS_PER_COLUMN * reduction.result_value_count
        size = max(size, min_size, merge_size, 8 * config.MIN_PARTITION_VALUES)
    even_count = math.ceil(value_count / (size * thread_count)) * thread_count
    max_count = math.ceil(value_count / config.MIN_PARTITION_VALUES)
    return max(min(even_count, max_count), reduction.min_partition_count)


def _count_reader_cores(plan: ScanPlan, partitions: Sequence[Partition]) -> int:
    """Return the cores for each task that bound the memory of the readers open at a time."""
    largest = max(partitions, key=lambda partition: partition.n_rows or 0)
    pairs = zip(largest.row_ranges, plan.requests, strict=True)
    reader_bytes = sum(
        ranges[0].fragment.estimate_reader_bytes(requests) for ranges, requests in pairs if ranges
    )
    return math.ceil(reader_bytes / config.MAX_READER_BYTES_PER_CORE)


def _assign_cores(
    partition: Partition, core_count: int, width: int, partition_count: int
) -> Partition:
    """Let threads share the blocks of `partition`, which are resized to divide evenly."""
    row_count = partition.n_rows
    if row_count is None:
        return dataclasses.replace(partition, cores=core_count, threads=core_count)
    block_count = math.ceil(row_count / partition.block_rows)
    if block_count <= 1 and row_count * width < config.MIN_PARTITION_VALUES:
        return partition
    thread_count = min(core_count, block_count)
    is_wide = width >= config.MIN_BLAS_THREADING_COLUMNS
    if is_wide and partition_count == 1 and block_count < 2 * core_count:
        thread_count = 1  # BLAS's own threads need no matrix each
    block_count += -block_count % thread_count
    block_rows = math.ceil(row_count / block_count)
    return dataclasses.replace(
        partition, cores=core_count, threads=thread_count, block_rows=block_rows
    )
