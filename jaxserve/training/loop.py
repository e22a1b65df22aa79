"""One jitted optax loop, for any parameters."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterable, Sized
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jaxserve.errors import InvalidArgumentError, JaxserveError
from jaxserve.progress import progress_bar
from jaxserve.training.identity import ResumeGuard

type Loss = Callable[[Any, Any, Any], jax.Array]

_SAVE_EVERY = 100
_CUBLAS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}  # Else XLA tunes every product.


def train[P](
    loss: Loss,
    params: P,
    optimizer: Any,
    batches: Iterable[Any],
    *,
    frozen: Any = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    save_every: int | None = None,
    memory: dict[str, Any] | None = None,
) -> tuple[P, list[float]]:
    """Takes an optax step on `loss(params, frozen, batch)` for each batch. Returns new parameters and each step's loss.

    `params` is a pytree or a module, and stays as it is. Its floats are trained, except a module's buffers. Pass the
    model as `frozen`: one that `loss` closes over would be compiled in as a constant.

    With `checkpoint_dir`, the state is saved every `save_every` steps (100) and at the end. The same call then resumes:
    it passes over the batches that are done, and refuses a state from other batches, parameters, model, optimizer or
    loss. A batch that is done may be given as None, and is then not checked.

    `memory` is a dict, empty at first, in which calls pass the optimizer's state on. A failure leaves it as it was.
    """
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise InvalidArgumentError(f"optimizer is {optimizer!r}, but must be one of optax's, such as optax.adam(1e-3).")
    if not isinstance(batches, Iterable) or isinstance(batches, dict):
        raise InvalidArgumentError(f"batches is a {type(batches).__name__}, but must be a list or iterator of batches.")
    if save_every is not None and checkpoint_dir is None:
        raise InvalidArgumentError("save_every needs checkpoint_dir. Leave it out.")
    if save_every is not None and (type(save_every) is not int or save_every < 1):
        raise InvalidArgumentError(f"save_every is {save_every!r}, but must be a positive integer.")
    place = _placer((params, frozen))
    trained, fixed = _split(params)
    if not jax.tree.leaves(trained):
        raise InvalidArgumentError("params holds no float array to train.")
    trained = place(jax.tree.map(jnp.copy, trained))  # Steps overwrite their inputs.
    state, losses = (trained, place(_moments(optimizer, trained, memory))), list[float]()

    with contextlib.ExitStack() as stack:
        store = guard = None
        if checkpoint_dir is not None:
            from jaxserve.training.store import Store

            store = stack.enter_context(contextlib.closing(Store(checkpoint_dir)))
            saved, losses = store.read_run(state)
            guard = ResumeGuard(checkpoint_dir, saved, loss, optimizer, params, trained, frozen, memory)
        bar = stack.enter_context(progress_bar(len(batches) if isinstance(batches, Sized) else 0, "Training"))
        step, done = 0, len(losses)
        for step, batch in enumerate(batches, 1):
            if guard is not None:
                guard.see(step, batch)
            if step > done:
                state, value, finite = _step(loss, optimizer, state, fixed, frozen, batch)
                losses.append(float(value))
                if not math.isfinite(losses[-1]):
                    raise JaxserveError(f"The loss is {value} at step {step}. Check that batch and the learning rate.")
                if not finite:  # They must not replace the state that is saved.
                    raise JaxserveError(
                        f"Step {step} made the parameters NaN or infinite, though its loss is {value}. Check the "
                        "loss's gradient and the learning rate; float16 parameters are better trained in float32."
                    )
                if store and guard and step % (save_every or _SAVE_EVERY) == 0:
                    store.save(state, losses, guard.record())
                bar.set_postfix(loss=losses[-1], refresh=False)
            elif guard and guard.replays(step):
                state, value, _ = _step(loss, optimizer, state, fixed, frozen, batch)
                guard.check_replay(step, float(value), losses[step - 1])
            if store and step == done:
                state = store.restore(state)
            bar.update()
        if step < max(done, 1):
            further = f", and {checkpoint_dir} is already at step {done}" if done else ""
            raise InvalidArgumentError(f"batches gave {step} batches{further}. An iterator can be read only once.")
        if store and guard:
            store.save(state, losses, guard.record())
    if memory is not None:
        memory["optimizer_state"] = state[1]
    # A step's result has the structure of its first call, which may have been for another checkpoint's module.
    return jax.tree.unflatten(jax.tree.structure(params), jax.tree.leaves(_merge(state[0], fixed))), losses


def _moments(optimizer: Any, trained: Any, memory: dict[str, Any] | None) -> Any:
    if not isinstance(memory, dict | None):
        raise InvalidArgumentError(f"memory is a {type(memory).__name__}, but must be a dict. Pass the same one again.")
    if not memory:
        return optimizer.init(trained)

    def types(tree: Any) -> Any:
        return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]

    if types(kept := memory.get("optimizer_state")) != types(jax.eval_shape(optimizer.init, trained)):
        raise InvalidArgumentError("memory holds the state of another optimizer or other params. Pass an empty dict.")
    return jax.tree.map(jnp.copy, kept)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2, compiler_options=_CUBLAS)
def _step(loss: Loss, optimizer: Any, state: Any, fixed: Any, frozen: Any, batch: Any) -> tuple[Any, ...]:
    """The new state, the loss, and whether the new parameters are all finite."""
    import optax

    trained, moments = state
    value, gradients = jax.value_and_grad(lambda trained: loss(_merge(trained, fixed), frozen, batch))(trained)
    updates, moments = optimizer.update(gradients, moments, trained)
    trained = optax.apply_updates(trained, updates)
    return (trained, moments), value, jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(trained)]).all()


def _split(params: Any) -> tuple[Any, Any]:
    """What is trained and what is not. Each has None in the other's places, so that optax's masks still fit."""
    nodes = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, nnx.Variable))
    buffers = [isinstance(n, nnx.Variable) and not isinstance(n, nnx.Param) for n in nodes for _ in jax.tree.leaves(n)]
    leaves, structure = jax.tree.flatten(params)
    pairs = [
        (leaf, None) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) and not buffer else (None, leaf)
        for leaf, buffer in zip(leaves, buffers, strict=True)
    ]
    trained, fixed = (jax.tree.unflatten(structure, [pair[side] for pair in pairs]) for side in (0, 1))
    return trained, fixed


def _merge(trained: Any, fixed: Any) -> Any:
    return jax.tree.map(lambda a, b: b if a is None else a, trained, fixed, is_leaf=lambda node: node is None)


def _placer(inputs: Any) -> Callable[[Any], Any]:
    """Puts loose arrays on the model's mesh. The first step would do it, and the second would then compile again."""
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(inputs))
    if (mesh := next((each.mesh for each in shardings if isinstance(each, NamedSharding)), None)) is None:
        return lambda tree: tree
    everywhere = NamedSharding(mesh, PartitionSpec())
    return functools.partial(jax.tree.map, lambda leaf: leaf if leaf.committed else jax.device_put(leaf, everywhere))
