"""A task's settings for generation, as our options. One that the user gave takes their place."""

from collections.abc import Mapping, Sequence

from cpsbs_jax.common.checked import listed
from cpsbs_jax.engines.model import Model
from cpsbs_jax.integrations.lm_eval.prompts import settings_of
from cpsbs_jax.integrations.lm_eval.tasks import Document

# Each with the value at which it does nothing.
_TRUNCATIONS = {"top_k": 0, "top_p": 1, "min_p": 0}
_PROCESSORS = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_new_tokens": 0}
_KNOWN = {"until", "max_gen_toks", "temperature", "do_sample", *_TRUNCATIONS, *_PROCESSORS}


def decoding_of(
    documents: Sequence[Document], model: Model, given: Mapping[str, object]
) -> dict[str, object]:
    """Options of `Distribution`, which all the documents must share."""
    asked = _asked(documents[0])
    for document in documents:
        for name, value in (asked | (theirs := _asked(document))).items():
            if name not in given and (asked.get(name) != value or name not in theirs):
                raise ValueError(
                    f"{documents[0].key[0]} and {document.key[0]} differ in {name}, and a run has "
                    f"one distribution; give --{name}, or run them one at a time"
                )
    # transformers applies these to lm-eval's run, also when it is greedy.
    of_checkpoint = _in_force(settings_of(model, "generation_config"), _PROCESSORS)
    values = of_checkpoint | asked | {"cut": "text"}
    values |= {name: given[name] for name in values if name in given}
    return values | {"stop": _stops(listed(values["stop"] or ()), model)}


def _asked(document: Document) -> dict[str, object]:
    from lm_eval.models.utils import normalize_gen_kwargs

    asked = normalize_gen_kwargs(document.requests[0].args[1])
    for name in (name for name in asked if name not in _KNOWN):
        if (name, asked[name]) != ("num_beams", 1):
            raise ValueError(
                f"{document.key[0]} has {name} in generation_kwargs, which does not fit"
            )
    return _in_force(asked, _TRUNCATIONS | _PROCESSORS) | {
        "temperature": asked.get("temperature", 0.0),
        "max_new_tokens": asked["max_gen_toks"],
        "stop": asked["until"],
    }


def _in_force(settings: Mapping[str, object], idle: Mapping[str, int]) -> dict[str, object]:
    """vLLM's tasks turn top_k off with −1."""
    return {
        name: settings[name] for name in idle if settings.get(name) not in (None, -1, idle[name])
    }


def _stops(until: list[str], model: Model) -> list[str]:
    """Those that can end a text, and the tokenizer's end token, which lm-eval adds."""
    letters, controls = set(b"".join(model.token_bytes)), model.tokenizer.pieces.controls
    stops: list[str] = []
    for stop in filter(None, [*until, model.tokenizer.template.token_names.get("eos_token")]):
        is_token = controls.get(stop, model.vocabulary) < model.vocabulary
        # lm-eval cuts at each in turn, so it never finds one that holds an earlier one.
        is_text = set(stop.encode()) <= letters and not any(earlier in stop for earlier in stops)
        if (is_token or is_text) and stop not in stops:
            stops.append(stop)
    return stops
