"""The built-in specs of kernelexec 0.1. Users' locks from that release are valid only against these."""

_SLIM = (
    "python 3.13.*", "ipykernel 7.*", "bash_kernel", "bash", "bubblewrap >=0.11", "libseccomp",
    "threadpoolctl", "pip", "uv", "tzdata", "ca-certificates", "coreutils", "grep", "sed", "gawk",
    "findutils", "diffutils", "patch", "which", "file", "tree", "bc", "make", "time", "procps-ng",
    "util-linux", "jq", "curl", "sqlite >=3.45", "tar", "gzip", "bzip2", "xz", "zstd", "zip", "unzip",
)  # fmt: skip
_STANDARD = (
    "numpy", "pandas", "scipy", "matplotlib-base", "seaborn", "scikit-learn", "statsmodels", "sympy",
    "pillow", "openpyxl", "pyarrow", "plotly", "pypdf", "tqdm", "requests", "r-base 4.5.*", "r-recommended",
    "r-ggplot2", "r-dplyr", "r-tidyr", "r-readr", "r-data.table", "r-jsonlite", "r-repr", "r-irdisplay",
    "r-irkernel", "rpy2 3.6.*", "perl", "fonts-conda-forge", "font-ttf-noto-cjk",
)  # fmt: skip
BUILT_IN_PACKAGES = {"slim": _SLIM, "standard": _SLIM + _STANDARD}
