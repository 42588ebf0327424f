"""The stages that mask sentinel values and apply the transforms of a source."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from numpy.polynomial import legendre

from streamcca.exceptions import InputError, format_names
from streamcca.kernels.buffers import (
    ColumnBuffer,
    ColumnBuffers,
    find_entries,
    find_incomplete_rows,
    is_sparse,
    to_dense,
)
from streamcca.query.blocks import Block, ColumnRef, Values, build_not_finite_error
from streamcca.schema.categorical import Labels
from streamcca.schema.features import (
    SELECTING_TRANSFORMS,
    FeatureGroup,
    Transform,
    format_transforms,
)
from streamcca.schema.selectors import (
    ColumnCatalog,
    locate_features,
    subtract_variables,
    take_variables,
)
from streamcca.types import Array

T = TypeVar("T")

_TAKE = "take"  # what `select` and `drop` resolve to; its arguments are column indices
_SCALE_SAMPLE_ROWS = 16  # of a map_blocks result, which set the scale of each column
_SAVGOL_BAND_COLUMNS = 64  # per matrix product; each column multiplies at least as many zeros
_MAX_TEXT_LENGTH = 10_000  # of transforms written as text


def mask_sentinels(
    sentinels: Sequence[float | str], values: Values, block: Block, ref: ColumnRef
) -> Values:
    """Return `values` with the `sentinels` marked as missing."""
    if not isinstance(values, Labels):
        numbers = [value for value in sentinels if not isinstance(value, str)]
        return [_mask_numbers(numbers, buffer) for buffer in values] if numbers else values
    spellings = {*sentinels, *map(str, sentinels)}
    is_valid = np.array([level not in spellings for level in values.levels], bool)
    new_codes = np.append(np.where(is_valid, is_valid.cumsum() - 1, -1), -1)
    levels = [level for level in values.levels if level not in spellings]
    return Labels(new_codes.astype(values.codes.dtype)[values.codes], levels)


def _mask_numbers(numbers: Sequence[float], buffer: ColumnBuffer) -> ColumnBuffer:
    if is_sparse([buffer]):
        if 0 not in numbers:
            data = _mask_numbers(numbers, buffer.data)
            return type(buffer)((data, buffer.indices, buffer.indptr), buffer.shape)
        buffer = buffer.toarray()
    values = np.asarray(buffer)
    if values.dtype.kind == "b":
        return values
    if values.dtype.kind == "f":  # a sentinel is compared as the column would have stored it
        largest = float(np.finfo(np.promote_types(values.dtype, np.float16)).max)
        numbers = [float(n) for n in numbers if not largest < abs(n) < math.inf]
    is_sentinel = np.zeros_like(values, bool)
    for number in numbers:
        is_sentinel |= values == number
    return np.where(is_sentinel, np.nan, values) if is_sentinel.any() else values


class _InvalidValueError(Exception):
    """Its arguments are the row and column of a value, and the message after its location."""


@dataclass(frozen=True)
class TransformStage:
    """The stage that applies transforms, resolved against their input columns."""

    outputs: Sequence[FeatureGroup]
    saved_steps: tuple[Transform, ...]  # with the output width and digest of each function
    steps: Sequence[
        tuple[Transform, Sequence[str]]
    ]  # as applied, each with its input's column names

    @property
    def fills_zeros(self) -> bool:
        return not all(_is_zero_preserving(step) for step, _ in self.steps)

    def __call__(self, buffers: ColumnBuffers, block: Block, ref: ColumnRef) -> ColumnBuffers:
        """Transform a copy of `buffers`. A missing value stays missing."""
        if is_sparse(buffers):
            matrix = stack_sparse(buffers)
            # `astype` would first sort the indices in place, which may be the caller's.
            matrix = type(matrix)(matrix, dtype=float, copy=True)
            matrix.sum_duplicates()
        else:
            matrix = to_dense(buffers)
        for step, names in self.steps:
            if is_sparse([matrix]) and not _is_zero_preserving(step):
                matrix = matrix.toarray()
            try:
                with np.errstate(all="ignore"):
                    matrix = _apply_step(step, matrix, block.columns.missing)
            except _InvalidValueError as error:
                row, column, problem = error.args
                location = block.locate_value(ref, int(row), names[column])
                raise InputError(f"{location} {problem}") from None
        return [matrix]


def plan_pipeline(
    inputs: Sequence[FeatureGroup], steps: Sequence[Transform], role: str
) -> TransformStage:
    """Resolve `steps` against the feature groups `inputs` of `role`."""
    variables = inputs
    saved_steps, applied_steps = [], []
    for step in steps:
        names = [name for variable in variables for name in variable.features]
        applied = step
        if step.name in SELECTING_TRANSFORMS:
            columns = _select_columns(variables, step)
            if not columns:
                raise InputError(
                    f"{format_transforms([step])} leaves no column of {role}. Drop fewer."
                )
            variables = take_variables(variables, columns)
            applied = Transform(_TAKE, tuple(columns))
        elif step.name == "map_blocks":
            applied = step = _test_function(step, len(names))
            if step.arguments[0] != len(names):
                variables = [FeatureGroup(f"{role}.mapped", role, "", int(step.arguments[0] or 0))]
        elif step.name not in _NAMES:
            raise InputError(f"The step {step.name!r} is not known. Upgrade streamcca.")
        elif len(names) < (min_width := _get_min_width(step)):
            raise InputError(
                f"{format_transforms([step])} needs at least {min_width} columns, and {role} has "
                f"{len(names)}."
            )
        saved_steps.append(step)
        applied_steps.append((applied, names))
    return TransformStage(variables, tuple(saved_steps), applied_steps)


def _select_columns(variables: Sequence[FeatureGroup], step: Transform) -> list[int]:
    """Select by the source's own names, to which the schema may have prefixed a role."""
    variables = [replace(variable, name=variable.field or variable.name) for variable in variables]
    catalog = ColumnCatalog.from_variables("The result of the steps", variables)
    selected = catalog.match_selectors(list(map(str, step.arguments)))
    if step.name == "drop":
        selected = subtract_variables(variables, selected)
    return locate_features(selected, variables)


