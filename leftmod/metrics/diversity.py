"""How samples spread around the shots, by LPIPS. Each image is embedded once, and not kept."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from leftmod.metrics.features import in_float32

MAX_MEMBERS = 50
# A copy is nearer to a shot, or to its mirror image, than this share of the usual distance from a
# shot to its nearest other. With no two different shots, it is nearer than COPY_FLOOR.
COPY_SHARE, COPY_FLOOR = 1 / 3, 0.02
PIXELS_AT_ONCE = 2**16


class Clusters:
    """Assigns samples to their nearest shots. Images are [n, 3, h, w] in [-1, 1].

    LPIPS is a squared distance between embeddings, so a cluster's mean over its pairs follows from
    its members' sum and their sum of squares.
    """

    @in_float32()
    def __init__(self, embed: Callable[[Tensor], Tensor], shots: Tensor) -> None:
        self.embed, self.batch = embed, max(1, PIXELS_AT_ONCE // shots.shape[2:].numel())
        self.shots, self.mirrored = (
            torch.cat([embed(batch) for batch in x.split(self.batch)])
            for x in (shots, shots.flip(3))
        )
        apart = _distances(self.shots, self.shots).fill_diagonal_(torch.inf).amin(1).median()
        self.copy_limit = max(COPY_FLOOR, COPY_SHARE * float(apart.nan_to_num(posinf=0)))
        self.sums, self.squares = torch.zeros_like(self.shots), self.shots.new_zeros(len(shots))
        self.sizes = [0] * len(shots)
        self.nearest: list[int] = []
        self.gaps: list[float] = []
        self.copies = 0

    @in_float32()
    def add(self, images: Tensor) -> None:
        for embedded in map(self.embed, images.split(self.batch)):
            gaps, nearest = _distances(embedded, self.shots).min(1)
            closest = gaps.minimum(_distances(embedded, self.mirrored).amin(1))
            self.copies += int((closest < self.copy_limit).sum())
            self.nearest += nearest.tolist()
            self.gaps += gaps.tolist()
            for row, shot in zip(embedded, nearest.tolist(), strict=True):
                self.sizes[shot] += 1
                if self.sizes[shot] <= MAX_MEMBERS:
                    offset = row - self.shots[shot]  # Small numbers, whose sums lose little.
                    self.sums[shot] += offset
                    self.squares[shot] += offset.square().sum()

    def scores(self) -> dict[str, float]:
        """A cluster of fewer than two has no pairs: I-LPIPS leaves it out, and B-LPIPS adds 0."""
        sizes = torch.tensor(self.sizes).double()
        paired, n = sizes > 1, sizes.clamp(max=MAX_MEMBERS)
        scatter = self.squares.cpu() - self.sums.square().sum(1).cpu() / n
        means, shares = (2 * scatter / (n - 1))[paired].clamp(min=0), (sizes / sizes.sum())[paired]
        return {
            "lpips": sum(self.gaps) / len(self.gaps),
            "i_lpips": float(means.mean().nan_to_num()),
            "b_lpips": float(torch.special.entr(shares) @ means / torch.tensor(10).log()),
            "copy_rate": self.copies / len(self.gaps),
        }


@in_float32()
def mean_distances(embed: Callable[[Tensor], Tensor], sets: Sequence[Tensor]) -> Tensor:
    """Return [sets, sets]: the mean LPIPS over all pairs of an image from each of two sets."""
    means, scatters = [], []
    for images in sets:
        total, squares = torch.zeros(()), 0.0
        for embedded in map(embed, images[:MAX_MEMBERS].split(1)):
            total, squares = total + embedded[0], squares + float(embedded.square().sum())
        count = min(len(images), MAX_MEMBERS)
        means.append(total / count)
        scatters.append(squares / count - float(means[-1].square().sum()))
    centres, scatter = torch.stack(means), torch.tensor(scatters)
    return _distances(centres, centres).cpu() + scatter + scatter[:, None]


def hardest_order(embed: Callable[[Tensor], Tensor], sets: Sequence[Tensor]) -> list[int]:
    """From the first set of images, go each time to the farthest one left, by mean LPIPS."""
    gaps, order = mean_distances(embed, sets).tolist(), [0]
    while left := [index for index in range(len(sets)) if index not in order]:
        order.append(max(left, key=gaps[order[-1]].__getitem__))
    return order


def _distances(a: Tensor, b: Tensor) -> Tensor:
    squares = [torch.linalg.vector_norm(x, dim=1).square() for x in (a, b)]
    return (squares[0][:, None] + squares[1] - 2 * a @ b.T).clamp(min=0)
