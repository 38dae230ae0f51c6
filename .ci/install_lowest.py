"""Runs `pip install` with each required dependency held at its lower bound in pyproject.toml."""

import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
pins = []
for requirement in project["dependencies"]:
    if not (bound := re.match(r"([\w.-]+)>=([\w.]+)", requirement)):
        sys.exit(f"the dependency {requirement!r} must begin with its lower bound, as in 'name>=1.2'")
    pins.append(f"{bound[1]}=={bound[2]}")

with tempfile.TemporaryDirectory() as folder:
    constraints = Path(folder, "lowest.txt")
    constraints.write_text("\n".join(pins))
    sys.exit(
        subprocess.call([sys.executable, "-I", "-m", "pip", "install", "--constraint", constraints, *sys.argv[1:]])
    )
