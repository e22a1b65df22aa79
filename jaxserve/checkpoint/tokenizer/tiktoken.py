"""Turns Moonshot's `tiktoken.model` into a `tokenizers` backend, for checkpoints with no `tokenizer.json`."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from jaxserve.checkpoint.tokenizer.pre_tokenizers import SPLITS
from jaxserve.checkpoint.tokenizer.sentencepiece import added_tokens, bad_setting
from jaxserve.errors import CheckpointError

_CLASS = "TikTokenTokenizer"
_RESERVED = 256  # Ids after the file's own, whether or not the settings name them.
_VISIBLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_STAND_INS = {byte: 0x100 + number for number, byte in enumerate(sorted(set(range(0x100)) - set(_VISIBLE)))}
"""The characters with which a byte-level vocabulary spells the bytes that Latin-1 does not show."""


def convert(path: Path, settings: Mapping[str, Any]) -> Tokenizer:
    """`settings` is `tokenizer_config.json`. The file does not say how text is cut into words, but its class does."""
    if (name := settings.get("tokenizer_class") or _CLASS) != _CLASS:
        raise CheckpointError(
            f"{path} belongs to a {name}, whose rule for cutting text is not known. Only Moonshot's {_CLASS} is. "
            "Pass a tokenizer_path with a tokenizer.json."
        )
    ranks = _read(path)
    # tiktoken joins whichever two neighbours make the token of the lowest rank, so each way to cut one is a merge.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    backend = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS["kimi-k2"].patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*steps, to_bytes]), decoders.ByteLevel()

    reserved = range(len(ranks), len(ranks) + _RESERVED)
    added = {id_: AddedToken(f"<|reserved_token_{id_}|>", special=True, normalized=False) for id_ in reserved}
    for id_, token in (named := added_tokens(settings)).items():
        if id_ not in reserved:
            problem = f"gives {token.content!r} the id {id_}, but the free ids are {reserved[0]} to {reserved[-1]}"
            raise bad_setting("added_tokens_decoder", problem)
    backend.add_tokens(list((added := added | named).values()))
    if twice := [token.content for id_, token in added.items() if backend.token_to_id(token.content) != id_]:
        raise bad_setting("added_tokens_decoder", f"gives {twice[0]!r} a second id")
    return backend


def _read(path: Path) -> dict[str, int]:
    """Each line has a token's bytes in base64, and its rank, which is its id."""
    try:
        lines = [line.split() for line in path.read_bytes().splitlines() if line]
        ranks = {
            base64.b64decode(token, validate=True).decode("latin-1").translate(_STAND_INS): int(rank)
            for token, rank in lines
        }
    except (OSError, ValueError):
        ranks = {}
    if sorted(ranks.values()) != list(range(len(ranks))) or not ranks.keys() >= {*pre_tokenizers.ByteLevel.alphabet()}:
        raise CheckpointError(f"{path} is damaged, or is not a tiktoken vocabulary. Download or copy it again.")
    return ranks
