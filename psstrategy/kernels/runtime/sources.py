"""The source text of the kernels package. Importing its modules instead would import numba."""

import functools
import re
from pathlib import Path

_PACKAGE_NAME = "psstrategy.kernels"
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_KERNEL_DEFINITION = re.compile(r"^@kernel\ndef (\w+)", re.MULTILINE)


@functools.cache
def read_sources() -> dict[str, str]:
    """The text of every module in the package, by module name, in sorted order."""
    sources = {}
    for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py")):
        name_parts = path.relative_to(_PACKAGE_DIRECTORY).with_suffix("").parts
        sources[".".join((_PACKAGE_NAME, *name_parts))] = path.read_text(encoding="utf-8")
    return sources


@functools.cache
def find_kernel_modules() -> dict[str, str]:
    """The name of the module that defines each kernel, by kernel name."""
    return {
        kernel_name: module_name
        for module_name, source in read_sources().items()
        for kernel_name in _KERNEL_DEFINITION.findall(source)
    }
