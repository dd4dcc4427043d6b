"""Saved results, and the error for a file that cannot be used."""

import json
import os


class DataError(Exception):
    """A problem with the user's files, with a message that needs no traceback."""


def write_json(path, content):
    """Writes all or nothing, so that a stop at any moment leaves no half of a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    draft.write_text(json.dumps(content, indent=1))
    draft.replace(path)


def read_json(path):
    try:
        return json.loads(path.read_text())
    except ValueError:
        raise DataError(f"{path} is damaged. Delete it, and it will be made again.") from None
