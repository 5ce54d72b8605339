import json
import ntpath
import pickle
import shutil
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import leftmod
from leftmod.formats.folder import save_base
from leftmod.formats.lfs_gan import FACTORS
from leftmod.formats.rosinality import generator_key
from leftmod.store.config import AdapterConfig
from tests.helpers import assert_same, learned, snapshot, tiny_generator, train_briefly, trainable

WEIGHTS, CONFIG = Path("saved/adapter_model.safetensors"), Path("saved/adapter_config.json")


@pytest.fixture
def saved(generator, z):
    """The output of an adapter that lies in `saved`."""
    train_briefly(leftmod.wrap(generator, rank=2, task="clay", activation="gelu"), z)
    leftmod.save_adapter(generator, "saved")
    return generator(z)


def test_an_adapter_comes_back_under_its_own_name_or_another(saved, z):
    model = leftmod.load_adapter(tiny_generator(), "saved")
    assert_same(model(z), saved)
    assert not trainable(model)
    leftmod.load_adapter(model, ".", "again", subfolder="saved", trainable=True)
    assert leftmod.list_adapters(model) == ["clay", "again"]
    train_briefly(model, z)
    leftmod.set_adapter(model, "clay")
    assert_same(model(z), saved)


def test_nothing_is_replaced_without_overwrite(generator, saved, z):
    leftmod.wrap(generator, task="other")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        leftmod.save_adapter(generator, "saved")
    assert_same(leftmod.load_adapter(tiny_generator(), "saved")(z), saved)


def test_a_diverged_task_does_not_replace_a_good_one(generator, saved, z):
    trainable(generator)[0].data.fill_(torch.nan)
    with pytest.raises(ValueError, match="diverged"):
        leftmod.save_adapter(generator, "saved", overwrite=True)
    assert_same(leftmod.load_adapter(tiny_generator(), "saved")(z), saved)


def test_a_crash_between_the_two_files_leaves_the_new_adapter_whole(generator, saved, z):
    old_config = CONFIG.read_bytes()
    train_briefly(leftmod.wrap(generator, rank=3, task="new"), z)
    leftmod.save_adapter(generator, "saved", overwrite=True)
    CONFIG.write_bytes(old_config)
    assert_same(leftmod.load_adapter(tiny_generator(), "saved")(z), generator(z))


def drop_a_tensor():
    tensors = safetensors.torch.load(WEIGHTS.read_bytes())
    safetensors.torch.save_file(dict(list(tensors.items())[1:]), WEIGHTS)


def edit_config(**changes):
    CONFIG.write_text(json.dumps(json.loads(CONFIG.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: WEIGHTS.write_bytes(WEIGHTS.read_bytes()[:-40]), WEIGHTS.name),
        (lambda: WEIGHTS.write_bytes(WEIGHTS.read_bytes()[:-40] + bytes(40)), WEIGHTS.name),
        (drop_a_tensor, WEIGHTS.name),
        (WEIGHTS.unlink, WEIGHTS.name),
        (lambda: CONFIG.write_text("{"), CONFIG.name),
        (lambda: edit_config(rank="two"), CONFIG.name),
        (lambda: edit_config(format=99), "newer leftmod"),
        (CONFIG.unlink, "not an adapter"),
    ],
)
def test_a_damaged_adapter_is_refused_before_the_model_changes(saved, damage, message):
    damage()
    model = tiny_generator()
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        leftmod.load_adapter(model, "saved")
    assert_same(snapshot(model), snapshot(tiny_generator()))
    assert len(trainable(model)) == len(list(model.parameters()))


def test_an_edited_config_cannot_change_what_an_adapter_computes(saved, z):
    edit_config(activation="tanh")
    assert_same(leftmod.load_adapter(tiny_generator(), "saved")(z), saved)


