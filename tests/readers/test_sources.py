"""Every kind of source gives the same result, and is read once."""

import decimal
import os
import tracemalloc
from collections import Counter

import dask
import dask.array as da
import dask.dataframe as dd
import duckdb
import h5py
import numcodecs
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import zarr
from helpers import (
    BILL,
    BODY,
    PENGUIN_CORRELATIONS,
    PENGUINS,
    assert_close,
    assert_describes,
    correlated,
    exact_cov,
    lists,
    write_parquet,
    write_parts,
    write_zarr,
)

import streamcca as sc


def write_npy(path, values):
    np.save(path, values)
    return path


def write_hdf5(path, values):
    return h5py.File(path, "w").create_dataset("d", data=values, chunks=(50, 2))


def write_csv(path, frame):
    frame.to_csv(path, index=False)
    return path


FORMS = {
    "numpy": lambda f, p: f.to_numpy().copy(order="C"),
    "fortran": lambda f, p: np.asfortranarray(f),
    "big-endian": lambda f, p: f.to_numpy().astype(">f8"),
    "lists of rows": lambda f, p: f.to_numpy().tolist(),
    "memmap": lambda f, p: np.load(write_npy(p.with_suffix(".npy"), f.to_numpy()), mmap_mode="r"),
    "npy": lambda f, p: write_npy(p.with_suffix(".npy"), f.to_numpy()),
    "records": lambda f, p: f.to_records(index=False),
    "pandas": lambda f, p: f,
    "nullable pandas": lambda f, p: f.astype("Float64"),
    "polars": lambda f, p: pl.from_pandas(f),
    "lazy polars": lambda f, p: pl.from_pandas(f).lazy(),
    "arrow": lambda f, p: pa.Table.from_batches(pa.table(f).to_batches(91)),
    "arrow stream": lambda f, p: pa.table(f).to_reader(45),
    "arrow dataset": lambda f, p: ds.dataset(write_parts(p, f, 3)),
    "duckdb": lambda f, p: duckdb.connect().from_df(f),
    "hdf5": lambda f, p: write_hdf5(p, f.to_numpy()),
    "sparse": lambda f, p: scipy.sparse.csc_matrix(f.to_numpy()),
    "batches": lambda f, p: iter(np.split(f.to_numpy(), [0, 0, 1, 2, 300, 300])),
    "list of batches": lambda f, p: np.split(f.to_numpy(), 3),
    "frames": lambda f, p: (f.iloc[start : start + 70] for start in range(0, len(f), 70)),
    "parquet": lambda f, p: write_parquet(p, f),
    "row groups": lambda f, p: write_parquet(p, f, row_group_size=53),
    "directory": lambda f, p: write_parts(p, f, 12),
    "glob": lambda f, p: f"{write_parts(p, f, 11)}/part.*.parquet",
    "list": lambda f, p: [write_parts(p, f, 3) / f"part.{i}.parquet" for i in range(3)],
    "embeddings": lambda f, p: write_parquet(p, {"e": lists(f.to_numpy())}, row_group_size=250),
    "plain lists": lambda f, p: write_parquet(p, {"e": lists(f.to_numpy(), fixed=False)}),
    "csv": lambda f, p: write_csv(p.with_suffix(".csv.gz"), f),
    "zarr 3": lambda f, p: write_zarr(p, f, chunks=(64, 2)),
    "zarr 2": lambda f, p: write_zarr(
        p, f.to_numpy().astype(">f8"), chunks=(77, 3), zarr_format=2, order="F"
    ),
    "zarr by column": lambda f, p: write_zarr(p, f, chunks=(600, 1)),
    "shards": lambda f, p: write_zarr(p, f, chunks=(20, 1), shards=(100, 2)),
    "zarr handle": lambda f, p: zarr.open_array(write_zarr(p, f, chunks=(90, 4))),
    "zarr in memory": lambda f, p: zarr.create_array({}, data=f.to_numpy(), chunks=(90, 4)),
    "dask array": lambda f, p: da.from_array(f.to_numpy(), chunks=(83, 2)),
    "dask frame": lambda f, p: dd.from_pandas(f, npartitions=5),
    "unknown chunks": lambda f, p: dd.from_pandas(f, npartitions=4).to_dask_array(),
}
PAIRS = [(name, "numpy") for name in FORMS] + [("row groups", name) for name in FORMS]
PAIRS += [
    ("dask frame", "dask frame"),
    ("dask frame", "unknown chunks"),
    ("csv", "batches"),
    ("batches", "dask frame"),
    ("zarr 3", "zarr 2"),
]


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize(("x_form", "y_form"), PAIRS)
def test_fit_accepts_any_pair_of_sources(x_form, y_form, frame, tmp_path):
    X, Y = frame.filter(like="x"), frame.filter(like="y")
    model = sc.CCA().fit(FORMS[x_form](X, tmp_path / "x"), FORMS[y_form](Y, tmp_path / "y"))
    assert_describes(model.stats_, frame)
    assert_close(model.x_coef_, sc.CCA().fit(X, Y).x_coef_)


