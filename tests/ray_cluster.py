"""The one way in which tests start Ray: in a process of its own, where it reaches nothing but loopback."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

SCRIPT = """
import json, sys, tempfile, ray
given = json.loads(sys.argv[1])
with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
    ray.init("local", num_cpus=3, num_gpus=0, include_dashboard=False, object_store_memory=10**8, _temp_dir=scratch)
    try:
{body}
    finally:
        ray.shutdown()
"""


def run_with_ray(body, given, home):
    """Runs the code `body`, which can read `given`. Returns what it prints."""
    # Without this file in its home, Ray asks the cloud metadata addresses where it is, even with usage reports off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | {
        "HOME": str(home),
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Loopback, on Linux too.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, each worker would build an environment.
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",  # By default a proxy that takes 15 s to start is killed.
    }
    command = [sys.executable, "-c", SCRIPT.format(body=textwrap.indent(body, " " * 8)), json.dumps(given)]
    ran = subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout
