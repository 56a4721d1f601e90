"""The groups of options that several commands share."""

from dataclasses import dataclass
from typing import Any, Literal

from vea_dist.errors import InputError
from vea_dist.image_size import Size, normalize_size
from vea_dist.options.attack import AttackSettings, CommonAttackSettings
from vea_dist.options.fields import BaseOptions, option
from vea_dist.options.model import ModelSpec

DATA_HELP = "Shards: a directory, a glob or a brace pattern."
SOURCE_HELP = "A directory of images, or a directory, file or glob of Hugging Face parquet files."
SURROGATES_HELP = "The models whose gradients the attack uses."
TARGETS_HELP = "The models to score. NAME+jpeg, NAME+bit-depth or NAME+resize-pad adds a defence."
CLEAN_HELP = "The clean shards or directory of images; by default those in the attack's manifest."
CLASSES_HELP = (
    "A text file of class names, one per line, in index order; or sorted, to number the class "
    "directories as torchvision's ImageFolder does."
)
LOGGERS = ("csv", "tensorboard")


def _validate_model_list(name: str, models: list[str]) -> None:
    if not models:
        raise InputError(f"{name} needs at least one model.")
    for model in models:
        if models.count(model) > 1:
            raise InputError(f"{name} lists {model} twice.")


@dataclass(kw_only=True)
class ResizeOptions(BaseOptions):
    HELP_GROUP = "image size"

    size: int | list[int] | None = option(
        None,
        "The size of the stored images in pixels: one integer, or HEIGHT WIDTH. By default their "
        "own if they share one under 224; otherwise the models' common input size in `vea run`; "
        "otherwise 224.",
        minimum=8,
        maximum=4096,
    )
    crop: float | None = option(
        None,
        "Keep this fraction of the largest centre crop with the aspect ratio of size.",
        minimum=0.01,
        maximum=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.size, list):
            size = normalize_size(self.size)
            self.size = size if isinstance(size, int) else list(size)

    @property
    def image_size(self) -> Size | None:
        return None if self.size is None else normalize_size(self.size)


@dataclass(kw_only=True)
class ModelOptions(BaseOptions):
    HELP_GROUP = "models"

    models: dict[str, ModelSpec] = option({}, "Your own models, as a YAML mapping by name.")
    pretrained: bool = option(True, "False gives every model random weights, for a dry run.")
    allow_chance: bool = option(False, "Use a model even if its clean accuracy is near chance.")


@dataclass(kw_only=True)
class DeviceOptions(ModelOptions):
    HELP_GROUP = "devices and logging"

    batch_size: int | None = option(None, "Images per batch; by default as many as fit.", minimum=1)
    devices: int | None = option(
        None, "Processes per node: as launched, or one per GPU, or one on a CPU.", minimum=1
    )
    accelerator: Literal["auto", "cpu", "cuda"] = option("auto", "The device type.")
    logger: Any = option(
        None, "csv or tensorboard: the Lightning logger for tuning trials, losses and throughput."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.logger, str):
            self.logger = self.logger.lower()
        if self.logger not in (None, *LOGGERS) and not hasattr(self.logger, "log_metrics"):
            raise InputError(f"logger must be csv, tensorboard or a Logger, not {self.logger!r}.")


