"""Generates text from a checkpoint, and streams it to standard output."""

import argparse
import contextlib
import functools
import io
import itertools
import json
import select
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jaxserve
from jaxserve import cli
from jaxserve.api.options import EngineOptions
from jaxserve.api.request_options import offered_everywhere
from jaxserve.api.sampling_params import SamplingParams
from jaxserve.errors import CheckpointError, InvalidArgumentError

if TYPE_CHECKING:
    from jaxserve.engine.engine import Engine

_FILTERS = ("temperature", "top_p", "top_k", "min_p")
_PIPE_WAIT_SECONDS = 1
_PATIENCE, _COMPILING = 1.0, "[Compiling for this model and device. Later runs reuse the result.]"
_HELP = "Enter sends a turn, and the up arrow recalls one. Ctrl-C drops a turn, and Ctrl-D ends the conversation."


def _parser() -> argparse.ArgumentParser:
    parser = cli.Parser("generate", __doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", metavar="TEXT", help="The prompt. Text piped to standard input follows it.")
    source.add_argument("--prompt-file", metavar="PATH", help="A UTF-8 or UTF-16 file that holds the prompt.")
    source.add_argument("--interactive", action="store_true", help="A conversation: each line that you type is a turn.")
    parser.add_argument("--system", metavar="TEXT", help="A system message.")
    parser.add_argument("--image", action="append", default=[], metavar="PATH", help="A file or URL. May be repeated.")
    for name, option in offered_everywhere().items():
        parser.add_argument(f"--{name.replace('_', '-')}", action=argparse.BooleanOptionalAction, help=option.help)
    parser.add_argument("--raw", action="store_true", help="Continue the prompt as it is, without the chat template.")
    parser.add_argument("--json", action="store_true", help="Print each result as one line of JSON, not as a stream.")
    cli.add_flags(
        parser,
        "sampling (defaults come from the checkpoint's generation_config.json, else greedy)",
        SamplingParams,
        max_new_tokens={"help": "Most tokens to generate. By default, up to an end token or the context limit."},
        logit_bias={"type": json.loads, "metavar": "JSON"},
        stop={"action": "extend", "nargs": "+"},
        stop_regex={"action": "extend", "nargs": "+"},
        stop_token_ids={"action": "extend", "nargs": "+", "type": int, "metavar": "ID"},
    )
    cli.add_engine_flags(parser)
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    flags = {"max_new_tokens": None, **cli.given(arguments, SamplingParams)}
    if SamplingParams.parse(flags).n > 1 and arguments.interactive:
        raise InvalidArgumentError("--interactive keeps one conversation, so it cannot take --n above 1.")
    if "skip_tokenizer_init" in arguments:
        raise InvalidArgumentError("This command reads and writes text, so it cannot take --skip-tokenizer-init.")
    if "logprobs_mode" in flags and not arguments.json:
        raise InvalidArgumentError("--logprobs-mode adds logprobs to the result dict, so it needs --json.")
    if arguments.system is not None and arguments.raw:
        raise InvalidArgumentError("--system goes through the chat template, so it cannot be used with --raw.")
    if "chat_template" in arguments and arguments.raw:
        raise InvalidArgumentError("--raw uses no chat template, so it cannot be used with --chat-template.")
    if arguments.pan_and_scan is not None and not arguments.image:
        raise InvalidArgumentError("--pan-and-scan needs an --image.")
    # Other ranks never get past the engine's constructor, so they need no prompt.
    prompt = None if arguments.interactive or getattr(arguments, "node_rank", 0) else _read_prompt(arguments)
    if getattr(arguments, "nnodes", 1) > 1:
        cli.reserve_stdout()

    with jaxserve.Engine(**cli.given(arguments, EngineOptions)) as engine:
        params = _sampling_defaults(engine.get_server_info().get("generation_config", {}), flags) | flags
        chats = not arguments.raw and bool(engine.tokenizer.chat_template)
        if arguments.system is not None and not chats:
            raise InvalidArgumentError("--system needs a chat template, and this model has none. Pass --chat-template.")
        history: list[dict[str, Any]] = (
            [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
        )

        def answer(text: str) -> bool:
            parts = [*({"type": "image", "image": image} for image in arguments.image), {"type": "text", "text": text}]
            first = all(message["role"] == "system" for message in history)
            turn = [*history, {"role": "user", "content": parts if first else text}]
            options = {name: getattr(arguments, name) for name in offered_everywhere()}
            options |= {} if chats else {"image_data": arguments.image}
            results = _answer(engine, turn if chats else text, params, options, arguments.json)
            history[:] = [*turn, {"role": "assistant", "content": results[0]["text"]}]
            return all(result["meta_info"]["finish_reason"]["type"] != "abort" for result in results)

        if prompt is not None:
            # Only now, so that the command before the pipe has had the time that the model took to load.
            if _has_own_prompt(arguments) and (piped := _read_piped()):
                prompt = f"{prompt}\n\n{piped}"
            return 0 if answer(prompt) else 1
        print(_HELP, file=sys.stderr)
        while (line := _read_turn()) is not None:
            try:
                answer(line)
            except InvalidArgumentError as error:
                print(f"error: {error}", file=sys.stderr)
            except KeyboardInterrupt:  # Drops this turn and keeps the conversation.
                print()
    return 0


def _sampling_defaults(config: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint's choices. It samples only if it says `do_sample`, or if a flag only has a meaning in sampling."""
    samples = config.get("do_sample") or flags.keys() & {*_FILTERS, "n", "seed", "sampling_seed"}
    names = ("repetition_penalty", *(_FILTERS if samples else ()))
    defaults = {name: config[name] for name in names if config.get(name) is not None and name not in flags}
    try:
        SamplingParams.parse(defaults)
    except InvalidArgumentError as error:
        raise CheckpointError(f"generation_config.json: {error} Correct it, or pass that flag.") from None
    return defaults if samples else {**defaults, "temperature": 0}


def _answer(
    engine: "Engine", prompt: Any, params: dict[str, Any], options: dict[str, Any], as_json: bool
) -> list[dict[str, Any]]:
    method: Any = engine.generate if isinstance(prompt, str) else engine.chat
    call = functools.partial(method, **options)
    started = time.perf_counter()
    if as_json or params.get("n", 1) > 1:
        with _explaining_the_wait(engine):
            results = call(prompt, params, return_logprob="logprobs_mode" in params)
        results = results if isinstance(results, list) else [results]
        for index, result in enumerate(results, 1):
            print(json.dumps(result) if as_json else f"--- sample {index} ---\n{result['text']}", flush=True)
    else:
        shown, stream = 0, call(prompt, params, stream=True)
        with _explaining_the_wait(engine):
            first = next(stream)
        for chunk in itertools.chain([first], stream):
            print(chunk["text"][shown:], end="", flush=True)
            shown = len(chunk["text"])
        print(flush=True)
        results = [chunk]

    metas = [result["meta_info"] for result in results]
    tokens, seconds = sum(meta["completion_tokens"] for meta in metas), time.perf_counter() - started
    endings = sorted({meta["finish_reason"].get("message", meta["finish_reason"]["type"]) for meta in metas})
    print(
        f"[{metas[0]['prompt_tokens']} tokens in, {tokens} out, {seconds:.1f} s; {', '.join(endings)}]", file=sys.stderr
    )
    return results


@contextlib.contextmanager
def _explaining_the_wait(engine: "Engine") -> Iterator[None]:
    """In a terminal, says so if the compiler is what a long wait is for."""
    done = threading.Event()

    def watch() -> None:
        while sys.stderr.isatty() and not done.wait(_PATIENCE):
            if engine.get_server_info()["programs_pending"]:
                print(_COMPILING, file=sys.stderr)
                return

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _has_own_prompt(arguments: argparse.Namespace) -> bool:
    return arguments.prompt is not None or arguments.prompt_file not in (None, "/dev/stdin")


def _read_prompt(arguments: argparse.Namespace) -> str:
    if (text := arguments.prompt) is None:
        name = arguments.prompt_file or "Standard input"
        if arguments.prompt_file is None and (sys.stdin is None or sys.stdin.isatty()):
            raise InvalidArgumentError(
                "There is no prompt. Pass --prompt, --prompt-file or --interactive, or pipe one in."
            )
        try:
            text = _decode(sys.stdin.buffer.read() if arguments.prompt_file is None else Path(name).read_bytes(), name)
        except OSError as error:
            raise InvalidArgumentError(
                f"--prompt-file {name} cannot be read: {error.strerror}. Check the path."
            ) from None
    if not text:
        raise InvalidArgumentError(
            "The prompt is empty. Pass --prompt, --prompt-file or --interactive, or pipe one in."
        )
    return text


def _read_piped() -> str:
    """What was piped in beside a prompt. A pipe that a parent process only left open gives nothing."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    try:
        with contextlib.suppress(io.UnsupportedOperation):  # A stream in memory is always ready.
            if not select.select([sys.stdin], [], [], _PIPE_WAIT_SECONDS)[0]:
                print("Standard input is open but has sent nothing, so it is not read.", file=sys.stderr)
                return ""
        text = _decode(sys.stdin.buffer.read(), "Standard input")
    except OSError:  # `nohup` leaves one that cannot be read.
        return ""
    return text if text.strip() else ""


def _decode(data: bytes, name: str) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise InvalidArgumentError(f"{name} is not UTF-8 ({error}). Save it as UTF-8.") from None
    if "\0" in text:
        raise InvalidArgumentError(f"{name} holds NUL bytes, as binary files do. Save it as UTF-8.")
    # Editors and `echo` end the last line; the model would take that as part of the prompt.
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")


def _read_turn() -> str | None:
    """The next line that is not blank, or None at the end of input."""
    if edits := sys.stdin.isatty() and sys.stdout.isatty():
        import readline  # noqa: F401  # Importing it gives `input` editing and history.
    while True:
        try:
            if not edits:  # The prompt must stay out of a file that takes the answers.
                print("> ", end="", file=sys.stderr, flush=True)
            if (line := input("> " * edits)).strip():
                return line.removesuffix("\r")
        except KeyboardInterrupt:
            if not edits:
                raise
            print()
        except EOFError:
            print(file=sys.stderr)
            return None


if __name__ == "__main__":
    sys.exit(cli.run(main))
