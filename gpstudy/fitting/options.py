"""The command-line options for the data and the model, which all commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpstudy.core import defaults
from gpstudy.core.errors import InputError
from gpstudy.core.name_lookup import resolve_name
from gpstudy.maths.kernels.registry import KERNELS, parse_assignments

if TYPE_CHECKING:
    from gpstudy.tables.table import Table


@dataclass(frozen=True)
class ColumnRoles:
    """The options of `fit` and `plan` that describe the table, besides its inputs and target."""

    group: str | None = None
    time: str | None = None
    noise: str | None = None
    period: float | None = None
    log_y: bool = False
    exclude: list[str] | None = None


@dataclass(frozen=True)
class ProblemOptions:
    """The command-line options that specify the data and the model."""

    data: Path | None = None
    y: str | None = None
    x: list[str] | None = None
    kernel: str | None = None
    lengthscale: list[float] | None = None
    rho: float | None = None
    sigma: float | None = None
    n: int | None = None
    no_header: bool = False
    missing: list[str] | None = None
    decimal: str | None = None
    kernel_param: list[str] | None = None

    def to_problem_table(self) -> dict[str, Any]:
        """Return the options that were given, as a study's [[problems]] table."""
        values: dict[str, Any] = vars(self) | {
            "data": self.data and str(self.data),
            "lengthscale": [self.lengthscale] if self.lengthscale else None,
        }
        values |= parse_assignments(values.pop("kernel_param"))
        if values.pop("no_header"):
            values["header"] = False
        return {key: value for key, value in values.items() if value is not None}

    def read_table(
        self,
        path: Path,
        y: str | None,
        x: list[str] | None,
        categories: bool | list[str] = False,
        roles: ColumnRoles | None = None,
    ) -> "Table":
        """Read the columns `x` and `y` from `path`, with these options' parsing settings."""
        from gpstudy.tables.reader import read_table

        roles = roles or ColumnRoles()
        return read_table(
            path,
            y,
            x,
            header=not self.no_header,
            missing=self.missing,
            decimal=self.decimal,
            categories=categories,
            group=roles.group,
            noise=roles.noise,
            time=roles.time,
            exclude=roles.exclude,
        )

    def require_data_for_table_options(self) -> None:
        """Raise `InputError` if a table parsing option is given without --data."""
        given = {
            "--no-header": self.no_header,
            "--missing": self.missing,
            "--decimal": self.decimal,
        }
        if self.data is None and (names := [name for name, value in given.items() if value]):
            raise InputError(f"{names[0]} says how to read a table, so it needs --data")

    def require_only_inputs(self, seed: int, subject: str) -> None:
        """Raise `InputError` if a model option is given, since `subject` defines its own model."""
        fields = ["kernel", "kernel_param", "lengthscale", "rho", "sigma"]
        if self.data is None:
            fields += ["n", "x", "y"]
        given = [name.replace("_", "-") for name in fields if getattr(self, name) is not None]
        if seed != 0:
            given.append("seed")
        if given:
            raise InputError(f"--{given[0]} has no effect on {subject}, which states its own model")

    def require_solvable(self) -> None:
        """Raise `InputError` if the table has too many rows, before the slow import of PyMC."""
        is_file = (self.kernel or "").endswith(".py")
        if self.data and self.n is None and not is_file:
            row_count, column_count = self.read_table(self.data, self.y, self.x).X.shape
            kernel = resolve_name("kernel", self.kernel or defaults.TABLE_KERNEL, KERNELS)
            KERNELS[kernel].require_solvable(row_count, column_count, self.data.name)
