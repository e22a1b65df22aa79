"""What an engine can do with the model that it serves."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    generates: bool = False
    """`generate`, `chat` and `score` work."""
    encodes: bool = False
    reranks: bool = False
    classifies: bool = False
    reads_images: bool = False
    schedules: bool = False
    """Requests take a `priority` and a `caller`, and `abort` ends them. An encoder's calls just take turns."""