def _get_min_width(step: Transform) -> int:
    if step.name == "savgol":
        return int(step.arguments[0] or 0)
    return 2 if step.name == "snv" else 1


def _test_function(step: Transform, width: int) -> Transform:
    """Call the function of `step` on two synthetic rows, to record its output width and digest."""
    assert step.function
    rows = 0.5 + 0.4 * np.sin(np.arange(1.0, 1 + 2 * width)).reshape(2, width)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            result = _to_matrix(step.function(rows))
        except Exception:  # the rows may be outside its domain; a bug will show on real rows
            return replace(step, arguments=(width, ""))
    if result.ndim != 2 or len(result) != 2 or not result.size:
        raise InputError(
            f"The function of map_blocks turned an array of shape {rows.shape} into one of "
            f"{result.shape}. It must give a row of numbers for each row."
        )
    pattern = np.cos(np.arange(result.size)).reshape(result.shape)
    checksum = f"{np.sum(np.nan_to_num(result, posinf=0, neginf=0) * pattern):.5e}"
    digest = hashlib.sha256(checksum.encode()).hexdigest()[:8]
    return replace(step, arguments=(result.shape[1], digest))


def _is_zero_preserving(step: Transform) -> bool:
    if step.name == "clip":
        low, high = (float(limit or 0) for limit in step.arguments)
        return low <= 0 <= high
    return step.name in ("log1p", "sqrt", "normalize", _TAKE)


def stack_sparse(buffers: ColumnBuffers) -> ColumnBuffer:
    """Return `buffers` side by side as a CSR matrix. A single one is not copied."""
    from scipy import sparse

    blocks = [sparse.csr_array(b if is_sparse([b]) else to_dense([b])) for b in buffers]
    return sparse.hstack(blocks, "csr") if len(blocks) > 1 else blocks[0]


def _apply_step(step: Transform, matrix: ColumnBuffer, missing: str) -> ColumnBuffer:
    """Return the result of `step`, which may overwrite `matrix`."""
    if step.name == _TAKE:
        return matrix[:, np.array(step.arguments)]
    if step.name == "map_blocks":
        return _apply_function(step, matrix)
    if step.name in _ELEMENTWISE:
        function, minimum, domain = _ELEMENTWISE[step.name]
        if domain:
            _check_domain(matrix, minimum, f"{step.name}(), which needs values {domain}", "clip()")
        values = matrix.data if is_sparse([matrix]) else matrix
        function(values, *step.arguments, out=values)
        return matrix
    totals = matrix @ np.ones(matrix.shape[1])
    if not np.isfinite(totals).all():
        _check_rows(matrix, ~np.isfinite(totals), missing)
    return _ROW_WISE[step.name](matrix, totals, *step.arguments)


