"""The drafts that have checkpoints of their own, by the name that a config gives in `architectures`."""

from jaxserve.models.drafts.base import Draft
from jaxserve.models.drafts.dflash import DFlash, DFlash2
from jaxserve.models.drafts.eagle import EAGLE3_ARCHITECTURE, Eagle, Eagle3
from jaxserve.models.drafts.gemma4 import Gemma4Assistant

DRAFTS: dict[str, tuple[str, type[Draft]]] = {
    "LlamaForCausalLM": ("EAGLE", Eagle),  # With `draft_vocab_size`, it is EAGLE-3.
    "LlamaForCausalLMEagle": ("EAGLE", Eagle),
    EAGLE3_ARCHITECTURE: ("EAGLE3", Eagle3),
    "Eagle3LlamaForCausalLM": ("EAGLE3", Eagle3),
    "Eagle3Speculator": ("EAGLE3", Eagle3),
    "Eagle3DraftModel": ("EAGLE3", Eagle3),
    "DFlashDraftModel": ("DFLASH", DFlash),
    "DFlash2DraftModel": ("DFLASH", DFlash2),
    "Gemma4AssistantForCausalLM": ("NEXTN", Gemma4Assistant),
}
"""Each with its `speculative_algorithm`. A NextN layer goes by its target's name."""
