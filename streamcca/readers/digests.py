"""Compute manifest entries, with the digests by which ingested rows are recognized later."""

import bisect
import contextlib
import functools
import hashlib
import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa

from streamcca import config
from streamcca.exceptions import InputError
from streamcca.kernels.buffers import to_dense
from streamcca.moments.manifest import Manifest, ManifestEntry
from streamcca.readers.base import (
    Batch,
    Batching,
    ColumnChunks,
    ColumnRequest,
    Dataset,
    Fragment,
    Raw,
    RowRange,
)
from streamcca.readers.convert import to_arrow, to_integers, to_numbers
from streamcca.readers.files import CoalescedFragment
from streamcca.schema.categorical import hash_splitmix64
from streamcca.types import Array

# These are part of the file format. Blocks end after 64, 1,024, 16,384, ... rows.
_FIRST_BLOCK_ROWS = 64
_BLOCK_GROWTH = 16

_FLOATS: dict[type, np.dtype[Any]] = {pa.FloatArray: np.dtype("f4"), pa.DoubleArray: np.dtype("f8")}


class ValueDigest:
    """The SHA-256 of the running CRC-32C of each column at the end of each block of rows.

    SHA-256 of the values themselves would take half as long as reading them.
    """

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._checksums: list[int] = []
        self._row_count = 0
        self._block_end = _FIRST_BLOCK_ROWS

    def add_rows(self, columns: Sequence[Array], start: int, stop: int) -> None:
        """Add rows `start` to `stop` of `columns`, which come from `convert_columns`."""
        from google_crc32c import extend

        while start < stop:
            end = min(stop, start + self._block_end - self._row_count)
            pairs = zip(self._checksums or itertools.repeat(0), columns, strict=False)
            self._checksums = [extend(checksum, column[start:end]) for checksum, column in pairs]
            self._row_count += end - start
            start = end
            if self._row_count == self._block_end:
                self._hash.update(self._encode_state())
                self._block_end *= _BLOCK_GROWTH

    def finish(self) -> str:
        """Return the digest of the rows added."""
        self._hash.update(self._encode_state())
        return self._hash.hexdigest()[:16]

    def _encode_state(self) -> bytes:
        return np.array([self._row_count, *self._checksums], "<u8").tobytes()


def convert_columns(batch: Batch, requests: Sequence[ColumnRequest]) -> list[Array]:
    """Return the values of `batch` as C-contiguous arrays with one item or row for each row."""
    values = batch.values if isinstance(batch.values, list) else batch.values.columns
    columns = []
    for value, request in zip(values, requests, strict=True):
        view = _get_float_view(value)
        if view is not None:
            columns.append(view)
        elif request.form != "numbers":
            columns.append(hash_keys(value))
        elif isinstance(value, pa.IntegerArray):  # to_numbers changes the dtype if there is a null
            columns.append(to_integers(value, 2 ** (value.type.bit_width - 1) - 1))
        elif isinstance(value, pa.BooleanArray):
            columns.append(to_integers(value.cast(pa.int8()), -1))
        else:
            describe_row = functools.partial(batch.describe_cell, column=request.name)
            columns += map(_to_contiguous, to_numbers(value, request.width, describe_row))
    return columns


def _get_float_view(value: Raw) -> Array | None:
    """Return the buffer of an Arrow float array without nulls, and None for any other `value`."""
    dtype = _FLOATS.get(type(value))
    if dtype is None or value.null_count:
        return None
    return np.frombuffer(value.buffers()[1], dtype, len(value), value.offset * dtype.itemsize)


def hash_keys(value: Raw) -> Array:
    """Return a 64-bit integer for each label or time in `value`."""
    if isinstance(value, np.ndarray) and value.dtype == object:  # such as cftime dates
        value = value.astype(str)
    array = to_arrow(value)
    if pa.types.is_temporal(array.type) and array.type.bit_width <= 64:
        array = array.view(pa.int64() if array.type.bit_width == 64 else pa.int32())
    if isinstance(array, pa.IntegerArray):
        return to_integers(array.cast(pa.int64(), safe=False), 2**63 - 1)
    if not isinstance(array, pa.DictionaryArray):
        array = array.dictionary_encode()
    levels = array.dictionary
    if not pa.types.is_binary(levels.type):
        levels = levels.cast(pa.large_string())
    levels = levels.cast(pa.large_binary())
    _, offset_buffer, data = levels.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(levels) + 1, 8 * levels.offset)
    octets = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    offsets = offsets - offsets[0]
    positions = np.arange(len(octets)) - np.repeat(offsets[:-1], np.diff(offsets))
    hashes = _sum_ranges(hash_splitmix64(256 * positions + octets, 0), offsets).view(np.int64)
    return np.append(hashes, -1)[to_integers(array.indices.cast(pa.int32()), -1)]


