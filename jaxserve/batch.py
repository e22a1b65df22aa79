"""Runs a file of requests through a model. The same command resumes the job."""

import argparse
import contextlib
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

import jaxserve
from jaxserve import cli
from jaxserve.api.admission import RequestLimits
from jaxserve.api.options import EngineOptions
from jaxserve.jobs.causes import Causes
from jaxserve.jobs.check import check_rows
from jaxserve.jobs.errors import JobStoppedError, StorageError
from jaxserve.jobs.rows import Input
from jaxserve.jobs.runner import Job, Summary
from jaxserve.jobs.tables import parameters_among

FAILED_ROWS = 3


def _parser() -> argparse.ArgumentParser:
    parser = cli.Parser("batch", __doc__)
    parser.add_argument("-i", "--input", required=True, metavar="PATH", help="A JSONL, CSV, Parquet or Arrow file.")
    parser.add_argument("-o", "--output", metavar="PATH", help="The JSONL file that gets the results.")
    parser.add_argument("--check", action="store_true", help="Report the rows that would fail. Loads no weights.")
    parser.add_argument(
        "--shard", type=_shard, default=(0, 1), metavar="I/N", help="Run every Nth row, from row I. I starts at 0."
    )
    parser.add_argument("--retry-failed", action="store_true", help="Rerun the failed rows, corrected or not.")
    cli.add_engine_flags(parser, needs_model=False)
    return parser


def _shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)) or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} must be I/N with I from 0 to N - 1, such as 0/4")
    return int(match[1]), int(match[2])


def main(argv: list[str] | None = None) -> int:
    arguments = (parser := _parser()).parse_args(argv)
    options = cli.given(arguments, EngineOptions)
    if arguments.check:
        return _check(arguments, options)
    if missing := [
        flag for flag, given in (("--model", "model_path" in options), ("-o", arguments.output)) if not given
    ]:
        parser.error(f"the following arguments are required: {', '.join(missing)}")
    if options.get("node_rank"):  # Rank 0 has the files. The others never get past the engine's constructor.
        jaxserve.Engine(**options)
    stop = threading.Event()
    try:
        files = arguments.input, arguments.output
        with Job(*files, shard=arguments.shard, retry_failed=arguments.retry_failed, stop=stop) as job:
            _name_parameters(job.columns)
            with jaxserve.Engine(**options) as engine, _stopping_on_sigterm(stop), _progress(job.causes) as show:
                summary = job.run(engine, on_progress=show)
    except JobStoppedError:
        return 128 + signal.SIGTERM
    except StorageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    if not summary.finished:
        return 128 + signal.SIGTERM
    return FAILED_ROWS if summary.failed else 0


def _check(arguments: argparse.Namespace, options: dict[str, Any]) -> int:
    """It takes the flags of the real run, so that the same command serves for both. The output is not touched."""
    parsed, limits = EngineOptions.parse(options) if options else None, RequestLimits()
    source = Input(Path(arguments.input), limits, threading.Event())
    _name_parameters(source.columns)
    rows, tokens, causes = check_rows(source, arguments.shard, parsed, limits)
    rest = f"the others have {tokens:,} tokens in." if parsed else "pass --model to check lengths and chats too."
    print(f"{rows:,} rows checked: {causes.rows:,} would fail; {rest}", *causes.describe(), sep="\n")
    return FAILED_ROWS if causes.rows else 0


def _name_parameters(columns: list[str]) -> None:
    if used := parameters_among(columns):
        print(f"These columns are parameters of the requests: {', '.join(used)}.", file=sys.stderr)


@contextlib.contextmanager
def _stopping_on_sigterm(stop: threading.Event) -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, lambda *_: stop.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextlib.contextmanager
def _progress(causes: Causes) -> Iterator[Callable[[Summary], None]]:
    """Shows a bar, and at the end a summary, however the job ends."""
    bar: tqdm | None = None
    first = last = Summary()
    started = time.monotonic()

    def show(summary: Summary) -> None:
        nonlocal bar, first, last
        if bar is None:
            pause = 0.1 if sys.stderr.isatty() else 30  # A log file gets few updates.
            bar = tqdm(total=summary.total, initial=summary.done, unit=" rows", mininterval=pause, maxinterval=60)
            first = summary
        bar.set_postfix_str(f"{summary.failed:,} failed", refresh=False)
        bar.update(summary.done - bar.n)
        last = summary

    try:
        yield show
    finally:
        if bar is not None:
            bar.close()
            print(_describe(first, last, time.monotonic() - started, causes), file=sys.stderr)


def _describe(first: Summary, last: Summary, seconds: float, causes: Causes) -> str:
    text = (
        f"{last.done:,} of {last.total:,} rows done: {last.failed:,} failed, {last.cut:,} cut by length; "
        f"{last.prompt_tokens:,} tokens in, {last.completion_tokens:,} out. "
        f"This run: {last.done - first.done:,} rows in {seconds:.1f} s, "
        f"{(last.completion_tokens - first.completion_tokens) / seconds:,.0f} tokens/s out."
    )
    text = "\n".join([text, *causes.describe()])
    if not last.finished:
        return f"{text}\nRun the same command to resume."
    return f"{text}\n--retry-failed reruns the failed rows, which you may correct first." if last.failed else text


if __name__ == "__main__":
    sys.exit(cli.run(main))
