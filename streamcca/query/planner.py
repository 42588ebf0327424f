"""The planner: open the sources, resolve and validate their columns, and build the plan."""

from __future__ import annotations

import fnmatch
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from streamcca.exceptions import InputError, check_choice, format_names
from streamcca.moments.missing import IMPUTING_RULES, MISSING_RULES
from streamcca.query import alignment, grouping
from streamcca.query.blocks import ColumnRef, ColumnSpec
from streamcca.query.lags import LagStage
from streamcca.query.plan import RequestTable, RowRanges, ScanPlan
from streamcca.query.selection import (
    ColumnResolver,
    get_run_inputs,
    list_role_inputs,
    match_steps,
    split_by_transform,
    to_indexer,
)
from streamcca.query.source import (
    Source,
    as_names,
    as_source,
    create_resolver,
    derive_variables,
    is_same_data,
    open_source,
    parse_sentinels,
)
from streamcca.query.transforms import plan_pipeline
from streamcca.readers.base import (
    ColumnRequest,
    Dataset,
    FragmentWithHeader,
    Kind,
    SupportsGraphOptimization,
)
from streamcca.readers.files import FileDataset
from streamcca.readers.memory import Stream, StreamDataset, open_in_memory
from streamcca.schema.features import (
    COVARIATES,
    SELECTING_TRANSFORMS,
    FeatureGroup,
    FeatureSchema,
    TransformPipeline,
)
from streamcca.schema.selectors import (
    assign_roles,
    check_no_overlap,
    identify_features,
    locate_features,
    merge_covariates,
    take_variables,
)
from streamcca.types import Data, Selector, Views

Opener = Callable[[Source, str], Sequence[Dataset]]


def plan_scan(
    views: Views,
    *,
    weights: Data | float | None = None,
    by: Data | None = None,
    period: str | None = None,
    covariates: Data | dict[str, Data | None] | None = None,
    keep: Selector | None = None,
    like: FeatureSchema | None = None,
    missing: str = "error",
    opener: Opener = open_source,
    defer_checks: bool = False,
) -> ScanPlan:
    """Open and validate the sources, and return the plan of their scan.

    With `like`, the columns are those of an earlier fit, and a role of it that is not passed is
    read from X's dataset. `defer_checks` leaves the row labels and time order to `plan_rows`.
    """
    check_choice("missing", missing, MISSING_RULES)
    planner = _Planner(opener, like, allow_absent=missing in IMPUTING_RULES)
    for role, source in _to_sources(views).items():
        planner.add_source(role, source)
    if isinstance(covariates, dict):  # an xarray Dataset is a Mapping too
        for view, data in covariates.items():
            if data is not None and not (isinstance(data, list | tuple) and not data):
                planner.add_side_source(f"{COVARIATES}.{view}", data)
    elif covariates is not None:
        planner.add_side_source(COVARIATES, covariates)
    sources = dict(planner.sources)
    side_names: dict[str, str | tuple[str, ...]] = {}
    weights_ref: ColumnRef | float | None = None
    if isinstance(weights, float | int | np.number):
        weights_ref = float(weights)
        if not 0 <= weights_ref < np.inf:
            raise InputError(f"weights must be finite and not negative; got {weights_ref}.")
        side_names["weights"] = ""
    elif weights is not None:
        side_names["weights"] = planner.select_side_columns("weights", weights)
    if by is not None:
        side_names["by"] = planner.select_side_columns("by", by)

    schema = planner.match_schema(like, sources) if like else planner.resolve_schema(sources)
    roles = {role: planner.bind_role(schema, role) for role in schema.role_slices}
    if "weights" in planner.sides:
        weights_ref = planner.bind_column("weights", planner.sides["weights"][0], "numbers")
    key_refs = planner.bind_keys(period)
    keep_refs = [] if keep is None else planner.bind_passthrough(as_names(keep, "keep"))
    lags = planner.bind_lags(schema, roles) if schema.has_lags else None
    datasets, optional = planner.validate_requests()
    read_options = {key: source.options.to_dict() for key, source in sources.items()}
    plan = ScanPlan(
        datasets,
        list(map(list, planner.table.values())),
        ColumnSpec(
            schema, roles, weights_ref, key_refs, period, keep_refs, missing, optional=optional
        ),
        lags,
        read_options={key: options for key, options in read_options.items() if options},
        side_names=side_names,
        dropped_names=frozenset(name for source in sources.values() for name in source.dropped),
    )
    if len(datasets) > 1:
        plan = alignment.align_datasets(plan)
    if lags:  # a partition finds its history by row numbers
        plan = plan.load_row_counts()
    return plan if defer_checks else plan_rows(plan, None)


