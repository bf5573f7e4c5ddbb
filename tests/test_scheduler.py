"""A batch that is refilled, grows and shrinks gives what one plain `decode` gives."""

import itertools
import re
import threading
from unittest import mock

import jax
import numpy as np
import pytest

import cpsbs_jax
from cpsbs_jax.common import hardware
from cpsbs_jax.data.examples import examples_of
from cpsbs_jax.engines.flax import compiled, cores, prefilling
from cpsbs_jax.engines.flax.engine import FlaxEngine
from cpsbs_jax.engines.flax.padding import few_lengths
from cpsbs_jax.engines.flax.scheduler import Scheduler
from cpsbs_jax.engines.memory import Costs
from cpsbs_jax.engines.protocol import Workload
from cpsbs_jax.engines.system import System
from cpsbs_jax.search.cache import packed
from cpsbs_jax.strategies import StochasticBeam
from cpsbs_jax.tasks.sample import DrawOptions
from tests.test_families import with_words

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RNG = np.random.default_rng(0)


def words(count):
    return RNG.integers(3, 12, count).tolist()


@pytest.fixture(scope="module")
def causal(tmp_path_factory, tiny_folder):
    folder = with_words(
        tmp_path_factory.mktemp("qwen2"), tiny_folder, "qwen2", max_position_embeddings=1024
    )
    model = cpsbs_jax.load(folder)
    # Flatter logits, for outputs of many lengths.
    model.params["decoder"]["norm"]["scale"] *= 0.5
    return model


def assert_scored_alike(model, prompts, samples):
    """Each output has the log-probability of one plain pass over its prompt and itself."""
    pairs = [(prompts[s.line - 1], h) for s in samples for h in s.hypotheses]
    sides = [prompt for prompt, _ in pairs], [h.tokens for _, h in pairs]
    forced = [each.log_prob for each in cpsbs_jax.score(model, *sides, end_token=False)]
    np.testing.assert_allclose([h.log_prob for _, h in pairs], forced, atol=1e-3)


def assert_decoded_alike(found, expected):
    for sample in found:
        for slot, hypothesis in enumerate(sample.hypotheses):
            at = sample.line - 1, sample.repeat, slot
            assert hypothesis.tokens == expected.tokens[at][: expected.length[at]].tolist()
            assert hypothesis.log_weight == pytest.approx(expected.log_weight[at], abs=1e-3)


def decoded(model, prompts, strategy, repeats, limit):
    keys = cpsbs_jax.run_keys(0, list(range(1, len(prompts) + 1)), repeats)
    arguments = model.decoder, model.params, model.prompts(prompts), keys, strategy
    return jax.device_get(cpsbs_jax.decode(*arguments, max_new_tokens=limit))


