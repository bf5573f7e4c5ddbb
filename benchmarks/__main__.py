"""python -m benchmarks --input=SENTENCES [--benchmark=decoding,selection,...]"""

import sys
from collections.abc import Sequence

from benchmarks import (
    agreement,
    commands,
    confidence,
    constrained,
    controls,
    corpus_error,
    decoding,
    efficiency,
    h100,
    inspect_path,
    lengths,
    memory,
    page,
    parts,
    profile,
    rare_events,
    server,
    sharing,
    tables,
    trl_step,
    tuning,
    versus,
)
from benchmarks.measuring import hardware, in_fresh_process, markdown
from benchmarks.settings import Settings
from cpsbs_jax.cli import flags, help, process

BENCHMARKS = {
    "decoding": decoding.run,
    "profile": profile.run,
    "h100": h100.run,
    "shared_start": lengths.shared_start,
    "sharing": sharing.run,
    "generous_limit": lengths.generous_limit,
    "processors": lengths.processors,
    "options": tables.options,
    "saved_rows": tables.saved_rows,
    "selection": parts.selection,
    "utilities": parts.utilities,
    "start_up": commands.start_up,
    "scaling": commands.scaling,
    "mbr": commands.mbr,
    "memory": memory.run,
    "trl_step": trl_step.run,
    "tuning": tuning.run,
    "efficiency": efficiency.run,
    "corpus_error": corpus_error.run,
    "controls": controls.run,
    "confidence": confidence.run,
    "rare_events": rare_events.run,
    "look_ahead": rare_events.tune,
    "constrained": constrained.run,
    "server": server.run,
    "versus": versus.gain,
    "versus_verdict": versus.verdict,
    "page": page.run,
    "agreement": agreement.run,
    "inspect_path": inspect_path.run,
}


def launch(arguments: Sequence[str]) -> None:
    if help.is_wanted(arguments):
        print(f"usage: {__doc__}\n\nBenchmarks: {', '.join(BENCHMARKS)}\n")
        print(help.describe([Settings]))
        return
    (settings,) = flags.parse([Settings], arguments)
    for name in set(settings.benchmark) - BENCHMARKS.keys():
        raise ValueError(f"there is no benchmark {name!r}; choose from {', '.join(BENCHMARKS)}")
    # A process that has touched an accelerator holds its memory, so this one keeps off it.
    print(in_fresh_process(hardware))
    for name in settings.benchmark:
        rows = in_fresh_process(BENCHMARKS[name], settings)
        print(f"\n## {name}\n\n{markdown(rows)}", flush=True)


if __name__ == "__main__":
    sys.exit(process.exit_status(lambda: launch(sys.argv[1:])))
