"""Small CNNs that are trained on scikit-learn's digits, for tests that need real accuracy."""

from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

HELD_OUT_COUNT = 400


@cache
def load_digit_images():
    """Return images of shape (1797, 3, 8, 8), and labels. The first ones are held out."""
    pixels, labels = load_digits(return_X_y=True)
    images = (torch.tensor(pixels).view(-1, 1, 8, 8).float() / 16 * 255).round() / 255
    return images.repeat(1, 3, 1, 1), torch.tensor(labels)


@cache
@torch.enable_grad()
def train_digit_cnn(seed=0, class_count=10):
    images, labels = load_digit_images()
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = nn.Sequential(
            *(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(256, class_count)),
        )
        optimizer = torch.optim.Adam(network.parameters(), 0.01)
        for rows in torch.randint(HELD_OUT_COUNT, len(images), (150, 64)):
            optimizer.zero_grad()
            F.cross_entropy(network(images[rows]), labels[rows] % class_count).backward()
            optimizer.step()
    return network.eval().requires_grad_(False)


def write_digits(directory, count):
    """Write `count` held-out digits, and their labels.csv, to `directory`."""
    images, labels = load_digit_images()
    directory = Path(directory)
    directory.mkdir()
    for index, image in enumerate(images[:count]):
        Image.fromarray((image[0] * 255).round().byte().numpy()).save(directory / f"{index}.png")
    (directory / "labels.csv").write_text("".join(f"{i}.png,{labels[i]}\n" for i in range(count)))
    return directory


class Wrapped(nn.Module):
    """A digit CNN behind `transform`, or whose logits pass through `postprocess`."""

    def __init__(self, transform=lambda images: images, postprocess=lambda logits: logits, seed=0):
        super().__init__()
        self.network = train_digit_cnn(seed)
        self.transform, self.postprocess = transform, postprocess

    def forward(self, images):
        return self.postprocess(self.network(self.transform(images)))
