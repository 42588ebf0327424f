"""Bad input is never a silent wrong result, and its message names the location and the remedy."""

import dask.array as da
import h5py
import numcodecs
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import xarray as xr
import zarr
from helpers import (
    PENGUINS,
    assert_close,
    assert_describes,
    correlated,
    write_parquet,
    write_parts,
    write_zarr,
)

import streamcca as sc


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("options", [{}, {"folds": 3}, {"weights": "x0"}, {"by": "site"}])
def test_fit_rejects_or_drops_missing_values(options, frame, tmp_path):
    frame = frame.abs().assign(site=list("abc") * 200)
    frame.loc[457, "y1"] = np.nan
    write_parts(tmp_path, frame, 3, row_group_size=30)
    with pytest.raises(
        sc.InputError, match=r"part\.2\.parquet, column 'y1', row 57 .*missing='drop'"
    ):
        sc.scan(tmp_path, **options)
    stats = sc.scan(tmp_path, missing="drop", **options)
    assert (stats.n_rows, stats.n_dropped) == (599, 1)
    assert_close(stats.cov(), sc.scan(frame.dropna(), **options).cov())


def test_fit_drops_every_form_of_missing_value(rng):
    values = rng.integers(0, 9, (8, 3))
    mask_row = lambda row: np.arange(8) == row  # noqa: E731
    table = pa.table(
        {
            "int": pa.array(values[:, 0], mask=mask_row(0)),
            "bool": pa.array(values[:, 1] > 3, mask=mask_row(1)),
            "list": pa.array([None, [None, 1.0], *values[2:, 1:].astype(float).tolist()][::-1]),
        }
    )
    stats = sc.scan(table, missing="drop")
    assert_describes(
        stats, np.column_stack([values[:, 0], values[:, 1] > 3, values[::-1, 1:]])[2:6]
    )
    masked = np.ma.masked_equal([[1, 2], [-999, 3], [5, 7], [2, 2]], -999)
    assert_describes(sc.PCA(missing="drop").fit(masked).stats_, [[1, 2], [5, 7], [2, 2]])


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_fit_drops_nulls_in_sliced_column(dtype, rng):
    values, absent = (
        rng.standard_normal(1000).astype(dtype),
        np.isin(np.arange(1000), [2, 11, 12, 500, 990, 995]),
    )
    stats = sc.scan(pa.table({"a": pa.array(values, mask=absent)})[11:993], missing="drop")
    assert_describes(stats, values[11:993][~absent[11:993], None])


@pytest.mark.parametrize("missing", ["error", "drop"])
def test_partial_fit_checks_missing_values_in_small_arrays(missing, frame):
    values = frame.to_numpy().copy()
    values[400, 1] = np.nan
    model = sc.PCA(missing=missing).partial_fit(values[:300])
    with pytest.raises(sc.InputError, match="has 6 features"):
        model.partial_fit(values[300:, 1:])
    if missing == "drop":
        assert model.partial_fit(values[300:]).n_dropped_ == 1
    else:
        with pytest.raises(sc.InputError, match="'x1', row 100"):
            model.partial_fit(values[300:])


def test_summary_reports_dropped_rows(frame):
    frame.loc[[3, 4], "x1"] = np.nan
    assert (
        "Dropped for missing values: 2 rows; missing in x1 (2)"
        in sc.PCA(missing="drop").fit(frame).summary()
    )


def test_fit_stats_rejects_rows_dropped_for_unused_columns(frame):
    frame.loc[3, ["x1", "y0"]] = np.nan
    stats = sc.scan(frame, missing="drop")
    assert sc.PCA().fit_stats(stats, x="x*").n_rows_ == 599
    with pytest.raises(sc.InputError, match="x1, y0, which this model does not use"):
        sc.PCA().fit_stats(stats, x=["x0", "x2"])
    assert sc.PCA(missing="drop").fit_stats(stats, x=["x0", "x2"]).n_rows_ == 599


