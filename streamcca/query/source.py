"""`Source`, a lazy description of data with its selection and transforms, and `read`."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from streamcca.exceptions import InputError, check_choice, check_count, format_names
from streamcca.query.selection import ColumnResolver, list_feature_names
from streamcca.query.transforms import plan_pipeline
from streamcca.readers import discovery
from streamcca.readers.base import DEFAULTS, Dataset, ReadOptions, parse_sample_dims
from streamcca.readers.discovery import Paths
from streamcca.readers.memory import as_stream
from streamcca.schema.features import (
    ROW_WISE_TRANSFORMS,
    SELECTING_TRANSFORMS,
    FeatureGroup,
    Lag,
    Transform,
    TransformPipeline,
    describe_transforms,
)
from streamcca.schema.selectors import subtract_variables
from streamcca.storage.paths import Location
from streamcca.types import Array, Data, Path, Selector, StorageOptions

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

MAX_STEP_COUNT = 100
MAX_SENTINEL_COUNT = 100
MAX_SAVGOL_WINDOW = 1001
MAX_LAG_COUNT = 1000
MAX_LAG_ROWS = 1_000_000
MAX_LAGGED_VALUES = 1 << 27  # the longest lag × the columns, which are held while reading
MAX_LAGGED_COLUMNS = 1 << 24  # the lags × the columns


@dataclass(frozen=True, eq=False, repr=False)
class Source:
    """Data that has not been read yet. Made by `read`.

    Files are listed anew each time the source is used, so it follows a directory that grows.

    Its methods are steps, which are saved with statistics and models: a fitted model takes the raw
    data, and repeats them.

    Attributes
    ----------
    columns : list of str
        The selected features. A categorical column is listed by its name.

    Examples
    --------
    >>> import pandas as pd, streamcca as sc
    >>> sc.read(pd.DataFrame({"a": [1, 2], "b": [3, 5], "site": ["A", "B"]})).columns
    ['a', 'b']
    """

    data: Any
    options: ReadOptions = DEFAULTS
    selectors: tuple[str, ...] | None = None
    single: bool = False  # selected by one string, as opposed to a list
    dropped: tuple[str, ...] = ()  # selectors of the columns that are removed before any step
    steps: tuple[Transform, ...] = ()
    lagged: Lag | None = None  # it follows the steps, since it commutes with those allowed after it

    def __getitem__(self, selector: Selector) -> Source:
        """Select columns.

        Parameters
        ----------
        selector : str or list of str
            Names or globs. An exact name wins over a glob, and a glob takes numeric columns only.

        Returns
        -------
        Source

        Examples
        --------
        >>> import pandas as pd, streamcca as sc
        >>> data = sc.read(pd.DataFrame({"x1": [1, 2], "x2": [3, 5], "y": [0, 1]}))
        >>> data["x*"].columns, data[["y", "x2"]].columns
        (['x1', 'x2'], ['y', 'x2'])
        """
        selectors = as_names(selector, "selector")
        if not selectors:
            raise InputError(f"selector must name at least one column; got {selector!r}.")
        if self._mixes_columns:
            selected = self._add_step(Transform("select", selectors))
            return replace(selected, single=isinstance(selector, str))
        if self.selectors is not None:
            resolver = create_resolver(self, open_source(self, "The data"))
            selectors = resolver.narrow_selection(self.selectors, selectors)
        return replace(self, selectors=selectors, single=isinstance(selector, str))

    def drop(self, selector: Selector) -> Source:
        """Leave columns out.

        Parameters
        ----------
        selector : str or list of str
            Names or globs.

        Returns
        -------
        Source

        Examples
        --------
        >>> sc.read(penguins).drop("bill*").columns
        ['flipper_length_mm', 'body_mass_g']
        """
        selectors = as_names(selector, "selector")
        if not selectors:
            return self
        if self._mixes_columns:
            return self._add_step(Transform("drop", selectors))
        return replace(self, dropped=self.dropped + selectors)

    def log(self) -> Source:
        """Take the natural logarithm of each value, which must be above 0.

        Returns
        -------
        Source

        Examples
        --------
        >>> sc.scan(sc.read([[1.0], [100.0]]).log()).mean().round(3).tolist()
        [2.303]
        """
        return self._add_step(Transform("log"))

    def log1p(self) -> Source:
        """Take log(1 + value) of each value, which must be above -1. Sparse data stays sparse.

        Returns
        -------
        Source

        Examples
        --------
        >>> sc.scan(sc.read([[0], [3]]).log1p()).mean().round(3).tolist()
        [0.693]
        """
        return self._add_step(Transform("log1p"))

    def sqrt(self) -> Source:
        """Take the square root of each value, which must not be negative. Sparse data stays sparse.

        Returns
        -------
        Source

        Examples
        --------
        >>> sc.scan(sc.read([[1], [9]]).sqrt()).mean().tolist()
        [2.0]
        """
        return self._add_step(Transform("sqrt"))

    def clip(self, low: float | None = None, high: float | None = None) -> Source:
        """Limit each value. Sparse data stays sparse if 0 lies within the limits.

        Parameters
        ----------
        low, high : float, optional
            Either may be left out.

        Returns
        -------
        Source

        Examples
        --------
        >>> sc.scan(sc.read([[-5], [1], [50]]).clip(0, 2)).mean().tolist()
        [1.0]
        """
        limits = _parse_limit("low", low, -math.inf), _parse_limit("high", high, math.inf)
        if limits == (None, None) or (None not in limits and low > high):  # type: ignore[operator]
            raise InputError(
                f"clip() needs low or high, with low ≤ high; got low={low!r}, high={high!r}."
            )
        return self._add_step(Transform("clip", limits))

    def normalize(self, total: float = 1.0) -> Source:
        """Scale each row to a sum. Sparse data stays sparse.

        Parameters
        ----------
        total : float, default 1.0
            Above 0. A negative value, or a row that sums to 0, is an error.

        Returns
        -------
        Source

        Examples
        --------
        >>> sc.scan(sc.read([[1, 3], [10, 30]]).normalize(100)).mean().tolist()
        [25.0, 75.0]
        """
        target = _parse_limit("total", total, math.inf) or 0
        if target <= 0:
            raise InputError(f"total must be a number above 0; got {total!r}.")
        return self._add_step(Transform("normalize", (target,)))

    def snv(self) -> Source:
        """Standard normal variate: give each row mean 0 and standard deviation 1 (ddof 1).

        Returns
        -------
        Source

        Examples
        --------
        >>> sc.scan(sc.read([[1, 2, 3], [10, 30, 50]]).snv()).mean().tolist()
        [-1.0, 0.0, 1.0]
        """
        return self._add_step(Transform("snv"))

    def savgol(self, window: int, order: int, deriv: int = 0) -> Source:
        """Smooth or differentiate each row, as `scipy.signal.savgol_filter` does by default.

        Parameters
        ----------
        window : int
            How many adjacent columns each polynomial is fitted to; at most 1,001.
        order : int
            Of the polynomials; below `window`.
        deriv : int, default 0
            The derivative to take, per column; at most `order`.

        Returns
        -------
        Source

        Examples
        --------
        >>> slopes = sc.read([[0, 1, 4, 9], [0, 3, 12, 27]]).savgol(3, 2, deriv=1)
        >>> sc.scan(slopes).mean().round(6).tolist()[1:]
        [4.0, 8.0, 12.0]
        """
        check_count("window", window, max_value=MAX_SAVGOL_WINDOW)
        check_count("order", order, min_value=0, max_value=window - 1)
        check_count("deriv", deriv, min_value=0, max_value=order)
        return self._add_step(Transform("savgol", (int(window), int(order), int(deriv))))

    def map_blocks(self, function: Callable[[Array], ArrayLike]) -> Source:
        """Apply any function of rows.

        A function is never saved, so a loaded model asks for a source that has it.

        Parameters
        ----------
        function : callable
            From a float64 array of shape (n, p), with NaN for a missing value, to one of shape
            (n, q). It must treat each row alone, which is checked on one row of each block. It is
            also called on two synthetic rows, to find q.

        Returns
        -------
        Source

        Examples
        --------
        >>> sc.scan(sc.read([[1, 2], [3, 4]]).map_blocks(lambda rows: rows**2)).mean().tolist()
        [5.0, 10.0]
        """
        if not callable(function):
            raise InputError(f"function must be callable; got {function!r}.")
        return self._add_step(Transform("map_blocks", (), function))

    def lag(
        self, k: int | Iterable[int], within: str | None = None, per_file: bool = False
    ) -> Source:
        """Give row t the values of row t − k.

        A fit leaves out the rows that have no such predecessor, and their scores are NaN.
        A time index must be sorted within each series.

        Parameters
        ----------
        k : int or list of int
            From 0. A list gives all the columns once for each lag.
        within : str, optional
            A column that tells series apart, such as a subject. Their rows may be interleaved.
        per_file : bool, default False
            Whether each file, or each item of a list or iterator of batches, is a separate series.

        Returns
        -------
        Source

        Examples
        --------
        >>> x = sc.read(penguins)["body_mass_g"]
        >>> sc.scan(x.lag([1, 2]), x)
        <Stats: 331 rows; 3 columns (body_mass_g.lag1, body_mass_g.lag2, body_mass_g)>
        """
        rows = tuple(itertools.islice(k, MAX_LAG_COUNT + 1)) if isinstance(k, Iterable) else (k,)
        for lag in rows:
            check_count("k", lag, min_value=0, max_value=MAX_LAG_ROWS)
        if not 0 < len(set(rows)) == len(rows) <= MAX_LAG_COUNT:
            raise InputError(
                f"k must contain between 1 and {MAX_LAG_COUNT:,} distinct lags; "
                f"got k=[{format_names(rows)}]."
            )
        if not (within is None or isinstance(within, str)):
            raise InputError(f"within must be the name of a column; got {within!r}.")
        check_choice("per_file", per_file, (True, False))
        if self.lagged:
            raise InputError(f"This source already has {self.lagged}. Pass all lags to one lag().")
        lagged = Lag(tuple(map(int, rows)), within, bool(per_file))
        return replace(self, lagged=lagged) if any(rows) else self

    @property
    def _mixes_columns(self) -> bool:
        """Whether a selection must follow the steps so far, rather than precede them."""
        return any(step.name in ROW_WISE_TRANSFORMS for step in self.steps)

    def _add_step(self, step: Transform) -> Source:
        if step.name in ROW_WISE_TRANSFORMS and self.lagged and len(self.lagged.rows) > 1:
            raise InputError(f"{step.name}() cannot follow a list of lags. Put it before lag().")
        if len(self.steps) == MAX_STEP_COUNT:
            raise InputError(
                f"{step.name}() exceeds the limit of {MAX_STEP_COUNT} steps per source. Use fewer."
            )
        return replace(self, steps=(*self.steps, step))

    @property
    def columns(self) -> list[str]:
        resolver = create_resolver(self, open_source(self, "The data"))
        selected = resolver.build_catalog().match_selectors(self.selectors)
        inputs = subtract_variables(selected, resolver.resolve_dropped(self.dropped))
        return list_feature_names(derive_variables(self, inputs, "x", []))

    def __repr__(self) -> str:
        text = (
            format_names(self.data, 3) if isinstance(self.data, Paths) else type(self.data).__name__
        )
        if self.selectors:
            text += f" [{format_names(self.selectors)}]"
        if self.dropped:
            text += f" less [{format_names(self.dropped)}]"
        if self.steps or self.lagged:
            text += f", {describe_transforms([self.steps], self.lagged)}"
        return f"<Source: {text}>"


def create_resolver(source: Source, datasets: Sequence[Dataset]) -> ColumnResolver:
    name = datasets[0].name if len(datasets) == 1 else repr(source).strip("<>")
    return ColumnResolver(datasets, source.options, name)


def derive_variables(
    source: Source, variables: Sequence[FeatureGroup], role: str, chains: list[TransformPipeline]
) -> Sequence[FeatureGroup]:
    """Return `variables` after the transforms and lags of `source`, and append to `chains`."""
    if source.options.na_values:
        variables = [replace(v, na_values=source.options.na_values) for v in variables]
    categories = [variable.name for variable in variables if variable.levels is not None]
    if categories and (source.steps or source.lagged):
        raise InputError(
            f"Steps and lags need numbers, and {categories[0]!r} is a category. Leave it out."
        )
    if source.steps:
        pipeline = plan_pipeline(variables, source.steps, role)
        is_row_wise = any(step.name in ROW_WISE_TRANSFORMS for step in source.steps)
        chains.append(
            TransformPipeline(pipeline.saved_steps, tuple(variables) if is_row_wise else ())
        )
        variables = [replace(variable, chain=len(chains) - 1) for variable in pipeline.outputs]
    if not source.lagged:
        return variables
    lags = source.lagged.rows
    width = sum(variable.size for variable in variables)
    if max(lags) * width > MAX_LAGGED_VALUES or len(lags) * width > MAX_LAGGED_COLUMNS:
        raise InputError(
            f"k=[{format_names(lags)}] is too large for {width:,} columns. Use at most "
            f"{MAX_LAGGED_COLUMNS // width:,} lags of up to {MAX_LAGGED_VALUES // width:,} rows."
        )
    return [
        replace(v, name=f"{v.name}.lag{lag}{'' if v.field else '.'}", lag=lag) if lag else v
        for lag in lags
        for v in variables
    ]


def parse_sentinels(na_values: Any) -> tuple[float | str, ...]:
    """Validate `na_values`. Text that spells a number, as on a command line, means the number."""
    values = na_values if isinstance(na_values, list | tuple | set | np.ndarray) else [na_values]
    if len(values) > MAX_SENTINEL_COUNT:
        raise InputError(
            f"na_values must have at most {MAX_SENTINEL_COUNT} values; got {len(values):,}."
        )
    sentinels: set[float | str] = set()
    for value in values:
        if isinstance(value, str):
            try:
                value = float(value)
            except ValueError:
                sentinels.add(value)
                continue
        if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
            raise InputError(f"na_values must be a list of numbers or texts; got {value!r}.")
        number = float(value)
        if not math.isnan(number):
            sentinels.add(int(value) if number.is_integer() and abs(number) < 2**64 else number)
    return tuple(sorted(sentinels, key=str))


def _parse_limit(name: str, value: object, unlimited: float) -> float | None:
    if value is None or value == unlimited:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a number; got {value!r}.")
    return float(value)


def open_source(source: Source, label: str) -> list[Dataset]:
    """Open the current state of `source`. `label` names data without a path in messages."""
    return discovery.open_datasets(source.data, source.options, label)


def is_same_data(first: Source, second: Source) -> bool:
    """Return whether `first` and `second` select from one dataset, which is then read once."""
    left, right = first.data, second.data
    is_same = left is right
    if not (isinstance(left, Paths) and isinstance(right, Paths)):
        is_same &= _has_selection(first) or _has_selection(second)
    elif not is_same:
        is_same = len(left) == len(right) and all(map(Location.is_same, left, right))
    return is_same and first.options.to_dict() == second.options.to_dict()


def _has_selection(source: Source) -> bool:
    """Return whether `source` uses only some of its data, so that another may use the rest."""
    has_selecting_step = any(step.name in SELECTING_TRANSFORMS for step in source.steps)
    return bool(source.selectors or source.dropped or source.lagged or has_selecting_step)


def is_lazy(data: object) -> bool:
    """Return whether `data` has yet to be read or computed, so that results should be lazy too."""
    return isinstance(data, Source) or discovery.is_lazy(data)


def as_names(selector: Selector, parameter: str) -> tuple[str, ...]:
    is_list = isinstance(selector, Iterable) and not isinstance(selector, str)
    names: tuple[Any, ...] = tuple(selector) if is_list else (selector,)
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"{parameter} must be a name or a list of names; got {selector!r}.")
    return names


def as_source(data: Data, storage_options: StorageOptions | None = None) -> Source:
    if isinstance(data, Source):
        return data
    return (
        Source(data)
        if type(data) is np.ndarray
        else _create_source(data, DEFAULTS, storage_options)
    )


def get_storage_options(source: Source, for_path: Path | None = None) -> StorageOptions | None:
    """Return the options of the URLs of `source`, if they apply to the store of `for_path`."""
    paths = source.data if isinstance(source.data, Paths) else ()
    options = (
        path.options if for_path is None else path.get_options_for(for_path) for path in paths
    )
    return next(filter(None, options), None)


def read(
    data: Data,
    *,
    categorical: Selector = (),
    na_values: float | str | Iterable[float | str] = (),
    storage_options: StorageOptions | None = None,
    filter: Any = None,
    version: int | None = None,
    absent_chunks: str = "error",
    sample_dims: Selector | int | Iterable[int] = (),
    feature_weights: Any = None,
    layer: str | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    header_line: int | None = None,
    quoting: bool | None = None,
) -> Source:
    """Describe data for a later scan. Nothing is read yet.

    Parameters
    ----------
    data : path, list of paths, array, data frame or iterator
        A file, directory, glob or URL, or a list of them; an array, sparse matrix, data frame,
        Arrow object, xarray object, table or Dask collection; or an iterator of batches.
    categorical : str or list of str
        Columns to one-hot code although they hold numbers.
    na_values : list of numbers or texts
        Sentinels for a missing value, such as -999. A fitted model applies them too.
    storage_options : dict, optional
        Passed to fsspec for URLs. They are never saved or shown.
    filter : str, pyarrow expression or list of (column, operator, value), optional
        The rows of Parquet, Delta or Iceberg to keep, such as "year >= 2020 and site == 'A'".
    version : int, optional
        The version of a Delta table or the snapshot of an Iceberg table; the latest by default.
    absent_chunks : {"error", "fill"}
        "fill" reads the chunks that Zarr or HDF5 does not store as the fill value, even if that
        is not masked.
    sample_dims : str, int or list of either
        The dimensions that become rows: names for a cube, and axis numbers for arrays, batches
        and .npy files, which need it if they have more than two dimensions.
    feature_weights : "coslat" or array, optional
        How much the variance of each cell of a cube counts.
    layer : str, optional
        For AnnData: the layer to read in place of X, or "raw".
    encoding, separator, decimal, thousands : str, optional
        For CSV. The encoding is UTF-8 unless given.
    header_line : int, optional
        For CSV, counting from 1. 0 means that there is no header.
    quoting : bool, optional
        For CSV. False reads quotes as ordinary characters. True trusts them, even around lines
        that look like rows.

    Returns
    -------
    Source

    Examples
    --------
    >>> import pandas as pd, streamcca as sc
    >>> pd.DataFrame({"year": [2019, 2020, 2021], "x": [1.0, 2.0, 4.0]}).to_parquet("t.parquet")
    >>> sc.scan(sc.read("t.parquet", filter="year >= 2020")["x"]).mean().tolist()
    [3.0]
    """
    options = ReadOptions(
        categorical=as_names(categorical, "categorical"),
        na_values=parse_sentinels(na_values),
        layer=layer,
        filter=filter,
        version=version,
        absent_chunks=absent_chunks,
        sample_dims=parse_sample_dims(sample_dims),
        feature_weights=feature_weights,
        encoding=encoding,
        separator=separator,
        decimal=decimal,
        thousands=thousands,
        header_line=header_line,
        quoting=quoting,
    )
    options = options if options.to_dict() else DEFAULTS
    if not isinstance(data, Source):
        if storage_options and not discovery.is_paths(data):
            raise InputError(
                f"storage_options does not apply to a {type(data).__name__}. Leave it out."
            )
        return _create_source(data, options, storage_options)
    if options is not DEFAULTS or storage_options:
        raise InputError("This is already a Source. Give all options to the first read().")
    return data


def _create_source(
    data: Any, options: ReadOptions, storage_options: StorageOptions | None
) -> Source:
    if not discovery.is_paths(data):
        return Source(as_stream(data), options)
    paths = [data] if discovery.is_path(data) else data
    return Source(Paths(Location.from_path(path, storage_options) for path in paths), options)
