"""Writing frames as an animation."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

from PIL import Image

from leftmod.utils.extras import optional

Frames = Iterable[tuple[Image.Image, int]]  # Each with the number of ticks that it is shown for.


def write_pictures(frames: Frames, path: Path, fps: float, loop: bool) -> None:
    """Write a GIF, WebP or PNG."""
    (first, *rest), ticks = zip(*frames, strict=True)
    # A GIF plays once if it has no count, and the others if their count is one.
    plays = {"loop": 0} if loop else {} if path.suffix.lower() == ".gif" else {"loop": 1}
    durations = [round(1000 * each / fps) for each in ticks]
    first.save(path, save_all=True, append_images=rest, duration=durations, **plays)


def write_video(frames: Frames, path: Path, fps: float) -> None:
    """Write H.264 in an MP4 file, a frame at a time."""
    av = optional("av")
    with av.open(str(path), "w", "mp4", options={"movflags": "faststart"}) as video:
        stream = video.add_stream("h264", Fraction(fps).limit_denominator(1001), {"crf": "18"})
        for picture, ticks in frames:
            if not stream.codec_context.is_open:  # Players need even sides.
                stream.width, stream.height = (side + side % 2 for side in picture.size)
            for _ in range(ticks):
                video.mux(stream.encode(av.VideoFrame.from_image(picture)))
        video.mux(stream.encode())