@pytest.mark.parametrize("missing", ["error", "drop"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_fit_rejects_infinity(missing, dtype):
    values = correlated(9000, 5).astype(dtype)
    values[8000, 2] = -np.inf
    with pytest.raises(sc.InputError, match=r"column 'x2', row 8000 .*infinity"):
        sc.scan(values, missing=missing)


def test_scan_rejects_ragged_lists(tmp_path):
    path = write_parquet(tmp_path / "t.parquet", {"e": [[1.0, 2.0], [1.0], [1.0, 2.0, 3.0]]})
    with pytest.raises(sc.InputError, match=r"t\.parquet, column 'e', row 1 .*1 values where 2"):
        sc.scan(path, missing="drop")


@pytest.mark.parametrize("file_number", [0, 2])
def test_scan_rejects_column_absent_from_one_file(file_number, frame, tmp_path):
    write_parts(tmp_path, frame, 3)
    write_parquet(tmp_path / f"part.{file_number}.parquet", frame.drop(columns="x2"))
    for selection in (sc.read(tmp_path), sc.read(tmp_path)["x*"], sc.read(tmp_path)["x2"]):
        with pytest.raises(
            sc.InputError, match=rf"part\.{file_number}\.parquet has no column 'x2'"
        ):
            sc.scan(selection, missing="drop")


@pytest.mark.parametrize("textual", [0, 1])
def test_scan_rejects_numbers_stored_as_text_in_one_file(textual, frame, tmp_path):
    write_parts(tmp_path, frame, 2)
    write_parquet(tmp_path / f"part.{textual}.parquet", frame.astype({"x1": str}))
    with pytest.raises(sc.InputError, match=rf"'x1' of .*part\.{textual}\.parquet holds .*string"):
        sc.scan(tmp_path)


@pytest.mark.parametrize("byte_count", [0, 3, 2000])
def test_scan_rejects_truncated_file(byte_count, frame, tmp_path):
    path = write_parts(tmp_path, frame, 3) / "part.1.parquet"
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(sc.InputError, match=r"part\.1\.parquet cannot be read.*truncated"):
        sc.scan(tmp_path)


def test_scan_verifies_page_checksums(frame, tmp_path):
    path = write_parquet(tmp_path / "t.parquet", frame, write_page_checksum=True, compression=None)
    content = bytearray(path.read_bytes())
    content[500] ^= 1
    path.write_bytes(content)
    with pytest.raises(sc.InputError, match=r"t\.parquet cannot be read.*checksum"):
        sc.scan(path)


def test_scan_rejects_file_modified_during_read(frame, tmp_path, monkeypatch):
    path, original = write_parquet(tmp_path / "t.parquet", frame), pq.ParquetFile.iter_batches

    def overwrite_during_read(*args, **kwargs):
        yield from original(*args, **kwargs) if write_parquet(path, frame[:-5]) else ()

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", overwrite_during_read)
    with pytest.raises(sc.InputError, match="changed while it was being read"):
        sc.scan(path)


def test_scan_rejects_unknown_names_and_paths(tmp_path):
    with pytest.raises(
        sc.InputError, match="no column 'bill_lenght_mm'. Did you mean 'bill_length_mm'"
    ):
        sc.scan(sc.read(PENGUINS)["bill_lenght_mm"])
    with pytest.raises(sc.InputError, match=r"'z\*' matches no"):
        sc.scan(sc.read(PENGUINS)["z*"])
    with pytest.raises(FileNotFoundError, match=r"typo\.zarr does not exist"):
        sc.scan(tmp_path / "typo.zarr")
    with pytest.raises(sc.InputError, match="holds no Parquet"):
        sc.scan(tmp_path)
    with pytest.raises(sc.InputError, match="listed twice"):
        sc.scan([PENGUINS, PENGUINS.parent / "." / PENGUINS.name])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("marker", "kind"), [("_delta_log/0.json", "Delta"), (".hoodie/p", "Hudi")]
)
@pytest.mark.parametrize("inside", ["", "t/k=1", "t/*/*.parquet", "**/*.parquet"])
def test_scan_rejects_raw_files_of_table_with_log(marker, kind, inside, frame, tmp_path):
    write_parquet(tmp_path / "t/k=1/a.parquet", frame)
    write_parquet(tmp_path / "t" / marker, frame)
    with pytest.raises(sc.InputError, match=f"{kind} table"):
        sc.scan(tmp_path / inside)


@pytest.mark.parametrize("inside", ["data", "data/*.parquet", "*/*.parquet"])
def test_scan_rejects_path_inside_iceberg_table(inside, frame, tmp_path):
    write_parquet(tmp_path / "data/a.parquet", frame)
    write_parquet(tmp_path / "metadata/v1.metadata.json", frame)
    with pytest.raises(sc.InputError, match="Iceberg table"):
        sc.scan(tmp_path / inside)


@pytest.mark.parametrize("as_stream", [False, True])
def test_scan_rejects_unequal_row_counts(as_stream, frame, tmp_path):
    Y = iter([frame[:599]]) if as_stream else write_zarr(tmp_path / "y.zarr", frame[:599])
    with pytest.raises(sc.InputError, match=r"row counts differ: .*x\.parquet has .* has 599"):
        sc.scan(write_parquet(tmp_path / "x.parquet", frame), Y)


@pytest.mark.parametrize(
    "options", [{}, {"zarr_format": 2}, {"shards": (400, 8)}, {"fill_value": -1}]
)
def test_scan_rejects_unwritten_zarr_rows(options, frame, tmp_path):
    array = zarr.create_array(
        tmp_path / "z", shape=(600, 7), chunks=(100, 4), dtype=float, **options
    )
    array[:200], array[300:] = frame[:200].to_numpy(), frame[300:].to_numpy()
    with pytest.raises(
        sc.InputError, match=r"rows 200 to 299: no chunk is stored.*absent_chunks='fill'"
    ):
        sc.scan(tmp_path / "z", missing="drop")
    assert_describes(sc.scan(sc.read(tmp_path / "z", absent_chunks="fill")), array[:])


def test_scan_reads_written_zarr_zeros(frame, tmp_path):
    values = frame.to_numpy().copy()
    values[100:200] = values[300:400, :4] = 0
    path = write_zarr(tmp_path / "z", values, chunks=(100, 4), config={"write_empty_chunks": True})
    assert_describes(sc.scan(path), values)
    (path / "c/3/0").unlink()
    with pytest.raises(sc.InputError, match=r"rows 300 to 399.*\(3, 0\).*absent_chunks"):
        sc.scan(path)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize(("written", "n_columns"), [(600, 7), (500, 7), (619, 7), (600, 1)])
def test_scan_detects_unwritten_trailing_zarr_rows(written, n_columns, tmp_path):
    values = np.zeros((620, n_columns))
    values[:written] = correlated(written, n_columns)
    path = write_zarr(tmp_path / "z", values, chunks=(250, 7), config={"write_empty_chunks": True})
    with pytest.raises(sc.InputError, match=f"rows {written} to 619: .*only the fill.*'fill'"):
        sc.scan(path)
    assert_describes(sc.scan(sc.read(path, absent_chunks="fill")), values)
    zarr.open_array(path)[3] = values[3] = 0  # so such rows are part of the data
    assert_describes(sc.scan(path), values)


def test_scan_stops_early_on_preallocated_zarr_array(frame, tmp_path):
    array = zarr.create_array(tmp_path / "z", shape=(10**11, 7), chunks=(250, 7), dtype=float)
    array[:600] = frame.to_numpy()
    with pytest.warns(sc.DataWarning, match="held back"):
        assert_describes(sc.update(tmp_path / "s", tmp_path / "z"), frame)


def test_scan_with_stale_consolidated_zarr_metadata(frame, tmp_path):
    root = zarr.open_group(tmp_path / "z", mode="w")
    array = root.create_group("inner").create_array("a", data=frame[:100].to_numpy())
    with pytest.warns(UserWarning, match="Consolidated"):
        zarr.consolidate_metadata(tmp_path / "z", path="inner")
    array.append(frame[100:].to_numpy())
    for path in ("z", "z/inner", "z/inner/a"):
        assert_describes(sc.scan(tmp_path / path), frame)


def test_scan_rejects_shard_rewritten_during_read(rng, tmp_path, monkeypatch):
    values = rng.integers(1, 99, (60, 4)).astype(float)
    path = write_zarr(tmp_path / "z", values, chunks=(10, 2), shards=(100, 4), compressors=None)
    opened = []

    def append_during_read(name, mode):
        opened.append(name)
        if len(opened) == 4:  # the same rows at other offsets
            zarr.open_array(path).append(np.ones((40, 4)))
        return open(name, mode)

    monkeypatch.setattr("streamcca.readers.zarr_storage.open", append_during_read, raising=False)
    assert_describes(sc.scan(path), values)
    assert len(opened) > 4


@pytest.mark.parametrize(
    ("shape", "layout", "message"),
    [
        ((100, 10**9), {"chunks": (10, 10**6)}, "1,000,000,000 columns"),
        ((10**15, 4), {"chunks": (1000, 4)}, "rows, and the limit"),
        ((10**10, 10**6), {"chunks": (10, 10)}, "values, and the limit"),
        ((100, 4), {"chunks": (10**10, 4)}, "A chunk of"),
        ((100, 4), {"chunks": (1, 1), "shards": (10**9, 4)}, "A shard of"),
    ],
)
@pytest.mark.parametrize("sample_dims", [(), "time"])
def test_scan_rejects_oversized_zarr_metadata(shape, layout, message, sample_dims, frame, tmp_path):
    root = zarr.open_group(tmp_path / "z", mode="w")
    root.create_array("huge", shape=shape, dtype="f4", dimension_names=["time", "x"], **layout)
    with pytest.raises(sc.InputError, match=message):
        sc.PCA(2).fit(sc.read(tmp_path / "z", sample_dims=sample_dims))
    root.create_array("fine", data=frame.to_numpy())
    assert_describes(sc.scan(sc.read(tmp_path / "z")["fine"]), frame)


def test_scan_rejects_oversized_metadata_of_other_formats(tmp_path):
    root = zarr.open_group(tmp_path / "z", mode="w")
    root.create_array("time", shape=(10**11,), chunks=(99,), dtype="i8", dimension_names=["time"])
    with pytest.raises(sc.InputError, match="coordinate 'time'.*limit"):
        sc.scan(sc.read(tmp_path / "z", sample_dims="time"))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("a", (10**14, 4), "f4", chunks=(10, 4))
        with pytest.raises(sc.InputError, match="limit"):
            sc.scan(dataset)
    for data in (
        tmp_path / "a.h5",
        scipy.sparse.coo_array((10**14, 4)),
        da.zeros((9, 10**9), chunks=-1),
    ):
        with pytest.raises(sc.InputError, match="limit"):
            sc.scan(data)


def test_scan_with_zero_fill_value_in_zarr_2_cube(frame, tmp_path):
    cube = xr.Dataset({"t": (("time", "cell"), frame.to_numpy().copy())})
    options = {"zarr_format": 2, "encoding": {"t": {"_FillValue": 0.0}}, "mode": "w"}
    cube.to_zarr(path := tmp_path / "z", **options)
    assert_describes(sc.scan(path), frame)
    cube.t[5, 1] = np.nan
    cube.to_zarr(path, **options)
    with pytest.raises(sc.InputError, match="holds zeros.*sample_dims"):
        sc.scan(path, missing="drop")
    assert_describes(sc.scan(sc.read(path, sample_dims="time"), missing="drop"), frame.drop(5))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([np.ones((5, 2))] * 3, "3 arrays at a time"),
        ((pd.DataFrame(np.eye(3)), pd.Series([1, 2, 4])[::-1]), r"y.loc\[X.index\]"),
        ([np.ones(5)] * 2, r"two rows or \[X, y\]"),
        ([np.ones((5, 2)), np.ones(4)], "equal row counts"),
    ],
)
def test_scan_rejects_ambiguous_batches(batch, message):
    with pytest.raises(sc.InputError, match=message):
        sc.scan(iter([batch]))


