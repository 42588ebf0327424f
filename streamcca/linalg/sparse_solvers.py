"""Solve sparse CCA, and PLS by deflation, dense or sparse.

A pair of supports is improved one view at a time, and the directions on it are then solved
exactly, so they are not shrunk. The search is local, so it has several starts.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from streamcca import config
from streamcca.linalg.decomposition import compute_leading_svd, resolve_variances, whiten_covariance
from streamcca.linalg.problem import Problem, Solution, divide_or_zero, resolve_component_count
from streamcca.linalg.solvers import check_not_forced
from streamcca.types import Array

_GAIN = 1 + 1e-10  # a smaller rise of the objective is rounding
_COLLINEAR = 1e-9  # the share of a column's variance that the chosen ones must leave


class SupportSelector(Protocol):
    """How one view's columns are measured, and chosen given their covariances with a score."""

    @property
    def deviations(self) -> Array: ...

    def compute_whitening(self, support: Array) -> Array:
        """Return W such that the unit-size directions on `support` are W times unit vectors."""

    def generate_supports(self, covariances: Array, support: Array | None) -> Iterator[Array]:
        """Yield supports that may be better than `support`."""


class LargestCovariances(NamedTuple):
    """For PLS, where directions have unit length: the largest covariances are the best."""

    deviations: Array
    n_nonzero: int

    def compute_whitening(self, support: Array) -> Array:
        return np.eye(len(support))

    def generate_supports(self, covariances: Array, support: Array | None) -> Iterator[Array]:
        count = min(self.n_nonzero, max(1, int(np.count_nonzero(covariances))))
        yield np.sort(np.argsort(-np.abs(covariances), kind="stable")[:count])


@dataclass(frozen=True)
class BestSubset:
    """For CCA, where scores have unit variance: the columns that best predict the other score."""

    cov: Array
    n_nonzero: int

    @property
    def deviations(self) -> Array:
        return np.sqrt(self.cov.diagonal())

    def compute_whitening(self, support: Array) -> Array:
        return whiten_covariance(self.cov[np.ix_(support, support)]).matrix

    def generate_supports(self, covariances: Array, support: Array | None) -> Iterator[Array]:
        if self.n_nonzero >= len(self.cov):
            yield np.arange(len(self.cov))
            return
        yield self._select_forward(covariances)
        if support is not None:
            yield self._swap_column(covariances, support)

    def _compute_gains(self, covariances: Array, variances: Array) -> Array:
        """Return the variance that each column would add, or −1 if it is collinear."""
        is_left = variances > _COLLINEAR * self.cov.diagonal()
        return np.where(is_left, covariances**2 / np.where(is_left, variances, 1), -1)

    def _select_forward(self, covariances: Array) -> Array:
        """Select columns forward, as a Cholesky factorization that pivots on the gain."""
        factor, chosen = np.empty((self.n_nonzero, len(self.cov))), list[int]()
        covariances, variances = covariances.copy(), self.cov.diagonal().copy()
        for step in range(self.n_nonzero):
            gains = self._compute_gains(covariances, variances)
            if gains[best := int(gains.argmax())] < 0:
                break
            deviation = np.sqrt(variances[best])
            factor[step] = (self.cov[best] - factor[:step, best] @ factor[:step]) / deviation
            covariances -= factor[step] * (covariances[best] / deviation)
            variances -= factor[step] ** 2
            chosen.append(best)
        return np.sort(chosen)

    def _swap_column(self, covariances: Array, support: Array) -> Array:
        """Return `support` after the best exchange of one column for another."""
        root = self.compute_whitening(support)
        whitened = root.T @ self.cov[support]
        along = root.T @ covariances[support]
        # Row i is the direction, among the whitened columns, that is lost without column i.
        lost = divide_or_zero(root, np.linalg.norm(root, axis=1)[:, None])
        freed, freed_along = lost @ whitened, (lost @ along)[:, None]
        gains = self._compute_gains(
            covariances - along @ whitened + freed * freed_along,
            self.cov.diagonal() - (whitened**2).sum(axis=0) + freed**2,
        )
        gains = np.where(gains < 0, -np.inf, gains - freed_along**2)
        leaving, entering = np.unravel_index(gains.argmax(), gains.shape)
        return np.union1d(np.delete(support, leaving), [entering])


class Pair(NamedTuple):
    value: float
    directions: Sequence[Array]  # for X and y, with zeros outside the supports
    supports: Sequence[Array]


