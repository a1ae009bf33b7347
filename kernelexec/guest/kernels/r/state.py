"""R's state in a snapshot. Items that share an environment are serialized together, and the others apart."""

import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..snapshots.journal import FATAL, Journal
from ..snapshots.parts import Part, PartWriter
from ..snapshots.steps import SavedState
from ..snapshots.worker import Attempt, StartOverError

_READ_SIZE = 2**20


def save(helpers: Any, attempt: Attempt) -> SavedState:
    names = list(helpers["list_items"]())
    attempt.left_out |= dict.fromkeys(helpers["unsaved_things"](), "what is open cannot be saved")
    groups = []
    with ThreadPoolExecutor(1) as copier:
        for numbers in _groups(helpers, attempt, names):
            attempt.begin(names[numbers[0] - 1])
            start = attempt.writer.size
            read_end, write_end = os.pipe()
            copying = copier.submit(_copy, read_end, attempt.writer)
            (failure,) = helpers["write_items"](" ".join(map(str, numbers)), f"/dev/fd/{write_end}")
            os.close(write_end)
            copying.result()
            members = [names[number - 1] for number in numbers]
            if failure:
                attempt.left_out |= dict.fromkeys(members, failure)
                raise StartOverError
            groups.append([members, start, attempt.writer.size - start])
    packages = [name.removeprefix("package:") for name in names if name.startswith("package:")]
    return SavedState({"groups": groups}, list(helpers["variable_names"]()), packages)


def _copy(pipe: int, writer: PartWriter) -> None:
    with open(pipe, "rb") as source:
        for data in iter(lambda: source.read(_READ_SIZE), b""):
            writer.write(data)


def _groups(helpers: Any, attempt: Attempt, names: list[str]) -> list[list[int]]:
    """The items' numbers, which count from 1 as in R. A group comes at the place of its last item."""
    leaders: dict[int, int] = {}  # Each item's link to a later one of its group, or to itself.

    def leader_of(number: int) -> int:
        while leaders[number] != number:
            leaders[number] = leaders[leaders[number]]
            number = leaders[number]
        return number

    for number, name in enumerate(names, 1):
        if name in attempt.left_out:
            continue
        attempt.begin(name)
        failure, *partners = helpers["survey_item"](number)
        if failure:
            attempt.left_out[name] = failure
            continue
        leaders[number] = number
        for partner in partners:
            leaders[leader_of(int(partner))] = number
    groups = defaultdict(list)
    for number in leaders:
        groups[leader_of(number)].append(number)
    return [groups[leader] for leader in sorted(groups)]


def restore(helpers: Any, part: Part, journal: Journal, lost: dict[str, str]) -> None:
    for names, offset, size in part.index["groups"]:
        failure = part.masking_in((offset, size))
        if not failure:
            may_begin = journal.begin(str(offset), size)
            failure = helpers["restore_items"](part.path, float(part.start + offset))[0] if may_begin else FATAL
        if failure:
            lost |= dict.fromkeys(names, failure)
    failure = helpers["finish_restoring"]()[0] if journal.begin("methods") else FATAL
    if failure:
        lost["S4 methods"] = failure
