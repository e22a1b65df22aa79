"""From messages to a prompt, through a chat template.

Templates disagree on the form of a message: text or parts, a call's arguments as an object or as JSON text. None says
which it wants, so each is tried once on small conversations, and messages are then given in the form that it showed.
"""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import tokenizers

from jaxserve.checkpoint.tokenizer.control_tokens import BREAK, ControlTokens, Shield
from jaxserve.errors import InvalidArgumentError

type Message = dict[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
_NO_CONTENT: tuple[Message, ...] = ({}, {"content": None}, {"content": ""})
"""The ways to say that a message has only calls. The first is transformers' own."""
_FIRST, _SECOND = f"first{BREAK}", f"second{BREAK}"
_CALL_ID = "call00001"  # Mistral's templates want nine letters and digits.
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_LIST_OF_CALLS = "<|tool_call|>"
"""Granite 3's templates ask the model for this mark and a JSON list, but show only the content of a message."""
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""The field of a message that holds its reasoning: ours, and those that some templates read in its place."""
_REASONING_MARK = re.compile(r"</?think|\[/?THINK\]|<\|channel>|<channel\|>")
_TAG = re.compile(rf"{BREAK}t(\d+)t")


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str], backend: tokenizers.Tokenizer) -> None:
        self._source, self._named_tokens = source, named_tokens
        self._roles = {*_ROLES, *re.findall(r"""['"](\w+)['"]""", source)}
        self._wants_parts: set[str] = set()
        self._joins_parts: set[str] = set()
        self._no_content, self._takes_text, self._takes_object = [_NO_CONTENT[-1]], False, True
        self._lists_calls = self._wants_short_ids = self._loses_system = False
        self._reasoning_key, self._reasons_in_part, self._has_one_place = _REASONING_KEYS[0], False, False
        for role in ("user", "system", "assistant"):  # Each trial builds on what the ones before it found.
            self._try_content(role)
        self._try_calls()
        self._try_content("tool")
        self._try_tool_loop()

        added = {
            token.content: (id_, token.special)
            for id_, token in backend.get_added_tokens_decoder().items()
            if len(token.content) > 1
        }
        turns = "".join(self._trial(self._around(role, self._text(role, "."))) for role in _ROLES[:3])
        tool = {"type": "function", "function": {"name": "f", "description": "", "parameters": {"properties": {}}}}
        written = source + turns + self._trial(self._around("tool", self._text("tool", ".")), [tool])
        # DeepSeek's turn tokens are not marked as special. Added words and runs of spaces are ordinary text.
        self.control = ControlTokens(
            backend,
            {
                text: id_
                for text, (id_, special) in added.items()
                if special or (text in written and text.strip() and not text.strip().isalnum())
            },
        )
        self._shield = Shield(self.control.ids)
        # A system prompt or an answer may hold the markup that the model writes within its turn, such as <think>.
        self._shield_turns = Shield(
            [text for text in self.control.ids if (added[text][1] or text in turns) and not _REASONING_MARK.match(text)]
        )

    def render(self, messages: list[Message], tools: Any, variables: Mapping[str, Any]) -> str:
        """The prompt, for `control.encode`: control tokens that the template did not write have a break in them."""
        try:
            turns = [self._fitted(f"messages[{index}]", message) for index, message in enumerate(messages)]
            tools = self._shield(tools)
            options = {key: item if key.endswith("_token") else self._shield(item) for key, item in variables.items()}
        except RecursionError:
            raise InvalidArgumentError("The messages, tools or chat_template_kwargs are nested too deeply.") from None
        tagged, names = _tagged(turns)
        if self._loses_system:
            turns, tagged = _system_in_question(turns), _system_in_question(tagged)
        render = functools.partial(self._render, **options)
        try:
            text, shown = render(turns, tools), set(_TAG.findall(render(tagged, tools)))
        except Exception as error:  # A template can fail in any way that Python can.
            reason = str(error).replace(BREAK, "")
            raise InvalidArgumentError(f"The chat template rejected the messages: {reason}") from None
        for index, name in enumerate(names):
            if str(index) not in shown:
                raise InvalidArgumentError(
                    f"The chat template leaves {name} out of the prompt, so the model would never see it. Leave it "
                    "out, or pass a chat_template that shows it."
                )
        if tools and text == self._trial(turns, **options):
            raise InvalidArgumentError(
                "tools has no effect, since the chat template does not use it. Pass a chat_template that does."
            )
        return text

    def _render(self, messages: list[Message], tools: Any, /, **variables: Any) -> str:
        """`apply_chat_template` would drop a content of None, which DeepSeek's templates look for."""
        from transformers.utils.chat_template_utils import render_jinja_template

        arguments = {**self._named_tokens, **variables, "tools": tools, "chat_template": self._source}
        return render_jinja_template([messages], **arguments)[0][0]

    def _trial(self, messages: list[Message], tools: Any = None, /, **variables: Any) -> str:
        """Empty if the template fails."""
        with contextlib.suppress(Exception):
            return self._render(messages, tools, **variables)
        return ""

    def _try_content(self, role: str) -> None:
        def shows(content: Any, *texts: str) -> bool:
            prompt = self._trial(self._around(role, content))
            return all(text in prompt for text in texts) and not re.search(rf"""text['"]: ?['"]{_FIRST}""", prompt)

        if shows(_parts(_FIRST, _SECOND), _FIRST, _SECOND):
            self._joins_parts.add(role)
        if not shows(_FIRST, _FIRST) and shows(_parts(_FIRST), _FIRST):
            self._wants_parts.add(role)

    def _try_calls(self) -> None:
        def shown(content: Message, arguments: Any) -> str:
            prompt = self._trial([self._question(), {**_call(_FIRST, arguments), **content}])
            return prompt if _FIRST in prompt and _SECOND in prompt and "None" not in prompt[len(asked) :] else ""

        asked, value = self._trial([self._question()]), {"key": _SECOND}
        text = json.dumps(value)
        if forms := [content for content in _NO_CONTENT if shown(content, value) or shown(content, text)]:
            from_value, from_text = shown(forms[0], value), shown(forms[0], text)
            self._no_content = forms
            self._takes_object = bool(from_value) and repr(value) not in from_value
            self._takes_text = not self._takes_object or from_text == from_value
        else:
            self._lists_calls = _LIST_OF_CALLS in self._source

    def _try_tool_loop(self) -> None:
        question, call, result = loop = self._around("tool", self._text("tool", "."))
        if not self._trial(loop):
            return
        if "tool_calls" in call:
            long = {**call, "tool_calls": [{**call["tool_calls"][0], "id": _FIRST}]}
            self._wants_short_ids = not self._trial([question, long, {**result, "tool_call_id": _FIRST}])

        system = {"role": "system", "content": _FIRST}
        if (asked := self._trial([system, question])) and _FIRST not in self._trial([system, *loop]):
            self._loses_system = asked == self._trial([{"role": "user", "content": f"{_FIRST}\n\n?"}])

        def shows(beside: Message) -> bool:
            prompt = self._trial([question, call | beside, result])
            return _FIRST in prompt and not re.search(rf"""thinking['"]: ?['"]{_FIRST}""", prompt)

        said = {"content": _FIRST}
        if key := next((key for key in _REASONING_KEYS if shows({key: _FIRST})), None):
            self._reasoning_key, self._has_one_place = key, shows(said) and not shows({key: _FIRST} | said)
        elif "thinking" in self._source:
            self._reasons_in_part = shows({"content": [_thinking(_FIRST)]})

    def _question(self) -> Message:
        return {"role": "user", "content": self._text("user", "?")}

    def _around(self, role: str, content: Any) -> list[Message]:
        """The shortest conversation that has a past message of `role`."""
        message, question = {"role": role, "content": content}, self._question()
        if role == "tool":
            call = self._fitted("A call", _call("f", {"key": "value"}), shielded=False)
            return [question, call, {**message, "name": "f", "tool_call_id": _CALL_ID}]
        return {"system": [message, question], "user": [message], "assistant": [question, message, question]}[role]

    def _text(self, role: str, text: str) -> Any:
        return _parts(text) if role in self._wants_parts else text

    def _fitted(self, name: str, message: Message, shielded: bool = True) -> Message:
        role, content = message["role"], message.get("content")
        if role == "developer" and role not in self._roles:
            role = "system"
        if role not in self._roles:
            raise InvalidArgumentError(
                f"{name} has the role {role[:40]!r}, which the chat template does not know. Use system, developer, "
                "user, assistant or tool."
            )
        like = role if role in _ROLES else {"developer": "system", "model": "assistant"}.get(role, "tool")
        fitted = {key: value for key, value in message.items() if key != "content"}
        if calls := message.get("tool_calls"):
            fitted["tool_calls"] = [self._fitted_call(f"{name}.tool_calls[{n}]", call) for n, call in enumerate(calls)]
        if calls and not content:
            given = {} if content is None else {"content": ""}
            fitted |= given if given in self._no_content else self._no_content[0]
        elif isinstance(content, str):
            fitted["content"] = self._text(like, content)
        elif like in self._joins_parts or any(part["type"] != "text" for part in content or ()):
            fitted["content"] = content
        else:
            fitted["content"] = self._text(like, "\n".join(part["text"] for part in content or ()))
        if shielded:
            own = self._shield_turns if like in ("system", "assistant") else self._shield
            fitted = {key: (self._shield if key == "tool_calls" else own)(value) for key, value in fitted.items()}
        if self._wants_short_ids and "tool_call_id" in message:
            fitted["tool_call_id"] = _short_id(message["tool_call_id"])
        if like == "assistant":
            fitted = self._with_reasoning(fitted)
        return {**(_with_listed_calls(fitted) if calls and self._lists_calls else fitted), "role": role}

    def _with_reasoning(self, message: Message) -> Message:
        """Some of Mistral's templates take it as a part. gpt-oss's has one place for it and the text beside a call."""
        reasoning = next(filter(None, map(message.get, (self._reasoning_key, *_REASONING_KEYS))), None)
        if not isinstance(reasoning, str):
            return message
        content = message.get("content") or ""
        if self._reasons_in_part:
            rest = _parts(content) if content and isinstance(content, str) else content
            return {**message, "content": [_thinking(reasoning), *rest]}
        if self._has_one_place and content and isinstance(content, str) and "tool_calls" in message:
            return {**message, self._reasoning_key: f"{reasoning}\n\n{content}", "content": ""}
        return {**message, self._reasoning_key: reasoning}

    def _fitted_call(self, name: str, call: Message) -> Message:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str) and not self._takes_text:
            with contextlib.suppress(ValueError):
                arguments = json.loads(arguments.strip() or "{}")
            if not isinstance(arguments, dict):
                raise InvalidArgumentError(f"The arguments of {name} are not a JSON object, which the template needs.")
        elif not isinstance(arguments, str) and not self._takes_object:
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        short = {"id": _short_id(call["id"])} if self._wants_short_ids and "id" in call else {}
        return {**call, **short, "function": {**call["function"], "arguments": arguments}}


