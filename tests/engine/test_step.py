"""The memory that steps pass on."""

import numpy as np

from tests.fixtures import greedy, oracle_logits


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