def test_another_base_is_refused_unless_the_transfer_is_deliberate(saved):
    with pytest.raises(ValueError, match=r"other weights.*check_base=False"):
        leftmod.load_adapter(tiny_generator(seed=1), "saved")
    with pytest.raises(ValueError, match="does not fit"):
        leftmod.load_adapter(tiny_generator(widths=(12, 10, 8)), "saved", check_base=False)
    other = leftmod.load_adapter(tiny_generator(seed=1), "saved", check_base=False)
    assert leftmod.list_adapters(other) == ["clay"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_same_base_is_accepted_in_another_dtype_and_layout(saved, z, dtype):
    model = tiny_generator().to(dtype, memory_format=torch.channels_last)
    output = leftmod.load_adapter(model, "saved")(z.to(dtype))
    torch.testing.assert_close(output.float(), saved, atol=0.1, rtol=0)


def test_the_store_knows_a_local_base_but_the_adapter_holds_no_path(base, z):
    store, generator = leftmod.AdapterStore("store"), leftmod.load_generator(base)
    train_briefly(leftmod.wrap(generator, task="a"), z)
    folder = store.save(generator, "a")
    assert store.base_of("a") == str(base)
    assert not any(str(base.parent).encode() in path.read_bytes() for path in folder.iterdir())
    assert_same(store.load(tiny_generator(), "a")(z), generator(z))
    shutil.copytree(folder, "elsewhere/a")
    assert leftmod.AdapterStore("elsewhere").base_of("a") == "tiny"
    with pytest.raises(FileExistsError, match="'a' already exists"):
        store.save(generator, "a")
    with pytest.raises(FileNotFoundError, match=r"no task 'b'.*holds: a"):
        store.load(generator, "b")


@given(st.text(min_size=1, max_size=20).filter(str.strip))
@example("..")
@example("../outside")
@example("/etc")
@example("_runs")
@example("%2F")
@example("café 水墨画")
def test_any_name_stays_inside_the_store(task):
    with tempfile.TemporaryDirectory() as folder:
        store = leftmod.AdapterStore(Path(folder, "store"))
        store.save(leftmod.wrap(torch.nn.Linear(2, 2), task=task), task)
        assert store.tasks() == [task]
        assert store.folder(task).resolve().parent == store.path.resolve()
        store.delete(task)
        left = [path for path in Path(folder).rglob("*") if path.is_file()]
        assert {path.parent for path in left} <= {store.path / "_runs" / ".locks"}


def test_an_official_task_file_takes_its_activation_and_fits_its_base_alone(generator, z):
    learned(generator, "t", activation="identity", additive=False)
    theirs = {(ours, "mul1" in name or "mul2" in name): name for name, ours in FACTORS.items()}
    state = {}
    for key, factor in leftmod.adapter_state_dict(generator).items():
        tensor, _, name = key.rpartition(".")
        conv = generator.state_dict()[tensor].ndim == 4
        layer = generator_key(tensor).rpartition(".")[0]
        state[f"{layer}.weight_modulation.{theirs[name, conv]}"] = factor
    torch.save({"g_ema": state}, "task.pt")
    loaded = leftmod.load_adapter(tiny_generator(), "task.pt", activation="identity")
    assert_same(leftmod.adapter_state_dict(loaded), leftmod.adapter_state_dict(generator))
    assert_same(loaded(z), generator(z))
    with pytest.raises(ValueError, match="does not fit"):
        leftmod.load_adapter(tiny_generator(widths=(12, 10, 6, 4)), "task.pt")
    with pytest.raises(ValueError, match="an adapter, not a base"):
        leftmod.load_generator("task.pt")


def test_a_base_passed_as_an_adapter_is_named(generator, base):
    torch.save({generator_key(k): v for k, v in generator.state_dict().items()}, "base.pt")
    for source in ("base.pt", base):
        with pytest.raises(
            (ValueError, FileNotFoundError), match=r"not an adapter.*load_generator"
        ):
            leftmod.load_adapter(generator, source)


def test_a_record_of_training_follows_an_adapter_until_it_changes(generator, z):
    leftmod.save_adapter(learned(generator, "t"), "first", training={"steps": 7})
    model = leftmod.load_adapter(tiny_generator(), "first", trainable=True)
    assert AdapterConfig.read(leftmod.save_adapter(model, "second")).training == {"steps": 7}
    train_briefly(model, z)
    assert AdapterConfig.read(leftmod.save_adapter(model, "third")).training == {}


def test_a_refusal_names_both_bases(base):
    leftmod.save_adapter(learned(leftmod.load_generator(base)), "a")
    save_base(Path("other"), tiny_generator(seed=1), None, {})
    with pytest.raises(ValueError, match=r"'tiny'.*'other'"):
        leftmod.load_adapter(leftmod.load_generator("other"), "a")


@pytest.mark.parametrize("wanted", [False, True])
def test_a_stored_task_can_be_loaded_to_train_on(wanted):
    leftmod.AdapterStore().save(learned(tiny_generator()), "default")
    model = leftmod.AdapterStore().load(tiny_generator(), "default", trainable=wanted)
    assert any(p.requires_grad for p in model.parameters()) == wanted


@pytest.mark.parametrize("task", ["con", "NUL", "com1.cats", "Aux .a"])
def test_the_name_of_a_windows_device_is_escaped_and_an_old_store_still_has_it(generator, task):
    store = leftmod.AdapterStore()
    folder = store.save(learned(generator, task), task)
    assert not ntpath.isreserved(folder.name) and ntpath.isreserved(task)
    assert store.tasks() == [task]
    folder.rename(store.path / task)
    assert leftmod.list_adapters(store.load_all(tiny_generator())) == [task]


def test_a_disk_that_ignores_case_does_not_lose_a_task_to_its_twin(generator, monkeypatch):
    store = leftmod.AdapterStore()
    kept = store.save(learned(generator, "Cat"), "Cat")
    for twin in ("cat", "CAT", "cAT"):  # As such a disk finds them, and lists only the first.
        kept.with_name(twin).symlink_to("Cat")
    listed = Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda p: (x for x in listed(p) if not x.is_symlink()))
    for mistake in (store.delete, lambda name: store.save(learned(generator, name), name, True)):
        with pytest.raises(ValueError, match="only in case"):
            mistake("cat")
    assert store.config("Cat").task == "Cat"


