"""Draw a bounded, uniform sample of rows, for landmarks and plots."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamcca.exceptions import InputError
from streamcca.execution import run_reduction
from streamcca.execution.reduction import Reduction
from streamcca.kernels.buffers import take_rows, to_dense
from streamcca.query.blocks import Block, Values
from streamcca.query.plan import Partition, ScanPlan
from streamcca.schema.categorical import Labels, encode_one_hot, hash_splitmix64
from streamcca.schema.features import FeatureSchema
from streamcca.types import Array


@dataclass(frozen=True)
class Sample:
    schema: FeatureSchema  # with the levels of all rows, sampled or not
    matrices: dict[str, Array]  # by role, before any kernel map
    weights: Array | None
    labels: Array | None  # of `by`
    rows: Array  # indices in the source, if its fragments' row counts are known


class _PartialSample(NamedTuple):
    schema: FeatureSchema
    arrays: Mapping[Hashable, Array]  # by (role, index of the ColumnRef), or by a plain name


@dataclass(frozen=True)
class _SampleRows(Reduction[_PartialSample]):
    """Selects the `size` rows with the smallest random keys, which are a uniform sample."""

    schema: FeatureSchema
    size: int | None
    seed: int

    def reduce_blocks(self, blocks: Iterator[Block], partition: Partition) -> _PartialSample:
        sample = _PartialSample(self.schema, {})
        for block in blocks:
            keys = hash_splitmix64(block.position + np.arange(block.n_rows), self.seed)
            is_candidate = np.ones(block.n_rows, bool)
            if self.size and block.weights is not None:
                is_candidate = block.weights != 0
            if self.size and len(sample.arrays.get("keys", ())) == self.size:
                is_candidate &= keys < sample.arrays["keys"][-1]
            rows = np.flatnonzero(is_candidate)
            if len(rows) and len(incomplete := block.find_incomplete(rows)):
                block.check_missing_values(rows[incomplete])
                rows = np.delete(rows, incomplete)
            arrays: dict[Hashable, Array] = {"keys": keys[rows], "rows": rows + block.position}
            for role, values in block.values.items():
                for index, value in enumerate(values):
                    arrays[role, index] = _take_values(value, rows)
            if block.by is not None:
                arrays["by"] = _take_values(block.by, rows)
            if block.weights is not None:
                arrays["weights"] = block.weights[rows]
            schema = sample.schema.with_levels(block.get_levels())
            sample = self.merge_results(sample, _PartialSample(schema, arrays))
        return sample

    def merge_results(self, left: _PartialSample, right: _PartialSample) -> _PartialSample:
        arrays = left.arrays or right.arrays
        if left.arrays and right.arrays:
            arrays = {name: np.concatenate([arrays[name], right.arrays[name]]) for name in arrays}
        if self.size and arrays:
            selected = np.argsort(arrays["keys"])[: self.size]
            arrays = {name: values[selected] for name, values in arrays.items()}
        return _PartialSample(left.schema.merge_levels(right.schema), arrays)


def _take_values(value: Values, rows: Array) -> Array:
    """Return the labels of `rows` as a vector, or their numbers as a matrix."""
    if isinstance(value, Labels):
        return np.fromiter(value.levels, object)[value.codes[rows]]
    return to_dense(take_rows(value, rows))


def sample_rows(plan: ScanPlan, size: int | None, seed: int = 0) -> Sample:
    """Draw up to `size` complete rows of positive weight or, with None, all complete rows."""
    schema, arrays = run_reduction(plan.load_row_counts(), _SampleRows(plan.schema, size, seed))
    if not len(arrays.get("rows", ())):
        raise InputError(
            f"{plan.datasets[0].name} has 0 sample(s) that are complete and of non-zero weight."
        )
    order = np.argsort(arrays["keys" if size else "rows"])
    arrays = {name: values[order] for name, values in arrays.items()}
    matrices = {}
    for role, refs in plan.columns.roles.items():
        buffers = [arrays[role, index] for index in range(len(refs))]
        levels = (group.levels for group in schema.get_variables(role) if group.levels is not None)
        matrices[role] = to_dense(
            [_encode_labels(b, next(levels)) if b.ndim == 1 else b for b in buffers]
        )
    return Sample(schema, matrices, arrays.get("weights"), arrays.get("by"), arrays["rows"])


def _encode_labels(labels: Array, levels: tuple[object, ...]) -> Array:
    codes = {level: code for code, level in enumerate(levels)}
    return encode_one_hot(
        Labels(np.array([codes[label] for label in labels]), list(levels)), levels
    )
