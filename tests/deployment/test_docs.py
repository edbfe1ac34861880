"""The manual's requests and settings are real ones."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hopmix.app.settings import Settings
from hopmix.models import folders
from hopmix.training.ganhopper.recipe import HopperRecipe
from hopmix.training.mixmatch.recipe import MixMatchRecipe
from hopmix.training.recipe import RECIPES, load_recipe

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(language, block, id=f"{page.name}-{language}")
    for page in PAGES
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.S)
]


@pytest.mark.parametrize(("language", "block"), EXAMPLES)
def test_examples_run(server, tmp_path, language, block):
    (tmp_path / "app").symlink_to(ROOT / "app")
    script = block.replace("localhost:8000", server.url.removeprefix("http://"))
    script = script.replace("curl ", "curl -f --noproxy '*' ")
    command = ["sh", "-ec"] if language == "sh" else [sys.executable, "-Pc"]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = subprocess.check_output([*command, script], cwd=tmp_path, env=env)
    pictures = [path.read_bytes()[:4] for path in tmp_path.rglob("*.png")]
    assert set(pictures) == {b"\x89PNG"} or b'"event":"done"' in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or f"#-{anchor}\n" in target.read_text().lower().replace(" ", "-")


def test_every_setting_is_described():
    for schema, page in [
        (Settings, "operations"),
        (HopperRecipe, "training"),
        (MixMatchRecipe, "training"),
    ]:
        text = (ROOT / f"docs/{page}.md").read_text().lower()
        assert [
            name for name in schema.model_fields if not re.search(rf"[`\[-]{name}\b", text)
        ] == []


def test_the_shipped_recipes_make_the_shipped_architectures():
    hopper = load_recipe(HopperRecipe, "ganhopper-compact", RECIPES / "cat2dog-4.toml")
    assert hopper.generator == folders.read_card(folders.SHIPPED / "cat2dog").generator
    mixmatch = load_recipe(MixMatchRecipe, "mixmatch-compact", RECIPES / "indoor.toml")
    assert mixmatch.coder == folders.read_card(folders.SHIPPED / "indoor").coder
