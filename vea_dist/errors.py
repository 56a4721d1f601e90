"""The user-facing exception, and helpers that format error messages."""

import difflib
import re
from collections.abc import Iterable, Sequence

_URL_USER = re.compile(
    # In abfs://container@account, the user field is no credential.
    r"(?P<container>\b(?:abfss?|az)://[a-z0-9$-]{3,63}@(?![^/\s\"]*@))"
    r"|(?<=://)[^/\s\"]*@|(?<=://)[^/\s\":@]+:(?!\d+/)[^\s\"@]+@"
)
_URL_QUERY = re.compile(r"(://[^\s\"?]*)\?[^\s\"']*=[^\s\"'\\]*")


class InputError(ValueError):
    """An option, file or model is invalid. The message names the cause."""


def format_suggestion(value: str, known: Iterable[str]) -> str:
    """Suggest the closest valid value for a misspelt one.

    Args:
        value: The invalid value.
        known: The valid values.

    Returns:
        A sentence to append to a message; empty if no value is close.
    """
    matches = difflib.get_close_matches(value.lower(), list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def format_truncated_list(items: Sequence[object], max_count: int = 3) -> str:
    """Join the first items of a list, and count the rest.

    Args:
        items: The items to list.
        max_count: The number of items to show.

    Returns:
        Text such as "a, b, c and 2 more".
    """
    shown = ", ".join(str(item) for item in items[:max_count])
    return shown if len(items) <= max_count else f"{shown} and {len(items) - max_count} more"


def format_offset_hint(*class_counts: int | None) -> str:
    """Return a sentence that suggests `class_offset` if any class count is 1001."""
    return " A model with a background class needs class_offset: 1." * (1001 in class_counts)


def make_class_count_error(
    model_name: str, class_count: int, subject: str, expected_count: int | None
) -> InputError:
    """Create the error for a model with an unexpected class count.

    Args:
        model_name: The model's name.
        class_count: The model's class count.
        subject: A plural noun phrase for the labels or models that it is compared with.
        expected_count: The class count of `subject`.

    Returns:
        The error, for the caller to raise.
    """
    return InputError(
        f"{subject} have {expected_count} classes, but {model_name} has "
        f"{class_count}.{format_offset_hint(class_count, expected_count)} Surrogates whose classes "
        "differ from the target models' need ignore_labels, which attacks their own predictions."
    )


def is_caused_by(error: BaseException | None, *types: type[BaseException]) -> bool:
    """Return whether `error`, or an exception in its chain of causes, is one of `types`."""
    return error is not None and (
        isinstance(error, types) or is_caused_by(error.__cause__ or error.__context__, *types)
    )


def redact(text: str) -> str:
    """Return `text` without the credentials and query strings of any URL in it."""
    return _URL_QUERY.sub(r"\1", _URL_USER.sub(r"\g<container>", text))
