"""Time each special path in reading, scheduling and solving. `kernels` has the arithmetic."""

import contextlib
import math
import subprocess
import sys
from unittest import mock

import numpy as np

from benchmarks import data, shapes
from benchmarks.cluster import local_client
from benchmarks.commands import PENGUINS
from benchmarks.harness import Section, compare_jobs, measure, unanswered


def _write_wide_csv(path):
    import pandas as pd

    pd.DataFrame(data.rows(4000, 300)).add_prefix("x").to_csv(path, index=False)


def _list_special_paths():
    """Return for each special path a job, and the patch of streamcca that disables the path."""
    import pyarrow as pa

    import streamcca as sc

    def scan(shape, **options):
        path = shapes.path_of(next(name for name in shapes.SHAPES if name.startswith(shape)))
        return lambda: sc.scan(sc.read(path, **options), missing="drop")

    few_rows, long = data.rows(120, 6000), data.rows(1_000_000, 20)
    tall = data.rows(20_000, 60)
    tall_model, stats = sc.PCA(3).fit(tall), sc.scan(data.rows(5000, 2000))
    store = data.workload("zarr")
    wide_csv = data.cached("300-columns.csv", _write_wide_csv)

    csv_files = sc.read(shapes.path_of(next(n for n in shapes.SHAPES if n.startswith("500 CSV"))))
    batches = np.split(data.rows(400_000, 64), 400)

    def fit_batches():
        model = sc.PCA(3)
        for batch in batches:
            model.partial_fit(batch)

    return {
        "small arrays: partial_fit on 400 batches of 1,000 × 64": (
            fit_batches,
            ("config.MAX_SMALL_ARRAY_VALUES", 0),
        ),
        "no centering: transform 20,000 × 60": (
            lambda: tall_model.transform(tall),
            ("kernels.backend.AffineMap.uncentered_offset", property(lambda _: None)),
        ),
        "a factor for the matrix: fit 120 × 6,000": (
            lambda: sc.PCA(3).fit(few_rows),
            ("config.MIN_LOW_RANK_COLUMNS", math.inf),
        ),
        "Lanczos: 3 axes of 2,000 columns": (
            lambda: sc.PCA(3).fit_stats(stats),
            ("config.MIN_LANCZOS_COLUMNS", math.inf),
        ),
        "threads share a partition: one row group": (
            scan("one row group"),
            ("execution.partitioning._assign_cores", lambda task, *_: task),
        ),
        "coalesced files: 3,000 files": (
            scan("3,000 files"),
            ("config.MAX_COALESCED_FILE_BYTES", 0),
        ),
        "coalesced files: 500 CSV files": (scan("500 CSV"), ("config.MAX_COALESCED_FILE_BYTES", 0)),
        "coalesced files: 3,000 files, filtered": (
            scan("3,000 files", filter="x0 > 10"),
            ("config.MAX_COALESCED_FILE_BYTES", 0),
        ),
        "footers read by the tasks: 3,000 files": (
            scan("3,000 files"),
            ("config.SAMPLED_FILE_COUNT", 3000),
        ),
        "rows fetched ahead: 1M × 20 in memory": (
            lambda: sc.scan(long),
            ("config.MAX_PREFETCHED_BYTES", 0),
        ),
        "numbers parsed by Arrow: one CSV": (
            scan("CSV"),
            ("readers.csv_dialect.iter_blocks", mock.Mock(side_effect=pa.ArrowInvalid)),
        ),
        "plain header: 500 CSV files, lagged by file": (
            lambda: sc.scan(csv_files.lag(1, per_file=True)),
            ("readers.csv_dialect._find_plain_dialect", lambda *_: None),
        ),
        "local chunks decoded directly: Zarr shards": (
            scan("Zarr shards"),
            ("readers.zarr.is_plain", lambda _: False),
        ),
        "chunks not copied together: *zarr*": (
            lambda: sc.scan(store),
            ("config.MIN_LARGE_CHUNK_BYTES", math.inf),
        ),
        "block cache: iteration on 4,000 × 300 in CSV": (
            lambda: sc.PCA(3, solver="iterative").fit(wide_csv),
            ("wide.spill.BlockCache.add_rows", lambda cache, *_: setattr(cache, "_blocks", None)),
        ),
    }


def create_local_jobs(is_enabled):
    def apply_setting(job, setting):
        name, value = setting
        return job if is_enabled else mock.patch(f"streamcca.{name}", value)(job)

    return unanswered({name: apply_setting(*path) for name, path in _list_special_paths().items()})


def create_command_jobs(is_enabled):
    arguments = ["cca", str(PENGUINS), "-x", "bill*", "-y", "flipper*,body*"]
    code = f"from streamcca.cli.main import main; main({arguments})"
    switches = {
        "no collection at exit: a small command": "import gc; gc.freeze = int",
    }

    def create_job(switch):
        argv = [sys.executable, "-c", code if is_enabled else f"{switch}; {code}"]
        return lambda: subprocess.run(argv, capture_output=True, check=True)

    return unanswered({name: create_job(switch) for name, switch in switches.items()})


@contextlib.contextmanager
def create_cluster_jobs(is_enabled):
    import streamcca as sc
    from streamcca.execution.distributed import DistributedExecutor
    from streamcca.execution.reduction import Reduction

    directory = data.parts("1000-columns", 17, 10, 1000, 0)
    with local_client(2), mock.patch.object(Reduction, "splits_by_fragment", True):
        if not is_enabled:
            DistributedExecutor._serialize_task = lambda _, task: task
        yield unanswered(
            {"shared objects pickled once: 17 tasks of 1,000 columns": lambda: sc.scan(directory)}
        )


def scan_wide_file(disabled_setting):
    """Run a path that saves memory, which needs a process of its own."""
    if disabled_setting:
        mock.patch(f"streamcca.config.{disabled_setting}", math.inf).start()
    return shapes.total_variance("3,000 columns × 10,000 rows", "streamcca")


def run():
    section = Section(
        "Special paths",
        "Milliseconds with each special path and without it.",
        ["path and job", "with", "without", "gain"],
    )
    _list_special_paths()  # writes the inputs
    for case in (create_local_jobs, create_command_jobs, create_cluster_jobs):
        for name, both in compare_jobs(
            {is_enabled: (case, is_enabled) for is_enabled in (True, False)}
        ).items():
            fast, plain = (1e3 * timing.seconds for timing in both.values())
            section.add(name, fast, plain, plain / fast)
    baseline = measure(scan_wide_file, "").peak_mb
    for name, setting in (
        ("columns decoded in groups", "MAX_PARQUET_DECODE_COLUMNS"),
        ("BLAS's own threads", "MIN_BLAS_THREADING_COLUMNS"),
    ):
        peak = measure(scan_wide_file, setting).peak_mb
        section.add(f"{name}: peak MB at 3,000 columns", baseline, peak, peak / baseline)
    return section
