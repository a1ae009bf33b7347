"""What the kernel changes in other libraries: one file for each library, with the reason for each change.

Each table is by the name of a module, and its functions are given that module.
"""

from collections.abc import Callable
from typing import Any

from . import bokeh, matplotlib, matplotlib_after_show, numpy, pandas, pillow, plotly, pytest, seaborn, sklearn, tqdm

_Table = dict[str, Callable[[Any], None]]

# Run just after a real import. One that raises, as it may on another version, is logged and passed over.
PATCHES: _Table = {
    "bokeh.io": bokeh.patch_io,
    "matplotlib.animation": matplotlib_after_show.patch_animation,
    "matplotlib.backends.backend_pdf": matplotlib_after_show.patch_pdf,
    "matplotlib.figure": matplotlib.patch_figure,
    "matplotlib.pyplot": matplotlib.patch_pyplot,
    "pandas": pandas.show_all_columns,
    "PIL.Image": pillow.patch_image,
    "plotly.io._renderers": plotly.replace_renderers,
    "pytest": pytest.patch_main,
    "tqdm.autonotebook": tqdm.use_plain_bars,
    "tqdm.notebook": tqdm.patch_notebook,
}
# Run after those, in a kernel that runs a script.
FOR_SCRIPTS: _Table = {"pandas": pandas.print_as_in_a_script}
# Run in a template, after preloading. First uses import more, and fill caches.
WARM_UPS: _Table = {
    "matplotlib.pyplot": matplotlib.warm_up,
    "numpy": numpy.load_thread_control,
    "pandas": pandas.warm_up,
    "seaborn": seaborn.withdraw_colormaps,
}
# Run when a cell imports a preloaded module, to do what a real import would do at that moment.
REFRESHES: _Table = {
    "matplotlib": matplotlib.read_configuration,
    "numpy": numpy.read_thread_count,
    "pandas": pandas.read_variables,
    "seaborn.cm": seaborn.register_colormaps,
    "sklearn": sklearn.read_variables,
}
