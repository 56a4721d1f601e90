"""Builders of images and shards, and readers of what a command wrote."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from support.models import CLASSES, SIZE

ROOT = Path(__file__).parents[2]


def create_batch(count=3, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    images = torch.rand(count, 3, SIZE, SIZE, generator=generator, dtype=dtype)
    return images, torch.randint(CLASSES, (count,), generator=generator)


def create_image(label, seed=0, size=SIZE):
    """Return a noise image that the brightness model classifies as `label`."""
    noise = np.random.default_rng(seed).integers(-12, 13, (size, size, 3))
    return Image.fromarray((noise + 25 * label + 12).astype(np.uint8))


def write_images(directory, count):
    directory.mkdir(parents=True)
    rows = ["filename,label,target"]
    for index in range(count):
        create_image(index % CLASSES, index).save(directory / f"p{index:02d}.png")
        rows.append(f"p{index:02d}.png,{index % CLASSES},{(index + 1) % CLASSES}")
    (directory / "labels.csv").write_text("\n".join(rows))
    return directory


def encode_image(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def write_tar(path, members, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def read_shards(directory):
    """Return the samples by key, read with webdataset itself. A duplicate key fails."""
    import webdataset

    shards = [str(path) for path in sorted(Path(directory).glob("*.tar"))]
    samples = {}
    for sample in webdataset.WebDataset(shards, shardshuffle=False):
        assert sample["__key__"] not in samples
        samples[sample["__key__"]] = {
            "pixels": np.asarray(Image.open(io.BytesIO(sample["png"]))).astype(int),
            "label": int(sample["cls"]) if "cls" in sample else None,
            **json.loads(sample["json"]),
        }
    return samples


def read_pixels(directory):
    return {key: sample["pixels"].tobytes() for key, sample in read_shards(directory).items()}


def read_json(path):
    return json.loads(Path(path).read_text())


def get_file_versions(directory, pattern="*.tar"):
    """Return each file's inode and modification time, which change if it is rewritten."""
    return {
        str(path.relative_to(directory)): (path.stat().st_ino, path.stat().st_mtime_ns)
        for path in directory.glob(pattern)
    }


def create_timm_members(first, count):
    members = {}
    for index in range(first, first + count):
        members[f"n0_{index}.cls"] = str(index).encode()
        members[f"n0_{index}.jpg"] = encode_image(
            create_image(index, size=50).resize((50, 40 + index)), "JPEG"
        )
        members[f"n0_{index}.json"] = json.dumps(
            {"filename": f"n0/{index}.JPEG", "width": 50}
        ).encode()
    return members


class MaliciousPickle:
    def __reduce__(self):
        return Path.touch, (Path("exploded"),)
