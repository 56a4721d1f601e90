"""Expands an audit into the options of its attacks."""

from collections.abc import Sequence
from typing import Any

from vea_dist.options.commands import AttackOptions, AuditOptions
from vea_dist.options.experiment import derive_options, get_clean_location, join_file_name
from vea_dist.storage import filesystem
from vea_dist.storage.json_document import hash_json


def plan_attack(
    options: AuditOptions,
    kind: str,
    epsilon: float,
    keys: Sequence[str],
    target: str,
    transfer_version: int,
) -> AttackOptions:
    """Return the options of one attack of an audit.

    Args:
        options: The audit's options.
        kind: "noise", "transfer" or "white_box".
        epsilon: The budget.
        keys: The images. The directory's name hashes them and the attack's settings, so that an
            audit can be run again with other options.
        target: The model that a white-box attack runs on.
        transfer_version: The version of vea-plus, which is hashed too.
    """
    methods: dict[str, dict[str, Any]] = {
        "noise": {"method": "noise"},
        "transfer": {"method": "vea-plus", "passes": options.passes},
        "white_box": {
            "method": "pgd",
            "surrogates": [target],
            "steps": options.steps,
            "restarts": options.restarts,
            "early_stop": True,
            "precision": "32",  # as the target is scored
            "ignore_labels": False,
        },
    }
    method: dict[str, Any] = {"surrogates": options.surrogates} | methods[kind]
    versions = [transfer_version] if kind == "transfer" else []
    digest = hash_json([method, options.norm, options.seed, keys, *versions])[:8]
    parts = method["method"], target[:60], f"epsilon-{epsilon:g}", digest
    name = join_file_name(filter(None, parts))
    overrides = dict.fromkeys(("steps", "restarts", "passes", "limit")) | method
    out = filesystem.join(options.out, "attacks", name, "adversarial")
    data = get_clean_location(options)
    return derive_options(AttackOptions, options, **overrides, epsilon=epsilon, data=data, out=out)
