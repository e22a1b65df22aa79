"""A real Jupyter kernel, on this interpreter and this checkout, in which PyTorch cannot be imported."""

import contextlib
import os
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]


class Kernel:
    def __init__(self, client):
        self.client = client

    def run(self, source):
        """The outputs of a new cell. An error in it is raised."""
        cells = self.client.nb.cells
        cells.append(nbformat.v4.new_code_cell(source))
        return self.client.execute_cell(cells[-1], len(cells) - 1).outputs

    def shown(self, source):
        return self.run(source)[-1].data["text/plain"]


@contextlib.contextmanager
def start_kernel(folder):
    client = NotebookClient(nbformat.v4.new_notebook(), kernel_name="python3", timeout=300)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(folder / "ipython"), "JAX_PLATFORMS": "cpu"}
    environment.pop("JAX_NUM_CPU_DEVICES", None)
    with client.setup_kernel(cwd=folder, env=environment):
        kernel = Kernel(client)
        kernel.run("import sys; sys.modules['torch'] = None")
        yield kernel
