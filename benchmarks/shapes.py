"""Other shapes, codecs and layouts, each against loading it whole and multiplying."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import zarr
from pyarrow.dataset import dataset

from benchmarks import data, peers
from benchmarks.harness import Section, at_least, at_most, compare


def _parquet(n_rows, width, change=lambda values: values, **options):
    return lambda path: pq.write_table(
        data.table(change(data.rows(n_rows, width)), width), path, **options
    )


def _zarr(n_rows, width, **options):
    return lambda path: zarr.create_array(path, data=data.rows(n_rows, width), **options)


def _nulls(path):
    values = data.rows(1_000_000, 24)
    values[np.random.default_rng(0).random(values.shape) < 0.01] = np.nan
    pq.write_table(
        pa.table({f"x{i}": pa.array(c, from_pandas=True) for i, c in enumerate(values.T)}), path
    )


def _csv_files(path):
    path.mkdir()
    for index in range(500):
        pyarrow.csv.write_csv(data.table(data.rows(300, 16, seed=index), 16), path / f"{index}.csv")


SHAPES = {
    "3 columns × 10M rows": ("parquet", _parquet(10_000_000, 3)),
    "3,000 columns × 10,000 rows": ("parquet", _parquet(10_000, 3000)),
    "zstd, 1M × 24": ("parquet", _parquet(1_000_000, 24, compression="zstd")),
    "gzip, 1M × 24": ("parquet", _parquet(1_000_000, 24, compression="gzip", compression_level=1)),
    "one row group, 6M × 8": ("parquet", _parquet(6_000_000, 8, row_group_size=6_000_000)),
    "row groups of 1,000, 1M × 24": ("parquet", _parquet(1_000_000, 24, row_group_size=1000)),
    "1% nulls, 1M × 24": ("parquet", _nulls),
    "int8, 2M × 60": ("parquet", _parquet(2_000_000, 60, lambda v: (5 * v).astype("i1"))),
    "int64, 1M × 24": ("parquet", _parquet(1_000_000, 24, lambda v: (1e6 * v).astype("i8"))),
    "cold file cache, 2M × 24": ("parquet", _parquet(2_000_000, 24)),
    "3,000 files of 300 × 16": (
        "files",
        lambda path: data.parts("scratch", 3000, 300, 16, 0).rename(path),
    ),
    "Zarr chunks of 100 × 8, 200k × 24": ("zarr", _zarr(200_000, 24, chunks=(100, 8))),
    "Zarr shards, 1M × 24": ("zarr", _zarr(1_000_000, 24, chunks=(5000, 24), shards=(100_000, 24))),
    "CSV, 500k × 24": (
        "csv",
        lambda path: pyarrow.csv.write_csv(data.table(data.rows(500_000, 24), 24), path),
    ),
    "500 CSV files of 300 × 16": ("csvs", _csv_files),
    ".npy, 1M × 48": ("npy", lambda path: np.save(path, data.rows(1_000_000, 48))),
}


def path_of(shape):
    suffix, write = SHAPES[shape]
    return data.cached(f"shape-{list(SHAPES).index(shape)}.{suffix}", write)


def _load(path):
    if path.suffix in (".zarr", ".npy"):
        return zarr.open_array(path, mode="r")[:] if path.suffix == ".zarr" else np.load(path)
    readers = {".csv": pyarrow.csv.read_csv, ".csvs": lambda p: dataset(p, format="csv").to_table()}
    table = readers.get(path.suffix, pq.read_table)(path)
    table = table.drop_null() if table[0].null_count else table
    return np.array([column.to_numpy() for column in table.columns], float).T


def total_variance(shape, library):
    import streamcca as sc

    path = path_of(shape)

    def run():
        if shape.startswith("cold"):
            with open(path) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if library == "streamcca":
            return sc.scan(path, missing="drop").moments.cov.trace()
        values = _load(path)
        mean = np.ones(len(values)) @ values / len(values)
        return (values.T @ values - len(values) * np.outer(mean, mean)).trace() / (len(values) - 1)

    return run


def parsing(shape):
    return lambda: len(pyarrow.csv.read_csv(path_of(shape)))


# For shapes in which one call to a library takes most of the peer's time.
_FLOORS = {
    "3,000 columns × 10,000 rows": ("BLAS's product", (peers.covariance_product, 10_000, 3000)),
    "CSV, 500k × 24": ("Arrow's parse", (parsing, "CSV, 500k × 24")),
}


def run():
    section = Section(
        "Other shapes",
        "Seconds for the covariance matrix. The peer loads everything and takes one "
        "float64 product. Where one step that both need takes most of that time, the ratio below "
        "is the most that could be gained.",
        ["input", "streamcca", "peak MB", "loaded whole", "peak MB", "speed-up"],
    )
    for shape in SHAPES:
        path_of(shape)
        cases = {library: (total_variance, shape, library) for library in ("streamcca", "numpy")}
        step, case = _FLOORS.get(shape, ("", None))
        ours, theirs, *floors = compare(cases | ({step: case} if case else {})).values()
        for floor in floors:
            section.ratio(f"{shape}: the peer over {step} alone", theirs.seconds / floor.seconds)
        assert ours.error(theirs.answer, relative=True) < 1e-6
        section.add(
            shape,
            ours.seconds,
            at_most(ours.peak_mb, 1000, ""),
            theirs.seconds,
            theirs.peak_mb,
            at_least(theirs.seconds / ours.seconds, 1.5),
        )
    return section
