"""Audio files as a speech model's inputs."""

import dataclasses
import math
from pathlib import Path

import numpy as np

# A clip's length, for sorting and planning, is in the steps that Whisper's encoder takes.
_STEPS_IN_SECOND = 50


@dataclasses.dataclass(frozen=True)
class Clip:
    """A file that has been checked. Its samples are read only when a batch needs them."""

    path: Path
    seconds: float

    def __len__(self) -> int:
        return math.ceil(self.seconds * _STEPS_IN_SECOND)

    @classmethod
    def open(cls, line: int, path: Path, most_seconds: float) -> "Clip":
        import soundfile

        if not path.is_file():
            raise ValueError(f"line {line}: there is no audio file {path}")
        try:
            seconds = soundfile.info(path).duration
        except soundfile.LibsndfileError as error:
            raise ValueError(
                f"line {line}: cannot read {path} as audio: {error.error_string}"
            ) from None
        if not seconds:
            raise ValueError(f"line {line}: {path} holds no audio")
        if seconds > most_seconds:
            raise ValueError(
                f"line {line}: {path} lasts {seconds:.1f} seconds, and the model's limit is "
                f"{most_seconds:g}; split it"
            )
        return cls(path, seconds)

    def samples(self, rate: int) -> np.ndarray:
        """The clip in one channel, at this rate."""
        import soundfile
        import soxr

        try:
            channels, file_rate = soundfile.read(self.path, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"cannot read {self.path} as audio: {error.error_string}") from None
        mono = channels.mean(axis=1)
        return mono if file_rate == rate else soxr.resample(mono, file_rate, rate)
