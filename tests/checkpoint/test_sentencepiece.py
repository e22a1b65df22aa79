"""Tokenizers that come as `tokenizer.model` alone, against the sentencepiece library."""

import functools
import inspect
import io
import json
import random
import textwrap
from types import SimpleNamespace

import huggingface_hub
import pytest
import sentencepiece

import jaxserve
from jaxserve.api.sampling_params import SamplingParams
from jaxserve.checkpoint.io import source
from jaxserve.checkpoint.open import open_source
from jaxserve.checkpoint.tokenizer.tokenizer import TOKENIZER_FILES, Tokenizer
from jaxserve.text.detokenize import TextStream
from tests.fixtures import CRAMPED, greedy
from tests.models.variants import save_internlm2

CORPUS = inspect.getsource(textwrap).splitlines() + ["你好，世界。 café naïve"] * 30  # noqa: RUF001
OPTIONS = {
    "model_type": "bpe",
    "vocab_size": 700,
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "user_defined_symbols": ["[UNUSED_TOKEN_145]", "[UNUSED_TOKEN_146]", "<b>", "<b>>", "a+b"],
}
AWKWARD = [
    *("", " ", "  ", "a", " the text", "the  text ", "\n", "a\n\n\tb\r\n", " " * 37 + "x", "-" * 23, "\0 \x7f"),
    *("你好，世界𠮷", "👩‍👩‍👧 é é ﬁ ①", "\u00a0\u3000\ufeff", "<0x41>", "12345.678", "<b>>x <b> a+b=aab", "x<b><b>"),  # noqa: RUF001
]
RENAMES = {"3": {"content": "<|im_end|>", "special": True}, "4": {"content": "<|im_start|>", "special": True}}


@functools.cache
def trained(**changes):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=(file := io.BytesIO()), minloglevel=2, **OPTIONS | changes
    )
    return file.getvalue()


def both(folder, model, **settings):
    (folder / "tokenizer.model").write_bytes(model)
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"} | settings))
    return Tokenizer(open_source(folder)), sentencepiece.SentencePieceProcessor(model_proto=model)


@pytest.mark.parametrize("prefix", [False, True])
def test_ids_text_and_streams_are_those_of_sentencepiece(prefix, tmp_path):
    ours, oracle = both(tmp_path, trained(add_dummy_prefix=prefix))
    draw = random.Random(0)
    mixed = ["".join(draw.choices(AWKWARD + draw.sample(CORPUS, 8), k=4)) for _ in range(300)]
    for text in AWKWARD + CORPUS + mixed:
        ids = oracle.encode(text)
        assert ours.encode(text) == [1, *ids], text
        assert ours.decode([1, *ids, 2], skip_special=True) == oracle.decode(ids) == text
    for text in AWKWARD + mixed[:40]:
        prompt, whole = oracle.encode("\n"), oracle.encode(f"\n{text}")
        stream, shown = TextStream(ours, prompt, SamplingParams.parse({})), ""
        for token in whole[len(prompt) :]:
            stream.push([token])
            assert text.startswith(shown := shown + stream.take(last=False))
        assert shown + stream.take(last=True) == text


@pytest.mark.parametrize("prefix", [False, True])
def test_added_tokens_rename_pieces_or_follow_them(prefix, tmp_path):
    added = RENAMES | {"703": {"content": "<tool>"}}
    ours, oracle = both(tmp_path, trained(add_dummy_prefix=prefix), added_tokens_decoder=added, eos_token="<|im_end|>")
    ids = ours.encode("<s><|im_start|>user\nthe text<|im_end|>\n<tool>")
    assert ids == [1, 4, *oracle.encode("user\nthe text"), 3, *oracle.encode("\n"), 703]
    assert ours.eos_id == 3 and ours.decode([4, 3]) == "<|im_start|><|im_end|>"
    assert ours.decode([4, 703, 3], skip_special=True) == "<tool>"
    assert ours.pretrained.encode("the text<|im_end|>") == [1, *oracle.encode("the text"), 3]


def test_the_start_and_end_tokens_follow_the_settings_and_unknown_text_needs_no_bytes(tmp_path):
    ours, oracle = both(tmp_path, trained(byte_fallback=False), add_bos_token=False, add_eos_token=True)
    assert ours.encode("the 𠮷👩 text") == oracle.encode("the 𠮷👩 text", add_eos=True)


def test_chat_with_internlm2(tmp_path):
    save_internlm2(tmp_path, vocab_size=700)
    template = "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    _, oracle = both(tmp_path, trained(add_dummy_prefix=False), added_tokens_decoder=RENAMES, chat_template=template)
    with jaxserve.Engine(tmp_path, device="cpu", **CRAMPED) as engine:
        result = engine.chat([{"role": "user", "content": "你好"}], greedy(3), return_logprob=True, logprob_start_len=0)
    assert [entry[1] for entry in result["meta_info"]["input_token_logprobs"]] == [
        1,
        4,
        *oracle.encode("user\n你好"),
        3,
    ]


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"model_type": "char", "vocab_size": 320}, {}, "model_type other than BPE"),
        ({"normalization_rule_name": "nmt_nfkc"}, {}, "normalization rule nmt_nfkc"),
        ({"remove_extra_whitespaces": True}, {}, "remove_extra_whitespaces"),
        ({"treat_whitespace_as_suffix": True}, {}, "treat_whitespace_as_suffix"),
        ({}, {"added_tokens_decoder": {"3": {"content": "<b>"}}}, "added_tokens_decoder gives '<b>' a second id"),
        ({}, {"added_tokens_decoder": ["<x>"]}, "added_tokens_decoder must map ids"),
        ({}, {"add_bos_token": "yes"}, "add_bos_token is 'yes'"),
        ({}, {"bos_token": "<none>"}, "add_bos_token needs a bos_token"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(options, settings, message, tmp_path):
    with pytest.raises(jaxserve.CheckpointError, match=message):
        both(tmp_path, trained(**options), **settings)


@pytest.mark.parametrize("online", [True, False])
def test_a_hub_repository_needs_no_tokenizer_json(online, tmp_path, monkeypatch):
    commit, repository = "a" * 40, tmp_path / "models--org--name"
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    _, oracle = both(snapshot, trained())
    listing = SimpleNamespace(sha=commit, siblings=[SimpleNamespace(rfilename="tokenizer.model")])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(source, "_list_files", lambda *_: listing if online else None)
    assert Tokenizer(open_source("org/name", commit, TOKENIZER_FILES)).encode("text") == [1, *oracle.encode("text")]


def test_a_damaged_model(tmp_path):
    for model in (b"", trained()[:3000], b"version https://git-lfs.github.com/spec/v1"):
        with pytest.raises(jaxserve.CheckpointError, match=r"tokenizer\.model is damaged"):
            both(tmp_path, model)