def _reject_values(
    matrix: ColumnBuffer, is_invalid: Callable[[Array], Array], describe: Callable[[float], str]
) -> None:
    """Raise for the first stored value of `matrix` that `is_invalid`, if there is one."""
    rows, columns = find_entries(matrix, is_invalid)
    if len(rows):
        row, column = rows.min(), columns[rows.argmin()]
        raise _InvalidValueError(row, column, describe(matrix[row, column]))


def _check_domain(matrix: ColumnBuffer, minimum: float, constraint: str, remedy: str) -> None:
    advice = f"Correct it, mark it with na_values=, or put {remedy} first."
    _reject_values(
        matrix,
        lambda values: values < minimum,
        lambda value: f"gives {value:.15g} to {constraint}. {advice}",
    )


def _check_rows(matrix: ColumnBuffer, is_not_finite: Array, missing: str) -> None:
    """Report a missing or infinite value while its column is known, before it fills its row."""
    incomplete = find_incomplete_rows([matrix])

    def describe_value(value: float) -> str:
        error = build_not_finite_error("", math.isinf(value), len(incomplete), matrix.shape[0])
        return str(error).lstrip()

    _reject_values(matrix, np.isinf, describe_value)
    overflowing = np.setdiff1d(np.flatnonzero(is_not_finite), incomplete)
    if len(overflowing):
        problem = "begins a row that is too large to compute with. Rescale it."
        raise _InvalidValueError(overflowing[0], 0, problem)
    if missing == "error":
        _reject_values(matrix, np.isnan, describe_value)


def _normalize_rows(matrix: ColumnBuffer, totals: Array, total: float) -> ColumnBuffer:
    _check_domain(matrix, 0, "normalize(), which needs values of at least 0", "clip(0)")
    if not totals.all():
        raise _InvalidValueError(
            (totals == 0).argmax(),
            0,
            f"begins a row that sums to 0, which normalize() cannot scale to {total:g}. Leave "
            "such rows out.",
        )
    factors = total / totals
    if isinstance(matrix, np.ndarray):
        matrix *= factors[:, None]
        return matrix
    matrix.data *= factors.repeat(np.diff(matrix.indptr))
    is_incomplete = np.isnan(totals)
    if not is_incomplete.any():
        return matrix
    # The zeros of an incomplete row are unknown too, as they would be in a dense matrix.
    nans = type(matrix)(np.where(is_incomplete, np.nan, 0)[:, None])
    return matrix + nans @ type(matrix)(np.ones((1, matrix.shape[1])))


def _standardize_rows(matrix: Array, totals: Array) -> Array:
    matrix -= matrix[:, :1].copy()  # which makes a constant row exactly zero
    matrix -= matrix.mean(axis=1, keepdims=True)
    deviations = np.sqrt(np.einsum("ij,ij->i", matrix, matrix) / (matrix.shape[1] - 1))
    if not deviations.all():
        problem = "begins a constant row, which snv() cannot scale. Leave such rows out."
        raise _InvalidValueError((deviations == 0).argmax(), 0, problem)
    matrix /= deviations[:, None]
    return matrix


def _apply_savgol(matrix: Array, totals: Array, window: int, order: int, deriv: int) -> Array:
    """Multiply by the filter's banded matrix, one range of columns at a time."""
    width = matrix.shape[1]
    size = min(width, 2 * window + _SAVGOL_BAND_COLUMNS)
    weights = _compute_savgol_weights(size, window, order, deriv)
    result = np.empty_like(matrix)
    start = 0
    while start < width:
        offset = min(max(start - window, 0), width - size)
        stop = width if offset + size == width else offset + size - window
        band = weights[:, start - offset : stop - offset]
        np.matmul(matrix[:, offset : offset + size], band, out=result[:, start:stop])
        start = stop
    result[np.isnan(totals)] = np.nan
    return result


@functools.lru_cache(maxsize=8)
def _compute_savgol_weights(size: int, window: int, order: int, deriv: int) -> Array:
    """Return a matrix whose column j gives the derivative at j of the nearest window's fit.

    Importing scipy.signal for this would take over a second.
    """
    points = np.linspace(-1, 1, window)
    fit = np.linalg.pinv(legendre.legvander(points, order))
    derivative = legendre.legder(fit, deriv, 2 / max(window - 1, 1))
    edge_weights = legendre.legval(points, derivative)
    center_weights = legendre.legval(0, derivative)
    weights = np.zeros((size, size))
    half = window // 2
    for column in range(half, size - half):  # as in SciPy, an even window lies half a step later
        weights[column + half + 1 - window : column + half + 1, column] = center_weights
    weights[:window, :half] = edge_weights[:, :half]
    weights[-window:, size - half :] = edge_weights[:, window - half :]
    return weights