def _parts(*texts: str) -> list[Message]:
    return [{"type": "text", "text": text} for text in texts]


def _thinking(text: str) -> Message:
    return {"type": "thinking", "thinking": text}


def _short_id(id_: object) -> str:
    text = str(id_)
    return text if _SHORT_ID.fullmatch(text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]


def _with_listed_calls(message: Message) -> Message:
    calls = [{key: call["function"][key] for key in ("name", "arguments")} for call in message["tool_calls"]]
    text, content = _LIST_OF_CALLS + json.dumps(calls, ensure_ascii=False, default=str), message.get("content") or ""
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**rest, "content": content + text if isinstance(content, str) else [*content, *_parts(text)]}


def _system_in_question(messages: list[Message]) -> list[Message]:
    """Older Mistral templates put the system message before the last question, but only if nothing follows that."""
    last = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    if messages[0]["role"] != "system" or not 0 < last < len(messages) - 1:
        return messages
    texts = messages[0]["content"], messages[last]["content"]
    if not all(isinstance(text, str) for text in texts):
        return messages
    return [*messages[1:last], {**messages[last], "content": "\n\n".join(texts)}, *messages[last + 1 :]]


def _call(function: str, arguments: Any) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": function, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def _tagged(messages: list[Message]) -> tuple[list[Message], list[str]]:
    """The messages with a numbered tag on all that must reach the prompt, and what each number stands for.

    A tag ends its text, so it outlasts reasoning that the template cuts. The text beside a call may go by design.
    """
    names: list[str] = []

    def tag(text: str, name: str) -> str:
        if not text.strip():
            return text
        names.append(name)
        return f"{text}{BREAK}t{len(names) - 1}t"

    def tagged() -> Iterator[Message]:
        for index, message in enumerate(messages):
            name = f"messages[{index}] (role {message['role']})"
            if calls := message.get("tool_calls"):
                named = [tag(call["function"]["name"], f"a tool call of {name}") for call in calls]
                calls = [
                    {**call, "function": {**call["function"], "name": new}}
                    for call, new in zip(calls, named, strict=True)
                ]
                yield {**message, "tool_calls": calls}
            elif isinstance(content := message["content"], str):
                yield {**message, "content": tag(content, name)}
            else:
                parts = [{**part, "text": tag(part["text"], name)} if "text" in part else part for part in content]
                yield {**message, "content": parts}

    return list(tagged()), names
