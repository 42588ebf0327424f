"""Encode and decode saved files: a JSON header, raw arrays and a checksum (docs/file-format.md).

Each saved key is declared once, as `attribute="key"`. Renaming an attribute changes the keyword,
and never the key. `migrate_document` converts the documents of earlier format versions.
"""

import contextlib
import dataclasses
import datetime
import functools
import hashlib
import io
import itertools
import json
import math
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from streamcca.exceptions import InputError
from streamcca.moments.manifest import (
    Manifest,
    ManifestEntry,
    ScanOptions,
    merge_entries,
    remove_row_hashes,
)
from streamcca.moments.missing import ANY_GROUP, DroppedRowCounts, MissingValueMoments
from streamcca.moments.moments import LowRankMoments, Moments
from streamcca.schema.categorical import sort_labels
from streamcca.schema.features import (
    FeatureGroup,
    FeatureSchema,
    KernelMap,
    Transform,
    TransformPipeline,
)
from streamcca.schema.grid import Grid
from streamcca.storage import atomic, registry
from streamcca.storage.paths import Location
from streamcca.types import Path, StorageOptions

#: JSON data in which arrays and dates may also stand. Its shape is known only to its reader.
Document: TypeAlias = Any

MAGIC = b"\x89SCCA\r\n\x1a"
VERSION = 3
_PREFIX = struct.Struct("<8sIQ")  # magic, version, length of the header
_CHECKSUM_BYTES = 32
_ARRAY_KINDS = "biufMmUS"  # nothing that holds Python objects

#: A `Stats`. Its module imports this one, for `Stats.save`.
AnyStats: TypeAlias = Any
T = TypeVar("T")


def pack_document(document: Document) -> bytes:
    """Serialize `document` as the bytes of a file of the current format version."""
    blobs: list[memoryview] = []
    size = 0

    def encode_value(value: object) -> Document:
        nonlocal size
        if isinstance(value, np.ndarray) and value.dtype.kind in _ARRAY_KINDS:
            array = np.ascontiguousarray(value, value.dtype.newbyteorder("<"))
            blobs.append(array.reshape(-1).view(np.uint8).data)
            size += array.nbytes
            return {"$array": [array.dtype.str, value.shape, size - array.nbytes]}
        if isinstance(value, datetime.date):
            return {"$time" if isinstance(value, datetime.datetime) else "$date": value.isoformat()}
        if isinstance(value, np.number | np.bool_):
            return value.item()
        raise InputError(f"{value!r} cannot be saved. Use numbers, text, dates or lists of them.")

    header = json.dumps(document, default=encode_value, separators=(",", ":")).encode()
    chunks: list[bytes | memoryview] = [_PREFIX.pack(MAGIC, VERSION, len(header)), header, *blobs]
    checksum = hashlib.sha256()
    for chunk in chunks:
        checksum.update(chunk)
    return b"".join([*chunks, checksum.digest()])


def get_checksum(content: bytes) -> str:
    return content[-_CHECKSUM_BYTES:].hex()


def get_format_version(content: bytes) -> int:
    return _PREFIX.unpack_from(content)[1] if len(content) >= _PREFIX.size else 0


def unpack_document(content: bytes, name: str) -> Document:
    """Verify and deserialize the `content` of the file `name`. No code in it is run."""
    if not content.startswith(MAGIC):
        raise InputError(
            f"{name} is not a streamcca file, or its start is damaged. Pass a file written by "
            "save, scan or update."
        )
    body = memoryview(content)[:-_CHECKSUM_BYTES]
    version = get_format_version(content)
    if version > VERSION:
        raise InputError(
            f"{name} has format version {version}, newer than the {VERSION} that this streamcca "
            "reads. Upgrade streamcca; if that does not help, the file is damaged."
        )
    if len(body) < _PREFIX.size or hashlib.sha256(body).hexdigest() != get_checksum(content):
        raise _create_damage_error(name, "its checksum does not match")
    start = _PREFIX.size + _PREFIX.unpack_from(content)[2]

    def decode_object(value: dict[str, Document]) -> Document:
        match value:
            case {"$array": [str(dtype), shape, offset]} if np.dtype(dtype).kind in _ARRAY_KINDS:
                flat = np.frombuffer(body, dtype, math.prod(shape), start + offset)
                return flat.reshape(shape).copy()
            case {"$time": str(text)}:
                return datetime.datetime.fromisoformat(text)
            case {"$date": str(text)}:
                return datetime.date.fromisoformat(text)
        return value

    return json.loads(bytes(body[_PREFIX.size : start]), object_hook=decode_object)


