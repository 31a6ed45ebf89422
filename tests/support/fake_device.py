"""Run scripts on a fake accelerator, whose tensors are stored on the CPU.

    python fake_device.py DEVICE_TYPE REPORT.json '[["train/esr.py", ...], ["-m", "evaluate", ...]]'

The scripts take every branch that is meant for a GPU, and fail as with CUDA when an operation mixes devices. The report
lists each training step's host synchronizations and uploaded bytes. CUDA's kernels are not tested.

DEVICE_TYPE is `fake`, or `cuda` for CUDA's own autocast rules, without backward passes. That needs a CUDA build.
"""

import json
import os
import runpy
import sys
from collections import Counter
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

# The host reads the size or the value of their result.
SYNCHRONIZING_OPERATORS = {
    "_local_scalar_dense",
    "_unique2",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "unique_consecutive",
}
INDEXING_OPERATORS = {"index", "index_put", "index_put_", "_index_put_impl_"}  # accept indices on the host


class FakeBackend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def device(self, device):
        return torch.device("cpu")


if sys.argv[1] == "fake":
    _setup_privateuseone_for_python_backend("fake", FakeBackend())
DEVICE = torch.device(sys.argv[1], 0)


class DeviceTensor(torch.Tensor):
    """Wraps a CPU tensor and reports `DEVICE` as its device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor):
        layout = cpu_tensor.shape, cpu_tensor.stride(), cpu_tensor.storage_offset()
        wrapper = cls._make_wrapper_subclass(cls, *layout, dtype=cpu_tensor.dtype, device=DEVICE)
        wrapper.cpu_tensor = cpu_tensor
        return wrapper

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"DeviceTensor({self.cpu_tensor})"

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return dispatch_mode.__torch_dispatch__(function, types, args, kwargs)


def unwrap_value(value):
    if isinstance(value, DeviceTensor):
        return value.cpu_tensor
    if isinstance(value, torch.device) and value.type == DEVICE.type:
        return torch.device("cpu")
    return value


def wrap_value(value):
    return DeviceTensor(value) if isinstance(value, torch.Tensor) else value


class FakeDeviceMode(TorchDispatchMode):
    """Runs the fake device's operators on the CPU, and counts synchronizations and uploads."""

    def __init__(self):
        super().__init__()
        self.sync_counts = Counter()  # by the calling module and function
        self.uploaded_bytes = Counter()  # by dtype

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        target_device = kwargs.get("device") or (args[0].device if name == "copy_" else None)
        has_device_input = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
        has_device_output = target_device.type == DEVICE.type if target_device else has_device_input
        if not (has_device_input or has_device_output):
            return function(*args, **kwargs)
        if function.namespace == "segwright":  # the custom operators also select their implementation by device
            with self:
                return torch._library.custom_ops.OPDEFS[function._name]._init_fn(*args, **kwargs)
        if name in ("_to_copy", "copy_"):
            self.record_copy(name, args, kwargs, has_device_output)
        else:
            self.check_operator(name, args, tensors)

        cpu_function = torch.ops.aten.convolution.default if name == "convolution_overrideable" else function
        result = cpu_function(*tree_map(unwrap_value, args), **tree_map(unwrap_value, kwargs))
        if result is None or not has_device_output:
            return args[0] if name == "copy_" else result
        return return_and_correct_aliasing(function, args, kwargs, tree_map(wrap_value, result))

    def record_sync(self):
        frame = sys._getframe()
        while frame.f_back and not frame.f_globals["__name__"].startswith("segwright."):
            frame = frame.f_back
        self.sync_counts[f"{Path(frame.f_code.co_filename).stem}.{frame.f_code.co_name}"] += 1

    def record_copy(self, name, args, kwargs, has_device_output):
        source = args[1] if name == "copy_" else args[0]
        if isinstance(source, DeviceTensor) == has_device_output:
            return
        if has_device_output:
            self.uploaded_bytes[str(source.dtype)] += source.nbytes
        if not (kwargs.get("non_blocking") or args[2:] == (True,)):
            self.record_sync()

    def check_operator(self, name, args, tensors):
        """Reject host tensors where CUDA does, and record a synchronization where CUDA has one."""
        indices = [index for index in args[1] if index is not None] if name in INDEXING_OPERATORS else []
        host_ids = {
            id(tensor) for tensor in tensors if not isinstance(tensor, DeviceTensor) and tensor.ndim and tensor.numel()
        }
        has_only_host_indices = (
            name in INDEXING_OPERATORS and isinstance(args[0], DeviceTensor) and host_ids <= set(map(id, indices))
        )
        is_factory = name.endswith("_like") or name.startswith("new_")
        if host_ids and not has_only_host_indices and not is_factory:
            raise RuntimeError(f"{name}: expected all tensors on {DEVICE}, got {len(host_ids)} on the CPU")
        if name in SYNCHRONIZING_OPERATORS or host_ids or any(index.dtype == torch.bool for index in indices):
            self.record_sync()


