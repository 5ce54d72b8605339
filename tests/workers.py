"""What each process runs in the tests on several processes."""

import atexit
import gc
import os
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import funit
import leftmod
from leftmod.training.processes import processes
from tests.helpers import assert_same, learned, train_briefly, trainable, write_classes
from tests.toy import interrupted_at, run_toy

# The batch does not split evenly, and the crops are random.
FUNIT_RUN = {"size": 16, "width": 4, "steps": 4, "batch_size": 5, "zoom": 1.25}
FUNIT_RUN |= {"checkpoint_every": 2, "precision": "fp32", "preset": "small"}


def assert_ranks_agree(tensors):
    gathered = [None, None]
    distributed.all_gather_object(gathered, tensors)
    assert_same(*gathered)


def train_in_parallel(folder):
    processes()
    switch_task_under_ddp()
    train_under_fsdp(Path(folder))
    distributed.barrier()
    os._exit(0)  # torch's caches hold on to the mesh, and so to Gloo's threads.


def train_under_fsdp(folder):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv1d(3, 4, 3), nn.Tanh(), nn.Linear(4, 5))

    plain, sharded = (learned(learned(build(), "idle"), "a") for _ in range(2))
    x, mesh = torch.randn(4, 3, 6), init_device_mesh("cpu", (2,))
    for part in (sharded[0], sharded[2], sharded):
        fully_shard(part, mesh=mesh)
    for model, batch in ((plain, x), (sharded, x.chunk(2)[distributed.get_rank()])):
        optimizer = torch.optim.SGD(trainable(model), 0.1)
        for _ in range(3):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(*map(leftmod.adapter_state_dict, (sharded, plain)))
    leftmod.save_adapter(sharded, folder / "a")
    distributed.barrier()
    torch.testing.assert_close(leftmod.load_adapter(build(), folder / "a")(x), plain(x))
    for task in ("idle", None, "a"):
        with torch.no_grad(), leftmod.use_adapter(sharded, task), leftmod.use_adapter(plain, task):
            torch.testing.assert_close([sharded(x), sharded(x)], [plain(x)] * 2)
    leftmod.set_adapter(sharded, "idle")
    with pytest.raises(RuntimeError, match="before sharding"):
        sharded(x)


def switch_task_under_ddp():
    model = nn.Linear(3, 3)
    model.weight.data *= 1 + 9 * distributed.get_rank()  # Bases differ until DDP is built.
    leftmod.wrap(leftmod.wrap(model, task="a"), task="b")
    parallel = nn.parallel.DistributedDataParallel(model)
    x = torch.randn(4, 3) + distributed.get_rank()
    optimizer = torch.optim.SGD(parallel.parameters(), 0.1)
    for _ in range(2):
        (parallel(x) * parallel(x)).mean().backward()
        optimizer.step()
    assert_ranks_agree(leftmod.adapter_state_dict(parallel))
    leftmod.set_adapter(parallel, "a")
    with pytest.raises(RuntimeError, match="Build DistributedDataParallel again"):
        train_briefly(parallel, x)
    compiled = torch.compile(nn.Sequential(model), backend="eager")
    parallel = nn.parallel.DistributedDataParallel(compiled)
    train_briefly(parallel, x)
    leftmod.set_adapter(parallel, "b")
    with pytest.raises(RuntimeError, match="Build DistributedDataParallel again"):
        train_briefly(parallel, x)


def train_and_resume(folder, base, shots):
    folder = Path(folder)
    toy = run_toy(folder / "toy")
    torch.save(toy.state_dict(), folder / f"toy{distributed.get_rank()}.pt")
    options = {"data": shots, "base": base, "steps": 6, "checkpoint_every": 2, "batch_size": 5}
    whole = leftmod.adapter_state_dict(leftmod.train("t", store=folder / "whole", **options))
    assert_ranks_agree(whole)
    with interrupted_at(3):
        leftmod.train("t", store=folder / "broken", **options)
    distributed.barrier()
    resumed = leftmod.train("t", store=folder / "broken", **options)
    assert_same(leftmod.adapter_state_dict(resumed), whole)
    for precision in ("bf16", "fp16"):
        more = options | {"accumulate": 2, "precision": precision, "steps": 3}
        trained = leftmod.train(precision, store=folder / "whole", **more)
        assert_ranks_agree(leftmod.adapter_state_dict(trained))


def train_funit_and_resume(folder, classes):
    """Each process has a folder of its own, as on machines with no disk in common."""
    folder = Path(folder, f"rank{os.environ['RANK']}")
    whole = funit.train(classes, folder / "whole", **FUNIT_RUN).state_dict()
    assert_ranks_agree(whole)
    with interrupted_at(3):
        funit.train(classes, folder / "broken", **FUNIT_RUN)
    assert_same(funit.train(classes, folder / "broken", **FUNIT_RUN).state_dict(), whole)
    with pytest.raises(FileExistsError, match="holds a model"):
        funit.train(classes, folder / "whole", **FUNIT_RUN)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        funit.train([classes, "nowhere"][distributed.get_rank()], folder / "other", **FUNIT_RUN)
    own = write_classes(folder / "own", "ab", count=2 + distributed.get_rank())
    with pytest.raises(ValueError, match="differs between the machines"):
        funit.train(own, folder / "other", **FUNIT_RUN)


def require_no_gloo_threads():
    """One that outlives the exit handlers aborts the process now and then."""
    gc.collect()
    if any("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm")):
        os.write(2, b"Gloo's threads are still running.\n")
        os._exit(1)


if __name__ == "__main__":
    atexit.register(require_no_gloo_threads)  # The first to be registered runs last.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    globals()[sys.argv[1]](*sys.argv[2:])
