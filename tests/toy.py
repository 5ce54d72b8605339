"""A regression recipe with no randomness, whose result cannot depend on how a batch is split."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from leftmod.settings import RunSettings
from leftmod.training import Recipe, Step, fit
from leftmod.utils.seeding import seeded


class Toy(Recipe):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 1)
        self.optimizers = [torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)]
        self.history = []

    def step(self, step):
        step.descend(lambda batch: {"error": self.error(batch[0], step)}, *self.optimizers)
        self.history.append(self.layer.weight.detach().clone())

    def error(self, x, step):
        return (self.layer(x)[:, 0] - x.sum(1)).square().mean()

    def averaged(self):
        return [self.layer.weight]

    def half_life(self, steps_done):
        return 1

    def lr_schedule(self, progress):
        return 1 - progress

    def samples(self):
        return {"blank": torch.zeros(1, 3, 4, 4)}


def run_toy(folder, kind=Toy, identity=None, overwrite=False, **options):
    with seeded(0):
        recipe, data = kind(), TensorDataset(torch.randn(7, 3))
    settings = RunSettings(
        **{"batch_size": 5, "checkpoint_every": 4, "precision": "fp32"} | options
    )
    fit(recipe, data, 12, settings, folder, identity or {}, overwrite)
    return recipe


@contextmanager
def interrupted_at(index):
    """Expect a run, and press Ctrl-C after its first update of one step."""
    play = Step.play

    def play_and_stop(step, *arguments):
        play(step, *arguments)
        if step.index == index:
            raise KeyboardInterrupt

    with mock.patch.object(Step, "play", play_and_stop), pytest.raises(KeyboardInterrupt):
        yield
