"""Keeps a mask on its image, though the two are separate files, of which only one may say how it is turned."""

from typing import NamedTuple

from streamload.media.crops import Shape, Turn


class Picture(NamedTuple):
    """An image or a mask as it is stored. `turn` is None if it states no orientation."""

    shape: Shape
    turn: Turn | None
    is_cropped: bool
    is_mask: bool

    @property
    def upright(self) -> Shape:
        return self.turn.shape(self.shape) if self.turn else self.shape


def place(picture: Picture, earlier: list[Picture]) -> tuple[Turn, Shape]:
    """How to turn a picture, and the upright shape on which to choose its crop.

    Of an image and its mask, the one that is decoded later follows the other, which it finds in `earlier`.
    """
    partners = [each for each in earlier if each.is_mask != picture.is_mask]
    if not (picture.is_mask and partners):  # A mask that has found its image does not bind another.
        earlier.append(picture)
    fits = _fits(picture, partners, exactly=True) or _fits(picture, partners, exactly=False)
    if not fits:
        cropped = [each.upright for each in partners if each.is_cropped]
        if picture.is_cropped and cropped:
            raise ValueError(
                f"it is {picture.upright[1]} by {picture.upright[0]} and its {'image' if picture.is_mask else 'mask'} "
                f"is {cropped[0][1]} by {cropped[0][0]}, so no crop fits both; store them in one shape, or leave out "
                "size= and cut them in a map"
            )
        return picture.turn or Turn(), picture.upright
    if len({turn for turn, _ in fits}) > 1:
        raise ValueError(
            "EXIF turns the image, and the mask does not show whether it was drawn before or after that; save the "
            "mask with an EXIF orientation: the image's, or 1 if it was drawn on the upright image"
        )
    # Threads add the pictures in any order, so that must not decide.
    turn, partner = max(fits, key=lambda fit: (fit[1].upright, fit[1].is_cropped))
    if not picture.is_mask:
        if turn != (partner.turn or Turn()):
            raise ValueError("EXIF turns it, but its mask was decoded before and not turned; give both to one decode")
        turn = picture.turn or Turn()
    return turn, partner.upright if partner.is_cropped and picture.is_cropped else turn.shape(picture.shape)


def _fits(picture: Picture, partners: list[Picture], *, exactly: bool) -> list[tuple[Turn, Picture]]:
    """Each partner with the turns that give the mask the upright image's size, or else its proportions."""
    found = []
    for partner in partners:
        image, mask = (partner, picture) if picture.is_mask else (picture, partner)
        turns = [mask.turn] if mask.turn else [Turn(), image.turn or Turn()]
        if mask.turn == Turn() and not _alike(image.upright, mask.shape, exactly):
            turns = [image.turn or Turn()]  # Many programs call all that they save upright.
        found += [(turn, partner) for turn in turns if _alike(image.upright, turn.shape(mask.shape), exactly)]
    return found


def _alike(one: Shape, other: Shape, exactly: bool) -> bool:
    if exactly:
        return one == other
    return abs(one[0] * other[1] - one[1] * other[0]) <= max(*one, *other)  # A side may have been rounded.
