"""The schema that statistics and models save: feature groups, transforms and kernel maps."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from streamcca.exceptions import InputError, format_names
from streamcca.schema.categorical import sort_labels
from streamcca.schema.grid import Grid, check_same_units
from streamcca.types import Array

#: The transforms whose results depend on other values of the row.
ROW_WISE_TRANSFORMS = ("normalize", "snv", "savgol", "map_blocks")
#: The transforms that only select columns.
SELECTING_TRANSFORMS = ("select", "drop")


@dataclass(frozen=True)
class Transform:
    """A call of a method of `Source`, which `query.transforms` applies."""

    name: str
    arguments: tuple[float | str | None, ...] = ()
    # Of map_blocks. It is never saved; the arguments are its width and a digest of its results.
    function: Callable[[Array], object] | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        if self.name == "map_blocks":
            return ".map_blocks(function)"
        if self.name in SELECTING_TRANSFORMS:
            selector = self.arguments[0] if len(self.arguments) == 1 else list(self.arguments)
            return f"[{selector!r}]" if self.name == "select" else f".drop({selector!r})"
        return f".{self.name}({', '.join(map(repr, self.arguments))})"


class Lag(NamedTuple):
    """The arguments of `Source.lag`."""

    rows: tuple[int, ...]
    within: str | None
    per_file: bool

    def __str__(self) -> str:
        options = f", within={self.within!r}" if self.within else ""
        options += ", per_file=True" if self.per_file else ""
        return f"lag({list(self.rows) if len(self.rows) > 1 else self.rows[0]}{options})"


def describe_transforms(chains: Iterable[Sequence[Transform]], lag: Lag | None) -> str:
    """Return `chains` and `lag` as they are written in code, or "" for none."""
    texts = [format_transforms(steps) for steps in chains if steps]
    return ", ".join([*texts, str(lag)] if lag else texts)


def format_transforms(steps: Iterable[Transform]) -> str:
    """Return `steps` as they are written in code."""
    return "".join(map(str, steps)).removeprefix(".") or "no steps"


COVARIATES = "covariates"
GENES = "<genes>"  # the field whose features have names of their own
MAX_LEVEL_COUNT = 1000


@dataclass(frozen=True)
class FeatureGroup:
    """A column, list column or array of a source, and the features that it contributes."""

    name: str
    role: str  # "x", "y", "covariates", or "view0", "view1", ... for MultiCCA
    field: str  # its name in the source; "" for an array without one
    width: int | None = None  # values per row, or None for a plain column
    indices: tuple[int, ...] | None = None  # which of those values are used; None for all
    levels: tuple[Any, ...] | None = None  # of a categorical variable
    grid: Grid | None = dataclasses.field(default=None, compare=False)
    # For GENES, a name for each of the `width` values.
    labels: tuple[str, ...] | None = dataclasses.field(default=None, compare=False, repr=False)
    na_values: tuple[float | str, ...] = ()  # the sentinels for a missing value
    chain: int | None = None  # its transforms, as an index into the schema's `chains`
    lag: int = 0  # row t holds the values of row t − lag
    views: tuple[str, ...] | None = None  # from which a covariate is regressed out; None for all
    units: str | None = dataclasses.field(default=None, compare=False)  # CF units, if declared

    @property
    def positions(self) -> Sequence[int]:
        return range(self.width or 1) if self.indices is None else self.indices

    @property
    def size(self) -> int:
        return len(self.positions if self.levels is None else self.levels)

    @property
    def features(self) -> list[str]:
        if self.levels is not None:
            return [f"{self.name}={level}" for level in self.levels]
        if self.width is None:
            return [self.name]
        if self.labels:
            return [self.name.replace(GENES, self.labels[index]) for index in self.positions]
        stem = f"{self.name}." if self.field else self.name
        return [f"{stem}{position}" for position in self.positions]

    def find_gene(self, feature: str) -> int | None:
        """Return the position of the gene named `feature`, or None if it is not selected."""
        prefix, _, suffix = self.name.partition(GENES)
        label = feature.removeprefix(prefix).removesuffix(suffix)
        if not self.labels or label not in self.labels or f"{prefix}{label}{suffix}" != feature:
            return None
        position = self.labels.index(label)
        return position if position in self.positions else None

    def locate_genes(self, other: FeatureGroup, source_name: str) -> FeatureGroup:
        """Return this group with the positions that its genes have in `other`."""
        positions = {label: position for position, label in enumerate(other.labels or ())}
        genes = [self.labels[position] for position in self.positions] if self.labels else []
        absent = [gene for gene in genes if gene not in positions]
        if absent:
            raise InputError(
                f"{source_name} lacks the genes {format_names(absent)}. Give all the data the same "
                "genes, for example with anndata.concat."
            )
        moved = replace(self, width=other.width, labels=other.labels)
        return moved.take_positions(positions[gene] for gene in genes)

    def has_feature(self, name: str) -> bool:
        """Return `name in self.features` for a list column or array, without building that list."""
        if self.labels:
            return self.find_gene(name) is not None
        number = name.removeprefix(f"{self.name}." if self.field else self.name)
        is_number = number != name and number.isdecimal() and number == str(int(number))
        return is_number and int(number) in self.positions

    def take_positions(self, positions: Iterable[int]) -> FeatureGroup:
        indices = tuple(positions)
        is_whole = len(indices) == self.width and indices == tuple(range(len(indices)))
        return replace(self, indices=None if is_whole or self.width is None else indices)


@dataclass(frozen=True)
class TransformPipeline:
    """Transforms, with their input features if one of them is in `ROW_WISE_TRANSFORMS`."""

    steps: tuple[Transform, ...]
    inputs: tuple[FeatureGroup, ...] = ()


KERNELS = ("rbf", "polynomial", "linear")
_MIN_EIGENVALUE = 1e-12  # of the landmarks' kernel matrix, relative to the largest


@dataclass(frozen=True, eq=False)
class KernelMap:
    """φ(x) = k(x, landmarks) · K^(-1/2), so that φ(a)·φ(b) = k(a, b) on the landmarks."""

    kernel: str
    gamma: float
    degree: int
    coef0: float
    center: Array  # (p,)
    scale: Array  # (p,)
    landmarks: Array  # (m, p), centered and scaled
    basis: Array  # (m, r)

    @classmethod
    def from_landmarks(
        cls, rows: Array, kernel: str, gamma: float | None, degree: int, coef0: float, scale: bool
    ) -> KernelMap:
        """Return the map whose landmarks are the distinct `rows`."""
        rows = np.unique(rows, axis=0)
        offsets = rows - rows[0]
        deviations = offsets.std(axis=0, ddof=min(1, len(rows) - 1))
        # Of the three kernels only the polynomial one changes with the origin.
        is_centered = scale or kernel != "polynomial"
        origin = rows[0] + offsets.mean(axis=0) if is_centered else np.zeros(rows.shape[1])
        scales = np.where(deviations > 0, deviations, 1.0) if scale else np.ones_like(deviations)
        landmarks = (rows - origin) / scales
        if gamma is None:
            gamma = _estimate_gamma(landmarks) if kernel == "rbf" else 1 / rows.shape[1]
        parameters = (kernel, float(gamma), int(degree), float(coef0), origin, scales, landmarks)
        values, vectors = np.linalg.eigh(cls(*parameters, np.empty(0))._evaluate_kernel(landmarks))
        is_retained = values > _MIN_EIGENVALUE * values[-1]
        if not is_retained.any():
            return cls(*parameters, vectors[:, :1] * 0)
        return cls(*parameters, vectors[:, is_retained] / np.sqrt(values[is_retained]))

    @property
    def width(self) -> int:
        return self.basis.shape[1]

    def transform_rows(self, rows: Array) -> Array:
        """Return the (n, r) features of dense `rows`. A row that is not finite gives NaN."""
        rows = (rows - self.center) / self.scale
        features = np.empty((len(rows), self.width))
        step = max(64, 2**17 // len(self.landmarks))
        with np.errstate(all="ignore"):
            for start in range(0, len(rows), step):
                chunk = slice(start, start + step)
                np.dot(self._evaluate_kernel(rows[chunk]), self.basis, out=features[chunk])
        features[~np.isfinite(rows).all(axis=1)] = np.nan
        return features

    def _evaluate_kernel(self, rows: Array) -> Array:
        if self.kernel == "rbf":
            exponent = _compute_distances(rows, self.landmarks, -self.gamma)
            return np.exp(exponent, out=exponent)
        products = rows @ self.landmarks.T
        if self.kernel == "linear":
            return products
        return (self.gamma * products + self.coef0) ** self.degree


def _compute_distances(a: Array, b: Array, factor: float) -> Array:
    """Return factor × ‖aᵢ − bⱼ‖², computed as one matrix product."""
    left = np.column_stack([a, (a * a).sum(axis=1), np.ones(len(a))])
    right = np.column_stack([-2 * b, np.ones(len(b)), (b * b).sum(axis=1)])
    return left @ (factor * right.T)


def _estimate_gamma(landmarks: Array) -> float:
    """Return the reciprocal of the median squared distance between `landmarks`."""
    distances = _compute_distances(landmarks, landmarks, 1.0)[np.triu_indices(len(landmarks), 1)]
    median = float(np.median(distances)) if len(distances) else 0.0
    return 1 / median if median > 0 else 1.0


@dataclass(frozen=True, eq=False)
class FeatureSchema:
    """The feature groups in column order. Those of one role are adjacent."""

    variables: tuple[FeatureGroup, ...]
    left_out: tuple[str, ...] = ()  # the non-numeric columns that a glob skipped
    flat_y: bool = False  # y was one-dimensional, so predictions are too
    maps: Mapping[str, KernelMap] = dataclasses.field(default_factory=dict)  # by role
    chains: tuple[TransformPipeline, ...] = ()
    lag_within: str | None = None  # a row's predecessors have its value of this column
    lag_per_file: bool = False  # and are in its file

    @functools.cached_property
    def role_slices(self) -> dict[str, slice]:
        """The columns of each role."""
        slices = {}
        start = 0
        for role, group in itertools.groupby(self.variables, lambda variable: variable.role):
            size = self.maps[role].width if role in self.maps else sum(v.size for v in group)
            slices[role] = slice(start, start + size)
            start += size
        return slices

    @functools.cached_property
    def width(self) -> int:
        return sum(columns.stop - columns.start for columns in self.role_slices.values())

    @property
    def columns(self) -> list[str]:
        return [name for role in self.role_slices for name in self.list_features(role)]

    def list_features(self, role: str) -> list[str]:
        if role in self.maps:
            return [f"{role}.kernel{index}" for index in range(self.maps[role].width)]
        return self.list_input_features(role)

    def list_input_features(self, role: str) -> list[str]:
        """Return the features of `role` before any kernel map."""
        return [name for variable in self.get_variables(role) for name in variable.features]

    def get_variables(self, *roles: str) -> tuple[FeatureGroup, ...]:
        return tuple(v for role in roles for v in self.variables if v.role == role)

    def mask_covariates(self, role: str) -> Array:
        """Return a mask of the covariate columns that are regressed out of the view `role`."""
        covariates = self.get_variables(COVARIATES)
        applies = np.array([v.views is None or role in v.views for v in covariates], bool)
        return applies.repeat([variable.size for variable in covariates])

    @property
    def has_covariates_by_view(self) -> bool:
        return any(variable.views is not None for variable in self.get_variables(COVARIATES))

    @property
    def has_lags(self) -> bool:
        """Whether any variable is lagged, which declares the rows to be a time series."""
        return any(variable.lag for variable in self.variables)

    @property
    def lags_across_files(self) -> bool:
        """Whether the values of a file's rows depend on the files before it."""
        return not self.lag_per_file and self.has_lags

    def get_transforms(self, variable: FeatureGroup) -> tuple[Transform, ...]:
        return () if variable.chain is None else self.chains[variable.chain].steps

    def describe_transforms(self, role: str) -> str:
        """Return the transforms and lags of `role` as text, or "" for none."""
        variables = self.get_variables(role)
        rows = tuple(dict.fromkeys(variable.lag for variable in variables))
        lag = Lag(rows, self.lag_within, self.lag_per_file) if any(rows) else None
        return describe_transforms(dict.fromkeys(map(self.get_transforms, variables)), lag)

    def select_roles(self, roles: Sequence[str]) -> FeatureSchema:
        if list(roles) == list(self.role_slices):
            return self
        maps = {role: self.maps[role] for role in roles if role in self.maps}
        return replace(self, variables=self.get_variables(*roles), maps=maps)

    def with_levels(self, new_levels: Mapping[int, Iterable[Any]]) -> FeatureSchema:
        """Add `new_levels`, by the index of their feature group. Return `self` if none is new."""
        variables = list(self.variables)
        for index, levels in new_levels.items():
            variable = variables[index]
            union = {*(variable.levels or ()), *levels}
            if len(union) > MAX_LEVEL_COUNT:
                raise build_id_column_error(
                    variable.name, f"more than {MAX_LEVEL_COUNT:,} distinct values"
                )
            if len(union) > variable.size:
                variables[index] = replace(variable, levels=tuple(sort_labels(union)))
        is_unchanged = tuple(variables) == self.variables
        return self if is_unchanged else replace(self, variables=tuple(variables))

    def merge_levels(self, other: FeatureSchema) -> FeatureSchema:
        """Add the levels of `other`, which must not differ in anything else."""
        if other is self:
            return self
        columns, other_columns = self._list_role_columns(), other._list_role_columns()
        if columns != other_columns:
            unshared = sorted(set(columns) ^ set(other_columns))
            names = format_names(f"{name} (in {role})" for role, name in unshared)
            detail = f"only one has {names}" if unshared else "their order differs"
            raise InputError(
                f"These statistics have other columns: {detail}. "
                "Select the same columns, in the same order, for both."
            )
        self._check_same_transforms(other)
        for left, right in zip(self.variables, other.variables, strict=False):
            check_same_grid(left, right.grid)
            check_same_units(left.name, left.units, right.units, "the other", "one")
        if self.maps.keys() != other.maps.keys() or not all(
            np.array_equal(self.maps[role].basis, other.maps[role].basis) for role in self.maps
        ):
            raise InputError(
                "These statistics come from different kernel maps and cannot be added."
            )
        levels = {v.name: v.levels for v in other.variables if v.levels}
        return self.with_levels(
            {i: levels[v.name] for i, v in enumerate(self.variables) if v.name in levels}
        )

    def _check_same_transforms(self, other: FeatureSchema) -> None:
        for role in self.role_slices:
            left, right = (
                schema.describe_transforms(role) or "no steps" for schema in (self, other)
            )
            if left != right or self._list_chains(role) != other._list_chains(role):
                detail = f"{left} in one, and {right} in the other"
                raise InputError(
                    f"These statistics were prepared differently: {role} has "
                    f"{detail if left != right else 'steps on other columns or functions'}. "
                    "Give both the same steps."
                )
        if [v.views for v in self.get_variables(COVARIATES)] != [
            v.views for v in other.get_variables(COVARIATES)
        ]:
            raise InputError(
                "These statistics take their covariates out of other views. Give both the same."
            )

    def _list_chains(self, role: str) -> list[tuple[tuple[Transform, ...], list[str]]]:
        indices = dict.fromkeys(v.chain for v in self.get_variables(role) if v.chain is not None)
        chains = [self.chains[index] for index in indices]
        return [(chain.steps, list_selectors(chain.inputs)) for chain in chains]

    def _list_role_columns(self) -> list[tuple[str, str]]:
        return [
            (variable.role, name)
            for variable in self.variables
            for name in (variable.features if variable.levels is None else [f"{variable.name}=…"])
        ]

    def locate_columns(self, other: FeatureSchema) -> Array:
        """Return the index of each column in `other`, or -1."""
        indices = {name: index for index, name in enumerate(other.columns)}
        return np.array([indices.get(name, -1) for name in self.columns], int)


def list_selectors(variables: Iterable[FeatureGroup]) -> list[str]:
    """Return the names that select `variables`. A category has one name for all its levels."""
    return [name for v in variables for name in (v.features if v.levels is None else [v.name])]


def build_id_column_error(name: str, evidence: str) -> InputError:
    return InputError(
        f"Column {name!r} has {evidence}, so it looks like an ID rather than a category. "
        "Leave it out, or pool its rare values first."
    )


def check_same_grid(variable: FeatureGroup, grid: Grid | None) -> None:
    if variable.grid and grid and not variable.grid.has_same_cells(grid):
        raise InputError(
            f"{variable.name!r} lies on other coordinates ({format_names(grid.dims)}) than before. "
            "Reindex or transpose it to the grid of the first fit."
        )
