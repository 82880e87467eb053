"""A Hugging Face hub on the loopback interface, for the real client to talk to.

    with LoopbackHub() as hub:
        hub.seed("org/name", folder, private=True)
        snapshot_download("org/name", endpoint=hub.url, token=hub.token)
        hub.downloads()

Large files live on a second port, as they would on a storage host.
"""

import base64
import json
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from support.hub_repo import Repo, git_oid, is_lfs, sha256, tree_entry

_REPO = r"(?P<repo_id>[^/]+/[^/]+)"
_API = rf"/api/models/{_REPO}"
_REVISION = r"(?P<revision>[^/]+)"
_ROUTES = {
    "create": ("POST", "/api/repos/create"),
    "validate_yaml": ("POST", "/api/validate-yaml"),
    "info": ("GET", rf"{_API}(/revision/{_REVISION})?"),
    "tree": ("GET", rf"{_API}/tree/{_REVISION}"),
    "refs": ("GET", rf"{_API}/refs"),
    "commits": ("GET", rf"{_API}/commits/{_REVISION}"),
    "branch": ("POST", rf"{_API}/branch/(?P<name>[^/]+)"),
    "tag": ("POST", rf"{_API}/tag/{_REVISION}"),
    "preupload": ("POST", rf"{_API}/preupload/{_REVISION}"),
    "commit": ("POST", rf"{_API}/commit/{_REVISION}"),
    "xet": ("GET", rf"{_API}/xet-(read|write)-token/.*"),
    "batch": ("POST", rf"/{_REPO}\.git/info/lfs/objects/batch"),
    "resolve": ("HEAD|GET", rf"/{_REPO}/resolve/{_REVISION}/(?P<path>.+)"),
    "verify": ("POST", "/lfs/verify"),
    "put": ("PUT", r"/lfs/(?P<oid>\w+)(/(?P<part>\d+))?"),
    "complete": ("POST", r"/lfs/(?P<oid>\w+)/complete"),
    "object": ("HEAD|GET", r"/lfs/(?P<oid>\w+)"),
}


@dataclass
class Request:
    route: str | None
    method: str
    path: str
    query: dict
    authorization: str | None
    body: bytes
    to_storage: bool

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class _Failure:
    route: str
    status: int | None
    skip: int
    times: float
    after_effect: bool
    message: str


class _Refusal(Exception):
    def __init__(self, status, message, code=None):
        headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
        self.reply = status, headers, {"error": message}


