"""Every command against a real S3 server, and credential redaction."""

import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from aiobotocore.httpsession import AIOHTTPSession
from support.data import create_image, create_timm_members, encode_image, read_pixels, write_tar
from support.models import SURROGATES
from support.s3 import SECRET

from vea_dist.data.shard_directory import ShardDirectory
from vea_dist.data.tar_format import EncodedSample
from vea_dist.errors import InputError
from vea_dist.storage import filesystem
from vea_dist.storage.fingerprint_schemas import PrepareFingerprint
from vea_dist.storage.schemas import ShardCompletionRecord

FAST_OPTIONS = {"surrogates": SURROGATES, "steps": 1, "size": 32}


@pytest.mark.parametrize("remote", [False, True])
def test_of_many_writers_exactly_one_creates_a_file(tmp_path, request, remote):
    location = f"{request.getfixturevalue('s3').url if remote else tmp_path}/a"
    with ThreadPoolExecutor(8) as pool:
        created = list(
            pool.map(
                lambda writer: filesystem.create_exclusive(location, bytes([writer])), range(8)
            )
        )
    assert created.count(True) == 1
    assert filesystem.read(location) == bytes([created.index(True)])


def test_every_input_and_output_may_be_on_s3(vea, s3, image_directory):
    s3.files.put(f"{image_directory}/", f"{s3.url}/images/", recursive=True)
    s3.files.pipe_file(f"{s3.url}/c.yaml", b"targets: bright\nn_calls: 1\nsample_size: 2")
    for source, out in ((image_directory, "out"), (f"{s3.url}/images", f"{s3.url}/out")):
        output = vea(
            "run",
            "--config",
            f"{s3.url}/c.yaml",
            **FAST_OPTIONS,
            source=source,
            labels=f"{source}/labels.csv",
            out=out,
        )
    assert read_pixels(s3.download("out/vea_mi/adversarial", Path("copy"))) == read_pixels(
        "out/vea_mi/adversarial"
    )
    assert "epsilon verified" in vea("verify", data=f"{s3.url}/out/vea_mi/adversarial")
    vea("export", data=f"{s3.url}/out/vea_mi/adversarial", out=f"{s3.url}/pngs")
    assert len(s3.files.glob(f"{s3.url}/pngs/*.png")) == 13
    written = s3.files.cat(s3.files.find(f"{s3.url}/out"))
    assert any(name.endswith("index.html") for name in written)
    assert not any(SECRET.encode() in content for content in [*written.values(), output.encode()])


@pytest.mark.parametrize("pattern", ["val-{0..1}.tar", "val-*.tar", ""])
def test_timms_imagenet_layout_streams_from_s3(vea, s3, pattern, monkeypatch):
    monkeypatch.setattr(filesystem, "BLOCK_BYTES", 4096)
    for shard in (0, 1):
        s3.files.put_file(
            write_tar(Path("a.tar"), create_timm_members(3 * shard, 3)), f"{s3.url}/val-{shard}.tar"
        )
    vea("attack", **FAST_OPTIONS, data=f"{s3.url}/{pattern}", out="out")
    assert len(read_pixels("out")) == 6


def test_a_stream_survives_a_short_outage(s3):
    content = os.urandom(100_000)
    filesystem.write_atomic(f"{s3.url}/a", content)
    stream = filesystem.HashingRangeReader(f"{s3.url}/a")
    start = stream.read(40_000)
    s3.proxy.cut()
    threading.Timer(5, s3.proxy.restore).start()  # longer than s3fs itself retries
    assert start + stream.readall() == content


def test_a_wrong_bucket_key_or_secret_gives_a_one_line_error(vea, s3, clean, monkeypatch):
    assert "s3://nowhere/a does not exist" in vea.run_expecting_error(
        "attack", **FAST_OPTIONS, data="s3://nowhere/a", out="out"
    )
    assert "a.tar does not exist" in vea.run_expecting_error(
        "attack", **FAST_OPTIONS, data=f"{s3.url}/a.tar", out="out"
    )
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    type(s3.files).clear_instance_cache()
    assert "was denied" in vea.run_expecting_error(
        "attack", **FAST_OPTIONS, data=clean, out=f"{s3.url}/out"
    )


def test_credentials_in_a_url_reach_no_file_or_log(vea, image_directory):
    url = "memory://me:hunter2@host"
    output = vea(
        "prepare",
        source=image_directory,
        labels=image_directory / "labels.csv",
        out=f"{url}/clean",
        size=32,
    )
    output += vea(
        "run", **FAST_OPTIONS, data=f"{url}/clean", targets="bright", method="ens", out="out"
    )
    output += vea("attack", "--print-config", **FAST_OPTIONS, data=url, out="o")
    output += vea.run_expecting_error("attack", **FAST_OPTIONS, data=f"{url}/none", out="o")
    assert "hunter2" not in output
    assert not any(b"hunter2" in path.read_bytes() for path in Path().rglob("*.*"))


def test_credentials_in_a_bucket_url_are_rejected_and_redacted(vea, s3):
    message = vea.run_expecting_error("verify", data="s3://me:hunter2@bucket/clean")
    assert message.endswith("not in the URL s3://bucket/clean.")


def test_a_models_arguments_are_not_recorded(vea, clean):
    spec = {"module": "torch.nn:Flatten", "arguments": {"end_dim": -1, "start_dim": 1}}
    vea("attack", data=clean, surrogates="mine", models={"mine": spec}, method="ens", out="out")
    assert "start_dim" not in Path("out/manifest.json").read_text()


def test_a_shard_takes_four_requests_and_one_more_on_restart(vea, s3, clean, monkeypatch):
    requests, send = [], AIOHTTPSession.send

    def record_request(session, request):
        requests.append(request.url)
        return send(session, request)

    monkeypatch.setattr(AIOHTTPSession, "send", record_request)
    for per_shard in (4, 1):
        requests.clear()
        vea("attack", **FAST_OPTIONS, data=clean, shard_size=1, out=f"{s3.url}/out")
        shard_requests = [url for url in requests if re.search(r"\d{6}\.(tar|json)", url)]
        assert len(shard_requests) == 13 * per_shard
        assert len(requests) - len(shard_requests) <= 40


def test_an_empty_or_replaced_completion_record_is_noticed(s3):
    output = ShardDirectory(s3.url, PrepareFingerprint(size=32), 1, 1)
    output.write_shard(0, [EncodedSample("a", encode_image(create_image(1)), 1)])
    [record], location = output.read_completion_records(), f"{s3.url}/progress/000000.json"
    s3.files.pipe_file(location, b"")  # as some servers keep after a dropped connection
    output.remove_damaged_shards()
    assert ShardCompletionRecord.read(location) == record
    replacement = record.model_copy(deep=True)
    replacement.shard.sha256 = "0" * 64  # another job wrote the shard again, at the same size
    replacement.write(location)
    assert output.read_completion_records() == [replacement]


@pytest.mark.parametrize("remote", [False, True])
def test_a_read_is_limited_in_size(tmp_path, request, remote):
    location = f"{request.getfixturevalue('s3').url if remote else tmp_path}/a"
    filesystem.write_atomic(location, b"1234")
    assert filesystem.read(location, limit=4) == b"1234"
    with pytest.raises(InputError, match="size limit"):
        filesystem.read(location, limit=3)
