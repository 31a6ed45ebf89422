"""`CudaGraphs` on the CPU, with graphs that record operators and repeat them on the same memory."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from segwright.models.ops.compilation import CudaGraphs
from support.workloads import create_workload


class RecordedGraph(TorchDispatchMode):
    """Replaces `torch.cuda.CUDAGraph`, and is also the context of its capture."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = function(*args, **(kwargs or {}))
        self.calls.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        for function, args, kwargs, result in self.calls:
            for target, source in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if target.data_ptr() != source.data_ptr():
                    target.copy_(source)


@pytest.fixture(autouse=True)
def _replace_cuda_functions(monkeypatch):
    for name in ("graph_pool_handle", "Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, *_, **__: graph)


@torch.no_grad()
def test_replay_reads_new_inputs_and_keeps_earlier_results():
    model = create_workload("esr").model.eval()
    function = Mock(wraps=model.forward_static)
    graphs = CudaGraphs(function)
    windows = torch.poisson(torch.full((4, 1, 3, 2, 8, 16), 0.5))
    actual = [model.forward_static(windows[0])]
    expected = [model.forward_static(windows[0])]
    for step_windows in windows[1:]:
        actual.append(graphs.run((step_windows, actual[-1][1]), {"clipped": False}))
        expected.append(model.forward_static(step_windows, expected[-1][1], clipped=False))
    assert_close(actual, expected)
    assert function.call_count == 3  # two warm-up calls and the capture


def test_failed_capture_falls_back_with_one_warning(monkeypatch):
    log = Mock()
    monkeypatch.setattr("segwright.models.ops.compilation.log", log)
    graphs = CudaGraphs(lambda x: x * x.sum().item())
    for size in (2, 3, 2):
        assert graphs.run((torch.ones(size),), {}).tolist() == [size] * size
    log.warning.assert_called_once()
