"""Decode the CF attributes that pack stored numbers, mask them, or declare their units."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from streamcca.exceptions import InputError, import_extra
from streamcca.schema.grid import check_same_units
from streamcca.types import Array

CODING = ("scale_factor", "add_offset", "missing_value", "_FillValue", "_Unsigned")
VALID = ("valid_range", "valid_min", "valid_max")
TIME = ("units", "calendar", "dtype")

# What NetCDF stores in unwritten values. netCDF4 masks them, except in the byte types.
_DEFAULT_FILL_VALUES = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}
_CALENDARS = {
    "gregorian": "standard",
    "proleptic_gregorian": "standard",
    "365_day": "noleap",
    "366_day": "all_leap",
}

Attributes = Mapping[str, Any]
DType = np.dtype[Any]


def is_time(attrs: Attributes) -> bool:
    return " since " in _get_text(attrs, "units")


def is_temporal(dtype: DType, attrs: Attributes) -> bool:
    """Return whether stored numbers are times, or durations as xarray writes them."""
    is_duration = _get_text(attrs, "dtype").startswith("timedelta")
    return dtype.kind in "iuf" and (is_time(attrs) or is_duration)


def _get_text(attrs: Attributes, key: str) -> str:
    value = attrs.get(key, "")
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()


def get_coding_attributes(attrs: Attributes) -> dict[str, Any]:
    """Return the attributes that change the meaning of stored numbers. A NaN fill does not."""
    declared = {name: attrs[name] for name in CODING if attrs.get(name) is not None}
    return {name: value for name, value in declared.items() if np.any(value == value)}


def get_units(attrs: Attributes) -> str | None:
    """Return the units of the stored numbers, with the calendar if they are times."""
    units = _get_text(attrs, "units")
    return append_calendar(units, _get_text(attrs, "calendar")) if is_time(attrs) else units or None


def append_calendar(units: str, calendar: str) -> str:
    calendar = calendar.lower() or "standard"
    return f"{units} ({_CALENDARS.get(calendar, calendar)} calendar)"


def get_common_units(name: str, units_by_file: Mapping[str, str | None]) -> str | None:
    """Return the units of the variable `name`. Raise InputError if the files disagree."""
    first = next((file for file, units in units_by_file.items() if units), None)
    if first is None:
        return None
    for file, units in units_by_file.items():
        check_same_units(name, units_by_file[first], units, first, file)
    return units_by_file[first]


@dataclasses.dataclass(frozen=True, eq=False)
class Decoder:
    """Masks and unpacks a block of stored numbers, as netCDF4 does."""

    name: str
    stored_dtype: DType  # with the signedness that _Unsigned declares
    dtype: DType  # of a decoded block, unless it is an integer type and a value is masked
    fill_values: Array  # in stored units, as is `valid_range`
    valid_range: Array | None = None
    is_range_inherited: bool = False  # by the result of a computation, to which it may not apply
    scale: Any = None
    offset: Any = None

    @property
    def is_packed(self) -> bool:
        return self.scale is not None or self.offset is not None

    def __call__(self, values: Array) -> Array:
        is_missing = self.find_missing(values)
        values = self.unpack_values(values)
        if not is_missing.any():
            return values
        if values.ndim == 1 and values.dtype.kind in "iu" and len(self.fill_values):
            return np.ma.array(values, mask=is_missing)  # IDs and passthrough columns stay integers
        nan = np.array(np.nan, np.promote_types(values.dtype, np.float32))
        return np.where(is_missing, nan, values)

    def unpack_values(self, values: Array) -> Array:
        values = values.astype(self.stored_dtype, copy=False)
        values = values.astype(self.dtype, copy=self.is_packed)
        with np.errstate(over="ignore"):  # the default fill value of floats may overflow
            if self.scale is not None:
                values *= self.scale
            if self.offset is not None:
                values += self.offset
        return values

    def find_missing(self, values: Array) -> Array:
        values = values.astype(self.stored_dtype, copy=False)
        is_missing = np.zeros(values.shape, bool)
        for fill_value in self.fill_values:
            is_missing |= values == fill_value
        if self.valid_range is None:
            return is_missing
        low, high = self.valid_range
        is_outside = ((values < low) | (values > high)) & ~is_missing
        if not (self.is_range_inherited and is_outside.any()):
            return is_missing | is_outside
        # Anomalies inherit a range that none of them lies in. Sentinels lie among good values.
        if ((values >= low) & (values <= high)).any() or np.ptp(values[is_outside]) == 0:
            raise InputError(
                f"{self.name} holds {values[is_outside][0]}, outside its valid_range of {low:g} to "
                f"{high:g}. If such values are missing, mask them with .where(); if the attribute "
                "is left over from other data, remove it with .drop_attrs(deep=False)."
            )
        return is_missing


@dataclasses.dataclass(frozen=True, eq=False)
class TimeDecoder:
    """Converts stored numbers to dates or durations. Masked values become NaT or None."""

    numbers: Decoder | None
    attrs: Attributes
    example: Array = dataclasses.field(default_factory=lambda: np.empty(0))  # of a decoded value

    def __call__(self, values: Array) -> Array:
        if not values.size:
            return values.astype(self.example.dtype)
        times, is_missing = self.convert_times(values)
        if is_missing.all():
            return np.full(values.shape, None, self.example.dtype)
        times[is_missing] = None
        return times

    def convert_times(self, values: Array) -> tuple[Array, Array]:
        """Return the times, with a placeholder for each masked value, and the mask."""
        is_missing = np.isnan(values)
        if self.numbers:
            is_missing = is_missing | self.numbers.find_missing(values)
            values = values.astype(self.numbers.stored_dtype)  # float64 cannot hold nanoseconds
            values = self.numbers.unpack_values(values) if self.numbers.is_packed else values
        placeholder = 0 if is_missing.all() else values[~is_missing][0]
        numbers = np.where(is_missing, placeholder, values).ravel()
        xr = import_extra("xarray", "xarray")
        stored = xr.Dataset({"times": ("row", numbers, dict(self.attrs))})
        coder = xr.coders.CFDatetimeCoder(use_cftime=True if self.example.dtype == object else None)
        times = xr.decode_cf(stored, decode_times=coder)["times"].values
        return times.reshape(values.shape), is_missing


def build_decoder(
    name: str, dtype: DType, attrs: Attributes, is_netcdf: bool = False
) -> Decoder | None:
    """Return the decoder of stored numbers, or None if they are their values."""
    if dtype.kind not in "iuf":
        return None
    dtype = dtype.newbyteorder("=")
    stored_dtype = _apply_unsigned(dtype, attrs)
    scale, offset = (_get_factor(name, attrs, key) for key in ("scale_factor", "add_offset"))
    factors = [factor for factor in (scale, offset) if factor is not None]
    fill_values = _parse_fill_values(attrs.get("_FillValue"), dtype, stored_dtype)
    missing_values = _parse_fill_values(attrs.get("missing_value"), dtype, stored_dtype)
    declared = [value for value in fill_values + missing_values if not math.isnan(value)]
    default = _DEFAULT_FILL_VALUES.get(dtype.str[1:]) if is_netcdf and not fill_values else None
    masked = np.array(declared + _parse_fill_values(default, dtype, stored_dtype), stored_dtype)
    valid_range = _parse_valid_range(name, attrs, dtype, stored_dtype, scale, offset)
    if not (factors or len(masked)) and valid_range is None and stored_dtype == dtype:
        return None
    decoded_dtype = stored_dtype
    if factors or declared:
        decoded_dtype = np.result_type(stored_dtype, np.float32, *factors)
    return Decoder(
        name, stored_dtype, decoded_dtype, np.unique(masked), valid_range, False, scale, offset
    )


def build_time_decoder(
    numbers: Decoder | None, attrs: Attributes, sample: Array
) -> TimeDecoder | Decoder | None:
    """Return a decoder of times, or `numbers` for units such as "months since 1960".

    The stored values in `sample` decide between NumPy's dates and those of cftime.
    """
    decoder = TimeDecoder(numbers, {key: _get_text(attrs, key) for key in TIME if key in attrs})
    try:
        times, _ = decoder.convert_times(sample if sample.size else np.zeros(1, sample.dtype))
    except (ValueError, OverflowError):
        return numbers
    return dataclasses.replace(decoder, example=times.ravel()[:1])


def build_xarray_decoder(
    name: str, dtype: DType, attrs: Attributes, encoding: Attributes
) -> Decoder | None:
    """Return a decoder for what xarray has left to do. `encoding` is what it has applied."""
    if dtype.kind not in "iuf":
        return None
    is_netcdf = "source" in encoding
    if "dtype" not in encoding or get_coding_attributes(attrs):
        decoder = build_decoder(name, dtype, attrs, is_netcdf and "_FillValue" not in encoding)
        is_inherited = "dtype" not in encoding and not get_coding_attributes(attrs)
        return decoder and dataclasses.replace(decoder, is_range_inherited=is_inherited)
    # xarray applies no valid range, no default fill value, and no unsigned missing_value.
    file_dtype = np.dtype(encoding["dtype"])
    is_netcdf = is_netcdf or file_dtype.kind == "f"  # the default of floats is never a measurement
    stored = build_decoder(name, file_dtype, {**encoding, **attrs}, is_netcdf)
    if stored is None:
        return None
    unpacked_dtype = np.promote_types(dtype, np.float32) if stored.is_packed else dtype
    stored = dataclasses.replace(stored, dtype=unpacked_dtype)
    fill_values = stored.unpack_values(stored.fill_values)
    # xarray compares after converting to `dtype`, and so misses fill values that this rounds.
    is_exact = dtype.kind == "f" and (file_dtype.kind == "f" or file_dtype.itemsize <= 2)
    if is_exact and "_FillValue" in encoding and "_Unsigned" not in encoding:
        fill_values = fill_values[:0]  # xarray has masked them all
    if dtype == np.int64 and get_coding_attributes(
        encoding
    ):  # how it masks integers in units such as "days"
        fill_values = np.append(fill_values, np.iinfo(dtype).min)
    if stored.valid_range is None:
        return Decoder(name, dtype, dtype, fill_values) if len(fill_values) else None
    return Decoder(
        name, dtype, dtype, fill_values, np.sort(stored.unpack_values(stored.valid_range))
    )


def _apply_unsigned(dtype: DType, attrs: Attributes) -> DType:
    type_code = {"true": "u", "false": "i"}.get(_get_text(attrs, "_Unsigned").lower())
    return np.dtype(f"{type_code}{dtype.itemsize}") if type_code and dtype.kind in "iu" else dtype


def _parse_numbers(attribute: object) -> Array:
    """Return an attribute as a vector of numbers. Raise ValueError if it is other text."""
    values = np.ravel(attribute)  # type: ignore[call-overload]
    return values if values.dtype.kind in "iuf" else values.astype(float)


def _get_factor(name: str, attrs: Attributes, key: str) -> Any:
    if attrs.get(key) is None:
        return None
    try:
        (factor,) = _parse_numbers(attrs[key])
    except (TypeError, ValueError):
        raise InputError(f"{name} has {key}={attrs[key]!r}, not one number. Correct it.") from None
    return factor


def _convert_signedness(number: float, dtype: DType, stored_dtype: DType) -> float:
    """Convert a number of the file's `dtype` to the signedness of `stored_dtype`."""
    limits = np.iinfo(dtype)
    if limits.min <= number <= limits.max and number == int(number):
        return int(np.array(int(number), dtype).astype(stored_dtype))
    return number


