"""The accumulator and the affine map on every buffer type, against sums of the rows."""

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
from helpers import assert_close, correlated
from kernel_backends import each_backend  # noqa: F401

from streamcca.kernels import select_backend
from streamcca.kernels.accumulator import Accumulator, OutOfRangeError
from streamcca.kernels.backend import AffineMap
from streamcca.kernels.buffers import ArrowColumns, find_incomplete_rows, slice_csr_rows, to_dense
from streamcca.schema.categorical import Labels, encode_one_hot

pytestmark = pytest.mark.usefixtures("each_backend")


def to_arrow_columns(values, skipped=3):
    """Return a slice of a batch, in which each NaN is a null that hides a finite value."""
    padded = np.concatenate([np.ones((skipped, values.shape[1]), values.dtype), values])
    arrays = [pa.array(np.nan_to_num(c, posinf=np.inf), mask=np.isnan(c)) for c in padded.T]
    batch = pa.record_batch(arrays, list(map(str, range(len(arrays)))))
    return select_backend().arrow_columns(batch[skipped:])


def to_unaligned(values):
    memory = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    memory[:] = values
    return memory


FORMS = {
    "rows": lambda v: [v],
    "columns": lambda v: [np.asfortranarray(v)],
    "vectors": lambda v: [column.copy() for column in v.T],
    "stepped": lambda v: [v.repeat(2, axis=0).repeat(3, axis=1)[::2, ::3]],
    "reversed": lambda v: [v[::-1, ::-1].copy()[::-1, ::-1]],
    "swapped": lambda v: [v.astype(v.dtype.newbyteorder())],
    "unaligned": lambda v: [to_unaligned(v)],
    "arrow": lambda v: [to_arrow_columns(v)],
    "arrow read before Numba": lambda v: [ArrowColumns(to_arrow_columns(v).batch)],
    "sparse": lambda v: [scipy.sparse.csr_array(v)],
}


def split_into_buffers(values, rng):
    split_offsets = np.unique(rng.integers(1, values.shape[1] + 1, 2))
    parts = [part.copy() for part in np.split(values, split_offsets, axis=1) if part.size]
    forms = rng.choice(list(FORMS), len(parts))
    return [buffer for form, part in zip(forms, parts, strict=True) for buffer in FORMS[form](part)]


def assert_moments(moments, values, weights=None, tolerance=1e-12):
    weights = np.ones(len(values)) if weights is None else weights
    assert (moments.n_rows, moments.n_support) == (len(values), np.count_nonzero(weights))
    assert moments.weight == pytest.approx(weights.sum(), rel=1e-13)
    assert np.array_equal(moments.comoment, moments.comoment.T)
    if not weights.any():
        assert not moments.comoment.any()
        return
    origin = values[weights.argmax()].astype(np.longdouble)
    offset = np.average(values - origin, axis=0, weights=weights)
    centered = (values - origin - offset).astype(float)
    expected = centered.T * weights @ centered
    norms = np.sqrt(expected.diagonal())
    assert (abs(moments.comoment - expected) <= tolerance * np.outer(norms, norms)).all()
    error = (moments.shift - origin) + moments.remainder - offset
    assert (abs(error) <= tolerance * norms / np.sqrt(weights.sum())).all()


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("form", FORMS)
def test_add_block_every_buffer_type_and_width(form, dtype):
    for width in [1, 2, 3, 4, 5, 7, 8, 9, 12, 13, 17, 24, 25, 33]:
        values = correlated(2100 + width, width).astype(dtype)
        accumulator = Accumulator(width, allow_single=True)
        assert not len(accumulator.add_block(FORMS[form](values)))
        assert_moments(
            accumulator.finish_ungrouped_moments(), values, None, 1e-12 if dtype == "f8" else 2e-6
        )
        if width < 10:
            assert accumulator.used_single == (dtype == "f4" and form != "sparse")


