"""The `sas` command. Model libraries are imported inside the commands, so that help and usage errors are fast."""

import gc
import os
import sys

import typer

from sas.cli import audit, cache, data, run, sweep
from sas.errors import SasError, get_error_summary

app = typer.Typer(
    help="Find the spurious attributes that a vision-language classifier relies on, and shield it from them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, which may include an API key
    rich_markup_mode=None,
)
app.add_typer(run.app)
app.add_typer(sweep.app)
app.add_typer(audit.app)
app.add_typer(audit.studies, name="study")
app.add_typer(data.app, name="data")
app.add_typer(cache.app, name="cache")


@app.callback()
def configure_logging() -> None:
    from sas.utils.progress import enable_console_logging

    enable_console_logging()


def main() -> None:
    """Run the command line. Errors that the user can fix exit with a message and no traceback."""
    # The libraries' warnings about their checkpoints are irrelevant here, and would hide this program's messages.
    for variable in ("TRANSFORMERS_VERBOSITY", "DIFFUSERS_VERBOSITY", "HF_HUB_VERBOSITY"):
        os.environ.setdefault(variable, "error")
    # Idle OpenMP and OpenBLAS threads busy-wait for milliseconds by default, which starves other processes on the same
    # cores. These values wait for microseconds. The libraries read them when they are imported.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # log2 of CPU cycles
    # A full garbage collection visits every object that torch and transformers create, so make it rare.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="sas")
    except SasError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {get_error_summary(error)}. Check the path, its permissions and the free disk space.")
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # compared by name, to avoid importing torch
            raise
        sys.exit("Error: the GPU ran out of memory. Lower train.batch_size, or launch on more GPUs.")
