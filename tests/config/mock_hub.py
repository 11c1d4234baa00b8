"""As much of the Hugging Face Hub as a download needs, on loopback."""

import hashlib
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download

REPOSITORY = "owner/tiny"
COMMIT = "c0" * 20


class MockHub(ThreadingHTTPServer):
    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = files
        self.token: str | None = None  # if set, the repository is gated
        self.failure: int | None = None  # if set, the status of every answer
        self.requests: list[str] = []
        self.downloads: list[str] = []


@contextmanager
def serving(files: dict[str, bytes], cache: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[MockHub]:
    """A mock to which huggingface_hub sends every request."""
    with MockHub(files) as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)  # a copy, before 1.0
        assert huggingface_hub.hf_hub_url(REPOSITORY, "config.json").startswith(server.url)
        assert huggingface_hub.HfApi().endpoint == server.url
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    server: MockHub

    def do_GET(self) -> None:
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        _, found, rest = path.partition(f"/{REPOSITORY}/")
        verb, revision, name = [*rest.split("/", 2), "", ""][:3]
        if hub.failure:
            self._answer(hub.failure)
        elif not found:
            self._answer(401, error="RepoNotFound")
        elif revision not in ("main", COMMIT):
            self._answer(404, error="RevisionNotFound")
        elif verb == "revision":
            siblings = [{"rfilename": name} for name in hub.files]
            self._answer(200, json.dumps({"id": REPOSITORY, "sha": COMMIT, "siblings": siblings}).encode())
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self._answer(401, error="GatedRepo")
        elif name not in hub.files:
            self._answer(404, error="EntryNotFound")
        else:
            hub.downloads += [name] if self.command == "GET" else []
            self._answer(200, hub.files[name])

    do_HEAD = do_GET

    def _answer(self, status: int, body: bytes = b"", error: str = "") -> None:
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        """Requests are kept in the server's list instead."""