@pytest.mark.parametrize("form", FORMS)
def test_fit_and_transform_accept_any_source(form, frame, tmp_path):
    model = sc.PCA(2).fit(FORMS[form](frame, tmp_path / "a"))
    assert_describes(model.stats_, frame)
    expected = (frame - frame.mean()).to_numpy() @ model.components_.T
    scores = model.transform(FORMS[form](frame, tmp_path / "b"))
    assert_close(scores.compute() if isinstance(scores, da.Array) else scores, expected)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("scheduler", ["threads", "sync", "processes"])
def test_scan_runs_on_any_scheduler(scheduler, frame, tmp_path):
    with dask.config.set(scheduler=scheduler, num_workers=3):
        stats = sc.scan(write_parts(tmp_path, frame.filter(like="x"), 4), frame.filter(like="y"))
    assert_describes(stats, frame)


def test_scan_runs_as_dask_graph(frame, tmp_path):
    graphs = []

    def counting(graph, keys):
        graphs.append(graph)
        return dask.get(graph, keys)

    with dask.config.set(scheduler=counting):
        assert_describes(sc.scan(write_parquet(tmp_path / "t.parquet", frame)), frame)
    assert len(graphs) == 1


def test_fit_reads_penguins_from_parquet_and_zarr(penguins, tmp_path):
    data, group = sc.read(PENGUINS), zarr.open_group(tmp_path / "p.zarr", mode="w")
    for name, columns in (("bill", BILL), ("body", BODY)):
        group.create_array(name, data=penguins[columns].to_numpy(float), chunks=(100, 1))
    store = sc.read(tmp_path / "p.zarr")
    for X, Y in ((data["bill*"], data[BODY]), (store["bill"], store["body"])):
        assert sc.CCA().fit(X, Y).correlations_ == pytest.approx(PENGUIN_CORRELATIONS, abs=5e-9)
    assert sc.scan(store).columns == ["bill.0", "bill.1", "body.0", "body.1"]


@pytest.mark.usefixtures("small_tasks")
def test_fit_reads_selected_parquet_columns_once(frame, tmp_path, monkeypatch):
    decoded, original = Counter(), pq.ParquetFile.iter_batches

    def counting(*args, **kwargs):
        for batch in original(*args, **kwargs):
            decoded.update(dict.fromkeys(batch.schema.names, len(batch)))
            yield batch

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", counting)
    data = sc.read(write_parts(tmp_path, frame.assign(w=2, unused=0.5), 3, row_group_size=70))
    sc.CCA().fit(data["x*"], sc.read(f"{tmp_path}/.")["y*"], sample_weight="w")
    assert decoded == dict.fromkeys([*frame.columns, "w"], len(frame))


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("is_large", [False, True])
def test_fit_reads_each_zarr_chunk_once(is_large, frame, tmp_path, monkeypatch):
    X = write_zarr(tmp_path / "x", frame.filter(like="x"), chunks=(40, 2))
    Y = write_zarr(tmp_path / "y", frame.filter(like="y"), chunks=(60, 3))
    reads, opener = Counter(), (pa, "OSFile") if is_large else (os, "open")
    original = getattr(*opener)
    monkeypatch.setattr(*opener, lambda path, *how: reads.update([path]) or original(path, *how))
    if is_large:
        monkeypatch.setattr("streamcca.config.MIN_LARGE_CHUNK_BYTES", 0)
    sc.CCA().fit(X, Y)
    assert [count for path, count in reads.items() if "/c/" in path] == [1] * (15 * 2 + 10)


