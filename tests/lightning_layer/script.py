"""A Lightning model, with `nn.Embedding` as its reference. As a script, it trains in a job."""

import sys

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

from psstrategy.lightning import ParameterServerStrategy
from psstrategy.torch import Embedding

ID_COUNT = 6


class Model(LightningModule):
    def __init__(self, embedding_type=Embedding, optimizer_name="Adagrad"):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.embedding = embedding_type(
            ID_COUNT, 3, _weight=torch.randn(ID_COUNT, 3, generator=generator)
        )
        self.weight = torch.nn.Parameter(torch.randn(3, generator=generator))
        self.optimizer_name, self.train_label = optimizer_name, MeanMetric()
        self.trained_indices = []

    def compute_loss(self, batch):
        _, ids, labels = batch
        return (self.embedding(ids) @ self.weight - labels).square().mean()

    def training_step(self, batch):
        self.trained_indices += batch[0].tolist()
        self.train_label.update(batch[2])
        self.log("train_label", self.train_label, on_step=False, on_epoch=True)
        return self.compute_loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.compute_loss(batch))
        self.log("val_count", float(len(batch[0])), reduce_fx="sum", sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = getattr(torch.optim, self.optimizer_name)(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)]


def make_loader(batch_size, sample_count=19, **options):
    indices = torch.arange(sample_count)
    dataset = TensorDataset(indices, indices * 5 % ID_COUNT, indices.float().sin())
    return DataLoader(dataset, batch_size, **options)


def make_trainer(strategy="auto", **options):
    defaults = {"max_epochs": 3, "enable_checkpointing": "callbacks" in options, "logger": False}
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(strategy=strategy, accelerator="cpu", **defaults | quiet | options)


JOB_OPTIONS = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2}

if __name__ == "__main__":
    callbacks = [
        ModelCheckpoint("files", "best", "val_loss", save_last=True),
        EarlyStopping("val_loss"),
    ]
    trainer = make_trainer(
        ParameterServerStrategy(), max_epochs=int(sys.argv[1]), callbacks=callbacks, **JOB_OPTIONS
    )
    model = Model()
    trainer.fit(model, make_loader(4), make_loader(5), ckpt_path="last")
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
    result = {"state": {name: value.clone() for name, value in model.state_dict().items()}}
    result |= {
        "metrics": metrics,
        "test": trainer.test(dataloaders=make_loader(5), ckpt_path="best"),
    }
    torch.save(result, f"result-{trainer.global_rank}.pt")