def test_scan_rejects_corrupt_zarr_chunk(frame, tmp_path):
    (write_zarr(tmp_path / "z", frame, chunks=(200, 7)) / "c/1/0").write_bytes(b"junk")
    with pytest.raises(sc.InputError, match=r"z, rows \d+ to \d+, cannot be read"):
        sc.scan(tmp_path / "z")


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [{"dtype": "i2", "scale_factor": 0.01, "_FillValue": -9999}, {"_FillValue": -9999.0}, {}],
)
def test_scan_never_reads_cf_packed_values_raw(zarr_format, encoding, frame, tmp_path):
    cube = xr.Dataset({"t": (("time", "cell"), frame.to_numpy())}, {"time": np.arange(600)})
    cube.to_zarr(
        tmp_path / "z", encoding={"t": encoding}, zarr_format=zarr_format, consolidated=False
    )
    for path in (tmp_path / "z", tmp_path / "z/t"):
        if encoding:
            with pytest.raises(sc.InputError, match=r"CF attribute.*sample_dims"):
                sc.scan(path)
        else:
            assert_describes(sc.scan(path), frame)


def test_scan_rejects_too_many_columns_before_reading():
    def fail_on_read(block):
        raise AssertionError("it was read")

    huge = da.zeros((10**6, 300_000), chunks=(10**5, -1)).map_blocks(
        fail_on_read, meta=np.empty((0, 0))
    )
    with pytest.raises(
        sc.InputError, match=r"300,000 columns make a matrix of 720\.0 GB.*Select at most"
    ):
        sc.scan(huge)
    with pytest.raises(
        sc.InputError, match=r"solver='gram'.* [\d,]+ rows.* 1,000,000.*solver='iterative'"
    ):
        sc.PCA(2, solver="gram").fit(huge)
    with pytest.raises(sc.InputError, match=r"Too many groups: 90,000 groups.*GB"):
        sc.scan(huge[:, :3000], folds=90_000)
    with pytest.raises(sc.InputError, match="n_components=9 is too many: use at most 3"):
        sc.CCA(9).fit(huge[:, :3], huge[:, 3:8])