@pytest.mark.parametrize(
    "options",
    [
        {"compressors": None, "chunk_key_encoding": {"name": "default", "separator": "."}},
        {"compressors": zarr.codecs.BloscCodec(), "chunk_key_encoding": {"name": "v2"}},
        {
            "compressors": zarr.codecs.GzipCodec(),
            "serializer": zarr.codecs.BytesCodec(endian="big"),
        },
        {"compressors": [zarr.codecs.ZstdCodec(checksum=True), zarr.codecs.Crc32cCodec()]},
        {"shards": (40, 4, 2)},
        {"shards": {"shape": (20, 6, 4), "index_location": "start"}, "compressors": None},
        {"filters": [zarr.codecs.TransposeCodec(order=(2, 0, 1))]},
        {"zarr_format": 2, "compressors": numcodecs.Blosc(), "order": "F"},
        {
            "zarr_format": 2,
            "compressors": numcodecs.Zlib(),
            "chunk_key_encoding": {"name": "v2", "separator": "/"},
        },
        {"zarr_format": 2, "filters": [numcodecs.Delta("i4")], "fill_value": None},
    ],
)
def test_scan_reads_each_zarr_codec(options, rng, tmp_path):
    values = rng.integers(0, 999, (50, 5, 3), "i4")
    values[:20, :2, :2] = 0  # a chunk that is not stored
    path = write_zarr(tmp_path / "z", values, chunks=(20, 2, 2), **options)
    with pytest.raises(sc.InputError, match=r"\(0, 0, 0\).*absent_chunks"):
        sc.scan(path)
    assert_describes(sc.scan(sc.read(path, absent_chunks="fill")), values.reshape(50, -1))


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("kind", ["array", "frame"])
def test_fit_runs_shared_dask_tasks_once(kind, frame):
    calls = []

    def counted(block):
        calls.append(len(block))
        return block

    if kind == "array":
        both = da.from_array(frame.to_numpy(), chunks=(100, 7)).map_blocks(
            counted, meta=np.empty((0, 0))
        )
        X, Y = both[:, :4], both[:, 4:]
    else:
        both = dd.from_pandas(frame, npartitions=6).map_partitions(counted, meta=frame.head(0))
        X, Y = both[list(frame)[:4]], both[list(frame)[4:]]
    assert_describes(sc.scan(X, Y), frame)
    assert calls == [100] * 6


def test_fit_pairs_dask_frames_with_different_partitions(frame):
    X = dd.from_pandas(frame.filter(like="x"), npartitions=2)
    Y = dd.from_pandas(frame.filter(like="y"), npartitions=2).repartition(divisions=[0, 100, 599])
    assert_describes(sc.scan(X, Y), frame)


def test_fit_accepts_stream_that_reuses_its_buffer(frame):
    def consumer():
        buffer = np.empty((50, 7))
        for rows in np.split(frame.to_numpy(), 12):
            buffer[:] = rows
            yield buffer[:, :4], buffer[:, 4:]

    assert_describes(sc.CCA().fit(consumer()).stats_, frame)


@pytest.mark.parametrize(("y", "width"), [(4, 5), (slice(4, 7), 7), (None, 4)])
def test_fit_accepts_data_loader_batches(y, width, frame):
    parts = np.split(frame.to_numpy(), 6)
    batches = ([rows[:, :4]] + ([] if y is None else [rows[:, y]]) for rows in parts)
    stats = sc.scan(batches)
    assert_describes(stats, frame.iloc[:, :width])
    assert ("y0" in stats.columns) == (y is not None)


