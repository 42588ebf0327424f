"""The `Reduction` interface, the task that applies one to a partition, and graphs of tasks."""

import abc
import collections
import contextlib
import dataclasses
import functools
import socket
import sys
import threading
import uuid
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from streamcca.config import MAX_DIGESTED_SCAN_VALUES
from streamcca.exceptions import MissingPathError
from streamcca.kernels import JobSize, select_backend
from streamcca.moments.manifest import Manifest
from streamcca.query.blocks import Block
from streamcca.query.plan import Partition, ScanPlan
from streamcca.readers.base import Batch, Batching, ColumnRequest, Fragment, Locality, RowRange
from streamcca.readers.digests import ManifestRecorder
from streamcca.storage.paths import retry_transient_errors

Result = TypeVar("Result")


class Reduction(abc.ABC, Generic[Result]):
    """A computation over all rows. It is sent to the workers, and may run twice on a partition."""

    needs_row_order = False  # one call of `reduce_blocks` gets a whole partition, in row order
    records_manifest = False  # `attach_manifest` is called on each partition's result
    records_fingerprints = False  # the manifest gets row samples, and digests at any job size
    splits_by_fragment = False  # no partition has rows of two fragments of the first dataset
    min_partition_count = 1  # as far as the fragments allow
    # Partitions are sized by these two:
    products_per_row = 0  # multiplications for each row
    result_value_count = 0  # numbers in a result

    @abc.abstractmethod
    def reduce_blocks(self, blocks: Iterator[Block], partition: Partition) -> Result:
        """Consume all `blocks`, which may be none, keeping any state in local variables.

        Unless `needs_row_order` is set, each of several threads may get a share of `partition`.
        """

    def merge_results(self, left: Result, right: Result) -> Result:
        """Combine two results without changing either. Counts and lists are simply added."""
        return left + right  # type: ignore[operator]

    def attach_manifest(self, result: Result, manifest: Manifest) -> Result:
        """Return `result` with the `manifest` of the rows that its partition read."""
        return result


_PROGRESS_DELAY_SECONDS = 0.5


class CancelledError(Exception):
    """Another task has failed, or the user has interrupted."""


