"""Iterate on an orthonormal basis for each view, and its image under the covariance matrix.

Every model has equations of the form "Σ[view, :]·source lies in the span of the view's
directions". They hold within the basis, so their residual lies outside it. That residual both
measures the error and gives the next direction.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from streamcca import config
from streamcca.exceptions import InputError
from streamcca.linalg.problem import (
    Axes,
    Problem,
    Solution,
    divide_or_zero,
    resolve_component_count,
)
from streamcca.linalg.row_space import build_reduced_problem
from streamcca.types import Array

#: Σ·directions, where Σ is the covariance of all views in the solve's units; (p, b) -> (p, b).
Multiply = Callable[[Array], Array]

#: The error of a product, relative to the largest that it could be.
ROUNDING = 1e-14
# A direction is new if this share of its length lies outside the others.
_MIN_INDEPENDENT_SHARE = 1e-7


class Subspace:
    """The bases of all views, as rows. Coordinates are those of the latest `problem`.

    A view that is taken `whole` has its columns as its basis. The others have their principal axes
    within the basis, so that a direction without variance has exactly none.
    """

    def __init__(
        self,
        template: Problem,
        whole: Sequence[Array | None],
        capacity: Sequence[int],
        multiply: Multiply,
    ) -> None:
        """`whole` has the sizes of such a view's columns before any covariates were taken out."""
        self._template, self._whole, self._multiply = template, whole, multiply
        self._spans, width = template.views, template.views[-1].stop
        self._axes = [
            np.empty((n, s.stop - s.start)) for n, s in zip(capacity, template.views, strict=True)
        ]
        self._images = np.empty((sum(capacity), width))
        self._owners, self._cov = np.empty(0, int), np.empty((0, 0))  # in the order of the images
        self._rotation = np.empty((0, 0))  # from coordinates to that order
        self.problem = template
        self.asymmetry = 0.0  # the greatest seen in the projected matrix: it measures rounding

    def get_size(self, view: int) -> int:
        return int(np.count_nonzero(self._owners == view))

    def extend_basis(self, blocks: Sequence[Array]) -> None:
        """Add `blocks` of orthonormal vectors outside each view's basis. This takes one pass."""
        owners = np.repeat(np.arange(len(blocks)), list(map(len, blocks)))
        directions = np.zeros((self._images.shape[1], len(owners)))
        for view, block in enumerate(blocks):
            directions[self._spans[view], owners == view] = block.T
            self._axes[view][self.get_size(view) :][: len(block)] = block
        old_count = len(self._owners)
        self._owners = np.concatenate([self._owners, owners])
        images = self._images[old_count : len(self._owners)]
        images[:] = self._multiply(directions).T
        cov = np.pad(self._cov, (0, len(owners)))
        for view, span in enumerate(self._spans):
            cov[self._owners == view, old_count:] = self._get_basis(view) @ images[:, span].T
        cov[old_count:, :old_count] = cov[:old_count, old_count:].T
        self.asymmetry = max(self.asymmetry, float(np.abs(cov - cov.T).max()))
        self._cov = (cov + cov.T) / 2
        self._update_problem()

    def _get_basis(self, view: int) -> Array:
        return self._axes[view][: self.get_size(view)]

    def _update_problem(self) -> None:
        sizes = [self.get_size(view) for view in range(len(self._spans))]
        self._rotation, variances = np.zeros(self._cov.shape), {}
        for view, end in enumerate(np.cumsum(sizes).tolist()):
            own, columns = self._owners == view, slice(end - sizes[view], end)
            if self._whole[view] is not None or not own.any():
                self._rotation[own, columns] = np.eye(sizes[view])
                continue
            values, vectors = np.linalg.eigh(self._cov[np.ix_(own, own)])
            self._rotation[own, columns] = vectors[:, ::-1]
            variances[view] = np.where(values > ROUNDING * values[-1], values, 0)[::-1]
        cov = (
            self._rotation.T @ self._cov @ self._rotation
            if sizes[1:] or not variances
            else 0 * self._cov
        )
        for view, values in variances.items():
            own = np.arange(sizes[view]) + sum(sizes[:view])
            cov[np.ix_(own, own)] = np.diag(values)
            cov[own[values == 0]] = cov[:, own[values == 0]] = 0
        self.problem = build_reduced_problem(cov, sizes, self._whole, self._template)

    def compute_residuals(self, view: int, sources: Array) -> Array:
        """Return the (j, p) part of Σ[view, :]·`sources` that lies outside the view's basis."""
        combinations = (self._rotation @ sources).T
        images = combinations @ self._images[: len(self._owners), self._spans[view]]
        images -= combinations @ self._cov[:, self._owners == view] @ self._get_basis(view)
        return images

    def orthogonalize_vectors(self, view: int, vectors: Array) -> Array:
        """Return an orthonormal basis of what `vectors` add to the basis of `view`."""
        basis = self._get_basis(view)
        vectors = _orthonormalize_rows(vectors)
        for _ in range(3):
            along = vectors @ basis.T
            vectors = _orthonormalize_rows(vectors - along @ basis, np.ones(len(vectors)))
            if np.square(along).sum() < 0.5:  # otherwise rounding has grown with the vectors
                break
        return vectors

    def to_stored_basis(self, view: int, coordinates: Array) -> Array:
        """Express `coordinates` in the view's stored vectors, which `extend_basis` preserves."""
        return self._rotation[self._owners == view, self.problem.views[view]] @ coordinates

    def shrink_basis(self, view: int, retained: Array) -> None:
        """Keep only the span of the `retained` directions, given in the stored basis."""
        own, retained = self._owners == view, np.linalg.qr(retained)[0]
        other_count, retained_count = int(np.count_nonzero(~own)), retained.shape[1]
        combinations = np.zeros((len(own), other_count + retained_count))
        combinations[~own, :other_count], combinations[own, other_count:] = (
            np.eye(other_count),
            retained,
        )
        for vectors, rotation in ((self._axes[view], retained), (self._images, combinations)):
            for start in range(0, vectors.shape[1], 4096):  # so that no second basis is held
                part = vectors[:, start : start + 4096]
                part[: rotation.shape[1]] = rotation.T @ part[: len(rotation)]
        self._owners = np.concatenate([self._owners[~own], np.full(retained_count, view)])
        self._cov = combinations.T @ self._cov @ combinations
        self._update_problem()

    def back_project(self, solution: Solution) -> Solution:
        """Map `solution` back to the columns. The images give its exact covariances."""
        images = self._images[: len(self._owners)]
        pairs = list(zip(solution.axes, self.problem.views, strict=True))
        structure = np.stack(
            [images.T @ (self._rotation[:, span] @ a.rotations) for a, span in pairs]
        )
        axes = []
        for view, each in enumerate(solution.axes):
            basis = self._get_basis(view).T
            weights = basis @ self.to_stored_basis(view, each.weights)
            is_same = each.rotations is each.weights
            rotations = weights if is_same else basis @ self.to_stored_basis(view, each.rotations)
            axes.append(Axes(weights, rotations, structure[:, self._spans[view]]))
        return dataclasses.replace(solution, axes=tuple(axes))


