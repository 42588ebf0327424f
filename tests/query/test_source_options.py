"""Each option of `read` and each method of a Source is applied or rejected, on every input."""

import sqlite3

import anndata
import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import scipy.sparse
import xarray as xr
from helpers import assert_close, assert_describes, write_parquet, write_zarr

import streamcca as sc


def save_npy(values, directory):
    for index, rows in enumerate(np.split(values, 2)):
        np.save(directory / f"{index}.npy", rows)
    return directory


def write_csv(frame, directory):
    frame.to_csv(directory / "a.csv", index=False)
    return directory / "a.csv"


def split_frame(frame, count=3):
    return [frame.iloc[rows] for rows in np.array_split(range(len(frame)), count)]


ARRAYS = {
    "numpy": lambda values, directory: values,
    "list of batches": lambda values, directory: np.split(values, 3),
    "generator": lambda values, directory: iter(np.split(values, 3)),
    "npy": save_npy,
    "dask array": lambda values, directory: da.from_array(values, chunks=(5, 2, 3)[: values.ndim]),
}
INPUTS = {
    **{
        name: lambda frame, directory, build=build: build(frame.to_numpy(), directory)
        for name, build in ARRAYS.items()
    },
    "pairs": lambda frame, directory: ((part, part.iloc[:, 0]) for part in split_frame(frame)),
    "pandas": lambda frame, directory: frame,
    "sparse": lambda frame, directory: scipy.sparse.csr_array(frame.to_numpy()),
    "lazy polars": lambda frame, directory: pl.from_pandas(frame).lazy(),
    "arrow stream": lambda frame, directory: pa.table(frame).to_reader(7),
    "arrow dataset": lambda frame, directory: ds.dataset(pa.table(frame)),
    "dask frame": lambda frame, directory: dd.from_pandas(frame, 2),
    "parquet": lambda frame, directory: write_parquet(directory / "a.parquet", frame),
    "csv": write_csv,
    "zarr": lambda frame, directory: write_zarr(directory / "a.zarr", frame),
    "xarray": lambda frame, directory: xr.DataArray(frame.to_numpy()),
}
# An option's value, and the inputs to which it applies.
OPTIONS = [
    ("filter", "x0 > 0", {"parquet"}),
    ("version", 0, set()),
    ("layer", "raw", set()),
    ("absent_chunks", "fill", {"zarr"}),
    ("sample_dims", "dim_0", {"xarray"}),
    ("sample_dims", (0, 1), set(ARRAYS)),
    ("feature_weights", np.ones(4), {"xarray"}),
    ("separator", ",", {"csv"}),
    ("storage_options", {"anon": True}, {"npy", "parquet", "csv", "zarr"}),
]


@pytest.fixture
def positive(rng):
    return pd.DataFrame(rng.uniform(1, 9, (30, 4)), columns=["x0", "x1", "x2", "x3"])


@pytest.mark.parametrize("kind", INPUTS)
def test_read_rejects_options_that_do_not_apply(kind, positive, tmp_path):
    for index, (name, value, applicable) in enumerate(OPTIONS):
        if kind not in applicable:
            (directory := tmp_path / str(index)).mkdir()
            with pytest.raises(sc.InputError, match=name):
                sc.scan(sc.read(INPUTS[kind](positive, directory), **{name: value}))


@pytest.mark.parametrize("kind", INPUTS)
def test_scan_applies_options_selection_steps_and_lags(kind, positive, tmp_path):
    positive.iloc[4, 1] = -999
    source = sc.read(INPUTS[kind](positive, tmp_path), na_values=-999)
    stats = sc.scan(source["x[012]"].drop("x2").log().lag(2), missing="drop")
    expected = np.log(positive[["x0", "x1"]].replace(-999, np.nan)).shift(2).dropna()
    assert stats.n_rows == len(expected)
    assert_close(stats.cov().iloc[:2, :2], expected.cov())


def test_scan_of_pairs_applies_options_to_both_sides_and_steps_to_x(positive):
    y = pd.Series(np.arange(30) % 3, name="label").replace(2, -999)
    pairs = zip(split_frame(positive), split_frame(y), strict=True)
    source = sc.read(pairs, na_values=-999, categorical="label")
    stats = sc.scan(source.sqrt(), missing="drop")
    expected = pd.concat([np.sqrt(positive), pd.get_dummies(y)[[0, 1]]], axis=1)[y != -999]
    assert stats.columns[4:] == ["label=0", "label=1"]
    assert_describes(stats, expected.astype(float))


