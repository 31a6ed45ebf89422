"""A stand-in for the Hugging Face hub on 127.0.0.1, with the endpoints that downloads and `hf upload` call."""

import hashlib
import json
import re
import threading
from base64 import b64decode
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import ModelCard

TOKEN = "hf_test_token"


@dataclass
class Repository:
    is_private: bool = False
    commits: dict = field(default_factory=dict)  # commit hash → {file name: bytes}
    references: dict = field(default_factory=dict)  # branch or tag → commit hash

    def get_files(self, revision="main"):
        return self.commits.get(self.references.get(revision, revision), {})

    def commit(self, files, branch="main"):
        """Add `files` to those of `branch`, and return the new commit's hash."""
        commit_hash = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit_hash] = self.get_files(branch) | files
        self.references[branch] = commit_hash
        return commit_hash


class HubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.large_files = {}  # by SHA-256
        self.requests = []  # (method, path)

    def count_downloads(self):
        return sum(method == "GET" and "/resolve/" in path for method, path in self.requests)


class HubHandler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def handle_request(self):
        path = urlsplit(self.path).path
        self.server.requests.append((self.command, path))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        routes = {
            r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)": self.resolve_file,
            r"/api/repos/create": self.create_repository,
            r"/api/validate-yaml": self.validate_card,
            r"/api/models/.+/preupload/.+": self.select_upload_modes,
            r"/.+\.git/info/lfs/objects/batch": self.list_upload_urls,
            r"/lfs/(\w+)": self.store_large_file,
            r"/api/models/(.+)/commit/(.+)": self.create_commit,
        }
        for pattern, handler in routes.items():
            if match := re.fullmatch(pattern, path):
                return handler(*map(unquote, match.groups()))
        return self.respond(404)

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def respond(self, status, body=b"", headers=None):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def resolve_file(self, name, revision, file_name):
        repository = self.server.repositories.get(name)
        if repository is None or (repository.is_private and self.headers["Authorization"] != f"Bearer {TOKEN}"):
            return self.respond(401, headers={"X-Error-Code": "RepoNotFound"})
        commit_hash = repository.references.get(revision, revision)
        if commit_hash not in repository.commits:
            return self.respond(404, headers={"X-Error-Code": "RevisionNotFound"})
        content = repository.commits[commit_hash].get(file_name)
        if content is None:
            return self.respond(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit_hash})
        etag = f'"{hashlib.sha256(content).hexdigest()}"'
        return self.respond(200, content, {"X-Repo-Commit": commit_hash, "ETag": etag})

    def create_repository(self):
        request = json.loads(self.body)
        name = f"{request['organization']}/{request['name']}"
        self.server.repositories.setdefault(name, Repository())
        self.respond(200, {"url": f"{self.server.url}/{name}"})

    def validate_card(self):
        ModelCard(json.loads(self.body)["content"])
        self.respond(200, {"errors": [], "warnings": []})

    def select_upload_modes(self):
        files = []
        for entry in json.loads(self.body)["files"]:
            mode = "lfs" if entry["path"].endswith(".safetensors") else "regular"
            files.append({"path": entry["path"], "uploadMode": mode, "shouldIgnore": False})
        self.respond(200, {"files": files})

    def list_upload_urls(self):
        objects = json.loads(self.body)["objects"]
        for entry in objects:
            entry["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{entry['oid']}"}}
        self.respond(200, {"transfer": "basic", "objects": objects})

    def store_large_file(self, sha256):
        self.server.large_files[sha256] = self.body
        self.respond(200)

    def create_commit(self, name, branch):
        files = {}
        for line in self.body.splitlines():
            operation = json.loads(line)
            value = operation["value"]
            if operation["key"] == "file":
                files[value["path"]] = b64decode(value["content"])
            elif operation["key"] == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
        commit_hash = self.server.repositories[name].commit(files, branch)
        self.respond(200, {"commitOid": commit_hash, "commitUrl": f"{self.server.url}/{name}/commit/{commit_hash}"})


@contextmanager
def serve_hub():
    """Yield a running `HubServer`."""
    with HubServer() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def get_hub_variables(server, home_directory):
    """Return the environment in which the client contacts only `server`, and has its own cache and no stored token."""
    home_directory.mkdir(exist_ok=True)
    (home_directory / ".check_for_update_done").touch()  # older clients have no variable for the update check
    return {
        "HF_ENDPOINT": server.url,
        "HF_HOME": str(home_directory),
        "HF_HUB_CACHE": str(home_directory / "hub"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_ETAG_TIMEOUT": "30",
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_UPDATE_CHECK": "1",
        "HF_TOKEN": TOKEN,
        "no_proxy": "127.0.0.1",
    }
