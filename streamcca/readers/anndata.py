"""AnnData files, stores and objects. Stored elements are read in bands through h5py or zarr.

The anndata package reads a column of `obs` only whole, and takes a second to import on each worker.
"""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from streamcca import config
from streamcca.exceptions import InputError, format_names
from streamcca.readers.arrays import (
    ArrayFileDataset,
    ArrayFileFragment,
    ArrayFragment,
    ColumnFragment,
    CsrFragment,
    build_unwritten_error,
    is_fill_accepted,
)
from streamcca.readers.base import (
    DEFAULTS,
    Batch,
    Batching,
    Dataset,
    Field,
    Fragment,
    Kind,
    Panel,
    ReadOptions,
    SupportsPanels,
    check_chunks,
    check_coordinates,
    check_shape,
)
from streamcca.readers.convert import classify_numpy_dtype, to_arrow
from streamcca.readers.discovery import DIRECTORY, File, open_datasets
from streamcca.readers.files import FileChangedError
from streamcca.readers.hdf5 import check_written, open_hdf5
from streamcca.readers.memory import open_in_memory
from streamcca.schema.features import GENES, FeatureGroup
from streamcca.storage.paths import FileVersion, Location
from streamcca.types import Array

Element = Any  # an array or group of h5py or zarr


def is_array(element: Element) -> bool:
    return hasattr(element, "dtype")


def get_shape(element: Element) -> tuple[int, ...]:
    if is_array(element):
        return tuple(element.shape)
    if "shape" in element.attrs:
        return tuple(map(int, element.attrs["shape"]))
    return tuple(element["codes" if "codes" in element else "values"].shape)


def is_matrix(element: Element) -> bool:
    return element.dtype.kind in "biuf" if is_array(element) else "shape" in element.attrs


def _read_slice(array: Element, start: int, stop: int) -> Array:
    check_chunks(array.name, array.chunks or (), array.dtype.itemsize)
    is_hdf5_text = array.dtype.kind in "OS" and hasattr(array, "asstr")
    return np.asarray((array.asstr() if is_hdf5_text else array)[start:stop,])


def _read_whole_column(element: Element, name: str) -> pa.Array:
    """Read a column that fits in memory: gene names or categories."""
    check_coordinates(name, {element.name: get_shape(element)})
    return _ObsColumn(element, name).load_rows(range(get_shape(element)[0]))


class _ObsColumn(ColumnFragment):
    """A data frame's column: plain, categorical, or with a null mask."""

    def __init__(self, element: Element, name: str) -> None:
        self._element, self.name = element, name

    @property
    def field(self) -> Field:
        element = self._element
        if "categories" in element.attrs or (not is_array(element) and "codes" in element):
            return Field(Kind.LABEL)
        values = element if is_array(element) else element.get("values")
        if values is None:
            return Field(Kind.OTHER)
        return classify_numpy_dtype(values.dtype, values.ndim)._replace(in_globs=False)

    @functools.cached_property
    def _categories(self) -> pa.Array:
        element = self._element
        if is_array(element):  # before anndata 0.8, an attribute of the codes refers to them
            return _read_whole_column(element.file[element.attrs["categories"]], self.name)
        return _read_whole_column(element["categories"], self.name)

    def load_rows(self, rows: range) -> pa.Array:
        element, bounds = self._element, (rows.start, rows.stop)
        if is_array(element) and "categories" not in element.attrs:
            return to_arrow(_read_slice(element, *bounds))
        if is_array(element) or "codes" in element:
            codes = _read_slice(element if is_array(element) else element["codes"], *bounds)
            return pa.DictionaryArray.from_arrays(codes, self._categories, mask=codes < 0)
        values = _read_slice(element["values"], *bounds)
        mask = _read_slice(element["mask"], *bounds)
        return pa.array(values.astype(object) if values.dtype.kind == "T" else values, mask=mask)


def _check_chunks_stored(array: Element, name: str, options: ReadOptions) -> Element:
    """Apply the rule for absent chunks: to HDF5 now, and to the returned Zarr array when read."""
    if hasattr(array, "fillvalue"):
        check_written(array, name, None, options)
        return array
    from streamcca.readers.zarr_storage import ProbedChunks

    def reject_chunk(index: tuple[int, ...]) -> None:
        evidence = f"no chunk of {array.path} is stored at the index {index}"
        raise build_unwritten_error(name, evidence, fill_value)

    fill_value = array.fill_value or 0
    if is_fill_accepted(fill_value, array.dtype, None, options):
        return array
    return ProbedChunks(array, fill_value, reject_chunk)


