"""Writes two small vocabularies, and the ids that llama.cpp's `llama-tokenize` gives one text under each setting.

Run from the repository's root with that program on the path. The stored ids are those of build 9222.
"""

import json
import subprocess
import tempfile
import unicodedata
from pathlib import Path

from sentencepiece import sentencepiece_model_pb2
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from benchmarks.common.gguf_writer import byte_pair_keys
from jaxserve.checkpoint.tokenizer.pre_tokenizers import SPLITS
from tests.checkpoint.test_gguf_text import STORED, write_vocabulary
from tests.checkpoint.test_sentencepiece import trained

TEXT = (
    "Hello world, it's THEY'RE camelCase HTTPServer's x_1 (a+b)/c;\n/usr/bin 1234567 3.14 ²½ \tend.  \n\n"
    "  def f():\r\n\treturn -x!!\n<|user|>\n é cafe\u0301 Ωμέγα Привет 你好abc世界。かな漢字 한국어 नमस्ते “quoted” 👩‍👧"
    "<note>  a<|end|> 12ab $5 .py #tag word   "
)


def byte_pairs():
    """Trained on the uncut text, so that a merge crosses nearly every place where a word could end."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet, specials = pre_tokenizers.ByteLevel.alphabet(), ["<s>", "<|user|>", "<|end|>"]
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, special_tokens=specials)
    tokenizer.train_from_iterator([TEXT[start : start + 3] for start in range(len(TEXT))], trainer)
    tokenizer.add_tokens(["<note>"])
    keys = byte_pair_keys(tokenizer.to_str(), "gpt-2")
    keys["tokenizer.ggml.tokens"].append("Ġworld")  # No merge makes it.
    keys["tokenizer.ggml.token_type"].append(1)
    return keys | {"tokenizer.ggml.bos_token_id": 0, "tokenizer.ggml.eos_token_id": 2}


def pieces():
    model = sentencepiece_model_pb2.ModelProto.FromString(trained())
    added = [("<|user|>", -1000.0, 3), ("<|end|>", -1000.0, 3), ("<|endoftext|>", -1000.0, 3), ("<note>", -1000.0, 4)]
    tokens, scores, types = map(list, zip(*((p.piece, p.score, p.type) for p in model.pieces), *added, strict=True))
    keys = {"model": "llama", "tokens": tokens, "scores": scores, "token_type": types}
    keys |= {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


vocabularies = {"gpt2": byte_pairs(), "llama": pieces()}
cases = {pre: ("gpt2", {"tokenizer.ggml.pre": pre}) for pre in SPLITS} | {
    "sentencepiece": ("llama", {}),
    "gemma 3": ("llama", {"tokenizer.ggml.add_space_prefix": False}),
    "phi-3": ("llama", {"general.architecture": "phi3", "general.name": "Phi3", "tokenizer.ggml.add_bos_token": False}),
}
stored = {"vocabularies": vocabularies, "cases": {}}
with tempfile.TemporaryDirectory() as folder:
    for name, (vocabulary, keys) in cases.items():
        # These models' own patterns keep combining marks within a word. llama.cpp's approximations of them do not.
        marks = ("Mn", "Mc") if name in ("gpt-4o", "tekken", "kimi-k2") else ()
        text = "".join(character for character in TEXT if unicodedata.category(character) not in marks)
        (file := Path(folder, "text")).write_bytes(text.encode())
        path = write_vocabulary(Path(folder, "x.gguf"), vocabularies[vocabulary] | keys)
        command = ["llama-tokenize", "-m", path, "-f", file, "--ids", "--no-escape", "--log-disable"]
        ids = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        stored["cases"][name] = {"vocabulary": vocabulary, "keys": keys, "text": text, "ids": ids}
STORED.write_text(json.dumps(stored, separators=(",", ":")) + "\n")
