"""Users' code, named as module:function."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from cpsbs_jax.common.printing import prints_to_stderr


def import_function(path: str) -> Callable[..., Any]:
    """The callable named "module:function"; the module may be in the working directory."""
    module, _, name = path.partition(":")
    if not module or not name:
        raise ValueError(f"{path!r} is neither a known name nor of the form module:function")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        with prints_to_stderr():
            function = getattr(importlib.import_module(module), name)
    except (Exception, SystemExit) as error:  # importing runs the user's code
        raise ValueError(f"cannot import {path}: {type(error).__name__}: {error}") from None
    if not callable(function):
        raise ValueError(f"{path} is a {type(function).__name__}, not a function")
    return function
