"""A training run: which step comes next, and everything that must happen between steps."""

import math
import os
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NoReturn, Self

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.optim import Optimizer

from segwright.common.checkpoint import Checkpoint, ModelMetadata, TrainingState
from segwright.common.distributed import reduce_any
from segwright.common.errors import UserError, format_list
from segwright.common.loader import STOP_SIGNALS, Dataset, SampleKey, load_batches
from segwright.common.logging import log
from segwright.common.progress import OneTimeCost, ProgressBar
from segwright.common.state_dict import load_state_dict_checked
from segwright.common.watchdog import StopRequested
from segwright.evaluate.evaluator import Metric, run_evaluation
from segwright.evaluate.precision import get_autocast_dtype
from segwright.evaluate.predictor import LoadedModel, NonFiniteOutputError, Predictor
from segwright.evaluate.result import EvaluationResult
from segwright.models.ops.kernel_selection import get_kernel_selector
from segwright.models.ops.optimize import optimize_for_device
from segwright.models.spec import TaskModel
from segwright.train.engine.checkpointing import get_optimizer_state, load_optimizer_state
from segwright.train.engine.compilation import prepare_and_compile
from segwright.train.engine.early_stopping import ScoreMonitor
from segwright.train.engine.finetune import (
    apply_initial_weights,
    freeze_modules,
    set_training_mode,
    synchronize_batch_norm,
)
from segwright.train.engine.optim import Schedule, set_momentum
from segwright.train.engine.progress import TrainingProgress
from segwright.train.engine.resume import check_inferred_values
from segwright.train.engine.sampler import Sampler, get_sample_keys, seed_micro_batch
from segwright.train.engine.setup import RunSetup, get_accumulation_steps
from segwright.train.engine.throughput import ThroughputMeter
from segwright.train.engine.tracking import MetricLogger
from segwright.train.engine.update import StepResult, Updater


@dataclass(frozen=True)
class Step[Batch]:
    number: int  # from 1; 0 for DDP's warm-up step, which is discarded
    micro_batches: Iterator[Batch]  # this rank's
    should_log: bool  # whether the script should call `Run.log_training` after the update


