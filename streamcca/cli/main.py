"""Run a command, turning a user's mistake into one message."""

import atexit
import contextlib
import gc
import sys
import warnings
from collections.abc import Sequence

from streamcca.cli.parser import build_parser, join_covariates
from streamcca.exceptions import DataWarning, InputError, escape_control_characters, import_extra


def main(arguments: Sequence[str] | None = None) -> None:
    atexit.register(gc.freeze)  # or Python's last collections walk every library's objects
    parser = build_parser()
    args, unknown = parser.parse_known_args(arguments)
    if unknown:  # only flags are repeated, since a stray value may be a secret
        flags = [each for each in unknown if each.startswith("-")]
        parser.error(f"unrecognized arguments: {' '.join(flags) or f'{len(unknown)} too many'}")
    if args.command is None:
        parser.error("name a command; see --help")
    join_covariates(args)
    args.storage_options = dict(args.storage_option) or None
    name = getattr(args, "run", args.command)
    from streamcca.cli import commands  # not at the top, so that --help is instant

    try:
        with warnings.catch_warnings(), _connect_cluster(getattr(args, "scheduler", None)):
            warnings.simplefilter("default", DataWarning)
            warnings.showwarning = _print_warning
            getattr(commands, f"run_{name}")(args)
    except BrokenPipeError:  # the reader, such as head, has had enough
        sys.stderr.close()
    except (InputError, OSError, MemoryError) as error:
        _print_message(f"error: {str(error) or 'out of memory'}")
        sys.exit(1)
    except KeyboardInterrupt:
        resumes = " The same command resumes." if name in ("scan", "update") else ""
        _print_message(f"interrupted.{resumes}")
        sys.exit(130)


def _print_message(message: str) -> None:
    print(f"streamcca: {escape_control_characters(message)}", file=sys.stderr)


def _print_warning(message: object, *_: object, **__: object) -> None:
    _print_message(f"note: {message}")


def _connect_cluster(address: str | None) -> contextlib.AbstractContextManager[object]:
    if address is None:
        return contextlib.nullcontext()
    try:
        return import_extra("distributed", "cluster").Client(address, timeout=10)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address} ({error}). Check the address."
        ) from None
