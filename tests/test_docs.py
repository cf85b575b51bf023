import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Added to the commands that hold each word, so that they end in seconds.
SHORTENED = {
    "train": "-n 40 --n-trials 1 --no-optim-plots",
    "enjoy": "-n 3",
    "record-video": "-n 3",
    "study": "-n 40 --seeds 1 --eval-episodes 1 --jobs 1",
    "tune": "-n 1020 --seeds 1 --eval-episodes 1 --jobs 1 --trials 1 --final-seeds 1",
}
RUN_ELSEWHERE = ("make test", "pip install")  # by .ci/run and .ci/wheel-test


def samples_in(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def pages_with(language):
    pages = [page for page in PAGES if samples_in(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with("python")
def test_python_samples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for sample in samples_in(page, "python"):
        exec(compile(sample, page.name, "exec"), namespace)


@pages_with("sh")
def test_commands_run_in_order_on_the_pages_yaml_files(page, command, folder):
    (folder / "hyperparams").symlink_to(ROOT / "hyperparams")
    for sample in samples_in(page, "yaml"):
        (folder / re.match(r"# (\S+)", sample)[1]).write_text(sample)
    for line in "".join(samples_in(page, "sh")).splitlines():
        line = line.partition(" #")[0].strip()
        if line.startswith(RUN_ELSEWHERE):
            continue
        if line.startswith("make "):
            recipe = subprocess.check_output([*line.split(), "-ns"], cwd=ROOT, text=True)
            line = re.search("sb3-mrm .*", recipe)[0]
        if verb := re.search(rf"(sb3-mrm |rl_zoo3\.)({'|'.join(SHORTENED)}) ", line):
            line += f" {SHORTENED[verb[2]]}"
        if line.startswith("sb3-mrm "):
            command(line.removeprefix("sb3-mrm "))
        else:
            subprocess.run(re.sub("^python", shlex.quote(sys.executable), line), shell=True, check=True)


def test_every_sample_is_in_a_language_that_is_run():
    opened = [
        line for page in PAGES for line in re.findall("^```(.*)", page.read_text("utf-8"), re.MULTILINE)[::2]
    ]
    assert set(opened) <= {"python", "sh", "yaml", "text"}
    assert all(samples_in(page, "sh") for page in PAGES if samples_in(page, "yaml"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
