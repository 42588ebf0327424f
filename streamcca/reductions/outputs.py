"""Deliver the outputs of a plan for every row: as NumPy or Dask arrays, in Parquet or in Zarr."""

import contextlib
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from streamcca import config
from streamcca.exceptions import InputError, format_names
from streamcca.execution import open_executor, run_reduction
from streamcca.execution.partitioning import plan_partitions
from streamcca.execution.reduction import Graph, Reduction, Task
from streamcca.kernels.buffers import as_arrow
from streamcca.query.blocks import Block
from streamcca.query.plan import Partition, RowIndex, ScanPlan
from streamcca.readers.base import Locality
from streamcca.storage.atomic import stage_output
from streamcca.storage.paths import Location
from streamcca.types import Array

if TYPE_CHECKING:
    from streamcca.readers.zarr_storage import Node

UNSHARED_STORAGE_MESSAGE = (
    "The workers wrote to their own disks. Write to a shared file system or a URL."
)


@dataclass(repr=False)
class _FillArrays(Reduction[int]):
    """Writes to the caller's `arrays`, with which data in memory shares a process."""

    arrays: Sequence[Array]

    def reduce_blocks(self, blocks: Iterator[Block], partition: Partition) -> int:
        for block in blocks:
            rows = slice(block.position, block.position + block.n_rows)
            block.write_outputs([array[rows] for array in self.arrays])
        return 0


@dataclass
class _ConcatenateOutputs(Reduction[Array]):
    width: int
    needs_row_order = True

    def reduce_blocks(self, blocks: Iterator[Block], partition: Partition) -> Array:
        outputs = [block.compute_outputs() for block in blocks]
        return np.concatenate(outputs) if outputs else np.empty((0, self.width))

    def merge_results(self, left: Array, right: Array) -> Array:
        return np.concatenate([left, right])


def collect_outputs(plan: ScanPlan) -> list[Array]:
    """Return an array for each output of `plan`."""
    if plan.localities == {Locality.MEMORY}:
        row_count = plan.n_rows or 0
        arrays = [np.empty((row_count, len(output.names))) for output in plan.columns.outputs]
        run_reduction(plan, _FillArrays(arrays))
        return arrays
    reduction = _ConcatenateOutputs(len(plan.columns.output_names))
    return _split_outputs(plan, run_reduction(plan.align_partitions(), reduction))


def collect_lazily(plan: ScanPlan) -> list[Any]:
    """Return Dask arrays that share one read of `plan`. Rows with missing values are NaN."""
    import dask.array as da
    from dask.task_spec import Alias

    plan = plan.derive(missing="drop")
    if plan.is_stream:  # which can neither wait nor be computed twice
        return [da.from_array(array, name=False) for array in collect_outputs(plan)]
    plan = plan.align_partitions().load_row_counts(compute_dask=False)
    reduction = _ConcatenateOutputs(len(plan.columns.output_names))
    with open_executor() as executor:
        executor.in_process = False  # the caller decides where and when the tasks run
        partitions = plan_partitions(plan, reduction, executor)
    graph = Graph()
    row_counts = []
    for partition in partitions:
        task_key = graph.add_task(Task(plan.drop_datasets(), reduction, partition))
        chunk_key = graph.name, partition.index, 0
        graph.nodes[chunk_key] = Alias(chunk_key, task_key)
        is_known = None not in (partition.offset, partition.n_rows)
        row_counts.append(partition.n_rows if is_known else math.nan)
    chunks = tuple(row_counts), (reduction.width,)
    matrix = da.Array(graph.to_dask(), graph.name, chunks, meta=np.empty((0, 0)))
    return _split_outputs(plan, matrix)


def _split_outputs(plan: ScanPlan, matrix: Any) -> list[Any]:
    widths = (len(output.names) for output in plan.columns.outputs)
    offsets = itertools.accumulate(widths, initial=0)
    return [matrix[:, start:stop] for start, stop in itertools.pairwise(offsets)]


