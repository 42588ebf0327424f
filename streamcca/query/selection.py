"""Resolve the column names of a source, to select features or to match those of an earlier fit."""

import contextlib
import fnmatch
import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streamcca.exceptions import InputError, build_unknown_column_error, format_names, issue_warning
from streamcca.query import grouping
from streamcca.query.blocks import ColumnRef, Stage
from streamcca.query.plan import RequestTable, get_sample_coords
from streamcca.query.transforms import mask_sentinels, plan_pipeline
from streamcca.readers.base import ColumnRequest, Cube, Dataset, Kind, ReadOptions
from streamcca.readers.files import FileDataset
from streamcca.schema.features import (
    COVARIATES,
    FeatureGroup,
    FeatureSchema,
    Lag,
    Transform,
    describe_transforms,
    format_transforms,
)
from streamcca.schema.grid import check_same_units
from streamcca.schema.selectors import (
    ColumnCatalog,
    identify_features,
    subtract_variables,
    take_variables,
)
from streamcca.types import Array


class ColumnResolver:
    """The datasets of one source as one set of columns, which includes the parts of their dates."""

    def __init__(self, datasets: Sequence[Dataset], options: ReadOptions, name: str) -> None:
        self.datasets = datasets
        self.options = options
        self.name = name
        self.dataset_of = {name: dataset for dataset in datasets for name in dataset.fields}
        self.fields = {name: dataset.fields[name] for name, dataset in self.dataset_of.items()}
        self.is_named = "" not in self.fields
        self.fold = datasets[0].normalize_name
        self.globs: list[str] = []  # that have selected columns
        self._absent: set[str] = set()  # fitted columns that none of its files has

    @property
    def data_names(self) -> list[str]:
        """The names of the fields that are not coordinates."""
        return [name for name, field in self.fields.items() if not field.is_coordinate]

    @functools.cached_property
    def _name_by_folded(self) -> dict[str, str]:
        return {self.fold(name): name for name in reversed(self.fields)}

    def is_name_list(self, texts: Sequence[str]) -> bool:
        """Return whether `texts` are meant as column names, rather than as a label for each row."""
        is_distinct = len(texts) <= len(self.fields) and len(set(texts)) == len(texts)
        return is_distinct and any(self._has_column(str(text)) for text in texts)

    def _has_column(self, name: str) -> bool:
        return self.fold(name) in self._name_by_folded or self._split_date_part(name) is not None

    def _split_date_part(self, name: str) -> tuple[str, str] | None:
        """Return the column and part that a `name` like "time.month" means, if it is no column."""
        stem, _, part = name.rpartition(".")
        if part not in (*grouping.PARTS, grouping.TREND) or self.fold(name) in self._name_by_folded:
            return None
        column = self._name_by_folded.get(self.fold(stem)) if stem else None
        if column is None or (self.get_kind(column) is Kind.NUMBER and part != grouping.TREND):
            return None
        return column, part

    def resolve_name(self, name: str) -> str:
        """Return the source's own spelling of `name`."""
        if name in self.fields:
            return name
        if self.fold(name) in self._name_by_folded:
            return self._name_by_folded[self.fold(name)]
        if date_part := self._split_date_part(name):
            return ".".join(date_part)
        raise build_unknown_column_error(name, list(filter(None, self.fields)), self.name)

    def get_kind(self, name: str) -> Kind:
        if name in self.fields:
            return self.fields[name].kind
        return Kind.NUMBER if name in self._absent or name.endswith(grouping.TREND) else Kind.LABEL

    def get_width(self, name: str) -> int | None:
        return self.dataset_of[name].get_width(name) if name in self.fields else None

    def _get_units(self, name: str) -> str | None:
        """Return the CF units of a column. The trend of dates has theirs, and other parts none."""
        name = name if name in self.fields else name.removesuffix(f".{grouping.TREND}")
        return self.dataset_of[name].get_units(name) if name in self.fields else None

    def build_catalog(
        self, stem: str = "x", with_text: bool = False, covariates: Sequence[str] | None = ()
    ) -> ColumnCatalog:
        """Return the selectable columns. `stem` names those of an array that has no name.

        Dates and their parts are included if `covariates` names them, or is None for all columns.
        """
        categorical = set(map(self.resolve_name, self.options.categorical))
        if with_text or not self.is_named:
            categorical |= {name for name in self.data_names if self.get_kind(name) is Kind.LABEL}
        entries = {
            name: functools.partial(self._load_variable, name, stem, name in categorical)
            for name in self.fields
        }
        if covariates is None:
            names = self.data_names
        else:
            names = [self.resolve_name(name) for name in covariates if self._has_column(name)]
        parts = {name: pair[0] for name in names if (pair := self._split_date_part(name))}
        # Text is a date if one of its parts is selected too. cftime's dates have fields for those.
        trends = {
            name
            for name in names
            if self.get_kind(name) is Kind.OTHER
            or name in parts.values()
            or f"{name}.dayofyear" in self.fields
        }
        trends -= set(self.options.categorical)
        for name in names:
            if name in trends or name in parts:
                levels = () if name in parts and self.get_kind(name) is Kind.LABEL else None
                variable = FeatureGroup(
                    name or stem, "", name, levels=levels, units=self._get_units(name)
                )
                entries[name] = functools.partial(list, [variable])
        in_globs = categorical | trends if covariates is None else categorical
        return ColumnCatalog(
            self.name,
            entries,
            numeric=[n for n, field in self.fields.items() if field.in_globs or n in in_globs],
            vectors=[name for name, field in self.fields.items() if field.vector],
            fold=self.fold,
        )

    def _load_variable(self, name: str, stem: str, is_categorical: bool) -> list[FeatureGroup]:
        if is_categorical or self.get_kind(name) is Kind.LABEL:
            return [FeatureGroup(name or stem, "", name, levels=())]
        if self.get_kind(name) is Kind.OTHER:
            raise InputError(
                f"{f'Column {name!r} of ' if name else ''}{self.name} holds neither numbers nor "
                "text. Convert it, or list it in categorical=."
            )
        variable = self.dataset_of[name].get_feature_group(name)
        return [variable if name else replace(variable, name=stem, width=variable.width or 1)]

    def narrow_selection(
        self, selection: Sequence[str], selectors: Sequence[str]
    ) -> tuple[str, ...]:
        """Return the names that `selectors` match within an earlier `selection`."""
        catalog = self.build_catalog()
        allowed = set(list_feature_names(catalog.match_selectors(selection)))
        names = []
        for selector in selectors:
            matches = [
                n for n in list_feature_names(catalog.match_selectors([selector])) if n in allowed
            ]
            if not matches:
                raise build_unknown_column_error(selector, sorted(allowed), "The selection")
            names += matches
        return tuple(names)

    def resolve_dropped(self, selectors: Sequence[str], stem: str = "x") -> list[FeatureGroup]:
        """Return what `drop(selectors)` removes, which may be a column that cannot be selected."""
        names = [name for name in selectors if name in self.fields]
        patterns = [name for name in selectors if name not in self.fields]
        matched = self.build_catalog(stem).match_selectors(patterns) if patterns else []
        return matched + [FeatureGroup(name, "", name, self.get_width(name)) for name in names]

    def match_variables(
        self,
        fitted: Sequence[FeatureGroup],
        selectors: Sequence[str] | None,
        dropped: Sequence[str],
        role: str,
        label: str,
        allow_absent: bool,
    ) -> list[FeatureGroup]:
        """Return this source's counterparts of `fitted`: by name if both sides have names.

        `label` names the argument in a message. `allow_absent` reads columns that no file has as
        missing values.
        """
        if self.is_named and all(variable.field for variable in fitted):
            self._check_selectors(fitted, selectors or (), dropped, role)
            if allow_absent:
                self._mark_absent(fitted)
            return [
                v
                if v.field in self._absent
                else self._match_variable(v, self.resolve_name(v.field))
                for v in fitted
            ]
        if len(fitted) == 1 and fitted[0].grid and not selectors:
            cubes = [
                name
                for name, field in self.fields.items()
                if field.in_globs and get_sample_coords(self.dataset_of[name])
            ]
            if len(cubes) == 1:  # with a name on one side only
                return [self._match_variable(fitted[0], cubes[0])]
        is_whole_array = not (self.is_named or selectors or fitted[0].field)
        if is_whole_array and (self.get_width("") or 1) == (fitted[0].width or 1):
            return [self._match_variable(variable, "") for variable in fitted]
        has_levels = any(variable.levels is not None for variable in fitted)
        covariates = selectors if fitted[0].role == COVARIATES else ()
        actual = self.build_catalog("x", has_levels, covariates).match_selectors(selectors)
        return self._match_by_position(
            fitted, subtract_variables(actual, self.resolve_dropped(dropped)), label
        )

    def _match_by_position(
        self, fitted: Sequence[FeatureGroup], actual: list[FeatureGroup], label: str
    ) -> list[FeatureGroup]:
        pairs = list(zip(fitted, actual, strict=True)) if len(actual) == len(fitted) else []
        for index, (expected, variable) in enumerate(pairs):
            if expected.levels is not None:
                actual[index] = replace(variable, levels=())
        sizes = [sum(len(variable.positions) for variable in side) for side in (actual, fitted)]
        category_counts = {sum(v.levels is not None for v in side) for side in (actual, fitted)}
        if sizes[0] != sizes[1] or len(category_counts) > 1:
            raise InputError(
                f"{label} has {sizes[0]} features, but streamcca is expecting "
                f"{sizes[1]} features as input: "
                f"{format_names(list_feature_names(fitted))}."
            )
        for expected, variable in pairs:
            self._check_units(expected, variable.units)
        return actual

    def _check_units(self, fitted: FeatureGroup, units: str | None) -> None:
        check_same_units(fitted.name, fitted.units, units, "the earlier data", self.name)

    def _mark_absent(self, fitted: Sequence[FeatureGroup]) -> None:
        """Accept files that lack some scalar columns. If they lack all, they are the wrong ones."""
        absent = [variable for variable in fitted if not self._has_column(variable.field)]
        are_scalar = all(variable.width is None and variable.levels is None for variable in absent)
        are_files = isinstance(self.datasets[0], FileDataset)
        if 0 < len(absent) < len(fitted) and are_scalar and are_files:
            names = [variable.field for variable in absent]
            issue_warning(
                f"{self.name} has no column {format_names(map(repr, names))}: it counts as missing."
            )
            self._absent.update(names)

    def _match_variable(self, variable: FeatureGroup, name: str) -> FeatureGroup:
        may_be_dates = variable.role == COVARIATES and variable.width is None
        if variable.levels is None and self.get_kind(name) is not Kind.NUMBER and not may_be_dates:
            raise InputError(f"Column {name!r} of {self.name} no longer holds numbers. Convert it.")
        if variable.units:
            self._check_units(variable, self._get_units(name))
        if variable.labels and name == variable.field:
            return variable.locate_genes(self.dataset_of[name].get_feature_group(name), self.name)
        dataset = self.dataset_of.get(name)
        if variable.grid and isinstance(dataset, Cube) and dataset.sample_coords:
            grid = dataset.get_full_feature_group(name).grid
            if (
                grid
                and (cells := variable.grid.locate_cells(grid, repr(variable.name))) is not None
            ):
                indices = tuple(cells[np.array(variable.positions)].tolist())
                variable = replace(variable, indices=indices)
        return variable if name == variable.field else replace(variable, field=name)

    def _check_selectors(
        self,
        fitted: Sequence[FeatureGroup],
        selectors: Sequence[str],
        dropped: Sequence[str],
        role: str,
    ) -> None:
        """Reject a selection of other columns than `fitted`, at whose fit globs were resolved."""
        names = {self.fold(variable.field) for variable in fitted if not variable.labels}
        names |= {v.labels[index] for v in fitted if v.labels for index in v.positions}
        matches = [
            names & {selector}
            or set(fnmatch.filter(names, selector))
            or names & {selector.rpartition(".")[0]}
            for selector in map(self.fold, selectors)
        ]
        if dropped:  # which may be all that a selector matches
            matches = list(filter(None, matches)) or matches
            whole = {self.fold(v.field) for v in self.resolve_dropped(dropped) if v.indices is None}
            if required := sorted(whole & names):
                raise InputError(
                    f"{format_names(required)} was first used as {role}. Do not drop it."
                )
        if matches and not (all(matches) and set().union(*matches) == names):
            raise InputError(
                f"The selection {format_names(selectors)} differs from the columns first used as "
                f"{role}: {format_names(v.field for v in fitted)}. Select those, or none."
            )

    def bind_features(
        self, variables: Sequence[FeatureGroup], table: RequestTable, is_covariate: bool
    ) -> list[ColumnRef]:
        """Bind `variables`. Adjacent scalar columns of one dataset share a reference."""

        def get_run_key(variable: FeatureGroup) -> object:
            field = self.fields.get(variable.field)
            is_scalar = variable.width is None and variable.levels is None
            is_plain = is_scalar and field and field.kind is Kind.NUMBER
            return self.dataset_of[variable.field] if is_plain else id(variable)

        refs = []
        for _, (first, *others) in itertools.groupby(variables, get_run_key):
            form = "numbers" if first.levels is None else "labels"
            refs.append(self.bind_column([first, *others], form, table, is_covariate))
        return refs

    def bind_column(
        self,
        variables: Sequence[FeatureGroup],
        form: str,
        table: RequestTable,
        is_covariate: bool = False,
    ) -> ColumnRef:
        """Add `variables` to `table`, and return a reference that converts them to `form`."""
        first = variables[0]
        default_part = grouping.TREND if form == "numbers" else ""
        column, part = self._split_date_part(first.field) or (first.field, default_part)
        if self.get_kind(column) is Kind.NUMBER:  # which may be the trend of dates already
            part = ""
        if part == grouping.TREND and not is_covariate:
            raise InputError(
                f"Column {column!r} of {self.name} holds neither numbers nor text. Convert it, "
                "or use it only as a covariate."
            )
        requests = [ColumnRequest(variable.field, form, variable.width) for variable in variables]
        if part or column != first.field:
            requests = [ColumnRequest(column, "raw" if part else form)]
        dataset, slots = table.add_requests(self.dataset_of.get(column, self.datasets[0]), requests)
        features = None if first.indices is None else to_indexer(first.indices)
        conversion = form
        stages: list[Stage] = []
        if form != "raw" and part:
            conversion = "raw"
            stages.append(functools.partial(grouping.extract_date_part, part))
        elif form != "raw":
            conversion = form if features is None else "numbers"
            if self.options.na_values:
                stages.append(functools.partial(mask_sentinels, self.options.na_values))
        if form == "labels" and conversion != "labels":
            stages.append(grouping.encode_numbers)
        names = [variable.name for variable in variables]
        return ColumnRef(dataset, slots, names, conversion, first.width, features, stages=stages)


