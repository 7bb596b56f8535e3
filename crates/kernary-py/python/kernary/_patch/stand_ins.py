"""A stand-in for `self`, with which a module's own code runs on other attributes while the module stays as it is."""

from typing import Any


class StandIn:
    def __init__(self, whole: Any, overrides: dict[str, Any]) -> None:
        object.__setattr__(self, "_whole", whole)
        object.__setattr__(self, "_overrides", overrides)

    def __getattr__(self, name: str) -> Any:
        return self._overrides[name] if name in self._overrides else getattr(self._whole, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._whole, name, value)
