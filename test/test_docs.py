import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lidarseg_ros import Result, Segmenter
from lidarseg_ros.training.config import TrainingConfig, read_config

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("models/*.md"), *ROOT.glob("docs/*.md")])


def read_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_settings_page_is_current():
    generated = subprocess.check_output([sys.executable, ROOT / "scripts/settings_page"], text=True)
    assert generated == (ROOT / "docs/settings.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_anchors_exist(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text())
    broken_links = [
        f"{target}#{anchor}"
        for target, anchor in links
        if anchor not in read_anchors(page.parent / (target or page.name))
    ]
    assert broken_links == []


def test_every_recipe_key_is_documented():
    page = (ROOT / "docs/training.md").read_text()
    assert [key for key in TrainingConfig.model_fields if f"`{key}" not in page] == []


@pytest.mark.parametrize("name", ["train", "train_semantickitti", "finetune_nuscenes"])
def test_shipped_recipes_paste_only_their_own_classes(name):
    config = read_config(ROOT / f"config/{name}.yaml")
    pasted = {name for group in config.paste for name in group}
    assert pasted and pasted <= {entry.name for entry in config.model.classes}


def test_every_result_field_and_call_argument_is_documented():
    page = (ROOT / "docs/api.md").read_text()
    arguments = [*inspect.signature(Segmenter.__call__).parameters][1:]
    members = [name for name in vars(Segmenter) if not name.startswith("_")]
    names = [*Result.__annotations__, *arguments, *members]
    assert [name for name in names if not re.search(rf"`{name}[`(]", page)] == []
