"""The step as a function of the device state, and the memory that steps pass on."""

import jax
import numpy as np

from jaxserve.engine.step.advance import advance
from jaxserve.engine.step.runner import Runner
from jaxserve.engine.step.state import PLAIN
from tests.fixtures import cpu_engine, greedy, oracle_logits


def test_a_decode_step_can_be_looped_on_the_device(tiny, monkeypatch):
    """From the state and the upload of the engine's first decode step, one JAX program draws all the later tokens."""
    before, dispatch = [], Runner.dispatch

    def watched(runner, step, masks):
        before.append((jax.tree.map(np.array, runner.state), step))
        return dispatch(runner, step, masks)

    monkeypatch.setattr(Runner, "dispatch", watched)
    params = {"max_new_tokens": 12, "seed": 3, "top_p": 0.9, "frequency_penalty": 1}
    with cpu_engine(tiny[0], page_size=64, max_total_tokens=128, max_running_requests=4) as engine:
        want = engine.generate(None, params, [5, 6, 7])["output_ids"]
        runner, (state, step) = engine._served.worker.runner, before[1]

        def run(program, size, state, *inputs, variant=PLAIN):
            weights = runner.weights.all if program.weights == "all" else runner.weights.outer
            return program.apply(runner.shapes, size, variant, weights, state, *inputs)

        def one_step(state, _):
            state, drawn = advance(run, state, step, step["upload"])
            return state, drawn.tokens[0, 0]

        _, tokens = jax.jit(lambda state: jax.lax.scan(one_step, state, length=11))(state)
    assert tokens.tolist() == want[1:] and len(set(want)) > 6


def test_logits_are_returned_while_another_request_waits_for_its_mask(smol):
    """A masked step reads the step before between its own programs. What that computes must leave its logits alone."""
    params = [greedy(3), greedy(8, regex="[a-z ]{60}")]
    looked, masked = smol.generate(["one, two,", "a"], params, return_logits=[True, False])
    assert [logits.argmax() for logits in looked["meta_info"]["logits"].values()] == looked["output_ids"]
    assert masked["output_ids"] == smol.generate("a", params[1])["output_ids"]


def test_returned_logits_outlive_later_steps(tiny, engine):
    first = engine.generate(None, greedy(1), [5, 6, 7], return_logits=True)["meta_info"]["logits"][2]
    engine.generate(None, greedy(4), [9, 8], return_logits=True)
    np.testing.assert_allclose(first, oracle_logits(tiny[1], [5, 6, 7])[-1], atol=1e-4, rtol=0)
