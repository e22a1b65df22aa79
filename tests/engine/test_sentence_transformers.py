"""What the sentence-transformers files declare, against that package: on two real models, and on tiny ones."""

import json

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from sentence_transformers import CrossEncoder, SentenceTransformer

from jaxserve.errors import CheckpointError
from jaxserve.models.pooling import MODES
from tests.encoders import open_encoder, save_bert
from tests.fixtures import edit_json

LONG = " ".join(f"Lighthouse {number} stands on the northern coast." for number in range(90))
TEXTS = ["a B c", "", " ".join("abcdefghijklmnopqrstuvwxyz" * 2), "z [MASK] A"]


def download(name):
    return snapshot_download(name, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])


def column(results, key):
    return [result[key] if key in result else result["meta_info"][key] for result in results]


@pytest.mark.optimized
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
def test_ms_marco():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What is the capital of France?"
    pairs = [[query, "Paris is the capital of France."], [query, "Dogs bark at night."], [query, ""], ["", ""]]
    pairs += [["Where is lighthouse 3?", LONG], [LONG, LONG[500:]]]
    results = open_encoder(name).rerank(pairs)
    want = CrossEncoder(download(name), device="cpu").predict(pairs)
    np.testing.assert_allclose(column(results, "score"), want, atol=1e-3, rtol=0)
    np.testing.assert_allclose(column(results, "embedding")[:2], [8.5007, -11.0893], atol=1e-3, rtol=0)
    assert column(results, "prompt_tokens")[-2:] == [512, 512]


def declare(folder, pooling, more=(), **files):
    """Writes the files as older versions did, which is how most of the hub has them."""
    save_bert(folder)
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
        ({"pooling_mode": "mean"}, {"more": ["Dense"]}, "Dense"),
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
