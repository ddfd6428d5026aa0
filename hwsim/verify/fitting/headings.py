"""Which column of a bench's file holds what."""

from collections.abc import Collection, Mapping

from hwsim.errors import DataError, suggest
from hwsim.verify.measurements import Table
from hwsim.verify.measurements.layout import column_of, listed, probe_names
from hwsim.verify.measurements.units import without_unit

Roles = Mapping[str, str]
"""Each role's other headings, with blanks between them."""

ADC_ROLES: Roles = {
    "ideal": "ideal_sum ideal_sums sum expected expected_sum ideal_mac mac bitcount xac",
    "code": "codes adc adc_code adc_codes adc_out adc_output output_code observed measured measured_code",
    "count": "counts n hits occurrences",
    "column": "col column_id col_id column_index bitline",
    "macro": "macro_id bank",
    "chip": "chip_id die device",
    "condition": "corner",
}
CELL_ROLES: Roles = {
    "cell": "cell_id address addr",
    "time": "t seconds minutes hours days",
    "conductance": "g resistance r ohms",
    "target": "g_target target_conductance",
    "first": "g0 g_first initial first_conductance",
    "level": "state",
}
ABSENT = "none"
"""In place of a column, this says that no column has the role."""


def plain_name(heading: str) -> str:
    return without_unit((heading, *probe_names(heading))[-1])


def find_columns(table: Table, roles: Roles, stated: Mapping[str, str]) -> dict[str, int]:
    """Positions by role. What is stated, as a heading or a number from 1, comes before a role's name and synonyms."""
    if unknown := stated.keys() - roles.keys():
        role = min(unknown)
        raise DataError(f"--columns: '{role}' is no part of this kind of log; {suggest(role, roles)}")
    absent = {role for role, name in stated.items() if name.lower() == ABSENT and not table.has(name)}
    found = {
        role: column_of(table.path, table.names, table.width, name)
        for role, name in stated.items()
        if role not in absent
    }
    if len(set(found.values())) < len(found):
        raise DataError("--columns names one column twice")
    free = {k: plain_name(name) for k, name in enumerate(table.names) if k not in found.values()}
    for role in (role for role in roles if role not in stated):
        matches = [k for k, name in free.items() if name == role]
        matches = matches or [k for k, name in free.items() if name in roles[role].split()]
        if len(matches) > 1:
            names = " and ".join(repr(table.names[k]) for k in matches)
            raise DataError(f"{table.path}: {names} could each be the {role}; give --columns {role}={matches[0] + 1}")
        if matches:
            found[role] = matches[0]
    return found


def require(table: Table, found: Mapping[str, int], *roles: str) -> None:
    if missing := [role for role in roles if role not in found]:
        there = f"its columns are {listed(table.names)}" if table.names else "it has no header"
        flag = ",".join(f"{role}={'HEADING' if table.names else 'NUMBER'}" for role in missing)
        raise DataError(f"{table.path} has no column {' or '.join(missing)}; {there}; give --columns {flag}")


def unused(table: Table, used: Collection[int]) -> list[str]:
    names = tuple(name for k, name in enumerate(table.names) if name and k not in used)
    return [f"the columns {listed(names)} were not used; --columns gives one a role"] * bool(names)
