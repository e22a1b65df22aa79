"""Which replica a prompt goes to. Plain Python over integers.

It keeps its own record of the prefixes that it has sent where, since a replica's cache belongs to that one's thread.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

_SLACK = 8
"""So many requests more than a quarter over the mean, and a replica takes no more, whatever it has cached."""
_LEAD = 2
"""How many more new conversations than another a replica may take, for the sake of a prefix that many share."""
_FOLLOWERS = 3
"""A prefix that more prompts go on from is taken for a system prompt, and not for one conversation's."""


@dataclass
class _Prefix:
    replicas: set[int] = field(default_factory=set)
    followers: int = 0
    """Later prompts that have shared exactly this much with earlier ones."""


class Router:
    def __init__(self, replicas: int, page_size: int, pages: int) -> None:
        """It remembers `pages` for each replica."""
        self._page_size, self._room = page_size, replicas * pages
        self._prefixes = OrderedDict[int, _Prefix]()
        self._begun = [0] * replicas

    def choose(self, tokens: Sequence[int], salt: object, loads: Sequence[int]) -> int:
        """`loads` are the requests that each replica has not ended."""
        keys, key, size = [], hash(salt), self._page_size
        for end in range(size, len(tokens) + 1, size) if self._room else ():
            keys.append(key := hash((key, *tokens[end - size : end])))
        found = [self._prefixes[key] for key in keys if key in self._prefixes]
        cached = [sum(replica in prefix.replicas for prefix in found) for replica in range(len(loads))]
        free = [replica for replica, load in enumerate(loads) if load <= 1.25 * sum(loads) / len(loads) + _SLACK]

        goes_on = bool(found) and found[-1].followers < _FOLLOWERS
        if not (goes_on and (chosen := [replica for replica in free if replica in found[-1].replicas])):
            # A new conversation will bring its later turns, so those are spread even while the engine is idle.
            free = [replica for replica in free if loads[replica] <= min(loads) + _LEAD]
            chosen = [each for each in free if self._begun[each] < min(self._begun[other] for other in free) + _LEAD]
            goes_on = False
        replica = min(chosen, key=lambda each: (-cached[each], loads[each], self._begun[each]))
        if not goes_on or found[-1].followers:
            self._begun[replica] += 1
            self._begun = [max(begun, self._begun[replica] - 2 * _LEAD) for begun in self._begun]
        if found:
            found[-1].followers += 1
        self._remember(keys, replica)
        return replica

    def _remember(self, keys: list[int], replica: int) -> None:
        for key in reversed(keys):  # A prefix's tail is forgotten before its head.
            self._prefixes.setdefault(key, _Prefix()).replicas.add(replica)
            self._prefixes.move_to_end(key)
        while len(self._prefixes) > self._room:
            self._prefixes.popitem(last=False)
