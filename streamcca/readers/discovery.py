"""Resolve paths, directories and globs to data files, and open them as datasets."""

import glob
import importlib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from streamcca.exceptions import InputError, MissingPathError, format_names, issue_warning
from streamcca.readers.base import Dataset, ReadOptions
from streamcca.schema.categorical import get_natural_key
from streamcca.schema.selectors import is_glob
from streamcca.storage import registry
from streamcca.storage.paths import FileVersion, Location
from streamcca.storage.registry import DEFAULT, Format

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_BARE_NAME = re.compile(r"[^.]*(\.c?[0-9]+)*(\.snappy|\.gz|\.zstd)?")  # as Hive and Trino write
_ZIP_FORMATS = ("Zarr", "zip archive")
_STORE_FORMATS = [registry.BY_NAME["AnnData"], registry.BY_NAME["Zarr"]]
_WITH_LOG = [format for format in registry.FILES if format.has_log]
DIRECTORY = FileVersion(0, "", 0)
# Suffixes of incomplete files, backups, and files that hold no data.
NON_DATA_SUFFIX = re.compile(
    r"(~|\.(tmp|temp|part|partial|inprogress|pending|crdownload|download|_copying_|bak|backup|old"
    r"|orig|crc|md5|sha\d+|lock|md|rst|txt|log|ya?ml|toml|xml|html|py|ipynb|png|jpe?g|pdf))$",
    re.IGNORECASE,
)

Entries = dict[str, tuple[Location, str, FileVersion]]  # by name: location, canonical name, version
Lister = Callable[[Location, str], Entries]  # takes a directory and its canonical name


class NoFilesError(InputError):
    """A directory or glob holds no data files."""


class File(NamedTuple):
    """A data file, or the root directory of a store or table."""

    location: Location
    name: str  # canonical, and free of credentials
    format: str  # its name in the registry; "" while unknown
    file_version: FileVersion

    @property
    def hive_keys(self) -> dict[str, str]:
        pairs = (directory.partition("=") for directory in self._list_directories())
        return {unquote(key): unquote(value) for key, _, value in pairs if key and value}

    @property
    def short_name(self) -> str:
        """The hive directories and the file name, which do not change when a dataset is moved."""
        hive_directories = [directory for directory in self._list_directories() if "=" in directory]
        return "/".join([*hive_directories, os.path.basename(self.name)])

    def _list_directories(self) -> list[str]:
        path = repr(self.location.with_path(self.location.path)).partition("::")[0]
        return path.replace(os.sep, "/").split("/")[:-1]


def discover_files(locations: Sequence[Location]) -> list[File]:
    """Return the files of each of `locations`, those of a directory or glob in natural order."""
    files = [file for location in locations for file in _find_files(location)]
    for index, file in enumerate(files):
        if file.format in _ZIP_FORMATS and file.file_version is not DIRECTORY:
            files[index] = _locate_zipped_store(file)
    counts = Counter(file.name for file in files)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise InputError(f"{format_names(repeated, 3)} is listed twice. Name each file once.")
    if len(detected_formats := {file.format for file in files}) > 1:
        raise InputError(
            f"{format_names(locations, 3)} mixes {' and '.join(sorted(detected_formats))} files. "
            "Read each format by itself, for example with a glob, and add the statistics."
        )
    if not (format := registry.BY_NAME[files[0].format]).opener:
        raise InputError(f"{files[0].location} {_describe_unsupported(format)}")
    return files


def _locate_zipped_store(file: File) -> File:
    """Return the store at the top of a zip archive, or in its only directory."""
    archive = file.location
    if archive.is_local:
        root = Location(f"zip://::{archive.get_canonical_name()}", {})
    else:
        protocol = archive.path.partition("://")[0]
        root = Location(f"zip://::{archive.url}", {protocol: archive.options})
    names = [name for name in root.list_names() if name != "__MACOSX"]
    for top in (root, *(root.with_suffix(f"/{name}") for name in names if len(names) == 1)):
        if format := registry.find_by_markers(top, among=_STORE_FORMATS):
            return file._replace(location=top, format=format.name)
    raise InputError(
        f"{archive} is a zip archive that holds no Zarr store. Unpack it or, if it holds CSV, "
        "name it *.csv.zip."
    )


