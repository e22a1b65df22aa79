"""Checkpoints for tests: tiny ones that transformers makes and saves, and the real SmolLM2."""

import json
import re
import shutil
import threading
import time
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download, snapshot_download

import jaxserve
from jaxserve.engine.step.runner import Runner

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
P = "one, two, three,"
P_IDS = [537, 28, 827, 28, 1296, 28]
P_NEXT = [1876, 28, 2531, 28, 2976, 28, 4962, 28, 4475, 28, 7462, 28]
TINY = {
    "vocab_size": 160,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
CRAMPED = {"page_size": 4, "chunked_prefill_size": 8, "max_running_requests": 8, "max_total_tokens": 128}
"""Engine options under which a few requests are chunked and preempted."""
ALL_LOGPROBS = {"return_logprob": True, "logprob_start_len": 0}


def randomized(config, seed=0):
    """A transformers model with every parameter random.

    Fresh ones have neutral norms and zero biases, which hide bugs.
    """
    torch.manual_seed(seed)
    return randomize(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32), None)


def randomize(model, seed=0):
    if seed is not None:
        torch.manual_seed(seed)
    model.eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            tensor.normal_(float("norm" in name), 0.2 if tensor.ndim <= 1 else 1.5 * tensor.shape[-1] ** -0.5)
        # Gemma 4 leaves the scale of its scores to the norms. Without one, transformers' own float32 is off by 2e-4.
        for module in model.modules():
            if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
                module.q_norm.weight *= module.head_dim**-0.5
            # These add 1 themselves. With every norm at 2, transformers' own float32 is off by 1.5e-4.
            if re.fullmatch("Qwen3(_5|_5Moe|Next)RMSNorm", type(module).__name__):
                module.weight -= 1
    return model


def save_llama(folder, **changes):
    model = randomized(transformers.LlamaConfig(**TINY | changes))
    model.save_pretrained(folder)
    return model


def edit_json(path, remove=(), **changes):
    values = json.loads(Path(path).read_text()) | changes
    Path(path).write_text(json.dumps({key: value for key, value in values.items() if key not in remove}))


def oracle_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids], device=model.device), use_cache=False).logits[0].float().cpu().numpy()


def oracle_logprobs(model, ids):
    return torch.tensor(oracle_logits(model, ids)).log_softmax(-1).numpy()


def random_prompts(lengths, seed=0, vocab_size=TINY["vocab_size"] - 2):
    """The last two ids mark images in the tiny Gemma."""
    random = np.random.default_rng(seed)
    return [random.integers(0, vocab_size, length).tolist() for length in lengths]


def greedy(count, **more):
    return {"temperature": 0, "max_new_tokens": count, **more}


def logprobs_of(result):
    meta = result["meta_info"]
    return np.array([entry[0] for entry in meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]])


def assert_follows_oracle(model, prompt, result, tolerance=1e-4):
    """A greedy result with its output logprobs and all or none of the prompt's, against one uncached pass of
    transformers.
    """
    ids = prompt + result["output_ids"]
    want = oracle_logprobs(model, ids[:-1])
    assert result["output_ids"] == want[len(prompt) - 1 :].argmax(-1).tolist()
    scored = len(want) if result["meta_info"]["input_token_logprobs"] else len(result["output_ids"])
    np.testing.assert_allclose(
        logprobs_of(result), want[np.arange(len(want)), ids[1:]][-scored:], atol=tolerance, rtol=0
    )


def cpu_engine(folder, **options):
    return jaxserve.Engine(folder, **{"skip_tokenizer_init": True, "device": "cpu", **options})


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """(folder, transformers model) of a two-layer Llama."""
    folder = tmp_path_factory.mktemp("tiny")
    return folder, save_llama(folder)


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    return Path(shutil.copytree(tiny[0], tmp_path / "model"))


@pytest.fixture
def engine(tiny):
    with cpu_engine(tiny[0], **CRAMPED) as engine:
        yield engine


def download(name):
    """The commit comes from a file, as the engine's does: a mirror's API may name one that it does not hold."""
    commit = Path(hf_hub_download(name, "config.json")).parent.name
    return Path(snapshot_download(name, revision=commit, allow_patterns=["*.json", "vocab.txt", "model.safetensors"]))


@pytest.fixture(scope="session")
def smol_folder():
    return download(SMOL)


@pytest.fixture
def smol_copy(smol_folder, tmp_path):
    """SmolLM2 with JSON files that a test may edit."""
    for file in smol_folder.iterdir():
        if file.suffix == ".json":
            shutil.copyfile(file, tmp_path / file.name)
    (tmp_path / "model.safetensors").symlink_to(smol_folder / "model.safetensors")
    return tmp_path


SMOL_OPTIONS = {"device": "cpu", **CRAMPED}
SMOL_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMOL_OPTIONS.items()]


@pytest.fixture(scope="session")
def smol():
    with jaxserve.Engine(SMOL, **SMOL_OPTIONS) as engine:
        yield engine


@pytest.fixture
def compilations():
    """A list that grows each time JAX lowers or compiles anything, on any thread."""
    events = []

    def listen(event, duration, **_):
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def wait_until_idle(engine):
    """Waits until nothing runs or waits and every page is free or evictable; returns the server info."""
    deadline = time.monotonic() + 60
    while True:
        info = engine.get_server_info()
        if not (info["running_requests"] or info["queued_requests"] or info["pages_in_use"]):
            return engine._served.worker.run(engine.get_server_info)
        assert time.monotonic() < deadline, info
        time.sleep(0.005)


class Gate:
    """Holds the worker just before it dispatches a chosen step, so that a test can act at a known moment."""

    def __init__(self):
        self._left, self._error = -1, None
        self._blocked, self._opened = threading.Event(), threading.Event()

    def close_after(self, steps):
        self._blocked.clear()
        self._opened.clear()
        self._left = steps

    def wait_until_blocked(self):
        assert self._blocked.wait(60)

    def open(self, error=None):
        self._error = error
        self._opened.set()

    def pass_through(self):
        self._left -= 1
        if self._left == -1:
            self._blocked.set()
            assert self._opened.wait(60)
            if self._error:
                raise self._error


@pytest.fixture
def gate(monkeypatch):
    gate, dispatch = Gate(), Runner.dispatch
    monkeypatch.setattr(Runner, "dispatch", lambda *arguments: gate.pass_through() or dispatch(*arguments))
    yield gate
    gate.open()
