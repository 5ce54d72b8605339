"""One table of means and standard deviations, as Markdown, CSV and LaTeX."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from statistics import mean, stdev

# A row has labels, which are text, and for each score its value in every run.
Row = Mapping[str, str | Sequence[float]]
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}


def as_markdown(rows: Sequence[Row]) -> str:
    header, *body = _cells(rows, " ± ", lambda text: re.sub(r"([\\`*_\[\]<>|&~!$])", r"\\\1", text))
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *body))


def as_latex(rows: Sequence[Row]) -> str:
    """The table needs the package booktabs."""

    def escaped(text: str) -> str:
        return re.sub(r"[\\~^<>|&%$#_{}]", lambda m: _LATEX.get(m[0], f"\\{m[0]}"), text)

    cells = _cells(rows, r" $\pm$ ", escaped)
    # The braces keep a leading [ or * from being read as an argument of the line break before it.
    header, *body = (
        "{}" * line[0].startswith(("[", "*")) + " & ".join(line) + r" \\" for line in cells
    )
    sides = "".join("l" if isinstance(rows[0].get(name), str) else "r" for name in _columns(rows))
    lines = [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", header, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def as_csv(rows: Sequence[Row]) -> str:
    """Each score has two columns, unrounded. Text that a spreadsheet would run begins with a '."""
    records = []
    for row in rows:
        record: dict[str, str | float] = {}
        for name, value in row.items():
            if isinstance(value, str):
                record[name] = re.sub(r"^(?=[=+\-@\t\r])", "'", value)
            else:
                record |= {name: mean(value), f"{name} sd": stdev(value) if value[1:] else ""}
        records.append(record)
    writer = csv.DictWriter(text := io.StringIO(), _columns(records), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def _columns(rows: Sequence[Mapping[str, object]]) -> list[str]:
    """Return every name, in the order of the fullest row."""
    return list(dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row))


def _cells(rows: Sequence[Row], plus_minus: str, escaped: Callable[[str], str]) -> list[list[str]]:
    def cell(value: str | Sequence[float]) -> str:
        if isinstance(value, str):
            return escaped(" ".join(value.split()))
        digits = 0 if abs(mean(value)) >= 10 else 3
        numbers = [mean(value), stdev(value)] if value[1:] else value
        return plus_minus.join(f"{number:.{digits}f}" for number in numbers)

    names = _columns(rows)
    return [[*map(escaped, names)], *([cell(row.get(name, "")) for name in names] for row in rows)]
