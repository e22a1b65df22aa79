"""Changes what an engine serves, step by step. It also runs on each of several hosts, and so imports no PyTorch."""

import dataclasses
import pickle

import jax
import numpy as np

import jaxserve


def prepare(model_folder, folder):
    """An adapter with DoRA and a head of its own, and other weights for two tensors."""
    model, random = jaxserve.load_model(model_folder, device="cpu"), np.random.default_rng(0)

    def noise(*shape):
        return random.normal(0, 0.2, shape).astype(np.float32)

    adapter = jax.tree.map(lambda array: noise(*array.shape), jaxserve.init_lora(model, rank=2))
    modules = {name: own | {"magnitude": 1 + noise(len(own["B"]))} for name, own in adapter.modules.items()}
    modules |= {"lm_head": {"weight": noise(160, 48)}, "model.norm": {"weight": 1 + noise(48)}}
    tensors = {"model.layers.1.mlp.up_proj.weight": noise(80, 48), "model.layers.0.input_layernorm.weight": noise(48)}
    work = dataclasses.replace(adapter, modules=modules), tensors, str(model_folder)
    (folder / "changes").write_bytes(pickle.dumps(work))


def go_through(engine, folder):
    """The logits of one prompt: plain, with an adapter, after a release, an update, a refused one, and the way back."""
    adapter, tensors, original = pickle.loads((folder / "changes").read_bytes())

    def logits(**options):
        result = engine.generate(None, {"max_new_tokens": 1}, [5, 6, 7, 8, 9], return_logits=True, **options)
        return np.stack(list(result["meta_info"]["logits"].values()))

    seen = [logits()]
    engine.load_lora_adapter_from_tensors("mine", adapter)
    seen.append(logits(lora_path="mine"))
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    seen.append(logits(lora_path="mine"))
    engine.unload_lora_adapter("mine")
    engine.update_weights_from_tensor(tensors, pause=True)
    seen.append(logits())
    for update, given in (
        (engine.update_weights_from_tensor, {name: array * np.inf for name, array in tensors.items()}),
        (engine.update_weights_from_disk, folder / "missing"),
    ):
        try:
            update(given)
        except jaxserve.JaxserveError:
            continue
        raise AssertionError(f"{update} took {given}")
    seen.append(logits())
    engine.update_weights_from_disk(original)
    return [*seen, logits()]
