"""Runs the examples of the README and of docs/, and follows their links."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fp8_iree

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


def examples(language):
    """Each page's fenced blocks, joined. Indented ones are templates, or need a GPU."""
    fence = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    texts = {
        str(page.relative_to(ROOT)): "".join(fence.findall(page.read_text())) for page in PAGES
    }
    return [pytest.param(text, id=name) for name, text in texts.items() if text]


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    for folder in ("samples", "test"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.mark.parametrize("text", examples("python"))
def test_python(text):
    exec(text, {})


@pytest.mark.parametrize("text", examples("sh"))
def test_shell(text):
    subprocess.run(["bash", "-euo", "pipefail", "-c", text], check=True)


@pytest.mark.parametrize("text", examples("mlir"))
def test_mlir(text):
    assert "wgmma" in fp8_iree.explain(text, "sm_90a")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, heading in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if heading else [""]
        assert heading in [
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles
        ]
