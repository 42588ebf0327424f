"""Data in this process: arrays, data frames, Arrow tables, and streams of them."""

from __future__ import annotations

import copy
import fnmatch
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from streamcca import config
from streamcca.exceptions import InputError
from streamcca.readers.arrays import ArrayDataset, ArrayFragment, SparseFragment
from streamcca.readers.base import (
    UNTYPED,
    Batch,
    Batching,
    ColumnRequest,
    Dataset,
    Field,
    Fragment,
    Kind,
    Locality,
    Raw,
    ReadOptions,
    create_missing_column_error,
    resolve_sample_axes,
    split_rows,
)
from streamcca.readers.convert import classify_arrow_type, classify_numpy_dtype, infer_list_width
from streamcca.storage import registry
from streamcca.storage.registry import list_class_names
from streamcca.types import Array, ArrowStream

if TYPE_CHECKING:
    import pandas as pd
    from pyarrow.dataset import Dataset as ArrowDataset


class FrameFragment(Fragment):
    """Named columns, each an Arrow array, a NumPy array or a pandas series."""

    locality = Locality.MEMORY
    n_rows: int

    def __init__(self, name: str, columns: Sequence[tuple[str, Raw]], n_rows: int) -> None:
        self.name, self.n_rows, self.columns = name, n_rows, dict(columns)
        names = [name for name, _ in columns]
        is_unique = len(self.columns) == len(names)
        self._repeated = set() if is_unique else {n for n in names if names.count(n) > 1}

    def read_batches(
        self, requests: Sequence[ColumnRequest], start: int, stop: int | None, batching: Batching
    ) -> Iterator[Batch]:
        for request in requests:
            if request.name not in self.columns:
                raise create_missing_column_error(request.name, self.name)
            if request.name in self._repeated:
                raise InputError(f"{self.name} has several columns {request.name!r}. Rename them.")
        for rows in split_rows(start, self.n_rows if stop is None else stop, batching.rows):
            yield Batch(
                [self.load_rows(request.name, rows) for request in requests], self.name, rows
            )

    def load_rows(self, name: str, rows: range) -> Raw:
        column = self.columns[name]
        if isinstance(column, np.ndarray | pa.Array):
            return column[rows.start : rows.stop]
        try:
            values = column[rows.start : rows.stop]
            array = values if isinstance(values, pa.ChunkedArray) else _from_pandas(values)
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise InputError(
                f"Column {name!r} of {self.name} mixes types ({error}). Convert it to one."
            ) from None
        if isinstance(array, pa.ChunkedArray):
            return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
        return array


def _from_pandas(values: pd.api.extensions.ExtensionArray) -> pa.Array:
    return pa.array(values.to_dense() if hasattr(values, "sp_values") else values, from_pandas=True)


class FrameDataset(Dataset):
    def __init__(
        self, name: str, columns: Sequence[tuple[str, Raw]], n_rows: int, index: Any = None
    ) -> None:
        self.name, self._index = name, index
        self._fragment = FrameFragment(name, columns, n_rows)
        self.fragments = [self._fragment]
        self.fields = {column: self._classify_field(column) for column in self._fragment.columns}

    def get_row_labels(self) -> pd.Index | None:
        return self._index

    def _classify_field(self, name: str) -> Field:
        column = self._fragment.columns[name]
        if isinstance(column, np.ndarray):
            return classify_numpy_dtype(column.dtype, column.ndim)
        if isinstance(column, pa.Array | pa.ChunkedArray):
            return classify_arrow_type(column.type)
        try:
            first = 0 if not len(column) else int(np.argmin(column.isna()))
            return classify_arrow_type(self._fragment.load_rows(name, range(first, first + 1)).type)
        except InputError:
            return Field(Kind.OTHER)

    def get_width(self, name: str) -> int | None:
        if not self.fields[name].vector:
            return None
        column = self._fragment.columns[name]
        if isinstance(column, np.ndarray):
            return column.shape[1]
        ranges = split_rows(0, self._fragment.n_rows, config.TYPE_INFERENCE_ROWS)
        chunks = (self._fragment.load_rows(name, rows) for rows in ranges)
        return infer_list_width(
            self._fragment.load_rows(name, range(1)).type, chunks, name, self.name
        )


def open_memory(name: str, data: object, options: ReadOptions) -> Dataset:
    return open_in_memory(data, name, options.sample_dims)


