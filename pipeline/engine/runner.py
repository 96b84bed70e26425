"""Bringing steps up to date."""

import logging
import time
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rcnn.config.declared_settings import restrict_settings
from rcnn.engine.planner import Planner, StepState
from rcnn.engine.request import StepRequest
from rcnn.engine.step import ExternalInput, Step
from rcnn.engine.workspace import Workspace
from rcnn.files import digest_value
from rcnn.stages.common.errors import RcnnError
from rcnn.store.locks import hold_lock, register_job

if TYPE_CHECKING:
    from rcnn.engine.executor import Executor
    from rcnn.presets.base import Preset

logger = logging.getLogger(__name__)


class Runner:
    """One run of a preset. It imports numpy and the executors only if there is work to do."""

    def __init__(
        self,
        workspace: Workspace,
        preset: "Preset",
        *,
        device: str = "auto",
        jobs: int | None = None,
        scheduler: str | None = None,
    ) -> None:
        self.planner = Planner(workspace)
        self._workspace = workspace
        self._preset = preset
        self._device = device
        self._jobs = jobs
        self._scheduler = scheduler
        self._run_keys: set[str] = set()

    def run(
        self, targets: Sequence[Step], *, forced_stages: Collection[str] = (), touch: bool = False
    ) -> dict[Step, StepState]:
        """Build the missing artifacts of the targets and their dependencies, and all of `forced_stages`.

        With `touch`, an artifact that differs from an earlier one by its code alone is not built again.
        """
        states = self.planner.plan(targets)
        if self._device not in ("auto", "cpu"):
            from rcnn.engine.hardware import resolve_device

            resolve_device(self._device)  # An absent device is an error even with nothing to do.
        if not any(state.missing_count or step.stage in forced_stages for step, state in states.items()):
            with suppress(OSError):  # Results can still be read from a cache that is read-only or full.
                for step, state in states.items():
                    self._mark_finished(step, state)
                self._record_run(states)
            logger.info("Up to date.")
            return states

        from rcnn.engine.preflight import run_preflight_checks

        with (
            register_job(self._workspace.history) as scratch_directory,
            closing(self._create_executor()) as executor,
            self._workspace.code_fingerprints.ignore_plugin_side_effects(),
        ):
            if touch:
                for step in states:
                    self._link_earlier_artifacts(step, self.planner.plan_step(step), scratch_directory)
            forced_steps = {step for step in states if step.stage in forced_stages or self._is_outdated(step)}
            pending_counts = {
                step: len(state.artifacts)
                if step in forced_steps
                else self.planner.states[step].missing_count
                for step, state in states.items()
            }
            run_preflight_checks(self.planner, pending_counts, executor, self._preset)
            for step in states:
                self._update_step(step, executor, scratch_directory, force=step in forced_steps, touch=touch)
        return {step: self.planner.states[step] for step in states}

    def _is_outdated(self, step: Step) -> bool:
        state = self.planner.states[step]
        return not state.missing_count and step.is_outdated(self.planner.get_settings(step), state.paths)

    def _create_executor(self) -> "Executor":
        if self._scheduler:
            from rcnn.engine.dask_executor import DaskExecutor

            return DaskExecutor(self._workspace.store, self._scheduler, device=self._device, jobs=self._jobs)
        from rcnn.engine.executor import Executor

        return Executor(self._workspace.store, device=self._device, jobs=self._jobs)

    def _update_step(
        self, step: Step, executor: "Executor", scratch_directory: Path, *, force: bool, touch: bool
    ) -> None:
        workspace = self._workspace
        workspace.code_fingerprints.refresh()
        state = self.planner.plan_step(step)
        if step.pinned_key and step.pinned_key not in self.planner.list_reusable_keys(step):
            raise RcnnError(
                f"The backbone's weights changed, so {step.reuse_setting} cannot keep the network that was "
                "trained from them. Run the command again to train a new one."
            )
        self._mark_started(step, state)
        self._record_run({step: state})
        wait_message = f"{step.name}: waiting for another run that is building the same artifacts"
        with hold_lock(workspace.history, digest_value(state.record.keys), wait_message=wait_message):
            workspace.store.refresh()
            state.artifacts = self.planner.find_artifacts(step, state.record)
            if touch:
                self._link_earlier_artifacts(step, state, scratch_directory)
            if force:
                state.artifacts = [None] * len(state.artifacts)
            if missing_count := state.missing_count:
                start_time = time.monotonic()
                state.artifacts = executor.execute(
                    self._create_request(step, scratch_directory), state.artifacts
                )
                workspace.history.save_timing(state.record, time.monotonic() - start_time, missing_count)
                workspace.stat_cache.save()
        self._mark_finished(step, state)

    def _create_request(self, step: Step, scratch_directory: Path) -> StepRequest:
        workspace = self._workspace
        record = self.planner.states[step].record
        samples = workspace.get_samples(step.split)
        declared_keys = set(record.settings)
        weights_digest = ""
        if ExternalInput.WEIGHTS in step.external_inputs:
            # The digest of the weights represents these two settings in the key.
            declared_keys |= {"backbone.weights", "backbone.seed"}
            if workspace.settings.backbone.from_file:
                weights_digest = record.inputs[ExternalInput.WEIGHTS]
        reads_images = ExternalInput.IMAGES in step.external_inputs
        return StepRequest(
            step=step,
            settings=restrict_settings(self.planner.get_settings(step), declared_keys, step.name),
            samples=samples,
            classes=workspace.dataset.classes,
            inputs=self.planner.get_input_paths(step),
            keys=record.keys,
            image_digests=list(map(workspace.get_image_digest, samples)) if reads_images else [],
            weights_digest=weights_digest,
            cache_directory=workspace.store.root,
            scratch_directory=scratch_directory,
        )

    def _mark_started(self, step: Step, state: StepState) -> None:
        with hold_lock(self._workspace.history):
            self._workspace.history.mark_started(step.name, state.record)

    def _mark_finished(self, step: Step, state: StepState) -> None:
        workspace = self._workspace
        if step.pinned_key:
            return
        if step.reuse_setting:
            image_digests = map(workspace.get_image_digest, workspace.get_samples(step.split))
            workspace.history.save_image_digests(state.record.keys[0], image_digests)
        workspace.history.mark_finished(step.name, state.record)

    def _record_run(self, states: dict[Step, StepState]) -> None:
        """Add these steps to the preset's latest run, which `clean` keeps even if it is interrupted."""
        self._run_keys.update(key for state in states.values() for key in state.record.keys)
        is_complete = any(step.stage == "evaluate" for step in states)
        self._workspace.history.save_latest_run(self._preset.name, self._run_keys, is_complete=is_complete)

    def _link_earlier_artifacts(self, step: Step, state: StepState, scratch_directory: Path) -> None:
        """Store under the current keys what earlier code built from the same settings and inputs."""
        missing_count = state.missing_count
        if not missing_count:
            return
        self._mark_started(step, state)
        records = self._workspace.history.list_records(step.name, include_unfinished=True)
        for code in {digest_value(record.code): record.code for record in records}.values():
            earlier_artifacts = self.planner.find_artifacts(step, self.planner.create_record(step, code))
            for index, artifact in enumerate(earlier_artifacts):
                if artifact and not state.artifacts[index]:
                    key = state.record.keys[index]
                    state.artifacts[index] = self._workspace.store.link(
                        step.kind, artifact, key, scratch_directory
                    )
        if linked_count := missing_count - state.missing_count:
            logger.info(f"{step.name}: accepted {linked_count} built by earlier code")
