"""The interfaces of all readers: datasets, fragments, batches, options and size limits."""

from __future__ import annotations

import abc
import copy
import dataclasses
import enum
import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from streamcca.exceptions import (
    InputError,
    check_choice,
    check_count,
    format_cell_position,
    format_names,
)
from streamcca.schema.features import FeatureGroup
from streamcca.storage.registry import SAMPLE_AXES
from streamcca.types import Array

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

    from streamcca.storage.paths import Location

# Spark's unit. In pyarrow's default of nanoseconds, times after the year 2262 overflow.
INT96_UNIT = "us"
LOG_MARK = ":log:"  # in the version of a file that a table's log lists

# Limits on the sizes that a few bytes of metadata may declare, far above real use.
_MAX_COLUMNS = 50_000_000
_MAX_ROWS = 10**12
_MAX_VALUES = 10**15
_MAX_CHUNK_BYTES = 1 << 32
_MAX_CHUNKS_PER_SHARD = 1 << 24  # its index takes 16 bytes for each
_MAX_COORDINATE_VALUES = 10**8  # each is held in memory


def _check_limit(subject: str, factors: Sequence[int], limit: int, unit: str) -> None:
    if (size := math.prod(map(int, factors))) > limit:
        raise InputError(
            f"{subject} declares {size:,} {unit}, and the limit is {limit:,}. Check its shape, or "
            "store it in smaller parts."
        )


def check_shape(name: str, n_rows: int, width: int) -> None:
    _check_limit(name, [width], _MAX_COLUMNS, "columns")
    _check_limit(name, [n_rows], _MAX_ROWS, "rows")
    _check_limit(name, [n_rows, width], _MAX_VALUES, "values")


def check_chunks(
    name: str, chunks: Sequence[int], itemsize: int, shards: Sequence[int] | None = None
) -> None:
    _check_limit(f"A chunk of {name}", [*chunks, itemsize], _MAX_CHUNK_BYTES, "bytes")
    grid = [
        shard_size // chunk_size
        for shard_size, chunk_size in zip(shards or (), chunks, strict=False)
    ]
    _check_limit(f"A shard of {name}", grid, _MAX_CHUNKS_PER_SHARD, "chunks")


def check_coordinates(name: str, shapes: Mapping[str, Sequence[int]]) -> None:
    for coordinate, shape in shapes.items():
        _check_limit(
            f"The coordinate {coordinate!r} of {name}", shape, _MAX_COORDINATE_VALUES, "values"
        )


_UNIVERSAL_OPTIONS = ("categorical", "na_values")


@dataclasses.dataclass(frozen=True, eq=False)
class ReadOptions:
    categorical: tuple[str, ...] = ()
    filter: object = None
    absent_chunks: str = "error"
    sample_dims: tuple[Any, ...] = ()  # dimension names, or axis numbers
    feature_weights: object = None
    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    header_line: int | None = None
    quoting: bool | None = None
    version: int | None = None
    layer: str | None = None
    na_values: tuple[float | str, ...] = ()
    # The options that were passed for all sources, and so need not apply to this one.
    inherited: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_choice("absent_chunks", self.absent_chunks, ("error", "fill"))
        check_choice("decimal", self.decimal, (None, ".", ","))
        check_choice("quoting", self.quoting, (None, True, False))
        if self.version is not None:
            check_count("version", self.version, min_value=0)
        try:
            "".encode(self.encoding or "UTF-8")
        except LookupError:
            raise InputError(f"encoding={self.encoding!r} is not a known encoding.") from None
        for name in ("separator", "thousands"):
            if (character := getattr(self, name)) is not None and len(character) != 1:
                raise InputError(f"{name} must be one character; got {character!r}.")

    def to_dict(self) -> dict[str, Any]:
        """Return the options that were passed, in a form that can be saved and compared."""
        values = vars(self).copy()
        del values["inherited"]
        described = {name: _serialize_option(value) for name, value in values.items()}
        return {
            name: value for name, value in described.items() if value not in (None, [], "error")
        }

    def check_apply(self, format_name: str, *applicable: str) -> None:
        """Raise InputError for any option that is not `applicable`, since it would be ignored."""
        passed = set(self.to_dict())
        if self.sample_dims and not isinstance(self.sample_dims[0], str):
            passed.remove("sample_dims")
            passed.add(SAMPLE_AXES)
        unused = passed - {*_UNIVERSAL_OPTIONS, *self.inherited, *applicable}
        if not unused:
            return
        remedy = "Leave it out"
        if unused == {"sample_dims"} and SAMPLE_AXES in applicable:
            remedy = "It has no dimension names: give axis numbers, as in sample_dims=(0, 1)"
        elif unused == {SAMPLE_AXES} and "sample_dims" in applicable:
            remedy = "Give dimension names or, if it has none, leave it out: axis 0 is the rows"
        raise InputError(
            f"{format_names(sorted(unused))} does not apply to {format_name}. {remedy}."
        )

    def merge_saved_options(self, saved: Mapping[str, Any]) -> ReadOptions:
        """Add the `saved` options of an earlier scan. Raise InputError if they conflict."""
        passed = self.to_dict()
        if self.sample_dims == (0,):  # scans without sample_dims read axis 0 as the rows
            saved = {"sample_dims": [0], **saved}
        # These determine which values are ingested.
        for name in ("filter", "sample_dims", "feature_weights", "layer"):
            saved_value = saved.get(name)
            is_object = isinstance(saved_value, dict)  # cannot be restored from its description
            if passed.get(name, None if is_object else saved_value) != saved_value:
                description = saved_value["object"] if is_object else saved_value  # type: ignore[index]
                raise InputError(
                    f"The saved statistics were read with {name}={description}. Pass the same to "
                    "read(), or start a new statistics file."
                )
        missing = {name: value for name, value in saved.items() if name not in (*passed, "version")}
        restored: dict[str, Any] = {
            n: tuple(value) if isinstance(value, list) else value for n, value in missing.items()
        }
        inherited = ("absent_chunks",) if "absent_chunks" in restored else self.inherited
        return dataclasses.replace(self, inherited=inherited, **restored)


