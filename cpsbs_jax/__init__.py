"""Distinct samples, unbiased estimates and better outputs from sequence models.

The public names are these, and those that `cps`, `steps`, `strategies`, `processors`, `estimators`,
`models` and `training` list. Everything else may change.
"""

import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cpsbs_jax.public import *  # noqa: F403
else:
    # Imported on first use, so that the command can take over Ctrl-C before JAX loads.
    def __getattr__(name: str) -> object:
        if importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        if name == "__all__":
            return __dir__()
        if name not in __dir__():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.public"), name)

    def __dir__() -> list[str]:
        names = vars(importlib.import_module(f"{__name__}.public"))
        return sorted(name for name in names if not name.startswith("_"))
