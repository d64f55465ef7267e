"""What we assume of each private name of torch and Accelerate. A new release of either fails here first."""

import pickle
import re

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from launching import ROOT, Job
from torch import nn

from accel_train.base import torch_private
from accel_train.base.accelerate_private import given_to, shared_state


def test_private_modules_are_imported_in_one_place():
    """ruff's SLF rule holds attributes; this holds imports."""
    private = re.compile(r"^ *(from|import) (torch|accelerate)[\w.]*(\._| import .*\b_)", re.M)
    found = [path.name for path in (ROOT / "accel_train").rglob("*.py") if private.search(path.read_text())]
    assert found == ["torch_private.py"]


def test_table_of_buffers_is_the_modules_own():
    module = nn.BatchNorm1d(2)
    module.register_buffer("cache", None, persistent=False)
    torch_private.buffers_of(module)["cache"] = ones = torch.ones(1)
    assert module.cache is ones
    assert [torch_private.is_persistent(module, name) for name in ("running_mean", "cache")] == [True, False]


def test_many_tensors_of_mixed_types_are_copied():
    sources = [torch.randn(3), torch.arange(2), torch.tensor(True)]
    torch_private.copy_all(targets := [torch.zeros_like(source) for source in sources], sources)
    torch.testing.assert_close(targets, sources)


def test_batch_norm_is_known_in_all_its_forms():
    modules = [nn.BatchNorm3d(1), nn.SyncBatchNorm(1), nn.LazyBatchNorm1d(), nn.InstanceNorm1d(1), nn.LayerNorm(1)]
    modules[2](torch.ones(2, 1))
    assert list(map(torch_private.is_batch_norm, modules)) == [True, True, True, False, False]


def test_bf16_of_the_cpu_is_a_plain_answer():
    assert torch_private.cpu_has_bf16() in (True, False)


def test_cache_of_autograd_graphs_is_a_setting_of_torchs():
    assert isinstance(torch_private.AUTOGRAD_COMPILER.enable_autograd_cache, bool)


def test_tables_of_a_module_hold_its_own_parameters_and_children():
    model = nn.Sequential(layer := nn.Linear(2, 2))
    assert [list(table.values()) for table in torch_private.members_of(model)] == [[], [layer]]
    assert torch_private.members_of(layer)[0]["bias"] is layer.bias