def _to_contiguous(matrix: Raw) -> Array:
    """Convert a dense `matrix` to C order, and a CSR matrix to a hash for each row."""
    if isinstance(matrix, np.ndarray):
        return np.ascontiguousarray(matrix)
    bits = matrix.data.astype(float).view(np.uint64)
    hashes = hash_splitmix64(hash_splitmix64(matrix.indices, 0) ^ bits, 0)
    return _sum_ranges(hashes, matrix.indptr)


def _sum_ranges(hashes: Array, offsets: Array) -> Array:
    """Return the sum modulo 2**64 of the `hashes` between each two consecutive `offsets`."""
    totals = np.concatenate([np.zeros(1, np.uint64), hashes.cumsum()])
    return np.diff(totals[offsets])


# These are part of the file format: saved digests were made with them.
_HEAD_ROWS = 8
_HASHED_FEATURES = 8  # of each vector
_TAIL_VALUES = 1 << 17

_BATCH_VALUES = 1 << 18
# A bad value, which the scan reports, or a type that cannot be hashed, such as a struct.
_CONVERSION_ERRORS = (InputError, pa.ArrowNotImplementedError, pa.ArrowInvalid, pa.ArrowTypeError)
_WHOLE_ARRAY = [ColumnRequest("", "raw")]


class ManifestRecorder(list[ManifestEntry]):
    """The entries of one task, and which fingerprints they get beside `head` and `tail`."""

    def __init__(self, with_samples: bool, with_digests: bool) -> None:
        self.with_samples = with_samples
        self.with_digests = with_digests


class _Fingerprints:
    """The fingerprints of one row range, while it is being read."""

    def __init__(self) -> None:
        self.head = ""
        self.samples: list[Array] = []
        self.digest = ValueDigest()


def record_batches(
    fragment: Fragment,
    batches: Iterable[Batch],
    requests: Sequence[ColumnRequest],
    start: int,
    stop: int | None,
    entries: ManifestRecorder,
) -> Iterator[Batch]:
    """Yield the `batches` of rows `start` to `stop`, and then append their entries to `entries`."""
    members = fragment.members if isinstance(fragment, CoalescedFragment) else []
    if fragment.version is None and not members:
        yield from batches
        return
    slots, probe = choose_probe(tuple(requests))
    by_file = {member.fragment.name: _Fingerprints() for member in members}
    own = _Fingerprints()
    with_digests = entries.with_digests and fragment.version != ""
    sample_size = config.HASHED_ROWS_PER_FILE if entries.with_samples else 0
    last = None
    for index, batch in enumerate(_skip_rows_before(batches, start)):
        targets = [by_file[member.origin] for member in batch.members] if by_file else [own]
        is_first = index == start == 0
        with contextlib.suppress(*_CONVERSION_ERRORS):
            if is_first or (sample_size and index & (index - 1) == 0):  # batches 0, 1, 2, 4, ...
                results = _sample_members(batch, slots, requests, sample_size)
                for target, (head, hashes) in zip(targets, results, strict=True):
                    target.head = head if is_first else target.head
                    target.samples.append(hashes)
        try:
            if with_digests:
                _update_digests(batch, requests, targets)
        except _CONVERSION_ERRORS:
            with_digests = False
        yield batch
        last = batch
    if last is None and not by_file and (start == stop or not fragment.version):
        return
    end = stop
    if end is None:
        end = int(last.rows[-1]) + 1 if last else start
    for member, first_row, end_row in members or [RowRange(fragment, start, end)]:
        fingerprints = by_file.get(member.name, own)
        entry = create_entry(member, first_row, end_row or 0)._replace(
            finished=bool(member.version) and stop in (None, fragment.n_rows),
            head=fingerprints.head,
            tail=_compute_tail(last, requests[0].width) if last and not member.version else "",
            probe=probe,
            sample=_select_smallest(fingerprints.samples) if sample_size else b"",
            digests=((end_row or 0, fingerprints.digest.finish()),) if with_digests else (),
        )
        entries.append(entry)


def create_entry(fragment: Fragment, start: int, stop: int) -> ManifestEntry:
    """Return an entry without fingerprints for rows `start` to `stop` of `fragment`."""
    location = fragment.location
    path = os.path.abspath(location.url) if location and location.is_local else ""
    path = "" if path == fragment.name else path
    version = fragment.version or ""
    return ManifestEntry(
        fragment.name, version, start, stop, bool(version), dates=fragment.date_range, path=path
    )


