"""Check that paired sources have the same rows, by their labels in whatever type is stored."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamcca import config
from streamcca.exceptions import InputError, format_names
from streamcca.query.blocks import ColumnRef, ColumnSpec
from streamcca.query.plan import Partition, RowIndex, ScanPlan, count_rows, get_sample_coords
from streamcca.readers.base import (
    DEFAULTS,
    ColumnRequest,
    Dataset,
    DeferredFragment,
    Kind,
    Locality,
    RowRange,
)
from streamcca.readers.convert import to_integers
from streamcca.readers.dask_collections import DaskArrayDataset, DaskDataset
from streamcca.readers.discovery import open_datasets
from streamcca.readers.memory import StreamDataset, open_in_memory
from streamcca.schema.categorical import hash_splitmix64
from streamcca.schema.features import COVARIATES, FeatureSchema
from streamcca.storage.paths import retry_transient_errors
from streamcca.types import Array

NULL_KEY = np.iinfo(np.int64).min  # also the integer value of NaT
_ISO_DATE = r"\d{4}-\d\d-\d\d.*"
_INTEGER = r"-?\d+"
_TIME_COLUMN_NAMES = ("timestamp", "datetime", "date", "time")
_MIN_INTEGER_OVERLAP = 0.75  # share of rows; unrelated integer columns overlap by chance
_MAX_LABEL_LENGTH = 128  # in bytes; longer text is compared by its two ends
_RESET_INDEX = (
    "If they do belong together by position, pass one as a NumPy array, or write it without its "
    "index."
)
_REMOVE_COLUMN = "If they do belong together by position, remove that column from one of them."


class LabelKeys(NamedTuple):
    """The labels of two sources as int64 keys, which are equal where the labels are."""

    first: Array
    second: Array
    # "integer", "time" or "text"; or "ambiguous" for times of which only one side has a zone.
    kind: str

    @property
    def row_count(self) -> int:
        return min(len(self.first), len(self.second))

    def find_differences(self) -> Array:
        """Return a mask of the rows that have a label on both sides, but not the same."""
        first, second = self.first[: self.row_count], self.second[: self.row_count]
        return (first != second) & (first != NULL_KEY) & (second != NULL_KEY)

    def has_differences(self) -> bool:
        return bool(self.find_differences().any())

    def is_permutation(self) -> bool:
        return np.array_equal(np.sort(self.first), np.sort(self.second))

    def is_identifier(self) -> bool:
        """Return whether the first side's labels are distinct, and more than a counter."""
        if NULL_KEY in self.first or NULL_KEY in self.second:
            return False
        # The two ends of a counter have one jump between them.
        is_counter = self.kind == "integer" and np.count_nonzero(np.diff(self.first) != 1) <= 1
        return not is_counter and _is_distinct(self.first)

    def has_displaced_label(self, is_index: bool, head_length: int | None = None) -> bool:
        """Return whether the sides disagree in a row whose label the other has in another row.

        Row numbers identify nothing. They are recognized by the first `head_length` keys. Columns
        (`is_index=False`) may share a name by chance, so they must also look like one identifier.
        """
        sides = self.first, self.second
        is_different = self.find_differences()
        if self.kind == "ambiguous" or not is_different.any():
            return False
        if self.kind == "integer":
            are_row_numbers = [_is_row_numbers(keys[:head_length]) for keys in sides]
            if all(are_row_numbers) or (is_index and any(are_row_numbers)):
                return False
        is_series = self.kind == "time" and all(map(_is_monotonic, sides))
        if not (is_index or is_series or all(map(_is_distinct, sides))):
            return False
        is_shared = np.isin(self.first[: self.row_count], self.second)
        is_shared |= np.isin(self.second[: self.row_count], self.first)
        if self.kind == "integer" and not is_index and is_shared.mean() <= _MIN_INTEGER_OVERLAP:
            return False
        return bool((is_shared & is_different).any())


def _is_distinct(keys: Array) -> bool:
    return bool(np.diff(np.sort(keys[keys != NULL_KEY])).all())


def _is_monotonic(keys: Array) -> bool:
    steps = np.diff(keys[keys != NULL_KEY])
    return bool((steps >= 0).all() or (steps <= 0).all())


def _is_row_numbers(keys: Array) -> bool:
    """Return whether `keys` count from 0 or 1. They may restart, as in each file or partition."""
    is_start = (keys == 0) | (keys == 1)
    return bool(is_start[:1].all() and (is_start[1:] | (np.diff(keys) == 1)).all())


