"""A grid of sample images: clean, adversarial, and their amplified difference."""

from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from vea_dist.data.dataset import ShardDataset
from vea_dist.data.images import Pixels, encode_png

IMAGE_COUNT, TILE_SIZE, GAP, MARGIN = 6, 224, 6, 110


def amplify_differences(pairs: Iterable[tuple[Pixels, Pixels]]) -> tuple[list[Pixels], int]:
    """Return each (clean, adversarial) pair's difference around mid-grey, and their common gain."""
    deltas = [adversarial.astype(int) - clean for clean, adversarial in pairs]
    gain = 127 // max(1, *(int(np.abs(delta).max()) for delta in deltas)) or 1
    return [(128 + gain * delta).clip(0, 255).astype(np.uint8) for delta in deltas], gain


def render_gallery(clean: ShardDataset, adversarial: ShardDataset) -> bytes:
    """Render the first `IMAGE_COUNT` adversarial images with their clean counterparts.

    Args:
        clean: The clean dataset.
        adversarial: The adversarial dataset.

    Returns:
        The PNG file's bytes.
    """
    entries = adversarial.entries[:IMAGE_COUNT]
    perturbed = {sample.key: pixels for sample, pixels in adversarial.read(entries)}
    originals = {
        sample.key: pixels for sample, pixels in clean.read(clean.select_entries(perturbed))
    }
    differences, gain = amplify_differences((originals[key], perturbed[key]) for key in perturbed)
    amplified = dict(zip(perturbed, differences, strict=True))

    rows = {"clean": originals, "adversarial": perturbed, f"difference\ntimes {gain}": amplified}
    stride = TILE_SIZE + GAP
    canvas = Image.new("RGB", (MARGIN + len(entries) * stride, len(rows) * stride + GAP), "white")
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(18)
    for row, (title, images) in enumerate(rows.items()):
        top = GAP + row * stride
        draw.text((GAP, top + TILE_SIZE // 2 - 16), title, "black", font)
        for column, key in enumerate(perturbed):
            image = Image.fromarray(images[key])
            tile = ImageOps.contain(image, (TILE_SIZE,) * 2, Image.Resampling.NEAREST)
            canvas.paste(tile, (MARGIN + column * stride, top))
    return encode_png(np.asarray(canvas))