def test_whatever_waits_for_a_step_is_seen():
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    optimizer = torch.optim.Adam([nn.Parameter(torch.ones(1))])
    own = (optimizer.register_step_pre_hook, optimizer.register_step_post_hook)
    for register in (*own, register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        assert not torch_private.has_step_hooks(optimizer)
        with register(print):
            assert torch_private.has_step_hooks(optimizer)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert torch_private.has_step_hooks(optimizer)


def test_scaler_leaves_the_decision_to_an_optimizer_that_checks_its_own_gradients():
    class Optimizer(torch_private.ChecksItsOwnGradients, torch.optim.SGD):
        def step(self):
            return bool(self.found_inf), self.grad_scale

    weight, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu")
    scaler.scale(weight.sum() * torch.inf).backward()
    scaler.unscale_(optimizer := Optimizer([weight]))
    assert scaler.step(optimizer) == (True, None)


def test_wrapped_exception_keeps_its_kind_through_a_pipe():
    try:
        {}["absent"]
    except KeyError:
        wrapped = pickle.loads(pickle.dumps(torch_private.ExceptionWrapper(where="here")))
    with pytest.raises(KeyError, match="absent"):
        wrapped.reraise()


def test_dispatch_mode_sees_the_kernels_below_a_function():
    seen = []

    class Watching(torch_private.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    with Watching():
        nn.functional.dropout(torch.ones(4))
    assert "bernoulli_" in seen


def test_accelerators_lists_and_shared_state_are_the_live_ones(tmp_path):
    singletons = (PartialState, AcceleratorState, GradientState)
    try:
        accelerator, model = Accelerator(gradient_accumulation_steps=3), nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        prepared = accelerator.prepare(
            model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1), torch.utils.data.DataLoader([1])
        )
        accelerator.register_for_checkpointing(model)
        kinds = ("models", "optimizers", "schedulers", "dataloaders", "custom_objects")
        assert [given_to(accelerator, kind) for kind in kinds] == [[item] for item in (*prepared, model)]
        for kind in ("models", "schedulers"):
            given_to(accelerator, kind).clear()
        accelerator.save_state(tmp_path)
        assert {path.name for path in tmp_path.iterdir()} == {
            "optimizer.bin",
            "custom_checkpoint_0.pkl",
            "random_states_0.pkl",
        }
        assert shared_state(GradientState)["plugin_kwargs"]["num_steps"] == 3
    finally:
        for singleton in singletons:
            shared_state(singleton).clear()
    assert not GradientState().plugin_kwargs
    shared_state(GradientState).clear()


ON_TWO_PROCESSES = """
import torch, torch.distributed as dist
from accel_train.base import torch_private
from accel_train.runtime.collectives import leave_process_groups

dist.init_process_group("gloo")
counts = [None, None]
dist.all_gather_object(counts, torch_private.default_store().add("counter", 1))
assert sorted(counts) == [1, 2]

leave_process_groups()
"""


def test_store_is_shared(tmp_path, out):
    (tmp_path / "script.py").write_text(ON_TWO_PROCESSES)
    Job("Regression", out, processes=2, script=tmp_path / "script.py").succeed()


def test_writes_in_place_are_counted_on_the_meta_device_too():
    weight = torch.empty(2, device="meta")
    assert torch_private.write_count(weight) == 0
    assert torch_private.write_count(weight.normal_().mul_(2)) == 2


def test_callback_runs_once_all_gradients_have_arrived():
    weight, seen = torch.ones(2, requires_grad=True), []
    loss = (3 * weight).sum()
    loss.register_hook(lambda _: torch_private.after_this_backward_pass(lambda: seen.append(weight.grad.tolist())))
    loss.backward()
    assert seen == [[3, 3]]


def test_total_norm_has_torchs_bits():
    gradients = [torch.randn(size) for size in (3, 1000, 7)]
    for each in (gradients, [*gradients, torch.ones(2).double()]):
        assert torch.equal(torch_private.total_norm(each), torch.nn.utils.get_total_norm(each))


def test_backward_pass_is_known():
    loss, seen = torch.ones((), requires_grad=True) * 2, [torch_private.is_in_backward_pass()]
    loss.register_hook(lambda _: seen.append(torch_private.is_in_backward_pass()))
    loss.backward()
    assert seen == [False, True]


def test_modules_that_take_part_in_loading_are_known():
    hooked = torch.nn.Linear(1, 1)
    hooked.register_load_state_dict_post_hook(print)
    modules = torch.nn.Linear(1, 1), hooked, torch.nn.BatchNorm1d(1)
    assert list(map(torch_private.has_state_hooks, modules)) == [False, True, True]


def test_recurrent_layer_lets_go_of_its_weights():
    layer = torch.nn.LSTM(1, 1)
    torch_private.drop_weak_references(layer)
    torch.utils.swap_tensors(layer.weight_ih_l0, torch.nn.Parameter(torch.zeros(4, 1)))
    assert torch.equal(layer(torch.ones(1, 1))[0], layer(torch.zeros(1, 1))[0])


class Telling(torch.utils.data.IterableDataset):
    def __iter__(self):
        torch_private.tell_worker_info(3, 5, self)
        told = torch.utils.data.get_worker_info()
        yield told.id, told.num_workers


def test_worker_can_be_told_another_place():
    assert list(torch.utils.data.DataLoader(Telling(), None, num_workers=1)) == [[3, 5]]
