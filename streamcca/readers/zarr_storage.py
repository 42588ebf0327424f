"""Open Zarr arrays and groups, and read their chunks.

The chunks of a plain local array are decoded in the caller's thread. zarr-python passes every
chunk through one event-loop thread and copies it there. With two readers that takes 2.5 times as
long as decompressing, and tiny chunks cost 0.4 ms each.
"""

import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, BinaryIO, Literal, TypeVar

import google_crc32c
import numcodecs
import numpy as np
import pyarrow as pa
import zarr

from streamcca import config
from streamcca.exceptions import InputError, MissingPathError, UnreadableFileError
from streamcca.readers.base import split_rows
from streamcca.storage.paths import (
    FileVersion,
    Location,
    is_transient_error,
    read_small_file,
    redact_urls,
    retry_transient_errors,
)
from streamcca.types import Array

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, repr=False)
class Node:
    """The address of an array or group. It is reopened for each use, since shapes go stale."""

    store: Location | zarr.abc.store.Store  # the latter if it has no path
    path: str = ""

    @classmethod
    def from_object(cls, opened: zarr.Array | zarr.Group) -> "Node":
        if type(opened.store) is zarr.storage.LocalStore:
            return cls(Location.from_path(opened.store.root / opened.path))
        return cls(opened.store, opened.path)

    @property
    def has_path(self) -> bool:
        return isinstance(self.store, Location)

    @property
    def location(self) -> Location:
        root = self.store if self.has_path else Location(redact_urls(str(self.store)), {})
        return root.with_suffix(f"/{self.path}") if self.path else root

    def __repr__(self) -> str:
        return repr(self.location)

    def get_child(self, name: str) -> "Node":
        return Node(self.store, f"{self.path}/{name}".lstrip("/"))

    def build_open_arguments(self) -> dict[str, Any]:
        if not self.has_path:
            return {"store": self.store}
        if self.store.is_local:
            return {"store": self.store.url}
        self.store.get_filesystem()  # explains a missing package
        options = {**(self.store.options or {}), "use_listings_cache": False}
        if self.store.url.startswith("zip://"):  # before 2026.9, fsspec lets zipfile's KeyError out
            absent = FileNotFoundError, KeyError
            return {
                "store": zarr.storage.FsspecStore.from_url(self.store.url, options, True, absent)
            }
        return {"store": self.store.url, "storage_options": options}

    def call_with_retry(self, action: Callable[[], T], rows: range | None = None) -> T:
        """Call `action`, which uses zarr. Retry transient errors, and translate the others."""
        with self.location.translate_errors():
            try:
                return retry_transient_errors(action)
            except (InputError, FileNotFoundError, PermissionError, MemoryError):
                raise
            except Exception as error:  # each codec has its own exceptions
                if is_transient_error(error):
                    raise
                row_text = f", rows {rows.start} to {rows.stop - 1}," if rows else ""
                raise UnreadableFileError(
                    f"{self}{row_text} cannot be read as Zarr: "
                    f"{self.location.redact_error(error)}. It may be damaged or still being "
                    "written: write it again."
                ) from None

    def open_node(
        self, is_array: bool = False, consolidated: bool | None = False
    ) -> zarr.Array | zarr.Group:
        def try_open() -> zarr.Array | zarr.Group:
            arguments = self.build_open_arguments() | {"path": self.path, "mode": "r"}
            with contextlib.suppress(*() if is_array else (ValueError, FileNotFoundError)):
                return zarr.open_array(**arguments)
            return zarr.open_group(**arguments, use_consolidated=consolidated)

        return self.call_with_retry(try_open)

    def list_arrays(self) -> dict[str, zarr.Array]:
        """Return the arrays below a group by path, or a single array under ""."""
        opened = self.open_node()
        if isinstance(opened, zarr.Array):
            return {"": opened} if opened.ndim or not self.path else {}
        arrays: dict[str, zarr.Array] = {}
        for name, member in self._list_members(opened):
            if not isinstance(member, zarr.Array):
                # Opened separately, since a subgroup may have stale consolidated metadata.
                with contextlib.suppress(MissingPathError):
                    below = self.get_child(name).list_arrays().items()
                    arrays |= {f"{name}/{path}".rstrip("/"): array for path, array in below}
            elif member.ndim and all(member.shape[1:]):
                arrays[name] = member
        return arrays

    def _list_members(self, group: zarr.Group) -> Iterable[tuple[str, object]]:
        if not self.location.is_http:
            return self.call_with_retry(group.members)
        # A web server may not list directories, so use any consolidated metadata for the names.
        consolidated = self.open_node(consolidated=None).metadata.consolidated_metadata
        names = consolidated.metadata if consolidated else self.location.list_names()
        return [(name, None) for name in names]

    def list_versions(self) -> dict[str, FileVersion]:
        """Return the version of each file below this node by relative path, if it is listable."""
        return self.location.read_versions() if self.has_path and not self.location.is_http else {}


