"""The shape of a translator."""

from dataclasses import dataclass

from leftmod.models.config import Depth, Size


@dataclass(frozen=True)
class TranslatorConfig:
    """The defaults are the paper's."""

    resolution: Size = 128  # Pixels a side in training.
    width: Size = 64  # Channels at full size.
    content_downs: Depth = 3
    class_downs: Depth = 4
    blocks: Depth = 2  # Residual blocks in the content encoder, and as many in the decoder.
    code_dim: Size = 64
    mlp_width: Size = 256
    mlp_depth: Depth = 3
    # Normalise the upsampling layers' channels together, as MUNIT does. One by one, they lose the
    # colours that AdaIN has set, and the decoder is slow to find a way round.
    joint_norm: bool = False
    # The length of the pose. With one, the networks are those of `compact.py`, which take no notice
    # of the halvings, `mlp_depth` or `joint_norm`.
    pose_dim: Size = 0

    @property
    def widths(self) -> list[int]:
        """The content's channels, from full size down."""
        return [self.width << level for level in range(self.content_downs + 1)]
