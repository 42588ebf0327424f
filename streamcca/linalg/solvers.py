"""Solve the dense models. CCA, PLSSVD and RDA are one SVD, after different whitenings."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from streamcca.exceptions import InputError, issue_warning
from streamcca.linalg.decomposition import (
    ROUNDING_SHARE,
    choose_signs,
    compute_leading_eigh,
    compute_leading_svd,
    compute_principal_axes,
    resolve_variances,
    whiten_covariance,
)
from streamcca.linalg.problem import (
    Axes,
    Problem,
    Solution,
    divide_or_zero,
    resolve_component_count,
)
from streamcca.moments.stats import validate_covariance
from streamcca.types import Array


def solve_cca(
    problem: Problem, k: int | None, ridges: Sequence[float], n_axes: Sequence[int | None]
) -> Solution:
    """Take the SVD of (Σxx + λx·I)^(-1/2) Σxy (Σyy + λy·I)^(-1/2)."""
    (x_root, y_root), k = _whiten_views(problem, k, ridges, n_axes)
    left, values, right = compute_leading_svd(x_root.T @ problem.get_block(0, 1) @ y_root, k)
    solution = problem.build_solution(np.minimum(values, 1), [x_root @ left, y_root @ right])
    return replace(solution, ridges=tuple(ridges))


def solve_multi_cca(problem: Problem, k: int | None, ridges: Sequence[float]) -> Solution:
    """Solve C w = λ B w, where C holds the covariances between views and B those within."""
    roots, k = _whiten_views(problem, k, ridges, [None] * len(ridges))
    ends = np.cumsum([root.shape[1] for root in roots])
    spans = [slice(end - root.shape[1], end) for end, root in zip(ends, roots, strict=True)]
    between = np.zeros((ends[-1], ends[-1]))
    for a, b in itertools.combinations(range(len(roots)), 2):
        between[spans[a], spans[b]] = roots[a].T @ problem.get_block(a, b) @ roots[b]
    values, vectors = compute_leading_eigh(between + between.T, k)
    rotations = [
        root @ divide_or_zero(vectors[span], np.linalg.norm(vectors[span], axis=0))
        for root, span in zip(roots, spans, strict=True)
    ]
    return replace(problem.build_solution(values, rotations), ridges=tuple(ridges))


def solve_pls_svd(problem: Problem, k: int | None) -> Solution:
    """Take the SVD of Σxy."""
    cross = problem.get_block(0, 1)
    k = resolve_component_count(
        k, min(*cross.shape, problem.n_support), "the fewest columns or rows"
    )
    left, values, right = compute_leading_svd(cross, k)
    return problem.build_solution(values, [left, right])


def solve_rda(problem: Problem, k: int | None) -> Solution:
    """Take the SVD of Σxx^(-1/2) Σxy, which gives the principal axes of y's fitted values."""
    root = problem.compute_inverse_root(0)
    max_count = min(root.shape[1], problem.get_whitening(1).rank)
    k = resolve_component_count(k, max_count, "the lower of the ranks of X and y")
    left, values, right = compute_leading_svd(root.T @ problem.get_block(0, 1), k)
    return problem.build_solution(values**2, [root @ left * values, right])


def estimate_shrinkage_ridge(problem: Problem, view: int) -> float:
    """Return the ridge of oracle approximating shrinkage (Chen, Wiesel, Eldar and Hero 2010).

    (1 − ρ)Σ + ρμI is proportional to Σ + λI with λ = μρ / (1 − ρ).
    """
    cov, width = problem.get_block(view, view), problem.get_width(view)
    mean_variance = float(np.trace(cov)) / width
    if width == 1 or mean_variance == 0:
        return 0.0
    squares = float(((cov / mean_variance) ** 2).sum())
    excess = (problem.weight + 1) * (squares - width)
    share = (squares + width**2) / excess if excess > 0 else 1.0
    share = min(share, 0.999)
    return mean_variance * share / (1 - share)


def _whiten_views(
    problem: Problem, k: int | None, ridges: Sequence[float], n_axes: Sequence[int | None]
) -> tuple[list[Array], int]:
    views = range(len(problem.views))
    roots = [problem.compute_inverse_root(view, ridges[view], n_axes[view]) for view in views]
    ranks = [min(roots[view].shape[1], problem.get_whitening(view).rank) for view in views]
    check_not_forced(problem, ranks, ridges)
    return roots, resolve_component_count(k, min(ranks), "the lowest rank of a view")


