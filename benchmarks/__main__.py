"""Run the benchmarks, and regenerate docs/benchmarks.md and its chart."""

import argparse
import dataclasses
import importlib
import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path

from benchmarks.harness import Section

SUITES = [
    "headline",
    "memory",
    "shapes",
    "in_memory",
    "applying",
    "commands",
    "wide",
    "iterative",
    "tuning",
    "sparse_models",
    "inference",
    "options",
    "preparing",
    "output",
    "updates",
    "tables",
    "cluster",
    "features",
    "mixed",
    "special_paths",
    "kernels",
    "gil",
]
RESULTS = Path(__file__).parent / "results.json"
DOCS = Path(__file__).parent.parent / "docs"
_PACKAGES = [
    "numpy",
    "numba",
    "scipy",
    "pyarrow",
    "zarr",
    "dask",
    "scikit-learn",
    "cca-zoo",
    "ikpls",
    "xeofs",
    "scanpy",
    "deeptime",
    "dask-ml",
]
_INTRODUCTION = """\
Against the tools that you might use instead, streamcca gains most on large Parquet and Zarr, on
sparse and very wide data, and in tuning, and its memory does not grow with the rows. It gains
nothing on one large CSV file or on a short table of thousands of columns, if these fit in
memory. Those comparisons come first, then what each feature costs, and last the inner workings.
A figure that has a target is followed by it, as in 2.4× (≥ 2), and is marked where it falls short.
"""
_METHOD = """\
`python -m benchmarks` writes this page, after `pip install ".[bench]"`, on Linux. Name suites to
rerun only those. It generates its inputs in `benchmarks/data`, or in `STREAMCCA_BENCHMARK_DATA`,
and needs about 60 GB of disk. `python -m benchmarks.against FOLDER` times this checkout beside
another.

Each contender runs in its own process with its imports done. Close rivals take up to 4 turns each,
of at least 2 runs, until they have used 3 seconds; a time is the best run. A process loads the
compiled kernel once its jobs have forgone the half second that this takes. The times are of jobs
after that, except for first jobs and whole commands. A peer that takes over 5 seconds runs once,
and so also pays for the first touch of its memory. Files are in the cache unless stated. The data
has 8 shared factors, unit noise and an offset of 10, and is written with the writers' defaults.

The machine is a shared virtual one. With the load of its host, the same job takes up to 70% longer
from one minute to the next, so compare times within a row or a workload only. Ratios between
rivals that take turns vary by about 15%, and those on a cluster by far more.
"""


def machine():
    import numpy  # noqa: F401 (loads the BLAS that threadpoolctl describes)
    import psutil
    import threadpoolctl

    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [
        platform.machine()
    ]
    blas = threadpoolctl.threadpool_info()[0]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES)
    return (
        f"{os.cpu_count()} cores of {processor[0]}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory, {blas['internal_api']} "
        f"{blas['version']} with its {blas.get('architecture')} kernels. Python "
        f"{platform.python_version()}, {versions}."
    )


def _table(header, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def page(sections, description, pending):
    chart = "![Seconds from path to model, by workload and contender](benchmarks.png)"
    parts = ["# Benchmarks", _INTRODUCTION.strip(), chart]
    for section in sections:
        parts += [f"## {section.title}", section.note, _table(section.header, section.rows)]
        parts += [_table(["ratio", "measured"], section.targets)] if section.targets else []
    parts += ["## Method", _METHOD.strip(), description]
    if pending:
        parts.append(f"These suites have no figures for this machine: {', '.join(pending)}.")
    return "\n\n".join(parts) + "\n"


def chart(workloads, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6), layout="constrained")
    for ax, (name, times) in zip(figure.subplots(2, 2).flat, workloads.items(), strict=True):
        labels = sorted(times, key=times.get, reverse=True)
        colours = ["tab:orange" if label == "streamcca" else "tab:gray" for label in labels]
        ax.bar_label(
            ax.barh(labels, [times[label] for label in labels], color=colours), fmt=" {:.3g}"
        )
        ax.set(
            title=name,
            xscale="log",
            xlim=(0.1, 3 * max(times.values())),
            xlabel="seconds (log scale)",
        )
        ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)} (default: all)"
    )
    suites = parser.parse_args().suites or SUITES
    if unknown := set(suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    if results.get("machine") != (description := machine()):  # figures of two machines must not mix
        results = {"machine": description}
    for suite in suites:
        results[suite] = dataclasses.asdict(importlib.import_module(f"benchmarks.{suite}").run())
        RESULTS.write_text(json.dumps(results, ensure_ascii=False))
        sections = [Section(**results[name]) for name in SUITES if name in results]
        pending = [f"`{name}`" for name in SUITES if name not in results]
        (DOCS / "benchmarks.md").write_text(page(sections, description, pending))
        if results[suite]["chart"]:
            chart(results[suite]["chart"], DOCS / "benchmarks.png")


if __name__ == "__main__":
    main()
