"""A hub or a mirror with one repository, on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

REPO = "some/model"


class MockHub(ThreadingHTTPServer):
    """It serves one branch, and its API names a commit that its files do not."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.sent = {}, []
        self.branch, self.lists = "main", False
        self.absent = 404, {}
        self.failures = {}
        """A status and headers, in place of a file."""
        self.commits = {}
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def answer(self, method, path):
        if path == f"/api/models/{REPO}/tree/{self.branch}" and self.lists:
            entries = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in self.files]
            return 200, {}, json.dumps(entries).encode()
        if path in (f"/api/models/{REPO}", f"/api/models/{REPO}/revision/{self.branch}"):
            return 200, {}, json.dumps({"id": REPO, "sha": "f" * 40}).encode()
        name = path.removeprefix(f"/{REPO}/resolve/{self.branch}/")
        if name.startswith(f"/{REPO}/resolve/"):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if name in self.failures or name not in self.files:
            return *self.failures.get(name, self.absent), b""
        if method == "GET":
            self.sent.append(name)
        data, commit = self.files[name], self.commits.get(name, "a" * 40)
        return 200, {"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": commit}, data


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, data = self.server.answer(
            self.command, unquote(self.path.partition("?")[0])
        )
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