@pytest.mark.parametrize("seed", range(40))
def test_add_block_random_groups_weights_and_missing_values(seed, monkeypatch):
    if seed % 7 < 3:  # sparse groups stay sparse, or are made dense a few rows at a time
        name = "MAX_SUMS_BYTES" if seed % 7 else "MIN_SPARSE_GROUP_VALUES"
        monkeypatch.setattr(f"streamcca.config.{name}", 20_000 * (seed % 7))
    rng = np.random.default_rng(seed)
    n_rows, width = rng.integers(1, 1500), rng.choice([1, 3, 6, 21, 21, 130, 260])
    n_groups = rng.choice([1, 2, 7, 300 if width < 100 else 3])
    values = correlated(n_rows, width, seed, 1e8)
    values[:, 0] += (seed % 3 == 0) * 1e6 * (np.arange(n_rows) > n_rows // 50)  # the mean jumps
    values[:, 1::3] = np.where(rng.random(values[:, 1::3].shape) < 0.05, values[:, 1::3], 0)
    weights = rng.integers(0, 4, n_rows) * 0.7 if seed % 2 else None
    keys = rng.integers(n_groups, size=n_rows)
    keys = np.sort(keys) if seed % 5 == 0 else keys
    if seed % 4 < 3:
        for invalid_value in (np.nan, np.inf):
            values[rng.integers(n_rows, size=5), rng.integers(width, size=5)] = invalid_value
        keys[rng.integers(n_rows, size=3)] = -1
        if weights is not None:
            weights[rng.integers(n_rows)] = np.nan
    accumulator, reported = Accumulator(width), []
    for rows in np.split(
        np.arange(n_rows), np.unique([n_rows // 50, *rng.integers(n_rows, size=3)])
    ):
        if len(rows):
            levels = rng.permutation(np.unique(keys[rows][keys[rows] >= 0])).tolist()
            codes = np.array([levels.index(key) if key >= 0 else -1 for key in keys[rows]])
            incomplete = accumulator.add_block(
                split_into_buffers(values[rows], rng),
                None if weights is None else weights[rows],
                Labels(codes, levels),
            )
            reported.extend(rows[incomplete])
    is_complete = np.isfinite(values).all(axis=1) & (keys >= 0)
    is_complete &= weights is None or np.isfinite(weights)
    assert reported == np.flatnonzero(~is_complete).tolist()
    parts = accumulator.finish_moments()
    assert parts.keys() == set(keys[is_complete])
    for key, part in parts.items():
        rows = is_complete & (keys == key)
        assert_moments(part, values[rows], None if weights is None else weights[rows], 1e-11)


@pytest.mark.parametrize("width", [12, 140])
def test_add_block_tests_float32_per_group(width, rng):
    values, codes = correlated(24_000, width).astype("f4"), np.arange(24_000) % 3
    values[:, 2] = 0.1
    values[1::3, 1] = values[1::3, 0]  # collinear
    values[2::3, 3] = np.where(np.arange(8000) == 77, 1e-30, 0)  # underflows, and is not sampled
    accumulator = Accumulator(width, allow_single=True)
    for rows in np.split(np.arange(24_000), 2):
        accumulator.add_block([values[rows]], None, Labels(codes[rows], [0, 1, 2]))
    parts = accumulator.finish_moments()
    assert accumulator.used_single
    assert_moments(parts[0], values[0::3], None, 2e-6)
    assert_moments(parts[1], values[1::3])
    assert_moments(parts[2], values[2::3], None, 2e-6)


def test_add_block_reports_incomplete_row_of_zero_weight():
    assert Accumulator(2).add_block([np.array([[1, np.nan]])], np.zeros(1)).tolist() == [0]


def test_add_block_integers_beyond_float64_in_one_group(rng):
    codes = rng.integers(2, size=500)
    values = rng.integers(-50, 50, (500, 2)) + codes[:, None] * [2**62 + 1, 0]
    accumulator = Accumulator(2)
    accumulator.add_block([values], None, Labels(codes, ["small", "large"]))
    small = values - codes[:, None] * [2**62 + 1, 0]
    for code, part in enumerate(accumulator.finish_moments().values()):
        assert_close(part.cov, np.cov(small[codes == code].T), 1e-13)


@pytest.mark.parametrize("form", ["rows", "arrow", "sparse"])
@pytest.mark.parametrize("value", [1e200, 1e-200])
def test_add_block_names_column_out_of_range(form, value):
    values = correlated(60, 5)
    values[:, 3] = np.where(np.arange(60) == 7, value, 0)
    with pytest.raises(OutOfRangeError, match="3"):
        Accumulator(5).add_block(FORMS[form](values), None, Labels(np.arange(60) % 2, [0, 1]))


@pytest.mark.parametrize("n_levels", [3, 400])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_add_block_indicators_between_numbers(n_levels, is_sorted, rng):
    codes = (n_levels * rng.random(3000) ** 4).astype(int)  # the first level is frequent
    codes = np.sort(codes) if is_sorted else codes
    values, weights, levels = correlated(3000, 3, offset=1e8), rng.random(3000), range(n_levels)
    codes[5], reported = -1, []
    accumulator = Accumulator(3 + n_levels)
    for rows in np.split(np.arange(3000), 3):
        indicators = encode_one_hot(Labels(codes[rows], list(levels)), tuple(levels))
        assert scipy.sparse.issparse(indicators) == (n_levels > 3)
        buffers = [values[rows, 0], indicators, values[rows, 1:]]
        reported.extend(accumulator.add_block(buffers, weights[rows]))
    whole = np.column_stack([values[:, 0], codes[:, None] == levels, values[:, 1:]])
    assert reported == [5]
    assert_moments(accumulator.finish_ungrouped_moments(), whole[codes >= 0], weights[codes >= 0])


def test_add_block_unsorted_duplicate_sparse_entries(rng, monkeypatch):
    monkeypatch.setattr("streamcca.config.SPARSE_BAND_BYTES", 70)
    starts = np.r_[0, rng.poisson(3, 500).cumsum()]
    entries = rng.standard_normal(starts[-1]), rng.integers(60, size=starts[-1]), starts
    matrix = scipy.sparse.csr_array(entries, (500, 60))
    before, accumulator = matrix.indices.copy(), Accumulator(60)
    for start, stop in [(0, 40), (40, 500)]:
        accumulator.add_block([slice_csr_rows(matrix, start, stop)])
    assert np.array_equal(matrix.indices, before)
    assert_moments(accumulator.finish_ungrouped_moments(), matrix.toarray())


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_arrow_columns_index_like_array(dtype):
    values = correlated(100, 5).astype(dtype)
    values[[0, 4, 5, 50, 99], [0, 1, 1, 4, 2]], values[7, 3] = np.nan, np.inf
    buffer = to_arrow_columns(values)
    stored = [column.buffers()[1].to_pybytes() for column in buffer.batch.columns]
    assert (buffer.shape, buffer.dtype) == (values.shape, values.dtype)
    assert find_incomplete_rows([buffer[5:]]).tolist() == [0, 2, 45, 94]
    assert find_incomplete_rows([buffer]).tolist() == [0, 4, 5, 7, 50, 99]
    for key in np.s_[:, 3:60, 9:9, ::7, np.array([50, 2, 2]), (slice(4, 9), np.array([4, 1]))]:
        np.testing.assert_array_equal(to_dense([buffer[key]]), values[key])
    assert stored == [column.buffers()[1].to_pybytes() for column in buffer.batch.columns]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["f8", "f4", "i2"])
def test_apply_affine_map_every_buffer_type(form, dtype, rng):
    for width, n_outputs in [(1, 1), (4, 3), (7, 16), (10, 17)]:
        values = correlated(1100, width, offset=1e4).astype(dtype)
        matrix, offset = rng.standard_normal((width, n_outputs)), rng.standard_normal(n_outputs)
        matrix[-1], expected_rows = 0, [] if dtype == "i2" else [2, 1099]
        if expected_rows:
            values[expected_rows, -1] = np.nan, np.inf
        elif "arrow" in form or form == "swapped":
            values = values.astype(float)
        mapping = AffineMap(
            ["x"], list(map(str, range(n_outputs))), values[0].astype(float) + 0.5, matrix, offset
        )
        out = np.empty((1100, n_outputs), order="CF"[width % 2])
        incomplete = select_backend().apply_affine_map(FORMS[form](values), mapping, out)
        assert incomplete.tolist() == expected_rows
        expected = (np.delete(values, expected_rows, axis=0) - mapping.shift) @ matrix + offset
        assert_close(np.delete(out, expected_rows, axis=0), expected, 1e-13)


def test_add_block_releases_arrow_memory():
    before = pa.total_allocated_bytes()
    batch = pa.record_batch({"a": list(map(float, range(1000)))})
    assert pa.total_allocated_bytes() > before
    Accumulator(1).add_block([ArrowColumns(batch)])
    del batch
    assert pa.total_allocated_bytes() <= before


@pytest.mark.parametrize("types", [["f8", "f4"], ["i8"], ["U1"]])
def test_arrow_columns_rejects_other_types(types):
    with pytest.raises(TypeError, match="all float64 or all float32"):
        ArrowColumns(pa.record_batch({kind: np.ones(3).astype(kind) for kind in types}))


@pytest.mark.parametrize(
    ("buffers", "weights", "codes"),
    [
        ([np.ones(5), np.ones(4)], None, None),
        ([np.ones((5, 3))], None, None),
        ([np.ones((5, 2))], np.ones(4), None),
        ([np.ones((5, 2))], None, np.zeros(6, int)),
        ([np.ones((5, 2))], None, np.arange(5)),
    ],
)
def test_add_block_rejects_mismatched_shapes(buffers, weights, codes):
    with pytest.raises(ValueError, match=r"one length|codes must be below 2"):
        Accumulator(2).add_block(buffers, weights, None if codes is None else Labels(codes, [0, 1]))
