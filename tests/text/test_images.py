"""From an image part to a picture: what may be read, how it looks, and its place in the prompt."""

import base64
import io
import os
import random
import socket
import struct
import time
import zlib
from types import SimpleNamespace

import numpy as np
import pytest

from tests.text import vocabularies
from tests.text.pictures import data_url, encoded, host, image_part, picture
from tokenmill.config.options import EngineArgs
from tokenmill.errors import ValidationError
from tokenmill.text.chat import ChatOptions
from tokenmill.text.images import limits
from tokenmill.text.images.pictures import upright_rgb
from tokenmill.text.images.prompt import ChatPrompt, chat_prompt
from tokenmill.text.tokenizer import Tokenizer

__all__ = ["host"]
Image, ImageOps = pytest.importorskip("PIL.Image"), pytest.importorskip("PIL.ImageOps")

RED, WHITE = (255, 0, 0), (255, 255, 255)
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8))
OWN_HOST = {"allowed_media_domains": ["127.0.0.1"]}


def read(*images, **options):
    images = [data_url(each) if isinstance(each, bytes) else each for each in images]
    return ChatPrompt("", images, EngineArgs("model", **options)).read()["multi_modal_data"]["image"]


def colours(*images, **options):
    return [each.getpixel((0, 0)) for each in read(*images, **options)]


def assert_refused(words, *images, **options):
    with pytest.raises(ValidationError, match=words) as caught:
        read(*images, **options)
    assert len(str(caught.value)) < 400


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photo_is_turned_upright_once(form):
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = encoded(NOISE, form, exif=exif)
        expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        for upright in read(data, Image.open(io.BytesIO(data))):
            assert upright.size == ((16, 24) if 5 <= orientation <= 8 else (24, 16))
            assert np.array_equal(upright, expected) and upright_rgb(upright) is upright


def test_every_kind_of_pixel_looks_as_it_should():
    palette, frames = picture().quantize(), {"save_all": True, "append_images": [picture("blue")]}
    deep = Image.fromarray(np.full((2, 3), 0x8080, np.uint16))
    for data, expected in [
        (encoded(picture((255, 0, 0, 0), mode="RGBA")), WHITE),
        (encoded(picture((255, 0, 0, 128), mode="RGBA")), (255, 127, 127)),
        (encoded(picture((0, 51), mode="LA")), (204, 204, 204)),
        (encoded(picture(), transparency=RED), WHITE),
        (encoded(palette), RED),
        (encoded(palette, "GIF", transparency=0), WHITE),
        (encoded(picture((0, 255, 255, 0), mode="CMYK"), "JPEG"), RED),
        (encoded(deep), (128, 128, 128)),
        (encoded(deep, transparency=0x8080), WHITE),
        (encoded(picture(0.2, mode="F"), "TIFF"), (51, 51, 51)),
        (encoded(picture(1, mode="1"), "BMP"), WHITE),
        (encoded(picture(), exif=b"Exif\0\0broken"), RED),
        *((encoded(picture(), form, lossless=True, **frames), RED) for form in ("GIF", "PNG", "WEBP", "MPO")),
    ]:
        given = Image.open(io.BytesIO(data))
        mode = given.mode
        assert np.allclose(colours(data, given), [expected] * 2, atol=1), given
        assert given.mode == mode


def test_base64_as_clients_write_it():
    large = Image.fromarray(np.random.default_rng(0).integers(0, 256, (301, 400, 3), np.uint8))
    data = encoded(large)
    for text in (base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")):
        assert np.array_equal(*read(f"DATA:image/jpeg;name=a;base64,{text.decode()}"), large)


def test_what_is_broken_or_too_large_is_refused(monkeypatch):
    def claiming(width, height):
        header = b"IHDR" + struct.pack(">II", width, height) + (data := encoded(picture()))[24:29]
        return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]

    assert_refused("broken", encoded(NOISE, "JPEG")[:-100])
    assert_refused(r"unknown format.*index 1", encoded(NOISE), encoded(NOISE, "EPS"))
    assert_refused("is HEIC", b"\0\0\0\x18ftypheic" + bytes(99))
    assert_refused("9000 by 9000 pixels", claiming(9000, 9000))
    assert_refused("too many pixels", claiming(10**5, 10**5))
    assert_refused("0 by 0 pixels", picture(size=(0, 0)))
    assert_refused("type int", 7)
    assert_refused("not valid base64", "data:image/png;base64," + "é!" * 999)
    assert_refused("not in base64", "data:image/png," + "A" * 999)
    assert_refused("not a data, http", "A" * 999)
    for name, unit in (("PROMPT_PIXELS", "pixels"), ("PROMPT_BYTES", "bytes"), ("IMAGE_BYTES", "MiB")):
        monkeypatch.setattr(limits, f"MAX_{name}", 500)
        assert_refused(f"over the limit of .* {unit}", encoded(NOISE), encoded(NOISE))


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_a_picture_or_a_refusal():
    chance, outcomes = random.Random(0), set()
    files = [encoded(NOISE, form) for form in ("JPEG", "PNG", "WEBP", "GIF")]
    for _ in range(200):
        data = bytearray(chance.choice(files))
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(4)
        try:
            outcomes.add(read(bytes(data))[0].mode)
        except ValidationError:
            outcomes.add("refused")
    assert outcomes == {"RGB", "refused"}


