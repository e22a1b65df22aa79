"""A conversion's output appears whole or not at all, and takes the place of nothing unasked."""

import logging
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxserve
from jaxserve import cli, convert
from jaxserve.checkpoint.export.output import Output
from jaxserve.checkpoint.io.file_names import INDEX
from tests.fixtures import oracle_logits, save_llama
from tests.text.formats import byte_tokenizer

KILLED = """
import os, runpy, signal, sys
event, ending = sys.argv.pop(1), sys.argv.pop(1)
seen = 0
def hook(name, arguments):
    global seen
    if name == event and str(arguments[0]).endswith(ending):
        seen += 1
        if seen == (10 if name == "open" else 1):
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
runpy.run_module("jaxserve.convert", run_name="__main__")
"""
LIMITED = """
import resource, runpy, sys
sys.modules["torch"] = None
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
runpy.run_module("jaxserve.convert", run_name="__main__")
"""


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def run(tiny, capsys, monkeypatch):
    """The command's exit code and standard error."""
    monkeypatch.setattr(logging.getLogger("jaxserve"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("jaxserve"), "propagate", True)

    def run(output, *flags, model=tiny[0]):
        capsys.readouterr()
        code = cli.run(lambda: convert.main(["--model", str(model), "--output", str(output), *flags]))
        return code, capsys.readouterr().err

    return run


def assert_refused(result, message):
    code, error = result
    assert (code, error.count("\n")) == (2, 1), error
    assert error.startswith("error: ") and message in error


def test_an_output_is_replaced_only_when_asked(run, tiny_copy):
    before = contents(tiny_copy.parent)
    assert_refused(run(tiny_copy), "pass --overwrite")
    assert contents(tiny_copy.parent) == before
    assert run(tiny_copy, "--overwrite")[0] == 0
    assert (tiny_copy / "jaxserve.json").exists() and not (tiny_copy / "model.safetensors").exists()
    assert list(tiny_copy.parent.iterdir()) == [tiny_copy]


def test_overwriting_keeps_all_but_the_checkpoints_own_files(run, tiny_copy):
    """The input is a folder within the output, and the formats take turns."""
    oracle = save_llama(inner := tiny_copy / "checkpoint-500", intermediate_size=32)
    (tiny_copy / "trainer_state.json").write_text("{}")
    (tiny_copy / "latest").symlink_to("checkpoint-500")
    before, want = contents(inner), oracle_logits(oracle, [3, 1, 4])
    own = {"orbax": {"orbax", "jaxserve.json"}, "safetensors": {INDEX, "model-00001-of-00001.safetensors"}}
    for format in ("safetensors", "orbax", "orbax", "safetensors"):
        assert run(tiny_copy, "--overwrite", "--format", format, model=inner)[0] == 0
        others = {"checkpoint-500", "trainer_state.json", "latest", "config.json", "generation_config.json"}
        assert {path.name for path in tiny_copy.iterdir()} == own[format] | others
        assert contents(inner) == before
        model = jaxserve.load_model(tiny_copy, device="cpu")
        np.testing.assert_allclose(jaxserve.forward(model, [[3, 1, 4]])[0], want, atol=1e-4)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "generation_config.json"])
@pytest.mark.parametrize("onward", [False, True], ids=["to a file", "to another link"])
def test_an_output_that_the_input_links_into_is_refused(run, tiny, tiny_copy, tmp_path, file, onward):
    linked = shutil.copytree(tiny[0], tmp_path / "linked")
    (linked / file).unlink()
    (linked / file).symlink_to(f"../model/{file}")
    if onward:
        (tiny_copy / file).symlink_to((tiny_copy / file).rename(tmp_path / "blob"))
    before = contents(tmp_path)
    assert_refused(run(tiny_copy, "--overwrite", model=linked), f"{linked / file} leads to {tiny_copy / file}")
    assert contents(tmp_path) == before


def test_links_from_the_output_to_the_input_are_not_written_through(run, tiny_copy, tmp_path):
    (output := tmp_path / "output").mkdir()
    for file in tiny_copy.iterdir():
        (output / file.name).symlink_to(file)
    before = contents(tiny_copy)
    assert run(output, "--overwrite", "--quantization", "int8", model=tiny_copy)[0] == 0
    assert contents(tiny_copy) == before


@pytest.mark.parametrize(
    ("file", "message"),
    [("hf_quant_config.json", "would read as its own"), ("orbax/mine", "orbax, which is in the way")],
)
def test_a_file_that_can_neither_stay_nor_go_is_refused(run, tiny_copy, file, message):
    (tiny_copy / file).parent.mkdir(exist_ok=True)
    (tiny_copy / file).write_text("{}")
    before = contents(tiny_copy.parent)
    assert_refused(run(tiny_copy, "--overwrite"), message)
    assert contents(tiny_copy.parent) == before


