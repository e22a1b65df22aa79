"""The command that trains a draft, on a tiny Granite with a vocabulary of letters."""

import itertools
import json

import pytest
import tokenizers
import transformers

import jaxserve
from jaxserve.__main__ import main
from jaxserve.api.options import EngineOptions
from jaxserve.train_draft import texts
from jaxserve.train_draft.prompts import Reader
from jaxserve.training import loop
from tests.fixtures import greedy
from tests.models import derived

TEMPLATE = "{% for m in messages %}<u>{{ m.content }}</u>{% endfor %}{% if add_generation_prompt %}>{% endif %}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    derived.save("Granite", folder, num_hidden_layers=4)
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(32 + n): n for n in range(158)}, []))
    letters.decoder = tokenizers.decoders.Fuse()
    letters.add_special_tokens(["<u>", "</u>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="</u>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.slow
def test_it_trains_from_no_prompts_and_resumes_after_an_interrupt(model, tmp_path, monkeypatch, capsys):
    output, steps, step = tmp_path / "draft", itertools.count(1), loop._step
    flags = f"train-draft --model {model} --output {output} --answers 300 --length 32 --dtype bfloat16 --json".split()
    flags += ["--speculative-num-steps", "2", "--device", "cpu"]

    def interrupted(*arguments):
        if next(steps) == 101:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(loop, "_step", interrupted)
    assert main([*flags, "--epochs", "5"]) == 130 and not output.exists()
    monkeypatch.setattr(texts, "_sampling", None)  # Nothing is written again.
    assert main([*flags, "--epochs", "9"]) == 2 and "differs in epochs" in capsys.readouterr().err
    assert main([*flags, "--epochs", "5"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert next(steps) == 102 + 150 - 90 and [path.name for path in tmp_path.iterdir()] == ["draft"]
    assert figures["prompts"] >= 10 and figures["plain_tokens_per_second"] > 0
    assert figures["tokens_per_round"] > 1.1  # Guessing among 160 tokens would give 1.006.
    assert main(flags) == 2 and "pass --overwrite" in capsys.readouterr().err

    options = {"max_running_requests": 1, "chunked_prefill_size": 128, "dtype": "bfloat16", "device": "cpu"}
    options |= {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": output, "speculative_num_steps": 2}
    with jaxserve.Engine(model, **options) as engine:
        assert engine.generate("abc", greedy(6, ignore_eos=True))["meta_info"]["spec_verify_ct"] > 0


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("p.txt", "ab\r\n\r\n c \r\nab\r\n", "utf-16"),
        ("p.csv", "Topic;Prompt\r\nx;ab\r\ny;c\r\n", "utf-8-sig"),
        ("p.jsonl", '{"prompt": "ab"}\n{"messages": [{"role": "user", "content": "c"}], "n": 3}', "utf-8"),
    ],
)
def test_prompts_as_people_save_them(model, name, text, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.encode(encoding))
    reader = Reader(EngineOptions(model_path=model), raw=False)
    assert reader.from_file(tmp_path / name) == [[158, 65, 66, 159, 30], [158, 67, 159, 30]]
    assert reader.opening() == [158]


def test_a_rows_effort_reaches_the_template(model, tmp_path):
    rows = [{"messages": [{"role": "user", "content": "a"}], "reasoning_effort": each} for each in ("low", "high")]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = EngineOptions(model_path=model, chat_template="{{ reasoning_effort[0] }}{{ messages[0].content }}")
    assert Reader(options, raw=False).from_file(tmp_path / "p.jsonl") == [[76, 65], [72, 65]]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ('{"prompt": "a"}\n{"prompt": "a"}', [], "at least two different prompts"),
        ('{"prompt": "a"}\n{"messages": [{"role": "king", "content": "b"}]}', [], "line 2: "),
        ('{"prompt": "a"}\n{"url": "/v1/embeddings", "body": {"input": "b"}}', [], "line 2: /v1/embeddings generates"),
        ('{"prompt": "a"}', ["--length", "3"], "--length is 3"),
    ],
)
def test_bad_input_is_refused_before_weights_load(model, text, flags, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(jaxserve, "Engine", None)
    (file := tmp_path / "p.jsonl").write_text(text)
    assert main(["train-draft", "--model", model, "--output", f"{tmp_path}/d", "--prompts", str(file), *flags]) == 2
    assert message in capsys.readouterr().err and [*tmp_path.iterdir()] == [file]
