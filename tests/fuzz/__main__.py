"""Fuzzes one parser with atheris, which you install yourself: `python -m tests.fuzz TARGET [libFuzzer's flags]`.

It runs for ten minutes, and stops at an input that raises another error than ours, or takes 10 s or 2 GB. Once that is
mended, put the input in `found/`, under a name that starts with the target's.
"""

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["jaxserve"]):
    targets = importlib.import_module("tests.fuzz.targets")

name, *flags = sys.argv[1:]
with tempfile.TemporaryDirectory() as corpus, tempfile.TemporaryDirectory() as scratch:
    subprocess.run([sys.executable, "-m", "tests.fuzz.seeds", name, corpus], check=True)
    limits = ["-max_total_time=600", "-timeout=10", "-rss_limit_mb=2048"]
    atheris.Setup([sys.argv[0], *limits, *flags, corpus], lambda data: targets.feed(name, data, Path(scratch)))
    atheris.Fuzz()
