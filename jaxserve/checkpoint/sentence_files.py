"""What a checkpoint's sentence-transformers files declare. A setting that is not built is refused, not ignored."""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxserve.checkpoint.io.lazy import read_whole
from jaxserve.checkpoint.io.safetensors import read_header
from jaxserve.checkpoint.io.source import Source
from jaxserve.checkpoint.io.torch_files import read_torch_file
from jaxserve.checkpoint.sentence_modules import Module, read_modules
from jaxserve.errors import CheckpointError
from jaxserve.models.classifier import DecoderClassifier
from jaxserve.models.config import Settings
from jaxserve.models.encoders.base import CrossEncoder, EncoderModel
from jaxserve.models.encoders.pooling import DENSE_ACTIVATIONS, MODES, SCORE_ACTIVATIONS, Dense, Pooling, normalize
from jaxserve.models.labels import Labels, named_activation
from jaxserve.models.layers.decoder import Decoder

ACTIVATION_KEYS = {"sentence_transformers", "sbert_ce_default_activation_function"}
"""Of `config.json`."""
_MODEL_FILE, _TRANSFORMER_FILE = "config_sentence_transformers.json", "sentence_bert_config.json"
_MODE_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
"""The older spelling of `MODES`, one flag for each."""
_UNSUPPORTED = (
    *("query_length", "document_length", "query_expansion", "processing_kwargs"),
    *("tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"),
)


@dataclass(frozen=True)
class Declared:
    pooling: Pooling
    activation: str | None
    """What a classifier's or a reranker's logits go through; None for any other model."""
    max_length: int
    lower_case: bool
    cut_left: bool
    prompts: Mapping[str, str]
    default_prompt: str | None
    message_format: str | None
    """`flat` or `structured` if a text goes through the chat template, as a string or as a part."""
    answers: tuple[int, int] | None
    """The ids of yes and no, for a reranker whose logit is the difference of theirs."""
    template: str | None = None
    """For pairs, in place of the checkpoint's chat template."""


class _File:
    """A JSON object, which is empty if the file is not there."""

    def __init__(self, source: Source, name: str, required: bool = False) -> None:
        self._place = f"{source.name}: {name}"
        self._values = source.read_json(name) if required or source.has(name) else {}

    def get(self, key: str, kind: Any = object, default: Any = None) -> Any:
        if (value := self._values.get(key)) is None:
            return default
        if not isinstance(value, kind):
            raise self.refuse(key, f"of type {kind.__name__}")
        return value

    def count(self, key: str) -> int | None:
        if (value := self.get(key)) is not None and (type(value) not in (int, float) or not 1 <= value < 1e308):
            raise self.refuse(key, "a positive integer")
        return value and int(value)

    def choice(self, key: str, supported: Collection[str]) -> str | None:
        if (value := self.get(key, str)) is not None and value not in supported:
            raise self.refuse(key, f"one of {', '.join(supported) or 'the declared names, of which there are none'}")
        return value

    def refuse(self, key: str, expected: str) -> CheckpointError:
        return CheckpointError(
            f"{self._place} has {key} {self._values.get(key)!r}, but it must be {expected}. "
            "Correct the file, or choose another checkpoint."
        )


def read_for_decoder(source: Source, model: Decoder, overridden: Collection[str] = ()) -> Declared | None:
    """None if the checkpoint lists no modules."""
    return None if source.is_gguf or not source.has("modules.json") else read_declared(source, model, overridden)


def scores_by_answer(source: Source) -> bool:
    """Whether the checkpoint is a reranker that compares the logits of two tokens."""
    return not source.is_gguf and any(module.kind == "LogitScore" for module in read_modules(source) or ())