def list_feature_names(variables: Sequence[FeatureGroup]) -> list[str]:
    """Return the features of `variables`. A category without levels is listed by its name."""
    return [name for variable in variables for name in variable.features or [variable.name]]


def to_indexer(indices: tuple[int, ...]) -> slice | Array:
    """Return a slice, which copies nothing, if `indices` are consecutive, and else an array."""
    run = range(indices[0], indices[0] + len(indices))
    return slice(run.start, run.stop) if indices == tuple(run) else np.array(indices)


def split_by_transform(variables: Sequence[FeatureGroup]) -> list[list[FeatureGroup]]:
    """Split `variables` into runs with the same transforms and lag."""
    runs = itertools.groupby(variables, lambda v: (v.chain, v.lag, v.levels is None))
    return [list(run) for _, run in runs]


def get_run_inputs(run: Sequence[FeatureGroup], schema: FeatureSchema) -> Sequence[FeatureGroup]:
    """Return the stored features of a `run` of `split_by_transform`."""
    if run[0].chain is not None and schema.chains[run[0].chain].inputs:
        return schema.chains[run[0].chain].inputs
    return [replace(v, name=v.name.rpartition(".lag")[0]) if v.lag else v for v in run]


def list_role_inputs(schema: FeatureSchema, role: str) -> Sequence[FeatureGroup]:
    """Return each stored feature of `role` once, however many lags it has."""
    variables = schema.get_variables(role)
    if not (schema.chains or schema.has_lags):
        return variables
    inputs = [v for run in split_by_transform(variables) for v in get_run_inputs(run, schema)]
    first_columns: dict[object, int] = {}
    for column, feature in enumerate(identify_features(inputs)):
        first_columns.setdefault(feature, column)
    return take_variables(inputs, first_columns.values())