@dataclass(frozen=True)
class OutputColumns:
    """The columns that hold the outputs in a file: by default, one of float64 for each."""

    array_name: str  # in a Zarr group
    vector: str | None = None  # the name of one column of float32 lists
    levels: Sequence[Hashable] | None = None  # the only output is an index into these labels

    def build_columns(self, names: Sequence[str], values: Array) -> dict[str, pa.Array]:
        """Convert `values` (rows, outputs), which is NaN in the rows that were incomplete."""
        if self.levels is not None:
            codes = np.nan_to_num(values[:, 0]).astype(np.int32)
            indices = pa.array(codes, mask=np.isnan(values[:, 0]))
            return {names[0]: pa.array(self.levels).take(indices)}
        if self.vector:
            # An incomplete row holds NaNs, since pyarrow cannot read null fixed-size lists back.
            flat = np.ascontiguousarray(values, np.float32).ravel()
            return {self.vector: pa.FixedSizeListArray.from_arrays(as_arrow(flat), len(names))}
        return dict(zip(names, map(as_arrow, values.T), strict=True))


def write_rows(plan: ScanPlan, target: Location, overwrite: bool, form: OutputColumns) -> int:
    """Write the outputs of `plan` in the format that `target` names, and return the row count."""
    plan = prepare_output_plan(plan, form)
    output_format = infer_output_format(target)
    sources = [fragment.name for dataset in plan.datasets for fragment in dataset.fragments]
    with stage_output(target, overwrite, sources) as staging:
        if output_format == "zarr":
            return _write_zarr(plan, staging, form)
        return _write_parquet(plan, staging, form, is_single_file=output_format == "file")


def prepare_output_plan(plan: ScanPlan, form: OutputColumns) -> ScanPlan:
    """Validate `form` against `plan`, and return a plan whose incomplete rows become NaN."""
    is_valid_vector = form.levels is None and isinstance(form.vector, str) and form.vector
    if form.vector is not None and not is_valid_vector:
        raise InputError(f"vector= names one column of numbers; got {form.vector!r}.")
    passthrough_names = {ref.names[0] for ref in plan.columns.keep}
    output_names = [form.vector] if form.vector else [*plan.columns.output_names, form.array_name]
    if collisions := passthrough_names & {*output_names, ""}:
        raise InputError(
            f"keep={format_names(collisions)} is also the name of an output. Rename that column."
        )
    return plan.align_partitions().derive(missing="drop")


def infer_output_format(target: Location) -> Literal["zarr", "file", "directory"]:
    """Infer whether `target` names a Zarr store, a Parquet file or a directory of such files."""
    suffix = target.name.lower().rpartition(".")[2]
    if suffix in ("csv", "tsv", "npy", "gz", "json", "xlsx"):
        raise InputError(
            f"{target}: the output is Parquet or Zarr. Name a directory, a .parquet or a .zarr."
        )
    if suffix == "zarr":
        return "zarr"
    return "file" if suffix in ("parquet", "pq", "parq") else "directory"


def _write_parquet(
    plan: ScanPlan, target: Location, form: OutputColumns, is_single_file: bool
) -> int:
    if not is_single_file and target.is_local:
        target.call_with_retry(lambda filesystem, path: filesystem.makedirs(path))
    reduction = _WriteParquet(target, form, is_single_file)
    row_counts = run_reduction(plan, reduction, is_single_partition=is_single_file)
    if not sum(row_counts):
        write_empty_parquet(plan, reduction.get_location(0), form)
    elif not is_single_file:
        files = target.call_with_retry(lambda filesystem, path: filesystem.ls(path))
        if len(files) != np.count_nonzero(row_counts):
            raise InputError(UNSHARED_STORAGE_MESSAGE)
    return sum(row_counts)


def write_empty_parquet(plan: ScanPlan, file: Location, form: OutputColumns) -> None:
    """Write a Parquet file with the output columns of `plan` and no rows."""
    names = plan.columns.output_names
    table = pa.table(form.build_columns(names, np.empty((0, len(names)))))
    with _open_parquet_writer(file, table.schema):
        pass


@dataclass(frozen=True)
class _WriteParquet(Reduction[list[int]]):
    """Writes a file for each partition, and lists their row counts."""

    target: Location
    form: OutputColumns
    is_single_file: bool
    needs_row_order = True

    def get_location(self, partition_index: int) -> Location:
        if self.is_single_file:
            return self.target
        return self.target.with_suffix(f"/part-{partition_index:08d}.parquet")

    def reduce_blocks(self, blocks: Iterator[Block], partition: Partition) -> list[int]:
        return [write_parquet_file(blocks, self.get_location(partition.index), self.form)]


