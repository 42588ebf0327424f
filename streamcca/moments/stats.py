"""`Stats`, which holds labeled moments by group, and the internal operations on it."""

from __future__ import annotations

import datetime
import functools
import operator
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from streamcca.exceptions import InputError, check_count, format_names
from streamcca.moments import missing
from streamcca.moments.manifest import (
    INTEGER,
    Manifest,
    ScanOptions,
    check_disjoint,
    list_key_values,
    merge_entries,
    merge_read_options,
    select_groups,
)
from streamcca.moments.missing import DroppedRowCounts
from streamcca.moments.moments import (
    Moments,
    check_matrix_memory,
    merge_moments_by_key,
    sum_moments,
)
from streamcca.moments.serialization import save_file
from streamcca.schema.categorical import sort_by_time, sort_labels
from streamcca.schema.features import FeatureGroup, FeatureSchema
from streamcca.types import Array, Path, StorageOptions

if TYPE_CHECKING:
    import pandas as pd

# Weights that were normalized to 1, and then rounded to float32 or to a few decimals, sum to less.
_MIN_WEIGHT_SUM = 1.05


@dataclass(frozen=True, eq=False, repr=False)
class Stats:
    """Everything that a model needs to know about some rows: their count, means and covariances.

    Made by `scan`, `update`, `load` or `Stats.from_covariance`, and immutable. `a + b` describes
    the rows of both, and refuses to count a file or a group twice.

    Attributes
    ----------
    n_rows : int
        Rows counted.
    n_dropped : int
        Rows left out for missing values.
    n_expired : int
        Rows left out for being older than the window of `keep_groups`.
    weight_sum : float
        The sum of the weights; `n_rows` without weights.
    columns : list of str, of length n_features
        The features. A category has one for each of its levels.
    left_out : list of str
        Columns that were passed over for not being numbers.
    groups : list
        The group keys in ascending order.
    precision : {"single", "double"}
        That of the least precise products taken.

    Examples
    --------
    >>> import streamcca as sc
    >>> first, second = sc.scan([[1, 2], [3, 6]]), sc.scan([[5, 7]])
    >>> first + second
    <Stats: 3 rows; 2 columns (x0, x1)>
    """

    schema: FeatureSchema
    parts: Mapping[Hashable, Moments]  # by group; under None where there are no groups
    scan_options: ScanOptions = field(default_factory=ScanOptions)
    drops: DroppedRowCounts = field(default_factory=DroppedRowCounts)
    manifest: Manifest = ()
    used_single: bool = False
    fractional_weights: bool = False
    decayed: bool = False
    partly_listed: bool = False  # some rows came from memory, and so are not in the manifest
    mean_known: bool = True
    expired: Mapping[Hashable, int] = field(default_factory=dict)  # rows, by group that is gone
    omitted: frozenset[Hashable] = frozenset()  # groups that `group` or `latest` left behind

    @classmethod
    def from_covariance(
        cls, cov: ArrayLike | pd.DataFrame, n: int, mean: ArrayLike | pd.Series | None = None
    ) -> Stats:
        """Make statistics from a published covariance or correlation matrix.

        Parameters
        ----------
        cov : array or data frame of shape (n_features, n_features)
            With the divisor n − 1. A data frame names the columns; otherwise they are x0, x1, ...
        n : int
            The number of rows behind it.
        mean : array or series of shape (n_features,), optional
            Without it the data counts as centered, and cannot be pooled with other rows.

        Returns
        -------
        Stats

        Examples
        --------
        >>> import streamcca as sc
        >>> stats = sc.Stats.from_covariance([[4, 1], [1, 1]], n=50)
        >>> float(stats.corr().loc["x0", "x1"])
        0.5
        """
        check_count("n", n, min_value=2)
        matrix = validate_covariance(cov, "cov")
        width = len(matrix)
        variables: tuple[FeatureGroup, ...] = (FeatureGroup("x", "x", "", width),)
        if hasattr(cov, "columns"):
            variables = tuple(FeatureGroup(str(name), "x", str(name)) for name in cov.columns)
            if len({variable.name for variable in variables}) < width:
                raise InputError("cov has two columns of the same name. Rename one.")
            if mean is not None and hasattr(mean, "reindex"):
                mean = mean.reindex(cov.columns)
        shift = np.zeros(width) if mean is None else np.array(mean, dtype=float)
        if shift.shape != (width,) or not np.isfinite(shift).all():
            raise InputError(f"mean must hold one finite number for each of the {width} columns.")
        moments = Moments(int(n), int(n), float(n), shift, np.zeros(width), matrix * (n - 1))
        return cls(FeatureSchema(variables), {None: moments}, mean_known=mean is not None)

    @property
    def n_rows(self) -> int:
        """Rows counted, not including those dropped."""
        return sum(part.n_rows for part in self.parts.values())

    @property
    def n_dropped(self) -> int:
        """Rows left out for missing values."""
        return self.drops.n_rows

    @property
    def n_expired(self) -> int:
        """Rows left out for being older than the window of `keep_groups`."""
        return sum(self.expired.values())

    @property
    def weight_sum(self) -> float:
        """The sum of the weights; `n_rows` without weights."""
        return float(sum(part.weight for part in self.parts.values()))

    @property
    def columns(self) -> list[str]:
        """The names of the features."""
        return self.schema.columns

    @property
    def left_out(self) -> list[str]:
        """Columns that a glob, or "everything", passed over because they are not numbers."""
        return list(self.schema.left_out)

    @property
    def groups(self) -> list[Hashable]:
        """The group keys in ascending order; empty without `by` or `folds`."""
        return sort_labels(key for key in self.parts if key is not None)

    @property
    def precision(self) -> str:
        """Whether some products were taken in float32 ("single") or none was ("double")."""
        return "single" if self.used_single else "double"

    @functools.cached_property
    def moments(self) -> Moments:
        """The moments of all groups together."""
        if not self.parts:
            return Moments.create_empty(self.schema.width)
        keys = sort_labels(self.parts) if len(self.parts) > 1 else self.parts
        total = sum_moments([self.parts[key] for key in keys])
        return missing.with_missing_rule(self.scan_options.missing, total)

    def mean(self) -> pd.Series:
        """The (weighted) mean of each feature.

        Returns
        -------
        pandas.Series of shape (n_features,)

        Examples
        --------
        >>> import streamcca as sc
        >>> sc.scan([[1, 2], [3, 6]]).mean().to_dict()
        {'x0': 2.0, 'x1': 4.0}
        """
        import pandas as pd

        if self.weight_sum == 0:
            check_enough_rows(self.moments, self.n_dropped)
        return pd.Series(self.moments.mean, index=self.columns)

    def cov(self) -> pd.DataFrame:
        """The covariances, with the divisor `weight_sum` − 1.

        Returns
        -------
        pandas.DataFrame of shape (n_features, n_features)

        Examples
        --------
        >>> import streamcca as sc
        >>> sc.scan([[1, 2], [3, 6]]).cov()
             x0   x1
        x0  2.0  4.0
        x1  4.0  8.0
        """
        import pandas as pd

        check_enough_rows(self.moments, self.n_dropped)
        return pd.DataFrame(self.moments.cov, index=self.columns, columns=self.columns)

    def corr(self) -> pd.DataFrame:
        """The correlations; NaN for a constant column.

        Under missing="pairwise" they are refused, unless the columns are missing in the same rows.

        Returns
        -------
        pandas.DataFrame of shape (n_features, n_features)

        Examples
        --------
        >>> import streamcca as sc
        >>> sc.scan([[1, 1], [2, 3], [3, 2]]).corr()
             x0   x1
        x0  1.0  0.5
        x1  0.5  1.0
        """
        cov = self.cov()
        missing.check_correlations(self.moments, self.columns)
        deviations = np.sqrt(np.diag(cov))
        deviations[deviations == 0] = np.nan
        return (cov / deviations / deviations[:, None]).clip(-1, 1)

    def group(self, key: Hashable) -> Stats:
        """The statistics of one group.

        Parameters
        ----------
        key
            One of `groups`. With `period`, also a pandas Period, or any date or time within it.

        Returns
        -------
        Stats

        Examples
        --------
        >>> import streamcca as sc
        >>> stats = sc.scan([1, 3, 10, 20], by=["a", "a", "b", "b"])
        >>> stats.group("b").mean().tolist()
        [15.0]
        """
        if self.scan_options.period and key not in self.parts:
            key = _to_period_key(key, self.scan_options.period)
        if key is None or key not in self.parts:
            known = format_names(map(repr, self.groups)) or "none; scan with by= or folds="
            raise InputError(f"There is no group {key!r}. The groups are: {known}.")
        return self._select_groups([key])

    def latest(self, n: int) -> Stats:
        """The groups with the greatest keys, such as the last few days.

        Parameters
        ----------
        n : int
            How many groups.

        Returns
        -------
        Stats

        Examples
        --------
        >>> import streamcca as sc
        >>> sc.scan([1, 3, 10, 20], by=[2021, 2022, 2023, 2023]).latest(2).groups
        [2022, 2023]
        """
        check_count("The number of groups", n)
        if not self.scan_options.key_names:
            raise InputError("A window of the latest groups needs statistics made with by=.")
        return self._select_groups(sort_by_time(self.groups)[-n:])

    def _select_groups(self, keys: Sequence[Hashable]) -> Stats:
        parts = {key: self.parts[key] for key in keys}
        drops, manifest = self.drops.select_groups(parts), select_groups(self.manifest, keys)
        omitted = self.omitted.union(self.parts.keys() - parts.keys(), self.expired)
        return replace(
            self, parts=parts, drops=drops, manifest=manifest, expired={}, omitted=omitted
        )

    def __add__(self, other: Stats) -> Stats:
        if not isinstance(other, Stats):
            return NotImplemented
        left, right = self.scan_options, other.scan_options
        for expected, actual in (left.grouping, right.grouping), (left.weighting, right.weighting):
            if expected != actual:
                raise InputError(
                    f"Statistics with {expected} cannot be added to statistics with {actual}. "
                    "Scan both with the same groups and weights."
                )
        if {left.missing, right.missing} == set(missing.IMPUTING_RULES):
            raise InputError(
                "Statistics with missing='mean' cannot be added to statistics with "
                "missing='pairwise'. Scan both with the same rule."
            )
        # Data in memory has no manifest, but the groups of one scan share their moments.
        shared = [key for key in other.groups if other.parts[key] is self.parts.get(key)]
        if shared:
            raise InputError(
                f"The group {shared[0]!r} has already been counted, and adding it would count its "
                "rows twice. Add each group once."
            )
        names = _find_label_columns(self, str) ^ _find_label_columns(other, str)
        first = convert_keys_to_text(self, find_key_texts(self, names))
        second = convert_keys_to_text(other, find_key_texts(other, names))
        check_disjoint(first.manifest, second.manifest)
        total = merge_stats(first, second)
        omitted = total.omitted.difference(total.parts)
        return replace(total, manifest=merge_entries(total.manifest), omitted=omitted)

    def __radd__(self, other: object) -> Stats:
        return self if other == 0 else NotImplemented  # lets sum() start

    def save(self, path: Path, *, storage_options: StorageOptions | None = None) -> None:
        """Write one checksummed file, atomically. `streamcca.load` reads it.

        Parameters
        ----------
        path : path or URL
        storage_options : dict, optional
            Passed to fsspec for a URL. They are not saved.

        Examples
        --------
        >>> import tempfile
        >>> import streamcca as sc
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     sc.scan([1, 2, 3]).save(f"{directory}/a.stats")
        ...     sc.load(f"{directory}/a.stats").n_rows
        3
        """
        save_file(self, None, path, storage_options)

    def __dir__(self) -> list[str]:
        """List the documented names. The fields and `moments` are internal to the package."""
        return list(set(super().__dir__()) - {*self.__dataclass_fields__, "moments"})

    def __repr__(self) -> str:
        facts = [
            f"{self.n_rows:,} rows",
            f"{self.schema.width:,} columns ({format_names(self.columns)})",
        ]
        if self.groups:
            facts.append(f"{len(self.groups):,} groups ({self.scan_options.grouping})")
        if self.n_dropped:
            facts.append(f"{self.n_dropped:,} rows dropped")
        if self.expired:
            facts.append(f"{self.n_expired:,} rows older than the window")
        if self.left_out:
            facts.append(f"left out: {format_names(self.left_out)}")
        return f"<Stats: {'; '.join(facts)}>"


