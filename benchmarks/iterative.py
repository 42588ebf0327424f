"""Rows and columns both huge, the choice among the routes, and few rows of many columns."""

import tempfile

import numpy as np

from benchmarks import data
from benchmarks.harness import Section, at_least, at_most, measure

N_CELLS, N_GENES, N_DAYS, GRID = 200_000, 20_000, 14_600, (180, 360)
# (rows, columns, share of the values that is stored), and the routes that keep auto's promises.
SHAPES = {
    (100, 100_000, 1): ["gram", "iterative"],
    (1_000, 30_000, 1): ["gram", "iterative"],
    (3_000, 20_000, 1): ["gram", "iterative"],
    (2_000, 50_000, 0.01): ["gram", "iterative"],
    (1_000_000, 1_000, 0.01): ["covariance"],
    (1_000_000, 100_000, 0.0001): ["iterative"],
}


def _counts(n_rows, n_genes, per_row, seed=0):
    """Cells of 80 types of unequal frequency, each of which favours its own 2% of the genes."""
    import scipy.sparse

    fixed, random = np.random.default_rng(n_genes), np.random.default_rng(seed)
    popularity, shares = fixed.lognormal(0, 1.5, n_genes), 1 / (10 + np.arange(80))
    types = random.choice(80, n_rows, p=shares / shares.sum())
    genes = np.empty((n_rows, per_row), np.int32)
    for kind in range(80):
        rates = np.cumsum(popularity * np.where(fixed.random(n_genes) < 0.02, 20, 1))
        draws = random.random((np.count_nonzero(types == kind), per_row))
        genes[types == kind] = np.searchsorted(rates / rates[-1], np.sort(draws))
    starts = np.arange(0, genes.size + 1, per_row, dtype=np.int32)
    values = random.geometric(0.6, genes.size).astype(np.float32)
    matrix = scipy.sparse.csr_matrix((values, genes.ravel(), starts), (n_rows, n_genes))
    matrix.sum_duplicates()
    return matrix


def _atlas(n_cells):
    def write(path):
        import anndata

        anndata.AnnData(_counts(n_cells, N_GENES, 110)).write_h5ad(path)

    return data.cached(f"cells-{n_cells}.h5ad", write)


def _fields(n_rows, width, seed=0):
    """200 patterns whose variances fall as 1/i, over unit noise and an offset of 280."""
    patterns = np.random.default_rng(width).standard_normal((200, width), np.float32)
    patterns /= np.sqrt(np.arange(1, 201, dtype=np.float32))[:, None]
    random = np.random.default_rng(seed)
    values = random.standard_normal((n_rows, 200), np.float32) @ patterns
    values += random.standard_normal((n_rows, width), np.float32)
    return np.add(values, 280, values)


def _cube(n_days):
    def write(path):
        import zarr

        options = {"dtype": "float32", "dimension_names": ["time", "lat", "lon"]}
        array = zarr.open_group(path, mode="w").create_array(
            "sst", shape=(n_days, *GRID), chunks=(73, *GRID), **options
        )
        for start in range(0, n_days, 730):
            rows = _fields(min(730, n_days - start), np.prod(GRID), start)
            array[start : start + 730] = rows.reshape(-1, *GRID)

    return data.cached(f"days-{n_days}.zarr", write)


def sparse(library, n_cells):
    import anndata

    matrix = anndata.read_h5ad(_atlas(n_cells)).X.astype(float).log1p()
    if library == "streamcca":
        import streamcca as sc

        return lambda: sc.PCA(50).fit(matrix).explained_variance_
    from sklearn.decomposition import PCA

    return lambda: PCA(50, svd_solver="arpack", random_state=0).fit(matrix).explained_variance_


def cells(library, n_cells):
    path = _atlas(n_cells)
    if library == "streamcca":
        import streamcca as sc

        def fit_and_score():  # scanpy's pca gives the scores too
            source = sc.read(path).normalize(1e4).log1p()
            model = sc.PCA(50).fit(source)
            model.transform(source).compute()
            return model.explained_variance_

        return fit_and_score
    import scanpy

    def run():
        atlas = scanpy.read_h5ad(path)
        scanpy.pp.normalize_total(atlas, target_sum=1e4)
        scanpy.pp.log1p(atlas)
        scanpy.pp.pca(atlas, 50)
        return atlas.uns["pca"]["variance"]

    return run


