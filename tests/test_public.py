"""The public surface: its types, its imports, and what users bring of their own."""

import ast
import dataclasses
import doctest
import graphlib
import inspect
import subprocess
import sys
import tomllib

import jax
import numpy as np
import pytest

import cpsbs_jax
from cpsbs_jax import api, steps, strategies
from cpsbs_jax.strategies.named import METHODS
from tests.support import ROOT, fixture, records
from tests.toys import PARAMS, TOY

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Each part may import only those before it.
LAYERS = [
    *("types", "common", "text", "cps", "targets", "strategies", "search", "steps", "models"),
    *("estimators", "training", "data", "grading", "engines", "records", "integrations.lm_eval"),
    *("tasks", "sampler", "integrations", "signatures", "api", "public", "cli", "__main__"),
]
SHORT = {"k": 3, "max_new_tokens": 4}


def layer_of(module):
    parts = module.split(".")[1:]
    return ".".join(parts[:2]) if ".".join(parts[:2]) in LAYERS else parts[0]


def imports_by_module():
    """For each module of the package, those that it imports, inside a function or for types too."""
    files = {
        ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
        for file in (ROOT / "cpsbs_jax").rglob("*.py")
    }
    del files["cpsbs_jax"]  # it only hands on to `public`

    def imported(file):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, file
                modules = (f"{node.module}.{name.name}" for name in node.names)
                yield from (own if own in files else node.module for own in modules)
            elif isinstance(node, ast.Import):
                yield from (name.name for name in node.names)

    return {module: files.keys() & imported(file) for module, file in files.items()}


