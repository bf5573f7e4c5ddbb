"""The flags that several commands have."""

import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any

import jax

from cpsbs_jax.backends import loading
from cpsbs_jax.backends.model import Model
from cpsbs_jax.checked import Checked, option
from cpsbs_jax.cli import terminal
from cpsbs_jax.options import TableOptions
from cpsbs_jax.tasks.data import Data
from cpsbs_jax.text.lines import display_name, read_parallel
from cpsbs_jax.text.tables import looks_like_a_table, read_table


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
    model_shards: int = option(1, int, "Split a Flax model over this many devices.", 1)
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
class InputFlags(TableOptions):
    input: str | None = option(
        None,
        str,
        "The sources, one to a line, or a table; - is standard input. For speech, audio files.",
    )
    encoding: str = option("utf-8", str, "The encoding of the text files.")
    jsonl: bool = option(
        False, bool, "The input is JSON Lines, as a name ending in .jsonl implies."
    )

    def read(self, beside: Sequence[str] = (), chat: bool = False) -> Data:
        """The inputs. `beside` names files of references, which go with them line by line."""
        if not self.input:
            raise ValueError("--input is required: a file, or - for standard input")
        given: list[Any]
        if self.has_fields:
            given, streams = read_table(self.input, self.encoding), self.read_beside(beside)
            if streams and len(streams[0]) != len(given):
                counts = f"{len(given)} rows, but {beside[0]} has {len(streams[0])} lines"
                raise ValueError(f"{display_name(self.input)} has {counts}")
        else:
            given, *streams = read_parallel([self.input, *beside], self.encoding, self.jsonl)
            if looks_like_a_table(self.input) and not self.jsonl:
                terminal.warn_at_start(
                    f"{self.input} looks like a table, and is read one input to a line; "
                    "give --input_field or --template"
                )
        references = list(zip(*streams, strict=True)) if streams else None
        spelled = {name: _with_line_feeds(getattr(self, name)) for name in ("template", "system")}
        return Data.of(given, references, dataclasses.replace(self, **spelled), chat, self.encoding)

    def read_beside(self, names: Sequence[str]) -> list[list[str]]:
        return read_parallel(list(names), self.encoding) if names else []


def _with_line_feeds(text: str | None) -> Any:
    """A command line spells a line feed as \\n, and \\\\n stays as the two characters."""
    return text and re.sub(r"\\(\\?n)", lambda match: "\n" if match[1] == "n" else match[1], text)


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
            # Given in full, the cluster needs no detection, which would keep one GPU of a host's.
            given = None not in (self.num_processes, self.process_id)
            jax.distributed.initialize(
                self.coordinator,
                self.num_processes,
                self.process_id,
                cluster_detection_method="deactivate" if given else None,
                coordinator_bind_address=_bind_address(self.coordinator),
            )
        elif self.num_processes is not None or self.process_id is not None:
            raise ValueError("--num_processes and --process_id need --coordinator")


def _bind_address(coordinator: str) -> str | None:
    """Loopback stays private. Another name may not be this host's own, as behind NAT."""
    private = coordinator.startswith(("127.", "localhost:", "[::1]:"))
    return os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or (coordinator if private else None)


def refuse_unused(*groups: Checked, keep: tuple[str, ...] = ()) -> None:
    """For flags of sampling, when saved samples are read."""
    for group in groups:
        unset = group.of({})
        for field in dataclasses.fields(group):
            if getattr(group, field.name) != getattr(unset, field.name) and field.name not in keep:
                raise ValueError(
                    f"--{field.name} is for sampling, so it does nothing with --samples"
                )
