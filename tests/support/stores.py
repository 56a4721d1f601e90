"""Mock servers on loopback for the real clients of HTTP, S3, GCS, Azure and the Hub."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import fsspec
import huggingface_hub
import pytest

HEADERS = {"ETag": '"1"', "Last-Modified": "Fri, 01 Jan 2027 00:00:00 GMT"}


class MockStore(ThreadingHTTPServer):
    """A plain HTTP server of `files`, without directory listings.

    Attributes:
        url: The location of the store's root, for vea-dist.
        errors: The statuses of the next responses.
    """

    protocol = "http"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.files, self.errors, self.sent_bytes = {}, iter(()), 0
        self.url, self.options = self.describe_client()

    def describe_client(self):
        """Return the root's URL and the client's options, which replace credential discovery."""
        return self.endpoint, {"retries": 0}

    def add_directory(self, name, directory):
        for path in filter(lambda path: path.is_file(), directory.rglob("*")):
            self.files[f"{name}/{path.relative_to(directory)}"] = path.read_bytes()

    def respond(self, request, path, query, body):
        """Return the status, the body and the headers."""
        return self.serve_file(request, path.removeprefix("/"))

    def serve_file(self, request, name, missing_status=404):
        if (content := self.files.get(name)) is None:
            return missing_status, b"", {}
        requested = request.headers["x-ms-range"] or request.headers["Range"] or ""
        if not (match := re.fullmatch(r"bytes=(\d+)-(\d+)", requested)):
            return 200, content, {}
        start, end = int(match[1]), min(int(match[2]) + 1, len(content))
        return 206, content[start:end], {"Content-Range": f"bytes {start}-{end - 1}/{len(content)}"}

    def list_directory(self, prefix):
        """Return the sizes of the files directly below `prefix`, and its subdirectories."""
        names = [name for name in self.files if name.startswith(prefix)]
        sizes = {name: len(self.files[name]) for name in names if "/" not in name[len(prefix) :]}
        directories = {name[: name.index("/", len(prefix))] for name in names if name not in sizes}
        return sizes, sorted(directories)


class GetObjectOnlyS3(MockStore):
    """As Amazon's S3 without ListBucket permission, it denies listings and missing keys."""

    protocol = "s3"

    def describe_client(self):
        return "s3://bucket", {"endpoint_url": self.endpoint, "anon": True}

    def respond(self, request, path, query, body):
        status, content, headers = self.serve_file(request, path.removeprefix("/bucket/"), 403)
        denial = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
        return status, denial if status == 403 else content, headers


class Gcs(MockStore):
    protocol = "gs"

    def describe_client(self):
        self.write_times = {}
        return "gs://bucket", {"endpoint_url": self.endpoint, "token": "anon"}

    def respond(self, request, path, query, body):
        def describe(name):
            return {"bucket": "bucket", "name": name, "size": str(len(self.files[name]))}

        name = query.get("name") or path.partition("/o/")[2]
        if path.startswith("/upload/"):
            return 200, b"", {"Location": f"{self.endpoint}/session/o/{name}"}
        if path.startswith("/session/"):
            self.files[name] = body
            self.write_times.setdefault(name, []).append(time.monotonic())
        elif query.get("alt") == "media":
            return self.serve_file(request, name)
        elif not name:
            sizes, directories = self.list_directory(query.get("prefix", ""))
            prefixes = [f"{directory}/" for directory in directories]
            return 200, {"items": list(map(describe, sizes)), "prefixes": prefixes}, {}
        return (200, describe(name), {}) if name in self.files else (404, b"", {})


class Azure(MockStore):
    protocol = "abfs"

    def describe_client(self):
        connection = f"AccountName=account;AccountKey=ZHVtbXk=;BlobEndpoint={self.endpoint}/account"
        return "abfs://container@account.dfs.core.windows.net", {"connection_string": connection}

    def respond(self, request, path, query, body):
        if query.get("comp") != "list":
            status, content, headers = self.serve_file(request, path.partition("/container/")[2])
            return status, content, headers | {"x-ms-blob-type": "BlockBlob"}
        sizes, directories = self.list_directory(query.get("prefix", ""))
        blobs = "".join(
            f"<Blob><Name>{name}</Name><Properties><Content-Length>{size}</Content-Length>"
            "<BlobType>BlockBlob</BlobType></Properties><Metadata/></Blob>"
            for name, size in sizes.items()
        ) + "".join(f"<BlobPrefix><Name>{name}/</Name></BlobPrefix>" for name in directories)
        listing = (
            f'<EnumerationResults ContainerName="container"><Blobs>{blobs}</Blobs>'
            "<NextMarker/></EnumerationResults>"
        )
        return 200, listing.encode(), {"Content-Type": "application/xml"}


class Hub(MockStore):
    protocol = "hf"

    def describe_client(self):
        return "hf://datasets/user/data", {"endpoint": self.endpoint, "token": False}

    def respond(self, request, path, query, body):
        if "/resolve/main/" in path:
            return self.serve_file(request, path.partition("/resolve/main/")[2])
        if "/tree/main" not in path:
            return 200, {"id": "user/data"}, {}
        directory = path.partition("/tree/main")[2]
        sizes, directories = self.list_directory(f"{directory}/".lstrip("/"))
        entries = [{"type": "file", "path": name, "size": size} for name, size in sizes.items()]
        entries += [{"type": "directory", "path": name} for name in directories]
        if not entries:
            return 404, b"", {"X-Error-Code": "EntryNotFound"}
        return 200, [entry | {"oid": "1"} for entry in entries], {}


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0))
        if status := next(self.server.errors, None):
            content, headers = b"", {}
        else:
            query = dict(parse_qsl(url.query))
            status, content, headers = self.server.respond(self, unquote(url.path), query, body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (HEADERS | headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent_bytes += len(content)
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = respond

    def log_message(self, *_):
        pass


@pytest.fixture
def store(request, monkeypatch):
    """A running server of the class `request.param`, which is its client's only endpoint."""
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")  # which could query the metadata server
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with request.param() as server:
        if isinstance(server, Hub):
            monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
            monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
            monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setitem(fsspec.config.conf, server.protocol, server.options)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
