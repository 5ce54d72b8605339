"""The learning-rate schedule that the recipes share."""


def trapezoid(progress: float, *, warm_up: float, start: float = 0.1, decay: float = 0.5) -> float:
    """Return the factor on a learning rate, at a share of the run from 0 to 1.

    It rises from `start` by one over each share `warm_up` of the run, holds at one, and falls to
    zero over the last share `decay`.
    """
    return min(1.0, start + progress / warm_up, (1 - progress) / decay)
