"""Write the 4-bit fixtures beside this file, each packed and decoded by its format's own library.

Needs torch, transformers, accelerate, safetensors, compressed-tensors, bitsandbytes,
nvidia-modelopt, gptqmodel, autoawq and auto-gptq. Install the last two with `--no-deps`: only a few
of their Python modules are used. Everything runs on a CPU.

Each file holds one linear layer of 64 rows under the prefix `m.`, and `expected`, the weight as the
library decodes it in float32.
"""

import importlib.metadata
import importlib.util
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import save_file

ROWS, COLUMNS, GROUP = 64, 128, 32


def linear(dtype, columns=COLUMNS):
    """The same random layer on every call, with a different magnitude in each row."""
    torch.manual_seed(0)
    magnitudes = torch.linspace(0.04, 0.2, ROWS)[torch.randperm(ROWS), None]
    layer = torch.nn.Linear(columns, ROWS, bias=False, dtype=dtype)
    layer.weight.copy_(torch.randn(ROWS, columns) * magnitudes)
    return layer


def skip_init(*packages):
    """Register packages without running an `__init__` that needs an old transformers."""
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def awq():
    skip_init("awq")
    # Calibration is not used here, and its imports need `datasets` and an old transformers.
    sys.modules["awq.utils.calib_data"] = sys.modules["awq.quantize.scale"] = mock.Mock()
    from awq.modules.linear import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    layer = linear(torch.float16)
    settings = SimpleNamespace(w_bit=4, group_size=GROUP, zero_point=True)
    layer.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, layer.weight)
    packed = WQLinear_GEMM.from_linear(layer, 4, GROUP, scales=scales.T, zeros=zeros.T)
    expected = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP).T
    config = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": GROUP,
        "zero_point": True,
        "version": "gemm",
        "modules_to_not_convert": None,
    }
    return packed.state_dict(), expected, config


def gptq(desc_act):
    skip_init("auto_gptq")
    import transformers.pytorch_utils  # noqa: F401
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    layer = linear(torch.float16)
    solver = GPTQ(layer)
    solver.quantizer.configure(4, perchannel=True, sym=False)
    solver.add_batch(torch.randn(1, 4096, COLUMNS), None)
    with mock.patch("torch.cuda.synchronize"):  # Called even on a CPU.
        scales, zeros, g_idx = solver.fasterquant(group_size=GROUP, actorder=desc_act)
    assert zeros.min() > 0, "a zero point of 0 wraps around in the v1 format"
    packed = QuantLinear(4, GROUP, COLUMNS, ROWS, bias=False)
    packed.pack(layer, scales, zeros, g_idx)
    tensors = packed.state_dict()
    config = {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": GROUP,
        "sym": False,
        "desc_act": desc_act,
        "checkpoint_format": "gptq",
    }
    return tensors, packed.float()(torch.eye(COLUMNS)).T, config


def gptq_v2():
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig, Quantizer

    layer = linear(torch.float16)
    layer.weight[0, :GROUP].clamp_(min=0)  # A zero point of 0, which only this version can hold.
    quantizer = Quantizer(QuantizeConfig(bits=4, group_size=GROUP, sym=False))
    quantizer.configure(perchannel=True)
    quantizer.find_params(groups := layer.weight.float().view(-1, GROUP), weight=True)
    layer.weight.data = quantizer.quantize(groups).view(ROWS, COLUMNS).half()
    scales, zeros = quantizer.scale.view(ROWS, -1), quantizer.zero.view(ROWS, -1)
    assert zeros.min() == 0
    packed = TorchLinear(
        bits=4, group_size=GROUP, sym=False, desc_act=False, in_features=COLUMNS, out_features=ROWS, bias=False
    )
    packed.pack_original(layer, scales, zeros, torch.arange(COLUMNS, dtype=torch.int32) // GROUP)
    tensors = {key: getattr(packed, key) for key in ("qweight", "qzeros", "scales", "g_idx")}
    packed.scales = packed.scales.float()
    packed.post_init()
    config = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False, "checkpoint_format": "gptq_v2"}
    return tensors, packed.dequantize_weight().T, config


def nf4(double, columns=COLUMNS):
    import bitsandbytes as bnb
    from transformers import BitsAndBytesConfig

    packed = bnb.nn.Linear4bit(columns, ROWS, bias=False, quant_type="nf4", compress_statistics=double)
    packed.weight.data = linear(torch.bfloat16, columns).weight.data
    tensors = packed.to("cpu").state_dict()
    stored = {name: tensor for name, tensor in tensors.items() if name != "weight"}
    state = bnb.functional.QuantState.from_dict(stored, device="cpu")
    state.dtype = torch.float32
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=double,
        bnb_4bit_compute_dtype="bfloat16",
    )
    return tensors, bnb.functional.dequantize_4bit(tensors["weight"], state), config.to_dict()


