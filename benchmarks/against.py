"""Time this checkout beside another: `python -m benchmarks.against FOLDER [WORD...]`.

The words choose the rows whose names hold any of them. Both run the benchmarks of this checkout.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks import (
    applying,
    cluster,
    commands,
    data,
    features,
    in_memory,
    options,
    output,
    peers,
    shapes,
    tuning,
    updates,
    wide,
)
from benchmarks.harness import compare_jobs, show

_MODELS = ("PCA", "CCA", "PLSRegression")
CASES = [
    *((peers.streamcca, name) for name in data.WORKLOADS),
    *((peers.first_job, name) for name in data.WORKLOADS),
    *((options.scan, n, o) for n in data.WORKLOADS for o in ("weights", "drop", "folds=10")),
    *((in_memory.fit, "streamcca", m, *shape) for shape in in_memory.SHAPES for m in _MODELS),
    *((applying.jobs, "streamcca", *shape) for shape in applying.SHAPES),
    *((updates.scan, is_checkpointed) for is_checkpointed in (False, True)),
    (updates.update,),
    (updates.partial_fit, "streamcca"),
    *((cluster.fit, "streamcca", n_workers) for n_workers in (1, 2)),
    (cluster.read_many_files, 10_000, True),
    *((features.jobs, size, flag) for size in features.SIZES for flag in (False, True)),
    *((output.write, n, t, 1) for n in ("narrow", "mid") for t in ("folder", "out.zarr")),
    *((case, "streamcca") for case in (tuning.ridge_search, tuning.pls_search, tuning.kernel_cca)),
    *((wide.cube, "streamcca", "PCA", chunking) for chunking in wide.CHUNKINGS),
    (wide.sparse, "streamcca"),
    *((shapes.total_variance, shape, "streamcca") for shape in shapes.SHAPES),
    *((commands.solve, model, 3) for model in _MODELS),
]


def main(folder, *words):
    print("job | here | there | here over there")
    for case, *arguments in CASES:
        name = " ".join([case.__module__.partition(".")[2], case.__name__, *map(str, arguments)])
        if words and not any(word in name for word in words):
            continue
        cases = dict.fromkeys(["here", "there"], (case, *arguments))
        for job, both in compare_jobs(cases, {"there": folder}).items():
            here, there = (timing.seconds for timing in both.values())
            print(f"{name} {job}", *map(show, (here, there, here / there)), sep=" | ", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as package_alone:  # or workers would find its benchmarks
        Path(package_alone, "streamcca").symlink_to(Path(sys.argv[1], "streamcca").resolve())
        main(package_alone, *sys.argv[2:])