class _CsrMatrix(CsrFragment):
    def __init__(self, group: Element, name: str, options: ReadOptions) -> None:
        self.name = name
        self.n_rows, self.width = get_shape(group)
        self._data = _check_chunks_stored(group["data"], name, options)
        self._indices = _check_chunks_stored(group["indices"], name, options)
        self._indptr = group["indptr"]

    def load_indptr(self, rows: range) -> Array:
        return _read_slice(self._indptr, rows.start, rows.stop + 1)

    def load_rows(self, rows: range) -> Any:
        indptr = self.load_indptr(rows)
        start, stop = int(indptr[0]), int(indptr[-1])
        if stop - start > len(rows) * self.width:
            raise ValueError("its sparse matrix has more entries than its shape allows")
        data = _read_slice(self._data, start, stop)
        indices = _read_slice(self._indices, start, stop)
        matrix = scipy.sparse.csr_array((data, indices, indptr - start), (len(rows), self.width))
        matrix.check_format()  # SciPy's routines do not check the indices
        return matrix


class _CscMatrix(CsrFragment):
    """Reading any rows takes a pass over the whole matrix, so it is transposed in large chunks."""

    _cached: tuple[range, Any] = range(0), None  # the last chunk's rows, and its CSR matrix

    def __init__(self, group: Element, name: str, options: ReadOptions) -> None:
        self.name = name
        self.n_rows, self.width = get_shape(group)
        transposed = _CsrMatrix(group, name, options)
        self._transposed = transposed.replace(n_rows=self.width, width=self.n_rows)
        chunk_count = 1 + group["data"].shape[0] // config.TRANSPOSED_BAND_VALUES
        self.chunk_rows = max(-(-self.n_rows // chunk_count), 1)

    def read_batches(self, *arguments: Any) -> Iterator[Batch]:
        return CsrFragment.read_batches(self.replace(), *arguments)  # a cache for each reader

    def _load_chunk(self, row: int) -> tuple[range, Any]:
        if row not in self._cached[0]:
            start = row - row % self.chunk_rows
            stop = min(start + self.chunk_rows, self.n_rows)
            bands = self._transposed.iter_bands(0, self.width, Batching(1))
            blocks = [self._transposed.load_rows(band)[:, start:stop] for band in bands]
            self._cached = range(start, stop), scipy.sparse.vstack(blocks, format="csr").T.tocsr()
        return self._cached

    def load_indptr(self, rows: range) -> Array:
        """Return the offsets only up to the end of the chunk, so that no band crosses chunks."""
        chunk, matrix = self._load_chunk(rows.start)
        return matrix.indptr[rows.start - chunk.start : rows.stop - chunk.start + 1]

    def load_rows(self, rows: range) -> Any:
        chunk, matrix = self._load_chunk(rows.start)
        values = matrix[rows.start - chunk.start : rows.stop - chunk.start]
        if rows.stop <= chunk.stop:
            return values
        return scipy.sparse.vstack([values, self.load_rows(range(chunk.stop, rows.stop))], "csr")


def _open_matrix(element: Element, name: str, options: ReadOptions) -> ColumnFragment:
    if is_array(element):
        fragment = ArrayFragment(
            _check_chunks_stored(element, name, options), name, chunks=element.chunks
        )
        fragment.check_size()
        return fragment
    check_shape(name, *get_shape(element))
    if element.attrs.get("encoding-type") == "csr_matrix":
        return _CsrMatrix(element, name, options)
    return _CscMatrix(element, name, options)


class _GuardedColumn(ColumnFragment):
    """Reads `column` through `guard`, which retries and translates errors, in a column `order`."""

    def __init__(
        self, column: ColumnFragment, guard: Callable[[Callable[[], Any]], Any], order: Array | None
    ) -> None:
        self._column, self._guard, self._order, self.width = column, guard, order, column.width

    def iter_bands(self, start: int, stop: int, batching: Batching) -> Iterator[range]:
        while start < stop:  # a new generator for each band, since one does not survive a retry
            band = self._guard(lambda row=start: next(self._column.iter_bands(row, stop, batching)))  # type: ignore[misc]
            yield band
            start = band.stop

    def load_rows(self, rows: range) -> Any:
        values = self._guard(lambda: self._column.load_rows(rows))
        return values if self._order is None else values[:, self._order]


_OBS_NAMES = "obs_names"
_MATRIX = Field(Kind.NUMBER, vector=True, in_globs=True)


def _create_gene_group(names: Iterable[object]) -> FeatureGroup:
    """Suffix repeated `names` with "-1", "-2", ..., as anndata's `var_names_make_unique` does."""
    labels = list(map(str, names))
    used_labels, counts = set(labels), Counter[str]()
    for index, name in enumerate(labels if len(used_labels) < len(labels) else ()):
        while name in counts and labels[index] in used_labels:
            labels[index] = f"{name}-{counts[name]}"
            counts[name] += 1
        used_labels.add(labels[index])
        counts[name] = counts[name] or 1
    return FeatureGroup(GENES, "", GENES, len(labels), labels=tuple(labels))


def _create_missing_layer_error(name: str, layer: str | None, layers: Iterable[str]) -> InputError:
    return InputError(
        f"{name} has no {'X' if layer is None else f'layer {layer!r}'}. Pass one of its layers as "
        f"layer=; it has: {format_names(layers) or 'none'}."
    )


class AnnDataFragment(ArrayFileFragment):
    def __init__(self, file: File, options: ReadOptions) -> None:
        super().__init__(file)
        self._options = options
        with self._open_root() as root:
            self._call_guarded(lambda: self._read_header(root, options.layer))
        self.first = self  # the dataset's first file, which sets the gene order

    def _open_root(self) -> contextlib.AbstractContextManager[Element]:
        return open_hdf5(self.file, "anndata")

    def _call_guarded(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except KeyError as error:
            raise ValueError(f"it lacks an element of AnnData ({error})") from None

    def _read_header(self, root: Element, layer: str | None) -> None:
        if "obs" not in root or is_array(obs := root["obs"]):
            raise InputError(
                f"{self.name} is not AnnData of version 0.7 or later. Write it again with anndata."
            )
        layers = {name: f"layers/{name}" for name in root.get("layers", ())}
        layers = {"raw": "raw/X"} | layers if "raw/X" in root else layers
        path = "X" if layer is None else layers.get(layer)
        if path is None or path not in root:
            raise _create_missing_layer_error(self.name, layer, layers)
        self.chunk_rows = _open_matrix(root[path], self.name, self._options).chunk_rows
        var = root["raw/var" if path == "raw/X" else "var"]
        gene_names = _read_whole_column(var[var.attrs["_index"]], self.name)
        self.genes = _create_gene_group(gene_names.to_pylist())
        self.n_rows = get_shape(root[path])[0]
        if not is_array(root[path]):
            n_values = self.n_rows * (self.genes.width or 0) or 1
            self.density = root[path]["data"].shape[0] / n_values
        self._paths = {str(name): f"obs/{name}" for name in obs.attrs["column-order"]}
        self._paths[_OBS_NAMES] = f"obs/{obs.attrs['_index']}"
        fields = {name: _ObsColumn(root[key], self.name).field for name, key in self._paths.items()}
        widths = {GENES: self.genes.width}
        for name in root.get("obsm", ()):
            if name not in fields and is_matrix(stored := root[f"obsm/{name}"]):
                self._paths[name] = f"obsm/{name}"
                fields[name] = _MATRIX._replace(in_globs=False)
                widths[name] = math.prod(get_shape(stored)[1:])
        self._paths[GENES] = path
        self.fields, self.widths = {GENES: _MATRIX} | fields, widths

    def check_field(self, name: str) -> None:
        super().check_field(name)
        if name == GENES:
            if self.genes.size > self.first.genes.size:
                self.genes.locate_genes(self.first.genes, self.first.name)
            self._find_gene_order()

    def _find_gene_order(self) -> Array | None:
        """Return the column of each gene of the first file, or None if the order is the same."""
        if self.genes.labels == self.first.genes.labels:
            return None
        return np.array(self.first.genes.locate_genes(self.genes, self.name).positions)

    @contextlib.contextmanager
    def open_arrays(self) -> Iterator[Callable[[str], ColumnFragment]]:
        def open_column(name: str) -> ColumnFragment:
            element = root[self._paths[name]]
            if name in self.widths:
                return _open_matrix(element, self.name, self._options)
            return _ObsColumn(element, self.name)

        def open_field(name: str) -> ColumnFragment:
            order = self._find_gene_order() if name == GENES else None
            return _GuardedColumn(
                self._call_guarded(lambda: open_column(name)), self._call_guarded, order
            )

        with self._open_root() as root:
            yield open_field


class _StoreFragment(AnnDataFragment):
    """A Zarr store. anndata always writes one whole, so it counts as one file."""

    def __init__(self, file: File, options: ReadOptions) -> None:
        super().__init__(file, options)
        # Only the metadata is checked after a read, so that no task lists the whole store.
        self._metadata_versions = _read_metadata_versions(file.location)

    def _open_root(self) -> contextlib.AbstractContextManager[Element]:
        return contextlib.nullcontext(_get_node(self.file).open_node())

    def _call_guarded(self, action: Callable[[], Any]) -> Any:
        return _get_node(self.file).call_with_retry(action)

    @contextlib.contextmanager
    def check_version_on_exit(self) -> Iterator[None]:
        yield
        if _read_metadata_versions(self.file.location) != self._metadata_versions:
            raise FileChangedError(f"{self.name} changed while it was being read. Run again.")


def _get_node(file: File) -> Any:
    from streamcca.readers.zarr_storage import Node

    return Node(file.location)


def _read_metadata_versions(store: Location) -> dict[str, FileVersion]:
    """Return the versions of the metadata files of `store`, which each write replaces."""
    versions = {
        name: store.with_suffix(f"/{name}").read_version() for name in ("zarr.json", ".zattrs")
    }
    return {name: file_version for name, file_version in versions.items() if file_version}


def _with_store_version(store: File) -> File:
    location = store.location  # a web server need not list the files
    versions = _read_metadata_versions(location) if location.is_http else location.read_versions()
    return store._replace(file_version=FileVersion.from_files(versions))


class AnnDataset(ArrayFileDataset):
    """Files or stores with the same genes, in any order."""

    def __init__(self, name: str, files: Sequence[File], options: ReadOptions) -> None:
        versioned = [_with_store_version(f) if f.file_version == DIRECTORY else f for f in files]
        super().__init__(name, versioned, options)
        self._stores = {
            f.name
            for f in files
            if f.file_version == DIRECTORY or f.location.url.startswith("zip://")
        }

    def open_fragment(self, file: File) -> AnnDataFragment:
        fragment_class = _StoreFragment if file.name in self._stores else AnnDataFragment
        return fragment_class(file, self.options)

    @functools.cached_property
    def fragments(self) -> list[AnnDataFragment]:  # type: ignore[override]
        fragments = super().fragments
        return [fragment.replace(first=fragments[0]) for fragment in fragments]

    def get_feature_group(self, name: str) -> FeatureGroup:
        return self.fragments[0].genes if name == GENES else super().get_feature_group(name)

    def get_row_labels(self) -> str:
        return _OBS_NAMES


class _MatrixDataset(SupportsPanels):
    """X, a layer or an entry of `obsm`, which is opened on first use like any other array."""

    def __init__(self, name: str, matrix: Any, variable: FeatureGroup, index: Any) -> None:
        self.name, self._matrix, self._variable, self._index = name, matrix, variable, index
        self.fields = {variable.field: _MATRIX._replace(in_globs=variable.field == GENES)}

    @functools.cached_property
    def _array(self) -> Dataset | None:
        is_backed = hasattr(self._matrix, "group")
        options = ReadOptions(sample_dims=(0,)) if len(self._matrix.shape) > 2 else DEFAULTS
        return None if is_backed else open_datasets(self._matrix, options, self.name)[0]

    @functools.cached_property
    def fragments(self) -> Sequence[Fragment]:  # type: ignore[override]
        if self._array:
            return self._array.fragments
        return [_open_matrix(self._matrix.group, self.name, DEFAULTS)]

    def get_width(self, name: str) -> int | None:
        return self._variable.width

    def get_feature_group(self, name: str) -> FeatureGroup:
        return self._variable

    def get_row_labels(self) -> Any:
        return self._index

    def split_panels(self, column_count: int) -> list[Panel] | None:
        if isinstance(self._array, SupportsPanels):
            return self._array.split_panels(column_count)
        return None


def open_object(name: str, data: Any, options: ReadOptions) -> list[Dataset]:
    layers = [layer for layer in data.layers if layer is not None]  # None is X, since anndata 0.13
    layers += ["raw"] if data.raw is not None else []
    if options.layer is None or options.layer in data.layers:
        owner, matrix = data, data.X if options.layer is None else data.layers[options.layer]
    else:
        owner, matrix = data.raw, data.raw.X if options.layer in layers else None
    if matrix is None:
        raise _create_missing_layer_error(name, options.layer, layers)
    obs = data.obs if hasattr(data.obs, "assign") else data.obs.to_memory()
    table = open_in_memory(obs.assign(**{_OBS_NAMES: data.obs_names}), name)
    fields = {key: field._replace(in_globs=False) for key, field in table.fields.items()}
    genes = _MatrixDataset(name, matrix, _create_gene_group(owner.var_names), data.obs_names)
    datasets = [genes, table.replace(fields=fields)]
    for key, values in data.obsm.items():
        if key not in fields and getattr(values, "dtype", np.dtype("O")).kind in "biuf":
            variable = FeatureGroup(key, "", key, int(np.prod(values.shape[1:])))
            datasets.append(_MatrixDataset(name, values, variable, data.obs_names))
    return datasets
