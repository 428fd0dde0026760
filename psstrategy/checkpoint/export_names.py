"""The tensor names of an export, and the table names that would collide in one."""

from collections.abc import Container, Mapping

from psstrategy.checkpoint.tensor_file import METADATA_KEY
from psstrategy.tables import DenseSpec, SparseSpec


def format_sparse_key(table_name: str, field_name: str) -> str:
    return f"{table_name}.{field_name}"


def find_row_keys(table_name: str, keys: Container[str]) -> dict[str, str]:
    """Return the tensor names of a sparse table's rows by field, given those of its export."""
    is_quantized = format_sparse_key(table_name, "values") not in keys
    field_names = ("quantized", "scales") if is_quantized else ("values",)
    return {name: format_sparse_key(table_name, name) for name in field_names}


def _list_reserved_keys(table_name: str) -> list[str]:
    return [format_sparse_key(table_name, name) for name in ("ids", "values")]


def validate_export_name(
    spec: DenseSpec | SparseSpec, specs_by_name: Mapping[str, DenseSpec | SparseSpec]
) -> None:
    """Raise `ValueError` if `spec` cannot be exported with `specs_by_name`. Takes constant time."""
    if isinstance(spec, SparseSpec):
        name_pairs = [(key, spec.name) for key in _list_reserved_keys(spec.name)]
    elif spec.name == METADATA_KEY:
        raise ValueError(f"safetensors reserves the name of dense table {spec.name!r}: rename it")
    else:
        name_pairs = [(spec.name, spec.name.rpartition(".")[0])]
    for dense_name, sparse_name in name_pairs:
        if (
            dense_name in _list_reserved_keys(sparse_name)
            and isinstance(specs_by_name.get(dense_name, spec), DenseSpec)
            and isinstance(specs_by_name.get(sparse_name, spec), SparseSpec)
        ):
            raise ValueError(
                f"dense table {dense_name!r} and sparse table {sparse_name!r} would both be "
                f"exported as tensor {dense_name!r}: rename one of them"
            )
