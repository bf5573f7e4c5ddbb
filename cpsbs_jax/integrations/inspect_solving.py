"""Beneath `weighted_generate`: from Inspect's samples and settings to batches for a `Sampler`."""

import dataclasses
import functools
import inspect
import json
import os
import random
import warnings
from collections.abc import Mapping

import anyio
import numpy as np
from inspect_ai.model import GenerateConfig, ModelOutput, get_model
from inspect_ai.model._generate_config import active_generate_config
from inspect_ai.solver import TaskState

from cpsbs_jax.common.checked import listed, refuse_unknown
from cpsbs_jax.data.example import Source
from cpsbs_jax.engines.input_format import InputFormatKeywords
from cpsbs_jax.engines.loading import load
from cpsbs_jax.engines.model import Model
from cpsbs_jax.records.kinds import Hypothesis, Sample
from cpsbs_jax.records.logs.inspect_ai import KEY, packed
from cpsbs_jax.sampler import Sampler
from cpsbs_jax.tasks.sample import DrawOptions
from cpsbs_jax.text.thoughts import after_thought

# Our names for Inspect's settings.
_OPTIONS = {"temperature": "temperature", "top_p": "top_p", "top_k": "top_k", "seed": "seed"}
_OPTIONS |= {"max_tokens": "max_new_tokens", "stop_seqs": "stop"}
# These say how Inspect reaches its own models, such as a grader, and nothing of an output.
_OF_REQUESTS = {"max_connections", "adaptive_connections", "max_retries", "cache"}
_OF_REQUESTS |= {"timeout", "attempt_timeout", "stream_idle_timeout"}
_OF_LOAD = {*inspect.signature(load).parameters, *InputFormatKeywords.__annotations__}
_OF_LOAD -= {"name", "input_format", *DrawOptions.options()}
# A batch is drawn once no sample has joined it for this long.
_QUIET_SECONDS = 0.02
_ROUNDING = 1e-3
NO_CHOICES = (
    "choice() and multiple_choice() do not work with weighted_generate; write the options into "
    "each sample's input in place of its choices, and score with weighted(answer('letter'))"
)


