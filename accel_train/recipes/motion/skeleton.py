"""The body that a set of clips shares: its joints, which of them wear sensors, its unit and its up."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train import UserError
from accel_train.recipes.constants import beside
from accel_train.recipes.motion.bvh import Animation
from accel_train.recipes.rotations import rotate

SENSORS = ("left_forearm", "right_forearm", "left_lower_leg", "right_lower_leg", "head", "pelvis")
COMMON_NAMES = {
    "forearm": ("forearm", "lowerarm", "lowarm", "elbow", "radius"),
    "lower_leg": ("lowerleg", "lowleg", "shin", "calf", "knee", "tibia", "leg"),
    "head": ("head",),
    "pelvis": ("hips", "pelvis", "hip", "root"),
}
METERS_PER_UNIT = (1.0, 0.01, 0.001, 0.0254)
USUAL_LEG_METERS = 0.82
HELPER = re.compile("roll|twist|helper|corrective", re.I)
"""Joints that rigs put along a limb's bone, for the skin."""


@dataclass(frozen=True)
class Skeleton:
    names: Sequence[str]
    parents: Sequence[int]
    offsets: Sequence[Sequence[float]]
    """In metres."""
    sensors: Sequence[int]
    """The joint of each of `SENSORS`."""
    up: Sequence[float]
    meters_per_unit: float
    end_sites: Sequence[tuple[int, Sequence[float]]] = ()
    """As in the files, in their unit."""
    limbs: Sequence[Sequence[int]] = ()
    """For the four limbs: the shoulder or hip, and the wrist or ankle. Empty: the sensor's parent and first child."""

    def joints_in(self, animation: Animation) -> list[int]:
        """A BVH file lists a joint's descendants right after it. Names alone would not do: they may repeat."""
        count = len(self.names)
        first = next(n for n in range(len(animation.names)) if animation.names[n : n + count] == list(self.names))
        return list(range(first, first + count))

    @property
    def body(self) -> list[int]:
        """All joints but those beyond the wrists and the head: fingers, eyes and jaws differ by exporter."""
        wrists = [joint for joint, parent in enumerate(self.parents) if parent in self.sensors[:2]]
        ends = [*(self.sensor_places[:2] if self.limbs else wrists), self.sensors[4]]
        joints = [joint for joint in range(len(self.names)) if joint in ends or not self.ancestry[joint, ends].any()]
        return [joint for joint in joints if not (self.limbs and HELPER.search(self.names[joint]))]

    def first_child(self, joint: int) -> int:
        return next((child for child, parent in enumerate(self.parents) if parent == joint), joint)

    @property
    def feet(self) -> list[int]:
        return self.sensor_places[2:4]

    @property
    def sensor_places(self) -> list[int]:
        """A sensor turns with its bone and sits at its far end: at the wrist or the ankle."""
        ends = [end for _, end in self.limbs] or [self.first_child(joint) for joint in self.sensors[:4]]
        return [*ends, *self.sensors[4:]]

    @property
    def upper_limbs(self) -> list[int]:
        return [top for top, _ in self.limbs] or [self.parents[joint] for joint in self.sensors[:4]]

    @property
    def height(self) -> float:
        """From ankle to head, along the bones."""
        chain = (self.ancestry[self.feet[0]] + self.ancestry[self.sensors[4]]).clamp(max=1)
        return float(chain @ torch.tensor(self.offsets).norm(dim=1))

    @cached_property
    def ancestry(self) -> Tensor:
        """(J, J): 1 where the column's bone lies between the root and the row's joint."""
        matrix = torch.zeros(len(self.names), len(self.names))
        for joint, parent in list(enumerate(self.parents))[1:]:
            matrix[joint] = matrix[parent]
            matrix[joint, joint] = 1
        return matrix

    def positions(self, rotations: Tensor) -> Tensor:
        """(..., J, 3) from the root, for global rotations (..., J, 3, 3)."""
        parents = beside(rotations, self.parents).clamp(min=0)
        bones = rotate(rotations.index_select(-3, parents), beside(rotations, self.offsets))
        with torch.autocast(rotations.device.type, enabled=False):
            return beside(rotations, self.ancestry) @ bones