def _find_enclosing_table(directory: Location) -> File | None:
    """Return the table whose root or data directory is `directory`, if any."""
    directory = _strip_partitions(directory)
    roots = [(directory, _WITH_LOG)]
    roots += [
        (directory.get_parent(), [f]) for f in _WITH_LOG if f.data_directory == directory.name != ""
    ]
    for root, candidates in roots:
        if format := registry.find_by_markers(root, among=candidates):
            return File(root, root.get_canonical_name(), format.name, DIRECTORY)
    return None


def check_content(file: File) -> None:
    """Raise InputError if the first bytes of `file` show another format than its suffix."""
    start = file.location.read_bytes(registry.MAGIC_BYTES)
    expected = registry.BY_NAME[file.format].magic
    if start.startswith(expected) or (not expected and registry.is_compressed(file.location.name)):
        return
    if format := registry.find_by_content("", start):
        remedy = "Give it the suffix of that format" if format.opener else format.remedy
        raise InputError(f"{file.name} holds {format.name}, not {file.format}. {remedy}.")


def _describe_unsupported(format: Format) -> str:
    return f"is in a format that streamcca does not read ({format.name}). {format.remedy}."


def _strip_partitions(directory: Location) -> Location:
    while "=" in directory.name:
        directory = directory.get_parent()
    return directory


def _find_files(location: Location) -> list[File]:
    file_version = _get_version(location)
    is_pattern = file_version is None and is_glob(location.path)
    is_unclear = not is_pattern and _can_be_web_directory(location)
    if (file_version is DIRECTORY or is_unclear) and (format := registry.find_by_markers(location)):
        return [File(location, location.get_canonical_name(), format.name, DIRECTORY)]
    if file_version is DIRECTORY or is_pattern:
        return _Search(location, is_pattern).list_files()
    if file_version is None:
        raise MissingPathError(f"{location} does not exist. Check the path.")
    return [_detect_format(File(location, location.get_canonical_name(), "", file_version))]


def _can_be_web_directory(location: Location) -> bool:
    """Over HTTP, a directory cannot be told from a file or from a missing path."""
    format = registry.find_by_name(location.name)
    return location.is_http and "?" not in location.url and (format is None or bool(format.markers))


def _detect_format(file: File) -> File:
    """Return `file`, which was passed by name, with its format from its suffix or first bytes."""
    name = file.location.name
    format = registry.find_by_name(name) or registry.find_by_content(
        name, file.location.read_bytes(registry.MAGIC_BYTES)
    )
    if format is None and file.file_version.size >= registry.MAGIC_BYTES:
        raise InputError(
            f"{file.location} is not {DEFAULT.name}, and its suffix names no other format. Give it "
            "the suffix of its format, such as .csv."
        )
    return file._replace(format=(format or DEFAULT).name)


def _read_magic_bytes(files: Sequence[File]) -> list[bytes]:
    """Fetch the first bytes of `files`, which are in one store, in one call."""
    paths = [file.location.path for file in files]

    def fetch_ranges(filesystem: "AbstractFileSystem", _: str) -> list[bytes]:
        starts = filesystem.cat_ranges(paths, 0, registry.MAGIC_BYTES)
        for start in starts:  # one may have been renamed by its writer since the listing
            if isinstance(start, Exception) and not isinstance(start, FileNotFoundError):
                raise start
        return [start if isinstance(start, bytes) else b"" for start in starts]

    return files[0].location.call_with_retry(fetch_ranges) if files else []


