"""The S3 requests of `vea attack` and of its restart, with a toy model and 32-pixel images."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import uuid
from collections import Counter
from pathlib import Path

from benchmarks.measurement import write_images

# Runs the `vea` of the working directory, and prints a line for each request.
PROGRAM = """
import os, runpy
from aiobotocore.httpsession import AIOHTTPSession

def log_request(session, request, send=AIOHTTPSession.send):
    os.write(1, f"S3 request: {request.method}\\n".encode())
    return send(session, request)

AIOHTTPSession.send = log_request
runpy.run_module("vea_dist", run_name="__main__")
"""


def count_requests(checkout: str, *argv: str) -> Counter[str]:
    """Run `vea` from the source tree `checkout`, and count its requests by HTTP method."""
    command = [sys.executable, "-c", PROGRAM, *argv]
    output = subprocess.check_output(command, cwd=checkout, text=True)
    return Counter(re.findall(r"S3 request: (\w+)", output))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--remote", required=True, help="An S3 URL, such as s3://bucket/bench.")
    parser.add_argument("--checkouts", nargs="+", default=["."], help="Source trees to compare.")
    parser.add_argument("--count", type=int, default=2000, help="The number of images.")
    options = parser.parse_args()

    print("| checkout | run | requests | by method |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as directory:
        source, config = f"{directory}/images", Path(directory, "attack.yaml")
        write_images(None, source, options.count, size=32)
        Path(source, "labels.csv").unlink()  # so that the toy model labels the images
        settings = {"models": {"toy": {"module": "torch.nn:Flatten"}}, "surrogates": ["toy"]}
        settings |= {"method": "ens", "steps": 1, "shard_size": 8, "accelerator": "cpu"}
        config.write_text(json.dumps(settings))
        for checkout in options.checkouts:
            data, out = (f"{options.remote}/{uuid.uuid4().hex}" for _ in range(2))
            count_requests(checkout, "prepare", "--source", source, "--size", "32", "--out", data)
            for run in ("attack", "restart"):
                argv = ["attack", "--config", str(config), "--data", data, "--out", out]
                counts = count_requests(checkout, *argv)
                methods = ", ".join(f"{count} {method}" for method, count in counts.most_common())
                print(f"| {checkout} | {run} | {counts.total()} | {methods} |", flush=True)


if __name__ == "__main__":
    main()
