"""Delta and Iceberg: a scan equals the library's own rows, and an update equals a scan."""

import contextlib
import datetime
import json
import random
import sys
from pathlib import Path

import deltalake
import distributed
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import assert_close, assert_describes, lists, write_parquet
from pyiceberg.types import DoubleType
from servers import LOOPBACK
from tables import (
    FEATURES,
    add_delete_file,
    add_deletion_vector,
    commit,
    compact_iceberg,
    delta_rows,
    files_read,
    iceberg_table,
    logged,
    rows,
)

import streamcca as sc
from streamcca import config


def write_delta_table(path, n_commits=4, row_count=60, **options):
    for index in range(n_commits):
        table = rows(row_count * index, row_count)
        deltalake.write_deltalake(path, table, mode="append", **options)
    return path


def read_features(data, **options):
    return sc.read(data, **options)["x*"]


def assert_mirrors(stats, frame, window=None):
    """Every group equals the same rows of the frame."""
    days = sorted(set(frame["day"]))[-(window or len(frame)) :]
    assert stats.groups == days
    assert stats.n_expired == (~frame["day"].isin(days)).sum()
    assert stats.n_rows == len(frame) - stats.n_expired
    for day in days:
        if len(group := frame[frame["day"] == day]) > 1:
            assert_describes(stats.group(day), group[FEATURES])


class Killed(BaseException):
    """Unlike Ctrl-C, it leaves no time to save."""


def run_machine(random, steps, n_steps, source, truth, directory):
    """After each random step and maybe a kill, two saved files must equal the table."""
    order = random.sample(list(steps), len(steps))
    order += random.choices(order, k=n_steps - len(order))
    for number, name in enumerate(order):
        steps[name](1000 * (number + 1))
        if random.random() < 0.2:  # the next update meets several commits
            continue
        for window in (None, 2):
            options = {"by": "day", "keep_groups": window}
            if random.random() < 0.4:
                error = random.choice([Killed, KeyboardInterrupt])
                with contextlib.suppress(error), files_read(random.randrange(4), error):
                    sc.update(directory / f"{window}", read_features(source()), **options)
            stats = sc.update(directory / f"{window}", read_features(source()), **options)
            assert_mirrors(stats, truth(), window)


