"""The chat page, in Chromium."""

import base64
import re
import shutil
from pathlib import Path

import pytest

from tests.server.running import Server, eventually
from tests.text.pictures import encoded, image_part, picture
from tokenmill.server.page import PATHS

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
pytestmark = pytest.mark.slow

# With these the browser contacts nothing but the server under test.
QUIET = "--disable-background-networking --disable-component-update --disable-sync --disable-quic --no-first-run"
PATIENCE_MILLISECONDS = 20_000
LONG = "~" * 3000  # the parrot stops at the end of the first message
FIGURES = r"\d+ tokens? · \d+\.\d tokens/s · first in \d+ ms"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=PATIENCE_MILLISECONDS)
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET.split())


@pytest.fixture
def page(browser):
    """Fails the test if a script throws, or if the page breaks its own security policy."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(PATIENCE_MILLISECONDS)
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
    assert faults == []


@pytest.fixture
def slow_server(start_server):
    """Takes a minute to repeat LONG."""
    overrides = ("--hf-overrides", '{"max_position_embeddings": 16384}', "--max-num-seqs", 2)
    return start_server(*overrides, environment={"STAND_IN_STEP_SECONDS": "0.02"})


def configure(page, **values):
    if not page.locator("#settings").is_visible():
        page.get_by_role("button", name="Settings").click()
    for name, value in values.items():
        page.locator(f"[name={name}]").fill(str(value))


def send(page, text=None):
    """Returns the request's body. With no text, it sends what the box holds."""
    if text is not None:
        page.locator("#message").fill(text)
    with page.expect_request("**/v1/chat/completions") as sent:
        page.locator("#message").press("Enter")
    return sent.value.post_data_json


def finished_answer(page):
    expect(page.locator(".answer").last).not_to_have_attribute("aria-busy", "true")
    return page.locator(".answer").last.text_content()


def test_every_file_is_served_under_the_policy(server):
    folder = Path(__file__).parents[2] / "src/tokenmill/server/page"
    answers = [server.ask(path) for path in PATHS]
    assert {each.body for each in answers} == {file.read_bytes() for file in folder.glob("[a-z]*")}
    assert all(each.headers["Content-Security-Policy"].startswith("default-src 'none';") for each in answers)


def test_a_conversation_carries_its_settings_and_history(page, server):
    addresses = []
    page.on("request", lambda request: addresses.append(request.url))
    page.goto(server.url)
    expect(page.locator("#model")).to_have_text("parrot · 256-token context")
    configure(page, system="Be brief.", temperature=0, top_p=0.5, max_tokens=10)
    page.reload()
    page.locator("#message").fill("one")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("two")
    first = send(page)
    assert first["messages"] == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "one\ntwo"}]
    assert (first["temperature"], first["top_p"], "seed" in first) == (0, 0.5, False)
    whole = server.ask("/v1/chat/completions", {"messages": first["messages"], "max_tokens": 10}).json()
    answer = finished_answer(page)
    assert answer == whole["choices"][0]["message"]["content"] != ""
    expect(page.locator(".figures")).to_have_text(re.compile(f"^(?=10 ){FIGURES} · reached the token limit$"))

    added = [{"role": "assistant", "content": answer}, {"role": "user", "content": "three"}]
    assert send(page, "three")["messages"] == first["messages"] + added
    finished_answer(page)
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".turn")).to_have_count(0)
    assert [message["content"] for message in send(page, "four")["messages"]] == ["Be brief.", "four"]
    assert all(address.startswith(server.url) for address in addresses)


def test_it_says_that_a_pooling_model_does_not_chat(page, server):
    pooling = {"object": "list", "data": [{"id": "vectors", "max_model_len": 256, "pooling_tasks": ["embed"]}]}
    page.route("**/v1/models", lambda route: route.fulfill(json=pooling))
    page.goto(server.url)
    expect(page.locator("#welcome")).to_contain_text("This model does not chat")
    expect(page.locator("#message")).to_be_disabled()


def test_pictures_are_chosen_pasted_and_dropped(page, server, vision_server):
    page.goto(server.url)
    expect(page.locator("#model")).to_contain_text("parrot")
    expect(page.get_by_label("Add a picture")).to_be_hidden()

    page.set_viewport_size({"width": 320, "height": 560})
    page.goto(vision_server.url)
    files = [encoded(picture(colour, (900, 30))) for colour in ("red", "green", "blue")]
    with page.expect_file_chooser() as chooser:
        page.get_by_label("Add a picture").click()
    chooser.value.set_files({"name": "red.png", "mimeType": "image/png", "buffer": files[0]})
    hand_over = """([kind, name, data]) => {
        const transfer = new DataTransfer(), options = { bubbles: true, cancelable: true };
        const bytes = Uint8Array.from(atob(data), (each) => each.charCodeAt(0));
        transfer.items.add(new File([bytes], name, { type: "image/png" }));
        document.getElementById("message").dispatchEvent(kind === "paste"
            ? new ClipboardEvent(kind, { ...options, clipboardData: transfer })
            : new DragEvent(kind, { ...options, dataTransfer: transfer }));
    }"""
    for kind, name, data in (("paste", "green", files[1]), ("drop", "blue", files[2]), ("drop", "junk", b"junk")):
        page.evaluate(hand_over, [kind, name, base64.b64encode(data).decode()])
    expect(page.get_by_role("alert")).to_contain_text("junk cannot be read")
    page.get_by_label("Remove green").click()

    configure(page, max_tokens=10**6)
    send(page, "Which?")
    expect(page.get_by_role("alert")).to_contain_text("max_tokens")
    expect(page.locator("#attached img")).to_have_count(2)
    configure(page, max_tokens=3)
    (question,) = send(page)["messages"]
    assert question["content"] == [image_part(files[0]), image_part(files[2]), {"type": "text", "text": "Which?"}]
    assert finished_answer(page)
    assert page.locator(".pictures img").evaluate_all("all => all.map(each => each.naturalWidth)") == [900, 900]
    assert page.locator("html, #scroller").evaluate_all("all => all.map(each => each.scrollWidth)") == [320, 320]
    expect(page.locator("#attached img")).to_have_count(0)
    assert send(page, "Why?")["messages"][::2] == [question, {"role": "user", "content": "Why?"}]


