"""The `jaxserve` command, which hands over to one of its subcommands."""

import difflib
import importlib
import sys

from jaxserve import cli

_COMMANDS = {
    "generate": ("generate", "Answer a prompt, or hold a conversation."),
    "serve": ("serve.__main__", "Serve a model over HTTP, with OpenAI's API."),
    "batch": ("batch", "Run or resume a file of requests."),
    "sidecar": ("sidecar.__main__", "Serve a model over gRPC."),
    "convert": ("convert", "Convert a checkpoint."),
    "train-draft": ("train_draft.__main__", "Train a draft that speeds a model up."),
}
_USAGE = "\n".join(
    [
        "usage: jaxserve COMMAND [flags]\n       jaxserve --version\n",
        *(f"  {name:<13}{help}" for name, (_, help) in _COMMANDS.items()),
        "\njaxserve COMMAND --help lists a command's flags.",
    ]
)


def main(argv: list[str] | None = None) -> int:
    match sys.argv[1:] if argv is None else argv:
        case [name, *flags] if name in _COMMANDS:
            return cli.run(lambda: importlib.import_module(f"jaxserve.{_COMMANDS[name][0]}").main(flags))
        case ["--version", *_]:
            print(cli.VERSION)
            return 0
        case ["-h" | "--help", *_]:
            print(_USAGE)
            return 0
        case [name, *_]:
            hint = next((f"Did you mean {close}?" for close in difflib.get_close_matches(name, _COMMANDS, 1)), None)
            print(f"error: Unknown command {name}. {hint or f'Use one of {", ".join(_COMMANDS)}.'}", file=sys.stderr)
        case _:
            print(_USAGE, file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
