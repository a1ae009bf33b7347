"""plotly, whose renderers need a browser or a notebook's page. Here a figure is a page of its own."""

import sys
from typing import Any

from IPython.display import publish_display_data


def patch_renderers(module: Any) -> None:
    renderer = module.PlotlyRenderer()
    as_dict = module.validate_coerce_fig_to_dict

    def show(fig: Any, *_: Any, **__: Any) -> None:
        bundle = renderer.to_mimebundle(as_dict(fig, False))
        bundle["text/html"] = sys.modules["plotly.io"].to_html(fig, include_plotlyjs="cdn", validate=False)
        bundle["text/plain"] = "<plotly figure>"
        publish_display_data(bundle)

    module.show = show
    module.renderers.default = "plotly_mimetype"
    module.renderers.render_on_display = True
