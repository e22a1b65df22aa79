"""What the sentence-transformers files declare, against that package: on two real models, and on tiny ones."""

import json

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

import jaxserve
from jaxserve.errors import CheckpointError
from jaxserve.models.encoders.pooling import DENSE_ACTIVATIONS, MODES
from jaxserve.models.layers.params import parameters
from jaxserve.models.registry import HEADLESS
from tests.encoders import open_encoder, randomize, save_bert, save_letters
from tests.fixtures import CRAMPED, cpu_engine, download, edit_json, greedy, randomized, save_llama
from tests.models.derived import config_of
from tests.models.variants import VARIANTS

LONG = " ".join(f"Lighthouse {number} stands on the northern coast." for number in range(90))
TEXTS = ["a B c", "", " ".join("abcdefghijklmnopqrstuvwxyz" * 2), "z [MASK] A"]


def column(results, key):
    return [result[key] if key in result else result["meta_info"][key] for result in results]


@pytest.mark.optimized
@pytest.mark.slow
def test_all_minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["The capital of France is Paris.", "", LONG, "  Ünïcödé 東京 🙂\n", "[CLS] twice"]
    encoder = open_encoder(name)
    results = encoder.encode(texts)
    want = SentenceTransformer(download(name), device="cpu").encode(texts)
    np.testing.assert_allclose(column(results, "embedding"), want, atol=1e-4, rtol=0)
    np.testing.assert_allclose(results[0]["embedding"][:3], [0.1033, 0.0304, 0.0291], atol=1e-4, rtol=0)
    assert column(results, "prompt_tokens")[:3] == [9, 2, 256]
    assert column(results, "truncated_tokens") == [0, 0, len(encoder.tokenizer(LONG).input_ids) - 256, 0, 0]


@pytest.mark.optimized
@pytest.mark.slow
def test_ms_marco():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What is the capital of France?"
    pairs = [[query, "Paris is the capital of France."], [query, "Dogs bark at night."], [query, ""], ["", ""]]
    pairs += [["Where is lighthouse 3?", LONG], [LONG, LONG[500:]]]
    results = open_encoder(name).rerank(pairs)
    want = CrossEncoder(download(name), device="cpu").predict(pairs)
    np.testing.assert_allclose(column(results, "score"), want, atol=1e-3, rtol=0)
    np.testing.assert_allclose(column(results, "embedding")[:2], [8.5007, -11.0893], atol=1e-3, rtol=0)
    assert column(results, "prompt_tokens")[-2:] == [512, 512]


def declare(folder, pooling, more=(), save=save_bert, **files):
    """Writes the files as older versions did, which is how most of the hub has them."""
    save(folder)
    kinds = ["Transformer", "Pooling", *more]
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    (folder / "1_Pooling").mkdir()
    files |= {"modules": modules, "1_Pooling/config": {"word_embedding_dimension": 32, **pooling}}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def assert_same_embeddings(folder, **options):
    want = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, **options)
    got = column(open_encoder(folder).encode(TEXTS, **options), "embedding")
    np.testing.assert_allclose(got, want, atol=1e-4, rtol=0)


def test_every_pooling_mode_as_the_package_saves_it(tmp_path):
    declare(tmp_path / "old", {"pooling_mode": list(MODES[::-1])}, sentence_bert_config={"max_seq_length": 12})
    SentenceTransformer(str(tmp_path / "old"), device="cpu").save(str(tmp_path / "new"), create_model_card=False)
    assert_same_embeddings(tmp_path / "new")


