"""`kernelexec install-kernels`"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from jupyter_client.kernelspec import KernelSpecManager

from ..config import ENV_PREFIX, LANGUAGE_NAMES, load_settings
from ..export.notebook import LANGUAGE_INFO
from . import options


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
    options.add_settings(parser)


def main(arguments: argparse.Namespace) -> int:
    given = options.given_settings(arguments)
    config = given.pop("config", None)
    values = load_settings(config, **given).model_dump(mode="json", include=set(given))
    # Jupyter expands $NAME in these values, and $$ is how it spells a plain $.
    env = {
        ENV_PREFIX + name.upper(): (value if isinstance(value, str) else json.dumps(value)).replace("$", "$$")
        for name, value in values.items()
    }
    if config:
        env[f"{ENV_PREFIX}CONFIG"] = os.path.abspath(config)
    for language, name in LANGUAGE_NAMES.items():
        spec = {
            # -P keeps a file in the notebook's folder from being imported on the host.
            "argv": [sys.executable, "-P", "-m", "kernelexec.notebooks.kernel", "-f", "{connection_file}"],
            "display_name": f"{name} (kernelexec)",
            "language": LANGUAGE_INFO[language]["name"],
            "env": env | {f"{ENV_PREFIX}LANGUAGE": language},
        }
        with tempfile.TemporaryDirectory() as folder:
            os.chmod(folder, 0o700 if "env" in given else 0o755)
            Path(folder, "kernel.json").write_text(json.dumps(spec, indent=1))
            place = KernelSpecManager().install_kernel_spec(
                folder, f"kernelexec-{language}", user=not arguments.prefix, prefix=arguments.prefix
            )
        print(f"Installed kernelexec-{language} in {place}")
    return 0
