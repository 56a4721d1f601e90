"""YAML parsing that leaves scalars as strings, for the options to convert by their types."""

import re
from functools import cache
from typing import Any

import yaml

from vea_dist.errors import InputError
from vea_dist.options.fields import normalize_key

MAX_CONFIG_BYTES = 1 << 20
ARGUMENT_KEYS = ("arguments", "method_arguments")  # passed to users' code, so YAML gives the types

_TAG = "tag:yaml.org,2002:"
_IMPLICIT_TAGS = {_TAG + name for name in ("bool", "int", "float", "timestamp", "value")}
# YAML 1.2's floats. PyYAML follows 1.1, in which 1e-6 is a string. A whole 1.2 loader would turn
# `arguments: {bias: no}` into the string "no", which is true.
_CORE_FLOAT = re.compile(r"[-+]?((\.\d+|\d+\.\d*)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)$", re.ASCII)


class _ConfigYamlLoader(yaml.SafeLoader):
    """Leaves scalars as strings for the options to convert, and rejects duplicate keys."""

    root_key = ""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = set()
        for key in (normalize_key(key.value) for key, _ in node.value):
            if key in keys:
                raise yaml.YAMLError(f"the key {key!r} is given twice")
            keys.add(key)
        return super().construct_mapping(node, deep)

    def construct_document(self, node: yaml.Node) -> Any:
        if _count_expanded_nodes(node) > MAX_CONFIG_BYTES:
            raise yaml.YAMLError("its aliases expand past the limit on a config's size")
        return super().construct_document(_tag_strings(node, self.root_key))

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        """Leave 010, 4:00:00 and dates as strings."""
        return int(node.value) if re.fullmatch(r"-?(0|[1-9]\d*)", node.value) else node.value


class _Dumper(yaml.SafeDumper):
    """Quotes the strings that `_ConfigYamlLoader` would read as floats."""


_ConfigYamlLoader.add_constructor(f"{_TAG}int", _ConfigYamlLoader.construct_decimal)
_ConfigYamlLoader.add_constructor(f"{_TAG}timestamp", _ConfigYamlLoader.construct_decimal)
yaml.add_implicit_resolver(
    f"{_TAG}float", _CORE_FLOAT, list("-+.0123456789"), _ConfigYamlLoader, _Dumper
)


def parse_yaml(text: str | bytes, source: str, root_key: str = "") -> Any:
    """Return the one document in `text`, or None if it is empty.

    Args:
        text: YAML.
        source: The file or option that it came from, for error messages.
        root_key: The option whose value it is; empty for a whole config.
    """
    try:
        loader = _ConfigYamlLoader(text)
        loader.root_key, documents = root_key, []
        while loader.check_data():
            documents.append(loader.get_data())
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid YAML: {error}") from error
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise InputError(f"{source} must be one YAML document, not {len(documents)}.")
    return documents[0] if documents else None


def dump_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _tag_strings(node: yaml.Node, key: str) -> yaml.Node:
    """Return a copy of the value of `key`, in which `2027.10` and `no` are strings."""
    if key in (*ARGUMENT_KEYS, "output"):
        return node
    if isinstance(node, yaml.ScalarNode):
        return yaml.ScalarNode(f"{_TAG}str", node.value) if node.tag in _IMPLICIT_TAGS else node
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [_tag_strings(item, key) for item in node.value])
    pairs = [
        (_tag_strings(name, ""), _tag_strings(value, _get_child_key(name, key)))
        for name, value in node.value
    ]
    return yaml.MappingNode(node.tag, pairs)


def _get_child_key(name: yaml.Node, parent_key: str) -> str:
    if name.tag == f"{_TAG}merge":
        return parent_key
    return "" if parent_key == "models" else normalize_key(name.value)  # a name, not an option


@cache
def _count_expanded_nodes(node: yaml.Node | tuple[yaml.Node, yaml.Node]) -> int:
    if isinstance(node, yaml.ScalarNode):
        return 1
    return 1 + sum(map(_count_expanded_nodes, node if isinstance(node, tuple) else node.value))
