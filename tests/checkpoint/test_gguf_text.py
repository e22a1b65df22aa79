"""The tokenizer, chat template and end tokens of a GGUF file, against llama.cpp's stored ids and transformers."""

import functools
import json
import re
from pathlib import Path

import gguf
import pytest
import tokenizers
import transformers

import jaxserve
from benchmarks.common.gguf_writer import byte_pair_keys, write_gguf
from jaxserve.checkpoint.open import open_source
from jaxserve.checkpoint.tokenizer.pre_tokenizers import SPLITS
from jaxserve.checkpoint.tokenizer.tokenizer import Tokenizer
from tests.checkpoint.test_sentencepiece import AWKWARD, CORPUS
from tests.fixtures import CRAMPED, TINY, randomized

STORED = Path(__file__).parent / "stored" / "gguf" / "ids.json"


@functools.cache
def stored():
    return json.loads(STORED.read_text())


def write_vocabulary(path, keys):
    writer = gguf.GGUFWriter(path, keys.get("general.architecture", "llama"))
    for key, value in keys.items():
        if value is not None and key != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def source_of(folder, vocabulary, keys):
    return open_source(write_vocabulary(folder / "x.gguf", stored()["vocabularies"][vocabulary] | keys))


@pytest.mark.parametrize("name", [*SPLITS, "sentencepiece", "gemma 3", "phi-3"])
def test_the_ids_are_those_of_llama_cpp(name, tmp_path):
    text = (case := stored()["cases"][name])["text"]
    tokenizer = Tokenizer(source_of(tmp_path, case["vocabulary"], case["keys"]))
    assert tokenizer.encode(text) == case["ids"]
    if name not in ("sentencepiece", "phi-3"):  # These add a space after each special token.
        assert tokenizer.decode(tokenizer.pretrained.encode(text, add_special_tokens=False)) == text
    assert re.findall("<.*?>", tokenizer.decode(case["ids"], skip_special=True)) == ["<note>"]


@pytest.mark.parametrize("pre", ["gpt-4o", "tekken"])
def test_combining_marks_are_cut_as_in_transformers(pre, tmp_path):
    """llama.cpp departs from these models' own tokenizers here, so its stored text has no marks."""
    ours, text = Tokenizer(source_of(tmp_path, "gpt2", {"tokenizer.ggml.pre": pre})), "cafe\u0301 नमस्ते"
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path, gguf_file="x.gguf")
    assert ours.pretrained.encode(text, add_special_tokens=False) == oracle.encode(text, add_special_tokens=False)


PHI_4 = dict.fromkeys(("<|dummy_0|>", "<|endoftext|>", "<|im_start|>", "<|im_sep|>"), (True, True))
PHI_4_MINI = dict.fromkeys(("<|endoftext|>", "<|endofprompt|>"), (False, False))
PHI_4_MINI |= dict.fromkeys(("<|user|>", "<|tool_response|>", "<|tag|>"), (False, True))


