"""The manual's examples run as they are written, its links resolve, and it names all that is public.

A page's examples run in order, in one namespace and one folder. That folder holds tiny models under the names that the
pages use. Where a page says what an example prints, its Python gets SmolLM2's real weights, and must print that.
"""

import argparse
import contextlib
import dataclasses
import doctest
import functools
import importlib.util
import inspect
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import transformers

import jaxserve
from benchmarks.common.gguf_writer import byte_pair_keys, write_gguf
from benchmarks.plot import throughputs
from jaxserve import cli, client
from jaxserve.api.options import FIXED_OPTIONS, REASONING_PARSERS, TOOL_CALL_PARSERS, EngineOptions
from jaxserve.api.request_options import ChatOptions, EncodeOptions, declared_options
from jaxserve.jobs import ray_data
from jaxserve.models.registry import ENCODERS, FAMILIES
from jaxserve.openai.requests import KEYS
from tests.encoders import save_bert
from tests.fixtures import SMOL, TINY, assert_follows_oracle, cpu_engine, greedy, random_prompts, randomized, save_llama
from tests.models.gemma import picture, save_gemma
from tests.models.towers import SMOLVLM, save_small_smolvlm

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for path in (ROOT / "README.md", ROOT / "notebooks" / "README.md", *sorted(ROOT.glob("docs/*.md")))
}
MANUAL = "\n".join(text for page, text in PAGES.items() if page.startswith("docs/"))
FENCED = re.compile(r"^```(\w*)\n(.*?)^```\n", re.M | re.S)
SAID_TO_PRINT = re.compile(r'^ *print\(.*\)  # (?:"(.*)"|(\[.*\]))$', re.M)
ADDRESS = re.compile(r"127\.0\.0\.1:(?:50051|30000)")
SERVERS = ("jaxserve.sidecar", "jaxserve.serve")

ONLY_PARSED = {
    "--nnodes": "It needs several hosts.",
    "benchmarks.quantization": "It takes minutes, and files that llama.cpp wrote.",
    "jaxserve.train_draft": "It takes minutes. tests/training/test_train_draft.py runs it.",
    "serve.run(": "It needs a cluster. tests/serve/test_ray_serve.py runs one.",
    "run_on_ray": "It needs a cluster. tests/jobs/test_command.py runs one.",
}
"""Examples that cannot run here, by a word that is in them. Their flags or arguments are checked."""
OTHER_PROGRAMS = {"pip", "pytest", "jupyter"}
"""Never run. The extras and groups that they name must exist."""
SMALL = {"vocab_size": 49_152, "eos_token_id": 2, "max_position_embeddings": 64}
SMALL |= {"num_attention_heads": 3, "num_key_value_heads": 3, "intermediate_size": 96}
"""Stands in for SmolLM2, with its tokenizer. Three devices divide it too."""
LAYERS = {"docs/hooks.md": 2, "docs/research.md": 5, "docs/training.md": 7}
"""For the pages whose examples need more than one."""
QUICK = {f"docs/{name}.md" for name in ("architecture", "batch", "embeddings", "gguf")}


class Command(NamedTuple):
    devices: str
    """Its `JAX_NUM_CPU_DEVICES`."""
    stdin: str
    words: list[str]


def commands_of(script):
    """Bash expands the script and writes its files, but each program only reports how it was called."""
    preamble = f"""
        set -eu; MODEL={SMOL} RANK=0 HOST0=127.0.0.1
        cat() {{ {shutil.which("cat")}; }}
        report() {{ printf '%s\\0' "${{JAX_NUM_CPU_DEVICES-}}" "$(cat)" "$@"; echo; }}
        for name in python grpcurl {" ".join(OTHER_PROGRAMS)}; do eval "$name() {{ report $name \\"\\$@\\"; }}"; done
    """
    bash = [shutil.which("bash"), "-c", preamble + script]
    calls = subprocess.check_output(bash, env={"PATH": os.devnull}, stdin=subprocess.DEVNULL, text=True)
    return [Command(*fields[:2], fields[2:]) for fields in (call.split("\0") for call in calls.split("\0\n")[:-1])]