DEFAULTS = ReadOptions()


def parse_sample_dims(sample_dims: object) -> tuple[Any, ...]:
    """Return `sample_dims` as a tuple of dimension names, or a tuple of axis numbers."""
    is_sequence = isinstance(sample_dims, Iterable) and not isinstance(sample_dims, str)
    dims: tuple[Any, ...] = tuple(sample_dims) if is_sequence else (sample_dims,)  # type: ignore[arg-type]
    if all(isinstance(dim, str) for dim in dims):
        return dims
    if all(isinstance(dim, int | np.integer) and not isinstance(dim, bool) for dim in dims):
        return tuple(map(int, dims))
    raise InputError(f"sample_dims must be dimension names or axis numbers; got {sample_dims!r}.")


def resolve_sample_axes(
    sample_dims: Sequence[int], shape: Sequence[float], name: str
) -> tuple[int, ...]:
    """Return the non-negative axes that become the rows of the array `name` of `shape`."""
    ndim = len(shape)
    if not sample_dims:
        if ndim > 2:
            raise InputError(
                f"{name} has shape {tuple(shape)}, so its rows are ambiguous. Pass read(..., "
                f"sample_dims={tuple(range(ndim - 1))}) if only the last axis holds features, or "
                "sample_dims=0 to flatten all other axes into features (--sample-dims 0)."
            )
        return (0,)
    axes = tuple(axis % ndim for axis in sample_dims if -ndim <= axis < ndim)
    if len(set(axes)) < len(sample_dims):
        raise InputError(
            f"sample_dims={tuple(sample_dims)} must be distinct axes of {name}, which has shape "
            f"{tuple(shape)}."
        )
    return axes


def _serialize_option(value: object) -> object:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, tuple) and all(isinstance(item, str | int | float) for item in value):
        return list(value)
    if hasattr(value, "__array__"):
        return {"object": f"array {hashlib.sha256(np.asarray(value).tobytes()).hexdigest()[:12]}"}
    return {"object": str(value)}


# A column as its library returns it: an Arrow or NumPy array, a CSR matrix, or `ColumnChunks`.
Raw = Any


class Kind(enum.Enum):
    NUMBER = "numbers"
    LABEL = "text"  # one-hot encoded when selected by name
    OTHER = "neither numbers nor text"


class Field(NamedTuple):
    kind: Kind
    vector: bool = False  # several numbers per row
    in_globs: bool = False
    is_integer: bool = False  # for CSV, a guess from the first row
    is_coordinate: bool = False  # it describes the rows, and is used only if selected by name
    is_time: bool = False  # of a type for dates, times or durations

    @property
    def can_label(self) -> bool:
        """Whether the field might identify the rows."""
        return self.kind is Kind.LABEL or self.is_integer or self.is_time


#: A column that has held only nulls so far.
UNTYPED = Field(Kind.NUMBER)


