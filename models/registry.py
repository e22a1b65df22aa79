"""Which family serves which `architectures` entry of a config."""

import functools
import importlib.metadata
from collections.abc import Mapping
from typing import Any

from jax.typing import DTypeLike

from jaxserve.errors import CheckpointError
from jaxserve.models.classifier import DecoderClassifier
from jaxserve.models.config import Settings
from jaxserve.models.decoders.families import FAMILIES, HEADLESS
from jaxserve.models.encoders.base import EncoderModel
from jaxserve.models.encoders.bert import BertForSequenceClassification, BertModel, Contriever
from jaxserve.models.encoders.modernbert import ModernBertForSequenceClassification, ModernBertModel
from jaxserve.models.encoders.mpnet import MPNetForSequenceClassification, MPNetModel
from jaxserve.models.encoders.roberta import RobertaForSequenceClassification, RobertaModel
from jaxserve.models.layers.decoder import Decoder

ENTRY_POINTS = "jaxserve.families"
"""The group in which another package names its own families, each by its architecture."""
ENCODERS: dict[str, type[EncoderModel]] = {
    "BertForSequenceClassification": BertForSequenceClassification,
    "BertModel": BertModel,
    "Contriever": Contriever,
    "ModernBertForMaskedLM": ModernBertModel,
    "ModernBertForSequenceClassification": ModernBertForSequenceClassification,
    "ModernBertModel": ModernBertModel,
    "MPNetForMaskedLM": MPNetModel,
    "MPNetForSequenceClassification": MPNetForSequenceClassification,
    "MPNetModel": MPNetModel,
    "RobertaForMaskedLM": RobertaModel,
    "RobertaForSequenceClassification": RobertaForSequenceClassification,
    "RobertaModel": RobertaModel,
    "XLMRobertaForMaskedLM": RobertaModel,
    "XLMRobertaForSequenceClassification": RobertaForSequenceClassification,
    "XLMRobertaModel": RobertaModel,
}
CLASSIFIERS = {f"{body.removesuffix('Model')}ForSequenceClassification": whole for body, whole in HEADLESS.items()}
"""A decoder with a classifier, and the architecture that has a head in its place."""


def decoder_family(architecture: str) -> type[Decoder] | None:
    """One of ours, or else one that an installed package declares."""
    if architecture in FAMILIES:
        return FAMILIES[architecture]
    if not (entries := list(importlib.metadata.entry_points(group=ENTRY_POINTS, name=architecture))):
        return None
    if len(targets := sorted({entry.value for entry in entries})) > 1:
        raise CheckpointError(f"{' and '.join(targets)} are both installed for {architecture}. Uninstall one.")
    try:
        family = entries[0].load()
    except Exception as error:  # Importing runs the package's code.
        raise CheckpointError(f"{targets[0]}, the family for {architecture}, cannot be imported: {error!r}") from error
    if not (isinstance(family, type) and issubclass(family, Decoder)):
        raise CheckpointError(f"{targets[0]}, the family for {architecture}, must be a subclass of Decoder.")
    return family


def build_model(config: Settings, dtype: DTypeLike) -> Decoder:
    """The model that `config` describes, with shapes in place of weights."""
    names = config.get("architectures")
    if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
        raise config.refuse("architectures", f"a list that names one of {', '.join(FAMILIES)}")
    config.expect(is_causal=True)
    for name in names:
        if family := decoder_family(name):
            return family.from_config(config, dtype)
        if name in HEADLESS:  # As if tied, so that there is no head to load.
            return _without_head(FAMILIES[HEADLESS[name]]).from_config(
                config.with_values(tie_word_embeddings=True), dtype
            )
        if name in CLASSIFIERS:
            return _with_classifier(FAMILIES[CLASSIFIERS[name]]).from_config(
                config.with_values(tie_word_embeddings=True), dtype
            )
    installed = sorted(importlib.metadata.entry_points(group=ENTRY_POINTS).names)
    raise CheckpointError(
        f"The architecture {', '.join(names)} is not supported. Choose a checkpoint of "
        f"{', '.join([*FAMILIES, *installed, *ENCODERS])}, or of one of those decoders without its head or with "
        f"a classifier. To add one, subclass Decoder in a package of your own and declare it in the entry-point group "
        f'"{ENTRY_POINTS}", as "Adding a model" in docs/architecture.md shows.'
    )


def encoder_family(config: Mapping[str, Any] | Settings) -> type[EncoderModel] | None:
    names = config.get("architectures")
    found = [ENCODERS[name] for name in map(str, names) if name in ENCODERS] if isinstance(names, list) else []
    return found[0] if found else None


@functools.cache
def _without_head(family: type[Decoder]) -> type[Decoder]:
    head = family.tensor_names["head"]

    class Headless(family):  # type: ignore[valid-type, misc]
        headless = True
        drafts = ()
        other_spellings = {rf"^(?!model\.|{head}\.)": "model.", **family.other_spellings}

        def ignores(self, tensor: str) -> bool:
            return tensor.startswith(f"{head}.") or super().ignores(tensor)

    Headless.__name__ = Headless.__qualname__ = f"Headless{family.__name__}"
    return Headless


@functools.cache
def _with_classifier(family: type[Decoder]) -> type[Decoder]:
    class Classifier(DecoderClassifier, _without_head(family)):  # type: ignore[misc]
        tensor_names = {**family.tensor_names, "score": "score"}
        other_spellings = family.other_spellings

    Classifier.__name__ = Classifier.__qualname__ = f"{family.__name__}Classifier"
    return Classifier
