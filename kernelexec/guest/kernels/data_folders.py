"""Libraries that find their data only by a variable. Conda's activation scripts, which are not run, would set it."""

import os

from ..constants import R_PACKAGES

_PATHS = {"PROJ_DATA": "share/proj", "GDAL_DATA": "share/gdal", "UDUNITS2_XML_PATH": "share/udunits/udunits2.xml"}


def set_variables() -> None:
    """Only for data that is there, as a wheel with its own copy would be led astray."""
    for name, path in _PATHS.items():
        for prefix in (R_PACKAGES, "/usr"):
            if os.path.exists(f"{prefix}/{path}"):
                os.environ.setdefault(name, f"{prefix}/{path}")
