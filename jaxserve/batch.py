"""Runs a file of OpenAI-format requests through a model. The same command resumes the job."""

import argparse
import contextlib
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

import jaxserve
from jaxserve import cli
from jaxserve.engine.options import EngineOptions
from jaxserve.jobs.errors import JobStoppedError, StorageError
from jaxserve.jobs.runner import Job, Summary

FAILED_ROWS = 3


def _parser() -> argparse.ArgumentParser:
    parser = cli.Parser("batch", __doc__)
    parser.add_argument("-i", "--input", required=True, metavar="PATH", help="A JSONL file, one request on each line.")
    parser.add_argument("-o", "--output", required=True, metavar="PATH", help="The JSONL file that gets the results.")
    parser.add_argument(
        "--shard", type=_shard, default=(0, 1), metavar="I/N", help="Run every Nth row, from row I. I starts at 0."
    )
    parser.add_argument("--retry-failed", action="store_true", help="Remove the output's error rows, and rerun them.")
    cli.add_engine_flags(parser)
    return parser


def _shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)) or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} must be I/N with I from 0 to N - 1, such as 0/4")
    return int(match[1]), int(match[2])


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    options = cli.given(arguments, EngineOptions)
    if options.get("node_rank"):  # Rank 0 has the files. The others never get past the engine's constructor.
        jaxserve.Engine(**options)
    stop = threading.Event()
    try:
        with (
            Job(arguments.input, arguments.output, shard=arguments.shard, stop=stop) as job,
            jaxserve.Engine(**options) as engine,
            _stopping_on_sigterm(stop),
            _progress() as show,
        ):
            summary = job.run(engine, retry_failed=arguments.retry_failed, on_progress=show)
    except JobStoppedError:
        return 128 + signal.SIGTERM
    except StorageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    if not summary.finished:
        return 128 + signal.SIGTERM
    return FAILED_ROWS if summary.failed else 0


@contextlib.contextmanager
def _stopping_on_sigterm(stop: threading.Event) -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, lambda *_: stop.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[Summary], None]]:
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
            print(_describe(first, last, time.monotonic() - started), file=sys.stderr)


def _describe(first: Summary, last: Summary, seconds: float) -> str:
    text = (
        f"{last.done:,} of {last.total:,} rows done: {last.failed:,} failed, {last.cut:,} cut by length; "
        f"{last.prompt_tokens:,} tokens in, {last.completion_tokens:,} out. "
        f"This run: {last.done - first.done:,} rows in {seconds:.1f} s, "
        f"{(last.completion_tokens - first.completion_tokens) / seconds:,.0f} tokens/s out."
    )
    if not last.finished:
        return f"{text}\nRun the same command to resume."
    return f"{text}\nEach failed row gives its cause in `error`. --retry-failed reruns them." if last.failed else text


if __name__ == "__main__":
    sys.exit(cli.run(main))
