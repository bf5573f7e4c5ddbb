"""The options that say what is drawn, and with what resources."""

import dataclasses
import functools
import json
import os
from collections.abc import Mapping, Sequence

from cpsbs_jax.common.checked import Checked, Option, listed, option
from cpsbs_jax.data.example import Example, Form
from cpsbs_jax.targets.constraints import schema
from cpsbs_jax.targets.processors import Processor
from cpsbs_jax.targets.target import Potential

DEFAULT_LIMIT, MAX_TOKENS = 256, 32_768
CONCURRENCY = 32
# Parts of a `Distribution`.
PROCESSORS = ("min_new_tokens", "no_repeat_ngram_size", "repetition_penalty", "processors")
TRUNCATIONS = ("top_k", "top_p", "min_p", "epsilon")
ENDINGS = ("max_new_tokens", "cut", "stop")
CONSTRAINTS = ("regex", "choices", "json_schema", "potential")
# The temperature of a command that has no use for a greedy output.
ABOVE_ZERO = Option(1.0, float, "Divides the logits at each step.", 1e-6, 1e6)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Resources(Checked):
    title = "Speed and memory"
    batch_size: int | None = option(
        None, int, "The most inputs at a time; by default, what fits.", 1
    )
    memory_gb: float | None = option(
        None, float, "The memory for each device; by default, 80% of what it has.", above=0
    )
    concurrency: int | None = option(
        None, int, f"With --server: requests in flight; {CONCURRENCY} by default.", 1, 1024
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Distribution(Checked):
    """With a model and a prompt, all that decides an output's probability. None is off."""

    title = "The distribution"
    temperature: float = option(1.0, float, "Divides the logits. 0 is greedy search.", 0, 1e6)
    top_k: int | None = option(None, int, "Keep each step's most probable tokens.", 1)
    top_p: float | None = option(None, float, "Keep each step's nucleus.", above=0, most=1)
    min_p: float | None = option(None, float, "Drop tokens below this share of the best.", 0, 1)
    epsilon: float | None = option(None, float, "Drop tokens less probable than this.", 0, 1)

    max_new_tokens: int = option(
        DEFAULT_LIMIT, int, "A sequence is cut here, and flagged.", 1, MAX_TOKENS
    )
    # None where the limit is the default, so that nobody has said what a cut output is worth.
    cut: str | None = option(
        None,
        str,
        "What an output that --max_new_tokens cut counts as: text (the default), or wrong.",
    )
    stop: str | Sequence[str] | None = option(
        None, tuple, "A sequence also ends on writing this text. May be repeated."
    )

    # These three mean what they do in transformers, where a prompt counts for repeats.
    min_new_tokens: int | None = option(
        None, int, "No end token before so many others.", 0, MAX_TOKENS
    )
    no_repeat_ngram_size: int | None = option(
        None, int, "No run of so many tokens occurs twice.", 0, 64
    )
    repetition_penalty: float | None = option(
        None, float, "Above 1, makes a token that has occurred less likely.", above=0
    )
    processors: str | Processor | Sequence[str | Processor] | None = option(
        None, list, "Each as module:function: f(logits, tokens, length) -> logits, in JAX."
    )

    regex: str | None = option(None, str, "Condition on the whole text matching this.")
    choices: Sequence[str] | None = option(None, list, "Condition on the text being one of these.")
    json_schema: str | os.PathLike[str] | Mapping[str, object] | None = option(
        None, str, "Condition on the text being JSON of this file's schema."
    )
    potential: str | Potential | None = option(
        None, str, "module:function, which gives log φ. The target is p(y)·φ(y)/Z."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.is_greedy:
            ABOVE_ZERO.checked("temperature", self.temperature)
        patterns = [name for name in CONSTRAINTS[:3] if getattr(self, name) is not None]
        if len(patterns) > 1:
            raise ValueError(f"give one of {' and '.join(patterns)}, not both")
        if self.cut not in (None, "text", "wrong"):
            raise ValueError(f"cut must be text or wrong; got {self.cut!r}")
        if self.cut is None and "max_new_tokens" in self.given:
            object.__setattr__(self, "cut", "text")
        if not all(isinstance(stop, str) for stop in self.stops):
            raise ValueError(f"stop must be a string or a list of strings; got {self.stop!r}")
        # One spelling, so that a job from Python and one from the command have the same notes.
        object.__setattr__(
            self, "stop", self.stops[0] if len(self.stops) == 1 else self.stops or None
        )

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0

    @property
    def stops(self) -> tuple[str, ...]:
        return () if self.stop is None else tuple(listed(self.stop))

    @functools.cached_property
    def form(self) -> Form | None:
        """What every output must look like, unless its example says otherwise."""
        if self.json_schema is not None:
            return Form("json_schema", json.dumps(schema.load(self.json_schema)))
        if self.choices is not None:
            return Form(
                "choices", self.choices if isinstance(self.choices, str) else (*self.choices,)
            )
        return None if self.regex is None else Form("regex", self.regex)

    def constraint_on(self, example: Example) -> str | None:
        """The kinds of constraint that an example is drawn under, with commas between them."""
        form = example.form or self.form
        kinds = [
            "choices" if example.choices else form and form.kind,
            self.potential and "potential",
        ]
        return ",".join(filter(None, kinds)) or None

    def constrains(self, examples: Sequence[Example]) -> bool:
        return any(map(self.constraint_on, examples or [Example(1)]))
