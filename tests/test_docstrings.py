"""The reference: every public name is in it, is documented, and has examples that run."""

import dataclasses
import doctest
import inspect
import pkgutil
import re
import shutil

import matplotlib.pyplot as plt
import pytest
from helpers import PENGUINS, ROOT

import streamcca as sc
from streamcca.models import MODEL_CLASSES

PAGES = "".join(page.read_text() for page in sorted((ROOT / "docs/reference").glob("*.md")))
SETUP = re.search(r"```python\n(.*?)```", PAGES, re.DOTALL)[1]
# Each object in the reference, with the members that it is limited to.
ENTRIES = {
    path: (pkgutil.resolve_name(path), re.findall(r"\w+", members))
    for path, members in re.findall(
        r"^::: (\S+)(?:\s+options:\s+members: \[([^]]*)\])?", PAGES, re.M
    )
}


def get_members(owner, listed):
    names = listed or [name for name in vars(owner) if not name.startswith("_")]
    return {name: getattr(owner, name, None) for name in names} if inspect.isclass(owner) else {}


PUBLIC = {path: owner for path, (owner, _) in ENTRIES.items()} | {
    f"{path}.{name}": member
    for path, entry in ENTRIES.items()
    for name, member in get_members(*entry).items()
    if (inspect.isfunction(member) or inspect.ismethod(member))
    and member.__module__.startswith("streamcca")
}


def get_section(thing, title):
    found = re.search(
        rf"^{title}\n-+\n(.*?)(?=^\w+\n-+$|\Z)", inspect.cleandoc(thing.__doc__ or ""), re.S | re.M
    )
    return found[1] if found else ""


def parse_entries(thing, title):
    heads = re.findall(r"^(\S[^:\n]*)", get_section(thing, title), re.M)
    return {name for head in heads for name in re.findall(r"\w+", head)}


def test_reference_lists_public_names():
    names = {*sc.__all__, *(f"plot.{name}" for name in sc.plot.__all__)} - {"plot", *MODEL_CLASSES}
    assert {f"streamcca.{name}" for name in names} <= ENTRIES.keys()
    assert set(MODEL_CLASSES.values()) <= {owner for owner, _ in ENTRIES.values()}


@pytest.mark.parametrize("path", PUBLIC)
def test_docstring_examples_run(path, tmp_path, monkeypatch):
    shutil.copy(PENGUINS, tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(SETUP, names := {})
    examples = doctest.DocTestParser().get_doctest(
        get_section(PUBLIC[path], "Examples"), names, path, None, 0
    )
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples)
    plt.close("all")
    assert attempted and not failed


@pytest.mark.parametrize("path", [p for p, each in PUBLIC.items() if inspect.isroutine(each)])
def test_docstring_describes_parameters_and_returns(path):
    signature = inspect.signature(PUBLIC[path])
    assert parse_entries(PUBLIC[path], "Parameters") == signature.parameters.keys() - {"self"}
    assert get_section(PUBLIC[path], "Returns") or signature.return_annotation in (None, "None")


@pytest.mark.parametrize("path", [p for p, each in PUBLIC.items() if inspect.isclass(each)])
def test_docstring_describes_attributes(path):
    owner, listed = ENTRIES[path]
    described = parse_entries(owner, "Attributes") | parse_entries(owner, "Parameters")
    for name, member in get_members(owner, listed).items():
        has_own = isinstance(member, property) and not name.endswith("_") and member.__doc__
        assert name in described or f"{path}.{name}" in PUBLIC or has_own or name.startswith("set_")


@pytest.mark.parametrize("name", MODEL_CLASSES)
def test_estimator_exposes_only_documented_names(name):
    estimator, model = getattr(sc, name), MODEL_CLASSES[name]
    options = {field.name for field in dataclasses.fields(estimator)}
    assert estimator.__doc__ == model.__doc__ and parse_entries(estimator, "Parameters") == options
    results = {f"{result}_" for result in model._get_results()}
    assert parse_entries(estimator, "Attributes") <= results
    documented = set(options)
    for owner, _ in ENTRIES.values():
        if owner in model.__mro__:
            documented |= parse_entries(owner, "Attributes") | get_members(owner, ()).keys()
    public = {member for member in dir(estimator) if not member.startswith(("_", "set_"))}
    assert results <= public <= documented | {"get_params", "get_metadata_routing"}
