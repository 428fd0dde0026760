"""Wraps a kernel's object code in a built-in Python function."""

import ctypes
from typing import Any

import numpy as np
from llvmlite import binding

ENTRY_POINT_NAME = "psstrategy_entry"
_METH_FASTCALL = 0x80

binding.initialize_native_target()
binding.initialize_native_asmprinter()


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("ml_name", ctypes.c_char_p),
        ("ml_meth", ctypes.c_void_p),
        ("ml_flags", ctypes.c_int),
        ("ml_doc", ctypes.c_char_p),
    )


_create_builtin_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_PyMethodDef), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
_leak_reference = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


def create_target_machine() -> Any:
    return binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), opt=3, jit=True
    )


def load_object_code(name: str, object_code: bytes) -> Any:
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), create_target_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    entry_address = engine.get_function_address(ENTRY_POINT_NAME)
    method = _PyMethodDef(name.encode(), entry_address, _METH_FASTCALL)
    # A daemon thread may still be executing the kernel while the interpreter exits.
    _leak_reference((engine, method, object_code))
    # TypeError is passed as an object because importing numba rebinds the symbol PyExc_TypeError.
    return _create_builtin_function(method, (np.ndarray, TypeError), None)