def open_in_memory(data: Any, name: str, sample_dims: Sequence[int] = ()) -> Dataset:
    """Open `data` as a dataset of one fragment, whose rows are the axes `sample_dims`."""
    dataset = _open_table(data, name)
    if dataset is None:
        is_array = isinstance(getattr(data, "dtype", None), np.dtype)
        if not (is_array and hasattr(data, "__getitem__") and data.dtype != object):
            data = _as_array(data, name)
        axes = resolve_sample_axes(sample_dims, data.shape, name)
        return ArrayDataset([ArrayFragment(data, name, axes)])
    if tuple(sample_dims) not in ((), (0,)):
        raise InputError(
            f"sample_dims={tuple(sample_dims)} applies to dense arrays, but {name} is a "
            f"{type(data).__name__}. Leave it out, or convert {name} to a NumPy array."
        )
    return dataset


def _open_table(data: Any, name: str) -> Dataset | None:
    """Open a data frame, column, sparse matrix or record array. Return None for other `data`."""
    libraries = list_class_names(data)
    if libraries & {"pandas.Categorical", "pandas.CategoricalIndex"}:
        return FrameDataset(name, [("", getattr(data, "array", data))], len(data))
    if "pandas" in libraries and hasattr(data, "iloc"):
        return _open_pandas(data, name)
    if "polars" in libraries:
        data = pa.table(data.to_frame() if hasattr(data, "to_frame") else data)
    if isinstance(data, pa.Table | pa.RecordBatch):
        columns = list(zip(data.schema.names, data.columns, strict=True))
        return FrameDataset(name, columns, len(data))
    if isinstance(data, pa.Array | pa.ChunkedArray):
        return FrameDataset(name, [("", data)], len(data))
    if hasattr(data, "tocsr"):
        return ArrayDataset([SparseFragment(data, name)])
    if isinstance(getattr(data, "dtype", None), np.dtype) and data.dtype.names:
        return FrameDataset(name, [(field, data[field]) for field in data.dtype.names], len(data))
    return None


def _open_pandas(data: pd.DataFrame | pd.Series, name: str) -> Dataset:
    if data.ndim == 1:
        columns = [(data.name if isinstance(data.name, str) else "", data)]
    elif list(data.columns) == list(range(data.shape[1])) and _is_one_real_dtype(*data.dtypes):
        return ArrayDataset(
            [ArrayFragment(data.to_numpy(), name)], index=data.index
        )  # unnamed columns
    else:
        columns = [(str(label), series) for label, series in data.items()]
    values = [(n, s.to_numpy() if _is_one_real_dtype(s.dtype) else s.array) for n, s in columns]
    return FrameDataset(name, values, len(data), data.index)


def _is_one_real_dtype(*dtypes: Any) -> bool:
    """Return whether `dtypes` are all the same NumPy type of real numbers."""
    return len(set(dtypes)) == 1 and isinstance(dtypes[0], np.dtype) and dtypes[0].kind in "biuf"


def _as_array(data: object, name: str) -> Array:
    try:
        array = np.asarray(data)
        if array.ndim == 0:
            raise TypeError(f"it is of type {type(data).__name__}")
        if array.dtype != object or (array.ndim == 1 and _has_labels(array)):
            return array
        return array.astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} cannot be read as rows of numbers: {error}. Pass a path, an array, a data "
            "frame, a Dask collection or an iterator of batches."
        ) from None


def _has_labels(array: Array) -> bool:
    return any(isinstance(value, str) or hasattr(value, "isoformat") for value in array[:100])


Item = Any  # of a stream: an array or frame of any library, or a pair of them
_NOTHING = object()
_BATCH_OVERHEAD_VALUES = 1000  # the memory of a data frame without its values, in float64s
_is_duckdb_relation = registry.create_type_test(
    "duckdb.DuckDBPyRelation", "_duckdb.DuckDBPyRelation"
)
_is_frame = registry.create_type_test("pandas.NDFrame", "polars.DataFrame", "pyarrow._Tabular")

# The operators of a query plan that sort the rows, or that leave their order open.
_POLARS_ORDER_OPERATOR = re.compile(
    r"^ *(?:SORT BY.*\.shuffle\(|(?P<sort>SORT BY)|\w+\[maintain_order: false|(?!ASOF)\w+ JOIN)",
    re.MULTILINE,
)
_DUCKDB_ORDER_OPERATOR = re.compile(
    r"[─│] +(?:(?P<sort>order.by|top.n)|[\w ]+.(?:group.by|join|sample)|window) +[─│]",
    re.IGNORECASE,
)


