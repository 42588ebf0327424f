"""Translate row filters to pyarrow expressions, and apply them to files and batches.

As in SQL, a comparison with a missing value is neither true nor false, in every syntax.
"""

from __future__ import annotations

import ast
import contextlib
import ctypes
import dataclasses
import decimal
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
from pyarrow.fs import LocalFileSystem

from streamcca.exceptions import InputError, build_unknown_column_error
from streamcca.readers.base import INT96_UNIT
from streamcca.types import Array

_Join = Callable[[pc.Expression, pc.Expression], pc.Expression]
_Calls = tuple[str, ...]  # the functions around an operand, outermost first, after "" for the root
Keys = Mapping[str, pa.Scalar]  # a file's hive keys

_MAX_TERMS = 1000
_MAX_DEPTH = 50
_MAX_TEXT_LENGTH = 1_000_000
_COMPARISONS: dict[str, _Join] = {
    "==": operator.eq,
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_SYMBOLS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_SYMBOLS |= {ast.In: "in", ast.NotIn: "not in", ast.Is: "is", ast.IsNot: "is not"}
_MIRRORED = str.maketrans("<>", "><")
_ARROW_COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
_CONJUNCTIONS = {"", "and", "and_kleene"}
_FILTER_ERRORS = SyntaxError, ValueError, TypeError, LookupError, OverflowError, NotImplementedError
_EXAMPLE = "year >= 2020 and site in ['A', 'B']"
_ROW = "\0row"


def _create_size_error() -> InputError:
    return InputError(
        f"The filter is too large: the limits are {_MAX_TERMS:,} comparisons, {_MAX_DEPTH} levels "
        f"of nesting and {_MAX_TEXT_LENGTH:,} characters. Write many values as `column in [...]`."
    )


class Translator:
    """Translates one filter for one schema. Only literals are evaluated."""

    def __init__(self, schema: pa.Schema, origin: str, casts: Mapping[str, pa.DataType]) -> None:
        self._casts = casts  # the types as which some text columns are compared
        self._schema, self._origin, self._term_count = schema, origin, 0
        self.columns: dict[str, None] = {}  # that it refers to
        self.selects_nan = False  # which row group statistics ignore

    def translate_filter(self, row_filter: Any) -> RowFilter:
        parse = self._translate_text if isinstance(row_filter, str) else self._translate_tuples
        expression = parse(row_filter)
        return RowFilter(expression, self._schema, list(self.columns), not self.selects_nan)

    def _translate_text(self, text: str) -> pc.Expression:
        if len(text) > _MAX_TEXT_LENGTH:
            raise _create_size_error()
        try:
            tree = ast.parse(text.strip(), mode="eval").body
            return self._translate_condition(tree, depth=0, negated=False)
        except (RecursionError, MemoryError):  # how the parser refuses deep nesting
            raise _create_size_error() from None

    def _translate_tuples(self, terms: Sequence[Any]) -> pc.Expression:
        """Translate a list of tuples as a conjunction, or a list of such lists as a disjunction."""
        if not terms or not all(terms):
            raise ValueError("it is empty")
        groups = [terms] if isinstance(terms[0][0], str) else terms
        conditions = [
            [self._translate_predicate(n, op, v, False) for n, op, v in group] for group in groups
        ]
        return _join_conditions(
            operator.or_, [_join_conditions(operator.and_, group) for group in conditions]
        )

    def _translate_condition(self, node: ast.expr, depth: int, negated: bool) -> pc.Expression:
        if depth > _MAX_DEPTH:
            raise _create_size_error()
        match node:
            case ast.BoolOp(op=op, values=values):
                join = operator.and_ if isinstance(op, ast.And) else operator.or_
                return _join_conditions(
                    join, [self._translate_condition(v, depth + 1, negated) for v in values]
                )
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return ~self._translate_condition(operand, depth + 1, not negated)
            case ast.Compare(left=left, ops=ops, comparators=others):
                pairs = zip(ops, itertools.pairwise([left, *others]), strict=True)
                tests = [
                    self._translate_comparison(_SYMBOLS[type(op)], *pair, negated)
                    for op, pair in pairs
                ]
                return _join_conditions(operator.and_, tests)
        if (name := _get_column_name(node)) is None:
            raise ValueError(f"{ast.unparse(node)} is not a condition")
        return self._translate_column(name)

    def _translate_comparison(
        self, symbol: str, left: ast.expr, right: ast.expr, negated: bool
    ) -> pc.Expression:
        name, other = _get_column_name(left), _get_column_name(right)
        if name is not None and other is None:
            return self._translate_predicate(name, symbol, ast.literal_eval(right), negated)
        if other is None or symbol not in _COMPARISONS:
            raise ValueError(f"{ast.unparse(left)} {symbol} {ast.unparse(right)} tests no column")
        if name is None:
            return self._translate_predicate(
                other, symbol.translate(_MIRRORED), ast.literal_eval(left), negated
            )
        return _COMPARISONS[symbol](self._translate_column(name), self._translate_column(other))

    def _translate_column(self, name: str) -> pc.Expression:
        if name not in self._schema.names:
            raise build_unknown_column_error(name, self._schema.names, self._origin)
        self.columns[name] = None
        self._term_count += 1
        if self._term_count > _MAX_TERMS:
            raise _create_size_error()
        if name not in self._casts:
            return pc.field(name)
        column = pc.field(name).cast(self._casts[name])
        if pa.types.is_floating(self._casts[name]):
            return pc.if_else(column.is_nan(), pa.scalar(None, pa.float64()), column)
        return column

    def _translate_predicate(
        self, name: str, symbol: str, value: Any, negated: bool
    ) -> pc.Expression:
        if opposite := {"not in": "in", "is not": "is"}.get(symbol):
            return ~self._translate_predicate(name, opposite, value, not negated)
        column = self._translate_column(name)
        dtype = self._casts.get(name, self._schema.field(name).type)
        is_many = isinstance(value, list | tuple | set | range) or np.ndim(value) == 1
        if is_many != (symbol == "in"):
            raise ValueError(f"'in' goes with a list, and a list with 'in'; got {symbol} {value!r}")
        values = [
            item.as_py() if isinstance(item, pa.Scalar) else item
            for item in (value if is_many else [value])
        ]
        present = [item for item in values if item is not None and item == item]
        if name in self._casts and present and all(isinstance(item, str) for item in present):
            if pa.types.is_floating(dtype) and symbol not in ("<", "<=", ">", ">="):
                column, dtype = pc.field(name), pa.string()  # versions 1.1 and 1.10 differ
            elif not pa.types.is_timestamp(dtype):
                present = pa.array(present).cast(dtype).to_pylist()
        if len(present) < len(values):
            if symbol not in ("==", "=", "!=", "is", "in"):
                raise ValueError(f"nothing is {symbol} {value}; test with `{name} is None`")
            self.selects_nan |= pa.types.is_floating(dtype) and negated == (symbol == "!=")
            missing = ~column.is_valid()
            test = missing | column.isin(_cast_literals(present, dtype)) if present else missing
            return ~test if symbol == "!=" else test
        if symbol == "in":  # `isin` alone is false for a missing value, and `not in` true
            null_if_missing = column.is_null() & pa.scalar(None, pa.bool_())
            return column.isin(_cast_literals(present, dtype)) | null_if_missing
        if symbol not in _COMPARISONS:
            raise ValueError(
                "'is' goes with None only" if symbol == "is" else f"{symbol} is unknown"
            )
        return _COMPARISONS[symbol](column, pc.scalar(_cast_literals(present, dtype)[0]))


def _get_column_name(node: ast.expr) -> str | None:
    match node:
        case ast.Name(id=name) | ast.Call(func=ast.Name("col"), args=[ast.Constant(str(name))]):
            return name
    return None


def _cast_literals(values: list[object], dtype: pa.DataType) -> pa.Array:
    """Cast `values` to the column's `dtype`, so that 0.1 equals a float32 or decimal 0.1."""
    dtype = getattr(dtype, "value_type", dtype)
    if not values:
        return pa.array([], dtype)
    if getattr(dtype, "tz", None):
        return pa.array([_to_zoned_time(pa.scalar(value), dtype) for value in values], dtype)
    literals = pa.array(values)
    is_number = pa.types.is_floating(literals.type) or pa.types.is_integer(literals.type)
    if is_number and pa.types.is_floating(dtype):
        return literals.cast(dtype, safe=False)
    if is_number and pa.types.is_decimal(dtype):
        return pa.array([decimal.Decimal(str(value)) for value in values])
    return literals.cast(dtype) if pa.types.is_temporal(dtype) else literals  # dates may be text


def _to_zoned_time(time: pa.Scalar, dtype: pa.TimestampType) -> pa.Scalar:
    """Convert `time` to `dtype`. A time without an offset is in the column's time zone."""
    if not getattr(time.type, "tz", None):
        with contextlib.suppress(pa.ArrowInvalid):  # text with an offset
            return pc.assume_timezone(time.cast(pa.timestamp(dtype.unit)), dtype.tz)
    return time.cast(dtype)


def _join_conditions(join: _Join, conditions: list[pc.Expression]) -> pc.Expression:
    """Join `conditions` in a balanced tree, since Arrow traverses expressions recursively."""
    if len(conditions) == 1:
        return conditions[0]
    half = len(conditions) // 2
    return join(
        _join_conditions(join, conditions[:half]), _join_conditions(join, conditions[half:])
    )


@dataclasses.dataclass(frozen=True)
class RowFilter:
    """A filter bound to the columns of a file."""

    expression: pc.Expression
    schema: pa.Schema  # including the hive keys
    columns: list[str]  # that it refers to
    trusts_statistics: bool  # a row group's statistics ignore its NaNs
    # A pyarrow expression cannot be rewritten, so these adapt the rows to it instead.
    nan_tested: frozenset[str] = frozenset()  # columns in which NaN does not become null
    doubles: Sequence[float] = ()  # float64 literals, to which float32 columns are matched
    # The columns under `~isin()`, and whether a missing value there decides the whole filter.
    negated_isin: Mapping[str, bool] = dataclasses.field(default_factory=dict)

    @staticmethod
    def bind_schema(
        row_filter: Any,
        schema: pa.Schema,
        keys: Keys,
        origin: str,
        key_types: Mapping[str, pa.DataType] | None = None,
    ) -> RowFilter:
        """Bind text, a pyarrow expression, or pyarrow's list of (column, operator, value).

        `key_types` has the types as which text `keys` are compared.
        """
        schema = pa.schema([*schema, *((key, value.type) for key, value in keys.items())])
        casts = {key: dtype for key, dtype in (key_types or {}).items() if key in keys}
        try:
            if isinstance(row_filter, pc.Expression):
                bound = _bind_expression(row_filter, schema)
            else:
                bound = Translator(schema, origin, casts).translate_filter(row_filter)
            pa.schema(map(schema.field, bound.columns)).empty_table().filter(bound.expression)
        except InputError:
            raise
        except _FILTER_ERRORS as error:
            reason = str(error).partition("\n")[0][:200]
            raise InputError(
                f"The filter {str(row_filter)[:200]!r} cannot be applied to {origin}: {reason}. "
                f'Write it like "{_EXAMPLE}".'
            ) from None
        return bound

    def match_partitions(self, keys: Sequence[Keys]) -> list[bool]:
        """For each set of hive keys, return whether a file under them may hold a matching row."""
        paths = list(map(str, range(len(keys))))  # placeholders, which are never opened
        dataset = ds.FileSystemDataset.from_paths(
            paths,
            self.schema,
            ds.ParquetFileFormat(),
            LocalFileSystem(),
            [*map(_build_partition_expression, keys)],
        )
        selected = {fragment.path for fragment in dataset.get_fragments(self.expression)}
        return [path in selected for path in paths]

    def select_row_groups(self, handle: pa.NativeFile, keys: Keys) -> list[int]:
        """Return the row groups whose statistics do not rule out a match."""
        file_format = ds.ParquetFileFormat(coerce_int96_timestamp_unit=INT96_UNIT)
        fragment = file_format.make_fragment(
            handle, partition_expression=_build_partition_expression(keys)
        )
        if self.trusts_statistics:
            fragment = fragment.subset(self.expression, self.schema)
        return [group.id for group in fragment.row_groups]

    def find_matching_rows(self, batch: pa.RecordBatch) -> Array:
        """Return the indices of the rows of `batch` that match."""
        columns = {name: self._prepare_column(name, batch.column(name)) for name in self.columns}
        table = pa.table(columns | {_ROW: np.arange(len(batch))}).filter(self.expression)
        # Arrow's `isin` is false for a missing value, although `==` and `!=` are null.
        for name, is_decisive in self.negated_isin.items():
            if table[name].null_count and not is_decisive:
                raise InputError(
                    f"The filter is ambiguous for rows where {name!r} is missing. Write it as "
                    "text, or test for them with is_null() or is_valid()."
                )
            table = table.filter(table[name].is_valid())
        return table[_ROW].to_numpy()

    def _prepare_column(self, name: str, column: pa.Array) -> pa.Array:
        if not pa.types.is_floating(column.type):
            return column
        if name not in self.nan_tested and (is_nan := pc.is_nan(column)).true_count:
            column = pc.if_else(is_nan, pa.scalar(None, column.type), column)
        if column.type == pa.float32() and self.doubles:
            doubles = pa.array(self.doubles)
            indices = pc.index_in(column, doubles.cast(pa.float32(), safe=False))
            column = pc.coalesce(doubles.take(indices), column.cast(pa.float64()))
        return column


def _build_partition_expression(keys: Keys) -> pc.Expression:
    terms = (pc.field(k) == v if v.is_valid else pc.field(k).is_null() for k, v in keys.items())
    return functools.reduce(operator.and_, terms, pc.scalar(True))


def _bind_expression(expression: pc.Expression, schema: pa.Schema) -> RowFilter:
    calls_by_column: dict[str, set[_Calls]] = {}
    doubles: list[float] = []
    for operand, calls in _iter_operands(expression):
        if isinstance(operand, str):
            calls_by_column.setdefault(operand, set()).add(calls)
        elif operand.type == pa.float64():
            doubles += operand.drop_null().to_pylist()
        if isinstance(operand, pa.Array) and operand.null_count and calls[-1] in _ARROW_COMPARISONS:
            raise ValueError("nothing compares with None; test with is_null()")
    columns = [name for name in calls_by_column if name in schema.names]
    nan_tested, negated_isin = set(), {}
    for name in columns:
        functions = set(itertools.chain.from_iterable(calls_by_column[name]))
        if functions & {"is_nan", "is_finite"}:
            nan_tested.add(name)
        negations = [c for c in calls_by_column[name] if c[-1] == "is_in" and c.count("invert") % 2]
        if negations and not functions & {"is_null", "is_valid"}:
            negated_isin[name] = any(
                calls[-2] == "invert" and set(calls[:-2]) <= _CONJUNCTIONS for calls in negations
            )
    has_floats = any(pa.types.is_floating(schema.field(name).type) for name in columns)
    return RowFilter(
        expression, schema, columns, not has_floats, frozenset(nan_tested), doubles, negated_isin
    )


def _iter_operands(expression: pc.Expression) -> Iterator[tuple[str | pa.Array, _Calls]]:
    """Yield each column name, literal and `isin` set of `expression`, with the enclosing calls.

    pyarrow has no accessors for the tree, but pickles it as an IPC file. The metadata of its schema
    lists the nodes in preorder, and its one row holds the literals and function options.
    """
    _, (serialized,) = expression.__reduce__()
    batch = pa.ipc.open_file(serialized).get_batch(0)
    nodes = _list_metadata(batch.schema)
    if sum(key == "call" for key, _ in nodes) > 3 * _MAX_TERMS:
        raise _create_size_error()
    calls: _Calls = ("",)
    remaining = iter(nodes)
    for key, value in remaining:
        match key:
            case "call":
                calls += (value,)
            case "end":
                calls = calls[:-1]
            case "field_ref":
                yield value, calls
            case "nested_field_ref":
                (_, column), *_ = itertools.islice(remaining, int(value))
                yield column, (*calls, "struct_field")
            case "literal":
                yield batch.column(int(value)), calls
            case "options" if calls[-1] == "is_in":
                yield batch.column(int(value)).field("value_set").flatten(), calls


def _list_metadata(schema: pa.Schema) -> list[tuple[str, str]]:
    """Read the metadata through the C data interface, since `schema.metadata` drops repeats."""
    exported = (ctypes.c_void_p * 9)()  # struct ArrowSchema, whose third member is the metadata
    schema._export_to_c(ctypes.addressof(exported))
    address = exported[2]
    assert address  # every expression has a node
    count = ctypes.c_int32.from_address(address).value
    address += 4
    texts = []
    for _ in range(2 * count):  # each key and value is an int32 length, then its bytes
        length = ctypes.c_int32.from_address(address).value
        texts.append(ctypes.string_at(address + 4, length).decode())
        address += 4 + length
    pa.Schema._import_from_c(ctypes.addressof(exported))  # releases the export
    return list(zip(texts[::2], texts[1::2], strict=True))
