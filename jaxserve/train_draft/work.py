"""The folder in which a run keeps each stage's result, so that the same command resumes it."""

import argparse
import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxserve.disk import sync
from jaxserve.errors import InvalidArgumentError

type Ids = list[int]

FORMAT_VERSION = 1


class Plan(NamedTuple):
    """All that decides the draft."""

    model: str
    on_cpu: bool
    prompts: str | None
    raw: bool
    answers: int
    length: int
    epochs: int
    chain: int
    """The steps of a chain that the loss covers."""
    seed: int

    @classmethod
    def of(cls, info: Mapping[str, Any], arguments: argparse.Namespace, prompts: list[Ids] | None) -> "Plan":
        on_cpu = info["device"].startswith("cpu")
        usual = (
            {"answers": 512, "length": 160, "epochs": 3} if on_cpu else {"answers": 12_288, "length": 384, "epochs": 5}
        )
        sizes = {name: getattr(arguments, name) or value for name, value in usual.items()}
        if (context := info["context_length"]) <= sizes["length"]:
            raise InvalidArgumentError(f"--length is {sizes['length']}, but must be under the context of {context}.")
        model = [info[key] for key in ("commit", "fingerprint", "dtype", "quantization", "json_model_override_args")]
        return cls(
            model=_digest([*model, info["chat_template"], info["tokenizer_path"]]),
            on_cpu=on_cpu,
            prompts=None if prompts is None else _digest(prompts),
            raw=arguments.raw,
            chain=min(arguments.drafts, 2 if on_cpu else 4),
            seed=arguments.seed,
            **sizes,
        )


class Work:
    def __init__(self, output: str, plan: Plan) -> None:
        """Refuses a folder that another plan has begun."""
        self._folder = Path(f"{os.path.realpath(os.path.expanduser(output))}.work")
        self.draft, self.state = self._folder / "draft", self._folder / "state"
        with self._errors():
            self._folder.mkdir(exist_ok=True)
            names = {path.name for path in self._folder.iterdir()} - {"partial"}
        if names and "plan.json" not in names:
            raise InvalidArgumentError(f"{self._folder} holds other files. Move it, or choose another --output.")
        own = {"format_version": FORMAT_VERSION, **plan._asdict()}
        saved = self.kept("plan", lambda: own)
        if differing := [name for name, value in own.items() if saved.get(name) != value]:
            raise InvalidArgumentError(
                f"{self._folder} holds an unfinished run that differs in {', '.join(differing)}. Run it as before, "
                "delete that folder, or choose another --output."
            )

    def kept[T](self, name: str, make: Callable[[], T]) -> T:
        """The value that is stored under this name. It is made first if there is none."""
        if not (file := self._folder / f"{name}.json").exists():
            text = json.dumps(make())
            with self._errors():
                (partial := self._folder / "partial").write_text(text)
                sync(partial)
                partial.replace(file)
        with self._errors():
            return json.loads(file.read_text())

    def remove(self) -> None:
        with self._errors():
            shutil.rmtree(self._folder)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(
                f"{self._folder} cannot be used: {error}. Delete it, or choose another --output."
            ) from error


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
