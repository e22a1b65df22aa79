"""Three ways to exercise a kernel through its JAX wrapper: on a GPU, interpreted, or only compiled."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from jax.experimental.pallas import mosaic_gpu as plgpu
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter as triton_interpreter
from triton.runtime.interpreter import InterpretedFunction

from jaxserve.kernels.mosaic import hopper
from jaxserve.kernels.triton import launch, splits
from jaxserve.kernels.tuning import Tuning

SHARED_MEMORY = {90: 227 * 1024, 80: 99 * 1024}  # The second is the least of any card from Ampere on.
_ONE_AT_A_TIME = threading.Lock()
_POISON = {"int32": -(2**30), "uint8": 0xFF}  # Bytes hold FP8, in which that is NaN.
_POINTERS = {
    "float32": "*fp32",
    "float16": "*fp16",
    "bfloat16": "*bf16",
    "int32": "*i32",
    "uint16": "*u16",
    "uint8": "*u8",
    "int8": "*i8",
}


def _types(arrays):
    return [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]


def _interpreted_launch(kernel, inputs, *, updated=(), outputs=(), grid, warps=4, stages=1, **constants):
    def on_host(*arrays):
        # Poisoned, so that an element which the kernel leaves unwritten shows.
        fresh = [np.full(out.shape, _POISON.get(out.dtype.name, np.nan), out.dtype) for out in outputs]
        tensors = [torch.from_numpy(np.array(array)) for array in (*arrays, *fresh)]
        with _ONE_AT_A_TIME, np.errstate(all="ignore"):
            InterpretedFunction(kernel.fn)[grid](*tensors, **constants)
        return [tensor.numpy() for tensor in tensors[len(inputs) :]]

    return jax.pure_callback(on_host, _types([*updated, *outputs]), *inputs, *updated)


def _as_halves(words, dtype):
    return jax.lax.bitcast_convert_type(words, dtype).reshape(len(words), -1)


def _convert_float(values, source, target, rounding, usual=triton_interpreter._convert_float):
    """Triton's own loses the carry when it rounds up to a power of two."""
    if (source, target) == (tl.float32, tl.float8e4nv):
        return values.astype(jnp.float8_e4m3fn).view(np.uint8)
    return usual(values, source, target, rounding)


@pytest.fixture
def interpreter(monkeypatch):
    """Runs kernels in the two interpreters. Triton's is right for float32 and float16 but not for bfloat16."""
    monkeypatch.setattr(launch, "launch", _interpreted_launch)
    monkeypatch.setattr(triton.JITFunction, "__call__", lambda self, *a, **k: InterpretedFunction(self.fn)(*a, **k))
    monkeypatch.setattr(triton_interpreter, "_convert_float", _convert_float)
    # These only say when kernels run, or are written for the GPU's registers.
    monkeypatch.setattr(splits, "gdc_launch_dependents", lambda: None)
    monkeypatch.setattr(hopper, "wait_for_earlier_kernels", lambda: None)
    monkeypatch.setattr(hopper, "start_next_kernel", lambda: None)
    monkeypatch.setattr(hopper, "as_halves", _as_halves)
    monkeypatch.setattr(hopper, "start_fp8_product", lambda spent, left, right: hopper.scores(left, right))
    monkeypatch.setattr(hopper, "here", lambda sums: sums)
    monkeypatch.setattr(hopper, "multiply_add", lambda values, factor, offsets: values * factor + offsets)
    # The interpreter patches the language in place, and does not undo all of it.
    before = {
        scope: dict(vars(scope))
        for scope in (tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base)
    }
    with jax.default_device(jax.devices("cpu")[0]), plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()):
        yield
    for scope, names in before.items():
        for name, value in list(vars(scope).items()):
            if name not in names:
                delattr(scope, name)
            elif value is not names[name]:
                setattr(scope, name, names[name])


@pytest.fixture(params=["interpreted", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernel_dtype(request):
    """Runs the test in the interpreter, and on a GPU. Gives the 16-bit type to use, and a tolerance for it."""
    if request.param == "gpu":
        return jnp.bfloat16, 1e-2
    request.getfixturevalue("interpreter")
    return jnp.float16, 2e-3


@pytest.fixture
def tuning():
    return Tuning.for_device(jax.devices()[0]) if jax.default_backend() == "gpu" else Tuning.for_architecture("sm_90")


@pytest.fixture
def compile_for(monkeypatch):
    """`compile_for(90, function, *types)` builds every kernel that `function` launches, and returns them."""

    monkeypatch.setenv("DISABLE_PTXAS_OPT", "1")  # The assembler still checks a kernel, in a fraction of the time.

    def build(capability, function, *arguments):
        built = []

        def compiling_launch(kernel, inputs, *, updated=(), outputs=(), grid, warps=4, stages=1, **constants):
            arrays = [*inputs, *updated, *outputs]
            signature = {
                name: _POINTERS[array.dtype.name] for name, array in zip(kernel.arg_names, arrays, strict=False)
            }
            aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(arrays))}
            source = triton.compiler.ASTSource(
                kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned
            )
            options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
            built.append(triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options))
            assert built[-1].metadata.shared <= SHARED_MEMORY[capability]
            return [jnp.zeros(array.shape, array.dtype) for array in (*updated, *outputs)]

        monkeypatch.setattr(launch, "launch", compiling_launch)
        jax.eval_shape(lambda *traced: function(*traced), *arguments)
        return built

    return build


def leave_out_triton(monkeypatch):
    """For lowering without a GPU plugin. The Triton kernels have their own tests."""

    def placeholder(kernel, inputs, *, updated=(), outputs=(), **_):
        return [*updated, *(jnp.zeros(out.shape, out.dtype) for out in outputs)]

    monkeypatch.setattr(launch, "launch", placeholder)


def lower_for_hopper(monkeypatch, function, *types):
    """The program's text, with its Mosaic kernels lowered."""
    leave_out_triton(monkeypatch)
    return jax.jit(function).trace(*types).lower(lowering_platforms=("cuda",)).as_text()


def relative_error(got, want):
    """The worst row's error over its size. NaN fails any comparison."""
    got, want = (np.asarray(array, np.float64).reshape(len(array), -1) for array in (got, want))
    return (np.linalg.norm(got - want, axis=1) / np.maximum(np.linalg.norm(want, axis=1), 1e-6)).max()