def plan_rows(plan: ScanPlan, ranges: RowRanges | None) -> ScanPlan:
    """Restrict `plan` to `ranges`, or None for all, and check their labels and time order."""
    plan = replace(plan, rows=ranges)
    if len(plan.datasets) > 1:
        alignment.check_row_order(plan)
    if plan.lags and all(plan.row_ranges):
        plan.lags.check_time_order(plan)
    return plan


def _to_sources(views: Views) -> dict[str, Source]:
    sources = {role: as_source(data) for role, data in views.items() if data is not None}
    if not sources or next(iter(views.values())) is None:
        raise InputError("X is None. Pass a path, an array or a data frame.")
    stream = sources["x"].data if sources.keys() == {"x"} else None
    if isinstance(stream, Stream) and isinstance(stream.get_first_item(), tuple):
        sources["x"], sources["y"] = _split_pairs(sources["x"])
    for role, source in sources.items():
        if role != "y" and isinstance(source.data, Stream) and not source.options.sample_dims:
            source.data.check_not_vectors(_get_label(role))
    return sources


def _split_pairs(source: Source) -> tuple[Source, Source]:
    """Split a `source` of (X, y) pairs. Its options apply to both, its methods to X alone."""
    x_stream, y_stream = source.data.split_pairs(alignment.check_batch_indexes)
    x_options = y_options = options = source.options
    if options.categorical:
        x_fields = open_in_memory(x_stream.get_first_item(), "X", options.sample_dims).fields
        y_fields = open_in_memory(y_stream.get_first_item(), "y", options.sample_dims).fields
        # A name that neither side has stays with X, which rejects it.
        x_names = tuple(n for n in options.categorical if n in x_fields or n not in y_fields)
        y_names = tuple(name for name in options.categorical if name in y_fields)
        x_options = replace(options, categorical=x_names)
        y_options = replace(options, categorical=y_names)
    return replace(source, data=x_stream, options=x_options), Source(y_stream, y_options)


def _get_label(key: str) -> str:
    return "X" if key == "x" else key


def _get_role(key: str) -> str:
    return key.partition(".")[0]


def _is_covariate(key: str) -> bool:
    return key.startswith(COVARIATES)


