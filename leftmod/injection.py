"""Making a layer read its tensors through switches, by swapping its class for a subclass.

The subclass turns `weight` into a property. So the layer's own `forward` runs unchanged, a parent
that reads `layer.weight` sees the adapter too, and the base keeps its state dict keys.

`layer.weight` is the value that the layer computes with, and under a task it is read-only. The
stored parameter is in `parameters()` and `state_dict()`.
"""

import inspect
import math
from collections.abc import Callable, Iterable
from functools import cache, wraps
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function
from torch.utils.checkpoint import checkpoint

import leftmod
from leftmod.modulators import Modulator
from leftmod.switch import Switch, compute
from leftmod.utils import private
from leftmod.utils.read_only import REFUSAL, unguarded
from leftmod.utils.wrappers import is_peft

# These shard, prune, move and offload parameters, and read `layer.weight` only to put it back.
_STORAGE_MANAGERS = ("torch.distributed.fsdp.", "torch.nn.utils.prune.", "accelerate.")
_REPARAMETRISERS = (
    "torch.nn.utils.parametrize.register_parametrization",
    "torch.nn.utils.weight_norm.apply",
)
SUFFIX = "_left"  # The switch of `weight` is the submodule `weight_left`.
_WIDE = 2**16  # Weights, below which forming the adapted one is as fast.
_NARROW = 512  # Inputs of a linear layer, below which its products cost little beside its output.
_LARGE = 2**19  # Weights, below which keeping the adapted one costs little memory.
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

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Refuse a new weight under a task. Made from the adapted one, it would apply it twice."""
        switch, stored = switches_of(self).get(name), self._parameters.get(name, param)
        if switch and param is not stored and switch.choice().modulators:
            caller = _caller()
            if not (caller.startswith(_STORAGE_MANAGERS) or caller.endswith("_from_state_dict")):
                raise RuntimeError(REFUSAL)
        super().register_parameter(name, param)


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
    return nn.Module.__getattr__(layer, name)  # type: ignore[return-value]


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


def _injected(layer: nn.Module) -> frozenset[str]:
    return layer.injected if isinstance(layer, Injected) else frozenset()


def _inject(layer: nn.Module, names: frozenset[str]) -> None:
    plain: type = plain_class(layer)
    layer.__class__ = _subclass(plain, names) if names else plain


@cache
def _subclass(plain: type, names: frozenset[str]) -> type[nn.Module]:
    members = {name: _OVERRIDES.get(name) or _property(plain, name) for name in names}
    if "weight" in names and getattr(plain, "forward", None) is nn.Linear.forward:
        members["forward"] = _linear
    if "weight" in names and getattr(plain, "forward", None) is nn.Conv2d.forward:
        members["forward"] = _convolution
    members |= {"plain_class": plain, "injected": names, "__module__": plain.__module__}
    return type(plain.__name__, (Injected, plain), members | {"__init__": _plain_init(plain)})


def _plain_init(plain: Any) -> Callable[..., None]:
    """Make `type(layer)(...)` a plain layer. PEFT builds a convolution's LoRA so."""

    @wraps(plain.__init__)
    def build(layer: nn.Module, *arguments: Any, **options: Any) -> None:
        layer.__class__ = plain
        plain.__init__(layer, *arguments, **options)

    return build


def _caller() -> str:
    """Name the module and the function that get or set a layer's attribute."""
    frame: Any = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
    while frame.f_code.co_name == "__setattr__":
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"


def _property(plain: type[nn.Module], name: str) -> property:
    def read(layer: Any) -> Tensor | bool:
        if name == "training":
            return False
        base = base_tensor(layer, name)
        caller = "" if torch.compiler.is_dynamo_compiling() else _caller()
        if caller.startswith(_STORAGE_MANAGERS):
            return base
        if caller in _REPARAMETRISERS:
            raise RuntimeError("That would drop the layer's adapters. Call it before leftmod.wrap.")
        return layer._modules[name + SUFFIX].forward(base, private.is_sharded(layer))

    def write(layer: nn.Module, value: Any) -> None:
        if isinstance(descriptor := getattr(plain, name, None), property):
            descriptor.__set__(layer, value)
        else:
            layer.__dict__[name] = value

    return property(read, write)


def _linear(layer: Any, input: Tensor) -> Tensor:
    y = _at_rank_one(layer, input, layer.in_features, layer.out_features)
    return nn.Linear.forward(layer, input) if y is None else y


