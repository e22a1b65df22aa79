"""From a user's file, or from a model's own questions, to prompts in ids. It needs no weights."""

import json
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxserve.api.admission import RequestLimits
from jaxserve.api.options import EngineOptions
from jaxserve.checkpoint.load import Checkpoint
from jaxserve.errors import InvalidArgumentError
from jaxserve.jobs.check import preparer_without_weights
from jaxserve.jobs.rows import Input
from jaxserve.openai.errors import BODY_FAULTS
from jaxserve.openai.requests import Translator
from jaxserve.train_draft.work import Ids

_MARK = "zqxjkv"
_ONE_TOKEN = {"max_new_tokens": 1}


class Reader:
    def __init__(self, options: EngineOptions, *, raw: bool) -> None:
        checkpoint = Checkpoint(
            options.model_path, options.revision, options.json_model_override_args, options.quantization
        )
        if (
            checkpoint.is_encoder
            or not (preparer := preparer_without_weights(checkpoint, options)).capabilities.generates
        ):
            raise InvalidArgumentError(f"{options.model_path} does not generate text, so it has no use for a draft.")
        self._preparer, self._name = preparer, options.model_path
        self._tokenizer = preparer.tokenizer
        self.chats = not raw and bool(self._tokenizer.chat_template)

    def from_file(self, path: Path) -> list[Ids]:
        """Each only once."""
        found = dict[tuple[int, ...], None]()
        for line, given in self._lines(path) if path.suffix.lower() == ".txt" else self._rows(path):
            try:
                found |= dict.fromkeys(map(tuple, self._of_call(given)))
            except BODY_FAULTS as error:
                raise InvalidArgumentError(f"{path}, line {line}: {error}") from None
        if len(found) < 2:
            raise InvalidArgumentError(f"{path} needs at least two different prompts, since some are held out.")
        return list(map(list, found))

    def of_text(self, text: str) -> Ids:
        return self._of_call({"prompt": text})[0]

    def opening(self) -> Ids:
        """What comes before a user's first words, or else before a document. The model goes on from it."""
        if not self.chats:
            start = self._tokenizer.bos_token_id
            return [self._tokenizer.eos_token_id or 0 if start is None else start]
        whole = self._tokenizer.decode(self.of_text(_MARK))
        return self._tokenizer.encode(whole.partition(_MARK)[0], add_special_tokens=False)

    def _of_call(self, given: dict[str, Any]) -> list[Ids]:
        """Of all that a request may say, only its text counts."""
        texts = [given["prompt"]] if isinstance(given.get("prompt"), str) else given.get("prompt")
        chats = [[{"role": "user", "content": text}] for text in texts] if texts and self.chats else None
        if chats := given.get("messages", chats):
            options = {key: given[key] for key in ("tools", "reasoning_effort", "chat_template_kwargs") if key in given}
            call = self._preparer.chat(chats, False, _ONE_TOKEN, options)
        else:
            plain = self._preparer.reader.plain(texts, given.get("input_ids"))
            call = self._preparer.generation(plain, False, _ONE_TOKEN, None, {})
        if given.get("image_data") or any(each.request.images for each in call.collectors):
            raise InvalidArgumentError("A draft is trained on text alone. Leave the images out.")
        return [list(each.request.prompt) for each in call.collectors]

    def _rows(self, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
        source = Input(path, limits := RequestLimits(), threading.Event())
        translator = Translator(self._name, (), None, limits)
        for row in source.rows(source.of_shard(0, 1)):
            try:
                if row.problem is not None:
                    raise InvalidArgumentError(row.problem)
                if (call := translator.translate(row.url, row.body, 0).call).method not in ("chat", "generate"):
                    raise InvalidArgumentError(f"{row.url} generates nothing. Leave the row out.")
            except BODY_FAULTS as error:
                raise InvalidArgumentError(f"{path}, line {row.line}: {error}") from None
            yield row.line, dict(call.arguments)

    def _lines(self, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
        try:
            text = (data := path.read_bytes()).decode(json.detect_encoding(data))
        except (OSError, UnicodeError) as error:
            raise InvalidArgumentError(f"--prompts {path} cannot be read as UTF-8 or UTF-16: {error}") from None
        yield from ((n, {"prompt": line}) for n, line in enumerate(map(str.strip, text.split("\n")), 1) if line)