def merge_stats(*operands: Stats) -> Stats:
    """Add `operands` without the checks of `+`: their rows are disjoint and were scanned alike."""
    if not all(each.mean_known for each in operands):
        raise InputError(
            "Statistics made from a covariance matrix without its means cannot be pooled with "
            "other rows. Pass mean= to Stats.from_covariance."
        )
    schema = functools.reduce(FeatureSchema.merge_levels, (each.schema for each in operands))
    check_matrix_memory(schema.width, len({key for each in operands for key in each.parts}))
    manifest = tuple(entry for each in operands for entry in each.manifest)
    is_mixed = bool(manifest) and any(not each.manifest and each.n_rows for each in operands)
    options = operands[0].scan_options
    for other in (each.scan_options for each in operands):
        if other.missing != options.missing and other.missing in missing.IMPUTING_RULES:
            options = replace(options, missing=other.missing)
    read_options = [each.scan_options.read_options for each in operands if each.manifest]
    if any(other != options.read_options for other in read_options):
        options = replace(options, read_options=merge_read_options(read_options))
    return Stats(
        schema,
        merge_moments_by_key(*(reindex_stats(each, schema).parts for each in operands)),
        options,
        functools.reduce(operator.add, (each.drops for each in operands)),
        manifest,
        any(each.used_single for each in operands),
        any(each.fractional_weights for each in operands),
        any(each.decayed for each in operands),
        any(each.partly_listed for each in operands) or is_mixed,
        expired=sum((Counter(each.expired) for each in operands if each.expired), Counter()),
        omitted=frozenset().union(*(each.omitted for each in operands)),
    )


