"""The keys that each kind of saved file has. Changing one needs a new format version."""

from pathlib import Path

import format_samples as samples
import fsspec
import pytest

import streamcca as sc
from streamcca.moments import serialization
from streamcca.storage import atomic

FORMATS = Path(__file__).parents[1] / "formats"
FILE_KEYS = "stats model unfinished request is_overlap_resolved"
MANIFEST_KEYS = (
    "hashes location version start stop finished head tail gone probe sample chunks groups dates "
    "digests path has_legacy_name"
)


def read_document(path):
    return serialization.unpack_document(Path(path).read_bytes(), "")


def collect_key_paths(document, prefix=""):
    """Return the path of each key in `document`, in the order of the file."""
    if isinstance(document, list):
        return [path for item in document for path in collect_key_paths(item, prefix)]
    paths = []
    for key, value in document.items() if isinstance(document, dict) else ():
        paths += [f"{prefix}/{key}", *collect_key_paths(value, f"{prefix}/{key}")]
    return paths


@pytest.fixture
def events():
    samples.put_events(range(4))
    yield samples.EVENTS
    fsspec.filesystem("memory").rm(samples.EVENTS, recursive=True)


def test_save_writes_keys_of_format_samples(events, tmp_path):
    samples.write(sc, tmp_path, serialization.VERSION)
    names = sorted(path.name for path in FORMATS.glob(f"{serialization.VERSION}-*"))
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    for name in names:
        expected = collect_key_paths(read_document(FORMATS / name))
        assert collect_key_paths(read_document(tmp_path / name)) == expected, name


def test_save_writes_flags_only_where_set(tmp_path):
    sc.Stats.from_covariance([[1]], 9).save(tmp_path / "published")
    assert read_document(tmp_path / "published")["stats"]["mean_known"] is False
    samples.events(0).dropna().to_parquet(path := tmp_path / "0.parquet")
    model = sc.PCA(1).fit(path, sample_weight=0.5)
    model.partial_fit(samples.events(1).dropna(), decay=0.5).stats_.save(tmp_path / "decayed")
    assert " ".join(read_document(tmp_path / "decayed")["stats"]) == (
        "parts fractional_weights decayed partly_listed layout recipe ledger buckets stack"
    )


def test_scan_checkpoint_keys_and_request_digest(events, tmp_path):
    sc.scan(sc.read(events)["a"], missing="drop", checkpoint=tmp_path / "checkpoint")
    document = read_document(tmp_path / "checkpoint")
    assert " ".join(document) == FILE_KEYS
    assert " ".join(document["stats"]["ledger"]) == MANIFEST_KEYS
    assert document["request"] == "b375cb7f49988069"


def test_update_checkpoint_keys_and_request_digest(events, tmp_path, monkeypatch):
    monkeypatch.setattr("streamcca.config.MIN_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(atomic, "remove", lambda location: None)
    sc.update(tmp_path / "live", events, by="day", missing="drop", on_change="keep")
    document = read_document(tmp_path / "live.partial")
    assert " ".join(document) == FILE_KEYS
    assert (document["unfinished"], document["request"]) == ("new", "198f5450439916be")


def test_append_record_keys(events, tmp_path):
    model = sc.PCA(1, missing="drop").fit(sc.read(events)[["a", "b"]])
    model.transform_to(tmp_path / "scores", events, append=True)
    record = read_document(tmp_path / "scores/_streamcca")
    assert " ".join(record) == "model generation outputs ledger"
    assert " ".join(record["ledger"]) == MANIFEST_KEYS
    assert " ".join(record["model"]) == "names values"
    assert record["model"]["names"] == "[['a', 'b'], ['pca0'], [], [], [None]]"
