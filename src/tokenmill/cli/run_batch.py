"""Answer a file of requests in OpenAI's batch format."""

import argparse

from tokenmill.cli import serve
from tokenmill.config import flags as declared
from tokenmill.config.batch_options import BatchArgs
from tokenmill.config.options import EngineArgs
from tokenmill.config.server_options import ServerArgs
from tokenmill.errors import ValidationError
from tokenmill.logs import logger

# The server's other arguments shape replies, logs and limits, and mean the same here.
_FOR_CLIENTS = """
    uds api_key root_path middleware ssl_keyfile ssl_certfile ssl_ca_certs ssl_cert_reqs ssl_ciphers allow_credentials
    allowed_origins allowed_methods allowed_headers enable_force_include_usage enable_request_id_headers
    disable_fastapi_docs uvicorn_log_level disable_uvicorn_access_log disable_access_log_for_endpoints shutdown_timeout
"""


def add_flags(parser: argparse.ArgumentParser) -> None:
    declared.add_flags(parser, "batch", BatchArgs)
    serve.add_flags(parser)
    parser.usage = "%(prog)s -i IN -o OUT --model MODEL [FLAG ...]"
    for action in parser._actions:
        if action.dest in _FOR_CLIENTS.split():
            action.help = argparse.SUPPRESS


def run(flags: argparse.Namespace) -> None:
    all_args = arguments(flags)
    from tokenmill.batch.job import run_batch

    run_batch(*all_args)


def arguments(flags: argparse.Namespace) -> tuple[EngineArgs, ServerArgs, BatchArgs]:
    values = serve.gather(flags, BatchArgs)
    args = BatchArgs(**{name: values.pop(name) for name in BatchArgs.names() & values.keys()})
    for name in ("input_file", "output_file"):
        if getattr(args, name) is None:
            raise ValidationError(f"The {name.replace('_', ' ')} is not named; add -{name[0]} FILE.", parameter=name)
    values.setdefault("host", args.url)
    _drop(values, _FOR_CLIENTS, "a batch job has no clients and streams no reply")
    if not args.enable_metrics:
        _drop(values, "host port", "without --enable-metrics, a batch job listens nowhere")
    engine_args, server_args = serve.split(values)
    if engine_args.model is None:
        raise ValidationError("The model is not named; add --model MODEL.", parameter="model")
    return engine_args, server_args, args


def _drop(values: dict[str, object], names: str, reason: str) -> None:
    """They are not refused, so that a server's --config file can serve a batch job too."""
    for name in names.split():
        if values.pop(name, None) is not None:
            logger.info("%s is ignored: %s.", name, reason)
