"""Constant tensors that checkpoints and exports go without. Their checksums prove that they were rebuilt."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from accel_train.base.errors import UserError, shortlist
from accel_train.base.name_globs import select
from accel_train.context import Run
from accel_train.runtime.shards import local_part
from accel_train.storage import weight_sources
from accel_train.storage.weights import checksum_of, model_tensors

ROW = 1021  # a prime, so that rows line up with no dimension of a tensor
ROWS_AT_ONCE = 4096


class LeftOut:
    """The tensors to leave out, for as long as they stay as `build_model` and --init-from gave them."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self._run, self._model, config, tensors = run, model, run.config, model_tensors(model)
        names = select("--checkpoint.leave-out", config.checkpoint.leave_out, tensors)
        if trained := [name for name in names if tensors[name].requires_grad]:
            raise UserError(
                f"--checkpoint.leave-out names parameters that are trained ({shortlist(trained)}), so a resume would "
                "lose their progress. Add them to --freeze, or keep them in."
            )
        if config.checkpoint.leave_out_frozen or config.export_trainable_only:
            names += [name for name, is_trainable in run.built.trainable.items() if not is_trainable]
        if config.export_trainable_only:
            names += [name for name, tensor in tensors.items() if not isinstance(tensor, nn.Parameter)]
        if config.export_trainable_only and run.state.first_step and config.init_from:  # earlier phases trained some
            never_trained = weight_sources.read_info(config.init_from).left_out
            names = [name for name in names if name in never_trained]
        if run.checkpoint:  # what it stores may have changed since the start
            names = [name for name in names if name in run.checkpoint.info.left_out]
        self._checksums = {name: checksum_of(tensors[name]) for name in names if name in tensors}
        self._sums = {name: _sums(tensors[name]) for name in self._checksums}

    def checksums(self) -> dict[str, str]:
        """Collective. A tensor that has changed after all, like a momentum teacher, is stored from then on."""
        if self._checksums:
            tensors, trained = model_tensors(self._model), self._run.built.ever_trainable
            changed = {
                name
                for name, sums in self._sums.items()
                if name in trained or name not in tensors or not torch.equal(sums, _sums(tensors[name]))
            }
            for name in set().union(*self._run.peers.gather(changed)):
                del self._checksums[name], self._sums[name]
        return dict(self._checksums)


def _sums(tensor: Tensor) -> Tensor:
    """The tensor's shape, and sums of its bytes by rows and by columns.

    A write through `.data` leaves no other trace, and these take far less time than a checksum on the host.
    """
    data = local_part(tensor.detach()).reshape(-1).view(torch.uint8)
    columns = torch.zeros(ROW, dtype=torch.int64, device=data.device)
    rows = torch.zeros(1, dtype=torch.int64, device=data.device)
    for number, part in enumerate(data.split(ROW * ROWS_AT_ONCE), 1):
        table = nn.functional.pad(part, (0, -len(part) % ROW)).view(-1, ROW)
        columns += number * table.sum(0, dtype=torch.int32)
        rows += number * (table.sum(1, dtype=torch.int32) * torch.arange(1, len(table) + 1, device=data.device)).sum()
    return torch.cat([columns.cpu(), rows.cpu(), torch.tensor(tensor.shape, dtype=torch.int64, device="cpu")])


def without(tensors: Mapping[str, Tensor], left_out: Mapping[str, str]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if name not in left_out}
