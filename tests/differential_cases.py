"""Draw a combination of options from a seed, generate its rows, and store them in its format.

The numbers are the same in every format: X and y hold values that `Case.dtype` represents exactly.
"""

import dataclasses
import random

import dask.array
import dask.dataframe
import deltalake
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse
import xarray as xr
import zarr

import streamcca as sc

TABLE_FORMATS = ["pandas", "arrow", "parquet", "csv", "delta", "stream", "dask_frame"]
STORE_FORMATS = ["zarr", "hdf5", "netcdf"]  # named arrays
MATRIX_FORMATS = ["numpy", "sparse", "dask_array"]  # each argument is an object of its own
FILE_FORMATS = ["parquet", "csv", "delta", *STORE_FORMATS]
# How often each is drawn. The formats that are slow to open are rarer.
FORMAT_WEIGHTS = {"parquet": 8, "csv": 4, "delta": 3, "zarr": 2, "hdf5": 2, "netcdf": 1}
FORMAT_WEIGHTS |= {"pandas": 4, "arrow": 2, "stream": 4, "dask_frame": 1}
FORMAT_WEIGHTS |= {"numpy": 5, "sparse": 5, "dask_array": 3}
SENTINEL, UNUSED_FILL_VALUE = 255, 254
CLIP_BOUNDS = np.array([0, 190])
FILTER = "selector >= 2"
Y_COLUMNS = ["y0", "y1", "y2"]


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    format: str
    dtype: str
    offset: int  # added to X and y
    row_count: int
    column_count: int  # of X
    file_count: int
    chunk_rows: int
    incomplete: tuple  # some of "x", "y" and "sides": the weights, groups and covariates
    null_encoding: str  # "nan", "null" or "sentinel"
    weights: str | None
    groups: str | None
    missing: str
    step: str | None
    lags: tuple
    lag_scope: str | None  # "per_file" or "within"
    covariates: str | None
    has_filter: bool
    model: str
    scale: bool
    solver: str
    kernel: str
    scheduler: str
    has_small_tasks: bool

    @property
    def x_columns(self):
        return [f"x{index}" for index in range(self.column_count)]

    @property
    def covariates_by_view(self):
        """The names of the covariates of each view that the model has."""
        x, y = {
            None: ([], []),
            "numeric": (["z"], ["z"]),
            "category": (["z", "site"], ["z", "site"]),
            "by_view": (["z"], ["z", "site"]),
        }[self.covariates]
        return {"x": x} if self.model == "PCA" else {"x": x, "y": y}

    @property
    def covariate_names(self):
        return max(self.covariates_by_view.values(), key=len)


