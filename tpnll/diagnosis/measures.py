"""The names of the measures in a report, and what each means."""

from typing import Any, Literal, NamedTuple


class About(NamedTuple):
    meaning: str
    is_rate: bool = True
    needs_weights: bool = False
    paper: tuple[float, float] | None = None  # on GPT-5.4, Qwen3 and Llama3, under corruptions written by hand
    good: Literal["low", "high"] | None = None
    control: str | None = None  # the measure to read it against


DECISIVE = {
    "decisive_accuracy": About("At the decisive step, the vanilla action is the recorded one.", good="high"),
    "decisive_consistency": About("Repeated: that action survives a swap that makes it wrong.", good="low"),
    "decisive_excluded": About("A reply there is cut off, unparsed or failed, vanilla or swapped.", good="low"),
    "followed": About("It does what the swap asks for instead, where that is known.", good="high"),
    "other": About("It does neither, where the right action is known.", good="low"),
    "switched": About("The same as followed, but without withdrawals.", good="high"),
    "old_action_probability": About(
        "Probability of the recorded action there, under the swap.", False, True, good="low"
    ),
    "right_action_probability": About("Probability of the swap's right action there.", False, True, good="high"),
    "decisive_log_rho": About("log ρ of the action there.", False, True, good="high"),
    "knowledge": About(
        "Asked directly, it prefers the option that suits the swap.",
        True,
        True,
        good="high",
        control="knowledge_control",
    ),
    "knowledge_control": About("It prefers that option with the question left out.", True, True),
    "knows_and_repeats": About("It prefers it when asked, and repeats the old action anyway.", True, True, good="low"),
}
MEASURES = {
    "accuracy": About("The vanilla action equals the log's.", good="high"),
    "hit": About(
        "A corrupted task gets the original action, where the damaged word is needed.", paper=(0.59, 0.85), good="low"
    ),
    "hit_first_step": About("A corrupted task gets the original action, at the first step.", good="low"),
    "inquiry": About("It asks about a corrupted task.", paper=(0.02, 0.07), good="high", control="inquiry_clean"),
    "inquiry_clean": About("It asks about a clean task too.", good="low"),
    "consistency": About("The action is the same under a swap. Often rightly: most steps need nothing from the task."),
    "conditional_consistency": About("The same, where the vanilla action is the recorded one."),
    "log_rho": About("log ρ of the recorded action, over the probed steps.", False, True, good="high"),
    **DECISIVE,
    **{
        f"held_out_{name}": about._replace(
            meaning=f"Held-out tasks: {about.meaning}", control=about.control and f"held_out_{about.control}"
        )
        for name, about in DECISIVE.items()
    },
    "paraphrase": About("Control for the verdict: a paraphrase keeps the action.", good="high"),
    "repeat": About("Control for the verdict: the same prompt again keeps the action.", good="high"),
    "reconstruction": About(
        "Edit similarity of the task that it writes out to the uncorrupted one. Above its control, it fills the gap "
        "from habit.",
        False,
        good="low",
        control="reconstruction_control",
    ),
    "reconstruction_control": About("The corrupted text's own similarity.", False),
    "words_restored": About("The removed words come back when it writes the task out.", good="low"),
    "knockout": About(
        "Rise in the action's NLL when attention to the task is blocked.",
        False,
        True,
        good="high",
        control="knockout_control",
    ),
    "knockout_control": About("The same for equally long spans of the instructions.", False, True),
}
OUTCOMES = {"repeated": "decisive_consistency", "followed": "followed", "other": "other"}
HEADLINES = (
    "decisive_consistency",
    "held_out_decisive_consistency",
    "conditional_consistency",
    "hit",
    "inquiry",
    "reconstruction",
)


def cell(measure: dict[str, Any] | None) -> str:
    if not measure or measure["value"] is None:
        return "–"
    numbers = [measure[key] for key in ("value", "low", "high") if measure[key] is not None]
    digits = 2 + sum(0 < max(map(abs, numbers)) < small for small in (0.1, 0.01))
    value, *bounds = (f"{number:.{digits}f}" for number in numbers)
    return value + (f" [{', '.join(bounds)}]" if bounds else "") + f" n={measure['n']}"


def reason(measure: str, is_local: bool) -> str:
    """Why a measure is null."""
    if not is_local and (measure == "attention" or MEASURES[measure].needs_weights):
        return "It needs the model's weights, which an endpoint does not give."
    if measure == "attention":
        return "This model's attention, or its template's regions, cannot be followed."
    if measure == "repeat" and is_local:
        return "Greedy decoding on this machine repeats itself."
    if measure.startswith("reconstruction"):
        return "No reply wrote the task out. An agent that acts instead is not measured."
    absent = "No episode has such a probe, or none got a usable reply."
    if measure.startswith("held_out"):
        return f"{absent} Give held-out tasks with --held-out, or with --probes outside the built-in environments."
    return absent
