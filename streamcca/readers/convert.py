"""Classify column types, and convert Arrow, NumPy and Spark ML columns to numbers or labels."""

import datetime
import decimal
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from streamcca import kernels
from streamcca.exceptions import InputError
from streamcca.kernels.buffers import ColumnBuffer, ColumnBuffers, count_columns, find_column_runs
from streamcca.readers.base import Batch, ColumnChunks, Field, Kind, Raw
from streamcca.schema.categorical import Labels
from streamcca.types import Array

_SPARK_VECTOR_FIELDS = ["type", "size", "indices", "values"]
_SPARSE_TYPE = 0  # the `type` of a sparse row; a dense row has 1, and only `values`


def _is_spark_vector(dtype: pa.DataType) -> bool:
    return pa.types.is_struct(dtype) and dtype.names == _SPARK_VECTOR_FIELDS


def _find_sparse_rows(vectors: pa.StructArray) -> Array:
    return vectors.flatten()[0].fill_null(1).to_numpy() == _SPARSE_TYPE


def _to_csr(
    vectors: pa.StructArray, dense_rows: Array, width: int, describe_row: Callable[[int], str]
) -> ColumnBuffer:
    """Return all Spark `vectors` as a CSR matrix. `dense_rows` has the values of the dense ones."""
    import scipy.sparse

    is_sparse = _find_sparse_rows(vectors)
    rows = np.flatnonzero(is_sparse)
    _, _, indices, values = vectors.take(rows).flatten()
    counts, n_values = (
        column.value_lengths().fill_null(0).to_numpy() for column in (indices, values)
    )
    columns, starts = indices.flatten().fill_null(-1).to_numpy(), np.cumsum([0, *counts])
    outside = np.flatnonzero((columns < 0) | (columns >= width))
    if invalid := [*np.flatnonzero(counts != n_values), *starts.searchsorted(outside, "right") - 1]:
        raise InputError(
            f"{describe_row(int(rows[min(invalid)]))} is a sparse vector whose indices do not fit "
            "its values or its size. Rewrite or remove that row."
        )
    numbers = values.flatten().to_numpy(zero_copy_only=False, writable=True)
    matrix = scipy.sparse.csr_array((numbers, columns.copy(), starts), (len(rows), width))
    matrix.sum_duplicates()
    if not len(dense_rows):
        return matrix
    stacked = scipy.sparse.vstack([matrix, scipy.sparse.csr_array(dense_rows)], "csr")
    return stacked[np.argsort(np.concatenate([rows, np.flatnonzero(~is_sparse)]))]


DescribeRow = Callable[[int], str]  # describes a row, for a message

_types = pa.types
_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_FLOATS = {pa.HalfFloatArray: np.float16, pa.FloatArray: np.float32, pa.DoubleArray: np.float64}


def _is_number(dtype: pa.DataType) -> bool:
    is_plain = _types.is_floating(dtype) or _types.is_integer(dtype)
    return bool(is_plain or _types.is_boolean(dtype) or _types.is_decimal(dtype))


def classify_arrow_type(dtype: pa.DataType) -> Field:
    if isinstance(dtype, pa.FixedShapeTensorType):
        dtype = dtype.storage_type
    if _is_number(dtype):
        return Field(Kind.NUMBER, in_globs=True, is_integer=_types.is_integer(dtype))
    if isinstance(dtype, _LISTS) and _is_number(dtype.value_type):
        # Integer lists of no fixed size are more often tokens or IDs than features.
        is_features = _types.is_fixed_size_list(dtype) or _types.is_floating(dtype.value_type)
        return Field(Kind.NUMBER, vector=True, in_globs=is_features)
    if _is_spark_vector(dtype):
        return Field(Kind.NUMBER, vector=True, in_globs=True)
    texts = (_types.is_string, _types.is_large_string, _types.is_string_view, _types.is_binary)
    if _types.is_dictionary(dtype) or any(test(dtype) for test in texts):
        return Field(Kind.LABEL)
    if _types.is_null(dtype):
        return Field(Kind.NUMBER)
    return Field(Kind.OTHER, is_time=_types.is_temporal(dtype))


def classify_numpy_dtype(dtype: np.dtype[Any], ndim: int) -> Field:
    if dtype.kind in "biuf":
        return Field(
            Kind.NUMBER, ndim > 1, in_globs=True, is_integer=ndim == 1 and dtype.kind in "iu"
        )
    if dtype.kind in "OSUT" and ndim == 1:
        return Field(Kind.LABEL)
    return Field(Kind.OTHER, is_time=dtype.kind in "Mm" and ndim == 1)


