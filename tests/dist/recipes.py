"""The manual's shell recipes. Run as a program, it fails if the tests have left one out."""

import os
import re
import sys
from pathlib import Path

NOT_RUN = "This recipe has not been run"
# `.ci/run` runs the first, and `make test LEGO=...` the second.
ELSEWHERE = [("README.md", "Try it with no account"), ("docs/lego.md", "lego 5 by hand")]


def sections(page):
    """Map each heading to the text under it."""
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
        if blocks(page, heading) and NOT_RUN not in text and (page, heading) not in ELSEWHERE
    ]
    if missed := [recipe for recipe in recipes if recipe not in done]:
        sys.exit("No test followed these recipes:\n" + "\n".join(missed))
    print(f"The tests followed all {len(recipes)} recipes that can run here.")
