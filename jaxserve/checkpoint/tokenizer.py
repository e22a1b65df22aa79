"""Text to ids and back, and chat templates. The files decide; no tokenizer class or checkpoint code is run."""

import contextlib
import functools
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import jinja2

from jaxserve.checkpoint.source import Source
from jaxserve.errors import CheckpointError, InvalidArgumentError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

    from jaxserve.checkpoint.gguf.source import GgufSource

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model")
_NOT_VARIABLES = {
    *("conversation", "conversations", "messages", "tools", "tokenize", "tokenizer_kwargs"),
    *("padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
}
"""transformers would take these as its own arguments, and they would have no effect."""
"""The first that a checkpoint has is used."""
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")


class Tokenizer:
    """Safe to share between threads: nothing here changes the backend once it is loaded."""

    def __init__(self, source: Source, chat_template: str | None = None) -> None:
        settings: dict[str, Any] = {}
        for file in ("special_tokens_map.json", "tokenizer_config.json"):
            settings |= source.read_json(file) if source.has(file) else {}
        named = {key: _token_text(settings.get(key)) for key in _NAMED_TOKENS}
        backend = _load_backend(source, settings, named)
        backend.no_padding()
        backend.no_truncation()
        self._backend = backend
        self._special_ids = {id_ for id_, token in backend.get_added_tokens_decoder().items() if token.special}
        plain, framed = self._ids("a", special=False), self._ids("a", special=True)
        self._prefix = framed[: framed.index(plain[0])] if plain and plain[0] in framed else []

        self.eos_id = backend.token_to_id(named["eos_token"]) if named["eos_token"] else None
        # transformers works on its own copy of the backend, so users may set padding on it as they like.
        self.pretrained = _pretrained_class()(
            tokenizer_object=backend,
            chat_template=_own_template(source, settings) if chat_template is None else _given_template(chat_template),
            name_or_path=source.name,
            **{key: text for key, text in named.items() if text},
        )

    def _ids(self, text: str, special: bool) -> list[int]:
        # The batch form releases the GIL, so a long prompt does not stall the engine's thread.
        return self._backend.encode_batch_fast([text], add_special_tokens=special)[0].ids

    def encode(self, text: str, *, templated: bool = False) -> list[int]:
        """Adds the tokenizer's start token, unless the text has it already or comes from the chat template."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgumentError(
                f"prompt is not valid Unicode: a lone surrogate follows {text[: error.start][-20:]!r}. Pass it "
                "as UTF-8."
            ) from None
        ids = self._ids(text, special=not templated)
        count = len(self._prefix)
        return ids[count:] if not templated and ids[count : 2 * count] == self._prefix else ids

    def decode(self, ids: Sequence[int], *, skip_special: bool = False, space_specials: bool = False) -> str:
        if ids and space_specials and not skip_special:
            return " ".join(self._backend.decode(run, False) for run in self._runs(ids))
        return self._backend.decode(list(ids), skip_special)

    def special_id(self, text: str) -> int | None:
        return id_ if (id_ := self._backend.token_to_id(text)) in self._special_ids else None

    def _runs(self, ids: Sequence[int]) -> list[list[int]]:
        """`ids`, cut between each two adjacent special tokens."""
        runs = [[ids[0]]]
        for token in ids[1:]:
            if token in self._special_ids and runs[-1][-1] in self._special_ids:
                runs.append([])
            runs[-1].append(token)
        return runs

    def render_chat(self, messages: list[dict[str, Any]], tools: Any, variables: Mapping[str, Any]) -> str:
        if not self.pretrained.chat_template:
            raise InvalidArgumentError(
                "This model has no chat template. Pass chat_template, or generate from plain text."
            )
        if refused := variables.keys() & _NOT_VARIABLES:
            raise InvalidArgumentError(
                f"chat_template_kwargs has {min(refused)}, which is not a variable of the template. Leave it out."
            )
        options: dict[str, Any] = {"add_generation_prompt": not variables.get("continue_final_message"), **variables}
        options["tokenize"] = False
        render = functools.partial(self.pretrained.apply_chat_template, messages, **options)
        try:
            text = str(render(tools=tools))
        except Exception as error:  # A template can fail in any way that Python can.
            raise InvalidArgumentError(f"The chat template rejected the messages: {error}") from None
        with contextlib.suppress(jinja2.TemplateError, TypeError):  # A template that needs the tools does use them.
            if tools and text == render():
                raise InvalidArgumentError(
                    "tools has no effect, since the chat template does not use it. Pass a chat_template that does."
                )
        return text


@functools.cache
def _pretrained_class() -> "type[PreTrainedTokenizerFast]":
    """Without PyTorch, importing transformers says that models will not be available, which is not true of ours."""
    logging.getLogger("transformers").addFilter(lambda record: "PyTorch was not found" not in str(record.msg))
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast


def _load_backend(source: Source, settings: Mapping[str, Any], named: Mapping[str, str | None]) -> Any:
    import tokenizers

    if source.is_gguf:
        return cast("GgufSource", source).vocabulary.backend()
    if (file := next(filter(source.has, TOKENIZER_FILES), None)) is None:
        raise CheckpointError(
            f"{source.name} has no {' or '.join(TOKENIZER_FILES)}. Pass tokenizer_path or, to work with ids in "
            "Python, skip_tokenizer_init=True."
        )
    [path] = source.fetch([file])
    if file == "tokenizer.model":
        from jaxserve.checkpoint.sentencepiece import convert

        return convert(path, settings, named)
    try:
        return tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # The library raises nothing narrower.
        raise CheckpointError(f"{path} is damaged: {error}. Delete it and download or copy it again.") from None


def _token_text(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _own_template(source: Source, settings: Mapping[str, Any]) -> Any:
    if source.has("chat_template.jinja"):
        return _read_template(source.fetch(["chat_template.jinja"])[0])
    return settings.get("chat_template")


def _given_template(template: str) -> str:
    if os.path.isfile(template):
        return _read_template(Path(template))
    if "{{" not in template and "{%" not in template:
        raise InvalidArgumentError(f"chat_template is {template!r}, but must be a Jinja template or the path of one.")
    return template


def _read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise CheckpointError(f"The chat template {path} cannot be read: {error}. Save it as UTF-8.") from None
