from tests.checkpoint.conftest import directory, memory_url, model, use_small_files

__all__ = ["directory", "memory_url", "model", "use_small_files"]
