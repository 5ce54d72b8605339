from itertools import chain, islice
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from leftmod.utils.seeding import batches
from tests.helpers import assert_same, on_two_processes
from tests.toy import Toy, interrupted_at, run_toy


@given(size=st.integers(1, 12), batch_size=st.integers(1, 12), first=st.integers(0, 12))
def test_batches_cover_each_epoch_and_resume_anywhere(size, batch_size, first):
    whole = list(islice(batches(size, batch_size, 0, 0), 24))
    assert list(islice(batches(size, batch_size, 0, first), 24 - first)) == whole[first:]
    assert sorted(list(chain(*whole))[size : 2 * size]) == list(range(size))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, precision):
    whole = run_toy(tmp_path / "whole", precision=precision)
    with interrupted_at(9):
        run_toy(tmp_path / "broken", precision=precision)
    resumed = run_toy(tmp_path / "broken", precision=precision)
    assert len(resumed.history) == 4
    assert not torch.equal(whole.history[0], whole.history[-1])
    assert_same(resumed.state_dict(), whole.state_dict())


def test_accumulation_steps_once_a_batch_and_changes_nothing(tmp_path):
    split, whole = run_toy(tmp_path / "a", accumulate=3), run_toy(tmp_path / "b")
    torch.testing.assert_close(split.history, whole.history)


def test_two_processes_equal_one_and_resume_exactly(tmp_path, base, shots):
    on_two_processes("train_and_resume", tmp_path, base, shots)
    first, second = (torch.load(tmp_path / f"toy{rank}.pt") for rank in range(2))
    assert_same(first, second)
    torch.testing.assert_close(first, run_toy(tmp_path / "one").state_dict())


def test_a_run_ends_on_the_moving_average(tmp_path):
    recipe = run_toy(tmp_path)
    expected = recipe.history[0]
    for weight in recipe.history[1:]:
        expected = (expected + weight) / 2
    torch.testing.assert_close(recipe.layer.weight, expected, atol=2e-4, rtol=0)
    assert not torch.allclose(expected, recipe.history[-1], atol=1e-3, rtol=0)


def test_a_run_leaves_losses_and_sample_grids_and_the_callers_random_numbers(tmp_path):
    state = torch.get_rng_state()
    run_toy(tmp_path)
    assert_same(torch.get_rng_state(), state)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("error")
    assert [event.step for event in events] == [1, 4, 8, 12]
    assert events[-1].value < events[0].value
    assert len(list(tmp_path.glob("samples/*.png"))) == 3


def test_another_runs_checkpoint_is_refused_unless_overwritten(tmp_path):
    run_toy(tmp_path, identity={"rank": 1})
    with pytest.raises(ValueError, match=r"rank was 1, and is now 2.*--overwrite"):
        run_toy(tmp_path, identity={"rank": 2})
    assert len(run_toy(tmp_path, identity={"rank": 2}, overwrite=True).history) == 12


def test_a_damaged_checkpoint_is_named(tmp_path):
    run_toy(tmp_path)
    path = tmp_path / "checkpoint.pt"
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match=r"checkpoint\.pt is damaged"):
        run_toy(tmp_path)


def test_a_failed_save_keeps_the_last_checkpoint(tmp_path):
    def fill_the_disk(state, file):
        file.write(b"half")
        raise OSError("No space left on device")

    with interrupted_at(5):
        run_toy(tmp_path)
    with mock.patch("torch.save", fill_the_disk), pytest.raises(OSError, match="No space"):
        run_toy(tmp_path)
    assert len(run_toy(tmp_path).history) == 8
    assert not list(tmp_path.glob(".*"))


def test_a_run_that_diverges_stops_and_keeps_its_last_good_checkpoint(tmp_path):
    class Diverging(Toy):
        def error(self, x, step):
            return super().error(x, step) * (torch.nan if step.index == 5 else 1)

    with pytest.raises(FloatingPointError, match="diverged"):
        run_toy(tmp_path / "a", Diverging)
    assert_same(run_toy(tmp_path / "a").state_dict(), run_toy(tmp_path / "b").state_dict())


def test_a_batch_too_small_to_split_is_refused(tmp_path):
    with pytest.raises(ValueError, match="--batch-size 6 or more"):
        run_toy(tmp_path, accumulate=6)


def test_a_checkpoint_opens_in_a_program_that_turned_torchs_checksums_off(tmp_path):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        whole = run_toy(tmp_path)
        assert_same(run_toy(tmp_path).state_dict(), whole.state_dict())