def write_parquet_file(blocks: Iterator[Block], file: Location, form: OutputColumns) -> int:
    """Write the outputs of `blocks`, if there are any, to `file`, and return the row count."""
    writer: Any = None
    row_count = 0
    # An error from `blocks` must not reach the writer's context, which would blame `file`.
    with contextlib.closing(contextlib.ExitStack()) as stack:
        for tables in _iter_row_groups(blocks, form):
            writer = writer or stack.enter_context(_open_parquet_writer(file, tables[0].schema))
            row_group = pa.concat_tables(_cast_table(table, writer.schema) for table in tables)
            with file.translate_errors():
                writer.write_table(row_group)
            row_count += len(row_group)
    return row_count


def _iter_row_groups(blocks: Iterator[Block], form: OutputColumns) -> Iterator[list[pa.Table]]:
    """Convert `blocks` to tables, and group the small ones."""
    tables: list[pa.Table] = []
    for block in blocks:
        names = block.columns.output_names
        tables.append(
            pa.table(
                block.get_passthrough_columns() | form.build_columns(names, block.compute_outputs())
            )
        )
        value_count = sum(map(len, tables)) * len(names)
        if (
            value_count >= config.OUTPUT_ROW_GROUP_VALUES
            or len(tables) == config.MAX_COALESCED_COUNT
        ):
            yield tables
            tables = []
    if tables:
        yield tables


@contextlib.contextmanager
def _open_parquet_writer(file: Location, schema: pa.Schema) -> Iterator[Any]:
    import pyarrow.parquet as pq

    # Scores neither repeat nor compress.
    fields = [field for field in schema if field.type != pa.float64()]
    filesystem, path = file.get_filesystem()
    with (
        file.translate_errors(),
        pa.OSFile(path, "wb") if file.is_local else filesystem.open(path, "wb") as handle,
        pq.ParquetWriter(
            handle,
            schema,
            compression={field.name: "snappy" for field in fields},
            use_dictionary=[field.name for field in fields if not pa.types.is_integer(field.type)],
            write_page_checksum=True,
        ) as writer,
    ):
        yield writer


def _cast_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    try:
        return table if table.schema == schema else table.cast(schema)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(
            f"A column of keep= changes its type between files: {error}. Give it one type."
        ) from None


def _write_zarr(plan: ScanPlan, target: Location, form: OutputColumns) -> int:
    from streamcca.readers.zarr_storage import Node

    if form.levels is not None:
        raise InputError("Labels are written as Parquet. Name a directory or a .parquet file.")
    plan = plan.load_row_counts()
    row_count, keep = plan.n_rows, plan.columns.keep
    array_name = form.vector or (form.array_name if keep else "")
    dtype = "f4" if form.vector else "f8"
    is_created = row_count is not None
    store = _WriteZarr(Node(target), array_name, plan.columns.output_names, dtype, is_created)
    if row_count and keep:  # the first row gives the types of the passthrough columns
        first_row = plan.select_rows(
            [RowIndex(ranges).slice_rows(0, 1) for ranges in plan.row_ranges]
        )
        block = next(first_row.select_columns(keep=keep, with_lags=False).read_blocks())
        store.create_arrays(row_count, _convert_passthrough(block))
    elif row_count is not None:
        store.create_arrays(row_count, {})
    segments = run_reduction(plan, store, is_single_partition=not is_created)
    for segment in segments:
        store.write_segment(segment)
    return row_count or (segments[-1].stop if segments else 0)


def _convert_passthrough(block: Block) -> dict[str, Array]:
    """Convert the `keep` columns of `block` to types that Zarr can store."""
    arrays = {}
    for name, column in block.get_passthrough_columns().items():
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        has_missing_marker = pa.types.is_floating(column.type) or pa.types.is_temporal(column.type)
        if pa.types.is_nested(column.type) or (column.null_count and not has_missing_marker):
            raise InputError(
                f"Zarr cannot hold the nulls or lists of the column keep={name!r}. Write Parquet."
            )
        if has_missing_marker or pa.types.is_integer(column.type) or column.type == pa.bool_():
            arrays[name] = column.to_numpy(zero_copy_only=False)
        else:
            arrays[name] = np.array(column.cast(pa.string()).to_pylist(), np.dtypes.StringDType())
    return arrays