def draw_case(seed):
    generator = random.Random(seed)

    def draw(*values, weights=None):
        return generator.choices(values, weights)[0]

    format = draw(*FORMAT_WEIGHTS, weights=FORMAT_WEIGHTS.values())
    dtype = draw("float64", "float64", "float32", "int64", "int16", "uint8")
    # Tall; wider than the rows and than iteration takes whole; long enough for float32 products.
    row_count, column_count = draw((90, 4), (50, 132), (2400, 5), weights=[10, 2, 1])
    null_encodings = ["sentinel"]
    if dtype.startswith("float"):
        null_encodings += ["nan", "nan"]
    if format in (*TABLE_FORMATS, "netcdf"):
        null_encodings += ["null", "null"]
    missing = draw("error", "drop", "drop", "mean", "mean", "pairwise")
    incomplete = draw((), ("x",), ("y",), ("x", "y"), ("sides",), ("x", "y", "sides"))
    if missing == "error":
        incomplete = draw((), incomplete, weights=[3, 1])
    lags = draw((), (), (), (1,), (3,), (0, 2))
    lag_scopes = [None, None]
    if lags and format in FILE_FORMATS:
        lag_scopes += ["per_file"] * (6 if format == "delta" else 1)
    if lags and format not in MATRIX_FORMATS:
        lag_scopes += ["within"]
    solver = draw("covariance", "covariance", "auto", "gram", "iterative")
    if solver == "gram" and row_count > 1000:
        row_count = 300
    has_offset = dtype.endswith("64") and format != "sparse"
    return Case(
        seed=seed,
        format=format,
        dtype=dtype,
        offset=draw(0, 0, 100_000) if has_offset else 0,
        row_count=row_count + generator.randrange(20),
        column_count=column_count,
        file_count=draw(1, 2) if format in STORE_FORMATS else draw(1, 2, 3),
        chunk_rows=draw(row_count // 9, row_count // 3, 2 * row_count),
        incomplete=incomplete,
        null_encoding=draw(*null_encodings),
        weights=draw(None, None, "whole", "fractional"),
        groups=draw(None, "by", None if lags else "folds"),
        missing=missing,
        step=draw(None, None, None, "log1p", "sqrt", "clip", "normalize", "snv"),
        lags=lags,
        lag_scope=draw(*lag_scopes),
        covariates=draw(None, None, "numeric", "category", "by_view"),
        has_filter=generator.random() < (0.35 if format in ("parquet", "delta") else 0.01),
        model=draw("PCA", "CCA", "PLSSVD", "Ridge"),
        scale=draw(False, True),
        solver=solver,
        kernel=draw("numpy", "compiled"),
        scheduler=draw("synchronous", "threads", "cluster", weights=[6, 7, 1]),
        has_small_tasks=row_count < 1000 and draw(False, True),
    )


def generate_rows(case):
    """Return the rows as float64, with NaN for each missing value."""
    rng = np.random.default_rng(case.seed)
    count, names = case.row_count, case.x_columns + Y_COLUMNS
    site, z = np.arange(count) % 3, rng.normal(size=count)
    factors = np.column_stack([rng.normal(size=(count, 2)) * [2, 1], z, site / 2])
    signal = factors @ rng.normal(size=(4, len(names))) + rng.normal(size=(count, len(names)))
    values = np.clip(60 + 6 * signal, 1, 120)
    if case.format == "sparse":
        values[:, 1 : case.column_count] *= rng.random((count, case.column_count - 1)) < 0.3
    values[:, 0] += 125  # so that no row is constant or sums to 0
    columns = dict(zip(names, (values + case.offset).astype(case.dtype).T, strict=True))
    columns["w"] = rng.choice([0, 1, 1, 2, 3], count) / (2 if case.weights == "fractional" else 1)
    columns |= {"z": z, "site": site, "g": rng.integers(3, size=count)}
    columns = {name: column.astype(float) for name, column in columns.items()}
    side_columns = ["w", "z", "site", "g"] if case.format in TABLE_FORMATS else ["w", "z"]
    for role in case.incomplete:
        candidates = {"x": case.x_columns, "y": Y_COLUMNS, "sides": side_columns}[role]
        row_indices = rng.choice(count, count // 10, replace=False)
        for row in [*row_indices, *row_indices[::2]]:  # half of them may lack two values
            columns[candidates[rng.integers(len(candidates))]][row] = np.nan
    columns["selector"] = rng.integers(8, size=count)
    columns["file"] = np.arange(count) * case.file_count // count
    return pd.DataFrame(columns)


def encode_matrix(case, values):
    """Return X or y in the case's type, with its missing values as NaN or the sentinel."""
    fill_value = np.nan if case.null_encoding == "nan" else SENTINEL
    return np.nan_to_num(values, nan=fill_value).astype(case.dtype, order="CF"[case.seed % 2])


def build_table(case, rows):
    names, columns = case.x_columns + Y_COLUMNS, {}
    for name, values in zip(names, rows[names].to_numpy().T, strict=True):
        mask = np.isnan(values) if case.null_encoding == "null" else None
        columns[name] = pa.array(encode_matrix(case, values), mask=mask)
    for name in ("w", "z", "selector"):
        columns[name] = pa.array(rows[name].to_numpy(), from_pandas=True)
    for name in ("site", "g"):
        columns[name] = pa.array(map({0: "a", 1: "b", 2: "c"}.get, rows[name]), pa.string())
    return pa.table(columns)


def build_frame(case, rows):
    types = pd.ArrowDtype if case.null_encoding == "null" else None
    return build_table(case, rows).to_pandas(types_mapper=types)


def build_arrays(case, rows):
    views = {"x": case.x_columns, "y": Y_COLUMNS}
    arrays = {
        role: encode_matrix(case, rows[columns].to_numpy()) for role, columns in views.items()
    }
    arrays |= {name: rows[name].to_numpy() for name in ("w", "z")}
    arrays |= {name: rows[name].to_numpy(int) for name in ("site", "g")}
    if case.format in MATRIX_FORMATS:
        return arrays
    names = ["x", "y", *case.covariate_names]  # each further array in a file costs time
    if case.weights:
        names.append("w")
    if case.groups == "by" or case.lag_scope == "within":
        names.append("g")
    return {name: arrays[name] for name in names}


def write_parquet(case, rows, path):
    pq.write_table(build_table(case, rows), path, row_group_size=case.chunk_rows)


def write_csv(case, rows, path):
    if case.dtype == "float32":  # whose shortest text is another number in float64
        case = dataclasses.replace(case, dtype="float64")
    build_frame(case, rows).to_csv(path, index=False)


def write_delta(case, rows, path):
    table = build_table(case, rows)
    if case.dtype == "uint8":  # which Delta lacks
        table = build_table(dataclasses.replace(case, dtype="int16"), rows)
    deltalake.write_deltalake(path.parent, table, mode="append")


def write_zarr(case, rows, path):
    group = zarr.create_group(path, zarr_format=2 + case.seed % 2)
    for name, values in build_arrays(case, rows).items():
        group.create_array(
            name,
            data=values,
            chunks=(case.chunk_rows, 50)[: values.ndim],
            fill_value=np.nan if values.dtype.kind == "f" else UNUSED_FILL_VALUE,
            config={"write_empty_chunks": True},
        )


def write_hdf5(case, rows, path):
    with h5py.File(path, "w") as file:
        for name, values in build_arrays(case, rows).items():
            chunks = np.minimum((case.chunk_rows, 50)[: values.ndim], values.shape)
            file.create_dataset(name, data=values, chunks=tuple(chunks))


def write_netcdf(case, rows, path):
    arrays = build_arrays(case, rows)
    variables = {name: (("row", f"{name}_cell")[: a.ndim], a) for name, a in arrays.items()}
    fill = {"_FillValue": SENTINEL} if case.null_encoding == "null" else {}
    xr.Dataset(variables).to_netcdf(path, encoding={"x": fill, "y": dict(fill)})


FILE_WRITERS = {
    "parquet": (write_parquet, "parquet"),
    "csv": (write_csv, "csv"),
    "delta": (write_delta, ""),
    "zarr": (write_zarr, "zarr"),
    "hdf5": (write_hdf5, "h5"),
    "netcdf": (write_netcdf, "nc"),
}


def store_rows(case, rows, directory):
    """Return the rows in the case's format: paths, or an object in memory."""
    if case.format in FILE_FORMATS:
        write_file, suffix = FILE_WRITERS[case.format]
        # The natural order of these names is not their alphabetical order.
        paths = [directory / f"part.{9 + index}.{suffix}" for index in range(case.file_count)]
        for index, path in enumerate(paths):
            write_file(case, rows[rows["file"] == index], path)
        return paths if case.format in STORE_FORMATS else directory
    if case.format in ("arrow", "stream"):
        return pa.Table.from_batches(build_table(case, rows).to_batches(case.chunk_rows))
    if case.format == "pandas":
        return build_frame(case, rows)
    if case.format == "dask_frame":
        return dask.dataframe.from_pandas(build_frame(case, rows), chunksize=case.chunk_rows)
    arrays = build_arrays(case, rows)
    if case.format == "sparse":
        arrays["x"] = scipy.sparse.csr_array(arrays["x"])
    if case.format == "dask_array":  # in chunks that do not line up
        arrays["x"] = dask.array.from_array(arrays["x"], (case.chunk_rows, 50))
        arrays["y"] = dask.array.from_array(arrays["y"], (case.chunk_rows + 3, -1))
    return arrays


@dataclasses.dataclass
class Arguments:
    """What a user passes to `scan`, `fit` and `transform`."""

    raw_x: object  # without steps or lags, which a fitted model repeats
    views: list
    weights: object
    by: object
    covariates: object


def build_arguments(case, stored):
    """Open `stored` anew, since a stream can be read only once."""
    options = {"na_values": [SENTINEL]} if case.null_encoding == "sentinel" else {}
    if case.has_filter:
        options["filter"] = FILTER
    if case.format == "netcdf":
        options["sample_dims"] = "row"
    if case.format in STORE_FORMATS and "site" in case.covariate_names:
        options["categorical"] = "site"
    covariates = case.covariates_by_view
    if case.format in MATRIX_FORMATS:
        x, y = (sc.read(stored[role], **options) if options else stored[role] for role in "xy")
        raw_x, weights, by = x, stored["w"], stored["g"]
        sides = pd.DataFrame({"z": stored["z"], "site": np.array(list("abc"))[stored["site"]]})
        sides = sc.read(sides)
        covariates = {role: sides[names] for role, names in covariates.items() if names}
    else:
        raw_x = sc.read(iter(stored.to_batches()) if case.format == "stream" else stored, **options)
        x, y = (raw_x[role + "*" * (case.format in TABLE_FORMATS)] for role in "xy")
        weights, by = "w", "g"
    if case.step:
        step_arguments = {"clip": (CLIP_BOUNDS + case.offset).tolist(), "normalize": [100]}
        x = getattr(sc.read(x), case.step)(*step_arguments.get(case.step, []))
    if case.lags:
        scope = {"per_file": {"per_file": True}, "within": {"within": "g"}}.get(case.lag_scope, {})
        x = sc.read(x).lag(list(case.lags), **scope)
    if case.covariates != "by_view" or case.model == "PCA":
        covariates = covariates["x"] if case.covariates else None
    return Arguments(
        raw_x=raw_x,
        views=[x] if case.model == "PCA" else [x, y],
        weights=weights if case.weights else None,
        by=by if case.groups == "by" else None,
        covariates=covariates,
    )