def _at_rank_one(layer: Any, input: Tensor, inputs: int, outputs: int) -> Tensor | None:
    """Run a layer, channels last, if it can train in two matrix products in place of three."""
    wide = inputs * outputs >= _WIDE
    if not (wide and torch.is_grad_enabled()) or private.is_sharded(layer) or input.is_nested:
        return None
    choice = layer._modules["weight" + SUFFIX].choice()
    # That keeps the output for the backward pass, which here would dwarf a formed weight.
    long = inputs < _NARROW and input.numel() > 8 * inputs**2
    if long or choice.strengths is not None or [m.design.rank for m in choice.modulators] != [1]:
        return None
    modulator = choice.modulators[0]
    if not modulator.m_in.requires_grad or "_hf_hook" in modulator.__dict__:
        return None
    weight = base_tensor(layer, "weight")  # Once, since a parametrization computes it.
    if weight.dtype.itemsize == 1:
        return None
    return modulator.linear(input, weight, unguarded(layer.bias))


def _convolution(layer: Any, input: Tensor) -> Tensor:
    """Form a large weight again in the backward pass, rather than keep it until then.

    A checkpoint stops recomputing once it has the convolution's inputs, so that is not repeated.
    """
    form = layer.kernel_size, layer.stride, layer.padding, layer.groups
    pointwise = form == ((1, 1), (1, 1), (0, 0), 1) and input.ndim == 4 and input.stride(1) == 1
    if pointwise and type(layer)._conv_forward is nn.Conv2d._conv_forward:
        y = _at_rank_one(layer, input.movedim(1, 3), layer.in_channels, layer.out_channels)
        if y is not None:
            return y.movedim(3, 1)
    large = layer.in_channels * layer.out_channels * math.prod(layer.kernel_size) >= _LARGE
    if not (large and torch.is_grad_enabled()):
        return nn.Conv2d.forward(layer, input)
    # A function mode would not be there for the recomputation.
    if private.is_eager() and not (private.is_sharded(layer) or has_torch_function((input,))):
        choice = layer._modules["weight" + SUFFIX].choice()
        if choice.modulators and choice.kept is None and "_hf_hook" not in layer.__dict__:
            # Casting hooks replace the parameters' data before the backward pass.
            stored: tuple[Any, ...] = base_tensor(layer, "weight"), layer.bias
            base, bias = (x if x is None or x.requires_grad else x.detach() for x in stored)

            def convolve(x: Tensor) -> Tensor:
                return layer._conv_forward(x, compute(base, choice), bias)

            return checkpoint(convolve, input, use_reentrant=False, preserve_rng_state=False)
    return nn.Conv2d.forward(layer, input)


def _save_pretrained(model: Any, *arguments: Any, **options: Any) -> Any:
    """Save the model with its active task baked in, since `from_pretrained` would drop factors."""
    if options.get("state_dict") is not None:
        raise ValueError("A state dict would save the base alone. Leave it out, or merge first.")
    return leftmod.merge(model).save_pretrained(*arguments, **options)


def _fuse_projections(attention: Any, *arguments: Any, **options: Any) -> Any:
    require_unfused(attention, filter(switches_of, attention.children()))
    return attention.plain_class.fuse_projections(attention, *arguments, **options)


def require_unfused(attention: nn.Module, adapted: Iterable[nn.Module]) -> None:
    """diffusers' fused attention computes with a copy of its projections, which has no switch."""
    if not set(attention.children()).isdisjoint(adapted):
        raise ValueError(
            "Fused attention bypasses the adapters of its projections. Leave it unfused, "
            "or call fuse_qkv_projections on leftmod.merge(model)."
        )


def is_fused(module: Any) -> bool:
    # The older attention keeps its flag when it is unfused, and only changes its processor.
    return vars(module).get("fused_projections", False) and (
        hasattr(module, "unfuse_projections") or "Fused" in type(module.processor).__name__
    )


_OVERRIDES: dict[str, Any] = {
    "save_pretrained": _save_pretrained,
    "fuse_projections": _fuse_projections,
}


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
        names = {n for n in _OVERRIDES if hasattr(type(module), n) and not is_peft(module)}
        if not _STATISTICS.isdisjoint(n for n, each in module._buffers.items() if each is not None):
            names.add("training")  # It acts as in eval mode, whatever `train` is told.
        if names:
            _inject(module, _injected(module) | names)


def thaw(model: nn.Module) -> None:
    for module in model.modules():
        trainable = vars(module).pop(_WAS_TRAINABLE, ())
        for name, parameter in module.named_parameters(recurse=False):
            if name in trainable:
                parameter.requires_grad_(True)
        if isinstance(module, Injected):
            _inject(module, module.injected - {"training", *_OVERRIDES})
