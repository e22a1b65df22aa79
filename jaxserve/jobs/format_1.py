"""An engine's identity as records of format 1 state it, so that one can be checked before it is rewritten.

That format hashed a sample of each file, when the job began and not when the model was loaded.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxserve.errors import CheckpointError
from jaxserve.jobs.errors import JobError
from jaxserve.jobs.identity import digest

if TYPE_CHECKING:
    from jaxserve.engine.engine import Engine

_MODEL_FILES = (
    *("*.safetensors", "pytorch_model*.bin", "*.index.json", "jaxserve.json", "orbax/**/*", "[0-9]*_*/*"),
    *("*config*.json", "modules.json", "tokenizer.*", "special_tokens_map.json", "chat_template.*"),
)
_BLOCK, _BLOCKS = 4096, 1024


def as_format_1(engine: "Engine", identity: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    from jaxserve.checkpoint.fingerprint import gguf_parts

    info, files = engine.get_server_info(), engine._served.files
    older = {name: value for name, value in identity.items() if name not in ("updated_weights", "embedding_length")}
    try:
        if scales := info["quantization_param_path"]:
            older["quantization_param_path"] = digest(Path(scales).expanduser().read_text("latin-1"))
        if not info["commit"]:
            found = {file for pattern in _MODEL_FILES for file in files.path.glob(pattern) if file.is_file()}
            own = sorted(file for file in found if not file.name.endswith(".job.json"))
            older["model"] = _sample(own if files.path.is_dir() else gguf_parts(files.path))
            files.check_unchanged()
    except (OSError, CheckpointError) as error:
        raise JobError(f"A job of format 1 is checked against the model's files, but: {error}") from None
    templates = engine.tokenizer and engine.tokenizer.chat_template
    if isinstance(templates, dict) and stored.get("chat_template") == (default := digest(templates.get("default"))):
        older["chat_template"] = default  # That release read no other from a file.
    if "tokenizer_path" in identity:
        digests = [digest(backend) for backend in _tokenizers(engine.tokenizer.backend_tokenizer.to_str())]
        older["tokenizer_path"] = stored["tokenizer_path"] if stored.get("tokenizer_path") in digests else digests[0]
    return older


def _tokenizers(text: str) -> list[Any]:
    """As it is, and as it was before `add_bos_token` put a step at its end."""
    backend = json.loads(text)
    steps = (backend["post_processor"] or {}).get("processors", [None])
    return [backend, backend | {"post_processor": steps[0] if steps else None}]


def _sample(files: Iterable[Path]) -> str:
    hashed = hashlib.sha256()
    for file in files:
        with file.open("rb", 0) as stream:
            hashed.update(b"%d " % (size := file.stat().st_size))
            if size <= _BLOCK * _BLOCKS or file.suffix == ".json":
                hashed.update(stream.read())
                continue
            for block in range(_BLOCKS):
                hashed.update(os.pread(stream.fileno(), _BLOCK, (size - _BLOCK) * block // (_BLOCKS - 1)))
    return f"files {hashed.hexdigest()[:32]}"
