import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from harness.serving import client_for, running, translate

ROOT = Path(__file__).parents[2]


def test_an_installed_wheel_serves_its_own_weights(tmp_path, cat):
    junk = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    source, site = shutil.copytree(ROOT, tmp_path / "source", ignore=junk), tmp_path / "env"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", site], check=True)
    packages = next(site.glob("lib/*/site-packages"))
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    subprocess.run([*pip, "--target", packages, source], check=True)
    shutil.rmtree(source)
    # A path in a .pth file lends its packages, but not its own hook for the editable install.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    assert not {"app", "models", "tests"} & {path.name for path in packages.iterdir()}
    assert (packages / "hopmix/training/recipes/ganhopper-compact.toml").exists()
    assert (packages / "hopmix/app/static/hops/tab.js").exists()
    with running(site / "bin/python", packages / "bin/hopmix", "serve", "--port", 0) as server:
        assert Path(server.printed(r"image=@(\S+)")).is_relative_to(packages)
        with client_for(server.printed(r"ready at (http://[\d.:]+)")) as http:
            assert translate(http, cat)[-1]["event"] == "done"