def check_not_forced(problem: Problem, ranks: Sequence[int], ridges: Sequence[float]) -> None:
    # Two subspaces whose dimensions add up to more than the whole space must share a direction.
    free = sorted(rank for rank, ridge in zip(ranks, ridges, strict=True) if ridge == 0)
    if min(ranks) and free and sum(free[-2:]) + (len(free) == 1) > problem.degrees_of_freedom:
        raise InputError(
            f"Too few rows for the columns: with {problem.n_support:,} rows and views of rank "
            f"{' and '.join(f'{rank:,}' for rank in ranks)}, correlations of 1 would be forced. "
            "Regularize with ridge (such as ridge=0.1 or ridge='auto'), or use fewer columns."
        )


def solve_discriminant(cov: Array, priors: Array) -> tuple[Array, Array]:
    """Return A and b such that (predictions − priors) @ A + b are linear discriminant functions.

    `cov` is the covariance, with the divisor n, of the predictions of the class indicators.
    """
    is_observed = priors > 0  # not so for a class whose rows all have the weight 0
    priors = np.where(is_observed, priors, 1)
    root = whiten_covariance(cov, np.sqrt(priors)).matrix
    class_means = root.T @ cov / priors
    between, axes = np.linalg.eigh(class_means * priors @ class_means.T)
    # A direction that separates the classes perfectly has no variance within them, and decides.
    within = np.maximum(1 - between, ROUNDING_SHARE)
    coefficients = axes / within @ axes.T @ class_means
    offset = np.log(priors) - (class_means * coefficients).sum(axis=0) / 2
    return root @ coefficients, np.where(is_observed, offset, np.finfo(float).min)


def is_fraction(k: object) -> bool:
    return isinstance(k, float | np.floating) and 0 < float(k) < 1


def solve_pca(problem: Problem, k: float | None) -> Solution:
    """Find `k` eigenvectors of Σxx. A fraction keeps the fewest that explain more than that."""
    cov = problem.get_block(0, 0)
    max_count = min(len(cov), max(problem.n_support, round(problem.weight)))
    if k and is_fraction(k):
        values, vectors = compute_principal_axes(cov, max_count)
        count = int(np.searchsorted(np.cumsum(values), k * np.trace(cov), side="right")) + 1
        values, vectors = values[:count], vectors[:, :count]
    else:
        count = resolve_component_count(k, max_count, "the fewest columns or rows")
        values, vectors = compute_principal_axes(cov, count)
    # Σxx·V = V·Λ spares the two products that would cost a third of a whole eigendecomposition.
    # Other views, such as the responses of PCR, have no scores of their own.
    view_count, k = len(problem.views), len(values)
    structure = np.zeros((view_count, k, len(problem.cov))).swapaxes(
        1, 2
    )  # ordered like the vectors
    # An eigenvalue can be accurate where its scores are rounding. Nothing may be divided by it.
    variances = resolve_variances(values, vectors, cov.diagonal())
    np.multiply(vectors, values, structure[0, : len(cov)])
    structure[0, len(cov) :] = problem.cov[len(cov) :, : len(cov)] @ vectors
    score_cov = np.zeros((view_count, view_count, k, k))
    np.fill_diagonal(score_cov[0, 0], variances)
    weights = [vectors, *(np.zeros((view.stop - view.start, k)) for view in problem.views[1:])]
    axes = (Axes(w, w, structure[:, view]) for w, view in zip(weights, problem.views, strict=True))
    return Solution(values, tuple(axes), score_cov)


def solve_ridge(problem: Problem, ridges: Array) -> Solution:
    """Compute (Σxx + ridge·I)⁻¹ Σxy, with one of `ridges` per response.

    X's scores are the fitted values, and y's are the responses.
    """
    cross = problem.get_block(0, 1)
    slopes = np.empty(cross.shape)
    for ridge in np.unique(ridges):
        root = problem.compute_inverse_root(0, float(ridge))
        slopes[:, ridges == ridge] = root @ (root.T @ cross[:, ridges == ridge])
    return problem.build_solution(ridges, [slopes, np.eye(len(ridges))])


_MAX_ITERATION_COUNT = 10_000


