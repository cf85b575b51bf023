"""The real steps of padded sequences as plain rows, so that no layer but the GRU works on padding."""

import torch as th


class Packing:
    """Moves values between ``(T, n, ...)`` and one row for each real step.

    The rows are in the order of PyTorch's ``PackedSequence``: step by step, longer sequences first.

    :param lengths: each sequence's real steps, which come before its padding; None if all are real
    """

    def __init__(self, steps: int, n: int, lengths: th.Tensor | None = None) -> None:
        self.shape = steps, n
        self.rows_per_step = [n] * steps
        self._order = self._places = None
        # Compiled code needs the same shapes in every batch.
        if lengths is not None and not th.compiler.is_compiling() and lengths.min() < steps:
            lengths, self._order = lengths.sort(descending=True, stable=True)
            step = th.arange(steps, device=lengths.device)[:, None]
            is_real = step < lengths
            self._places = (step * n + self._order)[is_real]
            self.rows_per_step = is_real.sum(1).tolist()

    def pack(self, padded: th.Tensor) -> th.Tensor:
        rows = padded.flatten(0, 1)
        return rows if self._places is None else rows.index_select(0, self._places)

    def unpack(self, rows: th.Tensor) -> th.Tensor:
        """Undo :meth:`pack`, with zeros as padding."""
        if self._places is not None:
            zeros = rows.new_zeros(self.shape[0] * self.shape[1], *rows.shape[1:])
            rows = zeros.index_copy_(0, self._places, rows)
        return rows.reshape(*self.shape, *rows.shape[1:])

    def last_step(self, rows: th.Tensor) -> th.Tensor:
        """Return ``unpack(rows)[-1]``."""
        last = rows[len(rows) - self.rows_per_step[-1] :]
        if self._order is None:
            return last
        return rows.new_zeros(self.shape[1], *rows.shape[1:]).index_copy_(0, self._order[: len(last)], last)
