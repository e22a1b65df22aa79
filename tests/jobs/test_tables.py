"""CSV, Parquet and Arrow files as people save them, files of the wrong kind, and `--check`."""

import csv
import datetime
import gzip
import io
import json
import shutil
import threading

import pandas
import pyarrow
import pytest

from jaxserve import batch
from jaxserve.jobs.rows import Input
from jaxserve.jobs.runner import JobError, RequestLimits, run_job
from tests.encoders import save_bert
from tests.jobs.files import read, request, write
from tests.serve.harness import GREETING, HELLO

HEADER = ["who", "prompt", "temperature"]
CELLS = [["Zoë", 'One, two; "three"', "0.5"], ["007", "A line\nand another", ""], ["=1+1", "12", "1"]]
ROWS = [
    ("1", {"prompt": 'One, two; "three"', "temperature": 0.5}, "Zoë"),
    ("2", {"prompt": "A line\nand another"}, "007"),
    ("3", {"prompt": "12", "temperature": 1}, "=1+1"),
]


def as_csv(rows, encoding="utf-8", **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue().encode(encoding)


def opened(path, data=None):
    if data is not None:
        path.write_bytes(data)
    source = Input(path, RequestLimits(), threading.Event())
    return list(source.rows(source.of_shard(0, 1)))


def seen(rows):
    assert [row.problem for row in rows] == [None] * len(rows)
    return [(row.custom_id, row.body, json.loads(bytes(row.columns))["who"]) for row in rows]


GERMAN = [["Fragen, Stand März", "", ""], ["", "", ""], ["who", "Prompt ", "TEMPERATURE"], ["", "", ""]]
GERMAN += [[who, prompt, number.replace(".", ",")] for who, prompt, number in CELLS] + [["", "", ""], []]
SAVED = {
    "clean": as_csv([HEADER, *CELLS]),
    "a German spreadsheet": as_csv(GERMAN, "utf-8-sig", delimiter=";").replace(b"\n", b"\r\n"),
    "Unicode text": as_csv([HEADER, *CELLS], "utf-16", delimiter="\t", lineterminator="\r\n"),
    "a line for Excel": b"sep=;\n" + as_csv([HEADER, *CELLS], delimiter=";"),
    "all quoted, with old line ends": as_csv([HEADER, *CELLS], quoting=csv.QUOTE_ALL, lineterminator="\r"),
    "a title that is the column's name": as_csv([["Prompt", "", ""], HEADER, *CELLS]),
    "a bare title": as_csv([["prompt"], HEADER, *CELLS]),
    "spare columns": as_csv([[*row, "", ""] for row in (HEADER, *CELLS)]),
    "gzip": gzip.compress(as_csv([HEADER, *CELLS])),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_csv_as_people_save_it_gives_the_same_rows(form, tmp_path):
    assert seen(opened(tmp_path / "in", SAVED[form])) == ROWS


def test_one_column_is_not_split_at_another_countrys_delimiter(tmp_path):
    rows = opened(tmp_path / "in", b'prompt\r\nOne, a prompt\r\nTwo; three\r\n"Say ""a"""\r\nan;prompt\r\n')
    assert [row.body["prompt"] for row in rows] == ["One, a prompt", "Two; three", 'Say "a"', "an;prompt"]


ARROW = pyarrow.table({"prompt": ["a"], "logit_bias": pyarrow.array([{"1": 2.0}], pyarrow.map_("string", "double"))})
SCHEMAS = [{"properties": {key: {"type": "string"}}} for key in "xy"]


@pytest.mark.parametrize(
    ("data", "bodies"),
    [
        (b"prompt\nQuick, prompt, fast\nB, c\n", [{"prompt": "Quick, prompt, fast"}, {"prompt": "B, c"}]),
        (b'Notes,"on two\nlines"\nprompt\na\n', [{"prompt": "a"}]),
        (b'"Old" notes\nid,prompt\n1,a\n', [{"prompt": "a"}]),
        (b'id, prompt, topic\n2, "Hi, you", y\n', [{"prompt": "Hi, you"}]),
        (as_csv([["id", "prompt"], [1, "a"]], "utf-8-sig") * 2, [{"prompt": "a"}] * 2),
        (b'prompt,stop\na,"\n"\nb,\n', [{"prompt": "a", "stop": "\n"}, {"prompt": "b"}]),
        (b"prompt;max_tokens;top_p\na;2.000;1.000\n", [{"prompt": "a", "max_tokens": "2.000", "top_p": 1}]),
        (ARROW.to_pandas(types_mapper=pandas.ArrowDtype).to_parquet(), [{"prompt": "a", "logit_bias": {"1": 2}}]),
        (
            pandas.DataFrame({"prompt": ["a", "a"], "json_schema": SCHEMAS}).to_parquet(),
            [{"prompt": "a", "json_schema": schema} for schema in SCHEMAS],
        ),
    ],
    ids=[
        "a sentence",
        "a long title",
        "a quote above",
        "spaced",
        "joined",
        "a newline",
        "thousands",
        "a map",
        "structs",
    ],
)
def test_no_cell_is_misread(data, bodies, tmp_path):
    assert [row.body for row in opened(tmp_path / "in", data)] == bodies


@pytest.mark.parametrize("form", ["csv", "parquet", "feather", "stream"])
def test_what_pandas_and_datasets_write(form, tmp_path):
    day = datetime.datetime(2020, 1, 2)
    frame = pandas.DataFrame({"custom_id": [7, 8], "messages": [HELLO] * 2, "max_tokens": [3, None], "who": [day] * 2})
    if form == "stream":
        with pyarrow.ipc.new_stream(tmp_path / "in", (table := pyarrow.table(frame)).schema) as writer:
            writer.write(table)
    else:
        getattr(frame, f"to_{form}")(tmp_path / "in")
    first, second = seen(opened(tmp_path / "in"))
    assert (str(first[0]), first[1], second[1]) == ("7", {"messages": HELLO, "max_tokens": 3}, {"messages": HELLO})
    assert first[2].startswith("2020-01-02")


def test_a_bad_row_of_a_table_fails_alone(tmp_path):
    rows = opened(tmp_path / "in", "id,prompt\n1,fine\n2,One, two\n3,\n4,café\n".encode("cp1252"))
    causes = ["more cells than the header's 2", "neither a prompt nor messages", "CSV UTF-8"]
    assert rows[0].problem is None and all(cause in row.problem for cause, row in zip(causes, rows[1:], strict=True))
    assert [(row.line, row.custom_id) for row in rows] == [(2, "1"), (3, "2"), (4, "3"), (5, "4")]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"question,answer\na,b\n", "holds no request.*a column named prompt or messages"),
        (b'prompt,id\n"a,1\nb,2\n', "not CSV at line 3"),
        (b"Prompt,prompt\na,b\n", "two columns named prompt"),
        (b"PK\x03\x04....", "an Excel workbook"),
        (b"PAR1 and no more", "cannot be read"),
        (pandas.DataFrame({"text": ["a"]}).to_parquet(), "no column named prompt or messages, but text"),
        (b'{"text": "a"}\n{"text": "b"}\n', "needs a url and a body, or a prompt"),
        (b'{\n  "prompt": "a"\n}\n', "one whole object on each line"),
        (bytes(range(256)) * 100, "holds no request|cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_the_wrong_kind_is_refused_before_the_model_loads(data, cause, tmp_path):
    (tmp_path / "in").write_bytes(data)
    with pytest.raises(JobError, match=cause):
        batch.main(["--model", str(tmp_path / "absent"), "-i", str(tmp_path / "in"), "-o", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_other_columns_come_back_with_results_and_errors(caller, tmp_path):
    rows = [["Label", "messages", "temperature"], ["a", json.dumps(HELLO), "0"], ["b", "Hi", "0"]]
    (tmp_path / "in").write_bytes(as_csv(rows))
    assert run_job(caller, tmp_path / "in", tmp_path / "out").failed == 1
    good, bad = read(tmp_path / "out")
    assert good["response"]["body"]["choices"][0]["message"]["content"] == GREETING
    assert [row["columns"] for row in (good, bad)] == [{"Label": label, "temperature": "0"} for label in "ab"]


def test_check_finds_without_weights_what_a_run_finds(caller, caller_folder, tmp_path, capsys):
    model = shutil.copytree(caller_folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    rows = [
        {"prompt": "a", "max_tokens": 1},
        {"messages": HELLO, "max_tokens": 1, "n": 2},
        request("e", "embeddings", input="a"),
    ]
    rows += [request("s", "score", query="a", items=["b"], label_token_ids=[999]), {"prompt": "a", "regex": "("}, b"{"]
    rows += [{"prompt": "a", "top_p": value} for value in (2, -1.5, "high")]
    rows += [{"prompt": "a" * size} for size in range(9000, 9007)]
    source, output = str(write(tmp_path / "in", rows)), tmp_path / "out"
    assert batch.main(["--check", "-i", source, "-o", str(output), "--model", str(model)]) == 3
    head, *causes = capsys.readouterr().out.splitlines()
    assert not output.exists() and [cause.split(":")[0].split(None, 2) for cause in causes[:2]] == [
        ["7", "line", "10, 11, 12, 13, 14, ..."],
        ["3", "line", "7, 8, 9"],
    ]
    summary = run_job(caller, source, output)
    assert head == f"16 rows checked: {summary.failed} would fail; the others have {summary.prompt_tokens} tokens in."
    assert len(causes) == 5 and "top_p is 2, but" in causes[1]
    assert batch.main(["--check", "-i", source]) == 3 and "5 would fail" in capsys.readouterr().out


def test_check_with_an_encoder(tmp_path, capsys):
    save_bert(tmp_path / "model")
    rows = [request(1, "embeddings", input="a b"), request(2, "embeddings", input="a " * 99, truncate=False)]
    arguments = ["--check", "-i", str(write(tmp_path / "in", rows)), "--model", str(tmp_path / "model")]
    assert batch.main(arguments) == 3 and "1 would fail; the others have 4 tokens in" in capsys.readouterr().out
    assert batch.main([*arguments, "--shard", "0/2"]) == 0