def finalize_stats(stats: Stats) -> Stats:
    """Merge the manifest entries of each file and drop unused levels, after many merges."""
    if stats.manifest:
        stats = replace(stats, manifest=merge_entries(stats.manifest))
    return drop_unused_levels(stats)


def find_needless_drop_columns(stats: Stats, schema: FeatureSchema) -> list[str]:
    """Return the columns outside `schema` that caused rows complete inside it to be dropped."""
    if not stats.n_dropped:
        return []
    used = {*schema.columns, *(v.name for v in schema.variables if v.levels is not None)}
    weights = stats.scan_options.weights or "weights"
    if stats.scan_options.weights is not None and weights not in stats.columns:
        used.add(weights)
    return stats.drops.find_unused_causes(used)


def reindex_stats(stats: Stats, schema: FeatureSchema) -> Stats:
    """Convert `stats` to the columns of `schema`, matched by name. New columns hold zeros."""
    if schema is stats.schema:
        return stats
    columns = schema.locate_columns(stats.schema)
    parts = {key: part.take_columns(columns) for key, part in stats.parts.items()}
    return replace(stats, schema=schema, parts=parts)


def drop_unused_levels(stats: Stats) -> Stats:
    """Remove the categorical levels that occur in no row of `stats`."""
    if not any(variable.levels for variable in stats.schema.variables) or not stats.weight_sum:
        return stats
    mean = dict(zip(stats.columns, stats.moments.mean, strict=True))
    variables = []
    for variable in stats.schema.variables:
        if variable.levels:
            levels = (level for level in variable.levels if mean.get(f"{variable.name}={level}", 1))
            variable = replace(variable, levels=tuple(levels))
        variables.append(variable)
    return reindex_stats(stats, replace(stats.schema, variables=tuple(variables)))


