"""Any order of wrapping, blending, merging and storing agrees with a plain model of the weights."""

import copy
import tempfile

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from torch import nn

import leftmod
from tests.helpers import assert_same, learned

NAMES = st.sampled_from(["a", "b c", "../d", "é:1"])
TENSORS = [(0, "weight"), (1, "weight"), (2, "weight"), (2, "bias")]


@torch.no_grad()
def weights(model):
    return torch.cat([getattr(model[index], name).flatten() for index, name in TENSORS])


class Adapters(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.Conv2d(2, 4, 3, groups=2), nn.ConvTranspose2d(4, 2, 2), nn.Linear(3, 2)
        self.model, self.folder = nn.Sequential(*layers), tempfile.TemporaryDirectory()
        self.base, self.store = weights(self.model), leftmod.AdapterStore(self.folder.name)
        self.tasks, self.stored, self.blend = {}, {}, {}

    def teardown(self):
        assert_same(weights(leftmod.unwrap(self.model)), self.base)
        self.folder.cleanup()

    @rule(
        name=NAMES,
        rank=st.integers(1, 3),
        additive=st.booleans(),
        include=st.sampled_from([None, "0", ["1", "2"]]),
    )
    def learn(self, name, **options):
        if name not in self.tasks:
            self.tasks[name] = weights(learned(self.model, name, **options))
            self.blend = {name: 1}

    @rule(blend=st.dictionaries(NAMES, st.sampled_from([-1, 0, 0.5, 1, 2])))
    def mix(self, blend):
        self.blend = {name: weight for name, weight in blend.items() if name in self.tasks}
        leftmod.set_adapter(self.model, self.blend)

    @precondition(lambda self: self.tasks)
    @rule(data=st.data())
    def save_and_delete(self, data):
        name = data.draw(st.sampled_from(list(self.tasks)))
        self.store.save(self.model, name, overwrite=True)
        leftmod.delete_adapter(self.model, name)
        self.stored[name] = self.tasks.pop(name)
        self.blend.pop(name, None)

    @precondition(lambda self: self.stored.keys() - self.tasks.keys())
    @rule(data=st.data(), remove=st.booleans())
    def load(self, data, remove):
        name = data.draw(st.sampled_from(sorted(self.stored.keys() - self.tasks.keys())))
        assert_same(weights(self.store.load(self.model, name)), self.stored[name])
        self.tasks[name], self.blend = self.stored[name], {name: 1}
        if remove:
            self.store.delete(name)
            del self.stored[name]

    @rule()
    def merge(self):
        merged = leftmod.merge(self.model)
        assert_same(weights(merged), weights(self.model))
        assert leftmod.list_adapters(merged) == []

    @rule()
    def go_on_with_a_copy(self):
        self.model = copy.deepcopy(self.model)

    @invariant()
    def agrees(self):
        changes = (weight * (self.tasks[name] - self.base) for name, weight in self.blend.items())
        torch.testing.assert_close(weights(self.model), self.base + sum(changes))
        assert leftmod.list_adapters(self.model) == list(self.tasks)
        assert self.store.tasks() == sorted(self.stored)


TestAdapters = Adapters.TestCase
TestAdapters.settings = settings(max_examples=25, stateful_step_count=20)
