"""Reversible changes to the attributes of other libraries' classes."""

from typing import Any

_INHERITED = object()


class Patches:
    """A log of replaced class attributes."""

    def __init__(self) -> None:
        self._originals: list[tuple[type, str, Any]] = []

    def __len__(self) -> int:
        return len(self._originals)

    def set(self, cls: type, name: str, value: Any) -> None:
        self._originals.append((cls, name, vars(cls).get(name, _INHERITED)))
        setattr(cls, name, value)

    def restore(self) -> None:
        while self._originals:
            cls, name, original = self._originals.pop()
            if original is _INHERITED:
                delattr(cls, name)
            else:
                setattr(cls, name, original)
