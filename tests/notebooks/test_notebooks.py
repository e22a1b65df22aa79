"""Each notebook runs in a kernel of its own at a reduced size, and is stored with the outputs of a clean run."""

import re
import shutil

import nbformat
import pytest

from tests.fixtures import save_llama
from tests.models.towers import save_small_smolvlm
from tests.notebooks.kernel import ROOT, start_kernel

pytestmark = pytest.mark.slow

NOTEBOOKS = sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb"))
SIZES = {"NEW_TOKENS": 6, "LAYER": 2, "LAYERS": 2, "TOKENS": 16, "SHORTLIST": 3, "STEPS": 12}
SIZES |= {"CAPTURES": [1, 2, 3], "ROUNDS": 2}
MUST_HOLD = {
    "1_generation": "len(surprise) == scored['meta_info']['prompt_tokens'] - 1 and (surprise > 0).all()",
    "2_lens_and_steering": "len(logits) == 5 and np.abs(first[0] - first[-1]).max() > 0.1",
    "3_mla_and_experts": "latent == 80 and load.sum() == 2 * 2 * TOKENS and shard.data.size * 4 == weight.size",
    "4_images": "abs(served - value) < 1e-4 and encoded == 2 and np.abs(gradient).max() > 0",
    "5_embeddings_and_reranking": "set(nearest[:2]) == {0, 1} and np.argmax(scores) == 1",
    "6_lora": "losses[-1] < losses[0] and engine.get_server_info()['compilations'] == compiled",
    "7_draft": "losses[-1] < losses[0] and [r['output_ids'] for r in drafted] == [r['output_ids'] for r in plain]",
    "8_heads": "len(set(losses)) == 3 and induction.shape == (4, 4)",
    "9_grpo": "mismatched == 0 and len(rewards) == 2 and served.max() < 0",
}


def code_cells(name):
    return [cell for cell in nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4).cells if cell.cell_type == "code"]


def plots(outputs):
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.fixture(scope="module")
def small_model(tmp_path_factory, smol_folder):
    """Four random layers under SmolLM2's tokenizer."""
    folder = tmp_path_factory.mktemp("small")
    save_llama(folder, vocab_size=49_152, num_hidden_layers=4, eos_token_id=2)
    for file in smol_folder.glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)
    return str(folder)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_runs(name, small_model, tmp_path):
    sizes, *cells = code_cells(name)
    small_model = str(save_small_smolvlm(tmp_path / "model")) if "images" in name else small_model
    smaller = {key: value for key, value in (SIZES | {"MODEL": small_model}).items() if f"{key} = " in sizes.source}
    with start_kernel(tmp_path) as kernel:
        kernel.run(f"{sizes.source}\nglobals().update({smaller})")
        for cell in cells:
            assert plots(kernel.run(cell.source)) == plots(cell.outputs)
        kernel.run(f"assert {MUST_HOLD[name]}")


@pytest.mark.parametrize("name", MUST_HOLD)
def test_a_notebook_is_stored_with_a_clean_run(name):
    cells = code_cells(name)
    outputs = [output for cell in cells for output in cell.outputs]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1)) and plots(outputs)
    for output in outputs:
        assert output.output_type != "error" and output.get("name") != "stderr"
        assert not re.search(r"(?<!\w)/\w+/", output.get("text") or output.data["text/plain"])
    assert f"({name}.ipynb)" in (ROOT / "notebooks" / "README.md").read_text()
