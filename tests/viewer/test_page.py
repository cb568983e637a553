"""Drives the page of `uopc viz` in Chromium. Both programs are taken from the path."""

import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

PRIMES = Path(__file__).resolve().parents[2] / "examples/primes.uop"
TWINS = """input x: f32[32]; output y: f32[32]; output z: f32[16]
kernel a "same"(to: f32[32], from: f32[32]) { for i in 32 { to[i] = from[i] * 2.0 } }
kernel b "same"(to: f32[16], from: f32[32]) { for i in 16 { to[i] = from[i * 2] + 3.0 } }
a(y, x); b(z, x)"""
TERMS = " + ".join(f"from[i * 1 + {at}] * {at}.5" for at in range(80))
FUSED = f"""input x: f32[200]; temp t: f32[99]; output y: f32[99]
kernel first(to: f32[99], from: f32[200]) {{ for i in 99 {{ to[i] = ({TERMS}) * 1.0 }} }}
kernel second(to: f32[99], from: f32[99]) {{ for i in 99 {{ to[i * 1] = from[i] + 3.0 }} }}
first(t, x); second(y, t)"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(browser, tmp_path):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))

    def show(text, *flags, status=0):
        (tmp_path / "program.uop").write_text(text)
        command = ["uopc", "viz", "program.uop", "-d", "cpu:avx2", "-o", "page.html", *flags]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert (run.returncode, "error" in run.stderr) == (status, status != 0), run.stderr
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield show
    page.close()
    assert not errors


def address(page):
    return page.evaluate("location.hash")


def test_a_stage_shows_what_it_removed(show):
    page = show(FUSED)
    page.get_by_role("button", name="after simplify").click()
    for part in ["#text .removed", "#text .added", "svg .removed", "svg .added"]:
        assert page.locator(part).count() > 0, part


def test_keys_step_within_the_kernel_that_was_picked(show):
    page = show(FUSED)
    page.locator("#kernels").focus()
    page.locator("#kernels").select_option(index=1)
    page.keyboard.press("ArrowRight")
    assert address(page) == "#1.1"
    expect(page.locator("#caption")).to_contain_text("simplify: rule")
    page.keyboard.press("]")
    expect(page.locator("#caption")).to_contain_text("after simplify")
    page.keyboard.press("[")
    assert address(page) == "#1.0"


def test_a_failure_opens_first(show, tmp_path):
    (tmp_path / "grow.rules").write_text("rule grow: x + const(c) => (x + 1) + const(c - 1) if x: int")
    page = show(PRIMES.read_text(), "--rules", "grow.rules", status=1)
    expect(page.locator("#caption")).to_have_text("after error")
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#caption")).to_contain_text("rule ")


def test_kernels_of_one_name_stay_apart(show):
    page = show(TWINS, "--no-fuse")
    *kernels, commands = page.locator("#kernels option").all_inner_texts()
    assert kernels == ["same (input to source)"] * 2
    assert commands.endswith("(queued to rewritten)")
    page.get_by_role("button", name="after simplify").click()
    expect(page.locator("#text")).not_to_contain_text("3.0")


def test_the_filter_searches_all_kernels_and_keeps_the_step(show):
    page = show(FUSED)
    page.locator("#filter").fill("mul_one")
    expect(page.locator("#count")).to_contain_text("in 2 kernels")
    page.locator("#steps button").last.click()
    found, caption = address(page), page.locator("#caption").inner_text()
    assert found.startswith("#1.")
    page.locator("#filter").fill("")
    page.reload()
    assert (address(page), page.locator("#caption").inner_text()) == (found, caption)


def test_rules_have_their_own_places_and_stages(show):
    page = show(PRIMES.read_text())
    kernels = page.evaluate("JSON.parse(document.getElementById('data').textContent).kernels")
    firings = [firing for kernel in kernels for section in kernel["sections"] for firing in section["firings"]]
    places = {(firing["place"], firing["rule"]) for firing in firings if "symbolic" in firing["place"]}
    assert len(dict(places)) == len(places) > 2
    button = page.locator("#steps button:not(.stage)").last
    button.click()
    heading = button.locator("xpath=preceding-sibling::h2[1]").inner_text()
    expect(page.locator("#caption")).to_contain_text(f"{heading}: rule")


def test_a_fused_kernel_leads_on_and_long_firings_open(show):
    page = show(FUSED)
    page.locator("#steps button:not(.stage)").last.click()
    page.get_by_role("button", name="Whole text").click()
    assert page.locator("#text div").count() > 200
    page.locator("#steps button").last.click()
    page.get_by_role("link", name="goes on in first+second").click()
    expect(page.locator("#kernels option:checked")).to_have_text("first+second (fuse to source)")


def test_opened_nodes_stay_and_the_text_starts_at_its_top(show):
    page = show(FUSED)
    nodes = page.locator("svg > g")
    few = nodes.count()
    page.locator("svg .cut").first.focus()
    page.keyboard.press("Enter")
    more = nodes.count()
    page.locator("#fit").check()
    assert nodes.count() == more > few
    assert page.evaluate("text.scrollTo(40, 40), text.scrollTop + text.scrollLeft") > 0
    page.keyboard.press("]")
    assert page.evaluate("text.scrollTop + text.scrollLeft") == 0
    page.evaluate("location.hash = '#1.0'")
    expect(page.locator("#kernels option:checked")).to_contain_text("second")


def test_the_list_folds_away_in_a_narrow_window(show):
    page = show(TWINS)
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.locator("#drawing").bounding_box()["width"] == 375
    page.get_by_role("button", name="Steps").click()
    expect(page.locator("#kernels")).to_be_visible()
