import subprocess
import sys

import pytest

import psstrategy as ps


def get_loaded_modules(statement):
    code = f"import sys; {statement}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_import_loads_no_subpackage():
    modules = get_loaded_modules("import psstrategy")
    assert {name for name in modules if name.startswith(("psstrategy", "numpy"))} == {"psstrategy"}


def test_star_import_resolves_every_name_and_loads_no_optional_library():
    modules = get_loaded_modules("from psstrategy import *; connect, optim, hash_ids")
    assert not modules & {"torch", "pyarrow", "pandas", "psstrategy.launch"}


def test_subpackages_are_attributes_and_unknown_names_are_not():
    assert ps.fleet.__name__ == "psstrategy.fleet"
    with pytest.raises(AttributeError, match="missing_name"):
        _ = ps.missing_name
