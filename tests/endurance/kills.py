"""Kills a batch job 300 times: `python -m tests.endurance.kills`.

It fails unless the output then has each id once, with the answer of a run that was never killed.
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from jaxserve import batch
from tests.jobs.files import SMALL, answers, id_rows, read, write

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["jaxserve.batch", "jaxserve.engine.engine"])  # Imports are most of a start.


def command(*arguments):
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    sys.exit(batch.main(list(arguments)))


def run(folder, output, kill_when=lambda: False):
    """The exit code."""
    options = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    files = [f"--model={folder}", f"--input={folder.parent / 'in'}", f"--output={output}"]
    (process := PROCESSES.Process(target=command, args=[*files, *options, "--skip-tokenizer-init"])).start()
    while process.is_alive() and not kill_when():
        time.sleep(0.002)
    process.kill()
    process.join()
    return process.exitcode


def main():
    from tests.fixtures import save_llama  # The runners import this module, and need no PyTorch.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--rows", type=int, default=20_000)
    arguments, chance = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        model, source, unbroken, output = (Path(scratch, name) for name in ("model", "in", "unbroken", "out"))
        save_llama(model)
        write(source, id_rows(arguments.rows))
        assert run(model, unbroken) == 0
        output.touch()
        killed, start_seconds = 0, 1.0
        for size in sorted(chance.sample(range(unbroken.stat().st_size), arguments.kills)):
            goal, started = max(size, output.stat().st_size), time.monotonic()
            if chance.random() < 0.25:  # While it loads the model, or reads what the last run left.
                moment = started + chance.random() * start_seconds
                code = run(model, output, lambda moment=moment: time.monotonic() > moment)
            else:
                code = run(model, output, lambda goal=goal: output.stat().st_size > goal)
                start_seconds = time.monotonic() - started
            assert code in (0, -signal.SIGKILL), code
            killed += code != 0
            print(f"{killed} kills, {output.stat().st_size / unbroken.stat().st_size:.1%} written", flush=True)
        assert run(model, output) == 0, [row for row in read(output) if row["error"]]
        assert answers(output) == answers(unbroken)
        print(f"After {killed} kills, each of {len(answers(output)):,} ids is there once, with the same answer.")


if __name__ == "__main__":
    main()
