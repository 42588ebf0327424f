"""Compare the metadata of cubes: the cells of their grids, and their CF units."""

from __future__ import annotations

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from streamcca.exceptions import InputError, format_names
from streamcca.types import Array

Coordinate = tuple[tuple[str, ...], Array]  # its dimensions and values


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """The dimensions of a cube that were flattened into features."""

    dims: tuple[str, ...]
    coords: tuple[Array, ...]  # of each dimension; 0, 1, ... for one that is `unlabeled`
    weights: Array | None = None  # of the variance of each cell, flattened
    unlabeled: tuple[str, ...] = ()
    # Further coordinates, such as the latitudes of a curvilinear grid or of stations.
    auxiliary: Mapping[str, Coordinate] = dataclasses.field(default_factory=dict)
    # For each stacked dimension, its levels, which are among the auxiliary coordinates.
    stacked: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.coords))

    def has_same_cells(self, other: Grid) -> bool:
        """Return whether `other` has the same cells in the same order."""
        if other is self:
            return True
        # A file of format 1 has no auxiliary coordinates, so none are required.
        first, second = (self, other) if other.auxiliary else (other, self)
        try:
            return self.dims == other.dims and first.locate_cells(second, "") is None
        except InputError:
            return False

    def locate_cells(self, other: Grid, name: str) -> Array | None:
        """Return the flat index of each cell in `other`, or None if the order is the same."""

        def build_error(reason: str) -> InputError:
            return InputError(
                f"{name} lies on other coordinates than before: {reason}. Reindex or interpolate "
                "it to the first grid."
            )

        if sorted(self.dims) != sorted(other.dims):
            raise build_error(
                f"it has the dimensions {format_names(other.dims)}, not {format_names(self.dims)}"
            )
        orders = {}
        for dim, labels in zip(self.dims, self.coords, strict=True):
            orders[dim] = _find_permutation(labels, other.coords[other.dims.index(dim)])
            if orders[dim] is None:
                raise build_error(f"its {dim} has other values")
        shared = self.auxiliary.keys() & other.auxiliary.keys()
        curvilinear = [key for key, (dims, _) in self.auxiliary.items() if len(dims) > 1]
        if curvilinear and not shared:
            raise build_error(f"it lacks {format_names(curvilinear)}")
        for key in sorted(shared):
            dims, values = self.auxiliary[key]
            coordinate = other.auxiliary[key]
            has_same_dims = sorted(dims) == sorted(coordinate[0])
            if not (has_same_dims and _is_equal(values, _reorder_values(coordinate, dims, orders))):
                raise build_error(f"its {key} has other values")
        identity = np.arange(math.prod(self.shape))
        cells = _reorder_values((other.dims, identity.reshape(other.shape)), self.dims, orders)
        return None if np.array_equal(cells.ravel(), identity) else cells.ravel()


def _cast_to_common_type(first: Array, second: Array) -> tuple[Array, Array]:
    """Cast to one type, since files store a grid in float32 or float64, and dates in any unit."""
    kinds = {first.dtype.kind, second.dtype.kind}
    if kinds == {"f"}:
        common_type = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
    elif len(kinds) == 1 or kinds <= set("iuf"):
        common_type = np.result_type(first, second)
    else:
        return first.astype(str), second.astype(str)
    return first.astype(common_type, copy=False), second.astype(common_type, copy=False)


def _is_equal(first: Array, second: Array) -> bool:
    first, second = _cast_to_common_type(first, second)
    return np.array_equal(first, second, equal_nan=first.dtype.kind in "fMm")


def _find_permutation(labels: Array, others: Array) -> Array | None:
    """Return the index of each of `labels` in `others`, or None unless both hold the same."""
    if len(labels) != len(others):
        return None
    if _is_equal(labels, others):
        return np.arange(len(labels))
    labels, others = _cast_to_common_type(labels, others)
    order = np.argsort(others)[np.argsort(np.argsort(labels))]
    is_unique = len(np.unique(labels)) == len(labels)
    return order if is_unique and np.array_equal(labels, others[order]) else None


def _reorder_values(
    coordinate: Coordinate, dims: tuple[str, ...], orders: Mapping[str, Any]
) -> Array:
    """Transpose `coordinate` to `dims`, and permute each dimension by `orders`."""
    stored_dims, values = coordinate
    values = values.transpose([stored_dims.index(dim) for dim in dims])
    return values[np.ix_(*(orders[dim] for dim in dims))]


# Spellings that UDUNITS defines as one unit, in lower case and singular.
_SYNONYMS = {
    "K": "kelvin degk deg_k degreek degree_k degrees_k degree_kelvin degrees_kelvin",
    "degC": "degc °c celsius deg_c degreec degree_c degrees_c degree_celsius degrees_celsius",
    "degree": "degree deg degree_north degrees_north degree_n degrees_n "
    "degree_east degrees_east degree_e degrees_e",
    "hPa": "hectopascal mbar millibar",
    "Pa": "pascal",
    "m": "meter metre",
    "cm": "centimeter centimetre",
    "mm": "millimeter millimetre",
    "km": "kilometer kilometre",
    "kg": "kilogram",
    "W": "watt",
    "s": "second sec",
    "min": "minute",
    "h": "hour hr",
    "d": "day",
    "month": "month",
    "year": "year yr",
    "%": "percent",
}
_SYMBOLS = {name: symbol for symbol, names in _SYNONYMS.items() for name in names.split()}
_FACTOR = re.compile(r"(/?)\s*([^\W\d]+|°\w|%)(?:\^|\*\*)?(-?\d+)?[\s.*]*")
_ORIGIN_ZEROS = re.compile(r"( 0| UTC| Z)+(?= \(|$)")


def check_same_units(
    name: str, expected: str | None, actual: str | None, expected_in: str, actual_in: str
) -> None:
    """Raise InputError if the variable `name` has different units in two sources.

    None means that a source declares no units, and matches any.
    """
    if expected is None or actual is None or expected == actual:
        return
    if _normalize_units(expected) != _normalize_units(actual):
        raise InputError(
            f"{name!r} has units={actual!r} in {actual_in}, but units={expected!r} in "
            f"{expected_in}. Convert the values, for example with xarray, or correct the attribute "
            "if both mean the same."
        )


def _normalize_units(units: str) -> tuple[object, str]:
    """Return a key that is equal for spellings such as "m/s" and "m s**-1"."""
    product, _, origin = units.partition(" since ")
    origin = re.sub(r"(?<=\d)[-:T](?=\d)", " ", origin)
    origin = re.sub(r"\d+(\.\d+)?", lambda number: f" {float(number[0]):.12g} ", origin)
    origin = _ORIGIN_ZEROS.sub("", " ".join(origin.split()))
    if _FACTOR.sub("", product):  # numeric factors or parentheses: compare the text
        return product, origin
    exponents: Counter[str] = Counter()
    for slash, word, digits in _FACTOR.findall(product):
        symbol = _SYMBOLS.get(word.lower()) or _SYMBOLS.get(word.lower().removesuffix("s"), word)
        exponent = int(digits or 1)
        exponents[symbol] += -exponent if slash else exponent
    return dict(exponents), origin
