"""A stand-in that takes images. In place of transformers' processor, a picture becomes words such as [3x2 ff0000]."""

import json

import pytest

from tests.server.agents import write_agent_model
from tests.server.running import Server
from tests.text.vocabularies import write_json

PLACEHOLDER = 2  # <unk>
TEMPLATE = """\
{% for message in messages %}<|im_start|>{{ message.role }}:\
{% if message.content is string %}{{ message.content }}{% else %}\
{% for part in message.content %}{{ part.text if part.type == "text" else "<unk>" }}{% endfor %}\
{% endif %}<|im_end|>{% endfor %}"""


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    pytest.importorskip("PIL")
    pytest.importorskip("transformers", minversion="5.17")
    write_agent_model(folder := tmp_path_factory.mktemp("seeing"))
    text = json.loads((folder / "config.json").read_text())
    entries = {"text_config": text, "vision_config": {"image_size": 64}, "image_token_id": PLACEHOLDER}
    write_json(folder / "config.json", model_type="idefics3", **entries)
    write_json(folder / "preprocessor_config.json", size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="session")
def vision_server(vision_model):
    """Shared. It takes three images, which may come from 127.0.0.1."""
    flags = ("--limit-mm-per-prompt", '{"image": 3}', "--allowed-media-domains", "127.0.0.1", "--enable-log-requests")
    with Server(vision_model, *flags, environment={"STAND_IN_SEES": "1"}) as server:
        yield server
