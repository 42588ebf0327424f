"""AnnData in every form, against anndata's own rows."""

import shutil
import tracemalloc

import anndata as ad
import dask
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from helpers import assert_close, assert_describes, residuals

import streamcca as sc

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:anndata", "ignore::UserWarning:zarr")
GENES = ["XIST", "CD4", "CD8A", "MT-CO1", "MT-ND1", "ACTB", "XBP1"]


@pytest.fixture
def cells(rng):
    counts = rng.poisson(0.4, (300, 7)).astype("f4")
    counts[:, 5] += 1  # no cell is empty
    obs = {
        "batch": pd.Categorical(["a", "b", "c"] * 100),
        "depth": rng.random(300),
        "donor": pd.array([1, 2, None, 3] * 75, "Int64"),
        "tag": [f"t{row}" for row in range(300)],
    }
    data = ad.AnnData(
        scipy.sparse.csr_matrix(counts),
        pd.DataFrame(obs, [f"cell{row}" for row in range(300)]),
        pd.DataFrame(index=GENES),
        layers={"squares": counts**2},
        obsm={"X_pca": rng.standard_normal((300, 2))},
    )
    data.raw = data[:, :3]
    return data


def write_h5ad(data, path):
    data.write_h5ad(path.with_suffix(".h5ad"))
    return path.with_suffix(".h5ad")


def store(data, path, zarr_format=2):
    """Write the elements directly, since anndata 0.14's `write_zarr` has no format 2."""
    if zarr_format == 3 and not hasattr(ad.settings, "zarr_write_format"):
        data.write_zarr(path.with_suffix(".zarr"))
    else:
        data.strings_to_categoricals()
        group = zarr.open_group(path.with_suffix(".zarr"), mode="w", zarr_format=zarr_format)
        ad.io.write_elem(group, "/", data)
    return path.with_suffix(".zarr")


def write_zip(data, path):
    return shutil.make_archive(path.with_suffix(".zarr"), "zip", store(data, path, 3))


FORMS = {
    "object": lambda data, path: data,
    "view": lambda data, path: data[:, :],
    "h5ad": write_h5ad,
    "backed": lambda data, path: ad.read_h5ad(write_h5ad(data, path), backed="r"),
    "zarr 2": store,
    "zarr 3": lambda data, path: store(data, path, 3),
    "zip": write_zip,
}


@pytest.fixture
def small_bands(monkeypatch):
    monkeypatch.setattr("streamcca.config.MAX_SPARSE_BATCH_VALUES", 90)
    monkeypatch.setattr("streamcca.config.TRANSPOSED_BAND_VALUES", 250)


@pytest.mark.usefixtures("small_tasks", "small_bands")
@pytest.mark.parametrize("layout", ["tocsr", "tocsc", "toarray"])
@pytest.mark.parametrize("form", FORMS)
def test_scan_reads_each_container_and_matrix_layout(form, layout, cells, tmp_path):
    expected = cells.to_df()
    cells.X = getattr(cells.X, layout)()
    stats = sc.scan(FORMS[form](cells, tmp_path / "a"), by="batch")
    assert stats.columns == GENES
    assert_describes(stats, expected, 1e-6)
    assert_describes(stats.group("b"), expected[1::3], 1e-6)


@pytest.mark.parametrize("form", ["object", "h5ad", "zarr 3"])
def test_read_selects_layers_genes_and_obs_columns(form, cells, tmp_path):
    stored, frame = FORMS[form](cells, tmp_path / "a"), cells.to_df()
    data = sc.read(stored)
    assert_describes(sc.scan(sc.read(stored, layer="squares")), frame**2, 1e-6)
    assert sc.read(stored, layer="raw").columns == GENES[:3]
    assert data[["X*", "ACTB", "MT-*"]].columns == ["XIST", "XBP1", "ACTB", "MT-CO1", "MT-ND1"]
    stats = sc.scan(data["CD*"], data[["X_pca", "donor"]], missing="drop")
    both = np.column_stack(
        [frame[["CD4", "CD8A"]], cells.obsm["X_pca"], cells.obs.donor.astype(float)]
    )
    assert_describes(stats, both[cells.obs.donor.notna()], 1e-6)

    model = sc.PCA(2).fit(data, covariates=["batch", "depth"])
    adjusted = residuals(frame, pd.get_dummies(cells.obs[["batch", "depth"]]))
    singular = np.linalg.svd(adjusted, compute_uv=False)
    assert_close(model.explained_variance_ratio_, singular[:2] ** 2 / (singular**2).sum(), 1e-6)
    model.transform_to(tmp_path / "out", data, keep=["obs_names", "tag"])
    written = pd.read_parquet(tmp_path / "out").set_index("obs_names")
    assert written.tag.to_dict() == cells.obs.tag.to_dict()
    with pytest.raises(sc.InputError, match="no layer 'counts'.*squares"):
        sc.scan(sc.read(stored, layer="counts"))
    with pytest.raises(sc.InputError, match="Did you mean 'CD8A'"):
        sc.scan(data["CD8"])


