"""`plan_update`, which needs no files."""

import pytest

from streamcca.incremental.diff import (
    Bucket,
    ChangedError,
    Compaction,
    Listing,
    UpdateOptions,
    plan_update,
)
from streamcca.moments.manifest import ManifestEntry
from streamcca.readers.files import FileChangedError

A, B, C, D = (ManifestEntry(name, "10:1", 0, 5, True) for name in "abcd")
BUCKETS = [Bucket((A, B)), Bucket((C,))]
VERSIONS = dict.fromkeys("abc", "10:1")


def list_buckets(plan):
    return [(bucket.indices, bucket.manifest) for bucket in plan.buckets]


@pytest.mark.parametrize("on_change", [None, "error", "rebuild", "keep", "replace"])
def test_plan_update_retains_unchanged_buckets(on_change):
    plan = plan_update(BUCKETS, Listing({"a": "10:1", "new": "3:2"}), UpdateOptions(on_change))
    assert list_buckets(plan) == [((0,), (A, B)), ((1,), (C,))]
    assert (plan.changes, plan.unlisted, plan.is_merged) == ({}, [B, C], False)


@pytest.mark.parametrize("on_change", [None, "error"])
@pytest.mark.parametrize(
    ("listing", "message"),
    [
        (Listing(VERSIONS | {"b": "10:2"}), "b has changed"),
        (Listing({}, {"b": "11:1"}), "b has changed"),
        (Listing({}, {"b": None, "c": None}), "b, c has vanished"),
        (Listing(VERSIONS, changed_arrays={"c"}), "c has changed in the rows before row 5"),
    ],
)
def test_plan_update_rejects_change(listing, message, on_change):
    with pytest.raises(ChangedError, match=message):
        plan_update(BUCKETS, listing, UpdateOptions(on_change))


def test_plan_update_distrusts_version_without_time():
    buckets = [Bucket((A._replace(version="10:0.0"),))]
    with pytest.raises(ChangedError, match="a may have changed"):
        plan_update(buckets, Listing({"a": "10:0.0"}), UpdateOptions())


def test_plan_update_waits_for_unsettled_file():
    listing = Listing(VERSIONS | {"b": "10:2"}, unsettled={"b"})
    with pytest.raises(FileChangedError, match="b is being written"):
        plan_update(BUCKETS, listing, UpdateOptions("rebuild"))


def test_plan_update_rebuild_drops_changed_and_unlisted_buckets():
    buckets = [*BUCKETS, Bucket((D,))]
    listing = Listing(VERSIONS | {"b": "10:2"})
    assert list_buckets(plan_update(buckets, listing, UpdateOptions("rebuild"))) == [((1,), (C,))]
    plan = plan_update(buckets, listing, UpdateOptions("replace"))
    assert list_buckets(plan) == [((1,), (C,)), ((2,), (D,))]


def test_plan_update_rejects_change_since_checkpoint():
    with pytest.raises(ChangedError, match="b has vanished"):
        plan_update(BUCKETS, Listing({}, {"b": None}), UpdateOptions("keep", is_resumed=True))


def test_plan_update_keep_amends_manifest():
    plan = plan_update(BUCKETS, Listing({"a": "12:2"}, {"c": None}), UpdateOptions("keep"))
    expected = (A._replace(version="12:2"), B, C._replace(gone=True))
    assert list_buckets(plan) == [((0, 1), expected)] and plan.is_merged


def test_plan_update_releases_location_of_vanished_file():
    plan = plan_update([Bucket((A._replace(gone=True),))], Listing({"a": "12:2"}), UpdateOptions())
    assert list_buckets(plan) == [((0,), (A._replace(location="a#10:1", gone=True),))]


def test_plan_update_follows_log_unless_rows_would_be_lost():
    listing = Listing({"a": "10:1", "c": "10:1"}, {"b": None}, logged={"a", "b", "c"})
    assert list_buckets(plan_update(BUCKETS, listing, UpdateOptions())) == [((1,), (C,))]
    for bucket in (Bucket((A, B), is_rereadable=False), Bucket((B, D))):
        with pytest.raises(ChangedError, match="b has left its table"):
            plan_update([bucket], listing, UpdateOptions())


def test_plan_update_merges_compacted_buckets():
    compacted = D._replace(stop=10)
    listing = Listing(
        {"a": "10:1", "d": "10:1"},
        {"b": None, "c": None},
        logged=set("abcd"),
        compactions=[Compaction({"b", "c"}, [compacted])],
    )
    plan = plan_update(BUCKETS, listing, UpdateOptions())
    assert list_buckets(plan) == [((0, 1), (A, compacted))] and not plan.changes
    assert not plan_update(BUCKETS, listing, UpdateOptions(follows_compactions=False)).buckets