def _parse_fill_values(attribute: object, dtype: DType, stored_dtype: DType) -> list[float]:
    """Return the values of an attribute that `stored_dtype` can hold."""
    if attribute is None:
        return []
    try:
        numbers = _parse_numbers(attribute)
    except (TypeError, ValueError):  # text such as "N/A" equals no number
        return []
    if dtype.kind == "f":  # a float64 attribute of -999.9 masks the float32 -999.9
        with np.errstate(over="ignore"):
            rounded = numbers.astype(dtype)
        return list(rounded[np.isinf(rounded) == np.isinf(numbers)])
    limits = np.iinfo(stored_dtype)
    integers = (_convert_signedness(number, dtype, stored_dtype) for number in numbers.tolist())
    return [int(n) for n in integers if limits.min <= n <= limits.max and n == int(n)]


def _parse_valid_range(
    name: str, attrs: Attributes, dtype: DType, stored_dtype: DType, scale: Any, offset: Any
) -> Array | None:
    """Return the lowest and the highest valid value, in stored units."""
    if not attrs.keys() & VALID:
        return None
    try:
        bounds = (attrs.get("valid_min", -np.inf), attrs.get("valid_max", np.inf))
        low, high = (_parse_numbers(bound).item() for bound in attrs.get("valid_range", bounds))
    except (TypeError, ValueError):
        raise InputError(f"The valid_range of {name} is not two numbers. Correct it.") from None
    if dtype.kind == "f":  # a limit of 0.1 admits the float32 0.1
        with np.errstate(over="ignore"):
            return np.array([low, high]).astype(dtype)
    limits = np.iinfo(stored_dtype)
    finite = [bound for bound in (low, high) if math.isfinite(bound)]
    is_packed = scale is not None or offset is not None
    scale, offset = float(scale or 1), float(offset or 0)
    lowest, highest = sorted(bound * scale + offset for bound in (limits.min, limits.max))
    # CF requires the range in stored units, but some archives give unpacked floats.
    is_float = any(isinstance(bound, float) for bound in finite)
    is_reachable = all(lowest <= bound <= highest for bound in finite)
    if is_packed and is_float and (is_reachable or any(bound % 1 for bound in finite)):
        low, high = sorted(np.round((bound - offset) / scale).item() for bound in (low, high))
    else:
        low, high = (_convert_signedness(bound, dtype, stored_dtype) for bound in (low, high))
    low = math.ceil(min(max(limits.min, low), limits.max))
    high = math.floor(max(min(limits.max, high), limits.min))
    return np.array([low, high], stored_dtype)
