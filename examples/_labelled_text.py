"""Reads a file of labelled texts: a table with a header, or lines that start with their label."""

import csv
import re
import unicodedata

COLUMNS = ("label", "text")
LITERAL_QUOTES = "If the file's quotes are all part of its texts, pass --literal-quotes."
# A spreadsheet's cell in quotes, or the first line of one.
QUOTED_CELL = re.compile(r'"([^"]|"")*"?')


class BadFile(Exception):
    """A problem with the user's file, with a message that needs no traceback."""


def _names(cells):
    return [cell.strip().strip('"').strip().casefold() for cell in cells]


def _find_header(lines, columns):
    """The index of the first line that names both columns, and the delimiter between the names."""
    for index, line in enumerate(lines):
        for delimiter in "\t,;|":
            if set(_names(columns)) <= set(_names(line.split(delimiter))):
                return index, delimiter
    return None


def _from_table(lines, start, delimiter, path, columns, literal_quotes):
    """Yields each example's line number, label and text. The header is `lines[start]`."""
    rows = csv.reader(
        lines[start:],
        delimiter=delimiter,
        skipinitialspace=True,
        strict=True,  # Or a quote left open would swallow the rows below it.
        quoting=csv.QUOTE_NONE if literal_quotes else csv.QUOTE_MINIMAL,
    )
    last_line = start
    try:
        header, last_line = _names(next(rows)), start + 1
        if any(header.count(name) != 1 for name in _names(columns)):
            raise BadFile(f"Line {last_line} of {path} must name each of {columns} once: {header}.")
        places = [header.index(name) for name in _names(columns)]
        for row in rows:
            number, last_line = last_line + 1, start + rows.line_num
            if not "".join(row).strip() or _names(row) == header:  # Joined files repeat the header.
                continue
            if len(row) <= max(places) or "".join(row[len(header) :]).strip():
                raise BadFile(
                    f"Line {number} of {path} has {len(row)} fields, but the header has "
                    f"{len(header)}. Put quotes around a text that holds {delimiter!r}."
                )
            if delimiter == "\t" and any("\t" in cell.partition("\n")[2] for cell in row):
                raise BadFile(
                    f"Line {number} of {path} opens a quote that takes in the rows down to line "
                    f"{last_line}. Close it. {LITERAL_QUOTES}"
                )
            yield number, *(row[place] for place in places)
    except csv.Error as error:
        raise BadFile(
            f"Line {last_line + 1} of {path} cannot be read: {str(error)!r}. A text in quotes "
            f"must end with a quote, and double those within it. {LITERAL_QUOTES}"
        ) from None


def _from_lines(lines, path, columns, literal_quotes):
    """Yields each example's line number, label and text. Nothing is quoted here."""
    add_header = f"If the file is a table, give it a header that names the columns {columns}."
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        label, *cells = line.rstrip().split("\t") if "\t" in line.rstrip() else line.split(None, 1)
        if len(cells := [cell for cell in cells if cell.strip()]) > 1:
            raise BadFile(f"Line {number} of {path} has a tab in its text. {add_header}")
        text = "".join(cells)
        if "\t" in line and not literal_quotes and QUOTED_CELL.fullmatch(text):
            raise BadFile(
                f"Line {number} of {path} has its text in quotes, as spreadsheets save it. "
                f"{add_header} {LITERAL_QUOTES}"
            )
        yield number, label, text


def read(path, encoding="utf-8-sig", columns=COLUMNS, literal_quotes=False):
    """The labels and the texts. A file is a table if a line names both `columns`."""
    try:
        with path.open(encoding=encoding) as file:
            lines = file.readlines()
    except OSError as error:
        raise BadFile(f"{path} cannot be read: {error.strerror}.") from None
    except (UnicodeError, LookupError) as error:
        raise BadFile(
            f"{path} cannot be read: {error}. Try --encoding latin-1 or utf-16."
        ) from None
    no_header = (
        f"{path} has no header with the columns {columns[0]!r} and {columns[1]!r}: it starts with "
        f"{''.join(lines[:9])[:60]!r}. Name them with --label-column and --text-column."
    )
    if header := _find_header(lines, columns):
        rows = _from_table(lines, *header, path, columns, literal_quotes)
    elif path.suffix.lower() in (".csv", ".tsv") or columns != COLUMNS:
        raise BadFile(no_header)
    else:
        rows = _from_lines(lines, path, columns, literal_quotes)

    labels, texts, spellings = [], [], {}
    for number, label, text in rows:
        if not (label.strip() and text.strip()):
            raise BadFile(
                f"Line {number} of {path} needs a label and a text, got {label!r} and {text!r}."
            )
        # "Spam" and "spam" are one class, under the spelling that comes first.
        key = unicodedata.normalize("NFKC", label).strip().casefold()
        labels.append(spellings.setdefault(key, label.strip()))
        texts.append(" ".join(text.split()))
    if not labels:
        raise BadFile(f"{path} holds no texts.")
    classes = list(spellings.values())
    if not 2 <= len(classes) <= len(labels) / 2:
        raise BadFile(
            f"{path} has {len(labels)} texts with {len(classes)} different labels, such as "
            f"{classes[:3]}. It needs two classes or more, and several texts of each. Start "
            "each line with its label, or give a table a header."
        )
    if not header and labels.count(labels[0]) == 1:
        raise BadFile(
            f"{no_header} No other line has the label {labels[0]!r}, so the first line may be a "
            "header or a title. If it is an example, move it further down."
        )
    return labels, texts
