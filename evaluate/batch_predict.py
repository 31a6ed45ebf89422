"""Predict many inputs: finished ones are skipped, the ranks share the rest, and a bad one stops no other."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, gather_object

from segwright import __version__
from segwright.common.errors import MAX_GROUP_NAMES, UserError, collect_errors, group_messages, wrap_write_errors
from segwright.common.fingerprint import compute_state_dict_checksum
from segwright.common.io import write_text
from segwright.common.legacy_outputs import select_unchanged_job_outputs
from segwright.common.loader import Dataset, load_inference_batches, plan_inference_batches
from segwright.common.logging import log, show_result
from segwright.common.output_directory import Origin, OutputDirectory, Staging, hide_staging_directory
from segwright.common.progress import ProgressBar
from segwright.data.listing import read_prediction_record
from segwright.evaluate.model_loading import warn_about_assumed_settings
from segwright.evaluate.outputs import check_entries_available, find_inputs, write_prediction_record
from segwright.evaluate.predictor import NonFiniteOutputError, Predictor
from segwright.models.ops.kernel_selection import get_kernel_selector

ERRORS_FILE = ".segwright-errors.txt"  # every message of the latest command, if the terminal shows only some
_LEGACY_FINISHED_DIRECTORY = ".finished"  # format version 1 appended to a file in it after each job


class PredictionJob(NamedTuple):
    """A unit of work, with every file that it may read or write."""

    inputs: Sequence[Path]  # the first names the job in messages
    outputs: Sequence[Path]  # in the order in which they are written
    source: Path | None = None  # the input path that the outputs belong to; default: the first of `inputs`
    # If only running the job reveals how many further files it writes: those of them that exist or are recorded now
    earlier_outputs: Sequence[Path] = ()
    fingerprint: str = ""  # of any contents that the job reads besides `inputs`

    @property
    def all_outputs(self) -> list[Path]:
        return [*self.outputs, *self.earlier_outputs]


class BatchPredictionRunner:
    """A job counts as finished while the weights, the settings, its inputs and its outputs are all unchanged.

    A job fails without running if a file is in the way of one of its outputs; see `OutputDirectory`.
    A task calls `find_inputs`, `initialize_output`, then `run_jobs` or `iterate_predictions`, and last `finish`.

    Attributes:
        error_messages: This rank's failures so far. A task may append to it.
        succeeded_indices: Those of the latest `jobs` that are finished, on any rank and also by an earlier command.
    """

    def __init__(self, predictor: Predictor[Any, Any], outputs: OutputDirectory, accelerator: Accelerator) -> None:
        self.predictor = predictor
        self.outputs = outputs
        self.output_directory = outputs.path
        self.accelerator = accelerator
        self.error_messages: list[str] = []
        self.succeeded_indices: list[int] = []
        self._total_count = 0
        self._skipped_count = 0
        self._summary_lines: list[str] = []
        self._run_origin = Origin("predict")
        self._record_details: dict[str, object] = {}
        self._has_current_record = False
        self._completed_outputs: list[Path] = []  # the first output of each job that this rank has just completed
        self._legacy_last_path: Path | None = None

    def find_inputs(
        self, inputs: Sequence[Path], list_files: Callable[[Path], list[Path]], subdirectories: Sequence[str]
    ) -> dict[Path, Path]:
        """See `outputs.find_inputs`. A missing input counts as a failure; `subdirectories` are about to be written."""
        with collect_errors(self.error_messages):
            files = find_inputs(inputs, list_files, [self.output_directory / name for name in subdirectories])
        if not files:
            self.finish("", [])
        return files

    def initialize_output(self, subdirectories: Sequence[str], **details: object) -> None:
        """Check the output directory, and list `subdirectories` in its record. Call it once, before any job.

        Args:
            subdirectories: The names that the task writes to.
            details: JSON values for the record. A change of one makes all jobs run again.
        """
        loaded = self.predictor.loaded
        warn_about_assumed_settings(loaded)
        settings = loaded.config.flatten(exclude_resume_mutable=True)
        explicit_names = sorted(loaded.overrides.keys() & settings.keys())  # some defaults depend on the input
        checksum = compute_state_dict_checksum(loaded.model.state_dict())
        identity = [__version__, checksum, settings, explicit_names, self.predictor.describe_precision(), details]
        run_fingerprint = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        self._run_origin = Origin("predict", None, str(loaded.path), checksum, run_fingerprint)
        assumed_settings = dict(loaded.metadata.assumed_settings)
        self._record_details = {
            "weights": str(loaded.path),
            "precision": self.predictor.describe_precision(),
            **details,
            "assumed": assumed_settings,
        }
        if self.accelerator.is_main_process:
            check_entries_available(self.outputs, subdirectories)
            if read_prediction_record(self.output_directory):
                legacy_paths = self.output_directory.glob(f"{_LEGACY_FINISHED_DIRECTORY}/*")
                self._legacy_last_path = max(legacy_paths, key=lambda path: path.stat().st_mtime_ns, default=None)
            # The details are replaced only once a job has succeeded, so that they describe the files.
            write_prediction_record(self.outputs, subdirectories)

    def run_jobs(
        self, jobs: Sequence[PredictionJob], run_job: Callable[[int, Staging], str | None], *, is_counted: bool = True
    ) -> None:
        """Run this rank's shard of the unfinished jobs.

        Args:
            jobs: All jobs, the same on every rank.
            run_job: Takes an index into `jobs` and the directory to write to, and may return a line for the summary.
            is_counted: Whether the summary's total includes these jobs.
        """
        pending_indices = self._find_pending_jobs(jobs, is_counted)
        local_indices = pending_indices[self.accelerator.process_index :: self.accelerator.num_processes]
        with ProgressBar("predicting", len(local_indices)) as progress_bar:
            for index in local_indices:
                line = None
                with self.track_job(jobs[index]) as staging:
                    line = run_job(index, staging)
                if line and self._completed_outputs[-1:] == [jobs[index].outputs[0]]:
                    self._summary_lines.append(line)
                progress_bar.advance()
        self._conclude_jobs(jobs, pending_indices, is_counted)

    def iterate_predictions[Batch](
        self, jobs: Sequence[PredictionJob], dataset: Dataset[Batch]
    ) -> Iterator[tuple[int, Any, Any]]:
        """Run the predictor on this rank's unfinished samples. Write each result within `track_job`.

        Args:
            jobs: One job for each sample.
            dataset: Its `iterate_passes` must yield one result for each sample of a batch, in their order.

        Yields:
            A sample's index, the predictor's result for it, and the targets of its pass.
        """
        config = self.predictor.config.eval
        pending_indices = self._find_pending_jobs(jobs, True)
        plan = plan_inference_batches(dataset, config, self.accelerator, pending_indices)
        with (
            closing(load_inference_batches(dataset, plan, config, self.accelerator.device)) as batches,
            ProgressBar("predicting", len(plan)) as progress_bar,
        ):
            while True:
                with collect_errors(self.error_messages):
                    indices, batch = next(batches, ([], None))
                if batch is None:
                    break
                yield from self._predict_batch(jobs, dataset, indices, batch)
                progress_bar.advance()
        self._conclude_jobs(jobs, pending_indices, True)

    @contextmanager
    def track_job(self, job: PredictionJob) -> Iterator[Staging]:
        """Yield a directory for the outputs, and commit them. If the job fails, keep the message and continue.

        A job that writes no file is not counted.
        """
        origin = self._get_origin(job)
        with self.outputs.stage() as staging, self._record_failure([job]):
            with wrap_write_errors(job.outputs[0]):
                yield staging
            if not any(staging.get_path(path).exists() for path in job.outputs):
                return
            self.outputs.commit(staging, origin, job.all_outputs)
            self._completed_outputs.append(job.outputs[0])
            if self.accelerator.is_main_process and not self._has_current_record:
                self._write_record()

    def finish(self, unit: str, output_paths: Sequence[Path]) -> None:
        """Show the summary, which counts jobs as the plural `unit`. Raise `UserError` if a job failed on any rank."""
        lines = sorted(gather_object(self._summary_lines))
        error_messages = sorted(set(map(hide_staging_directory, gather_object(self.error_messages))))
        if self._total_count:
            self.outputs.synchronize(self.accelerator)
            if self.accelerator.is_main_process:
                self._write_record()
            skipped = f", of which {self._skipped_count:,} were finished before" if self._skipped_count else ""
            if self._total_count == 1:
                unit = re.sub(r"^(\w+)s\b(?! and)", r"\1", unit)
            lines.append(f"{self._total_count:,} {unit}{skipped}: {', '.join(map(str, output_paths))}")
            log.info(f"Kernels: {get_kernel_selector().describe_kernels()}")
            show_result("\n".join(lines))
        error_lines = group_messages(error_messages)
        if len(error_messages) > 1:
            heading = f"{len(error_messages):,} errors. Once they are resolved, the same command does only the rest:"
            error_lines.insert(0, heading)
        if self.accelerator.is_main_process:
            errors_path = self.output_directory / ERRORS_FILE
            if len(error_messages) > MAX_GROUP_NAMES:
                write_text(errors_path, "".join(f"{message}\n" for message in error_messages))
            elif errors_path.exists():
                errors_path.unlink()
        if len(error_messages) > MAX_GROUP_NAMES:
            error_lines.append(f"All messages are in {self.output_directory / ERRORS_FILE}.")
        self.accelerator.wait_for_everyone()  # an error on another rank would cut the summary short
        if error_lines:
            raise UserError("\n  ".join(error_lines))

    def _predict_batch[Batch](
        self, jobs: Sequence[PredictionJob], dataset: Dataset[Batch], indices: list[int], batch: Batch
    ) -> list[tuple[int, Any, Any]]:
        """Return nothing if the model fails, which fails all samples of the batch."""
        with self._record_failure([jobs[index] for index in indices]):
            self.predictor.reset()
            results = []
            for inputs, targets in dataset.iterate_passes(indices, batch):
                results += [(output, targets) for output in self.predictor.predict_batch(inputs)]
            return [(index, *result) for index, result in zip(indices, results, strict=True)]
        return []

    @contextmanager
    def _record_failure(self, jobs: Sequence[PredictionJob]) -> Iterator[None]:
        try:
            yield
        except NonFiniteOutputError as error:
            self.error_messages += [f"{job.inputs[0]}: {error}" for job in jobs]
        except UserError as error:
            self.error_messages.append(str(error))
        except (MemoryError, torch.OutOfMemoryError):
            self.error_messages += [f"{job.inputs[0]}: needs more memory than there is. Split it." for job in jobs]

    def _find_pending_jobs(self, jobs: Sequence[PredictionJob], is_counted: bool) -> list[int]:
        """Return the jobs that are unfinished and have no file in their way. The main rank decides."""
        self.accelerator.wait_for_everyone()
        pending_indices: list[int] = []
        finished_indices = []
        if self.accelerator.is_main_process:
            self._adopt_legacy_outputs(jobs)
            for index, job in enumerate(jobs):
                is_recorded = any(map(self.outputs.get_entry, job.all_outputs))
                if is_recorded and self.outputs.is_up_to_date(job.all_outputs, self._get_origin(job)):
                    finished_indices.append(index)
                elif conflicts := self.outputs.find_conflicts(job.all_outputs, self._get_owner(job)):
                    self.error_messages += conflicts
                else:
                    pending_indices.append(index)
        decision = [pending_indices, finished_indices, self._legacy_last_path]
        pending_indices, self.succeeded_indices, legacy_last_path = broadcast_object_list(decision)
        if legacy_last_path:
            self.outputs.synchronize(self.accelerator)
        if is_counted:
            self._skipped_count += len(self.succeeded_indices)
        return list(pending_indices)

    def _conclude_jobs(self, jobs: Sequence[PredictionJob], pending_indices: list[int], is_counted: bool) -> None:
        """Count the jobs that succeeded, and remove the outdated outputs of those that failed."""
        completed_outputs = set(gather_object(self._completed_outputs))
        self._completed_outputs = []
        failed_jobs = []
        for index in pending_indices:
            if jobs[index].outputs[0] in completed_outputs:
                self.succeeded_indices.append(index)
            else:
                failed_jobs.append(jobs[index])
        if is_counted:
            self._total_count += len(self.succeeded_indices)
        # If every job fails, as with a wrong setting, the directory stays as it was.
        if self._total_count and self.accelerator.is_main_process:
            for job in failed_jobs:
                self.outputs.remove(job.all_outputs, self._get_owner(job))

    def _adopt_legacy_outputs(self, jobs: Iterable[PredictionJob]) -> None:
        if self._legacy_last_path is None:
            return
        unrecorded_jobs = [job for job in jobs if not all(map(self.outputs.get_entry, job.outputs))]
        paths = [
            path
            for job in unrecorded_jobs
            for path in select_unchanged_job_outputs(job.outputs, self._legacy_last_path)
        ]
        self.outputs.adopt(paths, Origin("predict"))

    def _write_record(self) -> None:
        """Describe this command's weights, and name those of any outputs that remain from earlier commands."""
        other_weights = {
            entry.weights
            for entry in self.outputs.entries.values()
            if entry.weights
            and entry.command == "predict"
            and entry.weights_checksum != self._run_origin.weights_checksum
        }
        details = self._record_details | ({"other_weights": sorted(other_weights)} if other_weights else {})
        write_prediction_record(self.outputs, (), details)
        self._has_current_record = True

    def _get_owner(self, job: PredictionJob) -> Origin:
        return self._run_origin._replace(input=job.source or job.inputs[0])

    def _get_origin(self, job: PredictionJob) -> Origin:
        """Return the owner, with a fingerprint of the run and of the input files as they are now."""
        identity = [self._run_origin.job, _get_file_stamps(job.inputs), [path.name for path in job.outputs]]
        if job.fingerprint:
            identity.append(job.fingerprint)
        return self._get_owner(job)._replace(job=hashlib.sha256(repr(identity).encode()).hexdigest()[:24])


def _get_file_stamps(paths: Sequence[Path]) -> list[object]:
    """The change time is included, since copying tools keep the modification time and archives repeat it."""
    stamps: list[object] = []
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            stamps.append((path.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return stamps
