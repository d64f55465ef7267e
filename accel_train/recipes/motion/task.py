"""The `motion` recipe: full-body motion from six body-worn sensors, by diffusion."""

import logging
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel_train import Data, Media, Progress, Task, UserError
from accel_train.recipes.constants import beside
from accel_train.recipes.motion import clips, measures
from accel_train.recipes.motion.bvh import Animation
from accel_train.recipes.motion.clips import FPS, Clip
from accel_train.recipes.motion.irregularities import mention_sliding_joints
from accel_train.recipes.motion.model import Poser, Use
from accel_train.recipes.motion.pictures import stick_figures, translation_plot
from accel_train.recipes.motion.prediction import in_world, predict, write_prediction
from accel_train.recipes.motion.recording_files import write_recording
from accel_train.recipes.motion.rest_poses import in_one_rest_pose
from accel_train.recipes.motion.sensors import (
    Recording,
    Sensors,
    WholeClips,
    Windows,
    noise_of,
    rate_of_change,
    sensor_distances,
    simulate,
)
from accel_train.recipes.motion.skeleton import Skeleton, find_sensor_joints, find_skeleton, find_up
from accel_train.recipes.motion.walks import made_up_walks
from accel_train.recipes.rotations import rotate, to_6d

log = logging.getLogger(__name__)

GUIDANCE = 2.0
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
    smoothing: float = 0.05
    """Seconds over which a prediction is smoothed: the standard deviation of a window. 0: not at all."""
    guidance: float | None = field(default=None, kw_only=True)
    """How far each sampling step moves the pose towards the measured distances. None: 2, or as stored."""

    def __post_init__(self) -> None:
        is_too_small = min(self.width, self.layers, self.sampling_steps) < 1 or self.window < clips.LEAST_FRAMES
        if is_too_small or not 0 < self.sensors.uwb_rate <= FPS or not self.sensors.acceleration_limit > 0:
            raise UserError(
                "Give --task.width, layers and sampling-steps 1 or more, window 8 or more, sensors.uwb-rate above 0 "
                "and at most 30, and sensors.acceleration-limit above 0."
            )
        if not 0 <= self.smoothing <= 1:
            raise UserError(f"--task.smoothing is in seconds, from 0 to 1, not {self.smoothing}.")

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
        # Weights from before clips were converted and cut go on with their own clips as they were.
        is_older = bool(self.data_info) and not self.data_info.get("limbs")
        own = clips.read_folder(self.data, "--task.data", cuts_smears=not is_older) if self.data else made_up_walks()
        more = {name: clips.read_folder(folder, "--task.test-sets") for name, folder in self.test_sets.items()}
        every = own | {f"{name}/{clip}": a for name, found in more.items() for clip, a in found.items()}
        clips.require_one_skeleton(every)
        splits = clips.split_names(list(own))
        joints = find_sensor_joints(next(iter(own.values())).names, self.joints, self.data)
        every = in_one_rest_pose(every, [own[name] for name in splits[0]], joints) | (own if is_older else {})
        train, val, test = ({name: every[name] for name in names} for names in splits)
        more = {name: {clip: every[f"{name}/{clip}"] for clip in found} for name, found in more.items()}
        skeleton = self.skeleton = self._find_skeleton(list(train.values()), joints, is_older)
        mention_sliding_joints(every, skeleton)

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

        training, validation = usable(train, self.window), whole(val, self.faults)
        windows = Windows(list(training.values()), self.window, skeleton, self.sensors, self.faults)
        self.rest = WholeClips(training | dict(validation.clips), skeleton, self.sensors, True)
        self.tests = {"clean": whole(test, False), "noisy": whole(test, True)}
        self.tests |= {name: whole(animations, True) for name, animations in more.items()}
        log.info(
            f"{len(train)} training, {len(val)} validation and {len(test)} test clips; "
            f"{skeleton.meters_per_unit:.4g} m "
            f"per unit; sensors on {', '.join(skeleton.names[joint] for joint in skeleton.sensors)}."
        )
        from_pelvis = windows.rotations[:, skeleton.sensors[-1], None].transpose(-1, -2) @ windows.rotations
        bones = asdict(skeleton)
        info = {"end_sites": bones.pop("end_sites"), "limbs": bones.pop("limbs"), "skeleton": bones}
        info["mean_pose"] = to_6d(from_pelvis).mean(0)
        info["guidance"] = self.data_info.get("guidance", 0.0 if self.data_info else GUIDANCE)
        self.mean_velocity = torch.cat([_velocity_in_pelvis(clip, skeleton) for clip in training.values()]).mean(0)
        return Data(windows, validation, self.tests, info=info)

    def _find_skeleton(self, animations: list[Animation], joints: list[int], is_older: bool) -> Skeleton:
        found = find_skeleton(animations, joints, self.meters_per_unit)
        if not is_older:
            return found
        # These weights know no helper joints, and took their up from the first clip. They keep both.
        stored = self.data_info["skeleton"]
        if any(top != found.parents[joint] for top, joint in zip(found.upper_limbs, found.sensors, strict=False)):
            found = find_skeleton(animations, joints, self.meters_per_unit or stored["meters_per_unit"])
        is_as_first = find_up(animations[:1], joints).tolist() == stored["up"]
        return replace(found, limbs=(), up=stored["up"] if is_as_first else found.up)

    def collate_samples(self, samples: NamedRecordings) -> NamedRecordings:
        return samples  # whole clips, which differ in length

    def build_model(self) -> Poser:
        info = self.data_info
        skeleton = Skeleton(**info["skeleton"], end_sites=info.get("end_sites", ()), limbs=info.get("limbs", ()))
        of_clips = getattr(self, "skeleton", skeleton)  # `load_model` builds no data
        if (of_clips.names, of_clips.parents, of_clips.up) != (skeleton.names, skeleton.parents, skeleton.up):
            raise UserError(
                f"The clips have another skeleton or up axis ({len(of_clips.names)} joints) than the model was trained "
                f"on ({len(skeleton.names)}). Retarget them to it, or train a new model."
            )
        model = Poser(skeleton, self.data_info["mean_pose"], self.width, self.layers)
        guidance = info.get("guidance", 0.0) if self.guidance is None else self.guidance
        model.use = Use(self.sensors, self.sampling_steps, self.smoothing, guidance)
        return model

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

    def metrics(self, model: Poser, batch: NamedRecordings) -> dict[str, Any]:
        rows = [_measure(model, recording, self.mean_velocity)[1] for _, recording in batch]
        return {"clip": [name for name, _ in batch]} | _stacked(rows)

    def summarize(self, values: Mapping[str, Any]) -> dict[str, float]:
        totals = {name: tallies.sum(0) for name, tallies in values.items() if name != "clip"}
        return {name: float(total / count) for name, (total, count) in totals.items() if count}

    def visualize(self, model: Poser, batch: Recording | NamedRecordings) -> dict[str, Media]:
        if isinstance(batch, Recording):
            return {}
        _, recording = batch[0]
        with torch.autocast("cpu", enabled=False):
            found = predict(model, recording.readings, recording.R_world_pelvis)
            return {"prediction-truth": stick_figures(found, _truth(recording), model.skeleton)}

    def export_files(self, model: Poser, folder: Path) -> dict[str, Media]:
        name, clip = self.tests["noisy"].clips[0]
        with noise_of(name):
            write_recording(folder / "example-recording.csv", simulate(clip, self.skeleton, self.sensors, True))
        return self._export_predictions(model, folder, self.tests)

    def export_evaluation(self, model: Poser, folder: Path) -> dict[str, Media]:
        self._export_predictions(model, folder, {"rest": self.rest})
        return self._export_predictions(model, folder, self.tests)

    def _export_predictions(self, model: Poser, folder: Path, sets: Mapping[str, WholeClips]) -> dict[str, Media]:
        metrics = {}
        for name, dataset in sets.items():
            rows = []
            for clip_name, recording in (dataset[index] for index in range(len(dataset))):
                found, row = _measure(model, recording, self.mean_velocity)
                rows.append(row)
                write_prediction(folder / "predictions" / Path(name).name / f"{clip_name}.bvh", found, model.skeleton)
            metrics[name] = self.summarize(_stacked(rows))
        return {"translation-error": translation_plot(metrics)}


