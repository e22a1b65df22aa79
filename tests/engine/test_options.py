"""Any value of any keyword of `Engine` is refused by name, or is kept in a plain form."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxserve
from jaxserve import batch, convert, generate
from jaxserve.api import other_names
from jaxserve.api.options import FIXED_OPTIONS, EngineOptions
from jaxserve.checkpoint.load import Checkpoint
from jaxserve.sidecar import __main__ as sidecar
from tests.values import VALUES, examples

NAMES = [*(spec.name for spec in dataclasses.fields(EngineOptions)), *FIXED_OPTIONS]
NAMES = [name for name in NAMES if name not in ("dtype", "json_model_override_args")]  # The checkpoint reads these.
BESIDE = [
    {},
    {"tp_size": 4, "ep_size": 2, "attn_dp_size": 2},
    {"tp_size": 2, "nnodes": 2, "dist_init_addr": "first:1"},
    {"speculative_algorithm": "eagle", "max_device_loras": 2},
]
FROM_PYTHON = [np.int64(2), np.float32(0.5), np.True_, np.arange(2), Path("a"), b"a", ("a", "b"), {"a"}, "ngram"]


@examples(600)
@given(st.sampled_from(BESIDE), st.sampled_from(NAMES), VALUES | st.sampled_from(FROM_PYTHON))
def test_an_option_is_refused_by_name_or_usable(beside, name, value):
    try:
        options = EngineOptions.parse({"model_path": "m", **beside, name: value})
    except jaxserve.InvalidArgumentError as error:
        assert name in str(error) or any(other in str(error) for other in beside)
    else:
        plain = json.loads(json.dumps(dataclasses.asdict(options)))  # `get_server_info` returns these.
        assert EngineOptions.parse(plain).sizes == options.sizes


@examples(150)
@given(st.booleans(), VALUES | st.sampled_from([*FROM_PYTHON, "[" * 100_000, "half", np.float16, "a,b", "f4,"]))
def test_so_are_those_that_the_checkpoint_reads(tiny, is_dtype, value):
    try:
        checkpoint = Checkpoint(tiny[0], overrides=None if is_dtype else value)
        model = checkpoint.splitter(value if is_dtype else None, True).whole
    except jaxserve.InvalidArgumentError as error:
        assert ("dtype" if is_dtype else "json_model_override_args") in str(error)
    else:
        assert model.dtype.name in ("float32", "float16")


def test_numpy_values_become_plain_ones():
    given = {"mem_fraction_static": np.float32(0.5), "enable_lora": np.True_, "page_size": np.int64(8)}
    options = EngineOptions.parse({"model_path": "m", **given})
    assert json.dumps([getattr(options, name) for name in given]) == "[0.5, true, 8]"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tp_size": 2**31 - 1, "ep_size": 2}, "tp_size is 2147483647"),
        ({"attn_dp_size": 2}, "attn_dp_size is 2, but must be a divisor of tp_size"),
        ({"max_device_loras": "4"}, "max_device_loras is '4'"),
        ({"chunked_prefill_size": np.arange(2)}, r"chunked_prefill_size is \[0, 1\]"),
    ],
)
def test_an_error_names_the_keyword_as_it_was_passed(keywords, message):
    with pytest.raises(jaxserve.InvalidArgumentError, match=message):
        EngineOptions.parse({"model_path": "m", **keywords})


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("max_model_len", "context_length"),
        ("max_model_length", "context_length"),
        ("tensor_parallel_size", "tp_size"),
        ("gpu_memory_utilization", "mem_fraction_static"),
        ("torch_dtype", "dtype"),
        ("max_num_seqs", "max_running_requests"),
    ],
)
def test_another_engines_name_leads_to_ours(capsys, theirs, ours):
    with pytest.raises(jaxserve.InvalidArgumentError, match=f"'{theirs}'.*'{ours}'"):
        jaxserve.Engine("m", **{theirs: 1})
    for command in (generate, batch, sidecar):
        with pytest.raises(SystemExit, match="2"):
            command.main([f"--{theirs.replace('_', '-')}", "1"])
        assert f"--{ours.replace('_', '-')}" in capsys.readouterr().err


def test_so_does_a_name_in_a_request_or_in_the_wrong_place(engine, capsys):
    with pytest.raises(ValueError, match="Use 'max_new_tokens' instead"):
        engine.generate(None, {"max_tokens": 1}, [1])
    with pytest.raises(ValueError, match="'max_new_tokens', which is one of a request's sampling_params"):
        engine.generate(None, None, [1], max_tokens=1)
    with pytest.raises(ValueError, match="'return_logprob', which is a keyword of Engine"):
        engine.generate(None, {"logprobs": 1}, [1])
    with pytest.raises(SystemExit, match="2"):
        convert.main(["--model", "m", "--overwite"])
    assert "Did you mean --overwrite?" in capsys.readouterr().err
    assert other_names._ENGINE.keys() <= {spec.name for spec in dataclasses.fields(EngineOptions)}
    assert other_names._SAMPLING.keys() <= {spec.name for spec in dataclasses.fields(jaxserve.SamplingParams)}
