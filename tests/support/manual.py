"""Running the manual's examples as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(text, languages="sh|python"):
    """Return the language and the content of each fenced block."""
    return re.findall(rf"^```({languages})\n(.*?)^```", text, re.M | re.S)


def section(page, heading):
    """Return the text of docs/`page` from a heading of the second level to the next."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return text.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def run(language, code, folder):
    """Return what an example prints in a process of its own. It must succeed."""
    program = ["sh", "-ec"] if language == "sh" else [sys.executable, "-c"]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    result = subprocess.run(
        [*program, code], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, code + result.stderr
    return result.stdout
