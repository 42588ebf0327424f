"""A model that follows a directory as files arrive, and a measure of how far it drifts."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import streamcca as sc

random = np.random.default_rng(0)


def arrive(directory: Path, hour: int) -> None:
    """An hour of readings. From hour 4 on, sensor c follows the common signal too."""
    signal = random.standard_normal((5000, 1)) * [3, 2, 4 * (hour >= 4)]
    readings = pd.DataFrame(signal + random.standard_normal((5000, 3)), columns=["a", "b", "c"])
    readings.to_parquet(directory / f"hour-{hour}.parquet")


with TemporaryDirectory() as scratch:
    directory, saved = Path(scratch, "events"), Path(scratch, "live.model")
    directory.mkdir()
    arrive(directory, 0)
    first = sc.PCA(1).fit(directory)
    first.save(saved)
    for hour in range(1, 7):
        arrive(directory, hour)
        model = sc.update(saved, directory)  # reads only the new file; cron can run this line
        drift = np.degrees(sc.principal_angles(first, model)[0])
        print(f"hour {hour}: {model.n_rows_:,} rows, drift {drift:.0f}°")
