"""The inputs behind tests/formats, and the calls that wrote its files.

`python tests/format_samples.py 3` writes the samples of version 3. Those of a released version
are never written again, since they stand for the files that users have. In version 1, which had no
`solver`, the wide model was written with the limit of the wide route lowered to 20 columns.
Version 2 allows two forms of buckets and of hashes; `2-stacked-window.stats` has the shorter ones.
"""

import io
import sys
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import xarray as xr

DIRECTORY = Path(__file__).parent / "formats"
EVENTS = "memory://samples/events"  # so that no path of a real machine is saved


def values(*shape):
    """Irregular numbers that do not depend on a random generator's version."""
    return np.sin(np.arange(1.0, np.prod(shape) + 1) ** 1.5).reshape(shape)


def events(day):
    rows = pd.DataFrame(values(6, 40, 3)[day], columns=["a", "b", "c"])
    rows.loc[day, "b" if day % 2 else "c"] = np.nan
    return rows


def put_events(days):
    for day in days:
        events(day).to_parquet(content := io.BytesIO())
        fsspec.filesystem("memory").pipe(f"{EVENTS}/day={day}/0.parquet", content.getvalue())


def cube():
    cells = values(30, 2, 3)
    cells[:, 0, 0] = np.nan
    coords = {"lat": [10.0, 50.0], "lon": [0, 1, 2]}
    return xr.DataArray(cells, coords, ("time", "lat", "lon"), name="t")


def wide():
    return values(6, 40)


def models(sc):
    gridded = sc.read(cube(), sample_dims="time", feature_weights="coslat")
    return {
        "kernel": sc.KernelCCA(1, n_landmarks=5, random_state=0).fit(
            *np.split(values(60, 4), 2, 1)
        ),
        "cube": sc.PCA(2).fit(gridded),
        "wide": sc.PCA(1, solver="gram").fit(wide()),
    }


def table():
    """Positive columns a to e with -999 for missing values, and columns to group by."""
    rows = pd.DataFrame(values(60, 5) + 2, columns=list("abcde"))
    rows.loc[[3, 40], "a"] = rows.loc[[4, 17], "d"] = -999
    dates = pd.date_range("2024-01-01", periods=60)
    return rows.assign(ts=dates, subject=np.arange(60) % 7, site=list("NS") * 30)


def prepared_statistics(sc):
    """Those that need version 2."""
    data = sc.read(table(), na_values=[-999])
    x, y = data[["a", "b", "c"]], data[["d", "e"]]
    return {
        "gaps": sc.scan(x, y, missing="pairwise", by=["ts", "site"], period="M"),
        "subjects": sc.scan(x, y, missing="drop", folds=3, fold_by="subject"),
        "blocks": sc.scan(x, y, missing="mean", folds=3, shuffle=False).group(1),
        "factor": sc.scan(values(3, 1000)),
    }


def prepared_models(sc):
    """Those that need version 2. Each takes the raw `table`."""
    data = sc.read(table(), na_values=[-999])
    x, y = data[["a", "b", "c"]], data[["d", "e"]]
    by_view = {"x": ["ts.month", "ts"], "y": "site"}
    return {
        "steps": sc.PLSRegression(1, missing="mean").fit(x.log().snv(), y, covariates=by_view),
        "lags": sc.CCA(1, missing="drop").fit(x.lag([1, 2], within="site"), y),
        "iterative": sc.PCA(1, missing="drop", solver="iterative").fit(x.sqrt()),
        "sparse": sc.SparseCCA(1, n_nonzero=(2, 1), missing="drop").fit(x, y),
        "rotated": sc.PCA(2, missing="mean", rotation="varimax").fit(data[list("abcde")]),
        "stripped": sc.PLSRegression(2, missing="mean").fit(x.clip(1.5, 2.5), y),
    }


def write(sc, directory, version):
    for name, stats in prepared_statistics(sc).items() if version > 1 else ():
        stats.save(f"{directory}/{version}-{name}.stats")
    for name, model in prepared_models(sc).items() if version > 1 else ():
        model.save(f"{directory}/{version}-{name}.model", stats=name != "stripped")
    for name, model in models(sc).items():
        model.save(f"{directory}/{version}-{name}.model")
    put_events(range(4))
    window = Path(directory, f"{version}-window.stats")
    window.unlink(missing_ok=True)
    sc.update(window, EVENTS, by="day", keep_groups=3, missing="drop")
    window.with_name(f".{window.name}.lock").unlink()


if __name__ == "__main__":
    import streamcca

    write(streamcca, DIRECTORY, int(sys.argv[1]))
