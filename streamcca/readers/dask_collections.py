"""Dask arrays and data frames, whose partitions feed the scan's own graph."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from streamcca import config
from streamcca.exceptions import InputError
from streamcca.readers.arrays import ArrayFragment
from streamcca.readers.base import (
    DEFAULTS,
    UNTYPED,
    Batch,
    Batching,
    ColumnRequest,
    Dataset,
    DeferredFragment,
    Fragment,
    Panel,
    ReadOptions,
    SupportsGraphOptimization,
    SupportsPanels,
    check_shape,
    resolve_sample_axes,
)
from streamcca.readers.memory import ExampleDataset, count_batch_rows, open_in_memory, read_item

if TYPE_CHECKING:
    import dask.array as da
    import dask.dataframe as dd
    import pandas as pd
    from dask.delayed import Delayed


class DaskFragment(DeferredFragment):
    def __init__(self, name: str, dependency: Delayed, n_rows: int | None, offset: int) -> None:
        self.name, self.dependency, self.n_rows, self._offset = name, dependency, n_rows, offset
        self._value: object = None

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"dependency": None}  # Dask serializes the graph separately

    def find_split_offset(self, row: int) -> int:
        return (self.n_rows or 0) if row else 0

    def with_value(self, value: object) -> Fragment:
        if self.n_rows not in (None, count_batch_rows(value)):
            raise InputError(
                f"{self.name} declares {self.n_rows} rows from row {self._offset} on, but that "
                f"chunk holds {count_batch_rows(value)}. Correct its chunks with "
                "compute_chunk_sizes()."
            )
        return self.replace(_value=value)

    def read_batches(
        self, requests: Sequence[ColumnRequest], start: int, stop: int | None, batching: Batching
    ) -> Iterator[Batch]:
        if count_batch_rows(self._value):
            dataset = open_in_memory(self._value, self.name, sample_dims=(0,))
            yield from read_item(dataset, requests, batching, self._offset, slice(start, stop))


class DaskDataset(ExampleDataset, SupportsGraphOptimization):
    _is_optimizable = False  # whether its graph may be optimized, which renames its tasks

    def __init__(
        self,
        name: str,
        collection: da.Array | dd.DataFrame,
        examples: Sequence[Dataset],
        lengths: Sequence[float],
    ) -> None:
        super().__init__(name, examples)
        self._collection, self._lengths = collection, lengths

    def optimize_graph(self, columns: Sequence[str]) -> Self:
        collection = self._collection
        if hasattr(collection, "columns"):
            collection = collection[[c for c in collection.columns if str(c) in columns]]
        return self.replace(_collection=collection, _is_optimizable=True)

    @functools.cached_property
    def fragments(self) -> list[DaskFragment]:  # type: ignore[override]
        delayed = self._collection.to_delayed(optimize_graph=self._is_optimizable)
        return self._create_fragments(list(np.ravel(np.array(delayed, object))), self._lengths)

    def _create_fragments(
        self, blocks: Sequence[Delayed], lengths: Sequence[float]
    ) -> list[DaskFragment]:
        if any(map(math.isnan, lengths)):
            return [
                DaskFragment(f"{self.name}, partition {index}", block, None, 0)
                for index, block in enumerate(blocks)
            ]
        row_counts = list(map(int, lengths))
        offsets = itertools.accumulate(row_counts, initial=0)
        return list(map(functools.partial(DaskFragment, self.name), blocks, row_counts, offsets))

    def find_unordered_shuffles(self) -> frozenset[str]:
        """Return a key of each disk or peer-to-peer shuffle, whose rows arrive in any order."""
        names = {
            key[0] if isinstance(key, tuple) else key for key in self.fragments[0].dependency.dask
        }
        prefixes = ("zpartd-", "shuffle-barrier-")
        return frozenset(name for name in map(str, names) if name.startswith(prefixes))

    def load_row_counts(self) -> Self:
        return self._counted_dataset if self.fragments[0].n_rows is None else self

    @functools.cached_property
    def _counted_dataset(self) -> Self:
        import dask

        blocks = [fragment.dependency for fragment in self.fragments]
        lengths = dask.compute(*map(dask.delayed(count_batch_rows), blocks))
        return self.with_fragments(self._create_fragments(blocks, lengths))


class DaskArrayDataset(DaskDataset, SupportsPanels):
    def __init__(self, name: str, array: da.Array) -> None:
        self._array = rows = array
        if any(len(chunks) > 1 for chunks in array.chunks[1:]):
            rows = array.rechunk(dict.fromkeys(range(1, array.ndim), -1))
        example = np.empty((0, math.prod(array.shape[1:])) if array.ndim > 1 else 0, array.dtype)
        super().__init__(name, rows, [open_in_memory(example, name)], rows.chunks[0])

    def split_panels(self, column_count: int) -> list[Panel] | None:
        array = self._array
        if not isinstance(array._meta, np.ndarray) or math.isnan(array.shape[0]):
            return None
        if len(array.chunks[0]) > len(array.chunks[-1]):
            return None  # every panel would compute nearly every chunk
        return ArrayFragment(array, self.name, chunks=array.chunksize).split_panels(column_count)


def open_array(name: str, array: da.Array, options: ReadOptions = DEFAULTS) -> Dataset:
    if not array.ndim or any(math.isnan(size) for size in array.shape[1:]):
        raise InputError(f"{name} needs known columns. Call compute_chunk_sizes() on it first.")
    axes = resolve_sample_axes(options.sample_dims, array.shape, name)
    if axes != (0,):
        array = _flatten_sample_axes(array, axes, name)
    n_rows = 0 if math.isnan(array.shape[0]) else array.shape[0]
    check_shape(name, n_rows, math.prod(array.shape[1:]))
    return DaskArrayDataset(name, array)


def _flatten_sample_axes(array: da.Array, axes: Sequence[int], name: str) -> da.Array:
    """Return `array` with its `axes` merged into axis 0."""
    if math.isnan(array.shape[0]):
        raise InputError(
            f"sample_dims needs the shape of {name}. Call compute_chunk_sizes() on it."
        )
    array = move_sample_axes(array, axes)
    return array.reshape(-1, *array.shape[len(axes) :])


def move_sample_axes(array: da.Array, axes: Sequence[int]) -> da.Array:
    """Return `array` with `axes` first, and chunked only along the first of them."""
    feature_axes = [axis for axis in range(array.ndim) if axis not in axes]
    array = array.transpose(*axes, *feature_axes)
    row_chunks = array.chunks[0] if array.dtype == object else "auto"
    return array.rechunk({0: row_chunks, **dict.fromkeys(range(1, array.ndim), -1)})


class DaskFrameDataset(DaskDataset):
    """A Dask data frame. Its `_meta` gives the types, except for columns of Python objects."""

    def __init__(self, name: str, frame: dd.DataFrame, options: ReadOptions) -> None:
        examples = [open_in_memory(frame._meta, name)]
        if any(field == UNTYPED or field.vector for field in examples[0].fields.values()):
            examples = [open_in_memory(frame.head(config.TYPE_INFERENCE_ROWS, npartitions=1), name)]
            for column in frame.columns:
                if examples[0].fields.get(str(column)) == UNTYPED:  # null in all of those rows
                    firsts = frame[[column]].map_partitions(_select_first_value).compute()
                    examples.append(open_in_memory(firsts, name))
        super().__init__(name, frame, examples, [math.nan] * frame.npartitions)

    def get_row_labels(self) -> dd.Index:
        return self._collection.index


def _select_first_value(partition: pd.DataFrame) -> pd.DataFrame:
    return partition.dropna().head(1)
