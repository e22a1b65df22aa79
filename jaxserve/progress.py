"""Progress bars: in a terminal or a notebook, and nowhere else."""

import importlib.util
import sys
from typing import Any


def progress_bar(total: int, description: str, **options: Any) -> Any:
    """It appears only for work that takes over a second, and leaves nothing behind."""
    in_notebook = "ipykernel" in sys.modules
    module = "tqdm.auto" if in_notebook and importlib.util.find_spec("ipywidgets") else "tqdm"
    shown = {"disable": False if in_notebook else None, "leave": False, "delay": 1}
    return importlib.import_module(module).tqdm(total=total, desc=description, **shown, **options)
