"""What a command does to its process: signals, one-line errors and the compilation cache."""

import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from cpsbs_jax.cli.terminal import say


def set_up() -> None:
    """Call this first, and only where the process is the command's own."""
    # Ctrl-C then acts at once, even inside compiled code. Every output survives a kill.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    import jax

    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "cpsbs_jax"))


def exit_status(command: Callable[[], None]) -> int:
    """Runs a command. What a user can cause and mend gets one line, and no traceback."""
    try:
        command()
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more on its way out, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, FloatingPointError, OSError, MemoryError) as error:
        say(f"error: {str(error) or 'out of memory'}")
        return 1
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        say("error: the device ran out of memory; lower --memory_gb or --batch_size")
        return 1
    return 0
