"""A training step on either side. The first one's loss and gradient norm must agree."""

from typing import Any

from benchmarks.harness.rows import Call
from benchmarks.harness.setting import device, usual_dtype

# So low that the loss stays as it is, whatever the schedule.
LEARNING_RATE = 1e-10


def ours(step: Any, state: Any, batch: Any) -> Call:
    def call() -> Any:
        nonlocal state
        state, metrics = step(state, batch)
        return metrics["loss"], metrics["gradient_norm"]

    return call


class TorchStep:
    """A PyTorch training step: the backward pass of `loss`, clipping, and fused AdamW."""

    def __init__(self, model: Any, loss: Call, dtype: str | None = None) -> None:
        import torch

        self.model, self._loss = model.to(device()).train(), loss
        self._is_mixed = (dtype or usual_dtype()) == "bfloat16"
        self._weights = [each for each in model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(self._weights, LEARNING_RATE, fused=True)
        self._norm = None

    def __call__(self) -> tuple[Any, Any]:
        import torch

        with torch.autocast(device(), torch.bfloat16, enabled=self._is_mixed):
            loss = self._loss()
        loss.backward()
        if self._norm is None:
            # For the comparison only: PyTorch's own float32 norm of so many values is inexact.
            gradients = (each.grad for each in self._weights if each.grad is not None)
            self._norm = sum(each.double().square().sum() for each in gradients).sqrt()
        torch.nn.utils.clip_grad_norm_(self._weights, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach(), self._norm


def compiled(loss: Call, *models: Any) -> Call:
    """Compiles `loss`. On a CPU each layer is compiled apart, as the whole would take minutes."""
    import torch

    if device() == "cuda":
        return torch.compile(loss)
    for model in models:
        model.loss_function = torch.compile(model.loss_function)
        for layer in model.model.layers:
            layer.compile()
    return loss
