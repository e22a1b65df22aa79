"""The proto, its stubs, the size of responses, and the client on its own."""

import ast
import dataclasses
import subprocess
import sys
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from google.protobuf import descriptor_pb2

from jaxserve import InvalidArgumentError, SamplingParams
from jaxserve.api.admission import RequestLimits
from jaxserve.client import Completion, request
from jaxserve.sidecar import requests, responses
from jaxserve.v1 import sidecar_pb2 as pb
from jaxserve.v1 import sidecar_pb2_grpc as stubs
from tests.sidecar.harness import ROOT

RELEASED = Path(__file__).parent / "stored" / "v1.binpb"
"""The descriptors of the first release. Never write this file again."""


def compiled(folder, *flags):
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-o{folder}/set", *flags, "jaxserve/v1/sidecar.proto"]
    subprocess.run(command, cwd=ROOT, check=True)
    return descriptor_pb2.FileDescriptorSet.FromString((folder / "set").read_bytes()).file[0]


def declared(path):
    """The classes and attributes of a `.pyi`, which are the same for every version of the generator."""
    classes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ClassDef)]
    return {(node.name, line.target.id) for node in classes for line in node.body if isinstance(line, ast.AnnAssign)}


def test_the_committed_stubs_match_the_proto(tmp_path):
    fresh = compiled(tmp_path, f"--pyi_out={tmp_path}")
    for message in fresh.message_type:
        for field in (field for each in (message, *message.nested_type) for field in each.field):
            field.ClearField("json_name")
    assert descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb) == fresh
    typed = "jaxserve/v1/sidecar_pb2.pyi"
    assert declared(ROOT / typed) == declared(tmp_path / typed)
    for service in fresh.service:
        getattr(stubs, f"{service.name}Stub")(channel := mock.Mock())
        getattr(stubs, f"add_{service.name}Servicer_to_server")(mock.Mock(), server := mock.Mock())
        [[handlers]] = server.add_generic_rpc_handlers.call_args.args
        for method, (kind, [path], codecs) in zip(service.method, channel.method_calls, strict=True):
            sides = method.client_streaming, method.server_streaming
            given, returned = (getattr(pb, name.rpartition(".")[2]) for name in (method.input_type, method.output_type))
            assert path == f"/jaxserve.v1.{service.name}/{method.name}"
            assert kind == "_".join("stream" if side else "unary" for side in sides)
            handler = handlers.service(mock.Mock(method=path))
            assert (handler.request_streaming, handler.response_streaming) == sides
            assert (type(handler.request_deserializer(b"")), type(codecs["response_deserializer"](b""))) == (
                given,
                returned,
            )


def test_the_proto_keeps_all_that_was_released(tmp_path):
    def parts(file):
        for group, inner in ((file.message_type, "field"), (file.enum_type, "value"), (file.service, "method")):
            for holder in group:
                for part in getattr(holder, inner):
                    if inner == "field" and part.HasField("oneof_index"):  # The index moves when a oneof is added.
                        yield holder.name, part.name, holder.oneof_decl[part.oneof_index].name
                        part.ClearField("oneof_index")
                    yield holder.name, str(part)

    released = descriptor_pb2.FileDescriptorSet.FromString(RELEASED.read_bytes()).file[0]
    assert set(parts(released)) - set(parts(compiled(tmp_path))) == set()


def test_every_sampling_parameter_has_a_field():
    fields = {name.removesuffix("_json") for name in pb.SamplingParams.DESCRIPTOR.fields_by_name}
    assert {spec.name for spec in dataclasses.fields(SamplingParams)} - fields == {"sampling_seed"}


