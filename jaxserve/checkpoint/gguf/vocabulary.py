"""The tokenizer, the chat template and the end tokens in a GGUF file's metadata."""

from typing import Any

from gguf import TokenType
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from jaxserve.checkpoint.gguf.header import Metadata
from jaxserve.checkpoint.tokenizer.pre_tokenizers import SPLITS
from jaxserve.checkpoint.tokenizer.sentencepiece import from_pieces

_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<end_of_turn>"}
"""Many files name only one of their model's end tokens, and leave the others to be known by their text."""
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata, self._keys = metadata, metadata.under("tokenizer.ggml")

    def end_ids(self) -> list[int]:
        keys = [key for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in self._keys]
        known = [id_ for id_, (text, _) in self._added().items() if text in _ENDS] if "tokens" in self._keys else []
        return sorted({*(self._keys.integer(key, minimum=0) for key in keys), *known})

    def settings(self) -> dict[str, Any]:
        """As `tokenizer_config.json`."""
        keys = self._metadata.under("tokenizer")
        templates = {"default": keys.get("chat_template")}
        if isinstance(names := keys.get("chat_templates"), list):
            templates |= {str(name): keys.get(f"chat_template.{name}") for name in names}
        return self._named() | {"chat_template": templates if len(templates) > 1 else templates["default"]}

    def backend(self) -> Tokenizer:
        return self._byte_pairs() if self._keys.choice("model", ("llama", "gpt2")) == "gpt2" else self._pieces()

    def _list(self, key: str, kind: type, count: int | None = None) -> list[Any]:
        values = self._keys.get(key)
        if not isinstance(values, list) or set(map(type, values)) - {kind} or count not in (None, len(values)):
            raise self._keys.refuse(key, f"a list of {kind.__name__}{' with one for each token' if count else ''}")
        return values

    def _tokens(self) -> list[tuple[str, int]]:
        texts = self._list("tokens", str)
        types = self._list("token_type", int, len(texts)) if "token_type" in self._keys else [1] * len(texts)
        return list(zip(texts, types, strict=True))

    def _added(self) -> dict[int, tuple[str, bool]]:
        """The tokens that are cut out of the raw text, and whether each is special."""
        tokens = enumerate(self._tokens())
        return {id_: (text, kind != TokenType.USER_DEFINED) for id_, (text, kind) in tokens if kind in _ADDED and text}

    def _named(self) -> dict[str, str | None]:
        texts, named = self._list("tokens", str), dict.fromkeys(_NAMED)
        for name, key in ((name, f"{short}_token_id") for name, short in _NAMED.items()):
            if (id_ := self._keys.get(key)) not in (None, -1, 2**32 - 1):
                if type(id_) is not int or not 0 <= id_ < len(texts):
                    raise self._keys.refuse(key, f"one of the {len(texts)} tokens")
                named[name] = texts[id_]
        return named

    def _frame(self, named: dict[str, str | None], adds_start: bool) -> dict[str, bool]:
        """Whether a start and an end token are added to each text."""
        frame = {"bos": self._keys.flag("add_bos_token", adds_start), "eos": self._keys.flag("add_eos_token", False)}
        for kind, wanted in frame.items():
            if wanted and named[f"{kind}_token"] is None:
                raise self._keys.refuse(f"{kind}_token_id", "the token that is added to each text")
        return frame

    def _pieces(self) -> Tokenizer:
        self._keys.expect(remove_extra_whitespaces=False, precompiled_charsmap=None)
        tokens, named, model = self._tokens(), self._named(), sentencepiece_model_pb2.ModelProto()
        if len({text for text, _ in tokens}) < len(tokens) or not {kind for _, kind in tokens} <= set(TokenType):
            raise self._keys.refuse("tokens", "all different, and of known types")
        for (text, kind), score in zip(tokens, self._list("scores", float, len(tokens)), strict=True):
            model.pieces.add(piece=text, type=kind, score=score)
        model.trainer_spec.unk_id = next((id_ for id_, (_, kind) in enumerate(tokens) if kind == TokenType.UNKNOWN), 0)
        model.trainer_spec.byte_fallback = any(kind == TokenType.BYTE for _, kind in tokens)
        model.normalizer_spec.add_dummy_prefix = self._keys.flag("add_space_prefix", True)
        # The format has no place for it, but Phi-3's role tokens swallow the white space after them.
        strips = self._metadata.get("general.architecture") == "phi3"
        added = {
            str(id_): {
                "content": text,
                "special": special,
                "rstrip": strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
            }
            for id_, (text, special) in self._added().items()
        }
        frame = {f"add_{kind}_token": wanted for kind, wanted in self._frame(named, True).items()}
        return from_pieces(model, {"added_tokens_decoder": added, **frame}, named)

    def _with_strips(self) -> list[AddedToken]:
        """The added tokens. Phi-4's swallow the white space on both sides, and Phi-4-mini's that after them.

        The format has no place for that. Both are also published under the architecture `llama`.
        """
        added, pre = dict(self._added().values()), self._keys.get("pre")
        is_phi = self._metadata.get("general.architecture") == "phi3"
        both = pre == "dbrx" and (is_phi or added.keys() >= {"<|im_sep|>", "<|dummy_0|>"})
        after = pre == "gpt-4o" and (is_phi or added.keys() >= {"<|tool_response|>", "<|tag|>"})
        return [
            AddedToken(
                text,
                special=special,
                normalized=False,
                lstrip=both,
                rstrip=both or (after and text not in ("<|endoftext|>", "<|endofprompt|>")),
            )
            for text, special in added.items()
        ]

    def _byte_pairs(self) -> Tokenizer:
        self._keys.expect(add_space_prefix=False)
        split, named = SPLITS[self._keys.choice("pre", SPLITS)], self._named()
        vocab = {text: id_ for id_, (text, kind) in enumerate(self._tokens()) if kind != TokenType.UNUSED}
        merges = [merge.partition(" ")[::2] for merge in self._list("merges", str)]
        if not all(left in vocab and right in vocab and left + right in vocab for left, right in merges):
            raise self._keys.refuse("merges", "pairs of tokens that make a token")
        backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=split.whole_words))
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*steps, to_bytes]), decoders.ByteLevel()
        backend.add_tokens(self._with_strips())
        frame = self._frame(named, split.adds_start)
        start, end = ([(kind, self._keys.get(f"{kind}_token_id"))] * wanted for kind, wanted in frame.items())
        template = [*dict(start), "$A", *dict(end)]
        backend.post_processor = processors.TemplateProcessing(single=template, special_tokens=start + end)
        return backend
