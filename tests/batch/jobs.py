"""Batch files, and `tokenmill run-batch` in a process of its own."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

from tests.server import stand_in
from tests.server.running import PATIENCE_SECONDS, strict_json

STAND_IN = ("-m", stand_in.MODULE, "run-batch")
REAL = ("-m", "tokenmill.entrypoints.openai.run_batch")
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


def row(custom_id, url=COMPLETIONS, **body):
    return json.dumps({"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def numbered(count, **body):
    """The stand-in answers row i with the token 10 + i % 300."""
    fields = {"max_tokens": 3, "return_token_ids": True} | body
    return [row(index, prompt=[10 + index % 300], **fields) for index in range(count)]


def write(path, rows):
    path.write_text("".join(f"{each}\n" for each in rows), "utf-8")
    return path


def read(path):
    *lines, rest = path.read_bytes().split(b"\n")
    assert rest == b""
    return [strict_json(line) for line in lines]


def assert_numbered(results, count):
    assert [each["custom_id"] for each in results] == [str(index) for index in range(count)]
    first_tokens = [each["response"]["body"]["choices"][0]["token_ids"][0] for each in results]
    assert first_tokens == [10 + index % 300 for index in range(count)]


def comparable(body):
    """Without what differs between any two replies."""
    if isinstance(body, dict):
        return {key: comparable(value) for key, value in body.items() if key not in ("id", "created")}
    return list(map(comparable, body)) if isinstance(body, list) else body


@contextmanager
def started(model, source, output, *flags, launcher=STAND_IN, environment=None, **how):
    command = [sys.executable, *launcher, "--model", model, "-i", source, "-o", output, *flags]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "no_proxy": "*"} | (environment or {})
    how = {"stderr": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True} | how
    with subprocess.Popen(list(map(str, command)), env=variables, **how) as process:
        try:
            yield process
        finally:
            process.kill()  # its engine ends with it


def ended(process, status=0, stdin=None):
    """Its log. What it printed is left in `process.printed`."""
    process.printed, log = process.communicate(stdin, PATIENCE_SECONDS)
    assert process.returncode == status and (status == 1 or b"Traceback" not in log), log.decode()
    return log.decode()


def run(*words, status=0, **how):
    with started(*words, **how) as process:
        return ended(process, status)
