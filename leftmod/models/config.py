"""The bounds on a network's config, which are checked when it is read from a file.

Layers are built before they are compared with the weights, so their number must be bounded.
"""

from typing import Annotated

from msgspec import Meta

from leftmod.utils.limits import MAX_LAYERS

Size = Annotated[int, Meta(ge=0, le=2**31)]
Sizes = Annotated[tuple[Size, ...], Meta(max_length=MAX_LAYERS)]
Depth = Annotated[int, Meta(ge=0, le=MAX_LAYERS)]
