"""Build a problem in the space that a few rows span, from the rows or a low-rank factor."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamcca.linalg.problem import (
    Axes,
    Basis,
    ColumnScaling,
    Problem,
    Solution,
    compute_scaling,
    compute_weight_roots,
    get_view_roles,
    whiten_covariates,
)
from streamcca.moments.moments import LowRankMoments
from streamcca.moments.stats import Stats, check_enough_rows
from streamcca.schema.features import COVARIATES, FeatureSchema
from streamcca.types import Array

# A singular value below this share of the size of all columns together is rounding error.
_MIN_SINGULAR_SHARE = 1e-13


class RowScaler:
    """Regresses the covariates out of a role's centered and weighted rows, and scales them.

    `covariates` are centered and weighted alike, and `weight` is the sum of the rows' weights.
    """

    def __init__(
        self, schema: FeatureSchema, role: str, standardize: bool, covariates: Array, weight: float
    ) -> None:
        products = covariates.T @ covariates
        root = whiten_covariates(products, schema, role)
        # (n, rank). Whitening alone is not orthonormal to working precision.
        self.covariate_basis, triangle = np.linalg.qr(covariates @ root)
        self._basis_slopes = np.linalg.solve(triangle.T, root.T).T
        self._weight_roots = compute_weight_roots(schema, role)
        self._standardize = standardize
        self._divisor = weight - 1
        self._covariance = products / self._divisor if role == COVARIATES else None

    def scale_columns(
        self, tile: Array, shift: Array, remainder: Array, columns: Array | slice = slice(None)
    ) -> ColumnScaling:
        """Overwrite `tile`, which holds the role's `columns`, and return their scaling."""
        variances = residual_variances = np.einsum("ij,ij->j", tile, tile) / self._divisor
        projections = self.covariate_basis.T @ tile
        if len(projections):
            tile -= self.covariate_basis @ projections
            residual_variances = np.einsum("ij,ij->j", tile, tile) / self._divisor
        slopes = self._basis_slopes @ projections
        roots = self._weight_roots[columns]
        scaling = compute_scaling(
            shift, remainder, variances, residual_variances, slopes, self._standardize, roots
        )
        if ((scaling.factors != 1) & (variances > 0)).any():
            tile *= scaling.factors
        return replace(scaling, covariance=self._covariance)


class ReducedView(NamedTuple):
    """A view's rows in an orthonormal basis, and the projection back to its columns."""

    coordinates: Array  # (n, m)
    back_project: Callable[[Array], Array]  # (m, k) -> (p, k)
    total_deviations: Array | None = None  # if the basis is the columns themselves


def build_row_problem(
    views: Sequence[ReducedView], widths: Sequence[int], weight: float, n_support: int, rank: int
) -> tuple[Problem, Callable[[Solution], Solution], Array]:
    """Return the problem in `views`, its back projection and its rows, for covariates of `rank`."""
    rows = np.concatenate([view.coordinates for view in views], axis=1)
    cov = rows.T @ rows / (weight - 1)
    problem = build_reduced_problem(
        cov,
        [view.coordinates.shape[1] for view in views],
        [view.total_deviations for view in views],
        Problem(cov, [], weight, n_support, rank, widths=widths),
    )

    def back_project(solution: Solution) -> Solution:
        return replace(solution, axes=tuple(map(_back_project_axes, solution.axes, views)))

    return problem, back_project, rows


def build_reduced_problem(
    cov: Array, sizes: Sequence[int], total_deviations: Sequence[Array | None], template: Problem
) -> Problem:
    """Return `template` with `cov` and views of `sizes`. See also `ReducedView`."""
    ends = np.cumsum(sizes).tolist()
    views = [slice(end - size, end) for end, size in zip(ends, sizes, strict=True)]
    deviations = np.sqrt(np.maximum(cov.diagonal(), 0))
    for view, view_deviations in zip(views, total_deviations, strict=True):
        if view_deviations is not None:
            deviations[view] = view_deviations
    return replace(template, cov=cov, views=views, deviations=deviations)


def _back_project_axes(axes: Axes, view: ReducedView) -> Axes:
    reduced = [axes.weights, axes.rotations, *axes.structure]
    weights, rotations, *structure = np.split(
        view.back_project(np.concatenate(reduced, axis=1)), len(reduced), axis=1
    )
    return Axes(weights, rotations, np.stack(structure))


def drop_unused_basis_levels(basis: Basis) -> Basis:
    """Drop from `basis` the levels that occur in no counted row, as statistics do."""
    schema, variables, used = basis.schema, [], list[Array]()
    means = np.concatenate([basis.scalings[role].mean for role in schema.role_slices])
    ends = np.cumsum([variable.size for variable in schema.variables])
    for variable, mean in zip(schema.variables, np.split(means, ends[:-1]), strict=True):
        used.append(mean != 0 if variable.levels else np.ones(len(mean), bool))
        levels = variable.levels and tuple(itertools.compress(variable.levels, used[-1]))
        variables.append(replace(variable, levels=levels) if levels else variable)
    is_used = np.concatenate(used)
    if is_used.all():
        return basis
    masks = {role: is_used[span] for role, span in schema.role_slices.items()}

    def back_project(solution: Solution) -> Solution:
        solution = basis.back_project(solution)
        pairs = zip(solution.axes, masks.values(), strict=False)
        axes = (Axes(a.weights[mask], a.rotations[mask], a.structure[:, mask]) for a, mask in pairs)
        return replace(solution, axes=tuple(axes))

    schema = replace(schema, variables=tuple(variables))
    scalings = {}
    for role, mask in masks.items():
        scaling = basis.scalings[role].take_columns(mask)
        slopes = scaling.slopes[masks.get(COVARIATES, slice(None))]
        scalings[role] = replace(scaling, slopes=slopes)
    return replace(basis, schema=schema, scalings=scalings, back_project=back_project)


def build_low_rank_basis(
    stats: Stats, standardized: Sequence[bool], reducible: Sequence[bool]
) -> Basis | None:
    """Return the reduced problem of `stats` that hold a factor, or None if they hold a matrix."""
    moments, schema = stats.moments, stats.schema
    if not (isinstance(moments, LowRankMoments) and any(reducible)):
        return None
    check_enough_rows(moments, stats.n_dropped)
    covariates = moments.factor[:, schema.role_slices.get(COVARIATES, slice(0))]
    axis_count = max(moments.n_support, round(moments.weight))  # as many as PCA has by default
    scalings, views, rank = {}, [], 0
    for index, (role, columns) in enumerate(schema.role_slices.items()):
        standardize = role != COVARIATES and standardized[index]
        scaler = RowScaler(schema, role, standardize, covariates, moments.weight)
        tile = moments.factor[:, columns].copy()
        scalings[role] = scaler.scale_columns(
            tile, moments.shift[columns], moments.remainder[columns]
        )
        rank = max(rank, scaler.covariate_basis.shape[1])
        if role == COVARIATES:
            continue
        deviations = scalings[role].total_deviations
        if reducible[index] and tile.shape[1] > max(axis_count, len(tile)):
            size = np.linalg.norm(deviations) * np.sqrt(moments.weight - 1)
            views.append(_compute_principal_view(tile, _MIN_SINGULAR_SHARE * size, axis_count))
        else:
            views.append(ReducedView(tile, np.asarray, deviations))
    widths = [len(scalings[role].shift) for role in get_view_roles(schema)]
    problem, back_project, _ = build_row_problem(
        views, widths, moments.weight, moments.n_support, rank
    )
    return Basis(schema, scalings, problem, back_project, stats.n_rows, stats.n_dropped)


def _compute_principal_view(rows: Array, tolerance: float, axis_count: int) -> ReducedView:
    """Return the principal axes of `rows`, padded to `axis_count` with axes of zero variance."""
    axes, values, scores = np.linalg.svd(rows.T, full_matrices=False)
    rank = int(np.count_nonzero(values > tolerance))
    axes, coordinates = axes[:, :rank], np.zeros((len(rows), max(axis_count, rank)))
    axes[~rows.any(axis=0)] = 0
    coordinates[:, :rank] = scores[:rank].T * values[:rank]
    filler = np.random.default_rng(0).standard_normal((max(axis_count - rank, 0), len(axes))).T
    basis = np.column_stack([axes, np.linalg.qr(filler - axes @ (axes.T @ filler))[0]])
    return ReducedView(coordinates, basis.__matmul__)
