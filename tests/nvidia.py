"""Pickles in the layout of NVIDIA's PyTorch ones, written without their code."""

import pickle
import sys
from collections import OrderedDict
from types import ModuleType
from unittest import mock

from leftmod.formats import nvidia

SOURCE = "import os; os.mkdir('ran')"


def _reconstruct_persistent_obj(meta):
    raise AssertionError("The reader must not call what a file names.")


_reconstruct_persistent_obj.__module__ = "torch_utils.persistence"


class Persistent:
    def __init__(self, tensors, **attributes):
        children = {key.partition(".")[0]: {} for key in tensors if "." in key}
        for key, tensor in tensors.items():
            name, _, rest = key.partition(".")
            if rest:
                children[name][rest] = tensor
        self.state = attributes | {
            "_parameters": OrderedDict((k, v) for k, v in tensors.items() if "." not in k),
            "_buffers": OrderedDict(),
            "_modules": OrderedDict((name, Persistent(each)) for name, each in children.items()),
        }

    def __reduce__(self):
        return _reconstruct_persistent_obj, ({"module_src": SOURCE, "state": self.state},)


def nvidia_state(generator):
    return {nvidia.generator_key(key): value for key, value in generator.state_dict().items()}


def pickled(**parts):
    persistence = ModuleType("torch_utils.persistence")
    persistence._reconstruct_persistent_obj = _reconstruct_persistent_obj
    modules = {"torch_utils": ModuleType("torch_utils"), "torch_utils.persistence": persistence}
    with mock.patch.dict(sys.modules, modules):
        return pickle.dumps(parts)
