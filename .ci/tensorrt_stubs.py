"""Write type stubs from the installed TensorRT bindings: tensorrt_stubs.py OUTPUT_DIRECTORY"""

import importlib
import re
import sys
from importlib.util import find_spec
from pathlib import Path

from mypy.stubgenc import InspectionStubGenerator

PYTHON_SIDE = """
__version__: str
def nptype(trt_type: DataType) -> type: ...
"""
SUBSTITUTIONS = (
    # pybind11 allows a required argument after optional ones, and Python does not.
    (r" = \.\.\.(?=.*, \w+(: [^=,]+)?\) ->)", ""),
    # A mention of a method in its own description is read as one more signature.
    (r"^    @overload\n    def \w+\([\w, ]*\) -> Any: \.\.\.\n", ""),
    # The data type `trt.bool` would hide the built-in.
    (r"^bool: DataType\n", ""),
    (r": (buffer|Buffer|typing_extensions\.Buffer)\b", ": bytes"),
    (
        r"^class IHostMemory:\n",
        r"\g<0>    def __buffer__(self, flags: int, /) -> memoryview: ...\n",
    ),
    # What TensorRT passes to a plugin's methods is a plain int.
    (r"(typing\.)?SupportsInt\b", "int"),
)


def generate_stub(name: str) -> str:
    compiled = importlib.import_module(name).Builder.__module__
    generator = InspectionStubGenerator(compiled, [compiled], module=sys.modules[compiled])
    generator.generate_module()
    text = generator.output()
    for pattern, replacement in SUBSTITUTIONS:
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    return "# mypy: ignore-errors\n" + text + PYTHON_SIDE


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    for module in filter(find_spec, ("tensorrt", "tensorrt_rtx")):
        (output_directory / f"{module}.pyi").write_text(generate_stub(module), encoding="utf-8")
