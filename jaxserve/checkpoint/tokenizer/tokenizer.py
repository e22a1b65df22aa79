"""Text to ids and back, and chat templates. The files decide; no tokenizer class or checkpoint code is run."""

import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers

from jaxserve.checkpoint.io.file_names import NAMED_TEMPLATES
from jaxserve.checkpoint.io.source import Source
from jaxserve.checkpoint.tokenizer import tiktoken
from jaxserve.checkpoint.tokenizer.chat_template import ChatTemplate
from jaxserve.checkpoint.tokenizer.control_tokens import BREAK, plain_ids
from jaxserve.errors import CheckpointError, InvalidArgumentError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tiktoken.model")
"""The first that a checkpoint has is used."""
_NOT_VARIABLES = {
    *("conversation", "conversations", "messages", "tools", "tokenize", "tokenizer_kwargs"),
    *("padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
    "sanitize_control_tokens",
}
"""transformers would take these as its own arguments, and they would have no effect."""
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
        if settings.get("add_bos_token") is True and named["bos_token"] and not _start_ids(backend):
            _add_start_token(backend, named["bos_token"])
        self._prefix = _start_ids(backend)
        self._templates = functools.lru_cache(8)(
            lambda text: ChatTemplate(text, self.pretrained.special_tokens_map, backend)
        )

        self.eos_id = backend.token_to_id(named["eos_token"]) if named["eos_token"] else None
        # transformers works on its own copy of the backend, so users may set padding on it as they like.
        self.pretrained = _pretrained_class()(
            tokenizer_object=backend,
            chat_template=_own_template(source, settings) if chat_template is None else _given_template(chat_template),
            name_or_path=source.name,
            **{key: text for key, text in named.items() if text},
        )

    def encode(self, text: str) -> list[int]:
        """Adds the tokenizer's start token, unless the text has it already."""
        ids, count = plain_ids(self._backend, _checked(text), framed=True), len(self._prefix)
        return ids[count:] if ids[count : 2 * count] == self._prefix else ids

    def decode(
        self,
        ids: Sequence[int],
        *,
        skip_special: bool = False,
        keep: frozenset[int] = frozenset(),
        space_specials: bool = False,
    ) -> str:
        """The special tokens in `keep` are not skipped."""
        if skip_special and keep:
            return self._backend.decode([id_ for id_ in ids if id_ in keep or id_ not in self._special_ids], False)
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

    def render_chat(
        self, messages: list[dict[str, Any]], tools: Any, variables: Mapping[str, Any]
    ) -> tuple[str, Callable[[str], list[int]]]:
        """The prompt, and the function that gives its ids: only that knows the template's text from the messages'."""
        if not self.pretrained.chat_template and not variables.get("chat_template"):
            raise InvalidArgumentError(
                "This model has no chat template. Pass chat_template, or generate from plain text."
            )
        if refused := variables.keys() & _NOT_VARIABLES:
            raise InvalidArgumentError(
                f"chat_template_kwargs has {min(refused)}, which is not a variable of the template. Leave it out."
            )
        options: dict[str, Any] = {"add_generation_prompt": not variables.get("continue_final_message"), **variables}
        if options["add_generation_prompt"] and options.get("continue_final_message"):
            raise InvalidArgumentError("continue_final_message and add_generation_prompt exclude each other. Pass one.")
        try:
            template = self._templates(self.pretrained.get_chat_template(options.pop("chat_template", None), tools))
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"No chat template can be chosen: {error}") from None
        return _checked(template.render(messages, tools, options)), template.control.encode


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        before = text[: error.start].replace(BREAK, "")[-20:]
        raise InvalidArgumentError(
            f"prompt is not valid Unicode: a lone surrogate follows {before!r}. Pass it as UTF-8."
        ) from None
    return text


def _start_ids(backend: tokenizers.Tokenizer) -> list[int]:
    plain, framed = plain_ids(backend, "a"), plain_ids(backend, "a", framed=True)
    return framed[: framed.index(plain[0])] if plain and plain[0] in framed else []


def _add_start_token(backend: tokenizers.Tokenizer, text: str) -> None:
    if (id_ := backend.token_to_id(text)) is None:
        raise CheckpointError(f"tokenizer_config.json asks for the start token {text!r}, which the vocabulary lacks.")
    start = tokenizers.processors.TemplateProcessing(
        single="start $A",
        pair="start $A start:1 $B:1",
        special_tokens=[{"id": "start", "ids": [id_], "tokens": [text]}],
    )
    own = backend.post_processor
    backend.post_processor = start if own is None else tokenizers.processors.Sequence([own, start])


@functools.cache
def _pretrained_class() -> "type[PreTrainedTokenizerFast]":
    """Without PyTorch, importing transformers says that models will not be available, which is not true of ours."""
    logging.getLogger("transformers").addFilter(lambda record: "PyTorch was not found" not in str(record.msg))
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast


def _load_backend(source: Source, settings: Mapping[str, Any], named: Mapping[str, str | None]) -> Any:
    if (embedded := source.embedded_tokenizer()) is not None:
        return embedded
    if (file := next(filter(source.has, TOKENIZER_FILES), None)) is None:
        raise CheckpointError(
            f"{source.name} has no {' or '.join(TOKENIZER_FILES)}. Pass tokenizer_path or, to work with ids in "
            "Python, skip_tokenizer_init=True."
        )
    [path] = source.fetch([file])
    if file == "tokenizer.model":
        from jaxserve.checkpoint.tokenizer.sentencepiece import convert

        return convert(path, settings, named)
    if file == "tiktoken.model":
        return tiktoken.convert(path, settings)
    try:
        return tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # The library raises nothing narrower.
        raise CheckpointError(f"{path} is damaged: {error}. Delete it and download or copy it again.") from None


def _token_text(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _own_template(source: Source, settings: Mapping[str, Any]) -> Any:
    """One, or several by name. transformers saves each but the default in a folder."""
    files = {Path(file).stem: file for file in source.files(NAMED_TEMPLATES) if file.endswith(".jinja")}
    files |= {"default": "chat_template.jinja"} if source.has("chat_template.jinja") else {}
    if templates := dict(zip(files, map(_read_template, source.fetch(files.values())), strict=True)):
        return templates["default"] if templates.keys() == {"default"} else templates
    if "chat_template" not in settings and source.has("chat_template.json"):  # Older processors keep it there.
        settings = source.read_json("chat_template.json")
    return settings.get("chat_template")


def _given_template(template: str) -> str:
    if os.path.isfile(path := os.path.expanduser(template)):
        return _read_template(Path(path))
    if "{{" not in template and "{%" not in template:
        raise InvalidArgumentError(f"chat_template is {template!r}, but must be a Jinja template or the path of one.")
    return template


def _read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise CheckpointError(f"The chat template {path} cannot be read: {error}. Save it as UTF-8.") from None
