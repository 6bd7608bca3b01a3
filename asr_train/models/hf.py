"""The transformers library, which is an extra, and takes seconds to import."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from asr_train.core.errors import import_extra


def transformers() -> Any:
    return import_extra("transformers", "pretrained")


@contextmanager
def quietly() -> Iterator[None]:
    """Hides transformers' notes and progress bars for a while. We say ourselves what matters of them."""
    settings = transformers().logging
    verbosity = settings.get_verbosity()
    hook = settings.set_tqdm_hook(_without_bar)
    settings.set_verbosity_error()
    try:
        yield
    finally:
        settings.set_verbosity(verbosity)
        settings.set_tqdm_hook(hook)


def _without_bar(new_bar: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return new_bar(*arguments, **options | {"disable": True})