def infer_list_width(
    dtype: pa.DataType, chunks: Iterable[pa.Array], column: str, dataset: str
) -> int:
    """Return the fixed size of `dtype`, or the length of the first non-empty list in `chunks`."""
    if width := _get_fixed_width(dtype):
        return width
    for chunk in chunks:
        if chunk.null_count < len(chunk):
            sizes = to_integers(_get_list_lengths(_get_storage(chunk)), 0)
            if sizes.any():
                return int(sizes[sizes > 0][0])
    raise InputError(f"Column {column!r} of {dataset} holds no values. Leave it out.")


def _get_list_lengths(array: pa.Array) -> pa.Array:
    if not _is_spark_vector(array.type):
        return array.value_lengths()
    import pyarrow.compute as pc

    _, sizes, _, values = array.flatten()
    return pc.if_else(_find_sparse_rows(array), sizes, values.value_lengths())


def _get_fixed_width(dtype: pa.DataType) -> int | None:
    return getattr(getattr(dtype, "storage_type", dtype), "list_size", None)


def _get_storage(array: pa.Array) -> Any:
    return getattr(array, "storage", array)


def convert_scalar_columns(
    batch: Batch, slots: Sequence[int], names: Sequence[str]
) -> ColumnBuffers:
    """Convert the scalar columns of `batch` at `slots` to column buffers."""
    if not isinstance(batch.values, pa.RecordBatch):
        return _convert_each_column(batch, slots, names)
    selected, buffers = batch.values.select(slots), []
    for columns, dtype in find_column_runs(selected.schema):
        if dtype is None or len(columns) == 1:
            subset = slice(columns.start, columns.stop)
            buffers += _convert_each_column(batch, slots[subset], names[subset])
        else:
            run = selected if len(columns) == len(slots) else selected.select(columns)
            buffers.append(kernels.select_backend().arrow_columns(run))
    return buffers


def _convert_each_column(
    batch: Batch, slots: Sequence[int], names: Sequence[str]
) -> list[ColumnBuffer]:
    values, describe_cell = batch.values, batch.describe_cell
    return [
        buffer
        for slot, name in zip(slots, names, strict=True)
        for buffer in to_numbers(values[slot], None, functools.partial(describe_cell, column=name))
    ]


def to_numbers(raw: Raw, width: int | None, describe_row: DescribeRow) -> list[Any]:
    """Convert `raw` to buffers with a total of `width` columns, and NaN for missing values."""
    if isinstance(raw, pa.Array):
        if width is None and isinstance(raw, pa.FloatingPointArray):
            return [_convert_floats(raw)]
        if _is_spark_vector(raw.type):
            return [_from_spark_vectors(raw, width or 1, describe_row)]
        if isinstance(_get_storage(raw).type, _LISTS):
            buffers = [_from_lists(_get_storage(raw), width or 1, describe_row)]
        else:
            buffers = [_convert_scalars(raw, describe_row)]
    elif isinstance(raw, ColumnChunks):
        buffers = raw.arrays
    elif raw.dtype.kind not in "biuf":
        raise InputError(
            f"{describe_row(0)} holds {raw.dtype}, not real numbers. Convert it first."
        )
    elif not hasattr(raw, "mask"):
        buffers = [raw]
    else:
        buffers = [np.where(np.ma.getmaskarray(raw), np.nan, np.asarray(raw))]
    if (actual_width := sum(map(count_columns, buffers))) != (width or 1):
        raise _create_length_error(describe_row(0), actual_width, width or 1)
    return buffers


def _convert_scalars(array: pa.Array, describe_row: DescribeRow) -> Array:
    dtype = array.type
    if not _is_number(dtype):
        if array.null_count == len(array):
            return np.full(len(array), np.nan)
        raise InputError(
            f"{describe_row(0)} holds {dtype}, where numbers are expected. Convert it first."
        )
    if _types.is_integer(dtype) and dtype.bit_width == 64 and array.null_count:
        # float64 would round large integers before the shift is subtracted.
        integers = to_integers(array, 0)
        if len(integers) and max(-int(integers.min()), int(integers.max())) > 2**53:
            is_null = array.is_null().to_numpy(zero_copy_only=False)
            return np.where(is_null, np.nan, integers.astype(np.longdouble))
    if _types.is_floating(dtype):
        return _convert_floats(array)
    if _types.is_integer(dtype) and not array.null_count:
        return to_integers(array, 0)
    if _types.is_decimal(dtype) or (_types.is_boolean(dtype) and array.null_count):
        array = array.cast(pa.float64(), safe=False)
    return array.to_numpy(zero_copy_only=False)


def to_integers(array: pa.Array, null_value: int) -> Array:
    """Convert an integer `array` without Arrow's `to_numpy`, which imports pandas."""
    return np.from_dlpack(array.fill_null(null_value) if array.null_count else array)


