"""Runs the code samples of the manual, and checks its links and the reference.

Every `python`, `cpp` and `cuda` block runs, and every line of a shell block that starts with
`tilepipe`. Keep them small enough for the CPU. A comment on the line above a block marks it:

    <!-- sample: needs a GPU -->
    <!-- sample: needs openai-community/gpt2 -->       a model in the Hugging Face cache
    <!-- sample: needs a GPU and openai-community/gpt2 -->
    <!-- sample: not run: it takes minutes -->         any reason

A sample that does not run is still compiled, or has its verb and flags checked. Signatures and
output are no samples: give them a `text` block.

- A page's Python samples share their names, and leave their files for its commands.
- A model that a sample needs is also the folder ./NAME, such as ./gpt2.
- C++ samples are statements, or start with `__global__`. Each sees the names of its page's earlier
  ones and of samples/context.hpp, whose buffers lie on the CPU, or in a `cuda` block on the GPU.

For one page: pytest tests/python/test_docs.py -k experts.md
"""

import dataclasses
import functools
import inspect
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import tilepipe
from backends import require_hopper
from cuda_helpers import HEADERS, find_cuda_tool, loaded_library
from manual import PAGES, ROOT, anchors_of, code_words_of, links_of, samples_of
from real_models import MODELS

SAMPLES = [sample for page in PAGES for sample in samples_of(page)]
CONTEXT = Path(__file__).with_name("samples") / "context.hpp"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def each_sample(kind):
    return pytest.mark.parametrize("sample", [s for s in SAMPLES if s.kind == kind], ids=str)


def require_needs(sample):
    if sample.why_not_run:
        pytest.skip(sample.why_not_run)
    for need in sample.needs:
        if need == "a GPU":
            require_hopper()
            continue
        model = next((model for model in MODELS if model.repository == need), None)
        if model is None or model.snapshot() is None:
            pytest.skip(f"{need} is not one of real_models.py's downloads on this machine")
        if not (folder := Path(need.split("/")[1])).exists():
            folder.symlink_to(model.snapshot())


class Reader:
    """Follows one page. Any sample can be tested alone, since the earlier ones run first."""

    def __init__(self, folder):
        self.folder = folder
        self.module = types.ModuleType("sample")
        self.done = set()

    def compile(self, sample):
        """From a file, since torch.compile reads a function's source. Lines keep their numbers."""
        file = self.folder / f"{sample.page.stem}_md_{sample.line}.py"
        file.write_text("\n" * (sample.line - 1) + sample.code)
        return compile(file.read_text(), file, "exec")

    def run(self, sample):
        code = self.compile(sample)
        require_needs(sample)
        if sample not in self.done:
            with torch.enable_grad():
                exec(code, vars(self.module))
            self.done.add(sample)

    def catch_up(self, sample):
        for earlier in samples_of(sample.page):
            if earlier.kind == "python" and earlier.line < sample.line:
                try:
                    self.run(earlier)
                except pytest.skip.Exception:
                    continue


@pytest.fixture(scope="module")
def reader_of(tmp_path_factory):
    # Only the current page's tensors are kept.
    return functools.lru_cache(1)(lambda page: Reader(tmp_path_factory.mktemp(page.stem)))


@pytest.fixture
def reader(reader_of, sample, monkeypatch):
    reader = reader_of(sample.page)
    monkeypatch.chdir(reader.folder)
    monkeypatch.setitem(sys.modules, "sample", reader.module)
    if "from_pretrained" in sample.page.read_text():
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return reader


@each_sample("python")
def test_python(sample, reader):
    reader.compile(sample)
    require_needs(sample)
    reader.catch_up(sample)
    reader.run(sample)


@pytest.fixture(scope="module")
def flags_of(cli):
    """Each verb's flags, from --help."""

    def help_of(*verb):
        return subprocess.check_output([cli, *verb, "--help"], text=True, timeout=60)

    verbs = re.findall(r"^  (\w+) ", help_of().lower().split("subcommands:")[1], re.MULTILINE)
    assert "run" in verbs
    flags = {verb: set(re.findall(r"--[a-z][\w-]*", help_of(verb))) for verb in verbs}
    return flags | {"--help": {"--help"}, "--version": {"--version"}}


@each_sample("command")
def test_command(sample, reader, cli, flags_of):
    for _, words in sample.commands:
        assert {word.split("=")[0] for word in words if word[:2] == "--"} <= flags_of[words[0]]
    require_needs(sample)
    if "--input" in sample.code:
        reader.catch_up(sample)
    for variables, words in sample.commands:
        environment = os.environ | variables | {"TILEPIPE_CACHE_DIR": str(reader.folder)}
        subprocess.run([cli, *words], env=environment, check=True, timeout=100)


