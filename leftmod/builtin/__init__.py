"""The bases and ten-shot tasks that ship in the package. CREDITS.md names their sources."""

from pathlib import Path

DEFAULT_BASE = "portraits"
_HERE = Path(__file__).parent
BASES = {DEFAULT_BASE: _HERE / "bases" / DEFAULT_BASE}
TASKS = {path.name: path for path in sorted((_HERE / "tasks").iterdir()) if path.is_dir()}
# NVIDIA's bases that go by a name, each with its path on their server.
_ADA = "stylegan2-ada-pytorch/pretrained/transfer-learning-source-nets"
NAMED = {
    "ffhq256": f"{_ADA}/ffhq-res256-mirror-paper256-noaug.pkl",
    "ffhq512": f"{_ADA}/ffhq-res512-mirror-stylegan2-noaug.pkl",
    "ffhq1024": f"{_ADA}/ffhq-res1024-mirror-stylegan2-noaug.pkl",
    "celebahq256": f"{_ADA}/celebahq-res256-mirror-paper256-kimg100000-ada-target0.5.pkl",
    "lsundog256": f"{_ADA}/lsundog-res256-paper256-kimg100000-noaug.pkl",
    "church256": "stylegan2/networks/stylegan2-church-config-f.pkl",
    "car512": "stylegan2/networks/stylegan2-car-config-f.pkl",
}
