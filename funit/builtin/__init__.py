"""The translator that ships in the package, and pictures to try it on. See CREDITS.md."""

from pathlib import Path

DEFAULT_MODEL = "avatars"
_HERE = Path(__file__).parent
MODELS = {DEFAULT_MODEL: _HERE / "models" / DEFAULT_MODEL}
CONTENT = _HERE / "content"
LOOKS = {path.name: path for path in sorted(_HERE.glob("looks/*/"))}
