"""How `vea attack` scales with processes, storage, images and `loop`, and its I/O throughput."""

import argparse
import re
import tempfile
import time
import uuid
from dataclasses import dataclass
from functools import cache
from itertools import batched

from benchmarks.measurement import ENSEMBLES, measure_process, write_images
from vea_dist.concurrency import map_in_threads
from vea_dist.data import images
from vea_dist.data.dataset import ShardDataset
from vea_dist.data.shard_directory import ShardDirectory
from vea_dist.data.tar_format import EncodedSample
from vea_dist.storage import filesystem

PARTS = ["processes", "storage", "images", "loop", "io"]


def create_unique_path(root: str) -> str:
    return filesystem.join(root, uuid.uuid4().hex)


@dataclass
class AttackCase:
    data: str
    root: str
    flags: str
    threads: int | None = None

    def measure_throughput(self) -> tuple[float, float]:
        """Return the images per second after start-up, and the peak megabytes."""
        argv = ["--surrogates", *ENSEMBLES["small"], "--pretrained", "false", *self.flags.split()]
        argv += ["--allow-chance", "--data", self.data, "--out", create_unique_path(self.root)]
        env = {"OMP_NUM_THREADS": str(self.threads)} if self.threads else None
        measurement = measure_process("vea_dist", "attack", *argv, env=env)
        processes = int((re.findall(r"1 of (\d+) processes", measurement.output) or [1])[0])
        return processes * float(
            re.findall(r"([\d.]+) images/s", measurement.output)[-1]
        ), measurement.megabytes


def compare_cases(cases: dict[str, AttackCase], repeats: int) -> None:
    """Interleave the repetitions, so that changes in the machine's load affect all cases."""
    repetitions = [[case.measure_throughput() for case in cases.values()] for _ in range(repeats)]
    for title, *results in zip(cases, *repetitions, strict=True):
        rates, megabytes = zip(*results, strict=True)
        print(f"| {title} | {', '.join(map(str, rates))} | {max(megabytes):.0f} |", flush=True)


def measure_io(title: str, data: str, root: str) -> None:
    """Measure scanning, decoding, encoding and writing without an attack, in one process."""
    ShardDataset.open(data)  # so that lazy imports are excluded from the timing
    start_time = time.perf_counter()
    dataset = ShardDataset.open(data)
    count, scan_end_time = len(dataset.entries), time.perf_counter()
    output = ShardDirectory(create_unique_path(root), dataset.manifest.settings, count, 128)
    for index, batch in enumerate(batched(dataset.read(dataset.entries), 128)):
        samples, pixels = zip(*batch, strict=True)
        pngs = zip(samples, map_in_threads(images.encode_png, pixels), strict=True)
        output.write_shard(index, [EncodedSample(sample.key, png, 0) for sample, png in pngs])
    seconds = time.perf_counter() - scan_end_time
    print(f"| {title}: check | {count / (scan_end_time - start_time):.0f} | |")
    print(f"| {title}: read, decode, encode, write | {count / seconds:.0f} | |")


def run_part(part: str, options: argparse.Namespace, directory: str) -> None:
    flags, local_shards = (
        "--limit 64 --steps 2",
        prepare_shards(options.images, directory, directory, options.count),
    )
    roots = {"local": directory} | ({"remote": options.remote} if options.remote else {})
    stores = {
        name: (prepare_shards(options.images, directory, root, options.count), root)
        for name, root in roots.items()
    }
    cases = {}
    if part == "processes":
        cases = {
            f"{n} process(es), one thread each": AttackCase(
                local_shards, directory, f"{flags} --devices {n}", 1
            )
            for n in (1, 2)
        }
    elif part == "storage":
        cases = {name: AttackCase(data, root, flags) for name, (data, root) in stores.items()}
    elif part == "images":
        datasets = {
            n: prepare_shards(options.images, directory, directory, n)
            for n in (options.count, 10 * options.count)
        }
        cases = {
            f"{n} images": AttackCase(datasets[n], directory, "--method ens --steps 1")
            for n in datasets
        }
    elif part == "loop":
        cases = {
            f"loop {n}": AttackCase(local_shards, directory, f"--limit 8 --steps 1 --loop {n}")
            for n in (1, 4)
        }
    else:
        for name, (data, root) in stores.items():
            measure_io(name, data, root)
    compare_cases(cases, options.repeats)


@cache
def prepare_shards(source: str | None, directory: str, root: str, count: int) -> str:
    image_directory, out = create_unique_path(directory), create_unique_path(root)
    write_images(source, image_directory, count)
    argv = ["--source", image_directory, "--labels", f"{image_directory}/labels.csv", "--out", out]
    measure_process("vea_dist", "prepare", *argv)
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", help="A directory of PNG images; by default, noise.")
    parser.add_argument("--remote", help="A URL in an object store, such as s3://bucket/bench.")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--count", type=int, default=200, help="The number of images.")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    print("| case | images/s | peak MB |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as directory:
        for part in options.parts:
            run_part(part, options, directory)


if __name__ == "__main__":
    main()
