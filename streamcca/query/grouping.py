"""Stages that derive group keys and covariates from dates: periods, parts and the trend."""

import datetime
import functools
from typing import Any

import numpy as np
import pyarrow as pa

from streamcca.exceptions import InputError
from streamcca.kernels.buffers import ColumnBuffers
from streamcca.query.blocks import Block, ColumnRef
from streamcca.readers.convert import to_labels
from streamcca.schema.categorical import Labels
from streamcca.types import Array

PARTS = ("year", "quarter", "month", "day", "dayofyear", "dayofweek", "hour", "minute")
#: The dates as days since 1970.
TREND = "trend"


def encode_numbers(buffers: ColumnBuffers, block: Block, ref: ColumnRef) -> Labels:
    """Convert one numeric column to labels."""
    return to_labels(buffers[0], functools.partial(block.locate_value, ref))


def extract_date_part(part: str, column: pa.Array, block: Block, ref: ColumnRef) -> ColumnBuffers:
    """Return `part` of each date in its own time zone, as floats with NaN for a missing date."""
    import pandas as pd

    if part != TREND:
        times = _to_times(column, block, ref, "a part of a date")
        return [np.asarray(getattr(pd.DatetimeIndex(times), part), float)]
    if pa.types.is_duration(column.type):
        elapsed = column.to_numpy(zero_copy_only=False)
    else:
        times = _to_times(column, block, ref, "a covariate without numbers", is_local=False)
        elapsed = times - np.datetime64(0, "D")
    return [elapsed / np.timedelta64(1, "D")]


def parse_period(period: str) -> Any:
    """Return pandas' offset for the alias `period`."""
    import pandas as pd

    try:
        return pd.PeriodDtype(period).freq
    except (TypeError, ValueError):
        raise InputError(
            f"period={period!r} is not one of pandas' period aliases. Use one such as 'h', 'D', "
            "'W', 'M', 'Q' or 'Y'."
        ) from None


def encode_periods(offset: Any, column: pa.Array, block: Block, ref: ColumnRef) -> Labels:
    """Label each time with its period in its own time zone, such as "2024-01" or "2024Q1"."""
    import pandas as pd

    times = _to_times(column, block, ref, "period=")
    ordinals = pd.DatetimeIndex(times).to_period(offset.base).asi8
    starts = pa.array(ordinals - ordinals % offset.n, mask=np.isnat(times))  # "6h": 0, 6, 12, 18
    codes, levels = encode_numbers([starts], block, ref)
    return Labels(codes, [str(pd.Period(ordinal=level, freq=offset.base)) for level in levels])


def _to_times(
    column: pa.Array, block: Block, ref: ColumnRef, purpose: str, is_local: bool = True
) -> Array:
    """Convert dates, times or ISO text to datetime64. `purpose` names their use in a message."""
    import pyarrow.compute as pc

    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        if is_local and getattr(column.type, "tz", None):
            column = pc.local_timestamp(column)
        return column.to_numpy(zero_copy_only=False)
    locate = functools.partial(block.locate_value, ref)
    codes, texts = to_labels(column, locate)
    times = []
    for code, text in enumerate(texts):
        try:
            time = datetime.datetime.fromisoformat(str(text).strip())
        except ValueError:
            raise InputError(
                f"{locate(int((codes == code).argmax()))} holds {text!r}, but {purpose} needs "
                "dates or times. Convert the column, or write them like 2024-01-31 or "
                "2024-01-31T09:30."
            ) from None
        if time.tzinfo and not is_local:
            time = time.astimezone(datetime.UTC)
        times.append(time.replace(tzinfo=None))
    return np.array([*times, None], "M8[us]")[codes]
