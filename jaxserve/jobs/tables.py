"""From a CSV, Parquet or Arrow file with a `prompt` or `messages` column to the requests that its rows stand for."""

import ast
import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxserve.jobs.errors import JobError
from jaxserve.openai.requests import CHAT, COMPLETIONS, KEYS

ARROW_STARTS = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
"""Of Parquet, Arrow's file and Arrow's stream."""
_INPUTS = {"prompt", "messages"}
_PARAMETERS = (KEYS[CHAT] | KEYS[COMPLETIONS] | {"model", "lora_path"}) - _INPUTS
_TEXTS = {"model", "lora_path", "cache_salt", "regex", "ebnf", "stop", "stop_regex"}
"""Parameters for which `12` is a text."""
_FRACTIONS = ("temperature", "_p", "_penalty")
"""How the names of parameters end that are not whole numbers."""
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_MOST_TITLE_ROWS = 20
_ROWS_AT_ONCE = 32


class TableRow(NamedTuple):
    number: int
    """As a spreadsheet numbers it."""
    request: dict[str, Any]
    problem: str | None = None


class Header(NamedTuple):
    rows_above: int
    lines_above: int
    """A quoted cell may span lines. The table's own delimiter could count other rows in them."""
    delimiter: str
    spaced: bool
    """A space follows each delimiter."""


def find_header(start: str) -> Header | None:
    """In the start of a text. None unless it is a CSV file with a column that holds requests."""
    if start.lstrip().startswith("{"):
        return None
    found = []
    for delimiter in _DELIMITERS:
        with contextlib.suppress(csv.Error):
            reader, rows, lines_above = csv.reader(io.StringIO(start), delimiter=delimiter), [], [0]
            for cells in itertools.islice(reader, _MOST_TITLE_ROWS):
                rows.append(cells)
                lines_above.append(reader.line_num)
            filled = [(index, cells) for index, cells in enumerate(rows) if any(map(str.strip, cells))]
            for (index, cells), (_, after) in itertools.pairwise([*filled, (0, [])]):
                if cells[0].lstrip().startswith("{"):
                    break
                is_title = sum(map(bool, cells)) == 1 and sum(map(bool, after)) > 1 and len(after) >= len(cells)
                below = (_key(cell) for cell in after if not cell.startswith(" "))  # Not a word in a sentence.
                if _INPUTS & set(map(_key, cells)) and not (is_title and _INPUTS.intersection(below)):
                    spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                    # With one column, a spreadsheet quotes only the delimiter of its own country.
                    own = delimiter if len(cells) > 1 else _NO_DELIMITER
                    found.append(
                        ((len(cells) == 1, index, -len(cells)), Header(index, lines_above[index], own, spaced))
                    )
                    break
    return min(found, key=lambda pair: pair[0])[1] if found else None


