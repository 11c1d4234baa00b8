"""Batch files in any encoding: a result for each row, in order, and an output cut anywhere keeps its whole rows."""

import asyncio
import io
import json
import re
from types import SimpleNamespace

from tests.fuzz.oracles import strict_json
from tests.fuzz.targets import bodies
from tests.server.agents import write_agent_model
from tokenmill.batch.pipeline import Pipeline
from tokenmill.batch.results import Results
from tokenmill.batch.source import open_source

READERS = ["tokenmill.batch", "tokenmill.server.protocol.completions"]
ROWS = [
    {"custom_id": f"é{index}", "method": "POST", "url": url, "body": body}
    for url in ("/v1/completions", "/v1/chat/completions", "/v1/embeddings")
    for index, body in enumerate(bodies.SEEDS[url][:2])
]
SEEDS = {"rows": [ROWS[:2], ROWS[2:3], ROWS[4:]], "text": ["\n\n".join(map(json.dumps, ROWS[:3])), json.dumps(ROWS[1])]}


def prepare(folder):
    service, loop = bodies.application(write_agent_model(folder)).state.service, asyncio.new_event_loop()
    path = folder / "in.jsonl"

    def check(kind, value, chance):
        text = "{}\n" + (value if kind == "text" else "\n".join(map(json.dumps, value)))  # ASCII tells the encoding
        lines = re.split("\r\n|\r|\n", text.encode(errors="replace").decode())
        encoding = chance.choice(("utf-8", "utf-8-sig", "utf-16", "utf-16-be"))
        path.write_bytes(chance.choice(("\n", "\r\n")).join(lines).encode(encoding))
        with open_source(str(path), None) as source:
            source.survey()
            results, output = Results("m", source), io.BytesIO()
            pipeline = Pipeline(service, results, output, SimpleNamespace(answered=lambda line: None))
            loop.run_until_complete(pipeline.run(source.rows()))
            _check_results(lines, output.getvalue())
            cut = output.getvalue()[: chance.randrange(output.tell() + 1)]
            kept = results.compare(io.BytesIO(cut), source.rows(), "out")
            assert kept.num_rows == cut.count(b"\n") + (output.getvalue()[len(cut) :][:1] == b"\n")

    return check


def _check_results(lines, output):
    rows = [(number, text) for number, line in enumerate(lines, 1) if (text := line.strip().removeprefix("\ufeff"))]
    for (number, text), line in zip(rows, io.BytesIO(output), strict=True):
        result = strict_json(line.decode())
        assert result["response"]["status_code"] < 500, result
        assert result["custom_id"] is None or result["custom_id"] == json.loads(text)["custom_id"]
        if result["error"]:
            assert result["error"]["line"] == number and "\n" not in result["error"]["message"]
        else:
            assert result["custom_id"] is not None and result["response"]["body"]["choices"]
