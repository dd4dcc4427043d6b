"""The fine-tuning example's reader of labelled texts."""

import csv

import pytest

from examples import _labelled_text

LABELS, TEXTS = ["no", "yes"] * 2, ["Zoë, go", '"A" b', "c", "d"]


def read(folder, name, content, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return _labelled_text.read(folder / name, **options)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", 'no Zoë, go\n\nyes\xa0"A" b\nNO c\nyes d'),
        ("a.txt", '\ufeffno\tZoë, go\r\nyes\t"A" b\r\nno\tc\t\r\nyes\td\r\n'),
        ("a.csv", 'label,text\nno,"Zoë, go"\nyes,"""A""\nb"\nno,c\nyes,d\n,\n'),
        ("a.CSV", 'Title\n\nid;Text; Label\n1;Zoë, go;no\n2;"""A"" b";yes\n3;c;no\n4;d;yes'),
        ("a.txt", 'label|text\nno|Zoë, go\nyes|"""A"" b"\nlabel|text\nno|c\nyes|d'),
    ],
)
def test_reads_labelled_texts(tmp_path, name, text):
    assert read(tmp_path, name, text) == (LABELS, TEXTS)


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("delimiter", "\t,;")
@pytest.mark.parametrize("name", ["a.tsv", "a.csv", "a.txt", "a"])
def test_reads_a_spreadsheet_under_any_name(tmp_path, name, delimiter, quoting):
    texts = ["Zoë,\tgo", '"A"\nb', "c", "d"]
    with open(tmp_path / name, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
        writer.writerows([("text", "label"), *zip(texts, LABELS, strict=True)])
    assert _labelled_text.read(tmp_path / name) == (LABELS, TEXTS)


@pytest.mark.parametrize(
    ("name", "header", "texts"),
    [
        ("a.tsv", "label\ttext\n", TEXTS),
        ("a.tsv", "label\ttext\n", ['"a', "b", 'c"', "d"]),
        ("a.txt", "", ["a", '"b, c"', "d", "e"]),
        ("a.txt", "", ["a", '"b', "c", "d"]),
    ],
)
def test_quotes_that_are_part_of_the_texts_take_an_option(tmp_path, name, header, texts):
    content = header + "".join(f"{a}\t{b}\n" for a, b in zip(LABELS, texts, strict=True))
    with pytest.raises(_labelled_text.BadFile, match=r"Line [23] .* --literal-quotes"):
        read(tmp_path, name, content)
    assert read(tmp_path, name, content, literal_quotes=True) == (LABELS, texts)


def test_a_header_with_other_names_is_no_example(tmp_path):
    content = "class\tsentence\n" + "no\ta\nyes\tb\n" * 3
    with pytest.raises(_labelled_text.BadFile, match=r"--label-column.* 'class'"):
        read(tmp_path, "a.txt", content)
    with pytest.raises(_labelled_text.BadFile, match="no header with the columns 'kind'"):
        read(tmp_path, "a.txt", content, columns=("kind", "sentence"))
    got = read(tmp_path, "a.txt", content, columns=("Class", "sentence"))
    assert got == (["no", "yes"] * 3, ["a", "b"] * 3)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "holds no texts"),
        ("a.txt", b"no Zo\xeb", "--encoding"),
        ("a.txt", b"no a\nyes", "Line 2 .* needs a label and a text"),
        ("a.txt", b"no\ta\n\tb c", "Line 2 .* needs a label and a text"),
        ("a.txt", b"no\ta\t17", "Line 1 .* give it a header"),
        ("a.txt", b"one a\ntwo b\nthree c", "3 different labels"),
        ("a.csv", b"class,text\nno,a", "--label-column"),
        ("a.csv", b"label,text,text\nno,a,b", "once"),
        ("a.csv", b"label,text\nno,a\nyes,b, c", "Line 3 .* has 3 fields"),
        ("a.csv", b'label,text\nno,a\nyes,b\nno,c\nyes,"d\nno,e\n', "Line 5 .* quote"),
    ],
)
def test_bad_files_are_errors(tmp_path, name, content, message):
    with pytest.raises(_labelled_text.BadFile, match=message):
        read(tmp_path, name, content)
