"""TUM's and ScanNet's folders, as their own tools write them."""

import numpy as np
import PIL.Image
import pytest
import torch
from scipy.spatial.transform import Rotation

from accel_train import UserError
from accel_train.recipes.multiview.recordings import read_recordings

BOTH = torch.arange(2)
TURN = Rotation.from_rotvec([0.3, -0.2, 0.9])


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(pixels).save(path)


def test_tum_pairs_frames_by_time_and_counts_5000_a_metre(tmp_path):
    folder = tmp_path / "rgbd_dataset_freiburg3_desk"
    for n in range(3):
        save(folder / "rgb" / f"{n}.png", np.full((480, 640, 3), n, np.uint8))
        save(folder / "depth" / f"{n}.png", np.full((480, 640), 5000 * (n + 1), np.uint16))
    start, quaternion = 1341847980.0, " ".join(map(str, TURN.as_quat()))
    (folder / "rgb.txt").write_text("# color\n" + "".join(f"{start + n} rgb/{n}.png\n" for n in range(3)))
    (folder / "depth.txt").write_text("".join(f"{start + t} depth/{n}.png\n" for n, t in enumerate((0.01, 1.5, 1.99))))
    (folder / "groundtruth.txt").write_text("".join(f"{start + n / 100} {n} 0 1 {quaternion}\n" for n in range(201)))
    [found] = read_recordings(tmp_path, (32, 24)).values()
    assert found.rgb[BOTH][:, 0, 0, 0].tolist() == [0, 2]
    assert found.depth[BOTH][:, 0, 0].tolist() == [1, 3]
    assert found.T_world_camera[:, :3, 3].tolist() == [[0, 0, 1], [200, 0, 1]]
    assert found.T_world_camera[0, :3, :3].numpy() == pytest.approx(TURN.as_matrix(), abs=1e-6)
    assert (found.intrinsics * torch.tensor([640, 480] * 2)).tolist() == pytest.approx([535.4, 539.2, 320.6, 248.1])


def test_scannet_has_a_depth_camera_of_its_own_and_poses_that_are_lost(tmp_path):
    for name in ("pose", "intrinsic"):
        (tmp_path / name).mkdir()
    for kind, (focal, cx, cy) in {"color": (80, 31.5, 23.5), "depth": (20, 15.5, 11.5)}.items():
        matrix = [[focal, 0, cx, 0], [0, focal, cy, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
        np.savetxt(tmp_path / "intrinsic" / f"intrinsic_{kind}.txt", matrix)
    for n in (2, 9, 10):
        save(tmp_path / "color" / f"{n}.jpg", np.full((48, 64, 3), 10 * n, np.uint8))
        save(tmp_path / "depth" / f"{n}.png", np.tile(1000 + 100 * np.arange(32, dtype=np.uint16), (24, 1)))
        np.savetxt(tmp_path / "pose" / f"{n}.txt", np.full((4, 4), -np.inf) if n == 9 else np.eye(4))
    [found] = read_recordings(tmp_path, (16, 12)).values()
    assert found.rgb[BOTH][:, 0, 0, 0].tolist() == [20, 100]
    # The colour camera sees the middle half of the depth camera's columns.
    assert found.depth[BOTH][0, 5].tolist() == pytest.approx(1 + 0.1 * np.arange(8, 24), abs=2e-3)
    np.savetxt(tmp_path / "intrinsic" / "extrinsic_depth.txt", np.eye(4))
    assert len(read_recordings(tmp_path, (16, 12))) == 1
    for content in ("1 0 0 0.025\n0 1 0 0\n0 0 1 0\n0 0 0 1", "unknown"):
        (tmp_path / "intrinsic" / "extrinsic_depth.txt").write_text(content)
        with pytest.raises(UserError, match=r"extrinsic_depth\.txt puts the two cameras apart"):
            read_recordings(tmp_path, (16, 12))
