"""A job's examples as one model reads them: their ids, and the target that each is drawn from."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import cast

from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.input_warnings import source_warnings
from cpsbs_jax.engines.model import Encoded, Model
from cpsbs_jax.engines.options import DecodeOptions
from cpsbs_jax.engines.target import check_form, constraint_of, free_target
from cpsbs_jax.targets.constraints.tokens import padded
from cpsbs_jax.targets.target import Target
from cpsbs_jax.text.thoughts import opens_thought

_ENDING = 12  # tokens of a prompt, which show whether it opens a thought


class Inputs:
    """Making it checks every example, so that a job refuses bad input before it decodes."""

    def __init__(self, model: Model, examples: Sequence[Example], options: DecodeOptions):
        sources = [example.prompt or "" for example in examples]
        self.model, self.options = model.for_sources(sources), options
        if options.form and any(each.form or each.choices for each in examples):
            raise ValueError(f"give {options.form.kind}, or a field with each row's own, not both")
        # Listed options are scored, and need room only for themselves.
        room = 0 if any(each.choices for each in examples) else options.max_new_tokens
        self.encoded = self.model.encode_sources(sources, room)
        self.examples = list(map(self._as_read, examples, self.encoded))
        self.warnings = source_warnings(self.model, sources, self.encoded)
        self.model_rows: collections.Counter[int] = collections.Counter()  # decoded, by line
        self.needs_log_probs = False  # a job says so, if bounds on them would not do
        self.common_target = free_target(self.model, options)
        if options.form:
            constraint = constraint_of(options.form, self.model, options)
            self.common_target = self.common_target.replace(constraint=constraint)
        # Each piece of a long run asks again, and rows often share a few forms.
        build = functools.partial(constraint_of, model=self.model, options=options)
        self._constraint_of = functools.lru_cache(maxsize=8)(build)

    def _as_read(self, example: Example, ids: Encoded) -> Example:
        if example.form:
            with _about(example):
                check_form(example.form)
        text, model = self.model.source_text(example.question or ""), self.model
        can_open = model.continues_prompt and isinstance(ids, list)
        ending = model.tokenizer.decode(cast(list[int], ids)[-_ENDING:]) if can_open else ""
        return dataclasses.replace(example, text=text, in_thought=opens_thought(ending))

    def target(self, example: Example) -> Target:
        if example.form is None:
            return self.common_target
        with _about(example):
            # Padded, so that a few compiled loops serve every row.
            return self.common_target.replace(constraint=padded(self._constraint_of(example.form)))


@contextlib.contextmanager
def _about(example: Example) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"line {example.line}: {error}") from None
