"""Store rows that have been decoded once, so that later passes need not decode them again."""

import contextlib
import functools
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from streamcca import config
from streamcca.execution import run_reduction
from streamcca.execution.reduction import Reduction
from streamcca.kernels.buffers import (
    ColumnBuffer,
    ColumnBuffers,
    is_sparse,
    to_matrices,
)
from streamcca.moments.moments import get_memory_bytes
from streamcca.query.blocks import Block, take_features
from streamcca.query.plan import Partition, ScanPlan, plan_matrices
from streamcca.readers.base import (
    Batch,
    Batching,
    ColumnRequest,
    Dataset,
    DeferredFragment,
    Fragment,
    Locality,
    Panel,
    SupportsPanels,
)
from streamcca.reductions.column_statistics import SelectedRows
from streamcca.schema.features import FeatureSchema
from streamcca.types import Array


def get_role_widths(schema: FeatureSchema) -> dict[str, int]:
    return {role: span.stop - span.start for role, span in schema.role_slices.items()}


def create_spill_directory() -> tempfile.TemporaryDirectory[str]:
    import dask.config

    return tempfile.TemporaryDirectory(dir=dask.config.get("temporary-directory", None))


@dataclass(frozen=True)
class _SpilledArray:
    """An array in a file of its own, which holds only its values, in C order."""

    path: str
    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        return np.memmap(self.path, self.dtype, "r", shape=self.shape)


def _spill_array(directory: str, array: Array) -> Array | _SpilledArray:
    """Write `array` to `directory`. `np.asarray` of the result maps it into memory."""
    if not array.size:  # an empty file cannot be mapped
        return array.copy()
    path = os.path.join(directory, os.urandom(8).hex())
    with open(path, "wb") as file:
        file.write(np.ascontiguousarray(array).data)
    return _SpilledArray(path, array.dtype, array.shape)


class _MatrixFragment(Fragment):
    """One batch, whose matrices `load` returns."""

    n_rows: int

    def __init__(
        self,
        name: str,
        rows: range | Array,
        load: Callable[[], list[ColumnBuffer]],
        locality: Locality,
    ) -> None:
        self.name, self.n_rows, self.locality = name, len(rows), locality
        self._rows, self._load = rows, load

    def find_split_offset(self, row: int) -> int:
        return self.n_rows if row else 0

    def read_batches(
        self, requests: Sequence[ColumnRequest], start: int, stop: int | None, batching: Batching
    ) -> Iterator[Batch]:
        yield Batch(self._load(), self.name, self._rows)


class _MatrixDataset(Dataset):
    def __init__(self, fragments: Sequence[Fragment]) -> None:
        self.name, self.fragments = fragments[0].name, fragments


