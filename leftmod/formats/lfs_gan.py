"""Task files of the official LFS-GAN code. They record neither their base nor their activation."""

from contextlib import suppress

from torch import nn

from leftmod.formats.rosinality import generator_key
from leftmod.formats.source import Source
from leftmod.store.adapter import Adapter
from leftmod.store.config import AdapterConfig
from leftmod.store.factors import Factors
from leftmod.targets import find_targets

MARK = ".weight_modulation."
FACTORS = {
    "w_mul_out_dim": "m_out",
    "w_mul_in_dim": "m_in",
    "w_add_out_dim": "a_out",
    "w_add_in_dim": "a_in",
    "b_mul": "b_mul",
    "b_add": "b_add",
    "w_mul1_out_channel_wise": "m_out",
    "w_mul1_instance_wise": "m_inst",
    "w_add1_out_channel_bias": "a1_out",
    "w_add1_instance_bias": "a1_inst",
    "w_mul2_in_channel_wise": "m_in",
    "w_add2_in_channel_bias": "a2_in",
    "w_add2_instance_bias": "a2_inst",
}


def recognises(source: Source) -> bool:
    return any(MARK in key for key in source.state("g_ema", "g"))


def read_task(source: Source, model: nn.Module, activation: str) -> Adapter:
    """Return the factors under the keys of `model`, our StyleGAN2 or rosinality's own class."""
    ours = {_official(target.key): target.key for target in find_targets(model)}
    factors, covered = {}, set()
    for key, factor in source.state("g_ema", "g").items():
        layer, _, name = key.partition(MARK)
        if name in FACTORS:
            tensor = f"{layer}.{'bias' if name.startswith('b_') else 'weight'}"
            factors[f"{ours.get(tensor, tensor)}.{FACTORS[name]}"] = factor
            covered.add(tensor)
    if odd := min(covered ^ ours.keys(), default=None):
        raise ValueError(
            f"The LFS-GAN task {source.path} does not fit this model: only one of them has {odd}. "
            "Load it onto the StyleGAN2 that it was trained on."
        )
    if not all(factor.isfinite().all() for factor in factors.values()):
        raise ValueError(f"The LFS-GAN task {source.path} has diverged, or is damaged.")
    rank = max(factor.shape[-1] if key.endswith("m_out") else 1 for key, factor in factors.items())
    config = AdapterConfig(
        task=source.path.stem,
        rank=rank,
        additive=any(key.endswith(".a_in") for key in factors),
        activation=activation,
        base="a StyleGAN2",
        training={},
        checksum="",
        fingerprint={},
    )
    return Adapter(config, Factors.of(factors))


def _official(key: str) -> str:
    with suppress(KeyError):
        return generator_key(key)
    return key
