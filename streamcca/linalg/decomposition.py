"""Whiten and decompose matrices, with the one rule for rank."""

import sys
from dataclasses import dataclass

import numpy as np

from streamcca import config
from streamcca.types import Array

_EPSILON = float(np.finfo(float).eps)
# A correlation matrix whose inverse has a smaller trace is of full rank beyond doubt.
_CLEARLY_FULL_RANK = 1e10
#: A difference of variances below this share of their total is rounding.
ROUNDING_SHARE = 1e-13
# The error of a unit vector's entries, with a margin that leaves a score three digits.
_DIRECTION_ERROR = 1e-13


@dataclass(frozen=True)
class Whitening:
    matrix: Array  # (p, rank): W with WᵀΣW = I
    constant: Array  # (p,) bool
    collinear: Array  # (p,) bool: takes part in a linear dependence

    @property
    def rank(self) -> int:
        return self.matrix.shape[1]


def _compute_rank_tolerance(largest_eigenvalue: float) -> float:
    """Return the eigenvalue of a correlation matrix below which all are rounding (< 1e-10)."""
    return min(max(1e-12, 20 * _EPSILON * largest_eigenvalue), 5e-11)


def resolve_variances(variances: Array, directions: Array, column_variances: Array) -> Array:
    """Return the `variances` of the scores along `directions`, with 0 for those that are rounding.

    A variance must stand out from the terms that cancel in it, as on the correlation matrix. It
    must also exceed what the largest columns add through the error of a direction, whose entries
    are accurate only relative to its length.
    """
    term_variances = column_variances @ directions**2
    length_error = _DIRECTION_ERROR**2 * column_variances.sum() * (directions**2).sum(axis=0)
    return np.where(variances > ROUNDING_SHARE * term_variances + length_error, variances, 0)


def whiten_covariance(cov: Array, deviations: Array | None = None) -> Whitening:
    """Whiten the subspace in which the columns vary.

    Rank is decided on the correlation matrix, so units do not matter. Where `cov` is what remains
    after a subtraction, `deviations` are those before it, to which its rounding is relative.
    """
    constant = ~(cov.diagonal() > 0)
    varying = np.flatnonzero(~constant)
    collinear = np.zeros(len(cov), bool)
    if not len(varying):
        return Whitening(np.zeros((len(cov), 0)), constant, collinear)
    scale = 1 / (np.sqrt(cov.diagonal()[varying]) if deviations is None else deviations[varying])
    correlations = (cov[np.ix_(varying, varying)] if constant.any() else cov) * scale
    correlations *= scale[:, None]

    root = _invert_cholesky(correlations)
    if root is None or not np.vdot(root.T, root.T) < _CLEARLY_FULL_RANK:
        values, vectors = np.linalg.eigh(correlations)
        is_resolved = values > _compute_rank_tolerance(values[-1])
        root = vectors[:, is_resolved] / np.sqrt(values[is_resolved])
        collinear[varying] = (vectors[:, ~is_resolved] ** 2).sum(axis=1) > 1e-8
    root *= scale[:, None]
    if not constant.any():
        return Whitening(root, constant, collinear)
    matrix = np.zeros((len(cov), root.shape[1]))
    matrix[varying] = root
    return Whitening(matrix, constant, collinear)


def should_use_scipy(size: int) -> bool:
    """Return whether SciPy's faster LAPACK routines are worth their import for `size`."""
    return size >= config.MIN_SCIPY_COLUMNS or "scipy.linalg" in sys.modules


def _invert_cholesky(matrix: Array) -> Array | None:
    """Return R⁻¹, where RᵀR = `matrix`, or None unless that is positive definite."""
    if should_use_scipy(len(matrix)):
        from scipy.linalg import lapack

        root, failed = lapack.dpotrf(matrix.T, clean=True)
        if not failed:
            root, failed = lapack.dtrtri(root, overwrite_c=True)
        return None if failed else root
    try:
        return np.linalg.inv(np.linalg.cholesky(matrix, upper=True))
    except np.linalg.LinAlgError:
        return None


def solve_least_squares(cov: Array, cross: Array) -> Array:
    """Return the least-squares slopes `cov`⁺·`cross`, in the subspace where predictors vary."""
    root = whiten_covariance(cov).matrix
    return root @ (root.T @ cross)


# An eigenvalue this far below the largest has lost a third of its digits.
_WELL_RESOLVED = 1e-5


def compute_leading_eigh(matrix: Array, k: int) -> tuple[Array, Array]:
    """Return the `k` greatest eigenvalues of a symmetric `matrix`, and their vectors."""
    size = len(matrix)
    is_few = size >= config.MIN_LANCZOS_COLUMNS and 0 < k <= size // 30
    if is_few and should_use_scipy(size) and (eigenpairs := _run_lanczos(matrix, k)):
        return eigenpairs
    if size > 50 and should_use_scipy(size):
        import scipy.linalg

        if 0 < k <= size // 4:
            values, vectors = scipy.linalg.eigh(matrix, subset_by_index=(size - k, size - 1))
            if len(values) == k:
                return values[::-1], vectors[:, ::-1]
        # The transpose is the same matrix, already in LAPACK's order.
        values, vectors = scipy.linalg.eigh(matrix.T, driver="evd", check_finite=False)
    else:
        values, vectors = np.linalg.eigh(matrix)
    return values[::-1][:k], vectors[:, ::-1][:, :k]


