"""Feed our readers damaged files, under a cap on memory and time.

    python -m tests.fuzz pickle --seconds 600

A reader must give a result, or a ValueError or an OSError, and must run nothing from the file.
"""

import collections
import copy
import faulthandler
import io
import itertools
import json
import logging
import os
import pickle
import pickletools
import random
import resource
import shutil
import sys
import tempfile
import time
import warnings
from pathlib import Path

import click
import numpy as np
import psutil
import safetensors.torch
import torch

import funit
import leftmod
from funit import official
from funit.catalog import catalogued
from leftmod.formats import lfs_gan, nvidia, rosinality, styleswin
from leftmod.formats.folder import save_base
from leftmod.recipes.pretrain.traits import read_traits
from tests import helpers
from tests.nvidia import Persistent, nvidia_state, pickled

MEMORY, SECONDS = 2 * 2**30, 20  # Beyond what the process has at the start; for one file.
ODD = [None, True, -1, 0, 1, 3, 255, 2**31, 10**30, 0.5, float("nan"), "", "x", [], {}, [0], [[1]]]
CALL = b"cos\nmkdir\n(Vran\ntR"  # If this ever ran, the folder `ran` would show it.


def damaged(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, other = (rng.randrange(len(content) + 1) for _ in range(2))
        length = rng.choice([1, 1, 4, 64])
        new = [rng.randbytes(length), b"\xff" * length, bytes(length), content[other:][:length]]
        new = rng.choice([*new, b"", CALL, b"[" * 5000, b"9" * 9])
        content[at : at + rng.choice([0, len(new), length])] = new
    return bytes(content[: rng.randrange(len(content) + 1)] if rng.random() < 0.1 else content)


def reordered(content, rng):
    """Swap whole operations of a pickle, so that it mostly still parses."""
    starts = [at for _, _, at in pickletools.genops(content)]
    parts = [content[a:b] for a, b in itertools.pairwise([*starts, len(content)])]
    for _ in range(rng.choice([1, 1, 3])):
        at = rng.randrange(len(parts))
        alike = [part for part in parts if part[:1] == parts[at][:1]]
        odd = pickle.dumps(rng.choice(ODD), 2)[2:-1]
        parts[at] = rng.choice([rng.choice(alike), rng.choice(parts), odd, b"", CALL])
    return b"".join(parts)


def altered(value, rng):
    """Change, drop or rename one thing somewhere inside a structure."""
    if isinstance(value, torch.Tensor):
        shape = [rng.choice([0, 1, 2, 7]) for _ in range(rng.randrange(5))]
        huge = torch.zeros(1).expand(2**20, 2**20)
        kinds = [value.long(), value.bool(), value.cfloat(), value.to("meta"), value * torch.nan]
        return rng.choice([torch.ones(shape), value.flatten(), huge, *kinds, rng.choice(ODD)])
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.05:
        return rng.choice(ODD)
    value = copy.copy(value)
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    if (draw := rng.random()) < 0.7:
        value[key] = altered(value[key], rng)
    elif draw < 0.85 or isinstance(value, list):
        del value[key]
    else:
        number = str(rng.choice([0, 5, 11, 99, 9999]))
        value["".join(number if c.isdigit() else c for c in key)] = value[key]
    return value


def renamed(model, key_of):
    return {key_of(key): tensor for key, tensor in model.state_dict().items()}


def pickles(rng):
    """NVIDIA's, from PyTorch and from TensorFlow."""
    generator = nvidia_state(helpers.tiny_generator(widths=(4, 4)))
    critic = renamed(
        helpers.tiny_discriminator(widths=(4, 4)), lambda k: nvidia.discriminator_key(k, 8)
    )
    whole = pickled(G_ema=Persistent(generator), D=Persistent(critic))
    variables = [(f"4x4/Conv/{n}", np.ones((3, 3, 2, 2), "f4")) for n in ("weight", "mod_weight")]
    state = pickle.dumps({"variables": variables, "static_kwargs": {"resolution": np.int64(4)}}, 3)
    old = b"\x80\x03cdnnlib.tflib.network\nNetwork\n)\x81" + state[2:-1] + b"b."
    while True:
        content = rng.choice([whole, whole, old])
        if rng.random() < 0.2 and isinstance(changed := altered(generator, rng), dict):
            content = pickled(G_ema=Persistent(changed, conv_clamp=rng.choice(ODD)))
        else:
            content = rng.choice([damaged, reordered, reordered])(content, rng)
        Path("file").write_bytes(content)
        yield rng.choice([leftmod.load_generator, leftmod.load_discriminator]), "file"


def checkpoints(rng):
    """rosinality's, StyleSwin's, LFS-GAN's and FUNIT's, from `torch.save` or safetensors."""
    translator, swin = (
        helpers.tiny_translator(),
        renamed(helpers.tiny_swin(2), styleswin.generator_key),
    )
    swin |= {f"to_rgbs.{stage}.bias": torch.zeros(3) for stage in range(2)}
    theirs = {(ours, "1" in name or "2" in name): name for name, ours in lfs_gan.FACTORS.items()}
    adapted, task = helpers.learned(helpers.tiny_generator()), {}
    for key, factor in leftmod.adapter_state_dict(adapted).items():
        tensor, _, name = key.rpartition(".")
        layer = rosinality.generator_key(tensor).rpartition(".")[0]
        task[layer + lfs_gan.MARK + theirs[name, adapted.state_dict()[tensor].ndim == 4]] = factor
    cases = [
        (
            leftmod.load_generator,
            "g_ema",
            renamed(helpers.tiny_generator(), rosinality.generator_key),
        ),
        (
            leftmod.load_discriminator,
            "d",
            renamed(helpers.tiny_discriminator(), rosinality.discriminator_key),
        ),
        (leftmod.load_generator, "g", swin),
        (
            funit.load,
            "gen",
            renamed(translator, lambda k: official.translator_key(k, translator.config)),
        ),
        (lambda path: leftmod.load_adapter(helpers.tiny_generator(), path), "g_ema", task),
    ]
    while True:
        (read, part, state), file = rng.choice(cases), io.BytesIO()
        content = {part: state, "args": {"lr_mlp": 0.01}, "latent_avg": torch.zeros(8)}
        if structural := rng.random() < 0.6:
            content = altered(content, rng) if rng.random() < 0.3 else {part: altered(state, rng)}
        torch.save(content, file, _use_new_zipfile_serialization=rng.random() < 0.5)
        plain = safetensors.torch.save(state) if rng.random() < 0.2 else file.getvalue()
        Path("file").write_bytes(file.getvalue() if structural else damaged(plain, rng))
        yield read, "file"


def folders(rng, readers):
    while True:
        name, read = rng.choice(list(readers.items()))
        shutil.rmtree("folder", ignore_errors=True)
        shutil.copytree(name, "folder")
        config, *weights = sorted(Path("folder").iterdir())
        if rng.random() < 0.6:
            config.write_text(json.dumps(altered(json.loads(config.read_text()), rng)))
        else:
            (path := rng.choice([config, *weights])).write_bytes(damaged(path.read_bytes(), rng))
        yield read, "folder"


def bases(rng):
    """Our own folders: `config.json` and its weights."""
    save_base(Path("a"), helpers.tiny_generator(), None, {})
    save_base(Path("b"), helpers.tiny_swin(2), None, {}, "styleswin")
    save_base(Path("c"), helpers.tiny_translator(), None, {}, "funit")
    return folders(rng, {"a": leftmod.load_generator, "b": leftmod.load_generator, "c": funit.load})


def adapters(rng):
    """`adapter_config.json` and its weights."""

    def read(folder):
        leftmod.AdapterStore(".").config(folder)
        leftmod.load_adapter(torch.nn.Conv2d(2, 2, 1).apply(fixed), folder)

    def fixed(layer):
        layer.weight.data.fill_(1), layer.bias.data.fill_(1)

    leftmod.save_adapter(helpers.learned(torch.nn.Conv2d(2, 2, 1).apply(fixed)), "a")
    return folders(rng, {"a": read})


def lists(rng):
    """FUNIT's list of pictures, and the table of traits."""
    names = [f"{folder}/{index}.png" for folder in "ab" for index in range(3)]
    helpers.write_classes(Path("data"), "ab", 3)

    def listed(path):
        with catalogued("data", path) as catalog:
            catalog[0]

    table = "\n".join(["file_name,kind", *(f"{name},{name[0]}" for name in names)])
    cases = [(listed, "\n".join(names)), (lambda path: read_traits(Path(path), names), table)]
    while True:
        read, text = rng.choice(cases)
        Path("file").write_bytes(damaged(text.encode(), rng))
        yield read, "file"


READERS = {
    "pickle": pickles,
    "checkpoint": checkpoints,
    "base": bases,
    "adapter": adapters,
    "list": lists,
}


def fuzz(reader, seed, count=None, seconds=None):
    """Work in the current folder, and return how many files were opened and how many refused."""
    outcomes, end = collections.Counter(), time.monotonic() + (seconds or float("inf"))
    for index, (read, path) in enumerate(
        itertools.islice(READERS[reader](random.Random(seed)), count)
    ):
        start = time.monotonic()
        try:
            read(path)
            outcomes["opened"] += 1
        except (ValueError, OSError) as error:
            outcomes["refused"] += 1
            assert not isinstance(error.__cause__, MemoryError), index
        assert time.monotonic() - start < SECONDS and not Path("ran").exists(), index
        if seconds:
            faulthandler.dump_traceback_later(2 * SECONDS, exit=True)  # For a hang.
        if time.monotonic() > end:
            break
    faulthandler.cancel_dump_traceback_later()
    return outcomes


@click.command(help=__doc__)
@click.argument("reader", type=click.Choice(list(READERS)))
@click.option("--seconds", default=600, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(reader, seconds, seed):
    logging.disable()
    warnings.simplefilter("ignore")
    faulthandler.enable()
    os.chdir(folder := tempfile.mkdtemp())
    print(f"A file that fails stays in {folder}.", file=sys.stderr)
    cap = psutil.Process().memory_info().vms + MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    print(reader, dict(fuzz(reader, seed, seconds=seconds)))
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
