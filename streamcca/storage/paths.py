"""Local paths and fsspec URLs, with file versions, retries and redacted error messages."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import io
import os
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from stat import S_ISDIR
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, TypeVar
from urllib.parse import parse_qsl

from streamcca import config
from streamcca.exceptions import InputError, MissingPathError
from streamcca.types import Path, StorageOptions

if TYPE_CHECKING:
    import pyarrow as pa
    from fsspec import AbstractFileSystem

_CACHES = re.compile(r"(\w+::)*")
_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
# Outside HTTP, "?" is also a wildcard, so there a query must start with `name=`.
_QUERY_START = re.compile(r"^https?://[^?]*(\?)|(\?)[\w.%-]+=", re.IGNORECASE)
_URL_IN_TEXT = re.compile(r"\w+://\S*?(?=::|['\".,)]*(?:\s|$))")
# Parameters that grant access to a file and are renewed, as opposed to those that select it.
_CREDENTIAL = re.compile(r"x-(amz|goog)-.*|.*(token|secret|password|signature|api.?key).*")
_DIGEST = re.compile(r"#[0-9a-f]{12}$")
_SIGNATURE_NAMES = {"sig", "signature"}
_SIGNED_URL_PARAMETER = re.compile(
    r"sig|s[eiprtv]|s[ipr][prt]|ss|sdd|sk\w+|expires|policy|key-pair-id|\w*access(key)?id"
)


class Url(NamedTuple):
    """A URL split as in `simplecache::` + `zip://a.csv` + `::https://host/a.zip?id=3`."""

    caches: str
    path: str  # of the file itself, with its protocol
    rest: str  # its query, and the URLs that enclose it

    @classmethod
    def from_text(cls, text: str) -> Url:
        match = _CACHES.match(text)
        caches = match[0] if match else ""
        path = _strip_query(text[len(caches) :].partition("::")[0])
        return cls(caches, path, text[len(caches) + len(path) :])

    @property
    def enclosing(self) -> str:
        """The redacted URLs that follow the first in a chain."""
        links = self.rest.split("::")[1:]
        return "".join(
            f"::{_strip_credentials(link)}"
            for link in links
            if "://" in link or "?" not in self.rest
        )

    @property
    def queries(self) -> list[str]:
        links = (self.path + self.rest).split("::")
        return list(filter(None, (link[len(_strip_query(link)) + 1 :] for link in links)))

    def to_redacted_url(self) -> str:
        return self.caches + _strip_credentials(self.path) + self.enclosing

    def compute_digest(self) -> str:
        """Hash the query parameters that select the file, or return "" if there are none."""
        pairs = [pair for query in self.queries for pair in parse_qsl(query, True)]
        is_signed = any(name.lower() in _SIGNATURE_NAMES for name, _ in pairs)
        selecting = [
            (name, value)
            for name, value in pairs
            if not _CREDENTIAL.fullmatch(name.lower())
            and not (is_signed and _SIGNED_URL_PARAMETER.fullmatch(name.lower()))
        ]
        selecting.sort(key=lambda pair: pair[0])
        return f"#{hashlib.sha256(ascii(selecting).encode()).hexdigest()[:12]}" if selecting else ""


def has_digest(name: str) -> bool:
    """Return whether the canonical `name` stands for a URL with a query, and is not fetchable."""
    return "://" in name and bool(_DIGEST.search(name))


def to_legacy_name(name: str) -> str:
    """Remove the chain and digest from the canonical `name`, as format version 1 did."""
    return _DIGEST.sub("", name).partition("::")[0] if "://" in name else name


def _strip_query(link: str) -> str:
    match = _QUERY_START.search(link) if "?" in link else None
    return link[: match.start(match.lastindex or 0)] if match else link


def _strip_credentials(link: str) -> str:
    return _USER_INFO.sub("", _strip_query(link))


def redact_urls(text: str) -> str:
    """Remove `user:password@` and `?query` from each URL in `text`."""
    return _URL_IN_TEXT.sub(lambda url: _strip_credentials(url[0]), text) if "://" in text else text


_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)


def read_small_file(path: str, size: int | None = None) -> tuple[bytes, os.stat_result]:
    """Return the content and status of a small file. With `size`, the status follows the read."""
    descriptor = os.open(path, _READ_FLAGS)
    try:
        stat = os.fstat(descriptor) if size is None else None
        size = stat.st_size if stat else size or 0
        content = os.read(descriptor, size)
        while len(content) < size and (more := os.read(descriptor, size - len(content))):
            content += more
        return content, stat or os.fstat(descriptor)
    finally:
        os.close(descriptor)


def _list_file_stats(top: str) -> dict[str, os.stat_result]:
    """Return the status of each file below `top` by relative path, skipping vanished ones."""
    file_stats, directories = {}, [(top, "")]
    for directory, prefix in directories:
        try:
            with os.scandir(directory) as listing:
                entries = list(listing)
        except FileNotFoundError:
            continue
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                directories.append((entry.path, f"{prefix}{entry.name}/"))
                continue
            try:
                file_stats[prefix + entry.name] = entry.stat()
            except FileNotFoundError:
                continue
    return file_stats


T = TypeVar("T")

_MAX_ATTEMPT_COUNT = 6
_RETRY_TIMEOUT_SECONDS = 20.0  # between the first failure and the last attempt
_TRANSIENT_ERRNOS = {errno.EBUSY, errno.EAGAIN, errno.ETIMEDOUT, getattr(errno, "EREMOTEIO", -1)}
# Base classes in botocore and aiohttp, which are optional and so are known by name.
_TRANSIENT_CLASS_NAMES = {"ConnectionError", "HTTPClientError", "ClientConnectionError"}
_TRANSIENT_CLASS_NAMES |= {"TimeoutError", "IncompleteReadError", "ClientPayloadError"}


def _get_http_status(error: BaseException) -> int | None:
    """Return the HTTP status of an `error` of botocore or aiohttp."""
    response, status = getattr(error, "response", None), getattr(error, "status", None)
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status if isinstance(status, int) else None


def is_transient_error(error: BaseException | None) -> bool:
    """Return whether `error` or its cause is a lost connection, throttling or a server fault."""
    if error is None:
        return False
    status = _get_http_status(error)
    if status:
        return status in (408, 429, 500, 502, 503, 504)
    if _TRANSIENT_CLASS_NAMES.intersection(kind.__name__ for kind in type(error).__mro__):
        return True
    if error.__cause__ is not None:
        return is_transient_error(error.__cause__)
    return getattr(error, "errno", None) in _TRANSIENT_ERRNOS


def retry_transient_errors(action: Callable[[], T]) -> T:
    """Call the idempotent `action`, with exponential backoff after transient errors."""
    deadline = None
    for attempt in range(_MAX_ATTEMPT_COUNT - 1):
        try:
            return action()
        except Exception as error:
            deadline = deadline or time.monotonic() + _RETRY_TIMEOUT_SECONDS
            if not is_transient_error(error) or time.monotonic() > deadline:
                raise
        time.sleep(random.uniform(0.05, 0.1) * 2**attempt)
    return action()


_SECRET_OPTION = re.compile("key|secret|token|pass|credential|auth|signature|connection", re.I)


class FileVersion(NamedTuple):
    """The size, version and modification time of a file."""

    size: int
    version: str  # differs whenever the content may
    modified: float  # seconds since the epoch; 0 if unknown

    @classmethod
    def from_stat(cls, stat: os.stat_result) -> FileVersion:
        return cls(stat.st_size, f"{stat.st_size}:{stat.st_mtime_ns}", stat.st_mtime)

    @classmethod
    def from_files(cls, file_versions: Mapping[str, FileVersion]) -> FileVersion:
        size = sum(file_version.size for file_version in file_versions.values())
        digest = hashlib.sha256(
            ascii([(path, s.version) for path, s in file_versions.items()]).encode()
        )
        modified = max(
            (file_version.modified for file_version in file_versions.values()), default=0
        )
        return cls(size, f"{size}:{digest.hexdigest()[:16]}", modified)

    @classmethod
    def from_info(cls, info: Mapping[str, Any]) -> FileVersion:
        """Convert the `info` of an fsspec listing, whose keys depend on the store."""
        names = ("LastModified", "last_modified", "mtime", "created")
        mtime = next((info[name] for name in names if info.get(name)), 0.0)
        with contextlib.suppress(KeyError, ValueError):
            mtime = parsedate_to_datetime(info["Last-Modified"])  # HTTP
        modified = mtime.timestamp() if hasattr(mtime, "timestamp") else mtime
        tag = info.get("ETag") or info.get("etag") or info.get("CRC") or modified
        size = info["size"] or 0
        return cls(size, f"{size}:{tag}", modified if isinstance(modified, int | float) else 0.0)


@dataclass(unsafe_hash=True, repr=False, slots=True)  # frozen=True triples construction time
class Location:
    url: str  # an absolute local path, or a URL
    options: StorageOptions | None = None

    @classmethod
    def from_path(cls, path: Path, options: StorageOptions | None = None) -> Location:
        text = os.fspath(path).removeprefix("file://")
        if "://" in text:
            return cls(text, dict(options or {}))
        # Absolute, since the working directory may change and workers have their own.
        return cls(os.path.join(os.getcwd(), os.path.expanduser(text)).rstrip(os.sep) or os.sep)

    @property
    def is_local(self) -> bool:
        return self.options is None

    @property
    def is_http(self) -> bool:
        return self.path.startswith(("http://", "https://"))

    @property
    def path(self) -> str:
        """The URL without its query or the other links of a `::` chain. It is not redacted."""
        return self.url if self.is_local else Url.from_text(self.url).path

    @property
    def name(self) -> str:
        """The last component of the path."""
        return os.path.basename(self.path.rstrip("/"))

    def __repr__(self) -> str:
        return self.url if self.is_local else Url.from_text(self.url).to_redacted_url()

    def get_canonical_name(self) -> str:
        """Return a name without credentials that all spellings of this path share."""
        return (
            os.path.realpath(self.url)
            if self.is_local
            else self.to_canonical_name(*self.get_filesystem())
        )

    def to_canonical_name(self, filesystem: AbstractFileSystem, path: str) -> str:
        """Return the canonical name of a `path` that the `filesystem` of this URL has listed."""
        url = Url.from_text(self.url)
        name = Url.from_text(filesystem.unstrip_protocol(path)).to_redacted_url()
        return name + url.enclosing + url.compute_digest() if url.rest else name

    def is_same(self, other: Location) -> bool:
        """Return whether `other` certainly has the same bytes. A token may select the file."""
        return self.get_canonical_name() == other.get_canonical_name() and (
            self.is_local
            or (self.options, Url.from_text(self.url).queries)
            == (other.options, Url.from_text(other.url).queries)
        )

    def get_options_for(self, path: Path) -> StorageOptions | None:
        """Return these options if `path` has the same file system class, as s3 and s3a do."""
        from fsspec.registry import known_implementations as known

        urls = map(Url.from_text, (self.url, os.fspath(path)))
        protocols = [url.path.partition("://")[0] for url in urls]
        classes = [known.get(protocol, {}).get("class", protocol) for protocol in protocols]
        return self.options if self.options and classes[0] == classes[1] else None

    def with_path(self, path: str) -> Location:
        """Return the location of `path` in the same store."""
        if self.is_local:
            return Location(path)
        return Location("".join(Url.from_text(self.url)._replace(path=path)), self.options)

    def with_suffix(self, suffix: str) -> Location:
        path = self.path
        return self.with_path(
            path + suffix.lstrip("/") if path.endswith("://") else path.rstrip("/") + suffix
        )

    def get_parent(self) -> Location:
        protocol, mark, path = self.path.rpartition("://")
        return self.with_path(protocol + mark + os.path.dirname(path.rstrip("/")))

    def get_filesystem(self) -> tuple[AbstractFileSystem, str]:
        import fsspec

        with self.translate_errors():  # an archive is opened at once
            try:
                return fsspec.url_to_fs(self.url, **(self.options or {}))
            except (ImportError, ValueError) as error:
                extra = "s3" if self.url.startswith("s3") else "http" if self.is_http else None
                remedy = f" Install streamcca with its '{extra}' extra." if extra else ""
                raise InputError(
                    f"Cannot open {self}: {self.redact_error(error)}.{remedy}"
                ) from None

    def call_with_retry(self, action: Callable[[AbstractFileSystem, str], T]) -> T:
        """Call `action(filesystem, path)` with retries, bypassing any cached listing."""
        filesystem, path = self.get_filesystem()
        filesystem.invalidate_cache()
        with self.translate_errors():
            return retry_transient_errors(lambda: action(filesystem, path))

    def read_info(self) -> dict[str, Any] | None:
        """Return fsspec's description of this file or directory, or None if it does not exist."""
        try:
            return self.call_with_retry(lambda filesystem, path: filesystem.info(path))
        except MissingPathError:
            return None

    def exists(self) -> bool:
        return os.path.exists(self.url) if self.is_local else self.read_info() is not None

    def list_names(self) -> list[str]:
        """List the names in this directory, or none if it is not a directory."""
        if self.is_local:
            return os.listdir(self.url) if os.path.isdir(self.url) else []
        try:
            paths = self.call_with_retry(lambda filesystem, path: filesystem.ls(path, detail=False))
        except MissingPathError:
            return []
        return [os.path.basename(path.rstrip("/")) for path in paths]

    def read_version(self) -> FileVersion | None:
        """Return the version, or None if nothing exists. That of a directory covers its files."""
        if self.is_local:
            try:
                stat = os.stat(self.url)
            except (FileNotFoundError, NotADirectoryError):
                return None
            return (
                FileVersion.from_files(self.read_versions())
                if S_ISDIR(stat.st_mode)
                else FileVersion.from_stat(stat)
            )
        info = self.read_info()
        if info is None:
            return None
        return (
            FileVersion.from_files(self.read_versions())
            if info["type"] == "directory"
            else FileVersion.from_info(info)
        )

    def read_versions(self) -> dict[str, FileVersion]:
        """Return the version of each file below this directory, by relative path."""
        if self.is_local:  # twice as fast as fsspec, which matters for many small chunks
            with self.translate_errors():
                file_stats = _list_file_stats(self.url)
            return {path: FileVersion.from_stat(file_stats[path]) for path in sorted(file_stats)}
        root = self.get_filesystem()[1].rstrip("/")
        infos = sorted(self.call_with_retry(lambda fs, path: fs.find(path, detail=True)).items())
        return {path[len(root) :].lstrip("/"): FileVersion.from_info(info) for path, info in infos}

    def open(self, size: int) -> pa.NativeFile:
        """Open this file of `size` bytes for Arrow, without read-ahead."""
        import pyarrow as pa

        if self.is_local:
            return pa.OSFile(self.url)
        return pa.PythonFile(_RangeReader(self, size), mode="r")

    def open_buffered(self, size: int) -> BinaryIO:
        """Open this remote file of `size` bytes for many small reads."""
        return io.BufferedReader(_RangeReader(self, size), config.REMOTE_BUFFER_BYTES)

    def read_bytes(self, size: int | None = None) -> bytes:
        """Read this file, or its first `size` bytes."""
        if self.is_local:
            with self.translate_errors(), open(self.url, "rb") as file:
                return file.read(size)
        content = self.call_with_retry(
            lambda filesystem, path: filesystem.cat_file(path, start=0, end=size)
        )
        return content[:size]  # a web server may ignore the range

    @contextlib.contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Translate storage errors into ones that name this location and hold no credentials."""
        try:
            yield
        except (InputError, StoreUnavailableError):
            raise
        except Exception as error:
            cause: BaseException = error
            if isinstance(error, FileNotFoundError):
                # Over HTTP, fsspec calls every failure a missing file.
                cause = (self.is_http and error.__cause__) or error
                if isinstance(cause, FileNotFoundError) or _get_http_status(cause) in (404, 410):
                    raise MissingPathError(f"{self} does not exist. Check the path.") from None
            if self.is_local and not isinstance(error, OSError):
                raise
            message = f"Cannot access {self}: {self.redact_error(cause)}."
            if is_transient_error(error):
                raise StoreUnavailableError(
                    f"{message} Check the address, or try again later."
                ) from None
            remedy = "permissions" if self.is_local else "credentials in storage_options"
            raise InputError(f"{message} Check the path and the {remedy}.") from None

    def redact_error(self, error: BaseException) -> str:
        """Return the message of `error` without the credentials of this location."""
        text = str(error) or type(error).__name__
        for query in () if self.is_local else Url.from_text(self.url).queries:
            text = text.replace(f"?{query}", "")
        text = redact_urls(text).rstrip(". \n")
        for secret in _iter_secrets(self.options or {}):
            text = text.replace(secret, "***")
        return text


class StoreUnavailableError(ConnectionError):
    """A remote store returned transient errors until the retries ran out."""


class _RangeReader(io.RawIOBase):
    """Makes one request for each read. fsspec's files add a request and read ahead."""

    def __init__(self, location: Location, size: int) -> None:
        self._location, self._size, self._position = location, size, 0
        self._file: BinaryIO | None = None
        # In an archive, each range request would decompress it from its start.
        if Url.from_text(location.url).enclosing:
            self._archive, self._file = location.call_with_retry(
                lambda fs, path: (fs, fs.open(path))
            )

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        end = self._size if size < 0 else min(start + size, self._size)
        content = self._fetch_range(start, end) if end > start else b""
        self._position += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def _fetch_range(self, start: int, end: int) -> bytes:
        if self._file is None:
            content = self._request_range(start, end)
            if len(content) <= end - start:
                return content
            self._file = io.BytesIO(content)  # from a web server that ignores ranges
        self._file.seek(start)
        return self._file.read(end - start)

    def _request_range(self, start: int, end: int) -> bytes:
        def fetch_bytes(filesystem: AbstractFileSystem, path: str) -> bytes:
            if not self._location.is_http:
                return filesystem.cat_file(path, start=start, end=end)
            # Given `start` and `end`, fsspec discards a response that holds the whole file.
            headers = {**filesystem.kwargs.get("headers", {}), "Range": f"bytes={start}-{end - 1}"}
            return filesystem.cat_file(path, headers=headers)

        return self._location.call_with_retry(fetch_bytes)


def _iter_secrets(options: StorageOptions) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _iter_secrets(value)
        elif isinstance(value, str) and value and _SECRET_OPTION.search(name):
            yield value
