"""The Gram solver's basis: the space that the rows span, from their Gram matrix Z Zᵀ.

Z is a view after centering, weighting, regressing out the covariates, and scaling. A wide view is
read in panels of columns, and the others are loaded whole.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from streamcca.exceptions import InputError, format_cell_position
from streamcca.execution import run_reduction
from streamcca.execution.reduction import Reduction
from streamcca.kernels.accumulator import Accumulator
from streamcca.kernels.buffers import center_columns
from streamcca.kernels.missing_values import apply_missing_rule
from streamcca.linalg.problem import (
    Basis,
    ColumnScaling,
    concatenate_scalings,
    get_view_roles,
    resolve_component_count,
)
from streamcca.linalg.row_space import (
    ReducedView,
    RowScaler,
    build_row_problem,
    drop_unused_basis_levels,
)
from streamcca.moments.missing import warn_many_dropped
from streamcca.moments.moments import Moments, format_gigabytes, get_max_width, get_memory_bytes
from streamcca.moments.stats import check_enough_rows
from streamcca.query.blocks import Block, ColumnRef, build_not_finite_error
from streamcca.query.plan import Partition, ScanPlan
from streamcca.reductions.column_statistics import (
    ColumnStatisticsReduction,
    build_empty_column_error,
    build_pairwise_error,
    check_values,
    impute_from_covariates,
    load_rows,
)
from streamcca.reductions.sampling import Sample
from streamcca.schema.features import COVARIATES, FeatureGroup, FeatureSchema
from streamcca.types import Array
from streamcca.wide.krylov import SolverSpec, count_components
from streamcca.wide.spill import create_spill_directory, get_role_widths, plan_transpose


@dataclass(frozen=True, repr=False)
class _PanelScaler:
    """Computes columns of Z for one role."""

    rows: Array  # the indices of those that are not dropped
    weights: Array  # of `rows`
    missing: str  # "mean", or "drop" for any rule that does not impute here
    scaler: RowScaler

    def scale_panel(
        self, values: Array, columns: Array | slice = slice(None)
    ) -> tuple[Array, ColumnScaling, Array]:
        """Return `columns` of Z, their scaling, and the weight of the values present in each."""
        if len(values) > len(self.rows):
            values = values[self.rows]
        impute = self.missing == "mean"
        with np.errstate(all="ignore"):
            tile, present_weights, shift, remainder = center_columns(values, self.weights, impute)
            return tile, self.scaler.scale_columns(tile, shift, remainder, columns), present_weights


def _iter_panels(blocks: Iterator[Block]) -> Iterator[tuple[Array, Array]]:
    """Yield the values and the column indices of each block of a transposed plan."""
    for block in blocks:
        (transposed,) = block.get_features(["x"], block.columns.schema)
        yield transposed.T, np.asarray(block.batches[0].rows)


class _InvalidValue(NamedTuple):
    is_nan: bool  # or else infinite, which sorts first
    row: int
    column: int


class _Gram(NamedTuple):
    matrix: Array  # Z Zᵀ
    scalings: list[tuple[Array, ColumnScaling]]  # of each panel, with the indices of its columns
    invalid_values: list[_InvalidValue]  # one for each row that has any
    is_imputed: bool


class _GramReduction(Reduction[_Gram]):
    def __init__(self, scaler: _PanelScaler) -> None:
        self._scaler = scaler
        self.products_per_row = self.result_value_count = len(scaler.rows) ** 2

    def reduce_blocks(self, blocks: Iterator[Block], partition: Partition) -> _Gram:
        rows, missing = self._scaler.rows, self._scaler.missing
        accumulator = Accumulator(len(rows))
        scalings = []
        invalid_values: list[_InvalidValue] = []
        is_imputed = False
        for values, columns in _iter_panels(blocks):
            tile, scaling, present_weights = self._scaler.scale_panel(values, columns)
            scalings.append((columns, scaling))
            is_valid = np.isfinite(scaling.explained) & (present_weights > 0)
            if missing == "mean" or not is_valid.all():
                dropped, imputed = apply_missing_rule(missing, [values[rows]])
                is_imputed |= len(imputed) > 0
            if is_valid.all():
                accumulator.add_block([tile.T])
                continue
            for row in rows[dropped].tolist():
                is_nan = not np.isinf(values[row]).any()
                index = (np.isnan if is_nan else np.isinf)(values[row]).argmax()
                invalid_values.append(_InvalidValue(is_nan, row, columns[index]))
            if not len(dropped):  # a column has no values, or overflows
                index = is_valid.argmin()
                invalid_values.append(_InvalidValue(present_weights[index] == 0, 0, columns[index]))
            invalid_values = _select_first_per_row(invalid_values)
        moments = accumulator.finish_ungrouped_moments()
        matrix = moments.comoment + moments.weight * np.outer(moments.mean, moments.mean)
        return _Gram(matrix, scalings, invalid_values, is_imputed)

    def merge_results(self, left: _Gram, right: _Gram) -> _Gram:
        return _Gram(
            left.matrix + right.matrix,
            left.scalings + right.scalings,
            _select_first_per_row(left.invalid_values + right.invalid_values),
            left.is_imputed or right.is_imputed,
        )


def _select_first_per_row(values: list[_InvalidValue]) -> list[_InvalidValue]:
    return list({value.row: value for value in sorted(values, reverse=True)}.values())


class _BackProjection(Reduction[list[tuple[Array, Array]]]):
    """Lists the rows of Zᵀ @ `matrix` for each panel, with their indices."""

    def __init__(self, scaler: _PanelScaler, matrix: Array) -> None:
        self._scaler, self._matrix = scaler, matrix
        self.products_per_row = matrix.size

    def reduce_blocks(
        self, blocks: Iterator[Block], partition: Partition
    ) -> list[tuple[Array, Array]]:
        return [
            (columns, self._scaler.scale_panel(values, columns)[0].T @ self._matrix)
            for values, columns in _iter_panels(blocks)
        ]


def check_supported(spec: SolverSpec, plan: ScanPlan) -> None:
    """Raise InputError, before any row is read, if this solver cannot fit `spec` to `plan`."""
    schema, row_count, max_width = plan.schema, plan.n_rows, get_max_width()
    if row_count is None:
        raise InputError(
            "solver='gram' needs the number of rows in advance, which is unknown for a stream, CSV "
            "or a filter. Write the rows to Parquet or Zarr first."
        )
    if 2 * row_count > max_width:
        raise InputError(
            f"solver='gram' supports {max_width // 2:,} rows on this machine; got {row_count:,}. "
            "Use solver='iterative'."
        )
    wide_roles = _find_wide_roles(spec, schema, row_count)
    if any(group.levels is not None for group in schema.get_variables(*wide_roles)):
        raise InputError(
            "With solver='gram', a view with more columns than rows cannot hold categorical "
            "columns. Exclude them, or use solver='iterative'."
        )
    widths = get_role_widths(schema)
    loaded_width = schema.width - sum(widths[role] for role in wide_roles)
    if loaded_width > max_width:
        raise InputError(
            f"solver='gram' supports {max_width:,} columns that this model cannot reduce; got "
            f"{loaded_width:,}. Set alpha above 0, or fit fewer responses at a time."
        )
    component_count = count_components(spec, [widths[role] for role in get_view_roles(schema)])
    if all(spec.is_reducible):
        component_count = min(component_count, row_count)
    component_bytes = 8 * schema.width * 12  # back-projection holds 3 copies of 4 arrays
    if component_count * component_bytes > get_memory_bytes():
        raise InputError(
            f"{component_count:,} components of {schema.width:,} columns need about "
            f"{format_gigabytes(component_count * component_bytes)} of memory. Set n_components to "
            f"at most {get_memory_bytes() // component_bytes:,}."
        )


def _find_wide_roles(spec: SolverSpec, schema: FeatureSchema, row_count: int) -> list[str]:
    """Return the views that are reduced to the row space. The other roles are loaded whole."""
    widths = get_role_widths(schema)
    reducible_roles = itertools.compress(get_view_roles(schema), spec.is_reducible)
    return [role for role in reducible_roles if widths[role] > row_count]


@contextlib.contextmanager
def compute_basis(spec: SolverSpec, plan: ScanPlan) -> Iterator[Basis]:
    """Yield a basis that can back-project only within this context, which holds any spill files."""
    check_supported(spec, plan)
    plan, pass_count = impute_from_covariates(plan.load_row_counts())
    row_count, missing = plan.n_rows or 0, plan.columns.missing
    wide_roles = _find_wide_roles(spec, plan.schema, row_count)
    loaded, dropped_count, is_counted = _load_narrow_roles(plan, wide_roles)
    initial_count = len(loaded.rows)
    with create_spill_directory() as directory:
        transposed = {}
        has_spilled = False
        for role in wide_roles:
            role_plan = plan.select_columns([role])
            transposed[role], is_spilled = plan_transpose(role_plan, row_count, directory)
            has_spilled |= is_spilled
        pass_count += 2 + has_spilled if wide_roles else 1
        drop_causes = Counter[str]()
        while True:  # incomplete rows are known only after a pass, so dropping them takes another
            scalers = _create_scalers(spec, loaded, missing)
            grams = {
                role: run_reduction(role_plan, _GramReduction(scalers[role]))
                for role, role_plan in transposed.items()
            }
            if not any(gram.invalid_values for gram in grams.values()):
                break
            loaded = _drop_invalid_rows(loaded, grams, transposed, missing, drop_causes)
            pass_count += 1
            del grams
        dropped_count += initial_count - len(loaded.rows)
        warn_many_dropped(len(loaded.rows), dropped_count, drop_causes)
        is_imputed = plan.columns.slopes or any(gram.is_imputed for gram in grams.values())
        scalings, views = {}, []
        for role, scaler in scalers.items():
            if role in grams:
                columns, panel_scalings = zip(*grams[role].scalings, strict=True)
                order = np.argsort(np.concatenate(columns))
                scalings[role] = concatenate_scalings(panel_scalings).take_columns(order)
                views.append(_factorize_gram(grams.pop(role).matrix, transposed[role], scaler))
            else:
                tile, scalings[role], _ = scaler.scale_panel(loaded.matrices[role])
                if role != COVARIATES:
                    deviations = scalings[role].total_deviations
                    views.append(ReducedView(tile.copy(), np.asarray, deviations))
        weights = scalers["x"].weights
        total_weight = float(weights.sum())
        covariate_bases = [scaler.scaler.covariate_basis for scaler in scalers.values()]
        rank = max(basis.shape[1] for basis in covariate_bases)
        widths = [len(scalings[role].shift) for role in get_view_roles(loaded.schema)]
        problem, back_project, coordinates = build_row_problem(
            views, widths, total_weight, int(np.count_nonzero(weights)), rank
        )
        confounds = np.column_stack([np.sqrt(weights / total_weight), *covariate_bases])
        axes, singular_values, _ = np.linalg.svd(confounds, full_matrices=False)
        basis = Basis(
            loaded.schema,
            scalings,
            problem,
            back_project,
            len(weights),
            dropped_count,
            "gram",
            pass_count,
            is_counted=is_counted and not is_imputed,
            coordinates=coordinates,
            row_weights=weights,
            row_indices=loaded.rows,
            confounds=axes[:, singular_values > 1e-6],
        )
        yield drop_unused_basis_levels(basis)


def _load_narrow_roles(plan: ScanPlan, wide_roles: list[str]) -> tuple[Sample, int, bool]:
    """Return the weights and the other roles, their dropped row count, and `Basis.is_counted`."""
    schema, weights, row_count = plan.schema, plan.columns.weights, plan.n_rows or 0
    roles = [role for role in schema.role_slices if role not in wide_roles]
    if not (roles or isinstance(weights, ColumnRef) or plan.lags):
        row_weights = np.full(row_count, 1.0 if weights is None else weights)
        loaded = Sample(schema, {}, row_weights, None, np.arange(row_count))
        return loaded, 0, not (row_weights % 1).any()
    plan = plan.select_columns(roles, with_weights=True)
    statistics = run_reduction(plan, ColumnStatisticsReduction(plan.schema))
    check_values(statistics, plan)
    groups: list[FeatureGroup] = []
    for role in schema.role_slices:  # the loaded roles now have their levels
        groups += (statistics.schema if role in roles else schema).get_variables(role)
    loaded = replace(load_rows(plan, statistics), schema=replace(schema, variables=tuple(groups)))
    return loaded, statistics.drops.n_rows, statistics.is_counted


def _create_scalers(spec: SolverSpec, loaded: Sample, missing: str) -> dict[str, _PanelScaler]:
    schema, rows, weights = loaded.schema, loaded.rows, loaded.weights
    assert weights is not None
    total_weight = float(weights.sum())
    check_enough_rows(replace(Moments.create_empty(0, len(rows)), weight=total_weight))
    covariates = np.empty((len(rows), 0))
    if COVARIATES in schema.role_slices:
        covariates = center_columns(loaded.matrices[COVARIATES], weights)[0].copy()
    scalers = {}
    for role, standardize in zip(schema.role_slices, [*spec.is_standardized, False], strict=False):
        scaler = RowScaler(schema, role, standardize, covariates, total_weight)
        scalers[role] = _PanelScaler(rows, weights, "mean" if missing == "mean" else "drop", scaler)
    return scalers


def _drop_invalid_rows(
    loaded: Sample,
    grams: Mapping[str, _Gram],
    plans: Mapping[str, ScanPlan],
    missing: str,
    drop_causes: Counter[str],
) -> Sample:
    """Drop the rows with invalid values and count their columns in `drop_causes`, or raise."""
    invalid = [(value, role) for role, gram in grams.items() for value in gram.invalid_values]
    names = {role: loaded.schema.list_features(role) for role in grams}
    is_valid = ~np.isin(loaded.rows, [value.row for value, _ in invalid])
    (is_nan, row, column), role = min(invalid)
    origin = plans[role].datasets[0].name
    if not is_nan or missing == "error":
        position = format_cell_position(origin, names[role][column], row)
        raise build_not_finite_error(position, not is_nan, int((~is_valid).sum()), len(is_valid))
    if missing == "mean":
        raise build_empty_column_error(origin, names[role][column])
    if missing == "pairwise":
        raise build_pairwise_error()
    drop_causes.update(names[role][value.column] for value, role in invalid)
    assert loaded.weights is not None
    matrices = {role: matrix[is_valid] for role, matrix in loaded.matrices.items()}
    return Sample(loaded.schema, matrices, loaded.weights[is_valid], None, loaded.rows[is_valid])


def _factorize_gram(matrix: Array, plan: ScanPlan, scaler: _PanelScaler) -> ReducedView:
    """Factorize Z Zᵀ = L Lᵀ. Then Z = L Vᵀ with orthonormal V, which the pivot rows of Z give."""
    import scipy.linalg

    tolerance = max(len(matrix), 500) * np.finfo(float).eps * matrix.diagonal().max()
    factor, pivots, rank, _ = scipy.linalg.lapack.dpstrf(matrix, tolerance, lower=True)
    factor = np.tril(factor)[:, : resolve_component_count(None, rank, "")]

    def project_to_columns(reduced: Array) -> Array:
        row_coefficients = np.zeros((len(factor), reduced.shape[1]))
        row_coefficients[pivots[:rank] - 1] = scipy.linalg.solve_triangular(
            factor[:rank], reduced, trans="T", lower=True
        )
        panels = run_reduction(plan, _BackProjection(scaler, row_coefficients))
        result = np.empty((sum(len(columns) for columns, _ in panels), reduced.shape[1]))
        for columns, values in panels:
            result[columns] = values
        return result

    return ReducedView(factor[np.argsort(pivots)], project_to_columns)
