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
from launching import ROOT, Job, assert_close, checkpoints, free_port, steps, train
from playwright.sync_api import sync_playwright

from accel_train.commands.report import report

LIT = f"{ROOT}/tests/growing_tasks.py:Lit"
LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 800}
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
    return int(re.search(r"Step (\d+)", page.get_by_role("status").first.inner_text())[1])


def wait_for_words(page, words):
    page.get_by_text(re.compile(words)).first.wait_for(timeout=60_000)
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{re.sub(r'[^A-Za-z]', '', words)}-{page.viewport_size['width']}.png")


def test_watching_pausing_saving_and_stopping_two_processes_leaves_the_weights(out, other, page):
    flags = "--steps 100000 --checkpoint.every None --eval.every None --log.every 1000 --checkpoint.keep 1"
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
        wait_for_words(page, f"Saved step {saved}, which is kept")
        assert shown_step(page) == saved + 1
        assert "the viewer has paused the run" in job.output
        page.get_by_role("button", name="Stop").click()
        assert job.wait().status == 3, job.output
        assert checkpoints(out) == [saved, saved + 1], job.output
        wait_for_words(page, f"Stopped at step {saved + 1}, saved")
        wait_for_color(page, BLUE, least_share=0.3)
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


def test_tabs_are_their_own_a_pause_ends_with_the_last_and_a_phone_finds_the_restarted_run(out, page):
    flags = f"--steps 100000 --eval.every None --log.every 1000 --view --viewer.port {free_port()}"
    job, phone = Job(LIT, out, flags, env={"STEP_SECONDS": 0.1}), page.context.browser.new_page(viewport=PHONE)
    try:
        open_viewer(job, page), open_viewer(job, phone)
        wait_for_color(page, RED)
        page.get_by_label("Layer").first.click()
        page.get_by_role("option", name="depth").click()
        wait_for_color(page, BLUE)
        wait_for_color(phone, RED, least_share=0.3)

        page.get_by_label("Pause").check()
        job.wait_until(lambda: "has paused" in job.output)
        page.close(), phone.goto("about:blank")
        job.wait_until(lambda: "has continued" in job.output)

        open_viewer(job, phone)
        wait_for_color(phone, RED, least_share=0.3)
        os.kill(job.processes[0].pid, signal.SIGTERM)
        job.fail()
        wait_for_words(phone, f"Stopped at step {checkpoints(out)[-1]}, saved")
        length = checkpoints(out)[-1] + 100
        job = Job(LIT, out, f"{flags} --steps {length} --accept-changes", env={"STEP_SECONDS": 0.1})
        wait_for_words(phone, f"Finished at step {length}")
        wait_for_color(phone, RED, least_share=0.3)
        assert not phone.get_by_text("Stopped at step").count()
        job.succeed()
    finally:
        job.kill()


def test_failed_render_gives_its_reason_and_view_waits_for_a_checkpoint(out, page):
    broken = f"{ROOT}/tests/growing_tasks.py:Unlit"
    running = steps(broken, out, "--steps 9")
    next(running)
    job = Job(broken, out, f"--port {free_port()}", script=ROOT / "tests" / "browser" / "view_run.py")
    try:
        job.wait_until(lambda: "has no checkpoint yet" in job.output)
        running.close()
        open_viewer(job, page)
        wait_for_words(page, "Rendering failed: ValueError: no <b>light</b>")
    finally:
        job.kill()


@pytest.mark.parametrize("size", [LAPTOP, PHONE])
def test_comparison_fits_the_screen_and_cuts_no_number(tmp_path, page, size, with_charts):
    for number in range(6):
        flags = f"--steps 40 --eval.every 5 --optim.lr {0.003 * 4 ** (number // 2)} --seed {number % 2}"
        train("Regression", tmp_path / "runs" / f"run{number}", flags)
    report((tmp_path / "runs",), tmp_path / "page.html")
    page.set_viewport_size(size)
    page.goto((tmp_path / "page.html").as_uri())
    wait_for_words(page, "6 runs, 3 variants")
    assert page.evaluate("document.documentElement.scrollWidth") == size["width"]
    count_lines = """cells => cells.map(cell => {
        const range = new Range();
        range.selectNode(cell.firstChild);
        return new Set([...range.getClientRects()].map(box => box.top)).size;
    })"""
    assert set(page.locator("td.number:visible").evaluate_all(count_lines)) == {1}
