"""Ways to learn one task after another: LeFT, and the baselines that it is compared with."""

from torch import nn

from leftmod.adapters import adapted_part, set_adapter, wrap
from leftmod.backbones import backbone_of
from leftmod.injection import freeze
from leftmod.settings import TrainSettings
from leftmod.training import Recipe
from leftmod.utils.extras import optional

LORA_RATE = 0.001


class Method:
    """LeFT: an adapter for each task."""

    rate: float | None = None  # In place of the recipe's rates, which suit LeFT's factors.

    def __init__(self, model: nn.Module, settings: TrainSettings) -> None:
        self.model, self.settings = model, settings

    def begin(self, task: str) -> None:
        """Leave trainable only what learns this task."""
        wrap(self.model, task=task, **self.settings.design)

    def activate(self, task: str) -> None:
        set_adapter(self.model, task)

    def adjust(self, recipe: Recipe) -> None:
        own = set(self.model.parameters())
        for group in (group for each in recipe.optimizers for group in each.param_groups):
            if self.rate and own.intersection(group["params"]):
                group["lr"] = self.settings.learning_rate or self.rate


class FineTuning(Method):
    """Every weight learns every task, starting from where the last one left it."""

    def __init__(self, model: nn.Module, settings: TrainSettings) -> None:
        super().__init__(model, settings)
        self.rate = backbone_of(model).fine_tuning_rate

    def begin(self, task: str) -> None:
        self.model.requires_grad_(False)
        adapted_part(self.model).requires_grad_()

    def activate(self, task: str) -> None:
        pass


class LoRA(Method):
    """PEFT's LoRA for each task, of the same rank, on every layer that it supports."""

    rate = LORA_RATE

    def __init__(self, model: nn.Module, settings: TrainSettings) -> None:
        super().__init__(model, settings)
        self.peft, self.part = optional("peft"), adapted_part(model)
        self.names: dict[str, str] = {}  # PEFT's must be fit for modules.
        kinds = nn.Conv2d | nn.Linear
        self.layers = [
            name for name, layer in self.part.named_modules() if isinstance(layer, kinds)
        ]
        if not self.layers:
            raise ValueError(
                f"PEFT's LoRA fits no layer of a {type(model).__name__}. Leave it out."
            )

    def begin(self, task: str) -> None:
        self.names[task] = f"task{len(self.names)}"
        rank = self.settings.rank
        config = self.peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=self.layers)
        self.peft.inject_adapter_in_model(config, self.part, self.names[task])
        freeze(self.model)  # Its norms' statistics too, which all tasks share.
        self.activate(task)

    def activate(self, task: str) -> None:
        for layer in self.part.modules():
            if isinstance(layer, self.peft.tuners.lora.LoraLayer):
                layer.set_adapter(self.names[task])


METHODS = {"left": Method, "finetune": FineTuning, "lora": LoRA}
