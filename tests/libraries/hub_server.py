"""A stand-in for the Hugging Face hub, with as much of its interface as downloads use."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

_ROUTE = re.compile(
    r"(/api)?/datasets/(?P<repo>[^/]+/[^/]+)"
    r"(/(?P<what>revision|tree|resolve)/(?P<revision>[^/]+)/?(?P<path>.*))?"
)
_PAGE = 3


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.requests = []

    def push(self, repo, folder, branch="main"):
        """Makes the folder's files the branch's newest commit, and returns that."""
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        files[".gitattributes"] = b"*.parquet filter=lfs\n"
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.revisions[repo, branch] = self.revisions[repo, commit] = commit, files
        return commit


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append((self.command, unquote(url.path)))
        route = _ROUTE.fullmatch(url.path)
        if not route or not any(repo == route["repo"] for repo, _ in self.server.revisions):
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        found = self.server.revisions.get((route["repo"], unquote(route["revision"] or "main")))
        if found is None:
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        commit, files = found
        if route["what"] == "tree":
            return self.list_page(files, url)
        if route["what"] != "resolve":
            return self.reply(200, json.dumps({"id": route["repo"], "sha": commit}).encode())
        if (data := files.get(unquote(route["path"]))) is None:
            return self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        tag = f'"{hashlib.sha1(data).hexdigest()}"'
        return self.reply(200, data, {"X-Repo-Commit": commit, "ETag": tag})

    do_HEAD = do_GET

    def list_page(self, files, url):
        first = int(url.query.partition("cursor=")[2] or 0)
        entries = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in list(files.items())[first : first + _PAGE]
        ]
        link = {"Link": f'<{self.server.url}{url.path}?cursor={first + _PAGE}>; rel="next"'}
        self.reply(200, json.dumps(entries).encode(), link if first + _PAGE < len(files) else {})

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
