"""The operations that a `TableTensor` supports. Importing a module registers its handlers."""

from psstrategy.torch.embedding.operations import (
    assignment,
    elementwise,
    indexing,
    initialization,
    metadata,
    reductions,
)

__all__ = ["assignment", "elementwise", "indexing", "initialization", "metadata", "reductions"]
