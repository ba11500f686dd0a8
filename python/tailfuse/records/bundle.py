"""A submission bundle that grows a run at a time, and is saved after each."""

import fcntl
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from tailfuse import _files
from tailfuse._core import Error
from tailfuse.records import digests, reading, runs, validation, verification
from tailfuse.records.digests import Manifest


class Setup(NamedTuple):
    """All that a run names."""

    project: Manifest
    operation: Manifest
    workload: Manifest
    implementation: Manifest
    protocol: Manifest
    environment: Manifest

    @property
    def slug(self) -> str:
        return digests.slug(self.project["metadata"]["name"])

    def links(self) -> dict[str, str]:
        parts = ("implementation", "workload", "protocol", "environment")
        return {f"{part}Digest": digests.digest(getattr(self, part)) for part in parts}

    def view(self, run: Manifest) -> runs.Run:
        named = self.protocol, self.environment, self.implementation, self.workload
        return runs.Run(run, *named, self.slug)


class Bundle:
    def __init__(self, path: Path) -> None:
        if path.suffix.lower() != ".json":
            raise Error(f"{path}: a record is written as JSON, so its name must end in .json")
        _files.require_writable(path)
        self._path = path
        self._text = b""
        self._data: dict[str, list[Any]] = {name: [] for name in validation.LISTS}
        self._catch_up()

    def find(self, setup: Setup) -> Manifest | None:
        links = setup.links().items()
        held = (entry["run"] for entry in reversed(self._data["runs"]))
        return next((run for run in held if links <= run["spec"].items()), None)

    def add(self, setup: Setup, run: Manifest, replaces: Manifest | None = None) -> None:
        folder = os.open(self._path.resolve().parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # Another benchmark may be adding to this file.
            self._catch_up()
            self._insert(setup, run, replaces)
            text = json.dumps(self._data, indent=1) + "\n"
            if len(text) > reading.LARGEST_FILE:
                raise Error(f"{self._path}: is full; record further runs in another file")
            _files.write_text(self._path, text)
            self._text = text.encode()
        finally:
            os.close(folder)

    def _insert(self, setup: Setup, run: Manifest, replaces: Manifest | None) -> None:
        for name, item in (
            ("projects", setup.project),
            ("operations", setup.operation),
            ("workloads", setup.workload),
        ):
            if all(held["spec"] != item["spec"] for held in self._data[name]):
                self._data[name].append(item)
        implementation = {"projectSlug": setup.slug, "manifest": setup.implementation}
        if implementation not in self._data["implementations"]:
            self._data["implementations"].append(implementation)
        kept = [entry for entry in self._data["runs"] if entry["run"] != replaces]
        entry = {"run": run, "protocol": setup.protocol, "environment": setup.environment}
        self._data["runs"] = [*kept, entry]

    def _catch_up(self) -> None:
        """Take in whatever the file holds that this object did not write."""
        size = self._path.stat().st_size if self._path.exists() else 0
        if size == 0 or (size == len(self._text) and self._path.read_bytes() == self._text):
            return
        try:
            document = runs.load(self._path)
            if document.bare:
                raise Error(f"{self._path}: is a bare record, not a bundle")
            if faults := verification.verify(document):
                raise Error(f"{self._path}: {faults[0]}")
        except Error as error:
            raise Error(f"{error}; it is left as it is, so record in another file") from error
        self._data = {name: document.data.get(name, []) for name in validation.LISTS}
