"""Compiles each new grammar in a child process first, under caps on stack, memory and time.

llguidance recurses along a grammar's references, and a stack that overflows in native code ends the process. Some small
grammars also take it gigabytes. Neither can be caught or interrupted in the process that serves.
"""

import atexit
import functools
import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import tracemalloc
from typing import Any

from jaxserve.errors import InvalidArgumentError
from jaxserve.text import json_schemas

MAX_SECONDS = 2
MAX_BYTES = 512 << 20
MAX_OPTIONAL_PARTS = 4096
"""Of one regular expression. A run of them costs its length squared, and only once the output gets there."""
MAX_STOP_BYTES = 1 << 20
"""Of a compiled `stop_regex`, in which each count is written out."""
_STACK_BYTES = 3 << 19
"""Less than any thread of the serving process has."""

# Where a model may put any amount of white space, it often puts in more until its tokens run out.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OPTIONAL_PART = re.compile(r'(?<!\()\?|\*|\{[ 0]*,|[(:|] *(?=\|)|\| *(?=\)|$)|""', re.MULTILINE)
_LARK_DEFINITION = re.compile(r"^[ \t]*[?!]?([\w-]+)(?:\.-?\d+|\[.*?\])?[ \t]*:", re.MULTILINE)
_TOO_DEEP = "is nested too deeply, or its definitions refer to each other in too long a chain. Keep to 100 levels."
_DEATHS = {
    -signal.SIGSEGV: _TOO_DEEP,
    -signal.SIGBUS: _TOO_DEEP,
    -signal.SIGABRT: f"takes over {MAX_BYTES >> 20} MiB to compile, which is the limit. Make it simpler.",
    -signal.SIGPROF: f"takes over {MAX_SECONDS} seconds to compile, which is the limit. Make it simpler.",
}


class Trials:
    """The child is started for the first grammar, and again after one has ended it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: Any = None
        # A job may have one bad grammar in every row. The outer cache spares a known grammar the wait for its turn.
        self._latest = functools.lru_cache(64)(self._ask_child)
        self._verdict = functools.lru_cache(64)(self._in_turn)
        atexit.register(self._end_child)

    def source(self, kind: str, text: str) -> str:
        """The grammar in llguidance's own form, or a `stop_regex` as it is, once it is known to be safe to compile."""
        source, problem = self._verdict(kind, text)
        if problem:
            raise InvalidArgumentError(f"{kind} {problem}")
        return source

    def _in_turn(self, kind: str, text: str) -> list[str]:
        with self._lock:
            return self._latest(kind, text)

    def _ask_child(self, kind: str, text: str) -> list[str]:
        if self._child is None or self._child.poll() is not None:
            self._start_child()
        try:
            print(json.dumps([kind, text]), file=self._child.stdin, flush=True)
            line = self._child.stdout.readline()
        except BrokenPipeError:
            line = ""
        except BaseException:  # Its answer would be taken for the next grammar's.
            self._end_child()
            raise
        if line:
            return json.loads(line)
        if (code := self._child.wait()) in _DEATHS:
            return ["", _DEATHS[code]]
        raise InvalidArgumentError(f"{kind} could not be compiled: the compiler's process ended with status {code}.")

    def _start_child(self) -> None:
        self._end_child()
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Out of reach of Ctrl-C. It ends when its input closes.
        )

    def _end_child(self) -> None:
        if (child := self._child) is not None:
            self._child = None
            child.kill()
            child.communicate()


trials = Trials()


def first_lines(error: str) -> str:
    error = error.replace("NoExtensionBias", "it allows nothing at this point")
    return " ".join(error.partition("<state>")[0].split())[:500]