def read_declared(
    source: Source,
    model: EncoderModel | Decoder,
    overridden: Collection[str] = (),
    answers: tuple[int, int] | None = None,
) -> Declared:
    """`overridden` are the keys of `config.json` that the caller replaced, which come before any file.

    `answers` make a reranker of a decoder that lists no modules.
    """
    if isinstance(model, Decoder) and not model.headless and scores_by_answer(source):
        answers = _answers(source, model.config.vocab_size)
    whole, transformer = _File(source, _MODEL_FILE), _File(source, _TRANSFORMER_FILE)
    tokenizer = _File(source, "tokenizer_config.json")
    for key in _UNSUPPORTED:
        if transformer.get(key):
            raise transformer.refuse(key, "absent, since it is not supported")
    tasks = ("text-generation",) if answers else ("feature-extraction", "sequence-classification")
    transformer.choice("transformer_task", tasks)
    prompts = whole.get("prompts", dict, {})
    if not all(isinstance(text, str | None) for text in prompts.values()):
        raise whole.refuse("prompts", "an object of strings")

    message_format = _message_format(transformer)
    if isinstance(model, CrossEncoder | DecoderClassifier) or answers is not None:
        if answers is None:
            _later_modules(source, ["Transformer"])
        if message_format is not None and isinstance(model, CrossEncoder):
            raise transformer.refuse("modality_config", "without 'message', which is not supported for this model")
        if message_format == "structured":
            raise transformer.refuse("modality_config", "one whose message has the format flat, for pairs")
        if message_format and transformer.get("do_lower_case"):
            raise transformer.refuse("do_lower_case", "false for pairs that go through a chat template")
        labels = model.labels if isinstance(model, CrossEncoder | DecoderClassifier) else _one_label(model)
        pooling = Pooling((model.pooling if isinstance(model, CrossEncoder) else "lasttoken",), labels.count)
        activation = _activation(whole, labels, overridden)
    else:
        has_prefixes = any(prompts.values()) and message_format is None
        pooling = _pooling(source, model.config.hidden_size, whole.count("truncate_dim"), has_prefixes)
        activation = None
    positions = model.max_length if isinstance(model, EncoderModel) else model.config.rope.max_length
    limit = transformer.count("max_seq_length") or tokenizer.count("model_max_length") or positions
    return Declared(
        pooling=pooling,
        activation=activation,
        max_length=min(limit, positions),
        message_format=message_format,
        answers=answers,
        lower_case=transformer.get("do_lower_case", bool, False),
        cut_left=tokenizer.choice("truncation_side", ("left", "right")) == "left",
        prompts={name: text or "" for name, text in prompts.items()},
        default_prompt=whole.choice("default_prompt_name", prompts),
    )


def _message_format(transformer: _File) -> str | None:
    if (message := transformer.get("modality_config", dict, {}).get("message")) is None:
        return None
    if not isinstance(message, dict) or message.get("format") not in ("flat", "structured"):
        raise transformer.refuse("modality_config", "an object whose message has the format flat or structured")
    return message["format"]


def _later_modules(source: Source, first: list[str], later: tuple[str, ...] = ()) -> list[Module]:
    """Those of `modules.json` that follow the Transformer. It must list `first`, and then any of `later`."""
    if (modules := read_modules(source)) is None:
        return []
    kinds, rest = [module.kind for module in modules], f", then any of {' and '.join(later)}," * bool(later)
    if kinds[: len(first)] != first or set(kinds[len(first) :]).difference(later):
        raise CheckpointError(
            f"{source.name}: modules.json lists {', '.join(kinds) or 'nothing'}, but for this architecture only "
            f"{', '.join(first)}{rest} is supported. Choose another checkpoint."
        )
    if (folder := modules[0].folder) != ".":
        raise CheckpointError(
            f"{source.name}: modules.json puts the Transformer in {folder}, but it must be beside that file. "
            "Save the model again with a current sentence-transformers."
        )
    return modules[1:]


