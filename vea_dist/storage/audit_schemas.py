"""The format of `audit.json`. Accuracies are fractions of all audited images."""

from typing import Literal

from pydantic import BaseModel

from vea_dist.image_size import Size
from vea_dist.storage.json_document import VersionedDocument
from vea_dist.storage.schemas import Labelling

AUDIT_FILE = "audit.json"


class EpsilonMetrics(BaseModel):
    """An image counts if it is correct when clean, and under the attack up to this epsilon.

    `robust_accuracy` requires that of all three attacks.
    """

    epsilon: float
    noise_accuracy: float
    transfer_accuracy: float
    white_box_accuracy: float | None  # None for a target without a gradient
    robust_accuracy: float
    robust_accuracy_interval: tuple[float, float]  # Wilson's, at 95%


class ClassMetrics(BaseModel):
    index: int
    name: str
    n: int
    clean_accuracy: float
    transfer_accuracies: list[float]  # one for each epsilon
    robust_accuracies: list[float]


class TargetAudit(BaseModel):
    n: int
    clean_accuracy: float
    warnings: list[str]  # checks on the evaluation itself, each a sentence
    epsilons: list[EpsilonMetrics]  # ascending
    classes: list[ClassMetrics] = []
    weights: str = ""  # SHA-256 of the state dict


class Gate(BaseModel):
    """The outcome is "inconclusive" if an interval contains the minimum, or in a dry run."""

    min_robust_accuracy: float
    outcome: Literal["pass", "fail", "inconclusive"]
    reason: str


class AuditResults(VersionedDocument):
    KIND = "an audit"
    targets: dict[str, TargetAudit]
    gate: Gate | None = None
    norm: Literal["linf", "l2"] = "linf"
    attacks: dict[str, str] = {}  # a description of "noise", "transfer" and "white_box"
    surrogates: dict[str, str] = {}  # the SHA-256 of each one's state dict
    data: str = ""  # where the images came from
    data_checksum: str = ""
    size: Size = 224
    labels: Labelling = "given"
    qualifiers: list[str] = []  # such as "random weights"
    date: str = ""  # ISO 8601
    command: str = ""
    versions: dict[str, str] = {}
