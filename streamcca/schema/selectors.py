"""Resolve names and globs to feature groups, and assign their roles."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from streamcca.exceptions import InputError, build_unknown_column_error, format_names
from streamcca.schema.features import COVARIATES, GENES, FeatureGroup


def is_glob(selector: str) -> bool:
    return any(character in selector for character in "*?[")


@dataclass
class ColumnCatalog:
    """Resolves names and globs, alike for the columns of a source and of statistics."""

    name: str  # for messages
    entries: Mapping[str, Callable[[], list[FeatureGroup]]]  # by name; called only when selected
    numeric: Sequence[str]  # the names that globs may select
    vectors: Sequence[str]  # the names that have several features
    fold: Callable[[str], str] = str  # maps equivalent names to one key
    left_out: list[str] = dataclasses.field(default_factory=list)  # matched, but not numeric
    globs: list[str] = dataclasses.field(default_factory=list)  # that have been resolved

    @classmethod
    def from_variables(cls, name: str, variables: Iterable[FeatureGroup]) -> ColumnCatalog:
        """Return a catalog of `variables` that are already resolved."""
        by_name: dict[str, list[FeatureGroup]] = {}
        for variable in variables:
            by_name.setdefault(variable.name, []).append(variable)
        return cls(
            name,
            {name: functools.partial(list, group) for name, group in by_name.items()},
            numeric=[name for name, group in by_name.items() if group[0].levels is None],
            vectors=[name for name, group in by_name.items() if group[0].width is not None],
        )

    def match_selectors(
        self, selectors: Sequence[str] | None, reserved: Sequence[FeatureGroup] = ()
    ) -> list[FeatureGroup]:
        """Return what `selectors` match. Globs, and None for all, skip the `reserved` features."""
        by_folded = {self.fold(name): name for name in self.entries}
        selected: list[FeatureGroup] = []
        for selector in ["*"] if selectors is None else selectors:
            name = selector if selector in self.entries else by_folded.get(self.fold(selector))
            if name is not None and selectors is not None:
                matched = self.entries[name]()
            elif features := self._match_features(selector, str.__eq__):
                matched = features
            elif is_glob(selector):
                matched = self._match_glob(selector, reserved, is_required=selectors is not None)
            else:
                raise build_unknown_column_error(selector, self._list_names(), self.name)
            selected += matched
        return _remove_duplicates(selected)

    def _list_names(self) -> list[str]:
        """Return the names to suggest in a message."""
        unnamed = [v for n in self.vectors if not n or GENES in n for v in self.entries[n]()]
        names = [name for name in self.entries if name and GENES not in name]
        return names + [name for variable in unnamed for name in variable.features[:1000]]

    def _match_glob(
        self, pattern: str, reserved: Sequence[FeatureGroup], is_required: bool
    ) -> list[FeatureGroup]:
        folded = self.fold(pattern)
        numeric = set(self.numeric)
        self.globs.append(folded)
        names = [name for name in self.entries if fnmatch.fnmatchcase(self.fold(name), folded)]
        names = [name for name in names if GENES not in name or pattern == "*"]
        used = {variable.name for variable in reserved}
        self.left_out += [name for name in names if name not in numeric and name not in used]
        matched = [v for name in names if name in numeric for v in self.entries[name]()]
        matched = subtract_variables(
            matched or self._match_features(pattern, fnmatch.fnmatchcase), reserved
        )
        if is_required and not matched:
            raise InputError(
                f"{pattern!r} matches no unused numeric column of {self.name}. "
                f"It has: {format_names(self._list_names(), 20)}."
            )
        return matched

    def _match_features(
        self, selector: str, matches: Callable[[str, str], bool]
    ) -> list[FeatureGroup]:
        """Return the single features of vectors, such as `emb.3` or `x7`, that match `selector`."""
        matched = []
        for name in self.vectors:
            if GENES in name and matches is str.__eq__:  # thousands may be selected by name
                genes = ((v, v.find_gene(selector)) for v in self.entries[name]())
                matched += [
                    variable.take_positions([index])
                    for variable, index in genes
                    if index is not None
                ]
            elif (GENES in name or selector.startswith(name)) and selector != "*":
                for variable in self.entries[name]():
                    pairs = zip(variable.positions, variable.features, strict=True)
                    if positions := [i for i, feature in pairs if matches(feature, selector)]:
                        matched.append(variable.take_positions(positions))
        return matched


def subtract_variables(
    variables: Iterable[FeatureGroup], reserved: Iterable[FeatureGroup]
) -> list[FeatureGroup]:
    """Return `variables` without the features of `reserved`."""
    used: dict[str, set[int]] = {}
    for variable in reserved:
        used.setdefault(variable.name, set()).update(variable.positions)
    return [remaining for variable in variables if (remaining := _remove_used(variable, used))]


def _remove_used(variable: FeatureGroup, used: Mapping[str, set[int]]) -> FeatureGroup | None:
    if variable.name not in used:
        return variable
    positions = [index for index in variable.positions if index not in used[variable.name]]
    return variable.take_positions(positions) if positions else None


def _remove_duplicates(variables: Sequence[FeatureGroup]) -> list[FeatureGroup]:
    """Drop repeated features, and merge adjacent ones of one list column."""
    if len({variable.name for variable in variables}) == len(variables):
        return list(variables)
    result: list[FeatureGroup] = []
    used: dict[str, set[int]] = {}
    for variable in variables:
        if remaining := _remove_used(variable, used):
            used.setdefault(remaining.name, set()).update(remaining.positions)
            if result and result[-1].name == remaining.name:
                remaining = remaining.take_positions(
                    [*result.pop().positions, *remaining.positions]
                )
            result.append(remaining)
    return result


def check_no_overlap(variables: Sequence[FeatureGroup]) -> None:
    """Reject a feature of one table that has two roles."""
    earlier: dict[str, list[FeatureGroup]] = {}
    for variable in variables:
        for other in earlier.setdefault(variable.name, []):
            if shared := sorted(set(other.positions) & set(variable.positions)):
                names = variable.take_positions(shared).features or [variable.name]
                raise InputError(
                    f"{format_names(names)} is selected both as {other.role} and as "
                    f"{variable.role}. Give each column one role."
                )
        earlier[variable.name].append(variable)


def merge_covariates(
    by_view: Mapping[str, Sequence[FeatureGroup]], views: Sequence[str]
) -> list[FeatureGroup]:
    """Merge the covariates `by_view` into one role, in which each feature occurs once."""
    if unknown := [view for view in by_view if view not in views]:
        raise InputError(
            f"covariates has the key {unknown[0]!r}, but the views are "
            f"{format_names(map(repr, views))}."
        )
    views_by_feature: dict[tuple[FeatureGroup, int], list[str]] = {}
    for view in (view for view in views if view in by_view):
        for variable in by_view[view]:
            whole = replace(variable, role=COVARIATES, indices=None, views=None)
            for position in variable.positions:
                views_by_feature.setdefault((whole, position), []).append(view)
    groups: dict[FeatureGroup, list[int]] = {}
    for (whole, position), view_names in views_by_feature.items():
        shared = None if len(view_names) == len(views) else tuple(view_names)
        groups.setdefault(replace(whole, views=shared), []).append(position)
    return [variable.take_positions(positions) for variable, positions in groups.items()]


def assign_roles(
    catalog: ColumnCatalog,
    selectors: Mapping[str, Sequence[str] | None],
    reserved: Sequence[FeatureGroup] = (),
    dropped: Mapping[str, Sequence[FeatureGroup]] | None = None,
) -> dict[str, list[FeatureGroup]]:
    """Resolve the selectors of several roles against one table.

    Globs skip `reserved` and the covariates, and a view without selectors skips the other views.
    Any other overlap is an error.
    """
    selected: dict[str, list[FeatureGroup]] = {}
    for role in sorted(selectors, key=lambda role: (role != COVARIATES, selectors[role] is None)):
        requested = selectors[role]
        others = [v for r in selected if selectors[r] is not None for v in selected[r]]
        skipped = [*reserved, *(others if requested is None else selected.get(COVARIATES, ()))]
        matched = catalog.match_selectors(requested, skipped)
        if dropped and role in dropped:
            matched = subtract_variables(matched, dropped[role])
        selected[role] = [replace(variable, role=role) for variable in matched]
        if not selected[role]:
            message = f"{catalog.name} has no numeric column left for {role}."
            if catalog.left_out:
                names = format_names(dict.fromkeys(catalog.left_out))
                message += f" These are used only when selected by name: {names}."
            raise InputError(message)
    check_no_overlap([variable for variables in selected.values() for variable in variables])
    return {role: selected[role] for role in selectors}


def identify_features(variables: Iterable[FeatureGroup]) -> Iterator[tuple[str, int]]:
    """Yield the stored column and the position in it of each feature, whatever its lag."""
    for variable in variables:
        origin = variable.field or f"\0{variable.name.partition('.lag')[0]}"
        yield from zip(itertools.repeat(origin), variable.positions)


def locate_features(subset: Iterable[FeatureGroup], variables: Iterable[FeatureGroup]) -> list[int]:
    """Return the index of each feature of `subset` among those of `variables`."""
    indices = {feature: index for index, feature in enumerate(identify_features(variables))}
    return [indices[feature] for feature in identify_features(subset)]


def take_variables(variables: Sequence[FeatureGroup], columns: Iterable[int]) -> list[FeatureGroup]:
    """Return the features of `variables` at the indices `columns`. A category counts as one."""
    owners = [(index, position) for index, v in enumerate(variables) for position in v.positions]
    runs = itertools.groupby(map(owners.__getitem__, columns), lambda owner: owner[0])
    return [variables[index].take_positions(position for _, position in run) for index, run in runs]
