"""Tiny checkpoints that read images of any size, with transformers' image processors beside them."""

import copy
import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import tokenizers
import torch
import transformers
from huggingface_hub import hf_hub_download
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.fixtures import randomize
from tests.models import derived

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
START, MARK, END = 157, 158, 159
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
QWEN_TOWER = {"depth": 3, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 48}
QWEN_TOWER |= {"num_position_embeddings": 25, "patch_size": 2, "deepstack_visual_indexes": [0, 2]}
QWEN_IDS = {"vision_start_token_id": START, "image_token_id": MARK, "vision_end_token_id": END, "video_token_id": 999}
GEMMA_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 12, "patch_size": 2}
GEMMA_TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 3 * 280}
SIGLIP = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
SIGLIP |= {"image_size": 12, "patch_size": 2}


class Reader(NamedTuple):
    oracle: transformers.PreTrainedModel
    prepare: Callable
    """From ids with one `MARK` for each image, and the images, to the whole ids and the processor's arrays."""

    def logits(self, ids, arrays):
        ids, arrays = torch.tensor(np.atleast_2d(ids)), {name: torch.tensor(value) for name, value in arrays.items()}
        types = {} if "Idefics" in type(self.oracle.config).__name__ else {"mm_token_type_ids": (ids == MARK).long()}
        return self.oracle(ids, **arrays, **types, use_cache=False).logits


def _saved(oracle, processor, folder, names, counts_of):
    oracle.save_pretrained(folder)
    processor.save_pretrained(folder)

    def prepare(ids, images):
        if not images:
            return ids, {}
        arrays = processor(images, return_tensors="np")
        counts = iter(counts_of(arrays))
        whole = [each for id_ in ids for each in [id_] * (next(counts) if id_ == MARK else 1)]
        return whole, {name: np.asarray(arrays[name]) for name in ("pixel_values", *names)}

    return Reader(oracle, prepare)


def save_qwen(family, folder, *, tied=False, **changes):
    like = {"Qwen3VL": "Qwen3", "Qwen3VLMoe": "Qwen3Moe"}.get(family, family)
    rope = {"rope_theta": 300.0, "mrope_section": [4, 2, 1], "partial_rotary_factor": 1 if like != family else 0.75}
    text = copy.deepcopy(derived.BASE | derived.SETTINGS[like] | {"rope_parameters": rope} | changes)
    tower = QWEN_TOWER | {"out_hidden_size": text["hidden_size"]}
    config = getattr(transformers, f"{family}Config")(
        text_config=text, vision_config=tower, tie_word_embeddings=tied, **QWEN_IDS
    )
    oracle = randomize(getattr(transformers, f"{family}ForConditionalGeneration")(config))
    with torch.no_grad():
        oracle.model.visual.patch_embed.proj.weight /= 6
    processor = Qwen2VLImageProcessorPil(patch_size=2, size={"shortest_edge": 64, "longest_edge": 420}, **COLOURS)
    return _saved(oracle, processor, folder, ["image_grid_thw"], lambda arrays: arrays["image_grid_thw"].prod(1) // 4)


def save_gemma4(text, tower, folder):
    ids = {"boi_token_id": START, "image_token_id": MARK, "eoi_token_id": END}
    text = copy.deepcopy(derived.BASE | text | {"pad_token_id": 3})
    config = transformers.Gemma4Config(text_config=text, vision_config=GEMMA_TOWER | tower, **ids)
    oracle = randomize(transformers.Gemma4ForConditionalGeneration(config))
    for name, bound in oracle.named_buffers():
        if name.endswith(("_min", "_max")):
            bound += 1.5 if name.endswith("_max") else -1.5
    for table in oracle.modules():  # PyTorch would give the pad id's rows no gradient, though images read them.
        table.padding_idx = None
    processor = Gemma4ImageProcessorPil(patch_size=2, max_soft_tokens=70)
    return _saved(oracle, processor, folder, ["image_position_ids"], lambda arrays: arrays["num_soft_tokens_per_image"])


def save_smolvlm(folder, family="Idefics3", **changes):
    """Its ids have a mark for each tile, so its images are not split here."""
    text = derived.BASE | {"model_type": "llama"} | changes
    config = getattr(transformers, f"{family}Config")(
        text_config=copy.deepcopy(text), vision_config=SIGLIP, image_token_id=MARK, pad_token_id=0
    )
    oracle = randomize(getattr(transformers, f"{family}ForConditionalGeneration")(config))
    sizes = {"size": {"longest_edge": 30}, "max_image_size": {"longest_edge": 12}}
    processor = Idefics3ImageProcessorPil(**sizes, do_image_splitting=False, **COLOURS)
    return _saved(oracle, processor, folder, [], lambda arrays: [9] * arrays["pixel_values"].shape[1])


def save_small_smolvlm(folder):
    """Random, under the published tokenizer and processor."""
    text = derived.BASE | {"model_type": "llama", "vocab_size": 49_280, "max_position_embeddings": 512}
    tower = SIGLIP | {"image_size": 512, "patch_size": 64}
    config = transformers.Idefics3Config(
        text_config=copy.deepcopy(text), vision_config=tower, image_token_id=49_190, scale_factor=4, pad_token_id=2
    )
    oracle = randomize(transformers.Idefics3ForConditionalGeneration(config))
    with torch.no_grad():
        oracle.model.vision_model.embeddings.patch_embedding.weight /= 14
    oracle.save_pretrained(folder)
    for file in ("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"):
        shutil.copyfile(hf_hub_download(SMOLVLM, file), folder / file)
    return folder


def save_tokenizer(folder):
    """A character for each token."""
    pieces = ["\n", *map(chr, range(32, 127))]
    pieces += [f"<unused{n}>" for n in range(START - len(pieces))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    backend.add_special_tokens(["<start>", "<mark>", "<end>"])
    template = "{% for part in messages[0].content %}{{ part.text if part.text else '<mark>' }}{% endfor %}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template).save_pretrained(folder)


READERS = {
    "Qwen3-VL": partial(save_qwen, "Qwen3VL", tied=True),
    "Qwen3-VL-MoE": partial(save_qwen, "Qwen3VLMoe", moe_intermediate_size=16),
    "Qwen3.5 with a tower": partial(save_qwen, "Qwen3_5", tied=True),
    "Qwen3.5-MoE with a tower": partial(save_qwen, "Qwen3_5Moe"),
    "Gemma 4, large, with a tower": partial(
        save_gemma4,
        derived.GEMMA4_LARGE | {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0},
        {"standardize": True},
    ),
    "Gemma 4, small, with a tower": partial(save_gemma4, derived.GEMMA4_SMALL, {"use_clipped_linears": True}),
    "Idefics3": save_smolvlm,
    "SmolVLM2": partial(save_smolvlm, family="SmolVLM"),
}
