import dataclasses
import json
import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpsbs_jax
from benchmarks.page import browser
from cpsbs_jax.cli.train import progress_line
from cpsbs_jax.data.examples import examples_of
from cpsbs_jax.search.scoring import forced_logits
from cpsbs_jax.tasks.train.folder import TrainFolder
from cpsbs_jax.tasks.train.log import is_stuck
from cpsbs_jax.tasks.train.options import TrainOptions
from cpsbs_jax.tasks.train.updates import Training
from tests.support import records

SOURCES = ["a b c", "d e f g", "h i"]
GRPO = {"loss": "grpo", "max_new_tokens": 4, "learning_rate": 0.01}


@pytest.fixture
def train(cpsbs, tiny_folder):
    common = f"--model={tiny_folder}", "--input=src", "--references=ref", "--max_new_tokens=4"
    return lambda *flags: cpsbs("train", *common, "--learning_rate=0.01", *flags)


@pytest.mark.slow
def test_grpo_raises_held_out_accuracy_and_a_killed_run_ends_as_an_unbroken_one(train, monkeypatch):
    Path("ref").write_text("C\n\nC\nC\n")
    Path("other").write_text("k a\nl j b\ne\n")
    Path("gold").write_text("C\nC\nC\n")
    flags = "--loss=grpo", "--extract=^(\\w)", "--checkpoint_every=10", "--steps=20"
    flags += "--eval_input=other", "--eval_references=gold"
    status, _, err = train(*flags, "--output=whole")
    assert status == 0 and "1 pairs with a blank side" in err and "expected exact_match" in err
    before, *_, after = (e["interval"] for e in records("whole/log.jsonl") if "held_out" in e)
    assert after[0] > before[1]

    def killed_while_saving(folder, state, model, log):
        if state.step == 20:  # the log is written first
            Path("broken/log.jsonl").write_text("".join(json.dumps(e) + "\n" for e in log) + '{"st')
            raise KeyboardInterrupt
        save(folder, state, model, log)

    with monkeypatch.context() as patch:
        save = TrainFolder.save
        patch.setattr(TrainFolder, "save", killed_while_saving)
        with pytest.raises(KeyboardInterrupt):
            train(*flags, "--output=broken")
    assert "its kl_weight was None" in train(*flags, "--output=broken", "--kl_weight=1")[2]
    assert "eval_input has changed" in train(*flags, "--output=broken", "--eval_input=gold")[2]
    assert train(*flags, "--output=broken")[0] == 0
    for name in ("model.safetensors", "log.jsonl"):
        assert Path("whole", name).read_bytes() == Path("broken", name).read_bytes()


@pytest.mark.slow
def test_the_gradient_and_the_figures_obey_the_options(tiny_model):
    """K holds every output, so both must be the sums over a list that is made here by hand."""
    decoder, start, word = tiny_model.decoder, tiny_model.params, tiny_model.text
    params = start | {"embedding": 0.7 * start["embedding"]}
    prompt = jax.tree.map(lambda leaf: leaf[0], tiny_model.prompts(SOURCES[:1]))
    pairs = np.stack([np.arange(15), np.zeros(15, int)], axis=1)

    @jax.jit
    def table(params):
        """[16, V]: the logits of the first token, and then of the second after each."""
        logits = forced_logits(decoder, params, prompt, pairs)
        return jnp.concatenate([logits[:1, 0], logits[:, 1]])

    chances = np.asarray(jax.nn.softmax(table(params)))
    kept = np.array([[row[row > each].sum() < 0.5 for each in row] for row in chances])
    # The answer is right if the stop string follows it at once, and only in the normal form.
    words = range(4, 15)
    gold, stop = next(
        (a, b) for a in words for b in words if a != b and kept[0, a] & kept[a + 1, b]
    )
    outputs = []
    for first in np.flatnonzero(kept[0]).tolist():
        seconds = np.flatnonzero(kept[first + 1]).tolist()
        outputs += [(first,)] if first in (1, stop) else [(first, second) for second in seconds]
    is_cut = np.array([y[-1] not in (1, stop) for y in outputs])
    reward = np.array([y[0] == gold for y in outputs]) * ~is_cut

    def log_probs(params, kept):
        rows = jax.nn.log_softmax(jnp.where(kept, table(params), -1e9))
        tokens = np.array([(*y, 0)[:2] for y in outputs])
        second = rows[tokens[:, 0] + 1, tokens[:, 1]] * np.array([len(y) - 1 for y in outputs])
        return rows[0, tokens[:, 0]] + second

    log_p, at_start = np.asarray(log_probs(params, kept)), np.asarray(log_probs(start, True))
    p = np.exp(log_p)
    spread = np.sqrt(p @ (reward - p @ reward) ** 2)

    def objective(params):
        now = log_probs(params, kept)
        return jnp.exp(now) @ (0.2 * (now - at_start) - reward / spread)

    given = {"loss": "grpo", "k": 48, "max_new_tokens": 2, "kl_weight": 0.2, "top_p": 0.5}
    given |= {"stop": word([stop]), "cut": "wrong", "extract": "^([a-l])", "normalize": "squad"}
    examples = examples_of(SOURCES[:1], [f"the {word([gold])}"])
    job = Training(tiny_model, examples, TrainOptions.of(given | {"clip_norm": 1e9}))
    state, figures = job.advance(job.start(params))
    expected = {"reward": p @ reward, "kl": p @ (log_p - at_start), "entropy": -p @ log_p}
    expected |= {"cut": p @ is_cut, "no_signal": 0, "unfinished": is_cut.sum()}
    assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    # After one step, Adam's first moment is a tenth of the gradient.
    moment, exact = state.optimizer[1][0].mu, jax.jit(jax.grad(objective))(params)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(10 * a, b, atol=1e-4), moment, exact)
    assert len(outputs) <= 48 and abs(exact["embedding"]).max() > 0.01
    assert progress_line(figures).startswith(f"reward={figures['reward']:.3g}, kl=")


