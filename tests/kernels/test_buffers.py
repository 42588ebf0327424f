"""No kernel or step writes into memory that it did not allocate."""

import deltalake
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from helpers import assert_close, assert_describes, correlated, write_parquet
from kernel_backends import each_backend  # noqa: F401

import streamcca as sc

pytestmark = pytest.mark.usefixtures("each_backend")


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("row_count", [70, 20_000])
def test_scan_treats_added_delta_columns_as_missing(row_count, dtype, tmp_path):
    """Arrow gives a column of nulls one buffer for both its values and its bitmap."""
    frame = pd.DataFrame(correlated(2 * row_count, 4).astype(dtype), columns=list("abcd"))
    frame.loc[: row_count - 1, ["c", "d"]] = np.nan
    deltalake.write_deltalake(tmp_path, pa.table(frame[:row_count][["a", "b"]]))
    deltalake.write_deltalake(
        tmp_path, pa.table(frame[row_count:]), mode="append", schema_mode="merge"
    )

    assert_describes(sc.scan(tmp_path, missing="drop"), frame.dropna(), 1e-5)
    assert_describes(sc.scan(tmp_path, missing="mean"), frame.fillna(frame.mean()), 1e-5)


def test_scan_treats_null_partition_key_and_absent_column_as_missing(tmp_path):
    frame = pd.DataFrame(correlated(400, 3), columns=list("abc")).assign(k=[1.0, np.nan] * 200)
    frame.loc[1::2, "c"] = np.nan
    write_parquet(tmp_path / "k=1" / "0.parquet", frame[::2][["a", "b", "c"]])
    write_parquet(tmp_path / "k=__HIVE_DEFAULT_PARTITION__" / "0.parquet", frame[1::2][["a", "b"]])
    stats = sc.scan(sc.read(tmp_path)[list(frame)], missing="mean")
    assert_close(stats.mean(), frame.mean())


def build_arrow_input(values):
    columns = [pa.array(np.nan_to_num(column), mask=np.isnan(column)) for column in values.T]
    table = pa.table(columns, names=list("abcde"))
    return table, [buffer for column in columns for buffer in column.buffers() if buffer]


def build_sparse_input(values):
    """Return a CSR matrix whose indices are unsorted, which SciPy would sort in place."""
    indices = np.tile(np.arange(5)[::-1], len(values))
    indptr = np.arange(0, values.size + 1, 5)
    matrix = scipy.sparse.csr_array((values[:, ::-1].flatten(), indices, indptr))
    return matrix, [matrix.data, matrix.indices, matrix.indptr]


INPUT_BUILDERS = {
    "numpy": lambda values: (values, [values]),
    "pandas": lambda values: (pd.DataFrame(values, columns=list("abcde"), copy=False), [values]),
    "arrow": build_arrow_input,
    "sparse": build_sparse_input,
}
STEPS = {
    "none": lambda source: source,
    "log1p": lambda source: source.log1p(),
    "normalize": lambda source: source.normalize(),
    "snv": lambda source: source.snv(),
    "lag": lambda source: source.lag(1),
}


@pytest.mark.parametrize("missing", ["drop", "mean"])
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("kind", INPUT_BUILDERS)
def test_fit_transform_leaves_input_buffers_unchanged(kind, step, missing, rng):
    values = rng.uniform(1, 9, (200, 5))
    values[[3, 64, 199], [0, 2, 4]] = np.nan
    values[7, 1] = 999
    data, buffers = INPUT_BUILDERS[kind](values)
    expected = list(map(bytes, buffers))
    source = STEPS[step](sc.read(data, na_values=[999]))
    model = sc.PCA(2, missing=missing).fit(source, sample_weight=rng.uniform(1, 2, 200))
    assert np.isfinite(model.transform(source)[10]).all()
    assert list(map(bytes, buffers)) == expected
