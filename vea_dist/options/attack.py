"""The settings that define an attack. Imports no torch, so that they are validated first."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any, Literal, TypedDict

from vea_dist.epsilon import floor_epsilon
from vea_dist.errors import InputError, format_suggestion
from vea_dist.options.fields import BaseOptions, option
from vea_dist.options.methods import DEFAULT_AUGMENTATION_PARAMS as DEFAULT_AUGMENTATION_PARAMS
from vea_dist.options.methods import (
    METHOD_OPTIONS,
    EnsOptions,
    MethodOptions,
    PgdOptions,
    VeaOptions,
    VeaPlusOptions,
)

BASES = ("i", "mi", "di", "ti")

# Surrogate name -> augmentation -> parameter -> value.
Params = Mapping[str, Mapping[str, Mapping[str, float]]]


@dataclass(kw_only=True)
class CommonAttackSettings(BaseOptions):
    """The settings that tuning and attacking share."""

    norm: Literal["linf", "l2"] = option(
        "linf", "The norm of the perturbation: linf (L-infinity) or l2 (Euclidean)."
    )
    epsilon: float | None = option(
        None,
        "The perturbation budget, for pixels in [0, 1]. 16/255 for linf; required for l2.",
        minimum=0,
    )
    steps: int | None = option(
        None, "The number of attack iterations: 10, or 50 for pgd.", minimum=1
    )
    seed: int = option(0, "The seed of all random sampling.")

    def resolve_defaults(self) -> None:
        super().resolve_defaults()
        self.steps = self.steps or self.get_default_steps()
        if self.epsilon is None and self.norm == "l2":
            raise InputError("norm l2 needs an epsilon: the perturbation's L2 norm, such as 10.")
        if self.epsilon is None:
            self.epsilon = 16 / 255
        if self.norm == "linf" and self.epsilon >= 1:
            raise InputError(
                f"epsilon is a fraction of the pixel range, so {self.epsilon:g} allows any image. "
                f"Divide 8-bit intensity levels by 255, as in 16/255."
            )

    def get_default_steps(self) -> int:
        return MethodOptions.DEFAULT_STEPS

    @property
    def resolved_steps(self) -> int:
        assert self.steps is not None
        return self.steps

    @property
    def resolved_epsilon(self) -> float:
        assert self.epsilon is not None
        return self.epsilon

    @property
    def effective_epsilon(self) -> float:
        """The budget that 8-bit pixels allow: under `linf`, a whole number of intensity levels."""
        return floor_epsilon(self.norm, self.resolved_epsilon)

    @property
    def is_epsilon_representable(self) -> bool:
        """Whether the budget allows a change of at least one 8-bit intensity level."""
        return self.resolved_epsilon >= 1 / 255 - 1e-12


@dataclass(kw_only=True)
class _MethodSelection(CommonAttackSettings):
    """A separate base class, so that these fields precede the methods' own."""

    method: Any = option(
        "vea",
        "The attack: vea (ViT-EnsembleAttack), vea-plus (needs no tuning), ens (ensemble average), "
        "svre (stochastic variance reduced ensemble), adaea (adaptive ensemble attack), smer "
        "(stochastic mini-batch attack with ensemble reweighting), pgd (projected gradient "
        "descent), noise (a random control), or your own as file.py:name or package.module:name.",
    )
    method_arguments: dict[str, Any] = option({}, "Keyword arguments for your own method.")
    base: str = option(
        "mi",
        "The base attack, a variant of the fast gradient sign method (FGSM): i (iterative), mi "
        "(momentum), di (diverse inputs), ti (translation-invariant), or several, as in mi+di+ti.",
    )
    targeted: bool = option(False, "Aim at a target class instead of away from the true class.")


