"""Turns `enable_thinking` and `reasoning_effort` into the variables and values that a template knows."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_EFFORTS = ("low", "medium", "high")  # taken as known by any template that does not refuse them
_SPELLINGS = {"none": ("none", "no_think")}  # the second is Hy3's
_EFFORT_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")  # most; Kimi K3; Muse Glimmer
_UNHEARD_OF = "unheard_of"


class ThinkingControls:
    """A template's switch for thinking, and its efforts."""

    def __init__(self, source: str, sample: Callable[..., str]) -> None:
        """`sample` lays out a question with the variables that it is given. It returns nothing if they are refused."""
        self._source = source
        self._sample = sample
        self._variable = next((name for name in _EFFORT_VARIABLES if name in source), "reasoning_effort")

    def translated(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The template's variables. An effort that is not in `EFFORTS` is the template's own, and stays as it is."""
        variables = dict(given)
        asked = given.get("reasoning_effort")
        if asked == "none":
            variables.setdefault("enable_thinking", False)
        thinks = variables.get("enable_thinking")
        if asked is None or asked in EFFORTS:
            effort = self._effort(asked, thinks)
            if effort is not None:
                variables.pop("reasoning_effort", None)
                variables.setdefault(self._variable, effort)
        return (self._switches(thinks) if isinstance(thinks, bool) else {}) | variables

    def _switches(self, thinks: bool) -> dict[str, Any]:
        """`enable_thinking`, under the names that other templates have for it."""
        if "enable_thinking" in self._source or not self._source:
            return {}
        switches = {"thinking": thinks, "thinking_mode": "enabled" if thinks else "disabled"}
        return switches if thinks else switches | {"disable_reasoning": True, "thinking_budget": 0}

    def _effort(self, asked: str | None, thinks: Any) -> str | None:
        """The template's word for the effort. None leaves the variables as they are."""
        is_only_switch = self._variable in self._source and "enable_thinking" not in self._source
        if asked is None and not (is_only_switch and isinstance(thinks, bool)):
            return None
        if thinks is False and (is_only_switch or "none" in self._known):
            return self._nearest("none")
        if asked is None:
            is_off_by_default = "none" in self._known and self._shown(self._known["none"]) == self._shown(None)
            return self._nearest("high") if is_off_by_default else None
        return self._nearest("minimal" if thinks and asked == "none" else asked)

    def _nearest(self, effort: str) -> str | None:
        """Of two that are as near, the higher."""
        place = EFFORTS.index(effort)
        nearest = min(reversed(self._known), key=lambda known: abs(EFFORTS.index(known) - place), default=None)
        return None if nearest is None else self._known[nearest]

    @cached_property
    def _known(self) -> dict[str, str]:
        """The template's word for each effort that it knows, from the lowest."""
        for_any_word = self._shown(_UNHEARD_OF)
        known = {}
        for effort in EFFORTS:
            for word in _SPELLINGS.get(effort, (effort,)):
                text = self._shown(word)
                # Some templates print any word, and some ignore those that they do not know.
                is_recognized = text != for_any_word.replace(_UNHEARD_OF, word)
                if text and (is_recognized or effort in _USUAL_EFFORTS):
                    known[effort] = word
                    break
        return known

    def _shown(self, word: str | None) -> str:
        effort = {} if word is None else {self._variable: word}
        return self._sample(enable_thinking=True, **self._switches(True), **effort).lower()
