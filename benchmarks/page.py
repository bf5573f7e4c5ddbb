"""How long a page of 10,000 rows takes to open and to filter. It needs chromium on the PATH."""

import contextlib
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import cpsbs_jax
from benchmarks.measuring import Row, timed
from benchmarks.settings import Settings

if TYPE_CHECKING:
    from playwright.sync_api import Browser

_ROWS, _TEXTS = 10_000, 8
# Until the frame that shows the result has been drawn.
_SEARCH = """async (words) => {
  const [box, start] = [document.querySelector("input"), performance.now()];
  box.value = words;
  box.dispatchEvent(new Event("input"));
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return (performance.now() - start) / 1000;
}"""


@contextlib.contextmanager
def browser() -> Iterator["Browser"]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


def run(settings: Settings) -> list[Row]:
    """Random words stand for the questions and the outputs."""
    warnings.simplefilter("ignore", UserWarning)
    rng = np.random.default_rng(0)

    def words(count: int) -> str:
        return " ".join(f"word{n}" for n in rng.integers(500, size=count))

    samples = [{"texts": [words(2) for _ in range(_TEXTS)]} for _ in range(_ROWS)]
    table = [{"question": words(30), "gold": own["texts"][-1]} for own in samples]
    fields = {"input_field": "question", "references_field": "gold"}
    found = cpsbs_jax.answers(sources=table, samples=samples, **fields)  # type: ignore[arg-type]
    with tempfile.TemporaryDirectory() as folder, browser() as chromium:
        file, page = Path(folder, "page.html"), chromium.new_page()
        cpsbs_jax.report(found, file)

        def load() -> None:
            page.goto(file.as_uri())
            page.wait_for_selector("tr.input")

        opening = timed(load)[0]
        searches = [page.evaluate(_SEARCH, own) for own in ("w", "word17 word4", "absent", "")]
        row: Row = {"rows": _ROWS, "MB": file.stat().st_size / 1e6, "seconds to open": opening}
        return [row | {"seconds to filter, at most": max(searches)}]
