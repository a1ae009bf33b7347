"""Objects of other libraries that their own way of pickling would refuse, or bring back changed."""

import importlib
import sys
from typing import Any

from .definitions import fill_dict, imported
from .instances import attributes_of, bare_instance, fill_instance, reduce_as_it_is
from .makers import Call, Reduction, UnsavableError, maker, then

# By the top-level package and the name of a class or one of its bases.
REDUCERS: dict[tuple[str, str], Any] = {
    # It would evaluate its formula again, on a frame that may have changed since the fit.
    ("statsmodels", "ModelData"): reduce_as_it_is,
    # A figure would turn its arrays into dictionaries, and leave its traces behind.
    ("plotly", "BaseFigure"): reduce_as_it_is,
    ("plotly", "BasePlotlyType"): reduce_as_it_is,
}
PLAIN_PACKAGES = ("patsy",)  # Their classes refuse to be pickled only because the format is not settled.


def _reduce_frame(frame: Any) -> Reduction:
    """pandas would drop attributes such as `frame.name`."""
    added = {name: value for name, value in vars(frame).items() if not name.startswith("_")}
    if not added:
        return NotImplemented
    function, arguments, state, *_ = frame.__reduce_ex__(5)
    return then((function, arguments), set_state_and_attributes, (state, added))


@maker
def set_state_and_attributes(target: Any, both: tuple[Any, dict[str, Any]]) -> None:
    state, attributes = both
    if state is not None:
        target.__setstate__(state)
    fill_dict(target, attributes | vars(target))


def _reduce_picture_file(picture: Any) -> Reduction:
    if getattr(picture, "is_animated", False):
        raise UnsavableError("a picture with several frames cannot be saved")
    return NotImplemented


class Soups:
    """Beautiful Soup would parse its text again, and so cut every tag off from its document."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}

    def reduce(self, element: Any) -> Reduction:
        shell: Reduction = (
            bare_instance,
            (type(element), (str.__str__(element),) if isinstance(element, str) else (), {}),
        )
        if id(element) in self._seen:
            return shell
        top = [element, *element.parents][-1]
        family = [top, *getattr(top, "descendants", ())]
        self._seen |= {id(member): member for member in family}
        # All are made before any is filled, as each leads to the next, further than Python can recurse.
        return then(
            shell, nothing_more, [family, *(Call(fill_instance, one, (attributes_of(one), [])) for one in family)]
        )


@maker
def nothing_more(*_: Any) -> None:
    pass


@maker
def xml_top(package: str, text: bytes) -> Any:
    """Each package has a parser that gives its own classes of element."""
    if package in ("docx", "pptx"):
        return importlib.import_module(f"{package}.oxml").parse_xml(text)
    parser = imported("lxml.html", "XHTMLParser")() if package == "lxml.html" else None
    return imported("lxml.etree").fromstring(text, parser).getroottree().getroot()


@maker
def xml_child(parent: Any, index: int) -> Any:
    return parent[index]


class XmlTrees:
    """Those of lxml, which Word and PowerPoint documents are made of."""

    def __init__(self) -> None:
        self._indexes: dict[Any, int] = {}  # This also keeps each element's one Python object alive.

    def reduce(self, element: Any) -> Reduction:
        parent = element.getparent()
        if parent is not None:
            if element not in self._indexes:
                self._indexes |= {child: index for index, child in enumerate(parent)}
            return xml_child, (parent, self._indexes[element])
        module = type(element).__module__
        package = module if module.startswith("lxml") else module.partition(".")[0]
        text = _xml_text(element)
        copy = xml_top(package, text)
        if type(copy) is not type(element) or _xml_text(copy) != text:
            raise UnsavableError("its XML would not be read back the same")
        return xml_top, (package, text)

    @staticmethod
    def reduce_tree(tree: Any) -> Reduction:
        return imported("lxml.etree", "ElementTree"), (tree.getroot(),)


def _xml_text(top: Any) -> bytes:
    tree = top.getroottree()
    return bytes(imported("lxml.etree").tostring(tree if tree.getroot() is top else top, encoding="utf-8"))


def unsaved_tables() -> dict[str, str]:
    """Those of DuckDB's default connection, which is no variable. This needs its threads, and so the kernel itself."""
    duckdb = sys.modules.get("duckdb")
    try:
        with duckdb.default_connection().cursor() as cursor:  # type: ignore[union-attr]
            rows = cursor.execute("SELECT table_name FROM information_schema.tables").fetchall()
    except Exception:  # It has not been imported, or the connection is closed.
        return {}
    return {f"DuckDB's table {name}": "its default connection cannot be saved" for (name,) in rows}


REDUCERS |= {("pandas", "NDFrame"): _reduce_frame, ("PIL", "ImageFile"): _reduce_picture_file}
