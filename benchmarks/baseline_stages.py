"""The reference implementation of each stage: plain.py, and simple loops for what it lacks."""

from collections.abc import Callable
from pathlib import Path
from timeit import timeit

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from benchmarks import plain
from vea_dist.options.attack import DEFAULT_AUGMENTATION_PARAMS

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the duration of one call. `timeit` disables garbage collection, which adds noise."""

    def run_and_synchronize() -> None:
        function()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()

    return timeit(run_and_synchronize, number=1)


def load_models(names: list[str]) -> list[plain.Classifier]:
    return [plain.Classifier(name).to(DEVICE) for name in names]


def read_images(directory: Path) -> tuple[Tensor, Tensor]:
    images = [
        Image.open(path).convert("RGB").resize((224, 224))
        for path in sorted(directory.glob("*.png"))
    ]
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous()
    labels = np.loadtxt(directory / "labels.csv", int, delimiter=",", usecols=1, ndmin=1)
    return pixels.to(DEVICE) / 255, torch.from_numpy(labels).to(DEVICE)


def write_images(images: Tensor, directory: Path) -> None:
    directory.mkdir()
    for index, pixels in enumerate((images * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()):
        Image.fromarray(pixels).save(directory / f"{index:06d}.png")


def attack(
    models: list, images: Tensor, labels: Tensor, method: str, batch_size: int, **settings: object
) -> Tensor:
    settings = {"params": [DEFAULT_AUGMENTATION_PARAMS] * len(models)} | settings
    batches = zip(images.split(batch_size), labels.split(batch_size), strict=True)
    return torch.cat([plain.PlainAttack(models, x, y, **settings).run(method) for x, y in batches])


@torch.no_grad()
def predict_classes(model: plain.Classifier, images: Tensor, batch_size: int) -> Tensor:
    return torch.cat([model(batch).argmax(1) for batch in images.split(batch_size)])


def compute_accuracy(models: list, images: Tensor, labels: Tensor, batch_size: int) -> float:
    predicted = torch.stack([predict_classes(model, images, batch_size) for model in models])
    return (predicted == labels).float().mean().item()


def tune(
    models: list, images: Tensor, labels: Tensor, batch_size: int, steps: int, n_calls: int
) -> None:
    import skopt

    for model in models:
        others = [other for other in models if other is not model]
        for strategy, names in DEFAULT_AUGMENTATION_PARAMS.items():

            def compute_objective(
                point: list[float], model=model, strategy=strategy, names=names, others=others
            ) -> float:
                params = [{strategy: dict(zip(names, point, strict=True))}]
                adversarial = attack(
                    [model],
                    images,
                    labels,
                    "vea",
                    batch_size,
                    params=params,
                    steps=steps,
                    loop=1,
                    q=1,
                )
                return compute_accuracy(others, adversarial, labels, batch_size)

            skopt.gp_minimize(
                compute_objective,
                [(0.0, 1.0)] * len(names),
                n_calls=n_calls,
                n_initial_points=-(-n_calls // 2),
            )


def run_pgd(
    target: plain.Classifier, clean: Tensor, labels: Tensor, epsilon: float, steps: int
) -> Tensor:
    """Attack one batch, and stop once all of it is misclassified, as an audit does."""
    pgd, images = plain.PlainAttack([target], clean, labels, epsilon=epsilon), clean
    for _ in range(steps):
        logits = target(images := images.detach().requires_grad_())
        if (logits.argmax(1) != labels).all():
            break
        gradient = plain.gradient_of(pgd.loss(logits), images)
        images = pgd.project(images + epsilon / 2 * gradient.sign())
    return images.detach()


def run_audit(
    surrogates: list,
    target: plain.Classifier,
    images: Tensor,
    labels: Tensor,
    batch_size: int,
    passes: int,
    pgd_steps: int,
) -> None:
    """Run each attack of an audit at each epsilon, on the images that are still correct."""
    is_correct = predict_classes(target, images, batch_size) == labels
    for kind in ("noise", "transfer", "white_box"):
        x, y = images[is_correct], labels[is_correct]
        for epsilon in (2 / 255, 4 / 255, 8 / 255, 16 / 255):
            if len(x) == 0:
                break
            if kind == "noise":
                adversarial = (x + epsilon * torch.randn_like(x).sign()).clamp(0, 1)
            elif kind == "transfer":
                settings = {"steps": passes, "epsilon": epsilon}
                adversarial = attack(surrogates, x, y, "ens", batch_size, **settings)
            else:
                batches = zip(x.split(batch_size), y.split(batch_size), strict=True)
                adversarial = torch.cat([run_pgd(target, *b, epsilon, pgd_steps) for b in batches])
            is_robust = predict_classes(target, adversarial, batch_size) == y
            x, y = x[is_robust], y[is_robust]


def find_fastest_batch_size(models: list, count: int, method: str) -> int:
    """Return the batch size, at most `count`, at which plain.py is fastest per image."""

    def measure_seconds_per_image(batch_size: int) -> float:
        images = torch.rand(batch_size, 3, 224, 224, device=DEVICE)
        labels = torch.zeros(batch_size, dtype=torch.long, device=DEVICE)
        return (
            measure_seconds(
                lambda: attack(models, images, labels, method, batch_size, steps=1, loop=1)
            )
            / batch_size
        )

    sizes = (32, 64, 128) if DEVICE.type == "cuda" else (1, 2, 4, 8)
    sizes = sorted({min(size, count) for size in sizes})
    if len(sizes) == 1:
        return sizes[0]
    measure_seconds_per_image(sizes[0])  # to warm up
    timings = [(measure_seconds_per_image(size), size) for size in sizes]
    if sum(seconds * size for seconds, size in timings) < 15:  # short timings are noisy
        timings += [(measure_seconds_per_image(size), size) for size in sizes]
    return min(timings)[1]
