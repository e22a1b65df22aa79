"""Tiny encoders that transformers makes and saves."""

import torch
import transformers

from jaxserve.api.options import EngineOptions
from jaxserve.checkpoint.load import Checkpoint
from jaxserve.engine.encoder.encoder import Encoder

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyzABC"]
TINY_BERT = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "type_vocab_size": 3,
}


def randomize(model, seed=0):
    """Fresh models have neutral norms and zero biases, which hide bugs."""
    torch.manual_seed(seed)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            gain = "norm" in name.lower() and name.endswith("weight")
            tensor.normal_(float(gain), 0.2 if tensor.ndim == 1 else 1.5 * tensor[0].numel() ** -0.5)
    return model.eval()


def save_bert(folder, kind=transformers.BertModel, **changes):
    """With a tokenizer whose words are single letters, and which keeps their case."""
    model = randomize(kind(transformers.BertConfig(**TINY_BERT | changes)))
    model.save_pretrained(folder)
    save_letters(folder)
    return model


def save_letters(folder, more=(), **settings):
    vocabulary = {word: index for index, word in enumerate([*WORDS, *more])}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False, **settings).save_pretrained(folder)


def open_encoder(folder, **keywords):
    options = EngineOptions.parse({"model_path": folder, "device": "cpu", **keywords})
    return Encoder(Checkpoint(folder, overrides=options.json_model_override_args), options)
