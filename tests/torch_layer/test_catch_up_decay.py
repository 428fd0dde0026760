import torch

from psstrategy.torch import DistributedOptimizer, Embedding


def test_parameter_group_with_catch_up_decay_matches_a_dense_embedding(job):
    ids, embedding = torch.arange(8), Embedding(3, init_std=1)
    group = {"params": embedding.parameters(), "catch_up_decay": True}
    optimizer = DistributedOptimizer(torch.optim.SGD([group], 0.1, weight_decay=1), embedding, job)
    with torch.no_grad():
        reference = torch.nn.Embedding.from_pretrained(embedding(ids).clone(), freeze=False)
    reference_optimizer = torch.optim.SGD(reference.parameters(), 0.1, weight_decay=1)
    for model, model_optimizer in ((embedding, optimizer), (reference, reference_optimizer)):
        for step in range(10):
            model_optimizer.zero_grad()
            model(ids[[step % 6]]).sin().sum().backward()
            model_optimizer.step()
    torch.testing.assert_close(embedding(ids), reference(ids))
