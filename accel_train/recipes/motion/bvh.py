"""BVH files, read as tools really write them, and written."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from accel_train import UserError
from accel_train.recipes.rotations import from_axis_angle
from accel_train.recipes.text_files import read_text

log = logging.getLogger(__name__)

MOST_MIB = 256
LEAST_FPS, MOST_FPS = 2, 2000
KINDS_OF_CHANNEL = ("position", "rotation", "scale")
STATEMENT = re.compile(
    r"\b(?:ROOT|JOINT)[ \t]+([^\r\n{]+)|\b(End[ \t]+Site)|\bOFFSET((?:\s+[^\s}]+){3})"
    r"|\bCHANNELS\s+\d+((?:\s+[XYZ][a-z]+)*)|(\})",
    re.I,
)


@dataclass(frozen=True)
class Animation:
    """Joints come after their parents; the root's parent is -1. Lengths are in the file's own unit."""

    names: list[str]
    parents: list[int]
    translations: Tensor  # (T, J, 3), in the parent's frame
    rotations: Tensor  # (T, J, 3, 3), likewise
    frame_seconds: float
    end_sites: Sequence[tuple[int, Sequence[float]]] = ()
    """The tips of the last bones: a joint, and the offset from it."""

    def in_world(self) -> tuple[Tensor, Tensor]:
        """Forward kinematics: positions (T, J, 3) and rotations (T, J, 3, 3)."""
        positions, rotations = list(self.translations.unbind(1)), list(self.rotations.unbind(1))
        for joint, parent in enumerate(self.parents):
            if parent >= 0:
                positions[joint] = positions[parent] + (rotations[parent] @ positions[joint][..., None])[..., 0]
                rotations[joint] = rotations[parent] @ rotations[joint]
        return torch.stack(positions, dim=1), torch.stack(rotations, dim=1)


@dataclass
class _Joint:
    name: str
    parent: int
    offset: Sequence[float] = (0.0, 0.0, 0.0)
    channels: Sequence[str] = ()
    end_sites: tuple[Sequence[float], ...] = ()


def read_bvh(path: Path) -> Animation:
    text = read_text(path, MOST_MIB, "a BVH file")
    try:
        parts = re.fullmatch(r"(.*?)\bMOTION\s+Frames\s*:\s*(\d+)\s+Frame\s*Time\s*:\s*(\S+)(.*)", text, re.S | re.I)
        if not parts or not float(parts[3]) > 0:
            raise ValueError("it has no MOTION section with Frames and a Frame Time above 0")
        if not 1 / MOST_FPS <= float(parts[3]) <= 1 / LEAST_FPS:
            raise ValueError(
                f"its Frame Time is {parts[3]}, and must be in seconds, for {LEAST_FPS} to {MOST_FPS} frames a second"
            )
        joints = _parse_hierarchy(parts[1])
        rows = _parse_frames(path, parts[4], sum(len(joint.channels) for joint in joints))
    except ValueError as error:
        raise UserError(f"Cannot read the BVH file {path}: {error}. Export it again, or remove it.") from None
    if len(rows) != int(parts[2]):
        log.warning(f"{path} states {parts[2]} frames and has {len(rows)}, which are used.")

    columns = iter(rows.T)
    translations = torch.tensor([joint.offset for joint in joints]).repeat(len(rows), 1, 1)
    rotations = torch.eye(3).repeat(len(rows), len(joints), 1, 1)
    for number, joint in enumerate(joints):
        for channel in joint.channels:
            axis, values = "xyz".index(channel[0]), next(columns)
            if channel[1:] == "position":  # in place of the offset, not on top of it
                translations[:, number, axis] = values
            elif channel[1:] == "rotation":
                rotations[:, number] @= from_axis_angle(values.deg2rad()[:, None] * torch.eye(3)[axis])
            elif (values - 1).abs().max() > 1e-3:
                raise UserError(f"{path} scales the joint {joint.name}, which is not supported. Apply the scale first.")
    names, parents = [joint.name for joint in joints], [joint.parent for joint in joints]
    end_sites = [(number, offset) for number, joint in enumerate(joints) for offset in joint.end_sites]
    return Animation(names, parents, translations, rotations, float(parts[3]), end_sites)


def _parse_hierarchy(text: str) -> list[_Joint]:
    joints: list[_Joint] = []
    open_joints: list[int | None] = []  # None for an End Site
    for name, end_site, offset, channels, closing in STATEMENT.findall(text):
        current = open_joints[-1] if open_joints else None
        if name:
            if joints and current is None:
                raise ValueError("it has more than one skeleton")
            joints.append(_Joint(name.strip(), -1 if current is None else current))
        if name or end_site:
            open_joints.append(len(joints) - 1 if name else None)
        elif not open_joints:
            raise ValueError("its braces do not match")
        elif closing:
            open_joints.pop()
        elif offset:
            values = [float(value) for value in offset.split()]
            if not np.isfinite(values).all():
                raise ValueError("it has an OFFSET that is not finite")
            if current is not None:
                joints[current].offset = values
            elif len(open_joints) > 1 and (owner := open_joints[-2]) is not None:
                joints[owner].end_sites += (values,)
        elif current is not None:
            joints[current].channels = channels.lower().split()
            if odd := [channel for channel in joints[current].channels if channel[1:] not in KINDS_OF_CHANNEL]:
                raise ValueError(f"its channel {odd[0]} is neither a position, a rotation nor a scale")
    if not joints or open_joints:
        raise ValueError("it has no ROOT, or its braces do not match")
    return joints


def _parse_frames(path: Path, text: str, width: int) -> Tensor:
    lines = [words for line in text.replace("\x1a", "").splitlines() if (words := line.split())]
    if len(lines) > 1 and len(lines[-1]) < width == len(lines[0]):
        log.warning(f"The last frame of {path} is cut short, and is left out.")
        lines.pop()
    for number, words in enumerate(lines, 1):
        if len(words) != width:
            raise ValueError(f"frame {number} has {len(words)} values, and the joints have {width} channels")
    rows = np.array(lines, dtype=np.float32)
    if not len(rows) or not np.isfinite(rows).all():
        raise ValueError("it has no frames, or values that are not finite")
    return torch.from_numpy(rows)


def write_bvh(path: Path, animation: Animation) -> None:
    """Only the root may move against its parent."""

    def joint_lines(joint: int, depth: int) -> Iterator[str]:
        pad, children = "\t" * depth, [child for child, parent in enumerate(animation.parents) if parent == joint]
        offset = animation.translations[0, joint].tolist() if joint else [0, 0, 0]
        order.append(joint)
        yield from (f"{pad}{'JOINT' if joint else 'ROOT'} {animation.names[joint]}", f"{pad}{{")
        yield f"{pad}\tOFFSET " + " ".join(f"{value:.6f}" for value in offset)
        yield f"{pad}\tCHANNELS {'3' if joint else '6 Xposition Yposition Zposition'} Zrotation Xrotation Yrotation"
        for child in children:
            yield from joint_lines(child, depth + 1)
        tips = [tip for owner, tip in animation.end_sites if owner == joint]
        for tip in tips if tips or children else [(0, 0, 0)]:
            values = " ".join(f"{value:.6f}" for value in tip)
            yield from (f"{pad}\tEnd Site", f"{pad}\t{{", f"{pad}\t\tOFFSET {values}", f"{pad}\t}}")
        yield f"{pad}}}"

    order: list[int] = []
    lines = ["HIERARCHY", *joint_lines(0, 0), "MOTION", f"Frames: {len(animation.rotations)}"]
    r = animation.rotations[:, order].double()
    z = torch.atan2(-r[..., 0, 1], r[..., 1, 1])
    rest = from_axis_angle(-z[..., None] * torch.tensor([0, 0, 1])) @ r  # so that z may be anything in a gimbal lock
    angles = torch.stack(
        [z, torch.atan2(rest[..., 2, 1], rest[..., 1, 1]), torch.atan2(rest[..., 0, 2], rest[..., 0, 0])], -1
    )
    rows = torch.cat([animation.translations[:, 0], angles.rad2deg().flatten(1)], dim=1)
    lines += [
        f"Frame Time: {animation.frame_seconds:.7f}",
        *(" ".join(f"{v:.5f}" for v in row) for row in rows.tolist()),
    ]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
