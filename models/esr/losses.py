"""The training loss of the event models."""

from torch import Tensor

from segwright.models.esr.base import resize_counts

LOG_LOSS_OFFSET = 0.01  # an MSE; it limits the weight of samples that are almost empty


def straight_through_relu(x: Tensor) -> Tensor:
    """Return `relu(x)` with the gradient of the identity."""
    return x + (x.relu() - x).detach()


def compute_step_losses(
    unclipped_outputs: Tensor,
    targets: Tensor,
    class_weights: Tensor | None = None,
    *,
    straight_through: bool,
    clipped: bool = True,
    logarithmic: bool = False,
) -> Tensor:
    """Compute the MSE of each step over the batch.

    Args:
        unclipped_outputs: Outputs before the final ReLU, of shape (B, step_count, 2, H, W).
        targets: Counts of the same shape. If their size differs, the outputs are resized to it.
        class_weights: Weights of the two polarities, of shape (2,).
        straight_through: Whether negative outputs get a gradient. The ReLU passes none, and on sparse targets an
            entire channel can become inactive. The loss value is the same either way.
        clipped: Whether the model has that ReLU.
        logarithmic: Whether to average log(1 + MSE / `LOG_LOSS_OFFSET`) of each sample instead. A relative gain then
            counts the same in sparse and in dense samples.

    Returns:
        Tensor of shape (step_count,).
    """
    outputs = unclipped_outputs.float()
    if clipped:
        outputs = straight_through_relu(outputs) if straight_through else outputs.relu()
    squared_errors = (resize_counts(outputs, targets.shape[-2:]) - targets).square()
    if class_weights is not None:
        squared_errors = squared_errors * class_weights[:, None, None]
    if logarithmic:
        return (squared_errors.mean((2, 3, 4)) / LOG_LOSS_OFFSET).log1p().mean(0)
    return squared_errors.mean((0, 2, 3, 4))
