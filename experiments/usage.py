"""Which flags each experiment uses. Any other is refused, so no run records what it ignored."""

from experiments.settings import Places, Settings

# A name with :1 after it takes one value, and not a list.
ON_TEXT = {
    "rmse": "methods ks temperatures repeats reference_k reference_repeats hindsight_max_k "
    "inclusion_runs:1",
    "diversity": "methods ks:1 temperatures penalties repeats",
    "timing": "methods ks temperatures repeats",
    "search": "methods ks",
    "mbr": "methods ks temperatures",
    "mbr_settings": "methods ks temperatures epsilons",
    "finetune": "losses learning_rates steps seconds held_out ks:1 repeats",
}
SYNTHETIC = {
    "inclusion": "inclusion_runs trials temperatures:1",
    "coverage": "methods temperatures ks:1 repeats trials",
    "gradients": "methods temperatures ks trials",
    "learning": "losses repeats warm_steps steps held_out",
    "soft_beam": "soft_temperatures learning_rates repeats warm_steps steps held_out",
    "grpo": "model largest_term max_new_tokens ks:1 steps learning_rates repeats held_out",
}
_OF_ALL = "experiment seed"
_OF_TEXT = "model prefix test_set language_pair lines max_words max_new_tokens"
_FILES = {"input", "references", "encoding"}


def _entries(settings: Settings) -> list[str]:
    name = settings.experiment or ""
    particular = f"{_OF_TEXT} {ON_TEXT[name]}" if name in ON_TEXT else SYNTHETIC[name]
    return f"{_OF_ALL} {particular}".split()


def unused(settings: Settings) -> set[str]:
    return set(Settings.options()) - {entry.removesuffix(":1") for entry in _entries(settings)}


def refuse_unused(settings: Settings, places: Places) -> None:
    idle = unused(settings) | (set() if settings.experiment in ON_TEXT else _FILES)
    for name in sorted(idle & (settings.given | places.given)):
        raise ValueError(f"the experiment {settings.experiment} does not use --{name}")
    for name in sorted({"test_set", "language_pair"} & settings.given if places.input else ()):
        raise ValueError(f"--{name} does nothing with --input")
    for name in (entry.removesuffix(":1") for entry in _entries(settings) if entry.endswith(":1")):
        if len(getattr(settings, name)) > 1:
            raise ValueError(f"the experiment {settings.experiment} takes one value of --{name}")
