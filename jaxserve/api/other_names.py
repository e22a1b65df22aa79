"""What vLLM, OpenAI and transformers call our options. An error for one of their names gives ours."""

import difflib
from collections.abc import Callable, Collection

_ENGINE = {
    "model_path": ("model", "model_name", "model_name_or_path", "pretrained_model_name_or_path", "pretrained"),
    "tokenizer_path": ("tokenizer", "tokenizer_name"),
    "dtype": ("torch_dtype",),
    "device": ("device_map",),
    "quantization": ("quantization_config", "load_in_8bit"),
    "context_length": ("max_model_len", "max_seq_len", "max_seq_length", "max_context_length", "n_ctx", "ctx_size"),
    "json_model_override_args": ("hf_overrides", "rope_scaling", "rope_theta"),
    "tool_call_parser": ("enable_auto_tool_choice",),
    "random_seed": ("seed",),
    "mem_fraction_static": ("gpu_memory_utilization", "max_memory"),
    "max_total_tokens": ("num_gpu_blocks_override", "kv_cache_memory_bytes"),
    "max_running_requests": ("max_num_seqs", "max_batch_size", "batch_size"),
    "chunked_prefill_size": ("max_num_batched_tokens", "enable_chunked_prefill", "max_prefill_tokens"),
    "page_size": ("block_size",),
    "disable_radix_cache": ("enable_prefix_caching", "no_enable_prefix_caching"),
    "kernel_backend": ("attn_implementation", "attention_backend"),
    "tp_size": ("tensor_parallel_size", "tp"),
    "ep_size": ("expert_parallel_size", "enable_expert_parallel", "ep"),
    "dp_size": ("data_parallel_size", "dp"),
    "speculative_algorithm": ("speculative_config",),
    "speculative_draft_model_path": ("speculative_model", "assistant_model"),
    "speculative_num_steps": ("num_speculative_tokens", "num_assistant_tokens"),
    "lora_paths": ("lora_modules",),
    "max_loras_per_batch": ("max_loras",),
}
_SAMPLING = {
    "max_new_tokens": ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_length", "n_predict"),
    "min_new_tokens": ("min_tokens", "min_length"),
    "temperature": ("do_sample", "temp"),
    "n": ("num_return_sequences",),
    "stop": ("stop_strings", "stop_sequences"),
    "stop_token_ids": ("eos_token_id",),
    "no_stop_trim": ("include_stop_str_in_output",),
    "logit_bias": ("sequence_bias", "suppress_tokens"),
    "json_schema": ("guided_json", "guided_decoding", "structured_outputs"),
    "regex": ("guided_regex", "guided_choice"),
    "ebnf": ("guided_grammar", "grammar"),
}
_REQUEST = {
    "return_logprob": ("logprobs", "output_scores"),
    "top_logprobs_num": ("top_logprobs",),
    "logprob_start_len": ("prompt_logprobs",),
    "return_hidden_states": ("output_hidden_states",),
    "lora_path": ("lora_request",),
    "image_data": ("multi_modal_data", "images"),
    "rid": ("request_id",),
}
_COMMANDS = {
    "input": ("input_file",),
    "output": ("output_file",),
    "system": ("system_prompt",),
}
_OURS = {name: ours for ours, names in (_ENGINE | _SAMPLING | _REQUEST | _COMMANDS).items() for name in names}
_KINDS = {
    **dict.fromkeys(_ENGINE, "a keyword of Engine"),
    **dict.fromkeys(_SAMPLING, "one of a request's sampling_params"),
    **dict.fromkeys(_REQUEST, "a keyword of Engine.generate"),
}


def hint(name: str, known: Collection[str], spell: Callable[[str], str]) -> str | None:
    """What to pass for a name that is not among `known`.

    Another engine's name, even misspelled, leads to ours with that meaning, and not to one that only looks like it.
    """
    close = next(iter(difflib.get_close_matches(name[:100], [*known, *_OURS, *_KINDS], 1)), "")
    ours = close if close in known else _OURS.get(close, close)
    if ours in known:
        return f"Use {spell(ours)} instead." if name in _OURS else f"Did you mean {spell(ours)}?"
    if close == name and ours in _KINDS:
        return f"Use {ours!r}, which is {_KINDS[ours]}."
    return next((f"Did you mean {spell(each)}?" for each in difflib.get_close_matches(name[:100], known, 1)), None)
