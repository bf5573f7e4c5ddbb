"""A job's examples as one model reads them: their ids, and the target that each is drawn from."""

import dataclasses
from collections.abc import Sequence

from cpsbs_jax.data.example import Example, Form
from cpsbs_jax.engines.input_warnings import choice_warnings, source_warnings
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.options import DecodeOptions
from cpsbs_jax.engines.target import constraint_of, free_target
from cpsbs_jax.targets.target import Target


class Inputs:
    """Making it checks every example, so that a job refuses bad input before it decodes."""

    def __init__(self, model: Model, examples: Sequence[Example], options: DecodeOptions):
        sources = [example.prompt or "" for example in examples]
        self.model, self.options = model.for_sources(sources), options
        self.encoded = self.model.encode_sources(sources, options.max_new_tokens)
        self.examples = [
            dataclasses.replace(each, text=self.model.source_text(each.question or ""))
            for each in examples
        ]
        self.warnings = source_warnings(self.model, sources, self.encoded)
        self.warnings += choice_warnings(self.model, sources, options)
        self._free = free_target(self.model, options)
        self.common_target = self._under(options.form) if options.form else self._free

    def target(self, example: Example) -> Target:
        """Its own form takes the place of the job's."""
        try:
            return self._under(example.form) if example.form else self.common_target
        except ValueError as error:
            raise ValueError(f"line {example.line}: {error}") from None

    def _under(self, form: Form) -> Target:
        return self._free.replace(constraint=constraint_of(form, self.model, self.options))
