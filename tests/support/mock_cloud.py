"""A bucket on loopback that speaks enough of S3, Cloud Storage and Azure, and can misbehave."""

import base64
import contextlib
import email.utils
import hashlib
import http.server
import os
import threading
import time
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

BUCKET = "models"
KEY_ID, SECRET, TOKEN = "DUMMYKEYID", "dummy-secret-4f1c", "dummy-token-77ab"
AZURE_KEY = base64.b64encode(b"dummy-account-key").decode()
# Faults, beside a status with its code.
DROP, CUT, FLIP = "drop the connection", "end the body early", "change a byte"
PAGE, SHORT = "answer 200 with a proxy's page", "end a listing after its first page"


def variables_without_a_cloud(monkeypatch, home, endpoint):
    """Nothing of the machine's is read, and whatever is asked is asked of that endpoint."""
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "AZURE_", "GOOGLE_", "GCE_", "IDENTITY_")) or (
            name.upper().endswith(("_PROXY", "_EMULATOR_HOST")) or name == "SERVICE_ACCOUNT"
        ):
            monkeypatch.delenv(name)
    host = urlsplit(endpoint).netloc
    for name, value in {
        "HOME": str(home),
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": f"{endpoint}/metadata",
        "GOOGLE_BASE_URL": endpoint,
        "GOOGLE_BEARER_TOKEN": TOKEN,
        "GCE_METADATA_HOST": host,
        "GCE_METADATA_IP": host,
        "AZURE_STORAGE_ENDPOINT": endpoint,
        "AZURE_STORAGE_ACCOUNT": "dummy",
        "AZURE_STORAGE_KEY": AZURE_KEY,
        "AZURE_MSI_ENDPOINT": f"{endpoint}/metadata",
    }.items():
        monkeypatch.setenv(name, value)


class Stored(NamedTuple):
    content: bytes
    etag: str
    modified: float
    headers: dict


class Cloud(http.server.ThreadingHTTPServer):
    request_queue_size = 64
    page_size = 7

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects = {}
        self.faults = {}  # By key; by "list" for listings; by "" for everything.
        self.gates = {}  # Likewise: an event that the answer waits for.
        self.downloads, self.listings, self.headers, self.strays = [], [], [], []

    def put(self, key, content, *, age_s=0, etag=None, headers=None):
        content = content.encode() if isinstance(content, str) else content
        etag = etag or hashlib.md5(content).hexdigest()
        stored = Stored(content, f'"{etag}"', time.time() - age_s, headers or {})
        self.objects = self.objects | {key: stored}

    def put_folder(self, prefix, folder, **options):
        for path in sorted(folder.rglob("*")):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes(), **options)

    def delete(self, prefix):
        self.objects = {k: each for k, each in self.objects.items() if not k.startswith(prefix)}

    def handle_error(self, *_):
        """A server that is stopped leaves in the middle of a request."""


