"""Type aliases for the arguments of the public interface."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray


class Sliceable(Protocol):
    """A Source, or an array, frame or cube of any library."""

    def __getitem__(self, key: Any, /) -> object: ...


class ArrowStream(Protocol):
    def __arrow_c_stream__(self) -> object: ...


class ArrowDataset(Protocol):
    def scanner(self) -> object: ...


Array: TypeAlias = NDArray[Any]
Path: TypeAlias = str | os.PathLike[str]
#: Anything that `read` takes, or a Source. An iterable holds paths, rows or batches.
Data: TypeAlias = Path | Sliceable | ArrowStream | ArrowDataset | Iterable[object]
#: A name, a glob, or a list of those.
Selector: TypeAlias = str | Sequence[str]
#: The data of each role ("x", "y", or "view0", "view1", ...), X first.
Views: TypeAlias = Mapping[str, Data | None]
#: Passed to fsspec, which leaves their types to each store.
StorageOptions: TypeAlias = Mapping[str, Any]
