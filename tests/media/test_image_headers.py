"""What `probe` learns of an image is what decoding it gives, and costs few of its bytes."""

import io
import struct

import numpy as np
import PIL.features
import PIL.Image
import pytest

import streamload as sl
from streamload.media.decoder import Encoded
from streamload.media.image import Image
from streamload.media.image_headers import upright_shape
from tests.media.test_image import KINDS, decoded, picture, saved, turned


def with_exif_last(png):
    start = png.index(b"eXIf") - 4
    end = start + 12 + struct.unpack_from(">I", png, start)[0]
    return png[:start] + png[end:-12] + png[start:end] + png[-12:]


def test_the_header_has_the_decoded_shape_in_every_format_and_orientation():
    files = [saved(picture().convert(stored), format, **options) for format, stored, options in KINDS]
    files += [saved(picture().convert("RGBA"), "WEBP", lossless=each) for each in (False, True)]
    for format in ("JPEG", "PNG", "WEBP", "TIFF", *["AVIF"] * ("avif" in PIL.features.get_supported())):
        files += [saved(picture(), format, exif=turned(each)) for each in range(1, 9)]
    files += [saved(picture(), format, xmp=b'tiff:Orientation="6"') for format in ("JPEG", "WEBP")]
    files += [with_exif_last(saved(picture(), "PNG", exif=turned(6)))]
    for data in files:
        header = Image(size=8).header(Encoded(data))
        assert (header.height, header.width) == decoded(data).shape[:2]


@pytest.mark.parametrize("options", [{}, {"exif": turned(6)}])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM"])
def test_little_of_a_large_file_is_read(format, options):
    class Counting(io.BytesIO):
        count = 0

        def read(self, size=-1):
            self.count += len(found := super().read(size))
            return found

    noise = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (500, 600), np.uint8))
    file = Counting(data := saved(noise, format, **options))
    assert sorted(upright_shape(file)) == [500, 600] and file.count < len(data) / 4


def test_probe_gives_the_upright_size_of_local_files(tmp_path):
    for number, (format, orientation) in enumerate([("JPEG", 1), ("JPEG", 6), ("PNG", 8), ("JPEG", 9)]):
        (tmp_path / f"{number}.{format.lower()}").write_bytes(saved(picture(), format, exif=turned(orientation)))
    (batch,) = sl.Loader(sl.files(tmp_path).probe({"path": Image(size=8)}), batch_size=4)
    assert batch["path_height"].tolist() == [64, 96, 96, 64] and batch["path_width"].tolist() == [96, 64, 64, 96]
    for start in (b"", b"\xff\xd8\xff\xe0", b"\x89PNG\r\n\x1a\n", b"RIFF\0\0\0\0WEBPVP8 " + bytes(14)):
        (tmp_path / "4.jpg").write_bytes(start)
        with pytest.raises(sl.ShardError, match=r"4\.jpg.*(empty|damaged)"):
            list(sl.files(tmp_path).probe({"path": Image()}))