def _pooling(source: Source, hidden_size: int, dimensions: int | None, has_prompts: bool) -> Pooling:
    if not (modules := _later_modules(source, ["Transformer", "Pooling"], ("Dense", "Normalize"))):
        return Pooling(("mean",), hidden_size, dimensions=dimensions)
    file = _File(source, f"{modules[0].folder}/config.json", required=True)
    flagged = [mode for mode, flag in zip(MODES, _MODE_FLAGS, strict=True) if file.get(f"pooling_mode_{flag}", bool)]
    named = file.get("pooling_mode", default=flagged)
    modes = named if isinstance(named, list) else [named]
    if not modes or not all(mode in MODES for mode in modes):
        raise file.refuse("pooling_mode", f"one or more of {', '.join(MODES)}")
    if has_prompts and not file.get("include_prompt", bool, True):
        raise file.refuse("include_prompt", "true, since leaving a prompt out of the pooling is not supported")
    size, steps = len(modes) * hidden_size, list[Any]()
    for kind, folder in modules[1:]:
        file = _File(source, f"{folder}/config.json", required=kind == "Dense")
        for key in ("module_input_name", "module_output_name"):
            file.choice(key, ("sentence_embedding",))
        steps.append(_dense(source, folder, file, size) if kind == "Dense" else normalize)
        size = len(steps[-1].weight) if kind == "Dense" else size
    return Pooling(tuple(modes), size, tuple(steps), dimensions)


def _dense(source: Source, folder: str, file: _File, inputs: int) -> Dense:
    if file.count("in_features") != inputs:
        raise file.refuse("in_features", f"{inputs}, which the module before it gives")
    if (outputs := file.count("out_features")) is None:
        raise file.refuse("out_features", "a positive integer")
    path, adds_input = file.get("activation_function", str, "torch.nn.Tanh"), file.get("use_residual", bool, False)
    if not path.startswith("torch.") or (activation := path.rpartition(".")[2]) not in DENSE_ACTIVATIONS:
        raise file.refuse("activation_function", f"one of {', '.join(DENSE_ACTIVATIONS)} of torch.nn")
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (outputs, inputs)}
    shapes |= {"linear.bias": (outputs,)} if file.get("bias", bool, True) else {}
    shapes |= {"residual.weight": (outputs, inputs)} if adds_input and outputs != inputs else {}

    name, older = f"{folder}/model.safetensors", f"{folder}/pytorch_model.bin"
    name, read = (older, read_torch_file) if source.has(older) and not source.has(name) else (name, read_header)
    stored = read(source.fetch([name])[0])
    if (found := {key: tensor.shape for key, tensor in stored.items()}) != shapes:
        raise CheckpointError(
            f"{source.name}: {name} holds {found}, but its config.json implies {shapes}. Download it again."
        )
    arrays = {key: read_whole(stored[key]).astype(np.float32) for key in shapes}
    if not all(np.isfinite(array).all() for array in arrays.values()) or not arrays["linear.weight"].any():
        raise CheckpointError(
            f"{source.name}: {name} holds NaN, infinity or a matrix of only zeros. Download it again."
        )
    digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays.values())).hexdigest()
    return Dense(
        activation,
        adds_input,
        digest,
        arrays["linear.weight"],
        arrays.get("linear.bias"),
        arrays.get("residual.weight"),
    )


def _answers(source: Source, vocab_size: int) -> tuple[int, int]:
    [module] = _later_modules(source, ["Transformer", "LogitScore"])
    file = _File(source, f"{module.folder}/config.json", required=True)
    file.choice("module_input_name", ("causal_logits",))
    for key in ("true_token_id", "false_token_id"):
        if type(token := file.get(key)) is not int or not 0 <= token < vocab_size:
            raise file.refuse(key, f"an id below {vocab_size}")
    return file.get("true_token_id"), file.get("false_token_id")


def _one_label(model: Any) -> Labels:
    """Of a decoder with a head, which does not read them from its config."""
    return Labels(1, named_activation(Settings(json.loads(model.config_json))))


def _activation(whole: _File, labels: Labels, overridden: Collection[str]) -> str:
    path = labels.activation
    if not ACTIVATION_KEYS & set(overridden):
        path = whole.get("activation_fn", str, path)
    if path is None:
        return "Sigmoid" if labels.count == 1 else "Identity"
    if not path.startswith("torch.") or (name := path.rpartition(".")[2]) not in SCORE_ACTIVATIONS:
        raise CheckpointError(
            f"The activation {path} is not supported, only {', '.join(SCORE_ACTIVATIONS)} of torch.nn. For the logits, "
            """pass json_model_override_args='{"sentence_transformers": {"activation_fn": "torch.nn.Identity"}}'."""
        )
    return name
