import itertools
import re
import time

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.convert_slow_tokenizer import bytes_to_unicode

import jaxserve
from jaxserve.api.sampling_params import SamplingParams
from jaxserve.checkpoint.open import open_source
from jaxserve.checkpoint.tokenizer.tokenizer import Tokenizer
from jaxserve.text.detokenize import TextStream
from tests.fixtures import P_NEXT, P, greedy, save_llama


@pytest.fixture(scope="module", params=["byte level", "byte fallback"])
def tokenizer(request, smol_folder, tmp_path_factory):
    if request.param == "byte level":
        return Tokenizer(open_source(smol_folder))
    # As Llama 2's: a marker for spaces, which is dropped at the start, and raw bytes for other characters.
    pieces = ["<s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    decoders = tokenizers.decoders
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(["<s>"])
    folder = tmp_path_factory.mktemp("tokenizer")
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer(open_source(folder))


def stream(tokenizer, prompt, ids, **params):
    """Every chunk's text, the last being the final one."""
    text, chunks = TextStream(tokenizer, prompt, SamplingParams(**params)), []
    for token in ids:
        text.push([token])
        if text.find_stop() or text.find_pattern():
            break
        chunks.append(text.take(last=False))
    return list(itertools.accumulate([*chunks, text.take(last=True)]))


def test_characters_split_across_tokens(smol_folder):
    chunks = stream(
        Tokenizer(open_source(smol_folder)), [28], [18645, 250, 48392, 138, 12831, 7906, 240, 178, 239, 230]
    )
    assert chunks[-1] == "你好，世界"  # noqa: RUF001
    assert not any("\ufffd" in chunk for chunk in chunks)


TEXT = st.text("ab ,\n你é🙂", min_size=1, max_size=14)


@settings(deadline=None, derandomize=True, max_examples=300)
@given(prompt=TEXT, output=TEXT, special_at=st.integers(0, 20))
def test_chunks_grow_into_the_text(tokenizer, prompt, output, special_at):
    prompt, ids = (
        tokenizer.encode(prompt),
        tokenizer.encode(output[:special_at]) + [0] * 9 + tokenizer.encode(output[special_at:]),
    )
    chunks = stream(tokenizer, prompt, ids)
    at_once = TextStream(tokenizer, prompt, SamplingParams())
    at_once.push(ids)
    assert chunks[-1] == at_once.take(last=True) == output
    assert all(output.startswith(chunk) for chunk in chunks)


@settings(deadline=None, derandomize=True, max_examples=300)
@given(output=TEXT, stop=st.text("ab 你", min_size=1, max_size=3))
def test_no_chunk_shows_any_of_a_stop_string(tokenizer, output, stop):
    chunks = stream(tokenizer, tokenizer.encode("b"), tokenizer.encode(output), stop=stop)
    assert chunks[-1] == output.split(stop)[0]
    assert all(chunks[-1].startswith(chunk) for chunk in chunks)


def test_spaces_between_special_tokens(smol_folder):
    tokenizer, ids = Tokenizer(open_source(smol_folder)), [1, 2, 537, 2]
    assert stream(tokenizer, [28], ids, skip_special_tokens=False)[-1] == "<|im_start|><|im_end|>one<|im_end|>"
    spaced = stream(tokenizer, [28], ids, skip_special_tokens=False, spaces_between_special_tokens=True)
    assert spaced[-1] == "<|im_start|> <|im_end|>one<|im_end|>"


@settings(deadline=None, derandomize=True, max_examples=100)
@given(output=TEXT, special_at=st.integers(0, 3))
def test_an_output_with_no_prompt_is_what_the_tokenizer_decodes(tokenizer, output, special_at):
    ids = tokenizer.encode(output)
    ids.insert(special_at, 0)
    assert stream(tokenizer, [], ids)[-1] == tokenizer.pretrained.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("tokenizer", ["byte fallback"], indirect=True)
def test_a_chat_answer_starts_its_own_text(tokenizer, tmp_path):
    save_llama(tmp_path, vocab_size=261, num_hidden_layers=1)
    tokenizer.pretrained.save_pretrained(tmp_path)
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    forced, asked = greedy(2, logit_bias={4: 100}), [{"role": "user", "content": "b"}]
    begun, going_on = [*asked, {"role": "assistant", "content": "ab"}], {"continue_final_message": True}
    with jaxserve.Engine(tmp_path, device="cpu", chat_template=template, max_running_requests=1) as engine:
        assert engine.chat(asked, forced)["text"] == tokenizer.pretrained.decode([4, 4]) == "a a"
        assert list(engine.chat(asked, forced, stream=True))[-1]["text"] == "a a"
        assert engine.chat(begun, forced, chat_template_kwargs=going_on)["text"] == " a a"
        assert engine.generate("b", forced)["text"] == " a a"
        # Its default length is the context's, whether a dict or a SamplingParams leaves that out.
        assert len(engine.chat(asked, SamplingParams())["output_ids"]) == 255
        assert len(engine.chat(asked, SamplingParams(max_new_tokens=128))["output_ids"]) == 128
        assert len(engine.generate("b", SamplingParams())["output_ids"]) == 128


@pytest.mark.parametrize("pattern", [r"f\w+e", r"(?<=six),$", r"^ four|seven"])
def test_stop_regex_ends_the_output_at_the_first_token_that_completes_a_match(smol, pattern):
    texts = [smol.tokenizer.decode(P_NEXT[:count]) for count in range(13)]
    want = next(text for text in texts if re.search(pattern, text))
    params = greedy(12, stop_regex=["never", pattern])
    for result in (smol.generate(P, params), list(smol.generate(P, params, stream=True))[-1]):
        assert (result["text"], result["meta_info"]["finish_reason"]) == (want, {"type": "stop", "matched": pattern})


def test_a_match_before_min_new_tokens_does_not_count(smol):
    assert smol.generate(P, greedy(12, stop_regex=r"\w,", min_new_tokens=4))["text"] == " four, five, six,"


def test_a_harmful_stop_regex_ends_only_its_own_request(smol):
    with pytest.raises(jaxserve.InvalidArgumentError, match="stop_regex takes over 1 MiB"):
        smol.generate(P, {"stop_regex": "(a{200}){200}"})
    *slow, other = smol.generate([P, P], [greedy(12, stop_regex=r"(.|.|.|.)*\1\1\d", n=3), greedy(12)])
    assert other["output_ids"] == P_NEXT
    assert all("stop_regex took over" in result["meta_info"]["finish_reason"]["message"] for result in slow)


@settings(deadline=None, derandomize=True, max_examples=200)
@given(output=st.text("ab", max_size=30), stops=st.lists(st.text("ab", min_size=2, max_size=6), max_size=4))
def test_only_what_may_start_a_stop_is_held_back(tokenizer, output, stops):
    ids = [tokenizer.encode(letter)[0] for letter in output]
    *chunks, last = stream(tokenizer, tokenizer.encode("b"), ids, stop=stops)
    for size, chunk in enumerate(chunks, 1):
        starts = [at for at in range(size) if any(stop.startswith(output[at:size]) for stop in stops)]
        assert chunk == output[: min(starts, default=size)]
    seen = output[: len(chunks) + 1]
    assert last == seen[: min((seen.index(stop) for stop in stops if stop in seen), default=None)]


@pytest.mark.parametrize("tokenizer", ["byte level"], indirect=True)
@settings(deadline=None, derandomize=True, max_examples=100)
@given(
    runs=st.lists(
        st.tuples(st.sampled_from([b"\x80", b"\xe4\xbd", "你".encode(), b"a"]), st.integers(1, 40)), max_size=4
    )
)
def test_invalid_bytes_stream_as_python_decodes_them(tokenizer, runs):
    data = b"".join(piece * count for piece, count in runs)
    ids = tokenizer.pretrained.convert_tokens_to_ids([bytes_to_unicode()[byte] for byte in data])
    assert stream(tokenizer, [28], ids)[-1] == data.decode(errors="replace")


@pytest.mark.parametrize("tokenizer", ["byte level"], indirect=True)
def test_a_token_costs_the_same_after_long_stops_and_invalid_bytes(tokenizer):
    def seconds_a_token(token, count, **params):
        text, started = TextStream(tokenizer, [28], SamplingParams(**params)), time.process_time()
        for _ in range(count):
            text.push([token]), text.find_stop(), text.take(last=False)
        return (time.process_time() - started) / count

    letter, broken = tokenizer.pretrained.convert_tokens_to_ids(["a", bytes_to_unicode()[0x80]])
    short, long = ([f"{'a' * size}{n}" for n in range(64)] for size in (2, 1022))
    assert seconds_a_token(letter, 4000, stop=long) < 6 * seconds_a_token(letter, 4000, stop=short)
    assert seconds_a_token(broken, 16_000) < 4 * seconds_a_token(broken, 1000)
