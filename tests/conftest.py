import atexit
import os
import socket

# Before any S3 library is imported: dummy credentials, no look-up of real ones, and our own
# server as the default endpoint, so that a dropped option cannot reach a real host.
S3_SOCKET = socket.socket()
atexit.register(S3_SOCKET.close)
S3_SOCKET.bind(("127.0.0.1", 0))
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL=f"http://127.0.0.1:{S3_SOCKET.getsockname()[1]}",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    MPLBACKEND="Agg",
)

import dask
import hypothesis
import numpy as np
import pandas as pd
import pytest
from helpers import PENGUINS, correlated

from streamcca import config
from streamcca.cli.main import main

hypothesis.settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def frame():
    """600 correlated rows of x0..x3 and y0..y2."""
    return pd.DataFrame(correlated(600, 7), columns=["x0", "x1", "x2", "x3", "y0", "y1", "y2"])


@pytest.fixture
def penguins():
    return pd.read_parquet(PENGUINS)


@pytest.fixture
def small_tasks(monkeypatch):
    """Make small data take the paths of large data: many tasks, blocks and threads."""
    monkeypatch.setattr(config, "MIN_PARTITION_VALUES", 64)
    monkeypatch.setattr(config, "MAX_BLOCK_ROWS", 37)
    monkeypatch.setattr(config, "MAX_SMALL_ARRAY_VALUES", 0)
    monkeypatch.setattr(config, "MIN_PARTITION_ROWS_PER_COLUMN", 0)
    monkeypatch.setattr(config, "SCHEDULER_SECONDS", 1e-9)
    with dask.config.set(num_workers=2):  # the same plans on every machine
        yield


@pytest.fixture
def cli(capsys):
    """Run the command line in this process, and return (exit code, stdout, stderr)."""

    def run(*arguments):
        code = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def s3_server():
    from servers import S3

    server = S3(S3_SOCKET)
    yield server
    server.stop()


@pytest.fixture
def s3(s3_server):
    """The server, with `url` a fresh bucket and `put` to upload a local file or directory."""
    import s3fs

    s3_server.reset()
    s3_server.files = files = s3fs.S3FileSystem(
        skip_instance_cache=True, use_listings_cache=False, **s3_server.options
    )
    s3_server.url = url = f"s3://b{os.urandom(6).hex()}"
    files.mkdir(url)
    s3_server.put = lambda path, name: (
        files.put(str(path), f"{url}/{name}", recursive=True) and f"{url}/{name}"
    )
    return s3_server