def nvfp4():
    # ModelOpt decorates an unrelated function with `torch.jit.script`, which new torch lacks.
    with mock.patch("torch.jit.script", lambda function: function, create=True):
        from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scale, scale_2 = NVFP4QTensor.quantize(linear(torch.bfloat16).weight.data, 16)
    tensors = {
        "weight": packed._quantized_data,
        "weight_scale": scale,
        "weight_scale_2": scale_2,
        # Activations get their scale by the same rule as weights: max|x| / (6 * 448).
        "input_scale": NVFP4QTensor.get_weights_scaling_factor_2(torch.randn(COLUMNS)),
    }
    expected = packed.dequantize(torch.float32, scale=scale, double_scale=scale_2, block_sizes={-1: 16})
    return tensors, expected, {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}


def compressed(kind):
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import NVFP4PackedCompressor, PackedQuantizationCompressor
    from compressed_tensors.compressors.base import compress_module
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    if kind == "nvfp4":
        scheme = ct.preset_name_to_scheme("NVFP4", ["Linear"])
    else:
        weights = ct.QuantizationArgs(num_bits=4, group_size=GROUP, symmetric=kind == "sym")
        scheme = ct.QuantizationScheme(targets=["Linear"], weights=weights)
    layer = linear(torch.bfloat16)
    ct.initialize_module_for_quantization(layer, scheme)
    global_scale = None
    if kind == "nvfp4":
        global_scale = generate_gparam(*layer.weight.float().aminmax())
        layer.weight_global_scale.copy_(global_scale)
        layer.input_global_scale.copy_(generate_gparam(*torch.randn(COLUMNS).aminmax()))
    low, high = layer.weight.view(ROWS, -1, scheme.weights.group_size).aminmax(dim=-1)
    scale, zero = calculate_qparams(low, high, scheme.weights, global_scale)
    layer.weight_scale.copy_(scale)
    layer.weight_zero_point.copy_(zero)
    compress_module(layer)
    tensors = layer.state_dict()

    wide = {**tensors, "weight_scale": tensors["weight_scale"].float()}
    if kind == "nvfp4":
        # `decompress` works in the unpacker's dtype, which defaults to bfloat16.
        with mock.patch.object(unpack_fp4_from_uint8, "__defaults__", (torch.float32,)):
            expected = NVFP4PackedCompressor.decompress(wide, scheme)["weight"]
    else:
        expected = PackedQuantizationCompressor.decompress(wide, scheme)["weight"]
    config = ct.QuantizationConfig(
        config_groups={"group_0": scheme},
        format=scheme.format,
        quantization_status="compressed",
        ignore=["lm_head"],
    )
    return tensors, expected, config.model_dump(mode="json")


FIXTURES = {
    "awq": ("autoawq", awq),
    "gptq": ("auto-gptq", lambda: gptq(desc_act=False)),
    "gptq_desc_act": ("auto-gptq", lambda: gptq(desc_act=True)),
    "gptq_v2": ("gptqmodel", gptq_v2),
    "nf4": ("bitsandbytes", lambda: nf4(double=False)),
    "nf4_double": ("bitsandbytes", lambda: nf4(double=True)),
    "nf4_nested_blocks": ("bitsandbytes", lambda: nf4(double=True, columns=576)),  # Two and a quarter.
    "nvfp4": ("nvidia-modelopt", nvfp4),
    "compressed_sym": ("compressed-tensors", lambda: compressed("sym")),
    "compressed_asym": ("compressed-tensors", lambda: compressed("asym")),
    "compressed_nvfp4": ("compressed-tensors", lambda: compressed("nvfp4")),
}


@torch.no_grad()
def write(name):
    package, make = FIXTURES[name]
    tensors, expected, config = make()
    weight = linear(torch.float32, expected.shape[1]).weight
    assert expected.dtype == torch.float32
    assert (expected - weight).norm() < 0.15 * weight.norm()
    tensors = {f"m.{key}": tensor for key, tensor in tensors.items()} | {"expected": expected}
    save_file(
        {key: tensor.contiguous() for key, tensor in tensors.items()},
        Path(__file__).with_name(f"{name}.safetensors"),
        metadata={
            "quantization_config": json.dumps(config),
            "made_by": f"{package} {importlib.metadata.version(package)}",
        },
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or FIXTURES:
        write(name)
