"""Small ALFWorld games, drawn from the layouts and rules inside the `alfworld` package.

A game is a pure function of its split and number. The games are far easier than the official ones, so that a tiny model
learns them from about a hundred demonstrations.
"""

import json
import random
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from tpnll.cli import need
from tpnll.grammars import APPLIANCES, Goal, wordings

GAMES = {"train": 2000, "test": 300, "ood": 1000}
RECEPTACLES = (5, 6)  # in a room, one of each type
OBJECTS = (0, 1, 1, 2)  # in a receptacle; one that holds what the task needs has at least that
TRIES = (0.65, 0.3, 0.05)  # the chance that the search finds a thing at its first, second and third stop

KINDS = {
    "train": ("place", "look", "clean", "heat"),
    "test": ("place", "look", "clean", "heat"),
    "ood": ("cool", "two"),
}
TASK_TYPES = {
    "place": "pick_and_place_simple",
    "look": "look_at_obj_in_light",
    "clean": "pick_clean_then_place_in_recep",
    "heat": "pick_heat_then_place_in_recep",
    "cool": "pick_cool_then_place_in_recep",
    "two": "pick_two_obj_and_place",
}
SURFACES = {"coffeetable", "countertop", "desk", "diningtable", "dresser", "sidetable"}
LAMP = "desklamp"


@dataclass(frozen=True)
class World:
    room: int  # kitchens count from 1, living rooms from 201, bedrooms from 301 and bathrooms from 401
    kind: str
    task: str
    target: str
    place: str  # where the target must end up; the lamp in a look game
    contents: dict[str, list[str]]  # the types of object in each type of receptacle


@cache
def rules() -> dict[str, set[str]]:
    """The objects that fit each receptacle, and those that are `heatable`, `coolable`, `cleanable` or `toggleable`."""
    constants = need("alfworld.gen.constants", "alfworld")
    tables = constants.VAL_RECEPTACLE_OBJECTS | constants.VAL_ACTION_OBJECTS
    return {key.lower(): {name.lower() for name in names} for key, names in tables.items()}


@cache
def layout(room: int) -> tuple[list[str], list[str]]:
    """A room's types of receptacle and of object."""
    receptacles, objects = (
        json.loads((files("alfworld") / f"gen/layouts/FloorPlan{room}-{part}.json").read_text().lower())
        for part in ("openable", "objects")
    )
    types = {fields[4] if len(fields) > 4 else fields[0] for fields in (name.split("|") for name in receptacles)}
    return sorted(types & rules().keys()), sorted(set(objects))


def search_order(receptacles: Iterable[str], thing: str) -> list[str]:
    """Where to look for a thing: tables first, cabinets and drawers late, places that cannot hold it last."""

    def rank(receptacle: str) -> tuple[bool, bool, bool, str]:
        type_ = receptacle.split()[0]
        return thing not in rules().get(type_, ()), type_ not in SURFACES, type_ in ("cabinet", "drawer"), receptacle

    return sorted(receptacles, key=rank)


def generate(split: str, number: int) -> World:
    """The kinds take turns, so every prefix of a split is an even mix. Test rooms are ALFRED's held-out ones."""
    rng = random.Random(f"{split} {number}")
    kind = KINDS[split][number % len(KINDS[split])]
    while True:
        room = rng.choice((0, 200, 300, 400)) + (rng.randint(1, 6) if split == "test" else rng.randint(7, 30))
        if world := furnish(room, kind, rng):
            return world


