"""The flags that several commands have, and the set-up that they ask for."""

import dataclasses
import re
from typing import Any

import jax

from cpsbs_jax import storage
from cpsbs_jax.pipeline import model as models
from cpsbs_jax.pipeline.options import Checked, Options, option
from cpsbs_jax.text.lines import read_parallel
from cpsbs_jax.text.metrics import REFERENCE_METRICS, signature

_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}


@dataclasses.dataclass(frozen=True)
class ModelFlags(Checked):
    model: str = option(models.DEFAULT_MODEL, str, "A hub name or a folder.")
    prefix: str | None = option(
        None, str, "Text put before each input. The default model gets the English-to-French one."
    )
    chat: bool = option(False, bool, "Wrap each input in the checkpoint's chat template.")
    dtype: str = option("float32", str, "The weights' type: float32 or bfloat16.")
    precision: str = option("highest", str, "Of matrix products: highest, high or default.")

    def load(self) -> models.Model:
        return models.load(
            self.model,
            prefix=self.prefix,
            chat=self.chat,
            dtype=self.dtype,
            precision=self.precision,
        )


@dataclasses.dataclass(frozen=True)
class InputFlags(Checked):
    input: str | None = option(None, str, "The sources, one to a line; - is standard input.")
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


def for_library(options: Options, model: models.Model, encoding: str) -> Any:
    """The options with what a command line can only spell out: escapes, and a length model."""
    stop, fitted = options.stop, None
    if stop is not None:
        stop = re.sub(r"\\([ntr\\])", lambda match: _ESCAPES[match[1]], stop)
    if options.length_model is not None:
        if len(options.length_model) != 2:
            raise ValueError("--length_model takes two files: SOURCES,TARGETS")
        fitted = model.fit_length_model(*read_parallel(options.length_model, encoding))
    return dataclasses.replace(options, stop=stop, length_model=fitted)


def describe_run(
    model: models.Model | None, flags: ModelFlags, options: Checked, **texts: Any
) -> dict[str, Any]:
    """Everything that decides a run's records. Texts are given by their digest."""
    settings = dataclasses.asdict(options)
    if model is not None:
        settings |= vars(flags) | {"prefix": model.prefix, "revision": model.checkpoint.fingerprint}
    return settings | {f"{name}_sha256": storage.digest(text) for name, text in texts.items()}


def signatures(metrics: list[Any], tokenize: str, references: int) -> dict[str, str]:
    return {m: signature(m, tokenize, references) for m in REFERENCE_METRICS if m in metrics}
