"""The manual's requests and settings are real ones."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hopmix.app.settings import Settings
from hopmix.models import folders
from hopmix.training.finder.trainer import FinderRecipe
from hopmix.training.ganhopper.recipe import HopperRecipe
from hopmix.training.mixmatch.recipe import MixMatchRecipe
from hopmix.training.morph.recipe import MorphRecipe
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
    for name in ("app", "docs"):
        (tmp_path / name).symlink_to(ROOT / name)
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
        headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_every_setting_is_described():
    for schema, page in [
        (Settings, "operations"),
        (HopperRecipe, "training"),
        (MixMatchRecipe, "training"),
        (MorphRecipe, "training"),
        (FinderRecipe, "training"),
    ]:
        text = (ROOT / f"docs/{page}.md").read_text().lower()
        assert [
            name for name in schema.model_fields if not re.search(rf"[`\[-]{name}\b", text)
        ] == []


@pytest.mark.parametrize(
    ("name", "schema", "preset", "changes"),
    [
        ("cat2dog", MorphRecipe, "ganhopper-morph", None),
        ("horse2zebra", MorphRecipe, "ganhopper-restyle", None),
    ],
)
def test_the_shipped_recipes_make_the_shipped_translators(name, schema, preset, changes):
    shipped, made = folders.read_card(folders.SHIPPED / name), load_recipe(schema, preset, changes)
    shape = {"size", "hops", "generator", "hybrid", "reversible", "native"}
    assert made.card().model_dump(include=shape) == shipped.model_dump(include=shape)


def test_the_shipped_recipes_make_the_shipped_finder_and_coders():
    finder, recipe = (
        folders.read_card(folders.SHIPPED / "cat2dog").finder,
        load_recipe(FinderRecipe, "finder"),
    )
    assert (recipe.landmarks, recipe.threshold) == (finder.landmarks, finder.threshold)
    mixmatch = load_recipe(MixMatchRecipe, "mixmatch-compact", RECIPES / "indoor.toml")
    shape, indoor = (
        {"size", "fov", "alpha", "coder", "snap"},
        folders.read_card(folders.SHIPPED / "indoor"),
    )
    assert mixmatch.model_dump(include=shape) == indoor.model_dump(include=shape)
