"""Resolves the option `method`: a built-in name, an import path, a class or a function."""

import hashlib
import inspect
import logging
from collections.abc import Callable, Collection, Mapping, Set
from functools import partial
from typing import Any

from vea_dist.attacks.method import Method
from vea_dist.attacks.methods import METHODS
from vea_dist.attacks.runners import ClassRunner, FunctionRunner, MethodRunner
from vea_dist.errors import InputError, format_suggestion
from vea_dist.import_path import hash_source, resolve_import_path
from vea_dist.options.attack import AttackSettings

logger = logging.getLogger(__name__)

FUNCTION_SETTINGS = ("norm", "targeted", "steps", "seed")  # passed if a signature names them


def resolve_method(settings: AttackSettings) -> MethodRunner:
    """Import `settings.method` if necessary, and bind `settings.method_arguments` to it.

    Raises:
        InputError: If the method cannot be imported, is neither a `Method` subclass nor a
            function, or does not accept the arguments.
    """
    method, name = _import_method(settings), settings.method_name
    if inspect.isclass(method) and issubclass(method, Method):
        return _bind_class(method, settings)
    if inspect.isclass(method) or not callable(method):
        raise InputError(
            f"Method {name} must be a subclass of vea_dist.Method or a function "
            f"(models, images, labels, epsilon), not {method!r}."
        )
    return _bind_function(method, settings)


def explain_unused_options(settings: AttackSettings) -> dict[str, str]:
    """Like `settings.explain_unused_options`, but import the method to check its signature."""
    reasons, method = settings.explain_unused_options(), _import_method(settings)
    if inspect.isclass(method) or not callable(method):
        return reasons
    reasons["base"] = "a function is a whole attack"
    if "steps" in settings.method_arguments:
        reasons["steps"] = "method_arguments sets steps too"
    elif "steps" not in _get_signature(method, settings.method_name).parameters:
        reasons["steps"] = "the function has no parameter steps"
    return reasons


def _import_method(settings: AttackSettings) -> Any:
    if not isinstance(method := settings.method, str):
        return method
    return METHODS[method] if settings.is_builtin_method else resolve_import_path(method)


def _get_signature(function: Callable[..., object], name: str) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError as error:
        raise InputError(f"Method {name} has no signature: {error}") from error


def _bind_class(method_class: type[Method], settings: AttackSettings) -> ClassRunner:
    name, arguments = settings.method_name, dict(settings.method_arguments)
    if inspect.isabstract(method_class):
        raise InputError(f"Method {name} must define compute_direction(self, images).")
    description = _describe_method(method_class, settings, method_class.version)
    options_class, signature = method_class.options_class, inspect.signature(method_class)
    attribute_names = {
        key
        for key, value in inspect.getmembers_static(method_class)
        if not key.startswith("_") and not hasattr(value, "__get__")
    } - {"version", "allows_int8", "options_class"}

    def pop_arguments(names: Set[str]) -> dict[str, Any]:
        return {key: arguments.pop(key) for key in (names & {*arguments}) - {*signature.parameters}}

    options = options_class(
        **settings.get_shared_values(options_class) | pop_arguments(options_class.get_names())
    )
    if attributes := pop_arguments(attribute_names):
        # A subclass leaves the user's class unchanged. `staticmethod` keeps functions unbound.
        overrides = {key: staticmethod(value) for key, value in attributes.items()}
        method_class = type(method_class.__name__, (method_class,), overrides)
    _check_arguments(name, signature, (), arguments, attribute_names | options_class.get_names())
    return ClassRunner(settings, arguments, description, method_class, options)


def _bind_function(function: Callable[..., object], settings: AttackSettings) -> FunctionRunner:
    name = settings.method_name
    signature = _get_signature(function, name)
    arguments = {
        key: getattr(settings, key) for key in FUNCTION_SETTINGS if key in signature.parameters
    } | settings.method_arguments
    _check_arguments(name, signature, ("models", "images", "labels", "epsilon"), arguments)
    if settings.targeted and "targeted" not in arguments:
        logger.warning(
            "Method %s has no parameter `targeted`, but its labels are the target classes.", name
        )
    # A report never imports the method, so the stored settings record that it has no base attack.
    description = _describe_method(function, settings) | {"base": ""}
    return FunctionRunner(settings, arguments, description, function)


def _check_arguments(
    name: str,
    signature: inspect.Signature,
    positional: tuple[str, ...],
    arguments: Mapping[str, Any],
    other_names: Collection[str] = (),
) -> None:
    parameters = signature.parameters
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in sorted(arguments.keys() - parameters.keys()):
            suggestion = format_suggestion(key, [*parameters, *other_names])
            raise InputError(f"method_arguments: {name} has no parameter {key!r}.{suggestion}")
    try:
        signature.bind(*positional, **arguments)
    except TypeError as error:
        call = ", ".join([*positional, "**method_arguments"])
        raise InputError(f"Method {name} cannot be called with ({call}): {error}.") from error


def _describe_method(method: Any, settings: AttackSettings, version: int = 1) -> dict[str, Any]:
    arguments: dict[Any, Any] = settings.method_arguments
    if isinstance(method, partial):
        method, arguments = method.func, dict(enumerate(method.args)) | method.keywords | arguments
    return {
        "method": settings.method_name,
        "method_version": version,
        "method_arguments": _hash_arguments(arguments) if arguments else None,
        "method_source": None
        if settings.is_builtin_method
        else hash_source(method, settings.method),
    }


def _serialize(value: Any) -> str:
    """Return a representation that is complete, and equal in every process."""
    if isinstance(value, Mapping | Set):
        return repr(sorted(map(_serialize, value.items() if isinstance(value, Mapping) else value)))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_serialize, value))}]"
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}:{value.__qualname__}"
    return repr(value.tolist() if hasattr(value, "tolist") else value)  # arrays truncate their repr


def _hash_arguments(arguments: Mapping[Any, Any]) -> str:
    return hashlib.sha256(_serialize(arguments).encode()).hexdigest()
