"""tqdm, which takes any Jupyter kernel for one that can show widgets. Here every bar is a plain one."""

import sys
import warnings
from typing import Any


def use_plain_bars(autonotebook: Any) -> None:
    standard = sys.modules["tqdm.std"]
    autonotebook.tqdm = standard.tqdm
    autonotebook.trange = standard.trange


def patch_notebook(notebook: Any) -> None:
    standard = sys.modules["tqdm.std"]

    class tqdm_notebook(standard.tqdm):  # type: ignore[name-defined,misc]
        def __init__(self, *arguments: Any, display: bool = True, **options: Any) -> None:
            if not isinstance(options.get("ncols"), int):  # A widget's width, such as "100%".
                options.pop("ncols", None)
            super().__init__(*arguments, **options)

    notebook.tqdm = notebook.tqdm_notebook = tqdm_notebook
    # tqdm.autonotebook imports this module, and then warns of what it finds.
    warnings.filterwarnings("ignore", "IProgress not found|Using `tqdm.autonotebook", standard.TqdmWarning)
