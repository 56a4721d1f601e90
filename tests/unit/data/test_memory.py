"""Decoding and the labels file take bounded memory."""

import io
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from support.data import encode_image

from vea_dist.concurrency import ByteBudget
from vea_dist.data import images
from vea_dist.data.class_index import ClassIndex
from vea_dist.data.labels import read_csv_labels


def test_images_over_the_budget_are_decoded_one_at_a_time(monkeypatch):
    active, counts = [], []

    def convert(image):
        active.append(image)
        time.sleep(0.01)
        counts.append(len(active))
        active.pop()
        return image

    monkeypatch.setattr(images, "_convert_to_rgb", convert)
    monkeypatch.setattr(images, "_decoding_budget", ByteBudget(100))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(images.decode_image, [encode_image(Image.new("RGB", (9, 9)))] * 4, "abcd"))
    assert counts == [1] * 4


@pytest.mark.parametrize("mode", ["I;16", "RGBA", "P", "L"])
def test_conversion_in_strips_gives_the_same_pixels(monkeypatch, mode):
    image = Image.frombytes(mode, (9, 11), np.random.default_rng(0).bytes(9 * 11 * 4))
    if mode == "P":
        image.putpalette(np.random.default_rng(1).bytes(768))
    content = encode_image(
        image, **{"transparency": image.getpixel((0, 10))} if mode in "PL" else {}
    )
    expected = np.asarray(images._convert_strip(Image.open(io.BytesIO(content))))
    monkeypatch.setattr(images, "STRIP_PIXELS", 20)
    assert np.array_equal(images.decode_image(content, "a"), expected)


def test_a_labels_file_takes_under_700_bytes_for_each_row(tmp_path):
    names = [f"n{index % 10:08d}/n{index % 10:08d}_{index}.JPEG" for index in range(3000)]
    rows = (f"{name[10:-5]},{name[8]}\n" for name in names)
    (tmp_path / "labels.csv").write_text("filename,label\n" + "".join(rows))
    arguments = names, str(tmp_path / "labels.csv"), ClassIndex(None)
    read_csv_labels(*arguments)  # loads the libraries
    tracemalloc.start()
    try:
        read_csv_labels(*arguments)
        assert tracemalloc.get_traced_memory()[1] < 700 * len(names)
    finally:
        tracemalloc.stop()
