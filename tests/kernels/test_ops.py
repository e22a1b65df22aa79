"""The table of ops, and the choice between their versions."""

import pytest

from jaxserve.kernels.ops import OPS


def test_every_op_has_a_tuned_version():
    assert all(op.tuned.__name__ == name for name, op in OPS.items())


@pytest.mark.parametrize(
    ("op", "accepted", "declined", "reason"),
    [
        ("paged_attention", {"head_dim": 256, "value_bytes": 4}, {"head_dim": 320, "value_bytes": 4}, "above 256"),
        ("paged_attention", {"head_dim": 512, "value_bytes": 2}, {"head_dim": 640, "value_bytes": 2}, "above 512"),
        ("select_tokens", {"heads": 64, "dim": 128}, {"heads": 64, "dim": 96}, "64 heads of 96"),
        ("delta_net", {"key_dim": 128}, {"key_dim": 192}, "above 128"),
        ("packed_attention", {"head_dim": 72}, {"head_dim": 320}, "above 256"),
        ("full_attention", {"head_dim": 72, "value_bytes": 2}, {"head_dim": 320, "value_bytes": 2}, "above 256"),
        ("store_latents", {"rank": 512, "rope_dim": 64}, {"rank": 384, "rope_dim": 64}, "rank is 384"),
        ("absorbed_attention", {"rank": 512, "rope_dim": 64}, {"rank": 512, "rope_dim": 256}, "from 16 to 128"),
        ("absorbed_attention", {"rank": 256, "rope_dim": 128}, {"rank": 512, "rope_dim": 128}, "640 values"),
        ("expanded_attention", {"plain_dim": 128}, {"plain_dim": 8}, "plain_dim is 8"),
        ("expanded_attention", {"plain_dim": 192, "value_dim": 256}, {"plain_dim": 112}, "plain_dim is 112"),
        ("quantized_dense", {"group": 32, "nibbles": 32}, {"group": 24, "nibbles": 24}, "no multiple of 16"),
        ("experts", {}, {"group": 0, "nibbles": 36}, "32-bit words"),
    ],
)
def test_an_op_says_which_sizes_its_kernels_decline(op, accepted, declined, reason):
    assert OPS[op].declines(**accepted) is None
    assert reason in OPS[op].declines(**declined)
