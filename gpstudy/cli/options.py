"""The options that several commands share."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option
from typer.core import TyperGroup, TyperOption

from gpstudy.fitting.options import ProblemOptions
from gpstudy.maths.kernels.registry import TABLE_KERNELS

type Command = Callable[..., int]

_DATA_PANEL = "Data and model"
_ROWS_PANEL = "Rows and target"

Data = Annotated[
    Path | None,
    Option("--data", help="A table: CSV, TSV, text, xlsx or Parquet.", rich_help_panel=_DATA_PANEL),
]
Y = Annotated[
    str | None, Option("--y", metavar="COL", help="The target column.", rich_help_panel=_DATA_PANEL)
]
X = Annotated[
    list[str] | None,
    Option(
        "--x",
        metavar="COL",
        help="An input column. Repeat it for more. Default: all others.",
        rich_help_panel=_DATA_PANEL,
    ),
]
NoHeader = Annotated[
    bool,
    Option(
        "--no-header", help="Every row is data. Columns are 1, 2, 3 …", rich_help_panel=_DATA_PANEL
    ),
]
Missing = Annotated[
    list[str] | None,
    Option(
        "--missing",
        metavar="CODE",
        help="A code for a missing value, such as -999, or none. Repeat it for more.",
        rich_help_panel=_DATA_PANEL,
    ),
]
Decimal = Annotated[
    str | None,
    Option(
        "--decimal", metavar="MARK", help="The decimal mark: . or ,", rich_help_panel=_DATA_PANEL
    ),
]
Kernel = Annotated[
    str | None,
    Option(
        "--kernel",
        metavar="NAME",
        help=f"One of {', '.join(TABLE_KERNELS)}.",
        rich_help_panel=_DATA_PANEL,
    ),
]
Lengthscale = Annotated[
    list[float] | None,
    Option(
        "--lengthscale",
        help="In the inputs' units. Give one, or one per input.",
        rich_help_panel=_DATA_PANEL,
    ),
]
KernelParam = Annotated[
    list[str] | None,
    Option(
        "--kernel-param",
        metavar="NAME=VALUE",
        help="A parameter of the kernel, such as alpha=3. Repeat it for more.",
        rich_help_panel=_DATA_PANEL,
    ),
]
Rho = Annotated[
    float | None,
    Option("--rho", help="The prior's standard deviation.", rich_help_panel=_DATA_PANEL),
]
Sigma = Annotated[
    float | None,
    Option("--sigma", help="The noise's standard deviation.", rich_help_panel=_DATA_PANEL),
]
Group = Annotated[
    str | None,
    Option(
        "--group",
        metavar="COL",
        help="Each row's unit. The error is for new units.",
        rich_help_panel=_ROWS_PANEL,
    ),
]
Time = Annotated[
    str | None,
    Option(
        "--time",
        metavar="COL",
        help="Each row's time. The error is for later rows.",
        rich_help_panel=_ROWS_PANEL,
    ),
]
Noise = Annotated[
    str | None,
    Option(
        "--noise",
        metavar="COL",
        help="Each row's error bar, as a standard deviation.",
        rich_help_panel=_ROWS_PANEL,
    ),
]
Period = Annotated[
    float | None,
    Option(
        "--period",
        metavar="P",
        help="Add a cycle of this length. Dates count days: a year is 365.25.",
        rich_help_panel=_ROWS_PANEL,
    ),
]
Exclude = Annotated[
    list[str] | None,
    Option(
        "--exclude",
        metavar="COL",
        help="A column that is not an input. Repeat it for more.",
        rich_help_panel=_DATA_PANEL,
    ),
]
LogY = Annotated[
    bool, Option("--log-y", help="Fit the target's logarithm.", rich_help_panel=_ROWS_PANEL)
]
Out = Annotated[Path | None, Option("--out", metavar="DIR", help="The output directory.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace files even if gpstudy did not write them.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Seed = Annotated[int, Option("--seed", min=0, help="The random seed.")]
Size = Annotated[
    int | None, Option("--n", min=1, help="How many inputs to simulate, or rows to take.")
]
Var = Annotated[str, Option("--var", help="The variable that holds the function's values.")]
Tolerance = Annotated[float, Option("--tolerance", help="The gap to allow, in posterior sds.")]

# The option for each field of ProblemOptions.
_PROBLEM_OPTIONS: dict[str, Any] = {
    "n": Size,
    "data": Data,
    "y": Y,
    "x": X,
    "no_header": NoHeader,
    "missing": Missing,
    "decimal": Decimal,
    "kernel": Kernel,
    "lengthscale": Lengthscale,
    "kernel_param": KernelParam,
    "rho": Rho,
    "sigma": Sigma,
}


class SingleValueGroup(TyperGroup):
    """A group whose commands refuse a single-valued option that is given more than once."""

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command is not None:
            context = command.context_class(command, ctx, name)
            _, _, occurrences = command.make_parser(context).parse_args(list(arguments))
            for option, count in Counter(occurrences).items():
                if not isinstance(option, TyperOption) or option.multiple or option.is_flag:
                    continue
                if count > 1:
                    raise BadParameter(f"expected one value, got {count}", context, option)
        return name, command, arguments


def add_problem_options(
    excluded: tuple[str, ...] = (), required: tuple[str, ...] = ()
) -> Callable[[Command], Command]:
    """Expand a command's `problem` parameter into one Typer option per field of ProblemOptions."""
    defaults = ProblemOptions()
    options = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if name in required else getattr(defaults, name),
            annotation=option,
        )
        for name, option in _PROBLEM_OPTIONS.items()
        if name not in excluded
    ]

    def decorate_command(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(**values: Any) -> int:
            problem = ProblemOptions(**{option.name: values.pop(option.name) for option in options})
            return command(problem=problem, **values)

        command_parameters = [
            p for p in inspect.signature(command).parameters.values() if p.name != "problem"
        ]
        run_command.__signature__ = inspect.Signature(command_parameters + options)  # type: ignore[attr-defined]
        return run_command

    return decorate_command
