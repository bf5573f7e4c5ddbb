"""Puts a page together. Users' text is only ever data, which the script shows as text."""

import base64
import hashlib
import html
import os
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from cpsbs_jax.records import paths
from cpsbs_jax.records.by_input import AnyRecord, RunNotes
from cpsbs_jax.records.jsonl import Stored, each_record, notes_of, to_json
from cpsbs_jax.records.page.content import content
from cpsbs_jax.records.page.training import training_page

_OUR_PAGE = re.compile(
    rb'<!doctype html>.*?<main(></main>\s<script type="application/json"| id="cpsbs-training">)',
    re.S,
)


def report(
    input: Stored[AnyRecord], output: paths.Name, encoding: str = "utf-8", overwrite: bool = False
) -> None:
    """Writes one HTML page that needs no network.

    Args:
        input: The records of one text-level call, or their file; or the folder of `train`.
        output: The page's path.
        encoding: That of the records' file.
        overwrite: Whether to replace a file that is no page of ours.

    Example:
        >>> report(answers(model, questions, golds), "answers.html")
    """
    files = [input] if isinstance(input, str | os.PathLike) else []
    folder = paths.resolved(files[0]) if files and files[0] != "-" else None
    held = list(folder.iterdir()) if folder and folder.is_dir() else []
    # A page may lie in the folder that it is about.
    read: list[paths.Name] = [
        *paths.with_notes(*files),
        *(file for file in held if file.suffix != ".html"),
    ]
    paths.check_outputs([output], read)
    title = Path(files[0]).name if files else Path(output).stem
    path = paths.resolved(output)
    is_ours = paths.has_content(path) and _OUR_PAGE.match(path.read_bytes()) is not None
    if folder and held:
        text = training_page(folder)
    else:
        text = page(list(each_record(input, encoding)), title, notes_of(input))
    paths.write_text(output, text, overwrite or is_ours)


def page(records: Sequence[AnyRecord], title: str, notes: RunNotes) -> str:
    """`notes` are those of the run, if it has any."""
    try:
        data = content(records, notes)
    except (TypeError, KeyError, AttributeError, IndexError, OverflowError) as error:
        raise ValueError(f"a record is damaged, or of no command: {error!r}") from None
    style, script = (
        resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
        for name in ("page.css", "page.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    as_data = to_json(data).replace("<", "\\u003c")  # so that no text can end its element
    name = html.escape(title.encode(errors="replace").decode())
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f"<title>{name}</title><style>{style}</style></head>\n"
        f"<body><h1>{name}</h1><noscript>This page needs JavaScript.</noscript><main></main>\n"
        f'<script type="application/json" id="data">{as_data}</script>\n'
        f"<script>{script}</script></body></html>\n"
    )