def without_uv(words):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    line = " ".join(words)
    for extra in re.findall(r"(?:--extra |\.\[)(\w+)", line):
        assert extra in project["project"]["optional-dependencies"]
    assert set(re.findall(r"--group (\w+)", line)) <= project["dependency-groups"].keys()
    return next((words[at:] for at in range(1, len(words)) if words[at] in ("python", "pytest")), words)


def parser_of(module):
    """The one that its `main` builds."""

    class Built(Exception):
        pass

    def stop(parser, *_):
        raise Built(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_args", stop), pytest.raises(Built) as caught:
        importlib.import_module(f"{module}.__main__" if module in (*SERVERS, "jaxserve.train_draft") else module).main()
    return caught.value.args[0]


class Reader:
    """Follows one page."""

    def __init__(self, stack):
        self.names, self._stack, self._address = {"__name__": "example"}, stack, None

    def python(self, source):
        if ADDRESS.search(source):
            source = ADDRESS.sub(self._address, source)
        with (
            mock.patch.object(ray_data, "run_on_ray", autospec=True, return_value=[]) as run_on_ray,
            mock.patch("ray.serve.run", autospec=True) if "serve.run(" in source else contextlib.nullcontext(),
            contextlib.redirect_stdout(printed := io.StringIO()),
        ):
            exec(source, self.names)
        for call in run_on_ray.call_args_list:
            EngineOptions.parse(call.args[2])
        checker, lines = doctest.OutputChecker(), printed.getvalue().splitlines()
        for said in map("".join, SAID_TO_PRINT.findall(source)):
            assert any(checker.check_output(said, line, doctest.ELLIPSIS) for line in lines), (said, lines)
        assert bool(lines) == ("print(" in source)

    def sh(self, script):
        for devices, stdin, words in commands_of(script):
            match without_uv(words):
                case ["python", "-m", module, *flags] if ONLY_PARSED.keys() & {module, *flags}:
                    arguments = parser_of(module).parse_args(flags)
                    if module.startswith("jaxserve."):
                        EngineOptions.parse(cli.given(arguments, EngineOptions))
                case ["python", "-m", module, *flags] if module in SERVERS:
                    self._serve(module, flags)
                case ["python", "-m", "jaxserve.lm_eval", *flags]:
                    with (
                        mock.patch("sys.argv", ["lm_eval", *flags]),
                        contextlib.redirect_stdout(table := io.StringIO()),
                    ):
                        importlib.import_module("jaxserve.lm_eval").cli_evaluate()
                    assert "bits_per_byte" in table.getvalue()
                case ["python", "-m", module, *flags] if devices:  # This process has counted its own already.
                    environment = os.environ | {"JAX_NUM_CPU_DEVICES": devices}
                    assert subprocess.check_output([sys.executable, "-m", module, *flags], env=environment)
                case ["python", "-m", module, *flags]:
                    with mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode()))):
                        assert importlib.import_module(module).main(flags) == 0
                case ["grpcurl", *flags]:
                    command = ["grpcurl", *(ADDRESS.sub(self._address, flag) for flag in flags)]
                    assert b"FINISH_REASON_" in subprocess.check_output(command)
                case [program, *_]:
                    assert program in OTHER_PROGRAMS

    def _serve(self, module, flags):
        """On a free port, which then stands for the default one."""
        command = [sys.executable, "-m", module, *flags, "--port=0"]
        server = self._stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
        self._stack.callback(server.kill)
        self._address = json.loads(server.stdout.readline())["address"]
        assert any(line.startswith(b"Serving") for line in server.stderr)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory, smol_folder):
    folder = tmp_path_factory.mktemp("stand_ins")
    llama = save_llama(folder / SMOL, **SMALL, num_hidden_layers=1)
    for file in smol_folder.glob("tokenizer*.json"):
        shutil.copyfile(file, folder / SMOL / file.name)
    vocabulary = byte_pair_keys((smol_folder / "tokenizer.json").read_text(), "smollm")
    write_gguf(folder / "Llama-3.2-1B-Instruct-Q4_K_M.gguf", llama, lambda _: "F16", vocabulary)
    save_gemma(folder / "google/gemma-3-4b-it", num_hidden_layers=1, layer_types=["full_attention"])
    save_small_smolvlm(folder / SMOLVLM)
    save_bert(folder / "sentence-transformers/all-MiniLM-L6-v2")
    save_bert(folder / "cross-encoder/ms-marco-MiniLM-L6-v2", transformers.BertForSequenceClassification, num_labels=1)
    picture(0).save(folder / "cat.jpg")
    picture(1).save(folder / "dog.png")
    (folder / "rows.json").write_text('[{"text": "one, two, three,"}]')
    task = {"task": "mine", "output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    data = {"data_files": {"test": "rows.json"}, "cache_dir": "datasets"}
    task |= {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    (folder / "my_task.yaml").write_text(json.dumps(task))
    return folder


def quieten_the_harness(monkeypatch):
    """`datasets` would report each load to its makers, and the harness would index its thousands of own tasks."""
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(TaskManager, "__init__", functools.partialmethod(TaskManager.__init__, include_defaults=False))


@pytest.fixture
def follow(stand_ins, smol_folder, tmp_path, monkeypatch):
    """`follow(page)` runs its examples, and returns the names that they defined."""
    shutil.copytree(stand_ins, tmp_path, dirs_exist_ok=True)
    ((real := tmp_path / "real") / SMOL).parent.mkdir(parents=True)
    (real / SMOL).symlink_to(smol_folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def run(page):
        if page in LAYERS:
            save_llama(SMOL, **SMALL, num_hidden_layers=LAYERS[page])
        if "import lm_eval" in PAGES[page]:
            quieten_the_harness(monkeypatch)
        with contextlib.ExitStack() as stack:
            reader = Reader(stack)
            for language, source in FENCED.findall(PAGES[page]):
                if language == "text":  # A diagram.
                    continue
                with contextlib.chdir(real if language == "python" and SAID_TO_PRINT.search(PAGES[page]) else "."):
                    {"python": reader.python, "sh": reader.sh, "toml": tomllib.loads}[language](source)
        if "engine" in reader.names:
            reader.names["engine"].shutdown()
        return reader.names

    return run


def marks_of(page):
    real_weights = SAID_TO_PRINT.search(PAGES[page])  # They would take long over a step that is mostly padding.
    wanted = {"slow": page not in QUICK, "grpcurl": "\ngrpcurl " in PAGES[page], "every_bucket": real_weights}
    return [getattr(pytest.mark, name) for name, holds in wanted.items() if holds]


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=marks_of(page)) for page in PAGES if FENCED.search(PAGES[page])]
)
def test_the_examples_run(page, follow):
    follow(page)


