"""The transformers back end on real checkpoints, speech among them."""

import functools
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import cpsbs_jax
from tests.support import records, shared
from tests.test_checkpoints import CAUSAL, T5S, column

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
soundfile = pytest.importorskip("soundfile")
pytestmark = [
    pytest.mark.torch,
    pytest.mark.checkpoint,
    pytest.mark.filterwarnings("ignore::UserWarning"),
]

WHISPER = "openai/whisper-tiny"
# Model-written.
ARTICLE = (
    "The town council voted on Tuesday to rebuild the old footbridge over the river, which has "
    "been closed since a storm two winters ago. Work is to begin in May and should take a year."
)
QUIZ = [
    {"q": "Which of these is a city?", "options": ["New York", "a spoon", "Paris"]},
    {"q": "Is ice colder than steam?", "options": ["yes", "no"]},
]


@functools.cache
def whisper(language="en"):
    return cpsbs_jax.load(WHISPER, language=language)


def only_ids(module):
    """Turns a checkpoint's other generation settings off."""
    names = (
        "bos_token_id",
        "eos_token_id",
        "pad_token_id",
        "decoder_start_token_id",
        "forced_bos_token_id",
    )
    module.generation_config = transformers.GenerationConfig(
        **{name: getattr(module.generation_config, name) for name in names}
    )


@pytest.mark.parametrize("name", [T5S[0], CAUSAL[1]])
def test_both_back_ends_give_the_same_samples(name):
    options = {"k": 5, "max_new_tokens": 12, "temperature": 0.7, "method": "pivotal"}
    ours, theirs = (
        cpsbs_jax.sample(
            cpsbs_jax.load(name, backend=backend, chat=name in CAUSAL),
            column(name, "source")[:2],
            **options,
        )
        for backend in ("flax", "transformers")
    )
    for one, other in zip(ours, theirs, strict=True):
        for a, b in zip(one.hypotheses, other.hypotheses, strict=True):
            assert (a.tokens, a.text) == (b.tokens, b.text)
            assert (a.log_prob, a.log_weight) == pytest.approx((b.log_prob, b.log_weight), abs=2e-3)


@pytest.mark.parametrize(
    ("name", "text"), [(CAUSAL[1], "Steps:\n\n1. go"), ("google/flan-t5-small", "Answer: ")]
)
def test_both_back_ends_read_the_same_ids(name, text):
    ours, theirs = (cpsbs_jax.load(name, backend=each) for each in ("flax", "transformers"))
    assert ours.encode_source(text) == theirs.encode_source(text)


@pytest.mark.parametrize("name", ["google/flan-t5-small", "distilbert/distilgpt2"])
def test_each_options_share_is_transformers_teacher_forced_one(name):
    from tests.torch_toys import forced_log_prob

    model, tokenizer = cpsbs_jax.load(name), transformers.AutoTokenizer.from_pretrained(name)
    module = cpsbs_jax.load(name, backend="transformers").module
    space = "" if module.config.is_encoder_decoder else " "
    for letters in (False, True):
        fields = {"choices_field": "options", "letters": letters}
        found = cpsbs_jax.answers(model, QUIZ, template="{q}\n{choices}\nAnswer:", **fields)
        for row, record in zip(QUIZ, found, strict=True):
            labels = "ABC"[: len(row["options"])] if letters else row["options"]
            prompt = tokenizer(record.source).input_ids
            scores = [
                forced_log_prob(module, prompt, tokenizer(space + x).input_ids) for x in labels
            ]
            ours = {answer["answer"]: answer["probability"] for answer in record.answers}
            shares = torch.tensor(scores).softmax(0).tolist()
            assert [ours[label] for label in labels] == pytest.approx(shares, abs=1e-3)


def test_whisper_obeys_its_forced_ids_and_writes_no_timestamp():
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    module = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    forced = processor.get_decoder_prompt_ids(language="fr", task="translate")
    module.generation_config.forced_decoder_ids = forced
    model = cpsbs_jax.from_transformers(module, processor)
    assert model.forced_tokens == ["<|fr|>", "<|translate|>", "<|notimestamps|>"]
    timestamp = processor.tokenizer.convert_tokens_to_ids("<|1.00|>")
    word = processor.tokenizer.encode("Yes", add_special_tokens=False)
    assert model.text([*word, timestamp]) == "Yes"


def test_speech_without_its_extra_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "soxr", None)
    with pytest.raises(ValueError, match="pip install"):
        cpsbs_jax.load(WHISPER)


def test_the_notes_of_a_speech_run_hold_no_absolute_path(cpsbs):
    soundfile.write("clip.wav", np.zeros(8000), 8000)
    Path("list").write_text("clip.wav")
    flags = f"--model={WHISPER}", "--language=en", "--method=greedy", "--max_new_tokens=1"
    assert cpsbs("sample", *flags, "--input=list", "--output=out")[0] == 0
    assert str(Path.cwd()) not in Path("out.run.json").read_text()


