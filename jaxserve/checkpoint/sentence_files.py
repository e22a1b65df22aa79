"""What a checkpoint's sentence-transformers files declare. A setting that is not built is refused, not ignored."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from jaxserve.checkpoint.sentence_modules import read_modules
from jaxserve.checkpoint.source import Source
from jaxserve.errors import CheckpointError
from jaxserve.models.bert import BertForSequenceClassification, BertModel
from jaxserve.models.pooling import MODES, SCORE_ACTIVATIONS, Pooling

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
    """What a classifier's logits go through; None for any other model."""
    max_length: int
    lower_case: bool
    cut_left: bool
    prompts: Mapping[str, str]
    default_prompt: str | None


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


def read_declared(source: Source, model: BertModel, overridden: Collection[str] = ()) -> Declared:
    """`overridden` are the keys of `config.json` that the caller replaced, which come before any file."""
    whole, transformer = _File(source, _MODEL_FILE), _File(source, _TRANSFORMER_FILE)
    tokenizer = _File(source, "tokenizer_config.json")
    for key in _UNSUPPORTED:
        if transformer.get(key):
            raise transformer.refuse(key, "absent, since it is not supported")
    transformer.choice("transformer_task", ("feature-extraction", "sequence-classification"))
    prompts = whole.get("prompts", dict, {})
    if not all(isinstance(text, str | None) for text in prompts.values()):
        raise whole.refuse("prompts", "an object of strings")

    if isinstance(model, BertForSequenceClassification):
        _module_folders(source, [["Transformer"]])
        pooling, activation = Pooling(("cls",)), _activation(whole, model, overridden)
    else:
        pooling, activation = _pooling(source, whole.count("truncate_dim"), any(prompts.values())), None
    limit = transformer.count("max_seq_length") or tokenizer.count("model_max_length") or model.max_length
    return Declared(
        pooling=pooling,
        activation=activation,
        max_length=min(limit, model.max_length),
        lower_case=transformer.get("do_lower_case", bool, False),
        cut_left=tokenizer.choice("truncation_side", ("left", "right")) == "left",
        prompts={name: text or "" for name, text in prompts.items()},
        default_prompt=whole.choice("default_prompt_name", prompts),
    )


def _module_folders(source: Source, supported: list[list[str]]) -> dict[str, str]:
    """The folder of each module in `modules.json`, whose kinds must be one of the `supported` sequences."""
    if (modules := read_modules(source)) is None:
        return {}
    if (kinds := [module.kind for module in modules]) not in supported:
        raise CheckpointError(
            f"{source.name}: modules.json lists {', '.join(kinds) or 'nothing'}, but for this architecture only "
            f"{' or '.join(', '.join(sequence) for sequence in supported)} is supported. Choose another checkpoint."
        )
    if (folder := modules[0].folder) != ".":
        raise CheckpointError(
            f"{source.name}: modules.json puts the Transformer in {folder}, but it must be beside that file. "
            "Save the model again with a current sentence-transformers."
        )
    return dict(modules)


def _pooling(source: Source, dimensions: int | None, has_prompts: bool) -> Pooling:
    folders = _module_folders(source, [["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]])
    if not folders:
        return Pooling(dimensions=dimensions)
    file = _File(source, f"{folders['Pooling']}/config.json", required=True)
    flagged = [mode for mode, flag in zip(MODES, _MODE_FLAGS, strict=True) if file.get(f"pooling_mode_{flag}", bool)]
    named = file.get("pooling_mode", default=flagged)
    modes = named if isinstance(named, list) else [named]
    if not modes or not all(mode in MODES for mode in modes):
        raise file.refuse("pooling_mode", f"one or more of {', '.join(MODES)}")
    if has_prompts and not file.get("include_prompt", bool, True):
        raise file.refuse("include_prompt", "true, since leaving a prompt out of the pooling is not supported")
    if "Normalize" in folders:
        for key in ("module_input_name", "module_output_name"):
            _File(source, f"{folders['Normalize']}/config.json").choice(key, ("sentence_embedding",))
    return Pooling(tuple(modes), "Normalize" in folders, dimensions)


def _activation(whole: _File, model: BertForSequenceClassification, overridden: Collection[str]) -> str:
    path = model.score_activation
    if not {"sentence_transformers", "sbert_ce_default_activation_function"} & set(overridden):
        path = whole.get("activation_fn", str, path)
    if path is None:
        return "Sigmoid" if model.labels == 1 else "Identity"
    if not path.startswith("torch.") or (name := path.rpartition(".")[2]) not in SCORE_ACTIVATIONS:
        raise CheckpointError(
            f"The activation {path} is not supported, only {', '.join(SCORE_ACTIVATIONS)} of torch.nn. For the logits, "
            """pass json_model_override_args='{"sentence_transformers": {"activation_fn": "torch.nn.Identity"}}'."""
        )
    return name
