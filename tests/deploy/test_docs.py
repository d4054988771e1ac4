import re

import yaml

from tests.harness import ROOT

VARIABLE = r"(KUEUEUI_[A-Z_]*[A-Z]|DATABASE_URL|REDIS_URL)"


def read_first_column(page):
    return " ".join(re.findall(r"^\| ([^|]+)\|", (ROOT / "docs" / page).read_text(), re.M))


def test_configuration_lists_exactly_the_variables_that_are_read():
    source = "".join(file.read_text() for file in (ROOT / "kueueui").rglob("*.py"))
    assert set(re.findall(f"`{VARIABLE}`", read_first_column("configuration.md"))) == set(
        re.findall(f'"{VARIABLE}"', source)
    )


def test_monitoring_page_lists_every_alert():
    [group] = yaml.safe_load((ROOT / "deploy/alerts.yaml").read_text())["groups"]
    assert set(re.findall(r"`(Kueue\w+)`", read_first_column("monitoring.md"))) == {
        rule["alert"] for rule in group["rules"]
    }


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_relative_links_resolve_to_a_file_and_heading():
    broken_links = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\(([^:)#]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {path}#{anchor}")
    assert broken_links == []
