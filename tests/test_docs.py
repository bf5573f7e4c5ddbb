import contextlib
import re
import shlex
import shutil
from decimal import Decimal
from pathlib import Path

import pytest

from benchmarks.rounding import save_rounded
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
ROUNDING = "benchmarks.rounding"
ADDRESS = "http://localhost:8000"


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """It can write any text in Latin letters, and ends soon."""
    folder = tmp_path_factory.mktemp("stand_in")
    return write_causal(folder, "byte_level", hidden_size=64, eos_token_id=[1, *range(150, 190)])


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)


def commands_in(block):
    lines = block.replace("\\\n", " ").splitlines()
    return [
        shlex.split(line, comments=True) for line in lines if re.search(f"cpsbs |{ROUNDING} ", line)
    ]


def run(cpsbs, words, url=ADDRESS):
    """What a command prints."""
    if ROUNDING in words:
        return save_rounded(words[-2], Path(words[-1]))
    if words[0] == "echo":
        Path("piped").write_text(words[1])
    flags = (word.replace(ADDRESS, url) for word in words[words.index("cpsbs") + 1 :])
    status, out, err = cpsbs(*(flag.replace("--input=-", "--input=piped") for flag in flags))
    assert status == 0, (words, err)
    return out


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in GUIDES)])
def test_the_commands_and_the_code_run(page, cpsbs, stand_in, monkeypatch, capfd):
    """Every name on the hub gives the tiny model."""
    monkeypatch.setattr(checkpoint, "download", lambda *arguments: stand_in)
    shutil.copytree(ROOT / "examples", "examples")
    script = "".join(blocks(page, "sh"))
    commands = commands_in(script)
    with contextlib.ExitStack() as stack:
        url = ADDRESS
        if ADDRESS in script:
            if not shutil.which("llama-server"):
                pytest.skip("see `make server`")
            url = stack.enter_context(
                pytest.importorskip("benchmarks.llama").serving(str(stand_in))
            )
        for words in commands:
            run(cpsbs, words, url)
    exec("\n".join(blocks(page, "python")), {"__name__": __name__})
    printed = capfd.readouterr().out
    assert (commands or printed) and not re.search(r"\bnan\b", printed)


FIGURE = re.compile(r"-?\d+\.\d+(?:e[-+]\d+)?")
# Commands, and then with at most one paragraph between them, what the last one prints.
SHOWN = re.compile(r"```sh\n([^`]*)```\n\n(?:(?:(?!```).+\n)+\n)?```text\n([^`]*)```")


def agree(shown, printed):
    """Another processor may move a figure's last digit, or its fifth. All else must be equal."""
    if not (FIGURE.fullmatch(shown) and FIGURE.fullmatch(printed)):
        return shown == printed
    shown, printed = Decimal(shown), Decimal(printed)
    last_digit = Decimal(10) ** shown.as_tuple().exponent
    return abs(shown - printed) <= max(last_digit, abs(shown) / 5000)


def is_excerpt(shown, printed):
    """Whether the words and figures that a page shows come in a row in what was printed."""
    shown, printed = (re.findall(rf"{FIGURE.pattern}|\w+|\S", text) for text in (shown, printed))
    starts = range(len(printed) - len(shown) + 1)
    return any(all(map(agree, shown, printed[start:])) for start in starts)


@pytest.mark.parametrize(
    ("shown", "passes"),
    [
        ("is  41.1915, or\n-4.53e-03", True),
        ("is 41.1921, or -4.54e-03 in 3", True),
        ("is 41.2015", False),
        ("or -4.55e-03", False),
        ("or 4.53e-03", False),
        ("in 4 lines", False),
        ("The chrF is", False),
        ("The is", False),
        ("3 lines. More", False),
    ],
)
def test_only_rounding_may_set_a_page_apart_from_the_output(shown, passes):
    assert is_excerpt(shown, "The BLEU is 41.1915, or -4.53e-03 in 3 lines.") == passes


@pytest.mark.slow
@pytest.mark.checkpoint
@pytest.mark.parametrize(
    ("commands", "shown"),
    [
        pytest.param(*pair, id=f"{page.name}-{number}")
        for page in PAGES
        for number, pair in enumerate(SHOWN.findall(page.read_text(encoding="utf-8")), 1)
    ],
)
def test_a_page_shows_what_its_commands_print(commands, shown, cpsbs):
    shutil.copytree(ROOT / "examples", "examples")
    *_, printed = (run(cpsbs, words) for words in commands_in(commands))
    assert is_excerpt(shown, printed), f"the commands now print:\n{printed}"


@pytest.mark.slow
@pytest.mark.torch
def test_the_example_for_trl_runs(tmp_path, monkeypatch):
    pytest.importorskip("trl")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    folder = write_causal(tmp_path / "model", "byte_level", architectures=["LlamaForCausalLM"])
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    (code,) = blocks("docs/training.md", "py")
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(folder)), {"__name__": __name__})
    assert Path("tuned_in_trl/checkpoint-2/adapter_model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.torch
def test_the_examples_for_pytorch_run(capsys):
    exec("\n".join(blocks("docs/models.md", "python")), {"__name__": __name__})
    printed = capsys.readouterr().out
    assert printed and "nan" not in printed
