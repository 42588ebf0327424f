"""Convert batches to blocks of numbers and labels, and locate their missing or invalid values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamcca import kernels
from streamcca.exceptions import InputError, format_names
from streamcca.kernels.backend import AffineMap
from streamcca.kernels.buffers import (
    ColumnBuffers,
    count_columns,
    find_incomplete_rows,
    take_rows,
    to_dense,
)
from streamcca.kernels.missing_values import impute_values
from streamcca.moments.missing import IMPUTING_RULES, DroppedRowCounts
from streamcca.readers.base import Batch
from streamcca.readers.convert import convert_scalar_columns, to_arrow, to_labels, to_numbers
from streamcca.schema.categorical import Labels, combine_labels, encode_one_hot
from streamcca.schema.features import COVARIATES, FeatureGroup, FeatureSchema, list_selectors
from streamcca.types import Array

Values = ColumnBuffers | Labels  # of one column reference
#: Maps the values of a column reference in a block to new values. It does not modify its input.
Stage = Callable[[Any, "Block", "ColumnRef"], Any]

_MAX_INSPECTED_VALUES = 1 << 22  # held at once while the dropped rows are recorded


@dataclass(frozen=True, eq=False)
class ColumnRef:
    """A reference to a column of a batch, or to adjacent scalar columns that convert together."""

    dataset: int  # an index into the plan's datasets
    slots: Sequence[int]  # indices into that dataset's requests
    names: Sequence[str]  # per slot, for messages
    form: str = "numbers"  # the conversion: "numbers", "labels" or "raw"
    width: int | None = None  # of a vector column
    features: slice | Array | None = None  # the selected indices of a vector or of `inputs`
    inputs: Sequence[ColumnRef] = ()  # replace `slots`: their values are placed side by side
    stages: Sequence[Stage] = ()  # applied in order, after the conversion
    lag: int = 0
    fills_zeros: bool = False  # a stage makes sparse values dense

    @property
    def is_stored(self) -> bool:
        """Whether the values are used as they are stored."""
        return not (self.stages or self.inputs)


class ColumnSpec(NamedTuple):
    """The part of a plan that converts batches to blocks."""

    schema: FeatureSchema
    roles: Mapping[str, Sequence[ColumnRef]]
    weights: ColumnRef | float | None = None
    by: Sequence[ColumnRef] = ()
    period: str | None = None  # to which the times in `by` are rounded
    keep: Sequence[ColumnRef] = ()  # passed through to the output
    missing: str = "error"
    outputs: Sequence[AffineMap] = ()
    means: Mapping[str, Array] | None = None  # by role; they replace missing values in the outputs
    # By view, of shape (covariates, columns). They predict missing values from the covariates.
    slopes: Mapping[str, Array] | None = None
    optional: frozenset[str] = frozenset()  # the columns that are absent from some file

    @property
    def feature_refs(self) -> list[ColumnRef]:
        return [ref for refs in self.roles.values() for ref in refs]

    @property
    def side_refs(self) -> list[ColumnRef]:
        """The columns of weights and of group keys."""
        return [ref for ref in (self.weights, *self.by) if isinstance(ref, ColumnRef)]

    @property
    def output_names(self) -> list[str]:
        return [name for output in self.outputs for name in output.names]


class Block:
    """Consecutive rows of a plan, converted without a copy where their types allow.

    Missing values are not searched for. A caller sees them in its result at no cost, and then
    passes those rows to `check_missing_values`.
    """

    def __init__(
        self,
        columns: ColumnSpec,
        batches: Sequence[Batch],
        position: int,
        cache: Mapping[ColumnRef, Any] | None = None,
    ) -> None:
        """`cache` has the values of the column references that need no conversion."""
        self.columns = columns
        self.batches = batches
        self.n_rows = len(batches[0])
        self.position = position  # of its first row: among all rows, or at least unique
        self.cache = dict(cache or {})
        self.has_no_predecessor: Array | None = None  # a mask, unless all rows have one
        self.values: dict[str, list[Values]] = {
            role: list(map(self.read_column, refs)) for role, refs in columns.roles.items()
        }
        self.by = combine_labels(list(map(self.read_column, columns.by))) if columns.by else None
        self.weights = self._read_weights()
        self._outputs: Array | None = None

    def read_column(self, ref: ColumnRef) -> Any:
        """Return the values of `ref` after its stages."""
        if ref not in self.cache:
            values = self._convert_column(ref)
            for stage in ref.stages:
                values = stage(values, self, ref)
            self.cache[ref] = values
        return self.cache[ref]

    def _convert_column(self, ref: ColumnRef) -> Any:
        if ref.inputs:
            buffers = [buffer for source in ref.inputs for buffer in self.read_column(source)]
            return take_features(buffers, ref.features)
        batch = self.batches[ref.dataset]
        if ref.form == "numbers" and ref.width is None:
            return convert_scalar_columns(batch, ref.slots, ref.names)
        column = batch.values[ref.slots[0]]
        locate = functools.partial(self.locate_value, ref)
        if ref.form == "numbers":
            return take_features(to_numbers(column, ref.width, locate), ref.features)
        return to_labels(column, locate) if ref.form == "labels" else to_arrow(column)

    def _read_weights(self) -> Array | None:
        ref = self.columns.weights
        if not isinstance(ref, ColumnRef):
            return None if ref is None else np.full(self.n_rows, ref)
        weights = to_dense(self.read_column(ref))[:, 0]
        is_invalid = (weights < 0) | (weights == np.inf)
        if is_invalid.any():
            row = int(is_invalid.argmax())
            raise InputError(
                f"{self.locate_value(ref, row)} holds the weight {weights[row]}. "
                "Weights must be finite and not negative."
            )
        return weights

    def locate_value(self, ref: ColumnRef, row: int, name: str | None = None) -> str:
        """Return the file, column and row of a value, for a message."""
        return self.batches[ref.dataset].describe_cell(row, name or ref.names[0])

    def get_passthrough_columns(self) -> dict[str, pa.Array]:
        """Return the columns of `keep`, by name."""
        return {ref.names[0]: self.read_column(ref) for ref in self.columns.keep}

    def get_levels(self) -> dict[int, Sequence[object]]:
        """Return the levels that occur, by the index of their feature group in the schema."""
        labels = self._get_labels(self.values)
        variables = self.columns.schema.variables if labels else ()
        indices = [index for index, v in enumerate(variables) if v.levels is not None]
        return {index: column.levels for index, column in zip(indices, labels, strict=True)}

    def _get_labels(self, roles: Iterable[str]) -> list[Labels]:
        return [value for role in roles for value in self.values[role] if isinstance(value, Labels)]

    def get_features(self, roles: Sequence[str], schema: FeatureSchema) -> ColumnBuffers:
        """Return the features of `roles`, under a schema that has this block's levels."""
        result: list[object] = []
        for role in roles:
            buffers: list[object] = []
            categorical = (v for v in schema.variables if v.levels is not None and v.role == role)
            for ref, values in zip(self.columns.roles[role], self.values[role], strict=True):
                if isinstance(values, Labels):
                    buffers.append(self._encode_one_hot(values, next(categorical), ref))
                else:
                    buffers += self._impute_values(values, role, buffers, schema)
            if role in schema.maps:
                buffers = [schema.maps[role].transform_rows(to_dense(buffers))]
            result += buffers
        return result

    def _impute_values(
        self, values: ColumnBuffers, role: str, earlier: ColumnBuffers, schema: FeatureSchema
    ) -> ColumnBuffers:
        """Fill the columns of `role` that follow `earlier` with predictions, given slopes."""
        means, slopes = self.columns.means, self.columns.slopes
        if not (means and slopes and role in slopes and len(find_incomplete_rows(values))):
            return values
        covariates = to_dense(self.get_features([COVARIATES], schema)) - means[COVARIATES]
        start = sum(map(count_columns, earlier))
        return impute_values(values, means[role][start:], covariates, slopes[role][:, start:])

    def _encode_one_hot(self, labels: Labels, variable: FeatureGroup, ref: ColumnRef) -> Array:
        levels = variable.levels or ()
        known_levels = set(levels)
        for code, level in enumerate(labels.levels):
            if level not in known_levels:
                raise InputError(
                    f"{self.locate_value(ref, int((labels.codes == code).argmax()))} holds "
                    f"{level!r}, which is none of the fitted levels ({format_names(levels)}). "
                    "Correct it, or fit on rows that have it."
                )
        return encode_one_hot(labels, levels)

    def compute_outputs(self) -> Array:
        """Return the plan's outputs side by side."""
        if self._outputs is None:
            widths = [len(output.names) for output in self.columns.outputs]
            # Column-major, like the Parquet columns that it may become.
            self._outputs = np.empty((self.n_rows, sum(widths)), order="F")
            self.write_outputs(np.split(self._outputs, np.cumsum(widths[:-1], dtype=int), axis=1))
        return self._outputs

    def write_outputs(self, arrays: Sequence[Array]) -> None:
        """Write each output to one of `arrays`. An incomplete row gets NaN in all its columns."""
        for output, out in zip(self.columns.outputs, arrays, strict=True):
            buffers = self.get_features(output.roles, self.columns.schema)
            incomplete = kernels.select_backend().apply_affine_map(buffers, output, out)
            if len(incomplete) and self.columns.means and not self.columns.slopes:
                incomplete = self._write_filled(output, buffers, incomplete, out)
            if len(incomplete):
                self.check_missing_values(incomplete)
                out[incomplete] = np.nan
            refs = (ref for role in output.roles for ref in self.columns.roles[role])
            if self.has_no_predecessor is not None and any(ref.lag for ref in refs):
                out[self.has_no_predecessor] = np.nan

    def _write_filled(
        self, output: AffineMap, buffers: ColumnBuffers, rows: Array, out: Array
    ) -> Array:
        """Rewrite `rows` with means for their missing values. Return those still incomplete."""
        assert self.columns.means
        means = np.concatenate([self.columns.means[role] for role in output.roles])
        filled = np.empty((len(rows), out.shape[1]))
        imputed = impute_values(take_rows(buffers, rows), means)
        incomplete = kernels.select_backend().apply_affine_map(imputed, output, filled)
        out[rows] = filled
        unlabeled = [rows[labels.codes[rows] < 0] for labels in self._get_labels(output.roles)]
        return functools.reduce(np.union1d, unlabeled, rows[incomplete])

    def with_predecessors(self, rows: Array) -> Array:
        """Return `rows` without those that a lag excludes, which never count as incomplete."""
        return rows if self.has_no_predecessor is None else rows[~self.has_no_predecessor[rows]]

    def mask_unlabeled(self) -> Array | None:
        """Mask the rows that lack a level, group, weight or predecessor, which no product shows.

        Under a rule that fills missing values, the rows that lack a covariate are masked too.
        """
        masks = [labels.codes < 0 for labels in (*self._get_labels(self.values), self.by) if labels]
        if self.columns.missing in IMPUTING_RULES and COVARIATES in self.values:
            masks.append(np.zeros(self.n_rows, bool))
            for values in self.values[COVARIATES]:
                if not isinstance(values, Labels):
                    masks[-1][find_incomplete_rows(values)] = True
        if self.weights is not None:
            masks.append(np.isnan(self.weights))
        if self.has_no_predecessor is not None:
            masks.append(self.has_no_predecessor)
        return functools.reduce(np.logical_or, masks) if any(map(np.any, masks)) else None

    def find_incomplete(self, rows: Array) -> Array:
        """Return the indices into `rows` of those that lack a finite value or a predecessor."""
        buffers = [buffer for _, buffer in self._take_rows(rows)]
        if self.has_no_predecessor is not None:
            buffers.append(np.where(self.has_no_predecessor[rows], np.nan, 0.0))
        return find_incomplete_rows(buffers) if buffers else rows[:0]

    def check_missing_values(self, rows: Array) -> tuple[Array, list[str]]:
        """Apply the rule for missing values to `rows`, which gave no finite result.

        Raise InputError unless they may be dropped. Return the mask of their missing values, and
        the names of its columns.
        """
        columns = self.columns
        names = list_selectors(columns.schema.get_variables(*columns.roles))
        names += [ref.names[0] for ref in columns.side_refs]
        rows = self.with_predecessors(rows)
        if not len(rows):
            return np.zeros((0, len(names)), bool), names
        may_drop = columns.missing != "error"
        rows = rows if may_drop else rows[:1]
        taken = self._take_rows(rows)
        values = to_dense([buffer for _, buffer in taken])
        is_invalid = np.isinf(values)
        has_infinity = bool(is_invalid.any())
        if not has_infinity:
            is_invalid = np.isnan(values)
            is_incomplete = is_invalid.any(axis=1)
            if not is_incomplete.all():
                location = self.locate_value(taken[0][0], rows[is_incomplete.argmin()])
                raise InputError(f"{location} is too large to compute with. Rescale it.")
            if may_drop:
                return is_invalid, names
        row, column = np.argwhere(is_invalid)[0]
        refs = [ref for ref, buffer in taken for _ in range(count_columns(buffer))]
        location = self.locate_value(refs[column], rows[row], names[column])
        incomplete_count = len(self.find_incomplete(self.with_predecessors(np.arange(self.n_rows))))
        raise build_not_finite_error(location, has_infinity, incomplete_count, self.n_rows)

    def record_dropped_rows(self, rows: Array, groups: Labels | None = None) -> DroppedRowCounts:
        """Return the record of dropping `rows`, unless the rule for missing values forbids it."""
        drops = DroppedRowCounts()
        step = 1 + _MAX_INSPECTED_VALUES // max(self.columns.schema.width, 1)
        for start in range(0, len(rows), step):
            chunk = rows[start : start + step]
            keys = groups and Labels(groups.codes[chunk], groups.levels)
            drops += DroppedRowCounts.from_mask(*self.check_missing_values(chunk), keys)
        return drops

    def _take_rows(self, rows: Array) -> list[tuple[ColumnRef, Array]]:
        """Return `rows` of every feature, weight and key. A missing label becomes NaN."""
        taken: list[tuple[ColumnRef, Array]] = []
        for ref in self.columns.feature_refs + self.columns.side_refs:
            values = self.cache[ref]
            if isinstance(values, Labels):
                taken.append((ref, np.where(values.codes[rows] < 0, np.nan, 0.0)))
            else:
                taken += [(ref, buffer) for buffer in take_rows(values, rows)]
        return taken