def encode_labels(first: pa.Array, second: pa.Array) -> LabelKeys:
    """Encode both in one type, so that 7 or a date in Parquet equals its text in CSV."""
    sides = [_simplify_type(first), _simplify_type(second)]
    times = [parse_times(labels) for labels in sides]
    if times[0] is not None and times[1] is not None:
        has_zone = {getattr(labels.type, "tz", None) is not None for labels in times}  # type: ignore[union-attr]
        kind = "time" if len(has_zone) == 1 else "ambiguous"
        return LabelKeys(to_keys(times[0]), to_keys(times[1]), kind)
    if all(pa.types.is_integer(side.type) or _match_first_label(side, _INTEGER) for side in sides):
        with contextlib.suppress(pa.ArrowInvalid):
            return LabelKeys(to_keys(sides[0]), to_keys(sides[1]), "integer")
    return LabelKeys(_hash_texts(sides[0]), _hash_texts(sides[1]), "text")


def _simplify_type(labels: pa.Array) -> pa.Array:
    """Return `labels` as integers, dates, timestamps, durations, or text with null for ""."""
    import pyarrow.compute as pc

    types = pa.types
    if types.is_dictionary(labels.type):
        labels = labels.dictionary_decode()
    labels = getattr(labels, "storage", labels)  # pandas' periods are integers, UUIDs are bytes
    exact_types = (types.is_integer, types.is_date, types.is_timestamp, types.is_duration)
    if any(has_type(labels.type) for has_type in exact_types):
        return labels
    try:
        texts = labels.cast(pa.string())
    except pa.ArrowException:
        texts = pa.array(map(repr, labels.to_pylist()), pa.string())
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _match_first_label(labels: pa.Array, pattern: str) -> bool:
    """Test the first text, since a cast that fails takes long on many."""
    if not pa.types.is_string(labels.type) or labels.null_count == len(labels):
        return False
    return re.fullmatch(pattern, labels.drop_null()[0].as_py()) is not None


def parse_times(labels: pa.Array) -> pa.Array | None:
    """Return dates, durations or ISO text in microseconds, or None for other `labels`."""
    labels = _simplify_type(labels)
    if pa.types.is_duration(labels.type):
        return labels.cast(pa.duration("us"), safe=False)
    if pa.types.is_timestamp(labels.type) or pa.types.is_date(labels.type):
        return labels.cast(pa.timestamp("us", getattr(labels.type, "tz", None)), safe=False)
    if _match_first_label(labels, _ISO_DATE):
        for zone in (None, "UTC"):
            with contextlib.suppress(pa.ArrowInvalid):
                return labels.cast(pa.timestamp("us", zone))
    return None


def to_keys(labels: pa.Array) -> Array:
    return to_integers(labels.cast(pa.int64()), NULL_KEY)


def _hash_texts(labels: pa.Array) -> Array:
    from pandas.util import hash_array

    texts = labels.cast(pa.string()).fill_null("").to_numpy(zero_copy_only=False)
    hashes = hash_array(texts, categorize=False).view(np.int64)
    return np.where(labels.is_null().to_numpy(zero_copy_only=False), NULL_KEY, hashes)


def _index_to_arrow(index: Any) -> pa.Array:
    """Convert a pandas index, range or array. Periods become the times at which they start."""
    import pandas as pd

    index = index if isinstance(index, pd.Index) else pd.Index(index)
    if index.inferred_type == "period" and hasattr(index, "to_timestamp"):
        index = index.to_timestamp()
    if index.dtype == object and index.inferred_type != "string":
        index = index.to_flat_index().map(str)
    labels = pa.array(index, from_pandas=True)
    return labels.combine_chunks() if isinstance(labels, pa.ChunkedArray) else labels


def get_index(dataset: Dataset) -> Any:
    """Return the row labels of `dataset` or, for a cube, its sample coordinates as an index."""
    coordinates = get_sample_coords(dataset)
    if not coordinates:
        return dataset.get_row_labels()
    if len(coordinates) == 1:
        (index,) = coordinates.values()
        return None if isinstance(index, range) else index
    import pandas as pd

    levels = [pd.Index(labels).to_flat_index() for labels in coordinates.values()]
    return pd.MultiIndex.from_product(levels, names=list(coordinates))


