"""Tables as people save them give the clean file's rows, or a message that names the cause."""

import csv
import datetime
import gzip
import io
import json
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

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

    def read(data, name="in.csv", **options):
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_rows(folder / name, **options)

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
    assert (corpus.columns, corpus.warnings) == (HEADER, [])


@pytest.mark.parametrize("name", ["in.tok", "in.txt", "in"])
@pytest.mark.parametrize("way", ["semicolons", "tabs", "UTF-16"])
def test_with_a_field_any_name_will_do(read, way, name):
    assert [row.cells for row in read(SAVED[way], name, field="text")[1]] == CLEAN


def test_windows_1252_is_read_by_its_name(read):
    data = spelt().encode("cp1252")
    assert [row.cells for row in read(data, encoding="windows-1252")[1]] == CLEAN
    assert read("né".encode("cp1252"), "a.txt", encoding="cp1252")[1][0].text == "né"
    assert "--encoding windows-1252" in read("né".encode("cp1252"), "a.txt")[1][0].text.message
    assert [r.cells for r in read(SAVED["byte-order mark"], encoding="cp1252")[1]] == CLEAN


@pytest.mark.parametrize("name", ["in.json", "in.jsonl"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_gives_its_items(read, name, indent):
    _, (*rows, last) = read(json.dumps([*CLEAN, 7], indent=indent), name)
    assert [(row.line, row.cells) for row in rows] == list(enumerate(CLEAN, 1))
    assert "must be a JSON object" in last.text.message


def workbook(**sheets):
    book, data = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(data)
    return data.getvalue()


def test_a_workbook_gives_the_rows_of_a_sheet(read):
    typed = [["text", "a", "b", "c"], [1984, 0.5, True, datetime.date(2024, 1, 31)]]
    titled = [[], [None, "Stimuli"], [], *([None, *row] for row in (HEADER, *DATA))]
    data = workbook(first=[HEADER, *DATA], titled=titled, typed=typed)
    for sheet in None, "titled":
        assert [row.cells for row in read(data, "in.xlsx", sheet=sheet)[1]] == CLEAN
    (row,) = read(data, "any name", sheet="typed")[1]
    assert [row.text, *row.cells.values()] == ["1984", "1984", "0.5", "TRUE", "2024-01-31"]
    assert read(data, "in.xlsx", sheet="titled", no_header=True, field="3")[1][-1].text == "a\nb"
    with pytest.raises(LoadError, match=r"no sheet 'other'\. It has 'first', 'titled', 'typed'"):
        read(data, "in.xlsx", sheet="other")
    with pytest.raises(LoadError, match=r"no column 'a'.* --sheet chooses among 'first', 'titled'"):
        read(data, "in.xlsx", field="a")
    with pytest.raises(LoadError, match=r"Cannot read .*in\.xlsx as a workbook"):
        read(data[:-99], "in.xlsx")


@pytest.mark.parametrize(
    "data",
    [
        '"id" "text"\n"1" 7 "she said \\"no, never\\" twice"\n"2" 8 "C:\\x"\n',
        '"id"\t"text"\n"1"\t7\t"she said \\"no, never\\" twice"\n"2"\t8\t"C:\\x"\n',
        '"id","text"\n"1",7,"she said ""no, never"" twice"\n"2",8,"C:\\x"\n',
        'id\ttext\n1\t7\tshe said "no, never" twice\n2\t8\tC:\\x\n',
    ],
)
def test_r_writes_a_name_before_each_row(read, data):
    assert [row.cells for row in read(data, "in.txt", field="text")[1]] == [
        {"row_name": "1", "id": "7", "text": 'she said "no, never" twice'},
        {"row_name": "2", "id": "8", "text": "C:\\x"},
    ]


NEWS = '"3","Mill shuts","The old mill shut."\n"4","Rain","It rained, and rained."\n'
LINES = ["Text, images and audio", "Well, yes", "No, never"]


@pytest.mark.parametrize(
    ("data", "options", "texts"),
    [
        (NEWS, {"no_header": True, "field": "3"}, ["The old mill shut.", "It rained, and rained."]),
        ("\n".join(LINES), {"no_header": True}, LINES),
        ("\n".join(LINES), {"no_header": True, "field": "1"}, LINES),
        ("\n\n".join(LINES) + "\r\n", {"lines": True}, LINES),
        ("0,1\na,b\n", {"field": "1"}, ["b"]),
        ("id,2019\n7,a sea\n", {"field": "2019"}, ["a sea"]),
        ('id\ttext\n1\t"a\n2\tb\n3\tc"\n', {"no_quotes": True}, ['"a', "b", 'c"']),
        ("id,text\n1,a\n", {"whole": True}, ["id,text\n1,a\n"]),
    ],
)
def test_flags_say_how_to_read(read, data, options, texts):
    assert [row.text for row in read(data, **options)[1]] == texts


@pytest.mark.parametrize(
    ("data", "name", "options", "cause"),
    [
        (NEWS, "in.csv", {"field": "3"}, "pass --no-header"),
        (NEWS, "in.csv", {"field": "2"}, "pass --no-header"),
        (NEWS, "in.csv", {"no_header": True}, "has 3 columns"),
        (NEWS, "in.csv", {"no_header": True, "field": "4"}, "It has '1', '2', '3'"),
        ("word\tzone\nIf\t1\n", "in.tok", {}, "--field, or pass --whole"),
        ("id\ttext\r\n1\ta\r\n".encode("utf-16"), "in.txt", {}, "--field, or pass --whole"),
        ("id,sentence\n1,a\n", "in.txt", {}, "--field, or pass --whole"),
        ("id,text\n1,a\n", "in.csv", {"sheet": "a"}, "--sheet does not apply"),
        ('{"text": "a"}', "in.jsonl", {"no_header": True}, "--no-header does not apply"),
        ("a", "in.txt", {"lines": True, "whole": True}, "Pass one"),
        ("a", "in.txt", {"encoding": "klingon"}, "no known encoding"),
    ],
)
def test_a_reading_that_may_be_wrong_is_refused(read, data, name, options, cause):
    with pytest.raises(LoadError, match=cause):
        read(data, name, **options)


@pytest.mark.parametrize("text", ["Well, yes\nNo, never\n", "\tdef f():\n\t\tpass\n", "a\tb"])
def test_a_text_is_not_taken_for_a_table(read, text):
    assert [row.text for row in read(text, "in.txt")[1]] == [text]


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
)
@settings(max_examples=300)
def test_what_the_csv_module_writes_is_read_back(read, data, width, delimiter, quoting):
    names, data = ["text", "a", "b"][:width], [row[:width] for row in data]
    text = spelt([names, *data], delimiter=delimiter, quoting=quoting, lineterminator="\r\n")
    # One column does not say what its delimiter was, and tabs may not say where rows end.
    assume(width > 1 or quoting == csv.QUOTE_ALL)
    assume(delimiter != "\t" or not any({"\n", "\r"} & set("".join(row)) for row in data))
    filled = [row for row in data if "".join(row).strip() or row == [""]]
    assert [list(row.cells.values()) for row in read(text)[1]] == filled


def test_a_quote_within_a_cell_is_text(read):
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
        ('id\ttext\n1\t"a\nb"\n', ["a\nb"], []),
        ("text,kind\na,text\nb,\n", ["a", "b"], []),
        ("text\nWe sold 1,000 units\n", ["We sold 1,000 units"], []),
        ("# id,text\n1,a\n", ["a"], []),
        ("Stimuli, version 2\nid,text\n1,a\n", ["a"], ["title_skipped"]),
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
    _, rows = read("id,text,label\n1,Well, yes,x\n2\n3,Well, yes,\n4,a,,,\nno id,pos\n5,fine,x\n")
    *ragged, fine = (row.text for row in rows)
    assert [error.message.split()[3] for error in ragged] == ["4", "1", "4", "5", "2"]
    assert all("and the header has 3" in error.message for error in ragged)
    assert fine == "fine"
    _, rows = read("id,text\n1,Well, yes\n2,No, never\n")
    assert all("3 cells" in row.text.message for row in rows)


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
        ("id,sentence,kind\n1,a,\n2,b,text\n", "no column 'text'. It has 'id', 'sentence', 'kind'"),
        ("id;sentence\n1;a\n2;a,text,b\n", "It has 'id', 'sentence'."),
        ("\n".join(LINES), "no column 'text'.* --lines"),
        ("Title\ntext\na\n", "If line 2 is the header, delete what is above it"),
        ('id\ttext\n1\t"a\n2\tb\n3\tc"\n', "lines 2 to 4 into one row.* 3 rows.*--no-quotes"),
        ("text,Text ,text\n1,2,3\n", "2 columns named 'text'"),
        ('id,text\n1,a\n2,"b\n3,c\n', "line 3, which starts '2,\"b', opens a quote that is never"),
        ('id,text\n1,"a \\"b\\""\n', "starts '1,\"a .* has a stray quote"),
        ("id,text\n1,a\n2,né\n".encode("cp1252"), "Line 3 of .* is not UTF-8.*--encoding"),
        (b"PK\3\4 a workbook", "as a workbook"),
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
    assert (first.text, second.text) == ("a", None)
    with pytest.raises(LoadError, match="holds int64, not text"):
        read(data.getvalue(), "in.parquet", field="n")[0].inputs[0].check_field()
    with pytest.raises(LoadError, match=r"Cannot read .*in\.parquet as Parquet: it is cut short"):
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