def test_markup_stays_text_and_fits_a_phone(page, server):
    page.set_viewport_size({"width": 320, "height": 560})
    page.goto(server.url)
    text = "<b>é😀</b><img src=x>" + "w" * 60
    send(page, text)
    assert text in finished_answer(page)
    assert page.locator(".question").text_content() == text
    assert page.locator(".question *, .answer *").count() == 0
    assert page.locator("html, #scroller").evaluate_all("all => all.map(each => each.scrollWidth)") == [320, 320]


def test_a_refused_message_comes_back_with_the_reason(page, server):
    page.goto(server.url)
    send(page, "long " * 300)
    expect(page.get_by_role("alert")).to_contain_text(re.compile("context length is 256.*start a new chat"))
    expect(page.locator("#message")).to_have_value("long " * 300)
    expect(page.locator(".turn")).to_have_count(0)

    configure(page, max_tokens=999)
    send(page, "short")
    expect(page.get_by_role("alert")).to_contain_text("max_tokens")
    expect(page.locator("[name=max_tokens]")).to_be_focused()

    configure(page, max_tokens=5, top_p=7)
    page.keyboard.press("Escape")
    expect(page.locator("#settings")).to_be_hidden()
    page.keyboard.press("Enter")
    expect(page.locator("[name=top_p]")).to_be_focused()


def test_a_base_model_behind_a_key_and_a_prefix(page, model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base", ignore=shutil.ignore_patterns("chat_template.*"))
    with Server(base, "--api-key", "clé", "--root-path", "/llm", "--served-model-name", "<i>base") as server:
        addresses = []
        page.on("request", lambda request: addresses.append(request.url))
        page.goto(f"{server.url}/llm")
        expect(page.get_by_role("alert")).to_contain_text("needs an API key")
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(page.get_by_role("alert")).to_contain_text("refused this API key")
        configure(page, key="clé")
        page.keyboard.press("Enter")
        expect(page.locator("#model")).to_contain_text("<i>base")
        expect(page.get_by_role("alert")).to_be_hidden()
        send(page, "hello")
        expect(page.get_by_role("alert")).to_contain_text("--chat-template")
        assert all(address.startswith(f"{server.url}/llm") for address in addresses)


def test_a_reply_can_be_stopped_and_a_lost_server_is_reported(page, slow_server):
    page.goto(slow_server.url)
    button = page.get_by_role("button").filter
    ways = (button(has_text="Stop").click, lambda: page.keyboard.press("Escape"), button(has_text="New chat").click)
    for count, stop in enumerate(ways, start=1):
        send(page, LONG)
        expect(page.locator(".answer[aria-busy]")).to_contain_text("user")
        stop()
        expect(button(has_text="Send")).to_be_visible()
        expect(page.locator("#message")).to_be_focused()
        expect(page.locator(".figures")).to_have_text([re.compile(f"^{FIGURES} · stopped$")] * (count % 3))
        eventually(lambda n=count: slow_server.metric("vllm:request_success_total", finished_reason="abort") == n)
    expect(page.get_by_role("alert")).to_be_hidden()

    send(page, LONG)
    expect(page.locator(".answer[aria-busy]")).to_contain_text("user")
    slow_server.process.kill()
    expect(page.get_by_role("alert")).to_contain_text("connection was lost")
    expect(page.locator(".figures")).to_contain_text("cut short")
    send(page, "again")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.locator("#message")).to_have_value("again")


def test_split_frames_are_joined_and_an_error_frame_is_shown(page, server):
    frames = 'data: {"choices":[{"delta":{"content":"é😀"}}]}\n\ndata: {"error":{"message":"<b>It fell."}}\n\n'
    page.goto(server.url)
    expect(page.locator("#model")).to_contain_text("parrot")
    a_byte_at_a_time = """frames => {
        const pieces = [...new TextEncoder().encode(frames)].map((byte) => Uint8Array.of(byte));
        window.fetch = async () => new Response(new ReadableStream({ pull: (sink) => sink.enqueue(pieces.shift()) }));
    }"""
    page.evaluate(a_byte_at_a_time, frames + "data: [DONE]\n\n")
    page.locator("#message").fill("hello")
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("alert")).to_have_text("<b>It fell.")
    assert finished_answer(page) == "é😀"
