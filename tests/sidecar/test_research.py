"""Adapters and hidden states, from an engine through the sidecar and through a job."""

import numpy as np
import pytest
import torch

import jaxserve
from benchmarks.sidecar import serving
from jaxserve.client import Client
from jaxserve.jobs.errors import JobError
from tests.fixtures import cpu_engine, greedy, oracle_logits, random_prompts, save_llama
from tests.jobs.files import bodies, request, run
from tests.training.adapters import save_peft


@pytest.mark.slow
def test_hidden_states_and_adapters(tmp_path):
    base = save_llama(tmp_path / "base", hidden_size=640, num_hidden_layers=1, max_position_embeddings=2048)
    adapted = save_peft(tmp_path / "adapter", base, ["v_proj", "down_proj"], lora_alpha=40)
    long, short = random_prompts([2000, 5])
    plain, changed = (int(oracle_logits(model, short)[-1].argmax()) for model in (base, adapted))
    options = {"max_total_tokens": 2048, "lora_paths": [f"mine={tmp_path / 'adapter'}"]}
    with cpu_engine(tmp_path / "base", **options) as engine:
        with serving(engine) as address, Client(address) as client:
            client.wait_until_ready()
            [result] = client.generate(long, greedy(1), return_hidden_states=True)
            with torch.no_grad():
                want = base.model(torch.tensor([long])).last_hidden_state[0].numpy()
            assert want.nbytes > 4 << 20
            np.testing.assert_allclose(result.hidden_states, want, atol=1e-3)
            assert client.generate(short, greedy(1), lora_path="mine")[0].output_ids == [changed] != [plain]

        names = [
            {},
            {"lora_path": "mine"},
            {"model": "mine"},
            {"model": f"{engine.get_server_info()['model_path']}:mine"},
        ]
        body = {"prompt": short, "temperature": 0, "max_tokens": 1, "return_token_ids": True}
        rows = [request(str(index), **body, **name) for index, name in enumerate(names)]
        found = bodies(run(engine, tmp_path, rows)[1])
        assert [body["choices"][0]["token_ids"] for body in found] == [[plain], *[[changed]] * 3]
        assert [body["model"] for body in found[1:]] == ["mine"] * 3
        engine.load_lora_adapter_from_tensors("mine", jaxserve.init_lora(engine.model, 2))
        with pytest.raises(JobError, match="lora_adapters was"):
            run(engine, tmp_path, rows)
