"""The examples, and the Python blocks of the README and the docs, run as a reader would run them."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import streamload as sl
from tests.distributed.launch import ENVIRONMENT

ROOT = Path(__file__).parent.parent
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]
ENDINGS = {
    "async_trainer": r"rose from (?P<low>\S+) to (\S+)",
    "chat_finetuning": r"fell from (\S+) to (\S+),",
    "detection": r"fell from (\S+) to (\S+),",
    "simclr": r"fell from (\S+) to (\S+),",
    "long_run": r"killed(?s:.*)Source 'typing' is new(?s:.*)kept exactly.\nstep 33 .*\n  \w+, row \d+: ",
    "packed_dpo": r"fell from (\S+) to (\S+),",
    "speech_recognition": r"fell from (\S+) to (\S+),",
    "video_clips": r"fell from (\S+) to (\S+),",
    "quickstart": r"fell from (\S+) to (\S+)",
    "remote": r"epoch 1: .* rows",
    "robot_policy": r"fell from (\S+) to (\S+),",
    "train_accelerate": "trained on 64 batches",
    "train_huggingface": "trained on 10 more batches",
    "train_lightning": "ended the epoch at step 32",
    "trajectory_windows": r"fell from (\S+) to (\S+),",
    "vision_language": r"fell from (\S+) to (\S+),",
}


def run(script, folder):
    done = subprocess.run([sys.executable, script], cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("examples/*.py")))
def test_an_example_ends_as_it_says(name, tmp_path):
    if name == "speech_recognition" and not Path("/usr/share/asterisk/sounds/en_US_f_Allison").is_dir():
        pytest.skip("needs Asterisk's prompts, which .ci/servers installs")
    ending = re.search(ENDINGS[name], run(ROOT / "examples" / f"{name}.py", tmp_path))
    assert ending
    if ending.groups():
        first, second = map(float, ending.groups())
        assert first < second if ending.groupdict() else second < 0.8 * first


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    script = tmp_path / "page.py"
    script.write_text("\n".join([*blocks, "print('reached the end')"]))
    assert run(script, tmp_path).endswith("reached the end\n")


def test_the_reference_has_every_public_name_and_is_up_to_date():
    page = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["reference"]()
    assert page == (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^## (\w+)$", page, re.MULTILINE)) == set(sl.__all__)
