import re
import shlex
import subprocess
import sys

import pytest
from helpers import ROOT, cli

from fedray import settings_page as reference
from fedray.settings import loading, yaml_files
from fedray.studies.space import StudyFile

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_settings_reference_is_current():
    assert (ROOT / "docs/settings.md").read_text() == reference.page()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", ["running", "privacy"])
def test_the_commands_of_a_page_work_in_order(page):
    for line in blocks(f"docs/{page}.md", "sh")[0].splitlines():
        _, verb, *arguments = shlex.split(line)
        cli(verb, *arguments, *["runtime.actors=0", "tracking.report=false"] * (verb == "run"))


def test_the_yaml_examples_are_valid():
    assert loading.load(yaml_files.parse(blocks("docs/running.md", "yaml")[0], "")).schedule.seconds == 4
    study = StudyFile.load(yaml_files.parse(blocks("docs/studies.md", "yaml")[1], ""), None)
    assert {study.settings("", corner).server.kind for corner in study.corners()} == {"sgd", "momentum"}


def test_the_python_examples_run():
    pages = ("python", "tasks", "personal", "study-design", "robustness")
    program = "\n".join(block for page in pages for block in blocks(f"docs/{page}.md", "python"))
    subprocess.run([sys.executable, "-c", program], check=True, timeout=200)
