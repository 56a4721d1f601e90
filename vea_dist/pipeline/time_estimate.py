"""Estimates a command's duration, from its pass counts and a timed pass of one surrogate."""

import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from vea_dist.attacks.attack import Attack
from vea_dist.image_size import Size, get_height_width
from vea_dist.models.probing import create_probe_images
from vea_dist.options.attack import DEFAULT_AUGMENTATION_PARAMS, AttackSettings
from vea_dist.options.commands import AttackOptions, AuditOptions, TuneOptions
from vea_dist.options.groups import SurrogateOptions
from vea_dist.pipeline.run_context import RunContext
from vea_dist.runtime.batching import get_max_batch_size

logger = logging.getLogger(__name__)

MIN_FLOPS = 5e12  # less work takes about a minute on a laptop, and is not worth timing
# The forward and backward passes of one step through each of K surrogates.
_PASSES_PER_STEP = {
    "ens": lambda _: 2,
    "svre": lambda _: 12,
    "adaea": lambda count: 3 + count if count > 1 else 2,
    "smer": lambda count: 4 + 4 * count,
}

type PassCounts = Counter[str]  # forward plus backward passes of one image, by model name


def count_passes_per_image(settings: AttackSettings, surrogate_count: int) -> int:
    """Return the forward plus backward passes of each surrogate. A custom method counts as ens."""
    steps = settings.resolved_steps
    match settings.method_name:
        case "vea":
            return 2 * steps * (len(settings.strategies) * settings.loop or 1)
        case "vea-plus":
            return 2 * settings.resolved_passes
        case "pgd":
            return (2 * steps + 1) * settings.restarts
        case "noise":
            return 0
        case name:
            return steps * _PASSES_PER_STEP.get(name, _PASSES_PER_STEP["ens"])(surrogate_count)


def count_attack_passes(options: AttackOptions, targets: Sequence[str], images: int) -> PassCounts:
    """Return the passes of an attack on `images` images, and of its evaluation."""
    per_image = count_passes_per_image(options, len(options.surrogates)) + 2
    attack = Counter(dict.fromkeys(options.surrogates, per_image * images))
    return attack + Counter(dict.fromkeys(targets, 2 * images))


def count_tuning_passes(options: TuneOptions, image_count: int) -> PassCounts:
    trial_count = len(DEFAULT_AUGMENTATION_PARAMS) * options.n_calls
    per_image = 2 * options.resolved_steps + len(options.surrogates) - 1
    total = trial_count * min(options.sample_size, image_count) * per_image
    return Counter(dict.fromkeys(options.surrogates, total))


def log_run_estimate(
    options: SurrogateOptions,
    tuning: PassCounts,
    attacks: PassCounts,
    size: Size,
    context: RunContext,
) -> None:
    """Log the time of the unfinished stages, and the quicker choices if most of it is tuning."""
    seconds = _estimate_seconds(options, {"tuning": tuning, "attacks": attacks}, size, context)
    if not seconds:
        return
    logger.info("Estimated time: %s.", _format_duration(sum(seconds.values())))
    if seconds["tuning"] > seconds["attacks"]:
        logger.info(
            "Tuning takes %s of it. Quicker: --method vea-plus (needs no tuning), --tune false, "
            "or a smaller --n-calls and --sample-size.",
            _format_duration(seconds["tuning"]),
        )


def log_audit_estimate(
    options: AuditOptions,
    white_box_targets: Sequence[str],
    image_count: int,
    size: Size,
    context: RunContext,
) -> None:
    """Log the range of an audit's time: an image is not attacked again once it is misclassified."""
    transfer = Counter(dict.fromkeys(options.surrogates, 2 * options.passes + 4))
    transfer += Counter(dict.fromkeys(options.targets, 3))
    epsilon_count, bounds = len(options.resolved_epsilons), {}
    for name, transfer_count, white_box_passes in (
        # pgd succeeds at the first epsilon, and the transfer attack has fewer images at each.
        ("weak", (epsilon_count + 1) / 2, 12),
        ("robust", epsilon_count, epsilon_count * (2 * options.steps + 1) * options.restarts),
    ):
        passes = Counter({model: round(n * transfer_count) for model, n in transfer.items()})
        passes.update(dict.fromkeys(white_box_targets, white_box_passes))
        bounds[name] = Counter({model: n * image_count for model, n in passes.items()})
    if seconds := _estimate_seconds(options, bounds, size, context):
        durations = map(_format_duration, seconds.values())
        logger.info("Estimated time: from %s for a weak model to %s for a robust one.", *durations)


def _estimate_seconds(
    options: SurrogateOptions, parts: Mapping[str, PassCounts], size: Size, context: RunContext
) -> dict[str, float]:
    """Return the seconds of each part, or nothing if the work is short or would not be logged."""
    if not (context.distributed.is_rank_zero and logger.isEnabledFor(logging.INFO)):
        return {}
    models, name = context.models, options.surrogates[0]
    flops = {
        part: sum(count * models.count_flops(model, size) for model, count in passes.items())
        for part, passes in parts.items()
    }
    if max(flops.values()) < MIN_FLOPS or not models.count_flops(name, size):
        return {}
    seconds_per_flop = _time_pass(options, name, size, context) / models.count_flops(name, size)
    world_size = context.distributed.rank_info.world_size
    return {part: count * seconds_per_flop / world_size for part, count in flops.items()}


def _time_pass(options: SurrogateOptions, name: str, size: Size, context: RunContext) -> float:
    """Return the seconds for one image's forward or backward pass through the surrogate `name`."""
    device = context.distributed.device
    count = options.batch_size or get_max_batch_size(device)
    images = create_probe_images(*get_height_width(size))[:1].expand(count, -1, -1, -1)
    model = context.models.load(name)
    attack = Attack(model, method="ens", steps=1, precision=options.precision, device=device)
    for _ in range(2):  # the first call verifies the surrogate and selects kernels
        start_time = time.perf_counter()
        attack.run(images, torch.zeros(count, dtype=torch.long))
    return (time.perf_counter() - start_time) / (2 * count)


def _format_duration(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return f"{minutes} min" if minutes < 100 else f"{minutes / 60:,.1f} hours"
