"""Where the value of each of a log's arguments comes from. A pass must have swapped those that the user gives."""

from collections import Counter, defaultdict

from tpnll.swaps.actions import leaves, path_of, written
from tpnll.swaps.dialogues import mentions
from tpnll.swaps.judging import Site
from tpnll.swaps.log import Log
from tpnll.swaps.results import is_looked_up
from tpnll.swaps.uses import first_said


def sources_of(log: Log) -> dict[Site, str]:
    """The `user`, an `earlier call`, a `result`, the `system` prompt, a `constant`, or else `unknown`."""
    sources, values = defaultdict[Site, Counter[str]](Counter), defaultdict[Site, set[str]](set)
    for dialogue, uses in zip(log.dialogues, log.uses, strict=True):
        found = {}
        for step, calls in enumerate(dialogue.calls):
            shown = "\n".join(dialogue.results(step)) if calls else ""
            for tool, path, value in ((call["name"], *leaf) for call in calls for leaf in leaves(call["arguments"])):
                text = written(value)
                values[tool, path].add(text)
                found[tool, path] = (
                    "result" if mentions(shown, text) else "system" if mentions(dialogue.system, text) else "unknown"
                )
        for use in (use for use in reversed(uses) if dialogue.calls[use.step]):
            earlier = range(first_said(dialogue, use), use.step)
            source = "result" if is_looked_up(dialogue, uses, use.step, use) else "user"
            if any(dialogue.calls[i] and mentions(dialogue.actions[i], use.text) for i in earlier):
                source = "earlier call"
            found[use.operation, path_of(use.argument)] = source
        for site, source in found.items():
            sources[site][source] += 1
    usual = {site: counts.most_common(1)[0][0] for site, counts in sources.items()}
    return {site: "constant" if len(values[site]) == 1 and one != "user" else one for site, one in usual.items()}
