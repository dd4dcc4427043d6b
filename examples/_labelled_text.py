"""Reads a file of labelled texts: a table with a header, or lines that start with their label."""

import csv
import io
import unicodedata


class BadFile(Exception):
    """A problem with the user's file, with a message that needs no traceback."""


def _from_table(content, path, columns):
    """Skips whatever is above the header, whose names also tell which delimiter is in use."""
    wanted = [name.casefold() for name in columns]
    for delimiter in ",\t;|":
        # Tab-separated files are written without quoting more often than with it.
        quoted = delimiter != "\t" or path.suffix.lower() == ".csv"
        rows = csv.reader(
            lines := io.StringIO(content),
            delimiter=delimiter,
            skipinitialspace=True,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        )
        headers = ([cell.strip(' "').casefold() for cell in row] for row in rows)
        if header := next((names for names in headers if set(wanted) <= set(names)), None):
            break
    else:
        raise BadFile(
            f"{path} has no header with the columns {columns[0]!r} and {columns[1]!r}: it starts "
            f"with {content[:60]!r}. Name them with --label-column and --text-column."
        )
    # From here on, a quote left open must not swallow the rows below it.
    last_line = above = rows.line_num
    rows = csv.reader(lines, rows.dialect, strict=True)
    for row in rows:
        number, last_line = last_line + 1, above + rows.line_num
        if not "".join(row).strip():
            continue
        if len(row) <= max(map(header.index, wanted)) or "".join(row[len(header) :]).strip():
            raise BadFile(
                f"Line {number} of {path} has {len(row)} fields, but the header has "
                f"{len(header)}. Put quotes around a text that holds {delimiter!r}."
            )
        yield number, *(row[header.index(name)] for name in wanted)


def _from_lines(content):
    for number, line in enumerate(content.split("\n"), 1):
        if line := line.strip():
            label, *text = line.split("\t" if "\t" in line else None)
            yield number, label, " ".join(text)


def read(path, encoding="utf-8-sig", columns=("label", "text")):
    """The labels and the texts. Only a .csv or .tsv file is a table, and has `columns`."""
    try:
        content = path.read_text(encoding=encoding)
    except OSError as error:
        raise BadFile(f"{path} cannot be read: {error.strerror}.") from None
    except (UnicodeError, LookupError) as error:
        raise BadFile(
            f"{path} cannot be read: {error}. Try --encoding latin-1 or utf-16."
        ) from None
    is_table = path.suffix.lower() in (".csv", ".tsv")
    labels, texts, spellings = [], [], {}
    try:
        rows = list(_from_table(content, path, columns) if is_table else _from_lines(content))
    except csv.Error as error:
        raise BadFile(f"{path} is no table: {error}. Look for a quote left open.") from None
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
            "each line with its label, or give a table the suffix .csv or .tsv."
        )
    return labels, texts
