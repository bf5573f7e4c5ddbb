"""The flags that several commands have."""

import dataclasses
from typing import Any

import jax

from cpsbs_jax.backends import loading
from cpsbs_jax.backends.model import Model
from cpsbs_jax.checked import Checked, option
from cpsbs_jax.text.lines import read_parallel


@dataclasses.dataclass(frozen=True)
class ModelFlags(Checked):
    model: str = option(loading.DEFAULT_MODEL, str, "A hub name or a folder.")
    prefix: str | None = option(
        None, str, "Text put before each input. The default model gets the English-to-French one."
    )
    chat: bool = option(False, bool, "Wrap each input in the checkpoint's chat template.")
    dtype: str = option("float32", str, "The weights' type: float32 or bfloat16.")
    precision: str = option("highest", str, "Of matrix products: highest, high or default.")
    backend: str = option(
        "auto", str, "flax, transformers, or auto: flax where it implements the checkpoint."
    )
    revision: str | None = option(None, str, "The model's branch, tag or commit on the hub.")
    language: str | None = option(
        None, str, "A speech model's language, or a multilingual model's target tag."
    )
    source_language: str | None = option(None, str, "A multilingual model's source tag.")
    control_tokens: str | None = option(
        None,
        str,
        "prefix: text such as </s> in the prefix is a control token; input: in inputs too.",
    )
    date: str | None = option(
        None, str, "What a chat template prints as the date. By default, when the run began."
    )

    def load(self, **changes: Any) -> Model:
        own = {name: getattr(self, name) for name in ModelFlags.names()} | changes
        return loading.load(own.pop("model"), **own)


@dataclasses.dataclass(frozen=True)
class InputFlags(Checked):
    input: str | None = option(
        None,
        str,
        "The sources, one to a line; - is standard input. For speech, audio files' paths.",
    )
    encoding: str = option("utf-8", str, "The encoding of the text files.")
    jsonl: bool = option(
        False, bool, "The input is JSON Lines, as a name ending in .jsonl implies."
    )

    def read(self, *beside: str) -> list[list[str]]:
        """The sources, and the files that go with them line by line."""
        if not self.input:
            raise ValueError("--input is required: a file, or - for standard input")
        return read_parallel([self.input, *beside], self.encoding, self.jsonl)


@dataclasses.dataclass(frozen=True)
class OutputFlags(Checked):
    output: str | None = option(None, str, "A JSON Lines file, or -; without it, a table is shown.")
    resume: bool = option(False, bool, "Finish the output of a run that was cut off.")


@dataclasses.dataclass(frozen=True)
class HostFlags(Checked):
    coordinator: str | None = option(None, str, "Several hosts: HOST:PORT of process 0, or auto.")
    num_processes: int | None = option(None, int, "Several hosts: how many processes run.", 1)
    process_id: int | None = option(None, int, "Several hosts: this one's number. 0 writes.", 0)

    def join(self) -> None:
        """Joins the other processes, if there are any. Call it before JAX does any work."""
        if self.coordinator == "auto":
            jax.distributed.initialize()
        elif self.coordinator:
            address = self.coordinator
            jax.distributed.initialize(
                address, self.num_processes, self.process_id, coordinator_bind_address=address
            )
        elif self.num_processes is not None or self.process_id is not None:
            raise ValueError("--num_processes and --process_id need --coordinator")


def refuse_unused(*groups: Checked, keep: tuple[str, ...] = ()) -> None:
    """For flags of sampling, when saved samples are read."""
    for group in groups:
        for field in dataclasses.fields(group):
            if getattr(group, field.name) != field.default and field.name not in keep:
                raise ValueError(
                    f"--{field.name} is for sampling, so it does nothing with --samples"
                )
