import contextlib
import re
import shlex
import shutil
from pathlib import Path

import pytest

from cpsbs_jax.models import checkpoint
from tests.support import ROOT
from tests.vocabularies import write_causal

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)[^)]*\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


GUIDES = ["tutorial", "samples", "evaluation", "comparing", "constraints", "servers", "gpu"]
GUIDES += ["search", "training", "library", "cps"]
ADDRESS = "http://localhost:8000"


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """It can write any text in Latin letters, and ends soon."""
    folder = tmp_path_factory.mktemp("stand_in")
    return write_causal(folder, "byte_level", hidden_size=64, eos_token_id=[1, *range(150, 190)])


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in GUIDES)])
def test_the_commands_and_the_code_run(page, cpsbs, stand_in, monkeypatch, capfd):
    """Every name on the hub gives the tiny model."""
    monkeypatch.setattr(checkpoint, "download", lambda *arguments: stand_in)
    shutil.copytree(ROOT / "examples", "examples")
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    commands = [shlex.split(line, comments=True) for line in lines if "cpsbs " in line]
    with contextlib.ExitStack() as stack:
        url = ADDRESS
        if any(ADDRESS in line for line in lines):
            if not shutil.which("llama-server"):
                pytest.skip("see `make server`")
            url = stack.enter_context(
                pytest.importorskip("benchmarks.llama").serving(str(stand_in))
            )
        for words in commands:
            if words[0] == "echo":
                Path("piped").write_text(words[1])
            flags = (word.replace(ADDRESS, url) for word in words[words.index("cpsbs") + 1 :])
            status, _, err = cpsbs(*(flag.replace("--input=-", "--input=piped") for flag in flags))
            assert status == 0, (words, err)
    exec("\n".join(blocks(page, "python")), {"__name__": __name__})
    printed = capfd.readouterr().out
    assert (commands or printed) and not re.search(r"\bnan\b", printed)


@pytest.mark.slow
@pytest.mark.torch
def test_the_examples_for_pytorch_run(capsys):
    exec("\n".join(blocks("docs/models.md", "python")), {"__name__": __name__})
    printed = capsys.readouterr().out
    assert printed and "nan" not in printed