class Run[Batch]:
    """Resumes or starts a run. Use it as a context manager; `train/bevcar.py` shows the calls in order.

    Attributes:
        model: The network as `accelerator.prepare` returns it. Train through this.
        loaded_model: The unwrapped network, from which the script creates the predictor for validation.
    """

    def __init__(
        self,
        setup: RunSetup,
        network: TaskModel,
        optimizer: Optimizer,
        schedule: Schedule,
        train_dataset: Dataset[Batch],
        val_dataset: Dataset[Any],
        metadata: ModelMetadata,
        class_weights: Tensor | None = None,
        sampler: Sampler | None = None,
        momentum_schedule: Schedule | None = None,
    ) -> None:
        accelerator = setup.accelerator
        config = setup.config.train
        accelerator.gradient_accumulation_steps = get_accumulation_steps(config, accelerator.num_processes)
        self._accelerator = accelerator
        self._config = config
        self._setup = setup
        self._network = network
        self._schedule = schedule
        self._momentum_schedule = momentum_schedule
        self._metadata = metadata
        self._sample_names = train_dataset.names
        self._sampler = sampler or partial(get_sample_keys, config, len(train_dataset.names))
        self._train_dataset = train_dataset
        self._val_dataset = val_dataset
        self._stop_request = setup.stop_request
        self._cleanup = ExitStack()

        if config.sync_batch_norm and accelerator.device.type == "cuda" and accelerator.num_processes > 1:
            synchronize_batch_norm(network)
        optimize_for_device(network.to(accelerator.device), accelerator.device)
        self._frozen_modules = freeze_modules(network, config.freeze)
        planned = TrainingProgress.create(setup, train_dataset.names, val_dataset.names, class_weights)
        self.progress = self._load_initial_checkpoint(planned, optimizer)
        self._monitor = ScoreMonitor(config, self.progress)
        self._logger = self._open_run_directory()  # nothing in the directory has changed before this
        setup.initial_checkpoint = None

        self.model: nn.Module
        self.model, optimizer = prepare_and_compile(accelerator, network, optimizer)
        self.loaded_model = LoadedModel(
            network, setup.config, metadata, accelerator.device, get_autocast_dtype(accelerator)
        )
        self._updater = Updater(network, optimizer, accelerator)
        self._meter = ThroughputMeter(accelerator.device)
        self._progress_bar = ProgressBar("training", self.progress.total_steps, self.progress.step)
        self._first_step = self.progress.step
        self._saved_step = -1
        self._saved_time = time.monotonic()
        self._step_start_time = time.perf_counter()
        self._learning_rate = math.nan
        self._is_stop_due = False
        self._is_save_due = False
        # DDP sorts gradients into new buckets after its first backward pass. From three ranks up that changes the
        # order of sums, so each start first runs a step and discards it.
        self._is_ddp_warmup_step = accelerator.num_processes > 2
        self._micro_batch_count = config.batch_size // config.micro_batch
        self._local_micro_batches = range(accelerator.process_index, self._micro_batch_count, accelerator.num_processes)
        batches = load_batches(train_dataset, self._iterate_sample_keys(), config.workers, accelerator.device)
        self._batches = self._cleanup.enter_context(closing(batches))
        self._log_start()

    def __enter__(self) -> Self:
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, self._handle_signal)
        if self._accelerator.is_main_process:
            self._stop_request.poll = self._poll_stop_reason
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            if exception_type is StopRequested:
                if self.should_continue():
                    self._save_checkpoint()
                cause = self._stop_request.reason or "a request"
                log.info(f"Stopped by {cause} and saved at step {self.progress.step}. To continue, run:")
            if self._setup.run_directory and exception_type in (None, StopRequested):
                outcome = "stopped" if self.should_continue() else "finished"
                reason = "train.early_stop" if self._monitor.should_stop_early else self._stop_request.reason
                self._setup.run_directory.write_outcome(outcome, self.progress.step, reason)

    def should_continue(self) -> bool:
        """Return True until the last step has been validated, or `train.early_stop` ends the run."""
        return self.progress.validated_step < self.progress.total_steps and not self._monitor.should_stop_early

    def iterate_steps(self) -> Iterator[Step[Batch]]:
        """Yield the steps up to the next validation: none, if it was interrupted before or the run has finished."""
        progress = self.progress
        set_training_mode(self._network, self._frozen_modules, self._config)
        self._progress_bar = ProgressBar("training", progress.total_steps, progress.step, self._estimate_cache_cost)
        with self._progress_bar:
            while self.should_continue() and not self._is_validation_due(progress.step):
                self._step_start_time = time.perf_counter()
                number = 0 if self._is_ddp_warmup_step else progress.step + 1
                should_log = number > 0 and self._is_due(self._config.log_every, number)
                should_log |= self._monitor.monitors_training and self._is_validation_due(number)
                yield Step(number, self._iterate_micro_batches(), should_log)
                self._finish_step()

    def accumulate_metrics(self, loss: Tensor, **values: Tensor) -> None:
        """Call it once for each micro-batch. Values are logged as means, but integer `counts` are summed."""
        self._updater.accumulate_metrics({"loss": loss, **values})

    def update_weights(self, clip: float | None = None) -> None:
        """Clip the gradient's norm, step at the scheduled rate and clear the gradients; or skip on all ranks."""
        if self._is_ddp_warmup_step:
            self._updater.discard_step()
            return
        progress = self.progress
        self._learning_rate = progress.get_learning_rate(self._schedule, progress.step)
        if self._momentum_schedule:
            set_momentum(self._updater.optimizer, progress.get_learning_rate(self._momentum_schedule, progress.step))
        is_save_due = time.monotonic() - self._saved_time > 60 * self._config.save_minutes
        result = self._updater.apply_step(self._learning_rate, clip, [bool(self._stop_request.reason), is_save_due])
        self._is_stop_due, self._is_save_due = result.flags
        if result.is_applied:
            progress.add_metric_sums(result.metric_sums)
            progress.consecutive_skip_count = 0
        else:
            self._report_skipped_step(result)
        if progress.step == self._first_step:
            log.info(f"Kernels: {get_kernel_selector().describe_kernels()}")
            self._progress_bar.restart_estimate()
        progress.step += 1
        self._stop_request.on_user_error = None  # from now on, the directory has something to keep
        self._meter.add_step(self._config.batch_size, time.perf_counter() - self._step_start_time)
        self._progress_bar.advance()

    def get_counts(self) -> Tensor | None:
        """Return the flat sum of `counts` over all ranks since the last row, or None if every step was skipped."""
        sums = self.progress.sums.get("counts")
        return None if sums is None else torch.tensor(sums, dtype=torch.float64).long()

    def log_training(
        self, scores: Mapping[str, float] | None = None, images: Mapping[str, Image] | None = None
    ) -> None:
        """Write a row with the means of the accumulated values, and with `scores`."""
        progress = self.progress
        micro_batch_count = progress.summed_steps * self._micro_batch_count
        means = {name: sums[0] / micro_batch_count for name, sums in progress.sums.items() if name != "counts"}
        values = {**means, **(scores or {}), "lr": self._learning_rate, "skipped_steps": progress.skipped_steps}
        speed = self._meter.collect_values()
        self._monitor.add_training_row(values)
        self._write_row("train", values, images or {}, speed)
        log.info(
            f"step {progress.step}/{progress.total_steps}  loss {means.get('loss', math.nan):.4f}  "
            f"lr {self._learning_rate:.2e}  {speed['speed/samples_per_second']:.3g} samples/s  "
            f"{self._progress_bar.format_remaining_time()}"
        )
        progress.reset_metric_sums()

    def validate[Output](self, predictor: Predictor[Any, Output], metric: Metric[Output, Any]) -> EvaluationResult:
        """Score the validation set with a new `metric`, log the scores and save if they are the best so far.

        If the run had already finished, the result is only returned.
        """
        eval_config = self._setup.config.eval
        if eval_config.workers is None:
            eval_config = eval_config.apply_overrides({"workers": self._config.workers})
        try:
            result = run_evaluation(
                predictor, self._val_dataset, metric, eval_config, self._accelerator, self._stop_request
            )
        except NonFiniteOutputError as error:
            self._save_and_fail(f"{error} The run is saved.")
        if self.should_continue():
            self._log_validation(result)
        return result

    def _save_and_fail(self, message: str) -> NoReturn:
        """Call it on all ranks. Nothing is lost: the run resumes with this validation."""
        self._save_checkpoint()
        self._accelerator.wait_for_everyone()
        raise UserError(message) from None

    def _log_validation(self, result: EvaluationResult) -> None:
        if message := self._monitor.check_monitored_name(result.scores):
            self._save_and_fail(message)
        self.progress.validated_step = self.progress.step
        self._write_row("val", result.scores, result.images, {})
        is_best = self._monitor.update_best_score(result.scores, result.primary_score)
        if is_best or not self.should_continue() or self._saved_step == self.progress.step:
            self._save_checkpoint()
        if self.should_continue() and reduce_any(self._accelerator, bool(self._stop_request.reason)):
            raise StopRequested

    def _write_row(
        self, prefix: str, values: Mapping[str, float], images: Mapping[str, Image], speed: dict[str, float]
    ) -> None:
        if self._logger:
            row = {f"{prefix}/{name}": value for name, value in values.items()}
            self._logger.write_row(self.progress.step, row | speed)
            for name, image in images.items():
                self._logger.write_image(self.progress.step, f"{prefix}/{name}", image)

    def _load_initial_checkpoint(self, planned: TrainingProgress, optimizer: Optimizer) -> TrainingProgress:
        checkpoint = self._setup.initial_checkpoint
        if checkpoint is None:
            return planned
        if not self._setup.is_resuming:
            sample_count = len(self._sample_names)
            apply_initial_weights(
                checkpoint, self._metadata, self._network, optimizer, self._config, planned, sample_count
            )
            return planned
        assert checkpoint.training_state
        directory = self._setup.output_directory
        progress = TrainingProgress.from_json(checkpoint.training_state.progress)
        check_inferred_values(checkpoint.metadata, self._metadata, self._setup.config, directory)
        progress.adopt_plan(planned, self._schedule, directory)
        load_state_dict_checked(self._network, checkpoint.state_dict, checkpoint.path)
        load_optimizer_state(optimizer, self._network, checkpoint.training_state.optimizer_state)
        if self._accelerator.scaler and progress.loss_scaler:
            self._accelerator.scaler.load_state_dict(progress.loss_scaler)
        log.info(f"Resuming at step {progress.step} of {progress.total_steps}, with the run's stored settings.")
        return progress

    def _open_run_directory(self) -> MetricLogger | None:
        setup = self._setup
        log.removeHandler(setup.early_log_records)
        if setup.run_directory is None:
            return None
        setup.run_directory.start_writing(setup.config, setup.early_log_records.buffer)
        if setup.is_resuming and setup.initial_checkpoint:  # the last start may have died before writing its weights
            setup.run_directory.write_weights(setup.initial_checkpoint, self._config)
        logger = MetricLogger(setup.output_directory, setup.config, self.progress.step, self.progress.logged_bytes)
        return self._cleanup.enter_context(closing(logger))

    def _log_start(self) -> None:
        config = self._config
        process_count = self._accelerator.num_processes
        parameter_count = sum(parameter.numel() for parameter in self._network.parameters())
        trained_count = sum(parameter.numel() for parameter in self._network.parameters() if parameter.requires_grad)
        log.info("Settings: " + " ".join(f"{name}={value}" for name, value in self._setup.config.flatten().items()))
        log.info(
            f"{parameter_count:,} parameters, {trained_count:,} trained. {len(self._sample_names):,} samples, "
            f"{config.batch_size} a step: {process_count} {self._accelerator.device.type} × "
            f"{get_accumulation_steps(config, process_count)} passes × {config.micro_batch}. "
            f"{torch.get_num_threads()} threads a process. Writing to {self._setup.output_directory}"
        )

    def _estimate_cache_cost(self) -> OneTimeCost:
        missing_count, computed_count, seconds = self._train_dataset.cache_statistics
        process_count = self._accelerator.num_processes
        sample_count = (self.progress.total_steps - self.progress.step) * self._config.batch_size / process_count
        pending_count = min(max(missing_count / process_count - computed_count, 0), sample_count)
        return OneTimeCost(seconds, pending_count * seconds / max(computed_count, 1))

    def _iterate_sample_keys(self) -> Iterator[list[SampleKey]]:
        warmup_steps = [self._first_step] if self._accelerator.num_processes > 2 else []
        for step in chain(warmup_steps, range(self._first_step, self.progress.total_steps)):
            for index in self._local_micro_batches:
                yield self._sampler(step, index)

    def _iterate_micro_batches(self) -> Iterator[Batch]:
        for index in self._local_micro_batches:
            if self._accelerator.num_processes == 1 and self._stop_request.reason.startswith("SIG"):
                # A single-process `accelerate launch` kills the process 5 s after a signal. Discard the partial step
                # to save in time.
                self._updater.discard_step()
                raise StopRequested
            _, batch = self._meter.fetch_batch(self._batches)
            seed_micro_batch(self._config.seed, self.progress.step, index)
            yield batch

    def _finish_step(self) -> None:
        if self._is_ddp_warmup_step:
            self._is_ddp_warmup_step = False
        elif self._is_stop_due:
            raise StopRequested
        elif self._is_save_due or self._config.should_save(self.progress.step, len(self._sample_names)):
            self._save_checkpoint()

    def _report_skipped_step(self, result: StepResult) -> None:
        progress = self.progress
        progress.skipped_steps += 1
        if result.is_loss_scale_search:
            log.info(f"step {progress.step + 1} is skipped while the fp16 loss scale comes down")
            return
        progress.consecutive_skip_count += 1
        names = []
        for index in result.non_finite_micro_batches or range(self._micro_batch_count):
            keys = self._sampler(progress.step, index)
            names += [self._sample_names[sample_index] for sample_index, _ in keys]
        quantity = "loss" if result.non_finite_micro_batches else "gradient"
        cause = f"the {quantity} is not finite on samples {format_list(names, max_count=40)}"
        if progress.consecutive_skip_count >= self._config.max_skips:
            raise UserError(
                f"{progress.consecutive_skip_count} consecutive steps were skipped. "
                f"At step {progress.step + 1} {cause}. "
                "Repair these samples and those named above, or raise train.max_skips; or start a new run "
                "from a checkpoint, with a lower learning rate (train.init, train.restore)."
            )
        log.warning(f"step {progress.step + 1} is skipped: {cause}.")

    def _save_checkpoint(self) -> None:
        self._stop_request.on_user_error = None
        self._saved_step = self.progress.step
        self._saved_time = time.monotonic()
        if self._setup.run_directory and self._logger:
            scaler = self._accelerator.scaler
            self.progress.logged_bytes = self._logger.sync_to_disk()
            self.progress.loss_scaler = scaler.state_dict() if scaler else {}
            state = TrainingState(get_optimizer_state(self._updater.optimizer, self._network), self.progress.to_json())
            metadata = replace(self._metadata, step=self.progress.step)
            checkpoint = Checkpoint(metadata, self._network.state_dict(), state)
            self._setup.run_directory.save_checkpoint(checkpoint, self._config)

    def _is_due(self, interval: int, step: int) -> bool:
        return step == self.progress.total_steps or (interval > 0 and step % interval == 0)

    def _is_validation_due(self, step: int) -> bool:
        if step <= self.progress.validated_step:
            return False
        return step == self.progress.total_steps or self._config.should_validate(step, len(self._sample_names))

    def _handle_signal(self, signal_number: int, _frame: object) -> None:
        self._stop_request.reason = signal.Signals(signal_number).name

    def _poll_stop_reason(self) -> str:
        if os.path.exists(self._setup.output_directory / "stop"):  # noqa: PTH110 (pathlib's raises on storage errors)
            return "the stop file"
        # Each start makes at least one step, or a validation longer than the limit would never finish.
        has_advanced = self.progress.step > self._first_step
        is_past_limit = time.monotonic() - self._setup.start_time > 60 * (self._config.max_minutes or math.inf)
        return "train.max_minutes" if has_advanced and is_past_limit else ""