def plan_index(dataset: Dataset, index: Any, ranges: Sequence[RowRange] | None = None) -> ScanPlan:
    """Plan a read of the labels `index`: a field of `dataset`, a Dask index or values in memory."""
    name = index if isinstance(index, str) else "index"
    if hasattr(index, "dask"):
        (dataset,) = open_datasets(index.to_frame(name=name), DEFAULTS, dataset.name)
        dataset = dataset.load_row_counts()
    elif not isinstance(index, str):
        dataset = open_in_memory(pa.table({name: _index_to_arrow(index)}), dataset.name)
    columns = ColumnSpec(FeatureSchema(()), {}, keep=[ColumnRef(0, [0], [name], "raw")])
    rows = None if ranges is None else [ranges]
    return ScanPlan([dataset], [[ColumnRequest(name, "raw")]], columns, rows=rows)


def find_time_column(dataset: Dataset) -> str | None:
    """Return the field that is named like a time axis and holds times or text, if any."""
    fields = dataset.fields.items()
    names = {n.casefold(): n for n, field in fields if field.is_time or field.kind is Kind.LABEL}
    return next((names[name] for name in _TIME_COLUMN_NAMES if name in names), None)


def is_readable(labels: ScanPlan) -> bool:
    """Return whether every file has the column `labels`, which need not be a selected one."""
    try:
        labels.datasets[0].check_columns(labels.requests[0])
    except InputError:
        return False
    return True


def align_datasets(plan: ScanPlan) -> ScanPlan:
    """Reject datasets whose rows cannot be paired, and load the row counts that pairing needs."""
    for dataset in plan.datasets:
        if dataset.filtered:
            raise InputError(
                f"{dataset.name} is filtered, so its rows cannot be paired with those of "
                "another source. Select X, y and the weights from the one filtered source."
            )
        if not dataset.is_ordered:
            raise InputError(
                f"{dataset.name} is {dataset.unordered_kind}, whose rows have no order, so they "
                "cannot be paired with another source's. Select X, y and the weights from it, as "
                "in data = read(...); fit(data['x*'], data['y*'])."
            )
    cubes = list(filter(get_sample_coords, plan.datasets))
    for cube in cubes[1:]:
        from streamcca.readers.cubes import check_same_samples

        check_same_samples(cubes[0], cube)
    _check_single_execution(plan.datasets)
    # Dask collections are first paired partition by partition, which saves computing them twice.
    fragments = [fragment for dataset in plan.datasets for fragment in dataset.fragments[:1]]
    are_uncounted = all(isinstance(f, DeferredFragment) and f.n_rows is None for f in fragments)
    partition_counts = {len(dataset.fragments) for dataset in plan.datasets}
    return plan.load_row_counts(compute_dask=not are_uncounted or len(partition_counts) > 1)


def _check_single_execution(datasets: Sequence[Dataset]) -> None:
    """Reject `datasets` that each execute an operation whose row order varies."""
    plans = [getattr(dataset, "unstable_sort_plan", "") for dataset in datasets]
    if any(plan and plans.count(plan) > 1 for plan in plans):
        raise InputError(
            "Two sources execute the same query, whose sort may order tied rows differently each "
            "time. Select both from one execution, as in data = read(query); "
            "fit(data['x*'], data['y*'])."
        )
    collections = [dataset for dataset in datasets if isinstance(dataset, DaskDataset)]
    # Data frames alone are left to the comparison of their indexes.
    if len(collections) < 2 or not any(isinstance(c, DaskArrayDataset) for c in collections):
        return
    shuffles = {collection.find_unordered_shuffles() for collection in collections}
    if len(shuffles - {frozenset()}) > 1:
        raise InputError(
            f"{format_names(collection.name for collection in collections)} come from separate "
            "shuffles of a Dask data frame, which order the rows differently. Pass all as data "
            "frames, or call to_dask_array() once and slice its columns."
        )


def check_batch_indexes(x_index: Any, y_index: Any) -> None:
    """Reject the pandas indexes of one (X, y) pair of a stream if they contradict the pairing."""
    if x_index.equals(y_index):
        return
    keys = encode_labels(_index_to_arrow(x_index), _index_to_arrow(y_index))
    if keys.has_differences() and keys.is_permutation():
        raise InputError(
            "X and y of one batch have the same index labels in another order, but rows are "
            "paired by position. Yield (X, y.loc[X.index])."
        )
    if keys.has_displaced_label(is_index=True):
        raise InputError(
            "X and y of one batch share index labels, but in different rows, and rows are paired "
            "by position. Yield X.align(y, join='inner', axis=0) or, if they do belong together "
            "by position, (X, y.to_numpy())."
        )


