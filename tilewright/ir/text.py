"""IR nodes show themselves through `as_text`. The printer registers there, to avoid a cycle."""

import functools


@functools.singledispatch
def as_text(node: object) -> str:
    raise NotImplementedError(type(node))