class _Planner:
    """The state of one call of `plan_scan`.

    Each source has a key: its role, or "covariates.x" for the covariates of one view. Sources of
    the same data share a resolver, and so are opened and read once.
    """

    def __init__(self, opener: Opener, like: FeatureSchema | None, allow_absent: bool) -> None:
        self._opener = opener
        self._like = like
        self._allow_absent = allow_absent  # any file may have columns of its own
        self.sources: dict[str, Source] = {}
        self.sides: dict[str, list[FeatureGroup]] = {}  # the columns of "weights" and "by"
        self.table = RequestTable()
        self._resolvers: dict[str, ColumnResolver] = {}
        # The features that each source supplies before any transform: as the schema has them, and
        # as the source has them.
        self._expected: dict[str, Sequence[FeatureGroup]] = {}
        self._actual: dict[str, Sequence[FeatureGroup]] = {}
        self._transformed: dict[object, tuple[ColumnRef, Sequence[FeatureGroup]]] = {}
        self._lagged_key = ""

    def _get_first_source(self) -> tuple[Source, ColumnResolver]:
        """Return X's data without its selection and transforms, and its resolver."""
        key, source = next(iter(self.sources.items()))
        return Source(source.data, source.options), self._resolvers[key]

    def add_source(self, key: str, source: Source) -> None:
        fitted = self._like.get_variables(_get_role(key)) if self._like else ()
        if sentinels := {value for variable in fitted for value in variable.na_values}:
            na_values = parse_sentinels(sentinels.union(source.options.na_values))
            source = replace(source, options=replace(source.options, na_values=na_values))
        shared = (k for k, other in self.sources.items() if is_same_data(source, other))
        other_key = next(shared, None)
        resolver = self._resolvers[other_key] if other_key else self._open_source(key, source)
        self._resolvers[key] = resolver
        self.sources[key] = source

    def _open_source(self, key: str, source: Source) -> ColumnResolver:
        in_use = {id(s.data.iterable) for s in self.sources.values() if isinstance(s.data, Stream)}
        if isinstance(source.data, Stream) and id(source.data.iterable) in in_use:
            raise InputError(
                f"{_get_label(key)} reads the same stream as another source, but a stream can be "
                "read only once. Select both from one source, as in data = read(stream); "
                "fit(data['x*'], data['y*'])."
            )
        datasets = self._opener(source, _get_label(key))
        if self._allow_absent:
            datasets = [d.load_row_counts() if isinstance(d, FileDataset) else d for d in datasets]
        return create_resolver(source, datasets)

    def add_side_source(self, key: str, data: Data) -> None:
        """Add weights, keys or covariates: columns of X's dataset if `data` names them."""
        first_source, resolver = self._get_first_source()
        if isinstance(data, str):
            data = first_source[data]
        elif isinstance(data, list | tuple) and data and isinstance(data[0], str):
            if _is_covariate(key) or len(data) == 1 or resolver.is_name_list(data):
                data = first_source[data]
            else:
                data = np.array(data, object)  # a label for each row
        self.add_source(key, as_source(data))

    def select_side_columns(self, role: str, data: Data) -> str | tuple[str, ...]:
        """Select the weights or the group keys, and return their entry of `side_names`."""
        self.add_side_source(role, data)
        source, resolver = self.sources[role], self._resolvers[role]
        if source.steps or source.lagged or source.dropped:
            raise InputError(f"{role} cannot have steps or lags. Select a column as it is stored.")
        if source.selectors is None or resolver.is_named:
            names = map(resolver.resolve_name, source.selectors or resolver.data_names)
            variables = [FeatureGroup(n or role, role, n, resolver.get_width(n)) for n in names]
        else:
            variables = resolver.build_catalog(with_text=True).match_selectors(source.selectors)
        fields = tuple(variable.field for variable in variables)
        has_vector = any(len(variable.positions) != 1 for variable in variables)
        if has_vector or (role == "weights" and len(fields) != 1):
            raise InputError(f"{role} must be one column, with a value for each row.")
        if role == "weights" and resolver.get_kind(fields[0]) is not Kind.NUMBER:
            raise InputError(f"The weights {variables[0].name!r} are not numbers. Convert them.")
        self.sides[role] = variables
        if resolver is not self._get_first_source()[1]:
            return ""
        return fields[0] if len(fields) == 1 else fields

    def resolve_schema(self, sources: Mapping[str, Source]) -> FeatureSchema:
        """Select the features of `sources`, and return the schema after transforms and lags."""
        groups: dict[object, list[str]] = {}
        for key in sorted(sources, key=lambda key: "." not in key):
            group = self._resolvers[key], _get_selection_group(key, sources[key])
            groups.setdefault(group, []).append(key)
        skipped_names: list[str] = []
        for keys in sorted(groups.values(), key=lambda keys: not any(map(_is_covariate, keys))):
            skipped_names += self._select_features(keys)
        self._expected = self._actual = self._resolve_name_conflicts(list(sources))
        chains: list[TransformPipeline] = []
        derived = {
            key: derive_variables(source, self._actual[key], key, chains)
            for key, source in sources.items()
        }
        lags = {(s.lagged.within, s.lagged.per_file) for s in sources.values() if s.lagged}
        if len(lags) > 1:
            raise InputError(
                f"All lags must have the same (within, per_file); got {format_names(lags)}."
            )
        views = [key for key in sources if not _is_covariate(key)]
        by_view = {key.partition(".")[2]: derived[key] for key in sources if "." in key}
        if chains or lags or by_view:
            for covariate_keys in [[key] for key in sources if key not in views] or [[]]:
                for resolver in dict.fromkeys(self._resolvers.values()):
                    keys = [k for k in views + covariate_keys if self._resolvers[k] is resolver]
                    check_no_overlap([variable for key in keys for variable in derived[key]])
        variables = [variable for key in views for variable in derived[key]]
        variables += merge_covariates(by_view, views) if by_view else derived.get(COVARIATES, ())
        return FeatureSchema(
            tuple(variables),
            tuple(dict.fromkeys(skipped_names)),
            self._is_flat_y(derived.get("y", ())),
            {},
            tuple(chains),
            *next(iter(lags), ()),
        )

    def _select_features(self, keys: Sequence[str]) -> list[str]:
        """Select the disjoint columns of `keys`, and return those that their globs skipped."""
        first_key = keys[0]
        resolver = self._resolvers[first_key]
        selectors = {key: self.sources[key].selectors for key in keys}
        covariate_keys = list(filter(_is_covariate, keys))
        stem, with_text = "x", False
        if not selectors[first_key]:
            stem = {COVARIATES: "z", "x": "x", "y": "y"}.get(first_key, f"{first_key}.")
            stem = stem.replace(f"{COVARIATES}.", "z.")
            # A dataset passed only as covariates, or as a y without numbers, is used for its text.
            has_numbers = any(field.in_globs for field in resolver.fields.values())
            with_text = _is_covariate(first_key) or (first_key == "y" and not has_numbers)
        dates = selectors[covariate_keys[0]] if covariate_keys else ()
        catalog = resolver.build_catalog(stem, with_text, dates)
        reserved: list[FeatureGroup] = []
        for key, source in self.sources.items():
            if self._resolvers[key] is not resolver:
                continue
            reserved += self.sides.get(key, ())
            if source.lagged and source.lagged.within:
                reserved.append(_create_scalar(resolver.resolve_name(source.lagged.within)))
            if _is_covariate(key) and not (covariate_keys or source.lagged):
                reserved += self._actual[key]
        dropped = {key: resolver.resolve_dropped(self.sources[key].dropped, stem) for key in keys}
        selected = assign_roles(catalog, selectors, reserved, dropped)
        for key in itertools.filterfalse(_is_covariate, keys if covariate_keys else ()):
            for variable in selected[key]:
                if variable.levels is None and resolver.get_kind(variable.field) is not Kind.NUMBER:
                    raise InputError(
                        f"{variable.name!r} holds dates, so it can only be a covariate. Leave it "
                        f"out of {key}."
                    )
        self._actual |= selected
        resolver.globs += catalog.globs
        used = {v.field for v in itertools.chain(*selected.values(), *dropped.values())}
        return [name for name in catalog.left_out if name not in used]

    def _resolve_name_conflicts(self, keys: Sequence[str]) -> dict[str, Sequence[FeatureGroup]]:
        """Prefix the role to a name that two sources share, and mark a column named `emb.0`."""
        pairs = [(self._resolvers[key], variable) for key in keys for variable in self._actual[key]]
        # Two groups of the same stem also share their first feature, or just the stem.
        counts = Counter(name for _, name in {(resolver, v.name) for resolver, v in pairs})
        shared = {name for name, count in counts.items() if count > 1}
        shadowed = set()
        vectors = [(resolver, v) for resolver, v in pairs if v.width is not None]
        for (resolver, scalar), (other_resolver, vector) in itertools.product(pairs, vectors):
            if scalar.width is None and vector.has_feature(scalar.name):
                if resolver is other_resolver:
                    shadowed.add(scalar.name)
                else:
                    shared |= {scalar.name, vector.name}

        def rename_variable(key: str, variable: FeatureGroup) -> FeatureGroup:
            name = f"{key}.{variable.name}" if variable.name in shared else variable.name
            name += " (column)" if variable.name in shadowed else ""
            return variable if name == variable.name else replace(variable, name=name)

        return {key: [rename_variable(key, v) for v in self._actual[key]] for key in keys}

    def _is_flat_y(self, variables: Sequence[FeatureGroup]) -> bool:
        if len(variables) != 1 or variables[0].size != 1:
            return False
        source, resolver, (variable,) = self.sources["y"], self._resolvers["y"], variables
        if any(step.name in SELECTING_TRANSFORMS for step in source.steps):
            return source.single
        if source.selectors:
            return source.single and source.selectors[0] in (variable.field, *variable.features)
        if not variable.field:
            return resolver.get_width("") is None
        is_stream = isinstance(resolver.datasets[0], StreamDataset)
        # The shape of a DuckDB relation would run a second query.
        return not is_stream and len(getattr(source.data, "shape", ())) == 1

    def match_schema(self, like: FeatureSchema, sources: Mapping[str, Source]) -> FeatureSchema:
        """Find the features of `like` in `sources`, and return `like`."""
        expected = {role: list_role_inputs(like, role) for role in like.role_slices}
        self._expected = expected
        view_keys = [key for key in sources if "." in key]
        if view_keys and COVARIATES in expected:
            covariates = expected.pop(COVARIATES)
            for key in view_keys:
                view = key.partition(".")[2]
                if variables := [v for v in covariates if v.views is None or view in v.views]:
                    expected[key] = variables
            supplied = [variable for key in view_keys for variable in expected.get(key, ())]
            if variables := [variable for variable in covariates if variable not in supplied]:
                expected[COVARIATES] = variables
        for key in sources:
            if key not in expected:
                raise InputError(f"The first fit had no {key}, so there can be none now.")
        for key, fitted in expected.items():
            if key not in sources:
                self.sources[key], self._resolvers[key] = self._get_first_source()
                if not (self._resolvers[key].is_named and all(v.field for v in fitted)):
                    raise InputError(f"The first fit had {key}, so pass {key} now as well.")
            source = self.sources[key]
            self._actual[key] = self._resolvers[key].match_variables(
                fitted, source.selectors, source.dropped, key, _get_label(key), self._allow_absent
            )
        return like

    def bind_role(self, schema: FeatureSchema, role: str) -> list[ColumnRef]:
        keys = [key for key in self._expected if _get_role(key) == role]
        source = self.sources[keys[0]]
        is_derived = schema.chains or schema.has_lags or source.steps or source.lagged
        if keys == [role] and not is_derived:
            return self._bind_features(role, self._actual[role])
        variables = schema.get_variables(role)
        runs = split_by_transform(variables) if len(keys) == 1 else [[v] for v in variables]
        return [ref for run in runs for ref in self._bind_run(schema, run, keys)]

    def _bind_features(self, key: str, variables: Sequence[FeatureGroup]) -> list[ColumnRef]:
        return self._resolvers[key].bind_features(variables, self.table, _is_covariate(key))

    def bind_column(self, key: str, variable: FeatureGroup, form: str) -> ColumnRef:
        return self._resolvers[key].bind_column([variable], form, self.table)

    def _bind_run(
        self, schema: FeatureSchema, run: Sequence[FeatureGroup], keys: Sequence[str]
    ) -> list[ColumnRef]:
        """Bind a `run` of `split_by_transform`. All lags of the same columns share one input."""
        inputs = get_run_inputs(run, schema)
        key = next(k for k in keys if len(keys) == 1 or _is_subset(inputs, self._expected[k]))
        source, dataset = self.sources[key], self._resolvers[key].datasets[0]
        steps = match_steps(source.steps, source.lagged, schema, run)
        if source.lagged and source.lagged.per_file and not dataset.supports_per_file:
            raise InputError(
                f"per_file=True does not apply to {dataset.name}, whose batches are not files. "
                "Pass the files' paths or a list of arrays, or name a column with within=."
            )
        cache_key = key, run[0].chain, tuple(identify_features(inputs))
        if cache_key not in self._transformed:
            actual = take_variables(self._actual[key], locate_features(inputs, self._expected[key]))
            refs = self._bind_features(key, actual)
            if not (steps or run[0].lag):
                return refs
            pipeline = plan_pipeline(inputs, steps, run[0].role)
            ref = ColumnRef(refs[0].dataset, (), (), inputs=refs)
            if steps:
                ref = replace(ref, stages=[pipeline], fills_zeros=pipeline.fills_zeros)
            self._transformed[cache_key] = ref, pipeline.outputs
        ref, outputs = self._transformed[cache_key]
        columns = tuple(locate_features(run, outputs))
        is_whole = columns == tuple(range(sum(variable.size for variable in outputs)))
        features = None if is_whole else to_indexer(columns)
        if run[0].lag:
            self._lagged_key = self._lagged_key or key
        ref = replace(ref, names=[run[0].name], inputs=[ref], stages=())
        return [replace(ref, features=features, lag=run[0].lag)]

    def bind_lags(
        self, schema: FeatureSchema, roles: Mapping[str, Sequence[ColumnRef]]
    ) -> LagStage:
        lagged = [ref for refs in roles.values() for ref in refs if ref.lag]
        stored = lagged[0].inputs[0].inputs[0]
        dataset = list(self.table)[stored.dataset]
        within = None
        if schema.lag_within is not None:
            name = self._resolvers[self._lagged_key].resolve_name(schema.lag_within)
            within = self.bind_column(self._lagged_key, _create_scalar(name), "labels")
        if not (dataset.is_ordered or schema.lag_per_file):
            raise InputError(
                f"{dataset.name} is {dataset.unordered_kind}, whose rows have no order to lag. "
                "Sort it or write it out sorted or, if it has a file for each series, pass "
                "per_file=True."
            )
        anchor = replace(stored, slots=stored.slots[:1])
        return LagStage(max(ref.lag for ref in lagged), anchor, within, schema.lag_per_file)

    def bind_keys(self, period: str | None) -> list[ColumnRef]:
        """Bind `by`. `period` applies to the keys that are dates or, if none is, to the first."""
        keys = self.sides.get("by", [])
        if period is None:
            return [self.bind_column("by", key, "labels") for key in keys]
        stage = functools.partial(grouping.encode_periods, grouping.parse_period(period))
        if not keys:
            raise InputError(
                f"period={period!r} needs by=, which names the column of dates or times."
            )
        dates = [key for key in keys if self._resolvers["by"].get_kind(key.field) is Kind.OTHER]
        return [
            replace(self.bind_column("by", key, "raw"), stages=[stage])
            if key in (dates or keys[:1])
            else self.bind_column("by", key, "labels")
            for key in keys
        ]

    def bind_passthrough(self, selectors: Sequence[str]) -> list[ColumnRef]:
        """Bind the columns of X's dataset that `keep` selects."""
        key, resolver = next(iter(self._resolvers.items()))
        names: list[str] = []
        for selector in selectors:
            matches = selector not in resolver.fields and fnmatch.filter(resolver.fields, selector)
            names += matches or [resolver.resolve_name(selector)]
        return [self.bind_column(key, _create_scalar(name), "raw") for name in dict.fromkeys(names)]

    def validate_requests(self) -> tuple[list[Dataset], frozenset[str]]:
        """Return the datasets to read, and the columns that are absent from some of their files."""
        globs = {
            d: resolver.globs for resolver in self._resolvers.values() for d in resolver.datasets
        }
        lazy_count = sum(isinstance(dataset, SupportsGraphOptimization) for dataset in self.table)
        datasets = []
        optional: set[str] = set()
        for dataset, requests in self.table.items():
            absent = _find_absent_columns(dataset, list(requests)) if self._allow_absent else set()
            optional |= absent
            required = [request for request in requests if request.name not in absent]
            dataset = dataset.select_columns(required, globs[dataset])
            if lazy_count == 1 and isinstance(dataset, SupportsGraphOptimization):
                dataset = dataset.optimize_graph([request.name for request in requests])
            datasets.append(dataset)
        return datasets, frozenset(optional)


def _create_scalar(name: str) -> FeatureGroup:
    return FeatureGroup(name, "", name)


def _get_selection_group(key: str, source: Source) -> object:
    """Return a key that differs for selections that may share columns, though not results."""
    if "." in key or any(step.name == "select" for step in source.steps):
        return key
    return source.lagged and source.lagged.rows


def _is_subset(variables: Sequence[FeatureGroup], others: Sequence[FeatureGroup]) -> bool:
    has_names = {variable.name for variable in variables} <= {other.name for other in others}
    return has_names and set(identify_features(variables)) <= set(identify_features(others))


def _find_absent_columns(dataset: Dataset, requests: Sequence[ColumnRequest]) -> set[str]:
    """Return the scalar numeric columns of `requests` that some file of `dataset` lacks."""
    try:
        dataset.check_columns(requests)
    except InputError:  # `select_columns` reports any other cause
        fragments = [
            fragment for fragment in dataset.fragments if isinstance(fragment, FragmentWithHeader)
        ]
        names = {r.name for r in requests if r.form == "numbers" and r.width is None}
        return {
            name
            for name in names
            if any(fragment.is_column_missing(name) for fragment in fragments)
        }
    return set()
