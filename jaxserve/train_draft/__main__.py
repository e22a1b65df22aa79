"""Has a model write its own training text, trains an EAGLE-3 draft on it, and times that on held-out prompts."""

import argparse
import json
import shlex
import shutil
import sys
from pathlib import Path

import jaxserve
from jaxserve import cli
from jaxserve.api import checks
from jaxserve.api.options import MAX_DRAFTS, EngineOptions

_ENGINE_FLAGS = (
    *("model_path", "revision", "tokenizer_path", "chat_template", "json_model_override_args", "dtype", "quantization"),
    *("device", "kernel_backend", "tp_size", "ep_size", "mem_fraction_static", "max_total_tokens", "log_level"),
)


def _parser() -> argparse.ArgumentParser:
    parser = cli.Parser("train-draft", __doc__)
    add = parser.add_argument
    add("--output", required=True, metavar="FOLDER", help="For the draft. Until it is done, FOLDER.work holds the run.")
    add("--overwrite", action="store_true", help="Replace a draft that is there.")
    add("--prompts", type=Path, metavar="FILE", help="A batch job's input, or a .txt file with one prompt a line.")
    add("--raw", action="store_true", help="Continue a prompt as it is, without the chat template.")
    add("--answers", type=int, metavar="N", help="Texts to train on. 12,288 on an accelerator, and 512 on a CPU.")
    add("--length", type=int, metavar="N", help="Tokens in each. 384 on an accelerator, and 160 on a CPU.")
    add("--epochs", type=int, metavar="N", help="Passes over them. 5 on an accelerator, and 3 on a CPU.")
    add("--speculative-num-steps", dest="drafts", type=int, default=5, metavar="N", help="The most in a round, or 5.")
    add("--seed", type=int, default=0, metavar="N", help="Of the texts and of the training.")
    add("--json", action="store_true", help="Print the figures as one line of JSON.")
    cli.add_engine_flags(parser, only=_ENGINE_FLAGS)
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    for name, least, most in (("answers", 1, 10**7), ("length", 32, 8192), ("epochs", 1, 1000), ("seed", 0, 2**31)):
        if (value := getattr(arguments, name)) is not None:
            checks.integer(f"--{name}", value, least, most)
    drafts = checks.integer("--speculative-num-steps", arguments.drafts, 1, MAX_DRAFTS)
    keywords = cli.given(arguments, EngineOptions)

    from jaxserve.checkpoint.export.output import Output
    from jaxserve.train_draft import fitting, prompts, texts, trial
    from jaxserve.train_draft.work import Plan, Work

    with Output(arguments.output, arguments.overwrite) as output:
        reader = prompts.Reader(EngineOptions.parse(keywords), raw=arguments.raw)
        given = None if arguments.prompts is None else reader.from_file(arguments.prompts)
        with jaxserve.Engine(**keywords) as engine:
            plan = Plan.of(engine.get_server_info(), arguments, given)
            work = Work(arguments.output, plan)
            training, held_out = texts.prompts_for(engine, reader, given, plan, work)
            if not work.draft.exists():
                answers = texts.answers_to(engine, training, plan, work)
                engine.release_memory_occupation()
                fitting.fit(engine.model, answers, plan, work)
        figures = trial.measure(keywords, work.draft, drafts, held_out, plan.length // 3)
        files = list(work.draft.iterdir())
        with output.writing(sum(file.stat().st_size for file in files)) as folder:
            for file in files:
                shutil.copyfile(file, folder / file.name)
        work.remove()
    print(json.dumps(figures._asdict()) if arguments.json else figures.report())
    flags = f"--speculative-draft-model-path {shlex.quote(arguments.output)} --speculative-num-steps {drafts}"
    print(f"To serve with it, add: --speculative-algorithm EAGLE3 {flags}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(cli.run(main))
