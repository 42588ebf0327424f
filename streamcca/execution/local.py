"""The executor for this machine."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from streamcca import config
from streamcca.execution.reduction import Graph, Progress, Result, Task, merge_all


class LocalExecutor:
    """Runs tasks on Dask's threads, or on the scheduler function `get`."""

    task_seconds = 0.0

    def __init__(self, get: Callable[..., Any] | None = None) -> None:
        import dask.config
        import dask.local
        import dask.system

        self._get = get
        self.in_process = get is None
        thread_count = dask.config.get("num_workers", None) or dask.system.CPU_COUNT
        self.thread_counts = [1] * (1 if get is dask.local.get_sync else thread_count)

    def run_tasks(
        self,
        tasks: Sequence[Task[Result]],
        start: Result | None,
        on_partial: Callable[[Result], None] | None,
        progress: Progress,
    ) -> Result:
        merge = functools.partial(merge_all, tasks[0].reduction)
        if tasks[0].partition.deferred_fragments:
            # Dask orders these tasks by their inputs, so a tree holds fewer results than a chain.
            graph = Graph()
            root = graph.add_tree([graph.add_task(task) for task in tasks], merge)
            return merge(start, self._compute_key(graph, root, tasks, progress))
        if self.in_process and len(tasks) == 1:
            # This keeps a stream on the thread to which a database cursor may be tied.
            return merge(start, tasks[0]())
        total: Any = start
        batch_size = config.MAX_GRAPH_TASKS_PER_THREAD * tasks[0].partition.total_thread_count
        for offset in range(0, len(tasks), batch_size):
            batch = tasks[offset : offset + batch_size]
            total = self._run_chain(batch, total, on_partial, progress)
        return total

    def _run_chain(
        self,
        tasks: Sequence[Task[Result]],
        start: Result | None,
        on_partial: Callable[[Result], None] | None,
        progress: Progress,
    ) -> Result:
        """Merge the results into a running total, which makes Dask start `tasks` in order.

        An error is raised only by its merge. So the error of the earliest row is the one that is
        reported, and `on_partial` has received the total before it.
        """
        merge = functools.partial(merge_all, tasks[0].reduction)
        graph = Graph()
        total = graph.add_call("merge", functools.partial(merge, start))
        row_counts = {}
        for task in tasks:
            result = graph.add_call("read", functools.partial(_call_or_return_error, task))
            total = graph.add_call("merge", merge, total, result)
            row_counts[total] = task.partition.estimated_row_count

        def report_total(key: Hashable, result: Result, *_: object) -> None:
            if key in row_counts and not self.in_process:
                progress.update(row_counts[key])
            if key in row_counts and on_partial:
                on_partial(result)

        return self._compute_key(graph, total, tasks, progress, report_total)

    def _compute_key(
        self,
        graph: Graph,
        key: Hashable,
        tasks: Sequence[Task[Result]],
        progress: Progress,
        on_result: Callable[..., None] | None = None,
    ) -> Any:
        import dask.threaded
        from dask.callbacks import Callback

        # Left to find them itself, Dask swaps the global callbacks out, which is not thread-safe.
        callbacks = [*Callback.active, (None, None, None, on_result, None)]
        if self._get:
            is_builtin = getattr(self._get, "__module__", "").startswith("dask.")
            options = {"callbacks": callbacks, "optimize_graph": False} if is_builtin else {}
            return self._get(dict(graph.to_dask()), [key], **options)[0]
        threads_per_task = max(task.partition.threads for task in tasks)
        pool_size = math.ceil(tasks[0].partition.total_thread_count / threads_per_task)
        with ThreadPoolExecutor(pool_size) as pool:
            try:
                return dask.threaded.get(graph.to_dask(), key, pool=pool, callbacks=callbacks)
            except BaseException:
                progress.close()  # Dask raises while other tasks still run; this stops them
                raise


def _call_or_return_error(task: Task[Result]) -> Result | BaseException:
    try:
        return task()
    except BaseException as error:
        return error