def test_a_misspelt_task_among_many_gets_a_short_message():
    for index in range(500):
        Path(f"adapters/{index}").mkdir(parents=True)
        Path(f"adapters/{index}/adapter_config.json").touch()
    with pytest.raises(FileNotFoundError, match="and 480 more") as error:
        leftmod.AdapterStore().config("nothing")
    assert len(str(error.value)) < 200


def test_tasks_of_other_ranks_layers_and_types_load_together():
    def build():
        torch.manual_seed(0)
        return torch.nn.ModuleList([torch.nn.Linear(3, 5), torch.nn.Linear(3, 3).double()])

    store, source = leftmod.AdapterStore("store"), build()
    kinds = [{}, {"rank": 2}, {"include": "1"}, {"additive": False}, {"activation": "tanh"}, {}]
    for task, options in zip("abcdef", kinds, strict=True):
        for factor in trainable(leftmod.wrap(source, task=task, **options)):
            factor.data.normal_()
        store.save(source, task)
    model = store.load_all(build())
    for task in "abcdef":
        assert_same(*(leftmod.adapter_state_dict(each, task) for each in (model, source)))


def test_a_loaded_task_pickles_no_larger_than_the_one_that_was_saved():
    store, source = leftmod.AdapterStore("store"), tiny_generator()
    for task in "ab":
        store.save(learned(source, task).requires_grad_(False), task)
    sizes = [len(pickle.dumps(each)) for each in (store.load_all(tiny_generator()), source)]
    assert sizes[0] < 1.1 * sizes[1]


@pytest.mark.parametrize("change", [lambda b: b[:-4], lambda b: b + bytes(4), lambda b: b[:60]])
def test_a_file_of_another_length_is_refused_after_its_whole_twin_was_read(saved, change):
    leftmod.load_adapter(tiny_generator(), "saved")
    WEIGHTS.write_bytes(change(WEIGHTS.read_bytes()))
    with pytest.raises(ValueError, match="Copy the adapter again"):
        leftmod.load_adapter(tiny_generator(), "saved")
