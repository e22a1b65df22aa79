"""How a decoder scores pairs when its checkpoint has no `modules.json` to say so."""

import dataclasses
import json
import re
from collections.abc import Collection

from jaxserve.checkpoint.io.source import Source
from jaxserve.checkpoint.sentence_files import Declared, read_declared
from jaxserve.checkpoint.tokenizer.tokenizer import Tokenizer
from jaxserve.models.classifier import DecoderClassifier
from jaxserve.models.layers.decoder import Decoder

_QWEN3_TEMPLATE = (
    "{% set usual = 'Given a web search query, retrieve relevant passages that answer the query' %}"
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "{% for role, label in (('system', 'Instruct'), ('query', 'Query'), ('document', 'Document')) %}"
    "<{{ label }}>: {{ messages | selectattr('role', 'eq', role) | map(attribute='content') | first | default(usual) }}"
    "{{ '' if loop.last else '\\n' }}{% endfor %}"
    "{{ '<|im_end|>\\n<|im_start|>assistant\\n<think>\\n\\n</think>\\n\\n' }}"
)
"""The prompt that Qwen3-Reranker was trained on."""


def infer_reranker(
    source: Source, model: Decoder, tokenizer: Tokenizer | None, overridden: Collection[str]
) -> Declared | None:
    """None if it does not. Nothing in its config tells Qwen3-Reranker from another Qwen3, so any of them does."""
    template = None if tokenizer is None else tokenizer.pretrained.chat_template
    takes_pairs = isinstance(template, str) and all(
        re.search(f"""['"]{role}['"]""", template) for role in ("query", "document")
    )
    if isinstance(model, DecoderClassifier):
        declared = read_declared(source, model, overridden)
        return dataclasses.replace(declared, message_format="flat") if takes_pairs else declared
    if tokenizer is None or model.headless:
        return None
    yes, no, turn = map(tokenizer.pretrained.backend_tokenizer.token_to_id, ("yes", "no", "<|im_start|>"))
    is_qwen3 = turn is not None and "Qwen3ForCausalLM" in json.loads(model.config_json)["architectures"]
    if not (takes_pairs or is_qwen3) or yes is None or no is None:
        return None
    declared = read_declared(source, model, overridden, (yes, no))
    return dataclasses.replace(declared, message_format="flat", template=None if takes_pairs else _QWEN3_TEMPLATE)
