"""The options of `torch.compile`, and the host computations that it treats as constants."""

import re
from collections.abc import Callable, Hashable
from functools import lru_cache
from inspect import signature
from typing import Any

import torch

BLOCK_GUARD_PATTERN = re.compile(r"\.(text|image)\._modules\['blocks'\]")


def compile_function[**Arguments, Result](
    function: Callable[Arguments, Result], device: torch.device
) -> Callable[Arguments, Result]:
    """Compile `function` for each input shape that it receives, with CUDA graphs on a CUDA `device`."""
    options: dict[str, Any] = {
        "triton.cudagraphs": device.type == "cuda",
        "size_asserts": False,  # these check the compiler itself, at every operator
        "alignment_asserts": False,
        # The towers' blocks do not change while a compiled function exists, and have most of the guards.
        "guard_filter_fn": lambda guards: [not BLOCK_GUARD_PATTERN.search(guard.name) for guard in guards],
    }
    # Without isolation, all runs of a process would share the compiled graphs and the limit on their number.
    return torch.compile(function, dynamic=False, options=options, isolate_recompiles=True)  # type: ignore[call-overload]


def assume_constant_result[Function: Callable](function: Function) -> Function:
    """Do what `torch.compiler.assume_constant_result` does, without its import of the compiler, which takes seconds."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def cache_as_constant[Result: tuple](
    result_class: type[Result], max_size: int
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Return a decorator that memoizes a pure function whose result is a named tuple of `result_class`.

    `torch.compile` calls the function instead of tracing it, and treats the result's fields as constants.
    """
    field_count = len(signature(result_class).parameters)

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        # Autograd may use a cached tensor later, so it must not be an inference tensor.
        cached_function = lru_cache(max_size)(torch.inference_mode(False)(function))

        @assume_constant_result  # it supports a tensor as the result, but no container of tensors
        def get_field(index: int, *arguments: Hashable) -> object:
            return cached_function(*arguments)[index]

        def get_result(*arguments: Hashable) -> Result:
            if torch.compiler.is_dynamo_compiling():
                values: list[Any] = [get_field(index, *arguments) for index in range(field_count)]
                return result_class(*values)
            return cached_function(*arguments)

        return get_result

    return decorate
