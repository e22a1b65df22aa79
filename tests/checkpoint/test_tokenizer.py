from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import transformers

import jaxserve
from jaxserve.checkpoint.open import open_source
from jaxserve.checkpoint.tokenizer.tokenizer import Tokenizer
from jaxserve.lm_eval import JaxserveLM
from tests.fixtures import ALL_LOGPROBS, CRAMPED, P_IDS, P, edit_json, greedy, oracle_logprobs, save_llama

HI = [{"role": "user", "content": "Hi"}]


def test_tokenizer_json_decides_apart_from_padding_and_truncation(smol_copy):
    edit_json(
        smol_copy / "tokenizer_config.json",
        tokenizer_class="LlamaTokenizerFast",
        clean_up_tokenization_spaces=True,
    )
    padding = {
        "strategy": {"Fixed": 20},
        "direction": "Right",
        "pad_to_multiple_of": None,
        "pad_id": 2,
        "pad_type_id": 0,
        "pad_token": "<|im_end|>",
    }
    truncation = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    edit_json(smol_copy / "tokenizer.json", padding=padding, truncation=truncation)
    tokenizer, text = Tokenizer(open_source(smol_copy)), "  two  spaces , and it 's\n你好 "
    assert tokenizer.encode(P) == tokenizer.pretrained.encode(P) == P_IDS
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("adds", ["nothing", "offsets", "the start token"])
def test_add_bos_token_gives_one_start_token(smol_copy, adds):
    """transformers 4 honoured the setting, and transformers 5 does when it is set on a loaded tokenizer."""
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained(smol_copy)
    oracle.add_bos_token = True
    if adds == "the start token":
        oracle.backend_tokenizer.save(str(smol_copy / "tokenizer.json"))
    elif adds == "nothing":
        edit_json(smol_copy / "tokenizer.json", post_processor=None)
    edit_json(smol_copy / "tokenizer_config.json", add_bos_token=True)
    ours = Tokenizer(open_source(smol_copy))
    assert ours.encode(P) == ours.pretrained(P).input_ids == oracle.encode(P) == [1, *P_IDS]
    assert ours.encode(f"<|im_start|>{P}") == [1, *P_IDS]
    assert ours.pretrained.encode(P, add_special_tokens=False) == P_IDS
    text, encode = ours.render_chat(HI, None, {})
    assert encode(text) == oracle.apply_chat_template(HI, add_generation_prompt=True).input_ids


def test_score_and_lm_eval_see_the_start_token(tmp_path):
    oracle = save_llama(tmp_path)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "c": 2, "<s>": 3}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>").save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", add_bos_token=True)
    want = oracle_logprobs(oracle, [3, 0, 1])[-1, 2]
    with jaxserve.Engine(tmp_path, device="cpu", **CRAMPED) as engine:
        assert engine.tokenizer("ab").input_ids == [3, 0, 1]
        np.testing.assert_allclose(np.log(engine.score("a", ["b"], [2])[0][0]), want, atol=1e-4)
        request = SimpleNamespace(args=("ab", "c"))
        np.testing.assert_allclose(JaxserveLM(engine).loglikelihood([request])[0][0], want, atol=1e-4)


def test_templates_render_as_in_transformers(smol_copy):
    want = transformers.AutoTokenizer.from_pretrained(smol_copy).apply_chat_template(
        HI, tokenize=False, add_generation_prompt=True
    )
    assert Tokenizer(open_source(smol_copy)).render_chat(HI, None, {})[0] == want
    (smol_copy / "chat_template.jinja").write_text("{{ bos_token }}{{ raise_exception('No ' + messages[0].role) }}")
    with pytest.raises(ValueError, match="rejected the messages: No user"):
        Tokenizer(open_source(smol_copy)).render_chat(HI, None, {})


def test_named_templates_are_read_as_transformers_saves_them(smol_copy):
    oracle, tools = transformers.AutoTokenizer.from_pretrained(smol_copy), [{"name": "f"}]
    oracle.chat_template = {"default": "{{ messages[0].content }}", "tool_use": "{{ tools }}{{ messages[0].content }}"}
    oracle.save_pretrained(smol_copy)
    assert (smol_copy / "additional_chat_templates" / "tool_use.jinja").is_file()
    ours = Tokenizer(open_source(smol_copy))
    for given in (None, tools):
        assert ours.render_chat(HI, given, {})[0] == oracle.apply_chat_template(HI, given, tokenize=False)


def test_a_templates_path_may_start_at_home(smol_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "own.jinja").write_text("<{{ messages[0].content }}>")
    assert Tokenizer(open_source(smol_folder), "~/own.jinja").render_chat(HI, None, {})[0] == "<Hi>"


def test_tools_and_variables_reach_a_given_template(tiny, smol_folder, tmp_path):
    (tmp_path / "template").write_text("{{ tools[0].name }}{{ mark }}{{ messages[0].content }}")
    with jaxserve.Engine(
        tiny[0], tokenizer_path=smol_folder, chat_template=tmp_path / "template", device="cpu", **CRAMPED
    ) as engine:
        result = engine.chat(
            [{"role": "user", "content": "3"}],
            greedy(0),
            tools=[{"name": "1"}],
            chat_template_kwargs={"mark": 2},
            **ALL_LOGPROBS,
        )
        assert engine.tokenizer.decode([entry[1] for entry in result["meta_info"]["input_token_logprobs"]]) == "123"
        with pytest.raises(ValueError, match="has truncation, which is not a variable"):
            engine.chat([{"role": "user", "content": "3"}], chat_template_kwargs={"truncation": True})
        with pytest.raises(
            ValueError, match=r"tokenized prompt\[0\] is 537"
        ):  # The tokenizer is too big for the model.
            engine.generate(P)


def test_a_missing_or_damaged_tokenizer(tiny_copy):
    with pytest.raises(jaxserve.CheckpointError, match=r"no tokenizer.json.*skip_tokenizer_init"):
        jaxserve.Engine(tiny_copy)
    (tiny_copy / "tokenizer.json").write_text('{"version"')
    with pytest.raises(jaxserve.CheckpointError, match=r"tokenizer.json is damaged"):
        jaxserve.Engine(tiny_copy)
