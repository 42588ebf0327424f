"""Worker processes, and plans for many files."""

import contextlib
import os

from benchmarks import data, peers
from benchmarks.harness import Section, at_most, compare, load_kernel_early, measure

_SHAPE = (16, 125_000, 80, 48)


def _get_directory():
    return data.parts("16-files", *_SHAPE)


@contextlib.contextmanager
def local_client(n_workers, threads=1):
    from distributed import Client

    loopback = {
        "host": "127.0.0.1",
        "protocol": "tcp",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with Client(
        n_workers=n_workers, threads_per_worker=threads, silence_logs=50, **loopback
    ) as client:
        client.run(load_kernel_early)
        yield client


@contextlib.contextmanager
def fit(contender, n_workers):
    import dask.array as da
    import dask.dataframe as dd

    if contender == "streamcca":
        import streamcca as sc

        source = sc.read(_get_directory())
    rows = lambda: dd.read_parquet(_get_directory()).to_dask_array(lengths=[_SHAPE[1]] * _SHAPE[0])  # noqa: E731
    with local_client(n_workers):
        yield {
            "streamcca": lambda: sc.CCA(3).fit(source["x*"], source["y*"]).correlations_,
            "dask.array.cov": lambda: peers.solve(
                da.cov(rows(), rowvar=False).compute(), _SHAPE[2]
            ),
        }[contender]


@contextlib.contextmanager
def fit_ten_gigabytes(n_workers):
    """Without workers, on as many threads as the cluster would have."""
    import streamcca as sc

    source = sc.read(data.workload("mid", 10))
    with local_client(n_workers) if n_workers else contextlib.nullcontext():
        yield lambda: sc.CCA(3).fit(source["x*"], source["y*"]).correlations_


def _write_tiny_files(n_files):
    def write(path):
        examples = sorted(data.parts("10-tiny-files", 10, 100, 10, 6).iterdir())
        for index in range(n_files):
            (directory := path / str(index // 1000)).mkdir(parents=True, exist_ok=True)
            os.link(examples[index % 10], directory / f"part.{index}.parquet")

    return data.cached(f"{n_files}-tiny-files", write)


def count_partitions(path):
    from streamcca.execution.local import LocalExecutor
    from streamcca.execution.partitioning import plan_partitions
    from streamcca.query.planner import plan_scan
    from streamcca.reductions.covariance import MomentsReduction, build_scan_options

    plan = plan_scan({"x": path})
    return len(
        plan_partitions(plan, MomentsReduction(plan, build_scan_options(plan), 0), LocalExecutor())
    )


def read_many_files(n_files, scan):
    import streamcca as sc

    path = _write_tiny_files(n_files)
    return lambda: sc.scan(path).n_rows if scan else count_partitions(path)


def run_simulation():
    import dask

    from benchmarks import simulation

    # A worker's profiler would walk the stacks of its 1,000 threads every 10 ms.
    with (
        dask.config.set({"distributed.worker.profile.enabled": False}),
        local_client(simulation.WORKERS, simulation.THREADS) as client,
    ):
        return simulation.simulate_scan(client)


def run():
    from benchmarks import simulation  # which imports streamcca, as no peer's process should

    section = Section(
        "Clusters and many files",
        "A `LocalCluster` with one thread per worker, on 16 Parquet files of 125,000 × (80+48)"
        " float64, or on ten links to *mid*. The scheduler and the client share the cores with the"
        " workers. The tiny files have 100 × 16 values, and are read on threads. Memory is the"
        " client's. " + simulation.NOTE,
        ["job", "seconds", "peak MB"],
    )
    (
        _get_directory(),
        _write_tiny_files(10_000),
        _write_tiny_files(100_000),
        data.workload("mid", 10),
    )
    cases = [("streamcca", 1), ("streamcca", 2), ("dask.array.cov", 2)]
    one, two, cov = compare({case: (fit, *case) for case in cases}).values()
    threads, workers = compare({n: (fit_ten_gigabytes, n) for n in (0, 2)}).values()
    assert two.error(cov.answer) < 1e-10
    timings = {
        "streamcca, 1 worker": one,
        "streamcca, 2 workers": two,
        "dask.array.cov, 2 workers": cov,
        "10 GB, 2 threads": threads,
        "10 GB, 2 workers": workers,
        "scan 10,000 tiny files": measure(read_many_files, 10_000, True),
    }
    for job, timing in timings.items():
        section.add(job, timing.seconds, timing.peak_mb)
    planning = measure(read_many_files, 100_000, False)
    section.add("plan 100,000 tiny files", at_most(planning.seconds, 3, ""), planning.peak_mb)
    seconds, work = run_simulation()
    section.add("100 TB, simulated", seconds, None)
    section.at_least("100 TB, share of the time that threads work", 100 * work / seconds, 70, "%")
    section.at_least("1 worker over 2", one.seconds / two.seconds, 1.7)
    section.at_least("dask.array.cov over streamcca", cov.seconds / two.seconds, 2)
    section.at_most("10 GB, workers over threads", workers.seconds / threads.seconds, 1.2)
    return section
