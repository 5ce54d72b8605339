"""As much of the Hugging Face Hub as its client needs, on loopback, with faults to play."""

import base64
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

TOKEN = "hf_" + "writer" * 5


def point_client_at(url, home, monkeypatch):
    """The client reads these settings once, when it is imported."""
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_CACHE": str(home / "cache"),
        "HF_TOKEN_PATH": str(home / "token"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", url)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)


def sha1(content):
    return hashlib.sha1(content).hexdigest()


class Refusal(Exception):
    pass


class Repo:
    def __init__(self, private):
        self.private, self.commits, self.refs = private, {}, {}
        self.commit("main", {})

    def commit(self, branch, changes):
        sha = sha1(f"{id(self)} {len(self.commits)}".encode())
        files = self.commits.get(self.refs.get(branch), {}) | changes
        self.commits[sha] = {name: content for name, content in files.items() if content}
        self.refs[branch] = sha
        return sha

    def sha(self, revision):
        if (sha := self.refs.get(revision, revision)) not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return sha

    def files(self, revision="main"):
        return self.commits[self.sha(revision)]


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.fetched = {}, {}, set()
        self.fault = None  # A status, "down" or "silent".
        self.corrupt = 0  # How many more downloads of weights to spoil.
        self.before_commit = lambda: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle_one(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.trusted = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        self.extra, status = {}, 200
        if self.server.fault in ("down", "silent"):
            time.sleep(30 * (self.server.fault == "silent"))
            return
        try:
            if self.server.fault:
                raise Refusal(self.server.fault, "Fault")
            reply = self.route(urlsplit(self.path).path)
        except Refusal as refusal:
            status, self.extra["X-Error-Code"] = refusal.args
            reply = {"error": refusal.args[1]}
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in (self.extra | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = handle_one

    def repo(self, name):
        repo = self.server.repos.get(name)
        if repo is None or (not self.trusted and (repo.private or self.command == "POST")):
            raise Refusal(404 if self.trusted else 401, "RepoNotFound")
        return repo

    def route(self, path):
        hub = self.server
        if path == "/api/validate-yaml":
            return {}
        if path == "/api/repos/create":
            if not self.trusted:
                raise Refusal(401, "Unauthorized")
            asked = json.loads(self.body)
            name = f"{asked['organization']}/{asked['name']}"
            private = asked.get("private") or asked.get("visibility") == "private"
            hub.repos.setdefault(name, Repo(private))
            return {"url": f"{hub.url}/{name}"}
        if path.startswith("/blobs/"):
            hub.blobs[path.removeprefix("/blobs/")] = self.body
            return {}
        if path.endswith("/info/lfs/objects/batch"):
            return {
                "objects": [
                    each | {"actions": {"upload": {"href": f"{hub.url}/blobs/{each['oid']}"}}}
                    for each in json.loads(self.body)["objects"]
                ]
            }
        if re.fullmatch(r"/api/models/[^/]+/[^/]+", path):
            path += "/revision/main"
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(\w+)/([^/]+)/?(.*)", path)
        if not match or not hasattr(self, f"on_{match[2]}"):
            raise Refusal(404, "NoSuchRoute")
        self.name = match[1]
        return getattr(self, f"on_{match[2]}")(
            self.repo(self.name), *map(unquote, match.group(3, 4))
        )

    def on_revision(self, repo, revision, _):
        siblings = [{"rfilename": name} for name in repo.files(revision)]
        sha = repo.sha(revision)
        return {"id": self.name, "sha": sha, "private": repo.private, "siblings": siblings}

    def on_tree(self, repo, revision, _):
        entries = []
        for name, content in repo.files(revision).items():
            entry = {"type": "file", "path": name, "size": len(content), "oid": sha1(content)}
            if name == "model.safetensors" or name.endswith(
                "pytorch_model.safetensors"
            ):  # Not ours.
                digest = hashlib.sha256(content).hexdigest()
                entry["lfs"] = {"oid": digest, "size": len(content), "pointerSize": 1}
            entries.append(entry)
        return entries

    def on_resolve(self, repo, revision, name):
        if (content := repo.files(revision).get(name)) is None:
            raise Refusal(404, "EntryNotFound")
        self.server.fetched.add(name)
        self.extra = {"X-Repo-Commit": repo.sha(revision), "ETag": f'"{sha1(content)}"'}
        if self.command == "GET" and name.endswith(".safetensors") and self.server.corrupt:
            self.server.corrupt -= 1
            return content[:-8] + b"spoiled!"
        return content

    def on_branch(self, repo, branch, _):
        repo.refs.setdefault(branch, repo.refs["main"])
        return {}

    def on_preupload(self, repo, revision, _):
        paths = [each["path"] for each in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        return {
            "files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]
        }

    def on_commit(self, repo, branch, _):
        self.server.before_commit()
        header, *files = (json.loads(line)["value"] for line in self.body.splitlines())
        if header.get("parentCommit", repo.sha(branch)) != repo.sha(branch):
            raise Refusal(412, "Moved")
        blobs = self.server.blobs
        sha = repo.commit(
            branch,
            {
                f["path"]: blobs.get(f.get("oid")) or base64.b64decode(f.get("content", ""))
                for f in files
            },
        )
        return {"commitUrl": f"{self.server.url}/{self.name}/commit/{sha}", "commitOid": sha}
