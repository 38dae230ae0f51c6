"""Builds the benchmarks' corpora from three Debian packages, and GPT-2's tokenizer from the Hugging Face Hub.

    apt-get install dict-gcide asterisk-core-sounds-en-wav dataset-fashion-mnist

text/    The entries of GCIDE, the GNU dictionary, as GPT-2 tokens cut at 1,024.
prose/   The same entries as text.
speech/  80 log-mel bands of Asterisk's English prompts, each with 20 different noises, cut at 20 s.
images/  Zalando's Fashion-MNIST as PNG files in tars.

The .feather files are the .arrow files without compression.

large/ is for trial.py, and has one column. Its tokens/ are 64 shards, each a random quarter of text/. Its speech/ has
record batches of 32 clips, and uncompressed .plain.arrow and .tar files.
"""

import gzip
import io
import json
import re
import sys
import tarfile
import wave
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

SHARDS = 16
DICTIONARY = Path("/usr/share/dictd/gcide.dict.dz")
PROMPTS = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
FASHION = Path("/usr/share/datasets/fashion-mnist")


def tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_pretrained("openai-community/gpt2").compile()


def fashion(part):
    """The images and labels of "train" or "t10k"."""
    images, labels = (
        gzip.decompress(next(FASHION.glob(f"{part}-{kind}*")).read_bytes()) for kind in ("images", "labels")
    )
    return np.frombuffer(images[16:], np.uint8).reshape(-1, 28, 28), np.frombuffer(labels[8:], np.uint8)


def _shards(folder, count):
    for number in range(SHARDS):
        yield folder / f"part-{number:02}", range(count * number // SHARDS, count * (number + 1) // SHARDS)


def tar(members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return content.getvalue()


def saved(save):
    content = io.BytesIO()
    save(content)
    return content.getvalue()


def _write_arrow(path, table, group, compression=None):
    with pa.ipc.new_file(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as file:
        file.write_table(table, group)


def _write_arrays(folder, field, arrays, group):
    for stem, ids in _shards(folder, len(arrays)):
        rows = arrays[ids.start : ids.stop]
        values = pa.array(np.concatenate(rows).reshape(-1))
        if rows[0].ndim == 2:
            values = pa.FixedSizeListArray.from_arrays(values, rows[0].shape[1])
        offsets = pa.array(np.cumsum([0, *map(len, rows)]), pa.int32())
        table = pa.table({"id": ids, field: pa.ListArray.from_arrays(offsets, values)})
        pq.write_table(table, f"{stem}.parquet", group, compression="zstd", use_dictionary=rows[0].ndim == 1)
        _write_arrow(f"{stem}.arrow", table, group, "zstd")
        _write_arrow(f"{stem}.feather", table, group)
        members = ((f"{i:08}.{field}.npy", saved(lambda file, i=i: np.save(file, arrays[i]))) for i in ids)
        Path(f"{stem}.tar.zst").write_bytes(zstandard.compress(tar(members)))


def _entries():
    pieces = re.split(r"\n\n(?=\S)", gzip.decompress(DICTIONARY.read_bytes()).decode("latin-1"))
    return [entry for piece in pieces if (entry := " ".join(piece.split()))]


def text(folder):
    tokens = [np.array(each.ids[:1024], np.int32) for each in tokenizer().encode_batch(_entries())]
    _write_arrays(folder, "tokens", tokens, 2048)
    for stem, ids in _shards(folder, len(tokens)):
        lines = (json.dumps({"id": i, "tokens": tokens[i].tolist()}) + "\n" for i in ids)
        Path(f"{stem}.jsonl.zst").write_bytes(zstandard.compress("".join(lines).encode()))


def prose(folder):
    entries = _entries()
    for stem, ids in _shards(folder, len(entries)):
        pq.write_table(pa.table({"text": entries[ids.start : ids.stop]}), f"{stem}.parquet", 2048, compression="zstd")


def speech(folder):
    rate, bands, rng = 8000, 80, np.random.default_rng(0)
    mels = np.linspace(0, 2595 * np.log10(1 + rate / 2 / 700), bands + 2)
    centres, frequencies = 700 * (10 ** (mels / 2595) - 1), np.fft.rfftfreq(512, 1 / rate)
    filters = np.array([np.interp(frequencies, centres[band : band + 3], [0, 1, 0]) for band in range(bands)])
    sounds = []
    for path in sorted(PROMPTS.rglob("*.wav")):
        with wave.open(str(path)) as file:
            sounds.append(np.frombuffer(file.readframes(20 * rate), np.int16) / 2**15)
    features = []
    for sound in sounds * 20:
        frames = np.lib.stride_tricks.sliding_window_view(rng.normal(sound, 1e-3), 200)[::80] * np.hanning(200)
        features.append(np.log(abs(np.fft.rfft(frames, 512)) ** 2 @ filters.T + 1e-6).astype(np.float32))
    _write_arrays(folder, "mel", features, 128)


def images(folder):
    from PIL import Image

    pixels, labels = fashion("train")
    for stem, ids in _shards(folder, len(pixels)):
        members = []
        for i in ids:
            members.append((f"{i:08}.png", saved(lambda file, i=i: Image.fromarray(pixels[i]).save(file, "PNG"))))
            members.append((f"{i:08}.cls", b"%d" % labels[i]))
        Path(f"{stem}.tar").write_bytes(tar(members))


def _stored(folder, field):
    for path in sorted(folder.glob("*.feather")):
        yield pa.ipc.open_file(path).read_all().select([field]).combine_chunks()


def large(folder):
    for name in ("tokens", "speech"):
        (folder / name).mkdir(exist_ok=True)
    entries = pa.concat_tables(_stored(folder.parent / "text", "tokens")).combine_chunks()
    for number in range(64):
        stem = folder / "tokens" / f"{number:02}"
        table = entries.take(np.random.default_rng(number).permutation(len(entries))[: len(entries) // 4])
        pq.write_table(table, f"{stem}.parquet", 2048, compression="zstd")
        _write_arrow(f"{stem}.arrow", table, 2048, "zstd")
    for number, table in enumerate(_stored(folder.parent / "speech", "mel")):
        stem = folder / "speech" / f"{number:02}"
        pq.write_table(table, f"{stem}.parquet", 128, compression="zstd", use_dictionary=False)
        _write_arrow(f"{stem}.arrow", table, 32, "zstd")
        _write_arrow(f"{stem}.plain.arrow", table, 32)
        clips = (row.values.flatten().to_numpy().reshape(-1, 80) for row in table["mel"])
        members = ((f"{i:06}.mel.npy", saved(partial(np.save, arr=clip))) for i, clip in enumerate(clips))
        Path(f"{stem}.tar").write_bytes(tar(members))


def _build_missing(root, corpus):
    if not (folder := root / corpus.__name__).exists():
        print(f"building {folder}", file=sys.stderr)
        (unfinished := folder.with_suffix(".unfinished")).mkdir(parents=True, exist_ok=True)
        corpus(unfinished)
        unfinished.rename(folder)
    return folder


def build(root):
    """Builds what is not there yet."""
    if not all(path.exists() for path in (DICTIONARY, PROMPTS, FASHION)):
        sys.exit(__doc__)
    for corpus in (text, prose, speech, images):
        _build_missing(root, corpus)


def build_large(root):
    """The folder of the large corpora, which take 4 GB more."""
    build(root)
    return _build_missing(root, large)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