def cube(library, n_days):
    path = _cube(n_days)
    if library == "streamcca":
        import streamcca as sc

        return lambda: sc.PCA(10).fit(sc.read(path, sample_dims="time")["sst"]).explained_variance_
    if library == "xeofs":
        import xarray as xr
        import xeofs

        def run():
            field = xr.open_zarr(path, consolidated=False, chunks=None).sst.load()
            field = field.assign_coords({dim: np.arange(n) for dim, n in field.sizes.items()})
            model = xeofs.single.EOF(10, random_state=0, check_nans=False).fit(field, "time")
            return model.explained_variance().values

        return run
    import dask.array as da
    from dask_ml.decomposition import PCA

    def run_dask():  # in float32 its power iterations overflow
        rows = da.from_zarr(path / "sst").reshape(n_days, -1).astype(float).persist()
        model = PCA(10, svd_solver="randomized", iterated_power=7, random_state=0)
        return model.fit(rows).explained_variance_

    return run_dask


def shape(solver, n_rows, width, share):
    import streamcca as sc

    rows = _fields(n_rows, width) if share == 1 else _counts(n_rows, width, round(share * width))
    return lambda: sc.PCA(10, solver=solver).fit(rows).explained_variance_


def few_rows():
    import streamcca as sc

    rows = data.rows(120, 6000)

    def run():
        model = sc.PCA(10).fit(rows)
        with tempfile.TemporaryDirectory() as folder:
            model.save(f"{folder}/model")
        model.summary()
        return model.explained_variance_

    return run


def _against_peers(section, job, case, size, peers, is_bounded):
    ours = measure(case, "streamcca", size)
    theirs = {peer: measure(case, peer, size) for peer in peers}
    memory = at_most(ours.peak_mb, 2000, " MB") if is_bounded else ours.peak_mb
    speed = at_least(min(t.seconds for t in theirs.values()) / ours.seconds, 2)
    section.add(job, "streamcca", ours.seconds, speed, memory, None)
    for peer, timing in theirs.items():
        section.add(
            job, peer, timing.seconds, None, timing.peak_mb, timing.error(ours.answer, True)
        )


def run():
    section = Section(
        "Rows and columns both huge",
        "All jobs are a PCA. The cells are counts of 20,000 genes, about 100 of them in each cell, "
        "from which 50 components are taken; from `.h5ad` the job includes `normalize`, `log1p` "
        "and the scores. The cube is 14,600 × 64,800 float32 in Zarr, with variances that fall as "
        "1/i; its peers load it whole and take 7 power iterations. It and the other shapes, which "
        'are in memory, give 10 components. For those, the ratio is the time of "auto" over that '
        "of the quickest route that keeps its promises. The difference is the largest relative "
        "one from the first row's variances.",
        ["job", "contender", "seconds", "ratio", "peak MB", "difference"],
    )
    _atlas(N_CELLS), _atlas(5 * N_CELLS), _cube(N_DAYS)
    jobs = [
        ("200,000 cells in memory", sparse, N_CELLS, ["scikit-learn, ARPACK"], False),
        ("200,000 cells in .h5ad", cells, N_CELLS, ["scanpy"], True),
        ("1,000,000 cells in .h5ad", cells, 5 * N_CELLS, ["scanpy"], True),
        ("cube", cube, N_DAYS, ["xeofs", "dask-ml"], True),
    ]
    for job in jobs:
        _against_peers(section, *job)
    for size, routes in SHAPES.items():
        job = f"{size[0]:,} × {size[1]:,}{'' if size[2] == 1 else ', sparse'}"
        auto = measure(shape, "auto", *size)
        others = {route: measure(shape, route, *size) for route in routes if routes[1:]}
        best = min((timing.seconds for timing in others.values()), default=None)
        ratio = at_most(auto.seconds / best, 1.5) if best else f"only {routes[0]}"
        section.add(job, "auto", auto.seconds, ratio, auto.peak_mb, None)
        for route, t in others.items():
            section.add(job, route, t.seconds, None, t.peak_mb, t.error(auto.answer, True))
    section.at_most("120 × 6,000: fit, save and summary", measure(few_rows).seconds, 1, " s")
    return section
