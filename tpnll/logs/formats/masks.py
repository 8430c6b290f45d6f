"""What a record says about which of its turns to train. A field that may say so, and is not read, is refused."""

import re
from typing import Any

from tpnll.cli import UserError
from tpnll.episodes import BAD_EXAMPLE
from tpnll.logs.formats.fields import CONTENT, Turn, listed, pick, spellings

FLAG = ("loss", "weight", "train", "trainable", "training", "train_on_turn", "loss_mask", "loss_weight", "loss_scale")
LIKE_A_FLAG = re.compile(r"(?<![a-z])(?:train|loss|mask|learn|weight)|(?<=[a-z])(?:Train|Loss|Mask|Weight)")
YES, NO = ("true", "1", "1.0"), ("false", "0", "0.0")


def is_bad_example(record: Any) -> bool:
    label = str(pick(record, *BAD_EXAMPLE)).strip().lower()
    if label in NO and label != "false":
        raise UserError("its `label` is 0. Write false if that marks a bad example, and else rename the field.")
    return label == "false"


def refuse_listed_masks(record: Any, turns: int) -> None:
    for key, value in record.items() if isinstance(record, dict) else ():
        has_one_each = LIKE_A_FLAG.search(key) and isinstance(value, list) and len(value) == turns
        if has_one_each and len(set(map(str, value))) > 1:
            raise UserError(f"`{key:.60}` may say which turns to train. Put `weight`: 0 on the others, and remove it.")


def is_trained(turn: Turn, users_turn: Turn) -> bool | None:
    """What an agent's turn says about its loss, if anything.

    One library's `mask` is true where another's is false. The user's turn is never trained, and so tells which.
    """
    known, says = spellings(tuple(turn), FLAG), []
    for key in (key for key in known if turn[key] is not None):
        word = str(turn[key]).strip().lower()
        if word not in YES + NO:
            raise UserError(f"the loss flag is {turn[key]!r:.60}. Turns have no weights here: make it true or false.")
        says.append(word in YES)

    others = [key for key in flags_in(turn) if key not in known]
    unread = [key for key in others if users_turn.get(key) not in (0, 1)]
    unread += [key for part in [pick(turn, "metadata"), *listed(pick(turn, *CONTENT))] for key in flags_in(part)]
    if unread:
        raise UserError(f"`{unread[0]:.60}` may say what to train, and is not read. Use the turn's `weight`.")
    says += [turn[key] != users_turn[key] for key in others]
    return all(says) if says else None


def flags_in(fields: Any) -> list[str]:
    """The keys that look like flags. axolotl's `train_detail` flags parts of a text."""
    named = [key for key in fields if LIKE_A_FLAG.search(key)] if isinstance(fields, dict) else []
    return [key for key in named if fields[key] in (0, 1) or (fields[key] and key.endswith("detail"))]
