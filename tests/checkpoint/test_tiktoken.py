"""Tokenizers that come as `tiktoken.model` alone, against the tiktoken library."""

import base64
import random

import pytest
import tiktoken
import tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

import jaxserve
from jaxserve.checkpoint.tokenizer.tiktoken import convert
from tests.checkpoint.test_sentencepiece import AWKWARD, CORPUS

UPPER, LOWER = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}{upper}{LOWER}{lower}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for upper, lower in ("*+", "+*")
)
PATTERN = "|".join((r"\p{Han}+", *WORDS, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)|\s+"))
TEXTS = ("camelCase HTTPServer I'LL don't", "中文abc汉字 12345", "a" * 13, "x  \n\n [EOS] <|im_end|>\n", "नमस्ते ǅa 🦩")


@pytest.fixture(scope="module")
def ranks():
    """Trained without any cutting, so that a wrong cut gives other ids. No merge leads to the last token."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = {letter: byte for byte, letter in bytes_to_unicode().items()}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1200, initial_alphabet=list(alphabet), show_progress=False)
    trained.train_from_iterator([*CORPUS, *TEXTS * 9], trainer)
    ranks = {bytes(map(alphabet.get, token)): rank for token, rank in trained.get_vocab().items()}
    return ranks | {b"zqxj": len(ranks)}


@pytest.fixture
def file(ranks, tmp_path):
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    return tmp_path / "tiktoken.model"


def settings_of(added):
    entries = {str(id_): {"content": text, "special": True} for text, id_ in added.items()}
    return {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": entries}


def test_the_ids_are_those_of_tiktoken(ranks, file):
    added = {"[EOS]": len(ranks) + 1, "<|im_end|>": len(ranks) + 4, "[UNK]": len(ranks) + 255}
    reserved = f"<|reserved_token_{len(ranks)}|>"
    special = added | {reserved: len(ranks)}
    oracle = tiktoken.Encoding("test", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)
    ours, draw = convert(file, settings_of(added)), random.Random(0)
    mixed = ("".join(draw.choices("".join(TEXTS), k=40)) for _ in range(200))
    for text in (*TEXTS, *AWKWARD, *CORPUS, *mixed, "zqxj", f"[UNK]{reserved}"):
        assert ours.encode(text).ids == (ids := oracle.encode(text, allowed_special="all")), text
        assert ours.decode(ids, skip_special_tokens=False) == text


@pytest.mark.parametrize(
    ("spoil", "settings", "message"),
    [
        (lambda text: text[: len(text) // 2], {}, "is damaged"),
        (lambda _: b"version 1\noid sha256:0\n", {}, "is damaged"),
        (bytes, {"tokenizer_class": "QWenTokenizer"}, "belongs to a QWenTokenizer"),
        (bytes, settings_of({"[EOS]": 5}), r"gives '\[EOS\]' the id 5"),
    ],
)
def test_what_is_refused(file, spoil, settings, message):
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(jaxserve.CheckpointError, match=message):
        convert(file, settings)
