"""Running out of GPU memory at start-up, said so that the user can act on it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from tandem.errors import OptionError

Method = TypeVar("Method", bound=Callable[..., Any])


def explain_no_memory(what: str, remedy: str) -> Callable[[Method], Method]:
    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            except torch.OutOfMemoryError:
                free, total = (size / 2**30 for size in torch.cuda.mem_get_info())
                raise OptionError(
                    f"{what} did not fit in GPU memory ({free:.1f} of {total:.1f} GiB are free): "
                    f"{remedy}"
                ) from None

        return cast(Method, guarded)

    return decorate
