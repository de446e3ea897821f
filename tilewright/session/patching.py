"""Defines `patch_onnxruntime`, which makes the sessions that libraries open Tilewright's.

It replaces no name. It wraps the constructors of ONNX Runtime's own classes, so every reference to
those classes and every subclass is patched, whenever it was made.
"""

import functools
from dataclasses import dataclass
from typing import Any, Self

from tilewright.errors import TilewrightError


@dataclass(frozen=True, eq=False)
class Patch:
    """A patch holds in all threads until it is undone, or until the end of its `with` block."""

    padding: str | None

    def undo(self) -> None:
        """Leave later sessions to ONNX Runtime, or to another patch. Open ones stay as they are."""
        if self in _patches:
            _patches.remove(self)

    def __enter__(self) -> Self:
        if self not in _patches:
            _patches.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


_patches: list[Patch] = []  # the last one holds


def patch_onnxruntime(padding: str | None = None) -> Patch:
    """Make each `onnxruntime.InferenceSession` that is opened from now on run on Tilewright.

    The result can be used in a `with` statement. `padding` is as in `from_onnx`, for each model
    that has an input of that name with two axes. A session stays on ONNX Runtime, with one warning,
    if its model cannot be compiled or if it asks for another device.
    """
    if not isinstance(padding, str | None):
        raise TilewrightError(
            f'padding is {padding!r:.60}. Give the name of an input, such as "attention_mask".'
        )
    _wrap_constructors()
    _patches.append(patch := Patch(padding))
    return patch


@functools.cache
def _wrap_constructors() -> None:
    """Wrap them for good, since a session that outlives its patch may still be given a binding."""
    try:
        import onnxruntime  # noqa: F401
    except ModuleNotFoundError as error:
        raise TilewrightError(
            "patch_onnxruntime needs ONNX Runtime, and so do the libraries that it is for. Install "
            "it: pip install onnxruntime"
        ) from error
    from tilewright.session import stand_in

    open_theirs, bind_theirs = stand_in.TheirSession.__init__, stand_in.TheirBinding.__init__

    @functools.wraps(open_theirs)
    def open_session(self: Any, *args: Any, **keywords: Any) -> None:
        for patch in _patches[-1:]:
            self.__class__ = stand_in.class_for(self.__class__, patch.padding)
        is_ours = isinstance(self, stand_in.Session)
        (stand_in.Session.__init__ if is_ours else open_theirs)(self, *args, **keywords)

    @functools.wraps(bind_theirs)
    def open_binding(self: Any, session: Any) -> None:
        if is_ours := isinstance(session, stand_in.InferenceSession):
            self.__class__ = stand_in.class_for(self.__class__, None)
        (stand_in.Binding.__init__ if is_ours else bind_theirs)(self, session)

    stand_in.TheirSession.__init__, stand_in.TheirBinding.__init__ = open_session, open_binding
