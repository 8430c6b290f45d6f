"""The gate: what makes diagnose.py exit 1."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tpnll.cli import UserError, flag
from tpnll.diagnosis.measures import MEASURES
from tpnll.diagnosis.table import ENOUGH


class Gate(NamedTuple):
    measure: str
    side: str  # above or below
    bound: float

    def fails(self, value: float) -> bool:
        return value > self.bound if self.side == "above" else value < self.bound


@dataclass(frozen=True)
class Gates:
    """The gate. It applies to the last checkpoint of each run."""

    gate: bool = flag(False, 'exit 1 unless the verdict is "reads its task"')
    require: tuple[str, ...] = flag(
        (), "more that a pass must cover: a kind of swap, TOOL or TOOL.ARGUMENT, with commas"
    )
    fail_above: tuple[str, ...] = flag((), "MEASURE=VALUE: exit 1 if it is above, in all or for a kind of swap")
    fail_below: tuple[str, ...] = flag((), "MEASURE=VALUE: exit 1 if it is below; both may be given again")

    @property
    def is_gated(self) -> bool:
        return bool(self.gate or self.fail_above or self.fail_below)

    def gates(self) -> list[Gate]:
        given = [("above", text) for text in self.fail_above] + [("below", text) for text in self.fail_below]
        return [parse_gate(side, text) for side, text in given]


def parse_gate(side: str, text: str) -> Gate:
    name, _, bound = text.partition("=")
    if name not in MEASURES or not bound.removeprefix("-").replace(".", "", 1).isdecimal():
        raise UserError(f"--fail-{side} takes MEASURE=NUMBER, not {text!r}. The measures: {', '.join(MEASURES)}.")
    if not name.endswith("log_rho") and not name.startswith("knockout") and not 0 <= float(bound) <= 1:
        raise UserError(f"--fail-{side} {text}: this measure runs from 0 to 1. Write 30% as 0.3.")
    return Gate(name, side, float(bound))


def failures(entry: dict[str, Any], gates: list[Gate], needs_verdict: bool) -> Iterator[str]:
    if needs_verdict and entry["verdict"] != "reads its task":
        yield f"the verdict is {entry['verdict']}. {entry['reason']}"
    if needs_verdict or gates:
        yield from entry.get("regressions", ())
    doubts = [one["reason"] for one in (entry, *entry.get("verdicts", {}).values()) if one["verdict"] == "cannot tell"]
    doubts += [site["why"] for site in entry.get("sites", ()) if site["verdict"] == "cannot tell"]
    for gate in gates:
        name, side, bound = gate
        if "error" in entry:
            yield f"{name} was not measured. {entry['error']}"
            continue
        value, found = entry[name]["value"], []
        if value is not None and gate.fails(value):
            found.append(f"{name} is {value:.3g}, {side} {bound:g}.")
        for kind, group in entry["by"]["kind"].items() if MEASURES[name].is_rate else ():
            if name in group and group[name]["n"] >= ENOUGH and gate.fails(group[name]["value"]):
                found.append(f"{name} is {group[name]['value']:.3g} under {kind} swaps, {side} {bound:g}.")
        yield from found
        if doubts and not found:
            yield f"{name}: a verdict is cannot tell, which passes no gate. {doubts[0]}"
        elif value is None:
            yield f"{name} was not measured. {entry[name]['reason']}"


def supervised(diagnose: Callable[[], int]) -> int:
    """Run the diagnosis in a child, and take the exit code from what it returns.

    A user's code can end its process with any code, as by `os._exit(0)`, and that must not pass for a verdict.
    """
    ours, childs = socket.socketpair()
    child = os.fork()
    if not child:
        ours.close()
        threading.Thread(target=_end_with_parent, args=(childs,), daemon=True).start()
        code = diagnose()
        childs.send(bytes([code]))
        return code

    ended = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with ours, childs:
        try:
            return ours.recv(1, socket.MSG_DONTWAIT)[0]
        except BlockingIOError:
            if ended in (0, 1):
                raise UserError(f"--agent or --reader ended the process with {ended}, before any verdict.") from None
            return ended if ended > 0 else 128 - ended


def _end_with_parent(connection: socket.socket) -> None:
    connection.recv(1)
    os._exit(130)
