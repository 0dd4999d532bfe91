"""Runs transformers' `Trainer`, and records what it does."""

import tempfile
from unittest import mock

import torch
from transformers import DataCollatorWithFlattening, Trainer, TrainerCallback, TrainingArguments


class Record(TrainerCallback):
    def __init__(self):
        self.gradients, self.indexer_losses = [], []

    def on_pre_optimizer_step(self, *_, model, **__):
        found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
        self.gradients.append(
            {
                n: x.full_tensor() if hasattr(x, "full_tensor") else x.clone()
                for n, x in found.items()
            }
        )

    def of_call(self, _, __, output):
        self.indexer_losses.append(output.get("indexer_loss", torch.zeros(())).item())


def train(
    model,
    documents,
    batch,
    steps=1,
    compute_loss_func=None,
    optimizer=None,
    device="cpu",
    **options,
):
    """On the documents, packed `batch` at a time."""
    record = Record()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=device == "cpu",
            max_steps=steps,
            per_device_train_batch_size=batch,
            max_grad_norm=0,  # or the indexers' gradients would scale the others
            lr_scheduler_type="constant",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            dataloader_pin_memory=False,
            **options,
        )
        trainer = Trainer(
            model,
            arguments,
            DataCollatorWithFlattening(),
            documents,
            compute_loss_func=compute_loss_func,
            callbacks=[record],
            optimizers=(optimizer, None),
        )
        # To collect the garbage would take longer than to train.
        with model.register_forward_hook(record.of_call), mock.patch("gc.collect"):
            trainer.train()
    return record