class _Table(NamedTuple):
    """A dataset whose labels are compared. For a stream, it is the first batch."""

    dataset: Dataset
    row_ranges: Sequence[RowRange]
    index: Any


class _Comparison(NamedTuple):
    name: str | None  # None for the indexes
    columns: list[ScanPlan]
    keys: LabelKeys
    is_complete: bool  # `keys` has all rows of both `columns`


def check_row_order(plan: ScanPlan) -> None:
    """Compare the labels of each two datasets of `plan`."""
    # Unequal row counts get their own error when the rows are partitioned.
    if not all(plan.row_ranges) or len(set(map(count_rows, plan.row_ranges)) - {None}) > 1:
        return
    for pair in itertools.combinations(range(len(plan.datasets)), 2):
        datasets = [plan.datasets[index] for index in pair]
        if not all(map(get_sample_coords, datasets)):  # `align_datasets` compares two cubes
            _check_pair(plan, pair, datasets)


def _check_pair(plan: ScanPlan, pair: Sequence[int], datasets: Sequence[Dataset]) -> None:
    first, second = (_open_table(plan, index) for index in pair)
    comparisons: list[_Comparison] = []
    for name, columns in _find_shared_labels(first, second, _find_feature_names(plan, pair)):
        if not all(map(is_readable, columns)):
            continue
        keys, is_complete = _read_keys(columns)
        if not keys.has_differences() and keys.is_identifier():
            return  # it outweighs any column that merely shares a name
        comparisons.append(_Comparison(name, columns, keys, is_complete))
    if not any(isinstance(dataset, StreamDataset) for dataset in datasets):
        for comparison in comparisons:
            if comparison.keys.has_differences() and _is_permutation(comparison):
                raise _build_order_error(comparison.name, datasets)
    if comparisons and not _has_same_identifiers(first.index, second.index):
        _check_overlap(comparisons, plan.dropped_names, datasets)


def _check_overlap(
    comparisons: Sequence[_Comparison], dropped: frozenset[str], datasets: Sequence[Dataset]
) -> None:
    """Reject labels that both `datasets` have in different rows."""
    named_keys = {}
    for name, _, keys, is_complete in comparisons:
        is_time_column = name is not None and keys.kind == "time"
        if is_time_column and str(name).casefold() in map(str.casefold, dropped):
            continue  # dropping it declares that an offset is intended
        head_length = None if is_complete else config.COMPARED_LABEL_COUNT
        if keys.has_displaced_label(is_index=name is None, head_length=head_length):
            raise _build_overlap_error([] if name is None else [name], datasets, is_time_column)
        if name is not None and keys.kind != "ambiguous":
            named_keys[name] = keys
    if len(named_keys) > 1:
        composite_keys = _combine_keys(list(named_keys.values()))
        if composite_keys.has_displaced_label(is_index=False):
            raise _build_overlap_error(list(named_keys), datasets, is_time_column=False)


def _is_permutation(comparison: _Comparison) -> bool:
    """Return whether both sides have the same labels. Columns are read whole if need be."""
    if comparison.is_complete:
        return comparison.keys.is_permutation()
    first, second = (_compute_checksum(side, comparison.keys.kind) for side in comparison.columns)
    return first == second


def _compute_checksum(labels: ScanPlan, kind: str) -> int:
    """Sum the hashes of `labels`. Files and Dask partitions are read on the current scheduler."""
    import dask

    detached = labels.drop_datasets()
    sums = []
    for partition in labels.create_partitions([[row_range]] for row_range in labels.row_ranges[0]):
        function = dask.delayed(functools.partial(_sum_hashes, detached, partition, kind))
        sums.append(function(*(fragment.dependency for fragment in partition.deferred_fragments)))
    scheduler = "sync" if Locality.MEMORY in labels.localities else None
    return sum(dask.compute(*sums, scheduler=scheduler)) % 2**64