def test_only_allowed_hosts_are_looked_up(host, monkeypatch):
    looked_up, look_up = [], socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda name, *rest: looked_up.append(name) or look_up(name, *rest))
    red, elsewhere = f"{host.url}/red", f"{host.other_name}/red"
    assert_refused("--allowed-media-domains", red)
    assert_refused("host 'localhost'.*index 1", red, elsewhere, **OWN_HOST)
    assert_refused("no user", elsewhere.replace("//", "//127.0.0.1@"), **OWN_HOST)
    assert looked_up == []
    assert_refused("host 'localhost'", f"{host.url}/to/{elsewhere}", **OWN_HOST)
    assert colours(f"{red}?é a", f"{host.url}/to//blue", **OWN_HOST) == [RED, (0, 0, 255)]
    assert set(looked_up) == {"127.0.0.1"} and "/red?%C3%A9%20a" in host.asked


def test_a_host_that_misbehaves_is_given_up(host, monkeypatch, tmp_path):
    (file := tmp_path / "red.png").write_bytes(encoded(picture()))
    for path, words in {
        "missing": "status 404",
        "loop": "more than 5 times",
        "huge": "limit of 32 MiB",
        "short": "closed early",
        f"to/{file.as_uri()}": "not http",
    }.items():
        assert_refused(words, f"{host.url}/{path}", allowed_local_media_path=str(tmp_path), **OWN_HOST)
    monkeypatch.setattr(limits, "MAX_FETCH_SECONDS", 0.1)
    start = time.monotonic()
    for path in ("slow-body", "slow-headers", "held"):
        assert_refused("limit of 0.1 s", f"{host.url}/{path}", **OWN_HOST)
    assert time.monotonic() - start < 20


def test_only_files_within_the_folder_are_read(tmp_path):
    inside, beside = tmp_path / "photos", tmp_path / "photos-private"
    for folder in (inside, beside):
        folder.mkdir()
        (folder / "a b.png").write_bytes(encoded(picture()))
    for name, target in {"photos/in": inside / "a b.png", "photos/out": beside, "alias": inside}.items():
        (tmp_path / name).symlink_to(target)
    os.mkfifo(inside / "pipe")
    url, allowed = inside.as_uri(), {"allowed_local_media_path": str(tmp_path / "alias")}
    assert colours(f"{url}/a%20b.png", f"{url}/in", **allowed) == [RED, RED]
    assert_refused("--allowed-local-media-path", f"{url}/in")
    for rest in ("-private/a b.png", "/out/a b.png", "/../photos-private/a b.png", "/%2e%2e/missing"):
        assert_refused("outside allowed_local_media_path", url + rest, **allowed)
    for name in ("missing", "pipe", ".", "%00"):
        assert_refused("cannot be read|not valid", f"{url}/{name}", **allowed)


def template(part="{{ part.text if part.type == 'text' else '<image>' }}", messages="messages"):
    parts = "{% for part in m.content %}" + part + "{% endfor %}"
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    return "{% for m in " + messages + " %}" + content + "|{% endfor %}"


@pytest.fixture(scope="module")
def prompt_of(tmp_path_factory):
    vocabularies.llama3(folder := tmp_path_factory.mktemp("llama3"))
    tokenizer, config = Tokenizer(folder), SimpleNamespace(vision=SimpleNamespace(max_images=6), args=None)

    def prompt_of(*contents, source=None, **options):
        messages = [{"role": "user", "content": each} for each in contents]
        return chat_prompt(messages, ChatOptions(**options), {"default": source or template()}, tokenizer, config)

    return prompt_of


def test_every_spelling_reaches_the_template_alike_and_in_order(prompt_of):
    first = [image_part("0"), "a", {"uuid": "x", "image_url": "1"}, {"type": "image_pil", "image_pil": NOISE}]
    second = [{"type": "input_image", "image_url": "3", "detail": "auto"}, {"type": "image", "url": "4"}]
    prompt = prompt_of(first, "b", [*second, {"type": "image", "image": "5"}])
    assert prompt.text == "<image>a<image><image>|b|<image><image><image>|"
    assert prompt.images == ["0", "1", NOISE, "3", "4", "5"]
    assert prompt_of(second, add_generation_prompt=False, continue_final_message=True).text == "<image><image>"
    for content, words in [
        ([image_part("0")] * 7, "At most 6"),
        ([{"type": "image"}], "holds no image"),
        ([image_part("0") | {"text": "a"}], "has text too"),
        ([{"type": "input_image", "file_id": "1"}], "'file_id' is not supported"),
        ([{"type": "image_embeds", "image_embeds": "AAAA"}], "'image_embeds' is not supported"),
    ]:
        with pytest.raises(ValidationError, match=words):
            prompt_of(content)


@pytest.mark.parametrize(
    "options",
    [
        {"source": vocabularies.CHATML},
        {"source": template("{{ part.text }}")},
        {"source": template("{{ part.text or ('<image>' if loop.first) }}")},
        {"source": template(messages="messages[-1:]")},
        {"source": template(messages="messages[::-1]")},
        {"content_format": "string"},
    ],
)
def test_a_template_that_would_lose_an_image_is_an_error(prompt_of, options):
    with pytest.raises(ValidationError, match=r"leaves out or misplaces an image|where there are images"):
        prompt_of([image_part("0")], ["a", image_part("1")], **options)