@pytest.mark.filterwarnings("ignore:.*older than the window")
@pytest.mark.parametrize("seed", range(3))
def test_update_mirrors_a_changing_delta_table(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(config, "MIN_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(config, "MAX_CHECKPOINT_TIME_SHARE", 1e9)
    monkeypatch.setattr(config, "MAX_BUCKET_COUNT", 5)
    chance, vacuumed = random.Random(seed), [0]
    path = write_delta_table(tmp_path / "t", 3, partition_by=["day"] if seed else None)
    table = lambda: deltalake.DeltaTable(path)  # noqa: E731
    days = lambda: chance.sample(range(6), 2)  # noqa: E731

    def merge(first):
        source = pa.concat_tables([rows(first, 20, days()), rows(chance.randrange(150), 9)])
        merger = table().merge(source, "s.id = t.id", source_alias="s", target_alias="t")
        merger.when_matched_update_all().when_not_matched_insert_all().execute()

    def vacuum(_):
        vacuumed[0] = table().version()
        table().vacuum(retention_hours=0, enforce_retention_duration=False, dry_run=False)

    def restore(_):
        if vacuumed[0] < (version := table().version()):
            table().restore(chance.randrange(max(vacuumed[0], version - 3), version))

    steps = {
        "append": lambda n: deltalake.write_deltalake(path, rows(n, 40, days()), mode="append"),
        "delete": lambda n: table().delete(f"id % 1000 < {chance.randrange(9)}"),
        "delete the last day": lambda n: table().delete(
            f"day = {delta_rows(path)['day'].max()} and day > 1"
        ),
        "update": lambda n: table().update({"x0": "x0 + 3"}, predicate="id % 1000 > 35"),
        "merge": merge,
        "compact": lambda n: table().optimize.compact(),
        "z-order": lambda n: table().optimize.z_order(["x0", "x1"]),
        "overwrite": lambda n: deltalake.write_deltalake(path, rows(n, 90), mode="overwrite"),
        "restore": restore,
        "vacuum": vacuum,
    }
    run_machine(chance, steps, 18, lambda: path, lambda: delta_rows(path), tmp_path)


@pytest.mark.filterwarnings("ignore:.*older than the window", "ignore:Delete operation did not")
@pytest.mark.parametrize("seed", range(2))
def test_update_mirrors_a_changing_iceberg_table(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(config, "MIN_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(config, "MAX_BUCKET_COUNT", 5)
    chance, table = random.Random(seed), iceberg_table(tmp_path, partitioned=seed)
    table.append(rows(0))
    table.append(rows(60))

    def restore(_):
        snapshots = [s for s in table.snapshots()[-4:] if s.summary["total-records"] != "0"]
        table.manage_snapshots().set_current_snapshot(chance.choice(snapshots).snapshot_id).commit()

    def expire(_):
        now = datetime.datetime.now(datetime.UTC)
        table.maintenance.expire_snapshots().older_than(now).commit()

    steps = {
        "append": lambda n: table.append(rows(n, 40, chance.sample(range(6), 2))),
        "delete": lambda n: table.delete(f"x0 < {1e6 - 2 * chance.random()}"),
        "delete the last days": lambda n: table.delete("day > 1"),
        "merge": lambda n: table.upsert(rows(chance.randrange(50), 5), ["id"]),
        "compact": lambda n: compact_iceberg(table),
        "overwrite": lambda n: table.overwrite(rows(n, 90)),
        "restore": restore,
        "expire": expire,
    }
    source = (lambda: table) if seed else (lambda: table.metadata_location)
    run_machine(chance, steps, 12, source, lambda: table.scan().to_pandas(), tmp_path)


def test_scan_reads_delta_by_path_object_and_version(tmp_path):
    path = write_delta_table(tmp_path / "a table", partition_by=["day"])
    stale = deltalake.DeltaTable(path)
    deltalake.DeltaTable(path).delete("id < 70")
    assert sc.scan(path).columns == [*FEATURES, "id"]
    assert_describes(sc.scan(read_features(path)), delta_rows(path)[FEATURES])
    assert sc.scan(stale).n_rows == 240
    for data in (path, stale):
        assert_describes(sc.scan(read_features(data, version=0)), rows(0).to_pandas()[FEATURES])
    with pytest.raises(sc.InputError, match="a table cannot be read as a Delta table.*version="):
        sc.scan(sc.read(path, version=99))
    assert sc.update(tmp_path / "s", sc.read(path, version=1)).n_rows == 120
    assert sc.update(tmp_path / "s", path).n_rows == 170
    assert sc.update(tmp_path / "s", sc.read(path, version=0)).n_rows == 60


def test_scan_takes_partition_values_from_log(tmp_path):
    keys = ["a b/%=é", None, "007"]
    data = rows(0).append_column("site", [keys * 20])
    data = data.append_column("date", [[datetime.date(2024, 1, 1 + n % 2) for n in range(60)]])
    deltalake.write_deltalake(tmp_path / "t", data, partition_by=["site", "date"])
    stats = sc.scan(read_features(tmp_path / "t"), by=["site", "date"], missing="drop")
    assert stats.groups[0] == ("007", datetime.date(2024, 1, 1)) and stats.n_dropped == 20
    assert {site for site, _ in stats.groups} == {"007", "a b/%=é"}


@pytest.mark.parametrize("kind", ["delta", "iceberg"])
def test_filter_prunes_table_files(kind, tmp_path):
    if kind == "delta":
        table = write_delta_table(tmp_path / "t", 2, partition_by=["day"])
    else:
        table = iceberg_table(tmp_path)
        table.append(rows(0)), table.append(rows(60))
    frame = pd.concat([rows(0).to_pandas(), rows(60).to_pandas()])
    for path in tmp_path.glob("**/day=0/*.parquet"):
        path.unlink()
    stats = sc.scan(read_features(table, filter="day > 0 and id >= 50"))
    assert_describes(stats, frame.query("day > 0 and id >= 50")[FEATURES])
    assert sc.scan(read_features(table, filter="day > 7")).n_rows == 0
    with pytest.raises(sc.InputError, match="day=0.* in the table's snapshot.*vacuumed"):
        sc.scan(table)


def test_scan_treats_added_delta_column_as_missing_in_older_files(tmp_path):
    path = write_delta_table(tmp_path / "t", 1)
    sc.update(tmp_path / "s", read_features(path))
    more = rows(60, 90).append_column(
        "e", lists(np.random.default_rng(0).normal(size=(90, 2)), False)
    )
    deltalake.write_deltalake(path, more, mode="append", schema_mode="merge")
    with pytest.raises(sc.InputError, match="column 'e.0'.*missing value"):
        sc.scan(path)
    stats = sc.scan(sc.read(path)["e"], missing="drop")
    assert_describes(stats, np.stack(more["e"].to_numpy()))
    assert stats.n_dropped == 60
    assert_describes(sc.update(tmp_path / "s", path), delta_rows(path)[FEATURES])


@pytest.mark.parametrize("mode", ["name", "id"])
def test_scan_applies_delta_column_mapping(mode, tmp_path):
    options = {"configuration": {"delta.columnMapping.mode": mode}, "partition_by": ["day"]}
    path = write_delta_table(tmp_path / "t", 1, **options)
    frame = rows(0).to_pandas()
    assert_mirrors(sc.update(tmp_path / "s", read_features(path), by="day"), frame)
    metadata = logged(path, "metaData")[-1]
    schema = json.loads(metadata["schemaString"])
    schema["fields"][0]["name"], schema["fields"][1]["name"] = "x1", "x0"
    commit(path, {"metaData": metadata | {"schemaString": json.dumps(schema)}})
    frame = frame.rename(columns={"x0": "x1", "x1": "x0"})
    assert_mirrors(sc.update(tmp_path / "s", path), frame)
    assert sc.scan(sc.read(path, filter="x0 > 1e6")).n_rows == (frame["x0"] > 1e6).sum()


@pytest.mark.usefixtures("small_tasks")
def test_scan_applies_delta_deletion_vectors(tmp_path):
    configuration = {"delta.enableDeletionVectors": "true"}
    path = write_delta_table(tmp_path / "a table", 3, 120, configuration=configuration)
    sc.update(tmp_path / "s", read_features(path))
    add, frame = logged(path, "add")[1], delta_rows(path)
    for positions in ([0, 5, 40], [0, 5, 6, 40, 119], list(range(120))):
        add = add_deletion_vector(path, add, positions)
        live = frame[~(frame["id"] - 120).isin(positions)]
        assert sorted(delta_rows(path)["id"]) == sorted(live["id"])
        with files_read() as read:
            assert_describes(sc.update(tmp_path / "s", path), live[FEATURES])
        assert len(set(read)) == 1
        assert sc.scan(sc.read(path, filter="day == 0")).n_rows == (live["day"] == 0).sum()


def test_scan_names_unsupported_delta_feature(tmp_path):
    path = write_delta_table(tmp_path / "t", 1)
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    commit(
        path, {"protocol": protocol | {"readerFeatures": ["novel"], "writerFeatures": ["novel"]}}
    )
    with pytest.raises(sc.InputError, match="novel"):
        sc.scan(path)


@pytest.mark.parametrize("kind", ["delta", "iceberg"])
def test_update_skips_compaction_and_rereads_one_partition(kind, tmp_path):
    if kind == "delta":
        source = write_delta_table(tmp_path / "t", row_count=330, partition_by=["day"])
        table = deltalake.DeltaTable(source)
        compact, truth = lambda: table.optimize.z_order(["x0"]), lambda: delta_rows(source)
    else:
        source = table = iceberg_table(tmp_path)
        table.append(rows(0, 330)), table.append(rows(330, 330))
        compact, truth = lambda: compact_iceberg(table), lambda: table.scan().to_pandas()
    sc.update(tmp_path / "s", read_features(source), by="day")
    sc.update(tmp_path / "folds", read_features(source), folds=3)
    compact(), compact()
    with files_read() as read:
        assert_mirrors(sc.update(tmp_path / "s", source), truth())
    assert read == []
    fresh = sc.scan(read_features(source), folds=3)
    assert_close(sc.update(tmp_path / "folds", source).group(1).cov(), fresh.group(1).cov())
    table.delete("id = 4")
    with files_read() as read:
        assert_mirrors(sc.update(tmp_path / "s", source), truth())
    assert len(read) == 1


def test_update_applies_on_change_to_table(tmp_path):
    path, saved = write_delta_table(tmp_path / "t", 3), tmp_path / "s"
    everything = delta_rows(path)[FEATURES]
    sc.update(saved, read_features(path))
    table = deltalake.DeltaTable(path)
    table.delete("id < 60")
    with pytest.raises(sc.InputError, match="has vanished"):
        sc.update(saved, path, on_change="error")
    assert_describes(sc.update(saved, path, on_change="keep"), everything)
    table.optimize.compact()
    assert_describes(sc.update(saved, path, on_change="keep"), everything)
    table.delete("id < 70")
    with pytest.raises(sc.InputError, match="would count twice"):
        sc.update(saved, path, on_change="keep")
    assert sc.update(saved, path, on_change="rebuild").n_rows == 110


def test_update_keeps_rows_from_other_sources(tmp_path):
    path = write_delta_table(tmp_path / "t", 2)
    sc.PCA(1).fit(read_features(path)).partial_fit(rows(500).select(FEATURES)).save(tmp_path / "m")
    deltalake.DeltaTable(path).delete("id < 10")
    with pytest.raises(sc.InputError, match="rows from elsewhere.*rebuild"):
        sc.update(tmp_path / "m", path)
    assert sc.update(tmp_path / "m", path, on_change="rebuild").n_rows_ == 110


def test_update_with_filter_detects_rows_from_other_sources(tmp_path):
    path = write_delta_table(tmp_path / "t", 3)
    source = sc.read(path, filter="id < 20 or id > 150")[FEATURES]
    sc.PCA(1).fit(source).partial_fit(rows(500).select(FEATURES)).save(tmp_path / "m")
    deltalake.DeltaTable(path).delete("id < 10")
    with pytest.raises(sc.InputError, match="rows from elsewhere.*rebuild"):
        sc.update(tmp_path / "m", source)


def test_update_handles_emptied_table(tmp_path):
    sc.update(tmp_path / "s", read_features(path := write_delta_table(tmp_path / "t", 1)))
    deltalake.DeltaTable(path).delete()
    assert sc.update(tmp_path / "s", path).n_rows == sc.scan(path).n_rows == 0
    assert sc.update(tmp_path / "s", write_delta_table(path, 2)).n_rows == 120


def test_update_treats_file_list_as_whole_table(tmp_path):
    table = deltalake.DeltaTable(write_delta_table(tmp_path / "t", partition_by=["day"]))
    sc.update(tmp_path / "s", read_features(table.file_uris()))
    table.optimize.compact()
    with pytest.raises(sc.InputError, match="has vanished"):
        sc.update(tmp_path / "s", table.file_uris())
    assert sc.update(tmp_path / "s", table.file_uris(), on_change="rebuild").n_rows == 240
    table.delete("id < 10")
    assert_describes(sc.update(tmp_path / "s", table), delta_rows(tmp_path / "t")[FEATURES])


@pytest.mark.parametrize("marker", [".hoodie/hoodie.properties", "metadata/v1.metadata.json"])
def test_update_handles_file_lists_in_hudi_and_iceberg_tables(marker, tmp_path):
    (file := tmp_path / "t" / marker).parent.mkdir(parents=True)
    file.touch()
    old, new = (write_parquet(tmp_path / f"t/data/{n}/0.parquet", rows(n)) for n in (0, 60))
    sc.update(tmp_path / "s", [old])
    with pytest.raises(sc.InputError, match="0/0.parquet has vanished"):
        sc.update(tmp_path / "s", [new])


def test_fit_reads_one_snapshot(tmp_path, monkeypatch):
    path, original = write_delta_table(tmp_path / "t"), deltalake.DeltaTable.get_add_actions
    before = delta_rows(path)

    def overwritten_meanwhile(table):
        monkeypatch.undo()
        deltalake.write_deltalake(path, rows(900), mode="overwrite")
        return original(table)

    monkeypatch.setattr(deltalake.DeltaTable, "get_add_actions", overwritten_meanwhile)
    data = sc.read(path)
    assert_describes(sc.update(tmp_path / "s", data["x0"], data[["x1", "x2"]]), before[FEATURES])


def test_scan_rejects_pairing_unordered_table(tmp_path):
    with pytest.raises(sc.InputError, match="no order"):
        sc.scan(write_delta_table(tmp_path / "t", 2), np.arange(120.0))


@pytest.mark.parametrize("package", ["deltalake", "pyiceberg"])
def test_scan_names_missing_extra(package, tmp_path, monkeypatch):
    is_delta = package == "deltalake"
    path = (
        write_delta_table(tmp_path / "t", 1)
        if is_delta
        else iceberg_table(tmp_path).metadata_location
    )
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(sc.InputError, match=r"pip install .streamcca\[(delta|iceberg)\]"):
        sc.scan(path)


def test_scan_requires_iceberg_version_hint(tmp_path):
    table, locations = iceberg_table(tmp_path), []
    for first in (0, 60):
        table.append(rows(first))
        locations.append(Path(table.metadata_location.removeprefix("file://")))
    root, hint = locations[0].parent.parent, locations[0].with_name("version-hint.text")
    with pytest.raises(sc.InputError, match="only its catalog.*load_table"):
        sc.scan(root)
    hint.write_text(locations[0].name)
    assert sc.scan(root).n_rows == 60
    for number, location in enumerate(locations, start=1):
        location.rename(location.with_name(f"v{number}.metadata.json"))
    hint.write_text("1\n")  # its writer was killed after the commit
    assert sc.scan(root).n_rows == 120
    assert sc.scan(sc.read(root, version=table.snapshots()[0].snapshot_id)).n_rows == 60
    with pytest.raises(sc.InputError, match="no snapshot 1"):
        sc.scan(sc.read(table, version=1))


def test_scan_follows_iceberg_schema_evolution(tmp_path):
    table = iceberg_table(tmp_path)
    table.append(rows(0))
    sc.update(tmp_path / "s", read_features(table), missing="drop")
    with table.update_schema() as schema:
        schema.rename_column("id", "number").add_column("extra", DoubleType())
    with files_read() as read:
        assert sc.update(tmp_path / "s", table).n_rows == 60
    assert read == []
    assert sc.scan(sc.read(table, filter="number < 9 and extra is None")["number"]).n_rows == 9
    with table.update_schema() as schema:
        schema.delete_column("x1")
    with pytest.raises(sc.InputError, match="no column 'x1'"):
        sc.update(tmp_path / "s", table)
    with table.update_schema() as schema:
        schema.add_column("x1", DoubleType())
    table.append(rows(60, 90).drop_columns("id"))
    stats = sc.update(tmp_path / "s", table)
    assert_describes(stats, table.scan().to_pandas()[FEATURES].dropna())
    assert (stats.n_rows, stats.n_dropped) == (90, 60)


def test_scan_applies_iceberg_name_mapping(tmp_path):
    table = iceberg_table(tmp_path, partitioned=False)
    table.add_files([write_parquet(tmp_path / f"{n}.parquet", rows(n)).as_uri() for n in (0, 60)])
    with table.update_schema() as schema:
        schema.rename_column("x2", "z")
    assert_describes(
        sc.update(tmp_path / "s", sc.read(table)["z"]), table.scan().to_pandas()[["z"]]
    )
    table.delete("id < 60")  # a file outside the table's directory, which stays there
    assert sc.update(tmp_path / "s", table).n_rows == 60


@pytest.mark.parametrize("kind", ["parquet", "puffin", "equality"])
def test_scan_applies_iceberg_delete_files(kind, tmp_path):
    table = iceberg_table(tmp_path)
    table.append(rows(0))
    sc.update(tmp_path / "s", read_features(table), by="day")
    add_delete_file(table, next(iter(table.scan().plan_files())).file, [0, 7, 19], kind)
    if kind == "equality":
        with pytest.raises(sc.InputError, match="equality delete files"):
            sc.update(tmp_path / "s", table)
    else:
        live = table.scan().to_pandas()
        assert len(live) == 57
        assert_mirrors(sc.update(tmp_path / "s", table), live)


@pytest.mark.xdist_group("s3")
def test_scan_reads_tables_on_s3(s3, tmp_path):
    given = s3.options
    options = {"AWS_ENDPOINT_URL": given["endpoint_url"], "AWS_ALLOW_HTTP": "true"}
    options |= {"AWS_ACCESS_KEY_ID": given["key"], "AWS_SECRET_ACCESS_KEY": given["secret"]}
    url = write_delta_table(f"{s3.url}/delta", 2, partition_by=["day"], storage_options=options)
    delta, saved = deltalake.DeltaTable(url, storage_options=options), f"{s3.url}/s"
    sc.update(saved, read_features(url, storage_options=given), by="day")
    delta.optimize.compact()
    with files_read() as read:
        assert sc.update(saved, url, storage_options=given).n_rows == 120
    assert read == []
    delta.delete("id < 5")
    assert_mirrors(
        sc.update(saved, delta, storage_options=given), delta_rows(url, storage_options=options)
    )

    properties = {"s3.endpoint": given["endpoint_url"], "s3.region": "us-east-1"}
    properties |= {"s3.access-key-id": given["key"], "s3.secret-access-key": given["secret"]}
    iceberg = iceberg_table(tmp_path, f"{s3.url}/iceberg", **properties)
    iceberg.append(rows(0))
    sc.update(tmp_path / "i", read_features(iceberg), by="day")
    iceberg.delete("id < 5")
    stats = sc.update(tmp_path / "i", iceberg.metadata_location, storage_options=given)
    assert_mirrors(stats, iceberg.scan().to_pandas())
    for content in (s3.files.cat(saved), (tmp_path / "i").read_bytes()):
        assert given["secret"].encode() not in content


def test_scan_reads_tables_on_cluster(tmp_path):
    options = {"configuration": {"delta.enableDeletionVectors": "true"}}
    path, iceberg = write_delta_table(tmp_path / "t", 3, **options), iceberg_table(tmp_path)
    add_deletion_vector(path, logged(path, "add")[0], [1, 2])
    iceberg.append(rows(0))
    add_delete_file(iceberg, next(iter(iceberg.scan().plan_files())).file, [3])
    with distributed.Client(n_workers=1, threads_per_worker=2, **LOOPBACK) as client:
        stats = sc.update(tmp_path / "s", read_features(path), by="day")
        assert_mirrors(stats, delta_rows(path))
        assert_mirrors(sc.scan(read_features(iceberg), by="day"), iceberg.scan().to_pandas())
        model = sc.PCA(1).fit_stats(stats)
        assert model.transform_to(tmp_path / "out", path, keep="id", append=True) == 178
        assert all(client.run(lambda: "streamcca.readers.iceberg" in sys.modules).values())
    assert sorted(pd.read_parquet(tmp_path / "out")["id"]) == sorted(delta_rows(path)["id"])
