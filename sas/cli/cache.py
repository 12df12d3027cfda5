"""`sas cache info` and `sas cache prune`."""

from typing import Annotated

from typer import Option, Typer

from sas.cli.common import print_line, print_table

app = Typer(help="Inspect and prune the cache.", no_args_is_help=True)


@app.command("info")
def print_cache_info() -> None:
    """Show the cache's directory, size limit and usage."""
    from sas.cache import get_cache_directory, get_cache_limit_bytes, get_cache_usage

    print_line(f"Directory (SAS_CACHE_DIR): {get_cache_directory()}")
    print_line(f"Size limit (SAS_CACHE_GB): {get_cache_limit_bytes() / 1e9:g} GB")
    rows = [(name, str(file_count), f"{byte_count / 1e6:.1f}") for name, file_count, byte_count in get_cache_usage()]
    print_table(["", "Files", "MB"], rows)


@app.command("prune")
def prune_cache_entries(max_gb: Annotated[float, Option(min=0, help="The target size in gigabytes.")]) -> None:
    """Delete the least recently used entries. MLLM responses and entries used in the last week are kept."""
    from sas.cache import prune_cache

    freed_bytes, remaining_bytes = prune_cache(round(max_gb * 1e9))
    print_line(f"Freed {freed_bytes / 1e6:.1f} MB. The cache now holds {remaining_bytes / 1e6:.1f} MB.")