class _Segment(NamedTuple):
    """The rows from `start` to `stop` of each array."""

    start: int
    stop: int
    arrays: dict[str, Array]

    def copy_rows(self, start: int, stop: int) -> "_Segment":
        rows = slice(start - self.start, stop - self.start)
        return _Segment(start, stop, {name: a[rows].copy() for name, a in self.arrays.items()})


def _concatenate_segments(segments: Sequence[_Segment]) -> _Segment:
    names = segments[0].arrays
    arrays = {name: np.concatenate([each.arrays[name] for each in segments]) for name in names}
    return _Segment(segments[0].start, segments[-1].stop, arrays)


@dataclass(frozen=True)
class _WriteZarr(Reduction[list[_Segment]]):
    """Writes one array or, with `keep` columns, a group of arrays with equal rows per chunk.

    A task writes whole chunks. Its result is its rows of the chunks that it shares with others.
    """

    root: "Node"
    array_name: str  # "" for the root
    column_names: Sequence[str]
    dtype: str
    is_created: bool  # or else the only task creates the arrays, and extends them
    needs_row_order = True

    @property
    def chunk_rows(self) -> int:
        return max(1, config.OUTPUT_CHUNK_VALUES // max(len(self.column_names), 4))

    def reduce_blocks(self, blocks: Iterator[Block], partition: Partition) -> list[_Segment]:
        start = stop = partition.offset or 0  # of the buffered rows
        shared: list[_Segment] = []
        buffered: list[_Segment] = []
        for block in blocks:
            arrays = _convert_passthrough(block)
            if not (self.is_created or buffered):
                self.create_arrays(0, arrays)
            arrays[self.array_name] = block.compute_outputs().astype(self.dtype, copy=False)
            buffered.append(_Segment(stop, stop + block.n_rows, arrays))
            stop += block.n_rows
            aligned_start = start + -start % self.chunk_rows
            aligned_stop = stop - stop % self.chunk_rows
            if aligned_stop <= start:
                continue
            segment = _concatenate_segments(buffered)
            if aligned_start > start:
                shared.append(segment.copy_rows(start, aligned_start))
            if aligned_stop > aligned_start:
                self.write_segment(segment.copy_rows(aligned_start, aligned_stop))
            buffered = [segment.copy_rows(aligned_stop, stop)]
            start = aligned_stop
        if buffered:
            shared.append(_concatenate_segments(buffered))
        elif not self.is_created:
            self.create_arrays(0, {})
        return shared

    def merge_results(self, left: list[_Segment], right: list[_Segment]) -> list[_Segment]:
        """Write the chunk between `left` and `right` if it is now whole, so that few rows wait."""
        if not (left and right) or right[0].start % self.chunk_rows == 0:
            return left + right
        segment = _concatenate_segments([left[-1], right[0]])
        if segment.stop - segment.start < self.chunk_rows:
            return [*left[:-1], segment, *right[1:]]
        self.write_segment(segment)
        return left[:-1] + right[1:]

    def create_arrays(self, row_count: int, passthrough: dict[str, Array]) -> None:
        """Create the array of outputs, and one with the type of each array in `passthrough`."""
        import zarr

        outputs = np.empty((0, len(self.column_names)), self.dtype)
        for name, example in {self.array_name: outputs, **passthrough}.items():
            is_output = example is outputs
            with self.root.location.translate_errors():
                zarr.create_array(
                    **self.root.build_open_arguments(),
                    name=name or None,
                    shape=(row_count, *example.shape[1:]),
                    chunks=(self.chunk_rows, *example.shape[1:]),
                    dtype=example.dtype,
                    compressors=None if is_output else "auto",  # scores do not compress
                    fill_value=np.nan if example.dtype.kind == "f" else None,
                    attributes={"columns": list(self.column_names)} if is_output else None,
                    dimension_names=("row", "column")[: example.ndim],
                )

    def write_segment(self, segment: _Segment) -> None:
        import zarr

        for name, values in segment.arrays.items():
            with self.root.location.translate_errors():
                array = zarr.open_array(**self.root.build_open_arguments(), path=name, mode="r+")
                array = array.with_config({"write_empty_chunks": True})
                if segment.stop > array.shape[0]:
                    array.resize((segment.stop, *array.shape[1:]))
                if not np.can_cast(values.dtype, array.dtype):
                    raise InputError(
                        f"The column keep={name!r} changes its type from {array.dtype} to "
                        f"{values.dtype}. Give it one type."
                    )
                array[segment.start : segment.stop] = values