def furnish(room: int, kind: str, rng: random.Random) -> World | None:
    """Draw a game of this kind in this room, or None if the draw allows none."""
    types, objects = layout(room)
    fits = rules()
    fixed = list(APPLIANCES.values()) if room < 200 else []  # all three, so that no kitchen gives its task away
    tables = [name for name in types if name in SURFACES]
    if not tables or len(types) < min(RECEPTACLES):
        return None
    if (kind in APPLIANCES and not fixed) or (kind == "look" and LAMP not in objects):
        return None
    fixed.append(tables[0])
    others = [name for name in types if name not in fixed]
    receptacles = sorted(fixed + rng.sample(others, min(len(others), rng.choice(RECEPTACLES) - len(fixed))))

    # Heat and cool draw from the same objects and places, so either task can replace the other.
    able = {"clean": fits["cleanable"]} | dict.fromkeys(("heat", "cool"), fits["heatable"] & fits["coolable"])
    portable = [name for name in objects if any(name in fits[receptacle] for receptacle in receptacles)]
    target = rng.choice(portable)
    homes = search_order([name for name in receptacles if target in fits[name]], target)
    place = LAMP if kind == "look" else rng.choice(homes)
    if kind in APPLIANCES and (target not in able[kind] or place in APPLIANCES.values()):
        return None

    contents: dict[str, list[str]] = {name: [] for name in receptacles}
    hidden = [(target, homes)] * (2 if kind == "two" else 1)
    if kind == "look":
        hidden.append((LAMP, [name for name in receptacles if name in SURFACES]))
    for thing, stops in hidden:
        stop = rng.choices(range(len(TRIES)), TRIES)[0]
        if stop >= len(stops) or stops[stop] == place:
            return None
        contents[stops[stop]].append(thing)
    for name, things in contents.items():
        used = {thing for things in contents.values() for thing in things}
        spare = [thing for thing in portable if thing in fits[name] and thing not in used]
        things += rng.sample(spare, min(len(spare), max(0, rng.choice(OBJECTS) - len(things))))

    slots = (("object", target),) if kind == "look" else (("object", target), ("place", place))
    return World(room, kind, rng.choice(wordings(Goal("alfworld", kind, slots))), target, place, contents)


def game_file(world: World) -> dict[str, str]:
    """What the engine loads: the content of a `game.tw-pddl`."""
    things = [(thing, receptacle) for receptacle, things in world.contents.items() for thing in things]
    object_types = sorted({thing for thing, _ in things} | {"knife", "butterknife"})  # the domain names these two
    declared = ["agent1 - agent", "middle - location"]
    declared += [f"{name}type - otype" for name in object_types]
    declared += [f"{name}type - rtype" for name in sorted({*world.contents, *APPLIANCES.values()})]
    facts = ["atLocation agent1 middle"]

    def receptacle_id(name: str) -> str:
        """The engine shows `sink_bar_basin` as "sinkbasin 1"."""
        return f"{name.removesuffix('basin')}_bar_{name}"

    for name in world.contents:
        id_ = receptacle_id(name)
        declared += [f"{id_} - receptacle", f"at_{name} - location"]
        facts += [f"receptacleType {id_} {name}type", f"receptacleAtLocation {id_} at_{name}"]
        facts += [f"canContain {name}type {thing}type" for thing in object_types if thing in rules()[name]]
        if name in ("cabinet", "drawer", "fridge", "microwave", "safe"):
            facts.append(f"openable {id_}")
    for number, (thing, name) in enumerate(things):
        id_ = f"{thing}_bar_{number}"
        declared.append(f"{id_} - object")
        facts += [f"objectType {id_} {thing}type", f"inReceptacle {id_} {receptacle_id(name)}"]
        facts += [f"objectAtLocation {id_} at_{name}", f"{'toggleable' if thing == LAMP else 'pickupable'} {id_}"]
        facts += [f"{able} {id_}" for able in ("cleanable", "heatable", "coolable") if thing in rules()[able]]

    goal = need("alfworld.gen.goal_library", "alfworld").gdict[TASK_TYPES[world.kind]]["pddl"]
    goal = goal.format(obj=world.target, recep=world.place, toggle=LAMP).replace("#", "-")  # it closes the `define`
    objects, init = " ".join(declared), " ".join(f"({fact})" for fact in facts)
    return {
        "pddl_domain": (files("alfworld") / "data/alfred.pddl").read_text(),
        "grammar": (files("alfworld") / "data/alfred.twl2").read_text().replace("UNKNOWN GOAL.", world.task),
        "pddl_problem": f"(define (problem game) (:domain alfred) (:objects {objects}) (:init {init}) {goal}",
    }
