"""The tuned kernels' rounding errors in whole models, beside those of transformers."""

import jax
import numpy as np
import pytest
import torch
import transformers

import jaxserve
from jaxserve.kernels.ops import choose_ops
from tests.fixtures import ALL_LOGPROBS, greedy, logprobs_of, oracle_logprobs, random_prompts, randomize, randomized
from tests.models import derived, towers
from tests.models.gemma import picture

pytestmark = pytest.mark.gpu


def bf16_errors(config, chunk, folder):
    """The root-mean-square logprob errors of the tuned engine and of transformers, in bf16 against float32."""
    with torch.device("cuda"):
        model = randomized(config).to(torch.bfloat16)
    model.save_pretrained(folder)
    prompts, watched = random_prompts([700, 150, 33], vocab_size=config.vocab_size), list(range(64))
    options = {
        "kernel_backend": "tuned",
        "max_total_tokens": 4096,
        "chunked_prefill_size": chunk,
        "max_running_requests": 8,
    }
    with jaxserve.Engine(folder, skip_tokenizer_init=True, **options) as engine:
        assert "xla" not in engine.get_server_info()["kernels"].values()
        results = engine.generate(None, greedy(64, ignore_eos=True), prompts, token_ids_logprob=watched, **ALL_LOGPROBS)
    rows = [
        row
        for r in results
        for row in r["meta_info"]["input_token_ids_logprobs"][1:] + r["meta_info"]["output_token_ids_logprobs"]
    ]
    ours = np.array([[entry[0] for entry in row] for row in rows])

    def oracle(dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).cuda()
        return np.vstack(
            [
                oracle_logprobs(model, p + r["output_ids"][:-1])[:, watched]
                for p, r in zip(prompts, results, strict=True)
            ]
        )

    exact = oracle(torch.float32)
    decoded = np.concatenate([np.arange(len(p) + 63) >= len(p) for p in prompts])
    squares = [(logprobs - exact) ** 2 for logprobs in (ours, oracle(torch.bfloat16))]
    return {
        name: [float(np.sqrt(s[rows].mean())) for s in squares]
        for name, rows in (("prefill", ~decoded), ("decode", decoded))
    }


WIDE = {"vocab_size": 4096, "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 6}
GQA = {"num_attention_heads": 8, "num_key_value_heads": 2}
MLA = {"num_attention_heads": 64, "num_key_value_heads": 64}
# Every expert is chosen, since a choice that flips between two precisions would swamp the rounding being measured.
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 512}


ALL_FOUR = {"num_experts_per_tok": 4, "moe_intermediate_size": 512}
LATENT = {"kv_lora_rank": 512, "q_lora_rank": 256, "qk_rope_head_dim": 64, "num_key_value_heads": 8}
LATENT |= {"qk_nope_head_dim": 192, "v_head_dim": 256, "head_dim": 64, **EXPERTS}
INDEXER = {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 640}
DELTA = {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
DELTA |= {"head_dim": 256, "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2}
DELTA_EXPERTS = DELTA | ALL_FOUR | {"num_experts": 4, "shared_expert_intermediate_size": 512}
LOCAL = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 3}
MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 4, "intermediate_size": 512}
FAMILIES = {
    "Qwen2": {"sliding_window": 128},
    "Qwen3": {"attention_bias": False},
    "Qwen3Moe": ALL_FOUR | {"num_local_experts": 4},
    "Qwen3_5": DELTA,
    "Qwen3_5Moe": DELTA_EXPERTS,
    "Qwen3Next": DELTA_EXPERTS,
    "Mistral": {"sliding_window": 128},
    "Ministral": LOCAL,
    "Ministral3": {},
    "Mixtral": MIXTRAL,
    "MiniMaxM2": MIXTRAL,
    "Granite": {"attention_multiplier": 0.05},
    "GraniteMoe": MIXTRAL | {"attention_multiplier": 0.05},
    "Glm4Moe": EXPERTS,
    "Glm4MoeLite": LATENT,
    "DeepseekV32": LATENT | INDEXER | {"qk_nope_head_dim": 128, "v_head_dim": 128},
    "GlmMoeDsa": LATENT | INDEXER | {"indexer_types": ["full", "full", "shared"] * 2},
    "GptOss": MIXTRAL | {"head_dim": 64, "sliding_window": 128, "swiglu_limit": 7.0},
    "Gemma4": LOCAL
    | {"head_dim": 256, "global_head_dim": 512, "num_experts": 4, "top_k_experts": 4, "moe_intermediate_size": 512},
}
"""How each differs from its tiny checkpoint, besides in `WIDE`."""


def wide(family):
    sizes = WIDE | GQA | {"head_dim": 128, "max_position_embeddings": 1024, "rms_norm_eps": 1e-6}
    return derived.config_of(family, **sizes | FAMILIES[family])


