"""What the disk cache of programs is keyed on. A file that is wrongly left out would give stale programs."""

import ast
import importlib
import os
import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import pytest

import jaxserve
from jaxserve.engine.step import compile_cache
from tests.encoders import save_bert
from tests.fixtures import ALL_LOGPROBS, CRAMPED, cpu_engine
from tests.models.drafts import DRAFTS
from tests.models.gemma import picture, save_gemma
from tests.test_package import copy_checkout

PACKAGE = Path(jaxserve.__file__).parent
DEVICE_CODE = compile_cache.device_code(PACKAGE)
NOT_TRACED = {"MAX_DRAFTS", "checks", "TOKENIZER_FILES"}
"""Modules and constants that device code imports only for its work on the host."""


def is_host_only(file):
    """`kernels` has no `__init__.py`."""
    return Path(file).is_relative_to(PACKAGE) and Path(file).exists() and Path(file) not in DEVICE_CODE


def test_only_an_edit_of_device_code_changes_the_key(tmp_path, monkeypatch):
    def key_after_editing(name):
        with (package / name).open("a") as file:
            file.write("# Edited.\n")
        return compile_cache._installation.__wrapped__()

    package = copy_checkout(tmp_path) / "jaxserve"
    assert all((package / name).exists() for name in compile_cache.HOST_ONLY)
    monkeypatch.setattr(jaxserve, "__file__", str(package / "__init__.py"))
    assert {key_after_editing(name) for name in ("cli.py", "sidecar/server.py")} == {compile_cache._installation()}
    edited = ["models/layers/norm.py", "kernels/paged.py", "sharding/mesh.py", "engine/limits.py", "engine/new.py"]
    edited += ["engine/step/programs/trunk.py", "engine/speculation/ngram.py", "engine/encoder/runner.py"]
    assert len({compile_cache._installation(), *map(key_after_editing, edited)}) == 1 + len(edited)


def test_device_code_takes_no_constant_from_the_rest():
    """Tracing would put its value in a program. The next test looks after functions and classes."""
    for file in DEVICE_CODE:
        imports = [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)]
        own = [node for node in imports if node.module.startswith("jaxserve.")]
        for node in (node for node in own if is_host_only(source_of(node.module))):
            for name in {alias.name for alias in node.names} - NOT_TRACED:
                value = getattr(importlib.import_module(node.module), name)
                assert callable(value) or isinstance(value, typing.TypeAliasType), f"{file} imports {name}."


def source_of(module):
    path = PACKAGE.parent / module.replace(".", "/")
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@pytest.mark.slow
def test_tracing_runs_only_device_code(tmp_path, monkeypatch):
    files, program = set(), compile_cache.CompileCache.program

    def watched(cache, name, description, lower, options, **more):
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        try:
            lowered = lower()
        finally:
            sys.setprofile(None)
        return program(cache, name, description, lambda: lowered, options, **more)

    monkeypatch.setattr(compile_cache.CompileCache, "program", watched)
    settings = {"max_new_tokens": 3, "top_k": 5, "presence_penalty": 1}
    options = DRAFTS["nextn-deepseek"](tmp_path / "draft").keywords | {"quantization": "fp8", "enable_lora": True}
    with cpu_engine(options.pop("model_path"), **options, **CRAMPED) as engine:
        engine.load_lora_adapter_from_tensors("a", jaxserve.init_lora(engine.model, 2))
        extras = {"lora_path": "a", "steering": {1: np.ones(engine.model.config.hidden_size)}, "top_logprobs_num": 2}
        engine.generate(None, settings, [1, 2, 3], **extras, **ALL_LOGPROBS)
    save_gemma(tmp_path / "gemma")
    with jaxserve.Engine(tmp_path / "gemma", device="cpu", **CRAMPED) as engine:
        engine.generate("<start_of_image>", {"max_new_tokens": 1}, image_data=picture(0))
    save_bert(tmp_path / "bert")
    with cpu_engine(tmp_path / "bert") as engine:
        engine.encode(input_ids=[1])
    assert files & set(map(str, DEVICE_CODE)) and list(filter(is_host_only, files)) == []


DOUBLE = """
import os, jax, numpy as np
from jaxserve.engine.step.compile_cache import CompileCache

ones = np.ones(3, np.float32)
for description in ("compiled", "from JAX's cache", "from JAX's cache"):
    jax.clear_caches()
    lower = jax.jit(lambda x: 2 * x).trace(ones).lower
    assert CompileCache(jax.devices()[:1]).program("double", description, lower, {})(ones).tolist() == [2, 2, 2]
assert len(os.listdir(os.environ["JAXSERVE_CACHE_DIR"])) == 1
"""


@pytest.mark.slow
def test_a_cpu_program_from_jaxs_own_cache_is_not_stored_again(tmp_path):
    """It would be stored without its kernels."""
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAXSERVE_CACHE_DIR": str(tmp_path / "ours"),
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    subprocess.run([sys.executable, "-c", DOUBLE], env=environment, cwd=PACKAGE.parent, check=True)
