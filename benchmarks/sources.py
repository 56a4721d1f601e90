"""Time `vea prepare` on the same synthetic images as a directory and as a parquet file.

Run it from the repository's root: python -m benchmarks.sources [--counts 2000 20000]
"""

import argparse
import tempfile
from itertools import batched
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measurement import measure_process, write_images

IMAGE_SIZE = 32
ROW_GROUP_SIZE = 100  # as in the image datasets of the Hugging Face Hub
IMAGE_TYPE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def write_parquet(directory: Path, destination: Path) -> None:
    """Write the images of `write_images` in `directory` as the parquet file `destination`."""
    schema = pa.schema([("image", IMAGE_TYPE), ("label", pa.int64())])
    with pq.ParquetWriter(destination, schema) as writer:
        for paths in batched(sorted(directory.glob("*.png")), ROW_GROUP_SIZE):
            images = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
            labels = [int(path.stem) % 1000 for path in paths]
            writer.write_table(pa.table({"image": images, "label": labels}, schema))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[2_000, 20_000])
    counts = parser.parse_args().counts
    print("| source | images | seconds | peak MiB |\n| --- | --- | --- | --- |")
    for count in counts:
        with tempfile.TemporaryDirectory() as temporary_directory:
            root = Path(temporary_directory)
            directory, parquet = root / "images", root / "images.parquet"
            write_images(None, str(directory), count, IMAGE_SIZE)
            write_parquet(directory, parquet)
            for name, arguments in {
                "directory": ["--source", directory, "--labels", directory / "labels.csv"],
                "parquet": ["--source", parquet],
            }.items():
                seconds, megabytes, *_ = measure_process(
                    "vea_dist", "prepare", *arguments, "--size", IMAGE_SIZE, "--out", root / name
                )
                print(f"| {name} | {count} | {seconds:.1f} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    main()
