"""The sentences that `load_state_dict(strict=False)` returns."""

from collections.abc import Iterable


class Report:
    """Collects what differed and what that cost. Each sentence is kept once, however many ranks give cause for it."""

    def __init__(self, differences: Iterable[str]) -> None:
        self._differences, self._costs = dict.fromkeys(differences), dict[str, None]()

    def add(self, *differences: str) -> None:
        self._differences |= dict.fromkeys(differences)

    def add_cost(self, sentence: str) -> None:
        self._costs[sentence] = None

    @property
    def sentences(self) -> list[str]:
        return [each[0].upper() + each[1:] for each in [*self._differences, *self._costs]]

    def finished(self) -> list[str]:
        """The sentences for a checkpoint inside an epoch, where it is worth saying that a change cost nothing."""
        if self._differences and not self._costs:
            return [*self.sentences, "The place in this epoch is kept exactly."]
        return self.sentences