class _Search:
    """One traversal of a directory, or of the matches of a glob."""

    def __init__(self, source: Location, is_pattern: bool) -> None:
        self._source = source
        self._files: list[File] = []
        self._logs: list[Location] = []  # Spark's commit logs
        self._directories: list[Location] = []  # that may be inside a table
        if is_pattern:
            self._match_glob(source)
            return
        self._walk_directory(source, source.get_canonical_name(), _create_lister(source))
        if "=" in source.name or any(format.data_directory == source.name for format in _WITH_LOG):
            self._directories.append(source)

    def _walk_directory(
        self, directory: Location, canonical: str, lister: Lister, ancestors: tuple[str, ...] = ()
    ) -> None:
        entries = lister(directory, canonical)
        if format := registry.find_by_markers(directory, entries):
            self._files.append(File(directory, canonical, format.name, DIRECTORY))
            return
        for location, target in self._add_entries(entries):
            if target not in (*ancestors, canonical):  # a symbolic link to an ancestor
                self._walk_directory(location, target, lister, (*ancestors, canonical))

    def _match_glob(self, pattern: Location) -> None:
        for directory, entries in _expand_glob(pattern):
            self._directories.append(directory)
            first = len(self._files)
            subdirectories = self._add_entries(entries)
            if not is_glob(suffix := os.path.splitext(pattern.name)[1]) and suffix:
                self._files[first:] = [
                    f if f.format else _detect_format(f) for f in self._files[first:]
                ]
            if not directory.is_local:
                self._logs += _find_job_logs(directory, entries)
            for location, canonical in subdirectories:
                if format := registry.find_by_markers(location):
                    self._files.append(File(location, canonical, format.name, DIRECTORY))
                else:
                    self._walk_directory(location, canonical, _create_lister(location))

    def _add_entries(self, entries: Entries) -> list[tuple[Location, str]]:
        """Record the files and logs among `entries`, and return the directories."""
        directories = []
        for name, (location, canonical, file_version) in entries.items():
            if _is_hidden(name):
                self._logs += [location] if _is_spark_log(name) else []
            elif file_version is DIRECTORY:
                directories.append((location, canonical))
            else:
                format = registry.find_by_name(name)
                self._files.append(
                    File(location, canonical, format.name if format else "", file_version)
                )
        return directories

    def list_files(self) -> list[File]:
        files = self._select_format()
        if files[0].file_version is not DIRECTORY:
            roots = {
                (root := _strip_partitions(directory)).url: root for directory in self._directories
            }
            for root in roots.values():
                if table := _find_enclosing_table(root):
                    raise self._create_table_error(table)
                log = root.with_suffix(f"/{_STREAM_LOG}")
                if log.exists():
                    self._logs.append(log)
        if self._logs:
            is_committed = _create_commit_filter(self._logs)
            files = [file for file in files if is_committed(file.location)]
            if not files:
                raise NoFilesError(
                    f"Spark has committed no file to {self._source}. Try again later."
                )
        shared = len(_get_glob_root(self._source).path)
        files.sort(key=lambda file: get_natural_key(file.location.path[shared:]))
        return list({file.name: file for file in files}.values())  # a link and its target once

    def _select_format(self) -> list[File]:
        by_format: dict[str, list[File]] = defaultdict(list)
        for file in self._files:
            by_format[file.format].append(file)
        for format in _WITH_LOG:
            if format.name in by_format:
                raise self._create_table_error(by_format[format.name][0])
        self._add_unsuffixed_files(by_format.pop("", []), by_format[DEFAULT.name])
        files = [f for n, group in by_format.items() if registry.BY_NAME[n].opener for f in group]
        preferred = by_format[DEFAULT.name]
        if 0 < len(preferred) < len(files):
            others = format_names((file.name for file in files if file.format != DEFAULT.name), 3)
            issue_warning(f"Reading the {DEFAULT.name} files in {self._source}, and not {others}.")
        if not files:
            supported = format_names(
                dict.fromkeys(
                    f.name for f in registry.FILES if f.opener and (f.suffixes or f.markers)
                ),
                20,
            )
            other = next((group[0] for group in by_format.values() if group), None)
            advice = (
                other
                and f"{other.location} {_describe_unsupported(registry.BY_NAME[other.format])}"
            )
            raise NoFilesError(
                f"{self._source} holds no {supported} data. {advice or 'Check the path.'}"
            )
        return preferred or files

    def _add_unsuffixed_files(self, candidates: Sequence[File], files: list[File]) -> None:
        """Add the Parquet files among `candidates` to `files`. Reject possible copies."""
        candidates = [
            f
            for f in candidates
            if f.file_version.size and not NON_DATA_SUFFIX.search(f.location.name)
        ]
        starts = zip(candidates, _read_magic_bytes(candidates), strict=True)
        detected = [
            f._replace(format=DEFAULT.name)
            for f, magic in starts
            if magic.startswith(DEFAULT.magic)
        ]
        ambiguous = [
            file.location for file in detected if not _BARE_NAME.fullmatch(file.location.name)
        ]
        if ambiguous and len(ambiguous) < len(files) + len(detected):
            raise InputError(
                f"{format_names(ambiguous, 3)} is {DEFAULT.name} under another suffix, so it may "
                f"be more data or a copy. To count it, end its name in .{DEFAULT.suffixes[0]} or "
                f"pass a list of files; to leave it out, use the glob *.{DEFAULT.suffixes[0]}."
            )
        files += detected

    def _create_table_error(self, table: File) -> InputError:
        format = registry.BY_NAME[table.format]
        remedy = format.remedy
        if format.opener:
            remedy = "Pass that directory itself, with filter= for a subset"
        return InputError(
            f"{self._source} reaches into the {format.name} {table.location}, whose directory also "
            f"holds deleted and replaced rows. {remedy}."
        )