def find_sensor_joints(names: Sequence[str], given: Mapping[str, str], where: object) -> list[int]:
    if unknown := [sensor for sensor in given if sensor not in SENSORS]:
        raise UserError(f"--task.joints has no sensor {unknown[0]!r}. The sensors are {', '.join(SENSORS)}.")
    plain = [re.sub(r"[^a-z]|^bip", "", name.rpartition(":")[2].lower()) for name in names]
    joints = []
    for sensor in SENSORS:
        side, _, part = sensor.partition("_") if "_" in sensor else ("", "", sensor)
        forms = [
            form for word in COMMON_NAMES[part] for mark in (side, side[:1]) for form in (mark + word, word + mark)
        ]
        if names.count(given.get(sensor)) > 1:
            raise UserError(f"{where} has several joints named {given[sensor]}. Give the {sensor} a name of its own.")
        found = [names.index(given[sensor])] if given.get(sensor) in names else []
        found += [] if sensor in given else [plain.index(form) for form in forms if form in plain]
        if not found:
            raise UserError(
                f"{where} has no joint {given.get(sensor, 'with a common name')!s} for the {sensor} sensor. "
                f"Name it with --task.joints {sensor} JOINT. Its joints: {', '.join(names)}."
            )
        joints.append(found[0])
    return joints


def find_skeleton(animations: Sequence[Animation], sensors: list[int], meters_per_unit: float | None) -> Skeleton:
    """From the lowest joint above all sensors: some tools put a resting root over the pelvis."""
    first = animations[0]
    lineages: list[set[int]] = []
    for joint, parent in enumerate(first.parents):
        lineages.append({joint} | (lineages[parent] if parent >= 0 else set()))
    root = max(set.intersection(*(lineages[joint] for joint in sensors)))
    kept = [joint for joint, lineage in enumerate(lineages) if root in lineage]
    offsets = torch.stack([animation.translations.median(0).values for animation in animations]).median(0).values
    offsets[root] = 0

    limbs = [_limb_of(first, joint) for joint in sensors[:4]]
    if meters_per_unit is None:
        thighs = [lineages[knee] - lineages[hip] for knee, (hip, _) in zip(sensors[2:4], limbs[2:], strict=True)]
        thigh = float(torch.stack([offsets[sorted(bones)].norm(dim=1).sum() for bones in thighs]).mean())
        fitting = USUAL_LEG_METERS / 2 / max(1e-9, thigh)  # a thigh is half a leg
        meters_per_unit = next((unit for unit in METERS_PER_UNIT if abs(math.log(unit / fitting)) < 0.35), fitting)
    parents = [kept.index(first.parents[joint]) if joint != root else -1 for joint in kept]
    names, meters = [first.names[joint] for joint in kept], (offsets[kept] * meters_per_unit).tolist()
    tips = [(kept.index(joint), offset) for joint, offset in first.end_sites if joint in kept]
    up, ends = find_up(animations, sensors).tolist(), [[kept.index(joint) for joint in limb] for limb in limbs]
    return Skeleton(names, parents, meters, [kept.index(j) for j in sensors], up, meters_per_unit, tips, ends)


def _limb_of(animation: Animation, middle: int) -> tuple[int, int]:
    """The joints above and below an elbow or a knee, past any helpers."""
    names, parents = animation.names, animation.parents
    top, below = parents[middle], {middle}
    while HELPER.search(names[top]) and parents[top] > 0:
        top = parents[top]
    for joint, parent in enumerate(parents):
        if parent in below and not HELPER.search(names[joint]):
            return top, joint
        if parent in below:
            below.add(joint)
    return top, max(below)


def rise_of(animation: Animation, sensors: Sequence[int]) -> Tensor:
    """The mean direction from the knees to the head."""
    positions = animation.in_world()[0]
    return F.normalize((positions[:, sensors[4]] - positions[:, list(sensors[2:4])].mean(1)).mean(0), dim=0)


def find_up(animations: Sequence[Animation], sensors: Sequence[int]) -> Tensor:
    """The axis along which most clips stand. Some may lie on the floor."""
    rise = torch.stack([rise_of(animation, sensors) for animation in animations]).sum(0)
    return torch.eye(3)[rise.abs().argmax()] * rise[rise.abs().argmax()].sign()