def test_scan_rejects_two_sources_on_one_iterator(positive):
    batches = iter(split_frame(positive, 6))
    with pytest.raises(sc.InputError, match="y reads the same stream"):
        sc.scan(sc.read(batches)["x0"], sc.read(batches)["x1"])


@pytest.mark.parametrize("container", [list, iter])
def test_lag_per_file_restarts_at_each_batch(container, rng):
    series = [rng.normal(size=(length, 2)) for length in (20, 2, 0, 9)]
    x = sc.read(container(series))
    expected = np.vstack([np.hstack([values[:-3], values[3:]]) for values in series])
    assert_describes(sc.scan(x.lag(3, per_file=True), x), expected)


@pytest.mark.parametrize(
    "kind", ["lazy polars", "arrow stream", "arrow dataset", "dask frame", "dask array"]
)
def test_lag_per_file_rejects_arbitrary_batches(kind, positive, tmp_path):
    with pytest.raises(sc.InputError, match="per_file=True does not apply"):
        sc.scan(sc.read(INPUTS[kind](positive, tmp_path)).lag(1, per_file=True))


@pytest.mark.parametrize("kind", ARRAYS)
def test_fit_needs_sample_dims_for_three_dimensions(kind, rng, tmp_path):
    values = rng.normal(size=(12, 5, 4))
    with pytest.raises(sc.InputError, match=r"5, 4\).*sample_dims=\(0, 1\).*sample_dims=0"):
        sc.PCA(2).fit(ARRAYS[kind](values, tmp_path))
    for sample_dims, expected in [
        ((0, 1), values.reshape(60, 4)),
        (0, values.reshape(12, 20)),
        ((0, -1), values.transpose(0, 2, 1).reshape(48, 5)),
    ]:
        source = sc.read(ARRAYS[kind](values, tmp_path), sample_dims=sample_dims)
        model = sc.PCA(2).fit(source)
        source = sc.read(ARRAYS[kind](values, tmp_path), sample_dims=sample_dims)
        scores = np.asarray(model.transform(source))
        assert_describes(model.stats_, expected)
        assert_close(scores, (expected - expected.mean(axis=0)) @ model.components_.T)


def test_scan_flattens_three_dimensional_obsm_entry(rng):
    values = rng.normal(size=(12, 2, 2))
    cells = anndata.AnnData(np.ones((12, 1)), obsm={"patch": values})
    assert_describes(sc.scan(sc.read(cells)["patch"]), values.reshape(12, 4))


def test_scan_applies_sample_dims_to_pairs(rng):
    x, y = rng.normal(size=(12, 5, 4)), rng.normal(size=(12, 5))
    pairs = zip(np.split(x, 3), np.split(y, 3), strict=True)
    stats = sc.scan(sc.read(pairs, sample_dims=(0, 1)))
    assert_describes(stats, np.column_stack([x.reshape(60, 4), y.ravel()]))


@pytest.mark.parametrize("sample_dims", [3, (0, 0), (0, -3), (0, "time"), 1.0, True])
def test_read_rejects_invalid_sample_dims(sample_dims):
    with pytest.raises(sc.InputError, match="sample_dims"):
        sc.scan(sc.read(np.ones((4, 3, 2)), sample_dims=sample_dims))


def test_update_keeps_sample_dims_from_command_line(cli, rng, tmp_path):
    values = rng.normal(size=(12, 5, 4))
    (directory := tmp_path / "data").mkdir()
    np.save(directory / "0.npy", values[:6])
    assert cli("update", tmp_path / "a.stats", directory, "--sample-dims", "0,1")[0] == 0
    np.save(directory / "1.npy", values[6:])
    sc.update(tmp_path / "a.stats", directory)
    assert_describes(sc.load(tmp_path / "a.stats"), values.reshape(60, 4))
    with pytest.raises(sc.InputError, match=r"sample_dims=\[0, 1\]"):
        sc.update(tmp_path / "a.stats", sc.read(directory, sample_dims=0))


def test_cli_applies_absent_chunks_to_the_path_that_has_chunks(cli, positive, tmp_path):
    x = write_zarr(tmp_path / "x.zarr", positive[["x0", "x1"]])
    y = write_parquet(tmp_path / "y.parquet", positive[["x2", "x3"]])
    assert cli("cca", x, y, "--absent-chunks", "fill")[0] == 0
    assert "absent_chunks does not apply" in cli("pca", y, "--absent-chunks", "fill")[2]


