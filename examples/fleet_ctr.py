"""A click model in the style of a Paddle fleet script. Prints its held-out AUC.

It runs standalone, under `psstrategy run`, or started manually with Paddle's variables:

export PADDLE_PSERVERS_IP_PORT_LIST=127.0.0.1:6170 PADDLE_TRAINERS_NUM=2
TRAINING_ROLE=PSERVER POD_IP=127.0.0.1 PADDLE_PORT=6170 python examples/fleet_ctr.py &
TRAINING_ROLE=TRAINER PADDLE_TRAINER_ID=0 python examples/fleet_ctr.py &
TRAINING_ROLE=TRAINER PADDLE_TRAINER_ID=1 python examples/fleet_ctr.py
"""

import argparse

import clicks
import torch
from torch import nn

import psstrategy as ps
from psstrategy import fleet
from psstrategy.torch import EmbeddingBag


def train_model(
    model: nn.Module, optimizer: torch.optim.Optimizer, args: argparse.Namespace
) -> None:
    train, test = clicks.load_datasets(args)
    ids, labels = torch.from_numpy(train.ids), torch.from_numpy(train.labels)
    job = fleet.init_worker()
    for batch in job.batches(len(labels), batch_size=256, epochs=args.epochs):
        optimizer.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(model(ids[batch]), labels[batch])
        loss.backward()
        optimizer.step(loss)
    if fleet.is_first_worker():
        with torch.no_grad():
            auc = clicks.compute_auc(test.labels, model(torch.from_numpy(test.ids)).numpy())
        print(f"test AUC {auc:.4f}")
    fleet.stop_worker()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    clicks.add_data_arguments(parser)
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()

    fleet.init(fleet.PaddleCloudRoleMaker())
    model = nn.Sequential(
        EmbeddingBag(16, mode="sum"), nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1), nn.Flatten(0)
    )
    adagrad = torch.optim.Adagrad(model.parameters(), lr=0.05)
    strategy = ps.StrategyFactory.create_async_strategy()
    optimizer = fleet.distributed_optimizer(adagrad, strategy, model)
    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
    else:
        train_model(model, optimizer, args)


if __name__ == "__main__":
    main()
