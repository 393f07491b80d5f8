"""Run the tutorial notebooks, and fail if a cell raises.

python notebooks/run.py [--quick | --save] [notebook ...]
"""

import argparse
import os
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parent


def is_progress_bar(output: nbformat.NotebookNode) -> bool:
    """A widget, or the blank that a finished bar leaves."""
    data = output.get("data", {})
    return any("widget" in kind for kind in data) or not data.get("text/plain", "text").strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebooks", nargs="*", type=Path, help="by default all")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--quick", action="store_true", help="too few draws for the conclusions")
    mode.add_argument("--save", action="store_true", help="store the outputs in the notebooks")
    arguments = parser.parse_args()
    os.environ["QUICK_NOTEBOOKS"] = "1" if arguments.quick else ""

    for path in arguments.notebooks or sorted(FOLDER.glob("*.ipynb")):
        start, notebook = time.monotonic(), nbformat.read(path, as_version=4)
        resources = {"metadata": {"path": FOLDER}}
        options = {"record_timing": False, "coalesce_streams": True}
        NotebookClient(notebook, resources=resources, **options).execute()
        if arguments.save:
            notebook.metadata.pop("widgets", None)
            for cell in notebook.cells:
                if cell.cell_type == "code":
                    cell.outputs = [x for x in cell.outputs if not is_progress_bar(x)]
            nbformat.write(notebook, path)
        print(f"{path.name}: {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