class ColumnRequest(NamedTuple):
    """A field to read, and the form to which it is converted."""

    name: str
    form: str  # "numbers", "labels" or "raw"
    width: int | None = None


class Batching(NamedTuple):
    rows: int  # the target size of a batch
    threads: bool = False  # whether the reader may use cores that would otherwise idle


class Locality(enum.Enum):
    """Where a fragment can be read."""

    ANYWHERE = enum.auto()  # files, which each worker opens
    MEMORY = enum.auto()  # in this process; sent to a cluster only to be paired with files
    STREAM = enum.auto()  # in this process, and only once


@dataclass
class ColumnChunks:
    """A matrix as blocks of columns, which avoids copying chunks into one array."""

    arrays: list[Array]

    def __getitem__(self, rows: slice) -> ColumnChunks:
        return ColumnChunks([array[rows] for array in self.arrays])


@dataclass
class Batch:
    """Consecutive rows of one fragment."""

    values: list[Raw] | pa.RecordBatch  # a column for each request
    origin: str  # for messages
    rows: range | Array  # each row's number within its origin
    seed: int = 0  # with `rows`, determines a row's fold
    line_of: Callable[[int], int] | None = None  # maps a row to its line in a text file
    item_number: int = 0  # the index in a list or iterator of batches, whose items count as files
    index: Any = None  # the pandas index of the rows of a stream or Dask frame, for lags

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice) -> Batch:
        values = self.values
        values = [value[rows] for value in values] if isinstance(values, list) else values[rows]
        index = None if self.index is None else self.index[rows]
        return replace(self, values=values, rows=self.rows[rows], index=index)

    @property
    def members(self) -> Sequence[Batch]:
        """The batch of each file, if several files were read together."""
        return [self]

    def describe_cell(self, row: int, column: str) -> str:
        if self.line_of:
            return f"{self.origin}, column {column!r}, line {self.line_of(int(self.rows[row]))}"
        return format_cell_position(self.origin, column, self.rows[row])


class Immutable:
    """An object whose attributes do not change after construction, apart from caches."""

    def replace(self, **attributes: Any) -> Self:
        """Return a shallow copy with these `attributes`, and its cached properties cleared."""
        other = copy.copy(self)
        for name in list(vars(other)):
            if isinstance(getattr(type(self), name, None), functools.cached_property):
                delattr(other, name)
        vars(other).update(attributes)
        return other


class Fragment(Immutable, abc.ABC):
    """One file, array or stream of a dataset."""

    name: str
    n_rows: int | None = None  # as stored; None if unknown before opening or reading
    locality: Locality = Locality.ANYWHERE
    # For the manifest:
    version: str | None = None  # "" for an array that may grow; None for no entry
    location: Location | None = None  # the path or URL as passed, which may be a symbolic link
    date_range: str = ""  # "first/last", if files must not share dates
    # Estimates for partitioning:
    estimated_row_count: int | None = None  # while `n_rows` is unknown
    stored_bytes: int = 1 << 40
    density = 1.0  # the fraction of values that are stored, below 1 for a sparse matrix

    @abc.abstractmethod
    def read_batches(
        self, requests: Sequence[ColumnRequest], start: int, stop: int | None, batching: Batching
    ) -> Iterator[Batch]:
        """Yield rows `start` to `stop`, or to the end, in batches of bounded size."""

    def find_split_offset(self, row: int) -> int:
        """Return the first offset from `row` on at which a read decodes no earlier rows."""
        return row

    def load_header(self, cache_header: bool = True) -> Fragment:
        """Return the fragment with its header loaded. `cache_header` suits an immediate read."""
        return self

    def count_decodes(self) -> int:
        """Return how many times one pass over the rows decodes each value."""
        return 1

    def estimate_reader_bytes(self, requests: Sequence[ColumnRequest]) -> int:
        """Return the memory that an open reader holds in addition to its batches."""
        return 0


class RowRange(NamedTuple):
    fragment: Fragment
    start: int
    stop: int | None


