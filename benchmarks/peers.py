"""From a workload's path to 3 components, by streamcca and by each peer."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import data

K = 3


def selections(name, path):
    import streamcca as sc

    source = sc.read(path)
    return (
        (source["x*"], source["y*"])
        if data.WORKLOADS[name].kind == "columns"
        else (source["x"], source["y"])
    )


def streamcca(name, model="CCA", precision="auto", times=1):
    import streamcca as sc

    path, estimator = data.workload(name, times), getattr(sc, model)(K, precision=precision)
    if model == "PCA":
        return lambda: estimator.fit(path).explained_variance_
    if model == "PLSRegression":
        return lambda: estimator.fit(*selections(name, path)).coef_[0, :5]
    return lambda: estimator.fit(*selections(name, path)).correlations_


def first_job(name):
    """As in a process that has not loaded the compiled kernel."""
    os.environ["NUMBA_DISABLE_JIT"] = "1"
    return streamcca(name)


def solve(cov, p):
    """CCA by Cholesky factors and an SVD."""
    import scipy.linalg

    x, y = np.linalg.cholesky(cov[:p, :p]), np.linalg.cholesky(cov[p:, p:])
    half = scipy.linalg.solve_triangular(x, cov[:p, p:], lower=True)
    left, values, right = np.linalg.svd(
        scipy.linalg.solve_triangular(y, half.T, lower=True), full_matrices=False
    )
    scipy.linalg.solve_triangular(y.T, left[:, :K]), scipy.linalg.solve_triangular(x.T, right[:K].T)
    return values[:K]


def _joined(x, y, dtype):
    """The views side by side, without a copy if they already are."""
    if x.base is not None and x.base is y.base and x.dtype == dtype:
        return x.base.T
    return np.concatenate([x, y], axis=1, dtype=dtype)


def _accumulate(batches, p):
    n_rows = sums = products = 0
    for x, y in batches:
        z = _joined(x, y, np.float64)
        n_rows, sums, products = n_rows + len(z), sums + np.ones(len(z)) @ z, products + z.T @ z
    return solve((products - np.outer(sums, sums) / n_rows) / (n_rows - 1), p)


def loop(name):
    path = data.workload(name)
    return lambda: _accumulate(data.batches(name, path), data.WORKLOADS[name].p)


def loop_loaded_whole(name):
    path = data.workload(name)
    return lambda: _accumulate([data.whole(name, path)], data.WORKLOADS[name].p)


def _dask_views(name, path):
    import dask.array as da
    import dask.dataframe as dd

    kind, n_rows, p, q, dtype = data.WORKLOADS[name]
    if kind == "zarr":
        return da.concatenate([da.from_zarr(str(path / view)) for view in "xy"], axis=1).rechunk(
            {1: -1}
        )
    if kind == "columns":
        import pyarrow.parquet as pq

        metadata = pq.read_metadata(path)
        lengths = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        return dd.read_parquet(path, split_row_groups=True).to_dask_array(lengths=lengths)
    import dask

    loaded = dask.delayed(lambda: _joined(*data.whole(name, path), dtype))()  # one row group
    return da.from_delayed(loaded, (n_rows, p + q), dtype).rechunk((25_000, -1))


def dask_cov(name):
    import dask.array as da

    path = data.workload(name)
    return lambda: solve(
        da.cov(_dask_views(name, path), rowvar=False).compute(), data.WORKLOADS[name].p
    )


def dask_ml_pca(name):
    from dask_ml.decomposition import PCA

    path = data.workload(name)
    return lambda: PCA(K, random_state=0).fit(_dask_views(name, path)).explained_variance_


def sklearn_pca(name):
    from sklearn.decomposition import PCA

    path = data.workload(name)
    solver = PCA(K, svd_solver="covariance_eigh")
    return lambda: (
        solver.fit(_joined(*data.whole(name, path), data.WORKLOADS[name].dtype)).explained_variance_
    )


def paired_correlations(u, v):
    return [abs(np.corrcoef(u[:, index], v[:, index])[0, 1]) for index in range(K)]


def sklearn_cca(name):
    from sklearn.cross_decomposition import CCA

    def run():
        x, y = data.whole(name, data.workload(name))
        return paired_correlations(*CCA(K).fit(x, y).transform(x[:200_000], y[:200_000]))

    return run


def cca_zoo(name):
    from cca_zoo.linear import CCA

    def run():
        x, y = data.whole(name, data.workload(name))
        return paired_correlations(*CCA(K).fit([x, y]).transform([x[:20_000], y[:20_000]]))

    return run


def ikpls(name):
    from ikpls.numpy import PLS

    def run():
        model = PLS(algorithm=2)
        model.fit(*data.whole(name, data.workload(name)), K)
        x_scale, y_scale = np.ravel(model.X_std)[:5], np.ravel(model.Y_std)[0]
        return model.B[-1][:5, 0] / x_scale * y_scale

    return run


def decoding(name):
    """Decoding alone, on one thread, in the fastest way found with these libraries."""
    import pyarrow.parquet as pq
    import zarr

    path, workload = data.workload(name), data.WORKLOADS[name]

    def run():
        if workload.kind == "zarr":
            arrays = [zarr.open_array(path / view, mode="r") for view in "xy"]
            return sum(len(a.blocks[block]) for a in arrays for block in np.ndindex(a.cdata_shape))
        reader = pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16)
        size = 1024 if workload.kind == "lists" else 65536
        return sum(map(len, reader.iter_batches(size, use_threads=False)))

    return run


def products(name, by_streamcca):
    """The products alone, of a tile that stays in cache, in the stored type, on every core."""
    import threadpoolctl

    from streamcca import kernels
    from streamcca.kernels.backend import NumericBlock

    _, n_rows, p, q, dtype = data.WORKLOADS[name]
    kernels.enable_numba()
    threadpoolctl.threadpool_limits(1)
    tile, cores = data.rows(8160, p + q, dtype), os.cpu_count()
    by_column = np.asfortranarray(tile)

    def multiply(tile):
        if by_streamcca:
            return kernels.select_backend().compute_sums(NumericBlock([by_column]), tile[:1])
        return np.dot(tile.T, tile)

    def work(_):
        for _ in range(round(n_rows / len(tile) / cores)):
            multiply(tile)

    return lambda: len(list(ThreadPoolExecutor(cores).map(work, range(cores))))


def covariance_product(n_rows, width):
    """What any exact covariance matrix needs, by BLAS on all cores."""
    values, out = data.rows(n_rows, width), np.empty((width, width))
    return lambda: len(np.dot(values.T, values, out=out))