class LoopbackHub:
    token = "hf_loopbackWriterSecret"
    reader_token = "hf_loopbackReaderSecret"
    stranger_token = "hf_loopbackStrangerSecret"  # Valid, but let into no private or gated repo.

    def __init__(self, prefix="", missing=(), chunk_size=64 << 10):
        self.prefix, self.missing, self.chunk_size = prefix, {"xet", *missing}, chunk_size
        self.repos, self.objects, self.requests = {}, {}, []
        self.honours_visibility = True
        self.ignored_paths = set()
        self.before = {}  # Route -> a function to call before that route answers.
        self._parts, self._failures = {}, []
        self._lock = threading.RLock()
        self._servers = [self._serve(to_storage) for to_storage in (False, True)]
        self.url, self.storage_url = (
            f"http://127.0.0.1:{server.server_port}{prefix}" for server in self._servers
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        """From here on the hub cannot be reached."""
        while self._servers:
            server = self._servers.pop()
            server.shutdown()
            server.server_close()

    def seed(self, repo_id, content=None, *, private=False, gated=False, branch="main", tag=None):
        """Make a folder, or a dict of bytes by path, all that `branch` holds. Returns the commit.

        `private` and `gated` apply when the repo is new.
        """
        files = content or {}
        if not isinstance(files, dict):
            paths = [path for path in Path(content).rglob("*") if path.is_file()]
            files = {path.relative_to(content).as_posix(): path.read_bytes() for path in paths}
        self.objects |= {sha256(data): data for data in files.values()}
        repo = self.repos.setdefault(repo_id, Repo(private, gated))
        commit = repo.commit(files, branch)
        if tag:
            repo.tags[tag] = commit
        return commit

    def fail(self, route, status=500, *, skip=0, times=None, after_effect=False, message="Broken"):
        """Answer `route` with `status`, or hang up if it is None, once `skip` calls have passed."""
        failure = _Failure(route, status, skip, times or float("inf"), after_effect, message)
        self._failures.append(failure)

    def mend(self):
        self._failures.clear()

    def calls(self, route):
        return [request for request in self.requests if request.route == route]

    def downloads(self):
        """The paths within repos that were asked for."""
        return {
            unquote(request.path.partition("/resolve/")[2].partition("/")[2])
            for request in self.calls("resolve")
        }

    def _serve(self, to_storage):
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                status, headers, body = hub._receive(self, to_storage)
                if status is None:
                    return
                data = body if isinstance(body, bytes) else json.dumps(body).encode()
                self.send_response(status)
                for name, value in {**headers, "Content-Length": len(data)}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(data)

            do_GET = do_HEAD = do_POST = do_PUT = do_CONNECT = answer

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 64

        server = Server(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    def _receive(self, http, to_storage):
        url = urlsplit(http.path)
        route, fields = self._match(http.command, url.path)
        query, authorization = parse_qs(url.query), http.headers["Authorization"]
        request = Request(
            route, http.command, url.path, query, authorization, _read_body(http), to_storage
        )
        with self._lock:
            self.requests.append(request)
            if route is None or route in self.missing:
                return 404, {}, b"<html>Not found</html>"
            self.before.get(route, lambda: None)()
            failure = self._due_failure(route)
            if failure is None or failure.after_effect:
                try:
                    reply = getattr(self, f"_{route}")(request, **fields)
                except _Refusal as refusal:
                    reply = refusal.reply
            return _Refusal(failure.status, failure.message).reply if failure else reply

    def _match(self, method, path):
        for route, (methods, pattern) in _ROUTES.items():
            match = re.fullmatch(re.escape(self.prefix) + pattern, path)
            if match and method in methods.split("|"):
                return route, {name: unquote(v) for name, v in match.groupdict().items() if v}
        return None, {}

    def _due_failure(self, route):
        for failure in self._failures:
            if failure.route == route and failure.times > 0:
                failure.skip -= 1
                if failure.skip < 0:
                    failure.times -= 1
                    return failure
        return None

    def _role(self, request):
        roles = {self.token: "writer", self.reader_token: "reader", self.stranger_token: "stranger"}
        if request.authorization is None:
            return None
        if role := roles.get(request.authorization.removeprefix("Bearer ")):
            return role
        raise _Refusal(401, "Invalid credentials in Authorization header")

    def _require_writer(self, request):
        if (role := self._role(request)) != "writer":
            raise _Refusal(403 if role else 401, "You may not write here")

    def _repo(self, request, repo_id):
        role, repo = self._role(request), self.repos.get(repo_id)
        if repo is None or (repo.private and role not in ("writer", "reader")):
            raise _Refusal(404 if role else 401, "Repository not found", "RepoNotFound")
        if request.method == "POST":
            self._require_writer(request)
        return repo

    def _at(self, request, repo_id, revision):
        if commit := self._repo(request, repo_id).find(revision):
            return commit
        raise _Refusal(404, "Invalid rev id", "RevisionNotFound")

    def _create(self, request):
        self._require_writer(request)
        repo_id = "{organization}/{name}".format(**request.json)
        reply = {"url": f"{self.url}/{repo_id}"}
        if repo_id in self.repos:
            return 409, {}, reply
        private = self.honours_visibility and request.json.get("visibility") == "private"
        self.seed(repo_id, {".gitattributes": b"*.safetensors filter=lfs\n"}, private=private)
        return 200, {}, reply

    def _validate_yaml(self, request):
        return 200, {}, {"errors": [], "warnings": []}

    def _info(self, request, repo_id, revision=None):
        repo = self._repo(request, repo_id)
        commit = self._at(request, repo_id, revision) if revision else repo.find("main")
        info = {"id": repo_id, "private": repo.private, "gated": repo.gated and "manual"}
        if commit:
            info |= {"sha": commit.id, "siblings": [{"rfilename": path} for path in commit.files]}
        return 200, {}, info

    def _tree(self, request, repo_id, revision):
        files = self._at(request, repo_id, revision).files
        return 200, {}, [tree_entry(path, data) for path, data in sorted(files.items())]

    def _refs(self, request, repo_id):
        def listed(refs, kind):
            return [
                {"name": name, "ref": f"refs/{kind}/{name}", "targetCommit": commit}
                for name, commit in refs.items()
            ]

        repo = self._repo(request, repo_id)
        refs = {"branches": listed(repo.branches, "heads"), "tags": listed(repo.tags, "tags")}
        return 200, {}, refs | {"converts": [], "pullRequests": []}

    def _commits(self, request, repo_id, revision):
        history = self._repo(request, repo_id).history(self._at(request, repo_id, revision).id)
        usual = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "message": ""}
        return 200, {}, [usual | {"id": commit.id, "title": commit.title} for commit in history]

    def _branch(self, request, repo_id, name):
        start = self._at(request, repo_id, request.json.get("startingPoint", "main"))
        return self._add_ref(self.repos[repo_id].branches, name, start)

    def _tag(self, request, repo_id, revision):
        commit = self._at(request, repo_id, revision)
        return self._add_ref(self.repos[repo_id].tags, request.json["tag"], commit)

    def _add_ref(self, refs, name, commit):
        if name in refs:
            raise _Refusal(409, "Reference already exists")
        refs[name] = commit.id
        return 200, {}, {}

    def _preupload(self, request, repo_id, revision):
        repo = self._repo(request, repo_id)
        present = self._at(request, repo_id, revision).files if repo.commits else {}
        files = []
        for file in request.json["files"]:
            path = file["path"]
            mode = "lfs" if is_lfs(path, file["size"]) else "regular"
            entry = {"path": path, "uploadMode": mode, "shouldIgnore": path in self.ignored_paths}
            if path in present:
                entry["oid"] = (sha256 if mode == "lfs" else git_oid)(present[path])
            files.append(entry)
        return 200, {}, {"files": files}

    def _commit(self, request, repo_id, revision):
        repo = self._repo(request, repo_id)
        if repo.commits and revision not in repo.branches:
            raise _Refusal(404, "No such branch", "RevisionNotFound")
        header, *operations = map(json.loads, request.body.splitlines())
        head = repo.branches.get(revision)
        if header["value"].get("parentCommit", head) != head:
            raise _Refusal(412, "A commit has happened since")
        files = dict(repo.files(head)) if head else {}
        for kind, value in ((each["key"], each["value"]) for each in operations):
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile" and value["oid"] in self.objects:
                files[value["path"]] = self.objects[value["oid"]]
            elif kind == "deletedFile" and value["path"] in files:
                del files[value["path"]]
            else:
                raise _Refusal(400, f"Cannot apply {kind} to {value['path']}")
        commit = repo.commit(files, revision, header["value"]["summary"])
        return 200, {}, {"commitOid": commit, "commitUrl": f"{self.url}/{repo_id}/commit/{commit}"}

    def _batch(self, request, repo_id):
        self._repo(request, repo_id)
        objects = request.json["objects"]
        for each in (each for each in objects if each["oid"] not in self.objects):
            href = f"{self.storage_url}/lfs/{each['oid']}"
            upload = {"href": href}
            if each["size"] > self.chunk_size:
                numbers = range(1, -(-each["size"] // self.chunk_size) + 1)
                parts = {f"{number:05d}": f"{href}/{number}" for number in numbers}
                header = {"chunk_size": str(self.chunk_size), **parts}
                upload = {"href": f"{href}/complete", "header": header}
            each["actions"] = {"upload": upload}
            if "verify" not in self.missing:
                each["actions"]["verify"] = {"href": f"{self.storage_url}/lfs/verify"}
        return 200, {}, {"objects": objects}

    def _put(self, request, oid, part=None):
        if part is None:
            return self._store(oid, request.body)
        self._parts[sha256(request.body)] = request.body
        return 200, {"ETag": sha256(request.body)}, b""

    def _complete(self, request, oid):
        return self._store(oid, b"".join(self._parts[p["etag"]] for p in request.json["parts"]))

    def _store(self, oid, data):
        if sha256(data) != oid:
            raise _Refusal(400, "The bytes do not match the oid")
        self.objects[oid] = data
        return 200, {}, b""

    def _verify(self, request):
        return (200 if request.json["oid"] in self.objects else 404), {}, {}

    def _object(self, request, oid):
        return 200, {}, self.objects[oid]

    def _resolve(self, request, repo_id, revision, path):
        commit, role = self._at(request, repo_id, revision), self._role(request)
        if self.repos[repo_id].gated and role not in ("writer", "reader"):
            raise _Refusal(403 if role else 401, "Access is restricted", "GatedRepo")
        if path not in commit.files:
            raise _Refusal(404, "Entry not found", "EntryNotFound")
        data, headers = commit.files[path], {"X-Repo-Commit": commit.id}
        if not is_lfs(path, len(data)):
            return 200, headers | {"ETag": f'"{git_oid(data)}"'}, data
        oid = sha256(data)
        linked = {"X-Linked-Etag": f'"{oid}"', "X-Linked-Size": len(data)}
        return 302, headers | linked | {"Location": f"{self.storage_url}/lfs/{oid}"}, b""


def _read_body(http):
    if http.headers["Transfer-Encoding"] != "chunked":
        return http.rfile.read(int(http.headers["Content-Length"] or 0))
    chunks = []
    while size := int(http.rfile.readline(), 16):
        chunks.append(http.rfile.read(size + 2)[:-2])
    http.rfile.readline()
    return b"".join(chunks)
