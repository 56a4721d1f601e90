"""Times vea on the paper's surrogates, with set-up and warm-up. Usage: throughput.py COUNT."""

import sys

import torch

from benchmarks.baseline_stages import DEVICE, measure_seconds
from benchmarks.measurement import PAPER_SURROGATES
from vea_dist import Attack, load_model

if __name__ == "__main__":
    count = int(sys.argv[1])
    models = [load_model(name, pretrained=False).to(DEVICE) for name in PAPER_SURROGATES]
    images, labels = torch.rand(count, 3, 224, 224), torch.randint(1000, (count,))
    seconds = measure_seconds(lambda: Attack(models)(images, labels))
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "a CPU"
    print(f"{count} images on {name}: {seconds:.1f} s")
