"""Tuning and an attack under torchrun on two hosts, with no network variable set."""

import os
import subprocess
import time
from pathlib import Path

from support.data import get_file_versions, read_pixels
from support.hosts import HOST_ADDRESSES
from support.s3 import wait_until

SETTINGS = {
    "surrogates": ["slow", "two"],
    "targets": "bright",
    "stages": "tune,attack",
    "strategies": "ass",
    "n_calls": 2,
    "sample_size": 2,
    "steps": 1,
    "batch_size": 1,
    "precision": 32,
    "shard_size": 1,
}


def start_nodes(two_hosts, argv, request, env=()):
    nodes = []
    for rank, host in enumerate(HOST_ADDRESSES):
        flags = f"--nnodes 2 --node-rank {rank} --master-addr node0 -m vea_dist"
        command = two_hosts.build_command(host, "torchrun", *flags.split(), *argv)
        with open(f"{host}.log", "w") as log:
            nodes.append(subprocess.Popen(command, stderr=log, env=os.environ | dict(env)))
        request.addfinalizer(nodes[-1].terminate)
    return nodes


def read_logs():
    return [Path(f"{host}.log").read_text() for host in HOST_ADDRESSES]


def test_a_cut_link_ends_both_hosts_and_the_rerun_completes(vea, clean, two_hosts, request):
    argv = vea.build_argv("run", **SETTINGS, data=clean, out="out")
    out = Path("out/vea_mi/adversarial")
    nodes = start_nodes(
        two_hosts, argv, request, {"TOY_SECONDS": "0.05", "TOY_PAUSE_FILE": "pause"}
    )
    wait_until(lambda: get_file_versions(out) or any(node.poll() for node in nodes), seconds=300)
    Path("pause").touch()  # so that shards remain for the rerun
    two_hosts.set_link("node1", is_up=False)
    deadline = time.monotonic() + 120
    assert [node.poll() for node in nodes] == [None, None], read_logs()

    vea("run", **SETTINGS, data=clean, out="expected")
    assert all(node.wait(deadline - time.monotonic()) for node in nodes)
    assert "The host of rank 1 is unreachable" in read_logs()[0]
    assert "The host of rank 0 is unreachable" in read_logs()[1]
    stored_shards = get_file_versions(out)
    assert len(stored_shards) < 13

    two_hosts.set_link("node1", is_up=True)
    assert [node.wait(300) for node in start_nodes(two_hosts, argv, request)] == [0, 0], read_logs()
    assert stored_shards.items() <= get_file_versions(out).items()
    assert Path("out/params.json").read_bytes() == Path("expected/params.json").read_bytes()
    assert read_pixels(out) == read_pixels("expected/vea_mi/adversarial")
    assert (out / "manifest.json").exists()
