"""Takes every row of a file as far as it can go without weights."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

from jaxserve.api import checks
from jaxserve.api.admission import RequestLimits, admit
from jaxserve.api.options import EngineOptions
from jaxserve.api.sampling_params import SamplingParams
from jaxserve.errors import InvalidArgumentError
from jaxserve.jobs.causes import Causes
from jaxserve.jobs.rows import Input
from jaxserve.openai.errors import BODY_FAULTS, fault_of
from jaxserve.openai.requests import Translator
from jaxserve.text.grammar_trial import trials
from jaxserve.text.tools import Tools

type Check = Callable[[str, dict[str, Any]], int]
"""From a method and its keywords to the tokens of their prompts. It raises what the engine would."""

_PLENTY = 1 << 50


class Checked(NamedTuple):
    rows: int
    prompt_tokens: int
    causes: Causes


def check_rows(source: Input, shard: tuple[int, int], options: EngineOptions | None, limits: RequestLimits) -> Checked:
    """With `options`, also against the model's config, tokenizer and chat template."""
    adapters = cast(dict[str, str], options and options.lora_paths) or {}
    name = "" if options is None else options.served_model_name or options.model_path
    translator, check = Translator(name, adapters, None, limits), _check_of(options)
    wanted, causes, tokens = source.of_shard(*shard), Causes(), 0
    for row in source.rows(wanted):
        try:
            if row.problem is not None:
                raise InvalidArgumentError(row.problem)
            call = admit(translator.translate(row.url, row.body, 0).call, limits, trusted=True)
            tokens += check(call.method, {key: value for key, value in call.arguments.items() if key != "lora_path"})
        except BODY_FAULTS as error:
            causes.add(row.line, fault_of(error))
    return Checked(wanted.count(1), tokens, causes)


def _check_of(options: EngineOptions | None) -> Check:
    if options is None:
        return _check_without_a_model
    from jaxserve.checkpoint.load import Checkpoint

    checkpoint = Checkpoint(
        options.model_path, options.revision, options.json_model_override_args, options.quantization
    )
    return (_encoder_check if checkpoint.is_encoder else _decoder_check)(checkpoint, options)


def _check_without_a_model(_: str, given: dict[str, Any]) -> int:
    params = SamplingParams.parse(given.get("sampling_params"), max_new_tokens=None)
    Tools.parse(*map(given.get, ("tools", "tool_choice", "parallel_tool_calls")))
    for pattern in params.stop_regex or ():
        trials.source("stop_regex", pattern)
    if params.grammar is not None:
        trials.source(*params.grammar)
    return 0


def preparer_without_weights(checkpoint: Any, options: EngineOptions) -> Any:
    from jaxserve.engine.memory_plan import fit_model
    from jaxserve.engine.preparer import Preparer
    from jaxserve.engine.startup import load_text_side
    from jaxserve.sharding.devices import DeviceMemory

    model, _, limits = fit_model(checkpoint, None, options, DeviceMemory(_PLENTY, _PLENTY), on_cpu=False)
    return Preparer(checkpoint, model, limits, *load_text_side(checkpoint, model, options), options)


def _decoder_check(checkpoint: Any, options: EngineOptions) -> Check:
    from jaxserve.engine import scoring

    preparer = preparer_without_weights(checkpoint, options)

    def check(method: str, given: dict[str, Any]) -> int:
        if method == "score":
            query, items, labels = (given.pop(name) for name in ("query", "items", "label_token_ids"))
            checks.flag("apply_softmax", given.pop("apply_softmax", False))
            first = given.pop("item_first", False)
            given = scoring.as_generate(query, items, labels, first, given, preparer.vocab_size)
        prompt, ids, params = (given.pop(name, None) for name in ("prompt", "input_ids", "sampling_params"))
        if method in ("encode", "rerank"):
            call = preparer.readout(cast(Any, method), prompt, ids, given)[0]
        elif method == "chat":
            call = preparer.chat(given.pop("messages"), False, params, given)
        else:
            prompts, images = preparer.reader.plain(prompt, ids), given.pop("image_data", None)
            call = preparer.generation(prompts, False, params, images, given)
        return sum({each.request.rid: len(each.request.prompt) for each in call.collectors}.values())

    return check


def _encoder_check(checkpoint: Any, options: EngineOptions) -> Check:
    from jaxserve.engine.encoder.encoder import describe_encoder
    from jaxserve.engine.encoder.intake import EncoderIntake, TextSizes
    from jaxserve.engine.startup import load_tokenizer

    model, declared, limit = describe_encoder(checkpoint, options, on_cpu=False)
    intake = EncoderIntake(TextSizes.of(model), declared, limit, load_tokenizer(checkpoint, options))
    own = "encode" if declared.activation is None else "rerank"

    def check(method: str, given: dict[str, Any]) -> int:
        if method != own:
            raise InvalidArgumentError(f"The row needs a model that can {method}, and this one can only {own}.")
        items = intake.items(given.pop("prompt", None), given.pop("input_ids", None), given)
        return sum(len(block.ids) for block in items.blocks)

    return check
