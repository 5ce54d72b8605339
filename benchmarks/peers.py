"""The peers that pip installs, called as their own documentation and examples call them.

The diffusion peers compute in the fastest precision that the device has.
"""

from functools import partial
from typing import Any

import torch
import workloads
from timing import Work
from torch import nn
from torch.nn import functional as F

from leftmod.utils.devices import computing_in, fastest_dtype


def with_lora(unet: Any, everywhere: bool = False) -> Any:
    """Rank 4 on attention alone is the default of diffusers' LoRA training scripts."""
    import peft

    layers = [name for name, m in unet.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    targets = layers if everywhere else ["to_k", "to_q", "to_v", "to_out.0"]
    config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=targets)
    return peft.inject_adapter_in_model(config, unet.requires_grad_(False))


def ddpm(device: torch.device) -> Any:
    import diffusers

    diffusers.utils.logging.disable_progress_bar()
    pipeline = diffusers.DDIMPipeline.from_pretrained(workloads.DDPM)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(device)


def lora_step(device: torch.device, everywhere: bool = False) -> Work:
    pipeline = ddpm(device)
    unet = with_lora(pipeline.unet, everywhere).train()
    factors = [p for p in unet.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(factors, 1e-4)
    clean = torch.rand(workloads.BATCH, 3, 32, 32, device=device) * 2 - 1

    def step() -> None:
        noise, times = torch.randn_like(clean), torch.randint(1000, (len(clean),), device=device)
        with computing_in(fastest_dtype(device), device):
            predicted = unet(pipeline.scheduler.add_noise(clean, noise, times), times).sample
        F.mse_loss(predicted.float(), noise).backward()
        torch.nn.utils.clip_grad_norm_(factors, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return [(1, step)]


def lora_transformer_step(batch: int, device: torch.device) -> Work:
    import peft

    model = workloads.transformer(device).requires_grad_(False)
    config = peft.LoraConfig(r=1, target_modules=workloads.linear_layers(model))
    peft.inject_adapter_in_model(config, model)
    return workloads.denoising(model, batch, fastest_dtype(device), device)


def lora_sampling(device: torch.device) -> Work:
    pipeline, count = ddpm(device), workloads.sample_count(device)
    for layer in with_lora(pipeline.unet).modules():  # As `fuse_lora` does.
        if hasattr(layer, "merge"):
            layer.merge()
    sample = partial(pipeline, count, num_inference_steps=workloads.SAMPLING_STEPS)
    return [(1 / count, computing_in(fastest_dtype(device), device)(sample))]


def bare_forward(batch: int, device: torch.device) -> Work:
    return workloads.forward(workloads.ddpm_unet(), batch, device)


def lora_forward(batch: int, device: torch.device) -> Work:
    return workloads.forward(with_lora(workloads.ddpm_unet()), batch, device)


def fidelity(count: int, device: torch.device) -> Work:
    from torch_fidelity import calculate_metrics

    first, second = map(str, workloads.scored_folders(count))
    options = {"cuda": device.type == "cuda", "fid": True, "verbose": False, "cache": False}
    return [(1, partial(calculate_metrics, input1=first, input2=second, **options))]
