"""Routes with their request fields, and metrics with their labels."""

import os
from collections import defaultdict
from collections.abc import Iterator
from types import SimpleNamespace
from unittest import mock

from msgspec import inspect as types
from prometheus_client.parser import text_string_to_metric_families

from tokenmill.config.options import EngineArgs
from tokenmill.config.server_options import ServerArgs
from tokenmill.plan import DraftCounts, Limits, Load
from tokenmill.server.app import create_app
from tokenmill.server.routes import all_routes
from tools.surface.promises import line

_EVERY_ROUTE = {"TOKENMILL_ALLOW_RUNTIME_LORA_UPDATING": "1", "TOKENMILL_SERVER_DEV_MODE": "1"}
_JSON_TYPES = {
    types.BoolType: "boolean",
    types.DictType: "object",
    types.FloatType: "integer number",
    types.IntType: "integer",
    types.ListType: "array",
    types.NoneType: "null",
    types.StrType: "string",
    types.StructType: "object",
}


def lines() -> Iterator[str]:
    with mock.patch.dict(os.environ, _EVERY_ROUTE):
        app, table = create_app(ServerArgs()), {(route.method, route.path): route for route in all_routes()}
    for served in app.routes:
        if served.path.startswith("/page/"):  # only the chat page asks for these
            continue
        for method in served.methods - {"HEAD"}:
            subject, route = f"route {method} {served.path}", table.get((method, served.path))
            yield line(subject, key="not needed" if route and route.is_open else "needed")
            if route and route.body:
                yield from _fields(f"{subject} body", types.type_info(route.body))
    yield from _metrics(app.state.reporting)


def _fields(subject: str, kind: types.Type) -> Iterator[str]:
    """By their place in the JSON, so that no name of a class is promised."""
    choices = list(_choices(kind))
    takes, requires, inner = set(), [], defaultdict(list)
    for choice in choices:
        if isinstance(choice, types.LiteralType):
            takes.update(map(repr, choice.values))
        else:
            takes.update(_JSON_TYPES.get(type(choice), "anything").split())
        if isinstance(choice, types.ListType) and not isinstance(choice.item_type, types.AnyType):
            inner[f"{subject}[]"].append(choice.item_type)
        elif isinstance(choice, types.StructType):
            tag = "" if choice.tag is None else f"<{choice.tag}>"
            required = [field.encode_name for field in choice.fields if field.required]
            if tag:
                yield line(subject + tag, requires=required)
            else:
                requires += required
            for field in choice.fields:
                inner[f"{subject}{tag}.{field.encode_name}"].append(field.type)
    yield line(subject, takes=None if "anything" in takes else takes, requires=requires)
    for place, kinds in inner.items():
        yield from _fields(place, types.UnionType(tuple(kinds)))


def _choices(kind: types.Type) -> Iterator[types.Type]:
    if isinstance(kind, types.Metadata):
        yield from _choices(kind.type)
    elif isinstance(kind, types.UnionType):
        yield from (choice for each in kind.types for choice in _choices(each))
    else:
        yield kind


def _metrics(reporting) -> Iterator[str]:
    """Scrapes an engine that has adapters and drafts, and so every series, but no model."""
    replica = SimpleNamespace(
        index=0,
        limits=Limits(max_model_len=16, max_num_seqs=1, max_num_batched_tokens=16, num_blocks=1, block_size=16),
        load=Load(drafts=DraftCounts.zero(1)),
        outcome=SimpleNamespace(sleep_level=0),
        failure=None,
        observers=[],
    )
    config = SimpleNamespace(args=EngineArgs("none", enable_lora=True))
    engine = SimpleNamespace(config=config, replicas=[replica], max_model_len=16, unfinished_jobs=list)
    text, _ = reporting.observe(engine, "none").exposition("")
    for family in text_string_to_metric_families(text.decode()):
        if family.name.startswith(("vllm:", "tokenmill:")):  # the others are prometheus-client's
            name = f"{family.name}_total" if family.type == "counter" else family.name
            labels = {label for sample in family.samples for label in sample.labels}
            yield line(f"metric {name}", type=family.type, labels=labels)
