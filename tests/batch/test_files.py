"""Everything that a job settles before it loads a model: its flags, its input, and what an earlier run has left."""

import json
import os
import re
import shlex
import signal
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.batch.jobs import numbered, read, row, write
from tokenmill.batch import job, rows, urls
from tokenmill.batch.results import Results
from tokenmill.batch.sink import Sink
from tokenmill.batch.source import open_source
from tokenmill.cli import main, run_batch
from tokenmill.config.batch_options import BatchArgs
from tokenmill.errors import TokenmillError

ROWS = [row("é", prompt="a\u2028b 🙂"), row(2, prompt="c"), row(3, prompt="d")]
VLLM_FLAGS = """--lora-modules=a=b --chat-template=t --chat-template-content-format=string --trust-request-chat-template
    --default-chat-template-kwargs={} --response-role=r --return-tokens-as-token-ids --enable-auto-tool-choice
    --exclude-tools-when-tool-choice-none --tool-call-parser=hermes --tool-parser-plugin=p --tool-server=s
    --log-config-file=f --max-log-len=3 --enable-prompt-tokens-details --enable-per-request-metrics
    --enable-server-load-tracking --enable-force-include-usage --enable-tokenizer-info-endpoint --enable-log-outputs
    --enable-log-deltas --log-error-stack --tokens-only --fingerprint-mode=hash --fingerprint-value=v
    --output-tmp-dir=d --enable-metrics --host=127.0.0.1 --port=1 --url=127.0.0.1 --enable-log-requests"""


class NeedsTheModel(Exception):
    pass


def arguments(*words):
    return run_batch.arguments(main._parse(["run-batch", *map(str, words)]))


@pytest.fixture
def start(monkeypatch, source, output):
    """Runs a job up to where it would load the model."""

    def refuse(engine_args):
        raise NeedsTheModel(engine_args)

    monkeypatch.setattr(job, "RemoteEngine", refuse)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return lambda *flags: job.run_batch(*arguments("--model", "./m", "-i", source, "-o", output, *flags))


def answers_to(source):
    with open_source(str(source), None) as opened:
        opened.survey()
        return [Results("m", opened).answered(each, "é", b'{"a":"\\n"}').data for each in opened.rows()]


def rows_of(path):
    with path.open("rb") as file:
        return list(rows.read_rows(file))


def test_each_of_vllms_flags_has_an_effect_or_is_named(log_lines):
    base = shlex.split("--model m -i a -o b")
    defaults = arguments(*base)
    for flag in VLLM_FLAGS.split():
        log_lines.clear()
        try:
            has_effect, said = arguments(*base, flag) != defaults, " ".join(log_lines)
        except TokenmillError as error:
            has_effect, said = False, str(error)
        assert has_effect or flag[2:].partition("=")[0].replace("-", "_") in said, flag


def test_a_servers_file_of_flags_serves_a_job(tmp_path, log_lines):
    (config := tmp_path / "a.yaml").write_text("model: m\r\ninput-file: é\r\napi-key: secret\r\nresume: true", "utf-16")
    engine_args, server_args, args = arguments("--config", config, "-o", "-", "--enable-metrics", "--url", "127.0.0.1")
    assert (engine_args.model, args.input_file, args.output_file, args.resume) == ("m", "é", "-", True)
    assert (server_args.api_key, server_args.host) == ([], "127.0.0.1")
    assert "api_key is ignored" in log_lines[0] and "secret" not in str(log_lines)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_file_reads_alike_however_it_was_saved(source, output, encoding, end):
    output.write_bytes(end.join(["", ROWS[0], " \t", f"\ufeff{ROWS[1]} ", ROWS[2]]).encode(encoding))
    clean, saved = rows_of(write(source, ROWS)), rows_of(output)
    assert [each.text for each in clean] == ROWS
    assert saved == [each._replace(line=line) for each, line in zip(clean, (2, 4, 5), strict=True)]