Codec = dict[str, Any]  # as in the metadata
OnAbsent = Callable[[tuple[int, ...]], None]  # called with the index of a chunk that is not stored
_ZSTD = pa.Codec("zstd")


def is_plain(array: zarr.Array) -> bool:
    """Return whether each chunk is raw numbers, optionally with a common compressor."""
    if array.dtype.kind not in "biuf":
        return False
    if array.metadata.zarr_format == 2:
        return not array.filters
    codecs, shard = _get_codecs(array)
    if shard and _list_codec_names(shard["index_codecs"]) != ["bytes", "crc32c"]:
        return False
    return _list_codec_names(codecs) in (
        ["bytes"],
        ["bytes", "zstd"],
        ["bytes", "blosc"],
        ["bytes", "gzip"],
    )


def _get_codecs(array: zarr.Array) -> tuple[list[Codec], Codec | None]:
    """Return the codecs of a format 3 chunk, and the configuration of its shard, if any."""
    codecs = [codec.to_dict() for codec in array.metadata.codecs]
    if _list_codec_names(codecs) == ["sharding_indexed"]:
        return list(codecs[0]["configuration"]["codecs"]), codecs[0]["configuration"]
    return codecs, None


def _list_codec_names(codecs: list[Codec]) -> list[str]:
    return [codec["name"] for codec in codecs]


def _get_byte_order(codec: Codec) -> Literal["<", ">"]:
    return ">" if codec.get("configuration", {}).get("endian") == "big" else "<"


