"""Tensors that depend only on a model's weights, computed once for inference: casts, folded norms, resized tables."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from segwright.common.torch_internals import get_weight_versions


class WeightCache:
    """Holds the results of `CachingModule.compute_once` for all submodules of `model`.

    It is used only inside `activate`, so that training, export and direct calls of the model read the weights.
    All passes that use one cache must have the same autocast dtype.
    """

    def __init__(self, model: nn.Module) -> None:
        self.is_active = False
        self.values: dict[Hashable, Any] = {}
        self._modules = list(model.modules())
        self._weight_versions: list[tuple[int, int]] = []
        for name, module in model.named_modules():
            if isinstance(module, CachingModule):
                module.weight_cache = self
                module.cache_name = name

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Use the cache in this context, which must disable gradients. It is cleared first if a weight has changed."""
        weight_versions = get_weight_versions(self._modules)
        if weight_versions != self._weight_versions:
            self.values.clear()
            self._weight_versions = weight_versions
        self.is_active = True
        try:
            yield
        finally:
            self.is_active = False


class CachingModule(nn.Module):
    """A module that can store derived weights in a `WeightCache`."""

    weight_cache: WeightCache | None = None
    cache_name = ""

    def compute_once[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()`, from the cache if one is active. It may depend only on the weights and on `key`."""
        cache = self.weight_cache
        if cache is None or not cache.is_active or self.training:
            return compute()
        full_key = (self.cache_name, key)
        if full_key not in cache.values:
            if torch.compiler.is_compiling():  # a graph reads the cache, and only an eager pass fills it
                return compute()
            cache.values[full_key] = compute()
        value: T = cache.values[full_key]
        return value


def cast_for_autocast(tensor: Tensor) -> Tensor:
    """Return `tensor` in the dtype to which autocast would convert it for a matrix product or a convolution."""
    device_type = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else tensor