@dataclass(kw_only=True)
class AttackSettings(PgdOptions, VeaPlusOptions, EnsOptions, VeaOptions, _MethodSelection):
    """The settings of an attack, with the options of all built-in methods as flat keys.

    An import path in `method` is never imported here, so stored settings are safe to load.
    """

    def resolve_defaults(self) -> None:
        if isinstance(self.method, str) and ":" not in self.method:
            self.method = self.method.strip().lower()
        super().resolve_defaults()
        is_import_path = isinstance(self.method, str) and ":" in self.method
        if not (self.is_builtin_method or is_import_path or callable(self.method)):
            raise InputError(
                f"method: {self.method!r} is not one of {', '.join(METHOD_OPTIONS)}, an import "
                f"path (file.py:name or package.module:name), a Method subclass or a function."
                f"{format_suggestion(str(self.method), METHOD_OPTIONS)}"
            )
        names = [name.strip() for name in self.base.lower().split("+")]
        for name in names:
            if name not in BASES:
                suggestion = format_suggestion(name, BASES)
                raise InputError(f"base: {name!r} is not one of {', '.join(BASES)}.{suggestion}")
        # A canonical order, so that equivalent settings compare equal.
        self.base = "+".join(base for base in BASES[1:] if base in names) or "i"

    def get_default_steps(self) -> int:
        return METHOD_OPTIONS.get(self.method_name, MethodOptions).DEFAULT_STEPS

    def get_default_passes(self) -> int:
        is_targeted = self.targeted and self.method_name == "vea-plus"
        return self.DEFAULT_TARGETED_PASSES if is_targeted else self.DEFAULT_PASSES

    def has_base(self, base: str) -> bool:
        return base in self.base.split("+")

    @property
    def is_builtin_method(self) -> bool:
        return isinstance(self.method, str) and self.method in METHOD_OPTIONS

    @property
    def method_name(self) -> str:
        """The stored name: an import path without its directory, `module:name` for an object."""
        if isinstance(self.method, str):
            return self.method if self.is_builtin_method else _drop_directory(self.method)
        method = self.method.func if isinstance(self.method, partial) else self.method
        named = method if hasattr(method, "__qualname__") else type(method)
        return f"{named.__module__}:{named.__qualname__}"

    @property
    def uses_params(self) -> bool:
        """Whether the method takes tuned augmentation parameters."""
        return "strategies" not in self.unused_options and bool(self.strategies)

    @property
    def unused_options(self) -> set[str]:
        """The options that have no effect with this method and its other options."""
        return set(self.explain_unused_options())

    def explain_unused_options(self) -> dict[str, str]:
        """Return the reason why each of `unused_options` has no effect."""
        selected = METHOD_OPTIONS.get(self.method_name, MethodOptions)
        reasons = {
            name: f"it is for {method}"
            for method, options_class in METHOD_OPTIONS.items()
            for name in options_class.get_names() - selected.get_names()
        }
        if self.is_builtin_method:
            reasons["method_arguments"] = "it is for your own method"
        return reasons | selected(**self.get_shared_values(selected)).get_disabled_options()

    def reset_unused_options(self, names: Iterable[str] | None = None) -> None:
        """Set each of `names`, or else of `unused_options`, to its default."""
        defaults = AttackSettings()
        for name in self.unused_options if names is None else names:
            setattr(self, name, getattr(defaults, name))


# Returns the reason why each unused option has no effect, by the option's name.
type UnusedOptionExplainer = Callable[[AttackSettings], dict[str, str]]


class AttackKeywords(TypedDict, total=False):
    """The fields of `AttackSettings` as keyword arguments, for editors and type checkers."""

    method: Any
    method_arguments: Mapping[str, Any]
    base: str
    norm: str
    epsilon: float | str | None
    steps: int | None
    seed: int
    targeted: bool
    strategies: Sequence[str]
    reweight: bool
    enlarge: bool
    loop: int
    q: float
    b: float
    fuse: str
    passes: int | None
    restarts: int
    early_stop: bool


def _drop_directory(import_path: str) -> str:
    source, _, name = import_path.rpartition(":")
    return f"{PurePath(source).name}:{name}"


def reject_unused_options(
    runs: Sequence[AttackSettings],
    has_params: bool = False,
    explain: UnusedOptionExplainer = AttackSettings.explain_unused_options,
) -> None:
    """Raise `InputError` for a value other than the default that none of `runs` uses."""
    defaults = AttackSettings()
    methods = " or ".join(dict.fromkeys(run.method_name for run in runs))
    explained = [(run, explain(run)) for run in runs]
    for run, reasons in explained:
        for name, reason in sorted(reasons.items()):
            value = getattr(run, name)
            used_values = (
                getattr(other, name) for other, unused in explained if name not in unused
            )
            if value != getattr(defaults, name) and value not in used_values:
                shown = name if name == "method_arguments" else f"{name}={value}"  # may be secret
                raise InputError(
                    f"{shown} has no effect on method {methods} with these settings: {reason}."
                )
    if has_params and not any(run.uses_params for run in runs):
        raise InputError(f"params has no effect on method {methods}: it is for vea's strategies.")


def validate_params(params: Params, names: list[str], settings: AttackSettings) -> None:
    """Raise `InputError` unless `params` has valid values for each of the surrogates `names`."""
    for name in names:
        if name not in params:
            raise InputError(
                f"The parameters were tuned for {', '.join(params) or 'nothing'}, not for {name}."
            )
        for strategy in settings.strategies:
            for parameter in DEFAULT_AUGMENTATION_PARAMS[strategy]:
                value = params[name].get(strategy, {}).get(parameter, math.nan)
                if not 0 <= value <= (math.inf if strategy == "ass" else 1):
                    cause = "missing or NaN" if math.isnan(value) else f"out of range: {value}"
                    raise InputError(f"The parameter {strategy}.{parameter} of {name} is {cause}.")
