"""Keeps a mask on its image, though the two are separate files, of which only one may say how it is turned."""

from typing import NamedTuple, TypeAlias

Shape: TypeAlias = tuple[int, int]


class Turn(NamedTuple):
    """An EXIF orientation: whether to swap the axes, and then the step along the rows and along the columns."""

    swap: bool = False
    down: int = 1
    across: int = 1

    def of(self, shape: Shape) -> Shape:
        return shape[::-1] if self.swap else shape


class Picture(NamedTuple):
    """An image or a mask as it is stored. `turn` is None if it states no orientation."""

    shape: Shape
    turn: Turn | None
    is_cropped: bool

    @property
    def upright(self) -> Shape:
        return self.turn.of(self.shape) if self.turn else self.shape


class Pairing:
    """The pictures of one sample. Of an image and its mask, the one that is decoded later follows the other."""

    def __init__(self) -> None:
        self._images: list[Picture] = []
        self._early_masks: list[Picture] = []

    def place(self, picture: Picture, *, is_mask: bool) -> tuple[Turn, Shape]:
        """How to turn a picture, and the upright shape on which to choose its crop."""
        own = picture.turn or Turn()
        others = self._images if is_mask else self._early_masks
        if not is_mask or not others:
            (self._early_masks if is_mask else self._images).append(picture)
        pairs = [(other, picture) if is_mask else (picture, other) for other in others]
        for exactly in (True, False):
            if fits := [(turn, *pair) for pair in pairs for turn in _turns(*pair, exactly)]:
                break
        else:
            if picture.is_cropped and (other := next((each for each in others if each.is_cropped), None)):
                raise ValueError(
                    f"it is {picture.upright[1]} by {picture.upright[0]} and its {'image' if is_mask else 'mask'} is "
                    f"{other.upright[1]} by {other.upright[0]}, so no crop fits both; store them in one shape, or "
                    "leave out size= and cut them in a map"
                )
            return own, picture.upright
        # Threads add the pictures in any order, so that must not decide.
        turn, image, mask = max(fits, key=lambda each: [(one.upright, one.is_cropped) for one in each[1:]])
        if any(each[0] != turn for each in fits):
            raise ValueError(
                "EXIF turns the image, and the mask does not show whether it was drawn before or after that; save the "
                "mask with an EXIF orientation: the image's, or 1 if it was drawn on the upright image"
            )
        if is_mask:
            return turn, image.upright if image.is_cropped else turn.of(mask.shape)
        if turn != (mask.turn or Turn()):
            raise ValueError("EXIF turns it, but its mask was decoded before and not turned; give both to one decode")
        return own, mask.upright if mask.is_cropped else image.upright


def _turns(image: Picture, mask: Picture, exactly: bool) -> list[Turn]:
    """The turns that give a mask the upright image's size, or else its proportions."""

    def fits(turn: Turn) -> bool:
        (height, width), (high, wide) = image.upright, turn.of(mask.shape)
        if exactly:
            return (height, width) == (high, wide)
        return abs(height * wide - width * high) <= max(height, width, high, wide)  # A side may have been rounded.

    if mask.turn and (mask.turn != Turn() or fits(mask.turn)):
        return list(filter(fits, [mask.turn]))
    return list(filter(fits, [Turn(), image.turn or Turn()]))