@contextlib.contextmanager
def running_cloud():
    with Cloud() as cloud:
        threading.Thread(target=cloud.serve_forever, args=(0.02,)).start()
        try:
            yield cloud
        finally:
            for gate in cloud.gates.values():
                gate.set()
            cloud.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        cloud, url = self.server, urlsplit(self.path)
        bucket, _, key = unquote(url.path).lstrip("/").partition("/")
        query = dict(parse_qsl(url.query))
        if bucket != BUCKET or self.command not in ("GET", "HEAD"):
            cloud.strays.append(f"{self.command} {self.path}")
            return self._refuse(404, "NoSuchBucket")
        cloud.headers.append(self.headers)
        if gate := cloud.gates.get(key or "list"):
            gate.wait()
        fault = cloud.faults.get(key or "list") or cloud.faults.get("")
        if fault == DROP:
            self.close_connection = True
        elif isinstance(fault, tuple):
            self._refuse(*fault)
        elif fault == PAGE:
            self._send(200, b"<html><body>Back soon</body></html>")
        elif key:
            self._object(key, fault)
        else:
            self._listing(query, fault)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _object(self, key, fault):
        if (stored := self.server.objects.get(key)) is None:
            return self._refuse(404, "NoSuchKey")
        if self.headers.get("if-match", stored.etag).strip('"') != stored.etag.strip('"'):
            return self._refuse(412, "PreconditionFailed")
        content, status, whole = stored.content, 200, len(stored.content)
        if fault == FLIP:
            content = content[:-40] + bytes([content[-40] ^ 1]) + content[-39:]
        if self.command == "GET":
            self.server.downloads.append(key)
        modified = email.utils.formatdate(stored.modified, usegmt=True)
        headers = {"etag": stored.etag, "last-modified": modified} | stored.headers
        if start := int(self.headers.get("range", "=0-").partition("=")[2].partition("-")[0]):
            content, status = content[start:], 206
            headers["content-range"] = f"bytes {start}-{whole - 1}/{whole}"
        self._send(status, content, headers, sent_bytes=len(content) // 2 if fault == CUT else None)

    def _listing(self, query, fault):
        prefix, objects, names = query.get("prefix", ""), self.server.objects, set()
        for key in objects:
            if key.startswith(prefix):
                first, slash, _ = key.removeprefix(prefix).partition("/")
                is_folder = bool(slash and "delimiter" in query)
                names.add((f"{prefix}{first}/", True) if is_folder else (key, False))
        after = bytes.fromhex(query.get("continuation-token") or query.get("marker", "")).decode()
        rest = sorted(each for each in names if each[0] > (after or query.get("start-after", "")))
        page = rest[: self.server.page_size]
        token = page[-1][0].encode().hex() if len(rest) > len(page) and fault != SHORT else ""
        write = _azure_page if query.get("comp") == "list" else _s3_page
        if not token:
            self.server.listings.append(prefix)
        entries = [(escape(name), None if is_folder else objects[name]) for name, is_folder in page]
        self._send(200, write(entries, token).encode())

    def _refuse(self, status, code):
        """As the real ones do, it repeats what it was sent."""
        echo = escape(f"{self.path} {self.headers}")
        self._send(status, f"<Error><Code>{code}</Code><Message>{echo}</Message></Error>".encode())

    def _send(self, status, content, headers=None, sent_bytes=None):
        self.send_response(status)
        for name, value in {"content-length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[:sent_bytes])
        self.close_connection |= sent_bytes is not None or self.command not in ("GET", "HEAD")


def _s3_page(entries, token):
    parts = [
        f"<Contents><Key>{name}</Key><Size>{len(each.content)}</Size><ETag>{each.etag}</ETag>"
        f"<LastModified>{datetime.fromtimestamp(each.modified, UTC).isoformat()}</LastModified>"
        "</Contents>"
        for name, each in entries
        if each
    ]
    parts += [f"<CommonPrefixes><Prefix>{n}</Prefix></CommonPrefixes>" for n, e in entries if not e]
    parts += [f"<NextContinuationToken>{token}</NextContinuationToken>"] * bool(token)
    return f"<ListBucketResult>{''.join(parts)}</ListBucketResult>"


def _azure_page(entries, token):
    parts = [
        f"<Blob><Name>{name}</Name><Properties><Content-Length>{len(each.content)}</Content-Length>"
        f"<Last-Modified>{email.utils.formatdate(each.modified, usegmt=True)}</Last-Modified>"
        f"<Etag>{each.etag[1:-1]}</Etag><Content-Type>application/octet-stream</Content-Type>"
        "</Properties></Blob>"
        for name, each in entries
        if each
    ]
    parts += [f"<BlobPrefix><Name>{name}</Name></BlobPrefix>" for name, each in entries if not each]
    marker = f"<NextMarker>{token}</NextMarker>" if token else ""
    return f"<EnumerationResults><Blobs>{''.join(parts)}</Blobs>{marker}</EnumerationResults>"
