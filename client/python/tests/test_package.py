"""The wheel as a newcomer meets it: its examples, its stubs and its command."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat

import timecrypt

PACKAGE = Path(__file__).parent.parent
ROOT = PACKAGE.parent.parent


def test_it_is_installed_outside_the_checkout(cli):
    assert ROOT not in Path(timecrypt.__file__).parents
    assert cli("--version").decode() == f"timecrypt {timecrypt.__version__}\n"
    assert b"cannot be used with" in cli("import", "t", "-", "--append", "--replace", status=2)


def test_the_examples_of_the_manual_print_what_it_shows(tmp_path, reader_home):
    for page in ("README.md", "docs/python.md"):
        blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
        shown = re.findall(r"^# (?:=> |\| )(.*)", "".join(blocks), re.MULTILINE)
        script = f"doctors_key = {timecrypt.connect(home=reader_home).public_key!r}\n" + "".join(blocks)
        printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
        assert shown
        assert printed.split() == " ".join(shown).split(), page


def test_the_notebook_runs_and_was_saved_with_its_output(tmp_path, monkeypatch):
    def outputs(notebook):
        shown = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        return [output.get("text") or output.data["text/plain"] for output in shown]

    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    saved, fresh = (nbformat.read(PACKAGE / "examples/meters.ipynb", 4) for _ in range(2))
    nbclient.NotebookClient(fresh, resources={"metadata": {"path": tmp_path}}).execute()
    if "TIMECRYPT_SAVE_NOTEBOOK" in os.environ:
        for cell in fresh.cells:
            cell.metadata.clear()
        nbformat.write(saved := fresh, PACKAGE / "examples/meters.ipynb")
    assert outputs(fresh) == outputs(saved)
    assert any("image/png" in output.get("data", {}) for cell in saved.cells for output in cell.get("outputs", []))


def test_the_stubs_are_those_of_the_compiled_module(tmp_path):
    assert Path(timecrypt.__file__).with_name("py.typed").exists()
    (tmp_path / "mypy.ini").write_text("[mypy]\nignore_missing_imports = True\n")
    command = [sys.executable, "-m", "mypy.stubtest", "--mypy-config-file=mypy.ini", "timecrypt._native"]
    subprocess.run(command, cwd=tmp_path, check=True)