def match_steps(
    steps: Sequence[Transform], lag: Lag | None, schema: FeatureSchema, run: Sequence[FeatureGroup]
) -> Sequence[Transform]:
    """Return the transforms of `run`. A source's `steps` and `lag` must be the same, or none."""
    role, fitted = run[0].role, schema.get_transforms(run[0])
    if not steps and any(s.name == "map_blocks" and not s.function for s in fitted):
        text = format_transforms(fitted)
        raise InputError(
            f"{role} was first read with {text}, and a function cannot be saved. Pass a source "
            f"with those steps, as in read(data).{text}."
        )
    is_same = not steps
    if fitted and [step.name for step in steps] == [step.name for step in fitted]:
        with contextlib.suppress(InputError):
            pipeline = plan_pipeline(get_run_inputs(run, schema), steps, role)
            is_same = pipeline.saved_steps == fitted
    if lag:
        is_same &= set(lag.rows) == {variable.lag for variable in schema.get_variables(role)}
        if run[0].lag:
            is_same &= (lag.within, lag.per_file) == (schema.lag_within, schema.lag_per_file)
    if not is_same:
        expected = schema.describe_transforms(role) or "no steps"
        actual = describe_transforms([steps], lag)
        raise InputError(
            f"{role} was first read with {expected}, but this source has "
            f"{'another function' if actual == expected else actual}. Pass the raw data, or a "
            "source with the same steps."
        )
    return steps or fitted
