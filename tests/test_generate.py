"""The `generate` command."""

import io
import json
import logging
import subprocess
import sys

import pytest

from jaxserve import cli, generate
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


def test_it_streams_an_answer_from_a_hub_id_without_pytorch():
    launcher = (
        "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('jaxserve.generate', run_name='__main__')"
    )
    flags = ["--model", SMOL, *SMOL_FLAGS, "--prompt", "Why is the sky blue?", "--max-new-tokens", "14"]
    done = subprocess.run([sys.executable, "-c", launcher, *flags], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (
        0,
        "The sky is blue because of a process called Rayleigh scattering. This\n",
    ), done.stderr
    assert "36 tokens in, 14 out" in done.stderr


@pytest.mark.parametrize("data", [P.encode() + b"\n", (P + "\r\n").encode("utf-8-sig"), P.encode("utf-16")])
@pytest.mark.slow
def test_prompts_from_standard_input_and_files(command, tmp_path, data):
    (tmp_path / "prompt").write_bytes(data)
    flags = ["--raw", "--stop", "six"]
    assert command(*flags, stdin=data)[:2] == (0, " four, five, \n")
    assert command(*flags, "--prompt-file", str(tmp_path / "prompt"))[:2] == (0, " four, five, \n")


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
        (["--prompt-file", "missing.txt"], "missing.txt"),
        ([], "empty"),
    ],
)
def test_bad_input_gets_one_line_and_exit_code_2(command, flags, message):
    code, out, err = command(*flags)
    assert (code, out, err.count("\n")) == (2, "", 1), err
    assert message in err