def test_bad_bytes_and_long_lines_spoil_only_their_rows(source, monkeypatch):
    monkeypatch.setattr(rows, "MAX_ROW_CHARACTERS", 5)
    source.write_bytes(b"12345\n123456\n" + b" " * 50 + b"1\ncaf\xe9\n123456")
    assert [each[:2] for each in rows_of(source)] == [(1, "12345"), (2, None), (3, None), (4, "caf\udcff"), (5, None)]
    source.write_bytes("a\nbc".encode("utf-16")[:-1])
    assert [each.text for each in rows_of(source)] == ["a", "b\udcff"]


@pytest.mark.parametrize("zeros", [b"", b"\0" * 9])
def test_an_output_cut_at_any_byte_keeps_exactly_its_whole_rows(source, output, zeros):
    answers = answers_to(write(source, ROWS))
    args = BatchArgs(input_file=str(source), output_file=str(output), resume=True)
    whole = b"".join(answers)
    with open_source(str(source), None) as opened:
        opened.survey()
        for size in range(len(whole) + 1):
            output.write_bytes(whole[:size] + zeros)
            with closing(Sink(args, opened)) as sink:
                left = opened.rows()
                kept = Results("m", opened).compare(sink.earlier_lines(), left, sink.name)
                sink.begin(kept.num_bytes)
            assert kept.num_rows == whole[: size + (not zeros)].count(b"\n")
            assert [each.text for each in left] == ROWS[kept.num_rows :]
            assert output.read_bytes() == b"".join(answers[: kept.num_rows])


@pytest.mark.parametrize(
    ("now", "flags", "said"),
    [
        ([ROWS[0], ROWS[1].replace('"c"', '"x"'), ROWS[2]], "--resume", "has changed .*line 2 is not"),
        (ROWS[::-1], "--resume", "has changed .*line 1 is not"),
        (ROWS[:1], "--resume", "has changed .*fewer rows"),
        (ROWS, "--resume --model ./other", "another model's"),
        (ROWS, "", "exists. Add --resume .* or --overwrite"),
        (ROWS, "--resume --overwrite", "drop one"),
    ],
)
def test_an_output_is_left_alone_unless_it_fits(start, source, output, now, flags, said):
    output.write_bytes(before := b"".join(answers_to(write(source, ROWS))[:2]) + b'{"id"')
    write(source, now)
    with pytest.raises(TokenmillError, match=said):
        start(*flags.split())
    assert output.read_bytes() == before


@pytest.mark.parametrize("text", [b"notes", b'{"id":"vllm-1"}\n', b'{"id":"batch_req_\n{}', b"\xff\n", b"[" * 9999])
def test_another_programs_file_is_not_resumed(start, source, output, text):
    write(source, ROWS)
    output.write_bytes(text)
    with pytest.raises(TokenmillError, match=r"Line 1 of the output .* is not a row that run-batch wrote"):
        start("--resume")
    assert output.read_bytes() == text


def test_a_change_after_the_kept_rows_is_named_and_the_draws_are_new(start, source, output, log_lines):
    output.write_bytes(answers_to(write(source, ROWS))[0])
    write(source, [*ROWS, ROWS[1]])
    with pytest.raises(NeedsTheModel) as stop:
        start("--resume", "--model", "/elsewhere/m")
    assert stop.value.args[0].seed != 0
    assert re.search("share a custom_id, such as lines 2 and 4.*only after the 1 rows", " ".join(log_lines))


def test_a_setting_beside_the_body_gets_one_warning(start, source, log_lines):
    write(source, [ROWS[0], *(json.dumps(json.loads(row) | {"max_tokens": 3}) for row in ROWS[1:])])
    with pytest.raises(NeedsTheModel):
        start()
    (warning,) = [line for line in log_lines if "beside its body" in line]
    assert warning.startswith("Line 2 has ['max_tokens']")