def _orthonormalize_rows(vectors: Array, lengths: Array | None = None) -> Array:
    """Orthonormalize `vectors`, dropping directions that are short relative to `lengths`."""
    gram = vectors @ vectors.T
    lengths = np.sqrt(gram.diagonal()) if lengths is None else lengths
    scale = 1 / np.where(lengths > 0, lengths, np.inf)
    values, rotation = np.linalg.eigh(gram * scale * scale[:, None])
    retained = values > _MIN_INDEPENDENT_SHARE**2 * values.max(initial=1)
    rotation = (rotation[:, retained] / np.sqrt(values[retained]) * scale[:, None]).T
    return rotation[::-1] @ vectors


#: A residual of this share of an eigenvalue bounds its relative error by as much.
TOLERANCE = 1e-6
# Correlations and coefficients move with the directions, and further by one over an eigengap.
_DIRECTION_TOLERANCE = TOLERANCE / 100


class Condition(NamedTuple):
    sources: Array  # (all coordinates, j)
    tolerances: Array  # (i,): lengths of the first residuals; the others only speed these up
    directions: Array  # (the view's coordinates, j): the solution so far
    penalty: float = 0.0  # added to the view's variances in the equation


@dataclass(frozen=True)
class SolverSpec:
    """What the Gram and iterative solvers need to know about a model. Sequences are per view."""

    is_standardized: Sequence[bool]
    is_reducible: Sequence[bool]  # any orthonormal basis of its rows gives the same solution
    precision: str
    principal_counts: Sequence[int | None]  # if that many principal axes are all that it needs
    obstacles: Sequence[str | None]  # what the user must change before it can be iterated on
    component_count: int = 0  # 0 unless the options fix it
    limiting_views: slice = field(default_factory=lambda: slice(None))  # which then bound it
    #: Gives the equations of up to so many components; None if principal axes suffice.
    build_conditions: Callable[[Problem, int], list[Condition]] | None = None
    is_penalized: bool = False
    needs_only_eigenvalues: bool = False  # whose errors are the squares of their vectors'
    #: The advice if iteration does not converge.
    remedy: str = "Ask for fewer components, since the last ones are hardly apart from the next"


