"""The immutable plan of a scan, the plans derived from it, and the reading of its partitions."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import pyarrow as pa

from streamcca import config
from streamcca.exceptions import InputError
from streamcca.query.blocks import Block, ColumnRef, ColumnSpec
from streamcca.readers import digests
from streamcca.readers.base import (
    Batch,
    Batching,
    ColumnRequest,
    Cube,
    Dataset,
    DeferredFragment,
    Fragment,
    FragmentWithHeader,
    Locality,
    RowRange,
)
from streamcca.readers.files import FileDataset, coalesce_ranges
from streamcca.schema.features import COVARIATES, FeatureGroup, FeatureSchema

RowRanges = Sequence[Sequence[RowRange]]  # per dataset
#: Converts the batches that have been read to a block. Any thread may call it.
BlockLoader = Callable[[], Block]


@dataclass(frozen=True, repr=False)
class Partition:
    """Consecutive rows of a plan, which one task reads."""

    row_ranges: RowRanges
    index: int
    offset: int | None  # of its first row among all that are read, if known
    n_rows: int | None  # as stored
    block_rows: int
    total_row_count: int | None = None  # of all partitions together, if there is an estimate
    total_thread_count: int = 1  # the threads that all partitions share
    cores: int = 1  # available to its readers
    threads: int = 1  # that share the work on its blocks
    history: RowRanges = ()  # the earlier rows that lags need

    @property
    def deferred_fragments(self) -> list[DeferredFragment]:
        """The fragments that Dask has to compute first."""
        ranges = itertools.chain(*self.row_ranges, *self.history)
        return [
            row_range.fragment
            for row_range in ranges
            if isinstance(row_range.fragment, DeferredFragment)
        ]

    @property
    def is_stream(self) -> bool:
        fragments = (ranges[0].fragment for ranges in self.row_ranges if ranges)
        return any(fragment.locality is Locality.STREAM for fragment in fragments)

    @property
    def estimated_row_count(self) -> int:
        """The row count, an estimate if footers have not been read, or 0 without an estimate."""
        return self.n_rows or sum(
            row_range.fragment.estimated_row_count or 0 for row_range in self.row_ranges[0]
        )


def count_rows(ranges: Sequence[RowRange]) -> int | None:
    if any(row_range.stop is None for row_range in ranges):
        return None
    return sum((row_range.stop or 0) - row_range.start for row_range in ranges)


class RowIndex:
    """Row ranges of known lengths, addressed by row number."""

    def __init__(self, ranges: Sequence[RowRange]) -> None:
        self.row_ranges = [row_range for row_range in ranges if row_range.stop != row_range.start]
        lengths = ((row_range.stop or 0) - row_range.start for row_range in self.row_ranges)
        self.offsets = [0, *itertools.accumulate(lengths)]  # of each range, and then the total

    def find_range(self, row: int) -> int:
        """Return the index of the range that holds `row`."""
        return bisect.bisect_right(self.offsets, row) - 1

    def slice_rows(self, first: int, last: int) -> list[RowRange]:
        """Return the ranges of the rows from `first` up to but excluding `last`."""
        ranges = []
        while first < last:
            index = self.find_range(first)
            fragment, start, _ = self.row_ranges[index]
            origin = start - self.offsets[index]
            stop = min(self.offsets[index + 1], last)
            ranges.append(RowRange(fragment, origin + first, origin + stop))
            first = stop
        return ranges


class RowCountError(InputError):
    """Sources that are paired row by row differ in length."""


def _build_row_count_error(counts: Iterable[tuple[str, str]]) -> RowCountError:
    sizes = " and ".join(f"{name} has {count}" for name, count in counts)
    return RowCountError(
        f"The sources are paired row by row, but their row counts differ: {sizes}. "
        "Give them the same rows in the same order."
    )


class RequestTable(dict[Dataset, dict[ColumnRequest, int]]):
    """The slot of each column to read, so that it is read once however often it is used."""

    def add_requests(
        self, dataset: Dataset, requests: Iterable[ColumnRequest]
    ) -> tuple[int, list[int]]:
        """Return the index of `dataset`, and the slots of `requests`."""
        slot_by_request = self.setdefault(dataset, {})
        slots = [slot_by_request.setdefault(request, len(slot_by_request)) for request in requests]
        return list(self).index(dataset), slots


class SequentialStage(Protocol):
    """A stage that needs the rows before each block. `lags.LagStage` implements it."""

    @property
    def within(self) -> ColumnRef | None: ...

    @property
    def per_file(self) -> bool: ...

    def map_refs(self, function: Callable[[ColumnRef], ColumnRef]) -> Self: ...

    def check_time_order(self, plan: ScanPlan) -> None: ...

    def attach_history(
        self, plan: ScanPlan, splits: Iterable[RowRanges]
    ) -> Iterable[tuple[RowRanges, RowRanges]]:
        """Return the rows of each partition, and the earlier rows that it needs."""

    def shift_blocks(
        self, history: Iterable[BlockLoader], loaders: Iterable[BlockLoader]
    ) -> Iterator[BlockLoader]: ...


@dataclass(frozen=True, repr=False)
class ScanPlan:
    """What a scan reads, and how it converts that to blocks. `plan_scan` creates it."""

    datasets: Sequence[Dataset]  # paired row by row; the first is X's
    requests: Sequence[Sequence[ColumnRequest]]  # per dataset
    columns: ColumnSpec
    lags: SequentialStage | None = None
    rows: RowRanges | None = None  # None for all
    read_options: Mapping[str, Mapping[str, object]] = field(default_factory=dict)  # by role
    # For "weights" and "by": the column's name in X's dataset, or "" for a separate source.
    side_names: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)
    dropped_names: frozenset[str] = frozenset()  # passed to `Source.drop` of any source
    names: Sequence[str] = ()  # of the datasets, once the plan is detached from them

    @property
    def schema(self) -> FeatureSchema:
        return self.columns.schema

    @property
    def row_ranges(self) -> RowRanges:
        if self.rows is None:
            return [dataset.list_row_ranges() for dataset in self.datasets]
        return self.rows

    @property
    def n_rows(self) -> int | None:
        """The row count, or None if only a scan can tell. This may read footers."""
        if self.datasets[0].filtered:
            return None
        counts = list(map(count_rows, self.load_row_counts().row_ranges))
        return None if None in counts else counts[0]

    @property
    def width(self) -> int:
        """The largest number of values per row: as read, as features or as outputs."""
        stored = sum(request.width or 1 for requests in self.requests for request in requests)
        return max(stored, self.schema.width, len(self.columns.output_names))

    @property
    def localities(self) -> set[Locality]:
        return {
            fragment.locality for dataset in self.datasets for fragment in dataset.fragments[:1]
        }

    @property
    def is_stream(self) -> bool:
        return Locality.STREAM in self.localities

    @property
    def depends_on_order(self) -> bool:
        """Whether a row's partner or predecessor depends on the files before its own."""
        return len(self.datasets) > 1 or self.schema.lags_across_files

    @property
    def sample_coords(self) -> Mapping[str, Sequence[object]] | None:
        return get_sample_coords(self.datasets[0])

    @property
    def fills_zeros(self) -> bool:
        """Whether a transform makes sparse data dense."""
        return any(ref.fills_zeros for ref in self.columns.feature_refs)

    def derive(self, **changes: Any) -> ScanPlan:
        """Return this plan with `changes` to the fields of `columns`. It reads the same data."""
        return replace(self, columns=self.columns._replace(**changes))

    def select_rows(self, ranges: RowRanges) -> ScanPlan:
        return replace(self, rows=ranges)

    def select_columns(
        self,
        roles: Sequence[str] = (),
        *,
        with_weights: bool = False,
        with_lags: bool = True,
        by: Sequence[ColumnRef] = (),
        keep: Sequence[ColumnRef] = (),
    ) -> ScanPlan:
        """Return a plan of the same rows that reads only `roles` and the columns `by` and `keep`.

        `with_lags` excludes the rows without a predecessor, whichever roles are read. A plan
        without any column reads the first one, to enumerate the rows.
        """
        table = RequestTable()

        @functools.cache  # a reference that several others share is still evaluated once
        def move_ref(ref: ColumnRef) -> ColumnRef:
            requests = map(self.requests[ref.dataset].__getitem__, ref.slots)
            dataset, slots = table.add_requests(self.datasets[ref.dataset], requests)
            return replace(ref, dataset=dataset, slots=slots, inputs=[*map(move_ref, ref.inputs)])

        if roles and self.columns.slopes and COVARIATES not in roles:
            roles = [*roles, COVARIATES]  # they predict the missing values
        weights = self.columns.weights if with_weights else None
        columns = self.columns._replace(
            schema=self.schema.select_roles(roles),
            roles={role: list(map(move_ref, self.columns.roles[role])) for role in roles},
            weights=move_ref(weights) if isinstance(weights, ColumnRef) else weights,
            by=list(map(move_ref, by)),
            keep=list(map(move_ref, keep)),
            outputs=(),
        )
        lags = self.lags.map_refs(move_ref) if self.lags and with_lags else None
        if not table:
            table.add_requests(self.datasets[0], self.requests[0][:1])
        return replace(
            self,
            datasets=list(table),
            requests=list(map(list, table.values())),
            columns=columns,
            lags=lags,
            rows=self.rows and [self.rows[self.datasets.index(dataset)] for dataset in table],
        )

    def load_row_counts(self, compute_dask: bool = True) -> ScanPlan:
        """Return this plan with every row count that a footer or a Dask computation can supply.

        The planner leaves them out where it can, so that the tasks read the footers of many files
        in parallel. The datasets cache the result.
        """
        datasets = [
            dataset.load_row_counts()
            if compute_dask or isinstance(dataset, FileDataset)
            else dataset
            for dataset in self.datasets
        ]
        return replace(self, datasets=datasets)

    def align_partitions(self) -> ScanPlan:
        """Return a plan that needs no retry if the partitions of Dask collections do not match."""
        return self.load_row_counts() if len(self.datasets) > 1 else self

    def drop_datasets(self) -> ScanPlan:
        """Return only what `read_partition` needs, to send to a worker."""
        names = [dataset.name for dataset in self.datasets]
        return ScanPlan((), self.requests, self.columns, self.lags, names=names)

    def count_paired_rows(self, ranges: RowRanges) -> int | None:
        """Return the row count of `ranges` if it is known. Reject datasets that differ in it."""
        counts = list(map(count_rows, ranges))
        if len(set(counts) - {None}) > 1:
            pairs = zip(self.datasets, counts, strict=True)
            raise _build_row_count_error((d.name, f"{n:,}") for d, n in pairs if n is not None)
        return None if None in counts else counts[0]

    def create_partitions(self, splits: Iterable[RowRanges]) -> list[Partition]:
        """Return a partition for each of `splits`, in row order. Lags may regroup their rows."""
        width = self.width
        min_rows = min(config.MIN_WIDE_BLOCK_ROWS, config.MAX_BLOCK_VALUES // width)
        block_rows = min(max(config.BLOCK_VALUES // width, min_rows, 1), config.MAX_BLOCK_ROWS)
        pairs: Iterable[tuple[RowRanges, RowRanges]] = zip(splits, itertools.repeat(()))
        if self.lags:
            pairs = self.lags.attach_history(self, splits)
        partitions: list[Partition] = []
        offset = None if self.datasets[0].filtered else 0
        for ranges, history in pairs:
            n_rows = self.count_paired_rows(ranges)
            partitions.append(
                Partition(ranges, len(partitions), offset, n_rows, block_rows, history=history)
            )
            offset = None if offset is None or n_rows is None else offset + n_rows
        return partitions

    def read_blocks(self) -> Iterator[Block]:
        """Read all rows in order, in this thread. Dask computes all its fragments at once."""
        for partition in self.create_partitions([self.row_ranges]):
            computed = [fragment.dependency for fragment in partition.deferred_fragments]
            if computed:
                import dask

                computed = dask.compute(*computed)
            for load_block in self.read_partition(partition, computed):
                yield load_block()

    def read_partition(
        self,
        partition: Partition,
        computed: Sequence[object] = (),
        manifest: digests.ManifestRecorder | None = None,
    ) -> Iterator[BlockLoader]:
        """Read the rows of `partition`, and record them in `manifest`.

        `computed` has the values of its `deferred_fragments`.
        """
        values = dict(zip(partition.deferred_fragments, computed, strict=True))
        loaders = self._read_rows(partition, partition.row_ranges, values, manifest)
        if not self.lags:
            return loaders
        history = self.derive(missing="drop")._read_rows(partition, partition.history, values, None)
        return self.lags.shift_blocks(history if partition.history else (), loaders)

    def _read_rows(
        self,
        partition: Partition,
        ranges: RowRanges,
        values: Mapping[DeferredFragment, object],
        manifest: digests.ManifestRecorder | None,
    ) -> Iterator[BlockLoader]:
        batching = Batching(partition.block_rows, threads=partition.cores > 1)
        is_per_file = self.lags and self.lags.per_file
        # A column of `keep` may be of any size.
        may_coalesce = len(ranges) == 1 and not (self.columns.keep or is_per_file)

        def read_batches(
            ranges: Sequence[RowRange], requests: Sequence[ColumnRequest]
        ) -> Iterator[Batch]:
            coalesced = coalesce_ranges(ranges, requests, batching) if may_coalesce else ranges
            for fragment, start, stop in coalesced:
                if isinstance(fragment, DeferredFragment):
                    fragment = fragment.with_value(values[fragment])
                fragment = fragment.load_header()
                stop = fragment.n_rows if stop is None else stop
                batches = _read_padded(
                    fragment, requests, start, stop, batching, self.columns.optional
                )
                if manifest is not None:
                    batches = digests.record_batches(
                        fragment, batches, requests, start, stop, manifest
                    )
                yield from batches

        streams = list(map(read_batches, ranges, self.requests))
        rows = _zip_batches(streams, self.names or [dataset.name for dataset in self.datasets])
        if self.schema.maps or self.fills_zeros:  # readers size text and sparse batches by bytes
            rows = _split_batches(rows, partition.block_rows)
        position = partition.index << 40 if partition.offset is None else partition.offset
        for batches in rows:
            yield functools.partial(Block, self.columns, batches, position)
            position += len(batches[0])


def get_sample_coords(dataset: Dataset) -> Mapping[str, Any] | None:
    return dataset.sample_coords if isinstance(dataset, Cube) else None


def plan_matrices(
    dataset: Dataset, widths: Mapping[str, int], has_weights: bool = False, missing: str = "error"
) -> ScanPlan:
    """Plan a scan of a `dataset` whose batches hold a matrix for each role, and then weights."""
    schema = FeatureSchema(
        tuple(FeatureGroup(role, role, "", width) for role, width in widths.items())
    )
    widths = {**widths, "weights": 1} if has_weights else widths
    requests = [ColumnRequest(name, "numbers", width) for name, width in widths.items()]
    roles = {
        name: [ColumnRef(0, [slot], [name], width=width)]
        for slot, (name, width) in enumerate(widths.items())
    }
    (weights,) = roles.pop("weights", [None])
    return ScanPlan([dataset], [requests], ColumnSpec(schema, roles, weights, missing=missing))


def _read_padded(
    fragment: Fragment,
    requests: Sequence[ColumnRequest],
    start: int,
    stop: int | None,
    batching: Batching,
    optional: Collection[str],
) -> Iterator[Batch]:
    """Read `fragment`, with nulls for those of the `optional` columns that it does not have."""
    absent = {
        name
        for name in optional
        if isinstance(fragment, FragmentWithHeader) and fragment.is_column_missing(name)
    }
    if not absent.intersection(request.name for request in requests):
        yield from fragment.read_batches(requests, start, stop, batching)
        return
    present = [request for request in requests if request.name not in absent]
    if not present:
        raise InputError(f"{fragment.name} has none of the selected columns. Leave that file out.")
    for batch in fragment.read_batches(present, start, stop, batching):
        columns = map(batch.values.__getitem__, range(len(present)))
        nulls = pa.nulls(len(batch), "f8")
        values = [nulls if request.name in absent else next(columns) for request in requests]
        yield replace(batch, values=values)


def _zip_batches(
    streams: Sequence[Iterator[Batch]], names: Sequence[str]
) -> Iterator[Sequence[Batch]]:
    """Yield a batch of the same rows from each of `streams`."""
    pending: list[Batch | None] = [None] * len(streams)
    row_count = 0
    while True:
        pending = [
            rest or next(stream, None) for rest, stream in zip(pending, streams, strict=True)
        ]
        batches = list(filter(None, pending))
        if len(batches) < len(streams):
            break
        n_rows = min(map(len, batches))
        yield [batch if len(batch) == n_rows else batch[:n_rows] for batch in batches]
        pending = [None if len(batch) == n_rows else batch[n_rows:] for batch in batches]
        row_count += n_rows
    if batches:
        counts = ["more" if batch else f"{row_count:,}" for batch in pending]
        raise _build_row_count_error(zip(names, counts, strict=True))


def _split_batches(rows: Iterable[Sequence[Batch]], block_rows: int) -> Iterator[Sequence[Batch]]:
    """Split the batches that are much longer than `block_rows`."""
    for batches in rows:
        if len(batches[0]) < 2 * block_rows:
            yield batches
            continue
        for start in range(0, len(batches[0]), block_rows):
            yield [batch[start : start + block_rows] for batch in batches]
