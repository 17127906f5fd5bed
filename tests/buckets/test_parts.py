"""Credentials, checks on downloads and the settling of changes, with no server."""

import os
import socket
import time

import pytest

from onnxserve.cli.container import default_source
from onnxserve.repository.buckets import client as client_module
from onnxserve.repository.buckets import settling as settling_module
from onnxserve.repository.buckets.access import NoAccess, read_access
from onnxserve.repository.buckets.address import Object, parse_address
from onnxserve.repository.buckets.bucket import Bucket
from onnxserve.repository.buckets.client import Client
from onnxserve.repository.buckets.downloads import Downloads
from onnxserve.repository.buckets.failures import BucketFailed, ObjectChanged
from onnxserve.repository.buckets.mirror import Mirror
from onnxserve.repository.buckets.settling import Settling
from support.folders import write
from support.mock_cloud import AZURE_KEY, FLIP, KEY_ID, SECRET, TOKEN

CONTENT = bytes(range(256))


def listed(scheme="s3", checks_digests=True, folder="p"):
    client = Client(parse_address(f"{scheme}://models/{folder}"), checks_digests)
    client.connect()
    return client, client.list_all(folder).objects


def download(key, **options):
    (client, objects), chunks = listed(**options), []
    client.download(key, objects[key], chunks.append)
    return b"".join(chunks)


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_listings_are_paged_and_an_object_that_has_changed_is_refused(cloud, scheme):
    keys = {f"many/{number}" for number in range(3 * cloud.page_size)}
    for key in keys:
        cloud.put(key, CONTENT)
    client, objects = listed(scheme, folder="many")
    assert objects.keys() == keys
    cloud.put("many/1", CONTENT[::-1])
    with pytest.raises(ObjectChanged):
        client.download("many/1", objects["many/1"], print)


def test_a_vast_listing_is_refused(cloud, monkeypatch):
    monkeypatch.setattr(client_module, "_MAX_OBJECTS", 1)
    for key in ("vast/a", "vast/b"):
        cloud.put(key, CONTENT)
    with pytest.raises(BucketFailed, match="holds over 1 objects"):
        listed(folder="vast")


def test_an_etag_is_a_checksum_only_where_it_is_one(cloud):
    kms = {"x-amz-server-side-encryption": "aws:kms"}
    cloud.put("p/parts", CONTENT, etag="0" * 32 + "-2")
    cloud.put("p/encrypted", CONTENT, etag="0" * 32, headers=kms)
    cloud.put("p/odd", CONTENT, etag="0" * 32)
    assert download("p/parts") == download("p/encrypted") == CONTENT
    assert download("p/odd", checks_digests=False) == download("p/odd", scheme="az") == CONTENT
    cloud.put("p/plain", CONTENT)
    cloud.faults = {"p/plain": FLIP}
    for scheme in ("s3", "gs"):
        with pytest.raises(BucketFailed, match="--bucket-checksums off"):
            download("p/plain", scheme=scheme)


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_refusal_that_repeats_the_request_shows_no_secret(cloud, monkeypatch, scheme):
    monkeypatch.setenv("AWS_SESSION_TOKEN", TOKEN)
    monkeypatch.delenv("AZURE_STORAGE_KEY")
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", f"sv=1&sig={TOKEN}")
    cloud.faults = {"": (403, "AccessDenied")}
    with pytest.raises(BucketFailed) as caught:
        listed(scheme)
    assert str(caught.value) == (
        f"cannot list {scheme}://models/p: the server answers 403 AccessDenied; "
        "check the credentials, which must be allowed to list and to read"
    )


def test_an_aws_profile_is_read_and_followed_as_it_is_renewed(cloud, monkeypatch, tmp_path):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(BucketFailed, match="there are no credentials"):
        listed()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_PROFILE", "ml")
    with pytest.raises(BucketFailed, match="no AWS profile 'ml'"):
        listed()
    write(tmp_path / ".aws/config", "[profile ml]\nregion = eu-west-1")
    client = Client(parse_address("s3://models/p"), True)
    for key_id in (KEY_ID, "RENEWED"):
        keys = f"[ml]\naws_access_key_id = {key_id}\naws_secret_access_key = {SECRET}"
        write(tmp_path / ".aws/credentials", keys)
        client.connect()
        client.list_all("p")
        assert f"Credential={key_id}/" in cloud.headers[-1]["authorization"]
        assert "/eu-west-1/" in cloud.headers[-1]["authorization"]
    write(tmp_path / ".aws/config", "[profile ml]\nsso_session = work")
    with pytest.raises(BucketFailed, match="aws configure export-credentials"):
        listed()
    write(tmp_path / ".aws/credentials", SECRET)
    with pytest.raises(BucketFailed, match=r"credentials is not an INI file$"):
        listed()


def test_azures_connection_string_and_googles_emulator(cloud, monkeypatch):
    for name in ("AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_KEY", "AZURE_STORAGE_ENDPOINT"):
        monkeypatch.delenv(name)
    with pytest.raises(BucketFailed, match="set AZURE_STORAGE_ACCOUNT"):
        listed("az")
    joined = f"AccountName=other;AccountKey={AZURE_KEY};BlobEndpoint={cloud.url}/"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", joined)
    listed("az")
    assert cloud.headers[-1]["authorization"].startswith("SharedKey other:")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", cloud.url)
    monkeypatch.delenv("GOOGLE_BASE_URL")
    listed("gs")
    assert "authorization" not in cloud.headers[-1]


