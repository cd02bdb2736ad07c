"""A small Hub on loopback, enough for the real `huggingface_hub` client to upload to and download from."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml

TOKEN = "hf_dummy_write_token"
READ_TOKEN = "hf_dummy_read_token"
USER = "alice"
REPO = r"([\w.-]+/[\w.-]+)"
HUB_ID = r"(?:[\w-]+/)?[\w.-]+"
# The Hub has a list of licences. These are the common ones.
LICENCES = r"mit|apache-2\.0|bsd-[23]-clause|[al]?gpl-3\.0|cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-4\.0|openrail|other|unknown"
PATTERNS = {"license": LICENCES, "datasets": HUB_ID, "base_model": HUB_ID, "tags": ".+", "library_name": ".+"}


@dataclass
class StoredRepo:
    private: bool = False
    branches: dict = field(default_factory=lambda: {"main": {}})

    @property
    def files(self):
        return self.branches["main"]

    def at(self, revision):
        return self.branches.get(revision) or next((f for f in self.branches.values() if sha(f) == revision), {})


def sha(files):
    return hashlib.sha1(b"".join(name.encode() + data for name, data in sorted(files.items()))).hexdigest()


def card_errors(card):
    """What the Hub checks in a card's metadata, by its specification (modelcard.md in huggingface/hub-docs)."""
    block = re.match(r"---\n(.*?)\n---", card, re.DOTALL)
    data = (block and yaml.safe_load(block[1])) or {}
    strings = [
        (key, value, pattern)
        for key, pattern in PATTERNS.items()
        if key in data
        for value in (data[key] if isinstance(data[key], list) else [data[key]])
    ]
    for entry in data.get("model-index", []):
        strings.append(("model-index.name", entry.get("name"), ".+"))
        for result in entry["results"]:
            dataset = result.get("dataset", {})
            strings += [("task.type", result.get("task", {}).get("type"), ".+")]
            strings += [("dataset.type", dataset.get("type"), HUB_ID), ("dataset.name", dataset.get("name"), ".+")]
            strings += [("metrics.type", metric.get("type"), ".+") for metric in result.get("metrics") or [{}]]
            if any(metric.get("value") is None for metric in result.get("metrics", [])):
                yield "metrics.value is required"
    for key, value, pattern in strings:
        if not isinstance(value, str) or not re.fullmatch(pattern, value, re.ASCII):
            yield f"{key} with value {value!r} fails to match the required pattern"


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs = {}, {}
        self.requests = []
        self.commits = []
        """Each commit's files, by name."""
        self.fail = None
        """A pattern: requests whose "METHOD path" matches it get a 500."""
        self.accepting_commits = threading.Event()
        self.accepting_commits.set()

    def uploaded(self):
        return [(name, data) for commit in self.commits for name, data in commit.items()]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body=None, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps({} if body is None else body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def route(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = f"{self.command} {unquote(urlsplit(self.path).path)}"
        self.server.requests.append(request)
        if self.server.fail and re.search(self.server.fail, request):
            return self.reply({"error": "Internal error"}, 500)
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        for pattern, handler, writes in (
            ("POST /api/repos/create", self.create, True),
            ("POST /api/validate-yaml", self.validate, False),
            (f"GET /api/models/{REPO}/auth-check/write", lambda repo: self.reply(), True),
            (f"POST /api/models/{REPO}/branch/(.+)", self.branch, True),
            (f"POST /api/models/{REPO}/preupload/.+", self.preupload, True),
            (f"POST /{REPO}.git/info/lfs/objects/batch", self.batch, True),
            (r"PUT /blobs/(\w+)", self.put, False),
            (f"POST /api/models/{REPO}/commit/(.+)", self.commit, True),
            (f"GET /api/models/{REPO}/tree/([^/]+)/?(.*)", self.tree, False),
            (f"GET /api/models/{REPO}(?:/revision/(.+))?", self.info, False),
            (f"(?:GET|HEAD) /{REPO}/resolve/([^/]+)/(.+)", self.download, False),
        ):
            if found := re.fullmatch(pattern, request):
                if writes and token != TOKEN:
                    return self.reply({"error": "Invalid credentials"}, 403 if token == READ_TOKEN else 401)
                arguments = list(found.groups())
                if REPO in pattern:
                    arguments[0] = self.server.repos.get(found[1])
                    if arguments[0] is None:
                        return self.reply(status=404, X_Error_Code="RepoNotFound")
                return handler(*arguments)
        return self.reply(status=404)

    do_GET = do_HEAD = do_POST = do_PUT = route

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization'] or USER}/{asked['name']}"
        status = 409 if name in self.server.repos else 200
        self.server.repos.setdefault(
            name, StoredRepo(asked.get("visibility") == "private" or bool(asked.get("private")))
        )
        self.reply({"url": f"{self.server.url}/{name}"}, status)

    def validate(self):
        errors = [{"message": message} for message in card_errors(json.loads(self.body)["content"])]
        self.reply({"errors": errors, "warnings": []}, 400 if errors else 200)

    def branch(self, repo, name):
        repo.branches.setdefault(name, dict(repo.files))
        self.reply()

    def preupload(self, repo):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = ["regular" if path.endswith((".md", ".json", ".yaml", ".txt")) else "lfs" for path in paths]
        files = [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in zip(paths, modes, strict=True)]
        self.reply({"files": files})

    def batch(self, repo):
        objects = json.loads(self.body)["objects"]
        for blob in objects:
            if blob["oid"] not in self.server.blobs:
                blob["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{blob['oid']}"}}
        self.reply({"objects": objects})

    def put(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            return self.reply({"error": "The content does not match its hash"}, 400)
        self.server.blobs[oid] = self.body
        self.reply()

    def commit(self, repo, revision):
        if revision not in repo.branches:
            return self.reply(status=404, X_Error_Code="RevisionNotFound")
        self.server.accepting_commits.wait(60)
        added = {}
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                added[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "lfsFile":
                added[line["value"]["path"]] = self.server.blobs[line["value"]["oid"]]
            elif line["key"] == "deletedFile":
                del repo.branches[revision][line["value"]["path"]]
        repo.branches[revision].update(added)
        self.server.commits.append(added)
        oid, name = sha(repo.branches[revision]), re.search(f"models/{REPO}", self.path)[1]
        self.reply({"commitUrl": f"{self.server.url}/{name}/commit/{oid}", "commitOid": oid})

    def tree(self, repo, revision, folder):
        files = {name: data for name, data in repo.at(revision).items() if name.startswith(folder)}
        self.reply([{"type": "file", "path": n, "size": len(d), "oid": sha({n: d})} for n, d in files.items()])

    def info(self, repo, revision):
        files, name = repo.at(revision or "main"), re.search(f"models/{REPO}", self.path)[1]
        siblings = [{"rfilename": file} for file in files]
        self.reply({"id": name, "sha": sha(files), "private": repo.private, "siblings": siblings})

    def download(self, repo, revision, name):
        files = repo.at(revision)
        if name not in files:
            return self.reply(status=404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha(files))
        self.reply(files[name], ETag=f'"{sha({name: files[name]})}"', X_Repo_Commit=sha(files))