class WeightedSolver:
    def __init__(self, model: Model | str | os.PathLike[str], options: Mapping[str, object]):
        refuse_unknown(options, [*_OF_LOAD, *DrawOptions.options()])
        self._given_model = model
        self._for_load = {name: options[name] for name in options.keys() & _OF_LOAD}
        self._options = {name: options[name] for name in options.keys() - _OF_LOAD}
        if self._for_load and isinstance(model, Model):
            raise ValueError(f"{min(self._for_load)} is for `load`, and this model is loaded")
        DrawOptions.of(_for_sampler(self._options))  # a mistake is refused before the run
        self._samplers: dict[str, Sampler] = {}  # by Inspect's settings, which a task may change
        self._waiting: list[_Request] = []
        self._turn = anyio.Lock()

    async def solve(self, state: TaskState) -> TaskState:
        _refuse_what_does_not_fit(state)
        config = get_model().config.merge(active_generate_config())
        options = _for_sampler(_with_settings(self._options, config))
        name = json.dumps([str(state.sample_id), state.epoch])
        sample = await self._drawn(_Request(_prompt_of(state, config), name, options))
        state.store.set(KEY, packed(sample))
        chosen = _by_weight(sample, random.Random(f"{options.get('seed', 0)} {name}"))
        is_named = not isinstance(self._given_model, Model)
        model = str(self._given_model) if is_named else KEY
        state.output = output_of(sample, chosen, model)
        state.messages.append(state.output.message)
        return state

    async def _drawn(self, request: "_Request") -> Sample:
        """The sample whose turn it is draws for all that are waiting, in another thread."""
        self._waiting.append(request)
        async with self._turn:
            if request.result is None:
                count = 0
                while count < len(self._waiting):
                    count = len(self._waiting)
                    await anyio.sleep(_QUIET_SECONDS)
                batch = [each for each in self._waiting if each.kind == request.kind]
                self._waiting = [each for each in self._waiting if each.kind != request.kind]
                await anyio.to_thread.run_sync(self._draw, batch)
        if isinstance(request.result, Exception):
            raise request.result
        assert request.result is not None
        return request.result

    def _draw(self, batch: list["_Request"]) -> None:
        """Gives every request a result, even if the sample that began this has been cancelled."""
        try:
            sampler = self._sampler(batch[0])
        except Exception as error:
            for request in batch:
                request.result = error
            return
        try:
            samples = sampler.draw([each.prompt for each in batch], [each.name for each in batch])
        except Exception as error:
            if len(batch) == 1:
                batch[0].result = error
            else:  # one bad prompt must fail its own sample and no other
                self._draw(batch[: len(batch) // 2])
                self._draw(batch[len(batch) // 2 :])
            return
        for request, sample in zip(batch, samples, strict=True):
            request.result = sample

    def _sampler(self, request: "_Request") -> Sampler:
        if request.kind not in self._samplers:
            self._samplers[request.kind] = Sampler(self._model, **request.options)
        return self._samplers[request.kind]

    @functools.cached_property
    def _model(self) -> Model:
        model = self._given_model
        return model if isinstance(model, Model) else load(model, **self._for_load)  # type: ignore[arg-type]


@dataclasses.dataclass
class _Request:
    prompt: Source
    name: str  # fixes its random numbers
    options: dict[str, object]
    result: Sample | Exception | None = None

    @functools.cached_property
    def kind(self) -> str:
        """Equal for those that can go together. A chat would put all through the chat template."""
        settings = [self.options.get(name) for name in (*_OPTIONS.values(), "k")]
        return repr([isinstance(self.prompt, str), settings])


def _with_settings(options: Mapping[str, object], config: GenerateConfig) -> dict[str, object]:
    settings = config.model_dump(exclude_none=True, exclude={*_OF_REQUESTS, "system_message"})
    merged = dict(options)
    for name, value in settings.items():
        if name not in _OPTIONS:
            raise ValueError(f"weighted_generate cannot obey Inspect's {name}; leave it out")
        given = merged.setdefault(_OPTIONS[name], value)
        if listed(given) != listed(value):
            raise ValueError(
                f"Inspect's {name} is {value!r}, and weighted_generate has "
                f"{_OPTIONS[name]}={given!r}; give only one"
            )
    return merged


def _for_sampler(options: dict[str, object]) -> dict[str, object]:
    """At temperature 0 the likeliest token is the only one, so the one output has the weight 1."""
    greedy = {"temperature": 1.0, "top_k": 1, "k": 1}
    return options | greedy if options.get("temperature") == 0 else options


def _refuse_what_does_not_fit(state: TaskState) -> None:
    if state.tools or any(message.role == "tool" for message in state.messages):
        raise ValueError("weighted_generate does not work with tools")
    if state.choices:
        raise ValueError(NO_CHOICES)
    if not state.output.empty:
        raise ValueError(
            "weighted_generate does not work with several turns, and an earlier solver has "
            "already generated"
        )
    if state.token_limit is not None or state.cost_limit is not None:
        raise ValueError("weighted_generate cannot obey token_limit or cost_limit; give max_tokens")
    for part in (part for message in state.messages for part in message.content_list):
        if part.type != "text":
            raise ValueError(f"weighted_generate reads only text, and a message has {part.type}")


def _prompt_of(state: TaskState, config: GenerateConfig) -> Source:
    """A user's message alone is plain text, as an input of ours is. Anything more is a chat."""
    messages = [{"role": each.role, "content": each.text} for each in state.messages]
    if config.system_message:
        messages.insert(0, {"role": "system", "content": config.system_message})
    is_plain = [message["role"] for message in messages] == ["user"]
    return messages[0]["content"] if is_plain else messages


def _by_weight(sample: Sample, generator: random.Random) -> Hypothesis:
    if not sample.hypotheses:
        cause = "no text met the constraint" if sample.constraint else "the prompt is blank"
        raise ValueError(f"weighted_generate has no output: {cause}")
    if any(each.log_weight is None for each in sample.hypotheses):
        raise ValueError(f"{sample.method} is a search, and weighted_generate needs weights")
    log_weights = np.array([each.log_weight for each in sample.hypotheses], float)
    log_total = np.logaddexp.reduce(log_weights)
    if abs(log_total) > _ROUNDING:
        warnings.warn(
            "these weights do not sum to 1, so a scorer that is not in weighted() is biased",
            stacklevel=2,
        )
    return generator.choices(sample.hypotheses, np.exp(log_weights - log_total).tolist())[0]


def completion_of(sample: Sample, hypothesis: Hypothesis) -> str:
    """What a scorer reads. As with Inspect's own models, a thought is no part of it."""
    return after_thought(hypothesis.text, bool(sample.in_thought), sample.thought_end) or ""


def output_of(sample: Sample, hypothesis: Hypothesis, model: str) -> ModelOutput:
    text = completion_of(sample, hypothesis)
    return ModelOutput.from_content(model, text, "stop" if hypothesis.finished else "max_tokens")
