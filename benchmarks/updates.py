"""Updates, partial_fit and checkpoints."""

import contextlib
import itertools
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks import data
from benchmarks.harness import Section, compare

_BATCHES = 200


def _folder():
    return data.parts("1001-files", 1001, 10_000, 20, 12)


@contextlib.contextmanager
def scan(checkpointed):
    import streamcca as sc

    with tempfile.TemporaryDirectory(dir=data.FOLDER) as scratch:
        path = Path(scratch, "checkpoint")

        def run():
            path.unlink(missing_ok=True)
            return sc.scan(_folder(), checkpoint=path if checkpointed else None).n_rows

        yield run


@contextlib.contextmanager
def update():
    import streamcca as sc

    with tempfile.TemporaryDirectory(dir=data.FOLDER) as scratch:
        before, live = Path(scratch, "before"), Path(scratch, "live")
        sc.update(before, [_folder() / f"part.{index}.parquet" for index in range(1000)])
        yield lambda: sc.update(shutil.copy(before, live), _folder()).n_rows


@contextlib.contextmanager
def fingerprinted_update(counted_files, on_change, with_fingerprints):
    """Update from the first `counted_files` files to the whole folder."""
    import streamcca as sc
    from streamcca.readers.digests import ManifestRecorder

    with tempfile.TemporaryDirectory(dir=data.FOLDER) as scratch, contextlib.ExitStack() as stack:
        if not with_fingerprints:
            recorder = lambda *_: ManifestRecorder(with_samples=False, with_digests=False)  # noqa: E731
            stack.enter_context(
                mock.patch("streamcca.execution.reduction._create_recorder", recorder)
            )
            stack.enter_context(
                mock.patch("streamcca.incremental.fingerprints.find_overlaps", lambda *_: [])
            )
        before, live = Path(scratch, "before"), Path(scratch, "live")
        sc.update(before, [_folder() / f"part.{index}.parquet" for index in range(counted_files)])
        yield lambda: sc.update(shutil.copy(before, live), _folder(), on_change=on_change).n_rows


def partial_fit(library):
    from sklearn.decomposition import IncrementalPCA

    import streamcca as sc

    batches = np.split(data.rows(1000 * _BATCHES, 64), _BATCHES)

    def run():
        model = sc.PCA(3) if library == "streamcca" else IncrementalPCA(3)
        for batch in batches:
            model.partial_fit(batch)
        return model.explained_variance_

    return run


def run():
    section = Section(
        "Updates", "The folder has 1,001 Parquet files of 10,000 × 32 float64.", ["job", "seconds"]
    )
    _folder()
    plain, checkpointed, added = compare({0: (scan, False), 1: (scan, True), 2: (update,)}).values()
    libraries = ("streamcca", "scikit-learn")
    ours, theirs = compare({each: (partial_fit, each) for each in libraries}).values()
    assert plain.answer == checkpointed.answer == added.answer
    section.add("scan the folder", plain.seconds)
    section.add("the same with checkpoints", checkpointed.seconds)
    section.add("update with the last file", added.seconds)
    section.add(f"PCA.partial_fit on {_BATCHES} batches of 1,000 × 64, and the solve", ours.seconds)
    section.add(
        f"IncrementalPCA on the same (variances {theirs.error(ours.answer, True):.1%} off)",
        theirs.seconds,
    )
    section.at_most(
        "adding 1 file to 1,000, as a share of the scan",
        100 * added.seconds / plain.seconds,
        5,
        "%",
    )
    section.at_most("cost of checkpoints", 100 * (checkpointed.seconds / plain.seconds - 1), 5, "%")
    for counted_files, on_change in itertools.product((1000, 1), (None, "keep")):
        cases = {flag: (fingerprinted_update, counted_files, on_change, flag) for flag in (0, 1)}
        without, fingerprinted = compare(cases).values()
        assert without.answer == fingerprinted.answer
        section.at_most(
            f"fingerprints, as a share of adding {1001 - counted_files:,} of the files"
            + (" under `keep`" if on_change else ""),
            100 * (1 - without.seconds / fingerprinted.seconds),
            5,
            "%",
        )
    section.at_least("partial_fit against IncrementalPCA", theirs.seconds / ours.seconds, 10)
    return section