def test_source_relists_directory_and_survives_chdir(frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_parquet(tmp_path / "d/a.parquet", frame[:100])
    write_zarr(tmp_path / "z", frame)
    data, handle = sc.read("d"), sc.read("z")
    monkeypatch.chdir(tmp_path / "d")
    assert sc.scan(data).n_rows == 100
    write_parquet(tmp_path / "d/b.parquet", frame[100:])
    assert_describes(sc.scan(data), frame)
    assert_describes(sc.scan(handle), frame)


def test_scan_reopens_zarr_handle(frame, tmp_path):
    handle = zarr.open_array(write_zarr(tmp_path / "z", frame[:100]))
    zarr.open_array(tmp_path / "z").append(frame[100:].to_numpy())
    assert_describes(sc.scan(handle), frame)


def test_scan_reads_large_zarr_chunks_split_by_columns(tmp_path):
    values = correlated(50_000, 9)
    data = sc.read(write_zarr(tmp_path / "z", values, chunks=(20_000, 4)))
    assert_describes(sc.scan(data), values)
    assert_describes(sc.scan(data[["x8", "x1", "x2", "x5"]]), values[:, [8, 1, 2, 5]])


def test_scan_reads_multidimensional_zarr_and_several_stores(frame, tmp_path):
    values = frame.to_numpy()[:, :6]
    for index, rows in enumerate(np.split(values, 12)):
        write_zarr(tmp_path / f"part-{index}.zarr", rows.reshape(-1, 2, 3), chunks=(16, 1, 2))
    assert_describes(sc.scan(tmp_path / "part-*.zarr", frame.y2), frame)


def test_scan_skips_non_data_files(frame, tmp_path):
    directory = tmp_path / "a[1]"
    write_parquet(directory / "one.parquet", frame[:200])
    write_parquet(directory / "deep/000000_0", frame[200:400])
    write_parquet(directory / "three.parquet.gzip", frame[400:].iloc[:, ::-1])
    write_parquet(directory / "empty.parquet", {"x0": pa.array([], pa.string())})
    for name in ("_temporary/0/p.parquet", ".hidden.parquet", "four.parquet.tmp"):
        write_parquet(directory / name, frame)
    for name in ("README.md", "LICENSE", "_SUCCESS"):
        (directory / name).write_text("words")
    os.symlink(directory / "one.parquet", directory / "latest.parquet")
    assert_describes(sc.scan(sc.read(directory)[list(frame)]), frame)
    assert sc.scan(f"{tmp_path}/**/*.parquet").n_rows == 200


def test_scan_excludes_hive_keys_and_pandas_indexes(frame, tmp_path):
    keyed = frame.assign(year=np.repeat([2020, 2021], 300), site=["A b", "C"] * 300)
    keyed.set_index(np.arange(600) ** 2).to_parquet(tmp_path, partition_cols=["year", "site"])
    stats = sc.scan(tmp_path, by="site")
    assert (stats.columns, stats.groups) == (list(frame), ["A b", "C"])
    assert set(stats.left_out) == {"__index_level_0__", "year"}
    assert sc.scan(sc.read(tmp_path)[["x0", "year"]]).mean()["year"] == 2020.5


def test_scan_accepts_different_numeric_types(tmp_path):
    write_parquet(
        tmp_path / "1.parquet",
        {"a": [1, 2], "b": [True, False], "c": pa.array([0.5, 1], pa.float32())},
    )
    write_parquet(
        tmp_path / "2.parquet",
        {"a": [0.1, 7.7], "b": [decimal.Decimal("1.25"), decimal.Decimal(3)], "c": [0.1, 1e-9]},
    )
    assert_describes(sc.scan(tmp_path), [[1, 1, 0.5], [2, 0, 1], [0.1, 1.25, 0.1], [7.7, 3, 1e-9]])


def test_source_selects_columns(rng):
    values = rng.standard_normal((9, 6))
    data = sc.read(
        pa.table(
            {
                "a*": values[:, 0],
                "ab": values[:, 1],
                "w": np.ones(9),
                "emb": lists(values[:, 2:]),
                "text": list("aabbccaab"),
            }
        )
    )
    assert data["a*"].columns == ["a*"]
    assert data[["a?", "ab"]].columns == ["a*", "ab"]
    assert data[["emb.3", "ab", "emb.[01]"]].columns == ["emb.3", "ab", "emb.0", "emb.1"]
    assert data[["ab", "emb"]]["e*"].columns == ["emb.0", "emb.1", "emb.2", "emb.3"]
    stats = sc.scan(data, data["emb.1"], weights="w")
    assert stats.columns == ["a*", "ab", "emb.0", "emb.2", "emb.3", "emb.1"]
    assert stats.left_out == ["text"]
    assert_describes(stats, values[:, [0, 1, 2, 4, 5, 3]])
    with pytest.raises(sc.InputError, match="ab is selected both as x and as y"):
        sc.scan(data["a?"], data["ab"])


def test_scan_encodes_polars_text(penguins, tmp_path):
    data = sc.read(pl.from_pandas(penguins).with_columns(pl.col("sex").cast(pl.Categorical)))
    model = sc.PCA(1).fit_stats(sc.scan(data[[*BILL, "species", "sex"]], by=["island"]))
    assert_describes(model.stats_, pd.get_dummies(penguins[[*BILL, "species", "sex"]]))
    model.transform_to(tmp_path / "out", data, keep=["s*", "island"])
    assert list(pd.read_parquet(tmp_path / "out").iloc[-1][:3]) == ["Chinstrap", "female", "Dream"]


def test_scan_groups_by_month():
    days = np.arange("2024-01-01", "2024-03-01", dtype="M8[D]")
    stats = sc.scan(np.arange(60), by=days.astype("M8[M]"))
    assert [(str(month), stats.group(month).n_rows) for month in stats.groups] == [
        ("2024-01-01", 31),
        ("2024-02-01", 29),
    ]


def test_scan_names_features(frame):
    assert sc.scan(frame.to_numpy()[:, :2], frame.to_numpy()[:, 2]).columns == ["x0", "x1", "y0"]
    assert sc.scan(frame[["x0", "x1"]], frame[["x1", "y0"]] * 2).columns == [
        "x0",
        "x.x1",
        "y.x1",
        "y0",
    ]


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("lazy", [False, True])
def test_fit_accepts_sparse_matrices(lazy, rng):
    values = scipy.sparse.random(900, 30, density=0.03, rng=rng).toarray()
    values[:, 3] = 1e8 + rng.standard_normal(900)
    values[:, 4] = 0.1
    Y, weights = rng.standard_normal((900, 2)) + values[:, :2], rng.integers(0, 3, 900)
    Y[5, 0] = values[9, 7] = np.nan
    matrix = scipy.sparse.csr_array(values)
    X = (
        da.from_array(values, chunks=(200, 30)).map_blocks(scipy.sparse.csr_matrix)
        if lazy
        else matrix
    )
    model, dense = (sc.CCA(missing="drop").fit(each, Y, weights) for each in (X, values))
    assert model.n_dropped_ == 2
    assert_close(model.x_coef_, dense.x_coef_)
    np.testing.assert_allclose(np.asarray(model.transform(X)), dense.transform(values), atol=1e-9)


@pytest.mark.parametrize("width", [1, 2, 40, 700])
def test_scan_accepts_skewed_unsorted_and_repeated_sparse_entries(width, rng, monkeypatch):
    monkeypatch.setattr("streamcca.config.SPARSE_BAND_BYTES", 500)
    lengths = rng.poisson(rng.lognormal(size=3000) * width / 50)
    columns = (0.9 * width * rng.random(lengths.sum()) ** 2).astype(int)
    entries = rng.standard_normal(len(columns)), columns, np.r_[0, lengths.cumsum()]
    matrix = scipy.sparse.csr_array(entries, (3000, width))
    values, weights = matrix.toarray(), rng.integers(0, 3, 3000)
    assert_describes(sc.scan(matrix), values)
    assert_close(sc.scan(matrix, weights=weights).cov(), exact_cov(values.repeat(weights, axis=0)))
    assert np.array_equal(matrix.toarray(), values)


def test_scan_does_not_densify_sparse_rows(rng):
    matrix = scipy.sparse.random(400_000, 400, density=0.002, format="csr", rng=rng)
    tracemalloc.start()
    model = sc.PCA(2).fit(matrix)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400_000 * 400 * 8 / 20
    assert_close(model.mean_, np.ravel(matrix.mean(axis=0)))


@pytest.fixture
def events(frame, tmp_path):
    days = pd.date_range("2024-01-01", periods=600).date
    rows = frame.assign(n=np.arange(600), day=days, site=np.repeat(["A", "B", "C"], 200))
    pq.write_to_dataset(pa.table(rows), tmp_path / "d", ["site"], row_group_size=50)
    return tmp_path / "d", rows


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize(
    ("given", "query"),
    [
        ("site == 'B' and x0 > 10", "site == 'B' and x0 > 10"),
        ("site not in ['A'] or 20 <= n < 70", "site != 'A' or 20 <= n < 70"),
        ("not (col('x1') < y0) and x0 is not None", "x1 >= y0"),
        ("day >= '2024-02-01'", "n >= 31"),
        ([("n", ">", 333)], "n > 333"),
        (ds.field("site") == "C", "site == 'C'"),
    ],
)
def test_scan_applies_row_filter(events, frame, given, query):
    assert_describes(
        sc.scan(sc.read(events[0], filter=given)[list(frame)]), events[1].query(query)[list(frame)]
    )


def test_filter_skips_directories_and_row_groups(events, monkeypatch):
    next((events[0] / "site=C").iterdir()).write_bytes(b"never opened")
    groups, original = [], pq.ParquetFile.iter_batches
    monkeypatch.setattr(
        pq.ParquetFile, "iter_batches", lambda *a, **k: groups.extend(a[2]) or original(*a, **k)
    )
    assert sc.scan(sc.read(events[0], filter="site == 'B' and n >= 340")).n_rows == 60
    assert groups == [2, 3]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("sight == 'A'", "Did you mean 'site'"),
        ("n = 3", "Write it like"),
        ("n > 'a'", "cannot be applied"),
        ("open('f', 'w')", "not a condition"),
    ],
)
def test_scan_rejects_invalid_filter(events, given, message):
    with pytest.raises(sc.InputError, match=message):
        sc.scan(sc.read(events[0], filter=given))


def test_scan_rejects_inapplicable_filter(events, frame):
    with pytest.raises(sc.InputError, match="cannot be paired"):
        sc.scan(sc.read(events[0], filter="n >= 0"), frame)
    with pytest.raises(sc.InputError, match="filter does not apply"):
        sc.scan(sc.read(frame, filter="x0 > 0"))
