"""Hold a solution in the units of the data. This is the same for every model."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from streamcca.kernels.backend import AffineMap
from streamcca.linalg.problem import ColumnScaling, Solution, divide_or_zero, get_view_roles
from streamcca.moments.moments import Moments, compute_quadratic_form
from streamcca.moments.stats import Stats
from streamcca.schema.features import COVARIATES, FeatureSchema
from streamcca.types import Array

#: What an axis of a result runs over: the columns of a role, the components, the views, or
#: "columns" for a list that holds a matrix for each view.
Axis: TypeAlias = Literal["x", "y", "covariates", "component", "view", "columns"]


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A solution, with what is needed to apply it to rows. Views are addressed by index."""

    stats: Stats | None  # None if it was solved in a basis, or stripped
    schema: FeatureSchema
    units: dict[str, ColumnScaling]
    solution: Solution
    weight: float
    n_rows: int
    n_dropped: int = 0
    cached_results: Mapping[str, Any] = field(default_factory=dict)  # those that need `stats`
    is_stripped: bool = False  # saved with stats=False
    solver: str = "covariance"
    n_passes: int = 1
    is_counted: bool = True  # without `stats`: whether classical standard errors hold

    @functools.cached_property
    def roles(self) -> list[str]:
        return get_view_roles(self.schema)

    @property
    def component_count(self) -> int:
        return len(self.solution.values)

    @property
    def is_weighted(self) -> bool:
        """Whether the rows had weights. Without statistics, only their sum can tell."""
        has_weights = self.stats is not None and self.stats.scan_options.weights is not None
        return has_weights or self.weight != self.n_rows

    def require_stats(self) -> Stats:
        if self.stats is not None:
            return self.stats
        if self.is_stripped:
            raise AttributeError("A model saved with stats=False has no stats_.")
        if self.solver == "covariance":
            raise AttributeError(
                "A model that predicted missing values from its covariates has no stats_. Fit "
                "with missing='drop' to keep them."
            )
        raise AttributeError(
            f"A model fitted with solver={self.solver!r} has no stats_. Use solver='covariance' "
            "if they fit in memory."
        )

    def get_labels(self, axis: Axis) -> Sequence[str] | range:
        if axis == "component":
            return range(1, self.component_count + 1)
        if axis == "view":
            return self.roles
        roles = self.roles if axis == "columns" else {axis} & self.schema.role_slices.keys()
        return [name for role in roles for name in self.schema.list_features(role)]

    def get_units(self, view: int) -> ColumnScaling:
        return self.units[self.roles[view]]

    def get_weights(self, view: int) -> Array:
        return self.solution.axes[view].weights

    def has_scores(self, view: int) -> bool:
        return bool(self.solution.get_score_variances(view).any())

    def with_solution(self, solution: Solution) -> Fit:
        return replace(self, solution=solution, cached_results={})

    def flip_signs(self, signs: Array) -> Fit:
        return replace(self, solution=self.solution.flip_signs(signs))

    def align_signs(self, reference: Fit) -> Fit:
        """Flip each component whose X scores correlate negatively with those of `reference`."""
        count = min(self.component_count, reference.component_count)
        coefficients = reference.compute_coefficients(0)[:, :count]
        if self.schema is not reference.schema:  # levels may have been added or removed
            schema, other = (fit.schema.select_roles(self.roles[:1]) for fit in (self, reference))
            indices = schema.locate_columns(other)
            coefficients = coefficients[indices] * (indices >= 0)[:, None]
        agreement = np.zeros(self.component_count)
        agreement[:count] = (self.compute_x_covariances()[:, :count] * coefficients).sum(axis=0)
        return self.flip_signs(np.where(agreement < 0, -1.0, 1.0))

    def compute_x_covariances(self) -> Array:
        """Return the (p, k) covariances of X's columns, in their own units, with X's scores."""
        return self.solution.axes[0].structure[0] * self.get_units(0).scale[:, None]

    def compute_coefficients(self, view: int) -> Array:
        """Return the (p, k) matrix that maps the centered columns of `view` to its scores."""
        return self.solution.axes[view].rotations / self.get_units(view).scale[:, None]

    def compute_slopes(self, view: int, score_view: int) -> Array:
        """Return the (p, k) slopes of the scaled columns of `view` on each score."""
        structure = self.solution.axes[view].structure[score_view]
        return divide_or_zero(structure, self.solution.get_score_variances(score_view))

    def compute_loadings(self, view: int, score_view: int) -> Array:
        """Return the (p, k) correlations of columns and scores; 0 for a constant column."""
        score_deviations = np.sqrt(self.solution.get_score_variances(score_view))
        deviations = self.get_units(view).scaled_deviations[:, None] * score_deviations
        return np.clip(
            divide_or_zero(self.solution.axes[view].structure[score_view], deviations), -1, 1
        )

    def compute_total_variance(self, view: int) -> float:
        return float((self.get_units(view).scaled_deviations ** 2).sum())

    def compute_explained_ratio(self, view: int, score_view: int) -> Array:
        """Return the (k,) shares of the scaled variance of `view` that each score explains."""
        squares = (self.compute_slopes(view, score_view) ** 2).sum(axis=0)
        explained = squares * self.solution.get_score_variances(score_view)
        return divide_or_zero(explained, self.compute_total_variance(view))

    def compute_correlations(self) -> Array:
        """Return the (k,) correlations of paired scores, averaged over the pairs of views."""
        pairs = itertools.combinations(range(len(self.roles)), 2)
        return np.mean([self.solution.compute_correlations(*pair) for pair in pairs], axis=0)

    def build_linear_map(self, view: int, coefficients: Array, names: Sequence[str]) -> AffineMap:
        """Map rows to `view`, centered and less the covariates' part, times `coefficients`."""
        roles = [self.roles[view]]
        if COVARIATES in self.units:
            covariate_part = self.get_units(view).slopes @ coefficients
            coefficients = np.concatenate([coefficients, -covariate_part])
            roles.append(COVARIATES)
        units = [self.units[role] for role in roles]
        remainder = np.concatenate([each.remainder for each in units])
        shift = np.concatenate([each.shift for each in units])
        deviations = np.concatenate([each.deviations for each in units])
        offset = -remainder @ coefficients
        return AffineMap(roles, names, shift, coefficients, offset, deviations=deviations)

    def map_moments(self, moments: Moments, maps: Sequence[AffineMap]) -> Moments:
        """Return the moments of the outputs of linear `maps`, from those of the fitted columns."""
        matrices, means = [], []
        for output in maps:
            columns = np.r_[tuple(self.schema.role_slices[role] for role in output.roles)]
            linear = (
                output.matrix
                if output.second_matrix is None
                else output.matrix @ output.second_matrix
            )
            matrix = np.zeros((self.schema.width, linear.shape[1]))
            matrix[columns] = linear
            matrices.append(matrix)
            mean = moments.shift[columns] - output.shift + moments.remainder[columns]
            means.append(mean @ linear)
        offset = np.concatenate([output.offset for output in maps])
        comoment = compute_quadratic_form(moments, np.concatenate(matrices, axis=1))
        counts = moments.n_rows, moments.n_support, moments.weight
        return Moments(*counts, offset, np.concatenate(means), comoment)