@pytest.mark.parametrize(
    ("architecture", "pre", "strips"),
    [
        ("phi3", "dbrx", PHI_4),
        ("llama", "dbrx", PHI_4),
        ("phi3", "gpt-4o", PHI_4_MINI),
        ("llama", "gpt-4o", PHI_4_MINI),
        ("llama", "dbrx", dict.fromkeys(("<|endoftext|>", "<|im_start|>"), (False, False))),
    ],
)
def test_phi_4s_tokens_swallow_white_space_as_in_its_own_tokenizer(architecture, pre, strips, tmp_path):
    """`strips` has the `lstrip` and `rstrip` of the published tokenizers."""
    oracle = tokenizers.Tokenizer(tokenizers.models.BPE())
    oracle.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    oracle.train_from_iterator(["a b"], tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    oracle.add_special_tokens([tokenizers.AddedToken(text, lstrip=a, rstrip=b) for text, (a, b) in strips.items()])
    keys = byte_pair_keys(oracle.to_str(), pre) | {"general.architecture": architecture}
    ours = Tokenizer(open_source(write_vocabulary(tmp_path / "x.gguf", keys)))
    for text in ("".join(f"a {token}\n b" for token in strips), "\t \n".join(strips)):
        assert ours.encode(text) == oracle.encode(text).ids


def test_the_stored_text_tells_the_splits_apart():
    assert len({tuple(stored()["cases"][name]["ids"]) for name in SPLITS}) == len(set(SPLITS.values()))


def test_smollm2s_vocabulary_and_template(smol_folder, tmp_path):
    """The generic class follows `tokenizer.json`. GPT-2's would replace its rule for digits."""
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained(smol_folder)
    keys = byte_pair_keys((smol_folder / "tokenizer.json").read_text(), "smollm")
    keys |= {"tokenizer.ggml.eos_token_id": 2, "tokenizer.chat_template": oracle.chat_template}
    ours = Tokenizer(source := open_source(write_vocabulary(tmp_path / "x.gguf", keys)))
    messages = [{"role": "user", "content": "What is 12 + 345?"}]
    chat = oracle.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert ours.render_chat(messages, None, {})[0] == chat
    for text in (chat, *AWKWARD, *CORPUS):
        assert ours.encode(text) == oracle.encode(text)
    assert source.read_json("generation_config.json")["eos_token_id"] == oracle.encode("<|endoftext|><|im_end|>")


def test_the_engine_takes_its_settings_from_the_file_or_a_tokenizer_path(tmp_path):
    keys = stored()["vocabularies"]["gpt2"] | {"tokenizer.ggml.eot_token_id": 9, "general.sampling.temp": 0.6}
    keys |= {"tokenizer.chat_template": "{{ bos_token }}", "tokenizer.chat_templates": ["tool_use"]}
    keys |= {"tokenizer.chat_template.tool_use": "{{ tools | length }}{{ eos_token }}"}
    model = randomized(transformers.LlamaConfig(**TINY | {"vocab_size": 800}))
    write_gguf(tmp_path / "model.gguf", model, lambda _: "F16", keys | {"tokenizer.ggml.pre": "unheard-of"})
    with pytest.raises(jaxserve.CheckpointError, match=r"ggml\.pre is 'unheard-of'.*tokenizer_path"):
        jaxserve.Engine(tmp_path / "model.gguf", device="cpu", **CRAMPED)
    other = write_vocabulary(tmp_path / "other.gguf", keys)
    with jaxserve.Engine(tmp_path / "model.gguf", device="cpu", tokenizer_path=other, **CRAMPED) as engine:
        generation = engine.get_server_info()["generation_config"]
    assert generation == {"eos_token_id": [2, 9], "temperature": 0.6, "do_sample": True}
    render = functools.partial(Tokenizer(open_source(other)).render_chat, [{"role": "user", "content": ""}])
    assert (render(None, {})[0], render([{"name": "f"}], {})[0]) == ("<s>", "1<|end|>")


@pytest.mark.parametrize(
    ("vocabulary", "key", "value"),
    [
        ("gpt2", "model", "bert"),
        ("gpt2", "pre", None),
        ("gpt2", "tokens", None),
        ("gpt2", "merges", ["no such"]),
        ("gpt2", "token_type", [1]),
        ("gpt2", "eos_token_id", 10**6),
        ("llama", "scores", None),
        ("llama", "bos_token_id", None),
        ("llama", "remove_extra_whitespaces", True),
    ],
)
def test_a_bad_vocabulary_is_refused_by_name(vocabulary, key, value, tmp_path):
    with pytest.raises(jaxserve.CheckpointError, match=rf"x\.gguf: tokenizer\.ggml\.{key} is"):
        Tokenizer(source_of(tmp_path, vocabulary, {f"tokenizer.ggml.{key}": value}))
