import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.checkpoint.source import open_source
from jaxserve.checkpoint.tokenizer import Tokenizer
from jaxserve.engine.sampling_params import SamplingParams
from jaxserve.engine.text import TextStream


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
        if text.find_stop():
            break
        chunks.append(text.visible())
    return [*chunks, text.final()]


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
    assert chunks[-1] == at_once.final() == output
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
