"""Read the code blocks of the manual, so that tests can run them exactly as they are written.

A recipe is the `sh` code blocks under one heading. Tests record each recipe that they run in the
file $FOLLOWED. When this module is run as a program, it fails if any recipe is not in that file.
"""

import os
import re
import sys
from pathlib import Path

# A section of the manual that contains this sentence does not need a test.
NOT_RUN = "This recipe has not been run"
TESTED_ELSEWHERE = [
    ("README.md", "Try it with no account"),  # by `.ci/run`
    ("docs/lego.md", "lego 5 by hand"),  # by `make test-full LEGO=/path/to/lego-5`
]


def sections(page):
    """Return a dict that maps each heading of a Markdown file to the text under that heading."""
    parts = re.split(r"^#+ (.*)\n(?=\n)", Path(page).read_text(), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2]))


def blocks(page, heading, language="sh"):
    return re.findall(rf"```{language}\n(.*?)```", sections(page)[heading], re.DOTALL)


def note_followed(page, heading):
    with open(os.environ["FOLLOWED"], "a") as followed:
        print(page, heading, file=followed)


if __name__ == "__main__":
    done = Path(os.environ["FOLLOWED"]).read_text().splitlines()
    recipes = [
        f"{page} {heading}"
        for page in ["README.md", *map(str, Path("docs").glob("*.md"))]
        for heading, text in sections(page).items()
        if blocks(page, heading) and NOT_RUN not in text and (page, heading) not in TESTED_ELSEWHERE
    ]
    if missed := [recipe for recipe in recipes if recipe not in done]:
        sys.exit("No test followed these recipes:\n" + "\n".join(missed))
    print(f"The tests followed all {len(recipes)} recipes that can run here.")
