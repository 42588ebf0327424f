"""Reductions for data that is too wide for a covariance matrix: they treat each column alone."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from streamcca.exceptions import InputError
from streamcca.execution import run_reduction
from streamcca.execution.reduction import Reduction
from streamcca.kernels.buffers import (
    NO_ROWS,
    ColumnBuffers,
    is_sparse,
    take_columns,
    take_rows,
    to_dense,
)
from streamcca.kernels.missing_values import (
    apply_missing_rule,
    compute_column_moments,
    impute_values,
)
from streamcca.linalg.decomposition import solve_least_squares
from streamcca.linalg.problem import find_linked_columns, get_view_roles
from streamcca.moments.missing import IMPUTING_RULES, DroppedRowCounts
from streamcca.moments.moments import ColumnMoments, Moments, format_gigabytes, get_memory_bytes
from streamcca.moments.stats import check_enough_rows
from streamcca.query.blocks import Block, build_range_error
from streamcca.query.plan import Partition, ScanPlan
from streamcca.reductions.sampling import Sample
from streamcca.schema.features import COVARIATES, FeatureSchema
from streamcca.types import Array

_RESULT_COPY_COUNT = 8  # held at once by the tasks and their merges


class SelectedRows(NamedTuple):
    """The rows of a block that the `missing` rule does not drop."""

    buffers: ColumnBuffers
    weights: Array
    indices: Array  # in the block
    dropped_indices: Array
    incomplete_count: int  # of the selected rows


def select_rows(
    block: Block, schema: FeatureSchema, incomplete: Array | None = None
) -> SelectedRows:
    """Drop rows of `block` by its `missing` rule. `incomplete=NO_ROWS` skips the search for NaN."""
    buffers = block.get_features(list(block.columns.roles), schema)
    missing = block.columns.missing
    dropped, imputed = apply_missing_rule(missing, buffers, block.mask_unlabeled(), incomplete)
    indices = np.delete(np.arange(block.n_rows), dropped)
    if len(dropped):
        buffers = take_rows(buffers, indices)
    weights = np.ones(len(indices)) if block.weights is None else block.weights[indices]
    return SelectedRows(buffers, weights, indices, dropped, len(imputed))


class Counts(NamedTuple):
    row_count: int = 0
    positive_weight_count: int = 0
    weight: float = 0.0
    fractional_weight_count: int = 0
    incomplete_row_count: int = 0  # under a rule that imputes
    value_count: int = 0  # as stored
    sparse_value_count: int = 0
    double_value_count: int = 0  # of any type but float32


@dataclass(frozen=True)
class ColumnStatistics:
    """The mean and variance of each column, and counts of the rows and values."""

    schema: FeatureSchema  # with all levels
    columns: ColumnMoments
    counts: Counts = field(default_factory=Counts)
    drops: DroppedRowCounts = field(default_factory=DroppedRowCounts)

    @property
    def means(self) -> Array:
        return self.columns.shift + self.columns.remainder

    @property
    def density(self) -> float:
        """The fraction of the values that are stored, which is below 1 for sparse data."""
        return self.counts.value_count / max(self.counts.row_count * self.schema.width, 1)

    @property
    def is_counted(self) -> bool:
        """See `Basis`."""
        is_inexact = self.counts.incomplete_row_count or self.counts.fractional_weight_count
        return not (is_inexact or self.schema.has_covariates_by_view)

    def reindex_columns(self, schema: FeatureSchema) -> ColumnMoments:
        """Return the moments of the columns of `schema`, which may have more levels."""
        if schema.width == self.schema.width:
            return self.columns
        return self.columns.take_columns(schema.locate_columns(self.schema), self.counts.weight)

    def select_complete_rows(self, block: Block) -> SelectedRows:
        """Select the rows of `block` that were counted, and impute their missing values."""
        schema = self.schema if block.get_levels() else block.columns.schema
        needs_search = self.drops.n_rows and block.columns.missing not in IMPUTING_RULES
        rows = select_rows(block, schema, None if needs_search else NO_ROWS)
        if self.counts.incomplete_row_count:
            return rows._replace(buffers=impute_values(rows.buffers, self.means))
        return rows


class ColumnStatisticsReduction(Reduction[ColumnStatistics]):
    """`on_rows` receives the selected rows of each block, and must be in the same process."""

    def __init__(
        self,
        schema: FeatureSchema,
        on_rows: Callable[[Block, SelectedRows, Partition], None] | None = None,
    ) -> None:
        self._schema, self._on_rows = schema, on_rows
        self.result_value_count = 128 * schema.width  # merges are slow, and rows may be sparse

    def reduce_blocks(self, blocks: Iterator[Block], partition: Partition) -> ColumnStatistics:
        schema = self._schema
        total = ColumnStatistics(schema, ColumnMoments.create_empty(schema.width))
        for block in blocks:
            if levels := block.get_levels():
                schema = schema.with_levels(levels)
            rows = select_rows(block, schema)
            drops = block.record_dropped_rows(block.with_predecessors(rows.dropped_indices))
            if self._on_rows and len(rows.indices):
                self._on_rows(block, rows, partition)
            buffers, weights = rows.buffers, rows.weights
            positive_rows = np.flatnonzero(weights)
            if len(positive_rows) < len(weights):
                buffers, weights = take_rows(buffers, positive_rows), weights[positive_rows]
            columns = ColumnMoments.create_empty(schema.width)
            if buffers and len(weights):
                columns = compute_column_moments(buffers, weights)
            statistics = ColumnStatistics(schema, columns, _count_values(rows), drops)
            total = self.merge_results(total, statistics)
        return total

    def merge_results(self, left: ColumnStatistics, right: ColumnStatistics) -> ColumnStatistics:
        has_levels = any(group.levels for group in right.schema.variables)
        schema = left.schema.merge_levels(right.schema) if has_levels else left.schema
        counts = Counts._make(map(operator.add, left.counts, right.counts))
        with np.errstate(all="ignore"):
            columns = left.reindex_columns(schema).merge_moments(right.reindex_columns(schema))
        return ColumnStatistics(schema, columns, counts, left.drops + right.drops)


def _count_values(rows: SelectedRows) -> Counts:
    value_counts = np.zeros(3, int)
    for buffer in rows.buffers:
        count = buffer.nnz if is_sparse([buffer]) else int(np.prod(buffer.shape))
        value_counts += count, count * is_sparse([buffer]), count * (buffer.dtype != np.float32)
    return Counts(
        len(rows.weights),
        int(np.count_nonzero(rows.weights)),
        float(rows.weights.sum()),
        int(np.count_nonzero(rows.weights % 1)),
        rows.incomplete_count,
        *value_counts.tolist(),
    )


def check_values(statistics: ColumnStatistics, plan: ScanPlan) -> None:
    """Raise InputError if the rows of `plan`, which gave `statistics`, have no covariance."""
    counts, schema, name = statistics.counts, statistics.schema, plan.datasets[0].name
    moments = replace(Moments.create_empty(0, counts.row_count), weight=counts.weight)
    check_enough_rows(moments, statistics.drops.n_rows)
    if plan.columns.missing == "pairwise" and counts.incomplete_row_count:
        raise build_pairwise_error()
    is_empty = statistics.columns.weight <= 0
    if is_empty.any():
        raise build_empty_column_error(name, schema.columns[is_empty.argmax()])
    squares = statistics.columns.squares
    is_in_range = (squares == 0) | ((squares > 1e-290) & (squares < 1e290))
    if not is_in_range.all():
        raise build_range_error(name, schema.columns[is_in_range.argmin()])


def build_pairwise_error() -> InputError:
    return InputError(
        "missing='pairwise' needs the whole covariance matrix, which the Gram and iterative "
        "solvers never form. Use missing='mean', or solver='covariance' if the matrix fits in "
        "memory."
    )


def build_empty_column_error(origin: str, column: str) -> InputError:
    return InputError(f"{origin}, column {column!r} has no value for missing='mean'. Exclude it.")


@dataclass(repr=False)
class _LoadRows(Reduction[list[tuple[Array, Array, Array]]]):
    """Lists the row numbers, weights and dense values of each block."""

    statistics: ColumnStatistics
    needs_row_order = True

    def reduce_blocks(
        self, blocks: Iterator[Block], partition: Partition
    ) -> list[tuple[Array, Array, Array]]:
        results = []
        for block in blocks:
            buffers, weights, indices, *_ = self.statistics.select_complete_rows(block)
            values = to_dense([np.empty((len(indices), 0)), *buffers])
            results.append((block.position + indices, weights, values))
        return results


def load_rows(plan: ScanPlan, statistics: ColumnStatistics) -> Sample:
    """Load the rows that `statistics` counted, in order, with their missing values imputed."""
    blocks = run_reduction(plan, _LoadRows(statistics))
    rows, weights, values = map(np.concatenate, zip(*blocks, strict=True))
    matrices = {role: values[:, span] for role, span in statistics.schema.role_slices.items()}
    return Sample(statistics.schema, matrices, weights, None, rows)


def impute_from_covariates(plan: ScanPlan, missing: str = "mean") -> tuple[ScanPlan, int]:
    """Return a plan that predicts missing values, if its rule is `missing` and would link columns.

    The second result is the number of passes that this took.
    """
    if plan.columns.missing != missing or COVARIATES not in plan.schema.role_slices:
        return plan, 0
    plan = plan.align_partitions()
    statistics = run_reduction(plan, ColumnStatisticsReduction(plan.schema))
    schema, present_weights = statistics.schema, statistics.columns.weight
    missing_shares = 1 - present_weights / (statistics.counts.weight or 1)
    is_linked = find_linked_columns(schema, missing_shares, missing)
    if not is_linked.any():
        return plan, 1
    equations = run_reduction(plan, _NormalEquations(statistics, is_linked))
    coefficients = np.zeros((equations.shape[1], schema.width))
    for role in get_view_roles(schema):
        terms = np.flatnonzero([True, *schema.mask_covariates(role)])
        span = schema.role_slices[role]
        for column, system in zip(np.flatnonzero(is_linked), equations, strict=True):
            if span.start <= column < span.stop:
                gram_matrix = system[np.ix_(terms, terms)]
                coefficients[terms, column] = solve_least_squares(gram_matrix, system[terms, -1])
    means = statistics.means + coefficients[0]
    means[present_weights == 0] = np.nan  # a column without values stays missing
    role_means = {role: means[span] for role, span in schema.role_slices.items()}
    slopes = {role: coefficients[1:, schema.role_slices[role]] for role in get_view_roles(schema)}
    return plan.derive(schema=schema, means=role_means, slopes=slopes), 2


class _NormalEquations(Reduction[Array]):
    """Sums [DᵀWD | DᵀWx] for each selected column x, over the rows in which it has a value.

    D is the design matrix: a column of ones, and the centered covariates.
    """

    def __init__(self, statistics: ColumnStatistics, is_selected: Array) -> None:
        self._schema, self._means = statistics.schema, statistics.means
        self._is_selected = is_selected
        covariate_count = len(self._schema.list_features(COVARIATES))
        column_count = int(is_selected.sum())
        self._shape = column_count, covariate_count + 1, covariate_count + 2
        self.products_per_row = self.result_value_count = int(np.prod(self._shape))
        required_bytes = 8 * _RESULT_COPY_COUNT * self.result_value_count
        if required_bytes > get_memory_bytes():
            raise InputError(
                f"Regressing {column_count:,} incomplete columns on {covariate_count:,} covariates "
                f"needs about {format_gigabytes(required_bytes)} of memory. "
                "Use fewer covariates, or missing='drop'."
            )

    def reduce_blocks(self, blocks: Iterator[Block], partition: Partition) -> Array:
        sums = np.zeros(self._shape)
        is_covariate = np.zeros_like(self._is_selected)
        is_covariate[self._schema.role_slices[COVARIATES]] = True
        for block in blocks:
            buffers, weights, *_ = select_rows(block, self._schema, NO_ROWS)
            covariates = to_dense(take_columns(buffers, is_covariate)) - self._means[is_covariate]
            design = np.column_stack([np.ones(len(weights)), covariates])
            weighted_design = design * weights[:, None]
            values = to_dense(take_columns(buffers, self._is_selected))
            values -= self._means[self._is_selected]
            is_present = 1.0 - np.isnan(values)
            for index, term in enumerate(design.T):
                sums[:, :, index] += is_present.T @ (weighted_design * term[:, None])
            sums[:, :, -1] += np.nan_to_num(values, copy=False).T @ weighted_design
        return sums
