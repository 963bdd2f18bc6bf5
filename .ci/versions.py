"""Print the versions that check-environment tries, read from pyproject.toml and from Beam."""

import re
import sys
import tomllib
from importlib.metadata import metadata
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]

match sys.argv[1:]:
    case ["newest-python"]:
        classifiers = "\n".join(metadata("apache-beam").get_all("Classifier", []))
        minors = re.findall(r"Python :: 3\.(\d+)", classifiers)
        print(f"3.{max(map(int, minors))}")
    case ["lowest-python"]:
        print(project["requires-python"].removeprefix(">="))
    case ["lowest-dependencies"]:
        for line in project["dependencies"] + project["optional-dependencies"]["heic"]:
            if not (bound := re.match(r"([\w-]+)>=([\d.]+)", line)):
                sys.exit(f"{line} has no lower bound in pyproject.toml. Give it one.")
            print(f"{bound[1]}=={bound[2]}")
    case _:
        sys.exit("Usage: versions.py newest-python|lowest-python|lowest-dependencies")
