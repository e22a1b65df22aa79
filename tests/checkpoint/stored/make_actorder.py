"""Write `actorder.safetensors` beside this file. Needs compressed-tensors 0.13, which still had `actorder="group"`.

It holds one linear layer for each prefix, as that library packs it, and `expected`, as it decodes it in float32.
"""

from pathlib import Path

import torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file

ROWS, COLUMNS, GROUP = 48, 80, 16

torch.manual_seed(0)
tensors = {}
for bits, symmetric in ((4, True), (4, False), (8, True)):
    args = QuantizationArgs(num_bits=bits, group_size=GROUP, symmetric=symmetric, actorder="group")
    groups = (torch.randperm(COLUMNS) // GROUP).int()
    weight = torch.randn(ROWS, COLUMNS) * 0.04 * (1 + groups)
    scale, zero = calculate_qparams(*weight[:, groups.argsort()].view(ROWS, -1, GROUP).aminmax(dim=-1), args)
    given = {"weight_scale": scale, "weight_g_idx": groups}
    packed = given | PackedQuantizationCompressor().compress_weight(weight, scale, args, zero, groups)
    packed["expected"] = PackedQuantizationCompressor().decompress_weight(packed, args)
    tensors |= {f"{bits}, {symmetric}.{leaf}": tensor.contiguous() for leaf, tensor in packed.items()}
save_file(tensors, Path(__file__).with_name("actorder.safetensors"))
