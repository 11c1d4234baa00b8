import io
import os
import subprocess
import sys

import pytest

from tokenmill import __version__
from tokenmill.cli.main import main


def type_in(monkeypatch, typed, *, terminal=False):
    stdin = io.TextIOWrapper(io.BytesIO(typed))
    stdin.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stdin", stdin)


def prompts_of(engine):
    return [engine.tokenizer.decode(job.prompt_token_ids) for job in engine.added]


def test_the_module_prints_its_version():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-m", "tokenmill", "--version"], env=environment, text=True)
    assert printed == f"{__version__}\n"


def test_generate_continues_each_prompt(model, engine, capsys):
    engine.says(" café. More")
    assert main(["generate", model, "One", "--stop", ".", "Two", "--max-tokens", "50", "--top_k", "5"]) == 0
    assert capsys.readouterr().out == "One café\nTwo café\n"
    job = engine.added[0]
    assert (job.max_tokens, job.sampling.top_k, job.sampling.temperature) == (50, 5, 0.6)


def test_generate_takes_the_model_flag_and_standard_input(model, engine, capsys, monkeypatch):
    engine.says("!")
    type_in(monkeypatch, "\ufeffPiped é".encode())
    assert main(["generate", "--model", model]) == main(["generate", "--model", model, "Given"]) == 0
    assert capsys.readouterr().out == "Piped é!\nGiven!\n"


def test_model_text_cannot_drive_the_terminal(model, engine, capsys):
    engine.says("\x1b]52;c;AA\x07\r\x9b2J\tend\n")
    main(["generate", model, "a"])
    assert capsys.readouterr().out == "a\\x1b]52;c;AA\\x07\\r\\x9b2J\tend\n\n"


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["generate", "/no/such/folder", "a"], 1, "/no/such/folder"),
        (["generate", "MODEL", "a", "--temperature", "-1"], 1, "temperature must be"),
        (["generate", "MODEL", "\udcff"], 1, "not valid Unicode"),
        (["generate", "MODEL", "a" * 999], 1, "max_model_len"),
        (["generate", "MODEL", "a", "--temprature", "1"], 2, "--temperature"),
        (["chat"], 1, "No model"),
        (["chat", "MODEL", "--model", "MODEL"], 1, "named twice"),
        (["chat", "MODEL", "stray"], 2, "stray"),
        (["frobnicate"], 2, "generate"),
    ],
)
def test_an_error_is_one_line_and_an_exit_code(model, engine, capsys, arguments, code, cause):
    with pytest.raises(SystemExit) as exit_:
        sys.exit(main([model if argument == "MODEL" else argument for argument in arguments]))
    (line,) = capsys.readouterr().err.splitlines()
    assert exit_.value.code == code
    assert cause in line


def test_chat_remembers_the_conversation_until_it_is_cleared(model, engine, capsys, monkeypatch):
    engine.says("Yes")
    type_in(monkeypatch, b"one\n\ntwo\n/clear\nthree")
    template = "{{ messages | map(attribute='content') | join('|') }}"
    assert main(["chat", model, "--system-prompt", "S", "--chat-template", template]) == 0
    assert prompts_of(engine) == ["S|one", "S|one|Yes|two", "S|three"]
    assert capsys.readouterr().out == "Yes\n" * 3


def test_at_a_terminal_chat_outlives_ctrl_c_and_a_refused_message(model, engine, monkeypatch, log_lines):
    def interrupt_once():
        if engine.num_steps == 2:
            engine.before_step = lambda: None
            raise KeyboardInterrupt

    engine.says("xyz")
    engine.before_step = interrupt_once
    type_in(monkeypatch, b"one\n" + b"a" * 999 + b"\n\xff\ntwo\n", terminal=True)
    assert main(["chat", model, "--chat-template", "{{ messages | map(attribute='content') | join('|') }}"]) == 0
    assert prompts_of(engine) == ["one", "one|xy|two"]
    assert sum("/clear to start afresh" in line for line in log_lines) == 2


def test_generate_refuses_replicas(model, capsys):
    assert main(["generate", model, "One", "-dp", "2"]) == 1
    assert "Drop --data-parallel-size" in capsys.readouterr().err


@pytest.mark.parametrize("words", [["generate", "Hello"], ["serve", "--host", "127.0.0.1", "--port", "0"]])
def test_a_broken_torch_is_one_line_that_names_the_doctor(model, tmp_path, words):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open shared object file')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-m", "tokenmill", words[0], model, *words[1:]]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    assert "libcudnn.so.9" in ended.stderr and "`tokenmill doctor`" in ended.stderr
