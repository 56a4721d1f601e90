"""Each command's options. The flags, YAML keys, Python keywords and help derive from these."""

from dataclasses import dataclass
from typing import Any, Literal

from vea_dist.epsilon import floor_epsilon
from vea_dist.errors import InputError
from vea_dist.options.attack import CommonAttackSettings, reject_unused_options
from vea_dist.options.fields import BaseOptions, option
from vea_dist.options.groups import (
    CLASSES_HELP,
    CLEAN_HELP,
    DATA_HELP,
    SOURCE_HELP,
    SURROGATES_HELP,
    TARGETS_HELP,
    AuditGoalOptions,
    BayesianSearchOptions,
    BudgetOptions,
    CommonAttackOptions,
    ExperimentOptions,
    ModelOptions,
    SlurmOptions,
    SourceOptions,
    SurrogateOptions,
    TargetOptions,
)
from vea_dist.options.methods import PgdOptions, VeaPlusOptions

DEFAULT_SURROGATES = ["vit_tiny_patch16_224.augreg_in21k_ft_in1k", "deit_tiny_patch16_224.fb_in1k"]
DEFAULT_EPSILONS = (2 / 255, 4 / 255, 8 / 255, 16 / 255)
MAX_TUNING_IMAGES = 4000  # as in the paper; they are held in memory


@dataclass(kw_only=True)
class PrepareOptions(SourceOptions):
    """Convert a directory of images, or parquet files, to shards."""

    HELP_GROUP = "output"

    source: str = option(..., SOURCE_HELP)
    out: str = option(..., "The output directory for the shards.")
    shard_size: int = option(256, "Images per shard.", minimum=1)
    limit: int | None = option(
        None,
        "Prepare only the fixed random sample that `vea attack` takes with this limit.",
        minimum=1,
    )
    sample_seed: str = "limit"  # not an option: `vea run` sets it to prepare the tuning pool


