"""The table of formats: how each input is recognized, and which Dataset reads it.

To add a format, write its Dataset and add a row. If several rows match, the first is used.
"""

import dataclasses
import fnmatch
import functools
from collections.abc import Callable, Collection

from streamcca.storage.paths import Location

#: `sample_dims` has two forms, and a format accepts one: dimension names or these.
SAMPLE_AXES = "sample_dims with axis numbers"


@dataclasses.dataclass(frozen=True)
class Format:
    name: str  # for messages
    # "module:callable" in `readers`, imported on first use. It is called with (name, data,
    # options), where data is a list of File or the object, and gives a Dataset or a list of them.
    opener: str = ""
    options: tuple[str, ...] = ()  # those of `read` that apply
    suffixes: tuple[str, ...] = ()  # of its files, before any suffix of compression
    loose_suffixes: tuple[str, ...] = ()  # which count only in a file that is passed by name
    magic: tuple[bytes, ...] = ()  # what its files start with
    markers: tuple[str, ...] = ()  # globs, any of which makes a directory one store
    has_log: bool = False  # its directory also holds deleted files, which only the log identifies
    data_directory: str = ""  # the subdirectory that holds its data files
    test: Callable[[object], bool] | None = None  # for an object
    is_lazy: bool = True  # using it means reading or computing, so results are lazy too
    remedy: str = "Convert it to Parquet"  # if it has no opener


