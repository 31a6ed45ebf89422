"""Time deformable attention and Res16UNet34C on a GPU, next to the installed peers, and print a Markdown table.

    python benchmarks/gpu_sparse.py [CASE ...] [--dry-run]

deformops, spconv and spconv-triton are timed if they can be imported. The network's times include the neighbor search.
"""

import argparse
import copy
import os
import statistics
import time
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec

import torch
from minkowski_peers import SpconvUNet

from segwright.models.ops.deformable import multi_scale_deformable_attention
from segwright.models.ops.kernel_selection import KERNELS_VARIABLE
from segwright.models.ops.weight_cache import WeightCache
from support.workloads import create_workload

CASES = ["attention", "minkowski-forward", "minkowski-train"]
BACKENDS = ("triton", "torch")


class Benchmark:
    """Prints one table row for each implementation, with the relative L2 difference of its output from the first's."""

    def __init__(self, is_dry_run):
        self.is_dry_run = is_dry_run
        self.device = "cpu" if is_dry_run else "cuda"
        self.has_failed = False

    def time_implementations(self, case, functions):
        expected = None
        for name, function in functions.items():
            os.environ[KERNELS_VARIABLE] = "triton" if name == "triton" else "torch"
            try:
                output = function().float()
                expected = output if expected is None else expected
                difference = (output - expected).norm() / expected.norm()
                print_row(case, name, *self.measure_function(function), f"{difference:.0e}")
            except Exception as error:  # a failure stops no other row
                print_row(case, name, f"failed: {error!r:.200}", "", "")
                self.has_failed |= name in BACKENDS and not isinstance(error, torch.OutOfMemoryError)

    def measure_function(self, function):
        """Return the median time and the peak memory, as text."""
        device_module = torch.get_device_module(self.device)
        if not self.is_dry_run:
            torch.cuda.reset_peak_memory_stats()
        durations = []
        for _ in range(1 if self.is_dry_run else 15):
            device_module.synchronize()
            start_time = time.perf_counter()
            function()
            device_module.synchronize()
            durations.append(time.perf_counter() - start_time)
        peak_memory = "" if self.is_dry_run else f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB"
        return f"{1e3 * statistics.median(durations):.2f} ms", peak_memory

    def time_attention(self):
        """Use the sizes of BEVCar's attention into six images."""
        query_count = 9 if self.is_dry_run else 7500  # per image
        shapes = [(112, 224), (56, 112), (28, 56), (14, 28)]
        with torch.device(self.device):
            sizes = torch.tensor(shapes)
            pixel_counts = sizes.prod(1)
            values = torch.randn(6, int(pixel_counts.sum()), 8, 16)
            reference = torch.rand(6 * query_count, 1, 8, 2)
            offsets = 2 * torch.randn(6 * query_count, 8, 4, 8, 2)
            weights = torch.rand(6 * query_count, 8, 4, 8)
            sources = torch.arange(6 * query_count) // query_count
        level_starts = pixel_counts.cumsum(0) - pixel_counts
        locations = (reference[:, None] + offsets / sizes.flip(1)[:, None]).unflatten(0, (6, -1))

        def run_segwright(values, offsets, weights):
            return multi_scale_deformable_attention(values, shapes, sources, reference, offsets, weights)

        def run_deformops(values, locations, weights):
            from deformops.registry import msda

            return msda(values, sizes, level_starts, locations, weights.view(6, query_count, 8, -1)).flatten(0, 1)

        def run_passes(function, inputs, has_backward):
            leaves = [tensor.detach().requires_grad_(has_backward) for tensor in inputs]
            output = function(*leaves)
            if has_backward:
                torch.autograd.grad(output, leaves, output)
            return output.detach()

        for dtype in (torch.float32, torch.bfloat16):
            for has_backward in (False, True):
                inputs = values.to(dtype), offsets, weights.to(dtype)
                functions = dict.fromkeys(BACKENDS, partial(run_passes, run_segwright, inputs, has_backward))
                if find_spec("deformops"):
                    peer_inputs = inputs[0], locations, inputs[2]
                    functions["deformops"] = partial(run_passes, run_deformops, peer_inputs, has_backward)
                passes = "forward and backward" if has_backward else "forward"
                self.time_implementations(f"attention, {passes}, {str(dtype).removeprefix('torch.')}", functions)

    def time_network(self, is_training):
        """Use float16 autocast, since spconv supports no bfloat16. A training step includes the optimizer's."""
        workload = create_workload("minkowski", published=not self.is_dry_run).to(self.device)
        workload.model.train(is_training)
        dtype = torch.bfloat16 if self.is_dry_run else torch.float16

        def run_step(model, optimizer, weight_cache, batch):
            cache_context = nullcontext() if is_training else weight_cache.activate()  # as in the predictor
            with torch.autocast(self.device, dtype), torch.set_grad_enabled(is_training), cache_context:
                logits = workload.forward(model, batch)
                loss = workload.compute_loss(logits, batch) if is_training else None
            if is_training:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            return logits.detach()

        is_first_room = workload.batch[0][:, 0] == 0
        for batch in ([tensor[is_first_room] for tensor in workload.batch], workload.batch):
            models = {backend: copy.deepcopy(workload.model) for backend in BACKENDS}
            for package in filter(find_spec, ["spconv", "spconv_triton"]):
                models[package] = SpconvUNet(workload.model, package)
                if not is_training:
                    models[package].cast_kernels(dtype)
            functions = {}
            for name, model in models.items():
                optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, fused=True)
                functions[name] = partial(run_step, model, optimizer, WeightCache(model), batch)
            mode = "training step" if is_training else "inference"
            self.time_implementations(f"Res16UNet34C, {mode}, {len(batch[0]):,} voxels", functions)


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--dry-run", action="store_true", help="use small sizes on the CPU, to test this script")
    options = parser.parse_args()
    if unknown_cases := set(options.cases) - set(CASES):
        parser.error(f"unknown case {min(unknown_cases)}: choose from {', '.join(CASES)}")
    if not (options.dry_run or torch.cuda.is_available()):
        parser.error("no CUDA device is available")
    benchmark = Benchmark(options.dry_run)
    print_row("Case", "Implementation", "Median", "Peak memory", "Output difference")
    print_row(*["---"] * 5)
    for case in options.cases:
        if case == "attention":
            benchmark.time_attention()
        else:
            benchmark.time_network(is_training=case == "minkowski-train")
    raise SystemExit(benchmark.has_failed)


if __name__ == "__main__":
    main()
