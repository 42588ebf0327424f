"""Data on a web server and in archives: each URL is its own file, and its query stays secret."""

import http.server
import io
import os
import shutil
import threading
import traceback
import zipfile
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from helpers import assert_describes, write_parquet, write_zarr

import streamcca as sc
from streamcca.storage.paths import Location


@pytest.fixture
def web(tmp_path):
    """Serves `tmp_path` without ETags or, at first, ranges. `?id=N` picks N.parquet."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=tmp_path)

        def send_head(self):
            server.requests.append((self.command, self.headers))
            if server.failure:
                return self.send_error(server.failure)
            if chosen := parse_qs(urlsplit(self.path).query).get("id"):
                self.path = f"/{chosen[0]}.parquet"
            if server.ranges and (requested := self.headers["Range"]):
                first, last = map(int, requested.removeprefix("bytes=").split("-"))
                content = (tmp_path / self.path[1:]).read_bytes()[first : last + 1]
                self.send_response(206)
                self.send_header("Content-Length", len(content))
                self.end_headers()
                return io.BytesIO(content)
            return super().send_head()

        def list_directory(self, path):
            return super().list_directory(path) if server.lists else self.send_error(404)

        def log_message(self, *arguments):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.requests = []
    server.failure = server.lists = server.ranges = False
    server.handle_error = lambda *arguments: None  # a client that wants only the headers hangs up
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("supports_ranges", [False, True])
def test_scan_sends_configured_headers_with_each_range_request(supports_ranges, web, tmp_path):
    values = np.random.default_rng(0).normal(size=(20_000, 2))  # longer than one footer read
    frame = pd.DataFrame(values, columns=["a", "b"])
    write_parquet(tmp_path / "a.parquet", frame)
    web.ranges = supports_ranges
    options = {"headers": {"Authorization": "Bearer dummy"}}
    assert_describes(sc.scan(f"{web.url}/a.parquet", storage_options=options), frame)
    assert {headers["Authorization"] for _, headers in web.requests} == {"Bearer dummy"}
    assert any(headers["Range"] for _, headers in web.requests)


def test_update_distinguishes_urls_by_query(web, frame, tmp_path):
    X, Y = frame.filter(like="x"), frame.filter(like="y")
    for name, rows in {"1": frame[:300], "2": frame[300:], "x": X, "y": Y}.items():
        write_parquet(tmp_path / f"{name}.parquet", rows)
    url = f"{web.url}/get?password=hunter2&id={{}}".format
    assert_describes(sc.scan([url(1), url(2)]), frame)
    assert_describes(sc.scan(url("x"), url("y")), frame)
    sc.update(tmp_path / "s", url(1))
    assert_describes(sc.update(tmp_path / "s", [url(1), url(2)]), frame)
    assert not any(text in (tmp_path / "s").read_bytes() for text in (b"hunter2", b"id=1"))


@pytest.mark.parametrize(
    "query",
    [
        "X-Amz-Date={0}&X-Amz-Signature={0}",
        "sv=1&se={0}&sig={0}",
        "Expires={0}&Signature={0}",
        "token={0}",
    ],
)
def test_update_identifies_renewed_signed_url(query, web, frame, tmp_path):
    write_parquet(tmp_path / "a.parquet", frame)
    for renewal in (1, 2):
        stats = sc.update(tmp_path / "s", f"{web.url}/a.parquet?{query.format(renewal)}")
        assert_describes(stats, frame)


def test_update_uses_last_modified_as_version(web, frame, tmp_path):
    options = {"compression": None, "write_statistics": False}
    size = (path := write_parquet(tmp_path / "a.parquet", frame, **options)).stat().st_size
    os.utime(path, (1e9, 1e9))
    sc.update(tmp_path / "s", f"{web.url}/a.parquet")
    assert write_parquet(path, frame + 1, **options).stat().st_size == size
    with pytest.raises(sc.InputError, match="has changed"):
        sc.update(tmp_path / "s", f"{web.url}/a.parquet")


def test_read_distinguishes_same_name_in_two_archives(frame, tmp_path):
    urls = []
    for index in range(2):
        with zipfile.ZipFile(tmp_path / f"{index}.zip", "w") as archive:
            archive.write(write_parquet(tmp_path / "t", frame[index::2]), "d/a.parquet")
        urls.append(f"zip://d/a.parquet::{tmp_path}/{index}.zip")
    for inside in ("d/a.parquet", "d", "d/*.parquet", "*/a.parquet"):
        assert_describes(sc.scan([url.replace("d/a.parquet", inside) for url in urls]), frame)
    assert_describes(sc.scan(*urls), np.hstack([frame[::2], frame[1::2]]))


@pytest.mark.parametrize("query", ["hunter2", "a=1&hunter2", "q=it's hunter2", "a=b::hunter2"])
@pytest.mark.parametrize("form", ["{}/a.parquet?{}", "zip://a.csv::{}/a.zip?{}"])
@pytest.mark.parametrize("status", [403, 404])
def test_errors_redact_url_query(query, form, status, web):
    web.failure, data = status, sc.read(form.format(web.url, query))
    with pytest.raises(sc.InputError) as caught:
        sc.scan(data)
    assert web.url in str(caught.value)
    assert "hunter2" not in "".join([*traceback.format_exception(caught.value), repr(data)])


def test_server_error_is_not_reported_as_missing_file(web, monkeypatch):
    monkeypatch.setattr("streamcca.storage.paths._MAX_ATTEMPT_COUNT", 2)
    for web.failure, kind, message in (
        (503, ConnectionError, "try again later"),
        (403, sc.InputError, "403.*credentials"),
        (404, FileNotFoundError, "does not exist"),
    ):
        with pytest.raises(kind, match=message):
            sc.scan(f"{web.url}/a.parquet")


def test_storage_options_apply_only_to_same_protocol():
    source = Location.from_path("s3a://bucket/in", {"key": "k"})
    assert source.get_options_for("s3://bucket/out") == {"key": "k"}
    assert source.get_options_for("gs://bucket/out") is source.get_options_for("out") is None


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("lists", [False, True])
def test_scan_reads_zarr_over_http(zarr_format, lists, web, frame, tmp_path):
    cube = xr.Dataset({"t": (("time", "cell"), frame.to_numpy())}, {"time": np.arange(600)})
    options = {"zarr_format": zarr_format, "consolidated": not lists}
    cube.isel(time=slice(250)).to_zarr(tmp_path / "c.zarr", **options)
    for name in cube.variables:  # behind the back of any consolidated metadata
        zarr.open_array(tmp_path / "c.zarr" / name).append(cube[name].values[250:])
    web.lists, url = lists, f"{web.url}/c.zarr"
    for data in (url, f"{url}/", f"{url}/t", sc.read(url, sample_dims="time")):
        assert_describes(sc.scan(data), frame)


@pytest.mark.parametrize("form", ["ZipStore", "top", "folder", "http", "s3"])
def test_scan_reads_zarr_in_zip_file(form, web, frame, tmp_path, request):
    cube = xr.Dataset({"t": (("time", "cell"), frame.to_numpy())}, {"time": np.arange(600)})
    cube.to_zarr(tmp_path / "c.zarr", consolidated=False, encoding={"t": {"chunks": (99, 4)}})
    inside = (tmp_path, "c.zarr") if form == "folder" else (tmp_path / "c.zarr",)
    path, options = shutil.make_archive(tmp_path / "c.zarr", "zip", *inside), None
    if form == "ZipStore":
        with zarr.storage.ZipStore(path := tmp_path / "a.zip", mode="w") as store:
            write_zarr(store, frame, chunks=(99, 4))
    elif form == "http":
        path, web.ranges = f"{web.url}/c.zarr.zip", True
    elif form == "s3":
        s3 = request.getfixturevalue("s3")
        path, options = s3.put(path, "c.zarr.zip"), s3.options
    for dims in [()] if form == "ZipStore" else [(), "time"]:
        assert_describes(sc.scan(sc.read(path, sample_dims=dims, storage_options=options)), frame)


def test_read_rejects_zip_file_without_zarr(frame, tmp_path):
    frame.to_csv(tmp_path / "a.zip")
    with pytest.raises(sc.InputError, match=r"holds no Zarr.*\.csv\.zip"):
        sc.scan(tmp_path / "a.zip")