def _truth(recording: Recording) -> Clip:
    return in_world(recording.R_world_pelvis, recording.rotations, recording.velocity)


def _velocity_in_pelvis(clip: Clip, skeleton: Skeleton) -> Tensor:
    return rotate(clip.rotations[:, skeleton.sensors[-1]].mT, rate_of_change(clip.root, 0))


def _measure(model: Poser, recording: Recording, mean_velocity: Tensor) -> tuple[Clip, dict[str, Tensor]]:
    """The prediction and its tallies, beside the truth's own and those of the mean pose at the mean velocity."""
    skeleton, turn = model.skeleton, recording.R_world_pelvis
    with torch.autocast("cpu", enabled=False):
        found, truth = predict(model, recording.readings, turn), _truth(recording)
        mean_pose, _ = model.from_state(model.mean_pose.new_zeros(len(turn), model.state_width))
        resting = in_world(turn, mean_pose, mean_velocity.expand(len(turn), 3))
        values = measures.errors(found, truth, skeleton) | measures.plausibility(found, skeleton)
        values |= {f"{k}_baseline": v for k, v in measures.errors(resting, truth, skeleton).items()}
        return found, values | {f"{k}_truth": v for k, v in measures.plausibility(truth, skeleton).items()}


def _stacked(rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {key: torch.stack([row[key] for row in rows]) for key in rows[0]}
