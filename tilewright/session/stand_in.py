"""Defines what ONNX Runtime's sessions and bindings become under `patch_onnxruntime`.

Such an object keeps its own class as a base, and gains Tilewright's methods. To fall back, it gets
ONNX Runtime's attributes and its own class again, so that nothing of Tilewright is left in its way.
"""

import abc
import copyreg
import functools
import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_inference_collection as collection

from tilewright.errors import TilewrightError, TilewrightWarning
from tilewright.runtime.model import Model
from tilewright.session import probing
from tilewright.session.binding import IOBinding
from tilewright.session.description import Reads
from tilewright.session.options import PROVIDER
from tilewright.session.runner import CallerError
from tilewright.session.session import InferenceSession, open_session
from tilewright.session.values import CODES

__all__ = ["Binding", "InferenceSession", "Session", "TheirBinding", "TheirSession", "class_for"]

TheirSession: Any = probing.their_class()[0]
TheirBinding: Any = collection.IOBinding
# This module is imported before the patch wraps these constructors.
_open_theirs, _bind_theirs = probing.their_class()[1], TheirBinding.__init__
# Azure's provider, which leads the usual package's list, leaves all but remote calls to the CPU.
_ON_THE_CPU = PROVIDER, "AzureExecutionProvider"


class Session(InferenceSession, TheirSession):  # type: ignore[misc]
    _own_class: type[Any] = TheirSession
    _padding: str | None = None

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **keywords: Any,
    ) -> None:
        options = sess_options or onnxruntime.SessionOptions()
        try:
            _require_the_cpu(providers)
            _require_no_files_or_providers(options)
            reads = Reads(padding=self._padding, is_optional=True)
            open_session(self, path_or_bytes, options, None, reads, keywords)
        except Exception as error:  # even a fault of the compiler must not stop the library
            cause = _cause(error)
        else:
            self._model_bytes = None if self._model_path else path_or_bytes
            self._keywords = keywords
            return
        # If the file or the arguments are at fault, this raises the error that libraries expect.
        self.__class__ = self._own_class
        _open_theirs(self, path_or_bytes, sess_options, providers, provider_options, **keywords)
        _warn(self, cause)

    # A caller may hold one of these methods from before a fall-back, so they use no `super()`.

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> Any:
        if isinstance(self, Session):
            try:
                return InferenceSession.run(self, output_names, input_feed, run_options)
            except Exception as error:
                _fall_back_or_raise(self, error, input_feed, run_options)
        return TheirSession.run(self, output_names, input_feed, run_options)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> Any:
        if isinstance(self, Session):
            try:
                return InferenceSession.run_with_iobinding(self, iobinding, run_options)
            except Exception as error:
                _fall_back_or_raise(self, error, getattr(iobinding, "_inputs", {}), run_options)
        return TheirSession.run_with_iobinding(self, iobinding, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        outputs = Session.run(self, output_names, input_dict_ort_values, run_options)
        return list(map(_their_value, outputs))

    def io_binding(self) -> Any:
        kind = class_for(TheirBinding, None) if isinstance(self, Session) else TheirBinding
        return kind(self)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        try:
            _require_the_cpu(providers)
        except TilewrightError as error:
            _fall_back(self, _opened_by_them(self), str(error))
            TheirSession.set_providers(self, providers, provider_options)

    def __getattr__(self, name: str) -> Any:
        """Fall back when the library, or a method that we lack, needs ONNX Runtime's internals."""
        if "_runner" not in vars(self) or name not in vars(probing.empty_session()):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        user = inspect.stack(0)[1].function
        _fall_back(self, _opened_by_them(self), f"{user}() needs {name}, which Tilewright lacks.")
        return getattr(self, name)


class Binding(IOBinding, TheirBinding):  # type: ignore[misc]
    _own_class: type[Any] = TheirBinding

    def __init__(self, session: Any) -> None:
        IOBinding.__init__(self, session)
        self._owner = session

    def bind_input(self, *args: Any, **keywords: Any) -> None:
        _bindings_class(self).bind_input(self, *args, **keywords)

    def bind_output(self, *args: Any, **keywords: Any) -> None:
        _bindings_class(self).bind_output(self, *args, **keywords)

    def bind_ortvalue_input(self, *args: Any, **keywords: Any) -> None:
        _bindings_class(self).bind_ortvalue_input(self, *args, **keywords)

    def bind_ortvalue_output(self, *args: Any, **keywords: Any) -> None:
        _bindings_class(self).bind_ortvalue_output(self, *args, **keywords)

    def get_outputs(self) -> list[Any]:
        return list(map(_their_value, self._arrays()))

    def __getattr__(self, name: str) -> Any:
        """Follow the session when ONNX Runtime runs it, and so asks for the binding's internals."""
        if name not in ("_iobinding", "_session"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        _hand_over(self)
        return getattr(self, name)


class _Derived(abc.ABCMeta):
    """The classes that `class_for` makes have this type, by which they can be pickled."""

    _own_class: type
    _padding: str | None


@functools.cache
def class_for(own: Any, padding: str | None) -> Any:
    """Return the class for an instance of `own`. The methods that a subclass defines come first."""
    own = own._own_class if isinstance(own, _Derived) else own
    ours = Session if issubclass(own, TheirSession) else Binding
    bases = (ours,) if issubclass(ours, own) else (own, ours)
    return _Derived(own.__name__, bases, {"_own_class": own, "_padding": padding})


copyreg.pickle(_Derived, lambda derived: (class_for, (derived._own_class, derived._padding)))


def _require_the_cpu(providers: Any) -> None:
    names = (each if isinstance(each, str) else each[0] for each in providers or ())
    for name in (name for name in names if name not in _ON_THE_CPU):
        raise TilewrightError(f"It asks for {name}. For Tilewright, ask only for {PROVIDER}.")


def _require_no_files_or_providers(options: Any) -> None:
    for name in ("optimized_model_filepath", "enable_profiling"):
        if getattr(options, name):
            raise TilewrightError(f"Its options set {name}, and Tilewright writes no such file.")
    if getattr(options, "has_providers", bool)():
        raise TilewrightError("Its options hold providers of their own.")


def _fall_back_or_raise(session: Any, error: Exception, feed: Any, run_options: Any) -> None:
    """Fall back after a failed run, unless the feed is at fault, as ONNX Runtime's run shows."""
    if isinstance(error, CallerError):
        raise error
    try:
        if not isinstance(session, Session):  # another thread has fallen back
            return
        theirs = _opened_by_them(session)
        theirs.run(None, feed, run_options)
    except Exception:
        if isinstance(session, Session):
            raise error from error.__cause__
    else:
        _fall_back(session, theirs, _cause(error))


def _opened_by_them(session: Session) -> Any:
    """Return ONNX Runtime's session on the model as it was opened. Its files may be gone by now."""
    if isinstance(builds := session._runner.builds, Model):
        raise TilewrightError("ONNX Runtime cannot open a .tw file. Give it the ONNX model.")
    if not probing.is_theirs(options := session._sess_options, "SessionOptions"):  # from a pickle
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = session._sess_options.intra_op_num_threads
    theirs = object.__new__(TheirSession)
    with builds.source.copied() as model:
        _open_theirs(theirs, model, options, [PROVIDER], **session._keywords)
    return theirs


def _fall_back(session: Any, theirs: Any, cause: str) -> None:
    """Turn a session into ONNX Runtime's. Of threads that do so at once, the first one wins."""
    own_class, attributes = getattr(type(session), "_own_class", type(session)), vars(session)
    for name, value in vars(theirs).items():
        attributes.setdefault(name, value)
    session.__class__ = own_class
    if attributes.pop("_runner", None):
        _warn(session, cause)


def _bindings_class(binding: Any) -> Any:
    """Return the class that serves a binding. Only ONNX Runtime's takes a GPU's memory."""
    if isinstance(binding, Binding) and not isinstance(binding._owner, InferenceSession):
        _hand_over(binding)
    return IOBinding if isinstance(binding, Binding) else TheirBinding


def _hand_over(binding: Any) -> None:
    """Turn a binding into ONNX Runtime's, with all that is bound."""
    _bind_theirs(binding, binding._owner)
    binding.__class__ = binding._own_class
    del binding._runner
    for name, array in binding._inputs.items():
        TheirBinding.bind_ortvalue_input(binding, name, _their_value(array))
    for name, array in binding._outputs.items():
        if array is None:
            TheirBinding.bind_output(binding, name)
        else:
            TheirBinding.bind_ortvalue_output(binding, name, _their_value(array))


def _their_value(array: np.ndarray) -> Any:
    """Wrap an array in ONNX Runtime's `OrtValue`, which any of its sessions takes."""
    dense = np.asarray(array, order="C")
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(dense, CODES[dense.dtype.name])


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, TilewrightError) else f"Tilewright failed: {error!r}"


def _warn(session: Any, cause: str) -> None:
    model = session._model_path or "A model that was given as bytes"
    warnings.warn(f"{model} stays on ONNX Runtime. {cause}", TilewrightWarning, _callers_level())


def _callers_level() -> int:
    """Return the `stacklevel` of the first frame outside Tilewright's sessions."""
    packages = (each.frame.f_globals.get("__package__") for each in inspect.stack(0))
    return next((n for n, package in enumerate(packages) if package != __package__), 1)
