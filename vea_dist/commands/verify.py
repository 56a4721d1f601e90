"""`vea verify`: check shards against their manifest, and images against their budget."""

from vea_dist.data.dataset import ShardDataset
from vea_dist.data.directory_dataset import is_image_directory
from vea_dist.data.directory_pairs import open_directory_pairs
from vea_dist.data.paired_dataset import PairedDataset, open_shard_pairs
from vea_dist.data.shard_discovery import SHARD_SUFFIXES
from vea_dist.errors import InputError, format_truncated_list
from vea_dist.evaluation.perturbation import (
    get_declared_budget,
    measure_distances,
    summarize_distances,
)
from vea_dist.options.commands import VerifyOptions
from vea_dist.report.console import describe_perturbation
from vea_dist.storage import filesystem
from vea_dist.storage.fingerprint_schemas import AttackFingerprint
from vea_dist.storage.schemas import Budget, Manifest


def verify(options: VerifyOptions) -> str:
    """Check counts, checksums and the perturbation budget, or raise `InputError`.

    Args:
        options: The command's options.

    Returns:
        A summary of what was verified, and the measured perturbation if there are clean images.
    """
    declared = get_declared_budget(options)
    budgets, checks = [declared] if declared else [], []
    if is_image_directory(options.data):
        pairs = open_directory_pairs(options.data, options.clean, None, options.allow_missing)
    else:
        dataset = ShardDataset.open(options.data)  # validates counts and unique keys
        dataset.compute_checksum()  # reads every byte
        settings = dataset.attack_settings
        if dataset.manifest:
            _check_shard_list(dataset, dataset.manifest)
            checks = ["counts", "checksums"]
        if not (settings or options.clean or declared):
            if not checks:
                raise InputError(f"{options.data} has no manifest to check it against.")
            return _format_summary(dataset, checks)
        pairs = open_shard_pairs(dataset, options.clean)
        if settings:
            _check_keys(pairs, settings)
            budgets.append(Budget(norm=settings.norm, epsilon=settings.epsilon))
    pairs.clean.compute_checksum()
    perturbation = summarize_distances(measure_distances(pairs, budgets, pairs.adversarial.entries))
    lines = [
        _format_summary(pairs.adversarial, (checks or ["pairs"]) + ["epsilon"] * bool(budgets)),
        *(f"{qualifier}." for qualifier in pairs.list_qualifiers()),
        *describe_perturbation(perturbation, has_budget=bool(budgets)),
    ]
    return "\n".join(lines)


def _format_summary(dataset: ShardDataset, checks: list[str]) -> str:
    checked = " and ".join(filter(None, [", ".join(checks[:-1]), checks[-1]]))
    return f"{dataset.location}: {len(dataset.entries)} images; {checked} verified."


def _check_shard_list(dataset: ShardDataset, manifest: Manifest) -> None:
    if len(dataset.entries) != manifest.count:
        raise InputError(f"{dataset.location} is a subset. Pass the directory {dataset.directory}.")
    present = {
        name
        for name in filesystem.list_file_sizes(dataset.directory)
        if name.endswith(SHARD_SUFFIXES)
    }
    if unlisted := sorted(present - {shard.name for shard in manifest.shards}):
        raise InputError(
            f"{dataset.location} contains shards that its manifest does not list: "
            f"{format_truncated_list(unlisted)}."
        )


def _check_keys(pairs: PairedDataset, settings: AttackFingerprint) -> None:
    keys = [entry.key for entry in pairs.adversarial.entries]
    if settings.subset:  # opening the pairs showed that the keys are distinct and in the clean set
        is_complete = len(keys) == settings.images
    else:
        expected = pairs.clean.sample_entries(settings.images, "limit")
        is_complete = keys == [entry.key for entry in expected]
    if not is_complete:
        raise InputError(
            f"{pairs.adversarial.location} must contain each clean image exactly once."
        )
