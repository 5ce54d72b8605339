"""Which device to use, and which precision it computes fastest in."""

import torch


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 where the hardware is faster in it, and float32 elsewhere."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "cpu":
        # Without AMX, Intel's bfloat16 instructions give about half the speed of float32.
        has = torch.cpu.get_capabilities()
        native = has.get("amx_bf16" if "Intel" in has.get("cpu_name", "") else "avx512_bf16", False)
    else:
        native = False
    return torch.bfloat16 if native else torch.float32


def computing_in(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """Return a context in which convolutions and matrix products run in `dtype`."""
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"Cannot compute in {dtype}. Choose float32, bfloat16 or float16.")
    reduced = dtype != torch.float32
    # Autocast's cache would go on serving a weight after an optimiser has changed it.
    return torch.autocast(device.type, dtype if reduced else None, reduced, cache_enabled=False)


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def poolable(images: torch.Tensor) -> torch.Tensor:
    """On MPS, average pooling's gradient is wrong for channels last (pytorch issue 175190)."""
    return images.contiguous() if images.is_mps else images
