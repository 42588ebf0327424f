"""Write files and output directories atomically, without losing another writer's work."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from streamcca.exceptions import InputError, MissingPathError
from streamcca.storage.paths import Location

if TYPE_CHECKING:
    from filelock import BaseFileLock
    from fsspec import AbstractFileSystem

T = TypeVar("T")

_MAX_ATTEMPT_COUNT = 20  # of a writer that keeps losing the race for a remote file
_SOFT_LOCK_TIMEOUT_SECONDS = 600
_SINGLE_UPLOAD_BYTES = 2 << 30  # s3fs uploads in parts above twice this, and drops the condition
APPEND_RECORD_NAME = "_streamcca"  # in a directory of appended output, with a lock named after it
_ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")
# An object store cannot rename a directory. This file makes readers fail during the copy.
_INCOMPLETE_MARKER = "/INCOMPLETE.parquet"


class ConflictError(Exception):
    """Another process wrote the file first."""


def write_bytes(location: Location, content: bytes) -> None:
    """Replace a file so that readers see its old or its new `content`, even after a crash."""
    if not location.is_local:
        location.call_with_retry(lambda filesystem, path: filesystem.pipe_file(path, content))
        return
    directory, name = os.path.split(location.get_canonical_name())
    path = os.path.join(directory, name)
    temporary = os.path.join(directory, f".{name}.{uuid.uuid4().hex}")
    with location.translate_errors():
        os.makedirs(directory, exist_ok=True)
        try:
            with open(temporary, "xb") as file:
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(path, temporary)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, path)
        except BaseException:
            remove(Location(temporary))
            raise


def remove(location: Location) -> None:
    if location.is_local:
        with contextlib.suppress(FileNotFoundError):
            os.remove(location.url)
    elif location.exists():
        with contextlib.suppress(MissingPathError):  # another writer removed it first
            location.call_with_retry(lambda filesystem, path: filesystem.rm_file(path))


def rename(source: Location, target: Location) -> None:
    """Move `source` to `target`, which appears complete or not at all."""
    if source.is_local:
        with source.translate_errors():
            os.replace(source.url, target.url)
    else:
        source.call_with_retry(
            lambda filesystem, path: filesystem.cp_file(path, target.get_filesystem()[1])
        )
        remove(source)


class WriteLock:
    """The right to replace a file. On S3 it holds only while no other writer has done so."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._tag = None if location.is_local else (location.read_info() or {}).get("ETag")

    def write(self, content: bytes) -> None:
        if self._location.is_local:  # the lock is held
            write_bytes(self._location, content)
            return
        probe = self._location.with_suffix(".probe")
        if _put_conditionally(probe, b"", IfMatch='"never"'):
            remove(probe)
            raise _create_unsupported_store_error(self._location)
        condition = {"IfMatch": self._tag} if self._tag else {"IfNoneMatch": "*"}
        tag = _put_conditionally(self._location, content, **condition)
        if not tag:
            raise ConflictError
        self._tag = tag


def get_lock_location(location: Location) -> Location:
    directory, name = os.path.split(location.get_canonical_name())
    return Location(os.path.join(directory, f".{name}.lock"))


def run_with_lock(location: Location, action: Callable[[WriteLock], T]) -> T:
    """Call `action`, which reads `location` and may replace it through the lock.

    Local writers wait for a file lock. On S3, the loser of a conditional write starts again.
    """
    if location.is_local:
        with location.translate_errors():
            file_lock = _acquire_lock(get_lock_location(location).url)
        try:
            return action(WriteLock(location))
        finally:
            file_lock.release()
    if "s3" not in location.get_filesystem()[0].protocol:
        raise _create_unsupported_store_error(location)
    for _ in range(_MAX_ATTEMPT_COUNT):
        with contextlib.suppress(ConflictError):
            return action(WriteLock(location))
    raise InputError(f"Other processes keep changing {location}. Run fewer writers at once.")


def _acquire_lock(path: str) -> "BaseFileLock":
    """Lock `path` with flock, which ends with the process, or else with a lock file."""
    import filelock

    # filelock's own fallback would wait forever for the empty file that flock leaves at `path`.
    lock: BaseFileLock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire()
        return lock
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    lock = filelock.SoftFileLock(f"{path}.soft", timeout=_SOFT_LOCK_TIMEOUT_SECONDS)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"{lock.lock_file} has been held for {_SOFT_LOCK_TIMEOUT_SECONDS} seconds, on a file "
            "system without flock. Run again later, or delete it if no other writer is running."
        ) from None
    return lock


def _put_conditionally(location: Location, content: bytes, **condition: str) -> str | None:
    """Upload `content` and return its ETag, or None if `condition` does not hold."""

    def put_object(filesystem: "AbstractFileSystem", path: str) -> str | None:
        try:
            result = filesystem.pipe_file(
                path, content, chunksize=_SINGLE_UPLOAD_BYTES, **condition
            )
            return result["ETag"]
        except OSError as error:
            code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
            if code == "NotImplemented":
                raise _create_unsupported_store_error(location) from None
            if code not in ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"):
                raise
            return None

    return location.call_with_retry(put_object)


