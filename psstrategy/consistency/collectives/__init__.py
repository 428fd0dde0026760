"""Operations that combine one value from each worker, such as `job.all_reduce`."""