def _sum_hashes(labels: ScanPlan, partition: Partition, kind: str, *computed: object) -> int:
    def sum_blocks() -> int:
        total = 0
        for load_block in labels.read_partition(partition, computed):
            column = _simplify_type(*load_block().get_passthrough_columns().values())
            keys = _hash_texts(column) if kind == "text" else encode_labels(column, column).first
            total += int(hash_splitmix64(keys, 0).sum())
        return total

    return retry_transient_errors(sum_blocks)


def _combine_keys(columns: Sequence[LabelKeys]) -> LabelKeys:
    """Hash several columns, such as subject and date, which identify a row only together."""
    row_count = min(keys.row_count for keys in columns)
    first, second = np.zeros((2, row_count), np.int64)
    for keys in columns:
        first = hash_splitmix64(first, 0).view(np.int64) + keys.first[:row_count]
        second = hash_splitmix64(second, 0).view(np.int64) + keys.second[:row_count]
    return LabelKeys(first, second, "integer")  # like integers, they can coincide by chance


def _build_order_error(name: str | None, datasets: Sequence[Dataset]) -> InputError:
    if name is None:
        labels = "index"
        remedy = f"Align them first, as in y.loc[X.index], or sort both by it. {_RESET_INDEX}"
    else:
        labels = f"values of {name!r}"
        remedy = f"Sort both by {name!r}, or join them on it. {_REMOVE_COLUMN}"
    return InputError(
        f"{datasets[0].name} and {datasets[1].name} have the same {labels} in another order, but "
        f"their rows are paired by position. {remedy}"
    )


def _build_overlap_error(
    names: Sequence[str], datasets: Sequence[Dataset], is_time_column: bool
) -> InputError:
    if is_time_column:
        labels = f"values of {names[0]!r}"
        remedy = f"Join them on it. If the offset is intended, use read(...).drop({names[0]!r})."
    elif names:
        labels = f"values of {format_names(map(repr, names))}"
        remedy = f"Join them on those values. {_REMOVE_COLUMN}"
    else:
        labels = "index labels"
        remedy = f"Align them first, as in X.align(y, join='inner', axis=0). {_RESET_INDEX}"
    return InputError(
        f"{datasets[0].name} and {datasets[1].name} share {labels}, but in different rows, and "
        f"their rows are paired by position. {remedy}"
    )


def _find_shared_labels(
    first: _Table, second: _Table, features: set[str]
) -> Iterator[tuple[str | None, list[ScanPlan]]]:
    """Yield the indexes unless known to be equal, then the labels that share a name."""
    has_indexes = first.index is not None and second.index is not None
    if has_indexes and not _is_same_index(first.index, second.index):
        index = _reorder_levels(second.index, first.index)
        yield None, [plan_index(first.dataset, first.index), plan_index(second.dataset, index)]
    first_fields = _find_label_fields(first, features)
    second_fields = _find_label_fields(second, features)
    for folded_name in first_fields | second_fields:
        name = first_fields.get(folded_name) or second_fields[folded_name]
        columns = []
        for table, fields, other in (first, first_fields, second), (second, second_fields, first):
            if folded_name in fields:
                columns.append(plan_index(table.dataset, fields[folded_name], table.row_ranges))
            elif (level := _find_index_level(table.index, other.dataset, name)) is not None:
                columns.append(plan_index(table.dataset, level))
        if len(columns) == 2:
            yield name, columns


def _reorder_levels(index: Any, reference: Any) -> Any:
    """Return a MultiIndex with its levels in the order of `reference`, if their names match."""
    if not (hasattr(index, "levels") and hasattr(reference, "levels")):
        return index
    names = set(index.names)
    has_same_names = (
        names == set(reference.names) and len(names) == index.nlevels == reference.nlevels
    )
    return index.reorder_levels(reference.names) if has_same_names and None not in names else index


def _open_table(plan: ScanPlan, number: int) -> _Table:
    dataset, ranges = plan.datasets[number], plan.row_ranges[number]
    if isinstance(dataset, StreamDataset):
        dataset = dataset.first_example
        ranges = dataset.list_row_ranges()
    # An index has all rows, and an update reads only some.
    return _Table(dataset, ranges, get_index(dataset) if plan.rows is None else None)


def _has_same_identifiers(first: Any, second: Any) -> bool:
    """Return whether two indexes in memory are equal, distinct, and not row numbers."""
    if not all(hasattr(index, "inferred_type") for index in (first, second)):
        return False
    return first.inferred_type != "integer" and first.equals(second) and first.is_unique


