"""A cell's attachments: the media that it displayed, and the files that it made or changed."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from kernelexec.common.names import by_importance, cell_files_among, check_name, free_name, is_hidden, readable_names
from kernelexec.common.sizes import KIB, size_text
from kernelexec.common.text import listed
from kernelexec.config import Settings
from kernelexec.errors import InputError
from kernelexec.execution import mime_types
from kernelexec.execution.displays import Media, Part, display_parts
from kernelexec.export.entries import Output
from kernelexec.result import Attachment, Origin
from kernelexec.sandbox.protocol import Files, Stamp

WORKSPACE = "work/"
# Where else a cell can leave files. Plots there are attached, and the rest are named.
_OTHER_FOLDERS = ("tmp", "home/user")
_PLOT_FILE = re.compile(r"(?is).*\.(png|jpe?g|gif|webp|svg|pdf)")
# The names that Python's tempfile, mktemp and R make up, when they are given no ending.
_MADE_UP_NAME = re.compile(r"tmp(?=.*\d.*[a-z])\w{8}|tmp\.\w{10}|file[0-9a-f]{6,}|libloc_\w+\.rds")
_DIGITS = re.compile(r"\d+")
_LARGEST_SCRAP = KIB
_NAMES_SHOWN = 10


def scan_workspace(files: Files, since_ns: int = 0) -> dict[str, Stamp]:
    """The user's files, by their names in the workspace."""
    stamps = files.scan("work", hidden=True, since_ns=since_ns)
    for name in cell_files_among(stamps):
        del stamps[name]
    return stamps


def scan_sandbox(files: Files, since_ns: int) -> dict[str, Stamp]:
    """The files that a result may tell of, by their paths in the sandbox."""
    stamps = {WORKSPACE + name: stamp for name, stamp in scan_workspace(files, since_ns).items()}
    for folder in _OTHER_FOLDERS:
        stamps |= {f"{folder}/{name}": stamp for name, stamp in files.scan(folder, hidden=False).items()}
    for path in [path for path in stamps if "__pycache__/" in path]:
        del stamps[path]
    return stamps


@dataclass
class Collected:
    attachments: list[Attachment] = field(default_factory=list)
    display_texts: dict[int, str] = field(default_factory=dict)  # By the output's id, with its media named.
    left_out: str | None = None  # A notice of what the limits cut.
    outside: str | None = None  # A notice of the files outside the workspace.


def collect(
    files: Files,
    changed: Mapping[str, Stamp],
    taken: Collection[str],
    settings: Settings,
    outputs: list[Output],
) -> Collected:
    """`taken` has the names of all the workspace's files, which no other attachment may be given."""
    attachable = dict(changed)
    elsewhere = [path for path in changed if not path.startswith(WORKSPACE)]
    unattached = {path: attachable.pop(path).size for path in elsewhere if not _PLOT_FILE.fullmatch(path)}
    collector = _Collector(files, attachable, taken, settings)
    # What was displayed has the first claim to the room.
    texts = {id(output): collector.add_display(output) for output in outputs if "data" in output}
    collector.add_files()
    outside = {f"/{path}": size for path, size in unattached.items() if not _is_scratch(path, size)}
    return Collected(collector.attachments, texts, collector.notice(), _outside_notice(outside))


def _is_scratch(path: str, size: int) -> bool:
    name = path.rpartition("/")[2]
    is_scrap = "." not in name and size <= _LARGEST_SCRAP
    return size == 0 or is_scrap or _MADE_UP_NAME.fullmatch(name) is not None


def _outside_notice(sizes: dict[str, int]) -> str | None:
    if not sizes:
        return None
    entries = [f"{path[:200]!r} ({size_text(sizes[path])})" for path in by_importance(sizes)]
    names = listed(entries, _NAMES_SHOWN)
    return f"Not attached, as they are outside the workspace: {names}. Write to /work to hand a file over."


def _paths_by_importance(sizes: Mapping[str, int]) -> list[str]:
    """The workspace's own folders count as top folders. What is outside it counts as one more."""
    paths = {path.removeprefix(WORKSPACE) if path.startswith(WORKSPACE) else f"/{path}": path for path in sizes}
    return [paths[name] for name in by_importance({name: sizes[path] for name, path in paths.items()})]


def _listing_order(attachment: Attachment) -> tuple[bool, str]:
    """Hidden files last, and `2.png` before `10.png`."""
    return is_hidden(attachment.name), _DIGITS.sub(lambda digits: digits[0].zfill(12), attachment.name)


