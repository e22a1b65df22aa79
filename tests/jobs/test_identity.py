"""A job never mixes the answers of two models, or of two versions of an image."""

import json
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch

import jaxserve
from jaxserve.checkpoint import fingerprint, load
from jaxserve.jobs.format_1 import as_format_1
from jaxserve.jobs.identity import digest, model_identity
from jaxserve.jobs.runner import JobError, run_job
from jaxserve.sharding.hosts import Hosts
from tests.fixtures import CRAMPED, cpu_engine, edit_json, greedy, save_llama
from tests.jobs.files import SMALL, id_rows, read, write
from tests.models.gemma import picture, processor, save_gemma
from tests.text.formats import byte_tokenizer

STORED = Path(__file__).parent / "stored"


def identity_of(folder, **options):
    with cpu_engine(folder, **options) as engine:
        return model_identity(engine)


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        os.pwrite(file.fileno(), bytes([file.read(1)[0] ^ 1]), offset)


def keep_rows(output, count):
    output.write_bytes(b"".join(output.read_bytes().splitlines(keepends=True)[:count]))


@pytest.fixture
def job(tmp_path):
    return write(tmp_path / "in.jsonl", id_rows(12)), tmp_path / "out.jsonl"


def test_three_norms_and_a_projection_or_one_bit_make_another_model(tmp_path):
    save_llama(tmp_path, vocab_size=40_000)
    first, file = identity_of(tmp_path)["model"], tmp_path / "model.safetensors"
    original, tensors = file.read_bytes(), safetensors.torch.load_file(file)
    names = [*[name for name in tensors if "norm" in name][:3], "model.layers.1.self_attn.k_proj.weight"]
    safetensors.torch.save_file(tensors | {name: tensors[name] * 1.5 for name in names}, file, {"format": "pt"})
    assert file.stat().st_size == len(original) and identity_of(tmp_path)["model"] != first
    file.write_bytes(original)
    assert identity_of(tmp_path, speculative_algorithm="NGRAM", tp_size=2)["model"] == first
    flip(file, 5_010_000)
    assert identity_of(tmp_path)["model"] != first


def test_every_byte_counts_on_any_number_of_hosts(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_BLOCK", 16)
    monkeypatch.setattr(fingerprint, "_READ", 4)
    (file := tmp_path / "model.gguf").write_bytes(bytes(70))

    def hashed(count=1):
        shares = []
        for rank in range(count):
            hosts = Hosts()
            hosts.rank, hosts.count, hosts.exchange = rank, count, lambda own: shares.append(own) or shares
            with fingerprint.LocalFiles(file).hashing(hosts) as result:
                last = result()
        return last

    seen = {hashed()}
    assert seen == {hashed(2), hashed(3)}
    for offset in range(70):
        flip(file, offset)
        seen.add(hashed())
        flip(file, offset)
    assert len(seen) == 71


def test_a_hub_model_is_not_hashed(smol, monkeypatch):
    monkeypatch.setattr(fingerprint.LocalFiles, "hashing", None)
    monkeypatch.setattr(load, "load_weights", lambda *_: None)
    checkpoint = load.Checkpoint(smol.get_server_info()["model_path"])
    loaded = checkpoint.load(checkpoint.splitter("float32", True).whole, None, identify=Hosts())
    assert loaded == model_identity(smol)["model"] == f"commit {checkpoint.source.commit}"


def test_the_template_and_the_settings_count(tiny_copy):
    processor().save_pretrained(tiny_copy)
    first = identity_of(tiny_copy, skip_tokenizer_init=False)
    templated = identity_of(tiny_copy, skip_tokenizer_init=False, chat_template="{{ messages }}")
    assert templated["chat_template"] != first["chat_template"]
    edit_json(tiny_copy / "generation_config.json", eos_token_id=5)
    assert identity_of(tiny_copy)["model"] != first["model"]


def test_the_identity_is_that_of_the_bytes_that_were_loaded(ids_engine, tiny_copy, job):
    with cpu_engine(tiny_copy, **SMALL) as engine:
        flip(tiny_copy / "model.safetensors", 20_000)
        run_job(engine, *job)
    keep_rows(job[1], 5)
    with cpu_engine(tiny_copy, **SMALL) as engine, pytest.raises(JobError, match="model was"):
        run_job(engine, *job)
    assert run_job(ids_engine, *job).done == 12


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "chat_template.jinja"])
def test_a_checkpoint_that_is_saved_while_it_loads_is_refused(tiny_copy, monkeypatch, file):
    def load_weights(*arguments, real=load.load_weights):
        real(*arguments)
        with (tiny_copy / file).open("a") as stream:
            stream.write(" ")

    monkeypatch.setattr(load, "load_weights", load_weights)
    with pytest.raises(jaxserve.CheckpointError, match=f"{file} changed after loading began"):
        cpu_engine(tiny_copy)