def test_scan_reads_dask_matrix(cells):
    expected = cells.to_df()
    cells.X = da.from_array(cells.X, chunks=(70, -1), asarray=False)
    assert_describes(sc.scan(cells, by="batch").group("a"), expected[::3], 1e-6)


def test_transform_matches_genes_by_name(cells, tmp_path):
    sc.PCA(2).fit(sc.read(cells)[["CD*", "ACTB"]]).save(tmp_path / "m")
    model, chosen = sc.load(tmp_path / "m"), ["CD4", "CD8A", "ACTB"]
    expected = (cells.to_df()[chosen] - model.mean_).to_numpy() @ model.components_.T
    assert model.stats_.columns == chosen
    for other in (cells[:, ::-1], cells[:, chosen], sc.read(cells)[["CD*", "ACTB"]]):
        assert_close(model.transform(other), expected, 1e-6)
    with pytest.raises(sc.InputError, match="lacks the genes ACTB"):
        model.transform(cells[:, :5])
    of_stats = sc.PCA(2).fit_stats(sc.scan(cells), x=["CD*", "ACTB"])
    assert_close(of_stats.components_, model.components_, 1e-6)
    assert sc.scan(cells[:, :2], cells[:, 1:3]).columns == ["x.XIST", "x.CD4", "y.CD4", "y.CD8A"]


@pytest.mark.parametrize("form", ["object", "h5ad"])
def test_fit_applies_transforms_to_genes(form, cells, tmp_path):
    stored = FORMS[form](cells, tmp_path / "a")
    counts = cells.to_df().drop(columns=["MT-CO1", "MT-ND1"]).astype(float)
    expected = np.log1p(1e4 * counts.div(counts.sum(axis=1), axis=0))
    sc.PCA(2).fit(sc.read(stored).drop("MT-*").normalize(1e4).log1p()).save(tmp_path / "m")
    model = sc.load(tmp_path / "m")
    assert model.stats_.columns == list(expected)
    assert_describes(model.stats_, expected, 1e-6)
    scores = (expected - expected.mean()).to_numpy() @ model.components_.T
    for raw in (stored, cells[:, ::-1]):
        assert_close(model.transform(raw), scores, 1e-6)


def test_scan_rejects_reordered_cells(cells, tmp_path):
    with pytest.raises(sc.InputError, match="order"):
        sc.scan(cells[:, :2], cells[::-1, 2:])
    with pytest.raises(sc.InputError, match="order"):
        sc.scan(
            write_h5ad(cells[:, :2].copy(), tmp_path / "x"),
            write_h5ad(cells[::-1, 2:].copy(), tmp_path / "y"),
        )


def test_read_deduplicates_gene_names(cells):
    cells.var_names = ["a", "a", "a-1", "b", "a", "b", "c"]
    columns = sc.read(cells).columns
    cells.var_names_make_unique()
    assert columns == list(cells.var_names)


@pytest.mark.parametrize("write", [write_h5ad, store])
def test_update_ingests_new_files(write, cells, tmp_path):
    (directory := tmp_path / "d").mkdir()
    write(cells[:100].copy(), directory / "1")
    sc.update(tmp_path / "s", directory, by="batch")
    write(cells[100:200, ::-1].copy(), directory / "2"), write(cells[200:].copy(), directory / "3")
    for stats in (sc.update(tmp_path / "s", directory), sc.scan(directory)):
        assert_describes(stats, cells.to_df(), 1e-6)
    write(cells[:100, :5].copy(), directory / "1")
    with pytest.raises(sc.InputError, match="has changed"):
        sc.update(tmp_path / "s", directory)
    with pytest.raises(sc.InputError, match=r"1\.\w+ lacks the genes (ACTB|XBP1)"):
        sc.scan(directory)


