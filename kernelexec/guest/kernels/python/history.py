"""`In`, `Out`, `_` and their like. They are builtins, so that a cell's globals are those of a script."""

import builtins
from typing import Any

_OUTPUTS_KEPT = 1000


class History:
    def __init__(self, manager: Any) -> None:
        """`manager` is IPython's, whose lists `%history` and `%rerun` read."""
        self._manager = manager
        self._names = vars(builtins)
        self._number = 0
        self._last_value: Any = None
        self._names.update(In=manager.input_hist_parsed, _ih=manager.input_hist_parsed)
        self._names.update(Out=manager.output_hist, _oh=manager.output_hist)

    def add_input(self, code: str, number: int) -> None:
        self._number = number
        previous = ["", "", "", *self._manager.input_hist_raw[-3:]]
        self._names.update(_i=previous[-1], _ii=previous[-2], _iii=previous[-3])
        source = self._names[f"_i{number}"] = code.rstrip("\n")
        for inputs in (self._manager.input_hist_parsed, self._manager.input_hist_raw):
            inputs += [""] * (number - len(inputs))  # The session's cells in other languages.
            inputs.append(source)

    def inputs(self) -> dict[int, str]:
        return {number: code for number, code in enumerate(self._manager.input_hist_raw) if code}

    def outputs(self) -> dict[int, tuple[Any, str]]:
        """Each value with its text."""
        texts = self._manager.output_hist_reprs
        return {number: (value, texts.get(number, "")) for number, value in self._manager.output_hist.items()}

    def restore(self, inputs: dict[int, str], outputs: dict[int, tuple[Any, str]]) -> None:
        for number in sorted(inputs.keys() | outputs.keys()):
            self.add_input(inputs.get(number, ""), number)
            if number in outputs:
                self.add_output(*outputs[number])

    def add_output(self, value: Any, text: str) -> None:
        outputs = self._manager.output_hist
        if value is outputs:
            return
        outputs[self._number] = self._names[f"_{self._number}"] = value
        self._manager.output_hist_reprs[self._number] = text
        if len(outputs) > _OUTPUTS_KEPT:
            oldest = next(iter(outputs))
            del outputs[oldest]
            self._manager.output_hist_reprs.pop(oldest, None)
            self._names.pop(f"_{oldest}", None)
        if self._names.get("_", self._last_value) is self._last_value:  # Unless gettext has installed its own.
            self._names.update(___=self._names.get("__", ""), __=self._names.get("_", ""), _=value)
            self._last_value = value
