"""Import paths, which name a user's models and methods: `file.py:name` or `package.module:name`."""

import hashlib
import inspect
import runpy
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from vea_dist.errors import InputError, format_suggestion


def resolve_import_path(path: str) -> Any:
    """Return the object that `path` names. This runs its code, so `path` must come from the user.

    Args:
        path: `file.py:name` or `package.module:name`. `name` may contain dots. A file is executed
            again on each call.

    Raises:
        InputError: If `path` is malformed, its module fails to import, or `name` is not defined.
    """
    source, _, name = path.rpartition(":")
    if not source or not name:
        raise InputError(f"Import path {path!r} must be file.py:name or package.module:name.")
    is_file, file = source.endswith(".py"), Path(source).expanduser()
    if is_file and not file.is_file():
        raise InputError(f"Cannot import {path!r}: the file {source} does not exist.")
    try:
        value = SimpleNamespace(**runpy.run_path(str(file))) if is_file else import_module(source)
    except (Exception, SystemExit) as error:  # the user's code can raise anything
        raise InputError(f"Cannot import {path!r}: {type(error).__name__}: {error}") from error
    for attribute in name.split("."):
        if not hasattr(value, attribute):
            suggestion = format_suggestion(attribute, dir(value))
            raise InputError(f"Cannot import {path!r}: {source} has no {name!r}.{suggestion}")
        value = getattr(value, attribute)
    return value


def hash_source(definition: Any, path: object = None) -> str | None:
    """Return a SHA-256 of the user's source code, or None if it is not available.

    Args:
        definition: A class, a function or an instance, whose file is hashed; or None.
        path: If it is an import path, the file or the imported module in it is hashed too.
    """
    files = []
    if isinstance(path, str):
        source = path.rpartition(":")[0]
        files.append(getattr(sys.modules.get(source), "__file__", None) or source)
    if definition is not None:
        is_named = hasattr(definition, "__qualname__")
        definition = inspect.unwrap(definition if is_named else type(definition))
        with suppress(TypeError, OSError):  # it has no file
            files.append(inspect.getfile(definition))
    resolved = dict.fromkeys(Path(file).expanduser().resolve() for file in files)
    sources = [file.read_bytes() for file in resolved if file.is_file()]
    with suppress(TypeError, OSError):  # a notebook keeps its cells' source in memory
        sources = sources or [inspect.getsource(definition).encode()]
    return hashlib.sha256(b"".join(sources)).hexdigest() if sources else None
