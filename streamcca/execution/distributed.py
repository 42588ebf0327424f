"""The executor for a `distributed` cluster."""

import collections
import contextlib
import functools
import io
import itertools
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

import streamcca
from streamcca import config
from streamcca.exceptions import InputError, issue_warning
from streamcca.execution.reduction import Graph, Progress, Reduction, Result, Task, merge_all
from streamcca.query.plan import ScanPlan
from streamcca.readers.base import Dataset

_POLL_SECONDS = 5.0  # without a result, after which the workers' states are checked
_PAUSE_TIMEOUT_SECONDS = 60.0  # for which all workers may be paused


def release_worker_thread() -> contextlib.AbstractContextManager[object]:
    """Free the caller's thread if the caller is itself a task, since its own tasks may need it."""
    from distributed import get_worker, worker_client

    try:
        get_worker()
    except ValueError:
        return contextlib.nullcontext()
    return worker_client()


class DistributedExecutor:
    """Submits tasks to `client` in batches, each of which the workers merge."""

    in_process = False

    def __init__(self, client: Any) -> None:
        self._client = client
        self._pickles: dict[int, tuple[object, bytes]] = {}  # the object keeps its id in use
        self.task_seconds = config.SCHEDULER_SECONDS
        self._refresh_thread_counts()

    def _refresh_thread_counts(self) -> None:
        self.thread_counts: list[int] = list(self._client.nthreads().values()) or [1]

    def run_tasks(
        self,
        tasks: Sequence[Task[Result]],
        start: Result | None,
        on_partial: Callable[[Result], None] | None,
        progress: Progress,
    ) -> Result:
        self._check_packages(tasks[0])
        batch_size = max(config.MIN_SUBMITTED_TASKS, sum(self.thread_counts))
        batch_size = min(batch_size, config.MAX_SUBMITTED_TASKS)
        has_inputs = bool(tasks[0].partition.deferred_fragments)
        if has_inputs:  # each batch is sent with their whole graph, and would compute it again
            batch_size = max(batch_size, len(tasks) // 8)
        pending = iter(tasks)
        running: collections.deque[tuple[Any, int]] = collections.deque()
        total: Any = start
        try:
            while True:
                thread_count = max(sum(self.thread_counts), batch_size)
                max_task_count = config.MAX_PENDING_TASKS_PER_THREAD * thread_count
                while has_inputs or len(running) * batch_size < max_task_count:
                    batch = list(itertools.islice(pending, batch_size))
                    if not batch:
                        break
                    row_count = sum(task.partition.estimated_row_count for task in batch)
                    running.append((self._submit_batch(batch), row_count))
                if not running:
                    return total
                result = self._wait_for_result(running[0][0])
                progress.update(running.popleft()[1])
                total = merge_all(tasks[0].reduction, total, result)
                if on_partial:
                    on_partial(total)
                if running:
                    self._refresh_thread_counts()  # the cluster may have grown
        finally:
            for future, _ in running:
                future.cancel()

    def _submit_batch(self, tasks: Sequence[Task[Result]]) -> Any:
        from dask.delayed import Delayed

        reduction = tasks[0].reduction
        is_small = reduction.result_value_count <= config.MAX_FAN_IN_VALUES
        fan_in = config.MAX_MERGE_FAN_IN if is_small else 2
        graph = Graph()
        keys = [graph.add_task(task, self._serialize_task(task)) for task in tasks]
        root = graph.add_tree(keys, functools.partial(merge_all, reduction), fan_in)
        delayed = Delayed(root, graph.to_dask(), layer=graph.name)
        return self._client.compute(delayed, optimize_graph=False, fifo_timeout=0)

    def _serialize_task(self, task: Task[Result]) -> Callable[..., object]:
        """Wrap `task` as bytes, in which the objects that tasks share are pickled only once.

        The scheduler unpickles each task and pickles it again. At 1,000 columns that takes longer
        than all its other work, and so does unpickling on the workers.
        """
        import cloudpickle

        pickles = self._pickles
        shared_indices: dict[bytes, int] = {}

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, value: object) -> int | None:
                if not isinstance(value, ScanPlan | Reduction | Dataset):
                    return None
                if id(value) not in pickles:
                    pickles[id(value)] = value, cloudpickle.dumps(value)
                return shared_indices.setdefault(pickles[id(value)][1], len(shared_indices))

        body = io.BytesIO()
        Pickler(body).dump(task)
        return _SerializedTask(body.getvalue(), list(shared_indices))

    def _wait_for_result(self, future: Any) -> Any:
        from distributed import KilledWorker, wait

        last_running_time = time.monotonic()
        has_warned = False
        while True:
            with contextlib.suppress(TimeoutError), self._client.as_current():
                wait(future, _POLL_SECONDS)
                break
            workers = self._client.scheduler_info(-1)["workers"].values()
            states = [worker["status"] for worker in workers]
            if "running" in states or "paused" not in states:
                last_running_time = time.monotonic()
            if time.monotonic() - last_running_time > _PAUSE_TIMEOUT_SECONDS:
                raise ConnectionError(
                    f"All workers have been paused for {_PAUSE_TIMEOUT_SECONDS:g} seconds, as they "
                    "are near their memory limit. Free or raise their memory, or select fewer "
                    "columns."
                )
            if not has_warned and ("paused" in states or not states):
                has_warned = True
                issue_warning(
                    f"Waiting: {states.count('paused')} of {len(states)} workers are paused, as "
                    "they are near their memory limit."
                    if states
                    else "Waiting: the cluster has no workers."
                )
        try:
            return future.result()
        except KilledWorker as error:
            raise ConnectionError(
                f"Workers died {error.allowed_failures + 1} times on the same task, most likely "
                "for lack of memory. Give each worker thread more, or select fewer columns."
            ) from error

    def _check_packages(self, task: Task[Result]) -> None:
        """Report a missing package, which would show as a failure to deserialize the graph."""
        version = streamcca.__version__
        fragments = [ranges[0].fragment for ranges in task.partition.row_ranges if ranges]
        module_names = {type(value).__module__ for value in (task.reduction, *fragments)}
        module_names = {name for name in module_names if name.startswith("streamcca.")}

        def find_problem() -> str | None:  # nested, so that it is pickled by value
            import importlib

            try:
                actual_version = importlib.import_module("streamcca").__version__
                for name in module_names:
                    importlib.import_module(name)
            except ImportError as error:
                return f"lacks a package: {error}"
            if actual_version != version:
                return f"has streamcca {actual_version}, not {version}"
            return None

        problems = {f"Worker {name}": text for name, text in self._client.run(find_problem).items()}
        problems["The scheduler"] = self._client.run_on_scheduler(find_problem)
        for process, problem in problems.items():
            if problem:
                raise InputError(
                    f"{process} {problem}. Install the same version of streamcca, with the same "
                    "extras, on the scheduler and on every worker."
                )


_load_cached = functools.lru_cache(maxsize=8)(pickle.loads)


class _SerializedTask:
    """A pickled task, whose persistent IDs are indices into `shared_pickles`."""

    def __init__(self, body: bytes, shared_pickles: Sequence[bytes]) -> None:
        self._body, self._shared_pickles = body, shared_pickles

    def __call__(self, *inputs: object) -> object:
        shared = [
            _load_cached(content)
            if len(content) <= config.MAX_CACHED_TASK_BYTES
            else pickle.loads(content)
            for content in self._shared_pickles
        ]

        unpickler = _Unpickler(io.BytesIO(self._body))
        unpickler.shared = shared
        return unpickler.load()(*inputs)


class _Unpickler(pickle.Unpickler):
    shared: Sequence[object]

    def persistent_load(self, index: int) -> object:
        return self.shared[index]
