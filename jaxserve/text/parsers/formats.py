"""The formats of tool calls, under SGLang's names, and the grammar of an answer that has calls."""

from collections.abc import Mapping
from typing import Any

from jaxserve.api.sampling_params import Grammar
from jaxserve.text.parsers import harmony
from jaxserve.text.parsers.calls import CallFormat
from jaxserve.text.parsers.gemma_calls import QUOTE, GemmaCalls
from jaxserve.text.parsers.json_calls import BareCalls, NamedCalls, ObjectCalls
from jaxserve.text.parsers.lark import Lark
from jaxserve.text.parsers.listed_calls import ListedCalls, MistralCalls
from jaxserve.text.parsers.reasoning import Reasoning
from jaxserve.text.parsers.tagged_calls import FlaggedCalls, TaggedCalls
from jaxserve.text.tools import Tools

_ARGUMENT_TAGS = ("arg_key", "/arg_key", "arg_value", "/arg_value")
_ARGUMENT = "<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n"
_DSML = "\uff5cDSML\uff5c"
"""One token, inside each of DeepSeek V3.2's marks."""


def call_formats(suffix: str = "") -> dict[str, CallFormat]:
    """In the order in which a template is tried for them. Hunyuan's marks end in a `suffix`, such as `:opensource`."""
    separator = _deepseek("sep")
    deepseek: dict[str, Any] = {"opens": _deepseek("calls begin"), "closes": _deepseek("calls end")}
    deepseek |= {"begin": _deepseek("call begin"), "end": _deepseek("call end"), "inner": (separator,)}
    glm: dict[str, Any] = {"begin": "<tool_call>", "end": "</tool_call>"}
    glm["inner"] = tuple(f"<{tag}>" for tag in _ARGUMENT_TAGS)
    listed: dict[str, Any] = {"end": "", "layout": '{"name": "NAME", "arguments": ARGUMENTS}', "between": ", "}
    return {
        "deepseekv3": NamedCalls(**deepseek, layout=f"function{separator}NAME\n```json\nARGUMENTS\n```", between="\n"),
        "deepseekv31": NamedCalls(**deepseek, layout=f"NAME{separator}ARGUMENTS"),
        "deepseekv32": FlaggedCalls(
            opens=f"<{_DSML}function_calls>",
            closes=f"</{_DSML}function_calls>",
            begin=f"<{_DSML}invoke",
            end=f"</{_DSML}invoke>",
            inner=(f"</{_DSML}parameter>", _DSML),
            head=' name="NAME">\n',
            pair=f'<{_DSML}parameter name="KEY" string=VALUE</{_DSML}parameter>\n',
            between="\n",
            padding="\n",
        ),
        "hunyuan": TaggedCalls(
            opens=f"<tool_calls{suffix}>",
            closes=f"</tool_calls{suffix}>",
            begin=f"<tool_call{suffix}>",
            end=f"</tool_call{suffix}>",
            inner=tuple(f"<{tag}{suffix}>" for tag in ("tool_sep", *_ARGUMENT_TAGS)),
            head=f"NAME<tool_sep{suffix}>\n",
            pair=_ARGUMENT.replace(">", f"{suffix}>"),
            between="\n",
            padding="\n",
        ),
        "glm45": TaggedCalls(**glm, head="NAME\n", pair=_ARGUMENT, between="\n"),
        "glm47": TaggedCalls(**glm, head="NAME", pair=_ARGUMENT.replace("\n", "")),
        "minimax-m2": TaggedCalls(
            opens="<minimax:tool_call>",
            closes="</minimax:tool_call>",
            begin="<invoke",
            end="</invoke>",
            inner=("</parameter>",),
            head=' name="NAME">\n',
            pair='<parameter name="KEY">VALUE</parameter>\n',
            between="\n",
            padding="\n",
        ),
        "qwen3_coder": TaggedCalls(
            begin="<tool_call>",
            end="</tool_call>",
            inner=("</parameter>",),
            head="\n<function=NAME>\n",
            pair="<parameter=KEY>\nVALUE\n</parameter>\n",
            tail="</function>\n",
            pythonic=True,
            between="\n",
        ),
        "hermes": ObjectCalls(
            begin="<tool_call>", end="</tool_call>", layout='\n{"name": "NAME", "arguments": ARGUMENTS}\n', between="\n"
        ),
        "interns1": ObjectCalls(
            begin="<|action_start|>",
            end="<|action_end|>",
            inner=("<|plugin|>",),
            layout='<|plugin|>\n{"name": "NAME", "parameters": ARGUMENTS}',
        ),
        "llama3": BareCalls(
            begin="<|python_tag|>", end="", layout='{"name": "NAME", "parameters": ARGUMENTS}', between="; "
        ),
        "gpt-oss": harmony.HarmonyCalls(begin=harmony.CHANNEL, end=harmony.END, stops=harmony.STOPS),
        "gemma4": GemmaCalls(begin="<|tool_call>", end="<tool_call|>", inner=(QUOTE,), stops=("<|tool_response>",)),
        "mistral": MistralCalls(begin="[TOOL_CALLS]", **listed),
        "granite": ListedCalls(begin="<|tool_call|>", aliases=("<tool_call>",), **listed),
    }


def _deepseek(words: str) -> str:
    return f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")


def answer_grammar(
    form: CallFormat, tools: Tools, tokens: Mapping[str, int], schema: Any = None, reasoning: Reasoning | None = None
) -> Grammar:
    """Calls of `tools`. Unless one is required, the answer may also be any text, or else JSON that follows `schema`."""
    return form.grammar(Lark(tokens), tools, schema, reasoning)