def test_an_older_named_template_is_not_left_to_the_new_checkpoint(run, tiny_copy, tmp_path):
    byte_tokenizer(tiny_copy, template="{{ messages }}")
    output = shutil.copytree(tiny_copy, tmp_path / "output")
    (output / "additional_chat_templates").mkdir()
    (output / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    assert_refused(run(output, "--overwrite", model=tiny_copy), "tool_use.jinja, which the new checkpoint lacks")


def test_an_adapter_replaces_only_an_adapter(tiny, tiny_copy):
    adapter = jaxserve.init_lora(jaxserve.load_model(tiny[0], device="cpu"), rank=2)
    (tiny_copy / "adapter_config.json").write_text("old")
    (tiny_copy / "checkpoint-500").mkdir()
    kept = {path: data for path, data in contents(tiny_copy).items() if data != b"old"}
    jaxserve.save_lora(adapter, tiny_copy, overwrite=True)
    assert contents(tiny_copy).items() > kept.items()
    assert jaxserve.load_lora(tiny_copy).modules.keys() == adapter.modules.keys()


def test_an_empty_folder_a_link_and_new_parents_are_taken(run, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "empty")
    for output in (tmp_path / "link", tmp_path / "a" / "b"):
        assert run(output, "--format", "safetensors")[0] == 0
        assert (output / "config.json").exists()
    assert (tmp_path / "link").is_symlink()


def test_refusals_change_nothing(run, tiny_copy, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "config.json").write_text("{}")
    (tmp_path / "link").symlink_to(tiny_copy)
    before = contents(tmp_path)
    for output, message in {
        tmp_path / "project": "is not a checkpoint",
        tmp_path / "project" / "config.json": "is not a checkpoint",
        tmp_path / "project" / "config.json" / "inside": "Writing",
        tiny_copy: "holds the checkpoint being read",
        tmp_path / "link": "holds the checkpoint being read",
        tmp_path: "is not a checkpoint",
        "": "--output is empty",
    }.items():
        assert_refused(run(output, "--overwrite", model=tiny_copy), message)
    assert_refused(run(tmp_path / "new", model=tmp_path / "typo"), "There is no folder")
    assert_refused(run(tmp_path / "new", model=tmp_path / "project"), "neither model.safetensors")
    assert_refused(run(tmp_path / "new", "--revision", "main"), "applies to a hub id")
    assert contents(tmp_path) == before


def test_a_module_outside_the_checkpoint_is_refused(run, tiny_copy, tmp_path):
    (tiny_copy / "modules.json").write_text('[{"type": "Pooling", "path": "../outside"}]')
    assert_refused(run(tmp_path / "new", model=tiny_copy), "outside the checkpoint")


def test_disk_space_is_checked_first(run, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert_refused(run(tmp_path / "new"), "of disk")
    assert not contents(tmp_path)


def test_two_writers_do_not_share_an_output(run, tmp_path):
    with Output(tmp_path / "new", False) as first, first.writing(0) as folder:
        (folder / "mine").touch()
        assert_refused(run(tmp_path / "new", "--overwrite"), "Another conversion")
    assert [path.name for path in tmp_path.rglob("*")] == ["new", "mine"]


def test_a_folder_that_appears_during_the_write_is_kept(tiny, tmp_path):
    refused = pytest.raises(jaxserve.InvalidArgumentError, match="pass --overwrite")
    with refused, Output(tmp_path / "new", False) as output, output.writing(0):
        shutil.copytree(tiny[0], tmp_path / "new")
    assert contents(tmp_path / "new") == contents(tiny[0])


def test_a_write_that_the_disk_refuses_keeps_the_old_output(tiny, tiny_copy):
    before = contents(tiny_copy.parent)
    flags = ["--model", tiny[0], "--output", tiny_copy, "--overwrite"]
    done = subprocess.run([sys.executable, "-B", "-c", LIMITED, *flags], capture_output=True, text=True)
    assert_refused((done.returncode, done.stderr), f"Writing {tiny_copy} failed")
    assert contents(tiny_copy.parent) == before


@pytest.mark.parametrize("ending", ["whole", "moving/config.json"])
@pytest.mark.quick_for(ending=["whole"])
def test_the_next_conversion_finishes_a_replacement_that_was_killed(run, tiny, tiny_copy, tmp_path, ending):
    (tiny_copy / "notes.txt").write_text("mine")
    flags = ["--model", tiny[0], "--output", tiny_copy, "--format", "safetensors", "--overwrite"]
    assert subprocess.run([sys.executable, "-c", KILLED, "os.rename", ending, *flags]).returncode == -signal.SIGKILL
    with pytest.raises(jaxserve.CheckpointError, match=r"has no config\.json"):
        jaxserve.load_model(tiny_copy)
    assert (tiny_copy / "notes.txt").read_text() == "mine"
    assert_refused(run(tiny_copy), "pass --overwrite")
    assert run(tmp_path / "fresh", "--format", "safetensors")[0] == 0
    assert contents(tiny_copy) == contents(tmp_path / "fresh") | {Path("notes.txt"): b"mine"}


@pytest.mark.parametrize(
    ("format", "event", "ending", "replaces"),
    [
        pytest.param("orbax", "open", "model.safetensors", True, id="among the tensors"),
        pytest.param("safetensors", "os.rename", "/new", False, id="with every file written"),
    ],
)
@pytest.mark.quick_for(format=["safetensors"])
def test_sigkill_leaves_nothing_new_that_loads(run, tiny, tmp_path, format, event, ending, replaces):
    output = tmp_path / "output"
    if replaces:
        shutil.copytree(tiny[0], output)
    flags = ["--model", tiny[0], "--output", output, "--format", format, "--overwrite"]
    assert subprocess.run([sys.executable, "-c", KILLED, event, ending, *flags]).returncode == -signal.SIGKILL

    assert output.exists() == (event == "open")
    left = [path for path in tmp_path.rglob("*") if path.is_dir() and path != output]
    assert len(left) > 1
    for folder in left:
        with pytest.raises(jaxserve.CheckpointError, match="has not finished"):
            jaxserve.load_model(folder)
    if replaces:
        assert_refused(run(output), "pass --overwrite")
        assert contents(output) == contents(tiny[0])
    else:
        assert run(output)[0] == 0
    assert list(tmp_path.iterdir()) == [output]
