"""Option declarations, and their one validator for the command line, YAML and Python."""

import dataclasses
import math
import os
import sys
from collections.abc import Iterable, Mapping
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, Self, get_args, get_origin

from vea_dist.errors import InputError, format_suggestion

BOOLEAN_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}


def option(
    default: Any, help: str, *, minimum: float = -math.inf, maximum: float = math.inf
) -> Any:
    """Return a dataclass field with a help text and bounds. A default of `...` is required."""
    metadata = {"help": help, "minimum": minimum, "maximum": maximum}
    if default is ...:
        return dataclasses.field(metadata=metadata)
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def get_choices(annotation: object) -> tuple[str, ...]:
    """Return the values that a `Literal`, or a list or union of one, allows."""
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return tuple(choice for inner in get_args(annotation) for choice in get_choices(inner))


def is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is field.default_factory is dataclasses.MISSING


def get_default(field: dataclasses.Field[Any]) -> Any:
    """Return the default value, or `dataclasses.MISSING` for a required option."""
    return (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )


def format_flag(name: str) -> str:
    """Return the command-line flag of a field, such as `--shard-size`."""
    return "--" + name.replace("_", "-")


def normalize_key(key: object) -> str:
    """Return the field name for a key such as `Shard-Size`."""
    return str(key).strip().lower().replace("-", "_")


@dataclasses.dataclass(kw_only=True)
class BaseOptions:
    """Options that convert and validate their values when they are constructed."""

    def __post_init__(self) -> None:
        for name, field in self.get_fields().items():
            setattr(self, name, _convert(getattr(self, name), field.type, name, field.metadata))
        self.resolve_defaults()

    def resolve_defaults(self) -> None:
        """Fill in and validate the options that depend on other options."""

    @classmethod
    def get_fields(cls) -> dict[str, dataclasses.Field[Any]]:
        """Return the fields that users may set, by name."""
        return {field.name: field for field in dataclasses.fields(cls) if "help" in field.metadata}

    @classmethod
    def get_names(cls) -> set[str]:
        return set(cls.get_fields())

    @classmethod
    def from_mapping(cls, mapping: Mapping[str, Any]) -> Self:
        """Build the options from values as users type them. None selects the default.

        Raises:
            InputError: If a key is unknown, or a value is missing or invalid.
        """
        fields, values = cls.get_fields(), {}
        for key, value in mapping.items():
            if (name := normalize_key(key)) not in fields:
                raise InputError(f"Unknown option {key!r}.{format_suggestion(name, fields)}")
            if value is not None:
                is_boolean_text = fields[name].type is bool and isinstance(value, str)
                values[name] = BOOLEAN_WORDS.get(value.lower(), value) if is_boolean_text else value
        for name, field in fields.items():
            if is_required(field) and name not in values:
                raise InputError(f"{name} is required: {field.metadata['help']}")
        return cls(**values)

    def get_shared_values(self, options_class: type["BaseOptions"]) -> dict[str, Any]:
        """Return the values of the options that `options_class` declares too."""
        names = options_class.get_names()
        return {name: value for name, value in vars(self).items() if name in names}


def parse_fraction(name: str, text: str) -> float:
    """Return the value of a decimal number, or of a fraction such as "8/255"."""
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError) as error:
        raise InputError(
            f"{name} must be a number or a fraction like 8/255, not {text!r}."
        ) from error


def _convert(value: Any, annotation: Any, name: str, bounds: Mapping[str, Any]) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is UnionType or NoneType in arguments:
        if value is None and NoneType in arguments:
            return None
        return _convert(value, _select_union_member(value, arguments), name, bounds)
    if origin is Literal:
        return _convert_choice(value, arguments, name)
    if origin is list:
        is_sequence = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
        items = value if is_sequence else [value]
        return [_convert(item, arguments[0], name, bounds) for item in items]
    if origin is dict:
        if not isinstance(value, Mapping):
            raise InputError(f"{name} must be a mapping of keys to values, not {value!r}.")
        return {
            str(key): _convert(item, arguments[1], f"{name}: {key}", bounds)
            for key, item in value.items()
        }
    if annotation in (int, float):
        return _convert_number(value, annotation is int, name, bounds)
    if annotation is bool and value not in (True, False):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    if annotation is str:
        return _convert_string(value, name)
    if isinstance(annotation, type) and issubclass(annotation, BaseOptions):
        return value if isinstance(value, annotation) else _convert_nested(value, annotation, name)
    return bool(value) if annotation is bool else value


def _select_union_member(value: object, members: tuple[Any, ...]) -> Any:
    candidates = [member for member in members if member is not NoneType]
    is_sequence = isinstance(value, list | tuple)
    matches = (
        member
        for member in candidates
        if member is type(value) or (get_origin(member) is list and is_sequence)
    )
    return next(matches, next((m for m in candidates if get_origin(m) is not list), candidates[0]))


def _convert_choice(value: object, choices: tuple[str, ...], name: str) -> str:
    if (choice := str(value).strip().lower()) not in choices:
        suggestion = format_suggestion(choice, choices)
        raise InputError(f"{name}: {value!r} is not one of {', '.join(choices)}.{suggestion}")
    return choice


def _convert_number(value: Any, is_integer: bool, name: str, bounds: Mapping[str, Any]) -> float:
    number = value
    if isinstance(value, str):
        is_digits = value.removeprefix("-").isdecimal()  # a float cannot hold every seed
        number = int(value) if is_digits else parse_fraction(name, value)
    if isinstance(number, bool) or not _is_real(number):
        raise InputError(f"{name} must be a number, not {value!r}.")
    if not abs(number) < sys.float_info.max:
        raise InputError(f"{name} must be a finite number, not {value}.")
    if is_integer and number != int(number):
        raise InputError(f"{name} must be an integer, not {value!r}.")
    if number < bounds["minimum"]:
        raise InputError(f"{name} must be at least {bounds['minimum']:g}, not {value}.")
    if number > bounds["maximum"]:
        raise InputError(f"{name} must be at most {bounds['maximum']:g}, not {value}.")
    return int(number) if is_integer else float(number)


def _is_real(value: object) -> bool:
    return isinstance(value, Real)


def _convert_string(value: object, name: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | os.PathLike | Real):
        raise InputError(f"{name} must be a string, not {type(value).__name__}.")
    if value == "":
        raise InputError(f"{name} is empty.")
    return str(value)


def _convert_nested(value: object, options_class: type[BaseOptions], name: str) -> BaseOptions:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a mapping of keys to values, not {value!r}.")
    try:
        return options_class.from_mapping(value)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
