"""`kernelexec install-kernels`"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager

from kernelexec.cli import options
from kernelexec.common.languages import LANGUAGES, Language
from kernelexec.config import ENV_PREFIX, load_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--prefix", help="install under this prefix, instead of for the user")
    place.add_argument(
        "--sys-prefix",
        action="store_const",
        const=sys.prefix,
        dest="prefix",
        help="install in this Python environment",
    )
    options.add_settings(parser, workdir={"nargs": "?", "const": "."})


def _as_variables(given: dict[str, Any]) -> dict[str, str]:
    """The settings that were given as flags, as a kernelspec stores them."""
    values = load_settings(**given).model_dump(mode="json", include=set(given))
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in values.items()}
    if given.get("workdir") == ".":  # Which stays relative, to mean the folder that each kernel starts in.
        texts["workdir"] = "."
    if "config" in given:
        texts["config"] = os.path.abspath(given["config"])
    # Jupyter expands $NAME in these values, and $$ is how it spells a plain $.
    return {ENV_PREFIX + name.upper(): text.replace("$", "$$") for name, text in texts.items()}


def _kernelspec(language: Language, variables: dict[str, str]) -> dict[str, Any]:
    return {
        # -P keeps a file in the notebook's folder from being imported on the host.
        "argv": [sys.executable, "-P", "-m", "kernelexec.notebooks.kernel", "-f", "{connection_file}"],
        "display_name": f"{language.title} (kernelexec)",
        "language": language.notebook.language_info["name"],
        "env": variables | {f"{ENV_PREFIX}LANGUAGE": language.name},
    }


def main(arguments: argparse.Namespace) -> int:
    given = options.given_settings(arguments)
    variables = _as_variables(given)
    for language in LANGUAGES.values():
        name = f"kernelexec-{language.name}"
        with tempfile.TemporaryDirectory() as folder:
            os.chmod(folder, 0o700 if "env" in given else 0o755)  # Its values may be secret.
            Path(folder, "kernel.json").write_text(json.dumps(_kernelspec(language, variables), indent=1))
            place = KernelSpecManager().install_kernel_spec(
                folder, name, user=not arguments.prefix, prefix=arguments.prefix
            )
        print(f"Installed {name} in {place}")
    return 0
