import importlib
import pkgutil

import pytest

from psstrategy import kernels
from psstrategy.kernels.runtime.sources import find_kernel_modules
from psstrategy.kernels.signatures import KernelDefinition


def test_source_scan_finds_every_kernel_under_a_unique_name():
    submodules = list(pkgutil.walk_packages(kernels.__path__, "psstrategy.kernels."))
    definitions = [
        (name, submodule.name)
        for submodule in submodules
        for name, value in vars(importlib.import_module(submodule.name)).items()
        if isinstance(value, KernelDefinition)
    ]
    assert sorted(definitions) == sorted(find_kernel_modules().items())
    # Importing a submodule would replace the package attribute of a kernel with the same name.
    submodule_names = {submodule.name.split(".")[2] for submodule in submodules}
    assert not submodule_names & find_kernel_modules().keys()


def test_unknown_kernel_raises_attribute_error():
    with pytest.raises(AttributeError, match="has no kernel 'missing'"):
        _ = kernels.missing
