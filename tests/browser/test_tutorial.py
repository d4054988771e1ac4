"""Follows docs/tutorial.md. With TEST_RECORD=1, also rewrites its pictures."""

import os
import re
import subprocess
import sys

from playwright.sync_api import expect

from tests.browser.helpers import open_as_operator
from tests.harness import ROOT
from tests.harness.environment import build_product_environment

TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
PICTURE_MARGIN = 12


class TutorialReader:
    """Drives the page with the tutorial's bold texts, and records which texts and pictures were used."""

    def __init__(self, page):
        self.page, self.used_texts, self.picture_names = page, set(), set()

    def click_control(self, name):
        self.used_texts.add(name)
        controls = self.page.get_by_role("link", name=name, exact=True)
        controls.or_(self.page.get_by_role("button", name=name, exact=True)).first.click()

    def expect_texts(self, *texts):
        self.used_texts.update(texts)
        for text in texts:
            expect(self.page.locator("main")).to_contain_text(text)

    def open_job(self, name):
        assert f"`{name}`" in TUTORIAL
        self.page.get_by_role("link", name="Home", exact=True).click()
        self.page.get_by_role("searchbox").fill(name)
        self.page.keyboard.press("Enter")
        self.page.wait_for_url(f"**/?q={name}")
        self.page.get_by_role("link", name=name, exact=True).first.click()
        expect(self.page.get_by_role("heading", level=1)).to_have_text(name)

    def save_picture(self, name, first_selector, last_selector):
        """Capture the content's width, from the top of `first_selector` to the bottom of `last_selector`."""
        self.picture_names.add(name)
        self.page.evaluate("scrollTo(0, 0)")
        selectors = ("main > *:visible", first_selector, last_selector)
        content, first, last = (self.page.locator(selector).first.bounding_box() for selector in selectors)
        if os.environ.get("TEST_RECORD"):
            clip = {
                "x": content["x"] - PICTURE_MARGIN,
                "y": first["y"] - PICTURE_MARGIN,
                "width": content["width"] + 2 * PICTURE_MARGIN,
                "height": last["y"] + last["height"] - first["y"] + 2 * PICTURE_MARGIN,
            }
            self.page.screenshot(path=ROOT / f"docs/images/{name}.png", clip=clip, full_page=True)


def follow_diagnosis_and_fix(reader):
    page = reader.page
    reader.save_picture("triage", "#counts", "#admin tbody tr:nth-child(4)")
    reader.open_job("augment-search-1")
    reader.expect_texts("What Kueue says", "Quota by flavor")
    expect(page.locator("main")).to_contain_text("No Workload is known for this job")
    expect(page.locator("main")).to_contain_text("Enough free")
    reader.save_picture("job-page", "#heading", "#causes")

    reader.click_control("Preview in the console")
    reader.expect_texts("6 of 6 jobs would start", "Value", "Where the value falls", "The same with kubectl")
    page.get_by_label("Value").first.fill("50")
    expect(page.locator("#preview")).to_contain_text("with the value 50")
    expect(page.locator("#adjacent-classes tbody th")).to_contain_text(["normal", "overnight", "low"])
    expect(page.locator("#apply")).to_have_count(0)
    reader.save_picture("preview", "#verdicts", "#verdicts")


def follow_quota_change(reader):
    page = reader.page
    reader.click_control("Queues")
    reader.click_control("vision")
    reader.expect_texts("Above its share")
    expect(page.locator("#history-events")).to_contain_text("nominalQuota")
    expect(page.locator("#chart-preemptions .legend")).to_contain_text("Kueue down")
    reader.click_control("Try changes")
    reader.expect_texts("May borrow")
    page.get_by_label("borrowingLimit of nvidia.com/gpu in h100").fill("8")
    reader.click_control("See the effect now")
    reader.expect_texts("192 GPUs to 56 GPUs")
    expect(page.locator("#outcome")).not_to_contain_text("would stop")
    expect(page.locator("#manifest-yaml")).to_contain_text("borrowingLimit")

    reader.click_control("Replay the last")
    page.locator("table.replay").wait_for(timeout=120_000)
    reader.expect_texts("90th percentile")
    column_index = page.locator("table.replay thead th").all_inner_texts().index("90th percentile")
    rows = (row.locator("th, td").all_inner_texts() for row in page.locator("table.replay tbody tr").all())
    waits = {row[0]: row[column_index] for row in rows}
    hours_before, hours_after = map(float, re.fullmatch(r"(\S+) h to (\S+) h", waits["vision"]).groups())
    assert hours_after >= hours_before + 2
    assert " to " not in waits["language"]
    reader.save_picture("replay", "#replay .card", "#replay .card")


def test_dashboard_steps_work_as_written(page, sample_dashboard):
    page.set_viewport_size({"width": 1240, "height": 800})
    open_as_operator(page, sample_dashboard)
    reader = TutorialReader(page)
    follow_diagnosis_and_fix(reader)
    reader.click_control("Check")
    expect(page.get_by_label("Manifest")).to_be_visible()
    follow_quota_change(reader)

    reader.open_job("detector-lr-final-5")
    expect(page.locator("#estimate")).to_contain_text("Its start is likely")
    reader.open_job("moe-router")
    expect(page.locator("#summary")).to_contain_text("must share one rack")
    reader.click_control("Usage")
    expect(page.locator("#long-holders")).to_contain_text("in notebooks")
    reader.click_control("Capacity")
    expect(page.locator("#node-maps")).to_contain_text("h100")

    assert reader.used_texts == set(re.findall(r"\*\*(.+?)\*\*", TUTORIAL.replace("\n", " ")))
    assert reader.picture_names == set(re.findall(r"\(images/(.+?)\.png\)", TUTORIAL))
    assert reader.picture_names == {path.stem for path in (ROOT / "docs/images").iterdir()}


def test_commands_print_the_shown_output(tmp_path):
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "kueueui").symlink_to(ROOT / "kueueui")
    blocks = re.findall(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", TUTORIAL, re.DOTALL)
    (start_command, _), (setup_commands, _), *steps = blocks
    assert start_command == "make run ARGS=--sample\n"  # as in the fixture `sample_dashboard`
    exit_statuses = []
    for commands, shown_output in steps:
        result = subprocess.run(
            ["bash", "-c", setup_commands + commands],
            cwd=tmp_path,
            env=build_product_environment(tmp_path, None),
            capture_output=True,
            text=True,
            timeout=120,
        )
        pattern = ".*".join(map(re.escape, shown_output.split("...\n")))
        assert re.fullmatch(pattern, result.stdout, re.DOTALL), result.stdout + result.stderr
        exit_statuses.append(result.returncode)
    assert exit_statuses == [0, 1, 0]
