"""The options of each built-in method. Imports no torch."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from vea_dist.options.fields import BaseOptions, option

# Each augmentation's parameters, all searched in [0, 1], with the values used without tuning.
DEFAULT_AUGMENTATION_PARAMS = {
    "mhd": {"tau": 0.15},
    "ass": {"s": 0.8, "xi": 0.6},
    "mfm": {"rho": 0.1},
}


@dataclass(kw_only=True)
class MethodOptions(BaseOptions):
    """The options of one method. The base class is for methods that have none."""

    DEFAULT_STEPS: ClassVar[int] = 10

    def get_disabled_options(self) -> dict[str, str]:
        """Return the options that have no effect given these values, each with the reason."""
        return {}


@dataclass(kw_only=True)
class VeaOptions(MethodOptions):
    """The options of ViT-EnsembleAttack."""

    strategies: list[Literal["mhd", "ass", "mfm"]] = option(
        list(DEFAULT_AUGMENTATION_PARAMS),
        "vea: the model augmentations: mhd (multi-head dropping), ass (attention score scaling) "
        "and mfm (MLP feature mixing). none disables augmentation.",
    )
    reweight: bool = option(True, "vea: give more weight to surrogates that are harder to fool.")
    enlarge: bool = option(True, "vea: multiply the step size by q.")
    loop: int = option(2, "vea: forward and backward passes per strategy and step.", minimum=1)
    q: float = option(3.0, "vea: the step size multiplier.", minimum=1e-3)
    b: float = option(2.0, "vea: the exponent of the surrogates' weights.", minimum=0)

    def resolve_defaults(self) -> None:
        super().resolve_defaults()
        self.strategies = sorted(set(self.strategies), key=list(DEFAULT_AUGMENTATION_PARAMS).index)

    def get_disabled_options(self) -> dict[str, str]:
        prerequisites = {"loop": "strategies", "q": "enlarge", "b": "reweight"}
        return {
            name: f"it needs {prerequisite}"
            for name, prerequisite in prerequisites.items()
            if not getattr(self, prerequisite)
        }


@dataclass(kw_only=True)
class EnsOptions(MethodOptions):
    """The options of the averaging ensemble attack."""

    fuse: Literal["losses", "logits"] = option("losses", "ens: what is averaged over surrogates.")


@dataclass(kw_only=True)
class VeaPlusOptions(MethodOptions):
    """The options of vea-plus."""

    DEFAULT_PASSES: ClassVar[int] = 15
    DEFAULT_TARGETED_PASSES: ClassVar[int] = 100

    passes: int | None = option(
        None,
        f"vea-plus: forward and backward passes per surrogate: {DEFAULT_PASSES}, or "
        f"{DEFAULT_TARGETED_PASSES} if targeted. Replaces steps.",
        minimum=1,
    )

    def resolve_defaults(self) -> None:
        super().resolve_defaults()
        self.passes = self.passes or self.get_default_passes()

    def get_default_passes(self) -> int:
        return self.DEFAULT_PASSES

    @property
    def resolved_passes(self) -> int:
        assert self.passes is not None
        return self.passes

    def get_disabled_options(self) -> dict[str, str]:
        return {"steps": "vea-plus takes passes instead"}


@dataclass(kw_only=True)
class NoiseOptions(MethodOptions):
    """The random control has no options."""

    def get_disabled_options(self) -> dict[str, str]:
        return dict.fromkeys(("steps", "base"), "noise is one random step")


@dataclass(kw_only=True)
class PgdOptions(MethodOptions):
    """The options of projected gradient descent."""

    DEFAULT_STEPS = 50

    restarts: int = option(2, "pgd: the number of random starts, each with all steps.", minimum=1)
    early_stop: bool = option(
        False, "pgd: stop at an image's first success, which is faster but transfers less."
    )

    def get_disabled_options(self) -> dict[str, str]:
        return {"base": "pgd is a base attack itself"}


METHOD_OPTIONS: dict[str, type[MethodOptions]] = {
    "vea": VeaOptions,
    "ens": EnsOptions,
    "svre": MethodOptions,
    "adaea": MethodOptions,
    "smer": MethodOptions,
    "vea-plus": VeaPlusOptions,
    "noise": NoiseOptions,
    "pgd": PgdOptions,
}