@dataclass(kw_only=True)
class TuneOptions(SurrogateOptions, BayesianSearchOptions, CommonAttackSettings):
    """Tune each surrogate's augmentation parameters by Bayesian optimisation."""

    data: str = option(..., DATA_HELP)
    out: str = option(..., "The parameters file to write.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (count := len(self.surrogates)) < 2:
            raise InputError(
                "Tuning scores each surrogate against the others, so it needs two. "
                "With one, set tune: false in `vea run`."
            )
        if not self.is_epsilon_representable:
            raise InputError(f"Tuning needs an epsilon of at least 1/255, not {self.epsilon:g}.")
        if self.only is not None and self.only >= count:
            raise InputError(f"only={self.only} is out of range for {count} surrogates.")

    @property
    def pool_sampling(self) -> tuple[int, str]:
        """The size and the seed of the sample of `data` that every trial draws from."""
        return max(MAX_TUNING_IMAGES, self.sample_size), f"{self.seed}/set"


@dataclass(kw_only=True)
class AttackOptions(CommonAttackOptions):
    """Generate adversarial images from clean shards."""

    data: str = option(..., DATA_HELP)
    out: str = option(..., "The output directory for the adversarial shards.")

    def __post_init__(self) -> None:
        super().__post_init__()
        reject_unused_options([self], has_params=self.params is not None)


@dataclass(kw_only=True)
class EvaluateOptions(TargetOptions, BudgetOptions):
    """Measure each target model's clean accuracy and attack success rate."""

    HELP_GROUP = "evaluation"

    data: str = option(..., "The adversarial shards, or another tool's directory of images.")
    out: str = option(..., "The results file. The predictions and a gallery are written beside it.")
    clean: str | None = option(None, CLEAN_HELP)
    seed: int | None = option(None, "Seeds randomised targets; by default the attack's seed.")
    name: str | None = option(None, "The attack's name in tables and titles.")
    labels: str | None = option(
        None, "A CSV of labels for a directory of images. By default the labels of clean."
    )
    classes: str | None = option(None, CLASSES_HELP)
    targeted: bool = option(False, "Success means predicting the class in the CSV's target column.")


@dataclass(kw_only=True)
class RunOptions(CommonAttackOptions, ExperimentOptions, BayesianSearchOptions):
    """Run all stages of an experiment, skipping finished work."""

    HELP_GROUP = "experiment"

    tune_source: str | None = option(None, "Images to tune on; by default those attacked.")
    tune_labels: str | None = option(None, "The labels CSV of tune_source.")
    tune_data: str | None = option(None, "Shards to tune on, instead of tune_source.")
    tune: bool = option(True, "False attacks with the default augmentation parameters.")
    grid: list[dict[str, list[Any]]] = option(
        [], "A YAML mapping from attack options to lists of values. Every combination is run."
    )
    stages: list[Literal["prepare", "tune", "attack", "evaluate", "report"]] = option(
        ["prepare", "tune", "attack", "evaluate", "report"], "The stages to run; by default all."
    )

    def resolve_defaults(self) -> None:
        if not self.grid:  # otherwise each cell is resolved separately, from the values as typed
            super().resolve_defaults()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tune_source and self.tune_data:
            raise InputError("Set either tune_source or tune_data, not both.")
        if self.tune_labels and not self.tune_source:
            raise InputError("tune_labels requires tune_source; shards contain their own labels.")


@dataclass(kw_only=True)
class AuditOptions(ExperimentOptions, AuditGoalOptions):
    """Measure robust accuracy under noise, a transfer attack and white-box PGD."""

    HELP_GROUP = "audit"

    surrogates: list[str] = option(
        DEFAULT_SURROGATES, f"{SURROGATES_HELP} By default two small ViTs, for ImageNet's classes."
    )
    norm: Literal["linf", "l2"] = option("linf", "The norm of the perturbation.")
    passes: int = option(
        VeaPlusOptions.DEFAULT_PASSES, "The passes of the transfer attack.", minimum=1
    )
    steps: int = option(PgdOptions.DEFAULT_STEPS, "The steps of each PGD restart.", minimum=1)
    restarts: int = option(PgdOptions.restarts, "The random starts of PGD.", minimum=1)
    seed: int = option(0, "The seed of all random sampling.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epsilons == [] or (self.epsilons is None and self.norm == "l2"):
            raise InputError(f"norm {self.norm} needs one or more epsilons.")
        for epsilon in self.epsilons or ():
            if not CommonAttackSettings(norm=self.norm, epsilon=epsilon).is_epsilon_representable:
                raise InputError(f"Each of epsilons must be at least 1/255, not {epsilon:g}.")

    @property
    def resolved_epsilons(self) -> list[float]:
        """The distinct budgets that 8-bit pixels allow, in ascending order."""
        return sorted(
            {floor_epsilon(self.norm, epsilon) for epsilon in self.epsilons or DEFAULT_EPSILONS}
        )


@dataclass(kw_only=True)
class SubmitOptions(SlurmOptions, RunOptions, AuditGoalOptions):
    """Submit an experiment or an audit to SLURM."""


@dataclass(kw_only=True)
class SubmitAuditOptions(SlurmOptions, AuditOptions):
    """The options of `vea submit` for an audit."""


@dataclass(kw_only=True)
class DemoOptions(BaseOptions):
    """Run the whole pipeline on small models and a few images."""

    HELP_GROUP = "demo"

    out: str = option("vea-demo", "The output directory.")
    source: str | None = option(None, "Your own directory of images, instead of the built-in ones.")


@dataclass(kw_only=True)
class ReportOptions(BaseOptions):
    """Convert results to tables, figures and one HTML page."""

    results: list[str] = option(..., "Results files from `vea evaluate`.")
    out: str = option(..., "The report's output directory.")


@dataclass(kw_only=True)
class CompareOptions(BaseOptions):
    """Print the paired difference between two runs on the same images."""

    results: list[str] = option(..., "Two results files; the second is subtracted from the first.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.results) != 2:
            raise InputError(f"results must name two files, not {len(self.results)}.")


@dataclass(kw_only=True)
class VerifyOptions(BudgetOptions):
    """Check shards against their manifest, and measure and check the perturbation."""

    HELP_GROUP = "verification"

    data: str = option(..., "Finished shards, or another tool's directory of images.")
    clean: str | None = option(None, CLEAN_HELP)


@dataclass(kw_only=True)
class ExportOptions(BaseOptions):
    """Write the images in shards as PNG files under their original names."""

    data: str = option(..., DATA_HELP)
    out: str = option(..., "The output directory for the images and their labels.csv.")


@dataclass(kw_only=True)
class FetchOptions(ModelOptions):
    """Download weights in advance, for nodes without a network."""

    HELP_GROUP = "models"

    surrogates: list[str] = option([], SURROGATES_HELP)
    targets: list[str] = option([], TARGETS_HELP)


COMMANDS: dict[str, type[BaseOptions]] = {
    "demo": DemoOptions,
    "audit": AuditOptions,
    "prepare": PrepareOptions,
    "tune": TuneOptions,
    "attack": AttackOptions,
    "evaluate": EvaluateOptions,
    "report": ReportOptions,
    "run": RunOptions,
    "submit": SubmitOptions,
    "compare": CompareOptions,
    "verify": VerifyOptions,
    "export": ExportOptions,
    "fetch": FetchOptions,
}

_SURROGATES = "--surrogates vit_tiny_patch16_224 deit_tiny_patch16_224"
EXAMPLES = {
    "demo": "vea demo",
    "audit": "vea audit --source photos --labels labels.csv --targets resnet50 --out audit",
    "prepare": "vea prepare --source photos --labels labels.csv --out clean",
    "tune": f"vea tune --data clean {_SURROGATES} --epsilon 8/255 --out params.json",
    "attack": f"vea attack --data clean {_SURROGATES} --method vea-plus --out adversarial",
    "evaluate": "vea evaluate --data adversarial --targets resnet50 --out results.json",
    "report": "vea report --results results.json --out report",
    "run": "vea run --config small --source photos --labels labels.csv --out runs/first",
    "submit": "vea submit --config paper --data clean --partition gpu --nodes 2 --gpus 4",
    "compare": "vea compare --results vea.json ens.json",
    "verify": "vea verify --data adversarial",
    "export": "vea export --data adversarial --out pngs",
    "fetch": "vea fetch --config paper",
}
