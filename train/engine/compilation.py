"""Accelerate's `--dynamo_backend`, applied to the network's static part."""

from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from torch import nn
from torch.optim import Optimizer

from segwright.common.torch_internals import disable_ddp_graph_splitting
from segwright.models.spec import TaskModel


def prepare_and_compile(
    accelerator: Accelerator, network: TaskModel, optimizer: Optimizer
) -> tuple[nn.Module, Optimizer]:
    """Return the result of `accelerator.prepare`, with `network` compiled in place so that validation shares it.

    Accelerate would compile a wrapper around all of `forward`, whose data-dependent shapes break the graph.
    """
    plugin = accelerator.state.dynamo_plugin
    backend = plugin.backend
    if backend != DynamoBackend.NO:
        disable_ddp_graph_splitting()  # each subgraph would compile its repeated blocks again
        network.compile_static(**plugin.to_kwargs())
    plugin.backend = DynamoBackend.NO
    try:
        model, optimizer = accelerator.prepare(network, optimizer)
    finally:
        plugin.backend = backend
    return model, optimizer
