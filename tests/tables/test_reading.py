"""Tables as people save them give the clean file's rows, or a message that names the cause."""

import csv
import gzip
import io
from pathlib import Path
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitd._batch.rows import records
from logitd._protocol.errors import LoadError
from tests.tables.support import read_rows

HEADER = ["item", "text", "note"]
DATA = [["007", 'Well, she said "no"; twice', "NA"], ["#8", "'tis né'", ""], ["9", "a\nb", "C:\\"]]
CLEAN = [dict(zip(HEADER, row, strict=True)) for row in DATA]


def spelt(rows=(HEADER, *DATA), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reading")

    def read(data, name="in.csv", field="text"):
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_rows(folder / name, field)

    return read


def codes(corpus):
    return [warning["code"] for warning in corpus.warnings]


SAVED = {
    "semicolons": spelt(delimiter=";"),
    "tabs": spelt(delimiter="\t"),
    "bars": spelt(delimiter="|"),
    "all quoted": spelt(quoting=csv.QUOTE_ALL),
    "byte-order mark": spelt().encode("utf-8-sig"),
    "UTF-16": spelt(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "CR": spelt(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "mixed line ends": spelt([HEADER], lineterminator="\r\n") + spelt(DATA),
    "no last line end": spelt()[:-1],
    "blank rows": "\n" + spelt([HEADER, [], DATA[0], ["  "], *DATA[1:], ["", "", ""], []]),
    "spaces round names": spelt([[" item", "text ", " note "], *DATA]),
    "a separator after each row": spelt([*row, ""] for row in (HEADER, *DATA)),
    "and none after the header": spelt([HEADER, *([*row, ""] for row in DATA)]),
    "gzip": gzip.compress(spelt().encode()),
    "zstd": pyarrow.compress(spelt().encode(), "zstd", asbytes=True),
}
TITLES = ["Stimuli\n", "Text\n\n", 'The 5" text, v2,\n,,\n', "# a, text, b\n# c,d,e\n", "sep=,\n"]


@pytest.mark.parametrize("way", SAVED)
def test_a_table_is_the_same_however_saved(read, way):
    corpus, rows = read(SAVED[way])
    assert [(row.line, row.text, row.cells) for row in rows] == [
        (number, cells["text"], cells) for number, cells in enumerate(CLEAN, 1)
    ]
    assert (list(corpus.columns), corpus.count, corpus.warnings) == (HEADER, 3, [])


@pytest.mark.parametrize("title", TITLES)
def test_a_title_is_left_out_with_a_warning(read, title):
    corpus, rows = read(title + spelt())
    assert ([row.cells for row in rows], codes(corpus)) == (CLEAN, ["title_skipped"])


CELLS = st.text(st.sampled_from(" ab,;\t|\"'\\#\n\r\0é🙂"), max_size=6)


@given(
    st.lists(st.lists(CELLS, min_size=3, max_size=3), max_size=5),
    st.integers(1, 3),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([1, 9, 999]),
)
@settings(max_examples=25)
def test_what_the_csv_module_writes_is_read_back(read, data, width, delimiter, quoting, piece):
    names, data = ["text", "a", "b"][:width], [row[:width] for row in data]
    text = spelt([names, *data], delimiter=delimiter, quoting=quoting, lineterminator="\r\n")
    filled = [row for row in data if "".join(row).strip() or row == [""]]
    with mock.patch.object(records, "_PIECE_CHARACTERS", piece):
        assert [list(row.cells.values()) for row in read(text)[1]] == filled


@pytest.mark.parametrize("piece", [1, 7, 20])
def test_a_quote_within_a_cell_does_not_move_the_cuts_between_pieces(read, monkeypatch, piece):
    monkeypatch.setattr(records, "_PIECE_CHARACTERS", piece)
    _, rows = read("id,text\r\n" + '1,a 5" disk\r\n2,"a\n\nb,\r\nc"\r\n' * 3)
    assert [row.text for row in rows] == ['a 5" disk', "a\n\nb,\r\nc"] * 3


@pytest.mark.parametrize(
    ("data", "texts", "warnings"),
    [
        ("text\nWell, yes\nNo, never\n", ["Well, yes", "No, never"], []),
        ('Text\n"a, b"\nc; d\te\n', ["a, b", "c; d\te"], []),
        ('text\n"No," she said\nb\n', ['"No," she said', "b"], ["quotes_as_text"]),
        ("id;text\n1;a, b, c\n2;d, e, f\n", ["a, b, c", "d, e, f"], []),
        ("text;cost, EUR\na;1\nb;2\n", ["a", "b"], []),
        ('"first\nname",text\n1,a\n', ["a"], []),
        ('id, text\n1, "a, b"\n2, c\n', ["a, b", "c"], ["padding_skipped"]),
        ("id,text\n1, a \n", [" a "], []),
        ('id\ttext\n1\t"a\n2\tb\n', ['"a', "b"], ["quotes_as_text"]),
        ('id\ttext\n1\t"a\n2\tb"\n', ["a\n2\tb"], ["merged_rows"]),
        ("text,kind\na,text\nb\n", ["a", "b"], ["short_rows"]),
        ("id,text\n1," + "a" * 3_000_000 + "\n2,b", ["a" * 3_000_000, "b"], []),
        ('text\n""\n\n  \na\n', ["", "a"], []),
        ("id,text\n", [], []),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_prose_does_not_mislead(read, data, texts, warnings):
    corpus, rows = read(data)
    assert ([row.text for row in rows], codes(corpus)) == (texts, warnings)


def test_a_ragged_row_fails_alone(read):
    _, rows = read("id,text,note\n1,Well, yes,x\n2\n3,Well, yes,\n4,fine,,,\n5,fine,x\n")
    long, short, shifted, *fine = (row.text for row in rows)
    assert "4 cells, and the header has 3" in long.message == shifted.message
    assert "ends after 1 of 3 cells" in short.message
    assert fine == ["fine"] * 2


def test_every_column_gets_a_name_of_its_own(read):
    _, (row,) = read(",a,text,a,a_2,\n0,1,2,3,4,5\n")
    assert list(row.cells) == ["column_1", "a", "text", "a_3", "a_2", "column_6"]
    assert list(row.cells.values()) == list("012345")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("id,sentence\n1,a\n", "no column 'text'. It has 'id', 'sentence'."),
        ("Title\n\nid;texts\n1;a\n", "It has 'id', 'texts'. Did you mean 'texts'"),
        ("id,kind\n1,image\n2,text\n3,video\n", "It has 'id', 'kind'."),
        ("Title\ntext\na\n", "If line 2 is the header, put a blank line"),
        ("text,Text ,text\n1,2,3\n", "2 columns named 'text'"),
        ('id,text\n1,a\n2,"b\n3,c\n', "a quote in row 2 is never closed"),
        ('id,text\n1,"a \\"b\\""\n', "starts '1,\"a .* has a stray quote"),
        ("id,text\n1" + ",a" * 50 + "\n", "far more cells"),
        ("id,text\n1,a\n2,né\n".encode("cp1252"), "Line 3 of .* is not UTF-8"),
        (b"PK\3\4 a workbook", "is a zip file"),
        (SAVED["zstd"][:-5], "cut short"),
        ("\n", "has no header"),
        ("text\n" + "a" * (9 << 20), "Line 2 of .* is larger than 8,388,608 bytes"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_with_its_cause(read, data, cause):
    with pytest.raises(LoadError, match=cause):
        read(data)


def test_a_parquet_file_is_known_by_its_content_and_refused_with_a_cause(read):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"n": [1, 2], " Text": ["a", None]}), data)
    first, second = read(data.getvalue(), "part-0")[1]
    assert (first.text, second.text.message) == ("a", " Text must be a string, and is null.")
    with pytest.raises(LoadError, match="holds BIGINT, not text"):
        read(data.getvalue(), "in.parquet", "n")
    with pytest.raises(LoadError, match=r"Cannot read .*in\.parquet as Parquet"):
        read(data.getvalue()[:-9], "in.parquet")


@pytest.mark.parametrize("name", ["*", "[a]", "it's", "text=x/a", "s3:/a", "\udcff"])
def test_a_name_is_only_a_name(cli, name):
    Path(name).parent.mkdir(exist_ok=True)
    for stem, text in ("a", "other"), (name, "mine"):
        Path(f"{stem}.csv").write_text(f"text\n{text}\n")
        with Path(f"{stem}.parquet").open("wb") as file:
            pyarrow.parquet.write_table(pyarrow.table({"text": [text]}), file)
    for suffix in "csv", "parquet":
        assert [row.cells for row in read_rows(f"{name}.{suffix}")[1]] == [{"text": "mine"}]
