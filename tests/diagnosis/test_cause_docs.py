"""docs/causes.md lists exactly the cause, note and finding codes that the source uses."""

import re

from kueueui.diagnosis.registry import CAUSE_REGISTRY
from tests.harness import ROOT

SOURCE = "".join(path.read_text() for path in (ROOT / "kueueui").rglob("*.py"))


def parse_documented_codes(start_heading, end_heading):
    page = (ROOT / "docs" / "causes.md").read_text() + "## End"
    rows = re.findall(
        r"^\| `([-a-z]+)` \|(.*)\|$", page[page.index(start_heading) : page.index(end_heading)], re.MULTILINE
    )
    return {code: [cell.strip() for cell in cells.split("|")] for code, cells in rows}


def find_codes_in_calls(function_name):
    codes = set(re.findall(rf'\b{function_name}\(\s*"([-a-z]+)"', SOURCE))
    assert codes, f"no call of {function_name} with a literal code found"
    return codes


def test_every_cause_is_documented_with_meaning_actor_and_remedy():
    causes = parse_documented_codes("# Causes", "## Notes")
    assert causes.keys() == CAUSE_REGISTRY.keys() >= find_codes_in_calls("build_cause")
    assert all(len(cells) == 3 and all(cells) for cells in causes.values())


def test_every_note_and_finding_is_documented():
    assert parse_documented_codes("## Notes", "## Findings").keys() == find_codes_in_calls("Note")
    assert parse_documented_codes("## Findings", "## End").keys() == find_codes_in_calls("Finding")
