"""Cubes with far more cells than time steps, and sparse matrices."""

import numpy as np

from benchmarks import data
from benchmarks.harness import Section, at_least, at_most, compare, measure

CHUNKINGS = {"time": (10, 400, 250), "area": (2000, 40, 50)}


def _store(chunking):
    """2,000 steps of two variables of 100,000 cells each."""

    def write(path):
        import xarray as xr

        values = data.rows(2000, 200_000, "float32").reshape(2000, 2, 400, 250)
        coords = {
            "time": np.arange(2000),
            "lat": np.linspace(-80, 80, 400),
            "lon": np.arange(250.0),
        }
        cube = xr.Dataset(
            {name: (list(coords), values[:, index]) for index, name in enumerate("ab")}, coords
        )
        cube.to_zarr(
            path,
            encoding={name: {"chunks": CHUNKINGS[chunking]} for name in "ab"},
            consolidated=False,
        )

    return data.cached(f"cube-by-{chunking}.zarr", write)


def cube(library, model, chunking):
    import xarray as xr

    path = _store(chunking)
    if library == "streamcca":
        import streamcca as sc

        source = sc.read(path, sample_dims="time")
        if model == "PCA":
            return lambda: sc.PCA(3).fit(source).explained_variance_
        return lambda: sc.PLSSVD(3, scale=False).fit(source["a"], source["b"]).covariances_
    import xeofs

    def run():
        cube = xr.open_zarr(
            path, consolidated=False, **({} if library == "xeofs on Dask" else {"chunks": None})
        )
        cube = cube if library == "xeofs on Dask" else cube.load()
        if model == "PCA":
            return (
                xeofs.single.EOF(3, random_state=0)
                .fit([cube.a, cube.b], "time")
                .explained_variance()
                .values
            )
        # Its default of 99.9% of the variance would keep 600 components, and take far longer.
        mca = xeofs.cross.MCA(3, n_pca_modes=20, random_state=0).fit(cube.a, cube.b, "time")
        return mca.data["singular_values"].values

    return run


def sparse(library):
    import scipy.sparse
    from sklearn.decomposition import PCA

    import streamcca as sc

    matrix = scipy.sparse.random(1_000_000, 2000, density=0.01, format="csr", rng=0)
    scales = 1 + 10 / (1 + np.arange(2000))  # so that there are leading axes
    matrix.data *= scales[matrix.indices]
    model = sc.PCA(3) if library == "streamcca" else PCA(3, svd_solver=library, random_state=0)
    return lambda: model.fit(matrix).explained_variance_


def run():
    section = Section(
        "Wide and sparse data",
        "The cube is 2,000 × 200,000 float32 in Zarr, as two variables, which PLSSVD "
        "pairs. The sparse matrix is 1,000,000 × 2,000 at 1% density. All fit 3 "
        "components. The difference is the largest relative one from streamcca's result.",
        ["job", "contender", "seconds", "faster peer over ours", "peak MB", "difference"],
    )
    jobs = {
        f"{model}, chunked by {c}": (
            cube,
            ["xeofs, loaded whole"] + ["xeofs on Dask"] * (model == "PCA"),
            model,
            c,
        )
        for c in CHUNKINGS
        for model in ("PCA", "PLSSVD")
    }
    jobs["sparse PCA"] = sparse, ["arpack", "covariance_eigh"]
    for chunking in CHUNKINGS:
        _store(chunking)
    for job, (case, rivals, *arguments) in jobs.items():
        cases = {library: (case, library, *arguments) for library in ["streamcca", *rivals]}
        # Several cubes in memory at once would not fit.
        timings = compare(cases) if case is sparse else {k: measure(*c) for k, c in cases.items()}
        ours, fastest = timings["streamcca"], min(timings[rival].seconds for rival in rivals)
        for library, timing in timings.items():
            label = f"scikit-learn, {library}" if case is sparse and library in rivals else library
            speed, peak = None, timing.peak_mb
            if timing is ours:
                speed = at_least(fastest / ours.seconds, 2)
                peak = at_most(peak, 1500, "") if case is cube else peak
            section.add(job, label, timing.seconds, speed, peak, timing.error(ours.answer, True))
    return section
