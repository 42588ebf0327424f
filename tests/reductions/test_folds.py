"""Folds of consecutive rows, and folds that keep a subject together."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from helpers import assert_describes, correlated, write_parquet, write_parts, write_zarr
from sklearn.model_selection import KFold

import streamcca as sc


@pytest.fixture
def rows():
    return pd.DataFrame(correlated(503, 3), columns=list("abc"))


def assert_consecutive(stats, rows, n_folds):
    assert stats.groups == list(range(n_folds))
    for fold, (_, held_out) in enumerate(KFold(n_folds).split(rows)):
        assert_describes(stats.group(fold), rows.to_numpy()[held_out])


def write_csv_parts(directory, rows):
    for index, start in enumerate(range(0, len(rows), 45)):
        rows[start : start + 45].to_csv(directory / f"part.{index}.csv", index=False)
    return directory


SOURCES = {
    "frame": lambda directory, rows: rows,
    "parquet": lambda directory, rows: write_parts(directory, rows, 12, row_group_size=20),
    "csv": write_csv_parts,
    "zarr": lambda directory, rows: write_zarr(directory / "a.zarr", rows, chunks=(50, 3)),
    "dask": lambda directory, rows: dd.from_pandas(rows, npartitions=4),
}


@pytest.mark.parametrize("in_many_tasks", [False, True])
@pytest.mark.parametrize("kind", SOURCES)
def test_scan_consecutive_folds_match_kfold(kind, in_many_tasks, rows, tmp_path, request):
    if in_many_tasks:
        request.getfixturevalue("small_tasks")
    assert_consecutive(sc.scan(SOURCES[kind](tmp_path, rows), folds=7, shuffle=False), rows, 7)


@pytest.mark.parametrize("n_files", [1, 5])
def test_scan_consecutive_folds_count_filtered_rows(n_files, rows, tmp_path, small_tasks):
    rows.loc[:200, "a"] -= 100
    source = sc.read(write_parts(tmp_path, rows, n_files, row_group_size=60), filter="a > 10")
    assert_consecutive(sc.scan(source, folds=9, shuffle=False), rows[rows.a > 10], 9)


def test_scan_consecutive_folds_discards_outdated_checkpoint(rows, tmp_path):
    options = {"folds": 4, "shuffle": False, "checkpoint": tmp_path / "progress"}
    sc.scan(write_parquet(tmp_path / "d" / "1.parquet", rows[:300]).parent, **options)
    write_parquet(tmp_path / "d" / "2.parquet", rows[300:])
    assert_consecutive(sc.scan(tmp_path / "d", **options), rows, 4)


def test_update_rejects_consecutive_folds(rows, tmp_path):
    directory = write_parquet(tmp_path / "d" / "1.parquet", rows[:300]).parent
    sc.scan(directory, folds=4, shuffle=False).save(tmp_path / "s")
    assert "shuffle=False" in repr(sc.load(tmp_path / "s"))
    write_parquet(directory / "2.parquet", rows[300:])
    with pytest.raises(sc.InputError, match="consecutive.*period="):
        sc.update(tmp_path / "s", directory)
    model = sc.PCA().fit_stats(sc.load(tmp_path / "s")).partial_fit(rows[300:])
    assert model.stats_.groups == []
    assert_describes(model.stats_, rows)


LABELS = {
    "numbers": lambda n: n + 3,
    "numbered": lambda n: [f"S{each:03}" for each in n],
    "names": lambda n: [f"{each}th" for each in n],
}


@pytest.mark.parametrize("kind", LABELS)
def test_update_assigns_subject_to_one_fold(kind, rng, tmp_path, small_tasks):
    subject = rng.integers(0, 40, 900)
    rows = pd.DataFrame(np.eye(40)[subject]).add_prefix("is").assign(who=LABELS[kind](subject))
    write_parts(tmp_path / "d" / "a", rows[:500], 3)
    sc.update(tmp_path / "s", tmp_path / "d", folds=5, fold_by="who")
    write_parts(tmp_path / "d" / "b", rows[500:], 2)
    stats = sc.update(tmp_path / "s", tmp_path / "d")
    has_subject = np.array([stats.group(fold).mean() > 1e-9 for fold in range(5)])
    assert stats.n_rows == 900 and (has_subject.sum(axis=0) == 1).all()
    if kind != "names":
        assert set(has_subject.sum(axis=1)) <= {7, 8, 9}
    rescanned = sc.scan(rows.drop(columns="who"), folds=5, fold_by=rows.who.to_numpy())
    assert [rescanned.group(f).n_rows for f in range(5)] == [
        stats.group(f).n_rows for f in range(5)
    ]


def test_scan_fold_by_ignores_subject_dtype(rows):
    who = np.arange(503) ** 2 % 97
    forms = who, who.astype(float), np.array([f"{each:04}" for each in who])
    first, *others = (sc.scan(rows, folds=6, fold_by=form).group(2).cov() for form in forms)
    for other in others:
        pd.testing.assert_frame_equal(other, first)


def test_scan_fold_by_treats_null_subject_as_missing(rows):
    rows["who"] = [None, *"ab" * 251]
    with pytest.raises(sc.InputError, match="'who', row 0"):
        sc.scan(rows, folds=2, fold_by="who")
    assert sc.scan(rows, folds=2, fold_by="who", missing="drop").n_dropped == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": False}, "shuffle=False needs folds="),
        ({"fold_by": "a"}, "fold_by needs folds="),
        ({"by": "a", "folds": 3}, "by= or folds=, not both"),
        ({"fold_by": "a", "folds": 3, "shuffle": False}, "without fold_by"),
    ],
)
def test_scan_rejects_invalid_fold_options(options, message, rows):
    with pytest.raises(sc.InputError, match=message):
        sc.scan(rows, **options)


def test_scan_rejects_consecutive_folds_of_stream(rows):
    with pytest.raises(sc.InputError, match="by= on a column"):
        sc.scan(iter([rows, rows]), folds=3, shuffle=False)


def test_cli_fold_options(rows, cli, tmp_path):
    data = write_parquet(tmp_path / "d.parquet", rows.assign(who=np.arange(503) % 12))
    cli("scan", data, "-x", "a,b,c", "--folds", 3, "--no-shuffle", "-o", tmp_path / "blocks")
    assert_consecutive(sc.load(tmp_path / "blocks"), rows, 3)
    assert (
        "folds=3, fold_by=who"
        in cli("update", tmp_path / "s", data, "--folds=3", "--fold-by=who")[1]
    )
    assert "not both" in cli("update", tmp_path / "t", data, "--folds=3", "--by=who")[2]
