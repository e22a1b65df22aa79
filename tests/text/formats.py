"""Calls as each family writes them, spelled out apart from the parsers, and small chat templates that write them."""

import json

import tokenizers
import transformers

from jaxserve.checkpoint.open import open_source
from jaxserve.checkpoint.tokenizer.tokenizer import Tokenizer

SUFFIX = ":opensource"
BAR, LOW = "\uff5c", "\u2581"
DSML = f"{BAR}DSML{BAR}"
CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, SEP = (
    f"<{BAR}tool {words}{BAR}>".replace(" ", LOW)
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _tag(name, inside):
    return f"<{name}{SUFFIX}>{inside}</{name}{SUFFIX}>"


def _bare(arguments):
    return [(key, value if isinstance(value, str) else _json(value)) for key, value in arguments.items()]


def _glm(calls, gap):
    def pairs(arguments):
        return "".join(f"<arg_key>{k}</arg_key>{gap}<arg_value>{v}</arg_value>{gap}" for k, v in _bare(arguments))

    return gap.join(f"<tool_call>{name}{gap}{pairs(arguments)}</tool_call>" for name, arguments in calls)


def _minimax(name, arguments):
    pairs = "".join(f'<parameter name="{key}">{value}</parameter>\n' for key, value in _bare(arguments))
    return f'<invoke name="{name}">\n{pairs}</invoke>\n'


def _dsml(name, arguments):
    flags = {key: _json(isinstance(value, str)) for key, value in arguments.items()}
    pairs = "".join(
        f'<{DSML}parameter name="{key}" string="{flags[key]}">{value}</{DSML}parameter>\n'
        for key, value in _bare(arguments)
    )
    return f'<{DSML}invoke name="{name}">\n{pairs}</{DSML}invoke>\n'


def _coder(name, arguments):
    pairs = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in _bare(arguments))
    return f"<tool_call>\n<function={name}>\n{pairs}</function>\n</tool_call>"


def _hunyuan(name, arguments):
    pairs = "".join(f"{_tag('arg_key', key)}\n{_tag('arg_value', value)}\n" for key, value in _bare(arguments))
    return _tag("tool_call", f"{name}<tool_sep{SUFFIX}>\n{pairs}") + "\n"


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)


def listed(calls):
    return _json([{"name": name, "arguments": arguments} for name, arguments in calls])


def harmony_call(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{_json(arguments)}"


WRITERS = {
    "deepseekv3": lambda calls: (
        CALLS_BEGIN
        + "\n".join(f"{CALL_BEGIN}function{SEP}{n}\n```json\n{_json(a)}\n```{CALL_END}" for n, a in calls)
        + CALLS_END
    ),
    "deepseekv31": lambda calls: (
        CALLS_BEGIN + "".join(f"{CALL_BEGIN}{n}{SEP}{_json(a)}{CALL_END}" for n, a in calls) + CALLS_END
    ),
    "deepseekv32": lambda calls: (
        f"<{DSML}function_calls>\n{''.join(_dsml(*call) for call in calls)}</{DSML}function_calls>"
    ),
    "hunyuan": lambda calls: _tag("tool_calls", "\n" + "".join(_hunyuan(*call) for call in calls)),
    "glm45": lambda calls: _glm(calls, "\n"),
    "glm47": lambda calls: _glm(calls, ""),
    "minimax-m2": lambda calls: (
        f"<minimax:tool_call>\n{''.join(_minimax(*call) for call in calls)}</minimax:tool_call>"
    ),
    "qwen3_coder": lambda calls: "\n".join(_coder(*call) for call in calls),
    "hermes": lambda calls: "\n".join(
        f"<tool_call>\n{_json({'name': n, 'arguments': a})}\n</tool_call>" for n, a in calls
    ),
    "interns1": lambda calls: "".join(
        f"<|action_start|><|plugin|>\n{_json({'name': n, 'parameters': a})}<|action_end|>" for n, a in calls
    ),
    "llama3": lambda calls: "; ".join(_json({"name": n, "parameters": a}) for n, a in calls),
    "gemma4": lambda calls: "".join(f"<|tool_call>call:{n}{_gemma(a)}<tool_call|>" for n, a in calls),
    "mistral": lambda calls: "".join(f"[TOOL_CALLS]{n}[ARGS]{_json(a)}" for n, a in calls),
    "granite": lambda calls: f"<|tool_call|>{listed(calls)}",
}
"""gpt-oss's format frames the whole answer, and so has tests of its own."""


def template_for(family):
    """It shows a call of one string argument as `family` does."""
    call = WRITERS[family]([("NAME", {"KEY": "VALUE"})])
    call = call.replace("NAME", "{{ c.function.name }}").replace("KEY", "{{ key }}").replace("VALUE", "{{ value }}")
    call = call.replace("{{{", "{ {{- ")
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: {{ m.content or '' }}"
        "{% for c in m.tool_calls or [] %}{% for key, value in c.function.arguments.items() %}"
        + call
        + "{% endfor %}{% endfor %}\n{% endfor %}"
    )


def byte_tokenizer(folder, special=(), added=(), template=None):
    """A token for each byte, then the end token, which is 256, and then these."""
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<end>", *special])
    backend.add_tokens(list(added))
    named = {"eos_token": "<end>", "chat_template": template}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named).save_pretrained(folder)
    return Tokenizer(open_source(folder, first_file=("tokenizer.json",)))


def tool(name, properties=None, strict=None, **schema):
    parameters = {"type": "object", "properties": properties or {}, **schema}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}