def count_c(text, references):
    return text.count("c")


@pytest.mark.slow
def test_the_call_trains_a_copy_on_a_reward_with_no_references(tiny_model):
    before = np.array(tiny_model.params["embedding"])
    with pytest.warns(UserWarning, match="cut at the limit"):
        tuned = cpsbs_jax.train(tiny_model, SOURCES, metric=count_c, steps=10, **GRPO)
    old, new = (
        cpsbs_jax.score(m, ["a"], ["c c c"], end_token=False)[0] for m in (tiny_model, tuned)
    )
    assert new.log_prob > old.log_prob + 2
    np.testing.assert_array_equal(tiny_model.params["embedding"], before)
    assert tuned.fingerprint != tiny_model.fingerprint


@pytest.mark.slow
def test_the_notes_hold_what_a_reward_reads_and_workers_run_it(cpsbs, tiny_folder):
    Path("reward.py").write_text(
        "import os, pathlib\n"
        "def wanted(text, references, row):\n"
        "    pathlib.Path('pid').write_text(str(os.getpid()))\n"
        "    return text.count(row['word'])\n"
    )
    Path("rows.csv").write_text("q,word\na,b\nc,d\ne,f\n")
    flags = f"--model={tiny_folder}", "--input=rows.csv", "--input_field=q", "--system=k l"
    flags += "--metric=reward:wanted", "--workers=1", "--output=run", "--steps=1"
    flags += tuple(f"--{name}={value}" for name, value in GRPO.items())
    assert cpsbs("train", *flags)[0] == 0
    assert int(Path("pid").read_text()) != os.getpid()
    assert json.loads(Path("run/run.json").read_text())["table"]["system"] == "k l"
    Path("rows.csv").write_text("q,word\na,b\nc,d\ne,g\n")
    assert "its rows has changed" in cpsbs("train", *flags)[2]


@pytest.mark.slow
def test_a_run_with_no_signal_stops_and_cut_outputs_are_named_at_once(train):
    flags = "--loss=grpo", "--extract=(z)", "--patience=3"
    status, _, err = train(*flags, "--output=run")
    assert status == 1 and "stopped at step 3, as 3 steps in a row had no signal" in err
    assert "warning: at step 1, " in err and "% of the outputs were cut" in err
    status, _, err = train(*flags, "--output=short", "--steps=2")
    assert status == 0 and "no step had any signal" in err


