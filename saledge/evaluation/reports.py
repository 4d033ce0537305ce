"""Text table formatting for the reports."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]], label_column_count: int = 1) -> str:
    """Plain text that is never wrapped. Label columns are left-aligned, the rest right-aligned."""
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, show_header=False, pad_edge=False)
    for index in range(len(rows[0])):
        table.add_column(justify="left" if index < label_column_count else "right")
    for row in rows:
        table.add_row(*row)
    # Cells hold file names, which must not be parsed as markup or emoji codes.
    console = Console(width=10_000, color_system=None, markup=False, emoji=False)
    with console.capture() as capture:
        console.print(table)
    return capture.get().rstrip()


def format_number(value: float | None, decimals: int) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"