class Progress:
    """A thread-safe progress bar. Once closed, it cancels the tasks that report to it."""

    def __init__(self, total: int | None, unit: str = " rows") -> None:
        self._is_cancelled = False
        self._lock = threading.Lock()
        self._bar: Any = None
        if "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty()):
            from tqdm import tqdm

            self._bar = tqdm(
                total=total,
                unit=unit,
                unit_scale=unit == " rows",
                delay=_PROGRESS_DELAY_SECONDS,
                leave=False,
            )

    def update(self, amount: int) -> None:
        if self._is_cancelled:
            raise CancelledError
        if self._bar is not None:
            with self._lock:
                self._bar.update(amount)

    def track_blocks(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """Yield `blocks`, and count the rows of each once it has been processed."""
        for block in blocks:
            yield block
            self.update(block.n_rows)
            del block  # or it would stay in memory while the next one is read

    def close(self) -> None:
        self._is_cancelled = True
        if self._bar is not None:
            self._bar.close()


BlockLoader = Callable[[], Block]  # converts a batch that has been read, on any thread


def _reduce_in_threads(
    reduce_blocks: Callable[[Iterator[Block]], Result],
    loaders: Iterator[BlockLoader],
    thread_count: int,
) -> list[Result]:
    """Call `reduce_blocks` on `thread_count` threads, of which the first is the caller's.

    The threads read from `loaders` in round-robin order, so each gets the same blocks in every run.
    Of several errors, the one for the earliest block is raised.
    """
    turns = [threading.Semaphore(index == 0) for index in range(thread_count)]
    block_indices = list(range(thread_count))
    errors: dict[int, BaseException] = {}

    def iter_blocks(thread: int) -> Iterator[Block]:
        while turns[thread].acquire():
            load = None if errors else next(loaders, None)
            turns[(thread + 1) % thread_count].release()
            if load is None:
                return
            yield load()
            del load  # which holds the batches
            block_indices[thread] += thread_count

    def run_thread(thread: int) -> Any:
        try:
            return reduce_blocks(iter_blocks(thread))
        except BaseException as error:
            errors[block_indices[thread]] = error
            turns[(thread + 1) % thread_count].release()

    with ThreadPoolExecutor(thread_count) as pool:
        try:
            other_results = pool.map(run_thread, range(1, thread_count))
            results = [run_thread(0), *other_results]
        except BaseException as error:  # an interrupt, or a thread that could not start
            errors[-1] = error
            turns[1 % thread_count].release()
    if errors:
        raise errors[min(errors)]
    return results


def _prefetch_blocks(loaders: Iterator[BlockLoader], thread_count: int) -> Generator[Block]:
    """Yield the blocks in order, while other threads read and convert the next ones."""

    def prepare_block(read: Future[BlockLoader | None]) -> Block | None:
        load = read.result()
        block = load() if load else None
        if block and block.columns.outputs:
            block.compute_outputs()  # the block caches them
        return block

    pending: collections.deque[Future[Block | None]] = collections.deque()
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(thread_count) as pool:
        while True:
            while len(pending) < 2 * thread_count:
                pending.append(pool.submit(prepare_block, reader.submit(next, loaders, None)))
            block = pending.popleft().result()
            if block is None:
                return
            yield block


@dataclasses.dataclass(frozen=True, repr=False)
class Task(Generic[Result]):
    """The reduction of one partition, as Dask calls it."""

    plan: ScanPlan
    reduction: Reduction[Result]
    partition: Partition
    progress: Progress | None = None
    is_remote: bool = False

    def __call__(self, *inputs: object) -> Result:
        if self.partition.is_stream:  # which cannot be read again
            return self._reduce_partition(inputs)
        try:
            return retry_transient_errors(functools.partial(self._reduce_partition, inputs))
        except MissingPathError as error:
            if not self.is_remote:
                raise
            raise MissingPathError(
                f"A worker on {socket.gethostname()} cannot reach the data: {error} Every worker "
                "must see it at the same path: use a shared file system or a URL."
            ) from None

    def _reduce_partition(self, inputs: Sequence[object]) -> Result:
        plan, reduction, partition = self.plan, self.reduction, self.partition
        row_count = partition.estimated_row_count
        for output in plan.columns.outputs:  # a large job may justify loading compiled kernels
            job_size = JobSize(partition.total_row_count or 0, partition.total_thread_count)
            select_backend(output.estimate_seconds_saved(row_count), row_count, job_size)
        recorder = None
        if reduction.records_manifest:
            recorder = _create_recorder(plan, reduction, partition)
        loaders = plan.read_partition(partition, inputs, recorder)
        if reduction.needs_row_order and partition.threads > 1:
            with contextlib.closing(_prefetch_blocks(loaders, partition.threads)) as blocks:
                result = self._reduce_blocks(blocks)
        else:
            results = _reduce_in_threads(self._reduce_blocks, loaders, partition.threads)
            result = merge_all(reduction, *results)
        return reduction.attach_manifest(result, tuple(recorder)) if recorder else result

    def _reduce_blocks(self, blocks: Iterator[Block]) -> Result:
        if self.progress:
            blocks = self.progress.track_blocks(blocks)
        return self.reduction.reduce_blocks(blocks, self.partition)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle only the partition's own rows of any data in memory, and no progress bar."""
        ranges = self._copy_memory_rows(self.partition.row_ranges)
        history = self._copy_memory_rows(self.partition.history)
        partition = dataclasses.replace(self.partition, row_ranges=ranges, history=history)
        return Task, (self.plan, self.reduction, partition, None, True)

    def _copy_memory_rows(self, ranges: Sequence[Sequence[RowRange]]) -> list[list[RowRange]]:
        batch_size = self.partition.block_rows
        return [
            [_copy_if_in_memory(rows, requests, batch_size) for rows in dataset_ranges]
            for dataset_ranges, requests in zip(ranges, self.plan.requests, strict=False)
        ]


def _create_recorder(
    plan: ScanPlan, reduction: Reduction[Result], partition: Partition
) -> ManifestRecorder:
    if reduction.records_fingerprints:
        return ManifestRecorder(with_samples=True, with_digests=True)
    # The row counts of text files are unknown, so each byte counts as a value.
    value_count = (partition.total_row_count or 0) * plan.width
    value_count = value_count or sum(rows.fragment.stored_bytes for rows in partition.row_ranges[0])
    is_small = value_count <= MAX_DIGESTED_SCAN_VALUES and not plan.columns.outputs
    return ManifestRecorder(with_samples=False, with_digests=is_small)


class _CopiedFragment(Fragment):
    """Batches that have already been read from a fragment in memory."""

    def __init__(self, name: str, batches: Sequence[Batch]) -> None:
        self.name, self._batches = name, batches

    def read_batches(
        self, requests: Sequence[ColumnRequest], start: int, stop: int | None, batching: Batching
    ) -> Iterator[Batch]:
        return iter(self._batches)


def _copy_if_in_memory(
    rows: RowRange, requests: Sequence[ColumnRequest], batch_size: int
) -> RowRange:
    if rows.fragment.locality is not Locality.MEMORY:
        return rows
    batches = []
    for batch in rows.fragment.read_batches(requests, rows.start, rows.stop, Batching(batch_size)):
        columns = [_compact_column(batch.values[slot]) for slot in range(len(requests))]
        batches.append(dataclasses.replace(batch, values=columns))
    return rows._replace(fragment=_CopiedFragment(rows.fragment.name, batches))


def _compact_column(column: object) -> object:
    """Copy a slice of an Arrow array, which would be pickled with all of its parent."""
    if isinstance(column, pa.Array):
        return pa.concat_arrays([column])
    return np.asarray(column) if isinstance(column, np.memmap) else column


class Executor(Protocol):
    """Runs tasks on one of Dask's schedulers."""

    in_process: bool  # tasks share the caller's memory and all its threads
    thread_counts: list[int]  # of each worker; on this machine, a worker is one thread or process
    task_seconds: float  # the scheduler's time for each task

    def run_tasks(
        self,
        tasks: Sequence[Task[Result]],
        start: Result | None,
        on_partial: Callable[[Result], None] | None,
        progress: Progress,
    ) -> Result:
        """Merge the results of `tasks` onto `start` in order, holding a bounded number of them."""


class Graph:
    """A Dask graph under construction. Its methods return the key of what they add."""

    def __init__(self) -> None:
        # Never a token of the inputs: the same path may hold other rows than last time.
        self._token = uuid.uuid4().hex
        self.name = f"streamcca-{self._token}"
        self.nodes: dict[Hashable, Any] = {}
        self._inputs: dict[int, Any] = {}  # a Delayed of each graph that computes fragments

    def add_call(self, kind: str, function: Callable[..., object], *inputs: Hashable) -> Hashable:
        from dask import task_spec

        # One group for all batches: a cluster holds the tasks of a large group back until a thread
        # is free, but assigns those of a small one at once.
        key = (f"streamcca-{kind}", self._token, len(self.nodes))
        self.nodes[key] = task_spec.Task(key, function, *map(task_spec.TaskRef, inputs))
        return key

    def add_task(
        self, task: Task[Result], wrapper: Callable[..., object] | None = None
    ) -> Hashable:
        """Add `task`, or `wrapper` instead, and the graphs of its inputs."""
        inputs = [fragment.dependency for fragment in task.partition.deferred_fragments]
        self._inputs |= {id(delayed.dask): delayed for delayed in inputs}
        return self.add_call("read", wrapper or task, *(delayed.key for delayed in inputs))

    def add_tree(
        self, keys: Sequence[Hashable], merge: Callable[..., object], fan_in: int = 2
    ) -> Hashable:
        while len(keys) > 1:
            groups = [keys[start : start + fan_in] for start in range(0, len(keys), fan_in)]
            keys = [
                self.add_call("merge", merge, *group) if group[1:] else group[0] for group in groups
            ]
        return keys[0]

    def to_dask(self) -> Any:
        from dask.highlevelgraph import HighLevelGraph

        return HighLevelGraph.from_collections(self.name, self.nodes, [*self._inputs.values()])


def merge_all(reduction: Reduction[Result], total: Result | None, *results: Result) -> Any:
    """Merge `results` onto `total`, if there is one. A result that is an exception is raised."""
    for result in results:
        if isinstance(result, BaseException):
            raise result
        total = result if total is None else reduction.merge_results(total, result)
    return total
