"""plotly, whose renderers need a browser or a notebook's page. Here each gives the figure as a page of its own."""

import importlib
from typing import Any

from IPython.display import publish_display_data


def replace_renderers(module: Any) -> None:
    as_json = module.PlotlyRenderer()

    class PageRenderer(module.ExternalRenderer):  # type: ignore[misc]
        def render(self, figure: dict[str, Any]) -> None:
            page = importlib.import_module("plotly.io").to_html(figure, include_plotlyjs="cdn", validate=False)
            forms = {"text/html": page, "text/plain": "<plotly figure>"}
            publish_display_data(as_json.to_mimebundle(figure) | forms)

    for name in list(module.renderers):
        module.renderers[name] = PageRenderer()
    module.renderers.default = "notebook"
    module.renderers.render_on_display = True
