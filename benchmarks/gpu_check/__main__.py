"""Check a GPU: every kernel and the whole pipeline against the CPU, and then their speed.

Run it from the checkout, as `python -m benchmarks.gpu_check`.
"""

import argparse
import os
import platform
import re
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from benchmarks.gpu_check import plan
from benchmarks.gpu_check.process import ROOT, StepProcess
from benchmarks.gpu_check.report import StepResult, render_report
from saledge.backends import registry
from saledge.backends.gpu.device import Gpu
from saledge.compiler.cache import DIRECTORY_VARIABLE
from saledge.core import jetson
from saledge.core.bundled import DEFAULT_MODEL
from saledge.core.errors import SaledgeError
from saledge.core.files import write_atomically
from saledge.core.model_file import open_model

DEFAULT_TIMEOUT_S = 420
CONCURRENT_FRACTION = 0.5
"""Of the time limit, for the untimed steps, when others follow them."""
PACKAGES = re.compile(r"cupy.*|torch|tensorrt.*|pycuda|onnxruntime|numpy|opencv.*", re.IGNORECASE)
SANITIZER_UNSUPPORTED = "Device not supported"


def describe_machine() -> dict[str, str]:
    gpu, info = Gpu(), open_model(DEFAULT_MODEL).info
    versions = {(package.name, package.version) for package in metadata.distributions()}
    machine = {
        "GPU": "{}, compute capability {}.{}".format(gpu.name, *gpu.compute_capability),
        "Host": f"{platform.platform()}, Python {platform.python_version()}",
        "Packages": ", ".join(
            sorted(f"{n} {v}" for n, v in versions if PACKAGES.fullmatch(n or ""))
        ),
        "Model": f"{info.architecture} at {info.default_size}, FP16",
    }
    if board := jetson.get_board_name():
        machine["Jetson"] = f"{board}, power mode {jetson.get_power_mode()}"
    return machine


def run_steps(steps: list[str], seconds: float) -> list[StepResult]:
    """The untimed steps run together, and then each of the others alone."""
    start_s = time.monotonic()
    reasons = {step: plan.get_skip_reason(step) for step in plan.STEPS if step in steps}
    jobs = {step: plan.plan_jobs(step) for step, reason in reasons.items() if not reason}
    concurrent = [job for step in jobs if step in plan.CONCURRENT_STEPS for job in jobs[step]]
    serial = [job for step in jobs if step in plan.SERIAL_STEPS for job in jobs[step]]
    results = []
    with ExitStack() as cleanup:

        def start_job(job: plan.Job) -> StepProcess:
            process = StepProcess(job.name, job.command, job.environment)
            cleanup.callback(process.kill)
            return process

        def finish_job(job: plan.Job, process: StepProcess, deadline_s: float) -> None:
            result = process.finish(deadline_s, keep_log=job.runs_pytest)
            if job.name.startswith("sanitizer") and SANITIZER_UNSUPPORTED in result.log:
                summary = "compute-sanitizer does not support this device"
                result = replace(result, status="skipped", summary=summary, log="")
            print(f"{job.name}: {result.status}, {result.seconds:.0f} s", file=sys.stderr)
            results.append(result)

        running = [start_job(job) for job in concurrent]
        # Timed steps import and compile meanwhile, and then sleep until their turn.
        waiting = {job.name: start_job(job) for job in serial if not job.runs_pytest}
        deadline_s = start_s + seconds * (CONCURRENT_FRACTION if serial else 1)
        for job, process in zip(concurrent, running, strict=True):
            finish_job(job, process, deadline_s)
        for process in waiting.values():
            process.wait_until_idle(deadline_s)
        for job in serial:
            process = waiting.get(job.name) or start_job(job)
            process.resume()
            fraction, now_s = (
                1 if job is serial[-1] else plan.SERIAL_STEPS[job.name],
                time.monotonic(),
            )
            finish_job(job, process, now_s + fraction * (start_s + seconds - now_s))
    return results + [
        StepResult(s, "skipped", summary=reason) for s, reason in reasons.items() if reason
    ]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("-o", "--out", type=Path, default=Path("out/gpu-check.md"))
    parser.add_argument("--steps", nargs="+", choices=plan.STEPS, default=plan.DEFAULT_STEPS)
    parser.add_argument("--seconds", type=float, default=DEFAULT_TIMEOUT_S, help="the time limit")
    options = parser.parse_args(arguments)
    if not registry.is_installed("platformdirs") and not os.environ.get(DIRECTORY_VARIABLE):
        os.environ[DIRECTORY_VARIABLE] = str(ROOT / "out" / "cache")
    try:
        if reason := registry.get_unavailable_reason("cuda"):
            raise SaledgeError(reason)
        machine = describe_machine()
        results = run_steps(options.steps, options.seconds)
        report = render_report(machine, results)
        print(report)
        write_atomically(options.out, report.encode())
    except SaledgeError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0 if all(result.is_successful for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