@pytest.mark.parametrize(
    "iterate",
    [
        iter,
        lambda values: iter(values.tolist()),
        lambda values: (row for _, row in pd.DataFrame(values).iterrows()),
        lambda values: zip(values, values, strict=True),
    ],
)
def test_scan_rejects_generator_of_vectors(iterate, positive):
    with pytest.raises(sc.InputError, match="vectors of length 4.*atleast_2d.*sample_dims=0"):
        sc.scan(iterate(positive.to_numpy()))


def test_scan_reads_vectors_by_each_remedy_and_as_y(positive):
    values = positive.to_numpy()
    assert_describes(sc.scan(map(np.atleast_2d, values)), values)
    assert_describes(sc.scan(sc.read(iter(values), sample_dims=0)), values.reshape(-1, 1))
    assert_describes(sc.scan(values[:, :3], iter(np.split(values[:, 3], 3))), values)


def read_sql_batches(frame):
    connection = sqlite3.connect(":memory:")
    frame.to_sql("events", connection, index=False)
    return pd.read_sql("select * from events", connection, chunksize=5)


def iterate_reused_pairs(frame):
    x_buffer = np.empty((5, 3))
    for batch in read_sql_batches(frame):
        x_buffer[:] = batch.iloc[:, :3]
        yield x_buffer, batch[["x3"]]


def build_dask_frame(frame):
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_pandas(frame.astype({"x3": object}), 3)


@pytest.mark.parametrize("build", [read_sql_batches, iterate_reused_pairs, build_dask_frame])
def test_scan_uses_column_that_is_null_in_first_batches(build, positive):
    positive.loc[:11, "x3"] = np.nan
    stats = sc.scan(build(positive), missing="pairwise")
    assert_close(stats.cov(), positive.cov())


def test_scan_rejects_column_that_gets_numbers_after_lookahead(positive, monkeypatch):
    monkeypatch.setattr("streamcca.config.MAX_LOOKAHEAD_VALUES", 1)
    positive.loc[:19, "x3"] = np.nan
    with pytest.raises(sc.InputError, match="'x3'.*row 20.*by name"):
        sc.scan(read_sql_batches(positive), missing="drop")
    source = sc.read(read_sql_batches(positive))[list(positive)]
    assert_close(sc.scan(source, missing="pairwise").cov(), positive.cov())


def test_scan_rejects_column_that_appears_in_later_batch(positive):
    with pytest.raises(sc.InputError, match="'x3'.*row 10"):
        sc.scan(iter([positive.iloc[:10, :3], positive.iloc[10:]]))


@pytest.mark.parametrize("build", [pd.Categorical, pd.CategoricalIndex])
def test_fit_encodes_categorical_of_integers(build, positive):
    codes = np.arange(30) % 3
    expected = np.column_stack([positive, np.eye(3)[codes]])
    assert_describes(sc.Ridge().fit(positive.to_numpy(), build(codes)).stats_, expected)


@pytest.mark.parametrize("build", [np.array, scipy.sparse.csr_array])
def test_normalize_rejects_negative_value(build, positive):
    positive.iloc[7, 2] = -0.5
    source = sc.read(build(positive.to_numpy()))
    with pytest.raises(sc.InputError, match=r"'x2', row 7 .*-0.5 to normalize.*clip\(0\)"):
        sc.scan(source.normalize())
    clipped = positive.clip(0)
    assert_describes(sc.scan(source.clip(0).normalize()), clipped.div(clipped.sum(axis=1), axis=0))


@pytest.mark.parametrize(
    "function",
    [
        lambda block: block - block.mean(axis=0),
        lambda block: block / np.nanmax(block),
        lambda block: np.nancumsum(block, axis=0),
        lambda block: pd.DataFrame(block).ffill(),
    ],
)
def test_map_blocks_rejects_function_of_other_rows(function, positive):
    positive.iloc[7, 2] = np.nan
    with pytest.raises(sc.InputError, match="map_blocks changes with the other rows"):
        sc.scan(sc.read(positive).map_blocks(function), missing="drop")


def test_map_blocks_accepts_function_that_overwrites_its_input(positive):
    source = sc.read(positive).map_blocks(lambda block: np.square(block, out=block))
    assert_describes(sc.scan(source), positive**2)