def merge_groups(stats: Stats) -> Stats:
    """Return the statistics of the same rows without groups or folds."""
    scan_options = replace(
        stats.scan_options, by=None, period=None, folds=None, shuffle=True, keep_groups=None
    )
    parts: dict[Hashable, Moments] = {None: stats.moments}
    return replace(stats, parts=parts, scan_options=scan_options, expired={}, omitted=frozenset())


def scale_weights(stats: Stats, factor: float) -> Stats:
    """Multiply the weight of every row by `factor`, as `decay=` does."""
    parts = {key: part.scale_weights(factor) for key, part in stats.parts.items()}
    return replace(stats, parts=parts, decayed=True)


#: By column, the text of each integer in the directory names of a Hive key.
KeyTexts = dict[str, dict[Hashable, str]]


def _find_label_columns(stats: Stats, label_type: type) -> set[str]:
    """Return the columns that have a group key or a level of `label_type`."""
    labels = {v.field: v.levels for v in stats.schema.variables if v.levels}
    keys = [key if isinstance(key, tuple) else (key,) for key in stats.parts]
    labels.update(zip(stats.scan_options.key_names, zip(*keys, strict=True), strict=False))
    return {name for name, values in labels.items() if label_type in map(type, values)}


def find_key_texts(stats: Stats, names: set[str]) -> KeyTexts:
    """Return the texts of those Hive keys among `names` that `stats` holds as integers."""
    texts: KeyTexts = {}
    for name in names and names & _find_label_columns(stats, int):
        for text in filter(INTEGER.fullmatch, list_key_values(stats.manifest, name)):
            other = texts.setdefault(name, {}).setdefault(int(text), text)
            if other != text:
                raise InputError(
                    f"{name}={text} and {name}={other} were counted as one number, but {name} is "
                    "text now, which distinguishes them. Scan all the data again."
                )
    return texts


