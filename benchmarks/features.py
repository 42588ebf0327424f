"""Each feature from Python, on threads and on a cluster, small and large."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.csv
import zarr

from benchmarks import data
from benchmarks.cluster import local_client
from benchmarks.harness import Section, compare_jobs, unanswered

P, Q = 20, 12
SIZES = {"small": (2, 150), "large": (16, 125_000)}  # files, and rows in each


def _inputs(size):
    n_files, n_rows = SIZES[size]

    def write_csv(path):
        path.mkdir()
        for index in range(n_files):
            table = data.table(data.rows(n_rows, P + Q, seed=index), P)
            pyarrow.csv.write_csv(table, path / f"{index}.csv")

    def write_zarr(path):
        zarr.create_array(path, data=data.rows(n_files * n_rows, P + Q))

    return (
        data.parts(f"features-{size}", n_files, n_rows, P, Q),
        data.cached(f"features-{size}-csv", write_csv),
        data.cached(f"features-{size}.zarr", write_zarr),
    )


def _jobs(size, scratch, address):
    import dask.array as da
    import dask.dataframe as dd

    import streamcca as sc

    folder, text, store = _inputs(size)
    X, Y = sc.read(folder)["x*"], sc.read(folder)["y*"]
    cca, pls = sc.CCA(3).fit(X, Y), sc.PLSRegression(3).fit(X, Y)
    sc.update(scratch / "before", sorted(folder.iterdir())[:-1])
    command = [sys.executable, "-m", "streamcca", "cca", folder, "-x", "x*", "-y", "y*"]
    command += ["--scheduler", address] if address else []
    ridges = {"ridge": [0, 0.01, 0.1, 1]}
    return {
        "scan Parquet": lambda: sc.scan(folder),
        "scan Zarr": lambda: sc.scan(store),
        "scan CSV": lambda: sc.scan(text),
        "scan a Dask array": lambda: sc.scan(da.from_zarr(store)),
        "scan a Dask frame": lambda: sc.scan(dd.read_parquet(folder)),
        "scan with a filter": lambda: sc.scan(sc.read(folder, filter="x0 > 10")),
        "`CCA.fit`": lambda: sc.CCA(3).fit(X, Y),
        "`MultiCCA.fit`": lambda: sc.MultiCCA(2).fit([X["x?"], X["x1?"], Y]),
        "`KernelCCA.fit`, 100 landmarks": lambda: sc.KernelCCA(n_landmarks=100).fit(X, Y),
        "scan and cross-validate": lambda: sc.cross_validate(cca, sc.scan(X, Y, folds=10), ridges),
        "scan and bootstrap": lambda: sc.bootstrap(cca, sc.scan(X, Y, folds=20)),
        "update with one file": lambda: sc.update(
            shutil.copy(scratch / "before", scratch / "live"), folder
        ),
        "`score`": lambda: pls.score(X, Y),
        "`transform`, computed": lambda: cca.transform(X).compute(),
        "`transform_to` Parquet": lambda: cca.transform_to(scratch / "u", X, overwrite=True),
        "`predict_to` Zarr": lambda: pls.predict_to(scratch / "y.zarr", X, overwrite=True),
        "`report` with scores": lambda: sc.report(cca, scratch / "page.html", X, Y),
        "`streamcca cca`": lambda: subprocess.run(command, capture_output=True, check=True),
    }


@contextlib.contextmanager
def jobs(size, on_cluster):
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=data.FOLDER)))
        address = stack.enter_context(local_client(2)).scheduler.address if on_cluster else None
        yield unanswered(_jobs(size, scratch, address))


def run():
    section = Section(
        "Features on threads and on a cluster",
        f"Seconds, on {P}+{Q} float64 columns: 300 rows in 2 files, and 2,000,000 rows in 16. The"
        " cluster has 2 workers of one thread, and shares the cores with its scheduler and client.",
        ["job", "small", "small, cluster", "large", "large, cluster"],
    )
    for size in SIZES:
        _inputs(size)
    columns = [compare_jobs({0: (jobs, size, flag)}) for size in SIZES for flag in (False, True)]
    for job in columns[0]:
        section.add(job, *(column[job][0].seconds for column in columns))
    return section
