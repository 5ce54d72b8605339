"""Making a layer read its tensors through switches, by swapping its class for a subclass.

The subclass turns `weight` into a property. So the layer's own `forward` runs unchanged, a parent
that reads `layer.weight` sees the adapter too, and the base keeps its state dict keys.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

from torch import Tensor, nn

from leftmod.modulators import Modulator
from leftmod.switch import Switch

SUFFIX = "_left"  # The switch of `weight` is the submodule `weight_left`.
_WAS_TRAINABLE = "_left_was_trainable"
# Buffers that a forward pass in training mode updates: those of batch and instance norm, of
# spectral norm in both styles, and NVIDIA's mean style.
_STATISTICS = {"running_mean", "_u", "weight_u", "w_avg"}


class Injected(nn.Module):
    """What every swapped-in class has, ahead of the layer's own class."""

    plain_class: ClassVar[type[nn.Module]]
    injected: ClassVar[frozenset[str]]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle cannot name this class, and the layer's own `__reduce__` may rebuild the plain one.
        twin = object.__new__(self.plain_class)
        switches = {name + SUFFIX: switch for name, switch in switches_of(self).items()}
        children = {name: m for name, m in self._modules.items() if name not in switches}
        vars(twin).update(vars(self), _modules=children)
        build, arguments, state = (*twin.__reduce_ex__(protocol), None)[:3]
        return _rebuild, (build, arguments, self.injected), (state, switches)

    def __setstate__(self, pair: tuple[Any, dict[str, Switch]]) -> None:
        state, switches = pair
        if state is not None:
            self.plain_class.__setstate__(self, state)
        self._modules.update(switches)


def switches_of(layer: nn.Module) -> dict[str, Switch]:
    """Return a layer's own switches, by the name of the tensor that each one serves."""
    return {
        name.removesuffix(SUFFIX): child
        for name, child in layer._modules.items()
        if isinstance(child, Switch)
    }


def base_tensor(layer: nn.Module, name: str) -> Tensor:
    """Return the tensor as the layer would see it with no adapter."""
    if isinstance(descriptor := getattr(plain_class(layer), name, None), property):
        return descriptor.__get__(layer)  # A parametrization.
    if name in layer.__dict__:
        return layer.__dict__[name]  # Set by a hook, as old-style spectral and weight norm do.
    return layer._parameters[name] if name in layer._parameters else layer._buffers[name]  # type: ignore[return-value]


def plain_class(layer: nn.Module) -> type[nn.Module]:
    return layer.plain_class if isinstance(layer, Injected) else type(layer)


def attach(layer: nn.Module, name: str, switch: Switch) -> None:
    layer.add_module(name + SUFFIX, switch)
    _inject(layer, _injected(layer) | {name})
    if name in vars(layer):  # A hook's last result: with its graph, it could not be deep-copied.
        vars(layer)[name] = vars(layer)[name].detach()


def detach(layer: nn.Module, name: str) -> None:
    delattr(layer, name + SUFFIX)
    _inject(layer, _injected(layer) - {name})


def pin_to_eval(layer: nn.Module, pinned: bool) -> None:
    """Make a layer act as in eval mode whatever `train` is told, or let it go again."""
    names = _injected(layer)
    _inject(layer, names | {"training"} if pinned else names - {"training"})


def _injected(layer: nn.Module) -> frozenset[str]:
    return layer.injected if isinstance(layer, Injected) else frozenset()


def _inject(layer: nn.Module, names: frozenset[str]) -> None:
    plain: type = plain_class(layer)
    layer.__class__ = _subclass(plain, names) if names else plain


@cache
def _subclass(plain: type, names: frozenset[str]) -> type[nn.Module]:
    members = {name: _property(plain, name) for name in names}
    return type(
        plain.__name__, (Injected, plain), {"plain_class": plain, "injected": names, **members}
    )


def _property(plain: type[nn.Module], name: str) -> property:
    def read(layer: Any) -> Tensor | bool:
        if name == "training":
            return False
        return layer._modules[name + SUFFIX].forward(base_tensor(layer, name))

    def write(layer: nn.Module, value: Any) -> None:
        if isinstance(descriptor := getattr(plain, name, None), property):
            descriptor.__set__(layer, value)
        else:
            layer.__dict__[name] = value

    return property(read, write)


def _rebuild(build: Callable[..., nn.Module], arguments: Any, names: frozenset[str]) -> nn.Module:
    layer = build(*arguments)
    _inject(layer, names)
    return layer


def freeze(model: nn.Module) -> None:
    """Keep a base's parameters and running statistics as they are, until `thaw`."""
    modules = [module for module in model.modules() if not isinstance(module, Modulator)]
    for module in modules:  # All are noted before any is changed, since parameters may be tied.
        if trainable := [name for name, p in module.named_parameters("", False) if p.requires_grad]:
            vars(module).setdefault(_WAS_TRAINABLE, trainable)
    for module in modules:
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False).grad = None
        if any(name in _STATISTICS for name, _ in module.named_buffers(recurse=False)):
            pin_to_eval(module, True)


def thaw(model: nn.Module) -> None:
    for module in model.modules():
        trainable = vars(module).pop(_WAS_TRAINABLE, ())
        for name, parameter in module.named_parameters(recurse=False):
            if name in trainable:
                parameter.requires_grad_(True)
        pin_to_eval(module, False)
