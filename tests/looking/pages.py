"""Small media, and a page of `show` taken apart as a browser would."""

import base64
import io
from html.parser import HTMLParser

import numpy as np
import PIL.Image
import PIL.ImageSequence
import soundfile

import streamload as sl


def photo(height=40, width=60, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def encoded(pixels, format="PNG"):
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


def tone(rate=8000, samples=4000, format="WAV"):
    soundfile.write(file := io.BytesIO(), 0.5 * np.sin(np.arange(samples) / 9), rate, format=format)
    return file.getvalue()


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.text, self.tags, self.pictures, self.clips, self.sounds = html, "", set(), [], [], []
        self.feed(html)

    def handle_data(self, data):
        self.text += data * (self.lasttag != "style")

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if source := dict(attributes).get("src"):
            assert source.startswith("data:")
            file = io.BytesIO(base64.b64decode(source.partition(",")[2]))
            if tag == "audio":
                self.sounds.append(soundfile.read(file))
                return
            frames = [np.array(each.convert("RGB")) for each in PIL.ImageSequence.Iterator(PIL.Image.open(file))]
            self.pictures += frames * (len(frames) == 1)
            self.clips += [np.stack(frames)] * (len(frames) > 1)


def shown(data):
    return Parsed(sl.show(data)._repr_html_())
