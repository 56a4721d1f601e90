"""Large synthetic inputs that repeat a few encoded JPEGs, and a toy model to run on them."""

import io
import json
import os
import tarfile
from collections.abc import Iterator
from itertools import batched
from pathlib import Path

import numpy as np
from PIL import Image

CLASS_COUNT, SHARD_SIZE = 1000, 1250  # as in timm's ImageNet shards
MODEL_SOURCE = f"""
import torch

def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, {CLASS_COUNT}))
"""


def write_model_config(directory: Path) -> Path:
    """Write a config that defines the model `toy`, and return its path."""
    (directory / "toy.py").write_text(MODEL_SOURCE)
    model = {"module": f"{directory}/toy.py:build", "size": 32, "mean": 0.5, "std": 0.5}
    model["pretrained"] = False  # so that its clean accuracy is not checked
    path = directory / "toy.yaml"
    path.write_text(json.dumps({"models": {"toy": model}}))
    return path


def encode_jpeg(width: int, height: int, seed: int) -> bytes:
    """Return smoothed noise. At 500 by 375 pixels it has about the bytes of an ImageNet image."""
    noise = np.random.default_rng(seed).integers(256, size=(height // 2, width // 2, 3))
    buffer = io.BytesIO()
    Image.fromarray(noise.astype(np.uint8)).resize((width, height)).save(buffer, "JPEG", quality=80)
    return buffer.getvalue()


def format_name(index: int) -> str:
    """Return a path such as those of ImageNet's training set."""
    synset = f"n{index % CLASS_COUNT:08d}"
    return f"{synset}/{synset}_{index}.JPEG"


def write_shards(directory: Path, count: int, width: int, height: int) -> None:
    """Write `count` samples in timm's layout, without a manifest."""
    directory.mkdir()
    jpegs = [encode_jpeg(width, height, seed) for seed in range(7)]
    for number, indices in enumerate(batched(range(count), SHARD_SIZE, strict=False)):
        with open(directory / f"train-{number:04d}.tar", "wb") as file:
            for index in indices:
                file.writelines(_encode_sample(index, jpegs[index % len(jpegs)]))
            file.write(bytes(2 * tarfile.BLOCKSIZE))


def _encode_sample(index: int, jpeg: bytes) -> Iterator[bytes]:
    name, label = format_name(index), index % CLASS_COUNT
    metadata = json.dumps({"label": label, "filename": name}).encode()
    for suffix, content in {"cls": b"%d" % label, "jpg": jpeg, "json": metadata}.items():
        member = tarfile.TarInfo(f"{name.partition('/')[2].removesuffix('.JPEG')}.{suffix}")
        member.size = len(content)
        yield from (member.tobuf(tarfile.USTAR_FORMAT), content, bytes(-len(content) % 512))


def write_directory(directory: Path, labels: Path, count: int) -> None:
    """Write `count` small images as hard links, and a CSV that names them by their stems."""
    for label in range(CLASS_COUNT):
        (directory / format_name(label)).parent.mkdir(parents=True)
        (directory / format_name(label)).write_bytes(encode_jpeg(32, 32, label))
    for index in range(CLASS_COUNT, count):
        original = format_name(index % CLASS_COUNT)
        os.link(f"{directory}/{original}", f"{directory}/{format_name(index)}")
    with open(labels, "w") as file:
        file.write("filename,label\n")
        for index in range(count):
            file.write(f"{format_name(index).partition('/')[2][:-5]},{index % CLASS_COUNT}\n")