def test_trouble_with_the_endpoint_is_named(monkeypatch, refusal):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # It does not listen, and nobody else can.
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(BucketFailed, match="the connection was refused") as caught:
            listed()
    assert caught.value.may_pass
    monkeypatch.setenv("AWS_ENDPOINT_URL", "127.0.0.1:9")
    assert "AWS_ENDPOINT_URL is not of the form" in refusal("serve", "s3://models")


def test_what_another_server_uses_is_not_deleted(cloud, tmp_path):
    cloud.put("p/shared.onnx", CONTENT)
    (client, objects), address, key = listed(), parse_address("s3://models/p"), "p/shared.onnx"
    ours, theirs = Downloads(tmp_path, 1), Downloads(tmp_path, 1)
    path, mirror = theirs.fetch(client, address, key, objects[key]), Mirror(address, theirs)
    mirror.write({key: objects[key]})
    assert not ours.tidy(in_use=()) and mirror.path_of(key).read_bytes() == CONTENT
    mirror.write({})
    assert ours.tidy(in_use=()) and not path.exists()
    assert os.listdir(mirror.top) == []  # noqa: PTH208


def test_a_download_that_cannot_fit_is_not_begun_and_a_failed_one_leaves_nothing(cloud, tmp_path):
    cloud.put("p/lost.onnx", CONTENT)
    (client, objects), address, key = listed(), parse_address("s3://models/p"), "p/lost.onnx"
    downloads, cloud.faults = Downloads(tmp_path, 1), {key: FLIP}
    with pytest.raises(OSError, match="No space left"):
        downloads.fetch(client, address, key, objects[key]._replace(size_bytes=2**62))
    assert key not in cloud.downloads
    with pytest.raises(BucketFailed):
        downloads.fetch(client, address, key, objects[key])
    assert not [each for each in tmp_path.rglob("*") if each.is_file()]


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_deletion_counts_where_a_missing_object_gets_403(cloud, tmp_path, scheme):
    for name in ("a", "b"):
        cloud.put(f"two/{name}.onnx", CONTENT)
    bucket = Bucket(parse_address(f"{scheme}://models/two"), Downloads(tmp_path, 1), 0, True)
    bucket.mirror.write(bucket.list_objects())
    cloud.delete("two/b")
    assert list(bucket.list_objects()) == ["two/a.onnx"]
    cloud.faults = {"two/b.onnx": (403, "AccessDenied")}
    assert list(bucket.list_objects()) == ["two/a.onnx"]


def test_settings_whose_download_is_deleted_never_pass_for_empty(cloud, tmp_path):
    key, downloads = "kept/m/release.yaml", Downloads(tmp_path, 1)
    cloud.put(key, "traffic: {1: 100}")
    bucket = Bucket(parse_address("s3://models/kept"), downloads, 0, True)
    mirror, objects = bucket.mirror, bucket.look(None, False)
    assert downloads.tidy(in_use=())
    with pytest.raises(OSError, match="deleted before it was read"):
        mirror.write(objects, bucket.settings_keys)
    assert not mirror.path_of(key).exists()
    mirror.write(objects)  # As when the cache is mended.
    assert mirror.write(bucket.look(None, False), bucket.settings_keys) == {"m"}
    assert mirror.path_of(key).read_text() == "traffic: {1: 100}"
    assert not mirror.write(bucket.look(None, False), bucket.settings_keys)


def test_without_keys_the_metadata_service_is_not_asked(cloud, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", "token")
    with pytest.raises(NoAccess, match="there are no credentials"):
        read_access("s3")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    signed = []
    monkeypatch.setattr("obstore.sign", lambda *arguments: signed.append(arguments))
    cloud.put("p/public", CONTENT, etag="0" * 32)
    with pytest.raises(BucketFailed, match="MD5 sum"):
        download("p/public")
    assert not signed


def test_vertex_ais_bucket_is_the_images_source():
    assert default_source({"AIP_STORAGE_URI": "gs://models/p"}) == "gs://models/p"


def test_a_change_counts_once_its_model_has_been_quiet(tmp_path, monkeypatch):
    now = [0.0]
    clock = type("Clock", (), {"monotonic": lambda: now[0], "time": time.time})
    monkeypatch.setattr(settling_module, "time", clock)
    settling = Settling(Mirror(parse_address("s3://models"), Downloads(tmp_path, 1)), quiet_s=5)
    old, new = Object(1, "a", 0), Object(1, "b", time.time_ns() + 10**12)
    first = {"m/1/model.onnx": old, "n.onnx": old}
    assert settling.choose({}, first | {"m/2/model.onnx": new}) == first
    assert settling.wait_s() == 5
    settling.is_starting, now[0] = False, 4
    found = first | {"m/2/model.onnx": new, "m.yaml": old}
    assert settling.choose(first, found) == first
    now[0] = 8
    assert settling.choose(first, found) == first
    assert settling.choose(first, found, trusted_name="m") == found
    now[0] = 9
    assert settling.choose(first, found | {"n.onnx": new}) == found
