"""The console that training and labelling report their progress on."""

from rich.console import Console


def create_console(quiet: bool = False) -> Console:
    """Writes to stderr. Markup is off, since messages contain paths and [table] names."""
    return Console(stderr=True, quiet=quiet, markup=False, highlight=False)
