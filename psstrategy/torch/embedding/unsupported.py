"""Errors for operations that have no meaning on a table over all int64 ids.

They are RuntimeErrors, because PyTorch's operators turn a TypeError into NotImplemented.
"""

_NUM_EMBEDDINGS_HINT = "Embedding(num_embeddings, embedding_dim) allows it, by copying all rows"


def make_operation_error(name: str, is_write: bool) -> RuntimeError:
    if is_write:
        alternatives = (
            "Initialize with init_std=, initializer=, or nn.init's normal_, uniform_ or constant_, "
            "before creating the DistributedOptimizer. Write rows with weight.data[ids] = values "
            "or with iter_rows and assign_rows of optimizer.tables[name]. Shrink them with the "
            "optimizer's weight_decay"
        )
    else:
        alternatives = (
            "For a penalty, use the optimizer's weight_decay, or penalize the rows that forward "
            "returned. Read rows with weight[ids], state_dict() or "
            "optimizer.tables[name].iter_rows()"
        )
    return RuntimeError(
        f"{name} is not supported on an Embedding's weight or gradient, which has a row for every "
        f"int64 id. {alternatives}. {_NUM_EMBEDDINGS_HINT}"
    )


def make_row_count_error() -> RuntimeError:
    return RuntimeError(
        "this Embedding has a row for every int64 id, so it has no row count. In place of an "
        "initializer that needs one, such as xavier_uniform_ or orthogonal_, pass init_std=. "
        "len(optimizer.tables[name]) counts the stored rows, and iter_rows() reads them. "
        "Embedding(num_embeddings, embedding_dim) has a row count"
    )
