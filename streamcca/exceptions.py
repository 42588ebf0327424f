"""The errors and warnings that users see, and helpers for their messages."""

import difflib
import importlib
import numbers
import re
import warnings
from collections.abc import Collection, Iterable
from types import ModuleType

# C0 and C1 controls, line separators, marks that reorder text, and bytes that were not text.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: object) -> str:
    """Escape `text` to one line without terminal controls, as all text from data must be."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def escape_lines(text: str) -> str:
    """Escape the control characters of `text`, except for its line breaks."""
    return "\n".join(map(escape_control_characters, text.split("\n")))


class InputError(ValueError):
    """The data or the options cannot be used. The message gives the location and the remedy.

    Examples
    --------
    >>> sc.CCA(3).fit(X, Y)
    Traceback (most recent call last):
    streamcca.exceptions.InputError: n_components=3 is too many: use at most 2, ...
    """

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


class MissingPathError(FileNotFoundError, InputError):
    """A path does not exist."""

    __str__ = InputError.__str__


class UnreadableFileError(InputError):
    """A file is damaged, or still being written."""


class DataWarning(UserWarning):
    """The result is right, but something about the data deserves a look.

    Examples
    --------
    >>> import warnings
    >>> stats = sc.scan(X, Y, folds=3)
    >>> with warnings.catch_warnings(record=True, action="always", category=sc.DataWarning) as seen:
    ...     result = sc.cross_validate(sc.CCA(2), stats, {"n_pcs": [1, 2]})
    >>> print(seen[0].message)
    {'n_pcs': 1} could not be fitted in every fold: n_components=2 is too many: ...
    """


def issue_warning(message: str) -> None:
    """Issue `message` as a DataWarning."""
    warnings.warn(escape_control_characters(message), DataWarning, stacklevel=3)


def format_names(names: Iterable[object], max_count: int = 8) -> str:
    """Join `names` with commas, and truncate the list after `max_count` of them."""
    texts = [str(name) for name in names]
    more = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return escape_control_characters(", ".join(texts[:max_count])) + more


def build_unknown_column_error(name: str, known: Collection[str], where: str) -> InputError:
    """Return the error for a column `name` that is not among the `known` ones of `where`."""
    folded = {other.casefold(): other for other in known}
    nearest = difflib.get_close_matches(name.casefold(), folded, n=1)
    hint = (
        f"Did you mean {folded[nearest[0]]!r}?"
        if nearest
        else f"It has: {format_names(known, 20)}."
    )
    return InputError(f"{where} has no column {name!r}. {hint}")


def format_cell_position(origin: str, column: str, row: int) -> str:
    return f"{origin}, column {column!r}, row {row} (counting from 0)"


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise InputError(
            f"{name} must be one of {format_names(map(repr, choices))}; got {value!r}."
        )


def check_count(name: str, value: object, min_value: int = 1, max_value: int | None = None) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, (int, numbers.Integral))
        or int(value) < min_value
    ):
        raise InputError(f"{name} must be a whole number of at least {min_value}; got {value!r}.")
    if max_value is not None and int(value) > max_value:
        raise InputError(f"{name} must be at most {max_value:,}; got {int(value):,}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import the optional `module`, or raise InputError that names the `extra` to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs the package {module.partition('.')[0]}, which is not installed. "
            f"Install the '{extra}' extra: pip install 'streamcca[{extra}]'"
        ) from error
