"""Merges config files and keywords into a command's options."""

import json
import logging
import os
import re
import shlex
from collections.abc import Mapping
from typing import Any

from vea_dist.errors import InputError, redact
from vea_dist.options.commands import (
    COMMANDS,
    AuditOptions,
    FetchOptions,
    RunOptions,
    SubmitAuditOptions,
    SubmitOptions,
)
from vea_dist.options.fields import (
    BOOLEAN_WORDS,
    BaseOptions,
    format_flag,
    get_default,
    normalize_key,
)
from vea_dist.options.groups import AuditGoalOptions
from vea_dist.options.model import ModelSpec
from vea_dist.options.yaml_format import ARGUMENT_KEYS, MAX_CONFIG_BYTES, dump_yaml, parse_yaml
from vea_dist.resources import get_resource_directory
from vea_dist.storage import filesystem

logger = logging.getLogger(__name__)

REDACTED = "<redacted>"
INLINE_YAML_OPTIONS = ("models", "grid", "method_arguments")
COMMA_SEPARATED_OPTIONS = ("surrogates", "targets", "strategies", "stages", "epsilons")


def load_options(command: str, keywords: Mapping[str, Any]) -> BaseOptions:
    """Return a command's options. `keywords` override the files that their `config` names."""
    overrides = dict(keywords)
    values: dict[str, Any] = {}
    configs = overrides.pop("config", None) or []
    for location in [configs] if isinstance(configs, str | os.PathLike) else configs:
        values |= read_config(os.fspath(location))
    if command == "fetch":
        return _build_fetch_options(values, overrides)
    merged = values | overrides
    is_audit = BOOLEAN_WORDS.get(str(merged.get("audit")).lower()) or any(
        merged.get(name) is not None for name in AuditGoalOptions.get_names()
    )
    if command == "audit" or (command == "submit" and is_audit):
        values = _convert_run_config(values, has_epsilons="epsilons" in merged)
    values |= overrides
    is_untargeted = BOOLEAN_WORDS.get(str(values.get("targeted")).lower()) is False
    if is_untargeted and values.get("target_class") is not None and not values.get("grid"):
        raise InputError(f"targeted=false contradicts target_class={values['target_class']}.")
    if command == "submit" and is_audit:
        return build_options(SubmitAuditOptions, values)
    return build_options(COMMANDS[command], values)


def _convert_run_config(config: dict[str, Any], has_epsilons: bool) -> dict[str, Any]:
    """Return the options of `config` that an audit takes, if it was written for `vea run`."""
    ignored = config.keys() & RunOptions.get_names() - AuditOptions.get_names()
    if ignored and "epsilons" not in config:
        ignored |= config.keys() & {"steps"}  # a transfer attack's step count would weaken PGD
    converted = {key: value for key, value in config.items() if key not in ignored}
    if "epsilon" in ignored and not has_epsilons:
        converted["epsilons"] = config["epsilon"]
        ignored.remove("epsilon")
    if ignored:
        names = ", ".join(sorted(ignored))
        logger.warning("The audit ignores the config's options for `vea run`: %s.", names)
    return converted


def _build_fetch_options(config: dict[str, Any], overrides: dict[str, Any]) -> FetchOptions:
    """`vea fetch` takes any experiment's config, for the models in it."""
    ignored = SubmitOptions.get_names() - FetchOptions.get_names()
    kept = {key: value for key, value in config.items() if key not in ignored}
    options = build_options(FetchOptions, kept | overrides)
    for block in _normalize_value("grid", config.get("grid") or []):
        for surrogates in block.get("surrogates", []):
            options.surrogates += _normalize_value("surrogates", surrogates)
    return options


