"""A checkpoint's files as an editor on Windows saves them."""

import json
import shutil
from pathlib import Path

import pytest

from tests.api.scripted import model
from tests.text import vocabularies
from tokenmill.config.engine import resolve
from tokenmill.config.options import EngineArgs
from tokenmill.errors import TokenmillError
from tokenmill.text.chat import engine_templates
from tokenmill.text.public_tokenizer import public_tokenizer
from tokenmill.text.tokenizer import Tokenizer

__all__ = ["model"]

TEXT = "Héllo  world 🙂 [PAD]"
NAMES = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


@pytest.fixture(params=["llama3", "opt", "bare bert"])
def folder(request, model, tmp_path):
    if request.param == "bare bert":
        vocabularies.bert(tmp_path, is_bare=True, tokenizer_class="BertTokenizer")
    else:
        getattr(vocabularies, request.param)(tmp_path)
    settings = tmp_path / "tokenizer_config.json"
    declared = {"tokenizer_class": "GPT2Tokenizer"} | json.loads(settings.read_text() if settings.exists() else "{}")
    settings.write_text(json.dumps(declared))
    for name in NAMES[:2]:
        shutil.copy(Path(model, name), tmp_path)
    (tmp_path / "chat_template.jinja").write_text("é\n{{ messages[0].content }}", "utf-8")
    return tmp_path


def understood(folder):
    config = resolve(EngineArgs(str(folder)))
    tokenizer = Tokenizer(config.tokenizer_folder)
    templates, theirs = engine_templates(tokenizer, None), public_tokenizer(tokenizer)
    chat = theirs.apply_chat_template([{"role": "user", "content": TEXT}], tokenize=False)
    ours = tokenizer.pipeline.get_vocab(), tokenizer.encode(TEXT, add_special_tokens=True)
    return config.model, config.generation, ours, templates, theirs.encode(TEXT), chat


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_they_read_like_clean_ones(folder, encoding):
    assert resolve(EngineArgs(str(folder))).tokenizer_folder == folder
    clean = understood(folder)
    for path in folder.iterdir():
        text = path.read_text("utf-8")
        path.write_text(f"\n{text}\n\n" if path.suffix == ".json" else text, encoding, newline="\r\n")
    assert understood(folder) == clean


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("name", NAMES)
def test_one_that_does_not_decode_names_the_encoding(model, tmp_path, name, mark):
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_bytes(mark + json.dumps({"version": "é"}, ensure_ascii=False).encode("cp1252"))
    with pytest.raises(TokenmillError, match=r"save (it|the file) as UTF-8"):
        understood(tmp_path)