def _create_unsupported_store_error(location: Location) -> InputError:
    return InputError(
        f"The store of {location} has no conditional writes, so two updates could overwrite each "
        "other. Keep the statistics on a file system or on S3; the data can stay where it is."
    )


@contextlib.contextmanager
def stage_output(target: Location, overwrite: bool, sources: Sequence[str]) -> Iterator[Location]:
    """Yield a hidden location that replaces `target` if the block succeeds.

    `sources` are the canonical names of the input, which must not be overwritten.
    """
    if target.is_local:
        with target.translate_errors():
            _restore_backup(target)
    _check_target(target, overwrite, sources)
    stage = _get_hidden_sibling(target, f"{uuid.uuid4().hex[:8]}.partial")
    if target.is_local:
        with target.translate_errors():
            os.makedirs(target.get_parent().url, exist_ok=True)
    try:
        yield stage
        _check_target(target, overwrite, sources)
        with target.translate_errors():
            (_publish_by_rename if target.is_local else _publish_by_copy)(stage, target)
    finally:
        _remove_tree(stage)


def _get_hidden_sibling(target: Location, purpose: str) -> Location:
    return target.get_parent().with_suffix(f"/.{target.name}.{purpose}")


def _list_files(location: Location) -> list[str]:
    """List the paths below a directory, each starting with "/", or [""] for a file."""
    root = location.get_filesystem()[1].rstrip("/")
    return [
        path.removeprefix(root) for path in location.call_with_retry(lambda fs, path: fs.find(path))
    ]


def _check_target(target: Location, overwrite: bool, sources: Sequence[str]) -> None:
    real = target.get_canonical_name()
    if any(source == real or source.startswith(f"{real}/") for source in sources):
        raise InputError(f"{target} holds the input. Write the output somewhere else.")
    files = _list_files(target)
    if not files:
        return
    if not overwrite:
        raise InputError(
            f"{target} exists. Choose another path, or pass overwrite=True (--overwrite)."
        )
    is_zarr = any(f"/{name}" in files for name in _ZARR_METADATA)
    own_names = ("", f"/{APPEND_RECORD_NAME}", f"/.{APPEND_RECORD_NAME}.lock")
    if not is_zarr and not all(name in own_names or name.endswith(".parquet") for name in files):
        raise InputError(
            f"{target} holds other files than output. Remove it, or choose another path."
        )


def _publish_by_rename(stage: Location, target: Location) -> None:
    if not (os.path.isdir(target.url) or (os.path.isdir(stage.url) and target.exists())):
        os.replace(stage.url, target.url)
        return
    try:
        os.rename(target.url, _get_hidden_sibling(target, "old").url)
        os.rename(stage.url, target.url)
    finally:
        _restore_backup(target)


def _restore_backup(target: Location) -> None:
    """Restore the backup of `target` if nothing has replaced it, and otherwise remove it."""
    backup = _get_hidden_sibling(target, "old")
    if backup.exists():
        # It is renamed first, so that a partly removed backup is never restored.
        orphan = _get_hidden_sibling(target, f"{uuid.uuid4().hex[:8]}.partial")
        os.rename(backup.url, (orphan if target.exists() else target).url)
        _remove_tree(orphan)


def _publish_by_copy(stage: Location, target: Location) -> None:
    names = _list_files(stage)
    source, root = stage.get_filesystem()[1], target.get_filesystem()[1].rstrip("/")
    marker = target.with_suffix(_INCOMPLETE_MARKER)
    is_parquet_directory = names[0].endswith(".parquet")
    if is_parquet_directory:
        write_bytes(marker, b"This output is incomplete.")
    # A single file replaces the old one atomically.
    retained = ("", _INCOMPLETE_MARKER) if names == [""] else (_INCOMPLETE_MARKER,)
    old = [name for name in _list_files(target) if name not in retained]
    # A Zarr store is invisible without its metadata, so that is removed first and written last.
    for batch in reversed(_order_metadata_last(old)):
        target.call_with_retry(lambda fs, _, batch=batch: fs.rm([root + name for name in batch]))  # type: ignore[misc]
    for batch in _order_metadata_last(names):
        pairs = [source + name for name in batch], [root + name for name in batch]
        target.call_with_retry(lambda fs, _, pairs=pairs: fs.copy(*pairs))  # type: ignore[misc]
    if is_parquet_directory:
        remove(marker)


def _order_metadata_last(names: Sequence[str]) -> list[list[str]]:
    metadata = [name for name in names if name.endswith(_ZARR_METADATA)]
    top = [name for name in metadata if name.count("/") == 1]
    batches = [sorted(set(names) - set(metadata)), sorted(set(metadata) - set(top)), top]
    return [batch for batch in batches if batch]


def _remove_tree(location: Location) -> None:
    with contextlib.suppress(InputError, OSError):  # what remains is hidden
        location.call_with_retry(lambda fs, path: fs.rm(path, recursive=True))