@pytest.mark.parametrize("write", [write_h5ad, store])
def test_update_accepts_one_file_at_a_time(write, cells, tmp_path):
    for index in range(2):
        stats = sc.update(tmp_path / "s", write(cells[index::2].copy(), tmp_path / str(index)))
    assert_describes(stats, cells.to_df(), 1e-6)


@pytest.mark.parametrize("write", [write_h5ad, store])
def test_scan_reads_anndata_on_s3(write, cells, s3, tmp_path):
    path = write(cells, tmp_path / "a")
    assert_describes(
        sc.scan(s3.put(path, path.name), storage_options=s3.options), cells.to_df(), 1e-6
    )


def test_scan_rejects_corrupt_sparse_indices(cells, tmp_path):
    with h5py.File(path := write_h5ad(cells, tmp_path / "a"), "r+") as file:
        file["X/indices"][5] = 10**6
    with pytest.raises(sc.InputError, match=r"a\.h5ad cannot be read as AnnData"):
        sc.scan(path)


def test_scan_reads_sparse_file_in_bounded_memory(rng, tmp_path, monkeypatch):
    matrix = scipy.sparse.random(100_000, 200, 0.05, "csr", rng=rng)
    path = write_h5ad(ad.AnnData(matrix), tmp_path / "a")
    monkeypatch.setattr("streamcca.config.MAX_SPARSE_BATCH_VALUES", 20_000)
    monkeypatch.setattr("streamcca.config.MAX_GATHERED_ENTRIES", 10_000)
    monkeypatch.setattr("dask.system.CPU_COUNT", 2)
    sc.scan(path)  # imports
    tracemalloc.start()
    stats = sc.scan(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < matrix.data.nbytes
    assert_close(stats.mean(), np.ravel(matrix.mean(axis=0)))


@pytest.mark.parametrize("offset", [0, 1e9])
def test_transform_sizes_partitions_by_stored_values(offset, tmp_path, monkeypatch):
    monkeypatch.setattr("streamcca.config.MIN_PARTITION_VALUES", 1000)
    monkeypatch.setattr("streamcca.config.MAX_PARTITION_VALUES", 8000)
    rows = scipy.sparse.random(2000, 400, density=0.005, rng=0).toarray()
    rows[:, 0] += offset
    ad.AnnData(scipy.sparse.csr_matrix(rows)).write_h5ad(path := tmp_path / "thin.h5ad")
    model = sc.PCA(2).fit(path)
    with dask.config.set(num_workers=2):
        scores = model.transform(path)
    assert scores.numblocks[0] == 2  # as dense rows, they would make 100
    centred = rows - rows[0]
    expected = (centred - centred.mean(axis=0)) @ model.components_.T
    np.testing.assert_allclose(scores.compute(), expected, atol=1e-12)


def test_update_matches_zipped_stores_by_gene_name(cells, tmp_path):
    first = write_zip(cells[:100].copy(), tmp_path / "a")
    second = write_zip(cells[100:, ::-1].copy(), tmp_path / "b")
    assert_describes(sc.scan([first, second]), cells.to_df(), 1e-6)
    for paths in (first, [first, second], [first, second]):
        stats = sc.update(tmp_path / "live.stats", paths)
    assert_describes(stats, cells.to_df(), 1e-6)
    write_zip(cells[:50].copy(), tmp_path / "a")
    with pytest.raises(sc.InputError, match="a.zarr.zip.* changed"):
        sc.update(tmp_path / "live.stats", [first, second])


@pytest.mark.parametrize(("layout", "element"), [("toarray", "X"), ("tocsr", "X/data")])
@pytest.mark.parametrize("write", [write_h5ad, store])
def test_scan_rejects_absent_chunk_of_matrix(write, layout, element, cells, tmp_path):
    cells.X = getattr(cells.X, layout)()
    path = write(cells, tmp_path / "a")
    root = h5py.File(path, "r+") if write is write_h5ad else zarr.open_group(path, mode="r+")
    values, attributes = root[element][:], dict(root[element].attrs)
    del root[element]
    create = root.create_dataset if write is write_h5ad else root.create_array
    array = create(element, shape=values.shape, dtype="f4", chunks=(50, *values.shape[1:]))
    array.attrs.update(attributes)
    array[50:] = values[50:]
    if write is write_h5ad:
        root.close()
    with pytest.raises(sc.InputError, match="absent_chunks"):
        sc.scan(path)
    stats = sc.scan(sc.read(path, absent_chunks="fill"))
    assert stats.mean().sum() * 300 == pytest.approx(values[50:].sum())
