"""The arithmetic on blocks of rows, and the one function that selects its back end."""

import functools
import os
from typing import NamedTuple

import numpy as np

from streamcca import config
from streamcca.kernels.backend import AffineMap, Backend
from streamcca.kernels.buffers import ColumnBuffers, count_columns, is_sparse
from streamcca.kernels.numpy_backend import NumpyBackend
from streamcca.types import Array

_NUMPY_BACKEND = NumpyBackend()
_is_numba_enabled = False
_missed_seconds = 0.0  # that Numba would have saved so far


class JobSize(NamedTuple):
    n_rows: int  # over all its tasks
    workers: int = 1  # threads that share them


def select_backend(
    seconds_saved: float = 0.0, row_count: int = 0, job: JobSize | None = None
) -> Backend:
    """Return the back end for `row_count` rows of `job`, on which Numba would save `seconds_saved`.

    Numba is loaded for a job that saves more than loading costs, or once large jobs have together
    missed that much. All later jobs use it. Small jobs never load it, however many there are.
    """
    global _missed_seconds
    if job and row_count and not _is_numba_enabled:
        block_seconds = seconds_saved / job.workers
        job_seconds = block_seconds * job.n_rows / row_count
        if job_seconds >= config.MIN_SAVED_SECONDS:
            _missed_seconds += block_seconds
            if max(job_seconds, _missed_seconds) >= config.NUMBA_LOAD_SECONDS:
                enable_numba()
    return _load_numba_backend() if _is_numba_enabled else _NUMPY_BACKEND


def enable_numba() -> None:
    """Use the Numba back end from now on, unless Numba's compiler is switched off."""
    global _is_numba_enabled
    _is_numba_enabled = os.environ.get("NUMBA_DISABLE_JIT", "0") in ("", "0")


@functools.cache
def _load_numba_backend() -> Backend:
    from streamcca.kernels.numba_backend import NumbaBackend

    return NumbaBackend()


def estimate_seconds_saved(buffers: ColumnBuffers, group_count: int) -> float:
    """Estimate how much less time `compute_sums` takes on `buffers` with Numba."""
    dense_buffers = [buffer for buffer in buffers if not is_sparse([buffer])]
    width = sum(map(count_columns, dense_buffers))
    seconds = 0.0
    if 0 < width <= config.MAX_COMPILED_COLUMNS:
        byte_count = len(dense_buffers[0]) * width * max(dense_buffers[0].dtype.itemsize, 4)
        seconds = byte_count * config.SAVED_SECONDS_PER_BYTE
    if is_sparse(buffers):
        lengths = sum(np.diff(buffer.indptr) for buffer in buffers if is_sparse([buffer]))
        pair_count = float(np.square(lengths, dtype=float).sum())
        return 2 * seconds + pair_count * config.SAVED_SECONDS_PER_PAIR
    if seconds and group_count > 1:
        return 2 * seconds + group_count * config.SAVED_SECONDS_PER_GROUP
    return seconds


def map_complete_rows(mapping: AffineMap, buffers: ColumnBuffers) -> Array:
    """Return the outputs of `mapping` for rows that are known to be finite."""
    out = np.empty((buffers[0].shape[0], len(mapping.names)))
    select_backend().apply_affine_map(buffers, mapping, out)
    return out
