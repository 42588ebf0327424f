"""Peak memory at ten times the rows, and on more data than the machine has memory."""

import shutil

from benchmarks import data, peers
from benchmarks.harness import Section, at_most, measure
from streamcca.moments.moments import get_memory_bytes


def run():
    section = Section(
        "Memory",
        "Peak resident memory of the whole process, imports included, for a workload and for ten"
        " links to it. The last input is copies of *narrow* that exceed the memory, so it is read"
        " from disk.",
        ["workload", "rows", "seconds", "peak MB", "growth from a tenth of the rows"],
    )
    for name, workload in data.WORKLOADS.items():
        data.workload(name, 10)
        small, large = (measure(peers.streamcca, name, "CCA", "auto", times) for times in (1, 10))
        growth = at_most(100 * (large.peak_mb / small.peak_mb - 1), 10, "%")
        peak = at_most(large.peak_mb, 1000, "")
        section.add(name, f"{10 * workload.n_rows:,}", large.seconds, peak, growth)
    one = data.workload("narrow")
    times = int(1.1 * max(get_memory_bytes(), 24 * 2**30) / one.stat().st_size) + 1
    if shutil.disk_usage(data.FOLDER).free < 1.3e9 * times:
        raise SystemExit(f"This needs {1.3 * times:.0f} GB of free disk in {data.FOLDER}.")

    def copy(folder):
        folder.mkdir()
        for index in range(times):
            shutil.copyfile(one, folder / f"{index}.parquet")

    folder = data.cached(f"narrow-{times}", copy)
    try:
        timing = measure(peers.streamcca, "narrow", "CCA", "auto", times)
    finally:
        data.remove(folder)
    label, n_rows = (
        f"narrow, {times * one.stat().st_size / 1e9:.0f} GB",
        data.WORKLOADS["narrow"].n_rows,
    )
    section.add(
        label, f"{times * n_rows:,}", timing.seconds, at_most(timing.peak_mb, 1000, ""), None
    )
    return section