def test_a_run_that_has_learnt_its_task_is_not_stuck_but_one_that_collapsed_is():
    def log(*rewards):
        return [{"reward": reward, "no_signal": float(reward in (0, 1))} for reward in rewards]

    assert is_stuck(log(0.5, 0, 0, 0), 3) and is_stuck(log(1, 1, 1), 3)
    assert not is_stuck(log(0.5, 1, 1, 1), 3) and not is_stuck(log(0, 0, 0.5, 0, 0), 3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"loss": "grpo", "repeats": 2}, "grpo does not use repeats"),
        ({"loss": "grpo", "baseline": "none"}, "grpo does not use baseline"),
        ({"loss": "grpo", "k": 1}, "k must be at least 2"),
        ({"loss": "likelihood", "kl_weight": 0.1}, "does not use kl_weight"),
        ({"loss": "beam_margin", "stop": "a"}, "does not use stop"),
        ({"margin": 2}, "it goes with beam_margin"),
        ({"references": None}, "bleu needs references"),
        ({"references": None, "loss": "actor_critic", "metric": count_c}, "needs references"),
        ({"metric": lambda prompts, completions: 0}, r"must take \(text, references\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_loss_cannot_obey_is_refused(tiny_model, options, cause):
    with pytest.raises(ValueError, match=cause):
        cpsbs_jax.train(tiny_model, SOURCES, **{"references": SOURCES} | options)


def test_a_flax_models_fingerprint_follows_its_weights(tiny_model):
    def with_embedding(factor):
        changed = {"embedding": factor * np.asarray(tiny_model.params["embedding"])}
        return dataclasses.replace(tiny_model, params=tiny_model.params | changed).fingerprint

    stored = tiny_model.checkpoint.fingerprint
    assert (
        tiny_model.fingerprint == dataclasses.replace(tiny_model, prefix="a").fingerprint == stored
    )
    assert len({stored, with_embedding(2), with_embedding(2), with_embedding(3)}) == 3


@pytest.mark.torch
def test_a_pytorch_models_fingerprint_follows_its_weights(tiny_folder):
    model = cpsbs_jax.load(tiny_folder, backend="transformers")
    cpsbs_jax.score(model, ["a"], ["b"])
    seen, weight = [model.fingerprint], next(model.module.parameters())
    weight.data.mul_(2)
    seen.append(model.fingerprint)
    weight.detach()[3, 3] += 1
    assert seen[0] == model.checkpoint.whole_fingerprint and len({*seen, model.fingerprint}) == 3


@pytest.fixture
def page(cpsbs):
    """That of a folder whose log is written here."""
    Path("run").mkdir()
    settings = {"loss": "grpo", "metric": "<img src=x>", "model": "/home/someone/model"}
    Path("run/run.json").write_text(json.dumps({"format": 1, "settings": settings}))
    log = [{"step": 0, "held_out": 0.25, "interval": [0.2, 0.3]}]
    for step in (1, 2, 4):
        figures = {"reward": step / 8, "kl": step, "entropy": 8 - step, "cut": 0.5, "no_signal": 1}
        log.append({"step": step, "loss": -step} | figures)
    log.append({"step": 4, "held_out": 0.75, "interval": None})
    for steps in (log[:2], log):  # a later page replaces an earlier one
        Path("run/log.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in steps))
        assert cpsbs("report", "--input=run", "--output=run.html")[0] == 0
    return Path("run.html").resolve()


def test_a_training_page_names_no_folder_and_a_damaged_log_is_refused(page, cpsbs):
    assert "someone" not in page.read_text(encoding="utf-8")
    assert "would write over" in cpsbs("report", "--input=run", "--output=run/log.jsonl")[2]
    Path("run/log.jsonl").write_text('{"step": 1, "loss": "<b>"}\n')
    assert "is damaged" in cpsbs("report", "--input=run", "--output=run.html")[2]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_draws_the_curves_of_a_training_folder(page):
    with browser() as chromium:
        tab = chromium.new_page(viewport={"width": 360, "height": 640})
        tab.goto(page.as_uri())
        assert "<img src=x> went from 0.250 (0.200 to 0.300) to 0.750" in tab.inner_text(
            ".headline"
        )
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360

        def heights(name):
            """As shares of the plot, from its lowest rule to its highest."""
            return tab.eval_on_selector(
                f"#{name} svg",
                """(svg) => {
                  const [low, , top] = [...svg.querySelectorAll(".rule")].map((r) => r.getBBox().y);
                  const points = [...svg.querySelector("polyline").points];
                  return points.map((point) => (point.y - low) / (top - low));
                }""",
            )

        expected = {"reward": [0.25, 0.5, 1], "kl": [0.25, 0.5, 1], "entropy": [1, 6 / 7, 4 / 7]}
        expected |= {"cut": [0.5] * 3, "no_signal": [1] * 3, "held_out": [1 / 3, 1]}
        for name, shares in expected.items():
            assert heights(name) == pytest.approx(shares, abs=1e-3)


def test_likelihood_exports_a_model_that_loads_with_its_prefix(train, tiny_model):
    assert train("--loss=likelihood", "--output=run", "--steps=40", "--prefix=l ")[0] == 0
    trained = cpsbs_jax.load("run")
    before, after = (
        cpsbs_jax.score(m, ["h i"], ["i j"])[0].log_prob for m in (tiny_model, trained)
    )
    assert trained.prefix == "l " and before < -5 < -1 < after


def test_a_loss_that_turns_nan_leaves_the_last_good_checkpoint(train):
    Path("reward.py").write_text(
        "import pathlib\n"
        "def until_step_2(text, references):\n"
        "    return float('nan') if pathlib.Path('run/checkpoints/2').exists() else len(text)\n"
    )
    status, _, err = train("--metric=reward:until_step_2", "--output=run", "--checkpoint_every=1")
    assert status == 1 and "not finite" in err and "holds step 2" in err
    assert cpsbs_jax.score(cpsbs_jax.load("run"), ["h i"], ["i j"])[0].log_prob < 0


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["beam_margin", "soft_beam", "actor_critic"])
def test_the_other_losses_move_the_model(train, tiny_model, loss):
    warm_up = ["--critic_warmup=1"] * (loss == "actor_critic")
    assert train(f"--loss={loss}", "--output=run", "--steps=3", *warm_up)[0] == 0
    moved = cpsbs_jax.load("run").params["embedding"] - tiny_model.params["embedding"]
    assert 0.001 < abs(moved).max() < 0.1