@dataclass(kw_only=True)
class SurrogateOptions(DeviceOptions, ResizeOptions):
    HELP_GROUP = "surrogates"

    surrogates: list[str] = option(..., SURROGATES_HELP)
    precision: Literal["auto", "int8", "bf16", "32"] = option(
        "auto",
        "The surrogates' arithmetic. auto is bf16 where the device has it. On other x86 CPUs, it "
        "is int8 for vea and vea-plus. Otherwise it is 32, which is exact float32.",
    )
    compile: bool = option(False, "Run the surrogates through torch.compile.")
    ignore_labels: bool = option(
        False, "Attack the surrogates' own predictions, if their classes are not the data's."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_model_list("surrogates", self.surrogates)


@dataclass(kw_only=True)
class SourceOptions(ResizeOptions):
    HELP_GROUP = "labels"

    labels: str | None = option(
        None, "A CSV of labels, or none. By default, directory names or the parquet column."
    )
    classes: str | None = option(None, CLASSES_HELP)
    skip_unlisted: bool = option(
        False, "Skip images that have no row in labels, or the label -1 in a parquet file."
    )
    skip_corrupt: bool = option(False, "Skip unreadable images, and list them in the manifest.")


@dataclass(kw_only=True)
class BayesianSearchOptions(BaseOptions):
    HELP_GROUP = "tuning"

    n_calls: int = option(50, "Trials for each surrogate and augmentation strategy.", minimum=1)
    sample_size: int = option(100, "Images attacked in each trial.", minimum=1)
    only: int | None = option(None, "Tune only the surrogate at this index, from 0.", minimum=0)


@dataclass(kw_only=True)
class SampleOptions(BaseOptions):
    HELP_GROUP = "attack run"

    limit: int | None = option(None, "Attack a fixed random sample of this many images.", minimum=1)
    shard_size: int | None = option(
        None, "Images per output shard; by default 8 on a CPU and 128 on a GPU.", minimum=1
    )


@dataclass(kw_only=True)
class CommonAttackOptions(SurrogateOptions, SampleOptions, AttackSettings):
    HELP_GROUP = "attack run"

    params: str | None = option(None, "The parameters file from `vea tune`.")
    target_class: int | None = option(
        None, "Run a targeted attack with this target class for every image.", minimum=0
    )

    def resolve_defaults(self) -> None:
        self.targeted = self.targeted or self.target_class is not None
        super().resolve_defaults()
        if self.targeted and self.ignore_labels:
            raise InputError("ignore_labels cannot be combined with a targeted attack.")
        if self.resolved_epsilon > 0 and not self.is_epsilon_representable:
            raise InputError(
                f"epsilon={self.resolved_epsilon:g} is less than one 8-bit intensity level "
                f"(1/255), so no stored pixel could change."
            )


@dataclass(kw_only=True)
class TargetOptions(DeviceOptions):
    targets: list[str] = option(..., TARGETS_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_model_list("targets", self.targets)


@dataclass(kw_only=True)
class BudgetOptions(BaseOptions):
    HELP_GROUP = "other tools' images"

    epsilon: float | None = option(
        None, "The attack's budget, such as 8/255. An image that exceeds it is an error.", minimum=0
    )
    norm: Literal["linf", "l2"] = option("linf", "The norm of epsilon.")
    allow_missing: bool = option(
        False, "Skip and count clean images that have no file in a directory of adversarial images."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        CommonAttackSettings(norm=self.norm, epsilon=self.epsilon)  # validates the combination


@dataclass(kw_only=True)
class ExperimentOptions(SurrogateOptions, TargetOptions, SourceOptions, SampleOptions):
    HELP_GROUP = "images (source or data is required)"

    out: str = option(..., "The output directory.")
    source: str | None = option(None, SOURCE_HELP)
    data: str | None = option(None, "Shards to attack, instead of source.")
    only_correct: bool = option(
        False, "Keep only the images that every surrogate and target gets right, up to limit."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.source is None) == (self.data is None):
            raise InputError("Set exactly one of source (a directory of images) and data (shards).")
        if self.labels and not self.source:
            raise InputError("labels requires source; shards contain their own labels.")


@dataclass(kw_only=True)
class AuditGoalOptions(BaseOptions):
    HELP_GROUP = "audit"

    epsilons: list[float] | None = option(
        None, "The budgets: 2/255 4/255 8/255 16/255 for linf; required for l2.", minimum=0
    )
    min_robust_accuracy: float | None = option(
        None,
        "Exit with 3 unless each 95% interval's lower end reaches this fraction.",
        minimum=0,
        maximum=1,
    )


@dataclass(kw_only=True)
class SlurmOptions(BaseOptions):
    HELP_GROUP = "SLURM"

    partition: str | None = option(None, "The SLURM partition.")
    account: str | None = option(None, "The SLURM account.")
    nodes: int = option(1, "Nodes for the attack and the evaluation.", minimum=1)
    gpus: int = option(1, "GPUs per node, a task each; 0 runs `devices` tasks on CPUs.", minimum=0)
    cpus: int = option(4, "CPU cores per task.", minimum=1)
    time: str = option("4:00:00", "Each job's time limit. A job that reaches it is requeued.")
    sbatch: list[str] = option(
        [], "More sbatch options, without dashes: qos=long, or for one job prepare:partition=cpu."
    )
    dry_run: bool = option(False, "Print each job's sbatch command and script, and submit nothing.")
    logs: str = option("slurm-logs", "A directory that all nodes share, for logs and the settings.")
    audit: bool = option(False, "Submit `vea audit`. epsilons and min_robust_accuracy imply this.")