def test_flags_lower_case_prompts_and_dimensions(tmp_path):
    prompts = {"prompts": {"query": "q ", "document": "d d "}, "default_prompt_name": "query", "truncate_dim": 40}
    declare(
        tmp_path,
        {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
        ["Normalize"],
        sentence_bert_config={"max_seq_length": 11, "do_lower_case": True},
        config_sentence_transformers=prompts,
    )
    edit_json(tmp_path / "tokenizer_config.json", truncation_side="left")
    assert_same_embeddings(tmp_path)
    assert_same_embeddings(tmp_path, prompt_name="document")


def test_dense_modules_and_dimensions(tmp_path):
    save_bert(tmp_path / "bert")
    sizes, kinds = [32, 24, 24, 20, 20, 16, 12], [getattr(torch.nn, name)() for name in DENSE_ACTIVATIONS]
    layers = [
        randomize(Dense(sizes[n], sizes[n + 1], n != 2, kind, use_residual=n > 2), n) for n, kind in enumerate(kinds)
    ]
    modules = [Transformer(str(tmp_path / "bert")), Pooling(32), layers[0], Normalize(), *layers[1:], Normalize()]
    oracle = SentenceTransformer(modules=modules, device="cpu")
    oracle.save(str(folder := tmp_path / "saved"), create_model_card=False)
    (folder / "2_Dense" / "model.safetensors").unlink()
    torch.save(layers[0].state_dict(), folder / "2_Dense" / "pytorch_model.bin")
    encoder = open_encoder(folder)
    for dimensions in (None, 8):
        want = oracle.encode(TEXTS, truncate_dim=dimensions, normalize_embeddings=True)
        np.testing.assert_allclose(column(encoder.encode(TEXTS, dimensions=dimensions), "embedding"), want, atol=1e-4)
    for bad in (0, 13, 8.0):
        with pytest.raises(ValueError, match=r"dimensions is .* from 1 to 12"):
            encoder.encode("a", dimensions=bad)
    edit_json(folder / "2_Dense" / "config.json", out_features=25)
    with pytest.raises(CheckpointError, match=r"2_Dense/pytorch_model.bin holds .* implies .*\(25, 32\)"):
        open_encoder(folder)


def assert_embeds_alike(engine, oracle, dimensions=None, normalizes=False, **options):
    texts = [text for text in TEXTS if text]
    results = engine.encode(texts, dimensions=dimensions, **options)
    want = oracle.encode(texts, truncate_dim=dimensions, normalize_embeddings=normalizes, **options)
    np.testing.assert_allclose(column(results, "embedding"), want, atol=1e-4, rtol=0)
    return results


def test_a_decoder_pools_as_its_modules_say(tmp_path):
    """Through chunks, and again once the prompts are cached."""
    files = {"sentence_bert_config": {"max_seq_length": 30}}
    files |= {
        "config_sentence_transformers": {"prompts": {"query": "q r ", "other": "s "}, "default_prompt_name": "query"}
    }
    declare(tmp_path, {"pooling_mode": list(MODES)}, save=save_llama, **files)
    save_letters(tmp_path)
    oracle = SentenceTransformer(str(tmp_path), device="cpu")
    with jaxserve.Engine(tmp_path, device="cpu", **CRAMPED) as engine:
        assert column(assert_embeds_alike(engine, oracle), "truncated_tokens") == [0, 26, 0]
        assert_embeds_alike(engine, oracle)
        assert_embeds_alike(engine, oracle, 8, prompt_name="other")
        by_ids = engine.encode(input_ids=engine.tokenizer("q r a b").input_ids, rid="one")
        np.testing.assert_allclose(by_ids["embedding"], oracle.encode("a b"), atol=1e-4, rtol=0)
        assert engine.encode([]) == [] and len(engine.generate("a", greedy(2, ignore_eos=True))["output_ids"]) == 2
        assert engine.update_weights_from_disk(tmp_path)[0]
        edit_json(tmp_path / "1_Pooling" / "config.json", pooling_mode="max")
        with pytest.raises(CheckpointError, match=r"modules or settings of .* differ"):
            engine.update_weights_from_disk(tmp_path)


def test_a_decoder_with_modules_that_are_not_built_only_generates(tmp_path):
    declare(tmp_path, {"pooling_mode": "mean"}, ["LSTM"], save=save_llama)
    with jaxserve.Engine(tmp_path, device="cpu", skip_tokenizer_init=True, **CRAMPED) as engine:
        with pytest.raises(CheckpointError, match="LSTM"):
            engine.encode(input_ids=[1])
        assert engine.generate(None, greedy(1), [1])["output_ids"]
    edit_json(tmp_path / "config.json", is_causal=False)
    with pytest.raises(CheckpointError, match="is_causal"):
        jaxserve.load_model(tmp_path)


TEMPLATE = "{% for m in messages %}[CLS] {{ m.role[0] }} {{ m.content }} [SEP] z {% endfor %}"


@pytest.mark.parametrize(
    ("variant", "mode", "template"),
    [("llama", "mean", None), ("gemma 3", "lasttoken", TEMPLATE)],
    ids=["llama", "gemma"],
)
@pytest.mark.slow
def test_a_decoder_without_a_head_as_the_package_saves_it(tmp_path, variant, mode, template):
    size = VARIANTS[variant](tmp_path / "whole").config.hidden_size
    save_letters(tmp_path / "whole", "0123456789", chat_template=template)
    body = Transformer(str(tmp_path / "whole"), max_seq_length=20)
    modules = [body, Pooling(size, mode), randomize(Dense(size, 16)), Normalize()]
    oracle = SentenceTransformer(modules=modules, device="cpu", prompts={"query": "q r "})
    oracle.save(str(folder := tmp_path / "saved"), create_model_card=False)
    assert json.loads((folder / "config.json").read_text())["architectures"][0].endswith("Model")
    with jaxserve.Engine(folder, device="cpu", **CRAMPED) as engine:
        assert_embeds_alike(engine, oracle := SentenceTransformer(str(folder), device="cpu"))
        assert_embeds_alike(engine, oracle, 8, normalizes=True, prompt_name="query")
        for call in (lambda: engine.generate("a"), lambda: jaxserve.token_logprobs(engine.model, [[1, 2]])):
            with pytest.raises(ValueError, match="saved without"):
                call()
        want = body.model(torch.tensor([[5, 6, 7]])).last_hidden_state.detach()
        np.testing.assert_allclose(jax.jit(jaxserve.forward)(engine.model, np.array([[5, 6, 7]])), want, atol=1e-4)


def test_dimensions_on_a_decoder_without_modules(tiny, engine):
    last = tiny[1].model(torch.tensor([[3, 4, 5]])).last_hidden_state[0, -1, :8].detach()
    np.testing.assert_allclose(engine.encode(None, [3, 4, 5], dimensions=8)["embedding"], last / last.norm(), atol=1e-5)


def test_context_length_replaces_the_declared_limit(tmp_path):
    declare(tmp_path, {"pooling_mode": "mean"}, sentence_bert_config={"max_seq_length": 8})
    oracle = SentenceTransformer(str(tmp_path), device="cpu")
    oracle.max_seq_length = 20
    got = open_encoder(tmp_path, context_length=20).encode(TEXTS)
    np.testing.assert_allclose(column(got, "embedding"), oracle.encode(TEXTS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("activation", [None, torch.nn.Tanh()], ids=["undeclared", "saved"])
def test_scores_and_the_truncation_of_pairs(tmp_path, activation):
    save_bert(tmp_path / "plain", transformers.BertForSequenceClassification, num_labels=1)
    oracle = CrossEncoder(str(tmp_path / "plain"), device="cpu", activation_fn=activation)
    oracle.save(str(tmp_path / "saved"), create_model_card=False)
    sizes = (0, 3, 14, 15, 16, 26, 29)
    pairs = [[TEXTS[2][: 2 * first], TEXTS[2][10 : 10 + 2 * second]] for first in sizes for second in sizes]
    got = open_encoder(tmp_path / ("saved" if activation else "plain")).rerank(pairs)
    np.testing.assert_allclose(column(got, "score"), oracle.predict(pairs), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("pooling", "declared", "message"),
    [
        ({"pooling_mode": "mean"}, {"more": ["LSTM"]}, "LSTM"),
        ({"pooling_mode": "mean"}, {"more": ["Dense"]}, "2_Dense/config.json"),
        ({"pooling_mode": "median"}, {}, "pooling_mode 'median'"),
        ({"pooling_mode": "cls"}, {"sentence_bert_config": {"query_length": 8}}, "query_length"),
        ({"pooling_mode": "cls"}, {"sentence_bert_config": {"max_seq_length": "8"}}, "max_seq_length"),
        ({"pooling_mode": "cls"}, {"config_sentence_transformers": {"default_prompt_name": "x"}}, "default_prompt"),
        (
            {"pooling_mode": "mean", "include_prompt": False},
            {"config_sentence_transformers": {"prompts": {"query": "q "}}},
            "include_prompt",
        ),
    ],
)
def test_what_is_not_built_is_refused_by_name(tmp_path, pooling, declared, message):
    declare(tmp_path, pooling, **declared)
    with pytest.raises(CheckpointError, match=message):
        open_encoder(tmp_path)


def test_an_unknown_activation_is_refused_and_can_be_overridden(tmp_path):
    save_bert(tmp_path, transformers.BertForSequenceClassification, num_labels=1)
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps({"activation_fn": "torch.nn.Softplus"}))
    with pytest.raises(CheckpointError, match="Softplus") as refusal:
        open_encoder(tmp_path)
    remedy = str(refusal.value).split("'")[1]
    assert open_encoder(tmp_path, json_model_override_args=remedy).info()["activation"] == "Identity"


@pytest.mark.parametrize(
    ("path", "message"), [("../outside", "outside the checkpoint"), (None, "not a list of modules")]
)
def test_a_module_needs_a_folder_within_the_checkpoint(tmp_path, path, message):
    declare(model := tmp_path / "model", {"pooling_mode": "mean"})
    (model / "1_Pooling").rename(tmp_path / "outside")
    transformer, pooling = json.loads((model / "modules.json").read_text())
    (model / "modules.json").write_text(json.dumps([transformer, pooling | {"path": path}]))
    with pytest.raises(CheckpointError, match=message):
        open_encoder(model)


@pytest.mark.parametrize(("tied", "shard_size"), [(True, "1GB"), (False, "100KB")])
@pytest.mark.slow
def test_qwen3_embedding_as_it_is_published(tied, shard_size, tmp_path):
    body = randomized(config_of("Qwen3", tie_word_embeddings=tied)).model
    pooling = {"pooling_mode": "lasttoken", "word_embedding_dimension": 48}
    declare(tmp_path, pooling, save=lambda folder: body.save_pretrained(folder, max_shard_size=shard_size))
    edit_json(tmp_path / "config.json", architectures=["Qwen3ForCausalLM"])
    with cpu_engine(tmp_path) as engine:
        got = engine.encode(input_ids=[4, 9, 2])["embedding"]
    want = body(torch.tensor([[4, 9, 2]])).last_hidden_state[0, -1].detach()
    np.testing.assert_allclose(got, want, atol=1e-4, rtol=0)


BODIES = {"DeepseekV2Model": "deepseek v2", "DeepseekV3Model": "deepseek v3", "Gemma3TextModel": "gemma 3"}
BODIES |= {"HYV3Model": "hunyuan", "InternLM2Model": "internlm2", "LlamaModel": "llama", "Phi3Model": "phi3"}
BODIES |= {f"{family}TextModel": family for family in ("Gemma4", "Qwen3_5", "Qwen3_5Moe")}


@pytest.mark.parametrize("name", HEADLESS)
@pytest.mark.slow
def test_every_family_loads_without_its_head(name, tmp_path):
    """Against the whole checkpoint, whose logits are compared with transformers' elsewhere."""
    VARIANTS[BODIES.get(name, name.removesuffix("Model"))](tmp_path)
    whole = dict(parameters(jaxserve.load_model(tmp_path, device="cpu")))
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    body = {key.removeprefix("model."): tensor.clone() for key, tensor in tensors.items() if key.startswith("model.")}
    safetensors.torch.save_file(body, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", architectures=[name])
    loaded = dict(parameters(jaxserve.load_model(tmp_path, device="cpu")))
    assert loaded.keys() == whole.keys() - {("head", "weight")}
    for path, param in loaded.items():
        np.testing.assert_array_equal(param[...], whole[path][...])