class Stream:
    """An iterator of batches that can be read once, and whose first batches can be inspected."""

    def __init__(self, batches: Iterable[Item], head: Sequence[Item] = ()) -> None:
        self.iterable = batches
        self._batches = map(_unwrap_batch, batches)
        self._schema = batches.schema if isinstance(batches, pa.RecordBatchReader) else None
        self._head = list(head)
        self._used = False

    def get_first_item(self) -> Item:
        return self.read_head()[0]

    def read_head(self) -> list[Item]:
        """Return the first batches, as many as the columns' types need. None is consumed."""
        if self._used:
            raise InputError("This stream has already been read. Open it again.")
        if not self._head:
            self._head = [self._read_first_batch()]
            if self._schema is None:
                self._prefetch_until_typed()
        return self._head

    def _read_first_batch(self) -> Item:
        """Skip empty batches, which may lack the values that tell a column's type or width."""
        first = _NOTHING if self._schema is None else self._schema.empty_table()
        for first in self._batches:
            if count_batch_rows(first[0] if isinstance(first, tuple) else first):
                break
        if first is _NOTHING:
            raise InputError("The stream holds no batches. If it was read before, open it again.")
        if isinstance(first, list) and [np.ndim(row) for row in first[:3]] == [1, 1]:
            _check_are_rows(first)
        return first

    def _prefetch_until_typed(self) -> None:
        untyped = _find_untyped_columns(self._head[-1])
        value_count = 0
        while untyped and value_count < config.MAX_LOOKAHEAD_VALUES:
            self._head[-1] = copy.deepcopy(self._head[-1])  # the producer may reuse its buffer
            batch = next(self._batches, _NOTHING)
            if batch is _NOTHING:
                return
            self._head.append(batch)
            untyped &= _find_untyped_columns(batch)
            for side in _split_pair(batch):
                value_count += math.prod(getattr(side, "shape", ())) + _BATCH_OVERHEAD_VALUES

    def check_not_vectors(self, name: str) -> None:
        """Reject unnamed one-dimensional batches, each of which could be a row or a column."""
        if isinstance(self.get_first_item(), tuple):
            return
        dataset = open_in_memory(self.get_first_item(), name)
        if "" in dataset.fields and not dataset.fields[""].vector:
            raise InputError(
                f"{name} yields vectors of length {dataset.fragments[0].n_rows}. If each is a row, "
                "yield batches of shape (rows, features), such as numpy.atleast_2d(row). If each "
                "is a batch of one column, pass read(..., sample_dims=0)."
            )

    def __iter__(self) -> Iterator[Item]:
        head = self.read_head()
        self._head, self._used = [], True
        return itertools.chain(head, self._batches)

    def split_pairs(self, check_indexes: Callable[[Any, Any], None]) -> tuple[Stream, Stream]:
        """Split a stream of (X, y) pairs. `check_indexes` validates the indexes of pandas pairs."""
        head_length = len(self.read_head())
        pairs = (_validate_pair(pair, check_indexes) for pair in self)
        x_head, y_head = zip(*itertools.islice(pairs, head_length), strict=True)
        # itertools.tee frees its items 57 at a time, which would hold too many batches.
        queues: list[list[Item]] = [[], []]

        def iter_side(index: int) -> Iterator[Item]:
            while True:
                if not queues[index]:
                    if (pair := next(pairs, None)) is None:
                        return
                    for queue, batch in zip(queues, pair, strict=True):
                        queue.append(batch)
                yield queues[index].pop(0)

        return Stream(iter_side(0), x_head), Stream(iter_side(1), y_head)


def _split_pair(batch: Item) -> tuple[Item, ...]:
    return batch if isinstance(batch, tuple) else (batch,)


def _find_untyped_columns(batch: Item) -> set[tuple[int, str]]:
    """Return the side and name of each column of a data frame in `batch` that holds only nulls."""
    untyped: set[tuple[int, str]] = set()
    for index, side in enumerate(_split_pair(batch)):
        if _is_frame(side):
            fields = open_in_memory(side, "The stream").fields
            untyped.update((index, name) for name, field in fields.items() if field == UNTYPED)
    return untyped


