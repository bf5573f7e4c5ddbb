"""The page of a training folder: a curve for each figure of its log. It has no script."""

import json
import math
from collections.abc import Sequence
from html import escape
from importlib import resources
from pathlib import Path, PurePath
from typing import NamedTuple

from cpsbs_jax.common import storage
from cpsbs_jax.records.notes import StoredNotes

TRAINING_FORMAT = 1
# Each figure of the log, with its title and what it means.
_CURVES = {
    "held_out": ("Held-out reward", "On inputs that were not trained on, with 95% intervals."),
    "reward": ("Expected reward", "On each step's own inputs, so it is noisy."),
    "kl": ("KL", "How far the model has moved from its start, in nats for each output."),
    "entropy": ("Entropy", "How varied its outputs are, in nats for each output."),
    "cut": ("Share that was cut", "Outputs that reached the length limit."),
    "no_signal": ("Share with no signal", "Inputs whose outputs all got the same reward."),
    "loss": ("Loss", "What each step lowers."),
}
_SHARES = "cut", "no_signal"
# A drawing's size, and the edges of the plot within it.
_WIDTH, _HEIGHT = 340, 170
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 330, 10, 145
_MOST_DOTS = 30
_STYLE = """
svg { display: block; width: 100%; }
svg text { fill: var(--muted); font-size: 11px; }
svg .rule { stroke: var(--line); }
svg .doubt { stroke: var(--muted); }
svg polyline { fill: none; stroke: var(--bar); stroke-linejoin: round; stroke-width: 1.5; }
svg circle { fill: var(--bar); }
"""


class Point(NamedTuple):
    step: int
    value: float
    interval: tuple[float, ...]  # its two ends, or none


def training_page(folder: Path) -> str:
    if not all((folder / name).is_file() for name in ("run.json", "log.jsonl")):
        raise ValueError(f"{folder.name} is a folder, and holds no checkpoint of a training run")
    notes, curves = storage.read_notes(folder / "run.json", TRAINING_FORMAT), _read_curves(folder)
    last_step = max(points[-1].step for points in curves.values())
    figures = "".join(_figure(name, points, last_step) for name, points in curves.items())
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    policy, name = "default-src 'none'; style-src 'unsafe-inline'", _text(folder.name)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f"<title>{name}</title><style>{style}{_STYLE}</style></head>\n"
        f'<body><h1>{name}</h1><main id="cpsbs-training">\n'
        f'<p class="headline">{_text(_headline(notes, curves, last_step))}</p>\n'
        f'<div class="beside">{figures}</div>\n'
        f"<h2>What was run</h2><dl>{_settings(notes)}</dl></main></body></html>\n"
    )


def _read_curves(folder: Path) -> dict[str, list[Point]]:
    """Those that the log has. A loss that draws no samples has few."""

    def point(entry: StoredNotes, name: str) -> Point:
        ends = entry.get("interval") or [None]
        interval = () if None in ends else (float(ends[0]), float(ends[1]))
        return Point(int(entry["step"]), float(entry[name]), interval)

    damaged = ValueError(f"the log of {folder.name} is damaged")
    try:
        log = [json.loads(line) for line in storage.whole_lines(folder / "log.jsonl")]
        curves = {
            name: [point(entry, name) for entry in log if entry.get(name) is not None]
            for name in _CURVES
        }
    except (ValueError, TypeError, LookupError, AttributeError):
        raise damaged from None
    if not curves["loss"]:
        raise damaged
    return {name: points for name, points in curves.items() if points}


def _headline(notes: StoredNotes, curves: dict[str, list[Point]], last_step: int) -> str:
    settings = notes["settings"]
    trained = f"Trained with the loss {settings.get('loss')} up to step {last_step:,}."
    if "held_out" not in curves:
        return f"{trained} No held-out inputs were scored."
    first, last = (_with_interval(curves["held_out"][end]) for end in (0, -1))
    return f"{trained} The held-out expected {settings.get('metric')} went from {first} to {last}."


def _with_interval(point: Point) -> str:
    within = " ({:.3f} to {:.3f})".format(*point.interval) if point.interval else ""
    return f"{point.value:.3f}{within}"


def _figure(name: str, points: Sequence[Point], last_step: int) -> str:
    title, meaning = _CURVES[name]
    values = [value for point in points for value in (point.value, *point.interval)]
    low, high = (0.0, 1.0) if name in _SHARES else (min(0, *values), max(0, *values))
    high += math.isclose(low, high)  # a flat curve still needs a scale

    def x(step: int) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * step / max(last_step, 1):.1f}"

    def y(value: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * (value - low) / (high - low):.1f}"

    parts = []
    for level in (low, (low + high) / 2, high):
        label = format(level, ".0%" if name in _SHARES else ".3g")
        parts.append(f'<path class="rule" d="M{_LEFT} {y(level)}H{_RIGHT}"/>')
        parts.append(
            f'<text x="{_LEFT - 5}" y="{y(level)}" dy="4" text-anchor="end">{label}</text>'
        )
    for step, anchor in ((0, "start"), (last_step, "end")):
        place = f'x="{x(step)}" y="{_HEIGHT - 8}" text-anchor="{anchor}"'
        parts.append(f"<text {place}>step {step:,}</text>")
    for point in (point for point in points if point.interval):
        bottom, top = map(y, point.interval)
        parts.append(f'<path class="doubt" d="M{x(point.step)} {bottom}V{top}"/>')
    line = " ".join(f"{x(point.step)},{y(point.value)}" for point in points)
    parts.append(f'<polyline points="{line}"/>')
    if len(points) <= _MOST_DOTS:
        parts += [f'<circle cx="{x(each.step)}" cy="{y(each.value)}" r="2.5"/>' for each in points]
    spoken = f"{title}, from {points[0].value:.3g} to {points[-1].value:.3g}"
    drawing = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{spoken}">'
    return (
        f'<figure id="{name}"><h3>{title}</h3>{drawing}{"".join(parts)}</svg>'
        f"<figcaption>{meaning}</figcaption></figure>\n"
    )


def _settings(notes: StoredNotes) -> str:
    """Those that were in force. A page names no folder of the user's machine."""
    settings = notes["settings"] | notes.get("files", {}) | notes.get("table", {})
    rows = []
    for name, value in settings.items():
        if value is None or value is False or value == "" or name.endswith("_sha256"):
            continue
        if name in ("model", "shots"):
            value = PurePath(str(value)).name
        shown = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
        rows.append(f'<dt>{_text(name)}</dt><dd class="text">{_text(shown)}</dd>')
    return "".join(rows)


def _text(text: str) -> str:
    return escape(text.encode(errors="replace").decode())
