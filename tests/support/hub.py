"""A Hub on this machine's loopback address, which serves one folder as `acme/tiny`, over HTTP and Xet."""

import hashlib
import json
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub.utils.sha import git_hash

REPO, COMMIT = "acme/tiny", "c0ffee" + "0" * 34
XET_CHUNK = 1 << 16


def commit_of(revision):
    return COMMIT if revision == "main" else hashlib.sha1(revision.encode()).hexdigest()


def is_weights(name):
    return name.endswith((".safetensors", ".gguf"))


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.branches = {"main": folder}
        self.downloads = []  # file and first byte
        self.xet_downloads = []  # the same
        self.reached = {}  # by file, the end of what has been asked for
        self.is_gated = self.corrupts = self.ignores_ranges = self.has_xet = self.blocks_xet = False
        self.cut_at = None  # the byte at which connections break
        self.cut_after = None  # bytes, after which each connection breaks
        self.stall_at = None  # the byte at which connections fall silent
        self.stalled, self.released = threading.Event(), threading.Event()
        self.faults = {}  # by a part of the path, what the next requests get: a status and headers, or None to hang up
        self.barrier = None  # at which requests for whole weight files meet
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def environment(self, folder):
        """For another process, and for hf_xet, which reads it itself."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HUB_CACHE": str(folder / "hub cache"),
            "HF_XET_CACHE": str(folder / "xet"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DOWNLOAD_TIMEOUT": "600",
            "HF_XET_TELEMETRY_ENABLED": "0",
        }

    def stop(self):
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # clients hang up once they have enough
            super().handle_error(request, client_address)

    def files(self, commit):
        folder = next(folder for name, folder in self.branches.items() if commit_of(name) == commit)
        return {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}

    def entries(self, commit):
        for name, path in self.files(commit).items():
            data = path.read_bytes()
            entry = {"type": "file", "path": name, "size": len(data), "oid": git_hash(data)}
            if is_weights(name):
                entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
                entry |= {"xetHash": xet_hash(name)} if self.has_xet else {}
            yield entry


def xet_hash(name):
    return hashlib.sha256(name.encode()).hexdigest()


def xorb_chunks(data):
    """Each has a header: version 0, its stored size, compression 0, and its size."""
    for start in range(0, len(data), XET_CHUNK):
        chunk = data[start : start + XET_CHUNK]
        yield 2 * (b"\0" + len(chunk).to_bytes(3, "little")) + chunk


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", length=None, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length or len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def stall(self):
        self.server.stalled.set()
        self.server.released.wait()

    def span(self, size):
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
        return int(first), min(size, int(last or size) + 1)

    def do_GET(self):
        hub, path = self.server, unquote(self.path.split("?")[0])
        for part, faults in hub.faults.items():
            if part in path and faults:
                fault = faults.pop(0)
                return fault and self.reply(fault[0], **fault[1])
        if match := re.fullmatch(f"/api/models/{REPO}(?:/(revision|tree|refs|xet-read-token)/?(.*))?", path):
            self.api(match[1] or "revision", match[2] or "main")
        elif match := re.fullmatch(f"/{REPO}/resolve/(\\w+)/(.+)", path):
            self.file(*match.groups())
        elif match := re.fullmatch(r"/xet/(v1/reconstructions|xorbs)/(\w+)", path):
            self.xet(*match.groups())
        else:
            self.reply(404) if path.startswith("/xet") else self.reply(401, X_Error_Code="RepoNotFound")

    def api(self, route, revision):
        hub = self.server
        commits = {key: commit_of(name) for name in hub.branches for key in (name, commit_of(name))}
        if revision not in commits:
            self.reply(404, X_Error_Code="RevisionNotFound")
        elif route == "revision":
            self.reply(200, {"id": REPO, "sha": commits[revision]})
        elif route == "tree":
            self.reply(200, list(hub.entries(revision)))
        elif route == "refs":
            branches = [{"name": n, "ref": f"refs/heads/{n}", "targetCommit": commits[n]} for n in hub.branches]
            self.reply(200, {"branches": branches, "converts": [], "tags": []})
        else:
            self.reply(200, {"casUrl": f"{hub.url}/xet", "accessToken": "for-xet", "exp": int(time.time()) + 3600})

    def file(self, commit, name):
        hub = self.server
        if hub.is_gated:
            return self.reply(401, X_Error_Code="GatedRepo")
        data = hub.files(commit)[name].read_bytes()
        start, end = (0, len(data)) if hub.ignores_ranges else self.span(len(data))
        hub.downloads.append((name, start))
        hub.reached[name] = max(end, hub.reached.get(name, 0))
        if is_weights(name) and hub.corrupts:
            data = data[:-1] + bytes([data[-1] ^ 1])
        if is_weights(name) and hub.barrier and end == len(data):
            hub.barrier.wait(30)
        limits = (end, hub.cut_at, hub.cut_after and start + hub.cut_after, hub.stall_at if is_weights(name) else None)
        stop = min(limit for limit in limits if limit is not None)
        self.reply(200 if hub.ignores_ranges else 206, data[start:stop], end - start)
        if stop == hub.stall_at:
            self.stall()

    def xet(self, route, key):
        """Each file is one xorb, Xet's unit of storage, and each of its chunks is a term of its own."""
        hub = self.server
        name, path = next(item for item in hub.files(COMMIT).items() if xet_hash(item[0]) == key)
        data = path.read_bytes()
        xorb = b"".join(xorb_chunks(data))
        if route == "xorbs":
            start, end = self.span(len(xorb))
            if hub.stall_at is not None and start <= hub.stall_at < end:
                return self.stall()
            return self.reply(206, xorb[start:end])
        if hub.blocks_xet or self.headers["Authorization"] != "Bearer for-xet":
            return self.reply(403)
        start, end = self.span(len(data))
        if start >= len(data):
            return self.reply(416)
        hub.xet_downloads.append((name, start))
        terms, fetches = [], []
        for number in range(start // XET_CHUNK, -(-end // XET_CHUNK)):
            size, at = min(XET_CHUNK, len(data) - number * XET_CHUNK), number * (XET_CHUNK + 8)
            chunks = {"range": {"start": number, "end": number + 1}}
            terms.append(chunks | {"hash": key, "unpacked_length": size})
            fetches.append(
                chunks | {"url": f"{hub.url}/xet/xorbs/{key}", "url_range": {"start": at, "end": at + size + 7}}
            )
        self.reply(200, {"offset_into_first_range": start % XET_CHUNK, "terms": terms, "fetch_info": {key: fetches}})