def as_stream(data: Item) -> object:
    """Wrap an iterator, a data loader or a list of pairs in a Stream. Return other data as is."""
    first = data[0] if isinstance(data, list | tuple) and data else None
    is_pairs = isinstance(first, list | tuple) and _is_matrix_sequence(first) and len(first) == 2
    is_loader = registry.create_type_test("torch.DataLoader")(data)
    return Stream(data) if isinstance(data, Iterator) or is_pairs or is_loader else data


def _is_matrix_sequence(items: Sequence[object]) -> bool:
    return bool(items) and len(getattr(items[0], "shape", ())) > 1


def _unwrap_batch(batch: Item) -> Item:
    """Convert a data loader's `[X]` to X, and its `[X, y]` to a tuple. Return other items as is."""
    if not isinstance(batch, list | tuple) or not _is_matrix_sequence(batch):
        return batch
    if len(batch) > 2:
        raise InputError(
            f"This stream yields {len(batch)} arrays at a time. Yield X or (X, y) or, if they are "
            "rows, numpy.stack of them."
        )
    return tuple(batch) if len(batch) == 2 else batch[0]


def _check_are_rows(pair: list[Item]) -> None:
    if all(hasattr(item, "shape") for item in pair):
        raise InputError(
            "This stream yields a list of two vectors, which may be two rows or [X, y]. Yield "
            "numpy.stack(rows) or the tuple (X, y)."
        )


def count_batch_rows(batch: Item) -> int:
    return batch.shape[0] if getattr(batch, "shape", ()) else operator.length_hint(batch, 1)


def _validate_pair(pair: Item, check_indexes: Callable[[Any, Any], None]) -> Item:
    if (
        not isinstance(pair, tuple)
        or len(pair) != 2
        or count_batch_rows(pair[0]) != count_batch_rows(pair[1])
    ):
        raise InputError("Each item of this stream must be a pair (X, y) with equal row counts.")
    if all(map(registry.create_type_test("pandas.NDFrame"), pair)):
        check_indexes(pair[0].index, pair[1].index)
    return pair


def read_item(
    dataset: Dataset,
    requests: Sequence[ColumnRequest],
    batching: Batching,
    offset: int,
    rows: slice = slice(0, None),
) -> Iterator[Batch]:
    """Read `rows` of the in-memory `dataset`, and number its rows from `offset`."""
    index: Any = dataset.get_row_labels()
    for batch in dataset.fragments[0].read_batches(requests, rows.start, rows.stop, batching):
        start = int(batch.rows[0])
        stop = start + len(batch)
        batch_index = index if index is None or len(index) == len(batch) else index[start:stop]
        numbers = range(offset + start, offset + stop)
        yield Batch(batch.values, dataset.name, numbers, index=batch_index)


class StreamFragment(Fragment):
    locality = Locality.STREAM

    def __init__(
        self,
        name: str,
        batches: Callable[[list[str]], Iterable[Item]],
        sample_dims: Sequence[int] = (),
    ) -> None:
        self.name, self._batches, self._sample_dims = name, batches, sample_dims
        self.globs: Sequence[str] = ()
        self.numeric_names: set[str] = set()  # the columns that `globs` were resolved against

    def read_batches(
        self, requests: Sequence[ColumnRequest], start: int, stop: int | None, batching: Batching
    ) -> Iterator[Batch]:
        offset = 0
        names = list(dict.fromkeys(request.name for request in requests))
        for item_number, value in enumerate(self._batches(names)):
            if isinstance(value, tuple) and _is_matrix_sequence(value):
                raise InputError(f"{self.name}, row {offset}: a pair follows single batches.")
            if hasattr(value, "ndim") and value.ndim == 1 and (requests[0].width or 1) > 1:
                raise InputError(f"{self.name}, row {offset}: a batch must have two dimensions.")
            if not count_batch_rows(value):
                continue
            dataset = open_in_memory(value, self.name, self._sample_dims)
            self._check_no_new_features(dataset, names, offset)
            for batch in read_item(dataset, requests, batching, offset):
                batch.item_number = item_number
                yield batch
            offset += dataset.fragments[0].n_rows or 0

    def _check_no_new_features(self, batch: Dataset, requested: list[str], offset: int) -> None:
        """Reject a new numeric column of `batch` that a glob would have selected at the start."""
        for name in sorted(batch.fields.keys() - self.numeric_names - set(requested)):
            is_matched = any(fnmatch.fnmatchcase(name, glob) for glob in self.globs)
            if is_matched and batch.fields[name].in_globs:
                raise InputError(
                    f"Column {name!r} of {self.name} holds numbers in the batch at row {offset}, "
                    "but not in the first batches. Give it a numeric type in every batch, or "
                    "select the columns by name."
                )


