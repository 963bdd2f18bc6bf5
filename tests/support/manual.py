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


def run(language, code, folder):
    """Return what an example prints in a process of its own. It must succeed."""
    program = ["sh", "-ec"] if language == "sh" else [sys.executable, "-c"]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    result = subprocess.run(
        [*program, code], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, code + result.stderr
    return result.stdout


def epochs_of_section(heading, scope):
    """Run a section of moving.md. Return the shapes and labels of each example's `batches`."""
    page, found = (ROOT / "docs/moving.md").read_text(encoding="utf-8"), []
    for language, code in blocks(page.split(f"\n## {heading}\n")[1].split("\n## ")[0]):
        if language == "sh":
            run(language, code, ".")
            continue
        exec(code, scope)
        pairs = [(images.numpy(), labels.numpy()) for images, labels in scope["batches"]]
        shapes = {(images.shape, images.dtype.name) for images, _ in pairs}
        found.append((shapes, sorted(label for _, labels in pairs for label in labels.tolist())))
    return found
