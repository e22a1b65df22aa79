"""Each of our parsers as a function of bytes. It must return, or raise one of our errors."""

import contextlib
import json
import threading

from jaxserve.api.admission import RequestLimits
from jaxserve.checkpoint.io.safetensors import read_header
from jaxserve.checkpoint.io.torch_files import read_torch_file
from jaxserve.checkpoint.load import Checkpoint
from jaxserve.errors import JaxserveError
from jaxserve.jobs.rows import Input
from jaxserve.openai.errors import BODY_FAULTS
from jaxserve.openai.requests import Translator
from jaxserve.text.parsers.answer import AnswerParser
from jaxserve.text.parsers.formats import call_formats
from jaxserve.text.parsers.reasoning import Reasoning
from jaxserve.text.tools import Tools

FORMATS = call_formats(":opensource")
_PROPERTIES = {"text": {"type": "string"}, "count": {"type": "integer"}, "more": {"type": ["array", "object", "null"]}}
_TOOL = {"type": "function", "function": {"name": "get", "parameters": {"type": "object", "properties": _PROPERTIES}}}
_FUNCTIONS = Tools.parse([_TOOL], None, None).functions
_VALUES = [None, True, 0, 1, -1, 3, 7, 2**31 - 1, 2**70, 0.5, 1e30, float("nan"), "", "yarn", [], [[]], [0], ["a"], {}]


def _written(folder, name, data):
    (path := folder / name).write_bytes(data)
    return path


def safetensors(data, folder):
    read_header(_written(folder, "model.safetensors", data))


def pickle(data, folder):
    read_torch_file(_written(folder, "pytorch_model.bin", data))


def gguf(data, folder):
    Checkpoint(_written(folder, "model.gguf", data)).splitter("float32", True)


def config(data, folder):
    """A config, a zero byte, and pairs of bytes that each name one of its values and what to put there."""
    text, _, edits = data.rpartition(b"\0")
    with contextlib.suppress(ValueError, RecursionError):
        places = list(_places(values := json.loads(text)))
        for place, value in zip(edits[:8:2], edits[1::2], strict=False) if places else ():
            holder, key = places[place % len(places)]
            holder[key] = _VALUES[value % len(_VALUES)]
        text = json.dumps(values).encode()
    _written(folder, "config.json", text)
    Checkpoint(folder).splitter("float32", True)


def _places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])


def batch(data, folder):
    source = Input(_written(folder, "input", data), limits := RequestLimits(), threading.Event())
    for row in source.rows(source.of_shard(0, 1)):
        with contextlib.suppress(*BODY_FAULTS):
            if row.problem is None:
                Translator("model", (), None, limits).translate(row.url, row.body, 0)


def calls(data, _):
    """The first two bytes choose the format, and the size of the pieces."""
    kind, size = data[:2].ljust(2)
    reasoning = Reasoning("<think>", "</think>", "optional") if size % 2 else None
    parser = AnswerParser(reasoning, list(FORMATS.values())[kind % len(FORMATS)], _FUNCTIONS)
    text = data[2:].decode(errors="replace")
    for start in range(0, len(text) + 1, size + 1):
        for call in parser.feed(text[start : start + size + 1], last=start + size >= len(text)).calls:
            assert isinstance(json.loads(call["function"]["arguments"]), dict)


TARGETS = {each.__name__: each for each in (safetensors, pickle, gguf, config, batch, calls)}


def feed(name, data, folder):
    with contextlib.suppress(JaxserveError):
        TARGETS[name](data, folder)