class ExampleDataset(Dataset):
    """A dataset whose fields are those of some example rows."""

    supports_per_file = False

    def __init__(self, name: str, examples: Sequence[Dataset]) -> None:
        """Type each field of `examples[0]` by the first example in which it has a value."""
        self.name = name
        self._examples = dict.fromkeys(examples[0].fields, examples[0])
        for example in reversed(examples):
            for name in example.fields.keys() & self._examples.keys():
                if example.fields[name] != UNTYPED:
                    self._examples[name] = example
        self.fields = {name: example.fields[name] for name, example in self._examples.items()}

    def get_width(self, name: str) -> int | None:
        return self._examples[name].get_width(name)


class StreamDataset(ExampleDataset):
    unordered_kind = "a query that groups, joins, deduplicates or shuffles without a final sort"
    unstable_sort_plan = ""  # of a sort of unordered rows, whose ties differ between executions

    def __init__(self, examples: Sequence[Dataset], fragment: StreamFragment) -> None:
        super().__init__(fragment.name, examples)
        self.first_example = examples[0]
        self.fragments = [fragment]

    def with_row_order(self, plan: str, order_operator: re.Pattern[str]) -> Self:
        """Decide from a query's `plan`, outermost operator first, whether its order is fixed."""
        operators = list(order_operator.finditer(plan))
        if not operators:
            return self
        is_sorted = [match["sort"] is not None for match in operators]
        return self.replace(
            is_ordered=is_sorted[0] and "random()" not in plan,
            unstable_sort_plan="" if all(is_sorted) else plan[operators[0].start() :].strip(),
        )

    def select_columns(self, requests: Sequence[ColumnRequest], globs: Sequence[str]) -> Self:
        numeric_names = {name for name, field in self.fields.items() if field.in_globs}
        return self.with_fragments(
            [self.fragments[0].replace(globs=globs, numeric_names=numeric_names)]
        )


def open_batches(name: str, batches: Iterable[object], options: ReadOptions) -> StreamDataset:
    stream = batches if isinstance(batches, Stream) else Stream(batches)
    if isinstance(stream.get_first_item(), tuple):
        raise InputError(f"{name} yields pairs. Pass it as X alone, and it supplies both X and y.")
    examples = [open_in_memory(batch, name, options.sample_dims) for batch in stream.read_head()]
    dataset = StreamDataset(
        examples, StreamFragment(name, lambda names: stream, options.sample_dims)
    )
    return dataset.replace(supports_per_file=not isinstance(stream.iterable, pa.RecordBatchReader))


def open_polars(name: str, frame: Any, options: ReadOptions) -> Dataset:
    dataset = open_batches(name, frame.collect_batches(), options).replace(supports_per_file=False)
    return dataset.with_row_order(frame.explain(optimized=False), _POLARS_ORDER_OPERATOR)


def open_arrow_stream(name: str, producer: ArrowStream, options: ReadOptions) -> Dataset:
    try:
        plan = producer.explain() if _is_duckdb_relation(producer) else ""  # type: ignore[attr-defined]
        dataset = open_batches(name, pa.RecordBatchReader.from_stream(producer), options)
    except InputError:
        raise
    except Exception as error:  # each producer has its own exceptions
        raise InputError(
            f"{name} cannot be read as an Arrow stream: {error}. If X and y are "
            f"queries on one connection, select both from a single query."
        ) from error
    return dataset.with_row_order(plan, _DUCKDB_ORDER_OPERATOR)


def open_arrow_dataset(name: str, dataset: ArrowDataset, options: ReadOptions) -> Dataset:
    """Open a `pyarrow.dataset.Dataset`, of which only the requested columns are read."""
    import pyarrow.dataset as ds

    bounded = {"batch_size": config.ARROW_BATCH_ROWS, "batch_readahead": 1, "fragment_readahead": 1}
    if isinstance(getattr(dataset, "format", None), ds.ParquetFileFormat):
        bounded["fragment_scan_options"] = ds.ParquetFragmentScanOptions(
            pre_buffer=False, use_buffered_stream=True, buffer_size=config.ARROW_BUFFER_BYTES
        )
    fragment = StreamFragment(name, lambda names: dataset.to_batches(columns=names, **bounded))
    example = open_in_memory(dataset.head(config.TYPE_INFERENCE_ROWS, **bounded), name)
    return StreamDataset([example], fragment)
