"""Makes matplotlib fall back to the image's fonts, whichever font a script names.

Listing them under `font.family` would not do: styles and seaborn's themes replace that list.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SYMBOL_FAMILIES = ("Noto Emoji", "Noto Sans Symbols", "Noto Sans Symbols2")
_REGULAR_WEIGHT = 400
# Each font in this list costs time and a descriptor, so a script's font joins it when a text needs it.
_families = dict.fromkeys(("DejaVu Sans", "Noto Sans CJK SC"))


def _add_families_for(text: str) -> None:
    import unicodedata

    for character in set(text):
        script = unicodedata.name(character, "").partition(" ")[0].title()
        if unicodedata.category(character) in ("So", "Cf") or script == "Variation":
            _families.update(dict.fromkeys(_SYMBOL_FAMILIES))
        elif unicodedata.category(character)[0] in "LMN":
            _families.update(dict.fromkeys((f"Noto Sans {script}", f"Noto Serif {script}")))


def _patch_text(module: "Any") -> None:
    import functools

    original = module.Text.set_text

    @functools.wraps(original)
    def set_text(artist: "Any", s: object) -> None:
        original(artist, s)
        if isinstance(s, str) and not s.isascii():
            _add_families_for(s)

    module.Text.set_text = set_text


def _patch_font_manager(module: "Any") -> None:
    import logging

    original = module.FontManager._find_fonts_by_props
    upright = [font for font in module.fontManager.ttflist if font.style == "normal"]
    upright.sort(key=lambda font: (font.stretch == "normal", font.weight == _REGULAR_WEIGHT))
    files = {font.name: font.fname for font in upright}  # The last of a family is the plainest.

    def find_with_fallbacks(*arguments: "Any", **options: "Any") -> "list[Any]":
        fallbacks = [files[family] for family in list(_families) if family in files]
        return [*original(*arguments, **options), *fallbacks]

    module.FontManager._find_fonts_by_props = find_with_fallbacks
    # A missing family is no longer worth a warning for each label.
    logging.getLogger(module.__name__).addFilter(lambda record: "findfont" not in str(record.msg))


PATCHES = {"matplotlib.text": _patch_text, "matplotlib.font_manager": _patch_font_manager}
