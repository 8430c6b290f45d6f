import gzip
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpnll.cli import UserError
from tpnll.logs import records
from tpnll.logs.records import read_records, read_text

VALUES = [{"task": "café 蘋果 🍎 \u2028", "n": 1.5}, {"task": "b\n}\n{", "n": 2.0}]
LINES = "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in VALUES)
LAYOUTS = {
    "lines": LINES,
    "blank lines": "\n\n" + LINES.replace("\n", "\n \n"),
    "crlf": LINES.replace("\n", "\r\n"),
    "joined by cat": LINES.replace("\n", "\n\ufeff"),
    "array": json.dumps(VALUES),
    "pretty array": json.dumps(VALUES, indent=2),
    "pretty objects": "".join(json.dumps(value, indent=2) for value in VALUES),
}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="a.json"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def values(path, **options):
    return [value for _, value in read_records(path, **options)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_encoding(saved, layout):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
        for pack in (bytes, gzip.compress):
            assert values(saved(pack(LAYOUTS[layout].encode(encoding)))) == VALUES


def test_places(saved):
    assert [place for place, _ in read_records(saved("\n[1]\n\n[2]"))] == ["a.json line 2", "a.json line 4"]
    assert [place for place, _ in read_records(saved("[1,\n2]"))] == ["a.json line 1, item 1", "a.json line 2, item 2"]


@given(shift=st.integers(0, 60), array=st.booleans())
def test_tokens_cut_by_a_window_are_read_whole(tmp_path_factory, shift, array):
    written = [["x" * ((1 << 14) - shift), float("-inf"), 12345.678e-9, "é🍎\\", True]] * 2
    path = tmp_path_factory.getbasetemp() / "edge.json"
    path.write_text(json.dumps(written) if array else "\n".join(map(json.dumps, written)))
    assert values(path) == written


def test_a_file_of_many_buffers(saved):
    written = [{"n": n, "text": "é" * 3000} for n in range(900)]
    assert list(read_records(saved("\n".join(json.dumps(v, ensure_ascii=False) for v in written))))[-1] == (
        "a.json line 900",
        written[-1],
    )
    assert values(saved(json.dumps(written))) == written


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ('{"a": 1}\n{"a": oops}\n', "line 2: not valid JSON.*oops"),
        ('{"a": 1}\n{"a": "cut', "line 2: not valid JSON"),
        ('[{"a": 1},\n{"a": 2}\n{"a": 3}]', "line 3: a comma"),
        ('[{"a": 1}, {"a"', "item 2: not valid JSON"),
        ('{}\n{"a": "\\ud83d"}', "line 2: .*half a character"),
        ('{}\n{"a": "café"}'.encode("cp1252"), "line 2: .*UTF-8"),
        ("{}".encode("utf-16")[:-1], "cut short"),
        (gzip.compress(LINES.encode(), mtime=0)[:-9], "cut short"),
        (b"PAR1 and no more", "Parquet"),
        pytest.param('{"a": ' + "9" * 5000 + "}", "digits", id="long number"),
        pytest.param('{"a":' * 101 + "1" + "}" * 101, "deeper than 100", id="deep"),
        pytest.param("[" * 100_000, "deeper than 100", id="deeper than Python goes"),
    ],
)
def test_refusals(saved, content, message):
    with pytest.raises(UserError, match=rf"a\.json.*{message}"):
        values(saved(content))


def test_what_is_not_a_data_file(tmp_path):
    with pytest.raises(UserError, match="cannot read"):
        values(tmp_path / "absent")
    with pytest.raises(UserError, match="holds no"):
        values(tmp_path)
    with pytest.raises(UserError, match="Unpack"):
        values(tmp_path / "logs.zip")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="regular file"):
        values(tmp_path / "pipe")


def test_size_limits(saved, monkeypatch, tmp_path):
    with pytest.raises(UserError, match=r"line 2: .*longer than"):
        values(saved('{}\n{"a": "' + "x" * records.MAX_RECORD + '"}'))
    monkeypatch.setattr(records, "MAX_FILE", 10_000)
    assert values(saved(gzip.compress(b"{}".ljust(10_000), mtime=0))) == [{}]
    pq.write_table(pa.table({"text": ["x" * 1000] * 20}), tmp_path / "repeats.parquet")
    for path in saved(gzip.compress(b"{}".ljust(10_001), mtime=0)), tmp_path / "repeats.parquet":
        with pytest.raises(UserError, match="once decompressed"):
            values(path)


def test_going_on_past_broken_records(saved):
    problems = []
    text = '{"a": 1}\n{"a": [\n{"a": 2}\nnoise\n{\n  "a": ?,\n  "b": {\n  }\n}\n{"a": "\\udc00"}\n{"a": 3}'
    assert values(saved(text), on_bad=problems.append) == [{"a": 1}, {"a": 2}, {"a": 3}]
    assert [problem.split(":")[0] for problem in problems] == [f"a.json line {n}" for n in (2, 4, 5, 10)]


def test_a_folder_with_parquet(saved, tmp_path, capsys):
    (tmp_path / "b").mkdir()
    pq.write_table(pa.Table.from_pylist(VALUES), tmp_path / "b" / "rows.parquet")
    saved(LINES, "a.jsonl"), saved("plain", "c.txt"), saved("# About", "README.md"), saved("?", ".hidden.json")
    assert values(tmp_path) == [*VALUES, *VALUES, "plain"]
    assert "README.md" in capsys.readouterr().err


def test_text(saved):
    assert read_text(saved(gzip.compress("é\r\nb\r\n".encode("utf-16"), mtime=0))) == "é\nb\n"
    with pytest.raises(UserError, match=r"line 2: .*UTF-8"):
        read_text(saved(b"a\ncaf\xe9"))