def test_no_import_runs_upward_or_in_a_circle():
    imports = imports_by_module()
    for module, others in imports.items():
        own = layer_of(module)
        for theirs in map(layer_of, others):
            assert LAYERS.index(theirs) <= LAYERS.index(own), (module, theirs)
            assert own not in ("search", "steps") or theirs != "strategies", module
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_nothing_needs_torch_until_it_is_used():
    code = (
        "import sys, cpsbs_jax; from cpsbs_jax import *; from cpsbs_jax.cli import main;"
        "main.dispatch(['--help']); assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.slow
def test_mypy_sees_every_public_name_and_option(tmp_path):
    names = "".join(f"reveal_type(cpsbs_jax.{name})\n" for name in cpsbs_jax.__all__)
    (tmp_path / "user.py").write_text(
        f"import cpsbs_jax\n{names}model = cpsbs_jax.load()\n"
        "reveal_type(cpsbs_jax.sample(model, ['a'], k=2)[0].hypotheses[0].text)\n"
        "cpsbs_jax.estimate(model, ['a'], temprature=1)\n"
        "cpsbs_jax.sample(model, ['a'], k='many')\n"
    )
    # With the settings of `make lint`, so that the two share a cache.
    command = [sys.executable, "-m", "mypy", str(tmp_path / "user.py")]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.splitlines()
    report = "\n".join(line for line in lines if "user.py:" in line)
    assert (
        'type is "Any"' not in report
        and report.count("Revealed type") == len(cpsbs_jax.__all__) + 1
    )
    assert report.count(": error: ") == 2 and '"temprature"' in report and 'Argument "k"' in report


# Rounding used to break the ties of `pivotal`, so its samples are the only ones that have changed.
@pytest.mark.slow
@pytest.mark.parametrize("method", [name for name in METHODS if name != "pivotal"])
def test_every_method_gives_the_tokens_of_the_first_release(tiny_model, method):
    stored = fixture("release_samples.json")
    samples = cpsbs_jax.sample(tiny_model, stored["sources"], method=method, **stored["options"])
    pairs = zip(samples, stored["tokens"][method], strict=True)
    differ = [s.line for s, tokens in pairs if [h.tokens for h in s.hypotheses] != tokens]
    assert differ == []


def test_stepping_by_hand_makes_the_choices_of_decode():
    key, strategy = jax.random.key(3), strategies.Pivotal(3)
    state = steps.init(key, strategy, max_new_tokens=3, eos_ids=[0])
    rows = np.zeros(3, int)
    while not state.done:
        state, move = steps.advance(state, PARAMS[rows])
        rows = np.where(move.live, rows[move.parent] * 4 + move.token + 1, 0)
    whole = cpsbs_jax.decode(
        TOY, PARAMS, np.zeros((1, 4)), key[None, None], strategy, max_new_tokens=3
    )
    for found in (steps.finish(state), steps.finish(steps.advance(state, PARAMS[rows])[0])):
        np.testing.assert_array_equal(found.tokens, whole.tokens[0, 0])
        np.testing.assert_allclose(found.log_weight, whole.log_weight[0, 0], atol=1e-6)
    with pytest.raises(ValueError, match=r"expected logits \[3, V\]"):
        steps.advance(state, PARAMS[:2])


class Mine(strategies.Ancestral):
    pass


@pytest.mark.slow
def test_a_users_own_strategy_works_in_the_text_level_calls(tiny_model, cpsbs, tiny_folder):
    expected = cpsbs_jax.sample(tiny_model, ["a b c"], method="ancestral", **SHORT)[0].hypotheses
    for method, options_ in ((Mine, SHORT), (Mine(3), {"max_new_tokens": 4})):
        (sample,) = cpsbs_jax.sample(tiny_model, ["a b c"], method=method, **options_)
        assert (sample.method, sample.hypotheses) == ("Mine", expected)
    ours, theirs = cpsbs_jax.estimate(tiny_model, ["a b c"], method=["ancestral", Mine(3)], **SHORT)
    assert theirs == dataclasses.replace(ours, method="Mine")
    with pytest.raises(ValueError, match="k is 5, but this Mine has k = 3"):
        cpsbs_jax.sample(tiny_model, ["a"], method=Mine(3), k=5)
    flags = f"--model={tiny_folder}", "--input=src", "--k=3", "--max_new_tokens=4"
    assert cpsbs("sample", *flags, f"--method={__name__}:Mine", "--output=out")[0] == 0
    assert [h["tokens"] for h in records("out")[0]["hypotheses"]] == [h.tokens for h in expected]


def last_token_logits(params, prompt, tokens, length):
    return params[jax.numpy.where(length > 0, tokens[length - 1], prompt.ids[0])]


def test_a_users_own_decoder_works_in_the_text_level_calls(tiny_folder):
    table = np.float32(jax.nn.log_softmax(np.random.default_rng(0).normal(size=(15, 15))))
    decoder = cpsbs_jax.models.FunctionDecoder(last_token_logits, (1,))
    model = cpsbs_jax.from_flax(decoder, table, tiny_folder / "tokenizer.json", has_encoder=True)
    (score,) = cpsbs_jax.score(model, ["a"], ["b c"])
    assert score.log_prob == pytest.approx(table[3, 4] + table[4, 5] + table[5, 1])
    (entropy,) = cpsbs_jax.estimate(model, ["a"], k=15, max_new_tokens=1, repeats=2)
    assert entropy.estimate == pytest.approx(-np.exp(table[3]) @ table[3], rel=1e-5)
    samples = cpsbs_jax.sample(model, ["a"], **SHORT)
    texts = {h.text for h in samples[0].hypotheses}
    assert {
        cpsbs_jax.mbr(samples)[0].text,
        cpsbs_jax.rescore(samples, [cpsbs_jax.Scorer(model)])[0].text,
    } <= texts


def test_the_declared_floors_are_the_versions_that_ci_runs_together():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    files = (ROOT / "tests/fixtures" / name for name in ("colab_versions.txt", "other_floors.txt"))
    pinned = {line.lower() for file in files for line in file.read_text().splitlines()}
    assert {each.split(",")[0].replace(">=", "==") for each in declared} <= pinned


@pytest.mark.checkpoint
@pytest.mark.torch
def test_every_call_has_an_example_that_runs():
    calls = [
        f for f in vars(api).values() if inspect.isfunction(f) and f.__module__ == api.__name__
    ]
    names, runner = {"cpsbs_jax": cpsbs_jax, "model": cpsbs_jax.load()}, doctest.DocTestRunner()
    for call in [*(f for f in calls if not f.__name__.startswith("_")), cpsbs_jax.Sampler]:
        example = doctest.DocTestParser().get_doctest(call.__doc__, names, call.__name__, None, 0)
        result = runner.run(example)
        assert result.attempted and not result.failed, call.__name__
