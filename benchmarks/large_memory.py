"""Measure the peak memory of any process, on inputs with as many entries as ImageNet has.

Run it from the repository's root: python -m benchmarks.large_memory [--count 1280000]
Each figure is the increase over the same case on a small input, which loads the same libraries.
"""

import argparse
import json
import tempfile
from itertools import batched
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.large_inputs import CLASS_COUNT, write_directory, write_model_config, write_shards
from benchmarks.measurement import measure_process

SMALL_COUNT, TARGET_COUNT, CHUNK_SIZE = 1000, 16, 256
LARGE_IMAGE_COUNT = 8


def score_random_predictions(root: Path) -> None:
    """Hold what `vea evaluate` holds for all images, and write its CSV. No model is run."""
    from vea_dist.data.dataset import ShardDataset
    from vea_dist.data.shard_indexer import ShardIndexer
    from vea_dist.distributed.context import DistributedContext
    from vea_dist.evaluation.metrics import PairedPredictions
    from vea_dist.pipeline.evaluation_module import PredictionWriter
    from vea_dist.report.predictions_csv import write_predictions_csv
    from vea_dist.storage.fingerprint_schemas import EvaluationFingerprint
    from vea_dist.storage.schemas import PredictionChunk

    datasets = [
        ShardDataset.open(str(root / "shards"), indexer=ShardIndexer([str(root / "out-1")]))
        for _ in ("clean", "adversarial")
    ]
    entries = sorted(datasets[1].entries, key=lambda entry: entry.key)
    keys, targets = [entry.key for entry in entries], [f"t{i:019d}" for i in range(TARGET_COUNT)]
    fingerprint = EvaluationFingerprint(data="", clean="", targets=targets, models={})
    generator, classes = np.random.default_rng(0), []
    for split in ("clean", "adversarial"):
        writer = PredictionWriter(f"memory://{split}", split, fingerprint, DistributedContext())
        for chunk_keys in batched(keys, CHUNK_SIZE, strict=False):
            table = generator.integers(CLASS_COUNT, size=(TARGET_COUNT, len(chunk_keys))).tolist()
            writer.add_chunk(
                PredictionChunk(
                    keys=list(chunk_keys),
                    classes=dict(zip(targets, table, strict=True)),
                    image_hashes=["0" * 16] * len(chunk_keys),
                )
            )
        classes.append(writer.gather_predictions(keys).classes)
    write_predictions_csv(str(root / "p.csv"), PairedPredictions(entries, *classes, False))


def write_large_images(root: Path, side: int) -> None:
    (root / "large").mkdir()
    Image.new("I;16", (side, side), 1000).save(root / "large/0.png", compress_level=1)
    for index in range(1, LARGE_IMAGE_COUNT):
        (root / f"large/{index}.png").hardlink_to(root / "large/0.png")


def measure_cases(root: Path, count: int, image_side: int) -> dict[str, float]:
    """Return each case's peak resident MiB."""
    # A child's peak starts at its parent's, so the inputs are written by another process.
    measure_process(__spec__.name, "--child", json.dumps(["write", str(root), count, image_side]))
    prepare = ["vea_dist", "prepare", "--size", 32, "--limit", 100]
    attack = ["vea_dist", "attack", "--config", write_model_config(root), "--data", root / "shards"]
    attack += ["--surrogates", "toy", "--method", "ens", "--limit", 100, "--accelerator", "cpu"]
    cases = {
        "`prepare --limit 100` with a labels CSV": [
            *(*prepare, "--source", root / "images", "--labels", root / "labels.csv"),
            *("--out", root / "clean"),
        ],
        "`attack --limit 100`, indexing included": [*attack, "--out", root / "out-1"],
        "the same on two ranks": [*attack, "--devices", 2, "--out", root / "out-2"],
        f"both indices, the predictions of {TARGET_COUNT} targets and their CSV": [
            *(__spec__.name, "--child", json.dumps(["score", str(root)])),
        ],
        f"`prepare` of {LARGE_IMAGE_COUNT} 16-bit PNGs of 159 megapixels": [
            *(*prepare, "--source", root / "large", "--labels", "none", "--out", root / "resized"),
        ],
    }
    return {title: measure_process(*argv).megabytes for title, argv in cases.items()}


def run_child(task: str, directory: str, count: int = 0, image_side: int = 0) -> None:
    root = Path(directory)
    if task == "score":
        score_random_predictions(root)
    else:
        write_shards(root / "shards", count, 32, 32)
        write_directory(root / "images", root / "labels.csv", count)
        write_large_images(root, image_side)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1_280_000)
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        run_child(*arguments.child)
        return
    peaks = []
    for count, image_side in ((SMALL_COUNT, 32), (arguments.count, 12_600)):
        with tempfile.TemporaryDirectory() as directory:
            peaks.append(measure_cases(Path(directory), count, image_side))
    print("| case | peak GB | above a small input's |\n| --- | --- | --- |")
    for title, megabytes in peaks[1].items():
        peak, increase = (value * 2**20 / 1e9 for value in (megabytes, megabytes - peaks[0][title]))
        print(f"| {title} | {peak:.2f} | {increase:.2f} |")


if __name__ == "__main__":
    main()
