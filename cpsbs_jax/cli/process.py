"""What a command does to its process: signals, one-line errors and the compilation cache."""

import gc
import os
import re
import signal
import sys
from collections.abc import Callable

from cpsbs_jax.cli import compile_cache
from cpsbs_jax.cli.terminal import forget_warnings, say


def set_up() -> None:
    """Call this first, and only where the process is the command's own."""
    # Ctrl-C then acts at once, even inside compiled code. Every output survives a kill.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Importing and tracing make many objects that live on, and each collection scans them all.
    gc.set_threshold(200_000, 50, 100)
    compile_cache.set_up()


def be_repeatable() -> None:
    """A GPU adds gradients in no fixed order, unless told to before JAX starts."""
    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_gpu_deterministic_ops" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_deterministic_ops=true".strip()


def exit_status(command: Callable[[], int | None]) -> int:
    """Runs a command. What a user can cause and mend gets one line, and no traceback."""
    forget_warnings()
    try:
        status = command()
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more on its way out, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, FloatingPointError, OSError, MemoryError) as error:
        say(f"error: {str(error) or 'out of memory'}")
        return 1
    except RuntimeError as error:
        if not re.search("RESOURCE_EXHAUSTED|out of memory|can't allocate memory", str(error)):
            raise
        say("error: the device ran out of memory; lower --memory_gb or --batch_size")
        return 1
    return status or 0
