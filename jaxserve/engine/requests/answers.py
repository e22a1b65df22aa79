"""What each sample needs on the side of text: its detokenizer, its place in a grammar, and a chat's parser."""

import functools
import json
from collections.abc import Callable
from typing import NamedTuple

from jaxserve.api.sampling_params import Grammar, SamplingParams
from jaxserve.checkpoint.tokenizer.tokenizer import Tokenizer
from jaxserve.engine.prompts import Prompts, Tokenized
from jaxserve.errors import InvalidArgumentError
from jaxserve.text.detokenize import TextStream
from jaxserve.text.grammars import Constraint, Grammars
from jaxserve.text.parsers.answer import AnswerParser
from jaxserve.text.parsers.calls import CallFormat
from jaxserve.text.parsers.formats import answer_grammar
from jaxserve.text.parsers.markup import Markup
from jaxserve.text.parsers.reasoning import Reasoning
from jaxserve.text.tools import Tools


class Answer(NamedTuple):
    text: TextStream | None = None
    constraint: Constraint | None = None
    parser: AnswerParser | None = None


class Answers:
    """For the prompts of one call."""

    def __init__(
        self, prompts: Prompts, tokenizer: Tokenizer | None, markup: Markup | None, grammars: Grammars | None
    ) -> None:
        self._prompts, self._tokenizer, self._markup, self._grammars = prompts, tokenizer, markup, grammars
        self._tools = prompts.tools or Tools()
        self._with_calls: dict[tuple[Grammar | None, Reasoning | None], Grammar] = {}
        if self._tools.enforced_by and markup is not None and markup.calls is None:
            raise InvalidArgumentError(
                f"{self._tools.enforced_by} needs the format of this model's calls, which the chat template does not "
                "show or tool_call_parser turns off. Start the engine with a tool_call_parser that names it."
            )

    def after(self, prompt: Tokenized, begun: str, params: SamplingParams) -> Callable[[], Answer]:
        """The function that makes one for each sample. `begun` is the text of a message that they continue."""
        tokenizer, markup, grammars, tools = self._tokenizer, self._markup, self._grammars, self._tools
        if tokenizer is None or markup is None or grammars is None:
            return Answer
        chat, grammar = self._prompts.tools is not None, params.grammar
        form, has_ids = markup.calls if tools.functions else None, prompt.embeds is None
        reasoning = markup.reasoning_after(prompt.ids * has_ids, begun, chat=chat) if chat or grammar else None
        if grammar is not None and grammar.kind != "json_schema" and tools.enforced_by:
            raise InvalidArgumentError(f"{grammar.kind} cannot be used beside {tools.enforced_by}. Pass only one.")
        if grammar is not None and grammar.kind != "json_schema":
            form = None
        elif form is not None and (tools.enforced_by or grammar is not None):
            for name in ("ignore_eos", "min_new_tokens"):
                if getattr(params, name):
                    raise InvalidArgumentError(f"{name} cannot be used beside {tools.enforced_by}. Pass only one.")
            grammar = self._grammar_of_calls(form, grammar, reasoning, grammars)
        if reasoning is not None and grammar is not None:  # A mark that its answer spells is text.
            reasoning = reasoning._replace(recurs=False)
        # Under a grammar, a leading space is one that the grammar asked for.
        before = prompt.ids if has_ids and (self._prompts.continues or params.grammar is not None) else []
        keep = markup.special_marks(calls=form is not None) if chat else frozenset()
        parser = functools.partial(AnswerParser, reasoning, form, tools.functions)
        return lambda: Answer(
            TextStream(tokenizer, before, params, keep),
            None if grammar is None else grammars.start(grammar, reasoning),
            parser() if chat else None,
        )

    def _grammar_of_calls(
        self, form: CallFormat, own: Grammar | None, reasoning: Reasoning | None, grammars: Grammars
    ) -> Grammar:
        if (own, reasoning) not in self._with_calls:
            schema, tokens = None if own is None else json.loads(own.text), grammars.special_tokens(form.marks)
            self._with_calls[own, reasoning] = answer_grammar(form, self._tools, tokens, schema, reasoning)
        return self._with_calls[own, reasoning]
