"""The `generate` command."""

import contextlib
import io
import json
import logging
import os
import re
import subprocess
import sys
import time
from unittest import mock

import pytest

import jaxserve
from jaxserve import cli, generate
from jaxserve.__main__ import main
from jaxserve.engine.step.catalogue import CompiledPrograms
from tests.fixtures import P_NEXT, SMOL, SMOL_FLAGS, P, edit_json

pytestmark = pytest.mark.optimized


@pytest.fixture
def command(smol_copy, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("jaxserve"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("jaxserve"), "propagate", True)

    def run(*flags, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        try:
            code = cli.run(lambda: generate.main(["--model", str(smol_copy), *SMOL_FLAGS, *flags]))
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return run


@pytest.mark.slow
def test_it_streams_an_answer_from_a_hub_id_without_pytorch():
    launcher = (
        "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('jaxserve.generate', run_name='__main__')"
    )
    flags = ["--model", SMOL, *SMOL_FLAGS, "--prompt", "Why is the sky blue?", "--max-new-tokens", "14"]
    reader, writer = os.pipe()  # Standard input stays open, and nothing comes.
    with open(reader) as idle, open(writer, "w"):
        arguments = [sys.executable, "-c", launcher, *flags]
        done = subprocess.run(arguments, stdin=idle, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (
        0,
        "The sky is blue because of a process called Rayleigh scattering. This\n",
    ), done.stderr
    assert "36 tokens in, 14 out" in done.stderr and "has sent nothing" in done.stderr


@pytest.mark.parametrize(
    ("flag", "piped", "want"),
    [
        ("--prompt", b"Some text.\n", "Summarise this:\n\nSome text."),
        ("--prompt-file", "a\r\nb\r\n".encode("utf-16"), "Summarise this:\n\na\nb"),
        ("--prompt", b"\n", "Summarise this:"),
    ],
)
def test_piped_text_follows_the_prompt(smol, tmp_path, monkeypatch, flag, piped, want):
    (file := tmp_path / "prompt").write_text("Summarise this:\n")
    monkeypatch.setattr(jaxserve, "Engine", lambda **_: contextlib.nullcontext(smol))
    monkeypatch.setattr(smol, "chat", chat := mock.Mock(wraps=smol.chat))
    reader, writer = os.pipe()
    with open(writer, "wb") as pipe:
        pipe.write(piped)
    with open(reader) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        prompt = "Summarise this:" if flag == "--prompt" else str(file)
        assert generate.main(["--model", SMOL, flag, prompt, "--max-new-tokens", "1"]) == 0
    assert chat.call_args.args[0] == [{"role": "user", "content": [{"type": "text", "text": want}]}]


@pytest.mark.parametrize("data", [P.encode() + b"\n", (P + "\r\n").encode("utf-8-sig"), P.encode("utf-16")])
@pytest.mark.slow
def test_prompts_from_standard_input_and_files(command, tmp_path, data):
    (tmp_path / "prompt").write_bytes(data)
    flags = ["--raw", "--stop", "six"]
    assert command(*flags, stdin=data)[:2] == (0, " four, five, \n")
    assert command(*flags, "--prompt-file", str(tmp_path / "prompt"))[:2] == (0, " four, five, \n")


@pytest.mark.slow
def test_a_terminal_is_told_that_it_waits_for_the_compiler(command, monkeypatch):
    build = CompiledPrograms._build
    monkeypatch.setattr(CompiledPrograms, "_build", lambda *given: time.sleep(0.1) or build(*given))
    monkeypatch.setattr(generate, "_PATIENCE", 0.01)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    code, out, err = command("--raw", "--prompt", P, "--max-new-tokens", "1")
    assert (code, out, err.count("Compiling for this model")) == (0, " four\n", 1)


@pytest.mark.slow
def test_defaults_come_from_the_checkpoint(command, smol_copy):
    def ids(*flags):
        out = command("--raw", "--prompt", P, "--json", "--max-new-tokens", "6", *flags)[1]
        return [json.loads(line)["output_ids"] for line in out.splitlines()]

    edit_json(smol_copy / "generation_config.json", temperature=50.0, top_k=0)
    assert ids() == [P_NEXT[:6]]
    edit_json(smol_copy / "generation_config.json", do_sample=True)
    assert ids() != [P_NEXT[:6]]
    assert ids("--temperature", "0", "--n", "2", "--logit-bias", '{"7": 99}') == [[7] * 6] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_short_and_foreign_texts_are_decoded_in_every_encoding(encoding):
    for text in ("", "a", "é", "ab", "中", "Ā!", "😀", "中文 and more"):
        assert generate._decode(f"\ufeff{text}".encode(encoding), "It") == text
        if encoding == "utf-8" or text.isascii():
            assert generate._decode(text.encode(encoding), "It") == text


@pytest.mark.parametrize(("data", "cause"), [(b"caf\xe9", "not UTF-8"), (b"PK\x03\x04\0\0", "NUL bytes")])
def test_what_is_not_text_is_refused(data, cause):
    with pytest.raises(jaxserve.InvalidArgumentError, match=cause):
        generate._decode(data, "It")


@pytest.mark.slow
def test_a_conversation_keeps_its_history(command):
    code, out, _ = command(
        "--interactive", "--system", "Be brief.", "--json", "--max-new-tokens", "3", stdin=b"Hi\n\nHi\n"
    )
    first, second = (json.loads(line)["meta_info"] for line in out.splitlines())
    assert code == 0
    assert first["prompt_tokens"] < 31 and second["cached_tokens"] >= first["prompt_tokens"] - 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", "x", "--model", "./missing"], "no folder"),
        (["--prompt", "word " * 200], "the cache holds 128"),
        (["--prompt", "x", "--temperature", "-1"], "temperature is -1"),
        (["--prompt", "x", "--top-k", "many"], "--top-k"),
        (["--prompt", "x", "--quantization", "fp3"], "quantization"),
        (["--prompt", "x", "--raw", "--system", "y"], "--system"),
        (["--prompt", "x", "--colour"], "--colour"),
        (["--prompt", "x", "--max-tokens", "3"], "Use --max-new-tokens"),
        (["--promt=a b"], "Did you mean --prompt?"),
        (["--prompt-file", "missing.txt"], "missing.txt"),
        ([], "empty"),
    ],
)
def test_bad_input_gets_one_line_and_exit_code_2(command, flags, message):
    code, out, err = command(*flags)
    assert (code, out, err.count("\n")) == (2, "", 1), err
    assert message in err


def test_one_command_leads_to_all(capsys):
    assert main(["--version"]) == 0 and capsys.readouterr().out == f"jaxserve {jaxserve.__version__}\n"
    assert main(["--help"]) == 0
    names = re.findall(r"^  ([\w-]+)", capsys.readouterr().out, re.M)
    assert names == ["generate", "serve", "batch", "sidecar", "convert", "train-draft"]
    for name in names:
        shown = subprocess.check_output([sys.executable, "-m", "jaxserve", name, "--help"], text=True)
        assert shown.startswith(f"usage: jaxserve {name} ")
    assert main(["server"]) == 2 and "Did you mean serve?" in capsys.readouterr().err


@pytest.mark.slow
def test_a_terminal_has_editing_and_history(caller_folder):
    def read_to_the_prompt():
        shown = b""
        while not shown.endswith(b"> "):
            shown += os.read(terminal, 1000)
        return shown.decode()

    terminal, own_end = os.openpty()
    command = [sys.executable, "-m", "jaxserve", "generate", "--interactive", f"--model={caller_folder}"]
    ends = dict.fromkeys(("stdin", "stdout", "stderr"), own_end)
    with subprocess.Popen([*command, "--max-running-requests=1"], **ends, env=os.environ | {"TERM": "dumb"}) as process:
        assert "up arrow" in read_to_the_prompt()
        os.write(terminal, b"bc\x01a\n")  # Ctrl-A goes to the start of the line.
        assert f"Hello there.\r\n[{len('user: abc') + 1} tokens in" in read_to_the_prompt()
        os.write(terminal, b"\x1b[A\n")
        assert "abc" in read_to_the_prompt()
        os.write(terminal, b"\x04")
        assert process.wait(60) == 0