class LocalChunks:
    """Slices of an array for which `is_plain` holds."""

    def __init__(self, array: zarr.Array, directory: str, on_absent: OnAbsent | None) -> None:
        self.array, self._directory, self._on_absent = array, directory, on_absent
        self._shape, self._chunks = array.shape, array.chunks
        self._chunk_bytes = math.prod(self._chunks) * array.dtype.itemsize
        self._encode_key = array.metadata.encode_chunk_key
        self._fill = 0 if array.fill_value is None else array.fill_value
        self._order: Literal["C", "F"] = "C"
        self._shard: Any = None
        self._offsets: dict[tuple[int, ...], tuple[object, Array]] = {}  # of one row of shards
        if array.metadata.zarr_format == 2:
            self._dtype, self._order, self._codecs = array.dtype, array.order, array.compressors
        else:
            (schema, *compressors), self._shard = _get_codecs(array)
            self._dtype = array.dtype.newbyteorder(_get_byte_order(schema))
            self._codecs = [numcodecs.get_codec({"id": codec["name"]}) for codec in compressors]

    def __getitem__(self, region: tuple[slice, ...]) -> Array:
        overlaps = _list_overlaps(region, self._shape, self._chunks)
        if len(overlaps) == 1:
            index, source, _ = overlaps[0]
            return self._load_chunk(index)[source]
        shape = [len(range(size)[bounds]) for bounds, size in zip(region, self._shape, strict=True)]
        result = np.empty(shape, self._dtype)
        for index, source, target in overlaps:
            result[target] = self._load_chunk(index)[source]
        return result

    def _load_chunk(self, index: tuple[int, ...]) -> Array:
        try:
            content = self._from_shard(index) if self._shard else self._read_chunk(index)
        except FileNotFoundError:
            if self._on_absent:
                self._on_absent(index)
            return np.broadcast_to(np.array(self._fill, self._dtype), self._chunks)
        for codec in self._codecs:
            content = self._decompress_chunk(codec, content)
        return np.frombuffer(content, self._dtype).reshape(self._chunks, order=self._order)

    def _decompress_chunk(self, codec: numcodecs.abc.Codec, content: pa.Buffer) -> pa.Buffer:
        # Arrow reuses its memory. The system's allocator hands out fresh pages for each chunk,
        # above all on Dask workers, where that makes a scan 50% slower.
        if codec.codec_id == "zstd":
            return _ZSTD.decompress(content, self._chunk_bytes)
        return codec.decode(content)

    def _get_path(self, index: tuple[int, ...]) -> str:
        return f"{self._directory}/{self._encode_key(index)}"

    def _read_chunk(self, index: tuple[int, ...]) -> pa.Buffer:
        if self._chunk_bytes < config.MIN_LARGE_CHUNK_BYTES:
            return read_small_file(self._get_path(index))[0]
        with pa.OSFile(self._get_path(index)) as file:
            return file.read_buffer()

    def _from_shard(self, index: tuple[int, ...]) -> pa.Buffer:
        grid = [
            shard_size // chunk_size
            for shard_size, chunk_size in zip(self.array.shards, self._chunks, strict=True)
        ]
        shard, inner_index = zip(*map(divmod, index, grid), strict=True)
        with open(self._get_path(shard), "rb") as file:
            # An append rewrites the last shard, and its chunks move.
            stat = os.fstat(file.fileno())
            version = stat.st_ino, stat.st_size, stat.st_mtime_ns
            if shard not in self._offsets or self._offsets[shard][0] != version:
                self._offsets = {s: o for s, o in self._offsets.items() if s[0] == shard[0]}
                self._offsets[shard] = version, self._read_shard_index(file, grid)
            start, size = self._offsets[shard][1][inner_index].tolist()
            if start == 2**64 - 1:
                raise FileNotFoundError  # the chunk is not stored
            file.seek(start)
            return pa.py_buffer(file.read(min(size, stat.st_size)))

    def _read_shard_index(self, file: BinaryIO, grid: list[int]) -> Array:
        """Read a shard's index: an (offset, length) pair for each chunk, followed by a CRC-32C."""
        size = 16 * math.prod(grid) + 4
        if self._shard["index_location"] == "end":
            file.seek(-size, os.SEEK_END)
        content = file.read(size)
        if google_crc32c.value(content[:-4]) != int.from_bytes(content[-4:], "little"):
            raise ValueError("the checksum of a shard's index does not match")
        dtype = f"{_get_byte_order(self._shard['index_codecs'][0])}u8"
        return np.frombuffer(content[:-4], dtype).reshape(*grid, 2)


class ProbedChunks:
    """Slices of any array, through zarr-python, which does not tell which chunks are absent.

    A chunk is absent if its values change with the fill value. This also sees inside shards.
    """

    def __init__(self, array: zarr.Array, fill_value: object, on_absent: OnAbsent) -> None:
        self._array, self._fill_value, self._on_absent = array, fill_value, on_absent

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_array"), name)

    def __getitem__(self, region: tuple[slice, ...]) -> Array:
        array = self._array
        values: Array = array[region]
        probed = None
        for index, _, target in _list_overlaps(region, array.shape, array.chunks):
            chunk = values[target]
            first = (0,) * chunk.ndim
            if chunk[first] != self._fill_value or not (chunk == self._fill_value).all():
                continue
            if probed is None:
                probed = self._read_with_other_fill(region)
            if probed[target][first] != self._fill_value:
                self._on_absent(index)
        return values

    def _read_with_other_fill(self, region: tuple[slice, ...]) -> Array:
        one, zero = np.array([1, 0]).astype(self._array.dtype)
        other = zero if self._fill_value == one else one
        metadata = dataclasses.replace(self._array.metadata, fill_value=other)
        return np.asarray(zarr.Array(zarr.AsyncArray(metadata, self._array.store_path))[region])


def _list_overlaps(
    region: Sequence[slice], shape: Sequence[int], chunks: Sequence[int]
) -> list[tuple[Any, ...]]:
    """For each chunk in `region`, return its index, and the overlap in it and in `region`."""
    by_axis = []
    for bounds, length, size in zip(region, shape, chunks, strict=True):
        first, last, _ = bounds.indices(length)
        overlaps = []
        for run in split_rows(first, last, size):
            index, offset = divmod(run.start, size)
            source = slice(offset, offset + len(run))
            overlaps.append((index, source, slice(run.start - first, run.stop - first)))
        by_axis.append(overlaps)
    return [tuple(zip(*overlap, strict=True)) for overlap in itertools.product(*by_axis)]
