"""Run a reduction over a scan plan, on this machine or on a cluster."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from streamcca.execution.distributed import DistributedExecutor, release_worker_thread
from streamcca.execution.local import LocalExecutor
from streamcca.execution.partitioning import plan_partitions
from streamcca.execution.reduction import Executor, Progress, Reduction, Result, Task
from streamcca.kernels.buffers import limit_blas_threads
from streamcca.query.plan import ScanPlan
from streamcca.readers.base import Locality


def run_reduction(
    plan: ScanPlan,
    reduction: Reduction[Result],
    *,
    start: Result | None = None,
    on_partial: Callable[[Result], None] | None = None,
    is_local: bool = False,
    is_single_partition: bool = False,
) -> Result:
    """Reduce all rows of `plan`, and merge the result onto `start`.

    `on_partial` receives running totals, each of which covers a prefix of the rows.
    `is_local` keeps the work in this process, as does `is_single_partition`.
    """
    is_single_partition = is_single_partition or plan.is_stream
    is_local = is_local or is_single_partition or plan.localities == {Locality.MEMORY}
    with open_executor(is_local) as executor:
        partitions = plan_partitions(plan, reduction, executor, is_single_partition)
        thread_count = min(len(partitions), partitions[0].total_thread_count)
        thread_count *= max(partition.threads for partition in partitions)
        is_parallel = executor.in_process and thread_count > 1
        row_count = partitions[0].total_row_count
        if plan.datasets[0].filtered and executor.in_process:
            row_count = None  # the bar counts the rows that pass the filter
        with (
            limit_blas_threads() if is_parallel else contextlib.nullcontext(),
            contextlib.closing(Progress(row_count)) as progress,
        ):
            plan = plan.drop_datasets()
            task_progress = progress if executor.in_process else None
            tasks = [Task(plan, reduction, partition, task_progress) for partition in partitions]
            return executor.run_tasks(tasks, start, on_partial, progress)


@contextlib.contextmanager
def open_executor(is_local: bool = False) -> Iterator[Executor]:
    """Use the current `distributed.Client`, else Dask's configured scheduler, else threads."""
    import dask.base
    import dask.config
    import dask.threaded

    # Dask's own lookup imports distributed, which is slow, but there is no Client without it.
    is_configured = "distributed" in sys.modules or dask.config.get("scheduler", None)
    get = dask.base.get_scheduler() if is_configured and not is_local else None
    client = getattr(get, "__self__", None)
    if hasattr(client, "nthreads"):
        with release_worker_thread():
            yield DistributedExecutor(client)
    else:
        yield LocalExecutor(None if get is dask.threaded.get else get)
