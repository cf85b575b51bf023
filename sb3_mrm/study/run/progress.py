"""Progress bars: one for the whole job, with the time left, and one for each run under way."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress
from rich.console import Console
from rich.text import Text


class Bars(progress.Progress):
    """Use as a context manager. Where there is no terminal, only the lines given to ``say`` appear.

    :param title: of the overall bar
    :param total: pieces of work in all
    """

    def __init__(self, title: str, total: int) -> None:
        super().__init__(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left"),
            console=Console(force_jupyter=False),  # where bars would need ipywidgets
            refresh_per_second=2,
            speed_estimate_period=3600,
            transient=True,
        )
        self._overall = self.add_task(title, total=total)

    @contextmanager
    def piece(self, title: str) -> Iterator[Callable[[float], None]]:
        """A bar for one piece of work. Gives the function that sets it, from 0 to 1."""
        bar, shown = self.add_task(f"  {title}", total=1), 0.0

        def show(done: float) -> None:
            nonlocal shown
            self.update(bar, completed=done)
            self.advance(self._overall, done - shown)
            shown = done

        try:
            yield show
        finally:
            show(1)
            self.remove_task(bar)

    def say(self, line: str) -> None:
        left = self.tasks[0].time_remaining
        if left and not self.console.is_terminal:
            line += f" ({timedelta(seconds=round(left))} left)"
        self.console.print(Text(line), soft_wrap=True)