def _skip_rows_before(batches: Iterable[Batch], start: int) -> Iterator[Batch]:
    """Drop the rows before row `start`: a text file is always read from its first row."""
    for batch in batches:
        offset = bisect.bisect_left(batch.rows, start) if start else 0
        if not offset:
            yield batch
        elif offset < len(batch):
            yield batch[offset:]


def _update_digests(
    batch: Batch, requests: Sequence[ColumnRequest], targets: Sequence[_Fingerprints]
) -> None:
    columns = convert_columns(batch, requests)
    offsets = itertools.accumulate(map(len, batch.members), initial=0)
    for target, (start, stop) in zip(targets, itertools.pairwise(offsets), strict=True):
        target.digest.add_rows(columns, start, stop)


def _select_smallest(samples: Sequence[Array]) -> bytes:
    hashes = sorted({value for sample in samples for value in sample.tolist()})
    return np.array(hashes[: config.HASHED_ROWS_PER_FILE], "<u8").tobytes()


@functools.lru_cache(maxsize=8)
def choose_probe(requests: tuple[ColumnRequest, ...]) -> tuple[list[int], str]:
    """Return the indices of the probed `requests`, and the JSON that `_parse_probe` reads.

    They are a spread of the numeric columns, and the last labels, which include the group keys.
    """
    numeric = [slot for slot, request in enumerate(requests) if request.form == "numbers"]
    labels = [slot for slot, request in enumerate(requests) if request.form != "numbers"]
    spread = np.linspace(0, len(numeric) - 1, min(len(numeric), config.MAX_HASHED_COLUMNS))
    slots = [numeric[round(index)] for index in spread]
    columns = [[requests[slot].name, requests[slot].width] for slot in slots]
    for slot in labels[-config.MAX_HASHED_COLUMNS :]:
        slots.append(slot)
        columns.append([requests[slot].name, requests[slot].width, requests[slot].form])
    return slots, json.dumps(columns)


def _parse_probe(probe: str) -> list[ColumnRequest]:
    return [
        ColumnRequest(name, form[0] if form else "numbers", width)
        for name, width, *form in json.loads(probe)
    ]


@functools.lru_cache(maxsize=64)
def _select_sample_rows(row_count: int, sample_size: int) -> Array:
    """Return the first rows, then an even spread that avoids both ends, which exports repeat."""
    size = min(sample_size, row_count)
    spread = (2 * np.arange(size) + 1) * row_count // max(2 * size, 1)
    return np.concatenate([np.arange(min(_HEAD_ROWS, row_count)), spread])


def _sample_members(
    batch: Batch, slots: list[int], requests: Sequence[ColumnRequest], sample_size: int
) -> list[tuple[str, Array]]:
    """For each member of `batch`, return its head and the hashes of up to `sample_size` rows."""
    lengths = list(map(len, batch.members))
    positions = [_select_sample_rows(length, sample_size) for length in lengths]
    rows = np.concatenate(positions)
    if len(lengths) > 1:
        rows += np.repeat(np.cumsum([0, *lengths[:-1]]), list(map(len, positions)))
    columns = [_convert_rows(batch, slot, requests[slot], rows) for slot in slots]
    hashes, results, stop = hash_rows(_select_features(columns)), [], 0
    for row_count, member_rows in zip(lengths, positions, strict=True):
        start, stop = stop, stop + len(member_rows)
        middle = start + min(_HEAD_ROWS, row_count)
        head = _compute_head([column[start:middle] for column in columns])
        results.append((head, hashes[middle:stop]))
    return results


def _convert_rows(batch: Batch, slot: int, request: ColumnRequest, rows: Array | slice) -> Array:
    """Return `rows` of the column `slot` of `batch` as a float64 matrix."""
    value = batch.values[slot]
    is_numeric = request.form == "numbers"
    view = _get_float_view(value)
    if is_numeric and view is not None:
        return view[rows, None].astype(float, copy=False)
    is_taken = isinstance(rows, np.ndarray) and isinstance(value, pa.Array)
    value = _take_rows(value, np.asarray(rows)) if is_taken else value[rows]
    if not is_numeric:
        return hash_keys(value).astype(float)[:, None]
    describe_row = functools.partial(batch.describe_cell, column=request.name)
    return to_dense(to_numbers(value, request.width, describe_row))


def _take_rows(array: pa.Array, rows: Array) -> pa.Array:
    if pa.types.is_string_view(array.type):  # which has no `take`
        array = array.cast(pa.large_string())
    buffer = pa.py_buffer(rows.astype(np.int64))  # converting an ndarray would import pandas
    return array.take(pa.Array.from_buffers(pa.int64(), len(rows), [None, buffer]))