# By name: the function, the smallest value of its domain, and that domain in words.
_ELEMENTWISE: dict[str, tuple[Callable[..., Array], float, str]] = {
    "log": (np.log, np.nextafter(0, 1), "above 0"),
    "log1p": (np.log1p, np.nextafter(-1, 0), "above -1"),
    "sqrt": (np.sqrt, 0, "of at least 0"),
    "clip": (np.clip, -np.inf, ""),
}
_ROW_WISE: dict[str, Callable[..., ColumnBuffer]] = {
    "normalize": _normalize_rows,
    "snv": _standardize_rows,
    "savgol": _apply_savgol,
}
_NAMES = (*_ELEMENTWISE, *_ROW_WISE)


def _apply_function(step: Transform, matrix: Array) -> Array:
    assert step.function
    if not len(matrix):
        return np.empty((0, int(step.arguments[0] or 0)))
    # A missing value exposes imputation from other rows, and the last row a cumulative function.
    incomplete = find_incomplete_rows([matrix])
    row = int(incomplete[-1]) if len(incomplete) else len(matrix) - 1
    repeated_row = matrix[[row, row]]  # a copy, since the function may overwrite its input
    result = _to_matrix(step.function(matrix))
    expected = len(matrix), step.arguments[0]
    if result.shape != expected:
        raise InputError(
            f"The function of map_blocks turned an array of shape {matrix.shape} into one of "
            f"{result.shape}, not {expected}. It must keep the rows, and give the same columns."
        )
    if not _is_same_row(_to_matrix(step.function(repeated_row))[:1], result, row):
        raise _InvalidValueError(
            row,
            0,
            "begins a row whose result from map_blocks changes with the other rows of its block, "
            "or from call to call. Blocks are cut anywhere, so the function must depend on each "
            "row alone: compute column means or scales beforehand, with scan().",
        )
    return result


def _is_same_row(actual: Array, result: Array, row: int) -> bool:
    """Compare `actual` with `result[row]`, allowing for arithmetic in half precision."""
    expected = result[row : row + 1]
    if actual.shape != expected.shape:
        return False
    sample = np.abs(np.concatenate([expected, result[:_SCALE_SAMPLE_ROWS]]))
    scales = sample.max(axis=0, initial=0, where=np.isfinite(sample))
    tolerances = 1e-2 * scales + 1e-6 * scales.max()
    return bool(np.allclose(actual, expected, rtol=0, atol=tolerances, equal_nan=True))


def _to_matrix(result: object) -> Array:
    """Copy `result`, since the function may return an array that it reuses."""
    try:
        matrix = np.array(result.toarray() if hasattr(result, "toarray") else result, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"The function of map_blocks must return numbers: {error}.") from None
    return matrix[:, None] if matrix.ndim == 1 else matrix


def apply_transform_text(source: T, text: str | None) -> T:
    """Call the methods of `source` that `text` spells, such as "snv().savgol(11, 2)"."""
    if text is None:
        return source
    if len(text) > _MAX_TEXT_LENGTH:
        raise InputError(
            f"The steps are {len(text):,} characters long. Write at most {_MAX_TEXT_LENGTH:,}."
        )
    methods = (*_NAMES, "drop", "lag")
    for name, arguments, keywords in _parse_calls(text):
        if name not in methods:
            raise InputError(
                f"There is no step {name!r}. The steps are: {format_names(methods, 20)}."
            )
        method = getattr(source, name)
        try:
            inspect.signature(method).bind(*arguments, **keywords)
        except TypeError as error:
            raise InputError(f"The step {name}() cannot be used like that: {error}.") from None
        source = method(*arguments, **keywords)
    return source


def _parse_calls(text: str) -> list[tuple[str, list[object], dict[str, object]]]:
    calls: list[tuple[str, list[object], dict[str, object]]] = []
    try:
        node = ast.parse(f"_.{text.strip().removeprefix('.')}", mode="eval").body
        while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            keywords = {
                str(keyword.arg): ast.literal_eval(keyword.value) for keyword in node.keywords
            }
            calls.append((node.func.attr, list(map(ast.literal_eval, node.args)), keywords))
            node = node.func.value
        if isinstance(node, ast.Name):
            return calls[::-1]
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    raise InputError(
        f"The steps {text[:60]!r} cannot be read. Write calls whose arguments are numbers, texts "
        "or lists, as in 'snv().savgol(11, 2, deriv=1)'."
    )
