"""The steps of one source that run after the sampler, on the rows of each batch."""

from collections.abc import Sequence
from functools import cached_property

from streamload.data.block import Describe, Key
from streamload.media.audio import Audio
from streamload.media.decoder import Decoder
from streamload.sources.source import Source, SourceReader
from streamload.transforms.decode import Decode, DecodeRunner
from streamload.transforms.inline import Inline, LateInline
from streamload.transforms.kinds import Transform
from streamload.transforms.map import Map, Mapper
from streamload.transforms.probe import Probe, Prober


class LateChain:
    """Holds a runner for each late transform."""

    def __init__(
        self, source: Source, reader: SourceReader, transforms: Sequence[Transform], describe: Describe
    ) -> None:
        self._source, self._describe = source, describe
        self.steps: list[Mapper | Prober | LateInline | DecodeRunner] = []
        settings, by_rank = reader.settings, reader.traits.local_row_numbers
        for number, each in enumerate(sorted(transforms, key=lambda each: each.late)):
            seed = settings.seed, number
            if isinstance(each, Decode):
                self.steps.append(DecodeRunner(each, source, seed, describe, by_rank=by_rank))
            elif each.late and isinstance(each, Probe):
                self.steps.append(Prober(each, source, describe))
            elif each.late and isinstance(each, Map):
                self.steps.append(Mapper(each, seed, describe, settings.block_rows, by_rank=by_rank, shared=True))
            elif each.late and isinstance(each, Inline):
                self.steps.append(LateInline(each, describe))

    def allow_none(self) -> None:
        for runner in self.steps:
            if isinstance(runner, DecodeRunner):
                runner.allow_none()

    def decoder_of(self, field: Key) -> tuple[DecodeRunner, Decoder]:
        """What decodes a field. Where the data set does not, it is taken for audio."""
        for runner in self.steps:
            if isinstance(runner, DecodeRunner) and (decoder := dict(runner.transform.decoders).get(field)):
                return runner, decoder
        return self._header_reader, self._header_reader.transform.decoders[0][1]

    @cached_property
    def _header_reader(self) -> DecodeRunner:
        transform = Decode(decoders=((0, Audio()),), skip=False)
        return DecodeRunner(transform, self._source, (), self._describe, by_rank=False)

    def close(self) -> None:
        for step in self.steps:
            step.close()
