"""The name and the promises of the method that servers use. It is in `engines/server/trunks.py`."""

from cpsbs_jax.types import ErrorBars, Strategy


class Trunks(Strategy):
    """Branches from whole sampled continuations, of which it asks for k. It has no beam loop."""

    error_bars = ErrorBars.FROM_DISTINCT_DRAWS