def test_greedy_search_on_bart_is_transformers_own():
    name = "facebook/bart-large-cnn"
    model = cpsbs_jax.load(name, backend="transformers")
    (sample,) = cpsbs_jax.sample(model, [ARTICLE], method="greedy", max_new_tokens=20)
    only_ids(model.module)
    inputs = transformers.AutoTokenizer.from_pretrained(name)(ARTICLE, return_tensors="pt")
    theirs = model.module.generate(**inputs, max_new_tokens=21)[0].tolist()
    assert [2, 0, *sample.hypotheses[0].tokens] == theirs and model.forced_tokens == ["<s>"]


def test_bart_on_flax_has_transformers_log_probs():
    name, options = "facebook/bart-large-cnn", {"method": "beam", "k": 2, "max_new_tokens": 20}
    (sample,) = cpsbs_jax.sample(cpsbs_jax.load(name, backend="flax"), [ARTICLE], **options)
    theirs, targets = (
        cpsbs_jax.load(name, backend="transformers"),
        [h.tokens for h in sample.hypotheses],
    )
    scores = cpsbs_jax.score(theirs, [ARTICLE] * 2, targets, end_token=False)
    expected = pytest.approx([score.log_prob for score in scores], abs=2e-3)
    assert [h.log_prob for h in sample.hypotheses] == expected


@pytest.mark.parametrize("language", ["en", None])
def test_greedy_search_on_whisper_is_transformers_own(language):
    clips = [shared(f"data/speech/{name}.wav") for name in ("0870", "0880")]
    samples = cpsbs_jax.sample(whisper(language), clips, method="greedy", max_new_tokens=40)
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    module = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    module.generation_config.suppress_tokens = module.generation_config.begin_suppress_tokens = None
    for clip, sample in zip(clips, samples, strict=True):
        inputs = processor(soundfile.read(clip)[0], sampling_rate=16_000, return_tensors="pt")
        theirs = module.generate(
            **inputs, language=language, task="transcribe", return_dict_in_generate=True
        )
        assert sample.hypotheses[0].tokens == theirs.sequences[0, 4:].tolist()


def test_a_list_of_clips_gives_transcripts_and_their_word_error_rate(cpsbs):
    listing, transcripts = shared("data/speech/audio.txt"), shared("data/speech/transcripts.txt")
    model = f"--model={WHISPER}", "--language=English"
    flags = *model, f"--input={listing}", "--method=pivotal", "--k=3", "--temperature=0.5"
    assert cpsbs("sample", *flags, "--output=samples")[0] == 0
    for record in records("samples"):
        assert len({tuple(h["tokens"]) for h in record["hypotheses"]}) == 3
        assert sum(np.exp(h["log_weight"]) for h in record["hypotheses"]) == pytest.approx(
            1, abs=1e-4
        )
    forced = json.loads(Path("samples.run.json").read_text())["forced_tokens"]
    assert forced == ["<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    assert cpsbs("rescore", *model, "--samples=samples", "--output=ranked")[0] == 0
    for sample, ranked in zip(records("samples"), records("ranked"), strict=True):
        assert ranked["score"] == pytest.approx(
            max(h["model_log_prob"] for h in sample["hypotheses"]), abs=2e-3
        )
    assert (
        cpsbs(
            "estimate",
            *flags,
            f"--references={transcripts}",
            "--metric=wer",
            "--repeats=2",
            "--output=wer",
        )[0]
        == 0
    )
    assert 0 < np.mean([record["estimate"] for record in records("wer")]) < 0.4


def test_other_rates_and_stereo_are_converted(tmp_path):
    from scipy import signal

    def tone(rate):
        time = np.arange(rate) / rate
        return 0.2 * signal.chirp(time, 200, 1, 900) * np.sin(np.pi * time)

    soundfile.write(tmp_path / "plain.wav", tone(16_000), 16_000, "FLOAT")
    soundfile.write(
        tmp_path / "other.flac", np.stack([2 * tone(44_100), 0 * tone(44_100)], 1), 44_100
    )
    plain, other = whisper().encode_sources([tmp_path / "plain.wav", tmp_path / "other.flac"])
    np.testing.assert_allclose(other.samples(16_000), plain.samples(16_000), atol=1e-3)


@pytest.mark.parametrize(
    ("clip", "flag", "cause"),
    [
        ("absent.wav", "--k=2", "line 1: there is no audio file"),
        ("../src", "--k=2", "line 1: cannot read"),
        ("long.wav", "--k=2", "lasts 31.0 seconds, and the model's limit is 30"),
        ("short.wav", "--language=klingon", "no language 'klingon'"),
        ("short.wav", "--max_new_tokens=500", "limit is 448"),
        ("short.wav", "--output=clips/short.wav", "would write over"),
    ],
)
def test_bad_audio_gets_one_line(cpsbs, clip, flag, cause):
    Path("clips").mkdir()
    Path("clips/list").write_text(clip)
    for name, seconds in (("long", 31), ("short", 1)):
        soundfile.write(f"clips/{name}.wav", np.zeros(8000 * seconds), 8000)
    status, _, err = cpsbs("sample", f"--model={WHISPER}", "--input=clips/list", flag)
    assert status == 1 and len(err.splitlines()) == 1 and cause in err