def _select_features(columns: Sequence[Array]) -> Array:
    """Return the hashed features of `columns` as one matrix, in column-major order."""
    features = [column[:, :: -(-column.shape[1] // _HASHED_FEATURES)].T for column in columns]
    return np.concatenate(features).T


def hash_rows(features: Array) -> Array:
    """Return a 64-bit hash of each row of a float64 matrix, as in the `sample` of an entry."""
    bits = features.view(np.uint64)
    # The low bits of whole numbers are zero, and a product carries only upwards.
    folded = bits >> np.uint64(32)
    folded ^= bits
    return np.einsum("ij,j->i", folded, _get_multipliers(bits.shape[1]))


@functools.cache
def _get_multipliers(count: int) -> Array:
    return hash_splitmix64(np.arange(count), 0) | np.uint64(1)


def hash_chunks(chunks: Iterable[bytes]) -> str:
    """Return the first 64 bits of the SHA-256 of `chunks`, in hexadecimal."""
    return hashlib.sha256(b"".join(chunks)).hexdigest()[:16]


def _compute_head(columns: Sequence[Array]) -> str:
    return f"{len(columns[0])}:{hash_chunks(column.tobytes() for column in columns)}"


def _read_batches(
    fragment: Fragment,
    requests: Sequence[ColumnRequest],
    start: int = 0,
    stop: int | None = None,
    max_rows: int = _BATCH_VALUES,
) -> Iterator[Batch]:
    width = sum(request.width or 1 for request in requests)
    batching = Batching(min(1 + _BATCH_VALUES // width, max_rows))
    return _skip_rows_before(fragment.read_batches(requests, start, stop, batching), start)


def _read_probed_columns(
    fragment: Fragment, probe: str, start: int, stop: int | None, max_rows: int = _BATCH_VALUES
) -> Iterator[list[Array]]:
    """Yield batches until a column of `probe` is absent or invalid, which the scan reports."""
    requests = _parse_probe(probe)
    with contextlib.suppress(*_CONVERSION_ERRORS):
        for batch in _read_batches(fragment, requests, start, stop, max_rows) if requests else ():
            yield [
                _convert_rows(batch, slot, each, slice(None)) for slot, each in enumerate(requests)
            ]


def read_features(
    fragment: Fragment, probe: str, start: int = 0, stop: int | None = None
) -> Iterator[Array]:
    """Yield rows `start` to `stop` of the `probe` columns, as `hash_rows` takes them."""
    return map(_select_features, _read_probed_columns(fragment, probe, start, stop))


def read_heads(fragment: Fragment, probe: str) -> dict[str, Array]:
    """Return each `head` that `fragment` could have under `probe`, with its features."""
    batches: list[list[Array]] = []
    row_count = 0
    for batch in _read_probed_columns(fragment, probe, 0, None, 1024):
        batches.append([column[:_HEAD_ROWS] for column in batch])
        row_count += len(batch[0])
        if row_count >= _HEAD_ROWS:
            break
    if not batches:
        return {}
    columns = [np.concatenate(arrays) for arrays in zip(*batches, strict=True)]
    features = _select_features(columns)
    sizes = range(min(row_count, _HEAD_ROWS), 0, -1)
    return {_compute_head([column[:size] for column in columns]): features[:size] for size in sizes}


class _DigestReader:
    """Reads a fragment once, and digests consecutive row ranges of it."""

    def __init__(self, fragment: Fragment, requests: Sequence[ColumnRequest]) -> None:
        self._requests = requests
        self._batches = _read_batches(fragment, requests)
        self.batch = next(self._batches, None)  # the next rows, or None at the end

    def hash_until(self, stop: int) -> str:
        value_digest = ValueDigest()
        while (batch := self.batch) and batch.rows[0] < stop:
            size = bisect.bisect_left(batch.rows, stop)
            value_digest.add_rows(convert_columns(batch[:size], self._requests), 0, size)
            self.batch = batch[size:] if size < len(batch) else next(self._batches, None)
        return value_digest.finish()


def compute_digests(
    fragment: Fragment, requests: Sequence[ColumnRequest], stops: Sequence[int]
) -> tuple[tuple[int, str], ...]:
    """Return the `digests` of `fragment` for ranges that end at `stops`, or () if it is invalid."""
    try:
        reader = _DigestReader(fragment, requests)
        return tuple((stop, reader.hash_until(stop)) for stop in stops)
    except _CONVERSION_ERRORS:
        return ()


def match_entries(
    fragment: Fragment, requests: Sequence[ColumnRequest], entries: Iterable[ManifestEntry]
) -> ManifestEntry | None:
    """Return an entry for the leading rows of `fragment` that equal `entries`, laid end to end."""
    proven: list[tuple[int, str]] = []
    is_finished = False
    with contextlib.suppress(*_CONVERSION_ERRORS):
        reader = _DigestReader(fragment, requests)
        for entry in entries:
            if is_finished or entry.start or not entry.digests:
                break
            offset = proven[-1][0] if proven else 0
            expected = [(offset + stop, value) for stop, value in entry.digests]
            if any(reader.hash_until(stop) != value for stop, value in expected):
                break
            proven += expected
            is_finished = reader.batch is None
    if not proven:
        return None
    entry = create_entry(fragment, 0, proven[-1][0])
    return entry._replace(finished=is_finished, digests=tuple(proven))


def is_beyond_chance(features: Array, comparison_count: int) -> bool:
    """Return whether independent rows would equal `features` only with a negligible probability.

    It is a low estimate of their entropy: the positions at which each column changes, and 2 bits
    for each significant digit but the first of its values. A constant column counts for nothing.
    """
    bit_count = 0.0
    for column in features.view(np.uint64).T:
        changed = column[1:][column[1:] != column[:-1]] if len(column) > 1 else column
        if len(changed):
            bit_count += len(changed) * math.log2(max(len(column) - 1, 1) / len(changed))
        for value in np.unique(changed[:64]).view(float).tolist():
            digits = f"{value:.6e}".partition("e")[0].replace(".", "").strip("-0naif")
            bit_count += 2 * max(len(digits) - 1, 0)
    return bit_count > math.log2(comparison_count / config.MAX_FALSE_REFUSAL_PROBABILITY)


def _compute_tail(batch: Batch, width: int | None) -> str:
    row_count = min(len(batch), max(1, _TAIL_VALUES // (width or 1)))
    return f"{row_count}:{hash_chunks([_encode_rows(batch[-row_count:])])}"


def read_tail(fragment: Fragment, stop: int, row_count: int) -> str:
    """Return the `tail` of the `row_count` rows of an array before row `stop`."""
    batches = fragment.read_batches(_WHOLE_ARRAY, stop - row_count, stop, Batching(row_count))
    return f"{row_count}:{hash_chunks(map(_encode_rows, batches))}"


def _encode_rows(batch: Batch) -> bytes:
    raw = batch.values[0]
    arrays = raw.arrays if isinstance(raw, ColumnChunks) else [raw]
    if arrays[0].dtype.kind in "biuf":
        return np.ascontiguousarray(to_dense(arrays)).tobytes()
    return "".join(f"{value}\0" for value in to_arrow(raw).to_pylist()).encode()


@runtime_checkable
class GrowingFragment(Protocol):
    """An array to which rows are appended in place."""

    name: str
    n_rows: int

    def count_written_rows(self, at_least: int) -> int: ...

    def truncate(self, n_rows: int) -> Fragment: ...

    def hash_chunks(self, stop: int, with_checksum: bool) -> str: ...

    def has_changed(self, stop: int, chunk_digest: str) -> bool: ...


#: The `chunks` of each entry that is about to be read, by its `location` and `stop`.
ChunkDigests = Mapping[tuple[str, int | None], str]


def compute_chunk_digests(
    row_ranges: Iterable[Iterable[RowRange]], with_checksum: bool = True
) -> ChunkDigests:
    """Digest the arrays in `row_ranges`. Call it before reading them, so no change is missed."""
    chunks: dict[tuple[str, int | None], str] = {}
    for fragment, _, stop in itertools.chain.from_iterable(row_ranges):
        if not fragment.version and isinstance(fragment, GrowingFragment):
            chunks[fragment.name, stop] = fragment.hash_chunks(stop or 0, with_checksum)
    return chunks


def compute_scan_chunk_digests(datasets: Iterable[Dataset]) -> ChunkDigests:
    """Digest the arrays of a scan, which reads no row twice and may lack permission to list."""
    arrays = (d for d in datasets if d.fragments and d.fragments[0].version == "")
    row_ranges = [dataset.list_row_ranges() for dataset in arrays]
    try:
        return compute_chunk_digests(row_ranges, with_checksum=False)
    except (InputError, PermissionError):
        return {}


def attach_chunk_digests(manifest: Manifest, chunks: ChunkDigests) -> Manifest:
    if not chunks:
        return manifest
    return tuple(
        entry._replace(chunks=chunks.get((entry.location, entry.stop), entry.chunks))
        for entry in manifest
    )
