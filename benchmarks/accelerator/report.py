"""The results so far, in a Markdown and a JSON file that are whole at every moment."""

import contextlib
import json
import math
import threading
import time
import traceback


def _line(cells):
    texts = (f"{float(f'{x:.3g}'):g}" if isinstance(x, float) else str(x) for x in cells)
    return "| " + " | ".join(texts) + " |"


def _table(rows):
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in rows)]
    return "\n".join(map(_line, lines))


class Report:
    FAILED = "FAILED"

    def __init__(self, path, facts):
        """`path` has no suffix. `facts` say where the results come from."""
        self.path, self.failures = path, 0
        self._facts, self._sections = facts | {"Status": "running"}, {}
        self._start, self._lock = time.monotonic(), threading.Lock()
        path.parent.mkdir(parents=True, exist_ok=True)
        self._save()

    @contextlib.contextmanager
    def row(self, section, labels, optional=False):
        """A row to fill in. An error ends that row alone, and is a failure unless `optional`."""
        cells = dict(labels)
        try:
            yield cells
        except Exception as error:
            traceback.print_exception(error)
            reason = str(error).partition("\n")[0][:200].replace("|", "/")
            cells["Result"] = "did not run" if optional else self.FAILED
            cells["Reason"] = f"{type(error).__name__}: {reason}"
        # JSON has no NaN.
        cells |= {
            k: str(x) for k, x in cells.items() if isinstance(x, float) and not math.isfinite(x)
        }
        with self._lock:
            self.failures += cells.get("Result") == self.FAILED
            self._sections.setdefault(section, []).append(cells)
            self._save()
        print(_line(cells.values()), flush=True)

    def close(self, status):
        """Records how the run ended. No row is added after this."""
        self._lock.acquire()
        self._facts["Status"] = status
        self._save()
        print(f"{status}; {self.failures} failed. Saved {self.path}.md and .json.", flush=True)

    def _save(self):
        facts = self._facts | {"Seconds": round(time.monotonic() - self._start)}
        parts = [
            f"# optax_sam on {facts['Device']}",
            "\n".join(f"- {name}: {value}" for name, value in facts.items()),
            *(f"## {name.title()}\n\n{_table(rows)}" for name, rows in self._sections.items()),
        ]
        texts = {".md": "\n\n".join(parts), ".json": json.dumps(facts | self._sections, indent=1)}
        for suffix, text in texts.items():
            partial = self.path.with_suffix(".partial")
            partial.write_text(text + "\n", encoding="utf-8")
            partial.replace(self.path.with_suffix(suffix))
