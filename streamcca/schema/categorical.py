"""Categorical labels and group keys: their codes, their sort order and their folds."""

import contextlib
import datetime
import functools
import itertools
import numbers
import re
import zlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from streamcca import config
from streamcca.exceptions import InputError, format_names
from streamcca.types import Array

_DIGITS = re.compile(r"([0-9]+)")


class Labels(NamedTuple):
    codes: Array  # (n,): an index into `levels`, or -1 where the label is missing
    levels: list[Any]


def combine_labels(keys: Sequence[Labels]) -> Labels:
    """Return one key unchanged, and several as tuples. A row that lacks one of them has no key."""
    if len(keys) == 1:
        return keys[0]
    import pyarrow as pa

    is_missing = functools.reduce(np.logical_or, [key.codes < 0 for key in keys])
    codes = np.zeros(len(is_missing), np.int64)
    levels: list[tuple[object, ...]] = [()]
    for key in keys:
        size = len(key.levels)
        pairs = pa.array(codes * size + key.codes, mask=is_missing).dictionary_encode()
        codes = np.from_dlpack(pairs.indices.fill_null(-1)).astype(np.int64)
        levels = [(*levels[n // size], key.levels[n % size]) for n in pairs.dictionary.to_pylist()]
    return Labels(codes, levels)


def get_natural_key(text: str) -> tuple[list[Any], str]:
    """Return a key that sorts `part.2` before `part.10`."""
    parts: list[Any] = _DIGITS.split(text)
    parts[1::2] = map(int, parts[1::2])
    return parts, text


def sort_labels(labels: Iterable[Hashable]) -> list[Any]:
    """Sort numbers by value, and after them text and dates in natural order."""
    return sorted(
        labels,
        key=lambda label: (
            (0, label) if isinstance(label, int | float) else (1, get_natural_key(str(label)))
        ),
    )


def encode_one_hot(labels: Labels, levels: tuple[Any, ...]) -> Any:
    """Return an indicator column per level, sparse if they are many. A missing label gives NaN."""
    indices = {level: index for index, level in enumerate(levels)}
    columns = np.array([*(indices[level] for level in labels.levels), 0], np.int32)[labels.codes]
    is_missing = labels.codes < 0
    if len(levels) > config.MAX_DENSE_LEVELS:
        from scipy.sparse import csr_array

        starts = np.arange(len(columns) + 1, dtype=np.int32)
        values = np.where(is_missing, np.nan, 1.0)
        return csr_array((values, columns, starts), (len(columns), len(levels)))
    matrix = columns[:, None] == np.arange(len(levels))
    if is_missing.any():
        return np.where(is_missing[:, None], np.float32("nan"), matrix)
    return matrix.view("u1")


def hash_splitmix64(numbers: Array, seed: int) -> Array:
    """Hash `numbers` with the SplitMix64 finalizer, which gives the same on every machine."""
    mixed = numbers.astype(np.uint64)
    mixed += np.uint64(seed * 0x2545F4914F6CDD1D % 2**64 | 1)
    mixed *= np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def assign_row_folds(rows: range | Array, offset: int, seed: int, n_folds: int) -> Array:
    """Assign each run of `n_folds` rows to all folds in turn, from a pseudo-random first fold.

    Folds then have near-equal sizes, depend on nothing but the row's number (plus `offset`) and
    the seed, and do not align with a period in the data.
    """
    first_run, skipped = divmod(int(rows[0]) + offset, n_folds)
    last_run = (int(rows[-1]) + offset) // n_folds
    starts = hash_splitmix64(np.arange(first_run, last_run + 1), seed) % np.uint64(n_folds)
    cycle = np.tile(np.arange(n_folds, dtype=np.min_scalar_type(-n_folds)), 2)
    rotations = np.lib.stride_tricks.sliding_window_view(cycle, n_folds)
    codes = rotations[starts.astype(np.intp)].ravel()[skipped:]
    return codes[: len(rows)] if isinstance(rows, range) else codes[rows - rows[0]]


T = TypeVar("T")

_MAX_DIGIT_COUNT = 18  # of a number that fits in 63 bits


def choose_group_key(by: T | None, fold_by: T | None, folds: int | None) -> T | None:
    """Return the column that decides each row's group: `by`, or `fold_by` with `folds`."""
    if by is not None and (folds is not None or fold_by is not None):
        raise InputError(
            "Give by= or folds=, not both: each row belongs to one group. To keep the rows of each "
            "value in one fold, use folds= with fold_by=."
        )
    if fold_by is not None and folds is None:
        raise InputError(
            "fold_by needs folds=, the number of folds. For a group for each value, use by=."
        )
    return by if fold_by is None else fold_by


def assign_subject_folds(subjects: Sequence[object], n_folds: int) -> Array:
    """Assign each subject a fold that depends only on its label, and so holds in any scan.

    Each run of `n_folds` numbered subjects, such as 10 to 14 or "S10" to "S14", fills every fold
    once. Other labels get a fold at random.
    """
    stems, counts = np.array(list(map(_split_subject_label, subjects)), np.uint64).reshape(-1, 2).T
    size = np.uint64(n_folds)
    runs, offsets = np.divmod(counts, size)
    first_folds = hash_splitmix64(runs + hash_splitmix64(stems, 1), 0) % size
    return ((first_folds + offsets) % size).astype(np.int32)


def _split_subject_label(label: object) -> tuple[int, int]:
    """Return a hash of the stem of `label`, and its number. 17, 17.0 and "017" are equal."""
    if type(label) is int and 0 <= label < 10**_MAX_DIGIT_COUNT:
        return 0, label
    if isinstance(label, tuple):
        stem, number = _split_subject_label(label[-1])
        return zlib.crc32(repr([*map(_split_subject_label, label[:-1])]).encode(), stem), number
    is_whole = isinstance(label, numbers.Real) and label % 1 == 0
    text = str(int(label) if is_whole else label)  # type: ignore[call-overload]
    start = max(len(text.rstrip("0123456789")), len(text) - _MAX_DIGIT_COUNT)
    return zlib.crc32(text[:start].encode(errors="replace")), int(text[start:] or 0)


_SEPARATORS = re.compile(r"[-/., ]+")
_DATE_FORMATS = ["%m %d %Y", "%d %m %Y", "%m %d %y", "%d %m %y", "%y %m %d", "%m %Y", "Q%m %Y"]
_DATE_FORMATS += [
    pattern.replace("%b", month)
    for pattern in ("%b %Y", "%b %y", "%Y %b", "%d %b %Y", "%d %b %y", "%b %d %Y", "%Y %b %d")
    for month in ("%b", "%B")
]
_TIME_FORMATS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_MAY_BE_DATE = re.compile(rf"q?[0-9]{{1,2}}[-/. ]|.*\b({_MONTH})", re.IGNORECASE)


class AmbiguousDatesError(InputError):
    """Text keys are dates in several formats, which order them differently."""


def sort_by_time(keys: Iterable[Hashable]) -> list[Any]:
    """Sort `keys` as `sort_labels` does, but text such as "12/31/2023" by the date that it means.

    Of a tuple, the first item may be such a date.
    """
    ordered = sort_labels(keys)
    texts = [key[0] if isinstance(key, tuple) else key for key in ordered]
    if not all(isinstance(text, str) and _MAY_BE_DATE.match(text) for text in texts):
        return ordered
    parsed_texts = list(map(_parse_dates, texts))
    orders = set()
    for date_format in _DATE_FORMATS:
        if all(date_format in parsed for parsed in parsed_texts):
            times = [parsed[date_format] for parsed in parsed_texts]
            orders.add(tuple(sorted(range(len(times)), key=times.__getitem__)))
    if len(orders) > 1 or (not orders and all(parsed_texts)):
        raise AmbiguousDatesError(
            f"The group keys {format_names(map(repr, texts), 3)} are dates whose order depends on "
            "which number is the day. Store them as dates, or as text such as '2024-01-31'."
        )
    return [ordered[index] for index in orders.pop()] if orders else ordered


@functools.lru_cache(maxsize=4096)
def _parse_dates(text: str) -> dict[str, datetime.datetime]:
    """Return the time that `text` means under each date format that can parse it."""
    text = _SEPARATORS.sub(" ", text)
    time_formats = _TIME_FORMATS[1:] if ":" in text else _TIME_FORMATS[:1]
    times = {}
    for date_format, time_format in itertools.product(_DATE_FORMATS, time_formats):
        with contextlib.suppress(ValueError):
            times[date_format] = datetime.datetime.strptime(text, date_format + time_format)
    return times
