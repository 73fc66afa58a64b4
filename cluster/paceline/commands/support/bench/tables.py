"""A benchmark's runs for the terminal."""

from collections.abc import Sequence

from rich import box
from rich.table import Column, Table

from paceline.commands.support.bench.summary import Run


def speeds(runs: Sequence[Run]) -> Table:
    scored = any(run.accuracy is not None for run in runs)
    table = _table(
        *("tokens/s", "ratio\nto off", "decode\ntokens/s", "ratio\nto off", "tokens\na round"),
        *["texts\nagree", "answers\nright"][: 1 + scored],
    )
    for run in runs:
        table.add_row(
            *(run.mode, str(run.concurrency)),
            *(_show(run.tokens_per_second, ".1f"), _show(run.ratio_to_plain, ".2f")),
            *(_show(run.decode_tokens_per_second, ".1f"), _show(run.decode_ratio_to_plain, ".2f")),
            _show(run.tokens_per_round, ".2f"),
            *[f"{run.texts_agreeing}/{run.requests}", _show(run.accuracy, ".0%")][: 1 + scored],
        )
    return table


def latencies(runs: Sequence[Run]) -> Table:
    columns = [(name, rank) for name, ranks in runs[0].latencies_ms.items() for rank in ranks]
    table = _table(*(f"{name.replace('_', ' ')}\n{rank} ms" for name, rank in columns))
    for run in runs:
        figures = (_show(run.latencies_ms[name][rank], ".1f") for name, rank in columns)
        table.add_row(run.mode, str(run.concurrency), *figures)
    return table


def _table(*headings: str) -> Table:
    columns = (Column(heading, justify="right") for heading in ("at\nonce", *headings))
    return Table("mode", *columns, box=box.SIMPLE_HEAD)


def _show(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
