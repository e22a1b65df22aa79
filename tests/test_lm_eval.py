"""lm-evaluation-harness scores local tasks through jaxserve as it does through transformers."""

import importlib.machinery
import importlib.util
import json
import subprocess
import sys

import pytest
import tokenizers
import transformers

import jaxserve
from tests.fixtures import oracle_logits, save_llama

pytestmark = pytest.mark.slow

TASKS = ["choose", "roll", "write"]
OPTIONS = {"dtype": "float32", "max_total_tokens": 512, "chunked_prefill_size": 32}
LONG = "A text that is longer than the window, so that it is cut or rolled. " * 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`model`, with a token for each character and one that begins a text, and three `tasks`."""
    folder, pieces = tmp_path_factory.mktemp("harness"), ["<s>", "</s>", *map(chr, range(32, 127))]
    oracle = save_llama(folder / "model", vocab_size=len(pieces), bos_token_id=0, eos_token_id=1)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = "<s>{% for m in messages %}[{{ m.content }}]{% endfor %}{{ '>' * add_generation_prompt }}"
    tokenizer.save_pretrained(folder / "model")

    def likeliest(text, count):
        ids = tokenizer.encode(text)
        for _ in range(count):
            ids.append(int(oracle_logits(oracle, ids)[-1].argmax()))
        return tokenizer.decode(ids[-count:])

    texts = ["one, two,", "Rain", "What is 2 + 2?"]
    rows = [{"text": text, "choices": [likeliest(text, 2), "no", " maybe so"]} for text in texts]
    write = {"until": [likeliest(texts[0], 5)[-1]], "max_gen_toks": 12, "do_sample": False}
    settings = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
        "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": ""},
        "write": {"output_type": "generate_until", "generation_kwargs": write},
    }
    (folder / "tasks").mkdir()
    (folder / "rows.json").write_text(json.dumps([*rows, {"text": LONG, "choices": ["a", "b", "cd"]}]))
    data = {"data_files": {"test": str(folder / "rows.json")}, "cache_dir": str(folder / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "target_delimiter": ""}
    for name, own in settings.items():
        task = common | {"task": name, "doc_to_text": "text", "doc_to_target": "text"} | own
        (folder / "tasks" / f"{name}.yaml").write_text(json.dumps(task))
    return folder


@pytest.fixture(scope="module", autouse=True)
def _offline():
    with pytest.MonkeyPatch.context() as patch:  # Otherwise `datasets` reports each load to its makers.
        patch.setenv("HF_DATASETS_OFFLINE", "1")
        yield


def evaluate(folder, model, arguments=None, tasks=TASKS, **options):
    import lm_eval
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(folder / "tasks"), include_defaults=False)
    arguments = arguments and {"pretrained": str(folder / "model"), **arguments}
    return lm_eval.simple_evaluate(model, arguments, tasks, task_manager=manager, bootstrap_iters=0, **options)


def answers(report, task):
    return [answer for sample in report["samples"][task] for answer in sample["filtered_resps"]]


def assert_same(got, want):
    for task, metrics in want["results"].items():
        for name, value in metrics.items():
            assert got["results"][task][name] == (value if isinstance(value, str) else pytest.approx(value, rel=1e-4))
        for ours, theirs in zip(answers(got, task), answers(want, task), strict=True):
            assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.fixture(scope="module")
def want(folder):
    report = evaluate(folder, "hf", {"max_length": 48, "dtype": "float32"}, device="cpu")
    assert {is_greedy for _, is_greedy in answers(report, "choose")} == {True, False}
    lengths = [len(text) for text in answers(report, "write")]
    assert min(lengths) < 5 < max(lengths)
    return report


def test_the_adapter_scores_as_transformers_does(folder, want):
    from jaxserve.lm_eval import JaxserveLM

    with jaxserve.Engine(folder / "model", device="cpu", context_length=49, **OPTIONS) as engine:
        assert_same(evaluate(folder, JaxserveLM(engine)), want)
        chat = {"apply_chat_template": True, "tasks": ["choose", "write"]}
        theirs = evaluate(folder, "hf", {"max_length": 48, "dtype": "float32"}, device="cpu", **chat)
        assert_same(evaluate(folder, JaxserveLM(engine), **chat), theirs)

        with pytest.raises(ValueError, match="num_beams"):
            evaluate(folder, JaxserveLM(engine), tasks=["write"], gen_kwargs={"num_beams": 2})
        with pytest.raises(ValueError, match="lora_path is 'absent'"):
            evaluate(folder, JaxserveLM(engine, lora_path="absent"), tasks=["roll"])
        for name, value in (("max_length", 49), ("dtype", "bfloat16")):
            with pytest.raises(ValueError, match=name):
                JaxserveLM(engine, **{name: value})


def test_the_command_needs_no_pytorch(folder, want, tmp_path):
    script = """
import runpy, sys
from importlib.machinery import PathFinder

class WithoutTorch(PathFinder):
    @classmethod
    def find_spec(cls, name, *more):
        return None if name == "torch" else super().find_spec(name, *more)

sys.meta_path[sys.meta_path.index(PathFinder)] = WithoutTorch
runpy.run_module("jaxserve.lm_eval", run_name="__main__")
"""
    arguments = {"pretrained": folder / "model", "context_length": 49, **OPTIONS}
    flags = ["--model", "jaxserve", "--model_args", ",".join(f"{name}={value}" for name, value in arguments.items())]
    flags += ["--tasks", folder / "tasks" / "roll.yaml", "--device", "cpu", "--batch_size", "auto"]
    done = subprocess.run([sys.executable, "-c", script, *flags, "--output_path", tmp_path], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    got = json.loads(next(tmp_path.rglob("results*.json")).read_text())["results"]["roll"]
    assert got["bits_per_byte,none"] == pytest.approx(want["results"]["roll"]["bits_per_byte,none"], rel=1e-5)


def test_the_harness_own_sglang_adapter_runs_on_our_engine(folder, want, monkeypatch, request):
    def start(**keywords):  # That adapter insists on CUDA.
        engine = jaxserve.Engine(**keywords | {"device": "cpu"})
        request.addfinalizer(engine.shutdown)
        return engine

    sglang = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("sglang", None))
    sglang.Engine = start
    monkeypatch.setitem(sys.modules, "sglang", sglang)
    # Its limit counts the scored token, which `hf`'s does not.
    for tasks, limit in ((["choose", "roll"], 49), (["write"], 48)):
        got = evaluate(folder, "sglang", {"max_model_len": limit, "add_bos_token": True, **OPTIONS}, tasks)
        assert_same(got, want | {"results": {task: want["results"][task] for task in tasks}})
