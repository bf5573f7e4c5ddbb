"""The flags that several commands have, and that the calls from text have no need of."""

import dataclasses
import os
import socket
from collections.abc import Sequence
from pathlib import Path

import jax

from cpsbs_jax.common.checked import Checked, option
from cpsbs_jax.common.composed import refuse_with_samples
from cpsbs_jax.data.example import Example
from cpsbs_jax.data.examples import examples_of
from cpsbs_jax.data.options import TableOptions
from cpsbs_jax.data.tables import Row, read_table, refuse_a_table
from cpsbs_jax.engines import loading
from cpsbs_jax.engines.model import Model
from cpsbs_jax.text.lines import display_name, read_parallel

_BIND_ADDRESS = "JAX_COORDINATOR_BIND_ADDRESS"
_NAME_ONE = (
    f"set {_BIND_ADDRESS}=ADDRESS:PORT, with process 0's own address on the cluster's network"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputFlags(Checked):
    title = TableOptions.title
    input: str | None = option(
        None, str, "The sources, one to a line, or a table; - is standard input. Or audio files."
    )
    jsonl: bool = option(False, bool, "The input is JSON Lines, as a name in .jsonl implies.")

    def read(
        self, options: TableOptions, beside: Sequence[str] = ()
    ) -> tuple[list[str] | list[Row] | None, list | None]:
        """The sources or rows, and for each the lines of the files `beside`. Either may be None."""
        given: list[str] | list[Row] | None = None
        if self.input and not options.has_fields:
            if not self.jsonl:
                refuse_a_table(self.input, options.encoding)
            given, *streams = read_parallel([self.input, *beside], options.encoding, self.jsonl)
        else:
            streams = read_parallel(list(beside), options.encoding)
        if options.has_fields:
            given = read_table(
                self.required(), options.encoding, options.named_fields, options.column_names
            )
            if streams and len(streams[0]) != len(given):
                counts = f"{len(given)} rows, but {beside[0]} has {len(streams[0])} lines"
                raise ValueError(f"{display_name(self.required())} has {counts}")
        return given, list(zip(*streams, strict=True)) if streams else None

    def examples(
        self, options: TableOptions, chat: bool, references: Sequence[str] = ()
    ) -> list[Example] | None:
        return examples_of(*self.read(options, references), options, chat)

    def refuse_beside_a_task(self, references: Sequence[str]) -> None:
        for name, value in (self.values() | {"references": references}).items():
            if value:
                raise ValueError(
                    f"--{name} does not go with --lm_eval_task, which has its own rows"
                )

    def required(self) -> str:
        if not self.input:
            raise ValueError("--input is required: a file, or - for standard input")
        return self.input


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReferenceFlags(Checked):
    title = TableOptions.title
    references: Sequence[str] = option((), list, "Reference files, with commas between them.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelFlags(Checked):
    title = "The model"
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
        None, str, "prefix: text such as </s> in the prefix is a control token; input: anywhere."
    )
    chat_args: str | None = option(
        None, str, 'JSON for the chat template, as in {"enable_thinking": false}.'
    )
    date: str | None = option(
        None, str, "What a chat template prints as the date. By default, when the run began."
    )

    def load(self, **changes: object) -> Model:
        values: dict = {name: getattr(self, name) for name in ModelFlags.options()} | changes
        return loading.load(values.pop("model"), **values)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineFlags(ModelFlags):
    server: str | None = option(
        None, str, "The address of vLLM, SGLang or llama.cpp. --model then names the tokenizer."
    )
    served_model: str | None = option(None, str, "The server's name for the model, if it differs.")
    coordinator: str | None = option(None, str, "Several hosts: HOST:PORT of process 0, or auto.")
    num_processes: int | None = option(None, int, "Several hosts: how many processes run.", 1)
    process_id: int | None = option(None, int, "Several hosts: this one's number. 0 writes.", 0)

    def model_for(self, files: InputFlags | None) -> Model:
        """The model. Audio files are relative to their list. A task of lm-eval has no `files`."""
        name = files.required() if files else "-"
        folder = Path.cwd() if name == "-" else Path(name).expanduser().resolve().parent
        self.join()
        served = {"server": self.server, "served_model": self.served_model}
        model = self.load(audio_folder=str(folder), **served)
        if self.coordinator and model.backend != "flax":
            raise ValueError("--coordinator needs the flax back end")
        return model

    def model_unless(self, samples: object, files: InputFlags) -> Model | None:
        """No model, if there are saved samples."""
        if samples is None:
            return self.model_for(files)
        refuse_with_samples(self, self.options())
        return None

    def join(self) -> None:
        """Joins the other processes, if there are any. Call it before JAX does any work."""
        if not self.coordinator:
            if self.num_processes is not None or self.process_id is not None:
                raise ValueError("--num_processes and --process_id need --coordinator")
            return
        # Left to itself, process 0 would listen on every interface.
        address = os.environ.get(_BIND_ADDRESS)
        if self.coordinator == "auto":
            if not address:
                raise ValueError(f"--coordinator=auto needs the address to listen on; {_NAME_ONE}")
            return jax.distributed.initialize(coordinator_bind_address=address)
        if self.process_id == 0 and not address:
            _check_own_address(self.coordinator)
        # Given in full, the cluster needs no detection, which would keep one GPU of a host's.
        given = None not in (self.num_processes, self.process_id)
        jax.distributed.initialize(
            self.coordinator,
            self.num_processes,
            self.process_id,
            cluster_detection_method="deactivate" if given else None,
            coordinator_bind_address=address or self.coordinator,
        )


def _check_own_address(coordinator: str) -> None:
    """Behind NAT, the name that the others use is no address of this host's."""
    host = coordinator.rpartition(":")[0].strip("[]")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, 0), family=family).close()
    except OSError:
        raise ValueError(f"this host cannot listen on {host}; {_NAME_ONE}") from None