def test_a_finished_job_needs_no_model(start, source, output, log_lines):
    output.write_bytes(b"".join(answers_to(write(source, ROWS)))[:-1])
    start("--resume")
    assert len(read(output)) == 3 and "3 rows, 3 answered and 0 failed. 3 were kept" in log_lines[-1]


def test_overwrite_waits_until_the_model_has_loaded(start, source, output):
    write(source, ROWS)
    output.write_text("old")
    with pytest.raises(NeedsTheModel):
        start("--overwrite")
    assert output.read_text() == "old"


def test_the_input_is_never_the_output(start, source, output):
    os.link(write(source, ROWS), output)
    with pytest.raises(TokenmillError, match="is the input"):
        start("--overwrite")
    assert len(read(source)) == 3


def test_two_runs_do_not_share_an_output(start, source, output):
    with open_source(str(write(source, ROWS)), None) as opened:
        first = Sink(BatchArgs(output_file=str(output)), opened)
        with closing(first), pytest.raises(TokenmillError, match="Another run is writing"):
            start("--overwrite")


def test_an_input_that_changes_under_a_job_ends_it(source):
    with open_source(str(write(source, numbered(3))), None) as opened:
        left = opened.rows()
        next(left)
        write(source, numbered(1))
        with pytest.raises(TokenmillError, match="changed while it was being read"):
            next(left)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("-i missing.jsonl", "input 'missing.jsonl' cannot be read"),
        ("-i .", "cannot be read"),
        ("-o missing/out.jsonl", "cannot be opened"),
        ("-o /dev/null --resume", "cannot be read back"),
        ("-o s3://bucket/key", "not an http.s. URL"),
    ],
)
def test_a_wrong_place_is_named(start, source, flags, said):
    write(source, ROWS)
    with pytest.raises(TokenmillError, match=said):
        start(*flags.split())


@pytest.fixture
def bucket(monkeypatch):
    """Objects by path. `statuses` are its next answers to PUT."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            data = server.objects.get(self.path.partition("?")[0])
            self.send_response(404 if data is None else 200)
            self.send_header("Content-Length", str(len(data or b"") + self.path.endswith("cut")))
            self.end_headers()
            self.wfile.write(data or b"")

        def do_PUT(self):
            path, data = self.path.partition("?")[0], self.rfile.read(int(self.headers["Content-Length"]))
            is_taken = path in server.objects and self.headers["If-None-Match"] == "*"
            if (status := server.statuses.pop(0) if server.statuses else 412 if is_taken else 201) == 201:
                server.objects[path] = data
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(urls, "PAUSES_SECONDS", (0,))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.objects, server.statuses, server.url = {}, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_urls_are_read_and_written_and_a_failed_upload_loses_nothing(start, source, tmp_path, bucket):
    answers = b"".join(answers_to(write(source, ROWS)))
    bucket.objects |= {"/in": source.read_bytes(), "/out": b"old"}
    flags = ("--output-tmp-dir", tmp_path, "-o", f"{bucket.url}/out?new-secret", "--resume", "-i")
    (staged := urls.staging_path(f"{bucket.url}/out?old-secret", str(tmp_path))).write_bytes(answers)
    for path, statuses, said in (
        ("/none?secret", [], "status 404"),
        ("/in?cut", [], "closed early"),
        ("/in?a secret", [], "malformed"),
        ("/in", [503, 503], "status 503.*rows are safe"),
        ("/in", [], "it exists.*--resume --overwrite"),
    ):
        bucket.statuses = statuses
        with pytest.raises(TokenmillError, match=said) as refusal:
            start(*flags, bucket.url + path)
        assert "secret" not in str(refusal.value) and bucket.objects["/out"] == b"old"
    bucket.statuses = [503]
    start(*flags, f"{bucket.url}/in", "--overwrite")
    assert bucket.objects["/out"] == answers and not staged.exists()
