"""Encode and decode a model's part of a saved file. See docs/file-format.md."""

import functools
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from streamcca.exceptions import InputError
from streamcca.linalg.problem import Axes, ColumnScaling, Solution
from streamcca.models.base import BaseModel
from streamcca.models.state import Fit
from streamcca.moments.missing import resolve_missing_rule
from streamcca.moments.serialization import (
    SCHEMA_CODEC,
    Codec,
    create_mapping_codec,
    create_record_codec,
    save_file,
)
from streamcca.moments.stats import Stats
from streamcca.types import Array, Path, StorageOptions

Record: TypeAlias = Mapping[str, Any]  # JSON

_UNITS = create_mapping_codec(
    create_record_codec(
        ColumnScaling,
        shift="shift",
        remainder="remainder",
        deviations="deviations",
        scale="scale",
        slopes="slopes",
        explained="explained",
        covariance="covariance",
    )
)


def save_model(
    model: BaseModel, path: Path, storage_options: StorageOptions | None, with_stats: bool
) -> None:
    snapshot = model._get_snapshot()
    if type(model).__name__ != model._name:
        raise InputError(
            f"A {type(model).__name__} cannot be loaded again. Save its stats_ instead."
        )
    pending = None if model._has_same_options(snapshot) else model
    if not with_stats and snapshot._stats:
        # The rule for missing values may be the scan's, which would be lost with the statistics.
        missing = resolve_missing_rule(snapshot.missing, snapshot._stats.scan_options.missing)
        fit = snapshot._get_fitted()._strip_stats()._fit
        snapshot = snapshot._create_copy(missing=missing, _fit=fit)
        pending = model._create_copy(missing=missing)
    save_file(snapshot._stats, encode_model(snapshot, pending), path, storage_options)


def encode_model(snapshot: BaseModel, pending: BaseModel | None) -> Record:
    """Encode the options and signs of `snapshot`, and its solution if it has no statistics.

    `pending` has the options for the next fitting call, if they may differ.
    """
    return {
        "class": snapshot._name,
        **_encode_options(snapshot),
        "pending": pending and _encode_options(pending),
        "flipped": snapshot._find_flips(),
        "fitted": None if snapshot._stats else _FIT.encode(snapshot._fit),
    }


def decode_state(record: Record, stats: Stats | None) -> dict[str, Any]:
    """Return the state attributes of the snapshot in `record`."""
    state = {"_stats": stats, "_saved_flips": list(map(int, record.get("flipped", ())))}
    return state if stats else state | {"_fit": _FIT.decode(record["fitted"])}


def _encode_options(model: BaseModel) -> Record:
    # A random generator is not needed again, since what it drew is saved.
    generators = np.random.RandomState, np.random.Generator
    options = {n: None if isinstance(v, generators) else v for n, v in model._options.items()}
    return {"options": options, "tuples": [n for n, v in options.items() if isinstance(v, tuple)]}


def decode_options(record: Record) -> Record:
    return record["options"] | {name: tuple(record["options"][name]) for name in record["tuples"]}


def _encode_solution(solution: Solution) -> Record:
    return {
        "values": solution.values,
        "axes": [_encode_axes(axes, solution.values) for axes in solution.axes],
        "score_cov": solution.score_cov,
        "ridges": solution.ridges,
    }


def _encode_axes(axes: Axes, values: Array) -> Record:
    """Encode `axes`, without what follows from the weights, as it does for principal axes."""
    is_principal = np.array_equal(axes.structure, (axes.weights * values)[None])
    return {
        "weights": axes.weights,
        "rotations": None if np.array_equal(axes.rotations, axes.weights) else axes.rotations,
        "structure": None if is_principal else axes.structure,
    }


def _decode_axes(record: Record, values: Array) -> Axes:
    weights, rotations, structure = record["weights"], record["rotations"], record["structure"]
    return Axes(
        weights,
        weights if rotations is None else rotations,
        (weights * values)[None] if structure is None else structure,
    )


def _decode_solution(record: Record) -> Solution:
    axes = tuple(_decode_axes(each, record["values"]) for each in record["axes"])
    return Solution(record["values"], axes, record["score_cov"], tuple(record["ridges"]))


_FIT = create_record_codec(
    functools.partial(Fit, None),
    schema=("layout", SCHEMA_CODEC),
    units=("units", _UNITS),
    solution=("solution", Codec(_encode_solution, _decode_solution)),
    weight="weight",
    n_rows="n_rows",
    n_dropped="n_dropped",
    cached_results=("kept", Codec(decode=dict)),
    is_stripped="is_stripped",
    solver="route",
    n_passes="n_passes",
    is_counted="is_counted",
)