def count_components(spec: SolverSpec, widths: Sequence[int]) -> int:
    """Return the most components that the model may keep, for views of these `widths`."""
    limits = [count or width for count, width in zip(spec.principal_counts, widths, strict=True)]
    return spec.component_count or min(limits[spec.limiting_views])


def _build_principal_condition(
    spec: SolverSpec, problem: Problem, view: int, k: int, j: int
) -> Condition:
    """Return Σw = λw for `j` axes, of which `k` must converge, in principal coordinates."""
    span, values = problem.views[view], problem.get_block(view, view).diagonal()
    directions = np.eye(len(values), min(j, len(values)))
    sources = np.zeros((len(problem.cov), directions.shape[1]))
    sources[span] = directions
    if not spec.needs_only_eigenvalues:
        return Condition(sources, _DIRECTION_TOLERANCE * values[:k], directions)
    # An eigenvalue is off by at most its residual, and by at most its square over the eigengap.
    steps = -np.diff(values, prepend=np.inf, append=values[-1])
    eigengaps, values = np.minimum(steps[:-1], steps[1:])[:k], values[:k]
    eigengap_bound = np.sqrt(TOLERANCE / 100 * values) * np.sqrt(eigengaps)
    return Condition(
        sources, eigengap_bound.clip(TOLERANCE * values, 10 * TOLERANCE * values), directions
    )


def _stack_sources(view: int, own: Array, other: Array) -> Array:
    return np.concatenate([other, own] if view else [own, other])


def build_ridge_condition(solution: Solution) -> Condition:
    """Return Σxy − Σxx·β = λβ. The error of β is at most the residual over λ."""
    slopes, responses = (axes.rotations for axes in solution.axes)
    tolerances = TOLERANCE / 10 * solution.values * np.linalg.norm(slopes, axis=0)
    return Condition(
        _stack_sources(0, -slopes, responses), tolerances, slopes, float(solution.values.min())
    )


def build_pair_condition(solution: Solution, view: int, k: int) -> Condition:
    """Return Σxy·b = σa for PLSSVD, or Σxy·b − ρ·Σxx·a = ρλa for CCA."""
    own, other = solution.axes[view].rotations, solution.axes[1 - view].rotations
    if not solution.ridges:
        return Condition(
            _stack_sources(view, 0 * own, other), _DIRECTION_TOLERANCE * solution.values[:k], own
        )
    ridge = solution.ridges[view]
    tolerances = TOLERANCE / 10 * np.sqrt(ridge) * solution.values[:k]
    return Condition(_stack_sources(view, -solution.values * own, other), tolerances, own, ridge)


def build_pls_condition(
    problem: Problem, solution: Solution, view: int, is_regression: bool
) -> Condition:
    """Return that each weight is the deflated view's covariance with the other's scores."""
    own, other = solution.axes[view].rotations, solution.axes[1 - view].rotations
    weights = solution.axes[view].weights
    if is_regression and view == 0:
        loadings = solution.axes[1].weights
        other = divide_or_zero(loadings, np.linalg.norm(loadings, axis=0))
    if is_regression and view == 1:  # X's scores are already free of the earlier ones
        return Condition(
            _stack_sources(view, 0 * own, other), _DIRECTION_TOLERANCE * solution.values, weights
        )
    across = own.T @ problem.get_block(view, 1 - view) @ other
    slopes = np.triu(divide_or_zero(across, solution.get_score_variances(view)[:, None]), 1)
    return Condition(
        _stack_sources(view, -own @ slopes, other), _DIRECTION_TOLERANCE * solution.values, weights
    )


