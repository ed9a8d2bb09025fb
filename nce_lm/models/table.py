import torch
from torch import Tensor, nn


class Table(nn.Module):
    """A vector for each word. Autograd sees only the rows that were looked up, never the table."""

    weight: Tensor

    def __init__(self, rows: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.empty(rows, dim))
        self._lookups: list[tuple[Tensor, Tensor]] = []

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.weight.index_select(0, ids.flatten())
        if self.training and torch.is_grad_enabled():
            self._lookups.append((ids.flatten(), rows.requires_grad_()))
        return rows.view(*ids.shape, -1)

    def take_gradients(self) -> list[tuple[Tensor, Tensor]]:
        """The ids and the gradient of each lookup since the last call. Ids may repeat."""
        lookups, self._lookups = self._lookups, []
        return [(ids, rows.grad) for ids, rows in lookups if rows.grad is not None]
