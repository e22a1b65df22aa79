"""Turns a SentencePiece `tokenizer.model` into a `tokenizers` backend, for checkpoints with no `tokenizer.json`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors

from jaxserve.errors import CheckpointError

_SPACE = "▁"
_FLAGS = ("single_word", "lstrip", "rstrip", "special")


def convert(path: Path, settings: Mapping[str, Any], named: Mapping[str, str | None]) -> Tokenizer:
    """`settings` is `tokenizer_config.json`, and `named` the text of its `bos_token` and the like."""
    return from_pieces(_read(path), settings, named)


def from_pieces(model: Any, settings: Mapping[str, Any], named: Mapping[str, str | None]) -> Tokenizer:
    """`model` is a `ModelProto`."""
    # Added tokens are cut out of the raw text, and what lies between them is encoded as a text of its own.
    added = {
        id_: AddedToken(piece.piece, special=True, normalized=False)
        for id_, piece in enumerate(model.pieces)
        if piece.type in (piece.CONTROL, piece.UNKNOWN)
    } | added_tokens(settings)
    kept = {id_: piece for id_, piece in enumerate(model.pieces) if id_ not in added}
    texts = {id_: piece.piece for id_, piece in kept.items()} | {id_: token.content for id_, token in added.items()}
    vocab = {text: id_ for id_, text in texts.items()}
    if len(vocab) < len(texts):
        twice = next(text for id_, text in texts.items() if vocab[text] != id_)
        raise bad_setting("added_tokens_decoder", f"gives {twice!r} a second id")

    trainer, prefixed = model.trainer_spec, model.normalizer_spec.add_dummy_prefix
    merges = _merges({piece.piece: piece.score for piece in kept.values() if piece.type == piece.NORMAL})
    unknown = texts.get(trainer.unk_id)
    backend = Tokenizer(
        models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback)
    )
    # A piece that holds a plain space never matches, since the text's spaces are replaced first.
    symbols = [piece.piece for piece in kept.values() if piece.type == piece.USER_DEFINED and " " not in piece.piece]
    backend.normalizer = _normalizer(prefixed, symbols)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)] if prefixed else steps)
    backend.add_tokens([*added.values(), *(AddedToken(symbol, normalized=True) for symbol in symbols)])

    def frame(kind: str, default: bool, own_id: int) -> list[tuple[str, int]]:
        key, text = f"add_{kind}_token", named[f"{kind}_token"] or texts.get(own_id)
        wanted = default if settings.get(key) is None else settings[key]
        if not isinstance(wanted, bool):
            raise bad_setting(key, f"is {wanted!r}, but must be true or false")
        if wanted and text not in vocab:
            raise bad_setting(key, f"needs a {kind}_token that is in the vocabulary, and {text!r} is not")
        return [(kind, vocab[text])] if wanted else []

    start, end = frame("bos", True, trainer.bos_id), frame("eos", False, trainer.eos_id)
    template = [*dict(start), "$A", *dict(end)]
    backend.post_processor = processors.TemplateProcessing(single=template, special_tokens=start + end)
    return backend


def _read(path: Path) -> Any:
    model = sentencepiece_model_pb2.ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except (OSError, DecodeError):
        model.Clear()
    if not model.pieces or not model.HasField("normalizer_spec"):  # That field comes after the pieces.
        raise CheckpointError(f"{path} is damaged, or is not a SentencePiece model. Download or copy it again.")
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    unsupported = {
        "a model_type other than BPE": trainer.model_type != trainer.BPE,
        "treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
        f"the normalization rule {normalizer.name}": normalizer.precompiled_charsmap,
        "a denormalization rule": model.denormalizer_spec.precompiled_charsmap,
        "remove_extra_whitespaces": normalizer.remove_extra_whitespaces,
        "escape_whitespaces turned off": not normalizer.escape_whitespaces,
    }
    if found := [feature for feature, used in unsupported.items() if used]:
        raise CheckpointError(
            f"{path} uses {' and '.join(found)}, which is not supported. Pass a tokenizer_path with a tokenizer.json."
        )
    return model


def added_tokens(settings: Mapping[str, Any]) -> dict[int, AddedToken]:
    """An entry with the id of a piece renames it."""
    entries, tokens = settings.get("added_tokens_decoder") or {}, {}
    for id_, entry in entries.items() if isinstance(entries, dict) else [("", entries)]:
        content = entry.get("content") if isinstance(entry, dict) else None
        if not re.fullmatch("[0-9]{1,7}", id_) or not isinstance(content, str) or not content:
            raise bad_setting("added_tokens_decoder", f"must map ids to objects with a content, but has {entry!r}")
        tokens[int(id_)] = AddedToken(content, normalized=False, **{flag: bool(entry.get(flag)) for flag in _FLAGS})
    return tokens


def _merges(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the best-scored piece, so each way to cut one is a merge."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in scores and piece[cut:] in scores
    ]


def _normalizer(prefixed: bool, symbols: list[str]) -> normalizers.Normalizer:
    steps: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    if prefixed:
        steps.append(normalizers.Prepend(_SPACE))
    if prefixed and symbols:  # The library normalises the symbols too. With a prefix they would match only words.
        steps.append(normalizers.Replace(Regex(rf"\A{_SPACE}(?=(?:{'|'.join(map(re.escape, symbols))})\z)"), ""))
    return normalizers.Sequence(steps)


def bad_setting(key: str, problem: str) -> CheckpointError:
    return CheckpointError(f"tokenizer_config.json: {key} {problem}. Correct the file.")
