"""A model hub on the loopback interface, with the faults that real networks have."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

REPO = "someone/model"


def commit_of(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class MockHub(ThreadingHTTPServer):
    """Serves `revisions`, each bytes by name, and notes the files that were `fetched`.

    `fault` is a status for every answer, "portal", or "drop" to break off each weight file.
    It counts the bytes `sent`, and sends a file's start alone if it knows `ranges`.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions, self.fetched, self.fault = {"main": {}}, [], None
        self.claimed_sizes, self.claimed_commit = {}, None
        self.ranges, self.sent = True, 0


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=(), *, cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET" and not cut:
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, urlparse(self.path).path
        if hub.fault == "portal":
            return self.answer(200, b"<html>Sign in to this network</html>")
        if isinstance(hub.fault, int):
            return self.answer(hub.fault)
        route = re.fullmatch(rf"(?:/api/models)?/{REPO}(?:/(\w+)/([^/]+)(?:/(.*))?)?", path)
        if not route:
            return self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        action, asked, name = (unquote(part or "") for part in route.groups())
        revision = next((r for r in hub.revisions if (asked or "main") in (r, commit_of(r))), None)
        if revision is None:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = {".gitattributes": b"*"} | hub.revisions[revision]
        if action == "tree":
            listed = [
                {"type": "file", "path": name, "oid": hashlib.sha1(data).hexdigest()}
                | {"size": hub.claimed_sizes.get(name, len(data))}
                for name, data in files.items()
            ]
            return self.answer(200, json.dumps(listed).encode())
        if action != "resolve":
            commit = hub.claimed_commit or commit_of(revision)
            return self.answer(200, json.dumps({"id": REPO, "sha": commit}).encode())
        if name not in files:
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            hub.fetched.append(name)
        about = {
            "X-Repo-Commit": commit_of(revision),
            "ETag": hashlib.sha1(files[name]).hexdigest(),
        }
        if (wanted := re.fullmatch(r"bytes=0-(\d+)", self.headers["Range"] or "")) and hub.ranges:
            hub.sent += len(start := files[name][: int(wanted[1]) + 1])
            return self.answer(206, start, about)
        hub.sent += len(files[name]) * (self.command == "GET")
        cut = hub.fault == "drop" and name.endswith(".safetensors")
        return self.answer(200, files[name], about, cut=cut)

    do_HEAD = do_GET