class Paths(tuple[Location, ...]):
    """The paths, directories, globs or URLs of a source."""


def open_datasets(data: object, options: ReadOptions, label: str) -> list[Dataset]:
    """Open the current state of `data`. `label` names it in messages if it has no path."""
    if isinstance(data, Paths):
        label, data = format_names(data, 3), discover_files(data)
        format = registry.BY_NAME[data[0].format]
    else:
        format = registry.find_by_object(data)
    options.check_apply(format.name, *format.options)
    module, _, name = format.opener.partition(":")
    opener = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    opened = opener(label, data, options)
    return [opened] if isinstance(opened, Dataset) else opened


def is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def is_paths(data: object) -> bool:
    return is_path(data) or (
        isinstance(data, list | tuple) and bool(data) and all(map(is_path, data))
    )


def is_lazy(data: object) -> bool:
    """Return whether `data` must be read or computed, in which case results are lazy too."""
    return is_paths(data) or registry.find_by_object(data).is_lazy


def _is_hidden(name: str) -> bool:
    return name[:1] in ("_", ".") and "=" not in name


def _get_version(location: Location) -> FileVersion | None:
    """Return a file's version, DIRECTORY, or None if `location` does not exist."""
    if location.is_local:
        return DIRECTORY if os.path.isdir(location.url) else location.read_version()
    if (info := location.read_info()) is None:
        return None
    if info["type"] == "directory" or (info["size"] is None and "html" in info.get("mimetype", "")):
        return DIRECTORY
    if info["size"] is None:
        raise InputError(f"The server does not tell the size of {location}. Download it first.")
    return FileVersion.from_info(info)