def csv_rows(text: Iterable[str], header: Header, path: Path, cell_chars: int) -> Iterator[TableRow]:
    csv.field_size_limit(max(csv.field_size_limit(), cell_chars))
    lines = itertools.islice(text, header.lines_above, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    try:
        _, names = next(rows := enumerate(reader, header.rows_above + 1))
        again = [names, [f"\ufeff{names[0]}", *names[1:]]] if len(names) > 1 else []  # In files that were joined.
        yield from _requests(names, (row for row in rows if row[1] not in again), path)
    except csv.Error as error:
        raise JobError(
            f"{path} is not CSV at line {header.lines_above + reader.line_num} or above: {error}. Put a cell that has "
            "a quote within quotes, and double its own."
        ) from None


def arrow_rows(path: Path, start: bytes) -> Iterator[TableRow]:
    import pyarrow
    import pyarrow.ipc
    import pyarrow.parquet

    try:
        with pyarrow.memory_map(str(path)) as file:
            if start.startswith(b"PAR1"):
                table = pyarrow.parquet.ParquetFile(file)
                names, batches = table.schema_arrow.names, table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
            elif start.startswith(b"ARROW1"):
                table = pyarrow.ipc.open_file(file)
                names, batches = table.schema.names, map(table.get_batch, range(table.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
                names = batches.schema.names
            slices = (b.slice(at, _ROWS_AT_ONCE) for b in batches for at in range(0, len(b), _ROWS_AT_ONCE))
            columns = ([c.to_pylist(maps_as_pydicts="lossy") for c in some.columns] for some in slices)
            rows = (row for some in columns for row in zip(*some, strict=True))
            yield from _requests(names, enumerate(rows, 1), path)
    except JobError:
        raise
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise JobError(f"The input {path} cannot be read: {error}. Check that it is whole.") from None


def parameters_among(columns: Iterable[str]) -> list[str]:
    return [name for name in columns if _key(name) in _PARAMETERS]


def _requests(header: Sequence[str], rows: Iterable[tuple[int, Sequence[Any]]], path: Path) -> Iterator[TableRow]:
    """A row without an id gets its place among those that are not empty, so a title or a gap changes no id."""
    given, keys = [name.strip() for name in header], list(map(_key, header))
    if not _INPUTS & set(keys):
        raise JobError(f"{path} has no column named prompt or messages, but {', '.join(given)[:300]}. Rename one.")
    for key in (*_INPUTS, *_PARAMETERS, "custom_id"):
        if keys.count(key) > 1:
            raise JobError(f"{path} has two columns named {key}. Rename one.")
    names: dict[str, None] = {}
    for index, name in enumerate(given):
        names[name if name and name not in names else f"{name or 'column'} {index + 1}"] = None

    filled = ((number, cells) for number, cells in rows if not all(map(_is_empty, cells)))
    for place, (number, cells) in enumerate(filled, 1):
        cells, extra = [*cells[: len(keys)], *[""] * (len(keys) - len(cells))], cells[len(keys) :]
        values = {key: _unpadded(cell) for key, cell in zip(keys, cells, strict=True) if _is_given(key, cell)}
        source, problem = "messages" if "messages" in values else "prompt", None
        columns = {
            name: cell
            for name, own, key, cell in zip(names, given, keys, cells, strict=True)
            if key not in (source, "custom_id") and ((own and key not in _INPUTS) or not _is_empty(cell))
        }
        request = {key: _parameter(key, value) for key, value in values.items() if key in _PARAMETERS}
        match value := values.get(source):
            case None:
                problem = "The row has neither a prompt nor messages. Fill it in, or delete the row."
            case [dict(), *_]:  # Also under `prompt`, as data sets for training have them.
                request["messages"] = value
            case _:
                request[source] = _literal(value) if source == "messages" else value
        if isinstance(stop := values.get("stop"), str) and not stop.strip(" "):
            problem = 'The stop holds only spaces, which may be a slip. Empty the cell, or write [" "].'
        if not all(map(_is_empty, extra)):
            problem = f"The row has more cells than the header's {len(keys)}. Put a text with delimiters in quotes."
        yield TableRow(
            number, {"custom_id": values.get("custom_id", str(place)), "columns": columns} | request, problem
        )


def _key(name: str) -> str:
    return re.sub(r"[ -]", "_", name.strip().lower())


def _is_empty(cell: Any) -> bool:
    """pandas writes NaN for a missing number."""
    return cell is None or (isinstance(cell, str) and not cell.strip()) or cell != cell


def _is_given(key: str, cell: Any) -> bool:
    return not _is_empty(cell) or (key.startswith("stop") and isinstance(cell, str) and cell != "")


def _unpadded(cell: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, with nulls."""
    if isinstance(cell, dict):
        return {key: _unpadded(value) for key, value in cell.items() if value is not None}
    return list(map(_unpadded, cell)) if isinstance(cell, list) else cell


def _parameter(key: str, cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    if key in _TEXTS:
        return value if key.startswith("stop") and isinstance(value := _literal(cell), list) else cell
    if cell.strip().upper() in ("TRUE", "FALSE"):
        return cell.strip().upper() == "TRUE"
    if re.fullmatch(r"\s*-?[1-9]\d{0,2}\.000\s*", cell) and not key.endswith(_FRACTIONS):
        return cell  # The point may separate thousands.
    # A decimal comma, unless it could separate thousands.
    is_decimal = re.fullmatch(r"\s*-?(0,\d+|\d+,(\d\d?|\d{4,}))\s*", cell)
    return float(cell.replace(",", ".")) if is_decimal else _literal(cell)


def _literal(cell: Any) -> Any:
    """JSON, or a Python list as pandas writes it. Anything else stays as it is, and is refused by name later."""
    if isinstance(cell, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
        with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return ast.literal_eval(cell) if cell.startswith(("[", "{")) else cell
    return cell
