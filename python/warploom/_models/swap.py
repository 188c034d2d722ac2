"""Gives a module new methods by changing its class, which leaves its parameters, hooks and name as they are."""

from functools import cache
from typing import TYPE_CHECKING, Any

from warploom._accelerate import Options

# A replacement's other base is known only at run time.
Base: Any = Any if TYPE_CHECKING else object


class Replacement(Base):  # type: ignore[misc]
    """Comes before a module's own class among the bases of its new one."""

    warploom: Options

    def accepts(self) -> bool:
        """Called on the unchanged module, to see whether its settings are ones that this class knows."""
        return True

    def prepare(self) -> None:
        """Called once the module's children are ready, and again whenever their tensors have been replaced."""

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        super()._apply(*arguments, **options)
        self.prepare()
        return self

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self.prepare()

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return _blank, type(self).__bases__, self.__getstate__()


@cache
def _derived(replacement: Any, original: Any) -> type[Any]:
    derived = type(original.__name__, (replacement, original), {})
    # transformers looks classes up by their full names.
    derived.__module__, derived.__qualname__ = original.__module__, original.__qualname__
    return derived


def _blank(replacement: Any, original: Any) -> Any:
    return object.__new__(_derived(replacement, original))


def original_class(module: Any) -> Any:
    return type(module).__bases__[1] if isinstance(module, Replacement) else type(module)


def swap(module: Any, replacement: Any, options: Options) -> None:
    module.__class__ = _derived(replacement, original_class(module))
    module.warploom = options
    module.prepare()


def is_watched(module: Any) -> bool:
    """Whether someone waits for its call. The hooks with which transformers collects outputs do not count."""
    return bool(
        module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or any(
            getattr(hook, "__module__", "") != "transformers.utils.output_capturing"
            for hook in module._forward_hooks.values()
        )
    )


def is_plain(module: Any, replacement: type[Replacement]) -> bool:
    """Whether its work may be done elsewhere: no adapter wraps it, and no one watches it."""
    return isinstance(module, replacement) and not is_watched(module)