def _create_lister(top: Location) -> Lister:
    """Return a function that lists any directory under `top`. A remote tree is listed at once."""
    if top.is_local:
        return _list_local_entries
    filesystem, root = top.get_filesystem()
    root = root.rstrip("/")
    tree: dict[str, Entries] = defaultdict(dict)
    for path, info in top.call_with_retry(lambda fs, path: fs.find(path, detail=True)).items():
        file_version = FileVersion.from_info(info)
        while len(path) > len(root):
            parent, _, name = path.rpartition("/")
            entries = tree[top.to_canonical_name(filesystem, parent)]
            if name in entries and file_version is DIRECTORY:
                break
            if name:  # an object whose name ends in "/" represents a directory
                location = top.with_suffix("/" + path[len(root) :].lstrip("/"))
                entries[name] = location, top.to_canonical_name(filesystem, path), file_version
            path, file_version = parent, DIRECTORY
    top_name = top.to_canonical_name(filesystem, root)
    return lambda directory, canonical: tree[top_name if directory is top else canonical]


def _list_local_entries(
    directory: Location, canonical: str, names: Container[str] | None = None
) -> Entries:
    """List `directory` with `scandir`, which is several times faster than fsspec."""
    listed: Entries = {}
    canonical = os.path.join(canonical, "")
    with directory.translate_errors(), os.scandir(directory.url) as entries:
        for entry in entries:
            name = entry.name
            if _is_hidden(name):
                listed[name] = Location(entry.path), "", DIRECTORY
            elif names is None or name in names:
                location = Location(entry.path)
                target = os.path.realpath(entry) if entry.is_symlink() else canonical + name
                try:
                    file_version = (
                        DIRECTORY if entry.is_dir() else FileVersion.from_stat(entry.stat())
                    )
                    listed[name] = location, target, file_version
                except FileNotFoundError:  # renamed by its writer since the listing
                    _check_link(entry.path)
    return listed


def _check_link(path: str) -> None:
    """Reject a broken symbolic link, unless its suffix shows that it is not a data file."""
    if os.path.islink(path) and not os.path.exists(path) and not NON_DATA_SUFFIX.search(path):
        raise MissingPathError(
            f"{path} is a broken link to {os.readlink(path)}. Restore its target, or remove it."
        ) from None


def _check_glob_directories(pattern: Location) -> None:
    """Reject the broken links and unreadable directories that `glob` would silently skip."""
    root = _get_glob_root(pattern).url
    while len((pattern := pattern.get_parent()).url) > len(root):
        for path in glob.iglob(pattern.url, recursive=True):
            if any(map(_is_hidden, path[len(root) :].split(os.sep))):
                continue
            _check_link(path)
            if os.path.isdir(path) and not os.access(path, os.R_OK | os.X_OK):
                raise InputError(f"Cannot list {path}. Check its permissions.")


def _get_glob_root(pattern: Location) -> Location:
    """Return the directory in which the wildcards of `pattern` start."""
    return pattern.with_path(re.split(r"[*?\[]", pattern.path)[0] + "*").get_parent()


def _expand_glob(pattern: Location) -> list[tuple[Location, Entries]]:
    """Return the matches of `pattern` by directory, with the hidden names of local directories."""
    root = _get_glob_root(pattern)
    if pattern.is_local:
        _check_glob_directories(pattern)
        prefix = root.url
        infos: dict[str, Any] = dict.fromkeys(glob.glob(pattern.url, recursive=True))
    else:
        filesystem, prefix = root.get_filesystem()
        infos = pattern.call_with_retry(lambda filesystem, path: filesystem.glob(path, detail=True))
    by_directory: dict[str, dict[str, str]] = defaultdict(dict)
    for path in infos:
        parent, _, name = path.rstrip("/").rpartition("/")
        by_directory[parent][name] = path
    matches = []
    for parent, paths in by_directory.items():
        relative = parent.removeprefix(prefix.rstrip("/")).strip("/")
        if any(map(_is_hidden, relative.split("/"))):
            continue
        if pattern.is_local:
            directory = Location(parent or os.sep)
            matches.append(
                (directory, _list_local_entries(directory, directory.get_canonical_name(), paths))
            )
            continue
        directory, entries = root.with_suffix(f"/{relative}") if relative else root, {}
        for name, path in paths.items():
            location, info = directory.with_suffix(f"/{name}"), infos[path]
            file_version = FileVersion.from_info(info) if info["type"] == "file" else DIRECTORY
            if pattern.is_http:  # an HTML index has no sizes
                file_version = _get_version(location) or DIRECTORY
            entries[name] = location, root.to_canonical_name(filesystem, path), file_version
        matches.append((directory, entries))
    return matches


