"""A real S3 server on loopback, and a TCP proxy in front of it that simulates outages."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import uuid

import fsspec
import pytest

KEY, SECRET = "made-up-key", "made-up-secret-7f3a9"


def find_free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def wait_until(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return result


@pytest.fixture(scope="session")
def s3_server():
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not installed")
    names = [
        f"{service}.port{kind}"
        for service in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, find_free_ports(len(names)), strict=True))
    with tempfile.TemporaryDirectory() as directory:  # short, since sockets live in it
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
        with open(f"{directory}/s3.json", "w") as file:
            json.dump(
                {"identities": [user | {"actions": ["Admin", "Read", "Write", "List"]}]}, file
            )
        flags = f"""-dir={directory} -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false
            -master.volumeSizeLimitMB=256 -volume.max=64 -volume.preStopSeconds=0
            -s3 -s3.port.iceberg=0 -s3.config={directory}/s3.json
            -filer.localSocket={directory}/filer.sock -s3.localSocket={directory}/s3.sock"""
        command = [
            "weed",
            "server",
            *flags.split(),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        with subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL) as server:
            try:
                wait_until(lambda: _is_listening(ports["s3.port"]))
                _create_client(ports["s3.port"]).mkdir("bucket")
                yield ports["s3.port"]
            finally:
                server.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _create_client(port):
    endpoint = f"http://127.0.0.1:{port}"
    return fsspec.filesystem(
        "s3", key=KEY, secret=SECRET, endpoint_url=endpoint, use_listings_cache=False
    )


class TcpProxy:
    """Forwards connections to a port until `cut` drops them; `restore` resumes."""

    def __init__(self, port):
        self.target, self.open, self.is_cut = port, [], False
        self.server = socket.create_server(("127.0.0.1", 0))
        self.port = self.server.getsockname()[1]
        self.bytes_left = float("inf")  # upload bytes until it disconnects
        self.is_stalled, self.discarded_byte_count = False, 0  # connections stay open
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_cut = True
        while self.open:
            with contextlib.suppress(OSError, IndexError), self.open.pop() as connection:
                connection.shutdown(socket.SHUT_RDWR)

    def restore(self):
        self.is_cut, self.bytes_left = False, float("inf")

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self.server.accept()
                if self.is_cut:
                    client.close()
                    continue
                upstream = socket.create_connection(("127.0.0.1", self.target))
                self.open += [client, upstream]
                for arguments in ((client, upstream, True), (upstream, client, False)):
                    threading.Thread(target=self._forward, args=arguments, daemon=True).start()

    def _forward(self, source, sink, upload):
        with contextlib.suppress(OSError):
            while chunk := source.recv(2048 if upload else 65536):
                if self.is_stalled:
                    self.discarded_byte_count += len(chunk)
                    continue
                self.bytes_left -= upload * len(chunk)
                if self.bytes_left < 0:
                    self.cut()
                sink.sendall(chunk)
            sink.shutdown(socket.SHUT_WR)


class Bucket:
    def __init__(self, port):
        self.files, self.proxy = _create_client(port), TcpProxy(port)
        self.url = f"s3://bucket/{uuid.uuid4().hex}"

    def download(self, name, directory):
        directory.mkdir()
        for path in self.files.glob(f"{self.url}/{name}/*.*"):
            (directory / os.path.basename(path)).write_bytes(self.files.cat_file(path))
        return directory


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A new prefix, which this process and its children reach through the proxy."""
    bucket = Bucket(s3_server)
    endpoint = f"http://127.0.0.1:{bucket.proxy.port}"
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    for name, value in {
        "FSSPEC_S3_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",  # so that only vea-dist's retries are tested
    }.items():
        monkeypatch.setenv(name, value)
    yield bucket
    bucket.proxy.cut()
    bucket.proxy.server.close()