class _Collector:
    def __init__(self, files: Files, changed: Mapping[str, Stamp], taken: Collection[str], settings: Settings) -> None:
        self.attachments: list[Attachment] = []
        self._files = files
        self._changed = changed
        self._settings = settings
        self._taken = set(taken)
        self._renamed = readable_names(taken)
        self._bytes_left = int(settings.max_attachment_bytes)
        self._count_left = settings.max_attachments
        self._left_out: list[str] = []
        self._media_count = 0
        self._unread_by_size: dict[int, list[str]] = {}
        self._read_files: dict[str, Attachment] = {}  # By name, until they are placed.
        self._files_by_content: dict[bytes, Attachment] = {}
        for path, stamp in changed.items():
            self._unread_by_size.setdefault(stamp.size, []).append(path)

    def add_display(self, output: Output) -> str:
        return "".join(map(self._part_text, display_parts(output["data"]))) + "\n"

    def _part_text(self, part: Part) -> str:
        if isinstance(part, str):
            return part
        name = self._add_media(part)
        return f"[{part.noun}: {name}]" if name else f"[{part.noun}]"

    def _add_media(self, media: Media) -> str | None:
        try:
            data = media.decode()
        except ValueError:
            return None
        self._media_count += 1
        # A picture that is both saved and shown comes once, under the name of its file.
        for path in self._unread_by_size.pop(len(data), []):
            file = self._read(path)
            if file:
                self._files_by_content[file.data] = file
        twin = self._files_by_content.get(data)
        if twin:
            if self._read_files.pop(twin.name, None):
                self.attachments.append(twin)
            return twin.name
        mime_type = mime_types.checked_type(media.mime_type, data)
        stem = "figure" if media.noun == "image" else media.noun
        name = self._claim(f"{stem}-{self._media_count}{mime_types.ending_for(mime_type)}")
        if not self._admit(name, len(data)):
            return None
        self.attachments.append(Attachment(name, mime_type, data, origin="display"))
        return name

    def add_files(self) -> None:
        unread = {path: size for size, paths in self._unread_by_size.items() for path in paths}
        is_room_for_all = len(unread) <= self._count_left and sum(unread.values()) <= self._bytes_left
        paths = list(unread) if is_room_for_all else _paths_by_importance(unread)
        # Past the limit on their number, only the first few are named.
        for number, path in enumerate(paths):
            if self._count_left == 0 and len(self._left_out) >= _NAMES_SHOWN:
                self._left_out += paths[number:]
                break
            self._read(path)
        self.attachments += sorted(self._read_files.values(), key=_listing_order)

    def _read(self, path: str) -> Attachment | None:
        stamp = self._changed[path]
        try:
            name = check_name(self._name_of(path))
            if not self._admit(name, stamp.size):
                return None
            data = self._files.read(path, stamp.size)
        except (InputError, OSError):
            self._left_out.append(f"{path.removeprefix(WORKSPACE)[:100]!a} (unreadable)")
            return None
        origin: Origin = "workspace" if path.startswith(WORKSPACE) else "elsewhere"
        mime_type = mime_types.type_of_file(name, data)
        self._read_files[name] = Attachment(name, mime_type, data, stamp.is_executable, origin)
        return self._read_files[name]

    def _name_of(self, path: str) -> str:
        if path.startswith(WORKSPACE):
            name = path.removeprefix(WORKSPACE)
            return self._renamed.get(name, name)
        return self._claim(readable_names([path]).get(path, path))

    def _claim(self, wanted: str) -> str:
        name = free_name(wanted, self._taken)
        self._taken.add(name)
        return name

    def _admit(self, name: str, size: int) -> bool:
        if size > self._bytes_left or self._count_left == 0:
            self._left_out.append(f"{name!r} ({size_text(size)})")
            return False
        self._bytes_left -= size
        self._count_left -= 1
        return True

    def notice(self) -> str | None:
        if not self._left_out:
            return None
        return (
            f"Attachments left out: {listed(self._left_out, _NAMES_SHOWN)}. The limits are "
            f"max_attachments={self._settings.max_attachments} and "
            f"max_attachment_bytes={size_text(self._settings.max_attachment_bytes)}."
            f"{' The workdir has its files all the same.' if self._settings.workdir else ''}"
        )


def collect_nothing(outputs: list[Output]) -> Collected:
    """For a caller that takes the displays as they are, and fetches files by itself."""
    return Collected(display_texts={id(output): "" for output in outputs if "data" in output})