def run_gru_cell(cell, x, hidden=None):
    """On an accelerator, PyTorch calls a fused kernel that the CPU lacks."""
    if hidden is None:
        hidden = x.new_zeros(len(x), cell.hidden_size)
    input_reset, input_update, input_new = (x @ cell.weight_ih.T + cell.bias_ih).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = (hidden @ cell.weight_hh.T + cell.bias_hh).chunk(3, 1)
    candidate = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return torch.lerp(candidate, hidden, (input_update + hidden_update).sigmoid())


def run_lstm_cell(cell, x, state=None):
    """See `run_gru_cell`."""
    hidden, memory = state or [x.new_zeros(len(x), cell.hidden_size)] * 2
    gates = x @ cell.weight_ih.T + cell.bias_ih + hidden @ cell.weight_hh.T + cell.bias_hh
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    memory = forget_gate.sigmoid() * memory + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * memory.tanh(), memory


def run_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False):
    """PyTorch's function reads the GPU's properties to select a kernel."""
    assert (attn_mask, dropout_p, is_causal) == (None, 0.0, False)
    return (query @ key.mT * query.shape[-1] ** -0.5).softmax(-1) @ value


def assign_zero_gradients(accelerator, _loss):
    """Replaces the backward pass, for which the autograd engine needs a CUDA context."""
    (model,) = accelerator._models
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None


def patch_cuda():
    """Replace the functions that need a CUDA driver."""
    create_like = torch.empty_like
    os.environ["SEGWRIGHT_KERNELS"] = "torch"
    torch._C._ensureCUDADeviceGuardSet()
    torch.backends.cudnn.enabled = False
    torch.cuda._lazy_init = lambda: None
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    torch.cuda.is_bf16_supported = lambda *_, **__: True
    torch.cuda.get_device_capability = lambda _=None: (9, 0)
    torch.cuda.max_memory_allocated = lambda _=None: 0
    torch.empty_like = lambda *args, pin_memory=False, **kwargs: create_like(*args, **kwargs)
    torch.nn.functional.scaled_dot_product_attention = run_attention
    Accelerator.backward = assign_zero_gradients


def patch_torch():
    """Replace the functions that do not reach the dispatch mode on a Python backend."""
    create_cpu_tensor = torch.tensor

    def create_tensor(values, *, device=None, **options):
        tensor = create_cpu_tensor(values, **options)
        return tensor if device is None else tensor.to(device)

    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.nn.GRUCell.forward = run_gru_cell
    torch.nn.LSTMCell.forward = run_lstm_cell
    torch.tensor = create_tensor
    torch.Tensor.new_tensor = lambda self, values: create_tensor(values, dtype=self.dtype, device=self.device)


def main():
    from segwright.evaluate.app import app
    from segwright.train.engine.run import Run

    update_weights = Run.update_weights
    step_reports = []

    def update_and_report(*args, **kwargs):
        update_weights(*args, **kwargs)
        step_reports.append(
            {"sync_counts": dict(dispatch_mode.sync_counts), "uploaded_bytes": dict(dispatch_mode.uploaded_bytes)}
        )
        dispatch_mode.sync_counts.clear()
        dispatch_mode.uploaded_bytes.clear()

    os.environ["ACCELERATE_TORCH_DEVICE"] = str(DEVICE)
    patch_torch()
    if DEVICE.type == "cuda":
        patch_cuda()
    Run.update_weights = update_and_report
    report_path, commands = sys.argv[2:]
    for arguments in json.loads(commands):
        sys.argv = arguments
        AcceleratorState._reset_state(reset_partial_state=True)
        try:
            with dispatch_mode:
                if arguments[0] == "-m":
                    app(arguments[1:])
                else:
                    runpy.run_path(arguments[0], run_name="__main__")
        except SystemExit as exit_request:
            if exit_request.code:
                raise
    Path(report_path).write_text(json.dumps(step_reports))


dispatch_mode = FakeDeviceMode()
if __name__ == "__main__":
    main()
