"""A pipeline's keywords are checked against the annotations of its methods."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from flaxmodels.configs.fields import checked
from flaxmodels.errors import UserError, did_you_mean

Method = TypeVar("Method", bound=Callable[..., Any])


def keywords(pipeline: Any, method: Callable[..., Any]) -> dict[str, Any]:
    """Returns the type of each keyword of `method`. Its `more_keywords` are checked elsewhere."""
    parameters = inspect.signature(method).parameters.values()
    own = {each.name: each.annotation for each in parameters if each.kind is each.KEYWORD_ONLY}
    return dict.fromkeys(pipeline.more_keywords, Any) | own


def checked_keywords(given: Mapping[str, Any], types: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keywords `given`, or raises for one that does not fit `types`."""
    for name in sorted(given.keys() - types.keys()):
        if name == "batch_size":
            raise UserError("Batches go by tokens: give fm.pipeline batch_tokens, not batch_size.")
        own = ", ".join(each for each, kind in types.items() if kind is not Any)
        hint = did_you_mean(name, types, otherwise=f"It takes {own}.")
        raise UserError(f"This pipeline has no keyword {name}.{hint}")
    return {name: checked(name, value, types[name]) for name, value in given.items()}


def takes_defaults(method: Method) -> Method:
    """Fills a call's keywords from the pipeline's `defaults`, and checks them."""
    _, first, *_ = inspect.signature(method).parameters

    @functools.wraps(method)
    def call(self: Any, *inputs: Any, **given: Any) -> Any:
        types = keywords(self, method)
        defaults = {name: value for name, value in self.defaults.items() if name in types}
        if first in given:
            inputs = (*inputs, given.pop(first))
        return method(self, *inputs, **checked_keywords(defaults | given, types))

    return cast(Method, call)