@pytest.mark.parametrize("hidden", [True, "last", [0, -1]])
def test_options_reach_the_engine_as_they_were_given(hidden):
    options = {"return_hidden_states": hidden, "lora_path": "mine", "priority": 3, "pan_and_scan": False}
    options |= {"tools": [{"b": 1, "a": 2}], "chat_template_kwargs": {"thinking": False}}
    options |= {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "low", "cache_salt": "a"}
    messages = [{"role": "assistant", "content": "", "tool_calls": [{"id": 1}]}]
    params = {"max_new_tokens": None, "seed": 2**64 - 1, "response_format": {"type": "json_object"}, "top_p": 0.1}
    arguments = requests.generation(request(messages, params, rid="a", **options), RequestLimits()).arguments
    assert arguments == {"messages": messages, "sampling_params": params, "rid": "a", "stream": False, **options}


def sent(**more):
    """What a default client makes of one result."""
    meta = {"finish_reason": {"type": "length"}, "prompt_tokens": 1, **more.pop("meta_info")}
    pieces = list(responses.pieces("id", 0, {"text": "", "output_ids": [], "meta_info": meta, **more}))
    assert max(piece.ByteSize() for piece in pieces) < 4_000_000
    assert [piece.HasField("finish") for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    return Completion.join(pb.GenerateResponse.FromString(piece.SerializeToString()) for piece in pieces)[0]


def test_hidden_states_come_in_pieces():
    rows = np.random.default_rng(0).normal(size=(2000, 4096)).astype(ml_dtypes.bfloat16)
    for array in (rows, rows[0], rows[:0], rows[:300, ::2]):
        got = sent(meta_info={"hidden_states": array}).hidden_states
        np.testing.assert_array_equal(got, array.astype(np.float32), strict=True)
    layers = sent(meta_info={"hidden_states": {0: rows[:300], -1: rows[300:600]}}).hidden_states
    assert list(layers) == [0, -1]
    np.testing.assert_array_equal(np.concatenate(list(layers.values())), rows[:600].astype(np.float32))
    assert sent(meta_info={}).hidden_states is None


def test_a_result_that_is_long_in_every_field_fits():
    count, text, top = 4000, "\U0001f600" * 1_100_000, [(-np.inf, 2**31 - 1, None)] * 128
    meta = {"routed_experts": np.arange(1_200_000, dtype=np.int32).reshape(-1, 60, 8)}
    for side in ("input", "output"):
        meta |= {
            f"{side}_token_logprobs": [(-1.0, n, None) for n in range(count)],
            f"{side}_top_logprobs": [top] * count,
        }
    ids = list(range(2**30, 2**30 + 900_000))
    got = sent(text=text, content=text, reasoning_content=text, output_ids=ids, meta_info=meta)
    assert (got.text == got.content == got.reasoning_content == text, got.output_ids == ids) == (True, True)
    for entries in (got.input_logprobs, got.output_logprobs):
        assert [entry.token_id for entry in entries] == list(range(count))
        assert entries[-1].top_logprobs == [-np.inf] * 128
    np.testing.assert_array_equal(got.routed_experts, meta["routed_experts"], strict=True)


@pytest.mark.parametrize(
    ("params", "options", "words"),
    [
        ({"max_tokens": 3}, {}, "max_tokens"),
        ({"top_k": "many"}, {}, "top_k"),
        ({"regex": "a", "ebnf": "b"}, {}, "only one"),
        ({"seed": 1, "sampling_seed": 2}, {}, "differ"),
        ({}, {"steering": {}}, "steering"),
        ({}, {"top_logprobs_num": 2}, "return_logprob"),
        ({}, {"tools": [{}]}, "need messages"),
        ({}, {"return_hidden_states": []}, "return_hidden_states"),
        ({}, {"image_data": [Path("a.png")]}, "a file's bytes"),
    ],
)
def test_the_client_refuses_what_it_cannot_send(params, options, words):
    with pytest.raises(InvalidArgumentError, match=words):
        request("a", params, **options)


def test_the_client_imports_without_jax():
    script = "import sys; sys.modules.update(jax=None, flax=None, transformers=None); import jaxserve.client"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