def _find_sparse_pair(
    cross: Array, selectors: Sequence[SupportSelector], starts: Sequence[Array] = ()
) -> Pair:
    """Maximize aᵀ·`cross`·b locally over sparse a and b. `starts` are further dense b."""
    sides, visited = (cross, cross.T), set[tuple[bytes, ...]]()

    def solve_supports(supports: Sequence[Array]) -> Pair | None:
        if (key := tuple(support.tobytes() for support in supports)) in visited:
            return None
        visited.add(key)
        roots = [
            each.compute_whitening(support)
            for each, support in zip(selectors, supports, strict=True)
        ]
        left, values, right = compute_leading_svd(
            roots[0].T @ cross[np.ix_(*supports)] @ roots[1], 1
        )
        directions = [np.zeros(size) for size in cross.shape]
        for view, vector in enumerate((left, right)):
            directions[view][supports[view]] = roots[view] @ vector[:, 0]
        return Pair(values[0], directions, supports)

    def generate_neighbors(pair: Pair) -> Iterator[Pair | None]:
        for view, selector in enumerate(selectors):
            covariances = sides[view] @ pair.directions[1 - view]
            for support in selector.generate_supports(covariances, pair.supports[view]):
                yield solve_supports([*pair.supports[:view], support, *pair.supports[view + 1 :]])

    def search_locally(view: int, covariances: Array) -> Pair | None:
        root = selectors[view].compute_whitening(
            first := next(selectors[view].generate_supports(covariances, None))
        )
        covariances = root @ (root.T @ covariances[first]) @ sides[view][first]
        second = next(selectors[1 - view].generate_supports(covariances, None))
        best = better = solve_supports([second, first] if view else [first, second])
        while better:
            best = better
            better = next(
                (p for p in generate_neighbors(best) if p and p.value > best.value * _GAIN), None
            )
        return best

    scores = [*_generate_starts(cross, selectors), *((0, cross @ start) for start in starts)]
    optima = filter(None, itertools.starmap(search_locally, scores))
    return functools.reduce(lambda best, p: p if p.value > best.value * _GAIN else best, optima)


def _generate_starts(
    cross: Array, selectors: Sequence[SupportSelector]
) -> Iterator[tuple[int, Array]]:
    """Yield a view and its covariances with a first score of the other view.

    The scores come from all entries of `cross`, its strongest entries, and single columns.
    """
    x, y = (selector.deviations for selector in selectors)
    sizes = np.abs(scaled := divide_or_zero(cross, x[:, None] * y))
    strongest = sizes >= np.quantile(sizes, 1 - 1 / max(sizes.shape))
    for entries in (scaled, scaled * strongest):
        yield 0, cross @ divide_or_zero(compute_leading_svd(entries, 1)[2][:, 0], y)
    for view, side in enumerate((cross, cross.T)):
        columns = np.argsort(-sizes.max(axis=view), kind="stable")[: config.SINGLE_COLUMN_STARTS]
        yield from ((view, side[:, column]) for column in columns)


def solve_sparse_cca(
    problem: Problem, k: int | None, ridges: Sequence[float], counts: Sequence[int]
) -> Solution:
    """Maximise aᵀΣxy·b, where aᵀ(Σxx + λx·I)a = bᵀ(Σyy + λy·I)b = 1 and a and b are sparse.

    For a later pair, Σxy is that of what the earlier scores leave of the columns.
    """
    ranks = [problem.get_whitening(view).rank for view in (0, 1)]
    k = resolve_component_count(k, min(ranks), "the lowest rank of a view")
    check_not_forced(problem, list(map(min, ranks, counts)), ridges)
    for view in (0, 1):  # parts of each view are inverted, so refuse one that cannot be
        problem.compute_inverse_root(view, ridges[view])
    covs = [problem.get_block(v, v) + ridges[v] * np.eye(problem.get_width(v)) for v in (0, 1)]
    selectors = list(map(BestSubset, covs, counts))
    # A column can matter by cancelling another's noise, which only a whitened start can see.
    mild = [whiten_covariance(cov + np.diag(cov.diagonal() / 10)).matrix for cov in covs]
    cross, pairs = problem.get_block(0, 1).copy(), []
    earlier = [np.zeros((len(cov), 0)) for cov in covs]  # directions of orthonormal scores
    for _ in range(k):
        start = mild[1] @ compute_leading_svd(mild[0].T @ cross @ mild[1], 1)[2][:, 0]
        pairs.append(pair := _find_sparse_pair(cross, selectors, [start]))
        for view, side in enumerate((cross, cross.T)):
            direction = pair.directions[view]
            new = direction - earlier[view] @ (covs[view] @ direction @ earlier[view])
            if (variance := new @ covs[view] @ new) > _COLLINEAR:
                new /= np.sqrt(variance)
                earlier[view] = np.column_stack([earlier[view], new])
                side -= np.outer(covs[view] @ new, new @ side)
    x, y = (np.column_stack([pair.directions[view] for pair in pairs]) for view in (0, 1))
    y *= np.where((x * (problem.get_block(0, 1) @ y)).sum(axis=0) < 0, -1, 1)
    values = np.minimum([pair.value for pair in pairs], 1)
    return replace(problem.build_solution(values, [x, y]), ridges=tuple(ridges))


