"""A command that is killed, or finds the disk full, leaves whole files and can be run again."""

import resource
import signal
import sys
from pathlib import Path

import pytest

import leftmod
from leftmod.formats.pipelines import from_pipeline, write_pipeline
from tests import faults
from tests.helpers import learned, run, tiny_pipeline

ROOM = 200  # Bytes. Every picture and model here is larger.
COMMANDS = [
    "generate --task t --count 3 --out out",
    "morph --task t --count 2 --frames 2 --out out/a.gif",
    "restyle {shots}/00000.png --task t --steps 1 --force --out out",
    "export --task t --out out/a.pt",
    "export --base ldm --out out",
]


def short_of_room(arguments, folder, killed):
    """The system either stops a process in the middle of a write, or fails the write."""
    pytest.MonkeyPatch().chdir(folder)
    sys.dont_write_bytecode = True
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (ROOM, ROOM))
    sys.exit(3 if "Free some space" in run(*arguments).stderr else 0)


def visible():
    files = (path for path in Path("out").rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if "/." not in path.as_posix()}


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process")
@pytest.mark.parametrize("command", COMMANDS)
def test_an_output_is_old_or_new_and_whole(command, base, shots):
    def suffer(*more, killed):
        given = ([*arguments, *more], Path.cwd(), killed)
        (process := faults.processes.Process(target=short_of_room, args=given)).start()
        process.join(60)
        assert process.exitcode == (-signal.SIGXFSZ if killed else 3)

    arguments = command.format(shots=shots).split()
    leftmod.AdapterStore().save(learned(leftmod.load_generator(base), "t"), "t")
    write_pipeline(from_pipeline(tiny_pipeline()), Path("ldm"))
    Path("out").mkdir()
    suffer(killed=True)
    assert not visible()
    assert run(*arguments).exit_code == 0
    old = visible()
    for killed in (True, False):
        suffer("--overwrite", killed=killed)
        assert old and visible() == old
