"""Splits a chat's output into reasoning, content and tool calls, as it comes. What does not parse is content."""

import functools
import uuid
from collections.abc import Mapping
from typing import NamedTuple

from jaxserve.api.results import ToolCall
from jaxserve.text.parsers.calls import CallFormat
from jaxserve.text.parsers.harmony import HarmonyCalls, Messages, has_channels
from jaxserve.text.parsers.json_calls import BareCalls
from jaxserve.text.parsers.listed_calls import ListedCalls
from jaxserve.text.parsers.reasoning import Reasoning
from jaxserve.text.parsers.scanner import Reading, Scanner, Sink
from jaxserve.text.tools import Function


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCall]


class _Text:
    """Holds back white space until more text follows it."""

    def __init__(self, *, trims_start: bool, holds_end: bool) -> None:
        self.trims_start, self._holds_end, self._begun = trims_start, holds_end, False
        self._sure: list[str] = []
        self._space: list[str] = []

    def add(self, text: str) -> None:
        if self.trims_start and not self._begun:
            text, self._space = text.lstrip(), []
        if words := text.rstrip() if self._holds_end else text:
            self._sure += [*self._space, words]
            self._space, self._begun = [], True
        self._space.append(text[len(words) :])

    def paragraph(self) -> Sink:
        """For a further message. An empty line sets it apart, if it has any text."""
        gap = ["\n\n"] * self._begun

        def add(text: str) -> None:
            if gap and (text := text.lstrip()):
                self._space = [gap.pop()]
            self.add(text)

        return add

    def keep_end(self) -> None:
        self._sure += self._space

    def take(self) -> str:
        sure, self._sure = self._sure, []
        return "".join(sure)


class AnswerParser:
    """For one sample. A call is given out once it is whole, so that none has to be taken back."""

    def __init__(self, reasoning: Reasoning | None, form: CallFormat | None, functions: Mapping[str, Function]) -> None:
        self.reasoning, self._form, self._functions = reasoning, form, functions
        self._scanner, self._calls, self.called = Scanner(), list[ToolCall](), False
        self._thought = _Text(trims_start=True, holds_end=True)
        self._content = _Text(trims_start=False, holds_end=form is not None)
        self._reading: Reading[None] | None = None

    def feed(self, text: str, *, last: bool) -> Parts:
        """What this text adds to each part."""
        self._scanner.add(text, last=last)
        self._reading = self._reading or self._read()
        next(self._reading, None)
        calls, self._calls = self._calls, []
        return Parts(self._thought.take(), self._content.take(), calls)

    def _read(self) -> Reading[None]:
        form, reasoning = self._form, self.reasoning
        if isinstance(form, HarmonyCalls) or has_channels(reasoning):
            yield from self._read_messages()
        else:
            if reasoning is not None and reasoning.state != "closed":
                yield from self._read_reasoning(reasoning)
            if isinstance(form, BareCalls):
                yield from self._read_bare_calls(form, [])
            yield from self._read_answer()
        if not self.called:
            self._content.keep_end()

    def _read_messages(self) -> Reading[None]:
        reasoning, form, content = self.reasoning, self._form, self._content
        if reasoning is not None and reasoning.state == "closed" and not reasoning.recurs and form is None:
            yield from self._scanner.until((), content.add)
            return
        thought = content if reasoning is None else self._thought
        add_call, recurs = functools.partial(self._add_call, form), reasoning is None or reasoning.recurs
        messages = Messages(self._scanner, thought.paragraph, content.paragraph, add_call, recurs)
        yield from messages.read(in_analysis=reasoning is not None and reasoning.state == "open")

    def _read_reasoning(self, marks: Reasoning) -> Reading[None]:
        space: list[str] = []
        if (begun := (yield from self._scanner.takes(marks.begin, space.append))) or marks.state == "open":
            yield from self._read_thought(marks, labelled=begun)
        else:
            self._content.add("".join(space))

    def _read_thought(self, marks: Reasoning, *, labelled: bool) -> Reading[None]:
        if labelled and marks.label:
            yield from self._scanner.takes(marks.label, lambda _: None)
        yield from self._scanner.until((marks.end,), self._thought.paragraph())
        self._content.trims_start = True

    def _read_answer(self) -> Reading[None]:
        scanner, form, reasoning = self._scanner, self._form, self.reasoning
        thoughts = (reasoning.begin, reasoning.end) if reasoning is not None and reasoning.recurs else ()
        marks = thoughts if form is None else (*thoughts, *form.first_marks)
        while mark := (yield from scanner.until(marks, self._content.add)):
            if mark in thoughts:
                if reasoning is not None and mark == reasoning.begin:
                    yield from self._read_thought(reasoning, labelled=True)
            elif isinstance(form, BareCalls):
                yield from self._read_bare_calls(form, [mark])
            elif isinstance(form, ListedCalls):
                yield from form.read_calls(scanner, [mark], functools.partial(self._add_call, form), self._content.add)
            elif form is not None:
                yield from self._read_calls(form, [mark])

    def _read_calls(self, form: CallFormat, raw: list[str]) -> Reading[None]:
        """From after the first mark. `raw` is the text that goes to the content if no call comes of it."""
        scanner, parsed = self._scanner, False
        begun = not form.opens or (yield from scanner.takes(form.begin, raw.append))
        while begun:
            body: list[str] = []
            whole = (mark := (yield from form.read_body(scanner, body.append))) == form.end
            if not (parsed := whole and self._add_call(form, "".join(body))):
                self._content.add("".join([*raw, *body, form.end * whole]))
            raw[:] = [form.begin] * (mark == form.begin)
            begun = bool(raw) or (bool(form.opens) and (yield from scanner.takes(form.begin, raw.append)))
        if form.closes:
            yield from scanner.takes(form.closes, raw.append)
        if not parsed:
            self._content.add("".join(raw))

    def _read_bare_calls(self, form: BareCalls, raw: list[str]) -> Reading[None]:
        scanner, parsed = self._scanner, False
        while (yield from scanner.takes("{", raw.append)):
            body = ["{"]
            whole = (yield from form.read_body(scanner, body.append)) is not None
            if not (parsed := whole and self._add_call(form, "".join(body))):
                raw += body[1:]
                break
            raw.clear()
            yield from scanner.takes(form.between.strip(), raw.append)
        if not parsed:
            self._content.add("".join(raw))

    def _add_call(self, form: CallFormat | None, body: str) -> bool:
        if form is None or (call := form.parse_body(body, self._functions)) is None:
            return False
        self._calls.append(
            {
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
        )
        self.called = self._content.trims_start = True
        return True
