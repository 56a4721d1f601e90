"""The behaviour of each store's client, against mock servers."""

import itertools
import os

import pytest
from support.data import read_json, read_pixels
from support.stores import Azure, Gcs, GetObjectOnlyS3, Hub, MockStore

from vea_dist.data.shard_discovery import resolve_shards
from vea_dist.errors import InputError
from vea_dist.storage import clients, filesystem
from vea_dist.storage.fingerprint_schemas import PrepareFingerprint
from vea_dist.storage.schemas import TuningJournal
from vea_dist.tuning.journal import JournalDirectory

FAST_OPTIONS = {"surrogates": "bright", "method": "ens", "steps": 1}
SHARDS = [f"shard-00000{index}.tar" for index in range(3)]
BRACE_PATTERN = "shard-{000000..000002}.tar"


def for_stores(*classes):
    return pytest.mark.parametrize("store", classes, indirect=True)


@for_stores(MockStore, GetObjectOnlyS3, Gcs, Azure, Hub)
def test_an_attack_reads_the_store_and_records_its_location(vea, store, clean):
    store.add_directory("clean", clean)
    vea("attack", **FAST_OPTIONS, data=f"{store.url}/clean", out="out")
    assert len(read_pixels("out")) == 13
    assert read_json("out/manifest.json")["attack"]["clean"] == f"{store.url}/clean"
    assert "epsilon verified" in vea("verify", data="out")


@for_stores(MockStore, GetObjectOnlyS3)
@pytest.mark.parametrize("name", ["", "manifest.json", BRACE_PATTERN])
def test_the_manifest_is_found_without_a_listing(store, clean, name):
    store.add_directory("clean", clean)
    manifest, references = resolve_shards(f"{store.url}/clean/{name}")
    assert manifest.count == 13
    assert [r.location for r in references] == [f"{store.url}/clean/{name}" for name in SHARDS]


@for_stores(MockStore, GetObjectOnlyS3)
def test_a_brace_pattern_needs_no_listing_and_every_shard(store):
    store.files = dict.fromkeys(SHARDS, b"tar")
    manifest, references = resolve_shards(f"{store.url}/{BRACE_PATTERN}")
    assert (manifest, len(references)) == (None, 3)
    del store.files[SHARDS[1]]
    with pytest.raises(InputError, match=f"{SHARDS[1]} (does not exist|was denied)"):
        resolve_shards(f"{store.url}/{BRACE_PATTERN}")


@for_stores(Gcs, Azure, Hub)
def test_a_glob_keeps_the_start_of_its_url(store):
    store.files = {"a/1.tar": b"tar", "a/2.txt": b"text"}
    assert filesystem.glob(f"{store.url}/a/*.tar") == [f"{store.url}/a/1.tar"]


@for_stores(MockStore, Gcs, Azure)
@pytest.mark.parametrize("status", [401, 403])
def test_a_denial_is_not_retried(store, status, monkeypatch):
    monkeypatch.setattr("tenacity.nap.time.sleep", lambda _: pytest.fail("retried"))
    store.errors = itertools.repeat(status)
    for operation in (filesystem.exists, filesystem.read, resolve_shards):
        with pytest.raises(InputError, match="was denied"):
            operation(f"{store.url}/a")


@for_stores(MockStore)
@pytest.mark.parametrize("operation", [filesystem.exists, filesystem.glob, filesystem.read])
def test_a_503_is_retried_and_is_never_a_missing_file(store, operation, monkeypatch):
    monkeypatch.setattr("tenacity.nap.time.sleep", lambda _: None)
    store.files, store.errors = {"a": b"content"}, iter([503, 503])
    assert operation(f"{store.url}/a")
    monkeypatch.setattr(clients, "RETRY_TIMEOUT_SECONDS", 0)
    store.errors = itertools.repeat(503)
    with pytest.raises(filesystem.StorageError, match="503"):
        operation(f"{store.url}/a")


@for_stores(Hub)
def test_a_hub_file_is_downloaded_once(store):
    content = store.files["a.tar"] = os.urandom(3 * filesystem.BLOCK_BYTES)
    reader = filesystem.RangeReader(f"{store.url}/a.tar")
    assert b"".join(iter(lambda: reader.read(filesystem.BLOCK_BYTES), b"")) == content
    assert store.sent_bytes < 1.001 * len(content)


@for_stores(Gcs)
def test_a_journal_on_gcs_is_written_at_most_once_a_second(store):
    journals = JournalDirectory(f"{store.url}/params.json")
    for seconds in (1, 2):
        journals.write(0, TuningJournal(seconds=seconds), PrepareFingerprint(size=32))
    first, second = store.write_times["params.journal/surrogate-0.json"]
    assert second - first >= 1
    assert journals.sum_seconds(1) == 2