def test_scan_rejects_too_many_groups():
    with pytest.raises(sc.InputError, match="Too many groups"):
        sc.scan(pd.DataFrame({"a": np.arange(120_000.0), "id": np.arange(120_000)}), by="id")


def test_scan_rejects_duplicate_column_names(tmp_path):
    table = pa.table([[1.0, 2.0], [3.0, 5.0]], names=["a", "a"])
    for data in (table, write_parquet(tmp_path / "t.parquet", table), table.to_pandas()):
        with pytest.raises(sc.InputError, match="several columns"):
            sc.scan(data)


def test_scan_rejects_pickled_npy_file(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{"a": 1}]))
    with pytest.raises(sc.InputError, match=r"a\.npy cannot be read"):
        sc.scan(tmp_path / "a.npy")


def test_scan_rejects_exhausted_stream(frame):
    data = sc.read(iter([frame]))
    sc.scan(data)
    with pytest.raises(sc.InputError, match="already been read"):
        sc.scan(data)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_fit_failure_leaves_model_unchanged(method, frame):
    X, Y = frame.filter(like="x"), frame.filter(like="y")
    model = sc.CCA().fit(X, Y)
    before = model.x_coef_
    for bad in (X.assign(x2=np.inf), X[:5], iter([X[:300], X[300:].drop(columns="x1")])):
        with pytest.raises(sc.InputError):
            getattr(model, method)(bad, Y)
        assert model.n_rows_ == 600
        assert (model.x_coef_ == before).all()


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("n_values", [0, 39, 41])
def test_scan_rejects_zarr_chunk_of_wrong_size(zarr_format, n_values, tmp_path):
    path = write_zarr(tmp_path / "z", correlated(30, 4), chunks=(10, 4), zarr_format=zarr_format)
    chunk = path / ("1.0" if zarr_format == 2 else "c/1/0")
    assert len(numcodecs.Zstd().decode(chunk.read_bytes())) == 40 * 8
    chunk.write_bytes(numcodecs.Zstd().encode(np.ones(n_values)) if n_values else b"")
    with pytest.raises(sc.InputError, match="cannot be read as Zarr"):
        sc.scan(path)


def test_scan_verifies_zarr_chunk_checksum(tmp_path):
    codec = zarr.codecs.ZstdCodec(checksum=True)
    path = write_zarr(tmp_path / "z", correlated(30, 4), chunks=(10, 4), compressors=codec)
    content = bytearray((path / "c/1/0").read_bytes())
    content[100] ^= 1
    (path / "c/1/0").write_bytes(content)
    with pytest.raises(sc.InputError, match="cannot be read as Zarr"):
        sc.scan(path)
