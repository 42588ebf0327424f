"""What each fast path through the accumulator gains, on one thread."""

import functools
import math
import time
import timeit

import numpy as np

from benchmarks import data
from benchmarks.harness import Section, measure


def _accumulate(blocks, groups=None):
    from streamcca.kernels.accumulator import Accumulator

    accumulator = Accumulator(sum(buffer.shape[1] for buffer in blocks[0]), allow_single=True)
    for buffers in blocks:
        accumulator.add_block(buffers, None, groups)
    return accumulator.finish_moments()


def _build_jobs():
    """For each fast path, its work, and the setting that switches it off."""
    import scipy.sparse

    from streamcca import config, kernels
    from streamcca.kernels.backend import AffineMap
    from streamcca.schema.categorical import Labels, encode_one_hot

    def arrow(n_rows, width):
        batch = data.table(data.rows(n_rows, width), width).to_batches()[0]
        return [kernels.select_backend().arrow_columns(batch)]

    def labels(n_rows, n):
        return Labels(np.random.default_rng(0).integers(n, size=n_rows, dtype="i2"), list(range(n)))

    def scan(buffers, times, groups=None):
        return functools.partial(_accumulate, [buffers] * times, groups)

    def scores(k):
        mapping = AffineMap(["x"], [""] * k, np.full(128, 10.0), np.ones((128, k)), np.zeros(k))
        out = np.empty((60_000, k), order="F")
        return lambda: kernels.select_backend().apply_affine_map(mid, mapping, out)

    mid, numpy_alone = arrow(60_000, 128), (kernels, "_is_numba_enabled", False)
    sparse = scipy.sparse.random_array((100_000, 2000), density=0.01, format="csr", rng=0)
    category = [data.rows(100_000, 8), encode_one_hot(labels(100_000, 20), tuple(range(20)))]
    embeddings = [[data.rows(6000, 1152, "float32", seed)] for seed in range(8)]
    no_buffer = config, "MIN_BUFFERED_COLUMNS", math.inf
    return {
        "compiled: 2M × 16 Arrow columns": (scan(arrow(500_000, 16), 4), numpy_alone),
        "compiled: 240,000 × 128 Arrow columns": (scan(mid, 4), numpy_alone),
        "compiled: 2,000 groups of 400,000 × 40": (
            scan([data.rows(200_000, 40)], 2, labels(200_000, 2000)),
            numpy_alone,
        ),
        "compiled: sparse, 100,000 × 2,000": (scan([sparse], 1), numpy_alone),
        "compiled: 3 scores of 60,000 × 128": (scores(3), numpy_alone),
        "compiled: 16 scores of 60,000 × 128": (scores(16), numpy_alone),
        "row buffer: 100 batches of 32 × 1,000": (scan([data.rows(32, 1000)], 100), no_buffer),
        "row buffer: 10 folds of 48,000 × 1,152 float32": (
            functools.partial(_accumulate, embeddings, labels(6000, 10)),
            no_buffer,
        ),
        "made dense: 20 levels in 500 groups": (
            scan(category, 1, labels(100_000, 500)),
            (config, "MIN_SPARSE_GROUP_VALUES", 0),
        ),
    }


def milliseconds():
    """A case that times every job itself, with and without its fast path."""
    from unittest import mock

    import threadpoolctl

    from streamcca import config, kernels

    def best(run):
        return 1e3 * min(timeit.repeat(run, timer=time.thread_time, repeat=3, number=1))

    threadpoolctl.threadpool_limits(1)
    times = {}
    kernels.enable_numba()
    config.NUMBA_LOAD_SECONDS = math.inf
    for name, (job, switch) in _build_jobs().items():
        times[name] = [best(job)]
        with mock.patch.object(*switch):
            times[name].append(best(job))
    return lambda: times


def run():
    section = Section(
        "Kernels",
        "Milliseconds of CPU time on one thread, with each fast path and without it.",
        ["fast path and workload", "with", "without", "gain"],
    )
    for name, (fast, plain) in measure(milliseconds).answer.items():
        section.add(name, fast, plain, plain / fast)
    return section
