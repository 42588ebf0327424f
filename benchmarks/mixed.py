"""Preparing, validating and monitoring on a table of mixed types, from Python and as commands."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import data
from benchmarks.harness import Section, best_of

N_SITES, N_ROWS = 7, 110_000


def _plant():
    import pyarrow as pa
    import pyarrow.parquet as pq

    def write(path):
        for site in range(N_SITES):
            values, random = data.rows(N_ROWS, 56, seed=site), np.random.default_rng(site)
            ids = site * N_ROWS + np.arange(N_ROWS)
            columns = {"id": ids, "ts": (ids * 20).astype("M8[s]")}
            columns["subject"] = np.char.add("s", random.integers(700, size=N_ROWS).astype(str))
            columns["grade"] = random.choice(list("ABCDE"), N_ROWS)
            columns |= {f"nm{at}": abs(values[:, at]).astype("f4") for at in range(45)}
            columns |= {f"y{at}": values[:, 45 + at] for at in range(7)}
            for at, column in enumerate(values[:, 52:].T):
                columns[f"probe{at}"] = pa.array(column, mask=random.random(N_ROWS) < 0.03)
            (folder := path / f"site={site}").mkdir(parents=True)
            pq.write_table(pa.table(columns), folder / "part.parquet", row_group_size=37_000)

    return data.cached("plant", write)


def _jobs(plant, scratch):
    """For each job, the call and the command."""
    import streamcca as sc

    table = sc.read(plant)
    X, Y, both = table["nm*"], table["y*"], table[["nm*", "y*"]]
    cca, pca, views = sc.CCA(3), sc.PCA(4).fit(X), "-x 'nm*' -y 'y*' -k 3"
    pca.save(model := scratch / "pca.model")
    first, last = (sc.scan(sc.read(plant / f"site={site}")["nm*"]) for site in (0, 6))
    first.save(scratch / "first.stats"), last.save(scratch / "last.stats")

    def afresh(name):
        data.remove(scratch / name)
        return scratch / name

    def fit(model, command, *arguments, **options):
        return lambda: model.fit(*arguments, **options), command

    return {
        "a plain CCA": fit(cca, f"cca DATA {views}", X, Y),
        "a filter": fit(
            cca,
            f"cca DATA {views} --where \"grade != 'A' and y0 > 8\"",
            *((rows := sc.read(plant, filter="grade != 'A' and y0 > 8"))["nm*"], rows["y*"]),
        ),
        "sentinels": fit(
            cca,
            f"cca DATA {views} --na-values=-999",
            *((coded := sc.read(plant, na_values=[-999]))["nm*"], coded["y*"]),
        ),
        "gaps, pairwise": fit(
            sc.PCA(3, missing="pairwise"),
            "pca DATA -x 'nm*,probe*' -k 3 --missing pairwise",
            table[["nm*", "probe*"]],
        ),
        "`log1p`": fit(cca, f"cca DATA {views} --x-steps 'log1p()'", X.log1p(), Y),
        "`snv` and `savgol`": fit(
            sc.PLSRegression(3),
            f"pls DATA {views} --x-steps 'snv().savgol(11, 2, deriv=1)'",
            *(X.snv().savgol(11, 2, deriv=1), Y),
        ),
        "a lag": fit(cca, f"cca DATA {views} --x-steps 'lag(5)'", X.lag(5), Y),
        "a lag within 700 subjects": fit(
            cca,
            f"cca DATA {views} --x-steps \"lag(1, within='subject')\"",
            *(X.lag(1, within="subject"), Y),
        ),
        "text and dates as covariates": fit(
            cca,
            f"cca DATA {views} --covariates grade,ts.month,ts",
            *(X, Y),
            covariates=["grade", "ts.month", "ts"],
        ),
        "labels as y": fit(
            sc.PLSRegression(3), "pls DATA -x 'nm*' -y grade -k 3", X, table["grade"]
        ),
        "sparse CCA": fit(
            sc.SparseCCA(3, n_nonzero=(8, 3)), f"cca DATA {views} --n-nonzero 8,3", X, Y
        ),
        "varimax": fit(
            sc.PCA(6, rotation="varimax"), "pca DATA -x 'nm*' -k 6 --rotation varimax", X
        ),
        "by day": (
            lambda: sc.scan(both, by="ts", period="D"),
            "scan DATA -x 'nm*,y*' --by ts --period D -o NEW",
        ),
        "by site and grade": (
            lambda: sc.scan(both, by=["site", "grade"]),
            "scan DATA -x 'nm*,y*' --by site,grade -o NEW",
        ),
        "a window of 7 days": (
            lambda: sc.update(afresh("NEW"), both, by="ts", period="D", keep_groups=7),
            "update NEW DATA -x 'nm*,y*' --by ts --period D --keep-groups 7",
        ),
        "folds by subject": (
            lambda: sc.cross_validate(
                sc.PLSRegression(),
                sc.scan(X, Y, folds=8, fold_by="subject"),
                {"n_components": [1, 2, 3]},
            ),
            f"pls DATA {views} --cv 8 --fold-by subject",
        ),
        "499 permutations": (
            lambda: sc.permutation_test(cca, X, Y, n_resamples=499),
            f"cca DATA {views} --permutations 499",
        ),
        "drift": (
            lambda: sc.drift(first, last).columns_,
            f"drift {scratch}/first.stats {scratch}/last.stats",
        ),
        "scores with two kept columns": (
            lambda: pca.transform_to(afresh("NEW"), table, keep=["id", "subject"]),
            f"transform {model} DATA -o NEW --keep id,subject",
        ),
        "scores, appended": (
            lambda: pca.transform_to(afresh("NEW"), table, append=True),
            f"transform {model} DATA -o NEW --append",
        ),
        "T² and Q": (
            lambda: pca.diagnostics_to(afresh("NEW"), table),
            f"transform {model} DATA -o NEW --diagnostics",
        ),
    }


def run():
    section = Section(
        "A table of mixed types",
        f"Seconds on {N_SITES} Parquet partitions of {N_ROWS:,} rows: 45 float32 and 11 float64"
        " columns, 4 of them with nulls, beside IDs, times and text. Python is one process that has"
        " loaded the compiled kernel; a command is a whole process.",
        ["job", "Python", "command"],
    )
    from streamcca import kernels

    kernels.enable_numba()
    with tempfile.TemporaryDirectory(dir=data.FOLDER) as folder:
        names = {"DATA": _plant(), "NEW": Path(folder, "NEW")}
        for job, (call, command) in _jobs(names["DATA"], Path(folder)).items():
            words = [sys.executable, "-m", "streamcca"]
            words += [names.get(word, word) for word in shlex.split(command)]

            def as_command(words=words):
                data.remove(names["NEW"])
                subprocess.run(words, capture_output=True, check=True)

            section.add(job, best_of(call, 3), best_of(as_command, 2))
    return section
