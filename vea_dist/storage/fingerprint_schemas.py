"""The settings that determine each kind of output.

A field's default is the value that files without the field were computed with. A new option gets
a field with such a default, so that stored runs still resume. These defaults never change.
"""

import json
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, model_validator

from vea_dist.epsilon import floor_epsilon
from vea_dist.errors import redact
from vea_dist.image_size import Size
from vea_dist.storage.json_document import hash_json

EMPTY_STATE_DICT_HASH = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
# Relative distances between signatures. The first allows for another processor's rounding.
SIGNATURE_TOLERANCE, LOW_PRECISION_TOLERANCE = 1e-3, 3e-2
MIN_PARAMETER_COUNT = 100  # equal state dicts with fewer may hold only a temperature or a mean


class Fingerprint(BaseModel):
    """The base of all settings fingerprints. Fields in `UNCOMPARED` may differ."""

    # A field that a later release added is kept, and counts as a difference.
    model_config = ConfigDict(extra="allow")
    UNCOMPARED: ClassVar[tuple[str, ...]] = ()

    def list_differences(self, stored: Self, ignored: Collection[str] = ()) -> list[str]:
        """Describe each field, except `ignored`, in which `stored` differs from this one."""
        skipped = {*ignored, *self.UNCOMPARED}
        stored_values, requested_values = (
            {name: value for name, value in fingerprint if name not in skipped}
            for fingerprint in (stored, self)
        )
        return list(_iter_differences(stored_values, requested_values))


class ModelFingerprint(Fingerprint):
    """What a model computes. The location of its files is not part of it."""

    UNCOMPARED = ("signature", "gradient_signature", "low_precision", "parameter_count", "source")

    weights: str  # SHA-256 of the state dict
    size: tuple[int, int] | None = None
    mean: list[float] = [0.0]
    std: list[float] = [1.0]
    channels: int = 3
    class_offset: int = 0
    arguments: str = hash_json(repr({}))  # a hash, since they may hold a token
    signature: list[float] | None = None  # projections of its logits on the probe images
    gradient_signature: list[float] | None = None  # of a surrogate with the user's code
    low_precision: bool = False  # it has half-precision or quantised weights
    parameter_count: int | None = None
    source: str | None = None  # SHA-256 of the file that defines a `module`

    def list_differences(self, stored: Self, ignored: Collection[str] = ()) -> list[str]:
        differences = super().list_differences(stored, ignored)
        if differences:
            return differences
        if not (self.signature and stored.signature):  # the source is the only other evidence
            is_edited = stored.source not in (None, self.source)
            return ["source: the model's file has changed"] * is_edited
        tolerance = LOW_PRECISION_TOLERANCE if self.low_precision else SIGNATURE_TOLERANCE
        if not _is_close(self.signature, stored.signature, tolerance):
            return ["signature: the model's logits differ from the stored ones"]
        gradient, stored_gradient = self.gradient_signature, stored.gradient_signature
        # Rounding can flip a ReLU, so gradients agree less closely than logits.
        if (
            gradient
            and stored_gradient
            and not _is_close(gradient, stored_gradient, 30 * tolerance)
        ):
            return ["gradient_signature: the model's gradient differs from the stored one"]
        return []

    def is_same_model(self, other: Self) -> bool:
        """Return whether both are one model, possibly in different wrappers."""
        if self.weights == other.weights and (self.parameter_count or 0) >= MIN_PARAMETER_COUNT:
            return True
        if not (self.signature and other.signature):
            return self.weights == other.weights != EMPTY_STATE_DICT_HASH
        # A wrapper may scale the logits by a temperature.
        first, second = (_normalize(model.signature or []) for model in (self, other))
        return any(first) and _is_close(first, second, LOW_PRECISION_TOLERANCE)


class PrepareFingerprint(Fingerprint):
    """The settings that determine the shards of `vea prepare`."""

    size: Size
    crop: float | None = None
    limit: int | None = None  # None if the whole source was requested
    images: str = ""  # checksum of the prepared source files
    labels: str = ""
    shard_size: int = 256


