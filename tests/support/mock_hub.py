"""Enough of the Hugging Face hub's protocol to serve one repository on loopback."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import kapitsa

REPO = "someone/tiny"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.requests = 0
        self.downloads = []  # the name and first byte of each
        self.cut_after = {}  # by name: how many bytes to send before hanging up, once
        self.forbidden = set()
        self.after_download = lambda name: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.main = f"{len(self.commits) + 1:040x}"
        self.commits[self.main] = {
            str(path.relative_to(folder)): path.read_bytes() for path in files
        }

    def environment(self, cache):
        """For a process that knows only this hub: the hub's client reads its settings once."""
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        return inherited | {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(cache),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "PYTHONPATH": str(Path(kapitsa.__file__).parents[1]),
            "NO_PROXY": "127.0.0.1",
        }

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server
        hub.requests += 1
        path = unquote(urlsplit(self.path).path)
        if path.startswith(f"/api/models/{REPO}/tree/"):
            files = hub.commits[hub.main].items()
            listing = [{"type": "file", "path": n, "size": len(d), "oid": "0"} for n, d in files]
            self._reply(200, {}, json.dumps(listing).encode())
        elif path.startswith(f"/{REPO}/resolve/"):
            revision, name = path.removeprefix(f"/{REPO}/resolve/").split("/", 1)
            self._file(hub.main if revision == "main" else revision, name)
        else:
            self._reply(404, {"X-Error-Code": "RepoNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def _file(self, commit, name):
        hub = self.server
        headers = {"X-Repo-Commit": commit}
        if name in hub.forbidden:
            return self._reply(403, {"X-Error-Code": "GatedRepo"})
        if (data := hub.commits[commit].get(name)) is None:
            return self._reply(404, headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"] = f'"{hashlib.sha256(data).hexdigest()}"'
        if self.command == "HEAD":
            return self._reply(200, headers, data)
        first = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")[0])
        hub.downloads.append((name, first))
        hub.after_download(name)
        if first:
            headers["Content-Range"] = f"bytes {first}-{len(data) - 1}/{len(data)}"
        sent = hub.cut_after.pop(name, None)
        return self._reply(206 if first else 200, headers, data[first:], sent)

    def _reply(self, status, headers, body=b"", sent=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])