# Spark's commit logs. A streaming query lists its files in `_spark_metadata/<batch>`: a version
# line, then a JSON object per file. Databricks writes `_started_<id>` and then `_committed_<id>`
# next to a job's files, whose names contain `-tid-<id>-`. The latter is a JSON object with the
# file names under `added` and `removed`.
_STREAM_LOG = "_spark_metadata"
_BATCH = re.compile(r"(\d+)(\.compact)?")
_JOB_MARKER = re.compile(r"_(started|committed)_(\w+)")
_JOB_OF_FILE = re.compile(r"-tid-(\d+)-")


def _is_spark_log(name: str) -> bool:
    return name == _STREAM_LOG or bool(_JOB_MARKER.fullmatch(name))


def _find_job_logs(directory: Location, files: Iterable[str]) -> list[Location]:
    """Return the job logs of a remote `directory`, which is listed only if `files` have job IDs."""
    names = directory.list_names() if any(map(_JOB_OF_FILE.search, files)) else []
    return [directory.with_suffix(f"/{name}") for name in names if _is_spark_log(name)]


def _create_commit_filter(logs: Sequence[Location]) -> Callable[[Location], bool]:
    """Return a predicate for whether `logs` commit a file in or below their directories."""
    streams: dict[str, set[str]] = {}  # by directory: the names of the committed files
    jobs: set[tuple[str, str]] = set()  # (directory, job ID)
    added: set[str] = set()
    removed: set[str] = set()
    for log in {log.url: log for log in logs}.values():
        directory = log.get_parent().path
        try:
            if not (marker := _JOB_MARKER.fullmatch(log.name)):
                streams[f"{directory}/"] = _read_stream_log(log)
                continue
            jobs.add((directory, marker[2]))
            content = log.read_bytes() if marker[1] == "committed" else b""
            if content:  # it is empty while being written
                commit = json.loads(content)
                added.update(f"{directory}/{name}" for name in commit["added"])
                removed.update(f"{directory}/{name}" for name in commit.get("removed", ()))
        except InputError:
            raise
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"Spark's log {log} cannot be read, so the committed files are unknown. Run again "
                "when the job has ended, or pass a list of the files."
            ) from None

    def is_committed(file: Location) -> bool:
        path = file.path
        directory, _, name = path.rpartition("/")
        for root, committed in streams.items():
            if path.startswith(root) and name not in committed:
                if not name.startswith("part-"):
                    issue_warning(
                        f"{file} is left out, as Spark's log in that directory does not list it."
                    )
                return False
        job = _JOB_OF_FILE.search(name)
        return path not in removed and (path in added or not job or (directory, job[1]) not in jobs)

    return is_committed


def _read_stream_log(log: Location) -> set[str]:
    """Return the committed file names, since the paths in `log` go stale if the directory moves."""
    batches = sorted((int(m[1]), m[0]) for m in map(_BATCH.fullmatch, log.list_names()) if m)
    # A compacted batch repeats all before it.
    first = max((number for number, name in batches if name.endswith(".compact")), default=0)
    names: set[str] = set()
    for batch in (name for number, name in batches if number >= first):
        version, *lines = log.with_suffix(f"/{batch}").read_bytes().splitlines()
        if version.strip() != b"v1":
            raise ValueError(version)
        for entry in map(json.loads, filter(bytes.strip, lines)):
            change = names.discard if entry.get("action") == "delete" else names.add
            change(unquote(entry["path"].rpartition("/")[2]))
    return names
