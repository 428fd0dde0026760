import torch

from psstrategy.torch import DistributedOptimizer
from tests.cluster import train


def test_batch_norm_statistics_in_geo_are_those_of_one_worker():
    def script(job):
        model = torch.nn.BatchNorm1d(1)
        optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters()), model, job)
        for _ in range(99):
            model(torch.tensor([[-0.01], [0.01]])).sum().backward()
            optimizer.step()
        job.barrier()
        return model.running_var.item()

    for variance in train(script, "geo:100", workers=2):
        assert 2e-4 < variance < 2.4e-4
