"""What can be shown of TPUs and of older GPUs without having one."""

import importlib
import pkgutil

import jax
import jax.numpy as jnp
import pytest
from jax.interpreters import partial_eval

from benchmarks.common.shapes import SHAPES, config_folder
from jaxserve.api.options import EngineOptions
from jaxserve.checkpoint.load import Checkpoint
from jaxserve.engine.memory_plan import fit_model, open_draft
from jaxserve.engine.step.catalogue import to_warm_up
from jaxserve.engine.step.programs.state import Shapes
from jaxserve.engine.step.programs.trunk import TRUNK
from jaxserve.engine.step.programs.variants import ENCODE_IMAGES
from jaxserve.kernels import triton as triton_kernels
from jaxserve.kernels.ops import Ops
from jaxserve.kernels.tuning import Tuning
from jaxserve.sharding.devices import DeviceMemory
from jaxserve.sharding.mesh import Layout
from tests.encoders import save_bert
from tests.models.variants import VARIANTS
from tests.sharding.layouts import WIDE, keywords

SIZES = {"max_total_tokens": 256, "max_running_requests": 4, "chunked_prefill_size": 64}


def planned(folder, architecture=None, **given):
    """An accelerator's shapes, on the references or on the kernels for an `architecture`."""
    options = EngineOptions.parse({"model_path": folder, "load_format": "dummy", **SIZES | given})
    checkpoint = Checkpoint(folder, quantization=options.quantization)
    model, drafter, limits = fit_model(
        checkpoint, open_draft(checkpoint, options), options, DeviceMemory(2**37, 2**37), on_cpu=False
    )
    ops = Ops()
    if architecture:
        ops = Ops(tuple({need.op for need in model.kernel_needs}), Tuning.for_architecture(architecture))
    if options.enable_deterministic_inference:
        ops = Ops((*ops.tuned, "fixed_product", "fixed_sum"), ops.tuning.with_fixed_orders(), deterministic=True)
    return Shapes(model, drafter, ops, Layout.of(options.sizes), limits), limits


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in WIDE),
        ("llama", {"quantization": "int8", "kv_cache_dtype": "fp8_e4m3", "speculative_algorithm": "NGRAM"}),
        ("deepseek v3", {"quantization": "fp8", **keywords(8, 4, 2)}),
    ],
    ids=str,
)
@pytest.mark.quick_for(family=["llama"])
def test_a_step_lowers_for_a_tpu(family, options, tmp_path):
    WIDE[family](tmp_path)
    shapes, _ = planned(tmp_path, **options)
    largest = {program: max(program.sizes(shapes)) for program, _ in to_warm_up(shapes)}
    # The head's programs are the same for every family.
    for program in (each for each in largest if options or each.weights):
        text = program.sized(shapes, largest[program]).trace().lower(lowering_platforms=("tpu",)).as_text()
        assert not any(call in text for call in ("callback", "triton", "mosaic_gpu", "cudnn")), program.name


def test_an_encoders_step_lowers_for_a_tpu(tmp_path):
    save_bert(tmp_path)
    model, ids = Checkpoint(tmp_path).build_encoder("auto", False), jax.ShapeDtypeStruct((64,), jnp.int32)
    traced = jax.jit(lambda model, ids, lengths: model.packed(ids, ids, lengths, Ops())).trace(model, ids, ids)
    assert "stablehlo.dot_general" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_a_step_with_triton_kernels_can_be_pruned():
    """JAX prunes every program before it lowers it, by a rule that jax-triton gives for its calls."""
    with config_folder(SHAPES["llama-3.1-8b"] | {"num_hidden_layers": 1}) as folder:
        shapes, _ = planned(folder, "sm_80")
    whole = TRUNK.sized(shapes, 1).trace().jaxpr.jaxpr
    pruned, used = partial_eval.dce_jaxpr(whole, [True] * len(whole.outvars))
    assert all(used) and str(pruned).count("triton_kernel_call") == str(whole).count("triton_kernel_call") > 0


@pytest.mark.slow
def test_every_triton_kernel_compiles_for_ampere_at_published_widths(compile_for, tmp_path):
    """The harness also checks each kernel's shared memory against the smallest of those cards.

    The delta net, sparse attention and the fixed orders take small widths here, and published ones in their own tests.
    """
    built = set()
    for shape, options in [
        ("llama-3.1-8b-fp8", {"kv_cache_dtype": "fp8_e4m3"}),
        ("llama-3.1-8b-awq", {}),
        ("deepseek-v2-lite", {}),
        ("deepseek-v2-lite-block-fp8", {}),
        ("gemma-3-4b", {"dtype": "float32"}),
    ]:
        config = SHAPES[shape] if "gemma" in shape else SHAPES[shape] | {"num_hidden_layers": 2}
        with config_folder(config) as folder:
            shapes, limits = planned(folder, "sm_80", **options, chunked_prefill_size=512, max_total_tokens=512)
        for program, size in [(TRUNK, 1), (TRUNK, limits.chunk), *[(ENCODE_IMAGES, 1)] * ("gemma" in shape)]:
            sized = program.sized(shapes, size)
            built |= {kernel.name for kernel in compile_for(80, sized.function, *sized.arguments)}
    for family, options in [
        ("Qwen3_5", {}),
        ("DeepseekV32", {}),
        ("Mixtral", {"enable_deterministic_inference": True}),
    ]:
        VARIANTS[family](tmp_path / family)
        shapes, limits = planned(tmp_path / family, "sm_80", **options)
        sized = TRUNK.sized(shapes, limits.chunk)
        built |= {kernel.name for kernel in compile_for(80, sized.function, *sized.arguments)}
    sizes = (1, 1, 64, 6144), (1, 64, 4096), (4, 16, 4096), (6144, 4, 16)
    adapted = *(jax.ShapeDtypeStruct(size, "bfloat16") for size in sizes), jax.ShapeDtypeStruct((1, 64), "int32")
    add_low_rank = Ops(("add_low_rank",), Tuning.for_architecture("sm_80"))["add_low_rank"]
    built |= {kernel.name for kernel in compile_for(80, lambda *each: add_low_rank(*each, gate=None), *adapted)}
    names = [module.name for module in pkgutil.iter_modules(triton_kernels.__path__)]
    modules = [importlib.import_module(f"{triton_kernels.__name__}.{name}") for name in names]
    built |= {"sorted_rows_kernel", "quantize_kernel"}  # They serve only Hopper's grouped matmul.
    assert built == {name for module in modules for name in vars(module) if name.endswith("_kernel")}