def _run_lanczos(matrix: Array, k: int) -> tuple[Array, Array] | None:
    """Iterate to machine precision; None unless it is proved that no eigenvalue was missed."""
    from scipy.linalg import lapack
    from scipy.sparse.linalg import ArpackError, eigsh

    start = np.random.default_rng(0).standard_normal(len(matrix))
    try:
        values, vectors = eigsh(matrix, k, which="LA", v0=start, tol=0, maxiter=60)
    except ArpackError:
        return None
    if k == 1:  # any one copy of the greatest eigenvalue will do
        return values, vectors
    # Lanczos can miss a copy of a repeated eigenvalue. It has not if R = A − VΛVᵀ has none above
    # λₖ. R's are at most its Frobenius norm, and at most its greatest diagonal entry plus the norm
    # of the other entries (Weyl). Failing both, λₖI − R must be positive definite.
    squares = np.einsum("ij,ij", matrix, matrix) * (1 + 1e-9) - values @ values
    diagonal = matrix.diagonal() - vectors**2 @ values
    whole, off_diagonal = np.sqrt(np.maximum([squares, squares - diagonal @ diagonal], 0))
    if min(whole, diagonal.max() + off_diagonal) < values[0]:
        return values[::-1], vectors[:, ::-1]
    rest = (vectors * values) @ vectors.T
    rest -= matrix
    rest.flat[:: len(rest) + 1] += values[0] * (1 + 1e-10)
    if lapack.dpotrf(rest.T, overwrite_a=True, clean=False)[1]:
        return None
    return values[::-1], vectors[:, ::-1]


def compute_leading_svd(matrix: Array, k: int) -> tuple[Array, Array, Array]:
    """Return U (p, k), s (k,) and V (q, k) of `matrix`."""
    if matrix.shape[0] < matrix.shape[1]:
        right, values, left = compute_leading_svd(matrix.T, k)
        return left, values, right
    if matrix.shape[1] > 16 and k <= matrix.shape[1] // 4 and (size := np.abs(matrix).max()):
        unit = matrix / size
        squares, basis = compute_leading_eigh(unit.T @ unit, k)
        if squares[-1] > _WELL_RESOLVED * squares[0]:
            left, values, rotation = np.linalg.svd(matrix @ basis, full_matrices=False)
            return left, values, basis @ rotation.T
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    return left[:, :k], values[:k], right[:k].T


def compute_principal_axes(cov: Array, k: int) -> tuple[Array, Array]:
    """Return the `k` leading eigenpairs of `cov`, each value accurate relative to its size."""
    values, vectors = compute_leading_eigh(cov, k)
    if values[-1] > _WELL_RESOLVED * values[0]:
        return values, vectors
    variances = cov.diagonal()[cov.diagonal() > 0]
    is_graded = len(variances) > 0 and variances.max() > 100 * variances.min()
    # The correlation matrix then has k eigenvalues that the rule for rank always keeps.
    if not is_graded and values[-1] > 1e-10 * variances.max(initial=0) + 1e-13 * values[0] > 0:
        return values, vectors
    root = whiten_covariance(cov).matrix
    rank = root.shape[1]
    if is_graded:
        import scipy.linalg

        # eigh's error is relative to the largest variance. A pivoted triangular factor is
        # graded, and QR iteration (gesvd) keeps the small singular values of such a matrix.
        triangle, order = scipy.linalg.qr((cov @ root).T, mode="r", pivoting=True)
        _, roots, axes = scipy.linalg.svd(triangle, lapack_driver="gesvd")
        values = np.concatenate([roots**2, np.zeros(len(cov) - rank)])[:k]
        vectors = axes[:k, np.argsort(order)].T
    if rank < k:
        # Any basis of the null space would do. This one does not depend on rounding.
        filler = np.random.default_rng(0).standard_normal((k - rank, len(cov))).T
        basis = np.linalg.qr(np.column_stack([vectors[:, :rank], filler]))[0]
        vectors = np.column_stack([vectors[:, :rank], basis[:, rank:]])
    return np.where(np.arange(k) < rank, np.maximum(values, 0), 0), vectors


def choose_signs(vectors: Array) -> Array:
    """Return ±1 per column, making positive its first entry within 1e-6 of the largest.

    Taking the largest itself would let rounding decide between tied entries.
    """
    sizes = np.abs(vectors)
    first = (sizes >= (1 - 1e-6) * sizes.max(axis=0, initial=0)).argmax(axis=0)
    return np.where(vectors[first, np.arange(vectors.shape[1])] < 0, -1.0, 1.0)