def plan_transpose(plan: ScanPlan, row_count: int, directory: str) -> tuple[ScanPlan, bool]:
    """Return a plan whose rows are the columns of the first role, and whether it spilled them.

    Each batch is a panel, whose `rows` are the indices of those columns.
    """
    panel_width = max(config.PANEL_VALUES // row_count, config.MIN_PANEL_COLUMNS)
    panels = _find_stored_panels(plan, panel_width)
    is_spilled = not panels
    is_deferred = any(isinstance(each.fragments[0], DeferredFragment) for each in plan.datasets)
    is_local = is_spilled or is_deferred or plan.localities != {Locality.ANYWHERE}
    locality = Locality.MEMORY if is_local else Locality.ANYWHERE
    if is_spilled:
        blocks = run_reduction(plan, _SpillPanels(directory, panel_width), is_local=True)
        columns = np.arange(next(iter(plan.schema.role_slices.values())).stop)
        for indices in np.split(columns, columns[panel_width::panel_width]):
            panels.append((indices, functools.partial(_load_spilled_panel, blocks, indices)))
    fragments = [_MatrixFragment(plan.datasets[0].name, *panel, locality) for panel in panels]
    return plan_matrices(_MatrixDataset(fragments), {"x": row_count}), is_spilled


def _find_stored_panels(
    plan: ScanPlan, panel_width: int
) -> list[tuple[Array, Callable[[], list[ColumnBuffer]]]]:
    """Return the column indices and loader of each panel, if the source is stored by columns."""
    panels: list[tuple[Array, Callable[[], list[ColumnBuffer]]]] = []
    offset = 0
    for ref in next(iter(plan.columns.roles.values())):
        dataset = plan.datasets[ref.dataset]
        if plan.columns.slopes or not (isinstance(dataset, SupportsPanels) and ref.is_stored):
            return []
        stored_panels = dataset.split_panels(panel_width)
        if not (stored_panels and ref.width):
            return []
        features = np.arange(ref.width)
        if ref.features is not None:
            features = features[ref.features]
        column_indices = np.full(ref.width, -1)
        column_indices[features] = offset + np.arange(len(features))
        offset += len(features)
        for panel in stored_panels:
            indices = column_indices[panel.columns]
            is_used = indices >= 0
            if is_used.any():
                load = functools.partial(_load_stored_panel, panel, is_used)
                panels.append((indices[is_used], load))
    return panels


def _load_stored_panel(panel: Panel, is_used: Array) -> list[ColumnBuffer]:
    return [panel.load().compress(is_used, axis=1).T]


_SpilledBlock = tuple[int, Array | _SpilledArray]  # the row count, and one panel after another


@dataclass
class _SpillPanels(Reduction[list[_SpilledBlock]]):
    """Spills the first role. Reading rows once for each panel would take quadratic time."""

    directory: str
    panel_width: int
    needs_row_order = True

    def reduce_blocks(self, blocks: Iterator[Block], partition: Partition) -> list[_SpilledBlock]:
        results = []
        for block in blocks:
            role = next(iter(block.columns.roles))
            matrix = _join_columns(block.get_features([role], block.columns.schema))
            if is_sparse([matrix]):
                matrix = matrix.toarray()
            starts = range(self.panel_width, matrix.shape[1], self.panel_width)
            panels = np.concatenate(np.split(matrix, starts, axis=1), axis=None)
            results.append((block.n_rows, _spill_array(self.directory, panels)))
        return results


def _load_spilled_panel(blocks: Sequence[_SpilledBlock], columns: Array) -> list[ColumnBuffer]:
    chunks = []
    for row_count, panels in blocks:
        values = np.asarray(panels)[row_count * columns[0] : row_count * (columns[-1] + 1)]
        chunks.append(values.reshape(row_count, -1).copy())  # each map holds a file descriptor
    return [np.concatenate(chunks).T]


def _join_columns(buffers: ColumnBuffers) -> ColumnBuffer:
    """Return `buffers` as one matrix, without a copy if there is only one."""
    matrices = to_matrices(buffers)
    if len(matrices) == 1:
        return matrices[0]
    if is_sparse(matrices):
        import scipy.sparse

        return scipy.sparse.hstack(list(map(scipy.sparse.csr_array, matrices)), "csr")
    return np.concatenate(matrices, axis=1)


# The shape, and the values or a sparse matrix's data, indices and indptr.
_CachedMatrix = tuple[tuple[int, ...], list[Array | _SpilledArray]]


class BlockCache:
    """Collects blocks from the threads of one pass. `schema` must have all their levels.

    Blocks are held in memory or, past its limit, in files that fit the page cache. Past that limit
    too, all are discarded.
    """

    def __init__(self, schema: FeatureSchema, directory: str) -> None:
        self._schema, self._directory = schema, directory
        self._lock = threading.Lock()
        self._blocks: dict[int, list[_CachedMatrix]] | None = {}  # by position: roles and weights
        self._total_bytes = 0
        memory = get_memory_bytes()
        cache_bytes = config.MAX_CACHED_MEMORY_SHARE * memory
        self._max_memory_bytes = min(config.MAX_CACHED_BYTES, cache_bytes)
        free_bytes = shutil.disk_usage(directory).free
        max_disk_bytes = min(config.MAX_SPILLED_MEMORY_SHARE * memory, free_bytes / 2)
        self._max_bytes = max(max_disk_bytes, self._max_memory_bytes)

    def add_rows(self, block: Block, rows: SelectedRows, partition: Partition) -> None:
        blocks = self._blocks
        if blocks is None:
            return
        buffers, spans = to_matrices(rows.buffers), self._schema.role_slices.values()
        role_matrices = [_join_columns(take_features(buffers, span)) for span in spans]
        decomposed = [(m.shape, _decompose_matrix(m)) for m in (*role_matrices, rows.weights)]
        block_bytes = sum(array.nbytes for _, arrays in decomposed for array in arrays)
        estimated_bytes = block_bytes * (partition.total_row_count or block.n_rows) / block.n_rows
        with self._lock:
            self._total_bytes += block_bytes
            total_bytes = self._total_bytes
        if total_bytes <= self._max_bytes and estimated_bytes <= 2 * self._max_bytes:
            is_small = max(total_bytes, estimated_bytes) <= self._max_memory_bytes
            store = np.array if is_small else functools.partial(_spill_array, self._directory)
            with contextlib.suppress(OSError):  # a full disk only costs time
                blocks[block.position] = [(s, list(map(store, arrays))) for s, arrays in decomposed]
                return
        self._blocks = None

    def replace_plan(self, plan: ScanPlan) -> ScanPlan:
        """Return a plan of the rows cached from `plan`, or `plan` itself if they were too many."""
        if self._blocks is None:
            return plan
        fragments = []
        for _, block in sorted(self._blocks.items()):
            rows = range(block[0][0][0])
            load = functools.partial(_load_matrices, block)
            fragments.append(_MatrixFragment(plan.datasets[0].name, rows, load, Locality.MEMORY))
        widths = get_role_widths(self._schema)
        return plan_matrices(_MatrixDataset(fragments), widths, True, plan.columns.missing)


def _decompose_matrix(matrix: ColumnBuffer) -> list[Array]:
    if not is_sparse([matrix]):
        return [matrix]
    return [matrix.data, *(a.astype(np.int32, copy=False) for a in (matrix.indices, matrix.indptr))]


def _load_matrices(block: Sequence[_CachedMatrix]) -> list[ColumnBuffer]:
    results = []
    for shape, stored_arrays in block:
        arrays = tuple(map(np.asarray, stored_arrays))
        if len(arrays) == 1:
            results.append(arrays[0])
        else:
            import scipy.sparse

            results.append(scipy.sparse.csr_array(arrays, shape))
    return results
