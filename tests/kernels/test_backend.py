"""A back end whose arrays NumPy cannot read, as on a GPU, serves the public interface."""

import operator
import subprocess
import sys
import types

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, assert_close, correlated

import streamcca as sc
from streamcca.kernels.backend import Backend, CovarianceProducts, Sums
from streamcca.kernels.buffers import ArrowColumns, to_dense


class DeviceArray:
    """An array that cannot be mixed with host arrays, or converted to one implicitly."""

    __array_ufunc__ = None

    def __init__(self, values, device):
        assert device == "mock:0"
        self.storage = values

    def __array__(self, dtype=None, copy=None):
        raise TypeError("A device array cannot be converted implicitly.")

    def __len__(self):
        return len(self.storage)

    def __getitem__(self, index):
        return DeviceArray(self.storage[index], "mock:0")

    def __setitem__(self, index, value):
        self.storage[index] = value if isinstance(value, int) else value.storage

    def diagonal(self, *axes):
        return DeviceArray(self.storage.diagonal(*axes), "mock:0")

    def all(self):
        return bool(self.storage.all())

    def apply_operator(self, function, other):
        return DeviceArray(function(self.storage, other.storage), "mock:0")

    def __add__(self, other):
        return self.apply_operator(operator.add, other)

    def __mul__(self, other):
        return self.apply_operator(operator.mul, other)

    def __truediv__(self, other):
        return self.apply_operator(operator.truediv, other)


class DeviceBackend(Backend):
    """Implements the interface from its documentation, without the NumPy back end."""

    xp = types.SimpleNamespace(
        float64=np.float64,
        asarray=DeviceArray,
        zeros=lambda shape, dtype, device: DeviceArray(np.zeros(shape, dtype), device),
        isfinite=lambda array: DeviceArray(np.isfinite(array.storage), "mock:0"),
    )
    device = "mock:0"
    arrow_columns = ArrowColumns

    def __init__(self):
        self.calls = []

    def to_numpy(self, array):
        if array.storage.ndim == 3:
            self.calls.append("matrix to host")
        return array.storage.copy()

    def compute_sums(self, block, shift, factors=None):
        self.calls.append("compute_sums")
        codes = np.zeros(block.row_count) if block.codes is None else block.codes
        weights = np.ones(block.row_count) if block.weights is None else block.weights
        values, results = to_dense(block.buffers).astype(shift.dtype), []
        for group, group_shift in enumerate(shift):
            rows, row_weights = values[codes == group] - group_shift, weights[codes == group]
            rows *= 1 if factors is None else factors[group]
            counts = len(rows), np.count_nonzero(row_weights), row_weights.sum()
            results.append((counts, row_weights @ rows, rows.T * row_weights @ rows))
        arrays = (np.array(each, float) for each in zip(*results, strict=True))
        return Sums(*(DeviceArray(array, self.device) for array in arrays))

    def multiply_covariance(self, blocks, center, directions, allow_single=False):
        self.calls.append("multiply_covariance")
        total = CovarianceProducts(0, np.zeros(directions.shape), np.zeros(directions.shape[1]))
        for block in blocks:
            rows = to_dense(block.buffers) - center.shift
            scores = (rows - center.remainder) @ directions
            scores *= 1 if block.weights is None else block.weights[:, None]
            total = total.merge_products(
                CovarianceProducts(len(rows), rows.T @ scores, scores.sum(axis=0))
            )
        return total

    def apply_affine_map(self, buffers, mapping, out):
        self.calls.append("apply_affine_map")
        rows = to_dense(buffers)
        out[:] = np.linalg.multi_dot([rows - mapping.shift, *mapping.factors]) + mapping.offset
        return np.flatnonzero(~np.isfinite(rows).all(axis=1))


@pytest.fixture
def backend(monkeypatch):
    backend = DeviceBackend()
    monkeypatch.setattr("streamcca.kernels.select_backend", lambda *arguments: backend)
    return backend


def test_scan_keeps_running_sums_on_device(backend):
    values = correlated(2000, 6, offset=1e8)
    stats = sc.scan(iter(np.split(values, 20)))
    assert_close(stats.cov(), np.cov(values.T - 1e8), 1e-12)
    assert backend.calls.count("compute_sums") >= 20
    assert backend.calls.count("matrix to host") <= 4  # once for each thread


@pytest.mark.parametrize("missing", ["drop", "mean"])
def test_scan_on_device_with_groups_weights_drift_and_missing_values(missing, backend, rng):
    frame = pd.DataFrame(correlated(3000, 4), columns=list("abcd"))
    frame.loc[100:, "a"] += 1e7
    frame.loc[rng.integers(3000, size=90), "b"] = np.nan
    frame["key"], frame["w"] = np.arange(3000) // 400 % 5, rng.integers(0, 4, 3000)
    batches = (frame[start : start + 50] for start in range(0, 3000, 50))
    stats = sc.scan(batches, by="key", weights="w", missing=missing)
    rows = frame.loc[frame.index.repeat(frame["w"]), list("abcd")]
    rows = rows.dropna() if missing == "drop" else rows.fillna(rows.mean())
    assert_close(stats.corr(), rows.corr(), 1e-10)
    assert "compute_sums" in backend.calls


@pytest.mark.parametrize("is_collinear", [False, True])
def test_scan_on_device_applies_float32_guard(is_collinear, backend):
    values = correlated(6000, 5).astype("f2").astype("f4")  # few digits, so columns are rescaled
    if is_collinear:
        values[:, 1] = values[:, 0]
    stats = sc.scan(values)
    assert stats.precision == ("double" if is_collinear else "single")
    assert_close(stats.cov(), np.cov(values.T), 1e-12 if is_collinear else 1e-5)
    assert "compute_sums" in backend.calls


def test_iterative_fit_and_transform_on_device(backend):
    values = correlated(300, 150)
    model = sc.PCA(2, solver="iterative").fit(values)
    left, singular_values, _ = np.linalg.svd(values - values.mean(axis=0), full_matrices=False)
    assert_close(abs(model.transform(values)), abs(left * singular_values)[:, :2], 1e-6)
    assert {"multiply_covariance", "apply_affine_map"} <= set(backend.calls)


def test_dense_scan_does_not_load_sparse_kernels():
    program = """
import sys, numpy as np, streamcca as sc
from streamcca import kernels
kernels.enable_numba()
sc.scan(np.random.default_rng(0).random((100, 3)))
print(*sorted(name for name in sys.modules if name.startswith("streamcca.kernels.numba")))
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert output.split() == ["streamcca.kernels.numba_backend", "streamcca.kernels.numba_columns"]