class _Deflation:
    """One view, from which the scores found so far have been regressed out."""

    def __init__(self, cov: Array, k: int) -> None:
        self.cov = cov
        self.weights, self.rotations, self.loadings = np.zeros((3, len(cov), k))
        self.variances = np.zeros(k)

    def add_component(self, component: int, weight: Array) -> bool:
        """Record the scores `deflated view @ weight`, unless they are only rounding."""
        rotation = weight - self.rotations @ (weight @ self.loadings)
        covariances = self.cov @ rotation
        variance = rotation @ covariances
        if not resolve_variances(variance, rotation, self.cov.diagonal()):
            return False
        self.variances[component] = variance
        self.weights[:, component] = weight
        self.rotations[:, component] = rotation
        self.loadings[:, component] = covariances / variance
        return True


def _find_leading_pair(cross: Array, counts: Sequence[int] | None) -> tuple[float, Sequence[Array]]:
    """Return the greatest covariance in `cross`, and its directions with up to `counts` entries."""
    if counts is None or tuple(counts) == cross.shape:
        left, (value,), right = compute_leading_svd(cross, 1)
        return value, [left[:, 0], right[:, 0]]
    pair = _find_sparse_pair(
        cross, list(map(LargestCovariances, map(np.ones, cross.shape), counts))
    )
    return pair.value, pair.directions


def solve_pls(
    problem: Problem, k: int | None, canonical: bool, counts: Sequence[int] | None = None
) -> Solution:
    """Take the pair of greatest covariance, deflate, and repeat.

    Regression deflates both views by X's scores; canonical PLS deflates each by its own.
    `counts` limits the columns of each view in a direction. The result is that of NIPALS iterated
    to convergence. As in scikit-learn, components are zero once no covariance is left.
    """
    shape = problem.get_block(0, 1).shape
    max_count = min(shape) if canonical else shape[0]
    k = resolve_component_count(k, min(max_count, problem.n_support), "the fewest columns or rows")
    x, y = _Deflation(problem.get_block(0, 0), k), _Deflation(problem.get_block(1, 1), k)
    cross = problem.get_block(0, 1).copy()
    rounding = np.outer(1e-15 * np.sqrt(x.cov.diagonal()), np.sqrt(y.cov.diagonal()))
    values, y_used = np.zeros(k), np.ones((shape[1], k), bool)
    for component in range(k):
        # The rounding error of a large column would outweigh the signal of a small one.
        cross[np.abs(cross) <= rounding] = 0
        value, (left, right) = _find_leading_pair(cross, counts)
        if not (
            value > 0
            and x.add_component(component, left)
            and (not canonical or y.add_component(component, right))
        ):
            break
        values[component] = value
        if counts:
            y_used[:, component] = right != 0
        cross -= np.outer(x.loadings[:, component], left @ cross)
        if canonical:
            cross -= np.outer(cross @ right, y.loadings[:, component])
    if canonical:
        return problem.build_solution(values, [x.rotations, y.rotations], [x.weights, y.weights])
    # y's weights are its slopes on X's scores, which are orthogonal.
    y_weights = divide_or_zero(problem.get_block(1, 0) @ x.rotations, x.variances) * y_used
    left, sizes, right = np.linalg.svd(y_weights, full_matrices=False)
    inverse = (
        divide_or_zero(left, sizes * (sizes > 1e-10 * sizes[0])) @ right
    )  # pinv, less its overhead
    y_rotations = inverse * y_used.any(axis=1, keepdims=True)
    return problem.build_solution(values, [x.rotations, y_rotations], [x.weights, y_weights])