def program_of(samples):
    """A function for each page, in which each sample is a block inside the one before."""
    includes, definitions, functions = [f'#include "{CONTEXT}"'], [], {}
    for sample in samples:
        includes += re.findall(r"^#include .*", sample.code, re.MULTILINE)
        code = re.sub(r"^#include .*", "", sample.code, flags=re.MULTILINE)
        located = f'#line {sample.line} "{sample.page}"\n{code}'
        if code.lstrip().startswith("__global__"):
            definitions.append(located)
        else:
            functions.setdefault(sample.page, []).append((sample, located))
    calls = []
    for blocks in functions.values():
        body = ""
        for sample, located in reversed(blocks):
            # Its names are not for the later samples, which would otherwise stop with it.
            if sample.mark and (sample.why_not_run or sample.kind == "cpp"):
                body = f"if (false) {{\n{located}}}\n{body}"
            else:
                body = f"{{\n{located}{body}}}\n"
        calls.append(f"[] {{\n{body}}}();")
    main = ["int main() {", *calls, "tilepipe::check();", "}"]
    return "\n".join([*includes, "using namespace context;", *definitions, *main])


def build(kind, compiler, folder):
    samples = [sample for sample in SAMPLES if sample.kind == kind]
    assert samples
    source = folder / ("samples.cu" if kind == "cuda" else "samples.cpp")
    source.write_text(program_of(samples))
    library = loaded_library().parent
    link = [f"-L{library}", "-ltilepipe", "-Xlinker", f"-rpath={library}"]
    command = [*compiler, "-std=c++20", f"-I{HEADERS}", source, "-o", folder / "samples", *link]
    subprocess.run(command, check=True, timeout=100)
    return folder / "samples"


@pytest.mark.slow
def test_cpp(tmp_path):
    program = build("cpp", [os.environ.get("CXX", "c++")], tmp_path)
    subprocess.run([program], check=True, timeout=60)


@pytest.mark.slow
def test_cuda(tmp_path):
    """Without a GPU, they are compiled as far as PTX before the test is skipped."""
    flags = ["-arch=sm_90"] if torch.cuda.is_available() else ["-arch=sm_90", "--ptx"]
    program = build("cuda", [find_cuda_tool("nvcc"), *flags], tmp_path)
    require_hopper()
    subprocess.run([program], check=True, timeout=60)


@each_page
def test_marks_are_known_and_stand_on_samples(page):
    marks = [sample.mark for sample in samples_of(page) if sample.mark]
    assert len(marks) == len(re.findall(r"<!--\s*sample", page.read_text()))
    need = r"(a GPU|[\w.-]+/[\w.-]+)"
    assert not [
        m for m in marks if not re.fullmatch(rf"not run: \w.+|needs {need}( and {need})*", m)
    ]


@each_page
def test_links_resolve(page):
    for path, anchor in links_of(page):
        assert path.exists()
        assert not anchor or anchor in anchors_of(path), f"{path.name} has no #{anchor}"


def test_the_readme_links_every_page():
    assert set(PAGES[1:]) <= {path for path, _ in links_of(ROOT / "README.md")}


def public_parts(value):
    """The parameters of a function, or those of a class's constructor, and its members."""
    if inspect.isfunction(value):
        parameters = inspect.signature(value).parameters.values()
        return {each.name for each in parameters if each.kind != each.VAR_KEYWORD}
    if not inspect.isclass(value):
        return set()
    names = {name for base in value.__mro__ if "tilepipe" in base.__module__ for name in vars(base)}
    if dataclasses.is_dataclass(value):
        names |= {field.name for field in dataclasses.fields(value)}
    elif inspect.isfunction(value.__init__):
        names |= public_parts(value.__init__)
    return {name for name in names if name != "self" and not name.startswith("_")}


@pytest.mark.parametrize("name", tilepipe.__all__)
def test_the_reference_has_each_python_name(name):
    """python.md names it. Its parts are there, or on another page that names it."""
    assert name in code_words_of(ROOT / "docs" / "python.md")
    words = set().union(*(words for words in map(code_words_of, PAGES) if name in words))
    assert public_parts(getattr(tilepipe, name)) - words == set()


def test_the_reference_has_each_verb_and_flag(flags_of):
    """cli.md names each verb. Its flags are there, or on another page that names it."""
    reference = code_words_of(ROOT / "docs" / "cli.md")
    missing = {}
    for verb, flags in flags_of.items():
        pages = [page for page in PAGES if f"tilepipe {verb}" in page.read_text()]
        missing[verb] = ({verb} | flags) - reference.union(*map(code_words_of, pages))
        assert verb in reference
    assert {verb: flags for verb, flags in missing.items() if flags} == {}