#: The most columns of a view that must be taken whole, since its equations cannot be iterated on.
MAX_WHOLE_COLUMNS = 2000
# Eigenvalues this close, relatively, may be copies of one.
_REPEAT_TOLERANCE = 1e-4
# An eigenvalue this far below the largest is known to fewer digits than are promised.
_MIN_RESOLVED_SHARE = 1e-9


class NotConvergedError(InputError):
    pass


class TooRoughError(Exception):
    """Products in float32 would show in the eigenvalues."""


@dataclass(frozen=True)
class Sizes:
    """How one view is iterated on."""

    width: int
    count: int  # of the directions that are requested; 0 if the view needs none
    is_whole: bool
    is_narrow: bool = False  # fewer directions are added in a pass than are requested

    @property
    def tracked_count(self) -> int:
        """The requested directions and the next few, whose eigengap decides convergence."""
        more = self.count + max(self.count // 2, 10)
        return max(-(-more // 8) * 8, config.WIDE_BLOCK_DIRECTIONS) if self.count else 0

    @property
    def block(self) -> int:
        return (
            min(config.NARROW_BLOCK_DIRECTIONS, self.tracked_count)
            if self.is_narrow
            else self.tracked_count
        )

    @property
    def capacity(self) -> int:
        if self.is_whole:
            return self.width
        if self.is_narrow:
            return self.tracked_count + config.MAX_NARROW_BLOCKS * self.block
        return config.MAX_WIDE_BLOCKS * self.block


def plan_sizes(spec: SolverSpec, widths: Sequence[int], is_cheap: bool = False) -> list[Sizes]:
    """Return the sizes for views of `widths`. `is_cheap` means that products dominate a pass."""
    requested, result = count_components(spec, widths), []
    views = zip(widths, spec.principal_counts, spec.obstacles, strict=True)
    for width, principal, obstacle in views:
        count = requested if principal is None else principal
        if not obstacle and count > width / 3:
            obstacle = "Set n_components (and any n_pcs) to a small count, such as 50"
        if obstacle and width > MAX_WHOLE_COLUMNS:
            raise InputError(
                f"The iterative solver cannot do this for {width:,} columns. {obstacle}."
            )
        is_whole = principal != 0 and bool(obstacle or width <= config.MAX_FULL_BASIS_COLUMNS)
        result.append(Sizes(width, count, is_whole, is_cheap and not spec.build_conditions))
    return result


def iterate_subspace(
    spec: SolverSpec,
    template: Problem,
    sizes: Sequence[Sizes],
    deviations: tuple[Array, Array],
    multiply: Multiply,
    is_rough: bool = False,
) -> Subspace:
    """Return a basis in which the model's solution is that of the whole problem.

    `template` has the counts and the views' columns. `deviations` are those of the columns before
    and after the covariates, in the solve's units. `is_rough` says that products are in float32.
    """
    subspace = _Iteration(spec, template, sizes, deviations, multiply).run_to_convergence(is_rough)
    if (
        sizes[0].is_narrow
        and not sizes[0].is_whole
        and _can_miss_repeated_values(subspace, sizes[0])
    ):
        del subspace
        wide = [replace(each, is_narrow=False) for each in sizes]
        return iterate_subspace(spec, template, wide, deviations, multiply, is_rough)
    for view, count in enumerate(spec.principal_counts):
        if count and not sizes[view].is_whole:
            _check_resolved(subspace.problem, view, count, deviations[1][template.views[view]])
    return subspace


def _can_miss_repeated_values(subspace: Subspace, sizes: Sizes) -> bool:
    """Return whether an eigenvalue may have more copies than a block can find."""
    values = subspace.problem.get_block(0, 0).diagonal()[: sizes.count]
    last = values[sizes.block - 1 :]
    return bool((last > (1 - _REPEAT_TOLERANCE) * values[: len(last)]).any())


def _check_resolved(problem: Problem, view: int, count: int, deviations: Array) -> None:
    values = problem.get_block(view, view).diagonal()[:count]
    variances = deviations[deviations > 0] ** 2
    resolved_count = int(np.count_nonzero(values > _MIN_RESOLVED_SHARE * values[0]))
    if resolved_count < count and len(variances) and np.median(variances) < 1e-6 * variances.max():
        raise NotConvergedError(
            f"The columns' variances differ so widely that iteration resolves only "
            f"{resolved_count} component(s). Use scale=True, or rescale the largest columns."
        )


class _Iteration:
    def __init__(
        self,
        spec: SolverSpec,
        template: Problem,
        sizes: Sequence[Sizes],
        deviations: tuple[Array, Array],
        multiply: Multiply,
    ) -> None:
        self._spec, self._sizes, self._principal = spec, sizes, spec.principal_counts
        before, after = ([each[span] for span in template.views] for each in deviations)
        self._variances = [each**2 for each in after]
        whole = [each if s.is_whole else None for each, s in zip(before, sizes, strict=True)]
        self._subspace = Subspace(template, whole, [each.capacity for each in sizes], multiply)
        self._views = [view for view, s in enumerate(sizes) if s.count and not s.is_whole]
        for view in self._views:
            resolve_component_count(None, int(np.count_nonzero(after[view])), "")
        self._random = np.random.default_rng(0)
        self._spans, self._multiply = template.views, multiply
        self._previous: dict[int, Array] = {}
        # With more columns, scaling a residual would lead out of the space of the rows.
        self._is_tall = template.n_support > 2 * template.views[-1].stop

    def run_to_convergence(self, is_rough: bool) -> Subspace:
        subspace, first = self._subspace, self._sizes[0]
        blocks = self._create_first_blocks()
        max_passes = config.MAX_PASSES * max(first.tracked_count // max(first.block, 1), 1)
        worst = np.inf
        for pass_index in range(max_passes):
            if not any(map(len, blocks)):
                break
            subspace.extend_basis(blocks)
            conditions = self._build_conditions()
            steps = {view: self._compute_step(view, conditions[view]) for view in self._views}
            worst = max((excess for excess, _ in steps.values()), default=0)
            if is_rough and (worst <= 1 or pass_index >= 2):  # the eigenvalues have their size
                last = subspace.problem.cov.diagonal()[: first.count][-1]
                if not subspace.asymmetry <= TOLERANCE / 10 * last:
                    raise TooRoughError
            if worst <= 1:
                return subspace
            blocks = [np.empty((0, sizes.width)) for sizes in self._sizes]
            for view, (_, residuals) in steps.items():
                blocks[view] = self._create_next_block(view, residuals)
            self._shrink_full_bases(blocks, conditions)
        if not any(map(len, blocks)):  # it holds every column that varies
            return subspace
        raise NotConvergedError(
            f"The iteration did not converge in {max_passes:,} passes: its residuals are "
            f"{worst:.2g} times too large. {self._spec.remedy}, or use solver='covariance' or "
            "'gram' if one of them fits in memory."
        )

    def _create_first_blocks(self) -> list[Array]:
        blocks = [
            np.eye(sizes.width) if sizes.is_whole else self._draw_directions(view, sizes.block)
            for view, sizes in enumerate(self._sizes)
        ]
        others = [view for view in self._views if not self._principal[view]]
        if others and self._spec.is_penalized:
            # A small penalty would be slow to rid the solution of directions without variance.
            spans = self._spans
            start = np.zeros((spans[-1].stop, self._sizes[others[0]].block))
            for view in others:
                start[spans[view], : len(blocks[view])] = blocks[view].T
            images = self._multiply(start)
            for view in others:
                blocks[view] = self._subspace.orthogonalize_vectors(view, images[spans[view]].T)
        return blocks

    def _draw_directions(self, view: int, count: int) -> Array:
        vectors = self._random.standard_normal((count, self._sizes[view].width))
        return self._subspace.orthogonalize_vectors(view, vectors * (self._variances[view] > 0))

    def _build_conditions(self) -> dict[int, Condition]:
        problem, conditions = self._subspace.problem, {}
        for view in self._views:
            if count := self._principal[view]:
                j = self._sizes[view].tracked_count
                conditions[view] = _build_principal_condition(self._spec, problem, view, count, j)
        if others := [view for view in self._views if view not in conditions]:
            assert self._spec.build_conditions
            both = self._spec.build_conditions(problem, self._sizes[others[0]].tracked_count)
            conditions |= {view: both[view] for view in others}
        return conditions

    def _compute_step(self, view: int, condition: Condition) -> tuple[float, Array]:
        """Return the worst residual as a multiple of its tolerance, and the residuals to add."""
        subspace, sizes, sources = self._subspace, self._sizes[view], condition.sources
        tolerances = condition.tolerances + self._estimate_rounding(
            view, sources[:, : len(condition.tolerances)]
        )
        if sizes.is_narrow:
            return self._compute_narrow_step(view, sources, tolerances)
        residuals = subspace.compute_residuals(view, sources)
        excess = np.linalg.norm(residuals[: len(tolerances)], axis=1) / tolerances
        residuals = np.delete(residuals, np.flatnonzero(excess < 0.1), axis=0)[: sizes.block]
        if condition.penalty and self._is_tall:
            residuals /= self._variances[view] + condition.penalty
        if condition.penalty and (spare := sizes.block - sources.shape[1]) > 0:
            # The leading principal axes are what slows the solution of such an equation.
            combinations = np.zeros((len(sources), spare))
            combinations[subspace.problem.views[view]] = self._draw_combinations(
                subspace.get_size(view), spare
            )
            residuals = np.concatenate([residuals, subspace.compute_residuals(view, combinations)])
        return float(excess.max()), residuals if excess.max() > 0.1 else residuals[:0]

    def _compute_narrow_step(
        self, view: int, sources: Array, tolerances: Array
    ) -> tuple[float, Array]:
        """Do `_compute_step` on random combinations, since all residuals span one block."""
        block, count = self._sizes[view].block, len(tolerances)
        mixed = sources @ self._draw_combinations(sources.shape[1], block)
        residuals = self._subspace.compute_residuals(
            view, np.column_stack([mixed, sources[:, count - 1]])
        )
        excess = np.linalg.norm(residuals[-1]) / tolerances[-1]  # which usually converges last
        if excess <= 1:
            lengths = np.linalg.norm(
                self._subspace.compute_residuals(view, sources[:, :count]), axis=1
            )
            excess = (lengths / tolerances).max()
        return float(excess) if count == self._sizes[view].count else np.inf, residuals[:-1]

    def _draw_combinations(self, vector_count: int, count: int) -> Array:
        return self._random.standard_normal((vector_count, count))

    def _estimate_rounding(self, view: int, sources: Array) -> Array:
        """Return the residual norms that rounding alone may cause."""
        problem = self._subspace.problem
        sizes = np.sqrt([problem.cov.diagonal()[span].max(initial=0) for span in problem.views])
        lengths = [np.linalg.norm(sources[span], axis=0) for span in problem.views]
        return 10 * ROUNDING * sizes[view] * (sizes @ lengths) + np.finfo(float).tiny

    def _create_next_block(self, view: int, residuals: Array) -> Array:
        subspace, sizes = self._subspace, self._sizes[view]
        block = subspace.orthogonalize_vectors(view, residuals * (self._variances[view] > 0))
        if not len(block) and subspace.get_size(view) < sizes.count:  # the rows span no more
            return self._draw_directions(view, sizes.block)
        return block

    def _shrink_full_bases(self, blocks: Sequence[Array], conditions: dict[int, Condition]) -> None:
        """Shrink each full basis to this solution, the previous one, and its leading axes."""
        subspace = self._subspace
        current = {
            view: subspace.to_stored_basis(view, conditions[view].directions)
            for view in self._views
        }
        for view in self._views:
            sizes, size = self._sizes[view], subspace.get_size(view)
            retained, previous = [current[view]], self._previous.pop(view, None)
            if size + len(blocks[view]) <= sizes.capacity:
                self._previous[view] = current[view]
                continue
            if self._principal[view]:
                retained = []
            elif previous is not None:
                retained.append(np.pad(previous, [(0, size - len(previous)), (0, 0)]))
            retained_count = sizes.tracked_count if sizes.is_narrow else sizes.capacity // 2
            axis_count = max(retained_count - sum(each.shape[1] for each in retained), 0)
            subspace.shrink_basis(
                view,
                np.hstack([*retained, subspace.to_stored_basis(view, np.eye(size, axis_count))]),
            )