def read_config(location: str, extended_by: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return the values in a YAML file or a shipped config, over those that it `extends`."""
    if location in extended_by:
        raise InputError(f"{location} extends itself.")
    extended_by += (location,)
    if re.fullmatch(r"[\w-]+", location) and not filesystem.is_file(location):
        shipped = {file.stem: file for file in get_resource_directory("configs").glob("*.yaml")}
        if location not in shipped:
            names = ", ".join(sorted(shipped))
            raise InputError(f"Config {location!r} is neither a file nor one of {names}.")
        location = str(shipped[location])
    document = parse_yaml(filesystem.read(location, limit=MAX_CONFIG_BYTES), location) or {}
    if not isinstance(document, dict):
        raise InputError(f"{location} must be a mapping of `option: value` lines.")
    values = {normalize_key(key): value for key, value in document.items()}
    parent = values.pop("extends", None)
    return (read_config(str(parent), extended_by) if parent else {}) | values


def build_options[Options: BaseOptions](
    options_class: type[Options], values: Mapping[str, Any]
) -> Options:
    """Return validated options from values as users type them. None selects the default."""
    for name in {normalize_key(key) for key in values} - options_class.get_names():
        for command, other_class in COMMANDS.items():
            if name in other_class.get_names():
                raise InputError(f"Unknown option {name!r}. It belongs to `vea {command}`.")
    normalized = {key: _normalize_value(normalize_key(key), value) for key, value in values.items()}
    return options_class.from_mapping(normalized)


def _normalize_value(name: str, value: Any) -> Any:
    if name in INLINE_YAML_OPTIONS and isinstance(value, str):
        value = parse_yaml(value, name, root_key=name)
    if value is None:
        return None
    if name in INLINE_YAML_OPTIONS and REDACTED in repr(value):
        raise InputError(f"{name}: replace {REDACTED} from --print-config with its value.")
    items = value if isinstance(value, list | tuple) else [value]
    if name == "size":  # as 32 48, 32,48 or "[32, 48]"
        return [side for item in items for side in re.split(r"[\s,]+", str(item).strip("[] "))]
    if name == "grid":
        return [_normalize_axes(block) for block in items]
    if name in COMMA_SEPARATED_OPTIONS:
        return [part for item in items for part in _split_commas(item) if part != "none"]
    return value


def _split_commas(item: object) -> list[Any]:
    if not isinstance(item, str):
        return [item]
    return [part.strip() for part in item.split(",") if part.strip()]


def _normalize_axes(block: Any) -> dict[str, list[Any]]:
    if not isinstance(block, Mapping):
        raise InputError(f"grid must map options to lists of values, not {block!r}.")
    return {
        normalize_key(axis): list(values) if isinstance(values, list | tuple | range) else [values]
        for axis, values in block.items()
    }


def format_yaml(options: BaseOptions, redact_arguments: bool = False) -> str:
    """Return `options` as a config. `redact_arguments` hides strings that may be secrets."""
    return dump_yaml(_to_plain_data(options, redact_arguments))


def format_command(command: str, options: BaseOptions) -> str:
    """Return a shell command for the `options` that are not defaults, without any secrets."""
    argv, values = ["vea", command], _to_plain_data(options, redact_arguments=True)
    for name, field in options.get_fields().items():
        if (value := values[name]) != get_default(field) and name != "logger":
            items = [json.dumps(value, default=str)] if isinstance(value, dict) else value
            argv += [format_flag(name), *(items if isinstance(items, list) else [items])]
    return shlex.join(redact(str(argument)) for argument in argv)


def _to_plain_data(value: Any, redact_arguments: bool, is_secret: bool = False) -> Any:
    if isinstance(value, BaseOptions):
        fields = value.get_fields()
        value = {
            name: item
            for name, item in value.get_shared_values(type(value)).items()
            if not isinstance(value, ModelSpec) or item != get_default(fields[name])
        }
    if isinstance(value, dict):
        return {
            key: _to_plain_data(
                item, redact_arguments, is_secret or (redact_arguments and key in ARGUMENT_KEYS)
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple | set):
        return [_to_plain_data(item, redact_arguments, is_secret) for item in value]
    return REDACTED if is_secret and isinstance(value, str | bytes) else value
