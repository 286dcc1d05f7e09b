"""Installation on a machine that lacks the supported Python."""

import configparser
import shutil
import subprocess
from pathlib import Path

from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[1]
VERSION = (ROOT / ".python-version").read_text().strip()


def test_pip_accepts_only_the_supported_version():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    accepted = SpecifierSet(config["options"]["python_requires"])
    assert list(accepted.filter(f"3.{minor}.1" for minor in range(10, 20))) == [f"{VERSION}.1"]


def test_make_leaves_the_missing_version_to_uv(tmp_path):
    (tmp_path / "cat").symlink_to(shutil.which("cat"))
    result = subprocess.run(
        [shutil.which("make"), "--dry-run", "--always-make", "demo", "test", "kafka"],
        cwd=ROOT,
        env={"PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert result.stderr == ""
    assert result.stdout.startswith("python3 -m venv ")
    lines = [line for line in result.stdout.splitlines() if f"python{VERSION}" in line]
    assert len(lines) == 4
    assert all("/uv/bin/uv " in line for line in lines)
