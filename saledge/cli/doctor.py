"""`saledge doctor`."""

from dataclasses import asdict

import typer

from saledge.cli import options


def run_doctor(as_json: options.Json = False) -> None:
    """Report the installed packages, the usable back ends, and a fix for each problem."""
    from saledge.diagnostics.diagnosis import DIAGNOSIS_FORMAT, diagnose_installation
    from saledge.diagnostics.installation import inspect_installation

    installation = inspect_installation()
    report = diagnose_installation(installation)
    if as_json:
        print(DIAGNOSIS_FORMAT.to_json(asdict(installation) | asdict(report)))
    else:
        _print_section(
            "System", {**installation.system, "gpus": "; ".join(map(str, installation.gpus))}
        )
        _print_section("Packages", installation.modules)
        _print_section("Back ends", {**report.backends, "auto": report.auto})
        for problem in report.problems:
            print(f"{problem.severity}: {problem.what}\n  Fix: {problem.mend}")
        if not report.problems:
            print("No problems found.")
    if any(problem.severity == "error" for problem in report.problems):
        raise typer.Exit(1)


def _print_section(title: str, rows: dict[str, str | None]) -> None:
    print(title)
    for name, value in rows.items():
        print(f"  {name:<14}{value or '-'}")
    print()