@functools.cache
def _list_ancestors(cls: type) -> frozenset[str]:
    bases = [(base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__]
    return frozenset(name for package, base in bases for name in (package, f"{package}.{base}"))


def list_class_names(data: object) -> frozenset[str]:
    """Return the class of `data` and its bases, each as "package" and "package.Class"."""
    return _list_ancestors(data.__class__)  # type: ignore[arg-type]


def create_type_test(*class_names: str) -> Callable[[object], bool]:
    """Return a predicate for instances of any "package" or "package.Class", with no import."""
    return lambda data: not list_class_names(data).isdisjoint(class_names)


def _create_attribute_test(attribute: str) -> Callable[[object], bool]:
    return lambda data: hasattr(type(data), attribute)


def _is_list_of_batches(data: object) -> bool:
    first = data[0] if isinstance(data, list | tuple) and data else None
    return len(getattr(first, "shape", ())) > 1


_CSV = ("encoding", "separator", "decimal", "thousands", "header_line", "quoting")
_CUBE = ("sample_dims", "feature_weights")
_CHUNKED = ("absent_chunks",)
_ARRAY = (SAMPLE_AXES,)
_TABLE = ("filter", "version")

# Preferred if a directory holds several formats, and detected in files without a known suffix.
DEFAULT = Format(
    "Parquet",
    "parquet:ParquetDataset",
    ("filter",),
    suffixes=("parquet", "parq", "pq", "pqt"),
    magic=(b"PAR1",),
)
IN_MEMORY = Format("Data in memory", "memory:open_memory", _ARRAY, is_lazy=False)

FILES = (
    DEFAULT,
    Format(
        "CSV",
        "csv:CsvDataset",
        _CSV,
        suffixes=("csv", "tsv"),
        loose_suffixes=("txt", "tab", "dat"),
    ),
    Format(".npy", "arrays:NpyDataset", _ARRAY, suffixes=("npy",), magic=(b"\x93NUMPY",)),
    Format(
        "NetCDF or HDF5",
        "netcdf:open_files",
        _CUBE + _CHUNKED,
        suffixes=("nc", "nc4", "cdf", "h5", "hdf5", "he5"),
        magic=(b"\x89HDF", b"CDF\x01", b"CDF\x02", b"CDF\x05"),
    ),
    Format(
        "AnnData",
        "anndata:AnnDataset",
        ("layer", *_CHUNKED),
        suffixes=("h5ad",),
        magic=(b"\x89HDF",),
        markers=("varm/zarr.json", "varm/.zgroup"),
    ),
    Format(
        "Zarr",
        "zarr:open_files",
        _CUBE + _CHUNKED,
        suffixes=("zarr",),  # as in .zarr.zip
        markers=("zarr.json", ".zarray", ".zgroup"),
    ),
    Format("zip archive", "zarr:open_files", _CUBE + _CHUNKED, magic=(b"PK\x03\x04",)),
    Format("Delta table", "delta:open_directory", _TABLE, markers=("_delta_log",), has_log=True),
    Format(
        "Iceberg table",
        "iceberg:open_path",
        _TABLE,
        suffixes=("metadata.json",),
        markers=("metadata/*.metadata.json",),
        has_log=True,
        data_directory="data",
    ),
    # Listed only so that error messages can name them.
    Format(
        "Hudi table",
        markers=(".hoodie",),
        has_log=True,
        remedy="Pass its live files as a list, or its Arrow batches",
    ),
    Format(
        "Arrow IPC",
        suffixes=("feather", "arrow", "ipc"),
        magic=(b"ARROW1", b"FEA1"),
        remedy="Pass pyarrow.dataset.dataset(path, format='arrow')",
    ),
    Format(
        "ORC",
        suffixes=("orc",),
        magic=(b"ORC",),
        remedy="Pass pyarrow.dataset.dataset(path, format='orc')",
    ),
    Format("Avro", suffixes=("avro",), magic=(b"Obj\x01",)),
    Format("JSON", suffixes=("json", "jsonl", "ndjson")),
    Format("Excel", suffixes=("xlsx", "xlsm", "xls"), remedy="Save it as CSV"),
    Format("NumPy archive", suffixes=("npz",), remedy="Pass one of the arrays of numpy.load(path)"),
    Format("pickle", suffixes=("pkl", "pickle", "joblib", "pt")),
    Format("R data", suffixes=("rds", "rda", "rdata")),
    Format("MATLAB", suffixes=("mat",), magic=(b"MATLAB",)),
    Format("SQLite", suffixes=("sqlite",), magic=(b"SQLite f",)),
    Format(
        "GRIB",
        suffixes=("grib", "grib2", "grb", "grb2"),
        magic=(b"GRIB",),
        remedy="Open it with xarray and pass the Dataset",
    ),
    Format("encrypted Parquet", magic=(b"PARE",), remedy="Pass a pyarrow dataset with its keys"),
    Format("HTML", magic=(b"<!DOCTYP", b"<!doctyp", b"<html"), remedy="Pass the data's own URL"),
    Format("gzip", magic=(b"\x1f\x8b",), remedy="Unpack it or, if it is CSV, name it *.csv.gz"),
)

OBJECTS = (
    dataclasses.replace(
        IN_MEMORY,
        test=create_type_test(
            "numpy",
            "pandas.DataFrame",
            "pandas.Series",
            "polars.DataFrame",
            "polars.Series",
            "pyarrow._Tabular",
            "pyarrow.ChunkedArray",
        ),
    ),
    Format("Zarr", "zarr:open_object", _CUBE + _CHUNKED, test=create_type_test("zarr")),
    Format("xarray objects", "cubes:open_xarray", _CUBE, test=create_type_test("xarray")),
    Format(
        "AnnData",
        "anndata:open_object",
        ("layer",),
        test=create_type_test("anndata.AnnData"),
        is_lazy=False,
    ),
    Format("HDF5 datasets", "hdf5:open_object", _CHUNKED, test=create_type_test("h5py")),
    Format(
        "Delta table", "delta:open_object", _TABLE, test=create_type_test("deltalake.DeltaTable")
    ),
    Format(
        "Iceberg table", "iceberg:open_object", _TABLE, test=create_type_test("pyiceberg.Table")
    ),
    Format(
        "Dask arrays", "dask_collections:open_array", _ARRAY, test=create_type_test("dask.Array")
    ),
    Format("Dask data frames", "dask_collections:DaskFrameDataset", test=create_type_test("dask")),
    Format("Arrow datasets", "memory:open_arrow_dataset", test=_create_attribute_test("scanner")),
    Format(
        "lazy polars frames", "memory:open_polars", test=_create_attribute_test("collect_batches")
    ),
    Format("streams", "memory:open_batches", _ARRAY, test=create_type_test("streamcca.Stream")),
    Format("streams", "memory:open_batches", _ARRAY, test=_create_attribute_test("__next__")),
    Format("lists of batches", "memory:open_batches", _ARRAY, test=_is_list_of_batches),
    Format(
        "Arrow streams",
        "memory:open_arrow_stream",
        test=_create_attribute_test("__arrow_c_stream__"),
    ),
)

MAGIC_BYTES = 8
BY_NAME = {format.name: format for format in reversed(FILES)}
_BY_SUFFIX = {suffix: format for format in reversed(FILES) for suffix in format.suffixes}
_COMPRESSIONS = {"gz", "gzip", "bz2", "xz", "zst", "zstd", "lz4", "zip", "snappy", "br", "brotli"}


def find_by_object(data: object) -> Format:
    return next((format for format in OBJECTS if format.test and format.test(data)), IN_MEMORY)


def is_compressed(name: str) -> bool:
    return name.lower().rpartition(".")[2] in _COMPRESSIONS


def split_suffixes(name: str) -> tuple[str, str]:
    """Return the last two suffixes of `name` joined, and the last alone, ignoring compression."""
    parts = name.lower().split(".")[1:]
    if parts and parts[-1] in _COMPRESSIONS:
        parts.pop()
    return ".".join(parts[-2:]), parts[-1] if parts else ""


def find_by_name(name: str) -> Format | None:
    double, single = split_suffixes(name)
    return _BY_SUFFIX.get(double) or _BY_SUFFIX.get(single)


def has_data_suffix(name: str) -> bool:
    """Return whether either of the last two suffixes of `name` is that of a readable format."""
    formats = map(_BY_SUFFIX.get, name.lower().split(".")[1:][-2:])
    return any(format and format.opener for format in formats)


def find_by_content(name: str, start: bytes) -> Format | None:
    """Return the format of a file passed by name, from its first bytes or a loose suffix."""
    suffix = split_suffixes(name)[1]
    by_magic = [format for format in FILES if start.startswith(format.magic)]
    by_suffix = [format for format in FILES if suffix in format.loose_suffixes]
    return min(by_magic + by_suffix, key=lambda format: not format.opener, default=None)


def find_by_markers(
    directory: Location, names: Collection[str] | None = None, among: Collection[Format] = FILES
) -> Format | None:
    """Return the format whose marker `directory` holds. Passing its `names` saves requests."""
    for format in among:
        for marker in format.markers:
            if names is not None and marker.partition("/")[0] not in names:
                continue
            if names is not None and "/" not in marker:
                return format
            subdirectory, _, pattern = marker.rpartition("/")
            if "*" not in pattern:
                exists = directory.with_suffix(f"/{marker}").exists()
            else:
                listed = directory.with_suffix(f"/{subdirectory}").list_names()
                exists = bool(fnmatch.filter(listed, pattern))
            if exists:
                return format
    return None
