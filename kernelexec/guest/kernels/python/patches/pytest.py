"""pytest, for `pytest.main([__file__])`. It finds a file by listing its folder, and imports it by its name."""

import functools
import os
from typing import Any

from . import listings


def patch_main(pytest: Any) -> None:
    original = pytest.main

    @functools.wraps(original)
    def main(args: Any = None, *others: Any, **options: Any) -> Any:
        words = list(map(str, args)) if isinstance(args, list) else []
        if not any(listings.is_hidden(os.path.basename(word.partition("::")[0])) for word in words):
            return original(args, *others, **options)
        with listings.unhidden():  # The default mode would take the name's leading dot for a relative import.
            return original(["--import-mode=importlib", *args], *others, **options)

    pytest.main = main
