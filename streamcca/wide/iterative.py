"""The iterative solver's basis, from passes that multiply the covariance by a few directions."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np

from streamcca import config, kernels
from streamcca.exceptions import InputError
from streamcca.execution import open_executor, run_reduction
from streamcca.execution.reduction import Progress, Reduction, Result
from streamcca.kernels.backend import ColumnCenter, CovarianceProducts, NumericBlock
from streamcca.kernels.buffers import limit_blas_threads
from streamcca.linalg.problem import (
    Basis,
    Problem,
    concatenate_scalings,
    get_view_roles,
    regress_covariates,
    scale_roles,
)
from streamcca.linalg.row_space import drop_unused_basis_levels
from streamcca.moments.moments import format_gigabytes, get_memory_bytes
from streamcca.query.blocks import Block
from streamcca.query.plan import Partition, ScanPlan
from streamcca.readers.base import Locality
from streamcca.reductions.column_statistics import (
    ColumnStatistics,
    ColumnStatisticsReduction,
    check_values,
    impute_from_covariates,
)
from streamcca.schema.features import COVARIATES, FeatureSchema
from streamcca.types import Array
from streamcca.wide import krylov
from streamcca.wide.krylov import SolverSpec
from streamcca.wide.spill import BlockCache, create_spill_directory, get_role_widths

_MAX_OFFSET_DEVIATIONS = 30  # of a mean that is not subtracted first; it costs three digits
# The data has changed if scores that should have the mean 0 have this share of their deviation.
_DOUBLE_TOLERANCE = 1e-10
_SINGLE_TOLERANCE = 1e-6
_MAX_SINGLE_DEVIATION = 1e8  # whose square float32 holds with a margin, as it does its inverse's


def get_view_widths(schema: FeatureSchema) -> list[int]:
    widths = get_role_widths(schema)
    return [widths[role] for role in get_view_roles(schema)]


def check_supported(spec: SolverSpec, plan: ScanPlan) -> None:
    """Raise InputError, before any row is read, if this solver cannot fit `spec` to `plan`."""
    if plan.is_stream:
        raise InputError(
            "solver='iterative' reads the rows several times, and a stream can be read only once. "
            "Write it to Parquet or Zarr first, and fit on that."
        )
    # The basis and its images, and the copies of a block that the tasks and the solver hold.
    vector_count = 0
    for sizes in krylov.plan_sizes(spec, get_view_widths(plan.schema)):
        vector_count += 2 * sizes.capacity + 10 * (sizes.width if sizes.is_whole else sizes.block)
    required_bytes = 8 * plan.schema.width * vector_count
    if required_bytes > get_memory_bytes():
        raise InputError(
            f"solver='iterative' needs about {format_gigabytes(required_bytes)} of memory for "
            f"{plan.schema.width:,} columns, and this machine has "
            f"{format_gigabytes(get_memory_bytes())}. Lower n_components, or select fewer columns."
        )


@contextlib.contextmanager
def compute_basis(spec: SolverSpec, plan: ScanPlan) -> Iterator[Basis]:
    """Yield the basis in which the solution of `spec` has converged."""
    check_supported(spec, plan)
    plan, imputation_pass_count = impute_from_covariates(plan)
    with (
        contextlib.closing(Progress(None, " passes")) as progress,
        create_spill_directory() as directory,
    ):
        covariance = _CovarianceOperator(plan.align_partitions(), progress, directory)
        statistics = covariance.statistics
        schema, counts = statistics.schema, statistics.counts
        variances = covariance.deviations**2
        fit = regress_covariates(schema, variances, covariance.compute_covariate_rows())
        scalings = scale_roles(schema, statistics.columns, variances, fit, spec.is_standardized)
        roles, widths = get_view_roles(schema), get_view_widths(schema)
        scaling = concatenate_scalings([scalings[role] for role in roles])
        factors, slopes = scaling.factors[:, None], scaling.slopes

        def multiply_scaled(use_single: bool, directions: Array) -> Array:
            directions = directions * factors
            if not len(slopes):
                return factors * covariance.multiply_directions(directions, use_single)
            directions = np.concatenate([directions, -slopes @ directions])
            images = covariance.multiply_directions(directions)
            return factors * (images[: len(factors)] - slopes.T @ images[len(factors) :])

        spans = [schema.role_slices[role] for role in roles]
        template = Problem(
            np.empty((0, 0)),
            spans,
            counts.weight,
            counts.positive_weight_count,
            fit.rank,
            None,
            widths,
        )
        is_cheap = covariance.is_in_memory and 2 * counts.sparse_value_count > counts.value_count
        sizes = krylov.plan_sizes(spec, widths, is_cheap)
        deviations = scaling.total_deviations, scaling.scaled_deviations
        iterate = functools.partial(krylov.iterate_subspace, spec, template, sizes, deviations)
        # Between short passes, BLAS's idle threads would spin on the cores that the next one needs.
        with limit_blas_threads() if is_cheap else contextlib.nullcontext():
            subspace = None
            if _should_try_single(spec, covariance) and not sizes[0].is_whole:
                with contextlib.suppress(krylov.TooRoughError):
                    subspace = iterate(functools.partial(multiply_scaled, True), True)
            subspace = subspace or iterate(functools.partial(multiply_scaled, False))
    basis = Basis(
        schema,
        scalings,
        subspace.problem,
        subspace.back_project,
        counts.row_count,
        statistics.drops.n_rows,
        "iterative",
        covariance.pass_count + imputation_pass_count,
        statistics.is_counted and not plan.columns.slopes,
    )
    yield drop_unused_basis_levels(basis)


class _CovarianceOperator:
    """The covariance matrix of the rows of `plan`, which is multiplied but never formed."""

    def __init__(self, plan: ScanPlan, progress: Progress, directory: str) -> None:
        self._plan, self._progress = plan, progress
        self.pass_count = 0
        schema, cache = plan.schema, None
        with open_executor(self.is_in_memory) as executor:
            needs_decoding = not self.is_in_memory or schema.chains or plan.lags
            should_cache = executor.in_process and needs_decoding
        if should_cache:
            if any(group.levels is not None for group in schema.variables):
                schema = self._run_pass(ColumnStatisticsReduction(schema)).schema
            cache = BlockCache(schema, directory)
        on_rows = cache.add_rows if cache else None
        self.statistics = self._run_pass(ColumnStatisticsReduction(schema, on_rows))
        check_values(self.statistics, plan)
        columns, counts = self.statistics.columns, self.statistics.counts
        self.statistics.drops.warn_many_dropped(counts.row_count)
        self.deviations = np.sqrt(columns.squares / (counts.weight - 1))
        is_far = np.abs(columns.shift) > _MAX_OFFSET_DEVIATIONS * self.deviations
        self._center = ColumnCenter(columns.shift, columns.remainder, is_far)
        if cache:
            self._plan = cache.replace_plan(plan)

    @property
    def is_in_memory(self) -> bool:
        return self._plan.localities == {Locality.MEMORY}

    def multiply_directions(self, directions: Array, use_single: bool = False) -> Array:
        """Multiply the covariance of all columns, in their own units, by (p, b) `directions`."""
        counts = self.statistics.counts
        reduction = _ProductReduction(self.statistics, self._center, directions, use_single)
        products = self._run_pass(reduction)
        # Rounding is relative to the scores or, where those cancel, to their terms.
        variances = np.abs(np.einsum("ij,ij->j", directions, products.images)) / counts.weight
        variances += self.deviations**2 @ directions**2
        tolerances = (_SINGLE_TOLERANCE if use_single else _DOUBLE_TOLERANCE) * np.sqrt(variances)
        if counts.incomplete_row_count:  # the imputed means were rounded
            tolerances += 1e-15 * (np.abs(self._center.shift) @ np.abs(directions))
        is_centered = np.abs(products.scores) <= counts.weight * tolerances
        if products.n_rows != counts.row_count or not is_centered.all():
            raise InputError(
                f"{self._plan.datasets[0].name} changed between two passes. Fit again once "
                "nothing writes to it, or write it to a file first if it is computed at random."
            )
        return products.images / (counts.weight - 1)

    def compute_covariate_rows(self) -> Array:
        """Return the covariances (c, p) of the covariates with all columns."""
        schema = self.statistics.schema
        span = schema.role_slices.get(COVARIATES)
        if span is None:
            return np.zeros((0, schema.width))
        rows = self.multiply_directions(np.eye(schema.width, span.stop - span.start, -span.start)).T
        is_constant = self.deviations == 0
        rows[:, is_constant] = rows[is_constant[span]] = 0
        return rows

    def _run_pass(self, reduction: Reduction[Result]) -> Result:
        # Threads that share one partition need a result each, where tasks would need many.
        result = run_reduction(self._plan, reduction, is_single_partition=self.is_in_memory)
        self.pass_count += 1
        self._progress.update(1)
        return result


def _should_try_single(spec: SolverSpec, covariance: _CovarianceOperator) -> bool:
    """Return whether float32 products, which take half the time, might be accurate enough."""
    counts, schema = covariance.statistics.counts, covariance.statistics.schema
    if spec.precision != "auto" or not spec.needs_only_eigenvalues:
        return False
    is_dense_single = not (counts.double_value_count or counts.sparse_value_count)
    is_large = counts.value_count >= config.MIN_FLOAT32_VALUES
    if COVARIATES in schema.role_slices or not (is_dense_single and is_large):
        return False
    deviations = covariance.deviations[covariance.deviations > 0]
    return bool((np.maximum(deviations, 1 / deviations) < _MAX_SINGLE_DEVIATION).all())


class _ProductReduction(Reduction[CovarianceProducts]):
    """Multiplies the matrix of centered cross products by `directions`."""

    def __init__(
        self,
        statistics: ColumnStatistics,
        center: ColumnCenter,
        directions: Array,
        use_single: bool,
    ) -> None:
        self._statistics = statistics
        self._arguments = center, directions, use_single
        self.products_per_row = 2 * directions.size
        # Sparse rows take less time, so a task needs more of them to amortize its merge.
        self.result_value_count = directions.size * round(1 / np.clip(statistics.density, 1 / 8, 1))

    def reduce_blocks(self, blocks: Iterator[Block], partition: Partition) -> CovarianceProducts:
        counts = self._statistics.counts
        job_size = kernels.JobSize(counts.row_count, partition.total_thread_count)
        seconds_saved = counts.sparse_value_count * config.SAVED_SECONDS_PER_ENTRY
        backend = kernels.select_backend(seconds_saved, counts.row_count, job_size)
        selections = map(self._statistics.select_complete_rows, blocks)
        rows = (NumericBlock(selection.buffers, selection.weights) for selection in selections)
        return backend.multiply_covariance(rows, *self._arguments)

    def merge_results(
        self, left: CovarianceProducts, right: CovarianceProducts
    ) -> CovarianceProducts:
        return left.merge_products(right)