@pytest.mark.parametrize(
    ("config", "chunk"),
    [
        pytest.param(transformers.LlamaConfig(**WIDE, **GQA), 512, id="Llama"),
        pytest.param(transformers.LlamaConfig(**WIDE | {"intermediate_size": 7168}, **GQA), 224, id="gated kernel"),
        pytest.param(transformers.DeepseekV3Config(**WIDE, **EXPERTS, **MLA, first_k_dense_replace=1), 512, id="V3"),
        *(pytest.param(wide(family), 512, id=family) for family in derived.SETTINGS),
    ],
)
def test_bf16_is_as_close_to_float32_as_transformers_is(config, chunk, tmp_path):
    errors = bf16_errors(config, chunk, tmp_path)
    print(errors)
    assert all(ours < 1.5 * theirs for ours, theirs in errors.values()), errors


@pytest.mark.parametrize("name", towers.READERS)
def test_images_in_bf16_are_as_close_to_float32_as_in_transformers(name, tmp_path):
    reader, pictures = towers.READERS[name](tmp_path), [picture(seed, 21, 13 + seed) for seed in range(12)]
    texts = random_prompts([30] * len(pictures), vocab_size=towers.START)
    prompts = [[*text[:3], towers.START, towers.MARK, towers.END, *text[3:]] for text in texts]
    asked = {"return_logprob": True, "logprob_start_len": 0, "token_ids_logprob": list(range(160))}
    with jaxserve.Engine(tmp_path, skip_tokenizer_init=True, kernel_backend="tuned", max_total_tokens=1024) as engine:
        results = engine.generate(None, greedy(0), prompts, [[each] for each in pictures], **asked)
    ours = np.array([result["meta_info"]["input_token_ids_logprobs"][-20:] for result in results])[..., 0].astype(float)
    reader.oracle.to(torch.bfloat16)  # Both precisions have the weights that the engine rounded.

    def oracle(dtype):
        reader.oracle.to(dtype)
        rows = (
            reader.logits(*reader.prepare(ids, [each]))[0, -21:-1] for ids, each in zip(prompts, pictures, strict=True)
        )
        return np.array([each.float().log_softmax(-1).detach().numpy() for each in rows])

    rounded, exact = oracle(torch.bfloat16), oracle(torch.float32)
    # The median, since a mixture's choice flips now and then.
    print(errors := [np.median(np.abs(each - exact)) for each in (ours, rounded)])
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.parametrize("family", ["Roberta", "XLMRoberta", "MPNet", "ModernBert"])
def test_encoders_in_bf16_are_as_close_to_float32_as_in_transformers(family, tmp_path):
    kind = getattr(transformers, f"{family}Model")
    config = kind.config_class(vocab_size=4096, num_hidden_layers=6, pad_token_id=1)
    randomize(kind(config)).to(torch.bfloat16).save_pretrained(tmp_path)
    model, lengths = jaxserve.load_model(tmp_path), np.array([400, 79, 33])
    ids = np.random.default_rng(0).integers(2, 4096, lengths.sum())
    ops = choose_ops(model.kernel_needs, jax.devices()[0], "tuned")
    packed = jax.jit(lambda model, *arrays: model.packed(*arrays, ops))
    ours = np.asarray(packed(model, ids, 0 * ids, lengths), np.float32)

    @torch.no_grad()
    def states(dtype):
        texts, oracle = (
            torch.tensor(ids).cuda().split(lengths.tolist()),
            kind.from_pretrained(tmp_path, dtype=dtype).cuda(),
        )
        return torch.cat([oracle(text[None]).last_hidden_state[0] for text in texts]).float().cpu().numpy()

    rounded, exact = states(torch.bfloat16), states(torch.float32)
    print(errors := [np.sqrt(np.mean(np.square(each - exact))) for each in (ours, rounded)])
    assert errors[0] < 1.5 * errors[1]


def test_real_weights_in_bfloat16_are_as_close_to_float32_as_in_transformers(smol_folder):
    """Prompts go through prefill, and their continuations through decode."""
    texts = ["Why is the sky blue?", "Write a Python function that sorts a list.", "Tell a story about a lighthouse."]
    exact, rounded = (
        transformers.AutoModelForCausalLM.from_pretrained(smol_folder, dtype=dtype).cuda()
        for dtype in (torch.float32, torch.bfloat16)
    )
    with jaxserve.Engine(smol_folder, max_total_tokens=4096) as engine:
        assert "xla" not in engine.get_server_info()["kernels"].values()
        chats = [[{"role": "user", "content": text}] for text in texts]
        results = engine.chat(chats, {"max_new_tokens": 200, "ignore_eos": True, "seed": 0}, **ALL_LOGPROBS)
    ours, theirs = [], []
    for result in results:
        ids = [entry[1] for entry in result["meta_info"]["input_token_logprobs"]] + result["output_ids"]
        want, peer = (oracle_logprobs(model, ids[:-1])[np.arange(len(ids) - 1), ids[1:]] for model in (exact, rounded))
        ours += list(logprobs_of(result) - want)
        theirs += list(peer - want)
    errors = [np.sqrt(np.mean(np.square(each))) for each in (ours, theirs)]
    print(f"Root mean square error of {len(ours)} logprobs: ours {errors[0]:.4f}, transformers' {errors[1]:.4f}")
    assert errors[0] <= 1.5 * errors[1]