@pytest.mark.slow
@pytest.mark.parametrize("tuning", [hardware.CPU, hardware.ACCELERATOR], ids=["cpu", "accelerator"])
def test_refilled_and_paused_lanes_give_the_results_of_decode(causal, monkeypatch, tuning):
    prompts, limit = [words(n) for n in (3, 9, 1, 20, 5, 7, 2, 11, 4, 6, 8)], 16
    expected = decoded(causal, prompts, StochasticBeam(2), 2, limit)
    assert expected.length.max() == limit and expected.length.max(axis=(1, 2)).min() < limit

    monkeypatch.setattr(hardware, "chosen", tuning._replace(first_room=8, lanes_for_long_outputs=1))
    monkeypatch.setattr(Costs, "units_that_fit", lambda self, allowed, rows, room: 32 // room)
    with mock.patch.object(compiled, "resume", wraps=compiled.resume) as resume:
        found = cpsbs_jax.sample(
            causal, prompts, method="sbs", k=2, repeats=2, max_new_tokens=limit
        )
    assert resume.call_count >= 2
    assert_decoded_alike(found, expected)


@pytest.mark.slow
def test_finished_slots_give_their_rows_to_other_inputs(causal, monkeypatch):
    rng = np.random.default_rng(1)
    prompts, k, limit = [rng.integers(3, 12, 1 + n % 9).tolist() for n in range(40)], 4, 24
    expected = decoded(causal, prompts, StochasticBeam(k), 1, limit)
    tuning = hardware.ACCELERATOR._replace(first_room=6, rows=3 * k, lanes_for_long_outputs=2)
    monkeypatch.setattr(hardware, "chosen", tuning)
    monkeypatch.setattr(packed, "_SMALL_BYTES", 0)  # so that prompts are read as large ones are
    # The last room has no spare lanes, as if the memory were short, so rows move both ways.
    with_spares = FlaxEngine._with_spare_lanes
    monkeypatch.setattr(
        FlaxEngine,
        "_with_spare_lanes",
        lambda engine, costs, rows, room, length: (
            with_spares(engine, costs, rows, room, length) if room < limit else None
        ),
    )
    statuses, advance = [], compiled.advance

    def noted(*arguments):
        state, status = advance(*arguments)
        statuses.append(jax.device_get(status))
        return state, status

    def sample_and_check():
        with mock.patch.object(compiled, "advance", side_effect=noted):
            found = cpsbs_jax.sample(causal, prompts, method="sbs", k=k, max_new_tokens=limit)
        assert_decoded_alike(found, expected)

    sample_and_check()
    assert max(status.busy.sum() for status in statuses) > 3  # more inputs than the rows would hold
    lanes = [count for count, _ in itertools.groupby(len(status.busy) for status in statuses)]
    assert lanes[:3] == [3, 6, 3]

    # The places seldom run out, unless inputs start with no regard for them.
    def every_free_lane(scheduler):
        return [[lane for lane, unit in enumerate(scheduler._held) if unit is None]]

    monkeypatch.setattr(Scheduler, "_free_lanes", every_free_lane)
    sample_and_check()
    assert any(status.crowded_out.any() for status in statuses)


def test_each_core_has_a_batch_and_no_result_shows_it(causal, monkeypatch):
    prompts = [words(n) for n in (3, 9, 1, 20, 5)]
    options = {"method": "sbs", "k": 2, "max_new_tokens": 3, "batch_size": 4}
    monkeypatch.setattr(hardware, "chosen", hardware.CPU._replace(least_rows_for_a_core=2))
    # A pool starts as whatever the memory held.
    monkeypatch.setattr(compiled, "_unwritten", lambda shape, dtype: np.full(shape, np.nan, dtype))
    threads, advance = set(), Scheduler._advance

    def noted(scheduler):
        threads.add(threading.get_ident())
        return advance(scheduler)

    monkeypatch.setattr(Scheduler, "_advance", noted)
    tokens = {}
    for count in (1, 2):
        monkeypatch.setenv("PJRT_NPROC", str(count))
        found = cpsbs_jax.sample(causal, prompts, **options)
        assert len(threads) == count
        tokens[count] = [[h.tokens for h in sample.hypotheses] for sample in found]
    assert tokens[1] == tokens[2]
    assert_scored_alike(causal, prompts, found)
    with jax.default_matmul_precision("bfloat16"):  # another thread would not obey it
        assert cores.usable() == 1


def test_an_error_on_one_core_ends_the_others():
    def failing():
        raise ValueError("on purpose")
        yield

    for batches in ([itertools.count(), failing()], [failing(), itertools.count()]):
        with pytest.raises(ValueError, match="on purpose"):
            cores.side_by_side(batches)


def test_a_shared_start_is_read_once(causal, monkeypatch):
    monkeypatch.setattr(hardware, "chosen", hardware.CPU._replace(tokens_read=32))
    system, shots = words(40), [words(40), words(40)]
    prompts = [system + shots[n % 2] + [3 + n] + words(n) for n in range(8)]
    with mock.patch.object(prefilling, "_read_pieces", wraps=prefilling._read_pieces) as read:
        found = cpsbs_jax.sample(causal, prompts, method="sbs", k=2, max_new_tokens=3)
    spans = [call.args[4] for call in read.call_args_list]
    own_tokens = sum(range(1, 9))
    assert sum(end - start for start, end in spans) <= len(system) + 2 * 40 + own_tokens
    assert_scored_alike(causal, prompts, found)


@pytest.mark.slow
def test_a_short_prompt_is_not_padded_to_a_long_one(causal):
    assert few_lengths([5, 100]) == [128] and few_lengths([5, 40, 600, 20_000]) == [32768, 1024, 64]
    prompts = [words(5), words(600), words(7)]
    found = cpsbs_jax.sample(causal, prompts, method="sbs", k=2, max_new_tokens=3)
    assert_scored_alike(causal, prompts, found)


def planned(model, count, k, **options):
    options = DrawOptions.of(options)
    how = options.distribution, options.resources
    examples = System(model, *how).read(examples_of(["a b"] * count))
    return model.engine(Workload(*how, StochasticBeam(k), examples, 1)).batch


def test_a_generous_limit_changes_neither_the_batch_nor_the_room(tiny_model):
    batches = [planned(tiny_model, 100, k=10, max_new_tokens=limit) for limit in (256, 32_768)]
    assert batches[0] == batches[1]
    with mock.patch.object(compiled, "advance", wraps=compiled.advance) as advance:
        cpsbs_jax.sample(tiny_model, ["a b"], method="ancestral", k=2, max_new_tokens=32_768)
    assert {call.args[2].room for call in advance.call_args_list} == {hardware.CPU.first_room}


def test_a_refusal_names_settings_that_fit(tiny_model):
    def plan(k=1000, max_new_tokens=32_768, memory_gb=1.0):
        return planned(tiny_model, 1, k=k, max_new_tokens=max_new_tokens, memory_gb=memory_gb)

    for memory_gb, names in ((1.0, ["max_new_tokens", "k"]), (0.1, ["memory_gb"])):
        with pytest.raises(ValueError, match="would fit") as refusal:
            plan(memory_gb=memory_gb)
        advice = dict(re.findall(r"(\w+) = ([\d.]+)", str(refusal.value).split(";")[1]))
        assert list(advice) == names
        for name, value in advice.items():
            fitting = float(value) if name == "memory_gb" else int(value)
            assert plan(**{"memory_gb": memory_gb, name: fitting}).units == 1


def test_weights_that_no_device_holds_are_refused_unread(tiny_folder, monkeypatch):
    monkeypatch.setattr("cpsbs_jax.engines.memory.device_bytes", lambda: 8000)
    with pytest.raises(ValueError, match="model_shards = 4 would fit"):
        cpsbs_jax.load(tiny_folder)
