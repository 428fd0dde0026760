import numpy as np

import psstrategy as ps

# A row's first step is exactly -1, and later ones are smaller.
ADAGRAD = ps.optim.Adagrad(lr=1, eps=0)


def fill_rows(ids, value):
    return np.full((len(ids), 2), value, np.float32)


def push_ones(job, table, ids):
    job.push({table: ps.Rows(ids, np.ones((len(ids), table.dim)))})


def read_table(table):
    """Return the first value of each stored row, by id."""
    pairs = [
        pair
        for ids, values in table.iter_rows()
        for pair in zip(ids.tolist(), values[:, 0].tolist(), strict=True)
    ]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)
