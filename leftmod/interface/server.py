"""Starting Gradio so that the page and its uploads stay private."""

import os
import re
import tempfile
from functools import cache
from typing import Any

from leftmod.utils.extras import optional

MAX_UPLOAD = "100mb"
# Galleries show every picture whole, and enlarge a small one without blurring it.
CSS = """
.pictures .grid-wrap { height: auto; min-height: 0; max-height: none; padding-top: 32px; }
.pictures .grid-container { grid-template: none / repeat(4, 1fr); grid-auto-rows: auto; }
#restyled .grid-container, #translations .grid-container { grid-template-columns: repeat(3, 1fr); }
.pictures img { image-rendering: pixelated; }
.pictures .empty { min-height: 80px; }
"""


def serve(app: Any, port: int | None = None, *, host: str = "127.0.0.1", **options: Any) -> Any:
    """Start an app with no public link and no fonts from the web, whatever the environment says.

    Args:
        app: What `leftmod.playground` returned.
        port: The port. By default Gradio finds a free one.
        host: The address to listen on.
        **options: Arguments of Gradio's `launch`.

    Returns:
        What Gradio's `launch` returns.

    Raises:
        OSError: The port is in use.

    Examples:
        >>> leftmod.interface.serve(leftmod.playground(generator))  # doctest: +SKIP
    """
    theme = gradio().themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])
    private = {
        "share": False,
        "ssr_mode": False,
        "mcp_server": False,
        "enable_monitoring": False,
        "run_history": False,
    }
    looks = {"theme": theme, "css": CSS, "footer_links": [], "max_file_size": MAX_UPLOAD}
    guard: dict[str, Any] = {"app_kwargs": {"middleware": [(_without_relay, (), {})]}}
    return app.launch(server_name=host, server_port=port, **private | looks | guard | options)


def _without_relay(app: Any) -> Any:
    """Gradio would fetch any public address for a visitor, and pass on the answer."""

    async def guarded(scope: dict[str, Any], receive: Any, send: Any) -> None:
        if re.search(r"/(file|proxy)[=/]\s*https?:", scope.get("path", ""), re.IGNORECASE):
            scope = scope | {"path": "/gradio_api/file=nothing"}  # Which it refuses.
        await app(scope, receive, send)

    return guarded


def gradio() -> Any:
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    os.environ.setdefault("GRADIO_TEMP_DIR", _uploads().name)  # Gradio serves all that is in it.
    return optional("gradio")


@cache
def _uploads() -> tempfile.TemporaryDirectory[str]:
    """Return a folder that only this user can read, and that goes when the process ends."""
    return tempfile.TemporaryDirectory(prefix="leftmod-")
