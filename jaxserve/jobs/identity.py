"""What makes a job this job, and the record of it that lies beside the output."""

import hashlib
import json
import os
import re
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxserve.disk import sync
from jaxserve.jobs.errors import JobError, writing

if TYPE_CHECKING:
    from jaxserve.engine.engine import Engine

FORMAT = 1
_OPTIONS = ("dtype", "quantization", "kv_cache_dtype", "reasoning_parser", "random_seed", "skip_tokenizer_init")
_MODEL_FILES = (
    *("*.safetensors", "pytorch_model*.bin", "*.index.json", "jaxserve.json", "orbax/**/*", "[0-9]*_*/*"),
    *("*config*.json", "modules.json", "tokenizer.*", "special_tokens_map.json", "chat_template.*"),
)
_BLOCK, _BLOCKS = 4096, 1024
_known: "weakref.WeakKeyDictionary[Engine, dict[str, Any]]" = weakref.WeakKeyDictionary()


def model_identity(engine: "Engine") -> dict[str, Any]:
    """All that decides an engine's results. The files are read once, since the engine does not read them again."""
    if engine not in _known:
        _known[engine] = _describe(engine)
    info = engine.get_server_info()
    changed = {name: value for name in ("lora_adapters", "weight_version") if (value := info.get(name))}
    return _known[engine] | {name: value for name, value in changed.items() if value != "default"}


def _describe(engine: "Engine") -> dict[str, Any]:
    info, tokenizer = engine.get_server_info(), engine.tokenizer
    overrides, scales = info["json_model_override_args"], info["quantization_param_path"]
    template = tokenizer and tokenizer.chat_template
    identity = {
        "model": _model(info),
        **{name: info.get(name) for name in _OPTIONS},
        "load_format": "dummy" if info["load_format"] == "dummy" else None,
        "json_model_override_args": (json.loads(overrides) if isinstance(overrides, str) else overrides) or None,
        "quantization_param_path": scales and _digest(Path(scales).expanduser().read_text("latin-1")),
        "chat_template": _digest(template) if template else None,
        # An encoder cuts its texts to this. A decoder's follows from the memory, and may be raised to retry rows.
        "context_length": info["context_length"] if "pooling" in info else None,
    }
    if info["tokenizer_path"] not in (None, info["model_path"]):
        identity["tokenizer_path"] = _digest(json.loads(tokenizer.backend_tokenizer.to_str()))
    return json.loads(json.dumps(identity))


def _model(info: dict[str, Any]) -> str | None:
    path = Path(info["model_path"]).expanduser()
    if info["commit"]:  # One repository may hold several GGUF files.
        return " ".join(["commit", info["commit"], *path.parts[2:]])
    if path.is_dir():
        files = {file for pattern in _MODEL_FILES for file in path.glob(pattern) if file.is_file()}
        return _sample(sorted(file for file in files if not file.name.endswith(".job.json")))
    if path.is_file():
        split = re.fullmatch(r"(.*-)\d{5}(-of-(\d{5})\.gguf)", path.name)
        if split is None:
            return _sample([path])
        return _sample(path.with_name(f"{split[1]}{part:05}{split[2]}") for part in range(1, int(split[3]) + 1))
    if info["load_format"] == "dummy":
        return None
    raise JobError(f"{path} is gone, so the model that the engine loaded cannot be identified. Restore it.")


def _sample(files: Iterable[Path]) -> str:
    """Hashes each file's size and 4 MiB of it, evenly spread: all of a small file, and of any JSON file."""
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb", 0) as stream:
            digest.update(b"%d " % (size := file.stat().st_size))
            if size <= _BLOCK * _BLOCKS or file.suffix == ".json":
                digest.update(stream.read())
                continue
            for block in range(_BLOCKS):
                digest.update(os.pread(stream.fileno(), _BLOCK, (size - _BLOCK) * block // (_BLOCKS - 1)))
    return f"files {digest.hexdigest()[:32]}"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def record_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.job.json")


def check_record(output: Path, section: str, identity: dict[str, Any]) -> None:
    """Refuses an output whose record differs. A key that either side lacks counts as None."""
    path, remedy = record_path(output), "or choose another output"
    try:
        record = json.loads(path.read_bytes())
        if (version := record["format"]) == FORMAT:
            stored = dict(record[section])
    except FileNotFoundError:
        raise JobError(
            f"{output} is not empty, and no {path.name} lies beside it to say whose it is. Copy that too, {remedy}."
        ) from None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise JobError(f"{path} is damaged ({error!r}). Restore it, {remedy}.") from None
    if version != FORMAT:
        raise JobError(f"{path} has format {version!r}, and this version reads {FORMAT}. Upgrade jaxserve, {remedy}.")
    changes = [
        f"{name} was {json.dumps(stored.get(name))} and is now {json.dumps(identity.get(name))}"
        for name in {**identity, **stored}
        if stored.get(name) != identity.get(name)
    ]
    if changes:
        raise JobError(f"{output} belongs to another job: {'; '.join(changes)}. Undo the change to resume, {remedy}.")


def write_record(output: Path, **sections: dict[str, Any]) -> None:
    """Needs no rename: the record counts only once the output has a row, and by then it is synced."""
    with writing(path := record_path(output)):
        with path.open("w") as file:
            print(json.dumps({"format": FORMAT, **sections}, indent=2), file=file, flush=True)
            os.fsync(file.fileno())
        sync(path.parent)
