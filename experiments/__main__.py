"""python -m experiments --flagfile=configs/NAME.flags

An experiment is a module with `cells(settings)`, the units of work; `measure(lab, **cell)`;
`summarise(lab, records)`, the rows of a table; and `draw(rows)`, a figure.
"""

import importlib
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from cpsbs_jax.cli import flags, help, process, terminal
from cpsbs_jax.records.notes import Notes
from experiments.folder import Folder
from experiments.lab import Lab
from experiments.settings import Places, Settings
from experiments.usage import ON_TEXT, SYNTHETIC, refuse_unused, unused


def launch(arguments: Sequence[str]) -> None:
    if help.is_wanted(arguments):
        print("usage: python -m experiments --flagfile=configs/NAME.flags [flags]\n")
        print(f"Experiments: {', '.join(ON_TEXT | SYNTHETIC)}\n")
        print(help.describe([Settings, Places]))
        return
    settings, places = flags.parse([Settings, Places], arguments)
    if not places.output:
        raise ValueError("--output is required")
    folder = Folder(places.output)
    if not places.redraw:
        _experiment(settings.experiment)
        refuse_unused(settings, places)
        _run(Lab(settings, places), folder)
    figure = _experiment(folder.settings["experiment"]).draw(folder.read_summary())
    figure.savefig(folder.path / "figure.png", dpi=110)
    terminal.say(f"wrote {folder.path}")


def _experiment(name: str | None) -> ModuleType:
    if name not in ON_TEXT | SYNTHETIC:
        raise ValueError(f"--experiment must be one of {', '.join(ON_TEXT | SYNTHETIC)}")
    return importlib.import_module(f"experiments.{name}")


def _run(lab: Lab, folder: Folder) -> None:
    experiment, idle = _experiment(lab.settings.experiment), unused(lab.settings)
    notes = Notes("experiment")
    notes.settings = {n: value for n, value in lab.settings.values().items() if n not in idle}
    cells = experiment.cells(lab.settings)
    if not cells:
        raise ValueError("there is nothing to run; give --methods or --losses")
    data = None
    if lab.settings.experiment in ON_TEXT:
        data = lab.data_notes
        notes.depends_on(data=lab.rows)
    if "model" not in idle:
        notes.settings["revision"] = lab.model.fingerprint
        if not Path(lab.settings.model).exists():
            notes.has_code("model", [lab.settings.model])
    records = lab.records = folder.begin(notes, data, idle, len(cells))
    if len(records) == len(cells):
        terminal.say(f"{folder.path} holds every cell already, so nothing is measured")
    with terminal.progress(len(cells), len(records), "cell") as bar, warnings.catch_warnings():
        # The library warns of poor estimators, and to measure them is the point here.
        warnings.filterwarnings("ignore", category=UserWarning, module="experiments")
        for cell in cells[len(records) :]:
            records.append(folder.add(cell | experiment.measure(lab, **cell)))
            bar.update()
    folder.write_summary(experiment.summarise(lab, records))


if __name__ == "__main__":
    process.set_up()
    sys.exit(process.exit_status(lambda: launch(sys.argv[1:])))
