"""What we take from JAX's private side is still there, and still does what we need."""

import jax
import jax.numpy as jnp
import pytest
import triton
import triton.language as tl
from jax._src.lib import _jax
from jax.interpreters import partial_eval

from jaxserve import jax_internals
from jaxserve.kernels.triton.launch import launch

STORE_METHODS = (
    *("key_value_set", "key_value_set_bytes", "key_value_dir_get", "key_value_delete"),
    *("blocking_key_value_get_bytes", "get_live_nodes"),
)


def test_the_distributed_state_and_its_store():
    state = jax_internals.distributed_state()
    assert (state.client, state.num_processes, state.process_id) == (None, 1, 0)
    assert not [name for name in STORE_METHODS if not hasattr(_jax.DistributedRuntimeClient, name)]


def test_backends_are_initialized_once_a_device_is_used():
    jax.devices()
    assert jax_internals.backends_are_initialized() is True


@triton.jit
def copy_kernel(x, out):
    tl.store(out, tl.load(x))


def test_a_program_with_a_triton_call_can_be_pruned():
    def copy(x):
        return launch(copy_kernel, [x], outputs=[jax.ShapeDtypeStruct(x.shape, x.dtype)], grid=(1,))

    pruned, used = partial_eval.dce_jaxpr(jax.make_jaxpr(copy)(jnp.ones(1)).jaxpr, [True])
    assert used == [True] and "triton_kernel_call" in str(pruned)


@pytest.mark.parametrize("keep", [False, True])
def test_an_unused_argument_is_donated_only_if_it_is_kept(keep):
    def double(spare, x):
        return 2 * x

    function, spare = jax_internals.keep_unused_arguments(double) if keep else double, jnp.zeros(4)
    assert jax.jit(function, donate_argnums=0)(spare, jnp.ones(4)).tolist() == [2] * 4
    assert spare.is_deleted() == keep