def convert_keys_to_text(stats: Stats, texts: KeyTexts) -> Stats:
    """Replace integer group keys and levels with their `texts`, as a full scan would give them."""
    if not texts:
        return stats
    names = stats.scan_options.key_names

    def convert_label(name: str, value: Hashable) -> Hashable:
        return texts.get(name, {}).get(value, value)

    def convert_key(key: Hashable) -> Hashable:
        if isinstance(key, tuple):
            return tuple(map(convert_label, names, key))
        return convert_label(names[0], key) if names else key

    variables = tuple(
        replace(v, levels=v.levels and tuple(convert_label(v.field, each) for each in v.levels))
        for v in stats.schema.variables
    )
    return replace(
        stats,
        schema=replace(stats.schema, variables=variables),
        parts={convert_key(key): part for key, part in stats.parts.items()},
        drops=stats.drops.rename_groups(convert_key),
        expired={convert_key(key): row_count for key, row_count in stats.expired.items()},
        omitted=frozenset(map(convert_key, stats.omitted)),
        manifest=tuple(
            entry._replace(groups=entry.groups and tuple(map(convert_key, entry.groups)))
            for entry in stats.manifest
        ),
    )


def _to_period_key(key: Hashable, period: str) -> Hashable:
    """Convert the dates, times and pandas Periods in `key` to the text of their `period`."""
    import pandas as pd

    if isinstance(key, tuple):
        return tuple(_to_period_key(each, period) for each in key)
    if not isinstance(key, datetime.date):
        return str(key) if isinstance(key, pd.Period) else key
    offset = pd.PeriodDtype(period).freq
    ordinal = pd.Timestamp(key).tz_localize(None).to_period(offset.base).ordinal
    return str(pd.Period(ordinal=ordinal - ordinal % offset.n, freq=offset.base))


def check_enough_rows(moments: Moments, n_dropped: int = 0) -> None:
    """Raise InputError if `moments` have too few rows or too little weight for a covariance."""
    n_rows = moments.n_rows
    if n_rows < 2 and moments.weight <= 1:
        dropped = f" after {n_dropped:,} were dropped for missing values" if n_dropped else ""
        raise InputError(
            f"Too few rows: a covariance needs at least 2, and there are {n_rows} "
            f"sample(s){dropped}."
        )
    check_weight_sum(moments.weight)


def check_weight_sum(weight: float) -> None:
    if weight < _MIN_WEIGHT_SUM:
        raise InputError(
            f"The weights {f'sum to {weight:.6g}' if weight else 'are all zero'}. A weight counts "
            "as that many rows, so their sum must exceed 1 by far: rescale them to sum to the row "
            "count, as in weights / weights.mean()."
        )


def validate_covariance(values: ArrayLike, name: str) -> Array:
    """Return the argument `name` as a symmetric positive semidefinite matrix, or raise."""
    matrix = np.array(values, dtype=float)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
        raise InputError(f"{name} must be a square matrix; its shape is {matrix.shape}.")
    if not np.isfinite(matrix).all() or (matrix.diagonal() < 0).any():
        raise InputError(f"{name} must be finite, with no negative variance.")
    deviations = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
    correlations = matrix / deviations / deviations[:, None]
    if np.abs(correlations - correlations.T).max() > 1e-8:
        raise InputError(f"{name} must be symmetric. If only one triangle is filled, mirror it.")
    smallest = np.linalg.eigvalsh(correlations)[0]
    if smallest < -1e-8:
        raise InputError(
            f"{name} is not a covariance matrix: its correlations have the eigenvalue "
            f"{smallest:.3g}. Compute it from complete rows, and keep all its digits."
        )
    return (matrix + matrix.T) / 2
