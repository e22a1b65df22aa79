"""What the commands share: flags made from the declared options, and how errors reach the user."""

import argparse
import dataclasses
import io
import itertools
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Collection
from typing import Any

import jaxserve
from jaxserve.api import other_names
from jaxserve.api.options import FIXED_OPTIONS, EngineOptions
from jaxserve.errors import EngineError, JaxserveError

VERSION = f"jaxserve {jaxserve.__version__}"


class Parser(argparse.ArgumentParser):
    """Reports a bad flag in one line, without the long usage text."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(prog=f"jaxserve {command}", description=description, allow_abbrev=False)
        self.add_argument("--version", action="version", version=VERSION)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Names an unknown flag before a missing one, since it is often that one under another name."""
        flags = self._option_string_actions
        for before, word in itertools.pairwise(["", *(sys.argv[1:] if args is None else args)]):
            if before == "--":
                break
            if " " in word and before in flags:  # A value, whatever it starts with.
                continue
            if re.fullmatch(r"--\w[\w-]*", flag := word.partition("=")[0]) and flag not in flags:
                known = [_name(each) for each in flags if each.startswith("--")]
                hint = other_names.hint(_name(flag), known, _flag)
                self.exit(2, f"error: Unknown flag {flag}. {hint or 'See --help.'}\n")
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> Any:
        self.exit(2, f"error: {message}. See --help.\n")


def add_flags(
    parser: argparse.ArgumentParser, title: str, declared: Any, only: Collection[str] = (), /, **special: dict[str, Any]
) -> None:
    """A flag for each field of a dataclass, or `only` for some. One that is not given stays out of the namespace."""
    group = parser.add_argument_group(title)
    for spec in (spec for spec in dataclasses.fields(declared) if not only or spec.name in only):
        kinds = getattr(spec.type, "__args__", (spec.type,))
        settings: dict[str, Any] = {"help": spec.metadata["help"], "default": argparse.SUPPRESS}
        if bool in kinds:
            settings["action"] = argparse.BooleanOptionalAction if spec.default else "store_true"
        else:
            kind = next((kind for kind in (int, float) if kind in kinds), str)
            settings |= {"type": kind, "metavar": {int: "N", float: "X", str: "TEXT"}[kind]}
        settings |= special.get(spec.name, {})
        group.add_argument(_flag(spec.name), *settings.pop("aliases", ()), **settings)


def add_engine_flags(parser: argparse.ArgumentParser, *, needs_model: bool = True, only: Collection[str] = ()) -> None:
    add_flags(
        parser,
        "engine",
        EngineOptions,
        only,
        model_path={"aliases": ["--model"], "required": needs_model, "metavar": "MODEL"},
        lora_paths={"nargs": "+", "metavar": "NAME=PATH"},
    )
    for name in () if only else FIXED_OPTIONS:  # Known, so that the engine can accept or refuse each with its reason.
        parser.add_argument(
            _flag(name), nargs="?", const=True, type=_literal, default=argparse.SUPPRESS, help=argparse.SUPPRESS
        )


def given(arguments: argparse.Namespace, declared: Any) -> dict[str, Any]:
    """The values of the flags of `declared` that were passed."""
    names = {spec.name for spec in dataclasses.fields(declared)} | set(
        FIXED_OPTIONS if declared is EngineOptions else ()
    )
    return {name: value for name, value in vars(arguments).items() if name in names}


def run(main: Callable[[], int]) -> int:
    """Runs a command. Bad input gives one message and exit code 2; a failure of the engine gives 1."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(message)s"))
    logging.getLogger("jaxserve").addHandler(handler)
    logging.getLogger("jaxserve").propagate = False
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would note that PyTorch is missing.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model can write any character, and not every terminal can show it.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return main()
    except JaxserveError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, EngineError) else 2
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader left, as `head` does. Keep Python from flushing into the pipe at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def reserve_stdout() -> None:
    """Sends what native libraries print to standard error. Gloo, which connects CPU hosts, would write into results."""
    own = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    sys.stdout = open(own, "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)  # noqa: SIM115


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _literal(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
