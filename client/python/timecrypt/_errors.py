"""One exception for each exit status of the command, and a warning for its notes."""

import re
import warnings
from typing import ClassVar

# Messages name the command's flags. A user's own text is in double quotes, and stays as it is.
_ARGUMENTS = {
    "append": 'existing="append"',
    "replace": 'existing="replace"',
    "confirm": "confirm=True",
    "field": "fields=",
    "from": "start=",
    "null": "nulls=",
    "stat": "stats=",
    "tag": "tags=",
    "to": "end=",
    "type": "types=",
} | {
    flag: flag.replace("-", "_") + "="
    for flag in (
        *("by", "date-order", "decimal", "every", "filter", "max-age", "rename", "repeated-hour", "skip"),
        *("time", "time-format", "time-unit", "timezone", "where", "window"),
    )
}
_FLAG = re.compile(r'"[^"]*"|--([a-z-]+)( <[A-Z_,.=]+>)?')
_FOR_FILES = re.compile(r" ?(--skip-bad-rows|If the columns are wrong|If the rows are an array).*?\.(?= |$)")


def in_python(text: str) -> str:
    return _FLAG.sub(lambda found: _ARGUMENTS.get(found[1], found[0]), _FOR_FILES.sub("", text))


class Error(Exception):
    """What happened, the facts behind it, and what would settle it."""

    status: ClassVar[int]
    """The exit status that the command has for it."""

    def __init__(self, message: str, details: tuple[str, ...] = (), hint: str | None = None) -> None:
        super().__init__(message, details, hint)
        self.message = message
        self.details = details
        self.hint = hint

    def __str__(self) -> str:
        return "\n".join([self.message, *self.details, *([f"hint: {self.hint}"] if self.hint else [])])


class Failed(Error):
    """The data, the store or this machine did not allow it."""

    status = 1


class UsageError(Error, ValueError):
    """The arguments make no sense."""

    status = 2


class NotVerified(Error):
    """The store's answer is not what was written."""

    status = 3


class NotGranted(Error):
    """This identity lacks the keys, or its role on the store the privileges."""

    status = 4


class Note(UserWarning):
    """Something that a result does not show by itself, such as a range that a view has clipped."""


# Python would show a note only the first time that a line causes it. Any filter of the user's comes first.
warnings.simplefilter("always", Note, append=True)


def of_status(status: int, message: str, details: list[str], hint: str | None) -> Error:
    kind = {kind.status: kind for kind in (UsageError, NotVerified, NotGranted)}.get(status, Failed)
    return kind(in_python(message), tuple(map(in_python, details)), in_python(hint or "") or None)
