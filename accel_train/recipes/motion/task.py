"""The `motion` recipe: full-body motion from six body-worn sensors, by diffusion."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel_train import Data, Media, Progress, Task, UserError, import_extra
from accel_train.recipes.constants import beside
from accel_train.recipes.motion import clips, measures
from accel_train.recipes.motion.bvh import write_bvh
from accel_train.recipes.motion.clips import FPS, Clip
from accel_train.recipes.motion.model import Poser
from accel_train.recipes.motion.pictures import stick_figures, translation_plot
from accel_train.recipes.motion.sensors import Recording, Sensors, WholeClips, Windows, rate_of_change, sensor_distances
from accel_train.recipes.motion.skeleton import Skeleton, find_sensor_joints, find_skeleton
from accel_train.recipes.motion.walks import made_up_walks
from accel_train.recipes.rotations import rotate, to_6d

log = logging.getLogger(__name__)

NamedRecordings = list[tuple[str, Recording]]


@dataclass
class Motion(Task):
    """Full-body motion from six IMUs and the UWB distances between them."""

    data: Path | None = None
    """A folder of BVH clips with one skeleton, each up to 256 MiB. None: made-up walks."""
    test_sets: dict[str, Path] = field(default_factory=dict)
    """More folders to test on, by name, like: dance clips/dance."""
    joints: dict[str, str] = field(default_factory=dict)
    """Sensor joints whose names are not common ones, like: left_forearm Bone.012."""
    meters_per_unit: float | None = None
    """The files' unit. None: found from the length of the thighs."""
    faults: bool = True
    """Train and validate with the sensors' faults. The first phase turns them off."""
    sensors: Sensors = field(default_factory=Sensors)
    """How the sensors err, and how their readings are prepared."""
    window: int = 40
    """Frames per training sample, at 30 a second."""
    width: int = 192
    """Channels of the denoiser."""
    layers: int = 4
    """Blocks of the denoiser."""
    sampling_steps: int = 3
    """Denoising steps per prediction."""

    def __post_init__(self) -> None:
        is_too_small = min(self.width, self.layers, self.sampling_steps) < 1 or self.window < clips.LEAST_FRAMES
        if is_too_small or not 0 < self.sensors.uwb_rate <= FPS or not self.sensors.acceleration_limit > 0:
            raise UserError(
                "Give --task.width, layers and sampling-steps 1 or more, window 8 or more, sensors.uwb-rate above 0 "
                "and at most 30, and sensors.acceleration-limit above 0."
            )

    def default_settings(self) -> dict[str, Any]:
        scale = 3 if self.data else 1
        tuning = {"freeze": ["blocks.0"], "optim": {"lr": 1.5e-3}, "from_best": True}
        return {
            "batch_size": 16,
            "optim": {"name": "muon", "lr": 4e-3, "weight_decay": 0.1, "clip": 1.0, "schedule": "cosine", "warmup": 30},
            "loss_weights": {"pose": 1, "position": 10, "velocity": 0.5, "foot_contact": 0.1, "distance": 3},
            "eval": {"every": 100 * scale, "batch_size": 1, "best": "val/position_cm", "patience": 4},
            "log": {"every": 50, "gradients_every": 100 * scale},
            "media": {"samples": 1, "val_every": 1000},
            "phases": {
                "clean": {"steps": 600 * scale, "task": {"faults": False}},
                "noisy": {"steps": 400 * scale, **tuning},
            },
        }

    def build_data(self) -> Data:
        import_extra("matplotlib.figure", "plots", "The motion recipe")  # now, not after the training
        own = clips.read_folder(self.data, "--task.data") if self.data else made_up_walks()
        more = {name: clips.read_folder(folder, "--task.test-sets") for name, folder in self.test_sets.items()}
        clips.require_one_skeleton(
            own | {f"{name}/{clip}": a for name, found in more.items() for clip, a in found.items()}
        )
        train, val, test = ({name: own[name] for name in names} for names in clips.split_names(list(own)))
        joints = find_sensor_joints(next(iter(own.values())).names, self.joints, self.data)
        skeleton = find_skeleton(list(train.values()), joints, self.meters_per_unit)

        def usable(animations: Mapping[str, Any], least: int) -> dict[str, Clip]:
            every = {name: clips.to_clip(animation, skeleton) for name, animation in animations.items()}
            if short := [name for name, clip in every.items() if len(clip.root) < least]:
                log.warning(f"{len(short)} clips, such as {short[0]}, have under {least} frames. They are left out.")
            if len(short) == len(every):
                raise UserError(
                    f"No clip of a split has {least} frames. Give longer clips, or a smaller --task.window."
                )
            return {name: clip for name, clip in every.items() if name not in short}

        def whole(animations: Mapping[str, Any], is_faulty: bool) -> WholeClips:
            return WholeClips(usable(animations, clips.LEAST_FRAMES), skeleton, self.sensors, is_faulty)

        windows = Windows(list(usable(train, self.window).values()), self.window, skeleton, self.sensors, self.faults)
        self.tests = {"clean": whole(test, False), "noisy": whole(test, True)}
        self.tests |= {name: whole(animations, True) for name, animations in more.items()}
        log.info(
            f"{len(train)} training, {len(val)} validation and {len(test)} test clips; "
            f"{skeleton.meters_per_unit:.4g} m "
            f"per unit; sensors on {', '.join(skeleton.names[joint] for joint in skeleton.sensors)}."
        )
        from_pelvis = windows.rotations[:, skeleton.sensors[-1], None].transpose(-1, -2) @ windows.rotations
        info = {"skeleton": skeleton, "mean_pose": to_6d(from_pelvis).mean(0)}
        return Data(windows, whole(val, self.faults), self.tests, info=info)

    def collate_samples(self, samples: NamedRecordings) -> NamedRecordings:
        return samples  # whole clips, which differ in length

    def build_model(self) -> Poser:
        return Poser(Skeleton(**self.data_info["skeleton"]), self.data_info["mean_pose"], self.width, self.layers)

    def counts(self, batch: Recording) -> dict[str, Tensor]:
        return {"foot_contact": batch.is_standing.sum()}

    def losses(self, model: Poser, batch: Recording, progress: Progress) -> dict[str, Tensor]:
        truth, skeleton = model.to_state(batch.rotations, batch.velocity), model.skeleton
        # Mostly much noise: with little, the answer is in the input and the sensors go unheard.
        angles = math.pi / 2 * torch.rand(len(truth), 1, 1, device=truth.device) ** 0.25
        state = model(angles.cos() * truth + angles.sin() * torch.randn_like(truth), angles, batch.readings)
        rotations, velocity = model.from_state(state)
        positions, true_positions = skeleton.positions(rotations), skeleton.positions(batch.rotations)

        def joint_velocities(places: Tensor, root_velocity: Tensor) -> Tensor:
            turn = batch.R_world_pelvis[:, :, None]
            return rate_of_change(rotate(turn, places), 1) + rotate(turn, root_velocity[:, :, None])

        moving = joint_velocities(positions, velocity)
        sliding = moving.index_select(2, beside(state, skeleton.feet)).norm(dim=-1)
        distance_errors = sensor_distances(positions, skeleton) - sensor_distances(true_positions, skeleton)
        return {
            "pose": (state - truth)[..., :-3].abs().mean(),
            "position": (positions - true_positions).norm(dim=-1).mean(),
            "velocity": (moving - joint_velocities(true_positions, batch.velocity)).norm(dim=-1).mean(),
            "foot_contact": (sliding * batch.is_standing).sum() / batch.is_standing.sum(),
            "distance": distance_errors.abs().mean(),
        }

    def _clips(self, model: Poser, recording: Recording) -> tuple[Clip, Clip, Clip]:
        """On the host: the prediction, the truth, and the mean pose standing still."""
        found = model.sample(recording.readings[None].to(model.mean_pose.device), self.sampling_steps)
        resting = model.from_state(model.mean_pose.new_zeros(len(recording.readings), model.state_width))
        turn = recording.R_world_pelvis.cpu()

        def in_world(rotations: Tensor, velocity: Tensor) -> Clip:
            return Clip(turn[:, None] @ rotations.cpu(), rotate(turn, velocity.cpu()).cumsum(0) / FPS)

        with torch.autocast("cpu", enabled=False):
            return (
                in_world(found[0][0], found[1][0]),
                in_world(recording.rotations, recording.velocity),
                in_world(*resting),
            )

    def _measure(self, model: Poser, found: Clip, truth: Clip, resting: Clip) -> dict[str, Tensor]:
        with torch.autocast("cpu", enabled=False):
            values = measures.errors(found, truth, model.skeleton) | measures.plausibility(found, model.skeleton)
            values |= {f"{k}_baseline": v for k, v in measures.errors(resting, truth, model.skeleton).items()}
            return values | {f"{k}_truth": v for k, v in measures.plausibility(truth, model.skeleton).items()}

    def metrics(self, model: Poser, batch: NamedRecordings) -> dict[str, Any]:
        rows = [self._measure(model, *self._clips(model, recording)) for _, recording in batch]
        return {"clip": [name for name, _ in batch]} | {key: torch.stack([row[key] for row in rows]) for key in rows[0]}

    def summarize(self, values: Mapping[str, Any]) -> dict[str, float]:
        totals = {name: tallies.sum(0) for name, tallies in values.items() if name != "clip"}
        return {name: float(total / count) for name, (total, count) in totals.items() if count}

    def visualize(self, model: Poser, batch: Recording | NamedRecordings) -> dict[str, Media]:
        if isinstance(batch, Recording):
            return {}
        return {"prediction-truth": stick_figures(*self._clips(model, batch[0][1])[:2], model.skeleton)}

    def export_files(self, model: Poser, folder: Path) -> dict[str, Media]:
        figures = {}
        for name, dataset in self.tests.items():
            rows = []
            for clip_name, recording in (dataset[index] for index in range(len(dataset))):
                found, truth, resting = self._clips(model, recording)
                rows.append(self._measure(model, found, truth, resting))
                path = folder / "predictions" / Path(name).name / f"{clip_name}.bvh"
                path.parent.mkdir(parents=True, exist_ok=True)
                write_bvh(path, clips.to_animation(clips.on_the_ground(found, model.skeleton), model.skeleton))
            figures[name] = self.summarize({key: torch.stack([row[key] for row in rows]) for key in rows[0]})
        return {"translation-error": translation_plot(figures)}
