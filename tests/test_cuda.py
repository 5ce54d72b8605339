import pytest
import torch

import leftmod

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_a_seed_gives_the_same_image_on_the_gpu():
    generator = leftmod.wrap(leftmod.load_generator("portraits"))
    expected = leftmod.generate(generator, range(8), dtype=torch.float32)
    for dtype in (torch.float32, torch.bfloat16):
        images = leftmod.generate(generator.cuda(), range(8), dtype=dtype)
        assert (images - expected).abs().mean() < 0.03


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_task_trained_on_the_gpu_loads_on_the_cpu(precision):
    leftmod.train("sketches", steps=120, precision=precision)
    generator = leftmod.load_generator("portraits")
    colour = leftmod.generate(generator, range(16)).std(1).mean()
    leftmod.AdapterStore("adapters").load(generator, "sketches")
    assert leftmod.generate(generator, range(16)).std(1).mean() < colour / 3
