"""A family that another package declares."""

import pytest

import jaxserve
from tests.fixtures import cpu_engine, edit_json, greedy, oracle_logits

SOURCE = """
from jaxserve.models.decoders.llama import LlamaLike

class Mine(LlamaLike):
    sign = 1

    def unembed(self, h, norm=True):
        return self.sign * super().unembed(h, norm)
"""


@pytest.fixture
def install(tmp_path, tiny_copy, monkeypatch):
    edit_json(tiny_copy / "config.json", architectures=["MineForCausalLM"])

    def install(target):
        (about := tmp_path / "site" / "mine-1.dist-info").mkdir(parents=True)
        (about / "METADATA").write_text("Name: mine\nVersion: 1\n")
        (about / "entry_points.txt").write_text(f"[jaxserve.families]\nMineForCausalLM = {target}\n")
        (about.parent / "my_family.py").write_text(SOURCE)
        monkeypatch.syspath_prepend(about.parent)

    return install


def test_it_is_served_and_an_edit_of_its_code_takes_effect(install, tiny, tiny_copy, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSERVE_CACHE_DIR", str(tmp_path / "programs"))
    with pytest.raises(jaxserve.CheckpointError, match=r'Qwen3ForCausalLM.*entry-point group "jaxserve.families"'):
        cpu_engine(tiny_copy)
    install("my_family:Mine")
    logits = oracle_logits(tiny[1], [5, 6])[-1]
    for sign in (1, -1):
        monkeypatch.setattr("my_family.Mine.sign", sign)
        with cpu_engine(tiny_copy) as engine:
            assert engine.generate(None, greedy(1), [5, 6])["output_ids"] == [(sign * logits).argmax()]


@pytest.mark.parametrize(("target", "cause"), [("absent:Mine", "cannot be imported"), ("os:sep", "a subclass")])
def test_a_bad_entry_is_named(install, tiny_copy, target, cause):
    install(target)
    with pytest.raises(jaxserve.CheckpointError, match=f"{target}, the family for MineForCausalLM, .*{cause}"):
        jaxserve.load_model(tiny_copy)
