"""A scan of 100 TB by 4,000 threads, with the real plan and scheduler but tasks that sleep."""

import time

from benchmarks import data
from streamcca import config
from streamcca.execution.reduction import Reduction

WORKERS, THREADS = 4, 1000
_FILES, _FILE_BYTES, _COLUMNS = 100_000, 10**9, 1000
_SECONDS_PER_ROW = _COLUMNS * config.SECONDS_PER_VALUE + _COLUMNS**2 * config.SECONDS_PER_PRODUCT
_SECONDS_PER_MERGE = 0.02  # assumed: to fetch 8 MB, and to add it
NOTE = (
    f"The simulation plans {_FILES:,} files of 1 GB and {_COLUMNS:,} columns, and runs that plan on"
    f" Dask's scheduler with {WORKERS} workers of {THREADS:,} threads. A task sleeps for the time"
    " that the [sizing model](cluster.md#sizing) gives it, and a merge for 20 ms."
)


class _Sleep(Reduction):
    """Sized as a scan is. Its result is a count of rows: two cores cannot add up such matrices."""

    products_per_row = result_value_count = _COLUMNS**2

    def reduce_blocks(self, blocks, partition):
        assert not list(blocks), "The files hold no such rows."
        time.sleep(partition.estimated_row_count * _SECONDS_PER_ROW)
        return partition.estimated_row_count

    def merge_results(self, left, right):
        time.sleep(_SECONDS_PER_MERGE)
        return left + right


def _disable_reading():
    from streamcca.query.plan import ScanPlan

    ScanPlan.read_partition = lambda *_: iter(())


def simulate_scan(client):
    """Return the seconds of the scan after its listing, and the seconds that each thread works."""
    from streamcca.execution import run_reduction
    from streamcca.query.planner import plan_scan
    from streamcca.query.source import open_source

    directory = data.parts("1000-columns", 17, 10, _COLUMNS, 0)
    row_count = _FILE_BYTES // (8 * _COLUMNS)

    def open_enlarged(source, label):
        (dataset,) = open_source(source, label)
        dataset = dataset.with_files((dataset.files * _FILES)[:_FILES])
        for fragment in dataset.fragments[1:]:
            fragment.estimated_row_count = row_count
        return [dataset]

    client.run(_disable_reading)
    start = time.perf_counter()
    total = run_reduction(plan_scan({"x": directory}, opener=open_enlarged), _Sleep())
    seconds = time.perf_counter() - start
    assert total // row_count == _FILES - 1  # the first file is opened, and has its true length
    return seconds, total * _SECONDS_PER_ROW / sum(client.nthreads().values())