@pytest.mark.parametrize("source", ["disk", "tensors"])
def test_updated_weights_are_known_by_their_content(tiny, tiny_copy, job, source):
    def update(engine, offset):
        shutil.copy(tiny[0] / "model.safetensors", tiny_copy)
        flip(tiny_copy / "model.safetensors", offset)
        if source == "disk":
            engine.update_weights_from_disk(tiny_copy, weight_version="step 1")
        else:
            engine.update_weights_from_tensor(jaxserve.load_model(tiny_copy), weight_version="step 1")

    with cpu_engine(tiny[0], **SMALL) as engine:
        update(engine, 20_000)
        run_job(engine, *job)
        keep_rows(job[1], 5)
        update(engine, 30_000)
        with pytest.raises(JobError, match="updated_weights was"):
            run_job(engine, *job)
        update(engine, 20_000)
        with pytest.raises(JobError, match="replaced while the job ran"):
            run_job(engine, *job, on_progress=lambda _: update(engine, 30_000))
        assert len(read(job[1])) == 5
        update(engine, 20_000)
        assert run_job(engine, *job).done == 12


def test_images_that_rows_name_by_path(tmp_path):
    save_gemma(tmp_path / "model")
    processor().save_pretrained(tmp_path / "model")
    seen, later, absent = (tmp_path / name for name in ("seen.png", "later.png", "absent.png"))
    part = {"type": "image_url", "image_url": {"url": seen.as_uri()}}
    rows = [{"messages": [{"role": "user", "content": [part]}], **greedy(1)}]
    rows += [{"prompt": "<start_of_image>", "image_data": str(path), **greedy(1)} for path in (later, absent)]
    job = write(tmp_path / "in", rows), tmp_path / "out"
    picture(0).save(seen)
    picture(1).save(later)
    with jaxserve.Engine(tmp_path / "model", device="cpu", **SMALL) as engine:
        assert run_job(engine, *job).failed == 1
        for path, seed in ((seen, 0), (later, 1)):
            picture(9).save(path)
            with pytest.raises(JobError, match=f"{path.name} has changed since line {seed + 1}"):
                run_job(engine, *job)
            picture(seed).save(path)
        write(job[1], [row for row in read(job[1]) if row["custom_id"] != "2"])
        picture(2).save(later)
        picture(3).save(absent)
        with pytest.raises(JobError, match=r"later.png has changed while the job ran"):
            run_job(engine, *job, on_progress=lambda _: picture(4).save(later))
        summary = run_job(engine, *job, retry_failed=True)
    assert (summary.done, summary.failed) == (3, 0)


def test_a_job_stored_by_format_1_resumes(tmp_path):
    folder = shutil.copytree(STORED / "version_1", tmp_path / "job")
    job, record = (folder / "in.jsonl", folder / "out.jsonl"), folder / "out.jsonl.job.json"
    before, stored = job[1].read_bytes(), record.read_bytes()
    other = shutil.copytree(folder / "model", tmp_path / "other")
    edit_json(other / "config.json", rms_norm_eps=1)
    with cpu_engine(other, load_format="dummy", **SMALL) as engine:
        with pytest.raises(JobError, match="model was"):
            run_job(engine, *job)
        shutil.copy(folder / "model" / "config.json", other)
        with pytest.raises(JobError, match="changed after loading began"):
            run_job(engine, *job)
    assert (job[1].read_bytes(), record.read_bytes()) == (before, stored)

    with cpu_engine(folder / "model", load_format="dummy", **SMALL) as engine:
        summary = run_job(engine, *job)
        assert json.loads(record.read_bytes())["format"] == 2 and run_job(engine, *job) == summary
    assert (summary.done, summary.failed, summary.completion_tokens, summary.finished) == (4, 1, 12, True)
    assert job[1].read_bytes().startswith(before[: before.rindex(b"\n")])
    assert [row["custom_id"] for row in read(job[1])] == ["r0", "r1", "r2", None]


def test_a_job_of_format_1_knew_only_the_default_template_file(tiny_copy):
    byte_tokenizer(tiny_copy, template="{{ messages }}")
    (named := tiny_copy / "additional_chat_templates").mkdir()
    (named / "tool_use.jinja").write_text("{{ tools }}{{ messages }}")
    with cpu_engine(tiny_copy, skip_tokenizer_init=False) as engine:
        for template, resumes in (("{{ messages }}", True), ("{{ messages[0] }}", False)):
            stored = {"chat_template": digest(template)}
            assert (as_format_1(engine, model_identity(engine), stored).items() >= stored.items()) == resumes


@pytest.mark.parametrize("path", ["model", "./model/", "../{parent}/model", "~/model"])
def test_a_model_is_the_same_however_its_path_is_written(tiny_copy, monkeypatch, path):
    monkeypatch.chdir(tiny_copy.parent)
    monkeypatch.setenv("HOME", str(tiny_copy.parent))
    with cpu_engine(tiny_copy) as whole, cpu_engine(path.format(parent=tiny_copy.parent.name)) as relative:
        assert relative.get_server_info()["fingerprint"] == whole.get_server_info()["fingerprint"]


@pytest.mark.parametrize(("parser", "want"), [("auto", "auto"), ("none", None), (None, None)])
def test_a_job_knows_whether_reasoning_is_parsed(parser, want, tiny_copy):
    """None is also what a job recorded that never had a parser."""
    byte_tokenizer(tiny_copy, template="{{ messages[0].content.split('</think>')[-1] }}")
    with jaxserve.Engine(tiny_copy, device="cpu", reasoning_parser=parser, **CRAMPED) as engine:
        assert model_identity(engine)["reasoning_parser"] == want