def _create_damage_error(name: str, reason: str) -> InputError:
    return InputError(
        f"{name} is damaged: {reason}. Restore it from a copy, or scan the data again."
    )


@contextlib.contextmanager
def translate_decode_errors(name: str, section: str) -> Iterator[None]:
    """Report a malformed `section` of a document as damage to the file `name`."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise _create_damage_error(name, f"its {section} is not valid ({error!r})") from None


def _convert_to_tuples(value: Document) -> Document:
    """Replace the lists in `value` with the tuples that group keys and frozen records hold."""
    if type(value) is list:
        return tuple(map(_convert_to_tuples, value))
    if type(value) is dict:
        return {key: _convert_to_tuples(item) for key, item in value.items()}
    return value


class Codec(NamedTuple):
    """Converts a value to a document and back. The default suits JSON values and arrays."""

    encode: Callable[[Any], Document] = lambda value: value
    decode: Callable[[Document], Any] = _convert_to_tuples


def create_record_codec(
    factory: Callable[..., object], /, **keys: str | tuple[str, Codec]
) -> Codec:
    """Return the codec of the records that `factory` creates from keyword arguments.

    `keys` maps each attribute to its saved key, or to the key and the codec of its value. None is
    saved as null, and an attribute whose key is absent gets the default of `factory`.
    """
    attributes = {}
    for attribute, declaration in keys.items():
        key, codec = (declaration, Codec()) if isinstance(declaration, str) else declaration
        attributes[key] = attribute, codec

    def encode_record(record: object) -> Document:
        document = {}
        for key, (attribute, codec) in attributes.items():
            value = getattr(record, attribute)
            document[key] = None if value is None else codec.encode(value)
        return document

    def decode_record(document: Document) -> object:
        arguments = {}
        for key, value in document.items():
            attribute, codec = attributes[key]
            arguments[attribute] = None if value is None else codec.decode(value)
        return factory(**arguments)

    return Codec(encode_record, decode_record)


def _create_tuple_codec(codec: Codec) -> Codec:
    return Codec(
        lambda items: list(map(codec.encode, items)), lambda items: tuple(map(codec.decode, items))
    )


def create_mapping_codec(codec: Codec) -> Codec:
    """Return the codec of dictionaries with string keys, whose values `codec` converts."""
    return Codec(
        lambda mapping: {key: codec.encode(value) for key, value in mapping.items()},
        lambda mapping: {key: codec.decode(value) for key, value in mapping.items()},
    )


_PAIRS = Codec(lambda mapping: list(mapping.items()), lambda pairs: dict(_convert_to_tuples(pairs)))
_GRID = create_record_codec(
    Grid,
    dims="dims",
    coords="coords",
    weights="weights",
    unlabeled="unlabelled",
    auxiliary="auxiliary",
    stacked="stacked",
)
_VARIABLES = _create_tuple_codec(
    create_record_codec(
        FeatureGroup,
        name="name",
        role="role",
        field="field",
        width="width",
        indices=("indices", Codec(np.array, lambda indices: tuple(indices.tolist()))),
        levels="levels",
        grid=("grid", _GRID),
        labels="labels",
        na_values="na_values",
        chain="chain",
        lag="lag",
        views="views",
        units="units",
    )
)
_KERNEL_MAP = create_record_codec(
    KernelMap,
    kernel="kernel",
    gamma="gamma",
    degree="degree",
    coef0="coef0",
    center="centre",
    scale="scale",
    landmarks="landmarks",
    basis="basis",
)
# The function of a `map_blocks` transform is never saved.
_TRANSFORM = Codec(
    lambda step: [step.name, step.arguments], lambda pair: Transform(*_convert_to_tuples(pair))
)
_PIPELINE = create_record_codec(
    TransformPipeline,
    steps=("steps", _create_tuple_codec(_TRANSFORM)),
    inputs=("inputs", _VARIABLES),
)
SCHEMA_CODEC = create_record_codec(
    FeatureSchema,
    variables=("variables", _VARIABLES),
    left_out="left_out",
    flat_y="flat_y",
    maps=("maps", create_mapping_codec(_KERNEL_MAP)),
    chains=("chains", _create_tuple_codec(_PIPELINE)),
    lag_within="lag_within",
    lag_per_file="lag_per_file",
)
_SCAN_OPTIONS = create_record_codec(
    ScanOptions,
    weights="weights",
    by="by",
    folds="folds",
    missing="missing",
    precision="precision",
    keep_groups="keep_groups",
    read_options=("reading", Codec(decode=dict)),  # compared with lists, not tuples
    period="period",
    shuffle="shuffle",
)
_CAUSES = Codec(
    lambda causes: sorted(map(sorted, causes)), lambda causes: frozenset(map(frozenset, causes))
)
_DROPPED_ROWS = create_record_codec(
    DroppedRowCounts,
    by_group=("by_group", _PAIRS),
    missing_counts=("gaps", _PAIRS),
    causes=("causes", _CAUSES),
)
# The optional attributes of a Stats. Their defaults are omitted, since each bucket has them too.
_STATS_ATTRIBUTES = create_record_codec(
    dict,
    used_single="used_single",
    fractional_weights="fractional_weights",
    decayed="decayed",
    partly_listed="partly_listed",
    mean_known="mean_known",
    expired=("expired", _PAIRS),
    omitted=("omitted", Codec(sort_labels, lambda keys: frozenset(_convert_to_tuples(keys)))),
    drops=("drops", _DROPPED_ROWS),
)
_STATS_DEFAULTS = {
    "mean_known": True,
    "drops": _DROPPED_ROWS.encode(DroppedRowCounts()),
}  # others are falsy

_create_moments_codec = functools.partial(
    create_record_codec,
    n_rows="n_rows",
    n_support="n_support",
    weight="weight",
    shift="shift",
    remainder="remainder",
)
_MOMENTS = _create_moments_codec(Moments, comoment="comoment")
_MISSING_VALUE_MOMENTS = _create_moments_codec(
    MissingValueMoments,
    comoment="comoment",
    incomplete_columns="marked",
    pair_weights="together",
    partial_sums="partial",
)
# The factor is rotated to its principal axes, so that it discloses no more than the matrix.
_FACTOR = Codec(lambda factor: np.linalg.eigh(factor @ factor.T)[1].T @ factor)
_LOW_RANK_MOMENTS = _create_moments_codec(LowRankMoments, factor=("factor", _FACTOR))


def _encode_moments(moments: Moments) -> Document:
    if isinstance(moments, LowRankMoments):
        return _LOW_RANK_MOMENTS.encode(moments)
    if isinstance(moments, MissingValueMoments):
        return _MISSING_VALUE_MOMENTS.encode(moments)
    return _MOMENTS.encode(moments)


def _decode_moments(document: Document, width: int) -> Moments:
    """Decode moments, and raise ValueError unless they have `width` columns."""
    if "factor" in document and document["factor"].shape[1:] == (width,):
        return _LOW_RANK_MOMENTS.decode(document)
    if document["comoment"].shape != (width, width):
        raise ValueError("the moments do not match the columns")
    if "marked" not in document:
        return _MOMENTS.decode(document)
    incomplete_columns = document["marked"]
    shapes = document["together"].shape, document["partial"].shape
    is_sorted = np.array_equal(np.arange(width)[incomplete_columns], np.unique(incomplete_columns))
    if shapes != (incomplete_columns.shape * 2, (len(incomplete_columns), width)) or not is_sorted:
        raise ValueError("the sums over missing values do not match the columns")
    return _MISSING_VALUE_MOMENTS.decode(document)


def _encode_stack(parts: Sequence[Moments]) -> Document:
    """Encode `parts` in few arrays and as lower triangles: each update rewrites all buckets."""
    lower = np.flatnonzero(np.tri(len(parts[0].shift), dtype=bool))
    return {
        "counts": [[part.n_rows, part.n_support, part.weight] for part in parts],
        "means": np.array([(part.shift, part.remainder) for part in parts]),
        "lower": np.array([part.comoment.take(lower) for part in parts]),
    }


def _decode_stack(stack: Document, width: int) -> list[Moments]:
    if (stack["means"].shape[2], stack["lower"].shape[1]) != (width, width * (width + 1) // 2):
        raise ValueError("the stacked moments do not match the columns")
    columns = np.arange(width)
    indices = np.maximum.outer(*[columns.cumsum()] * 2) + np.minimum.outer(columns, columns)
    rows = zip(stack["counts"], stack["means"], stack["lower"], strict=True)
    return [
        Moments(n_rows, n_support, weight, shift, remainder, lower.take(indices))
        for (n_rows, n_support, weight), (shift, remainder), lower in rows
    ]


# The columns of a manifest, in the order of an entry's fields. The later ones have defaults.
_MANIFEST_DEFAULTS: Document = {
    "head": "",
    "tail": "",
    "gone": False,
    "probe": "",
    "sample": 0,
    "chunks": "",
    "groups": None,
    "dates": "",
    "digests": (),
    "path": "",
    "has_legacy_name": False,
}
_MANIFEST_KEYS = ("location", "version", "start", "stop", "finished", *_MANIFEST_DEFAULTS)


def encode_manifest(entries: Sequence[ManifestEntry]) -> Document:
    """Encode `entries` by column, since most columns of a long manifest are constant."""
    if not entries:
        return {}
    columns: Document = dict(zip(_MANIFEST_KEYS, zip(*entries, strict=True), strict=True))
    document: Document = {"hashes": np.frombuffer(b"".join(columns["sample"]), "<u8")}
    columns["sample"] = [len(sample) // 8 for sample in columns["sample"]]
    for key, values in columns.items():
        is_constant = key != "location" and values.count(values[0]) == len(values)
        document[key] = {"all": values[0]} if is_constant else values
    return document


def _expand_column(manifest: Document, key: str) -> list[Any]:
    column = manifest[key] if key in manifest else {"all": _MANIFEST_DEFAULTS[key]}
    return [column["all"]] * len(manifest["location"]) if isinstance(column, dict) else column


def decode_manifest(document: Document) -> Manifest:
    if not document:
        return ()
    columns = {key: _expand_column(document, key) for key in _MANIFEST_KEYS}
    hashes = io.BytesIO(document.get("hashes", b""))
    columns["sample"] = [
        bytes.fromhex(sample) if isinstance(sample, str) else hashes.read(8 * sample)
        for sample in columns["sample"]
    ]
    columns["groups"] = [keys and _convert_to_tuples(keys) for keys in columns["groups"]]
    columns["digests"] = [tuple(map(tuple, pairs)) for pairs in columns["digests"]]
    return tuple(map(ManifestEntry._make, zip(*columns.values(), strict=True)))


def _encode_counts(stats: AnyStats, encode_moments: Callable[[Moments], Document]) -> Document:
    document = {"parts": [(key, encode_moments(part)) for key, part in stats.parts.items()]}
    for key, value in _STATS_ATTRIBUTES.encode(stats).items():
        if (value or None) != _STATS_DEFAULTS.get(key):
            document[key] = value
    return document


def _encode_stats(stats: AnyStats, buckets: Sequence[AnyStats]) -> Document:
    stack: list[Moments] = []

    def encode_bucket_moments(moments: Moments) -> Document:
        if type(moments) is not Moments:
            return _encode_moments(moments)
        stack.append(moments)
        return len(stack) - 1

    return _encode_counts(stats, _encode_moments) | {
        "layout": SCHEMA_CODEC.encode(stats.schema),
        "recipe": _SCAN_OPTIONS.encode(stats.scan_options),
        "ledger": encode_manifest(
            [entry for each in buckets or [stats] for entry in each.manifest]
        ),
        "buckets": [
            [len(bucket.manifest), _encode_counts(bucket, encode_bucket_moments)]
            for bucket in buckets
        ],
        "stack": _encode_stack(stack) if stack else None,
    }


def decode_stats(document: Document, stats_class: Callable[..., T]) -> tuple[T, tuple[T, ...]]:
    """Return the statistics in `document` and their buckets, as instances of `stats_class`."""
    schema = SCHEMA_CODEC.decode(document.pop("layout"))
    options = _SCAN_OPTIONS.decode(document.pop("recipe"))
    manifest = decode_manifest(document.pop("ledger"))
    stack = document.pop("stack", None)
    stack = stack and _decode_stack(stack, schema.width)

    def decode_counts(counts: Document, entries: Manifest) -> T:
        parts = {}
        for key, part in counts.pop("parts"):
            moments = stack[part] if isinstance(part, int) else _decode_moments(part, schema.width)
            parts[_convert_to_tuples(key)] = moments
        attributes = _STATS_ATTRIBUTES.decode(counts)
        return stats_class(schema, parts, options, manifest=entries, **attributes)

    remaining = iter(manifest)
    buckets = tuple(
        decode_counts(counts, tuple(itertools.islice(remaining, entry_count)))
        for entry_count, counts in document.pop("buckets")
    )
    return decode_counts(document, merge_entries(manifest) if buckets else manifest), buckets


def encode_file(
    stats: AnyStats | None,
    model: Document,
    buckets: Sequence[AnyStats] = (),
    unfinished: str | None = None,
    request: str | None = None,
    is_overlap_resolved: bool = False,
) -> bytes:
    """Return the bytes of a saved file. The `buckets` have the schema and options of `stats`."""
    return pack_document(
        {
            "stats": stats and _encode_stats(stats, buckets),
            "model": model,
            "unfinished": unfinished,
            "request": request,
            "is_overlap_resolved": is_overlap_resolved,
        }
    )


def save_file(
    stats: AnyStats | None, model: Document, path: Path, storage_options: StorageOptions | None
) -> None:
    """Write a file that may be shared, and so lacks the row hashes that `update` records."""
    location = Location.from_path(path, storage_options)
    check_not_data(location)
    if stats:
        stats = dataclasses.replace(stats, manifest=tuple(map(remove_row_hashes, stats.manifest)))
    atomic.write_bytes(location, encode_file(stats, model))


def check_not_data(location: Location) -> None:
    """Raise InputError if writing to `location` would overwrite a data file."""
    if (
        registry.has_data_suffix(location.name)
        and location.exists()
        and not is_saved_file(location)
    ):
        raise InputError(f"{location} is a data file. Write to another path.")


def is_saved_file(location: Location) -> bool:
    if location.is_local:
        is_file = os.path.isfile(location.url)
    else:
        is_file = (location.read_info() or {}).get("type") == "file"
    return is_file and location.read_bytes(len(MAGIC)) == MAGIC


def migrate_document(document: Document, version: int) -> None:
    """Convert `document` in place from the format `version` to the current one."""
    stats = document["stats"]
    if version == 1 and stats:
        _migrate_stats_from_version_1(stats)
    elif version == 1:
        document["model"]["fitted"] |= {"route": "gram", "n_passes": 2}
    if version <= 2 and stats and stats["ledger"]:
        # Version 2 gave every entry a sample, unless the entry came from version 1.
        samples = _expand_column(stats["ledger"], "sample")
        stats["ledger"]["has_legacy_name"] = [not sample for sample in samples]


def _migrate_stats_from_version_1(stats: Document) -> None:
    stats.update(parts=stats.pop("groups"), expired=[], buckets=[])
    drops = stats["drops"]
    group = drops["by_group"][0][0] if len(drops["by_group"]) == 1 else ANY_GROUP
    drops["gaps"] = [[[group, name], count] for name, count in drops.pop("by_column")]
    rows = []
    for location, version, start, stop, finished, head, tail, gone in stats["ledger"]:
        probe = ""
        if version and head:
            digest, row_count, columns = json.loads(head)
            head, probe = f"{row_count}:{digest}", json.dumps(columns)
        rows.append((location, version, start, stop, finished, head, tail, gone, probe))
    stats["ledger"] = dict(zip(_MANIFEST_KEYS, zip(*rows, strict=True), strict=False))