def _convert_floats(array: pa.Array) -> Array:
    """Read the buffers directly, since `to_numpy` releases the GIL and imports pandas."""
    bitmap, data = array.buffers()
    end = array.offset + len(array)
    values = np.frombuffer(data or b"", _FLOATS[type(array)], end)[array.offset :]
    if not array.null_count:
        return values
    is_valid = np.unpackbits(np.frombuffer(bitmap, np.uint8), count=end, bitorder="little")
    return np.where(is_valid[array.offset :].view(bool), values, np.nan)


def _from_lists(array: pa.Array, width: int, describe_row: DescribeRow) -> Array:
    if _get_fixed_width(array.type) != width:
        _check_lengths(array, width, describe_row)
    values = _convert_scalars(array.flatten(), describe_row).reshape(-1, width)
    if not array.null_count:
        return values
    # `flatten` skips null lists, which would shift all later rows.
    matrix = np.full((len(array), width), np.nan, np.result_type(values.dtype, np.float32))
    matrix[array.is_valid().to_numpy(zero_copy_only=False)] = values
    return matrix


def _from_spark_vectors(array: pa.Array, width: int, describe_row: DescribeRow) -> ColumnBuffer:
    _check_lengths(array, width, describe_row)
    lists, is_sparse = array.flatten()[-1], _find_sparse_rows(array)
    if not is_sparse.any():
        return _from_lists(lists, width, describe_row)
    dense_rows = _from_lists(lists.filter(~is_sparse), width, describe_row)
    return _to_csr(array, dense_rows, width, describe_row)


def _check_lengths(array: pa.Array, width: int, describe_row: DescribeRow) -> None:
    lengths = to_integers(_get_list_lengths(array), width)
    if len(invalid := np.flatnonzero(lengths != width)):
        raise _create_length_error(describe_row(int(invalid[0])), lengths[invalid[0]], width)


def _create_length_error(location: str, actual_width: int, width: int) -> InputError:
    return InputError(
        f"{location} has {actual_width} values where {width} are expected. Every row needs the "
        "same length: pad or remove the ragged rows."
    )


def to_arrow(raw: Raw) -> Any:
    if isinstance(raw, pa.DictionaryArray) and _types.is_string_view(raw.type.value_type):
        # As polars exports categories. Arrow can neither decode nor write their text, and its
        # older versions cannot give their unsigned codes to pandas.
        codes = raw.indices.cast(pa.int32())
        return pa.DictionaryArray.from_arrays(codes, raw.dictionary.cast(pa.string()))
    if isinstance(raw, pa.Array):
        return raw
    if isinstance(raw, ColumnChunks):
        raw = np.concatenate(raw.arrays, axis=1)
    if raw.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(to_arrow(raw.ravel()), raw.shape[1])
    if raw.dtype.kind == "T":
        raw = raw.astype(object)
    elif raw.dtype.kind == "M" and (unit := np.datetime_data(raw.dtype)[0]) in "YMWhm":
        raw = raw.astype("M8[D]" if unit in "YMW" else "M8[s]")  # the units that Arrow has
    elif not raw.dtype.isnative:
        raw = raw.astype(raw.dtype.newbyteorder("="))
    return pa.array(raw, from_pandas=raw.dtype.kind != "f")


def to_labels(raw: Raw, describe_row: DescribeRow) -> Labels:
    """Encode `raw` as codes and the levels that occur. Null and NaN are missing."""
    try:
        is_column = isinstance(raw, np.ndarray) and raw.shape[1:] == (1,)
        array = to_arrow(raw[:, 0] if is_column else raw)
        if not _types.is_dictionary(array.type):
            array = array.dictionary_encode()
    except pa.ArrowException as error:
        raise InputError(f"{describe_row(0)} cannot serve as labels: {error}.") from None
    codes = to_integers(array.indices.cast(pa.int32()), -1)
    is_used = np.zeros(len(array.dictionary) + 1, bool)  # the last element is for code -1
    is_used[codes] = True
    used = np.flatnonzero(is_used[:-1])
    renumbered = np.full(len(is_used), -1, np.min_scalar_type(-len(used) - 1))
    levels: dict[Any, int] = {}
    for code, value in zip(used.tolist(), _take_values(array.dictionary, used), strict=True):
        if value is not None and value == value:
            renumbered[code] = levels.setdefault(_normalize_label(value), len(levels))
    return Labels(renumbered.take(codes), list(levels))


def _take_values(array: pa.Array, indices: Array) -> list[Any]:
    if _types.is_integer(array.type) and not array.null_count:
        return to_integers(array, 0)[indices].tolist()
    return [array[index].as_py() for index in indices.tolist()]


def _normalize_label(value: Any) -> Any:
    """Convert `value` to a label that can be saved, and is independent of its storage type."""
    if isinstance(value, float | decimal.Decimal):
        return int(value) if float(value).is_integer() else float(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if hasattr(value, "to_pydatetime"):
        return value.to_pydatetime(warn=False)
    return value if isinstance(value, int | str | datetime.date) else str(value)