class Dataset(Immutable, abc.ABC):
    """Consecutive fragments with the same fields."""

    name: str
    fragments: Sequence[Fragment]
    fields: Mapping[str, Field]
    filtered = False  # it yields fewer rows than it stores
    is_ordered = True  # its rows have a defined order, by which they can be paired with others
    unordered_kind = "a table of several files"  # describes it in messages, if not `is_ordered`
    supports_per_file = True  # False if its fragments or batches are split at arbitrary rows
    normalize_name: Callable[[str], str] = str  # maps equivalent column names to one key

    def get_feature_group(self, name: str) -> FeatureGroup:
        """Return the field `name` as a feature group without a role. This may read its values."""
        width = self.get_width(name)
        check_shape(f"Column {name!r} of {self.name}", 0, width or 1)
        return FeatureGroup(name, "", name, width, units=self.get_units(name))

    def get_width(self, name: str) -> int | None:
        """Return the length of the vector field `name`, or None for a scalar field."""
        return None

    def get_units(self, name: str) -> str | None:
        """Return the CF units of the field `name`, or None if it declares none."""
        return None

    def get_row_labels(self) -> pd.Index | range | str | None:
        """Return the pandas index of the rows, or the name of the field that stores it."""
        return None

    def check_columns(self, requests: Sequence[ColumnRequest]) -> None:
        """Raise InputError if the metadata shows that a fragment cannot supply `requests`."""

    def select_columns(self, requests: Sequence[ColumnRequest], globs: Sequence[str]) -> Self:
        """Validate `requests`, and return the dataset from which to read them.

        `globs` selected some of them. Fragments that are opened later may not add a column that
        matches one.
        """
        self.check_columns(requests)
        return self

    def load_row_counts(self) -> Self:
        """Return a dataset whose fragments have `n_rows`, if headers or a count can supply it."""
        return self

    def with_fragments(self, fragments: Sequence[Fragment]) -> Self:
        return self.replace(fragments=fragments)

    def list_row_ranges(self) -> list[RowRange]:
        return [RowRange(fragment, 0, fragment.n_rows) for fragment in self.fragments]


# Optional abilities, which callers test with `isinstance`. They are abstract classes, since a check
# against a `typing.Protocol` is too slow to make for each of a million files.


class FragmentWithHeader(Fragment):
    """A fragment whose header lists its columns."""

    @abc.abstractmethod
    def is_column_missing(self, name: str) -> bool: ...


class DeferredFragment(Fragment):
    """A fragment that can be read once Dask has computed its `dependency`."""

    dependency: Any  # a Delayed

    @abc.abstractmethod
    def with_value(self, value: object) -> Fragment:
        """Return the fragment to read, for the computed `value` of `dependency`."""


class Panel(NamedTuple):
    """All rows of some columns of a field."""

    columns: Array
    load: Callable[[], Array]


class SupportsPanels(Dataset):
    @abc.abstractmethod
    def split_panels(self, column_count: int) -> list[Panel] | None:
        """Split the only field into panels of about `column_count`; None if stored by rows."""


class SupportsGraphOptimization(Dataset):
    @abc.abstractmethod
    def optimize_graph(self, columns: Sequence[str]) -> Self:
        """Return a dataset that computes only `columns`, and shares no tasks with other inputs."""


class Cube(Dataset):
    """Arrays with named dimensions and coordinates."""

    sample_coords: Mapping[str, pd.Index | range] | None  # by dimension; None for a coordinate

    @abc.abstractmethod
    def get_full_feature_group(self, name: str) -> FeatureGroup:
        """Return `get_feature_group(name)` with all its cells, which reads no values."""


class HivePartitioned(Dataset):
    """Files whose `key=value` directories supply columns."""

    @abc.abstractmethod
    def list_text_keys(self) -> set[str]: ...

    @abc.abstractmethod
    def with_text_keys(self, is_text: Callable[[str], bool]) -> Self:
        """Return a dataset that reads each key for which `is_text` holds as text."""


class TransactionLog(Dataset):
    """A snapshot of a table, whose log lists its files."""

    root: Location
    log_mark: str  # in the version of each of its files, and of no other table's
    files: Sequence[Any]  # of `discovery.File`

    @abc.abstractmethod
    def iter_commits(self) -> Iterator[Any]:
        """Yield each `tables.Commit` from the snapshot's own backward, as far as the log goes."""

    @abc.abstractmethod
    def to_file(self, data_file: Any) -> Any:
        """Convert a `tables.DataFile` to a `discovery.File`."""


def split_rows(start: int, stop: int, size: int) -> Iterator[range]:
    """Yield the rows from `start` to `stop`, split at the multiples of `size`."""
    while start < stop:
        end = min(start - start % size + size, stop)
        yield range(start, end)
        start = end


def create_missing_column_error(name: str, fragment: str) -> InputError:
    return InputError(
        f"{fragment} has no column {name!r}, which other rows have. Add it there, or select only "
        "columns that all the data has."
    )
