"""Which tool wrote a file, and whether two logs are of the same rows."""

import importlib.util
import os
import re
import textwrap
from pathlib import Path

from cpsbs_jax.records.logs.lm_eval import RESULTS_NAME, SAMPLES_NAME, LmEvalLog
from cpsbs_jax.records.logs.log import Log
from cpsbs_jax.text.lines import each_line

_TASKS_SHOWN = 80  # characters; a group may have dozens of tasks
_INSTALL = "in a clone of the project, run: pip install '.[inspect]'"
_ZIP = b"PK\x03\x04"
_INSPECT_JSON = re.compile(rb'\s*\{\s*"version"\s*:\s*\d+\s*,\s*"status"')
_LM_EVAL_RESULTS = re.compile(rb'\s*\{\s*"results"')


def read_log(stored: object, encoding: str, with_texts: bool = False) -> Log | None:
    """The log of lm-eval or of Inspect at a path, and None for anything else.

    Its `samples` need `with_texts`, and its `estimates` are read without.
    """
    if not isinstance(stored, str | os.PathLike) or stored == "-":
        return None
    path = Path(stored).expanduser()
    if path.is_dir():
        return LmEvalLog(path, encoding)
    if not path.is_file():  # a pipe can be read only once
        return None
    with path.open("rb") as file:
        start = file.peek()
    is_zipped = path.suffix == ".eval" and _ZIP.startswith(start[: len(_ZIP)])
    if is_zipped or _INSPECT_JSON.match(start):
        if not importlib.util.find_spec("inspect_ai"):
            raise ValueError(f"{path} is a log of Inspect; {_INSTALL}")
        from cpsbs_jax.records.logs.inspect_ai import InspectLog

        return InspectLog(path, is_zipped, with_texts)
    is_results = RESULTS_NAME.fullmatch(path.name) and _LM_EVAL_RESULTS.match(start)
    is_emptied = not start and SAMPLES_NAME.fullmatch(path.name)
    is_of_lm_eval = is_results or is_emptied or _has_samples(path, encoding)
    return LmEvalLog(path, encoding) if is_of_lm_eval else None


def _has_samples(path: Path, encoding: str) -> bool:
    line = next(filter(str.strip, each_line(str(path), encoding)), "")
    is_cut_short = line.startswith('{"doc_id"') and not line.rstrip().endswith("}")
    return is_cut_short or all(f'"{name}":' in line for name in ("doc_id", "filtered_resps"))


def check_same_rows(one: Log, other: Log, names: tuple[str, str]) -> None:
    """Refuses two logs of different tasks, or in which one id stands for different rows."""
    if one.tool != other.tool:
        raise ValueError(f"{names[0]} is a log of {one.tool}, and {names[1]} of {other.tool}")
    if one.task and other.task and one.task != other.task:
        ours, theirs = (textwrap.shorten(task, _TASKS_SHOWN) for task in (one.task, other.task))
        raise ValueError(f"{names[0]} is a log of {ours}, and {names[1]} of another task, {theirs}")
    identities = {str(row.id): row.identity for row in other.rows}
    for row in one.rows:
        if identities.get(str(row.id), row.identity) != row.identity:
            raise ValueError(
                f"{' and '.join(names)} have other rows: their documents or gold answers differ "
                f"at id {row.id}"
            )
