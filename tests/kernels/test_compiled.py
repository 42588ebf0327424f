"""When Numba is loaded, and what its kernels reject."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from helpers import ROOT, correlated

from streamcca import kernels
from streamcca.kernels import JobSize
from streamcca.kernels.accumulator import Accumulator
from streamcca.kernels.backend import NumericBlock


@pytest.fixture
def reset_gate(monkeypatch):
    monkeypatch.setattr(kernels, "_is_numba_enabled", False)
    monkeypatch.setattr(kernels, "_missed_seconds", 0.0)


def selects_numba(seconds_saved):
    backend = kernels.select_backend(seconds_saved, 100, JobSize(100))
    return type(backend).__name__ == "NumbaBackend"


def run_program(program, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    process = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    return process.stdout.decode().split()


def test_scan_of_small_input_does_not_import_numba():
    program = """
import sys, numpy as np, streamcca as sc
values = np.random.default_rng(0).random((200_000, 10))
print(sc.scan(values, folds=5).n_rows, "numba" in sys.modules)
"""
    assert run_program(program) == ["200000", "False"]


@pytest.mark.usefixtures("reset_gate")
@pytest.mark.parametrize(
    ("job", "is_loaded"),
    [(None, False), (JobSize(10**6), False), (JobSize(10**9), True), (JobSize(10**9, 1000), False)],
)
def test_add_block_selects_backend_by_job_size(job, is_loaded):
    Accumulator(8, job=job).add_block([correlated(100, 8)])
    assert selects_numba(0.0) == is_loaded


@pytest.mark.usefixtures("reset_gate")
def test_select_backend_adds_up_only_large_jobs():
    assert not any(selects_numba(0.001) for _ in range(10_000))
    assert not selects_numba(0.1)
    assert any(selects_numba(0.1) for _ in range(20))
    assert selects_numba(0.001)


@pytest.mark.usefixtures("reset_gate")
def test_select_backend_honors_numba_disable_jit(monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    assert not selects_numba(1000.0)


KERNEL_MODULE = """
from numba import types
from streamcca.kernels.numba_columns import compile_entry

@compile_entry(types.int64(types.int64))
def double(number):
    return 2 * number
"""


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("size", [0, 100])
def test_compile_entry_rebuilds_truncated_cache(suffix, size, tmp_path):
    def load_kernel():
        return runpy.run_path(str(tmp_path / "kernel.py"), run_name=__name__)["double"]

    (tmp_path / "kernel.py").write_text(KERNEL_MODULE)
    (path,) = Path(load_kernel().stats.cache_path).glob(f"*.{suffix}")
    os.truncate(path, size)
    assert load_kernel()(21) == 42
    assert load_kernel().stats.cache_hits


def test_compile_entry_without_writable_cache(tmp_path):
    (tmp_path / "file").touch()
    unwritable = str(tmp_path / "file" / "cache")
    # A file instead of each directory, since permissions do not stop root.
    (tmp_path / "__pycache__").touch()
    (tmp_path / "kernel.py").write_text(KERNEL_MODULE)
    program = "from kernel import double; print(double(21), double.stats.cache_path)"
    variables = dict.fromkeys(["NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"], unwritable)
    assert run_program(program, PYTHONPATH=f"{ROOT}{os.pathsep}{tmp_path}", **variables) == [
        "42",
        "None",
    ]


@pytest.mark.parametrize(
    "rows",
    [
        NumericBlock([np.ones(5), np.ones(4)]),
        NumericBlock([np.ones((5, 3))]),
        NumericBlock([np.ones((5, 2))], weights=np.ones(4)),
        NumericBlock([np.ones((5, 2))], codes=np.zeros(4, int)),
        NumericBlock([np.ones((5, 2))], codes=np.arange(5)),
        NumericBlock([np.ones((5, 2), complex)]),
        NumericBlock([np.ones((5, 2), object)]),
        NumericBlock([np.ones((5, 2, 1))]),
        NumericBlock([scipy.sparse.csr_array((5, 2))]),
    ],
)
def test_compute_fused_sums_validates_block(rows):
    from streamcca.kernels.numba_backend import compute_fused_sums

    with pytest.raises((TypeError, ValueError), match=r"buffer|codes must be below|cannot read"):
        compute_fused_sums(rows, np.zeros((1, 2)), None)


@pytest.mark.parametrize(("part", "value"), [("indices", 3), ("indices", -1), ("indptr", 99)])
def test_multiply_sparse_validates_indices(part, value):
    from streamcca.kernels.numba_sparse import multiply_sparse

    matrix = scipy.sparse.csr_array(np.eye(3))
    getattr(matrix, part)[-1] = value
    with pytest.raises(ValueError, match="outside"):
        multiply_sparse(matrix, None, np.empty((3, 3)))