class _SurrogateFingerprint(Fingerprint):
    data: str  # checksum of the input shards
    size: Size
    crop: float | None = None
    ignore_labels: bool = False
    surrogates: list[str]
    models: dict[str, ModelFingerprint]
    precision: str = "32"
    norm: str = "linf"
    epsilon: float
    steps: int = 10
    seed: int = 0

    @model_validator(mode="after")
    def _use_effective_epsilon(self) -> Self:
        self.epsilon = floor_epsilon(self.norm, self.epsilon)
        return self


class TuningFingerprint(_SurrogateFingerprint):
    """The settings that determine the trials of `vea tune`."""

    n_calls: int = 50
    sample_size: int = 100


class AttackFingerprint(_SurrogateFingerprint):
    """The settings that determine the adversarial images of `vea attack`."""

    method: str  # a built-in name or an import path; text only, never imported from a file
    method_version: int = 1
    method_arguments: str | None = None  # a hash, since they may hold a token
    method_source: str | None = None  # a hash of the source that defines a custom method
    base: str = "mi"
    targeted: bool = False
    strategies: list[str] = ["mhd", "ass", "mfm"]
    reweight: bool = True
    enlarge: bool = True
    loop: int = 2
    q: float = 3.0
    b: float = 2.0
    fuse: str = "losses"
    passes: int = 15
    restarts: int = 2
    early_stop: bool = False
    params: dict[str, dict[str, dict[str, float]]] | None = None
    target_class: int | None = None
    images: int
    subset: str | None = None  # a hash of the keys, if the images were not sampled by `limit`


class EvaluationFingerprint(Fingerprint):
    """The settings that determine the predictions of `vea evaluate`."""

    data: str  # checksums of the adversarial and the clean shards
    clean: str
    targets: list[str]
    models: dict[str, ModelFingerprint]
    seed: int | None = None  # None if no target is randomised
    targeted: bool = False  # as declared for images without an attack manifest

    def is_reusable(self, stored: Self) -> bool:
        """Return whether predictions stored under `stored` are certainly those of this one."""
        return not self.list_differences(stored) and all(
            model.signature
            and stored.models[name].signature
            and model.source == stored.models[name].source
            for name, model in self.models.items()
        )


class ExportFingerprint(Fingerprint):
    """The settings that determine the PNG files of `vea export`."""

    data: str
    keeps_other_sizes: bool = False  # format 1 resized shards without a manifest to 224


def _iter_differences(
    stored: Mapping[str, Any], requested: Mapping[str, Any], prefix: str = ""
) -> Iterator[str]:
    for key in {**requested, **stored}:
        old, new = stored.get(key), requested.get(key)
        if isinstance(old, Fingerprint) and isinstance(new, Fingerprint):
            yield from (f"{prefix}{key}.{text}" for text in new.list_differences(old))
        elif isinstance(old, dict) and isinstance(new, dict):
            yield from _iter_differences(old, new, f"{redact(prefix + key)}.")
        elif _to_stored_json(old) != _to_stored_json(new):
            yield f"{prefix}{key}={_abbreviate(old)} (stored), {_abbreviate(new)} (requested)"


def _to_stored_json(value: object) -> object:
    return json.loads(redact(json.dumps(value, default=repr)))


def _abbreviate(value: object) -> str:
    if isinstance(value, dict | Fingerprint) or value is None:
        return "set" if value else "unset"
    return f"{value[:12]}..." if isinstance(value, str) and len(value) == 64 else str(value)


def _normalize(vector: list[float]) -> list[float]:
    norm = math.hypot(*vector) or 1
    return [value / norm for value in vector]


def _is_close(first: list[float], second: list[float], tolerance: float) -> bool:
    return len(first) == len(second) and math.dist(first, second) <= tolerance * math.hypot(*second)