def take_features(buffers: ColumnBuffers, features: slice | Array | None) -> ColumnBuffers:
    """Return the columns `features` of `buffers`, or all for None."""
    if features is None:
        return buffers
    buffers = [buffer[:, None] if buffer.ndim == 1 else buffer for buffer in buffers]
    if len(buffers) == 1:
        return [buffers[0][:, features]]
    # Gather from each buffer in turn, so that those without a selected column are never copied.
    offsets = np.cumsum([0, *map(count_columns, buffers)])
    selected = np.arange(offsets[-1])[features]
    owners = np.searchsorted(offsets, selected, side="right") - 1
    starts = np.flatnonzero(np.diff(owners, prepend=-1))
    runs = zip(owners[starts], np.split(selected, starts[1:]), strict=True)
    return [buffers[owner][:, indices - offsets[owner]] for owner, indices in runs]


def build_range_error(origin: str, column: str) -> InputError:
    return InputError(
        f"{origin}, column {column!r}: its squares are out of float64's range. Rescale it so that "
        "it varies by between 1e-140 and 1e140."
    )


def build_not_finite_error(
    location: str, is_infinite: bool, incomplete_count: int, n_rows: int
) -> InputError:
    """`incomplete_count` of the `n_rows` in the block of this value are incomplete."""
    if is_infinite:
        return InputError(
            f"{location} holds infinity. Replace it with a number, or mark it as missing."
        )
    return InputError(
        f"{location} has a missing value (null or NaN). Fill it in, or leave such rows out with "
        f"missing='drop' (--missing drop), which would lose {incomplete_count:,} of the {n_rows:,} "
        f"rows read along with it ({100 * incomplete_count / n_rows:.3g}%). 'mean' or 'pairwise' "
        "keeps them."
    )
