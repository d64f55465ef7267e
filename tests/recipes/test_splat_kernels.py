import dataclasses

import pytest
import torch
from dense_splats import assert_like_dense, dense_render, learnable, random_scene

from accel_train.recipes.scenes.views import View
from accel_train.recipes.splat import kernels, losses, projection
from accel_train.recipes.splat.cpu.threads import kernel
from accel_train.recipes.splat.model import Splats
from accel_train.runtime.threads import using_threads


def on_cpu(splats, camera, used, is_antialiased):
    """Beside a second view, whose gradient is 0."""
    return kernels.project(splats, [camera, camera], used, is_antialiased)[0]


def render(splats, camera, used, is_antialiased=True, project=on_cpu):
    footprints = project(splats, camera, used, is_antialiased)
    return footprints, kernels.rasterise(footprints, camera.width, camera.height)


@pytest.mark.parametrize(("seed", "used"), [(0, 15), (3, 3), (2, 0)])
@pytest.mark.parametrize("project", [on_cpu, projection.project])
@pytest.mark.parametrize("is_antialiased", [False, True])
def test_images_and_gradients_are_those_of_the_dense_formula(seed, used, project, is_antialiased):
    assert_like_dense(lambda *arguments: render(*arguments, project), *random_scene(seed=seed), used, is_antialiased)


def test_depth_and_further_channels_have_the_dense_formulas_gradients():
    splats, camera = random_scene()
    model, channels = Splats(splats, [0, 0, 0], 1, 1, False, has_filter=True), torch.randn(300, 4, requires_grad=True)
    weights = torch.randn(5, camera.height, camera.width)

    learnt, numbers = learnable(camera, torch.float64)
    exact = splats._make(values.double().requires_grad_() for values in splats)
    forwards = (exact.means - learnt.position) @ learnt.T_world_camera[:3, 2:3]
    values = torch.cat([channels, forwards], dim=1)
    planes = dense_render(*exact[:4], exact.colors[:, None], learnt, is_antialiased=True, channels=values)
    at_origin = dataclasses.replace(learnt, T_world_camera=torch.eye(4).double())
    cosines = at_origin.rays()[1][:, 2].view(camera.height, camera.width)
    expected = torch.cat([planes[4:8], planes[8:] / cosines])
    truths = torch.autograd.grad((expected * weights).sum(), [*exact[:4], channels, *numbers])

    learnt, numbers = learnable(camera, torch.float32)
    [picture] = model([learnt], channels=channels, with_depth=True)
    found = torch.cat([picture.channels, (picture.depth * picture.opacity)[None]])
    gradients = torch.autograd.grad((found * weights).sum(), [*model.gaussians[:4], channels, *numbers])
    torch.testing.assert_close(found.double(), expected, atol=2e-4, rtol=0)
    for gradient, truth in zip(gradients, truths, strict=True):
        assert (gradient - truth).norm() <= 1e-3 * truth.norm()


def test_bits_do_not_depend_on_the_number_of_threads():
    splats, camera = random_scene(count=3000, width=90, height=75)
    splats = splats._make(values.requires_grad_() for values in splats._replace(log_scales=splats.log_scales - 1.5))
    view, results = View(camera, torch.randint(256, (75, 90, 4)).byte()), []
    for threads in (1, 2, 5):
        with using_threads(threads):
            learnt, numbers = learnable(camera, torch.float64)
            image = render(splats, learnt, 15)[1]
            loss = kernels.compare(image, view, torch.ones(3)).sum()
            results.append([image, *torch.autograd.grad(loss, [*splats, *numbers])])
    for other in results[1:]:
        assert all(map(torch.equal, results[0], other))


@pytest.mark.parametrize(("size", "is_masked"), [((18, 18), False), ((37, 45), True)])
def test_losses_and_their_gradient_are_those_of_convolutions(size, is_masked):
    torch.manual_seed(0)
    view = View(None, torch.randint(256, (*size, 4)).byte(), mask=torch.rand(size) < 0.8 if is_masked else None)
    image, background, weights = torch.rand(4, *size, requires_grad=True), torch.rand(3), torch.tensor([2.0, -3, 0])
    found, expected = kernels.compare(image, view, background), losses.compare(image, view.rgba, view.mask, background)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(each @ weights, image) for each in (found, expected)), atol=1e-6, rtol=1e-3
    )


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf"), 1e30, 40.0])
def test_wild_parameters_stay_within_the_picture(value):
    splats, camera = random_scene()
    for number, values in enumerate(splats):
        values[number::12] = value
    splats = splats._make(values.requires_grad_() for values in splats)
    image = render(splats, camera, 15)[1]
    image.sum().backward()
    assert ((image[3] >= 0) & (image[3] <= 1)).all()


def test_camera_that_sees_nothing_gives_the_background():
    splats, camera = random_scene()
    splats = splats._replace(means=(splats.means + 50 * camera.position).requires_grad_())
    image = render(splats, camera, 15)[1]
    image.sum().backward()
    assert image[:3].eq(0).all()
    assert image[3].eq(1).all()
    assert splats.means.grad.eq(0).all()


def test_kernel_needs_no_folder_for_a_cache():
    namespace = {}
    exec(compile("def double(x): return 2 * x", "/nowhere/kernels.py", "exec"), namespace)
    assert kernel(namespace["double"])(2) == 4
