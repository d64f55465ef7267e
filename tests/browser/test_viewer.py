"""The viewer in a real browser: `make test-browser`."""

import io
import os
import re
import shutil
import signal
import time

import numpy as np
import PIL.Image
import psutil
import pytest
from launching import ROOT, Job, assert_close, checkpoints, free_port, train
from playwright.sync_api import sync_playwright

LIT = f"{ROOT}/tests/growing_tasks.py:Lit"
RED, GREEN, BLUE, ORANGE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 120, 0)


@pytest.fixture
def page():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    with sync_playwright() as playwright:
        options = ["--enable-unsafe-swiftshader", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=program, args=options)
        yield browser.new_page(viewport={"width": 800, "height": 400})
        browser.close()


def open_viewer(job, page):
    job.wait_until(lambda: "The viewer is at" in job.output)
    page.goto(re.search(r"http://127\.0\.0\.1:\d+", job.output)[0])


def wait_for_color(page, color, least_share=0.5):
    deadline = time.monotonic() + 90
    while True:
        pixels = np.array(PIL.Image.open(io.BytesIO(page.screenshot())).convert("RGB"))[:, :450].astype(int)
        if (np.abs(pixels - color).max(2) < 70).mean() > least_share:
            return
        assert time.monotonic() < deadline, f"the picture never became {color}"


def shown_step(page):
    return int(re.search(r"Step (\d+)", page.locator("textarea").first.input_value())[1])


def test_watching_pausing_saving_and_stopping_two_processes_leaves_the_weights(out, other, page):
    flags = "--steps 100000 --checkpoint.every None --eval.every None --log.every 1000"
    job = Job(LIT, out, f"{flags} --view --viewer.port {free_port()}", 2, env={"STEP_SECONDS": 0.2})
    try:
        open_viewer(job, page)
        listening = [c.laddr for c in psutil.Process(job.processes[0].pid).net_connections() if c.status == "LISTEN"]
        assert [address.ip for address in listening if f":{address.port}" in page.url] == ["127.0.0.1"]
        wait_for_color(page, RED)
        page.mouse.move(100, 200), page.mouse.down(), page.mouse.move(250, 200, steps=3), page.mouse.up()
        wait_for_color(page, GREEN)
        page.get_by_label("Layer").first.click()
        page.get_by_role("option", name="depth").click()
        wait_for_color(page, BLUE)

        page.get_by_label("Pause").check()
        page.get_by_role("button", name="Save").click()
        job.wait_until(lambda: checkpoints(out))
        [saved] = checkpoints(out)
        job.wait_until(lambda: shown_step(page) == saved + 1)
        page.get_by_role("button", name="Stop").click()
        assert job.wait().status == 3 and checkpoints(out) == [saved, saved + 1], job.output
    finally:
        job.kill()
    Job(LIT, other, flags, 2, env={"FAULT": f"step {saved} SIGTERM"}).fail()
    assert_close(*(folder / "checkpoints" / f"step-{saved + 1:08d}" for folder in (out, other)), tolerance=0)


def test_view_follows_a_run_and_draws_its_cameras(out, page):
    train(LIT, out, "--steps 9", stop_at=4)
    job = Job(LIT, out, f"--port {free_port()}", script=ROOT / "tests" / "browser" / "view_run.py")
    try:
        open_viewer(job, page)
        wait_for_color(page, RED)
        page.get_by_role("checkbox", name="Cameras").check()
        wait_for_color(page, ORANGE, least_share=2e-4)
        assert shown_step(page) == 4
        train(LIT, out, "--steps 9")
        job.wait_until(lambda: shown_step(page) == 9)
        os.kill(job.processes[0].pid, signal.SIGINT)
        job.succeed()
    finally:
        job.kill()
