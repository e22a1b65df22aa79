"""A new user's first runs: from the wheel, outside the checkout, with only the dependencies that it declares."""

import json
import os
import socket
import subprocess
import sys
import sysconfig
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from jaxserve.client import Client
from tests.fixtures import greedy, oracle_logits, save_llama
from tests.jobs.files import SMALL, bodies, read, write
from tests.models.gemma import processor
from tests.test_package import build_wheel, copy_checkout

pytestmark = pytest.mark.slow

REPO, COMMIT = "org/model", "a" * 40
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
GENERATE = ["-m", "jaxserve.generate", "--raw", "--prompt=abc", "--max-new-tokens=1", "--json", *FLAGS]


def required_by(distribution, extra, found):
    for needed in map(Requirement, distribution.requires or ()):
        if needed.marker is None or needed.marker.evaluate({"extra": extra}):
            for own in ("", *needed.extras):
                if (key := (metadata.distribution(needed.name).name, own)) not in found:
                    found.add(key)
                    required_by(metadata.distribution(needed.name), own, found)
    return found


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The unpacked wheel, beside links to what it requires. Nothing is downloaded."""
    folder = tmp_path_factory.mktemp("site")
    with zipfile.ZipFile(build_wheel(copy_checkout(tmp_path_factory.mktemp("checkout")))) as wheel:
        wheel.extractall(folder)
    required = required_by(metadata.Distribution.at(next(folder.glob("*.dist-info"))), "", set())
    installed = Path(sysconfig.get_path("purelib"))
    for top in {file.parts[0] for name, _ in required for file in metadata.files(name)} - {"..", "__pycache__"}:
        (folder / top).symlink_to(installed / top)
    assert not (folder / "torch").exists()
    return folder


class User:
    """Has a model in the hub's cache, a hub that refuses connections, and a home that cannot be written."""

    def __init__(self, site, folder, closed_port):
        self.folder, cached = folder, folder / "hub" / "models--org--model"
        oracle, saved = save_llama(cached / "snapshots" / COMMIT), processor()
        saved.save_pretrained(cached / "snapshots" / COMMIT)
        self.next_ids = [int(oracle_logits(oracle, saved.tokenizer("abc").input_ids)[-1].argmax())]
        (cached / "refs").mkdir()
        (cached / "refs" / "main").write_text(COMMIT)
        (folder / "file").touch()
        self.environment = {
            **{name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ},
            "PYTHONPATH": str(site),
            "HOME": str(folder / "file" / "home"),  # File modes would not stop root.
            "HF_HUB_CACHE": str(folder / "hub"),
            "HF_ENDPOINT": f"http://127.0.0.1:{closed_port}",
        }

    def start(self, *arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-S", *arguments], cwd=self.folder, env=self.environment, **pipes)

    def run(self, *arguments, code=0):
        out, err = (process := self.start(*arguments)).communicate()
        assert process.returncode == code and "Traceback" not in err, err
        return out, err


@pytest.fixture
def user(site, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield User(site, tmp_path, closed.getsockname()[1])


def files_in(package):
    paths = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(package): path.read_bytes() for path in paths}


def test_a_git_url_installs_what_the_wheel_holds(site, tmp_path):
    """A clone has only what git tracks, and must bring back the links to kernels, models and sharding."""
    checkout = copy_checkout(tmp_path / "checkout")
    identity = ["-c", "user.name=jaxserve", "-c", "user.email=jaxserve@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "--message=Add the source"]):
        subprocess.run(["git", *arguments], cwd=checkout, check=True)
    install = ["-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target=installed"]
    subprocess.run([sys.executable, *install, f"git+{checkout.as_uri()}"], cwd=tmp_path, check=True)
    installed = files_in(tmp_path / "installed" / "jaxserve")
    assert Path("kernels/tuning.json") in installed and installed == files_in(site / "jaxserve")


def test_the_four_commands(user, tmp_path):
    out, err = user.run(*GENERATE, "--model", REPO)
    assert json.loads(out)["output_ids"] == user.next_ids
    assert err.count("Set JAXSERVE_CACHE_DIR") == 1

    user.run("-m", "jaxserve.convert", "--model", REPO, "--output", "converted")
    write(tmp_path / "in", [{"prompt": "abc", "return_token_ids": True, **greedy(1)}])
    user.run("-m", "jaxserve.batch", "--model", "converted", "-i", "in", "-o", "out", *FLAGS)
    assert bodies(read(tmp_path / "out"))[0]["choices"][0]["token_ids"] == user.next_ids

    with user.start("-m", "jaxserve.sidecar", "--model", REPO, "--port=0", "--jobs-dir=jobs", *FLAGS) as server:
        try:
            with Client(json.loads(server.stdout.readline())["address"]) as client:
                client.wait_until_ready(120)
                assert client.generate("abc", greedy(1))[0].output_ids == user.next_ids
        finally:
            server.terminate()
    assert server.returncode == 0


def test_a_script_is_quiet_and_repairs_a_damaged_compile_cache(user, tmp_path):
    user.environment["HOME"] = str(tmp_path)
    script = f"""
import jaxserve
with jaxserve.Engine({REPO!r}, **{SMALL}) as engine:
    print(engine.generate("abc", {greedy(1)})["output_ids"], engine.get_server_info()["compilations"])
"""
    first = user.run("-c", script)
    programs = sorted((tmp_path / ".cache" / "jaxserve").iterdir())
    assert programs and first == (f"{user.next_ids} {len(programs)}\n", "")
    for index, program in enumerate(programs):
        program.write_bytes(program.read_bytes()[: 40 * index])
    assert [user.run("-c", script) for _ in range(2)] == [first, (f"{user.next_ids} 0\n", "")]


def test_a_model_that_is_not_cached_gets_one_message(user):
    _, err = user.run(*GENERATE, "--model", "org/other", code=2)
    assert "not in the local cache" in err and err.count("\n") == 1