def test_what_is_only_parsed_is_still_an_example():
    examples = "".join(source for text in PAGES.values() for _, source in FENCED.findall(text))
    assert [word for word in ONLY_PARSED if word not in examples] == []


def test_the_family_that_is_added_as_an_example_computes_mistral(follow, monkeypatch):
    monkeypatch.setitem(FAMILIES, "MistralForCausalLM", follow("docs/architecture.md")["Mistral"])
    oracle = randomized(transformers.MistralConfig(**TINY, sliding_window=5))
    oracle.save_pretrained("mistral")
    [prompt] = random_prompts([8])
    with cpu_engine("mistral") as engine:
        assert_follows_oracle(oracle, prompt, engine.generate(None, greedy(4), prompt, return_logprob=True))


def anchors_of(text):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_resolve(page):
    prose = FENCED.sub("", PAGES[page])
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target.read_text()), f"{file}#{anchor}"
    for path in re.findall(r"`((?:jaxserve|kernels|models|sharding|tests|benchmarks)/[\w/.]*)`", prose):
        assert (ROOT / path).exists(), path
    for module in re.findall(r"python -m ((?:jaxserve|benchmarks)\.\w+)", prose):
        assert importlib.util.find_spec(module), module


def test_the_readme_leads_to_every_page():
    assert [page for page in PAGES if page != "README.md" and f"]({page})" not in PAGES["README.md"]] == []


def test_the_plot_reads_tokens_a_second_from_the_llama_table():
    page = """### Llama-3.1-8B
| Workload | jaxserve | Limit | SGLang |
|---|---|---|---|
| Decode, batch 2 | 8 ms | 4 | |
| Decode, batch 10 | 20 ms | 5 | 25 |
| Offline | 7 tokens/s | 9 | 6 |
### Another
| Decode, batch 3 | 1 ms | 1 | 1 |"""
    want = {"jaxserve": {2: 250, 10: 500}, "Limit": {2: 500, 10: 2000}, "SGLang": {10: 400}}
    assert throughputs(page) == want
    assert all(len(curve) >= 3 for curve in throughputs(PAGES["docs/performance.md"]).values())


def names_of(declared):
    if dataclasses.is_dataclass(declared):
        return [field.name for field in dataclasses.fields(declared)]
    return [name for name in dir(declared) if not name.startswith("_")]


def keywords_of(*functions):
    parameters = [each for function in functions for each in inspect.signature(function).parameters.values()]
    return [each.name for each in parameters if each.name != "self" and each.kind != each.VAR_KEYWORD]


def own_flags(command):
    """Without those that are an engine's keywords or sampling parameters."""
    shared = {"help", "version", *names_of(EngineOptions), *FIXED_OPTIONS, *names_of(jaxserve.SamplingParams)}
    actions = parser_of(f"jaxserve.{command}")._actions
    return [flag for action in actions if action.dest not in shared for flag in action.option_strings]


def public_functions():
    values = [getattr(jaxserve, name) for name in jaxserve.__all__] + [
        getattr(jaxserve.Engine, name) for name in names_of(jaxserve.Engine)
    ]
    return [value for value in values if inspect.isfunction(value) and not value.__name__.startswith("_")]


@pytest.mark.parametrize(
    ("page", "names"),
    [
        pytest.param("python", lambda: jaxserve.__all__ + client.__all__, id="public names"),
        pytest.param(None, lambda: names_of(EngineOptions), id="engine keywords"),
        pytest.param("sglang", lambda: FIXED_OPTIONS, id="SGLang's keywords"),
        pytest.param("python", lambda: names_of(jaxserve.SamplingParams), id="sampling parameters"),
        pytest.param("python", lambda: declared_options(ChatOptions), id="request options"),
        pytest.param("embeddings", lambda: declared_options(EncodeOptions), id="encode's options"),
        pytest.param(None, lambda: names_of(jaxserve.Engine), id="engine methods"),
        pytest.param(None, lambda: keywords_of(*public_functions()), id="arguments"),
        pytest.param("sidecar", lambda: names_of(client.Client), id="client methods"),
        pytest.param("models", lambda: [*FAMILIES, *ENCODERS], id="architectures"),
        pytest.param("commands", lambda: own_flags("generate"), id="generate's flags"),
        *(pytest.param(name, lambda name=name: own_flags(name), id=f"{name}'s flags") for name in ("batch", "convert")),
        pytest.param("servers", lambda: own_flags("sidecar"), id="both servers' flags"),
        pytest.param("http", lambda: set(own_flags("serve")) - set(own_flags("sidecar")), id="serve's flags"),
        pytest.param(
            "requests", lambda: set().union(*KEYS.values()) - set(names_of(jaxserve.SamplingParams)), id="keys"
        ),
        pytest.param("chat", lambda: [*TOOL_CALL_PARSERS, *REASONING_PARSERS], id="parsers"),
    ],
)
def test_everything_public_is_documented(page, names):
    prose = FENCED.sub("", MANUAL if page is None else PAGES[f"docs/{page}.md"])
    documented = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]+)`", prose))))
    assert names() and set(names()) - documented == set()


def test_the_readme_has_the_test_command_that_ci_runs():
    command = re.search(r"^python .* pytest -n \d+", (ROOT / ".ci/run").read_text(), re.MULTILINE)[0]
    assert command in (ROOT / "README.md").read_text().splitlines()
