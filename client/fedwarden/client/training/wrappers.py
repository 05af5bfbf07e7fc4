"""Modules that only wrap another: those of torch.compile, DataParallel and Opacus."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

# By class, the attribute that holds the wrapped module.
_WRAPPED = {
    "OptimizedModule": "_orig_mod",
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "AbstractGradSampleModule": "_module",
}


def _attribute(module: nn.Module | None) -> str | None:
    return next(
        (_WRAPPED[c.__name__] for c in type(module).__mro__ if c.__name__ in _WRAPPED), None
    )


def unwrapped(model: nn.Module) -> nn.Module:
    return unwrapped(getattr(model, name)) if (name := _attribute(model)) else model


def plain_name(model: nn.Module, name: str) -> str:
    """A tensor's or module's name as it would be with no wrapper, at any depth."""
    module: nn.Module | None = model
    kept = []
    for part in name.split("."):
        if part != _attribute(module):
            kept.append(part)
            module = None if module is None else unwrapped(module)
        module = None if module is None else module._modules.get(part)
    return ".".join(kept)


@contextmanager
def plainly(model: nn.Module) -> Iterator[None]:
    """Run the model uncompiled, so that hooks see it, and without Opacus's own hooks."""
    with ExitStack() as undo:
        if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled, and it is slow to load.
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            if _attribute(module) == "_module" and getattr(module, "hooks_enabled", False):
                module.disable_hooks()  # type: ignore[operator]
                undo.callback(module.enable_hooks)  # type: ignore[arg-type]
        yield