def _try(kind: str, text: str) -> str:
    import llguidance
    from llguidance.gbnf_to_lark import any_to_lark

    schemas: list[tuple[str, json_schemas.Schema]] = []
    if kind == "json_schema":
        schemas = [("", json.loads(text))]
        optional = _restated(schemas[0][1])
        source = _json_source(schemas[0][1])
    elif kind == "tools":  # Lark whose rule json_N stands for the Nth of some schemas.
        lark, schemas = json.loads(text)
        optional = max((_restated(schema) for _, schema in schemas), default=0)
        for index, (_, schema) in enumerate(schemas):
            lark += f"\njson_{index}: %json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}"
        source = llguidance.LLMatcher.grammar_from_lark(lark)
    elif kind == "regex":
        source, optional = llguidance.LLMatcher.grammar_from_regex(text), len(_OPTIONAL_PART.findall(text))
    else:
        lark = any_to_lark(text)
        source, optional = llguidance.LLMatcher.grammar_from_lark(lark), _most_optional_parts(lark)
    if optional > MAX_OPTIONAL_PARTS:
        raise InvalidArgumentError(
            f"has an expression with {optional:,} optional parts, such as ? and *, but the limit is "
            f"{MAX_OPTIONAL_PARTS:,}. Write a run of them as one count, as in a{{0,5000}}."
        )
    failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(source)
    if failed:
        for owner, schema in schemas:
            if error := first_lines(llguidance.LLMatcher.validate_grammar(_json_source(schema))):
                problem = json_schemas.explain(error, schema) or f"does not compile: {error}"
                raise InvalidArgumentError(f"has a schema for {owner} that {problem}" if owner else problem)
        raise InvalidArgumentError(f"does not compile: {first_lines(messages[0])}")
    # Only the cost counts here. An error may be for a special token, which the model's own tokenizer has.
    llguidance.LLMatcher(_bytes_tokenizer(), source, log_level=0).compute_bitmask()
    return source


def _restated(schema: json_schemas.Schema) -> int:
    """Restates it in place, and returns the most optional parts in any of its patterns."""
    json_schemas.restate(schema)
    each = (part for _, part in json_schemas.parts(schema))
    patterns = [str(p) for part in each for p in (part.get("pattern"), *part.get("patternProperties", ()))]
    return max(len(_OPTIONAL_PART.findall(pattern)) for pattern in patterns)


def _json_source(schema: json_schemas.Schema) -> str:
    import llguidance

    return llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), _JSON_STYLE)


def _try_stop(pattern: str) -> str:
    import regex  # type: ignore[import-untyped]

    tracemalloc.start()
    try:
        regex.compile(pattern, cache_pattern=False)
        size = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    if size > MAX_STOP_BYTES:
        raise InvalidArgumentError(f"takes over {MAX_STOP_BYTES >> 20} MiB to compile, which is the limit. Shorten it.")
    return pattern


def _most_optional_parts(lark: str) -> int:
    """Of any one definition. A terminal is one expression, with the terminals that it names written out."""
    _, *pieces = _LARK_DEFINITION.split(lark)
    bodies = dict(zip(pieces[::2], pieces[1::2], strict=True))
    counts: dict[str, int] = {}

    def count(name: str) -> int:
        if name not in counts:
            counts[name] = len(_OPTIONAL_PART.findall(bodies[name]))
            if name.isupper():
                words = re.findall(r'"(?:[^"\\]|\\.)*"|/(?:[^/\\\n]|\\.)+/|[\w-]+', bodies[name])
                counts[name] += sum(count(word) for word in words if word.isupper() and word in bodies)
        return counts[name]

    return max(map(count, bodies), default=0)


@functools.cache
def _bytes_tokenizer() -> Any:
    import llguidance

    return llguidance.LLTokenizer("byte")


def _answer_trials() -> None:
    for line in sys.stdin:
        source = problem = ""
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        try:
            kind, text = json.loads(line)
            source = _try_stop(text) if kind == "stop_regex" else _try(kind, text)
        except InvalidArgumentError as error:
            problem = str(error)
        except RecursionError:
            problem = _TOO_DEEP
        except MemoryError:
            os.abort()
        except Exception as error:  # The converter for GBNF raises nothing narrower, and a schema may be ill-formed.
            problem = f"does not compile: {first_lines(str(error))}"
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps([source, problem]), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux" and not 0 <= resource.getrlimit(resource.RLIMIT_DATA)[0] < MAX_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    threading.stack_size(_STACK_BYTES)
    (thread := threading.Thread(target=_answer_trials)).start()
    thread.join()
