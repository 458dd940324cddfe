"""Reads the manual: its pages, their headings and links, and their code samples."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]

_FENCE = re.compile(
    r"^(?: *<!-- sample: (?P<mark>[^\n]*?) -->\n+)?"
    r"(?P<indent> *)```(?P<language>\S*)\n(?P<code>.*?)^(?P=indent)```$",
    re.MULTILINE | re.DOTALL,
)
_KINDS = {"python": "python", "py": "python", "cpp": "cpp", "c++": "cpp", "cuda": "cuda"}
_SHELLS = ("", "sh", "bash", "shell", "console")


@dataclass(frozen=True)
class Sample:
    page: Path
    line: int
    """Of the code's first line."""
    kind: str
    """python, cpp, cuda, or command for a block with lines that start with `tilepipe`."""
    code: str
    mark: str

    def __str__(self):
        return f"{self.page.name}:{self.line}{'-cuda' if 'a GPU' in self.needs else ''}"

    @property
    def needs(self):
        """Each is "a GPU" or a Hugging Face model."""
        needs = self.mark.removeprefix("needs ").split(" and ")
        return needs if self.mark.startswith("needs ") else []

    @property
    def why_not_run(self):
        return self.mark.removeprefix("not run: ") if self.mark.startswith("not run: ") else None

    @property
    def commands(self):
        """Each `tilepipe` command, as the variables that it sets and its arguments."""
        found = []
        for line in self.code.replace("\\\n", " ").splitlines():
            if match := re.match(r"\s*(?:\$ )?((?:\w+=\S* )*)tilepipe (.*)", line):
                variables = dict(word.split("=", 1) for word in shlex.split(match[1]))
                found.append((variables, shlex.split(match[2], comments=True)))
        return found


def samples_of(page):
    text = page.read_text()
    for fence in _FENCE.finditer(text):
        kind = "command" if fence["language"] in _SHELLS else _KINDS.get(fence["language"])
        code = re.sub(f"^{fence['indent']}", "", fence["code"], flags=re.MULTILINE)
        line = text.count("\n", 0, fence.start("code")) + 1
        sample = Sample(page, line, kind, code, fence["mark"] or "")
        if kind and (kind != "command" or sample.commands):
            yield sample


def prose_of(page):
    return _FENCE.sub("", page.read_text())


def code_words_of(page):
    """The names and flags in a page's code blocks and `code spans`."""
    blocks = [fence["code"] for fence in _FENCE.finditer(page.read_text())]
    code = " ".join([*blocks, *re.findall(r"`([^`]+)`", prose_of(page))])
    return set(re.findall(r"--[\w-]+|\w+", code))


def anchors_of(page):
    """As GitHub makes them from the headings."""
    anchors = set()
    for heading in re.findall(r"^#+ (.+)", prose_of(page), flags=re.MULTILINE):
        anchor = name = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        repeats = 0
        while anchor in anchors:
            repeats += 1
            anchor = f"{name}-{repeats}"
        anchors.add(anchor)
    return anchors


def links_of(page):
    """The file and the anchor of each link that stays within the project."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose_of(page))):
        if not re.match(r"[a-z]+:", target):
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor
