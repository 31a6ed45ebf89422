"""A model's compiled static part, and its replay as a CUDA graph."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from segwright.common.logging import log
from segwright.common.torch_internals import copy_with_dynamic_axes, flatten_tree, map_tensors
from segwright.models.ops.weight_cache import CachingModule

MAX_CUDA_GRAPHS = 16  # for one model; further input shapes run without a graph
WARMUP_COUNT = 2


class CompiledForward:
    """Calls `function` through `torch.compile`, and through CUDA graphs if `model` is on a GPU.

    Args:
        model: The module whose weights `function` reads.
        function: The static part of its forward pass.
        options: The arguments of `torch.compile`.
        captures_inference: Whether a predictor's passes are replayed from CUDA graphs.
        captures_training: Whether the forward and the backward pass of training are.
    """

    def __init__(
        self,
        model: CachingModule,
        function: Callable[..., Any],
        options: Mapping[str, Any],
        *,
        captures_inference: bool,
        captures_training: bool,
    ) -> None:
        self._model = model
        self._parameters = list(model.parameters())
        self._function = function
        self._compiled = torch.compile(function, **options)
        # A user's choice of a backend or a mode stays as it is: some of them capture graphs themselves.
        uses_defaults = options.get("backend", "inductor") == "inductor" and not {"mode", "options"} & options.keys()
        can_capture = uses_defaults and all(parameter.is_cuda for parameter in self._parameters)
        self._captures_inference = can_capture and captures_inference
        self._captured_training = None
        if can_capture and captures_training:
            self._captured_training = torch.compile(function, mode="reduce-overhead", **options)
        self._parameters_without_gradient: list[Tensor] = []  # at the start of the previous training pass

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        if self._captured_training and model.training and torch.is_grad_enabled():
            self._copy_accumulated_gradients()
            torch.compiler.cudagraph_mark_step_begin()
            return map_tensors(torch.clone, self._captured_training(*args, **kwargs))
        if model.training or model.weight_cache is None or not model.weight_cache.is_active:
            return self._compiled(*args, **kwargs)
        model.compute_once("eager pass", partial(self._fill_weight_cache, args, kwargs))
        if not self._captures_inference:
            return self._compiled(*args, **kwargs)
        with torch.cuda.device(self._parameters[0].device):
            # The graphs read the cached weights, so they are discarded together.
            return model.compute_once("CUDA graphs", lambda: CudaGraphs(self._compiled)).run(args, kwargs)

    def _fill_weight_cache(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._function(*args, **kwargs)

    def _copy_accumulated_gradients(self) -> None:
        """A step's first gradients are outputs of the backward graph, which the next micro-batch would overwrite."""
        for parameter in self._parameters_without_gradient:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()
        self._parameters_without_gradient = [parameter for parameter in self._parameters if parameter.grad is None]


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any


class CudaGraphs:
    """Runs a function without gradients from one CUDA graph for each set of input shapes.

    Unlike `mode="reduce-overhead"`, it works in any thread, and its results stay valid after the next call.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._captures: dict[Hashable, _Capture] = {}
        self._has_capture_failed = False
        # One graph runs at a time, so they can share memory. That needs the same pool and the same stream.
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return `function(*args, **kwargs)`. All tensors must be on the current device."""
        leaves = flatten_tree((args, kwargs))
        key = (*kwargs, *((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves))
        if key not in self._captures and len(self._captures) < MAX_CUDA_GRAPHS and not self._has_capture_failed:
            self._capture_graph(key, *map_tensors(copy_with_dynamic_axes, (args, kwargs)))
        if key not in self._captures:
            return self._function(*args, **kwargs)
        graph, inputs, outputs = self._captures[key]
        for target, source in zip(inputs, _select_tensors(leaves), strict=True):
            target.copy_(source)
        graph.replay()
        return map_tensors(torch.clone, outputs)

    def _capture_graph(self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        graph = torch.cuda.CUDAGraph()
        # Autocast frees its cached casts when its context ends, so a graph must not read them.
        autocast = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
        # The stream's context includes the capture, which does not restore the current stream if it fails.
        with autocast, torch.cuda.stream(self._stream):
            for _ in range(WARMUP_COUNT):
                self._function(*args, **kwargs)
            try:
                # Other threads, such as a loader's, may use the device during the capture.
                with torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="thread_local"):
                    outputs = self._function(*args, **kwargs)
            except RuntimeError as error:
                self._has_capture_failed = True
                cause = str(error).strip().partition("\n")[0]
                log.warning(f"Running without CUDA graphs, since their capture failed: {cause}")
                return
        self._captures[key] = _Capture(graph, _select_tensors(flatten_tree((args, kwargs))), outputs)


def _select_tensors(leaves: list[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]
