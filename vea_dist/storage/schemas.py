"""The schema of each stored JSON file. docs/reference.md describes the fields."""

from functools import cache
from importlib.metadata import version
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from vea_dist import __version__
from vea_dist.image_size import Size
from vea_dist.storage.fingerprint_schemas import (
    AttackFingerprint,
    EvaluationFingerprint,
    PrepareFingerprint,
    TuningFingerprint,
)
from vea_dist.storage.json_document import VersionedDocument

MANIFEST_FILE, TIMING_FILE = "manifest.json", "timing.json"
NOT_REPEATABLE = "not repeatable"  # a qualifier: the attack ran without deterministic mode
PREDICTIONS_SUFFIX, GALLERY_SUFFIX = (
    ".predictions.csv",
    ".gallery.png",
)  # suffixes of a results file's sidecars

Labelling = Literal["given", "model-labelled", "none"]
ParameterValues = dict[str, float]  # parameter -> value
EMPTY_AS_NONE = BeforeValidator(lambda values: values or None)  # format 1 has {} for none


@cache
def get_versions() -> dict[str, str]:
    """Return the installed versions of vea-dist and of the libraries that affect results."""
    libraries = ("torch", "timm", "lightning", "scikit-optimize", "webdataset", "pillow")
    return {"vea-dist": __version__} | {name: version(name) for name in libraries}


class RunFingerprint(VersionedDocument):
    """The settings fingerprint of an output directory, written before its first result."""

    KIND = "a settings fingerprint"
    settings: dict[str, Any]
    shard_size: int = Field(default=1, ge=1)


class ShardInfo(BaseModel):
    """A shard's file name, sample count, size and checksum."""

    name: Annotated[str, Field(pattern=r"^[\w-]+\.tar$")]
    count: int
    bytes: int
    sha256: str


class ShardStats(BaseModel):
    """The compute cost and loss curves of one shard. Each list is indexed by surrogate."""

    images: int
    seconds: float
    forwards: list[float]
    backwards: list[float]
    losses: list[list[float]] = []  # by step; may be empty or ragged for a custom method
    correct: list[int] = []  # clean images that each surrogate classifies correctly
    attempts: list[int] = []  # images that count towards its white-box ASR
    successes: list[int] = []
    unconverged: int = 0  # images on which pgd had not converged


class ShardCompletionRecord(VersionedDocument):
    """The record that marks a shard as completely written."""

    KIND = "a shard completion record"
    shard: ShardInfo
    work: ShardStats | None = None
    unchanged: list[str] = []  # names of the images that could not be attacked


class ComputeCost(BaseModel):
    """Pass counts and FLOPs: per image for an attack, and in total for tuning."""

    passes: float  # backward passes per surrogate
    forwards: float
    flops: float


class Trial(BaseModel):
    """One tuning trial: the hyperparameter values and their attack success rate (ASR)."""

    values: ParameterValues
    success: float
    score: float  # the ASR, with ties broken by the margin


class TuningJournal(VersionedDocument):
    """The completed tuning trials of one surrogate."""

    KIND = "a tuning journal"
    calls: dict[str, list[Trial]] = {}  # by strategy
    seconds: float = 0


class TunedParameters(VersionedDocument):
    """The output of `vea tune`: the best hyperparameters and every trial."""

    KIND = "a parameters file"
    params: dict[str, dict[str, ParameterValues]]  # by surrogate and strategy
    settings: Annotated[TuningFingerprint | None, EMPTY_AS_NONE] = None
    search: dict[str, dict[str, list[Trial]]] = {}
    flat: list[str] = []
    cost: ComputeCost | None = None


class Timing(VersionedDocument):
    """Wall-clock times. They are not in the manifest, which must be reproducible."""

    KIND = "a timing file"
    seconds_per_image: float | None  # of one device
    tuning_seconds: float | None = None
    device: str


