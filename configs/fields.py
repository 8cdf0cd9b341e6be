"""The types of model configs' fields, and the check that holds a value to one."""

import functools
import reprlib
from typing import Annotated, Any, Literal

import pydantic

from flaxmodels.errors import UserError

Size = Annotated[int, pydantic.Field(gt=0)]
# A model's sizes are bounded far above any real one's, so that a wrong one fails before it takes
# time or memory. Ids and positions are 32-bit.
Depth = Annotated[int, pydantic.Field(gt=0, le=2**12)]
Width = Annotated[int, pydantic.Field(gt=0, le=2**20)]
Count = Annotated[int, pydantic.Field(gt=0, lt=2**31)]
Reach = Annotated[int, pydantic.Field(ge=0, lt=2**31)]
Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]
Rate = Annotated[float, pydantic.Field(ge=0, lt=1)]

SLIDING, FULL = "sliding_attention", "full_attention"
LayerType = Literal["sliding_attention", "full_attention"]
Pooling = Literal["cls", "mean"]
ProblemType = Literal["regression", "single_label_classification", "multi_label_classification"]

# All of transformers' activations but the two that have weights of their own, prelu and xielu.
Activation = Literal[
    "gelu",
    "gelu_10",
    "gelu_accurate",
    "gelu_fast",
    "gelu_new",
    "gelu_python",
    "gelu_python_tanh",
    "gelu_pytorch_tanh",
    "hardswish",
    "laplace",
    "leaky_relu",
    "linear",
    "mish",
    "quick_gelu",
    "relu",
    "relu2",
    "relu6",
    "sigmoid",
    "silu",
    "sqrtsoftplus",
    "swish",
    "tanh",
]

_adapter = functools.cache(pydantic.TypeAdapter)


def checked(name: str, value: Any, annotation: Any) -> Any:
    """`value` as the annotated type, or an error that names the setting."""
    try:
        return _adapter(annotation).validate_python(value)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, (name, *problem["loc"])))
        found = "" if problem["type"] == "missing" else f" = {reprlib.repr(problem['input'])}"
        raise UserError(f"Cannot use {place}{found}: {problem['msg']}.") from None
