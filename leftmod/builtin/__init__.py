"""The bases and ten-shot tasks that ship in the package. CREDITS.md names their sources."""

from pathlib import Path

DEFAULT_BASE = "portraits"
_HERE = Path(__file__).parent
BASES = {DEFAULT_BASE: _HERE / "bases" / DEFAULT_BASE}
TASKS = {path.name: path for path in sorted((_HERE / "tasks").iterdir()) if path.is_dir()}
