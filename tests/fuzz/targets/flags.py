"""The YAML file and the command line of `serve`: refused in one line, or arguments that are as good a second time."""

import argparse
import contextlib
import io
from dataclasses import fields

import yaml

from tests.fuzz.oracles import may_be_refused
from tokenmill.cli import serve
from tokenmill.cli.spelling import describe_unknown, respell
from tokenmill.config.speculative_options import speculative_args
from tokenmill.config.structured_options import check_structured
from tokenmill.errors import ValidationError

READERS = [f"tokenmill.config.{name}" for name in ("options", "server_options", "vllm_options", "speculative_options")]
VALUES = {
    "model": "folder",
    "port": 8000,
    "max-model-len": "32k",
    "dtype": "bfloat16",
    "api-key": ["one", "two"],
    "no-enable-prefix-caching": True,
    "gpu-memory-utilization": 0.5,
    "hf-overrides": {"rope_scaling": {"factor": 4}},
    "hf-overrides.architectures+": "A,B",
    "speculative-config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4},
    "structured-outputs-config": {"disable_any_whitespace": True},
    "limit-mm-per-prompt": {"image": {"count": 2}},
    "lora-modules": ["a=folder", '{"name": "b", "path": "other"}'],
    "compilation-config": {"level": 3},
}
SEEDS = {
    "values": [VALUES, *({"model": "folder", name: value} for name, value in VALUES.items())],
    "yaml": [yaml.safe_dump(VALUES), "<<: &a {model: m, seed: 0x10}\nserved-model-name: [no, 1e6]\nhf-overrides: *a\n"],
    "words": [
        ["folder", "-tp", "1", "--max_model_len=8K", "--enforce-eager", "false", "--served-model-name", "a", "b"],
        ["folder", "--hf-overrides.rope_scaling.factor", "4", "--hf-overrides.a+", "1,x", "--hf-overrides", '{"b":1}'],
        ["folder", "-sc.method=ngram", "-sc.num_speculative_tokens", "2", "--limit-mm-per-prompt", "image=4", "-O3"],
    ],
}


class Parser(argparse.ArgumentParser):
    def error(self, message):
        raise ValidationError(repr(message))


def prepare(folder):
    parser, path = Parser(allow_abbrev=False, add_help=False), folder / "flags.yaml"
    serve.add_flags(parser)

    def check(kind, value, chance):
        if kind == "words":  # as a shell could pass them
            words = [str(word).replace("\0", "").encode(errors="replace").decode() for word in value]
        else:
            text = value if kind == "yaml" else yaml.safe_dump(value, sort_keys=False)
            path.write_bytes(text.encode(chance.choice(("utf-8", "utf-8-sig", "utf-16")), errors="surrogatepass"))
            words = ["--config", str(path)]
        with may_be_refused(), contextlib.redirect_stderr(io.StringIO()):
            flags, unknown = parser.parse_known_intermixed_args(words := respell(words, parser))
            if unknown:
                parser.error(describe_unknown(unknown[0], words, parser))
            if flags.config not in (None, [str(path)]):
                return
            engine, server = serve.arguments(flags)
            speculative_args(engine), check_structured(engine)
            for arguments in (engine, server):
                _check_again(arguments)

    return check


def _check_again(arguments):
    """The engine's process gets them as values, and checks them anew."""
    values = {field.name: getattr(arguments, field.name) for field in fields(arguments)}
    try:
        assert repr(type(arguments)(**values)) == repr(arguments)
    except ValidationError as error:
        raise AssertionError(error) from None