class SurrogateMetrics(BaseModel):
    """A surrogate's clean accuracy and white-box ASR."""

    n: int
    clean_accuracy: float
    white_box_success: float | None


class AttackRecord(BaseModel):
    """The provenance, cost and white-box metrics of an adversarial dataset."""

    clean: str  # the location of the clean shards
    clean_relative: str | None = None  # the same, relative to the output directory
    tuning: Literal["tuned", "untuned", "not needed"]
    parameters: TunedParameters | None = None
    cost: ComputeCost | None = None
    losses: dict[str, list[float]] = {}  # by surrogate
    surrogates: dict[str, SurrogateMetrics] = {}
    unchanged: list[str] = []  # names of the images that could not be attacked
    modified_layers: dict[str, list[str]] = {}  # by surrogate, the kinds that the method changed
    unconverged: int = 0  # see `ShardStats`
    qualifiers: list[str] = []


class Manifest(VersionedDocument):
    """The description of a complete shard directory."""

    KIND = "a manifest"
    count: int
    labels: Labelling
    classes: int | None = None  # the labels' class count, if known
    class_names: list[str] | None = None  # by class index, if the source names its classes
    settings: AttackFingerprint | PrepareFingerprint = Field(union_mode="left_to_right")
    attack: AttackRecord | None = None
    skipped: list[str] = []
    versions: dict[str, str]
    shard_size: int = Field(ge=1)
    shards: list[ShardInfo]


class SuccessRate(BaseModel):
    """An attack success rate (ASR) with its 95% confidence interval."""

    n: int  # images that count towards the rate
    asr: float | None  # None if there are none
    asr_interval: tuple[float, float]


class TargetMetrics(SuccessRate):
    """A target model's ASR, clean accuracy and per-image successes."""

    clean_accuracy: float
    asr_on_correct: float | None
    white_box: bool = False
    group: str = "cnn"
    # A character for each image, in key order: "-" marks one that is excluded from the rates.
    successes: Annotated[str, Field(pattern="^[01-]*$")] = ""
    n_in_target_class: int = 0  # excluded: the label or the clean prediction is the target class
    n_unchanged: int = 0  # excluded: the attack could not change the image


class Perturbation(BaseModel):
    """The distances between the stored adversarial and clean images, for pixels in [0, 1]."""

    max_linf: float
    mean_l2: float
    mean_psnr: float | None  # in dB, over the images that differ; None if none does


class Budget(BaseModel):
    """A bound on each image's perturbation."""

    norm: str
    epsilon: float


class EvaluationResults(VersionedDocument):
    """The output of `vea evaluate`."""

    KIND = "a results file"
    targets: dict[str, TargetMetrics] = Field(min_length=1)
    groups: dict[str, SuccessRate] = {}
    adversarial_accuracy: dict[str, float] = {}  # by target, as a fraction of all images
    perturbation: Perturbation | None = None
    name: str | None = None  # the attack's name, as given to `vea evaluate`
    budget: Budget | None = None  # as declared to `vea evaluate`, which verified it
    labels: Labelling = "given"
    images: str = ""  # a checksum of the keys and labels: equal ones can be paired
    pixels: str | None = None  # a checksum of the clean images
    target_classes: str | None = None  # a checksum, for a targeted attack
    size: Size | None = None
    qualifiers: list[str] = []  # such as "random weights"
    settings: Annotated[EvaluationFingerprint | None, EMPTY_AS_NONE] = None
    attack_settings: Annotated[AttackFingerprint | None, EMPTY_AS_NONE] = None
    attack: AttackRecord | None = None
    timing: Timing | None = None
    versions: dict[str, str] = {}


class PredictionChunk(VersionedDocument):
    """Predictions for a subset of the images, kept until the evaluation is complete."""

    KIND = "a prediction chunk"
    keys: list[str]
    classes: dict[str, list[int]]  # by target
    image_hashes: list[str] = []
    settings: EvaluationFingerprint | None = None
