"""Puts facts about a build into words."""

from tilewright.runtime.artifact import Manifest


def describe_precision(manifest: Manifest) -> str:
    """Return a line on the layers that were narrowed, or nothing if none were."""
    if not manifest.precisions:
        return ""
    layers = ", ".join(f"{count} in {name}" for name, count in manifest.precisions.items())
    error = "was not measured" if manifest.error is None else f"was {manifest.error:.2g} when tuned"
    return f"\nNarrowed layers: {layers}. The error {error}."