def _find_feature_names(plan: ScanPlan, pair: Sequence[int]) -> set[str]:
    """Return the columns that are read as X, y or weights, and so are data rather than labels."""
    columns = plan.columns
    names = {request.name for number in pair for request in plan.requests[number]}
    within = [plan.lags.within] if plan.lags and plan.lags.within else []
    for ref in (*columns.keep, *columns.by, *columns.roles.get(COVARIATES, ()), *within):
        names -= {plan.requests[ref.dataset][slot].name for slot in ref.slots}
    return names


def _find_label_fields(table: _Table, features: set[str]) -> dict[str, str]:
    """Map case-folded names to the fields of `table` that might identify its rows."""
    if isinstance(table.row_ranges[0].fragment, DeferredFragment):
        return {}  # Dask computes only the selected columns
    fields = table.dataset.fields.items()
    return {n.casefold(): n for n, field in fields if n and n not in features and field.can_label}


def _find_index_level(index: Any, other: Dataset, name: str) -> Any:
    """Return the level of a pandas `index` that corresponds to the field `name` of `other`."""
    if not hasattr(index, "inferred_type"):
        return None
    for number, level_name in enumerate(index.names):
        if str(level_name).casefold() == name.casefold():
            return index.get_level_values(number)
    is_time_index = hasattr(index, "asi8")
    return index if is_time_index and name == find_time_column(other) else None


def _is_same_index(first: Any, second: Any) -> bool:
    """Return whether two indexes are known to be equal without reading or computing them."""
    if hasattr(first, "dask") or hasattr(second, "dask"):
        return len({_find_row_source(index) for index in (first, second)}) == 1
    if hasattr(first, "equals"):
        return first.equals(second)
    return isinstance(first, range) and isinstance(second, range) and first == second


def _find_row_source(index: Any) -> object:
    """Return the name of the last operation of a Dask frame that is not elementwise."""
    if not hasattr(index, "dask"):
        return None
    from dask.dataframe.dask_expr._expr import Elemwise

    step = index.expr
    while isinstance(step, Elemwise) and step.dependencies():
        step = step.dependencies()[0]
    return step._name


def _read_keys(columns: Sequence[ScanPlan]) -> tuple[LabelKeys, bool]:
    """Return the keys of some rows, and whether those are all.

    Data in memory is read whole, long files at both ends, and text files at their start.
    """
    size = config.COMPARED_LABEL_COUNT
    counts = {count_rows(column.row_ranges[0]) for column in columns}
    if None in counts or len(counts) > 1:  # the first batch of a stream is shorter
        labels = [_read_labels(column, size) for column in columns]
        return encode_labels(*labels), len(labels[0]) == len(labels[1]) < size
    total = counts.pop() or 0
    is_in_memory = all(Locality.MEMORY in column.localities for column in columns)
    is_complete = is_in_memory or total <= 2 * size
    labels = []
    for column in columns:
        if not is_complete:
            index = RowIndex(column.row_ranges[0])
            ends = index.slice_rows(0, size) + index.slice_rows(total - size, total)
            column = column.select_rows([ends])
        labels.append(_read_labels(column, total))
    return encode_labels(*labels), is_complete


def _read_labels(column: ScanPlan, max_row_count: int) -> pa.Array:
    chunks, row_count = [], 0
    for block in column.read_blocks():
        (labels,) = block.get_passthrough_columns().values()
        chunks.append(_shorten_texts(_simplify_type(labels)))
        row_count += len(labels)
        if row_count >= max_row_count:
            break
    if len({chunk.type for chunk in chunks}) > 1:  # files may differ in type
        chunks = [chunk.cast(pa.string()) for chunk in chunks]
    return pa.concat_arrays(chunks)[:max_row_count] if chunks else pa.array([], pa.int64())


def _shorten_texts(labels: pa.Array) -> pa.Array:
    """Bound the memory of a shared column of documents."""
    import pyarrow.compute as pc

    if not pa.types.is_string(labels.type):
        return labels
    is_long = pc.greater(pc.binary_length(labels), _MAX_LABEL_LENGTH)
    if not is_long.true_count:
        return labels
    start = pc.utf8_slice_codeunits(labels, 0, _MAX_LABEL_LENGTH // 2)
    end = pc.utf8_slice_codeunits(labels, -_MAX_LABEL_LENGTH // 2)
    return pc.if_else(is_long, pc.binary_join_element_wise(start, end, ""), labels)
