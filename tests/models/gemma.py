"""Tiny Gemma 3 checkpoints, with a tokenizer and a processor, all saved by transformers."""

import numpy as np
import PIL.Image
import tokenizers
import torch
import transformers
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

from tests.fixtures import TINY, randomize

TEXT = TINY | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "sliding_window": 12,
    "query_pre_attn_scalar": 11,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 900.0},
    },
}
VISION = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 24, "patch_size": 4, "vision_use_head": False}
START, END, PLACEHOLDER, COUNT = 158, 159, 160, 9  # As in some published checkpoints, the last is past the vocabulary.
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ '<start_of_image>' if p.type == 'image' else p.text }}{% endfor %}{% endif %}\n"
    "{% endfor %}"
)


def save_gemma_text(folder, **changes):
    oracle = randomize(transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**TEXT | changes)))
    oracle.save_pretrained(folder)
    return oracle


def save_gemma(folder, original_format=True, **changes):
    ids = {"boi_token_index": START, "eoi_token_index": END, "image_token_index": PLACEHOLDER}
    config = transformers.Gemma3Config(
        text_config=TEXT | changes, vision_config=VISION, mm_tokens_per_image=COUNT, **ids
    )
    oracle = randomize(transformers.Gemma3ForConditionalGeneration(config))
    oracle.save_pretrained(folder, save_original_format=original_format)
    processor().save_pretrained(folder)
    return oracle


def processor():
    """A character for each token, except that newlines merge."""
    pieces = ["\n", "\n\n", "\n\n\n", *map(chr, range(32, 127))]
    pieces += [f"<unused{n}>" for n in range(START - len(pieces))]
    model = tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, [("\n", "\n"), ("\n\n", "\n")])
    backend = tokenizers.Tokenizer(model)
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    backend.add_special_tokens(list(names.values()))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=names)
    images = Gemma3ImageProcessorPil(
        size={"height": 24, "width": 24},
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.2, 0.3, 0.4],
        pan_and_scan_min_crop_size=16,
        pan_and_scan_max_num_crops=4,
        pan_and_scan_min_ratio_to_activate=1.2,
    )
    return transformers.Gemma3Processor(images, tokenizer, _TEMPLATE, image_seq_length=COUNT)


def picture(seed, width=30, height=28):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def oracle_with_images(oracle, inputs, more=()):
    """Logprobs for a processor's inputs and `more` tokens. Without token types, transformers would be purely causal."""
    ids = torch.tensor([[*inputs["input_ids"][0], *more]])
    pixels = torch.tensor(np.array(inputs["pixel_values"])) if "pixel_values" in inputs else None
    with torch.no_grad():
        logits = oracle(ids, pixel_values=pixels, token_type_ids=(ids == PLACEHOLDER).long(), use_cache=False).logits
    return logits[0].log_softmax(-1).numpy()
