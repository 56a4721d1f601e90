"""Read a class list, and map class names to class indices."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Self

from vea_dist.data.label_csv import format_encoding_hint, normalize_header, read_text
from vea_dist.errors import InputError, format_suggestion, format_truncated_list

SYNSET = re.compile(r"n\d{8}", re.IGNORECASE)
SYNSET_LINE = re.compile(rf"({SYNSET.pattern})[\s,;:|]+\"?(.+)", re.IGNORECASE)
NUMBERED_LINE = re.compile(r"(\d{1,9})\"?(?:[.)]\s|[\s,;:|])[\s\"]*(.+)")
# Matched against a line without its punctuation and spaces.
HEADER = re.compile(r"(class(es)?|labels?|names?|categor(y|ies)|synsets?|wnids?|index|id|list)+")

type NumberedLines = list[tuple[int, str]]


@cache
def _load_synset_indices() -> dict[str, int]:
    return {synset: index for index, synset in enumerate(load_imagenet_class_names())}


def load_imagenet_class_names() -> dict[str, str]:
    """Return the comma-separated synonyms of each ImageNet class, by synset, in index order."""
    from timm.data import ImageNetInfo  # seconds to import, and most sources have no synsets

    info = ImageNetInfo("imagenet-1k")
    return {name: info.label_name_to_description(name) for name in info.label_names()}


class ClassIndex:
    """The classes of a class list, or ImageNet's synsets if there is no list.

    A list has one class per line: a name, `synset name`, or `number name` with the numbers
    counting from 0 or 1. Names may repeat, but a repeated name cannot be looked up.

    Args:
        location: The path or URL of the class list, or None.

    Attributes:
        indices: The valid class indices; empty without a class list.
        names: Each class's display name; empty without a class list.
        is_from_directories: Whether the classes are a source's top-level directories.
    """

    def __init__(self, location: str | None) -> None:
        self.location = location
        self.indices = range(0)
        self.names: list[str] = []
        self.is_from_directories = False
        self._by_name: dict[str, set[int]] = defaultdict(set)
        self._by_casefolded_name: dict[str, set[int]] = defaultdict(set)
        self._by_number: dict[int, set[int]] = defaultdict(set)
        if location:
            self._read_list(location)

    @classmethod
    def from_names(cls, names: Iterable[str]) -> Self:
        """Number class directories in sorted order, as torchvision's `ImageFolder` does.

        Args:
            names: The names of the source's top-level directories, in any order.

        Returns:
            One class for each distinct name.
        """
        classes = cls(None)
        classes.is_from_directories = True
        classes._add_classes([[name] for name in sorted(set(names))])
        return classes

    def find_name(self, name: str) -> int | None:
        """Look up a class by name. An exact match takes precedence over a case-insensitive one.

        Args:
            name: A label or a directory name.

        Returns:
            The class index, or None if no class has that name.
        """
        name = _normalize_name(name)
        if not self.indices:
            return _load_synset_indices().get(name.lower()) if SYNSET.fullmatch(name) else None
        matches = self._by_name.get(name) or self._by_casefolded_name.get(name.casefold())
        return self._get_only_match(name, matches)

    def find_number(self, number: int) -> int | None:
        """Look up a class whose name is a number, or that a list counting from 1 gives a number.

        Args:
            number: A label's integer value.

        Returns:
            The class index, or None if no class has that number.
        """
        return self._get_only_match(str(number), self._by_number.get(number))

    def format_unknown_class_error(self, name: str) -> str:
        """Explain why `find_name` found nothing.

        Args:
            name: The name that was looked up.

        Returns:
            Sentences for an error message.
        """
        if not self.indices:
            return f"{name!r} is not an ImageNet synset; other names need a class list (--classes)."
        return (
            f"{name!r} is not in {self.location or 'the class directories'}."
            f"{format_suggestion(name, self._by_casefolded_name)}"
            f"{format_encoding_hint([name, *self._by_name])}"
        )

    def _get_only_match(self, name: str, matches: set[int] | None) -> int | None:
        if matches and len(matches) > 1:
            raise InputError(
                f"The class name {name!r} is ambiguous: it matches the class indices "
                f"{format_truncated_list(sorted(matches))}. Use class indices as labels, or make "
                "the names unique."
            )
        return min(matches) if matches else None

    def _add_classes(self, names_by_class: list[list[str]]) -> None:
        self.indices = range(len(names_by_class))
        self.names = [names[-1] for names in names_by_class]
        for index, names in enumerate(names_by_class):
            for name in map(_normalize_name, names):
                self._by_name[name].add(index)
                self._by_casefolded_name[name.casefold()].add(index)
                if re.fullmatch(r"[+-]?\d{1,18}", name):
                    self._by_number[int(name)].add(index)

    def _read_list(self, location: str) -> None:
        # A spreadsheet adds quotes, and delimiters for its empty columns.
        lines = [
            (line_number, text)
            for line_number, line in enumerate(re.split(r"\r*\n|\r", read_text(location)), 1)
            if (text := line.strip().strip(',;\t "'))
        ]
        if not lines:
            raise InputError(f"The class list {location} is empty.")
        if numbered := _parse_numbered_list(lines):
            self._add_classes([numbered[number] for number in sorted(numbered)])
            if 0 not in numbered:
                self._by_number = {number: {number - 1} for number in numbered}
        else:
            _validate_unnumbered_list(lines, location)
            self._add_classes([_list_class_names(text) for _, text in lines])


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def _is_header(text: str) -> bool:
    return bool(text.startswith("# ") or HEADER.fullmatch(normalize_header(text)))


def _list_class_names(text: str) -> list[str]:
    """Return the names in a line, which may be `n01440764 tench, Tinca tinca`."""
    match = SYNSET_LINE.fullmatch(text)
    return [text, match[1], match[2], match[2].partition(",")[0]] if match else [text]


def _parse_numbered_list(lines: NumberedLines) -> dict[int, list[str]] | None:
    """Return each class's names by its number, or None unless the numbers count from 0 or 1."""
    texts = [text for _, text in lines]
    start = next((index for index, text in enumerate(texts) if NUMBERED_LINE.fullmatch(text)), 0)
    matches = [match for text in texts[start:] if (match := NUMBERED_LINE.fullmatch(text))]
    numbers = sorted(int(match[1]) for match in matches)
    # Above a list that counts from 1, a line that is not a header could be class 0.
    first_number = int(0 not in numbers and (start == 0 or _is_header(texts[start - 1])))
    if numbers != list(range(first_number, first_number + len(texts) - start)):
        return None
    return {int(match[1]): [match[0], *_list_class_names(match[2])] for match in matches}


def _validate_unnumbered_list(lines: NumberedLines, location: str) -> None:
    """Reject a line that would shift the index of every class after it."""
    first_line_number, first_text = lines[0]
    if _is_header(first_text):
        raise InputError(
            f"Line {first_line_number} of the class list {location} looks like a header: "
            f"{first_text!r}. Remove it. If it is a class, number the lines: '0 {first_text}'."
        )
    for expected, (line_number, _) in enumerate(lines, first_line_number):
        if line_number != expected:
            raise InputError(
                f"Line {expected} of the class list {location} is blank, so the class indices "
                f"after it are ambiguous. Remove it and any title above it, or name its class."
            )
