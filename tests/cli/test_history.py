"""`ckpt history`: its first screen, its JSON, and its page in a real browser."""

import os
import shutil

import numpy as np
import pytest

import ckpt
from benchmarks.history import PLANTED, planted_run

MARKUP = "</title><img src=x onerror=alert(1)>\"'$\\frac{$ \x1b[31m"


def test_the_first_screen_names_every_planted_fault(run):
    planted_run("run", 16)
    lines = run("history", "run", terminal=True).out.splitlines()
    assert len(lines) <= 23
    assert "10 steps, 300 tensors" in " ".join(" ".join(lines[:2]).split())
    assert [line.split()[0] for line in lines if "best (lowest loss)" in line] == ["600"]
    told = [line.lower().partition(" (")[0] for line in lines[-5:]]
    assert told == [f"step {step}: {kind}: {key}" for kind, step, key in PLANTED]


def test_a_nan_that_spreads_hides_no_other_fault(run):
    manager = ckpt.CheckpointManager("run", None, durable=False)
    for step in range(30):
        state = {
            f"layer.{at}": np.full(16, np.nan if at < 2 * step else 2.0 + step) for at in range(70)
        }
        state["late"] = np.full(16, 0.0 if step > 27 else 1 + step / 99)
        manager.save(step, state)
    rows = run("history", "run").rows
    assert len(rows) <= 23
    assert "step 1: NaN: layer.0, layer.1 (2 in all)" in rows
    assert rows[-1].startswith("step 28: collapses: late")
    assert len(run("history", "run", "--all").rows) == 2 + 30 + 2 + 59


def test_json_has_everything_and_names_stay_text(run):
    manager = ckpt.CheckpointManager("run")
    for step, value in enumerate([3.0, np.inf]):
        manager.save(step, {MARKUP: np.array([4, value])}, metrics={MARKUP: 1})
    report = run("history", "run", "--json").json
    (tensor,) = report["tensors"]
    assert (tensor["key"], tensor["norms"], tensor["infs"]) == (MARKUP, [5, 4], [0, 1])
    assert tensor["update_ratios"] == [None, 0.6]
    assert report["suspects"] == [
        {"kind": "infinity", "step": 1, "name": MARKUP, "detail": "1 of 2 values"}
    ]
    assert "\x1b" not in run("history", "run").out


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    pytest.importorskip("matplotlib")
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
        yield driver.chromium.launch(executable_path=program, args=quiet)


def opened(browser, file):
    page, requests = browser.new_page(viewport={"width": 1280, "height": 800}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(file.as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= 1280
    return page


@pytest.mark.heavy
def test_the_page_shows_the_faults(run, browser, tmp_path):
    planted_run("run", 16)
    assert run("history", "run", "--html", "new/run.html").code == 0
    page = opened(browser, tmp_path / "new/run.html")
    assert page.locator("#suspects code").all_inner_texts() == [key for *_, key in PLANTED]
    assert page.locator("img").evaluate_all("all => all.map(i => i.naturalWidth > 0)") == [True] * 2
    exploding = page.locator(".cells").nth(2).locator("i")
    colours = exploding.evaluate_all("all => all.map(i => getComputedStyle(i).backgroundColor)")
    assert len(set(colours[:4])) == 1
    assert len(set(colours[3:9])) > 4
    refused = run("history", "run", "--html", "run/ckpt-100.index")
    assert (refused.code, ckpt.verify("run/ckpt-100").ok) == (1, True)


@pytest.mark.heavy
def test_the_page_keeps_names_as_text(run, browser, tmp_path):
    manager = ckpt.CheckpointManager("run<b>")
    for step, value in enumerate([1, np.nan]):
        manager.save(step, {MARKUP + "w" * 500: np.full(2, value)}, metrics={MARKUP: 1e308})
    assert run("history", "run<b>", "--html", "run.html").code == 0
    page = opened(browser, tmp_path / "run.html")
    shown = MARKUP.replace("\x1b", "\\x1b")
    assert page.locator("#suspects code").inner_text() == shown + "w" * 500
    assert page.locator("figcaption").inner_text() == shown
    assert (page.locator("img").count(), page.locator("b, script").count()) == (1, 0)


@pytest.mark.heavy
def test_the_page_of_a_large_run_stays_small(run, browser, tmp_path, long_mode):
    random, steps = np.random.default_rng(0), 100 if long_mode else 12
    names = [f"model.layers.{layer}.expert{at}.w" for layer in range(100) for at in range(50)]
    os.mkdir("run")
    for step in range(steps):
        values = 1 + random.random((5000, 16), "f4") / 100
        values[4321] *= 1000 if step >= 7 else 1
        ckpt.save(f"run/m-{step}", dict(zip(names, values, strict=True)), durable=False)
    assert run("history", "run", "--html", "run.html").code == 0
    page = opened(browser, tmp_path / "run.html")
    labels = page.locator(".label").all_inner_texts()
    assert labels[:2] == [names[4321], "model.layers.0.* to model.layers.2.*"]
    assert page.locator(".maps").bounding_box()["height"] < 800
    assert (tmp_path / "run.html").stat().st_size < 1e6