def _find_varimax_rotation(loadings: Array) -> Array:
    """Return the orthogonal R that maximizes the summed variances of (`loadings`·R)².

    Rows are first given unit length (Kaiser 1958), as in R's varimax.
    """
    lengths = np.linalg.norm(loadings, axis=1)
    is_real = lengths > 1e-12 * lengths.max()  # a constant column's loadings are rounding
    unit = loadings[is_real] / lengths[is_real, None]
    rotation, damping = np.eye(unit.shape[1]), 0.0
    criterion, step = -np.inf, 0.0
    for _ in range(_MAX_ITERATION_COUNT):
        rotated_rows = unit @ rotation
        excess = rotated_rows**2
        excess -= excess.mean(axis=0)
        before, criterion = criterion, np.vdot(excess, excess) / len(unit)
        if step > 1e-6 and criterion - before < 1e-3 * step**2:  # it is swinging about the peak
            damping = 2 * damping + 0.01
        left, _, right = np.linalg.svd(
            unit.T @ (rotated_rows * excess) / len(unit) + damping * rotation
        )
        step, rotation = np.abs(left @ right - rotation).max(), left @ right
        if step < 1e-12:
            return rotation
    if step > 1e-9:  # below that, it has only been slow over the last digits
        issue_warning(
            f"The varimax rotation still moves by {step:.1g} a step: these components have no "
            "clear simple structure. Keep fewer of them."
        )
    return rotation


def rotate_varimax(solution: Solution) -> Solution:
    """Rotate the loadings V·√Λ. The scores stay uncorrelated, and the axes are not orthogonal."""
    order = np.argsort(-solution.get_score_variances(0), kind="stable")
    solution = replace(solution, values=solution.get_score_variances(0)).select_components(order)
    (axes,), values = solution.axes, solution.values
    rotation, varies = np.eye(len(values)), int(np.count_nonzero(values))
    if varies > 1:
        rotation[:varies, :varies] = _find_varimax_rotation(
            axes.weights[:, :varies] * np.sqrt(values[:varies])
        )
    return _rotate_solution(
        solution, rotation[:, np.argsort(-(values @ rotation**2), kind="stable")]
    )


def restore_principal_axes(solution: Solution) -> Solution:
    loadings = solution.axes[0].weights * np.sqrt(solution.values)
    rotation = np.eye(len(solution.values))
    varies = int(np.count_nonzero(solution.values))
    rotation[:varies, :varies] = np.linalg.svd(loadings[:, :varies], full_matrices=False)[2].T
    return _rotate_solution(solution, rotation)


def _rotate_solution(solution: Solution, rotation: Array) -> Solution:
    (axes,), before = solution.axes, np.sqrt(solution.values)
    loadings = axes.weights * before @ rotation
    after = np.linalg.norm(loadings, axis=0)
    # Components without variance are not rotated.
    weights = np.where(after > 0, divide_or_zero(loadings, after), axes.weights)
    rotations = np.where(
        after > 0, divide_or_zero(axes.rotations, before) @ rotation * after, axes.rotations
    )
    values = after**2
    return replace(
        solution,
        values=values,
        axes=(Axes(weights, rotations, (weights * values)[None]),),
        score_cov=np.diag(values)[None, None],
    )


class Eigenpairs(NamedTuple):
    values: Array  # (k,), descending
    vectors: Array  # (p, k), with wᵀBw = 1


def solve_generalized(C: ArrayLike, B: ArrayLike | None = None, k: int | None = None) -> Eigenpairs:
    """The `k` greatest solutions of C w = λ B w.

    Parameters
    ----------
    C : array of shape (p, p)
        Symmetric.
    B : array of shape (p, p), optional
        Symmetric and positive semidefinite; by default the identity. If it is singular, the
        problem is solved in the subspace where it is not.
    k : int, optional
        By default, the rank of B.

    Returns
    -------
    values : ndarray of shape (k,)
        Descending.
    vectors : ndarray of shape (p, k)
        Scaled so that wᵀBw = 1.

    Examples
    --------
    >>> sc.solve_generalized([[2, 0], [0, 3]], [[1, 0], [0, 6]]).values.round(2)
    array([2. , 0.5])
    """
    matrix = np.array(C, dtype=float, ndmin=1)
    metric = validate_covariance(np.eye(len(matrix)) if B is None else B, "B")
    if matrix.shape != metric.shape or not np.isfinite(matrix).all():
        raise InputError(
            f"C must be finite and of shape {metric.shape}; its shape is {matrix.shape}."
        )
    if np.abs(matrix - matrix.T).max() > 1e-8 * np.abs(matrix).max():
        raise InputError("C must be symmetric. Move any inverse that it starts with into B.")
    root = whiten_covariance(metric).matrix
    k = resolve_component_count(k, root.shape[1], "the rank of B")
    values, vectors = compute_leading_eigh(root.T @ ((matrix + matrix.T) / 2) @ root, k)
    vectors = root @ vectors
    return Eigenpairs(values, vectors * choose_signs(vectors))
