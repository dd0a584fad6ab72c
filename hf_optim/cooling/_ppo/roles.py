"""Which agent answers for which units."""

from typing import Literal, NamedTuple, get_args

from hf_optim.cooling._layout import CABINET_ACTIONS, CABINET_FEATURES, TOWER_FEATURES, Layout

Kind = Literal["shared", "per_unit", "central"]
KINDS = get_args(Kind)


class Role(NamedTuple):
    """An actor that sees and sets `cabinets` and `towers` at a time, and does so `copies` times in a site."""

    cabinets: int
    towers: int
    copies: int
    first: int  # the number of its first unit, where the towers are counted after the cabinets
    features: slice  # of the site's observation
    actions: slice  # of the site's action


def roles(kind: Kind, layout: Layout) -> dict[str, Role]:
    """By the actor's name, in the order of the site's action."""
    if kind == "central":
        return {"site": Role(layout.cabinets, layout.towers, 1, 0, slice(None), slice(None))}
    if kind == "shared":
        return {
            "cabinets": _units(layout, 0, layout.cabinets),
            "towers": _units(layout, layout.cabinets, layout.towers),
        }
    return {name: _units(layout, unit, 1) for unit, name in enumerate(layout.agents)}


def _units(layout: Layout, first: int, copies: int) -> Role:
    def span(per_cabinet: int, per_tower: int) -> slice:
        sizes = [per_cabinet] * layout.cabinets + [per_tower] * layout.towers
        return slice(sum(sizes[:first]), sum(sizes[: first + copies]))

    features, actions = span(len(CABINET_FEATURES), len(TOWER_FEATURES)), span(len(CABINET_ACTIONS), 1)
    return Role(int(first < layout.cabinets), int(first >= layout.cabinets), copies, first, features, actions)
