"""Enough of the Hugging Face hub's protocol to serve one repository on loopback."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub

import kapitsa

REPO = "someone/tiny"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.requests = 0
        self.downloads = []  # the name and first byte of each
        self.peeks = []  # the name of each file of which only a piece was asked for
        self.ranges = True
        self.failures = []  # statuses to answer the next requests with; None lets one through
        self.silent = None  # the start of the paths that get no answer
        self.stopped = threading.Event()
        self.tags = {}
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

    def serve_this_process(self, monkeypatch, cache):
        """Quicker than `environment`."""
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_ETAG_TIMEOUT": 600,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        huggingface_hub.close_session()  # it has read the proxy settings

    def commit(self, revision):
        return self.main if revision == "main" else self.tags.get(revision, revision)

    def stop(self):
        self.stopped.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server
        hub.requests += 1
        path = urlsplit(self.path).path
        listing = re.fullmatch(f"/api/models/{REPO}(?:/revision/(.+))?", path)
        file = re.fullmatch(f"/{REPO}/resolve/([^/]+)/(.+)", path)
        if hub.silent is not None and path.startswith(hub.silent):
            return hub.stopped.wait()
        if hub.failures and (status := hub.failures.pop(0)):
            return self._reply(status, {})
        if not (found := listing or file):
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        if (commit := hub.commit(unquote(found[1] or "main"))) not in hub.commits:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        if file:
            return self._file(commit, unquote(file[2]))
        files = [{"rfilename": name} for name in hub.commits[commit]]
        return self._reply(200, {}, json.dumps({"id": REPO, "siblings": files}).encode())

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
        first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        first = int(first)
        if last:
            hub.peeks.append(name)
            if not hub.ranges:
                return self._reply(200, headers, data, sent=0)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            return self._reply(206, headers, data[first : int(last) + 1])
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
