"""Adapters that PEFT makes for the tiny checkpoints."""

import copy

import peft
import torch


def save_peft(folder, base, targets, seed=0, **settings):
    """Returns the adapted transformers model. B is random too, where PEFT would start it at zero."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, **settings}, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(base), config).eval()
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if "magnitude" in name or "modules_to_save" in name:
                tensor *= 1 + 0.3 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    return model


ATTENTION = r".*layers\.\d+\.self_attn\.\w*proj\w*"
EVERYTHING = r"(?!.*vision).*layers\.\d+\.(self_attn|mlp(\.shared_experts)?)\.\w*proj\w*"
