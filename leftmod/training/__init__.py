"""The one training loop. A recipe says what a step computes, and the loop does the rest."""

from leftmod.training.loop import fit
from leftmod.training.progress import Callback, Progress
from leftmod.training.recipe import Losses, Recipe
from leftmod.training.step import Step

__all__ = ["Callback", "Losses", "Progress", "Recipe", "Step", "fit"]
